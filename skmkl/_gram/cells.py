"""Landmarks plus cells: a Gram whose cost is linear in the rows, and which keeps fine structure.

Let Q be the Nystrom approximation of a kernel K. The Gram is Q everywhere, plus K - Q within cells
of similar rows. K - Q is positive semi-definite, and so are its diagonal blocks, and so is the
Gram. It is a mean over two partitions into cells, which softens their seams. Members that have
`ExactSums`, such as a table's additive and linear kernels, need no approximation.

- `CellSource` multiplies with the whole bank. If the rows are too many, only a sample of them gets
  cells. The others stay where they are, in this process or on Dask's workers, and each product
  makes two passes over them.
- `Cells` has the landmarks and the cells of one part of the bank, and caches their values.
- `Layout` says which cells a row falls in, and `CellTerm` scores new rows with it.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from .._data.hashing import row_keys
from .._persistence import stored
from .._utils.arrays import Array, chunks, evenly_spaced
from .._utils.compiled import compiled
from .._utils.limits import LIMITS
from ..kernels import Kernel
from ..kernels._bank import Joined, Part, PreparedRows
from ..kernels._kernel import ExactSums
from .by_column import Expansion, Splitter
from .gram import ExactSample, Gram, Sketch, StoredFeatures, in_precision, pivoted_whitening
from .landmarks import AllRows, FeatureMap, Landmarks, LocalRows, whitening
from .points import Copies, Partition, best_levels, level_choices, point_keys, uniform
from .sources import KernelRows, Source, table_features
from .terms import ExactSumTerm, LandmarkTerm, PartTerm, Predictor, Term, combined

# The default cache holds this many float32 values of features and blocks. Cells are as large as
# that allows, but the size that results is at least `_MIN_SIZE`.
_STORED_VALUES = 2.08e8
_MIN_SIZE = 48
# There are as many landmarks as rows in a cell, up to this. With 384 landmarks and cells of 768
# rows the loss is about 0.2% lower, and the time a fifth longer.
_MAX_LANDMARKS = 256
# The cells take this share of the cache, and leave the rest to the solver's preconditioner.
_CACHE_SHARE = 0.8
# More rows make worse conditioned systems, so the sketch gains one feature for this many rows.
_ROWS_PER_RANK = 400
_MAX_SKETCH_RANK = 256
# A sketch is used again while no kernel's weight has changed by more than this factor. That saves
# about 8% of a search's time.
_MAX_DRIFT = 3.0


class CellSource(Source):
    """A whole bank, approximated by landmarks and cells. Each part has its own of both.

    The rows are distinct points, so a Gram repeats a point for each of its targets. They are put in
    a new order, in which point i is at `row_of_point[i]`. The rows that have cells come first, and
    `kept` holds them in prepared form. `others` are the positions of the rest, and `exact` has the
    exact kernels on all the rows. A product costs the same on any subset of the rows.

    `components` divides the kernels into groups that one object multiplies with: a `Cells` for the
    approximated members of a part, and an `ExactSums` for its other members. Each is a tuple of the
    part's index, the members' positions in the bank, and that object.
    """

    def __init__(
        self, bank: Joined, exact: AllRows, lottery: Array, seed: int, max_size: int | None
    ) -> None:
        """Choose landmarks, and group the distinct rows in `exact` into cells of similar rows.

        A cell has at most `max_size` rows, if that is given. `lottery` has the positions of the
        rows that have weight, in a random order. If there are more rows than
        `LIMITS.max_rows_in_cells`, only the first in that order get cells. That limit is for two
        approximated kernels, as a table has, and more kernels lower it in proportion.
        """
        self.n_rows, self.n_kernels, self.resources = exact.n_rows, bank.n_kernels, exact.resources
        one_row = exact.fetch(np.arange(1))
        approximated = [_approximated(part, one_row.part(k)) for k, part in enumerate(bank.parts_)]
        n_approximated = max(sum(map(len, approximated)), 1)
        limit = 2 * LIMITS.max_rows_in_cells // max(n_approximated, 2)
        has_cells = np.full(self.n_rows, self.n_rows <= limit)
        has_cells[lottery[:limit]] = True
        order = np.argsort(~has_cells, kind="stable")
        self.bank, self.row_of_point = bank, np.argsort(order)
        self.kept = kept = exact.gather(np.flatnonzero(has_cells))
        self.others = np.arange(len(kept), self.n_rows)  # the rows that have no cells
        local = LocalRows(bank, kept, self.resources)
        self.exact = exact.take(order) if len(self.others) else local
        self.exact.persist()

        # For each kernel, a row stores a feature for each landmark, and half a row of a block in
        # each of two partitions. That is about 2 * size values. The size is a multiple of 8.
        size = max(int(_STORED_VALUES / (2 * len(kept) * n_approximated) - 1) // 8 * 8, _MIN_SIZE)
        size = min(size, LIMITS.max_cell_size, max_size or size)
        lottery = self.row_of_point[lottery[:limit]]
        self.n_landmarks = min(size, _MAX_LANDMARKS, len(lottery))
        self.components: list[tuple[int, Array, ExactSums | Cells]] = []
        for index, (part, members) in enumerate(zip(bank.parts_, approximated, strict=True)):
            if (sums := part.kernel._exact_sums(kept.parts[index])) is not None:
                self.components.append((index, part.positions[sums.members], sums))
            if len(members):
                rows = LocalRows(part.kernel, kept.parts[index], self.resources)
                room = _CACHE_SHARE * self.resources.capacity * len(members) / n_approximated
                cells = Cells(rows, members, lottery, size, room, seed)
                self.components.append((index, part.positions[members], cells))
                self.n_cached += cells.n_cached
        # Products on the rows without cells need only the landmarks, and the exact sums without
        # their training rows. Both are small enough to send to Dask's workers.
        compact = [(index, positions, sums.compact()) for index, positions, sums in self.components]
        self.map = FeatureMap(bank, compact)
        # The last result of `sketch`, as (kernel weights, rank, result).
        self._sketch: tuple[Array, int, Sketch] | None = None

    def _statistics_of_others(self, coef: Array) -> Array:
        """Return coef @ F, summed over only the rows that are in no cell.

        For such a row the Gram is just F F', where F are the Nystrom features or those of a kernel
        with exact sums. So a product needs nothing of these rows but coef @ F, their statistics.
        `coef` has shape (vectors, all rows). The result has one array for each group of kernels in
        `components`, or a 0 for each if all the rows are in cells.
        """
        if not len(self.others):
            return np.zeros(len(self.components))
        return self.exact.sum(self.map.statistics, self.others, coef.T[self.others])

    def _multiply(self, coef: Array) -> Array:
        """Return coef @ K_m for every kernel and on all the rows, as (vectors, kernels, rows).

        `coef` has shape (vectors, rows). Each K_m is a low-rank F F', plus blocks within cells if
        it is approximated. First each group of kernels computes its statistics, coef @ F, over all
        the rows. Those give coef @ F F' on any row, and rows in cells add the products with their
        blocks.
        """
        out, kept = np.empty((len(coef), self.n_kernels, self.n_rows)), slice(len(self.kept))
        statistics = list(self._statistics_of_others(coef))
        for k, (_, positions, sums) in enumerate(self.components):
            statistics[k] = statistics[k] + sums.statistics(coef[:, kept])
            if isinstance(sums, Cells):
                out[:, positions, kept] = sums.products(coef[:, kept], statistics[k])
            else:
                # None stands for the rows that the sums were made from, which are the kept ones.
                out[:, positions, kept] = sums.function(statistics[k])(None)
        if len(self.others):
            out[:, :, kept.stop :] = self.exact.map(self.map.function(statistics), self.others)
        return out

    def products(self, kernels: Array, rows: Array, coef: Array, columns: Array) -> Array:
        """Return coef @ K_m[rows, columns], taken from a product on all the rows and kernels."""
        if len(rows) == 0:
            return np.zeros((len(coef), len(kernels), len(columns)))
        # `rows` may repeat a point, whose coefficients then add up.
        out = self._multiply(np.array([np.bincount(rows, vector, self.n_rows) for vector in coef]))
        if not np.array_equal(kernels, np.arange(self.n_kernels)):
            out = out.take(kernels, axis=1)
        return out.take(columns, axis=2)

    def block(self, kernels: Array, rows: Array, columns: Array) -> Array:
        """Return a block of the approximated kernels, with shape (kernels, rows, columns)."""
        if len(self.others):
            # `Cells.approximate` knows only rows that have cells, so multiply with unit vectors.
            return self.products(kernels, rows, np.eye(len(rows)), columns).transpose(1, 0, 2)
        out = self.exact.block(np.arange(self.n_kernels), rows, columns)
        for _, positions, cells in self.components:
            if isinstance(cells, Cells):
                out[positions] = cells.approximate(out[positions], rows, columns)
        return out[kernels]

    def diagonals(self, kernels: Array, rows: Array) -> Array:
        return self._diagonals[kernels].take(rows, axis=1)

    @cached_property
    def _diagonals(self) -> Array:
        """The exact K_m(i, i), as (kernels, rows). It is cached, since it reads all the rows."""
        return self.exact.diagonals(np.arange(self.n_kernels), np.arange(self.n_rows))

    def sketch(self, weights: Array, rank: int) -> Sketch:
        """Return a low-rank approximation of sum_m weights[m] K_m, from which to precondition.

        It is a Nystrom approximation, on `rank` evenly spaced rows, of the Gram without its cells'
        blocks. Making it takes a pass over all the rows, so the last one is returned again if the
        rank is the same and every weight has changed by less than the factor `_MAX_DRIFT`.
        """
        if self._sketch is not None and self._sketch[1] == rank:
            drifts = np.abs(np.log((weights + 1e-300) / (self._sketch[0] + 1e-300)))
            if drifts.max() < np.log(_MAX_DRIFT):
                return self._sketch[2]
        self._sketch = None  # The cache has room for only one.
        anchors = self.kept[evenly_spaced(len(self.kept), rank)].detached()
        block = self._without_cells(weights, anchors)
        inverse, chosen = pivoted_whitening(block(anchors))

        def features(rows: PreparedRows) -> Array:
            return np.hstack([inverse @ block(rows[k])[chosen] for k in chunks(len(rows), 512)])

        # A preconditioner need not be precise, so where room is short a feature takes one byte. At
        # a million rows that is 256 MB in place of 1 GB. On 12,000 rows it cost 6% to 22% more
        # products.
        has_room = rank * self.n_rows / 2 <= self.resources.capacity - self.n_cached
        dtype = np.float32 if has_room else np.int8
        sketch = Sketch(weights @ self._diagonals, len(chosen), dtype, self.resources)
        for rows in chunks(self.n_rows, 16 * sketch.chunk_rows):
            sketch.store(rows.start, self.exact.map(features, np.arange(rows.start, rows.stop)).T)
        self._sketch = weights, rank, sketch
        return sketch

    def _without_cells(self, weights: Array, left: PreparedRows) -> Callable[[PreparedRows], Array]:
        """Return the map from prepared rows B to the block sum_m weights[m] Q_m(left, B).

        Q_m is the Gram without its cells' blocks: the Nystrom approximation of K_m, or K_m itself
        if it needs no approximation. `sketch` builds its preconditioner from these blocks. One
        built from the exact kernels would be far worse, since their fine structure acts as noise
        when there are few landmarks.
        """
        bank, exact_weights, functions = self.bank, weights.copy(), {}
        for index, positions, landmarks in self.map.components:
            if isinstance(landmarks, Landmarks):
                # Q(left[i], .) = F(.) w[i], where w[i] is the Nystrom features F of left[i].
                w = np.hstack(landmarks.features(left.part(index)))
                factors = np.repeat(weights[positions], landmarks.sizes)
                functions[index] = landmarks.function(w * factors)
                exact_weights[positions] = 0

        def block(right: PreparedRows) -> Array:
            out = combined(bank, left, right, exact_weights)
            for index, function in functions.items():
                out += function(right.part(index)).sum(axis=1)
            return out

        return block

    def predictor(self, weights: Array, coef: Array) -> Predictor:
        """Return a `Predictor` that scores new rows by sum_m weights[p, m] coef[p] @ K_m.

        `coef` has shape (problems, n_rows). The predictor keeps the rows that are in cells. The
        other rows enter only through their features F, so it keeps just coef @ F for them, and its
        size does not grow with their number.
        """
        terms: list[Term] = []
        kept = coef[:, : len(self.kept)].copy()
        others = self._statistics_of_others(coef)
        for (index, positions, sums), statistics in zip(self.components, others, strict=True):
            part, rows = self.bank.parts_[index], self.kept.parts[index]
            # A part has one term for its cells, and one for its exact sums.
            of_term = weights[:, part.positions] * np.isin(part.positions, positions)
            if isinstance(sums, Cells):
                fields = sums.layout, rows, sums.on_first_rows(kept), sums.outside(kept, statistics)
                terms.append(CellTerm(of_term, part, index, *fields))
            elif len(self.others):
                statistics = statistics + sums.statistics(kept)
                terms.append(ExactSumTerm(of_term, part, index, sums.compact(), statistics))
            else:
                terms.append(ExactSumTerm(of_term, part, index, rows, kept))
        used = [term for term in terms if term.weights.any()]
        return Predictor(used, len(coef), self.kept, "cells")


def _approximated(part: Part, one_row: KernelRows) -> Array:
    """Return the positions of a part's members that must be approximated by landmarks and cells.

    The other members, such as a linear kernel, have exact sums over the rows in linear time.
    `_exact_sums` needs prepared rows to tell which those are, and `one_row` is enough.
    """
    sums = part.kernel._exact_sums(one_row)
    return np.setdiff1d(np.arange(part.kernel.n_kernels), [] if sums is None else sums.members)


class CellGram(Gram):
    """A Gram of landmarks plus cells. Products are cheap, but cost as much on a subset of rows.

    Blocks are not cheap, so the solvers use products.
    """

    source: CellSource
    solver_family = "products"
    uncovered = "a model with cells"

    def exact_kernels(self) -> Gram:
        return Gram(self.source.exact, self.rows, self.kernels, self.factors)

    def for_estimates(self) -> ExactSample:
        """Return the exact kernels on evenly spaced rows, for estimates that read all pairs."""
        positions = evenly_spaced(self.n_rows, self.max_pairwise_rows)
        rows = self.source.exact.fetch(self.rows[positions])
        source = LocalRows(self.source.bank, rows, self.resources)
        gram = Gram(source, np.arange(len(positions)), self.kernels, self.factors)
        return ExactSample(gram, positions)

    def low_rank(self, weights: Array, n_systems: int, capacity: float) -> Sketch:
        """Return a low-rank approximation of sum_m weights[m] K_m, from which to precondition.

        Its features have a row for each distinct point, and its `points` give the point of each of
        this Gram's rows. The rank grows with the number of points, and is capped by the number of
        linear systems, `n_systems`. `capacity` is not used.
        """
        # Each system needs its own factorisation, whose cost grows with the square of the rank.
        n_points = self.source.n_rows
        wanted = min(3 * np.sqrt(n_points), n_points / _ROWS_PER_RANK + _MIN_SIZE)
        rank = int(min(wanted, _MAX_SKETCH_RANK / n_systems**0.5))
        # The source needs a weight for each of its own kernels, which are not scaled.
        weights = np.bincount(self.kernels, weights * self.factors, self.source.n_kernels)
        # The source keeps its sketch for other views, so this view's `points` go on a copy.
        sketch = copy.copy(self.source.sketch(weights, rank))
        sketch.points = self.rows
        return sketch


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
        kernel, self.members, self.resources = rows.kernel, members, rows.resources
        keys = point_keys(kernel, rows.data)
        self.copies = copies = Copies.of(keys)
        self.exact = rows if copies.are_none else rows.take(copies.first)
        data, keys, n_points = self.exact.data, keys[copies.first], len(copies.first)
        lottery = copies.inverse[lottery]  # Each point keeps the place of its first row.
        lottery = lottery[Copies.of(lottery).first]

        chosen = data[np.sort(lottery[: min(size, _MAX_LANDMARKS)])]
        self.landmarks = Landmarks.of(kernel, members, chosen)
        squares = kernel.stack(chosen, chosen, members)
        # The range of float32 is narrow, so blocks are in units of each member's mean diagonal.
        self.units = np.einsum("mii->m", squares)[:, None, None] / len(squares[0]) + 1e-300
        leading = whitening((squares / self.units).sum(axis=0))[:, :_N_DIRECTIONS]
        projection, no_levels = leading / self.units, np.zeros(0, np.intp)
        self.layout = Layout(kernel, members, chosen, projection, [], no_levels, _TIE_BREAK)
        self.work = n_points * len(members) * (len(squares[0]) + size * len(_POWER_STEPS))

        # Blocks take far longer to compute than features do, so they get their room first. The 4 is
        # because only a triangle of each block is stored, and a float32 is half a float64.
        block_room = (n_points + size) * len(members) * (size + 2) * len(_POWER_STEPS) / 4
        share_of_blocks = min(room / block_room, 1)
        points = self._store_features(room - share_of_blocks * block_room)
        if n_points > size:
            trial = lottery[: LIMITS.level_trial_rows]
            self.layout = self._better_layout(trial, points[trial], keys[trial], n_points / size)
        self.cells: list[Array] = []
        rng = np.random.default_rng(seed)
        for n_steps, shifts in zip(_POWER_STEPS, self.layout.shifts(data, keys), strict=True):
            partition = Partition.of(points, shifts, size, n_steps, rng)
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
        make = partial(StoredFeatures, n_stored, dtype=np.float32, resources=self.resources)
        self.features = [make(rank) for rank in landmarks.sizes]

        def of_chunk(chunk: slice) -> Array:
            values = self.layout.at_landmarks(self.exact.data[np.arange(chunk.start, chunk.stop)])
            for k, features in enumerate(self.features if chunk.start < n_stored else []):
                features.store(chunk.start, values[k] @ landmarks.whitenings[k])
            return self.layout.coordinates(values)

        pieces = chunks(n_points, LIMITS.feature_chunk_rows)
        return np.vstack(self.resources.in_threads(of_chunk, pieces, self.work))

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
        squares = (self._residuals(trial) ** 2).sum(axis=0)
        # A point shares a cell with itself either way, so the diagonal must not count.
        np.fill_diagonal(squares, 0)

        def within_cells(layout: Layout) -> float:
            size = int(np.ceil(len(trial) / min(n_cells, _TRIAL_CELLS)))
            shifts, rng = layout.shifts(rows, keys)[0], np.random.default_rng(0)
            cells = Partition.of(points, shifts, size, _POWER_STEPS[0], rng).cells
            return sum(squares[np.ix_(cell, cell)].sum() for cell in cells)

        by_levels = replace(layout, level_features=best_levels(features, choices, squares))
        return max(layout, by_levels, key=within_cells)

    def _store_blocks(self, share: float) -> None:
        """Index the cells for the compiled products, and cache the blocks of a `share` of them.

        A cell's block is K - Q among its points, where Q is the Nystrom approximation. `slots`, of
        shape (cells, largest cell's size), lists each cell's points. `groups` are slices of the
        cells, each of which one compiled call multiplies. `blocks` caches the first groups' blocks.
        """
        n_points, size = self.exact.n_rows, max(map(len, self.cells))
        # Each cell's points are padded with the position after the last point.
        self.slots = np.full((len(self.cells), size), n_points, np.int32)
        for slots, cell in zip(self.slots, self.cells, strict=True):
            slots[: len(cell)] = cell
        # For each partition, `slot_of_point` has each point's position in the flattened slots.
        order = np.argsort(self.slots.ravel(), kind="stable")[: n_points * len(_POWER_STEPS)]
        self.slot_of_point = order.reshape(n_points, -1).T.copy()
        block_values = len(self.members) * size * (size + 1) / 2
        self.groups = chunks(len(self.cells), LIMITS.cell_group_values / block_values)
        stored = [group for group in self.groups if group.stop <= share * len(self.cells)]
        self.blocks = self.resources.in_threads(self._blocks, stored, self.work)

    def _features_of(self, points: Array) -> list[Array]:
        """Return each member's Nystrom features on some points, from the cache if all are in it."""
        if points.max(initial=0) < self.n_stored:
            return [features.take(points) for features in self.features]
        return self.landmarks.features(self.exact.data[points])

    def _residuals(self, points: Array) -> Array:
        """Return the Nystrom error K - F F' among some points, as (members, points, points).

        It is in float32. To stay within that range, each member's block is divided by its entry in
        `units`, which is the member's mean diagonal on the landmarks.
        """
        block = (self.exact.block(self.members, points, points) / self.units).astype(np.float32)
        for values, F, unit in zip(block, self._features_of(points), self.units, strict=True):
            scaled = (F / unit**0.5).astype(np.float32)
            values -= scaled @ scaled.T
        return block

    def _blocks(self, group: slice) -> Array:
        """Return the Nystrom error K - Q within each cell of a group, in float32.

        The shape is (cells, members, packed triangle). A block is symmetric, so only its lower
        triangle is kept, row after row, and zeros pad it to the size of the largest cell's. Each
        member's blocks are divided by its mean diagonal, which is in `units`.
        """
        cells, size = self.cells[group], self.slots.shape[1]
        out = np.zeros((len(cells), len(self.members), size * (size + 1) // 2), np.float32)
        for points, triangles in zip(cells, out, strict=True):
            lower = _lower_triangle(len(points))
            flat = self._residuals(points).reshape(len(triangles), -1)
            triangles[:, : len(lower)] = flat.take(lower, axis=1)
        return out

    def compact(self) -> Landmarks:
        """Return the Nystrom feature map alone, which is all that the rows in no cell need.

        The name is that of `ExactSums.compact`, so that `CellSource` can treat both classes alike.
        """
        return self.landmarks

    def statistics(self, coef: Array) -> Array:
        """Return coef @ F, the first half of a product with the Nystrom approximation F F'.

        `coef` has shape (vectors, rows), and F has all the members' features side by side. Cached
        features are multiplied in float32, and the others are computed again.
        """
        coef, landmarks = self.copies.totals(coef), self.landmarks
        head, tail = coef[:, : self.n_stored], coef.T[self.unstored]
        total = np.zeros((len(coef), sum(landmarks.sizes)))
        if self.n_stored:
            total += np.hstack([in_precision(np.float32, F.rmatvec, head) for F in self.features])
        if len(self.unstored):
            total += self.exact.sum(lambda A, a: landmarks.statistics(a.T, A), self.unstored, tail)
        return total

    def products(self, coef: Array, statistics: Array) -> Array:
        """Return coef times each member's approximated kernel, with shape (vectors, members, rows).

        That kernel is the Nystrom approximation Q = F F', plus K - Q within cells, averaged over
        the partitions. The cells' blocks multiply `coef`, of shape (vectors, rows). The product
        with Q is `statistics` @ F', where `statistics` is coef @ F over all the training rows,
        including any that are in no cell.
        """
        in_cells = in_precision(np.float32, self._block_products, self.copies.totals(coef))
        out = (self.units * in_cells).swapaxes(0, 1)
        for k, w in enumerate(self.landmarks.split(statistics) if self.n_stored else []):
            out[:, k, : self.n_stored] += in_precision(np.float32, self.features[k].matvec, w)
        if len(self.unstored):
            function = self.landmarks.function(statistics)
            out[:, :, self.n_stored :] += self.exact.map(function, self.unstored)
        return out if self.copies.are_none else out.take(self.copies.inverse, axis=2)

    def _block_products(self, coef: Array) -> Array:
        """Multiply `coef` with the block-diagonal matrix of the Nystrom error K - Q within cells.

        `coef` has shape (vectors, points), and the result (members, vectors, points). The result is
        a mean over the partitions. Like the blocks, it is in float32 and is divided by `units`,
        each member's mean diagonal, so the caller must multiply by those.
        """
        # `slots` pads each cell with the index n_points, so `coef` gets a column of zeros there.
        padded, size = np.pad(coef, ((0, 0), (0, 1))), self.slots.shape[1]
        out = np.zeros((len(self.cells), len(self.members), len(coef), size), np.float32)

        def fill(k: int) -> None:
            group = self.groups[k]
            blocks = self.blocks[k] if k < len(self.blocks) else self._blocks(group)
            vectors = padded.take(self.slots[group], axis=1).transpose(1, 0, 2).copy()
            add_triangle_products(blocks, vectors, out[group])

        self.resources.in_threads(fill, range(len(self.groups)), self.work)
        flat = out.transpose(1, 2, 0, 3).reshape(len(self.members), len(coef), -1)
        return np.mean([flat.take(slots, axis=2) for slots in self.slot_of_point], axis=0)

    def approximate(self, block: Array, rows: Array, columns: Array) -> Array:
        """Turn the members' exact `block` K[rows, columns] into that of the approximated kernel.

        An entry becomes t K + (1 - t) Q, where Q is the Nystrom approximation, and t is the share
        of the partitions in which its row and column are in the same cell. Both blocks have shape
        (members, rows, columns).
        """
        rows, columns = self.copies.inverse[rows], self.copies.inverse[columns]
        cells = self.slot_of_point // self.slots.shape[1]
        together = (cells[:, rows, None] == cells[:, None, columns]).mean(axis=0)
        pairs = zip(self._features_of(rows), self._features_of(columns), strict=True)
        return together * block + (1 - together) * np.array([A @ B.T for A, B in pairs])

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
        coef = self.copies.totals(coef)

        def of_cell(points: Array) -> Array:
            return np.hstack([coef[:, points] @ F for F in self._features_of(points)])

        inside = np.array(self.resources.in_threads(of_cell, self.cells, self.work))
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


@cache
def _lower_triangle(size: int) -> Array:
    """Return the positions of a square's lower triangle in the flattened square."""
    return np.flatnonzero(np.tri(size))


@compiled
def add_triangle_products(blocks: Array, vectors: Array, out: Array) -> None:
    """Add blocks[c, m] @ vectors[c, v] to out[c, m, v], for symmetric blocks in packed form.

    `blocks` has shape (cells, members, packed size), with each lower triangle stored row after row.
    `vectors` has shape (cells, vectors, rows), and `out` (cells, members, vectors, rows). Each
    stored entry is read once for both triangles. That is quicker than BLAS on the unpacked blocks,
    for up to about 50 vectors.
    """
    for cell in range(len(blocks)):
        for member in range(blocks.shape[1]):
            for k in range(vectors.shape[1]):
                x, y, start = vectors[cell, k], out[cell, member, k], 0
                for i in range(len(x)):
                    row, factor = blocks[cell, member, start : start + i + 1], x[i]
                    total = np.float32(0)
                    for j in range(i):
                        total += row[j] * x[j]
                        y[j] += row[j] * factor
                    y[i] += total + row[i] * factor
                    start += i + 1
