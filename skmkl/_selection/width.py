"""The search of `GaussianWidthSVC` for one width, and for C.

A `WidthSpace` holds what every family of widths searches on: the rows, their distances, and the
range of widths. `best_single_width` scans that range, and then refines around its lowest minima.
The other families, in `width_families.py`, start from its result.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._data.containers import Matrix, take_rows
from .._fit.fit import Fit, SearchResult, solve_sample
from .._fit.sample import Rows, Sample, build_sample
from .._fit.tasks import Classification, Params
from .._gram import Gram, KernelSource, StoredSource
from .._guarantees import BoundParams, report_bounds, rows_to_estimate_on
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.limits import LIMITS
from .._validation.draws import count_draws
from .._validation.held_out import Validation, with_search_cache
from ..bounds._complexity import Estimate, draw_chaos
from ..kernels import GaussianBank
from ..kernels._distances import exp_stack, squared_euclidean
from ..kernels._numeric import Gaussians
from ..kernels._widths import STEPS_PER_OCTAVE, index_length, lattice_index, lattice_width
from .choose_c import ONE_WIDTH_GRID, choose_C, smoothed_error

# The automatic range of gamma, in units of the base width: 2 over the mean squared distance.
_AUTO_RANGE = 4.0 ** np.array([-4, 3])
# The chaos over the range exceeds that over a grid of this step in ln(gamma) by at most 0.013.
_CHAOS_STEP = 0.5
# Under the criteria "objective" and "bound", which cannot choose C, each of these gets a search.
_FIXED_CS = 4.0 ** np.arange(-1, 4)
# Held-out errors that differ by less than this say nothing about which width is better.
_NEGLIGIBLE_ERROR = 2e-3
# The automatic range grows by this factor, two steps of the scan, while its narrow end is the best.
# Its wide end is as good as a linear kernel, so nothing lies beyond that.
_EXTENSION = 16
_MAX_SCAN_STEPS = 40  # A very long range is scanned in longer strides, and not in more of them.


@stored("width_path")
class WidthPath(NamedTuple):
    """The widths tried, in rising order, and the criterion at each."""

    gammas: Array
    values: Array


class Candidate(NamedTuple):
    """A width that was tried, with its C and the criterion's value there."""

    gamma: float
    C: float
    value: float
    margins: Sequence[Array] = ()  # The held-out margins at each C that was tried.


