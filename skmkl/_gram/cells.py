"""More rows than a model keeps: cells on a sample, and landmarks and exact sums on every row.

The Gram is Q everywhere, plus K - Q within the sample's cells, so it is still positive
semi-definite. A product is two passes over the rows, wherever they live. The first adds up some
statistics, and the second evaluates the functions that have them.

The Gram of a whole bank with landmarks and cells, and how large those are.

Landmarks plus cells: a Gram whose cost is linear in the rows, and which keeps fine structure.

With Q the Nystrom approximation of a kernel K, the Gram is Q plus K - Q within cells of similar
rows. K - Q is positive semi-definite, and so are its diagonal blocks. The mean over several
partitions into cells softens their seams. Kernels whose sums are cheap, such as the additive and
the linear one, stay exact.

Cells of similar rows, from repeated cuts across a direction of large variance.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from .._data.hashing import row_keys
from .._persistence import stored
from .._utils.arrays import Array, chunks, evenly_spaced, inner
from .._utils.limits import LIMITS
from .._utils.resources import Resources
from ..kernels import Kernel
from ..kernels._bank import Joined, PreparedRows
from ..kernels._kernel import ExactSums, Sum, Summary
from . import preconditioner as packed
from .landmarks import Blocks, LocalBlocks
from .points import Copies, best_levels, level_choices, point_keys, table_features, uniform
from .preconditioner import Sketch, pivoted_whitening, pull, push
from .sources import KernelSource, Source

_SAMPLE_ROWS = 512


@stored("partition")
@dataclass(frozen=True, eq=False)
class Partition:
    """A binary tree. `children` are positions of nodes, or -1 - c for the cell c.

    At a node, a point's place is its position along the node's direction plus its own offset. The
    offsets differ between points, so no cut meets a tie, and `find` gives each its own cell.
    """

    directions: Array
    thresholds: Array
    children: Array
    cells: list[Array]  # the training rows in each

    @classmethod
    def of(
        cls,
        points: Array,
        offsets: Array,
        max_rows: int,
        n_power_steps: int,
        rng: np.random.Generator,
    ) -> "Partition":
        """Cut distinct points into cells. With fewer `n_power_steps`, more is left to chance."""
        n_nodes = (len(points) - 1) // max_rows
        directions = rng.normal(size=(n_nodes, points.shape[1]))
        thresholds, children = np.zeros(n_nodes), np.zeros((n_nodes, 2), np.intp)
        cells: list[Array] = []
        # Each item has some rows, the number of cells that they make, and the link to them.
        pending, node = [(np.argsort(offsets), n_nodes + 1, np.zeros(1, np.intp))], 0
        while pending:
            rows, n_cells, link = pending.pop()
            if n_cells == 1:
                link[:] = -1 - len(cells)
                cells.append(np.sort(rows).astype(np.int32))
                continue
            some = points[rows[evenly_spaced(len(rows), _SAMPLE_ROWS)]].astype(np.float64)
            some = some - some.mean(axis=0)
            for _ in range(n_power_steps):
                pulled = some @ directions[node] @ some
                directions[node] = pulled / (np.linalg.norm(pulled) + 1e-30)
            places = inner(points[rows], directions[node]) + offsets[rows]
            order, n_left = np.argsort(places, kind="stable"), n_cells // 2
            cut = len(rows) * n_left // n_cells
            link[:], thresholds[node] = node, places[order[cut - 1 : cut + 1]].mean()
            pending.append((rows[order[:cut]], n_left, children[node, :1]))
            pending.append((rows[order[cut:]], n_cells - n_left, children[node, 1:]))
            node += 1
        return cls(directions, thresholds, children, cells)

    def find(self, points: Array, offsets: Array) -> Array:
        """Each new row's cell."""
        nodes = np.full(len(points), 0 if len(self.thresholds) else -1)
        while len(rows := np.flatnonzero(nodes >= 0)):
            at = nodes[rows]
            places = inner(points[rows], self.directions[at]) + offsets[rows]
            is_right = places > self.thresholds[at]
            nodes[rows] = self.children[at, is_right.astype(int)]
        return -1 - nodes


