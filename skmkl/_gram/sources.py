"""Where a Gram's values come from.

`Source` is the contract, and the two sources here hold exact kernels. `KernelSource` computes
values tile by tile when they are needed, and forgets them. `StoredSource` reads them from memory,
with the compiled loops at the end of the file. The approximations are in `landmarks.py` and
`cell_source.py`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any, TypeAlias

import numpy as np

from .._data.containers import n_rows
from .._data.hashing import row_keys
from .._utils.arrays import Array, chunks
from .._utils.compiled import compiled, helper
from .._utils.limits import LIMITS
from .._utils.resources import Resources
from .._utils.symmetric import mirror
from .._utils.threads import N_SHARES, in_threads, sum_in_threads
from ..kernels import Kernel
from ..kernels._absent import INNER, IS_ABSENT, MeanImputed
from ..kernels._bank import Joined, PreparedRows, naming_errors
from ..kernels._kernel import FeatureSums
from ..kernels._table.distances import Points

KernelRows: TypeAlias = Any
"""Rows as one kernel's `prepare` returns them. A user's kernel may choose any type."""


class Source(ABC):
    """The values of `n_kernels` kernels on `n_rows` rows.

    The arguments `kernels`, `rows` and `columns` are arrays of positions. A source may approximate
    its kernels, but its `diagonals` are always exact, because the scales and the bounds need that.
    The other methods follow from `block`, and a source overrides those that it can do better.
    """

    n_rows: int
    n_kernels: int
    resources: Resources
    n_landmarks: int | None = None
    n_cached: float = 0  # the memory that it takes from the cache, in float64 values

    @abstractmethod
    def block(self, kernels: Array, rows: Array, columns: Array) -> Array:
        """Return a new array of shape (kernels, rows, columns)."""

    @abstractmethod
    def diagonals(self, kernels: Array, rows: Array) -> Array:
        """Return K_m(i, i), with shape (kernels, rows)."""

    def products(self, kernels: Array, rows: Array, coef: Array, columns: Array) -> Array:
        """Return coef @ K_m[rows, columns], with shape (len(coef), kernels, columns)."""
        return (coef @ self.block(kernels, rows, columns)).swapaxes(0, 1)

    def combine(self, kernels: Array, weights: Array, rows: Array, columns: Array | None) -> Array:
        """Return sum_m weights[m] K_m[rows, columns]. If `columns` is None, they are the `rows`."""
        block = self.block(kernels, rows, rows if columns is None else columns)
        return np.tensordot(weights, block, 1)

    def norms(self, kernels: Array, rows: Array, coef: Array) -> Array:
        """Return coef @ K_m[rows, rows] @ coef for each kernel."""
        return self.products(kernels, rows, coef[None], rows)[0] @ coef

    def products_of_each(self, kernels: Array, rows: Array, starts: Array, coef: Array) -> Array:
        """Return coef[S] @ K_m[S, S] for many sets S of rows, with shape (kernels, len(rows)).

        The sets lie end to end in `rows`, in `coef` and in the result. Set k is at
        `starts[k]:starts[k + 1]`.
        """
        out = np.zeros((len(kernels), len(rows)))
        for start, stop in pairwise(starts):
            support = start + np.flatnonzero(coef[start:stop])
            products = self.products(kernels, rows[support], coef[None, support], rows[start:stop])
            out[:, start:stop] = products[0]
        return out

    def combine_each(self, kernels: Array, weights: Array, rows: Array, starts: Array) -> Array:
        """Return sum_m weights[m] K_m[S, S] for many sets S of rows, flattened and end to end.

        Set k is `rows[starts[k]:starts[k + 1]]`.
        """
        sets = [rows[start:stop] for start, stop in pairwise(starts) if stop > start]
        return np.concatenate([self.combine(kernels, weights, one, None).ravel() for one in sets])

    def to_stack(self, kernels: Array, rows: Array) -> Array | None:
        """Copy K_m[rows, rows] into a new array (rows, rows, kernels), for a `StoredSource`.

        The result is None if such a copy would be no quicker to read than this source is.
        """
        return None

    def table_features(self, rows: Array) -> Array:
        """Return the numeric features that table kernels made of the rows, as (rows, features).

        Callers search them for a categorical column of many levels. This default is for a source
        without table kernels, and has no columns.
        """
        return np.zeros((len(rows), 0))


# Kernel values are computed in tiles, which are large enough to hide the cost of a Python call,
# since that part cannot run in parallel. A tile has fewer rows if every kernel's values are written
# out, and not only their sum.
_TILE_HEIGHT, _STACK_TILE_HEIGHT, _TILE_WIDTH = 192, 96, 512
# One call computes about this many values, over all the kernels of its batch.
_TILE_VALUES = 2**21


class KernelSource(Source):
    """A fitted kernel and its prepared rows, whose values are computed on demand."""

    def __init__(self, kernel: Kernel, data: KernelRows, n_rows: int, resources: Resources) -> None:
        self.kernel, self.data = kernel, data
        self.n_rows, self.n_kernels, self.resources = n_rows, kernel.n_kernels, resources

    def block(self, kernels: Array, rows: Array, columns: Array) -> Array:
        values = self.kernel.stack(self.data[rows], self.data[columns], kernels)
        # A user's kernel may have returned an array that it still holds.
        return values if self.kernel.positive_definite else values.copy()

    def diagonals(self, kernels: Array, rows: Array) -> Array:
        return self.kernel.diagonal(self.data[rows], kernels)

    def table_features(self, rows: Array) -> Array:
        return table_features(self.kernel, self.data[rows])

    def products(self, kernels: Array, rows: Array, coef: Array, columns: Array) -> Array:
        """Return coef @ K_m[rows, columns], as (len(coef), kernels, columns), tile by tile."""
        is_large = len(rows) > _TILE_WIDTH
        # Only a kernel that declares itself positive definite is known to be symmetric. The others
        # must compute both triangles, since these products are how their symmetry is checked.
        if is_large and self.kernel.positive_definite and np.array_equal(rows, columns):
            return self._symmetric_products(kernels, rows, coef)
        left, right = self.data[rows], self.data[columns]
        return kernel_products(self.kernel, kernels, left, coef[:, None], right)

    def _symmetric_products(self, kernels: Array, rows: Array, coef: Array) -> Array:
        """Return coef @ K_m[rows, rows], with shape (len(coef), kernels, rows), at half the cost.

        Each tile of the upper triangle is computed once, and its transpose serves for the lower
        triangle. The tiles are divided among a fixed number of partial sums, which run in threads.
        """
        if type(self.kernel) is Joined:
            return self._products_by_part(self.kernel, kernels, rows, coef)
        # A tile has about as many values for one kernel as for four.
        tiles = _tiles(rows, None, _STACK_TILE_HEIGHT * max(4 // len(kernels), 1))

        def share(first: int) -> Array:
            out = np.zeros((len(kernels), len(coef), len(rows)))
            for top, side in tiles[first::N_SHARES]:
                for A, B, batch in self._batches(kernels, rows[top], rows[side]):
                    values = self.kernel.stack(A, B, kernels[batch])
                    out[batch, :, side] += coef[:, top] @ values
                    if top != side:
                        out[batch, :, top] += coef[:, side] @ values.transpose(0, 2, 1)
            return out

        work = len(rows) ** 2 * len(kernels) / 4
        total = sum_in_threads(share, range(N_SHARES), work)
        return np.ascontiguousarray(total.transpose(1, 0, 2))

    def _products_by_part(self, bank: Joined, kernels: Array, rows: Array, coef: Array) -> Array:
        """Do the work of `_symmetric_products` for each part of a bank in turn.

        A part that is a dot product of features, such as a linear kernel, then takes linear time.
        """
        out, everyone = np.empty((len(coef), len(kernels), len(rows))), np.arange(len(rows))
        for index, places in bank.split(kernels):
            part, data = bank.parts_[index], self.data[rows].part(index)
            with naming_errors(part.name):
                if isinstance(sums := part.kernel._exact_sums(data), FeatureSums):
                    out[:, places] = sums.function(sums.statistics(coef))(None)
                    continue
                source = KernelSource(part.kernel, data, len(rows), self.resources)
                members = bank.member_[kernels[places]]
                out[:, places] = source._symmetric_products(members, everyone, coef)
        return out

    def norms(self, kernels: Array, rows: Array, coef: Array) -> Array:
        """Return coef @ K_m[rows, rows] @ coef for each kernel, from the upper triangle's tiles."""

        def share(tile: tuple[slice, slice]) -> Array:
            top, side = tile
            out = np.empty(len(kernels))
            for A, B, batch in self._batches(kernels, rows[top], rows[side]):
                factors = np.broadcast_to(coef[top], (len(kernels[batch]), len(coef[top])))
                out[batch] = self.kernel.products(A, B, kernels[batch], factors) @ coef[side]
            # A tile off the diagonal also stands for its mirror image.
            return out if top == side else 2 * out

        work = len(rows) ** 2 * len(kernels) / 6
        shares = in_threads(share, _tiles(rows, None, _STACK_TILE_HEIGHT), work)
        return sum(shares, np.zeros(len(kernels)))

    def combine(self, kernels: Array, weights: Array, rows: Array, columns: Array | None) -> Array:
        """Return sum_m weights[m] K_m[rows, columns], computed tile by tile in threads.

        If `columns` is None they are the `rows`, and only the upper triangle is computed.
        """
        others = rows if columns is None else columns
        out = np.zeros((len(rows), len(others)))

        def fill(tile: tuple[slice, slice]) -> None:
            top, side = tile
            batches = self._batches(kernels, rows[top], others[side])
            terms = (self.kernel.combine(A, B, kernels[k], weights[k]) for A, B, k in batches)
            out[tile] = values = sum(terms, next(terms))
            if columns is None:
                out[side, top] = values.T

        if len(kernels):
            in_threads(fill, _tiles(rows, columns, _TILE_HEIGHT), out.size)
        return out

    def to_stack(self, kernels: Array, rows: Array) -> Array:
        """Compute K_m[rows, rows] as a new array (rows, rows, kernels), for a `StoredSource`."""
        stack = np.empty((len(rows), len(rows), len(kernels)))

        def fill(tile: tuple[slice, slice]) -> None:
            top, side = tile
            for A, B, batch in self._batches(kernels, rows[top], rows[side]):
                values = np.ascontiguousarray(self.kernel.stack(A, B, kernels[batch]), np.float64)
                _interleave(values, top.start, side.start, batch.start, stack)

        in_threads(fill, _tiles(rows, None, _STACK_TILE_HEIGHT), stack.size)
        return stack

    def _batches(
        self, kernels: Array, rows: Array, columns: Array
    ) -> list[tuple[KernelRows, KernelRows, slice]]:
        """Split the computation of one tile into calls on a few kernels each, to bound the memory.

        Each call is a tuple (A, B, batch). A and B are the tile's prepared `rows` and `columns`,
        and `batch` is a slice of `kernels`.
        """
        A, B = self.data[rows], self.data[columns]
        return [(A, B, batch) for batch in _member_batches(len(kernels), len(rows) * len(columns))]


