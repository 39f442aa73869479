"""The distinct points among the training rows: finding them, drawing some, and cutting them up.

A point is a row without its target. A kernel sees only points, so landmarks and cells are made of
distinct ones, however many rows and targets each has. Every random choice here depends on a hash of
the point, which is called its key, and not on the order of the rows. A *lottery* is a random order,
whose first entries are a sample of any size.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .._data.containers import n_rows
from .._data.hashing import float_bits, row_keys, scramble
from .._persistence import stored
from .._utils.arrays import Array, inner, offsets
from .._utils.compiled import compiled
from ..kernels import Kernel
from ..kernels._absent import INNER, IS_ABSENT, MeanImputed
from ..kernels._bank import PreparedRows
from ..kernels._table.distances import Points
from .sources import KernelRows

# `row_lottery` keeps at most this many rows of one point together, so that a sample has many
# distinct points.
_PIECE_ROWS = 32
# The direction of a cut is estimated from this many of the points that it divides. Using them all
# took 3.4 times as long to cut 200,000 points, and changed the error by 0.4% at most.
_DIRECTION_POINTS = 512
# A column of fewer levels than this needs no special care, since a few landmarks tell them apart.
_MANY_LEVELS = 16
# If a larger share of a column's values than this is distinct, the column is taken as continuous,
# with values that repeat only by rounding.
_MOST_DISTINCT = 0.98


def point_keys(kernel: Kernel, rows: KernelRows) -> Array:
    """Return a 64-bit hash of each prepared row, to find rows that the kernel cannot tell apart.

    All the rows that lack the view get the key 0, since the kernel imputes the same mean for them.
    """
    if isinstance(kernel, MeanImputed):
        return point_keys(kernel.kernel_, rows.part(INNER)) * ~rows.part(IS_ABSENT)
    return _keys(rows)


def _keys(rows: KernelRows) -> Array:
    """Return a 64-bit hash of each prepared row. If it spans several arrays, mix their hashes."""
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


@dataclass(frozen=True, eq=False)
class Copies:
    """Which rows are the same point. Points are numbered in the order of their first rows."""

    first: Array  # for each point, its first row
    inverse: Array  # for each row, its point

    @classmethod
    def of(cls, keys: Array) -> "Copies":
        """Group the rows that have equal keys."""
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        order = np.argsort(first)
        return cls(first[order], np.argsort(order)[inverse])

    @property
    def are_none(self) -> bool:
        """Whether no two rows are the same point."""
        return len(self.first) == len(self.inverse)

    def totals(self, vectors: Array) -> Array:
        """Add up the entries of each point's rows: (n_vectors, n_rows) to (n_vectors, n_points)."""
        return vectors if self.are_none else point_totals(self.inverse, vectors, len(self.first))


def point_totals(points: Array, vectors: Array, n_points: int) -> Array:
    """Add up each vector's entries by their `points`, as an array (n_vectors, n_points)."""
    return np.array([np.bincount(points, vector, n_points) for vector in vectors])


def uniform(keys: Array, seed: int) -> Array:
    """Hash each key with the `seed` into a pseudo-random number, uniform on the open (0, 1)."""
    return ((scramble(keys + np.uint64(seed)) >> np.uint64(12)) + 0.5) / 2**52


def weighted_lottery(keys: Array, weights: Array, seed: int) -> Array:
    """Return the positions of the points that have weight, in a random order.

    The first k of them are a sample without replacement, with chances in proportion to the
    `weights`. `keys` are the points' hashes, so the sample does not depend on their order.
    """
    weighted = np.flatnonzero(weights)
    # Sorting by E / weight, with E a standard exponential, gives such a sample. This is its log.
    waits = np.log(-np.log1p(-uniform(keys[weighted], seed))) - np.log(weights[weighted])
    return weighted[np.argsort(waits, kind="stable")]


