"""Nystrom features of a weighted sum of kernels, from which a solver makes its preconditioner.

Symmetric blocks of which only the lower triangle is stored, row after row.

Products with a tall matrix of low precision, summed in the vectors' own precision.

For a few vectors the time is that of reading the matrix. These loops take half of what BLAS does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import lapack, solve_triangular

from .._utils.arrays import Array, chunks
from .._utils.compiled import compiled
from .._utils.resources import Resources

FEW_VECTORS = 3
_CACHED_VALUES = 2**16


@compiled
def _pull(vectors: Array, matrix: Array, out: Array) -> None:
    for i in range(len(matrix)):
        row = matrix[i]
        for k in range(len(out)):
            total, factor = out[k], vectors[k, i]
            for j in range(len(row)):
                total[j] += factor * row[j]


@compiled
def _push(vectors: Array, matrix: Array, out: Array) -> None:
    for i in range(len(matrix)):
        row = matrix[i]
        for k in range(len(out)):
            total, x = out[k, i], vectors[k]
            for j in range(len(row)):
                total += x[j] * row[j]
            out[k, i] = total


def pull(vectors: Array, matrix: Array) -> Array:
    """vectors @ matrix."""
    out = np.zeros((len(vectors), matrix.shape[1]), vectors.dtype)
    if len(vectors) <= FEW_VECTORS:
        _pull(vectors.copy(), matrix, out)
        return out
    for part in chunks(len(matrix), _CACHED_VALUES / max(matrix.shape[1], 1)):
        out += vectors[:, part] @ np.asarray(matrix[part], vectors.dtype)
    return out


def push(vectors: Array, matrix: Array) -> Array:
    """vectors @ matrix.T."""
    out = np.zeros((len(vectors), len(matrix)), vectors.dtype)
    if len(vectors) <= FEW_VECTORS:
        _push(vectors.copy(), matrix, out)
        return out
    for part in chunks(len(matrix), _CACHED_VALUES / max(matrix.shape[1], 1)):
        out[:, part] = vectors @ np.asarray(matrix[part], vectors.dtype).T
    return out


@compiled
def _multiply(blocks: Array, vectors: Array, out: Array) -> None:
    """One pass over a triangle serves it and its mirror image."""
    for cell in range(len(blocks)):
        for member in range(blocks.shape[1]):
            for k in range(vectors.shape[1]):
                x, y, start = vectors[cell, k], out[cell, member, k], 0
                for i in range(len(x)):
                    row, own = blocks[cell, member, start : start + i + 1], x[i]
                    total = np.float32(0)
                    for j in range(i):
                        total += row[j] * x[j]
                        y[j] += row[j] * own
                    y[i] += total + row[i] * own
                    start += i + 1


@compiled
def _unpack(blocks: Array, out: Array) -> None:
    """The lower triangles, with half of their diagonals."""
    for member in range(len(blocks)):
        start = 0
        for i in range(out.shape[1]):
            row, line = blocks[member, start : start + i + 1], out[member, i]
            for j in range(i):
                line[j] = row[j]
            line[i] = row[i] / 2
            start += i + 1


@cache
def _triangle(size: int) -> Array:
    return np.flatnonzero(np.tri(size))


def packed_size(size: int) -> int:
    return size * (size + 1) // 2


def pack(blocks: Array) -> Array:
    """The last two axes become one. Zeros at its end would stand for more rows, of zeros."""
    return blocks.reshape(len(blocks), -1).take(_triangle(blocks.shape[1]), axis=1)


def multiply(blocks: Array, vectors: Array) -> Array:
    """From (cells, members, triangle) and (cells, vectors, rows): each block times each vector."""
    n_vectors, size = vectors.shape[1:]
    out = np.zeros((*blocks.shape[:2], n_vectors, size), np.float32)
    if n_vectors <= FEW_VECTORS:
        _multiply(blocks, vectors, out)
        return out
    # For many vectors it is quicker to unpack each block, and leave the products to BLAS.
    lower = np.zeros((blocks.shape[1], size, size), np.float32)
    for own, x, y in zip(blocks, vectors, out, strict=True):
        _unpack(own, lower)
        np.add(x @ lower, x @ lower.transpose(0, 2, 1), out=y)
    return out


# A sketch serves while no kernel's weight has changed by more than this factor.
_MAX_DRIFT = 3.0
CHUNK_ROWS, _CHUNKS_AT_ONCE = 2048, 16


def pivoted_whitening(square: Array) -> tuple[Array, Array]:
    """The inverse of a Cholesky factor of some independent rows, and those rows."""
    lower, pivots, rank, _ = lapack.dpstrf(square, lower=True, tol=1e-10 * square.max())
    whitening = solve_triangular(lower[:rank, :rank], np.eye(rank), lower=True, check_finite=False)
    return whitening, pivots[:rank] - 1


def _rounded(features: Array, dtype: Any) -> tuple[Array, Array]:
    """A row for each of the features' columns, and each feature's unit."""
    units = np.abs(features).max(axis=1, initial=1e-300) / 127
    values = features / units[:, None]
    return (np.rint(values) if dtype is np.int8 else values).T.astype(dtype, order="C"), units


@dataclass(frozen=True, eq=False)
class Sketch:
    """For each chunk of rows, their features and the features' units. `residual` is a diagonal.

    A preconditioner need not be precise, so where room is short a feature takes a single byte.
    """

    weights: Array
    rank: int
    pieces: list[tuple[Array, Array]]
    residual: Array
    resources: Resources
    points: Array | None = None

    def second_moments(self, masses: Array) -> Array:
        return sum(self.moments(part, masses) for part in chunks(len(masses), CHUNK_ROWS))  # type: ignore

    def matvec(self, vectors: Array) -> Array:
        return self.push(vectors)

    def rmatvec(self, vectors: Array) -> Array:
        return self.pull(vectors)

    @classmethod
    def of(
        cls,
        features_of: Callable[[slice], Array],
        weights: Array,
        diagonal: Array,
        rank: int,
        dtype: Any,
        resources: Resources,
    ) -> "Sketch":
        """`features_of` gives those of some rows, with shape (features, rows)."""
        pieces, residual = [], diagonal.copy()
        for part in chunks(len(diagonal), CHUNK_ROWS * _CHUNKS_AT_ONCE):
            features = features_of(part)
            residual[part] -= np.einsum("ij,ij->j", features, features)
            some = chunks(features.shape[1], CHUNK_ROWS)
            pieces += [_rounded(features[:, rows], dtype) for rows in some]
        return cls(weights, rank, pieces, np.maximum(residual, 0), resources)

    def serves(self, weights: Array, rank: int) -> bool:
        ratios = (weights + 1e-300) / (self.weights + 1e-300)
        return rank == self.rank and bool(np.abs(np.log(ratios)).max() < np.log(_MAX_DRIFT))

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of features and of rows."""
        return len(self.pieces[0][1]), len(self.residual)

    def _piece(self, part: slice) -> tuple[Array, Array]:
        return self.pieces[part.start // CHUNK_ROWS]

    def _on_chunks(self, function: Callable[[slice], Array]) -> list[Array]:
        rank, n_rows = self.shape
        return self.resources.in_threads(function, chunks(n_rows, CHUNK_ROWS), rank * n_rows / 10)

    def moments(self, part: slice, masses: Array) -> Array:
        """F' diag(masses) F on one chunk of the rows."""
        values, units = self._piece(part)
        weighted = values * np.sqrt(masses[part, None])
        return weighted.T @ weighted * units * units[:, None]

    def pull(self, vectors: Array) -> Array:
        """vectors @ F, in double precision."""

        def of_chunk(part: slice) -> Array:
            values, units = self._piece(part)
            return pull(vectors[:, part], values) * units

        return np.sum(self._on_chunks(of_chunk), axis=0)

    def push(self, vectors: Array) -> Array:
        """vectors @ F.T, in double precision."""

        def of_chunk(part: slice) -> Array:
            values, units = self._piece(part)
            return push(vectors * units, values)

        return np.hstack(self._on_chunks(of_chunk))
