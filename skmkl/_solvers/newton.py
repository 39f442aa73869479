"""Newton's method on the kernel weights, around warm-started kernel machines."""

from dataclasses import replace

import numpy as np

from .._gram import Gram
from .._utils.arrays import Array
from .certificate import certify, total_norms
from .machines import Machines, machine_for
from .problem import Problem
from .records import Accuracy, Iterate, Settings, Solution
from .weight_sets import Fixed, WeightSet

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
