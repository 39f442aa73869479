"""The "newton" solver: Newton's method on the kernel weights, around an inner solver.

At fixed weights theta the problems are ordinary SVMs, or the like. Their optimal value J(theta) is
convex, and its gradient is -a' K_m a / 2. From the top down, this file has:

- `solve_newton`, which starts a large problem from a small one, and screens many kernels;
- `descend`, the loop that steps on the weights until the duality gap is small enough;
- `inner_solver`, which chooses how the problems are solved at fixed weights;
- the sets that the weights range over, each with its own Newton step.

Several alternatives do not pay. Without a proximal term the method stalls on kernels of low rank.
Alternating an SVM with the closed-form update of the weights takes about 45 times as long. Newton's
method on -1/J saves no steps, and neither does starting a round of screening from blended weights,
or screening milder violators beside the worst.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, groupby
from typing import TypeVar

import numpy as np
from scipy.linalg import cho_solve, lapack
from scipy.optimize import nnls

from .._gram import Gram
from .._utils.arrays import Array, chunks, conjugate, evenly_spaced, largest, p_norm
from .._utils.limits import LIMITS
from .._utils.threads import in_threads
from .dual import DualSolver
from .losses import OneClass
from .primal import PrimalSolver
from .problem import (
    NO_TERM,
    Accuracy,
    DualPoint,
    InnerSolver,
    Iterate,
    JointProblem,
    Problem,
    Settings,
    Solution,
    Spans,
    Start,
    WeightSet,
    certify,
    have_same_rows,
    total_norms,
)
from .smo import jittered_cholesky, solve_block
from .smooth import MatrixFreeSolver, SmoothSolver

T = TypeVar("T")

# Sparse weights on more kernels than this are sought among a few kernels at a time.
_MANY_KERNELS = 100
# The first round of that search takes this many kernels. In each later round, and in each step on
# sparse weights, this many kernels of weight zero may enter.
_N_FIRST, _N_ENTERING = 64, 52
# Problems of many rows are first solved on one row in this many. It is 1.3 to 2.2 times quicker.
_THINNING = 6
# The weights of many problems are first learned from an eighth of them, or from at most this many.
# With 100 classes it is twice as quick.
_FEW_PROBLEMS = 100
# The gap to which such a smaller problem is solved, and the gap expected of the start it gives.
_ROUGH_TOL, _ROUGH_GAP = 0.01, 0.05


def solve_newton(joint: JointProblem, settings: Settings, start: Start) -> Solution:
    """Solve problems that share their kernel weights, until the duality gap is within tolerance.

    `descend` does the work, by Newton's method on the weights. A large fit that has no warm `start`
    first gets one from a rough fit on fewer problems or fewer rows. With many kernels and sparse
    weights, `_screen_kernels` runs `descend` on a few kernels at a time.
    """
    gram, problems, weight_set = joint
    has_many_kernels = gram.n_kernels > _MANY_KERNELS
    if start is None or not start.iterates:
        start = None if has_many_kernels else start  # Weights alone cannot guide the screening.
        if len(problems) > LIMITS.many_problems and not weight_set.fixed:
            start = _start_from_fewer_problems(joint, settings, start)
    has_many_rows = min(len(problem.rows) for problem in problems) > LIMITS.many_rows
    # The matrix-free solver takes as long on some of the rows as on all of them.
    if start is None and has_many_rows and solver_type(gram) is not MatrixFreeSolver:
        start = _start_from_fewer_rows(joint, settings)
    # The primal solver's iterates belong to one set of kernels, so it cannot screen them.
    if weight_set.sparse and has_many_kernels and solver_type(gram) is not PrimalSolver:
        return _screen_kernels(joint, settings, start)
    return descend(joint, settings, start)


def _start_from_fewer_problems(joint: JointProblem, settings: Settings, guess: Start) -> Solution:
    """Return starting kernel weights for many problems, from a rough fit of a sample of them.

    The sample is an eighth of the problems, or `_FEW_PROBLEMS` if that is less. It is evenly spaced
    in the order of their rows' total cost, so that it has both small and large problems. `guess` is
    the rough fit's own warm start.
    """
    order = np.argsort([problem.cost.sum() for problem in joint.problems], kind="stable")
    chosen = order[evenly_spaced(len(order), min(len(order) // 8, _FEW_PROBLEMS))]
    smaller = joint._replace(problems=[joint.problems[k] for k in np.sort(chosen)])
    rough = solve_newton(smaller, Settings(max(settings.tol, _ROUGH_TOL), settings.max_iter), guess)
    return Solution.guess(rough.weights, _ROUGH_GAP)


def _start_from_fewer_rows(joint: JointProblem, settings: Settings) -> Solution:
    """Return a warm start for a large fit, from a rough fit on a subsample of the rows.

    The subsample has one in `_THINNING` of each class's rows, and is fitted at C * sqrt(_THINNING).
    The rows that were left out get dual coefficients of 0.
    """
    problems = joint.problems
    kept = []
    for problem in problems:
        classes = [np.flatnonzero(problem.sign == sign) for sign in np.unique(problem.sign)]
        kept.append(np.sort(np.concatenate([rows[::_THINNING] for rows in classes])))
    # Problems on the same rows keep the same ones, to go on sharing their passes over the kernels.
    # The first row of each problem's classes is added, so that no class is lost.
    if have_same_rows(problems):
        firsts = [np.unique(problem.sign, return_index=True)[1] for problem in problems]
        kept = [np.unique(np.concatenate([kept[0], *firsts]))] * len(problems)
    # Keeping C would keep each row's influence, and so the fit's sensitivity to noise.
    # C * _THINNING would keep the total loss. The geometric mean of the two is used.
    thinned = [p.take(k).times(np.sqrt(_THINNING)) for p, k in zip(problems, kept, strict=True)]
    tol = max(settings.tol, _ROUGH_TOL / 10 if problems[0].dense else _ROUGH_TOL)
    rough = solve_newton(joint._replace(problems=thinned), Settings(tol, settings.max_iter), None)
    iterates = [
        replace(iterate, coef=np.bincount(rows, iterate.coef, len(problem.rows)))
        for problem, rows, iterate in zip(problems, kept, rough.iterates, strict=True)
    ]
    return replace(rough, iterates=iterates, gap=_ROUGH_GAP)


def _screen_kernels(joint: JointProblem, settings: Settings, start: Start) -> Solution:
    """Find sparse weights among many kernels by solving on a few at a time: column generation.

    The first round takes evenly spaced kernels, or those to which the start gives weight. After
    each round, one pass over all the kernels gives the true duality gap. It also shows which
    kernels would gain most from some weight, and the next round adds them to those that have some.
    """
    n_iter = 0
    while True:
        tol = np.inf  # The first round only has to show which kernels to try.
        if start is None:
            kernels = evenly_spaced(joint.gram.n_kernels, _N_FIRST)
        elif not start.iterates:
            kernels = np.flatnonzero(start.weights)
        else:
            kernels = _active_kernels(start.weights, total_norms(joint.problems, start.iterates))
            # A round aims at a tenth of the current gap, or near the optimum at the gap's square.
            tol = max(settings.tol / 2, min(0.1, 0.1 * start.gap, start.gap**2))
        start = _solve_on(kernels, joint, Settings(tol, settings.max_iter - n_iter), start)
        n_iter += start.n_iter
        settings.report(n_iter, start.gap)
        if not settings.tol < start.gap < np.inf or n_iter >= settings.max_iter:
            return replace(start, n_iter=n_iter)


def _solve_on(kernels: Array, joint: JointProblem, settings: Settings, start: Start) -> Solution:
    """Solve on some of the kernels, and compute the result's duality gap against all of them."""
    gram, problems, _ = joint
    start = None if start is None else replace(start, weights=start.weights[kernels])
    solved = descend(joint._replace(gram=gram.select(kernels).for_repeated_use()), settings, start)
    iterates = []
    for problem, iterate in zip(problems, solved.iterates, strict=True):
        # The gap needs a' K_m a for every kernel K_m, where a are the coefficients. The inner
        # solver's state is of the few kernels alone, so it is dropped.
        norms, witness = gram.take(problem.rows).norms, iterate.witness
        witness = witness and DualPoint(witness.coef, norms(witness.coef))
        iterates.append(replace(iterate, norms=norms(iterate.coef), state=None, witness=witness))
    weights = np.bincount(kernels, solved.weights, gram.n_kernels)
    return replace(certify(joint, weights, iterates), n_iter=solved.n_iter)


