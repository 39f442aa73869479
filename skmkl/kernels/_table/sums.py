"""Quick sums of a table's four metric kernels over many training rows.

`TableFunctions` predicts with all four, at a cost that grows with the support vectors. `ColumnSums`
has the additive and the linear kernel alone, whose sums over any number of rows are a small look-up
table for each feature. A fit with cells uses it to keep those two kernels exact.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.sparse import csr_array

from ..._persistence import WithoutCaches, stored
from ..._utils.arrays import Array, aligned_zeros, chunks, evenly_spaced, offsets
from ..._utils.compiled import compiled, helper
from ..._utils.limits import LIMITS
from ..._utils.threads import in_threads, sum_in_threads
from .._distances import mix_laplacian_and_matern
from .._kernel import ExactSums
from .distances import DistancesTo, Metric, Points, add_distances

# A tile's support rows have at most this many features in all, so that they stay in the processor's
# cache. But a vectorised loop needs at least the second number of rows.
_TILE_FEATURES, _LEAST_SUPPORT = 2**16, 256
_CACHE_LINE = 8  # float64 values
# A number with more distinct values is interpolated between this many, so that its table stays in
# the processor's cache. That loses under 0.01% of the additive kernel, and none of the linear one.
_MAX_KNOTS = 16_384


class TableFunctions:
    """The functions coef @ K(support, .), where K is a weighted sum of the four metric kernels.

    The additive and the linear kernel are (d(a, 0) + d(b, 0) - d(a, b)) / 2, for the two distances
    d that the other two kernels need anyway. Only the last term depends on the pair.
    """

    def __init__(
        self, metric: Metric, rates: Array, support: Points, weights: Array, coef: Array
    ) -> None:
        """Precompute what is needed to evaluate ``coef @ K(support, b)`` quickly at new rows b.

        K is the sum of the Laplacian, Matérn, additive and linear kernels, with these `weights`.
        `rates` multiply the distances in the first two. `coef` has shape (n_functions,
        len(support)).

        The last two kernels are ``(norm(a) + norm(b) - distance(a, b)) / 2``. Their terms in the
        support vectors' norms are summed into `constants`, and `by_norms` has the coefficients of
        b's norms. The rest depends on the pair, so the support vectors are cut into tiles that fit
        the cache.
        """
        self.rates = rates * metric.units
        halves = weights[2:] * metric.units / 2
        self.factors = np.r_[weights[:2], -halves]
        self.constants = coef @ support.norms @ halves
        self.by_norms = np.outer(halves, coef.sum(axis=1))
        width = max(_TILE_FEATURES / max(len(metric.limits), 1), _LEAST_SUPPORT)
        pieces = chunks(len(support), min(width, LIMITS.predict_tile_support))
        self.tiles = [_padded_tile(support[rows], coef[:, rows], metric) for rows in pieces]

    def __call__(self, points: Points) -> Array:
        """Return ``coef @ K(support, points)``, shape (n_functions, n_points).

        The terms that need only the rows' norms come first. Then, for one *tile* (a slice of the
        support vectors) and a few points at a time, the Manhattan and the squared Euclidean
        distances are computed, turned into the weighted sum of the four kernels, and multiplied by
        the coefficients.
        """
        out = self.constants + points.norms @ self.by_norms
        dense = points.dense.astype(np.float64)
        if len(points) == 1 and points.sparse is None:
            return (out + sum(self._on_one_row(dense[0], *tile) for tile in self.tiles)).T
        for to_support, coef in self.tiles:
            height = min(LIMITS.predict_tile_pairs // len(coef), len(points))
            # This holds both distances and the kernel. Mixing clears the distances for the next
            # rows.
            memory = aligned_zeros(3 * height, len(coef))
            for rows in chunks(len(points), height):
                scratch = memory[: 3 * (rows.stop - rows.start)].reshape(3, -1, len(coef))
                if points.sparse is not None:
                    scratch[:2] = to_support.sparse_part(points[rows], len(coef))
                add_distances(dense[rows], to_support.columns, to_support.limits, scratch)
                manhattan, squared, values = scratch.reshape(3, -1)
                mix_laplacian_and_matern(manhattan, squared, self.rates, self.factors, values)
                out[rows] += scratch[2] @ coef
        return out.T

    def _on_one_row(self, row: Array, to_support: DistancesTo, coef: Array) -> Array:
        """Return ``K(row, tile) @ coef`` for one tile of support vectors, shape (n_functions,).

        K is the weighted sum of the four kernels, without the terms in the rows' norms, which the
        caller adds. `limits` caps the differences, so that any two levels are equally far apart.
        This repeats the loop of `__call__` in numpy, since a new process that predicts one row
        would take a second to load the compiled loops.
        """
        differences = to_support.columns - row[:, None]
        np.abs(differences, out=differences)
        np.minimum(differences, to_support.limits[:, None], out=differences)
        manhattan = differences.sum(axis=0)
        squared = np.einsum("ij,ij->j", differences, differences)
        r = np.sqrt(3 * self.rates[1] * squared)
        values = [np.exp(-self.rates[0] * manhattan), (1 + r) * np.exp(-r), manhattan, squared]
        return self.factors @ values @ coef


def _padded_tile(vectors: Points, coef: Array, metric: Metric) -> tuple[DistancesTo, Array]:
    """Arrange some support vectors for quick distances, and return them with ``coef.T``.

    The vectors are repeated, with coefficients of 0, until each feature fills an odd number of
    cache lines. At a power of two, all the features would compete for the same few places in the
    cache, and predictions from 128 columns would take a fifth longer.
    """
    n_rows = len(vectors)
    n_added = (_CACHE_LINE - n_rows) % (2 * _CACHE_LINE)
    to_support = DistancesTo(vectors[np.arange(n_rows + n_added) % n_rows], metric, np.float64)
    columns = aligned_zeros(*to_support.columns.shape)
    columns[:] = to_support.columns
    to_support.columns = columns
    return to_support, np.pad(coef.T, [(0, n_added), (0, 0)])


@dataclass(frozen=True, eq=False)
class _LocatedPoints(Points):
    """Points with the results of `ColumnSums._places` and `_beyond`, which is sparse."""

    places: tuple[Array, Array]
    beyond: csr_array


@stored("table_column_sums")
class ColumnSums(WithoutCaches, ExactSums):
    """The sums of the additive and the linear kernel over many rows, one feature at a time.

    Both kernels are sums over the features. For two levels that would be s apart, the additive one
    is ``s / 2 * (1 + [a == b])``, and the linear one is the same with s^2. For numbers, the linear
    one is ``a b``. The additive one is ``min(|a|, |b|)`` if the signs agree and else 0, as for a
    Brownian motion that starts at 0. So a function of either is piecewise linear between each
    feature's `knots`, which are the values of a number, or all the codes of levels.

    The statistics are the coefficients' sums at each knot, then each feature's slope in the linear
    kernel, then the coefficients' total.
    """

    members = np.array([2, 3])  # the additive and the linear kernel, among the four `MetricKernels`
    units: Array  # the metric's factors for its two distances
    steps: Array  # for each feature, the distance between two levels, or infinity for a number
    knots: list[Array]
    n_rows: int
    places: tuple[Array, Array] | None  # the `_places` of the training rows, unless compact

    def __init__(self, metric: Metric, n_codes: Array, points: Points) -> None:
        """Choose each feature's *knots*, the values at which its functions are tabulated.

        A numeric feature's knots come from its values in the training `points`. Those of a
        categorical feature j are its n_codes[j] codes, scaled as in the points. Each training row's
        position among the knots is kept, since a fit sums over those rows many times.
        """
        self.units, self.n_rows = metric.units, len(points)
        self.steps = metric.limits[: len(metric.factors)].astype(float)
        self.knots = [
            _number_knots(points.dense[:, j])
            if step == np.inf
            else np.arange(n_codes[j], dtype=np.float32) * metric.factors[j]
            for j, step in enumerate(self.steps)
        ]
        self.places = self._places(points)

    @cached_property
    def _starts(self) -> Array:
        """The position of each feature's first knot in `_all_knots`, and then their number."""
        return offsets(np.array(list(map(len, self.knots)), np.intp))

    @cached_property
    def _all_knots(self) -> Array:
        """The knots of all the features, end to end."""
        return np.concatenate([np.zeros(0), *self.knots])

    @cached_property
    def _code_type(self) -> type:
        """The type of a knot's index within its feature. Only a category can have very many."""
        return np.uint16 if max(map(len, self.knots), default=0) <= 2**16 else np.uint32

    def compact(self) -> "ColumnSums":
        """Return a copy without the training rows' positions, which works on given rows only."""
        small = copy.copy(self)
        small.places = None
        return small

    def located(self, rows: Points) -> Points:
        found = self._places(rows), csr_array(self._beyond(rows))
        return _LocatedPoints(rows.dense, rows.sparse, rows.norms, *found)

    def statistics(self, coef: Array, rows: Points | None = None) -> Array:
        """Return the sums that determine ``coef @ K(rows, .)`` for the additive and linear kernels.

        `coef` has shape (n_functions, n_rows), and the rows are the training rows unless `rows` is
        given. Each function gets one row of the result, with three kinds of sums side by side:

        - for each feature, a histogram of the coefficients over its knots (its grid of values);
        - for each feature x, the slope ``coef @ x``;
        - the total of the coefficients.

        A value between two knots shares its coefficient between them, as in linear interpolation.
        """
        by_row, (codes, shares) = np.ascontiguousarray(coef.T), self._places(rows)

        def of_chunk(k: slice) -> Array:
            sums = np.zeros((self._starts[-1], len(coef)))
            return _add_to_knots(self._starts, codes[k], shares[k], by_row[k], sums)

        sums = sum_in_threads(of_chunk, _row_chunks(codes), codes.size * len(coef))
        slopes = np.add.reduceat(sums * self._all_knots[:, None], self._starts[:-1])
        if rows is not None:  # Training values lie within the knots, and others may not.
            slopes += self._beyond(rows).T @ by_row
        return np.vstack([sums, slopes, coef.sum(axis=1)]).T

    def function(self, statistics: Array) -> Callable[[Points | None], Array]:
        """Return a callable that gives ``coef @ K(rows, points)``, from coef's `statistics`.

        It takes points, or None for the training rows, and returns shape (n_functions, 2,
        n_points). The middle axis has the additive and the linear kernel. Each is a sum over the
        features, whose terms are interpolated in small tables. Outside a table, the linear kernel's
        term is extrapolated.
        """
        table, slopes, total = self._table(statistics)
        steps = self.steps[self.steps < np.inf]
        # The tables leave out the s / 2, or s^2 / 2, that any two levels have in common.
        constants = np.outer([steps.sum() / 2, steps @ steps / 2], total)

        def evaluate(points: Points | None) -> Array:
            codes, shares = self._places(points)
            out, pieces = np.tile(constants.ravel(), (len(codes), 1)), _row_chunks(codes)
            work = codes.size * len(statistics)
            add = partial(_add_from_knots, self._starts)
            in_threads(lambda k: add(codes[k], shares[k], table, out[k]), pieces, work)
            out = out.reshape(len(out), 2, -1)
            if points is not None:
                out[:, 1] += self._beyond(points) @ slopes
            return out.transpose(2, 1, 0) * self.units[:, None]

        return evaluate

    def by_feature(
        self, statistics: Array, weights: Array, points: Points, background: Points
    ) -> Array:
        """Split some scores by feature, shape (n_points, n_features, n_functions).

        A score is a weighted sum of one function under the additive and one under the linear
        kernel, which both come from `statistics`, and are both sums over the features. `weights`
        has a column for each kernel, and either one row or a row for each function. A feature's
        contribution is its term at the point, less that term's mean over the `background` rows.
        """
        table, slopes, _ = self._table(statistics)
        factors = (weights * self.units).T

        def parts(rows: Points) -> Array:
            """Return each feature's part of the functions at these rows, before any centring."""
            out = factors[1] * self._beyond(rows)[:, :, None] * slopes
            codes, shares = self._places(rows)
            for j in range(len(self.knots)):
                both = np.zeros((len(rows), 2 * len(statistics)))
                own = codes[:, j, None].copy(), shares[:, j, None].copy()
                _add_from_knots(self._starts[j:], *own, table, both)
                out[:, j] += (factors * both.reshape(len(rows), 2, -1)).sum(axis=1)
            return out

        return parts(points) - parts(background).mean(axis=0)

    def _places(self, points: Points | None) -> tuple[Array, Array]:
        """Return the points' positions among each feature's knots, for interpolation.

        A position is the index of the knot below the point, and the fraction of the way to the
        next knot. Both have the shape (n_points, n_features). A point outside the knots
        is moved to the nearer end. None stands for the training rows, whose positions are stored.
        """
        if points is None:
            assert self.places is not None
            return self.places
        if isinstance(points, _LocatedPoints):
            return points.places
        shape = len(points), len(self.knots)
        codes: Array = np.empty(shape, self._code_type)
        shares = np.empty(shape, np.float32)

        def fill(k: slice) -> None:
            _write_places(points.dense[k], self._all_knots, self._starts, codes[k], shares[k])

        in_threads(fill, _row_chunks(codes), 5 * codes.size)
        return codes, shares

    def _table(self, statistics: Array) -> tuple[Array, Array, Array]:
        """Tabulate each feature's term of the functions with these `statistics`, for interpolation.

        The table has a row for each of `_all_knots`. Its columns are the functions under the
        additive kernel, and then under the linear one. Return it with each feature's slopes under
        the linear kernel (0 if it is categorical), and the coefficients' total.
        """
        sums, slopes, total = np.split(np.array(statistics.T, order="C"), [self._starts[-1], -1])
        table = np.empty((len(sums), 2 * len(statistics)))
        _write_table(self._all_knots, self._starts, self.steps, sums, slopes, table)
        return table, slopes * (self.steps == np.inf)[:, None], total[0]

    def _beyond(self, points: Points) -> Array:
        """Return each value's signed excess over its feature's grid, shape (n_points, n_features).

        The grid, `knots`, spans the training values, and the excess is 0 within it. Outside it the
        additive kernel's functions are constant, and the linear kernel's go on by slope times
        excess.
        """
        if isinstance(points, _LocatedPoints):
            return points.beyond
        values = points.dense[:, : len(self.knots)].astype(np.float64)
        low, high = ([knots[end] for knots in self.knots] for end in (0, -1))
        return values - np.clip(values, low, high)


