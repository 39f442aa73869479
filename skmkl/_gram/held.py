"""Matrices that are held in low precision for many products.

Such a product takes as long as reading the matrix from memory. So the values are small, each is
read once for all the vectors, and the compiled loops read four distant places at a time, which
is about 1.4 times as quick as one.

`StoredFeatures` is a tall matrix, and a `Sketch` is one from which to precondition. The last
functions serve a block diagonal matrix.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from .._utils.arrays import Array, chunks, inner
from .._utils.compiled import compiled
from .._utils.limits import LIMITS
from .._utils.threads import in_threads, sum_in_threads


def in_precision(dtype: DTypeLike, multiply: Callable[[Array], Array], vectors: Array) -> Array:
    """Return multiply(vectors) in float64, with that linear map run in the precision `dtype`.

    To stay within the narrow range of float32, each row of `vectors` is divided by its largest
    absolute entry, and its result is multiplied by that again. `multiply` must return an array of
    shape (..., vectors, n).
    """
    sizes = np.abs(vectors).max(axis=1, keepdims=True, initial=1e-300)
    return sizes * multiply((vectors / sizes).astype(dtype))


# For up to this many vectors, the compiled loops are up to twice as quick as BLAS. They also read
# integers as they are, which BLAS would first have to convert.
_FEW_VECTORS = 8
# `_add_rmatvec` moves its sums to float64 after this many steps, so that long ones stay precise.
_STEPS_IN_LOW_PRECISION = 64


class StoredFeatures:
    """A matrix F of shape (n_rows, rank), held in a `dtype` that may be as small as int16.

    Each chunk of rows is stored as `values` = F / `units`. Floats have the same units in every
    chunk, which are 1 unless the caller sets them. Integers have a unit for each chunk and feature,
    which makes the values fill their range.
    """

    def __init__(self, n_rows: int, rank: int, dtype: DTypeLike) -> None:
        self.values = np.empty((n_rows, rank), dtype)
        self.is_rounded = self.values.dtype.kind == "i"
        height = LIMITS.values_per_product / max(rank, 1)
        self.chunks = chunks(n_rows, LIMITS.feature_chunk_rows if self.is_rounded else height)
        self.units = np.ones((len(self.chunks), rank))
        self.work = self.values.size / 10

    def store(self, start: int, features: Array) -> None:
        """Set F[start : start + len(features)]. `start` is a multiple of `feature_chunk_rows`."""
        target, height = self.values[start : start + len(features)], LIMITS.feature_chunk_rows
        if not self.is_rounded:
            np.divide(features, self.units[0].astype(features.dtype), out=target)
            return
        for k, rows in enumerate(chunks(len(features), height), start // height):
            largest = np.abs(features[rows]).max(axis=0, initial=1e-30)
            self.units[k] = largest / np.iinfo(target.dtype).max
            target[rows] = np.rint(features[rows] / self.units[k].astype(features.dtype))

    def matvec(self, vectors: Array) -> Array:
        """Return vectors @ F.T, computed in the vectors' precision."""

        def of_chunk(k: int) -> Array:
            scaled = (vectors * self.units[k]).astype(vectors.dtype)
            values = self.values[self.chunks[k]]
            if len(vectors) > _FEW_VECTORS or values.dtype == np.float64:
                return scaled @ values.T.astype(vectors.dtype, copy=False)
            return _write_matvec(scaled, values, np.empty((len(scaled), len(values)), scaled.dtype))

        return np.hstack(in_threads(of_chunk, range(len(self.chunks)), self.work * len(vectors)))

    def rmatvec(self, vectors: Array) -> Array:
        """Return vectors @ F in float64. The rows are multiplied in the vectors' precision."""

        def of_chunk(k: int) -> Array:
            factors, values = vectors[:, self.chunks[k]], self.values[self.chunks[k]]
            if len(vectors) > _FEW_VECTORS or values.dtype == np.float64:
                return factors @ values.astype(vectors.dtype, copy=False) * self.units[k]
            out = np.zeros((len(vectors), values.shape[1]))
            _add_rmatvec(factors.copy(), values, np.zeros(out.shape, vectors.dtype), out)
            return out * self.units[k]

        return sum_in_threads(of_chunk, range(len(self.chunks)), self.work * len(vectors))


@compiled
def _add_rmatvec(vectors: Array, matrix: Array, sums: Array, out: Array) -> None:
    """Add vectors @ matrix to `out`. `sums` is scratch space of zeros in the vectors' precision."""
    quarter = len(matrix) // 4
    for a in range(quarter):
        b, c, d = a + quarter, a + 2 * quarter, a + 3 * quarter
        r0, r1, r2, r3 = matrix[a], matrix[b], matrix[c], matrix[d]
        for k in range(len(out)):
            total, x = sums[k], vectors[k]
            x0, x1, x2, x3 = x[a], x[b], x[c], x[d]
            for j in range(len(total)):
                total[j] += x0 * r0[j] + x1 * r1[j] + x2 * r2[j] + x3 * r3[j]
            if (quarter - 1 - a) % _STEPS_IN_LOW_PRECISION == 0:
                for j in range(len(total)):
                    out[k, j] += total[j]
                    total[j] = 0
    for i in range(4 * quarter, len(matrix)):
        for k in range(len(out)):
            for j in range(out.shape[1]):
                out[k, j] += vectors[k, i] * matrix[i, j]