def _active_kernels(weights: Array, norms: Array) -> Array:
    """Return the positions of the kernels whose weights the next step may change.

    They are the kernels of positive weight, and the `_N_ENTERING` others that have the largest
    `norms`. Those are a' K_m a, or minus twice the objective's gradient in the weights, so a weight
    on these kernels lowers the objective fastest.
    """
    is_active = weights > 0
    is_active[largest(np.where(is_active, -np.inf, norms), _N_ENTERING)] = True
    return is_active.nonzero()[0]


# After this many steps that do not lower the gap, rounding is taken to allow no better.
_PATIENCE = 25
# A step on the weights is shortened at most this many times.
_MAX_TRIALS = 8
# While the gap is large, a step on sparse weights goes only this share of its way. Near a weight of
# 0 the objective is like 1 / theta, from which Newton's steps only double. It saves up to 40%.
_CAUTIOUS_LENGTH = 0.7


def at_fixed_weights(
    gram: Gram, problems: list[Problem], weights: Array, settings: Settings
) -> Solution:
    """Solve the problems on one given combination of the kernels."""
    return descend(JointProblem(gram, problems, Fixed(weights)), settings, None)


def descend(joint: JointProblem, settings: Settings, start: Start) -> Solution:
    """Take Newton steps on the kernel weights, and return the solution of least duality gap.

    The steps end when the gap is within the tolerance or is not finite, at `max_iter`, or when many
    steps in a row have not lowered it.
    """
    descent = _Descent(joint, settings.tol)
    best = solution = descent.first_solution(start)
    n_iter = best_iter = 1
    while True:
        settings.report(n_iter, best.gap)
        is_exhausted = n_iter in (settings.max_iter, best_iter + _PATIENCE)
        if is_exhausted or not settings.tol < solution.gap < np.inf:
            return replace(best, n_iter=n_iter)
        solution = descent.next_solution(solution, best.gap)
        n_iter += 1
        if solution.gap < best.gap:
            best, best_iter = solution, n_iter


