"""One width, and C: a scan of the range, then a refinement of its local minima.

The rows, their distances and the range of widths: what every family's search works on.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._data.containers import take_rows
from .._fit.fit import Fit, SearchResult, fit
from .._fit.sample import Rows, Sample, build_sample
from .._fit.tasks import Classification, Params
from .._gram import Gram, KernelSource, StoredSource
from .._guarantees.evidence import rows_to_estimate_on
from .._guarantees.report import BoundParams, report_bounds
from .._persistence import stored
from .._solvers.losses import smoothed_errors
from .._utils.arrays import Array
from .._utils.parameters import check_numbers
from .._validation.draws import count_draws
from .._validation.error import optimism_of_choice, plain_weights
from .._validation.held_out import LEAST_CACHE, HeldOut, Validation, restricted, rough, search_rows
from ..bounds._complexity import Estimate, draw_chaos
from ..kernels import GaussianBank
from ..kernels._distances import exp_stack, squared_euclidean
from ..kernels._gaussian_bank import MetricGaussian
from ..kernels._stationary import (
    STEPS_PER_OCTAVE,
    Gaussians,
    index_length,
    lattice_index,
    lattice_width,
)
from .choose_c import ONE_WIDTH_GRID, choose_C

# The chaos over the range exceeds that over a grid of this step in ln(gamma) by at most 0.013.
_CHAOS_STEP = 0.5


def _check_range(gamma_range: Any) -> tuple[float, float]:
    check_numbers("gamma_range", gamma_range, "(0, inf)")
    if len(gamma_range) != 2 or not gamma_range[0] < gamma_range[1] / (1 + 1e-9):
        raise ValueError(
            f'gamma_range must be "auto" or (low, high) with 0 < low < high; got {gamma_range!r}. '
            "For one fixed width, use MultiKernelSVC([RBF(gamma)])."
        )
    return float(gamma_range[0]), float(gamma_range[1])


class WidthSpace:
    """Widths are numbered on a lattice, 2**(index / steps), so that the bounds can pay for them.

    A search sees `sample`: all the distinct rows or, with an approximation, those that the exact
    kernels are known for. `rows` are their coordinates.
    """

    def __init__(self, params: Params, task: Classification, given: Rows, gamma_range: Any) -> None:
        self.automatic = isinstance(gamma_range, str) and gamma_range == "auto"
        if not self.automatic:
            self.ends = _check_range(gamma_range)
        self.params, self.task, self.given = params, task, given
        base = self.params_for(GaussianBank(exponents=[0], rescale=False), None)
        self.sample = build_sample(base, task, given, store=False).exact_part()
        self.draws = count_draws(task, self.sample)
        bank: Any = self.sample.views.kernel
        self.cautions, gaussian = bank.cautions, bank.named("rbf")
        distinct = take_rows(self.sample.rows.X, self.sample.training.first)
        self.rows = gaussian.encoder_.transform(distinct)
        self.base_width = float(gaussian.gammas_[0])
        if self.automatic:
            self.ends = self.base_width / 4**4, self.base_width * 4**3
        self.steps = STEPS_PER_OCTAVE
        while len(self.indices(self.steps)) < 3:  # a very short range, fixed beforehand
            self.steps *= 2

    def indices(self, steps: int) -> range:
        """The lattice points within the range."""
        low, high = steps * np.log2(self.ends)
        return range(int(np.ceil(low - 1e-9)), int(np.floor(high + 1e-9)) + 1)

    def width(self, index: Any) -> Any:
        return lattice_width(index, self.steps)

    def description_length(self, gamma: float) -> float:
        return index_length(lattice_index(gamma, self.steps))

    def edge_warnings(self, gamma: float) -> tuple[Warning, ...]:
        indices = self.indices(self.steps)
        if lattice_index(gamma, self.steps) not in (indices[0], indices[-1]):
            return ()
        message = (
            f"The best width, gamma={gamma:.3g}, is on the edge of gamma_range="
            f"({self.ends[0]:.3g}, {self.ends[1]:.3g}). Widen the range: a better one may "
            "lie beyond it."
        )
        return (ConvergenceWarning(message),)

    def on_rows(self, rows: Any) -> "WidthSpace":
        """The same search on other coordinates of the same rows."""
        other = copy.copy(self)
        other.rows = rows
        vars(other).pop("distances", None)
        return other

    def for_looking(self) -> "WidthSpace":
        """The same search on few enough rows to try many candidates."""
        kept = search_rows(self.task, self.sample.y, self.sample.weights)
        other = self.on_rows(self.rows if kept is None else self.rows[kept])
        if kept is not None:
            other.sample, other.draws = restricted(self.sample, kept), self.draws[kept]
        cache_size = max(self.params.resources.cache_size, LEAST_CACHE)
        resources = replace(self.params.resources, cache_size=cache_size)
        other.params = replace(self.params, resources=resources)
        return other

    @cached_property
    def distances(self) -> Array | None:
        """The one distance matrix that all the widths share, if the cache can hold it."""
        fits = 5 * self.rows.shape[0] ** 2 <= self.params.resources.capacity
        return squared_euclidean(self.rows, self.rows) if fits else None

    def bank(self, gammas: Array) -> Gram:
        """Gaussians of any widths on the rows, computed on demand."""
        kernel = Gaussians(gammas).fit(None)
        return Gram.of(KernelSource(kernel, self.rows, self.rows.shape[0], self.params.resources))

    def sample_for(self, gammas: Array, scaling: str | None = None) -> Sample:
        """The search's rows under Gaussians of these widths."""
        if len(gammas) == 1 and self.distances is not None:
            stack = exp_stack(self.distances, np.asarray(gammas, dtype=np.float64))[0][:, :, None]
            gram = Gram.of(StoredSource(stack, self.params.resources))
        else:
            gram = self.bank(gammas)
        return self.sample.with_bank("rbf", Gaussians(gammas).fit(None), gram, scaling)

    def validation(self, sample: Sample, start: Fit | None = None) -> Validation:
        """Leave-one-out scores under some Gaussians. They are one source, so the span is sound."""
        return Validation(rough(self.params), self.task, sample, self.draws, start=start)

    def fit(self, sample: Sample, C: float, tol: float, start: Fit | None = None) -> Fit:
        return fit(replace(self.params, tol=tol), self.task.at(C), sample, start)

    def params_for(self, kernel: GaussianBank, scaling: str | None) -> Params:
        return replace(self.params, kernels=[("rbf", kernel)], scaling=scaling)

    def final(self, kernel: MetricGaussian, C: float, scaling: str | None = None) -> Fit:
        """The fit on all the rows, with the kernel that was learned."""
        return fit(self.params_for(kernel, scaling), self.task.at(C), self.given)

    def range_chaos(self, n_draws: int | str, metric_fit: Fit | None) -> Estimate:
        """The chaos of a grid over the range, and of the kernel of `metric_fit` if there is one."""
        length = np.log(self.ends[1] / self.ends[0])
        gammas = np.geomspace(*self.ends, int(np.ceil(length / _CHAOS_STEP)) + 1)
        counts = np.minimum(self.draws, np.bincount(self.sample.inverse)).astype(int)
        rows, seed = np.repeat(np.arange(len(counts)), counts), self.params.seed
        rows = rows[rows_to_estimate_on(len(rows), seed)]
        draws = draw_chaos(
            self.bank(gammas).take(rows), n_draws, np.random.default_rng(seed), 1 / 3
        )
        if metric_fit is not None:
            own = metric_fit.sample.gram.exact_sample().gram.take(rows)
            again = draw_chaos(own, len(draws.values), np.random.default_rng(seed))
            draws = replace(draws, values=np.hstack([draws.values, again.values]))
        return draws.complexity(1.0)


def smoothed_error(held_out: HeldOut) -> float:
    """What widths are ranked by, whatever the loss."""
    return float(held_out.weights @ smoothed_errors(held_out.margins) / held_out.weights.sum())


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
            best_C, _, error = choose_C(validation, ONE_WIDTH_GRID, smoothed_error, variance)
        else:
            best_C, error = C, smoothed_error(validation.at(C))
        start = validation.at(min(validation.known)).fits[0]
        return Candidate(gamma, float(best_C), float(error), validation.tried_margins)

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
