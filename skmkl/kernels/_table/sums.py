"""Sums of the additive and the linear kernel over all the training rows, a column at a time.

Both kernels are sums over the features. For levels, each is a constant plus an indicator of equal
levels. For numbers, the linear one is a product, and the additive one is the covariance of a
Brownian motion that starts at 0. So a function of either is a table for each feature.

Fitted functions of a table bank, arranged once so that each prediction is quick.
"""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._persistence import stored
from ..._utils.arrays import Array, aligned_zeros, chunks, evenly_spaced, offsets
from ..._utils.compiled import compiled
from ..._utils.limits import LIMITS
from .._distances import mix_laplacian_and_matern
from .._kernel import ExactSums, Sum
from .distances import DistancesTo, Metric, Points, add_distances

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


# A number of more distinct values is interpolated between so many, whose table stays in the
# processor's cache. That loses under 0.01% of the additive kernel, and nothing of the linear one.
_MAX_KNOTS = 16_384


@compiled
def _brownian(knots: Array, origin: int, sums: Array) -> None:
    """In place, from the coefficients' sums at the knots to the function's values there."""
    for k in range(sums.shape[1]):
        for stop, step in ((len(knots), 1), (-1, -1)):
            slope, value = 0.0, 0.0
            for i in range(origin + step, stop, step):
                slope += sums[i, k]
            for i in range(origin + step, stop, step):
                value += slope * abs(np.float64(knots[i]) - knots[i - step])
                slope -= sums[i, k]
                sums[i, k] = value
        sums[origin, k] = 0.0


@compiled
def _add_to_knots(codes: Array, shares: Array, coef: Array, out: Array) -> None:
    """Each row gives its share to the knot after its own."""
    if coef.shape[1] == 1:  # a loop of one turn would double the time
        for i in range(len(codes)):
            out[codes[i], 0] += (1 - np.float64(shares[i])) * coef[i, 0]
            out[codes[i] + 1, 0] += shares[i] * coef[i, 0]
        return
    for i in range(len(codes)):
        code, share = codes[i], shares[i]
        for k in range(coef.shape[1]):
            out[code, k] += (1 - np.float64(share)) * coef[i, k]
            out[code + 1, k] += share * coef[i, k]


@compiled
def _add_from_knots(codes: Array, shares: Array, table: Array, out: Array) -> None:
    if table.shape[1] == 2:
        for i in range(len(codes)):
            code, share = codes[i], shares[i]
            out[i, 0] += table[code, 0] + share * (table[code + 1, 0] - table[code, 0])
            out[i, 1] += table[code, 1] + share * (table[code + 1, 1] - table[code, 1])
        return
    for i in range(len(codes)):
        code, share = codes[i], shares[i]
        for k in range(table.shape[1]):
            out[i, k] += table[code, k] + share * (table[code + 1, k] - table[code, k])


def _number_knots(values: Array) -> Array:
    """0 is one of them. There are at least two."""
    distinct = np.unique(values)
    ends = distinct[0], 0, distinct[-1] if distinct.any() else 1
    return np.union1d(
        distinct[evenly_spaced(len(distinct), _MAX_KNOTS)], np.array(ends, np.float32)
    )