class _Descent:
    """The steps of `descend`, and the settings that they adapt as they go.

    One is the inner solver's accuracy. The other is the strength of its proximal terms, which hold
    the dual coefficients near a centre so that the objective is smooth in the kernel weights.
    """

    def __init__(self, joint: JointProblem, tol: float) -> None:
        self.joint = joint
        self.tol = tol
        self.solver = inner_solver(joint.gram, joint.problems)
        self.emphases = np.array([problem.emphasis for problem in joint.problems])
        # At fixed weights one ordinary solve will do, unless the primal solver must round a kink.
        self.is_one_solve = joint.weight_set.fixed and solver_type(joint.gram) is not PrimalSolver
        self.damping = 1.0  # multiplies the proximal terms
        self.marquardt = 0.0  # the share of its diagonal that is added to the weights' Hessian
        self.tightening = 1.0  # divides the inner solver's tolerances
        self.centre_dual = -np.inf  # the dual value where the proximal terms are centred
        self.last_difference = np.inf  # between the primal and the dual value
        self.has_recentred = True  # whether the last step moved the proximal terms
        self.is_stuck = False  # whether the last step on the weights failed

    def first_solution(self, start: Start) -> Solution:
        """Solve the problems at the warm start's kernel weights, or else at equal weights."""
        gram, problems, weight_set = self.joint
        start = start or Solution.guess(np.ones(gram.n_kernels), gap=1.0)
        weights = weight_set.normalise(start.weights)
        # This list is empty if the start has only weights.
        warm = list(map(_at_new_C, problems, start.problems, start.iterates))
        iterates = self.solver.start(weights, warm or [None] * len(problems))
        self._centre_on(weights, iterates, min(max(start.gap, self.tol), 1.0))
        return certify(self.joint, weights, self._solve(weights, iterates))

    def next_solution(self, solution: Solution, best_gap: float) -> Solution:
        """Take one outer iteration: improve the dual coefficients, the kernel weights, or both.

        The duality gap has two parts: the weights are not the best for the coefficients, and the
        coefficients are not the best for the weights. If the first is at least 20% of the gap, the
        weights take a Newton step. If it is under 60%, the inner solver first improves the
        coefficients at fixed weights. Its proximal term -ridge |a - centre|^2 / 2 holds the
        coefficients a near a centre, which this method moves to the current ones when that is safe.
        `best_gap` is the least relative gap so far.
        """
        weights, iterates = solution.weights, solution.iterates
        weight_set = self.joint.weight_set
        difference = solution.objective - solution.dual
        norms = np.maximum(total_norms(solution.problems, iterates), 0)
        # This share of the gap comes from the weights' not being the best for these coefficients.
        due_to_weights = (weight_set.max_weighted_sum(norms) - weights @ norms) / (2 * difference)
        gap_ratio = difference / self.last_difference
        self.last_difference = difference
        is_lagging = due_to_weights < 0.2  # The coefficients are far behind the weights.
        is_worse = solution.dual < self.centre_dual
        # Newton's quadratic model of the objective is poor if the last step failed, or if the dual
        # value stays below its value at the centre while the gap hardly falls.
        is_rough = self.is_stuck or (is_worse and gap_ratio > 0.7 and not self.has_recentred)
        self._adapt(gap_ratio, is_lagging, is_rough)
        # The centre moves only to a better dual point, or the weights could chase it in a cycle.
        self.has_recentred = is_lagging or self.is_stuck or not is_worse
        if self.has_recentred:
            self.centre_dual = solution.dual
            self._centre_on(weights, iterates, min(solution.gap, 10 * best_gap))
        # Skipping this solve when the weights hold most of the gap saves 10% to 30%. The iterates'
        # values are then out of date, so `_step` gets the primal value as an upper bound on them.
        ceiling = solution.objective
        if due_to_weights < 0.6 or is_rough:
            iterates, ceiling = self._solve(weights, iterates), -np.inf
        if not is_lagging:
            weights, iterates = self._step(weights, iterates, ceiling)
            self.is_stuck = weights is solution.weights
        return certify(self.joint, weights, iterates)

    def _adapt(self, gap_ratio: float, is_lagging: bool, is_rough: bool) -> None:
        """Tune `damping` and `tightening` to the progress of the last outer iteration.

        `damping` multiplies the inner solver's proximal term, which smooths the objective in the
        kernel weights but slows the dual coefficients. `tightening` divides its tolerances. Without
        this tuning some fits take two or three times the steps, and some never converge.

        `gap_ratio` is the new duality gap over the previous one, so it is near 1 when progress is
        slow. `is_lagging` says that most of the gap is due to the coefficients, and `is_rough` that
        Newton's quadratic model in the weights fits the objective badly.
        """
        if is_lagging and gap_ratio > 0.3:  # The proximal term holds the coefficients back.
            self.damping = max(self.damping / 3, 1e-4)
        elif is_rough:  # A stronger term makes the objective smoother.
            self.damping = min(self.damping * 2, 100)
        if gap_ratio > 0.7 and (is_rough or is_lagging):
            # The limit keeps the inner solver's goal, gap / tightening, above rounding.
            self.tightening = min(self.tightening * 5, 1e11 * self.gap)
        elif gap_ratio < 0.3:
            self.tightening = max(self.tightening / 5, 1)

    def _centre_on(self, weights: Array, iterates: list[Iterate], gap: float) -> None:
        """Centre the inner solver's proximal term on these iterates, and record the duality `gap`.

        The term holds the dual coefficients near the centre, so that the objective is smooth in the
        kernel weights. Its strength shrinks with the gap, as do the tolerances of later solves. It
        is not needed if the weights are fixed and one plain solve will do (`is_one_solve`).
        """
        self.gap = min(max(gap, self.tol), 1.0)
        if not self.is_one_solve:
            self.solver.centre_on(weights, iterates, gap, self.damping)

    def _solve(self, weights: Array, iterates: list[Iterate]) -> list[Iterate]:
        """Run the inner solver at these kernel weights, only as accurately as is useful.

        While the weights are being learned, its tolerances are fractions of the current duality
        gap. If this one solve is the whole fit (`is_one_solve`), they come from the final
        tolerance. `tightening` divides both, and grows when progress stalls.
        """
        if self.is_one_solve:
            tol = self.tol / self.tightening
            return self.solver.solve(weights, iterates, Accuracy(tol / 2, tol, strict=True))
        gap = self.gap / self.tightening
        sparse, enough = self.joint.weight_set.sparse, self.tol / self.tightening / 2
        accuracy = Accuracy(gap / 10, gap / 50, sparse=sparse, enough=enough)
        return self.solver.solve(weights, iterates, accuracy)

    def _curvature(self, weights: Array, iterates: list[Iterate], kernels: Array) -> Array:
        """Return an R such that R'R is about the objective's Hessian H in these kernels' weights.

        For sparse weights, rows are appended so that R'R = H + marquardt * diag(H), which is
        Levenberg-Marquardt damping. `_step` raises `marquardt` whenever it has to shorten a step.
        On many kernels of low rank, that saves up to 40% of the steps.
        """
        root = self.solver.curvature(weights, iterates, kernels)
        if self.marquardt > 1e-4 and self.joint.weight_set.sparse:
            return np.vstack([root, np.diag(np.sqrt(self.marquardt * (root**2).sum(axis=0)))])
        return root

    def _step(
        self, weights: Array, iterates: list[Iterate], ceiling: float
    ) -> tuple[Array, list[Iterate]]:
        """Take a Newton step on the kernel weights, with a backtracking line search.

        The objective is the problems' optimal value at fixed weights, so each trial solves them
        again. Its gradient is `-norms / 2`. Return the new weights and iterates, or the given ones
        if every trial fails.

        The solves are inexact, so the objective is known only to within `noise`. If the iterates
        were not solved again after their proximal term was recentred, their values are also too
        low. The caller then passes an upper bound as `ceiling` (otherwise -inf), and `noise` is
        widened to reach it.
        """
        _, problems, weight_set = self.joint
        norms = np.maximum(total_norms(problems, iterates), 0)
        if not norms.any():
            return weights, iterates
        move = weight_set.step(weights, norms, partial(self._curvature, weights, iterates))
        value = self.emphases @ [iterate.value for iterate in iterates]
        noise = self.emphases @ [iterate.slack for iterate in iterates] + 1e-13 * abs(value)
        noise = max(noise, ceiling - value)
        length = _CAUTIOUS_LENGTH if self.gap > 0.2 and weight_set.sparse else 1.0
        for n_failed in range(_MAX_TRIALS):
            trial = weight_set.normalise(np.maximum(weights + length * move, 0))
            moved = self._solve(trial, iterates)
            first_slope = -norms @ (trial - weights) / 2
            last_slope = -total_norms(problems, moved) @ (trial - weights) / 2
            change = self.emphases @ [iterate.value for iterate in moved] - value
            # Accept a sufficient fall (Armijo's rule). Near the optimum, noise hides a fall in the
            # objective, so a small enough slope at the end of the step also accepts it.
            if change <= 1e-4 * first_slope or (change <= noise and last_slope <= -first_slope / 2):
                self.marquardt = max(4 * self.marquardt, 0.05) if n_failed else self.marquardt / 4
                return trial, moved
            # This is the minimum of the parabola through both values and the first slope.
            length *= np.clip(-first_slope / (2 * max(change - first_slope, 1e-300)), 0.1, 0.5)
        return weights, iterates


