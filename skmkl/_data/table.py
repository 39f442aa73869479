"""The one reader of the values of X.

A `Table` opens X once, and then gives each kernel the columns that it reads: as one matrix of
floats, as Python objects, or as a `Column` each. The result is the same whichever library held X.

What a column holds is judged by its dtype, and by its cells wherever the dtype does not say. Text
stays text here: `written.py` decides whether it stands for numbers or times.

A *cell* here is one entry of X, and a *gap* is a cell with a missing value.
"""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cached_property, partial
from numbers import Real
from typing import Any, Literal

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2.dependencies import is_pandas_dataframe
from scipy.sparse import csr_array, issparse
from sklearn.utils.sparsefuncs import mean_variance_axis

from .._utils.arrays import Array
from .containers import (
    ColumnError,
    Columns,
    LocalData,
    Matrix,
    as_2d,
    as_frame,
    as_table,
    column_labels,
    dtype_name,
    is_frame,
    is_series,
    marked_columns,
    missing_numbers,
    take_columns,
    take_rows,
)

# A column holds one of these kinds of value. A "level" is one of some categories, such as a string.
Kind = Literal["number", "level", "time", "duration", "other"]

# Up to this many rows of pandas, converting all the cells is quicker than asking for each column.
# Predicting one row of two views takes 0.6 ms, and 1.5 ms without this.
_FEW_ROWS = 64
# Up to this many cells, a table's numbers are converted once for all their readers, which saves a
# tenth of the time to predict 100 rows. A larger table is read some columns at a time, to avoid a
# float64 copy of it.
_MAX_CONVERTED_CELLS = 2**22
# A sparse matrix of up to this many columns is made dense. The arithmetic is then faster, and the
# copy is small beside a Gram.
_MAX_DENSIFIED = 256
# Values beyond this are refused, since a sum of their squares could overflow.
_LARGEST = 1e150
# Columns of these pandas dtypes are read directly. Through narwhals, predicting one row with one
# such column takes 0.65 ms in place of 0.4.
_PANDAS_TEXT = {"object", "str", "string", "string[pyarrow]", "large_string[pyarrow]"}
_NUMBERS = (Real, Decimal, np.bool_)


@dataclass(eq=False)
class Column:
    """One column of X, in the same form whichever library held it.

    `values` has an entry for each row. For the kinds "number" (booleans included), "duration" and
    "time" they are floats, with NaN where a value is missing. Durations are in seconds. Times are
    seconds since 1970 in local wall-clock time, as written, and not in UTC. For the kinds "level"
    (categories) and "other" they are Python objects, with None where a value is missing.
    """

    label: Any
    kind: Kind
    values: Array
    is_category: bool = False  # This is True if its dtype says that these are levels.
    order: tuple | None = None  # An ordered category lists its levels here, from low to high.
    zones: Set[str] = frozenset()  # These are the names of the time zones of its times.
    offsets: Array | None = None  # Each time is this many seconds ahead of UTC; NaN if unknown.

    @property
    def missing(self) -> Array:
        """A mask of the rows whose value is missing."""
        if self.kind != "level":
            return null_cells(self.values)
        cells, positions = self.distinct
        # Only the distinct cells are searched. No row has the position -1.
        return positions == (cells.index(None) if None in cells else -1)

    @cached_property
    def distinct(self) -> tuple[list, Array]:
        """The distinct values of a categorical column, and each row's position among them."""
        cells = self.values.tolist()
        positions = {cell: position for position, cell in enumerate(dict.fromkeys(cells))}
        return list(positions), np.fromiter(map(positions.get, cells), np.intp, len(cells))

    def take(self, rows: Array) -> "Column":
        """Return the rows at some positions."""
        offsets = None if self.offsets is None else self.offsets[rows]
        return replace(self, values=self.values[rows], offsets=offsets)


