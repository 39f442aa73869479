"""The columns' parts of a score, against Shapley values by enumeration and closed forms."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from every_estimator import ESTIMATORS, make
from helpers import blobs, shapley_values
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.preprocessing import StandardScaler

from skmkl import (
    AutoKernelClassifier,
    AutoKernelRegressor,
    CertifiedRegressor,
    GaussianWidthSVC,
    MultiKernelSVC,
    MultiKernelSVR,
)
from skmkl._model import columns
from skmkl.kernels import PerFeature, Transformed

X = np.random.default_rng(0).normal(size=(240, 4))
Y = 2 * X[:, 0] + X[:, 1] * X[:, 2] + np.sin(2 * X[:, 1])


def totals(model, rows):
    return model.view_contributions(rows).sum(axis=1) + model.intercept_


@pytest.fixture
def unaided(monkeypatch):
    """The parts must then add up by themselves."""
    monkeypatch.setattr(columns, "_share_remainder", lambda out, scores: None)


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_every_estimator_adds_up_and_a_constant_column_gets_nothing(cls, unaided):
    rows, y = blobs(45, n_classes=3)
    rows[:, 3] = 2.0
    model = make(cls).fit(rows, y)
    before = pickle.dumps(model)
    parts = model.feature_contributions(rows[:9])
    assert parts.shape == (9, 6, len(model.intercept_))
    assert_allclose(parts.sum(axis=1), totals(model, rows[:9]), atol=1e-6)
    assert not parts[:, 3].any() and np.ptp(parts[:, -1], axis=0).max() == 0
    assert_allclose(model.feature_contributions(rows[4:5]), parts[4:5], atol=1e-7)
    assert len(pickle.dumps(model)) == len(before)


MODELS = {
    "table": AutoKernelRegressor(),
    "landmarks": AutoKernelRegressor(approximation_rank=120),
    "cells": MultiKernelSVR("table", loss="squared_error", approximation_rank="auto", C=10),
    "gaussians": MultiKernelSVR(loss="squared_error", C=10),
    "laplacian": MultiKernelSVR("laplacian", loss="squared_error", C=10),
    "scaled": MultiKernelSVR(Transformed(StandardScaler()), loss="squared_error", C=10),
    "per_feature": MultiKernelSVR(PerFeature(), loss="squared_error"),
    "features": MultiKernelSVR(["linear", "rbf"], loss="squared_error", approximation_rank=30),
    "views": MultiKernelSVR(
        [("a", "polynomial", [0]), ("b", "table", [1, 2]), ("c", "rbf", [2, 3])],
        loss="squared_error",
        missing="ignore_view",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_they_are_near_the_shapley_values(name, unaided):
    model = MODELS[name].fit(X, Y)
    parts = model.feature_contributions(X[:12])[:, :, 0]
    expected = shapley_values(model.predict, X[:12], X[::2])
    assert np.corrcoef(parts[:, :-1].ravel(), expected.ravel())[0, 1] > 0.98
    assert_allclose(parts.sum(axis=1), model.predict(X[:12]), atol=1e-4)


def test_many_cells_add_up_and_follow_the_truth():
    rows = np.random.default_rng(1).normal(size=(1500, 3))
    model = MultiKernelSVR("table", loss="squared_error", approximation_rank="auto", C=10)
    model.fit(rows, np.sin(2 * rows[:, 0]) + rows[:, 1])
    parts = model.feature_contributions(rows[:200])[:, :, 0]
    assert_allclose(parts.sum(axis=1), model.predict(rows[:200]), atol=1e-9)
    expected = np.column_stack([np.sin(2 * rows[:200, 0]), rows[:200, 1], np.zeros(200)])
    assert np.abs(parts[:, :3] - expected).mean() < 0.05


def test_a_linear_model_has_its_slopes_times_the_deviations():
    model = MultiKernelSVR("linear", loss="squared_error").fit(X, Y)
    slopes = model.predict(np.eye(4)) - model.predict(np.zeros((1, 4)))
    parts = model.feature_contributions(X)[:, :, 0]
    assert_allclose(parts[:, :-1], slopes * (X - X.mean(axis=0)), atol=1e-9)
    assert_allclose(parts[:, -1], model.predict(X).mean())


@pytest.mark.parametrize("family", ["per_feature", "covariance"])
def test_a_learned_metric(family, unaided):
    model = GaussianWidthSVC(family=family, C=1.0, bound=None).fit(X[:80], X[:80, 0] > 0)
    parts = model.feature_contributions(X[80:])[:, :, 0]
    assert_allclose(parts.sum(axis=1), model.decision_function(X[80:]), atol=1e-6)
    assert parts[:, 0].std() > 3 * parts[:, 1:4].std(axis=0).max()


@pytest.mark.parametrize("kernel", ["table", "rbf", "linear"])
def test_sparse_rows(kernel, unaided):
    rows = sparse.random(60, 300, 0.03, "csr", random_state=0).tolil()
    rows[:, 0] = X[:60, :1]
    model = MultiKernelSVR(kernel, fit_intercept=False).fit(rows.tocsr(), Y[:60])
    parts = model.feature_contributions(rows.tocsr()[:20])[:, :, 0]
    assert_allclose(parts.sum(axis=1), model.predict(rows.tocsr()[:20]), atol=1e-5)
    assert_allclose(model.feature_contributions(rows[:20].toarray())[:, :, 0], parts, atol=1e-6)


def test_a_date_a_text_and_a_gap_are_each_one_column(unaided):
    rng = np.random.default_rng(2)
    trade = rng.choice(["nurse", "engineer"], 240)
    table = pd.DataFrame(
        {
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 800, 240), "D"),
            "title": [f"{name} {rng.integers(1000)}" for name in trade],
            "dose": np.where(X[:, 0] > 1, np.nan, X[:, 1]),
            "noise": X[:, 2],
        }
    )
    truth = np.column_stack([table.day.dt.day_of_week > 4, trade == "nurse", table.dose.isna()])
    wrapped = CertifiedRegressor(AutoKernelRegressor()).fit(table, truth @ [1.0, 2.0, 3.0])
    parts = wrapped.feature_contributions(table)[:, :, 0]
    assert_allclose(parts.sum(axis=1), wrapped.predict(table), atol=1e-6)
    assert np.abs(parts[:, :3] - (truth - truth.mean(axis=0)) * [1, 2, 3]).mean(axis=0).max() < 0.15
    assert np.abs(parts[:, 3]).max() < 0.1


def test_an_absent_view_is_credited_to_the_columns_that_predict_it():
    rows = np.column_stack([X[:, 0], X[:, 1], X[:, 0] + 0.5 * X[:, 2], X[:, 3]])
    rows[::9, 2:] = np.nan
    model = AutoKernelClassifier({"assay": [0, 1], "proxy": [2, 3]}).fit(rows, X[:, 0] > 0)
    lacking = rows[1::9] * [np.nan, np.nan, 1, 1]
    parts = model.feature_contributions(lacking)[:, :, 0]
    assert_allclose(parts.sum(axis=1), model.decision_function(lacking))
    assert not parts[:, :2].any() and parts[:, 2].std() > 4 * parts[:, 3].std()


def test_several_targets_separate_weights_and_dask(unaided):
    model = MultiKernelSVR(loss="squared_error", share_weights=False).fit(X, np.c_[Y, X[:, 3]])
    parts = model.feature_contributions(X[:20])
    assert_allclose(parts.sum(axis=1), model.predict(X[:20]), atol=1e-6)
    assert parts[:, :4].std(axis=0).argmax(axis=0).tolist() == [0, 3]
    assert_allclose(
        model.feature_contributions(da.from_array(X[:20], 8)).compute(), parts, atol=1e-7
    )


def test_shuffled_labels_in_many_columns_get_next_to_nothing():
    sizes = []
    for rng in map(np.random.default_rng, range(5)):
        model = AutoKernelRegressor().fit(rng.normal(size=(60, 150)), rng.normal(size=60))
        sizes.append(model.feature_contributions(rng.normal(size=(9, 150)))[:, :-1].std(0).max())
    assert np.median(sizes) < 0.02


def test_kernels_that_cannot_be_split_are_refused():
    with pytest.raises(ValueError, match="'polynomial' cannot be split by column"):
        MultiKernelSVC("polynomial").fit(X, Y > 0).feature_contributions(X)
    with pytest.raises(ValueError, match="needs a model of columns"):
        MultiKernelSVC("precomputed").fit(X @ X.T, Y > 0).feature_contributions(X @ X.T)


@pytest.mark.parametrize("kernel", ["table", Transformed(StandardScaler(), "table")])
def test_a_table_whose_trend_alone_has_weight_and_a_nested_one(kernel, unaided):
    y = 3 * X[:, 0] + X[:, 1]
    model = MultiKernelSVR([kernel], loss="squared_error", C=10).fit(X, y)
    assert kernel != "table" or not model.kernel_weights_[:4].any()
    assert_allclose(model.feature_importances_, [0.75, 0.25, 0, 0], atol=0.04)
    parts = model.feature_contributions(X[:9])[:, :, 0]
    assert_allclose(parts[:, :4], (X[:9] - X.mean(axis=0)) * [3, 1, 0, 0], atol=0.1)
    assert_allclose(parts.sum(axis=1), model.predict(X[:9]), atol=1e-5)
