"""The losses. Each is one subclass of `Problem`, and holds all that is particular to it.

To add a convex loss, derive its concave conjugate g(a) = min_f (cost * loss(f) + a f), and then:

1. Subclass `ClassificationLoss` or `RegressionLoss`. A classification loss gives its `constants`,
   for the bounds.
2. Describe the loss in one of three ways:
   - If it has a kink, as the pinball loss has, put `PiecewiseLinear` first among its bases, and
     write only `box`, which holds its two slopes. No other kind of kink is supported.
   - If it is smooth and g is quadratic on a box, follow `SquaredHinge`: write `row_losses` and
     `quadratic`, and `epsilon` and `box` if they differ from `Problem`'s.
   - Otherwise follow `Poisson`: set `dense = True`, and write `row_losses`, `row_duals`, `prox`,
     `curvature` and `box`; and `largest_rate` if its curvature is far above its cost.
     `AutoKernelRegressor` offers only the losses that are `dense`.
3. List it in `CLASSIFICATION_LOSSES` or `REGRESSION_LOSSES`, at the end of this file. That makes
   its name a value of the estimators' `loss`.
4. Test its optimum against an independent one: a wrong g makes the duality gap wrong too.
   `tests/solvers/test_new_losses.py` has an example of each kind in step 2.

The static methods of the two base classes say what else a fit asks of a loss, such as its link and
the checks on its targets. Two of a regression's defaults are those of the squared error:

- C="auto" minimises `criterion` on held-out rows. Override it, usually by the loss itself, if the
  loss does not estimate the mean. Otherwise C is chosen to bring a quantile near the mean.
- `C_units` takes C to have no units. Override it unless the loss grows as the square of the
  targets. For one that grows in proportion to them, return their standard deviation twice.
"""

import math
from abc import abstractmethod
from functools import cached_property
from typing import ClassVar, Protocol

import numpy as np
from scipy.special import entr, expit, huber, logsumexp

from .._data.targets import bulk_of, without_wild_values
from .._utils.arrays import Array, inner
from .problem import ENTROPY, POWER, Problem, Values

# The smoothed error is expit(-margin * this).
_SHARPNESS = 8.0
# Larger targets would overflow when their errors are squared and added up.
_LARGEST_TARGET = 1e120
# A wild target is one that lies far beyond the others. These are distances from the others' mean,
# in units of the farthest of those others. At the first, a wild target dominates a squared error.
# No fit comes near the second, so a target beyond it can be moved there to keep sums accurate.
_DOMINANT, _FARTHEST = 30.0, 1e4
# The exponential of this can still be squared.
_MAX_LOG_MEAN = 300.0
# For kernels of unit variance, a larger cost makes the margin all but hard.
_HARD_MARGIN_COST = 30.0


def smoothed_errors(margins: Array) -> Array:
    """Return a sigmoid approximation of each row's 0-1 error, from its margin.

    Its mean is less noisy than the error rate, and so ranks close values of C more reliably.
    """
    return expit(-_SHARPNESS * margins)


class ClassScores(Protocol):
    """What a loss asks of the model's `Multiclass`. Scores have a column for each problem."""

    def margins(self, scores: Array, y: Array) -> Array:
        """Return each row's smallest margin, over the binary problems that involve its class."""

    def probabilities(self, scores: Array) -> Array:
        """Return each row's probability of each class, for scores that are log odds."""


class ClassificationLoss(Problem):
    """A loss whose targets are +1 and -1. A row's margin is its target times its score."""

    gives_log_odds: ClassVar[bool] = False  # whether the estimator has `predict_proba`
    has_power: ClassVar[bool] = False  # whether it reads `loss_power`, which is its `parameter`
    at_zero: ClassVar[float] = 1.0  # the loss at a margin of 0

    @staticmethod
    @abstractmethod
    def constants(reach: float, parameter: float) -> tuple[float, float]:
        """Return the maximum and the Lipschitz constant of loss / `at_zero`, for the bounds.

        Both are taken over the margins from -`reach` to `reach`. `parameter` is the loss's
        exponent, if it has one.
        """

    @staticmethod
    def class_criterion(multiclass: ClassScores, scores: Array, y: Array) -> Array:
        """Return each held-out row's term of the criterion that C is chosen to minimise.

        `scores` has the shape (n_rows, n_problems), and `y` holds the rows' class numbers.
        """
        return smoothed_errors(multiclass.margins(scores, y))


