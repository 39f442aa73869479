"""From a sample to solved problems: scale the kernels, choose a solver, and run it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from .._gram import Gram, scaling
from .._gram.moments import ROUNDING, Moments, check_kernels, find_indefinite, measure
from .._solvers import lanckriet
from .._solvers.ball import Solver, solve_in_ball
from .._solvers.certificate import certify
from .._solvers.problem import Problem
from .._solvers.records import Point, Settings, Solution
from .._solvers.screening import solve_newton
from .._solvers.weight_sets import Fixed, WeightSet, weight_set
from .._solvers.weighting import alignment_weights, easymkl_weights
from .._utils.arrays import Array, spread
from .._utils.resources import require_memory
from ..bounds._chaos import Estimate
from .recipe import Recipe
from .sample import Sample

Report = Callable[[int, float], None]


@dataclass(frozen=True, eq=False)
class Scaled:
    """A sample's kernels, scaled. `gram` holds those that are not constant, at `usable`."""

    sample: Sample
    scaling: str | None
    scales: Array
    moments: Moments
    usable: Array
    gram: Gram
    indefinite: Array


def scale_kernels(recipe: Recipe, sample: Sample) -> Scaled:
    kernel, gram, weights = sample.views.kernel, sample.gram, sample.weights
    trusted, families = kernel.positive_definite, kernel.families()
    sources = {part.columns for part in getattr(kernel, "parts_", ())}
    one_bank = len(families) == len(sources) == 1 and recipe.positive
    chosen, live = scaling.resolve(recipe.scaling, one_bank), np.flatnonzero(weights)
    moments = None
    if trusted and chosen == "tail" and len(live) > 4 * scaling.TAIL_ROWS:  # an estimate anyway
        some = live[spread(len(live), 2 * scaling.TAIL_ROWS)]
        moments = measure(gram.take(some), weights[some])
    if moments is None or moments.constant.any():
        moments = measure(gram, weights, probe_symmetry=not (trusted or gram.is_low_rank))
    check_kernels(gram, moments, lambda: sample.views.kernel_names)
    rows = live if sample.exact_rows is None else sample.exact_rows
    exact = gram.take(rows) if sample.exact is None else sample.exact
    indefinite = np.zeros(gram.n_kernels, dtype=bool) if trusted else find_indefinite(exact)
    scales = scaling.kernel_scales(chosen, moments, families, exact, weights[rows], len(live))
    usable = np.flatnonzero(~moments.constant)
    return Scaled(
        sample, chosen, scales, moments, usable, gram.divided(scales).select(usable), indefinite
    )


@dataclass(frozen=True)
class Search:
    """What an estimator chose on the rows, beyond what its kernels declare."""

    price: float = 0.0  # in nats
    obstacle: str | None = None  # why that cannot be paid for
    chaos: Estimate | None = None  # the complexity of the class that it searched
    notes: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Fit:
    """Solved problems: one solution for them all, or one for each."""

    recipe: Recipe
    scaled: Scaled
    solutions: list[Solution]
    search: Search = Search()

    @property
    def problems(self) -> list[Problem]:
        return [problem for solution in self.solutions for problem in solution.problems]

    @property
    def points(self) -> list[Point]:
        return [point for solution in self.solutions for point in solution.points]

    @property
    def intercepts(self) -> Array:
        return np.array([b for solution in self.solutions for b in solution.intercepts])

    @property
    def owners(self) -> list[Solution]:
        """Each problem's solution."""
        return [solution for solution in self.solutions for _ in solution.problems]

    @cached_property
    def weights(self) -> Array:
        """Shape (n_problems, n_kernels), constant kernels included."""
        weights = np.zeros((len(self.problems), len(self.scaled.scales)))
        weights[:, self.scaled.usable] = [solution.weights for solution in self.owners]
        return weights

    @cached_property
    def indefinite(self) -> Array:
        """The kernels that the probe, or a negative a'Ka, has shown to be indefinite."""
        found, usable = self.scaled.indefinite.copy(), self.scaled.usable
        sizes = (self.scaled.moments.traces / self.scaled.scales)[usable]
        for point in self.points:
            found[usable] |= point.norms < -10 * ROUNDING * sizes * (point.coef @ point.coef)
        return found

    @property
    def gap(self) -> float:
        return np.inf if self.indefinite.any() else max(s.gap for s in self.solutions)

    @property
    def learns_weights(self) -> bool:
        recipe = self.recipe
        fixed = weight_set(recipe.p, recipe.l1_ratio, len(self.scaled.usable)).fixed
        return recipe.kernel_weighting == "margin" and not fixed


