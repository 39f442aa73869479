"""Many squared errors on the same rows, each with kernel weights of its own.

Each target keeps a small basis for its coefficients, and its problem within that basis is solved
for the coefficients and the weights together. The preconditioned residual then joins the basis.
One matrix product with the kernels serves all the targets in each step.
"""

from typing import Any

import numpy as np
from scipy.linalg import eigh

from .._gram import Gram
from .._utils.arrays import Array, chunks, conjugate, p_norm
from .dual import iterate_at
from .losses import SquaredError
from .problem import Problem, Solution
from .weight_sets import certify, weight_set

_MIN_TARGETS, _MAX_KERNELS, _MAX_ROWS = 16, 32, 4000
_MAX_BASIS, _WEIGHT_STEPS, _BATCH_VALUES = 64, 4, 2**25
_RELAXATION = 1.6  # at 1 a step on the weights cannot raise the objective; at 2 it may cycle
_MAX_P = 10
_MAX_LOG_STRENGTH = 14  # of C times the kernels' size: single precision is lost beyond it
_FLOOR = 1e-5  # a weight can come back from here


def applies(gram: Gram, groups: list[list[Problem]], weighting: Any) -> bool:
    """Whether these are many regressions that differ only in their targets and in C."""
    first = groups[0][0]
    size, shares = len(first.rows), first.cost / first.cost[0]
    if len(groups) < _MIN_TARGETS or not 1 < gram.n_kernels <= _MAX_KERNELS:
        return False
    diagonal = gram.diagonals.mean()
    return (
        type(first) is SquaredError
        and gram.is_exact
        and size <= _MAX_ROWS
        and (gram.n_kernels + 6) * size**2 / 2 <= gram.resources.capacity
        and weighting.by_margin(gram.n_kernels)
        and weighting.l1_ratio is None
        and weighting.p <= _MAX_P
        and weighting.chosen_solver == "newton"
        and all(abs(np.log(one.cost.mean() * diagonal)) < _MAX_LOG_STRENGTH for (one,) in groups)
        and all(
            np.array_equal(one.rows, first.rows) and np.allclose(one.cost / one.cost[0], shares)
            for (one,) in groups
        )
    )


class _Space:
    """The kernels times the roots of the rows' weights, off the intercept, in single precision."""

    def __init__(self, gram: Gram, problem: Problem) -> None:
        self.roots, size = np.sqrt(problem.cost / problem.cost.mean()), len(problem.rows)
        self.unit = problem.fit_intercept * self.roots / np.sqrt(size)
        self.scale = gram.diagonals.mean()  # keeps any units within single precision's range
        self.kernels = np.empty((size, gram.n_kernels, size), np.float32)
        for m, alone in enumerate(np.eye(gram.n_kernels) / self.scale):
            one_side = self.transformed(gram.combine(alone, problem.rows))
            self.kernels[:, m] = self.transformed(one_side.T)
        values, self.vectors = eigh(self.kernels.mean(axis=1), driver="evd", check_finite=False)
        self.values = np.maximum(values, 0)

    def transformed(self, vectors: Array) -> Array:
        vectors = vectors * self.roots
        return vectors - np.outer(vectors @ self.unit, self.unit)

    def precondition(self, residuals: Array, ridges: Array) -> Array:
        shrinkage = (ridges[:, None] / (self.values + ridges[:, None])).astype(np.float32)
        return (residuals @ self.vectors * shrinkage) @ self.vectors.T

    def products(self, vectors: Array) -> Array:
        flat = self.kernels.reshape(len(self.kernels), -1)
        return (vectors @ flat).reshape(len(vectors), *self.kernels.shape[1:])


def _within(
    kernels: Array, sides: Array, ridges: Array, weights: Array, p: float
) -> tuple[Array, Array, Array]:
    """The weights, coordinates and a'K_m a, after some multiplicative steps on the weights."""
    identity = ridges[:, None, None] * np.eye(sides.shape[1])
    for step in range(_WEIGHT_STEPS + 1):
        systems = np.einsum("tm,tmij->tij", weights, kernels) + identity
        coordinates = np.linalg.solve(systems, sides[:, :, None])
        norms = np.maximum(((kernels @ coordinates[:, None])[..., 0] @ coordinates)[..., 0], 1e-200)
        if step < _WEIGHT_STEPS:
            ratios = norms / norms.max(axis=1, keepdims=True) / weights ** (p - 1)
            weights = weights * ratios ** (_RELAXATION / (p + 1))
            floor = _FLOOR ** (1 / max(p - 1, 1))
            weights = np.maximum(weights / p_norm(weights, p)[:, None], floor)
            weights /= p_norm(weights, p)[:, None]
    return weights, coordinates[..., 0], norms


