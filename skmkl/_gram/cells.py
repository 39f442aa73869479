"""Landmarks plus cells: a Gram whose cost is linear in the rows, and which keeps fine structure.

Let Q be the Nystrom approximation of a kernel K. The Gram is Q everywhere, plus K - Q within cells
of similar rows. K - Q is positive semi-definite, and so are its diagonal blocks, and so is the
Gram. It is a mean over two partitions into cells, which softens their seams.

- `Cells` has the landmarks and the cells of one part of a bank, and caches their values.
- `Layout` says which cells a row falls in, and `CellTerm` scores new rows with it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from .._data.hashing import row_keys
from .._persistence import stored
from .._utils.arrays import Array, chunks
from .._utils.limits import LIMITS
from .._utils.threads import in_threads
from ..kernels import Kernel
from .by_column import Expansion, Splitter
from .held import (
    BLOCK_STEP,
    StoredFeatures,
    add_block_products,
    in_precision,
    pack_differences,
    packed_length,
)
from .landmarks import Landmarks, LocalRows, whitening
from .points import Copies, Partition, best_levels, level_choices, point_keys, sum_within, uniform
from .sources import KernelRows, table_features
from .terms import LandmarkTerm, PartTerm

# There are as many landmarks as rows in a cell, up to this. With 384 landmarks and cells of 768
# rows the loss is about 0.2% lower, and the time a fifth longer.
MAX_LANDMARKS = 256
# Cells are cut in the space of this many leading Nystrom features of the members' sum.
_N_DIRECTIONS = 64
# The steps of the power method that turn a cut's random direction towards the largest variance, for
# each partition. So the first partition follows the variance, and the second is mostly random. With
# the first alone, the error on a smooth function was 3% larger. With no steps, it was 1.9% larger
# on a table of house prices, and the same on two other tables.
_POWER_STEPS = 8, 1
# To break ties, a hash of each point adds at most this to its projection on a cut's direction.
# Projections are about 1, so this is small but far above rounding.
_TIE_BREAK = 1e-6
# If cells are cut by a categorical column, a hash of each point's level adds at most this to its
# projection, which puts the levels far apart.
_LEVEL_RANGE = 2.0**13
# Whether to cut by levels is judged on a trial partition of at most this many cells.
_TRIAL_CELLS = 32


@stored("cell_layout")
@dataclass(frozen=True, eq=False)
class Layout:
    """What is needed to find a row's cells, for the approximated `members` of one kernel.

    A row's kernel values with the `landmarks` give its coordinates, and each of the `partitions` is
    a tree that finds a cell from those. `level_features` may name a categorical column. Rows of the
    same level then stay together, as far as the cells' size allows.
    """

    kernel: Kernel
    members: Array
    landmarks: KernelRows
    projection: Array  # shape (members, landmarks, coordinates)
    partitions: list[Partition]
    level_features: Array  # positions among the `table_features`, or empty
    tie_break: float  # the most that a point's key shifts it

    def at_landmarks(self, rows: KernelRows) -> Array:
        """Return the kernel values with the landmarks, with shape (members, rows, landmarks)."""
        return self.kernel.stack(rows, self.landmarks, self.members)

    def coordinates(self, at_landmarks: Array) -> Array:
        """Return the coordinates in which rows are split into cells, as (rows, coordinates).

        They are the leading Nystrom features of the sum of the members, each divided by its mean
        diagonal. `at_landmarks` has the kernel values, with shape (members, rows, landmarks).
        """
        return (at_landmarks @ self.projection).sum(axis=0).astype(np.float32)

    def shifts(self, rows: KernelRows, keys: Array) -> Array:
        """Return the offsets that each partition adds to x @ direction, as (partitions, rows).

        A partition is a tree that splits rows at thresholds of that projection. A tiny
        pseudo-random offset, fixed by the rows' hashes `keys`, breaks ties. If `level_features`
        names a categorical column, each level also gets a huge pseudo-random offset. The tree then
        separates the levels first, and uses the coordinates x only within a level.
        """
        seeds = range(len(_POWER_STEPS))
        out = self.tie_break * np.array([uniform(keys, seed) for seed in seeds])
        if len(self.level_features):
            levels = row_keys(table_features(self.kernel, rows)[:, self.level_features])
            out += _LEVEL_RANGE * np.array([uniform(levels, seed) for seed in seeds])
        return out

    def visits(self, new: KernelRows, at_landmarks: Array) -> Iterator[tuple[Array, int, Array]]:
        """Find the cell of each `new` row in each partition, and group the rows by cell.

        For each cell that gets any, yield the positions of its new rows, the cell's index among
        those of all the partitions, and the positions of its training rows. `at_landmarks` has the
        new rows' kernel values with the landmarks, as (members, rows, landmarks).
        """
        points = self.coordinates(at_landmarks)
        shifts = self.shifts(new, point_keys(self.kernel, new))
        for number, partition in enumerate(self.partitions):
            cell_of = partition.find(points, shifts[number])
            order = np.argsort(cell_of, kind="stable")
            cells, starts = np.unique(cell_of[order], return_index=True)
            for k, rows in zip(cells, np.split(order, starts[1:]), strict=True):
                yield rows, number * len(partition.cells) + k, partition.cells[k]


def scaled_features(landmarks: Landmarks, units: Array, rows: KernelRows) -> list[Array]:
    """Return each member's Nystrom features on some rows, in float32, over its unit's root."""
    pairs = zip(landmarks.features(rows), units, strict=True)
    return [(features / unit**0.5).astype(np.float32) for features, unit in pairs]


class Cells:
    """The approximation of some members of one kernel, on the rows that have cells.

    It is Q = F F' everywhere, where F are the landmarks' features, plus blocks of K - Q within
    cells. `cells` lists the points of each cell, for one partition after the other.

    Rows that differ only in other views are one point here, and `copies` maps between the two. The
    landmarks, the cells, the features and `exact` are of the distinct points. The public methods
    take and give values for the rows.
    """

    def __init__(
        self, rows: LocalRows, members: Array, lottery: Array, size: int, room: float, seed: int
    ) -> None:
        """Choose landmarks, split the distinct rows into cells of at most `size`, and fill a cache.

        `lottery` has the positions of the `rows` that have weight, in a random order, and the first
        distinct ones become the landmarks. The cache holds the Nystrom features F and each cell's
        block of K - F F', in float32, up to the memory of `room` float64 values. What does not fit
        is computed again for each product.
        """
        kernel, self.members = rows.kernel, members
        keys = point_keys(kernel, rows.data)
        self.copies = copies = Copies.of(keys)
        self.exact = rows if copies.are_none else rows.take(copies.first)
        data, keys, n_points = self.exact.data, keys[copies.first], len(copies.first)
        lottery = copies.inverse[lottery]  # Each point keeps the place of its first row.
        lottery = lottery[Copies.of(lottery).first]

        chosen = data[np.sort(lottery[: min(size, MAX_LANDMARKS)])]
        self.landmarks = Landmarks.of(kernel, members, chosen)
        squares = kernel.stack(chosen, chosen, members)
        # The range of float32 is narrow, so blocks are in units of each member's mean diagonal.
        self.units = np.einsum("mii->m", squares) / len(squares[0]) + 1e-300
        leading = whitening(np.tensordot(1 / self.units, squares, 1))[:, :_N_DIRECTIONS]
        projection, no_levels = leading / self.units[:, None, None], np.zeros(0, np.intp)
        self.layout = Layout(kernel, members, chosen, projection, [], no_levels, _TIE_BREAK)
        self.work = n_points * len(members) * (len(squares[0]) + size * len(_POWER_STEPS))

        # Blocks take far longer to compute than features do, so they get their room first. A
        # float32 takes half the room of a float64.
        n_blocks = len(_POWER_STEPS) * len(members) * -(-n_points // size)
        block_room = n_blocks * packed_length(size + -size % BLOCK_STEP) / 2
        share_of_blocks = min(room / block_room, 1)
        points = self._store_features(room - share_of_blocks * block_room)
        if n_points > size:
            trial = lottery[: LIMITS.level_trial_rows]
            self.layout = self._better_layout(trial, points[trial], keys[trial], n_points / size)
        # Each cut starts from a random direction.
        shape = len(_POWER_STEPS), (n_points - 1) // size, points.shape[1]
        directions = np.random.default_rng(seed).normal(size=shape)
        calls = list(zip(self.layout.shifts(data, keys), directions, _POWER_STEPS, strict=True))
        self.cells: list[Array] = []
        for partition in in_threads(lambda call: Partition.of(points, *call), calls, self.work):
            self.cells += partition.cells
            # The model keeps rows and not points, so the layout lists each point's first row.
            first_rows = [copies.first[cell].astype(np.int32) for cell in partition.cells]
            self.layout.partitions.append(replace(partition, cells=first_rows))
        self._store_blocks(share_of_blocks)
        n_features = self.n_stored * sum(self.landmarks.sizes)
        self.n_cached = (n_features + sum(block.size for block in self.blocks)) / 2

    def _store_features(self, room: float) -> Array:
        """Cache the Nystrom features of as many points as fit in `room` float64 values of memory.

        Those are the first `n_stored` points, and `unstored` lists the others. Return the
        coordinates in which all the points will be split into cells, which are computed here
        because they need the same kernel values.
        """
        landmarks, n_points = self.landmarks, self.exact.n_rows
        # Two float32 values take the room of one float64. Only whole chunks are stored, or all.
        n_stored = int(2 * room / max(sum(landmarks.sizes), 1))
        n_stored = min(n_stored - n_stored % LIMITS.feature_chunk_rows, n_points)
        self.n_stored, self.unstored = n_stored, np.arange(n_stored, n_points)
        self.features = [StoredFeatures(n_stored, rank, np.float32) for rank in landmarks.sizes]
        scaled = [W / unit**0.5 for W, unit in zip(landmarks.whitenings, self.units, strict=True)]
        points = np.empty((n_points, self.layout.projection.shape[2]), np.float32)

        def of_chunk(chunk: slice) -> None:
            values = self.layout.at_landmarks(self.exact.data[np.arange(chunk.start, chunk.stop)])
            for k, features in enumerate(self.features if chunk.start < n_stored else []):
                features.store(chunk.start, values[k] @ scaled[k])
            points[chunk] = self.layout.coordinates(values)

        in_threads(of_chunk, chunks(n_points, LIMITS.feature_chunk_rows), self.work)
        return points

    def _better_layout(self, trial: Array, points: Array, keys: Array, n_cells: float) -> Layout:
        """Return the layout, changed to group rows by a categorical column if that fits K better.

        A trial partition is made with and without that grouping, on the points at the positions
        `trial`, which have the coordinates `points` and the hashes `keys`. Cells restore the error
        K - Q of the Nystrom approximation Q, so the partition with the larger sum of (K - Q)^2
        within its cells wins. `n_cells` is the number of cells that all the points will make.

        On 4,000 rows with a slope for each of 300 levels, this lowered the RMSE from 0.82 to 0.45.
        """
        layout, rows = self.layout, self.exact.data[trial]
        features = table_features(layout.kernel, rows)
        if not (choices := level_choices(features)):
            return layout
        squares = np.sum([(K[0] - Q[0]) ** 2 for K, Q in self._within(trial[None])], axis=0)
        # A point shares a cell with itself either way, so the diagonal must not count.
        np.fill_diagonal(squares, 0)

        def within_cells(layout: Layout) -> float:
            shape = int(np.ceil(min(n_cells, _TRIAL_CELLS))) - 1, points.shape[1]
            directions = np.random.default_rng(0).normal(size=shape)
            shifts = layout.shifts(rows, keys)[0]
            partition = Partition.of(points, shifts, directions[: len(trial) - 1], _POWER_STEPS[0])
            return sum_within(squares, partition.find(points, shifts))

        by_levels = replace(layout, level_features=best_levels(features, choices, squares))
        return max(layout, by_levels, key=within_cells)

    def _store_blocks(self, share: float) -> None:
        """Index the cells for the compiled products, and cache the blocks of a `share` of them.

        A cell's block is K - Q among its points, where Q is the Nystrom approximation. `slots`, of
        shape (cells, padded size), lists each cell's points, and then -1. `groups` are slices of
        one partition's cells, which one call multiplies. `blocks` caches the first groups' blocks.
        """
        size, n_each = max(map(len, self.cells)), len(self.cells) // len(_POWER_STEPS)
        self.slots = np.full((len(self.cells), size + -size % BLOCK_STEP), -1, np.int32)
        for slots, cell in zip(self.slots, self.cells, strict=True):
            slots[: len(cell)] = cell
        # Products take the points in the order of the first partition's cells. Then those of any
        # cell lie near each other in memory, which halves the time of small cells.
        self.in_order = np.concatenate(self.cells[:n_each])
        self.position = np.full(self.exact.n_rows + 1, -1, np.int32)  # The last is the padding's.
        self.position[self.in_order] = np.arange(self.exact.n_rows)
        self.ordered_slots = self.position[self.slots]
        # A group is also computed at once, and its features and squares should stay in the cache.
        self.groups = [
            slice(first + group.start, first + group.stop)
            for first in range(0, len(self.cells), n_each)
            for group in chunks(n_each, LIMITS.values_per_product / self.slots.shape[1] ** 2)
        ]
        stored = [group for group in self.groups if group.stop <= share * len(self.cells)]
        # One allocation serves all the groups, so that it leaves no holes in the heap.
        length = packed_length(self.slots.shape[1]) * len(self.members)
        memory = np.zeros(length * (stored[-1].stop if stored else 0), np.float32)

        def store(group: slice) -> Array:
            return self._blocks(group, memory[length * group.start : length * group.stop])

        self.blocks = in_threads(store, stored, self.work)

    def features_of(self, points: Array) -> list[Array]:
        """Return `scaled_features` on an array of points, from the cache if all are in it."""
        if points.max(initial=0) < self.n_stored:
            return [features.values.take(points, axis=0) for features in self.features]
        features = scaled_features(self.landmarks, self.units, self.exact.data[points.ravel()])
        return [values.reshape(*points.shape, values.shape[1]) for values in features]

    def _within(self, slots: Array) -> Iterator[tuple[Array, Array]]:
        """Yield each member's K and Q among the points in each row of `slots`.

        Both have the shape (len(slots), size, size). They are in float32, and to stay within its
        range they are divided by the member's entry in `units`, its mean diagonal on the landmarks.
        """
        slots = np.maximum(slots, 0)  # Any point will do for the padding, which is multiplied by 0.
        blocks = self.layout.kernel._within(self.exact.data, slots, self.members, self.units)
        for values, F in zip(blocks, self.features_of(slots), strict=True):
            yield values, F @ F.transpose(0, 2, 1)

    def _blocks(self, group: slice, zeros: Array | None = None) -> Array:
        """Return each member's Nystrom error K - Q within the cells of a group, packed.

        The result is written over the flat array `zeros`, if that is given.
        """
        slots = self.slots[group]
        shape = len(self.members), 4, len(slots), packed_length(slots.shape[1]) // 4
        out = np.zeros(shape, np.float32) if zeros is None else zeros.reshape(shape)
        for packed, (K, Q) in zip(out, self._within(slots), strict=True):
            pack_differences(np.ascontiguousarray(K), Q, packed)
        return out

    def compact(self) -> Landmarks:
        """Return the Nystrom feature map alone, which is all that the rows in no cell need.

        The name is that of `ExactSums.compact`, so that `CellSource` can treat both classes alike.
        """
        return self.landmarks

    def products(self, coef: Array, of_others: Array) -> tuple[Array, Array]:
        """Return coef @ F, and coef times each member's kernel, as (vectors, members, rows).

        That kernel is the Nystrom approximation Q = F F', plus K - Q within cells, averaged over
        the partitions. `coef` has shape (vectors, rows), and F has all the members' features side
        by side. `of_others` is coef @ F over the training rows that are in no cell, and both
        results include them. Cached values are multiplied in float32.
        """
        coef, landmarks, stored = self.copies.totals(coef), self.landmarks, slice(self.n_stored)
        statistics = of_others + np.zeros((len(coef), sum(landmarks.sizes)))
        if len(self.unstored):
            tail = self.unstored, coef.T[self.unstored]
            statistics += self.exact.sum(lambda rows, a: landmarks.statistics(a.T, rows), *tail)
        out = in_precision(np.float32, self._block_products, coef)
        for k, w in enumerate(landmarks.split(statistics) if self.n_stored else []):
            features, root = self.features[k], self.units[k] ** 0.5
            w += root * in_precision(np.float32, features.rmatvec, coef[:, stored])
            out[k, :, stored] += in_precision(np.float32, features.matvec, w / root)
        out *= self.units[:, None, None]
        out = out.swapaxes(0, 1)
        if len(self.unstored):
            function = landmarks.function(statistics)
            out[:, :, stored.stop :] += self.exact.map(function, self.unstored)
        return statistics, out if self.copies.are_none else out.take(self.copies.inverse, axis=2)

    def _block_products(self, coef: Array) -> Array:
        """Multiply `coef` with the block-diagonal matrix of the Nystrom error K - Q within cells.

        `coef` has shape (vectors, points), and the result (members, vectors, points). The result is
        a mean over the partitions. Like the blocks, it is in float32 and is divided by `units`,
        each member's mean diagonal, so the caller must multiply by those.
        """
        coef = coef.take(self.in_order, axis=1)
        # A partition has each point once, so the threads never write to the same place.
        out = np.zeros((len(_POWER_STEPS), len(self.members), *coef.shape), np.float32)

        def fill(k: int) -> None:
            group = self.groups[k]
            blocks = self.blocks[k] if k < len(self.blocks) else self._blocks(group)
            scratch = np.empty((2, len(coef), self.slots.shape[1]), np.float32)
            of_partition = out[group.start * len(out) // len(self.cells)]
            for packed, products in zip(blocks, of_partition, strict=True):
                add_block_products(packed, self.ordered_slots[group], coef, scratch, products)

        in_threads(fill, range(len(self.groups)), self.work)
        return out.mean(axis=0).take(self.position[:-1], axis=2)

    def approximate(self, block: Array, rows: Array, columns: Array) -> Array:
        """Turn the members' exact `block` K[rows, columns] into that of the approximated kernel.

        An entry becomes t K + (1 - t) Q, where Q is the Nystrom approximation, and t is the share
        of the partitions in which its row and column are in the same cell. Both blocks have shape
        (members, rows, columns).
        """
        rows, columns = self.copies.inverse[rows], self.copies.inverse[columns]
        cells = np.empty((len(_POWER_STEPS), self.exact.n_rows), np.intp)
        for k, points in enumerate(self.cells):
            cells[k * len(cells) // len(self.cells), points] = k
        together = (cells[:, rows, None] == cells[:, None, columns]).mean(axis=0)
        members = zip(self.units, self.features_of(rows), self.features_of(columns), strict=True)
        nystrom = np.array([unit * A.astype(float) @ B.T for unit, A, B in members])
        return together * block + (1 - together) * nystrom

    def on_first_rows(self, coef: Array) -> Array:
        """Sum the coefficients of identical rows onto the first of them, and give the others 0.

        The layout's cells list only those first rows, so a prediction reads no other.
        """
        if self.copies.are_none:
            return coef
        out = np.zeros_like(coef)
        out[:, self.copies.first] = self.copies.totals(coef)
        return out

    def outside(self, coef: Array, of_others: Array) -> Array:
        """Return, for each cell, the function sum_i coef[i] Q(x_i, .) over the rows outside it.

        Q is the Nystrom approximation F F'. A new row is scored by the exact kernel with the rows
        of its cell, plus this function for all the other rows. `coef` has shape (functions, rows),
        and `of_others` is coef @ F over the training rows that are in no cell. The result has
        coefficients on the landmarks, with shape (cells, functions, members, landmarks).
        """
        # The padding of the slots, -1, picks this last row of zeros.
        by_point = np.pad(self.copies.totals(coef).T, ((0, 1), (0, 0)))

        def of_group(group: slice) -> Array:
            factors = by_point[self.slots[group]].transpose(0, 2, 1)
            members = zip(self.units, self.features_of(self.slots[group].clip(0)), strict=True)
            return np.dstack([unit**0.5 * factors @ F.astype(float) for unit, F in members])

        inside = np.vstack(in_threads(of_group, self.groups, self.work))
        # Each partition has every point once, so the sum over all the cells counts it that often.
        return self.landmarks.coef(of_others + inside.sum(axis=0) / len(_POWER_STEPS) - inside)


@stored("cell_term")
@dataclass(frozen=True, eq=False)
class CellTerm(PartTerm):
    """The approximated members of a part: K with the rows of a new row's cell, and Q with the rest.

    For a row x in cell c, member m gives coef[:, c's rows] @ K_m(those rows, x), plus outside[c, :,
    m] @ K_m(landmarks, x) for all the other rows. That is averaged over the partitions. `coef` has
    shape (n_problems, len(support)), and the `layout` lists positions in `support`.
    """

    layout: Layout
    support: KernelRows
    coef: Array
    outside: Array

    def of_problems(self, problems: Array) -> "CellTerm":
        weights, coef = self.weights[problems], self.coef[problems]
        return replace(self, weights=weights, coef=coef, outside=self.outside[:, problems])

    def evaluate(self, rows: KernelRows) -> Array:
        """Return the scores of prepared rows, as (n_rows, n_problems), averaged over partitions.

        In each partition a row falls in one cell k. Its score is the exact kernel sum over that
        cell's training rows, plus a sum over the landmarks, with the coefficients `outside[k]`,
        that approximates all the other training rows.
        """
        layout, at_landmarks = self.layout, self.layout.at_landmarks(rows)
        weights = self.weights[:, layout.members].T[:, None]
        out = np.zeros((at_landmarks.shape[1], len(self.coef)))
        for visitors, k, cell in layout.visits(rows, at_landmarks):
            values = layout.kernel.stack(rows[visitors], self.support[cell], layout.members)
            scores = values @ self.coef[:, cell].T
            scores += at_landmarks[:, visitors] @ self.outside[k].transpose(1, 2, 0)
            out[visitors] += (weights * scores).sum(axis=0)
        return out / len(layout.partitions)

    def by_column(self, index: int, splitter: Splitter) -> Array:
        """Return each column's contribution to the scores, as (n_rows, n_columns, n_problems).

        In each partition, a row's score is a sum over its cell's training rows (`near`) plus a sum
        over the landmarks (`far`). Both are split, and the splits are averaged over the partitions.
        The background rows are scored by the same two sums, whichever cells they would fall in.
        """
        layout, weights = self.layout, self.weights / len(self.layout.partitions)
        out = splitter.zeros(len(self.coef))
        for visitors, k, cell in layout.visits(splitter.rows, layout.at_landmarks(splitter.rows)):
            in_cell = replace(splitter, rows=splitter.rows[visitors])
            near = Expansion(layout.kernel, self.support[cell], weights, self.coef[:, cell])
            far = layout.members, layout.landmarks, self.outside[k]
            out[visitors] += in_cell.expansion(near)
            out[visitors] += LandmarkTerm(weights, self.part, index, *far).by_column(index, in_cell)
        return out
