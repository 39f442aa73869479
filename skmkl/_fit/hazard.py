"""Estimate survival curves from fitted risk scores, however many of the times are tied.

Tied times were rounded, so a row at risk has its event at the k-th time with the chance
1 - exp(-step_k * exp(score)), where step_k is the baseline hazard of that interval. Breslow's
likelihood, which the solver minimises, takes the chance to be step_k * exp(score). The two agree
for small steps. For large ones Breslow's steps are too small, and its high scores too low, since a
chance cannot exceed 1. Both are corrected here.
"""

import numpy as np

from .._model.hazard import BaselineHazard
from .._solvers.risk_sets import RiskSets
from .._utils.arrays import Array

_N_KNOTS = 50
_MAX_ROUNDS, _SCORE_TOLERANCE = 20, 0.01
# Where the solver's chance of an event reaches 1, no hazard is high enough. That chance is only an
# estimate, so one row's hazard is raised by at most this factor more than another's. Without
# the limit, the log loss of 60 rows with one event time is 30% higher.
_MAX_FACTOR = 3.0
_MAX_NEWTON_STEPS = 30
# It stands for a share of 0, as when every row that is at risk has its event.
_LEAST_SHARE = 1e-12
_MAX_HAZARD = 500.0  # its exponential is still finite
# A time may have been rounded twice to float32, as 0.1 * k is. The second limit, a share of the
# mean gap between event times, keeps apart large times that are close together.
_ROUNDING, _MAX_SHARE_OF_GAP = 2 * float(np.finfo(np.float32).eps), 0.01


def fit_baseline(sets: RiskSets, scores: Array, are_durations: bool) -> BaselineHazard:
    """Fit the curves of training rows with these risk sets and scores."""
    knots = np.linspace(scores.min(), scores.max(), _N_KNOTS)
    corrections = _corrections(sets, scores, knots)
    log_steps = _log_steps(sets, scores + np.interp(scores, knots, corrections))
    times = sets.event_times
    mean_gap = np.diff(times).mean() if len(times) > 1 else times[0]
    margins = np.minimum(_ROUNDING * times, _MAX_SHARE_OF_GAP * mean_gap)
    log_cumulative = np.logaddexp.accumulate(log_steps)
    return BaselineHazard(times, margins, log_cumulative, knots, corrections, are_durations)


def _log_steps(sets: RiskSets, scores: Array) -> Array:
    """Return the logarithm of Kalbfleisch and Prentice's baseline hazard at each event time.

    It is the most likely one for rounded times. With equal scores it gives Kaplan-Meier's curve.
    """
    log_totals = sets.log_totals(scores)
    time_of = sets.n_sets[sets.events] - 1
    # Each event's hazard is taken as a share of its risk set's, so that nothing overflows.
    risks = np.maximum(np.exp(scores[sets.events] - log_totals[time_of]), 1e-100)
    shares = sets.weights[sets.events] * risks
    surviving = np.maximum(1 - np.bincount(time_of, shares), _LEAST_SHARE)
    # The step solves sum(shares / expm1(step * risks)) = surviving. The logarithm of that sum is
    # convex and falls, so Newton's method climbs to the root from Breslow's step.
    steps = sets.deaths.copy()
    for _ in range(_MAX_NEWTON_STEPS):
        odds = 1 / np.expm1(np.minimum(steps[time_of] * risks, _MAX_HAZARD))
        sums = np.bincount(time_of, shares * odds)
        slopes = np.bincount(time_of, shares * odds * risks * (1 + odds))
        moves = np.log(sums / surviving) * sums / slopes
        steps += moves
        if (np.abs(moves) <= 1e-6 * steps).all():
            break
    return np.log(steps) - log_totals


def _corrections(sets: RiskSets, scores: Array, knots: Array) -> Array:
    """Return what to add to each knot, so that rows of that score expect the solver's events."""
    solver_chances = _hazards(knots, np.log(sets.deaths) - sets.log_totals(scores))
    # The rows at risk, over Kaplan-Meier's survival, are in proportion to those still followed.
    at_risk = sets.sums(sets.weights)
    surviving = np.maximum(1 - sets.deaths / at_risk, _LEAST_SHARE)
    followed = at_risk / at_risk[0] / np.r_[1, surviving[:-1].cumprod()]
    corrections = np.zeros(len(knots))
    for _ in range(_MAX_ROUNDS):
        log_steps = _log_steps(sets, scores + np.interp(scores, knots, corrections))
        hazards = _hazards(knots + corrections, log_steps)
        exposed = followed * np.exp(hazards - hazards.cumsum(axis=1))
        wanted = np.sum(exposed * solver_chances, axis=1)
        expected = np.sum(exposed * -np.expm1(-hazards), axis=1)
        # A higher score must never get a lower hazard.
        moved = np.maximum.accumulate(knots + corrections + np.log(wanted / expected)) - knots
        previous, corrections = corrections, np.minimum(moved - moved.min(), np.log(_MAX_FACTOR))
        if np.ptp(corrections - previous) < _SCORE_TOLERANCE:
            break
    return corrections


def _hazards(scores: Array, log_steps: Array) -> Array:
    """Return the hazard of each score in each interval, as a positive and finite number."""
    return np.exp(np.clip(scores[:, None] + log_steps, -_MAX_HAZARD, np.log(_MAX_HAZARD)))
