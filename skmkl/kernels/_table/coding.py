"""A whole table as coded rows: a dense block of features, and a sparse block if it needs one.

How one column of a table becomes features: numbers on a common scale, and codes of levels.

Increasing maps that put columns of numbers on a common scale, whatever their units and skew.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import time
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, issparse
from scipy.special import ndtri

from ..._data.containers import ColumnError, abridged, column_labels, is_frame, take_columns
from ..._data.levels import Levels, distinct_levels, is_far_more, warn_of_gaps
from ..._data.table import Column, OpenTable, as_floats, as_objects
from ..._data.written import interpreted, later_gaps, offsets_by_month, on_training_clock, parsed
from ..._persistence import WithoutCaches, stored
from ..._utils.arrays import Array, chunks, distribution, quantiles
from ..._utils.limits import LIMITS

# The 5% and 95% points of a normal distribution are this many standard deviations apart.
_NORMAL_RANGE = 3.3
# Reached 22,000 spreads from the median.
_MAX_TAMED = 20.0
# Normal scores are interpolated between knots. More would follow the sample's noise.
_MAX_KNOTS = 33
_LEAST_RANK = 1e-3


def tame(deviations: Array, spread: Any) -> Array:
    """Linear within a spread or two of zero, and logarithmic beyond."""
    with np.errstate(over="ignore"):
        tamed = 2 * np.arcsinh(deviations / spread / 2)
    return tamed.clip(-_MAX_TAMED, _MAX_TAMED)


def _spread(deviations: Array, masses: Array) -> float:
    """A robust standard deviation, which is positive unless every deviation is zero."""
    low, high = quantiles(deviations, masses, [0.05, 0.95])
    if high > low:
        return float(high / _NORMAL_RANGE - low / _NORMAL_RANGE)
    is_off = deviations != 0
    sizes, size_masses = distribution(np.abs(deviations[is_off]), masses[is_off])
    return float(quantiles(sizes, size_masses, 0.5) * np.sqrt(size_masses.sum() / masses.sum()))


class Blend(NamedTuple):
    """The factors of a number's rank, its normal score and its tamed value in a sum of spread 1."""

    rank: float
    score: float
    tamed: float


# Rare classes lie in the tails, which the normal score resolves. A squared error is in the bulk.
FOR_CLASSES, FOR_NUMBERS = Blend(0.0, 0.65, 0.2), Blend(1.3, 0.2, 0.2)


@stored("table_scale")
class Scale:
    """An increasing map of numbers: their rank, its normal score and their tamed distance, added.

    The rank resolves crowded values, the score both tails, and the distance from the median keeps
    far values apart.
    A gap goes where the median does, and infinity where the last finite training value does.
    """

    def __init__(self, values: Array, masses: Array, blend: Blend) -> None:
        """`values` are finite, distinct and sorted, and at least two."""
        self.tamed_factor = blend.tamed
        self.low = values[0]
        self.high = values[-1]
        self.median = float(quantiles(values, masses, 0.5))
        self.spread = max(_spread(self._deviations(values), masses), np.finfo(float).tiny)
        ranks = (np.cumsum(masses) - masses / 2) / masses.sum()
        scores = blend.score * ndtri(np.clip(ranks, _LEAST_RANK, 1 - _LEAST_RANK))
        scores += blend.rank * ranks
        scores -= scores[np.searchsorted(values, self.median)]
        knots = np.arange(len(values))
        if len(knots) > _MAX_KNOTS:
            knots = np.unique(quantiles(knots, masses, np.linspace(0, 1, _MAX_KNOTS)))
        self.knots = tame(self._deviations(values[knots]), self.spread)
        self.scores = scores[knots]

    def _deviations(self, values: Array) -> Array:
        """Halved, so that the difference of two finite numbers is finite."""
        return values / 2 - self.median / 2

    def __call__(self, values: Array) -> Array:
        return Scales([self])(values[None])[0]


