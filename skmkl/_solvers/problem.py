"""The one dual problem that classification, regression and novelty detection share.

With a the coefficients and f = K a + b, a problem is the pair

    primal    |f|^2 / 2 + sum_i loss_i(f_i) + total * b
    dual      sum_i gain_i(a_i) - a' K a / 2,     lower <= a <= upper,  sum(a) = total

where gain_i(a) = min_f (loss_i(f) + a f). Without an intercept b = 0 and the sum is free.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from scipy.special import entr, expit

from .._utils.arrays import Array
from .smo import ENTROPY, LINEAR, POWER


@dataclass(frozen=True, eq=False)
class Problem:
    """The piecewise linear losses: hinge, epsilon-insensitive and one-class.

    `sign` is +1 or -1 where only a residual `target - f` of that sign costs, and 0 where both
    do. `cost` is C times the row's weight. `importance` multiplies the problem's objective where
    several share their kernel weights.
    """

    rows: Array
    target: Array
    sign: Array
    cost: Array
    fit_intercept: bool = True
    total: float = 0.0
    epsilon: float = 0.0
    power: float = 1.0
    importance: float = 1.0

    smooth: ClassVar[bool] = False
    kind: ClassVar[int] = LINEAR

    def times(self, factor: float) -> "Problem":
        """The same problem at a multiple of C."""
        return replace(self, cost=self.cost * factor, total=self.total * factor)

    def take(self, positions: Array) -> "Problem":
        """The problem on some of its rows."""
        cost = self.cost[positions]
        return replace(
            self,
            rows=self.rows[positions],
            target=self.target[positions],
            sign=self.sign[positions],
            cost=cost,
            total=self.total * cost.sum() / self.cost.sum(),
        )

    @cached_property
    def box(self) -> tuple[Array, Array]:
        limit = np.inf if self.smooth else self.cost
        return np.where(self.sign > 0, 0.0, -limit), np.where(self.sign < 0, 0.0, limit)

    @cached_property
    def unit(self) -> float:
        """The size of a score that matters, for tolerances."""
        if self.total:
            return self.total
        return 1.0 if self.sign.any() else float(self.target.std()) or 1.0

    @property
    def linear(self) -> Array:
        """The linear part of the gain."""
        return self.target

    @property
    def quadratic(self) -> Any:
        """The curvature of the gain's quadratic part."""
        return 0.0

    def stiffness(self, coef: Array) -> Any:
        """Minus the second derivative of the gain."""
        return self.quadratic

    def free(self, coef: Array) -> Array:
        """Which coefficients can move both ways without meeting a bound or a kink."""
        lower, upper = self.box
        inside = (coef > lower) & (coef < upper)
        return inside & (coef != 0) if self.epsilon else inside

    def start(self) -> Array:
        """A feasible point, as sparse as may be."""
        return np.clip(self.total - (np.cumsum(self.cost) - self.cost), 0, self.cost)

    def _excess(self, scores: Array) -> Array:
        residual = self.target - scores
        return np.where(self.sign * residual < 0, 0.0, residual)

    def loss(self, scores: Array) -> float:
        return float(self.cost @ np.maximum(np.abs(self._excess(scores)) - self.epsilon, 0))

    def gain(self, coef: Array) -> float:
        value = self.target @ coef
        return float(value - self.epsilon * np.abs(coef).sum() if self.epsilon else value)

    def respond(self, scores: Array, centre: Any, ridge: Any) -> tuple[Array, Array]:
        """The a that maximises gain(a) - a f - ridge (a - centre)^2 / 2, and -da/df.

        Smooth losses need no proximal term, and ignore it.
        """
        pull = self.target - scores + ridge * centre
        if self.epsilon:
            pull = np.sign(pull) * np.maximum(np.abs(pull) - self.epsilon, 0)
        coef = np.clip(pull / ridge, *self.box)
        return coef, self.free(coef) / ridge

    def balance(self, scores: Array, centre: Any, ridge: Any, start: float = 0.0) -> float:
        """The intercept at which the responses sum to `total`: Newton's method in a bracket."""
        if not self.fit_intercept:
            return 0.0
        low, high, intercept, reach = -np.inf, np.inf, start, self.unit
        for count in range(200):
            coef, rates = self.respond(scores + intercept, centre, ridge)
            surplus, rate = coef.sum() - self.total, rates.sum()
            if abs(surplus) <= 1e-13 * np.abs(coef).sum():
                break
            low, high = (intercept, high) if surplus > 0 else (low, intercept)
            step = surplus / rate if abs(surplus) < reach * rate else np.copysign(reach, surplus)
            guess, reach = intercept + step, 2 * reach
            if not low < guess < high or (count > 6 and count % 2 and high - low < np.inf):
                guess = (low + high) / 2
            if not low < guess < high:
                break
            intercept = guess
        return float(intercept)

    def best_intercept(self, scores: Array) -> float:
        """The intercept of least primal value: here, a weighted quantile of the kinks."""
        if self.smooth or not self.fit_intercept:
            return self.balance(scores, 0.0, 0.0, np.mean(self.target - scores))
        lower, upper = self.box
        kinks, jumps = self.target - scores, upper - lower
        if self.epsilon:
            kinks = np.concatenate([kinks - self.epsilon, kinks + self.epsilon])
            jumps = np.concatenate([upper, -lower])
        order = kinks.argsort()
        rise, needed = jumps[order].cumsum(), upper.sum() - self.total
        margin = 1e-12 * rise[-1]  # where the least value is flat, take the middle
        ends = np.minimum(rise.searchsorted([needed - margin, needed + margin]), len(rise) - 1)
        # One row lies exactly on a one-class boundary. Rounding must not decide that it is outside.
        nudge = 1e-11 * np.abs(kinks).max() if self.total else 0.0
        return float(kinks[order[ends]].mean() + nudge)

    def feasible(self, coef: Array) -> Array:
        """A nearby point that meets the constraints, moving free coefficients first."""
        lower, upper = self.box
        coef = np.clip(coef, lower, upper)
        for movable in (self.free(coef), coef != 0, True) if self.fit_intercept else ():
            missing = self.total - coef.sum()
            if abs(missing) <= 1e-15 * np.abs(coef).sum():
                break
            room = upper - coef if missing > 0 else coef - lower
            room = np.where(movable, np.minimum(room, np.abs(coef) + abs(missing)), 0)
            if room.any():
                coef = coef + np.copysign(min(abs(missing) / room.sum(), 1), missing) * room
        return np.clip(coef, lower, upper)


