"""The bound from the count of support vectors. doc/proofs_support.rst derives it.

An SVM with few support vectors must predict well, but only if it is exact, and its kernel was fixed
beforehand. So the count is that of a *reference*: an exact, unweighted SVM at C = 1, whose kernel
weights are the fit's own, rounded to a *lattice* of the values 2^(i / steps). If the fitted
function is within 1 of the reference everywhere, then it can err only on a row that would become
one of the reference's support vectors. The choice of the reference has a *penalty*, a number that
is added to ln(1 / delta).

The reference is solved only to a duality gap. Everything that is read from it allows for that gap,
so the bound is true however well the solver did.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import gammaln

from .._fit.fit import Fit
from .._persistence import stored
from .._solvers.losses import Hinge
from .._solvers.newton import inner_solver
from .._solvers.problem import Accuracy, Iterate, Problem, Solution
from .._utils.arrays import Array, inner
from ..bounds._binomial import compression_limit
from ..bounds._complexity import log_binomial
from ..bounds._fit_report import Terms
from ..kernels._widths import index_length, lattice_index, lattice_width

# Each lattice's number of steps to a doubling of a weight.
_LATTICES = [2**k for k in range(1, 13)]
# The share of delta for each of two unusual forms of reference: one with no intercept, and one with
# separate kernel weights for each problem. The usual form gets the rest.
_UNUSUAL_SHARE = 0.1
# The proof needs a distance of at most 1. The rest is room for rounding.
_MAX_DISTANCE = 0.999
# Trying a lattice costs about one step of the fit. So a lattice is tried only if its predicted
# distance from the fit, which is often too high, is at most the first figure. The second is the
# most lattices that are tried.
_MAX_PREDICTED_DISTANCE, _MAX_TRIES = 2.5, 5
# No reference is solved for a bound that would be above this.
_MAX_USEFUL_BOUND = 0.995
# A try starts with a rough solve, to this violation of the optimality conditions, which is enough
# to reject a lattice. Only a try that passes is solved precisely.
_ROUGH_VIOLATION = 3e-3
# The precise solve aims at scores this near to the exact ones. Rows this near to the margin must be
# counted as possible support vectors, so a tenth of this value makes the bound 0.7% tighter on
# average. But that value, with no rough solves, takes 2.8 times as long on 2,500 rows whose kernel
# values are computed on demand.
_WANTED_SLACK = 2e-3
# The rounding error of a duality gap, relative to the sums in it.
_GAP_ROUNDING = 1e-14


@stored("support_bound")
@dataclass(frozen=True)
class SupportBound:
    """The numbers from which the support-vector bound follows at any confidence."""

    n_rows: int
    n_counted: int  # It is at least the number of the exact SVMs' support vectors.
    description_length: float  # This is the penalty for the choice of those SVMs.

    def terms(self, nats: float) -> Terms:
        """Split the bound into the share of support vectors, and an allowance for sampling error.

        `nats` is ln(1 / delta).
        """
        limit = compression_limit(self.n_counted, self.n_rows, nats + self.description_length)
        share = self.n_counted / self.n_rows
        return {"support vectors": share, "confidence": limit - share}


def support_bound(fit: Fit, rows: Array, penalty: float) -> tuple[SupportBound | None, str | None]:
    """Bound a classifier's error rate by the support vectors of exact SVMs that are close to it.

    Return (bound, None), or (None, a clause that says why the bound does not apply). `rows` are the
    rows that count as independent, as positions among the distinct ones. `penalty` is added to ln(1
    / delta) for whatever about the kernels was chosen on the rows.

    This is a sample compression bound. It needs an exactly solved SVM whose kernel comes from a
    list fixed beforehand, and the fit is not one. So for each set of fitted kernel weights,
    `Reference` looks for such an SVM whose scores are within 1 of the fit's. A row counts once if
    it may be a support vector of any of those SVMs, so one bound covers all the classes.
    """
    copies = np.bincount(fit.sample.inverse)  # Each distinct row was given this many times.
    if cause := _why_no_plain_svm(fit, copies):
        return None, cause
    penalty += _form_penalty(fit) + _copies_penalty(copies, np.bincount(rows))
    if _least_possible_bound(fit, rows, penalty) > _MAX_USEFUL_BOUND:
        return None, "nearly every row is a support vector, or too many kernels have weight"
    is_counted = np.zeros(len(copies), dtype=bool)
    for solution in fit.solutions:
        nearest = Reference(fit, solution, copies).find_near()
        if nearest is None:
            return None, "no exact SVM was found near enough to the fit. Try a smaller tol or C"
        is_counted |= nearest[0]
        penalty += nearest[1]
    n_counted = int(is_counted[rows].sum())
    if not np.isfinite(fit.sample.views.kernel.supremum):
        # The proof then limits each kernel by its largest diagonal, and counts that row too.
        n_counted += int(fit.weights.any(axis=0).sum())
    return SupportBound(len(rows), min(n_counted, len(rows)), float(penalty)), None


def _why_no_plain_svm(fit: Fit, copies: Array) -> str | None:
    """Return a clause on why the support-vector bound does not apply to this fit, or None.

    The bound compares the fit with an unweighted SVM that has the hinge loss, exact kernels and
    non-negative kernel weights. Any other kind of fit would be too far from that SVM. `copies` says
    how many times each distinct row was given.
    """
    if fit.problems[0].smooth:
        return "it needs the hinge loss"
    if fit.params.approximation_rank is not None:
        return "it needs exact kernels, and no approximation"
    for solution in fit.solutions:
        if not (solution.weights >= 0).all() or not solution.weights.any():
            return "it needs kernel weights that are positive"
        # A distinct row's cost is C times the total weight of its copies.
        Cs = np.concatenate([problem.cost / copies[problem.rows] for problem in solution.problems])
        # The reference has every row. A class with no weight would be in no problem, and uncounted.
        if not fit.sample.weights.all() or np.ptp(Cs) > 1e-9 * Cs.max():
            return "it needs one C and equal weights for all the rows"
    return None


def _form_penalty(fit: Fit) -> float:
    """Return what the support-vector bound adds to ln(1 / delta) for the form of the SVMs.

    The form is whether they have an intercept, whether the binary problems share their kernel
    weights, and which kernels have weight. Each of the first two adds minus the logarithm of the
    share of delta that its answer gets. Using k of M kernels adds ln M for the number k, and ln
    C(M, k) for the subset.
    """
    is_unusual = np.array([not fit.problems[0].fit_intercept, len(fit.solutions) > 1])
    n_kernels = fit.sample.gram.n_kernels
    n_used = np.array([np.count_nonzero(solution.weights) for solution in fit.solutions])
    for_kernels = np.sum(np.log(n_kernels) + log_binomial(n_kernels, n_used))
    return for_kernels - np.log(np.where(is_unusual, _UNUSUAL_SHARE, 1 - _UNUSUAL_SHARE)).sum()


def _copies_penalty(copies: Array, n_real: Array) -> float:
    """Return what the bound adds to ln(1 / delta) if resampling has repeated the rows unevenly.

    Each distinct row was given `copies` times, of which `n_real` are independent observations. So
    each observation is listed copies / n_real times. The proof needs those multiplicities to be
    independent, and in a resample of fixed size they are not. The penalty makes up for that: it is
    minus the logarithm of the multinomial chance that independent multiplicities would have exactly
    the observed frequencies. It is 0 if they are all equal.
    """
    frequencies = np.bincount(np.unique(copies / n_real, return_inverse=True)[1], n_real)
    n = frequencies.sum()
    return gammaln(frequencies + 1).sum() - gammaln(n + 1) - frequencies @ np.log(frequencies / n)


def _lattice_penalty(indices: Array, steps: int) -> float:
    """Return what the bound adds to ln(1 / delta) for choosing the weights 2^(indices / steps).

    These are kernel weights. The three terms are for the choice of `steps` from `_LATTICES`, for
    each weight's whole power of two, `indices // steps`, and for each remainder, `indices % steps`.
    """
    return np.log(len(_LATTICES)) + index_length(indices // steps) + len(indices) * np.log(steps)


def _least_possible_bound(fit: Fit, rows: Array, penalty: float) -> float:
    """Predict the lowest value of the support-vector bound, to skip its solves if it is useless.

    The prediction is optimistic. It counts the fit's own support vectors among the independent
    `rows`, takes delta as 1, and adds to `penalty` only the smallest penalty that any choice of
    rounded kernel weights can have.
    """
    is_support = np.zeros(fit.gram.n_rows, dtype=bool)
    is_support[np.concatenate([f.rows[f.coef != 0] for f in fit.functions])] = True
    for solution in fit.solutions:
        penalty += _lattice_penalty(np.zeros(np.count_nonzero(solution.weights)), _LATTICES[0])
    return compression_limit(is_support[rows].sum(), len(rows), penalty)


class Reference:
    """The exact SVMs g with which one fitted solution f is compared, to count support vectors.

    There is one for each choice of positive kernel weights t: the SVM at C = 1 on the kernel
    sum_m t_m K_m, in each of the solution's problems. Only the kernels that f uses take part,
    unscaled. `copies` says how many times each distinct row was given, and is its weight in the
    loss.
    """

    def __init__(self, fit: Fit, solution: Solution, copies: Array) -> None:
        used = np.flatnonzero(solution.weights)
        self.fitted = solution
        self.gram = fit.sample.gram.select(fit.usable[used]).for_repeated_use()
        self.weights = solution.weights[used] / fit.scales[fit.usable[used]]  # f has these weights.
        # R_m >= K_m(x, x) is the kernels' supremum if that is finite, and otherwise the largest
        # diagonal entry on these rows.
        self.max_diagonals = np.full(len(used), fit.sample.views.kernel.supremum)
        if not np.isfinite(self.max_diagonals).all():
            self.max_diagonals = self.gram.diagonals.max(axis=1)
        self.problems: list[Problem] = [
            Hinge(problem.rows, problem.target, 1.0 * copies[problem.rows], problem.fit_intercept)
            for problem in solution.problems
        ]
        self.solver = inner_solver(self.gram, self.problems)

        # An SVM at C on the kernel K equals the SVM at 1 on C * K, with coefficients divided by C.
        C = solution.problems[0].cost[0] / self.problems[0].cost[0]
        pairs = zip(self.problems, solution.iterates, strict=True)
        largest = max((np.abs(iterate.coef) / problem.cost).max() for problem, iterate in pairs)
        # If no coefficient is near its limit, a smaller C gives the same SVM, and the rounding of
        # the weights matters less. That tightens the bound by 17% on separable classes.
        self.is_hard_margin = 0 < 2 * largest < C
        C = 2 * largest if self.is_hard_margin else C
        self.unrounded = C * self.weights  # At this t, g would equal an exactly solved f.
        guesses = [replace(iterate, coef=iterate.coef / C) for iterate in solution.iterates]
        self.start = self.solver.start(self.unrounded, guesses)

        # Kernel m adds at most |f_m| sqrt(R_m) to a score of f. `squares` are the largest |f_m|^2.
        squares = np.max([iterate.norms[used] for iterate in solution.iterates], axis=0)
        squares = np.maximum(squares, 0) * solution.weights[used] * self.weights
        self.max_scores = np.sqrt(squares * self.max_diagonals)

    def find_near(self) -> tuple[Array, float] | None:
        """Round the fit's kernel weights ever more finely, until their exact SVM is near the fit.

        The proof needs the two functions' scores to differ by at most 1 everywhere. The weights are
        rounded to the lattice of powers 2^(i / steps), and coarse lattices are tried first, because
        they add less to ln(1 / delta). Return a mask of the rows that may be that SVM's support
        vectors, and that penalty; or None if no SVM is near enough.
        """
        tried: list[Array] = []
        correction = 1.0  # The last try's actual distance / its predicted distance.
        for steps in _LATTICES:
            indices = lattice_index(self.unrounded, steps)
            t = lattice_width(indices, steps)
            predicted = self._predicted_distance(t)
            is_repeat = any((t == other).all() for other in tried)  # Each lattice holds the last.
            if is_repeat or correction * predicted > _MAX_PREDICTED_DISTANCE:
                continue
            rough = self._solve(t, self.start, _ROUGH_VIOLATION)
            distance = np.max([self._distance(k, t, iterate) for k, iterate in enumerate(rough)])
            if distance < _MAX_DISTANCE:
                proved_distance, is_counted = self.compare(t, rough)
                if proved_distance < _MAX_DISTANCE:
                    return is_counted, _lattice_penalty(indices, steps)
            tried.append(t)
            # With a prediction of 0 the rounding is not at fault, so no finer lattice would help.
            if len(tried) == _MAX_TRIES or not predicted > 0:
                break
            correction = min(distance / predicted, 10)
        return None

    def _predicted_distance(self, t: Array) -> float:
        """Guess max |f(x) - g(x)|, for the fitted f and the SVM g on the kernel weights t.

        It needs no solve, and serves to skip roundings of the weights that are too coarse. The
        guess is sum_m s_m |ln(t_m / unrounded_m)|, where s_m is the most that kernel m adds to a
        score of f: changing a weight by 1% moves that kernel's part of f by about 1%.
        """
        changes = np.log(t / self.unrounded)
        if self.is_hard_margin and self.max_scores.any():  # Then only the weights' ratios matter.
            changes -= np.average(changes, weights=self.max_scores)
        return float(self.max_scores @ np.abs(changes))

    def _solve(self, t: Array, start: list[Iterate], violation: float) -> list[Iterate]:
        """Solve each problem's SVM on the kernel weights t, to a KKT violation of `violation`."""
        return self.solver.solve(t, start, Accuracy(share=1.0, slope=violation, strict=True))

    def _distance(self, k: int, t: Array, iterate: Iterate) -> float:
        """Bound |f(x) - g(x)| in problem k, for the fitted f and the SVM g that `iterate` holds.

        g has the kernel weights t, and f_m and g_m are the two functions' parts in kernel m. By
        Cauchy-Schwarz the bound is sum_m |f_m - g_m| sqrt(R_m), plus the difference of the
        intercepts. It holds for any x with K_m(x, x) <= R_m, where R is `max_diagonals`.
        """
        fitted = self.fitted.iterates[k]
        assert fitted.parts is not None and iterate.parts is not None
        # `coef` are the coefficients of each f_m - g_m, and `parts` hold the values of f_m and g_m
        # on the rows. Coefficients times values give the squared norm |f_m - g_m|^2.
        coef = self.weights[:, None] * fitted.coef - t[:, None] * iterate.coef
        squares = np.abs(inner(coef, fitted.parts - iterate.parts))
        offset = self.fitted.intercepts[k] - least_intercept(self.problems[k], iterate.scores)
        return np.sqrt(squares * self.max_diagonals).sum() + abs(offset)

    def compare(self, t: Array, start: list[Iterate]) -> tuple[float, Array]:
        """Solve the SVM on the kernel weights t precisely, and compare it with the fitted f.

        `start` is a rough solution. Both results are about the exact SVM g, and so include a slack
        for the solver's error, which comes from the duality gap. The first is an upper bound on
        |f(x) - g(x)| over all the problems. The second is a mask that includes every row whose
        margin under g is at most 1, and so every support vector of g.
        """
        max_diagonal = t @ self.max_diagonals
        n_support = max(np.count_nonzero(iterate.coef) for iterate in start)
        # The slack is sqrt(gap * max_diagonal), and the duality gap is about a tenth of the worst
        # violation of the optimality conditions for each support vector. Solve for that violation.
        violation = _WANTED_SLACK**2 / (max_diagonal * max(n_support / 10, 1))
        iterates = self._solve(t, start, violation)
        is_counted = np.zeros(self.gram.n_rows, dtype=bool)
        distances = []
        for k, (problem, iterate) in enumerate(zip(self.problems, iterates, strict=True)):
            margins = problem.target * (iterate.scores + least_intercept(problem, iterate.scores))
            # The exact scores are within this, and the exact intercept is within as much again.
            slack = _weight_error(problem, iterate.coef, margins, max_diagonal) * max_diagonal**0.5
            slack *= 2 if problem.fit_intercept else 1
            is_counted[problem.rows[~(margins > 1 + slack)]] = True  # A NaN margin counts too.
            distances.append(self._distance(k, t, iterate) + slack)
        return float(np.max(distances)), is_counted


