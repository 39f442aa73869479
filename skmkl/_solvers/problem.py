"""What the solvers are given, what they return, and the duality gap that judges them.

Classification, regression, survival and novelty detection all pose the same problem. With a the
coefficients, f = K a the scores and b the intercept, it is the pair

    primal    |f|^2 / 2 + sum_i loss_i(f_i + b) + total * b
    dual      sum_i g_i(a_i) - a' K a / 2,     lower <= a <= upper,  sum(a) = total

where g_i(a) = min_f (loss_i(f) + a f) is the loss's concave conjugate. Without an intercept, b is 0
and the sum is free. The kernel is K = sum_m theta_m K_m, whose weights theta range over a set.

A `Problem` is one such pair, and a `JointProblem` is several that share their weights. An
`InnerSolver` gives an `Iterate` for each at fixed weights, and `certify` makes those a `Solution`.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from .._gram import Gram
from .._utils.arrays import Array, evenly_spaced

# The terms of g that SMO knows, besides the quadratic one. `smo._derivatives` has their formulas.
NO_TERM, POWER, ENTROPY = 0, 1, 2

Values = Array | float
"""A number for each row, or one for all of them."""

Multiply = Callable[[Array], Array]
"""A function that multiplies each row of its argument by one symmetric matrix."""


@dataclass(frozen=True, eq=False)
class Problem(ABC):
    """A loss on some rows of a Gram. Each loss is a subclass; `losses.py` says how to add one.

    Row i has a score f_i and a dual coefficient a_i. The dual sees the loss only through its
    concave conjugate, g_i(a) = min_f (loss_i(f) + a f). The defaults describe one that is quadratic
    on a box:

        g(a) = linear * a - quadratic * a^2 / 2 - epsilon * |a|

    Methods that work row by row must also take a `stacked` problem, whose `target` and `cost` have
    the shape (n_problems, n_rows).
    """

    rows: Array  # positions in the Gram, in ascending order
    target: Array
    cost: Array  # C times each row's weight
    fit_intercept: bool = True
    total: float = 0.0  # what the coefficients sum to, if there is an intercept
    parameter: float = 0.0  # the loss's exponent or its epsilon, if it has one
    # Problems that share their kernel weights minimise the sum of their objectives, each times this
    # factor. It is 1 unless `max_norm` gives each problem a C of its own.
    emphasis: float = 1.0

    # Whether the loss has a slope everywhere. Only `losses.PiecewiseLinear` sets this to False.
    smooth: ClassVar[bool] = True
    # Whether every row is a support vector. Newton's method then takes the place of SMO.
    dense: ClassVar[bool] = False
    # Whether the loss is quadratic, so that one Newton step solves the problem.
    constant_curvature: ClassVar[bool] = False
    # Whether a coefficient is cost * (target - mean), for a mean that is not linear in the score.
    has_curved_link: ClassVar[bool] = False
    # The most that one step of the primal solver may move a score.
    longest_step: ClassVar[float] = np.inf
    # The term that SMO adds to the quadratic g.
    smo_term: ClassVar[int] = NO_TERM

    # These methods define a loss.
    @abstractmethod
    def row_losses(self, scores: Array) -> Array:
        """Return each row's loss times its cost, for scores that include the intercept."""

    @property
    def sign(self) -> Array:
        """Which residuals `target - score` have a loss, by row: 1 positive, -1 negative, 0 both."""
        return self.target

    @property
    def linear(self) -> Array:
        """The factor of a in the loss's conjugate g(a), on each row."""
        return self.target

    @property
    def quadratic(self) -> Values:
        """The factor of -a^2 / 2 in the loss's conjugate g(a), on each row."""
        return 0.0

    @property
    def epsilon(self) -> float:
        """The half-width of the insensitive tube: a smaller residual has no loss."""
        return 0.0

    @cached_property
    def box(self) -> tuple[Array, Array]:
        """The least and the greatest value of each dual coefficient.

        An optimal coefficient is minus the slope of its row's loss. So it has the row's `sign`, and
        under a piecewise linear loss its size is at most the row's cost.
        """
        limit = np.inf if self.smooth else self.cost
        return np.where(self.sign > 0, 0.0, -limit), np.where(self.sign < 0, 0.0, limit)

    # A loss overrides these methods if its conjugate g is not quadratic.

    def row_duals(self, coef: Array) -> Array:
        """Return the loss's concave conjugate g_i(a_i) = min_f (loss_i(f) + a_i f), on each row.

        The dual value adds these up, so the duality gap is true only if they match `row_losses`.
        """
        values = (self.linear - self.quadratic / 2 * coef) * coef
        return values - self.epsilon * np.abs(coef) if self.epsilon else values

    def prox(self, scores: Array, centre: Values = 0.0, ridge: Values = 0.0) -> tuple[Array, Array]:
        """Return the optimal dual coefficients a at fixed scores f, and the derivatives -da/df.

        Each a maximises g(a) - a f - ridge (a - centre)^2 / 2, where g is the loss's concave
        conjugate. With ridge = 0, the results are -loss'(f) and loss''(f). The last term is the
        proximal term, which smooths a kink in the loss. Callers pass ridge = 0 unless the loss is
        `kinked`, so other losses may ignore it.
        """
        slope = self.linear - scores + ridge * centre
        if self.epsilon:  # The term -epsilon |a| holds a at 0 until the slope exceeds epsilon.
            slope = np.sign(slope) * np.maximum(np.abs(slope) - self.epsilon, 0)
        curvature = self.quadratic + ridge
        coef = np.clip(slope / curvature, *self.box)
        return coef, self.free(coef) / curvature

    def curvature(self, coef: Array) -> Array:
        """Return -g_i''(a_i) for the conjugate g: the inverse of the loss's second derivative."""
        return np.zeros(coef.shape) + self.quadratic

    # A loss overrides these methods if it is not a sum over the rows, as Cox's is not.

    def coupling(self, coef: Array) -> Multiply | None:
        """Return a function that multiplies by the part of the dual's curvature that joins rows.

        Minus the Hessian of the loss's conjugate is diag(`curvature`) plus that matrix. A loss that
        is a sum over the rows has no such part, and returns None.
        """
        return None

    def curvature_along(self, shift: Array, scores: Array, rates: Array) -> float:
        """Return the second derivative of loss(scores + t * shift) in t, for a line search.

        It is sum_i rates_i (shift_i - mean)^2, where `rates` are the loss's second derivatives on
        each row. The intercept is re-optimised at each t, and so cancels `mean`, the rate-weighted
        mean of the shift. Without an intercept, `mean` is 0.
        """
        mean = rates @ shift / rates.sum() if self.fit_intercept and rates.any() else 0.0
        return float(rates @ (shift - mean) ** 2)

    # The other methods follow from those above. Some losses have quicker formulas.

    @property
    def kinked(self) -> bool:
        """Whether the loss has a kink, or so nearly one that the primal solver must smooth it."""
        return not self.smooth

    def largest_rate(self) -> float:
        """Estimate the loss's largest second derivative at the optimum, to judge rounding error."""
        return self.cost.max()

    @cached_property
    def unit(self) -> float:
        """The typical size of a score, to which tolerances are relative.

        For a one-class problem it is `total`, the sum of the dual coefficients. For a classifier it
        is the margin, 1. For a regression it is the targets' standard deviation.
        """
        if self.total:
            return self.total
        return 1.0 if self.sign.any() else float(self.target.std()) or 1.0

    def simplified(self) -> "Problem":
        """Return an equivalent problem that is quicker to solve, if the loss has one.

        For example, the power hinge with an exponent of 1 is the plain hinge.
        """
        return self

    def times(self, factor: float) -> "Problem":
        """Return the same problem at a multiple of C."""
        return replace(self, cost=self.cost * factor, total=self.total * factor)

    def take(self, positions: Array) -> "Problem":
        """Return the problem restricted to the rows at some positions.

        `total`, the required sum of the dual coefficients, is scaled by the fraction of the rows'
        total cost that is kept.
        """
        cost = self.cost[positions]
        total = self.total * cost.sum() / self.cost.sum()
        rows, target = self.rows[positions], self.target[positions]
        return replace(self, rows=rows, target=target, cost=cost, total=total)

    def excess(self, scores: Array) -> Array:
        """Return the residuals `target - score`, with 0 where a one-sided loss ignores them.

        For a hinge, the result's absolute value is max(1 - margin, 0).
        """
        residuals = self.target - scores
        return np.where(self.sign * residuals < 0, 0.0, residuals)

    def free(self, coef: Array) -> Array:
        """Return a mask of the free dual coefficients: those strictly between their bounds.

        If epsilon is positive, the dual has a kink at 0, so a coefficient of 0 is not free either.
        """
        lower, upper = self.box
        inside = (coef > lower) & (coef < upper)
        return inside & (coef != 0) if self.epsilon else inside

    def start(self) -> Array:
        """Return feasible coefficients for a cold start, with as many zeros as possible.

        The first rows are filled up to their costs until the sum reaches `total`, which is 0 for
        all but a one-class problem.
        """
        return np.clip(self.total - (np.cumsum(self.cost) - self.cost), 0, self.cost)

    def feasible(self, coef: Array) -> Array:
        """Return nearby dual coefficients that satisfy the dual's constraints.

        They must lie within their bounds (`box`) and, with an intercept, sum to `total`. Otherwise
        the dual value is no lower bound on the optimum. After clipping, the error in the sum is
        spread over the free coefficients, then over all the nonzero ones, and only then over all.
        That order keeps as many coefficients as possible at a bound or at 0.
        """
        lower, upper = self.box
        coef = np.clip(coef, lower, upper)
        for movable in (self.free(coef), coef != 0, True) if self.fit_intercept else ():
            missing = self.total - coef.sum()
            if abs(missing) <= 1e-15 * np.abs(coef).sum():
                break
            room = upper - coef if missing > 0 else coef - lower
            # Each moves in proportion to its room, which is capped since the box may be infinite.
            room = np.where(movable, np.minimum(room, np.abs(coef) + abs(missing)), 0)
            if room.any():
                coef = coef + np.copysign(min(abs(missing) / room.sum(), 1), missing) * room
        return np.clip(coef, lower, upper)

    def balance(self, scores: Array, centre: Values, ridge: Values, start: float = 0.0) -> float:
        """Return the optimal intercept b for fixed scores, under the loss as smoothed by `prox`.

        `prox(scores + b, centre, ridge)` gives the dual coefficients, and b is optimal when they
        sum to `total`. Their sum decreases in b, so Newton's method from `start` finds the root,
        safeguarded by bisection of the bracket [low, high].
        """
        if not self.fit_intercept:
            return 0.0
        low, high = -np.inf, np.inf
        intercept, limit = start, self.unit
        for n_steps in range(200):
            coef, rates = self.prox(scores + intercept, centre, ridge)
            surplus, rate = coef.sum() - self.total, rates.sum()
            if abs(surplus) <= 1e-13 * np.abs(coef).sum():
                break
            low, high = (intercept, high) if surplus > 0 else (low, intercept)
            # Where the loss is flat, Newton's step is huge. So it is capped at `limit`, which
            # doubles after each step.
            step = surplus / rate if abs(surplus) < limit * rate else np.copysign(limit, surplus)
            guess, limit = intercept + step, 2 * limit
            # Bisect if the step leaves the bracket, and on every other step of a slow search.
            if not low < guess < high or (n_steps > 6 and n_steps % 2 and high - low < np.inf):
                guess = (low + high) / 2
            if not low < guess < high:  # The bracket has closed to rounding.
                break
            intercept = guess
        return float(intercept)

    def best_intercept(self, scores: Array) -> float:
        """Return the intercept that minimises the primal objective, for scores that have none."""
        return float(self.as_stack.best_intercepts(scores[None])[0])

    def best_intercepts(self, scores: Array) -> Array:
        """Return the intercept that minimises the primal objective, for each problem of a stack.

        In a stack, `target` and `cost` have the shape (n_problems, n_rows). So have the `scores`,
        which include no intercept. Each search starts from the mean residual.
        """
        intercepts = []
        for target, cost, line in zip(self.target, self.cost, scores, strict=True):
            member = replace(self, target=target, cost=cost)
            intercepts.append(member.balance(line, 0.0, 0.0, np.mean(target - line)))
        return np.array(intercepts)

    def share_of_shift(self, coef: Array, spans: Array, shares: Array) -> Array:
        """Return the fraction of each leave-one-out shift that remains if a row only loses weight.

        Removing row i shifts its score by coef_i * spans_i. But a row may stand for several
        identical ones, and leaving out one of those removes only the fraction s = `shares[i]` of
        its weight. For a smooth loss, the Sherman-Morrison formula on one Newton step gives

            s / (1 + (1 - s) * spans_i * loss_i'')
        """
        # `curvature` is 1 / loss''. It may overflow at the end of a coefficient's range, and the
        # leverage is then 0, as it should be.
        with np.errstate(divide="ignore", over="ignore"):
            leverages = spans / self.curvature(coef)
        return shares / (1 + (1 - shares) * leverages)

    @cached_property
    def as_stack(self) -> "Problem":
        """This problem with `target` and `cost` of shape (1, n_rows), for methods that take stacks.

        It is cached, so that repeated calls of `certify` compute its `box` only once.
        """
        return replace(self, target=self.target[None], cost=self.cost[None])


