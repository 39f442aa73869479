"""The step on the kernel weights, against cvxopt."""

import subprocess
import sys

import numpy as np
import pytest
from cvxopt import matrix, solvers

from skmkl._solvers.newton import minimise_on_simplex


@pytest.mark.parametrize("seed", range(40))
def test_the_step_is_as_good_as_cvxopts(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 40))
    factor = rng.normal(size=(rng.integers(0, 2 * size), size)) * 10.0 ** rng.integers(-4, 3)
    hessian, gradient = factor.T @ factor, -rng.random(size)
    start = rng.dirichlet(np.ones(size))
    parts = hessian, gradient - hessian @ start, -np.eye(size), np.zeros(size)
    parts += np.ones((1, size)), np.ones(1)
    options = {"show_progress": False, "abstol": 1e-9, "reltol": 1e-9}
    reference = np.ravel(solvers.qp(*map(matrix, parts), options=options)["x"])

    def objective(point):
        step = point - start
        return gradient @ step + step @ hessian @ step / 2

    point = minimise_on_simplex(hessian, gradient, start)
    assert point.min() >= 0 and point.sum() == pytest.approx(1)
    assert objective(point) <= objective(reference) + 1e-6


def test_a_default_fit_leaves_cvxopt_alone():
    """Importing it turns on the global lock of a free-threaded Python."""
    code = (
        "import sys, skmkl, sklearn.datasets\n"
        "X, y = sklearn.datasets.make_moons(60, noise=0.2, random_state=0)\n"
        "skmkl.MultiKernelSVC().fit(X, y), skmkl.GaussianWidthSVC().fit(X, y)\n"
        "print('cvxopt' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
