"""Which training rows are independent draws from the population, and which only repeat others.

A held-out score or a bound is too good if the rows that it counts have copies among the training
rows. This file looks for two kinds of copy.

**Exact copies.** Identical rows are merged, and a whole-number weight counts as that many copies.
A *draw* is one independent observation. Copies that resampling or weighting made are all one draw,
and must be held out together. In a table of a few levels, copies are separate draws: a new row will
be a copy too, so they are held out one at a time. `count_draws` decides this for a fit's sample,
and `draw_labels` for the raw rows of any estimator. Both rest on `_draws_among_copies`.

In that part of the file, `copies`, `keys`, `y` and `strata` have an item for each distinct row: how
often it occurs, the hash of its X, its target, and its class (or 0). A *point* is a row of X alone.
It has a *conflict* if it occurs with more than one target.

**Near copies.** Repeated measurements of one subject form tight clusters. No fit can tell which
rows are one subject's, so `has_near_copies` only detects them, and the user is asked for groups.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from .._data.containers import as_2d, as_table, is_distributed, map_chunks, take_columns, take_rows
from .._data.hashing import cell_keys, row_keys, scramble
from .._data.schema import TableSchema
from .._data.table import Table, object_array
from .._fit.sample import Sample
from .._fit.tasks import Classification, NoveltyDetection, Task
from .._gram import merge
from .._utils.arrays import Array, chunks, evenly_spaced, inner
from .._utils.limits import LIMITS
from .._utils.threads import in_threads
from ..kernels._bank import Joined
from ..kernels._distances import dense

# Given the positions of some distinct rows, it returns their table, or None if there is no table.
_ReadRows = Callable[[Array], Any]

# In a column of more distinct values than this, one that occurs once is taken never to recur.
_FEW_VALUES = 32
# The coverage is the probability that a new row's X equals a training row's. Below this it counts
# as 0.
_LEAST_COVERAGE = 0.01
# Above this the table has nearly every possible row, and no longer shows how often each was drawn.
_FULL_COVERAGE = 0.98
# The coverage is estimated on this many points, and is taken for 0 in a table of more columns.
_MAX_POINTS, _MAX_COLUMNS = 256, 1000
# Resampling repeats more than this share of a class's rows: a bootstrap sample repeats 37%. Taking
# fewer copies for draws lowers the loss by 8% on 4,000 wines, of which 15% are copies.
_FEW_COPIES = 0.25
# Independent rows with the same X sometimes have different targets. That is so for 12% of the
# repeated X in a table of 1,014 health checks, whose log loss is a quarter lower if its copies
# count as draws.
_LEAST_CONFLICTS = 0.05
# Resampling by a factor of 2.5 or more leaves less than this share of the rows without a copy.
_LEAST_SINGLES = 0.25
# Counts are too uneven for resampling if their variance, or their share of ones, is this many times
# that of a geometric distribution. For a bootstrap sample the ratio stays below 1.
_UNEVEN = 1.25
# This many independent counts share a divisor by chance in about one table in a thousand.
_LEAST_COUNTS = 10


def count_draws(task: Task, sample: Sample, lenient: bool = False) -> Array:
    """Return how many independent observations (draws) each of the sample's distinct rows holds.

    A row that occurs five times, or has the weight 5, is one draw if it was resampled, and five if
    it recurred by chance, as in a table of a few levels. Folds and leave-one-out hold out whole
    draws, so that no row is predicted by its own copy. If any weight is fractional, the weights are
    ignored, and only repeated rows are counted.

    `lenient` is for model selection: every copy counts as a draw if copies are rare, or if equal
    rows of X often have different targets. Error estimates and bounds use the strict count, since
    they should err on the high side.
    """
    weights = sample.rows.weights
    # Only whole weights count as copies, and only while floats can add them exactly.
    are_counts = not (weights % 1).any() and weights.sum() < 2**53
    copies = np.bincount(sample.inverse, weights if are_counts else weights > 0)
    draws = np.ones(len(copies))
    if copies.max() <= 1:
        return draws
    live = np.flatnonzero(sample.weights)
    copies, y, first = copies[live], sample.y[live], sample.training.first[live]
    strata = task.strata(y)
    keys = sample.training.keys[first]

    def read(rows: Array) -> Any:
        """Return the columns that the kernels read of some distinct rows, if X is a table."""
        kernel = sample.views.kernel
        if isinstance(sample.rows.schema, TableSchema) and isinstance(kernel, Joined):
            return kernel.used_columns(take_rows(sample.rows.X, first[rows]))
        return None

    if not lenient:
        copies = _without_common_divisor(copies, strata)
    elif _are_too_few(copies, strata) or _often_conflict(copies, keys, y):
        draws[live] = copies
        return draws
    # Equal rows of X with different targets are the usual evidence that rows recur by chance.
    # Novelty detection has no targets, so recurrence is assumed.
    has_no_targets = isinstance(task, NoveltyDetection)
    draws[live] = _draws_among_copies(copies, keys, y, strata, read, has_no_targets)
    return draws


def draw_labels(
    X: Any, y: Array, *, are_classes: bool = True, pairwise: bool = False, keys: Array | None = None
) -> Array:
    """Label a user's rows so that the copies of one observation (a draw) share a label.

    The labels serve as groups, so that a hold-out keeps such copies on one side and counts them
    once. Rows that agree in X and y are one draw if the columns have too many values for them to
    agree by chance, since resampling must then have made them. They are separate draws if chance
    explains them, as in a table of a few levels. `_draws_among_copies` tells which it is.

    A label is the position of the draw's first row. With `are_classes`, each class may have been
    resampled by a factor of its own. `pairwise` says that X holds precomputed kernels, and `keys`
    are the `raw_keys` of X, if the caller has them.
    """
    keys = raw_keys(X, pairwise) if keys is None else keys
    codes = np.unique(y, return_inverse=True)[1]
    # `first` has one position for each distinct row, and `inverse` has each row's distinct row.
    first, inverse = merge(keys, codes, np.ones(len(codes)), by_label=True)
    if len(first) == len(codes):
        return np.arange(len(codes))
    strata = codes[first] * are_classes
    copies = _without_common_divisor(np.bincount(inverse), strata)

    def read(rows: Array) -> Any:
        return None if pairwise else as_columns(take_rows(X, first[rows]))

    draws = _draws_among_copies(copies, keys[first], codes[first], strata, read)
    # A guarantee from n rows has a margin of about 1 / sqrt(n). So a draw with more than sqrt(n)
    # times the typical number of copies, such as a row of zeros, holds a larger share of the table
    # than that margin, and counting it once would distort the error rate. Such a row is taken to be
    # common in the population, and gets one draw for each `typical` copies.
    for stratum in np.unique(strata):
        typical = np.median(copies[strata == stratum])
        is_common = (strata == stratum) & (copies > typical * draws * np.sqrt(len(codes)))
        draws[is_common] = copies[is_common] // typical
    return first_copies(inverse, draws)


def first_copies(inverse: Array, draws: Array) -> Array:
    """Return, for each row as given, the position of the first row of the same observation.

    `inverse` has each given row's distinct row, and `draws` says how many independent observations
    each distinct row holds. Its copies are dealt to those in turn: of five copies that are two
    draws, the first, third and fifth are one.
    """
    order = np.argsort(inverse, kind="stable")
    starts = np.searchsorted(inverse[order], inverse[order])
    turns = (np.arange(len(order)) - starts) % draws[inverse[order]].astype(np.intp)
    firsts = np.empty_like(order)
    firsts[order] = order[starts + turns]
    return firsts


def _are_too_few(copies: Array, strata: Array) -> bool:
    """Tell whether every class has too few repeated rows to have been resampled.

    `copies` counts each distinct row's occurrences, and `strata` has its class.
    """
    return bool((np.bincount(strata) >= (1 - _FEW_COPIES) * np.bincount(strata, copies)).all())


def _often_conflict(copies: Array, keys: Array, y: Array) -> bool:
    """Tell whether equal rows of X have different targets often enough to look independent.

    Resampling copies a row with its target, so such conflicts show that X recurs by chance. At
    least the share `_LEAST_CONFLICTS` of the repeated X must have a conflict. The arrays have an
    item for each distinct row: its count, the hash of its X, and its target.
    """
    if len(np.unique(y)) > _FEW_VALUES:
        return False  # Among many targets a conflict is the rule, and does not explain a copy.
    _, point_of, n_targets = np.unique(keys, return_inverse=True, return_counts=True)
    n_repeated = np.sum(np.bincount(point_of, copies) > 1)
    # If few rows occur just once, the table may have been resampled as well.
    has_singles = np.mean(copies == 1) >= _LEAST_SINGLES
    return bool(has_singles and np.sum(n_targets > 1) >= _LEAST_CONFLICTS * n_repeated)


def _without_common_divisor(copies: Array, strata: Array) -> Array:
    """Divide the distinct rows' counts by their greatest common divisor, within each stratum.

    If a table whose rows occur 2, 3 and 7 times is stacked five times, the counts are 10, 15 and
    35. The common factor adds no observation, so this returns 2, 3 and 7. A stratum of few rows is
    left alone, since its counts may share a divisor by chance. So is one whose counts are all
    equal, as in a balanced experiment: `_draws_among_copies` judges those.
    """
    copies = copies.astype(np.int64)
    for stratum in np.unique(strata):
        counts = copies[strata == stratum]
        if len(counts) >= _LEAST_COUNTS and counts.min() < counts.max():
            copies[strata == stratum] //= np.gcd.reduce(counts)
    return copies


def _draws_among_copies(
    copies: Array, keys: Array, y: Array, strata: Array, read: _ReadRows, recur: bool = False
) -> Array:
    """Count the independent observations (draws) among the `copies` of each distinct row.

    A row may repeat by chance, which gives new draws, or by resampling, which does not. The result
    is 1 + round(s * (copies - 1)), where s is the fraction of the repeats that chance explains. It
    is estimated for each of the `strata` (classes), which may have been resampled separately.

    A *point* is a row's X, and `keys` are the points' hashes. Two things show that points recur by
    chance: columns with few values, and *conflicts*, which are points with several targets `y`.
    Without such evidence a row is one draw, unless `recur` says to assume recurrence.
    `read(positions)` returns the X of some distinct rows.
    """
    _, points, point_of, n_targets = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    coverage = _coverage(read, points)  # This is the chance that a new row repeats a known point.
    conflicts = float(np.mean(n_targets > 1))
    has_conflict = n_targets[point_of] > 1
    # A row is "measured" if its point has a conflict, and its target occurs once among many values.
    # The target is then continuous, and no independent draw would repeat it.
    is_measured = has_conflict & (_chances(y) == 0)

    # `expected` is the mean count of a distinct row if all its repeats are due to chance.
    _, target_of = np.unique(y, return_inverse=True)
    if target_of.max() < _FEW_VALUES:
        expected = _draws_per_point(coverage, conflicts, y) * len(points) / len(y)
    else:
        # Conflicts are the rule among many targets, and a row recurs only if its target does too.
        # Without this, every copy in a resampled table of levels and counts passes for a draw.
        chances = np.bincount(target_of, copies * ~is_measured)[target_of] / copies.sum()
        target_coverage = np.where(has_conflict, chances, 1).sum() / len(points)
        expected = _draws_per_point(max(coverage, conflicts) * target_coverage, 0.0, y)
    if is_measured.mean() > 0.5:
        # Measured rows repeat only by resampling, so their mean count estimates the resampling
        # factor, which is divided out of every count. Without this, a target that is mostly 0,
        # resampled fourfold, gets three times too many draws.
        copies = np.maximum(np.round(copies / copies[is_measured].mean()), 1)

    # `shares` is s, the fraction of each stratum's repeats that chance explains. It is set to 1 if
    # it exceeds 1/2, which saves up to 3% of a small table's rows. It is also 1 if the counts vary
    # more than resampling would make them, since some rows are then common in the population.
    means = _stratum_means(copies, strata)
    shares = max(expected - 1, 0) / np.maximum(means - 1, 1e-9)
    # Common points that have conflicts say nothing about the copies of those that have none.
    is_uneven = has_conflict & _has_long_tail(copies, strata)
    is_uneven[~has_conflict] = _has_long_tail(copies[~has_conflict], strata[~has_conflict])
    is_uneven |= np.sum(copies == 1) > _UNEVEN * np.sum(1 / means)
    shares[(shares > 0.5) | is_uneven] = 1

    recur = recur or max(coverage, conflicts) >= _LEAST_COVERAGE
    if not recur and strata.any() and is_uneven.any():
        # Within one class the columns may have far fewer values than in the whole table.
        most_copied = np.flatnonzero(strata == np.bincount(strata, copies - 1).argmax())
        recur = len(most_copied) > _FEW_VALUES and _coverage(read, most_copied) > 0
    draws = 1 + np.where(has_conflict, ~is_measured, recur) * np.round(shares * (copies - 1))
    # A row whose values are all missing can easily recur by chance. If the most repeated row is
    # such a row, each of its copies is a draw.
    commonest = copies.argmax(axis=0, keepdims=True)
    if (table := read(commonest)) is not None and Table.of(table).missing_rows().all():
        draws[commonest] = copies[commonest]
    return draws


def _stratum_means(copies: Array, strata: Array) -> Array:
    """Return, for each distinct row, the mean of the counts `copies` over its stratum (class)."""
    return np.bincount(strata, copies)[strata] / np.bincount(strata)[strata]


def _has_long_tail(copies: Array, strata: Array) -> bool:
    """Tell whether the distinct rows' counts, `copies`, are too dispersed to come from resampling.

    Their variance within the strata is compared with m (m - 1), that of a geometric distribution
    with the stratum's mean m. The counts of a bootstrap sample vary less than that.
    """
    means = _stratum_means(copies, strata)
    return bool(np.sum((copies - means) ** 2) > _UNEVEN * np.sum(means * (means - 1)))


def _chances(column: Array) -> Array:
    """Estimate, for each entry of a column, the probability that a new row has the same value.

    It is the value's relative frequency. But in a column of more than `_FEW_VALUES` distinct
    values, one that occurs once is taken to be continuous, and gets probability 0.
    """
    _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
    if len(counts) > _FEW_VALUES:
        counts[counts == 1] = 0
    return counts[inverse] / len(column)


def _coverage(read: _ReadRows, points: Array) -> float:
    """Estimate the probability that a new row's X equals that of one of these distinct rows.

    `points` are their positions, and `read(positions)` returns their X. The columns are assumed
    independent, so a row's probability is the product of its values' frequencies. The sum of those
    probabilities is extrapolated from at most `_MAX_POINTS` rows. The result is 0 if it is below
    `_LEAST_COVERAGE`, or if X is very wide or is no table.
    """
    table = read(points[evenly_spaced(len(points), _MAX_POINTS)])
    if table is None or table.shape[1] > _MAX_COLUMNS:
        return 0.0
    chances = np.full(table.shape[0], len(points) / table.shape[0])
    for column in cell_keys(table).T:
        chances *= _chances(column)
        if chances.sum() < _LEAST_COVERAGE:  # Most tables are settled by their first columns.
            return 0.0
    return float(chances.sum())


def _draws_per_point(coverage: float, conflicts: float, y: Array) -> float:
    """Return the expected count of a distinct row of X (a point), if rows repeat only by chance.

    If each possible point occurs a Poisson number of times at the rate r, those that were seen have
    the mean count r / (1 - exp(-r)). There are two estimates of r:

    - `coverage`, the probability that a new row is a known point, is 1 - exp(-r).
    - `conflicts`, the share of the points that have several targets, is roughly 1 - exp(-r d),
      where d is the probability that two of the targets `y` differ.

    Dependent columns make the first estimate too low, and noiseless labels the second, so the
    higher one is used. If either share is nearly 1, r cannot be estimated, and the result is inf.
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
# A numeric array is hashed in pieces of this many cells, since each is copied as float64.
_CELLS_AT_ONCE = 2**22