# The cuts are made among this many leading features.
_N_DIRECTIONS = 64
# One number for each partition. The first follows the variance, and the second is mostly random.
_POWER_STEPS = 8, 1
# Coordinates are about 1. A point's hash moves it by at most the first number, which is far above
# rounding, and its level moves it by at most the second, which leaves the levels far apart.
_TIE_BREAK, _LEVEL_RANGE = 1e-6, 2.0**13
# Whether to cut by levels is judged on so many points, in at most so many cells.
_TRIAL_CELLS = 32


@stored("cell_layout")
@dataclass(frozen=True, eq=False)
class Layout:
    """The landmarks and the cells of some members of one kernel.

    `projection` takes their values at the landmarks to the coordinates in which cells are cut.
    Rows that agree in the `level_features` of a table stay together, as far as the cells allow.
    """

    kernel: Kernel
    members: Array
    landmarks: Any
    projection: Array
    partitions: list[Partition]
    level_features: Array
    tie_break: float

    def at_landmarks(self, rows: Any) -> Array:
        """Shape (members, rows, landmarks)."""
        return self.kernel.stack(rows, self.landmarks, self.members)

    def coordinates(self, at_landmarks: Array) -> Array:
        return (at_landmarks @ self.projection).sum(axis=0).astype(np.float32)

    def offsets(self, rows: Any, keys: Array) -> Array:
        """Return what each partition adds to the places of the rows, given their `point_keys`."""
        seeds = range(len(_POWER_STEPS))
        out = self.tie_break * np.array([uniform(keys, seed) for seed in seeds])
        if len(self.level_features):
            levels = row_keys(table_features(self.kernel, rows)[:, self.level_features])
            out += _LEVEL_RANGE * np.array([uniform(levels, seed) for seed in seeds])
        return out

    def visits(self, new: Any, points: Array) -> Iterator[tuple[Array, int, Array]]:
        """For each cell that new rows fall in: those rows, its number, and its training rows."""
        offsets = self.offsets(new, point_keys(self.kernel, new))
        for number, partition in enumerate(self.partitions):
            found = partition.find(points, offsets[number])
            order = np.argsort(found, kind="stable")
            cells, starts = np.unique(found[order], return_index=True)
            for k, rows in zip(cells, np.split(order, starts[1:]), strict=True):
                yield rows, number * len(partition.cells) + k, partition.cells[k]


def _whitening(matrix: Array) -> Array:
    """W such that W W' is the pseudo-inverse, with the leading directions first."""
    values, vectors = np.linalg.eigh(matrix)
    is_kept = values > 1e-9 * max(values[-1], 1e-300)
    return (vectors * is_kept / np.sqrt(np.where(is_kept, values, 1)))[:, ::-1].copy()


