"""The fitted model, and the links that turn its scores into predictions.

A `Model` gives each new row one score for each problem that was solved. Its link says what those
scores mean: classes (`Multiclass`), a regression's targets (`RegressionLink`), or survival curves
(`BaselineHazard`, in `hazard.py`).
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from typing import Any, Generic, TypeVar

import numpy as np
from scipy.special import log_expit, softmax

from .._data.containers import is_distributed, map_rows, n_rows
from .._data.hashing import RowSketch
from .._data.levels import expecting_gaps
from .._data.schema import Schema
from .._data.table import Table
from .._gram import Predictor
from .._persistence import PlainState, WithoutCaches, stored
from .._solvers.losses import REGRESSION_LOSSES
from .._utils.arrays import Array, chunks
from .._utils.resources import Resources, single_threaded_blas
from ..kernels._bank import Joined
from .absent import ViewImputer, absent_views, warn_of_absent_views
from .hazard import BaselineHazard
from .quantiles import QuantileModel
from .views import Views

L = TypeVar("L", bound="Link")
_MAX_LOG_ODDS = 600.0  # Its exponential, summed over any number of classes, is still finite.


@stored("model")
@dataclass(frozen=True, eq=False)
class Model(PlainState, Generic[L]):
    """All that is needed to score new rows.

    The public methods take rows that `schema` has read. For Dask data their results are lazy.
    """

    schema: Schema
    views: Views
    predictor: Predictor
    intercepts: Array
    link: L
    view_importances: dict[str, float]
    # The standard error of a constant score, fitted to the training rows. The columns' importances
    # take a change of the scores that is far below this for noise.
    resolution: float
    row_sketch: RowSketch | None  # It recognises the training rows.
    imputer: ViewImputer | None  # It predicts the parts of absent views, if that was asked for.

    def scores(self, X: Any, finish: Callable[[Array], Array], n_jobs: int | None) -> Any:
        """Return `finish` of the scores, which have shape (n_rows, n_problems)."""
        compute = partial(self._finished_scores, finish)
        return on_rows(compute, X, lambda: finish(self.intercepts[None]), n_jobs)

    def contributions(self, X: Any, n_jobs: int | None) -> Any:
        """Return each view's part of the scores, of shape (n_rows, n_views, n_problems)."""
        shape = 1, len(self.views.view_names), len(self.intercepts)
        return on_rows(self._contributions, X, lambda: np.zeros(shape), n_jobs)

    def quantiles(self: "Model[RegressionLink]", X: Any, levels: Array, n_jobs: int | None) -> Any:
        """Return a regression's quantiles, of shape (n_rows, n_levels, n_targets)."""
        if self.link.noise is None:
            raise ValueError("An earlier release fitted this model without residuals. Refit it.")
        compute = partial(self._quantiles, levels)
        return on_rows(compute, X, lambda: np.zeros((1, len(levels), len(self.intercepts))), n_jobs)

    def raw_scores(self, resources: Resources, X: Any) -> Array:
        """Return the scores of rows that are in memory."""
        kernel = self.views.kernel
        # The search for absent views and the kernels then read the table only once.
        X = Table.of(X) if isinstance(kernel, Joined) else X
        if (imputed := self._imputed(resources, X)) is not None:
            return imputed[0].sum(axis=1) + self.intercepts
        return self.predictor.scores(kernel.prepare(X), resources) + self.intercepts

    def _finished_scores(self, finish: Callable, resources: Resources, X: Any) -> Array:
        return finish(self.raw_scores(resources, X))

    def _contributions(self, resources: Resources, X: Any) -> Array:
        if (imputed := self._imputed(resources, X)) is not None:
            return imputed[0]
        rows = self.views.kernel.prepare(X)
        masks = (self.views.view_of == view for view in range(len(self.views.view_names)))
        return np.stack([self.predictor.only(mask).scores(rows, resources) for mask in masks], 1)

    def _quantiles(self, levels: Array, resources: Resources, X: Any) -> Array:
        link = self.link
        assert isinstance(link, RegressionLink) and link.noise is not None
        imputed = self._imputed(resources, X)
        with expecting_gaps() if imputed else nullcontext():
            rows = self.views.kernel.prepare(X)
        parts, variances = imputed or (self.predictor.scores(rows, resources)[:, None], 0.0)
        scores = parts.sum(axis=1) + self.intercepts
        to_targets = REGRESSION_LOSSES[link.loss].inverse_link
        errors = to_targets(scores + np.sqrt(variances)) - to_targets(scores)
        return link.noise.quantiles(rows, to_targets(scores), errors**2, levels)

    def _imputed(self, resources: Resources, X: Any) -> tuple[Array, Array] | None:
        """Warn of absent views, and predict their parts if the model does that and any are absent.

        The result is each view's part of the scores, and the variance of the error in their sum.
        """
        views, imputer = self.views, self.imputer
        if not (imputer or views.are_mean_imputed):
            return None
        absent = absent_views(views, X)
        warn_of_absent_views(views, absent, None if imputer else self.view_importances)
        if imputer is None or not absent.any():
            return None
        X = Table.of(X).native
        return imputer.contributions(views, self.predictor, X, absent, self.intercepts, resources)


