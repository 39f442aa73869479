"""64-bit fingerprints of rows: the same for equal values, whatever holds them."""

import hashlib
import pickle
import struct
from functools import lru_cache, partial
from typing import Any

import numpy as np
from scipy import sparse

from .._utils.arrays import Array, chunks
from .columns import as_objects, column_kinds, has_numeric_dtype, read_column, read_columns
from .numeric import as_floats
from .tables import as_2d, take_columns, take_rows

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
