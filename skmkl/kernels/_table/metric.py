"""The two distances between rows, Manhattan and squared Euclidean, under some relevances."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ..._persistence import stored
from ..._utils.arrays import Array, chunks
from .coding import CodedRows
from .loops import FEATURES_AT_ONCE, add_distances, subtract_overlaps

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
