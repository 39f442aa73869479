"""The AutoKernel pair: its fit, its choices, and its place among scikit-learn's wrappers."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, log_loss, r2_score
from sklearn.model_selection import TunedThresholdClassifierCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skmkl import (
    AutoKernelClassifier,
    AutoKernelRegressor,
    CertifiedClassifier,
    CertifiedRegressor,
)
from skmkl._model.model import Multiclass
from skmkl._selection.calibration import calibrate
from skmkl._validation.held_out import HeldOutScores
from skmkl.kernels._kernel import Kernel, LabelUse

pytestmark = [pytest.mark.filterwarnings("error::RuntimeWarning"), pytest.mark.no_cover]


def rows(n, seed=0):
    """A raw table, and a smooth function of it."""
    rng = np.random.default_rng(seed)
    Z, site = rng.normal(size=(n, 3)), rng.integers(3, size=n)
    table = pd.DataFrame({"a": Z[:, 0], "b": 1e6 * np.exp(Z[:, 1]), "noise": Z[:, 2]})
    table["site"] = np.array(["north", "south", "east"])[site]
    table.loc[::10, "noise"] = np.nan
    return table, np.sin(2 * Z[:, 0]) + Z[:, 1] + (site - 1)


def classes(n, n_classes, seed=0):
    """Labels that are drawn from known probabilities."""
    table, f = rows(n, seed)
    chances = softmax(2 * np.outer(f, np.arange(n_classes)) / (n_classes - 1), axis=1)
    draws = np.random.default_rng(seed + 100).random((n, 1))
    return table, (draws > chances.cumsum(axis=1)).sum(axis=1), chances


TABLE, F = rows(120)
NEW, NEW_F = rows(400, 1)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_probabilities_are_near_the_true_ones(n_classes):
    table, y, _ = classes(400, n_classes)
    new, new_y, chances = classes(1000, n_classes, 1)
    model = AutoKernelClassifier().fit(table, y)
    found = model.predict_proba(new)
    assert model.dual_gap_ <= 1e-3 and model.approximation_rank_ is None
    assert log_loss(new_y, found) < log_loss(new_y, chances) + 0.03 * n_classes
    assert_array_equal(found.argmax(axis=1), model.predict(new))
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(new), found)
    scores = model.kernel_(new, table.iloc[model.support_]) @ model.dual_coef_.T + model.intercept_
    assert_allclose(scores.squeeze(), model.decision_function(new), atol=1e-8)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_confidence_is_right_on_average(n_classes):
    """One draw of 400 rows moves it by about 0.025."""
    new, _, chances = classes(1000, n_classes, 1)
    excess = []
    for seed in range(0, 16, 2):
        found = AutoKernelClassifier().fit(*classes(400, n_classes, seed)[:2]).predict_proba(new)
        excess.append(found.max(axis=1) - chances[np.arange(1000), found.argmax(axis=1)])
    assert abs(np.mean(excess)) < 0.03


def test_few_easy_rows_do_not_drive_the_relevances_apart():
    X, y = load_wine(return_X_y=True)
    linear = make_pipeline(StandardScaler(), LogisticRegression())
    ours, theirs = (
        log_loss(y, cross_val_predict(model, X, y, method="predict_proba"))
        for model in (AutoKernelClassifier(), linear)
    )
    assert ours < theirs


@pytest.mark.parametrize("shape", [(80, 300), (200, 10)])
def test_noise_gets_the_base_rate(shape):
    """One table in four has a pattern by chance, so the mean is over many."""
    misses = []
    for seed in range(16):
        X = np.random.default_rng(seed).normal(size=(shape[0] + 100, shape[1]))
        model = AutoKernelClassifier().fit(X[: shape[0]], np.arange(shape[0]) % 4 == 0)
        misses.append(np.abs(model.predict_proba(X[shape[0] :])[:, 1] - 0.25).mean())
    assert np.mean(misses) < 0.03


def test_calibration_undoes_a_known_distortion():
    rng = np.random.default_rng(0)
    truth = 2 * rng.normal(size=20_000)
    y, scores = (rng.random(20_000) < expit(truth)).astype(int), (truth[:, None] - 1) / 3
    ones, views = np.ones(20_000), SimpleNamespace(kernel=Kernel())
    sample = SimpleNamespace(y=y, weights=ones, rows=SimpleNamespace(groups=None), views=views)
    fits = [SimpleNamespace(multiclass=Multiclass(2, ((0, 1),)), sample=sample)]
    held_out = HeldOutScores(sample, ones, fits, np.arange(20_000), scores, ones)
    found = calibrate(held_out)
    assert_allclose([found.factors[0], found.shifts[0]], [3, 1], atol=0.08)
    # Kernels that have hidden a ninth of the loss make the scores nine tenths as large.
    total = -np.log(np.where(y, expit(truth), expit(-truth))).sum()
    views.kernel._label_use = lambda: LabelUse(optimism=total / 9)
    assert calibrate(held_out).factors[0] == pytest.approx(0.9 * found.factors[0], rel=1e-3)


def test_a_table_of_few_distinct_rows_gets_its_frequencies():
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(2000, 2))
    y = (X[:, 0] != X[:, 1]) ^ (rng.random(2000) < 0.1)
    chances = AutoKernelClassifier().fit(X, y).predict_proba([[0, 0], [0, 1], [1, 0], [1, 1]])
    cells = X @ [2, 1]
    assert_allclose(chances[:, 1], np.bincount(cells, y) / np.bincount(cells), atol=0.02)


def test_copies_of_a_rare_class_do_not_pass_for_evidence():
    X, y = np.random.default_rng(0).normal(size=(700, 4)), np.arange(200) % 10 == 0
    model = AutoKernelClassifier().fit(X[:200], y, sample_weight=np.where(y, 9, 1))
    assert np.abs(model.predict_proba(X[200:])[:, 1] - 0.5).mean() < 0.15


def test_balanced_weights_find_the_rare_class():
    table, f = rows(300)
    y, new_y = f + np.random.default_rng(5).normal(size=300) > 2.5, NEW_F > 2
    scores = [
        balanced_accuracy_score(new_y, AutoKernelClassifier(**each).fit(table, y).predict(NEW))
        for each in ({}, {"class_weight": "balanced"})
    ]
    assert scores[1] > max(scores[0], 0.8)


def test_a_class_of_one_row_on_a_wide_table():
    X, y = blobs(31, n_features=20)
    y[0] = 2
    assert AutoKernelClassifier().fit(X, y).predict_proba(X)[1:, 2].max() < 0.3


@pytest.mark.parametrize(("unit", "origin"), [(1e-200, 0), (-3.0, 1e6), (1e100, 0)])
def test_the_targets_units_do_not_matter(unit, origin):
    expected = AutoKernelRegressor().fit(TABLE, F).predict(NEW)
    assert r2_score(NEW_F, expected) > 0.95
    found = AutoKernelRegressor().fit(TABLE, unit * F + origin).predict(NEW)
    assert_allclose((found - origin) / unit, expected, atol=2e-3)


def test_targets_too_large_to_square():
    with pytest.raises(ValueError, match="Divide it by a constant"):
        AutoKernelRegressor().fit(TABLE, 1e200 * F)


def test_only_the_targets_that_gain_little_are_shrunk():
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(400, 2)), rng.normal(size=(400, 5))
    Y[:, 0] = np.sin(3 * X[:, 0]) + 0.05 * Y[:, 0]
    model = AutoKernelRegressor().fit(X[:150], Y[:150])
    predictions = model.predict(X[150:])
    assert np.std(predictions[:, 0] - Y[150:, 0]) < 0.15 and predictions[:, 1:].std(0).max() < 0.05
    assert_allclose(model.predict(X[:150]).mean(axis=0), Y[:150].mean(axis=0), atol=1e-9)


def test_a_large_table_judges_each_target_at_its_own_C(set_limits):
    """At the tiny C of the four noise targets, the first would seem to gain nothing."""
    set_limits(max_exact_rows=50, relevance_steps=(24, 24))
    rng = np.random.default_rng(1)
    X, Y = rng.normal(size=(550, 2)), rng.normal(size=(550, 5))
    Y[:, 0] = np.sin(3 * X[:, 0]) + 0.05 * Y[:, 0]
    predictions = AutoKernelRegressor().fit(X[:300], Y[:300]).predict(X[300:])
    assert np.std(predictions[:, 0] - Y[300:, 0]) < np.std(Y[:, 0]) / 2


def test_each_target_has_its_own_units_and_C():
    noise = np.random.default_rng(3).normal(size=120)
    model = AutoKernelRegressor().fit(TABLE, np.c_[1e-6 * F, 1e6 * noise, np.full(120, 7.0)])
    found = model.predict(NEW)
    assert r2_score(NEW_F, 1e6 * found[:, 0]) > 0.9
    assert found[:, 1].std() < 3e5 and model.C_[0] > 10 * model.C_[1]
    assert_allclose(found[:, 2], 7)
    assert_allclose(model.view_contributions(NEW).sum(axis=1) + model.intercept_, found)


@pytest.mark.parametrize("cls", [AutoKernelClassifier, AutoKernelRegressor])
@pytest.mark.parametrize("rank", [None, 60])
def test_many_rows_are_searched_on_a_few_and_then_approximated(cls, rank, set_limits):
    set_limits(search_rows=100)
    (table, f), is_classifier = rows(250), cls is AutoKernelClassifier
    model = cls(approximation_rank=rank).fit(table, f > 0 if is_classifier else f)
    assert model.approximation_rank_ == rank
    assert model.dual_gap_ <= 1e-3
    assert model.score(NEW, NEW_F > 0 if is_classifier else NEW_F) > 0.92


def test_views_may_have_any_kernel():
    views = [("first", "table", ["a", "b", "site"]), ("second", "linear", ["plain"])]
    model = AutoKernelRegressor(views).fit(TABLE.assign(plain=np.arange(120.0) % 7), F)
    assert model.view_importances_["first"] > 0.95


@pytest.mark.parametrize("rank", [0, "all", 2.5])
def test_a_bad_rank(rank):
    with pytest.raises(ValueError, match="approximation_rank must be an integer.*'auto'"):
        AutoKernelRegressor(approximation_rank=rank).fit(TABLE, F)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: VotingClassifier([("a", model), ("b", LogisticRegression())], voting="soft"),
        lambda model: StackingClassifier([("a", model)], cv=2),
        lambda model: TunedThresholdClassifierCV(model, cv=2),
    ],
)
def test_meta_estimators(wrap):
    X = np.random.default_rng(0).normal(size=(200, 2))
    y = np.where(X[:, 0] > X[:, 1], "yes", "no")
    assert wrap(AutoKernelClassifier()).fit(X[:80], y[:80]).score(X[80:], y[80:]) > 0.9


def test_certified_wrappers():
    table, f = rows(240)
    classifier = CertifiedClassifier(AutoKernelClassifier()).fit(table, f > 0)
    assert 1 - classifier.score(NEW, NEW_F > 0) <= classifier.generalization_bound_ < 0.3
    low, high = CertifiedRegressor(AutoKernelRegressor()).fit(table, f).predict_interval(NEW).T
    assert np.mean((low <= NEW_F) & (high >= NEW_F)) >= 0.9


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (AutoKernelRegressor(), (40,)),
        (AutoKernelRegressor(), (40, 2)),
        (CertifiedRegressor(AutoKernelRegressor(), coverage=0.5, holdout=10), (40,)),
    ],
)
def test_targets_that_are_no_plain_numbers_say_so(model, shape):
    X = np.random.default_rng(0).normal(size=(40, 2))
    hours = np.random.default_rng(1).integers(99, size=shape)
    waits = hours.astype("timedelta64[h]")
    with pytest.raises(ValueError, match=r"timedelta64\[h\].*Convert it to a unit"):
        clone(model).fit(X, waits)
    fitted = clone(model).fit(X, waits / np.timedelta64(1, "h"))
    assert_allclose(fitted.predict(X), clone(model).fit(X, hours).predict(X))
    waits[3] = np.timedelta64("NaT", "h")
    with pytest.raises(ValueError, match="Drop the rows that have no target"):
        clone(model).fit(X, waits)
    with pytest.raises(ValueError, match="must hold numbers.*yes.*use a classifier"):
        clone(model).fit(X, np.full(shape, "yes"))


@pytest.mark.parametrize("views", [["a", "b"], [["a"], ["b"]], [["a", "b"]]])
def test_views_as_lists_of_columns_are_pointed_to_the_dict(views):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["a", "b"])
    with pytest.raises(ValueError, match="use a dict"):
        AutoKernelClassifier(views).fit(X, X["a"] > 0)
