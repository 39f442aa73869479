"""Kernels on rows of numbers: functions of a dot product, and functions of a distance.

`Linear` and `Polynomial` come first. The others are a `RadialKernel`, ``exp(-gamma * distance)``
for one or several gammas that share the distances: the single kernels `RBF`, `Laplacian` and
`Chi2`, and the banks that the estimators use by default, which also encode columns of levels.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import NotFittedError

from .._data.containers import ColumnError, Matrix, as_2d, n_rows
from .._data.levels import OneHotEncoding
from .._data.table import Table, column_moments
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.parameters import check_flag, check_number, check_numbers
from ._distances import (
    chi_squared,
    dense,
    exp_combine,
    exp_products,
    exp_stack,
    inverse_lengths,
    manhattan,
    squared_euclidean,
    squared_norms,
)
from ._kernel import FeatureKernel, Kernel, require_fitted
from ._widths import (
    compare_units,
    index_length,
    lattice_index,
    lattice_width,
    rescaled,
    rounded_width,
)


@stored("linear")
class Linear(FeatureKernel):
    """The dot product, ``x @ z``.

    Parameters
    ----------
    normalize : bool, default=False
        Whether to divide by the rows' lengths, which gives a unit diagonal.

    Examples
    --------
    >>> from skmkl.kernels import Linear
    >>> Linear(normalize=True)([[3.0, 4.0]], [[1.0, 0.0]]).round(2)
    array([[0.6]])
    """

    def __init__(self, *, normalize: bool = False) -> None:
        self.normalize = normalize

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        """Check the parameter, and note a warning if the rows are too far from the origin."""
        check_flag("normalize", self.normalize)
        self.supremum = 1.0 if self.normalize else np.inf
        self.cautions = _offset_cautions(self.prepare(X), sample_weight)
        return self

    def prepare(self, X: Any) -> Matrix:
        """Return the rows as floats, of unit length with `normalize`."""
        X = super().prepare(X)
        if not self.normalize:
            return X
        factors = inverse_lengths(squared_norms(X))[:, None]
        return sparse.csr_array(X.multiply(factors)) if sparse.issparse(X) else X * factors


def _offset_cautions(X: Matrix, weights: Array | None) -> tuple[str, ...]:
    """Return a warning if the rows lie so far from the origin that dot products are imprecise."""
    means, variances = column_moments(X, weights)
    if not 0 < variances.sum() < 1e-10 * (means @ means):
        return ()
    return (
        "The features are so far from 0, compared with their variation, that dot products lose "
        "their differences to rounding. Centre them, for example with StandardScaler.",
    )


class _GammaKernel(Kernel[Matrix]):
    """Base class of single kernels with a `gamma` as in scikit-learn's SVC.

    A subclass stores `gamma` in its `__init__`, and implements `evaluate(A, B)`, which gets the
    number by ``(gamma,) = self._gammas(A)``. A and B may be sparse; `squared_euclidean` takes both
    forms. Only gamma="scale" needs a fit, and `_typical_size` says what it means.
    """

    gamma: float | str | None
    normalize: bool = False  # only some subclasses have this parameter
    gamma_: float

    def _typical_size(self, means: Array, variances: Array) -> float:
        """Return 1 / gamma for gamma="scale", from each column's mean and variance.

        By default it is scikit-learn's ``n_features * X.var()``, where the variance of all the
        cells is that within the columns plus that between their means.
        """
        return variances.sum() + len(means) * means.var()

    def _check_parameters(self) -> None:
        check_number("gamma", self.gamma, "[0, inf)", also=("scale", "auto", None))
        check_flag("normalize", self.normalize)

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        """Set `gamma_`. For "scale", also note a warning if the columns' units are too unequal."""
        self._check_parameters()
        if self.gamma == "scale":
            X = Table.of(X).finite_floats()
            means, variances = column_moments(X, sample_weight)
            size = self._typical_size(means, variances)
            self.gamma_, self.description_length = rounded_width(size)
            self.cautions = compare_units(X, variances, y, sample_weight).cautions
        else:
            self.gamma_ = self._fixed_gamma(as_2d(X))
            self.description_length = 0.0
            self.cautions = ()
        return self

    def _fixed_gamma(self, X: Any) -> float:
        """Return `gamma` as a number: 1 / n_columns for "auto" or None. "scale" needs a fit."""
        self._check_parameters()
        if self.gamma == "scale":
            raise NotFittedError('gamma="scale" depends on the data. Call fit, or give a number.')
        return 1 / X.shape[1] if self.gamma is None or self.gamma == "auto" else float(self.gamma)

    def _gammas(self, A: Any) -> Array:
        """Return the kernel's gamma in an array of length 1, as a bank would.

        An unfitted kernel works too, unless gamma is "scale". The rows A give the number of
        columns.
        """
        return np.array([self.gamma_ if hasattr(self, "gamma_") else self._fixed_gamma(A)])


