"""The duality gap of any feasible primal and dual pair. Every solver is judged by it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .._utils.arrays import Array
from .problem import Problem
from .records import Iterate, Solution
from .weight_sets import WeightSet


def relative_gap(primal: float, dual: float, rounding: float) -> float:
    """(primal - dual) / max(|primal|, |dual|); 0 if they differ by rounding alone."""
    if not np.isfinite(primal - dual):
        return np.inf
    return 0.0 if primal - dual <= rounding else (primal - dual) / max(abs(primal), abs(dual))


def total_norms(problems: Sequence[Problem], iterates: Sequence[Iterate]) -> Array:
    """s_m, summed over the problems: minus twice the objective's gradient in the weights."""
    first, *rest = (p.importance * x.norms for p, x in zip(problems, iterates, strict=True))
    return sum(rest, first)


def certify(
    problems: list[Problem], iterates: list[Iterate], weights: Array, weight_set: WeightSet
) -> Solution:
    """The primal value at the best intercepts, against g(a) - sup_theta theta's / 2."""
    primal = dual_value = size = 0.0
    intercepts = []
    for problem, iterate in zip(problems, iterates, strict=True):
        intercept = problem.best_intercept(iterate.scores)
        loss = problem.loss(iterate.scores + intercept) + problem.total * intercept
        primal += problem.importance * (iterate.penalty + loss)
        dual_value += problem.importance * problem.dual_value(iterate.coef)
        size += problem.importance * (np.abs(iterate.coef) @ np.abs(problem.target) + abs(loss))
        intercepts.append(intercept)
    dual = dual_value - weight_set.support(np.maximum(total_norms(problems, iterates), 0)) / 2
    gap = relative_gap(primal, dual, 1e-15 * size + 1e-25)
    return Solution(weights, iterates, intercepts, float(primal), float(dual), float(gap), problems)


def over_more_kernels(solution: Solution, support: float) -> Solution:
    """The certificate at p = 1 over a larger set of kernels, none with a'Ka above `support`."""
    known = total_norms(solution.problems, solution.iterates).max(initial=0)
    dual = solution.dual - max(support - known, 0) / 2
    return replace(solution, dual=dual, gap=relative_gap(solution.objective, dual, 0))
