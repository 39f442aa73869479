"""Sequential minimal optimisation (SMO) on dense blocks of kernel values, compiled.

SMO maximises  linear' a - a' K a / 2 - sum_i psi_i(a_i)  over a box. With an intercept the sum of a
is fixed, so coefficients move in pairs. psi_i has a quadratic term, a kink at 0, and perhaps a
power or an entropy. `grad` is the gradient of all but the last two, whose one-sided slopes are kept
in `rise` and `fall`: a coefficient gains `grad + rise` by going up, and `-(grad + fall)` by going
down. A blocked direction has an infinite offset, so the searches have no branches and vectorise.

`solve_block` solves one problem, and adds Newton steps where SMO crawls. `smo` runs on many blocks
in one call. `survey` measures how far each row is from optimal, so that the caller can choose the
next block.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from .._utils.arrays import Array
from .._utils.compiled import compiled, helper
from .._utils.limits import LIMITS
from .problem import ENTROPY, NO_TERM, Problem, Values

# A search packs each position into the low bits of its value, and takes one integer maximum. That
# limits the rows of a block.
MAX_BLOCK = 2**13
_POSITION = MAX_BLOCK - 1  # the bits that hold a position
_MAGNITUDE = 2**63 - 1  # all the bits of a float64 but its sign
# This slope stands for infinity, in a direction in which a coefficient is at its bound.
_BLOCKED = 1e150
# The Newton steps between two bursts of SMO take about this many operations at most.
_NEWTON_BUDGET = 3e8

Term = tuple[int, float, Array]
"""A loss's `smo_term`, its power and its costs. Where it is None, no code for it is compiled."""


def jittered_cholesky(matrix: Array, diagonal: Values) -> Array:
    """Return the lower Cholesky factor of matrix + diag(diagonal), even if that is nearly singular.

    Rounding can make a kernel matrix slightly indefinite. So a tiny jitter is added to the
    diagonal, and is raised a hundredfold until the factorisation succeeds.
    """
    jitter = 1e-13 * np.abs(matrix.diagonal()).max(initial=1e-280)
    for _ in range(12):
        shifted = matrix.copy()
        shifted.flat[:: len(matrix) + 1] += diagonal + jitter
        # The transpose is the same matrix in LAPACK's order, which saves a copy.
        lower, failed = lapack.dpotrf(shifted.T, lower=True, overwrite_a=True)
        if not failed:
            return lower
        jitter *= 100
    raise FloatingPointError("A kernel matrix is not finite. Scale the features, or lower C.")


def submatrix(matrix: Array, positions: Array) -> Array:
    """Return the rows and columns at ascending positions. If that is all, nothing is copied."""
    if len(positions) == len(matrix):
        return matrix
    return matrix.take(positions, axis=0).take(positions, axis=1)


def solve_block(
    block: Array,
    ridge: Array,
    problem: Problem,
    coef: Array,
    grad: Array,
    tol: float,
    max_bursts: int = 60,
) -> bool:
    """Maximise one problem's dual on a dense kernel block, and tell whether `tol` was reached.

    Bursts of SMO, each of a limited number of steps, alternate with Newton steps. `block` is the
    kernel on the problem's rows, and `ridge` is what the loss and the proximal term add to its
    diagonal. `coef` holds the dual coefficients, and `grad` the gradient of the dual's linear and
    quadratic terms; both are updated in place. `tol` is the largest slope along which the dual may
    still rise.
    """
    starts = np.array([0, len(coef)])
    for _ in range(max_bursts):
        if smo(block.ravel(), starts, ridge, problem, coef, grad, np.array([tol]))[0]:
            return True
        # On a singular block, SMO zigzags along flat directions. Newton steps follow those to a
        # bound.
        budget = _NEWTON_BUDGET
        while budget > 0 and (n_free := _newton_step(block, ridge, problem, coef, grad)):
            # A step costs a factorisation, some passes over the block, and the interpreter's time.
            budget -= n_free**3 + 30 * block.size + 1e6
    return False


