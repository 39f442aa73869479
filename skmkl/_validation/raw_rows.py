"""Copies among rows that are meant for any estimator, and that no kernel has read."""

from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse

from .._data.columns import object_array
from .._data.distributed import DaskBlocks
from .._data.hashing import row_keys, scramble
from .._data.numeric import as_floats
from .._data.tables import as_2d, as_table, is_distributed, take_rows
from .._gram.twins import merge
from .._utils.arrays import Array, chunks
from .draws import draws_among, first_copies, without_common_divisor

# The rows of two copies in a precomputed kernel differ by rounding. This share of the kernel's
# largest value is far above that, and far below the differences between distinct rows.
_GRAM_STEP = 1e-6
_CELLS_AT_ONCE = 2**22


def as_columns(X: Any) -> Any:
    """Give the rows as a table or a matrix. Texts and other objects make one column."""
    if isinstance(X, list | tuple):
        with suppress(ValueError, TypeError):
            if not isinstance(X[0], str):
                return as_table(X)
        return object_array(X)[:, None]
    if is_distributed(X):
        return X.reshape(X.shape[0], -1).rechunk({1: -1})
    return X.reshape(X.shape[0], -1) if len(getattr(X, "shape", ())) > 2 else as_2d(X)


def raw_keys(X: Any, pairwise: bool = False) -> Array:
    """Hash each row of an array of any shape, a table, a list, or `pairwise` kernels."""
    if is_distributed(X):
        return DaskBlocks(as_columns(X), raw_keys).map(np.asarray, np.arange(X.shape[0]))
    if pairwise:
        keys = np.zeros(X.shape[0], dtype=np.uint64)
        for gram in np.moveaxis(X, 2, 0) if X.ndim == 3 else [X]:
            values = as_floats(gram)
            size = np.nanmax(abs(values.data if sparse.issparse(values) else values), initial=0)
            keys = scramble(keys) + row_keys(values, _GRAM_STEP * size)
        return keys
    table = as_columns(X)
    if not isinstance(table, np.ndarray) or table.dtype.kind not in "biuf" or not table.size:
        return row_keys(table)
    parts = chunks(len(table), _CELLS_AT_ONCE / table.shape[1])  # each is copied as float64
    return np.concatenate([row_keys(table[part]) for part in parts])


def draw_labels(
    X: Any, y: Array, *, are_classes: bool = True, pairwise: bool = False, keys: Array | None = None
) -> Array:
    """Label each row with the position of the first row of its draw.

    Rows that are draws of their own get their own positions. `keys` are the `raw_keys`, if the
    caller has them.
    """
    keys = raw_keys(X, pairwise) if keys is None else keys
    codes = np.unique(y, return_inverse=True)[1]
    first, inverse = merge(keys, codes, np.ones(len(codes)), by_label=True)
    if len(first) == len(codes):
        return np.arange(len(codes))
    strata = codes[first] if are_classes else np.zeros(len(first), dtype=np.intp)
    copies = without_common_divisor(np.bincount(inverse), strata)

    def read(rows: Array) -> Any:
        return None if pairwise else as_columns(take_rows(X, first[rows]))

    draws = draws_among(copies, keys[first], codes[first], strata, read)
    # A row that is this much commoner than its class's others, such as a row of zeros, is a part of
    # the population. Counting it once would move an error rate by more than its margin.
    for stratum in np.unique(strata):
        typical = np.median(copies[strata == stratum])
        is_common = (strata == stratum) & (copies > typical * draws * np.sqrt(len(codes)))
        draws[is_common] = copies[is_common] // typical
    return first_copies(inverse, draws)
