"""A 64-bit key for each row, and a sketch of the training rows that is made of those keys.

Equal rows have equal keys, whichever library holds them. A fit merges the rows that share a key and
orders them by it, so that the model depends neither on the rows' order nor on their container.
Saved models hold keys in their `RowSketch`, so the keys' values must never change.
"""

import hashlib
import pickle
import struct
import zlib
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import bdtrc, gammaln

from .._persistence import stored
from .._utils.arrays import Array, chunks, evenly_spaced
from .containers import (
    Data,
    Matrix,
    Tabular,
    is_distributed,
    map_chunks,
    marked_columns,
    n_rows,
    take_rows,
)
from .table import Column, Table

# From here up, floats do not tell integer IDs apart.
_EXACT_INTEGERS = 2**53
# A container may hold itself, so those that are nested more deeply than this are left to pickle.
_MAX_NESTING = 3
# This many cells are hashed at a time, so that the temporary arrays stay in the processor's cache.
_CELLS_AT_ONCE = 2**15

# A sketch keeps this many keys.
_SKETCH_SIZE = 512
# At most this share of honest splits is mistaken for an overlap; none, if no row repeats.
_FALSE_ALARMS = 1e-3
# This many of the first rows are kept as one number each, to recognise them after an inexact step.
_N_LEADING = 128
# Rows are recognised if their squared distance from those is below this share of that between two
# rows. The share is 0.4 to 1 for other rows, and about 0.002 after a randomized PCA of noise.
_NEAR = 0.05


def row_keys(X: Data | Table, step: float = 0.0) -> Array:
    """Return one uint64 for each row: the sum of a key for each of its cells.

    With a `step`, numeric columns are first rounded to its multiples.
    """
    if is_distributed(X):
        return map_chunks(partial(row_keys, step=step), X)
    if isinstance(X, list):
        return _salted(_hash_objects(X), 0)
    table = Table.of(X)
    keys = np.zeros(table.shape[0], dtype=np.uint64)
    is_number = table.is_number.copy()
    for position in np.flatnonzero(~is_number).tolist():
        column = table.column(position)
        if column.kind == "number":
            is_number[position] = True
        elif column.kind == "other" or column.zones:
            keys += _salted(_hash_objects(table.select(position).objects()), position)
        else:
            keys += _salted(_hash_column(column), position)
    return keys + _number_keys(table, is_number, step) if is_number.any() else keys


def _number_keys(table: Table, is_number: Array, step: float) -> Array:
    """Return what some columns of numbers add to each row's key."""

    def bits(values: Array) -> Array:
        with np.errstate(over="ignore"):
            return float_bits(np.round(values / step) if step else values)

    keys = np.zeros(table.shape[0], dtype=np.uint64)
    positions = np.flatnonzero(is_number)
    values = table.select(marked_columns(is_number)).floats()
    if isinstance(values, sparse.csr_array):
        cells = values.tocoo()
        np.add.at(keys, cells.row, _salted(bits(cells.data), positions[cells.col]))
        return keys
    for rows in chunks(len(keys), _CELLS_AT_ONCE / len(positions)):
        keys[rows] = _salted(bits(values[rows]), positions).sum(axis=1)
    # Large integers, such as IDs, are also hashed as objects, which keeps all their digits.
    sizes = np.fmax(np.fmax.reduce(values), -np.fmin.reduce(values))
    for large in np.flatnonzero(sizes >= _EXACT_INTEGERS):
        is_large = abs(values[:, large]) >= _EXACT_INTEGERS
        exact = table.select(int(positions[large])).objects()[is_large]
        keys[is_large] += _salted(_hash_objects(exact), positions[large])
    return keys


def cell_keys(X: Tabular) -> Array:
    """Return one uint64 for each cell. Within a column, equal cells share it."""
    table = Table(X)
    if table.is_number.all():
        return float_bits(table.numbers(np.arange(table.shape[1])))
    return np.column_stack(list(map(_hash_column, table.columns())))


def mixed_seed(seed: int, keys: Array, *vectors: Array) -> int:
    """Mix a hash of some rows into a seed. The result has 32 bits, and ignores the rows' order.

    A fixed seed draws the same positions from every sample, and in sorted rows those are not a
    random choice. The mixed seed differs between samples, and is the same for the same rows.
    `keys` are the `row_keys`, and each of the `vectors` has a further number for every row.
    """
    for vector in vectors:
        keys = scramble(keys) + row_keys(vector)
    return _digest(b"%d %d" % (seed, int(scramble(keys).sum()))) % 2**32


