"""GaussianWidthSVC, against grids, SVC and finite differences."""

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, gaussians, recomputed_gap, scores_of
from pytest import approx
from sklearn.datasets import make_moons
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import recall_score
from sklearn.preprocessing import scale
from sklearn.svm import SVC

from skmkl import GaussianWidthSVC, MultiKernelSVC
from skmkl._data.schema import TableSchema
from skmkl._fit.sample import Rows
from skmkl._fit.tasks import Classification, Params
from skmkl._selection import width as single
from skmkl._selection import width_families as metric
from skmkl._selection.width import WidthSpace
from skmkl.kernels import RBF, GaussianBank

FAMILIES = ["single", "mixture", "per_feature", "covariance"]


def moons(n=120, noise_columns=0, seed=0):
    X, y = make_moons(n, noise=0.2, random_state=seed)
    return np.c_[scale(X), np.random.default_rng(seed).normal(size=(n, noise_columns))], y


def test_the_default_is_an_svc_at_its_width_and_C():
    X, y = moons()
    model = GaussianWidthSVC(tol=1e-7).fit(X, y)
    svc = SVC(C=model.C_, gamma=model.gamma_, tol=1e-7).fit(X, y)
    np.testing.assert_allclose(model.decision_function(X), svc.decision_function(X), atol=1e-3)
    gammas, values = model.width_path_
    assert (np.diff(gammas) > 0).all() and gammas[values.argmin()] == model.gamma_
    assert 8 * np.log2(model.gamma_) == approx(round(8 * np.log2(model.gamma_)))
    assert model.score(*moons(2000, seed=1)) > 0.94


def test_the_papers_scheme_finds_the_least_objective():
    X, y = moons(80)
    model = GaussianWidthSVC(
        C=2.0, criterion="objective", gamma_range=(2**-4, 2**6), fit_intercept=False
    )
    options = {"C": 2.0, "scaling": None, "fit_intercept": False, "bound": None}
    grid = [
        MultiKernelSVC([RBF(2 ** (i / 8))], **options).fit(X, y).objective_ for i in range(-32, 49)
    ]
    assert model.fit(X, y).objective_ <= min(grid) * 1.001


def test_the_bound_criterion_lowers_the_guarantee_and_the_width_is_paid_for():
    X, y = moons(190)
    model = GaussianWidthSVC(C=0.3, criterion="bound").fit(X, y)
    assert model.generalization_bound_ == approx(model.width_path_.values.min(), abs=2e-3)
    assert (
        model.generalization_bound_
        <= GaussianWidthSVC(C=0.3).fit(X, y).generalization_bound_ + 1e-3
    )
    index = abs(8 * np.log2(model.gamma_))
    delta = 0.05 / (1.5 * (index + 1) * (index + 2))
    fixed = MultiKernelSVC([RBF(model.gamma_)], C=0.3, scaling=None, delta=delta).fit(X, y)
    assert model.bounds_.pac_bayes == approx(fixed.bounds_.pac_bayes)


@pytest.mark.parametrize("gamma_range", [(1e-4, 1e-3), (300, 1000), (0.1001, 0.1002)])
def test_a_width_on_the_edge_warns(gamma_range):
    with pytest.warns(ConvergenceWarning, match="edge of gamma_range"):
        model = GaussianWidthSVC(C=1.0, gamma_range=gamma_range).fit(*moons())
    assert gamma_range[0] <= model.gamma_ <= gamma_range[1]


def test_automatic_C_respects_class_weights():
    X, y = moons(3000, seed=2)
    kept = (y == 0) | (np.arange(3000) % 8 == 0)
    X, y = X[kept] + np.random.default_rng(0).normal(scale=0.5, size=(kept.sum(), 2)), y[kept]
    plain, balanced = (
        GaussianWidthSVC(class_weight=w).fit(X[:200], y[:200]) for w in (None, "balanced")
    )
    recalls = [
        recall_score(y[200:], m.predict(X[200:]), average="macro") for m in (plain, balanced)
    ]
    assert recalls[1] > recalls[0] + 0.03


@pytest.mark.parametrize("tol", [1e-3, 1e-6])
@pytest.mark.parametrize("ends", [(0.01, 50), (0.003, 0.3)])
def test_mixture_is_certified_over_the_whole_range(tol, ends):
    X, y = blobs(50)
    model = GaussianWidthSVC(C=3.0, family="mixture", scaling=None, gamma_range=ends, tol=tol).fit(
        X, y
    )
    grid = MultiKernelSVC(
        [GaussianBank(np.geomspace(*ends, 200))], C=3, scaling=None, tol=1e-8
    ).fit(X, y)
    assert model.objective_ <= grid.objective_ * (1 + tol)
    assert recomputed_gap(model, gaussians(X, X, model.gammas_), y) <= model.dual_gap_ + 1e-12
    rows, coef = X[model.support_], model.dual_coef_[0]
    norms = np.einsum("i,ijm,j->m", coef, gaussians(rows, rows, np.geomspace(*ends, 2000)), coef)
    assert 1 - (np.abs(coef).sum() - norms.max() / 2) / model.objective_ <= model.dual_gap_ <= tol
    assert ends[0] <= model.gammas_.min() and model.gammas_.max() <= ends[1]


@pytest.mark.parametrize("share_weights", [True, False])
def test_scaled_mixture_of_three_classes(share_weights):
    X, y = blobs(60, 3)
    model = GaussianWidthSVC(family="mixture", share_weights=share_weights).fit(X, y)
    assert recomputed_gap(model, gaussians(X, X, model.gammas_), y) <= 1e-3
    assert model.kernel_weights_.min() > 0 and "on the grid" in str(model.bounds_)


