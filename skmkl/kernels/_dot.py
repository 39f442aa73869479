"""Kernels that are functions of a dot product."""

from typing import Any

import numpy as np
from scipy import sparse

from .._data.numeric import column_moments
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.parameters import check_flag, check_number
from ._base import Kernel
from ._distances import dense, squared_norms
from ._radial import ScaledKernel


def inverse_lengths(squared_lengths: Array) -> Array:
    """What normalises a kernel. A row of length 0 stays at the origin."""
    return 1 / np.sqrt(np.where(squared_lengths > 0, squared_lengths, np.inf))


def _offset_cautions(X: Any, sample_weight: Array | None) -> tuple[str, ...]:
    means, variances = column_moments(X, sample_weight)
    if not 0 < variances.sum() < 1e-10 * (means @ means):
        return ()
    return (
        "The features are so far from 0, beside their spread, that dot products lose their "
        "differences to rounding. Centre them, for example with StandardScaler.",
    )


@stored("linear")
class Linear(Kernel):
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

    positive_definite = True

    def __init__(self, *, normalize: bool = False) -> None:
        self.normalize = normalize

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        check_flag("normalize", self.normalize)
        self.supremum = 1.0 if self.normalize else np.inf
        self.cautions = _offset_cautions(self.prepare(X), sample_weight)
        return self

    def prepare(self, X: Any) -> Any:
        X = super().prepare(X)
        if not self.normalize:
            return X
        factors = inverse_lengths(squared_norms(X))[:, None]
        return sparse.csr_array(X.multiply(factors)) if sparse.issparse(X) else X * factors

    def evaluate(self, A: Any, B: Any) -> Array:
        return dense(A @ B.T)

    def diagonal(self, A: Any, members: Array) -> Array:
        return squared_norms(A)[None]

    def products(self, A: Any, B: Any, members: Array, coef: Array) -> Array:
        return (B @ (coef[0] @ A))[None]

    def features(self, A: Any) -> Any:
        return A


@stored("polynomial")
class Polynomial(ScaledKernel):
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
        check_number("degree", self.degree, "[0, inf)", integer=True)
        check_number("coef0", self.coef0, "(-inf, inf)")
        super().fit(X, y, sample_weight)
        self.cautions += _offset_cautions(self.prepare(X), sample_weight)
        self.positive_definite = self.coef0 >= 0
        self.non_negative = self.degree % 2 == 0
        self.supremum = 1.0 if self.normalize else np.inf
        return self

    def evaluate(self, A: Any, B: Any) -> Array:
        gamma = self._gamma_for(A)
        base = gamma * dense(A @ B.T) + self.coef0
        if self.normalize:
            base *= inverse_lengths(gamma * squared_norms(A) + self.coef0)[:, None]
            base *= inverse_lengths(gamma * squared_norms(B) + self.coef0)
        values = np.ones_like(base)
        with np.errstate(over="ignore"):  # reported with the kernel's name
            for _ in range(self.degree):  # far faster than pow
                values *= base
        return values
