"""The one fit: rows become a sample, the task poses its problems, and a solver certifies them.

What a user must be told of a fit.

What a fit returns, and what a search around fits returns.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from .._data.hashing import row_keys
from .._gram import Gram
from .._gram.functions import Function
from .._gram.predictors import KernelSums, stacked_coef
from .._gram.scaling import ROUNDING
from .._model.views import Views
from .._solvers import lanckriet, many_ridges
from .._solvers.newton import Machine, machine_for
from .._solvers.problem import Iterate, Problem, Settings, Solution
from .._solvers.solve import solve
from .._solvers.weight_sets import over_more_kernels
from .._utils.arrays import Array
from .._utils.progress import show_solving
from .._utils.resources import require_memory
from ..bounds._complexity import Estimate
from . import entries
from .sample import Rows, Sample, build_sample
from .tasks import Params, Task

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


_MAX_CAUTIONS = 8
# A rough cost of an exact fit, for each pair of rows: one part for each view, and one for so many
# columns. It is that of the hinge loss on two cores; other losses take longer.
_SECONDS_PER_PAIR, _COLUMNS_PER_PART = 2e-8, 300
_LONG_SECONDS = 120


def indefinite_message(views: Views, indefinite: Array) -> str:
    names = [views.kernel_names[m] for m in np.flatnonzero(indefinite)[:5]]
    return (
        f"Kernel {', '.join(map(repr, names))} is not positive semi-definite, so neither the "
        "optimum nor the error rate can be certified. Replace the kernel, or clip its Gram's "
        "negative eigenvalues."
    )


def data_warnings(cautions: tuple[str, ...]) -> list[Warning]:
    """The first few of the kernels' cautions, and a count of the others."""
    texts = list(cautions[:_MAX_CAUTIONS])
    if len(cautions) > _MAX_CAUTIONS:
        texts[-1] += f" ({len(cautions) - _MAX_CAUTIONS} more such warnings are not shown.)"
    return [UserWarning(text) for text in texts]


def long_fit_notice(params: Params, rows: Rows) -> Warning | None:
    """What to say before an exact fit that will take many minutes."""
    if not params.gram_kind.is_exact or entries.is_precomputed(params.kernels):
        return None
    width = 0 if sparse.issparse(rows.X) else rows.schema.attributes().get("n_features_in_", 0)
    rate = _SECONDS_PER_PAIR * (
        len(entries.live_entries(params.kernels)) + width / _COLUMNS_PER_PART
    )
    if rate * np.count_nonzero(rows.weights) ** 2 < _LONG_SECONDS:
        return None
    count = len(np.unique(row_keys(rows.X)[rows.weights > 0]))  # identical rows are merged
    if rate * count**2 < _LONG_SECONDS:
        return None
    return UserWarning(
        f"An exact fit of {count:,} distinct rows may take {rate * count**2 / 60:,.0f} minutes or "
        "more, since its time grows with their square. Pass approximation_rank=500 for a fit that "
        "is linear in the rows, or verbose=1 to follow this one."
    )


def _unfinished_message(fit: Fit, settable: Collection[str]) -> str:
    params = fit.params
    start = f"The solver stopped after {fit.n_iter} steps at a duality gap of {fit.gap:.3g}"
    if "tol" not in settable:
        return (
            f"{start}, above its aim of {params.tol:g}. The model works, but is certified only to "
            "that gap. Look for extreme sample weights or targets."
        )
    remedy = "Scale the features" + ", lower C" * ("C" in settable)
    remedy += ", lower Cs" * ("Cs" in settable)
    remedy = "Raise max_iter" if fit.n_iter >= params.max_iter else remedy
    return f"{start}, above tol={params.tol:g}. {remedy}, or raise tol."


def fit_warnings(result: SearchResult, settable: Collection[str]) -> list[Warning]:
    """Their advice names only the estimator's own parameters, which are `settable`."""
    fit, params = result.fit, result.fit.params
    found = [*data_warnings(fit.sample.views.kernel.cautions), *result.warnings]
    if fit.indefinite.any():
        found.append(UserWarning(indefinite_message(fit.sample.views, fit.indefinite)))
    elif not fit.gap <= params.tol:
        found.append(ConvergenceWarning(_unfinished_message(fit, settable)))
    return list({str(warning): warning for warning in found}.values())


