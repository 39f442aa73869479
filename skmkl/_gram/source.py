"""What every holder of kernel values provides."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from .._utils.arrays import Array, chunks
from .._utils.resources import Resources


class Source(ABC):
    """The values of `n_kernels` kernels on `n_rows` rows. All arguments are index arrays.

    A source may approximate its kernels. `diagonals`, `centres` and `exact_sample` are of the
    exact ones all the same, because the scales and the bounds need those.
    """

    n_rows: int
    n_kernels: int
    resources: Resources
    is_exact = True  # if not, its cost is linear in the rows, and it depends on which they are
    only_multiplies = False  # whether only products with all its rows are cheap
    n_landmarks: int | None = None
    n_cached: float = 0  # how many values of the cache it takes
    max_pairwise_rows = sys.maxsize  # how many rows a pass over all their pairs should see

    @abstractmethod
    def block(self, kernels: Array, rows: Array, columns: Array) -> Array:
        """A new array of shape (kernels, rows, columns)."""

    @abstractmethod
    def diagonals(self, kernels: Array, rows: Array) -> Array:
        """Shape (kernels, rows)."""

    @abstractmethod
    def products(self, kernels: Array, rows: Array, coef: Array, columns: Array) -> Array:
        """`coef @ K[rows, columns]` for each kernel, shape (len(coef), kernels, columns)."""

    def norms(self, kernels: Array, rows: Array, coef: Array) -> Array:
        """`coef @ K[rows, rows] @ coef` for each kernel."""
        return self.products(kernels, rows, coef[None], rows)[0] @ coef

    @abstractmethod
    def combine(self, kernels: Array, weights: Array, rows: Array, columns: Array | None) -> Array:
        """The weighted sum of the kernels. Without columns, the symmetric matrix on the rows."""

    def fill(self, kernels: Array, rows: Array) -> Array:
        """A new stack of shape (rows, rows, kernels)."""
        return np.ascontiguousarray(np.moveaxis(self.block(kernels, rows, rows), 0, -1))

    def worth_storing(self, kernels: Array, rows: Array) -> bool:
        """Whether a compact copy would be quicker to read many times."""
        return self.is_exact

    def products_of_each(self, kernels: Array, rows: Array, starts: Array, coef: Array) -> Array:
        """`products` within each of the sets that `starts` cuts the rows into: (kernels, rows)."""
        out = np.zeros((len(kernels), len(rows)))
        for start, stop in pairwise(starts):
            if len(support := start + np.flatnonzero(coef[start:stop])):
                places = rows[support], coef[None, support], rows[start:stop]
                out[:, start:stop] = self.products(kernels, *places)[0]
        return out

    def combine_each(self, kernels: Array, weights: Array, rows: Array, starts: Array) -> Array:
        """The symmetric block of each such set, flattened, end to end."""
        sets = [rows[start:stop] for start, stop in pairwise(starts) if stop > start]
        return np.concatenate([self.combine(kernels, weights, own, None).ravel() for own in sets])

    def centres(self, kernels: Array, rows: Array) -> tuple[Array, Array]:
        """For a mean c_m of training features: <phi_m(x), c_m> on the rows, and |c_m|^2."""
        products = self.products(kernels, rows, np.full((1, len(rows)), 1 / len(rows)), rows)[0]
        return products, products.mean(axis=1)

    def exact_sample(self, rows: Array) -> tuple["Source", Array, Array]:
        """A source of the exact kernels, some of its rows, and their positions among `rows`."""
        return self, rows, np.arange(len(rows))

    def table_features(self, rows: Array) -> Array:
        """Return the coded columns that the kernels read from tables, if they are at hand."""
        return np.zeros((len(rows), 0))

    def unapproximated(self) -> "Source":
        """The exact kernels on all the rows, if their blocks are quicker than this source's."""
        return self

    def sketch(self, weights: Array, max_rank: int) -> Any:
        """A `Sketch` of the weighted kernels. Only a source that `only_multiplies` needs one."""
        raise NotImplementedError


def upper_tiles(n_rows: int, height: float, width: float) -> Iterator[tuple[slice, slice]]:
    """Tiles that cover the upper triangle. A tile is on the diagonal if its slices are equal."""
    for rows in chunks(n_rows, height):
        yield rows, rows
        for part in chunks(n_rows - rows.stop, width):
            yield rows, slice(rows.stop + part.start, rows.stop + part.stop)
