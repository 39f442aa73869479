"""What "auto" means in novelty detection.

The kernel "auto": Gaussians of several widths, on a table's numbers and levels.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from .._data.encoding import OneHotEncoding
from .._data.table import column_moments
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.parameters import check_flag, check_numbers
from ._distances import dense, manhattan
from ._kernel import Kernel, require_fitted
from ._stationary import (
    RadialKernel,
    index_length,
    lattice_index,
    lattice_width,
    rescaled,
    rounded_width,
    try_division,
    unit_cautions,
)

# "auto" divides the columns by their spreads if that gains so many standard errors. Where the gain
# is in doubt, either choice does about as well.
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
            self.cautions = unit_cautions(division)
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


# A column whose spread is this small beside its mean varies by rounding alone.
_ROUNDING = 1e-12


@stored("novelty_bank")
class NoveltyBank(RadialKernel):
    """Three Laplacian kernels, an octave apart, on columns divided by their spreads.

    The widest is ``exp(-sharpness)`` for a typical pair of rows. Under the Manhattan distance no
    single heavy-tailed column decides which rows are neighbours.
    """

    n_kernels = 3

    def __init__(self, sharpness: float = 1.0) -> None:
        self.sharpness = sharpness

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        self.encoder_ = OneHotEncoding(X)
        self.uncovered = ("the levels of categorical columns",) if self.encoder_.levels else ()
        means, variances = column_moments(self.encoder_.transform(X), sample_weight)
        spreads = np.sqrt(variances)
        index = lattice_index(np.where(spreads > _ROUNDING * np.abs(means), spreads, 1))
        self.factors_ = lattice_width(-index)
        to_mean = manhattan(self.prepare(X), (means * self.factors_)[None])[:, 0]
        # For normal columns, two rows are sqrt(2) times as far apart as one is from the mean.
        base, length = rounded_width(np.sqrt(2) * np.average(to_mean, weights=sample_weight))
        self.gammas_ = self.sharpness * base * 2.0 ** np.arange(self.n_kernels)
        self.description_length = length + index_length(index)
        return self

    def prepare(self, X: Any) -> Any:
        require_fitted(self, "factors_")
        X = self.encoder_.transform(X)
        return X.multiply(self.factors_).tocsr() if sparse.issparse(X) else X * self.factors_

    def member_labels(self) -> list[str]:
        return [f"Laplacian, {label}" for label in super().member_labels()]

    def distances(self, A: Any, B: Any) -> Array:
        return manhattan(A, B)