class WidthSpace:
    """The rows that a search sees, and the range of gamma, from `ends[0]` to `ends[1]`.

    `sample` has all the distinct rows or, with an approximation, a subsample on which the exact
    kernels are affordable. `points` are those rows' coordinates, and `draws` counts the independent
    observations in each. Widths lie on the lattice ``gamma = 2**(index / steps)``, so that a bound
    can include a penalty for the integer that was chosen.
    """

    def __init__(
        self, params: Params, task: Classification, rows: Rows, ends: Sequence[float] | str
    ) -> None:
        """Encode the rows, and set the range of gamma from `ends`: (low, high) or "auto".

        "auto" is `_AUTO_RANGE` times the base width, gamma = 2 / (mean squared distance).
        """
        self.params = params
        self.task = task
        self.rows = rows
        # A bank of one Gaussian encodes the columns, and measures the base width.
        base = self.params_for(GaussianBank(exponents=[0], rescale=False), None)
        sample = build_sample(base, task, rows, store=False)
        if params.approximation_rank is not None:
            known = sample.gram.for_estimates().rows
            rows = rows.take(sample.training.first[known], sample.weights[known])
            weighed = replace(task, class_weight=None)  # These rows' weights include the classes'.
            base = replace(base, approximation_rank=None)
            sample = build_sample(base, weighed, rows, sample.views, store=False)
        self.sample = sample
        self.draws = count_draws(task, sample)
        bank = sample.views.kernel.parts_[0].kernel
        self.points: Matrix = bank.encoder_.transform(take_rows(rows.X, sample.training.first))
        self.base_width = float(bank.gammas_[0])
        self.is_automatic = isinstance(ends, str)
        low, high = self.base_width * _AUTO_RANGE if isinstance(ends, str) else ends
        self.ends = float(low), float(high)
        self.steps = STEPS_PER_OCTAVE
        # A very short range needs a finer lattice. The user fixed it, so the bounds need no
        # penalty.
        while len(self.indices()) < 3:
            self.steps *= 2

    def indices(self, steps: int | None = None) -> range:
        """Return the integers i for which gamma = 2**(i / steps) is within the range.

        `steps` is by default that of this space's lattice.
        """
        low, high = (steps or self.steps) * np.log2(self.ends)
        return range(int(np.ceil(low - 1e-9)), int(np.floor(high + 1e-9)) + 1)

    def description_length(self, gamma: float) -> float:
        """Return the penalty, in nats, that the bounds add for having chosen this width."""
        return index_length(lattice_index(gamma, self.steps))

    def on_points(self, points: Matrix) -> "WidthSpace":
        """Return a copy whose rows have the coordinates `points`, such as after a linear map."""
        other = copy.copy(self)
        other.points = points
        vars(other).pop("distances", None)  # The cached distances are those of the old points.
        return other

    def for_search(self) -> "WidthSpace":
        """Return a copy on a subsample, if the rows are many, so that each trial fit is quick."""
        sample, kept = self.sample.draw(LIMITS.search_rows, by_point=False)
        other = self.on_points(self.points if sample is self.sample else self.points[kept])
        other.sample = sample
        other.draws = self.draws[kept]
        other.params = with_search_cache(self.params)
        return other

    @cached_property
    def distances(self) -> Array | None:
        """The one matrix of squared distances that all the widths share, if the cache holds it."""
        # The cache must also have room for a few more matrices of this size, such as one width's
        # Gram.
        has_room = 5 * self.points.shape[0] ** 2 <= self.params.resources.capacity
        return squared_euclidean(self.points, self.points) if has_room else None

    def gram(self, gammas: Array) -> Gram:
        """Return the Gram of Gaussians of these widths, whose values are computed on demand."""
        bank = Gaussians(gammas).fit(None)
        return Gram.of(KernelSource(bank, self.points, self.points.shape[0], self.params.resources))

    def sample_for(self, gammas: Array | float, scaling: str | None = None) -> Sample:
        """Return the search's rows, ready to be fitted, under Gaussians of one width or several."""
        gammas = np.atleast_1d(gammas)
        if len(gammas) == 1 and self.distances is not None:
            stack = exp_stack(self.distances, gammas)[0][:, :, None]
            gram = Gram.of(StoredSource(stack, self.params.resources))
        else:
            gram = self.gram(gammas)
        return self.sample.with_bank("rbf", Gaussians(gammas).fit(None), gram, scaling)

    def validation(self, sample: Sample, start: Fit | None = None) -> Validation:
        """Return a `Validation` that gives the sample's leave-one-out scores at any C.

        It needs no folds, since the span estimate is reliable for a single bank of widths.
        """
        return Validation(self.task, sample, self.draws, start=start)

    def solve(self, sample: Sample, C: float, tol: float, start: Fit | None = None) -> Fit:
        """Fit a sample at this C, to this duality gap."""
        return solve_sample(replace(self.params, tol=tol), self.task.at(C), sample, start)

    def params_for(self, bank: GaussianBank, scaling: str | None) -> Params:
        """Return the estimator's parameters, with this bank as their only kernel."""
        return replace(self.params, kernels=[("rbf", bank)], scaling=scaling)

    def final_fit(self, bank: GaussianBank, C: float, scaling: str | None = None) -> Fit:
        """Fit all the user's rows, and not only the search's, with the bank that was learned."""
        params = self.params_for(bank, scaling)
        return solve_sample(params, self.task.at(C), build_sample(params, self.task, self.rows))

    def chaos(self, n_signs: int | str, metric_fit: Fit | None) -> Estimate:
        """Estimate the chaos complexity of the Gaussians of every width in the range.

        The estimate is from `n_signs` random sign vectors, on a fine grid of widths. If a metric
        was learned, `metric_fit` is the final fit, and its kernel joins those of the grid.
        """
        n_steps = int(np.ceil(np.log(self.ends[1] / self.ends[0]) / _CHAOS_STEP))
        # Each independent observation gets a row, and so a sign, of its own. Weights are not
        # counted.
        counts = np.minimum(self.draws, np.bincount(self.sample.inverse)).astype(int)
        rows, seed = np.repeat(np.arange(len(counts)), counts), self.params.seed
        rows = rows[rows_to_estimate_on(len(rows), seed)]
        gram = self.gram(np.geomspace(*self.ends, n_steps + 1)).take(rows)
        # The last argument triples the work that n_signs="auto" may take.
        chaos = draw_chaos(gram, n_signs, np.random.default_rng(seed), 1 / 3)
        if metric_fit is not None:  # The same seed gives its kernel the same signs.
            gram = metric_fit.sample.gram.for_estimates().gram.take(rows)
            of_metric = draw_chaos(gram, len(chaos.values), np.random.default_rng(seed))
            chaos = replace(chaos, values=np.hstack([chaos.values, of_metric.values]))
        return chaos.complexity(1.0)


