"""Kernel ridge regression on a few hundred rows, with its ridge chosen by leave-one-out.

Kernel ridge at fixed kernel weights, for every C and every target from one factorisation.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from .arrays import Array


class RidgeSpectrum:
    """With row weights W, the eigenvectors V and values s of W^1/2 K W^1/2, off the intercept.

    The weighted residuals are V (1 + 2 C s)^-1 V' W^1/2 y. A row's leave-one-out residual is its
    own, divided by the diagonal of that matrix. Single precision is enough to rank values of C.
    """

    def __init__(self, kernel: Array, weights: Array, targets: Array, fit_intercept: bool) -> None:
        roots = np.sqrt(weights)
        sides = roots[:, None] * targets
        kernel = kernel * roots * roots[:, None]
        if fit_intercept:
            # The intercept's direction gets the only negative eigenvalue, and is dropped.
            unit = roots / np.linalg.norm(roots)
            image = kernel @ unit
            image -= unit * (unit @ image - (np.trace(kernel) + 1) / len(unit)) / 2
            kernel -= np.outer(unit, image) + np.outer(image, unit)
            sides -= np.outer(unit, unit @ sides)
        values, vectors = eigh(kernel, driver="evd", overwrite_a=True, check_finite=False)
        self.values = np.maximum(values[int(fit_intercept) :], 0)
        self.vectors = vectors[:, int(fit_intercept) :].astype(np.float32)
        self.units = np.abs(sides).max(axis=0) + 1e-300
        self.coordinates = self.vectors.T @ (sides / self.units).astype(np.float32)

    def objectives(self, Cs: Array) -> Array:
        """The least of |f|^2 / 2 + C * loss, with shape (len(Cs), n_targets)."""
        shrinkage = Cs[:, None] / (1 + 2 * Cs[:, None] * self.values)
        return shrinkage @ self.coordinates**2 * self.units**2

    def errors(self, C: float, targets: Array, draws: Array) -> Array:
        """The weighted sum of some targets' squared residuals, each without one of the `draws`."""
        shrinkage = 1 / (1 + 2 * C * self.values)
        largest = shrinkage.max(initial=1e-300)
        shrunk = self.vectors * (shrinkage / largest).astype(np.float32)
        diagonal = np.maximum(np.einsum("ij,ij->i", shrunk, self.vectors), 1e-15)
        diagonal = (diagonal + (draws - 1) / largest) / draws
        residuals = shrunk @ self.coordinates[:, targets] / diagonal[:, None]
        return np.einsum("it,it->t", residuals, residuals) * self.units[targets] ** 2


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
