"""A small sketch of the labelled training rows, by which held-out rows are told from them."""

import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import bdtrc, gammaln

from .._persistence import stored
from .._utils.arrays import Array, spread
from .columns import column_kinds
from .distributed import DaskBlocks
from .hashing import row_keys, scramble
from .numeric import as_floats
from .tables import is_distributed, take_columns, take_rows

_SKETCH_SIZE = 512
# At most this share of honest splits is mistaken for an overlap; none, if no row repeats.
_FALSE_ALARMS = 1e-3


def _identifying(X: Any) -> Any:
    """A few entries identify a row of a precomputed stack."""
    if getattr(X, "ndim", 2) != 3:
        return X
    return X[:, spread(X.shape[1], 8)[:, None], spread(X.shape[2], 4)].reshape(len(X), -1)


def resolution(X: Any) -> float:
    """A step far below the differences between rows, and far above rounding errors.

    The same row need not come back bit for bit: `transform` rounds unlike `fit_transform`.
    """
    if isinstance(X, list) or is_distributed(X):
        return 0.0
    numeric = tuple(np.flatnonzero(column_kinds(X) == "number").tolist())
    if not numeric:
        return 0.0
    some = take_rows(X, spread(X.shape[0], 16))
    some = as_floats(some if len(numeric) == X.shape[1] else take_columns(some, numeric))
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
    label_checksum: int | None = None

    @classmethod
    def of(cls, X: Any, codes: Array) -> "RowSketch":
        X = _identifying(X)
        step = resolution(X)
        keys = _keys(X, codes, step)
        distinct, counts = np.unique(keys, return_counts=True)
        counts = counts[:_SKETCH_SIZE].astype(np.min_scalar_type(counts.max()))
        return cls(distinct[:_SKETCH_SIZE].copy(), counts, int(keys.sum()), step, _checksum(codes))

    def has_labels(self, codes: Array) -> bool:
        """Whether these are the rows' labels, in their order."""
        return _checksum(codes) == self.label_checksum

    def overlaps(self, X: Any, codes: Array) -> bool:
        """Whether these are the rows, or hold far more of them than chance would give.

        This is a permutation test. Pool the two sets: an honest split deals the copies of a
        repeated row at random, while a leak puts them on both sides every time.
        """
        keys = _keys(_identifying(X), codes, self.step)
        if int(keys.sum()) == self.checksum:
            return True
        keys = keys[keys <= self.smallest[-1]] if len(self.smallest) == _SKETCH_SIZE else keys
        n_shared = int(np.isin(self.smallest, keys).sum())
        if n_shared == 0:
            return False
        pooled = np.concatenate([keys, np.repeat(self.smallest, self.counts)])
        copies = np.unique(pooled, return_counts=True)[1]
        copies, sizes = copies[copies > 1], (len(keys), len(pooled) - len(keys))
        on_both_sides = 1 - sum(_all_among(size, len(pooled), copies) for size in sizes)
        chance = np.clip(np.mean(on_both_sides), 0, 1)
        return bool(bdtrc(n_shared - 1, len(copies), chance) < _FALSE_ALARMS)
