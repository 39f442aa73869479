"""The "newton" solver: descent on a few kernels, or a few rows, before all of them.

Newton's method on the kernel weights, around warm-started kernel machines.

The choice of the machines that solve problems at fixed kernel weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, chain, groupby
from typing import Any

import numpy as np

from .._gram import FeatureSource, Gram
from .._utils.arrays import Array, chunks, evenly_spaced, largest
from .._utils.limits import LIMITS
from .dual import BatchMachine, DualMachine, have_same_rows
from .primal import PrimalMachine, PrimalTeam, passes_over
from .problem import Accuracy, Iterate, Problem, Settings, Solution
from .smooth import SmoothMachine
from .weight_sets import Fixed, WeightSet, certify, total_norms

Machine = DualMachine | PrimalMachine

# Problems are batched if there are so many in a row, of at most so many rows.
_MIN_BATCH, _MAX_BATCHED, _MAX_BATCHED_DENSE = 4, 1200, 400
_MAX_TEAM = 32  # problems that share their passes over features
_N_SAMPLED = 48  # about so many batched problems give the Hessian in the weights


def machine_for(gram: Gram) -> type[Machine]:
    """The machine that takes any one problem on this Gram."""
    return PrimalMachine if isinstance(gram.source, FeatureSource) else DualMachine


class _Alone:
    """A machine of one problem, with the methods of those that take several."""

    def __init__(self, machine: DualMachine) -> None:
        self.machine, self.problems = machine, [machine.problem]

    def start(self, weights: Array, warm: list, growths: list) -> list[Iterate]:
        return [self.machine.start(weights, warm[0], growths[0])]

    def ridges(self, iterates: list[Iterate], weights: Array, gap: float) -> list:
        return [self.machine.ridge(iterates[0], weights, gap)]

    def solve(
        self, weights: Array, iterates: list, centres: list, ridges: list, accuracy: Accuracy
    ) -> list[Iterate]:
        return [self.machine.solve(weights, iterates[0], centres[0], ridges[0], accuracy)]

    def curvature(self, iterates: list, weights: Array, ridges: list, kernels: Array) -> Array:
        root = self.machine.curvature(iterates[0], weights, ridges[0], kernels)
        return np.sqrt(self.problems[0].importance) * root

    def spans(self, iterates: list, weights: Array, responses: list) -> tuple[list[Array], bool]:
        spans, exact = self.machine.spans(iterates[0], weights, responses[0])
        return [spans], exact


def _batches(problems: list[Problem], capacity: float, n_kernels: int) -> list[list[Problem]]:
    """Runs of problems whose blocks fit in memory together, and enough of them for threads."""
    total = sum(len(problem.rows) ** 2 for problem in problems)
    # On the same rows a batch reads each kernel once, so many kernels call for large batches.
    least = 2**19 * (n_kernels if have_same_rows(problems) else 1)
    size = min(max(total / 8, least), 2**23, capacity / 8)
    return [problems[part] for part in chunks(len(problems), len(problems) * size / total + 1)]


def _choose(gram: Gram, problems: list[Problem]) -> list[Any]:
    """Machines that take the problems in order, one or more each."""
    single, first, capacity = machine_for(gram), problems[0], gram.room
    if single is PrimalMachine:
        size = min(max(gram.room / (8 * gram.n_rows), 2), _MAX_TEAM)
        passes = passes_over(gram)
        return [PrimalTeam(gram, problems[part], passes) for part in chunks(len(problems), size)]
    if first.dense and have_same_rows(problems):
        return [SmoothMachine(gram, problems, capacity)]
    machines: list = []
    limit = min(_MAX_BATCHED_DENSE if first.dense else _MAX_BATCHED, np.sqrt(capacity / 8))
    share = capacity / sum(len(problem.rows) ** 2 for problem in problems)
    for small, group in groupby(problems, lambda problem: len(problem.rows) <= limit):
        run = list(group)
        if small and len(run) >= _MIN_BATCH and not gram.only_multiplies:
            share_sampled = _N_SAMPLED / len(problems)
            machines += [
                BatchMachine(gram, batch, int(share_sampled * len(batch)) + 2)
                for batch in _batches(run, capacity, gram.n_kernels)
            ]
        elif first.dense:
            machines += [SmoothMachine(gram, [p], share * len(p.rows) ** 2) for p in run]
        else:
            machines += [_Alone(DualMachine(gram, problem)) for problem in run]
    return machines


class Machines:
    """The machines of problems that share their weights. Lists have an item for each."""

    def __init__(self, gram: Gram, problems: list[Problem]) -> None:
        self.resources, self.machines = gram.resources, _choose(gram, problems)
        ends = list(accumulate(len(machine.problems) for machine in self.machines))
        self.parts = list(map(slice, [0, *ends], ends))
        self.work = sum(len(problem.rows) ** 2 for problem in problems) * gram.n_kernels / 20

    def _each(self, function: Callable[[Any, slice], Any]) -> list:
        pairs = list(zip(self.machines, self.parts, strict=True))
        return self.resources.in_threads(lambda pair: function(*pair), pairs, self.work)

    def _joined(self, function: Callable[[Any, slice], list]) -> list:
        return list(chain.from_iterable(self._each(function)))

    def start(self, weights: Array, warm: Sequence[Iterate | None], growths: list) -> list[Iterate]:
        """`growths` are the problems' C over their warm starts'."""
        return self._joined(lambda machine, k: machine.start(weights, warm[k], growths[k]))

    def ridges(self, iterates: list[Iterate], weights: Array, gap: float) -> list:
        """The strengths of the proximal terms."""
        return self._joined(lambda machine, k: machine.ridges(iterates[k], weights, gap))

    def solve(
        self, weights: Array, iterates: list, centres: list, ridges: list, accuracy: Accuracy
    ) -> list[Iterate]:
        return self._joined(
            lambda machine, k: machine.solve(weights, iterates[k], centres[k], ridges[k], accuracy)
        )

    def curvature(self, iterates: list, weights: Array, ridges: list, kernels: Array) -> Array:
        """R such that R'R is the objective's Hessian in the weights of some kernels."""
        return np.vstack(
            self._each(lambda m, k: m.curvature(iterates[k], weights, ridges[k], kernels))
        )

    def spans(self, iterates: list, weights: Array, responses: list) -> tuple[list[Array], bool]:
        """How far each row's score falls without it, per unit of its coefficient; and if exact."""
        results = self._each(lambda machine, k: machine.spans(iterates[k], weights, responses[k]))
        return [row for spans, _ in results for row in spans], all(exact for _, exact in results)