def check_size(recipe: Recipe, n_kernels: int, problems: list[Problem]) -> None:
    """Refuse what the solver or the memory cannot take."""
    sizes = [len(problem.rows) for problem in problems]
    solver, shared = recipe.chosen_solver, recipe.share_weights and len(sizes) > 1
    if solver == "sdp" and shared:
        raise ValueError(
            'solver="sdp" (and positive=False) covers two classes, or separate weights. Pass '
            'share_weights=False, or use solver="qcqp" or "newton".'
        )
    if solver != "newton":
        lanckriet.check_size(solver, sum(sizes) if shared else max(sizes), n_kernels)
    require_memory(
        32 * sum(sizes) * (n_kernels + 4),
        f"A fit of {len(sizes):,} binary problems on {n_kernels:,} kernels",
        "Use fewer kernels, or fewer classes.",
    )


def _weight_set(recipe: Recipe, gram: Gram, problems: list[Problem]) -> WeightSet:
    chosen = weight_set(recipe.p, recipe.l1_ratio, gram.n_kernels)
    if recipe.kernel_weighting == "margin":
        return chosen
    weights = np.zeros(gram.n_kernels)
    if recipe.kernel_weighting == "alignment":
        weights = alignment_weights(gram, problems)
    elif recipe.kernel_weighting == "easymkl":
        C = recipe.C if recipe.max_norm is None else 1.0
        weights = easymkl_weights(gram, problems, recipe.easymkl_lambda, C)
    weights = weights if weights.any() else np.ones(gram.n_kernels)
    return Fixed(weights / weights.max() if chosen.fixed else chosen.rescale(weights))


def _solver(recipe: Recipe) -> Solver:
    solvers: dict[str, Solver] = {
        "newton": solve_newton,
        "qcqp": lanckriet.solve_qcqp,
        "sdp": partial(lanckriet.solve_sdp, positive=recipe.positive),
    }
    solver = solvers[recipe.chosen_solver]
    if recipe.max_norm is None:
        return solver
    return partial(solve_in_ball, solver=solver, radius=recipe.max_norm)


def _without_kernels(problems: list[Problem]) -> Solution:
    """Every kernel is constant, so f is its intercept. There is nothing to iterate on."""
    nothing = np.zeros(0)
    zeros = [np.zeros(len(problem.rows)) for problem in problems]
    points = [Point(z, z, 0.0, nothing, np.zeros((0, len(z)))) for z in zeros]
    return replace(certify(problems, points, nothing, Fixed(nothing)), gap=0.0)


def _solve_group(
    recipe: Recipe, gram: Gram, problems: list[Problem], settings: Settings, start: Solution | None
) -> Solution:
    if gram.n_kernels == 0:
        return _without_kernels(problems)
    return _solver(recipe)(gram, problems, _weight_set(recipe, gram, problems), settings, start)


def solve(
    recipe: Recipe,
    scaled: Scaled,
    problems: list[Problem],
    report: Report | None = None,
    start: Fit | None = None,
) -> Fit:
    """Solve the problems, warm-started from a fit of the same rows at another C or p if given."""
    check_size(recipe, scaled.gram.n_kernels, problems)
    if scaled.indefinite.any() and (
        problems[0].smooth or recipe.chosen_solver != "newton" or scaled.gram.is_low_rank
    ):
        raise ValueError(indefinite_message(scaled.sample, scaled.indefinite))
    groups = [problems] if recipe.share_weights else [[problem] for problem in problems]
    settings = Settings(recipe.tol, recipe.max_iter)
    if report is not None and len(groups) == 1:
        settings = replace(settings, report=report)
    starts = [None] * len(groups) if start is None else start.solutions
    calls = [
        (replace(recipe, kernels=None), scaled.gram, group, settings, warm)
        for group, warm in zip(groups, starts, strict=True)
    ]
    fit = Fit(recipe, scaled, recipe.resources.on_backend(_solve_group, calls))
    if report is not None:
        report(max(solution.n_iter for solution in fit.solutions), fit.gap)
    return fit


def indefinite_message(sample: Sample, indefinite: Array) -> str:
    names = [sample.views.kernel_names[m] for m in np.flatnonzero(indefinite)[:5]]
    return (
        f"Kernel {', '.join(map(repr, names))} is not positive semi-definite, so neither the "
        "optimum nor the error rate can be certified. Replace the kernel, or clip its Gram's "
        "negative eigenvalues."
    )