class RegressionLoss(Problem):
    """A loss whose targets are numbers. Its `parameter` is the estimator's `epsilon`.

    The static methods take `targets` of shape (n_rows, n_targets).
    """

    score_name: ClassVar[str] = "Prediction"  # what plots call the score
    takes_several_targets: ClassVar[bool] = False
    needs_non_negative_targets: ClassVar[bool] = False

    @cached_property
    def sign(self) -> Array:
        """All zeros, which says that residuals of both signs have a loss."""
        return np.zeros(len(self.rows))

    @staticmethod
    def inverse_link(scores: Array) -> Array:
        """Return the predictions for some scores."""
        return scores

    @staticmethod
    def criterion(targets: Array, scores: Array) -> Array:
        """Return the error of each held-out row and target. C is chosen to minimise their mean."""
        return (scores - targets) ** 2

    @staticmethod
    def refuse_targets(targets: Array) -> None:
        """Raise an error for targets that the loss cannot take."""

    @staticmethod
    def check_targets(targets: Array, weights: Array, epsilon: float) -> tuple[Warning, ...]:
        """Return warnings about targets that suit the loss badly. By default there are none."""
        return ()

    @staticmethod
    def for_kernels(targets: Array, weights: Array) -> Array:
        """Return the targets that are given to kernels that learn from them."""
        return targets

    @staticmethod
    def score_unit(targets: Array, shares: Array) -> Values:
        """Return d score / d prediction at each target's weighted mean: the slope of the link.

        It converts the targets' noise to the units of the score. `shares` are the rows' weights,
        which sum to 1.
        """
        return 1.0

    @staticmethod
    def C_units(targets: Array) -> tuple[float, float]:
        """Return the factors that adapt the two ends of the search's grid of C to these targets.

        The grid is made for targets of unit size. For the squared error both factors are 1, since
        the loss and the regulariser |f|^2 / 2 both grow as the square of the targets.
        """
        return 1.0, 1.0

    @staticmethod
    def standardised(targets: Array, weights: Array) -> tuple[Array, Array, Array]:
        """Return (targets - shift) / factor, and each target's factor and shift.

        The shift is the midpoint of the target's range, and the factor is about its weighted
        standard deviation. A score s for the new targets is factor * s + shift for the given ones.
        """
        low, high = targets.min(axis=0), targets.max(axis=0)
        if max(high.max(), -low.min()) > _LARGEST_TARGET:
            raise ValueError(
                f"y has values beyond {_LARGEST_TARGET:g}, whose squared errors would overflow. "
                "Divide it by a constant."
            )
        # The targets first go to [-1, 1], so that their variance neither overflows nor underflows.
        centres = low / 2 + high / 2
        units = np.where(low < high, high / 2 - low / 2, 1.0)
        scaled = (targets - centres) / units
        variances = np.average((scaled - weights @ scaled / weights.sum()) ** 2, 0, weights)
        # The standard deviations are rounded to powers of 2^(1/8), so that the order of the rows,
        # which changes the rounding error of the sums above, does not change the result.
        deviations = 2 ** (np.round(4 * np.log2(np.where(variances > 1e-30, variances, 1))) / 8)
        return scaled / deviations, units * deviations, centres


