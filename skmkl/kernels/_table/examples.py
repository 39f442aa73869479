"""The rows that relevances are learned on: distinct, in a canonical order, with numeric targets."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._data.hashing import float_bits, row_keys, scramble
from ..._data.tables import unmasked
from ..._data.targets import checked_targets, label_codes
from ..._data.wild import without_wild_values
from ..._utils.arrays import Array, chunks, offsets
from .coding import CodedRows

# Neighbours are sought among more rows, so that they are about as close as a new row's will be.
MAX_ROWS, MAX_ROWS_FOR_NEIGHBOURS = 16_000, 64_000
_MAX_CLASSES = 128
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
    if y.dtype.kind == "f":
        return checked_targets(y.reshape(n_rows, -1), np.float64)
    if y.size != n_rows:
        raise ValueError(
            f"y has shape {y.shape} and dtype {y.dtype}, but class labels must be one column. "
            "For several targets, pass floats."
        )
    return label_codes(y.ravel())[1]


def _keys(rows: CodedRows) -> Array:
    keys = np.zeros(len(rows), dtype=np.uint64)
    if rows.dense.size:
        for part in chunks(len(rows), 2**20 / rows.dense.shape[1]):
            keys[part] = row_keys(rows.dense[part])
    if rows.sparse is not None:
        for part in chunks(len(rows), 2**14):
            keys[part] += scramble(row_keys(rows.sparse[part]))
    return keys


def _symmetric_order(rows: CodedRows) -> Array:
    """A random order of the rows that does not depend on the order of the dense columns."""
    keys = np.zeros(len(rows), dtype=np.uint64)
    for part in chunks(rows.dense.shape[1], 2**20 / len(rows)):
        cells = scramble(float_bits(rows.dense[:, part].astype(np.float64)))
        # A column's sum tells it from the others by its values, and not by its position.
        keys += scramble(cells ^ cells.sum(axis=0)).sum(axis=1)
    return np.argsort(keys, kind="stable")


def some_distinct_rows(rows: CodedRows, count: int) -> tuple[Array, Array]:
    """Draw at most `count` distinct rows, by their values alone.

    Return their positions and, for every row, which of them it equals, or -1 for none.
    """
    _, firsts, inverse = np.unique(_keys(rows), return_index=True, return_inverse=True)
    chosen = _symmetric_order(rows[firsts])[:count]
    places = np.full(len(firsts), -1)
    places[chosen] = np.arange(len(chosen))
    return firsts[chosen], places[inverse]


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
    y = y[:, y.max(axis=0) > y.min(axis=0)]
    y = y / np.abs(y).max(axis=0)  # so that squares neither overflow nor vanish
    shares = weights / weights.sum()
    y = y - shares @ y
    return y / np.sqrt(shares @ y**2)


def numeric_targets(y: Array, weights: Array) -> Array:
    """A matrix of comparable targets, from `check_targets`' labels or numbers."""
    return _class_targets(y, weights) if y.ndim == 1 else _number_targets(y, weights)


def tamed_targets(y: Array, weights: Array) -> Array:
    """Return `numeric_targets` with wild values moved in, so that no single row decides a test."""
    if y.ndim == 2:
        y = np.column_stack([without_wild_values(column, weights) for column in y.T])
    return numeric_targets(y, weights)


def examples(
    rows: CodedRows, y: Array, weights: Array, groups: Array | None = None, max_rows: int = MAX_ROWS
) -> Examples | None:
    """At most `max_rows` distinct rows, each with its mean target. None if those are all equal.

    The rows are sorted by a hash of their features, so the first ones are a random sample.
    """
    keys = _keys(rows)
    distinct = np.unique(keys)
    chosen = np.flatnonzero(keys <= distinct[:max_rows][-1])
    columns = y[chosen].reshape(len(chosen), -1).T
    order = np.lexsort((weights[chosen], *columns, keys[chosen]))
    chosen = chosen[order]
    # Weights and repeats become the same numbers here, before anything is rounded.
    starts = _starts(keys[chosen], *columns[:, order])
    weights = np.add.reduceat(weights[chosen], starts)
    chosen = chosen[starts]

    is_class = y.ndim == 1
    targets = numeric_targets(y[chosen], weights)
    starts = _starts(keys[chosen])
    totals = np.add.reduceat(weights, starts)
    means = np.add.reduceat(targets * weights[:, None], starts) / totals[:, None]
    means -= means.mean(axis=0)
    if not means.size or (variance := np.mean(means**2)) < 1e-20:
        return None
    n_free = max(means.shape[1] - is_class, 1)
    precisions = np.clip(totals / np.median(totals), *_PRECISIONS)
    data = Examples(rows[chosen[starts]], means / np.sqrt(variance), precisions, n_free, is_class)
    order = _symmetric_order(data.rows)
    data = data.take(order)
    return data if groups is None else _thinned(data, groups[chosen[starts]][order])


def _share_between(values: Array, groups: Array, sizes: Array) -> float:
    """The intraclass correlation: how much of the columns' variance lies between the groups."""
    sums = np.zeros((len(sizes), values.shape[1]))
    np.add.at(sums, groups, values)
    within = ((values - (sums / sizes[:, None])[groups]) ** 2).sum() / (len(values) - len(sizes))
    return max(1 - within / max(values.var(axis=0).sum(), 1e-300), 0.0)


def _thinned(data: Examples, groups: Array) -> Examples:
    """Of each group, as many rows as it is worth in independent ones, by Moulton's design effect.

    The likelihood takes rows for independent. Given the near copies of one subject, it would choose
    relevances that recognise the subject.
    """
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if not 1 < len(sizes) < len(groups):
        return data
    features = data.rows.dense / np.maximum(data.rows.dense.std(axis=0), 1e-12)
    likeness = _share_between(features, groups, sizes) * _share_between(data.targets, groups, sizes)
    quotas = np.maximum(np.round(sizes / (1 + (sizes - 1) * likeness)), 1)
    ranks = np.argsort(np.argsort(groups, kind="stable")) - offsets(sizes)[groups]
    return data.take(np.flatnonzero(ranks < quotas[groups]))
