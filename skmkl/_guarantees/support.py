"""The bound from the count of support vectors. doc/proofs_support.rst derives it.

The count is that of a *reference*: an exact, unweighted SVM at C = 1, whose kernel weights are the
fit's own, rounded to a lattice. If the fitted function is within 1 of the reference everywhere,
then it can err only on a row that would become one of the reference's support vectors.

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
from .._solvers.problem import Accuracy, Problem, Solution
from .._utils.arrays import Array, inner
from ..bounds._binomial import compression_limit
from ..bounds._complexity import log_binomial
from ..bounds._fit_report import Terms
from ..kernels._widths import index_length, lattice_index, lattice_width

# Each lattice's number of steps to a doubling of a weight.
_LATTICES = [2**k for k in range(1, 13)]
# The share of delta for a reference with no intercept, and for one with weights for each problem.
_UNUSUAL_SHARE = 0.1
# The proof needs a distance of at most 1. The rest is room for rounding.
_MAX_DISTANCE = 0.999
# Each try costs about one step of the fit. So a lattice is tried only if its predicted distance,
# which is often too high, is below the first figure, and only so many are tried.
_MAX_PREDICTED_DISTANCE, _MAX_TRIES = 2.5, 5
# No reference is solved for a bound that would be above this.
_MAX_USEFUL_BOUND = 0.995
# The solver aims at scores this near to the exact ones. Rows so near the margin count needlessly:
# at ten times this, the bound is 0.7% looser on average and only a tenth quicker to compute.
_WANTED_SLACK = 2e-4
# The rounding error of a duality gap, relative to the sums in it.
_GAP_ROUNDING = 1e-14


@stored("support_bound")
@dataclass(frozen=True)
class SupportBound:
    """The numbers from which the support bound follows at any confidence."""

    n_rows: int
    n_counted: int  # at least the number of the references' support vectors
    description_length: float  # the penalty for the choice of the references

    def terms(self, nats: float) -> Terms:
        """Return the terms of the bound, where `nats` is ln(1 / delta)."""
        limit = compression_limit(self.n_counted, self.n_rows, nats + self.description_length)
        share = self.n_counted / self.n_rows
        return {"support vectors": share, "confidence": limit - share}


def support_bound(fit: Fit, rows: Array, penalty: float) -> tuple[SupportBound | None, str | None]:
    """Return the bound; or None, with a clause that says why it does not apply.

    `rows` are the independent rows, as positions among the distinct ones. `penalty` is that of the
    bank of kernels.
    """
    copies = np.bincount(fit.sample.inverse)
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
        n_counted += int(fit.weights.any(axis=0).sum())  # each kernel's row of largest diagonal
    return SupportBound(len(rows), min(n_counted, len(rows)), float(penalty)), None


def _why_no_plain_svm(fit: Fit, copies: Array) -> str | None:
    """Say why the fit is no plain SVM, if it is none. Only a plain SVM is near a reference."""
    if fit.problems[0].smooth:
        return "it needs the hinge loss"
    if fit.params.approximation_rank is not None:
        return "it needs exact kernels, and no approximation"
    for solution in fit.solutions:
        if not (solution.weights >= 0).all() or not solution.weights.any():
            return "it needs kernel weights that are positive"
        Cs = np.concatenate([problem.cost / copies[problem.rows] for problem in solution.problems])
        # The reference has every row. A class with no weight would be in no problem, and uncounted.
        if not fit.sample.weights.all() or np.ptp(Cs) > 1e-9 * Cs.max():
            return "it needs one C and equal weights for all the rows"
    return None


def _form_penalty(fit: Fit) -> float:
    """Return the penalty for the intercept, the sharing of weights, and the set of kernels used."""
    is_unusual = np.array([not fit.problems[0].fit_intercept, len(fit.solutions) > 1])
    n_kernels = fit.sample.gram.n_kernels
    n_used = np.array([np.count_nonzero(solution.weights) for solution in fit.solutions])
    for_kernels = np.sum(np.log(n_kernels) + log_binomial(n_kernels, n_used))
    return for_kernels - np.log(np.where(is_unusual, _UNUSUAL_SHARE, 1 - _UNUSUAL_SHARE)).sum()


def _copies_penalty(copies: Array, draws: Array) -> float:
    """Return the penalty for treating the draws' numbers of copies as independent of each other.

    Each distinct row has `copies`, of which `draws` are independent. The penalty is minus the log
    of the chance that independent numbers would have exactly the observed frequencies. It is 0 if
    every draw has as many copies as every other.
    """
    frequencies = np.bincount(np.unique(copies / draws, return_inverse=True)[1], draws)
    n = frequencies.sum()
    return gammaln(frequencies + 1).sum() - gammaln(n + 1) - frequencies @ np.log(frequencies / n)


def _lattice_penalty(indices: Array, steps: int) -> float:
    """Return the penalty for a lattice, and for each weight's power of two and step on it."""
    return np.log(len(_LATTICES)) + index_length(indices // steps) + len(indices) * np.log(steps)


def _least_possible_bound(fit: Fit, rows: Array, penalty: float) -> float:
    """Return the bound that the fit's own support vectors would give at the least penalty."""
    is_support = np.zeros(fit.gram.n_rows, dtype=bool)
    for problem, iterate in zip(fit.problems, fit.iterates, strict=True):
        is_support[problem.rows[iterate.coef != 0]] = True
    for solution in fit.solutions:
        penalty += _lattice_penalty(np.zeros(np.count_nonzero(solution.weights)), _LATTICES[0])
    return compression_limit(is_support[rows].sum(), len(rows), penalty)


class Reference:
    """The references for the problems of one solution f, on any positive weights t.

    `copies` counts each distinct row's copies. Only the kernels that f uses take part, unscaled.
    """

    def __init__(self, fit: Fit, solution: Solution, copies: Array) -> None:
        used = np.flatnonzero(solution.weights)
        self.fitted = solution
        self.gram = fit.sample.gram.select(fit.usable[used]).for_repeated_use()
        self.weights = solution.weights[used] / fit.scales[fit.usable[used]]  # of f
        self.max_diagonals = np.full(len(used), fit.sample.views.kernel.supremum)  # R_m
        if not np.isfinite(self.max_diagonals).all():
            self.max_diagonals = self.gram.diagonals.max(axis=1)
        self.problems: list[Problem] = [
            Hinge(problem.rows, problem.target, 1.0 * copies[problem.rows], problem.fit_intercept)
            for problem in solution.problems
        ]
        self.solver = inner_solver(self.gram, self.problems)

        C = solution.problems[0].cost[0] / self.problems[0].cost[0]
        pairs = zip(self.problems, solution.iterates, strict=True)
        largest = max((np.abs(iterate.coef) / problem.cost).max() for problem, iterate in pairs)
        # If no coefficient is near its limit, a smaller C gives the same SVM, and the rounding of
        # the weights matters less. That tightens the bound by 17% on separable classes.
        C = min(C, 2 * largest or C)
        self.unrounded = C * self.weights  # the t whose reference an exact fit would be
        guesses = [replace(iterate, coef=iterate.coef / C) for iterate in solution.iterates]
        self.start = self.solver.start(self.unrounded, guesses)

        # The most that each kernel adds to a score of f, |f_m| sqrt(R_m).
        squares = np.max([iterate.norms[used] for iterate in solution.iterates], axis=0)
        squares = np.maximum(squares, 0) * solution.weights[used] * self.weights
        self.max_scores = np.sqrt(squares * self.max_diagonals)

    def find_near(self) -> tuple[Array, float] | None:
        """Find the coarsest lattice whose reference is within 1 of f.

        Return the mask of the rows that it counts, and its penalty; or None if there is none.
        """
        n_tries = 0
        for steps in _LATTICES:
            indices = lattice_index(self.unrounded, steps)
            t = lattice_width(indices, steps)
            # A relative change of a weight moves f by about that share of the kernel's scores.
            predicted = self.max_scores @ np.abs(np.log(t / self.unrounded))
            if predicted <= _MAX_PREDICTED_DISTANCE and n_tries < _MAX_TRIES:
                n_tries += 1
                distance, is_counted = self.compare(t)
                if distance < _MAX_DISTANCE:
                    return is_counted, _lattice_penalty(indices, steps)
        return None

    def compare(self, t: Array) -> tuple[float, Array]:
        """Solve the reference g for the weights t, and return what is proved of the exact one.

        That is an upper limit on |f(x) - g(x)| in every problem, wherever the diagonals are within
        `max_diagonals`; and a mask of the rows, which holds all whose margin is at most 1.
        """
        max_diagonal = t @ self.max_diagonals
        n_support = max(np.count_nonzero(iterate.coef) for iterate in self.start)
        # The gap is about a tenth of the worst violation for each support vector.
        violation = _WANTED_SLACK**2 / (max_diagonal * max(n_support / 10, 1))
        accuracy = Accuracy(share=1.0, slope=violation, strict=True)
        iterates = self.solver.solve(t, self.start, accuracy)
        is_counted = np.zeros(self.gram.n_rows, dtype=bool)
        distances = []
        for k, (problem, iterate) in enumerate(zip(self.problems, iterates, strict=True)):
            intercept = least_intercept(problem, iterate.scores)
            margins = problem.target * (iterate.scores + intercept)
            # The exact scores are within this, and the exact intercept is within as much again.
            slack = _weight_error(problem, iterate.coef, margins, max_diagonal) * max_diagonal**0.5
            slack *= 2 if problem.fit_intercept else 1
            is_counted[problem.rows[~(margins > 1 + slack)]] = True

            fitted = self.fitted.iterates[k]
            assert fitted.parts is not None and iterate.parts is not None
            coef = self.weights[:, None] * fitted.coef - t[:, None] * iterate.coef
            squares = np.abs(inner(coef, fitted.parts - iterate.parts))  # |f_m - g_m|^2
            distance = np.sqrt(squares * self.max_diagonals).sum()
            distances.append(distance + abs(self.fitted.intercepts[k] - intercept) + slack)
        return float(np.max(distances)), is_counted


def least_intercept(problem: Problem, scores: Array) -> float:
    """Return the intercept nearest to 0 among those that minimise the hinge loss.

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


def _weight_error(problem: Problem, coef: Array, margins: Array, max_diagonal: float) -> float:
    """Return an upper limit on the distance between the weight vector of `coef` and the exact one.

    It is the root of the duality gap, plus an allowance for coefficients that do not sum to 0. It
    is infinite if a coefficient is outside its range.
    """
    alphas = problem.target * coef
    if not ((alphas >= 0).all() and (alphas <= problem.cost).all()):
        return np.inf
    gaps = problem.cost * np.maximum(1 - margins, 0) - alphas * (1 - margins)
    gap = gaps.sum() + _GAP_ROUNDING * (max_diagonal * alphas.sum() + len(coef))
    imbalance = abs(coef.sum()) if problem.fit_intercept else 0.0
    return float(np.sqrt(gap) + np.sqrt(max_diagonal) * imbalance)
