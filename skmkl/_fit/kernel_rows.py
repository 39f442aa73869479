"""The rows that the kernels are fitted on: all that have weight, or a few if they are many."""

from dataclasses import replace
from typing import Any

import numpy as np

from .._data.distributed import DaskBlocks, DaskTable
from .._data.hashing import row_keys
from .._data.numeric import as_floats, column_moments
from .._data.tables import is_distributed
from .._gram.points import row_lottery
from .._utils.arrays import Array, spread
from .._utils.limits import LIMITS
from ..kernels._distances import dense
from . import entries
from .params import Params
from .rows import Rows

_LEAST_OF_A_CLASS = 500


def kernel_rows(params: Params, rows: Rows, weights: Array, strata: Array) -> Rows:
    """Rows in this process. `weights` are those in the loss."""
    X = rows.X
    reads_tables = isinstance(X, DaskTable) or any(entries.are_tables(params.kernels))
    if reads_tables and (is_distributed(X) or not params.gram_kind.is_exact):
        count = (
            LIMITS.kernel_rows_for_cells if params.gram_kind.only_multiplies else LIMITS.kernel_rows
        )
        return rows.take(*_sample(rows, weights, strata, params.seed, count))
    if is_distributed(X):
        return Rows(*_stand_in(X, rows.y, weights), rows.schema)
    return live_rows(rows, weights)


def live_rows(rows: Rows, weights: Array) -> Rows:
    """Those that have weight, with these weights."""
    live = np.flatnonzero(weights)
    if len(live) == len(weights):
        return replace(rows, weights=weights)
    return rows.take(live, weights[live])


def some_rows(rows: Rows, weights: Array, strata: Array, seed: int, count: int) -> Rows:
    """About `count` rows in this process, with their own weights and not the loss's."""
    chosen, drawn = _sample(rows, weights, strata, seed, count)
    return rows.take(chosen, drawn / weights[chosen] * rows.weights[chosen])


def _sample(
    rows: Rows, weights: Array, strata: Array, seed: int, count: int
) -> tuple[Array, Array]:
    """Positions, and weights that make up for the share drawn from each stratum.

    The draw depends on the rows' values alone, so a Dask table and a local one give one model.
    """
    live = np.flatnonzero(weights)
    if len(live) <= count:
        return live, weights[live]
    if is_distributed(rows.X):
        keys = DaskBlocks(rows.X, row_keys).map(np.asarray, live)
    else:
        keys = row_keys(rows.X)[live]
    lottery = live[row_lottery(keys, rows.y[live], seed)]
    strata = strata[lottery]
    sizes = np.bincount(strata)
    least = min(_LEAST_OF_A_CLASS, count // len(sizes) + 1)
    quotas = np.minimum(np.maximum(sizes * count // len(live), least), sizes)
    chosen = np.concatenate([lottery[strata == k][:quota] for k, quota in enumerate(quotas)])
    factors = np.repeat(sizes / np.maximum(quotas, 1), quotas)
    return chosen, weights[chosen] * factors / factors.mean()


def _stand_in(X: Any, y: Array, weights: Array) -> tuple[Array, Array, Array]:
    """A few rows of a Dask array, moved so that each column has the whole array's moments."""
    blocks, rows = DaskBlocks(X, _dense_floats), np.flatnonzero(weights)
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


def _dense_floats(chunk: Any) -> Array:
    return dense(as_floats(chunk))