def best_single_width(
    space: WidthSpace, criterion: str, C: float | None, bounds: BoundParams
) -> tuple[Candidate, list[Candidate]]:
    """Return the best single width with its C, and all the candidates by rising gamma.

    The `criterion` is "span", "objective" or "bound", and C is chosen too if it is None. With
    "span" and an automatic range, two more rules apply. The range is extended while its greatest
    gamma is clearly the best, which changes ``space.ends``. And an end of the range wins only if
    its error is lower than every interior width's by more than `_NEGLIGIBLE_ERROR`.
    """
    is_flexible = space.is_automatic and criterion == "span"
    if criterion == "span":
        tried = scan_by_span(space, C, space.indices())
    else:
        # These criteria cannot choose C. So each C gets its own scan, and the span picks one.
        scans = [_scan_at(space, criterion, C, bounds) for C in (_FIXED_CS if C is None else [C])]
        tried = min(scans, key=lambda scan: scan[1])[0]
    # Errors cannot keep falling by this much, so the loop ends.
    while is_flexible and tried[-1].value < lowest(tried[:-1]).value - _NEGLIGIBLE_ERROR:
        last = space.indices()[-1]
        space.ends = space.ends[0], space.ends[1] * _EXTENSION
        tried += scan_by_span(space, C, range(last, space.indices().stop))[1:]
    centre = np.log(space.ends).mean()  # Ties go to the middle of the range.
    best = min(tried, key=lambda width: (width.value, abs(np.log(width.gamma) - centre)))
    # The error is flat near both ends of the automatic range, so an end must be clearly better than
    # the interior.
    inside = lowest(tried[1:-1])
    is_end = best.gamma in (tried[0].gamma, tried[-1].gamma)
    if is_flexible and is_end and inside.value <= best.value + _NEGLIGIBLE_ERROR:
        best = inside
    return best, tried


def scan_by_span(space: WidthSpace, C: float | None, indices: range) -> list[Candidate]:
    """Search the widths of these lattice `indices` for the least leave-one-out error.

    Return every candidate that was tried. If C is None, each width is judged at its own best C.
    """
    start = None  # Each width starts from the previous width's fit at its least C.

    def evaluate(gamma: float) -> Candidate:
        nonlocal start
        validation = space.validation(space.sample_for(gamma), start)
        # In units of the kernel's variance, one grid suits wide and narrow kernels.
        unit = max(validation.sample.scaled.moments.variances[0], 1e-6) * validation.unit_weight
        best_C = C or float(choose_C(validation, ONE_WIDTH_GRID, unit))
        error = smoothed_error(validation.at(best_C))
        start = validation.at(min(validation.tried)).fits[0]
        return Candidate(gamma, best_C, error, validation.tried_margins)

    return _minimise(evaluate, "span", indices, space.steps)


def _scan_at(
    space: WidthSpace, criterion: str, C: float, bounds: BoundParams
) -> tuple[list[Candidate], float]:
    """Search the widths for the least objective or bound, at one C.

    Return the candidates that were tried, and the leave-one-out error at the best of them, by which
    the caller compares values of C.
    """
    fit = None

    def evaluate(gamma: float) -> Candidate:
        nonlocal fit
        fit = space.solve(space.sample_for(gamma), C, min(space.params.tol, 1e-4), fit)
        if criterion == "objective":
            return Candidate(gamma, C, fit.objective)
        result = SearchResult(fit, description_length=space.description_length(gamma))
        report = report_bounds(result, replace(bounds, bound=bounds.bound or "tightest"))
        return Candidate(gamma, C, report.unclipped)

    tried = _minimise(evaluate, criterion, space.indices(), space.steps)
    return tried, smoothed_error(space.validation(space.sample_for(lowest(tried).gamma), fit).at(C))


def _minimise(
    evaluate: Callable[[float], Candidate], criterion: str, indices: range, steps: int
) -> list[Candidate]:
    """Minimise over the widths 2**(index / steps), and return all that were tried, by rising gamma.

    `evaluate` fits one width, and measures the `criterion`. A coarse scan of the `indices` comes
    first, with one point for about every `octaves` doublings of gamma. Each of its `n_minima`
    lowest local minima is then refined: halve the stride, move to the best of the centre and its
    two neighbours at that stride, and repeat until the stride is at most `finest` indices.
    """
    # The objective is cheap and has several local minima, so it gets the closer look.
    octaves, n_minima = (1, 3) if criterion == "objective" else (2, 1)
    finest = steps // 2 if criterion == "span" else 1
    tried: dict[int, Candidate] = {}

    def value_at(index: int) -> float:
        if index not in tried:
            tried[index] = evaluate(float(lattice_width(index, steps)))
        return tried[index].value

    n_strides = int(np.clip(np.ceil((len(indices) - 1) / (octaves * steps)), 2, _MAX_SCAN_STEPS))
    scan = np.unique(np.linspace(indices[0], indices[-1], n_strides + 1).round().astype(int))
    for centre in scan[local_minima(np.array([value_at(index) for index in scan]))[:n_minima]]:
        stride = np.diff(scan).max()
        while stride > finest:
            stride = (stride + 1) // 2
            near = [centre, centre - stride, centre + stride]
            centre = min((index for index in near if int(index) in indices), key=value_at)
    return [tried[index] for index in sorted(tried)]


def local_minima(values: Array) -> Array:
    """Return the positions of the local minima, the lowest first. Either end can be one."""
    padded = np.r_[np.inf, values, np.inf]
    minima = np.flatnonzero((values <= padded[:-2]) & (values <= padded[2:]))
    return minima[np.argsort(values[minima], kind="stable")]


def lowest(candidates: list[Candidate]) -> Candidate:
    """Return the candidate of least value."""
    return min(candidates, key=lambda candidate: candidate.value)
