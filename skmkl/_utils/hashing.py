"""64-bit fingerprints of rows: the same for equal values, whatever holds them."""

import hashlib
import pickle
from typing import Any

import numpy as np
from scipy import sparse

from .arrays import Array, chunks
from .tables import as_2d, as_floats, as_objects, column_kinds, take_columns


def scramble(keys: Array) -> Array:
    """A bijection of uint64 in which each bit of the result depends on all the input's."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(multiplier)
    return keys ^ (keys >> np.uint64(31))


def _cell_keys(bits: Array, columns: Array) -> Array:
    """Zero cells have key 0, so that sparse and dense rows add up alike."""
    salt = scramble(columns.astype(np.uint64) + np.uint64(1)) | np.uint64(1)
    return scramble(scramble(bits) * salt)


def _float_bits(values: Array) -> Array:
    return np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)  # one NaN, one zero


def _object_bits(value: Any) -> int:
    if isinstance(value, float | int | np.number) and float(value) == value:
        return int(np.float64(value + 0.0).view(np.uint64))
    try:
        data = value.encode() if isinstance(value, str) else pickle.dumps(value, protocol=4)
    except Exception:  # an object that cannot be pickled equals only itself
        data = str(id(value)).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def _object_keys(values: Array, column: int) -> Array:
    bits = np.fromiter(map(_object_bits, values), dtype=np.uint64, count=len(values))
    return _cell_keys(bits, np.array([column]))


def row_keys(X: Any) -> Array:
    """One uint64 for each row of a table, a matrix or a list of objects."""
    if isinstance(X, list):
        return _object_keys(as_objects(X), 0)
    X = as_2d(X)
    keys = np.zeros(X.shape[0], dtype=np.uint64)
    numeric = np.flatnonzero(column_kinds(X) == "n")
    others = np.setdiff1d(np.arange(X.shape[1]), numeric)
    if len(numeric):
        values = as_floats(take_columns(X, tuple(numeric)) if len(others) else X)
        if sparse.issparse(values):
            rows = np.repeat(np.arange(len(keys)), np.diff(values.indptr))
            np.add.at(keys, rows, _cell_keys(_float_bits(values.data), values.indices))
        else:
            for part in chunks(len(keys), 2**15 / len(numeric)):
                keys[part] = _cell_keys(_float_bits(values[part]), numeric).sum(axis=1)
            # Integer IDs this large are not told apart as floats.
            huge = (values.max(axis=0) >= 2.0**53) | (values.min(axis=0) <= -(2.0**53))
            others = np.union1d(others, numeric[huge])
    for column in others.tolist():
        keys += _object_keys(as_objects(take_columns(X, column)), column)
    return keys
