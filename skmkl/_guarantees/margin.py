"""The bounds on one binary classifier from its margins on the training rows.

Each family is computed from a `BinaryFit`. It may have several variants, and the report takes the
least of them:

- `chaos_bound`: Ying and Campbell's argument, with an intercept and the norm that the fit has.
- `corollary_4_bounds`: their margin bound as printed, which is no guarantee for such a fit.
- `pac_bayes_bounds`: one with a prior fixed beforehand, and one with a prior learned from part of
  the rows.

The classifier is f = sum_m f_m + b, where f_m lies in the space of the kernel K_m, and |f_m| is its
norm there. A row's margin is y f(x), with y = +1 or -1. A penalty is a number that is added to
ln(1 / delta), so that a bound still holds after a choice was made on the same rows.

doc/proofs.rst derives the bounds, and the symbols here follow it. It also lists the grids below
that have a penalty, so a change to one must be made there too.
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
from .._solvers.losses import Hinge
from .._solvers.smo import jittered_cholesky, solve_block
from .._utils.arrays import Array, chunks, conjugate, p_norm
from .._utils.compiled import compiled
from ..bounds._binomial import kl_inverse
from ..bounds._complexity import SimulatedChaos, log_binomial
from ..bounds._fit_report import Bound, Terms
from ..bounds._ying_campbell import complexity_term, regularization_from_C
from ..kernels._widths import index_length

# The terms of the chaos bound and of Corollary 4.
_TERM_NAMES = "training loss", "complexity", "confidence"
# The chaos bound scales f to each of these norms r, and takes the best. `ChaosBound.terms` has
# their number, 40, built into its penalty.
_CHAOS_RADII = 2 ** (np.arange(40) / 4)

# The grids of `_fixed_prior_bound`, which explains them. With only the budget 4 the bound is up to
# 23% looser. Without the shifts it is 8% looser on 8,000 rows with landmarks. The choice of a
# budget and of a shift has a penalty, and that of a radius needs none.
_BUDGETS = (0, 1, 2, 4, 8, 16)
_SHIFTS = np.array([0.0, 0.25, 0.5, 0.75, 1.0, 1.5])
_RADII = 2 ** (np.arange(-4, 29) / 4)

# The grids of `_learned_prior_bound`, which explains them. With a single precision, stretch or
# shift, the bound is on average 1.4%, 1.7% or 0.5% looser respectively, and up to 16%. Without the
# learned prior it is 21% looser.
_PRIOR_PRECISIONS = 4.0 ** np.arange(-3, 2)
_PRIOR_STRETCHES = 2 ** (np.arange(-2, 8) / 2)
_PRIOR_SHIFTS = np.array([0.5, 1.0, 1.5, 2.0])
_PRIOR_BUDGET = 12
# This share of the rows trains the prior, up to a limit.
_PRIOR_SHARE, _MAX_PRIOR_ROWS = 0.35, 3000
# The prior's SVM need not be accurate, and its covariance is modelled on a few landmarks.
_PRIOR_TOL, _MAX_LANDMARKS = 0.02, 400
# To save time, no prior is learned for a problem that has fewer than `_MIN_ROWS` rows, or fewer
# than `_MIN_ROWS_PER_PROBLEM` times the number of problems in the fit. The bounds of many small
# problems add up to more than 1 with any prior.
_MIN_ROWS, _MIN_ROWS_PER_PROBLEM = 200, 25

# A PAC-Bayes bound stores at most so many posteriors, of those that can be the best for some delta
# above exp(-_MAX_NATS).
_MAX_POSTERIORS, _MAX_NATS = 64, 25
# The normal distribution function Phi is tabulated this far from 0, with so many steps to a unit.
# Linear interpolation errs by at most step^2 max|Phi''| / 8, and |Phi''| < 0.25. The values are
# raised by that much, so that the interpolant never falls below Phi.
_TABLE_END, _TABLE_STEPS = 8, 256
_TABLE_POINTS = np.arange(-_TABLE_END * _TABLE_STEPS, _TABLE_END * _TABLE_STEPS + 2) / _TABLE_STEPS
_PHI = ndtr(_TABLE_POINTS) + 0.25 / (8 * _TABLE_STEPS**2)


@dataclass(frozen=True, eq=False)
class BinaryFit:
    """One binary classifier f = sum_m f_m + b of a fit, with all that its bounds are computed from.

    It is the fit's problem number `index`. The Gram and the arrays cover the rows that count as
    independent and have one of that problem's two labels.
    """

    fit: Fit
    index: int
    gram: Gram  # It has every candidate kernel, unscaled.
    labels: Array  # Each is +1 or -1.
    scores: Array  # These are the values of f - b.
    chaos: SimulatedChaos | None  # It is on exactly these rows, or None for approximated kernels.
    penalty: float  # It covers whatever about the kernels was chosen on the rows, such as a width.

    @property
    def intercept(self) -> float:
        return self.fit.intercepts[self.index]

    @cached_property
    def margins(self) -> Array:
        """Each row's y f(x), which is positive if the row is classified correctly."""
        return self.labels * (self.scores + self.intercept)

    @cached_property
    def norms(self) -> Array:
        """The norm of each part f_m in the space of its unscaled kernel; 0 if it has no weight."""
        norms = np.zeros(self.gram.n_kernels)
        norms[self.fit.usable] = self.fit.gram.function_norms(self.fit.functions[self.index])
        return norms

    @cached_property
    def rescalings(self) -> list[tuple[Array, float]]:
        """The scalings of the kernels under which the bounds are tried, as (divisors, penalty).

        The divisors have shape (n_kernels,), and the penalty is all that the bound adds to ln(1 /
        delta). Dividing a kernel by d leaves the classifier as it is, and multiplies the squared
        norm |f_m|^2 of that kernel's part by d. The first scaling leaves the kernels as they are.
        But one large kernel makes a bound loose. So unless the kernels' supremum is known to be 1,
        a second scaling divides each by the power of two nearest to its mean diagonal. That
        tightens the chaos bound by up to 20%.
        """
        ones = np.ones(self.gram.n_kernels)
        if self.fit.sample.views.kernel.supremum == 1:
            return [(ones, self.penalty)]
        sizes = self.gram.diagonals.mean(axis=1)
        exponents = np.round(np.log2(np.where(sizes > 0, sizes, 1)))
        penalty = self.penalty + np.log(2)  # The two tries take half of delta each.
        equalised = [(2**exponents, penalty + index_length(exponents))] if exponents.any() else []
        return [(ones, penalty), *equalised]


