"""Problems that share their kernel weights, handed to the solver that the options name.

The least mean loss within a ball, |f| <= radius, by a root search on C around any solver.

C W is the inverse of the ball's multiplier, W being the rows' total weight, and |f| rises with C.
Problems that share their weights each have a ball, and so a C, of their own.

Kernel weights chosen before the classifier, by a criterion other than its margin.

Targets so far from the others that their loss would swamp the gap and every tolerance.

Under the epsilon-insensitive loss, a row whose coefficient is at its bound pulls with the same
force however far its target is. So the target is brought nearer. If the row is still at its
bound, the solution is that of the given problem, whose primal and dual values are both greater by
the loss that was cut off.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.optimize import nnls

from .._gram import Gram
from .._gram.gram import centred_inner_products
from .._utils.arrays import Array, evenly_spaced
from .._utils.parameters import check_flag, check_number, check_option
from .._utils.resources import require_memory
from . import lanckriet, many_ridges
from .losses import EpsilonInsensitive, SquaredHinge
from .newton import Machines, at_fixed_weights, machine_for, solve_newton
from .problem import Iterate, Problem, Settings, Solution
from .span import weight_response
from .weight_sets import Fixed, WeightSet, certify, relative_gap, total_norms, weight_set

_FIRST_REACH, _GROWTH = 3.0, 30.0  # beyond the central 90% of the targets, in units of its range


def with_nearer_targets(
    solve: Callable[[list[Problem], Solution | None], Solution],
    problem: Problem,
    start: Solution | None,
) -> Solution:
    """The gap is relative to the objective without the loss that was cut off, and so stricter."""
    low, high = np.quantile(problem.target, [0.05, 0.95])
    reach = _FIRST_REACH * (high - low + 2 * problem.epsilon) or np.inf
    while True:
        near = replace(problem, target=np.clip(problem.target, low - reach, high + reach))
        cut = problem.target - near.target
        if not cut.any():
            return solve([problem], start)
        start = solve([near], start)
        if (start.iterates[0].coef * np.sign(cut) >= (1 - 1e-12) * problem.cost)[cut != 0].all():
            lost, pulled = problem.cost @ np.abs(cut), start.iterates[0].coef @ cut
            objective, dual = start.objective + float(lost), start.dual + float(pulled)
            return replace(start, objective=objective, dual=dual, problems=[problem])
        reach *= _GROWTH


WEIGHTINGS = ("margin", "uniform", "alignment", "easymkl")


def alignment_weights(gram: Gram, problems: list[Problem]) -> Array:
    """The non-negative weights of greatest centred alignment (Cortes, Mohri and Rostamizadeh)."""
    inner, fit = np.zeros((gram.n_kernels, gram.n_kernels)), np.zeros(gram.n_kernels)
    for problem in problems:
        problem = problem.take(evenly_spaced(len(problem.rows), gram.max_pairwise_rows))
        shares = problem.cost / problem.cost.sum()
        parts = centred_inner_products(gram.take(problem.rows), shares, problem.target)
        inner, fit = inner + parts[0], fit + parts[1]
    sizes = np.sqrt(np.maximum(inner.diagonal(), 1e-300))
    values, vectors = np.linalg.eigh(inner / np.outer(sizes, sizes))
    roots = np.sqrt(np.maximum(values, 0) + 1e-12)
    solution = nnls(
        roots[:, None] * vectors.T, vectors.T @ (fit / sizes) / roots, maxiter=50 * len(fit)
    )
    return solution[0] / sizes


def nearest_points(gram: Gram, weights: Array, problem: Problem, ridge: Array) -> Array:
    """y * gamma for the distributions gamma on each class of least gamma' (YKY + ridge) gamma.

    Up to a factor they are the coefficients of a squared-hinge SVM.
    """
    svm = SquaredHinge(problem.rows, problem.target, 0.5 / ridge)
    coef = at_fixed_weights(gram, [svm], weights, Settings(tol=1e-8)).iterates[0].coef
    return coef / (np.abs(coef).sum() / 2)


def easymkl_weights(gram: Gram, problems: list[Problem], regularization: float, C: float) -> Array:
    """EasyMKL (Aiolli and Donini): each kernel's share of the distance between the classes."""
    mean, weights = np.full(gram.n_kernels, 1 / gram.n_kernels), np.zeros(gram.n_kernels)
    ratio = np.clip(regularization / max(1 - regularization, 1e-9), 1e-6, None)
    for problem in problems:
        coef = nearest_points(gram, mean, problem, ratio * C / problem.cost)
        distances = np.maximum(gram.take(problem.rows).norms(coef), 0)
        weights += distances / max(distances.sum(), 1e-300)
    return weights


