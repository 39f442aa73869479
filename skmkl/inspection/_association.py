"""Whether each view is associated with the target, given covariates.

The columns that a test of association reads, coded once for all the views.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from scipy.stats import combine_pvalues

from .._data.containers import (
    abridged,
    as_table,
    column_labels,
    select_each,
    take_columns,
    take_rows,
)
from .._data.distributed import require_same_order
from .._data.hashing import row_keys, scramble
from .._data.schema import ColumnFinder, as_selection, require_columns
from .._data.table import Column, is_missing, missing_rows, read_columns
from .._data.targets import Outcomes, is_survival, read_labels, read_outcomes, read_targets
from .._fit import entries
from .._utils.arrays import Array
from .._utils.limits import LIMITS
from .._utils.parameters import check_number, check_option
from .._utils.resources import single_threaded_blas
from ..kernels._bank import as_kernel, naming_errors
from ..kernels._distances import dense
from ..kernels._table.coding import FOR_CLASSES, CodedRows, TableCoding
from ..kernels._table.distances import DistancesTo, Metric
from ._reports import CORRECTIONS, Association
from ._score_test import Adjustment, ScoreTest, martingale_residuals


class CodedTable:
    """The features that the "table" kernel makes of some columns, without the labels."""

    def __init__(self, X: Any, columns: Sequence[int]) -> None:
        self.columns = np.unique(columns)
        self.table = dense(take_columns(X, tuple(self.columns.tolist())))
        self.coding = TableCoding(self.table, np.ones(X.shape[0]), FOR_CLASSES)
        self.features = self.coding(self.table).dense

    def kernels(self, columns: Sequence[int], rows: Array) -> list[Array]:
        """A linear and a Laplacian kernel on some columns. There are none if those are constant.

        The linear one is right once it is centred.
        """
        own = np.flatnonzero(np.isin(self.columns[self.coding.owners], columns))
        values = self.features[np.ix_(rows, own)]
        if (values == values[0]).all():
            return []
        metric = Metric(self.coding.is_level[own], np.ones(len(own) + 1), len(own))
        points = metric.points(CodedRows(values))
        distances = np.empty((2, len(rows), len(rows)))
        DistancesTo(points, metric, np.float64).write(points, distances)
        manhattan, squared = distances
        squared *= -0.5
        manhattan *= -1 / manhattan.mean()
        return [squared, np.exp(manhattan, out=manhattan)]

    def design(self) -> tuple[Array, Array]:
        """The numbers, in their own units where they have any; and an indicator for each level.

        A gap in a number is the median, and has an indicator.
        """
        features = [feature for each in self.coding.columns.values() for feature in each.features]
        numbers, indicators = [], []
        for feature, owner, coded in zip(
            features, self.coding.owners, self.features.T, strict=True
        ):
            if feature.scale is None:
                indicators += [coded == level for level in np.unique(coded)]
            elif feature.aspect == "value" and self.coding.columns[owner].kind != "level":
                values = self.coding.raw_values(self.table, np.array([owner]))[:, 0]
                numbers.append(np.where(np.isfinite(values), values, feature.scale.median))
            else:
                numbers.append(coded)
        shape = -1, len(self.features)
        return np.array(numbers, float).reshape(shape).T, np.array(indicators, float).reshape(
            shape
        ).T


# Whole numbers are classes if they take no more values than this.
_MAX_CLASSES = 10
# A test needs so many rows beyond those that the covariates' linear effects use up.
_LEAST_FREEDOM = 8
# Covariates that use up most rows must leave so many. With 9 left, a column that decides the label
# had a p-value of 0.07.
_USEFUL_FREEDOM = 20
_TIME_NAMES = re.compile("time|duration|surv|follow|stop|days|weeks|months", re.IGNORECASE)
_EVENT_NAMES = re.compile("stat|event|dead|death|died|cens", re.IGNORECASE)

Kernels = Callable[[Array], list[Array]]
"""A view's Grams on some rows."""


