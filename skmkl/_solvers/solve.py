"""The way into the solvers: `solve_groups` takes a Gram and problems, and returns their solutions.

`Weighting` holds the parameters that say what the kernel weights range over, and which solver finds
them: "newton" (`newton.py`), or "qcqp" and "sdp" (`lanckriet.py`). Each is a `Solver`, and so are
the wrappers that the rest of this file puts around them:

- alignment and EasyMKL choose the weights first, by a criterion other than the margin;
- `max_norm` is a search on C around the solver;
- a regression's targets are centred for the solve;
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
from .._utils.threads import on_backend
from . import lanckriet, many_ridges
from .dual import DualSolver
from .losses import EpsilonInsensitive, SquaredError, SquaredHinge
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
        """The p of a p-norm ball whose weights are about as sparse: p itself, or 2 - l1_ratio."""
        return float(self.p) if self.l1_ratio is None else 2 - self.l1_ratio

    def by_margin(self, n_kernels: int) -> bool:
        """Tell whether the kernel weights are optimised jointly with the fitted function.

        They are not if another criterion chooses them first, or if they have only one possible
        value, as with one kernel or p = inf.
        """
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
    """Return a solution, with its duality gap, for each group of problems.

    The problems of a group share their kernel weights. `start` is a warm start: an earlier
    solution, or only a row of weights, for each group or for all of them. It is ignored if it has
    another number of kernels. `C` is the factor in each row's cost = C * weight. With `max_norm`,
    the mean loss is minimised subject to |f| <= max_norm, for each problem's function f.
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
        starts = starts * len(groups) if len(starts) == 1 else starts
        solutions = starts if len(starts[0].weights) == gram.n_kernels else solutions
    unsolved = list(range(len(groups)))
    if len(groups) > 1 and max_norm is None and _are_many_ridges(gram, groups, weighting):
        # The shortcut's results that miss the tolerance become starts for the general solver.
        solutions = many_ridges.solve(gram, [one for (one,) in groups], weighting.p, settings.tol)
        unsolved = [k for k in unsolved if solutions[k].gap > settings.tol]

    solver: Solver = solve_newton
    if weighting.chosen_solver != "newton":
        solver = partial(lanckriet.solve, weighting.chosen_solver, weighting.positive)
    if isinstance(groups[0][0], EpsilonInsensitive | SquaredError) and groups[0][0].fit_intercept:
        solver = partial(_solve_with_centred_targets, solver)
    if max_norm is not None:
        solver = partial(_solve_in_ball, solver, max_norm)
    if weighting.kernel_weighting != "margin":
        solver = partial(_solve_at_chosen_weights, solver, weighting, C)
    if isinstance(groups[0][0], EpsilonInsensitive):
        solver = partial(_solve_with_nearer_targets, solver)

    allowed = weight_set(weighting.p, weighting.l1_ratio, gram.n_kernels)
    joints = [JointProblem(gram, problems, allowed) for problems in groups]
    calls = [(solver, joints[k], settings, solutions[k]) for k in unsolved]
    work = gram.work_of_solves([len(problem.rows) for k in unsolved for problem in groups[k]])
    # Dask names its tasks after the function, so it is given a plain one and not a `partial`.
    solved = on_backend(_quietly, calls, work)
    for k, solution in zip(unsolved, solved, strict=True):
        solutions[k] = solution
    return solutions


def takes_indefinite(gram: Gram, problem: Problem, weighting: Weighting) -> bool:
    """Tell whether the solver is sure to terminate even if a kernel is indefinite.

    On such a kernel the dual can be unbounded, unless the dual coefficients are bounded, as they
    are under a piecewise linear loss. The solver must also be SMO, since the others need a positive
    definite matrix.
    """
    is_smo = weighting.chosen_solver == "newton" and solver_type(gram) is DualSolver
    return is_smo and not problem.smooth


