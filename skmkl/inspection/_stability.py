"""`stability`, which finds the columns that refits on halves of the rows keep choosing.

This is stability selection with complementary pairs. Each fit names its q most important columns
out of p, and a column is selected if a share `threshold` of the fits name it. At most
``q**2 / ((2 * threshold - 1) * p)`` false columns are then expected, as doc/proofs_holdout.rst
proves.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.utils.parallel import Parallel, delayed

from .._certified.split import as_rows, take_block
from .._certified.wrapper import HoldoutMixin
from .._data.containers import column_labels, n_rows, take_columns, take_rows
from .._data.targets import (
    group_codes,
    is_survival,
    read_labels,
    read_outcomes,
    require_same_order,
)
from .._estimators.base import KernelEstimator
from .._fit.tasks import draw_seed
from .._gram.by_column import columns_of
from .._persistence import stored
from .._unwrap import Found, find_models, frozen_parts, group_arguments, tags_of
from .._utils.arrays import Array, evenly_spaced
from .._utils.parameters import check_number, check_option
from .._utils.report import MAX_VIEWS_SHOWN, Page, Report, count_of
from .._validation.draws import draw_labels, raw_keys
from .._validation.held_out import shuffled
from ..kernels._bank import Joined
from ..kernels._distances import dense
from ..kernels._transformed import transformer_label_use
from ._association import association_test
from ._significance import with_interval
from ._wrapped import mean_by_name, refittable

# Each fit names as many columns as `max_false` allows at about this threshold.
_THRESHOLD = 0.7
_RANGE = 0.05, 0.95  # A range runs between these quantiles of the fits.
_ROWS_TO_JUDGE = 2000  # A column counts as constant if it is so on this many rows.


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
    no column that is unrelated to y is named more often than the average column. With
    several views, a named column must also go with y on its own. See :ref:`stability`.

    Parameters
    ----------
    estimator : estimator
        Any estimator that has `feature_importances_`, `coef_` or `view_importances_`, alone or in a
        Pipeline, search or wrapper. It is cloned. Put every step that learns from y inside it. A
        step without ``get_feature_names_out`` must keep the order of the columns.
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
        Seeds the halves, and gives each fit its own ``random_state``.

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
    halves = list(refits.halves(n_resamples // 2, draw_seed(random_state)))
    fits = Parallel(n_jobs)(delayed(refits.importances)(*half) for half in halves)
    by_column, by_view = zip(*fits, strict=True)

    columns, importances = _aligned(by_column, refits.labels)
    views, of_views = _aligned(by_view, [])
    # Only the columns that a fit could name may count in p, or the limit would be too low.
    n_candidates = max(len(set().union(*by_column) - refits.constant_columns()), 1)
    n_named, threshold = _selection_rule(n_candidates, max_false)
    # A column must beat the first that is not named. Ties would favour the same columns each time.
    runners_up = np.sort(np.pad(importances, ((0, 0), (2, 0))))[:, -n_named - 1]
    is_named = importances > runners_up[:, None]
    # Every view gets about the same room to fit noise, so a small view's columns would lead in each
    # fit. A test on the same half keeps an unrelated column's chance to that of the average one.
    for (rows, _), named in zip(halves, is_named, strict=True) if len(views) > 1 else ():
        positions = np.flatnonzero(named[: len(refits.labels) or None])
        named[positions] = refits.p_values(rows, positions) <= n_named / n_candidates
    return Stability(
        columns=columns,
        frequencies=is_named.mean(axis=0),
        importances=importances.mean(axis=0),
        ranges=np.quantile(importances, _RANGE, axis=0).T,
        views=views,
        view_importances=of_views.mean(axis=0),
        view_ranges=np.quantile(of_views, _RANGE, axis=0).T,
        threshold=threshold,
        n_named=n_named,
        max_false=max_false,
        n_resamples=n_resamples,
    )


def _selection_rule(n_columns: int, max_false: float) -> tuple[int, float]:
    """Return how many columns each fit names, and the threshold that then meets `max_false`."""
    allowance = max_false * n_columns
    if allowance < 1:
        raise ValueError(
            f"With {n_columns:,} columns, no selection can keep the false ones below "
            f"max_false={max_false:g}. Raise it to {1 / n_columns:.3g} or more."
        )
    most = math.isqrt(int((2 * _THRESHOLD - 1) * allowance + 1e-9))
    n_named = max(min(most, n_columns - 1), 1)
    return n_named, (1 + n_named**2 / allowance) / 2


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
        self.X, self.is_pairwise = as_rows(X), tags.input_tags.pairwise
        is_table = len(getattr(self.X, "shape", ())) == 2 and not self.is_pairwise
        self.labels = column_labels(self.X) if is_table else []
        if y is None or len(y) != n_rows(self.X):
            raise ValueError(f"y must have an item for each of the {n_rows(self.X):,} rows of X.")
        self.y, strata = as_rows(y), np.zeros(len(y), np.intp)
        if is_survival(y):
            strata = read_outcomes("stability", y, self.X).events.astype(np.intp)
        elif tags.estimator_type == "classifier" and np.prod(np.shape(y)[1:]) == 1:
            strata = read_labels("stability", y, self.X)[1]
        if groups is None:
            units = draw_labels(self.X, raw_keys(self.y), pairwise=self.is_pairwise)
        else:
            units = group_codes(groups, len(y))
        _, firsts, self.units = np.unique(units, return_index=True, return_inverse=True)
        self.strata = strata[firsts]
        if len(firsts) < 4:
            raise ValueError(f"Halves need 4 or more distinct rows, or groups; got {len(firsts)}.")
        self.group_arguments = [] if groups is None else group_arguments(self.estimator)

    def constant_columns(self) -> set:
        """Return the labels of the columns of X that have the same value in every row."""
        if sparse.issparse(self.X):
            return set(np.flatnonzero(dense(self.X.max(axis=0) - self.X.min(axis=0)) == 0).tolist())
        X = take_rows(self.X, evenly_spaced(len(self.units), _ROWS_TO_JUDGE))
        keys = (raw_keys(take_columns(X, (j,))) for j in range(len(self.labels)))
        return {self.labels[j] for j, own in enumerate(keys) if (own == own[0]).all()}

    def halves(self, n_pairs: int, seed: int) -> Iterator[tuple[Array, int]]:
        """Yield the rows of both halves of some random, stratified splits, each with a seed."""
        for of_split, *of_fits in np.random.default_rng(seed).integers(2**31, size=(n_pairs, 3)):
            sides = np.argsort(shuffled(self.strata, of_split))[self.units] % 2
            for side, of_fit in enumerate(of_fits):
                yield np.flatnonzero(sides == side), int(of_fit)

    def p_values(self, rows: Array, positions: Array) -> Array:
        """Test each of some columns of X for an association with y, on one row of each unit."""
        if not len(positions):
            return np.zeros(0)
        rows = rows[np.unique(self.units[rows], return_index=True)[1]]
        views = {f"column {j}": [j] for j in positions.tolist()}
        test = association_test(take_rows(self.X, rows), take_rows(self.y, rows), views)
        return np.array([test.p_values[name] for name in views])

    def importances(self, rows: Array, seed: int) -> tuple[dict[Any, float], dict[str, float]]:
        """Fit a copy of the estimator on some rows, and return its importances.

        The first dict has each column that the fit could have used, and the second has each view.
        """
        if self.is_pairwise:
            X = take_block(self.X, rows, rows)
        else:
            X = take_rows(self.X, rows, lazy=True)
        # With one seed for all the fits, a random model would favour the same columns in each.
        names = [name for name in self.estimator.get_params() if name.endswith("random_state")]
        estimator = clone(self.estimator).set_params(**dict.fromkeys(names, seed))
        params = dict.fromkeys(self.group_arguments, self.units[rows])
        try:
            fitted = estimator.fit(X, take_rows(self.y, rows), **params)
        except ValueError as error:
            raise ValueError(
                f"{error}\nThis was a fit on half of the rows, {len(rows):,} of them."
            ) from error
        of_columns = find_models(fitted, _has_column_sizes)
        of_views = find_models(fitted, lambda model: hasattr(model, "view_importances_"))
        if not (of_columns or of_views):
            raise ValueError(
                f"The fitted {type(fitted).__name__} has no feature_importances_, coef_ or "
                "view_importances_, so it names no columns. Use an estimator that has one of them."
            )
        by_column = mean_by_name([_by_label(found, self.labels) for found in of_columns])
        return by_column, mean_by_name([found.model.view_importances_ for found in of_views])


def _has_column_sizes(model: Any) -> bool:
    """Tell whether this model has a figure for each column, and does not just pass one on."""
    has_figures = hasattr(model, "feature_importances_") or hasattr(model, "coef_")
    return has_figures and not isinstance(model, HoldoutMixin)


def _by_label(found: Found, labels: list) -> dict[Any, float]:
    """Return the shares of the importance of the columns that a model could have used.

    The keys are the `labels` of the user's columns, and the names of any new columns that a
    Pipeline's steps have made. A column that a step dropped because of y has a share of 0. One
    that was never a candidate, as in no view of the model, is left out.
    """
    model = found.model
    if hasattr(model, "feature_importances_"):
        sizes = np.asarray(model.feature_importances_, dtype=float)
    else:
        coef = np.abs(np.atleast_2d(dense(model.coef_)))
        # A few models, such as scikit-survival's Coxnet, have a row for each column.
        sizes = coef.sum(axis=int(coef.shape[1] != getattr(model, "n_features_in_", coef.shape[1])))
    origins = labels or ([] if found.steps else list(range(len(sizes))))  # X may be a list of rows.
    names = [label if isinstance(label, str) else f"x{j}" for j, label in enumerate(origins)]
    shares: dict[Any, float] = {}
    for step in found.steps:
        # A step that does not name its output must keep the columns as they are.
        with suppress(AttributeError):
            names, origins, candidates = _through(step, dict(zip(names, origins, strict=True)))
            shares |= dict.fromkeys(candidates, 0.0)
    if len(origins) != len(sizes):
        raise ValueError(
            "A step of the Pipeline changes the columns without naming them, so their importances "
            "cannot be traced. Give it get_feature_names_out, or transform X with it beforehand."
        )
    read = np.arange(len(sizes))
    if isinstance(model, KernelEstimator):
        parts = cast(Joined, model._model.views.kernel).parts_
        read = np.unique(np.hstack([columns_of(part, len(sizes)) for part in parts]))
    for j, share in zip(read, sizes[read] / (sizes[read].sum() or 1), strict=True):
        shares[origins[j]] = shares.get(origins[j], 0.0) + share
    return shares


def _through(step: Any, origins: dict[str, Any]) -> tuple[list[str], list, list]:
    """Trace the user's columns through a fitted step of a Pipeline.

    `origins` maps the name of each input to the column that it comes from. Return the outputs'
    names, their origins, and the origins among which the step has chosen by y. An output comes from
    an input if it has that name, or that name followed by "_level". Any other is a new column.
    """
    outputs = list(map(str, step.get_feature_names_out(list(origins) or None)))
    traced, blocks = list(outputs), [(step, "", slice(None))]
    candidates: list = []
    if isinstance(step, ColumnTransformer):
        places = step.output_indices_
        blocks = [(part, f"{name}__", places[name]) for name, part, _ in step.transformers_]
    for part, prefix, place in blocks:
        # A transformer of text has no inputs in this sense, so a word is never taken for a column.
        every = origins if hasattr(part, "n_features_in_") else ()
        inputs = {name: origins[name] for name in getattr(part, "feature_names_in_", every)}
        traced[place] = [
            _origin(name.removeprefix(prefix), inputs, name) for name in outputs[place]
        ]
        if inputs and transformer_label_use(part).is_possible:
            candidates += inputs.values()
    return outputs, traced, candidates


def _origin(name: str, inputs: dict[str, Any], default: str) -> Any:
    """Return the origin of the input whose name is this one, or its longest start before "_"."""
    while name and name not in inputs:
        name = name.rpartition("_")[0]
    return inputs.get(name, default)


def _aligned(fits: Sequence[dict[Any, float]], first: list) -> tuple[list, Array]:
    """Return the keys `first` and then the fits' others, and the values as (n_fits, n_keys).

    A value that a fit lacks is 0. If no fit has any, there are no keys.
    """
    keys = list(dict.fromkeys(chain(first, *fits))) if any(fits) else []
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
        The labels or positions of all the columns, in the order of X, and then the names of any
        new ones that a Pipeline makes. It is empty if the model has importances only for its views.
    frequencies : ndarray of shape (n_features,)
        The share of the fits that named each column.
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
        The most columns that a fit names.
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
        n_shown = max(n_selected, MAX_VIEWS_SHOWN // 2)
        for by in ("feature", "view") if len(self.views) > 1 else ("feature",):
            table = self.to_dict(by)
            for name in list(table["importance"])[:n_shown]:
                label, frequency = f"view {name}", ""
                if by == "feature":
                    label = str(name)
                    frequency = f"{table['frequency'][name]:.0%}" + " *" * table["selected"][name]
                interval = table["low"][name], table["high"][name]
                rows.append((label, frequency, with_interval(table["importance"][name], interval)))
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