def _newton_step(block: Array, ridge: Array, problem: Problem, coef: Array, grad: Array) -> int:
    """Take a Newton step on the dual in the free coefficients, which are those at no bound.

    The arguments are as in `solve_block`: the kernel `block` plus diag(ridge) is the curvature of
    the dual's quadratic terms, and `coef` and their gradient `grad` are updated in place. Return
    the number of free coefficients if a bound cut the step short, so that another step is
    worthwhile; and otherwise 0.
    """
    free = np.flatnonzero(problem.free(coef))
    if not 1 < len(free) <= LIMITS.max_factored_rows:
        return 0
    # The loss's quadratic term is in both the ridge and its curvature, and must count only once.
    diagonal = ridge + problem.curvature(coef) - problem.quadratic
    lower = jittered_cholesky(submatrix(block, free), diagonal[free])
    slope = _slopes(problem, coef, grad)[0][free]
    # The intercept absorbs a slope that all the rows share.
    level = slope.mean() if problem.fit_intercept else 0.0
    step, ones = lapack.dpotrs(lower, np.array([slope - level, np.ones(len(free))]).T, lower=1)[0].T
    if problem.fit_intercept:  # The step must sum to 0. The second line removes the rounding.
        step = step - ones * step.sum() / ones.sum()
        step -= np.abs(step) * step.sum() / max(np.abs(step).sum(), 1e-300)
    direction = np.bincount(free, step, len(coef))
    # `ends` is the next bound that each coefficient meets, or 0 if it meets the kink of
    # epsilon |coef| first. `reach` is the step length at which it gets there.
    ends = np.where(direction > 0, problem.box[1], problem.box[0])
    ends = np.where(problem.epsilon * direction * coef < 0, 0.0, ends)
    reach = np.divide(ends - coef, direction, out=np.full(len(coef), np.inf), where=direction != 0)
    change = block @ direction + ridge * direction
    length = min(1.0, reach.min())
    for _ in range(20):
        trial = np.where(reach <= length, ends, coef + length * direction)
        above, below = _slopes(problem, trial, grad - length * change)
        last_slope = np.where(direction > 0, below, above)[free] - level
        # Accept the step unless it went so far past the maximum that the dual now falls at over
        # half the rate at which it first rose.
        if last_slope @ step >= -0.5 * ((slope - level) @ step):
            coef[:] = trial
            grad -= length * change
            return len(free) if length == reach.min() else 0
        length /= 2
    return 0


