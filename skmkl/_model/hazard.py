"""The baseline hazard, which turns risk scores into survival curves, however many times are tied.

Tied times were rounded, so a row at risk has its event at the k-th time with the chance
1 - exp(-step_k * exp(score)), where step_k is the baseline hazard of that interval. Breslow's
likelihood, which the solver minimises, takes the chance to be step_k * exp(score). The two agree
for small steps. For large ones Breslow's steps are too small, and its high scores too low, since a
chance cannot exceed 1. Both are corrected here.
"""

from dataclasses import dataclass

import numpy as np

from .._persistence import stored
from .._solvers.cox import RiskSets
from .._utils.arrays import Array

# The rows' scores are gathered on this many evenly spaced values, the knots.
_N_KNOTS = 50
# The corrections are refined until they change by less than the tolerance.
_MAX_ROUNDS, _SCORE_TOLERANCE = 20, 0.01
# Where the solver's chance of an event reaches 1, no hazard is high enough. That chance is only an
# estimate, so one row's hazard is raised by at most this factor more than another's. Without
# the limit, the log loss of 60 rows with one event time is 23% higher. Under a limit of 3, high
# risks are 0.1 from their observed survival where visits are far apart.
_MAX_FACTOR = 6.0
_MAX_NEWTON_STEPS = 50
# This stands in for a share of 0, as when every row that is at risk has its event.
_LEAST_SHARE = 1e-12
_MAX_EXPONENT = 500.0  # Its exponential is still finite.
# A time may have been rounded twice to float32, as 0.1 * k is. The second limit, a share of the
# mean gap between event times, keeps apart large times that are close together.
_ROUNDING, _MAX_SHARE_OF_GAP = 2 * float(np.finfo(np.float32).eps), 0.01


@stored("baseline_hazard")
@dataclass(frozen=True, eq=False)
class BaselineHazard:
    """The cumulative hazard for a score of 0. It steps up at each training event's time.

    A time that falls short of an event time by at most its margin is taken to be that time, with a
    rounding error. Tied times shrink the fitted scores. The corrections undo that, and are
    interpolated between the knots.
    """

    event_times: Array
    margins: Array
    log_cumulative: Array
    knots: Array
    corrections: Array
    are_durations: bool

    def survival(self, times: Array, scores: Array) -> Array:
        """Return the curves, of shape (n_rows, n_times), for scores of shape (n_rows, 1)."""
        n_steps = (self.event_times - self.margins).searchsorted(times, "right")
        logs = np.r_[-np.inf, self.log_cumulative][n_steps]
        scores = scores + np.interp(scores, self.knots, self.corrections)
        return np.exp(-np.exp(np.minimum(scores + logs, _MAX_EXPONENT)))


def fit_baseline(sets: RiskSets, scores: Array, are_durations: bool) -> BaselineHazard:
    """Fit the baseline hazard to the training rows' risk sets and scores."""
    # The knots cover a range of at least 1, so that they differ even if the scores do not.
    knots = np.linspace(scores.min(), max(scores.max(), scores.min() + 1), _N_KNOTS)
    at_risk = _at_risk(sets, scores, knots)
    corrections = _corrections(sets.deaths, at_risk, knots)
    log_steps = _log_steps(sets.deaths, at_risk, knots + corrections)
    times = sets.event_times
    mean_gap = np.diff(times).mean() if len(times) > 1 else times[0]
    margins = np.minimum(_ROUNDING * times, _MAX_SHARE_OF_GAP * mean_gap)
    log_cumulative = np.logaddexp.accumulate(log_steps)
    return BaselineHazard(times, margins, log_cumulative, knots, corrections, are_durations)