def kernel_products(
    kernel: Kernel, members: Array, A: KernelRows, coef: Array, B: KernelRows
) -> Array:
    """Return coef[v, m] @ K_m(A, B) for each vector v and each of the `members` m of a `kernel`.

    A and B are prepared rows. `coef` has shape (vectors, members, len(A)), or 1 on its second axis
    if all the members have the same coefficients. The result has shape (vectors, members, len(B)).
    Kernel values are computed a tile at a time, which bounds the memory.
    """
    n_vectors, _, height = coef.shape
    coef = np.broadcast_to(coef, (n_vectors, len(members), height))
    out = np.zeros((n_vectors, len(members), n_rows(B)))
    # If A has few rows, the tiles are wider, so that each still has many pairs.
    width = max(_TILE_WIDTH, _TILE_HEIGHT * _TILE_WIDTH // max(height, 1))
    lefts = [(rows, A[np.arange(rows.start, rows.stop)]) for rows in chunks(height, _TILE_HEIGHT)]
    batches = _member_batches(len(members), min(height, _TILE_HEIGHT) * min(width, n_rows(B)))

    def fill(columns: slice) -> None:
        right = B[np.arange(columns.start, columns.stop)]
        for batch, (rows, left) in product(batches, lefts):
            if n_vectors == 1:  # A kernel can do this without writing its values out.
                sums = kernel.products(left, right, members[batch], coef[0, batch, rows])
            else:
                values = kernel.stack(left, right, members[batch])
                sums = (coef[:, batch, rows].swapaxes(0, 1) @ values).swapaxes(0, 1)
            out[:, batch, columns] += sums

    in_threads(fill, chunks(n_rows(B), width), 2 * height * n_rows(B))
    return out


def upper_tiles(n_rows: int, height: float, width: float) -> Iterator[tuple[slice, slice]]:
    """Yield the (rows, columns) of tiles that cover the upper triangle of a square matrix.

    A tile on the diagonal is a whole square, and its two slices are equal.
    """
    for rows in chunks(n_rows, height):
        yield rows, rows
        for columns in chunks(n_rows - rows.stop, width):
            yield rows, slice(rows.stop + columns.start, rows.stop + columns.stop)


def _tiles(rows: Array, columns: Array | None, height: int) -> list[tuple[slice, slice]]:
    """List the tiles that cover a block, each as a slice of `rows` and a slice of `columns`.

    A tile has at most `height` rows. If `columns` is None, the block is the symmetric one on
    `rows`, and only its upper triangle is covered. Tiles on the diagonal waste work by computing
    both their triangles, so a small symmetric block gets tiles of fewer rows.
    """
    if columns is not None:
        return list(product(chunks(len(rows), height), chunks(len(columns), _TILE_WIDTH)))
    return list(upper_tiles(len(rows), min(max(len(rows) / 4, height / 2), height), _TILE_WIDTH))


def _member_batches(n_members: int, tile_size: int) -> list[slice]:
    """Slice a bank's members into batches of about `_TILE_VALUES` values, to bound the memory.

    Each member has `tile_size` values in a tile. A batch may always have 16 members.
    """
    return chunks(n_members, max(_TILE_VALUES / max(tile_size, 1), 16))


def table_features(kernel: Kernel, rows: KernelRows) -> Array:
    """Return the numeric features that table kernels made of prepared rows, as (rows, features).

    Rows with the same level of a categorical column have equal values in its features, which is how
    `level_choices` finds such a column. Other kernels give no features, and a row that lacks the
    view has zeros.
    """
    if isinstance(kernel, MeanImputed):
        return np.where(
            rows.part(IS_ABSENT)[:, None], 0, table_features(kernel.kernel_, rows.part(INNER))
        )
    columns = [np.zeros((n_rows(rows), 0), np.float32)]
    if isinstance(kernel, Joined):
        for index, part in enumerate(kernel.parts_):
            if isinstance(rows.parts[index], Points | PreparedRows):
                columns.append(table_features(part.kernel, rows.part(index)))
    elif isinstance(rows, Points):
        columns.append(rows.dense)
        # A row's sparse features become one feature: the 24 bits of their hash that float32 holds.
        if rows.sparse is not None:
            columns.append((row_keys(rows.sparse) >> np.uint64(40)).astype(np.float32)[:, None])
    return np.hstack(columns)


# This many values of a stored row stay in the processor's cache while several vectors read them.
# On rows of many kernels, that saves 10% to 25% of a product.
_STRIP_VALUES = 1024


class StoredSource(Source):
    """Kernel values in a C-contiguous float64 stack (rows, rows, kernels), which is only read.

    That is the layout of precomputed input, so the user's stack needs no copy. A row is contiguous
    across all the kernels, so a product with a sparse vector streams through the support vectors'
    rows alone. The compiled loops are limited by memory bandwidth, which is higher for four streams
    than for one, so they read four rows at a time. That makes `norms` and `combine` 1.2 to 2 times
    as quick.

    `n_cached` is the cache memory in use, in float64 values, including any stack that this one was
    copied from. `features` are the `table_features` of the source that it was filled from.
    """

    def __init__(
        self, stack: Array, resources: Resources, n_cached: float = 0, features: Array | None = None
    ) -> None:
        self._stack, self.resources, self.n_cached = stack, resources, n_cached
        self.n_rows, _, self.n_kernels = stack.shape
        self.features = np.zeros((self.n_rows, 0)) if features is None else features

    @property
    def stack(self) -> Array:
        """A read-only view of the stack, so that numba compiles once for arrays and memory maps."""
        view = np.asarray(self._stack).view()
        view.flags.writeable = False
        return view

    def _row_chunks(self, n_rows: int, n_columns: int) -> list[slice]:
        """Slice the rows into chunks of one compiled call each, and of a multiple of four rows.

        A few chunks let threads share the work, and Ctrl-C cannot stop a call, so none is long.
        """
        row_size = max(n_columns * self.n_kernels, 1)
        n_values = max(n_rows * row_size / N_SHARES, LIMITS.values_per_product / 2)
        return chunks(n_rows, 4 * math.ceil(min(n_values, LIMITS.values_per_call) / row_size / 4))

    def block(self, kernels: Array, rows: Array, columns: Array) -> Array:
        """Copy K_m[rows, columns] out of the stack, with shape (kernels, rows, columns)."""
        out = np.empty((len(kernels), len(rows), len(columns)))
        _gather(self.stack.reshape(self.n_rows, -1), kernels, rows, columns * self.n_kernels, out)
        return out

    def diagonals(self, kernels: Array, rows: Array) -> Array:
        return self._stack[rows, rows].T[kernels]

    def table_features(self, rows: Array) -> Array:
        return self.features[rows]

    def products(self, kernels: Array, rows: Array, coef: Array, columns: Array) -> Array:
        """Return coef @ K_m[rows, columns], with shape (len(coef), kernels, columns).

        The loops compute this for every kernel in the stack, and `kernels` are selected at the end.
        """
        # Whole rows of the stack are read unless few columns are wanted. Looking one column up
        # costs as much as reading about 8 values, and for a tenth of the columns such lookups are 2
        # to 5 times as quick as whole rows.
        by_entry = len(columns) * (self.n_kernels + 8) < 0.7 * self.n_rows * self.n_kernels
        by_entry = by_entry and self._stack.size >= LIMITS.small_stack
        stack, width = self.stack, len(columns) if by_entry else self.n_rows

        def share(chunk: slice) -> Array:
            out = np.zeros((len(coef), width, self.n_kernels))
            height = len(rows[chunk])
            # `_add_rows` needs a multiple of four rows, so the last is repeated with a factor of 0.
            factors = np.zeros((len(coef), height + -height % 4))
            factors[:, :height] = coef[:, chunk]
            if by_entry:
                _add_entries(stack, rows[chunk], factors, columns, out)
            elif height:
                flat = stack.reshape(self.n_rows, -1)
                padded = rows[chunk].take(np.arange(factors.shape[1]), mode="clip")
                strip = _STRIP_VALUES if len(coef) > 1 else flat.shape[1]
                _add_rows(flat, padded, factors, strip, out.reshape(len(coef), -1))
            return out

        pieces = self._row_chunks(len(rows), width) or [slice(0)]
        out = sum_in_threads(share, pieces, len(rows) * width * self.n_kernels / 8)
        out = out if by_entry else out.take(columns, axis=1)
        return out.transpose(0, 2, 1).take(kernels, axis=1)

    def norms(self, kernels: Array, rows: Array, coef: Array) -> Array:
        """Return coef @ K_m[rows, rows] @ coef. A large stack is read in one triangle only."""
        if self._stack.size < LIMITS.small_stack:
            return super().norms(kernels, rows, coef)

        def share(chunk: slice) -> Array:
            return _norms(self.stack, rows, coef, chunk.start, chunk.stop)

        work = len(rows) ** 2 * self.n_kernels / 16
        shares = in_threads(share, self._row_chunks(len(rows), len(rows)), work)
        return sum(shares, np.zeros(self.n_kernels))[kernels]

    def combine(self, kernels: Array, weights: Array, rows: Array, columns: Array | None) -> Array:
        """Return sum_m weights[m] K_m[rows, columns], read from the stack in threads.

        If `columns` is None they are the `rows`, and the upper triangle is read and then mirrored.
        """
        others = rows if columns is None else columns
        out = np.empty((len(rows), len(others)))

        def fill(chunk: slice) -> None:
            skip = chunk.start if columns is None else -1
            _combine(self.stack, kernels, weights, rows[chunk], others, skip, out[chunk])

        work = out.size * (2 + self.n_kernels) / 16
        in_threads(fill, self._row_chunks(len(rows), len(others)), work)
        if columns is None:
            mirror(out)
        return out

    def products_of_each(self, kernels: Array, rows: Array, starts: Array, coef: Array) -> Array:
        out = np.zeros((len(rows), self.n_kernels))
        _products_of_each(self.stack, rows, starts, coef, out)
        return out.T[kernels]

    def combine_each(self, kernels: Array, weights: Array, rows: Array, starts: Array) -> Array:
        out = np.empty((np.diff(starts) ** 2).sum())
        _combine_each(self.stack, kernels, weights, rows, starts, out)
        return out

    def to_stack(self, kernels: Array, rows: Array) -> Array | None:
        """Copy these kernels and rows to a new stack. Return None for over 1/3 of the kernels."""
        # The kernels are interleaved in memory, so a few of them are quicker to read from a copy.
        # That saves a sixth of the time of a fit of 600 kernels.
        if 3 * len(kernels) > self.n_kernels:
            return None
        out = np.empty((len(rows), len(rows), len(kernels)))

        def fill(chunk: slice) -> None:
            _compact(self.stack, kernels, rows, chunk.start, chunk.stop, out)

        in_threads(fill, self._row_chunks(len(rows), len(rows)), out.size)
        return out


@compiled
def _gather(flat: Array, kernels: Array, rows: Array, starts: Array, out: Array) -> None:
    """Set out[k, i, j] = flat[rows[i], starts[j] + kernels[k]], where `flat` is the stack."""
    for i in range(len(rows)):
        for k in range(len(kernels)):
            row, target = flat[rows[i], kernels[k] :], out[k, i]
            for j in range(len(starts)):
                target[j] = row[np.uint64(starts[j])]


@compiled
def _interleave(values: Array, top: int, side: int, first: int, stack: Array) -> None:
    """Copy a tile of shape (kernels, rows, columns) to stack[top:, side:, first:], and mirror it.

    A tile on the diagonal is not mirrored, so that a check can still see any asymmetry.
    """
    n_kernels, height, width = values.shape
    flat, step = stack.reshape(len(stack), -1), np.uint64(stack.shape[2])
    for i in range(height):
        row = flat[top + i, side * stack.shape[2] + first :]
        for m in range(n_kernels):
            source, target = values[m, i], row[m:]
            for j in range(width):
                target[np.uint64(j) * step] = source[j]
    for j in range(width if top != side else 0):
        column = flat[side + j, top * stack.shape[2] + first :]
        for i in range(height):
            entry, target = stack[top + i, side + j, first:], column[i * stack.shape[2] :]
            for m in range(n_kernels):
                target[m] = entry[m]


@compiled
def _add_rows(flat: Array, rows: Array, coef: Array, strip: int, out: Array) -> None:
    """Add coef @ flat[rows] to `out`, which has shape (vectors, flat.shape[1]).

    `flat` is the stack of kernel values, reshaped to (rows, rows * kernels). The loop is unrolled
    over four rows, so the caller pads `rows` to a multiple of four, and pads `coef`, of shape
    (vectors, rows), with zeros. It takes `strip` columns at a time, so that they stay in the
    processor's cache while all the vectors read them.
    """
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
    """Add sum_i coef[v, i] * stack[rows[i], columns[j], m] to out[v, j, m].

    This is the product of each vector v with each stored kernel m, for when few columns are wanted.
    """
    for v in range(len(coef)):
        for i in range(len(rows)):
            row, factor = stack[rows[i]], coef[v, i]
            for j in range(len(columns)):
                entry, target = row[columns[j]], out[v, j]
                for k in range(len(target)):
                    target[k] += factor * entry[k]


@helper
def _band(first: int, stop: int) -> tuple[int, int, int, int]:
    """Return the four positions from `first` on, for the loops that are unrolled over four rows.

    Where fewer than four are left before `stop`, the last one is repeated.
    """
    second = first + (first + 1 < stop)
    third = second + (second + 1 < stop)
    return first, second, third, third + (third + 1 < stop)


@compiled
def _norms(stack: Array, rows: Array, coef: Array, start: int, stop: int) -> Array:
    """Return a partial sum of coef' K_m[rows, rows] coef, for each kernel m of the `stack`.

    `stack` has shape (all rows, all rows, kernels). The sum covers the rows `start:stop` of the
    upper triangle and their mirror image, so the results for consecutive ranges add up to the whole
    quadratic form. The loop is unrolled over four rows.
    """
    out = np.zeros(stack.shape[2])
    for i in range(start, stop, 4):
        a, b, c, d = _band(i, stop)
        r0, r1, r2, r3 = stack[rows[a]], stack[rows[b]], stack[rows[c]], stack[rows[d]]
        # A row that `_band` has repeated must count only once.
        c0, c1, c2, c3 = coef[a], coef[b] * (b > a), coef[c] * (c > b), coef[d] * (d > c)
        for j in range(i, len(rows)):
            # The 4 x 4 block on the diagonal is read whole. Later columns count twice, by symmetry.
            factor, column = coef[j] * (1.0 if j <= d else 2.0), rows[j]
            e0, e1, e2, e3 = r0[column], r1[column], r2[column], r3[column]
            for k in range(len(out)):
                out[k] += factor * (c0 * e0[k] + c1 * e1[k] + c2 * e2[k] + c3 * e3[k])
    return out


@compiled
def _combine(
    stack: Array, kernels: Array, weights: Array, rows: Array, columns: Array, skip: int, out: Array
) -> None:
    """Write sum_k weights[k] * stack[rows[i], columns[j], kernels[k]] to out[i, j].

    The loop is unrolled over four rows. With a negative `skip`, all of `out` is written. Otherwise
    `out` is a band of the symmetric matrix on `columns` that starts at its row `skip`, and entries
    below that matrix's diagonal may be left unwritten.
    """
    flat, n_stacked = stack.reshape(len(stack), -1), stack.shape[2]
    for i in range(0, len(rows), 4):
        a, b, c, d = _band(i, len(rows))
        r0, r1, r2, r3 = flat[rows[a]], flat[rows[b]], flat[rows[c]], flat[rows[d]]
        for j in range(0 if skip < 0 else skip + i, len(columns)):
            # An unsigned index spares numba its check for negative ones.
            base, t0, t1, t2, t3 = np.uint64(columns[j] * n_stacked), 0.0, 0.0, 0.0, 0.0
            for k in range(len(kernels)):
                place, weight = base + np.uint64(kernels[k]), weights[k]
                t0 += weight * r0[place]
                t1 += weight * r1[place]
                t2 += weight * r2[place]
                t3 += weight * r3[place]
            out[a, j], out[b, j], out[c, j], out[d, j] = t0, t1, t2, t3


@compiled
def _compact(stack: Array, kernels: Array, rows: Array, start: int, stop: int, out: Array) -> None:
    """Set out[i, j, k] = stack[rows[i], rows[j], kernels[k]], to make a smaller stack of kernels.

    The kernels are symmetric, so only the upper triangle is read. One call handles
    start <= i < stop and j >= i, and writes both out[i, j] and out[j, i]. The loop is unrolled over
    four values of i, which saves about 5% of a fit of 600 kernels.
    """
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
    """Add K_m[S, S] @ coef[S] to `out`, of shape (len(rows), all kernels), for each set S.

    Set k is at `starts[k]:starts[k + 1]` in `rows`, `coef` and `out`. Where a set has consecutive
    rows of the stack, their values lie together in memory, and are read as one vector.
    """
    flat, target, width = stack.reshape(len(stack), -1), out.reshape(-1), stack.shape[2]
    for k in range(len(starts) - 1):
        first = starts[k]
        while first < starts[k + 1]:
            last = first + 1
            while last < starts[k + 1] and rows[last] == rows[last - 1] + 1:
                last += 1
            sums = target[first * width : last * width]
            for i in range(starts[k], starts[k + 1]):
                if coef[i] != 0:
                    factor, values = coef[i], flat[rows[i], rows[first] * width :]
                    for j in range(len(sums)):
                        sums[j] += factor * values[j]
            first = last


@compiled
def _combine_each(
    stack: Array, kernels: Array, weights: Array, rows: Array, starts: Array, out: Array
) -> None:
    """Write sum_k weights[k] K[S, S, kernels[k]] to `out` for each set S, flat and end to end.

    Set s is `rows[starts[s]:starts[s + 1]]`.
    """
    corner = 0
    for k in range(len(starts) - 1):
        set_rows = rows[starts[k] : starts[k + 1]]
        block = out[corner : corner + len(set_rows) ** 2].reshape(len(set_rows), len(set_rows))
        _combine(stack, kernels, weights, set_rows, set_rows, np.intp(0), block)
        for i in range(len(set_rows)):
            for j in range(i):
                block[i, j] = block[j, i]
        corner += block.size
