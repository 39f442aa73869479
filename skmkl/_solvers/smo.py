"""Sequential minimal optimisation on a dense block, compiled.

It maximises  linear' a - a' K a / 2 - sum_i psi_i(a_i)  over a box, with or without a fixed sum.
psi_i holds a quadratic term, a kink at 0 and, if `curved`, a power or an entropy. `grad` is the
gradient of all but the last two, whose one-sided slopes are kept in `rise` and `fall`: a
coefficient gains `grad + rise` by going up, and `-(grad + fall)` by going down. A blocked
direction has an infinite offset, so the searches have no branches and vectorise.
Where `curved` is None, the code for those terms is not even compiled.

Which rows SMO should see next, from the objective's slopes above and below each coefficient.
"""

from typing import Any

import numpy as np

from .._utils.arrays import Array
from .._utils.compiled import compiled, helper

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


LINEAR, POWER, ENTROPY = 0, 1, 2
# A search packs each position into the low bits of its value, and takes one integer maximum.
MAX_BLOCK = 2**13
_POSITION = MAX_BLOCK - 1
_MAGNITUDE = 2**63 - 1
_BLOCKED = 1e150


@helper
def _key(value: float, position: int) -> Any:
    """An integer that sorts as the value does."""
    bits = np.float64(value).view(np.int64)
    return ((bits ^ _MAGNITUDE if bits < 0 else bits) & ~_POSITION) | position


@helper
def _derivatives(curved: tuple, k: int, coef: float) -> tuple[float, float]:
    """The first two derivatives of the power or entropy term."""
    kind, power, costs = curved
    size, sign, cost = abs(coef), 1.0 if coef > 0 else -1.0, costs[k]
    if kind == ENTROPY:
        return sign * np.log(size / (cost - size)), cost / (size * (cost - size))
    floored = max(size, 1e-30 * cost)
    excess = min(floored / (power * cost), 1e100 ** min(power - 1, 1.0)) ** (1 / (power - 1))
    return sign * excess if size else 0.0, excess / ((power - 1) * floored)


@helper
def _offsets(
    lower: float, upper: float, epsilon: float, curved: tuple | None, k: int, coef: float
) -> tuple[float, float, float]:
    """One coefficient's rise, fall and extra curvature."""
    slope, curve = 0.0, 0.0
    if curved is not None:
        slope, curve = _derivatives(curved, k, coef)
    rise = -slope - (epsilon if coef >= 0 else -epsilon) if coef < upper else -_BLOCKED
    fall = -slope - (epsilon if coef > 0 else -epsilon) if coef > lower else _BLOCKED
    return rise, fall, curve if coef != 0 else 0.0


@compiled
def _all_offsets(
    lower: Array, upper: Array, epsilon: float, curved: tuple | None, coef: Array, out: Array
) -> None:
    for k in range(len(coef)):
        out[0, k], out[1, k], out[2, k] = _offsets(lower[k], upper[k], epsilon, curved, k, coef[k])


def _table(shape: tuple, coef: Array) -> Array:
    """Every coefficient's rise, fall and extra curvature."""
    out = np.empty((3, len(coef)))
    _all_offsets(*shape, coef, out)
    return out


def slopes(shape: tuple, coef: Array, grad: Array) -> Array:
    """The objective's slope just above, and just below, each coefficient."""
    return _table(shape, coef)[:2] + grad


def curvatures(shape: tuple, coef: Array) -> Array:
    """The second derivative of each power or entropy term."""
    return _table(shape, coef)[2]


@helper
def _line_search(
    curved: tuple, coef: Array, i: int, j: int, way: float, slope: float, curve: float, room: float
) -> float:
    """The best step in [0, room] when a_i moves by `way`, and a_j (if j >= 0) against it."""
    high = min(room, slope / curve)
    low, step, base = 0.0, 0.0, 0.0
    for attempt in range(80):
        pull, extra = _derivatives(curved, i, coef[i] + way * step)
        if j >= 0:
            other, more = _derivatives(curved, j, coef[j] - way * step)
            pull, extra = pull - other, extra + more
        base = pull if attempt == 0 else base
        left = slope - curve * step - way * (pull - base)
        if abs(left) <= 0.01 * slope:
            break
        low, high = (step, high) if left > 0 else (low, step)
        if low == high:
            break
        step += left / (curve + extra)
        if attempt == 1 and left > 0 and step >= high:
            step = high * (1 - 1e-15) if curved[0] == ENTROPY and high == room else high
        elif not low < step < high or attempt % 4 == 3:
            step = (low + high) / 2
    return step


