"""An affine map of the problems' scores, and the one that makes probabilities of them."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, log_softmax

from ..._fit.result import Fit
from ..._model import Multiclass
from ..._utils.arrays import Array
from ..held_out import HeldOut

# Normal priors on the logarithm of the factor, on a shift of all the scores, and on each one's own.
# A shift of them all moves the probabilities between normalised sigmoids and a softmax.
_FACTOR_SPREAD, _COMMON_SPREAD, _SHIFT_SPREAD = 0.3, 2.0, 0.3
_LIMIT = 10.0  # of each, so that no trial step overflows


@dataclass(frozen=True, eq=False)
class Rescaling:
    """Each problem's score s becomes factor * s + shift."""

    factors: Array
    shifts: Array

    def apply(self, fitted: Fit) -> Fit:
        """The fit with its functions and intercepts mapped. Its certificates stay as they were."""
        maps = iter(zip(self.factors, self.shifts, strict=True))
        solutions = []
        for solution in fitted.solutions:
            iterates, intercepts = [], []
            for iterate, intercept in zip(solution.iterates, solution.intercepts, strict=True):
                factor, shift = next(maps)
                iterates.append(iterate.times(factor))
                intercepts.append(float(factor * intercept + shift))
            solutions.append(replace(solution, iterates=iterates, intercepts=intercepts))
        return replace(fitted, solutions=solutions)


def _log_loss(scores: Array, is_positive: Array, weights: Array) -> tuple[float, Array]:
    """That of `Multiclass.probabilities`, and its gradient in the scores."""
    if scores.shape[1] == 1:
        margins = np.where(is_positive, scores, -scores)[:, 0]
        return -weights @ log_expit(margins), weights[:, None] * (expit(scores) - is_positive)
    logs = log_softmax(log_expit(scores), axis=1)
    slopes = weights[:, None] * (np.exp(logs) - is_positive) * expit(-scores)
    return -weights @ logs[is_positive], slopes


def calibrate(
    held_out: HeldOut, multiclass: Multiclass, optimism: float
) -> tuple[float, Rescaling]:
    """The most probable map given the held-out scores, and its penalised log loss.

    Scores that have seen a little of the labels flatter the loss by their covariance with them.
    That is `optimism`, in nats, times the factor.
    """
    is_positive = held_out.y[:, None] == [positive for _, positive in multiclass.pairs]
    weights = held_out.weights / held_out.weights.max()
    weights *= weights.sum() / (weights @ weights)  # they sum to the effective number of rows
    centres = np.average(held_out.scores, axis=0, weights=weights)
    deviations = held_out.scores - centres
    precisions = np.r_[_FACTOR_SPREAD, _COMMON_SPREAD, np.full(len(centres), _SHIFT_SPREAD)] ** -2

    def objective(point: Array) -> tuple[float, Array]:
        factor = np.exp(point[0])
        stretched = factor * deviations
        loss, slopes = _log_loss(stretched + centres + point[1] + point[2:], is_positive, weights)
        gradient = np.r_[
            np.vdot(slopes, stretched) + optimism * factor, slopes.sum(), slopes.sum(axis=0)
        ]
        return loss + optimism * factor + precisions @ point**2 / 2, gradient + precisions * point

    limits = [(-_LIMIT, _LIMIT)] * len(precisions)
    best = minimize(objective, np.zeros(len(limits)), jac=True, bounds=limits)
    factors = np.full(len(centres), np.exp(best.x[0]))
    return best.fun, Rescaling(factors, (1 - factors) * centres + best.x[1] + best.x[2:])