def stacked(problems: list[Problem]) -> Problem:
    """Join problems of one loss and size, so that one call of a method evaluates them all.

    The result's `target` and `cost` have the shape (n_problems, n_rows). Its other fields are the
    first problem's.
    """
    if len(problems) == 1:
        return problems[0].as_stack
    targets = np.array([problem.target for problem in problems])
    return replace(problems[0], target=targets, cost=np.array([p.cost for p in problems]))


def have_same_rows(problems: list[Problem]) -> bool:
    """Tell whether the problems are on the same rows, and so can share passes over the kernels."""
    return all(np.array_equal(problem.rows, problems[0].rows) for problem in problems[1:])


class WeightSet:
    """A convex set of kernel weights. `newton.py` has the sets that an estimator can ask for.

    The objective falls as any weight grows, so its optimum is on the set's outer boundary. The
    methods' `norms` hold a' K_m a for each kernel K_m, where a are the dual coefficients.
    """

    fixed = False  # whether it is a single point
    sparse = False  # whether the optimum may have weights of exactly 0

    def max_weighted_sum(self, norms: Array) -> float:
        """Return the maximum of `weights @ norms` over the set, or an upper bound on it.

        `norms` holds a' K_m a for each kernel K_m. The dual value subtracts half of the result, so
        an overestimate only widens the duality gap.
        """
        raise NotImplementedError

    def normalise(self, weights: Array) -> Array:
        """Scale the kernel weights so that they lie on the set's outer boundary."""
        raise NotImplementedError

    def step(self, weights: Array, norms: Array, curvature: Callable[[Array], Array]) -> Array:
        """Return Newton's step on the weights: the move to the minimum of a quadratic model.

        The objective's gradient in the weights is `-norms / 2`. `curvature(kernels)` returns a
        matrix R such that R'R is its Hessian in the weights of those kernels.
        """
        raise NotImplementedError


