"""A small sketch of the labelled training rows, by which held-out rows are told from them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._gram.distributed import DaskBlocks
from .._utils.arrays import Array, spread
from .._utils.hashing import row_keys, scramble
from .._utils.tables import is_distributed

_SKETCH_SIZE = 512


def _keys(X: Any, codes: Array) -> Array:
    if is_distributed(X):
        keys = DaskBlocks(X, row_keys).map(np.asarray, np.arange(len(codes)))
    elif getattr(X, "ndim", 2) == 3:  # a few entries identify a row of a precomputed stack
        keys = row_keys(
            X[:, spread(X.shape[1], 8)[:, None], spread(X.shape[2], 4)].reshape(len(X), -1)
        )
    else:
        keys = row_keys(X)
    return scramble(keys + codes.astype(np.uint64))


@dataclass(frozen=True, eq=False)
class RowSketch:
    """The smallest hashes of the rows, which are a random sample of them."""

    smallest: Array
    checksum: int
    # The share of rows that have a twin. It estimates how often a fresh row equals a training row
    # by chance (Good and Turing).
    chance: float

    @classmethod
    def of(cls, X: Any, codes: Array) -> "RowSketch":
        keys = _keys(X, codes)
        distinct, counts = np.unique(keys, return_counts=True)
        return cls(
            distinct[:_SKETCH_SIZE], int(keys.sum()), float(counts[counts > 1].sum() / len(keys))
        )

    def overlaps(self, X: Any, codes: Array) -> bool:
        """Whether these are the rows, or hold far more of them than chance would give."""
        keys = _keys(X, codes)
        if int(keys.sum()) == self.checksum:
            return True
        keys = keys[keys <= self.smallest[-1]] if len(self.smallest) == _SKETCH_SIZE else keys
        seen, expected = np.isin(keys, self.smallest).sum(), (self.chance + 0.02) * len(keys)
        return bool(seen > expected + 4 * np.sqrt(expected * (1 - self.chance)))
