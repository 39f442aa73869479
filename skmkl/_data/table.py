"""A table that is open for reading by column, as quickly for one row as its library allows.

Tables and matrices as matrices of floats.

What a column holds, judged by its cells wherever its dtype does not say.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any, Literal

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2.dependencies import is_pandas_dataframe
from scipy import sparse
from scipy.sparse import csr_array, issparse

from .._utils.arrays import Array, chunks
from .containers import (
    ColumnError,
    Columns,
    arrow_type,
    as_2d,
    as_frame,
    as_table,
    column_labels,
    is_frame,
    is_series,
    missing_numbers,
    not_numeric,
    plain_series,
    select_each,
    take_columns,
    take_rows,
    without_string_views,
)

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


# Up to this many columns, dense arithmetic is faster, and the copy is small beside a Gram.
_MAX_DENSIFIED = 256
# Beyond this, a square overflows.
_LARGEST = 1e150


def _sparse_floats(X: Any) -> Any:
    X = sparse.csr_array(X, dtype=np.float64)
    if X.shape[1] <= _MAX_DENSIFIED:
        return X.toarray()
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _frame_values(X: Any) -> Array:
    if has_numeric_dtype(X).all():
        return as_frame(X).to_numpy()
    columns = read_columns(X)
    if others := [column.label for column in columns if column.kind != "number"]:
        raise not_numeric(others)
    return np.column_stack([column.values for column in columns])


def as_floats(X: Any) -> Any:
    """A 2-D float64 array, or a CSR matrix if X is sparse and wide. NaN passes."""
    X = as_2d(X)
    if sparse.issparse(X):
        return _sparse_floats(X)
    if is_frame(X):
        X = _frame_values(X)
    if X.dtype == object:
        X = np.where(null_cells(X), np.nan, X)
    if X.dtype.kind in "cmM":
        raise ValueError(f"Data of dtype {X.dtype} is not supported. Convert it to real numbers.")
    try:
        return np.ascontiguousarray(X, dtype=np.float64)
    except ValueError as error:
        raise ValueError(
            f"{error}. Pass text as a DataFrame, whose string columns the 'auto' kernel "
            "encodes, or give it a sequence kernel."
        ) from error


def as_numeric(X: Any) -> Any:
    """As `as_floats`, with every value and its square finite."""
    values = as_floats(X)
    data = values.data if sparse.issparse(values) else values
    if not data.size or max(data.max(), -data.min()) < _LARGEST:  # NaN fails the comparison
        return values
    labels = column_labels(as_2d(X))

    def holding(cells: Array) -> list:
        columns = values.indices[cells] if sparse.issparse(values) else np.nonzero(cells)[1]
        return [labels[column] for column in np.unique(columns)]

    if np.isnan(data).any():
        raise missing_numbers(holding(np.isnan(data)))
    raise ColumnError(
        holding(np.abs(data) >= _LARGEST),
        "contain NaN, infinity or a value too large to square. Replace those values.",
    )


def column_moments(X: Any, weights: Array | None) -> tuple[Array, Array]:
    """The weighted mean and variance of each column of a numeric matrix."""
    share = np.full(X.shape[0], 1 / X.shape[0]) if weights is None else weights / weights.sum()
    if sparse.issparse(X):
        mean = share @ X
        squares = X.copy()
        squares.data = (X.data - mean[X.indices]) ** 2
        stored = X.copy()
        stored.data = np.ones_like(X.data)
        absent = 1 - share @ stored
        return mean, share @ squares + np.where(absent > 1e-12, absent, 0) * mean**2
    shifted = X - X[0]  # a constant column then has a variance of exactly 0
    offset = share @ shifted
    shifted -= offset
    return X[0] + offset, np.einsum("i,ij,ij->j", share, shifted, shifted)


# Columns are read in groups, so that no float64 copy of the whole table is made.
_CELLS_AT_ONCE = 2**22
# Up to so many rows, turning every cell into an object is quicker than asking for each column.
_FEW_ROWS = 64


def open_table(X: Any) -> Any:
    """X as a table, a 2-D array or a canonical CSR matrix. A vector is one column."""
    is_vector = X.ndim == 1 if isinstance(X, np.ndarray) else not is_frame(X) and is_series(X)
    X = as_table(as_2d(X) if is_vector else X)
    if issparse(X):
        X = csr_array(X, dtype=np.float64, copy=True)
        X.sum_duplicates()
        X.eliminate_zeros()
    return X


def _is_plain_number(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


class OpenTable:
    """Plain numbers and strings are read directly from numpy and pandas, and the rest by narwhals.

    A few rows of pandas are converted all at once, for all the kernels that read them.
    """

    def __init__(self, X: Any) -> None:
        self.X = X = open_table(X)
        self.shape = X.shape
        self.labels = column_labels(X) if is_frame(X) else None
        self.coded: dict[Any, Any] = {}  # what each coding has made of it
        self._cells = X if isinstance(X, np.ndarray) else None
        self.is_number = self._is_object = np.zeros(self.shape[1], dtype=bool)
        if isinstance(X, np.ndarray):
            self.is_number = np.full(self.shape[1], _is_plain_number(X.dtype))
        elif is_pandas_dataframe(X):
            dtypes = X.dtypes.tolist()
            if "ArrowDtype" in {type(dtype).__name__ for dtype in dtypes}:
                self.X = X = without_string_views(X)
                dtypes = X.dtypes.tolist()
            self.is_number = np.array(list(map(_is_plain_number, dtypes)))
            self._is_object = np.array([dtype.type in (str, np.object_) for dtype in dtypes])
            if self.shape[0] <= _FEW_ROWS:
                self._cells = X.to_numpy(dtype=np.float64 if self.is_number.all() else object)

    @classmethod
    def of(cls, X: Any) -> "OpenTable":
        return X if isinstance(X, cls) else cls(X)

    @cached_property
    def _by_column(self) -> Any:
        return self.X.tocsc() if issparse(self.X) else self.X

    def numbers(self, positions: Array) -> Array:
        """Return some columns as floats, all at once. Each must be marked in `is_number`."""
        if self._cells is not None:
            return self._cells[:, positions].astype(np.float64)
        if self.shape[0] * self.shape[1] > _CELLS_AT_ONCE:
            return self.X.iloc[:, positions].to_numpy(dtype=np.float64)
        return self._all_numbers[:, self.is_number.cumsum()[positions] - 1]

    @cached_property
    def _all_numbers(self) -> Array:
        return self.X.iloc[:, self.is_number].to_numpy(dtype=np.float64)

    def missing_rows(self) -> Array:
        if self._cells is None:
            return missing_rows(self.X)
        return np.asarray(null_cells(self._cells).all(axis=1))

    def columns(self, positions: Array) -> Iterator[Column]:
        for group in chunks(len(positions), _CELLS_AT_ONCE / self.shape[0]):
            own = positions[group]
            is_object = self._is_object[own]
            others = iter(() if is_object.all() else read_columns(self._by_column, own[~is_object]))
            for j, is_converted in zip(own.tolist(), is_object.tolist(), strict=True):
                yield self._object_column(j) if is_converted else next(others)

    def _object_column(self, position: int) -> Column:
        assert self.labels is not None
        label = self.labels[position]
        if self._cells is not None:
            return from_array(label, self._cells[:, position])
        series = self.X.iloc[:, position]
        if series.dtype == object:
            return from_array(label, series.to_numpy())
        # Equal strings become one object, which is made and hashed once. A gap's code is -1.
        codes, strings = series.array.factorize()
        cells = np.asarray(strings, dtype=object)
        if codes.min(initial=0) < 0:
            cells = np.append(cells, np.array(None))
        if not len(strings):
            return from_array(label, cells[codes])
        return Column(label, "level", cells[codes], distinct=(cells, codes))


class _SomeColumns(OpenTable):
    """Distinct columns of a few converted rows. They become a table only if one is asked for."""

    def __init__(self, whole: OpenTable, columns: tuple[int, ...]) -> None:
        assert whole.labels is not None and whole._cells is not None
        positions = np.array(columns)
        self._whole = whole
        self._columns = columns
        self.shape = whole.shape[0], len(columns)
        self.labels = [whole.labels[j] for j in columns]
        self.coded = {}
        self._cells = whole._cells[:, positions]
        self.is_number = whole.is_number[positions]
        self._is_object = whole._is_object[positions]

    @cached_property
    def X(self) -> Any:  # type: ignore[override]
        return take_columns(self._whole.X, self._columns)


class Selections:
    """The columns that each of several kernels reads, as they are given or as an open table.

    Cutting a pandas table takes longer than predicting a few of its rows, so those are not cut.
    """

    def __init__(self, X: Any, selections: Sequence[Columns]) -> None:
        self.X = X
        self._selections = selections
        self._has_few_rows = is_pandas_dataframe(X) and len(X) <= _FEW_ROWS
        self._opened: dict[Columns, OpenTable] = {}

    @classmethod
    def of(cls, X: Any, selections: Sequence[Columns]) -> "Selections":
        return X if isinstance(X, cls) else cls(X, selections)

    @cached_property
    def as_given(self) -> dict[Columns, Any]:
        return dict(zip(self._selections, select_each(self.X, self._selections), strict=True))

    def opened(self, columns: Columns) -> OpenTable:
        if columns not in self._opened:
            self._opened[columns] = self._open(columns)
        return self._opened[columns]

    def _open(self, columns: Columns) -> OpenTable:
        if columns is None:
            return OpenTable(self.X)
        positions = (columns,) if isinstance(columns, int) else columns
        if self._has_few_rows and len(set(positions)) == len(positions):
            return _SomeColumns(self.opened(None), positions)
        return OpenTable(self.as_given[columns])

    def missing_rows(self, columns: Columns) -> Array:
        """Which rows have nothing but gaps in these columns."""
        if self._has_few_rows:
            return self.opened(columns).missing_rows()
        return missing_rows(self.as_given[columns])