def _at_new_C(problem: Problem, earlier: Problem, iterate: Iterate) -> Iterate:
    """Scale an `earlier` problem's dual coefficients by new C / old C, as a warm start.

    Coefficients at a bound then stay at it, which makes a search over C up to 1.6 times quicker.
    Under a `dense` loss, such as the logistic, none is at a bound, so they are not scaled.
    """
    growth = 1.0 if problem.dense else problem.cost[0] / earlier.cost[0]
    # At t times the coefficients a, the hinge's dual value is t * target'a - t^2 * penalty, where
    # penalty = a' K a / 2. A factor above 1 is capped at the t that maximises that value.
    if growth > 1 and iterate.penalty > 0:
        growth = min(max(problem.target @ iterate.coef / (2 * iterate.penalty), 1), growth)
    return replace(iterate, coef=growth * iterate.coef)


# Problems are batched if there are this many in a row, each of at most this many rows. For dense
# losses, the smooth solver overtakes a batch sooner.
_MIN_BATCH, _MAX_BATCHED_ROWS, _MAX_BATCHED_DENSE_ROWS = 4, 1200, 400
# About this many batched problems give the Hessian in the weights. Using all is 1.8 times slower.
_N_SAMPLED = 48
# This many problems share their passes over features, which is 20% to 30% quicker with ten classes.
_MAX_SHARING = 32


