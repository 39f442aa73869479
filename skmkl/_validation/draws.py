"""Whether the copies of a row are separate draws, or one draw that was repeated.

Identical rows are merged, and a whole weight counts as so many copies. Copies that resampling or
weighting made must be held out together, or each would predict the others. In a table of a few
levels they are separate draws: a new row will be a copy too, so they leave one at a time.

A *point* is a row without its target. Two things show that points recur by chance: columns of few
values, and points with conflicting targets, which resampling cannot make. Copies count as draws
as far as these explain them. Where points recur, copies also count if their numbers are more
uneven than resampling leaves them, because some rows are then simply commoner than others.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._data.columns import missing_rows
from .._data.hashing import cell_keys
from .._data.schema import TableSchema
from .._data.tables import take_columns, take_rows
from .._fit.sample import Sample
from .._fit.tasks import Supervised, Task
from .._utils.arrays import Array, chunks, spread
from ..kernels._joined import Joined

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
    some = read(points[spread(len(points), _MAX_POINTS)])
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
