"""The way into the solvers: `solve_groups` takes a Gram and problems, and returns their solutions.

`Weighting` holds the parameters that say what the kernel weights range over, and which solver finds
them: "newton" (`newton.py`), or "qcqp" and "sdp" (`lanckriet.py`). Each is a `Solver`, and so are
the wrappers that the rest of this file puts around them:

- alignment and EasyMKL choose the weights first, by a criterion other than the margin;
- `max_norm` is a search on C around the solver;
- far targets under the epsilon-insensitive loss are brought nearer for the solve.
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
from .dual import DualSolver
from .losses import EpsilonInsensitive, SquaredHinge
from .newton import Fixed, at_fixed_weights, inner_solver, solve_newton, solver_type, weight_set
from .primal import PrimalSolver
from .problem import (
    Iterate,
    JointProblem,
    Problem,
    Settings,
    Solution,
    Spans,
    Start,
    certify,
    relative_gap,
)
from .spans import weight_responses

Solver = Callable[[JointProblem, Settings, Start], Solution]
"""A solver of problems that share their kernel weights."""


@dataclass(frozen=True)
class Weighting:
    """The parameters that say what the kernel weights range over, and how they are found."""

    p: float = 1.0
    l1_ratio: float | None = None
    kernel_weighting: str = "margin"
    easymkl_lambda: float = 0.1
    solver: str = "auto"
    positive: bool = True

    def check(self) -> None:
        """Refuse bad values, and combinations that the solver does not cover."""
        criteria = "margin", "uniform", "alignment", "easymkl"
        check_number("p", self.p, "[1, inf]")
        check_number("l1_ratio", self.l1_ratio, "[0, 1]", also=[None])
        check_option("kernel_weighting", self.kernel_weighting, criteria)
        check_number("easymkl_lambda", self.easymkl_lambda, "[0, 1]")
        check_option("solver", self.solver, ("auto", "newton", "qcqp", "sdp"))
        check_flag("positive", self.positive)
        if not self.positive and self.chosen_solver != "sdp":
            raise ValueError(f'positive=False needs solver="sdp" or "auto"; got {self.solver!r}.')
        self.require("p", self.p, (1,))
        self.require("l1_ratio", self.l1_ratio, (None, 1))
        self.require("kernel_weighting", self.kernel_weighting, ("margin",))

    def require(self, name: str, value: object, covered: tuple) -> None:
        """Refuse a parameter's value if the solver is "qcqp" or "sdp", and does not support it.

        `covered` lists the values that those two solvers support. The message recommends the first.
        """
        if self.chosen_solver != "newton" and value not in covered:
            cause = f"solver={self.solver!r}" if self.positive else 'positive=False (solver="sdp")'
            raise ValueError(
                f"{cause} does not cover {name}={value!r}. Use {name}={covered[0]!r}, or "
                'solver="newton" with positive=True.'
            )

    @property
    def chosen_solver(self) -> str:
        """The solver's name, with "auto" resolved."""
        if self.solver != "auto":
            return self.solver
        return "newton" if self.positive else "sdp"

    @property
    def enclosing_p(self) -> float:
        """The p of a unit ball that holds the weights, for the chaos complexity and the bounds."""
        return float(self.p) if self.l1_ratio is None else 1.0

    @property
    def effective_p(self) -> float:
        """The p whose weights are about as sparse as these: 1 to 2 as `l1_ratio` falls to 0."""
        return float(self.p) if self.l1_ratio is None else 2 - self.l1_ratio

    def by_margin(self, n_kernels: int) -> bool:
        """Tell whether the weights of this many kernels are learned together with the function."""
        is_fixed = weight_set(self.p, self.l1_ratio, n_kernels).fixed
        return self.kernel_weighting == "margin" and not is_fixed


