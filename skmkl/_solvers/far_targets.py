"""Targets so far from the others that their loss would swamp the gap and every tolerance.

Under the epsilon-insensitive loss, a row whose coefficient is at its bound pulls with the same
force however far its target is. So the target is brought nearer. If the row is still at its
bound, the solution is that of the given problem, whose primal and dual values are both greater by
the loss that was cut off.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .problem import Problem
from .records import Solution

_FIRST_REACH, _GROWTH = 3.0, 30.0  # beyond the central 90% of the targets, in units of its range


def with_nearer_targets(
    solve: Callable[[list[Problem], Solution | None], Solution],
    problem: Problem,
    start: Solution | None,
) -> Solution:
    """The gap is relative to the objective without the loss that was cut off, and so stricter."""
    low, high = np.quantile(problem.target, [0.05, 0.95])
    reach = _FIRST_REACH * (high - low + 2 * problem.epsilon) or np.inf
    while True:
        near = replace(problem, target=np.clip(problem.target, low - reach, high + reach))
        cut = problem.target - near.target
        if not cut.any():
            return solve([problem], start)
        start = solve([near], start)
        if (start.iterates[0].coef * np.sign(cut) >= (1 - 1e-12) * problem.cost)[cut != 0].all():
            lost, pulled = problem.cost @ np.abs(cut), start.iterates[0].coef @ cut
            objective, dual = start.objective + float(lost), start.dual + float(pulled)
            return replace(start, objective=objective, dual=dual, problems=[problem])
        reach *= _GROWTH
