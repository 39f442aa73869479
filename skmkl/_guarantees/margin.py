"""The PAC-Bayes bound with a prior learned on part of the rows, and checked on the others.

The prior is a Gaussian process centred on an SVM of the first part, and narrow where that part
has data. It may depend on nothing else but the indices that `cost` pays for.

The PAC-Bayes bound with a prior fixed beforehand, and what both priors share.

Ying and Campbell's margin bound as printed, on the scaled kernels that the fit searched.

The chaos bound with the norm that the fit really has, an intercept and a free margin.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.linalg import eigh, solve_triangular
from scipy.special import gammaln, ndtr

from .._fit.tasks import Classification
from .._gram import Gram
from .._gram.scaling import SCALINGS, kernel_scales, measure, tail_shares
from .._persistence import stored
from .._solvers.block import factor, solve_block
from .._solvers.losses import Hinge
from .._utils.arrays import Array, chunks, conjugate, p_norm
from .._utils.compiled import compiled
from ..bounds._binomial import kl_inverse
from ..bounds._fit_report import Terms
from ..bounds._ying_campbell import margin_bound_terms, regularization_from_C
from ..kernels._stationary import index_length
from .evidence import BinaryFit, Evidence

CHAOS_RADII = 2 ** (np.arange(40) / 4)


@stored("chaos_bound")
@dataclass(frozen=True, eq=False)
class ChaosBound:
    """Enough to state the bound at any confidence."""

    n_rows: int
    description_length: float  # nats paid for choices made on the rows
    ramps: Array  # the ramp loss at each radius
    cells: Array  # |j|, the intercept's cell at each radius
    trace: float
    mean_upper: float  # the mean of |U+|_q over the draws
    second_moment: float  # v
    n_draws: float  # infinite if they were enumerated

    def terms(self, nats: float) -> dict[str, float]:
        """The best radius's terms, where `nats` is ln(1 / delta)."""
        n, nats = self.n_rows, nats + self.description_length
        upper = np.sqrt(self.second_moment)
        if self.n_draws:
            allowance = np.sqrt(2 * self.second_moment * (np.log(10) + nats) / self.n_draws)
            upper = min(upper, self.mean_upper + allowance)
        complexity = 2 * CHAOS_RADII * np.sqrt((self.trace + 2 * upper) / n) + 0.5 / np.sqrt(n)
        union = np.log(60 / 0.9 * (self.cells + 1) * (self.cells + 2))
        confidence = np.sqrt(2 * (union + nats) / n)
        best = np.nan_to_num(self.ramps + complexity + confidence, nan=np.inf).argmin()
        terms = self.ramps[best], complexity[best], confidence[best]
        names = ("training loss", "complexity", "confidence")
        return {
            name: float(np.nan_to_num(t, nan=np.inf, posinf=np.inf))
            for name, t in zip(names, terms, strict=True)
        }


def chaos_bound(evidence: Evidence, p: float, description_length: float) -> ChaosBound:
    q, draws, n = conjugate(p), evidence.draws, len(evidence.margins)
    size = p_norm(evidence.norms, 2 - 2 / (p + 1)) or abs(evidence.intercept) or 1.0
    # The mean of clip(1 - r z / B, 0, 1) for every r, from one sort.
    margins = np.sort(np.maximum(evidence.margins, 0)) / size
    inside = margins.searchsorted(1 / CHAOS_RADII)
    ramps = (inside - CHAOS_RADII * np.r_[0, margins.cumsum()][inside]) / n
    traces = evidence.diagonals.mean(axis=1)
    moments = traces**2 / 2 if draws is None else draws.second_moments
    return ChaosBound(
        n_rows=n,
        description_length=description_length,
        ramps=ramps,
        cells=np.minimum(np.abs(np.round(2 * CHAOS_RADII * evidence.intercept / size)), 1e150),
        trace=float(p_norm(traces, q)),
        mean_upper=0.0 if draws is None else float(p_norm(np.maximum(draws.values, 0), q).mean()),
        second_moment=float(len(traces) ** max(0, 2 / q - 1) * moments.sum()),
        n_draws=0 if draws is None else np.inf if draws.exact else len(draws.values),
    )


def chaos_variants(binary: BinaryFit) -> list[ChaosBound]:
    p = binary.fit.params.weighting.enclosing_p
    return [chaos_bound(evidence, p, nats) for evidence, nats in binary.versions]


