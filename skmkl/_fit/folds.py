"""A classifier's error by refits on folds, for the fits whose span estimate is not sound."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from .._utils.arrays import Array
from .fit import refit
from .leave_one_out import ErrorEstimate, leave_one_out_error, training_scores
from .params import Params
from .result import Fit, SearchResult
from .sample import Sample

N_FOLDS = 5
_FOLD_TOL = 1e-2  # far below the noise of the estimate


def span_is_sound(params: Params, sample: Sample) -> bool:
    """Whether leaving a row out would hardly change the kernel that the fit arrived at.

    The span follows the weights only to first order. It cannot see that a kernel learned from
    the row's label, or that the label helped to pick a few kernels out of many.
    """
    kernel, weighting = sample.views.kernel, params.weighting
    if kernel._label_use().is_possible:
        return False
    sources = np.arange(kernel.n_kernels)
    for family in kernel.families():
        sources[family] = family[0]
    n_sources = len(np.unique(sources[sample.scaled.usable]))
    if weighting.kernel_weighting == "uniform":
        return True
    if weighting.kernel_weighting != "margin":
        return n_sources <= 2
    n_rows = np.count_nonzero(sample.weights)
    return weighting.effective_p >= 2 or n_sources <= max(4, n_rows / 100)


def estimate_error(result: SearchResult, scores: Array | None = None) -> ErrorEstimate:
    """By the span where that is sound, from the `training_scores` if given; else by folds."""
    fit, repeat, groups = result.fit, result.repeat, result.groups
    if repeat is None and groups is None and span_is_sound(fit.params, fit.sample):
        return resolved_error(fit, scores)
    return fold_error(fit, repeat, groups)


def resolved_error(fit: Fit, scores: Array | None = None) -> ErrorEstimate:
    """By the span, unless a row's own term is nearly all of its score."""
    estimate = leave_one_out_error(fit, scores)
    return estimate if estimate.is_resolved else fold_error(fit)


def deal_folds(y: Array, seed: int) -> Array:
    """Each item's fold. Every class is dealt evenly, and the folds differ in size by at most 1."""
    order = np.lexsort((np.random.default_rng(seed).random(len(y)), y))
    return np.argsort(order) % N_FOLDS


def fold_error(
    fit: Fit, repeat: Callable[[Array], Fit] | None = None, groups: Array | None = None
) -> ErrorEstimate:
    """The error on each fold, of `repeat` on the other rows; by default, of the same fit.

    Copies of a row share a fold, as do the rows of a group.
    """
    sample = fit.sample
    if repeat is None:
        params = replace(fit.params, tol=max(fit.params.tol, _FOLD_TOL), report=None)
        repeat = partial(refit, replace(fit, params=params))
    live = np.flatnonzero(sample.row_weights)
    units = sample.inverse if groups is None else groups
    _, firsts, unit_of = np.unique(units[live], return_index=True, return_inverse=True)
    folds = deal_folds(sample.rows.y[live[firsts]], fit.params.seed)[unit_of]
    wrong, margins = np.ones(len(live), dtype=bool), np.full(len(live), -1.0)
    for fold in np.unique(folds):
        held = folds == fold
        try:
            other = repeat(live[~held])
        except ValueError:  # too few rows or classes are left for it: the fold counts as wrong
            continue
        scores = training_scores(other)[:, other.sample.inverse[live[held]]]
        scores += other.intercepts[:, None]
        wrong[held], margins[held] = _judge(other, scores, sample.rows.y[live[held]])
    # One entry for each distinct row of a fold, so that weights and repeats give one figure.
    keys = sample.inverse[live] * N_FOLDS + folds
    _, kept, copies = np.unique(keys, return_index=True, return_inverse=True)
    weights = np.bincount(copies, sample.row_weights[live])
    return ErrorEstimate(wrong[kept], margins[kept], weights / weights.sum(), True, "folds")


def _judge(fit: Fit, scores: Array, y: Array) -> tuple[Array, Array]:
    """Whether each row is wrong, and its margin in the closest problem."""
    multiclass = fit.multiclass
    margins = multiclass.margins(scores.T, y)
    return multiclass.predict(scores.T) != y, np.where(np.isin(y, multiclass.live), margins, -1.0)
