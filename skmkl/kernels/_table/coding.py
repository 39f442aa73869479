"""How the columns of a raw table become features: numbers on a common scale, and codes of levels.

A `TableCoding` is fitted on the training rows, and then turns any rows into `CodedRows`. It has a
`ColumnCoding` for each column, which lists the column's `Feature`s: one for each *aspect* that
varies, such as a date's value, its weekday, and whether it is a gap. A feature that is a number has
a `Scale`. The seldom filled columns of a wide sparse table stay sparse, under a `SparseCoding`.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import time
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, issparse
from scipy.special import ndtri

from ..._data.containers import ColumnError, abridged
from ..._data.levels import Levels, distinct_levels, is_far_more, warn_of_gaps
from ..._data.table import Column, Kind, Table
from ..._data.written import (
    Gaps,
    interpret_text,
    later_gaps,
    offsets_by_month,
    on_training_clock,
    parse_text,
)
from ..._persistence import WithoutCaches, stored
from ..._utils.arrays import Array, chunks, distribution, quantiles
from ..._utils.limits import LIMITS
from ..._utils.threads import in_threads
from .._kernel import ColumnwiseKernel, Kernel, LabelUse


class ExtraKernel(Kernel):
    """Base class of the kernels that a table bank may add to its four main ones.

    Each was chosen by the targets, and depends on the table's coding.
    """

    positive_definite = uses_labels = True
    uncovered: tuple[str, ...] = ("the coding of a table's columns",)

    def _label_use(self) -> LabelUse:
        """Report that this kernel learned from the labels, with no penalty in the bounds.

        It counts no parameters: a table bank counts only its relevances, which `MetricKernels`
        reports.
        """
        return LabelUse(unpenalised=("TableBank",), n_parameters=0)


class TableKernel(ExtraKernel, ColumnwiseKernel):
    """Base class of a table bank's kernels for the trend, the interactions and text.

    Each is given the whole of the view's table, and reads its own `columns` of that.
    """


@dataclass(frozen=True, eq=False)
class CodedRows:
    """Features in float32: `dense` has numbers and codes of levels, and `sparse` has numbers."""

    dense: Array
    sparse: csr_array | None = None

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: Any) -> "CodedRows":
        return CodedRows(self.dense[rows], None if self.sparse is None else self.sparse[rows])


class Blend(NamedTuple):
    """The coefficients with which a `Scale` adds up its three transforms of a numeric value.

    They are chosen so that the sum has a standard deviation near 1.
    """

    rank: float  # of the value's rank, from 0 to 1
    score: float  # of that rank's quantile in a normal distribution
    tamed: float  # of the value's distance from the median, compressed by `_tame`


# Rare classes lie in the tails, which the normal score resolves. That lowers the log loss by 0.6%.
FOR_CLASSES = Blend(rank=0.0, score=0.65, tamed=0.2)
# A squared error is decided in the bulk of the rows, which the rank resolves. Real tables gain
# nothing on average, but generated tables of grouped rows gain up to 10%.
FOR_NUMBERS = Blend(rank=1.3, score=0.2, tamed=0.2)
# A column of a wide sparse table becomes dense if it is filled in this share of the rows.
_DENSE_SHARE = 0.1
# So many columns and rows are coded at a time. More columns would make a float64 copy of a wide
# table, and more rows would push the temporary arrays out of the cache.
_COLUMNS_AT_ONCE, _ROWS_AT_ONCE = 64, 2048
# An aspect of a number or a time has at most so many codes: the weekdays, and a gap.
_N_ASPECT_CODES = 8


@stored("table_coding")
class TableCoding(WithoutCaches):
    """The fitted coding of a whole table. Call it on rows to get their `CodedRows`."""

    n_columns: int
    names: list | None  # the columns' labels, if the training table had any
    columns: dict[int, "ColumnCoding"]  # by position, for the columns that have dense features
    sparse: "SparseCoding | None"
    owners: Array  # for each dense feature, the position of its column
    is_level: Array  # for each dense feature, whether it holds codes of levels
    differences: Array  # for each dense feature, its mean squared difference between two rows

    def __init__(self, X: Any, weights: Array, blend: Blend) -> None:
        """Learn how to turn each column of the weighted training rows X into numeric features.

        Each column gets a `ColumnCoding`, and a constant column is dropped. In a wide sparse table,
        the columns that are nonzero in less than `_DENSE_SHARE` of the weight stay sparse, and
        share one `SparseCoding`. `blend` has the coefficients with which a number's rank, normal
        score and compressed deviation are added up to scale it: see `Scale`.
        """
        table = Table.checked(X)
        self.n_columns = table.shape[1]
        self.names = table.labels
        # Sums of weights are taken in ascending order, which the rows' order cannot change.
        order = np.argsort(weights, kind="stable")
        weights = weights[order]
        is_dense = np.ones(self.n_columns, dtype=bool)
        self.sparse = None
        if issparse(table.data) and self.n_columns > LIMITS.max_densified_columns:
            X = table.data[order]
            filled = np.bincount(X.indices, np.repeat(weights, np.diff(X.indptr)), self.n_columns)
            is_dense = filled >= _DENSE_SHARE * weights.sum()
            if len(seldom := np.flatnonzero((filled > 0) & ~is_dense)):
                self.sparse = SparseCoding(X, seldom, weights)
        self.columns = {}
        for j in np.flatnonzero(is_dense).tolist():
            column = ColumnCoding(_read_column(table, j).take(order), weights, blend)
            if column.features:
                self.columns[j] = column
        pairs = [(j, feature) for j, column in self.columns.items() for feature in column.features]
        self.owners = np.array([j for j, _ in pairs], dtype=np.intp)
        self.is_level = np.array([feature.scale is None for _, feature in pairs], dtype=bool)
        self.differences = np.array([feature.difference for _, feature in pairs])

    @property
    def size(self) -> float:
        """The effective number of features, by which a distance is divided to make it a mean.

        A dense feature counts as 1, which is about its variance. A sparse column counts as its mean
        square after coding. The size is 1 if there are no features.
        """
        return (len(self.owners) + (0 if self.sparse is None else self.sparse.masses.sum())) or 1.0

    @cached_property
    def n_codes(self) -> Array:
        """For each dense feature, an upper limit on its number of codes, if it is categorical.

        It includes the code of an unseen level, and is at least `_N_ASPECT_CODES`, which covers the
        weekdays and the flags for gaps. The entries of numeric features are not used.
        """
        n_levels = [len(self.columns[j].levels or ()) + 1 for j in self.owners.tolist()]
        return np.maximum(n_levels, _N_ASPECT_CODES).astype(np.intp)

    @cached_property
    def _held_numbers(self) -> Array:
        """For each column, whether it was numeric in the training rows, and has dense features."""
        positions = [j for j, column in self.columns.items() if column.kind == "number"]
        return np.isin(np.arange(self.n_columns), positions)

    @cached_property
    def _groups(self) -> list["_ColumnGroup"]:
        """The columns that have dense features, in groups that share each numpy call, for speed."""
        positions = np.unique(self.owners)
        return [_ColumnGroup(self, positions[k]) for k in chunks(len(positions), _COLUMNS_AT_ONCE)]

    def warped(self, warps: dict[int, tuple[Array, Array]]) -> "TableCoding":
        """Return a copy in which some numeric features pass through increasing functions.

        `warps` maps the position of a dense feature to its function, as for `Scale.warped`. Each
        function must keep its feature's variance.
        """
        new, position = copy.copy(self), 0
        new.columns = {j: copy.copy(column) for j, column in self.columns.items()}
        for column in new.columns.values():
            column.features = list(column.features)
            for k, feature in enumerate(column.features):
                if feature.scale is not None and position in warps:
                    scale = feature.scale.warped(*warps[position])
                    column.features[k] = replace(feature, scale=scale)
                position += 1
        return new

    def __call__(self, X: Any) -> CodedRows:
        """Return the features of the rows X.

        The result is cached on the `Table`, so a bank's kernels code the same table only once.
        """
        table = Table.checked(X)
        if self not in table.coded:
            self._check_columns(table)
            sparse = None if self.sparse is None else self.sparse(table)
            table.coded[self] = CodedRows(self._dense_features(table), sparse)
        return table.coded[self]

    def _check_columns(self, table: Table) -> None:
        """Refuse a table whose number of columns, or whose labels, differ from those in fit."""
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

    def _dense_features(self, table: Table) -> Array:
        """Return the dense features in float32, shape (n_rows, n_features).

        Warn of any column with a far larger share of gaps than it had in the training rows.
        """
        dense = np.empty((table.shape[0], len(self.owners)), dtype=np.float32)
        n_gaps = np.zeros(self.n_columns, dtype=np.intp)
        for group in self._groups:
            # A single row never gets the warning, and is predicted sooner without the count.
            values = self.raw_values(table, group.positions, n_gaps if len(dense) > 1 else None)
            pieces = chunks(len(dense), _ROWS_AT_ONCE)
            in_threads(partial(group.write, values, dense), pieces, 5 * values.size)
        emptied = [
            j if table.labels is None else table.labels[j]
            for j in n_gaps.nonzero()[0].tolist()
            if is_far_more(int(n_gaps[j]), len(dense), self.columns[j].gap_share)
        ]
        warn_of_gaps(emptied)
        return dense

    def raw_values(self, X: Any, positions: Array, n_gaps: Array | None = None) -> Array:
        """Return the columns at these positions as unscaled floats, shape (n_rows, len(positions)).

        Times are in seconds, and levels are codes. If `n_gaps` is given, each column's number of
        gaps is written to it, at the column's position.
        """
        table = Table.checked(X)
        # Plain numbers are read together, which is much quicker.
        is_plain = table.is_number[positions] & self._held_numbers[positions]
        others = (~is_plain).nonzero()[0].tolist()
        if not others:
            values = table.numbers(positions)
        else:
            values = np.zeros((table.shape[0], len(positions)), order="F")
            if len(others) < len(positions):
                values[:, is_plain] = table.numbers(positions[is_plain])
        if n_gaps is not None:
            n_gaps[positions] = np.isnan(values).sum(axis=0)
        for k in others:
            j = int(positions[k])
            column = self.columns[j].read(table, j)
            values[:, k] = self.columns[j].as_floats(column)
            if n_gaps is not None:  # a gap among levels has a code, and is not NaN
                n_gaps[j] = np.count_nonzero(column.missing)
        return values


class _ColumnGroup:
    """Neighbouring columns that are coded together, so that a few rows take few calls of numpy."""

    def __init__(self, coding: TableCoding, positions: Array) -> None:
        """Gather what `write` needs to code the columns at these ascending positions.

        A column has one feature for each of its *aspects*, such as a date's value and its weekday.
        The parameters of the numeric features' scales are stacked, so that they are applied at
        once.
        """
        self.positions = positions
        self._features = slice(*coding.owners.searchsorted([positions[0], positions[-1] + 1]))
        # For each of the group's features, this is the place of its column in `positions`.
        self._sources = positions.searchsorted(coding.owners[self._features])
        features = [feature for j in positions.tolist() for feature in coding.columns[j].features]
        names = np.array([feature.aspect for feature in features])
        # For each aspect that changes the values, a mask of the features that have it.
        self._aspects = {name: names == name for name in set(names) - {"value", "level"}}
        self._is_scaled = ~coding.is_level[self._features]
        self._scales = [feature.scale for feature in features if feature.scale is not None]
        numbers = [[s.low, s.high, s.median, s.std, s.tamed_factor] for s in self._scales]
        # Each of those five numbers becomes a column, with an entry for each scale.
        self._parameters = tuple(np.reshape(numbers, (-1, 5)).T[:, :, None])

    def write(self, values: Array, dense: Array, rows: slice) -> None:
        """Code some `rows` of the group's unscaled columns `values`, and write them to `dense`.

        Each feature is a function of one column, its *aspect*: the value itself, or the weekday of
        a date, for example. Numeric features are then scaled, and codes of levels are left as they
        are.
        """
        features = values[rows].T[self._sources]
        for name, has_aspect in self._aspects.items():
            features[has_aspect] = _ASPECTS[name](features[has_aspect])
        features[self._is_scaled] = self._scaled(features[self._is_scaled])
        dense[rows, self._features] = features.T

    def _scaled(self, values: Array) -> Array:
        """Apply each numeric feature's `Scale` to its row of `values`, shape (n_scales, n_rows).

        Let t be a value's deviation from the training median, in robust standard deviations, with
        its tails compressed by `_tame`. The result is ``tamed_factor * t`` plus a score of the
        value's rank, which is interpolated in t. A gap is first replaced by the median, and an
        infinity by the least or the largest training value.
        """
        low, high, median, std, tamed_factor = self._parameters
        if not np.isfinite(values).all():
            cases = [np.isnan(values), values == np.inf, values == -np.inf]
            values = np.select(cases, [median, high, low], values)
        # Halving keeps the difference of any two floats finite, and `std` is halved to match.
        tamed = _tame(values / 2 - median / 2, std)
        scores = [np.interp(tamed[k], s.knots, s.scores) for k, s in enumerate(self._scales)]
        return tamed_factor * tamed + np.array(scores).reshape(tamed.shape)


@stored("table_column")
class ColumnCoding:
    """What one column held in fit, and its features. A constant or empty column has none."""

    kind: Kind
    gaps: Gaps  # what new rows may write for a gap
    gap_share: float  # of the training rows
    levels: Levels | None
    is_ordered: bool  # whether the levels have an order, and so are read as numbers
    zone: str | None  # the time zone of the training rows, if they all had one
    offsets: Array | None  # their offsets from UTC
    features: list["Feature"]

    def __init__(self, given: Column, weights: Array, blend: Blend) -> None:
        """Infer the type of a training column, which may be written as text, and fit its features.

        An unordered categorical column has one feature, its level. Any other has its value and a
        flag for gaps, and times also have their place in the day, the week and the year. Constant
        features are dropped. `blend` sets how the numeric features are scaled: see `Scale`.
        """
        column = interpret_text(given)
        self.kind = column.kind
        self.gaps = later_gaps(given, column)
        self.gap_share = float(column.missing.mean())
        self.is_ordered = column.order is not None
        self.zone = next(iter(column.zones)) if len(column.zones) == 1 else None
        self.offsets = offsets_by_month(column)
        self.levels = None
        aspects = ["value", "gap"]
        if column.order is not None:
            self.levels = Levels(column.order, column.values[~column.missing])
        elif column.kind == "level":
            levels = sorted(distinct_levels(column.values), key=_level_order)
            self.levels = Levels(levels, column.values)
            aspects = ["level"]
        elif column.kind == "time":
            aspects += _cycles(column.values)
        values = self.as_floats(column)
        features = (Feature.of(aspect, values, weights, blend) for aspect in aspects)
        self.features = [feature for feature in features if feature is not None]

    @property
    def is_continuous(self) -> bool:
        """Whether the column holds numbers or times, of three values or more."""
        scale = self.features[0].scale
        return self.kind != "level" and scale is not None and len(scale.knots) > 2

    @property
    def n_strings(self) -> int:
        """The number of distinct strings in an unordered categorical column, or else 0."""
        return 0 if self.levels is None or self.is_ordered else self.levels.n_strings

    def read(self, table: Table, position: int) -> Column:
        """Read the column at `position` of new rows, and convert it to the kind that it was in fit.

        The kinds are numbers, levels, times and durations. A small batch may look like another
        kind: numbers may come as text, levels may look like numbers, and gaps alone have no kind.
        Any other mismatch raises a ColumnError. Times are converted to the training rows' time
        zone.
        """
        column = _read_column(table, position)
        if column.kind == "level" and self.kind != "level":
            column = parse_text(column, self.kind, self.gaps)
        if column.kind == self.kind:
            return on_training_clock(column, self.zone, self.offsets)
        if self.kind == "level":
            return table.levels(position)
        if column.missing.all():
            return Column(column.label, self.kind, np.full(len(column.values), np.nan))
        problem = f"held {self.kind}s in fit, and now hold {column.kind}s."
        raise ColumnError([column.label], f"{problem} Give them the dtype that they had in fit.")

    def as_floats(self, column: Column) -> Array:
        """Return a column as floats: numbers as they are, times in seconds, and levels as codes.

        A level that fit did not see gets the code ``len(levels)``, or NaN if the levels are
        ordered.
        """
        if self.levels is None:
            return column.values
        codes = self.levels(column)
        return np.where(codes < 0, np.nan if self.is_ordered else float(len(self.levels)), codes)


def _read_column(table: Table, position: int) -> Column:
    """Read a column. Times of day become durations since midnight, and other objects raise."""
    column = table.column(position)
    if column.kind != "other":
        return column
    cells = column.values[~column.missing]
    if not all(isinstance(cell, time) for cell in cells):
        types = ", ".join(sorted({type(cell).__name__ for cell in cells}))
        raise TypeError(
            f"Column {column.label!r} holds cells of type {types}. The X argument must be a table "
            "whose columns hold strings, numbers, dates or durations. Convert or drop the column."
        )
    values = np.full(len(column.values), np.nan)
    seconds = [3600 * t.hour + 60 * t.minute + t.second + t.microsecond / 1e6 for t in cells]
    values[~column.missing] = seconds
    return Column(column.label, "duration", values)


def _level_order(level: Any) -> tuple:
    """Return a key that sorts levels of any types, and puts 1, 1.0 and True together."""
    return (0, level) if isinstance(level, int | float | np.number) else (1, repr(level))


_DAY = 86_400.0


def _day_angle(seconds: Array) -> Array:
    """Return the time of day as an angle, so that 23:59 lies beside 00:00."""
    return 2 * np.pi * (seconds % _DAY) / _DAY


def _year_angle(seconds: Array) -> Array:
    """Return the day of the year as an angle, given seconds since 1970."""
    days = np.floor(seconds / _DAY).astype("datetime64[D]")
    day_of_year = (days - days.astype("datetime64[Y]")) / np.timedelta64(1, "D")
    return 2 * np.pi * day_of_year / 365.25


# Each aspect of a column, as a function of the column's floats.
_ASPECTS: dict[str, Callable[[Array], Array]] = {
    "value": np.asarray,
    "level": np.asarray,
    # This is 0 for a finite number. A gap and the two infinities are a level each.
    "gap": lambda values: np.isnan(values) + 2.0 * (values == np.inf) + 3.0 * (values == -np.inf),
    # The days are 0 to 6, and a gap is 7.
    "weekday": lambda seconds: np.nan_to_num(np.floor(seconds / _DAY) % 7, nan=7),
    # These are rounded, so that angles with equal sines or cosines have equal ranks.
    "day_cosine": lambda seconds: np.cos(_day_angle(seconds)).round(12),
    "day_sine": lambda seconds: np.sin(_day_angle(seconds)).round(12),
    "year_cosine": lambda seconds: np.cos(_year_angle(seconds)).round(12),
    "year_sine": lambda seconds: np.sin(_year_angle(seconds)).round(12),
}
# These aspects give codes, which are compared for equality. The others give numbers to be scaled.
_LEVEL_ASPECTS = {"level", "gap", "weekday"}
# The aspects of each cycle, by its length in days.
_CYCLES = {1: ["day_cosine", "day_sine"], 7: ["weekday"], 360: ["year_cosine", "year_sine"]}


def _cycles(seconds: Array) -> list[str]:
    """Name the periodic features to make of a column of times, which are given in seconds.

    They are the time of day, the weekday and the time of year, each only if the times span at least
    one whole period. Within one period, such a feature says no more than the time itself does.
    """
    known = seconds[np.isfinite(seconds)]
    n_days = np.ptp(known) / _DAY if len(known) else 0.0
    return [name for length, names in _CYCLES.items() if n_days >= length for name in names]


@stored("table_feature")
@dataclass(frozen=True)
class Feature:
    """One aspect of a column, such as its value or its weekday: one coordinate of the distances."""

    aspect: str
    scale: "Scale | None"  # None if the aspect's values are codes of levels
    difference: float  # the mean squared difference between two rows

    @classmethod
    def of(cls, aspect: str, values: Array, weights: Array, blend: Blend) -> "Feature | None":
        """Fit one feature of a training column, or return None if that feature is constant.

        The feature is the function ``_ASPECTS[aspect]`` of the column's `values`, such as the
        identity or a date's weekday. A numeric feature gets a `Scale`, an increasing map to a
        standard deviation near 1. That map adds up a value's rank, its normal score and its
        compressed deviation from the median, with the coefficients in `blend`.

        To measure how much the feature adds to the distances, `difference` records its expected
        squared difference between two random rows. That is ``2 * variance`` after scaling for a
        numeric feature, and ``sum(p * (1 - p))`` for a categorical one whose levels have the shares
        p.
        """
        values = _ASPECTS[aspect](values)
        is_finite = np.isfinite(values)
        distinct, totals = distribution(values[is_finite], weights[is_finite])
        if len(distinct) < 2:
            return None
        shares = totals / totals.sum()
        if aspect in _LEVEL_ASPECTS:
            return cls(aspect, None, float(shares @ (1 - shares)))
        scale = Scale(distinct, totals, blend)
        # These two lines apply the scale, as `_ColumnGroup._scaled` does for many at once.
        tamed = _tame(distinct / 2 - scale.median / 2, scale.std)
        coded = blend.tamed * tamed + np.interp(tamed, scale.knots, scale.scores)
        return cls(aspect, scale, float(2 * shares @ (coded - shares @ coded) ** 2))


# The 5% and 95% points of a normal distribution are this many standard deviations apart.
_NORMAL_RANGE = 3.3
# The output of `_tame` reaches this limit at 22,000 standard deviations from the median.
_MAX_TAMED = 20.0
# Ranks and their scores are interpolated between so many knots. More would follow the noise.
_MAX_KNOTS = 33
# No normal score is beyond that of this rank.
_LEAST_RANK = 1e-3


@stored("table_scale")
class Scale:
    """An increasing map that puts numbers on a common scale, whatever their units and skew.

    It is a `Blend` of three terms. The rank resolves crowded values, the rank's normal score
    resolves both tails, and the *tamed* distance from the median keeps far values apart. Distances
    from the median are halved, so that they are finite for any two floats. A learned warp may then
    be folded into `knots` and `scores`.
    """

    low: float  # the least finite training value, as which minus infinity is coded
    high: float  # the largest, as which infinity is coded
    median: float  # a gap is coded as this
    std: float  # a robust standard deviation of the halved distances
    tamed_factor: float
    knots: Array  # tamed distances
    scores: Array  # the sum of the other two terms, at each knot

    def __init__(self, values: Array, masses: Array, blend: Blend) -> None:
        """Fit the map to two or more finite, distinct and sorted `values`, weighted by `masses`.

        Let r be a value's mid-rank, from 0 to 1, and t its deviation from the median, in robust
        standard deviations and with its tails compressed by `_tame`. The value is mapped to

            blend.rank * r + blend.score * ndtri(r) + blend.tamed * t,

        less a constant that sends the median to 0. In the normal score, r is kept `_LEAST_RANK`
        away from 0 and 1. The first two terms are stored at up to `_MAX_KNOTS` quantiles, and
        interpolated.
        """
        self.low, self.high = values[0], values[-1]
        self.median = float(quantiles(values, masses, 0.5))
        deviations = values / 2 - self.median / 2
        self.std = max(_robust_std(deviations, masses), np.finfo(float).tiny)
        self.tamed_factor = blend.tamed
        ranks = (np.cumsum(masses) - masses / 2) / masses.sum()
        scores = blend.score * ndtri(np.clip(ranks, _LEAST_RANK, 1 - _LEAST_RANK))
        scores += blend.rank * ranks
        knots = np.arange(len(values))
        if len(knots) > _MAX_KNOTS:
            knots = np.unique(quantiles(knots, masses, np.linspace(0, 1, _MAX_KNOTS)))
        self.knots = _tame(deviations[knots], self.std)
        self.scores = scores[knots] - scores[np.searchsorted(values, self.median)]

    def warped(self, corners: Array, heights: Array) -> "Scale":
        """Return this map followed by the function that joins these points by straight lines.

        Both are piecewise linear in the tamed distance, and so is the result. It is a `Scale` with
        more knots, so that a warp adds nothing to the time of a prediction.
        """
        knots = np.union1d(self.knots, [-_MAX_TAMED, _MAX_TAMED])
        values = self.tamed_factor * knots + np.interp(knots, self.knots, self.scores)
        new = copy.copy(self)
        new.knots = np.union1d(knots, np.interp(corners, values, knots))
        warped = np.interp(np.interp(new.knots, knots, values), corners, heights)
        new.scores = warped - self.tamed_factor * new.knots
        return new


def _tame(deviations: Array, unit: Array | float) -> Array:
    """Compress the tails: return ``2 asinh(x / 2)``, clipped at ±20, for x = deviations / unit.

    That is about x near 0, and grows as a logarithm far from 0. So an outlier stays apart from the
    other values, and yet does not dominate every distance.
    """
    with np.errstate(over="ignore"):
        return (2 * np.arcsinh(deviations / unit / 2)).clip(-_MAX_TAMED, _MAX_TAMED)


def _robust_std(deviations: Array, weights: Array) -> float:
    """Estimate a standard deviation from sorted deviations from the median, despite outliers.

    It is the range from the 5% to the 95% quantile, over that of a standard normal. If the range is
    0, nearly all the deviations are 0. The estimate is then ``median(|d|) * sqrt(p)``, where d are
    the nonzero deviations and p is their share of the weight, so it is still positive.
    """
    low, high = quantiles(deviations, weights, [0.05, 0.95])
    if high > low:
        return float(high / _NORMAL_RANGE - low / _NORMAL_RANGE)
    is_off = deviations != 0
    sizes, size_weights = distribution(np.abs(deviations[is_off]), weights[is_off])
    return float(quantiles(sizes, size_weights, 0.5) * np.sqrt(size_weights.sum() / weights.sum()))


@stored("table_sparse_coding")
class SparseCoding:
    """The coding of the seldom filled columns of a sparse table, which lie at some `positions`.

    Each entry is divided by its column's unit and compressed by `_tame`. Zeros stay zeros.
    """

    sizes: Array  # each column's unit: the geometric mean of its entries, which resists outliers
    masses: Array  # each column's mean square after coding

    def __init__(self, X: csr_array, positions: Array, weights: Array) -> None:
        """Learn a scale for each of the columns at `positions` of the sparse training rows X.

        The scale, in `sizes`, is the weighted geometric mean of the column's finite, nonzero
        absolute values. `masses` gets each column's mean square after coding, which is how much the
        column counts when the distances are averaged over the features.
        """
        self.positions = positions
        block = X[:, positions]
        sizes = np.abs(block.data)
        is_finite = np.isfinite(sizes)
        logs = np.log(sizes, where=is_finite, out=np.zeros(len(sizes)))
        totals = _column_sums(block, 1.0 * is_finite, weights)
        self.sizes = np.exp(_column_sums(block, logs, weights) / np.where(totals > 0, totals, 1))
        coded = self(Table(X))
        self.masses = _column_sums(coded, coded.data.astype(float) ** 2, weights) / weights.sum()

    def __call__(self, table: Table) -> csr_array:
        """Return the features of the columns at `positions`, as a sparse float32 matrix.

        Each entry is divided by its column's scale, and large ones are compressed by `_tame`. A gap
        becomes 0. `table` has all the columns, and may be dense.
        """
        if issparse(table.data):
            block = table.data[:, self.positions]
        else:
            block = csr_array(table.select(tuple(self.positions.tolist())).floats())
        block.data = np.nan_to_num(_tame(block.data, self.sizes[block.indices]))
        block.sort_indices()
        return block.astype(np.float32)


def _column_sums(block: csr_array, values: Array, weights: Array) -> Array:
    """Return each column's sum of ``values[e] * weights[row of e]``, over its stored entries e.

    `values` is aligned with ``block.data``. The entries are sorted, and equal values are merged
    first. So the rounding is the same for any order of the rows, and for a row of weight 2 as for
    two copies.
    """
    weights = np.repeat(weights, np.diff(block.indptr))
    order = np.lexsort((weights, values, block.indices))
    columns, values = block.indices[order], values[order]
    starts = np.flatnonzero(np.r_[True, (np.diff(columns) != 0) | (np.diff(values) != 0)])
    totals = np.add.reduceat(weights[order], starts)
    return np.bincount(columns[starts], values[starts] * totals, block.shape[1])