def row_lottery(keys: Array, y: Array, seed: int) -> Array:
    """Return the rows' positions in a random order, of which any prefix serves as a sample.

    Rows with equal `keys` have equal features, and are called one point. They stay adjacent, since
    a sample with only one of a point's targets `y` would hide the noise in them. A point of more
    than `_PIECE_ROWS` rows is split into pieces that are stratified by target, and each piece gets
    its own place in the order.
    """
    # The rows are sorted by point, and equal targets lie together within a point. So dealing them
    # out in turn, by their `ranks` within the point, gives each piece the same mix of targets.
    order = np.lexsort((scramble(keys + float_bits(y.astype(np.float64))), keys))
    sizes = np.unique(keys, return_counts=True)[1]
    ranks = np.arange(len(keys)) - np.repeat(offsets(sizes)[:-1], sizes)
    pieces = ranks % np.repeat((sizes - 1) // _PIECE_ROWS + 1, sizes)
    tickets = scramble(keys[order] + scramble(pieces.astype(np.uint64)) + np.uint64(seed))
    return order[np.argsort(tickets, kind="stable")]


@stored("partition")
@dataclass(frozen=True, eq=False)
class Partition:
    """A binary tree that cuts points into cells of nearly equal size.

    At each node, a point x goes to the second child if x @ direction + shift is above the node's
    threshold. The shift is a number that the caller gives each point. The shifts differ between
    points, so no cut meets a tie, and `find` gives each training point the cell that lists it.
    """

    directions: Array  # shape (n_nodes, n_coordinates), with the root first
    thresholds: Array  # one for each node
    children: Array  # for each node, two positions of nodes, or -1 - c for the cell c
    cells: list[Array]  # the training rows in each cell

    @classmethod
    def of(cls, points: Array, shifts: Array, directions: Array, n_steps: int) -> "Partition":
        """Build the tree that splits distinct `points` into cells, by one cut for each direction.

        `points` has shape (n_points, n_coordinates). Each node sorts its points by
        x @ direction + shift, and splits them near the median, in proportion to the cells that each
        child must make. The `directions` are random, and `n_steps` of the power method turn each
        towards the first principal component of a sample of the node's points. `shifts` has a
        number for each point, which breaks ties.
        """
        n_nodes, directions = len(directions), directions.copy()
        thresholds, children = np.zeros(n_nodes), np.zeros((n_nodes, 2), np.intp)
        cells: list[Array] = []
        node = 0
        # Each item has some rows, the number of cells that they must make, and the entry of
        # `children` that will point to them (a dummy for the root). The rows start sorted by their
        # shifts, so that the samples below do not depend on the order of the input.
        pending = [(np.argsort(shifts), n_nodes + 1, np.zeros(1, np.intp))]
        while pending:
            rows, n_cells, link = pending.pop()
            if n_cells == 1:
                link[:] = -1 - len(cells)
                cells.append(np.sort(rows).astype(np.int32))
                continue
            projections = shifts[rows]
            _add_projections(points, rows, n_steps, directions[node], projections)
            order, n_left = np.argsort(projections), n_cells // 2
            cut = len(rows) * n_left // n_cells
            link[:], thresholds[node] = node, projections[order[cut - 1 : cut + 1]].sum() / 2
            pending.append((rows[order[:cut]], n_left, children[node, :1]))
            pending.append((rows[order[cut:]], n_cells - n_left, children[node, 1:]))
            node += 1
        return cls(directions, thresholds, children, cells)

    def find(self, points: Array, shifts: Array) -> Array:
        """Return each point's cell, found by descending the tree.

        At each node, a point x goes to the second child if x @ direction + shift > threshold.
        """
        # All the points descend together. A tree of one cell has no nodes, and -1 is that cell.
        nodes = np.full(len(points), 0 if len(self.thresholds) else -1)
        while len(rows := np.flatnonzero(nodes >= 0)):
            at = nodes[rows]
            projections = inner(points[rows], self.directions[at]) + shifts[rows]
            nodes[rows] = self.children[at, (projections > self.thresholds[at]).astype(int)]
        return -1 - nodes


@compiled
def _add_projections(
    points: Array, rows: Array, n_steps: int, direction: Array, out: Array
) -> None:
    """Turn `direction` by steps of the power method, and add points[rows] @ direction to `out`.

    The steps are on a centred sample of evenly spaced `rows`. With numpy's calls in their place,
    cutting takes 1.3 to 1.7 times as long.
    """
    n_sampled, width = min(len(rows), _DIRECTION_POINTS), len(direction)
    sample, mean = np.empty((n_sampled, width)), np.zeros(width)
    for i in range(n_sampled):
        point, copy = points[rows[int((i + 0.5) * (len(rows) / n_sampled))]], sample[i]
        for j in range(width):
            copy[j] = point[j]
            mean[j] += point[j] / n_sampled
    for _ in range(n_steps):
        image = np.zeros(width)
        for i in range(n_sampled):
            sampled, projection = sample[i], 0.0
            for j in range(width):
                projection += (sampled[j] - mean[j]) * direction[j]
            for j in range(width):
                image[j] += projection * (sampled[j] - mean[j])
        squared_norm = 0.0
        for j in range(width):
            squared_norm += image[j] * image[j]
        for j in range(width):
            direction[j] = image[j] / (np.sqrt(squared_norm) + 1e-30)
    for i in range(len(rows)):
        point, projection = points[rows[i]], 0.0
        for j in range(width):
            projection += point[j] * direction[j]
        out[i] += projection


def level_choices(features: Array) -> list[Array]:
    """List the sets of a table's `features` that could encode a categorical column of many levels.

    Each choice is an array of positions among the features: either one feature with many values
    that repeat, or all the binary features together. `best_levels` picks one of the choices, and
    rows that share its level are then kept in the same cell where possible.
    """
    ordered = np.sort(features, axis=0)
    n_values = 1 + np.count_nonzero(ordered[1:] != ordered[:-1], axis=0)
    has_levels = (n_values >= _MANY_LEVELS) & (n_values < _MOST_DISTINCT * len(features))
    choices = list(np.flatnonzero(has_levels)[:, None])
    indicators = np.flatnonzero(n_values == 2)  # The levels may have come one-hot encoded.
    return [*choices, indicators] if len(indicators) >= _MANY_LEVELS else choices


def best_levels(features: Array, choices: list[Array], squares: Array) -> Array:
    """Return the categorical column, among the `choices`, by which it is best to group the rows.

    A choice is an array of positions in `features`, and rows that agree there have the same level.
    `squares` is (K - Q)^2, entry by entry, where Q is a low-rank approximation of the kernel K on
    those rows. The best choice maximises the sum of squares - mean(squares) over pairs of rows of
    the same level. Exact blocks within its levels then restore most of what Q misses.

    Splitting rows along directions cannot find these groups: the levels are all equally far apart,
    so no direction separates them. Each level's rows would be scattered, and its interactions with
    the other columns lost.
    """
    mean = squares.mean()

    def within_levels(chosen: Array) -> float:
        keys = row_keys(features[:, chosen])
        _, levels, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        return sum_within(squares, levels) - mean * (sizes @ sizes)

    return max(choices, key=within_levels)


@compiled
def sum_within(matrix: Array, labels: Array) -> float:
    """Return the sum of a square matrix's entries whose row and column have the same label."""
    total = 0.0
    for i in range(len(labels)):
        row, label = matrix[i], labels[i]
        for j in range(len(labels)):
            total += row[j] if labels[j] == label else 0.0
    return total
