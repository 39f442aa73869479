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
_ID_RANGE = 10  # serial numbers stay within this many times the number of rows
_RANK_RANGE = 2.0**20


class NearCopiesWarning(UserWarning):
    """The rows that a search held out had near copies among those that it trained on."""


def near_copy_warnings(sample: Sample, n_classes: int) -> tuple[Warning, ...]:
    if not has_near_copies(sample, n_classes):
        return ()
    message = (
        "Most rows have a few near copies, as repeated measurements of one subject do. If new rows "
        "will come from new subjects, the model is too confident, and its held-out scores are too "
        "good. Pass groups to fit, with each row's subject."
    )
    return (NearCopiesWarning(message),)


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
    is_known = ~np.isnan(X)
    X[~is_known] = 0
    n_dimensions = X.shape[1] ** 2 / np.sum(np.corrcoef(X.T) ** 2)  # 1 if the columns rank alike
    jumps = []
    probes = np.random.default_rng(0).permutation(spread(len(X), _N_PROBES))
    for part in chunks(len(probes), _PROBES_AT_ONCE):
        squares = _squared_distances(X, is_known, probes[part])
        nearest = np.sort(np.partition(squares, count)[:, : count + 1])[:, 1:]
        jumps += _have_jumps(nearest, n_dimensions).tolist()
        if np.mean(jumps) < _LEAST_SHARE / 2:
            return False
    return bool(np.mean(jumps) > _LEAST_SHARE)


def _squared_distances(X: Array, is_known: Array, probes: Array) -> Array:
    """Measure from some rows to all, in the columns that both have. X has 0 for a gap.

    The ranks are small whole numbers, so these sums are exact.
    """
    products = X[probes] @ X.T
    if is_known.all():
        norms = np.einsum("ij,ij->i", X, X)
        return norms[probes, None] + norms - 2 * products
    known = is_known.astype(np.float64)
    sums = X[probes] ** 2 @ known.T + known[probes] @ (X**2).T - 2 * products
    n_shared = known[probes] @ known.T
    # Rows that share few columns may be close by chance, so they count as far apart.
    is_comparable = n_shared >= max(_LEAST_COLUMNS, X.shape[1] / 2)
    return X.shape[1] * np.where(is_comparable, sums / np.maximum(n_shared, 1), _RANK_RANGE**2)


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
    ranks = []
    for column in X.T:
        is_known = np.isfinite(column)
        values, positions = np.unique(column[is_known], return_inverse=True)
        # A row's number or ID would set its copies apart.
        is_id = len(values) == len(column) and not (values % 1).any()
        is_id = is_id and np.ptp(values) < _ID_RANGE * len(values)
        if len(values) > _LEAST_VALUES and is_known.mean() > 1 / 2 and not is_id:
            ranks.append(np.full(len(column), np.nan))
            ranks[-1][is_known] = np.round(_RANK_RANGE * (positions / (len(values) - 1) - 1 / 2))
    return ranks