class Squared(Problem):
    """The squared hinge and the squared error: cost * residual^2."""

    smooth = True

    @cached_property
    def quadratic(self) -> Array:
        return 0.5 / self.cost

    def loss(self, scores: Array) -> float:
        return float(self.cost @ self._excess(scores) ** 2)

    def gain(self, coef: Array) -> float:
        return float((self.target - self.quadratic * coef / 2) @ coef)

    def respond(self, scores: Array, centre: Any, ridge: Any) -> tuple[Array, Array]:
        coef = 2 * self.cost * self._excess(scores)
        return coef, 2 * self.cost * self.free(coef)


class PowerHinge(Problem):
    """cost * max(1 - margin, 0)^power, for a power above 1."""

    smooth, kind = True, POWER

    def _implied_excess(self, coef: Array) -> Array:
        return (np.abs(coef) / (self.power * self.cost)) ** (1 / (self.power - 1))

    def stiffness(self, coef: Array) -> Array:
        size = np.maximum(np.abs(coef), 1e-12 * self.cost)
        return self._implied_excess(size) / ((self.power - 1) * size)

    def loss(self, scores: Array) -> float:
        return float(self.cost @ np.abs(self._excess(scores)) ** self.power)

    def gain(self, coef: Array) -> float:
        return float(
            self.target @ coef - (1 - 1 / self.power) * np.abs(coef) @ self._implied_excess(coef)
        )

    def respond(self, scores: Array, centre: Any, ridge: Any) -> tuple[Array, Array]:
        excess = np.abs(self._excess(scores))
        size = self.power * self.cost * excess ** (self.power - 1)
        return self.sign * size, (self.power - 1) * size / np.maximum(excess, 1e-6)


class Logistic(Problem):
    """cost * log(1 + exp(-margin)). Its gain is an entropy, infinitely steep at the bounds."""

    smooth, kind = True, ENTROPY

    @cached_property
    def box(self) -> tuple[Array, Array]:
        near, far = self.sign * self.cost * 1e-14, self.sign * self.cost * (1 - 1e-9)
        return np.minimum(near, far), np.maximum(near, far)

    @property
    def linear(self) -> Array:
        return np.zeros(len(self.rows))

    def stiffness(self, coef: Array) -> Array:
        size = np.abs(coef)
        return self.cost / (size * (self.cost - size))

    def start(self) -> Array:
        masses = np.bincount(self.sign > 0, self.cost)
        return self.sign * self.cost * 0.05 * masses.min() / masses[(self.sign > 0).astype(int)]

    def loss(self, scores: Array) -> float:
        return float(self.cost @ np.logaddexp(0, -self.sign * scores))

    def gain(self, coef: Array) -> float:
        share = np.abs(coef) / self.cost
        return float(self.cost @ (entr(share) + entr(1 - share)))

    def respond(self, scores: Array, centre: Any, ridge: Any) -> tuple[Array, Array]:
        share = expit(-self.sign * scores)
        return np.clip(self.sign * self.cost * share, *self.box), self.cost * share * (1 - share)


CLASSIFICATION_LOSSES: dict[str, type[Problem]] = {
    "hinge": Problem,
    "squared_hinge": Squared,
    "power_hinge": PowerHinge,
    "squared_error": Squared,
    "logistic": Logistic,
}


def classification(
    rows: Array, labels: Array, cost: Array, loss: str, power: float, fit_intercept: bool
) -> Problem:
    """The problem for labels of +1 and -1."""
    if loss == "power_hinge" and power in (1, 2):
        loss = "hinge" if power == 1 else "squared_hinge"
    sign = np.zeros_like(labels) if loss == "squared_error" else labels
    return CLASSIFICATION_LOSSES[loss](rows, labels, sign, cost, fit_intercept, power=float(power))