def solver_type(gram: Gram) -> type[DualSolver | MatrixFreeSolver | PrimalSolver]:
    """Return the inner solver that is made for this kind of Gram."""
    if gram.solver_family == "features":
        return PrimalSolver
    return MatrixFreeSolver if gram.solver_family == "products" else DualSolver


def inner_solver(gram: Gram, problems: list[Problem]) -> InnerSolver:
    """Return a solver at fixed kernel weights for problems that have one loss.

    Problems that need several solvers get one that runs those side by side.
    """
    solvers = _solvers_in_order(gram, problems)
    return solvers[0] if len(solvers) == 1 else _SideBySide(gram, problems, solvers)


def _solvers_in_order(gram: Gram, problems: list[Problem]) -> list[InnerSolver]:
    """Create the inner solvers for some problems. Each solver gets a consecutive run of them.

    A Gram of explicit features needs the primal solver. Otherwise a `dense` loss, under which every
    row is a support vector, gets the smooth solver (Newton's method with conjugate gradients), and
    the other losses get SMO. Small problems are batched for SMO under either kind of loss, since
    Python's overhead would otherwise take most of the time. `room` is the number of float64 values
    that the kernel cache can still take.
    """
    first, room = problems[0], gram.room
    if solver_type(gram) is PrimalSolver:
        n_sharing = min(max(room / (8 * gram.n_rows), 2), _MAX_SHARING)
        return [PrimalSolver(gram, problems[k]) for k in chunks(len(problems), n_sharing)]
    has_blocks = solver_type(gram) is DualSolver
    smooth_solver = SmoothSolver if has_blocks else MatrixFreeSolver
    if first.dense and have_same_rows(problems):
        return [smooth_solver(gram, problems, room)]
    # SMO can take a dense loss only if it knows its conjugate.
    suits_smo = not first.dense or first.constant_curvature or first.smo_term != NO_TERM
    max_rows = min(_MAX_BATCHED_DENSE_ROWS if first.dense else _MAX_BATCHED_ROWS, np.sqrt(room / 8))
    # Smooth solvers share the room in proportion to the sizes of their kernel matrices.
    room_per_pair = room / _n_pairs(problems)
    solvers: list[InnerSolver] = []
    for is_small, group in groupby(problems, lambda problem: len(problem.rows) <= max_rows):
        run = list(group)
        if is_small and len(run) >= _MIN_BATCH and has_blocks and suits_smo:
            for batch in _batches(gram, run):
                # Each batch gives its share of the problems that the Hessian is estimated from.
                n_sampled = _N_SAMPLED * len(batch) // len(problems) + 2
                solvers.append(DualSolver(gram, batch, n_sampled))
        elif first.dense:
            solvers += [smooth_solver(gram, [p], room_per_pair * len(p.rows) ** 2) for p in run]
        else:
            solvers += [DualSolver(gram, [problem]) for problem in run]
    return solvers