class Scales:
    """Several scales, each for one row of a matrix."""

    def __init__(self, scales: list[Scale]) -> None:
        self.scales = scales
        numbers = [[s.low, s.high, s.median, s.spread, s.tamed_factor] for s in scales]
        columns = np.reshape(numbers, (-1, 5)).T[:, :, None]
        self.low, self.high, self.median, self.spread, self.tamed_factor = columns

    def __call__(self, values: Array) -> Array:
        if not np.isfinite(values).all():
            ends = [np.isnan(values), values == np.inf, values == -np.inf]
            values = np.select(ends, [self.median, self.high, self.low], values)
        tamed = tame(values / 2 - self.median / 2, self.spread)
        out = self.tamed_factor * tamed
        for scale, own, sums in zip(self.scales, tamed, out, strict=True):
            sums += np.interp(own, scale.knots, scale.scores)
        return out


_ROWS_AT_ONCE = 2048  # their temporary arrays stay in the cache
_DAY = 86_400.0
_DAYS_IN_YEAR = 365.25
N_ASPECT_CODES = 8  # the most that a number or a time gives: the weekdays, and a gap


def _gap_codes(values: Array) -> Array:
    """0 for a finite number, and a level each for a gap and the two infinities."""
    return np.isnan(values) + 2.0 * (values == np.inf) + 3.0 * (values == -np.inf)


def _weekday(seconds: Array) -> Array:
    return np.floor(seconds / _DAY) % 7


def _day_angle(seconds: Array) -> Array:
    return 2 * np.pi * (seconds % _DAY) / _DAY


def _year_angle(seconds: Array) -> Array:
    days = np.floor(seconds / _DAY).astype("datetime64[D]")
    day_of_year = (days - days.astype("datetime64[Y]")) / np.timedelta64(1, "D")
    return 2 * np.pi * day_of_year / _DAYS_IN_YEAR


# Each aspect of a column: its function of the values, and whether the results are levels.
_ASPECTS: dict[str, tuple[Any, bool]] = {
    "value": (np.asarray, False),
    "level": (np.asarray, True),
    "gap": (_gap_codes, True),
    "weekday": (lambda seconds: np.nan_to_num(_weekday(seconds), nan=7), True),
    # Rounded, so that angles with equal sines or cosines have equal ranks.
    "day_cosine": (lambda seconds: np.cos(_day_angle(seconds)).round(12), False),
    "day_sine": (lambda seconds: np.sin(_day_angle(seconds)).round(12), False),
    "year_cosine": (lambda seconds: np.cos(_year_angle(seconds)).round(12), False),
    "year_sine": (lambda seconds: np.sin(_year_angle(seconds)).round(12), False),
}


def _cycles(seconds: Array) -> list[str]:
    """The aspects of the cycles that the times cover. Less than a cycle only repeats the trend."""
    known = seconds[np.isfinite(seconds)]
    days = np.ptp(known) / _DAY if len(known) else 0.0
    aspects = []
    if days >= 1:
        aspects += ["day_cosine", "day_sine"]
    if days >= 7:
        aspects += ["weekday"]
    if days >= 360:
        aspects += ["year_cosine", "year_sine"]
    return aspects


@stored("table_feature")
@dataclass(frozen=True)
class Feature:
    """One aspect of a column. It has a scale if it is a number, and none if it is a level.

    `difference` is the mean squared difference between two rows.
    """

    aspect: str
    scale: Scale | None
    difference: float

    def __call__(self, values: Array) -> Array:
        values = _ASPECTS[self.aspect][0](values)
        return values if self.scale is None else self.scale(values)


def _fit_feature(aspect: str, values: Array, weights: Array, blend: Blend) -> Feature | None:
    """None if the aspect is constant."""
    function, is_level = _ASPECTS[aspect]
    values = function(values)
    is_finite = np.isfinite(values)
    distinct, masses = distribution(values[is_finite], weights[is_finite])
    if len(distinct) < 2:
        return None
    shares = masses / masses.sum()
    if is_level:
        return Feature(aspect, None, float(shares @ (1 - shares)))
    scale = Scale(distinct, masses, blend)
    coded = scale(distinct)
    return Feature(aspect, scale, float(2 * shares @ (coded - shares @ coded) ** 2))


def _level_order(level: Any) -> tuple:
    """An order of levels of any types, in which 1, 1.0 and True stand together."""
    return (0, level) if isinstance(level, int | float | np.number) else (1, repr(level))


