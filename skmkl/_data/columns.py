"""What a column holds, judged by its cells wherever its dtype does not say."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from .._utils.arrays import Array
from .tables import arrow_type, as_2d, as_frame, is_frame, plain_series, take_columns, take_rows

Kind = Literal["number", "level", "time", "duration", "other"]

_NUMBERS = (Real, Decimal, np.bool_)
_WIDE_INTEGERS = (nw.Int128, nw.UInt128)
_EPOCH = datetime(1970, 1, 1)


@dataclass(frozen=True, eq=False)
class Column:
    """One column, the same whichever library held it.

    Numbers and booleans are floats, and so are times (seconds since 1970 on their own clock) and
    durations (seconds), with NaN in the gaps. Levels and other things are objects, with None.
    """

    label: Any
    kind: Kind
    values: Array
    is_category: bool = False  # whether its dtype says that these are levels
    order: tuple | None = None  # the levels of an ordered category, from low to high
    zones: frozenset[str] = frozenset()  # the time zones that its times name
    offsets: Array | None = None  # with zones, each time's seconds ahead of UTC, or NaN
    # If its library has found them: the distinct cells, and each row's position among those.
    distinct: tuple[Array, Array] | None = None

    @property
    def missing(self) -> Array:
        return self.apply(null_cells)

    def apply(self, function: Callable[[Array], Array]) -> Array:
        """A function of each cell alone. Equal cells share one result, if they are known."""
        if self.distinct is None:
            return function(self.values)
        cells, positions = self.distinct
        return function(cells)[positions]

    def take(self, rows: Array) -> "Column":
        offsets = None if self.offsets is None else self.offsets[rows]
        return replace(self, values=self.values[rows], offsets=offsets, distinct=None)


def null_cells(cells: Array) -> Array:
    """Which cells of an array hold NaN, NaT or a null."""
    if cells.dtype != object:
        return cells != cells
    types = set(map(type, cells.flat))
    if types == {str}:  # the common cases, ten times as quickly
        return np.zeros(cells.shape, dtype=bool)
    if types <= {str, float, type(None)}:
        return np.equal(cells, np.array(None)) | (cells != cells)
    pandas_null = getattr(sys.modules.get("pandas"), "NA", None)
    may_be_nan = (float, np.floating, Decimal, datetime, np.datetime64, np.timedelta64)

    def is_null(cell: Any) -> bool:
        return cell != cell if isinstance(cell, may_be_nan) else cell is None or cell is pandas_null

    return np.fromiter(map(is_null, cells.flat), bool, cells.size).reshape(cells.shape)


def object_array(items: Any) -> Array:
    """A 1-D array of the items, even if they are sequences."""
    return np.fromiter(items, dtype=object, count=len(items))


def _with_none(cells: Array) -> Array:
    """In place."""
    cells[null_cells(cells)] = None
    return cells


def series_cells(series: Any) -> Array:
    """A narwhals series as Python objects, with None in the gaps."""
    return _with_none(object_array(plain_series(series).to_list()))


def _seconds(cell: Any) -> float:
    """Since 1970 on the cell's own clock, or the length of a duration."""
    if isinstance(cell, timedelta):
        return cell / timedelta(seconds=1)  # total_seconds would drop pandas' nanoseconds
    moment = cell if isinstance(cell, datetime) else datetime(cell.year, cell.month, cell.day)
    return (moment.replace(tzinfo=None) - _EPOCH).total_seconds()


def _from_times(label: Any, cells: Array) -> Column:
    seconds = np.array([np.nan if cell is None else _seconds(cell) for cell in cells])
    zoned = [k for k, cell in enumerate(cells) if getattr(cell, "tzinfo", None) is not None]
    offsets = np.full(len(cells), np.nan)
    offsets[zoned] = [cell.utcoffset().total_seconds() for cell in cells[zoned]]
    zones = frozenset(str(cell.tzinfo) for cell in cells[zoned])
    return Column(label, "time", seconds, zones=zones, offsets=offsets if zones else None)


def _from_objects(label: Any, cells: Array) -> Column:
    """`cells` have None in their gaps."""
    types = set(map(type, cells)) - {type(None)}
    if types == {str}:
        return Column(label, "level", cells)

    def all_are(*classes: Any) -> bool:
        return all(issubclass(cls, classes) for cls in types)

    if types == {np.datetime64} or types == {np.timedelta64}:
        return from_array(label, cells.astype(types.pop()))
    if all_are(*_NUMBERS):
        return Column(label, "number", cells.astype(np.float64))
    if all_are(date):
        return _from_times(label, cells)
    if all_are(timedelta):
        seconds = np.array([np.nan if cell is None else _seconds(cell) for cell in cells])
        return Column(label, "duration", seconds)
    if "pandas" in sys.modules and all_are(sys.modules["pandas"].Period):
        return _from_times(label, object_array([cell and cell.start_time for cell in cells]))
    return Column(label, "level" if all_are(str, bytes, *_NUMBERS) else "other", cells)


