"""What a fit returns, and what a search around fits returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._gram import Gram
from .._gram.functions import Function
from .._gram.moments import ROUNDING
from .._gram.sums import KernelSums, stacked_coef
from .._solvers.certificate import over_more_kernels
from .._solvers.machines import Machine, machine_for
from .._solvers.problem import Problem
from .._solvers.records import Iterate, Solution
from .._utils.arrays import Array
from ..bounds._chaos import Estimate
from .params import Params
from .rows import Rows
from .sample import Sample
from .tasks import Task

_FEW_PROBLEMS = 3


@dataclass(frozen=True, eq=False)
class Fit:
    """Solved problems: one solution for them all, or one for each."""

    params: Params
    task: Task
    sample: Sample
    solutions: list[Solution]
    given_scales: Array | None = None  # set if they were measured on a larger bank

    @property
    def scales(self) -> Array:
        return self.sample.scaled.scales if self.given_scales is None else self.given_scales

    @property
    def usable(self) -> Array:
        """The kernels that are not constant. Solutions hold only these."""
        return self.sample.scaled.usable

    @cached_property
    def gram(self) -> Gram:
        """The usable kernels, scaled."""
        return self.sample.gram.divided(self.scales).select(self.usable)

    @cached_property
    def problems(self) -> list[Problem]:
        return [problem for solution in self.solutions for problem in solution.problems]

    @cached_property
    def iterates(self) -> list[Iterate]:
        return [iterate for solution in self.solutions for iterate in solution.iterates]

    @cached_property
    def intercepts(self) -> Array:
        return np.array([b for solution in self.solutions for b in solution.intercepts])

    @cached_property
    def weights(self) -> Array:
        """Shape (n_problems, n_kernels), constant kernels included."""
        weights = np.zeros((len(self.problems), len(self.scales)))
        weights[:, self.usable] = [s.weights for s in self.solutions for _ in s.problems]
        return weights

    def scores(self) -> Array:
        """Each problem's f, without its intercept, on every distinct row."""
        everyone = np.arange(self.gram.n_rows)
        if len(self.problems) > _FEW_PROBLEMS and self._shares_kernel_values():
            sums = KernelSums(self.weights[:, self.usable], stacked_coef(self.functions))
            return sums.evaluate(
                lambda weights, rows, columns: self.gram.combine(weights, rows, everyone[columns]),
                len(everyone),
                self.gram.resources,
            )
        scores = np.zeros((len(self.problems), len(everyone)))
        for row, function, iterate in zip(scores, self.functions, self.iterates, strict=True):
            row[function.rows] = iterate.scores
            if len(function.rows) < len(everyone) and function.weights.any():
                others = np.setdiff1d(everyone, function.rows, assume_unique=True)
                row[others] = function.scores(others)
        return scores

    def _shares_kernel_values(self) -> bool:
        """Whether the problems need kernel values on rows beyond their own, and can share them."""
        return self.gram.is_exact and len(self.problems[0].rows) < self.gram.n_rows

    def machine(self, k: int) -> Machine:
        return machine_for(self.gram)(self.gram, self.problems[k])

    @cached_property
    def functions(self) -> list[Function]:
        return [
            self.machine(k).function(iterate, self.weights[k, self.usable])
            for k, iterate in enumerate(self.iterates)
        ]

    @cached_property
    def multiclass(self) -> Any:
        """A classifier's `Multiclass`; None for other tasks."""
        return self.task.multiclass(self.sample.y, self.sample.weights)

    @cached_property
    def indefinite(self) -> Array:
        """The kernels that the probe, or a negative a'Ka, has shown to be indefinite."""
        found = self.sample.scaled.indefinite.copy()
        sizes = (self.sample.scaled.moments.traces / self.scales)[self.usable]
        for iterate in self.iterates:
            rounding = 10 * ROUNDING * sizes * (iterate.coef @ iterate.coef)
            found[self.usable] |= iterate.norms < -rounding
        return found

    @property
    def C(self) -> float:
        """In a ball, this is the C at which the first problem has the same solution."""
        if self.task.max_norm is None:
            return self.task.cost_factor
        problem = self.problems[0]
        return float(problem.cost.sum() / self.sample.weights[problem.rows].sum())

    @property
    def objective(self) -> float:
        return sum(solution.objective for solution in self.solutions)

    @property
    def gap(self) -> float:
        return np.inf if self.indefinite.any() else max(s.gap for s in self.solutions)

    @property
    def n_iter(self) -> int:
        return max(solution.n_iter for solution in self.solutions)

    def padded_to(self, rows: Array) -> "Fit":
        """A start for problems on more rows, whose new coefficients are 0. It is no solution."""
        solutions = []
        for solution in self.solutions:
            iterates = []
            for problem, iterate in zip(solution.problems, solution.iterates, strict=True):
                coef = np.bincount(problem.rows, iterate.coef, self.gram.n_rows)[rows]
                iterates.append(replace(iterate, coef=coef))
            solutions.append(replace(solution, iterates=iterates))
        return replace(self, solutions=solutions)

    def certified_against(self, support: Callable[[Solution], float]) -> "Fit":
        """The fit with its gaps over more kernels, whose largest a'Ka is at most `support`."""
        return replace(self, solutions=[over_more_kernels(s, support(s)) for s in self.solutions])

    def on_kernels(self, kept: Array, params: Params, sample: Sample) -> "Fit":
        """The same solution on a sample whose bank has only the kernels `kept` of this one's."""
        positions = self.usable.searchsorted(kept[sample.scaled.usable])
        solutions = [solution.on_kernels(positions) for solution in self.solutions]
        return Fit(params, self.task, sample, solutions, self.scales[kept])


class Rescaling(NamedTuple):
    """The model's score for each problem is factor * s + shift, where s is the solved one."""

    factors: Array
    shifts: Array


class Residuals(NamedTuple):
    """Some held-out rows, as positions among those given, in the targets' own units."""

    rows: Array
    weights: Array
    groups: Array
    predictions: Array
    targets: Array
    ends: Array  # the least and the greatest of all the training targets


@dataclass(frozen=True, eq=False)
class SearchResult:
    """A final fit, and what was chosen on the rows to reach it, beyond what its kernels declare."""

    fit: Fit
    attributes: dict[str, Any] = field(default_factory=dict)
    description_length: float = 0.0  # of the choice, in nats
    obstacle: str | None = None  # why the bounds cannot pay for the choice
    chaos: Estimate | None = None  # the complexity of the class that was searched
    # If the choice makes the span too optimistic: a function that repeats the search on a fold.
    repeat: Callable[[Rows], Fit] | None = None
    optimism: float = 0.0  # or else, about how far the choice has lowered the span
    rescaling: Rescaling | None = None  # a calibration, a threshold, or the targets' units
    residuals: Residuals | None = None  # for quantiles
    groups: Array | None = None  # each row's group, if some rows share one
    notes: tuple[str, ...] = ()
    warnings: tuple[Warning, ...] = ()
