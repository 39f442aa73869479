"""Rows that lack whole views: finding them, warning of them, and predicting what they lack.

A row's score is an intercept plus one contribution from each view. With missing="predict_view", an
absent view's contribution is predicted from the row's other views, by kernel ridge regression on
some of the training rows, the *anchors*. One regression serves all the rows that lack the same
views. A view may also have an `Absence` kernel, which reads only whether the row lacks the view.
What that adds to the score needs no prediction, since it is known for every row.

Throughout, `absent` is the mask of shape (n_rows, n_views) that `absent_views` returns.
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
from .._utils.ridge import Ridge
from .._utils.threads import use_cores
from ..kernels._absent import Absence
from ..kernels._bank import Joined, PreparedRows, naming_errors
from .views import Views


def max_anchors(n_views: int) -> int:
    """Return how many training rows (the anchors) to keep for predicting absent views.

    Each distinct set of absent views needs its own ridge regression, whose time is cubic in the
    number of anchors. More views give more such sets, so they get fewer anchors. With 3 views, half
    as many anchors raise the RMSE by 3%, and twice as many lower it by 1% but take 9 times as long.
    With 10 views, 1,024 anchors would lower it by 5% but take 27 times as long. With 30 views, the
    minimum of 100 anchors gains 3%.
    """
    return 1024 if n_views <= 4 else max(2200 // n_views, 100)


def absent_views(views: Views, X: Any) -> Array:
    """Return a mask of shape (n_rows, n_views): True where all of a view's columns are missing."""
    bank, table = cast(Joined, views.kernel), Table.of(X)
    # Several kernels may read the same columns, which are then searched only once.
    gaps = {columns: table.select(columns).missing_rows() for columns in bank.selections}
    absent = np.empty((table.shape[0], len(views.view_names)), dtype=bool)
    for part in bank.parts_:
        absent[:, views.view_of[part.positions]] = gaps[part.columns][:, None]
    return absent


def warn_of_absent_views(views: Views, absent: Array, importances: dict[str, float] | None) -> None:
    """Warn of rows that lack every view, and of rows whose scores omit the important views.

    `absent` is the (n_rows, n_views) mask of the views that each row lacks. `importances` maps each
    view's name to its importance, and the second warning is for rows that lack more than half of
    the total. Pass None to skip that warning, if the model predicts absent views.
    """
    is_empty = absent.all(axis=1)
    # An `Absence` kernel reads only whether a row lacks a view, and exists only if some training
    # rows lacked it. If every view has one, a row with no view is expected, and gets no warning.
    if is_empty.any() and views.tells_absence.sum() < len(cast(Joined, views.kernel).selections):
        warnings.warn(
            f"The rows at {abridged(np.flatnonzero(is_empty).tolist())} have no view at all, so "
            "their scores are those of an average row. Drop them, or check how the table was "
            "joined.",
            stacklevel=2,
        )
    if importances is None:
        return
    shares = np.array(list(importances.values()))
    lacks_most = (absent @ shares > 0.5) & ~is_empty
    if lacks_most.any():
        names = list(compress(importances, absent[lacks_most].any(axis=0) & (shares > 0)))
        warnings.warn(
            f"{lacks_most.sum():,} of the {len(absent):,} rows lack views that carry most of the "
            f'decision ({abridged(names)}), and missing="ignore_view" leaves those out. Fit with '
            'missing="predict_view", which predicts their part from the other views.',
            stacklevel=2,
        )


def prepare_present(views: Views, X: Any, absent: Array) -> PreparedRows:
    """Prepare the rows of X for the model's kernels, without showing any kernel an absent view.

    A kernel may be unable to read missing values, so it prepares only the rows that have its view,
    according to the (n_rows, n_views) mask `absent`. To keep the rows aligned across kernels, each
    other row gets a placeholder: a copy of a present row, which the caller must not score. The
    entry is None for a view that no row has. An `Absence` kernel, which reads only whether the view
    is absent, gets that 0/1 indicator for every row.
    """
    table, prepared = Table.of(X), []
    for part in cast(Joined, views.kernel).parts_:
        is_present, rows = ~absent[:, views.view_of[part.positions[0]]], None
        if isinstance(part.kernel, Absence):
            rows = 1.0 * ~is_present[:, None]
        elif is_present.any():
            with naming_errors(part.name, part.columns, X):
                present = take_rows(table.select(part.columns).native, np.flatnonzero(is_present))
                # An absent row repeats the last present row before it, or else the first one.
                rows = part.kernel.prepare(present)[np.maximum(np.cumsum(is_present) - 1, 0)]
        prepared.append(rows)
    return PreparedRows(prepared, np.arange(len(absent)))


class ViewRegression(NamedTuple):
    """A fitted regression that predicts some views' contributions from all the other views.

    It predicts ``K(new rows, anchors) @ coef + offset``, where K is the weighted sum of the
    kernels.
    """

    rows: Array  # These are the positions of the new rows that it is for.
    lost: Array  # These are the positions of the views that those rows lack.
    weights: Array  # Each of the bank's kernels has this weight in K.
    coef: Array  # Its shape is (n_anchors, n_lost * n_problems).
    offset: Array  # Its shape is (n_lost * n_problems,).
    variances: Array  # For each problem, this is the error's variance in the sum of the lost views.


