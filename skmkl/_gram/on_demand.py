"""Kernel values computed tile by tile when they are needed, and then forgotten."""

from itertools import product
from typing import Any

import numpy as np

from .._utils.arrays import Array, chunks
from .._utils.resources import Resources
from ..kernels import Kernel
from .points import table_features
from .source import Source, upper_tiles

# A tile is large enough to hide the cost of a Python call, which threads cannot share. It is
# lower where each kernel's values are written out.
_HEIGHT, _STACK_HEIGHT, _WIDTH = 192, 96, 512
_TILE_VALUES = 2**21
# Sums are cut into a fixed number of shares, so that no result depends on the number of threads.
_N_SHARES = 8


def kernel_products(
    kernel: Kernel,
    members: Array,
    A: Any,
    coef: Array,
    B: Any,
    n_columns: int,
    resources: Resources,
) -> Array:
    """`coef[k] @ K_k(A, B)` for each member k, in bounded memory."""
    out = np.zeros((len(members), n_columns))
    height = coef.shape[1]
    width = max(_WIDTH, _HEIGHT * _WIDTH // max(height, 1))
    lefts = [(part, A[np.arange(part.start, part.stop)]) for part in chunks(height, _HEIGHT)]

    def fill(columns: slice) -> None:
        right = B[np.arange(columns.start, columns.stop)]
        for some in _member_chunks(len(members), min(height, _HEIGHT) * min(width, n_columns)):
            for rows, left in lefts:
                out[some, columns] += kernel.products(left, right, members[some], coef[some, rows])

    resources.in_threads(fill, chunks(n_columns, width), height * n_columns * 2)
    return out


def _member_chunks(n_members: int, tile_size: int) -> list[slice]:
    return chunks(n_members, max(_TILE_VALUES / max(tile_size, 1), 16))


def _tiles(rows: Array, columns: Array | None, height: int) -> list[tuple[slice, slice]]:
    """Without columns, those of the upper triangle."""
    if columns is None:
        return list(upper_tiles(len(rows), min(max(len(rows) / 4, height / 2), height), _WIDTH))
    return list(product(chunks(len(rows), height), chunks(len(columns), _WIDTH)))


class KernelSource(Source):
    """A fitted kernel and its prepared rows."""

    def __init__(self, kernel: Kernel, data: Any, n_rows: int, resources: Resources) -> None:
        self.kernel, self.data = kernel, data
        self.n_rows, self.n_kernels, self.resources = n_rows, kernel.n_kernels, resources

    def block(self, kernels: Array, rows: Array, columns: Array) -> Array:
        values = self.kernel.stack(self.data[rows], self.data[columns], kernels)
        return values if self.kernel.positive_definite else values.copy()  # it may be the user's

    def diagonals(self, kernels: Array, rows: Array) -> Array:
        return self.kernel.diagonal(self.data[rows], kernels)

    def table_features(self, rows: Array) -> Array:
        return table_features(self.kernel, self.data[rows])

    def products(self, kernels: Array, rows: Array, coef: Array, columns: Array) -> Array:
        large = len(rows) > _WIDTH and self.kernel.positive_definite
        symmetric = large and np.array_equal(rows, columns)
        if symmetric or len(coef) > 1:
            return self._shared_products(kernels, rows, coef, columns, symmetric)
        left, right = self.data[rows], self.data[columns]
        vector = np.broadcast_to(coef, (len(kernels), len(rows)))
        return kernel_products(
            self.kernel, kernels, left, vector, right, len(columns), self.resources
        )[None]

    def _shared_products(
        self, kernels: Array, rows: Array, coef: Array, columns: Array, symmetric: bool
    ) -> Array:
        """Each tile is computed once, for all the vectors and for its mirror image."""
        tiles = _tiles(rows, None if symmetric else columns, _STACK_HEIGHT)

        def share(first: int) -> Array:
            out = np.zeros((len(kernels), len(coef), len(columns)))
            for top, side in tiles[first::_N_SHARES]:
                A, B = self.data[rows[top]], self.data[columns[side]]
                for some in _member_chunks(len(kernels), len(rows[top]) * len(columns[side])):
                    values = self.kernel.stack(A, B, kernels[some])
                    out[some, :, side] += coef[:, top] @ values
                    if symmetric and top != side:
                        out[some, :, top] += coef[:, side] @ values.transpose(0, 2, 1)
            return out

        work = len(rows) * len(columns) * len(kernels) / 4
        first, *rest = self.resources.in_threads(share, range(_N_SHARES), work)
        return np.ascontiguousarray(sum(rest, first).transpose(1, 0, 2))

    def norms(self, kernels: Array, rows: Array, coef: Array) -> Array:
        def share(tile: tuple[slice, slice]) -> Array:
            top, side = tile
            A, B, out = self.data[rows[top]], self.data[rows[side]], np.empty(len(kernels))
            for some in _member_chunks(len(kernels), len(rows[top]) * len(rows[side])):
                factors = np.broadcast_to(coef[top], (len(kernels[some]), len(coef[top])))
                out[some] = self.kernel.products(A, B, kernels[some], factors) @ coef[side]
            return out if top == side else 2 * out

        work = len(rows) ** 2 * len(kernels) / 6
        shares = self.resources.in_threads(share, _tiles(rows, None, _STACK_HEIGHT), work)
        return sum(shares, np.zeros(len(kernels)))

    def combine(self, kernels: Array, weights: Array, rows: Array, columns: Array | None) -> Array:
        others = rows if columns is None else columns
        out = np.empty((len(rows), len(others)))

        def fill(tile: tuple[slice, slice]) -> None:
            top, side = tile
            A, B = self.data[rows[top]], self.data[others[side]]
            groups = _member_chunks(len(kernels), out[tile].size) or [slice(0)]
            terms = (self.kernel.combine(A, B, kernels[k], weights[k]) for k in groups)
            out[tile] = values = sum(terms, next(terms))
            if columns is None:
                out[side, top] = values.T

        self.resources.in_threads(fill, _tiles(rows, columns, _HEIGHT), out.size)
        return out

    def fill(self, kernels: Array, rows: Array) -> Array:
        stack = np.empty((len(rows), len(rows), len(kernels)))
        if not stack.size:
            return stack
        entries = stack.view(f"V{8 * len(kernels)}")[:, :, 0]  # all the kernels move as one item

        def fill(tile: tuple[slice, slice]) -> None:
            top, side = tile
            A, B = self.data[rows[top]], self.data[rows[side]]
            for some in _member_chunks(len(kernels), len(rows[top]) * len(rows[side])):
                stack[top, side, some] = self.kernel.stack(A, B, kernels[some]).transpose(1, 2, 0)
            if top != side:  # the diagonal's tiles are whole, so that the probe can see asymmetry
                entries[side, top] = entries[top, side].T

        self.resources.in_threads(fill, _tiles(rows, None, _STACK_HEIGHT), stack.size)
        return stack
