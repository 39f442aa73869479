"""The quadratic programme behind each step on sparse kernel weights."""

import numpy as np

from .._utils.arrays import Array
from .block import solve_block
from .cone import simplex_qp
from .losses import OneClass


def minimise_on_simplex(hessian: Array, gradient: Array, start: Array, cold: bool) -> Array:
    """Minimise gradient'd + d'Hd / 2 over start + d in the simplex.

    cvxopt finds the step from cold. An interior-point method cannot start from the last step's
    answer and never ends exactly on a face, so SMO finishes its point, and is tried first on later
    steps. Where SMO crawls, cvxopt solves the programme to full precision.
    """
    size, scale = len(start), np.abs(gradient).max()
    hessian, gradient, ridge = hessian / scale, gradient / scale, np.full(size, 1e-7)
    damped, ones = hessian + np.diag(ridge), np.ones(size)
    linear, reach = gradient - damped @ start, gradient @ start - gradient.min()
    point = simplex_qp(damped, linear, reach / 30) if cold else start.copy()
    problem = OneClass(np.arange(size), ones, 2 * ones, total=1.0)
    if not solve_block(
        hessian, ridge, problem, point, -linear - damped @ point, 1e-3 * reach + 1e-14, 4
    ):
        point = simplex_qp(damped, linear, 1e-10)
    return point