def from_array(label: Any, values: Array) -> Column:
    if values.dtype.kind in "biuf":
        return Column(label, "number", values.astype(np.float64))
    if values.dtype.kind == "M":
        return Column(label, "time", (values - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    if values.dtype.kind == "m":
        return Column(label, "duration", values / np.timedelta64(1, "s"))
    return _from_objects(label, _with_none(values.astype(object)))


def _is_numeric(dtype: Any) -> bool:
    """Whether numpy can hold the dtype as numbers."""
    return (dtype.is_numeric() and dtype not in _WIDE_INTEGERS) or dtype == nw.Boolean


def _with_pandas_dtype(series: Any) -> Any:
    """Arrow's dictionaries in a pandas table, and pandas' periods and intervals stored in Arrow."""
    native = arrow_type(series)
    is_dictionary = series.implementation.is_pandas() and str(native).startswith("dictionary")
    if native is None or not (is_dictionary or "extension<pandas." in str(native)):
        return series
    return nw.from_native(series.to_arrow().to_pandas(), series_only=True).alias(series.name)


def _from_series(series: Any) -> Column:
    series = _with_pandas_dtype(series)
    label, dtype = series.name, series.dtype
    if dtype in (nw.Categorical, nw.Enum):
        order = None
        if nw.is_ordered_categorical(series):
            order = dtype.categories if dtype == nw.Enum else series.cat.get_categories().to_list()
        return Column(label, "level", series_cells(series), True, order and tuple(order))
    if dtype == nw.Datetime and dtype.time_zone is not None:
        written = series.dt.replace_time_zone(None).to_numpy()
        in_utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        offsets = (written - in_utc) / np.timedelta64(1, "s")
        zones = frozenset([dtype.time_zone])
        return replace(from_array(label, written), zones=zones, offsets=offsets)
    if _is_numeric(dtype) or dtype in (nw.Datetime, nw.Date, nw.Duration):
        return from_array(label, series.to_numpy())
    return _from_objects(label, series_cells(series))


def read_columns(X: Any, positions: Any = None) -> list[Column]:
    """Some columns of a table, a matrix or a vector; by default, all."""
    X = as_2d(X)
    positions = range(X.shape[1]) if positions is None else positions
    if is_frame(X):
        frame = as_frame(X)
        labels = frame.columns
        return [_from_series(frame.get_column(labels[j])) for j in positions]
    columns = []
    for j in positions:
        column = from_array(int(j), take_columns(X, int(j)))
        if column.kind == "level":  # an array has one dtype, so its numbers may be text
            with suppress(ValueError):
                column = Column(column.label, "number", column.values.astype(np.float64))
        columns.append(column)
    return columns


def read_column(X: Any, position: int) -> Column:
    return read_columns(X, [position])[0]


def has_numeric_dtype(X: Any) -> Array:
    """For each column of a table or matrix, whether its dtype says that it holds numbers."""
    if is_frame(X):
        return np.array([_is_numeric(dtype) for dtype in as_frame(X).schema.values()], dtype=bool)
    return np.full(X.shape[1], X.dtype.kind in "biuf")


def column_kinds(X: Any) -> Array:
    """The kind of each column of a table or matrix."""
    kinds = np.full(X.shape[1], "number", dtype=object)
    unclear = np.flatnonzero(~has_numeric_dtype(X))
    if len(unclear):
        kinds[unclear] = [column.kind for column in read_columns(X, unclear)]
    return kinds


def as_objects(X: Any) -> Array:
    """The rows as a 1-D array of Python objects; the cells, if X has one column."""
    if isinstance(X, list | tuple):
        return object_array(X)
    X = as_2d(X)
    if is_frame(X):
        frame = as_frame(X)
        return series_cells(frame[:, 0]) if X.shape[1] == 1 else object_array(frame.to_numpy())
    X = X.toarray() if sparse.issparse(X) else X
    return object_array(X[:, 0].tolist() if X.shape[1] == 1 else X)


def is_missing(X: Any) -> Array:
    """Which cells hold NaN or a null, shape (n_rows, n_columns)."""
    X = as_2d(object_array(X) if isinstance(X, list) else X)
    if not is_frame(X):
        return null_cells(X.toarray() if sparse.issparse(X) else X)
    if has_numeric_dtype(X).all():
        return null_cells(as_frame(X).to_numpy())
    return np.column_stack([column.missing for column in read_columns(X)])


def missing_rows(X: Any) -> Array:
    """Which rows hold nothing but NaN and nulls."""
    if is_frame(X) and X.shape[1] > 1:
        # Most rows have a first cell, and their other columns need not be read.
        absent = read_column(X, 0).missing
        if absent.any():
            absent[absent] = is_missing(take_rows(X, np.flatnonzero(absent))).all(axis=1)
        return absent
    if not sparse.issparse(X):
        return np.asarray(is_missing(X).all(axis=1))
    cells = sparse.coo_array(X)
    return np.bincount(cells.row[np.isnan(cells.data)], minlength=X.shape[0]) >= X.shape[1]