@stored("chaos_bound")
@dataclass(frozen=True, eq=False)
class ChaosBound:
    """The numbers from which the chaos bound on the error rate follows at any confidence.

    `chaos_bound` computes them, and explains the symbols. The arrays have an item for each radius r
    in `_CHAOS_RADII`, which stands for the classifier scaled to the norm r.
    """

    n_rows: int
    description_length: float  # The penalty for the choices that were made on the rows.
    ramps: Array  # The mean ramp loss, clip(1 - margin, 0, 1), of the scaled classifier.
    cells: Array  # |j|, where j / 2 is the multiple of 1/2 that is nearest to its intercept.
    trace: float  # The q-norm of the kernels' mean diagonals.
    mean_upper: float  # The mean of |U+|_q over the simulated sign vectors.
    second_moment: float  # An upper limit on the expected square of |U+|_q.
    n_draws: float  # The number of sign vectors: infinite if all were used, and 0 if none was.

    def terms(self, nats: float) -> Terms:
        """Return the chaos bound's three terms, at the radius r for which their sum is least.

        `nats` is ln(1 / delta), and r is the norm to which the classifier is scaled. The terms are
        the mean ramp loss on the training rows, the complexity 2 r sqrt((trace + 2 chaos) / n) + 1
        / (2 sqrt(n)), and a confidence term with a union bound over r and the intercept. This is
        the theorem of "The chaos bound" in doc/proofs.rst.
        """
        n, nats = self.n_rows, nats + self.description_length
        # By Jensen's inequality this always bounds the expected chaos. The simulated mean plus an
        # allowance for its sampling error may be tighter, and fails with probability delta / 10.
        chaos = np.sqrt(self.second_moment)
        if self.n_draws:
            allowance = np.sqrt(2 * self.second_moment * (np.log(10) + nats) / self.n_draws)
            chaos = min(chaos, self.mean_upper + allowance)
        complexity = 2 * _CHAOS_RADII * np.sqrt((self.trace + 2 * chaos) / n) + 0.5 / np.sqrt(n)
        # The other 0.9 of delta is shared by the 40 radii and by the intercept's intervals j, each
        # of which gets 1 / (1.5 (|j| + 1)(|j| + 2)). So the 60 is 40 times 1.5.
        union_penalty = np.log(60 / 0.9 * (self.cells + 1) * (self.cells + 2))
        table = np.array([self.ramps, complexity, np.sqrt(2 * (union_penalty + nats) / n)])
        table[np.isnan(table)] = np.inf
        return dict(zip(_TERM_NAMES, table[:, table.sum(axis=0).argmin()].tolist(), strict=True))