def solve_groups(
    gram: Gram,
    groups: list[list[Problem]],
    weighting: Weighting,
    settings: Settings,
    start: list[Solution] | Array | None,
    C: float,
    max_norm: float | None,
) -> list[Solution]:
    """Return a certified solution for each group of problems that share their kernel weights.

    `start` has an earlier solution, or only a row of weights, for each group. It is ignored if it
    has another number of kernels. `C` is the problems' costs over their rows' weights. With
    `max_norm`, each function's norm is limited to that, and the objective is the mean loss.
    """
    _check_size(gram, groups, weighting)
    if gram.n_kernels == 0:
        return [_without_kernels(gram, problems) for problems in groups]
    if len(groups) > 1:  # The groups' steps would be reported in a jumble.
        settings = Settings(settings.tol, settings.max_iter)

    # Each group's entry is its start, until its solution replaces it.
    solutions: list = [None] * len(groups)
    if start is not None:
        starts = [one if isinstance(one, Solution) else Solution.guess(one) for one in start]
        solutions = starts if len(starts[0].weights) == gram.n_kernels else solutions
    unsolved = list(range(len(groups)))
    if len(groups) > 1 and max_norm is None and _are_many_ridges(gram, groups, weighting):
        # The shortcut's results that miss the tolerance become starts for the general solver.
        solutions = many_ridges.solve(gram, [one for (one,) in groups], weighting.p, settings.tol)
        unsolved = [k for k in unsolved if solutions[k].gap > settings.tol]

    solver: Solver = solve_newton
    if weighting.chosen_solver != "newton":
        solver = partial(lanckriet.solve, weighting.chosen_solver, weighting.positive)
    if max_norm is not None:
        solver = partial(_solve_in_ball, solver, max_norm)
    if weighting.kernel_weighting != "margin":
        solver = partial(_solve_at_chosen_weights, solver, weighting, C)
    if isinstance(groups[0][0], EpsilonInsensitive):
        solver = partial(_solve_with_nearer_targets, solver)

    allowed = weight_set(weighting.p, weighting.l1_ratio, gram.n_kernels)
    joints = [JointProblem(gram, problems, allowed) for problems in groups]
    calls = [(solver, joints[k], settings, solutions[k]) for k in unsolved]
    # The function is no `partial`, since Dask names its tasks after it.
    solved = gram.resources.on_backend(_quietly, calls)
    for k, solution in zip(unsolved, solved, strict=True):
        solutions[k] = solution
    return solutions


def takes_indefinite(gram: Gram, problem: Problem, weighting: Weighting) -> bool:
    """Tell whether the solver is sure to end on a kernel that is not positive semi-definite.

    On such a kernel the dual can grow without limit, unless a piecewise linear loss bounds the
    coefficients. Of the solvers, only SMO then needs no positive definite matrix.
    """
    is_smo = weighting.chosen_solver == "newton" and solver_type(gram) is DualSolver
    return is_smo and not problem.smooth


def leave_one_out_spans(gram: Gram, solution: Solution, weighting: Weighting) -> Spans:
    """Return how far each row's score would fall without the row, per unit of its coefficient.

    The result has an array for each problem, and a flag that says whether none was approximated.
    """
    if not solution.weights.any():
        return [np.zeros(len(problem.rows)) for problem in solution.problems], True
    # Weights that were not learned with the function stay as they are, as they do at p = inf.
    p = weighting.effective_p if weighting.by_margin(gram.n_kernels) else np.inf
    solver = inner_solver(gram, solution.problems)
    if solver_type(gram) is PrimalSolver:  # Its spans are those of the loss with a rounded kink.
        solver.centre_on(solution.weights, solution.iterates, solution.gap, 1.0)
    spans, exact = solver.spans(solution.weights, solution.iterates, weight_responses(solution, p))
    return [np.maximum(values, 0) for values in spans], exact


def _check_size(gram: Gram, groups: list[list[Problem]], weighting: Weighting) -> None:
    """Refuse, before any work, a fit that is too large for cvxopt or for the memory."""
    n_kernels = gram.n_kernels
    sizes = [[len(problem.rows) for problem in group] for group in groups]
    if weighting.chosen_solver != "newton":
        lanckriet.check_size(weighting.chosen_solver, max(sizes, key=sum), n_kernels)
    if weighting.kernel_weighting == "alignment":
        purpose = f"Aligning {n_kernels:,} kernels"
        require_memory(48 * n_kernels**2, purpose, 'Use kernel_weighting="margin".')
    purpose = f"A fit of {sum(map(len, groups)):,} binary problems on {n_kernels:,} kernels"
    # The solvers keep a few float64 arrays that have a value for each row and kernel.
    n_bytes = 32 * sum(map(sum, sizes)) * (n_kernels + 4)
    require_memory(n_bytes, purpose, "Use fewer kernels, or fewer classes.")


