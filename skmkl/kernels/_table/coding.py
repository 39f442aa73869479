"""A whole table as coded rows: a dense block of features, and a sparse block if it needs one."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import time
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from ..._data.cautions import is_far_more, warn_of_gaps
from ..._data.clocks import on_training_clock
from ..._data.columns import Column, as_objects
from ..._data.errors import ColumnError, abridged
from ..._data.numeric import as_floats
from ..._data.opened import OpenTable
from ..._data.tables import column_labels, is_frame, take_columns
from ..._data.written import parsed
from ..._persistence import WithoutCaches, stored
from ..._utils.arrays import Array, chunks
from ..._utils.limits import LIMITS
from .features import N_ASPECT_CODES, ColumnCoding, NumberCodings
from .scales import Blend, tame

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
