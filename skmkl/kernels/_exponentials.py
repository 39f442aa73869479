"""Compiled loops over exp(-gamma * distances), for several gammas at once.

The distances are visited in pieces that stay in the first-level cache, and a width that is a
power of two times the one before it comes from squaring, with no new exponential.
"""

import math

import numpy as np

from .._utils.arrays import Array
from .._utils.compiled import compiled

_PIECE = 1024
# Each squaring doubles the relative error; after this many it is still near 1e-11.
_MAX_SQUARINGS = 10
# Smaller values become 0: their products would be denormal numbers, which are very slow.
_TINY = 1e-60
_TAYLOR = tuple(1 / math.factorial(k) for k in range(12))


@compiled
def _exp(distances: Array, gamma: float, values: Array) -> None:
    """exp(x) = 2^k exp(r) with |r| <= ln(2) / 2. Unlike the C library's, it vectorises."""
    for j in range(len(distances)):
        x = -gamma * distances[j]
        x = x if x > -200.0 else -200.0
        k = np.floor(x * 1.4426950408889634 + 0.5)
        r = x - k * 0.6931471805599453
        c, r2 = _TAYLOR, r * r  # Estrin's scheme: Horner's would be one long dependency chain
        r4 = r2 * r2
        low = c[0] + c[1] * r + r2 * (c[2] + c[3] * r)
        middle = c[4] + c[5] * r + r2 * (c[6] + c[7] * r)
        high = c[8] + c[9] * r + r2 * (c[10] + c[11] * r)
        series = low + r4 * (middle + r4 * high)
        # Adding 2^52 leaves the biased exponent in the low bits.
        bits = np.float64(k + (1023 + 2.0**52)).view(np.int64) << 52
        value = series * np.int64(bits).view(np.float64)
        values[j] = value if value > _TINY else 0.0


@compiled
def _plan(gammas: Array) -> Array:
    """How many squarings lead to each width from the one before; 0 asks for an exponential."""
    squarings = np.zeros(len(gammas), dtype=np.int64)
    spent = 0
    for k in range(1, len(gammas)):
        for count in range(1, min(6, _MAX_SQUARINGS - spent) + 1):
            if abs(gammas[k] - gammas[k - 1] * 2**count) <= 4e-16 * gammas[k]:
                squarings[k] = count
        spent = spent + squarings[k] if squarings[k] else 0
    return squarings


@compiled
def _advance(distances: Array, gamma: float, squarings: int, values: Array) -> None:
    """Turn the previous width's values into this width's."""
    if squarings == 0:
        _exp(distances, gamma, values)
    for _ in range(squarings // 2):
        for j in range(len(distances)):
            value = values[j] * values[j]
            value *= value
            values[j] = value if value > _TINY else 0.0
    if squarings % 2:
        for j in range(len(distances)):
            value = values[j] * values[j]
            values[j] = value if value > _TINY else 0.0


@compiled
def exp_stack(distances: Array, gammas: Array) -> Array:
    flat, plan, values = distances.ravel(), _plan(gammas), np.empty(_PIECE)
    out = np.empty((len(gammas), len(flat)))
    for start in range(0, len(flat), _PIECE):
        piece = flat[start : start + _PIECE]
        for k in range(len(gammas)):
            _advance(piece, gammas[k], plan[k], values)
            target = out[k, start : start + _PIECE]
            for j in range(len(piece)):
                target[j] = values[j]
    return out.reshape((len(gammas), distances.shape[0], distances.shape[1]))


@compiled
def exp_combine(distances: Array, gammas: Array, weights: Array) -> Array:
    flat, plan, values = distances.ravel(), _plan(gammas), np.empty(_PIECE)
    out = np.zeros(len(flat))
    for start in range(0, len(flat), _PIECE):
        piece, target = flat[start : start + _PIECE], out[start : start + _PIECE]
        for k in range(len(gammas)):
            _advance(piece, gammas[k], plan[k], values)
            weight = weights[k]
            for j in range(len(piece)):
                target[j] += weight * values[j]
    return out.reshape(distances.shape)


@compiled
def exp_products(distances: Array, gammas: Array, coef: Array) -> Array:
    n_rows, width = distances.shape
    height = max(1, _PIECE // width)
    plan, values = _plan(gammas), np.empty(height * width)
    out = np.zeros((len(gammas), width))
    for start in range(0, n_rows, height):
        piece = distances[start : start + height].ravel()
        for k in range(len(gammas)):
            _advance(piece, gammas[k], plan[k], values)
            target = out[k]
            for i in range(len(piece) // width):
                factor, row = coef[k, start + i], values[i * width : (i + 1) * width]
                for j in range(width):
                    target[j] += factor * row[j]
    return out
