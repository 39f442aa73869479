"""The bound from the count of support vectors. doc/proofs_support.rst derives it.

The count is that of a reference SVM, whose kernel is the fit's own with its weights rounded to a
lattice and paid for. If the fitted function is within 1 of the reference everywhere, then it can
err only on a row that would become one of the reference's support vectors.

The reference of the support bound: an exact, unweighted SVM at C = 1, beside a fitted one.

The exact solution is known only through a duality gap. Everything that is read from it here
allows for that gap, so the figures are true however well the solver did.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import gammaln

from .._fit.fit import Fit
from .._persistence import stored
from .._solvers.losses import Hinge
from .._solvers.newton import Machines
from .._solvers.problem import Accuracy, Iterate, Problem, Solution
from .._utils.arrays import Array, inner
from ..bounds._binomial import compression_limit
from ..bounds._fit_report import NOT_APPLICABLE, Terms
from ..kernels._stationary import index_length, lattice_index, lattice_width
from .evidence import CountedRows

# The violation of the optimality conditions in a solve that only tells whether to go on.
_ROUGH = 3e-3
# How far the scores may be from the exact ones. Rows so near the margin are counted needlessly.
_WANTED_SLACK = 2e-3
_ROUNDING = 1e-14  # of a duality gap, relative to the sums in it


@dataclass(frozen=True)
class Comparison:
    """What is proved of the exact reference g, in all the problems."""

    distance: float  # an upper limit of |f(x) - g(x)|, wherever the diagonals are within `reach`
    counted: Array  # a mask of the Gram's rows, with all those whose margin is at most 1


def least_intercept(problem: Problem, scores: Array) -> float:
    """Of the intercepts that minimise the hinge loss, the one nearest to 0.

    They lie between two neighbouring order statistics of `target - scores`, with each row
    repeated as often as its cost says.
    """
    if not problem.fit_intercept:
        return 0.0
    kinks = problem.target - scores
    order = kinks.argsort()
    n_positive = problem.cost[problem.target > 0].sum()
    places = problem.cost[order].cumsum().searchsorted([n_positive, n_positive + 1])
    low, high = kinks[order[places]]
    return float(min(max(low, 0.0), high))


class Reference:
    """References for the problems of one solution f, on any positive mixture t of its kernels.

    `copies` counts each distinct row's copies. `gram` holds the unscaled kernels that have weight,
    `weights` are f's weights on them, and `reach` is an upper limit of each one's diagonal.
    """

    def __init__(self, fit: Fit, solution: Solution, copies: Array) -> None:
        used = np.flatnonzero(solution.weights)
        self.fitted = solution
        self.gram = fit.sample.gram.select(fit.usable[used]).for_repeated_use()
        self.weights = solution.weights[used] / fit.scales[fit.usable[used]]
        self.reach = np.full(len(used), fit.sample.views.kernel.supremum)
        if not np.isfinite(self.reach).all():
            self.reach = self.gram.diagonals.max(axis=1)
        self.problems: list[Problem] = [
            Hinge(own.rows, own.target, copies[own.rows].astype(float), own.fit_intercept)
            for own in solution.problems
        ]
        self.machines = Machines(self.gram, self.problems)

        first = solution.problems[0]
        C = first.cost[0] / copies[first.rows[0]]
        pairs = zip(self.problems, solution.iterates, strict=True)
        largest = max((np.abs(iterate.coef) / problem.cost).max() for problem, iterate in pairs)
        # If no coefficient is near its limit, a smaller C gives the same SVM, with less rounding.
        self._is_hard_margin = 0 < 2 * largest < C
        if self._is_hard_margin:
            C = 2 * largest
        self.unrounded = C * self.weights  # the t whose reference an exact fit would be
        guesses = [replace(iterate, coef=iterate.coef / C) for iterate in solution.iterates]
        self._guesses = self.machines.start(self.unrounded, guesses, [1.0] * len(guesses))

        # |f_m| sqrt(reach_m), the most that each kernel adds to a score.
        squares = np.max([iterate.norms[used] for iterate in solution.iterates], axis=0)
        squares = np.maximum(squares, 0) * solution.weights[used] * self.weights
        self._sizes = np.sqrt(squares * self.reach)

    def predicted_distance(self, t: Array) -> float:
        """A guess: a relative change of a weight moves f by that share of the kernel's part."""
        changes = np.log(t / self.unrounded)
        if self._is_hard_margin and self._sizes.any():  # then only the weights' ratios matter
            changes -= np.average(changes, weights=self._sizes)
        return float(self._sizes @ np.abs(changes))

    def _solve(self, t: Array, start: list[Iterate], violation: float) -> list[Iterate]:
        centres = [iterate.coef for iterate in start]
        accuracy = Accuracy(share=1.0, slope=violation, strict=True)
        return self.machines.solve(t, start, centres, [0.0] * len(start), accuracy)

    def rough(self, t: Array) -> tuple[list[Iterate], float]:
        """A quick solve, and its distance from f. That is no limit for the exact reference."""
        iterates = self._solve(t, self._guesses, _ROUGH)
        distances = [
            self._distance(k, t, iterate, least_intercept(self.problems[k], iterate.scores))
            for k, iterate in enumerate(iterates)
        ]
        return iterates, float(np.max(distances))

    def compare(self, t: Array, start: list[Iterate]) -> Comparison:
        """Finish a rough solve, and allow for what is left of its gap."""
        top = t @ self.reach
        n_support = max(np.count_nonzero(iterate.coef) for iterate in start)
        # The gap is about a tenth of the worst violation for each support vector.
        violation = _WANTED_SLACK**2 / (top * max(n_support / 10, 1))
        counted = np.zeros(self.gram.n_rows, dtype=bool)
        distances = []
        for k, iterate in enumerate(self._solve(t, start, violation)):
            problem = self.problems[k]
            intercept = least_intercept(problem, iterate.scores)
            margins = problem.target * (iterate.scores + intercept)
            # The exact scores are within this, and the exact intercept is within as much again.
            slack = np.sqrt(_gap(problem, iterate.coef, margins, top) * top)
            slack *= 2 if problem.fit_intercept else 1
            counted[problem.rows[~(margins > 1 + slack)]] = True
            distances.append(self._distance(k, t, iterate, intercept) + slack)
        return Comparison(float(np.max(distances)), counted)

    def _distance(self, k: int, t: Array, iterate: Iterate, intercept: float) -> float:
        """sum_m |f_m - g_m| sqrt(reach_m), and the intercepts' difference."""
        fitted = self.fitted.iterates[k]
        assert fitted.parts is not None and iterate.parts is not None
        coef = self.weights[:, None] * fitted.coef - t[:, None] * iterate.coef
        squares = np.abs(inner(coef, fitted.parts - iterate.parts))
        return np.sqrt(squares * self.reach).sum() + abs(self.fitted.intercepts[k] - intercept)


