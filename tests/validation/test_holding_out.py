"""Which rows are held out together: copies, weights and groups."""

import gc
import warnings
import weakref

import numpy as np
import pandas as pd
import pytest
from every_estimator import with_bounds
from helpers import AUTO, ESTIMATORS, SurvivalOnNumbers, blobs, scores_of
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn import config_context
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skmkl import (
    AutoKernelClassifier,
    AutoKernelRegressor,
    CertifiedClassifier,
    GaussianWidthSVC,
    MultiKernelSVC,
    MultiKernelSVCCV,
    MultiKernelSVR,
)
from skmkl._data.schema import TableSchema
from skmkl._fit.fit import solve_sample
from skmkl._fit.sample import Rows, Sample, build_sample
from skmkl._fit.tasks import Classification, Params, Regression
from skmkl._utils.ridge import Ridge
from skmkl._validation.draws import count_draws, draw_labels, first_copies
from skmkl._validation.held_out import HeldOutScores, make_folds, search_sample
from skmkl.kernels import RBF

pytestmark = pytest.mark.no_cover

COUNTS = np.array([18, 2, 3, 17, 16, 4, 2, 18, 5, 15, 17, 3])
LEVELS, LABELS = np.repeat(np.arange(6.0), 2)[:, None], np.tile([0, 1], 6)
TWO_CLASSES = Classification(classes=np.arange(2))


def sample_of(task, X, y, weights, params=None):
    params = params or Params([RBF(0.2)], scaling=None, tol=1e-10)
    return build_sample(params, task, Rows(X, y, weights, TableSchema(X.shape[1])))


def noisy(n, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 5))
    return X, rng.random(n) < expit(2 * X[:, 0] + X[:, 1])


def visits(X, y, seed=0):
    """Five rows of each subject, and their groups."""
    groups = np.repeat(np.arange(len(y)), 5)
    jitter = np.random.default_rng(seed).normal(0, 0.03, (len(groups), X.shape[1]))
    return X[groups] + jitter, y[groups], groups


@pytest.mark.parametrize("as_rows", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        AutoKernelClassifier(),
        AutoKernelRegressor(),
        MultiKernelSVC(C="auto", loss="logistic"),
        MultiKernelSVC("table", C="auto", loss="logistic"),
        MultiKernelSVR(loss="squared_error"),
    ],
    ids=repr,
)
def test_a_table_of_counts_gets_its_rates(model, as_rows):
    rows = np.repeat(np.arange(12), COUNTS)
    model.fit(*((LEVELS[rows], LABELS[rows]) if as_rows else (LEVELS, LABELS, COUNTS)))
    if hasattr(model, "predict_proba"):
        found = model.predict_proba(LEVELS[::2])[:, 1]
    else:
        found = model.predict(LEVELS[::2])
    assert_allclose(found, COUNTS[1::2] / 20, atol=0.1)


@pytest.mark.parametrize("cls", [MultiKernelSVC, GaussianWidthSVC])
def test_the_span_of_a_table_of_counts_is_its_error(cls):
    assert cls().fit(LEVELS, LABELS, COUNTS).bounds_.span == pytest.approx(19 / 120, abs=0.02)


def test_whole_weights_and_copies_cost_little():
    (X, y), (new, new_y) = noisy(200, 0), noisy(2000, 1)
    plain = AutoKernelClassifier().fit(X, y).predict_proba(new)
    for copies in 7, 8, 100:
        found = AutoKernelClassifier().fit(X, y, np.full(200, copies)).predict_proba(new)
        assert_allclose(found, plain, atol=1e-3)
    weights = np.random.default_rng(0).integers(1, 20, 200)
    found = AutoKernelClassifier().fit(X, y, weights).predict_proba(new)
    assert log_loss(new_y, found) < 1.05 * log_loss(new_y, plain)


