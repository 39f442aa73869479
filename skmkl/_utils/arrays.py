"""The array type, and small functions of arrays that several layers use."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def chunks(length: int, size: float) -> list[slice]:
    """Return consecutive slices of at most `size` items that cover `range(length)`."""
    step = max(int(size), 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def aligned_zeros(*shape: int) -> Array:
    """Return float64 zeros that start on a cache line, so that no SIMD load reads two lines."""
    size = math.prod(shape)
    # A line has 64 bytes, or 8 values, so at most 7 values are skipped to reach the next one.
    memory = np.zeros(size + 7)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + size].reshape(shape)


def evenly_spaced(length: int, count: int) -> Array:
    """Return at most `count` evenly spaced positions in `range(length)`, as a fixed sample."""
    if length <= count:
        return np.arange(length)
    return ((np.arange(count) + 0.5) * (length / count)).astype(np.intp)


def largest(values: Array, count: int) -> Array:
    """Return the positions of the `count` largest values, unsorted.

    Ties go to the earliest positions. `np.argpartition` is not used, because it breaks ties
    differently on each kind of processor.
    """
    if count >= len(values):
        return np.arange(len(values))
    cutoff = -np.partition(-values, count)[count]
    above = np.flatnonzero(values > cutoff)
    return np.r_[above, np.flatnonzero(values == cutoff)[: count - len(above)]]


def p_norm(values: Array, p: float) -> Any:
    """Return the p-norm of non-negative values along the last axis, without overflow."""
    top = values.max(axis=-1)
    if p == np.inf:
        return top
    unit = np.where(top > 0, top, 1.0)
    return top * ((values / unit[..., None]) ** p).sum(axis=-1) ** (1 / p)


def conjugate(p: float) -> float:
    """Return the conjugate exponent q, for which 1/p + 1/q = 1."""
    if p == 1:
        return np.inf
    return 1.0 if p == np.inf else p / (p - 1)


def inner(left: Array, right: Array) -> Array:
    """Return the dot products along the last axis."""
    return np.einsum("...i,...i->...", left, right)


def distinct_rows(matrix: Array) -> tuple[Array, Array]:
    """Find the distinct rows of a matrix, so that work on equal rows can be done once.

    Return `firsts`, the position where each first occurs, and `which`, each row's index among
    those. So `matrix[firsts][which]` is the matrix.
    """
    labels: dict[bytes, int] = {}
    which = np.array([labels.setdefault(row.tobytes(), len(labels)) for row in matrix])
    return np.unique(which, return_index=True)[1], which


def offsets(sizes: Array) -> Array:
    """Return the start of each of some consecutive pieces of these sizes, and then their total."""
    return np.concatenate([[0], np.cumsum(sizes)])


def quantiles(values: Array, weights: Array, shares: Any) -> Array:
    """Return the weighted quantiles at some `shares` between 0 and 1.

    `values` are sorted, and `weights` has one for each. A quantile is the least value at which the
    running sum of the weights reaches that share of their total.
    """
    totals = np.cumsum(weights)
    # The margin keeps the rounding of the weights from deciding an exact tie.
    return values[np.searchsorted(totals, np.multiply(shares, totals[-1] * (1 - 1e-12)))]


def distribution(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return the sorted distinct values and the total weight of each, as input for `quantiles`."""
    distinct, inverse = np.unique(values, return_inverse=True)
    return distinct, np.bincount(inverse, weights, len(distinct))
