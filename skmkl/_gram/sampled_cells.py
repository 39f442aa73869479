"""More rows than a model keeps: cells on a sample, and landmarks and exact sums on every row.

The Gram is Q everywhere, plus K - Q within the sample's cells, so it is still positive
semi-definite. A product is two passes over the rows, wherever they live. The first adds up some
statistics, and the second evaluates the functions that have them.
"""

from functools import partial
from typing import Any

import numpy as np

from .._utils.arrays import Array, chunks
from .._utils.limits import LIMITS
from ..kernels._exact_sums import ExactSums, Summary
from ..kernels._joined import Joined, PreparedRows
from .cell_source import CellSource, Multiplier
from .cells import LandmarkSums
from .low_rank import Blocks
from .source import Source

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
