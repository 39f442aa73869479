"""`association_test`, which tests each view given some covariates, and the report that it returns.

This file reads the targets, the views and the covariates, and makes each view's Grams on the rows
that have the view. The test itself is in `_score_test.py`.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from scipy.stats import combine_pvalues

from .._data.containers import (
    abridged,
    as_table,
    column_labels,
    take_columns,
    take_rows,
)
from .._data.hashing import row_keys, scramble
from .._data.schema import ColumnFinder, as_selection
from .._data.table import Column, Table, null_cells
from .._data.targets import (
    Outcomes,
    is_survival,
    read_labels,
    read_outcomes,
    read_targets,
    require_same_order,
)
from .._fit import entries
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.limits import LIMITS
from .._utils.parameters import check_option, check_probability
from .._utils.report import CORRECTIONS, MAX_VIEWS_SHOWN, Page, ViewTests
from .._utils.threads import use_cores
from ..kernels._bank import naming_errors
from ..kernels._distances import dense
from ..kernels._kernel import as_kernel
from ..kernels._table.coding import FOR_CLASSES, CodedRows, TableCoding
from ..kernels._table.distances import DistancesTo, Metric
from ._score_test import MIN_FREEDOM, Adjustment, ScoreTest

# Whole numbers are classes if they take no more values than this.
_MAX_CLASSES = 10
# Covariates that use up most of the rows' degrees of freedom must leave this many. With 9 left, a
# column that decides the label had a p-value of 0.07.
_USEFUL_FREEDOM = 20
# Columns of y with such names may be a survival time and its event.
_TIME_NAMES = re.compile("time|duration|surv|follow|stop|days|weeks|months", re.IGNORECASE)
_EVENT_NAMES = re.compile("stat|event|dead|death|died|cens", re.IGNORECASE)


def association_test(
    X: Any,
    y: Any,
    views: Any,
    *,
    covariates: Any = None,
    alpha: float = 0.05,
    correction: str = "holm",
) -> "Association":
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
    alpha = check_probability("alpha", alpha)
    check_option("correction", correction, CORRECTIONS)
    entries.refuse_precomputed(views, "association_test")
    require_same_order(X, y=y)
    X = as_table(X)
    targets, outcome = _read_outcome(y, X)
    all_views, adjusted = _read_views(X, views, covariates)
    tested = [view for view in all_views if view.columns]
    if not tested:
        raise ValueError("Every column of the views is a covariate. Give a view to test.")
    with use_cores(None):
        by_block, n_samples = _test_views(X, targets, tested, adjusted)
    notes = []
    if left_out := [view.name for view in all_views if not view.columns]:
        notes.append(f"The views {abridged(left_out)} hold only covariates, and are not tested.")
    if untestable := [name for name in by_block if not by_block[name]]:
        notes.append(
            f"The views {abridged(untestable)} have too few rows, or they or the target do not "
            "vary beyond what the covariates explain. Their p-values are 1."
        )
    return Association(
        p_values={name: _combined(p_values) for name, p_values in by_block.items()},
        n_samples=n_samples,
        covariates=tuple(column_labels(X)[j] for j in adjusted),
        outcome=outcome,
        alpha=alpha,
        correction=correction,
        notes=tuple(notes),
    )


def _read_outcome(y: Any, X: Any) -> tuple[Array | Outcomes, str]:
    """Return y as targets for the score test, and their kind for the report, such as "classes".

    Survival outcomes stay as they are. Other targets have shape (n_rows, n_columns), and are class
    indicators, or numbers minus their medians. Integers count as classes if they have at most
    `_MAX_CLASSES` distinct values. X is used only to check the number of rows.
    """
    if is_survival(y):
        return read_outcomes("association_test", y, X), "survival times"
    _refuse_unnamed_survival(y)
    values = np.asarray(y)
    is_vector = values.size == len(np.atleast_1d(values))
    if values.dtype == object and values.ndim and not null_cells(values).any():
        # Numbers that are held as Python objects get a numeric dtype this way.
        values = np.array(values.tolist())
    is_count = values.dtype.kind in "iu" and len(np.unique(values)) > _MAX_CLASSES
    if is_vector and not (is_count or values.dtype.kind in "fm"):
        classes, codes = read_labels("association_test", y, X)
        indicators = np.eye(len(classes))[codes]
        # With two classes, one indicator says all that the other does.
        return indicators[:, 1:] if len(classes) == 2 else indicators, "classes"
    # Several targets come as their distinct rows, and each row's position among those.
    distinct, y = read_targets("association_test", y, X)
    targets = y[:, None] if distinct is None else distinct[y]
    if (targets == targets[0]).all():
        raise ValueError("y is constant, so nothing can be associated with it. Check the column.")
    # Subtract the median, or the test would mistake small variation around a large mean for
    # rounding error.
    return targets - np.median(targets, axis=0), "numbers"


def _refuse_unnamed_survival(y: Any) -> None:
    """Raise if y has several columns, two of which look like a survival time and its event flag.

    Survival outcomes are recognised by their column names, so under other names they would be
    tested as ordinary numbers. A view that affects only the censoring would then seem associated.
    """
    if len(shape := getattr(y, "shape", None) or np.shape(y)) != 2 or shape[1] < 2:
        return
    columns = list(Table.checked(y).columns())
    events = [column.label for column in columns if _may_be_event(column)]
    times = [column.label for column in columns if _may_be_time(column)]
    for time, event in product(times, events):
        # With more than two columns, such values often occur by chance, so the columns' names must
        # also suggest a time and an event.
        is_named = _TIME_NAMES.search(str(time)) and _EVENT_NAMES.search(str(event))
        if time != event and (is_named or len(columns) == 2):
            raise ValueError(
                f"The columns {time!r} and {event!r} of y may be a censored time and its event. If "
                'so, pass a table of the two, named "time" and "event", with True where the event '
                f"was seen. If they are ordinary targets, subtract its mean from column {time!r}, "
                "which changes no p-value."
            )


def _may_be_event(column: Column) -> bool:
    """Tell whether a column could mark events: it has two values, or only codes from 0 to 3."""
    values = set(column.values[~column.missing].tolist())
    return len(values) == 2 or (len(values) > 2 and values <= {0, 1, 2, 3})


def _may_be_time(column: Column) -> bool:
    """Tell whether a column could hold survival times: 3 or more distinct numbers, all >= 0."""
    values = column.values[~column.missing]
    return column.kind in ("number", "duration") and len(np.unique(values)) > 2 and min(values) >= 0


def _read_views(X: Any, views: Any, covariates: Any) -> tuple[list[entries.Entry], list[int]]:
    """Check the user's `views` and `covariates`, and find their columns' positions in X.

    Return two lists. The first has an `Entry` for each view, whose `columns` are the positions of
    the view's columns, excluding any covariates. The second has the covariates' positions.
    """
    views = entries.DictViews(views, "table") if isinstance(views, Mapping) else views
    if not isinstance(views, list | tuple):
        raise ValueError(
            "views must be a dict from each view's name to its columns, or a list of entries "
            f"(name, kernel, columns); got {type(views).__name__}."
        )
    entries.check(views, reserved=["views"])
    views = entries.live_entries(views)
    positions = {
        view.name: np.ravel(range(X.shape[1]) if columns is None else columns).tolist()
        for view, columns in zip(views, entries.view_columns(views, X), strict=True)
    }
    adjusted = [] if covariates is None else _covariate_positions(covariates, X, positions)
    others = {name: tuple(j for j in positions[name] if j not in adjusted) for name in positions}
    return [view._replace(columns=others[view.name]) for view in views], adjusted


def _covariate_positions(covariates: Any, X: Any, views: dict[str, list[int]]) -> list[int]:
    """Return the sorted positions in X of the columns that the user gave as `covariates`.

    `views` maps each view's name to its columns' positions. A view's name in `covariates` stands
    for all of that view's columns.
    """
    # It is an easy mistake to pass the covariates' values, as other packages take them.
    values = np.asarray(covariates) if hasattr(covariates, "shape") else np.zeros(0, int)
    if values.ndim > 1 or values.dtype.kind == "f" or len(values) > X.shape[1]:
        raise ValueError(
            "covariates names columns of X, and holds no values itself. Add them to X, and pass "
            "their names or positions."
        )
    finder = ColumnFinder(X)
    covariates = as_selection(covariates)
    if isinstance(covariates, list | tuple):
        # If a column and a view have the same name, the column is meant.
        names = [name for name in views if name not in finder.positions]
        covariates = [j for item in covariates for j in (views[item] if item in names else [item])]
    try:
        return np.unique(finder.find(covariates)).astype(int).tolist()
    except ValueError as error:
        raise ValueError(f"In covariates: {error}") from error


def _test_views(
    X: Any, targets: Array | Outcomes, views: list[entries.Entry], covariates: list[int]
) -> tuple[dict[str, list[float]], dict[str, int]]:
    """Run the kernel score test of each view, adjusted for the columns at positions `covariates`.

    A view is tested only on the rows that have it. To limit the cost, many rows are divided into
    disjoint blocks, which are tested separately. Return two dicts by view name: the list of
    p-values, one for each block in which a test was possible, and the number of rows that have the
    view.
    """
    numbers = indicators = np.zeros((X.shape[0], 0))
    if covariates:
        numbers, indicators = _CodedColumns(X, covariates).design()
    columns = [j for view in views if view.is_table for j in view.columns]
    coded: Any = _CodedColumns(X, columns) if columns else None

    # The rows are put in an order that depends neither on the targets nor on how X was sorted.
    used = sorted({*covariates, *(j for view in views for j in view.columns)})
    table = Table(X)
    keys = scramble(row_keys(table.select(tuple(used))))
    # Rows with equal keys are shuffled, since X may have been sorted by the targets.
    order = np.lexsort((np.random.default_rng(0).random(len(keys)), keys))
    # Views that are present in the same rows share one ScoreTest, which is costly to set up.
    by_rows = defaultdict(list)
    n_samples = {}
    for view in views:
        rows = order[~table.select(view.columns).missing_rows()[order]]
        by_rows[rows.tobytes()].append(view)
        n_samples[view.name] = len(rows)

    by_block: dict[str, list[float]] = {view.name: [] for view in views}
    for key, sharing in by_rows.items():
        for rows in _blocks(np.frombuffer(key, order.dtype)):
            adjustment = Adjustment.linear(numbers[rows], indicators[rows])
            if adjustment.freedom < min(_USEFUL_FREEDOM, len(rows) / 2):
                raise ValueError(
                    f"The covariates have {numbers.shape[1] + indicators.shape[1]:,} numbers and "
                    f"levels, which explain almost any values on the {len(rows):,} rows that are "
                    f"tested together for the views {abridged([view.name for view in sharing])}. "
                    "Nothing is left to test. Adjust for fewer columns, such as a few principal "
                    "components of them, or leave out a view that few rows have."
                )
            test = ScoreTest(targets[rows], adjustment)
            if not test.is_possible:
                continue
            for view in sharing:
                make_grams = coded.grams if view.is_table else partial(_chosen_grams, table)
                if p := test.p_value(make_grams(view, rows)):
                    by_block[view.name].append(p)
    return by_block, n_samples


def _blocks(rows: Array) -> list[Array]:
    """Split row indices into disjoint blocks, each to be tested separately.

    A test's cost is quadratic in its rows, so a limit on the block size keeps the total cost
    linear. The list is empty if there are too few rows for any test.
    """
    n_blocks = math.ceil(len(rows) / LIMITS.association_rows) if len(rows) > MIN_FREEDOM else 0
    return [rows[k::n_blocks] for k in range(n_blocks)]


def _combined(p_values: list[float]) -> float:
    """Combine one view's p-values on independent blocks of rows, by Fisher's method.

    A view that could be tested in no block gets 1. The result is never rounded to 0.
    """
    if len(p_values) < 2:
        return min(p_values, default=1.0)
    return float(max(combine_pvalues(p_values).pvalue, np.finfo(float).tiny))


def _chosen_grams(table: Table, view: entries.Entry, rows: Array) -> list[Array]:
    """Return the Grams, on the given `rows`, of the kernel or bank that the user chose for a view.

    The kernel is fitted on those rows. It is not shown the targets, since a kernel that had learned
    from them would invalidate the test.
    """
    with naming_errors(view.name):
        X = take_rows(table.select(view.columns).native, rows)
        kernel = as_kernel(view.kernel).fit(X)
        points = kernel.prepare(X)
        # The Grams are copied, since the test overwrites them.
        return list(np.array(kernel.stack(points, points, np.arange(kernel.n_kernels))))


class _CodedColumns:
    """Some columns of X, of any type, turned into numbers as the "table" kernel does it.

    That is done once for all the views, and without the targets. `columns` has the sorted positions
    in X. `features` has shape (n_rows, n_features), where a column may give several features, such
    as a date's value and its weekday. ``coding.owners`` has each feature's column, as a position in
    `columns`.
    """

    def __init__(self, X: Any, columns: Sequence[int]) -> None:
        self.columns = np.unique(columns)
        self.table = Table(dense(take_columns(X, tuple(self.columns.tolist()))))
        self.coding = TableCoding(self.table, np.ones(X.shape[0]), FOR_CLASSES)
        self.features = self.coding(self.table).dense

    def grams(self, view: entries.Entry, rows: Array) -> list[Array]:
        """Return a view's linear and Laplacian Grams on some `rows`, or none if it is constant.

        The first is minus half the squared distances, which becomes the linear kernel when the test
        centres it. The second is exp(-d / mean(d)), for the Manhattan distances d.
        """
        chosen = np.flatnonzero(np.isin(self.columns[self.coding.owners], view.columns))
        values = self.features[np.ix_(rows, chosen)]
        if (values == values[0]).all():
            return []
        # Every feature has a relevance of 1. The extra one is for a sparse block, and there is
        # none.
        metric = Metric(self.coding.is_level[chosen], np.ones(len(chosen) + 1), len(chosen))
        points = metric.points(CodedRows(values))
        manhattan, squared = distances = np.empty((2, len(rows), len(rows)))
        DistancesTo(points, metric, np.float64).write(points, distances)
        squared *= -0.5
        manhattan *= -1 / manhattan.mean()
        return [squared, np.exp(manhattan, out=manhattan)]

    def design(self) -> tuple[Array, Array]:
        """Return these columns as covariates, in two design matrices: numbers and 0/1 indicators.

        A numeric column keeps its raw values, without the transformation that the kernel applies.
        Its missing values are filled with the median, and are marked by an indicator. A feature
        that is coded as levels gets an indicator for each level. Any other feature keeps its coded
        values.
        """
        features = [f for column in self.coding.columns.values() for f in column.features]
        empty = np.zeros((len(self.features), 0))
        numbers, indicators = [empty], [empty]
        for feature, j, coded in zip(features, self.coding.owners, self.features.T, strict=True):
            # A feature with no scale holds codes of levels.
            if feature.scale is None:
                indicators.append(coded[:, None] == np.unique(coded))
            elif feature.aspect == "value" and self.coding.columns[j].kind != "level":
                values = self.coding.raw_values(self.table, np.array([j]))
                numbers.append(np.where(np.isfinite(values), values, feature.scale.median))
            else:
                numbers.append(coded)
        return np.column_stack(numbers), np.column_stack(indicators)


# The report prints these, and adds the last for survival times.
_ASSUMPTIONS = (
    "The rows are independent, and the views were chosen without looking at the target.",
    "The covariates act through sums, curves, steps and products of two. Whatever is not among "
    "them may be the cause of an association.",
    "The p-values are approximate, and most of all with fewer than 10 rows of a class.",
)
_OF_SURVIVAL = "Given the covariates, censoring has nothing to do with the event or with the view."


@stored("association")
@dataclass(frozen=True, repr=False, kw_only=True)
class Association(ViewTests):
    """Whether each view is associated with the target, given the covariates.

    :func:`association_test` returns it. Print it, or show it in a notebook. Every dict is by the
    views' names, in the order in which they were given.

    Attributes
    ----------
    p_values : dict
        Each view's p-value, not corrected.
    p_adjusted : dict
        The same, corrected for the number of views.
    significant : list of str
        The views whose adjusted p-value is at most `alpha`, smallest first.
    n_samples : dict
        The number of rows that have each view.
    covariates : tuple
        The columns that were adjusted for.
    outcome : str
        What y was read as: "classes", "numbers" or "survival times".
    alpha : float
        The level of the tests.
    correction : str
        "holm" or "fdr".
    notes : tuple of str
        Remarks on these figures.
    """

    p_values: dict[str, float]
    n_samples: dict[str, int]
    covariates: tuple
    outcome: str
    alpha: float
    correction: str
    notes: tuple[str, ...] = ()

    @property
    def p_adjusted(self) -> dict[str, float]:
        """Each view's p-value, corrected for the number of views."""
        return self._adjusted(self.p_values)

    @property
    def significant(self) -> list[str]:
        """The views whose adjusted p-value is at most `alpha`, smallest first."""
        return sorted(self._significant(self.p_values), key=self.p_values.__getitem__)

    def to_dict(self) -> dict[str, dict]:
        """Return the results as ``{column: {view: value}}``, which ``pandas.DataFrame`` accepts."""
        return {
            "n_samples": dict(self.n_samples),
            "p_value": dict(self.p_values),
            "p_adjusted": self.p_adjusted,
        }

    def _page(self) -> Page:
        """Return the headline, table and remarks that are printed, or shown in a notebook."""
        given = f", given {abridged(self.covariates)}" if self.covariates else ""
        counts = f"{len(self.significant):,} of {len(self.p_values):,}"
        headline = f"Views associated with the {self.outcome}{given}: {counts}."
        adjusted = {name: self._starred(p, f"{p:.2g}") for name, p in self.p_adjusted.items()}
        rows = [
            (str(name), f"{self.n_samples[name]:,}", f"{self.p_values[name]:.2g}", adjusted[name])
            for name in sorted(self.p_values, key=self.p_values.__getitem__)[:MAX_VIEWS_SHOWN]
        ]
        assumptions = [*_ASSUMPTIONS, _OF_SURVIVAL if self.outcome == "survival times" else ""]
        remarks = {"Assumptions": assumptions, "Notes": self._table_notes(len(adjusted))}
        return Page(headline, ("View", "Rows", "p", "adjusted p"), rows, remarks)