def _descend(
    space: _Space, targets: Array, ridges: Array, p: float, tol: float
) -> tuple[Array, Array]:
    """The weights and z for targets of unit length, where (K + ridge) z = target."""
    (count, size), n_kernels = targets.shape, space.kernels.shape[1]
    weights = np.full((count, n_kernels), n_kernels ** (-1 / p))
    basis = np.empty((count, _MAX_BASIS, size), np.float32)
    images = np.empty((count, _MAX_BASIS, n_kernels, size), np.float32)
    kernels = np.empty((count, n_kernels, _MAX_BASIS, _MAX_BASIS))
    sides, solved = np.empty((count, _MAX_BASIS)), np.zeros((count, size))
    live, residuals = np.arange(count), targets.astype(np.float32)
    for k in range(1, min(_MAX_BASIS + 1, size)):
        new = space.precondition(residuals, ridges[live])
        for vector, t in zip(new, live, strict=True):
            for _ in range(2):
                vector -= basis[t, : k - 1] @ vector @ basis[t, : k - 1]
                vector /= np.linalg.norm(vector) or 1
        for vector, image, t in zip(new, space.products(new), live, strict=True):
            basis[t, k - 1], images[t, k - 1], sides[t, k - 1] = vector, image, vector @ targets[t]
            kernels[t, :, k - 1, :k] = kernels[t, :, :k, k - 1] = image @ basis[t, :k].T
        weights[live], coordinates, norms = _within(
            kernels[live, :, :k, :k], sides[live, :k], ridges[live], weights[live], p
        )
        for residual, point, t in zip(residuals, coordinates.astype(np.float32), live, strict=True):
            solved[t] = point @ basis[t, :k]
            parts = (point @ images[t, :k].reshape(k, -1)).reshape(n_kernels, size)
            residual[:] = targets[t] - ridges[t] * solved[t] - weights[t] @ parts
        # Twice the gap, and twice the objective.
        gaps = (residuals**2).sum(axis=1) / ridges[live] + p_norm(norms, conjugate(p))
        gaps -= (weights[live] * norms).sum(axis=1)
        going = gaps > tol * (sides[live, :k] * coordinates).sum(axis=1) + 1e-150
        live, residuals = live[going], residuals[going]
        if not len(live):
            break
    return weights, solved


def solve_many(gram: Gram, problems: list[Problem], p: float, tol: float) -> list[Solution]:
    """A certified point for each problem. Some may fall short of `tol`, and are good starts."""
    space, allowed = _Space(gram, problems[0]), weight_set(p, None, gram.n_kernels)
    on_rows = gram.take(problems[0].rows)

    def solve(part: slice) -> list[Solution]:
        some = problems[part]
        targets = space.transformed(np.array([problem.target for problem in some]))
        lengths = np.linalg.norm(targets, axis=1, keepdims=True) + 1e-300
        ridges = np.array([0.5 / problem.cost.mean() for problem in some]) / space.scale
        weights, solved = _descend(space, targets / lengths, ridges, p, max(0.7 * tol, 1e-5))
        if allowed.sparse:
            weights[weights < 10 * _FLOOR] = 0
        solved *= lengths * space.roots / space.scale
        coef = np.array(list(map(Problem.feasible, some, solved)))
        return [
            certify([problem], [iterate_at(products, theta, a)], theta, allowed)
            for problem, products, theta, a in zip(
                some, on_rows.products(coef), map(allowed.normalise, weights), coef, strict=True
            )
        ]

    per_target = _MAX_BASIS * (gram.n_kernels + 1) * on_rows.n_rows
    parts = chunks(len(problems), np.clip(_BATCH_VALUES / per_target, 8, 256))
    batches = gram.resources.in_threads(solve, parts, len(problems) * on_rows.n_rows**2)
    return [solution for batch in batches for solution in batch]