def _number_knots(values: Array) -> Array:
    """Return the sorted grid on which functions of a numeric feature are tabulated.

    It has the feature's distinct training values, or `_MAX_KNOTS` of them and both extremes. It
    also has 0, where the additive kernel has a corner. If all the values are 0, then 1 is added so
    that there is an interval to interpolate in.
    """
    distinct = np.unique(values)
    ends = np.array([distinct[0], 0, distinct[-1] if distinct.any() else 1], np.float32)
    return np.union1d(distinct[evenly_spaced(len(distinct), _MAX_KNOTS)], ends)


def _row_chunks(codes: Array) -> list[slice]:
    """Slice the rows of some places into pieces that are each worth a call."""
    return chunks(len(codes), LIMITS.values_per_product / max(codes.shape[1], 1)) or [slice(0)]


@compiled
def _write_places(dense: Array, knots: Array, starts: Array, codes: Array, shares: Array) -> None:
    """Do the work of `ColumnSums._places`, by bisection among each feature's knots."""
    for j in range(codes.shape[1]):
        for i in range(len(codes)):
            value, low, n_left = dense[i, j], starts[j], starts[j + 1] - starts[j] - 1
            while n_left > 1:
                half = n_left // 2
                low += half * (knots[low + half] <= value)
                n_left -= half
            share = (value - knots[low]) / (knots[low + 1] - knots[low])
            codes[i, j], shares[i, j] = low - starts[j], min(max(share, 0.0), 1.0)