def on_rows(
    compute: Callable[[Resources, Any], Array],
    X: Any,
    make_example: Callable[[], Array],
    n_jobs: int | None,
) -> Any:
    """Apply `compute` to the rows, or lazily to each chunk. The example is a result for one row."""
    if is_distributed(X):
        return map_rows(partial(compute, Resources(n_jobs=1)), X, make_example())
    # OpenBLAS starts no thread for one row, and setting the limit would take a tenth of its time.
    with single_threaded_blas() if n_rows(X) > 1 else nullcontext():
        return compute(Resources(n_jobs=n_jobs), X)


@stored("regression_link")
@dataclass(frozen=True, eq=False)
class RegressionLink:
    """What turns a regression's scores into predictions, and into quantiles if it has `noise`."""

    loss: str
    noise: QuantileModel | None

    def predict(self, scores: Array) -> Array:
        """Return the predictions, as a vector if there is one target."""
        values = REGRESSION_LOSSES[self.loss].inverse_link(scores)
        return values[:, 0] if values.shape[1] == 1 else values


@stored("multiclass")
@dataclass(frozen=True)
class Multiclass(WithoutCaches):
    """The classes as binary problems, and the way from those problems' scores back to classes.

    A class is a position in `classes_`. `pairs` holds each problem's negative and positive class,
    and a negative class of -1 stands for all the rest. A class with no weight is in no problem.
    Scores have shape (n_rows, n_problems).
    """

    n_classes: int
    pairs: tuple[tuple[int, int], ...]

    @classmethod
    def plan(cls, y: Array, weights: Array, n_classes: int, multi_class: str) -> "Multiclass":
        """Return the problems of one-vs-one or one-vs-rest, for the classes that have weight."""
        live = np.unique(y[weights > 0]).tolist()
        if len(live) < 2:
            raise ValueError(
                "A classifier needs at least 2 classes with positive weight, but the data has "
                "1 class. Check y, sample_weight and class_weight."
            )
        if multi_class == "ovo" or len(live) == 2:
            return cls(n_classes, tuple(combinations(live, 2)))
        return cls(n_classes, tuple((-1, k) for k in live))

    @property
    def against_rest(self) -> bool:
        """Whether this is one-vs-rest."""
        return self.pairs[0][0] < 0

    @cached_property
    def sides(self) -> Array:
        """The problems' negative classes and their positive ones, of shape (2, n_problems)."""
        return np.array(self.pairs).T.copy()

    @cached_property
    def live(self) -> Array:
        """The classes that take part in some problem."""
        return np.setdiff1d(self.sides, [-1])

    def named_pairs(self, classes: Array) -> list[tuple]:
        """Return each problem's (negative, positive) labels, with "the rest" as a tuple."""
        labels, live = classes.tolist(), self.live
        if self.against_rest:
            return [(tuple(labels[k] for k in live if k != one), labels[one]) for one in live]
        return [(labels[negative], labels[positive]) for negative, positive in self.pairs]

    def labels(self, index: int, y: Array) -> Array:
        """Return +1 or -1 for the rows that take part in one problem, and 0 for the others."""
        negative, positive = self.pairs[index]
        return np.where(y == positive, 1.0, np.where((y == negative) | (negative < 0), -1.0, 0.0))

    def margins(self, scores: Array, y: Array) -> Array:
        """Return each row's least margin among the problems that its class takes part in."""
        if self.n_classes == 2:
            return np.where(y == 1, scores[:, 0], -scores[:, 0])
        negative, positive = self.sides
        out = np.empty(len(y))
        for label in np.unique(y):
            rows = np.flatnonzero(y == label)
            problems = np.flatnonzero((positive == label) | (negative == label) | (negative < 0))
            signs = np.where(positive[problems] == label, 1, -1)
            out[rows] = (scores[np.ix_(rows, problems)] * signs).min(axis=1, initial=np.inf)
        return out

    def decision_function(self, scores: Array) -> Array:
        """Return a vector for two classes, and otherwise a column for each, as `SVC` does."""
        if self.n_classes == 2:
            return scores[:, 0]
        if self.against_rest:
            out = np.zeros((len(scores), self.n_classes))
            out[:, self.live] = scores
        else:
            leads = self._totals(-scores, scores)
            out = self._totals(scores <= 0, scores > 0)
            out += leads / (3 * (np.abs(leads) + 1))  # Ties are broken within a third of a vote.
        if len(self.live) < self.n_classes:
            unused = np.setdiff1d(np.arange(self.n_classes), self.live)
            out[:, unused] = out[:, self.live].min(axis=1, keepdims=True) - 1
        return out

    def predict(self, scores: Array) -> Array:
        """Return each row's class."""
        decisions = self.decision_function(scores)
        return (decisions > 0).astype(int) if self.n_classes == 2 else decisions.argmax(axis=1)

    def probabilities(self, scores: Array) -> Array:
        """Return the classes' probabilities from log odds. Their argmax is the prediction.

        If the score of a pair is ln(p_l / p_k), then 1 / p_k = 1 + the sum of exp(score) over l.
        The pairs may disagree, so the results are normalised, and then made to follow the vote.
        """
        if self.against_rest:
            logs = log_expit(scores)
        else:
            odds = np.exp(np.clip(scores, -_MAX_LOG_ODDS, _MAX_LOG_ODDS))
            logs = -np.log1p(self._totals(odds, 1 / odds)[:, self.live])
        out = np.zeros((len(scores), self.n_classes))
        out[:, self.live] = softmax(logs, axis=1)
        return _with_winners_first(out, self.predict(scores))

    def _totals(self, for_negative: Array, for_positive: Array) -> Array:
        """Add up, for each row and class, what the one-vs-one problems give to their two sides."""
        out = np.zeros((len(for_negative), self.n_classes))
        for rows in chunks(len(out), 2**16 / len(self.pairs)):
            block = out[rows]
            starts = np.arange(0, block.size, self.n_classes)[:, None]
            for classes, values in zip(self.sides, (for_negative, for_positive), strict=True):
                sums = np.bincount((starts + classes).ravel(), values[rows].ravel(), block.size)
                block += sums.reshape(block.shape)
        return out


def _with_winners_first(probabilities: Array, winners: Array) -> Array:
    """Change the probabilities in place, as little as possible, to have `winners` as their argmax.

    A winner's probability is averaged with those that lie above that average.
    """
    rows = np.flatnonzero(probabilities.argmax(axis=1) != winners)
    others, at_winner = probabilities[rows], (np.arange(len(rows)), winners[rows])
    of_winner = others[at_winner][:, None]
    others[at_winner] = 0
    totals = of_winner + np.sort(others)[:, :0:-1].cumsum(axis=1)
    levels = (totals / np.arange(2, others.shape[1] + 1)).max(axis=1)
    probabilities[rows] = np.minimum(others, levels[:, None])
    probabilities[rows, winners[rows]] = levels * (1 + 1e-15)
    return probabilities


# The one-class SVM has no link: its score is its prediction.
Link = Multiclass | RegressionLink | BaselineHazard | None