class PiecewiseLinear(Problem):
    """A loss that is linear on either side of a kink, in the residual `target - score`.

    The coefficients' `box` holds its slopes: the upper limit is the loss per unit of a residual
    above `epsilon`, and minus the lower limit that per unit below `-epsilon`. Between those the
    loss is 0. Its conjugate is linear on the box, but for a kink at 0 if epsilon is positive.
    """

    smooth = False

    def row_losses(self, scores: Array) -> Array:
        """Return each row's loss times its cost. The dual coefficients' bounds are its slopes."""
        (lower, upper), residuals = self.box, self.target - scores
        losses = np.maximum(upper * (residuals - self.epsilon), lower * (residuals + self.epsilon))
        return np.maximum(losses, 0)

    def share_of_shift(self, coef: Array, spans: Array, shares: Array) -> Array:
        """Return the fraction of each leave-one-out shift that remains if a row only loses weight.

        Removing row i takes its dual coefficient to 0, and shifts its score in proportion. Removing
        only the fraction `shares[i]` of its weight scales the coefficient's bounds by
        1 - shares[i]. The result is the fraction of the coefficient that those tighter bounds clip
        off.
        """
        kept = np.clip(coef, *((1 - shares) * limit for limit in self.box))
        return np.abs(coef - kept) / np.maximum(np.abs(coef), 1e-300)

    def best_intercepts(self, scores: Array) -> Array:
        """Return the best intercept of each problem of a stack, by sorting the loss's kinks.

        `scores` has the shape (n_problems, n_rows). The primal objective is piecewise linear in the
        intercept. Far to the left its slope is `total` less the sum of the coefficients' upper
        bounds. At each of the `kinks`, one row's coefficient drops by its entry in `jumps`, and the
        slope rises by as much. The minimum is at the kink where the slope passes 0.
        """
        if not self.fit_intercept:
            return np.zeros(len(scores))
        lower, upper = self.box
        kinks, jumps = self.target - scores, upper - lower
        if self.epsilon:  # A coefficient then drops twice: to 0, and to its lower bound.
            kinks = np.hstack([kinks - self.epsilon, kinks + self.epsilon])
            jumps = np.hstack([upper, -lower])
        members, order = np.arange(len(scores))[:, None], kinks.argsort()
        rise = jumps[members, order].cumsum(axis=1)
        slopes = rise - (upper.sum(axis=1, keepdims=True) - self.total)
        # The slope may be 0 between two kinks. So find where it passes just below 0 and just above,
        # and take the middle.
        margin = 1e-12 * rise[:, -1:]
        ends = np.array([(slopes[:, :-1] < side).sum(axis=1) for side in (-margin, margin)]).T
        return kinks[members, order[members, ends]].sum(axis=1) / 2


class Hinge(PiecewiseLinear, ClassificationLoss):
    """The loss max(1 - margin, 0)."""

    @staticmethod
    def constants(reach: float, parameter: float) -> tuple[float, float]:
        return PowerHinge.constants(reach, 1.0)


class EpsilonInsensitive(PiecewiseLinear, RegressionLoss):
    """The loss max(|residual| - epsilon, 0)."""

    @property
    def epsilon(self) -> float:
        return self.parameter

    @staticmethod
    def criterion(targets: Array, scores: Array) -> Array:
        """Return each held-out row's squared error, whose mean C is chosen to minimise.

        If some targets are extreme outliers, their squares would decide the choice, so Huber's loss
        is used instead. It turns linear at `bulk.reach`, the other targets' greatest distance from
        their mean. The outliers are first clipped to `_FARTHEST` times that distance, so that they
        do not swamp the sum's precision.
        """
        bulk = bulk_of(targets[:, 0], np.ones(len(targets)))
        if not bulk.n_wild:
            return (scores - targets) ** 2
        limit = _FARTHEST * bulk.reach
        targets = np.clip(targets, bulk.centre - limit, bulk.centre + limit)
        return huber(bulk.reach, targets - scores)

    @staticmethod
    def check_targets(targets: Array, weights: Array, epsilon: float) -> tuple[Warning, ...]:
        """Warn if epsilon exceeds the standard deviation of the targets, outliers aside."""
        deviation = bulk_of(targets[:, 0], weights).std
        if not 0 < deviation < epsilon:
            return ()
        message = (
            f"epsilon={epsilon:g} is above the targets' standard deviation, {deviation:.3g}, so "
            f"the fit ignores most of their variation. Use epsilon={deviation / 10:.2g}. With any "
            'scaling but None, epsilon="auto" follows their units.'
        )
        return (UserWarning(message),)

    @staticmethod
    def for_kernels(targets: Array, weights: Array) -> Array:
        """Return the targets with outliers clipped, for kernels that learn from the targets.

        This loss is robust to outliers, so the kernels should not be swayed by them either.
        """
        return without_wild_values(targets, weights)

    @staticmethod
    def C_units(targets: Array) -> tuple[float, float]:
        """Return the factors that adapt the two ends of the search's grid of C to these targets.

        This loss grows linearly with the targets and |f|^2 quadratically, so C has the targets'
        units. Both factors are the targets' standard deviation without outliers. But a large C may
        be able to fit outliers, so if there are any, the upper factor is the farthest one's
        distance from the mean.
        """
        bulk = bulk_of(targets[:, 0], np.ones(len(targets)))
        least = bulk.std or 1.0
        return least, bulk.farthest if bulk.n_wild else least


class OneClass(PiecewiseLinear):
    """The loss max(target - f, 0), whose coefficients are non-negative and sum to `total`."""

    @cached_property
    def sign(self) -> Array:
        return np.ones(len(self.rows))

    def best_intercepts(self, scores: Array) -> Array:
        """Return each problem's optimal intercept, raised by a tiny amount.

        The optimum puts one row exactly on the boundary, and rounding must not make it an outlier.
        """
        return super().best_intercepts(scores) + 1e-11 * np.abs(self.target - scores).max(axis=1)


