"""What "auto" means in novelty detection."""

from typing import Any

import numpy as np
from scipy import sparse

from .._data.numeric import column_moments
from .._persistence import stored
from .._utils.arrays import Array
from ._base import Kernel, require_fitted
from ._distances import manhattan
from ._encoding import OneHotEncoding
from ._radial import RadialKernel
from ._widths import index_length, lattice_index, lattice_width, rounded_width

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
