"""Many small kernel machines at fixed weights, as one computation.

One class against another makes thousands of problems of a few dozen rows, on which the interpreter
would take all the time. Here their rows lie end to end in flat arrays. The method is that of
`dual_machine.py`, and each of its stages is one call for all the problems.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from .._gram import Gram
from .._utils.arrays import Array, chunks, offsets, spread
from .._utils.limits import LIMITS
from .block import burst_lengths, solve_block
from .dual_machine import (
    MAX_ROUNDS,
    TINY,
    DualMachine,
    Standstill,
    first_coef,
    goals,
    proximal_ridge,
)
from .problem import Problem
from .records import Accuracy, Iterate
from .smo import slopes, smo
from .span import stacked_spans
from .working_set import survey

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
        some = spread(len(self.problems), 2)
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
        chosen, roots = np.argsort(sizes)[spread(len(sizes), self.n_sampled)], []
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
