"""`stability`, which finds the columns that refits on halves of the rows keep choosing.

This is stability selection with complementary pairs. Each fit names its q most important columns
out of p, and a column is selected if a share `threshold` of the fits name it. At most
``q**2 / ((2 * threshold - 1) * p)`` false columns are then expected, as doc/proofs_holdout.rst
proves.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.utils.parallel import Parallel, delayed

from .._certified.split import as_rows, take_block
from .._data.containers import column_labels, n_rows, take_rows
from .._data.targets import (
    group_codes,
    is_survival,
    read_labels,
    read_outcomes,
    require_same_order,
)
from .._fit.tasks import draw_seed
from .._persistence import stored
from .._unwrap import Found, find_models, frozen_parts, group_arguments, tags_of
from .._utils.arrays import Array
from .._utils.parameters import check_number, check_option
from .._utils.report import MAX_VIEWS_SHOWN, Page, Report, count_of
from .._validation.draws import draw_labels, raw_keys
from .._validation.held_out import shuffled
from ._wrapped import mean_by_name, refittable

# Each fit names as many columns as `max_false` allows at about this threshold.
_THRESHOLD = 0.7
_RANGE = 0.05, 0.95  # A range runs between these quantiles of the fits.


def stability(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    n_resamples: int = 40,
    groups: Any = None,
    max_false: float = 1,
    n_jobs: int | None = None,
    random_state: Any = 0,
) -> "Stability":
    """Find the columns that would come out again, by refits on halves of the rows.

    Each fit names its most important columns, and those that most fits name are selected. The
    expected number of false ones is at most `max_false`, if the rows or groups are independent, and
    no column that is unrelated to y is named more often than the average column. See
    :ref:`stability`.

    Parameters
    ----------
    estimator : estimator
        Any estimator that has `feature_importances_`, `coef_` or `view_importances_`, alone or in a
        Pipeline, search or wrapper. It is cloned. Put every step that learns from y inside it.
    X : array-like, sparse matrix, table or list
        The rows.
    y : array-like, table or structured array of length n_samples
        The labels, targets or survival outcomes. Each half gets half of each class, or of the
        events.
    n_resamples : int, default=40
        The number of fits. It is even, since both halves of each split are fitted.
    groups : array-like of shape (n_samples,), default=None
        Labels for rows that belong together, such as one patient's. A group stays in one half.
    max_false : float, default=1
        The limit on the expected number of false columns. A higher one gives a longer list.
    n_jobs : int, default=None
        How many fits run at once. -1 is all the cores.
    random_state : int, RandomState or None, default=0
        Seeds the halves.

    Returns
    -------
    Stability
        The selected columns, and each column's and view's importance. It prints as a table.

    Examples
    --------
    >>> import numpy as np
    >>> from skmkl import MultiKernelSVC
    >>> from skmkl.inspection import stability
    >>> X = np.random.default_rng(0).normal(size=(120, 30))
    >>> result = stability(MultiKernelSVC(), X, X[:, 3] + X[:, 7] > 0, n_resamples=10)
    >>> sorted(result.selected)
    [3, 7]
    """
    if check_number("n_resamples", n_resamples, "[2, inf)", integer=True) % 2:
        raise ValueError(
            f"n_resamples must be even, since halves come in pairs; got {n_resamples}."
        )
    check_number("max_false", max_false, "(0, inf)")
    check_number("n_jobs", n_jobs, "(-inf, inf)", integer=True, also=[None])
    refits = _Refits(estimator, X, y, groups)
    halves = refits.halves(n_resamples // 2, draw_seed(random_state))
    fits = Parallel(n_jobs)(delayed(refits.importances)(rows) for rows in halves)

    columns, importances = _aligned([fit.columns for fit in fits])
    views, of_views = _aligned([fit.views for fit in fits])
    allowance = max_false * max(len(columns), 1)
    n_named = max(
        min(math.isqrt(int((2 * _THRESHOLD - 1) * allowance + 1e-9)), len(columns) - 1), 1
    )
    # A column must beat the first that is not named. Ties would favour the same columns each time.
    runners_up = np.sort(np.pad(importances, ((0, 0), (2, 0))))[:, -n_named - 1]
    return Stability(
        columns=columns,
        frequencies=(importances > runners_up[:, None]).mean(axis=0),
        importances=importances.mean(axis=0),
        ranges=np.quantile(importances, _RANGE, axis=0).T,
        views=views,
        view_importances=of_views.mean(axis=0),
        view_ranges=np.quantile(of_views, _RANGE, axis=0).T,
        threshold=(1 + n_named**2 / allowance) / 2,
        n_named=n_named,
        max_false=max_false,
        n_resamples=n_resamples,
    )


class _Importances(NamedTuple):
    """One fit's importances, by the labels of its columns and by the names of its views."""

    columns: dict[Any, float]
    views: dict[str, float]


