"""The rows and targets that a table's kernels learn from.

`Examples` are the distinct rows with their mean targets. Class labels become indicators, and
numbers are standardised, so that the same arithmetic serves both.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._data.containers import unmasked
from ..._data.hashing import float_bits, row_keys, scramble
from ..._data.table import Table
from ..._data.targets import checked_targets, label_codes, root_origin, without_wild_values
from ..._utils.arrays import Array, chunks, offsets
from .._kernel import FitContext
from .coding import CodedRows, TableCoding

# The range of the rows' precisions: heavy rows are not free of noise, nor light ones mere noise.
_PRECISIONS = (1e-4, 4.0)
# Only so many of the commonest classes become targets.
_MAX_CLASSES = 128
# The most rows that are read. Neighbours among so many are about as close as a new row's will be.
_MAX_ROWS = 100_000


@dataclass(frozen=True, eq=False)
class Examples:
    """Distinct coded rows with their mean targets, in a random order that depends on values alone.

    So neither the order of the rows and columns matters, nor whether a row is weighted or repeated.
    """

    coding: TableCoding
    rows: CodedRows
    positions: Array  # of the rows in the table
    targets: Array  # shape (n_rows, n_targets), centred, with a mean variance of 1
    precisions: Array  # a row's noise is inversely proportional to this
    # For classes, the targets are these shares of each row's labels, times `spacings`, less a mean.
    # Numbers have None for both.
    shares: Array | None
    spacings: Array | None

    @classmethod
    def of(cls, coding: TableCoding, table: Table, context: FitContext) -> "Examples | None":
        """Sample at most `_MAX_ROWS` distinct rows, or return None if their targets are equal.

        The rows with the lowest hashes are taken, so their order does not matter. Equal rows are
        merged, with their mean target, and the targets are standardised. A row's precision (its
        inverse noise variance) is its total weight over the median one, clipped to `_PRECISIONS`.
        If there are groups, each is subsampled to its effective sample size, since its rows are
        correlated.
        """
        rows, y = coding(table), context.y
        keys = _keys(rows)
        chosen = np.flatnonzero(keys <= np.unique(keys)[:_MAX_ROWS][-1])
        columns = y[chosen].reshape(len(chosen), -1).T
        order = np.lexsort((context.weights[chosen], *columns, keys[chosen]))
        chosen = chosen[order]
        # After this first merge, a row of weight 2 and a repeated row are the same numbers, so that
        # everything below rounds alike for both.
        starts = _run_starts(keys[chosen], *columns[:, order])
        weights = np.add.reduceat(context.weights[chosen], starts)
        chosen = chosen[starts]

        targets = numeric_targets(y[chosen], weights)
        starts = _run_starts(keys[chosen])
        totals = np.add.reduceat(weights, starts)
        means = np.add.reduceat(targets * weights[:, None], starts) / totals[:, None]
        centred = means - means.mean(axis=0)
        if not means.size or (std := np.sqrt(np.mean(centred**2))) < 1e-10:
            return None
        shares = spacings = None
        if y.ndim == 1:
            shares = means / targets.max(axis=0)
            spacings = targets.max(axis=0) / std
        chosen = chosen[starts]
        precisions = np.clip(totals / np.median(totals), *_PRECISIONS)
        data = cls(coding, rows[chosen], chosen, centred / std, precisions, shares, spacings)
        data = data.take(_symmetric_order(data.rows))
        return data if context.groups is None else _thinned(data, context.groups[data.positions])

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def are_classes(self) -> bool:
        """Whether the targets stand for class labels."""
        return self.shares is not None

    @property
    def n_free(self) -> int:
        """The number of independent targets: one less for class indicators, but at least 1."""
        return max(self.targets.shape[1] - self.are_classes, 1)

    def take(self, rows: Array | slice) -> "Examples":
        """Return the examples at some positions. The first few are a random sample."""
        return replace(
            self,
            rows=self.rows[rows],
            positions=self.positions[rows],
            targets=self.targets[rows],
            precisions=self.precisions[rows],
            shares=None if self.shares is None else self.shares[rows],
        )

    def without_skew(self) -> "Examples":
        """Return the examples with each skewed numeric target replaced by its cube root.

        A few rows in a long tail would otherwise decide what is learned.
        """
        if self.are_classes:
            return self
        targets = self.targets.copy()
        for column in targets.T:
            if (origin := root_origin(column, self.precisions)) is not None:
                roots = np.cbrt(column - origin)
                column[:] = (roots - roots.mean()) * column.std() / roots.std()
        return replace(self, targets=targets)

    def recoded(self, coding: TableCoding, table: Table) -> "Examples":
        """Return the same rows of the `table`, with the features that another coding gives them."""
        return replace(self, coding=coding, rows=coding(table)[self.positions])


def _keys(rows: CodedRows) -> Array:
    """Hash each coded row. That takes a float64 copy, so it is done a few rows at a time."""
    keys = np.zeros(len(rows), dtype=np.uint64)
    for chunk in chunks(len(rows), 2**20 / max(rows.dense.shape[1], 64)):
        if rows.dense.size:
            keys[chunk] = row_keys(rows.dense[chunk])
        if rows.sparse is not None:
            keys[chunk] += scramble(row_keys(rows.sparse[chunk]))
    return keys


def _symmetric_order(rows: CodedRows) -> Array:
    """Return a pseudo-random permutation of distinct rows, whatever the dense columns' order.

    The rows are ordered by the sums of their cells' hashes. So the batches that are drawn from
    them, and the relevances learned on those, are the same however the user arranged the columns.
    """
    keys = np.zeros(len(rows), dtype=np.uint64)
    for chunk in chunks(rows.dense.shape[1], 2**20 / len(rows)):
        cells = scramble(float_bits(rows.dense[:, chunk].astype(np.float64)))
        # A column's sum tells it from the others by its values, and not by its position.
        keys += scramble(cells ^ cells.sum(axis=0)).sum(axis=1)
    return np.argsort(keys, kind="stable")


def _run_starts(*columns: Array) -> Array:
    """Return where each run of equal rows starts, given the columns of rows that are sorted."""
    changes = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return np.flatnonzero(np.r_[True, changes])


def some_distinct_rows(rows: CodedRows, max_rows: int) -> tuple[Array, Array]:
    """Sample at most `max_rows` distinct rows, by their values alone and not by their order.

    Return the positions of the sampled rows, and an array with an entry for every row: the index
    within the sample of the row that equals it, or -1 if none does.
    """
    _, firsts, inverse = np.unique(_keys(rows), return_index=True, return_inverse=True)
    order = _symmetric_order(rows[firsts])
    places = np.argsort(order)[inverse]
    return firsts[order[:max_rows]], np.where(places < max_rows, places, -1)


def _thinned(data: Examples, groups: Array) -> Examples:
    """Subsample each group of rows to its effective sample size, by Moulton's design effect.

    The likelihood that learns the relevances assumes independent rows. Given near copies of one
    subject, it would choose relevances that recognise the subject. So a group of m rows keeps
    ``m / (1 + (m - 1) rho)`` of them, rounded, where rho is the features' intraclass correlation
    times the targets'. `groups` has a label for each row of `data`.
    """
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if not 1 < len(sizes) < len(groups):
        return data
    features = data.rows.dense / np.maximum(data.rows.dense.std(axis=0), 1e-12)
    likeness = _share_between(features, groups) * _share_between(data.targets, groups)
    quotas = np.maximum(np.round(sizes / (1 + (sizes - 1) * likeness)), 1)
    # This numbers the rows within each group. They are in random order, so the first few are kept.
    ranks = np.argsort(np.argsort(groups, kind="stable")) - offsets(sizes)[groups]
    return data.take(np.flatnonzero(ranks < quotas[groups]))


def _share_between(values: Array, groups: Array) -> float:
    """Return the intraclass correlation: the share of the variance that lies between the groups."""
    means = group_means(values, groups, np.ones(len(groups)))
    within = ((values - means[groups]) ** 2).sum() / (len(values) - len(means))
    return max(1 - within / max(values.var(axis=0).sum(), 1e-300), 0.0)


def group_means(values: Array, groups: Array, weights: Array) -> Array:
    """Return the weighted mean row of each group. The groups are numbered from 0, without gaps."""
    sums = np.zeros((groups.max() + 1, values.shape[1]))
    np.add.at(sums, groups, weights[:, None] * values)
    return sums / np.bincount(groups, weights)[:, None]


def check_targets(y: Any, n_rows: int) -> Array:
    """Check y, and return floats as a matrix of targets, and anything else as a vector of classes.

    The classes are numbered from 0. Later code tells the two cases apart by `y.ndim`.
    """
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


def numeric_targets(y: Array, weights: Array) -> Array:
    """Turn a vector of class codes, or a matrix of numbers, into targets of comparable size.

    The result has a column for each target. Numbers are standardised, and a constant column is
    dropped. The `_MAX_CLASSES` commonest classes get an indicator each, but two classes need only
    one. An indicator is divided by p^(1/4), where p is its class's share of the weight. Its mean
    square is then sqrt(p), a compromise between weighting the classes by their shares and equally.
    """
    if y.ndim == 1:
        shares = np.bincount(y, weights) / weights.sum()
        classes = np.argsort(-shares, kind="stable")[: min(np.count_nonzero(shares), _MAX_CLASSES)]
        classes = classes[:1] if len(classes) == 2 else classes
        return (y[:, None] == classes) / shares[classes] ** 0.25
    y = y[:, y.max(axis=0) > y.min(axis=0)]
    y = y / np.abs(y).max(axis=0)  # so that squares neither overflow nor vanish
    shares = weights / weights.sum()
    y = y - shares @ y
    return y / np.sqrt(shares @ y**2)


def tamed_targets(y: Array, weights: Array) -> Array:
    """Return `numeric_targets` after clipping gross outliers, so that no one row decides a test.

    Those are the tests by which a table bank chooses its kernels. A matrix y has numeric targets. A
    vector has class codes, which need no clipping.
    """
    if y.ndim == 2:
        y = np.column_stack([without_wild_values(column, weights) for column in y.T])
    return numeric_targets(y, weights)