class Cells:
    """The approximation of some members of one kernel, on its training rows.

    Rows that differ only in other views are one point here. The landmarks, the cells, the features
    and `data` are of the distinct points, and the public methods take and give values for the rows.

    As many of its features and blocks as `room` allows are stored, in single precision and in
    units of each member's size. The others are computed for each product.
    """

    def __init__(
        self,
        kernel: Kernel,
        members: Array,
        data: Any,
        lottery: Array,
        n_landmarks: int,
        size: int,
        room: float,
        seed: int,
        resources: Resources,
    ) -> None:
        """`lottery` holds the rows that have weight, in random order."""
        keys = point_keys(kernel, data)
        self.copies = copies = Copies.of(keys)
        if not copies.are_none:
            data, keys = data[copies.first], keys[copies.first]
            lottery = copies.in_order_of(lottery)
        self.data, self.resources = data, resources
        self.n_points = count = len(keys)
        landmarks = np.sort(lottery[:n_landmarks])
        squares = kernel.stack(data[landmarks], data[landmarks], members)
        self.units = np.einsum("mii->m", squares)[:, None, None] / len(landmarks) + 1e-300
        self.whitening = np.array([_whitening(square) for square in squares]) / self.units**0.5
        leading = _whitening((squares / self.units).sum(axis=0))[:, :_N_DIRECTIONS]
        projection, no_levels = leading / self.units, np.zeros(0, np.intp)
        self.layout = Layout(
            kernel, members, data[landmarks], projection, [], no_levels, _TIE_BREAK
        )
        self.chunks = [
            np.arange(part.start, part.stop) for part in chunks(count, LIMITS.feature_chunk_rows)
        ]
        self.work = count * len(members) * (len(landmarks) + size * len(_POWER_STEPS))

        # Blocks take far longer to compute than features do, so they are stored first. `room`
        # counts values of double precision, hence the halves.
        row_size = len(members) * (size + 2) * len(_POWER_STEPS) / 4
        share_of_blocks = min(room / ((count + size) * row_size), 1)
        room -= share_of_blocks * (count + size) * row_size
        n_stored = int(room / (len(members) * len(landmarks) / 2))
        n_stored = count if n_stored >= count else n_stored - n_stored % LIMITS.feature_chunk_rows
        self.features = np.empty((len(members), n_stored, len(landmarks)), np.float32)
        points = np.vstack(self._each(self._first_pass, self.chunks))

        if count > size:
            trial = lottery[: LIMITS.level_trial_rows]
            self.layout = self._better_layout(trial, points[trial], keys[trial], count / size)
        rng, self.cells = np.random.default_rng(seed), []
        for n_steps, offsets in zip(_POWER_STEPS, self.layout.offsets(data, keys), strict=True):
            partition = Partition.of(points, offsets, size, n_steps, rng)
            self.cells += partition.cells
            first_rows = [copies.first[cell].astype(np.int32) for cell in partition.cells]
            self.layout.partitions.append(replace(partition, cells=first_rows))
        # Each cell's rows, filled up with the position after the last row.
        self.slots = np.full((len(self.cells), max(map(len, self.cells))), count, np.int32)
        for slots, cell in zip(self.slots, self.cells, strict=True):
            slots[: len(cell)] = cell
        # For each partition, where each row stands in those.
        order = np.argsort(self.slots.ravel(), kind="stable")[: count * len(_POWER_STEPS)]
        self.places = order.reshape(count, -1).T.copy()
        self.shape = len(members), packed.packed_size(self.slots.shape[1])
        self.groups = chunks(len(self.cells), LIMITS.cell_group_values / np.prod(self.shape))
        kept = [group for group in self.groups if group.stop <= share_of_blocks * len(self.cells)]
        self.blocks = self._each(self._blocks, kept)
        self.n_cached = (self.features.size + sum(block.size for block in self.blocks)) / 2

    def _each(self, function: Any, items: Any) -> list:
        return self.resources.in_threads(function, items, self.work)

    def _whitened(self, at_landmarks: Array) -> Array:
        return (at_landmarks @ self.whitening).astype(np.float32)

    def _first_pass(self, rows: Array) -> Array:
        values = self.layout.at_landmarks(self.data[rows])
        if rows[-1] < self.features.shape[1]:
            self.features[:, rows] = self._whitened(values)
        return self.layout.coordinates(values)

    def _better_layout(self, trial: Array, points: Array, keys: Array, n_cells: float) -> Layout:
        """Cut by a column's levels first, if the `trial` points' cells then keep more of K - Q."""
        layout, rows = self.layout, self.data[trial]
        features = table_features(layout.kernel, rows)
        if not (choices := level_choices(features)):
            return layout
        squares = (self._residuals(trial) ** 2).sum(axis=0)
        np.fill_diagonal(squares, 0)

        def within_cells(layout: Layout) -> float:
            size = int(np.ceil(len(trial) / min(n_cells, _TRIAL_CELLS)))
            offsets, rng = layout.offsets(rows, keys)[0], np.random.default_rng(0)
            cells = Partition.of(points, offsets, size, _POWER_STEPS[0], rng).cells
            return sum(squares[np.ix_(cell, cell)].sum() for cell in cells)

        by_levels = replace(layout, level_features=best_levels(features, choices, squares))
        return max(layout, by_levels, key=within_cells)

    def _features_of(self, rows: Array) -> Array:
        """F, with F F' = Q in the members' units. The shape is (members, rows, landmarks)."""
        if rows.max(initial=0) < self.features.shape[1]:
            return self.features.take(rows, axis=1)
        return self._whitened(self.layout.at_landmarks(self.data[rows]))

    def _residuals(self, rows: Array) -> Array:
        """K - Q among some points, in the members' units."""
        layout, own = self.layout, self.data[rows]
        block = (layout.kernel.stack(own, own, layout.members) / self.units).astype(np.float32)
        for values, features in zip(block, self._features_of(rows), strict=True):
            values -= features @ features.T
        return block

    def _blocks(self, group: slice) -> Array:
        """K - Q within some cells, packed."""
        cells = self.cells[group]
        out = np.zeros((len(cells), *self.shape), np.float32)
        for rows, triangles in zip(cells, out, strict=True):
            triangles[:, : packed.packed_size(len(rows))] = packed.pack(self._residuals(rows))
        return out

    def _pulls(self, coef: Array) -> Array:
        """F' coef, shape (members, vectors, landmarks)."""

        def of_chunk(rows: Array) -> Array:
            part = slice(rows[0], rows[-1] + 1)
            if part.stop <= self.features.shape[1]:
                return np.array([pull(coef[:, part], own[part]) for own in self.features])
            return coef[:, part] @ self.layout.at_landmarks(self.data[rows]) @ self.whitening

        return np.array(self._each(of_chunk, self.chunks)).sum(axis=0, dtype=np.float64)

    def _through_landmarks(self, coef: Array) -> Array:
        pulls = self._pulls(coef)
        rounded = pulls.astype(np.float32)
        is_stored = self.features.shape[1] == self.n_points
        expansions = None if is_stored else self.whitening @ pulls.transpose(0, 2, 1)

        def of_chunk(rows: Array) -> Array:
            part = slice(rows[0], rows[-1] + 1)
            if part.stop <= self.features.shape[1]:
                return np.array(list(map(push, rounded, self.features[:, part])))
            return (self.layout.at_landmarks(self.data[rows]) @ expansions).transpose(0, 2, 1)

        return np.concatenate(self._each(of_chunk, self.chunks), axis=2).transpose(1, 0, 2)

    def _within_cells(self, coef: Array) -> Array:
        padded = np.pad(coef, ((0, 0), (0, 1)))
        out = np.empty((len(coef), self.shape[0], *self.slots.shape), np.float32)

        def fill(k: int) -> None:
            group = self.groups[k]
            blocks = self.blocks[k] if k < len(self.blocks) else self._blocks(group)
            vectors = padded.take(self.slots[group], axis=1).transpose(1, 0, 2).copy()
            out[:, :, group] = packed.multiply(blocks, vectors).transpose(2, 1, 0, 3)

        self._each(fill, range(len(self.groups)))
        flat = out.reshape(*out.shape[:2], -1)
        return np.mean([flat.take(places, axis=2) for places in self.places], axis=0)

    def products(self, coef: Array, with_landmarks: bool = True) -> Array:
        """Shape (vectors, members, rows). Without the landmarks, it is the cells' part alone."""
        coef = self.copies.totals(coef)
        sizes = np.abs(coef).max(axis=1, keepdims=True) + 1e-300  # float32's range is narrow
        coef = (coef / sizes).astype(np.float32)
        out = self._within_cells(coef).astype(np.float64)
        if with_landmarks:
            out += self._through_landmarks(coef)
        out *= self.units[:, 0] * sizes[:, :, None]
        return out if self.copies.are_none else out.take(self.copies.inverse, axis=2)

    def block(self, rows: Array, columns: Array) -> Array:
        rows, columns = self.copies.inverse[rows], self.copies.inverse[columns]
        layout, together = self.layout, np.zeros((len(rows), len(columns)))
        for cell_of in self.places // self.slots.shape[1]:
            together += (cell_of[rows, None] == cell_of[columns]) / len(layout.partitions)
        exact = layout.kernel.stack(self.data[rows], self.data[columns], layout.members)
        low_rank = self._features_of(rows) @ self._features_of(columns).transpose(0, 2, 1)
        return together * exact + (1 - together) * low_rank * self.units

    def on_first_rows(self, coef: Array) -> Array:
        """Move the coefficients of each point's rows to its first row, which the cells list."""
        if self.copies.are_none:
            return coef
        out = np.zeros_like(coef)
        out[:, self.copies.first] = self.copies.totals(coef)
        return out

    def expansions(self, coef: Array, pulls: Array | None = None) -> Array:
        """For each cell, what a new row's values at the landmarks are to be multiplied with.

        That is Q's part of f, from the training rows of all the other cells. If there are rows
        outside the cells too, `pulls` is F' coef over all. The shape is (cells, members, landmarks,
        vectors).
        """
        coef = self.copies.totals(coef)
        own = np.array(self._each(lambda rows: coef[:, rows] @ self._features_of(rows), self.cells))
        pulls = own.sum(axis=0) / len(self.layout.partitions) if pulls is None else pulls
        return self.units * self.whitening @ (pulls - own).transpose(0, 1, 3, 2)


