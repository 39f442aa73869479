"""From fitted kernels and training rows to their Gram, and from its solution to a predictor.

`make_gram` merges identical rows into one, and puts rows of features in an order that depends only
on their values. A fit then does not depend on the rows' order, or on whether a row is repeated or
weighted, and an identical row cannot flatter the span estimate. `TrainingGram.export` undoes the
merging for the fitted model.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._data.containers import is_distributed, map_chunks
from .._data.hashing import scramble
from .._utils.arrays import Array, distinct_rows, evenly_spaced
from .._utils.limits import LIMITS
from .._utils.resources import Resources, require_memory
from ..kernels._bank import Joined, PreparedRows, StackBank
from .cell_source import CellGram, CellSource
from .gram import Gram, SolvedFunction, max_pairwise_rows, stacked_coef
from .landmarks import AllRows, FeatureGram, FeatureSource, LocalRows, RemoteRows
from .points import Copies, point_totals, row_lottery, weighted_lottery
from .sources import KernelSource, StoredSource
from .terms import Predictor, StackTerm, SupportTerm, Term, combined

# This stands where no training rows are kept, as with precomputed kernels.
_NO_ROWS = PreparedRows([], np.arange(0))


def max_kernel_rows(rank: int | str | None) -> int:
    """Return the most rows on which table kernels are fitted, at this `approximation_rank`.

    Exact kernels (None) are fitted on all the rows, and approximated ones on a sample.
    """
    if rank is None:
        return sys.maxsize
    return LIMITS.kernel_rows_for_cells if rank == "auto" else LIMITS.kernel_rows


def make_gram(
    kernel: Joined | StackBank,
    X: Any,
    y: Array,
    weights: Array,
    *,
    rank: int | str | None,
    seed: int,
    resources: Resources,
    store: bool = True,
    max_cell_size: int | None = None,
) -> "TrainingGram":
    """Return the Gram of the fitted bank `kernel`, with rows equal in X and y merged into one.

    `weights` are those of the rows. With a `rank` of None the kernels are exact, and are stored in
    memory if `store` is set and the cache has room. An integer gives a Nystrom approximation with
    that many landmarks. "auto" gives one that is also exact within cells, which are groups of at
    most `max_cell_size` similar rows. The `seed` fixes the landmarks and the cells.
    """
    if isinstance(kernel, StackBank):
        # The kernels are precomputed, and X is their stack.
        gram = Gram.of(StoredSource(X, resources)).select(kernel.positions)
        keys = _keys_from_values(gram)
        first, inverse = merge(keys, y, weights, by_label=False)
        return TrainingGram(kernel, gram.take(first), first, inverse, keys)

    require_memory(
        48 * len(y) * kernel.n_kernels,
        f"A fit of {kernel.n_kernels:,} kernels on {len(y):,} rows",
        "Use fewer kernels, or fewer rows.",
    )
    exact: AllRows
    if is_distributed(X):
        exact, keys = RemoteRows(kernel, X, resources), map_chunks(kernel.row_keys, X)
    else:
        exact = LocalRows(kernel, kernel._prepare_training(X, weights > 0), resources)
        keys = kernel.row_keys(X)
        if kernel._is_cross_fitted():  # Equal rows need not have equal features then.
            keys = scramble(keys + np.arange(len(keys), dtype=np.uint64))
    first, inverse = merge(keys, y, weights, by_label=True)
    if rank is None:
        prepared = exact.data if isinstance(exact, LocalRows) else exact.gather(np.arange(len(y)))
        gram = Gram.of(KernelSource(kernel, prepared[first], len(first), resources))
        gram = gram.for_repeated_use() if store else gram
        return TrainingGram(kernel, gram, first, inverse, keys, prepared)

    merged_weights = np.bincount(inverse, weights)
    weighted = first[merged_weights > 0]
    # Merged rows that differ only in their targets are one point, which one row of X represents.
    # That row must have weight if any of the point's rows has, since it may become a landmark.
    copies = Copies.of(keys[first])
    points = first[copies.first]
    points[copies.inverse[inverse[weighted]]] = weighted
    # The points that have weight, in a random order. The first ones become the landmarks.
    lottery = weighted_lottery(keys[points], copies.totals(merged_weights[None])[0], seed)
    if isinstance(rank, str):
        cells = CellSource(kernel, exact.take(points), lottery, seed, max_cell_size)
        gram = CellGram.of(cells).take(cells.row_of_point[copies.inverse])
        return TrainingGram(kernel, gram, first, inverse, keys)

    landmarks = np.sort(points[lottery[:rank]])
    require_memory(
        8 * len(landmarks) ** 2 * (kernel.n_kernels + 4),
        f"approximation_rank={len(landmarks):,}",
        "Lower approximation_rank.",
    )
    # The estimates read the exact kernels on all pairs of a sample of the rows.
    n_sampled = max(rank, np.clip(len(weighted) // 4, 256, max_pairwise_rows(rank)))
    sampled = weighted[row_lottery(keys[weighted], y[weighted], seed)[:n_sampled]]
    gram = FeatureGram.of(FeatureSource(kernel, exact, landmarks, sampled)).take(first)
    return TrainingGram(kernel, gram, first, inverse, keys)


def merge(keys: Array, y: Array, weights: Array, by_label: bool) -> tuple[Array, Array]:
    """Merge the rows that have both the same key (a hash of their features) and the same target.

    Return (first, inverse), like `np.unique`. `first` has, for each group of equal rows, the
    position of its row of largest weight. `inverse` has each row's group. The groups are sorted by
    target and then by key if `by_label` is set, and otherwise by key and then by target.
    """
    order = np.lexsort((-weights, keys, y) if by_label else (-weights, y, keys))
    is_new = np.r_[True, (np.diff(keys[order]) != 0) | (np.diff(y[order]) != 0)]
    inverse = np.empty(len(y), dtype=np.intp)
    inverse[order] = np.cumsum(is_new) - 1
    return order[is_new], inverse


def _keys_from_values(gram: Gram) -> Array:
    """Return a key for each row of precomputed kernels: the position of the first row equal to it.

    There are no features to hash, so equal rows are found from the kernel values: i and j are equal
    if K[i, i] = K[i, j] = K[j, j] in every kernel, up to rounding. To avoid testing all pairs, the
    rows are sorted by a signature that equal rows share, and only neighbours are compared. A row's
    signature is a weighted sum of its kernel values with three fixed rows.
    """
    everyone, probes = np.arange(gram.n_rows), evenly_spaced(gram.n_rows, 3)
    diagonals, keys = gram.diagonals, everyone.copy()
    with np.errstate(all="ignore"):  # Values that are not finite are reported later, by name.
        mixtures = np.sqrt([2.0, 3.0, 5.0])[: len(probes)] @ gram.block(probes, everyone)
        signature = 1 / (np.abs(diagonals).max(axis=1) + 1e-300) @ mixtures
        order = np.argsort(signature, kind="stable")
        close = np.flatnonzero(np.diff(signature[order]) <= 1e-12 * gram.n_kernels)
        for i, j in zip(order[close], order[close + 1], strict=True):
            between = gram.block(np.array([i]), np.array([j]))[:, 0, 0]
            apart = np.abs(between - diagonals[:, i]) + np.abs(between - diagonals[:, j])
            if (apart <= 1e-14 * np.abs(diagonals[:, [i, j]]).min(axis=1)).all():
                keys[j] = keys[i]
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[inverse]


class Export(NamedTuple):
    """What a fitted model keeps of its functions, and its `support_` and `dual_coef_`."""

    predictor: Predictor
    support: Array  # positions among the rows as given
    coef: Array  # shape (n_problems, len(support))
    # Those rows in prepared form, if the predictor keeps them in this order.
    support_rows: PreparedRows | None = None


@dataclass(frozen=True, eq=False)
class TrainingGram:
    """A bank's Gram on the distinct training rows, and how those map to the user's rows."""

    kernel: Joined | StackBank
    gram: Gram
    first: Array  # for each distinct row, its position among the rows as given
    inverse: Array  # for each given row, its distinct row
    keys: Array  # for each given row, a hash that is equal where the features are
    prepared: PreparedRows = _NO_ROWS  # the rows as given, if the kernels are exact

    def export(
        self,
        functions: Sequence[SolvedFunction],
        weights: Array,
        row_weights: Array,
        factors: Array,
        usable: Array,
    ) -> Export:
        """Turn the solved `functions` into a `Predictor`, with its `support_` and `dual_coef_`.

        The functions were solved on the scaled kernels that are not constant, whose positions in
        the bank are `usable`. Each function is multiplied by its entry in `factors`, which applies
        a calibration or a change of units. `weights`, of shape (n_functions, n_kernels), are the
        kernel weights divided by the scales, so they apply to the unscaled kernels. `row_weights`
        are the weights of the user's rows, before equal rows were merged.
        """
        if isinstance(self.gram, FeatureGram):
            gram = self.gram.select(usable)
            # A kernel without weight gets coefficients of exactly 0, so that predictions skip it.
            w = [f.feature_coef * (f.weights != 0)[gram.owners] for f in functions]
            return _export_landmarks(gram, factors[:, None] * w, weights)
        merged, weighted = stacked_coef(functions, self.gram.n_rows), np.flatnonzero(row_weights)
        merged.data *= np.repeat(factors, np.diff(merged.indptr))
        if isinstance(self.gram, CellGram):
            return self._export_cells(self.gram.source, merged, weights, weighted)
        # A merged row's coefficient is divided among its copies, in proportion to their weights.
        support = weighted[np.isin(self.inverse[weighted], merged.indices)]
        origins = self.inverse[support]
        coef = merged[:, origins].toarray()
        coef *= row_weights[support] / np.bincount(self.inverse, row_weights)[origins]
        if isinstance(self.kernel, StackBank):
            term = StackTerm(weights, self.kernel, support, coef)
            return Export(Predictor([term], len(coef), _NO_ROWS, "support"), support, coef)
        # The model keeps the prepared rows only for views that have weight. It keeps them for all
        # the parts of such a view, because the importances read them all.
        parts = self.kernel.parts_
        names = {parts[index].name for index in self.kernel.owner_[weights.any(axis=0)]}
        used = [index for index, part in enumerate(parts) if part.name in names]
        rows = self.prepared[support].detached(used)
        terms: list[Term] = [SupportTerm(weights, self.kernel, rows, coef)]
        return Export(Predictor(terms, len(coef), rows, "support"), support, coef, rows)

    def _export_cells(
        self, source: CellSource, merged: sparse.csr_array, weights: Array, weighted: Array
    ) -> Export:
        """Export a fit with cells, with one entry of `support_` for each point that is in a cell.

        A point is a set of rows with equal features. Its entry is the first of those rows that is
        in `weighted`, the positions of the rows of nonzero weight. Its coefficient is the sum over
        all its rows. `merged` has the dual coefficients, as (n_functions, n_distinct_rows), and
        `weights` the kernel weights.
        """
        points = self.gram.rows
        totals = point_totals(points, merged.toarray(), source.n_rows)
        distinct, firsts = np.unique(points[self.inverse[weighted]], return_index=True)
        support = np.sort(weighted[firsts[distinct < len(source.kept)]])
        coef = totals[:, points[self.inverse[support]]]
        return Export(source.predictor(weights, totals), support, coef)


def _export_landmarks(gram: FeatureGram, w: Array, weights: Array) -> Export:
    """Export the functions F @ w[p] of a Gram of features F, with the landmarks as `support_`.

    Each kernel has coefficients of its own on the landmarks, but `dual_coef_` has only one row for
    each problem p. So it reports pinv(K) @ scores, where K = sum_m weights[p, m] K_m and the scores
    are both taken on the landmarks. Predictions do not use those coefficients.
    """
    predictor = gram.predictor(w)
    scores = predictor.scores(predictor.rows)
    coef = np.zeros(scores.T.shape)
    firsts, which = distinct_rows(weights)
    for k, row in enumerate(weights[firsts]):
        square = combined(gram.source.bank, predictor.rows, predictor.rows, row)
        coef[which == k] = (np.linalg.pinv(square, 1e-13, hermitian=True) @ scores[:, which == k]).T
    return Export(predictor, gram.source.landmarks, coef)