def raw_keys(X: Any, pairwise: bool = False) -> Array:
    """Return a hash of each of a user's rows, so that equal rows can be found.

    X is an array of any shape, a table or a list. With `pairwise` it holds precomputed kernels,
    whose values are rounded before they are hashed.
    """
    if is_distributed(X):
        return map_chunks(raw_keys, as_columns(X))
    if pairwise:
        keys = np.zeros(X.shape[0], dtype=np.uint64)
        for gram in np.moveaxis(X, 2, 0) if X.ndim == 3 else [X]:
            values = Table.of(gram).floats()
            size = np.nanmax(np.abs(values.data if sparse.issparse(values) else values), initial=0)
            keys = scramble(keys) + row_keys(values, _GRAM_STEP * size)
        return keys
    table = as_columns(X)
    if not isinstance(table, np.ndarray) or table.dtype.kind not in "biuf" or not table.size:
        return row_keys(table)
    pieces = chunks(len(table), _CELLS_AT_ONCE / table.shape[1])
    return np.concatenate([row_keys(table[piece]) for piece in pieces])


def as_columns(X: Any) -> Any:
    """Return a user's rows as a table or a matrix. Texts and other objects make one column."""
    if isinstance(X, list | tuple):
        with suppress(ValueError, TypeError):
            if not isinstance(X[0], str):
                return as_table(X)
        return object_array(X)[:, None]
    if is_distributed(X):
        return X.reshape(X.shape[0], -1).rechunk({1: -1})
    return X.reshape(X.shape[0], -1) if len(getattr(X, "shape", ())) > 2 else as_2d(X)


