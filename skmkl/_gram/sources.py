"""Kernel values computed tile by tile when they are needed, and then forgotten.

Grams held in memory, in the layout of precomputed input: (rows, rows, kernels).

The caller's stack is therefore read where it lies. Its rows are contiguous across all kernels,
so a product with a sparse vector streams through the support vectors' rows alone. The loops
wait on memory, which serves four streams faster than one, so they read four rows at a time.

What every holder of kernel values provides.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

import numpy as np

from .._utils.arrays import Array, chunks
from .._utils.compiled import compiled, helper
from .._utils.limits import LIMITS
from .._utils.resources import Resources
from ..kernels import Kernel
from .points import table_features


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


_STRIP = 1024
_BELOW = np.tri(128, k=-1, dtype=bool)


@compiled
def _add_rows(flat: Array, rows: Array, coef: Array, strip: int, out: Array) -> None:
    """out += coef @ flat[rows], for a multiple of four rows."""
    for i in range(0, len(rows), 4):
        for start in range(0, flat.shape[1], strip):
            r0, r1 = flat[rows[i], start:], flat[rows[i + 1], start:]
            r2, r3 = flat[rows[i + 2], start:], flat[rows[i + 3], start:]
            for v in range(len(coef)):
                c0, c1, c2, c3 = coef[v, i], coef[v, i + 1], coef[v, i + 2], coef[v, i + 3]
                target = out[v, start:]
                for j in range(strip if strip < len(target) else len(target)):
                    target[j] += c0 * r0[j] + c1 * r1[j] + c2 * r2[j] + c3 * r3[j]


@compiled
def _add_entries(stack: Array, rows: Array, coef: Array, columns: Array, out: Array) -> None:
    """As `_add_rows`, for a few columns."""
    for v in range(len(coef)):
        for i in range(len(rows)):
            row, factor = stack[rows[i]], coef[v, i]
            for j in range(len(columns)):
                entry, target = row[columns[j]], out[v, j]
                for k in range(len(target)):
                    target[k] += factor * entry[k]


@helper
def _band(first: int, stop: int) -> tuple[int, int, int, int]:
    """Four positions in a row. The last before `stop` stands in for those beyond it."""
    second = first + (first + 1 < stop)
    third = second + (second + 1 < stop)
    return first, second, third, third + (third + 1 < stop)


@compiled
def _norms(stack: Array, rows: Array, coef: Array, start: int, stop: int) -> Array:
    """Some rows' share of the quadratic forms, from the upper triangle."""
    out = np.zeros(stack.shape[2])
    for i in range(start, stop, 4):
        a, b, c, d = _band(i, stop)
        r0, r1, r2, r3 = stack[rows[a]], stack[rows[b]], stack[rows[c]], stack[rows[d]]
        c0, c1, c2, c3 = coef[a], coef[b] * (b > a), coef[c] * (c > b), coef[d] * (d > c)
        for j in range(i, len(rows)):
            factor, column = coef[j] * (1.0 if j <= d else 2.0), rows[j]
            e0, e1, e2, e3 = r0[column], r1[column], r2[column], r3[column]
            for k in range(len(out)):
                out[k] += factor * (c0 * e0[k] + c1 * e1[k] + c2 * e2[k] + c3 * e3[k])
    return out


@compiled
def _combine(
    flat: Array,
    width: int,
    kernels: Array,
    weights: Array,
    rows: Array,
    columns: Array,
    skip: int,
    out: Array,
) -> None:
    """With skip >= 0, row i begins at column skip + i: the upper triangle."""
    for i in range(0, len(rows), 4):
        a, b, c, d = _band(i, len(rows))
        r0, r1, r2, r3 = flat[rows[a]], flat[rows[b]], flat[rows[c]], flat[rows[d]]
        for j in range(0 if skip < 0 else skip + i, len(columns)):
            base, t0, t1, t2, t3 = np.uint64(columns[j] * width), 0.0, 0.0, 0.0, 0.0
            for k in range(len(kernels)):
                place, weight = base + np.uint64(kernels[k]), weights[k]
                t0 += weight * r0[place]
                t1 += weight * r1[place]
                t2 += weight * r2[place]
                t3 += weight * r3[place]
            out[a, j], out[b, j], out[c, j], out[d, j] = t0, t1, t2, t3


def _mirror(matrix: Array) -> None:
    """Copy the upper triangle onto the lower, strip by strip."""
    for part in chunks(len(matrix), len(_BELOW)):
        corner = matrix[part, part]
        np.copyto(corner, corner.T, where=_BELOW[: len(corner), : len(corner)])
        matrix[part.stop :, part] = matrix[part, part.stop :].T