@stored("view_imputer")
@dataclass(frozen=True, eq=False)
class ViewImputer:
    """Predicts what absent views would have contributed to the scores, from the other views.

    It stores some training rows, the anchors. The regressions are fitted on them at each
    prediction, since only then is it known which views are absent.
    """

    anchors: PreparedRows
    weights: Array  # These are the anchors' sample weights, with mean 1.
    factors: Array  # Multiplied by these, each view's kernels add up to a kernel of variance 1.
    scores_are_log_odds: bool  # If so, uncertain scores shrink: see `shrinkage`.

    # The regressions are large enough for OpenBLAS to start threads, even for one new row.
    @use_cores(1)
    def contributions(
        self, views: Views, predictor: Predictor, X: Any, absent: Array, intercepts: Array
    ) -> tuple[Array, Array]:
        """Return each view's contribution to the scores of X, predicting those of absent views.

        `absent` is the (n_rows, n_views) mask of the views that each row lacks. A present view's
        contribution comes from `predictor`, the fitted function. An absent view's contribution is
        predicted from the row's present views, by kernel ridge regression on the stored training
        rows `self.anchors`.

        If the scores are log odds, prediction error would make the probabilities overconfident. So
        each score is then shrunk towards 0 by a factor ``c = 1 / sqrt(1 + pi * v / 8)``, where v is
        the variance of its prediction error. Otherwise c is 1.

        Return the contributions, as (n_rows, n_views, n_problems), and v, as (n_rows, n_problems).
        Adding `intercepts` to the sum of a row's contributions gives its shrunk score.
        """
        bank, data = cast(Joined, views.kernel), prepare_present(views, X, absent)
        out = np.zeros((*absent.shape, len(intercepts)))
        variances = np.zeros((len(out), len(intercepts)))
        for regression in self.regressions(views, predictor, absent):
            variances[regression.rows] = regression.variances
            for chunk in chunks(len(regression.rows), 1024):
                rows, lost = regression.rows[chunk], regression.lost
                values = combined(bank, data[rows], self.anchors, regression.weights)
                parts = values @ regression.coef + regression.offset
                out[rows[:, None], lost] = parts.reshape(len(rows), len(lost), -1)
        # The kernels that read a view's values apply only to the rows that have the view. A kernel
        # that reads only whether the view is absent applies to every row.
        of_values, of_absence = map(predictor.only, (~views.tells_absence, views.tells_absence))
        for view, has_view in enumerate(~absent.T):
            kernels = views.view_of == view
            if has_view.any():
                out[has_view, view] = of_values.only(kernels).scores(data[has_view])
            out[:, view] += of_absence.only(kernels).scores(data)
        # The shrunk score is c * (intercept + sum of contributions), with c in `factors`. The
        # caller adds the full intercept, so the difference, (c - 1) * intercept, is split equally
        # among the row's present views, or among all the views if none is present.
        factors = self.shrinkage(variances)[:, None]
        is_sharing = ~absent | absent.all(axis=1, keepdims=True)
        shares = is_sharing / is_sharing.sum(axis=1, keepdims=True)
        return factors * out + (factors - 1) * intercepts * shares[:, :, None], variances

    def shrinkage(self, variances: Array) -> Array:
        """Return the factors by which to multiply scores whose errors have these `variances`.

        The factors are 1 unless the scores are log odds, where ignoring the error would give
        overconfident probabilities. By the probit approximation, if a score s has a normal error of
        variance v, its expected sigmoid is about ``sigmoid(s / sqrt(1 + pi * v / 8))``. Without
        this shrinkage, rows that lack their best view have a log loss 1% to 12% higher. The
        increase is larger when the other views are noisier.
        """
        return 1 / np.sqrt(1 + self.scores_are_log_odds * np.pi * variances / 8)

    def regressions(
        self, views: Views, predictor: Predictor, absent: Array
    ) -> Iterator[ViewRegression]:
        """Yield a regression for each distinct set of absent views, to predict their contributions.

        `absent` is the (n_rows, n_views) mask of the views that each new row lacks. Each kernel
        ridge regression is fitted on the stored training rows, `self.anchors`. Its targets are the
        absent views' contributions on those rows, according to the fitted function `predictor`. Its
        kernel is the mean of the present views' kernels, each scaled to variance 1. The ridge
        penalty minimises the leave-one-out error of the targets' sum, since only the sum enters the
        score.
        """
        bank, anchors = cast(Joined, views.kernel), self.anchors
        of_values = predictor.only(~views.tells_absence)
        targets = {
            view: of_values.only(views.view_of == view).scores(anchors)
            for view in np.flatnonzero(absent.any(axis=0))
        }
        # A view's Gram is needed only if some row has that view and lacks another.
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
