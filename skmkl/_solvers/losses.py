"""The losses, one class each, with all that is particular to them.

What a loss says beyond the solve: its link, its held-out criterion, and its targets' checks.

The defaults here suit a loss of margins, and a loss of residuals.
"""

import math
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.special import entr, expit, huber, logsumexp

from .._data.targets import bulk_of, without_wild_values
from .._utils.arrays import Array, inner
from .problem import Problem
from .smo import ENTROPY, POWER

# The slope of the step from right to wrong, in the smoothed error.
_SHARPNESS = 8.0
_LARGEST_TARGET = 1e120


def smoothed_errors(margins: Array) -> Array:
    """Each row's error with a soft threshold. It ranks close candidates with less noise."""
    return expit(-_SHARPNESS * margins)


class ClassificationLoss(Problem):
    """A loss whose targets are +1 and -1."""

    gives_log_odds: ClassVar[bool] = False
    has_power: ClassVar[bool] = False  # whether it reads `loss_power`
    at_zero: ClassVar[float] = 1.0  # the loss at a margin of 0

    @staticmethod
    def constants(reach: float, parameter: float) -> tuple[float, float]:
        """The loss's maximum and Lipschitz constant on margins within `reach`."""
        raise NotImplementedError

    @staticmethod
    def class_criterion(multiclass: Any, scores: Array, y: Array) -> Array:
        """What C is chosen by, for each held-out row."""
        return smoothed_errors(multiclass.margins(scores, y))


class Standardised(NamedTuple):
    """Targets without units. A score s of theirs is factor * s + shift for the given ones."""

    targets: Array
    factors: Array
    shifts: Array


class RegressionLoss(Problem):
    """A loss whose targets are numbers. They come with shape (n_rows, n_targets)."""

    score_name: ClassVar[str] = "Prediction"
    takes_several_targets: ClassVar[bool] = False
    needs_non_negative_targets: ClassVar[bool] = False

    @staticmethod
    def inverse_link(scores: Array) -> Array:
        """The predictions."""
        return scores

    @staticmethod
    def criterion(targets: Array, scores: Array) -> Array:
        """What C is chosen by, for each held-out row and target."""
        return (scores - targets) ** 2

    @staticmethod
    def refuse_targets(targets: Array) -> None:
        """Raise an error for targets that the loss cannot take."""

    @staticmethod
    def check_targets(targets: Array, weights: Array, epsilon: float) -> tuple[Warning, ...]:
        """Return warnings of targets that suit the loss badly."""
        return ()

    @staticmethod
    def for_kernels(targets: Array, weights: Array) -> Array:
        """What the kernels that learn from the targets are given."""
        return targets

    @staticmethod
    def score_unit(targets: Array, shares: Array) -> Any:
        """How far the score moves for a unit of each target."""
        return 1.0

    @staticmethod
    def C_units(targets: Array) -> tuple[float, float]:
        """The least and the greatest unit that the best C may have for these targets."""
        return 1.0, 1.0

    @staticmethod
    def standardised(targets: Array, weights: Array) -> Standardised:
        """Targets of about unit spread."""
        low, high = targets.min(axis=0), targets.max(axis=0)
        if max(high.max(), -low.min()) > _LARGEST_TARGET:
            raise ValueError(
                f"y has values beyond {_LARGEST_TARGET:g}, whose squared errors would overflow. "
                "Divide it by a constant."
            )
        centres = low / 2 + high / 2
        units = np.where(low < high, high / 2 - low / 2, 1.0)
        scaled = (targets - centres) / units
        variances = np.average((scaled - weights @ scaled / weights.sum()) ** 2, 0, weights)
        # The spreads are rounded, so that the order of the sums above changes nothing.
        spreads = 2 ** (np.round(4 * np.log2(np.where(variances > 1e-30, variances, 1))) / 8)
        return Standardised(scaled / spreads, units * spreads, centres)


