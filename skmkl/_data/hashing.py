"""A small sketch of the labelled training rows, by which held-out rows are told from them.

64-bit fingerprints of rows: the same for equal values, whatever holds them.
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
from .containers import as_2d, is_distributed, n_rows, take_columns, take_rows
from .distributed import DaskBlocks
from .table import as_floats, as_objects, column_kinds, has_numeric_dtype, read_column, read_columns

# From here up, integer IDs are not told apart as floats.
_EXACT_INTEGERS = 2**53
# A container may hold itself, so deeper ones are left to pickle.
_MAX_DEPTH = 3
_MAX_LEVELS = 2**16


def scramble(keys: Array) -> Array:
    """A bijection of uint64 in which each bit of the result depends on all the input's."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(multiplier)
    return keys ^ (keys >> np.uint64(31))


def _cell_keys(bits: Array, columns: Array) -> Array:
    """Zero cells have key 0, so that sparse and dense rows add up alike."""
    salt = scramble(columns.astype(np.uint64) + np.uint64(1)) | np.uint64(1)
    return scramble(scramble(bits) * salt)


def float_bits(values: Array) -> Array:
    return np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)  # one NaN, one zero


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def _container_bytes(value: Any, depth: int) -> bytes | None:
    """A container by its items' values. A pickle would also record which of them are one object."""
    if type(value) in (list, tuple) or (type(value) is np.ndarray and value.ndim == 1):
        return b"[" + _all_bits(value, depth).tobytes()
    if type(value) is dict:
        return b":" + _all_bits(value.items(), depth).tobytes()
    if type(value) in (set, frozenset):
        return b"{" + np.sort(_all_bits(value, depth)).tobytes()
    return None


def _object_bits(value: Any, depth: int) -> int:
    if isinstance(value, str):
        return _digest(value.encode(errors="surrogatepass"))
    if value is None:
        value = np.nan  # a gap, however it is written
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < _EXACT_INTEGERS):
        return int.from_bytes(
            struct.pack("<d", value + 0.0 if value == value else np.nan), "little"
        )
    if depth < _MAX_DEPTH and (data := _container_bytes(value, depth + 1)):
        return _digest(data)
    try:
        return _digest(pickle.dumps(value, protocol=4))
    except Exception:  # an object that cannot be pickled equals only itself
        return _digest(b"@%d" % id(value))


def _all_bits(values: Any, depth: int = 0) -> Array:
    if isinstance(values, np.ndarray) and values.dtype.kind == "f":
        return float_bits(values.astype(np.float64))
    of_text = lru_cache(_MAX_LEVELS)(partial(_object_bits, depth=depth))  # levels repeat
    bits = (
        of_text(value) if type(value) is str else _object_bits(value, depth) for value in values
    )
    return np.fromiter(bits, dtype=np.uint64, count=len(values))


def _object_keys(values: Array, column: int) -> Array:
    return _cell_keys(_all_bits(values), np.array([column]))


def _cells(X: Any, position: int, kind: str) -> Array:
    """Times and durations go by their seconds: Python's objects for them have no nanoseconds."""
    if kind in ("time", "duration") and not (column := read_column(X, position)).zones:
        return column.values
    return as_objects(take_columns(X, position))


def row_keys(X: Any, step: float = 0.0) -> Array:
    """One uint64 for each row of a table, a matrix or a list of objects.

    With a `step`, numeric columns are first rounded to its multiples.
    """
    if isinstance(X, list):
        return _object_keys(as_objects(X), 0)

    def bits(values: Array) -> Array:
        with np.errstate(over="ignore"):
            return float_bits(np.round(values / step) if step else values)

    X = as_2d(X)
    keys = np.zeros(X.shape[0], dtype=np.uint64)
    kinds = column_kinds(X)
    is_numeric = kinds == "number"
    numeric, others = np.flatnonzero(is_numeric), np.flatnonzero(~is_numeric)
    if len(numeric):
        values = as_floats(take_columns(X, tuple(numeric.tolist())) if len(others) else X)
        if sparse.issparse(values):
            rows = np.repeat(np.arange(len(keys)), np.diff(values.indptr))
            np.add.at(keys, rows, _cell_keys(bits(values.data), numeric[values.indices]))
        else:
            for part in chunks(len(keys), 2**15 / len(numeric)):
                keys[part] = _cell_keys(bits(values[part]), numeric).sum(axis=1)
            sizes = np.fmax(np.fmax.reduce(values), -np.fmin.reduce(values))
            for j in np.flatnonzero(sizes >= _EXACT_INTEGERS):
                rows, column = np.flatnonzero(abs(values[:, j]) >= _EXACT_INTEGERS), int(numeric[j])
                cells = as_objects(take_rows(take_columns(X, column), rows))
                keys[rows] += _object_keys(cells, column)
    for column in others.tolist():
        keys += _object_keys(_cells(X, column, kinds[column]), column)
    return keys


