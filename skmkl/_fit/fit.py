"""The one fit: rows become a sample, the task poses its problems, and a solver certifies them."""

import numpy as np

from .._solvers import lanckriet, many_ridges
from .._solvers.machines import machine_for
from .._solvers.problem import Problem
from .._solvers.records import Settings, Solution
from .._solvers.solve import solve
from .._utils.arrays import Array
from .._utils.progress import show_solving
from .._utils.resources import require_memory
from .diagnostics import indefinite_message
from .params import Params
from .result import Fit
from .rows import Rows
from .sample import Sample, build_sample
from .tasks import Task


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