def _gap(problem: Problem, coef: Array, margins: Array, top: float) -> float:
    """An upper limit of the squared distance between the weights of `coef` and the exact ones.

    It is the duality gap, widened by what the coefficients' sum lacks of being 0. `top` is an upper
    limit of the kernel's diagonal. The result is infinite if a coefficient is outside its range.
    """
    alphas = problem.target * coef
    if not ((alphas >= 0).all() and (alphas <= problem.cost).all()):
        return np.inf
    gaps = problem.cost * np.maximum(1 - margins, 0) - alphas * (1 - margins)
    gap = gaps.sum() + _ROUNDING * (top * alphas.sum() + len(coef))
    imbalance = abs(coef.sum()) if problem.fit_intercept else 0.0
    return float((np.sqrt(gap) + np.sqrt(top) * imbalance) ** 2)


# The lattices' steps to an octave. The choice among them is paid for.
LATTICES = [2**k for k in range(1, 13)]
# The share of delta for a reference with no intercept, and for one with separate weights.
UNUSUAL = 0.1
# The proof needs a distance of at most 1. The rest is room for rounding.
_NEAR_ENOUGH = 0.999
# A lattice is tried if its predicted distance is below this. The prediction is often too high.
_PROMISING = 2.5
_MAX_TRIES = 5  # each costs about one step of the fit
_USELESS = 0.995  # no solve is spent on a bound that would be about so high


@stored("support_bound")
@dataclass(frozen=True)
class SupportBound:
    """Enough to state the bound at any confidence; or the `obstacle` that makes it 1."""

    n_rows: int
    n_counted: int
    description_length: float = 0.0
    obstacle: str | None = None

    def terms(self, nats: float) -> Terms:
        """`nats` is ln(1 / delta)."""
        if self.obstacle is not None:
            return {NOT_APPLICABLE: 1.0}
        limit = compression_limit(self.n_counted, self.n_rows, nats + self.description_length)
        share = self.n_counted / self.n_rows
        return {"support vectors": share, "confidence": limit - share}


