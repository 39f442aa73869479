"""Rows that lack whole views: finding them, warning of them, and predicting the lost parts of f.

An absent view's part of f is predicted from the row's other views, by kernel ridge regression on
some of the training rows. One regression serves all the rows that lack the same views.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._data.columns import missing_rows
from .._data.errors import abridged
from .._data.tables import n_rows, select_each, take_rows
from .._gram.predictors import Predictor, combined
from .._persistence import stored
from .._utils.arrays import Array, chunks
from .._utils.resources import Resources
from ..kernels._joined import Joined, PreparedRows, naming_errors
from .views import Views

# The ridges to choose from, for a kernel of unit variance.
RIDGES = 10.0 ** np.arange(-2, 3.1, 0.5)


def max_anchors(n_views: int) -> int:
    """So few that the views' Grams take 130 MB in all, and a regression stays quick."""
    return int(np.clip(np.sqrt(2**24 / n_views), 100, 1024))


def absent_views(views: Views, X: Any) -> Array:
    """Whether each row has nothing but gaps in each view's columns, shape (n_rows, n_views)."""
    kernel = views.kernel
    assert isinstance(kernel, Joined)
    tables = select_each(X, kernel.selections)
    gaps = dict(zip(kernel.selections, map(missing_rows, tables), strict=True))
    absent = np.empty((n_rows(X), len(views.view_names)), dtype=bool)
    for part in kernel.parts_:
        absent[:, np.unique(views.view_of[part.positions])] = gaps[part.columns][:, None]
    return absent


def empty_rows_message(absent: Array) -> str | None:
    empty = np.flatnonzero(absent.all(axis=1))
    if len(empty) == 0:
        return None
    return (
        f"The rows at {abridged(empty.tolist())} have no view at all, so their scores are those of "
        "an average row. Drop them, or check how the table was joined."
    )


def warn_of_absent_views(absent: Array, ignored: dict[str, float] | None) -> None:
    """`ignored` holds the views' importances, if absent ones are left out of the scores."""
    if message := empty_rows_message(absent):
        warnings.warn(message, UserWarning, stacklevel=2)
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


def _prepare_present(views: Views, X: Any, absent: Array) -> PreparedRows:
    """Each view's prepared rows. One that lacks the view borrows a place, which is never read."""
    kernel = views.kernel
    prepared: list = []
    assert isinstance(kernel, Joined)
    tables = select_each(X, [part.columns for part in kernel.parts_])
    for part, table in zip(kernel.parts_, tables, strict=True):
        present = ~absent[:, views.view_of[part.positions[0]]]
        if not present.any():
            prepared.append(None)
            continue
        with naming_errors(part.name, part.columns, X):
            rows = part.kernel.prepare(take_rows(table, np.flatnonzero(present)))
        prepared.append(rows[np.maximum(np.cumsum(present) - 1, 0)])
    return PreparedRows(prepared, np.arange(len(absent)))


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
    ) -> Array:
        """Each view's part of f: its own where it is present, and a prediction elsewhere."""
        data = _prepare_present(views, X, absent)
        out = np.zeros((*absent.shape, len(intercepts)))
        targets = np.zeros((len(self.anchors), *out.shape[1:]))
        for view, lacking in enumerate(absent.T):
            own = predictor.only(views.view_of == view)
            if not lacking.all():
                out[~lacking, view] = own.scores(data[~lacking], resources)
            if lacking.any():
                targets[:, view] = own.scores(self.anchors, resources)

        needed = np.flatnonzero(~absent[absent.any(axis=1)].all(axis=0))
        grams = {view: self._values(views, self.anchors, [view]) for view in needed}
        patterns, pattern_of = np.unique(absent, axis=0, return_inverse=True)
        for index in np.flatnonzero(patterns.any(axis=1)):
            lost, kept = np.flatnonzero(patterns[index]), np.flatnonzero(~patterns[index])
            gram = sum((grams[view] for view in kept), np.zeros((len(self.anchors),) * 2))
            coef, offset, variance = _regress(
                gram / max(len(kept), 1), targets[:, lost], self.weights
            )
            rows = np.flatnonzero(pattern_of.ravel() == index)
            for some in (rows[part] for part in chunks(len(rows), 1024)):
                values = self._values(views, data[some], kept) / max(len(kept), 1)
                out[some[:, None], lost] = np.tensordot(values, coef, 1) + offset
            if self.scores_are_log_odds:
                # The mean of a sigmoid over a normal error is about a sigmoid of a smaller score.
                totals = out[rows].sum(axis=1) + intercepts
                change = totals * (1 / np.sqrt(1 + np.pi * variance / 8) - 1)
                out[rows[:, None], lost] += change[:, None] / len(lost)
        return out

    def _values(self, views: Views, rows: PreparedRows, kept: Any) -> Array:
        """The sum of some views' kernels, between the rows and the anchors."""
        assert isinstance(views.kernel, Joined)
        factors = self.factors * np.isin(views.view_of, kept)
        return combined(views.kernel, rows, self.anchors, factors)


def _regress(gram: Array, targets: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Coefficients, intercepts, and the leave-one-out error variance of the targets' sum.

    The targets have shape (n_anchors, n_views, n_problems). The ridge is that of least variance.
    """
    root, total = np.sqrt(weights), targets.sum(axis=1)
    values, vectors = np.linalg.eigh(root[:, None] * gram * root)
    vectors *= root[:, None]  # (gram + ridge / weights)^-1 = vectors (values + ridge)^-1 vectors'
    squares, of_ones = vectors**2, vectors.sum(axis=0)

    def solve(ridge: float, y: Array) -> tuple[Array, Array, Array]:
        factors = 1 / (np.maximum(values, 0) + ridge)
        pull = vectors @ (factors * of_ones)
        offset = pull @ y / pull.sum()
        coef = vectors @ (factors[:, None] * (vectors.T @ (y - offset)))
        return coef, offset, np.maximum(squares @ factors - pull**2 / pull.sum(), 1e-12)

    def variance(ridge: float) -> Array:
        coef, _, pivots = solve(ridge, total)
        return np.average((coef / pivots[:, None]) ** 2, axis=0, weights=weights)

    best = min(RIDGES, key=lambda ridge: variance(ridge).sum())
    coef, offset, _ = solve(best, targets.reshape(len(targets), -1))
    return coef.reshape(targets.shape), offset.reshape(targets.shape[1:]), variance(best)
