"""Rows that lack whole views, whose part of the score is predicted from the others."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.linear_model import RidgeCV
from sklearn.metrics import log_loss
from sklearn.utils import get_tags

from skmkl import (
    AutoKernelClassifier,
    AutoKernelRegressor,
    GaussianWidthSVC,
    MultiKernelSVC,
    MultiKernelSVR,
)
from skmkl._utils.ridge import RIDGES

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
def test_a_row_with_no_view_warns(missing):
    table = TABLE.copy()
    table.iloc[3] = np.nan
    with pytest.warns(UserWarning, match=r"rows at \[3\] have no view"):
        model = MultiKernelSVC(VIEWS, missing=missing).fit(table, Y)
    with pytest.warns(UserWarning, match=r"rows at \[3\] have no view"):
        assert np.isfinite(model.decision_function(table[:5])).all()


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
