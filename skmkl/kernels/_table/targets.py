"""The rows that relevances are learned on: distinct, in a canonical order, with numeric targets."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._data.columns import null_cells
from ..._data.hashing import row_keys, scramble
from ..._data.tables import unmasked
from ..._utils.arrays import Array, chunks
from .coding import CodedRows
from .features import distribution, quantiles

MAX_ROWS = 16_000
_MAX_CLASSES = 128
# A target is wild if it lies this many times the range of the central 98% beyond that range.
_WILD = 3.0
_COMMON = 0.15
# Heavy rows are not treated as free of noise, nor light ones as nothing but noise.
_PRECISIONS = (1e-4, 4.0)


@dataclass(frozen=True, eq=False)
class Examples:
    """`targets` are centred, with a mean variance of 1, and `n_free` of them are independent.

    A row's noise is inversely proportional to its entry in `precisions`.
    """

    rows: CodedRows
    targets: Array
    precisions: Array
    n_free: int
    are_classes: bool

    def take(self, rows: Array) -> "Examples":
        return Examples(
            self.rows[rows],
            self.targets[rows],
            self.precisions[rows],
            self.n_free,
            self.are_classes,
        )


def check_targets(y: Any, n_rows: int) -> Array:
    """A matrix of float targets, or a vector of labels."""
    y = np.asarray(unmasked(y))
    if y.ndim not in (1, 2) or len(y) != n_rows or y.size == 0:
        raise ValueError(f"y has shape {y.shape}, and X has {n_rows} rows. Give a target for each.")
    if null_cells(y).any() or (y.dtype.kind == "f" and np.isinf(y).any()):
        raise ValueError("y contains NaN, None or infinity. Drop the rows that have no target.")
    if y.dtype.kind == "f":
        return y.reshape(n_rows, -1).astype(np.float64)
    if y.size != n_rows:
        raise ValueError(
            f"y has shape {y.shape} and dtype {y.dtype}, but class labels must be one column. "
            "For several targets, pass floats."
        )
    try:
        return np.unique(y.ravel(), return_inverse=True)[1]
    except TypeError as error:
        raise ValueError("y mixes labels of several types. Convert it with astype(str).") from error


def without_wild_values(y: Array, weights: Array) -> Array:
    """One column of targets, with each wild value moved to the nearer end of the bulk."""
    order = np.argsort(weights, kind="stable")
    values, masses = distribution(y[order], weights[order])
    if len(values) < 3:
        return y
    # However few the rows are, an extreme value vouches for itself only if it is common.
    is_common = masses[[0, -1]] >= _COMMON * masses.sum()
    least, greatest = np.where(is_common, values[[0, -1]], values[[1, -2]])
    low, high = np.clip(quantiles(values, masses, [0.01, 0.99]), least, greatest)
    if low == high:
        low, high = least, greatest
    if low == high:
        return y
    with np.errstate(over="ignore"):
        margin = _WILD * (high - low)
        is_wild = (y < low - margin) | (y > high + margin)
    return np.where(is_wild, np.clip(y, low, high), y)


def _keys(rows: CodedRows) -> Array:
    keys = np.zeros(len(rows), dtype=np.uint64)
    if rows.dense.size:
        for part in chunks(len(rows), 2**20 / rows.dense.shape[1]):
            keys[part] = row_keys(rows.dense[part])
    if rows.sparse is not None:
        for part in chunks(len(rows), 2**14):
            keys[part] += scramble(row_keys(rows.sparse[part]))
    return keys


def _starts(*columns: Array) -> Array:
    """Where each run of equal rows begins."""
    changes = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return np.flatnonzero(np.r_[True, changes])


def _class_targets(labels: Array, weights: Array) -> Array:
    """Indicators of the commonest classes. A rare class counts for more than its share."""
    shares = np.bincount(labels, weights) / weights.sum()
    classes = np.argsort(-shares, kind="stable")[: min(np.count_nonzero(shares), _MAX_CLASSES)]
    classes = classes[:1] if len(classes) == 2 else classes
    return (labels[:, None] == classes) / shares[classes] ** 0.25


def _number_targets(y: Array, weights: Array) -> Array:
    """Each target that varies, in units of its own standard deviation."""
    y = np.column_stack([without_wild_values(column, weights) for column in y.T])
    y = y[:, y.max(axis=0) > y.min(axis=0)]
    y = y / np.abs(y).max(axis=0)  # so that squares neither overflow nor vanish
    shares = weights / weights.sum()
    y = y - shares @ y
    return y / np.sqrt(shares @ y**2)


def examples(rows: CodedRows, y: Array, weights: Array) -> Examples | None:
    """At most MAX_ROWS distinct rows, each with its mean target. None if those are all equal.

    The rows are sorted by a hash of their features, so the first ones are a random sample.
    """
    keys = _keys(rows)
    distinct = np.unique(keys)
    chosen = np.flatnonzero(keys <= distinct[:MAX_ROWS][-1])
    columns = y[chosen].reshape(len(chosen), -1).T
    order = np.lexsort((weights[chosen], *columns, keys[chosen]))
    chosen = chosen[order]
    # Weights and repeats become the same numbers here, before anything is rounded.
    starts = _starts(keys[chosen], *columns[:, order])
    weights = np.add.reduceat(weights[chosen], starts)
    chosen = chosen[starts]

    is_class = y.ndim == 1
    targets = (_class_targets if is_class else _number_targets)(y[chosen], weights)
    starts = _starts(keys[chosen])
    totals = np.add.reduceat(weights, starts)
    means = np.add.reduceat(targets * weights[:, None], starts) / totals[:, None]
    means -= means.mean(axis=0)
    if not means.size or (variance := np.mean(means**2)) < 1e-20:
        return None
    n_free = max(means.shape[1] - is_class, 1)
    precisions = np.clip(totals / np.median(totals), *_PRECISIONS)
    return Examples(rows[chosen[starts]], means / np.sqrt(variance), precisions, n_free, is_class)
