"""Rows that lack whole views, whose part of the score is predicted from the others."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.linear_model import RidgeCV
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.utils import get_tags

from skmkl import (
    AutoKernelClassifier,
    AutoKernelRegressor,
    AutoKernelSurvival,
    GaussianWidthSVC,
    MultiKernelSVC,
    MultiKernelSVR,
)
from skmkl._utils.ridge import RIDGES
from skmkl.inspection import view_significance
from skmkl.kernels import RBF

VIEWS = {name: [f"{name}{k}" for k in range(3)] for name in ("sharp", "blurred", "noise")}


def study(n, seed):
    """Two views of one hidden quantity, and a view of nothing."""
    rng = np.random.default_rng(seed)
    hidden = rng.normal(size=(n, 1))
    parts = [hidden + 0.1 * rng.normal(size=(n, 3)), hidden + 0.7 * rng.normal(size=(n, 3))]
    columns = [column for view in VIEWS.values() for column in view]
    table = pd.DataFrame(np.hstack([*parts, rng.normal(size=(n, 3))]), columns=columns)
    return table, hidden[:, 0]


TABLE, HIDDEN = study(200, 0)
NEW, NEW_HIDDEN = study(600, 1)
Y, NEW_Y = HIDDEN > 0.3, NEW_HIDDEN > 0.3
REST = {name: VIEWS[name] for name in ("blurred", "noise")}


def without(table, view, rows=slice(None)):
    table = table.copy()
    table.loc[table.index[rows], VIEWS[view]] = np.nan
    return table


@pytest.mark.parametrize(
    "make, y, new_y",
    [
        (lambda views: MultiKernelSVC(views, missing="predict_view"), Y, NEW_Y),
        (
            lambda views: MultiKernelSVC(views, missing="predict_view", approximation_rank=50),
            Y,
            NEW_Y,
        ),
        (lambda views: MultiKernelSVR(views, missing="predict_view"), HIDDEN, NEW_HIDDEN),
        (AutoKernelClassifier, Y, NEW_Y),
        (AutoKernelRegressor, 50 * HIDDEN + 1e3, 50 * NEW_HIDDEN + 1e3),
    ],
)
@pytest.mark.parametrize("gaps_in_fit", [False, True])
def test_without_the_best_view_the_model_is_near_a_refit(make, y, new_y, gaps_in_fit):
    table = without(TABLE, "sharp", slice(0, 50)) if gaps_in_fit else TABLE
    model = pickle.loads(pickle.dumps(make(VIEWS).fit(table, y)))
    refit = make(REST).fit(TABLE, y).score(NEW, new_y)
    assert model.score(NEW.drop(columns=VIEWS["sharp"]), new_y) > refit - 0.06
    assert model.score(NEW, new_y) > 0.93


def test_the_predicted_part_is_a_ridge_regression_on_the_other_view():
    views = [(name, "linear", VIEWS[name]) for name in ("sharp", "blurred")]
    model = MultiKernelSVR(views, p=2, C=1, missing="predict_view").fit(TABLE, HIDDEN)
    target, known = model.view_contributions(TABLE)[:, 0, 0], TABLE[VIEWS["blurred"]]
    ridge = RidgeCV(alphas=RIDGES * known.var(ddof=0).sum()).fit(known, target)
    expected = ridge.predict(NEW[VIEWS["blurred"]])
    parts = model.view_contributions(without(NEW, "sharp"))[:, :, 0]
    np.testing.assert_allclose(parts[:, 0], expected, atol=1e-7)
    np.testing.assert_allclose(parts[:, 1], model.view_contributions(NEW)[:, 1, 0], atol=1e-9)


def test_with_every_view_present_nothing_changes():
    plain = MultiKernelSVC(VIEWS).fit(TABLE, Y)
    tolerant = MultiKernelSVC(VIEWS, missing="predict_view").fit(TABLE, Y)
    np.testing.assert_array_equal(tolerant.decision_function(NEW), plain.decision_function(NEW))
    assert tolerant.generalization_bound_ == plain.generalization_bound_


def test_each_row_is_scored_by_its_own_pattern():
    model = AutoKernelClassifier(VIEWS).fit(TABLE, Y)
    rows = without(without(NEW[:6], "sharp", [0, 1, 2]), "noise", [2, 3])
    together = model.decision_function(rows)
    singly = [model.decision_function(rows[k : k + 1])[0] for k in range(6)]
    np.testing.assert_allclose(together, singly, atol=1e-6)
    total = model.view_contributions(rows).sum(axis=1) + model.intercept_
    np.testing.assert_allclose(total[:, 0], together, atol=1e-9)


def test_probabilities_soften_when_the_best_view_is_absent():
    model = AutoKernelClassifier(VIEWS).fit(TABLE, Y)
    refit = log_loss(NEW_Y, AutoKernelClassifier(REST).fit(TABLE, Y).predict_proba(NEW))
    assert log_loss(NEW_Y, model.predict_proba(without(NEW, "sharp"))) < 1.2 * refit


@pytest.mark.parametrize("missing", ["predict_view", "ignore_view"])
def test_a_row_with_no_view_warns_in_predict(missing):
    table = TABLE.copy()
    table.iloc[3] = np.nan
    model = MultiKernelSVC(VIEWS, missing=missing).fit(TABLE, Y)
    with pytest.warns(UserWarning, match=r"rows at \[3\] have no view"):
        assert np.isfinite(model.decision_function(table[:5])).all()


def test_rows_with_no_view_are_learned_like_any_others():
    table = TABLE.mask(np.tile(Y[:, None], 9))
    assert AutoKernelClassifier(VIEWS).fit(table[:150], Y[:150]).score(table[150:], Y[150:]) == 1


def measured_for_the_ill(n, seed):
    """Rows of noise, of which 92% of the ill and 8% of the well have the first view."""
    rng = np.random.default_rng(seed)
    rows, is_ill = rng.normal(size=(n, 5)), rng.random(n) < 0.5
    rows[rng.random(n) < np.where(is_ill, 0.08, 0.92), :2] = np.nan
    return rows, is_ill


ASSAY = {"assay": [0, 1], "record": [2, 3, 4]}
ILL, IS_ILL = measured_for_the_ill(200, 0)
NEW_ILL, NEW_IS_ILL = measured_for_the_ill(400, 1)
SHARING = [("wide", RBF(0.1), [0, 1]), ("narrow", RBF(1.0), [0, 1]), ("line", "linear", [0, 1])]


@pytest.mark.parametrize(
    "model",
    [
        AutoKernelClassifier(ASSAY),
        AutoKernelClassifier(ASSAY, approximation_rank=30),
        AutoKernelRegressor(ASSAY),
        MultiKernelSVC(ASSAY, missing="predict_view"),
        MultiKernelSVC([*SHARING, ("record", "rbf", [2, 3, 4])], missing="predict_view"),
        MultiKernelSVR(ASSAY, missing="predict_view"),
    ],
)
def test_absence_is_a_fact_about_the_row(model):
    model = pickle.loads(pickle.dumps(clone(model).fit(ILL, IS_ILL)))
    has_assay = ~np.isnan(NEW_ILL[:, 0])
    assert np.mean((model.predict(NEW_ILL) > 0.5) == has_assay) > 0.99
    assert sum(label.endswith(": absent") for label in model.kernel_labels_) == 1
    assert model.feature_importances_[:2].sum() > 3 * model.feature_importances_[2:].sum()
    scores = getattr(model, "decision_function", model.predict)(NEW_ILL)
    by_view = model.view_contributions(NEW_ILL)[:, :, 0]
    np.testing.assert_allclose(by_view.sum(axis=1) + model.intercept_, scores, atol=1e-9)
    for of_assay in by_view[:, 0], model.feature_contributions(NEW_ILL)[:, :2, 0].sum(axis=1):
        assert np.std(scores - of_assay) < 0.3 * np.std(scores)


def test_absence_tells_the_risk_but_is_not_credited_to_the_values():
    times = np.random.default_rng(0).exponential(np.where(IS_ILL, 0.1, 1))
    outcomes = pd.DataFrame({"time": times, "event": True})
    model = AutoKernelSurvival(ASSAY).fit(ILL, outcomes)
    assert roc_auc_score(NEW_IS_ILL, model.predict(NEW_ILL)) > 0.88
    result = view_significance(model, ILL, outcomes, cv=2)
    assert not result.significant_alone and not result.significant_added


def test_a_few_rows_that_lack_a_view_by_chance_move_no_later_ones():
    table = without(TABLE, "noise", np.flatnonzero(Y)[:2])
    model = AutoKernelClassifier(VIEWS).fit(table, Y)
    shift = model.predict_proba(without(NEW, "noise")) - model.predict_proba(NEW)
    assert abs(shift[:, 1].mean()) < 0.01


def test_ignoring_warns_only_of_views_that_carry_the_decision():
    model = MultiKernelSVC(VIEWS, missing="ignore_view").fit(TABLE, Y)
    with pytest.warns(UserWarning, match="2 of the 600 rows.*'sharp'.*predict_view"):
        model.predict(without(NEW, "sharp", [4, 5]))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.predict(without(NEW, "noise"))


def test_advice_on_gaps_names_only_what_the_estimator_has():
    scattered = TABLE.mask(np.eye(200, 9, dtype=bool))
    with pytest.raises(ValueError, match='"table".*missing="predict_view"'):
        MultiKernelSVC(VIEWS).fit(scattered, Y)
    for model in MultiKernelSVC(VIEWS, missing="predict_view"), GaussianWidthSVC():
        with pytest.raises(ValueError, match='"table"') as caught:
            model.fit(scattered, Y)
        assert "missing=" not in str(caught.value)


def test_the_tag_for_gaps_follows_the_parameter():
    assert not get_tags(MultiKernelSVC()).input_tags.allow_nan
    rows = without(TABLE, "noise", [0, 1]).to_numpy()[:60, [0, 6]]
    model = MultiKernelSVC("rbf", missing="ignore_view", bound=None)
    with pytest.warns(UserWarning, match="no view"):
        selector = SequentialFeatureSelector(model, n_features_to_select=1, cv=2).fit(rows, Y[:60])
    assert selector.get_support().tolist() == [True, False]