@stored("corollary_4")
@dataclass(frozen=True)
class Corollary4:
    """The inputs of the paper's margin bound."""

    n_rows: int
    ramp: float
    chaos: float
    kappa: float
    regularization: float

    def terms(self, nats: float) -> Terms:
        delta = max(np.exp(-nats), 1e-300)
        rest = margin_bound_terms(self.n_rows, self.chaos, self.kappa, self.regularization, delta)
        return {"training loss": self.ramp, "complexity": rest[0], "confidence": rest[1]}


def corollary_4_variants(binary: BinaryFit) -> list[Corollary4]:
    fit, task, evidence = binary.fit, binary.fit.task, binary.evidence
    assert isinstance(task, Classification)
    if not fit.params.weighting.positive:
        return []
    n, p = len(evidence.margins), fit.params.weighting.enclosing_p
    if task.max_norm is None:
        regularization = regularization_from_C(task.cost_factor, n, loss=task.loss)
    else:
        regularization = task.max_norm**-2
    largest = evidence.diagonals.max(axis=1) / fit.scales
    bound = Corollary4(
        n_rows=n,
        ramp=float(np.clip(1 - evidence.margins, 0, 1).mean()),
        chaos=float((evidence.draws or binary.bank_draws).complexity(p, fit.scales)),
        kappa=float(np.sqrt(p_norm(largest, conjugate(p)))),
        regularization=regularization,
    )
    return [bound]


BUDGETS = (0, 1, 2, 4, 8, 16)
SHIFTS = np.array([0.0, 0.25, 0.5, 0.75, 1.0, 1.5])
RADII = 2 ** (np.arange(-4, 29) / 4)
_REACH, _STEPS = 8, 256
# Candidates are kept if they can win for some delta above exp(-_MAX_NATS).
_MAX_NATS = 25


@cache
def _normal_table() -> Array:
    """Phi on a grid, raised so that linear interpolation never falls below it."""
    return ndtr(np.arange(-_REACH * _STEPS, _REACH * _STEPS + 2) / _STEPS) + 0.25 / (8 * _STEPS**2)


@compiled
def _mean_normal(
    table: Array, margins: Array, rates: Array, stretches: Array, shifts: Array
) -> Array:
    out = np.empty((len(shifts), len(stretches)))
    for s in range(len(shifts)):
        for r in range(len(stretches)):
            total = 0.0
            for i in range(len(margins)):
                x = (shifts[s] * rates[i] - stretches[r] * margins[i] + _REACH) * _STEPS
                x = max(x, 0.0) if x < 2 * _REACH * _STEPS else 2.0 * _REACH * _STEPS
                cell = np.uint64(x)
                total += table[cell] + (x - cell) * (table[cell + np.uint64(1)] - table[cell])
            out[s, r] = total / len(margins)
    return out


def gibbs_losses(margins: Array, rates: Array, stretches: Array, shifts: Array) -> Array:
    """The mean of Phi(shift * rates - stretch * margins), rounded up; (shifts, stretches)."""
    return _mean_normal(_normal_table(), margins, rates, stretches, shifts)


@stored("pac_bayes_bound")
@dataclass(frozen=True, eq=False)
class PacBayesBound:
    """Candidate posteriors, each with its loss, its cost in nats and its derandomising factor."""

    n_rows: int
    losses: Array
    costs: Array
    factors: Array

    @classmethod
    def of(cls, n_rows: int, losses: Array, costs: Array, factors: Array) -> "PacBayesBound":
        costs = np.nan_to_num(costs + np.log(2 * np.sqrt(n_rows)), nan=np.inf, posinf=np.inf)
        parts = [np.ravel(part) for part in np.broadcast_arrays(losses, costs, factors)]
        whole = cls(n_rows, *parts)
        # kl^-1 is at least the loss, and at least its value at no loss: a cheap first screen.
        floors = np.maximum(parts[0], -np.expm1(-parts[1] / n_rows)) * parts[2]
        ceiling = whole._values(_MAX_NATS, floors.argsort()[::16]).min()
        # A loss that was rounded up may pass 1, and its floor the ceiling.
        some = cls(n_rows, *(part[floors <= max(ceiling, floors.min())] for part in parts))
        values = some._values(0.0)
        kept = np.flatnonzero(values <= some._values(_MAX_NATS).min())
        kept = kept[np.argsort(values[kept])[:64]]
        return cls(n_rows, some.losses[kept], some.costs[kept], some.factors[kept])

    def _values(self, nats: float, some: Array | slice = slice(None)) -> Array:
        return (
            kl_inverse(self.losses[some], (self.costs[some] + nats) / self.n_rows)
            * self.factors[some]
        )

    def terms(self, nats: float) -> dict[str, float]:
        """The best candidate's terms, where `nats` is ln(1 / delta)."""
        values = self._values(nats)
        best = values.argmin()
        loss, gibbs = min(float(self.losses[best]), 1.0), float(values[best] / self.factors[best])
        return {
            "training loss": loss,
            "complexity": gibbs - loss,
            "derandomisation": float(values[best]) - gibbs,
        }


