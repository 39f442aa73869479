"""Newton and conjugate gradients for the dense losses, against certificates and closed forms."""

import numpy as np
import pytest
from helpers import blobs, gaussians, mixed_stack, recomputed_gap
from numpy.testing import assert_allclose

from skmkl import MultiKernelSVC
from skmkl._gram import CombinedKernel, Gram, KernelSource, StoredSource
from skmkl._solvers.losses import SquaredError
from skmkl._solvers.newton import at_fixed_weights
from skmkl._solvers.problem import Settings
from skmkl._solvers.spans import smooth_spans
from skmkl._utils.resources import Resources
from skmkl._utils.threads import use_cores
from skmkl.kernels import GaussianBank

GAMMAS, WEIGHTS = [0.02, 0.3], np.array([2.0, 0.5])


def stored(X, cache_size=1000):
    return Gram.of(StoredSource(gaussians(X, X, GAMMAS), Resources(cache_size)))


@pytest.mark.parametrize("loss", ["logistic", "squared_error"])
@pytest.mark.parametrize(
    ("n_classes", "options"),
    [
        (2, {"p": 1, "tol": 1e-7}),
        (2, {"p": 2, "C": 1e5}),
        (2, {"p": 2, "C": 1e5, "cache_size": 0.5}),
        (2, {"p": np.inf, "C": 1e-4, "fit_intercept": False, "tol": 1e-9}),
        (4, {"p": 1.5, "C": 30, "multi_class": "ovr", "cache_size": 0.2}),
        (3, {"p": 2, "C": 5}),
    ],
)
def test_the_gap_is_true(loss, n_classes, options):
    X, y = blobs(330, n_classes)
    stack, weights = mixed_stack(X), np.random.default_rng(0).integers(0, 4, 330)
    model = MultiKernelSVC("precomputed", loss=loss, bound=None, **options).fit(stack, y, weights)
    assert recomputed_gap(model, stack, y, weights) <= model.tol


def test_more_kernels_than_rows():
    X, y = blobs(30)
    stack = gaussians(X, X, np.geomspace(0.01, 3, 50))
    model = MultiKernelSVC("precomputed", loss="logistic", p=1.2, tol=1e-8, bound=None)
    assert recomputed_gap(model.fit(stack, y), stack, y) <= 1e-8 and model.n_iter_ < 12


@pytest.mark.parametrize("n_strengths", [2, 12])
def test_targets_with_their_own_C_are_kernel_ridge(n_strengths):
    X, rng = blobs(200)[0], np.random.default_rng(0)
    targets, rows = np.sin(X @ rng.normal(size=(5, 12))).T, np.arange(200)
    costs = 3.0 ** (np.arange(12) % n_strengths / 2)
    problems = [SquaredError(rows, t, np.full(200, C)) for t, C in zip(targets, costs, strict=True)]
    solution = at_fixed_weights(stored(X), problems, WEIGHTS, Settings(tol=1e-7))
    K, ones = gaussians(X, X, GAMMAS) @ WEIGHTS, np.ones((200, 1))
    for k, C in enumerate(costs):
        system = np.block([[K + np.eye(200) / (2 * C), ones], [ones.T, 0]])
        *coef, intercept = np.linalg.solve(system, np.r_[targets[k], 0])
        ours = solution.iterates[k].scores + solution.intercepts[k]
        assert_allclose(ours, K @ coef + intercept, atol=1e-5)


@pytest.mark.parametrize("capacity", [0, 2e4, 1e9])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_strips_multiply_as_the_matrix_whether_or_not_they_are_kept(capacity, dtype):
    X = blobs(300)[0]
    vectors = np.random.default_rng(0).normal(size=(3, 300)) * [[1], [1e-60], [1e60]]
    combined = CombinedKernel(stored(X), WEIGHTS, dtype, capacity)
    assert sum(strip.nbytes for strip in combined.strips) <= 8 * capacity
    expected = vectors @ (gaussians(X, X, GAMMAS) @ WEIGHTS)
    errors = np.abs(combined.multiply(vectors) - expected).max(axis=1)
    assert (errors <= 100 * np.finfo(dtype).eps * np.abs(expected).max(axis=1)).all()


def test_products_on_demand_are_the_same_on_any_number_of_threads():
    X, coef = blobs(1100)[0], np.random.default_rng(0).normal(size=(3, 1100))
    source = KernelSource(GaussianBank(GAMMAS).fit(X), X, 1100, Resources())
    with use_cores(1):
        one = Gram.of(source).products(coef)
    assert_allclose(one, np.einsum("ijm,vj->vmi", gaussians(X, X, GAMMAS), coef), atol=1e-9)
    with use_cores(2):
        assert (Gram.of(source).products(coef) == one).all()


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(("limit", "mean_error"), [(1500, 1e-4), (100, 0.03)])
def test_spans_match_the_inverse(set_limits, fit_intercept, limit, mean_error):
    set_limits(max_exact_span_rows=limit)
    X, rng = blobs(450)[0], np.random.default_rng(0)
    curvatures = rng.uniform(0.5, 5, size=(2, 450))[[0, 1, 0]]
    responses = [rng.normal(size=(count, 450)) for count in (2, 0, 1)]
    spans, exact = smooth_spans(stored(X), WEIGHTS, curvatures, responses, fit_intercept)
    assert exact == (limit > 450)
    for ours, D, V in zip(spans, curvatures, responses, strict=True):
        K = gaussians(X, X, GAMMAS) @ WEIGHTS + V.T @ V + 1e6 * fit_intercept
        expected = 1 / np.linalg.inv(K + np.diag(D)).diagonal() - D
        assert np.abs(ours / expected - 1).mean() < mean_error
