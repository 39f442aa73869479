"""Novelty detection with "auto" kernels: their width, and a threshold that holds for new rows.

Narrow kernels rank novel rows best, but each training row then lifts its own score, so that new
normal rows fall outside the region. The threshold therefore comes from held-out folds. The
kernels are the narrowest at which a training row that stands alone is still outside.
"""

from bisect import bisect_left
from dataclasses import replace

import numpy as np
from scipy.special import betaincinv

from .._fit.fit import Fit, Rescaling, SearchResult, solve_sample
from .._fit.sample import Rows, build_sample
from .._fit.tasks import NoveltyDetection, Params
from .._utils.arrays import distribution, evenly_spaced, quantiles
from .._validation.draws import count_draws
from .._validation.held_out import HeldOutScores, make_folds
from ..kernels._gaussian_bank import NoveltyBank

# The candidates for `NoveltyBank.sharpness`, from the narrowest kernels to the widest.
_SHARPNESSES = 2.0 ** np.arange(3, -2, -0.5)
# The offset must be this many times the score that a row can give itself, since the threshold will
# lie below it by up to that score.
_CLEARANCE = 2.0
# More rows would allow narrower kernels, which gain little and make every row a support vector.
_SHARPNESS_ROWS = 1000
# The share of new rows that are flagged is to exceed _EXCESS * nu with probability _RISK at most.
_EXCESS, _RISK = 1.4, 0.05
# No more of the folds are fitted once about this many held-out rows lie below the threshold.
_N_FOLDS, _ENOUGH_FLAGGED = 5, 200
# Below this share of its greatest possible size, the objective is taken to be 0.
_VANISHING = 1e-8


def fit_novelty(params: Params, task: NoveltyDetection, rows: Rows) -> SearchResult:
    """Fit the plain one-class SVM; or, if a kernel is "auto", choose its width and a threshold."""
    if not any(entry.is_marked("auto") for entry in params.entries):
        fit = _solve(params, task, rows)
        _refuse_vanishing(fit)
        return SearchResult(fit)
    fit = _solve(_with_sharpness(params, _choose_sharpness(params, task, rows)), task, rows)
    shifts = fit.intercepts * (_held_out_threshold(fit, task) - 1)
    return SearchResult(fit, rescaling=Rescaling(np.ones(1), shifts))


def _solve(params: Params, task: NoveltyDetection, rows: Rows) -> Fit:
    return solve_sample(params, task, build_sample(params, task, rows))


def _with_sharpness(params: Params, sharpness: float) -> Params:
    """Return the parameters with a `NoveltyBank` in place of each "auto"."""
    kernels = [
        (entry.name, NoveltyBank(sharpness), entry.columns) if entry.is_marked("auto") else entry
        for entry in params.entries
    ]
    return replace(params, kernels=kernels)


def _choose_sharpness(params: Params, task: NoveltyDetection, rows: Rows) -> float:
    """Return the greatest sharpness at which a training row that stands alone is still flagged."""
    sample = build_sample(_with_sharpness(params, 1.0), task, rows, store=False)
    live = np.flatnonzero(sample.weights)
    live = live[evenly_spaced(len(live), _SHARPNESS_ROWS)]
    drawn = rows.take(sample.training.first[live], sample.weights[live])
    # Few landmarks cannot follow narrow kernels: take those that twice as many rows would get.
    clearance = _CLEARANCE * max(1, len(live) / (2 * (sample.gram.n_landmarks or len(live))))
    draw_weight = np.mean(sample.weights[live] / count_draws(task, sample)[live])

    def flags_lone_rows(sharpness: float) -> bool:
        exact = replace(_with_sharpness(params, sharpness), approximation_rank=None)
        fit = _solve(exact, task, drawn)
        return -fit.intercepts[0] >= clearance * draw_weight * _mean_diagonal(fit)

    return _SHARPNESSES[bisect_left(_SHARPNESSES[:-1].tolist(), True, key=flags_lone_rows)]


def _mean_diagonal(fit: Fit) -> float:
    """Return the mean of k(x, x) over the training rows, for the learned kernel."""
    diagonal = fit.weights[0, fit.usable] @ fit.gram.diagonals
    return float(np.average(diagonal, weights=fit.sample.weights))


def _held_out_threshold(fit: Fit, task: NoveltyDetection) -> float:
    """Return the share of the offset below which at most `nu` of new rows score. It is at most 1.

    The kernels are fitted again for each fold, since a row also shapes the columns' scales.
    """
    sample, draws = fit.sample, count_draws(task, fit.sample)
    ratios, weights, n_held = [], [], 0.0
    for fold in make_folds(sample, draws, None, _N_FOLDS):
        if task.nu * n_held >= _ENOUGH_FLAGGED:
            break
        refit = _solve(fit.params, task, sample.rows.reweighted(1 - fold))
        if refit.intercepts[0] < 0:
            held_out = HeldOutScores.by_folds(sample, draws, [fold], [refit])
            ratios.append(1 + held_out.scores[:, 0] / -refit.intercepts[0])
            weights.append(held_out.weights)
            n_held += held_out.effective_weights.sum()
    if not ratios:
        return 1.0
    share = _safe_rank(n_held, task.nu) / n_held * (1 - 1e-9)
    values, masses = distribution(np.concatenate(ratios), np.concatenate(weights))
    return min(float(quantiles(values, masses, min(share, 1))), 1.0)


def _safe_rank(n_scores: float, nu: float) -> int:
    """Return the highest rank k, up to the share `nu`, whose score is a safe threshold.

    The share of new rows that fall below the k-th lowest of n scores is Beta(k, n + 1 - k).
    """
    ranks = np.arange(1, int(min(nu * (n_scores + 1), n_scores)) + 1)
    return max(int(np.sum(betaincinv(ranks, n_scores + 1 - ranks, 1 - _RISK) <= _EXCESS * nu)), 1)


def _refuse_vanishing(fit: Fit) -> None:
    """Refuse the optimum f = 0, which arises if the feature space's origin lies among the rows."""
    greatest = fit.problems[0].total ** 2 * _mean_diagonal(fit)
    if not fit.indefinite.any() and abs(fit.solutions[0].dual) < _VANISHING * greatest:
        raise ValueError(
            "These kernels cannot enclose the rows, so the scores would mean nothing. A one-class "
            "SVM separates the rows from the origin of the feature space, and here the origin lies "
            'among them, as it does for a linear kernel on centred data. Use "auto" or "rbf".'
        )
