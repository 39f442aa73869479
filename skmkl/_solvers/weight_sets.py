"""The sets that kernel weights range over, and Newton's step on each."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import cho_solve

from .._utils.arrays import Array, conjugate, largest, p_norm
from .block import factor
from .simplex_qp import minimise_on_simplex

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