def fit(params: Params, task: Task, rows: Rows | Sample, start: Fit | Array | None = None) -> Fit:
    """Learn the kernel weights and the functions.

    A search passes a `Sample` in place of the rows, so that its fits share their Grams. `start`
    is a fit of the same rows, from which the solver sets out; or only
    weights of the usable kernels, a row for each group of problems that share them. It is
    ignored if it has another number of usable kernels.
    """
    sample = rows if isinstance(rows, Sample) else build_sample(params, task, rows)
    show_solving()
    problems = task.problems(sample.y, sample.weights)
    groups = [problems] if task.share_weights else [[problem] for problem in problems]
    _check_size(params, sample, groups)
    _check_definite(params, sample, problems[0])
    result = Fit(params, task, sample, _solve_groups(params, task, sample, groups, start))
    if params.report is not None:
        params.report(result.n_iter, result.gap)
    return result


def _check_size(params: Params, sample: Sample, groups: list[list[Problem]]) -> None:
    """Refuse what the solver or the memory cannot take."""
    solver, n_kernels = params.weighting.chosen_solver, sample.gram.n_kernels
    sizes = [sum(len(problem.rows) for problem in group) for group in groups]
    if solver == "sdp" and len(groups[0]) > 1:
        raise ValueError(
            'solver="sdp" (and positive=False) covers two classes, or separate weights. Pass '
            'share_weights=False, or use solver="qcqp" or "newton".'
        )
    if solver != "newton":
        largest = groups[int(np.argmax(sizes))]
        lanckriet.check_size(solver, [len(problem.rows) for problem in largest], n_kernels)
    if params.weighting.kernel_weighting == "alignment":
        purpose = f"Aligning {n_kernels:,} kernels"
        require_memory(48 * n_kernels**2, purpose, 'Use kernel_weighting="margin".')
    require_memory(
        32 * sum(sizes) * (n_kernels + 4),
        f"A fit of {sum(map(len, groups)):,} binary problems on {n_kernels:,} kernels",
        "Use fewer kernels, or fewer classes.",
    )


def _check_definite(params: Params, sample: Sample, problem: Problem) -> None:
    """Only SMO, on coefficients in a box, is sure to end on an indefinite kernel."""
    by_smo = (
        params.weighting.chosen_solver == "newton" and machine_for(sample.gram).takes_indefinite
    )
    if sample.scaled.indefinite.any() and (problem.smooth or not by_smo):
        raise ValueError(indefinite_message(sample.views, sample.scaled.indefinite))


def _solve_groups(
    params: Params,
    task: Task,
    sample: Sample,
    groups: list[list[Problem]],
    start: Fit | Array | None,
) -> list[Solution]:
    gram = sample.scaled.gram
    settings = Settings(params.tol, params.max_iter)
    if params.report is not None and len(groups) == 1:
        settings = Settings(params.tol, params.max_iter, params.report)
    starts: list = [None] * len(groups)
    if isinstance(start, np.ndarray) and start.shape[1] == gram.n_kernels:
        starts = list(map(Solution.guess, start, groups))
    elif isinstance(start, Fit) and start.gram.n_kernels == gram.n_kernels:
        starts = start.solutions
    options = params.weighting, settings, task.cost_factor, task.max_norm
    left = list(range(len(groups)))
    if task.max_norm is None and many_ridges.applies(gram, groups, params.weighting):
        problems = [problem for (problem,) in groups]
        starts = many_ridges.solve_many(gram, problems, params.weighting.p, params.tol)
        left = [k for k in left if starts[k].gap > params.tol]
    calls = [(gram, groups[k], starts[k], *options) for k in left]
    solved = dict(zip(left, params.resources.on_backend(solve, calls), strict=True))
    return [solved.get(k, start) for k, start in enumerate(starts)]
