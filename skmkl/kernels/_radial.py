"""Kernels of the form exp(-gamma * distance)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError

from .._data.errors import ColumnError
from .._data.numeric import as_numeric, column_moments
from .._data.tables import as_2d, column_labels, n_rows
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.parameters import check_flag, check_number, check_numbers
from ._base import Kernel, require_fitted
from ._distances import chi_squared, dense, manhattan, squared_euclidean
from ._encoding import OneHotEncoding
from ._exponentials import exp_combine, exp_products, exp_stack
from ._units import Division, rescaled, try_division
from ._widths import rounded_width

# "auto" divides the columns by their spreads if that gains so many standard errors. Where the gain
# is in doubt, either choice does about as well.
_EVIDENCE_TO_DIVIDE = 1.0
# Other kernels keep the units that they are given, and warn only of a loss that is clear and large.
_EVIDENCE_TO_WARN, _GAIN_TO_WARN = 3.0, 0.2


def _unit_cautions(division: Division | None) -> tuple[str, ...]:
    if division is None or division.evidence < _EVIDENCE_TO_WARN or division.gain < _GAIN_TO_WARN:
        return ()
    return (
        "The features have unequal scales, and the widest decide every distance: on scaled "
        f"columns, nearest neighbours have {division.gain:.0%} less error. Put a StandardScaler on "
        'the numeric columns, or use the kernel "auto" or "table" of MultiKernelSVC or '
        "MultiKernelSVR, which take any units.",
    )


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
            self.cautions = _unit_cautions(division)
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


@stored("gaussian_bank")
class GaussianBank(RadialKernel):
    """Gaussian kernels of several widths, which share one distance computation.

    This is what ``"auto"`` means. A table's categorical and string columns are compared for
    equality: each one that differs adds 2 to the squared distance, as one-hot encoding would. That
    holds for a level that was not seen in training too.

    Parameters
    ----------
    gammas : sequence of float, default=None
        The widths. By default they are ``4**k`` times the base width, which is 2 over the
        mean squared distance between rows, rounded to a power of ``2**(1/8)``.
    exponents : sequence of float, default=(-3, -2, -1, 0, 1, 2)
        The values of k. Unused when `gammas` is given.
    rescale : bool, default=True
        Whether each numeric column may be divided by the power of two nearest to its standard
        deviation. That is done if the spreads differ, and it lowers the held-out error of nearest
        neighbours on the targets. The bounds pay for it. Unused when `gammas` is given.

    Attributes
    ----------
    gammas_ : ndarray of shape (n_kernels,)
        The widths.
    factors_ : ndarray of shape (n_numeric_columns,) or None
        What the numeric columns are multiplied by, if they were rescaled.

    Examples
    --------
    >>> from skmkl.kernels import GaussianBank
    >>> GaussianBank(exponents=[-1, 0, 1]).fit([[-1.0], [1.0]]).gammas_
    array([0.25, 1.  , 4.  ])
    """

    def __init__(
        self,
        gammas: Sequence[float] | None = None,
        *,
        exponents: Sequence[float] = (-3, -2, -1, 0, 1, 2),
        rescale: bool = True,
    ) -> None:
        self.gammas = gammas
        self.exponents = exponents
        self.rescale = rescale

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        self.encoder_ = OneHotEncoding(X)
        self._marks_new_levels = True  # so that no kernel value depends on the levels that occur
        self.factors_: Array | None = None
        self.cautions = ()
        if self.gammas is None:
            check_numbers("exponents", self.exponents, "[-100, 100]")
            check_flag("rescale", self.rescale)
            base = self._fit_base_width(self.prepare(X), y, sample_weight)
            self.gammas_ = base * 4.0 ** np.array(self.exponents, dtype=np.float64)
        else:
            check_numbers("gammas", self.gammas, "[0, inf)")
            self.gammas_ = np.array(self.gammas, dtype=np.float64)
        self.n_kernels = len(self.gammas_)
        return self

    def _fit_base_width(self, X: Any, y: Any, weights: Array | None) -> float:
        """Choose the columns' factors, and return the base width of the rows that result."""
        variances, nats = column_moments(X, weights)[1], 0.0
        division = try_division(X, variances, len(self.encoder_.numeric), y, weights)
        if not self.rescale:
            self.cautions = _unit_cautions(division)
        elif division is not None and division.evidence > _EVIDENCE_TO_DIVIDE:
            self.factors_, nats = division.factors, division.description_length
            variances = rescaled(variances[None], division.factors**2)
        base, width_nats = rounded_width(variances.sum())
        self.description_length = nats + width_nats
        return base

    def prepare(self, X: Any) -> Any:
        require_fitted(self, "encoder_")
        X = self.encoder_.transform(X, self._marks_new_levels)
        return X if self.factors_ is None else rescaled(X, self.factors_)


@stored("metric_gaussian")
class MetricGaussian(GaussianBank):
    """Gaussians of given widths after a linear map: a vector of factors, or a matrix."""

    variances_: Array | float = 1.0  # of the columns; format 1 did not keep them

    def __init__(self, gammas: Any, *, root: Array | None = None) -> None:
        self.gammas = gammas
        self.root = root

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        super().fit(X)
        if self.root is not None and self.encoder_.levels:  # each known level has its own width
            self._marks_new_levels = False
            self.uncovered = ("the levels of categorical columns",)
        encoded = super().prepare(X)
        self.variances_ = column_moments(encoded, sample_weight)[1]
        self.origin_ = dense(encoded[:1]).copy()  # keeps the map precise far from 0
        return self

    def prepare(self, X: Any) -> Any:
        X = super().prepare(X)
        if self.root is None:
            return X
        X = dense(X) - self.origin_
        return X * self.root if self.root.ndim == 1 else X @ self.root
