"""A fitted classifier's error rate, estimated from its training rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from .._data.targets import shared_groups
from .._fit.fit import Fit, SearchResult, fit
from .._fit.sample import Rows, Sample, subsample
from .._fit.tasks import Params
from .._solvers.losses import smoothed_errors
from .._utils.arrays import Array
from .held_out import HeldOut, make_folds, rough, span_is_sound

N_FOLDS = 5
_N_HALVES = 32
# Held-out rows score each other, so a chance pattern between two halves flatters both. For errors
# that are sums over pairs of rows, the optimism is this many times what the halves show.
_BOTH_WAYS = 1.5**0.5
# A left-out margin below the first share of the row's own term is lost in the error of that term.
# If more than the second share of the rows have such a margin, folds are used.
_RESOLUTION, _MAX_UNRESOLVED = 0.05, 0.25


class ErrorEstimate(NamedTuple):
    rate: float
    method: str
    row_margins: Array
    is_exact: bool = True
    notes: tuple[str, ...] = ()


def estimate_error(result: SearchResult, scores: Array, draws: Array) -> ErrorEstimate:
    """The error of a search's final fit, whose own `scores` and `count_draws` the caller has."""
    fitted = result.fit
    groups = shared_groups(result.groups, len(fitted.sample.inverse))
    if result.repeat is not None or groups is not None:
        return _fold_error(fitted, draws, result.repeat, groups)
    estimate = error_estimator(fitted.params, fitted.sample, draws, scores)(fitted)
    return estimate._replace(rate=min(estimate.rate + result.optimism, 1.0))


def plain_weights(sample: Sample) -> Array:
    """Each merged row's weight in an error rate: its sample weights, without the class weights."""
    return np.bincount(sample.inverse, sample.rows.weights * (sample.row_weights > 0))


def optimism_of_choice(
    margins: list[Array], weights: Array, draws: Array, seed: int, plain: Array | None = None
) -> float:
    """An estimate of how far the best of several candidates' held-out errors is too low.

    Choose among them on a random half of the draws. The winner's error on the other half, less its
    error on that half, is then what the choice flattered. No candidate is fitted again. The
    `weights` make the choice, and the errors are counted by the `plain_weights` if they differ.
    """
    live = weights > 0
    if len(margins) < 2:
        return 0.0
    ratios = 1.0 if plain is None else plain[live] / weights[live]
    table, weights = np.array(margins)[:, live], weights[live]
    draws = draws[live].astype(np.int64)
    counts = np.random.default_rng(seed).binomial(draws, 0.5, (_N_HALVES, len(draws)))
    halves = counts / draws * weights
    halves = np.vstack([halves, weights - halves])
    halves /= np.maximum(halves.sum(axis=1, keepdims=True), 1e-300)
    winners = (halves @ smoothed_errors(table).T).argmin(axis=1)
    halves *= ratios
    halves /= np.maximum(halves.sum(axis=1, keepdims=True), 1e-300)
    errors, lines = halves @ (table <= 0).T, np.arange(len(halves))
    flattered = np.roll(errors, _N_HALVES, axis=0)[lines, winners] - errors[lines, winners]
    return max(_BOTH_WAYS * float(flattered.mean()), 0.0)


def error_estimator(
    params: Params, sample: Sample, draws: Array, scores: Array | None = None
) -> Callable[[Fit], ErrorEstimate]:
    """How fits of the sample are judged: by the span if that is sound at `params`, or by folds."""
    if span_is_sound(params, sample):
        return partial(_span_error, draws=draws, scores=scores)
    return partial(_fold_error, draws=draws)


def _span_error(fitted: Fit, draws: Array, scores: Array | None) -> ErrorEstimate:
    """By the span, unless a row's own term is nearly all of its score."""
    scores = fitted.scores() if scores is None else scores
    held_out = HeldOut.by_span(fitted, draws, scores)
    margins = held_out.margins
    seen = scores.T[held_out.rows] + fitted.intercepts
    own_terms = fitted.multiclass.margins(seen, held_out.y) - margins
    is_unresolved = np.abs(margins) < _RESOLUTION * own_terms
    if held_out.weights @ is_unresolved > _MAX_UNRESOLVED * held_out.weights.sum():
        return _fold_error(fitted, draws)
    return ErrorEstimate(_rate(held_out), "span", held_out.row_margins, held_out.is_exact)


def _fold_error(
    fitted: Fit,
    draws: Array,
    repeat: Callable[[Rows], Fit] | None = None,
    groups: Array | None = None,
) -> ErrorEstimate:
    """The error on each fold, of `repeat` on the other rows; by default, of the same fit.

    A fold without which the model cannot be fitted, for lack of rows, is left out.
    """
    sample, folds, fits = fitted.sample, [], []
    repeat = repeat or partial(_refit, fitted)
    tested = np.ones(len(sample.inverse))  # the share of each row that the estimate is about
    notes: tuple[str, ...] = ()
    for fold in make_folds(fitted.task, sample, draws, groups, N_FOLDS, fitted.params.seed):
        try:
            fits.append(repeat(sample.rows.without(fold)))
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
        return ErrorEstimate(1.0, "folds", np.full(len(draws), -1.0), notes=notes)
    held_out = HeldOut.by_folds(sample, draws, folds, fits)
    return ErrorEstimate(_rate(held_out, tested), "folds", held_out.row_margins, notes=notes)


def _refit(fitted: Fit, rows: Rows) -> Fit:
    params = replace(rough(fitted.params), report=None)
    return fit(params, fitted.task, subsample(params, fitted.task, fitted.sample, rows))


def _is_refusal(error: BaseException) -> bool:
    """Whether it began as a ValueError. A kernel's other errors are faults, only wrapped in one."""
    while error.__cause__ is not None:
        error = error.__cause__
    return isinstance(error, ValueError)


def _rate(held_out: HeldOut, tested: Array | float = 1.0) -> float:
    """The share of errors, by the sample weights and without the class weights.

    Rows that could not be held out count as errors, as do those of a class that has no weight. A
    smooth term, which is below one error, breaks ties between candidates.
    """
    sample, rows, margins = held_out.sample, held_out.rows, held_out.margins
    wrong = margins <= 0
    if held_out.scores.shape[1] > 1:  # a row that wins all its problems is right, with no vote
        predicted = held_out.fits[0].multiclass.predict(held_out.scores[wrong])
        wrong[wrong] = predicted != held_out.y[wrong]
    total = (sample.rows.weights * tested).sum()
    shares = held_out.weights / sample.weights[rows] * plain_weights(sample)[rows] / total
    unseen = round(1 - shares.sum(), 12)
    tie_break = shares @ expit(-5 * margins) / len(margins)
    return min(float(unseen + shares @ wrong + tie_break), 1.0)