def _at_risk(sets: RiskSets, scores: Array, knots: Array) -> Array:
    """Return the weight at risk, of shape (n_knots, n_event_times).

    A row is shared between the knots on either side of its score, so that its hazard is kept.
    """
    lower = np.minimum(knots.searchsorted(scores, "right") - 1, len(knots) - 2)
    upper_share = np.clip(np.expm1(scores - knots[lower]) / np.expm1(knots[1] - knots[0]), 0, 1)
    leaving = np.zeros((len(knots), len(sets.deaths) + 1))
    np.add.at(leaving, (lower, sets.n_sets), sets.weights * (1 - upper_share))
    np.add.at(leaving, (lower + 1, sets.n_sets), sets.weights * upper_share)
    return leaving[:, :0:-1].cumsum(axis=1)[:, ::-1]


def _log_steps(deaths: Array, at_risk: Array, scores: Array) -> Array:
    """Return the logarithm of the steps at which each risk set expects the events that it had.

    With equal scores they give Kaplan-Meier's curve.
    """
    log_totals = _log_totals(at_risk, scores)
    # Hazards are taken as shares of their risk set's, so that nothing overflows.
    risks = np.exp(np.minimum(scores[:, None] - log_totals, _MAX_EXPONENT)) * (at_risk > 0)
    deaths = np.minimum(deaths, (1 - _LEAST_SHARE) * at_risk.sum(axis=0))
    # The expected events are concave in the step, so Newton's method climbs to it from Breslow's.
    steps, unsettled = deaths.copy(), np.arange(len(deaths))
    for _ in range(_MAX_NEWTON_STEPS):
        weights, relative = at_risk[:, unsettled], risks[:, unsettled]
        hazards = steps[unsettled] * relative
        missing = deaths[unsettled] + np.sum(weights * np.expm1(-hazards), axis=0)
        moves = missing / np.sum(weights * relative * np.exp(-hazards), axis=0)
        steps[unsettled] += np.maximum(moves, 0)
        unsettled = unsettled[moves > 1e-6 * steps[unsettled]]
        if not len(unsettled):
            break
    return np.log(steps) - log_totals


def _log_totals(at_risk: Array, scores: Array) -> Array:
    """Return the logarithm of each risk set's total relative hazard."""
    highest = np.where(at_risk > 0, scores[:, None], -np.inf).max(axis=0)
    risks = np.exp(np.minimum(scores[:, None] - highest, 0))
    return highest + np.log(np.sum(at_risk * risks, axis=0))


def _corrections(deaths: Array, at_risk: Array, knots: Array) -> Array:
    """Return what to add to each knot, so that rows of that score expect the solver's events."""
    solver_chances = _hazards(knots, np.log(deaths) - _log_totals(at_risk, knots))
    # The rows at risk, over Kaplan-Meier's survival, are in proportion to those still followed.
    totals = at_risk.sum(axis=0)
    surviving = np.maximum(1 - deaths / totals, _LEAST_SHARE)
    followed = totals / totals[0] / np.r_[1, surviving[:-1].cumprod()]
    corrections = np.zeros(len(knots))
    for _ in range(_MAX_ROUNDS):
        scores = knots + corrections
        hazards = _hazards(scores, _log_steps(deaths, at_risk, scores))
        exposed = followed * np.exp(hazards - hazards.cumsum(axis=1))
        wanted = np.sum(exposed * solver_chances, axis=1)
        expected = np.sum(exposed * -np.expm1(-hazards), axis=1)
        # A higher score must never get a lower hazard.
        moved = np.maximum.accumulate(scores + np.log(wanted / expected)) - knots
        previous, corrections = corrections, np.minimum(moved - moved.min(), np.log(_MAX_FACTOR))
        if np.ptp(corrections - previous) < _SCORE_TOLERANCE:
            break
    return corrections


def _hazards(scores: Array, log_steps: Array) -> Array:
    """Return the hazard of each score in each interval, as a positive and finite number."""
    return np.exp(np.clip(scores[:, None] + log_steps, -_MAX_EXPONENT, np.log(_MAX_EXPONENT)))
