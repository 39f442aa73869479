"""What solvers are given, and what they return.

The one dual problem that classification, regression and novelty detection share.

With a the coefficients and f = K a + b, a problem is the pair

    primal    |f|^2 / 2 + sum_i loss_i(f_i) + total * b
    dual      sum_i g_i(a_i) - a' K a / 2,     lower <= a <= upper,  sum(a) = total

where g_i(a) = min_f (loss_i(f) + a f), the loss's concave conjugate. Without an intercept b = 0
and the sum is free. Cox's loss is no sum over rows, and its g is the conjugate of the whole.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from .._utils.arrays import Array
from .smo import LINEAR, curvatures


@dataclass(frozen=True, eq=False)
class Problem(ABC):
    """A loss on some rows. Each loss is a subclass, in `losses.py` or `cox.py`.

    `cost` is C times the row's weight. `importance` multiplies the problem's objective where
    several share their kernel weights.
    """

    rows: Array
    target: Array
    cost: Array
    fit_intercept: bool = True
    total: float = 0.0
    parameter: float = 0.0  # an exponent or a width, for the losses that have one
    importance: float = 1.0

    smooth: ClassVar[bool] = True
    dense: ClassVar[bool] = False  # whether every row is a support vector
    constant_curvature: ClassVar[bool] = False
    # Whether a coefficient is cost * (target - mean), for a mean that is not linear in the score.
    has_curved_link: ClassVar[bool] = False
    longest_step: ClassVar[float] = np.inf  # the most that one primal step may move a score
    kind: ClassVar[int] = LINEAR  # the part of g that is neither linear nor quadratic, for SMO

    @abstractmethod
    def row_losses(self, scores: Array) -> Array:
        """Each row's loss, times its cost."""

    @abstractmethod
    def row_duals(self, coef: Array) -> Array:
        """Each g_i(a_i)."""

    def loss(self, scores: Array) -> float:
        return float(self.row_losses(scores).sum())

    def dual_value(self, coef: Array) -> float:
        return float(self.row_duals(coef).sum())

    @abstractmethod
    def prox(self, scores: Array, centre: Any = 0.0, ridge: Any = 0.0) -> tuple[Array, Array]:
        """The a that maximises g(a) - a f - ridge (a - centre)^2 / 2, and -da/df.

        Only losses that are `kinked` need the proximal term. The others ignore it.
        """

    def simplified(self) -> "Problem":
        """The same problem, under the loss that is quickest to solve."""
        return self

    @property
    def kinked(self) -> bool:
        """Whether the slope jumps, or so nearly that Newton's method in the primal needs help."""
        return not self.smooth

    @property
    def sign(self) -> Array:
        """+1 or -1 where only a residual `target - f` of that sign costs, and 0 where both do."""
        return self.target

    @property
    def epsilon(self) -> float:
        """The size of the residuals that cost nothing."""
        return 0.0

    @property
    def linear(self) -> Array:
        """The slope of g's linear part."""
        return self.target

    @property
    def quadratic(self) -> Any:
        """The curvature of g's quadratic part."""
        return 0.0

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
    def separable(self) -> tuple:
        """The terms of g, as the compiled loops read them."""
        curved = None if self.kind == LINEAR else (self.kind, float(self.parameter), self.cost)
        return (*self.box, float(self.epsilon), curved)

    def curvature(self, coef: Array) -> Any:
        """Minus the second derivative of g."""
        if self.kind == LINEAR:
            return self.quadratic
        return self.quadratic + curvatures(self.separable, coef)

    def coupling(self, coef: Array) -> Callable[[Array], Array] | None:
        """For a loss that joins its rows: the product with the rest of g's curvature."""
        return None

    def curvature_along(self, shift: Array, scores: Array, rates: Array) -> float:
        """The loss's second derivative along a shift of the scores, at the best intercept."""
        mean = rates @ shift / rates.sum() if self.fit_intercept and rates.any() else 0.0
        return float(rates @ (shift - mean) ** 2)

    def share_of_shift(self, coef: Array, spans: Array, shares: Array) -> Array:
        """How far a row's score moves without a share of its weight, over how far without all.

        For a smooth loss this is the Sherman-Morrison formula, on one Newton step.
        """
        # A coefficient at its limit has no leverage.
        with np.errstate(divide="ignore", over="ignore"):
            leverages = spans / self.curvature(coef)
        return shares / (1 + (1 - shares) * leverages)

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
            cost=cost,
            total=self.total * cost.sum() / self.cost.sum(),
        )

    def free(self, coef: Array) -> Array:
        """Which coefficients can move both ways without meeting a bound or a kink."""
        lower, upper = self.box
        inside = (coef > lower) & (coef < upper)
        return inside & (coef != 0) if self.epsilon else inside

    def start(self) -> Array:
        """A feasible point, as sparse as may be."""
        return np.clip(self.total - (np.cumsum(self.cost) - self.cost), 0, self.cost)

    def excess(self, scores: Array) -> Array:
        """The residuals, or 0 where they have the sign that costs nothing."""
        residual = self.target - scores
        return np.where(self.sign * residual < 0, 0.0, residual)

    def balance(self, scores: Array, centre: Any, ridge: Any, start: float = 0.0) -> float:
        """The intercept at which the responses sum to `total`: Newton's method in a bracket."""
        if not self.fit_intercept:
            return 0.0
        low, high, intercept, reach = -np.inf, np.inf, start, self.unit
        for count in range(200):
            coef, rates = self.prox(scores + intercept, centre, ridge)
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

    @cached_property
    def as_stack(self) -> "Problem":
        """A stack of this problem alone. Every certificate needs it, and its box."""
        return replace(self, target=self.target[None], cost=self.cost[None])

    def best_intercept(self, scores: Array) -> float:
        """The intercept of least primal value."""
        return float(stacked([self]).best_intercepts(scores[None])[0])

    def best_intercepts(self, scores: Array) -> Array:
        """The same for `stacked` problems."""
        singles = (
            replace(self, target=t, cost=c) for t, c in zip(self.target, self.cost, strict=True)
        )
        pairs = zip(singles, scores, strict=True)
        return np.array([p.balance(f, 0.0, 0.0, np.mean(p.target - f)) for p, f in pairs])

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


