"""One problem on a dense block of kernel values: SMO, with Newton steps when it crawls."""

from typing import Any

import numpy as np
from scipy.linalg import cho_solve, lapack

from .._utils.arrays import Array
from .._utils.limits import LIMITS
from .problem import Problem
from .smo import slopes, smo

_MAX_BURSTS = 60
_NEWTON_BUDGET = 3e8


def factor(matrix: Array, diagonal: Any) -> Array:
    """The lower Cholesky factor of matrix + diag(diagonal), with the least jitter that it needs."""
    jitter = 1e-13 * np.abs(matrix.diagonal()).max(initial=1e-280)
    for _ in range(12):
        shifted = matrix.copy()
        shifted.flat[:: len(matrix) + 1] += diagonal + jitter
        lower, failed = lapack.dpotrf(shifted.T, lower=True, overwrite_a=True)
        if not failed:
            return lower
        jitter *= 100
    raise FloatingPointError("A kernel matrix is not finite. Scale the features, or lower C.")


def submatrix(matrix: Array, positions: Array) -> Array:
    if len(positions) == len(matrix):
        return matrix
    return matrix.take(positions, axis=0).take(positions, axis=1)


def _newton_step(gram: Array, ridge: Array, problem: Problem, coef: Array, grad: Array) -> int:
    """Move the free coefficients towards their optimum. If a bound stops them, say how many."""
    free = np.flatnonzero(problem.free(coef))
    if not 1 < len(free) <= LIMITS.max_factored_rows:
        return 0
    shape = problem.separable
    diagonal = ridge + problem.curvature(coef) - problem.quadratic
    lower = factor(submatrix(gram, free), diagonal[free])
    slope = slopes(shape, coef, grad)[0][free]
    level = slope.mean() if problem.fit_intercept else 0.0
    step, ones = cho_solve((lower, True), np.c_[slope - level, np.ones(len(free))]).T
    if problem.fit_intercept:
        step = step - ones * step.sum() / ones.sum()
        step -= np.abs(step) * step.sum() / max(np.abs(step).sum(), 1e-300)
    direction = np.zeros(len(coef))
    direction[free] = step
    ends = np.where(direction > 0, problem.box[1], problem.box[0])
    if problem.epsilon:
        ends = np.where(direction * coef < 0, 0.0, ends)
    moving = direction != 0
    reach = np.full(len(coef), np.inf)
    reach[moving] = (ends - coef)[moving] / direction[moving]
    change = gram @ direction + ridge * direction
    length = min(1.0, reach.min())
    for _ in range(20):
        trial = np.where(reach <= length, ends, coef + length * direction)
        above, below = slopes(shape, trial, grad - length * change)
        arriving = np.where(direction > 0, below, above)[free] - level
        if arriving @ step >= -0.5 * ((slope - level) @ step):
            coef[:] = trial
            grad -= length * change
            return len(free) if length == reach.min() else 0
        length /= 2
    return 0


def burst_lengths(sizes: Array) -> Array:
    """So many steps of SMO cost about as much as a factorisation, and never a second."""
    return np.minimum(6 * sizes + sizes**2 // 200, 150_000_000 // (sizes + 1)) + 200


def solve_block(
    gram: Array,
    ridge: Array,
    problem: Problem,
    coef: Array,
    grad: Array,
    tol: float,
    max_bursts: int = _MAX_BURSTS,
) -> bool:
    """Improve `coef` and `grad` in place, as `smo` does; say whether `tol` was reached."""
    size, shape, paired = len(coef), problem.separable, problem.fit_intercept
    ends, limits = np.array([0, size]), (np.array([tol]), burst_lengths(np.array([size])))
    if not problem.sign.any() and problem.smooth:  # no box: one linear solve
        _newton_step(gram, ridge, problem, coef, grad)
    for _ in range(max_bursts):
        if smo(gram.ravel(), ends, ridge, shape, paired, coef, grad, *limits)[0]:
            return True
        # On a singular block SMO crawls along valleys, which these steps follow to their end.
        budget = _NEWTON_BUDGET
        while budget > 0 and (n_free := _newton_step(gram, ridge, problem, coef, grad)):
            budget -= n_free**3 + 30 * size**2 + 1e6
    return False
