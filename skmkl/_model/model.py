"""The fitted model, and the links that turn its scores into predictions.

A `Model` gives each new row one score for each problem that was solved. Its link says what those
scores mean: classes (`Multiclass`), a regression's targets (`RegressionLink`), or survival curves
(`BaselineHazard`, in `hazard.py`).
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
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
from .._utils.threads import use_cores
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
    """All that a fitted estimator needs to score new rows.

    `scores`, `contributions` and `quantiles` take rows that `schema` has read. For Dask data their
    results are lazy. Each passes a private method to `on_rows`, which calls it on rows in memory.
    """

    schema: Schema  # It checks new rows against the form of the training rows, and reads them.
    views: Views  # It holds the fitted kernels.
    predictor: Predictor  # It gives the scores without their intercepts.
    intercepts: Array  # There is one for each problem.
    link: L  # It turns the scores into predictions.
    view_importances: dict[str, float]
    # This is the standard error that a constant score would have, if fitted to the training rows.
    # `feature_importances` takes scores that vary by little more than this for noise.
    resolution: float
    row_sketch: RowSketch | None  # It recognises the training rows.
    imputer: ViewImputer | None  # It predicts the parts of absent views, if that was asked for.

    @property
    def cube(self) -> "Cube | None":
        """The map from scores to predictions, if a regression was fitted to a cube root."""
        return self.link.cube if isinstance(self.link, RegressionLink) else None

    def with_intercepts(self, intercepts: Array) -> "Model":
        """Return the model with other intercepts. A `cube` moves too, so predictions just shift."""
        link: Any = self.link
        if (cube := self.cube) is not None:
            step = float(intercepts[0] - self.intercepts[0])
            moved = replace(cube, centre=cube.centre + step, shift=cube.shift + step)
            link = replace(link, cube=moved)
        return replace(self, intercepts=intercepts, link=link)

    def scores(self, X: Any, finish: Callable[[Array], Array], n_jobs: int | None) -> Any:
        """Return ``finish(scores)`` for the rows of X, such as their labels or probabilities.

        The scores have shape (n_rows, n_problems). `finish` is applied here, and not by the caller,
        so that it runs lazily on each chunk of Dask data.
        """
        compute = partial(self._finished_scores, finish)
        return on_rows(compute, X, lambda: finish(self.intercepts[None]), n_jobs)

    def contributions(self, X: Any, stretch: bool, n_jobs: int | None) -> Any:
        """Return each view's part of the scores, of shape (n_rows, n_views, n_problems).

        With `stretch`, a model that has a `cube` gives the parts of its predictions instead.
        """
        shape = 1, len(self.views.view_names), len(self.intercepts)
        return on_rows(partial(self._contributions, stretch), X, lambda: np.zeros(shape), n_jobs)

    def quantiles(self: "Model[RegressionLink]", X: Any, levels: Array, n_jobs: int | None) -> Any:
        """Return a regression's quantiles, of shape (n_rows, n_levels, n_targets).

        `levels` are the probabilities, such as 0.05 and 0.95.
        """
        if self.link.noise is None:
            raise ValueError("An earlier release fitted this model without residuals. Refit it.")
        compute = partial(self._quantiles, levels)
        return on_rows(compute, X, lambda: np.zeros((1, len(levels), len(self.intercepts))), n_jobs)

    def raw_scores(self, X: Any) -> Array:
        """Return the scores of rows that are in memory, with shape (n_rows, n_problems)."""
        kernel = self.views.kernel
        # The search for absent views and the kernels share this `Table`, so X is read only once.
        X = Table.of(X) if isinstance(kernel, Joined) else X
        if (imputed := self._imputed(X)) is not None:
            return imputed[0].sum(axis=1) + self.intercepts
        return self.predictor.scores(kernel.prepare(X)) + self.intercepts

    def _finished_scores(self, finish: Callable, X: Any) -> Array:
        """Return `finish` of the scores of in-memory rows. Unlike a lambda, this can be pickled."""
        return finish(self.raw_scores(X))

    def _contributions(self, stretch: bool, X: Any) -> Array:
        """Return each view's part of in-memory rows' scores, as (n_rows, n_views, n_problems).

        A view's part is the score from its kernels alone, without the intercept. If the model has
        an imputer, the parts of absent views are predicted from the other views.
        """
        if (imputed := self._imputed(X)) is not None:
            parts = imputed[0]
        else:
            rows = self.views.kernel.prepare(X)
            masks = (self.views.view_of == view for view in range(len(self.views.view_names)))
            parts = np.stack([self.predictor.only(k).scores(rows) for k in masks], 1)
        return self.cube.stretched(parts, self.intercepts) if stretch and self.cube else parts

    def _quantiles(self, levels: Array, X: Any) -> Array:
        """Return the quantiles at `levels` for in-memory rows, as (n_rows, n_levels, n_targets).

        `link.noise`, a model of the held-out residuals, places them around each prediction. If
        absent views' contributions were predicted, the variance of that error widens the quantiles.
        """
        link = self.link
        assert isinstance(link, RegressionLink) and link.noise is not None
        imputed = self._imputed(X)
        with expecting_gaps() if imputed else nullcontext():
            rows = self.views.kernel.prepare(X)
        # If no view is predicted, the whole score counts as one contribution, with no added error.
        parts, variances = imputed or (self.predictor.scores(rows)[:, None], 0.0)
        scores = parts.sum(axis=1) + self.intercepts
        to_targets = link.to_targets
        # This converts the predicted views' standard error from units of score to those of the
        # target.
        errors = to_targets(scores + np.sqrt(variances)) - to_targets(scores)
        return link.noise.quantiles(rows, to_targets(scores), errors**2, levels)

    def _imputed(self, X: Any) -> tuple[Array, Array] | None:
        """Warn of rows that lack views, and predict those views' contributions if the model can.

        Return the contributions of all the views, as (n_rows, n_views, n_problems), and the
        variance of each score's prediction error, as (n_rows, n_problems). Return None if no view
        is absent or the model has no imputer. The caller then scores the rows as usual.
        """
        views, imputer = self.views, self.imputer
        if not (imputer or views.are_mean_imputed):
            return None
        absent = absent_views(views, X)
        warn_of_absent_views(views, absent, None if imputer else self.view_importances)
        if imputer is None or not absent.any():
            return None
        X = Table.of(X).native
        return imputer.contributions(views, self.predictor, X, absent, self.intercepts)


def on_rows(
    compute: Callable[[Any], Array], X: Any, make_example: Callable[[], Array], n_jobs: int | None
) -> Any:
    """Return ``compute(X)``. For Dask data, apply it lazily to each chunk of rows.

    Dask must know the result's shape and dtype beforehand, so `make_example` returns a result for
    one row. Dask runs the chunks in parallel itself, so each gets only one thread.
    """
    if is_distributed(X):
        return map_rows(compute, X, make_example())
    # One row needs no threads, and preparing for them would cost a tenth of the prediction's time.
    with use_cores(n_jobs) if n_rows(X) > 1 else nullcontext():
        return compute(X)


@stored("cube")
@dataclass(frozen=True)
class Cube:
    """The map from scores s to predictions ``shift + factor * (root + (s - centre) / unit)^3``.

    It undoes the cube root of a skewed target. The scores have about the target's units.
    """

    centre: float  # This is the model's intercept. The map leaves that one score unchanged.
    unit: float  # This change of the score changes the cube root by 1.
    root: float  # This is the cube root at the centre.
    factor: float
    shift: float

    def _roots(self, scores: Array) -> Array:
        return self.root + (scores - self.centre) / self.unit

    def __call__(self, scores: Array) -> Array:
        return self.shift + self.factor * self._roots(scores) ** 3

    def stretched(self, parts: Array, starts: Array) -> Array:
        """Turn the parts of a change in the scores into parts of the change in the predictions.

        `parts` has shape (n_rows, n_parts, 1), and leads from the scores `starts` to the rows' own.
        A row's parts are all multiplied by the slope of the secant between those two scores.
        """
        first, last = self._roots(starts), self._roots(starts + parts.sum(axis=1, keepdims=True))
        return parts * (self.factor / self.unit * (first**2 + first * last + last**2))


@stored("regression_link")
@dataclass(frozen=True, eq=False)
class RegressionLink:
    """What turns a regression's scores into predictions, and into quantiles if it has `noise`."""

    loss: str  # The loss decides what a score means: a Poisson score is the log of the prediction.
    noise: QuantileModel | None  # It is None if the fit kept no held-out residuals.
    cube: Cube | None = None  # This takes the place of the loss's link, if it is set.

    def to_targets(self, scores: Array) -> Array:
        """Return the prediction that each score stands for."""
        return (self.cube or REGRESSION_LOSSES[self.loss].inverse_link)(scores)

    def predict(self, scores: Array) -> Array:
        """Return the predictions for scores of shape (n_rows, n_targets).

        For a single target, the predictions are returned as a vector.
        """
        values = self.to_targets(scores)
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
        """Reduce a classification to binary problems: one-vs-one for "ovo", or else one-vs-rest.

        `y` has each row's class index, and `weights` its sample weight. A class with no weight is
        in no problem. Two classes always make a single problem.
        """
        classes = np.unique(y[weights > 0]).tolist()
        if len(classes) < 2:
            raise ValueError(
                "A classifier needs at least 2 classes with positive weight, but the data has "
                "1 class. Check y, sample_weight and class_weight."
            )
        if multi_class == "ovo" or len(classes) == 2:
            return cls(n_classes, tuple(combinations(classes, 2)))
        return cls(n_classes, tuple((-1, k) for k in classes))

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
        """The indices of the classes that had weight in the fit, and so are in some problem."""
        return np.setdiff1d(self.sides, [-1])

    def named_pairs(self, classes: Array) -> list[tuple]:
        """Return `problems_`: each problem's (negative, positive) labels, taken from `classes`.

        In one-vs-rest, the negative side is a tuple of all the other labels that had weight.
        """
        labels, live = classes.tolist(), self.live
        if self.against_rest:
            return [(tuple(labels[k] for k in live if k != one), labels[one]) for one in live]
        return [(labels[negative], labels[positive]) for negative, positive in self.pairs]

    def labels(self, index: int, y: Array) -> Array:
        """Return the binary labels of the problem `index`, for rows whose classes are `y`.

        They are +1 for its positive class, -1 for its negative side, and 0 for rows that it leaves
        out.
        """
        negative, positive = self.pairs[index]
        return np.where(y == positive, 1.0, np.where((y == negative) | (negative < 0), -1.0, 0.0))

    def margins(self, scores: Array, y: Array) -> Array:
        """Return each row's smallest margin over the binary problems that involve its class.

        `scores` has shape (n_rows, n_problems), and `y` has the class indices. A margin is the
        score, negated if the row's class is on the problem's negative side. So a row whose smallest
        margin is positive is classified correctly.
        """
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
        """Turn scores of shape (n_rows, n_problems) into decision values, as (n_rows, n_classes).

        With two classes the result is the one problem's score, as a vector. In one-vs-rest, a
        class's value is its own problem's score. In one-vs-one it is the number of problems that
        the class wins, plus a fraction that breaks ties by the summed scores, as in `SVC`.
        """
        if self.n_classes == 2:
            return scores[:, 0]
        if self.against_rest:
            out = np.zeros((len(scores), self.n_classes))
            out[:, self.live] = scores
        else:
            # A class's lead is the sum of its problems' scores, each signed in its favour.
            leads = self._totals(-scores, scores)
            out = self._totals(scores <= 0, scores > 0)
            # The lead is squeezed into (-1/3, 1/3), so it breaks ties and never outweighs a vote.
            out += leads / (3 * (np.abs(leads) + 1))
        # A class that had no weight in the fit is put below all the others, so it never wins.
        if len(self.live) < self.n_classes:
            unused = np.setdiff1d(np.arange(self.n_classes), self.live)
            out[:, unused] = out[:, self.live].min(axis=1, keepdims=True) - 1
        return out

    def predict(self, scores: Array) -> Array:
        """Return each row's predicted class, as a position in `classes_`."""
        decisions = self.decision_function(scores)
        return (decisions > 0).astype(int) if self.n_classes == 2 else decisions.argmax(axis=1)

    def probabilities(self, scores: Array) -> Array:
        """Return the classes' probabilities, from the problems' scores, which must be log odds.

        In one-vs-rest, p_k is the sigmoid of class k's score. In one-vs-one, let s_kl be the log
        odds of class l against class k, which estimates ln(p_l / p_k). Then
        ``p_k = 1 / (1 + sum_l exp(s_kl))``, over the other classes l. The problems are fitted
        separately, so each row is then normalised to sum to 1. Last, it is adjusted if need be, so
        that its most probable class is the one that `predict` returns.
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
        """Sum values of the one-vs-one problems by class, into shape (n_rows, n_classes).

        Both arguments have shape (n_rows, n_problems), and hold values such as votes or odds. Each
        problem adds its column of `for_negative` to its negative class, and its column of
        `for_positive` to its positive class.
        """
        out = np.zeros((len(for_negative), self.n_classes))
        for rows in chunks(len(out), 2**16 / len(self.pairs)):
            block = out[rows]
            # These are where the rows start in the flattened block, so one bincount serves them
            # all.
            starts = np.arange(0, block.size, self.n_classes)[:, None]
            for classes, values in zip(self.sides, (for_negative, for_positive), strict=True):
                sums = np.bincount((starts + classes).ravel(), values[rows].ravel(), block.size)
                block += sums.reshape(block.shape)
        return out


def _with_winners_first(probabilities: Array, winners: Array) -> Array:
    """Change the probabilities in place, as little as possible, to have `winners` as their argmax.

    This keeps `predict_proba` consistent with `predict`. `probabilities` has shape (n_rows,
    n_classes), and `winners` has each row's predicted class. Where the winner is not the most
    probable class, its probability is pooled with the largest ones, as in isotonic regression: all
    are replaced by their mean, until no other exceeds that mean. Each row still sums to 1.
    """
    rows = np.flatnonzero(probabilities.argmax(axis=1) != winners)
    others, at_winner = probabilities[rows], (np.arange(len(rows)), winners[rows])
    of_winner = others[at_winner][:, None]
    others[at_winner] = 0
    # The level is the highest mean of the winner's probability and the k largest others, over all
    # k.
    totals = of_winner + np.sort(others)[:, :0:-1].cumsum(axis=1)
    levels = (totals / np.arange(2, others.shape[1] + 1)).max(axis=1)
    probabilities[rows] = np.minimum(others, levels[:, None])
    # Raise the winner by a few units in the last place, so that argmax sees no tie.
    probabilities[rows, winners[rows]] = levels * (1 + 1e-15)
    return probabilities


# The one-class SVM has no link: its score is its prediction.
Link = Multiclass | RegressionLink | BaselineHazard | None
