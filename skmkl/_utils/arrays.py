"""The array type, and small functions of arrays that several layers use."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import LinAlgError, blas, lapack

Array: TypeAlias = NDArray[Any]


def chunks(length: int, size: float) -> list[slice]:
    """Return consecutive slices of at most `size` items that cover `range(length)`."""
    step = max(int(size), 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def aligned_zeros(*shape: int) -> Array:
    """Return zeros that start on a cache line, so that no SIMD load has to read two lines."""
    size = math.prod(shape)
    memory = np.zeros(size + 7)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + size].reshape(shape)


def evenly_spaced(length: int, count: int) -> Array:
    """Return at most `count` evenly spaced positions in `range(length)`."""
    if length <= count:
        return np.arange(length)
    return ((np.arange(count) + 0.5) * (length / count)).astype(np.intp)


def largest(values: Array, count: int) -> Array:
    """Return the positions of the `count` largest values, unsorted.

    Ties go to the first position. `argpartition` breaks them differently on each kind of processor.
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
    """Return where each distinct row first occurs, and each row's index among those."""
    labels: dict[bytes, int] = {}
    which = np.array([labels.setdefault(row.tobytes(), len(labels)) for row in matrix])
    return np.unique(which, return_index=True)[1], which


def offsets(sizes: Array) -> Array:
    """Return where pieces of these sizes start when they lie end to end, and then their total."""
    return np.concatenate([[0], np.cumsum(sizes)])


def quantiles(values: Array, masses: Array, shares: Any) -> Array:
    """Return weighted quantiles: the least of the sorted values whose mass reaches each share."""
    totals = np.cumsum(masses)
    # The margin keeps the rounding of the masses from deciding an exact tie.
    return values[np.searchsorted(totals, np.multiply(shares, totals[-1] * (1 - 1e-12)))]


def distribution(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return the distinct values in order, and the total weight of each."""
    distinct, inverse = np.unique(values, return_inverse=True)
    return distinct, np.bincount(inverse, weights, len(distinct))


_SMALL_MATRIX = 128


def inverse_factor(matrix: Array) -> Array:
    """Return the inverse of a matrix's upper Cholesky factor, in single precision.

    Only the upper triangle is read. Halving the matrix puts the work into matrix products, which
    are twice as quick as LAPACK's routines.
    """
    if len(matrix) <= _SMALL_MATRIX:
        factor, failed = lapack.spotrf(matrix)
        if failed:
            raise LinAlgError("The matrix is singular to float32's precision.")
        return lapack.strtri(factor, overwrite_c=True)[0]
    half = len(matrix) // 2
    top = inverse_factor(matrix[:half, :half])
    corner = blas.strmm(1.0, top, matrix[:half, half:], trans_a=True)
    bottom = inverse_factor(blas.ssyrk(-1.0, corner, 1.0, matrix[half:, half:], trans=True))
    corner = blas.strmm(-1.0, top, corner, overwrite_b=True)
    out = np.zeros(matrix.shape, dtype=np.float32, order="F")
    out[:half, :half] = top
    out[:half, half:] = blas.strmm(1.0, bottom, corner, side=1, overwrite_b=True)
    out[half:, half:] = bottom
    return out