@pytest.mark.parametrize("shape", [(5,), (5, 2)])
@pytest.mark.parametrize("loss", ["hinge", "logistic"])
@pytest.mark.parametrize("fixed_spread", [True, False])
def test_gradients_against_finite_differences(shape, loss, fixed_spread, monkeypatch):
    monkeypatch.setattr(metric, "_DESCENT_TOL", 1e-11)
    X, y = blobs(45, 3)
    rows = Rows(X, y, np.ones(45), TableSchema(X.shape[1]))
    space = WidthSpace(Params(), Classification(classes=np.arange(3), loss=loss), rows, "auto")
    criterion = metric._MetricObjective(
        space, space.points, single.Candidate(0.2, 2.0, 0.0), fixed_spread
    )
    root, direction = np.random.default_rng(0).uniform(0.5, 1.5, (2, *shape))
    direction -= 1
    slope = (criterion(root + 1e-4 * direction)[0] - criterion(root - 1e-4 * direction)[0]) / 2e-4
    assert np.vdot(criterion(root)[1], direction) == approx(slope, rel=1e-3)


def test_per_feature_widths_find_the_real_columns():
    X, y = moons(200, noise_columns=20)
    model = GaussianWidthSVC(family="per_feature").fit(X, y)
    assert set(np.argsort(model.feature_gammas_)[-2:]) == {0, 1}
    assert model.score(*moons(1000, 20, seed=1)) > 0.9
    root = np.sqrt(model.feature_gammas_)
    assert recomputed_gap(model, gaussians(X * root, X * root, [1.0]), y) <= 1e-3
    assert "lower estimate" in str(model.bounds_)


@pytest.mark.parametrize("rank", [None, 2])
def test_covariance_finds_a_rotated_plane(rank):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0]
    X, y = moons(200, noise_columns=4)
    model = GaussianWidthSVC(family="covariance", rank=rank).fit(X @ rotation, y)
    in_plane = np.diag(rotation @ model.metric_ @ rotation.T)
    assert in_plane[:2].sum() > 0.7 * in_plane.sum()
    assert np.linalg.matrix_rank(model.metric_) <= (rank or 6)
    difference = (X[0] - X[1]) @ rotation
    assert model.kernel_(X[:2] @ rotation)[0, 1] == approx(
        np.exp(-difference @ model.metric_ @ difference)
    )
    assert model.generalization_bound_ == 1 and "covariance" in model.bounds_.reason


@pytest.mark.parametrize("family", ["per_feature", "covariance"])
def test_the_objective_falls_unless_shrinkage_holds_it(family):
    X, y = moons(60, noise_columns=2)
    options = {"C": 1.0, "criterion": "objective"}
    one = GaussianWidthSVC(**options).fit(X, y).objective_
    assert GaussianWidthSVC(family=family, shrinkage=0, **options).fit(X, y).objective_ < 0.9 * one
    assert GaussianWidthSVC(family=family, shrinkage=1e7, **options).fit(X, y).objective_ == approx(
        one, rel=3e-3
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_identical_rows_give_a_finite_fit(family):
    model = GaussianWidthSVC(family=family).fit(np.ones((9, 2)), np.arange(9) % 3 > 0)
    assert np.isfinite(scores_of(model)(np.eye(2))).all() and model.predict(np.eye(2)).all()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{"approximation_rank": 40}, {"cache_size": 0.05}])
def test_little_memory_and_a_categorical_column(family, options):
    X, y = moons(100)
    table = pd.DataFrame(
        {"a": X[:, 0], "b": X[:, 1], "c": np.array(["u", "v"])[np.arange(100) % 2]}
    )
    assert GaussianWidthSVC(C=3.0, family=family, **options).fit(table, y).score(table, y) > 0.9


@pytest.mark.parametrize(
    "options",
    [
        {"gamma_range": value}
        for value in [(), (2, 1), (1, 1), (0, 1), (-1, 1), (1, np.inf), "wide", 3]
    ]
    + [{"family": "mixture", "criterion": "span"}, {"C": "best"}, {"rank": 0}, {"shrinkage": -1}],
)
def test_bad_parameters_are_named(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        GaussianWidthSVC(**options).fit(*moons(20))


@pytest.mark.parametrize("family", ["single", "mixture", "per_feature", "covariance"])
@pytest.mark.filterwarnings("ignore:The best width")
def test_a_search_on_some_rows_is_fitted_and_bounded_on_all(set_limits, family):
    set_limits(search_rows=60, estimate_rows=60)
    X, y = moons(150)
    bound = "tightest" if family == "single" else None
    model = GaussianWidthSVC(family=family, bound=bound).fit(X, y)
    assert model.dual_gap_ <= model.tol and model.score(*moons(500, seed=1)) > 0.88
    if family == "single":
        alone = MultiKernelSVC([RBF(model.gamma_)], C=model.C_, scaling=None).fit(X, y)
        assert model.objective_ == approx(alone.objective_, rel=2e-3)
        assert model.bounds_.n_samples == 150 and model.bounds_.chaos > alone.bounds_.chaos


@pytest.mark.filterwarnings("error")
def test_the_automatic_range_grows_while_narrower_widths_do_better():
    rng = np.random.default_rng(0)
    position = rng.random(900)
    stripes, rows = np.sin(70 * np.pi * position) > 0, position[:, None]
    model = GaussianWidthSVC(bound=None).fit(rows[:600], stripes[:600])
    assert model.score(rows[600:], stripes[600:]) > 0.9
    assert 4**3 / position.var() < model.gamma_ < model.gamma_range_[1]