def cell_keys(X: Any) -> Array:
    """One uint64 for each cell of a table or a matrix. Within a column, equal cells share it."""
    if has_numeric_dtype(X).all():
        values = as_floats(X)
        return float_bits(values.toarray() if sparse.issparse(values) else values)
    return np.column_stack([_all_bits(column.values) for column in read_columns(X)])


def mixed_seed(seed: int, keys: Array, *values: Array) -> int:
    """Mix a hash of some rows into a seed. The result has 32 bits, and ignores the rows' order.

    A fixed seed draws the same positions from every sample, and in sorted rows those are not a
    random choice. The mixed seed differs between samples, and is the same for the same rows.
    `keys` are the `row_keys`, and each of the `values` has a further number for every row.
    """
    for column in values:
        keys = scramble(keys) + row_keys(column)
    total = int(scramble(keys).sum())
    return _digest(b"%d %d" % (seed, total)) % 2**32


_SKETCH_SIZE = 512
# At most this share of honest splits is mistaken for an overlap; none, if no row repeats.
_FALSE_ALARMS = 1e-3
# So many of the first rows are kept as one number each, to recognise them after an inexact step.
_N_LEADING = 128
# Their squared distance from the given rows is below this share of that between two rows. It is
# 0.4 to 1 for other rows, and about 0.002 after a randomized PCA of noise.
_NEAR = 0.05


def _identifying(X: Any) -> Any:
    """A few entries identify a row of a precomputed stack."""
    if getattr(X, "ndim", 2) != 3:
        return X
    return X[:, evenly_spaced(X.shape[1], 8)[:, None], evenly_spaced(X.shape[2], 4)].reshape(
        len(X), -1
    )


def _numbers(X: Any, rows: Array) -> Any:
    """The numeric columns of some rows as a matrix, or None if there are none in this process."""
    if isinstance(X, list) or is_distributed(X):
        return None
    numeric = tuple(np.flatnonzero(column_kinds(X) == "number").tolist())
    if not numeric:
        return None
    some = take_rows(X, rows)
    return as_floats(some if len(numeric) == X.shape[1] else take_columns(some, numeric))


def _projected(X: Any, count: int) -> Array | None:
    """Each of the first rows as one number, which is a fixed mixture of its columns."""
    some = _numbers(X, np.arange(count))
    if some is None:
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        return np.nan_to_num(some @ np.cos(np.arange(some.shape[1])), posinf=0, neginf=0)


