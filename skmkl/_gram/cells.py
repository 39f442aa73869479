"""Landmarks plus cells: a Gram whose cost is linear in the rows, and which keeps fine structure.

With Q the Nystrom approximation of a kernel K, the Gram is Q plus K - Q within cells of similar
rows. K - Q is positive semi-definite, and so are its diagonal blocks. The mean over several
partitions into cells softens their seams. Kernels whose sums are cheap, such as the additive and
the linear one, stay exact.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._data.hashing import row_keys
from .._persistence import stored
from .._utils.arrays import Array, chunks
from .._utils.limits import LIMITS
from .._utils.resources import Resources
from .._utils.tall import pull, push
from ..kernels import Kernel
from ..kernels._exact_sums import ExactSums, Sum
from . import packed
from .partitions import Partition
from .points import Copies, best_levels, level_choices, point_keys, table_features, uniform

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