class _WithoutProximalTerms:
    def __init__(self, gram: Gram, problems: list[Problem]) -> None:
        self.machines = Machines(gram, problems)

    def start(self, weights: Array, warm: list[Iterate]) -> list[Iterate]:
        return self.machines.start(weights, warm, [1.0] * len(warm))

    def solve(self, weights: Array, iterates: list[Iterate], accuracy: Accuracy) -> list[Iterate]:
        centres = [iterate.coef for iterate in iterates]
        return self.machines.solve(weights, iterates, centres, [0.0] * len(centres), accuracy)


inner_solver = _WithoutProximalTerms


_MAX_TRIALS, _CAUTIOUS_LENGTH = 8, 0.7
# Give up after this many steps that do not lower the gap: rounding has had its say.
_PATIENCE = 25


class Descent:
    """The machines of all the problems that share their weights, moved together."""

    def __init__(
        self, gram: Gram, problems: list[Problem], weight_set: WeightSet, tol: float
    ) -> None:
        self.machines = Machines(gram, problems)
        self.gram, self.problems, self.weight_set, self.tol = gram, problems, weight_set, tol
        # Whether one ordinary solve will do.
        self.plain = weight_set.fixed and not machine_for(gram).needs_smoothing
        self.damping = 1.0  # multiplies the proximal terms
        self.marquardt = 0.0  # Marquardt's share of the Hessian's diagonal, after a failed step
        self.tightening = 1.0  # divides the machines' tolerances
        self.level, self.width = -np.inf, np.inf  # the centres' dual value; the last absolute gap
        self.recentred, self.stuck = True, False  # what the last step did
        self.importances = np.array([problem.importance for problem in problems])

    def start(self, weights: Array, warm: Solution | None) -> list[Iterate]:
        count = len(self.problems)
        if warm is None:
            return self.machines.start(weights, [None] * count, [1.0] * count)
        pairs = zip(self.problems, warm.problems, strict=True)
        growths = [problem.cost[0] / earlier.cost[0] for problem, earlier in pairs]
        return self.machines.start(weights, warm.iterates, growths)

    def centre_on(self, iterates: list[Iterate], weights: Array, gap: float) -> None:
        """Set the proximal terms for the next solves. They and the accuracy follow the gap."""
        self.centres = [iterate.coef for iterate in iterates]
        self.gap, self.ridges = min(max(gap, self.tol), 1.0), [0.0] * len(iterates)
        if not self.plain:
            self.ridges = [self.damping * r for r in self.machines.ridges(iterates, weights, gap)]

    @property
    def accuracy(self) -> Accuracy:
        if self.plain:
            return Accuracy(
                self.tol / (2 * self.tightening), self.tol / self.tightening, strict=True
            )
        gap = self.gap / self.tightening
        return Accuracy(gap / 10, gap / 50, sparse=self.weight_set.sparse)

    def solve(self, weights: Array, iterates: list[Iterate]) -> list[Iterate]:
        return self.machines.solve(weights, iterates, self.centres, self.ridges, self.accuracy)

    def step(
        self, weights: Array, iterates: list[Iterate], ceiling: float | None, cold: bool
    ) -> tuple[Array, list[Iterate]]:
        """One Newton step on the weights, shortened until the objective falls.

        If the iterates were not solved again after their centres moved, their values are too low.
        The primal value, which is too high, is then given as `ceiling`.
        """

        def curvature(kernels: Array) -> Array:
            root = self.machines.curvature(iterates, weights, self.ridges, kernels)
            if self.marquardt > 1e-4 and self.weight_set.sparse:
                return np.vstack([root, np.diag(np.sqrt(self.marquardt * (root**2).sum(axis=0)))])
            return root

        norms = np.maximum(total_norms(self.problems, iterates), 0)
        if not norms.any():
            return weights, iterates
        move = self.weight_set.step(weights, norms, curvature, cold)
        value = self.importances @ [iterate.value for iterate in iterates]
        noise = self.importances @ [iterate.slack for iterate in iterates] + 1e-13 * abs(value)
        noise, length = noise if ceiling is None else max(noise, ceiling - value), 1.0
        if self.gap > 0.2 and self.weight_set.sparse:
            # The objective is like 1 / theta near a face, from which Newton's steps only double.
            length = _CAUTIOUS_LENGTH
        for attempt in range(_MAX_TRIALS):
            trial = self.weight_set.normalise(np.maximum(weights + length * move, 0))
            moved = self.solve(trial, iterates)
            before = -norms @ (trial - weights) / 2
            after = -total_norms(self.problems, moved) @ (trial - weights) / 2
            change = self.importances @ [iterate.value for iterate in moved] - value
            # Near the optimum values drown in noise before slopes do, so either may vouch.
            if change <= 1e-4 * before or (change <= noise and after <= -0.5 * before):
                self.marquardt = (
                    self.marquardt / 4 if attempt == 0 else max(4 * self.marquardt, 0.05)
                )
                return trial, moved
            # The minimum of the parabola through both values and the first slope.
            length *= np.clip(-before / (2 * max(change - before, 1e-300)), 0.1, 0.5)
        return weights, iterates

    def _adapt(self, progress: float, lagging: bool, rough: bool) -> None:
        """Tune the damping and the accuracy. `progress` is the absolute gap over the last one."""
        if lagging and progress > 0.3:  # the proximal term holds the machines back
            self.damping = max(self.damping / 3, 1e-4)
        elif rough:  # the objective is too rough for its model
            self.damping = min(self.damping * 2, 100)
        if progress > 0.7 and (rough or lagging):
            self.tightening = min(self.tightening * 5, 1e11 * self.gap)
        elif progress < 0.3:
            self.tightening = max(self.tightening / 5, 1)

    def advance(
        self, solution: Solution, best_gap: float, cold: bool
    ) -> tuple[Array, list[Iterate]]:
        """Work on whichever holds more of the gap: the machines, the weights, or both."""
        weights, iterates = solution.weights, solution.iterates
        width = solution.objective - solution.dual
        norms = np.maximum(total_norms(self.problems, iterates), 0)
        due_to_weights = (self.weight_set.support(norms) - weights @ norms) / (2 * width)
        progress, self.width = width / self.width, width
        lagging, worse = due_to_weights < 0.2, solution.dual < self.level
        rough = self.stuck or (worse and progress > 0.7 and not self.recentred)
        self._adapt(progress, lagging, rough)
        # The centre moves only to a better dual point, or the weights could chase it in a cycle.
        self.recentred = lagging or self.stuck or not worse
        if self.recentred:
            self.level = solution.dual
            self.centre_on(iterates, weights, min(solution.gap, 10 * best_gap))
        ceiling: float | None = solution.objective
        if due_to_weights < 0.6 or rough:
            iterates, ceiling = self.solve(weights, iterates), None
        if lagging:
            return weights, iterates
        moved, iterates = self.step(weights, iterates, ceiling, cold)
        self.stuck = moved is weights
        return moved, iterates


