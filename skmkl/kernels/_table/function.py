"""Fitted functions of a table bank, arranged once so that each prediction is quick."""

import numpy as np

from ..._utils.arrays import Array, aligned_zeros, chunks
from ..._utils.limits import LIMITS
from .._exponentials import mix_laplacian_and_matern
from .loops import add_distances
from .metric import DistancesTo, Metric, Points

# So do a tile's support rows, unless that would make them too few for a vectorised loop.
_TILE_CELLS, _LEAST_SUPPORT = 2**16, 256
_LINE = 8  # values in a cache line


def _piece(support: Points, coef: Array, metric: Metric) -> tuple[DistancesTo, Array]:
    """Some support rows and their coefficients, padded with zeros to whole cache lines.

    The lines are odd in number. At a power of two, all the columns would compete for the same few
    places in the cache, and the distances would take up to twice as long.
    """
    count = len(support)
    padded = np.arange(count + (_LINE - count) % (2 * _LINE))
    to_support = DistancesTo(support[padded % count], metric, np.float64)
    columns = aligned_zeros(*to_support.columns.shape)
    columns[:] = to_support.columns
    to_support.columns = columns
    return to_support, np.pad(coef.T, [(0, len(padded) - count), (0, 0)])


class TableFunctions:
    """coef @ K(support, .), where K is a weighted sum of the bank's four kernels.

    The additive and the linear kernel are (d(a, 0) + d(b, 0) - d(a, b)) / 2, for the two distances
    d. Only the last term needs the pairs.
    """

    def __init__(
        self, metric: Metric, rates: Array, support: Points, weights: Array, coef: Array
    ) -> None:
        self.rates = rates * metric.units
        halves = weights[2:] * metric.units / 2
        self.factors = np.r_[weights[:2], -halves]
        self.constants = coef @ support.norms @ halves
        self.by_norms = np.outer(halves, coef.sum(axis=1))
        width = min(
            max(_TILE_CELLS / max(len(metric.limits), 1), _LEAST_SUPPORT),
            LIMITS.predict_tile_support,
        )
        self.pieces = [
            _piece(support[rows], coef[:, rows], metric) for rows in chunks(len(support), width)
        ]

    def __call__(self, points: Points) -> Array:
        out = self.constants + points.norms @ self.by_norms
        dense = points.dense.astype(np.float64)
        if len(points) == 1 and points.sparse is None:
            return (out + self._on_one_row(dense[0])).T
        for to_support, coef in self.pieces:
            height = min(LIMITS.predict_tile_pairs // len(coef), len(points))
            memory = aligned_zeros(3 * height, len(coef))
            for rows in chunks(len(points), height):
                scratch = memory[: 3 * (rows.stop - rows.start)].reshape(3, -1, len(coef))
                if points.sparse is not None:
                    scratch[:2] = to_support.sparse_part(points[rows], len(coef))
                add_distances(dense[rows], to_support.columns, to_support.limits, scratch)
                first, second, values = scratch.reshape(3, -1)
                mix_laplacian_and_matern(first, second, self.rates, self.factors, values)
                out[rows] += scratch[2] @ coef
        return out.T

    def _on_one_row(self, row: Array) -> Array:
        """The same sums in numpy. Loading the compiled loops takes a new process a second."""
        sums = []
        for to_support, coef in self.pieces:
            differences = to_support.columns - row[:, None]
            np.abs(differences, out=differences)
            np.minimum(differences, to_support.limits[:, None], out=differences)
            manhattan = differences.sum(axis=0)
            squared = np.einsum("ij,ij->j", differences, differences)
            r = np.sqrt(3 * self.rates[1] * squared)
            values = [np.exp(-self.rates[0] * manhattan), (1 + r) * np.exp(-r), manhattan, squared]
            sums.append(self.factors @ values @ coef)
        return np.sum(sums, axis=0)
