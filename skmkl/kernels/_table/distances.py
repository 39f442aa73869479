"""The two distances between coded rows, Manhattan and squared Euclidean, under some relevances.

A `Metric` multiplies coded rows by their relevances, which makes `Points`. `DistancesTo` then sums
both distances in one pass, with the compiled loops at the end of this file.

Two values of feature j differ by ``min(|a - b|, limits[j])``. The limit is infinite for a number.
The codes of levels lie further apart than their limit, so any two levels differ by just that limit,
and no one-hot matrix is needed.

The seldom filled columns of a wide sparse table are the *sparse block*, which has one relevance.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ..._persistence import stored
from ..._utils.arrays import Array, chunks
from ..._utils.compiled import compiled
from .coding import CodedRows

# Each sweep along a row reads so many features, so the features are padded to a multiple of it.
FEATURES_AT_ONCE = 4
# This many rows share each read of a column, and their results stay in the first-level cache.
_ROWS_AT_ONCE = 4
# The difference between two levels, where that between two numbers is about 1.
_LEVEL_STEP = 1.5
# The factors of the two distances, once each is a mean over the features.
_UNITS = np.array([1.0, 1.3])


@stored("table_points")
@dataclass(frozen=True, eq=False)
class Points:
    """Coded rows, with each feature multiplied by its relevance."""

    dense: Array  # shape (n_rows, n_features), padded with zeros to a multiple of FEATURES_AT_ONCE
    sparse: csr_array | None  # the sparse block
    # Each row's Manhattan and squared Euclidean distance from the origin, shape (n_rows, 2). The
    # origin has the median of each number, and differs from every level.
    norms: Array

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: Any) -> "Points":
        sparse = None if self.sparse is None else self.sparse[rows]
        return Points(self.dense[rows], sparse, self.norms[rows])


@stored("table_metric")
class Metric:
    """The relevances of a table's features, in the forms that the distances need."""

    # The distance that a change of 1, or a change of level, makes in each dense feature. One last
    # entry is for the sparse block.
    steps: Array
    units: Array  # the factors of the two distances, which make them means and not sums
    # What each dense feature is multiplied by. Codes of levels get twice their step, so that any
    # two lie further apart than their limit.
    factors: Array
    limits: Array  # each dense feature's largest difference, and 0 for the padding

    def __init__(self, is_level: Array, relevances: Array, size: float) -> None:
        """Take a relevance for each dense feature, and one last for the sparse block.

        `is_level` marks the dense features that hold codes of levels. `size` is the number of
        features, by which the distances are divided.
        """
        self.steps = relevances * np.r_[np.where(is_level, _LEVEL_STEP, 1), 1]
        self.units = _UNITS / size
        self.factors = (self.steps[:-1] * (1 + is_level)).astype(np.float32)
        self.limits = np.zeros(len(is_level) + -len(is_level) % FEATURES_AT_ONCE, np.float32)
        self.limits[: len(is_level)] = np.where(is_level, self.steps[:-1], np.inf)

    def points(self, rows: CodedRows) -> Points:
        """Multiply coded rows by the relevances."""
        dense = np.zeros((len(rows), len(self.limits)), np.float32)
        np.multiply(rows.dense, self.factors, out=dense[:, : len(self.factors)])
        sparse = None if rows.sparse is None else rows.sparse * np.float32(self.steps[-1])
        return self.with_norms(dense, sparse)

    def with_norms(self, dense: Array, sparse: csr_array | None) -> Points:
        """Make `Points` of features that have their relevances, by adding each row's two norms.

        Those are its distances from the origin. A number is its own size away from there, and a
        level is always its feature's limit away.
        """
        norms = np.empty((len(dense), 2))
        for rows in chunks(len(dense), 2**17 / (len(self.limits) + 1)):
            sizes = np.where(self.limits < np.inf, self.limits, np.abs(dense[rows])).astype(float)
            norms[rows, 0] = sizes.sum(axis=1)
            norms[rows, 1] = np.einsum("ij,ij->i", sizes, sizes)
        return Points(dense, sparse, norms if sparse is None else norms + _sparse_norms(sparse).T)


