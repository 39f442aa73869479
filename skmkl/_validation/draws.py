"""Copies among rows that are meant for any estimator, and that no kernel has read.

Whether the copies of a row are separate draws, or one draw that was repeated.

Identical rows are merged, and a whole weight counts as so many copies. Copies that resampling or
weighting made must be held out together, or each would predict the others. In a table of a few
levels they are separate draws: a new row will be a copy too, so they leave one at a time.

A *point* is a row without its target. Two things show that points recur by chance: columns of few
values, and points with conflicting targets, which resampling cannot make. Copies count as draws
as far as these explain them. Where points recur, copies also count if their numbers are more
uneven than resampling leaves them, because some rows are then simply commoner than others.

A cheap look for rows that come in tight clusters, as repeated measurements of a subject do.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse

from .._data.containers import as_2d, as_table, is_distributed, take_columns, take_rows
from .._data.distributed import DaskBlocks
from .._data.hashing import cell_keys, row_keys, scramble
from .._data.schema import TableSchema
from .._data.table import as_floats, has_numeric_dtype, missing_rows, object_array
from .._fit.sample import Sample
from .._fit.tasks import Supervised, Task
from .._gram.factory import merge
from .._utils.arrays import Array, chunks, evenly_spaced
from ..kernels._bank import Joined
from ..kernels._distances import dense

# Most tables are cleared by the first batch of probes.
_N_PROBES, _PROBES_AT_ONCE = 200, 25
# A table of more cells than this is judged on fewer of its columns, but on 8 at least.
_MAX_CELLS, _MAX_NEAR_COLUMNS = 2**21, (8, 32)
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
    probes = np.random.default_rng(0).permutation(evenly_spaced(len(X), _N_PROBES))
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
    numeric = numeric[
        evenly_spaced(len(numeric), int(np.clip(_MAX_CELLS / len(rows), *_MAX_NEAR_COLUMNS)))
    ]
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


# In a column of more distinct values, one that occurs once is taken never to occur again.
_FEW_VALUES = 32
# Below this chance that a new row repeats a training row, none is taken to. Above the second,
# the table has nearly every row that can occur, and no longer shows how often each was drawn.
_LEAST_COVERAGE, _FULL_COVERAGE = 0.01, 0.98
# Resampling repeats more of a class's rows than this share: a bootstrap sample repeats 37%. Taking
# fewer copies for draws lowers the loss by 8% on 4,000 wines, of which 15% are copies.
_FEW_COPIES = 0.25
# Separate draws of a point conflict now and then: at 12% of the repeated points of 1,014 health
# checks, whose log loss is a quarter lower if their copies count. Resampling by a factor of 2.5 or
# more leaves fewer single rows than the second share.
_LEAST_CONFLICTS, _LEAST_SINGLES = 0.05, 0.25
# Counts are uneven if they exceed a geometric distribution by this factor, in their variance or in
# their share of ones. Those of a bootstrap sample stay below 1.
_UNEVEN = 1.25
# This many independent counts have a common divisor in one table of a thousand.
_LEAST_COUNTS = 10
# Limits on the work of estimating the coverage. Most tables are settled by their first columns.
_MAX_POINTS, _MAX_COLUMNS, _COLUMNS_AT_ONCE = 256, 1000, 32


def count_draws(task: Task, sample: Sample, trusts_few_copies: bool = False) -> Array:
    """For each merged row, the number of independent draws that it stands for.

    `trusts_few_copies` is for choosing a model. It takes all the copies for draws wherever they
    may well be. An estimate of the error or a bound does not, because it had better be too high
    than too low.
    """
    given = sample.rows.weights
    are_counts = not (given % 1).any() and given.sum() < 2**53
    copies = np.bincount(sample.inverse, given if are_counts else given > 0)
    draws = np.ones(len(copies))
    if copies.max() <= 1:
        return draws
    live = np.flatnonzero(sample.weights)
    copies, y, first = copies[live], sample.y[live], sample.training.first[live]
    strata, keys, kernel = task.strata(y), sample.training.keys[first], sample.views.kernel
    if not trusts_few_copies:
        copies = without_common_divisor(copies, strata)
    elif _are_few(copies, strata) or _often_conflict(copies, keys, y):
        draws[live] = copies
        return draws

    def read(rows: Array) -> Any:
        if isinstance(sample.rows.schema, TableSchema) and isinstance(kernel, Joined):
            return kernel.used_columns(take_rows(sample.rows.X, first[rows]))
        return None

    draws[live] = draws_among(copies, keys, y, strata, read, not isinstance(task, Supervised))
    return draws


def _are_few(copies: Array, strata: Array) -> bool:
    """Whether every stratum has too few copies to have been resampled."""
    return bool((np.bincount(strata) >= (1 - _FEW_COPIES) * np.bincount(strata, copies)).all())


def _often_conflict(copies: Array, keys: Array, y: Array) -> bool:
    """Whether the repeated points have conflicting targets about as often as separate draws do."""
    if len(np.unique(y)) > _FEW_VALUES:
        return False  # among many targets a conflict is the rule, and a copy is not explained by it
    _, point_of, n_targets = np.unique(keys, return_inverse=True, return_counts=True)
    n_conflicts, n_repeated = np.sum(n_targets > 1), np.sum(np.bincount(point_of, copies) > 1)
    has_singles = np.mean(copies == 1) >= _LEAST_SINGLES
    return bool(has_singles and n_conflicts >= _LEAST_CONFLICTS * n_repeated)


def without_common_divisor(copies: Array, strata: Array) -> Array:
    """Undo the repetition of a whole table, or class, that had copies of its own."""
    copies = copies.astype(np.int64)
    for stratum in np.unique(strata):
        own = copies[strata == stratum]
        if len(own) >= _LEAST_COUNTS and own.min() < own.max():
            copies[strata == stratum] //= np.gcd.reduce(own)
    return copies


def draws_among(
    copies: Array,
    keys: Array,
    y: Array,
    strata: Array,
    read: Callable[[Array], Any],
    always_recur: bool = False,
) -> Array:
    """Count the independent draws among the `copies` of each distinct row.

    `keys` are equal for rows of one point. `read` gives the table of some of the distinct rows, or
    None if they have no columns. Each stratum may have been resampled by a factor of its own.
    """
    _, examples, point_of, n_targets = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    coverage, conflicts = _coverage(read, examples), float(np.mean(n_targets > 1))
    has_conflict = n_targets[point_of] > 1
    is_measured = has_conflict & (_chances(y) == 0)  # such a row's target never occurs again

    _, target_of = np.unique(y, return_inverse=True)
    if target_of.max() < _FEW_VALUES:
        expected = _draws_per_point(coverage, conflicts, y) * len(examples) / len(y)
    else:
        # Conflicts are the rule among many targets, and a row recurs only if its target does too.
        chances = np.bincount(target_of, copies * ~is_measured)[target_of] / copies.sum()
        target_coverage = np.where(has_conflict, chances, 1).sum() / len(examples)
        expected = _draws_per_point(max(coverage, conflicts) * target_coverage, 0.0, y)
    if is_measured.mean() > 0.5:
        # These rows' copies can only be from resampling, which has also multiplied the others.
        copies = np.maximum(np.round(copies / copies[is_measured].mean()), 1)

    # The share of each stratum's further copies that chance explains. If it is most, all count.
    means = _means(copies, strata)
    shares = max(expected - 1, 0) / np.maximum(means - 1, 1e-9)
    has_many_singles = np.sum(copies == 1) > _UNEVEN * np.sum(1 / means)
    # Common points that have conflicts say nothing about the copies of those that have none.
    has_long_tail = np.where(
        has_conflict,
        _has_long_tail(copies, strata),
        _has_long_tail(copies[~has_conflict], strata[~has_conflict]),
    )
    is_uneven = has_many_singles | has_long_tail
    shares[(shares > 0.5) | is_uneven] = 1

    points_recur = always_recur or max(coverage, conflicts) >= _LEAST_COVERAGE
    if not points_recur and strata.any() and is_uneven.any():
        # Within one class the columns may have far fewer values than in the whole table.
        most_copied = np.flatnonzero(strata == np.bincount(strata, copies - 1).argmax())
        points_recur = len(most_copied) > _FEW_VALUES and _coverage(read, most_copied) > 0
    may_recur = np.where(has_conflict, ~is_measured, points_recur)
    draws = 1 + may_recur * np.round(shares * (copies - 1))
    # A row that is all gaps has no measurement that would be unlikely to recur.
    commonest = np.array([copies.argmax()])
    cells = read(commonest)
    if cells is not None and missing_rows(cells).all():
        draws[commonest] = copies[commonest]
    return draws


def first_copies(inverse: Array, draws: Array) -> Array:
    """For each given row, the position of the first row of its draw.

    `inverse` has each row's distinct row, whose copies are dealt to its `draws` in turn.
    """
    order = np.argsort(inverse, kind="stable")
    starts = np.searchsorted(inverse[order], inverse[order])
    turns = (np.arange(len(order)) - starts) % draws[inverse[order]].astype(np.intp)
    firsts = np.empty_like(order)
    firsts[order] = order[starts + turns]
    return firsts


def _means(copies: Array, strata: Array) -> Array:
    """For each row, the mean count in its stratum."""
    return np.bincount(strata, copies)[strata] / np.bincount(strata)[strata]


def _has_long_tail(copies: Array, strata: Array) -> bool:
    """Whether the counts vary more within their strata than geometric counts would."""
    means = _means(copies, strata)
    return bool(np.sum((copies - means) ** 2) > _UNEVEN * np.sum(means * (means - 1)))


def _chances(values: Array) -> Array:
    """For each value of a column, the chance that a new row has it."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(counts) > _FEW_VALUES:
        counts[counts == 1] = 0
    return counts[inverse] / len(values)


