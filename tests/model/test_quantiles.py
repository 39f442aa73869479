"""Quantiles from the one fit, against the true ones."""

import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm, poisson
from sklearn.metrics.pairwise import rbf_kernel

from skmkl import AutoKernelRegressor
from skmkl._utils.ridge import Ridge

pytestmark = pytest.mark.no_cover

LEVELS = [0.05, 0.25, 0.5, 0.75, 0.95]


def fan(n, seed):
    """The mean follows one column, and the spread another."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n, 3))
    spreads = np.exp(X[:, 1])
    return X, 5 * X[:, 0] + spreads * rng.normal(size=n), spreads


(X, Y, _), (NEW, NEW_Y, SPREADS) = fan(600, 0), fan(2000, 1)


def assert_covers(ends, y):
    assert 0.85 < np.mean((ends[:, 0] <= y) & (y <= ends[:, -1])) < 0.95


@pytest.mark.parametrize("how", ["exact", "sampled", "landmarks", "cells", "folds"])
def test_quantiles_follow_the_row_and_never_cross(how, set_limits):
    if how in ("sampled", "cells"):
        set_limits(search_rows=200)
    if how == "cells":
        set_limits(max_exact_rows=100, one_fold_among=(2, 2), relevance_steps=(24, 24))
    model = AutoKernelRegressor(approximation_rank=50 if how == "landmarks" else "auto")
    model.fit(X, Y, groups=np.arange(600) // 2 if how == "folds" else None)
    found = model.predict_quantiles(NEW, LEVELS)
    assert_covers(found, NEW_Y)
    assert (np.diff(model.predict_quantiles(5 * NEW, np.linspace(0.001, 0.999, 50))) >= 0).all()
    truth = 5 * NEW[:, :1] + SPREADS[:, None] * norm.ppf(LEVELS)
    assert np.abs(found - truth).mean() < 0.3
    assert np.corrcoef(found[:, -1] - found[:, 0], SPREADS)[0, 1] > 0.8


def test_shapes_pickles_and_dask():
    model = AutoKernelRegressor().fit(X[:200], np.c_[Y, -1000 * Y][:200])
    size, found = len(pickle.dumps(model)), model.predict_quantiles(NEW[:9])
    assert found.shape == (9, 3, 2) and len(pickle.dumps(model)) == size
    assert_allclose(found[:, ::-1, 1], -1000 * found[:, :, 0], rtol=1e-3, atol=1)
    loaded = pickle.loads(pickle.dumps(model))
    assert_allclose(loaded.predict_quantiles(da.from_array(NEW[:9], 4)).compute(), found)
    assert_allclose(model.predict_quantiles(NEW[:9], [0.95, 0.05]), found[:, [2, 0]])
    for bad in [0.5, 1], [], "median":
        with pytest.raises(ValueError, match="quantiles"):
            model.predict_quantiles(NEW, bad)


def test_weights_shape_the_quantiles_and_groups_do_not_narrow_them():
    is_noisy = np.arange(600) % 2 == 0
    y = Y + 20 * is_noisy * np.random.default_rng(2).normal(size=600)
    model = AutoKernelRegressor().fit(X, y, np.where(is_noisy, 1e-4, 1))
    assert_covers(model.predict_quantiles(NEW), NEW_Y)
    groups = np.repeat(np.arange(200), 3)
    visits = X[groups] + np.random.default_rng(3).normal(0, 0.01, (600, 3))
    model = AutoKernelRegressor().fit(visits, Y[groups], groups=groups)
    assert_covers(model.predict_quantiles(NEW), NEW_Y)


@pytest.mark.filterwarnings("error")
def test_an_absent_view_widens_them():
    model = AutoKernelRegressor({"mean": [0], "rest": [1, 2]}).fit(X, Y)
    found = model.predict_quantiles(NEW * [np.nan, 1, 1])
    assert np.mean((found[:, 0] <= NEW_Y) & (found[:, -1] >= NEW_Y)) > 0.85


def test_quantiles_of_counts_are_not_negative():
    counts, new = (poisson(np.exp(2 * A[:, 0])).rvs(random_state=0) for A in (X, NEW))
    found = AutoKernelRegressor(loss="poisson").fit(X, counts).predict_quantiles(NEW)
    assert found.min() == 0 and 0.92 < np.mean(new <= found[:, -1]) < 0.98


def test_noise_with_more_columns_than_rows_gets_its_own_quantiles():
    rng = np.random.default_rng(0)
    model = AutoKernelRegressor().fit(rng.normal(size=(150, 300)), rng.normal(size=150))
    assert_covers(model.predict_quantiles(rng.normal(size=(2000, 300))), rng.normal(size=2000))


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_a_target_that_is_mostly_zero_has_quantiles_of_exactly_zero(loss):
    rng = np.random.default_rng(0)
    y, new_y = ((rng.random(len(A)) < 0.1) * rng.gamma(2, np.exp(A[:, 0])) for A in (X, NEW))
    found = AutoKernelRegressor(loss=loss).fit(X, y).predict_quantiles(NEW)
    assert not found[:, :2].any()
    assert 0.92 < np.mean(new_y <= found[:, 2]) < 0.98


def test_an_atom_amid_the_targets_and_whole_numbers_are_met_exactly():
    y = np.c_[np.where(np.arange(600) % 5 < 4, 0.5, Y), np.round(Y / 3).clip(-2, 2)]
    found = AutoKernelRegressor().fit(X, y).predict_quantiles(NEW, LEVELS)
    assert np.mean(found[:, 2, 0] == 0.5) > 0.98
    assert np.isin(found[:, :, 1], np.arange(-2, 3)).mean() > 0.99
    true_medians = np.round(5 * NEW[:, 0] / 3)
    assert np.mean(found[:, 2, 1] == true_medians) > 0.9


@pytest.mark.parametrize("views", [None, {"mean": [0], "rest": [1, 2]}])
def test_a_quiet_half_gets_its_own_narrow_range(views):
    rng = np.random.default_rng(0)
    y = 2 * X[:, 0]
    for half, size in (X[:, 2] < 0, 0.1), (X[:, 2] >= 0, 3):
        # The noise has exactly the normal's quantiles, so no luck of the sample moves the range.
        y[half] += size * norm.ppf((rng.permutation(half.sum()) + 0.5) / half.sum())
    found = AutoKernelRegressor(views).fit(X, y).predict_quantiles(NEW, [0.05, 0.95])
    is_quiet = NEW[:, 2] < 0
    assert np.median(np.diff(found)[is_quiet]) == pytest.approx(0.33, abs=0.07)
    covered = np.diff(norm.cdf(found, 2 * NEW[:, :1], np.where(is_quiet, 0.1, 3)[:, None]))
    assert_allclose([covered[is_quiet].mean(), covered[~is_quiet].mean()], 0.9, atol=0.04)


def test_noise_on_one_repeated_row_gets_its_own_quantiles():
    rng = np.random.default_rng(0)
    rows = X * (np.arange(600) % 10 == 0)[:, None]
    model = AutoKernelRegressor().fit(rows, 5 * rows[:, 0] + rng.normal(size=600))
    assert_allclose(model.predict_quantiles([[0, 0, 0]]), [[-1.64, 0, 1.64]], atol=0.2)


def test_a_large_table_of_few_groups_holds_out_each_of_them(set_limits):
    set_limits(max_exact_rows=100, relevance_steps=(24, 24))
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(90), 10)
    rows = np.c_[rng.normal(size=900), rng.normal(size=(90, 2))[groups]]
    effects = norm.ppf((rng.permutation(90) + 0.5) / 90)
    model = AutoKernelRegressor().fit(rows, 3 * rows[:, 0] + effects[groups], groups=groups)
    assert len(np.unique(model._model.link.noise.groups)) == 90
    new = rng.normal(size=(2000, 3))
    assert_covers(model.predict_quantiles(new), 3 * new[:, 0] + rng.normal(size=2000))


def test_residuals_without_a_group_against_refits():
    gram, weights, groups = rbf_kernel(X[:30]), SPREADS[:30], np.arange(30) % 7
    found = Ridge(gram, weights, groups).fit(Y[:30, None], 0.5).residuals
    for group in range(7):
        out, kept = groups == group, groups != group
        refit = Ridge(gram[np.ix_(kept, kept)], weights[kept]).fit(Y[:30][kept, None], 0.5)
        predictions = gram[np.ix_(out, kept)] @ refit.coef + refit.offset
        assert_allclose(found[out], Y[:30][out, None] - predictions)
