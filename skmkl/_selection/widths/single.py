"""One width, and C: a scan of the range, then a refinement of its local minima."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..._fit.result import Fit, SearchResult
from ..._fit.sample import Sample
from ..._guarantees.report import BoundParams, report_bounds
from ..._persistence import stored
from ..._utils.arrays import Array
from ..paths import SEARCH_TOL, C_of, climb
from .space import WidthSpace, smoothed_span

# C times the kernel's variance: the same values then suit wide and narrow kernels.
STRENGTHS = 3.0 ** np.arange(-1, 6)
_PLAIN_CS = 4.0 ** np.arange(-1, 4)
_NEGLIGIBLE_ERROR = 2e-3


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


class _Walk:
    """Paths over C, one width after another. Each starts from the first fit of the last."""

    def __init__(self, space: WidthSpace) -> None:
        self.space = space
        self.opening: Fit | None = None

    def along(self, sample: Sample, Cs: Sequence[float] | Array, tol: float) -> Iterator[Fit]:
        fits = self.space.path(sample, Cs, tol, self.opening)
        self.opening = next(fits)
        return chain([self.opening], fits)

    def at(self, gamma: float, C: float, tol: float) -> Fit:
        return next(self.along(self.space.sample_for(np.array([gamma])), [C], tol))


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
    walk, unit = _Walk(space), space.sample.unit_weight

    def evaluate(index: int) -> Candidate:
        gamma = float(space.width(index))
        sample = space.sample_for(np.array([gamma]))
        Cs = (
            STRENGTHS / (max(sample.scaled.moments.variances[0], 1e-6) * unit) if C is None else [C]
        )
        best, value = climb(walk.along(sample, Cs, SEARCH_TOL), smoothed_span)
        return Candidate(gamma, C_of(best), value)

    return _minimise(evaluate, indices, stride, finest=max(stride // 4, 1), n_minima=1)


def _by_value(
    space: WidthSpace, criterion: str, C: float, bounds: BoundParams
) -> tuple[dict[int, Candidate], float]:
    """The objective or the guarantee at one C; and the span at the best width."""
    walk = _Walk(space)

    def evaluate(index: int) -> Candidate:
        gamma = float(space.width(index))
        fit = walk.at(gamma, C, min(space.params.tol, 1e-4))
        if criterion == "objective":
            return Candidate(gamma, C, fit.objective)
        result = SearchResult(fit, description_length=space.description_length(gamma))
        options = replace(bounds, bound=bounds.bound or "tightest")
        return Candidate(gamma, C, report_bounds(result, options).unclipped)

    stride, n_minima = (space.steps, 3) if criterion == "objective" else (2 * space.steps, 1)
    seen = _minimise(evaluate, space.indices(space.steps), stride, 1, n_minima)
    best = min(seen.values(), key=lambda candidate: candidate.value)
    return seen, smoothed_span(walk.at(best.gamma, C, SEARCH_TOL))


def search(
    space: WidthSpace, criterion: str, C: float | None, bounds: BoundParams
) -> tuple[Candidate, WidthPath]:
    """The best width, and C if that is None."""
    if criterion == "span":
        seen = by_span(space, C, space.indices(space.steps), 2 * space.steps)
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
    return best, WidthPath(np.array([c.gamma for c in path]), np.array([c.value for c in path]))