def chaos_bound(binary: BinaryFit, divisors: Array, penalty: float) -> Bound:
    """Bound the error rate by the training margins and by how well the kernels fit random signs.

    Each kernel is first divided by its item of `divisors`, and `penalty` is added to ln(1 / delta).
    The chaos of the kernel K_m under signs e is U_m = sum_{i<j} e_i e_j K_m(i, j) / n. Over kernel
    weights w >= 0 of p-norm at most 1, the largest sum_m w_m U_m is |U+|_q, the q-norm of max(U,
    0), where 1/p + 1/q = 1. The matching norm of the classifier f = sum_m f_m + b is the 2p/(p +
    1)-norm of the norms |f_m|. This function computes those numbers, and `ChaosBound.terms`
    combines them at a given delta.
    """
    p = binary.fit.params.weighting.enclosing_p
    q, n, chaos = conjugate(p), binary.gram.n_rows, binary.chaos
    # The exponent is 2p / (p + 1), in a form that allows p = inf. If every f_m is 0, then any
    # positive size will do.
    norm = p_norm(binary.norms * divisors**0.5, 2 - 2 / (p + 1)) or abs(binary.intercept) or 1.0
    # One sort gives the mean of clip(1 - r * margin / norm, 0, 1) for every radius r.
    margins = np.sort(np.maximum(binary.margins, 0)) / norm
    n_inside = margins.searchsorted(1 / _CHAOS_RADII)
    traces = binary.gram.diagonals.mean(axis=1) / divisors
    # The simulation gives E U_m^2 exactly. Without one, K_ij^2 <= K_ii K_jj gives an upper bound.
    moments = chaos.second_moments / divisors**2 if chaos else traces**2 / 2
    return ChaosBound(
        n_rows=n,
        description_length=penalty,
        ramps=(n_inside - _CHAOS_RADII * np.r_[0, margins.cumsum()][n_inside]) / n,
        # The cap keeps the square of this finite.
        cells=np.minimum(np.abs(np.round(2 * _CHAOS_RADII * binary.intercept / norm)), 1e150),
        trace=float(p_norm(traces, q)),
        mean_upper=float(p_norm(np.maximum(chaos.values / divisors, 0), q).mean()) if chaos else 0,
        # The factor is the most by which a squared q-norm can exceed a squared 2-norm.
        second_moment=float(len(traces) ** max(0, 2 / q - 1) * moments.sum()),
        n_draws=0 if chaos is None else np.inf if chaos.is_exhaustive else len(chaos.values),
    )


