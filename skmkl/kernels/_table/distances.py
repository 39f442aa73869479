"""The two distances between rows, Manhattan and squared Euclidean, under some relevances.

Compiled loops over pairs of points.

Two values of feature j differ by min(|a - b|, limits[j]). The limit is infinite for a number. The
codes of levels lie further apart than their limit, so no one-hot matrix is needed. `columns` is the
second set of points, transposed. Each sweep along a row reads `FEATURES_AT_ONCE` features.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ..._persistence import stored
from ..._utils.arrays import Array, chunks
from ..._utils.compiled import compiled
from .coding import CodedRows

FEATURES_AT_ONCE = 4
# This many rows share each read of a column, and their results stay in the first-level cache.
_GROUP = 4


@compiled
def _difference(a: float, b: float, limit: float) -> float:
    difference = abs(a - b)
    return difference if difference < limit else limit


@compiled
def add_distances(rows: Array, columns: Array, limits: Array, out: Array) -> None:
    """Add the differences to out[0], and their squares to out[1]."""
    for start in range(0, len(rows), _GROUP):
        for j in range(0, len(limits), FEATURES_AT_ONCE):
            b0, b1, b2, b3 = columns[j], columns[j + 1], columns[j + 2], columns[j + 3]
            l0, l1, l2, l3 = limits[j], limits[j + 1], limits[j + 2], limits[j + 3]
            for i in range(start, min(start + _GROUP, len(rows))):
                a0, a1, a2, a3 = rows[i, j], rows[i, j + 1], rows[i, j + 2], rows[i, j + 3]
                manhattan, squared = out[0, i], out[1, i]
                for k in range(len(manhattan)):
                    d0, d1 = _difference(a0, b0[k], l0), _difference(a1, b1[k], l1)
                    d2, d3 = _difference(a2, b2[k], l2), _difference(a3, b3[k], l3)
                    manhattan[k] += d0 + d1 + d2 + d3
                    squared[k] += d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3


@compiled
def add_gradient(rows: Array, columns: Array, limits: Array, slopes: Array, out: Array) -> None:
    """For each feature, add the sum over pairs of slopes[0] * d + slopes[1] * d^2 to `out`."""
    for start in range(0, len(rows), _GROUP):
        for j in range(0, len(limits), FEATURES_AT_ONCE):
            b0, b1, b2, b3 = columns[j], columns[j + 1], columns[j + 2], columns[j + 3]
            l0, l1, l2, l3 = limits[j], limits[j + 1], limits[j + 2], limits[j + 3]
            for i in range(start, min(start + _GROUP, len(rows))):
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
    """In place, from the two distances in values[:2], and the two sets of points' norms.

    values[:2] become what the Laplacian and the Matern decay with. values[2:] become the additive
    and the linear kernel, which are (d(a, 0) + d(b, 0) - d(a, b)) / 2 for the two distances d.
    """
    for kind in range(2):
        norms, half, rate = right[kind], units[kind] / 2, rates[kind] * units[kind]
        for i in range(values.shape[1]):
            distances, products, norm = values[kind, i], values[kind + 2, i], left[kind, i]
            for k in range(len(distances)):
                products[k] = half * (norm + norms[k] - distances[k])
                distances[k] = np.sqrt(3 * rate * distances[k]) if kind else rate * distances[k]


@compiled
def subtract_overlaps(
    rows: Array,
    values: Array,
    starts: Array,
    stops: Array,
    other_rows: Array,
    other_values: Array,
    out: Array,
) -> None:
    """Turn sums of two sparse rows' norms into distances.

    Entry e of the first matrix shares its column with entries starts[e]:stops[e] of the other.
    """
    for entry in range(len(rows)):
        a = values[entry]
        manhattan = out[0, rows[entry]]
        squared = out[1, rows[entry]]
        for other in range(starts[entry], stops[entry]):
            b = other_values[other]
            manhattan[other_rows[other]] -= abs(a) + abs(b) - abs(a - b)
            squared[other_rows[other]] -= 2 * a * b


# The difference between two levels, where that between two numbers is about 1.
_LEVEL_STEP = 1.5
_UNITS = np.array([1.0, 1.3])


@stored("table_points")
@dataclass(frozen=True, eq=False)
class Points:
    """Coded rows, each feature multiplied by its relevance.

    `norms` has their two distances from a row of medians and of no known level.
    """

    dense: Array
    sparse: csr_array | None
    norms: Array

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: Any) -> "Points":
        sparse = None if self.sparse is None else self.sparse[rows]
        return Points(self.dense[rows], sparse, self.norms[rows])


@stored("table_metric")
class Metric:
    """`steps` has what a unit of each feature comes to, and last that of the sparse block.

    `units` turn the two sums over features into means over `size` of them.
    """

    def __init__(self, is_level: Array, relevances: Array, size: float) -> None:
        self.steps = relevances * np.r_[np.where(is_level, _LEVEL_STEP, 1), 1]
        self.units = _UNITS / size
        self.factors = (self.steps[:-1] * (1 + is_level)).astype(np.float32)
        self.limits = np.zeros(len(is_level) + -len(is_level) % FEATURES_AT_ONCE, np.float32)
        self.limits[: len(is_level)] = np.where(is_level, self.steps[:-1], np.inf)

    def points(self, rows: CodedRows) -> Points:
        dense = np.zeros((len(rows), len(self.limits)), np.float32)
        np.multiply(rows.dense, self.factors, out=dense[:, : len(self.factors)])
        sparse = None if rows.sparse is None else rows.sparse * np.float32(self.steps[-1])
        return self.with_norms(dense, sparse)

    def with_norms(self, dense: Array, sparse: csr_array | None) -> Points:
        """The points of features that are multiplied by their relevances already."""
        norms = np.empty((len(dense), 2))
        for part in chunks(len(dense), 2**17 / (len(self.limits) + 1)):
            sizes = np.where(self.limits < np.inf, self.limits, np.abs(dense[part]))
            sizes = sizes.astype(np.float64)
            norms[part, 0] = sizes.sum(axis=1)
            norms[part, 1] = np.einsum("ij,ij->i", sizes, sizes)
        return Points(dense, sparse, norms if sparse is None else norms + sparse_norms(sparse).T)


class DistancesTo:
    """Some points, arranged so that distances to them are quick to sum in a given precision."""

    def __init__(self, points: Points, metric: Metric, dtype: type) -> None:
        self.columns: Array = np.array(points.dense.T, dtype, order="C")
        self.limits: Array = metric.limits.astype(dtype)
        self.entries = None if points.sparse is None else ByColumn(points.sparse)

    def write(self, points: Points, out: Array) -> None:
        """Fill out[0] and out[1] with the distances to as many of the points as fit."""
        out[:] = 0 if self.entries is None else self.sparse_part(points, out.shape[2])
        add_distances(np.array(points.dense, out.dtype, order="C"), self.columns, self.limits, out)

    def sparse_part(self, points: Points, width: int) -> Array:
        assert self.entries is not None
        return self.entries.distances(points.sparse)[:, :, :width]


def sparse_norms(A: csr_array) -> Array:
    rows = np.repeat(np.arange(A.shape[0]), np.diff(A.indptr))
    sizes = np.abs(A.data, dtype=np.float64)
    return np.stack([np.bincount(rows, sizes**power, A.shape[0]) for power in (1, 2)])


class ByColumn:
    """Sparse rows with their entries sorted by column. No cost grows with the number of columns."""

    def __init__(self, B: csr_array) -> None:
        entries = B.tocoo()
        order = np.argsort(entries.col, kind="stable")
        self.columns = entries.col[order]
        self.rows = entries.row[order].astype(np.intp)
        self.values = entries.data[order].astype(np.float64)
        self.norms = sparse_norms(B)

    def distances(self, A: csr_array) -> Array:
        """Both distances from other rows to these."""
        out = np.add(sparse_norms(A)[:, :, None], self.norms[:, None, :], dtype=np.float64)
        entries = A.tocoo()
        subtract_overlaps(
            entries.row.astype(np.intp),
            entries.data.astype(np.float64),
            np.searchsorted(self.columns, entries.col, "left"),
            np.searchsorted(self.columns, entries.col, "right"),
            self.rows,
            self.values,
            out,
        )
        return np.maximum(out, 0, out=out)
