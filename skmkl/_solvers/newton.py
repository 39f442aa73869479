"""Newton's method on the kernel weights, around warm-started kernel machines."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .._gram import Gram
from .._utils.arrays import Array
from .certificate import certify, total_norms
from .dual_machine import DualMachine
from .primal_machine import PrimalMachine
from .problem import Problem
from .records import Point, Settings, Solution
from .weight_sets import Fixed, WeightSet

_MAX_TRIALS = 8
# Give up after this many steps that do not lower the gap: rounding has had its say.
_PATIENCE = 25


class Descent:
    """The machines of all the problems that share their weights, moved together."""

    def __init__(
        self, gram: Gram, problems: list[Problem], weight_set: WeightSet, tol: float
    ) -> None:
        machine = PrimalMachine if gram.is_low_rank else DualMachine
        self.machines: list[Any] = [machine(gram, problem) for problem in problems]
        self.gram, self.problems, self.weight_set, self.tol = gram, problems, weight_set, tol
        self.importances = np.array([problem.importance for problem in problems])

    def _each(self, function: Callable[[int], Any]) -> list:
        work = sum(len(problem.rows) ** 2 for problem in self.problems) * self.gram.n_kernels
        return self.gram.resources.in_threads(function, range(len(self.problems)), work)

    def start(self, weights: Array, warm: Solution | None) -> list[Point]:
        return self._each(lambda k: self.machines[k].start(weights, warm and warm.points[k]))

    def centre_on(self, points: list[Point], weights: Array, gap: float, size: float) -> None:
        """Set the proximal terms, and the machines' precision, for the next solves."""
        self.centres = [point.coef for point in points]
        self.ridges = [m.ridge(x, weights, gap) for m, x in zip(self.machines, points, strict=True)]
        self.precision = np.clip(gap / 100, self.tol / 100, 1e-2)
        self.slack = 0.1 * max(gap, self.tol) * size / self.importances.sum()
        if self.weight_set.fixed and isinstance(self.machines[0], DualMachine):
            self.ridges = [0.0] * len(points)
            self.precision, self.slack = min(self.precision, self.tol / 2), 0.0

    def solve(self, weights: Array, points: list[Point]) -> list[Point]:
        def one(k: int) -> Point:
            tol = self.precision * self.problems[k].unit
            proximal = self.centres[k], self.ridges[k]
            return self.machines[k].solve(weights, points[k], *proximal, tol, self.slack)

        return self._each(one)

    def step(
        self, weights: Array, points: list[Point], allowance: float, cold: bool
    ) -> tuple[Array, list[Point]]:
        """One Newton step on the weights, shortened until the objective falls."""

        def curvature(kernels: Array) -> Array:
            def one(k: int) -> Array:
                root = self.machines[k].curvature(points[k], weights, self.ridges[k], kernels)
                return np.sqrt(self.importances[k]) * root

            return np.vstack(self._each(one))

        norms = np.maximum(total_norms(self.problems, points), 0)
        if not norms.any():
            return weights, points
        move = self.weight_set.step(weights, norms, curvature, cold)
        value = self.importances @ [point.value for point in points] + allowance
        length = 1.0
        for _ in range(_MAX_TRIALS):
            trial = self.weight_set.normalise(np.maximum(weights + length * move, 0))
            moved = self.solve(trial, points)
            before = -norms @ (trial - weights) / 2
            after = -total_norms(self.problems, moved) @ (trial - weights) / 2
            change = self.importances @ [point.value for point in moved] - value
            noise = self.importances @ [point.slack for point in points] + 1e-13 * abs(value)
            # Near the optimum values drown in noise before slopes do, so either may vouch.
            if change <= 1e-4 * before or (change <= noise and after <= -0.5 * before):
                return trial, moved
            # The minimum of the parabola through both values and the first slope.
            length *= np.clip(-before / (2 * max(change - before, 1e-300)), 0.1, 0.5)
        return weights, points


def descend(
    gram: Gram,
    problems: list[Problem],
    weight_set: WeightSet,
    settings: Settings,
    start: Solution | None = None,
) -> Solution:
    """Minimise over the weights until the certified gap is within the tolerance."""
    descent = Descent(gram, problems, weight_set, settings.tol)
    weights = (
        weight_set.start(gram.n_kernels) if start is None else weight_set.normalise(start.weights)
    )
    points = descent.start(weights, start)
    gap = 1.0 if start is None else float(np.clip(start.gap, settings.tol, 1))
    size = sum(p.importance * p.cost.sum() * p.unit for p in problems) / 20
    descent.centre_on(points, weights, gap, size if start is None else abs(start.objective))
    points = descent.solve(weights, points)
    best, best_iter = None, 0
    for n_iter in range(1, settings.max_iter + 1):
        solution = certify(problems, points, weights, weight_set)
        if best is None or solution.gap < best.gap:
            best, best_iter = solution, n_iter
        settings.report(n_iter, best.gap)
        gap, size = solution.gap, abs(solution.objective)
        if not settings.tol < gap < np.inf or n_iter in (settings.max_iter, best_iter + _PATIENCE):
            break
        if weight_set.fixed:
            descent.centre_on(points, weights, gap * 0.3 ** (n_iter - best_iter), size)
            descent.precision *= 0.2**n_iter
            points = descent.solve(weights, points)
            continue
        norms = np.maximum(total_norms(problems, points), 0)
        weights_share = (weight_set.support(norms) - weights @ norms) / (
            2 * max(gap * size, 1e-300)
        )
        descent.centre_on(points, weights, min(gap, 10 * best.gap), size)
        if n_iter > best_iter + 2:
            descent.precision *= 0.1
            descent.slack *= 0.1
        if weights_share < 0.8 or n_iter > best_iter:  # the machines themselves lag
            points = descent.solve(weights, points)
            if weights_share < 0.2:
                continue
        weights, points = descent.step(weights, points, 0.0, cold=n_iter == 1 and start is None)
    assert best is not None
    return replace(best, n_iter=n_iter)


def at_fixed_weights(
    gram: Gram, problems: list[Problem], weights: Array, settings: Settings
) -> Solution:
    return descend(gram, problems, Fixed(weights), settings)