def mixture(norms: Array, budget: int) -> tuple[Array, float]:
    """A budget's mixture t, which lowers sum |f_m|^2 / t_m greedily, and its length in nats."""
    count = len(norms)
    counts, used = np.full(count, 0.25 / count), np.flatnonzero(norms)
    for _ in range(budget):
        gains = norms[used] ** 2 / (counts[used] * (counts[used] + 1))
        counts[used[gains.argmax()] if len(used) else 0] += 1
    description_length = gammaln(budget + count) - gammaln(budget + 1) - gammaln(count)
    return counts / counts.sum(), float(description_length)


def fixed_prior_bound(evidence: Evidence, description_length: float) -> PacBayesBound:
    bounded = np.isfinite(evidence.suprema).all()
    shifts = SHIFTS if bounded else SHIFTS[:1]
    losses, costs, factors = [], [], []
    budgets = BUDGETS if len(evidence.norms) > 1 else BUDGETS[:1]  # one kernel has one mixture
    for budget in budgets:
        t, code = mixture(evidence.norms, budget)
        k = max(float(t @ evidence.centre_norms), 0.0)
        spreads = np.maximum(t @ evidence.diagonals - 2 * (t @ evidence.centre_products) + k, 0)
        tau = np.clip(0.25 * np.sqrt(spreads.mean()), 1e-6, 2)
        stretches = RADII / (
            np.sqrt((evidence.norms**2 / t).sum()) or abs(evidence.intercept) or 1.0
        )
        divergence = RADII**2 / 2 + np.log(2 / tau) - 0.5
        divergence += (tau**2 + (stretches * evidence.intercept) ** 2 + k) / 8
        top = t @ evidence.suprema if bounded else 1.0
        widest = np.sqrt((top + k if evidence.non_negative else (top**0.5 + k**0.5) ** 2) + tau**2)
        rates = 1 / np.sqrt(spreads + tau**2)
        losses.append(gibbs_losses(evidence.margins * rates, rates, stretches, shifts))
        costs.append([divergence + code + np.log(len(budgets) * len(shifts)) + description_length])
        factors.append(1 / ndtr(shifts / widest)[:, None])
    return PacBayesBound.of(len(evidence.margins), *map(np.array, (losses, costs, factors)))


MIN_ROWS, _ROWS_PER_PROBLEM = 200, 25
_PRIOR_SHARE, _MAX_PRIOR_ROWS, _MAX_LANDMARKS = 0.35, 3000, 400
_BUDGET, _PRIOR_TOL = 12, 0.02
_PRECISIONS = 4.0 ** np.arange(-3, 2)
_STRETCHES = 2 ** (np.arange(-2, 8) / 2)
_SHIFTS = np.array([0.5, 1.0, 1.5, 2.0])


def learned_prior_variants(binary: BinaryFit) -> list[PacBayesBound]:
    """The bound with a fixed prior, and with a learned one. Each has half of delta."""
    bounds = [fixed_prior_bound(evidence, nats + np.log(2)) for evidence, nats in binary.versions]
    # The bounds of many small problems add up to more than 1 with any prior.
    large = binary.gram.n_rows >= _ROWS_PER_PROBLEM * len(binary.fit.problems)
    if not large or binary.evidence.draws is None:  # without draws, the Gram is not exact
        return bounds
    mean_cost = binary.fit.problems[binary.index].cost.sum() / binary.gram.n_rows
    learned = learned_prior_bound(
        binary.gram,
        binary.labels,
        binary.scores,
        binary.evidence.intercept,
        binary.evidence.norms,
        weights=binary.fit.weights[binary.index],
        C=mean_cost / binary.fit.sample.scale_factor,
        scaling=binary.fit.sample.scaling,
        description_length=binary.description_length + np.log(2),
        rng=binary.rng,
    )
    return [*bounds, learned] if learned else bounds


