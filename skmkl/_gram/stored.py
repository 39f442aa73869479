"""Grams held in memory, in the layout of precomputed input: (rows, rows, kernels).

The caller's stack is therefore read where it lies. Its rows are contiguous across all kernels,
so a product with a sparse vector streams through the support vectors' rows alone. The loops
wait on memory, which serves four streams faster than one, so they read four rows at a time.
"""

import numpy as np

from .._utils.arrays import Array, chunks
from .._utils.compiled import compiled, helper
from .._utils.limits import LIMITS
from .._utils.resources import Resources
from .source import Source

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