def resolution(X: Any) -> float:
    """A step far below the differences between rows, and far above rounding errors.

    The same row need not come back bit for bit: `transform` rounds unlike `fit_transform`.
    """
    some = None if is_distributed(X) else _numbers(X, evenly_spaced(n_rows(X), 16))
    if some is None:
        return 0.0
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(some.data if sparse.issparse(some) else np.diff(some, axis=0))
    gaps = np.sort(gaps[(gaps > 0) & (gaps < np.inf)])
    return float(gaps[3 * len(gaps) // 4]) * 2.0**-26 if len(gaps) else 0.0


def _keys(X: Any, codes: Array, step: float) -> Array:
    if is_distributed(X):
        keys = DaskBlocks(X, partial(row_keys, step=step)).map(np.asarray, np.arange(len(codes)))
    else:
        keys = row_keys(X, step)
    return scramble(keys + codes.astype(np.uint64))


def _checksum(codes: Array) -> int:
    return zlib.crc32(codes.astype("<i8").tobytes())


def _all_among(size: int, total: int, copies: Array) -> Array:
    """The chance that given rows all fall in a random part of `size` out of `total`."""
    rest = np.maximum(size - copies, 0)
    logs = gammaln(size + 1) - gammaln(rest + 1) - gammaln(total + 1) + gammaln(total - copies + 1)
    return np.where(copies <= size, np.exp(logs), 0.0)


@stored("row_sketch")
@dataclass(frozen=True, eq=False)
class RowSketch:
    """The smallest hashes of the rows, which are a random sample of them, and their counts."""

    smallest: Array
    counts: Array
    checksum: int
    step: float
    label_checksum: int | None
    leading: Array | None  # the first rows, `_projected`
    leading_checksum: int | None  # of their labels

    @classmethod
    def of(cls, X: Any, codes: Array) -> "RowSketch":
        X = _identifying(X)
        step = resolution(X)
        keys = _keys(X, codes, step)
        distinct, counts = np.unique(keys, return_counts=True)
        counts = counts[:_SKETCH_SIZE].astype(np.min_scalar_type(counts.max()))
        return cls(
            smallest=distinct[:_SKETCH_SIZE].copy(),
            counts=counts,
            checksum=int(keys.sum()),
            step=step,
            label_checksum=_checksum(codes),
            leading=_projected(X, min(len(codes), _N_LEADING)),
            leading_checksum=_checksum(codes[:_N_LEADING]),
        )

    def has_labels(self, codes: Array) -> bool:
        """Whether these are the rows' labels, in their order."""
        return _checksum(codes) == self.label_checksum

    def resembles(self, X: Any, codes: Array) -> bool:
        """Whether these rows begin with nearly the same values, and with the same labels.

        The `transform` of a randomized PCA or of NMF only comes near to its `fit_transform`.
        """
        if self.leading is None:
            return False
        codes = codes[: len(self.leading)]
        if len(codes) < len(self.leading) or _checksum(codes) != self.leading_checksum:
            return False
        given = _projected(_identifying(X), len(codes))
        if given is None:
            return False
        # Neighbours within a class set the scale, since other rows may be sorted in the same way.
        order = np.argsort(codes, kind="stable")
        steps = np.diff(self.leading[order])[codes[order][1:] == codes[order][:-1]]
        return bool(len(steps) and np.mean((given - self.leading) ** 2) < _NEAR * np.mean(steps**2))

    def share_seen(self, X: Any, codes: Array) -> float:
        """The share of these rows that are among the sketched ones; of many rows, an estimate."""
        keys = self._comparable(_keys(_identifying(X), codes, self.step))
        return float(np.isin(keys, self.smallest).mean()) if len(keys) else 0.0

    def _comparable(self, keys: Array) -> Array:
        """The keys that the sketch would hold if their rows were among its own."""
        return keys[keys <= self.smallest[-1]] if len(self.smallest) == _SKETCH_SIZE else keys

    def overlaps(self, X: Any, codes: Array) -> bool:
        """Whether these are the rows, or hold far more of them than chance would give.

        This is a permutation test. Pool the two sets: an honest split deals the copies of a
        repeated row at random, while a leak puts them on both sides every time.
        """
        keys = _keys(_identifying(X), codes, self.step)
        if int(keys.sum()) == self.checksum:
            return True
        keys = self._comparable(keys)
        n_shared = int(np.isin(self.smallest, keys).sum())
        if n_shared == 0:
            return False
        pooled = np.concatenate([keys, np.repeat(self.smallest, self.counts)])
        copies = np.unique(pooled, return_counts=True)[1]
        copies, sizes = copies[copies > 1], (len(keys), len(pooled) - len(keys))
        on_both_sides = 1 - sum(_all_among(size, len(pooled), copies) for size in sizes)
        chance = np.clip(np.mean(on_both_sides), 0, 1)
        return bool(bdtrc(n_shared - 1, len(copies), chance) < _FALSE_ALARMS)