Solver = Callable[[Gram, list[Problem], WeightSet, Settings, Solution | None], Solution]

_MAX_SEARCHES = 60


def _certify_in_ball(solution: Solution, radius: float) -> Solution:
    """Move each function into its ball, and compare the mean loss with the Lagrangian's dual."""
    problems, iterates, intercepts = solution.problems, [], []
    primal = slack = 0.0
    for problem, iterate in zip(problems, solution.iterates, strict=True):
        reach = radius / np.sqrt(2 * iterate.penalty) if iterate.penalty > 0 else 1.0
        options = []
        for factor in {min(reach, 1.0), reach}:  # a slack ball may be better left unfilled
            intercept = problem.best_intercept(factor * iterate.scores)
            options.append((problem.loss(factor * iterate.scores + intercept), factor, intercept))
        loss, factor, intercept = min(options)
        primal += problem.importance * loss
        slack += problem.importance * radius**2 / 2
        iterates.append(iterate.times(factor))
        intercepts.append(intercept)
    dual_value = sum(
        p.importance * p.dual_value(x.coef)
        for p, x in zip(problems, solution.iterates, strict=True)
    )
    support = 2 * (dual_value - solution.dual)
    # The dual is g - t * slack - support / (2 t) for any t > 0, and never below 0.
    dual = max(dual_value - np.sqrt(2 * slack * max(support, 0)), 0.0)
    gap = relative_gap(primal, dual, 1e-12 * len(problems))
    return replace(solution, iterates=iterates, intercepts=intercepts, objective=primal, gap=gap)


def solve_with_max_norm(
    gram: Gram,
    problems: list[Problem],
    weight_set: WeightSet,
    settings: Settings,
    start: Solution | None = None,
    *,
    solver: Solver,
    radius: float,
) -> Solution:
    """The objective is the weighted mean loss, summed over the problems."""
    totals = np.array([problem.cost.sum() for problem in problems])
    log_C = np.log(3 * radius**2 / totals)  # as if the multiplier were a third of loss / radius^2
    reach, previous = np.full(len(problems), 1.5), None
    best, n_iter, solution, tol = None, 0, None, max(settings.tol, 0.03) / 4
    for _ in range(_MAX_SEARCHES):
        scaled = [
            replace(problem.times(C), importance=1 / (C * total))
            for problem, C, total in zip(problems, np.exp(log_C), totals, strict=True)
        ]
        solution = solver(gram, scaled, weight_set, Settings(tol, settings.max_iter), solution)
        candidate, n_iter = _certify_in_ball(solution, radius), n_iter + solution.n_iter
        best = candidate if best is None or candidate.gap < best.gap else best
        settings.report(n_iter, best.gap)
        if best.gap <= settings.tol or n_iter >= settings.max_iter * (
            1 if solution.gap > tol else 10
        ):
            break
        penalties = np.array([max(iterate.penalty, 1e-300) for iterate in solution.iterates])
        miss = np.log(radius) - np.log(2 * penalties) / 2
        slope = np.full(len(problems), 0.4)  # of ln |f| against ln C, which lies in [0, 1]
        if previous is not None:
            last_miss, last_step = previous
            slope = np.clip((last_miss - miss) / np.where(last_step, last_step, 1), 0.02, 1)
            crossed = miss * last_miss < 0
            reach = np.where(crossed, np.abs(last_step) * 0.9, np.minimum(2 * reach, 2.5))
        step = np.clip(miss / slope, -reach, reach)
        log_C, previous = log_C + step, (miss, step)
        # The solver's gap is relative to an objective that includes the norm.
        ratio = candidate.objective / max(solution.objective, 1e-300)
        tol = max(min(tol, best.gap * max(ratio, 1e-3) / 30), settings.tol * max(ratio, 1e-3) / 4)
        solution = replace(solution, gap=max(min(np.abs(step).max() / 10, 0.3), tol))
    assert best is not None
    return replace(best, n_iter=n_iter)


