"""How one column of a table becomes features: numbers on a common scale, and codes of levels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._data.clocks import offsets_by_month
from ..._data.columns import Column
from ..._data.levels import Levels, distinct_levels
from ..._data.written import interpreted, later_gaps
from ..._persistence import stored
from ..._utils.arrays import Array, chunks, distribution
from .scales import Blend, Scale, Scales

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