def descend(
    gram: Gram,
    problems: list[Problem],
    weight_set: WeightSet,
    settings: Settings,
    start: Solution | None = None,
) -> Solution:
    """Minimise over the weights until the certified gap is within the tolerance."""
    descent = Descent(gram, problems, weight_set, settings.tol)
    if start is None:
        weights, gap = weight_set.start(gram.n_kernels), 1.0
    else:
        weights, gap = weight_set.normalise(start.weights), min(max(start.gap, settings.tol), 1.0)
    iterates = descent.start(weights, start)
    descent.centre_on(iterates, weights, gap)
    iterates = descent.solve(weights, iterates)
    best, best_iter = None, 0
    for n_iter in range(1, settings.max_iter + 1):
        solution = certify(problems, iterates, weights, weight_set)
        if best is None or solution.gap < best.gap:
            best, best_iter = solution, n_iter
        settings.report(n_iter, best.gap)
        exhausted = n_iter in (settings.max_iter, best_iter + _PATIENCE)
        if exhausted or not settings.tol < solution.gap < np.inf:
            break
        weights, iterates = descent.advance(solution, best.gap, cold=n_iter == 1 and start is None)
    assert best is not None
    return replace(best, n_iter=n_iter)


def at_fixed_weights(
    gram: Gram, problems: list[Problem], weights: Array, settings: Settings
) -> Solution:
    return descend(gram, problems, Fixed(weights), settings)