@dataclass(frozen=True, eq=False)
class LandmarkSums(ExactSums):
    """Q of some members. With F F' = Q in the members' `units`, the statistics are F' coef."""

    kernel: Kernel
    chosen: Array
    landmarks: Any
    whitening: Array
    units: Array

    @classmethod
    def of(cls, cells: Cells) -> "LandmarkSums":
        layout = cells.layout
        return cls(layout.kernel, layout.members, layout.landmarks, cells.whitening, cells.units)

    @property
    def members(self) -> Array:
        return self.chosen

    def statistics(self, coef: Array, rows: Any = None) -> Array:
        values = self.kernel.stack(self.landmarks, rows, self.members)
        return np.hstack((values @ coef.T).transpose(0, 2, 1) @ self.whitening)

    def pulls(self, statistics: Array) -> Array:
        """Shape (members, functions, landmarks)."""
        return np.array(np.split(statistics, len(self.members), axis=1))

    def function(self, statistics: Array) -> Sum:
        coef = self.units * self.pulls(statistics) @ self.whitening.transpose(0, 2, 1)

        def evaluate(rows: Any) -> Array:
            return (coef @ self.kernel.stack(self.landmarks, rows, self.members)).transpose(1, 0, 2)

        return evaluate

    def compact(self) -> "LandmarkSums":
        return self


