"""A fitted function, f = sum_m f_m, in the coordinates that its Gram provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from .._utils.arrays import Array, distinct_rows, evenly_spaced
from ..kernels._bank import StackBank
from .cells import Multiplier
from .factory import TrainingGram
from .gram import Gram
from .landmarks import FeatureSource
from .predictors import (
    CellExpansions,
    Expansion,
    LandmarkExpansions,
    StackColumns,
    SupportVectors,
    combined,
    stacked_coef,
)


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
    def times(self, factor: float) -> "Function":
        """A multiple of f."""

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

    @staticmethod
    @abstractmethod
    def expand(training: TrainingGram, functions: list, weights: Array, masses: Array) -> Expansion:
        """A predictor of several such functions. `masses` are the given rows' weights."""


@dataclass(frozen=True, eq=False)
class KernelExpansion(Function):
    """f_m = weights[m] K_m coef."""

    squares: Array  # coef' K_m coef
    parts: Array | None  # f_m on `rows`, for the kernels that have weight

    def scores(self, rows: Array) -> Array:
        return self.gram.apply(self.weights, self.rows, self.coef, rows)

    def times(self, factor: float) -> Function:
        parts = None if self.parts is None else factor * self.parts
        return replace(self, coef=factor * self.coef, squares=factor**2 * self.squares, parts=parts)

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

    @staticmethod
    def expand(training: TrainingGram, functions: list, weights: Array, masses: Array) -> Expansion:
        merged, inverse = stacked_coef(functions), training.inverse
        source, live = training.gram.source, np.flatnonzero(masses)
        if isinstance(source, Multiplier):
            # One row stands for each point that has cells, with the coefficients of all its rows.
            points = training.gram.rows
            totals = np.array([np.bincount(points, row, source.n_rows) for row in merged.toarray()])
            found, firsts = np.unique(points[inverse[live]], return_index=True)
            support = np.sort(live[firsts[np.isin(found, source.kept)]])
            coef = totals[:, points[inverse[support]]]
            return Expansion(CellExpansions.of(source, weights, totals), support, coef)
        # A merged row's coefficient goes back to its copies, in proportion to their weights.
        support = live[np.isin(inverse[live], merged.indices)]
        origins = inverse[support]
        coef = merged[:, origins].toarray()
        coef *= masses[support] / np.bincount(inverse, masses)[origins]
        kernel = training.kernel
        if isinstance(kernel, StackBank):
            return Expansion(StackColumns(kernel, support, weights, coef), support, coef)
        parts = np.unique(kernel.owner_[weights.any(axis=0)]).tolist()
        rows = training.prepared[support].detached(parts)
        return Expansion(SupportVectors(kernel, rows, weights, coef), support, coef)


@dataclass(frozen=True, eq=False)
class FeatureExpansion(Function):
    """f_m = Phi_m w_m."""

    source: FeatureSource
    w: Array

    @property
    def vectors(self) -> list[Array]:
        return self.source.split(self.gram.kernels, self.w) if self.gram.n_kernels else []

    def scores(self, rows: Array) -> Array:
        return self.source.forward(self.gram.kernels, self.gram.rows[rows], self.w).sum(axis=0)

    def times(self, factor: float) -> Function:
        return replace(self, coef=factor * self.coef, w=factor * self.w)

    def norms(self) -> Array:
        return np.array([np.linalg.norm(vector) for vector in self.vectors])

    def parts_without_own_terms(
        self, shares: Array, row_means: Array | None
    ) -> tuple[Array, Array]:
        gram, vectors = self.gram.take(self.rows), self.vectors
        some = evenly_spaced(gram.n_rows, gram.max_pairwise_rows)
        shares, parts = shares[some] / shares[some].sum(), []
        for m in np.flatnonzero(self.weights):
            features = self.source.features(gram.kernels[[m]], gram.rows[some])
            own = ((features - shares @ features) ** 2).sum(axis=1)
            own *= self.weights[m] * gram.factors[m]
            parts.append(features @ vectors[m] - own * self.coef[some])
        return np.array(parts), some

    @staticmethod
    def expand(training: TrainingGram, functions: list, weights: Array, masses: Array) -> Expansion:
        """The coefficients are those of K_theta that match the scores on the landmarks."""
        features, expansions = functions[0].source.map, []
        for function in functions:
            used, vectors = np.flatnonzero(function.weights), function.vectors
            parts = [features.expansion(function.gram.kernels[k], vectors[k]) for k in used]
            expansions.append((function.gram.kernels[used], parts))
        landmarks = features.landmarks
        predictor = LandmarkExpansions(features.kernel, landmarks, features.is_exact, expansions)
        scores, coef = predictor.on_prepared(landmarks), np.zeros((len(weights), len(landmarks)))
        firsts, which = distinct_rows(weights)
        for k, row in enumerate(weights[firsts]):
            inner = combined(features.kernel, landmarks, landmarks, row)
            inverse = np.linalg.pinv(inner, 1e-13, hermitian=True)
            coef[which == k] = (inverse @ scores[:, which == k]).T
        return Expansion(predictor, functions[0].source.landmarks, coef)
