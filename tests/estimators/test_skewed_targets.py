"""A regressor fits a skewed target's cube root if that helps, and still predicts its mean."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skmkl import AutoKernelRegressor, CertifiedRegressor
from skmkl._data.targets import root_origin
from skmkl._selection import scale
from skmkl.inspection import view_significance


def prices(n_rows, seed):
    """A product of effects, with noise in proportion. Return the rows, the targets, their means."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, size=(n_rows, 6))
    mean = 1000 * np.exp(X[:, 0] + 0.6 * np.sin(3 * X[:, 1]) + X[:, 2] ** 2 + 0.5 * X[:, 3])
    return X, mean * rng.lognormal(-0.02, 0.2, n_rows), mean


(X, Y, _), (NEW, NEW_Y, NEW_MEAN) = prices(500, 0), prices(4000, 1)


@pytest.fixture(scope="module")
def model():
    return AutoKernelRegressor({"first": [0, 1, 2, 3], "noise": [4, 5]}).fit(X, Y)


def test_a_product_of_effects_gains_from_the_root(model, monkeypatch):
    monkeypatch.setattr(scale, "_LEAST_GAIN", 1)
    linear = AutoKernelRegressor(model.views).fit(X, Y)
    assert (model.target_scale_, linear.target_scale_) == ("cube root", "linear")
    errors = [np.mean((one.predict(NEW) - NEW_MEAN) ** 2) for one in (model, linear)]
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.no_cover
@pytest.mark.parametrize("path", ["exact", "sampled search", "cells", "groups"])
def test_it_predicts_the_mean_and_not_the_median(set_limits, path):
    """With this much noise the cube of the mean root is 11% below the mean."""
    set_limits(relevance_batch_rows=400)
    if path == "cells":
        set_limits(max_exact_rows=1000, max_cell_size=64)
    if path == "sampled search":
        set_limits(search_rows=1000)
    rows, _, mean = prices(2000, 2)
    y = mean * np.random.default_rng(0).lognormal(-0.18, 0.6, 2000)
    groups = np.arange(2000) // 2 if path == "groups" else None
    fitted = AutoKernelRegressor().fit(rows, y, groups=groups)
    assert fitted.target_scale_ == "cube root"
    predictions = fitted.predict(NEW)
    for half in np.array_split(np.argsort(NEW_MEAN), 2):
        assert predictions[half].mean() == pytest.approx(NEW_MEAN[half].mean(), rel=0.06)


def test_a_skewed_sum_of_effects_keeps_its_scale():
    rng = np.random.default_rng(0)
    rows = rng.uniform(size=(1500, 4))
    mean = 20 * (rows[:, 0] > 0.85) + 3 * rows[:, 1] + 8 * rows[:, 2] ** 4
    y = mean + 0.3 * rng.normal(size=1500)
    assert root_origin(y[:500], np.ones(500)) is not None
    fitted = AutoKernelRegressor().fit(rows[:500], y[:500])
    assert fitted.target_scale_ == "linear"
    assert fitted.predict(rows[:500]).sum() == pytest.approx(y[:500].sum(), rel=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_skewed_noise_gives_about_a_constant(seed):
    rng = np.random.default_rng(seed)
    rows, y = rng.normal(size=(1080, 200)), rng.lognormal(size=1080)
    predictions = AutoKernelRegressor().fit(rows[:80], y[:80]).predict(rows[80:])
    assert predictions.std() < 0.15 * y[:80].std()
    assert predictions.mean() == pytest.approx(y[:80].mean(), rel=0.1)


@pytest.mark.no_cover
@pytest.mark.parametrize(("factor", "shift"), [(1e-100, 0), (1e100, 0), (-1, 0), (3, -1e6)])
def test_the_units_and_the_sign_do_not_matter(model, factor, shift):
    other = AutoKernelRegressor(model.views).fit(X, factor * Y + shift)
    assert_allclose((other.predict(NEW[:50]) - shift) / factor, model.predict(NEW[:50]), rtol=0.02)


def test_contributions_are_in_the_targets_units_and_add_up(model):
    rows = NEW[:30].copy()
    rows[0, 4:] = np.nan
    predictions = model.predict(rows)
    by_view, by_column = model.view_contributions(rows), model.feature_contributions(rows)
    assert_allclose(by_view.sum(axis=1)[:, 0] + model.intercept_, predictions)
    assert_allclose(by_column.sum(axis=1)[:, 0], predictions)
    assert np.ptp(by_column[:, -1]) == pytest.approx(0, abs=1e-6)
    assert np.corrcoef(by_column[:, 0, 0], rows[:, 0])[0, 1] > 0.85
    assert np.abs(by_column[:, 4:6]).mean() < 0.1 * np.abs(by_column[:, :4]).mean()


def test_a_new_intercept_shifts_the_predictions(model):
    moved = pickle.loads(pickle.dumps(model))
    moved.intercept_ = model.intercept_ + 100
    assert_allclose(moved.predict(NEW[:20]), model.predict(NEW[:20]) + 100)
    assert_allclose(moved.view_contributions(NEW[:20]), model.view_contributions(NEW[:20]))


def test_the_tests_of_views_get_parts_that_do_not_depend_on_other_views(model):
    rows = np.tile(NEW[0], (2, 1))
    rows[:, 0] = -1, 1
    parts = model._separate_contributions(rows)[:, 1, 0]
    assert parts[0] == pytest.approx(parts[1])
    assert view_significance(model, X, Y, cv=3).significant_added == ["first"]


def test_a_few_groups_of_independent_rows_still_get_the_root():
    assert AutoKernelRegressor().fit(X, Y, groups=np.arange(500) % 10).target_scale_ == "cube root"


def test_quantiles_intervals_and_pickles(model):
    low, high = model.predict_quantiles(NEW, [0.05, 0.95]).T
    assert np.mean((low <= NEW_Y) & (high >= NEW_Y)) == pytest.approx(0.9, abs=0.04)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(NEW), model.predict(NEW))
    low, high = CertifiedRegressor(AutoKernelRegressor()).fit(X, Y).predict_interval(NEW).T
    assert np.mean((low <= NEW_Y) & (high >= NEW_Y)) > 0.87


def test_other_losses_and_several_targets_keep_their_scale():
    assert AutoKernelRegressor(loss="poisson").fit(X[:150], Y[:150]).target_scale_ == "log"
    assert AutoKernelRegressor().fit(X[:150], np.c_[Y, Y**2][:150]).target_scale_ == "linear"


@pytest.mark.parametrize(("shape", "is_skewed"), [(6.5, True), (7.7, False)])
def test_the_threshold_of_skewness(shape, is_skewed):
    """A gamma distribution has the skewness 2 / sqrt(shape)."""
    from scipy.stats import gamma, skew

    values = gamma(shape).ppf((np.arange(20_000) + 0.5) / 20_000)
    origin = root_origin(values, np.ones(len(values)))
    assert (origin is not None) == is_skewed
    assert origin is None or abs(skew(np.cbrt(values - origin))) < 0.1


def test_two_values_or_a_few_far_ones_have_no_root():
    values = np.random.default_rng(0).normal(size=200) + 1000 * (np.arange(200) < 3)
    assert root_origin(values, np.ones(200)) is None
    assert root_origin(1.0 * (np.arange(100) < 5), np.ones(100)) is None
