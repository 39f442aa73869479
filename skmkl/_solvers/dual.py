"""The inner solver on exact kernels: SMO on working sets of rows.

The products K_m a are kept for every row and kernel, so the gradient at new weights needs no kernel
values. Each round picks a working set of the free rows and the worst violators, runs SMO on its
dense block, and updates the products from the coefficients that moved.

One class against another makes thousands of problems of a few dozen rows, on which the interpreter
would take all the time. So the solver takes a batch of problems, whose rows it lays end to end,
and each stage of a round is one call for all of them. A large problem is a batch of one.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from .._gram import Gram
from .._utils.arrays import Array, evenly_spaced, offsets
from .._utils.limits import LIMITS
from .problem import (
    Accuracy,
    Iterate,
    Problem,
    Spans,
    Values,
    have_same_rows,
    iterate_at,
    sampled_curvature,
)
from .smo import MAX_BLOCK, Violations, jittered_cholesky, smo, solve_block, submatrix, survey
from .smooth import iterative_root
from .spans import dual_spans, stacked_spans

# A solve takes at most this many working sets.
_MAX_ROUNDS = 500
# A problem is given up once SMO has missed its tolerance in more rounds than this.
_MAX_STALLS = 2
# A problem of at most this many rows is solved in full, at little cost. Where SMO stops would
# depend on how rounding breaks its ties, and a weighted row would not quite equal a repeated one.
_TINY = 24
# Up to this many rows, a problem is its own working set: when alone, and when in a batch.
_WHOLE_ALONE, _WHOLE_IN_BATCH = 48, 64


class DualSolver:
    """The `InnerSolver` that runs SMO, on one problem or a batch of problems that have one loss.

    The problems' rows lie end to end in `flat`, and `starts` and `slices` say where each one's are.
    An iterate's state is the products K_m a of each kernel with its coefficients, of shape
    (n_kernels, n_rows). The Hessian in the weights is estimated from `n_sampled` of the problems.
    """

    def __init__(self, gram: Gram, problems: list[Problem], n_sampled: int = 1) -> None:
        self.gram = gram
        self.problems = problems
        self.n_sampled = n_sampled
        self.sizes = np.array([len(problem.rows) for problem in problems])
        self.starts = offsets(self.sizes)
        self.slices = list(map(slice, self.starts[:-1].tolist(), self.starts[1:].tolist()))
        self.flat = _end_to_end(problems)
        # Classes against the rest all have the same rows, and so share each pass over the kernels.
        self.shared = gram.take(problems[0].rows) if have_same_rows(problems) else None
        # A working set's block, and a copy of it, must fit in the room that the cache has left.
        self.max_block = min(max(int((gram.room / 2) ** 0.5), 128), MAX_BLOCK)
        # Each row's proximal term in the dual is -ridge (a - centre)^2 / 2.
        self.centre = self.ridge = np.zeros(len(self.flat.rows))
        self._kept: tuple[Array, Array, Array] | None = None  # weights, rows, and their block

    def start(self, weights: Array, warm: Sequence[Iterate | None]) -> list[Iterate]:
        """Return starting iterates: the `warm` dual coefficients made feasible, or a cold start."""
        pairs = zip(self.problems, warm, strict=True)
        coef = np.concatenate([p.start() if x is None else p.feasible(x.coef) for p, x in pairs])
        zeros = np.zeros(len(self.problems))
        return self._iterates(weights, coef, self._products(coef), zeros, zeros)

    def centre_on(self, weights: Array, iterates: list[Iterate], gap: float, scale: float) -> None:
        """Add the proximal term -ridge (a - centre)^2 / 2 to the dual, centred on these iterates.

        On a singular kernel this makes the dual coefficients a unique, and the optimal value smooth
        in the kernel weights. A smooth loss needs no such term. For each problem,

            ridge = 0.1 * scale * gap * min(variance, 3 * unit / max|a|)

        where `variance` is the combined kernel's in feature space, and `unit` is the typical size
        of a score. The relative duality `gap` makes the term fade near the optimum.
        """
        if self.flat.smooth:
            return
        self.centre = np.concatenate([iterate.coef for iterate in iterates])
        # These are each problem's largest coefficient and largest cost.
        coef, cost = np.maximum.reduceat([np.abs(self.centre), self.flat.cost], self.starts[:-1], 1)
        # The term lets a solve move a coefficient by only about unit / ridge, which should not be
        # small beside max|a|. While all the coefficients are 0, the largest cost gives their scale.
        pace = self.flat.unit / np.where(coef > 1e-200, coef / 3, cost)
        variance = max(float(weights @ self._variances), 0)
        ridges = 0.1 * np.minimum(variance, pace) * min(max(gap, 1e-6), 1)
        self.ridge = np.repeat(scale * ridges, self.sizes)

    def solve(self, weights: Array, iterates: list[Iterate], accuracy: Accuracy) -> list[Iterate]:
        """Run SMO on one working set of rows after another, until every problem is accurate enough.

        With a the coefficients, K the combined kernel and g the loss's conjugate, each problem
        maximises g(a) - a' K a / 2 - ridge |a - centre|^2 / 2. The products K_m a with each kernel
        give its gradient, and after each round they are updated from the coefficients that moved.
        """
        coef = np.concatenate([iterate.coef for iterate in iterates])
        products = np.concatenate([iterate.state for iterate in iterates], axis=1)
        # The proximal term joins the linear and the quadratic term of g.
        linear = self.flat.linear + self.ridge * self.centre
        diagonal = self.flat.quadratic + self.ridge
        n_stalls = np.zeros(len(self.problems))
        standstill = Standstill()
        for n_rounds in range(_MAX_ROUNDS):
            scores = weights @ products
            grad = linear - scores - diagonal * coef
            violations = survey(self.flat, self.starts, coef, grad)
            squares = coef * scores + self.ridge * (coef - self.centre) ** 2
            values = self._sums(self.flat.row_duals(coef) - squares / 2)
            allowed = accuracy.share * np.abs(values)  # each problem's own duality gap
            unsolved = violations.gap > allowed
            # After the first round, SMO has met `slope` within its working set.
            if accuracy.strict or n_rounds == 0:
                unsolved |= violations.worst > accuracy.slope * self.flat.unit
            if not unsolved.any():
                break
            tols = self._tolerances(accuracy, allowed, violations)
            # A problem also stops if SMO has nothing to do, keeps failing, or no longer gains.
            unsolved &= (violations.worst > tols) & (n_stalls <= _MAX_STALLS)
            unsolved &= ~standstill.reached(values, violations.worst)
            if not unsolved.any():
                break
            rows, left_out = self._working_set(violations, unsolved)
            # SMO aims a little within the tolerance. But while rows outside the working set are far
            # from optimal, precision in it is wasted.
            tols = np.maximum(0.9 * tols, 0.1 * left_out)
            tols = np.where(self.sizes <= _TINY, np.minimum(tols, 1e-10 * self.flat.unit), tols)
            moved = coef[rows]
            n_stalls += self._improve(weights, rows, diagonal[rows], moved, grad[rows], tols)
            change = np.bincount(rows, moved - coef[rows], len(coef))
            coef[rows] = moved
            n_stalls[self._sums(np.abs(change)) == 0] = np.inf  # Rounding allows no more.
            products += self._products(change)
        return self._iterates(weights, coef, products, values, violations.gap)

    def _tolerances(self, accuracy: Accuracy, allowed: Array, violations: Violations) -> Values:
        """Return SMO's stopping tolerance, for each problem's duality gap to end near `allowed`.

        The tolerance limits the violation of the optimality (KKT) conditions: the steepest slope
        along which the dual could still rise. It is `accuracy.slope` times the typical size of a
        score, or as little as 1e-4 of that if the loss has a kink.
        """
        tol = accuracy.slope * self.flat.unit
        if self.flat.smooth:
            return tol
        # With a kink, the gap is about violation * `sensitivity`, which is the total range of the
        # free coefficients. Lowering the tolerance to match saves a third of the steps on the
        # kernel weights, at a large C.
        needed = (3 * allowed + 1e-150) / np.maximum(violations.sensitivity, 1e-150)
        return np.maximum(np.minimum(needed, tol), 1e-4 * tol)

    def _working_set(self, violations: Violations, unsolved: Array) -> tuple[Array, float]:
        """Return the rows for SMO's next round, and the largest violation among the other rows.

        `unsolved` is a mask of the problems that take part. The rows are positions among all the
        problems' rows, which lie end to end. A row violates optimality if moving its coefficient up
        or down would raise the dual.
        """
        if len(self.problems) == 1:
            return _worst_violators(violations, self.max_block)
        # Batched problems are small, so each takes its free rows, its violating rows, and the rows
        # that are within a quarter of its worst violation of violating. The smallest problems take
        # all their rows.
        margins = np.where(self.sizes <= _WHOLE_IN_BATCH, np.inf, violations.worst / 4)
        is_near = np.maximum(violations.up, violations.down) >= -np.repeat(margins, self.sizes)
        chosen, is_open = violations.free | is_near, np.repeat(unsolved, self.sizes)
        # If the problems are on the same rows and need over half of them, they take them all, and
        # share one kernel block. With ten classes against the rest, that is 10% to 30% quicker.
        takes_all = self.shared is not None and chosen[is_open].mean() > 0.5
        return np.flatnonzero((chosen | takes_all) & is_open), 0.0

    def _improve(
        self, weights: Array, rows: Array, diagonal: Array, coef: Array, grad: Array, tols: Array
    ) -> Array:
        """Run SMO on a working set, and return a mask of the problems that missed their `tols`.

        `rows` are the set's positions among all the problems' rows, which are concatenated. For
        those rows alone, `coef` has the dual coefficients, `grad` the dual's gradient, and
        `diagonal` what the loss and the proximal term add to the kernel's diagonal. `coef` is
        updated in place.
        """
        starts = rows.searchsorted(self.starts)
        sizes = starts[1:] - starts[:-1]
        missed = sizes > 0
        # Problems on the same rows skip this branch if each has all its rows or none in the working
        # set (sizes % self.sizes is then 0), because the loop below reuses one block for them all.
        if len(sizes) > 1 and (self.shared is None or (sizes % self.sizes).any()):
            # Each problem gets a block of its own, and one compiled call solves nearly all of them.
            flat = self.flat.take(rows)
            blocks = self.gram.combine_each(weights, flat.rows, starts)
            missed = ~smo(blocks, starts, diagonal, flat, coef, grad, tols)
        # The rest go one at a time to `solve_block`, which adds Newton steps to SMO.
        for k in np.flatnonzero(missed):
            cut = slice(starts[k], starts[k + 1])
            problem = self.problems[k] if sizes[k] == self.sizes[k] else self.flat.take(rows[cut])
            block = self._block(weights, problem.rows)
            reached = solve_block(block, diagonal[cut], problem, coef[cut], grad[cut], tols[k])
            missed[k] = not reached
        return missed

    def curvature(self, weights: Array, iterates: list[Iterate], kernels: Array) -> Array:
        """Return an R such that R'R is about the objective's Hessian in these kernels' weights.

        As a weight changes, only the free coefficients move: those that are at no bound.
        """

        def root(k: int) -> Array:
            """Return an R whose R'R is problem k's Hessian, U' (K + D)^-1 U, on its free rows.

            U has a column K_m a for each of the kernels K_m, where a are the coefficients. K is the
            combined kernel, and the diagonal D is the curvature of the loss's conjugate and the
            proximal term. With L L' = K + D, the root is L^-1 U. An intercept fixes the
            coefficients' sum, so the direction L^-1 1 is then projected out.
            """
            problem, coef = self.problems[k], iterates[k].coef
            free = np.flatnonzero(problem.free(coef))
            if len(free) <= problem.fit_intercept:  # With a fixed sum, one alone cannot move.
                return np.zeros((0, len(kernels)))
            diagonal = (self.ridge[self.slices[k]] + problem.curvature(coef))[free]
            products = iterates[k].state[kernels][:, free]
            if len(free) > min(LIMITS.max_factored_rows, self.max_block):
                gram = self.gram.take(problem.rows[free])
                return iterative_root(gram, weights, diagonal, products, problem.fit_intercept)
            lower = jittered_cholesky(self._block(weights, problem.rows[free]), diagonal)
            rhs = np.concatenate([np.ones((1, len(free))), products]).T
            whitened = lapack.dtrtrs(lower, rhs, lower=True)[0]
            ones, root = whitened[:, 0], whitened[:, 1:]
            return root - ones[:, None] * (problem.fit_intercept * (ones @ root) / (ones @ ones))

        return sampled_curvature(self.problems, iterates, self.n_sampled, root)

    def spans(self, weights: Array, iterates: list[Iterate], responses: list[Array]) -> Spans:
        """Return each row's span: its score's fall if it is left out, per unit of its coefficient.

        Small problems that have equally many support vectors go to `stacked_spans` together, which
        is up to 30% quicker, and the others go to `dual_spans`. Each of the `responses` is a matrix
        V, such that adding V'V to the kernel accounts for the change in the kernel weights. The
        result has an array for each problem, and a flag that is True if no span was approximated.
        """
        coef = np.concatenate([iterate.coef for iterate in iterates])
        response = np.hstack(responses)
        spans = np.zeros(len(coef))
        free, curvatures = self.flat.free(coef), self.flat.curvature(coef)
        nonzero = np.flatnonzero(coef)
        starts = nonzero.searchsorted(self.starts)
        sizes = np.diff(starts)
        is_stacked = (sizes <= LIMITS.max_stacked_rows) & (self._sums(free.astype(int)) >= 2)
        is_stacked &= len(self.problems) > 1
        for size in np.unique(sizes[is_stacked]):
            members = np.flatnonzero(is_stacked & (sizes == size))
            # These are the members' support vectors, with the shape (n_members, size).
            rows = nonzero[starts[members, None] + np.arange(size)]
            ends = size * np.arange(len(members) + 1)
            kernels = self.gram.combine_each(weights, self.flat.rows[rows.ravel()], ends)
            V = response[:, rows].transpose(1, 0, 2)
            kernels = kernels.reshape(-1, size, size) + V.transpose(0, 2, 1) @ V
            try:
                spans[rows] = stacked_spans(kernels, free[rows], curvatures[rows], self.flat)
            except np.linalg.LinAlgError:  # An indefinite kernel needs more jitter.
                is_stacked[members] = False
        is_exact = np.ones(len(self.problems), dtype=bool)
        for k in np.flatnonzero(~is_stacked):
            spans[self.slices[k]], is_exact[k] = dual_spans(
                self.gram, self.problems[k], iterates[k].coef, weights, responses[k]
            )
        return [spans[k] for k in self.slices], bool(is_exact.all())

    def _sums(self, values: Array) -> Array:
        """Return each problem's sum, for values whose last axis has all the problems' rows."""
        return np.add.reduceat(values, self.starts[:-1], axis=-1)

    def _products(self, coef: Array) -> Array:
        """Return each kernel's product with each problem's coefficients, on that problem's rows.

        `coef` has the problems' rows end to end, and the result has the shape (n_kernels,
        len(coef)).
        """
        if self.shared is None:
            return self.gram.products_of_each(self.flat.rows, self.starts, coef)
        products = self.shared.products(coef.reshape(len(self.problems), -1))
        return products.transpose(1, 0, 2).reshape(-1, len(coef))

    def _block(self, weights: Array, rows: Array) -> Array:
        """Return the combined kernel matrix on some of the Gram's rows, which must be ascending.

        The last block that was computed is cached in `_kept`, and is sliced if it covers the
        request. That saves up to a fifth of the time on thousands of rows.
        """
        # The last block serves if it is at the same weights, and has all of these rows.
        if self._kept is not None and self._kept[0] is weights:
            positions = np.minimum(self._kept[1].searchsorted(rows), len(self._kept[1]) - 1)
            if (self._kept[1][positions] == rows).all():
                return submatrix(self._kept[2], positions)
        self._kept = None  # This frees the old block first.
        self._kept = weights, rows, self.gram.combine(weights, rows)
        return self._kept[2]

    @cached_property
    def _variances(self) -> Array:
        """Each kernel's variance in feature space, which sets the size of the proximal term.

        It is the mean diagonal entry less the mean entry. A rough figure will do, so it is taken on
        about 16 rows of each of two problems.
        """
        variances = []
        for k in evenly_spaced(len(self.problems), 2):
            rows = self.problems[k].rows[:: max(self.sizes[k] // 16, 1)]
            block = self.gram.block(rows, rows)
            variances.append(np.einsum("kii->k", block) / len(rows) - block.mean(axis=(1, 2)))
        return np.mean(variances, axis=0)

    def _iterates(
        self, weights: Array, coef: Array, products: Array, values: Array, slacks: Array
    ) -> list[Iterate]:
        """Split the arrays of a batch of problems into an `Iterate` for each problem.

        The last axis of `coef` and of `products` concatenates the problems' rows. `products` has a
        row K_m a for each kernel K_m and the dual coefficients a. `values` has each problem's
        objective, and `slacks` how far that may be from its optimum. This is `iterate_at`,
        vectorised over the problems.
        """
        if len(self.problems) == 1:
            return [iterate_at(products, weights, coef, values[0], slacks[0])]
        norms = self._sums(products * coef).T.copy()
        parts = weights[weights != 0, None] * products[weights != 0]
        scores = parts.sum(axis=0)
        figures = zip(self.slices, norms @ weights / 2, norms, values, slacks, strict=True)
        return [
            Iterate(coef[k], scores[k], penalty, norm, parts[:, k], value, slack, products[:, k])
            for k, penalty, norm, value, slack in figures
        ]


def _end_to_end(problems: list[Problem]) -> Problem:
    """Join problems of one loss end to end, so that one call of a row-by-row method serves all."""
    if len(problems) == 1:
        return problems[0]
    rows = np.concatenate([problem.rows for problem in problems])
    target = np.concatenate([problem.target for problem in problems])
    cost = np.concatenate([problem.cost for problem in problems])
    return replace(problems[0], rows=rows, target=target, cost=cost)


def _worst_violators(violations: Violations, limit: int) -> tuple[Array, float]:
    """Choose one problem's working set for SMO, of at most `limit` rows.

    It has the free rows, whose coefficients are at no bound, and the rows whose coefficients would
    raise the dual most by going up, and by going down. Return the rows, and the largest such gain
    that is left out.
    """
    n_rows, n_free = len(violations.free), int(np.count_nonzero(violations.free))
    if n_rows <= _WHOLE_ALONE:
        return np.arange(n_rows), 0.0
    # All the free rows are taken, unless they would fill over three quarters of the working set.
    # They are then ranked by their gains, like the other rows.
    chosen = violations.free & (n_free <= 0.75 * limit)
    others = np.flatnonzero(~chosen)
    # At most this many rows are added for each direction, up and down. The number grows with the
    # problem, but is at most half of the places that are left in the working set.
    most = min(max(n_free // 2, n_rows // 24, 160), (limit - n_rows + len(others)) // 2)
    for gains in (violations.up[others], violations.down[others]):
        # Rows that nearly violate come too, since they often do once the others have moved.
        n_taken = min(2 * np.count_nonzero(gains > 0) + 12, most)
        chosen[others[np.argsort(-gains, kind="stable")[:n_taken]]] = True
    left_out = np.maximum(violations.up, violations.down).max(initial=0.0, where=~chosen)
    return np.flatnonzero(chosen), left_out


class Standstill:
    """Notices when rounding keeps both a problem's dual value and its violations from improving."""

    # After the first round, these have an entry for each problem.
    best_value: Values = -np.inf
    least_violation: Values = np.inf
    n_idle: Values = 0  # the latest rounds in a row that have improved neither

    def reached(self, values: Array, violations: Array) -> Array:
        """Record a round of SMO, and return a mask of the problems that have stalled.

        A problem has stalled if five successive rounds have neither raised its best dual value
        (`values`) nor lowered its least violation of the optimality conditions (`violations`).
        """
        # A gain must exceed rounding. Coefficients that swing in their last digit could otherwise
        # set a new record in every other round.
        is_idle = values <= self.best_value + 1e-14 * np.abs(values)
        is_idle &= violations >= (1 - 1e-6) * self.least_violation
        self.n_idle = (self.n_idle + 1) * is_idle
        self.best_value = np.maximum(values, self.best_value)
        self.least_violation = np.minimum(violations, self.least_violation)
        return np.greater(self.n_idle, 4)