def association_test(
    X: Any,
    y: Any,
    views: Any,
    *,
    covariates: Any = None,
    alpha: float = 0.05,
    correction: str = "holm",
) -> Association:
    """Test whether each view is associated with the target, given some covariates.

    This is a kernel score test: it asks whether rows that are alike in the view have residuals
    that are alike. No model is fitted, so it has far more power than :func:`view_significance`,
    and does not say how well a view predicts. See :ref:`association`.

    Parameters
    ----------
    X : table, array-like or sparse matrix
        Independent rows, with columns of any type and gaps anywhere. A row with nothing but gaps
        in a view is left out of that view's test.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        Class labels or numbers. Integers of at most 10 values are classes, and floats are numbers.
        Or survival outcomes, as for :class:`~skmkl.AutoKernelSurvival`. Columns that look like a
        time and an event under other names are refused.
    views : dict or list
        A dict from each view's name to its columns, which are tested with a linear and a
        Laplacian kernel. Or entries ``(name, kernel, columns)``, as in :class:`MultiKernelSVC`.
        A precomputed kernel is a :class:`~skmkl.kernels.Lookup`.
    covariates : list, default=None
        The columns of X to adjust for, by name or position, or the names of whole views. They are
        left out of any view that has them. Their numbers and levels must be fewer than the rows.
    alpha : float, default=0.05
        The level of the tests.
    correction : {"holm", "fdr"}, default="holm"
        For the number of views, as in :func:`view_significance`.

    Returns
    -------
    Association
        `p_values` and `p_adjusted`, as dicts by view. It prints as a table.

    Examples
    --------
    >>> import numpy as np
    >>> from skmkl.inspection import association_test
    >>> age, gene, noise, other = np.random.default_rng(0).normal(size=(4, 200))
    >>> X = np.column_stack([age, gene, age + other])
    >>> views = {"gene": [1], "ageing": [2]}
    >>> association_test(X, age + gene + noise, views, covariates=[0]).significant
    ['gene']
    """
    check_number("alpha", alpha, "(0, 1)")
    check_option("correction", correction, CORRECTIONS)
    entries.refuse_precomputed(views, "association_test")
    require_same_order(X, y=y)
    X = as_table(X)
    targets, outcome = _read_outcome(y, X)
    chosen, adjusted = _read_views(X, views, covariates)
    tested = [entry for entry in chosen if entry.columns]
    if not tested:
        raise ValueError("Every column of the views is a covariate. Give a view to test.")
    notes = []
    if left_out := [entry.name for entry in chosen if not entry.columns]:
        notes.append(f"The views {abridged(left_out)} hold only covariates, and are not tested.")
    with single_threaded_blas():
        p_values, sizes = _test_views(X, targets, tested, adjusted)
    if untestable := [name for name, p in p_values.items() if p is None]:
        notes.append(
            f"The views {abridged(untestable)} have too few rows, or they or the target do not "
            "vary beyond what the covariates explain. Their p-values are 1."
        )
    return Association(
        p_values={name: 1.0 if p is None else p for name, p in p_values.items()},
        n_samples=sizes,
        covariates=tuple(column_labels(X)[j] for j in adjusted),
        outcome=outcome,
        alpha=float(alpha),
        correction=correction,
        notes=tuple(notes),
    )


def _read_outcome(y: Any, X: Any) -> tuple[Array | Outcomes, str]:
    """The targets as columns of numbers or as survival outcomes, and what they were read as."""
    if is_survival(y):
        return read_outcomes("association_test", y, X), "survival times"
    _refuse_unnamed_survival(y)
    values = np.asarray(y)
    is_vector = values.size == len(np.atleast_1d(values))
    if values.dtype == object and values.ndim and not is_missing(values.ravel()).any():
        values = np.array(values.tolist())
    is_count = values.dtype.kind in "iu" and len(np.unique(values)) > _MAX_CLASSES
    if is_vector and not (is_count or values.dtype.kind in "fm"):
        classes, codes = read_labels("association_test", y, X)
        return 1.0 * (codes[:, None] == np.arange(len(classes) == 2, len(classes))), "classes"
    distinct, y = read_targets("association_test", y, X)
    targets = y[:, None] if distinct is None else distinct[y]
    if (targets == targets[0]).all():
        raise ValueError("y is constant, so nothing can be associated with it. Check the column.")
    return targets - np.median(targets, axis=0), "numbers"


