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
from ..._utils.compiled import compiled, helper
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
    # entry is shared by all the sparse columns.
    steps: Array
    units: Array  # the factors of the two distances, which make them means and not sums
    # What each dense feature is multiplied by. Codes of levels get twice their step, so that any
    # two lie further apart than their limit.
    factors: Array
    limits: Array  # caps on differences: infinite for numbers, the step for levels, 0 for padding

    def __init__(self, is_level: Array, relevances: Array, size: float) -> None:
        """Derive the features' multipliers, and the caps on their differences, from the relevances.

        `relevances` has a factor for each dense feature, and a last one that all the sparse columns
        share. `is_level` marks the categorical features. Two different levels are to be a *step*
        apart, which is `_LEVEL_STEP` times the relevance. So their integer codes are multiplied by
        twice the step, and their differences are capped at the step by `limits`. A numeric feature
        has no cap. The distances are divided by `size`, the number of features.
        """
        self.steps = relevances * np.r_[np.where(is_level, _LEVEL_STEP, 1), 1]
        self.units = _UNITS / size
        self.factors = (self.steps[:-1] * (1 + is_level)).astype(np.float32)
        self.limits = np.zeros(len(is_level) + -len(is_level) % FEATURES_AT_ONCE, np.float32)
        self.limits[: len(is_level)] = np.where(is_level, self.steps[:-1], np.inf)

    def points(self, rows: CodedRows) -> Points:
        """Multiply each feature of the coded rows by its relevance, and return them as `Points`.

        The dense features are padded with columns of 0, since the compiled loops read four at once.

        The additive and the linear kernel need each row's L1 norm and squared L2 norm: each kernel
        is ``(norm(a) + norm(b) - distance(a, b)) / 2``. A numeric feature x adds ``|x|`` to the
        first norm and x^2 to the second. A categorical feature j has an arbitrary code, so x is
        replaced by ``limits[j]``, the fixed distance between any two of its levels. That limit is
        infinite for numeric features.
        """
        dense = np.zeros((len(rows), len(self.limits)), np.float32)
        np.multiply(rows.dense, self.factors, out=dense[:, : len(self.factors)])
        sparse = None if rows.sparse is None else rows.sparse * np.float32(self.steps[-1])
        norms = np.empty((len(dense), 2))
        is_number = (self.limits == np.inf).astype(float)
        steps = self.limits[self.limits < np.inf].astype(float)
        for chunk in chunks(len(dense), 2**15 / (len(self.limits) + 1)):
            sizes = np.abs(dense[chunk], dtype=float)
            norms[chunk, 0] = np.einsum("ij,j->i", sizes, is_number) + steps.sum()
            norms[chunk, 1] = np.einsum("ij,ij,j->i", sizes, sizes, is_number) + steps @ steps
        return Points(dense, sparse, norms if sparse is None else norms + _sparse_norms(sparse).T)