class JointProblem(NamedTuple):
    """Problems on one Gram that share their kernel weights, and the set that those range over."""

    gram: Gram
    problems: list[Problem]
    weight_set: WeightSet


@dataclass(frozen=True)
class Settings:
    """When to stop, and a function that is told each step's number and duality gap."""

    tol: float = 1e-3
    max_iter: int = 200
    report: Callable[[int, float], None] = lambda n_iter, gap: None


class Accuracy(NamedTuple):
    """How accurately an inner solver is to solve each problem."""

    share: float  # the problem's own duality gap, as a share of its objective
    slope: float  # the violation of the optimality conditions, in the problem's `unit`
    strict: bool = False  # whether `slope` must hold on every row, or only in SMO's working set
    sparse: bool = False  # whether the weights are sparse: the gap is then first order in `slope`
    enough: float = 0.0  # half the fit's tolerance: no lower `share` is needed for the fit to end


class DualPoint(NamedTuple):
    """Feasible dual coefficients a, and a' K_m a for every kernel."""

    coef: Array
    norms: Array


@dataclass(frozen=True, eq=False)
class Iterate:
    """One problem's primal and dual variables, at some kernel weights.

    With K_m a kernel and theta_m its weight, the function is f = sum_m theta_m K_m a.
    """

    coef: Array  # the dual coefficients a, which are feasible unless there is a `witness`
    scores: Array  # f on the problem's rows, without the intercept
    penalty: float  # |f|^2 / 2
    norms: Array  # a' K_m a for every kernel
    parts: Array | None = None  # theta_m K_m a for the kernels that have weight; None on features
    value: float = 0.0  # the objective at these weights, with its proximal term
    slack: float = 0.0  # how far `value` may be from its optimum
    state: Any = None  # what the inner solver that made the iterate needs to go on from it
    feature_coef: Array | None = None  # on explicit features Phi, the w of f = Phi w
    witness: DualPoint | None = None  # feasible coefficients near a, for the certificate

    @property
    def dual_point(self) -> DualPoint:
        """The feasible coefficients whose dual value certifies this function."""
        return self.witness or DualPoint(self.coef, self.norms)

    def times(self, factor: float) -> "Iterate":
        """Return the iterate of the function factor * f: each field that depends on f is scaled."""
        return replace(
            self,
            coef=factor * self.coef,
            scores=factor * self.scores,
            penalty=factor**2 * self.penalty,
            norms=factor**2 * self.norms,
            parts=None if self.parts is None else factor * self.parts,
            feature_coef=None if self.feature_coef is None else factor * self.feature_coef,
        )