@dataclass(frozen=True)
class Weighting:
    """The set that the kernel weights range over, and how they are found in it."""

    p: float = 1.0
    l1_ratio: float | None = None
    kernel_weighting: str = "margin"
    easymkl_lambda: float = 0.1
    solver: str = "auto"
    positive: bool = True

    def check(self) -> None:
        check_number("p", self.p, "[1, inf]")
        check_number("l1_ratio", self.l1_ratio, "[0, 1]", also=[None])
        check_option("kernel_weighting", self.kernel_weighting, WEIGHTINGS)
        check_number("easymkl_lambda", self.easymkl_lambda, "[0, 1]")
        check_option("solver", self.solver, ("auto", "newton", "qcqp", "sdp"))
        check_flag("positive", self.positive)
        if not self.positive and self.chosen_solver != "sdp":
            raise ValueError(f'positive=False needs solver="sdp" or "auto"; got {self.solver!r}.')
        self.require("p", self.p, (1,))
        self.require("l1_ratio", self.l1_ratio, (None, 1))
        self.require("kernel_weighting", self.kernel_weighting, ("margin",))

    def require(self, name: str, value: object, covered: tuple) -> None:
        """Refuse a parameter's value that only the "newton" solver covers."""
        if self.chosen_solver != "newton" and value not in covered:
            cause = f"solver={self.solver!r}" if self.positive else 'positive=False (solver="sdp")'
            raise ValueError(
                f"{cause} does not cover {name}={value!r}. Use {name}={covered[0]!r}, or "
                'solver="newton" with positive=True.'
            )

    @property
    def chosen_solver(self) -> str:
        if self.solver != "auto":
            return self.solver
        return "newton" if self.positive else "sdp"

    @property
    def enclosing_p(self) -> float:
        """The p of a ball that holds the weights, for the chaos and the bounds."""
        return float(self.p) if self.l1_ratio is None else 1.0

    @property
    def effective_p(self) -> float:
        """The p whose weights are about as sparse."""
        return float(self.p) if self.l1_ratio is None else 2 - self.l1_ratio

    def by_margin(self, n_kernels: int) -> bool:
        """Whether the weights are learned together with the function."""
        fixed = weight_set(self.p, self.l1_ratio, n_kernels).fixed
        return self.kernel_weighting == "margin" and not fixed


def _weight_set(weighting: Weighting, gram: Gram, problems: list[Problem], C: float) -> WeightSet:
    chosen = weight_set(weighting.p, weighting.l1_ratio, gram.n_kernels)
    if weighting.kernel_weighting == "margin":
        return chosen
    weights = np.zeros(gram.n_kernels)
    if weighting.kernel_weighting == "alignment":
        weights = alignment_weights(gram, problems)
    elif weighting.kernel_weighting == "easymkl":
        weights = easymkl_weights(gram, problems, weighting.easymkl_lambda, C)
    weights = weights if weights.any() else np.ones(gram.n_kernels)
    return Fixed(weights / weights.max() if chosen.fixed else chosen.rescale(weights))


def _without_kernels(problems: list[Problem]) -> Solution:
    """Every kernel is constant, so f is its intercept. There is nothing to iterate on."""
    nothing = np.zeros(0)
    zeros = [np.zeros(len(problem.rows)) for problem in problems]
    iterates = [Iterate(z, z, 0.0, nothing, np.zeros((0, len(z)))) for z in zeros]
    return replace(certify(problems, iterates, nothing, Fixed(nothing)), gap=0.0)


def solve(
    gram: Gram,
    problems: list[Problem],
    start: Solution | None,
    weighting: Weighting,
    settings: Settings,
    C: float,
    max_norm: float | None,
) -> Solution:
    """`C` is the factor of the rows' weights in the problems' costs."""
    if gram.n_kernels == 0:
        return _without_kernels(problems)
    solvers: dict[str, Solver] = {
        "newton": solve_newton,
        "qcqp": lanckriet.solve_qcqp,
        "sdp": partial(lanckriet.solve_sdp, positive=weighting.positive),
    }
    solver = solvers[weighting.chosen_solver]
    if max_norm is not None:
        solver = partial(solve_with_max_norm, solver=solver, radius=max_norm)

    def run(problems: list[Problem], start: Solution | None) -> Solution:
        # Steps may overflow on a kernel that is indefinite. The certificate then says so.
        with np.errstate(over="ignore", invalid="ignore"):
            return solver(
                gram, problems, _weight_set(weighting, gram, problems, C), settings, start
            )

    if isinstance(problems[0], EpsilonInsensitive) and len(problems) == 1:
        return with_nearer_targets(run, problems[0], start)
    return run(problems, start)