def _refuse_unnamed_survival(y: Any) -> None:
    """Refuse several targets among which a time and an event may stand under other names.

    Read as numbers, they would make whatever drives the censoring look associated.
    """
    if len(shape := getattr(y, "shape", None) or np.shape(y)) != 2 or shape[1] < 2:
        return
    columns = read_columns(as_table(y))
    events, times = list(filter(_may_be_event, columns)), list(filter(_may_be_time, columns))
    if len(columns) > 2:  # many traits have such values, so their names must say it too
        events = [column for column in events if _EVENT_NAMES.search(str(column.label))]
        times = [column for column in times if _TIME_NAMES.search(str(column.label))]
    for time, event in product(times, events):
        if time is not event:
            raise ValueError(
                f"The columns {time.label!r} and {event.label!r} of y may be a censored time and "
                'its event. If so, pass a table of the two, named "time" and "event", with True '
                "where the event was seen. If they are ordinary targets, subtract its mean from "
                f"column {time.label!r}, which changes no p-value."
            )


def _may_be_event(column: Column) -> bool:
    """Tell whether a column has two values, or a few codes, as for competing events."""
    values = set(column.values[~column.missing].tolist())
    return len(values) == 2 or (len(values) > 2 and values <= {0, 1, 2, 3})


def _may_be_time(column: Column) -> bool:
    values = column.values[~column.missing]
    is_quantity = column.kind in ("number", "duration") and len(np.unique(values)) > 2
    return is_quantity and values.min() >= 0


def _read_views(X: Any, views: Any, covariates: Any) -> tuple[list[entries.Entry], list[int]]:
    """The entries with the positions of their columns, and those of the covariates."""
    views = entries.DictViews(views, "table") if isinstance(views, Mapping) else views
    if not isinstance(views, list | tuple):
        raise ValueError(
            "views must be a dict from each view's name to its columns, or a list of entries "
            f"(name, kernel, columns); got {type(views).__name__}."
        )
    entries.check(views, reserved=["views"])
    chosen, finder = entries.live_entries(views), ColumnFinder(X)
    entries.refuse_kernels_as_columns(chosen, X)
    require_columns({entry.name: entry.columns for entry in chosen}, X)
    found = {}
    for name, _, columns in chosen:
        with naming_errors(name):
            found[name] = np.atleast_1d(finder.find(slice(None) if columns is None else columns))
            if not len(found[name]):
                raise ValueError("Its entry selects no columns. Check the selection.")
    adjusted = _covariate_positions(covariates, finder, found)
    own = {name: tuple(j for j in found[name].tolist() if j not in adjusted) for name in found}
    return [entry._replace(columns=own[entry.name]) for entry in chosen], adjusted


def _covariate_positions(covariates: Any, finder: ColumnFinder, views: dict[str, Array]) -> list:
    if covariates is None:
        return []
    values = np.asarray(covariates) if hasattr(covariates, "shape") else np.zeros(0, int)
    if values.ndim > 1 or values.dtype.kind == "f" or len(values) > finder.count:
        raise ValueError(
            "covariates names columns of X, and holds no values itself. Add them to X, and pass "
            "their names or positions."
        )
    covariates, whole = as_selection(covariates), []
    if isinstance(covariates, list | tuple):
        names = views.keys() - finder.positions.keys()
        whole = [j for name in covariates if name in names for j in views[name].tolist()]
        covariates = [name for name in covariates if name not in names]
    try:
        return sorted({*whole, *np.atleast_1d(finder.find(covariates)).astype(int).tolist()})
    except ValueError as error:
        raise ValueError(f"In covariates: {error}") from error


