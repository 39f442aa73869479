"""Novelty detection with "auto" kernels: their width, and a threshold that holds for new rows.

Narrow kernels rank novel rows best, but each training row then lifts its own score, so that new
normal rows fall outside the region. The threshold therefore comes from held-out folds. The
kernels are the narrowest at which a training row that stands alone is still outside.
"""

from bisect import bisect_left
from dataclasses import replace

import numpy as np
from scipy.special import betaincinv

from .._fit import entries
from .._fit.fit import Fit, Rescaling, SearchResult, fit
from .._fit.sample import Rows, build_sample
from .._fit.tasks import NoveltyDetection, Params
from .._utils.arrays import distribution, evenly_spaced, quantiles
from .._validation.draws import count_draws
from .._validation.held_out import HeldOut, make_folds
from ..kernels._gaussian_bank import NoveltyBank

_SHARPNESSES = 2.0 ** np.arange(3, -2, -0.5)
# The offset must be this many times the score that a row can give itself, since the threshold will
# lie below it by up to that score.
_CLEARANCE = 2.0
# More rows would allow narrower kernels, which gain little and make every row a support vector.
_SEARCH_ROWS = 1000
# The share of new rows that are flagged is to exceed _EXCESS * nu with probability _RISK at most.
_EXCESS, _RISK = 1.4, 0.05
# No more folds are fitted once this many held-out rows lie below the threshold.
_N_FOLDS, _ENOUGH = 5, 200
# Below this share of its greatest possible size, the objective is taken to be 0.
_VANISHING = 1e-8


def fit_novelty(params: Params, task: NoveltyDetection, rows: Rows) -> SearchResult:
    """The plain one-class SVM, unless some of its kernels are "auto"."""
    if not any(entry.is_marked("auto") for entry in entries.parse(params.kernels)):
        fitted = fit(params, task, rows)
        _refuse_vanishing(fitted)
        return SearchResult(fitted)
    fitted = fit(_at(params, _choose_sharpness(params, task, rows)), task, rows)
    shifts = fitted.intercepts * (_held_out_threshold(fitted, task) - 1)
    return SearchResult(fitted, rescaling=Rescaling(np.ones(1), shifts))


def _at(params: Params, sharpness: float) -> Params:
    kernels = [
        (entry.name, NoveltyBank(sharpness), entry.columns) if entry.is_marked("auto") else entry
        for entry in entries.parse(params.kernels)
    ]
    return replace(params, kernels=kernels)


def _choose_sharpness(params: Params, task: NoveltyDetection, rows: Rows) -> float:
    params = replace(params, report=None)
    sample = build_sample(_at(params, 1.0), task, rows, store=False)
    live = np.flatnonzero(sample.weights)
    live = live[evenly_spaced(len(live), _SEARCH_ROWS)]
    some = rows.take(sample.training.first[live], sample.weights[live])
    # Few landmarks cannot follow narrow kernels: take those that twice as many rows would get.
    clearance = _CLEARANCE * max(1, len(live) / (2 * (sample.gram.n_landmarks or len(live))))
    exact = replace(params, approximation_rank=None)
    draw_weight = np.mean(sample.weights[live] / count_draws(task, sample)[live])

    def flags_lone_rows(sharpness: float) -> bool:
        fitted = fit(_at(exact, sharpness), task, some)
        own_score = draw_weight * _mean_diagonal(fitted)
        return -fitted.intercepts[0] >= clearance * own_score

    return _SHARPNESSES[bisect_left(_SHARPNESSES[:-1].tolist(), True, key=flags_lone_rows)]


def _mean_diagonal(fitted: Fit) -> float:
    diagonal = fitted.weights[0, fitted.usable] @ fitted.gram.diagonals
    return float(np.average(diagonal, weights=fitted.sample.weights))


def _held_out_threshold(fitted: Fit, task: NoveltyDetection) -> float:
    """The share of the offset below which at most `nu` of the held-out rows score; at most 1.

    The folds are fitted afresh, because a row has a hand in the columns' spreads too.
    """
    sample, params = fitted.sample, replace(fitted.params, report=None)
    draws = count_draws(task, sample)
    weights, ratios, count = [], [], 0.0
    for fold in make_folds(task, sample, draws, None, _N_FOLDS):
        if task.nu * count >= _ENOUGH:
            break
        part = fit(params, task, sample.rows.without(fold))
        if part.intercepts[0] < 0:
            held_out = HeldOut.by_folds(sample, draws, [fold], [part])
            ratios.append(1 + held_out.scores[:, 0] / -part.intercepts[0])
            weights.append(held_out.weights)
            count += held_out.counts.sum()
    if not ratios:
        return 1.0
    share = _rank(count, task.nu) / count * (1 - 1e-9)
    values, masses = distribution(np.concatenate(ratios), np.concatenate(weights))
    return min(float(quantiles(values, masses, min(share, 1))), 1.0)


def _rank(count: float, nu: float) -> int:
    """Of `count` scores, the share of new ones below the k-th lowest is Beta(k, count + 1 - k)."""

    def flags_too_many(k: int) -> bool:
        return betaincinv(k, count + 1 - k, 1 - _RISK) > _EXCESS * nu

    candidates = range(1, int(min(nu * (count + 1), count)) + 1)
    return max(bisect_left(candidates, True, key=flags_too_many), 1)


def _refuse_vanishing(fitted: Fit) -> None:
    """With the origin of the feature space among the rows, the optimum is f = 0."""
    (problem,), (solution,) = fitted.problems, fitted.solutions
    size = problem.total**2 * _mean_diagonal(fitted)
    if not fitted.indefinite.any() and abs(solution.dual) < _VANISHING * size:
        raise ValueError(
            "These kernels cannot enclose the rows, so the scores would mean nothing. A one-class "
            "SVM separates the rows from the origin of the feature space, and here the origin lies "
            'among them, as it does for a linear kernel on centred data. Use "auto" or "rbf".'
        )