@stored("table_column")
class ColumnCoding:
    """The features of one column. A constant or empty column has none."""

    def __init__(self, given: Column, weights: Array, blend: Blend) -> None:
        column = interpreted(given)
        self.kind = column.kind
        self.gaps = later_gaps(given, column)
        self.is_ordered = column.order is not None
        self.levels: Levels | None = None
        # The time zone of the training rows, if they all had one, and their offsets from UTC.
        self.zone = next(iter(column.zones)) if len(column.zones) == 1 else None
        self.offsets = offsets_by_month(column)
        aspects = ["value", "gap"]
        if column.order is not None:
            self.levels = Levels(column.order, column.values[~column.missing])
        elif column.kind == "level":
            levels = sorted(distinct_levels(column.values), key=_level_order)
            self.levels = Levels(levels, column.values)
            aspects = ["level"]
        elif column.kind == "time":
            aspects += _cycles(column.values)
        self.gap_share = float(column.missing.mean())
        values = self._numbers(column)
        features = (_fit_feature(aspect, values, weights, blend) for aspect in aspects)
        self.features = [feature for feature in features if feature is not None]

    @property
    def is_continuous(self) -> bool:
        """Whether it holds numbers or times, of three values or more."""
        scale = self.features[0].scale
        return self.kind != "level" and scale is not None and len(scale.knots) > 2

    @property
    def n_strings(self) -> int:
        """How many of its levels are strings."""
        return 0 if self.levels is None else self.levels.n_strings

    def _numbers(self, column: Column) -> Array:
        """An unknown level has a code of its own. In an ordered category it is a gap."""
        if self.levels is None:
            return column.values
        codes = self.levels(column).astype(np.float64)
        codes[codes < 0] = np.nan if self.is_ordered else len(self.levels)
        return codes

    def __call__(self, column: Column) -> list[Array]:
        values = self._numbers(column)
        return [feature(values) for feature in self.features]


class NumberCodings:
    """The codings of some columns of numbers, applied together. `owners` are all the features'."""

    def __init__(self, codings: dict[int, ColumnCoding], positions: Array, owners: Array) -> None:
        self.positions = positions
        features = [feature for j in positions.tolist() for feature in codings[j].features]
        places = np.flatnonzero(np.isin(owners, positions))
        columns = positions.searchsorted(owners[places])
        is_gap = np.array([feature.scale is None for feature in features])
        self.scales = Scales([feature.scale for feature in features if feature.scale is not None])
        self.scaled_columns, self.scaled_places = columns[~is_gap], places[~is_gap]
        self.gap_columns, self.gap_places = columns[is_gap], places[is_gap]

    def write(self, values: Array, out: Array) -> None:
        """Fill these columns' features in `out`, which has all of them."""
        for rows in chunks(len(values), _ROWS_AT_ONCE):
            block = values[rows].T
            out[rows, self.scaled_places] = self.scales(block[self.scaled_columns]).T
            if len(self.gap_columns):
                out[rows, self.gap_places] = _gap_codes(block[self.gap_columns]).T


_DENSE_SHARE = 0.1
_COLUMNS_AT_ONCE = 64  # a larger group would make a float64 copy of a wide table


@dataclass(frozen=True, eq=False)
class CodedRows:
    """float32 features: `dense` has numbers and codes of levels, and `sparse` has numbers."""

    dense: Array
    sparse: csr_array | None = None

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: Any) -> "CodedRows":
        return CodedRows(self.dense[rows], None if self.sparse is None else self.sparse[rows])


def _readable(column: Column) -> Column:
    """Times of day become durations since midnight. Other objects are refused."""
    if column.kind != "other":
        return column
    cells = column.values[~column.missing]
    if all(isinstance(cell, time) for cell in cells):
        seconds = np.full(len(column.values), np.nan)
        seconds[~column.missing] = [
            3600 * t.hour + 60 * t.minute + t.second + t.microsecond / 1e6 for t in cells
        ]
        return Column(column.label, "duration", seconds)
    types = ", ".join(sorted({type(cell).__name__ for cell in cells}))
    raise TypeError(
        f"Column {column.label!r} holds cells of type {types}. The X argument must be a table "
        "whose columns hold strings, numbers, dates or durations. Convert the column, or leave "
        "it out."
    )


