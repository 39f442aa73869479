"""Kernel ridge regression on a few hundred rows, with its ridge chosen by leave-one-out."""

from typing import NamedTuple

import numpy as np

from .arrays import Array

# The ridges to choose from, for a kernel of unit variance.
RIDGES = 10.0 ** np.arange(-2, 3.1, 0.5)


class RidgeFit(NamedTuple):
    coef: Array
    offset: Array
    residuals: Array  # leave-one-out


class Ridge:
    """One factorisation serves every ridge and all targets, which have a column each."""

    def __init__(self, gram: Array, weights: Array) -> None:
        root = np.sqrt(weights)
        self.weights = weights
        # (gram + ridge / weights)^-1 = vectors (values + ridge)^-1 vectors'
        self.values, self.vectors = np.linalg.eigh(root[:, None] * gram * root)
        self.vectors *= root[:, None]
        self.squares, self.of_ones = self.vectors**2, self.vectors.sum(axis=0)

    def fit(self, y: Array, ridge: float) -> RidgeFit:
        factors = 1 / (np.maximum(self.values, 0) + ridge)
        pull = self.vectors @ (factors * self.of_ones)
        offset = pull @ y / pull.sum()
        coef = self.vectors @ (factors[:, None] * (self.vectors.T @ (y - offset)))
        pivots = np.maximum(self.squares @ factors - pull**2 / pull.sum(), 1e-12)
        return RidgeFit(coef, offset, coef / pivots[:, None])

    def variances(self, y: Array, ridge: float) -> Array:
        """The mean squared leave-one-out residuals."""
        return np.average(self.fit(y, ridge).residuals ** 2, axis=0, weights=self.weights)

    def best_ridge(self, y: Array) -> float:
        return min(RIDGES, key=lambda ridge: self.variances(y, ridge).sum())
