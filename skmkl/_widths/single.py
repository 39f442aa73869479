"""One width, and C: a scan of the range, then a refinement of its local minima."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .._fit.guarantees import report_bounds
from .._fit.leave_one_out import leave_one_out
from .._fit.solve import Fit, Search
from .._utils.arrays import Array
from .space import WidthSpace

# C times the kernel's variance: the same values then suit wide and narrow kernels.
STRENGTHS = 3.0 ** np.arange(-1, 6)
_PLAIN_CS = 4.0 ** np.arange(-1, 4)
SEARCH_TOL = 1e-2
_NEGLIGIBLE_ERROR = 2e-3


class WidthPath(NamedTuple):
    """The widths tried, in rising order, and the criterion at each."""

    gammas: Array
    values: Array


@dataclass(frozen=True)
class Candidate:
    gamma: float
    C: float
    value: float


def span_of(space: WidthSpace, fit: Fit) -> float:
    return leave_one_out(fit, space.contests).smoothed


def best_C(
    space: WidthSpace, fit_at: Callable[[float], Fit], Cs: Array, first: int = 0
) -> tuple[int, float]:
    """Climb from Cs[first] until the span has risen twice, or the margin is hard."""
    best, least, rises = first, np.inf, 0
    for k in range(first, len(Cs)):
        fit = fit_at(Cs[k])
        value = span_of(space, fit)
        best, least, rises = (k, value, 0) if value < least else (best, least, rises + 1)
        pressed = (np.abs(x.coef) >= p.cost for p, x in zip(fit.problems, fit.points, strict=True))
        if rises == 2 or not (fit.problems[0].smooth or any(map(np.any, pressed))):
            break
    return best, least


class _Walk:
    """Fits along a path, each started from the nearest one before it."""

    def __init__(self, space: WidthSpace) -> None:
        self.space = space
        self.opening: Fit | None = None  # the last width's first fit

    def at_width(self, gamma: float, tol: float) -> tuple[Callable[[float], Fit], float]:
        """A function that fits any C at this width, and the kernel's variance."""
        scaled = self.space.scaled(np.array([gamma]))
        fits: list[Fit] = []

        def fit_at(C: float) -> Fit:
            fits.append(self.space.solve(scaled, C, tol, fits.pop() if fits else self.opening))
            if self.opening is None or self.opening.scaled is not scaled:
                self.opening = fits[-1]
            return fits[-1]

        return fit_at, max(scaled.moments.variances[0], 1e-6)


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
    walk, unit = _Walk(space), space.unit_weight

    def evaluate(index: int) -> Candidate:
        gamma = float(space.width(index))
        fit_at, variance = walk.at_width(gamma, SEARCH_TOL)
        Cs = STRENGTHS / (variance * unit) if C is None else np.array([C])
        position, value = best_C(space, fit_at, Cs)
        return Candidate(gamma, float(Cs[position]), value)

    return _minimise(evaluate, indices, stride, finest=max(stride // 4, 1), n_minima=1)


def _by_value(space: WidthSpace, criterion: str, C: float) -> tuple[dict[int, Candidate], float]:
    """The objective or the guarantee at one C; and the span at the best width."""
    walk = _Walk(space)

    def evaluate(index: int) -> Candidate:
        gamma = float(space.width(index))
        fit = walk.at_width(gamma, min(space.recipe.tol, 1e-4))[0](C)
        if criterion == "objective":
            return Candidate(gamma, C, sum(solution.objective for solution in fit.solutions))
        recipe = replace(fit.recipe, bound=fit.recipe.bound or "tightest")
        priced = replace(fit, recipe=recipe, search=Search(price=space.price(gamma)))
        return Candidate(gamma, C, report_bounds(priced, space.contests).unclipped)

    stride, n_minima = (space.steps, 3) if criterion == "objective" else (2 * space.steps, 1)
    seen = _minimise(evaluate, space.indices(space.steps), stride, 1, n_minima)
    best = min(seen.values(), key=lambda candidate: candidate.value)
    return seen, span_of(space, walk.at_width(best.gamma, SEARCH_TOL)[0](C))


def search(space: WidthSpace, criterion: str, C: float | None) -> tuple[Candidate, WidthPath]:
    """The best width, and C if that is None."""
    if criterion == "span":
        seen = by_span(space, C, space.indices(space.steps), 2 * space.steps)
    else:
        searches = [
            _by_value(space, criterion, float(C)) for C in (_PLAIN_CS if C is None else [C])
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