# A sparse solution on more kernels than this is sought among a few at a time.
MANY_KERNELS = 100
_N_FIRST, _N_WORST, _N_SPREAD = 64, 28, 24
_ROUND_SHARE = 0.1  # of the gap, which one round may leave; near the end, the gap's square
# A problem of more rows than this is first solved on one row in `_THINNING`.
_THINNING = 6
# The weights of more problems than this are first learned from an eighth, or so many.
_FEW_PROBLEMS = 100


def solve_newton(
    gram: Gram,
    problems: list[Problem],
    weight_set: WeightSet,
    settings: Settings,
    start: Solution | None = None,
) -> Solution:
    """Solve the problems, which share their weights, to the certified gap."""
    if start is not None and start.iterates[0] is None and gram.n_kernels > MANY_KERNELS:
        start = None  # weights alone do not say which kernels to screen
    is_cold = start is None or start.is_guess
    if is_cold and len(problems) > LIMITS.many_problems and not weight_set.fixed:
        start = _on_fewer_problems(gram, problems, weight_set, settings, start)
    n_rows = min(len(problem.rows) for problem in problems)
    if start is None and n_rows > LIMITS.many_rows and not gram.only_multiplies:
        start = _on_fewer_rows(gram, problems, weight_set, settings)
    if weight_set.sparse and gram.n_kernels > MANY_KERNELS and machine_for(gram).screens_kernels:
        return _on_few_kernels(gram, problems, weight_set, settings, start)
    return descend(gram, problems, weight_set, settings, start)


def _on_fewer_problems(
    gram: Gram,
    problems: list[Problem],
    weight_set: WeightSet,
    settings: Settings,
    start: Solution | None,
) -> Solution:
    """Weights to start from, learned on problems that are spread over the total costs."""
    order = np.argsort([problem.cost.sum() for problem in problems], kind="stable")
    count = _FEW_PROBLEMS if len(problems) > 8 * _FEW_PROBLEMS else len(problems) // 8
    some = [problems[k] for k in np.sort(order[evenly_spaced(len(order), count)])]
    start = None if start is None else Solution.guess(start.weights, some)
    rough = Settings(max(settings.tol, 1e-2), settings.max_iter)
    weights = solve_newton(gram, some, weight_set, rough, start).weights
    return replace(Solution.guess(weights, problems), gap=0.05)


