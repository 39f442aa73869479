"""A fitted classifier's error rate, estimated from its training rows.

This is the figure ``bounds_.span``. It is an estimate, and no bound. It counts the leave-one-out
errors by the span where that is sound, and otherwise the errors of refits on folds. A search has
picked the candidate whose estimate happened to be lowest, so `optimism_of_choice` is added to it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from .._data.targets import shared_groups
from .._fit.fit import Fit, SearchResult, solve_sample
from .._fit.sample import Rows, Sample
from .._solvers.losses import smoothed_errors
from .._utils.arrays import Array
from .held_out import HeldOutScores, make_folds, rough, span_is_sound

N_FOLDS = 5
# The span estimates a row's own term: its training margin minus its leave-one-out margin. A
# leave-one-out margin below `_RESOLUTION` times that term is within the estimate's error. If more
# than the share `_MAX_UNRESOLVED` of the rows have such a margin, folds are used.
_RESOLUTION, _MAX_UNRESOLVED = 0.05, 0.25
_N_HALVES = 32  # The optimism of a choice is averaged over this many random splits of the rows.
# A held-out row is scored by a fit on the rows of both halves, so a chance pattern between the
# halves lowers the errors of both. For errors that are sums over pairs of rows, the selection bias
# is this many times the difference between the halves.
_BOTH_WAYS = 1.5**0.5


class ErrorEstimate(NamedTuple):
    """An estimated error rate, and how it was obtained."""

    rate: float
    balanced: float  # The mean of the classes' error rates.
    method: str  # It is "span" or "folds".
    row_margins: Array  # Each distinct row's held-out margin.
    is_exact: bool = True  # Whether no span was approximated.
    notes: tuple[str, ...] = ()


def estimate_error(result: SearchResult, scores: Array, draws: Array) -> ErrorEstimate:
    """Estimate the error rate of a search's final fit, corrected for the search's selection bias.

    If the search must be repeated on each fold, or there are groups, this is cross-validation.
    Otherwise it is the span estimate, or cross-validation where the span is unsound, plus the
    estimated bias `result.optimism`. `scores` is the result of `Fit.scores`, and `draws` has the
    number of independent observations in each distinct row.
    """
    fit = result.fit
    groups = shared_groups(result.groups, len(fit.sample.inverse))
    if result.repeat is not None or groups is not None:
        return error_by_folds(fit, draws, result.repeat, groups)
    if span_is_sound(fit.sample, fit.params.weighting):
        estimate = error_by_span(fit, draws, scores)
    else:
        estimate = error_by_folds(fit, draws)
    rate, balanced = (min(error + result.optimism, 1.0) for error in estimate[:2])
    return estimate._replace(rate=rate, balanced=balanced)


def error_by_span(fit: Fit, draws: Array, scores: Array | None = None) -> ErrorEstimate:
    """Estimate the leave-one-out error from the spans of one fit, or by folds if that is unsafe.

    A row's leave-one-out margin is its training margin minus its own contribution, which the span
    approximates. Under a very narrow kernel the two are nearly equal, so the sign of their
    difference is unreliable. If that is so for many rows, folds are used. `draws` has the number of
    independent observations in each distinct row, and `scores` is `Fit.scores`, if known.
    """
    scores = fit.scores() if scores is None else scores
    held_out = HeldOutScores.by_span(fit, draws, scores)
    training_margins = fit.multiclass.margins(scores.T[held_out.rows] + fit.intercepts, held_out.y)
    is_unresolved = np.abs(held_out.margins) < _RESOLUTION * (training_margins - held_out.margins)
    if held_out.weights @ is_unresolved > _MAX_UNRESOLVED * held_out.weights.sum():
        return error_by_folds(fit, draws)
    return ErrorEstimate(*_error_rates(held_out), "span", held_out.row_margins, held_out.is_exact)


def error_by_folds(
    fit: Fit, draws: Array, repeat: Callable[[Rows], Fit] | None = None, groups: Array | None = None
) -> ErrorEstimate:
    """Estimate the error rate by cross-validation, with the same parameters as the fit.

    If `repeat` is given, it runs the whole search again on each fold's training rows. Each of the
    `groups` stays in one fold. Without groups, so do the copies of one observation: `draws` has the
    number of independent observations in each distinct row. A fold is skipped, with a note, if the
    remaining rows cannot be fitted. If every fold is skipped, the estimate is 1.
    """
    sample, folds, fits = fit.sample, [], []
    tested = np.ones(len(sample.inverse))  # The share of each row that the estimate is about.
    notes: tuple[str, ...] = ()
    for fold in make_folds(sample, draws, groups, N_FOLDS, fit.params.seed):
        others = sample.reweighted(1 - fold)
        try:
            if repeat is None:
                fits.append(solve_sample(rough(fit.params), fit.task, others.refitted()))
            else:
                fits.append(repeat(others.rows))
            folds.append(fold)
        except ValueError as error:
            if not _is_refusal(error):
                raise
            tested -= fold
            notes = (
                "The estimate of the error leaves out each fold that could not be fitted, and is 1 "
                f"if that is all of them. The cause: {error}",
            )
    if not fits:
        return ErrorEstimate(1.0, 1.0, "folds", np.full(len(draws), -1.0), notes=notes)
    held_out = HeldOutScores.by_folds(sample, draws, folds, fits)
    rates = _error_rates(held_out, tested)
    return ErrorEstimate(*rates, "folds", held_out.row_margins, notes=notes)


def _is_refusal(error: BaseException) -> bool:
    """Tell whether an error's root cause is a ValueError, which means that the rows were refused.

    Any other root cause is a bug in a kernel, and must not be swallowed. The outermost type does
    not tell, since every error in a kernel is raised again as a ValueError that names the view.
    """
    return _is_refusal(error.__cause__) if error.__cause__ else isinstance(error, ValueError)


def _error_rates(held_out: HeldOutScores, tested: Array | float = 1.0) -> tuple[float, float]:
    """Return the held-out error rate, and the mean of the classes' held-out error rates.

    The sample weights count in both, and the class weights do not.

    Rows that could not be held out count as errors, as do those of a class that has no weight. To
    break ties between candidates, mean(sigmoid(-5 * margin)) / n is added, where n is the number of
    held-out scores. `tested` is the fraction of each original row's weight that enters the rate;
    the rest was in a fold that could not be fitted.
    """
    sample, rows, margins = held_out.sample, held_out.rows, held_out.margins
    wrong = margins <= 0
    if held_out.scores.shape[1] > 1:  # A row that loses one of its problems may still win the vote.
        predicted = held_out.fits[0].multiclass.predict(held_out.scores[wrong])
        wrong[wrong] = predicted != held_out.y[wrong]
    totals = np.bincount(sample.rows.y, sample.rows.weights * tested)  # One for each class.
    # Each score covers a fraction of its distinct row, and gets that fraction of the row's weight.
    weights = held_out.weights / sample.weights[rows] * plain_weights(sample)[rows]
    errors = wrong + expit(-5 * margins) / len(margins)

    def mean_error(shares: Array) -> float:
        never_held_out = round(1 - shares.sum(), 12)
        return min(float(never_held_out + shares @ errors), 1.0)

    balanced = weights / totals[held_out.y] / np.count_nonzero(totals)
    return mean_error(weights / totals.sum()), mean_error(balanced)


def plain_weights(sample: Sample) -> Array:
    """Return each distinct row's total sample weight without class weights, for error rates.

    A row whose class weight is 0 gets 0.
    """
    return np.bincount(sample.inverse, sample.rows.weights * (sample.row_weights > 0))


def optimism_of_choice(
    margins: list[Array], sample: Sample, draws: Array, weights: Array | None = None
) -> float:
    """Estimate the selection bias: how far the lowest of several held-out error rates is too low.

    The observations are split at random into halves A and B. The candidate of least smoothed error
    on A is selected, and its bias is measured as (error rate on B) - (error rate on A). The result
    is the mean of that over `_N_HALVES` splits, each used in both directions, times the correction
    `_BOTH_WAYS`, and at least 0. No candidate is fitted again.

    `margins` has one array for each candidate, with each distinct row's held-out margin. `draws`
    has the number of independent observations in each such row. `weights` are the rows' weights in
    the selection, and default to their weights in the loss.
    """
    if len(margins) < 2:
        return 0.0
    live = sample.weights > 0
    table = np.array(margins)[:, live]
    draws = draws[live].astype(np.int64)
    rng = np.random.default_rng(sample.params.seed)
    # halves[k, i] is the fraction of row i's observations that are in half k. The complement of
    # half k is half k + _N_HALVES.
    halves = rng.binomial(draws, 0.5, (_N_HALVES, len(draws))) / draws
    halves = np.vstack([halves, 1 - halves])
    choosing = halves * (sample.weights if weights is None else weights)[live]
    winners = (choosing @ smoothed_errors(table).T).argmin(axis=1)
    counting = halves * plain_weights(sample)[live]
    errors = counting @ (table <= 0).T / np.maximum(counting.sum(axis=1, keepdims=True), 1e-300)
    flattery = (np.roll(errors, _N_HALVES, axis=0) - errors)[np.arange(len(halves)), winners]
    return max(_BOTH_WAYS * float(flattery.mean()), 0.0)