# Distances of a wild target, in reaches of the bulk. At the first it dominates a squared error.
# No fit comes near the second, so a target beyond it can be moved there to keep sums accurate.
_DOMINANT, _FARTHEST = 30.0, 1e4
_MAX_LOG_MEAN = 300.0  # its exponential can still be squared
_HARD_MARGIN_COST = 30.0  # for kernels of unit variance


def _power_constants(reach: float, power: float) -> tuple[float, float]:
    with np.errstate(over="ignore"):  # an infinite constant is a true, if empty, bound
        growth = float(np.power(1 + reach, power - 1))
    return (1 + reach) * growth, power * growth


class _PiecewiseLinear(Problem):
    smooth = False

    def row_losses(self, scores: Array) -> Array:
        return self.cost * np.maximum(np.abs(self.excess(scores)) - self.epsilon, 0)

    def row_duals(self, coef: Array) -> Array:
        value = self.target * coef
        return value - self.epsilon * np.abs(coef) if self.epsilon else value

    def prox(self, scores: Array, centre: Any = 0.0, ridge: Any = 0.0) -> tuple[Array, Array]:
        pull = self.target - scores + ridge * centre
        if self.epsilon:
            pull = np.sign(pull) * np.maximum(np.abs(pull) - self.epsilon, 0)
        coef = np.clip(pull / ridge, *self.box)
        return coef, self.free(coef) / ridge

    def share_of_shift(self, coef: Array, spans: Array, shares: Array) -> Array:
        """A coefficient shrinks only as far as its new bound forces it to."""
        sizes = np.abs(coef)
        return np.maximum(sizes - (1 - shares) * self.cost, 0) / np.maximum(sizes, 1e-300)

    def best_intercepts(self, scores: Array) -> Array:
        """A weighted quantile of the kinks."""
        if not self.fit_intercept:
            return np.zeros(len(scores))
        lower, upper = self.box
        kinks, jumps = self.target - scores, upper - lower
        if self.epsilon:
            kinks = np.hstack([kinks - self.epsilon, kinks + self.epsilon])
            jumps = np.hstack([upper, -lower])
        lines, order = np.arange(len(scores))[:, None], kinks.argsort()
        rise = jumps[lines, order].cumsum(axis=1)
        surplus = rise - (upper.sum(axis=1, keepdims=True) - self.total)
        margin = 1e-12 * rise[:, -1:]  # where the least value is flat, take the middle
        first, last = ((surplus[:, :-1] < side).sum(axis=1)[:, None] for side in (-margin, margin))
        return (kinks[lines, order[lines, first]] + kinks[lines, order[lines, last]])[:, 0] / 2


class Hinge(_PiecewiseLinear, ClassificationLoss):
    """max(1 - margin, 0)."""

    @staticmethod
    def constants(reach: float, parameter: float) -> tuple[float, float]:
        return _power_constants(reach, 1.0)


class EpsilonInsensitive(_PiecewiseLinear, RegressionLoss):
    """max(|residual| - epsilon, 0). The parameter is epsilon."""

    @cached_property
    def sign(self) -> Array:
        return np.zeros(len(self.rows))

    @property
    def epsilon(self) -> float:
        return self.parameter

    @staticmethod
    def criterion(targets: Array, scores: Array) -> Array:
        """The squared error; or Huber's loss, so that wild targets do not decide."""
        bulk = bulk_of(targets[:, 0], np.ones(len(targets)))
        if not bulk.n_wild:
            return (scores - targets) ** 2
        limit = _FARTHEST * bulk.reach
        targets = np.clip(targets, bulk.centre - limit, bulk.centre + limit)
        return huber(bulk.reach, targets - scores)

    @staticmethod
    def check_targets(targets: Array, weights: Array, epsilon: float) -> tuple[Warning, ...]:
        spread = bulk_of(targets[:, 0], weights).spread
        if not 0 < spread < epsilon:
            return ()
        message = (
            f"epsilon={epsilon:g} is above the targets' standard deviation, {spread:.3g}, so the "
            f"fit ignores most of their variation. Use epsilon={spread / 10:.2g}. With any scaling "
            'but None, epsilon="auto" follows their units.'
        )
        return (UserWarning(message),)

    @staticmethod
    def for_kernels(targets: Array, weights: Array) -> Array:
        """Wild targets have little say in this loss, so they get little in the kernels either."""
        return without_wild_values(targets, weights)

    @staticmethod
    def C_units(targets: Array) -> tuple[float, float]:
        """C has the targets' units. If wild targets can be predicted, it has theirs."""
        bulk = bulk_of(targets[:, 0], np.ones(len(targets)))
        least = bulk.spread or 1.0
        return least, bulk.farthest if bulk.n_wild else least