def test_copies_are_draws_only_if_the_columns_could_repeat_a_row():
    rng = np.random.default_rng(0)
    X, y = noisy(100, 0)
    resampled = sample_of(TWO_CLASSES, X, y.astype(int), 1.0 + rng.poisson(3, 100))
    assert (count_draws(TWO_CLASSES, resampled) == 1).all()
    counted = sample_of(TWO_CLASSES, LEVELS, LABELS, 1.0 * COUNTS)
    assert_array_equal(count_draws(TWO_CLASSES, counted)[counted.inverse], COUNTS)
    # The levels repeat, but the targets could not.
    task = Regression()
    measured = sample_of(task, LEVELS[np.arange(60) % 12], rng.normal(size=60), np.full(60, 8.0))
    assert (count_draws(task, measured) == 1).all()


def test_a_few_copies_are_draws_unless_they_resample_a_class():
    X, y = noisy(200, 0)
    few, bootstrap = 1.0 + (np.arange(200) < 30), np.random.default_rng(0).poisson(1.0, 200)
    is_rare = np.arange(200) < 10
    for labels, counts, expected in (y, few, few), (y, bootstrap, 1), (is_rare, 1 + is_rare, 1):
        sample = sample_of(TWO_CLASSES, X, labels.astype(int), 1.0 * counts)
        draws = count_draws(TWO_CLASSES, sample, lenient=True)
        assert_array_equal(draws[sample.inverse], expected)
        assert (count_draws(TWO_CLASSES, sample) == 1).all()


def test_one_draw_is_left_out_as_by_a_refit():
    X, y = blobs(12)[0], np.sin(np.arange(12.0))
    task, counts = Regression(loss="squared_error", C=2.0, fit_intercept=False), COUNTS / 1
    sample = sample_of(task, X, y, counts)
    fitted = solve_sample(Params(tol=1e-10), task, sample)
    found = HeldOutScores.by_span(fitted, sample.weights).scores[sample.inverse, 0]
    ridge = KernelRidge(alpha=0.25, kernel="rbf", gamma=0.2)
    expected = [ridge.fit(X, y, counts - np.eye(12)[i]).predict(X)[i] for i in range(12)]
    assert_allclose(found, expected, atol=1e-5)
    regression = Ridge(RBF(0.2).fit(X)(X), counts, fit_intercept=False)
    errors = regression.errors(regression.coordinates(y[:, None]), 0.25, counts)
    assert_allclose(errors, np.average((expected - y) ** 2, weights=counts))


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), min_size=4, max_size=30), st.booleans())
@settings(max_examples=40, deadline=None, derandomize=True)
def test_folds_hold_each_row_out_once_and_keep_groups_and_classes(rows, has_groups):
    X, y, groups = np.array(rows).T
    task, groups = Classification(classes=np.arange(5)), groups if has_groups else None
    sample = sample_of(task, 1.0 * X[:, None], y, np.ones(len(y)))
    folds = list(make_folds(sample, count_draws(task, sample), groups, 3, seed=0))
    totals = np.sum(folds, axis=0) + np.zeros(len(y))
    assert (np.isclose(totals, 1) | (totals == 0)).all()
    for fold in folds:
        assert set(y[fold < 1]) == set(y)
        if has_groups:
            assert not set(groups[fold > 0]) & set(groups[(fold == 0) & (totals > 0)])


@pytest.mark.parametrize("size", [4, 1000])
def test_a_search_samples_whole_groups_and_enough_of_them(size):
    groups = np.random.default_rng(0).permutation(20_000) // size
    X, y, params = np.arange(20_000.0)[:, None], np.zeros(20_000), Params([RBF(0.2)])
    rows = Rows(X, y, np.ones(20_000), TableSchema(X.shape[1]), groups)
    searched, kept = search_sample(build_sample(params, Regression(), rows, store=False))
    sizes = np.unique(groups[searched.training.first], return_counts=True)[1]
    assert len(kept) == 2048 and len(sizes) >= 15 and np.median(sizes) >= min(size, 32)


