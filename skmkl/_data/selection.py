"""Columns chosen as in `ColumnTransformer`."""

import reprlib
from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.compose import make_column_selector

from .tables import column_labels, is_frame

_KEEP_NAMES = (
    'Names need a DataFrame. In a Pipeline, call set_output(transform="pandas") on the earlier '
    "steps."
)


class ColumnFinder:
    """Turns names, positions, slices, masks and callables into positions among X's columns."""

    def __init__(self, X: Any) -> None:
        self.X = X
        self.positions = {label: k for k, label in enumerate(column_labels(X))}
        self.count = len(self.positions)

    def find(self, columns: Any) -> int | tuple[int, ...]:
        if isinstance(columns, make_column_selector):
            self._require_pandas()
        if callable(columns):
            columns = columns(self.X)
        if isinstance(columns, slice):
            start, stop = columns.start, columns.stop
            start = self._position(start) if isinstance(start, str) else start
            stop = self._position(stop) + 1 if isinstance(stop, str) else stop  # names include it
            return tuple(range(self.count)[start : stop : columns.step])
        if isinstance(columns, str) or not np.iterable(columns):
            return self._position(columns)
        columns = list(columns)
        if columns and all(isinstance(column, bool | np.bool_) for column in columns):
            if len(columns) != self.count:
                raise ValueError(f"A mask needs {self.count} values; got {len(columns)}.")
            return tuple(np.flatnonzero(columns).tolist())
        return tuple(map(self._position, columns))

    def _require_pandas(self) -> None:
        if not nw.dependencies.is_pandas_like_dataframe(self.X):
            remedy = "Give the columns' names." if is_frame(self.X) else _KEEP_NAMES
            raise ValueError(f"make_column_selector reads only pandas tables. {remedy}")

    def _position(self, column: Any) -> int:
        if isinstance(column, str):
            if column not in self.positions:
                hint = "Check its spelling." if is_frame(self.X) else _KEEP_NAMES
                raise ValueError(f"X has no column {column!r}. {hint}")
            return self.positions[column]
        is_integer = isinstance(column, Integral) and not isinstance(column, bool)
        if not is_integer or not -self.count <= int(column) < self.count:
            raise ValueError(
                f"{reprlib.repr(column)} is not a column of X. Give names, or positions below "
                f"{self.count}."
            )
        return int(column) % self.count
