"""The baseline hazard, which turns risk scores into survival curves, however many times are tied.

Tied times were rounded, so a row at risk has its event at the k-th time with the chance
1 - exp(-step_k * exp(score)), where step_k is the baseline hazard of that interval. Breslow's
likelihood, which the solver minimises, takes the chance to be step_k * exp(score). The two agree
for small steps. For large ones Breslow's steps are too small, and its high scores too low, since a
chance cannot exceed 1. Both are corrected here.

The *risk set* of an event time holds the rows that have neither had their event nor been censored
before it. So that the cost does not grow with rows times event times, the rows are gathered on a
few evenly spaced scores, the *knots*.

The Brier scores in the comments are means over 120 generated samples of 60 or 600 rows, whose times
are rounded to between 1 and 160 visits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._data.targets import read_times
from .._persistence import stored
from .._solvers.cox import RiskSets
from .._utils.arrays import Array

# The rows' scores are gathered on this many knots. With 400 the Brier score is the same, and the
# time doubles.
_N_KNOTS = 50
# The corrections to the scores are refined until they change by less than the tolerance. The Brier
# score is 3.6% higher with no corrections, and 0.8% higher with one round.
_MAX_ROUNDS, _SCORE_TOLERANCE = 20, 0.01
# Where Breslow's probability of an event reaches 1, only an infinite hazard would match it. That
# probability is only an estimate, so the factors that correct two rows' hazards may differ by at
# most this ratio. Without the limit, the log loss of 60 rows with one event time is 23% higher.
# With a limit of 3, high-risk rows' curves miss their observed survival by 0.1 where visits are far
# apart.
_MAX_FACTOR = 6.0
# This limits Newton's method in `_log_steps`. With Breslow's steps, which are its start, the Brier
# score is 16% higher.
_MAX_NEWTON_STEPS = 50
# This stands in for a share of 0, as when every row that is at risk has its event. Without it, such
# samples give numpy's warnings.
_LEAST_SHARE = 1e-12
# The exponential of this is still finite. Without it, scores from -400 to 400 give curves of NaN.
_MAX_EXPONENT = 500.0
# A time counts as an event time if it falls short of it by at most the share `_ROUNDING`, since it
# may have been rounded twice to float32, as 0.1 * k is. The shortfall is also limited to a share of
# the mean gap between event times, which keeps apart large times that are close together.
_ROUNDING, _MAX_SHARE_OF_GAP = 2 * float(np.finfo(np.float32).eps), 0.01


@stored("baseline_hazard")
@dataclass(frozen=True, eq=False)
class BaselineHazard:
    """Turns a survival model's risk scores into survival curves.

    A row of score s survives to the time t with the chance ``exp(-H(t) * exp(s + correction(s)))``.
    H is the cumulative hazard for a score of 0, which steps up at each training event's time. Tied
    times shrink the fitted scores, and the correction undoes that.
    """

    event_times: Array  # These are the distinct times of the training events, in order.
    margins: Array  # A time this far short of an event time is that time, with a rounding error.
    log_cumulative: Array  # This is log(H) at each event time.
    knots: Array  # These are evenly spaced scores.
    corrections: Array  # There is one for each knot, and they are interpolated between the knots.
    are_durations: bool  # This tells whether y gave its times as durations, and not as numbers.

    def survival(self, times: Array, scores: Array) -> Array:
        """Return each row's probability of surviving beyond each time, as (n_rows, n_times)."""
        return np.exp(-self.cumulative(times, scores))

    def cumulative(self, times: Array, scores: Array) -> Array:
        """Return each row's cumulative hazard at each time, as (n_rows, n_times).

        It is ``H(t) * exp(s + correction(s))``, for the risk `scores` s of shape (n_rows, 1). A
        time within `margins` below an event time counts as that time.
        """
        n_steps = (self.event_times - self.margins).searchsorted(times, "right")
        # Before the first event time, H is 0.
        logs = np.r_[-np.inf, self.log_cumulative][n_steps]
        scores = scores + np.interp(scores, self.knots, self.corrections)
        return np.exp(np.minimum(scores + logs, _MAX_EXPONENT))