def iterate_at(
    products: Array, weights: Array, coef: Array, value: float = 0.0, slack: float = 0.0
) -> Iterate:
    """Return the iterate of some dual coefficients a, whose function is sum_m weights_m K_m a.

    `products` has the shape (n_kernels, n_rows), and holds K_m a for each kernel K_m. It becomes
    the iterate's `state`, so that a solve at other weights can start without kernel values.
    """
    norms = products @ coef
    used = weights.nonzero()[0]
    parts = weights[used, None] * products[used]
    penalty = weights @ norms / 2
    return Iterate(coef, parts.sum(axis=0), penalty, norms, parts, value, slack, products)


@dataclass(frozen=True, eq=False)
class Solution:
    """Kernel weights, an iterate and an intercept for each problem, and their certificate."""

    weights: Array
    iterates: list[Iterate]
    intercepts: list[float]
    objective: float  # the primal value, which is at least the optimum
    dual: float  # the dual value, which is at most the optimum
    gap: float  # their relative difference
    problems: list[Problem]
    n_iter: int = 1

    @classmethod
    def guess(cls, weights: Array, gap: float = 0.01) -> "Solution":
        """Return a warm start that has only kernel weights, and no dual coefficients.

        `gap` is the relative duality gap expected at those weights. It sets how accurate the first
        solve is.
        """
        return cls(weights, [], [], np.inf, 0.0, gap, [])

    def on_kernels(self, positions: Array) -> "Solution":
        """Return the solution on some of the kernels. If others have weight, it is only a start."""
        iterates = [replace(x, norms=x.norms[positions], witness=None) for x in self.iterates]
        return replace(self, weights=self.weights[positions], iterates=iterates)


