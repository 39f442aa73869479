"""Sequential minimal optimisation on a dense block, compiled.

It maximises  linear' a - a' K a / 2 - sum_i psi_i(a_i)  over a box, with or without a fixed sum.
psi_i holds a quadratic term, a kink at 0 and, by `kind`, a power or an entropy. `grad` is the
gradient of all but the last two, whose one-sided slopes are kept in `rise` and `fall`: a
coefficient gains `grad + rise` by going up, and `-(grad + fall)` by going down. A blocked
direction has an infinite offset, so the searches have no branches and vectorise.
"""

from typing import Any

import numpy as np

from .._utils.arrays import Array
from .._utils.compiled import compiled

LINEAR, POWER, ENTROPY = 0, 1, 2
# A search packs each position into the low bits of its value, and takes one integer maximum.
MAX_BLOCK = 2**13
_POSITION = MAX_BLOCK - 1
_MAGNITUDE = 2**63 - 1
_BLOCKED = 1e150


@compiled
def _key(value: float, position: int) -> Any:
    """An integer that sorts as the value does."""
    bits = np.float64(value).view(np.int64)
    return ((bits ^ _MAGNITUDE if bits < 0 else bits) & ~_POSITION) | position


@compiled
def _derivatives(kind: int, power: float, cost: float, coef: float) -> tuple[float, float]:
    """The first two derivatives of the power or entropy term."""
    if kind == LINEAR:
        return 0.0, 0.0
    size, sign = abs(coef), 1.0 if coef > 0 else -1.0
    if kind == ENTROPY:
        return sign * np.log(size / (cost - size)), cost / (size * (cost - size))
    floored = max(size, 1e-30 * cost)
    excess = min(floored / (power * cost), 1e100 ** min(power - 1, 1.0)) ** (1 / (power - 1))
    return sign * excess if size else 0.0, excess / ((power - 1) * floored)


@compiled
def _offsets(shape: tuple, k: int, coef: float) -> tuple[float, float, float]:
    """One coefficient's rise, fall and extra curvature."""
    lower, upper, cost, epsilon, kind, power = shape
    slope, curve = _derivatives(kind, power, cost[k], coef)
    rise = -slope - (epsilon if coef >= 0 else -epsilon) if coef < upper[k] else -_BLOCKED
    fall = -slope - (epsilon if coef > 0 else -epsilon) if coef > lower[k] else _BLOCKED
    return rise, fall, curve if coef else 0.0


@compiled
def _stop(shape: tuple, k: int, coef: float, direction: float) -> float:
    """Where a coefficient next meets a bound or the kink."""
    lower, upper, _, epsilon, _, _ = shape
    if epsilon > 0 and coef * direction < 0:
        return 0.0
    return upper[k] if direction > 0 else lower[k]


@compiled
def slopes(shape: tuple, coef: Array, grad: Array) -> tuple[Array, Array]:
    """The objective's slope just above, and just below, each coefficient."""
    above, below = np.empty(len(coef)), np.empty(len(coef))
    for k in range(len(coef)):
        rise, fall, _ = _offsets(shape, k, coef[k])
        above[k], below[k] = grad[k] + rise, grad[k] + fall
    return above, below


@compiled
def curvatures(shape: tuple, coef: Array) -> Array:
    """The second derivative of each power or entropy term."""
    _, _, cost, _, kind, power = shape
    out = np.empty(len(coef))
    for k in range(len(coef)):
        out[k] = _derivatives(kind, power, cost[k], coef[k])[1]
    return out


@compiled
def _line_search(
    shape: tuple, coef: Array, i: int, j: int, way: float, slope: float, curve: float, room: float
) -> float:
    """The best step in [0, room] when a_i moves by `way`, and a_j (if j >= 0) against it."""
    _, _, cost, _, kind, power = shape
    high = min(room, slope / curve)
    if kind == LINEAR:
        return high
    low, step, base = 0.0, 0.0, 0.0
    for attempt in range(80):
        pull, extra = _derivatives(kind, power, cost[i], coef[i] + way * step)
        if j >= 0:
            other, more = _derivatives(kind, power, cost[j], coef[j] - way * step)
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
            step = high * (1 - 1e-15) if kind == ENTROPY and high == room else high
        elif not low < step < high or attempt % 4 == 3:
            step = (low + high) / 2
    return step


