"""The distinct points among some rows, and random draws that do not depend on the rows' order.

A point is a row without its target. A kernel sees only points, so landmarks and cells are made of
distinct ones, however many rows and targets each of them has.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from .._data.containers import n_rows
from .._data.hashing import float_bits, row_keys, scramble
from .._utils.arrays import Array, offsets
from ..kernels import Kernel
from ..kernels._adapters import MeanImputed
from ..kernels._bank import Joined, PreparedRows
from ..kernels._table.distances import Points

# A sample takes at most about so many rows of one point together, so that it has many points.
PIECE_ROWS = 32
# A few landmarks tell fewer levels than the first number apart. A column in which a larger share
# of the values than the second is distinct repeats them only by rounding.
_MANY_LEVELS, _MOST_DISTINCT = 16, 0.98


@dataclass(frozen=True, eq=False)
class Copies:
    """Which rows are copies of which. The points are numbered in the order of their first rows."""

    first: Array  # for each point, its first row
    inverse: Array  # for each row, its point

    @classmethod
    def of(cls, keys: Array) -> "Copies":
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        order = np.argsort(first)
        return cls(first[order], np.argsort(order)[inverse])

    @property
    def are_none(self) -> bool:
        return len(self.first) == len(self.inverse)

    def totals(self, vectors: Array) -> Array:
        """Add up the entries of each point's rows, in each of the vectors."""
        if self.are_none:
            return vectors
        return np.array([np.bincount(self.inverse, vector) for vector in vectors])

    def in_order_of(self, rows: Array) -> Array:
        """List the points of these rows, each where it first occurs."""
        points = self.inverse[rows]
        return points[np.sort(np.unique(points, return_index=True)[1])]


def uniform(keys: Array, seed: int) -> Array:
    """Turn each key into a random number between 0 and 1."""
    return ((scramble(keys + np.uint64(seed)) >> np.uint64(12)) + 0.5) / 2**52


def weighted_lottery(keys: Array, weights: Array, seed: int) -> Array:
    """Draw the points that have weight one by one, each with a chance in proportion to it."""
    live = np.flatnonzero(weights)
    waits = np.log(-np.log1p(-uniform(keys[live], seed))) - np.log(weights[live])
    return live[np.argsort(waits, kind="stable")]


def row_lottery(keys: Array, y: Array, seed: int) -> Array:
    """Put the rows in a random order, so that the first of them are a fair sample.

    The rows of a point stay together, since it would seem free of noise without its other targets.
    If they are many, they are dealt into pieces that each have their share of every target.
    """
    order = np.lexsort((scramble(keys + float_bits(y.astype(np.float64))), keys))
    sizes = np.unique(keys, return_counts=True)[1]
    ranks = np.arange(len(keys)) - np.repeat(offsets(sizes)[:-1], sizes)
    pieces = ranks % np.repeat((sizes - 1) // PIECE_ROWS + 1, sizes)
    tickets = scramble(keys[order] + scramble(pieces.astype(np.uint64)) + np.uint64(seed))
    return order[np.argsort(tickets, kind="stable")]


def point_keys(kernel: Kernel, rows: Any) -> Array:
    """Hash a kernel's prepared rows. Rows that have one key are one point to the kernel."""
    if isinstance(kernel, MeanImputed):
        return point_keys(kernel.kernel_, rows.part(0)) * ~rows.part(1)
    return _keys(rows)


def _keys(rows: Any) -> Array:
    if isinstance(rows, Points):
        parts = [rows.dense] if rows.sparse is None else [rows.dense, rows.sparse]
    elif isinstance(rows, PreparedRows):
        parts = [rows.part(index) for index in range(len(rows.parts))]
    elif sparse.issparse(rows):
        return row_keys(rows)
    elif isinstance(rows, np.ndarray) and rows.dtype.kind in "biufO":
        return row_keys(rows.reshape(len(rows), -1))
    else:  # A user's kernel may prepare its rows in any form.
        return row_keys([rows[np.array([i])] for i in range(n_rows(rows))])
    keys = np.zeros(len(rows), np.uint64)
    for part in parts:
        keys = scramble(keys) + _keys(part)
    return keys


def table_features(kernel: Kernel, rows: Any) -> Array:
    """Return the coded columns of tables' prepared rows. Other kernels' rows have none."""
    if isinstance(kernel, MeanImputed):
        return np.where(rows.part(1)[:, None], 0, table_features(kernel.kernel_, rows.part(0)))
    found = [np.zeros((n_rows(rows), 0), np.float32)]
    if isinstance(kernel, Joined):
        for index, part in enumerate(kernel.parts_):
            if isinstance(rows.parts[index], Points | PreparedRows):
                found.append(table_features(part.kernel, rows.part(index)))
    elif isinstance(rows, Points):
        found.append(rows.dense)
        if rows.sparse is not None:  # Sparse indicators become one column, of 24 bits of a hash.
            found.append((row_keys(rows.sparse) >> np.uint64(40)).astype(np.float32)[:, None])
    return np.hstack(found)


def level_choices(features: Array) -> list[Array]:
    """List the sets of `table_features` whose values could be the many levels of one column."""
    ordered = np.sort(features, axis=0)
    n_values = 1 + np.count_nonzero(ordered[1:] != ordered[:-1], axis=0)
    has_levels = (n_values >= _MANY_LEVELS) & (n_values < _MOST_DISTINCT * len(features))
    choices = list(np.flatnonzero(has_levels)[:, None])
    indicators = np.flatnonzero(n_values == 2)  # The levels may have come one-hot encoded.
    return [*choices, indicators] if len(indicators) >= _MANY_LEVELS else choices


def best_levels(features: Array, choices: list[Array], squares: Array) -> Array:
    """Return the choice whose levels hold most of a matrix's `squares`, beyond their share.

    The matrix is K - Q, for a low-rank Q. Many levels are all equally far apart, so no direction
    shows them, and cuts along directions scatter each level's rows. What a level does together with
    the other columns is then lost, unless the rows are cut by its column first.
    """
    excess = squares - squares.mean()

    def within_levels(chosen: Array) -> float:
        levels = row_keys(features[:, chosen])
        return excess[levels[:, None] == levels].sum()

    return max(choices, key=within_levels)