@stored("corollary_4")
@dataclass(frozen=True)
class Corollary4:
    """The numbers from which Corollary 4 of Ying and Campbell (2009) follows at any confidence.

    They are the arguments of `skmkl.bounds.margin_bound`, which states the formula. In place of the
    margins there is their mean ramp loss, clip(1 - margin, 0, 1).
    """

    n_rows: int
    ramp: float
    chaos: float
    kappa: float
    regularization: float

    def terms(self, nats: float) -> Terms:
        """Return the training loss, complexity and confidence terms. `nats` is ln(1 / delta)."""
        complexity = complexity_term(self.n_rows, self.chaos, self.kappa, self.regularization**-0.5)
        confidence = 3 * math.sqrt((math.log(2) + nats) / self.n_rows)
        return dict(zip(_TERM_NAMES, (self.ramp, complexity, confidence), strict=True))


def corollary_4_bounds(binary: BinaryFit, chaos: SimulatedChaos) -> list[Bound]:
    """Evaluate the margin bound of Ying and Campbell (2009, Corollary 4) for a binary classifier.

    For n rows, the bound on the error rate is

        ramp + (4 (sqrt(2 U) + kappa) / sqrt(lambda) + 2 + 3 sqrt(ln(2 / delta))) / sqrt(n).

    Here ramp is the mean of clip(1 - margin, 0, 1), and lambda is the weight of |f|^2 against the
    mean loss. U is the chaos complexity of the weighted sums of kernels that the fit could choose,
    and kappa^2 is their largest diagonal entry. `chaos` is the simulation from which U is
    estimated.

    The figure is reported for comparison, and is no guarantee: the corollary allows no intercept,
    and no scaling of the kernels that depends on the rows. The list holds this one bound, or none
    if the kernel weights may be negative.
    """
    fit, task, n = binary.fit, cast(Classification, binary.fit.task), binary.gram.n_rows
    if not fit.params.weighting.positive:
        return []
    p = fit.params.weighting.enclosing_p  # The kernel weights have a p-norm of at most 1.
    ramp = float(np.clip(1 - binary.margins, 0, 1).mean())
    # By Hölder's inequality, no weighted sum exceeds the conjugate norm of the scaled diagonals.
    kappa = float(np.sqrt(p_norm(binary.gram.diagonals.max(axis=1) / fit.scales, conjugate(p))))
    # |f|^2 <= 1 / lambda. A fit with `max_norm` sets that limit itself. Otherwise C sets it.
    from_C = regularization_from_C(task.cost_factor, n, loss=task.loss)
    regularization = from_C if task.max_norm is None else task.max_norm**-2
    return [Corollary4(n, ramp, float(chaos.complexity(p, fit.scales)), kappa, regularization)]