def support_bound(fit: Fit, counted: CountedRows, description_length: float) -> SupportBound:
    """`description_length` pays for the bank of kernels."""
    copies, draws, n_rows = np.bincount(fit.sample.inverse), counted.counts, len(counted)

    def trivial(cause: str) -> SupportBound:
        return SupportBound(n_rows, n_rows, obstacle=f"The support bound is 1, because {cause}.")

    if cause := _obstacle(fit, copies):
        return trivial(cause)
    nats = description_length + _price_of_form(fit) + _price_of_copies(copies, draws)
    if _is_useless(fit, draws, nats):
        return trivial("nearly every row is a support vector, or too many kernels have weight")
    picked = np.zeros(len(copies), dtype=bool)
    for solution in fit.solutions:
        found = _near_reference(fit, solution, copies)
        if found is None:
            return trivial(
                "no exact SVM was found near enough to the fit. A smaller tol or C may mend that"
            )
        comparison, price = found
        picked |= comparison.counted
        nats += price
    n_counted = int(draws[picked].sum())
    if not np.isfinite(fit.sample.views.kernel.supremum):
        n_counted += int(fit.weights.any(axis=0).sum())  # each one's row of largest diagonal
    return SupportBound(n_rows, min(int(n_counted), n_rows), float(nats))


def _obstacle(fit: Fit, copies: Array) -> str | None:
    """Why the fit is no ordinary SVM, which alone is near a reference."""
    if fit.problems[0].smooth:
        return "it needs the hinge loss"
    if not fit.sample.gram.is_exact:
        return "it needs exact kernels, and no approximation"
    for solution in fit.solutions:
        if not (solution.weights >= 0).all() or not solution.weights.any():
            return "it needs kernel weights that are positive"
        costs = np.concatenate([each.cost / copies[each.rows] for each in solution.problems])
        # The reference has every row. A class with no weight would be in no problem, and uncounted.
        if not fit.sample.weights.all() or np.ptp(costs) > 1e-9 * costs.max():
            return "it needs one C and equal weights for all the rows"
    return None


def _price_of_form(fit: Fit) -> float:
    """The nats for the intercept, for shared weights, and for the kernels that have weight."""
    unusual = np.array([not fit.problems[0].fit_intercept, len(fit.solutions) > 1])
    nats = -np.log(np.where(unusual, UNUSUAL, 1 - UNUSUAL)).sum()
    n_kernels = fit.sample.gram.n_kernels
    for solution in fit.solutions:
        n_used = np.count_nonzero(solution.weights)
        log_subsets = gammaln(n_kernels + 1) - gammaln(n_used + 1) - gammaln(n_kernels - n_used + 1)
        nats += np.log(n_kernels) + log_subsets
    return float(nats)


def _price_of_copies(copies: Array, draws: Array) -> float:
    """The nats for treating the draws' numbers of copies as independent of each other.

    This is minus the log of the chance that independent numbers would have exactly the observed
    frequencies. It is 0 if every draw has as many copies as every other.
    """
    sizes = np.bincount(np.unique(copies / draws, return_inverse=True)[1], draws)
    n = sizes.sum()
    return float(gammaln(sizes + 1).sum() - gammaln(n + 1) - sizes @ np.log(sizes / n))


def lattice_price(indices: Array, steps: int) -> float:
    """The nats that name a lattice, and on it each weight's octave and its step within that."""
    return np.log(len(LATTICES)) + index_length(indices // steps) + len(indices) * np.log(steps)


def _is_useless(fit: Fit, draws: Array, nats: float) -> bool:
    """Whether the fit's own support vectors, at the least price, already give a bound of 1."""
    support = np.zeros(len(draws), dtype=bool)
    for problem, iterate in zip(fit.problems, fit.iterates, strict=True):
        support[problem.rows[iterate.coef != 0]] = True
    for solution in fit.solutions:
        nats += lattice_price(np.zeros(np.count_nonzero(solution.weights)), LATTICES[0])
    return compression_limit(draws[support].sum(), draws.sum(), nats) > _USELESS


def _near_reference(fit: Fit, solution: Solution, copies: Array) -> tuple[Comparison, float] | None:
    """A reference within 1 of the solution, from the coarsest lattice that has one; its price."""
    reference = Reference(fit, solution, copies)
    correction = 1.0  # the last distance that was found, over its prediction
    tried: list[Array] = []
    for steps in LATTICES:
        indices = lattice_index(reference.unrounded, steps)
        t = lattice_width(indices, steps)
        predicted = reference.predicted_distance(t)
        if correction * predicted > _PROMISING or any((t == other).all() for other in tried):
            continue
        iterates, distance = reference.rough(t)
        if distance < _NEAR_ENOUGH:
            comparison = reference.compare(t, iterates)
            if comparison.distance < _NEAR_ENOUGH:
                return comparison, lattice_price(indices, steps)
        tried.append(t)
        if len(tried) == _MAX_TRIES or not predicted > 0:
            break
        correction = min(distance / predicted, 10)
    return None