def scramble(keys: Array) -> Array:
    """Apply a bijection of uint64 in which each bit of the result depends on all the input's."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(multiplier)
    return keys ^ (keys >> np.uint64(31))


def float_bits(values: Array) -> Array:
    """Return the bits of float64 values as uint64, the same for every NaN and for both zeros."""
    return np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)


def _salted(bits: Array, positions: Array | int) -> Array:
    """Return the keys of cells, from their bits and their columns' positions.

    The key of a zero is 0, so that sparse and dense rows add up alike.
    """
    salts = scramble(np.array(positions, np.uint64, ndmin=1) + np.uint64(1)) | np.uint64(1)
    return scramble(scramble(bits) * salts)


def _hash_column(column: Column) -> Array:
    """Return 64 bits for each cell of a column. Each level is hashed only once."""
    if column.kind != "level":
        return _hash_objects(column.values)
    cells, positions = column.distinct
    return _hash_objects(cells)[positions]


def _hash_objects(items: Any, nesting: int = 0) -> Array:
    """Return 64 bits for each item of a collection. `nesting` counts the containers around it."""
    if isinstance(items, np.ndarray) and items.dtype.kind == "f":
        return float_bits(items.astype(np.float64))
    hash_text = lru_cache(2**16)(partial(_hash_object, nesting=nesting))  # tokens repeat
    bits = (hash_text(x) if type(x) is str else _hash_object(x, nesting) for x in items)
    return np.fromiter(bits, dtype=np.uint64, count=len(items))


def _hash_object(value: Any, nesting: int) -> int:
    """Return 64 bits for one object. A number has those of its float, and None those of NaN."""
    if isinstance(value, str):
        return _digest(value.encode(errors="surrogatepass"))
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if value is None or (isinstance(value, float) and value != value):
        value = np.nan
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < _EXACT_INTEGERS):
        return int.from_bytes(struct.pack("<d", value + 0.0), "little")
    # A container goes by its items' values. A pickle would also record which are the same object.
    if nesting < _MAX_NESTING:
        if type(value) in (list, tuple) or (type(value) is np.ndarray and value.ndim == 1):
            return _digest(b"[" + _hash_objects(value, nesting + 1).tobytes())
        if type(value) is dict:
            return _digest(b":" + _hash_objects(value.items(), nesting + 1).tobytes())
        if type(value) in (set, frozenset):
            return _digest(b"{" + np.sort(_hash_objects(value, nesting + 1)).tobytes())
    try:
        return _digest(pickle.dumps(value, protocol=4))
    except Exception:  # an object that cannot be pickled equals only itself
        return _digest(b"@%d" % id(value))


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


@stored("row_sketch")
@dataclass(frozen=True, eq=False)
class RowSketch:
    """A small summary of the labelled training rows, by which a model tells them from other rows.

    Each method takes rows, and their labels as integer `codes`. A row's key includes its label.
    """

    smallest: Array  # the smallest distinct keys, which are a random sample of the rows
    counts: Array  # how many rows have each of those
    checksum: int  # the sum of all the keys
    step: float  # the `rounding_step` of the keys
    label_checksum: int | None  # of the labels, in their order
    leading: Array | None  # one number for each of the first rows, if they have numeric columns
    leading_checksum: int | None  # of their labels

    @classmethod
    def of(cls, X: Data, codes: Array) -> "RowSketch":
        """Sketch some rows."""
        X = _thinned(X)
        step = rounding_step(X)
        keys = _labelled_keys(X, codes, step)
        distinct, counts = np.unique(keys, return_counts=True)
        return cls(
            smallest=distinct[:_SKETCH_SIZE].copy(),
            counts=counts[:_SKETCH_SIZE].astype(np.min_scalar_type(counts.max())),
            checksum=int(keys.sum()),
            step=step,
            label_checksum=_checksum(codes),
            leading=_projected(X, min(len(codes), _N_LEADING)),
            leading_checksum=_checksum(codes[:_N_LEADING]),
        )

    def has_labels(self, codes: Array) -> bool:
        """Tell whether these are the training rows' labels, in their order."""
        return _checksum(codes) == self.label_checksum

    def resembles(self, X: Data, codes: Array) -> bool:
        """Tell whether these rows begin with nearly the same values, and with the same labels.

        The `transform` of a randomized PCA or of NMF only comes near to its `fit_transform`.
        """
        if self.leading is None or _checksum(codes[: len(self.leading)]) != self.leading_checksum:
            return False
        given = _projected(_thinned(X), len(self.leading))
        # Neighbours within a class set the scale, since other rows may be sorted in the same way.
        order = np.argsort(codes[: len(self.leading)], kind="stable")
        steps = np.diff(self.leading[order])[np.diff(codes[order]) == 0]
        if given is None or not len(steps):
            return False
        return bool(np.mean((given - self.leading) ** 2) < _NEAR * np.mean(steps**2))

    def share_seen(self, X: Data, codes: Array) -> float:
        """Return the share of these rows that were trained on. For many rows it is an estimate."""
        keys = self._comparable(_labelled_keys(X, codes, self.step))
        return float(np.isin(keys, self.smallest).mean()) if len(keys) else 0.0

    def overlaps(self, X: Data, codes: Array) -> bool:
        """Tell whether these are the training rows, or hold far more of them than by chance.

        This is a permutation test. Pool the two sets: an honest split deals the copies of a
        repeated row at random, while a leak puts them on both sides every time.
        """
        keys = _labelled_keys(X, codes, self.step)
        if int(keys.sum()) == self.checksum:
            return True
        keys = self._comparable(keys)
        n_shared = int(np.isin(self.smallest, keys).sum())
        if n_shared == 0:
            return False
        pooled = np.concatenate([keys, np.repeat(self.smallest, self.counts)])
        copies = np.unique(pooled, return_counts=True)[1]
        copies = copies[copies > 1]
        sizes = len(keys), len(pooled) - len(keys)
        on_both_sides = 1 - sum(_all_on_one_side(size, len(pooled), copies) for size in sizes)
        chance = np.clip(np.mean(on_both_sides), 0, 1)
        return bool(bdtrc(n_shared - 1, len(copies), chance) < _FALSE_ALARMS)

    def _comparable(self, keys: Array) -> Array:
        """Return the keys that the sketch would hold, if their rows had been trained on."""
        return keys[keys <= self.smallest[-1]] if len(self.smallest) == _SKETCH_SIZE else keys