@stored("pac_bayes_bound")
@dataclass(frozen=True, eq=False)
class PacBayesBound:
    """The numbers from which a PAC-Bayes bound on the error rate follows at any confidence.

    The PAC-Bayes theorem bounds the expected loss of a randomised classifier, which is drawn from a
    *posterior* distribution around the fitted one. Each array has an item for each candidate
    posterior, and the best is taken. One candidate's bound is

        factor * kl_inverse(loss, (cost + ln(1 / delta)) / n_rows).
    """

    n_rows: int
    losses: Array  # The randomised classifier's mean loss on the rows.
    costs: Array  # The posterior's Kullback-Leibler divergence from the prior, plus penalties.
    factors: Array  # The fitted classifier's error rate is at most this times the expected loss.

    @classmethod
    def of(cls, n_rows: int, losses: Array, costs: Array, factors: Array) -> "PacBayesBound":
        """Make the bound from a grid of candidate posteriors, keeping those that can be the best.

        The arrays are broadcast together. For each posterior they give its mean training loss, its
        KL divergence plus penalties, and the factor from its expected loss to the fitted
        classifier's error rate. The grid is pruned because the model stores it. Every bound rises
        with nats = ln(1 / delta), so a posterior is dropped if its bound at 0 nats exceeds
        another's at `_MAX_NATS`. Of the rest, the best `_MAX_POSTERIORS` are kept.
        """
        # The theorem itself adds ln(2 sqrt(n)).
        costs = np.nan_to_num(costs + np.log(2 * np.sqrt(n_rows)), nan=np.inf, posinf=np.inf)
        grid = cls(n_rows, *map(np.ravel, np.broadcast_arrays(losses, costs, factors)))
        # `kl_inverse` is slow, so the grid is first screened with a cheap lower limit on each
        # bound. The best of every 16th candidate is a ceiling that a useful one must be under.
        floors = np.maximum(grid.losses, -np.expm1(-grid.costs / n_rows)) * grid.factors
        ceiling = grid._take(floors.argsort()[::16])._bounds(_MAX_NATS).min()
        # A loss that was rounded up may exceed 1, and then its floor exceeds its bound.
        grid = grid._take(floors <= max(ceiling, floors.min()))
        bounds = grid._bounds(0.0)
        n_useful = np.count_nonzero(bounds <= grid._bounds(_MAX_NATS).min())
        return grid._take(bounds.argsort()[: min(n_useful, _MAX_POSTERIORS)])

    def _take(self, kept: Array) -> "PacBayesBound":
        """Return the bound with only the posteriors at these positions, or in this mask."""
        return PacBayesBound(self.n_rows, self.losses[kept], self.costs[kept], self.factors[kept])

    def _bounds(self, nats: float) -> Array:
        """Return each posterior's bound on the error rate, where `nats` is ln(1 / delta)."""
        return kl_inverse(self.losses, (self.costs + nats) / self.n_rows) * self.factors

    def terms(self, nats: float) -> Terms:
        """Split the best posterior's bound into three terms, where `nats` is ln(1 / delta).

        The first two add up to the bound on the expected loss of the randomised (Gibbs) classifier.
        The third is the increase from that bound to the one on the fitted classifier's error rate.
        """
        bounds = self._bounds(nats)
        best = bounds.argmin()
        loss, bound = min(float(self.losses[best]), 1.0), float(bounds[best])
        gibbs = bound / float(self.factors[best])  # This bounds the randomised classifier.
        return {"training loss": loss, "complexity": gibbs - loss, "derandomisation": bound - gibbs}


def pac_bayes_bounds(binary: BinaryFit, rng: np.random.Generator) -> list[Bound]:
    """Bound the error rate by the PAC-Bayes theorem, with a fixed prior and with a learned one.

    Each of the two priors has half of delta, so the report may take the smaller bound. The fixed
    prior gives one bound for each scaling of the kernels. For the learned prior the rows are split
    at random: the `first` part trains the prior, and the bound is computed on the `second`. The
    learned prior is skipped unless the kernels are exact (`binary.chaos` is None otherwise), there
    are enough rows, and the first part has both labels.
    """
    bounds: list[Bound] = [_fixed_prior_bound(binary, *choice) for choice in binary.rescalings]
    n = binary.gram.n_rows
    if binary.chaos and n >= max(_MIN_ROWS, _MIN_ROWS_PER_PROBLEM * len(binary.fit.problems)):
        # The first part stays in random order, since the sample's order may depend on the second.
        first, second = np.split(rng.permutation(n), [int(min(_PRIOR_SHARE * n, _MAX_PRIOR_ROWS))])
        if np.ptp(binary.labels[first]) > 0:
            bounds.append(_learned_prior_bound(binary, first, np.sort(second), rng))
    return bounds