class _Refits:
    """The checked input of `stability`, on halves of which it fits the estimator.

    A *unit* is a group, or a row with the copies that resampling made of it. `units` has each
    row's, and `strata` has each unit's class, or whether it had an event.
    """

    def __init__(self, estimator: Any, X: Any, y: Any, groups: Any) -> None:
        if not hasattr(estimator, "fit") or (tags := tags_of(estimator)) is None:
            raise ValueError(f"stability needs a scikit-learn estimator; got {estimator!r}.")
        self.estimator = refittable(estimator)
        if frozen := frozen_parts(self.estimator):
            raise ValueError(
                f"The frozen {', '.join(frozen)} would be the same on every half, so its columns "
                "would seem stable. Remove FrozenEstimator, or transform X with it beforehand."
            )
        require_same_order(X, y=y, groups=groups)
        self.X, self.y, self.is_pairwise = as_rows(X), y, tags.input_tags.pairwise
        if y is None or len(y) != n_rows(self.X):
            raise ValueError(f"y must have an item for each of the {n_rows(self.X):,} rows of X.")
        self.y, strata = as_rows(y), np.zeros(len(y), np.intp)
        if is_survival(y):
            strata = read_outcomes("stability", y, self.X).events.astype(np.intp)
        elif tags.estimator_type == "classifier":
            strata = read_labels("stability", y, self.X)[1]
        if groups is None:
            keys = raw_keys(self.X, self.is_pairwise)
            units = draw_labels(self.X, raw_keys(self.y), pairwise=self.is_pairwise, keys=keys)
        else:
            units = group_codes(groups, len(y))
        _, firsts, self.units = np.unique(units, return_index=True, return_inverse=True)
        self.strata = strata[firsts]
        if len(firsts) < 4:
            raise ValueError(f"Halves need 4 or more distinct rows, or groups; got {len(firsts)}.")
        self.group_arguments = [] if groups is None else group_arguments(self.estimator)

    def halves(self, n_pairs: int, seed: int) -> list[Array]:
        """Return the positions of the rows in both halves of some random, stratified splits."""
        halves = []
        for pair_seed in np.random.default_rng(seed).integers(2**31, size=n_pairs):
            sides = np.argsort(shuffled(self.strata, pair_seed))[self.units] % 2
            halves += [np.flatnonzero(sides == 0), np.flatnonzero(sides == 1)]
        return halves

    def importances(self, rows: Array) -> _Importances:
        """Fit a copy of the estimator on some rows, and return its importances."""
        X = (
            take_block(self.X, rows, rows)
            if self.is_pairwise
            else take_rows(self.X, rows, lazy=True)
        )
        params = dict.fromkeys(self.group_arguments, self.units[rows])
        try:
            fitted = clone(self.estimator).fit(X, take_rows(self.y, rows), **params)
        except ValueError as error:
            raise ValueError(
                f"{error}\nThis was a fit on half of the rows, {len(rows):,} of them. Each class "
                "needs enough rows, or groups, for both halves."
            ) from error
        is_table = len(getattr(X, "shape", ())) == 2
        of_columns = find_models(fitted, lambda model: _column_sizes(model) is not None)
        of_views = find_models(fitted, lambda model: hasattr(model, "view_importances_"))
        if not (of_columns or of_views):
            raise ValueError(
                f"The fitted {type(fitted).__name__} has no feature_importances_, coef_ or "
                "view_importances_, so it names no columns. Use an estimator that has one of them."
            )
        return _Importances(
            mean_by_name(
                [_by_label(found, column_labels(X) if is_table else []) for found in of_columns]
            ),
            mean_by_name([found.model.view_importances_ for found in of_views]),
        )


