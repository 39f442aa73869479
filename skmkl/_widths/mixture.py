"""A convex mixture of Gaussians, by column generation over the range of widths."""

from dataclasses import replace

import numpy as np

from .._fit.paths import SEARCH_TOL, climb
from .._fit.solve import Fit, Scaled, Search
from .._gram.moments import measure
from .._solvers.certificate import relative_gap, total_norms
from .._solvers.records import Solution
from .._utils.arrays import Array, spread
from ..kernels._radial import MetricGaussian
from ..kernels._widths import STEPS_PER_OCTAVE, index_cost, lattice_index, lattice_width
from .space import WidthSpace

# |d^2/dt^2 exp(-e^t)| <= 0.31, so between grid points h apart in t = ln(gamma), a'Ka exceeds the
# larger end by at most this times h^2 |a|_1^2.
_CURVATURE = 0.039
_MAX_PROBES = 20_000
_MAX_REFINEMENTS = 10
_CS = 3.0 ** np.arange(-2, 4)


def certified_supremum(space: WidthSpace, solution: Solution, slack: float) -> tuple[float, Array]:
    """An upper limit of a' K_gamma a over the whole range, and the widths where it peaks.

    Intervals are halved only while their limit is more than `slack` above the best value found.
    """
    pairs = list(zip(solution.problems, solution.points, strict=True))
    mass = sum(problem.importance * np.abs(point.coef).sum() ** 2 for problem, point in pairs)

    def norms(logs: Array) -> Array:
        bank = space.bank(np.exp(logs))
        return np.sum([p.importance * bank.take(p.rows).norms(x.coef) for p, x in pairs], axis=0)

    logs = np.log(np.geomspace(*space.ends, 129))
    values = norms(logs)
    while True:
        limits = np.maximum(values[:-1], values[1:]) + _CURVATURE * np.diff(logs) ** 2 * mass
        loose = np.flatnonzero(limits > values.max() + slack)
        if not len(loose) or len(logs) > _MAX_PROBES:
            break
        middles = (logs[loose] + logs[loose + 1]) / 2
        logs, values = (
            np.insert(logs, loose + 1, middles),
            np.insert(values, loose + 1, norms(middles)),
        )
    padded = np.r_[-np.inf, values, -np.inf]
    peaks = np.flatnonzero((values >= padded[:-2]) & (values >= padded[2:]))
    return float(limits.max()), np.exp(logs[peaks[np.argsort(-values[peaks])[:10]]])


def _over_the_range(space: WidthSpace, fit: Fit, tol: float) -> tuple[Fit, Array]:
    """The fit with its gaps recomputed for every width in the range; the widths that want in."""
    solutions, wanted = [], []
    for solution in fit.solutions:
        limit, peaks = certified_supremum(space, solution, tol * abs(solution.objective) / 2)
        known = total_norms(solution.problems, solution.points).max(initial=0)
        dual = solution.dual - max(limit - known, 0) / 2
        solutions.append(
            replace(solution, dual=dual, gap=relative_gap(solution.objective, dual, 0))
        )
        wanted.append(peaks)
    return replace(fit, solutions=solutions), np.concatenate(wanted)


def _on_weighted_widths(space: WidthSpace, fit: Fit, gammas: Array, kept: Array) -> Fit:
    """The same solution, on a bank of only the widths that have weight."""
    sample, scales = space.final_sample(MetricGaussian(gammas[kept])), fit.scaled.scales[kept]
    positions, everyone = fit.scaled.usable.searchsorted(kept), np.arange(len(kept))
    moments = measure(sample.gram, sample.weights)
    scaled = Scaled(
        sample,
        fit.scaled.scaling,
        scales,
        moments,
        everyone,
        sample.gram.divided(scales),
        everyone < 0,
    )
    solutions = [
        replace(
            s,
            weights=s.weights[positions],
            points=[replace(x, norms=x.norms[positions]) for x in s.points],
        )
        for s in fit.solutions
    ]
    return Fit(replace(fit.recipe, tol=space.recipe.tol), scaled, solutions)


def _choose_C(space: WidthSpace, gammas: Array) -> float:
    scaled = space.scaled(gammas[spread(len(gammas), 8)], space.recipe.scaling)
    fits = space.path(scaled, _CS / space.sample.unit_weight, SEARCH_TOL)
    return float(climb(fits, space.span)[0].recipe.C)


def fit(space: WidthSpace, C: float | None) -> tuple[Fit, Array]:
    """The fit, and its widths. They lie on a lattice that is refined only if the gap needs it."""
    recipe, steps = space.recipe, space.steps
    gammas = lattice_width(np.array(space.indices(steps)), steps)
    C = _choose_C(space, gammas) if C is None else C
    approximate = recipe.approximation_rank is not None
    certifiable = recipe.scaling in (None, "trace") and recipe.max_norm is None and not approximate
    for attempt in range(_MAX_REFINEMENTS):
        result = space.solve(space.scaled(gammas, recipe.scaling), C, recipe.tol / 4)
        kept = np.flatnonzero(result.weights.any(axis=0))
        if not (certifiable and len(kept)):
            break
        stalled = result.gap > recipe.tol
        result, wanted = _over_the_range(space, result, recipe.tol)
        if result.gap <= recipe.tol or stalled or attempt == _MAX_REFINEMENTS - 1:
            break
        steps *= 4
        inside, coarse = (
            space.indices(steps),
            np.array(space.indices(space.steps))[:: space.steps // 2],
        )
        near = lattice_index(np.r_[wanted, gammas[kept]], steps)[:, None] + np.array(
            [-4, -1, 0, 1, 4]
        )
        indices = np.r_[
            np.clip(near.ravel(), inside[0], inside[-1]), coarse * (steps // space.steps)
        ]
        gammas = lattice_width(np.unique(indices), steps)
    if approximate or not len(kept):  # no weight at all means that the rows are identical
        kept = kept if len(kept) else np.array([len(gammas) // 2])
        result = space.final(MetricGaussian(gammas[kept]), C, result.scaled.scaling)
    else:
        result = _on_weighted_widths(space, result, gammas, kept)
    fineness = np.log2(steps / STEPS_PER_OCTAVE)
    price = index_cost(lattice_index(gammas[kept], steps))
    price += np.log(len(kept) * (len(kept) + 1) * (fineness + 1) * (fineness + 2))
    notes = () if certifiable else ("The duality gap is certified on the grid of widths.",)
    return replace(result, search=Search(price=price, notes=notes)), gammas[kept]
