"""The "newton" solver: descent on a few kernels, or a few rows, before all of them."""

from dataclasses import replace

import numpy as np

from .._gram import Gram
from .._utils.arrays import Array, largest, spread
from .._utils.limits import LIMITS
from .certificate import certify, total_norms
from .machines import machine_for
from .newton import descend
from .problem import Problem
from .records import Settings, Solution
from .weight_sets import WeightSet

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
    some = [problems[k] for k in np.sort(order[spread(len(order), count)])]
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
    return np.concatenate([worst, rest[spread(len(rest), _N_SPREAD)]])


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
        active = spread(count, _N_FIRST)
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