class SquaredHinge(ClassificationLoss):
    """The loss max(1 - margin, 0)^2."""

    def row_losses(self, scores: Array) -> Array:
        return self.cost * self.excess(scores) ** 2

    @cached_property
    def quadratic(self) -> Array:
        return 0.5 / self.cost

    @staticmethod
    def constants(reach: float, parameter: float) -> tuple[float, float]:
        return PowerHinge.constants(reach, 2.0)


class SquaredError(SquaredHinge, RegressionLoss):
    """The loss residual^2, for regression or classification. It gives kernel ridge regression.

    Its coefficients have no bounds, so its intercept and its constraint have closed forms.
    """

    dense = constant_curvature = takes_several_targets = True

    def best_intercepts(self, scores: Array) -> Array:
        """Return each problem's weighted mean residual, or 0 if there is no intercept."""
        return inner(self.cost, self.excess(scores)) / self.cost.sum(axis=1) * self.fit_intercept

    def feasible(self, coef: Array) -> Array:
        """Return dual coefficients that sum to 0, if there is an intercept, as the dual requires.

        Their sum is subtracted from the rows in proportion to the rows' costs.
        """
        return coef - self.cost * (coef.sum() / self.cost.sum()) if self.fit_intercept else coef

    @staticmethod
    def check_targets(targets: Array, weights: Array, epsilon: float) -> tuple[Warning, ...]:
        """Warn if outliers are so extreme that they dominate the squared error.

        That is if one lies over `_DOMINANT` times as far from the ordinary values' mean as any of
        those does. With several target columns, only the first such column is reported.
        """
        bulks = [bulk_of(column, weights) for column in targets.T]
        messages = [
            f"{bulk.n_wild} of the targets lie far beyond the others, up to {bulk.farthest:.3g} "
            f"from their mean where the standard deviation is {bulk.std:.3g}. They count in "
            "full, and dominate the squared error. If they are mistakes or codes for a gap, drop "
            'their rows. To all but ignore them, use MultiKernelSVR(loss="epsilon_insensitive").'
            for bulk in bulks
            if bulk.farthest > _DOMINANT * bulk.reach
        ]
        return tuple(map(UserWarning, messages[:1]))


class PowerHinge(ClassificationLoss):
    """The loss max(1 - margin, 0)^power, where the power is the `parameter`."""

    smo_term = POWER
    has_power = True

    def row_losses(self, scores: Array) -> Array:
        return self.cost * np.abs(self.excess(scores)) ** self.parameter

    def _excess_at(self, sizes: Array) -> Array:
        """Return the 1 - margin at which the dual coefficients have these absolute values.

        A coefficient is minus the loss's slope, so size = power * cost * (1 - margin)^(power - 1).
        This inverts that equation.
        """
        return (sizes / (self.parameter * self.cost)) ** (1 / (self.parameter - 1))

    def row_duals(self, coef: Array) -> Array:
        """Return the conjugate, loss(f) + a f, at the score f where the loss's slope is -a."""
        sizes = np.abs(coef)
        return self.target * coef - (1 - 1 / self.parameter) * sizes * self._excess_at(sizes)

    def prox(self, scores: Array, centre: Values = 0.0, ridge: Values = 0.0) -> tuple[Array, Array]:
        """Return the optimal dual coefficients a at fixed scores f, and the derivatives -da/df.

        With ridge = 0, these are -loss'(f) and loss''(f). Otherwise the dual has the proximal term
        -ridge (a - centre)^2 / 2, and s = |a| is found by Newton's method from

            (s / (power * cost))^(1 / (power - 1)) + ridge * s = goal

        The first term is `_excess_at(s)`, and goal = max(1 - label * (f - ridge * centre), 0).
        """
        power = self.parameter
        goals = np.abs(self.excess(scores - ridge * centre))
        sizes = power * self.cost * goals ** (power - 1)
        if not np.any(ridge):  # Below a power of 2, loss'' is unbounded as the goal nears 0.
            return self.sign * sizes, (power - 1) * sizes / np.maximum(goals, 1e-6)
        # Solving with either term alone overestimates s, so the smaller such solution is the start.
        # The left side is convex, so Newton's method descends from there without overshooting.
        sizes = np.minimum(sizes, goals / ridge)
        for _ in range(30):
            excess = self._excess_at(sizes)
            rates = 1 / (ridge + excess / ((power - 1) * sizes + 1e-300))
            steps = (excess + ridge * sizes - goals) * rates
            sizes = np.maximum(sizes - steps, 0)
            if (steps <= 1e-8 * sizes).all():
                break
        return self.sign * sizes, rates * (goals > 0)

    def curvature(self, coef: Array) -> Array:
        """Return -g''(a) for the loss's conjugate g, which is (1 - margin) / ((power - 1) |a|).

        `_excess_at` gives the 1 - margin that a dual coefficient a implies. The floor and the cap
        keep the result finite, at a = 0 and for a power near 1.
        """
        sizes = np.maximum(np.abs(coef), 1e-12 * self.cost)
        return np.minimum(self._excess_at(sizes), 1e100) / ((self.parameter - 1) * sizes)

    @property
    def kinked(self) -> bool:
        """Whether the power is so near 1 that the primal solver should smooth the loss as a hinge.

        Otherwise each Newton step would change the support vectors by only one row. At a large C (a
        nearly hard margin), smoothing a power of 1.5 is up to 35 times faster. At a small C, or at
        a power of 1.8, it is slower.
        """
        return self.parameter < (1.7 if self.cost.max() > _HARD_MARGIN_COST else 1.4)

    def simplified(self) -> Problem:
        """Return the hinge or the squared hinge at a power of 1 or 2, which have closed forms."""
        if self.parameter not in (1, 2):
            return self
        loss = Hinge if self.parameter == 1 else SquaredHinge
        return loss(self.rows, self.target, self.cost, self.fit_intercept)

    @staticmethod
    def constants(reach: float, parameter: float) -> tuple[float, float]:
        """Return the loss's maximum and Lipschitz constant, on margins from -`reach` to `reach`.

        Both are reached at -`reach`. `parameter` is the power.
        """
        with np.errstate(over="ignore"):  # An infinite constant gives a true, if useless, bound.
            growth = float(np.power(1 + reach, parameter - 1))
        return (1 + reach) * growth, parameter * growth


