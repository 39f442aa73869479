"""A shortcut for many squared errors on the same rows, each with kernel weights of its own.

Each target keeps a small basis for its coefficients, and its problem within that basis is solved
for the coefficients and the weights together. The preconditioned residual then joins the basis.
One matrix product with the kernels serves all the targets in each step, which makes this about five
times quicker than Newton's method on each target.
"""

import numpy as np
from scipy.linalg import eigh

from .._gram import Gram
from .._utils.arrays import Array, chunks, conjugate, p_norm
from .losses import SquaredError
from .newton import weight_set
from .problem import JointProblem, Problem, Solution, certify, have_same_rows, iterate_at

# The sizes at which the shortcut repays its eigendecomposition, and the p that it can take.
_MIN_TARGETS, _MAX_KERNELS, _MAX_ROWS, _MAX_P = 16, 32, 4000, 10
# Single precision is lost if C times the kernels' size has a logarithm beyond this.
_MAX_LOG_STRENGTH = 14
# A target's basis has at most this many vectors, and each new one is followed by this many steps on
# the weights.
_MAX_BASIS, _WEIGHT_STEPS = 64, 4
# The bases of the targets that are solved together hold about this many values.
_BATCH_VALUES = 2**25
# This multiplies a step on the weights. At 1 a step cannot raise the objective; at 2 it may cycle.
_RELAXATION = 1.6
# The steps are multiplicative, so a weight stays above this, from where it can come back.
_FLOOR = 1e-5


def applies(gram: Gram, problems: list[Problem], p: float) -> bool:
    """Tell whether these are many ridge regressions that differ only in their targets and in C."""
    first, n_rows = problems[0], len(problems[0].rows)
    if not (len(problems) >= _MIN_TARGETS and type(first) is SquaredError and p <= _MAX_P):
        return False
    has_room = (gram.n_kernels + 6) * n_rows**2 / 2 <= gram.resources.capacity
    if gram.n_kernels > _MAX_KERNELS or n_rows > _MAX_ROWS or not has_room:
        return False
    size = gram.diagonals.mean()
    return have_same_rows(problems) and all(
        abs(np.log(problem.cost.mean() * size)) < _MAX_LOG_STRENGTH
        and np.allclose(problem.cost / problem.cost[0], first.cost / first.cost[0])
        for problem in problems
    )


def solve(gram: Gram, problems: list[Problem], p: float, tol: float) -> list[Solution]:
    """Return a certified point for each problem. One that falls short of `tol` is a good start."""
    kernels = _Kernels(gram, problems[0])
    allowed = weight_set(p, None, gram.n_kernels)
    on_rows = gram.take(problems[0].rows)

    def solve_batch(batch: list[Problem]) -> list[Solution]:
        targets = kernels.transform(np.array([problem.target for problem in batch]))
        lengths = np.linalg.norm(targets, axis=1, keepdims=True) + 1e-300
        ridges = np.array([0.5 / problem.cost.mean() for problem in batch]) / kernels.scale
        weights, solved = _grow_bases(kernels, targets / lengths, ridges, p, max(0.7 * tol, 1e-5))
        if allowed.sparse:
            weights[weights < 10 * _FLOOR] = 0
        solved *= lengths * kernels.roots / kernels.scale
        coef = np.array(list(map(Problem.feasible, batch, solved)))
        thetas = list(map(allowed.normalise, weights))
        iterates = map(iterate_at, on_rows.products(coef), thetas, coef)
        return [
            certify(JointProblem(gram, [problem], allowed), theta, [iterate])
            for problem, theta, iterate in zip(batch, thetas, iterates, strict=True)
        ]

    size = np.clip(_BATCH_VALUES / (_MAX_BASIS * (gram.n_kernels + 1) * on_rows.n_rows), 8, 256)
    batches = [problems[k] for k in chunks(len(problems), size)]
    results = gram.resources.in_threads(solve_batch, batches, len(problems) * on_rows.n_rows**2)
    return [solution for solutions in results for solution in solutions]


