"""A fitted model.

Several classes as binary problems, and the problems' scores as one score for each class.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from typing import Any

import numpy as np
from scipy.special import log_expit, softmax

from .._data.containers import is_distributed, n_rows
from .._data.distributed import map_rows
from .._data.hashing import RowSketch
from .._data.levels import expecting_gaps
from .._data.schema import Schema
from .._data.table import Selections
from .._gram.predictors import Predictor
from .._persistence import PlainState, WithoutCaches, stored
from .._utils.arrays import Array, chunks
from .._utils.resources import Resources, single_threaded_blas
from ..kernels._bank import Joined
from .absent import ViewImputer, absent_views, warn_of_absent_views
from .hazard import BaselineHazard
from .quantiles import Spread
from .views import Views

_MAX_LOG_ODDS = 600.0  # its exponential, summed over any number of classes, is still finite


def _with_winners_first(probabilities: Array, winners: Array) -> Array:
    """The nearest probabilities whose argmax is `winners`: each is averaged with those above it."""
    rows = np.flatnonzero(probabilities.argmax(axis=1) != winners)
    others, own = probabilities[rows], (np.arange(len(rows)), winners[rows])
    totals = others[own].copy()[:, None]
    others[own] = 0
    totals = totals + np.sort(others)[:, :0:-1].cumsum(axis=1)
    levels = (totals / np.arange(2, others.shape[1] + 1)).max(axis=1)
    others = np.minimum(others, levels[:, None])
    others[own] = levels * (1 + 1e-15)
    probabilities[rows] = others
    return probabilities


@stored("multiclass")
@dataclass(frozen=True)
class Multiclass(WithoutCaches):
    """Each binary problem's (negative, positive) class. A negative of -1 is all the rest.

    Classes are positions in `classes_`. Those with no weight take part in no problem.
    """

    n_classes: int
    pairs: tuple[tuple[int, int], ...]

    @classmethod
    def plan(cls, y: Array, weights: Array, n_classes: int, multi_class: str) -> "Multiclass":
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
        return self.pairs[0][0] < 0

    @cached_property
    def sides(self) -> Array:
        """The problems' negative classes, and their positive ones."""
        return np.array(self.pairs).T.copy()

    @cached_property
    def live(self) -> Array:
        return np.setdiff1d(self.sides, [-1])

    def labels(self, k: int, y: Array) -> Array:
        """+1 or -1 for the rows of problem k, and 0 for the others."""
        negative, positive = self.pairs[k]
        return np.where(y == positive, 1.0, np.where((y == negative) | (negative < 0), -1.0, 0.0))

    def margins(self, scores: Array, y: Array) -> Array:
        """Each row's margin in the closest of the problems that its class takes part in."""
        if len(self.pairs) == 1 and self.n_classes == 2:
            return np.where(y == 1, scores[:, 0], -scores[:, 0])
        (negative, positive), out = self.sides, np.empty(len(y))
        for label in np.unique(y):
            own = np.flatnonzero((positive == label) | (negative == label) | (negative < 0))
            signs, rows = np.where(positive[own] == label, 1, -1), np.flatnonzero(y == label)
            out[rows] = (scores[np.ix_(rows, own)] * signs).min(axis=1, initial=np.inf)
        return out

    def _totals(self, for_negative: Array, for_positive: Array) -> Array:
        """For each row and class, the sum of what its one-vs-one problems give it."""
        out = np.zeros((len(for_negative), self.n_classes))
        for rows in chunks(len(out), 2**16 / len(self.pairs)):
            block = out[rows]
            starts = np.arange(0, block.size, self.n_classes)[:, None]
            for classes, values in zip(self.sides, (for_negative, for_positive), strict=True):
                sums = np.bincount((starts + classes).ravel(), values[rows].ravel(), block.size)
                block += sums.reshape(block.shape)
        return out

    def decide(self, scores: Array) -> Array:
        """One column for each class, whose argmax is the prediction."""
        if self.against_rest:
            out = np.zeros((len(scores), self.n_classes))
            out[:, self.live] = scores
        else:
            leads = self._totals(-scores, scores)
            out = self._totals(scores <= 0, scores > 0)
            out += leads / (3 * (np.abs(leads) + 1))  # within a third of a vote
        if len(self.live) < self.n_classes:
            absent = np.setdiff1d(np.arange(self.n_classes), self.live)
            out[:, absent] = out[:, self.live].min(axis=1, keepdims=True) - 1
        return out

    def decision_function(self, scores: Array) -> Array:
        return scores[:, 0] if self.n_classes == 2 else self.decide(scores)

    def predict(self, scores: Array) -> Array:
        """Each row's class, as a position."""
        if self.n_classes == 2:
            return (scores[:, 0] > 0).astype(int)
        return self.decide(scores).argmax(axis=1)

    def probabilities(self, scores: Array) -> Array:
        """Each class's odds against the rest, as probabilities whose argmax is the prediction.

        If the score of a pair is ln(p_l / p_k), then 1 / p_k = 1 + the sum of exp(score) over l.
        Pairs may disagree, so the results are normalised, and yield to the vote.
        """
        if self.against_rest:
            logs = log_expit(scores)
        else:
            odds = np.exp(np.clip(scores, -_MAX_LOG_ODDS, _MAX_LOG_ODDS))
            logs = -np.log1p(self._totals(odds, 1 / odds)[:, self.live])
        out = np.zeros((len(scores), self.n_classes))
        out[:, self.live] = softmax(logs, axis=1)
        return _with_winners_first(out, self.predict(scores))

    def named_pairs(self, classes: Array) -> list[tuple]:
        """Each problem's (negative, positive) labels. The rest are a tuple."""
        labels = classes.tolist()
        if not self.against_rest:
            return [(labels[negative], labels[positive]) for negative, positive in self.pairs]
        live = self.live
        return [(tuple(labels[k] for k in live if k != own), labels[own]) for own in live]


