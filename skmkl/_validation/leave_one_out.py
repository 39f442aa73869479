"""The scores that a fit's training rows would get if each were left out, from their spans."""

import numpy as np

from .._fit.result import Fit
from .._solvers.certificate import total_norms
from .._solvers.machines import Machines
from .._solvers.problem import Problem
from .._solvers.records import Solution
from .._solvers.solve import Weighting
from .._solvers.span import weight_response
from .._utils.arrays import Array

_SPAN_ACCURACY = 1e-3  # a difference of two precisions is lost in their errors below this share
_MAX_SHIFT = 30.0  # of log odds or a log mean; a larger one changes no choice
_N_BISECTIONS = 20


def _weight_responses(solution: Solution, weighting: Weighting) -> list[Array]:
    """For each problem, how the kernel weights would follow its coefficients."""
    used, responses = solution.weights != 0, []
    norms = total_norms(solution.problems, solution.iterates)[used]
    learned = weighting.by_margin(len(used))
    for problem, iterate in zip(solution.problems, solution.iterates, strict=True):
        response = np.zeros((0, len(problem.rows)))
        if learned and iterate.parts is not None:
            shares = norms / problem.importance
            weights = solution.weights[used]
            response = weight_response(iterate.parts, weights, shares, weighting.effective_p)
        responses.append(response)
    return responses


def _shifts(
    problem: Problem, coef: Array, spans: Array, scores: Array, shares: Array, points: Array
) -> Array:
    """Return how far each row's score moves when the row loses a share of its weight.

    A span takes the loss of all other rows for quadratic. That is far off for rows at the same
    point: without a point's only positive row, its log odds fall without limit, and one Newton
    step lowers them by about 1. A search would then reward a C that memorises every point. So the
    loss at the row's own point stays exact here, and only that of the other points is quadratic.
    """
    start, rates = problem.prox(scores, 0.0, 0.0)
    point_costs = np.bincount(points, problem.cost)[points] / problem.cost  # in the row's own costs
    precisions = 1 / np.maximum(spans, 1e-300)
    of_other_points = precisions - (point_costs - 1) * rates
    of_other_points = np.maximum(of_other_points, _SPAN_ACCURACY * precisions)
    # The new score balances three pulls, whose sum rises with the shift. Bisection finds its zero.
    step = np.minimum(shares * np.abs(coef) / of_other_points, _MAX_SHIFT) / 2
    shifts = -np.sign(coef) * step
    for _ in range(_N_BISECTIONS):
        change = problem.prox(scores + shifts, 0.0, 0.0)[0] - start
        pull = of_other_points * shifts + shares * coef - (point_costs - shares) * change
        step /= 2
        shifts -= np.sign(pull) * step
    return shifts


def leave_one_out_scores(fit: Fit, draws: Array, scores: Array) -> tuple[Array, bool]:
    """Each problem's score on each merged row, had one of the row's `draws` been left out.

    `scores` are the fit's own. The flag says whether every span was computed on the whole system.
    """
    scores = scores + fit.intercepts[:, None]
    exact, lines = True, iter(scores)
    points = np.unique(fit.sample.training.keys[fit.sample.training.first], return_inverse=True)[1]
    has_repeats = draws.max() > 1 or points.max() + 1 < len(points)
    for solution in fit.solutions:
        problems, iterates, weights = solution.problems, solution.iterates, solution.weights
        spans = [np.zeros(len(problem.rows)) for problem in problems]
        if weights.any():
            responses = _weight_responses(solution, fit.params.weighting)
            spans, whole = Machines(fit.gram, problems).spans(iterates, weights, responses)
            exact = exact and whole
        for problem, iterate, span, line in zip(problems, iterates, spans, lines, strict=False):
            rows, span = problem.rows, np.maximum(span, 0)
            if has_repeats and problem.has_curved_link:
                shares = 1 / draws[rows]
                line[rows] += _shifts(problem, iterate.coef, span, line[rows], shares, points[rows])
                continue
            if has_repeats:
                span *= problem.share_of_shift(iterate.coef, span, 1 / draws[rows])
            line[rows] -= iterate.coef * span
    return scores, exact
