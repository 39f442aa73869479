"""The wrappers on resampled, repeated, sorted and clustered rows, where the truth is known."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.stats import binom, norm
from sklearn.decomposition import PCA
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.metrics import accuracy_score, r2_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from skmkl import (
    AutoKernelClassifier,
    AutoKernelRegressor,
    CertifiedClassifier,
    CertifiedRegressor,
    MultiKernelSVC,
    MultiKernelSVCCV,
    MultiKernelSVR,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TREE = DecisionTreeClassifier(random_state=0)
N_TRIALS = 40
# A guarantee that fails with probability 0.05 fails more often than this in 1 run of 1,000.
MOST_FAILURES = binom.ppf(0.999, N_TRIALS, 0.05)
RESAMPLINGS = {
    "bootstrap": lambda rng, n: rng.integers(n, size=n),
    "fourfold": lambda rng, n: rng.integers(n, size=4 * n),
    "some": lambda rng, n: np.r_[:n, np.repeat(np.arange(n // 5), 8)],
}


def noise(n, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, 5)), rng.integers(2, size=n)


@pytest.mark.parametrize(
    ("resampling", "is_binary"),
    [*((name, False) for name in RESAMPLINGS), ("bootstrap", True), ("fourfold", True)],
)
def test_resampled_noise_is_no_better_than_guessing(resampling, is_binary):
    n_false = 0
    for seed in range(N_TRIALS):
        rng = np.random.default_rng(seed)
        X = rng.integers(2, size=(200, 11)) if is_binary else rng.normal(size=(200, 4))
        y, rows = rng.integers(2, size=200), RESAMPLINGS[resampling](rng, 200)
        n_false += CertifiedClassifier(TREE).fit(X[rows], y[rows]).generalization_bound_ < 0.5
    assert n_false <= MOST_FAILURES


def test_intervals_from_resampled_noise_cover_new_rows():
    n_false = 0
    for seed in range(N_TRIALS):
        rng = np.random.default_rng(seed)
        X, y, rows = rng.normal(size=(200, 3)), rng.normal(size=200), rng.integers(200, size=800)
        model = CertifiedRegressor(DecisionTreeRegressor(random_state=0)).fit(X[rows], y[rows])
        low, high = model.predict_interval(rng.normal(size=(500, 3))).T
        n_false += np.mean(norm.cdf(high) - norm.cdf(low)) < 0.9
    assert n_false <= MOST_FAILURES


@pytest.mark.parametrize(
    ("inner", "convert"),
    [
        (TREE, np.ndarray.tolist),
        (TREE, lambda X: sparse.csr_array(np.tile(X, 60))),
        (TREE, lambda X: pl.DataFrame(X.astype(np.float32), schema=list("abcde"))),
        (SVC(kernel="precomputed"), rbf_kernel),
        (MultiKernelSVC("precomputed", bound=None), lambda X: np.dstack([X @ X.T, rbf_kernel(X)])),
        (
            make_pipeline(CountVectorizer(), MultinomialNB()),
            lambda X: [f"word{abs(row[0]):.8f}" for row in X],
        ),
    ],
)
def test_copies_leave_together_and_count_once_in_any_container(inner, convert):
    (X, y), rows = noise(60), np.random.default_rng(0).permutation(240) % 60
    model = CertifiedClassifier(inner).fit(convert(X[rows]), y[rows])
    assert not set(rows[model.holdout_]) & set(np.delete(rows, model.holdout_))
    assert model.bounds_.n_samples == 15 and len(model.holdout_) == 60
    assert "45 more rows were set aside" in repr(model.bounds_)


def test_an_oversampled_class_leaves_its_copies_together():
    X, _ = noise(220)
    rows = np.r_[:200, np.tile(np.arange(200, 220), 10)]
    report = CertifiedClassifier(TREE).fit(X[rows], rows >= 200).bounds_
    assert report.n_samples == 55 and report.recall[True] < 0.2


@pytest.mark.parametrize("levels", [(2, 3), (4, 5, 6), (40, 3)])
@pytest.mark.parametrize("skew", [0, 1])
def test_a_table_of_few_levels_counts_every_row(levels, skew):
    rng = np.random.default_rng(0)
    shares = [np.arange(1.0, count + 1) ** -skew for count in levels]
    X = np.column_stack([rng.choice(len(p), 2000, p=p / p.sum()) for p in shares])
    y = (X[:, 1] == 1) ^ (rng.random(2000) < 0.1)
    report = CertifiedClassifier(TREE).fit(X, y).bounds_
    assert report.n_samples == 500 and report.n_copies == 0 and 0.1 < float(report) < 0.18


def test_a_very_common_row_counts_as_often_as_it_occurs():
    X, _ = noise(800)
    y = np.arange(800) < 240
    X[y], y[-40:] = 0, True
    model = CertifiedClassifier(DummyClassifier()).fit(X, y)
    assert model.bounds_.n_samples == 200 and model.generalization_bound_ > 0.3


@pytest.mark.parametrize("random_state", [0, 1])
def test_sorted_rows_keep_the_guarantee_with_a_fixed_seed(random_state):
    regressor = DummyRegressor(strategy="constant", constant=0)
    regressor = CertifiedRegressor(regressor, random_state=random_state)
    classifier = DummyClassifier(strategy="constant", constant=0)
    classifier = CertifiedClassifier(classifier, random_state=random_state)
    sizes, n_false, held = np.exp(np.linspace(0, 6, 1000)), np.zeros(2), np.zeros(312)
    for seed in range(N_TRIALS):
        rng = np.random.default_rng(seed)
        X = np.sort(rng.choice(sizes, 312) * rng.uniform(1, 1.001, 312))[:, None]
        radius = regressor.fit(X, X[:, 0] * rng.normal(size=312)).radius_
        bound = classifier.fit(X, np.sort(rng.random(312) < 0.3)).generalization_bound_
        n_false += np.mean(2 * norm.cdf(radius / sizes) - 1) < 0.9, bound < 0.3
        held[regressor.holdout_] += 1
    assert n_false.max() <= MOST_FAILURES and held.max() < 0.6 * N_TRIALS
    first = classifier.fit(X, X[:, 0] > 20).holdout_
    assert_array_equal(classifier.fit(X.copy(), X[:, 0] > 20).holdout_, first)


@pytest.mark.parametrize(("n_subjects", "n_visits"), [(60, 5), (20, 50), (4500, 4)])
def test_near_copies_leave_no_guarantee_until_groups_are_given(n_subjects, n_visits):
    (X, y), groups = noise(n_subjects), np.repeat(np.arange(n_subjects), n_visits)
    X, y = X[groups] + 0.01 * noise(len(groups), 1)[0], y[groups]
    model = CertifiedClassifier(DecisionTreeClassifier(max_depth=8, random_state=0))
    with pytest.warns(UserWarning, match="no guarantee.*near copies.*Pass groups"):
        report = model.fit(X, y, subgroups=y).bounds_
    assert float(report.at(0.5)) == 1 and "near copies" in report.reason
    assert not any([*report.recall.values(), *report.precision.values(), report.set_coverage])
    assert report.subgroups == {0: 1, 1: 1}
    with pytest.warns(UserWarning, match="all the classes.*near copies"):
        assert model.predict_set(X[:5]).all()
    with pytest.warns(UserWarning, match="infinite.*near copies"):
        assert CertifiedRegressor(Ridge()).fit(X, y).radius_ == np.inf
    assert model.fit(X, y, groups=groups).generalization_bound_ > 0.48
    assert model.fit(X, y, groups=np.arange(len(y))).generalization_bound_ < 0.6


@pytest.mark.parametrize("disguise", ["gaps", "row number"])
def test_gaps_and_row_numbers_do_not_hide_near_copies(disguise):
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(np.arange(80), 5))
    X, y = rng.normal(size=(80, 8))[groups], groups % 2
    if disguise == "gaps":
        X = np.where(rng.random(X.shape) < 0.1, np.nan, X + 0.02 * rng.normal(size=X.shape))
    else:
        X = np.c_[X, np.arange(len(y))]
    model = CertifiedClassifier(DecisionTreeClassifier(random_state=0))
    with pytest.warns(UserWarning, match="near copies"):
        assert model.fit(X, y).generalization_bound_ == 1
    if disguise == "row number":
        with pytest.warns(UserWarning, match="held-out scores are too good"):
            MultiKernelSVCCV(Cs=[1], ps=[2], cv=2, bound=None).fit(X, y)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("share", [0.05, 0.2, 0.45])
def test_gaps_make_no_near_copies_of_independent_rows(share):
    rng = np.random.default_rng(0)
    for width in 3, 4, 8:
        X = np.where(rng.random((300, width)) < share, np.nan, rng.normal(size=(300, width)))
        assert not CertifiedClassifier(DummyClassifier()).fit(X, np.arange(300) % 2).bounds_.unmet


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_levels_of_held_out_copies_bring_no_warning():
    rows = np.repeat(np.arange(40), 4)
    table = pd.DataFrame({"name": [f"name {k}" for k in rows], "x": np.sin(rows)})
    assert CertifiedClassifier(AutoKernelClassifier()).fit(table, rows % 2).bounds_.n_copies == 30


def test_near_copies_in_the_columns_that_the_inner_model_reads():
    (X, y), groups = noise(40), np.repeat(np.arange(40), 4)
    X = np.c_[X[groups] + 0.01 * noise(160, 1)[0], noise(160, 2)[0]]
    model = CertifiedClassifier(AutoKernelClassifier({"assay": [0, 1, 2, 3, 4]}))
    with pytest.warns(UserWarning, match="near copies"):
        assert model.fit(X, y[groups]).generalization_bound_ == 1


@pytest.mark.parametrize("holdout", ["all", "auto"])
@pytest.mark.parametrize(
    ("wrapper", "inner"),
    [
        (CertifiedClassifier, make_pipeline(StandardScaler(), MultiKernelSVC(bound=None))),
        (CertifiedClassifier, CertifiedClassifier(TREE)),
        (CertifiedRegressor, CertifiedRegressor(Ridge())),
        (CertifiedRegressor, AutoKernelRegressor()),
    ],
)
def test_a_frozen_models_own_rows_are_refused(wrapper, inner, holdout):
    X, y = noise(300)
    model = wrapper(FrozenEstimator(inner.fit(X[:150], y[:150])), holdout=holdout)
    for rows in slice(150), slice(100, 250):
        with pytest.raises(ValueError, match="fitted on these rows.*never seen"):
            model.fit(X[rows], y[rows])
    assert model.set_params(holdout="all").fit(X[150:], y[150:]).bounds_.n_samples == 150


def test_a_frozen_regressor_knows_its_rows_behind_a_randomized_pca():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(160, 60)), rng.normal(size=160)
    pca = PCA(5, svd_solver="randomized", random_state=0)
    assert not np.allclose(pca.fit_transform(X[:80]), pca.transform(X[:80]))  # so no hash matches
    pipeline = make_pipeline(pca, MultiKernelSVR(bound=None)).fit(X[:80], y[:80])
    model = CertifiedRegressor(FrozenEstimator(pipeline), holdout="all")
    with pytest.raises(ValueError, match="fitted on these rows"):
        model.fit(X[:80], y[:80])
    assert model.fit(X[80:], y[80:]).bounds_.n_samples == 80


def test_a_frozen_regressor_behind_a_target_encoder_takes_as_many_new_rows():
    rng = np.random.default_rng(0)
    X, y = rng.integers(50, size=(120, 3)), rng.normal(size=120)
    pipeline = make_pipeline(TargetEncoder(), MultiKernelSVR(bound=None)).fit(X[:60], y[:60])
    model = CertifiedRegressor(FrozenEstimator(pipeline), holdout="all")
    assert model.fit(X[60:], y[60:]).bounds_.n_samples == 60


@pytest.mark.parametrize(
    ("inner", "adaptive"),
    [(AutoKernelRegressor(loss="poisson"), True), (PoissonRegressor(), False)],
)
def test_intervals_of_amounts_stop_at_zero(inner, adaptive):
    rng, (X, _) = np.random.default_rng(0), noise(1300)
    y = rng.gamma(0.5, np.exp(X[:, 0]))
    model = CertifiedRegressor(inner, adaptive=adaptive).fit(X[:300], y[:300])
    low, high = model.predict_interval(X[300:]).T
    assert low.min() == 0 and np.mean((low <= y[300:]) & (y[300:] <= high)) > 0.88


def test_a_target_below_the_intervals_limit_is_a_miss():
    X, _ = noise(200)
    frozen = FrozenEstimator(PoissonRegressor().fit(X, np.abs(X[:, 0])))
    with pytest.warns(UserWarning, match="infinite.*negative"):
        model = CertifiedRegressor(frozen, holdout="all").fit(X, X[:, 0])
    assert_array_equal(model.predict_interval(X[:1]), [[-np.inf, np.inf]])


@pytest.mark.parametrize(
    ("wrapper", "inner", "scoring", "metric"),
    [
        (CertifiedClassifier, LogisticRegression(), "neg_log_loss", accuracy_score),
        (CertifiedRegressor, Ridge(), "neg_mean_absolute_error", r2_score),
    ],
)
def test_the_score_ignores_the_scorer_of_a_search(wrapper, inner, scoring, metric):
    X, y = noise(150)
    model = wrapper(GridSearchCV(inner, {}, scoring=scoring, cv=2)).fit(X, y)
    for weights in None, np.linspace(1, 3, 150):
        assert model.score(X, y, weights) == metric(y, model.predict(X), sample_weight=weights)


@pytest.mark.parametrize("name", ["y", "groups", "sample_weight", "subgroups"])
def test_an_index_in_another_order_is_refused(name):
    X, y = noise(120)
    X, backwards = pd.DataFrame(X), pd.Series(y)[::-1]
    model = CertifiedClassifier(LogisticRegression())
    with pytest.raises(ValueError, match=f"{name} has the index of X in another order"):
        model.fit(X, **{"y": y, name: backwards})
    if name in ("y", "sample_weight"):
        with pytest.raises(ValueError, match=f"{name} has the index of X in another order"):
            model.fit(X, y).score(X, **{"y": y, name: backwards})


def test_a_wrapper_of_precomputed_kernels_knows_its_rows():
    X, y = noise(200)
    gram = rbf_kernel(X, X[:100])
    frozen = FrozenEstimator(
        CertifiedClassifier(SVC(kernel="precomputed")).fit(gram[:100], y[:100])
    )
    model = CertifiedClassifier(frozen, holdout="all")
    assert model.fit(gram[100:], y[100:]).bounds_.n_samples == 100
    with pytest.raises(ValueError, match="fitted on these rows"):
        model.fit(gram[:100], y[:100])
