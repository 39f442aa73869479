"""A cheap look for rows that come in tight clusters, as repeated measurements of a subject do."""

from typing import Any

import numpy as np

from .._data.columns import has_numeric_dtype
from .._data.numeric import as_floats
from .._data.tables import is_distributed, take_columns, take_rows
from .._fit.sample import Sample
from .._utils.arrays import Array, chunks, spread
from ..kernels._distances import dense
from ..kernels._joined import Joined

# Most tables are cleared by the first batch of probes.
_N_PROBES, _PROBES_AT_ONCE = 200, 25
# A table of more cells than this is judged on fewer of its columns, but on 8 at least.
_MAX_CELLS, _MAX_COLUMNS = 2**21, (8, 32)
# A row is in a cluster if one of its neighbours is this many times farther than the one before.
# Of independent rows on a line 44% are, and in more dimensions far fewer.
_JUMP = 3.0
# For independent rows, k times the logarithm of the jump after the k-th neighbour is exponential.
# So a smaller jump counts too, if it is this many times their mean. That finds clusters that are
# three times as wide.
_SMALL_JUMP, _LEAST_SURPRISE = 1.25, 10.0
# Of hourly readings of the weather 56% are in a cluster, and of other real tables at most 30%.
_LEAST_SHARE = 0.65
# Clusters that are fewer than this, in all or for each class, are taken for kinds of row.
_LEAST_CLUSTERS, _CLUSTERS_PER_CLASS, _MAX_NEIGHBOURS = 15, 3, 1000
# Fewer columns than this, or columns of fewer values, form clusters by themselves.
_LEAST_COLUMNS, _LEAST_VALUES = 3, 30


def has_near_copies(sample: Sample, n_classes: int = 1) -> bool:
    """Whether the columns that the sample's kernels read are `clustered`."""
    kernel = sample.views.kernel
    if is_distributed(sample.rows.X) or not isinstance(kernel, Joined):
        return False
    rows = sample.training.first[sample.weights > 0]
    return clustered(kernel.used_columns(sample.rows.X), rows, n_classes)


def clustered(table: Any, rows: Array, n_classes: int = 1) -> bool:
    """Whether most of these rows have some neighbours that are far closer than all the others.

    The rows must be distinct, though they may differ in their targets alone.
    """
    ranks = _ranks(table, rows)
    if len(ranks) < _LEAST_COLUMNS:
        return False
    X = np.column_stack(ranks)
    least_clusters = max(_LEAST_CLUSTERS, _CLUSTERS_PER_CLASS * n_classes)
    count = min(len(X) // least_clusters + 2, _MAX_NEIGHBOURS)
    n_dimensions = X.shape[1] ** 2 / np.sum(np.corrcoef(X.T) ** 2)  # 1 if the columns rank alike
    norms, jumps = np.einsum("ij,ij->i", X, X), []
    probes = np.random.default_rng(0).permutation(spread(len(X), _N_PROBES))
    for part in chunks(len(probes), _PROBES_AT_ONCE):
        # The ranks are small whole numbers, so these squared distances are exact.
        squares = norms[probes[part], None] + norms - 2 * X[probes[part]] @ X.T
        nearest = np.sort(np.partition(squares, count)[:, : count + 1])[:, 1:]
        jumps += _have_jumps(nearest, n_dimensions).tolist()
        if np.mean(jumps) < _LEAST_SHARE / 2:
            return False
    return bool(np.mean(jumps) > _LEAST_SHARE)


def _have_jumps(squares: Array, n_dimensions: float) -> Array:
    """For each row of increasing squared distances, whether they rise suddenly somewhere."""
    steps = np.diff(np.log1p(squares), axis=1) / 2
    scaled = steps * np.arange(1, squares.shape[1])
    # Their mean is one over the dimension. The median ignores the jumps, but ties can make it 0.
    mean = max(np.median(scaled) / np.log(2), 1 / n_dimensions)
    is_surprising = (steps > np.log(_SMALL_JUMP)) & (scaled > _LEAST_SURPRISE * mean)
    return np.asarray(((steps > np.log(_JUMP)) | is_surprising).any(axis=1))


def _ranks(table: Any, rows: Array) -> list[Array]:
    """The ranks in some numeric columns of many values. Ranks have no units and no outliers."""
    numeric = np.flatnonzero(has_numeric_dtype(table))
    if len(rows) < _LEAST_VALUES or len(numeric) < _LEAST_COLUMNS:
        return []
    numeric = numeric[spread(len(numeric), int(np.clip(_MAX_CELLS / len(rows), *_MAX_COLUMNS)))]
    X = dense(as_floats(take_rows(take_columns(table, tuple(numeric.tolist())), rows)))
    X = X[:, np.isfinite(X).all(axis=0)]
    ranks = [np.unique(column, return_inverse=True)[1] for column in X.T]
    return [np.round(2**20 * rank / rank.max()) for rank in ranks if rank.max() >= _LEAST_VALUES]