# This many rows are examined, in batches. Most tables are cleared by the first batch.
_N_PROBES, _PROBES_AT_ONCE = 200, 25
# A table of more cells than this is judged on fewer of its columns: from 8 to 32.
_MAX_CELLS, _COLUMNS_READ = 2**21, (8, 32)
# A row is in a cluster if its (k + 1)-th neighbour is this many times as far as its k-th, for some
# k. That holds for 44% of independent rows on a line, and for far fewer in more dimensions.
_JUMP = 3.0
# Call that ratio of distances a jump. For independent rows, k * ln(jump) is exponentially
# distributed. So a jump above `_SMALL_JUMP` also counts, if k * ln(jump) exceeds `_LEAST_SURPRISE`
# times its mean. This finds clusters that are three times as wide.
_SMALL_JUMP, _LEAST_SURPRISE = 1.25, 10.0
# More than this share of the rows must be in a cluster. Of hourly readings of the weather 56% are,
# and of other real tables at most 30%.
_LEAST_SHARE = 0.65
# With fewer clusters than this, in all or for each class, they are taken to be subpopulations, and
# not repeated measurements.
_LEAST_CLUSTERS, _CLUSTERS_PER_CLASS = 15, 3
_MAX_NEIGHBOURS = 1000  # No larger cluster is looked for.
# Fewer columns than this, or columns of fewer values, form clusters by themselves.
_LEAST_COLUMNS, _LEAST_VALUES = 3, 30
_ID_RANGE = 10  # Serial numbers stay within this many times the number of rows.
_RANK_RANGE = 2.0**20  # Ranks are whole numbers in this range, so that their sums are exact.


