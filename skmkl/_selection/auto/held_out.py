"""Held-out scores along C, for kernels that have learned a relevance for each column."""

from collections.abc import Iterable, Iterator

import numpy as np

from ..._data.tables import take_rows
from ..._fit.leave_one_out import leave_one_out_scores, training_scores
from ..._fit.params import Params
from ..._fit.result import Fit
from ..._fit.sample import Sample
from ..._fit.tasks import Supervised
from ..._utils.arrays import Array
from ..held_out import HeldOut, on_folds, stratified_folds
from ..paths import path

# Relevances flatter the leave-one-out scores when a column has fewer rows than this to itself.
_ROWS_PER_COLUMN = 20
_FEW_COLUMNS = 10
# With so many copies of the average row, a new row will be a copy too.
_SATURATED = 8


def held_out_path(
    params: Params, task: Supervised, sample: Sample, Cs: list[float]
) -> Iterator[HeldOut]:
    """The scores at each C, and only when they are asked for."""
    n_rows = np.count_nonzero(sample.weights)
    n_columns = sample.rows.schema.attributes().get("n_features_in_", 1)
    is_wide = n_columns > max(n_rows / _ROWS_PER_COLUMN, _FEW_COLUMNS)
    if is_wide and (folds := stratified_folds(task, sample)):
        return on_folds(params, task, sample, Cs, folds)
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