def _fixed_prior_bound(binary: BinaryFit, divisors: Array, penalty: float) -> PacBayesBound:
    """Compute the PAC-Bayes bound whose prior is a standard Gaussian, which is centred on 0.

    Each kernel is first divided by its item of `divisors`, and `penalty` is added to ln(1 / delta).
    The prior is on the weight vectors of a kernel sum_m t_m K_m, whose features are phi(x). Under
    the posterior, the score of x is normal. Its mean is a multiple of the fitted score, and its
    variance is |phi(x) - c|^2 + tau^2, where c is a mean of the rows' features and tau is the
    standard deviation of the intercept's own noise. Every combination of these is tried:

    - a budget, the number of equal units of weight from which `_mixture` builds t. More units fit
      the classifier better, and have a larger penalty;
    - a radius, which is the norm to which the classifier's weight vector is scaled;
    - a shift, which is the margin below which the randomised classifier has a loss.

    "A fixed prior" in doc/proofs.rst has the formulas.
    """
    gram, kernel = binary.gram, binary.fit.sample.views.kernel
    # These are <phi(x_i), c> and |c|^2 in each kernel's space. A simulation has already found them.
    if binary.chaos:
        products, centre_norms = binary.chaos.row_means, binary.chaos.row_means.mean(axis=1)
    else:
        products, centre_norms = gram.centres()
    is_bounded = np.isfinite(kernel.supremum)
    shifts = _SHIFTS if is_bounded else _SHIFTS[:1]
    budgets = _BUDGETS if gram.n_kernels > 1 else _BUDGETS[:1]  # One kernel has one mixture.
    penalty += np.log(2 * len(budgets) * len(shifts))  # The 2 leaves half to the learned prior.
    losses, costs, factors = [], [], []
    for budget in budgets:
        shares, mixture_penalty = _mixture(binary.norms * divisors**0.5, budget)
        t = shares / divisors
        k = max(float(t @ centre_norms), 0.0)  # This is |c|^2.
        variances = np.maximum(t @ gram.diagonals - 2 * (t @ products) + k, 0)  # |phi(x) - c|^2
        tau = np.clip(0.25 * np.sqrt(variances.mean()), 1e-6, 2)  # Any tau > 0 would be valid.
        stretches = _RADII / (np.sqrt((binary.norms**2 / t).sum()) or abs(binary.intercept) or 1.0)
        # The first term is the weights' divergence. The others are the intercept's, from N(0, 4).
        divergence = _RADII**2 / 2 + np.log(2 / tau) - 0.5
        divergence += (tau**2 + (stretches * binary.intercept) ** 2 + k) / 8
        # The factor from the randomised classifier's loss to the fitted one's error rate is 1 /
        # Phi(shift / largest standard deviation), so it needs a limit on |phi(x) - c|^2 for every
        # possible x. An unbounded kernel has none, but its only shift is 0, where the factor is 2
        # whatever the limit.
        kappa2 = t.sum() * kernel.supremum if is_bounded else 1.0
        max_variance = kappa2 + k if kernel.non_negative else (kappa2**0.5 + k**0.5) ** 2
        units = 1 / np.sqrt(variances + tau**2)  # A score of 1, in each row's standard deviations.
        losses.append(_gibbs_losses(binary.margins * units, units, stretches, shifts))
        costs.append([divergence + mixture_penalty + penalty])
        factors.append(1 / ndtr(shifts / np.sqrt(max_variance + tau**2))[:, None])
    return PacBayesBound.of(gram.n_rows, *map(np.array, (losses, costs, factors)))