def rounding_step(X: Data) -> float:
    """Return a step far below the differences between rows, and far above rounding errors.

    The same row need not come back bit for bit: `transform` rounds unlike `fit_transform`.
    """
    values = _numbers(X, evenly_spaced(n_rows(X), 16))
    if values is None:
        return 0.0
    with np.errstate(invalid="ignore", over="ignore"):
        sizes = np.abs(values.data if sparse.issparse(values) else np.diff(values, axis=0))
    sizes = np.sort(sizes[(sizes > 0) & (sizes < np.inf)])
    # The upper quartile of the differences, at half the precision of a float.
    return float(sizes[3 * len(sizes) // 4]) * 2.0**-26 if len(sizes) else 0.0


def _thinned(X: Any) -> Data:
    """Reduce a precomputed stack to the few entries that identify each row."""
    if getattr(X, "ndim", 2) != 3:
        return X
    entries = X[:, evenly_spaced(X.shape[1], 8)[:, None], evenly_spaced(X.shape[2], 4)]
    return entries.reshape(len(X), -1)


def _labelled_keys(X: Data, codes: Array, step: float) -> Array:
    return scramble(row_keys(_thinned(X), step) + codes.astype(np.uint64))


def _numbers(X: Data, rows: Array) -> Matrix | None:
    """Return the numeric columns of some rows, or None if this process has none."""
    if isinstance(X, list) or is_distributed(X):
        return None
    table = Table(take_rows(X, rows))
    is_number = table.holds_numbers()
    return table.select(marked_columns(is_number)).floats() if is_number.any() else None


def _projected(X: Data, n_first: int) -> Array | None:
    """Return each of the first rows as one number, which is a fixed mixture of its columns."""
    values = _numbers(X, np.arange(n_first))
    if values is None:
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        return np.nan_to_num(values @ np.cos(np.arange(values.shape[1])), posinf=0, neginf=0)


def _checksum(codes: Array) -> int:
    return zlib.crc32(codes.astype("<i8").tobytes())


def _all_on_one_side(size: int, total: int, copies: Array) -> Array:
    """Return the chance that all the copies of a row are among `size` random rows of `total`."""
    rest = np.maximum(size - copies, 0)
    logs = gammaln(size + 1) - gammaln(rest + 1) - gammaln(total + 1) + gammaln(total - copies + 1)
    return np.where(copies <= size, np.exp(logs), 0.0)
