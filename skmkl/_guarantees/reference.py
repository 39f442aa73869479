"""The reference of the support bound: an exact, unweighted SVM at C = 1, beside a fitted one.

The exact solution is known only through a duality gap. Everything that is read from it here
allows for that gap, so the figures are true however well the solver did.
"""

from dataclasses import dataclass, replace

import numpy as np

from .._fit.result import Fit
from .._solvers.losses import Hinge
from .._solvers.machines import Machines
from .._solvers.problem import Problem
from .._solvers.records import Accuracy, Iterate, Solution
from .._utils.arrays import Array, inner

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