@stored("polynomial")
class Polynomial(_GammaKernel):
    """The polynomial kernel, ``(gamma * x @ z + coef0)**degree``.

    Parameters
    ----------
    degree : int, default=3
        The degree.
    gamma : float, "scale" or "auto", default="scale"
        As in :class:`RBF`.
    coef0 : float, default=1.0
        The constant term. A negative one can make the kernel indefinite.
    normalize : bool, default=False
        Whether to divide by ``sqrt(k(x, x) * k(z, z))``, which gives a unit diagonal.
    """

    def __init__(
        self,
        degree: int = 3,
        *,
        gamma: float | str | None = "scale",
        coef0: float = 1.0,
        normalize: bool = False,
    ) -> None:
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.normalize = normalize

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        """Set `gamma_`, and declare what the degree and `coef0` guarantee of the kernel."""
        check_number("degree", self.degree, "[0, inf)", integer=True)
        check_number("coef0", self.coef0, "(-inf, inf)")
        super().fit(X, y, sample_weight)
        self.cautions += _offset_cautions(self.prepare(X), sample_weight)
        self.positive_definite = self.coef0 >= 0
        self.non_negative = self.degree % 2 == 0
        self.supremum = 1.0 if self.normalize else np.inf
        return self

    def evaluate(self, A: Matrix, B: Matrix) -> Array:
        """Return the kernel's values. Normalising comes before the power, which might overflow."""
        (gamma,) = self._gammas(A)
        base = gamma * dense(A @ B.T) + self.coef0
        if self.normalize:
            base *= inverse_lengths(gamma * squared_norms(A) + self.coef0)[:, None]
            base *= inverse_lengths(gamma * squared_norms(B) + self.coef0)
        values = np.ones_like(base)
        with np.errstate(over="ignore"):  # an overflow is reported later, with the kernel's name
            for _ in range(self.degree):  # this is far faster than a power
                values *= base
        return values


class RadialKernel(Kernel[Matrix]):
    """Base class of ``exp(-gamma * distance)``, with one member for each of `gammas_`.

    A subclass may change `distances`, but not the exponential: the methods here compute that
    directly, and never call `evaluate`. For another function of a distance, subclass
    `_GammaKernel`.
    """

    supremum, non_negative, positive_definite = 1.0, True, True
    gammas_: Array

    def distances(self, A: Matrix, B: Matrix) -> Array:
        """Return the distances between two sets of rows: by default, the squared Euclidean."""
        return squared_euclidean(A, B)

    def _gammas(self, A: Any) -> Array:
        """Return the members' gammas. Only an unfitted single kernel needs the rows A for that."""
        require_fitted(self, "gammas_")
        return self.gammas_

    def evaluate(self, A: Matrix, B: Matrix) -> Array:
        return self.stack(A, B, np.arange(1))[0]

    def stack(self, A: Matrix, B: Matrix, members: Array) -> Array:
        return exp_stack(self.distances(A, B), self._gammas(A)[members])

    def diagonal(self, A: Matrix, members: Array) -> Array:
        return np.broadcast_to(1.0, (len(members), n_rows(A)))

    def combine(self, A: Matrix, B: Matrix, members: Array, weights: Array) -> Array:
        return exp_combine(self.distances(A, B), self._gammas(A)[members], weights)

    def products(self, A: Matrix, B: Matrix, members: Array, coef: Array) -> Array:
        return exp_products(self.distances(A, B), self._gammas(A)[members], coef)

    def member_labels(self) -> list[str]:
        return [f"gamma={gamma:.3g}" for gamma in self._gammas(None)]

    def families(self) -> list[Array]:
        """List the members as one group, since they differ only in width."""
        return [np.arange(self.n_kernels)] if self.n_kernels > 1 else []


