"""The duality gap of any feasible primal and dual pair. Every solver is judged by it.

The sets that kernel weights range over, and Newton's step on each.

The quadratic programme behind each step on sparse kernel weights.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import cho_solve
from scipy.optimize import nnls

from .._utils.arrays import Array, conjugate, largest, p_norm
from .block import factor, solve_block
from .losses import OneClass
from .problem import Iterate, Problem, Solution, stacked

_RIDGE = 1e-7  # keeps the programme strictly convex when two kernels are nearly the same


def minimise_on_simplex(hessian: Array, gradient: Array, start: Array, cold: bool) -> Array:
    """Minimise gradient'd + d'Hd / 2 over start + d in the simplex.

    The first step is solved directly. Later steps begin near their answer, so SMO is tried first.
    """
    size = len(start)
    scale = np.abs(gradient).max()
    hessian = hessian / scale
    gradient = gradient / scale
    if not cold:
        point = start.copy()
        ones = np.ones(size)
        problem = OneClass(np.arange(size), ones, 2 * ones, total=1.0)
        tol = 1e-3 * (gradient @ start - gradient.min()) + 1e-14
        if solve_block(hessian, _RIDGE * ones, problem, point, -gradient, tol, 4):
            return point
    return _by_least_squares(hessian, gradient, start)


def _by_least_squares(hessian: Array, gradient: Array, start: Array) -> Array:
    """Solve the programme exactly, as non-negative least squares.

    With H = R'R the objective is |Rx - b|^2 / 2 plus a constant, and on the simplex Rx - b is Ax
    for A = R - b1'. If u >= 0 minimises |Au|^2 + w^2 (1'u - 1)^2, then u / 1'u minimises |Ax|.
    """
    values, vectors = np.linalg.eigh(hessian)
    lengths = np.sqrt(np.maximum(values, 0) + _RIDGE)
    root = lengths[:, None] * vectors.T
    # A constant in the gradient moves no minimum on the simplex, and b is shorter without it.
    target = root @ start - vectors.T @ (gradient - gradient @ start) / lengths
    A = root - target[:, None]
    A /= np.linalg.norm(A @ start) + lengths.min()  # so that w = 1 balances the two terms
    size = len(start)
    point = nnls(np.vstack([A, np.ones(size)]), np.r_[np.zeros(size), 1.0], maxiter=50 * size)[0]
    return point / point.sum()


# How many kernels of weight zero may enter in one step.
N_ENTERING = 52

Curvature = Callable[[Array], Array]
"""Given some kernels, a matrix R whose R'R is the objective's Hessian in their weights."""


class WeightSet:
    """A convex set of weights. The objective falls along them, so its optimum is on the rim."""

    sparse = False
    fixed = False

    def support(self, norms: Array) -> float:
        """The supremum of weights @ norms over the set."""
        raise NotImplementedError

    def normalise(self, weights: Array) -> Array:
        """The point of the rim in a given direction."""
        raise NotImplementedError

    def rescale(self, weights: Array) -> Array:
        """As `normalise`, for weights that will not move again: zeros stay zeros."""
        return self.normalise(weights) * (weights > 0)

    def start(self, n_kernels: int) -> Array:
        return self.normalise(np.ones(n_kernels))

    def step(self, weights: Array, norms: Array, curvature: Curvature, cold: bool) -> Array:
        """The move to the minimum of the objective's quadratic model."""
        raise NotImplementedError


class Fixed(WeightSet):
    """One given point."""

    fixed = True

    def __init__(self, weights: Array) -> None:
        self.weights = weights

    def support(self, norms: Array) -> float:
        return float(self.weights @ norms)

    def normalise(self, weights: Array) -> Array:
        return self.weights


class ElasticNet(WeightSet):
    """ratio * sum(theta) + (1 - ratio) * sum(theta^2) <= 1. A ratio of 1 is the simplex."""

    sparse = True

    def __init__(self, ratio: float = 1.0) -> None:
        self.ratio = ratio

    def _multiplier(self, norms: Array) -> float:
        """The l at which theta = max(s / l - ratio, 0) / (2 (1 - ratio)) is on the rim."""
        ordered = np.sort(norms)[::-1]
        counts = np.arange(1, len(norms) + 1)
        guesses = np.sqrt(np.cumsum(ordered**2) / (4 * (1 - self.ratio) + counts * self.ratio**2))
        return guesses[max(np.count_nonzero(ordered > self.ratio * guesses) - 1, 0)]

    def support(self, norms: Array) -> float:
        top = norms.max()
        if self.ratio == 1 or top == 0:
            return top
        multiplier = self._multiplier(norms / top)
        excess = np.maximum(norms / top - multiplier * self.ratio, 0)
        # The Lagrangian's value: an upper limit even if the multiplier is slightly off.
        return top * (multiplier + excess @ excess / (4 * multiplier * (1 - self.ratio)))

    def normalise(self, weights: Array) -> Array:
        linear, square = self.ratio * weights.sum(), (1 - self.ratio) * (weights @ weights)
        return weights * (2 / (linear + np.sqrt(linear**2 + 4 * square)))

    def step(self, weights: Array, norms: Array, curvature: Curvature, cold: bool) -> Array:
        chosen = weights > 0
        chosen[largest(np.where(chosen, -np.inf, norms), N_ENTERING)] = True
        active = np.flatnonzero(chosen)
        root, current = curvature(active), weights[active]
        # On the rim's tangent plane, the shares normal * theta sum to a constant.
        normal = self.ratio + 2 * (1 - self.ratio) * current
        unit = (normal @ current) / normal
        hessian = root.T @ root
        if self.ratio < 1:
            hessian += np.eye(len(active)) * (1 - self.ratio) * self._multiplier(norms)
        hessian, gradient = hessian * np.outer(unit, unit), -norms[active] * unit / 2
        move = np.zeros_like(weights)
        move[active] = unit * minimise_on_simplex(hessian, gradient, current / unit, cold) - current
        return move