def _n_pairs(problems: list[Problem]) -> int:
    """Return the number of entries in the problems' kernel matrices."""
    return sum(len(problem.rows) ** 2 for problem in problems)


def _batches(gram: Gram, problems: list[Problem]) -> list[list[Problem]]:
    """Split the problems into batches for SMO, each of which one thread solves.

    The aim is eight batches. A batch's size is the number of entries in its problems' kernel
    matrices, which are all held at once. So memory may force more batches, and a minimum size may
    allow fewer.
    """
    total = _n_pairs(problems)
    # A batch must be large enough that Python's overhead is negligible. Problems on the same rows
    # share one pass over the kernels per batch, so their minimum grows with the number of kernels.
    least = 2**19 * (gram.n_kernels if have_same_rows(problems) else 1)
    size = min(max(total / 8, least), 2**23, gram.room / 8)
    return [problems[k] for k in chunks(len(problems), len(problems) * size / total + 1)]


class _SideBySide:
    """An inner solver made of several others, which work on their own problems in threads."""

    def __init__(self, gram: Gram, problems: list[Problem], solvers: list[InnerSolver]) -> None:
        self.problems = problems
        ends = list(accumulate(len(solver.problems) for solver in solvers))
        self.members = list(zip(solvers, map(slice, [0, *ends], ends), strict=True))
        self.work = gram.work_of_solves([len(problem.rows) for problem in problems])

    def _map(self, function: Callable[[InnerSolver, slice], T]) -> list[T]:
        """Call a function with each solver, and the slice of the problems that it has."""
        return in_threads(lambda pair: function(*pair), self.members, self.work)

    def start(self, weights: Array, warm: Sequence[Iterate | None]) -> list[Iterate]:
        return list(chain(*self._map(lambda solver, k: solver.start(weights, warm[k]))))

    def centre_on(self, weights: Array, iterates: list[Iterate], gap: float, scale: float) -> None:
        self._map(lambda solver, k: solver.centre_on(weights, iterates[k], gap, scale))

    def solve(self, weights: Array, iterates: list[Iterate], accuracy: Accuracy) -> list[Iterate]:
        solved = self._map(lambda solver, k: solver.solve(weights, iterates[k], accuracy))
        return list(chain(*solved))

    def curvature(self, weights: Array, iterates: list[Iterate], kernels: Array) -> Array:
        roots = self._map(lambda solver, k: solver.curvature(weights, iterates[k], kernels))
        return np.vstack(roots)

    def spans(self, weights: Array, iterates: list[Iterate], responses: list[Array]) -> Spans:
        results = self._map(lambda solver, k: solver.spans(weights, iterates[k], responses[k]))
        spans, are_exact = zip(*results, strict=True)
        return list(chain(*spans)), all(are_exact)