class _OneWidth(_GammaKernel, RadialKernel):
    """Base class of single kernels ``exp(-gamma * distance)``.

    A subclass gives `distances` and `_typical_size`. Overriding `evaluate` has no effect, so a
    kernel of any other form subclasses `_GammaKernel` instead.
    """

    def __init__(self, gamma: float | str | None = "scale", *, normalize: bool = False) -> None:
        self.gamma = gamma
        self.normalize = normalize


@stored("rbf")
class RBF(_OneWidth):
    """The Gaussian kernel, ``exp(-gamma * |x - z|**2)``.

    Parameters
    ----------
    gamma : float, "scale" or "auto", default="scale"
        "scale" is ``1 / (n_features * X.var())``, rounded to a power of ``2**(1/8)`` so that
        the bounds can cover it. "auto" and None are ``1 / n_features``.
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
        """Return 1 / gamma for "scale": about the mean Manhattan distance between two rows."""
        return np.sqrt(variances).sum()

    def distances(self, A: Matrix, B: Matrix) -> Array:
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
        """Return 1 / gamma for "scale": the mean total of a histogram."""
        return means.sum()

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        # Without y the units are not compared: this distance is made for bins of unequal size.
        return super().fit(X, None, sample_weight)

    def prepare(self, X: Any) -> Matrix:
        """Return the rows as floats, and refuse the columns that have negative values."""
        values = super().prepare(X)
        if values.min() < 0:
            labels = Table.of(X).labels or range(values.shape[1])
            negative = [labels[j] for j in np.unique((values < 0).nonzero()[1])]
            problem = "have negative values. Chi2 needs non-negative counts or frequencies."
            raise ColumnError(negative, problem)
        return values

    def distances(self, A: Matrix, B: Matrix) -> Array:
        return chi_squared(A, B)


@stored("gaussians")
class Gaussians(RadialKernel):
    """Gaussians of given widths. A fit merges `RBF` entries on the same columns into this bank."""

    def __init__(self, gammas: Sequence[float] | Array) -> None:
        self.gammas = gammas

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        self.gammas_ = np.array(self.gammas, dtype=np.float64)
        self.n_kernels = len(self.gammas_)
        return self


# "auto" divides the columns by their standard deviations if that gains so many standard errors. On
# 11 real tables the mean error rate is 0.132, against 0.186 without any division. Always dividing
# gives 0.135, and raises the error on the pixels of digits from 0.05 to 0.07.
_EVIDENCE_TO_DIVIDE = 1.0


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
        deviation. That is done if those differ widely, and it lowers the held-out error of nearest
        neighbours on the targets. The bounds cover that. Unused when `gammas` is given.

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

    encoder_: OneHotEncoding
    factors_: Array | None
    # Whether a new level gets an indicator too. Then no value depends on which levels fit saw.
    _marks_new_levels: bool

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
        """Learn the columns' encoding and, unless `gammas` is given, their units and the widths."""
        self.encoder_ = OneHotEncoding(X)
        self._marks_new_levels = True
        self.factors_ = None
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

    def _fit_base_width(self, X: Matrix, y: Any, weights: Array | None) -> float:
        """Decide whether to rescale the encoded X's numeric columns, and return the base gamma.

        With `rescale`, each is divided by a power of two near its standard deviation, if that
        clearly lowers the error of nearest neighbours on y. The gamma is 1 over the total variance
        afterwards, rounded to a power of 2^(1/8). This sets `factors_`, and the bounds' penalty for
        both choices.
        """
        variances = column_moments(X, weights)[1]
        division = compare_units(X, variances[: len(self.encoder_.numeric)], y, weights)
        if not self.rescale:
            self.cautions = division.cautions
        elif division.evidence > _EVIDENCE_TO_DIVIDE:
            self.factors_ = 2.0**-division.octaves
            variances[: len(self.factors_)] *= self.factors_**2
        base, self.description_length = rounded_width(variances.sum())
        if self.factors_ is not None:
            self.description_length += division.description_length
        return base

    def prepare(self, X: Any) -> Matrix:
        """Return the numeric columns, rescaled if `fit` chose so, then the levels' indicators."""
        require_fitted(self, "encoder_")
        X = self.encoder_.transform(X, self._marks_new_levels)
        return X if self.factors_ is None else rescaled(X, self.factors_)