def _columns(table: OpenTable, positions: Array) -> Iterator[Column]:
    return map(_readable, table.columns(positions))


def _as_in_fit(column: Column, coding: ColumnCoding, table: OpenTable, position: int) -> Column:
    """The column as the kind that it was in fit, which a few cells may not reveal."""
    if column.kind == "level" and coding.kind != "level":
        column = parsed(column, coding.kind, coding.gaps)
    if column.kind == coding.kind:
        return on_training_clock(column, coding.zone, coding.offsets)
    is_missing = column.missing
    if is_missing.all():
        gap = None if coding.kind == "level" else np.nan
        return Column(column.label, coding.kind, np.full(len(is_missing), gap))
    if coding.kind != "level":
        raise ColumnError(
            [column.label],
            f"held {coding.kind}s in fit, and now hold {column.kind}s. Give them the dtype that "
            "they had in fit.",
        )
    cells = as_objects(take_columns(table.X, position))
    cells[is_missing] = None
    return Column(column.label, "level", cells)


@stored("table_sparse_coding")
class SparseCoding:
    """Seldom filled columns, each tamed on the scale of its own entries. Zeros stay zeros.

    `masses` has each column's mean square after coding.
    """

    def __init__(self, X: csr_array, positions: Array, weights: Array) -> None:
        self.positions = positions
        block = X[:, positions].tocoo()
        sizes = np.abs(block.data)
        is_finite = np.isfinite(sizes)
        # A geometric mean resists outliers, and follows the units.
        totals = np.bincount(block.col, weights[block.row] * is_finite, len(positions))
        logs = np.log(sizes, where=is_finite, out=np.zeros(len(sizes)))
        sums = _column_sums(block.col, logs, weights[block.row], len(positions))
        self.spreads = np.exp(sums / np.where(totals > 0, totals, 1))
        coded = self(X).tocoo()
        squares = coded.data.astype(np.float64) ** 2
        sums = _column_sums(coded.col, squares, weights[coded.row], len(positions))
        self.masses = sums / weights.sum()

    def __call__(self, X: Any) -> csr_array:
        if issparse(X):
            block = X[:, self.positions]
        else:
            block = csr_array(as_floats(take_columns(X, tuple(self.positions.tolist()))))
        block.data = np.nan_to_num(tame(block.data, self.spreads[block.indices]))
        block.sort_indices()
        return block.astype(np.float32)


def _column_sums(columns: Array, values: Array, weights: Array, n_columns: int) -> Array:
    """Weighted sums that round alike for any order of the rows, and for weights or repeats."""
    order = np.lexsort((weights, values, columns))
    columns = columns[order]
    values = values[order]
    starts = np.flatnonzero(np.r_[True, (np.diff(columns) != 0) | (np.diff(values) != 0)])
    masses = np.add.reduceat(weights[order], starts)
    return np.bincount(columns[starts], values[starts] * masses, n_columns)


