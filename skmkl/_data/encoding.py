"""Tables with categorical columns as numeric matrices."""

from typing import Any

import numpy as np
from scipy import sparse

from .._persistence import stored
from .._utils.arrays import Array
from .containers import (
    ColumnError,
    as_2d,
    column_labels,
    is_frame,
    missing_levels,
    not_numeric,
    take_columns,
)
from .levels import Levels, distinct_levels
from .table import Column, as_floats, as_numeric, as_objects, has_numeric_dtype, read_columns
from .written import interpreted, parsed


def _sorted_levels(column: Column) -> list:
    levels = distinct_levels(column.values)
    words = [level for level in levels if isinstance(level, str)]
    if 0 < len(words) < len(levels):
        other = next(level for level in levels if not isinstance(level, str))
        raise ColumnError(
            [column.label],
            f"mix text with other values, such as {words[0]!r} and {other!r}. If they are levels, "
            "convert the column with astype(str); if numbers, replace the text.",
        )
    return sorted(levels)


@stored("one_hot_encoding")
class OneHotEncoding:
    """Keeps the numeric columns, and appends one column for each level of the others."""

    def __init__(self, X: Any) -> None:
        X = as_2d(X)
        is_level = np.zeros(X.shape[1], dtype=bool)
        self.has_written_numbers = False  # whether some numeric column was text
        if is_frame(X) or X.dtype == object:  # an array of text has lost its numbers
            unclear = np.flatnonzero(~has_numeric_dtype(X))
            for position, column in zip(unclear, read_columns(X, unclear), strict=True):
                kind = interpreted(column).kind
                if column.kind == "level" and kind not in ("level", "number"):
                    raise not_numeric([column.label])
                is_level[position] = kind == "level"
                self.has_written_numbers |= kind != column.kind
        self.numeric = tuple(np.flatnonzero(~is_level).tolist())
        self.categorical = tuple(np.flatnonzero(is_level).tolist())
        columns = self._level_columns(X) if self.categorical else []
        self.levels = [Levels(_sorted_levels(column), column.values) for column in columns]

    def _level_columns(self, X: Any) -> list[Column]:
        """The categorical columns' cells as they are, whatever they now look like."""
        columns = read_columns(X, self.categorical)
        if gaps := [column.label for column in columns if column.missing.any()]:
            raise missing_levels(gaps)
        for k, position in enumerate(self.categorical):
            if columns[k].kind != "level":
                columns[k] = Column(
                    columns[k].label, "level", as_objects(take_columns(X, position))
                )
        return columns

    def transform(self, X: Any, marks_new_levels: bool = False) -> Any:
        """Encode the rows. A level that was not seen in training is all zeros.

        With `marks_new_levels`, each categorical column gets one more indicator, at the very end,
        for such a level. It is then as far from each known level as those are from each other.
        """
        if not self.categorical:
            return self._numbers(X) if self.has_written_numbers else as_numeric(X)
        X = as_2d(X)
        parts = [sparse.csr_array(self._numbers(X))] if self.numeric else []
        for column, levels in zip(self._level_columns(X), self.levels, strict=True):
            parts.append(_indicators(levels(column), len(levels)))
        if marks_new_levels:
            known = [part.sum(axis=1) for part in parts[-len(self.levels) :]]
            parts.append(sparse.csr_array(1 - np.column_stack(known)))
        return as_floats(sparse.hstack(parts, format="csr"))

    def _numbers(self, X: Any) -> Array:
        X = as_2d(X)
        if self.has_written_numbers:
            values = np.column_stack(list(map(_parsed_numbers, read_columns(X, self.numeric))))
        else:
            values = take_columns(X, self.numeric)
        try:
            return as_numeric(values)
        except ColumnError as error:
            if not is_frame(values):  # from positions among the numeric columns to X's labels
                labels = column_labels(X)
                error.labels = [labels[self.numeric[j]] for j in error.labels]
            raise

    def by_column(self, values: Array) -> Array:
        """Values for the encoded columns, summed within each original one, in the table's order."""
        return self.column_variances(values)[np.argsort(self.numeric + self.categorical)]

    def column_variances(self, variances: Array) -> Array:
        """The variances of the encoded columns, summed within each original column."""
        if not self.categorical:
            return variances
        sizes = [1] * len(self.numeric) + [len(levels) for levels in self.levels]
        of_known, of_new = np.split(variances, [sum(sizes)])
        sums = np.add.reduceat(of_known, np.cumsum(sizes) - sizes)
        sums[len(sums) - len(of_new) :] += of_new
        return sums


def _parsed_numbers(column: Column) -> Array:
    if column.kind == "level":
        column = parsed(column, "number", "words")
    if column.kind != "number":
        raise not_numeric([column.label])
    return column.values


def _indicators(codes: Array, n_levels: int) -> sparse.csr_array:
    rows = np.flatnonzero(codes >= 0)
    places = rows.astype(np.int32), codes[rows].astype(np.int32)
    return sparse.csr_array((np.ones(len(rows)), places), shape=(len(codes), n_levels))
