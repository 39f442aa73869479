"""The affine map of a classifier's held-out scores that makes the best probabilities of them."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, log_softmax, logit

from .._fit.fit import Rescaling
from .._utils.arrays import Array
from .._validation.held_out import HeldOut

# Normal priors on the logarithm of the factor, on a shift of all the scores, and on each one's own.
# A shift of them all moves the probabilities between normalised sigmoids and a softmax.
# Without them, a small table that is separable gets probabilities of 0 and 1.
_FACTOR_SPREAD, _COMMON_SPREAD, _SHIFT_SPREAD = 0.3, 2.0, 0.3
_LIMIT = 10.0  # of each, so that no trial step overflows
# The relevances, C and the map are all chosen on the same rows, so a few nats of their gain over a
# constant are luck. A model that gains this many keeps half of its log odds' spread. Of 450 small
# generated tables, 28 lost 5% to a constant without it, and 8 do with it. On 300 real rows it costs
# 0.1% of the log loss.
_GAIN_BY_LUCK = 3.0
_LEAST_GAIN = 0.1  # even a model that gains nothing keeps its order of the rows


def _log_loss(scores: Array, is_positive: Array, weights: Array) -> tuple[float, Array]:
    """That of `Multiclass.probabilities`, and its gradient in the scores."""
    if scores.shape[1] == 1:
        margins = np.where(is_positive, scores, -scores)[:, 0]
        return -weights @ log_expit(margins), weights[:, None] * (expit(scores) - is_positive)
    logs = log_softmax(log_expit(scores), axis=1)
    slopes = weights[:, None] * (np.exp(logs) - is_positive) * expit(-scores)
    return -weights @ logs[is_positive], slopes


def _best_map(
    scores: Array, is_positive: Array, weights: Array, may_stretch: bool = True
) -> tuple[float, Rescaling]:
    """Return the penalised log loss of the most probable map, and that map."""
    centres = np.average(scores, axis=0, weights=weights)
    deviations = scores - centres
    precisions = np.r_[_FACTOR_SPREAD, _COMMON_SPREAD, np.full(len(centres), _SHIFT_SPREAD)] ** -2

    def objective(point: Array) -> tuple[float, Array]:
        factor = np.exp(point[0])
        stretched = factor * deviations
        loss, slopes = _log_loss(stretched + centres + point[1] + point[2:], is_positive, weights)
        gradient = np.r_[np.vdot(slopes, stretched), slopes.sum(), slopes.sum(axis=0)]
        return loss + precisions @ point**2 / 2, gradient + precisions * point

    limits = [(-_LIMIT, _LIMIT)] * len(precisions)
    if not may_stretch:
        limits[0] = (0.0, 0.0)
    best = minimize(objective, np.zeros(len(limits)), jac=True, bounds=limits)
    factors = np.full(len(centres), np.exp(best.x[0]))
    return best.fun, Rescaling(factors, (1 - factors) * centres + best.x[1] + best.x[2:])


def _positives(held_out: HeldOut) -> Array:
    return held_out.y[:, None] == held_out.fits[0].multiclass.sides[1]


def calibrated_loss(held_out: HeldOut) -> float:
    """Return the log loss of the scores under their best map, with the map's own penalty."""
    return _best_map(held_out.scores, _positives(held_out), held_out.counts)[0]


def trusted_share(gain: float) -> float:
    """Return the share of the scores' spread to keep, if they gain so many nats on a constant."""
    gain = max(gain, _LEAST_GAIN)
    return gain / (gain + _GAIN_BY_LUCK)


def calibrate(held_out: HeldOut) -> Rescaling:
    """Return the best map, drawn towards the classes' shares if it gains little over them."""
    is_positive, weights = _positives(held_out), held_out.counts
    best = _best_map(held_out.scores, is_positive, weights)[1]
    scores = best.factors * held_out.scores + best.shifts
    constant = logit((weights @ is_positive + 0.5) / (weights.sum() + 1))
    gain = _log_loss(np.broadcast_to(constant, scores.shape), is_positive, weights)[0]
    gain -= _log_loss(scores, is_positive, weights)[0]
    # The weights' own sum would be tiny if one row were very common, and hide all the others.
    trust = trusted_share(gain * held_out.n_units / weights.sum())
    # Drawing log odds together moves the mean probability, so the shifts are fitted once more.
    drawn = trust * scores + (1 - trust) * constant
    shifts = _best_map(drawn, is_positive, weights, may_stretch=False)[1].shifts
    return Rescaling(trust * best.factors, trust * best.shifts + (1 - trust) * constant + shifts)