def stacked(problems: list[Problem]) -> Problem:
    """Problems of one loss and one size, as one whose targets and costs have a line for each."""
    if len(problems) == 1:
        return problems[0].as_stack
    target, cost = np.array([p.target for p in problems]), np.array([p.cost for p in problems])
    return replace(problems[0], target=target, cost=cost)


def _silent(n_iter: int, gap: float) -> None:
    pass


@dataclass(frozen=True)
class Settings:
    """When to stop, and whom to tell of each step's gap."""

    tol: float = 1e-3
    max_iter: int = 200
    report: Any = field(default=_silent)

    def __post_init__(self) -> None:
        object.__setattr__(self, "report", self.report or _silent)


@dataclass(frozen=True)
class Accuracy:
    """How well a kernel machine is to be solved at fixed weights."""

    share: float  # its own duality gap, relative to its value
    slope: float  # the violation of the optimality conditions, in units of the scores
    strict: bool = False  # whether `slope` must hold on every row, or only in SMO's block
    sparse: bool = False  # whether the weights are: the gap is then of first order in `slope`


@dataclass(frozen=True, eq=False)
class Iterate:
    """One problem's primal and dual variables at some kernel weights."""

    coef: Array  # a, feasible
    scores: Array  # f on the problem's rows, without the intercept
    penalty: float  # |f|^2 / 2
    norms: Array  # a' K_m a for every kernel
    parts: Array | None = None  # theta_m K_m a for the kernels that have weight, if known
    value: float = 0.0  # the objective, with its proximal term
    slack: float = 0.0  # how far `value` may be from its optimum
    state: Any = None  # private to the machine that made the iterate, which goes on from it

    @property
    def feature_coef(self) -> Array | None:
        """The w of f = Phi w, if the problem was solved on features."""
        return getattr(self.state, "w", None)

    def times(self, factor: float) -> "Iterate":
        """The iterate whose function is a multiple of this one's."""
        return replace(
            self,
            coef=factor * self.coef,
            scores=factor * self.scores,
            penalty=factor**2 * self.penalty,
            norms=factor**2 * self.norms,
            parts=None if self.parts is None else factor * self.parts,
            state=None if self.state is None else factor * self.state,
        )


@dataclass(frozen=True, eq=False)
class Solution:
    """Kernel weights, a point for each problem, and their certificate."""

    weights: Array
    iterates: list[Iterate]
    intercepts: list[float]
    objective: float
    dual: float
    gap: float
    problems: list[Problem]
    n_iter: int = 1

    @classmethod
    def guess(cls, weights: Array, problems: list[Problem]) -> "Solution":
        """A warm start that knows only weights near the optimum."""
        unknown: list[Any] = [None] * len(problems)
        return cls(weights, unknown, unknown, float("inf"), 0.0, 0.01, problems)

    @property
    def is_guess(self) -> bool:
        return self.iterates[0] is None

    def on_kernels(self, positions: Array) -> "Solution":
        """The same solution on some of the kernels, which include all that have weight."""
        iterates = [replace(each, norms=each.norms[positions]) for each in self.iterates]
        return replace(self, weights=self.weights[positions], iterates=iterates)