class _Kernels:
    """The kernels in single precision, in coordinates that have no row weights and no intercept.

    `stack` has the shape (n_rows, n_kernels, n_rows). The preconditioner is the kernels' mean.
    """

    def __init__(self, gram: Gram, problem: Problem) -> None:
        n_rows = len(problem.rows)
        self.roots = np.sqrt(problem.cost / problem.cost.mean())
        self.intercept_axis = problem.fit_intercept * self.roots / np.sqrt(n_rows)
        self.scale = gram.diagonals.mean()  # This keeps any units within single precision's range.
        self.stack = np.empty((n_rows, gram.n_kernels, n_rows), np.float32)
        for m, alone in enumerate(np.eye(gram.n_kernels) / self.scale):
            self.stack[:, m] = self.transform(self.transform(gram.combine(alone, problem.rows)).T)
        values, self.vectors = eigh(self.stack.mean(axis=1), driver="evd", check_finite=False)
        self.values = np.maximum(values, 0)

    def transform(self, vectors: Array) -> Array:
        """Multiply each vector by the roots of the rows' weights, and project off the intercept."""
        vectors = vectors * self.roots
        return vectors - np.outer(vectors @ self.intercept_axis, self.intercept_axis)

    def precondition(self, residuals: Array, ridges: Array) -> Array:
        """Multiply each residual by ridge / (mean kernel + ridge), with its own ridge."""
        shrinkage = (ridges[:, None] / (self.values + ridges[:, None])).astype(np.float32)
        return (residuals @ self.vectors * shrinkage) @ self.vectors.T

    def products(self, vectors: Array) -> Array:
        """Return each vector's product with each kernel: (n_vectors, n_kernels, n_rows)."""
        flat = self.stack.reshape(len(self.stack), -1)
        return (vectors @ flat).reshape(len(vectors), *self.stack.shape[1:])


def _grow_bases(
    kernels: _Kernels, targets: Array, ridges: Array, p: float, tol: float
) -> tuple[Array, Array]:
    """Return each target's weights, and its z with (K_theta + ridge) z = target.

    The targets have unit length. For each, `images` holds its basis times each kernel, `reduced`
    holds the kernels within that basis, and `sides` the target within it.
    """
    (n_targets, n_rows), n_kernels = targets.shape, kernels.stack.shape[1]
    weights = np.full((n_targets, n_kernels), n_kernels ** (-1 / p))
    bases = np.empty((n_targets, _MAX_BASIS, n_rows), np.float32)
    images = np.empty((n_targets, _MAX_BASIS, n_kernels, n_rows), np.float32)
    reduced = np.empty((n_targets, n_kernels, _MAX_BASIS, _MAX_BASIS))
    sides, solved = np.empty((n_targets, _MAX_BASIS)), np.zeros((n_targets, n_rows))
    live, residuals = np.arange(n_targets), targets.astype(np.float32)
    for k in range(1, min(_MAX_BASIS + 1, n_rows)):
        new = kernels.precondition(residuals, ridges[live])
        for vector, t in zip(new, live, strict=True):
            for _ in range(2):  # Gram and Schmidt's method needs a second pass against rounding.
                vector -= bases[t, : k - 1] @ vector @ bases[t, : k - 1]
                vector /= np.linalg.norm(vector) or 1
        for vector, image, t in zip(new, kernels.products(new), live, strict=True):
            bases[t, k - 1], images[t, k - 1] = vector, image
            sides[t, k - 1] = vector @ targets[t]
            reduced[t, :, k - 1, :k] = reduced[t, :, :k, k - 1] = image @ bases[t, :k].T
        weights[live], coordinates, norms = _solve_within_bases(
            reduced[live, :, :k, :k], sides[live, :k], ridges[live], weights[live], p
        )
        for residual, point, t in zip(residuals, coordinates.astype(np.float32), live, strict=True):
            solved[t] = point @ bases[t, :k]
            products = (point @ images[t, :k].reshape(k, -1)).reshape(n_kernels, n_rows)
            residual[:] = targets[t] - ridges[t] * solved[t] - weights[t] @ products
        # Twice the gap is compared with twice the objective.
        gaps = (residuals**2).sum(axis=1) / ridges[live] + p_norm(norms, conjugate(p))
        gaps -= (weights[live] * norms).sum(axis=1)
        going = gaps > tol * (sides[live, :k] * coordinates).sum(axis=1) + 1e-150
        live, residuals = live[going], residuals[going]
        if not len(live):
            break
    return weights, solved


def _solve_within_bases(
    kernels: Array, sides: Array, ridges: Array, weights: Array, p: float
) -> tuple[Array, Array, Array]:
    """Take some multiplicative steps on each target's weights, solving its ridge after each.

    `kernels` has the shape (n_targets, n_kernels, n_basis, n_basis). Return the weights, the
    coordinates of z in the basis, and z' K_m z.
    """
    identities = ridges[:, None, None] * np.eye(sides.shape[1])
    floor = _FLOOR ** (1 / max(p - 1, 1))
    for step in range(_WEIGHT_STEPS + 1):
        systems = np.einsum("tm,tmij->tij", weights, kernels) + identities
        coordinates = np.linalg.solve(systems, sides[:, :, None])
        norms = np.maximum(((kernels @ coordinates[:, None])[..., 0] @ coordinates)[..., 0], 1e-200)
        if step < _WEIGHT_STEPS:
            ratios = norms / norms.max(axis=1, keepdims=True) / weights ** (p - 1)
            weights = weights * ratios ** (_RELAXATION / (p + 1))
            weights = np.maximum(weights / p_norm(weights, p)[:, None], floor)
            weights /= p_norm(weights, p)[:, None]
    return weights, coordinates[..., 0], norms