def learned_prior_bound(
    gram: Gram,
    labels: Array,
    scores: Array,
    intercept: float,
    norms: Array,
    *,
    weights: Array,
    C: float,
    scaling: str | None,
    description_length: float,
    rng: np.random.Generator,
) -> PacBayesBound | None:
    """`scores` is f without its intercept, and `norms` are |f_m| on the unscaled `gram`.

    `weights`, `C` and `scaling` are the fit's. They only guide choices that are paid for.
    """
    n = gram.n_rows
    n_first = int(min(_PRIOR_SHARE * n, _MAX_PRIOR_ROWS))
    if n < MIN_ROWS:
        return None
    order = rng.permutation(n)
    # The first part stays in random order: the sample's own order may depend on the second.
    first, second = order[:n_first], np.sort(order[n_first:])
    if len(np.unique(labels[first])) < 2:
        return None

    part, ones = gram.take(first), np.ones(n_first)
    shares, cost = mixture(np.abs(weights), _BUDGET)
    moments, chosen = measure(part, ones), np.flatnonzero(shares > 1 / (2 * _BUDGET))
    # A tail is dear to estimate, and matters only where the mixture has spent its budget.
    scales = kernel_scales("variance" if scaling == "tail" else scaling, moments, [], part, ones, n)
    if scaling == "tail":
        scales[chosen] *= tail_shares(part.select(chosen), ones, n, moments.variances[chosen], [])
    octave = np.round(np.log2(max(C * np.abs(weights).sum() * np.sqrt(n / n_first), 1e-30)))
    t = 2.0**octave * shares / scales
    cost += description_length + index_length(octave) + np.log(len(SCALINGS) - 1)
    cost += np.log(len(_PRECISIONS) * len(_STRETCHES) * len(_SHIFTS))

    inner = gram.combine(t, first)
    problem = Hinge(first, labels[first], ones)
    coef = np.zeros(n_first)
    solve_block(inner, 0 * ones, problem, coef, labels[first].copy(), _PRIOR_TOL, max_bursts=2)
    prior_scores = inner @ coef
    offset = intercept - problem.best_intercept(prior_scores)
    constant = max(inner.diagonal().mean(), 1.0)
    distance = (norms**2 / t).sum() - 2 * coef @ scores[first] + coef @ prior_scores
    distance = max(distance, 0) + offset**2 / constant

    # Coordinates in the span of the landmarks' features, along the first part's principal axes.
    chosen = np.sort(rng.permutation(n_first)[: int(min(3 * np.sqrt(n), _MAX_LANDMARKS))])
    lower = factor(inner[np.ix_(chosen, chosen)] + constant, 1e-9 * constant)
    features = solve_triangular(lower, inner[chosen] + constant, lower=True, check_finite=False)
    masses, axes = eigh(features @ features.T, driver="evd", check_finite=False)
    masses = np.maximum(masses, 0)
    to_axes = solve_triangular(lower, axes, lower=True, trans="T", check_finite=False)
    difference = ((scores[first] - prior_scores)[chosen] + offset) @ to_axes
    divergences = distance + _PRECISIONS * (masses @ difference**2)

    variances = np.tile(t @ gram.diagonals[:, second] + constant, (len(_PRECISIONS), 1))
    explained = 1 - 1 / (1 + np.outer(_PRECISIONS, masses))
    for rows in chunks(len(second), 2048):
        coordinates = (gram.combine(t, second[rows], first[chosen]) + constant) @ to_axes
        variances[:, rows] -= explained @ (coordinates**2).T
    spreads = np.sqrt(np.maximum(variances, 0) + 1e-6 * constant)  # the floor covers rounding

    margins, rates = labels[second] * (scores[second] + intercept), np.ones(len(second))
    losses = np.array(
        [gibbs_losses(margins / spread, rates, _STRETCHES, _SHIFTS) for spread in spreads]
    )
    costs = np.outer(divergences, _STRETCHES**2 / 2)[:, None] + cost
    return PacBayesBound.of(len(second), losses, costs, 1 / ndtr(_SHIFTS)[:, None])