def _learned_prior_bound(
    binary: BinaryFit, first: Array, second: Array, rng: np.random.Generator
) -> PacBayesBound:
    """Compute the PAC-Bayes bound on the `second` rows, with a prior learned from the `first`.

    The prior is a Gaussian on the weight vectors of the kernel sum_m t_m K_m + constant. It is
    centred on a multiple of g, an SVM of the first rows, and the posterior on the same multiple of
    the fitted classifier f. Both have the covariance (I + precision S)^-1, where S is the scatter
    matrix of the first rows' features, projected on a few landmarks. Every combination of these is
    tried:

    - a precision, which narrows the Gaussians in the directions where the first rows lie;
    - a stretch, which is the multiple of g and of f;
    - a shift, which is the margin, in standard deviations, below which a row has a loss.

    The prior may depend on the second rows only through t and those three choices, and each adds a
    penalty to ln(1 / delta). "A learned prior" in doc/proofs.rst has the formulas.
    """
    gram, labels, scores = binary.gram, binary.labels, binary.scores
    t, penalty = _prior_kernel_weights(binary, first)
    # The 2 leaves half of delta to the fixed prior.
    penalty += np.log(2 * _PRIOR_PRECISIONS.size * _PRIOR_STRETCHES.size * _PRIOR_SHIFTS.size)

    # Fit g from coefficients of 0, where the dual's gradient is the labels. A start from f would be
    # quicker, but would let the second rows into the prior.
    block = gram.combine(t, first)
    problem = Hinge(first, labels[first], np.ones(len(first)))
    coef, ridge = np.zeros((2, len(first)))
    solve_block(block, ridge, problem, coef, labels[first].copy(), _PRIOR_TOL, max_bursts=2)
    prior_scores = block @ coef
    offset = binary.intercept - problem.best_intercept(prior_scores)
    constant = max(block.diagonal().mean(), 1.0)  # This is the kernel of the intercept.
    # Expand |f - g|^2, in which <f, g> = sum_i coef_i f(x_i), and add the intercepts' part.
    distance = (binary.norms**2 / t).sum() - 2 * coef @ scores[first] + coef @ prior_scores
    distance = max(distance, 0) + offset**2 / constant

    # Find the eigenvectors of S. A function's values at the landmarks, times `to_axes`, are its
    # coordinates along them. The covariance is diagonal there, which gives the divergence of the
    # posterior from the prior, for each precision.
    n_landmarks = int(min(3 * np.sqrt(gram.n_rows), _MAX_LANDMARKS))
    landmarks = np.sort(rng.permutation(len(first))[:n_landmarks])
    lower = jittered_cholesky(block[np.ix_(landmarks, landmarks)] + constant, 1e-9 * constant)
    features = solve_triangular(lower, block[landmarks] + constant, lower=True, check_finite=False)
    eigenvalues, axes = eigh(features @ features.T, driver="evd", check_finite=False)
    eigenvalues = np.maximum(eigenvalues, 0)
    to_axes = solve_triangular(lower, axes, lower=True, trans="T", check_finite=False)
    difference = ((scores[first] - prior_scores)[landmarks] + offset) @ to_axes
    divergences = distance + _PRIOR_PRECISIONS * (eigenvalues @ difference**2)

    # Find the standard deviation of each second row's score, for each precision. Its variance is
    # the kernel's diagonal, less the part that the narrowing removes along each eigenvector.
    variances = np.tile(t @ gram.diagonals[:, second] + constant, (len(_PRIOR_PRECISIONS), 1))
    explained = 1 - 1 / (1 + np.outer(_PRIOR_PRECISIONS, eigenvalues))
    for rows in chunks(len(second), 2048):
        coordinates = (gram.combine(t, second[rows], first[landmarks]) + constant) @ to_axes
        variances[:, rows] -= explained @ (coordinates**2).T
    deviations = np.sqrt(np.maximum(variances, 0) + 1e-6 * constant)  # The floor covers rounding.

    margins, units = binary.margins[second] / deviations, np.ones(len(second))
    losses = [_gibbs_losses(row, units, _PRIOR_STRETCHES, _PRIOR_SHIFTS) for row in margins]
    # The grid's axes are the precision, the shift and the stretch.
    costs = np.outer(divergences, _PRIOR_STRETCHES**2 / 2)[:, None] + penalty
    return PacBayesBound.of(len(second), np.array(losses), costs, 1 / ndtr(_PRIOR_SHIFTS)[:, None])