@pytest.mark.parametrize("cls", AUTO)
@pytest.mark.parametrize("views", [None, {"a": [0, 1, 2], "b": [3, 4]}])
def test_with_groups_visits_do_as_well_as_one_row_for_each_subject(cls, views):
    def loss(model, X, y):
        if cls is AutoKernelClassifier:
            return log_loss(y, model.predict_proba(X))
        if cls is SurvivalOnNumbers:  # the rows of label 1 have their event before this time
            return log_loss(y, 1 - model.predict_survival(X, 0.5))
        return mean_squared_error(y, model.predict(X))

    ratios, new = [], noisy(1000, 9)
    for seed in range(4):
        X, y = noisy(60, seed)
        rows, labels, groups = visits(X, y)
        rows[:5, 3:] = np.nan
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            grouped = cls(views).fit(rows, labels, groups=[f"p{k}" for k in groups])
        assert not caught
        ratios.append(loss(grouped, *new) / loss(cls(views).fit(X, y), *new))
    assert np.mean(ratios) < 1.05


def test_near_copies_without_groups_get_a_warning():
    X, y, _ = visits(*noisy(60, 0))
    with pytest.warns(UserWarning, match="near copies.*Pass groups"):
        AutoKernelClassifier().fit(pd.DataFrame(X).assign(site="north").rename(columns=str), y)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        AutoKernelClassifier().fit(*noisy(300, 0), np.full(300, 5))


def test_bad_groups():
    X, y = noisy(30, 0)
    with pytest.raises(ValueError, match="one group label for each row"):
        AutoKernelClassifier().fit(X, y, groups=[1, 2])
    with pytest.raises(ValueError, match="missing labels"):
        AutoKernelClassifier().fit(X, y, groups=[None, *"a" * 29])
    for groups in np.zeros(30), y:
        with pytest.warns(UserWarning, match="too few groups"):
            AutoKernelClassifier().fit(X, y, groups=groups)
    alone = AutoKernelClassifier().fit(X, y, groups=np.arange(30))
    assert_array_equal(alone.predict_proba(X), AutoKernelClassifier().fit(X, y).predict_proba(X))


@pytest.mark.parametrize("routes", [False, True])
def test_groups_arrive_through_wrappers(routes):
    X, y, groups = visits(*noisy(30, 0))

    def assert_had_groups(model, rows):
        expected = AutoKernelClassifier().fit(X[rows], y[rows], groups=groups[rows])
        assert_allclose(model.predict_proba(X), expected.predict_proba(X))

    with config_context(enable_metadata_routing=routes):
        pipeline = make_pipeline(FunctionTransformer(), AutoKernelClassifier())
        for inner in AutoKernelClassifier(), pipeline:
            wrapper = CertifiedClassifier(inner).fit(X, y, groups=groups)
            assert_had_groups(wrapper, np.delete(np.arange(len(y)), wrapper.holdout_))
        if routes:
            options = {"return_estimator": True, "return_indices": True, "cv": GroupKFold(2)}
            found = cross_validate(pipeline, X, y, params={"groups": groups}, **options)
            assert_had_groups(found["estimator"][0], found["indices"]["train"][0])


@pytest.mark.parametrize("cls", AUTO)
@pytest.mark.parametrize("shape", [(40, 3), (60, 200), (560, 4)])
def test_constant_columns_and_the_columns_order_change_nothing(cls, shape):
    rng = np.random.default_rng(0)
    X, new = rng.normal(size=(2, *shape))
    y = X[:, 0] + rng.normal(size=len(X)) > 0
    expected = scores_of(cls().fit(X, y))(new)
    atol = 1e-2 if cls is SurvivalOnNumbers else 5e-3  # log hazards spread over twice as far
    for change in (lambda A: np.c_[A, np.ones((len(A), 8))]), (lambda A: A[:, ::-1]):
        assert_allclose(scores_of(cls().fit(change(X), y))(change(new)), expected, atol=atol)


class FailsOnFolds(RBF):
    uses_labels, error = True, KeyError

    def fit(self, X, y=None, sample_weight=None):
        if len(X) < 60:
            raise self.error("too few")
        return super().fit(X, y, sample_weight)


class RefusesFolds(FailsOnFolds):
    error = ValueError


@pytest.mark.parametrize(
    "model",
    [
        MultiKernelSVC(FailsOnFolds()),
        MultiKernelSVC(FailsOnFolds(), C="auto", bound=None),
        MultiKernelSVCCV(FailsOnFolds(), cv="span", bound=None),
        AutoKernelClassifier([("own", FailsOnFolds())]),
    ],
)
def test_a_kernels_fault_on_a_fold_is_raised(model):
    with pytest.raises(ValueError, match="too few.*KeyError"):
        model.fit(*blobs(60))