@compiled
def _compact(stack: Array, kernels: Array, rows: Array, start: int, stop: int, out: Array) -> None:
    """Copy some rows of the upper triangle to both triangles of `out`."""
    for i in range(start, stop, 4):
        a, b, c, d = _band(i, stop)
        r0, r1, r2, r3 = stack[rows[a]], stack[rows[b]], stack[rows[c]], stack[rows[d]]
        for j in range(i, len(rows)):
            e0, e1, e2, e3 = r0[rows[j]], r1[rows[j]], r2[rows[j]], r3[rows[j]]
            t0, t1, t2, t3 = out[j, a], out[j, b], out[j, c], out[j, d]
            for k in range(len(kernels)):
                m = np.uint64(kernels[k])
                t0[k], t1[k], t2[k], t3[k] = e0[m], e1[m], e2[m], e3[m]
            for above in range(i, min(d + 1, j)):
                lower, upper = out[j, above], out[above, j]
                for k in range(len(kernels)):
                    upper[k] = lower[k]


@compiled
def _products_of_each(stack: Array, rows: Array, starts: Array, coef: Array, out: Array) -> None:
    """`out` has a row for each of `rows`. Runs of consecutive rows are read as one vector."""
    flat, target, count = stack.reshape(len(stack), -1), out.reshape(-1), stack.shape[2]
    for k in range(len(starts) - 1):
        first = starts[k]
        while first < starts[k + 1]:
            last = first + 1
            while last < starts[k + 1] and rows[last] == rows[last - 1] + 1:
                last += 1
            sums = target[first * count : last * count]
            for i in range(starts[k], starts[k + 1]):
                if coef[i] != 0:
                    factor, values = coef[i], flat[rows[i], rows[first] * count :]
                    for j in range(len(sums)):
                        sums[j] += factor * values[j]
            first = last


@compiled
def _combine_each(
    stack: Array, kernels: Array, weights: Array, rows: Array, starts: Array, out: Array
) -> None:
    corner, flat = 0, stack.reshape(len(stack), -1)
    for k in range(len(starts) - 1):
        own = rows[starts[k] : starts[k + 1]]
        block = out[corner : corner + len(own) ** 2].reshape(len(own), len(own))
        _combine(flat, stack.shape[2], kernels, weights, own, own, np.intp(0), block)
        for i in range(len(own)):
            for j in range(i):
                block[i, j] = block[j, i]
        corner += block.size


def _is_a_run(positions: Array) -> bool:
    """Whether there are some positions, and each is one more than the last."""
    return len(positions) > 0 and bool((np.diff(positions) == 1).all())