@stored("model")
@dataclass(frozen=True, eq=False)
class Model(PlainState):
    """What scores new rows, and `attributes`, which an estimator shows as its own."""

    schema: Schema
    views: Views
    predictor: Predictor
    attributes: dict[str, Any]
    multiclass: Multiclass | None = None
    row_sketch: RowSketch | None = None
    imputer: ViewImputer | None = None
    resolution: float = 0.0  # the standard error of a constant score, from the training rows
    loss: str = "squared_error"  # whose link turns the scores of a regression into predictions
    spread: Spread | None = None
    baseline: BaselineHazard | None = None

    def scores(
        self, X: Any, intercepts: Array, finish: Callable[[Array], Array], n_jobs: int | None
    ) -> Any:
        """`finish` of each problem's f on rows that the schema has read; lazy for Dask."""
        compute = partial(self._finished_scores, intercepts, finish)
        return on_rows(compute, X, lambda: finish(intercepts[None]), n_jobs)

    def contributions(self, X: Any, intercepts: Array, n_jobs: int | None) -> Any:
        """Each view's part of each problem's f, shape (n_rows, n_views, n_problems)."""
        shape = 1, len(self.views.view_names), len(intercepts)
        return on_rows(partial(self._contributions, intercepts), X, lambda: np.zeros(shape), n_jobs)

    def quantiles(
        self, X: Any, intercepts: Array, link: Callable, levels: Array, n_jobs: int | None
    ) -> Any:
        """Shape (n_rows, n_levels, n_targets). `link` turns scores into predictions."""
        compute = partial(self._quantiles, intercepts, link, levels)
        return on_rows(compute, X, lambda: np.zeros((1, len(levels), len(intercepts))), n_jobs)

    def _quantiles(
        self, intercepts: Array, link: Callable, levels: Array, resources: Resources, X: Any
    ) -> Array:
        assert self.spread is not None
        if (absent := self._absent(X)) is None:
            data = self.views.kernel.prepare(X)
            centres = link(self.predictor.scores(data, resources) + intercepts)
            return self.spread.quantiles(data, centres, np.zeros(centres.shape), levels)
        parts, variances = self._imputed(X, absent, intercepts, resources)
        scores = parts.sum(axis=1) + intercepts
        variances = (link(scores + np.sqrt(variances)) - link(scores)) ** 2
        with expecting_gaps():
            data = self.views.kernel.prepare(X)
        return self.spread.quantiles(data, link(scores), variances, levels)

    def _absent(self, X: Any) -> Array | None:
        """Which rows lack which views, if any do and the model has to predict their parts."""
        if not (self.imputer or self.views.are_mean_imputed):
            return None
        absent = absent_views(self.views, X)
        ignored = None if self.imputer else self.attributes["view_importances_"]
        warn_of_absent_views(self.views, absent, ignored)
        return absent if self.imputer and absent.any() else None

    def raw_scores(self, intercepts: Array, resources: Resources, X: Any) -> Array:
        """Each problem's f, on rows in memory."""
        kernel = self.views.kernel
        # The search for absent views and the kernels then read the table once.
        table = Selections(X, kernel.selections) if isinstance(kernel, Joined) else X
        if (absent := self._absent(table)) is None:
            return self.predictor.scores(kernel.prepare(table), resources) + intercepts
        return self._imputed(X, absent, intercepts, resources)[0].sum(axis=1) + intercepts

    def _finished_scores(
        self, intercepts: Array, finish: Callable, resources: Resources, X: Any
    ) -> Array:
        return finish(self.raw_scores(intercepts, resources, X))

    def _contributions(self, intercepts: Array, resources: Resources, X: Any) -> Array:
        if (absent := self._absent(X)) is not None:
            return self._imputed(X, absent, intercepts, resources)[0]
        data, views = self.views.kernel.prepare(X), range(len(self.views.view_names))
        parts = [
            self.predictor.only(self.views.view_of == v).scores(data, resources) for v in views
        ]
        return np.stack(parts, axis=1)

    def _imputed(
        self, X: Any, absent: Array, intercepts: Array, resources: Resources
    ) -> tuple[Array, Array]:
        assert self.imputer is not None
        return self.imputer.contributions(
            self.views, self.predictor, X, absent, intercepts, resources
        )


def on_rows(
    compute: Callable[[Resources, Any], Array],
    X: Any,
    make_example: Callable[[], Array],
    n_jobs: int | None,
) -> Any:
    """`compute` on the rows, or lazily on each chunk. The example is a result for one row."""
    if is_distributed(X):
        return map_rows(partial(compute, Resources(n_jobs=1)), X, make_example())
    # OpenBLAS starts no thread for one row, and the limit would take a tenth of its time.
    with single_threaded_blas() if n_rows(X) > 1 else nullcontext():
        return compute(Resources(n_jobs=n_jobs), X)
