"""Many small kernel machines at fixed weights, as one computation.

One class against another makes thousands of problems of a few dozen rows, on which the interpreter
would take all the time. Here their rows lie end to end in flat arrays. The method is that of
`dual_machine.py`, and each of its stages is one call for all the problems.

The kernel machine at fixed weights on exact kernels: SMO on working sets of rows.

The products K_m a are kept for every row and kernel, so the gradient at new weights is free.
SMO sees only a dense block of the free and the worst-violating rows, which is its shrinking, and
the products are then updated from the coefficients that moved.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import eigh, solve_triangular

from .._gram import Gram
from .._gram.functions import KernelExpansion
from .._gram.gram import CombinedKernel
from .._utils.arrays import Array, chunks, evenly_spaced, offsets
from .._utils.limits import LIMITS
from .block import burst_lengths, factor, solve_block, submatrix
from .problem import Accuracy, Iterate, Problem
from .smo import MAX_BLOCK, slopes, smo, survey, working_set
from .span import exact_spans, stacked_spans

MAX_ROUNDS, _MAX_IDLE = 500, 4
# Relative changes that are no progress: in the dual value, and in the worst violation.
_VALUE_NOISE, _LEAST_FALL = 1e-14, 1e-6
# So few rows are solved in full, at little cost. Where SMO stops would depend on how rounding
# breaks its ties, and a weighted row would then not quite equal a repeated one.
TINY = 24
_KRYLOV_STEPS, _KRYLOV_SIZE = 16, 400


def iterate_at(
    products: Array, weights: Array, coef: Array, value: float = 0.0, slack: float = 0.0
) -> Iterate:
    """The point whose primal function is K_theta a, from the products K_m a."""
    norms, used = products @ coef, weights != 0
    parts = weights[used, None] * products[used]
    return Iterate(
        coef, parts.sum(axis=0), weights @ norms / 2, norms, parts, value, slack, products
    )


def first_coef(problem: Problem, warm: Iterate | None, growth: float) -> Array:
    """A feasible start. `growth` is this problem's C over the warm start's."""
    if warm is None:
        return problem.start()
    if growth > 1 and warm.penalty > 0:  # the multiple of greatest dual value
        growth = min(max(problem.target @ warm.coef / (2 * warm.penalty), 1), growth)
    return problem.feasible(growth * warm.coef)


def proximal_ridge(problem: Problem, variance: Any, coef: Any, cost: Any, gap: float) -> Any:
    """It makes `a` unique on singular kernels, and fades with the gap.

    `coef` and `cost` are a problem's largest. A solve moves a coefficient by about 1 / ridge,
    which must keep up with their size.
    """
    pace = problem.unit / np.where(coef > 1e-200, coef / 3, cost)
    return 0.1 * np.minimum(max(variance, 0), pace) * min(max(gap, 1e-6), 1)


def goals(
    problem: Problem, accuracy: Accuracy, value: Any, figures: Any, count: int
) -> tuple[Any, Any]:
    """Whether a problem is solved after `count` rounds, and if not, the tolerance for SMO."""
    worst, left, sensitivity = figures
    allowed = accuracy.share * abs(value)
    tol: Any = accuracy.slope * problem.unit
    enough = (left <= allowed) & ((worst <= tol) | (count > 0 and not accuracy.strict))
    if not problem.smooth:
        needed = 3 * allowed / np.maximum(sensitivity, 3 * allowed / tol + 1e-300)
        tol = np.maximum(np.where(sensitivity > 0, needed, tol), 1e-4 * tol)
    return enough | ~(worst > tol), tol


class Standstill:
    """Notices where rounding keeps both the dual value and the worst violation from improving."""

    def __init__(self) -> None:
        self.value: Any = -np.inf
        self.worst: Any = np.inf
        self.n_idle: Any = 0

    def reached(self, value: Any, worst: Any) -> Any:
        # Coefficients that swing in their last digit can set a new record in every other round.
        is_flat = value <= self.value + _VALUE_NOISE * np.abs(value)
        self.n_idle = (self.n_idle + 1) * (is_flat & (worst >= (1 - _LEAST_FALL) * self.worst))
        self.value, self.worst = np.maximum(value, self.value), np.minimum(worst, self.worst)
        return self.n_idle > _MAX_IDLE


class DualMachine:
    """Solves one problem, held near a centre by a proximal term, at any weights."""

    needs_smoothing = False  # whether a kinked loss needs the proximal term even at fixed weights
    screens_kernels = True  # whether an iterate on some kernels can start a solve on others
    takes_indefinite = True

    def __init__(self, gram: Gram, problem: Problem) -> None:
        self.whole = gram
        self.gram, self.problem = gram.take(problem.rows), problem
        self.limit = min(max(int((gram.room / 2) ** 0.5), 128), MAX_BLOCK)
        self._last: tuple[Array, Array, Array] | None = None

    def start(self, weights: Array, warm: Iterate | None, growth: float) -> Iterate:
        coef = first_coef(self.problem, warm, growth)
        return iterate_at(self.gram.products(coef), weights, coef)

    @cached_property
    def variances(self) -> Array:
        """Of each kernel, on a few rows."""
        rows = np.arange(0, self.gram.n_rows, max(self.gram.n_rows // 16, 1))
        block = self.gram.block(rows, rows)
        return np.einsum("kii->k", block) / len(rows) - block.mean(axis=(1, 2))

    def ridge(self, iterate: Iterate, weights: Array, gap: float) -> float:
        problem = self.problem
        if problem.smooth:
            return 0.0
        tops = np.abs(iterate.coef).max(), problem.cost.max()
        return float(proximal_ridge(problem, weights @ self.variances, *tops, gap))

    def keep_block(self, weights: Array, block: Array) -> None:
        """Keep the combined kernel on all the rows, which the caller has computed already."""
        self._last = weights, np.arange(len(block)), block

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
        self, weights: Array, iterate: Iterate, centre: Array, ridge: float, accuracy: Accuracy
    ) -> Iterate:
        problem, coef, products = self.problem, iterate.coef.copy(), iterate.state
        ridges = np.zeros(len(coef)) + ridge + problem.quadratic
        linear, stalls = problem.linear + ridge * centre, 0
        shape, ends, standstill = problem.separable, np.array([0, len(coef)]), Standstill()
        for count in range(MAX_ROUNDS):
            scores = weights @ products
            grad = linear - scores - ridges * coef
            up, down = slopes(shape, coef, grad)
            free, figures = survey(up, down, coef, problem.cost, ends, problem.fit_intercept)
            value = (
                problem.dual_value(coef)
                - (coef @ scores + ridge * (coef - centre) @ (coef - centre)) / 2
            )
            done, tol = goals(problem, accuracy, value, figures[:, 0], count)
            if done or stalls > 2 or standstill.reached(value, figures[0, 0]):
                break
            rows, outside = working_set(free, up, down, self.limit)
            # While rows outside the block still pull hard, precision inside it is wasted.
            moved, precision = coef[rows], max(0.9 * tol, 0.1 * outside)
            if len(coef) <= TINY:
                precision = min(precision, 1e-10 * problem.unit)
            block = self._block(weights, rows)
            part = problem if len(rows) == len(coef) else problem.take(rows)
            stalls += not solve_block(block, ridges[rows], part, moved, grad[rows], precision)
            change = np.zeros(len(coef))
            change[rows] = moved - coef[rows]
            if not change.any():
                break
            coef[rows] = moved
            products = products + self.gram.products(change)
        return iterate_at(products, weights, coef, value, figures[1, 0])

    def curvature(self, iterate: Iterate, weights: Array, ridge: float, kernels: Array) -> Array:
        """R with R'R = U' P U: P inverts the free rows' system, projected off the intercept."""
        free = np.flatnonzero(self.problem.free(iterate.coef))
        if len(free) <= self.problem.fit_intercept:
            return np.zeros((0, len(kernels)))
        diagonal = (np.zeros(len(iterate.coef)) + ridge + self.problem.curvature(iterate.coef))[
            free
        ]
        sides = np.vstack([iterate.state[kernels][:, free], np.ones(len(free))]).T
        if len(free) <= min(LIMITS.max_factored_rows, self.limit):
            lower = factor(self._block(weights, free), diagonal)
            whitened = solve_triangular(lower, sides, lower=True, check_finite=False)
        else:
            whitened = self._whiten_iteratively(weights, free, diagonal, sides)
        root, ones = whitened[:, :-1], whitened[:, -1]
        if self.problem.fit_intercept:
            root = root - np.outer(ones, ones @ root) / (ones @ ones)
        return root

    def function(self, iterate: Iterate, weights: Array) -> KernelExpansion:
        return KernelExpansion(
            self.whole, weights, self.problem.rows, iterate.coef, iterate.norms, iterate.parts
        )

    def spans(self, iterate: Iterate, weights: Array, response: Array) -> tuple[Array, bool]:
        """How far each row's score falls without it, per unit of its coefficient; and if exact."""
        return exact_spans(self.gram, self.problem, iterate.coef, weights, response)

    def _whiten_iteratively(
        self, weights: Array, free: Array, diagonal: Array, sides: Array
    ) -> Array:
        """The same whitening within a block Krylov space, for systems too large to factor."""
        scale = 1 / np.sqrt(diagonal + weights @ self.gram.diagonals[:, free])[:, None]
        # Its rounding is far below the accuracy that a Hessian needs.
        room, dtype = self.gram.room / 4, np.float32
        combined = CombinedKernel(self.gram.take(free), weights, dtype, room)

        def multiply(vectors: Array) -> Array:
            scaled = np.ascontiguousarray((scale * vectors).T)
            return scale * (diagonal * scaled + combined.multiply(scaled)).T

        sides = scale * sides
        basis, images, new = np.zeros((len(free), 0)), [], sides
        root, energies = sides[:0], np.zeros(sides.shape[1])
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
            root = (vectors.T @ (basis.T @ sides)) / np.sqrt(np.maximum(values, 1e-7))[:, None]
            # Galerkin's estimates of U' P U rise to their limits.
            energies, previous = (root**2).sum(axis=0), energies
            if (energies <= 1.01 * previous).all():
                break
        return root