@dataclass(frozen=True, eq=False)
class StepFunction:
    """One row's survival curve or cumulative hazard, in the form that scikit-survival gives them.

    Call it on one time or several. `x` has the times at which it steps, and `y` its values there.
    """

    baseline: BaselineHazard
    curves: Callable[[BaselineHazard, Array, Array], Array]  # This is a method of the baseline.
    score: float
    a, b, domain = 1.0, 0.0, (0.0, np.inf)  # scikit-survival's functions are a * y + b on a domain.

    @property
    def x(self) -> Array:
        return self.baseline.event_times.copy()

    @property
    def y(self) -> Array:
        return self.curves(self.baseline, self.x, np.array([[self.score]]))[0]

    def __call__(self, times: Any) -> Any:
        read = read_times(times, self.baseline.are_durations)
        values = self.curves(self.baseline, read, np.array([[self.score]]))[0]
        return values if np.ndim(times) else values[0]

    def __repr__(self) -> str:
        return f"StepFunction(x={self.x!r}, y={self.y!r})"


def fit_baseline(sets: RiskSets, scores: Array, are_durations: bool) -> BaselineHazard:
    """Fit the baseline hazard, given the training rows' risk sets and their fitted risk scores.

    Tied event times bias the fitted scores, so a correction to the scores is fitted first. For
    speed, the rows are binned on a grid of scores, the knots. `sets.deaths` is the total weight of
    the events at each event time. `are_durations`, which tells whether y gave its times as
    durations and not as numbers, is only stored.
    """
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
    """Return the total weight of the rows at risk, binned by score, as (n_knots, n_event_times).

    `knots` is an evenly spaced grid of scores. Each row's weight is split between the two knots on
    either side of its score, so that the weighted mean of exp(knot) equals exp(score). The binning
    therefore preserves every risk set's total hazard.
    """
    lower = np.minimum(knots.searchsorted(scores, "right") - 1, len(knots) - 2)
    # Taking the nearest knot instead would raise the Brier score by 4% where the scores span 140.
    upper_share = np.clip(np.expm1(scores - knots[lower]) / np.expm1(knots[1] - knots[0]), 0, 1)
    # Column k of this gets the rows that are at risk at the first k event times, and no later.
    leaving = np.zeros((len(knots), len(sets.deaths) + 1))
    np.add.at(leaving, (lower, sets.n_sets), sets.weights * (1 - upper_share))
    np.add.at(leaving, (lower + 1, sets.n_sets), sets.weights * upper_share)
    # The rows at risk at a time are those that leave then or later.
    return leaving[:, :0:-1].cumsum(axis=1)[:, ::-1]


def _log_steps(deaths: Array, at_risk: Array, scores: Array) -> Array:
    """Return the log of the cumulative baseline hazard's increment, step_k, at each event time.

    `deaths[k]` is the total weight of the events at the k-th time. `at_risk[j, k]` is the total
    weight of the rows that are then at risk and have the score `scores[j]`. Newton's method finds
    the step at which the expected events equal the observed events:

        sum_j at_risk[j, k] * (1 - exp(-step_k * exp(scores[j]))) = deaths[k]

    If the scores are all equal, these steps give the Kaplan-Meier curve.
    """
    log_totals = _log_totals(at_risk, scores)
    # To avoid overflow, `risks` is exp(score) divided by its total over the risk set, and `steps`
    # is multiplied by that total. In these units Breslow's estimate of a step equals `deaths`.
    risks = np.exp(np.minimum(scores[:, None] - log_totals, _MAX_EXPONENT)) * (at_risk > 0)
    # If every row at risk has its event, the exact step would be infinite.
    deaths = np.minimum(deaths, (1 - _LEAST_SHARE) * at_risk.sum(axis=0))
    # The expected events are concave in the step, so Newton's method rises monotonically to the
    # root from Breslow's estimate.
    steps, unsettled = deaths.copy(), np.arange(len(deaths))
    for _ in range(_MAX_NEWTON_STEPS):
        weights, relative = at_risk[:, unsettled], risks[:, unsettled]
        hazards = steps[unsettled] * relative
        shortfalls = deaths[unsettled] + np.sum(weights * np.expm1(-hazards), axis=0)
        moves = shortfalls / np.sum(weights * relative * np.exp(-hazards), axis=0)
        steps[unsettled] += np.maximum(moves, 0)
        unsettled = unsettled[moves > 1e-6 * steps[unsettled]]
        if not len(unsettled):
            break
    return np.log(steps) - log_totals


