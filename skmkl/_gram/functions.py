"""A fitted function, f = sum_m f_m, in the coordinates that its Gram provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from .._utils.arrays import Array, spread
from .gram import Gram
from .low_rank import FeatureSource


@dataclass(frozen=True, eq=False)
class Function(ABC):
    """One problem's f, without its intercept. `coef` are the dual coefficients of `rows`."""

    gram: Gram
    weights: Array
    rows: Array
    coef: Array

    @abstractmethod
    def scores(self, rows: Array) -> Array:
        """f on some of the Gram's rows."""

    @abstractmethod
    def norms(self) -> Array:
        """|f_m| in the space of each kernel, before the Gram's factors."""

    @abstractmethod
    def parts_without_own_terms(
        self, shares: Array, row_means: Array | None
    ) -> tuple[Array, Array]:
        """f_m for the kernels that have weight, on some of `rows`; and those rows' positions.

        A row's own term is a_i times its squared distance from the mean feature, which `shares`
        weigh. Uncentred, it would charge a wide kernel for a constant that the coefficients' sum
        cancels. `row_means` are K_m @ shares, if the caller has them.
        """


@dataclass(frozen=True, eq=False)
class KernelExpansion(Function):
    """f_m = weights[m] K_m coef."""

    squares: Array  # coef' K_m coef
    parts: Array | None  # f_m on `rows`, for the kernels that have weight

    def scores(self, rows: Array) -> Array:
        return self.gram.apply(self.weights, self.rows, self.coef, rows)

    def norms(self) -> Array:
        return np.abs(self.weights) * np.sqrt(np.maximum(self.squares, 0) * self.gram.factors)

    def parts_without_own_terms(
        self, shares: Array, row_means: Array | None
    ) -> tuple[Array, Array]:
        used = np.flatnonzero(self.weights)
        gram = self.gram.select(used).take(self.rows)
        means = gram.products(shares) if row_means is None else row_means[used]
        own = gram.diagonals - 2 * means + (means @ shares)[:, None]
        assert self.parts is not None
        return self.parts - self.weights[used, None] * own * self.coef, np.arange(gram.n_rows)


@dataclass(frozen=True, eq=False)
class FeatureExpansion(Function):
    """f_m = Phi_m w_m."""

    w: Array

    @property
    def source(self) -> FeatureSource:
        assert isinstance(self.gram.source, FeatureSource)
        return self.gram.source

    @property
    def vectors(self) -> list[Array]:
        return self.source.split(self.gram.kernels, self.w) if self.gram.n_kernels else []

    def scores(self, rows: Array) -> Array:
        return self.source.forward(self.gram.kernels, self.gram.rows[rows], self.w).sum(axis=0)

    def norms(self) -> Array:
        return np.array([np.linalg.norm(vector) for vector in self.vectors])

    def parts_without_own_terms(
        self, shares: Array, row_means: Array | None
    ) -> tuple[Array, Array]:
        gram, vectors = self.gram.take(self.rows), self.vectors
        some = spread(gram.n_rows, gram.max_pairwise_rows)
        shares, parts = shares[some] / shares[some].sum(), []
        for m in np.flatnonzero(self.weights):
            features = self.source.features(gram.kernels[[m]], gram.rows[some])
            own = ((features - shares @ features) ** 2).sum(axis=1)
            own *= self.weights[m] * gram.factors[m]
            parts.append(features @ vectors[m] - own * self.coef[some])
        return np.array(parts), some