def leave_one_out_spans(gram: Gram, solution: Solution, weighting: Weighting) -> Spans:
    """Return each row's span: its score's fall if it is left out, per unit of its coefficient.

    Spans give leave-one-out scores without refitting. The result has an array for each problem,
    clipped below at 0, and a flag that is True if no span was approximated.
    """
    if not solution.weights.any():
        return [np.zeros(len(problem.rows)) for problem in solution.problems], True
    # Leaving out a row also changes learned kernel weights, by an amount that depends on p. Weights
    # that were fixed beforehand do not change, which p = inf expresses.
    p = weighting.effective_p if weighting.by_margin(gram.n_kernels) else np.inf
    solver = inner_solver(gram, solution.problems)
    if solver_type(gram) is PrimalSolver:  # This sets how much it smooths a kink in the loss.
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
    """Tell whether `many_ridges.solve`, a fast path for ridge regressions, can take these groups.

    Each group has one problem. The fast path replaces only the "newton" solver on exact kernels,
    and only where the kernel weights are learned within a p-norm ball.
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
    """Choose the kernel weights by `how.kernel_weighting`, and then solve with them held fixed.

    The criterion is "alignment", "easymkl" or "uniform". Its weights are scaled to the boundary of
    the allowed set, such as the unit p-norm ball.
    """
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
    """Return kernel weights by EasyMKL (Aiolli and Donini), which separates the classes' hulls.

    Let K be the mean of the kernels, and lambda the `regularization`. The coefficients a describe a
    point in each class's convex hull, and minimise (1 - lambda) a' K a + lambda |a|^2, where a' K a
    is the points' squared distance. Kernel K_m gets a weight in proportion to a' K_m a. Each binary
    problem's weights are scaled to sum to 1, and the problems' weights are added up.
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

    K combines the Gram's kernels by the `weights`. Return a, where a_i is row i's label times its
    weight in its class's convex combination, so that a' K a is the points' squared distance under
    K. Up to a factor, a is the dual solution of an SVM with the squared hinge and
    cost = 0.5 / ridge, since that dual adds 0.5 / cost to K's diagonal.
    """
    svm = SquaredHinge(problem.rows, problem.target, 0.5 / ridge)
    coef = at_fixed_weights(gram, [svm], weights, Settings(tol=1e-8)).iterates[0].coef
    # The SVM gives both classes the same sum of |a|. A convex combination needs that sum to be 1.
    return coef / (np.abs(coef).sum() / 2)


def _solve_with_centred_targets(
    solver: Solver, joint: JointProblem, settings: Settings, start: Start
) -> Solution:
    """Solve regressions with each one's median target taken out, and add it to the intercept.

    The problems stay the same, since their losses depend only on the residuals. But around a large
    mean the residuals would be rounded too coarsely for the solver's searches to end.
    """
    medians = [float(np.median(problem.target)) for problem in joint.problems]
    pairs = zip(joint.problems, medians, strict=True)
    centred = [replace(problem, target=problem.target - median) for problem, median in pairs]
    solution = solver(joint._replace(problems=centred), settings, start)
    intercepts = np.add(solution.intercepts, medians).tolist()
    return replace(solution, intercepts=intercepts, problems=joint.problems)


# Targets are first clipped at `_FIRST_REACH` times the width of their central 90%, beyond either
# end of it. Each further try multiplies that distance by `_REACH_GROWTH`.
_FIRST_REACH, _REACH_GROWTH = 3.0, 30.0


def _solve_with_nearer_targets(
    solver: Solver, joint: JointProblem, settings: Settings, start: Start
) -> Solution:
    """Solve one epsilon-insensitive regression with its outlying targets clipped.

    An outlier's loss would dominate the objective, and so loosen every relative tolerance. But a
    row whose dual coefficient is at its bound has the same effect however far its target is. So if
    every clipped row ends at its bound, the solution is also that of the given problem. Otherwise
    the clipping is widened, and the problem is solved again.

    The loss that was clipped off is added back to the primal and dual values. The gap stays
    relative to the clipped objective, which is stricter.
    """
    (problem,) = joint.problems
    low, high = np.quantile(problem.target, [0.05, 0.95])
    # If nearly all the targets are equal there is no range to go by, and nothing is cut.
    reach = _FIRST_REACH * (high - low + 2 * problem.epsilon) or np.inf
    while True:
        near = np.clip(problem.target, low - reach, high + reach)
        solution = solver(joint._replace(problems=[replace(problem, target=near)]), settings, start)
        coef, cut = solution.iterates[0].coef, problem.target - near
        # Accept the solution if each clipped row's coefficient is at the bound on its target's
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
    log_C = np.log(3 * radius**2 / totals)  # a Lagrange multiplier of 1 / (3 radius^2)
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
        # The whole search may take 10 * max_iter steps, provided that each solve reaches its `tol`.
        max_iter = settings.max_iter * (1 if solution.gap > tol else 10)
        if best.gap <= settings.tol or n_iter >= max_iter:
            break
        penalties = np.array([max(iterate.penalty, 1e-300) for iterate in solution.iterates])
        misses = np.log(radius) - np.log(2 * penalties) / 2
        # The last two rounds give the secant's slope. The cap on a step doubles, up to 2.5. But if
        # the last step took |f| across the radius, the next stays between the last two values of C.
        if last is not None:
            last_misses, steps = last
            slopes = np.clip((last_misses - misses) / np.where(steps, steps, 1), 0.02, 1)
            longest_steps = np.minimum(2 * longest_steps, 2.5)
            longest_steps = np.where(misses * last_misses < 0, 0.9 * np.abs(steps), longest_steps)
        steps = np.clip(misses / slopes, -longest_steps, longest_steps)
        log_C, last = log_C + steps, (misses, steps)
        # The solver's gap is relative to its own objective, which includes |f|^2 / 2 and so exceeds
        # the mean loss. So its tolerance follows the constrained problem's gap, multiplied by
        # `ratio` = mean loss / the solver's objective.
        ratio = max(candidate.objective / max(solution.objective, 1e-300), 1e-3)
        tol = max(min(tol, best.gap * ratio / 30), settings.tol * ratio / 4)
        # A warm start carries the gap that is expected at the new C, which grows with the step.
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
        conjugates += problem.emphasis * problem.row_duals(iterate.dual_point.coef).sum()
        edge_penalty += problem.emphasis * radius**2 / 2
        iterates.append(iterate.times(factor))
        intercepts.append(intercept)
    # The solver's own dual value is conjugates - squared_norm / 2.
    squared_norm = 2 * (conjugates - solution.dual)
    # This is the value at the best t. No loss is negative, so 0 is a lower limit too.
    dual = max(conjugates - np.sqrt(2 * edge_penalty * max(squared_norm, 0)), 0.0)
    gap = relative_gap(primal, dual, 1e-12 * len(iterates))
    return replace(solution, iterates=iterates, intercepts=intercepts, objective=primal, gap=gap)