def _thinned_rows(problem: Problem) -> Array:
    sides = [np.flatnonzero(problem.sign == sign) for sign in np.unique(problem.sign)]
    return np.sort(np.concatenate([rows[::_THINNING] for rows in sides]))


def _on_fewer_rows(
    gram: Gram, problems: list[Problem], weight_set: WeightSet, settings: Settings
) -> Solution:
    """A warm start. Its C lies between the one of equal noise and the one of equal total loss."""
    kept = [_thinned_rows(problem) for problem in problems]
    if all(np.array_equal(problem.rows, problems[0].rows) for problem in problems):
        # They keep the same rows, and so go on sharing their passes over the kernels.
        firsts = [np.unique(problem.sign, return_index=True)[1] for problem in problems]
        kept = [np.unique(np.concatenate([kept[0], *firsts]))] * len(problems)
    thinned = [
        p.take(rows).times(np.sqrt(_THINNING)) for p, rows in zip(problems, kept, strict=True)
    ]
    tol = max(settings.tol, 1e-3 if problems[0].dense else 1e-2)
    rough = solve_newton(gram, thinned, weight_set, Settings(tol, settings.max_iter))
    iterates = []
    for problem, rows, iterate in zip(problems, kept, rough.iterates, strict=True):
        coef = np.zeros(len(problem.rows))
        coef[rows] = iterate.coef
        iterates.append(replace(iterate, coef=coef))
    return replace(rough, iterates=iterates, gap=0.05)


def _entering(norms: Array, weights: Array) -> Array:
    """The worst violators, and a spread of the others: the worst are often near twins."""
    level = norms[weights > 0].min()
    order = largest(
        np.where(weights > 0, -np.inf, norms), max(np.sum(norms > level), _N_WORST + _N_SPREAD)
    )
    order = order[np.argsort(-norms[order], kind="stable")]
    worst, rest = order[:_N_WORST], order[_N_WORST:]
    return np.concatenate([worst, rest[evenly_spaced(len(rest), _N_SPREAD)]])


def _on_few_kernels(
    gram: Gram,
    problems: list[Problem],
    weight_set: WeightSet,
    settings: Settings,
    start: Solution | None,
) -> Solution:
    """Column generation. One pass over all the kernels certifies a round, and plans the next."""

    def on(kernels: Array, goal: Settings, warm: Solution | None) -> Solution:
        """Their stored copy is freed before the next is made."""
        return descend(gram.select(kernels).for_repeated_use(), problems, weight_set, goal, warm)

    count, n_iter = gram.n_kernels, 0
    if start is None or start.is_guess:
        # A rough machine on a spread of the kernels, or on those guessed, says which to try first.
        active = evenly_spaced(count, _N_FIRST)
        if start is not None and np.count_nonzero(start.weights) < count:
            active = np.flatnonzero(start.weights)
        guess = None if start is None else replace(start, weights=start.weights[active])
        part, start = on(active, Settings(np.inf), guess), None
    while True:
        if start is None:
            weights = np.zeros(count)
            weights[active] = part.weights
            iterates = [
                replace(iterate, norms=gram.take(problem.rows).norms(iterate.coef), state=None)
                for problem, iterate in zip(problems, part.iterates, strict=True)
            ]
            n_iter += part.n_iter
            start = replace(certify(problems, iterates, weights, weight_set), n_iter=n_iter)
            settings.report(n_iter, start.gap)
            if not settings.tol < start.gap < np.inf or n_iter >= settings.max_iter:
                return start
        weights = start.weights
        active = np.union1d(
            np.flatnonzero(weights), _entering(total_norms(problems, start.iterates), weights)
        )
        goal = min(_ROUND_SHARE, _ROUND_SHARE * start.gap, start.gap**2)
        inner = Settings(max(settings.tol / 2, goal), settings.max_iter - n_iter)
        part = on(active, inner, replace(start, weights=weights[active]))
        start = None