@compiled
def _write_table(
    knots: Array, starts: Array, steps: Array, sums: Array, slopes: Array, out: Array
) -> None:
    """Do the work of `ColumnSums._table`, given the coefficients' `sums` at each of the knots."""
    n_functions = sums.shape[1]
    for j in range(len(steps)):
        own, step = slice(starts[j], starts[j + 1]), steps[j]
        for i in range(own.start, own.stop):
            for k in range(n_functions):
                out[i, k] = step / 2 * sums[i, k] if step < np.inf else 0.0
                linear = step * out[i, k] if step < np.inf else knots[i] * slopes[j, k]
                out[i, n_functions + k] = linear
        if step == np.inf:
            _write_brownian(knots[own], sums[own], out[own])


@helper
def _write_brownian(knots: Array, sums: Array, out: Array) -> None:
    """Multiply `sums` by the Gram of Brownian motion on the sorted `knots`, one of which is 0.

    That kernel, the additive one of a numeric feature, is ``min(|a|, |b|)`` if a and b have the
    same sign, and otherwise 0. `sums` has a row of coefficients for each knot and a column for each
    function, and so have the first columns of `out`. Each function is 0 at 0, and piecewise linear.
    Going outwards, its slope is the total of the coefficients that still lie ahead, so the product
    takes linear time.
    """
    origin = 0
    while knots[origin] < 0:
        origin += 1
    for k in range(sums.shape[1]):
        for stop, step in ((len(knots), 1), (-1, -1)):
            slope, value = 0.0, 0.0
            for i in range(origin + step, stop, step):
                slope += sums[i, k]
            for i in range(origin + step, stop, step):
                value += slope * abs(knots[i] - knots[i - step])
                slope -= sums[i, k]
                out[i, k] = value


