"""A convex mixture of Gaussians, by column generation over the range of widths."""

import numpy as np

from ..._fit.result import Fit, SearchResult
from ..._fit.sample import build_sample
from ..._solvers.records import Solution
from ..._utils.arrays import Array, spread
from ..._validation.error import optimism_of_choice, plain_weights
from ...kernels._gaussian_bank import MetricGaussian
from ...kernels._widths import STEPS_PER_OCTAVE, index_length, lattice_index, lattice_width
from ..ladder import Ladder
from .space import WidthSpace, smoothed_error

# |d^2/dt^2 exp(-e^t)| <= 0.31, so between grid points h apart in t = ln(gamma), a'Ka exceeds the
# larger end by at most this times h^2 |a|_1^2.
_CURVATURE = 0.039
_MAX_PROBES = 20_000
_MAX_REFINEMENTS = 10
_FIRST_C, _N_STEPS = 1 / 9, 6


def certified_supremum(space: WidthSpace, solution: Solution, slack: float) -> tuple[float, Array]:
    """An upper limit of a' K_gamma a over the whole range, and the widths where it peaks.

    Intervals are halved only while their limit is more than `slack` above the best value found.
    """
    pairs = list(zip(solution.problems, solution.iterates, strict=True))
    mass = sum(problem.importance * np.abs(iterate.coef).sum() ** 2 for problem, iterate in pairs)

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


def _over_the_range(space: WidthSpace, fit: Fit) -> tuple[Fit, Array]:
    """The fit with its gaps recomputed for every width in the range; the widths that want in."""
    wanted = []

    def supremum(solution: Solution) -> float:
        slack = space.params.tol * abs(solution.objective) / 2
        limit, peaks = certified_supremum(space, solution, slack)
        wanted.append(peaks)
        return limit

    return fit.certified_against(supremum), np.concatenate(wanted)


def _choose_C(space: WidthSpace, gammas: Array) -> tuple[float, float]:
    """C, and the optimism of its choice."""
    sample = space.sample_for(gammas[spread(len(gammas), 8)], space.params.scaling)
    validation = space.validation(sample)
    ladder = Ladder(_FIRST_C / validation.unit_weight, range(_N_STEPS), n_first=1)
    C = float(ladder.walk(validation, smoothed_error).best_C)
    margins, seed = validation.tried_margins, space.params.seed
    return C, optimism_of_choice(margins, sample.weights, space.draws, seed, plain_weights(sample))


def _refined(space: WidthSpace, promising: Array, steps: int) -> Array:
    """The widths around some promising ones on a finer lattice, and a coarse grid of the rest."""
    inside = space.indices(steps)
    coarse = np.array(space.indices(space.steps))[:: space.steps // 2] * (steps // space.steps)
    near = lattice_index(promising, steps)[:, None] + np.array([-4, -1, 0, 1, 4])
    indices = np.r_[np.clip(near.ravel(), inside[0], inside[-1]), coarse]
    return lattice_width(np.unique(indices), steps)


def search(space: WidthSpace, C: float | None) -> SearchResult:
    """The widths lie on a lattice that is refined only if the gap needs it."""
    params, steps = space.params, space.steps
    gammas = lattice_width(np.array(space.indices(steps)), steps)
    C, optimism = _choose_C(space.for_looking(), gammas) if C is None else (C, 0.0)
    on_all_rows = params.gram_kind.is_exact
    certifiable = on_all_rows and params.scaling in (None, "trace") and space.task.max_norm is None
    for attempt in range(_MAX_REFINEMENTS):
        fit = space.fit(space.sample_for(gammas, params.scaling), C, params.tol / 4)
        kept = np.flatnonzero(fit.weights.any(axis=0))
        if not (certifiable and len(kept)):
            break
        stalled = fit.gap > params.tol
        fit, wanted = _over_the_range(space, fit)
        if fit.gap <= params.tol or stalled or attempt == _MAX_REFINEMENTS - 1:
            break
        steps *= 4
        gammas = _refined(space, np.r_[wanted, gammas[kept]], steps)
    if on_all_rows and len(kept):
        final = space.params_for(MetricGaussian(gammas[kept]), fit.sample.scaling)
        fit = fit.on_kernels(kept, final, build_sample(final, space.task, space.given))
    else:  # no weight at all means that the rows are identical
        kept = kept if len(kept) else np.array([len(gammas) // 2])
        fit = space.final(MetricGaussian(gammas[kept]), C, fit.sample.scaling)
    fineness = np.log2(steps / STEPS_PER_OCTAVE)
    nats = index_length(lattice_index(gammas[kept], steps))
    nats += np.log(len(kept) * (len(kept) + 1) * (fineness + 1) * (fineness + 2))
    notes = () if certifiable else ("The duality gap is certified on the grid of widths.",)
    return SearchResult(fit, {"gammas_": gammas[kept]}, nats, optimism=optimism, notes=notes)