def _are_many_ridges(gram: Gram, groups: list[list[Problem]], weighting: Weighting) -> bool:
    """Tell whether the shortcut in `many_ridges.py` can solve these groups, of one problem each.

    It stands in for Newton's method on exact kernels, where the weights are learned in a p-norm
    ball.
    """
    if weighting.chosen_solver != "newton" or solver_type(gram) is not DualSolver:
        return False
    is_p_norm = weighting.by_margin(gram.n_kernels) and weighting.l1_ratio is None
    return is_p_norm and many_ridges.applies(gram, [group[0] for group in groups], weighting.p)


def _without_kernels(gram: Gram, problems: list[Problem]) -> Solution:
    """Return the solution where every kernel was constant and has been dropped.

    Each score is then just the best intercept, which `certify` finds. That is optimal, so the gap
    is 0.
    """
    nothing = np.zeros(0)
    zeros = [np.zeros(len(problem.rows)) for problem in problems]
    empty = partial(Iterate, penalty=0.0, norms=nothing, feature_coef=nothing)
    iterates = [empty(z, z, parts=np.zeros((0, len(z)))) for z in zeros]
    joint = JointProblem(gram, problems, Fixed(nothing))
    return replace(certify(joint, nothing, iterates), gap=0.0)


def _quietly(solver: Solver, joint: JointProblem, settings: Settings, start: Start) -> Solution:
    """Solve with no warning of overflow, which an indefinite kernel can cause.

    A solve that fails in that way ends with a large gap, of which the fit then warns.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        return solver(joint, settings, start)


def _solve_at_chosen_weights(
    solver: Solver, how: Weighting, C: float, joint: JointProblem, settings: Settings, start: Start
) -> Solution:
    """Choose the weights by their own criterion, scale them into their set, and solve at those."""
    gram, problems, allowed = joint
    weights = np.zeros(gram.n_kernels)
    if how.kernel_weighting == "alignment":
        weights = _alignment_weights(gram, problems)
    elif how.kernel_weighting == "easymkl":
        weights = _easymkl_weights(gram, problems, how.easymkl_lambda, C)
    # Equal weights serve for "uniform", and for a criterion that finds no kernel of use.
    weights = weights if weights.any() else np.ones(gram.n_kernels)
    # The set is a single point for one kernel or at p = inf, where each weight is at most 1.
    scaled = weights / weights.max() if allowed.fixed else allowed.normalise(weights)
    chosen = Fixed(scaled * (weights > 0))  # `normalise` may have raised a weight from 0.
    return solver(JointProblem(gram, problems, chosen), settings, start)


def _alignment_weights(gram: Gram, problems: list[Problem]) -> Array:
    """Return the weights >= 0 of greatest centred alignment (Cortes, Mohri and Rostamizadeh).

    Up to a factor, they minimise w' M w - 2 w' b. M holds the inner products between the centred
    Grams, and b their inner products with y y' for the targets y, both summed over the problems.
    """
    M, b = np.zeros((gram.n_kernels, gram.n_kernels)), np.zeros(gram.n_kernels)
    for problem in problems:
        problem = problem.take(evenly_spaced(len(problem.rows), gram.max_pairwise_rows))
        shares = problem.cost / problem.cost.sum()
        products = centred_inner_products(gram.take(problem.rows), shares, problem.target)
        M, b = M + products[0], b + products[1]
    # Scale M to a unit diagonal, and write it as R'R. The objective is then |R w - targets|^2 less
    # a constant, where R' targets = b, which non-negative least squares minimises.
    sizes = np.sqrt(np.maximum(M.diagonal(), 1e-300))
    values, vectors = np.linalg.eigh(M / np.outer(sizes, sizes))
    roots = np.sqrt(np.maximum(values, 0) + 1e-12)
    targets = vectors.T @ (b / sizes) / roots
    return nnls(roots[:, None] * vectors.T, targets, maxiter=50 * len(b))[0] / sizes


def _easymkl_weights(gram: Gram, problems: list[Problem], regularization: float, C: float) -> Array:
    """Return each kernel's share of the distance between the classes (Aiolli and Donini's EasyMKL).

    With K the kernels' mean and lambda the `regularization`, EasyMKL finds the `nearest_points` a
    of the two classes that minimise (1 - lambda) a' K a + lambda |a|^2. Kernel K_m then gets a
    weight in proportion to a' K_m a. Each binary problem adds weights that sum to 1.
    """
    equal, weights = np.full(gram.n_kernels, 1 / gram.n_kernels), np.zeros(gram.n_kernels)
    # Dividing by 1 - lambda leaves this ridge on K. The limits keep it positive and finite.
    ratio = max(regularization / max(1 - regularization, 1e-9), 1e-6)
    for problem in problems:
        # C / cost is 1 / w for a row of weight w. Such a row acts as w identical rows that share
        # its coefficient, and their squares add up to a^2 / w.
        coef = nearest_points(gram, equal, problem, ratio * C / problem.cost)
        distances = np.maximum(gram.take(problem.rows).norms(coef), 0)
        weights += distances / max(distances.sum(), 1e-300)
    return weights


def nearest_points(gram: Gram, weights: Array, problem: Problem, ridge: Array) -> Array:
    """Find the nearest points of two classes' convex hulls, under the kernel K + diag(ridge).

    K combines the Gram's kernels by the `weights`. Return a, which is each row's label times its
    share in its class's point, so that a' K a is the squared distance. Up to a factor, these are
    the coefficients of an SVM with the squared hinge, whose dual adds 0.5 / cost to K's diagonal.
    """
    svm = SquaredHinge(problem.rows, problem.target, 0.5 / ridge)
    coef = at_fixed_weights(gram, [svm], weights, Settings(tol=1e-8)).iterates[0].coef
    # The classes' totals are equal, and each must be 1.
    return coef / (np.abs(coef).sum() / 2)


# Targets are first cut at this many times the range of their central 90%, beyond that range. Each
# further try goes this many times as far.
_FIRST_REACH, _REACH_GROWTH = 3.0, 30.0


def _solve_with_nearer_targets(
    solver: Solver, joint: JointProblem, settings: Settings, start: Start
) -> Solution:
    """Solve one regression, and keep far targets from swamping its gap and every tolerance.

    Under the epsilon-insensitive loss, a row whose coefficient is at its bound acts the same
    however far its target is. So the target is brought nearer. If the row is still at its bound,
    the solution is that of the given problem, whose primal and dual values are both greater by the
    loss that was cut off. The gap is relative to the objective without that loss, and so stricter.
    """
    (problem,) = joint.problems
    low, high = np.quantile(problem.target, [0.05, 0.95])
    # If nearly all the targets are equal there is no range to go by, and nothing is cut.
    reach = _FIRST_REACH * (high - low + 2 * problem.epsilon) or np.inf
    while True:
        near = np.clip(problem.target, low - reach, high + reach)
        solution = solver(joint._replace(problems=[replace(problem, target=near)]), settings, start)
        coef, cut = solution.iterates[0].coef, problem.target - near
        # Accept the solution if every row that was cut has its coefficient at the bound on that
        # side.
        if (coef * np.sign(cut) >= (1 - 1e-12) * problem.cost)[cut != 0].all():
            objective = solution.objective + float(problem.cost @ np.abs(cut))
            dual = solution.dual + float(coef @ cut)
            return replace(solution, objective=objective, dual=dual, problems=[problem])
        reach, start = reach * _REACH_GROWTH, solution


# The search for a ball's C takes at most this many solves.
_MAX_SEARCH_STEPS = 60


def _solve_in_ball(
    solver: Solver, radius: float, joint: JointProblem, settings: Settings, start: Start
) -> Solution:
    """Minimise each problem's mean loss subject to |f| <= radius, by a secant search on ln C.

    The ordinary problem, |f|^2 / 2 + C * loss, is the Lagrangian of this one, and its |f| rises
    with C. So each round calls the `solver`, and then moves ln C towards where ln |f| = ln radius.
    Each problem has a ball, and so a C, of its own. The `start` is ignored.
    """
    totals = np.array([problem.cost.sum() for problem in joint.problems])
    log_C = np.log(3 * radius**2 / totals)  # as if the multiplier were a third of loss / radius^2
    slopes = np.full(len(totals), 0.4)  # of ln |f| against ln C, which lie in [0, 1]
    longest_steps = np.full(len(totals), 1.5)
    tol, n_iter = max(settings.tol, 0.03) / 4, 0
    best = start = last = None
    for _ in range(_MAX_SEARCH_STEPS):
        # The emphasis is the problem's factor in the joint objective. This one turns its loss into
        # a mean, and is the ball's Lagrange multiplier.
        scaled = [
            replace(problem.times(C), emphasis=1 / (C * total))
            for problem, C, total in zip(joint.problems, np.exp(log_C), totals, strict=True)
        ]
        solution = solver(joint._replace(problems=scaled), Settings(tol, settings.max_iter), start)
        candidate = _certify_in_ball(solution, radius)
        best = candidate if best is None or candidate.gap < best.gap else best
        n_iter += solution.n_iter
        settings.report(n_iter, best.gap)
        # While the solves succeed, the whole search may take ten times the steps of one.
        max_iter = settings.max_iter * (1 if solution.gap > tol else 10)
        if best.gap <= settings.tol or n_iter >= max_iter:
            break
        penalties = np.array([max(iterate.penalty, 1e-300) for iterate in solution.iterates])
        misses = np.log(radius) - np.log(2 * penalties) / 2
        # The secant gives the slope. The limit on a step grows, until a step passes the radius: the
        # next must then stay between the last two values of C.
        if last is not None:
            last_misses, steps = last
            slopes = np.clip((last_misses - misses) / np.where(steps, steps, 1), 0.02, 1)
            longest_steps = np.minimum(2 * longest_steps, 2.5)
            longest_steps = np.where(misses * last_misses < 0, 0.9 * np.abs(steps), longest_steps)
        steps = np.clip(misses / slopes, -longest_steps, longest_steps)
        log_C, last = log_C + steps, (misses, steps)
        # The solver's gap is relative to an objective that includes the norm, and so is larger than
        # the mean loss. Its tolerance follows the ball's gap, scaled by the ratio of the two.
        ratio = max(candidate.objective / max(solution.objective, 1e-300), 1e-3)
        tol = max(min(tol, best.gap * ratio / 30), settings.tol * ratio / 4)
        # A start's gap is the one expected of it at the new C, which grows with the step.
        start = replace(solution, gap=max(min(np.abs(steps).max() / 10, 0.3), tol))
    return replace(best or candidate, n_iter=n_iter)


def _certify_in_ball(solution: Solution, radius: float) -> Solution:
    """Make a solution at some C feasible for the problem with |f| <= radius, and find its gap.

    That problem minimises the sum of the problems' mean losses, and each problem's `emphasis` is
    the factor that turns its loss into a mean. The primal value comes from scaling each function f
    into its ball. For the dual value, these are summed over the problems with the same factors:

        conjugates      g(a): the loss's conjugate at the dual coefficients a
        edge_penalty    radius^2 / 2
        squared_norm    a' K a, for the allowed kernel weights that make the sum greatest

    Give each ball a Lagrange multiplier of t times its problem's factor. For any t > 0, the optimum
    is then at least conjugates - t * edge_penalty - squared_norm / (2 t).
    """
    iterates, intercepts = [], []
    primal = conjugates = edge_penalty = 0.0
    for problem, iterate in zip(solution.problems, solution.iterates, strict=True):
        # This factor puts f on the ball's edge, since the penalty is |f|^2 / 2.
        to_edge = radius / np.sqrt(2 * iterate.penalty) if iterate.penalty > 0 else 1.0
        options = []
        # A function that is inside its ball may do better as it is, so both are tried.
        for factor in {min(to_edge, 1.0), to_edge}:
            intercept = problem.best_intercept(factor * iterate.scores)
            loss = problem.row_losses(factor * iterate.scores + intercept).sum()
            options.append((float(loss), factor, intercept))
        loss, factor, intercept = min(options)
        primal += problem.emphasis * loss
        conjugates += problem.emphasis * problem.row_duals(iterate.coef).sum()
        edge_penalty += problem.emphasis * radius**2 / 2
        iterates.append(iterate.times(factor))
        intercepts.append(intercept)
    # The solver's own dual value is conjugates - squared_norm / 2.
    squared_norm = 2 * (conjugates - solution.dual)
    # This is the value at the best t. No loss is negative, so 0 is a lower limit too.
    dual = max(conjugates - np.sqrt(2 * edge_penalty * max(squared_norm, 0)), 0.0)
    gap = relative_gap(primal, dual, 1e-12 * len(iterates))
    return replace(solution, iterates=iterates, intercepts=intercepts, objective=primal, gap=gap)