Start = Solution | None
"""A solution for a solver to set out from, if there is one. It may be of other costs or kernels."""

Spans = tuple[list[Array], bool]
"""For each problem, the span of each row (see `spans.py`); and whether none was approximated."""


class InnerSolver(Protocol):
    """A solver of some problems at fixed kernel weights. `newton.inner_solver` chooses one.

    Every list has an item for each of the `problems`.
    """

    problems: list[Problem]

    def start(self, weights: Array, warm: Sequence[Iterate | None]) -> list[Iterate]:
        """Return iterates for `solve` to set out from, near the `warm` ones where there are any.

        Those may come from other weights, costs or kernel values, and need not be feasible.
        """

    def centre_on(self, weights: Array, iterates: list[Iterate], gap: float, scale: float) -> None:
        """Add a proximal term to later solves, centred on these iterates' dual coefficients.

        The term is -ridge |a - centre|^2 / 2 in the dual, whose coefficients are a. It makes the
        optimal value a smooth function of the kernel weights, as Newton's method needs. A smooth
        loss needs no such term. The ridge shrinks with the current relative duality `gap`, so that
        the term vanishes at the optimum, and is multiplied by `scale`.
        """

    def solve(self, weights: Array, iterates: list[Iterate], accuracy: Accuracy) -> list[Iterate]:
        """Solve the problems at these weights, going on from iterates that this solver made."""

    def curvature(self, weights: Array, iterates: list[Iterate], kernels: Array) -> Array:
        """Return an R such that R'R is about the objective's Hessian in some kernels' weights.

        R has a column for each of the `kernels`. The objective is the sum of the problems' optimal
        values at fixed weights, each times the problem's `emphasis`.
        """

    def spans(self, weights: Array, iterates: list[Iterate], responses: list[Array]) -> Spans:
        """Return each row's span: its score's fall if it is left out, per unit of its coefficient.

        Spans give leave-one-out scores from one fit, whose solution the `iterates` must be. Each
        problem's entry in `responses` is a matrix V from `spans.weight_responses`: adding V'V to
        the kernel accounts for the change in the kernel weights. The result has an array for each
        problem, and a flag that is True if no span was approximated.
        """


