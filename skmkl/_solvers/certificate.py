"""The duality gap of any feasible primal and dual pair. Every solver is judged by it."""

from collections.abc import Sequence

import numpy as np

from .._utils.arrays import Array
from .problem import Problem
from .records import Point, Solution
from .weight_sets import WeightSet


def relative_gap(primal: float, dual: float, rounding: float) -> float:
    """(primal - dual) / max(|primal|, |dual|); 0 if they differ by rounding alone."""
    if not np.isfinite(primal - dual):
        return np.inf
    return 0.0 if primal - dual <= rounding else (primal - dual) / max(abs(primal), abs(dual))


def total_norms(problems: Sequence[Problem], points: Sequence[Point]) -> Array:
    """s_m, summed over the problems: minus twice the objective's gradient in the weights."""
    first, *rest = (p.importance * x.norms for p, x in zip(problems, points, strict=True))
    return sum(rest, first)


def certify(
    problems: list[Problem], points: list[Point], weights: Array, weight_set: WeightSet
) -> Solution:
    """The primal value at the best intercepts, against gain(a) - sup_theta theta's / 2."""
    primal = gain = size = 0.0
    intercepts = []
    for problem, point in zip(problems, points, strict=True):
        intercept = problem.best_intercept(point.scores)
        loss = problem.loss(point.scores + intercept) + problem.total * intercept
        primal += problem.importance * (point.penalty + loss)
        gain += problem.importance * problem.gain(point.coef)
        size += problem.importance * (np.abs(point.coef) @ np.abs(problem.target) + abs(loss))
        intercepts.append(intercept)
    dual = gain - weight_set.support(np.maximum(total_norms(problems, points), 0)) / 2
    gap = relative_gap(primal, dual, 1e-15 * size + 1e-25)
    return Solution(weights, points, intercepts, float(primal), float(dual), float(gap), problems)


def point_at(
    products: Array, weights: Array, coef: Array, value: float = 0.0, slack: float = 0.0
) -> Point:
    """The point whose primal function is K_theta a, from the products K_m a."""
    norms, used = products @ coef, weights != 0
    parts = weights[used, None] * products[used]
    return Point(coef, parts.sum(axis=0), weights @ norms / 2, norms, parts, value, slack, products)