def _coverage(read: Callable[[Array], Any], points: Array) -> float:
    """The chance that a new row is one of these points, if the columns are independent."""
    some = read(points[evenly_spaced(len(points), _MAX_POINTS)])
    if some is None or some.shape[1] > _MAX_COLUMNS:
        return 0.0
    n_some, n_columns = some.shape
    chances = np.full(n_some, len(points) / n_some)
    for part in chunks(n_columns, _COLUMNS_AT_ONCE):
        for column in cell_keys(take_columns(some, tuple(range(n_columns)[part]))).T:
            chances *= _chances(column)
            if chances.sum() < _LEAST_COVERAGE:
                return 0.0
    return float(chances.sum())


def _draws_per_point(coverage: float, conflicts: float, y: Array) -> float:
    """The mean count of a point that was seen, if the counts are Poisson.

    The rate follows from the coverage, and from the share of points that have several targets.
    Related columns make the first too low, and labels without noise the second, so take the higher.
    """
    if max(coverage, conflicts) > _FULL_COVERAGE:
        return np.inf
    shares = np.unique(y, return_counts=True)[1] / len(y)
    disagreement = max(1 - shares @ shares, 1e-9)
    rate = max(-np.log1p(-coverage), -np.log1p(-conflicts) / disagreement, 1e-9)
    return float(rate / -np.expm1(-rate))


