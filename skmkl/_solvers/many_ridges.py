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
from .._utils.threads import in_threads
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
    """Tell whether this module's fast path can solve these problems, each with its own weights.

    They must be many ridge regressions that differ only in their targets and in C. The kernels and
    rows must be few enough to hold in memory, the p of the kernel weights' norm must be moderate,
    and C must be within what single precision can resolve.
    """
    first, n_rows = problems[0], len(problems[0].rows)
    if not (len(problems) >= _MIN_TARGETS and type(first) is SquaredError and p <= _MAX_P):
        return False
    # The kernels and the eigendecomposition are in float32, and `capacity` counts float64 values.
    has_room = (gram.n_kernels + 6) * n_rows**2 / 2 <= gram.resources.capacity
    if gram.n_kernels > _MAX_KERNELS or n_rows > _MAX_ROWS or not has_room:
        return False
    size = gram.diagonals.mean()
    # The costs may differ by a factor, which is C, but the rows must have the same weights.
    return have_same_rows(problems) and all(
        abs(np.log(problem.cost.mean() * size)) < _MAX_LOG_STRENGTH
        and np.allclose(problem.cost / problem.cost[0], first.cost / first.cost[0])
        for problem in problems
    )


def solve(gram: Gram, problems: list[Problem], p: float, tol: float) -> list[Solution]:
    """Return a certified solution of each regression, with its own weights in the p-norm ball.

    The work is in single precision, and the gaps are then computed from the exact kernels. A
    solution that falls short of `tol` is a good start for Newton's method.
    """
    kernels = _Kernels(gram, problems[0])
    allowed = weight_set(p, None, gram.n_kernels)
    on_rows = gram.take(problems[0].rows)

    def solve_batch(batch: list[Problem]) -> list[Solution]:
        """Put some problems in the form (K + ridge I) z = target, solve, and convert back."""
        targets = kernels.transform(np.array([problem.target for problem in batch]))
        lengths = np.linalg.norm(targets, axis=1, keepdims=True) + 1e-300
        ridges = np.array([0.5 / problem.cost.mean() for problem in batch]) / kernels.scale
        # The tolerance leaves a margin for rounding, and asks no more than single precision gives.
        weights, solved = _grow_bases(kernels, targets / lengths, ridges, p, max(0.7 * tol, 1e-5))
        # At p = 1, a weight that ends near its floor was on its way to 0.
        if allowed.sparse:
            weights[weights < 10 * _FLOOR] = 0
        # Undoing the scalings of the targets, the rows and the kernels gives the dual coefficients.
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
    results = in_threads(solve_batch, batches, len(problems) * on_rows.n_rows**2)
    return [solution for solutions in results for solution in solutions]


