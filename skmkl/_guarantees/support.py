"""The bound from the count of support vectors. doc/proofs_support.rst derives it.

The count is that of a reference SVM, whose kernel is the fit's own with its weights rounded to a
lattice and paid for. If the fitted function is within 1 of the reference everywhere, then it can
err only on a row that would become one of the reference's support vectors.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from .._fit.result import Fit
from .._persistence import stored
from .._solvers.records import Solution
from .._utils.arrays import Array
from ..bounds._compression import compression_limit
from ..bounds._fit_report import NOT_APPLICABLE, Terms
from ..kernels._widths import index_length, lattice_index, lattice_width
from .evidence import CountedRows
from .reference import Comparison, Reference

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