def weight_set(p: float, l1_ratio: float | None, n_kernels: int) -> WeightSet:
    """Return the set of kernel weights that an estimator's `p` and `l1_ratio` describe."""
    if n_kernels == 1 or (l1_ratio is None and p == np.inf):
        return Fixed(np.ones(n_kernels))
    if l1_ratio is not None:
        return ElasticNet(l1_ratio) if l1_ratio > 0 else PNorm(2.0)
    return ElasticNet(1.0) if p == 1 else PNorm(p)


class Fixed(WeightSet):
    """One given vector of weights."""

    fixed = True

    def __init__(self, weights: Array) -> None:
        self.weights = weights

    def max_weighted_sum(self, norms: Array) -> float:
        return float(self.weights @ norms)

    def normalise(self, weights: Array) -> Array:
        return self.weights


class ElasticNet(WeightSet):
    """Non-negative weights with ratio * sum(theta) + (1 - ratio) * sum(theta^2) <= 1.

    A ratio of 1 gives the simplex, which is p = 1.
    """

    sparse = True

    def __init__(self, ratio: float) -> None:
        self.ratio = ratio

    def _multiplier(self, norms: Array) -> float:
        """Return the Lagrange multiplier l for maximising `weights @ norms` over the elastic net.

        The constraint is ratio * sum(w) + (1 - ratio) * sum(w^2) = 1, and the maximiser is
        w = max(norms / l - ratio, 0) / (2 (1 - ratio)). If only the k largest norms get weight, the
        constraint gives l in closed form, as `guesses[k - 1]`. The right k is the largest for which
        the k-th norm does get a positive weight under that l.
        """
        ordered = np.sort(norms)[::-1]
        counts = np.arange(1, len(norms) + 1)
        guesses = np.sqrt(np.cumsum(ordered**2) / (4 * (1 - self.ratio) + counts * self.ratio**2))
        return guesses[max(np.count_nonzero(ordered > self.ratio * guesses) - 1, 0)]

    def max_weighted_sum(self, norms: Array) -> float:
        """Return the greatest `weights @ norms` over the set: on the simplex, the largest norm."""
        top = norms.max()
        if self.ratio == 1 or top == 0:
            return top
        multiplier = self._multiplier(norms / top)
        excess = np.maximum(norms / top - multiplier * self.ratio, 0)
        # This is the Lagrangian's value, an upper limit even if the multiplier is slightly off.
        return top * (multiplier + excess @ excess / (4 * multiplier * (1 - self.ratio)))

    def normalise(self, weights: Array) -> Array:
        """Scale the weights onto the boundary, by the t > 0 with linear * t + square * t^2 = 1."""
        linear, square = self.ratio * weights.sum(), (1 - self.ratio) * (weights @ weights)
        return weights * (2 / (linear + np.sqrt(linear**2 + 4 * square)))

    def step(self, weights: Array, norms: Array, curvature: Callable[[Array], Array]) -> Array:
        """Return Newton's step on the kernel weights, within the boundary's tangent plane.

        The objective's gradient is `-norms / 2`, and `curvature(kernels)` returns an R such that
        R'R is its Hessian. Only the kernels that have weight, and the others of steepest gradient,
        may move. Dividing their weights by `units` turns the plane's non-negative part into the
        simplex, on which the quadratic model is minimised.
        """
        active = _active_kernels(weights, norms)
        root, current = curvature(active), weights[active]
        normal = self.ratio + 2 * (1 - self.ratio) * current
        units = (normal @ current) / normal
        hessian = root.T @ root
        if self.ratio < 1:  # The boundary's own curvature adds to the objective's.
            hessian += np.eye(len(active)) * (1 - self.ratio) * self._multiplier(norms)
        hessian *= units * units[:, None]
        best = minimise_on_simplex(hessian, -norms[active] * units / 2, current / units)
        return np.bincount(active, units * best - current, len(weights))


# This keeps the step's programme strictly convex when two kernels are nearly the same.
_SIMPLEX_RIDGE = 1e-7
# On more kernels than this, trying SMO first saves up to a fifth of the solver's time.
_FEW_KERNELS = 24


