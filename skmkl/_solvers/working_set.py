"""Which rows SMO should see next, from the objective's slopes above and below each coefficient."""

import numpy as np

from .._utils.arrays import Array
from .._utils.compiled import compiled

_SMALL = 48  # problems of so few rows are one block
_MIN_ROOM, _SPARE = 160, 12


@compiled
def _survey(
    above: Array, below: Array, room: Array, free: Array, starts: Array, paired: bool, out: Array
) -> None:
    for problem in range(len(starts) - 1):
        top, bottom, total, n_free = -np.inf, np.inf, 0.0, 0
        for k in range(starts[problem], starts[problem + 1]):
            top = above[k] if above[k] > top else top
            bottom = below[k] if below[k] < bottom else bottom
            total += above[k] if free[k] else 0.0
            n_free += free[k]
        level = bottom if top < -1e100 else top if bottom > 1e100 else (top + bottom) / 2
        level = 0.0 if not paired else total / n_free if n_free else level
        gap, sensitivity = 0.0, 0.0
        for k in range(starts[problem], starts[problem + 1]):
            above[k] -= level
            below[k] = level - below[k]
            pull = above[k] if above[k] > below[k] else below[k]
            gap += pull * room[k] if pull > 0 else 0.0
            sensitivity += room[k] if free[k] else 0.0
        out[0, problem] = top - bottom if paired else top if top > -bottom else -bottom
        out[1, problem] = gap
        out[2, problem] = sensitivity


def survey(
    above: Array, below: Array, coef: Array, cost: Array, starts: Array, paired: bool
) -> tuple[Array, Array]:
    """Turn the slopes into each row's pull up and down, in place, about the best level.

    `starts` cuts the rows into problems. Returns the free rows, and three figures for each
    problem: the worst violation, what the pulls add to the duality gap to first order, and what a
    unit pull on every free row would add.
    """
    free, figures = above == below, np.empty((3, len(starts) - 1))
    _survey(above, below, np.maximum(cost, np.abs(coef)), free, starts, paired, figures)
    return free, figures


def working_set(free: Array, up: Array, down: Array, limit: int) -> tuple[Array, float]:
    """The free rows and those that pull hardest; and the strongest pull that is left out."""
    if len(free) <= _SMALL:
        return np.arange(len(free)), 0.0
    n_free = n_kept = int(np.count_nonzero(free))
    chosen = free.copy()
    if n_free > 0.75 * limit:
        chosen[:], n_kept = False, 0
    room = min(max(n_free // 2, len(free) // 24, _MIN_ROOM), (limit - n_kept) // 2)
    others = np.flatnonzero(~chosen)
    for pull in (up[others], down[others]):
        count = min(2 * np.count_nonzero(pull > 0) + _SPARE, room)
        chosen[others[np.argsort(-pull, kind="stable")[:count]]] = True
    return np.flatnonzero(chosen), np.maximum(up, down).max(initial=0.0, where=~chosen)
