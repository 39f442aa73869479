"""Paths along C, with the scores that rows get from fits that have not seen them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..._data.tables import take_rows
from ..._fit.leave_one_out import leave_one_out_scores, training_scores
from ..._fit.params import Params
from ..._fit.result import Fit
from ..._fit.sample import Sample, build_sample
from ..._fit.tasks import Supervised
from ..._utils.arrays import Array
from ..paths import path

# Relevances flatter the leave-one-out scores when a column has fewer rows than this to itself.
_ROWS_PER_COLUMN = 20
_FEW_COLUMNS = 10
_N_FOLDS = 3
# With so many copies of the average row, a new row will be a copy too.
_SATURATED = 8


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


def held_out_path(
    params: Params, task: Supervised, sample: Sample, Cs: list[float]
) -> Iterator[HeldOut]:
    """The scores at each C, and only when they are asked for."""
    n_rows = np.count_nonzero(sample.weights)
    n_columns = sample.rows.schema.attributes().get("n_features_in_", 1)
    is_wide = n_columns > max(n_rows / _ROWS_PER_COLUMN, _FEW_COLUMNS)
    if is_wide and (folds := _folds(task, sample)):
        return _on_folds(params, task, sample, Cs, folds)
    return _leaving_one_out(path(params, task, sample, Cs), sample, Cs)


def _shares_left_out(sample: Sample) -> Array:
    """The share of each distinct row's weight that stands for one draw.

    Copies of a row usually come from resampling, and leave together. They were drawn one by one
    if the same features come with several targets, or if the table has few distinct rows.
    """
    given = sample.rows.weights
    are_counts = (given == given.round()).all() and given[given > 0].min() == 1
    copies = np.bincount(sample.inverse, given if are_counts else given > 0, len(sample.y))
    live = np.flatnonzero(sample.weights)
    keys = sample.views.kernel.row_keys(take_rows(sample.rows.X, sample.training.first[live]))
    _, points, n_targets = np.unique(keys, return_inverse=True, return_counts=True)
    is_drawn = (n_targets[points] > 1) | (copies.sum() >= _SATURATED * len(n_targets))
    shares = np.ones(len(copies))
    shares[live[is_drawn]] = 1 / copies[live[is_drawn]]
    return shares


def _leaving_one_out(fits: Iterable[Fit], sample: Sample, Cs: list[float]) -> Iterator[HeldOut]:
    shares = _shares_left_out(sample)
    live = np.flatnonzero(sample.weights)
    for C, fitted in zip(Cs, fits, strict=True):
        seen = training_scores(fitted)
        scores, _ = leave_one_out_scores(fitted, seen)
        seen = seen + fitted.intercepts[:, None]
        for k, (problem, iterate) in enumerate(zip(fitted.problems, fitted.iterates, strict=True)):
            # A row with span S and curvature h moves by a S. A share s of it moves by
            # s a S / (1 + (1 - s) h S), by the Sherman-Morrison formula.
            rows, share = problem.rows, shares[problem.rows]
            shift = seen[k, rows] - scores[k, rows]
            spans = np.divide(shift, iterate.coef, np.zeros(len(rows)), where=iterate.coef != 0)
            leverage = spans / problem.curvature(iterate.coef)
            scores[k, rows] = seen[k, rows] - share * shift / (1 + (1 - share) * leverage)
        yield HeldOut(C, scores.T[live], sample.y[live], sample.weights[live], fitted)


def _folds(task: Supervised, sample: Sample) -> list[Array]:
    """Distinct rows are sorted by target, so every k-th makes a stratified fold.

    The only row of a class is in no fold, so that each fit has every problem.
    """
    rows = np.flatnonzero(sample.weights)
    if task.multiclass(sample.y, sample.weights) is not None:
        rows = rows[np.bincount(sample.y[rows])[sample.y[rows]] > 1]
    return [rows[k::_N_FOLDS] for k in range(_N_FOLDS)] if len(rows) >= 2 * _N_FOLDS else []


def _on_folds(
    params: Params, task: Supervised, sample: Sample, Cs: list[float], folds: list[Array]
) -> Iterator[HeldOut]:
    """The kernels are fitted again without each fold."""
    paths = [_on_fold(params, task, sample, Cs, fold) for fold in folds]
    rows = np.concatenate(folds)
    for C, scores in zip(Cs, zip(*paths, strict=True), strict=True):
        yield HeldOut(C, np.vstack(scores), sample.y[rows], sample.weights[rows])


def _on_fold(
    params: Params, task: Supervised, sample: Sample, Cs: list[float], fold: Array
) -> Iterator[Array]:
    weights = np.where(np.isin(sample.inverse, fold), 0.0, sample.rows.weights)
    others = build_sample(params, task, replace(sample.rows, weights=weights))
    rows = others.inverse[sample.training.first[fold]]
    for fitted in path(params, task, others, Cs):
        yield training_scores(fitted).T[rows] + fitted.intercepts