def least_intercept(problem: Problem, scores: Array) -> float:
    """Return the intercept nearest to 0 among those that minimise the hinge loss of these scores.

    The minimisers form an interval, and the proof needs a rule that picks one. As a function of the
    intercept, a row's loss has a kink at `target - scores`. Left of all the kinks the total loss
    has the slope -n_positive, the total cost of the positive rows. Each kink raises the slope by
    its row's cost, which is a whole number. So, counting each kink that many times, the slope is 0
    between the n_positive-th kink and the next.
    """
    if not problem.fit_intercept:
        return 0.0
    kinks = problem.target - scores
    order = kinks.argsort()
    n_positive = problem.cost[problem.target > 0].sum()
    places = problem.cost[order].cumsum().searchsorted([n_positive, n_positive + 1])
    low, high = kinks[order[places]]
    return float(min(max(low, 0.0), high))


def _weight_error(problem: Problem, coef: Array, margins: Array, max_diagonal: float) -> float:
    """Bound |w - w*|, the distance between a solver's SVM weight vector and the exact one.

    `coef` are the solver's dual coefficients y_i alpha_i, `margins` are its y_i g(x_i), and K(x, x)
    <= `max_diagonal`. The objective is strongly convex, so the distance is at most sqrt(duality
    gap). With an intercept the coefficients should sum to 0, and sqrt(max_diagonal) |sum(coef)| is
    added in case they do not. The result is infinite if an alpha_i is outside [0, cost_i], since
    the gap then proves nothing.
    """
    alphas = problem.target * coef
    if not ((alphas >= 0).all() and (alphas <= problem.cost).all()):
        return np.inf
    gaps = problem.cost * np.maximum(1 - margins, 0) - alphas * (1 - margins)
    gap = gaps.sum() + _GAP_ROUNDING * (max_diagonal * alphas.sum() + len(coef))
    imbalance = abs(coef.sum()) if problem.fit_intercept else 0.0
    return float(np.sqrt(gap) + np.sqrt(max_diagonal) * imbalance)
