"""Many binary problems as one computation."""

import numpy as np
import pytest
from helpers import LOSSES, blobs, gaussians, mixed_stack, recomputed_gap
from sklearn.svm import SVC

from skmkl import MultiKernelSVC
from skmkl._validation.held_out import HeldOutScores
from skmkl.kernels import RBF, GaussianBank


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "options",
    [{"tol": 1e-6}, {"p": 2, "C": 100, "fit_intercept": False}, {"multi_class": "ovr", "C": 0.1}],
)
def test_the_gap_is_true(loss, options):
    X, y = blobs(240, 6)
    stack, weights = mixed_stack(X), np.random.default_rng(0).integers(0, 4, 240)
    model = MultiKernelSVC("precomputed", loss=loss, bound=None, **options).fit(stack, y, weights)
    assert recomputed_gap(model, stack, y, weights) <= model.tol


def test_a_sampled_hessian_reaches_the_optimum_on_demand():
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(16), rng.integers(1, 30, 16))
    X = rng.normal(size=(16, 3))[y] + 0.5 * rng.normal(size=(len(y), 3))
    model = MultiKernelSVC([GaussianBank([0.1, 1, 5])], tol=1e-5, cache_size=1, bound=None)
    assert recomputed_gap(model.fit(X, y), gaussians(X, X, [0.1, 1, 5]), y) <= 1e-5


def test_one_kernel_is_svc():
    X, y = blobs(300, 7)
    ours = MultiKernelSVC([RBF(0.3)], scaling=None, C=3, tol=1e-7, bound=None).fit(X, y)
    theirs = SVC(gamma=0.3, C=3, tol=1e-7).fit(X, y)
    np.testing.assert_allclose(np.abs(ours.intercept_), np.abs(theirs.intercept_), atol=1e-3)
    assert (ours.predict(1.1 * X) == theirs.predict(1.1 * X)).mean() > 0.98


@pytest.mark.parametrize("n_kernels", [3, 110])
def test_weights_from_fewer_problems_start_the_others(set_limits, n_kernels):
    set_limits(many_problems=20)
    X, y = blobs(80, 8)
    stack = gaussians(X, X, np.geomspace(0.05, 3, n_kernels))
    model = MultiKernelSVC("precomputed", tol=1e-5, bound=None).fit(stack, y)
    assert recomputed_gap(model, stack, y) <= 1e-5


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge", "logistic"])
@pytest.mark.parametrize("options", [{}, {"p": 2, "C": 0.2, "fit_intercept": False}, {"C": 50}])
def test_stacked_spans_are_those_of_each_problem_alone(fits, set_limits, loss, options):
    X, y = blobs(150, 6)
    MultiKernelSVC(loss=loss, bound=None, **options).fit(X, y)
    draws = np.ones(fits[0].gram.n_rows)
    stacked = HeldOutScores.by_span(fits[0], draws).scores
    set_limits(max_stacked_rows=0)
    alone = HeldOutScores.by_span(fits[0], draws).scores
    np.testing.assert_allclose(stacked, alone, rtol=1e-5, atol=1e-6)