@compiled
def _best(grad: Array, offsets: Array, sign: float) -> int:
    best = -_MAGNITUDE
    for k in range(len(grad)):
        best = max(best, _key(sign * (grad[k] + offsets[k]), k))
    return best & _POSITION


@compiled
def _partner(grad: Array, fall: Array, row: Array, curves: Array, top: float, own: float) -> int:
    """The coefficient whose fall gains most beside the chosen rise, to second order."""
    best: Any = 0
    for k in range(len(grad)):
        slope, curve = top - grad[k] - fall[k], own + curves[k] - 2 * row[k]
        slope = slope if slope > 0 else 0.0
        gain = slope * slope / (curve if curve > 1e-12 * own else 1e-12 * own)
        best = max(best, (np.float64(gain).view(np.int64) & ~_POSITION) | k)
    return best & _POSITION


@compiled
def smo(
    gram: Array,
    ridge: Array,
    shape: tuple,
    paired: bool,
    coef: Array,
    grad: Array,
    tol: float,
    max_steps: int,
) -> bool:
    """Improve `coef` and update `grad` in place; say whether no slope above `tol` is left."""
    n = len(coef)
    rise, fall, curves, diagonal = np.empty(n), np.empty(n), np.empty(n), np.empty(n)
    for k in range(n):
        diagonal[k] = max(gram[k, k] + ridge[k], 1e-150)
        rise[k], fall[k], extra = _offsets(shape, k, coef[k])
        curves[k] = diagonal[k] + extra
    for _ in range(max_steps):
        i, j, way = _best(grad, rise, 1.0), -1, 1.0
        slope = grad[i] + rise[i]
        if not paired:
            k = _best(grad, fall, -1.0)
            if -(grad[k] + fall[k]) > slope:
                i, way, slope = k, -1.0, -(grad[k] + fall[k])
            if not slope >= tol / 2:
                return True
        else:
            j = _partner(grad, fall, gram[i], curves, slope, curves[i])
            if not slope - grad[j] - fall[j] >= tol:  # only then can the largest slope be small
                j = _best(grad, fall, -1.0)
                if not slope - grad[j] - fall[j] >= tol:
                    return True
            slope -= grad[j] + fall[j]
        end_i, end_j = _stop(shape, i, coef[i], way), _stop(shape, j, coef[j], -way)
        room_i, room_j = abs(end_i - coef[i]), abs(end_j - coef[j]) if paired else np.inf
        curve = diagonal[i] + (diagonal[j] - 2 * gram[i, j] if paired else 0.0)
        curve = max(curve, 1e-12 * diagonal[i])
        step = _line_search(shape, coef, i, j, way, slope, curve, min(room_i, room_j))
        if (
            coef[i] + way * step == coef[i]
            and step < room_i
            and (not paired or coef[j] - step == coef[j])
        ):
            return True  # rounding allows no more
        coef[i] = end_i if step >= room_i else coef[i] + way * step
        grad[i] -= way * step * ridge[i]
        rise[i], fall[i], extra = _offsets(shape, i, coef[i])
        curves[i] = diagonal[i] + extra
        row = gram[i]
        if paired:
            coef[j] = end_j if step >= room_j else coef[j] - step
            grad[j] += step * ridge[j]
            rise[j], fall[j], extra = _offsets(shape, j, coef[j])
            curves[j] = diagonal[j] + extra
            other = gram[j]
            for k in range(n):
                grad[k] -= step * (row[k] - other[k])
        else:
            for k in range(n):
                grad[k] -= way * step * row[k]
    return False


@compiled
def smo_on_each(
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
    """`smo` on problems that lie end to end, as their square `blocks` do."""
    lower, upper, cost, epsilon, kind, power = shape
    reached, corner = np.ones(len(tols), np.bool_), 0
    for k in range(len(tols)):
        a, b = starts[k], starts[k + 1]
        if b > a:
            gram = blocks[corner : corner + (b - a) ** 2].reshape(b - a, b - a)
            own = lower[a:b], upper[a:b], cost[a:b], epsilon, kind, power
            reached[k] = smo(
                gram, ridge[a:b], own, paired, coef[a:b], grad[a:b], tols[k], max_steps[k]
            )
            corner += (b - a) ** 2
    return reached