def minimise_on_simplex(hessian: Array, gradient: Array, start: Array) -> Array:
    """Return the point x = start + d of the simplex that minimises gradient'd + d' hessian d / 2.

    In many dimensions, a few bursts of SMO are tried first. Otherwise the problem is reduced to
    non-negative least squares, which solves it exactly:

        1. With hessian + _SIMPLEX_RIDGE * I = R'R and b = R start - R'^-1 gradient, the objective
           is |R x - b|^2 / 2 plus a constant.
        2. Since x sums to 1, R x - b = A x for A = R - b 1'.
        3. If u >= 0 minimises |A u|^2 + (1'u - 1)^2, then u / 1'u minimises |A x| on the simplex.
    """
    scale = np.abs(gradient).max()
    hessian, gradient = hessian / scale, gradient / scale
    # A start with zeros comes from an earlier step, and is near the answer.
    if len(start) > _FEW_KERNELS and not start.all():
        point, ones = start.copy(), np.ones(len(start))
        # SMO is given the problem as a one-class SVM's dual, whose coefficients are non-negative
        # and sum to 1. Their upper bound of 2 is never reached.
        simplex = OneClass(np.arange(len(start)), ones, 2 * ones, total=1.0)
        # The tolerance is a thousandth of what the best corner would gain, to first order.
        tol = 1e-3 * (gradient @ start - gradient.min()) + 1e-14
        if solve_block(hessian, _SIMPLEX_RIDGE * ones, simplex, point, -gradient, tol, 4):
            return point
    lower = jittered_cholesky(hessian, _SIMPLEX_RIDGE)
    # A constant in the gradient moves no minimum on the simplex, and b is shorter without it.
    centred = gradient - gradient @ start
    A = lower.T - (start @ lower - lapack.dtrtrs(lower, centred, lower=True)[0])[:, None]
    A /= np.linalg.norm(A @ start) + lower.diagonal().min()  # This balances the two terms.
    targets = np.append(np.zeros(len(start)), 1.0)
    point = nnls(np.vstack([A, np.ones(len(start))]), targets, maxiter=50 * len(start))[0]
    return point / point.sum()


class PNorm(WeightSet):
    """Non-negative weights of p-norm at most 1, for 1 < p < inf. None is ever exactly zero."""

    def __init__(self, p: float) -> None:
        self.p = p

    def max_weighted_sum(self, norms: Array) -> float:
        """Return the greatest `weights @ norms` over the set, which is their dual norm."""
        return p_norm(norms, conjugate(self.p))

    def normalise(self, weights: Array) -> Array:
        """Scale the weights to a p-norm of 1. None may be 0, as `step` takes logarithms."""
        weights = np.maximum(weights, 1e-14 * weights.max())
        return weights / p_norm(weights, self.p)

    def step(self, weights: Array, norms: Array, curvature: Callable[[Array], Array]) -> Array:
        """Return Newton's step on the kernel weights, along the surface where their p-norm is 1.

        The objective's gradient is `-norms / 2`, and `curvature(kernels)` returns an R such that
        R'R is its Hessian. `best` is the point of the surface that maximises `weights @ norms`.
        With the diagonal matrix B for the surface's own curvature, the move d and a Lagrange
        multiplier nu solve

            (R'R + B) d + nu * normal = B (best - weights),    normal'd = 0

        The surface's curvature is unbounded as a weight nears 0. So B and the normal are computed
        from secants between `weights` and `best`, in place of derivatives. If R is 0 the step then
        lands exactly on `best`, and near the optimum it is the usual Newton step.
        """
        best = self.normalise((norms / norms.max()) ** (1 / (self.p - 1)))
        high = np.maximum(best, weights)
        log_ratio = np.minimum(np.log(np.minimum(best, weights) / high), -1e-9)

        def secant(power: float) -> Array:
            """Return (best^power - weights^power) / (best - weights), without cancellation."""
            return high ** (power - 1) * np.expm1(power * log_ratio) / np.expm1(log_ratio)

        normal = secant(self.p) / self.p
        # This is the root of B. In these units the system's matrix is R'R + I.
        units = np.sqrt(np.maximum(secant(self.p - 1), 1e-12) * self.max_weighted_sum(norms) / 2)
        root = curvature(np.arange(len(weights))) / units
        rhs = np.column_stack([units * (best - weights), normal / units])
        if len(root) >= len(weights):
            rhs = cho_solve((jittered_cholesky(root.T @ root, 1.0), True), rhs)
        elif len(root):  # Woodbury's identity factors the smaller side.
            rhs -= root.T @ cho_solve((jittered_cholesky(root @ root.T, 1.0), True), root @ rhs)
        # The second solution is that for the normal. The multiple nu of it makes the move tangent.
        move, across = rhs.T / units
        move -= across * (normal @ move) / max(normal @ across, 1e-300)
        # No weight falls below a hundredth of itself, unless its best value is lower still.
        move = np.maximum(move, np.minimum(best, 0.01 * weights) - weights)
        # After that clipping the move may not be a descent direction. The move to `best` always is.
        is_downhill = norms @ (self.normalise(weights + 0.1 * move) - weights) > 0
        return move if is_downhill else best - weights
