"""MultiKernelSVR."""

import numpy as np
import pytest
from helpers import blobs, mixed_stack
from pytest import approx
from sklearn.base import clone
from sklearn.datasets import make_friedman1
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.svm import SVR

from skmkl import MultiKernelSVR
from skmkl.kernels import RBF

X = blobs(80)[0]
Y = np.sin(2 * X[:, 0]) + X[:, 1] + np.random.default_rng(0).normal(scale=0.2, size=80)
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, 80)


@pytest.mark.parametrize("epsilon", [0, 0.2, 10])
@pytest.mark.parametrize("rank", [None, 80])
def test_one_kernel_reproduces_svr(epsilon, rank):
    options = {"C": 3, "epsilon": epsilon, "tol": 1e-9}
    ours = MultiKernelSVR([RBF(0.2)], scaling=None, approximation_rank=rank, **options)
    theirs = SVR(gamma=0.2, **options).fit(X, Y, WEIGHTS)
    np.testing.assert_allclose(ours.fit(X, Y, WEIGHTS).predict(X), theirs.predict(X), atol=2e-4)


def test_one_kernel_reproduces_kernel_ridge():
    ours = MultiKernelSVR([RBF(0.2)], C=5, loss="squared_error", scaling=None, fit_intercept=False)
    theirs = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.2).fit(X, Y, WEIGHTS)
    np.testing.assert_allclose(ours.fit(X, Y, WEIGHTS).predict(X), theirs.predict(X), atol=1e-8)


LOSSES = ["epsilon_insensitive", "squared_error"]


def sine(n, noise, seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(n, 3))
    return rows, np.sin(2 * rows[:, 0]) + noise * rng.normal(size=n)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("rank", [None, 30])
def test_automatic_C_gives_the_fit_at_that_C(loss, rank):
    chosen = MultiKernelSVR(loss=loss, epsilon=0.1, approximation_rank=rank, tol=1e-7).fit(X, Y)
    given = clone(chosen).set_params(C=chosen.C_).fit(X, Y)
    assert given.C_ == chosen.C_ and chosen.C == "auto" and chosen.dual_gap_ <= 1e-7
    np.testing.assert_allclose(chosen.predict(X), given.predict(X), atol=5e-3)


@pytest.mark.parametrize("loss", LOSSES)
def test_automatic_C_from_some_rows_is_used_on_all(set_limits, loss):
    model = MultiKernelSVR(loss=loss, approximation_rank=30, tol=1e-7)
    from_all = model.fit(X, Y).C_
    set_limits(search_rows=40)
    given = clone(model).set_params(C=model.fit(X, Y).C_).fit(X, Y)
    assert np.log(model.C_ / from_all / np.sqrt(2)) / np.log(3) == approx(0, abs=2.2)
    assert from_all != model.C_ and model.objective_ == approx(given.objective_)


@pytest.mark.parametrize("loss", LOSSES)
def test_automatic_C_falls_with_the_noise_and_predicts_better(loss):
    clean, noisy = (MultiKernelSVR(loss=loss).fit(*sine(300, noise, 0)) for noise in (0.02, 1.5))
    fixed = MultiKernelSVR(loss=loss, C=1).fit(*sine(300, 1.5, 0))
    assert clean.C_ > noisy.C_
    assert noisy.score(*sine(2000, 0, 1)) > fixed.score(*sine(2000, 0, 1)) + 0.1


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("unit", "weight"), [(1e4, 1), (1e-4, 1), (1, 1e3)])
def test_automatic_C_follows_the_units(loss, unit, weight):
    plain = MultiKernelSVR(loss=loss, tol=1e-7).fit(X, Y, WEIGHTS)
    other = clone(plain).fit(X, unit * (Y + 7), weight * WEIGHTS)
    np.testing.assert_allclose(other.predict(X) / unit - 7, plain.predict(X), atol=5e-3)


def test_one_unscaled_kernel_reproduces_svr_at_its_defaults():
    ours = MultiKernelSVR([RBF(0.2)], scaling=None, tol=1e-9).fit(X, Y)
    theirs = SVR(gamma=0.2, tol=1e-9).fit(X, Y)
    assert ours.C_ == 1
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=2e-4)


def test_automatic_C_is_best_among_its_neighbours_by_true_leave_one_out():
    """For ridge regression on one kernel the span estimate is exact."""
    model = MultiKernelSVR([RBF(0.2)], loss="squared_error", scaling="trace", fit_intercept=False)
    ridges = [
        KernelRidge(alpha=0.5 / C, kernel="rbf", gamma=0.2)
        for C in model.fit(X, Y).C_ * 3.0 ** np.arange(-2, 3)
    ]
    errors = [np.mean((cross_val_predict(r, X, Y, cv=LeaveOneOut()) - Y) ** 2) for r in ridges]
    assert np.argmin(errors) == 2


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("value", [0.0, 5.0])
def test_automatic_C_on_a_constant_target(loss, value):
    model = MultiKernelSVR(loss=loss).fit(X, np.full(80, value))
    assert 0 < model.C_ < np.inf
    np.testing.assert_allclose(model.predict(X), value, atol=1e-9)


@pytest.mark.parametrize("C", ["best", 0, -1, np.inf, None, [1]])
def test_bad_C_names_the_choices(C):
    with pytest.raises(ValueError, match="C must.*auto"):
        MultiKernelSVR(C=C).fit(X, Y)


def norms_of(model, stack):
    rows, coef = model.support_, model.dual_coef_[0]
    return np.einsum("i,ijm,j->m", coef, stack[np.ix_(rows, rows)], coef) / model.kernel_scales_