def _log_totals(at_risk: Array, scores: Array) -> Array:
    """Return ``log(sum_j at_risk[j, k] * exp(scores[j]))`` for each event time k.

    `at_risk[j, k]` is the weight of the rows at risk that have the score `scores[j]`. So the sum is
    the risk set's total relative hazard, the denominator of Breslow's estimator.
    """
    # Each sum is taken relative to its largest term's score, so that it cannot overflow or vanish.
    highest = np.where(at_risk > 0, scores[:, None], -np.inf).max(axis=0)
    risks = np.exp(np.minimum(scores[:, None] - highest, 0))
    return highest + np.log(np.sum(at_risk * risks, axis=0))


def _corrections(deaths: Array, at_risk: Array, knots: Array) -> Array:
    """Return what to add to each score in the grid `knots`, to undo the bias from tied times.

    `deaths[k]` is the total weight of the events at the k-th event time. `at_risk[j, k]` is the
    total weight of the rows that are then at risk and have the score `knots[j]`.

    The scores were fitted by Breslow's likelihood, in which a row with hazard h has its event with
    probability h. The survival curves use 1 - exp(-h), which is smaller, most of all for high
    scores. So each score is raised until the second formula gives as many expected events, summed
    over all times, as the first gave. The baseline hazard depends on the scores, so the two are
    refitted alternately. The corrections lie between 0 and ``log(_MAX_FACTOR)``.
    """
    solver_chances = _hazards(knots, np.log(deaths) - _log_totals(at_risk, knots))
    # `followed` is the chance of not having been censored before each event time. It is the share
    # of the rows that are still at risk, divided by Kaplan-Meier's survival until then. Without it,
    # heavy censoring puts the survival of high risks 0.05 from the truth, in place of 0.01.
    totals = at_risk.sum(axis=0)
    surviving = np.maximum(1 - deaths / totals, _LEAST_SHARE)
    followed = totals / totals[0] / np.r_[1, surviving[:-1].cumprod()]
    corrections = np.zeros(len(knots))
    for _ in range(_MAX_ROUNDS):
        scores = knots + corrections
        hazards = _hazards(scores, _log_steps(deaths, at_risk, scores))
        # This is the chance that a row of each score is still at risk at each event time.
        exposed = followed * np.exp(hazards - hazards.cumsum(axis=1))
        wanted = np.sum(exposed * solver_chances, axis=1)
        expected = np.sum(exposed * -np.expm1(-hazards), axis=1)
        # A higher score must never get a lower hazard. Without the running maximum, some did in 7%
        # of samples with a few, very uneven visits.
        moved = np.maximum.accumulate(scores + np.log(wanted / expected)) - knots
        # The baseline absorbs a shift of all the scores, so the least correction is kept at 0.
        previous, corrections = corrections, np.minimum(moved - moved.min(), np.log(_MAX_FACTOR))
        if np.ptp(corrections - previous) < _SCORE_TOLERANCE:
            break
    return corrections


def _hazards(scores: Array, log_steps: Array) -> Array:
    """Return ``exp(scores[j] + log_steps[k])``, the hazard of each score at each event time.

    The hazards are clipped, so that neither a hazard nor exp(-hazard) underflows to 0.
    """
    return np.exp(np.clip(scores[:, None] + log_steps, -_MAX_EXPONENT, np.log(_MAX_EXPONENT)))
