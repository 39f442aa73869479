"""The training rows as the solver sees them: distinct, weighted, and with their Grams.

Identical rows are merged into one, and rows of features are put in an order that depends only on
their values. A fit then does not depend on the rows' order, or on whether a row is repeated or
weighted, and a row's twin cannot flatter the span estimate.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._data.distributed import DaskBlocks
from .._data.hashing import scramble
from .._data.numeric import as_floats, column_moments
from .._data.tables import is_distributed, take_rows
from .._gram import FeatureMap, FeatureSource, Gram, KernelSource, StoredSource
from .._gram.low_rank import Blocks, LocalBlocks
from .._gram.scaling import TAIL_ROWS
from .._utils.arrays import Array, spread
from .._utils.resources import require_memory
from ..bounds._chaos import check_draws
from . import entries
from .precomputed import PrecomputedViews, twin_keys
from .recipe import Recipe
from .views import FeatureViews, Views


@dataclass(frozen=True, eq=False)
class Sample:
    """`gram`, `y` and `weights` are for the distinct rows; the rest for the rows as given."""

    views: Views
    gram: Gram
    y: Array
    inverse: Array  # each given row's distinct row
    row_weights: Array
    data: Any = None  # the prepared rows, unless they are precomputed or distributed
    # With an approximation: the exact kernels on some distinct rows, those rows, and the landmarks.
    exact: Gram | None = None
    exact_rows: Array | None = None
    landmarks: Array | None = None

    @property
    def weights(self) -> Array:
        return np.bincount(self.inverse, self.row_weights, len(self.y))

    @property
    def unit_weight(self) -> float:
        """The mean weight of the distinct rows that have any."""
        weights = self.weights
        return float(weights[weights > 0].mean())

    def reweighted(self, row_weights: Array) -> "Sample":
        return replace(self, row_weights=row_weights)


def _merge(keys: Array, y: Array, weights: Array, by_label: bool) -> tuple[Array, Array]:
    """One given row, of the greatest weight, for each distinct one; and the inverse map."""
    order = np.lexsort((-weights, keys, y) if by_label else (-weights, y, keys))
    new = np.r_[True, (np.diff(keys[order]) != 0) | (np.diff(y[order]) != 0)]
    inverse = np.empty(len(y), dtype=np.intp)
    inverse[order] = np.cumsum(new) - 1
    return order[new], inverse


def _stand_in(X: Any, y: Array, weights: Array) -> tuple[Array, Array, Array]:
    """A few rows of a Dask array, moved so that each column has the whole array's moments."""
    blocks, rows = DaskBlocks(X, as_floats), np.flatnonzero(weights)
    shares = weights[rows] / weights.sum()
    chosen = rows[spread(len(rows), int(np.clip(len(rows) // 10, 2, 1024)))]
    some = blocks.take(chosen)
    origin = some[0]

    def sums(chunk: Array, shares: Array) -> Array:
        return np.array([shares @ (chunk - origin), shares @ (chunk - origin) ** 2])

    offset, squares = blocks.sum(sums, rows, shares)
    some = np.where(np.ptp(some, axis=0) == 0, np.arange(len(some))[:, None] % 2, some)
    means, variances = column_moments(some, None)
    ratio = np.sqrt(np.maximum(squares - offset**2, 0) / np.maximum(variances, 1e-300))
    return origin + offset + (some - means) * ratio, y[chosen], np.ones(len(chosen))


def _precomputed(recipe: Recipe, stack: Array, y: Array, weights: Array) -> Sample:
    views = PrecomputedViews(entries.live_entries(recipe.kernels), stack)
    if recipe.approximation_rank is not None or recipe.missing != "error":
        raise ValueError(
            'approximation_rank and missing="ignore_view" do not apply to precomputed kernels. '
            "Leave them at their defaults, or use Lookup on a column of sample IDs."
        )
    gram = Gram.of(StoredSource(stack, recipe.resources)).select(views.positions)
    first, inverse = _merge(twin_keys(gram), y, weights, by_label=False)
    return Sample(views, gram.take(first), y[first], inverse, weights)


def build_sample(
    recipe: Recipe, X: Any, y: Array, weights: Array, supervised: bool = True, store: bool = True
) -> Sample:
    """Fit the kernels, merge the rows and make the Gram, which `store` lets into the cache."""
    if recipe.bound is not None and recipe.n_draws != "auto":
        seen = len(y) if recipe.approximation_rank is None else min(len(y), TAIL_ROWS)
        check_draws(int(recipe.n_draws), seen, 1)
    if entries.is_precomputed(recipe.kernels):
        return _precomputed(recipe, X, y, weights)
    live = np.flatnonzero(weights)
    if is_distributed(X):
        rows, labels, shares = _stand_in(X, y, weights)
    else:
        rows, labels, shares = (
            X if len(live) == len(y) else take_rows(X, live),
            y[live],
            weights[live],
        )
    views = FeatureViews(
        entries.live_entries(recipe.kernels),
        rows,
        labels if supervised else None,
        shares,
        recipe.missing == "ignore_view",
    )
    kernel, resources = views.kernel, recipe.resources
    require_memory(
        48 * len(y) * kernel.n_kernels,
        f"A fit of {kernel.n_kernels:,} kernels on {len(y):,} rows",
        "Use fewer kernels, or fewer rows.",
    )
    if is_distributed(X):
        data, keys = None, DaskBlocks(X, views.row_keys).map(np.asarray, np.arange(len(y)))
    else:
        data, keys = kernel.prepare(X), views.row_keys(X)
    first, inverse = _merge(keys, y, weights, by_label=True)
    if recipe.approximation_rank is None:
        assert data is not None
        gram = Gram.of(KernelSource(kernel, data[first], len(first), resources))
        return Sample(
            views, gram.for_repeated_use() if store else gram, y[first], inverse, weights, data
        )

    rank = min(recipe.approximation_rank, len(first))
    require_memory(
        8 * rank**2 * (kernel.n_kernels + 4),
        f"approximation_rank={rank:,}",
        "Lower approximation_rank.",
    )
    live = np.flatnonzero(weights[first])
    lottery = scramble(keys[first[live]] + np.uint64(recipe.seed()))
    drawn = live[
        np.argsort(lottery, kind="stable")[: max(rank, min(TAIL_ROWS, max(len(live) // 4, 256)))]
    ]
    blocks: Blocks
    if data is None:
        some, blocks = (
            kernel.prepare(DaskBlocks(X).take(first[drawn])),
            DaskBlocks(X, kernel.prepare),
        )
    else:
        some, blocks = data[first[drawn]].detached(), LocalBlocks(data, resources)
    chosen = np.argsort(first[drawn[:rank]])
    source = FeatureSource(FeatureMap(kernel, some[chosen].detached()), blocks, resources)
    exact = Gram.of(KernelSource(kernel, some, len(drawn), resources))
    gram = Gram.of(source).take(first)
    return Sample(views, gram, y[first], inverse, weights, data, exact, drawn, first[drawn[chosen]])
