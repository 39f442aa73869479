"""Paths along C, with the scores that rows get from fits that have not seen them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from .._fit.fit import fit
from .._fit.folds import span_is_sound
from .._fit.leave_one_out import leave_one_out_scores, training_scores
from .._fit.params import Params
from .._fit.result import Fit
from .._fit.sample import Sample, subsample
from .._fit.tasks import Supervised
from .._utils.arrays import Array
from .paths import path, while_C_matters

_N_FOLDS = 3


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Scores of shape (n_rows, n_problems), with the rows' targets and weights.

    `start` is the fit of the whole sample at this C, if one was made.
    """

    C: float
    scores: Array
    y: Array
    weights: Array
    start: Fit | None = None


def held_out_scores(
    params: Params, task: Supervised, sample: Sample, Cs: list[float]
) -> Iterator[HeldOut]:
    """The scores at each C, when they are asked for: by the span if it is sound, else by folds."""
    if not span_is_sound(params, sample) and (folds := stratified_folds(task, sample)):
        return map(OnFolds(params, task, sample, folds), Cs)
    return _by_span(path(params, task, sample, Cs), sample, Cs)


def _by_span(fits: Iterable[Fit], sample: Sample, Cs: list[float]) -> Iterator[HeldOut]:
    live = np.flatnonzero(sample.weights)
    for C, fitted in zip(Cs, while_C_matters(fits), strict=False):
        scores = leave_one_out_scores(fitted)[0].T[live]
        yield HeldOut(C, scores, sample.y[live], sample.weights[live], fitted)


def stratified_folds(task: Supervised, sample: Sample) -> list[Array]:
    """Folds of the distinct rows: every k-th, in the order of their targets.

    The only row of a class is in no fold, so that each fit has every problem.
    """
    rows = np.flatnonzero(sample.weights)
    rows = rows[np.argsort(sample.y[rows], kind="stable")]
    if task.multiclass(sample.y, sample.weights) is not None:
        rows = rows[np.bincount(sample.y[rows])[sample.y[rows]] > 1]
    return [rows[k::_N_FOLDS] for k in range(_N_FOLDS)] if len(rows) >= 2 * _N_FOLDS else []


class WarmFits:
    """Fits of one sample, each started from the one whose C is nearest."""

    def __init__(self, params: Params, task: Supervised, sample: Sample) -> None:
        self.params, self.task, self.sample = params, task, sample
        self.known: dict[float, Fit] = {}

    def nearest(self, C: float) -> Fit | None:
        if not self.known:
            return None
        return self.known[min(self.known, key=lambda known: abs(np.log(known / C)))]

    def at(self, C: float) -> Fit:
        self.known[C] = fit(self.params, self.task.at(C), self.sample, self.nearest(C))
        return self.known[C]


class OnFolds:
    """The scores at any C. Kernels that learn from labels are fitted again without each fold."""

    def __init__(
        self, params: Params, task: Supervised, sample: Sample, folds: list[Array]
    ) -> None:
        self.sample, self.folds = sample, folds
        others = (np.flatnonzero(~np.isin(sample.inverse, fold)) for fold in folds)
        self.fits = [
            WarmFits(params, task, subsample(params, task, sample, each, strict=False))
            for each in others
        ]

    def __call__(self, C: float) -> HeldOut:
        sample, scores = self.sample, []
        for fold, fits in zip(self.folds, self.fits, strict=True):
            fitted, rows = fits.at(C), fits.sample.inverse[sample.training.first[fold]]
            scores.append(training_scores(fitted).T[rows] + fitted.intercepts)
        rows = np.concatenate(self.folds)
        return HeldOut(C, np.vstack(scores), sample.y[rows], sample.weights[rows])
