"""Kernels of the form exp(-gamma * distance).

Whether a distance serves the targets better once each column is divided by its spread.

Columns in mixed units need that, or the widest decides every distance. Pixels and word counts share
a unit, and lose by it. So the held-out error of nearest neighbours decides.

Widths taken from the data: the lattice that they are rounded to, and its description length.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.exceptions import NotFittedError

from .._data.containers import ColumnError, as_2d, column_labels, n_rows
from .._data.hashing import row_keys
from .._data.table import as_numeric, column_moments
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.parameters import check_flag, check_number
from ._distances import (
    chi_squared,
    exp_combine,
    exp_products,
    exp_stack,
    manhattan,
    squared_euclidean,
)
from ._kernel import Kernel, require_fitted
from ._table.relevances import check_targets, numeric_targets

STEPS_PER_OCTAVE = 8


def lattice_index(gamma: Any, steps: int = STEPS_PER_OCTAVE) -> Any:
    """The i for which 2**(i / steps) is nearest to gamma."""
    return np.round(steps * np.log2(gamma))


def lattice_width(index: Any, steps: int = STEPS_PER_OCTAVE) -> Any:
    """2**(index / steps), with widths an octave apart in a ratio of exactly 2."""
    octaves, rest = np.divmod(index, steps)
    return np.ldexp(2.0 ** (rest / steps), np.asarray(octaves, dtype=int))


def index_length(index: Any) -> float:
    """The nats that name some integers: exp(-cost) sums to 1 over all of them."""
    size = np.abs(index)
    return float(np.log(1.5 * (size + 1) * (size + 2)).sum())


def rounded_width(typical_distance: float) -> tuple[float, float]:
    """The lattice width nearest to 1 / typical_distance, and its description length in nats."""
    index = lattice_index(1 / typical_distance) if typical_distance > 1e-300 else 0.0
    return float(lattice_width(index)), index_length(index)


# Spreads within this ratio are not worth a comparison, so standardised columns cost nothing.
_LIKE_SPREADS = 3.0
# So many rows are compared, in about two milliseconds. Fewer than the least can show nothing.
_MAX_ROWS, _MIN_ROWS = 256, 16
# A lattice width's index is below 8,200 in size, since it stands for a float. That leaves 1.6e-4
# of the widths' prior unused, and columns that are divided take their share from there.
_DIVISION_NATS = 9.0
# Kernels that keep the given units warn only of a loss that is both clear and large.
_EVIDENCE_TO_WARN, _GAIN_TO_WARN = 3.0, 0.2


class Division(NamedTuple):
    """A division of the leading columns by powers of two, and what it gains."""

    octaves: Array
    gain: float  # the share of the held-out error that it removes
    evidence: float  # that gain, in standard errors

    @property
    def factors(self) -> Array:
        return 2.0**-self.octaves

    @property
    def description_length(self) -> float:
        return _DIVISION_NATS + index_length(self.octaves)


def rescaled(X: Any, factors: Array) -> Any:
    """Return a copy of a dense or CSR matrix, with its leading columns multiplied by factors."""
    factors = np.r_[factors, np.ones(X.shape[1] - len(factors))]
    if not sparse.issparse(X):
        return X * factors
    X = X.copy()
    X.data *= factors[X.indices]
    return X


def try_division(
    X: Any, variances: Array, n_numbers: int, y: Any, weights: Array | None
) -> Division | None:
    """Compare the columns as they are with the first `n_numbers` brought to a spread near 1.

    The other columns indicate levels. The result is None if there is nothing to compare.
    """
    spreads = np.sqrt(variances[:n_numbers])
    sizes = np.r_[spreads[spreads > 0], np.ones(int(n_numbers < X.shape[1]))]
    if y is None or not len(sizes) or not _LIKE_SPREADS * sizes.min() < sizes.max() < np.inf:
        return None
    rows, targets = _some_rows(X, y, np.ones(X.shape[0]) if weights is None else weights)
    if len(targets) < _MIN_ROWS:
        return None
    # The first rounding keeps a spread such as sqrt(2) from falling either way by chance.
    octaves = np.round(np.round(np.log2(np.where(spreads > 0, spreads, 1)), 9))
    errors = _neighbour_errors(rows, targets)
    gains = errors - _neighbour_errors(rescaled(rows, 2.0**-octaves), targets)
    if not gains.sum() > 0:
        return None
    standard_error = gains.std() / np.sqrt(len(gains)) + np.finfo(float).tiny
    return Division(octaves, gains.sum() / errors.sum(), gains.mean() / standard_error)


def unit_cautions(division: Division | None) -> tuple[str, ...]:
    """Return the warning of a kernel that cannot divide the columns, if that costs it much."""
    if division is None or division.evidence < _EVIDENCE_TO_WARN or division.gain < _GAIN_TO_WARN:
        return ()
    return (
        "The features have unequal scales, and the widest decide every distance: on scaled "
        f"columns, nearest neighbours have {division.gain:.0%} less error. Put a StandardScaler on "
        'the numeric columns, or use the kernel "auto" or "table" of MultiKernelSVC or '
        "MultiKernelSVR, which take any units.",
    )


def _some_rows(X: Any, y: Any, weights: Array) -> tuple[Any, Array]:
    """Draw distinct rows by their hashes, and return them with their mean targets."""
    live = np.flatnonzero(weights)
    _, first, inverse = np.unique(row_keys(X)[live], return_index=True, return_inverse=True)
    is_drawn = inverse < _MAX_ROWS
    rows, inverse = live[is_drawn], inverse[is_drawn]
    targets = numeric_targets(check_targets(y, len(weights))[rows], weights[rows])
    sums = np.zeros((inverse.max() + 1, targets.shape[1]))
    np.add.at(sums, inverse, weights[rows, None] * targets)
    return X[live[first[:_MAX_ROWS]]], sums / np.bincount(inverse, weights[rows])[:, None]


def _neighbour_errors(rows: Any, targets: Array) -> Array:
    """Return each row's squared error, when the mean of its sqrt(n) nearest others predicts it."""
    distances = squared_euclidean(rows, rows)
    np.fill_diagonal(distances, np.inf)
    last = int(np.sqrt(len(targets))) - 1
    radii = np.partition(distances, last, axis=1)[:, last]
    is_near = distances <= radii[:, None] * (1 + 1e-9)  # ties all count, whatever their rounding
    predictions = is_near @ targets / is_near.sum(axis=1, keepdims=True)
    return ((targets - predictions) ** 2).sum(axis=1)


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
