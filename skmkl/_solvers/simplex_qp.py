"""The quadratic programme behind each step on sparse kernel weights."""

import numpy as np

from .._utils.arrays import Array
from .block import solve_block
from .cone import simplex_qp
from .problem import Problem


def minimise_on_simplex(hessian: Array, gradient: Array, start: Array, cold: bool) -> Array:
    """Minimise gradient'd + d'Hd / 2 over start + d in the simplex.

    cvxopt solves it from cold. An interior-point method cannot use the last step's answer, so
    later steps try a few warm-started SMO bursts first, and fall back on cvxopt.
    """
    size, scale = len(start), np.abs(gradient).max()
    hessian, gradient, ridge = hessian / scale, gradient / scale, np.full(size, 1e-7)
    if not cold:
        ones, point = np.ones(size), start.copy()
        problem = Problem(np.arange(size), ones, ones, 2 * ones, total=1.0)
        tol = 1e-3 * (gradient @ start - gradient.min()) + 1e-14
        if solve_block(hessian, ridge, problem, point, -gradient, tol, max_bursts=5):
            return point
    hessian = hessian + np.diag(ridge)
    point = simplex_qp(hessian, gradient - hessian @ start)
    point[point < 1e-7] = 0
    return point / point.sum()