@stored("table_coding")
class TableCoding(WithoutCaches):
    """The codings of a table's columns.

    For each dense feature, `owners` has its column and `is_level` its type.
    """

    def __init__(self, X: Any, weights: Array, blend: Blend) -> None:
        self.n_columns = X.shape[1]
        self.names = column_labels(X) if is_frame(X) else None
        # Sums of weights are taken in ascending order, which the rows' order cannot change.
        order = np.argsort(weights, kind="stable")
        ascending = weights[order]
        positions = np.arange(self.n_columns)
        self.sparse: SparseCoding | None = None
        if issparse(X) and self.n_columns > LIMITS.max_densified_columns:
            X = X[order]
            order = np.arange(len(order))
            filled = np.bincount(X.indices, np.repeat(ascending, np.diff(X.indptr)), X.shape[1])
            is_dense = filled >= _DENSE_SHARE * ascending.sum()
            positions = np.flatnonzero(is_dense)
            if len(seldom := np.flatnonzero((filled > 0) & ~is_dense)):
                self.sparse = SparseCoding(X, seldom, ascending)
        self.columns: dict[int, ColumnCoding] = {}
        for position, column in zip(
            positions.tolist(), _columns(OpenTable(X), positions), strict=True
        ):
            coding = ColumnCoding(column.take(order), ascending, blend)
            if coding.features:
                self.columns[position] = coding
        pairs = [(j, feature) for j, coding in self.columns.items() for feature in coding.features]
        self.owners = np.array([j for j, _ in pairs], dtype=np.intp)
        self.is_level = np.array([feature.scale is None for _, feature in pairs], dtype=bool)
        self.differences = np.array([feature.difference for _, feature in pairs])

    @cached_property
    def n_codes(self) -> Array:
        """For each feature of levels, a limit on its codes. An unknown level has one too."""
        counts = [len(self.columns[j].levels or ()) + 1 for j in self.owners.tolist()]
        return np.maximum(counts, N_ASPECT_CODES).astype(np.intp)

    @cached_property
    def _is_number(self) -> Array:
        """For each column, whether it held numbers in fit."""
        is_number = np.zeros(self.n_columns, dtype=bool)
        is_number[list(self.columns)] = [own.kind == "number" for own in self.columns.values()]
        return is_number

    @cached_property
    def _plan(self) -> tuple[list[NumberCodings], Array]:
        """The columns of plain numbers, in groups that are coded together; and the others."""
        positions = np.array(list(self.columns), dtype=np.intp)
        is_number = self._is_number[positions]
        numbers = positions[is_number]
        groups = [numbers[group] for group in chunks(len(numbers), _COLUMNS_AT_ONCE)]
        codings = [NumberCodings(self.columns, group, self.owners) for group in groups]
        return codings, positions[~is_number]

    def _check_columns(self, table: OpenTable) -> None:
        if table.shape[1] != self.n_columns:
            raise ValueError(
                f"X has {table.shape[1]} features, but TableBank is expecting {self.n_columns} "
                "features as input. Pass the columns that fit saw."
            )
        if self.names is not None and table.labels is not None and table.labels != self.names:
            raise ValueError(
                f"X has the columns {abridged(table.labels)}, and fit saw "
                f"{abridged(self.names)}. Pass those, in that order."
            )

    def _as_in_fit(self, table: OpenTable, positions: Array) -> Iterator[tuple[int, Column]]:
        for j, column in zip(positions.tolist(), _columns(table, positions), strict=True):
            yield j, _as_in_fit(column, self.columns[j], table, j)

    def raw_values(self, X: Any, positions: Array) -> Array:
        """Some columns of numbers or times, as they are."""
        table = OpenTable.of(X)
        is_plain = table.is_number[positions] & self._is_number[positions]
        if is_plain.all():
            return table.numbers(positions)
        values = np.empty((table.shape[0], len(positions)))
        if is_plain.any():
            values[:, is_plain] = table.numbers(positions[is_plain])
        others = self._as_in_fit(table, positions[~is_plain])
        values[:, ~is_plain] = np.column_stack([column.values for _, column in others])
        return values

    def __call__(self, X: Any) -> CodedRows:
        """An open table is coded once, for all the kernels that read it."""
        table = OpenTable.of(X)
        if self not in table.coded:
            table.coded[self] = self._coded(table)
        return table.coded[self]

    def _coded(self, table: OpenTable) -> CodedRows:
        numbers, others = self._plan
        self._check_columns(table)
        dense = np.empty((table.shape[0], len(self.owners)), dtype=np.float32)
        n_gaps = np.zeros(self.n_columns, dtype=np.intp)
        for codings in numbers:
            values = self.raw_values(table, codings.positions)
            codings.write(values, dense)
            n_gaps[codings.positions] = np.isnan(values).sum(axis=0)
        starts = self.owners.searchsorted(others).tolist()
        for start, (j, column) in zip(starts, self._as_in_fit(table, others), strict=True):
            for place, values in enumerate(self.columns[j](column), start):
                dense[:, place] = values
            n_gaps[j] = np.count_nonzero(column.missing)
        emptied = [
            j if table.labels is None else table.labels[j]
            for j in n_gaps.nonzero()[0].tolist()
            if is_far_more(int(n_gaps[j]), len(dense), self.columns[j].gap_share)
        ]
        warn_of_gaps(emptied)
        return CodedRows(dense, None if self.sparse is None else self.sparse(table.X))