def solve_groups(
    gram: Gram,
    groups: list[list[Problem]],
    weighting: Weighting,
    settings: Settings,
    start: list[Solution] | Array | None = None,
    *,
    C: float,
    max_norm: float | None = None,
) -> list[Solution]:
    """Return a certified solution for each group of problems that share their kernel weights."""
    _check_size(gram, groups, weighting)
    if len(groups) > 1:
        settings = Settings(settings.tol, settings.max_iter)
    starts: list = [None] * len(groups)
    if isinstance(start, np.ndarray) and start.shape[1] == gram.n_kernels:
        starts = list(map(Solution.guess, start, groups))
    elif isinstance(start, list) and len(start[0].weights) == gram.n_kernels:
        starts = start
    left = list(range(len(groups)))
    if max_norm is None and many_ridges.applies(gram, groups, weighting):
        problems = [problem for (problem,) in groups]
        starts = many_ridges.solve_many(gram, problems, weighting.p, settings.tol)
        left = [k for k in left if starts[k].gap > settings.tol]
    calls = [(gram, groups[k], starts[k], weighting, settings, C, max_norm) for k in left]
    solved = dict(zip(left, gram.resources.on_backend(solve, calls), strict=True))
    return [solved.get(k, start) for k, start in enumerate(starts)]


def _check_size(gram: Gram, groups: list[list[Problem]], weighting: Weighting) -> None:
    """Refuse what the solver or the memory cannot take."""
    solver, n_kernels = weighting.chosen_solver, gram.n_kernels
    sizes = [sum(len(problem.rows) for problem in group) for group in groups]
    if solver == "sdp" and len(groups[0]) > 1:
        raise ValueError(
            'solver="sdp" (and positive=False) covers two classes, or separate weights. Pass '
            'share_weights=False, or use solver="qcqp" or "newton".'
        )
    if solver != "newton":
        largest = groups[int(np.argmax(sizes))]
        lanckriet.check_size(solver, [len(problem.rows) for problem in largest], n_kernels)
    if weighting.kernel_weighting == "alignment":
        purpose = f"Aligning {n_kernels:,} kernels"
        require_memory(48 * n_kernels**2, purpose, 'Use kernel_weighting="margin".')
    require_memory(
        32 * sum(sizes) * (n_kernels + 4),
        f"A fit of {sum(map(len, groups)):,} binary problems on {n_kernels:,} kernels",
        "Use fewer kernels, or fewer classes.",
    )


def takes_indefinite(gram: Gram, problem: Problem, weighting: Weighting) -> bool:
    """Tell whether the solver is sure to end on an indefinite kernel, as only SMO in a box is."""
    by_smo = weighting.chosen_solver == "newton" and machine_for(gram).takes_indefinite
    return by_smo and not problem.smooth


def leave_one_out_spans(
    gram: Gram, solution: Solution, weighting: Weighting
) -> tuple[list[Array], bool]:
    """Return each problem's spans, and whether none of them was approximated."""
    problems, iterates, weights = solution.problems, solution.iterates, solution.weights
    if not weights.any():
        return [np.zeros(len(problem.rows)) for problem in problems], True
    used, responses = weights != 0, []
    norms = total_norms(problems, iterates)[used]
    learned = weighting.by_margin(len(used))
    for problem, iterate in zip(problems, iterates, strict=True):
        response = np.zeros((0, len(problem.rows)))
        if learned and iterate.parts is not None:
            shares = norms / problem.importance
            response = weight_response(iterate.parts, weights[used], shares, weighting.effective_p)
        responses.append(response)
    spans, exact = Machines(gram, problems).spans(iterates, weights, responses)
    return [np.maximum(span, 0) for span in spans], exact