def sampled_curvature(
    problems: list[Problem], iterates: list[Iterate], n_sampled: int, root: Callable[[int], Array]
) -> Array:
    """Return an R whose R'R estimates the Hessian in the kernel weights, from some problems.

    `root(k)` returns an R_k such that R_k'R_k is problem k's Hessian. The joint Hessian is
    sum_k emphasis_k R_k'R_k, where `emphasis` is a problem's factor in the joint objective. To save
    time only `n_sampled` terms are computed, and their sum is divided by the fraction sampled. They
    are evenly spaced in the order of emphasis * |f|^2, to cover easy and hard problems.
    """
    order = sorted(range(len(problems)), key=lambda k: problems[k].emphasis * iterates[k].penalty)
    chosen = [order[k] for k in evenly_spaced(len(order), n_sampled)]
    share = len(chosen) / len(order)
    return np.concatenate([(problems[k].emphasis / share) ** 0.5 * root(k) for k in chosen])


def certify(joint: JointProblem, weights: Array, iterates: list[Iterate]) -> Solution:
    """Compute the duality gap of any feasible weights and iterates. It judges every solver.

    With f a problem's function, a its dual coefficients and g its loss's conjugate, the values are

        primal    |f|^2 / 2 + loss(f + b) + total * b,  at the best intercept b
        dual      g(a) - max_theta sum_m theta_m a' K_m a / 2,  over the whole set of weights theta

    Each is summed over the problems, with their `emphasis` as a factor, before the maximum is
    taken.
    """
    problems = joint.problems
    alike = defaultdict(list)  # Problems that can be stacked are evaluated together.
    for k, problem in enumerate(problems):
        alike[len(problem.rows), problem.total, problem.parameter].append(k)
    intercepts = np.empty(len(problems))
    primal = dual = magnitude = 0.0
    for group in alike.values():
        stack = stacked([problems[k] for k in group])
        scores = np.array([iterates[k].scores for k in group])
        coef = np.array([iterates[k].dual_point.coef for k in group])
        emphases = np.array([problems[k].emphasis for k in group])
        intercepts[group] = best = stack.best_intercepts(scores)
        losses = stack.row_losses(scores + best[:, None]).sum(axis=1) + stack.total * best
        primal += float(emphases @ (losses + [iterates[k].penalty for k in group]))
        dual += float(emphases @ stack.row_duals(coef).sum(axis=1))
        # This is about the size of the terms that were added up, which sets their rounding error.
        magnitude += emphases @ (np.abs(coef * stack.target).sum(axis=1) + np.abs(losses))
    norms = total_norms(problems, [iterate.dual_point for iterate in iterates])
    dual -= joint.weight_set.max_weighted_sum(np.maximum(norms, 0)) / 2
    gap = relative_gap(primal, float(dual), rounding=1e-15 * magnitude + 1e-25)
    return Solution(weights, iterates, intercepts.tolist(), primal, float(dual), gap, problems)


def total_norms(problems: list[Problem], iterates: Sequence[Iterate | DualPoint]) -> Array:
    """Return a' K_m a for each kernel K_m, summed over the problems' dual coefficients a.

    Each problem counts by its `emphasis`, which is its factor in the joint objective. The result is
    minus twice that objective's gradient in the kernel weights.
    """
    return np.array([p.emphasis for p in problems]) @ np.array([x.norms for x in iterates])


def relative_gap(primal: float, dual: float, rounding: float = 0.0) -> float:
    """Return (primal - dual) / max(|primal|, |dual|), or 0 if they differ by `rounding` or less."""
    if not np.isfinite(primal - dual):
        return np.inf
    return 0.0 if primal - dual <= rounding else (primal - dual) / max(abs(primal), abs(dual))


def over_more_kernels(solution: Solution, ceiling: float) -> Solution:
    """Return the solution with a duality gap that also covers kernels that the fit did not have.

    At p = 1 the dual value subtracts max_K a' K a / 2, over the kernels K, where a are the dual
    coefficients. `ceiling` is an upper bound on a' K a over the further kernels, such as all the
    Gaussians in a range of widths. If it exceeds the fit's own maximum, it takes its place.
    """
    known = total_norms(solution.problems, solution.iterates).max(initial=0)
    dual = solution.dual - max(ceiling - known, 0) / 2
    return replace(solution, dual=dual, gap=relative_gap(solution.objective, dual))
