"""The quadratic programme behind each step on sparse kernel weights."""

import numpy as np
from scipy.optimize import nnls

from .._utils.arrays import Array
from .block import solve_block
from .losses import OneClass

_RIDGE = 1e-7  # keeps the programme strictly convex when two kernels are nearly the same


def minimise_on_simplex(hessian: Array, gradient: Array, start: Array, cold: bool) -> Array:
    """Minimise gradient'd + d'Hd / 2 over start + d in the simplex.

    The first step is solved directly. Later steps begin near their answer, so SMO is tried first.
    """
    size = len(start)
    scale = np.abs(gradient).max()
    hessian = hessian / scale
    gradient = gradient / scale
    if not cold:
        point = start.copy()
        ones = np.ones(size)
        problem = OneClass(np.arange(size), ones, 2 * ones, total=1.0)
        tol = 1e-3 * (gradient @ start - gradient.min()) + 1e-14
        if solve_block(hessian, _RIDGE * ones, problem, point, -gradient, tol, 4):
            return point
    return _by_least_squares(hessian, gradient, start)


def _by_least_squares(hessian: Array, gradient: Array, start: Array) -> Array:
    """Solve the programme exactly, as non-negative least squares.

    With H = R'R the objective is |Rx - b|^2 / 2 plus a constant, and on the simplex Rx - b is Ax
    for A = R - b1'. If u >= 0 minimises |Au|^2 + w^2 (1'u - 1)^2, then u / 1'u minimises |Ax|.
    """
    values, vectors = np.linalg.eigh(hessian)
    lengths = np.sqrt(np.maximum(values, 0) + _RIDGE)
    root = lengths[:, None] * vectors.T
    # A constant in the gradient moves no minimum on the simplex, and b is shorter without it.
    target = root @ start - vectors.T @ (gradient - gradient @ start) / lengths
    A = root - target[:, None]
    A /= np.linalg.norm(A @ start) + lengths.min()  # so that w = 1 balances the two terms
    size = len(start)
    point = nnls(np.vstack([A, np.ones(size)]), np.r_[np.zeros(size), 1.0], maxiter=50 * size)[0]
    return point / point.sum()
