"""A table that is open for reading by column, as quickly for one row as its library allows."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from narwhals.stable.v2.dependencies import is_pandas_dataframe
from scipy.sparse import csr_array, issparse

from .._utils.arrays import Array, chunks
from .columns import Column, from_array, missing_rows, null_cells, read_columns
from .tables import (
    Columns,
    as_2d,
    as_table,
    column_labels,
    is_frame,
    is_series,
    select_each,
    take_columns,
    without_string_views,
)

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
