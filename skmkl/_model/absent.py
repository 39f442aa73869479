"""Rows that lack whole views: finding them, warning of them, and predicting what they lack.

An absent view's part of f is predicted from the row's other views, by kernel ridge regression on
some of the training rows. One regression serves all the rows that lack the same views. What the
absence itself adds to f needs no prediction, since it is known for every row.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, cast

import numpy as np

from .._data.containers import abridged, take_rows
from .._data.table import Table
from .._gram import Predictor, combined
from .._persistence import stored
from .._utils.arrays import Array, chunks
from .._utils.resources import Resources
from .._utils.ridge import Ridge
from ..kernels._absent import Absence
from ..kernels._bank import Joined, PreparedRows, naming_errors
from .views import Views


def max_anchors(n_views: int) -> int:
    """Return how many training rows the regressions take.

    Each pattern of absent views needs its own regression, and many views have many patterns.
    """
    return 1024 if n_views <= 4 else max(2200 // n_views, 100)


def absent_views(views: Views, X: Any) -> Array:
    """Tell which rows have nothing but gaps in which views, with shape (n_rows, n_views)."""
    bank, table = cast(Joined, views.kernel), Table.of(X)
    gaps = {columns: table.select(columns).missing_rows() for columns in bank.selections}
    absent = np.empty((table.shape[0], len(views.view_names)), dtype=bool)
    for part in bank.parts_:
        absent[:, views.view_of[part.positions]] = gaps[part.columns][:, None]
    return absent


def warn_of_absent_views(views: Views, absent: Array, ignored: dict[str, float] | None) -> None:
    """Warn of rows that have no view, and of rows whose scores ignore the important views.

    `ignored` has the views' importances if absent views are left out of the scores.
    """
    is_empty = absent.all(axis=1)
    # An empty row is no surprise if training rows lacked each of the views.
    if is_empty.any() and views.tells_absence.sum() < len(cast(Joined, views.kernel).selections):
        warnings.warn(
            f"The rows at {abridged(np.flatnonzero(is_empty).tolist())} have no view at all, so "
            "their scores are those of an average row. Drop them, or check how the table was "
            "joined.",
            UserWarning,
            stacklevel=2,
        )
    if ignored is None:
        return
    shares = np.array(list(ignored.values()))
    is_blind = (absent @ shares > 0.5) & ~is_empty
    if is_blind.any():
        names = list(compress(ignored, absent[is_blind].any(axis=0) & (shares > 0)))
        warnings.warn(
            f"{is_blind.sum():,} of the {len(is_blind):,} rows lack views that carry most of the "
            f'decision ({abridged(names)}), and missing="ignore_view" leaves those out. Fit with '
            'missing="predict_view", which predicts their part from the other views.',
            UserWarning,
            stacklevel=2,
        )


def prepare_present(views: Views, X: Any, absent: Array) -> PreparedRows:
    """Prepare each view for the rows that have it. The others borrow a place that is never read."""
    table, prepared = Table.of(X), []
    for part in cast(Joined, views.kernel).parts_:
        is_present, rows = ~absent[:, views.view_of[part.positions[0]]], None
        if isinstance(part.kernel, Absence):
            rows = 1.0 * ~is_present[:, None]
        elif is_present.any():
            with naming_errors(part.name, part.columns, X):
                present = take_rows(table.select(part.columns).native, np.flatnonzero(is_present))
                rows = part.kernel.prepare(present)[np.maximum(np.cumsum(is_present) - 1, 0)]
        prepared.append(rows)
    return PreparedRows(prepared, np.arange(len(absent)))


class ViewRegression(NamedTuple):
    """The regression for some `rows`, which predicts the `lost` views' parts from the others."""

    rows: Array
    lost: Array
    weights: Array  # of the bank's kernels, in the regression's kernel
    coef: Array  # shape (n_anchors, n_lost * n_problems)
    offset: Array
    variances: Array  # of the error in each problem's sum over the lost views