class DistancesTo:
    """Some points, arranged so that distances to them are quick to sum in a given precision."""

    def __init__(self, points: Points, metric: Metric, dtype: type) -> None:
        """Store the points by column, as the compiled loops over distances read them.

        `columns` is the dense features transposed, in the float type `dtype`. `limits` has the cap
        on a difference in each feature, which makes all the levels of a category equally far apart.
        """
        self.columns: Array = np.array(points.dense.T, dtype, order="C")
        self.limits: Array = metric.limits.astype(dtype)
        if points.sparse is not None:
            # The entries are sorted by column, so that no cost grows with the number of columns.
            order = np.argsort(points.sparse.indices, kind="stable")
            self._entry_columns = points.sparse.indices[order]
            self._entries = tuple(field[order] for field in _entries(points.sparse))
            self._norms = _sparse_norms(points.sparse)

    def write(self, points: Points, out: Array) -> None:
        """Write to `out` the distances from each of `points` to the points that this object holds.

        `out` has shape (2, len(points), n): the Manhattan distances, then the squared Euclidean.
        Only the first n of the held points are measured, so a caller can fill a triangle of a Gram.
        """
        out[:] = 0 if points.sparse is None else self.sparse_part(points, out.shape[2])
        add_distances(np.array(points.dense, out.dtype, order="C"), self.columns, self.limits, out)

    def sparse_part(self, points: Points, n_first: int) -> Array:
        """Return the Manhattan and the squared Euclidean distances over the sparse columns alone.

        They are from `points` to the first `n_first` of the points that this object holds, with
        shape (2, len(points), n_first). If two rows have no nonzero column in common, their
        distance is the sum of their norms. So each pair starts from that sum, and is corrected for
        its common columns.
        """
        A: Any = points.sparse
        out = np.add(_sparse_norms(A)[:, :, None], self._norms[:, None, :], dtype=np.float64)
        starts = self._entry_columns.searchsorted(A.indices, "left")
        stops = self._entry_columns.searchsorted(A.indices, "right")
        _subtract_overlaps(_entries(A), self._entries, starts, stops, out)
        return np.maximum(out, 0, out=out)[:, :, :n_first]


def distances_within(points: Points, sets: Array, metric: Metric, n_kinds: int) -> Array:
    """Return the distances within each row of `sets`, in float32, as (n_kinds, sets, size, size).

    The first kind is the Manhattan distance, and the second the squared Euclidean.
    """
    rows = points.dense.take(sets, axis=0)
    out = np.zeros((len(sets), n_kinds, sets.shape[1], sets.shape[1]), np.float32)
    _add_within(rows, rows.transpose(0, 2, 1).copy(), metric.limits, out)
    return out.swapaxes(0, 1)


def _entries(A: csr_array) -> tuple[Array, Array]:
    """Return the row index and the float64 value of each stored entry of a sparse matrix."""
    return np.repeat(np.arange(A.shape[0]), np.diff(A.indptr)), A.data.astype(np.float64)


def _sparse_norms(A: csr_array) -> Array:
    """Return each row's sum of absolute values and its sum of squares, shape (2, n_rows)."""
    rows, values = _entries(A)
    return np.stack([np.bincount(rows, np.abs(values) ** power, A.shape[0]) for power in (1, 2)])


@compiled
def _subtract_overlaps(left: tuple, right: tuple, starts: Array, stops: Array, out: Array) -> None:
    """Turn sums of sparse rows' norms into distances, by correcting for their common columns.

    On entry, out[0, i, j] is the sum of the L1 norms of left row i and right row j, and out[1, i,
    j] the sum of their squared L2 norms. A column in which they have the values a and b has added
    ``|a| + |b|`` and ``a^2 + b^2``, which become ``|a - b|`` and ``(a - b)^2``.

    `left` and `right` are each (row indices, values) of the stored entries. Left entry e is in the
    same column as the right entries starts[e]:stops[e].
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
    """Return ``min(|a - b|, limit)``, the difference between two values of one feature.

    The limit is infinite for a numeric feature. For a categorical one it is less than the spacing
    of the codes, so any two different levels are exactly `limit` apart.
    """
    difference = abs(a - b)
    return difference if difference < limit else limit


@compiled
def add_distances(rows: Array, columns: Array, limits: Array, out: Array) -> None:
    """Add the Manhattan distances to out[0], and the squared Euclidean ones to out[1].

    `rows` has the dense features of some points, shape (n_rows, n_features), and `columns` those of
    the others, transposed. A difference in feature j is capped at limits[j]. `out` has shape (2,
    n_rows, n), for the first n of the others. The features are unrolled by four, for speed.

    The limit is infinite for a numeric feature. For a categorical one, the cap makes any two
    different codes equally far apart. The caller pads the features to a multiple of four.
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
def add_manhattan(rows: Array, columns: Array, limits: Array, out: Array) -> None:
    """Do what `add_distances` does for the Manhattan distances alone, with an `out` of two axes."""
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        for j in range(0, len(limits), FEATURES_AT_ONCE):
            b0, b1, b2, b3 = columns[j], columns[j + 1], columns[j + 2], columns[j + 3]
            l0, l1, l2, l3 = limits[j], limits[j + 1], limits[j + 2], limits[j + 3]
            for i in range(start, min(start + _ROWS_AT_ONCE, len(rows))):
                a0, a1, a2, a3 = rows[i, j], rows[i, j + 1], rows[i, j + 2], rows[i, j + 3]
                manhattan = out[i]
                for k in range(len(manhattan)):
                    d0, d1 = _difference(a0, b0[k], l0), _difference(a1, b1[k], l1)
                    d2, d3 = _difference(a2, b2[k], l2), _difference(a3, b3[k], l3)
                    manhattan[k] += d0 + d1 + d2 + d3


