"""Kernels of the form exp(-gamma * distance)."""

from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError

from .._data.errors import ColumnError
from .._data.numeric import as_numeric, column_moments
from .._data.tables import as_2d, column_labels, n_rows
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.parameters import check_flag, check_number
from ._base import Kernel, require_fitted
from ._distances import chi_squared, manhattan, squared_euclidean
from ._exponentials import exp_combine, exp_products, exp_stack
from ._units import try_division, unit_cautions
from ._widths import rounded_width


class ScaledKernel(Kernel):
    """A kernel whose `gamma` is a number, or "scale" to take it from the training rows."""

    gamma: float | str | None
    normalize: bool

    def _typical_size(self, means: Array, variances: Array) -> float:
        """`n_features * X.var()`, as in scikit-learn."""
        return variances.sum() + len(means) * means.var()

    def _check_parameters(self) -> None:
        check_number("gamma", self.gamma, "[0, inf)", also=("scale", "auto", None))
        check_flag("normalize", self.normalize)

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        self._check_parameters()
        if self.gamma == "scale":
            X = as_numeric(X)
            means, variances = column_moments(X, sample_weight)
            size = self._typical_size(means, variances)
            self.gamma_, self.description_length = rounded_width(size)
            division = try_division(X, variances, X.shape[1], y, sample_weight)
            self.cautions = unit_cautions(division)
        else:
            self.gamma_, self.description_length = self._fixed_gamma(as_2d(X)), 0.0
            self.cautions = ()
        return self

    def _fixed_gamma(self, X: Any) -> float:
        self._check_parameters()
        if self.gamma == "scale":
            raise NotFittedError('gamma="scale" depends on the data. Call fit, or give a number.')
        return 1 / X.shape[1] if self.gamma is None or self.gamma == "auto" else float(self.gamma)

    def _gamma_for(self, X: Any) -> float:
        return self.gamma_ if hasattr(self, "gamma_") else self._fixed_gamma(X)


class RadialKernel(Kernel):
    """One or more widths on one distance, by default the squared Euclidean."""

    supremum, non_negative, positive_definite = 1.0, True, True
    gammas_: Array

    def distances(self, A: Any, B: Any) -> Array:
        return squared_euclidean(A, B)

    def _gammas(self, A: Any) -> Array:
        require_fitted(self, "gammas_")
        return self.gammas_

    def evaluate(self, A: Any, B: Any) -> Array:
        return self.stack(A, B, np.arange(1))[0]

    def stack(self, A: Any, B: Any, members: Array) -> Array:
        return exp_stack(self.distances(A, B), self._gammas(A)[members])

    def diagonal(self, A: Any, members: Array) -> Array:
        return np.broadcast_to(1.0, (len(members), n_rows(A)))

    def combine(self, A: Any, B: Any, members: Array, weights: Array) -> Array:
        return exp_combine(self.distances(A, B), self._gammas(A)[members], weights)

    def products(self, A: Any, B: Any, members: Array, coef: Array) -> Array:
        return exp_products(self.distances(A, B), self._gammas(A)[members], coef)

    def member_labels(self) -> list[str]:
        return [f"gamma={gamma:.3g}" for gamma in self._gammas(None)]

    def families(self) -> list[Array]:
        return [np.arange(self.n_kernels)] if self.n_kernels > 1 else []


class _OneWidth(ScaledKernel, RadialKernel):
    def __init__(self, gamma: float | str | None = "scale", *, normalize: bool = False) -> None:
        self.gamma = gamma
        self.normalize = normalize

    def _gammas(self, A: Any) -> Array:
        return np.array([self._gamma_for(A)])


@stored("rbf")
class RBF(_OneWidth):
    """The Gaussian kernel, ``exp(-gamma * |x - z|**2)``.

    Parameters
    ----------
    gamma : float, "scale" or "auto", default="scale"
        "scale" is ``1 / (n_features * X.var())``, rounded to a power of ``2**(1/8)`` so that
        the bounds can pay for it. "auto" and None are ``1 / n_features``.
    normalize : bool, default=False
        Accepted for symmetry with the other kernels: the diagonal is 1 either way.

    Examples
    --------
    >>> from skmkl.kernels import RBF
    >>> RBF(gamma=0.5)([[0.0, 0.0]], [[1.0, 1.0]]).round(4)
    array([[0.3679]])
    """


@stored("laplacian")
class Laplacian(_OneWidth):
    """The Laplacian kernel, ``exp(-gamma * sum(abs(x - z)))``.

    Parameters
    ----------
    gamma : float, "scale" or "auto", default="scale"
        "scale" is 1 over the sum of the columns' standard deviations, rounded as in
        :class:`RBF`. "auto" and None are ``1 / n_features``.
    normalize : bool, default=False
        The diagonal is 1 either way.
    """

    def _typical_size(self, means: Array, variances: Array) -> float:
        return np.sqrt(variances).sum()

    def distances(self, A: Any, B: Any) -> Array:
        return manhattan(A, B)


@stored("chi2")
class Chi2(_OneWidth):
    """The exponential chi-squared kernel on histograms, ``exp(-gamma * sum((x-z)**2 / (x+z)))``.

    Parameters
    ----------
    gamma : float, "scale" or "auto", default="scale"
        "scale" is 1 over the mean total of a row, rounded as in :class:`RBF`: 1 for histograms
        that sum to 1. "auto" and None are ``1 / n_features``.
    normalize : bool, default=False
        The diagonal is 1 either way.
    """

    def _typical_size(self, means: Array, variances: Array) -> float:
        return means.sum()

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        # Without y the scales are not judged: this distance is made for bins of unequal size.
        return super().fit(X, None, sample_weight)

    def prepare(self, X: Any) -> Any:
        values = super().prepare(X)
        if values.min() < 0:
            labels, columns = column_labels(as_2d(X)), np.unique((values < 0).nonzero()[1])
            raise ColumnError(
                [labels[column] for column in columns],
                "have negative values. Chi2 needs non-negative counts or frequencies.",
            )
        return values

    def distances(self, A: Any, B: Any) -> Array:
        return chi_squared(A, B)


@stored("gaussians")
class Gaussians(RadialKernel):
    """Gaussians of given widths on numeric columns: what several RBF entries become."""

    def __init__(self, gammas: Any) -> None:
        self.gammas = gammas

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        self.gammas_ = np.array(self.gammas, dtype=np.float64)
        self.n_kernels = len(self.gammas_)
        return self
