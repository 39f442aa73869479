"""The rows, their distances and the range of widths: what every family's search works on."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ..._data.tables import take_rows
from ..._fit.fit import fit
from ..._fit.params import Params
from ..._fit.result import Fit
from ..._fit.rows import Rows
from ..._fit.sample import Sample, build_sample
from ..._fit.tasks import Classification
from ..._gram import Gram, KernelSource, StoredSource
from ..._guarantees.evidence import rows_to_estimate_on
from ..._solvers.loss_types import smoothed_errors
from ..._utils.arrays import Array
from ..._utils.parameters import check_numbers
from ..._validation.draws import count_draws
from ..._validation.held_out import HeldOut, Validation, rough
from ..._validation.sampling import LEAST_CACHE, restricted, search_rows
from ...bounds._chaos import Estimate, draw_chaos
from ...kernels import GaussianBank
from ...kernels._distances import squared_euclidean
from ...kernels._exponentials import exp_stack
from ...kernels._gaussian_bank import MetricGaussian
from ...kernels._radial import Gaussians
from ...kernels._widths import STEPS_PER_OCTAVE, index_length, lattice_index, lattice_width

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
