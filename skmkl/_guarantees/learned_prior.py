"""The PAC-Bayes bound with a prior learned on part of the rows, and checked on the others.

The prior is a Gaussian process centred on an SVM of the first part, and narrow where that part
has data. It may depend on nothing else but the indices that `cost` pays for.
"""

import numpy as np
from scipy.linalg import eigh, solve_triangular
from scipy.special import ndtr

from .._gram import Gram
from .._gram.moments import measure
from .._gram.scaling import SCALINGS, kernel_scales, tail_shares
from .._solvers.block import factor, solve_block
from .._solvers.losses import Hinge
from .._utils.arrays import Array, chunks
from ..kernels._widths import index_length
from .evidence import BinaryFit
from .pac_bayes import PacBayesBound, fixed_prior_bound, gibbs_losses, mixture

MIN_ROWS, _ROWS_PER_PROBLEM = 200, 25
_PRIOR_SHARE, _MAX_PRIOR_ROWS, _MAX_LANDMARKS = 0.35, 3000, 400
_BUDGET, _PRIOR_TOL = 12, 0.02
_PRECISIONS = 4.0 ** np.arange(-3, 2)
_STRETCHES = 2 ** (np.arange(-2, 8) / 2)
_SHIFTS = np.array([0.5, 1.0, 1.5, 2.0])


def variants(binary: BinaryFit) -> list[PacBayesBound]:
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