_WHOLE = 64  # problems of so few rows are one block
_NEAR = 0.25  # of the worst violation: rows that miss violating by less are in the block too


def have_same_rows(problems: list[Problem]) -> bool:
    return all(np.array_equal(problem.rows, problems[0].rows) for problem in problems)


class BatchMachine:
    """Solves problems that have one loss, each held near a centre by a proximal term.

    The Hessian in the weights is estimated from `n_sampled` of them.
    """

    def __init__(self, gram: Gram, problems: list[Problem], n_sampled: int) -> None:
        self.gram, self.problems, self.n_sampled = gram, problems, n_sampled
        self.sizes = np.array([len(problem.rows) for problem in problems])
        self.starts = offsets(self.sizes)
        self.parts = list(map(slice, self.starts[:-1].tolist(), self.starts[1:].tolist()))
        self.flat = replace(
            problems[0],
            rows=np.concatenate([problem.rows for problem in problems]),
            target=np.concatenate([problem.target for problem in problems]),
            cost=np.concatenate([problem.cost for problem in problems]),
        )
        # Classes against the rest all have the same rows, and so share each pass over the kernels.
        self.shared = gram.take(problems[0].rows) if have_same_rows(problems) else None
        self._last: tuple[Array, Array] | None = None  # kernel weights, and their shared block

    def _sums(self, values: Array) -> Array:
        return np.add.reduceat(values, self.starts[:-1], axis=-1)

    def _products(self, coef: Array) -> Array:
        if self.shared is None:
            return self.gram.products_of_each(self.flat.rows, self.starts, coef)
        return np.hstack(list(self.shared.products(coef.reshape(len(self.problems), -1))))

    def _iterates(
        self, products: Array, weights: Array, coef: Array, values: Array, slacks: Array
    ) -> list[Iterate]:
        norms, used = self._sums(products * coef).T.copy(), weights != 0
        parts = weights[used, None] * products[used]
        scores, penalties = parts.sum(axis=0), norms @ weights / 2
        numbers = zip(self.parts, penalties, norms, values, slacks, strict=True)
        return [
            Iterate(coef[k], scores[k], penalty, norm, parts[:, k], value, slack, products[:, k])
            for k, penalty, norm, value, slack in numbers
        ]

    def start(self, weights: Array, warm: list, growths: list) -> list[Iterate]:
        coef = np.concatenate(list(map(first_coef, self.problems, warm, growths)))
        zeros = np.zeros(len(self.problems))
        return self._iterates(self._products(coef), weights, coef, zeros, zeros)

    @cached_property
    def _variances(self) -> Array:
        some = evenly_spaced(len(self.problems), 2)
        return np.mean([DualMachine(self.gram, self.problems[k]).variances for k in some], axis=0)

    def ridges(self, iterates: list[Iterate], weights: Array, gap: float) -> list:
        if self.flat.smooth:
            return [0.0] * len(iterates)
        coef = np.concatenate([iterate.coef for iterate in iterates])
        coef, cost = np.maximum.reduceat([np.abs(coef), self.flat.cost], self.starts[:-1], axis=1)
        return list(proximal_ridge(self.flat, weights @ self._variances, coef, cost, gap))

    def solve(
        self, weights: Array, iterates: list, centres: list, ridges: list, accuracy: Accuracy
    ) -> list[Iterate]:
        flat, sizes, shape = self.flat, self.sizes, self.flat.separable
        coef = np.concatenate([iterate.coef for iterate in iterates])
        products = np.concatenate([iterate.state for iterate in iterates], axis=1)
        centre, ridge = np.concatenate(centres), np.repeat(ridges, sizes)
        diagonal, stalls, standstill = ridge + flat.quadratic, np.zeros(len(sizes)), Standstill()
        for count in range(MAX_ROUNDS):
            scores = weights @ products
            grad = flat.linear + ridge * centre - scores - diagonal * coef
            up, down = slopes(shape, coef, grad)
            free, figures = survey(up, down, coef, flat.cost, self.starts, flat.fit_intercept)
            values = flat.row_duals(coef) - (coef * scores + ridge * (coef - centre) ** 2) / 2
            values = self._sums(values)
            done, tol = goals(flat, accuracy, values, figures, count)
            live = ~done & (stalls <= 2) & ~standstill.reached(values, figures[0])
            if not live.any():
                break
            margin = np.where(sizes <= _WHOLE, np.inf, _NEAR * figures[0])
            chosen = free | (np.maximum(up, down) >= -np.repeat(margin, sizes))
            # Problems that need most of the same rows take them all, and share one block.
            is_whole = self.shared is not None and chosen[np.repeat(live, sizes)].mean() > 0.5
            improve = self._improve_on_one_block if is_whole else self._improve
            rows = np.flatnonzero((chosen | is_whole) & np.repeat(live, sizes))
            tol = np.where(sizes <= TINY, np.minimum(tol, 1e-10 * flat.unit), 0.9 * tol)
            moved = coef[rows]
            stalls += improve(weights, rows, diagonal[rows], moved, grad[rows], tol)
            change = np.zeros(len(coef))
            change[rows], coef[rows] = moved - coef[rows], moved
            stalls[self._sums(np.abs(change)) == 0] = np.inf
            products += self._products(change)
        return self._iterates(products, weights, coef, values, figures[1])

    def _improve(
        self, weights: Array, rows: Array, diagonal: Array, coef: Array, grad: Array, tol: Array
    ) -> Array:
        """SMO on each problem's block of `rows`, in place. Returns which of them stalled."""
        starts, part = rows.searchsorted(self.starts), self.flat.take(rows)
        sizes = np.diff(starts)
        blocks = self.gram.combine_each(weights, part.rows, starts)
        shape, steps = part.separable, burst_lengths(sizes)
        paired, corners = part.fit_intercept, offsets(sizes**2)
        stalled = ~smo(blocks, starts, diagonal, shape, paired, coef, grad, tol, steps)
        for k in np.flatnonzero(stalled):  # these crawl, and need Newton's steps
            own = slice(starts[k], starts[k + 1])
            block = blocks[corners[k] : corners[k + 1]].reshape(sizes[k], -1)
            problem = self.flat.take(rows[own])
            stalled[k] = not solve_block(
                block, diagonal[own], problem, coef[own], grad[own], tol[k]
            )
        return stalled

    def _shared_block(self, weights: Array) -> Array:
        assert self.shared is not None
        if self._last is None or self._last[0] is not weights:
            self._last = weights, self.shared.combine(weights, np.arange(self.shared.n_rows))
        return self._last[1]

    def _improve_on_one_block(
        self, weights: Array, rows: Array, diagonal: Array, coef: Array, grad: Array, tol: Array
    ) -> Array:
        """Do as `_improve`, for `rows` that are all those of some problems."""
        block, stalled = self._shared_block(weights), np.zeros(len(self.problems), dtype=bool)
        for own in chunks(len(rows), len(block)):
            k = rows[own.start] // len(block)
            arrays = diagonal[own], self.problems[k], coef[own], grad[own]
            stalled[k] = not solve_block(block, *arrays, tol[k])
        return stalled

    def curvature(self, iterates: list, weights: Array, ridges: list, kernels: Array) -> Array:
        """From a sample of the problems, spread over their sizes."""
        sizes = [p.importance * x.penalty for p, x in zip(self.problems, iterates, strict=True)]
        chosen, roots = np.argsort(sizes)[evenly_spaced(len(sizes), self.n_sampled)], []
        for k in chosen:
            machine = DualMachine(self.gram, self.problems[k])
            if self._last is not None and self._last[0] is weights:
                machine.keep_block(*self._last)
            root = machine.curvature(iterates[k], weights, ridges[k], kernels)
            roots.append(np.sqrt(machine.problem.importance) * root)
        return np.vstack(roots) * np.sqrt(len(sizes) / len(chosen))

    def spans(self, iterates: list, weights: Array, responses: list) -> tuple[list[Array], bool]:
        """Problems with equally many support vectors are stacked, if those are few."""
        flat, response = self.flat, np.hstack(responses)
        coef = np.concatenate([iterate.coef for iterate in iterates])
        support, free = np.flatnonzero(coef), flat.free(coef)
        curvatures, spans = np.zeros(len(coef)) + flat.curvature(coef), np.zeros(len(coef))
        starts = support.searchsorted(self.starts)
        sizes = np.diff(starts)
        stacked = (sizes <= LIMITS.max_stacked_rows) & (self._sums(free.astype(int)) >= 2)
        for size in np.unique(sizes[stacked]):
            members = np.flatnonzero(stacked & (sizes == size))
            rows = support[starts[members, None] + np.arange(size)]
            ends = size * np.arange(len(members) + 1)
            kernels = self.gram.combine_each(weights, flat.rows[rows.ravel()], ends)
            own = response[:, rows].transpose(1, 0, 2)
            kernels = kernels.reshape(-1, size, size) + own.transpose(0, 2, 1) @ own
            try:
                spans[rows] = stacked_spans(kernels, free[rows], curvatures[rows], flat)
            except np.linalg.LinAlgError:  # an indefinite kernel, which needs more jitter
                stacked[members] = False
        exact = True
        for k in np.flatnonzero(~stacked):
            machine = DualMachine(self.gram, self.problems[k])
            spans[self.parts[k]], whole = machine.spans(iterates[k], weights, responses[k])
            exact = exact and whole
        return [spans[part] for part in self.parts], exact
