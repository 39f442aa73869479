"""From fitted kernels and training rows to their Gram: stored, on demand or approximated.

Identical rows are merged into one, and rows of features are put in an order that depends only on
their values. A fit then does not depend on the rows' order, or on whether a row is repeated or
weighted, and a row's twin cannot flatter the span estimate.

Rows that are the same point, merged into one.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .._data.containers import is_distributed, take_rows
from .._data.distributed import DaskBlocks
from .._data.hashing import scramble
from .._utils.arrays import Array, evenly_spaced
from .._utils.limits import LIMITS
from .._utils.resources import Resources, require_memory
from ..kernels._bank import Joined, PreparedRows, StackBank
from .cells import CellSource, Multiplier, SampledCellSource, max_rows
from .gram import FeatureGram, Gram
from .landmarks import Blocks, FeatureMap, FeatureSource, LocalBlocks, RemoteSource, gathered
from .points import Copies, row_lottery, weighted_lottery
from .sources import KernelSource, Source, StoredSource


def twin_keys(gram: Gram) -> Array:
    """For each row, the first row that is the same point in every kernel's feature space."""
    everyone, probes = np.arange(gram.n_rows), evenly_spaced(gram.n_rows, 3)
    diagonals = gram.diagonals
    with np.errstate(all="ignore"):  # values that are not finite are reported later, by name
        sizes = np.abs(diagonals).max(axis=1) + 1e-300
        signature = (1 / sizes) @ (
            np.sqrt([2.0, 3.0, 5.0])[: len(probes)] @ gram.block(probes, everyone)
        )
        order = np.argsort(signature, kind="stable")
        close = np.flatnonzero(np.diff(signature[order]) <= 1e-12 * gram.n_kernels)
        keys = everyone.copy()
        for i, j in zip(order[close], order[close + 1], strict=True):
            between = gram.block(np.array([i]), np.array([j]))[:, 0, 0]
            apart = np.abs(between - diagonals[:, i]) + np.abs(between - diagonals[:, j])
            if (apart <= 1e-14 * np.abs(diagonals[:, [i, j]]).min(axis=1)).all():
                keys[j] = keys[i]
    firsts = np.full(gram.n_rows, gram.n_rows)
    np.minimum.at(firsts, keys, everyone)
    return firsts[keys]


def merge(keys: Array, y: Array, weights: Array, by_label: bool) -> tuple[Array, Array]:
    """One given row, of the greatest weight, for each distinct one; and the inverse map."""
    order = np.lexsort((-weights, keys, y) if by_label else (-weights, y, keys))
    new = np.r_[True, (np.diff(keys[order]) != 0) | (np.diff(y[order]) != 0)]
    inverse = np.empty(len(y), dtype=np.intp)
    inverse[order] = np.cumsum(new) - 1
    return order[new], inverse


# A pass over local rows takes so many at a time, since each call returns all the statistics.
_PASS_ROWS = 65_536


@dataclass(frozen=True, eq=False)
class TrainingGram:
    """A bank's Gram on the distinct training rows."""

    kernel: Joined | StackBank
    gram: Gram
    first: Array  # each distinct row's position among the rows as given
    inverse: Array  # each given row's distinct row
    keys: Array  # for each given row; equal where the features are, whatever the targets
    prepared: Any = None  # the rows as given, if the Gram needs them here

    def export(
        self, functions: list, weights: Array, row_weights: Array, factors: Array | None = None
    ) -> Any:
        if factors is not None:
            functions = [f.times(factor) for f, factor in zip(functions, factors, strict=True)]
        return functions[0].expand(self, functions, weights, row_weights)


def max_kernel_rows(rank: int | str | None) -> int:
    if rank is None:
        return sys.maxsize
    return LIMITS.kernel_rows_for_cells if rank == "auto" else LIMITS.kernel_rows


def max_pairwise_rows(rank: int | str | None) -> int:
    return kind_of(rank).max_pairwise_rows