class OneClass(_PiecewiseLinear):
    """max(target - f, 0), with non-negative coefficients that sum to `total`."""

    @cached_property
    def sign(self) -> Array:
        return np.ones(len(self.rows))

    def best_intercepts(self, scores: Array) -> Array:
        # One row lies exactly on the boundary. Rounding must not decide that it is outside.
        return super().best_intercepts(scores) + 1e-11 * np.abs(self.target - scores).max(axis=1)


class SquaredHinge(ClassificationLoss):
    """max(1 - margin, 0)^2."""

    @cached_property
    def quadratic(self) -> Array:
        return 0.5 / self.cost

    def row_losses(self, scores: Array) -> Array:
        return self.cost * self.excess(scores) ** 2

    def row_duals(self, coef: Array) -> Array:
        return (self.target - self.quadratic * coef / 2) * coef

    def prox(self, scores: Array, centre: Any = 0.0, ridge: Any = 0.0) -> tuple[Array, Array]:
        coef = 2 * self.cost * self.excess(scores)
        return coef, 2 * self.cost * self.free(coef)

    @staticmethod
    def constants(reach: float, parameter: float) -> tuple[float, float]:
        return _power_constants(reach, 2.0)


class SquaredError(SquaredHinge, RegressionLoss):
    """residual^2, on both sides of the target."""

    dense = constant_curvature = takes_several_targets = True

    @cached_property
    def sign(self) -> Array:
        return np.zeros(len(self.rows))

    def excess(self, scores: Array) -> Array:
        return self.target - scores

    def prox(self, scores: Array, centre: Any = 0.0, ridge: Any = 0.0) -> tuple[Array, Array]:
        rates = 2 * self.cost
        return rates * self.excess(scores), rates

    def best_intercepts(self, scores: Array) -> Array:
        return inner(self.cost, self.excess(scores)) / self.cost.sum(axis=1) * self.fit_intercept

    def feasible(self, coef: Array) -> Array:
        return coef - self.cost * (coef.sum() / self.cost.sum()) if self.fit_intercept else coef

    @staticmethod
    def check_targets(targets: Array, weights: Array, epsilon: float) -> tuple[Warning, ...]:
        bulks = [bulk_of(column, weights) for column in targets.T]
        messages = [
            f"{bulk.n_wild} of the targets lie far beyond the others, up to {bulk.farthest:.3g} "
            f"from their mean where the spread is {bulk.spread:.3g}. They count in full, and "
            "dominate the squared error. If they are mistakes or codes for a gap, drop their rows. "
            'To all but ignore them, use MultiKernelSVR(loss="epsilon_insensitive").'
            for bulk in bulks
            if bulk.farthest > _DOMINANT * bulk.reach
        ]
        return tuple(map(UserWarning, messages[:1]))