class Logistic(ClassificationLoss):
    """The loss log(1 + exp(-margin)). Its conjugate is an entropy, infinitely steep at its ends."""

    dense = gives_log_odds = has_curved_link = True
    smo_term = ENTROPY
    at_zero = math.log(2)

    def row_losses(self, scores: Array) -> Array:
        """Return cost * log(1 + exp(-margin)), in a form whose exponential cannot overflow."""
        margins = self.sign * scores
        return self.cost * (np.log1p(np.exp(-np.abs(margins))) - np.minimum(margins, 0))

    @property
    def linear(self) -> Array:
        return np.zeros(len(self.rows))

    @cached_property
    def box(self) -> tuple[Array, Array]:
        """The bounds of the dual coefficients a, for which label * a lies between 0 and the cost.

        Both ends are moved slightly inwards, since the loss's conjugate has an infinite slope
        there.
        """
        near, far = self.sign * self.cost * 1e-14, self.sign * self.cost * (1 - 1e-9)
        return np.minimum(near, far), np.maximum(near, far)

    def row_duals(self, coef: Array) -> Array:
        """Return the conjugate: the cost times the binary entropy of |coefficient| / cost."""
        shares = np.abs(coef) / self.cost
        return self.cost * (entr(shares) + entr(1 - shares))

    def prox(self, scores: Array, centre: Values = 0.0, ridge: Values = 0.0) -> tuple[Array, Array]:
        """Return minus the loss's slope at each score, and its second derivative."""
        # These are the probabilities that the scores give to the wrong class.
        shares = expit(-self.sign * scores)
        return np.clip(self.sign * self.cost * shares, *self.box), self.cost * shares * (1 - shares)

    def curvature(self, coef: Array) -> Array:
        """Return -g''(a) for the loss's conjugate g, at the dual coefficients a."""
        sizes = np.abs(coef)
        return self.cost / (sizes * (self.cost - sizes))

    def start(self) -> Array:
        """Return dual coefficients for a cold start, which are off their bounds and sum to 0.

        Each is at most 5% of its row's cost. Those of the class with more total cost are scaled
        down, so that the two classes cancel.
        """
        totals = np.bincount(self.sign > 0, self.cost)
        return self.sign * self.cost * 0.05 * totals.min() / totals[(self.sign > 0).astype(int)]

    @staticmethod
    def constants(reach: float, parameter: float) -> tuple[float, float]:
        """Return the maximum and the Lipschitz constant of loss / ln 2, for |margin| <= `reach`."""
        return float(np.logaddexp(0, reach)) / math.log(2), float(expit(reach)) / math.log(2)

    @staticmethod
    def class_criterion(multiclass: ClassScores, scores: Array, y: Array) -> Array:
        """Return each held-out row's log loss, since this loss is used for its probabilities."""
        of_true_class = multiclass.probabilities(scores)[np.arange(len(y)), y]
        return -np.log(np.maximum(of_true_class, 1e-300))