def kind_of(rank: int | str | None) -> type[Source]:
    """A number means so many landmarks, and "auto" means landmarks and cells."""
    return KernelSource if rank is None else CellSource if rank == "auto" else FeatureSource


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
) -> TrainingGram:
    """With a `rank`, the kernels are approximated. `store` lets exact ones into the cache."""
    if isinstance(kernel, StackBank):
        gram = Gram.of(StoredSource(X, resources)).select(kernel.positions)
        keys = twin_keys(gram)
        first, inverse = merge(keys, y, weights, by_label=False)
        return TrainingGram(kernel, gram.take(first), first, inverse, keys)

    require_memory(
        48 * len(y) * kernel.n_kernels,
        f"A fit of {kernel.n_kernels:,} kernels on {len(y):,} rows",
        "Use fewer kernels, or fewer rows.",
    )
    prepared: Any = None
    if is_distributed(X):
        keys = DaskBlocks(X, kernel.row_keys).map(np.asarray, np.arange(len(y)))
    else:
        prepared, keys = kernel._prepare_training(X, weights > 0), kernel.row_keys(X)
        if kernel._is_cross_fitted():  # equal rows need not have equal features
            keys = scramble(keys + np.arange(len(keys), dtype=np.uint64))
    first, inverse = merge(keys, y, weights, by_label=True)
    if rank is None:
        if prepared is None:
            prepared = gathered(DaskBlocks(X, kernel.prepare), np.arange(len(y)))
        gram = Gram.of(KernelSource(kernel, prepared[first], len(first), resources))
        gram = gram.for_repeated_use() if store else gram
        return TrainingGram(kernel, gram, first, inverse, keys, prepared)
    merged_weights = np.bincount(inverse, weights)
    # A point is named by one of its rows that has weight, since it may become a landmark.
    copies = Copies.of(keys[first])
    points = first[copies.first]
    live = first[merged_weights > 0]
    points[copies.inverse[inverse[live]]] = live
    lottery = weighted_lottery(keys[points], copies.totals(merged_weights[None])[0], seed)
    if isinstance(rank, str):
        with_cells = partial(CellSource, seed=seed, resources=resources, max_size=max_cell_size)
        if prepared is None:
            cells = _remote_cells(kernel, X, points, lottery, with_cells, resources)
        else:
            data = prepared[points].detached()
            cells = _local_cells(kernel, data, lottery, with_cells, resources)
        return TrainingGram(kernel, Gram.of(cells).take(copies.inverse), first, inverse, keys)
    n_drawn = max(rank, np.clip(len(live) // 4, 256, FeatureSource.max_pairwise_rows))
    drawn = live[row_lottery(keys[live], y[live], seed)[:n_drawn]]
    source = _low_rank(kernel, X, prepared, np.sort(points[lottery[:rank]]), drawn, resources)
    gram = FeatureGram.of(source).take(first)
    return TrainingGram(kernel, gram, first, inverse, keys, prepared)


def _low_rank(
    kernel: Joined, X: Any, prepared: Any, landmarks: Array, drawn: Array, resources: Resources
) -> FeatureSource:
    """Estimates that need the exact kernels will read them on the rows `drawn`."""
    require_memory(
        8 * len(landmarks) ** 2 * (kernel.n_kernels + 4),
        f"approximation_rank={len(landmarks):,}",
        "Lower approximation_rank.",
    )
    rows = np.union1d(landmarks, drawn)
    blocks: Blocks
    if prepared is None:
        some, blocks = kernel.prepare(take_rows(X, rows)), DaskBlocks(X, kernel.prepare)
    else:
        some, blocks = prepared[rows], LocalBlocks(prepared, resources)
    features = FeatureMap(kernel, some[rows.searchsorted(landmarks)].detached())
    exact = KernelSource(kernel, some[rows.searchsorted(drawn)].detached(), len(drawn), resources)
    return FeatureSource(features, blocks, exact, drawn, landmarks)


def _local_cells(
    kernel: Joined, data: PreparedRows, lottery: Array, with_cells: Callable, resources: Resources
) -> Multiplier:
    """If the rows are too many, only those that lead the `lottery` get cells."""
    limit = max_rows(kernel, data)
    if len(data) <= limit:
        return with_cells(kernel, data, lottery)
    kept = np.sort(lottery[:limit])
    sample = with_cells(kernel, data[kept].detached(), kept.searchsorted(lottery[:limit]))
    exact = KernelSource(kernel, data, len(data), resources)
    blocks = LocalBlocks(data, resources, _PASS_ROWS)
    return SampledCellSource(sample, kept, exact, blocks, np.arange(len(data)))


def _remote_cells(
    kernel: Joined, X: Any, first: Array, lottery: Array, with_cells: Callable, resources: Resources
) -> Multiplier:
    """The same for the rows `first` of Dask data. Only those that get cells are fetched."""
    lazy = DaskBlocks(X, kernel.prepare)
    limit = max_rows(kernel, gathered(lazy, first[:1]))
    if len(first) <= limit:
        return with_cells(kernel, gathered(lazy, first), lottery)
    kept, blocks = np.sort(lottery[:limit]), lazy.persisted()
    sample = with_cells(kernel, gathered(blocks, first[kept]), kept.searchsorted(lottery[:limit]))
    exact = RemoteSource(kernel, blocks, first, resources)
    return SampledCellSource(sample, kept, exact, blocks, first)