class PowerHinge(ClassificationLoss):
    """max(1 - margin, 0)^power. The parameter is the power."""

    kind = POWER
    has_power = True

    @property
    def kinked(self) -> bool:
        """At a hard margin, Newton's steps on a power of 1.5 would free one row at a time.

        Rounding it is then up to 35 times faster. At a soft margin, or at 1.8, it is slower.
        """
        is_hard = self.cost.max() > _HARD_MARGIN_COST
        return self.parameter < (1.7 if is_hard else 1.4)

    def simplified(self) -> Problem:
        if self.parameter not in (1, 2):
            return self
        loss = Hinge if self.parameter == 1 else SquaredHinge
        return loss(self.rows, self.target, self.cost, self.fit_intercept)

    def curvature(self, coef: Array) -> Array:
        return super().curvature(np.maximum(np.abs(coef), 1e-12 * self.cost))

    def row_losses(self, scores: Array) -> Array:
        return self.cost * np.abs(self.excess(scores)) ** self.parameter

    def row_duals(self, coef: Array) -> Array:
        power, size = self.parameter, np.abs(coef)
        excess = (size / (power * self.cost)) ** (1 / (power - 1))  # the one that gives this a
        return self.target * coef - (1 - 1 / power) * size * excess

    def prox(self, scores: Array, centre: Any = 0.0, ridge: Any = 0.0) -> tuple[Array, Array]:
        power = self.parameter
        pull = np.abs(self.excess(scores - ridge * centre))
        size = power * self.cost * pull ** (power - 1)
        if not np.any(ridge):
            return self.sign * size, (power - 1) * size / np.maximum(pull, 1e-6)
        # Newton's method on excess(a) + ridge a = pull, which is convex, from above.
        size = np.minimum(size, pull / ridge)
        for _ in range(30):
            excess = (size / (power * self.cost)) ** (1 / (power - 1))
            rates = 1 / (ridge + excess / ((power - 1) * size + 1e-300))
            step = (excess + ridge * size - pull) * rates
            size = np.maximum(size - step, 0)
            if (step <= 1e-8 * size).all():
                break
        return self.sign * size, rates * (pull > 0)

    @staticmethod
    def constants(reach: float, parameter: float) -> tuple[float, float]:
        return _power_constants(reach, parameter)


class Logistic(ClassificationLoss):
    """log(1 + exp(-margin)). Its conjugate is an entropy, infinitely steep at the bounds."""

    dense = gives_log_odds = has_curved_link = True
    kind = ENTROPY
    at_zero = math.log(2)

    @cached_property
    def box(self) -> tuple[Array, Array]:
        near, far = self.sign * self.cost * 1e-14, self.sign * self.cost * (1 - 1e-9)
        return np.minimum(near, far), np.maximum(near, far)

    @property
    def linear(self) -> Array:
        return np.zeros(len(self.rows))

    def start(self) -> Array:
        masses = np.bincount(self.sign > 0, self.cost)
        return self.sign * self.cost * 0.05 * masses.min() / masses[(self.sign > 0).astype(int)]

    def curvature(self, coef: Array) -> Array:
        size = np.abs(coef)
        return self.cost / (size * (self.cost - size))

    def row_losses(self, scores: Array) -> Array:
        margins = self.sign * scores
        return self.cost * (np.log1p(np.exp(-np.abs(margins))) - np.minimum(margins, 0))

    def row_duals(self, coef: Array) -> Array:
        share = np.abs(coef) / self.cost
        return self.cost * (entr(share) + entr(1 - share))

    def prox(self, scores: Array, centre: Any = 0.0, ridge: Any = 0.0) -> tuple[Array, Array]:
        share = expit(-self.sign * scores)
        return np.clip(self.sign * self.cost * share, *self.box), self.cost * share * (1 - share)

    @staticmethod
    def constants(reach: float, parameter: float) -> tuple[float, float]:
        """In base 2, where the loss is 1 at a margin of 0."""
        return float(np.logaddexp(0, reach)) / math.log(2), float(expit(reach)) / math.log(2)

    @staticmethod
    def class_criterion(multiclass: Any, scores: Array, y: Array) -> Array:
        """The log loss."""
        own = multiclass.probabilities(scores)[np.arange(len(y)), y]
        return -np.log(np.maximum(own, 1e-300))