def _column_sizes(model: Any) -> Array | None:
    """Return a model's `feature_importances_`, or else the sizes of its `coef_`, or else None."""
    if hasattr(model, "feature_importances_"):
        return model.feature_importances_
    return np.abs(np.atleast_2d(model.coef_)).sum(axis=0) if hasattr(model, "coef_") else None


def _by_label(found: Found, labels: list) -> dict[Any, float]:
    """Return a model's shares of the importance, by the `labels` of the columns of the user's X.

    Columns are traced through a Pipeline's steps by name. One that a step drops gets 0, and the
    indicators of a column's levels are added up. If a step makes columns that cannot be traced,
    such as words, all the model's columns go by the names that the steps give them.
    """
    sizes = np.asarray(_column_sizes(found.model), dtype=float)
    shares = (sizes / (sizes.sum() or 1)).tolist()
    labels = labels or ([] if found.steps else list(range(len(shares))))  # X may be a list of rows.
    given = {k if isinstance(k, str) else f"x{j}": k for j, k in enumerate(labels)}
    names: Any = list(given) or None
    for step in found.steps:
        if hasattr(step, "get_feature_names_out"):  # Any other step must keep the columns' order.
            names = step.get_feature_names_out(names)
    if names is None or len(names) != len(shares):
        raise ValueError(
            "A step of the Pipeline changes the columns without naming them, so their importances "
            "cannot be traced. Give it get_feature_names_out, or transform X with it beforehand."
        )
    origins = [_origin(str(name), given) for name in names]
    if None in origins:
        return dict(zip(map(str, names), shares, strict=True))
    totals = dict.fromkeys(given.values(), 0.0)
    for origin, share in zip(origins, shares, strict=True):
        totals[origin] += share
    return totals


def _origin(name: str, given: dict[str, Any]) -> Any:
    """Return the label of the column that a step's output comes from, or None for a new column.

    A ColumnTransformer puts "step__" before a column's name, and an encoder puts "_level" after it.
    """
    pieces = name.split("__")
    ends = ["__".join(pieces[k:]) for k in range(len(pieces))]
    starts = [end[:k] for end in ends[::-1] for k in range(len(end))[::-1] if end[k] == "_"]
    return next((given[one] for one in ends + starts if one in given), None)


def _aligned(fits: Sequence[dict[Any, float]]) -> tuple[list, Array]:
    """Return all the fits' keys, and their values as (n_fits, n_keys), with 0 for a missing one."""
    keys = list(dict.fromkeys(key for fit in fits for key in fit))
    return keys, np.array([[fit.get(key, 0.0) for key in keys] for fit in fits])