class Poisson(RegressionLoss):
    """Half the Poisson deviance, exp(f) - y f + y log(y) - y, where f is the log of the mean."""

    dense = needs_non_negative_targets = has_curved_link = True
    # Newton's method overshoots an exponential by far, and then comes back by only 1 a step.
    longest_step = 10.0
    score_name = "Logarithm of the prediction"

    def row_losses(self, scores: Array) -> Array:
        return self.cost * self.criterion(self.target, scores)

    @cached_property
    def box(self) -> tuple[Array, Array]:
        """The bounds of the dual coefficients a = cost * (y - mean), where the mean is positive."""
        least_means = 1e-14 * (self.target + self.target.mean())
        return np.full(self.cost.shape, -np.inf), self.cost * (self.target - least_means)

    def largest_rate(self) -> float:
        """Estimate the loss's largest second derivative, cost * mean, by taking mean = target."""
        return (self.cost * self.target).max()

    def _means(self, coef: Array) -> Array:
        """Return the predicted means that dual coefficients imply, as a = cost * (y - mean)."""
        return np.maximum(self.target - coef / self.cost, 1e-300)

    def row_duals(self, coef: Array) -> Array:
        """Return the loss's concave conjugate on each row, where entr(x) is -x log(x)."""
        return self.cost * (entr(self._means(coef)) - entr(self.target)) - coef

    def prox(self, scores: Array, centre: Values = 0.0, ridge: Values = 0.0) -> tuple[Array, Array]:
        """Return minus the loss's slope at each score, and its second derivative: cost * mean."""
        expected = self.cost * self.inverse_link(scores)
        return np.minimum(self.cost * self.target - expected, self.box[1]), expected

    def curvature(self, coef: Array) -> Array:
        return 1 / (self.cost * self._means(coef))

    def best_intercepts(self, scores: Array) -> Array:
        """Return the intercepts at which the predictions have the targets' weighted total."""
        totals = np.log(inner(self.cost, self.target))
        return (totals - logsumexp(scores, axis=1, b=self.cost)) * self.fit_intercept

    @staticmethod
    def inverse_link(scores: Array) -> Array:
        return np.exp(np.clip(scores, -_MAX_LOG_MEAN, _MAX_LOG_MEAN))

    @staticmethod
    def criterion(targets: Array, scores: Array) -> Array:
        """Return half the Poisson deviance of each target, for scores that are log means."""
        return Poisson.inverse_link(scores) - targets * (scores + 1) - entr(targets)

    @staticmethod
    def refuse_targets(targets: Array) -> None:
        """Raise an error if a target is negative, or if the largest is 0 or of extreme size."""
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
        """Return the targets' square roots, for kernels that learn from the targets.

        The square root stabilises the variance of Poisson counts.
        """
        return np.sqrt(targets)

    @staticmethod
    def score_unit(targets: Array, shares: Array) -> Array:
        """Return the slope of the logarithm at each target's weighted mean."""
        return 1 / (shares @ targets)

    @staticmethod
    def C_units(targets: Array) -> tuple[float, float]:
        """Return the factors that adapt the two ends of the search's grid of C to these targets.

        The loss's second derivative is the predicted mean, so C scales as 1 / mean, which is the
        upper factor. Strongly overdispersed targets need a smaller C, so the lower factor is
        min(1 / mean, mean / variance).
        """
        mean = targets.mean() or 1.0
        return min(1 / mean, mean / (targets.var() or mean)), 1 / mean

    @staticmethod
    def standardised(targets: Array, weights: Array) -> tuple[Array, Array, Array]:
        """Return the targets divided by about their mean, and the scores' factors and shifts.

        Scores are logarithms, so the factor is 1 and the shift is the logarithm of the divisor.
        """
        # The means are rounded to powers of 2^(1/8), so that the rows' order changes nothing.
        means = 2 ** (np.round(8 * np.log2(weights @ targets / weights.sum())) / 8)
        return targets / means, np.ones(len(means)), np.log(means)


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