class Poisson(RegressionLoss):
    """Half the Poisson deviance, exp(f) - y f + y log(y) - y, where f is the log of the mean."""

    dense = needs_non_negative_targets = has_curved_link = True
    # Newton's method overshoots an exponential by far, and then comes back by only 1 a step.
    longest_step = 10.0
    score_name = "Logarithm of the prediction"

    @cached_property
    def sign(self) -> Array:
        return np.zeros(len(self.rows))

    @cached_property
    def box(self) -> tuple[Array, Array]:
        """A coefficient is cost * (y - mean), and the mean is positive."""
        least_means = 1e-14 * (self.target + self.target.mean())
        return np.full(self.cost.shape, -np.inf), self.cost * (self.target - least_means)

    def _means(self, coef: Array) -> Array:
        return np.maximum(self.target - coef / self.cost, 1e-300)

    def curvature(self, coef: Array) -> Array:
        return 1 / (self.cost * self._means(coef))

    def row_losses(self, scores: Array) -> Array:
        return self.cost * self.criterion(self.target, scores)

    def row_duals(self, coef: Array) -> Array:
        return self.cost * (entr(self._means(coef)) - entr(self.target)) - coef

    def prox(self, scores: Array, centre: Any = 0.0, ridge: Any = 0.0) -> tuple[Array, Array]:
        rates = self.cost * self.inverse_link(scores)
        return np.minimum(self.cost * self.target - rates, self.box[1]), rates

    def best_intercepts(self, scores: Array) -> Array:
        """They make the predicted total the real one."""
        totals = np.log(inner(self.cost, self.target))
        return (totals - logsumexp(scores, axis=1, b=self.cost)) * self.fit_intercept

    @staticmethod
    def inverse_link(scores: Array) -> Array:
        return np.exp(np.clip(scores, -_MAX_LOG_MEAN, _MAX_LOG_MEAN))

    @staticmethod
    def criterion(targets: Array, scores: Array) -> Array:
        return Poisson.inverse_link(scores) - targets * (scores + 1) - entr(targets)

    @staticmethod
    def refuse_targets(targets: Array) -> None:
        if targets.min() < 0:
            raise ValueError(
                f'loss="poisson" needs targets of zero or more, and y has {targets.min():g}. For '
                'targets of both signs, use loss="squared_error".'
            )
        if not 1e-100 < targets.max() < 1e100:
            raise ValueError(
                f'loss="poisson" needs some positive targets, of moderate size. The largest is '
                f"{targets.max():g}. Check y, or change its unit."
            )

    @staticmethod
    def for_kernels(targets: Array, weights: Array) -> Array:
        """The square root of a count has about the same variance at any mean."""
        return np.sqrt(targets)

    @staticmethod
    def score_unit(targets: Array, shares: Array) -> Array:
        return 1 / (shares @ targets)

    @staticmethod
    def C_units(targets: Array) -> tuple[float, float]:
        """The loss's curvature is the mean, and its noise is the variance over the mean."""
        mean = targets.mean() or 1.0
        return min(1 / mean, mean / (targets.var() or mean)), 1 / mean

    @staticmethod
    def standardised(targets: Array, weights: Array) -> Standardised:
        """Targets of about unit mean. It is rounded, so that the order of the rows is no matter."""
        means = 2 ** (np.round(8 * np.log2(weights @ targets / weights.sum())) / 8)
        return Standardised(targets / means, np.ones(len(means)), np.log(means))


CLASSIFICATION_LOSSES: dict[str, type[ClassificationLoss]] = {
    "hinge": Hinge,
    "squared_hinge": SquaredHinge,
    "power_hinge": PowerHinge,
    "squared_error": SquaredError,
    "logistic": Logistic,
}
REGRESSION_LOSSES: dict[str, type[RegressionLoss]] = {
    "epsilon_insensitive": EpsilonInsensitive,
    "squared_error": SquaredError,
    "poisson": Poisson,
}