@stored("view_imputer")
@dataclass(frozen=True, eq=False)
class ViewImputer:
    """The training rows, called anchors, on which the regressions are fitted."""

    anchors: PreparedRows
    weights: Array  # of the anchors, with mean 1
    factors: Array  # of the kernels, which give each view's sum unit variance
    scores_are_log_odds: bool

    def contributions(
        self,
        views: Views,
        predictor: Predictor,
        X: Any,
        absent: Array,
        intercepts: Array,
        resources: Resources,
    ) -> tuple[Array, Array]:
        """Return each view's part of f: its own where it is present, and a prediction elsewhere.

        The parts have shape (n_rows, n_views, n_problems). The second result estimates the variance
        of the error in each row's sum.
        """
        bank, data = cast(Joined, views.kernel), prepare_present(views, X, absent)
        out = np.zeros((*absent.shape, len(intercepts)))
        variances = np.zeros((len(out), len(intercepts)))
        for regression in self.regressions(views, predictor, absent, resources):
            variances[regression.rows] = regression.variances
            for chunk in chunks(len(regression.rows), 1024):
                rows, lost = regression.rows[chunk], regression.lost
                values = combined(bank, data[rows], self.anchors, regression.weights)
                parts = values @ regression.coef + regression.offset
                out[rows[:, None], lost] = parts.reshape(len(rows), len(lost), -1)
        of_values, of_absence = map(predictor.only, (~views.tells_absence, views.tells_absence))
        for view, has_view in enumerate(~absent.T):
            kernels = views.view_of == view
            if has_view.any():
                out[has_view, view] = of_values.only(kernels).scores(data[has_view], resources)
            out[:, view] += of_absence.only(kernels).scores(data, resources)
        # All the views shrink alike, and those that are present share what the intercept loses.
        factors = self.shrinkage(variances)[:, None]
        is_sharing = ~absent | absent.all(axis=1, keepdims=True)
        shares = is_sharing / is_sharing.sum(axis=1, keepdims=True)
        return factors * out + (factors - 1) * intercepts * shares[:, :, None], variances

    def shrinkage(self, variances: Array) -> Array:
        """Return the factors by which uncertain log odds shrink.

        The mean of a sigmoid over a normal error is about the sigmoid of the shrunken score.
        """
        return 1 / np.sqrt(1 + self.scores_are_log_odds * np.pi * variances / 8)

    def regressions(
        self, views: Views, predictor: Predictor, absent: Array, resources: Resources
    ) -> Iterator[ViewRegression]:
        """Fit one regression for each pattern of absent views."""
        bank, anchors = cast(Joined, views.kernel), self.anchors
        of_values = predictor.only(~views.tells_absence)
        targets = {
            view: of_values.only(views.view_of == view).scores(anchors, resources)
            for view in np.flatnonzero(absent.any(axis=0))
        }
        grams = {
            view: combined(bank, anchors, anchors, self.factors * (views.view_of == view))
            for view in np.flatnonzero(~absent[absent.any(axis=1)].all(axis=0))
        }
        patterns, pattern_of = np.unique(absent, axis=0, return_inverse=True)
        for index in np.flatnonzero(patterns.any(axis=1)):
            lost, kept = np.flatnonzero(patterns[index]), np.flatnonzero(~patterns[index])
            gram = sum((grams[view] for view in kept), np.zeros((len(anchors), len(anchors))))
            regression = Ridge(gram / max(len(kept), 1), self.weights)
            parts = np.stack([targets[view] for view in lost], axis=1)
            total = parts.sum(axis=1)
            ridge = regression.best_ridge(total)
            coef, offset, _ = regression.fit(parts.reshape(len(total), -1), ridge)
            rows = np.flatnonzero(pattern_of.ravel() == index)
            weights = self.factors * np.isin(views.view_of, kept) / max(len(kept), 1)
            variances = regression.variances(total, ridge)
            yield ViewRegression(rows, lost, weights, coef, offset, variances)