class DistancesTo:
    """Some points, arranged so that distances to them are quick to sum in a given precision."""

    def __init__(self, points: Points, metric: Metric, dtype: type) -> None:
        """Transpose the points' dense features, so that each feature's values lie together."""
        self.columns: Array = np.array(points.dense.T, dtype, order="C")
        self.limits: Array = metric.limits.astype(dtype)
        if points.sparse is not None:
            # The entries are sorted by column, so that no cost grows with the number of columns.
            order = np.argsort(points.sparse.indices, kind="stable")
            self._entry_columns = points.sparse.indices[order]
            self._entries = tuple(field[order] for field in _entries(points.sparse))
            self._norms = _sparse_norms(points.sparse)

    def write(self, points: Points, out: Array) -> None:
        """Write the Manhattan and the squared Euclidean distances from other points to these.

        `out` has shape (2, len(points), n). Only the first n of these points are measured, which
        lets a caller fill just a triangle of a Gram.
        """
        out[:] = 0 if points.sparse is None else self.sparse_part(points, out.shape[2])
        add_distances(np.array(points.dense, out.dtype, order="C"), self.columns, self.limits, out)

    def sparse_part(self, points: Points, n_first: int) -> Array:
        """Return the sparse columns' share of both distances, shape (2, len(points), n_first).

        They are from `points` to the first `n_first` of these. Two rows with no column in common
        are as far apart as the sum of their norms, so only the shared columns need a correction.
        """
        A: Any = points.sparse
        out = np.add(_sparse_norms(A)[:, :, None], self._norms[:, None, :], dtype=np.float64)
        starts = self._entry_columns.searchsorted(A.indices, "left")
        stops = self._entry_columns.searchsorted(A.indices, "right")
        _subtract_overlaps(_entries(A), self._entries, starts, stops, out)
        return np.maximum(out, 0, out=out)[:, :, :n_first]


def _entries(A: csr_array) -> tuple[Array, Array]:
    """Return the row and the value of each entry of a sparse matrix."""
    return np.repeat(np.arange(A.shape[0]), np.diff(A.indptr)), A.data.astype(np.float64)


def _sparse_norms(A: csr_array) -> Array:
    """Return each row's sum of absolute values and its sum of squares, shape (2, n_rows)."""
    rows, values = _entries(A)
    return np.stack([np.bincount(rows, np.abs(values) ** power, A.shape[0]) for power in (1, 2)])


@compiled
def _subtract_overlaps(left: tuple, right: tuple, starts: Array, stops: Array, out: Array) -> None:
    """Correct two sets of sparse rows' distances for the columns that both rows of a pair fill.

    out[0, i, j] comes in as the sum of two rows' Manhattan norms, and out[1, i, j] as that of their
    squared norms. `left` and `right` have the row and the value of each stored entry. Entry e on
    the left shares its column with the entries starts[e]:stops[e] on the right.
    """
    (rows, values), (other_rows, other_values) = left, right
    for entry in range(len(rows)):
        a = values[entry]
        manhattan, squared = out[0, rows[entry]], out[1, rows[entry]]
        for other in range(starts[entry], stops[entry]):
            b = other_values[other]
            manhattan[other_rows[other]] -= abs(a) + abs(b) - abs(a - b)
            squared[other_rows[other]] -= 2 * a * b


@compiled
def _difference(a: float, b: float, limit: float) -> float:
    """Return |a - b|, capped at the limit, which makes all distinct levels equally far apart."""
    difference = abs(a - b)
    return difference if difference < limit else limit


