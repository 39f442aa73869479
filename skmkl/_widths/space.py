"""The rows, their distances and the range of widths: what every family's search works on."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from .._fit.classes import Contests
from .._fit.leave_one_out import leave_one_out
from .._fit.paths import warm_path
from .._fit.recipe import Recipe
from .._fit.sample import Sample, build_sample
from .._fit.solve import Fit, Report, Scaled, scale_kernels, solve
from .._fit.views import Views
from .._gram import Gram, KernelSource, StoredSource
from .._utils.arrays import Array
from .._utils.parameters import check_numbers
from ..bounds._chaos import Estimate, draw_chaos
from ..kernels import GaussianBank
from ..kernels._distances import squared_euclidean
from ..kernels._exponentials import exp_stack
from ..kernels._joined import Joined, Part
from ..kernels._radial import Gaussians, MetricGaussian
from ..kernels._widths import STEPS_PER_OCTAVE, index_cost, lattice_index, lattice_width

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


def _exact_part(sample: Sample) -> Sample:
    """The rows that a search sees: all of them or, with an approximation, its exact sample."""
    if sample.exact is None:
        return sample
    rows = sample.exact_rows
    return Sample(
        sample.views,
        sample.exact,
        sample.y[rows],
        np.arange(sample.exact.n_rows),
        sample.weights[rows],
    )


class WidthSpace:
    """Widths are numbered on a lattice, 2**(index / steps), so that the bounds can pay for them."""

    contests: Contests

    def __init__(
        self,
        recipe: Recipe,
        X: Any,
        y: Array,
        weights: Array,
        gamma_range: Any,
        report: Report | None,
    ) -> None:
        automatic = self.automatic = isinstance(gamma_range, str) and gamma_range == "auto"
        if not automatic:
            self.ends = _check_range(gamma_range)
        self.recipe, self.report, self._given = recipe, report, (X, y, weights)
        self._base = build_sample(
            replace(recipe, kernels=[("rbf", GaussianBank(exponents=[0]))]),
            X,
            y,
            weights,
            store=False,
        )
        self.sample = _exact_part(self._base)
        source: Any = self.sample.gram.source
        self.rows = source.data.part(0)
        self.base_width = float(source.kernel.parts_[0].kernel.gammas_[0])
        if automatic:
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

    def price(self, gamma: float) -> float:
        return index_cost(lattice_index(gamma, self.steps))

    def edge_cautions(self, gamma: float) -> tuple[str, ...]:
        indices = self.indices(self.steps)
        if lattice_index(gamma, self.steps) not in (indices[0], indices[-1]):
            return ()
        return (
            f"The best width, gamma={gamma:.3g}, is on the edge of gamma_range="
            f"({self.ends[0]:.3g}, {self.ends[1]:.3g}). Widen the range: a better one may "
            "lie beyond it.",
        )

    def on_rows(self, rows: Any) -> "WidthSpace":
        """The same search on other coordinates of the same rows."""
        other = copy.copy(self)
        other.rows = rows
        vars(other).pop("distances", None)
        return other

    @cached_property
    def distances(self) -> Array | None:
        """The one distance matrix that all the widths share, if the cache can hold it."""
        fits = 5 * self.rows.shape[0] ** 2 <= self.recipe.resources.capacity
        return squared_euclidean(self.rows, self.rows) if fits else None

    def bank(self, gammas: Array) -> Gram:
        """Gaussians of any widths on the rows, computed on demand."""
        kernel = Gaussians(gammas).fit(None)
        return Gram.of(KernelSource(kernel, self.rows, self.rows.shape[0], self.recipe.resources))

    def scaled(self, gammas: Array, scaling: str | None = None) -> Scaled:
        if len(gammas) == 1 and self.distances is not None:
            stack = exp_stack(self.distances, np.asarray(gammas, dtype=np.float64))[0][:, :, None]
            gram = Gram.of(StoredSource(stack, self.recipe.resources))
        else:
            gram = self.bank(gammas)
        part = Part("rbf", Gaussians(gammas).fit(None), None, np.arange(len(gammas)))
        views = Views(Joined().join([part]), ["rbf"], [len(gammas)])
        return scale_kernels(
            replace(self.recipe, scaling=scaling), replace(self.sample, views=views, gram=gram)
        )

    def solve(self, scaled: Scaled, C: float, tol: float, start: Fit | None = None) -> Fit:
        """A fit on the rows that the search sees."""
        recipe = replace(self.recipe, C=C, tol=tol, approximation_rank=None)
        if start is not None and start.scaled.gram.n_kernels != scaled.gram.n_kernels:
            start = None
        return solve(
            recipe, scaled, self.contests.problems(recipe, self.sample), self.report, start
        )

    def path(
        self, scaled: Scaled, Cs: Sequence[float] | Array, tol: float, start: Fit | None = None
    ) -> Iterator[Fit]:
        return warm_path(lambda C, last: self.solve(scaled, C, tol, last), Cs, start)

    def span(self, fit: Fit) -> float:
        return leave_one_out(fit, self.contests).smoothed

    def final_sample(self, kernel: MetricGaussian) -> Sample:
        sample = build_sample(replace(self.recipe, kernels=[("rbf", kernel)]), *self._given)
        sample.views.kernel.cautions = self._base.views.kernel.cautions
        return sample

    def final(self, kernel: MetricGaussian, C: float, scaling: str | None = None) -> Fit:
        """The fit on all the rows, with the kernel that was learned."""
        recipe, sample = replace(self.recipe, C=C, scaling=scaling), self.final_sample(kernel)
        return solve(
            recipe,
            scale_kernels(recipe, sample),
            self.contests.problems(recipe, sample),
            self.report,
        )

    def range_chaos(self, fit: Fit, with_metric: bool) -> Estimate:
        """The chaos of a grid over the range; `with_metric`, also of the fit's own kernel."""
        length = np.log(self.ends[1] / self.ends[0])
        gammas = np.geomspace(*self.ends, int(np.ceil(length / _CHAOS_STEP)) + 1)
        rows, seed = np.sort(self.sample.inverse), self.recipe.seed()
        draws = draw_chaos(
            self.bank(gammas).take(rows), self.recipe.n_draws, np.random.default_rng(seed), 1 / 3
        )
        if with_metric:
            own = _exact_part(fit.scaled.sample).gram.take(rows)
            again = draw_chaos(own, len(draws.values), np.random.default_rng(seed))
            draws = replace(draws, values=np.hstack([draws.values, again.values]))
        return draws.complexity(1.0)
