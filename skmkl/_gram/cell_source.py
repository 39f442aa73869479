"""The Gram of a whole bank with landmarks and cells, and how large those are."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from .._utils.arrays import Array, chunks, spread
from .._utils.limits import LIMITS
from .._utils.resources import Resources
from ..kernels._exact_sums import ExactSums, Summary
from ..kernels._joined import Joined, PreparedRows
from .cells import Cells, LandmarkSums
from .low_rank import Blocks, LocalBlocks
from .on_demand import KernelSource
from .sketch import Sketch, pivoted_whitening
from .source import Source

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
        left = self.data[spread(len(self.data), rank)].detached()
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
        some = rows[spread(len(rows), _CENTRE_ROWS)]
        shares = np.full(len(some), 1 / len(some))
        products = self.exact.products(kernels, some, shares[None], rows)[0]
        return products, self.exact.norms(kernels, some, shares)

    def exact_sample(self, rows: Array) -> tuple[Source, Array, Array]:
        positions = spread(len(rows), self.max_pairwise_rows)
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