def smo(
    blocks: Array, starts: Array, ridge: Array, flat: Problem, coef: Array, grad: Array, tols: Array
) -> Array:
    """Run a limited number of SMO steps on several problems. Return which reached their `tols`.

    `flat` concatenates the problems' rows, and problem k has those from starts[k] to starts[k + 1].
    `blocks` concatenates their flattened kernel matrices. For each row, `coef` has the dual
    coefficient, `grad` the gradient of the dual's linear and quadratic terms, and `ridge` what the
    loss and the proximal term add to the kernel's diagonal. `coef` and `grad` are updated in place.
    """
    sizes = starts[1:] - starts[:-1]
    # These are the distances in `blocks` from each diagonal entry to the next. A block's last one
    # is directly followed by the first of the next block.
    strides = np.repeat(sizes + 1, sizes)
    strides[starts[1:][sizes > 0] - 1] = 1
    terms = _loss_terms(flat)
    # The table has a column for each coefficient. Rows 0 and 1 hold what the loss adds to the
    # gradient just above and just below the coefficient, and row 2 the dual's whole curvature in
    # it. Rows 3 to 5 hold the diagonal of kernel plus ridge, the ridge, and the gradient.
    table = np.empty((6, len(coef)))
    _all_offsets(*terms, coef, table)
    table[3] = np.maximum(blocks[strides.cumsum() - strides] + ridge, 1e-150)
    table[2] += table[3]
    table[4], table[5] = ridge, grad
    # A burst of `max_steps` costs about as much as a factorisation, and takes under a second.
    max_steps = np.minimum(6 * sizes + sizes**2 // 200, 150_000_000 // (sizes + 1)) + 200
    reached = np.empty(len(sizes), dtype=bool)
    _smo(blocks, starts, *terms, bool(flat.fit_intercept), coef, table, tols, max_steps, reached)
    grad[:] = table[5]
    return reached


class Violations(NamedTuple):
    """How far some problems are from optimal. Slopes are taken at each one's best intercept.

    A row violates optimality if moving its coefficient, up or down, would raise the dual.
    """

    up: Array  # for each row, what the dual gains per unit that its coefficient goes up
    down: Array  # the same for going down
    free: Array  # for each row, whether it is at no bound and no kink
    worst: Array  # for each problem, the largest violation of the optimality conditions
    gap: Array  # for each problem, what its violations add to the duality gap, to first order
    sensitivity: Array  # for each problem, what a unit violation on every free row would add


def survey(flat: Problem, starts: Array, coef: Array, grad: Array) -> Violations:
    """Measure the violations of the optimality (KKT) conditions, by row and by problem.

    The caller uses them to stop, or to choose SMO's next working set. `flat` concatenates the
    problems' rows, and `starts` holds each problem's offset in them. `grad` is the gradient of the
    dual's linear and quadratic terms at the dual coefficients `coef`.
    """
    up, down = _slopes(flat, coef, grad)
    free = up == down  # The two slopes differ at a bound or a kink.
    figures = np.empty((3, len(starts) - 1))
    # This is about how far each coefficient could move.
    room = np.maximum(flat.cost, np.abs(coef))
    _survey(up, down, room, free, starts, bool(flat.fit_intercept), figures)
    return Violations(up, down, free, *figures)


def _loss_terms(problem: Problem) -> tuple[Array, Array, float, Term | None]:
    """Return what the compiled loops need of a loss, since they cannot take a `Problem`.

    That is the coefficients' lower and upper bounds, the epsilon of the conjugate's kink at 0, and
    its power or entropy `Term` if it has one.
    """
    term = problem.smo_term, float(problem.parameter), problem.cost
    return *problem.box, float(problem.epsilon), None if problem.smo_term == NO_TERM else term


def _slopes(problem: Problem, coef: Array, grad: Array) -> Array:
    """Return the dual's right and left derivatives in each coefficient, with shape (2, n_rows).

    `grad` is the gradient of the dual's linear and quadratic terms, to which this adds the loss's
    other terms. At an upper bound the right derivative is -_BLOCKED, and at a lower bound the left
    one is +_BLOCKED, so that leaving the bounds never looks like a gain.
    """
    table = np.empty((3, len(coef)))
    _all_offsets(*_loss_terms(problem), coef, table)
    return table[:2] + grad


@compiled
def _survey(
    above: Array, below: Array, room: Array, free: Array, starts: Array, paired: bool, out: Array
) -> None:
    """Compute the fields of `Violations`, for problems whose rows `starts` cuts apart.

    `above` and `below` come in as the dual's slopes on either side of each coefficient. They are
    overwritten by what the dual gains per unit that it goes up, or down. `room` is about how far
    each coefficient could move, and `free` marks those at no bound. With `paired` there is an
    intercept, so coefficients can move only in pairs, one up and one down.

    `out` has a column for each problem. Its rows get the worst violation, the duality gap to first
    order (the gains times their room), and the total room of the free rows.
    """
    for problem in range(len(starts) - 1):
        top, bottom, total, n_free = -np.inf, np.inf, 0.0, 0
        for k in range(starts[problem], starts[problem + 1]):
            top = above[k] if above[k] > top else top
            bottom = below[k] if below[k] < bottom else bottom
            total += above[k] if free[k] else 0.0
            n_free += free[k]
        # `level` estimates the intercept, which is subtracted from every slope. It is the free
        # rows' mean slope. With no free row it is the midpoint of `top` and `bottom`, or just one
        # of them if the other is huge because every coefficient is at a bound on that side.
        level = bottom if top < -1e100 else top if bottom > 1e100 else (top + bottom) / 2
        level = 0.0 if not paired else total / n_free if n_free else level
        gap, sensitivity = 0.0, 0.0
        for k in range(starts[problem], starts[problem + 1]):
            above[k] -= level
            below[k] = level - below[k]
            gain = above[k] if above[k] > below[k] else below[k]
            gap += gain * room[k] if gain > 0 else 0.0
            sensitivity += room[k] if free[k] else 0.0
        out[0, problem] = top - bottom if paired else top if top > -bottom else -bottom
        out[1, problem] = gap
        out[2, problem] = sensitivity


@helper
def _key(value: float, position: int) -> Any:
    """Return an integer that sorts as the value does, with the position in its low bits.

    One integer maximum then finds the largest value's position, in a loop that vectorises. A
    float's bits already sort as it does, but in reverse if it is negative, so those are flipped.
    """
    bits = np.float64(value).view(np.int64)
    return ((bits ^ _MAGNITUDE if bits < 0 else bits) & ~_POSITION) | position


@helper
def _derivatives(curved: Term, k: int, coef: float) -> tuple[float, float]:
    """Return two derivatives of the non-quadratic term that row k's loss subtracts from the dual.

    `curved` holds the term's kind, the loss's power, and the rows' costs. With s = |coef|, the
    term's derivative in s is

        log(s / (cost - s))                       for the logistic loss (ENTROPY)
        (s / (power * cost))^(1 / (power - 1))    for the power hinge
    """
    kind, power, costs = curved
    size, sign, cost = abs(coef), 1.0 if coef > 0 else -1.0, costs[k]
    if kind == ENTROPY:
        return sign * np.log(size / (cost - size)), cost / (size * (cost - size))
    # The floor keeps the second derivative finite at 0, and the cap keeps the slope below 1e100.
    floored = max(size, 1e-30 * cost)
    excess = min(floored / (power * cost), 1e100 ** min(power - 1, 1.0)) ** (1 / (power - 1))
    return sign * excess if size else 0.0, excess / ((power - 1) * floored)


@helper
def _offsets(
    lower: float, upper: float, epsilon: float, curved: Term | None, k: int, coef: float
) -> tuple[float, float, float]:
    """Return what to add to row k's gradient to get the dual's right and left derivatives.

    The gradient covers only the dual's linear and quadratic terms. The offsets `rise` (right) and
    `fall` (left) add the slopes of the others: -epsilon |coef|, and the loss's `curved` power or
    entropy term. At the `lower` or `upper` bound an offset is huge, so that SMO never picks the
    direction that leaves the bounds. The third result is the curved term's second derivative.
    """
    slope, curve = 0.0, 0.0
    if curved is not None:
        slope, curve = _derivatives(curved, k, coef)
    rise = -slope - (epsilon if coef >= 0 else -epsilon) if coef < upper else -_BLOCKED
    fall = -slope - (epsilon if coef > 0 else -epsilon) if coef > lower else _BLOCKED
    return rise, fall, curve if coef != 0 else 0.0


@compiled
def _all_offsets(
    lower: Array, upper: Array, epsilon: float, curved: Term | None, coef: Array, out: Array
) -> None:
    """Write `_offsets` for each dual coefficient k to out[:3, k].

    Rows 0 and 1 get what must be added to the gradient of the dual's linear and quadratic terms, to
    give its right and left derivatives. Row 2 gets the second derivative of the loss's power or
    entropy term, `curved`.
    """
    for k in range(len(coef)):
        out[0, k], out[1, k], out[2, k] = _offsets(lower[k], upper[k], epsilon, curved, k, coef[k])


@helper
def _line_search(
    curved: Term, coef: Array, i: int, j: int, way: float, slope: float, curve: float, room: float
) -> float:
    """Return the SMO step in [0, room] that maximises a dual that is not quadratic.

    `curved` describes the loss's power or entropy term. Coefficient i moves by `way` * step, where
    `way` is 1 or -1. Coefficient j moves by the opposite amount, unless j is negative. `slope` is
    the dual's derivative along that line at step 0, and `curve` is the curvature of its quadratic
    terms. Newton's method, safeguarded by bisection, reduces the `remaining` derivative to 1% of
    `slope`.
    """
    # The curved term only adds curvature, so the quadratic terms' own maximum is an upper limit.
    high = min(room, slope / curve)
    low, step, base = 0.0, 0.0, 0.0
    for attempt in range(80):
        first, extra = _derivatives(curved, i, coef[i] + way * step)
        if j >= 0:
            other, more = _derivatives(curved, j, coef[j] - way * step)
            first, extra = first - other, extra + more
        # `slope` already includes the curved term's at the start, so only its change counts.
        base = first if attempt == 0 else base
        remaining = slope - curve * step - way * (first - base)
        if abs(remaining) <= 0.01 * slope:
            break
        low, high = (step, high) if remaining > 0 else (low, step)
        if low == high:
            break
        step += remaining / (curve + extra)
        # The maximum may be at the bracket's end, which bisection would never reach, so that is
        # tried early. Otherwise bisect if Newton's step leaves the bracket, and at every fourth
        # try.
        if attempt == 1 and remaining > 0 and step >= high:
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
    curved: Term | None,
    paired: bool,
    coef: Array,
    table: Array,
    tols: Array,
    max_steps: Array,
    reached: Array,
) -> None:
    """Run SMO on each problem in turn, and record in `reached` whether it stopped before its limit.

    Each step maximises the dual in the coefficient i whose slope is steepest. With `paired` there
    is an intercept, which fixes the coefficients' sum, so i goes up and a second one, j, goes down.
    A problem stops once no such move has a slope of its `tols`, or after its `max_steps`.

    The problems' rows lie end to end, cut by `starts`, and so do their flattened kernel `blocks`.
    `lower`, `upper`, `epsilon` and `curved` describe the loss, as in `_loss_terms`. `coef` and
    `table` are updated in place. The table has these rows:

        rise, fall    what the loss adds to `grad` just above each coefficient, and just below it
        curves        the dual's whole curvature in each coefficient
        diagonal      the part of it that is constant: the kernel's diagonal plus the ridge
        ridge         what the loss's quadratic term and the proximal term add to that diagonal
        grad          the gradient of the dual's linear and quadratic terms

    Positions i and j are within a problem, and p and q are the same among all the rows.
    """
    corner = 0  # where the problem's block starts
    for problem in range(len(tols)):
        first, tol = starts[problem], tols[problem]
        n = starts[problem + 1] - first
        rise, fall, curves = table[0, first:], table[1, first:], table[2, first:]
        diagonal, ridge, grad = table[3, first:], table[4, first:], table[5, first:]
        reached[problem] = True
        for _ in range(max_steps[problem] if n else 0):
            # Find the coefficient that gains most by rising, and the one that does by falling.
            top, bottom = -_MAGNITUDE, -_MAGNITUDE
            for k in range(n):
                key, other_key = _key(grad[k] + rise[k], k), _key(-grad[k] - fall[k], k)
                top = key if key > top else top
                bottom = other_key if other_key > bottom else bottom
            i, j, way = top & _POSITION, bottom & _POSITION, 1.0
            slope, opposite = grad[i] + rise[i], grad[j] + fall[j]
            if not paired and -opposite > slope:  # A lone coefficient may go down instead.
                i, way, slope = j, -1.0, -opposite
            # A pair's slope adds up two violations, so a lone one counts twice. A NaN stops too.
            if not (slope - opposite if paired else 2 * slope) >= tol:
                break
            row = blocks[corner + i * n :]
            # Pair i with the coefficient whose fall gains most: slope^2 over the pair's curvature.
            if paired:
                best, of_i = 0, curves[i]
                for k in range(n):
                    gain, curve = slope - grad[k] - fall[k], of_i + curves[k] - 2 * row[k]
                    gain = gain if gain > 0 else 0.0
                    key = _key(gain * gain / (curve if curve > 1e-12 * of_i else 1e-12 * of_i), k)
                    best = key if key > best else best
                k = best & _POSITION
                j = k if slope - grad[k] - fall[k] >= tol else j
                slope -= grad[j] + fall[j]
            p, q, other = first + i, first + j, blocks[corner + j * n :]
            # A coefficient may move as far as its bound, or as far as 0 if epsilon makes a kink
            # there.
            end_i = 0.0 if epsilon * coef[p] * way < 0 else upper[p] if way > 0 else lower[p]
            end_j = 0.0 if epsilon * coef[q] > 0 else lower[q]
            room_i, room_j = abs(end_i - coef[p]), abs(end_j - coef[q]) if paired else np.inf
            curve = diagonal[i] + (diagonal[j] - 2 * row[j] if paired else 0.0)
            # Identical rows, or an indefinite kernel, leave a pair no positive curvature.
            curve = curve if curve > 1e-12 * diagonal[i] else 1e-12 * diagonal[i]
            room = room_i if room_i < room_j else room_j
            step = room if room < slope / curve else slope / curve
            if curved is not None:
                step = _line_search(curved, coef, p, q if paired else -1, way, slope, curve, room)
            move_i, move_j = way * step, step if paired else 0.0
            if step < room and coef[p] + move_i == coef[p] and coef[q] - move_j == coef[q]:
                break  # Rounding allows no more.
            coef[p] = end_i if step >= room_i else coef[p] + move_i
            coef[q] = end_j if step >= room_j else coef[q] - move_j
            grad[i] -= move_i * ridge[i]
            grad[j] += move_j * ridge[j]
            rise[i], fall[i], extra = _offsets(lower[p], upper[p], epsilon, curved, p, coef[p])
            rise[j], fall[j], more = _offsets(lower[q], upper[q], epsilon, curved, q, coef[q])
            curves[i], curves[j] = diagonal[i] + extra, diagonal[j] + more
            for k in range(n):
                grad[k] -= move_i * row[k] - move_j * other[k]
        else:  # The steps ran out, or there were no rows.
            reached[problem] = n == 0
        corner += n * n
