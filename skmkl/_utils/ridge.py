"""Kernel ridge regression on a small Gram, with exact leave-one-out residuals.

One eigendecomposition serves every ridge and every target, so trying many of them is cheap. A
*ridge* is the factor of the penalty on the function's squared norm.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from .arrays import Array

# These are the ridges to choose from. They suit a kernel of unit variance and weights of mean 1.
RIDGES = 10.0 ** np.arange(-2, 3.1, 0.5)


class RidgeFit(NamedTuple):
    """A fitted regression, which predicts ``kernel_values @ coef + offset``."""

    coef: Array  # Its shape is (n_rows, n_targets).
    offset: Array  # Each target has this intercept.
    residuals: Array  # Each row has these residuals when it is left out, in the shape of `coef`.


class Ridge:
    """The regressions that minimise ``weights @ (y - f - offset)**2 + ridge * |f|**2``.

    Here f is a function of the kernel whose Gram is `gram`, |f| is its norm under that kernel, and
    `weights` are those of the rows. In every method, y has shape (n_rows, n_targets). With
    `groups`, a row is left out together with the other rows of its group.

    Let K be the Gram, centred at the weighted mean if there is an intercept, and let W be
    diag(weights). Let e be the eigenvalues of sqrt(W) K sqrt(W), and V its eigenvectors times
    sqrt(W), without the one along the intercept. Then the coefficients of f are P y, where

        P = V diag(1 / (e + ridge)) V'.

    When row i is left out, its residual is (P y)[i] / P[i, i].
    """

    def __init__(
        self, gram: Array, weights: Array, groups: Array | None = None, fit_intercept: bool = True
    ) -> None:
        """Eigendecompose sqrt(W) K sqrt(W) once, for use with every ridge and every target.

        W is diag(weights), and K is the Gram, centred if there is an intercept. `_values` keeps the
        eigenvalues, and `_vectors` keeps sqrt(W) times the eigenvectors.
        """
        self.weights = weights
        # Without an intercept the shares are 0, so that nothing is centred.
        self._shares = fit_intercept * weights / weights.sum()
        self._row_means = gram @ self._shares
        centred = gram - self._row_means[:, None]
        centred -= self._shares @ centred
        # Centring gives the intercept's direction the eigenvalue 0, which others may have too.
        # Subtracting a large constant from every entry makes it the lowest, so it can be dropped.
        centred -= fit_intercept * 2 * (np.abs(centred).max() or 1.0)
        roots = np.sqrt(weights)[:, None]
        centred *= roots * roots.T
        values, vectors = eigh(centred, driver="evd", overwrite_a=True, check_finite=False)
        self._values = np.maximum(values[int(fit_intercept) :], 0)
        self._vectors = roots * vectors[:, int(fit_intercept) :]
        self._squares = self._vectors**2
        members = [] if groups is None else [np.flatnonzero(groups == k) for k in np.unique(groups)]
        # A group of one needs no special care, and a group of all the rows cannot be left out.
        self._groups = [rows for rows in members if 1 < len(rows) < len(weights)]

    def fit(self, y: Array, ridge: float) -> RidgeFit:
        """Fit every column of y at one ridge, and find its leave-one-out residuals."""
        coef, residuals = self._solve(self.coordinates(y), ridge)
        return RidgeFit(coef, self._shares @ y - self._row_means @ coef, residuals)

    def best_ridge(self, y: Array) -> float:
        """Return the one of `RIDGES` with the least leave-one-out error over all the targets."""
        coordinates = self.coordinates(y)
        return min(RIDGES, key=lambda ridge: self.errors(coordinates, ridge).sum())

    def variances(self, y: Array, ridge: float) -> Array:
        """Return each target's weighted mean squared leave-one-out residual, at one ridge."""
        return self.errors(self.coordinates(y), ridge)

    def coordinates(self, y: Array) -> Array:
        """Return V'y, the targets in the Gram's eigenbasis, with a column for each target.

        V is sqrt(W) times the eigenvectors of sqrt(W) K sqrt(W), for row weights W and the Gram K,
        which is centred if there is an intercept. `errors` and `objectives` take the result in
        place of y, so that it is computed once for any number of ridges.
        """
        return self._vectors.T @ y

    def errors(self, coordinates: Array, ridge: float, draws: Array | float = 1.0) -> Array:
        """Return each target's weighted mean squared leave-one-out residual, at one ridge.

        `coordinates` is `self.coordinates(y)`, the targets in the Gram's eigenbasis. A row may have
        been merged from several independent observations. `draws` gives their number for each row,
        and only one of them is then left out.
        """
        residuals = self._solve(coordinates, ridge, draws)[1]
        return self.weights @ np.square(residuals, out=residuals) / self.weights.sum()

    def objectives(self, coordinates: Array, ridges: Array) -> Array:
        """Return the minimum over f of (weighted squared error + ridge * |f|**2) / ridge.

        The result has shape (len(ridges), n_targets). It is sum_j c_j**2 / (e_j + ridge), where e
        are the eigenvalues of the weighted Gram, and c, the `coordinates`, are the targets in its
        eigenbasis. Of several Grams, a fit that learns the kernel would prefer the one with the
        least.
        """
        return 1 / (self._values + ridges[:, None]) @ coordinates**2

    def _solve(
        self, coordinates: Array, ridge: float, draws: Array | float = 1.0
    ) -> tuple[Array, Array]:
        """Return the coefficients and the leave-one-out residuals, each (n_rows, n_targets).

        The coefficients are P y, where P = V diag(1 / (e + ridge)) V'. Here e are the eigenvalues
        of the weighted Gram, and V its eigenvectors with each row scaled by sqrt(weight).
        `coordinates` is V'y, and `draws` is the number of independent observations that each row
        stands for.
        """
        factors = 1 / (self._values + ridge)
        coef = self._vectors @ (factors[:, None] * coordinates)
        # A residual is the row's coefficient divided by P[i, i] = (1 - h) * weight / ridge, where h
        # is its leverage. If only one of its observations is left out, h becomes h / draws.
        diagonal = (self._squares @ factors + (draws - 1) * self.weights / ridge) / draws
        residuals = coef / np.maximum(diagonal, 1e-300)[:, None]
        # For a whole group, the division becomes a solve with the group's block of P.
        for rows in self._groups:
            block = self._vectors[rows] * factors @ self._vectors[rows].T
            residuals[rows] = np.linalg.solve(block, coef[rows])
        return coef, residuals
