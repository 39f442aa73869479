"""Which rows SMO should see next, from the objective's slopes above and below each coefficient."""

import numpy as np

from .._utils.arrays import Array
from .._utils.compiled import compiled

_SMALL = 48  # problems of so few rows are one block
_MIN_ROOM, _SPARE = 160, 12


@compiled
def survey(above: Array, below: Array, coef: Array, cost: Array, paired: bool) -> tuple:
    """Turn the slopes into each row's pull up and down, in place, about the best level.

    Returns the free rows, the worst violation, what the pulls add to the duality gap to first
    order, and what a unit pull on every free row would add.
    """
    free = above == below
    top, bottom, level = above.max(), below.min(), 0.0
    if paired and free.any():
        level = above[free].mean()
    elif paired:
        level = bottom if top < -1e100 else top if bottom > 1e100 else (top + bottom) / 2
    gap, sensitivity = 0.0, 0.0
    for k in range(len(coef)):
        above[k], below[k] = above[k] - level, level - below[k]
        room = max(cost[k], abs(coef[k]))
        gap += max(above[k], below[k], 0.0) * room
        sensitivity += room * free[k]
    return free, top - bottom if paired else max(top, -bottom), gap, sensitivity


@compiled
def _add_strongest(pull: Array, count: int, chosen: Array, skipped: Array) -> None:
    for k in np.argsort(-pull, kind="mergesort"):
        if count > 0 and not skipped[k]:
            chosen[k], count = True, count - 1


@compiled
def working_set(free: Array, up: Array, down: Array, limit: int) -> tuple[Array, float]:
    """The free rows and those that pull hardest; and the strongest pull that is left out."""
    n_free = free.sum()
    kept = free if n_free <= 0.75 * limit else np.zeros_like(free)
    room = min(max(n_free // 2, len(free) // 24, _MIN_ROOM), (limit - kept.sum()) // 2)
    chosen = kept | (len(free) <= _SMALL)
    for pull in (up, down):
        _add_strongest(pull, min(2 * ((pull > 0) & ~kept).sum() + _SPARE, room), chosen, kept)
    outside = 0.0
    for k in range(len(free)):
        outside = outside if chosen[k] else max(outside, up[k], down[k])
    return np.flatnonzero(chosen), outside