class PNorm(WeightSet):
    """Non-negative weights of p-norm at most 1, for 1 < p < inf. None is ever exactly zero."""

    def __init__(self, p: float) -> None:
        self.p = p

    def support(self, norms: Array) -> float:
        return p_norm(norms, conjugate(self.p))

    def normalise(self, weights: Array) -> Array:
        weights = np.maximum(weights, 1e-14 * weights.max())
        return weights / p_norm(weights, self.p)

    def step(self, weights: Array, norms: Array, curvature: Curvature, cold: bool) -> Array:
        """The rim's curvature is unbounded near an axis, so secants stand in for derivatives.

        They are taken towards `best`, the optimum for these norms: with no Hessian the step
        lands there, and near the solution it is Newton's.
        """
        p = self.p
        best = self.normalise((norms / norms.max()) ** (1 / (p - 1)))
        high = np.maximum(best, weights)
        log_ratio = np.minimum(np.log(np.minimum(best, weights) / high), -1e-9)

        def secant(power: float) -> Array:
            return high ** (power - 1) * np.expm1(power * log_ratio) / np.expm1(log_ratio)

        normal = secant(p) / p
        bend = np.maximum(secant(p - 1), 1e-12) * self.support(norms) / 2
        root = curvature(np.arange(len(weights))) / np.sqrt(bend)
        sides = np.column_stack([np.sqrt(bend) * (best - weights), normal / np.sqrt(bend)])
        if len(root) >= len(weights):
            solved = cho_solve((factor(root.T @ root, 1.0), True), sides)
        elif len(root):  # Woodbury's identity
            solved = sides - root.T @ cho_solve((factor(root @ root.T, 1.0), True), root @ sides)
        else:
            solved = sides
        move, across = solved.T / np.sqrt(bend)
        move -= across * (normal @ move) / max(normal @ across, 1e-300)
        move = np.maximum(move, np.minimum(best, 0.01 * weights) - weights)
        falls = norms @ (self.normalise(weights + 0.1 * move) - weights) > 0
        return move if falls else best - weights


def weight_set(p: float, l1_ratio: float | None, n_kernels: int) -> WeightSet:
    """The set for an estimator's parameters."""
    if n_kernels == 1 or (l1_ratio is None and p == np.inf):
        return Fixed(np.ones(n_kernels))
    if l1_ratio is not None:
        return ElasticNet(l1_ratio) if l1_ratio > 0 else PNorm(2.0)
    return ElasticNet() if p == 1 else PNorm(p)


def relative_gap(primal: float, dual: float, rounding: float) -> float:
    """(primal - dual) / max(|primal|, |dual|); 0 if they differ by rounding alone."""
    if not np.isfinite(primal - dual):
        return np.inf
    return 0.0 if primal - dual <= rounding else (primal - dual) / max(abs(primal), abs(dual))


def total_norms(problems: Sequence[Problem], iterates: Sequence[Iterate]) -> Array:
    """s_m, summed over the problems: minus twice the objective's gradient in the weights."""
    if len(problems) == 1:
        return problems[0].importance * iterates[0].norms
    return np.array([p.importance for p in problems]) @ np.array([x.norms for x in iterates])


def _sums(problems: list[Problem], iterates: list[Iterate]) -> tuple[Array, Array]:
    """The best intercepts of problems of one size; their primal value, their g, and its size."""
    batch, importances = stacked(problems), np.array([p.importance for p in problems])
    scores, coef = np.array([x.scores for x in iterates]), np.array([x.coef for x in iterates])
    intercepts = batch.best_intercepts(scores)
    losses = batch.row_losses(scores + intercepts[:, None]).sum(axis=1) + batch.total * intercepts
    primal = losses + [iterate.penalty for iterate in iterates]
    sizes = np.abs(coef * batch.target).sum(axis=1) + np.abs(losses)
    return intercepts, np.array([primal, batch.row_duals(coef).sum(axis=1), sizes]) @ importances


def certify(
    problems: list[Problem], iterates: list[Iterate], weights: Array, weight_set: WeightSet
) -> Solution:
    """The primal value at the best intercepts, against g(a) - sup_theta theta's / 2."""
    alike = defaultdict(list)
    for k, problem in enumerate(problems):
        alike[len(problem.rows), problem.total, problem.parameter].append(k)
    found, totals = np.empty(len(problems)), np.zeros(3)
    for group in alike.values():
        found[group], sums = _sums([problems[k] for k in group], [iterates[k] for k in group])
        totals += sums
    (primal, dual_value, size), intercepts = totals, found.tolist()
    dual = dual_value - weight_set.support(np.maximum(total_norms(problems, iterates), 0)) / 2
    gap = relative_gap(primal, dual, 1e-15 * size + 1e-25)
    return Solution(weights, iterates, intercepts, float(primal), float(dual), float(gap), problems)


def over_more_kernels(solution: Solution, support: float) -> Solution:
    """The certificate at p = 1 over a larger set of kernels, none with a'Ka above `support`."""
    known = total_norms(solution.problems, solution.iterates).max(initial=0)
    dual = solution.dual - max(support - known, 0) / 2
    return replace(solution, dual=dual, gap=relative_gap(solution.objective, dual, 0))
