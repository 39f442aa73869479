"""The bounds from the training rows, where those repeat, are sorted, or have levels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from sklearn.base import clone
from sklearn.datasets import make_moons
from sklearn.model_selection import StratifiedKFold, cross_val_score

from skmkl import GaussianWidthSVC, MultiKernelSVC, _guarantees
from skmkl.kernels import RBF, GaussianBank

pytestmark = pytest.mark.no_cover
FAMILIES = "chaos", "pac_bayes", "support"


def noise(n, d, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, d)), rng.permutation(n) % 2


@pytest.mark.parametrize(
    "model",
    [
        MultiKernelSVC(),
        MultiKernelSVC(loss="logistic", C=100),
        MultiKernelSVC(approximation_rank=40),
        MultiKernelSVC("precomputed"),
        GaussianWidthSVC(C=1.0, gamma_range=(0.01, 1), criterion="bound"),
    ],
    ids=repr,
)
@pytest.mark.parametrize("resampling", ["repeated", "bootstrap"])
@pytest.mark.filterwarnings("ignore:The best width")
def test_copies_of_noise_certify_nothing(model, resampling):
    X, y = noise(40, 30)
    rows = np.arange(800) % 40
    if resampling == "bootstrap":
        rows = np.random.default_rng(0).integers(40, size=800)
    given = RBF(1 / 30)(X[rows]) if getattr(model, "kernels", None) == "precomputed" else X[rows]
    report = model.fit(given, y[rows]).bounds_
    assert (report.n_samples, report.n_copies) == (800, 760) and "760 of them copies" in str(report)
    assert min(report.generalization_bound, *map(report.value, FAMILIES)) > 0.5
    assert report.span > 0.3


@pytest.mark.parametrize("n_classes", [2, 3])
def test_repeating_the_table_changes_no_bound(n_classes):
    X, y = make_moons(240, noise=0.1, random_state=0)
    y = np.where(X[:, 0] > 1.5, n_classes - 1, y)
    options = {"kernels": [RBF(1.0), RBF(4.0)], "scaling": None, "tol": 1e-8}
    once = MultiKernelSVC(C=3, **options).fit(X, y).bounds_
    thrice = MultiKernelSVC(C=1, **options).fit(np.tile(X, (3, 1)), np.tile(y, 3)).bounds_
    assert once.generalization_bound < 0.6
    for family in "chaos", "pac_bayes":
        assert thrice.value(family) == approx(once.value(family), abs=0.01)
    assert thrice.support == approx(once.support, abs=0.03)  # its weights have other prices


@pytest.mark.parametrize("weights", [None, np.arange(1000) % 3])
def test_rows_that_recur_by_chance_all_count(weights):
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(1000, 2))
    y = (X[:, 0] == 1) ^ (rng.random(1000) < 0.05)
    report = MultiKernelSVC().fit(X, y, weights).bounds_
    assert report.n_copies == 0 and 0.05 < report.generalization_bound < 0.4


def test_a_common_row_that_is_misclassified_raises_the_bound():
    """A fifth of the population is one point, which a linear kernel must get wrong."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=2000)
    X = rng.normal(size=(2000, 1)) * 0.1 + 2 * y[:, None] - 1
    is_common = rng.random(2000) < 0.2
    X[is_common], y[is_common] = 1.0, 0
    report = MultiKernelSVC("linear").fit(X, y).bounds_
    assert min(map(report.value, FAMILIES)) > 0.2


def test_near_copies_withhold_the_bound():
    subjects = np.arange(400) // 10
    X, y = noise(40, 10)
    model = MultiKernelSVC().fit(X[subjects] + 0.01 * noise(400, 10)[0], y[subjects])
    assert model.bounds_.support < 0.5 and model.generalization_bound_ == 1
    assert "near copies" in model.bounds_.reason and "groups" in model.bounds_.reason


@pytest.mark.parametrize("kernels", ["auto", "precomputed"])
def test_the_seed_follows_the_rows_and_not_the_model(kernels, monkeypatch):
    seeds, mix = [], _guarantees.mixed_seed
    monkeypatch.setattr(
        _guarantees, "mixed_seed", lambda *args: seeds.append(mix(*args)) or seeds[-1]
    )
    y = np.arange(30) // 15
    for seed, options in (0, {}), (0, {"C": 5}), (1, {}), (0, {"random_state": 1}):
        X = np.sort(noise(30, 1, seed)[0], axis=0)
        given = RBF(1.0)(X) if kernels == "precomputed" else X
        MultiKernelSVC(kernels, **options).fit(given, y)
    assert seeds[0] == seeds[1] and len(set(seeds)) == 3


def table(n, colours, seed):
    rng = np.random.default_rng(seed)
    columns = {"colour": rng.choice(colours, n), "x": rng.normal(size=n)}
    return pd.DataFrame(columns | {"side": rng.choice(["left", "right"], n)})


@pytest.mark.filterwarnings("ignore:Column 'colour'")
def test_levels_are_compared_for_equality_whether_or_not_fit_saw_them():
    def gram(A, B):
        differing = sum(A[name].to_numpy()[:, None] != B[name].to_numpy() for name in levels)
        return np.exp(-0.3 * (2 * differing + np.subtract.outer(A.x.values, B.x.values) ** 2))

    levels = "colour", "side"
    X, new = table(80, ["red", "blue"], 0), table(30, ["red", "pink", "grey"], 1)
    y = (X.colour == "red") ^ (X.x > 1)
    model = MultiKernelSVC(GaussianBank([0.3]), tol=1e-8).fit(X, y)
    expected = MultiKernelSVC("precomputed", tol=1e-8).fit(gram(X, X), y)
    scores = model.decision_function(new)
    assert_allclose(scores, expected.decision_function(gram(new, X)), atol=1e-3)
    assert_allclose(model.feature_contributions(new).sum(axis=1)[:, 0], scores, atol=1e-9)


@pytest.mark.filterwarnings("ignore:The best width")
@pytest.mark.parametrize(
    ("model", "is_covered"),
    [
        (MultiKernelSVC(), True),
        (GaussianWidthSVC(), True),
        (GaussianWidthSVC(family="per_feature", C=1.0), False),
    ],
    ids=repr,
)
def test_a_table_with_levels_keeps_its_bound_unless_each_level_has_a_width(model, is_covered):
    X = table(200, ["red", "blue", "green"], 0)
    report = model.fit(X, X.colour == "red").bounds_
    assert (report.unmet == ()) == (report.generalization_bound < 0.6) == is_covered


@pytest.mark.parametrize("class_weight", ["balanced", {1: 30}, {1: 0.1}])
def test_the_estimate_is_the_plain_error_rate_under_class_weights(class_weight):
    X, y = make_moons((380, 20), noise=0.4, random_state=0)
    model = MultiKernelSVC(C=10, class_weight=class_weight)
    folds = StratifiedKFold(10, shuffle=True, random_state=0)
    error = 1 - cross_val_score(clone(model).set_params(bound=None), X, y, cv=folds).mean()
    assert model.fit(X, y).bounds_.span == approx(error, abs=0.025)


def test_the_estimate_counts_a_class_without_weight_as_errors():
    y = np.arange(90) % 3
    X = noise(90, 2)[0] * 0.1 + np.eye(3, 2)[y]
    assert MultiKernelSVC(class_weight={2: 0}).fit(X, y).bounds_.span == approx(1 / 3, abs=0.01)