class Table:
    """A lazy reader of X, which the kernels share so that each conversion is done only once.

    A vector is one column. A list is read as rows of numbers by `floats`, and as one object for
    each row by `objects` and `missing`. X is not checked, unless by `Table.checked`.

    Attributes
    ----------
    native : table, matrix, vector or list
        X as it was given, for the kernels and transformers that read it themselves.
    has_labels : bool
        Whether X is a data frame or a series, and so has labels for its columns.
    coded : dict
        A cache in which the table kernel keeps its numeric features of these rows, so that all the
        kernels of its bank share them.
    """

    def __init__(self, X: LocalData) -> None:
        self.native: Any = X
        self.has_labels = is_frame(X) or is_series(X)
        self.coded: dict[object, Any] = {}
        self._selections: dict[Columns, Table] = {}

    @staticmethod
    def of(X: "Table | LocalData") -> "Table":
        """Return X if it is a `Table` already, and otherwise wrap it in one, without checks."""
        return X if isinstance(X, Table) else Table(X)

    @staticmethod
    def checked(X: Any) -> "Table":
        """Check the shape of a user's X, and wrap it. A `Table` is returned as it is."""
        if isinstance(X, Table):
            return X
        is_vector = X.ndim == 1 if isinstance(X, np.ndarray) else not is_frame(X) and is_series(X)
        return Table(as_table(as_2d(X) if is_vector else X))

    @cached_property
    def data(self) -> Any:
        """X with two dimensions. If sparse, it is float CSR with no duplicates or stored zeros."""
        X = as_2d(self.native)
        if issparse(X):
            X = csr_array(X, dtype=np.float64)
            if not (X.has_canonical_format and X.data.all()):
                X = X.copy()  # The caller's matrix must not be changed.
                X.sum_duplicates()
                X.eliminate_zeros()
        return X

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return self.data.shape

    @cached_property
    def labels(self) -> list | None:
        """The columns' labels, or None for a matrix."""
        return column_labels(self.data) if self.has_labels else None

    @cached_property
    def is_number(self) -> Array:
        """For each column, whether its dtype says that it holds numbers or booleans."""
        if not self.has_labels:
            return np.full(self.shape[1], self.data.dtype.kind in "biuf")
        if self._pandas_dtypes:
            return np.array([dtype.kind in "biuf" for dtype in self._pandas_dtypes])
        return np.array(list(map(_is_numeric, self._frame.schema.values())), dtype=bool)

    @cached_property
    def _pandas_dtypes(self) -> list:
        """The dtypes of a pandas table. For any other X the list is empty."""
        return self.data.dtypes.tolist() if is_pandas_dataframe(self.data) else []

    @cached_property
    def _frame(self) -> nw.DataFrame:
        """X wrapped in narwhals. Wrapping a wide table is slow, so it is done once."""
        return as_frame(self.data)

    @cached_property
    def _by_column(self) -> Any:
        """X in the form that is quickest to slice by column, such as CSC for a sparse matrix."""
        if self.has_labels and not self._pandas_dtypes:
            return self._frame
        return self.data.tocsc() if issparse(self.data) else self.data

    @cached_property
    def _cells(self) -> Array | None:
        """All the entries of X as one 2-D array, or None if that would be costly.

        It is cheap if X is an array already, or a pandas table of at most `_FEW_ROWS` rows. Such a
        table is thus converted once, for all the kernels that read it.
        """
        X = self.data
        if self.shape[0] <= _FEW_ROWS and self._pandas_dtypes:
            with suppress(NotImplementedError):  # pandas cannot convert Arrow's string views.
                return _to_floats(X) if self.is_number.all() else X.to_numpy(object)
        return X if isinstance(X, np.ndarray) else None

    def select(self, columns: Columns) -> "Table":
        """Return a `Table` of the columns at some positions, or this one for None.

        It is cached, so kernels that read the same columns share their conversions.
        """
        if columns is None:
            return self
        if columns not in self._selections:
            if self.has_labels and self._cells is not None:
                self._selections[columns] = _UncutColumns(self, columns)
            else:
                # A user's kernel or transformer gets sparse columns in the format that X had.
                whole = self.native if issparse(self.native) else self._by_column
                self._selections[columns] = Table(take_columns(whole, columns))
        return self._selections[columns]

    def column(self, position: int) -> Column:
        """Read the column at a position. In a matrix, its label is that position."""
        if self.labels is None:
            column = read_array(position, take_columns(self._by_column, position))
            # An array has one dtype, so numbers beside text may have become text. A column whose
            # strings all convert is read as numbers.
            with suppress(ValueError):
                if column.kind == "level":
                    return Column(position, "number", column.values.astype(np.float64))
            return column
        label = self.labels[position]
        if not self._pandas_dtypes or str(self._pandas_dtypes[position]) not in _PANDAS_TEXT:
            return _read_series(self._frame.get_column(label))
        if self._cells is not None:
            return read_array(label, self._cells[:, position])
        return _read_pandas_text(label, self.data.iloc[:, position])

    def columns(self, positions: Array | Sequence[int] | None = None) -> Iterator[Column]:
        """Read the columns at some positions, or all of them, one at a time."""
        return map(self.column, range(self.shape[1]) if positions is None else map(int, positions))

    def levels(self, position: int) -> Column:
        """Read a column as categories, even if its values here look like numbers or times.

        This is for new rows of a column that was categorical in fit.
        """
        column = self.column(position)
        if column.kind == "level":
            return column
        cells = np.where(column.missing, np.array(None), self.select(position).objects())
        return Column(column.label, "level", cells)

    def holds_numbers(self) -> Array:
        """Return a mask of the numeric columns, judged by dtype or else by their values."""
        holds_numbers = self.is_number.copy()
        unclear = self.columns(np.flatnonzero(~self.is_number))
        holds_numbers[~self.is_number] = [column.kind == "number" for column in unclear]
        return holds_numbers

    def numbers(self, positions: Array) -> Array:
        """Return a dense float copy of the columns at `positions`, all of numeric dtype."""
        if self._cells is not None:
            with suppress(TypeError):  # pandas' NA cannot be cast, and is handled below.
                return self._cells[:, positions].astype(np.float64)
        if self.has_labels and self.shape[0] * self.shape[1] <= _MAX_CONVERTED_CELLS:
            # The running count turns a position in X into one among its numeric columns.
            return self._all_numbers[:, self.is_number.cumsum()[positions] - 1]
        return np.array(_to_floats(take_columns(self._by_column, tuple(positions.tolist()))))

    @cached_property
    def _all_numbers(self) -> Array:
        """The columns of numeric or boolean dtype, as floats. This may share memory with X."""
        return _to_floats(take_columns(self._by_column, marked_columns(self.is_number)))

    def floats(self) -> Matrix:
        """Return X as C-contiguous floats, or as a CSR matrix if it is sparse and wide.

        Missing values are NaN, and columns that are not numeric are refused. The result may be X
        itself, so it must not be changed.
        """
        X: Any = self._numeric_cells() if self.has_labels else self.data
        if issparse(X):
            return X.toarray() if X.shape[1] <= _MAX_DENSIFIED else X
        if X.dtype == object:
            X = np.where(null_cells(X), np.nan, X)
        if X.dtype.kind in "cmM":
            raise ValueError(f"X has dtype {X.dtype}. Convert it to real numbers.")
        try:
            return np.ascontiguousarray(X, dtype=np.float64)
        except ValueError as error:
            raise ValueError(
                f"{error}. Pass text as a DataFrame, whose string columns the 'auto' kernel "
                "encodes, or give it a sequence kernel."
            ) from error

    def _numeric_cells(self) -> Array:
        """Return a data frame as one array, or refuse the columns that do not hold numbers."""
        if self.is_number.all():
            return _to_floats(self._by_column) if self._cells is None else self._cells
        columns = list(self.columns())
        require_numbers(columns)
        return np.column_stack([column.values for column in columns])

    def finite_floats(self) -> Matrix:
        """Return X as floats. Refuse NaN, and values so large that squares could overflow."""
        values = self.floats()
        self.require_finite(values, range(values.shape[1]))
        return values

    def require_finite(self, values: Any, positions: Sequence[int]) -> None:
        """Refuse NaN and values too large to square, and name the columns that hold them.

        `values` is a dense or CSR matrix of this table's columns at `positions`.
        """
        cells = values.data if issparse(values) else values
        if not cells.size or max(cells.max(), -cells.min()) < _LARGEST:  # NaN fails this test too.
            return
        has_gaps = np.isnan(cells).any()
        is_wrong = np.isnan(cells) if has_gaps else np.abs(cells) >= _LARGEST
        wrong = np.unique(values.indices[is_wrong] if issparse(values) else is_wrong.nonzero()[1])
        labels = [self.labels[positions[k]] if self.labels else positions[k] for k in wrong]
        if has_gaps:
            raise missing_numbers(labels)
        problem = "contain NaN, infinity or a value too large to square. Replace those values."
        raise ColumnError(labels, problem)

    def objects(self) -> Array:
        """Return a vector with an object for each row, for kernels on strings or other objects.

        It is the row's value if X has one column, and otherwise an array of the row's values.
        """
        if isinstance(self.native, list | tuple):
            return object_array(self.native)
        if self.has_labels and self.shape[1] == 1:
            return _series_cells(self._frame[:, 0])
        X: Any = self._frame.to_numpy() if self.has_labels else self.data
        X = X.toarray() if issparse(X) else X
        return object_array(X[:, 0].tolist() if X.shape[1] == 1 else X)

    def missing(self) -> Array:
        """Tell which cells hold NaN or a null, in an array of shape (n_rows, n_columns)."""
        if not self.has_labels and isinstance(self.native, list):
            return null_cells(self.objects())[:, None]
        if self._cells is not None:
            return null_cells(self._cells)
        if self.is_number.all():
            return np.isnan(_to_floats(self._by_column))
        return np.column_stack([column.missing for column in self.columns()])

    def missing_rows(self) -> Array:
        """Return a mask of the rows in which every value is missing, as when a view is absent."""
        if self.has_labels and self._cells is None:
            # Most rows have a first cell, and their other columns need not be read.
            is_empty = self.column(0).missing
            if self.shape[1] > 1 and is_empty.any():
                candidates = Table(take_rows(self.data, np.flatnonzero(is_empty)))
                is_empty[is_empty] = candidates.missing().all(axis=1)
            return is_empty
        if self.has_labels or not issparse(self.native):
            return np.asarray(self.missing().all(axis=1))
        # A zero of a sparse matrix is no gap, so an empty row stores NaN in every column.
        cells = self.data.tocoo()
        return np.bincount(cells.row, np.isnan(cells.data), self.shape[0]) == self.shape[1]