# The rows in a cell: as many as the default cache holds, within these limits.
_MIN_SIZE = 48
# There are as many landmarks, up to this. With 384 and cells of 768 rows the loss is about 0.2%
# lower, and the time a fifth longer.
_MAX_LANDMARKS = 256
_STORED_VALUES = 2.08e8
# The rest of the cache is left to the solver's preconditioner.
_CACHE_SHARE = 0.8
_CENTRE_ROWS = 384
# More rows make worse conditioned systems, so the preconditioner's rank grows with them.
_ROWS_PER_RANK = 400


def approximated_members(kernel: Joined, data: PreparedRows) -> dict[int, Array]:
    """For each part of the bank, its members that have no exact sums, if there are any."""
    found = {}
    for index, part in enumerate(kernel.parts_):
        members = np.arange(part.kernel.n_kernels)
        if (sums := part.kernel._exact_sums(data[:1].part(index))) is not None:
            members = np.setdiff1d(members, sums.members)
        if len(members):
            found[index] = members
    return found


def max_rows(kernel: Joined, data: PreparedRows) -> int:
    """The most rows that get cells. More than two approximated kernels share the limit."""
    return (
        2
        * LIMITS.max_rows_in_cells
        // max(sum(map(len, approximated_members(kernel, data).values())), 2)
    )


