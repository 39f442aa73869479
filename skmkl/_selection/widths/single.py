"""One width, and C: a scan of the range, then a refinement of its local minima."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..._fit.result import Fit, SearchResult
from ..._guarantees.report import BoundParams, report_bounds
from ..._persistence import stored
from ..._utils.arrays import Array
from ..._validation.error import optimism_of_choice, plain_weights
from ..ladder import Ladder
from .space import WidthSpace, smoothed_error

# The first C times the kernel's variance: the same ladder then suits wide and narrow kernels.
_FIRST_STRENGTH, _N_STEPS = 1 / 3, 7
_PLAIN_CS = 4.0 ** np.arange(-1, 4)
_NEGLIGIBLE_ERROR = 2e-3
# The automatic range grows by this factor, two steps of the scan, while its narrow end is the best.
# Its wide end is as good as a linear kernel, so nothing lies beyond that.
_EXTENSION = 16


@stored("width_path")
class WidthPath(NamedTuple):
    """The widths tried, in rising order, and the criterion at each."""

    gammas: Array
    values: Array


@dataclass(frozen=True)
class Candidate:
    gamma: float
    C: float
    value: float
    margins: Sequence[Array] = ()  # held out, at each C that was tried


def _minimise(
    evaluate: Callable[[int], Candidate], indices: range, stride: int, finest: int, n_minima: int
) -> dict[int, Candidate]:
    """Scan at a stride, then halve it around the lowest local minima."""
    count = int(np.clip(np.ceil((len(indices) - 1) / stride), 2, 40)) + 1
    scan = np.unique(np.linspace(indices[0], indices[-1], count).round().astype(int)).tolist()
    seen = {index: evaluate(index) for index in scan}
    values = np.array([np.inf, *(seen[index].value for index in scan), np.inf])
    minima = np.flatnonzero((values[1:-1] <= values[:-2]) & (values[1:-1] <= values[2:]))
    for position in minima[np.argsort(values[1:-1][minima], kind="stable")][:n_minima]:
        centre, step = scan[position], int(np.diff(scan).max())
        while step > finest:
            step = (step + 1) // 2
            near = [index for index in (centre, centre - step, centre + step) if index in indices]
            seen |= {index: evaluate(index) for index in near if index not in seen}
            centre = min(near, key=lambda index: seen[index].value)
    return seen


def by_span(
    space: WidthSpace, C: float | None, indices: range, stride: int
) -> dict[int, Candidate]:
    start: Fit | None = None  # each width starts from the first fit of the one before

    def evaluate(index: int) -> Candidate:
        nonlocal start
        gamma = float(space.width(index))
        validation = space.validation(space.sample_for(np.array([gamma])), start)
        if C is None:
            variance = max(validation.sample.scaled.moments.variances[0], 1e-6)
            unit = _FIRST_STRENGTH / (variance * validation.unit_weight)
            ladder = Ladder(unit, range(_N_STEPS), n_first=1)
        else:
            ladder = Ladder(C, range(1))
        walk = ladder.walk(validation, smoothed_error)
        start = validation.at(ladder.unit).fits[0]
        return Candidate(gamma, float(walk.best_C), walk.losses.min(), validation.tried_margins)

    return _minimise(evaluate, indices, stride, finest=max(stride // 4, 1), n_minima=1)


def _falls_at_the_narrow_end(seen: dict[int, Candidate]) -> bool:
    """Tell whether the narrowest width is clearly the best. Errors cannot fall so for ever."""
    *others, narrowest = (seen[index].value for index in sorted(seen))
    return narrowest < min(others) - _NEGLIGIBLE_ERROR


def _by_value(
    space: WidthSpace, criterion: str, C: float, bounds: BoundParams
) -> tuple[dict[int, Candidate], float]:
    """The objective or the guarantee at one C; and the span at the best width."""
    fit: Fit | None = None

    def evaluate(index: int) -> Candidate:
        nonlocal fit
        gamma = float(space.width(index))
        fit = space.fit(space.sample_for(np.array([gamma])), C, min(space.params.tol, 1e-4), fit)
        if criterion == "objective":
            return Candidate(gamma, C, fit.objective)
        result = SearchResult(fit, description_length=space.description_length(gamma))
        options = replace(bounds, bound=bounds.bound or "tightest")
        return Candidate(gamma, C, report_bounds(result, options).unclipped)

    stride, n_minima = (space.steps, 3) if criterion == "objective" else (2 * space.steps, 1)
    seen = _minimise(evaluate, space.indices(space.steps), stride, 1, n_minima)
    best = min(seen.values(), key=lambda candidate: candidate.value)
    validation = space.validation(space.sample_for(np.array([best.gamma])), fit)
    return seen, smoothed_error(validation.at(C))


def search(
    space: WidthSpace, criterion: str, C: float | None, bounds: BoundParams
) -> tuple[Candidate, WidthPath, float]:
    """The best width, and C if that is None; the path; and the optimism of that choice."""
    if criterion == "span":
        seen = by_span(space, C, space.indices(space.steps), 2 * space.steps)
        while space.automatic and _falls_at_the_narrow_end(seen):
            first = max(seen)
            space.ends = space.ends[0], space.ends[1] * _EXTENSION
            more = range(first, space.indices(space.steps).stop)
            seen = by_span(space, C, more, 2 * space.steps) | seen
    else:
        searches = [
            _by_value(space, criterion, float(C), bounds) for C in (_PLAIN_CS if C is None else [C])
        ]
        seen = min(searches, key=lambda result: result[1])[0]
    path = [seen[index] for index in sorted(seen)]
    centre = np.log(space.ends).mean()  # ties go to the middle of the range
    best = min(path, key=lambda candidate: (candidate.value, abs(np.log(candidate.gamma) - centre)))
    # The automatic range ends on plateaus, where a better value by so little says nothing.
    inner = min(path[1:-1], key=lambda candidate: candidate.value)
    if space.automatic and criterion == "span" and inner.value <= best.value + _NEGLIGIBLE_ERROR:
        best = best if best not in (path[0], path[-1]) else inner
    margins = [each for candidate in path for each in candidate.margins]
    sample, seed = space.sample, space.params.seed
    optimism = optimism_of_choice(margins, sample.weights, space.draws, seed, plain_weights(sample))
    width_path = WidthPath(np.array([c.gamma for c in path]), np.array([c.value for c in path]))
    return best, width_path, optimism
