"""Quick sums of a table's four metric kernels over many training rows.

`TableFunctions` predicts with all four, at a cost that grows with the support vectors. `ColumnSums`
has the additive and the linear kernel alone, whose sums over any number of rows are a small look-up
table for each feature. A fit with cells uses it to keep those two kernels exact.
"""

import copy
from collections.abc import Callable, Iterator

import numpy as np

from ..._persistence import stored
from ..._utils.arrays import Array, aligned_zeros, chunks, evenly_spaced, offsets
from ..._utils.compiled import compiled
from ..._utils.limits import LIMITS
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


@stored("table_column_sums")
class ColumnSums(ExactSums):
    """The sums of the additive and the linear kernel over many rows, one feature at a time.

    Both kernels are sums over the features. For two levels that would be s apart, the additive one
    is ``s / 2 * (1 + [a == b])``, and the linear one is the same with s^2. For numbers, the linear
    one is ``a b``. The additive one is ``min(|a|, |b|)`` if the signs agree and else 0, as for a
    Brownian motion that starts at 0. So a function of either is piecewise linear between each
    feature's `knots`, which are the values of a number, or all the codes of levels.

    The statistics are the coefficients' sums at each knot, then each feature's slope in the linear
    kernel, then the coefficients' total.
    """

    units: Array  # the metric's factors for its two distances
    steps: Array  # for each feature, the distance between two levels, or infinity for a number
    knots: list[Array]
    n_rows: int
    places: list[tuple[Array, Array]] | None  # the `_places` of the training rows, unless compact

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
        self.places = list(self._places(points))

    @property
    def members(self) -> Array:
        """The positions of the additive and the linear kernel among the four `MetricKernels`."""
        return np.array([2, 3])

    def compact(self) -> "ColumnSums":
        """Return a copy without the training rows' positions, which works on given rows only."""
        small = copy.copy(self)
        small.places = None
        return small

    def statistics(self, coef: Array, rows: Points | None = None) -> Array:
        """Return the sums that determine ``coef @ K(rows, .)`` for the additive and linear kernels.

        `coef` has shape (n_functions, n_rows), and the rows are the training rows unless `rows` is
        given. Each function gets one row of the result, with three kinds of sums side by side:

        - for each feature, a histogram of the coefficients over its knots (its grid of values);
        - for each feature x, the slope ``coef @ x``;
        - the total of the coefficients.

        A value between two knots shares its coefficient between them, as in linear interpolation.
        """
        by_row = np.ascontiguousarray(coef.T)
        out = np.zeros((sum(map(len, self.knots)) + len(self.steps) + 1, len(coef))).T
        sums, slopes, total = self._split(out)
        total[:] = coef.sum(axis=1)
        for j, (codes, shares) in enumerate(self._places(rows)):
            _add_to_knots(codes, shares, by_row, sums[j])
            # Training values lie within the knots, whose sums then give the slope. Others may not.
            slopes[j] = self.knots[j] @ sums[j] if rows is None else coef @ rows.dense[:, j]
        return out

    def function(self, statistics: Array) -> Callable[[Points | None], Array]:
        """Return a callable that gives ``coef @ K(rows, points)``, from coef's `statistics`.

        It takes points, or None for the training rows, and returns shape (n_functions, 2,
        n_points). The middle axis has the additive and the linear kernel. Each is a sum over the
        features, whose terms are interpolated in small tables. Outside a table, the linear kernel's
        term is extrapolated.
        """
        tables, slopes, total = self._tables(statistics)
        steps = self.steps[self.steps < np.inf]
        # The tables leave out the s / 2, or s^2 / 2, that any two levels have in common.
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

    def by_feature(
        self, statistics: Array, weights: Array, points: Points, background: Points
    ) -> Array:
        """Split some scores by feature, shape (n_points, n_features, n_functions).

        A score is a weighted sum of one function under the additive and one under the linear
        kernel, which both come from `statistics`, and are both sums over the features. `weights`
        has a column for each kernel, and either one row or a row for each function. A feature's
        contribution is its term at the point, less that term's mean over the `background` rows.
        """
        tables, slopes, _ = self._tables(statistics)
        factors = (weights * self.units).T

        def parts(rows: Points) -> Array:
            """Return each feature's part of the functions at these rows, before any centring."""
            out = factors[1] * self._beyond(rows)[:, :, None] * slopes
            for j, (codes, shares) in enumerate(self._places(rows)):
                both = np.zeros((len(rows), 2 * len(statistics)))
                _add_from_knots(codes, shares, tables[j], both)
                out[:, j] += (factors * both.reshape(len(rows), 2, -1)).sum(axis=1)
            return out

        return parts(points) - parts(background).mean(axis=0)

    def _places(self, points: Points | None) -> Iterator[tuple[Array, Array]]:
        """For each feature, yield the points' positions on its grid of values, for interpolation.

        The grid is `knots`. A position is the index of the knot below the point, and the fraction
        of the way to the next knot. A point outside the grid is moved to the nearer end. If
        `points` is None, the stored positions of the training rows are yielded.
        """
        if points is None:
            yield from self.places or ()
            return
        for knots, values in zip(self.knots, points.dense.T, strict=False):  # `dense` is padded
            codes = knots[1:-1].searchsorted(values, side="right")
            low, high = knots[codes], knots[codes + 1]
            shares = np.minimum(np.maximum((values - low) / (high - low), 0), 1)
            yield codes.astype(np.uint32), shares

    def _split(self, statistics: Array) -> tuple[list[Array], Array, Array]:
        """Cut `statistics`, shape (n_functions, n_statistics), into views of its three parts.

        They are a list with each feature's sums of coefficients at its knots, (n_knots,
        n_functions); the features' slopes, (n_features, n_functions); and the coefficients' total,
        (n_functions,).
        """
        ends = offsets(np.array([*map(len, self.knots), len(self.steps)]))[1:]
        *sums, slopes, total = np.split(statistics.T, ends)
        return sums, slopes, total[0]

    def _tables(self, statistics: Array) -> tuple[list[Array], Array, Array]:
        """Tabulate each feature's term of the functions with these `statistics`, for interpolation.

        A feature's table has a row for each of its knots, the values on its grid. The columns are
        the functions under the additive kernel, and then under the linear one. Return the list of
        tables, each feature's slopes under the linear kernel (0 if it is categorical), and the
        coefficients' total.
        """
        sums, slopes, total = self._split(np.array(statistics, order="F"))
        tables = []
        for knots, step, at_knots, slope in zip(self.knots, self.steps, sums, slopes, strict=True):
            if step == np.inf:
                _brownian(knots, int(knots.searchsorted(0)), at_knots)
                tables.append(np.hstack([at_knots, knots[:, None] * slope]))
            else:
                tables.append(np.hstack([step / 2 * at_knots, step**2 / 2 * at_knots]))
        return tables, slopes * (self.steps == np.inf)[:, None], total

    def _beyond(self, points: Points) -> Array:
        """Return each value's signed excess over its feature's grid, shape (n_points, n_features).

        The grid, `knots`, spans the training values, and the excess is 0 within it. Outside it the
        additive kernel's functions are constant, and the linear kernel's go on by slope times
        excess.
        """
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


@compiled
def _brownian(knots: Array, origin: int, sums: Array) -> None:
    """Multiply `sums` by the Gram of Brownian motion on the sorted `knots`, in place.

    That kernel, the additive one of a numeric feature, is ``min(|a|, |b|)`` if a and b have the
    same sign, and otherwise 0. `sums` has a row of coefficients for each knot and a column for each
    function, and knots[origin] is 0. Each function is 0 there and piecewise linear. Going outwards,
    its slope is the total of the coefficients that still lie ahead, so the product takes linear
    time.
    """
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
    """Add the rows' coefficients to a histogram over a grid: the transpose of interpolation.

    Row i lies the fraction shares[i] of the way from grid point codes[i] to the next. It adds
    ``shares[i] * coef[i]`` to out[codes[i] + 1], and the rest of coef[i] to out[codes[i]]. `coef`
    has shape (n_rows, n_functions), and `out` (n_knots, n_functions).
    """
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
    """Interpolate linearly between the rows of `table`, and add the results to `out`.

    out[i] gets the value at the fraction shares[i] of the way from table[codes[i]] to the next row.
    The common case of two columns (one function, under two kernels) is unrolled, for speed.
    """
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
