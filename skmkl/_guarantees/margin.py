"""The bounds on one binary classifier from its margins on the training rows.

Each family is computed from a `BinaryFit`. It may have several variants, and the report takes the
least of them:

- `chaos_bound`: Ying and Campbell's argument, with an intercept and the norm that the fit has.
- `corollary_4_bounds`: their margin bound as printed, which is no guarantee for such a fit.
- `pac_bayes_bounds`: one with a prior fixed beforehand, and one with a prior learned from part of
  the rows.

doc/proofs.rst derives them, and the symbols here follow it. It also lists every grid below, so a
change to one must be made there too.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
from scipy.linalg import eigh, solve_triangular
from scipy.special import ndtr

from .._fit.fit import Fit
from .._fit.tasks import Classification
from .._gram import Gram
from .._gram.scaling import measure
from .._persistence import stored
from .._solvers.losses import CLASSIFICATION_LOSSES, Hinge
from .._solvers.smo import jittered_cholesky, solve_block
from .._utils.arrays import Array, chunks, conjugate, p_norm
from .._utils.compiled import compiled
from ..bounds._binomial import kl_inverse
from ..bounds._complexity import ChaosDraws, log_binomial
from ..bounds._fit_report import Bound, Terms
from ..bounds._ying_campbell import complexity_term
from ..kernels._widths import index_length

# The terms of the chaos bound and of Corollary 4.
_TERM_NAMES = "training loss", "complexity", "confidence"
# The radii r of the chaos bound. Its confidence term has their number built in.
_CHAOS_RADII = 2 ** (np.arange(40) / 4)

# The grids of the fixed prior. With only the budget 4 the bound is up to 23% looser. Without the
# shifts it is 8% looser on 8,000 rows with landmarks. Only the radii have no penalty.
_BUDGETS = (0, 1, 2, 4, 8, 16)
_SHIFTS = np.array([0.0, 0.25, 0.5, 0.75, 1.0, 1.5])
_RADII = 2 ** (np.arange(-4, 29) / 4)

# The grids of the learned prior. With one value in place of each, the bound is on average 1.4%,
# 1.7% and 0.5% looser, and up to 16%. Without the learned prior it is 21% looser.
_PRIOR_PRECISIONS = 4.0 ** np.arange(-3, 2)
_PRIOR_STRETCHES = 2 ** (np.arange(-2, 8) / 2)
_PRIOR_SHIFTS = np.array([0.5, 1.0, 1.5, 2.0])
_PRIOR_BUDGET = 12
# This share of the rows trains the prior, up to a limit.
_PRIOR_SHARE, _MAX_PRIOR_ROWS = 0.35, 3000
# The prior's SVM need not be accurate, and its covariance is modelled on a few landmarks.
_PRIOR_TOL, _MAX_LANDMARKS = 0.02, 400
# To save time, no prior is learned for a problem that has fewer rows than this, in all or for each
# problem of the fit: the bounds of many small problems add up to more than 1 with any prior.
_MIN_ROWS, _MIN_ROWS_PER_PROBLEM = 200, 25

# A PAC-Bayes bound stores at most so many posteriors, of those that can be the best for some delta
# above exp(-_MAX_NATS).
_MAX_POSTERIORS, _MAX_NATS = 64, 25
# The normal distribution function is tabulated this far from 0, with so many steps to a unit. The
# values are raised, so that linear interpolation never falls below the function.
_TABLE_END, _TABLE_STEPS = 8, 256
_TABLE_POINTS = np.arange(-_TABLE_END * _TABLE_STEPS, _TABLE_END * _TABLE_STEPS + 2) / _TABLE_STEPS
_PHI = ndtr(_TABLE_POINTS) + 0.25 / (8 * _TABLE_STEPS**2)


@dataclass(frozen=True, eq=False)
class BinaryFit:
    """Binary problem `index` of a fit, on the independent rows that have one of its labels."""

    fit: Fit
    index: int
    gram: Gram  # every kernel of the bank, unscaled
    labels: Array  # +1 or -1
    scores: Array  # f without its intercept
    draws: ChaosDraws | None  # on exactly these rows; None if the kernels are approximated
    penalty: float  # for whatever about the kernels was chosen on the rows

    @property
    def intercept(self) -> float:
        return self.fit.intercepts[self.index]

    @cached_property
    def margins(self) -> Array:
        return self.labels * (self.scores + self.intercept)

    @cached_property
    def norms(self) -> Array:
        """The norm |f_m| in the space of each unscaled kernel."""
        norms = np.zeros(self.gram.n_kernels)
        norms[self.fit.usable] = self.fit.gram.function_norms(self.fit.functions[self.index])
        return norms

    @cached_property
    def rescalings(self) -> list[tuple[Array, float]]:
        """The divisors of the kernels that the bounds try, each with its total penalty.

        One large kernel makes a bound loose. So unless the kernels are at most 1 by their form, a
        bound is also tried with each divided by a power of two near its mean diagonal. That
        tightens the chaos bound by up to 20%.
        """
        ones = np.ones(self.gram.n_kernels)
        if self.fit.sample.views.kernel.supremum == 1:
            return [(ones, self.penalty)]
        sizes = self.gram.diagonals.mean(axis=1)
        exponents = np.round(np.log2(np.where(sizes > 0, sizes, 1)))
        penalty = self.penalty + np.log(2)
        equalised = [(2**exponents, penalty + index_length(exponents))] if exponents.any() else []
        return [(ones, penalty), *equalised]


@stored("chaos_bound")
@dataclass(frozen=True, eq=False)
class ChaosBound:
    """The numbers from which the chaos bound follows at any confidence."""

    n_rows: int
    description_length: float  # the penalty for the choices that were made on the rows
    ramps: Array  # the mean ramp loss at each radius
    cells: Array  # |j|, which says in which interval the intercept lies, at each radius
    trace: float  # the q-norm of the kernels' mean diagonals
    mean_upper: float  # the mean of |U+|_q over the draws
    second_moment: float  # v, an upper limit on the mean square of |U+|_q
    n_draws: float  # infinite if the draws were all the sign patterns

    def terms(self, nats: float) -> Terms:
        """Return the terms at the best radius, where `nats` is ln(1 / delta)."""
        n, nats = self.n_rows, nats + self.description_length
        chaos = np.sqrt(self.second_moment)
        if self.n_draws:
            allowance = np.sqrt(2 * self.second_moment * (np.log(10) + nats) / self.n_draws)
            chaos = min(chaos, self.mean_upper + allowance)
        complexity = 2 * _CHAOS_RADII * np.sqrt((self.trace + 2 * chaos) / n) + 0.5 / np.sqrt(n)
        union_penalty = np.log(60 / 0.9 * (self.cells + 1) * (self.cells + 2))
        table = np.array([self.ramps, complexity, np.sqrt(2 * (union_penalty + nats) / n)])
        table[np.isnan(table)] = np.inf
        return dict(zip(_TERM_NAMES, table[:, table.sum(axis=0).argmin()].tolist(), strict=True))


def chaos_bound(binary: BinaryFit, divisors: Array, penalty: float) -> Bound:
    """Compute the chaos bound for one of the `rescalings` of the kernels."""
    p = binary.fit.params.weighting.enclosing_p
    q, n, draws = conjugate(p), binary.gram.n_rows, binary.draws
    norm = p_norm(binary.norms * divisors**0.5, 2 - 2 / (p + 1)) or abs(binary.intercept) or 1.0
    # One sort gives the mean of clip(1 - r * margin / norm, 0, 1) for every radius r.
    margins = np.sort(np.maximum(binary.margins, 0)) / norm
    n_inside = margins.searchsorted(1 / _CHAOS_RADII)
    traces = binary.gram.diagonals.mean(axis=1) / divisors
    moments = draws.second_moments / divisors**2 if draws else traces**2 / 2
    return ChaosBound(
        n_rows=n,
        description_length=penalty,
        ramps=(n_inside - _CHAOS_RADII * np.r_[0, margins.cumsum()][n_inside]) / n,
        cells=np.minimum(np.abs(np.round(2 * _CHAOS_RADII * binary.intercept / norm)), 1e150),
        trace=float(p_norm(traces, q)),
        mean_upper=float(p_norm(np.maximum(draws.values / divisors, 0), q).mean()) if draws else 0,
        second_moment=float(len(traces) ** max(0, 2 / q - 1) * moments.sum()),
        n_draws=0 if draws is None else np.inf if draws.is_exhaustive else len(draws.values),
    )


@stored("corollary_4")
@dataclass(frozen=True)
class Corollary4:
    """The arguments of `skmkl.bounds.margin_bound`, with the margins reduced to their mean loss."""

    n_rows: int
    ramp: float
    chaos: float
    kappa: float
    regularization: float

    def terms(self, nats: float) -> Terms:
        """Return the terms of the bound, where `nats` is ln(1 / delta)."""
        complexity = complexity_term(self.n_rows, self.chaos, self.kappa, self.regularization**-0.5)
        confidence = 3 * math.sqrt((math.log(2) + nats) / self.n_rows)
        return dict(zip(_TERM_NAMES, (self.ramp, complexity, confidence), strict=True))


def corollary_4_bounds(binary: BinaryFit, draws: ChaosDraws) -> list[Bound]:
    """Return the paper's bound on the fit's scaled kernels. It does not cover signed weights."""
    fit, task, n = binary.fit, cast(Classification, binary.fit.task), binary.gram.n_rows
    if not fit.params.weighting.positive:
        return []
    p = fit.params.weighting.enclosing_p
    ramp = float(np.clip(1 - binary.margins, 0, 1).mean())
    kappa = float(np.sqrt(p_norm(binary.gram.diagonals.max(axis=1) / fit.scales, conjugate(p))))
    # The paper's 1 / lambda, as in `regularization_from_C`, is the squared radius of its ball.
    squared_radius = 2 * n * task.cost_factor * CLASSIFICATION_LOSSES[task.loss].at_zero
    regularization = 1 / squared_radius if task.max_norm is None else task.max_norm**-2
    return [Corollary4(n, ramp, float(draws.complexity(p, fit.scales)), kappa, regularization)]


@stored("pac_bayes_bound")
@dataclass(frozen=True, eq=False)
class PacBayesBound:
    """Candidate posteriors, of which the best is taken at each confidence."""

    n_rows: int
    losses: Array  # the mean loss of each one's randomised classifier
    costs: Array  # its divergence from the prior, plus its penalties, in nats
    factors: Array  # how many times that classifier's loss the error rate can be

    @classmethod
    def of(cls, n_rows: int, losses: Array, costs: Array, factors: Array) -> "PacBayesBound":
        """Keep those of a grid of posteriors that can be the best. The arrays are broadcast."""
        costs = np.nan_to_num(costs + np.log(2 * np.sqrt(n_rows)), nan=np.inf, posinf=np.inf)
        grid = cls(n_rows, *map(np.ravel, np.broadcast_arrays(losses, costs, factors)))
        # The inverse of kl is slow, so a cheap lower limit on each bound screens them first.
        floors = np.maximum(grid.losses, -np.expm1(-grid.costs / n_rows)) * grid.factors
        ceiling = grid._take(floors.argsort()[::16])._bounds(_MAX_NATS).min()
        # A loss that was rounded up may exceed 1, and then its floor exceeds its bound.
        grid = grid._take(floors <= max(ceiling, floors.min()))
        bounds = grid._bounds(0.0)
        n_useful = np.count_nonzero(bounds <= grid._bounds(_MAX_NATS).min())
        return grid._take(bounds.argsort()[: min(n_useful, _MAX_POSTERIORS)])

    def _take(self, kept: Array) -> "PacBayesBound":
        return PacBayesBound(self.n_rows, self.losses[kept], self.costs[kept], self.factors[kept])

    def _bounds(self, nats: float) -> Array:
        return kl_inverse(self.losses, (self.costs + nats) / self.n_rows) * self.factors

    def terms(self, nats: float) -> Terms:
        """Return the terms for the best posterior, where `nats` is ln(1 / delta)."""
        bounds = self._bounds(nats)
        best = bounds.argmin()
        loss, bound = min(float(self.losses[best]), 1.0), float(bounds[best])
        gibbs = bound / float(self.factors[best])  # the bound on the randomised classifier
        return {"training loss": loss, "complexity": gibbs - loss, "derandomisation": bound - gibbs}


def pac_bayes_bounds(binary: BinaryFit, rng: np.random.Generator) -> list[Bound]:
    """Return the bounds with a fixed prior and with a learned one. Each prior has half of delta."""
    bounds: list[Bound] = [_fixed_prior_bound(binary, *choice) for choice in binary.rescalings]
    n = binary.gram.n_rows
    if binary.draws and n >= max(_MIN_ROWS, _MIN_ROWS_PER_PROBLEM * len(binary.fit.problems)):
        # The first part stays in random order, since the sample's order may depend on the second.
        first, second = np.split(rng.permutation(n), [int(min(_PRIOR_SHARE * n, _MAX_PRIOR_ROWS))])
        if np.ptp(binary.labels[first]) > 0:
            bounds.append(_learned_prior_bound(binary, first, np.sort(second), rng))
    return bounds


def _fixed_prior_bound(binary: BinaryFit, divisors: Array, penalty: float) -> PacBayesBound:
    """Compute the bound whose prior is a standard Gaussian on a mixture t of the kernels."""
    gram, kernel = binary.gram, binary.fit.sample.views.kernel
    # <phi_m(x_i), c_m> and |c_m|^2, where the centre c_m is a mean of training features.
    if binary.draws:
        products, centre_norms = binary.draws.row_means, binary.draws.row_means.mean(axis=1)
    else:
        products, centre_norms = gram.centres()
    is_bounded = np.isfinite(kernel.supremum)
    shifts = _SHIFTS if is_bounded else _SHIFTS[:1]
    budgets = _BUDGETS if gram.n_kernels > 1 else _BUDGETS[:1]  # one kernel has one mixture
    penalty += np.log(2 * len(budgets) * len(shifts))
    losses, costs, factors = [], [], []
    for budget in budgets:
        shares, mixture_penalty = _mixture(binary.norms * divisors**0.5, budget)
        t = shares / divisors
        k = max(float(t @ centre_norms), 0.0)
        variances = np.maximum(t @ gram.diagonals - 2 * (t @ products) + k, 0)
        tau = np.clip(0.25 * np.sqrt(variances.mean()), 1e-6, 2)
        stretches = _RADII / (np.sqrt((binary.norms**2 / t).sum()) or abs(binary.intercept) or 1.0)
        divergence = _RADII**2 / 2 + np.log(2 / tau) - 0.5
        divergence += (tau**2 + (stretches * binary.intercept) ** 2 + k) / 8
        # Any variance will do for an unbounded kernel, whose only shift is 0.
        kappa2 = t.sum() * kernel.supremum if is_bounded else 1.0
        max_variance = kappa2 + k if kernel.non_negative else (kappa2**0.5 + k**0.5) ** 2
        rates = 1 / np.sqrt(variances + tau**2)
        losses.append(_gibbs_losses(binary.margins * rates, rates, stretches, shifts))
        costs.append([divergence + mixture_penalty + penalty])
        factors.append(1 / ndtr(shifts / np.sqrt(max_variance + tau**2))[:, None])
    return PacBayesBound.of(gram.n_rows, *map(np.array, (losses, costs, factors)))


def _learned_prior_bound(
    binary: BinaryFit, first: Array, second: Array, rng: np.random.Generator
) -> PacBayesBound:
    """Compute the bound on the `second` rows, with a prior that is learned from the `first`.

    The prior is a Gaussian process that is centred on an SVM of the first rows, and is narrow where
    they lie. It may depend on the second rows only through the choices that have a penalty.
    """
    gram, labels, scores = binary.gram, binary.labels, binary.scores
    t, penalty = _prior_kernel_weights(binary, first)
    penalty += np.log(2 * _PRIOR_PRECISIONS.size * _PRIOR_STRETCHES.size * _PRIOR_SHIFTS.size)

    # The centre of the prior, g, and its squared distance from the fitted function.
    block = gram.combine(t, first)
    problem = Hinge(first, labels[first], np.ones(len(first)))
    coef, ridge = np.zeros((2, len(first)))
    solve_block(block, ridge, problem, coef, labels[first].copy(), _PRIOR_TOL, max_bursts=2)
    prior_scores = block @ coef
    offset = binary.intercept - problem.best_intercept(prior_scores)
    constant = max(block.diagonal().mean(), 1.0)  # the kernel of the intercept
    distance = (binary.norms**2 / t).sum() - 2 * coef @ scores[first] + coef @ prior_scores
    distance = max(distance, 0) + offset**2 / constant

    # Coordinates in the span of the landmarks' features, along the first rows' principal axes.
    n_landmarks = int(min(3 * np.sqrt(gram.n_rows), _MAX_LANDMARKS))
    landmarks = np.sort(rng.permutation(len(first))[:n_landmarks])
    lower = jittered_cholesky(block[np.ix_(landmarks, landmarks)] + constant, 1e-9 * constant)
    features = solve_triangular(lower, block[landmarks] + constant, lower=True, check_finite=False)
    eigenvalues, axes = eigh(features @ features.T, driver="evd", check_finite=False)
    eigenvalues = np.maximum(eigenvalues, 0)
    to_axes = solve_triangular(lower, axes, lower=True, trans="T", check_finite=False)
    difference = ((scores[first] - prior_scores)[landmarks] + offset) @ to_axes
    divergences = distance + _PRIOR_PRECISIONS * (eigenvalues @ difference**2)

    # The prior's standard deviation at each of the second rows, for each precision.
    variances = np.tile(t @ gram.diagonals[:, second] + constant, (len(_PRIOR_PRECISIONS), 1))
    explained = 1 - 1 / (1 + np.outer(_PRIOR_PRECISIONS, eigenvalues))
    for rows in chunks(len(second), 2048):
        coordinates = (gram.combine(t, second[rows], first[landmarks]) + constant) @ to_axes
        variances[:, rows] -= explained @ (coordinates**2).T
    deviations = np.sqrt(np.maximum(variances, 0) + 1e-6 * constant)  # the floor covers rounding

    margins, rates = binary.margins[second] / deviations, np.ones(len(second))
    losses = [_gibbs_losses(row, rates, _PRIOR_STRETCHES, _PRIOR_SHIFTS) for row in margins]
    costs = np.outer(divergences, _PRIOR_STRETCHES**2 / 2)[:, None] + penalty
    return PacBayesBound.of(len(second), np.array(losses), costs, 1 / ndtr(_PRIOR_SHIFTS)[:, None])


def _prior_kernel_weights(binary: BinaryFit, first: Array) -> tuple[Array, float]:
    """Return the learned prior's weights t on the unscaled kernels, and their total penalty.

    An SVM of the `first` rows at C = 1 on these weights resembles the fit. The fit only guides the
    choice of a mixture and of a power of two. Its own scales depend on all the rows, so the kernels
    are divided by their variances on the first rows instead.
    """
    fit, n = binary.fit, binary.gram.n_rows
    moments = measure(binary.gram.take(first), np.ones(len(first)))
    variances = np.where(moments.constant, 1.0, moments.variances)
    weights = np.abs(fit.weights[binary.index]) / fit.scales * variances
    shares, penalty = _mixture(weights, _PRIOR_BUDGET)
    C = fit.problems[binary.index].cost.sum() / n
    exponent = np.round(np.log2(max(C * weights.sum() * np.sqrt(n / len(first)), 1e-30)))
    return 2.0**exponent * shares / variances, binary.penalty + penalty + index_length(exponent)


def _mixture(norms: Array, budget: int) -> tuple[Array, float]:
    """Return a mixture t of the kernels that sums to 1, and the penalty for choosing it.

    The `budget` is handed out one unit at a time, where it lowers sum(norms**2 / t) most.
    """
    counts, used = np.full(len(norms), 0.25 / len(norms)), np.flatnonzero(norms)
    for _ in range(budget):
        gains = norms[used] ** 2 / (counts[used] * (counts[used] + 1))
        counts[used[gains.argmax()] if len(used) else 0] += 1
    return counts / counts.sum(), float(log_binomial(budget + len(norms) - 1, budget))


@compiled
def _gibbs_losses(margins: Array, rates: Array, stretches: Array, shifts: Array) -> Array:
    """Return the mean of Phi(shift * rates - stretch * margins), for each shift and stretch.

    Phi is read from a table, which is far quicker than computing it, and errs upwards.
    """
    out = np.empty((len(shifts), len(stretches)))
    end = 2.0 * _TABLE_END * _TABLE_STEPS
    for s in range(len(shifts)):
        for r in range(len(stretches)):
            total = 0.0
            for i in range(len(margins)):
                x = (shifts[s] * rates[i] - stretches[r] * margins[i] + _TABLE_END) * _TABLE_STEPS
                x = max(x, 0.0) if x < end else end  # a NaN counts as the largest loss
                cell = np.uint64(x)
                total += _PHI[cell] + (x - cell) * (_PHI[cell + np.uint64(1)] - _PHI[cell])
            out[s, r] = total / len(margins)
    return out
