"""The exact kernels on prepared rows that stay on Dask's workers."""

from dataclasses import is_dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from .._data.distributed import DaskBlocks
from .._utils.arrays import Array
from .._utils.resources import Resources
from ..kernels._joined import Joined, PreparedRows
from .on_demand import KernelSource, kernel_products
from .source import Source


def concatenate(pieces: Any) -> Any:
    """Prepared rows of one kernel, end to end."""
    first = pieces[0]
    if isinstance(first, PreparedRows):
        parts = [concatenate([one.part(k) for one in pieces]) for k in range(len(first.parts))]
        return PreparedRows(parts, np.arange(sum(map(len, pieces))))
    if is_dataclass(first):
        columns = zip(*(vars(one).values() for one in pieces), strict=True)
        return type(first)(*map(concatenate, columns))  # type: ignore[misc]
    if sparse.issparse(first):
        return type(first)(sparse.vstack(pieces, format="csr"))  # older scipy gives a matrix
    return None if first is None else np.concatenate(pieces)


def gathered(blocks: DaskBlocks, rows: Array) -> PreparedRows:
    """Some rows of Dask data. The workers prepare them, so only what the kernels read arrives."""
    pieces, order = blocks.collect(PreparedRows.detached, rows)
    return concatenate(pieces)[order].detached()


def _products(
    kernel: Joined, kernels: Array, left: PreparedRows, coef: Array, data: PreparedRows
) -> Array:
    vectors = (np.broadcast_to(vector, (len(kernels), len(left))) for vector in coef)
    serial = Resources(n_jobs=1)
    return np.array(
        [kernel_products(kernel, kernels, left, own, data, len(data), serial) for own in vectors]
    )


class RemoteSource(Source):
    """Row i stands at `places[i]` in the `blocks`. Only a block's shorter side is fetched."""

    def __init__(
        self, kernel: Joined, blocks: DaskBlocks, places: Array, resources: Resources
    ) -> None:
        self.kernel, self.blocks, self.places = kernel, blocks, places
        self.n_rows, self.n_kernels, self.resources = len(places), kernel.n_kernels, resources

    def fetch(self, rows: Array) -> PreparedRows:
        return gathered(self.blocks, self.places[rows])

    def block(self, kernels: Array, rows: Array, columns: Array) -> Array:
        if len(rows) > len(columns):
            return self.block(kernels, columns, rows).transpose(0, 2, 1)
        function = partial(self.kernel.stack, self.fetch(rows), members=kernels)
        return self.blocks.map(function, self.places[columns])

    def diagonals(self, kernels: Array, rows: Array) -> Array:
        return self.blocks.map(partial(self.kernel.diagonal, members=kernels), self.places[rows])

    def products(self, kernels: Array, rows: Array, coef: Array, columns: Array) -> Array:
        function = partial(_products, self.kernel, kernels, self.fetch(rows), coef)
        return self.blocks.map(function, self.places[columns])

    def combine(self, kernels: Array, weights: Array, rows: Array, columns: Array | None) -> Array:
        if columns is not None and len(rows) > len(columns):
            return self.combine(kernels, weights, columns, rows).T
        function = partial(self.kernel.combine, self.fetch(rows), members=kernels, weights=weights)
        return self.blocks.map(function, self.places[rows if columns is None else columns])

    def exact_sample(self, rows: Array) -> tuple[Source, Array, Array]:
        everyone = np.arange(len(rows))
        source = KernelSource(self.kernel, self.fetch(rows), len(rows), self.resources)
        return source, everyone, everyone