@compiled
def _add_within(rows: Array, columns: Array, limits: Array, out: Array) -> None:
    """Call `add_distances` on each set of points, or `add_manhattan` if only one kind is wanted."""
    for k in range(len(rows)):
        if out.shape[1] == 2:
            add_distances(rows[k], columns[k], limits, out[k])
        else:
            add_manhattan(rows[k], columns[k], limits, out[k, 0])


@compiled
def write_strip(rows: Array, columns: Array, limits: Array, out: Array) -> None:
    """Write the distances under several metrics to a strip `out` of a lower triangle.

    The other arguments have those of `add_distances` for each metric. The first metric has both
    distances, in out[:2], and each further one its Manhattan distance. Each strip has the shape
    (height, n), and pairs the last `height` of the first n points with all those n.
    """
    flat, (_, height, n) = out.reshape(out.size), out.shape
    for k in range(len(flat)):
        flat[k] = 0
    add_distances(rows[0, n - height : n], columns[0], limits[0], out[:2])
    for m in range(1, len(rows)):
        add_manhattan(rows[m, n - height : n], columns[m], limits[m], out[m + 1])


@compiled
def add_strip_gradient(columns: Array, limits: Array, slopes: Array, out: Array) -> None:
    """Call `_add_gradient` for each metric, given derivatives in the distances of `write_strip`."""
    for m in range(len(columns)):
        _add_gradient(columns[m], limits[m], slopes[m + 1 if m else 0 : m + 2], out[m])


@helper
def _add_gradient(columns: Array, limits: Array, slopes: Array, out: Array) -> None:
    """Add to `out` a loss's gradient in some points, given its derivatives in their distances.

    `columns` has the points' features, shape (n_features, n_points), and so has `out`. slopes[0]
    has the derivatives in the Manhattan distances. If there is a slopes[1], it has twice those in
    the squared Euclidean ones. Each is a strip of a lower triangle, of shape (height, n): it pairs
    the last `height` of the first n points with all those n.

    For a number, out[j, i] gets the derivative in point i's value. For a category, it is
    out[j].sum() that gets a derivative: the one in limits[j], the step between two levels.
    """
    (_, height, n), zero = slopes.shape, np.float32(0)
    for start in range(0, height, _ROWS_AT_ONCE):
        for j in range(len(limits)):
            values, limit, gradient = columns[j], limits[j], out[j]
            for row in range(start, min(start + _ROWS_AT_ONCE, height)):
                first, second, total = slopes[0, row], slopes[-1, row], zero
                value, has_squares = values[n - height + row], np.float32(len(slopes) - 1)
                if limit == np.inf:
                    for k in range(n):
                        difference, slope = value - values[k], first[k]
                        slope = slope if difference > 0 else -slope
                        slope += has_squares * second[k] * difference
                        total += slope
                        gradient[k] -= slope
                elif limit > 0:  # Padding has a limit of 0.
                    for k in range(n):
                        slope = first[k] + has_squares * limit * second[k]
                        total += slope if value != values[k] else zero
                gradient[n - height + row] += total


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
