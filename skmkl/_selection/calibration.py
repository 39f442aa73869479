"""The affine map that turns a classifier's scores into the best probabilities.

It is fitted to held-out scores, with one factor for all the problems and a shift for each. The
search for C ranks its candidates by `calibrated_loss`, and `calibrate` gives the model's map.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, log_softmax, logit

from .._fit.fit import Rescaling
from .._utils.arrays import Array
from .._validation.held_out import HeldOutScores

# The standard deviations of normal priors: on the logarithm of the factor, on a shift of all the
# scores, and on each problem's own shift. Without them, a small table that is separable gets
# probabilities of 0 and 1. The common shift moves between normalised sigmoids and a softmax.
_PRIOR_SCALES = (0.3, 2.0, 0.3)
# The kernels' optimism shrinks the log odds by this factor at most.
_LEAST_TRUST = 0.75
_LIMIT = 10.0  # Each parameter stays within this size, so that no trial step overflows.


def calibrated_loss(held_out: HeldOutScores) -> float:
    """Return the held-out log loss after the best affine calibration, plus its prior's penalty.

    The search ranks values of C by this, since the final model will be calibrated too.
    """
    return _best_map(held_out.scores, *_labels_and_weights(held_out))[0]


def calibrate(held_out: HeldOutScores) -> Rescaling:
    """Return the factors and shifts that turn a classifier's scores into calibrated log odds.

    First, an affine map is fitted to minimise the penalised held-out log loss. A small gain over
    predicting the class frequencies may be due to chance, so the log odds are then shrunk towards
    those of the frequencies, by the factor `HeldOutScores.trusted_share`. Last, the shifts are
    fitted again. The result is the composition of these three maps.
    """
    is_positive, weights = _labels_and_weights(held_out)
    best = _best_map(held_out.scores, is_positive, weights)[1]
    scores = best.factors * held_out.scores + best.shifts
    # Half a row is added to each side, so that these log odds are finite.
    constant = logit((weights @ is_positive + 0.5) / (weights.sum() + 1))
    gain = _log_loss(np.broadcast_to(constant, scores.shape), is_positive, weights)[0]
    loss = _log_loss(scores, is_positive, weights)[0]
    trust = held_out.trusted_share((gain - loss) / weights.sum())
    # Kernels that were fitted to these rows hide a few of their mistakes. That makes the model too
    # confident where the mistakes are few.
    if optimism := held_out.optimism:
        trust *= max(loss / (loss + optimism), _LEAST_TRUST)
    # Shrinking the log odds moves the mean probability, so the shifts are fitted once more.
    shrunk = trust * scores + (1 - trust) * constant
    shifts = _best_map(shrunk, is_positive, weights, may_stretch=False)[1].shifts
    return Rescaling(trust * best.factors, trust * best.shifts + (1 - trust) * constant + shifts)


def _labels_and_weights(held_out: HeldOutScores) -> tuple[Array, Array]:
    """Return a mask of each problem's positive rows, shaped like the scores, and the rows' weights.

    The weights are scaled to the effective number of independent observations, so that the strength
    of the calibration's priors does not depend on the scale of the user's weights.
    """
    return held_out.y[:, None] == held_out.fits[0].multiclass.sides[1], held_out.effective_weights


def _best_map(
    scores: Array, is_positive: Array, weights: Array, may_stretch: bool = True
) -> tuple[float, Rescaling]:
    """Fit an affine map of the scores by penalised log loss, and return that loss and the map.

    `scores` and `is_positive` have shape (n_rows, n_problems). Problem k's score s becomes

        exp(t) (s - m_k) + m_k + b + b_k

    where m_k is the weighted mean of its scores. The variables (t, b, b_1, b_2, ...) have the
    normal priors of `_PRIOR_SCALES`, which pull the map towards the identity. Without
    `may_stretch`, t stays 0.
    """
    centres = np.average(scores, axis=0, weights=weights)
    deviations = scores - centres
    precisions = np.repeat(_PRIOR_SCALES, [1, 1, len(centres)]) ** -2

    def objective(point: Array) -> tuple[float, Array]:
        stretched = np.exp(point[0]) * deviations
        loss, slopes = _log_loss(stretched + centres + point[1] + point[2:], is_positive, weights)
        gradient = np.r_[np.vdot(slopes, stretched), slopes.sum(), slopes.sum(axis=0)]
        return loss + precisions @ point**2 / 2, gradient + precisions * point

    limits = [(-_LIMIT, _LIMIT)] * len(precisions)
    if not may_stretch:
        limits[0] = (0.0, 0.0)
    best = minimize(objective, np.zeros(len(limits)), jac=True, bounds=limits)
    factors = np.full(len(centres), np.exp(best.x[0]))
    return best.fun, Rescaling(factors, (1 - factors) * centres + best.x[1] + best.x[2:])


def _log_loss(scores: Array, is_positive: Array, weights: Array) -> tuple[float, Array]:
    """Return the weighted sum of the log losses, and its gradient in the scores.

    The scores are one-vs-rest log odds, of shape (n_rows, n_problems). With several problems their
    sigmoids are normalised to sum to 1, as in `Multiclass.probabilities`.
    """
    if scores.shape[1] == 1:
        margins = np.where(is_positive, scores, -scores)[:, 0]
        return -weights @ log_expit(margins), weights[:, None] * (expit(scores) - is_positive)
    logs = log_softmax(log_expit(scores), axis=1)
    slopes = weights[:, None] * (np.exp(logs) - is_positive) * expit(-scores)
    return -weights @ logs[is_positive], slopes
