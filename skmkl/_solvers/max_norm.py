"""The least mean loss within a ball, |f| <= radius, by a root search on C around any solver.

C W is the inverse of the ball's multiplier, W being the rows' total weight, and |f| rises with C.
Problems that share their weights each have a ball, and so a C, of their own.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .._gram import Gram
from .certificate import relative_gap
from .problem import Problem
from .records import Settings, Solution
from .weight_sets import WeightSet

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