@compiled
def _smo(
    blocks: Array,
    starts: Array,
    lower: Array,
    upper: Array,
    epsilon: float,
    curved: tuple | None,
    paired: bool,
    coef: Array,
    table: Array,
    tols: Array,
    max_steps: Array,
    reached: Array,
) -> None:
    """Positions i and j are within a problem, and p and q among all the rows."""
    corner = 0
    for problem in range(len(tols)):
        first, tol = starts[problem], tols[problem]
        n = starts[problem + 1] - first
        rise, fall, curves = table[0, first:], table[1, first:], table[2, first:]
        diagonal, ridge, grad = table[3, first:], table[4, first:], table[5, first:]
        reached[problem] = True
        for _ in range(max_steps[problem] if n else 0):
            top, bottom = -_MAGNITUDE, -_MAGNITUDE
            for k in range(n):
                key, other_key = _key(grad[k] + rise[k], k), _key(-grad[k] - fall[k], k)
                top = key if key > top else top
                bottom = other_key if other_key > bottom else bottom
            i, j, way = top & _POSITION, bottom & _POSITION, 1.0
            slope, opposite = grad[i] + rise[i], grad[j] + fall[j]
            if not paired and -opposite > slope:
                i, way, slope = j, -1.0, -opposite
            if not (slope - opposite if paired else 2 * slope) >= tol:
                break
            row = blocks[corner + i * n :]
            if paired:  # the coefficient whose fall gains most beside this rise, to second order
                best, own = 0, curves[i]
                for k in range(n):
                    pull, curve = slope - grad[k] - fall[k], own + curves[k] - 2 * row[k]
                    pull = pull if pull > 0 else 0.0
                    key = _key(pull * pull / (curve if curve > 1e-12 * own else 1e-12 * own), k)
                    best = key if key > best else best
                k = best & _POSITION
                j = k if slope - grad[k] - fall[k] >= tol else j
                slope -= grad[j] + fall[j]
            p, q, other = first + i, first + j, blocks[corner + j * n :]
            # Where each coefficient next meets a bound or the kink.
            end_i = 0.0 if epsilon * coef[p] * way < 0 else upper[p] if way > 0 else lower[p]
            end_j = 0.0 if epsilon * coef[q] > 0 else lower[q]
            room_i, room_j = abs(end_i - coef[p]), abs(end_j - coef[q]) if paired else np.inf
            curve = diagonal[i] + (diagonal[j] - 2 * row[j] if paired else 0.0)
            curve = curve if curve > 1e-12 * diagonal[i] else 1e-12 * diagonal[i]
            room = room_i if room_i < room_j else room_j
            step = room if room < slope / curve else slope / curve
            if curved is not None:
                step = _line_search(curved, coef, p, q if paired else -1, way, slope, curve, room)
            move_i, move_j = way * step, step if paired else 0.0
            if step < room and coef[p] + move_i == coef[p] and coef[q] - move_j == coef[q]:
                break  # rounding allows no more
            coef[p] = end_i if step >= room_i else coef[p] + move_i
            coef[q] = end_j if step >= room_j else coef[q] - move_j
            grad[i] -= move_i * ridge[i]
            grad[j] += move_j * ridge[j]
            rise[i], fall[i], extra = _offsets(lower[p], upper[p], epsilon, curved, p, coef[p])
            rise[j], fall[j], more = _offsets(lower[q], upper[q], epsilon, curved, q, coef[q])
            curves[i], curves[j] = diagonal[i] + extra, diagonal[j] + more
            for k in range(n):
                grad[k] -= move_i * row[k] - move_j * other[k]
        else:
            reached[problem] = n == 0
        corner += n * n


def smo(
    blocks: Array,
    starts: Array,
    ridge: Array,
    shape: tuple,
    paired: bool,
    coef: Array,
    grad: Array,
    tols: Array,
    max_steps: Array,
) -> Array:
    """Improve `coef` and update `grad` in place; say where no slope above the tolerance is left.

    `starts` cuts the rows into problems, whose square `blocks` lie end to end, flattened.
    """
    sizes, table = starts[1:] - starts[:-1], np.empty((6, len(coef)))
    steps = np.repeat(sizes + 1, sizes)  # from each diagonal entry to the next
    steps[starts[1:][sizes > 0] - 1] = 1
    table[3] = np.maximum(blocks[steps.cumsum() - steps] + ridge, 1e-150)
    table[4], table[5] = ridge, grad
    _all_offsets(*shape, coef, table)
    table[2] += table[3]
    reached = np.empty(len(sizes), dtype=bool)
    _smo(blocks, starts, *shape, bool(paired), coef, table, tols, max_steps, reached)
    grad[:] = table[5]
    return reached