# The rows of two copies in a precomputed kernel differ by rounding. This share of the kernel's
# largest value is far above that, and far below the differences between distinct rows.
_GRAM_STEP = 1e-6
_CELLS_AT_ONCE = 2**22


def as_columns(X: Any) -> Any:
    """Give the rows as a table or a matrix. Texts and other objects make one column."""
    if isinstance(X, list | tuple):
        with suppress(ValueError, TypeError):
            if not isinstance(X[0], str):
                return as_table(X)
        return object_array(X)[:, None]
    if is_distributed(X):
        return X.reshape(X.shape[0], -1).rechunk({1: -1})
    return X.reshape(X.shape[0], -1) if len(getattr(X, "shape", ())) > 2 else as_2d(X)


def raw_keys(X: Any, pairwise: bool = False) -> Array:
    """Hash each row of an array of any shape, a table, a list, or `pairwise` kernels."""
    if is_distributed(X):
        return DaskBlocks(as_columns(X), raw_keys).map(np.asarray, np.arange(X.shape[0]))
    if pairwise:
        keys = np.zeros(X.shape[0], dtype=np.uint64)
        for gram in np.moveaxis(X, 2, 0) if X.ndim == 3 else [X]:
            values = as_floats(gram)
            size = np.nanmax(abs(values.data if sparse.issparse(values) else values), initial=0)
            keys = scramble(keys) + row_keys(values, _GRAM_STEP * size)
        return keys
    table = as_columns(X)
    if not isinstance(table, np.ndarray) or table.dtype.kind not in "biuf" or not table.size:
        return row_keys(table)
    parts = chunks(len(table), _CELLS_AT_ONCE / table.shape[1])  # each is copied as float64
    return np.concatenate([row_keys(table[part]) for part in parts])


def draw_labels(
    X: Any, y: Array, *, are_classes: bool = True, pairwise: bool = False, keys: Array | None = None
) -> Array:
    """Label each row with the position of the first row of its draw.

    Rows that are draws of their own get their own positions. `keys` are the `raw_keys`, if the
    caller has them.
    """
    keys = raw_keys(X, pairwise) if keys is None else keys
    codes = np.unique(y, return_inverse=True)[1]
    first, inverse = merge(keys, codes, np.ones(len(codes)), by_label=True)
    if len(first) == len(codes):
        return np.arange(len(codes))
    strata = codes[first] if are_classes else np.zeros(len(first), dtype=np.intp)
    copies = without_common_divisor(np.bincount(inverse), strata)

    def read(rows: Array) -> Any:
        return None if pairwise else as_columns(take_rows(X, first[rows]))

    draws = draws_among(copies, keys[first], codes[first], strata, read)
    # A row that is this much commoner than its class's others, such as a row of zeros, is a part of
    # the population. Counting it once would move an error rate by more than its margin.
    for stratum in np.unique(strata):
        typical = np.median(copies[strata == stratum])
        is_common = (strata == stratum) & (copies > typical * draws * np.sqrt(len(codes)))
        draws[is_common] = copies[is_common] // typical
    return first_copies(inverse, draws)