def _test_views(
    X: Any, targets: Array | Outcomes, views: list[entries.Entry], covariates: list[int]
) -> tuple[dict[str, float | None], dict[str, int]]:
    """Each view's p-value and number of rows. Views on the same rows share their adjustment."""
    numbers = indicators = np.zeros((X.shape[0], 0))
    if covariates:
        numbers, indicators = CodedTable(X, covariates).design()
    columns = [j for entry in views if entry.is_table for j in entry.columns]
    coded: Any = CodedTable(X, columns) if columns else None
    # An order that depends neither on the targets nor on how the table was sorted.
    used = sorted({*covariates, *(j for entry in views for j in entry.columns)})
    keys = scramble(row_keys(take_columns(X, tuple(used))))
    order = np.lexsort((np.random.default_rng(0).random(len(keys)), keys))
    on_rows: dict[bytes, dict[str, Kernels]] = defaultdict(dict)
    for entry, table in zip(views, select_each(X, [v.columns for v in views]), strict=True):
        own: Kernels = partial(_own_kernels, entry, table)
        if entry.is_table:
            own = partial(coded.kernels, entry.columns)
        on_rows[order[~missing_rows(table)[order]].tobytes()][entry.name] = own
    found: dict[str, list[float]] = {entry.name: [] for entry in views}
    sizes = dict.fromkeys(found, 0)
    for key, kernels in on_rows.items():
        rows = np.frombuffer(key, order.dtype)
        sizes |= dict.fromkeys(kernels, len(rows))
        n_blocks = -(-len(rows) // LIMITS.association_rows) if len(rows) > _LEAST_FREEDOM else 0
        for block in (rows[k::n_blocks] for k in range(n_blocks)):
            adjustment = Adjustment.linear(numbers[block], indicators[block])
            freedom = len(block) - adjustment.basis.shape[1]
            if freedom < min(_USEFUL_FREEDOM, len(block) / 2):
                raise ValueError(
                    f"The covariates have {numbers.shape[1] + indicators.shape[1]:,} numbers and "
                    f"levels, which explain almost any values on the {len(block):,} rows that are "
                    f"tested together for the views {abridged(list(kernels))}. Nothing is left to "
                    "test. Adjust for fewer columns, such as a few principal components of them, "
                    "or leave out a view that few rows have."
                )
            if freedom < _LEAST_FREEDOM:
                continue
            own_targets = targets[block]
            if isinstance(own_targets, Outcomes):
                own_targets, adjustment = martingale_residuals(own_targets, adjustment)
            test = ScoreTest(own_targets, adjustment)
            for name, own in kernels.items() if test.is_possible else ():
                if p_values := test.p_values(own(block)):
                    found[name].append(_simes(p_values))
    return {name: _fisher(p_values) for name, p_values in found.items()}, sizes


def _own_kernels(entry: entries.Entry, table: Any, rows: Array) -> list[Array]:
    """A kernel that the user chose. It never sees the targets."""
    with naming_errors(entry.name):
        table = take_rows(table, rows)
        kernel = as_kernel(entry.kernel).fit(table)
        points = kernel.prepare(table)
        return list(np.array(kernel.stack(points, points, np.arange(kernel.n_kernels))))


def _simes(p_values: list[float]) -> float:
    """One p-value for a view's kernels, whose tests go together."""
    return float(np.min(np.sort(p_values) * len(p_values) / np.arange(1, len(p_values) + 1)))


def _fisher(p_values: list[float]) -> float | None:
    """One p-value for the blocks of rows, which are independent."""
    if len(p_values) < 2:
        return next(iter(p_values), None)
    return max(float(combine_pvalues(p_values).pvalue), float(np.finfo(float).tiny))
