"""The kernel machine at fixed weights on exact kernels: SMO on working sets of rows.

The products K_m a are kept for every row and kernel, so the gradient at new weights is free.
SMO sees only a dense block of the free and the worst-violating rows, which is its shrinking, and
the products are then updated from the coefficients that moved.
"""

import numpy as np
from scipy.linalg import eigh, solve_triangular

from .._gram import Gram
from .._utils.arrays import Array, chunks
from .block import MAX_FACTORED, factor, shape_of, solve_block, submatrix
from .certificate import point_at
from .problem import Problem
from .records import Accuracy, Point
from .smo import MAX_BLOCK, slopes
from .working_set import survey, working_set

_MAX_ROUNDS = 500
_KRYLOV_STEPS, _KRYLOV_SIZE = 16, 400


class DualMachine:
    """Solves one problem, held near a centre by a proximal term, at any weights."""

    def __init__(self, gram: Gram, problem: Problem) -> None:
        self.gram, self.problem = gram.take(problem.rows), problem
        self.shape = shape_of(problem)
        self.limit = int(np.clip(np.sqrt(gram.resources.capacity / 2), 128, MAX_BLOCK))
        self._last: tuple[Array, Array, Array] | None = None
        self._variances: Array | None = None

    def start(self, weights: Array, warm: Point | None, growth: float) -> Point:
        """`growth` is this problem's C over the warm start's."""
        problem = self.problem
        if warm is None:
            coef = problem.start()
        else:
            if growth > 1 and warm.penalty > 0:  # the multiple of greatest dual value
                growth = np.clip(problem.target @ warm.coef / (2 * warm.penalty), 1, growth)
            coef = problem.feasible(growth * warm.coef)
        return point_at(self.gram.products(coef), weights, coef)

    def ridge(self, point: Point, weights: Array, gap: float) -> float:
        """The proximal term makes `a` unique on singular kernels, and fades with the gap."""
        if self.problem.smooth:
            return 0.0
        if self._variances is None:
            rows = np.arange(0, self.gram.n_rows, max(self.gram.n_rows // 16, 1))
            block = self.gram.block(rows, rows)
            self._variances = np.einsum("kii->k", block) / len(rows) - block.mean(axis=(1, 2))
        # A solve moves a coefficient by about 1 / ridge, which must keep up with their size.
        pace = self.problem.unit / (np.abs(point.coef).max() / 3 or self.problem.cost.max())
        return 0.1 * min(max(float(weights @ self._variances), 0), pace) * min(max(gap, 1e-6), 1)

    def _block(self, weights: Array, rows: Array) -> Array:
        """The combined kernel on some rows, from the last block if that holds them."""
        if self._last is not None and self._last[0] is weights:
            _, known, block = self._last
            positions = np.minimum(known.searchsorted(rows), len(known) - 1)
            if (known[positions] == rows).all():
                return submatrix(block, positions)
        self._last = None
        self._last = weights, rows, self.gram.combine(weights, rows)
        return self._last[2]

    def solve(
        self, weights: Array, point: Point, centre: Array, ridge: float, accuracy: Accuracy
    ) -> Point:
        problem, coef, products = self.problem, point.coef.copy(), point.state
        ridges = np.zeros(len(coef)) + ridge + problem.quadratic
        linear, stalls = problem.linear + ridge * centre, 0
        for count in range(_MAX_ROUNDS):
            scores = weights @ products
            grad = linear - scores - ridges * coef
            up, down = slopes(self.shape, coef, grad)
            free, worst, left, sensitivity = survey(
                up, down, coef, problem.cost, problem.fit_intercept
            )
            value = (
                problem.gain(coef) - (coef @ scores + ridge * (coef - centre) @ (coef - centre)) / 2
            )
            allowed, tol = accuracy.share * abs(value), accuracy.slope * problem.unit
            enough = left <= allowed and (worst <= tol or (count and not accuracy.strict))
            if not problem.smooth:
                tol = max(min(tol, 3 * allowed / (sensitivity + 1e-300)), 1e-4 * tol)
            if enough or not worst > tol or stalls > 2:
                break
            rows, outside = working_set(free, up, down, self.limit)
            # While rows outside the block still pull hard, precision inside it is wasted.
            moved, precision = coef[rows], max(0.9 * tol, 0.1 * outside)
            block = self._block(weights, rows)
            part = problem if len(rows) == len(coef) else problem.take(rows)
            stalls += not solve_block(block, ridges[rows], part, moved, grad[rows], precision)
            change = np.zeros(len(coef))
            change[rows] = moved - coef[rows]
            if not change.any():
                break
            coef[rows] = moved
            products = products + self.gram.products(change)
        return point_at(products, weights, coef, value, left)

    def curvature(self, point: Point, weights: Array, ridge: float, kernels: Array) -> Array:
        """R with R'R = U' P U: P inverts the free rows' system, projected off the intercept."""
        free = np.flatnonzero(self.problem.free(point.coef))
        if len(free) <= self.problem.fit_intercept:
            return np.zeros((0, len(kernels)))
        diagonal = (np.zeros(len(point.coef)) + ridge + self.problem.stiffness(point.coef))[free]
        sides = np.vstack([point.state[kernels][:, free], np.ones(len(free))]).T
        if len(free) <= min(MAX_FACTORED, self.limit):
            lower = factor(self._block(weights, free), diagonal)
            whitened = solve_triangular(lower, sides, lower=True, check_finite=False)
        else:
            whitened = self._whiten_iteratively(weights, free, diagonal, sides)
        root, ones = whitened[:, :-1], whitened[:, -1]
        if self.problem.fit_intercept:
            root = root - np.outer(ones, ones @ root) / (ones @ ones)
        return root

    def _whiten_iteratively(
        self, weights: Array, free: Array, diagonal: Array, sides: Array
    ) -> Array:
        """The same whitening within a block Krylov space, for systems too large to factor."""
        scale = 1 / np.sqrt(diagonal + weights @ self.gram.diagonals[:, free])[:, None]
        held = self._block(weights, free) if len(free) <= self.limit else None

        def multiply(vectors: Array) -> Array:
            vectors = scale * vectors
            out = diagonal[:, None] * vectors
            if held is not None:
                return scale * (out + held @ vectors)
            for part in chunks(len(free), 512):
                block = self.gram.combine(weights, free[part], free[part.start :])
                out[part] += block @ vectors[part.start :]
                out[part.stop :] += block[:, part.stop - part.start :].T @ vectors[part]
            return scale * out

        sides = scale * sides
        basis, images, new = np.zeros((len(free), 0)), [], sides
        for _ in range(_KRYLOV_STEPS):
            new = new / np.maximum(np.linalg.norm(new, axis=0), 1e-300)
            for _ in range(2):
                new = new - basis @ (basis.T @ new)
            vectors, sizes, _ = np.linalg.svd(new, full_matrices=False)
            new = vectors[:, sizes > 1e-7][:, : _KRYLOV_SIZE // 4]
            if not new.size or basis.shape[1] >= _KRYLOV_SIZE:
                break
            basis = np.hstack([basis, new])
            images.append(new := multiply(new))
        values, vectors = eigh(basis.T @ np.hstack(images))
        return (vectors.T @ (basis.T @ sides)) / np.sqrt(np.maximum(values, 1e-12))[:, None]
