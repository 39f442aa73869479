"""The lecture notes' form: the least mean loss within a ball."""

import numpy as np
import pytest
from cvxopt import matrix, solvers
from helpers import LOSSES, blobs, gaussians, mixed_stack
from pytest import approx

from skmkl import GaussianWidthSVC, MultiKernelSVC
from skmkl.kernels import RBF, Linear


def notes_qcqp(gram, y, radius):
    """Minimise the mean hinge loss of K c subject to c'Kc <= radius^2, with w = K^(1/2) c."""
    n, (values, vectors) = len(y), np.linalg.eigh(gram)
    root, eye, zero = vectors * np.sqrt(np.maximum(values, 0)), np.eye(n), np.zeros((n, n))
    G = np.block([[-y[:, None] * root, -eye], [zero, -eye], [np.zeros((1, 2 * n))], [-eye, zero]])
    h = np.r_[-np.ones(n), np.zeros(n), radius, np.zeros(n)]
    cost, dims = np.r_[np.zeros(n), np.full(n, 1 / n)], {"l": 2 * n, "q": [n + 1], "s": []}
    result = solvers.conelp(
        matrix(cost), matrix(G), matrix(h), dims, options={"show_progress": False}
    )
    return result["primal objective"]


def squared_norms(model, stack):
    block = stack[np.ix_(model.support_, model.support_)] / model.kernel_scales_
    return np.einsum(
        "pi,ijm,pj,pm->p", model.dual_coef_, block, model.dual_coef_, model.problem_kernel_weights_
    )


@pytest.mark.parametrize("radius", [0.1, 2, 8, 1000])
@pytest.mark.parametrize("kernel", [RBF(0.5), Linear()])
def test_against_the_notes_qcqp(kernel, radius):
    X, y = blobs(40)
    model = MultiKernelSVC([kernel], max_norm=radius, scaling=None, fit_intercept=False, tol=1e-5)
    margins = (2 * y - 1) * model.fit(X, y).decision_function(X)
    assert model.objective_ == approx(np.maximum(1 - margins, 0).mean(), abs=1e-8)
    assert model.objective_ == approx(
        notes_qcqp(kernel(X), 2.0 * y - 1, radius), rel=2e-5, abs=1e-6
    )
    assert squared_norms(model, kernel(X)[:, :, None]) <= radius**2 * (1 + 1e-6)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("p", [1, 2])
def test_the_ball_of_a_penalised_fit_gives_it_back(loss, p):
    X, y = blobs()
    stack, options = mixed_stack(X), {"loss": loss, "p": p, "tol": 1e-7, "bound": None}
    penalised = MultiKernelSVC("precomputed", C=0.7, **options).fit(stack, y)
    radius = np.sqrt(squared_norms(penalised, stack)[0])
    ball = MultiKernelSVC("precomputed", max_norm=radius, **options).fit(stack, y)
    assert 0.7 * len(y) * ball.objective_ + radius**2 / 2 == approx(penalised.objective_, rel=1e-6)


@pytest.mark.parametrize("multi_class", ["ovo", "ovr"])
@pytest.mark.parametrize("radius", [1, 4])
def test_each_problem_keeps_to_its_own_ball(multi_class, radius):
    X, y = blobs(45, 3)
    stack, options = mixed_stack(X), {"max_norm": radius, "multi_class": multi_class, "tol": 1e-4}
    newton, qcqp = (
        MultiKernelSVC("precomputed", solver=s, **options).fit(stack, y) for s in ("newton", "qcqp")
    )
    assert newton.objective_ == approx(qcqp.objective_, rel=2e-4)
    assert (squared_norms(newton, stack) <= radius**2 * (1 + 1e-8)).all()


def test_with_an_approximation_and_with_a_learned_width():
    X, y = blobs()
    exact = MultiKernelSVC([RBF(0.3)], max_norm=2, tol=1e-5).fit(X, y)
    full_rank = MultiKernelSVC([RBF(0.3)], max_norm=2, tol=1e-5, approximation_rank=60).fit(X, y)
    assert full_rank.objective_ == approx(exact.objective_, rel=1e-4)
    model = GaussianWidthSVC(max_norm=3).fit(X, y)
    assert squared_norms(model, gaussians(X, X, [model.gamma_])) == approx(9)
