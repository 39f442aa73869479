"""Which directions among a table's standardised columns the trend kernel reads, and at what size.

Two nearly equal columns have a direction of tiny variance: their difference. It may be the days
between two dates, or nothing but rounding. Whitened rounding would get huge, opposite slopes on the
two columns, so such a direction is read only if the targets follow it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from ..._utils.arrays import Array

# Directions of less variance than this are lost in the rounding of the covariances themselves.
_NO_VARIANCE = 1e-12
# A direction is left out if it has less than this share of the least variance that chance gives to
# independent columns. For two columns and many rows, that is a correlation above 0.99. But any
# direction that would have less than this size in the kernel is whitened if the targets follow it.
_SMALL = 0.01
# The targets follow one of k such directions if its squared z-score exceeds this plus 2 log k.
# Under Gaussian noise, chance gives that to less than one table in a thousand.
_LEAST_SQUARED_Z = 11.0
# Below so many columns for each row, the ridge that softens the whitening fades quickly. Real
# columns are correlated, and their narrow directions would otherwise be lost.
_CROWDED = 0.5
# The ridges that a linear fit chooses from, for features whose variances are at most 1.
_RIDGES = np.logspace(-6, 2, 33)


class Axes(NamedTuple):
    """The principal axes of some centred rows. `crowding` is the number of columns for each row."""

    variances: Array
    vectors: Array
    crowding: float

    @property
    def least_by_chance(self) -> float:
        """The least variance that independent columns would have, by the Marchenko-Pastur law."""
        return float((1 - np.sqrt(self.crowding)) ** 2)

    def precision(self) -> Array:
        """Invert the covariance. With many columns for each row, its least variances are raised."""
        n_columns, ridge = len(self.vectors), _NO_VARIANCE
        if self.crowding > 1 / 2:
            ridge = max(ridge, self.variances[-round(n_columns / self.crowding / 2)])
        precision = self.vectors / (self.variances + ridge) @ self.vectors.T
        if self.crowding > 1:  # the rows do not span all directions
            precision += (np.eye(n_columns) - self.vectors @ self.vectors.T) / ridge
        return precision


class LinearFit(NamedTuple):
    """A ridge regression on the features ``scaled @ whitening``, whose columns are orthogonal.

    `unexplained` estimates the share of the targets' variance that it leaves on new rows, and
    `n_slopes` is its effective number of parameters.
    """

    axes: Axes
    whitening: Array
    slopes: Array
    unexplained: float
    n_slopes: float


def _principal_axes(scaled: Array, shares: Array) -> Axes:
    """Return the axes in ascending order of variance."""
    n_rows, n_columns = scaled.shape
    if n_columns <= n_rows:
        variances, vectors = eigh(scaled.T * shares @ scaled)
    else:
        _, sizes, transposed = np.linalg.svd(np.sqrt(shares)[:, None] * scaled, full_matrices=False)
        variances, vectors = sizes[::-1] ** 2, transposed[::-1].T
    return Axes(np.maximum(variances, 0), vectors, n_columns / n_rows)


def linear_fit(
    scaled: Array, targets: Array, shares: Array, predictions: Callable[[], Array]
) -> LinearFit:
    """Whiten the columns, and fit the centred targets. `predictions` gives the table bank's."""
    axes = _principal_axes(scaled, shares)
    is_real = axes.variances > _NO_VARIANCE
    variances, vectors = axes.variances[is_real], axes.vectors[:, is_real]
    scores = scaled @ (vectors / np.sqrt(variances))
    # With many rows for each column the whitening is complete. With few it tends to the plain dot
    # product of ridge regression, since the narrow directions are then narrow by chance.
    ridge = axes.crowding * min(axes.crowding / _CROWDED, 1) ** 2 * axes.variances[-1]
    sizes = variances / (variances + ridge)
    sizes[variances < _SMALL * axes.least_by_chance] = 0
    if (is_faint := sizes < _SMALL).any():
        sizes[_followed(scores, is_faint, targets, predictions(), shares)] = 1
    is_kept = sizes > 0
    sizes = sizes[is_kept]
    variances, vectors, scores = variances[is_kept], vectors[:, is_kept], scores[:, is_kept]

    # Generalised cross-validation chooses the ridge, and estimates the error.
    covariances = scores.T * shares @ targets
    explained, total = (covariances**2).sum(axis=1), (shares @ targets**2).sum()
    shrinkages = sizes / (sizes + _RIDGES[:, None])
    errors = max(total - explained.sum(), 0) + (1 - shrinkages) ** 2 @ explained
    errors /= np.maximum(1 - (1 + shrinkages.sum(axis=1)) / len(scaled), 1e-12) ** 2
    best = shrinkages[errors.argmin()]
    slopes = vectors * (best / np.sqrt(variances)) @ covariances
    unexplained = float(errors.min() / total) if total > 0 else 1.0
    return LinearFit(axes, vectors * np.sqrt(sizes / variances), slopes, unexplained, best.sum())


def _followed(
    scores: Array, is_faint: Array, targets: Array, predictions: Array, shares: Array
) -> Array:
    """Mark the faint directions that explain what the others and the predictions leave.

    `scores` has the rows' coordinates along all directions, each of unit variance.
    """
    is_kept = ~is_faint
    threshold = _LEAST_SQUARED_Z + 2 * np.log(np.count_nonzero(is_faint))
    while not is_kept.all():
        basis = np.column_stack([np.ones(len(scores)), scores[:, is_kept]])
        left, guesses = (own - basis @ (basis.T * shares @ own) for own in (targets, predictions))
        left = left - guesses * (shares @ (left * guesses)) / (shares @ guesses**2 + 1e-300)
        # Each variance is a sandwich estimate from leave-one-out residuals. Rounding errors are
        # far from Gaussian, and a plain z-score would be fooled by a few rows.
        candidates = np.flatnonzero(~is_kept)
        pulls = shares[:, None] * scores[:, candidates]
        leverages = (shares * (basis**2).sum(axis=1))[:, None] + pulls * scores[:, candidates]
        factors = pulls / np.maximum(1 - leverages, 1e-6)
        squared_z = np.zeros(len(candidates))
        for target in left.T:
            slopes = target @ pulls
            residuals = target[:, None] - slopes * scores[:, candidates]
            variances = ((factors * residuals) ** 2).sum(axis=0)
            squared_z = np.maximum(squared_z, slopes**2 / (variances + 1e-30))
        is_followed = squared_z > threshold + 2 * np.log(left.shape[1])
        if not is_followed.any():
            break
        is_kept[candidates[is_followed]] = True
    return is_kept & is_faint