@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_regression_gap(unit, fit_intercept):
    stack, y = mixed_stack(X), unit * (Y + 50 * fit_intercept)
    options = {"C": 10 * unit, "epsilon": 0.1 * unit, "fit_intercept": fit_intercept, "tol": 1e-6}
    model = MultiKernelSVR("precomputed", **options).fit(stack, y)
    norms, coef = norms_of(model, stack), model.dual_coef_[0]
    loss = np.maximum(np.abs(y - model.predict(stack)) - model.epsilon, 0).sum()
    primal = model.kernel_weights_ @ norms / 2 + model.C * loss
    dual = y[model.support_] @ coef - model.epsilon * np.abs(coef).sum() - norms.max() / 2
    assert np.abs(coef).max() <= model.C * (1 + 1e-12) and -1e-9 <= 1 - dual / primal <= 1e-6


@pytest.mark.parametrize("unit", [2e-3, 1e-8, 1e6])
def test_automatic_epsilon_follows_the_units(unit):
    plain = MultiKernelSVR(tol=1e-7).fit(X, Y)
    other = clone(plain).fit(X, unit * Y)
    assert plain.epsilon_ == approx(Y.std() / 10) and other.epsilon_ == approx(unit * Y.std() / 10)
    np.testing.assert_allclose(other.predict(X) / unit, plain.predict(X), atol=5e-3)


@pytest.mark.parametrize("unit", [1 / 200, 1e9])
@pytest.mark.parametrize("loss", [*LOSSES, "poisson"])
def test_the_defaults_learn_friedman_1_in_any_units(loss, unit):
    rows, targets = make_friedman1(900, n_features=5, random_state=0)
    plain = MultiKernelSVR(loss=loss).fit(rows[:300], targets[:300])
    other = clone(plain).fit(rows[:300], unit * targets[:300])
    assert other.score(rows[300:], unit * targets[300:]) > 0.98
    np.testing.assert_allclose(other.predict(rows) / unit, plain.predict(rows), atol=0.02)


@pytest.mark.parametrize("options", [{"scaling": None}, {"epsilon": 0.01}])
@pytest.mark.parametrize("first", [0.0, 999999999.0])
def test_targets_inside_the_tube_warn(options, first):
    with pytest.warns(UserWarning, match='epsilon="auto"'):
        MultiKernelSVR(**options).fit(X, np.r_[first, 2e-3 * Y[1:]])


@pytest.mark.parametrize("wild", [[1e3], [-1e5, 1e4, 1e4]])
def test_wild_targets_leave_C_and_epsilon_alone(wild):
    (rows, targets), new = sine(300, 0.3, 0), sine(1000, 0, 1)
    clean = MultiKernelSVR().fit(rows, targets)
    spoilt = clone(clean).fit(rows, np.r_[wild, targets[len(wild) :]])
    assert spoilt.epsilon_ == approx(clean.epsilon_, rel=0.02)
    assert clean.C_ / 3.1 < spoilt.C_ < 3.1 * clean.C_
    assert spoilt.score(*new) > clean.score(*new) - 0.03
    with pytest.warns(UserWarning, match=f"{len(wild)} of the targets.*epsilon_insensitive"):
        MultiKernelSVR(loss="squared_error").fit(rows, np.r_[wild, targets[len(wild) :]])


def test_far_targets_that_can_be_predicted_are():
    rows, targets = sine(300, 0.1, 0)
    rows[:10, 1], targets[:10] = 8 + rows[:10, 1] / 10, 500.0
    assert MultiKernelSVR().fit(rows, targets).score(rows, targets) > 0.99


@pytest.mark.parametrize("loss", LOSSES)
def test_the_cache_does_not_change_the_model(loss):
    rows, targets = sine(400, 0.1, 0)
    large, small = (MultiKernelSVR(loss=loss, cache_size=c).fit(rows, targets) for c in (1000, 0.2))
    assert small.C_ == large.C_
    np.testing.assert_allclose(small.predict(rows), large.predict(rows), atol=0.03)


def test_the_chaos_complexity_of_many_rows_is_estimated_on_some(set_limits):
    model = MultiKernelSVR(C=1.0, n_draws=1000)
    from_all = model.fit(*sine(400, 0.1, 0)).chaos_complexity_
    set_limits(estimate_rows=200)
    assert from_all != model.fit(*sine(400, 0.1, 0)).chaos_complexity_ == approx(from_all, rel=0.1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loss", ["epsilon_insensitive", "squared_error"])
@pytest.mark.parametrize("rank", [None, 15])
def test_a_huge_mean_of_the_targets_moves_only_the_intercept(loss, rank):
    model = MultiKernelSVR(C=100, epsilon=0, loss=loss, approximation_rank=rank, tol=1e-7)
    plain, moved = clone(model).fit(X, Y), model.fit(X, Y + 1e10)
    assert moved.objective_ == approx(plain.objective_, rel=1e-4)
    np.testing.assert_allclose(moved.predict(X) - 1e10, plain.predict(X), atol=1e-2)


@pytest.mark.filterwarnings("ignore:The solver stopped")
def test_a_C_beyond_all_precision_is_no_worse_than_predicting_zero():
    options = {"epsilon": 0, "fit_intercept": False, "approximation_rank": 80, "scaling": None}
    model = MultiKernelSVR([RBF(0.2)], C=1e20, max_iter=2, **options).fit(X, Y)
    assert np.abs(Y - model.predict(X)).sum() <= np.abs(Y).sum()