class _Kernels:
    """The kernels in single precision, in coordinates that have no row weights and no intercept.

    Each kernel K becomes P S K S P / scale. S is diagonal, and holds `roots`: the square roots of
    the rows' relative weights. P projects off `intercept_axis`, the unit vector along S 1, or is
    the identity if there is no intercept. A weighted ridge regression is then (K + ridge I) z =
    target.

    `stack` holds these kernels, with the shape (n_rows, n_kernels, n_rows). `values` and `vectors`
    are the eigendecomposition of their mean, which is the preconditioner.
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
        """Return P S v for each row v of `vectors`, which turns a weighted fit into a plain one.

        S multiplies by the square roots of the training rows' relative weights. P projects out the
        direction S 1, which the intercept fits, and is the identity if there is no intercept.
        """
        vectors = vectors * self.roots
        return vectors - np.outer(vectors @ self.intercept_axis, self.intercept_axis)

    def precondition(self, residuals: Array, ridges: Array) -> Array:
        """Multiply each row of `residuals` by ridge * (mean kernel + ridge I)^-1, for its ridge.

        The mean kernel stands in for each target's own weighted sum of kernels, so that one
        eigendecomposition serves them all. Up to a factor, the result approximates the correction
        that would remove the residual.
        """
        shrinkage = (ridges[:, None] / (self.values + ridges[:, None])).astype(np.float32)
        return (residuals @ self.vectors * shrinkage) @ self.vectors.T

    def products(self, vectors: Array) -> Array:
        """Multiply each vector by each kernel. The shape is (n_vectors, n_kernels, n_rows)."""
        flat = self.stack.reshape(len(self.stack), -1)
        return (vectors @ flat).reshape(len(vectors), *self.stack.shape[1:])


def _grow_bases(
    kernels: _Kernels, targets: Array, ridges: Array, p: float, tol: float
) -> tuple[Array, Array]:
    """Solve (K + ridge I) z = target for each target, while learning the weights of its K.

    K is the weighted sum of the kernels K_m. `targets` has the shape (n_targets, n_rows), and rows
    of unit length. Each target's z is sought as B'c, where the rows of B are an orthonormal basis
    that gains the preconditioned residual in each step. For each target, these arrays hold:

        bases          B
        images         B K_m, for each kernel
        reduced        B K_m B', for each kernel
        projections    B target

    A target stops once its relative duality gap is within `tol`. Return the weights, of shape
    (n_targets, n_kernels), and z, of shape (n_targets, n_rows).
    """
    (n_targets, n_rows), n_kernels = targets.shape, kernels.stack.shape[1]
    weights = np.full((n_targets, n_kernels), n_kernels ** (-1 / p))
    bases = np.empty((n_targets, _MAX_BASIS, n_rows), np.float32)
    images = np.empty((n_targets, _MAX_BASIS, n_kernels, n_rows), np.float32)
    reduced = np.empty((n_targets, n_kernels, _MAX_BASIS, _MAX_BASIS))
    projections, solved = np.empty((n_targets, _MAX_BASIS)), np.zeros((n_targets, n_rows))
    # `left` lists the targets that are not yet solved, and `residuals` has a row for each.
    left, residuals = np.arange(n_targets), targets.astype(np.float32)
    # k is the size of the bases. With an intercept, the vectors have only n_rows - 1 dimensions.
    for k in range(1, min(_MAX_BASIS + 1, n_rows)):
        new = kernels.precondition(residuals, ridges[left])
        for vector, t in zip(new, left, strict=True):
            for _ in range(2):  # Gram and Schmidt's method needs a second pass against rounding.
                vector -= bases[t, : k - 1] @ vector @ bases[t, : k - 1]
                vector /= np.linalg.norm(vector) or 1
        for vector, image, t in zip(new, kernels.products(new), left, strict=True):
            bases[t, k - 1], images[t, k - 1] = vector, image
            projections[t, k - 1] = vector @ targets[t]
            reduced[t, :, k - 1, :k] = reduced[t, :, :k, k - 1] = image @ bases[t, :k].T
        weights[left], coordinates, norms = _solve_within_bases(
            reduced[left, :, :k, :k], projections[left, :k], ridges[left], weights[left], p
        )
        for residual, point, t in zip(residuals, coordinates.astype(np.float32), left, strict=True):
            solved[t] = point @ bases[t, :k]
            products = (point @ images[t, :k].reshape(k, -1)).reshape(n_kernels, n_rows)
            residual[:] = targets[t] - ridges[t] * solved[t] - weights[t] @ products
        # Twice the gap is |residual|^2 / ridge, plus what the best weights would add to z' K z.
        # Twice the objective is target' z.
        gaps = (residuals**2).sum(axis=1) / ridges[left] + p_norm(norms, conjugate(p))
        gaps -= (weights[left] * norms).sum(axis=1)
        is_unsolved = gaps > tol * (projections[left, :k] * coordinates).sum(axis=1) + 1e-150
        left, residuals = left[is_unsolved], residuals[is_unsolved]
        if not len(left):
            break
    return weights, solved


def _solve_within_bases(
    kernels: Array, targets: Array, ridges: Array, weights: Array, p: float
) -> tuple[Array, Array, Array]:
    """Improve the kernel weights of many small ridge regressions, each within a basis of its own.

    A regression solves (sum_m weights_m K_m + ridge I) c = target for the coordinates c of its
    solution in its basis. `kernels` holds the K_m in those bases, with the shape (n_targets,
    n_kernels, n_basis, n_basis), and `targets` has the shape (n_targets, n_basis). Solves alternate
    with steps on the weights, whose p-norm stays 1.

    Return each regression's weights, its c at those weights, and its c' K_m c for each kernel.
    """
    identities = ridges[:, None, None] * np.eye(targets.shape[1])
    # Above p = 2 the floor applies to weights^(p - 1), by which a step divides.
    floor = _FLOOR ** (1 / max(p - 1, 1))
    for step in range(_WEIGHT_STEPS + 1):
        systems = np.einsum("tm,tmij->tij", weights, kernels) + identities
        coordinates = np.linalg.solve(systems, targets[:, :, None])
        norms = np.maximum(((kernels @ coordinates[:, None])[..., 0] @ coordinates)[..., 0], 1e-200)
        if step < _WEIGHT_STEPS:
            # At the optimum these ratios are equal for all the kernels. With `_RELAXATION` = 1 this
            # is the usual update of p-norm MKL: a weight becomes (weight^2 c' K_m c)^(1 / (p + 1)),
            # up to a common factor. A larger value over-relaxes it.
            ratios = norms / norms.max(axis=1, keepdims=True) / weights ** (p - 1)
            weights = weights * ratios ** (_RELAXATION / (p + 1))
            weights = np.maximum(weights / p_norm(weights, p)[:, None], floor)
            weights /= p_norm(weights, p)[:, None]
    return weights, coordinates[..., 0], norms