@stored("metric_gaussian")
class MetricGaussian(GaussianBank):
    """Gaussians of given widths after a linear map, which `GaussianWidthSVC` has learned.

    The map, `root`, is the square root of the metric: a factor for each encoded column, or a matrix
    that multiplies the rows on the right. None leaves the rows as they are.
    """

    variances_: Array  # of the encoded columns
    origin_: Array  # a row that is subtracted first, which keeps the map precise far from 0

    def __init__(self, gammas: Any, *, root: Array | None = None) -> None:
        self.gammas = gammas
        self.root = root

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        """Learn the columns' encoding, their variances and an origin. The map itself is given."""
        super().fit(X)
        # The map has an entry for each known level, and none for a new one. So the kernel depends
        # on which levels the training rows had, which no penalty in the bounds covers.
        if self.root is not None and self.encoder_.levels:
            self._marks_new_levels = False
            self.uncovered = ("the levels of categorical columns",)
        encoded = super().prepare(X)
        self.variances_ = column_moments(encoded, sample_weight)[1]
        self.origin_ = dense(encoded[:1]).copy()
        return self

    def prepare(self, X: Any) -> Matrix:
        """Encode the rows, and multiply them by `root`, the metric's square root, if it is given.

        One training row, `origin_`, is subtracted first. That changes no distance, and keeps
        precision.
        """
        X = super().prepare(X)
        if self.root is None:
            return X
        X = dense(X) - self.origin_
        return X * self.root if self.root.ndim == 1 else X @ self.root


# A column whose standard deviation is this small beside its mean varies by rounding alone.
_ROUNDING = 1e-12


@stored("novelty_bank")
class NoveltyBank(RadialKernel):
    """What "auto" means in novelty detection: three Laplacian kernels, an octave apart.

    Each column is divided by its standard deviation. The widest kernel is ``exp(-sharpness)`` for a
    typical pair of rows. Under the Manhattan distance no single heavy-tailed column decides which
    rows are neighbours.
    """

    n_kernels = 3
    encoder_: OneHotEncoding
    factors_: Array  # what each encoded column is multiplied by

    def __init__(self, sharpness: float = 1.0) -> None:
        self.sharpness = sharpness

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        """Learn each column's scale, and the gammas from the typical distance between scaled rows.

        Both are rounded to powers of 2^(1/8), so that the bounds can cover their choice.
        """
        self.encoder_ = OneHotEncoding(X)
        self.uncovered = ("the levels of categorical columns",) if self.encoder_.levels else ()
        means, variances = column_moments(self.encoder_.transform(X), sample_weight)
        deviations = np.sqrt(variances)
        index = lattice_index(np.where(deviations > _ROUNDING * np.abs(means), deviations, 1))
        self.factors_ = lattice_width(-index)
        to_mean = manhattan(self.prepare(X), (means * self.factors_)[None])[:, 0]
        # For normal columns, two rows are sqrt(2) times as far apart as one is from the mean.
        base, length = rounded_width(np.sqrt(2) * np.average(to_mean, weights=sample_weight))
        self.gammas_ = self.sharpness * base * 2.0 ** np.arange(self.n_kernels)
        self.description_length = length + index_length(index)
        return self

    def prepare(self, X: Any) -> Matrix:
        """Encode the rows, and divide each column by its rounded standard deviation."""
        require_fitted(self, "factors_")
        return rescaled(self.encoder_.transform(X), self.factors_)

    def member_labels(self) -> list[str]:
        return [f"Laplacian, {label}" for label in super().member_labels()]

    def distances(self, A: Matrix, B: Matrix) -> Array:
        return manhattan(A, B)