def test_a_kernels_refusal_of_a_fold_is_reported():
    report = MultiKernelSVC(RefusesFolds()).fit(*blobs(60)).bounds_
    assert report.span == 1 and any("too few" in note for note in report.notes)


@pytest.mark.parametrize("cls", ESTIMATORS)
@pytest.mark.parametrize("options", [{}, {"approximation_rank": 10}])
def test_no_cycle_keeps_a_gram_alive(cls, options, monkeypatch):
    sources, make = [], Sample.__init__

    def remember(self, *arguments, **named):
        make(self, *arguments, **named)
        sources.append(weakref.ref(self.gram.source))

    monkeypatch.setattr(Sample, "__init__", remember)
    model = with_bounds(cls, **options).fit(*blobs(40))  # compiling keeps frames
    gc.collect()
    gc.disable()
    try:
        sources.clear()
        model.fit(*blobs(40))
        assert sources and not any(source() for source in sources)
    finally:
        gc.enable()


@pytest.mark.parametrize(("n_conflicts", "are_draws"), [(3, False), (8, True)])
def test_conflicting_labels_show_a_search_that_rows_recur(n_conflicts, are_draws):
    X, y = noisy(200, 0)
    X, y = np.r_[X, X[:n_conflicts]], np.r_[y, ~y[:n_conflicts]].astype(int)
    counts = 1.0 + (np.arange(len(y)) < 100)
    sample = sample_of(TWO_CLASSES, X, y, counts)
    draws = count_draws(TWO_CLASSES, sample, lenient=True)[sample.inverse]
    assert_array_equal(draws, counts if are_draws else 1)
    assert (count_draws(TWO_CLASSES, sample) == 1).all()
    resampled = sample_of(TWO_CLASSES, X, y, 4 * counts)
    assert (count_draws(TWO_CLASSES, resampled, lenient=True) == 1).all()


def test_a_repeated_table_of_counts_has_the_draws_of_the_original():
    sample = sample_of(TWO_CLASSES, np.r_[LEVELS, LEVELS + 6], np.tile(LABELS, 2), np.ones(24))
    counts = np.tile(COUNTS, 2) * 1.0
    repeated = sample_of(TWO_CLASSES, sample.rows.X, sample.rows.y, 5 * counts)
    assert_array_equal(count_draws(TWO_CLASSES, repeated)[repeated.inverse], counts)


def test_copies_are_dealt_to_their_draws_in_turn():
    found = first_copies(np.array([1, 0, 1, 1, 2, 0, 1, 2]), np.array([1.0, 2.0, 5.0]))
    assert found.tolist() == [0, 1, 2, 0, 4, 1, 2, 7]


def test_copies_are_draws_if_the_columns_could_repeat_a_row_within_its_class():
    rng, y = np.random.default_rng(0), np.arange(700) % 2
    scores, rare = rng.integers(1, 11, (700, 12)), rng.random((700, 12)) < 0.1
    X = np.where((y == 1)[:, None] | rare, scores, 1.0)
    sample = sample_of(TWO_CLASSES, X, y, np.ones(700))
    assert len(sample.y) < 600 and count_draws(TWO_CLASSES, sample).sum() == 700


@pytest.mark.parametrize("target", ["amounts", "counts"])
def test_resampling_adds_no_draws_to_a_table_of_levels_with_many_targets(target):
    rng = np.random.default_rng(0)
    X, rows = 1.0 * rng.integers(6, size=(2000, 3)), rng.integers(2000, size=8000)
    y = (rng.random(2000) < 0.3) * rng.exponential(size=2000)
    if target == "counts":
        y = rng.poisson(30 + 30 * (X[:, 0] > 0))
    labels = draw_labels(X[rows], y[rows], are_classes=False)
    assert len(set(labels)) == pytest.approx(len(set(rows)), rel=0.25)


def test_rows_that_are_all_gaps_are_separate_draws():
    X, y = noisy(300, 0)
    X[:10], y[:10] = np.nan, True
    assert_array_equal(draw_labels(X, y), np.arange(300))