class _UncutColumns(Table):
    """A selection of columns from a few rows of pandas, which avoids building a new DataFrame.

    Building one takes longer than predicting a few rows. So the columns are read from the array
    into which the `whole` table was converted. They are sliced from the DataFrame only when
    `native` is asked for, as for a user's transformer.
    """

    def __init__(self, whole: Table, columns: int | tuple[int, ...]) -> None:
        assert whole.labels is not None and whole._cells is not None
        positions = np.atleast_1d(columns)
        self._cut = partial(take_columns, whole._by_column, columns)
        self.has_labels = True
        self.coded = {}
        self._selections = {}
        # These fill the cached properties of `Table`, which would otherwise ask for `native`.
        self.shape = whole.shape[0], len(positions)
        # `take_columns` renames a repeated column, so such labels are left to come from there.
        if len(set(positions.tolist())) == len(positions):
            self.labels = [whole.labels[position] for position in positions]
        self.is_number = whole.is_number[positions]
        self._pandas_dtypes = [whole._pandas_dtypes[position] for position in positions]
        self._cells = whole._cells[:, positions]

    @cached_property
    def native(self) -> Any:  # type: ignore[override]
        """These columns as a pandas table or series, made on first use."""
        return self._cut()


def require_numbers(columns: Iterable[Column]) -> None:
    """Refuse the columns that hold anything but numbers."""
    if labels := [column.label for column in columns if column.kind != "number"]:
        raise ColumnError(
            labels,
            'are not numeric. The "auto" kernel encodes categories and strings, and "table" also '
            "dates and durations, even as text. Convert any others to numbers, or leave them out.",
        )


