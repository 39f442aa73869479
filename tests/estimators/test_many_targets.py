"""MultiKernelSVR on several targets at once."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, gaussians, mixed_stack
from numpy.testing import assert_allclose
from pytest import approx
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge

from skmkl import MultiKernelSVR
from skmkl._utils.ridge import Ridge
from skmkl.kernels import RBF, PerFeature

X = blobs(60)[0]
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, 60)
VIEWS = [(f"column{k}", RBF(0.5), [k]) for k in range(3)]


def ridge(kernels=VIEWS, **options):
    return MultiKernelSVR(kernels, loss="squared_error", bound=None, **options)


def targets(count, rows=X):
    """Target k follows column k % 3. The odd ones are mostly noise."""
    noise = np.random.default_rng(0).normal(size=(len(rows), count))
    return np.sin(rows[:, np.arange(count) % 3]) + noise * np.where(np.arange(count) % 2, 2, 0.05)


def test_one_kernel_reproduces_kernel_ridge_with_a_C_for_each():
    Cs, Y = np.array([0.1, 5, 30]), targets(3)
    ours = ridge([RBF(0.2)], C=Cs, scaling=None, fit_intercept=False).fit(X, Y, WEIGHTS)
    theirs = KernelRidge(alpha=0.5 / Cs, kernel="rbf", gamma=0.2).fit(X, Y, WEIGHTS)
    assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-7)
    assert_allclose(ours.C_, Cs)


@pytest.mark.parametrize("count", [3, 20])
@pytest.mark.parametrize("share_weights", [True, False])
def test_the_gap_from_the_public_attributes(count, share_weights):
    stack, Y = mixed_stack(X), targets(count)
    model = ridge("precomputed", share_weights=share_weights, tol=1e-6).fit(stack, Y, WEIGHTS)
    coef, costs = model.dual_coef_, np.outer(model.C_, WEIGHTS)
    norms = np.einsum("ti,ijm,tj->tm", coef, stack / model.kernel_scales_, coef)
    losses = (costs * (Y - model.predict(stack)).T ** 2).sum(axis=1)
    primal = (model.problem_kernel_weights_ * norms).sum(axis=1) / 2 + losses
    largest = norms.sum(axis=0).max() if share_weights else norms.max(axis=1).sum()
    dual = np.sum(coef * (Y.T - coef / (4 * costs))) - largest / 2
    assert primal.sum() == approx(model.objective_) and -1e-9 <= 1 - dual / primal.sum() <= 1e-6
    assert_allclose(coef.sum(axis=1), 0, atol=1e-7)


def test_a_few_separate_targets_are_fitted_as_if_alone():
    Y = targets(3)
    model = ridge(share_weights=False, tol=1e-8).fit(X, Y)
    alone = [clone(model).fit(X, column) for column in Y.T]
    assert_allclose(model.C_, [one.C_ for one in alone])
    assert_allclose(model.predict(X).T, [one.predict(X) for one in alone], atol=1e-3)


@pytest.mark.parametrize("count", [4, 24])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"share_weights": False},
        {"share_weights": False, "p": 2},
        {"approximation_rank": 20},
        {"kernels": PerFeature("linear")},
    ],
)
def test_noisy_targets_get_a_smaller_C(count, options):
    model = pickle.loads(pickle.dumps(ridge(**options).fit(X, targets(count))))
    assert np.median(model.C_[::2]) > 5 * np.median(model.C_[1::2])
    assert model.predict(X[:1]).shape == (1, count) and model.dual_gap_ <= model.tol
    if "share_weights" in options:
        found = model.problem_kernel_weights_.argmax(axis=1) == np.arange(count) % 3
        assert found[::2].mean() > 0.9


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_one_factorisation_gives_the_true_leave_one_out_error_and_objective(fit_intercept):
    kernel, Y, C = gaussians(X, X, [0.2])[:, :, 0], 1e4 * targets(2) + 3, 2.0
    system = np.pad(
        kernel + np.diag(0.5 / (C * WEIGHTS)), (0, int(fit_intercept)), constant_values=1
    )
    system[60:, 60:] = 0
    sides, residuals = np.pad(Y, [(0, int(fit_intercept)), (0, 0)]), []
    for row in range(60):
        kept = np.arange(len(system)) != row
        solved = np.linalg.solve(system[np.ix_(kept, kept)], sides[kept])
        residuals.append(Y[row] - system[row, kept] @ solved)
    regression, ridges = Ridge(kernel, WEIGHTS, fit_intercept=fit_intercept), np.array([0.5 / C])
    assert_allclose(regression.variances(Y, 0.5 / C), np.average(np.square(residuals), 0, WEIGHTS))
    optimum = (sides * np.linalg.solve(system, sides)).sum(axis=0) / 2
    assert_allclose(regression.objectives(regression.coordinates(Y), ridges)[0], 2 * optimum)


@pytest.mark.parametrize("count", [3, 20])
def test_weights_are_repeated_rows_in_any_order(count):
    Y, repeats = targets(count), np.arange(60) % 3
    rows = np.random.default_rng(0).permutation(np.repeat(np.arange(60), repeats))
    weighted, repeated = ridge().fit(X, Y, repeats), ridge().fit(X[rows], pd.DataFrame(Y[rows]))
    assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-7)


@pytest.mark.parametrize("share_weights", [True, False])
def test_constant_targets_and_constant_kernels(share_weights):
    Y = np.c_[targets(14), np.zeros(60), np.full(60, 7.0)]
    model = ridge(share_weights=share_weights, epsilon="auto")
    assert_allclose(model.fit(X, Y).predict(X)[:, 14:], Y[:, 14:], atol=1e-9)
    assert_allclose(model.fit(0 * X, Y).predict(X[:1])[0], Y.mean(axis=0), atol=1e-9)


def test_the_C_of_many_targets_come_from_some_rows(set_limits):
    set_limits(search_rows=30)
    model = ridge(tol=1e-7).fit(X, targets(16))
    assert model.objective_ == approx(ridge(C=model.C_, tol=1e-7).fit(X, targets(16)).objective_)


@pytest.mark.parametrize(
    ("model", "Y", "message"),
    [
        (MultiKernelSVR(), targets(2), 'loss="squared_error"'),
        (ridge(C=[1, 2, 3]), targets(2), "C has 3 values, and y has 2 targets"),
        (ridge(C=[1, 0]), targets(2), "Each value of C"),
        (ridge(share_weights="no"), targets(2), "share_weights"),
        (ridge(), targets(2)[1:], "inconsistent numbers"),
        (ridge(), np.where(X > 2, np.nan, X), "NaN"),
        (ridge(), np.where(X > 2, None, X), "NaN or None"),
    ],
)
def test_bad_input(model, Y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y)


@pytest.mark.parametrize(
    "options",
    [{}, {"p": 1.5}, {"p": 4, "fit_intercept": False}, {"kernels": "auto"}, {"scaling": None}],
)
def test_targets_that_are_solved_together_reach_their_own_optima(options):
    Y = targets(16) * np.geomspace(1e-6, 1e6, 16)
    model = ridge(C=np.geomspace(0.01, 3, 16), share_weights=False, **options)
    alone = [ridge(C=C, tol=1e-6, **options) for C in model.C]
    alone = [one.fit(X, y, WEIGHTS) for one, y in zip(alone, Y.T, strict=True)]
    together = model.fit(X, Y, WEIGHTS).predict(X)
    assert model.objective_ == approx(sum(one.objective_ for one in alone), rel=model.tol)
    for one, found, y in zip(alone, together.T, Y.T, strict=True):
        assert np.abs(found - one.predict(X)).mean() < 0.02 * y.std()