@stored("stability")
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Stability(Report):
    """The columns that refits keep choosing, and how far the importances vary between refits.

    :func:`stability` returns it. Print it, show it in a notebook, or draw it with
    :class:`StabilityDisplay`. As an array it is its `frequencies`, so `stability` can be the score
    function of scikit-learn's ``SelectKBest``.

    Attributes
    ----------
    selected : list
        The labels or positions of the stable columns, the most often named first.
    columns : list
        The labels or positions of all the columns, in the order of X. It is empty if the model has
        importances only for its views.
    frequencies : ndarray of shape (n_features,)
        The share of the fits that had each column among their `n_named` most important.
    importances : ndarray of shape (n_features,)
        Each column's share of the importance, as a mean over the fits.
    ranges : ndarray of shape (n_features, 2)
        Its 5% and 95% quantiles over the fits. These are no confidence limits.
    views : list of str
        The names of the views, if the model has any.
    view_importances, view_ranges : ndarray of shape (n_views,) and (n_views, 2)
        The same figures for `view_importances_`.
    threshold : float
        The frequency from which a column is selected.
    n_named : int
        The number of columns that each fit names.
    max_false : float
        The limit on the expected number of false columns in `selected`.
    n_resamples : int
        The number of fits.
    """

    columns: list
    frequencies: Array
    importances: Array
    ranges: Array
    views: list[str]
    view_importances: Array
    view_ranges: Array
    threshold: float
    n_named: int
    max_false: float
    n_resamples: int

    @property
    def selected(self) -> list:
        return [self.columns[k] for k in self._order() if self.frequencies[k] >= self.threshold]

    @property
    def assumption(self) -> str:
        """The statement about false columns, with its conditions."""
        return (
            f"The expected number of false columns is at most {self.max_false:g}, if the rows or "
            "groups are independent, and no column that is unrelated to y is named more often "
            "than the average column. A column that only goes with a true one is not false."
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(self.frequencies, dtype)

    def _order(self) -> list[int]:
        """List the columns' positions by falling frequency, and then by falling importance."""
        return np.lexsort((-self.importances, -self.frequencies)).tolist()

    def to_dict(self, by: str = "feature") -> dict[str, dict[Any, Any]]:
        """Return ``{figure: {name: value}}`` for ``pandas.DataFrame``, with the leading ones first.

        Parameters
        ----------
        by : {"feature", "view"}, default="feature"
            Whether the names are those of the columns or of the views.
        """
        check_option("by", by, ("feature", "view"))
        names, order = self.columns, self._order()
        figures = {"frequency": self.frequencies, "selected": self.frequencies >= self.threshold}
        means, ranges = self.importances, self.ranges
        if by == "view":
            names, order, figures = self.views, np.argsort(-self.view_importances).tolist(), {}
            means, ranges = self.view_importances, self.view_ranges
        figures |= {"importance": means, "low": ranges[:, 0], "high": ranges[:, 1]}
        return {key: {names[k]: row[k].item() for k in order} for key, row in figures.items()}

    def _page(self) -> Page:
        """Return the headline, a row for each view and leading column, and the remarks."""
        n_selected, rows = len(self.selected), []
        for by in ("feature", "view") if len(self.views) > 1 else ("feature",):
            table = self.to_dict(by)
            n_shown = max(n_selected, MAX_VIEWS_SHOWN // 2)
            for name in list(table["importance"])[:n_shown]:
                mean, low, high = (table[key][name] for key in ("importance", "low", "high"))
                label, frequency = f"view {name}", ""
                if by == "feature":
                    label = str(name)
                    frequency = f"{table['frequency'][name]:.0%}" + " *" * table["selected"][name]
                rows.append((label, frequency, f"{mean:.3f} [{low:.3f}, {high:.3f}]"))
        headline = (
            f"Stable columns: {n_selected} of {len(self.columns):,} "
            f"({self.n_resamples} fits on halves of the rows)."
        )
        method = (
            f"Each fit names its top {count_of(self.n_named, 'column')}, and * marks those that "
            f"{self.threshold:.1%} of the fits name. A higher max_false gives a longer list."
        )
        ranges = "A range holds 90% of the fits. to_dict() has every column and view."
        header = "Column", "Named by", "Importance [range]"
        return Page(headline, header, rows, {"Notes": [method, self.assumption, ranges]})