def column_moments(X: Any, weights: Array | None) -> tuple[Array, Array]:
    """Return the mean and variance of each column of a dense or CSR matrix, with row weights."""
    shares = np.full(X.shape[0], 1 / X.shape[0]) if weights is None else weights / weights.sum()
    if issparse(X):
        return mean_variance_axis(X, 0, shares)
    shifted = X - X[0]  # A constant column then has a variance of exactly 0.
    offset = shares @ shifted
    shifted -= offset
    return X[0] + offset, np.einsum("i,ij,ij->j", shares, shifted, shifted)


def null_cells(cells: Array) -> Array:
    """Return a mask of the entries of an array that are NaN, NaT, None or pandas' NA."""
    if cells.dtype != object:
        return cells != cells  # Only NaN and NaT differ from themselves.
    # These types are common, and comparing them all at once is ten times as quick.
    if set(map(type, cells.flat)) <= {str, float, type(None)}:
        return np.equal(cells, np.array(None)) | (cells != cells)
    pandas_null = getattr(sys.modules.get("pandas"), "NA", None)
    may_be_nan = (float, np.floating, Decimal, datetime, np.datetime64, np.timedelta64)

    def is_null(cell: Any) -> bool:
        return cell != cell if isinstance(cell, may_be_nan) else cell is None or cell is pandas_null

    return np.fromiter(map(is_null, cells.flat), bool, cells.size).reshape(cells.shape)


