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
from .tables import is_distributed, n_rows, take_columns, take_rows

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
    return X[:, spread(X.shape[1], 8)[:, None], spread(X.shape[2], 4)].reshape(len(X), -1)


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
    some = None if is_distributed(X) else _numbers(X, spread(n_rows(X), 16))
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