@compiled
def _write_matvec(vectors: Array, matrix: Array, out: Array) -> Array:
    """Write vectors @ matrix.T to `out`, and return it."""
    quarter, last = (len(matrix) + 3) // 4, len(matrix) - 1
    for a in range(quarter):
        b, c, d = min(a + quarter, last), min(a + 2 * quarter, last), min(a + 3 * quarter, last)
        r0, r1, r2, r3 = matrix[a], matrix[b], matrix[c], matrix[d]
        for k in range(len(out)):
            x = vectors[k]
            t0 = t1 = t2 = t3 = out.dtype.type(0)
            for j in range(len(x)):
                t0 += x[j] * r0[j]
                t1 += x[j] * r1[j]
                t2 += x[j] * r2[j]
                t3 += x[j] * r3[j]
            out[k, a], out[k, b], out[k, c], out[k, d] = t0, t1, t2, t3
    return out


# Woodbury's identity cancels F' W F against the identity, so float32 will do for it only while its
# trace is below this.
_LARGEST_SINGLE_TRACE = 2e6


class Sketch(StoredFeatures):
    """A kernel's approximation F F' + diag(residual), from which a solver makes a preconditioner.

    `residual` is what F F' misses of the kernel's `diagonal`, and `shape` is (rank, n_rows). With
    cells, F has one row for each distinct point. Otherwise it has the Gram's rows.
    """

    def __init__(self, diagonal: Array, rank: int, dtype: DTypeLike) -> None:
        super().__init__(len(diagonal), rank, dtype)
        self.shape = rank, len(diagonal)
        self.diagonal, self.residual = diagonal, diagonal.copy()

    def store(self, start: int, features: Array) -> None:
        """Set some rows of F, and subtract their squared norms from the residual diagonal."""
        super().store(start, features)
        residual = self.residual[start : start + len(features)]
        residual[:] = np.maximum(residual - inner(features, features), 0)

    def precision_for(self, row_weights: Array) -> DTypeLike:
        """Return the float type in which Woodbury's identity with these weights is accurate."""
        is_small = (row_weights @ self.diagonal).max() < _LARGEST_SINGLE_TRACE
        return np.result_type(self.values, np.float32 if is_small else np.float64)

    def second_moments(self, row_weights: Array) -> Array:
        """Return F' diag(row_weights) F, which Woodbury's identity needs to invert a system."""
        roots = np.sqrt(row_weights).astype(self.precision_for(row_weights))[:, None]

        def of_chunk(k: int) -> Array:
            weighted = self.values[self.chunks[k]] * roots[self.chunks[k]]
            return weighted.T @ weighted * self.units[k] * self.units[k, :, None]

        work = self.values.size * self.shape[0] / 100
        return sum_in_threads(of_chunk, range(len(self.chunks)), work)


# Rows of a packed block have a multiple of this length, which is that of a vector of float32.
BLOCK_STEP = 8


def packed_length(size: int) -> int:
    """Return the number of values that `pack_differences` keeps of a block of this many rows."""
    return size * (size + BLOCK_STEP) // 2


@compiled
def pack_differences(left: Array, right: Array, out: Array) -> None:
    """Write the symmetric blocks `left - right` in the form that `add_block_products` reads.

    Both have the shape (n_blocks, size, size), where `size` is a multiple of `BLOCK_STEP`. Of each
    block B, the lower triangle L with L + L' = B is kept, with its rows padded. Row i goes to
    out[i % 4], so that a product reads four distant places. `out` must be zeros, of the shape
    (4, n_blocks, packed_length(size) / 4).
    """
    for block in range(len(left)):
        start = 0
        for i in range(left.shape[1]):
            a, b, row = left[block, i], right[block, i], out[i % 4, block, start:]
            for j in range(i + 1):
                row[j] = a[j] - b[j]
            row[i] /= 2
            start += (i // BLOCK_STEP + 1) * BLOCK_STEP * (i % 4 == 3)


@compiled
def add_block_products(
    packed: Array, slots: Array, vectors: Array, scratch: Array, out: Array
) -> None:
    """Multiply `vectors` by a block diagonal matrix, and add the products to `out`.

    Block k is packed[:, k], from `pack_differences`, and its rows are at the positions slots[k],
    which are padded with -1. `vectors` and `out` have the shape (n_vectors, n), and `scratch` has
    (2, n_vectors, size). Each stored entry is read once, for both triangles and all the vectors.
    """
    zero = np.float32(0)
    for block in range(len(slots)):
        places, start = slots[block], 0
        for k in range(len(vectors)):
            for j in range(len(places)):
                scratch[0, k, j] = vectors[k, places[j]] if places[j] >= 0 else zero
                scratch[1, k, j] = zero
        for i in range(0, len(places), 4):
            r0, r1 = packed[0, block, start:], packed[1, block, start:]
            r2, r3 = packed[2, block, start:], packed[3, block, start:]
            length = (i // BLOCK_STEP + 1) * BLOCK_STEP
            for k in range(len(vectors)):
                x, y = scratch[0, k], scratch[1, k]
                x0, x1, x2, x3 = x[i], x[i + 1], x[i + 2], x[i + 3]
                t0 = t1 = t2 = t3 = zero
                for j in range(length):
                    a0, a1, a2, a3, value = r0[j], r1[j], r2[j], r3[j], x[j]
                    t0 += a0 * value
                    t1 += a1 * value
                    t2 += a2 * value
                    t3 += a3 * value
                    y[j] += a0 * x0 + a1 * x1 + a2 * x2 + a3 * x3
                y[i] += t0
                y[i + 1] += t1
                y[i + 2] += t2
                y[i + 3] += t3
            start += length
        for k in range(len(vectors)):
            for j in range(len(places)):
                if places[j] >= 0:
                    out[k, places[j]] += scratch[1, k, j]