def object_array(items: Any) -> Array:
    """Return a 1-D array of the items. `np.array` would make a matrix of equally long lists."""
    return np.fromiter(items, dtype=object, count=len(items))


def read_array(label: Any, values: Array) -> Column:
    """Copy a numpy vector of any dtype into a `Column`, with times and durations as seconds."""
    if values.dtype.kind in "biuf":
        return Column(label, "number", values.astype(np.float64))
    if values.dtype.kind == "M":
        return Column(label, "time", (values - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    if values.dtype.kind == "m":
        return Column(label, "duration", values / np.timedelta64(1, "s"))
    return _read_objects(label, values.astype(object))


def _read_objects(label: Any, cells: Array) -> Column:
    """Return a vector of Python objects as a `Column`, whose kind follows from their types.

    Missing values in `cells` are set to None in place. A column in which all are missing counts as
    numeric.
    """
    if set(map(type, cells)) == {str}:
        return Column(label, "level", cells)
    cells[null_cells(cells)] = None
    types = set(map(type, cells)) - {type(None)}

    def all_are(*classes: Any) -> bool:
        return all(issubclass(cls, classes) for cls in types)

    if types in ({np.datetime64}, {np.timedelta64}):
        return read_array(label, cells.astype(types.pop()))
    if all_are(_NUMBERS):
        return Column(label, "number", cells.astype(np.float64))
    if all_are(date) or all_are(timedelta):
        return _read_times(label, "time" if all_are(date) else "duration", cells)
    if "pandas" in sys.modules and all_are(sys.modules["pandas"].Period):
        # A period, such as a month, is read as its start. A gap stays None.
        return _read_times(label, "time", [cell and cell.start_time for cell in cells])
    return Column(label, "level" if all_are(str, bytes, _NUMBERS) else "other", cells)


def _read_times(label: Any, kind: Kind, cells: Array | list) -> Column:
    """Return Python's dates, datetimes or timedeltas as a `Column` of seconds, with NaN for None.

    Times stay in wall-clock time. Their zones and UTC offsets are recorded beside them.
    """
    seconds = np.array([np.nan if cell is None else _seconds(cell) for cell in cells])
    zoned = {row: cell for row, cell in enumerate(cells) if getattr(cell, "tzinfo", None)}
    offsets = np.full(len(cells), np.nan)
    offsets[list(zoned)] = [cell.utcoffset().total_seconds() for cell in zoned.values()]
    zones = {str(cell.tzinfo) for cell in zoned.values()}
    return Column(label, kind, seconds, zones=zones, offsets=offsets if zones else None)


def _seconds(cell: date | timedelta) -> float:
    """Return a duration in seconds, or a time in seconds since 1970 with its zone ignored."""
    if isinstance(cell, timedelta):
        return cell / timedelta(seconds=1)  # `total_seconds` would drop pandas' nanoseconds.
    moment = cell if isinstance(cell, datetime) else datetime(cell.year, cell.month, cell.day)
    return (moment.replace(tzinfo=None) - datetime(1970, 1, 1)).total_seconds()


def _read_pandas_text(label: Any, series: Any) -> Column:
    """Return a pandas series of strings or objects as a `Column`, faster than through narwhals."""
    if series.dtype == object:
        return read_array(label, series.to_numpy())
    # Equal strings become one object, which is then made, hashed and looked up only once.
    positions, strings = series.array.factorize(use_na_sentinel=False)
    distinct = read_array(label, np.asarray(strings, dtype=object))
    column = distinct.take(positions)
    column.distinct = distinct.values.tolist(), positions  # This fills the cached property.
    return column


def _read_series(series: nw.Series) -> Column:
    """Return a narwhals series, from any library and of any dtype, as a `Column`."""
    label = series.name
    # narwhals misreads Arrow's dictionaries in pandas, and pandas' periods or intervals in Arrow.
    # Arrow's own conversion gives them the ordinary pandas dtypes.
    if re.match(r"dictionary<.*\[pyarrow]|extension<pandas\.", dtype_name(series)):
        series = nw.from_native(series.to_arrow().to_pandas(), series_only=True)
    dtype: Any = series.dtype
    if dtype in (nw.Categorical, nw.Enum):
        order: Any = None
        if nw.is_ordered_categorical(series):
            order = dtype.categories if dtype == nw.Enum else series.cat.get_categories().to_list()
        return Column(label, "level", _series_cells(series), True, order and tuple(order))
    if dtype == nw.Datetime and dtype.time_zone is not None:
        local = series.dt.replace_time_zone(None).to_numpy()
        in_utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        offsets = (local - in_utc) / np.timedelta64(1, "s")
        return replace(read_array(label, local), zones={dtype.time_zone}, offsets=offsets)
    if _is_numeric(dtype) or dtype in (nw.Datetime, nw.Date, nw.Duration):
        return read_array(label, series.to_numpy())
    return _read_objects(label, _series_cells(series))


def _series_cells(series: nw.Series) -> Array:
    """Return a series as an array of Python objects, with None for each missing value."""
    cells = object_array(series.to_list())
    cells[null_cells(cells)] = None
    return cells


def _is_numeric(dtype: Any) -> bool:
    """Tell whether numpy can hold a narwhals dtype as numbers."""
    return (dtype.is_numeric() and dtype not in (nw.Int128, nw.UInt128)) or dtype == nw.Boolean


def _to_floats(X: Any) -> Array:
    """Return an all-numeric table or sparse matrix as dense floats, which may share its memory."""
    if issparse(X):
        return X.toarray()
    if isinstance(X, nw.DataFrame) or not is_pandas_dataframe(X):
        return np.asarray(as_frame(X).to_numpy(), dtype=np.float64)
    return X.to_numpy(np.float64, na_value=np.nan)
