"""Rows that lack whole views: finding them, warning of them, and predicting the lost parts of f.

An absent view's part of f is predicted from the row's other views, by kernel ridge regression on
some of the training rows. One regression serves all the rows that lack the same views. What the
absence itself adds to f needs no prediction, since it is known of every row.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._data.containers import abridged, n_rows, select_each, take_rows
from .._data.table import Selections
from .._gram.predictors import Predictor, combined
from .._persistence import stored
from .._utils.arrays import Array, chunks
from .._utils.resources import Resources
from .._utils.ridge import Ridge
from ..kernels._adapters import Absence
from ..kernels._bank import Joined, PreparedRows, naming_errors
from .views import Views


def max_anchors(n_views: int) -> int:
    """Each pattern of absent views needs its own regression, and many views have many patterns."""
    return 1024 if n_views <= 4 else max(2200 // n_views, 100)


def absent_views(views: Views, X: Any) -> Array:
    """Whether each row has nothing but gaps in each view's columns, shape (n_rows, n_views)."""
    kernel = views.kernel
    assert isinstance(kernel, Joined)
    selections = Selections.of(X, kernel.selections)
    gaps = {columns: selections.missing_rows(columns) for columns in kernel.selections}
    absent = np.empty((n_rows(selections.X), len(views.view_names)), dtype=bool)
    for part in kernel.parts_:
        absent[:, np.unique(views.view_of[part.positions])] = gaps[part.columns][:, None]
    return absent


def warn_of_absent_views(views: Views, absent: Array, ignored: dict[str, float] | None) -> None:
    """`ignored` holds the views' importances, if absent ones are left out of the scores."""
    assert isinstance(views.kernel, Joined)
    empty = np.flatnonzero(absent.all(axis=1))
    # An empty row is no surprise if training rows lacked each of the views.
    if len(empty) and views.tells_absence.sum() < len(views.kernel.selections):
        warnings.warn(
            f"The rows at {abridged(empty.tolist())} have no view at all, so their scores are "
            "those of an average row. Drop them, or check how the table was joined.",
            UserWarning,
            stacklevel=2,
        )
    if ignored is None:
        return
    shares = np.array(list(ignored.values()))
    blind = (absent @ shares > 0.5) & ~absent.all(axis=1)
    if blind.any():
        lacking = absent[blind].any(axis=0) & (shares > 0)
        names = [name for name, lacks in zip(ignored, lacking, strict=True) if lacks]
        warnings.warn(
            f"{blind.sum():,} of the {len(blind):,} rows lack views that carry most of the "
            f'decision ({abridged(names)}), and missing="ignore_view" leaves those out. Fit with '
            'missing="predict_view", which predicts their part from the other views.',
            UserWarning,
            stacklevel=2,
        )


def prepare_present(views: Views, X: Any, absent: Array) -> PreparedRows:
    """Each view's prepared rows. One that lacks the view borrows a place, which is never read."""
    kernel = views.kernel
    prepared: list = []
    assert isinstance(kernel, Joined)
    tables = select_each(X, [part.columns for part in kernel.parts_])
    for part, table in zip(kernel.parts_, tables, strict=True):
        present = ~absent[:, views.view_of[part.positions[0]]]
        if isinstance(part.kernel, Absence):
            prepared.append(1.0 * ~present[:, None])
            continue
        if not present.any():
            prepared.append(None)
            continue
        with naming_errors(part.name, part.columns, X):
            rows = part.kernel.prepare(take_rows(table, np.flatnonzero(present)))
        prepared.append(rows[np.maximum(np.cumsum(present) - 1, 0)])
    return PreparedRows(prepared, np.arange(len(absent)))


class Regression(NamedTuple):
    """For some `rows`: the parts of the `lost` views, from the `kept` ones."""

    rows: Array
    lost: Array
    kept: Array
    coef: Array  # a column for each lost view and problem
    offset: Array
    variances: Array  # of the error in each problem's sum


@stored("view_imputer")
@dataclass(frozen=True, eq=False)
class ViewImputer:
    """The training rows, or *anchors*, on which the regressions are fitted."""

    anchors: PreparedRows
    weights: Array  # the anchors', with mean 1
    factors: Array  # the kernels', which give each view's sum unit variance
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
        """Each view's part of f: its own where it is present, and a prediction elsewhere.

        The second result estimates the variance of the error in each row's sum.
        """
        data = prepare_present(views, X, absent)
        out = np.zeros((*absent.shape, len(intercepts)))
        tells_absence = views.tells_absence
        for view, lacking in enumerate(absent.T):
            if not lacking.all():
                own = predictor.only((views.view_of == view) & ~tells_absence)
                out[~lacking, view] = own.scores(data[~lacking], resources)
        variances = np.zeros((len(out), len(intercepts)))
        for found in self.regressions(views, predictor, absent, resources):
            variances[found.rows] = found.variances
            for some in (found.rows[part] for part in chunks(len(found.rows), 1024)):
                values = self._values(views, data[some], found.kept) / max(len(found.kept), 1)
                parts = values @ found.coef + found.offset
                out[some[:, None], found.lost] = parts.reshape(len(some), len(found.lost), -1)
        for view in views.view_of[tells_absence]:
            own = predictor.only((views.view_of == view) & tells_absence)
            out[:, view] += own.scores(data, resources)
        # All the views shrink alike, and those that are present share what the intercept loses.
        factors, sharing = self.shrinkage(variances)[:, None], ~absent
        sharing[absent.all(axis=1)] = True
        shares = sharing / sharing.sum(axis=1, keepdims=True)
        return factors * out + (factors - 1) * intercepts * shares[:, :, None], variances

    def shrinkage(self, variances: Array) -> Array:
        """The mean of a sigmoid over a normal error is about the sigmoid of a smaller score."""
        return 1 / np.sqrt(1 + self.scores_are_log_odds * np.pi * variances / 8)

    def regressions(
        self, views: Views, predictor: Predictor, absent: Array, resources: Resources
    ) -> Iterator[Regression]:
        """One for each pattern of absent views."""
        of_values = predictor.only(~views.tells_absence)
        targets = {
            view: of_values.only(views.view_of == view).scores(self.anchors, resources)
            for view in np.flatnonzero(absent.any(axis=0))
        }
        needed = np.flatnonzero(~absent[absent.any(axis=1)].all(axis=0))
        grams = {view: self._values(views, self.anchors, [view]) for view in needed}
        patterns, pattern_of = np.unique(absent, axis=0, return_inverse=True)
        for index in np.flatnonzero(patterns.any(axis=1)):
            lost, kept = np.flatnonzero(patterns[index]), np.flatnonzero(~patterns[index])
            gram = sum((grams[view] for view in kept), np.zeros((len(self.anchors),) * 2))
            regression = Ridge(gram / max(len(kept), 1), self.weights)
            parts = np.stack([targets[view] for view in lost], axis=1)
            total = parts.sum(axis=1)
            ridge = regression.best_ridge(total)
            coef, offset, _ = regression.fit(parts.reshape(len(total), -1), ridge)
            rows = np.flatnonzero(pattern_of.ravel() == index)
            yield Regression(rows, lost, kept, coef, offset, regression.variances(total, ridge))

    def _values(self, views: Views, rows: PreparedRows, kept: Any) -> Array:
        """The sum of some views' kernels, between the rows and the anchors."""
        assert isinstance(views.kernel, Joined)
        factors = self.factors * np.isin(views.view_of, kept)
        return combined(views.kernel, rows, self.anchors, factors)