@compiled
def add_distances(rows: Array, columns: Array, limits: Array, out: Array) -> None:
    """Add the Manhattan distances to out[0], and the squared Euclidean ones to out[1].

    `rows` has the dense features of some points, shape (n_rows, n_features), and `columns` those of
    the others, transposed. A difference in feature j is capped at limits[j]. `out` has shape (2,
    n_rows, n), for the first n of the others. The features are unrolled by four, for speed.
    """
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        for j in range(0, len(limits), FEATURES_AT_ONCE):
            b0, b1, b2, b3 = columns[j], columns[j + 1], columns[j + 2], columns[j + 3]
            l0, l1, l2, l3 = limits[j], limits[j + 1], limits[j + 2], limits[j + 3]
            for i in range(start, min(start + _ROWS_AT_ONCE, len(rows))):
                a0, a1, a2, a3 = rows[i, j], rows[i, j + 1], rows[i, j + 2], rows[i, j + 3]
                manhattan, squared = out[0, i], out[1, i]
                for k in range(len(manhattan)):
                    d0, d1 = _difference(a0, b0[k], l0), _difference(a1, b1[k], l1)
                    d2, d3 = _difference(a2, b2[k], l2), _difference(a3, b3[k], l3)
                    manhattan[k] += d0 + d1 + d2 + d3
                    squared[k] += d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3


@compiled
def add_gradient(rows: Array, columns: Array, limits: Array, slopes: Array, out: Array) -> None:
    """Turn a loss's derivatives in the pairs' distances into its gradient in the log relevances.

    To out[j] it adds the sum over the pairs of ``slopes[0] * d + slopes[1] * d**2``, where d is the
    pair's difference in feature j. `slopes` has shape (2, n_rows, n): the derivative in the
    Manhattan distance, and twice that in the squared one. The rest is as in `add_distances`.
    """
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        for j in range(0, len(limits), FEATURES_AT_ONCE):
            b0, b1, b2, b3 = columns[j], columns[j + 1], columns[j + 2], columns[j + 3]
            l0, l1, l2, l3 = limits[j], limits[j + 1], limits[j + 2], limits[j + 3]
            for i in range(start, min(start + _ROWS_AT_ONCE, len(rows))):
                a0, a1, a2, a3 = rows[i, j], rows[i, j + 1], rows[i, j + 2], rows[i, j + 3]
                first, second = slopes[0, i], slopes[1, i]
                s0 = s1 = s2 = s3 = np.float32(0)
                for k in range(len(first)):
                    d0, d1 = _difference(a0, b0[k], l0), _difference(a1, b1[k], l1)
                    d2, d3 = _difference(a2, b2[k], l2), _difference(a3, b3[k], l3)
                    s0 += d0 * (first[k] + second[k] * d0)
                    s1 += d1 * (first[k] + second[k] * d1)
                    s2 += d2 * (first[k] + second[k] * d2)
                    s3 += d3 * (first[k] + second[k] * d3)
                out[j] += s0
                out[j + 1] += s1
                out[j + 2] += s2
                out[j + 3] += s3


@compiled
def from_distances(values: Array, left: Array, right: Array, units: Array, rates: Array) -> None:
    """Turn the Manhattan distances in values[0], and the squared ones in values[1], into kernels.

    `values` has shape (4, n_left, n_right). `left` and `right` have both sets' two distances from
    the origin, shape (2, n). Each distance d is first multiplied by its entry in `units`. Then:

    - values[0] becomes ``rates[0] d``, the r of the Laplacian exp(-r);
    - values[1] becomes ``sqrt(3 rates[1] d)``, the r of the Matérn (1 + r) exp(-r);
    - values[2:] become the additive and the linear kernel, ``(d(a, 0) + d(b, 0) - d(a, b)) / 2``.
    """
    for kind in range(2):
        norms, half, rate = right[kind], units[kind] / 2, rates[kind] * units[kind]
        for i in range(values.shape[1]):
            distances, products, norm = values[kind, i], values[kind + 2, i], left[kind, i]
            for k in range(len(distances)):
                products[k] = half * (norm + norms[k] - distances[k])
                distances[k] = np.sqrt(3 * rate * distances[k]) if kind else rate * distances[k]