@compiled
def _add_to_knots(starts: Array, codes: Array, shares: Array, coef: Array, out: Array) -> Array:
    """Add the rows' coefficients to a histogram over the knots, and return it.

    This is the transpose of interpolation. In feature j, row i lies the fraction shares[i, j] of
    the way from the knot starts[j] + codes[i, j] to the next. That fraction of coef[i] goes to the
    next knot, and the rest to that one. `coef` has shape (n_rows, n_functions), and `out` (n_knots,
    n_functions).
    """
    for i in range(len(codes)):
        below, fractions, values = codes[i], shares[i], coef[i]
        if len(values) == 1:  # A loop of one turn would double the time.
            value = values[0]
            for j in range(len(below)):
                code, moved = np.uint64(starts[j] + below[j]), fractions[j] * value
                out[code, 0] += value - moved
                out[code + np.uint64(1), 0] += moved
            continue
        for j in range(len(below)):
            code, share = np.uint64(starts[j] + below[j]), np.float64(fractions[j])
            low, high = out[code], out[code + np.uint64(1)]
            for k in range(len(values)):
                low[k] += (1 - share) * values[k]
                high[k] += share * values[k]
    return out


@compiled
def _add_from_knots(starts: Array, codes: Array, shares: Array, table: Array, out: Array) -> None:
    """Interpolate between the rows of `table` in each feature, and add the results to `out`.

    The places are as in `_add_to_knots`. The common case of two columns, for one function under two
    kernels, is unrolled for speed.
    """
    for i in range(len(codes)):
        below, fractions, totals = codes[i], shares[i], out[i]
        if len(totals) == 2:
            for j in range(len(below)):
                low, share = np.uint64(starts[j] + below[j]), fractions[j]
                high = low + np.uint64(1)
                totals[0] += table[low, 0] + share * (table[high, 0] - table[low, 0])
                totals[1] += table[low, 1] + share * (table[high, 1] - table[low, 1])
            continue
        for j in range(len(below)):
            low, share = np.uint64(starts[j] + below[j]), fractions[j]
            lows, highs = table[low], table[low + np.uint64(1)]
            for k in range(len(totals)):
                totals[k] += lows[k] + share * (highs[k] - lows[k])
