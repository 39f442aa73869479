"""The two distances between coded rows, Manhattan and squared Euclidean, under some relevances."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from ..._persistence import stored
from ..._utils.arrays import Array
from .coding import CodedRows
from .loops import add_distances, subtract_overlaps

# What a unit of difference adds to the two distances, at a relevance of 1.
_NUMBER_FACTORS = np.array([[1.0], [1.32]])
_LEVEL_FACTORS = np.array([[1.5], [2.88]])
# A relevance r multiplies a feature, and so the two distances by these powers of r.
POWERS = np.array([[1], [2]])


@stored("table_metric")
@dataclass(frozen=True, eq=False)
class Metric:
    """`factors` has a row for each distance, and a column for each dense feature.

    The sparse block has one factor for each distance. Results have the dtype of the factors.
    """

    limits: Array
    factors: Array
    sparse_factors: Array

    @classmethod
    def of(cls, is_level: Array, relevances: Array, size: float, dtype: type) -> "Metric":
        """The last relevance is the sparse block's. Distances are means over `size` features."""
        limits = np.where(is_level, 1.0, np.inf)
        scales = relevances**POWERS / size
        factors = np.where(is_level, _LEVEL_FACTORS, _NUMBER_FACTORS) * scales[:, :-1]
        return cls(limits.astype(dtype), factors.astype(dtype), scales[:, -1].astype(dtype))

    def norms(self, A: CodedRows) -> Array:
        """The distances from a row of medians and of no known level, shape (2, len(A))."""
        sizes = np.where(self.limits == 1, 1, np.abs(A.dense)).astype(self.factors.dtype)
        norms = np.stack([sizes @ self.factors[0], sizes**2 @ self.factors[1]])
        if A.sparse is not None:
            norms += self.sparse_factors[:, None] * sparse_norms(A.sparse)
        return norms

    def dense_distances(self, rows: Array, columns: Array, width: int) -> Array:
        """From dense rows to the first `width` of some transposed ones."""
        out = np.zeros((2, len(rows), width), dtype=self.factors.dtype)
        add_distances(rows, columns, self.limits, self.factors, out)
        return out

    def distances(self, A: CodedRows, B: CodedRows, parts: list[slice]) -> Iterator[Array]:
        """From each part of A in turn, shape (2, len(A[part]), len(B))."""
        columns = np.array(B.dense.T, dtype=self.factors.dtype, order="C")
        entries = None if B.sparse is None else ByColumn(B.sparse)
        for part in parts:
            rows = np.array(A.dense[part], dtype=self.factors.dtype, order="C")
            out = self.dense_distances(rows, columns, len(B))
            if entries is not None and A.sparse is not None:
                out += self.sparse_factors[:, None, None] * entries.distances(A.sparse[part])
            yield out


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
        """Both distances from other rows to these, unweighted."""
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