class NearCopiesWarning(UserWarning):
    """The rows that a search held out had near copies among those that it trained on."""


def near_copy_warnings(sample: Sample) -> tuple[Warning, ...]:
    """Return a warning that asks for groups if the rows look like repeated measurements, or ()."""
    message = (
        "Most rows have a few near copies, as repeated measurements of one subject do. If new rows "
        "will come from new subjects, the model is too confident, and its held-out scores are too "
        "good. Pass groups to fit, with each row's subject."
    )
    n_classes = len(sample.task.classes) if isinstance(sample.task, Classification) else 1
    return (NearCopiesWarning(message),) if has_near_copies(sample, n_classes) else ()


def has_near_copies(sample: Sample, n_classes: int = 1) -> bool:
    """Tell whether the rows look like repeated measurements, in the columns that the kernels read.

    Held-out rows then have near copies among the training rows, and score too well. Dask data and
    precomputed kernels are not examined.
    """
    kernel = sample.views.kernel
    if is_distributed(sample.rows.X) or not isinstance(kernel, Joined):
        return False
    rows = sample.training.first[sample.weights > 0]
    return clustered(kernel.used_columns(sample.rows.X), rows, n_classes)


def clustered(table: Any, rows: Array, n_classes: int = 1) -> bool:
    """Tell whether most of these rows have some neighbours that are far closer than all the others.

    That is how repeated measurements of the same subjects look. Up to `_N_PROBES` rows, the probes,
    are examined for a jump in the sorted distances to their nearest neighbours. The distances are
    between the ranks of some numeric columns. `rows` are positions in the table, and must be
    distinct, though they may differ in their targets alone. With more classes, more clusters are
    required, since each class may form a few of its own.
    """
    columns = _ranked_columns(table, rows)
    if len(columns) < _LEAST_COLUMNS:
        return False
    ranks = np.column_stack(columns)
    least_clusters = max(_LEAST_CLUSTERS, _CLUSTERS_PER_CLASS * n_classes)
    # A jump beyond this many neighbours would mean a few large clusters, which are subpopulations.
    n_neighbours = min(len(ranks) // least_clusters + 2, _MAX_NEIGHBOURS)
    is_known = ~np.isnan(ranks)
    ranks[~is_known] = 0
    # This is the effective rank of the columns' correlations. It is 1 if they all rank alike.
    n_dimensions = len(columns) ** 2 / np.sum(np.corrcoef(ranks.T) ** 2)
    in_cluster = []
    probes = np.random.default_rng(0).permutation(evenly_spaced(len(ranks), _N_PROBES))
    for batch in chunks(len(probes), _PROBES_AT_ONCE):
        # Each piece of the rows gives its own nearest ones, which bounds the memory.
        find = partial(_least_distances, ranks, is_known, probes[batch], n_neighbours + 1)
        least = in_threads(find, chunks(len(ranks), LIMITS.pass_chunk_rows), 10 * len(ranks))
        # The first column is left out, since it is each probe's distance from itself.
        nearest = np.sort(np.hstack(least))[:, 1 : n_neighbours + 1]
        in_cluster += _have_jumps(nearest, n_dimensions).tolist()
        if np.mean(in_cluster) < _LEAST_SHARE / 2:  # The other probes would hardly make up for it.
            return False
    return bool(np.mean(in_cluster) > _LEAST_SHARE)


def _ranked_columns(table: Any, rows: Array) -> list[Array]:
    """Return the ranks of the `rows` in some of the table's numeric columns, with NaN if missing.

    Distances are measured between ranks, since those have no units and no outliers. The ranks of
    each column are centred on 0, and spread over `_RANK_RANGE`. A column is skipped if it has few
    distinct values, is at least half missing, or looks like a serial number.
    """
    numeric = np.flatnonzero(Table.of(table).is_number)
    if len(rows) < _LEAST_VALUES or len(numeric) < _LEAST_COLUMNS:
        return []
    n_columns = int(np.clip(_MAX_CELLS / len(rows), *_COLUMNS_READ))
    chosen = tuple(numeric[evenly_spaced(len(numeric), n_columns)].tolist())
    ranks = []
    for column in dense(Table.of(take_rows(take_columns(table, chosen), rows)).floats()).T:
        is_known = np.isfinite(column)
        values, positions = np.unique(column[is_known], return_inverse=True)
        # A serial number differs even between near copies, and would hide them.
        is_id = len(values) == len(column) and not (values % 1).any()
        is_id = is_id and np.ptp(values) < _ID_RANGE * len(values)
        if len(values) > _LEAST_VALUES and is_known.mean() > 1 / 2 and not is_id:
            ranks.append(np.full(len(column), np.nan))
            ranks[-1][is_known] = np.round(_RANK_RANGE * (positions / (len(values) - 1) - 1 / 2))
    return ranks


def _least_distances(
    ranks: Array, is_known: Array, probes: Array, count: int, rows: slice
) -> Array:
    """Return the `count` least squared distances from each of the rows `probes` to some `rows`.

    `ranks` has shape (n_rows, n_columns), and is 0 where `is_known` is False. Two rows are compared
    in the columns that both have, and the sum is multiplied by n_columns / n_shared_columns.
    """
    left, right = ranks[probes], ranks[rows]
    squares = -2 * left @ right.T
    if is_known[probes].all() and is_known[rows].all():
        squares += inner(left, left)[:, None] + inner(right, right)
    else:
        on_left, on_right = 1.0 * is_known[probes], 1.0 * is_known[rows]
        squares += left**2 @ on_right.T + on_left @ (right**2).T
        n_shared = on_left @ on_right.T
        # Rows that share few columns may be close by chance, so they count as far apart.
        is_comparable = n_shared >= max(_LEAST_COLUMNS, ranks.shape[1] / 2)
        means = np.where(is_comparable, squares / np.maximum(n_shared, 1), _RANK_RANGE**2)
        squares = ranks.shape[1] * means
    return np.partition(squares, min(count, len(right)) - 1)[:, :count].copy()


def _have_jumps(squares: Array, n_dimensions: float) -> Array:
    """Tell, for each row, whether the distances to its neighbours jump, as at a cluster's edge.

    `squares` has each row's squared distances in increasing order, of shape (n_rows, n_neighbours).
    Let r[k] be the distance to the k-th neighbour. A ratio r[k + 1] / r[k] is a jump if it exceeds
    `_JUMP`. One above `_SMALL_JUMP` also is, if k ln(r[k + 1] / r[k]) is far above its mean. For
    independent rows in d dimensions, that product is exponential with mean 1 / d. The mean is
    estimated from the rows, but is at least 1 / `n_dimensions`.
    """
    steps = np.diff(np.log1p(squares), axis=1) / 2
    scaled = steps * np.arange(1, squares.shape[1])
    # An exponential's mean is its median over ln 2. The median ignores the jumps, but ties can make
    # it 0.
    mean = max(np.median(scaled) / np.log(2), 1 / n_dimensions)
    is_surprising = (steps > np.log(_SMALL_JUMP)) & (scaled > _LEAST_SURPRISE * mean)
    return np.asarray(((steps > np.log(_JUMP)) | is_surprising).any(axis=1))
