"""Adaptive intervals, sets, subgroups, frozen models, and the signs of broken conditions."""

import numpy as np
import pandas as pd
import pytest
from helpers import blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import beta, binom, norm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import AdaBoostClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from skmkl import AutoKernelRegressor, CertifiedClassifier, CertifiedRegressor, MultiKernelSVC

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, y = blobs(400, 3)
RNG = np.random.default_rng(0)
SIZES = RNG.uniform(0.2, 3, (400, 1))
TARGETS = SIZES[:, 0] * RNG.normal(size=400)


class KnownQuantiles(DummyRegressor):
    def predict_quantiles(self, X, quantiles):
        return X * norm.ppf(quantiles)


def allowed(m, coverage):
    return max(k for k in range(m) if binom.cdf(k, m, 1 - coverage) <= 0.05)


def test_the_adaptive_radius_is_the_order_statistic_of_the_scaled_residuals():
    model = CertifiedRegressor(KnownQuantiles(), adaptive=True).fit(SIZES, TARGETS)
    scores = np.sort(np.abs(TARGETS / SIZES[:, 0])[model.holdout_])
    expected = scores[-allowed(100, 0.9) - 1] * SIZES * [-1, 1]
    assert_allclose(model.predict_interval(SIZES), expected)
    assert "quantile" in repr(model.bounds_) and model.bounds_.coverage >= 0.9


def test_adaptive_intervals_find_the_quantiles_in_a_pipeline_or_say_that_there_are_none():
    pipeline = make_pipeline(StandardScaler(), AutoKernelRegressor())
    model = CertifiedRegressor(pipeline, adaptive=True).fit(SIZES, TARGETS)
    narrow, wide = np.diff(model.predict_interval([[0.4], [2.8]]))
    assert wide > 2.5 * narrow
    with pytest.raises(ValueError, match="needs a model with predict_quantiles"):
        CertifiedRegressor(Ridge(), adaptive=True).fit(SIZES, TARGETS)


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_a_set_has_the_classes_above_the_order_statistic(coverage):
    model = CertifiedClassifier(LogisticRegression()).fit(X, y)
    chances = model.predict_proba(X)
    least = np.sort(chances[model.holdout_, y[model.holdout_]])[allowed(100, coverage)]
    assert_array_equal(model.predict_set(X, coverage), chances >= least * (1 - 1e-10))
    assert "coverage of sets" in model.bounds_._repr_html_()
    with pytest.warns(UserWarning, match="all the classes.*299 held-out"):
        assert model.predict_set(X, 0.99).all()
    assert not hasattr(CertifiedClassifier(SVC()), "predict_set")


def test_subgroups_share_delta_and_their_labels_stay_text():
    parts = np.array(["<b>north</b>", "south"])[(X[:, 4] > 0).astype(int)]
    model = CertifiedClassifier(LogisticRegression()).fit(X, y, subgroups=parts)
    held = model.holdout_
    for label, limit in model.bounds_.subgroups.items():
        wrong = (model.predict(X) != y)[held][parts[held] == label]
        assert limit == pytest.approx(beta.ppf(0.975, wrong.sum() + 1, len(wrong) - wrong.sum()))
    assert len(model.bounds_.subgroups) == 2 and "<b>north" not in model.bounds_._repr_html_()


def test_the_coverage_of_subgroups_is_false_no_more_often_than_delta():
    sizes, n_false = np.array([1.0, 2.0]), 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        parts = rng.integers(2, size=200)
        model = CertifiedRegressor(DummyRegressor(strategy="constant", constant=0), coverage=0.7)
        model.set_params(delta=0.2).fit(
            parts[:, None], rng.normal(0, sizes[parts]), subgroups=parts
        )
        truth = 2 * norm.cdf(model.radius_ / sizes) - 1
        n_false += (truth < list(model.bounds_.subgroups.values())).any()
    assert 0 < n_false <= 40


def test_a_frozen_model_counts_every_fresh_row():
    frozen = FrozenEstimator(MultiKernelSVC(bound=None).fit(X[:200], y[:200]))
    model = CertifiedClassifier(frozen, holdout="all").fit(X[200:], y[200:])
    n_wrong = (frozen.predict(X[200:]) != y[200:]).sum()
    assert model.generalization_bound_ == pytest.approx(beta.ppf(0.95, n_wrong + 1, 200 - n_wrong))
    with pytest.raises(ValueError, match="was fitted on these rows"):
        model.fit(X[:200], y[:200])
    with pytest.raises(ValueError, match="would have no effect"):
        model.fit(X[200:], y[200:], sample_weight=np.ones(200))
    with pytest.raises(ValueError, match="FrozenEstimator"):
        CertifiedClassifier(SVC(), holdout="all").fit(X, y)


def test_subgroups_of_fresh_rows_state_how_their_ties_are_broken():
    frozen = FrozenEstimator(Ridge().fit(X[:200], TARGETS[:200]))
    model = CertifiedRegressor(frozen, holdout="all")
    assert "break ties" not in str(model.fit(X[200:], TARGETS[200:]).bounds_.assumptions)
    model.fit(X[200:], TARGETS[200:], subgroups=y[200:])
    assert "break ties" in str(model.bounds_.assumptions)


DAYS = pd.date_range("2020-01-01", periods=400)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "dated",
    [
        pd.DataFrame({"day": DAYS}),
        pd.DataFrame({"day": DAYS[::-1].astype(str)}),
        pd.DataFrame(SIZES, index=DAYS.tz_localize("UTC")),
    ],
    ids=["column", "text", "index"],
)
def test_rows_in_the_order_of_their_dates_warn(dated):
    with pytest.warns(UserWarning, match='order of the dates.*holdout="all"'):
        CertifiedRegressor(DummyRegressor()).fit(dated, TARGETS)


def test_weights_arrive_through_scikit_learns_wrappers():
    model, weights = CertifiedClassifier(LogisticRegression()), np.where(y == 0, 50.0, 1.0)
    assert CalibratedClassifierCV(model, cv=2).fit(X, y, weights).score(X, y) > 0.3
    assert AdaBoostClassifier(model, n_estimators=2).fit(X, y).score(X, y) > 0.5
    inner = CertifiedClassifier(GridSearchCV(LogisticRegression(), {"C": [1]}, cv=2))
    search = GridSearchCV(inner, {"holdout": [0.2]}, cv=2, error_score="raise")
    assert np.mean(search.fit(X, y, sample_weight=weights).predict(X) == 0) > 0.5


def test_a_plain_class_with_fit_and_predict():
    class Zero:
        def fit(self, X, y):
            return self

        def predict(self, X):
            return np.zeros(len(X), int)

    assert 0.6 < CertifiedClassifier(Zero()).fit(X, y).generalization_bound_ < 0.85