def size_for(count: int, n_kernels: int) -> int:
    """A row takes a feature for each landmark, and half a row of a block in each partition."""
    room = _STORED_VALUES / (2 * count * max(n_kernels, 1)) - 1
    return min(max(int(room) // 8 * 8, _MIN_SIZE), LIMITS.max_cell_size)


def _without_cells(
    kernel: Joined,
    weights: Array,
    left: PreparedRows,
    summaries: list[tuple[int, Summary]],
    right: PreparedRows,
) -> Array:
    """A block of the weighted exact kernels, plus the functions that stand for the others."""
    used = np.flatnonzero(weights)
    block = kernel.combine(left, right, used, weights[used])
    for index, summary in summaries:
        block += summary.function(right.part(index)).sum(axis=1)
    return block


def _times(matrix: Array, block: Callable[[PreparedRows], Array], data: PreparedRows) -> Array:
    return np.hstack([matrix @ block(data[rows]) for rows in chunks(len(data), 512)])


class Multiplier(Source):
    """An approximation whose product costs the same on any subset of the rows.

    Its rows are distinct points: a Gram repeats a point for each of its targets.
    `exact` has the exact kernels. `cells` has the `Cells` of each part of the bank that needs them.
    """

    is_exact = False
    only_multiplies = True
    max_pairwise_rows = 2048
    kernel: Joined
    exact: Source
    cells: dict[int, Cells]
    data: PreparedRows  # the rows that have cells
    kept: Array  # and their positions
    blocks: Blocks  # all the rows
    places: Array  # and where each stands in those
    _sketch: Sketch | None = None

    @abstractmethod
    def multiply(self, coef: Array) -> Array:
        """The products on all the rows, shape (vectors, kernels, rows)."""

    def summaries(self, coef: Array) -> tuple[dict[int, Summary], dict[int, Array]]:
        """By part, what a model needs of rows that it does not keep: sums, and F' coef."""
        return {}, {}

    def sketch(self, weights: Array, max_rank: int) -> Sketch:
        """It takes the rest of the cache, and is kept for the next fit."""
        room = 8 * (self.resources.capacity - self.n_cached) / self.n_rows  # bytes for a row
        rank = int(
            min(max_rank, 3 * np.sqrt(self.n_rows), self.n_rows / _ROWS_PER_RANK + _MIN_SIZE)
        )
        sketch = self._sketch
        if sketch is None or not sketch.serves(weights, rank):
            sketch = self._sketch = None  # one at a time fills the cache
            features, diagonal = self._nystrom(weights, rank), weights @ self._diagonals
            dtype = np.float32 if 4 * rank <= room else np.int8
            sketch = Sketch.of(features, weights, diagonal, rank, dtype, self.resources)
        self._sketch = sketch
        return sketch

    def _nystrom(self, weights: Array, rank: int) -> Callable[[slice], Array]:
        """Features of the Gram without its cells.

        The exact kernels' would be far worse: their fine structure is noise to a few landmarks.
        """
        left = self.data[evenly_spaced(len(self.data), rank)].detached()
        is_exact, summaries = weights != 0, []
        for index, cells in self.cells.items():
            sums = LandmarkSums.of(cells)
            positions = self._positions(index, sums.members)
            is_exact[positions] = False
            statistics = sums.statistics(np.eye(len(left)), left.part(index))
            factors = np.repeat(weights[positions], statistics.shape[1] // len(positions))
            summaries.append((index, Summary(sums, statistics * factors)))
        block = partial(_without_cells, self.kernel, weights * is_exact, left, summaries)
        whitening, chosen = pivoted_whitening(block(left))
        matrix = np.zeros((len(chosen), len(left)))
        matrix[:, chosen] = whitening
        function = partial(_times, matrix, block)
        return lambda rows: self.blocks.map(function, self.places[rows])

    def _positions(self, index: int, members: Array) -> Array:
        return self.kernel.parts_[index].positions[members]

    def products(self, kernels: Array, rows: Array, coef: Array, columns: Array) -> Array:
        if len(rows) == 0:
            return np.zeros((len(coef), len(kernels), len(columns)))
        out = self.multiply(np.array([np.bincount(rows, vector, self.n_rows) for vector in coef]))
        if not np.array_equal(kernels, np.arange(self.n_kernels)):
            out = out.take(kernels, axis=1)
        return out.take(columns, axis=2)

    def block(self, kernels: Array, rows: Array, columns: Array) -> Array:
        return self.products(kernels, rows, np.eye(len(rows)), columns).transpose(1, 0, 2)

    def combine(self, kernels: Array, weights: Array, rows: Array, columns: Array | None) -> Array:
        block = self.block(kernels, rows, rows if columns is None else columns)
        return np.tensordot(weights, block, 1)

    def diagonals(self, kernels: Array, rows: Array) -> Array:
        return self._diagonals[kernels].take(rows, axis=1)

    @cached_property
    def _diagonals(self) -> Array:
        return self.exact.diagonals(np.arange(self.n_kernels), np.arange(self.n_rows))

    def centres(self, kernels: Array, rows: Array) -> tuple[Array, Array]:
        """The centre is the mean of a sample of the rows."""
        some = rows[evenly_spaced(len(rows), _CENTRE_ROWS)]
        shares = np.full(len(some), 1 / len(some))
        products = self.exact.products(kernels, some, shares[None], rows)[0]
        return products, self.exact.norms(kernels, some, shares)

    def exact_sample(self, rows: Array) -> tuple[Source, Array, Array]:
        positions = evenly_spaced(len(rows), self.max_pairwise_rows)
        return *self.exact.exact_sample(rows[positions])[:2], positions

    def unapproximated(self) -> Source:
        return self.exact


class CellSource(Multiplier):
    """Every row has cells, and each part of a bank has its own."""

    def __init__(
        self,
        kernel: Joined,
        data: PreparedRows,
        lottery: Array,
        seed: int,
        resources: Resources,
        max_size: int | None = None,
    ) -> None:
        """`lottery` holds the rows that have weight, in random order."""
        self.kernel, self.data, self.kept = kernel, data, np.arange(len(data))
        self.blocks, self.places = LocalBlocks(data, resources), self.kept
        self.exact = KernelSource(kernel, data, len(data), resources)
        self.n_rows, self.n_kernels, self.resources = len(data), kernel.n_kernels, resources
        self.sums: dict[int, ExactSums] = {}
        for index, part in enumerate(kernel.parts_):
            if (sums := part.kernel._exact_sums(data.part(index))) is not None:
                self.sums[index] = sums
        approximated = approximated_members(kernel, data)
        n_approximated = sum(map(len, approximated.values()))
        size = min(size_for(len(data), n_approximated), max_size or LIMITS.max_cell_size)
        n_landmarks = min(size, _MAX_LANDMARKS, len(lottery))
        self.n_landmarks, self.cells = n_landmarks, {}
        for index, members in approximated.items():
            room = _CACHE_SHARE * resources.capacity * len(members) / n_approximated
            own = kernel.parts_[index].kernel, members, data.part(index)
            self.cells[index] = Cells(*own, lottery, n_landmarks, size, room, seed, resources)
        self.n_cached = sum(cells.n_cached for cells in self.cells.values())

    def multiply(self, coef: Array) -> Array:
        out = np.empty((len(coef), self.n_kernels, self.n_rows))
        for index, sums in self.sums.items():
            out[:, self._positions(index, sums.members)] = sums.summary(coef).function(None)
        for index, cells in self.cells.items():
            out[:, self._positions(index, cells.layout.members)] = cells.products(coef)
        return out

    def block(self, kernels: Array, rows: Array, columns: Array) -> Array:
        out = self.exact.block(np.arange(self.n_kernels), rows, columns)
        for index, cells in self.cells.items():
            out[self._positions(index, cells.layout.members)] = cells.block(rows, columns)
        return out[kernels]


Parts = list[tuple[int, ExactSums]]
"""Sums, each with the index of its part of the bank."""


def _statistics(parts: Parts, data: PreparedRows, coef: Array) -> Array:
    """Those of all the parts, end to end. `coef` has a column for each function."""
    total: Any = 0.0
    for rows in chunks(len(data), LIMITS.pass_chunk_rows):
        own = (sums.statistics(coef[rows].T, data[rows].part(index)) for index, sums in parts)
        total += np.hstack(list(own))
    return total


def _values(kernel: Joined, summaries: list[tuple[int, Summary]], data: PreparedRows) -> Array:
    out = np.empty((len(summaries[0][1].statistics), kernel.n_kernels, len(data)))
    for index, summary in summaries:
        positions = kernel.parts_[index].positions[summary.sums.members]
        for rows in chunks(len(data), LIMITS.pass_chunk_rows):
            out[:, positions, rows] = summary.function(data[rows].part(index))
    return out


class SampledCellSource(Multiplier):
    """`sample` has the rows at `kept`. Row i stands at `places[i]` in the `blocks`."""

    def __init__(
        self, sample: CellSource, kept: Array, exact: Source, blocks: Blocks, places: Array
    ) -> None:
        self.kernel, self.cells, self.data = sample.kernel, sample.cells, sample.data
        self.kept, self.exact, self.blocks, self.places = kept, exact, blocks, places
        self.n_rows, self.n_kernels, self.resources = len(places), exact.n_kernels, exact.resources
        self.n_landmarks, self.n_cached = sample.n_landmarks, sample.n_cached
        self.parts: Parts = [(index, sums.compact()) for index, sums in sample.sums.items()]
        self.parts += [(index, LandmarkSums.of(cells)) for index, cells in self.cells.items()]
        one = np.ones((1, 1)), self.data[:1]
        sizes = [sums.statistics(one[0], one[1].part(index)).size for index, sums in self.parts]
        self.ends = np.cumsum(sizes)

    def _summarise(self, coef: Array) -> list[tuple[int, Summary]]:
        total = self.blocks.sum(partial(_statistics, self.parts), self.places, coef.T)
        pairs = zip(self.parts, np.split(total, self.ends[:-1], axis=1), strict=True)
        return [(index, Summary(sums, statistics)) for (index, sums), statistics in pairs]

    def multiply(self, coef: Array) -> Array:
        out = self.blocks.map(partial(_values, self.kernel, self._summarise(coef)), self.places)
        for index, cells in self.cells.items():
            positions = self._positions(index, cells.layout.members)[:, None]
            out[:, positions, self.kept] += cells.products(coef[:, self.kept], with_landmarks=False)
        return out

    def summaries(self, coef: Array) -> tuple[dict[int, Summary], dict[int, Array]]:
        exact, pulls = {}, {}
        for index, summary in self._summarise(coef):
            if isinstance(summary.sums, LandmarkSums):
                pulls[index] = summary.sums.pulls(summary.statistics)
            else:
                exact[index] = summary
        return exact, pulls