class StoredSource(Source):
    """A C-contiguous float64 stack, which is never written to.

    `n_cached` counts the values of the cache that it takes, with the stack that it was cut from.
    """

    def __init__(self, stack: Array, resources: Resources, n_cached: float = 0) -> None:
        self._stack, self.n_cached = stack, n_cached
        self.n_rows, _, self.n_kernels = stack.shape
        self.resources = resources
        self.features = np.zeros((self.n_rows, 0))  # those of the source that it was filled from

    def table_features(self, rows: Array) -> Array:
        return self.features[rows]

    @property
    def stack(self) -> Array:
        view = np.asarray(self._stack).view()
        view.flags.writeable = False  # one compiled signature serves memory maps too
        return view

    def _row_chunks(self, n_rows: int, n_columns: int) -> list[slice]:
        return chunks(n_rows, LIMITS.values_per_call / max(n_columns * self.n_kernels, 1))

    def block(self, kernels: Array, rows: Array, columns: Array) -> Array:
        if len(kernels) == self.n_kernels and all(map(_is_a_run, (rows, columns, kernels))):
            tile = self.stack[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            return tile.transpose(2, 0, 1).copy()  # a slice needs no index for each value
        out, flat = np.empty((len(kernels), len(rows), len(columns))), self.stack.reshape(-1)
        places = columns * self.n_kernels + kernels[:, None]
        if 4 * len(kernels) < self.n_kernels or places.size > 2000:
            for i, row in enumerate(rows.tolist()):
                out[:, i] = flat[row * self.n_rows * self.n_kernels :].take(places)
            return out
        return flat.take(places[:, None] + (rows * (self.n_rows * self.n_kernels))[:, None])

    def diagonals(self, kernels: Array, rows: Array) -> Array:
        return self._stack[rows, rows].T[kernels]

    def products(self, kernels: Array, rows: Array, coef: Array, columns: Array) -> Array:
        if len(coef) > 2 and min(len(rows), len(columns)) > self.n_rows / 3:
            return self._many_products(kernels, rows, coef, columns)
        few = len(columns) * (self.n_kernels + 8) < 0.7 * self.n_rows * self.n_kernels
        few = few and self._stack.size >= LIMITS.small_stack
        stack, width = self.stack, len(columns) if few else self.n_rows

        def add(part: slice) -> Array:
            out = np.zeros((len(coef), width, self.n_kernels))
            count = len(rows[part])
            factors = np.zeros((len(coef), count + -count % 4))
            factors[:, :count] = coef[:, part]
            if few:
                _add_entries(stack, rows[part], factors, columns, out)
            elif count:
                flat = stack.reshape(self.n_rows, -1)
                padded = rows[part].take(np.arange(factors.shape[1]), mode="clip")
                strip = _STRIP if len(coef) > 1 else flat.shape[1]  # in cache for the next vector
                _add_rows(flat, padded, factors, strip, out.reshape(len(coef), -1))
            return out

        parts = self._row_chunks(len(rows), width) or [slice(0)]
        first, *rest = self.resources.in_threads(add, parts, len(rows) * width * self.n_kernels / 4)
        out = sum(rest, first)
        out = out if few else out.take(columns, axis=1)
        return out.transpose(0, 2, 1).take(kernels, axis=1)

    def _many_products(self, kernels: Array, rows: Array, coef: Array, columns: Array) -> Array:
        """One matrix product with the whole stack."""
        flat = self.stack.reshape(self.n_rows, -1)
        dense = np.array([np.bincount(rows, vector, self.n_rows) for vector in coef])
        out = np.empty((len(coef), len(kernels), self.n_rows))

        def fill(part: slice) -> None:
            values = dense @ flat[:, part.start * self.n_kernels : part.stop * self.n_kernels]
            values = values.reshape(len(coef), -1, self.n_kernels)
            out[:, :, part] = values.transpose(0, 2, 1)[:, kernels]

        parts = chunks(self.n_rows, _STRIP / self.n_kernels)
        self.resources.in_threads(fill, parts, flat.size * (8 + len(coef)) / 40)
        return out if np.array_equal(columns, np.arange(self.n_rows)) else out.take(columns, axis=2)

    def norms(self, kernels: Array, rows: Array, coef: Array) -> Array:
        if self._stack.size < LIMITS.small_stack:
            everyone = np.arange(self.n_rows)
            return self.products(kernels, rows, coef[None], everyone)[0][:, rows] @ coef

        def share(part: slice) -> Array:
            return _norms(self.stack, rows, coef, part.start, part.stop)

        parts, work = self._row_chunks(len(rows), len(rows)), len(rows) ** 2 * self.n_kernels / 8
        return sum(self.resources.in_threads(share, parts, work), np.zeros(self.n_kernels))[kernels]

    def combine(self, kernels: Array, weights: Array, rows: Array, columns: Array | None) -> Array:
        others = rows if columns is None else columns
        out = np.empty((len(rows), len(others)))
        flat, width = self.stack.reshape(self.n_rows, -1), self.n_kernels

        def fill(part: slice) -> None:
            skip = part.start if columns is None else -1
            _combine(flat, width, kernels, weights, rows[part], others, skip, out[part])

        self.resources.in_threads(fill, self._row_chunks(len(rows), len(others)), out.size / 2)
        if columns is None:
            _mirror(out)
        return out

    def products_of_each(self, kernels: Array, rows: Array, starts: Array, coef: Array) -> Array:
        out = np.zeros((len(rows), self.n_kernels))
        _products_of_each(self.stack, rows, starts, coef, out)
        return out.T[kernels]

    def combine_each(self, kernels: Array, weights: Array, rows: Array, starts: Array) -> Array:
        out = np.empty((np.diff(starts) ** 2).sum())
        _combine_each(self.stack, kernels, weights, rows, starts, out)
        return out

    def fill(self, kernels: Array, rows: Array) -> Array:
        out = np.empty((len(rows), len(rows), len(kernels)))
        for part in self._row_chunks(len(rows), len(rows)):
            _compact(self.stack, kernels, rows, part.start, part.stop, out)
        return out

    def worth_storing(self, kernels: Array, rows: Array) -> bool:
        return 3 * len(kernels) <= self.n_kernels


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
