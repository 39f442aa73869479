"""Kernel ridge regression on a small Gram, with exact leave-one-out residuals.

One eigendecomposition serves every ridge and every target, so trying many of them is cheap.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from .arrays import Array

# The ridges to choose from, for a kernel of unit variance and weights of mean 1.
RIDGES = 10.0 ** np.arange(-2, 3.1, 0.5)


class RidgeFit(NamedTuple):
    """A fitted regression, which predicts ``kernel_values @ coef + offset``."""

    coef: Array  # shape (n_rows, n_targets)
    offset: Array
    residuals: Array  # each row's residual when it is left out


class Ridge:
    """The regressions that minimise ``weights @ (y - f - offset)**2 + ridge * |f|**2``.

    With `groups`, a row is left out together with the other rows of its group. In every method, y
    has a column for each target.
    """

    def __init__(
        self, gram: Array, weights: Array, groups: Array | None = None, fit_intercept: bool = True
    ) -> None:
        self.weights = weights
        self._shares = fit_intercept * weights / weights.sum()
        self._row_means = gram @ self._shares
        centred = gram - self._row_means[:, None]
        centred -= self._shares @ centred
        # The intercept's direction is given the lowest eigenvalue, so that it can be dropped.
        centred -= fit_intercept * 2 * (np.abs(centred).max() or 1.0)
        roots = np.sqrt(weights)[:, None]
        centred *= roots * roots.T
        values, vectors = eigh(centred, driver="evd", overwrite_a=True, check_finite=False)
        # The coefficients are vectors @ diag(1 / (values + ridge)) @ vectors.T @ y.
        self._values = np.maximum(values[int(fit_intercept) :], 0)
        self._vectors = roots * vectors[:, int(fit_intercept) :]
        self._squares = self._vectors**2
        members = [] if groups is None else [np.flatnonzero(groups == k) for k in np.unique(groups)]
        self._groups = [rows for rows in members if 1 < len(rows) < len(weights)]

    def fit(self, y: Array, ridge: float) -> RidgeFit:
        """Fit every target at one ridge."""
        coef, residuals = self._solve(self.coordinates(y), ridge)
        return RidgeFit(coef, self._shares @ y - self._row_means @ coef, residuals)

    def best_ridge(self, y: Array) -> float:
        """Return the one of `RIDGES` with the least leave-one-out error over all the targets."""
        coordinates = self.coordinates(y)
        return min(RIDGES, key=lambda ridge: self.errors(coordinates, ridge).sum())

    def variances(self, y: Array, ridge: float) -> Array:
        """Return each target's mean squared leave-one-out residual."""
        return self.errors(self.coordinates(y), ridge)

    def coordinates(self, y: Array) -> Array:
        """Express the targets in the eigenvectors, once for any number of ridges."""
        return self._vectors.T @ y

    def errors(self, coordinates: Array, ridge: float, draws: Array | float = 1.0) -> Array:
        """Return the `variances` of the targets that have these `coordinates`.

        A row that stands for several independent `draws` leaves out only one of them.
        """
        residuals = self._solve(coordinates, ridge, draws)[1]
        return self.weights @ np.square(residuals, out=residuals) / self.weights.sum()

    def objectives(self, coordinates: Array, ridges: Array) -> Array:
        """Return each minimum divided by its ridge, with shape (len(ridges), n_targets)."""
        return 1 / (self._values + ridges[:, None]) @ coordinates**2

    def _solve(
        self, coordinates: Array, ridge: float, draws: Array | float = 1.0
    ) -> tuple[Array, Array]:
        """Return the coefficients and the leave-one-out residuals."""
        factors = 1 / (self._values + ridge)
        coef = self._vectors @ (factors[:, None] * coordinates)
        diagonal = (self._squares @ factors + (draws - 1) * self.weights / ridge) / draws
        residuals = coef / np.maximum(diagonal, 1e-300)[:, None]
        for rows in self._groups:
            block = self._vectors[rows] * factors @ self._vectors[rows].T
            residuals[rows] = np.linalg.solve(block, coef[rows])
        return coef, residuals