@stored("table_column_sums")
class ColumnSums(ExactSums):
    """Each feature has `knots`: the values of a number, or all the codes of levels.

    `places` has, for each feature, the training rows' knots and how far they are towards the next.
    The statistics are the coefficients' sums at each knot, then each feature's slope in the linear
    kernel, then the coefficients' total.
    """

    def __init__(self, metric: Metric, n_codes: Array, points: Points) -> None:
        """A feature of levels has codes below its entry in `n_codes`."""
        self.units, self.steps = metric.units, metric.limits[: len(metric.factors)].astype(float)
        self.knots = [
            _number_knots(points.dense[:, j])
            if step == np.inf
            else np.arange(n_codes[j], dtype=np.float32) * metric.factors[j]
            for j, step in enumerate(self.steps)
        ]
        self.n_rows = len(points)
        self.places: Any = list(self._places(points))

    @property
    def members(self) -> Array:
        return np.array([2, 3])

    def compact(self) -> "ColumnSums":
        small = copy.copy(self)
        small.places = None
        return small

    def _places(self, points: Points | None) -> Iterator[tuple[Array, Array]]:
        if points is None:
            yield from self.places
            return
        for knots, values in zip(self.knots, points.dense.T, strict=False):
            codes = knots[1:-1].searchsorted(values, side="right")
            low, high = knots[codes], knots[codes + 1]
            shares = np.minimum(np.maximum((values - low) / (high - low), 0), 1)
            yield codes.astype(np.uint32), shares

    def _split(self, statistics: Array) -> tuple[list[Array], Array, Array]:
        """Views of the sums, the slopes and the total, each with a column for each function."""
        ends = offsets(np.array([*map(len, self.knots), len(self.steps)]))[1:]
        *sums, slopes, total = np.split(statistics.T, ends)
        return sums, slopes, total[0]

    def statistics(self, coef: Array, rows: Any = None) -> Array:
        by_row = np.ascontiguousarray(coef.T)
        out = np.zeros((sum(map(len, self.knots)) + len(self.steps) + 1, len(coef))).T
        sums, slopes, total = self._split(out)
        total[:] = coef.sum(axis=1)
        for j, (codes, shares) in enumerate(self._places(rows)):
            _add_to_knots(codes, shares, by_row, sums[j])
            slopes[j] = self.knots[j] @ sums[j] if rows is None else coef @ rows.dense[:, j]
        return out

    def _tables(self, statistics: Array) -> tuple[list[Array], Array, Array]:
        """Each feature's table, and slope in the linear kernel; and the total.

        A table has the additive kernel's functions at the knots, and beside them the linear one's.
        """
        sums, slopes, total = self._split(np.array(statistics, order="F"))
        tables = []
        for knots, step, own, slope in zip(self.knots, self.steps, sums, slopes, strict=True):
            if step == np.inf:
                _brownian(knots, int(knots.searchsorted(0)), own)
                tables.append(np.hstack([own, knots[:, None] * slope]))
            else:
                tables.append(np.hstack([step / 2 * own, step**2 / 2 * own]))
        return tables, slopes * (self.steps == np.inf)[:, None], total

    def _beyond(self, points: Points) -> Array:
        """How far each value is outside its knots. Only the linear kernel goes on there."""
        values = points.dense[:, : len(self.knots)].astype(np.float64)
        low, high = ([knots[end] for knots in self.knots] for end in (0, -1))
        return values - np.clip(values, low, high)

    def by_feature(
        self, statistics: Array, weights: Array, points: Points, background: Points
    ) -> Array:
        """Each feature's part of the two kernels' weighted sum, less its background mean."""
        tables, slopes, _ = self._tables(statistics)
        factors = weights * self.units

        def parts(rows: Points) -> Array:
            out = factors[1] * self._beyond(rows)[:, :, None] * slopes
            for j, (codes, shares) in enumerate(self._places(rows)):
                both = np.zeros((len(rows), 2 * len(statistics)))
                _add_from_knots(codes, shares, tables[j], both)
                out[:, j] += factors @ both.reshape(len(rows), 2, -1)
            return out

        return parts(points) - parts(background).mean(axis=0)

    def function(self, statistics: Array) -> Sum:
        tables, slopes, total = self._tables(statistics)
        steps = self.steps[self.steps < np.inf]
        constants = np.outer([steps.sum() / 2, steps @ steps / 2], total)

        def evaluate(points: Points | None) -> Array:
            out = np.tile(constants.ravel(), (self.n_rows if points is None else len(points), 1))
            for table, (codes, shares) in zip(tables, self._places(points), strict=True):
                _add_from_knots(codes, shares, table, out)
            out = out.reshape(len(out), 2, -1)
            if points is not None:
                out[:, 1] += self._beyond(points) @ slopes
            return out.transpose(2, 1, 0) * self.units[:, None]

        return evaluate