def _prior_kernel_weights(binary: BinaryFit, first: Array) -> tuple[Array, float]:
    """Return the weights t of the learned PAC-Bayes prior's kernel sum_m t_m K_m, and a penalty.

    The prior is centred on an SVM of the `first` rows, at C = 1 on that kernel, and the bound is
    tighter the more that SVM resembles the fit. But the fit has seen all the rows, and the prior
    may depend on the other rows only through choices from lists that are fixed beforehand. So

        t_m = 2^exponent * shares_m / (the variance of the unscaled kernel m on the first rows),

    where the fit guides only the integer `exponent`, and the `shares`, which are its own kernel
    weights rounded by `_mixture`. The penalty, to be added to ln(1 / delta), is `binary.penalty`
    plus that for these two choices.
    """
    fit, n = binary.fit, binary.gram.n_rows
    moments = measure(binary.gram.take(first), np.ones(len(first)))
    variances = np.where(moments.constant, 1.0, moments.variances)
    # These would be the fit's weights, if its kernels had been divided by those variances.
    weights = np.abs(fit.weights[binary.index]) / fit.scales * variances
    shares, penalty = _mixture(weights, _PRIOR_BUDGET)
    C = fit.problems[binary.index].cost.sum() / n
    # An SVM of fewer rows needs a larger C to resemble the fit. The root is a rule of thumb.
    exponent = np.round(np.log2(max(C * weights.sum() * np.sqrt(n / len(first)), 1e-30)))
    return 2.0**exponent * shares / variances, binary.penalty + penalty + index_length(exponent)


def _mixture(norms: Array, budget: int) -> tuple[Array, float]:
    """Choose a PAC-Bayes prior's kernel weights t > 0, which sum to 1. Return t and its penalty.

    A prior's weights must come from a finite list. With M kernels, t_m is proportional to u_m + 1 /
    (4 M), for whole numbers u_m that sum to `budget`. The u_m are raised one at a time, greedily,
    to minimise sum(norms**2 / t). That is the squared norm, under the kernel sum_m t_m K_m, of a
    function whose parts have these `norms`. The penalty, to be added to ln(1 / delta), is the
    logarithm of the length of the list, ln C(budget + M - 1, budget).
    """
    counts, used = np.full(len(norms), 0.25 / len(norms)), np.flatnonzero(norms)
    for _ in range(budget):
        gains = norms[used] ** 2 / (counts[used] * (counts[used] + 1))
        counts[used[gains.argmax()] if len(used) else 0] += 1
    return counts / counts.sum(), float(log_binomial(budget + len(norms) - 1, budget))


@compiled
def _gibbs_losses(margins: Array, units: Array, stretches: Array, shifts: Array) -> Array:
    """Return a randomised (Gibbs) classifier's mean loss, with shape (n_shifts, n_stretches).

    The PAC-Bayes bound takes the best of these classifiers. Each scales the fitted margins by one
    of the `stretches`, and adds normal noise of standard deviation sigma_i to row i's margin. Row i
    counts as a loss if its margin then falls below a threshold, which is one of the `shifts`.

    `margins` holds the fitted margins divided by sigma_i. `units` holds 1 / sigma_i, or 1 if the
    shifts are already in standard deviations. So the probability of a loss is
    Phi(shift * units[i] - stretch * margins[i]).

    Phi, the normal distribution function, is interpolated in a table. That is far quicker than
    computing it, and errs upwards, so the bound stays valid.
    """
    out = np.empty((len(shifts), len(stretches)))
    end = 2.0 * _TABLE_END * _TABLE_STEPS
    for s in range(len(shifts)):
        for r in range(len(stretches)):
            total = 0.0
            for i in range(len(margins)):
                x = (shifts[s] * units[i] - stretches[r] * margins[i] + _TABLE_END) * _TABLE_STEPS
                x = max(x, 0.0) if x < end else end  # A NaN counts as the largest loss.
                step = np.uint64(x)
                total += _PHI[step] + (x - step) * (_PHI[step + np.uint64(1)] - _PHI[step])
            out[s, r] = total / len(margins)
    return out
