"""What a fitted model keeps in order to score new rows, once its kernels have prepared them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._persistence import WithoutCaches, stored
from .._utils.arrays import Array, chunks
from .._utils.resources import Resources
from ..kernels._by_column import Sum
from ..kernels._distances import dense
from ..kernels._joined import Joined, PreparedRows
from ..kernels._stack import StackBank
from .cell_predictor import CellExpansions
from .low_rank import evaluate_expansions
from .sums import KernelSums, is_dense


def combined(kernel: Joined, A: PreparedRows, B: PreparedRows, weights: Array) -> Array:
    used, out = np.flatnonzero(weights), np.zeros((len(A), len(B)))
    for some in chunks(len(used), 32):
        out += kernel.combine(A, B, used[some], weights[used[some]])
    return out


class _SupportSums(WithoutCaches):
    """The plan of a predictor's sums is made at its first prediction, and is not pickled."""

    @cached_property
    def _sums(self: Any) -> KernelSums:
        return KernelSums(self.weights, self.coef)


@stored("support_vectors")
@dataclass
class SupportVectors(_SupportSums):
    """f = sum_i coef_i K_theta(x_i, .), in tiles, with the weighted kernels only."""

    kernel: Joined
    support: PreparedRows
    weights: Array  # (n_problems, n_kernels), divided by the scales
    coef: Array
    is_dual = True  # whether each coefficient is its own row's doing, and not a landmark's

    def stand_in(self, part: int, dual_coef: Array) -> tuple[Any, Array]:
        """Rows and coefficients whose sum of exact kernels is, or is near, one part of f."""
        return self.support.part(part), dual_coef

    @property
    def kept_rows(self) -> PreparedRows:
        return self.support

    def sums(self, part: int, data: PreparedRows) -> Iterator[tuple[Any, Sum]]:
        """Sums of exact kernels that add up to one part of f, and the rows that each is for."""
        own = self.kernel.parts_[part]
        weights = self.weights[:, own.positions]
        yield slice(None), Sum(own.kernel, self.support.part(part), weights, self.coef)

    def only(self, kernels: Array) -> "SupportVectors":
        """The part of f that the kernels of a mask make up."""
        return replace(self, weights=self.weights * kernels)

    @cached_property
    def _direct(self) -> dict[int, Callable[[Any], Array]]:
        """The parts whose kernels have their own quick way to their share of f."""
        found = {}
        if (self.weights == self.weights[0]).all() and is_dense(self.coef):
            coef = dense(self.coef)
            for index, part in enumerate(self.kernel.parts_):
                weights = self.weights[0, part.positions]
                if weights.any():
                    found[index] = part.kernel._functions(self.support.part(index), weights, coef)
        return {index: function for index, function in found.items() if function is not None}

    @cached_property
    def _sums(self) -> KernelSums:
        return KernelSums(
            self.weights * ~np.isin(self.kernel.owner_, list(self._direct)), self.coef
        )

    def scores(self, data: PreparedRows, resources: Resources) -> Array:
        def block(weights: Array, rows: Array, columns: slice) -> Array:
            return combined(self.kernel, self.support[rows], data[columns], weights)

        def add_direct(rows: slice) -> None:
            for index, function in self._direct.items():
                out[:, rows] += function(data[rows].part(index))

        out = self._sums.evaluate(block, len(data), resources)
        work = 2 * len(data) * len(self.support) * len(self._direct)
        resources.in_threads(add_direct, chunks(len(data), 1024), work)
        return out.T


@stored("stack_columns")
@dataclass
class StackColumns(_SupportSums):
    """The same sum, read from a precomputed stack."""

    kernel: StackBank
    support: Array
    weights: Array
    coef: Array

    def only(self, kernels: Array) -> "StackColumns":
        return replace(self, weights=self.weights * kernels)

    def scores(self, X: Any, resources: Resources) -> Array:
        parts = chunks(len(X), 2**21 / X[0].size)
        return np.vstack([self._on_block(X[part], resources) for part in parts])

    def _on_block(self, X: Array, resources: Resources) -> Array:
        # This also refuses values that are not finite, in any column.
        first = self.kernel.contract(X, self.weights[0])

        def block(weights: Array, rows: Array, columns: slice) -> Array:
            if np.array_equal(weights, self.weights[0]):
                return first[columns, self.support[rows]].T
            return self.kernel.contract(X[columns, self.support[rows]], weights).T

        return self._sums.evaluate(block, len(X), resources).T


@stored("landmark_expansions")
@dataclass
class LandmarkExpansions:
    """Each kernel's own function, over the landmarks or its exact features."""

    kernel: Joined
    landmarks: PreparedRows
    is_exact: Array
    functions: list[tuple[Array, list[Array]]]  # for each problem: its kernels, their expansions
    is_dual = False

    def stand_in(self, part: int, dual_coef: Array) -> tuple[Any, Array]:
        return self.landmarks.part(part), dual_coef

    @property
    def kept_rows(self) -> PreparedRows:
        return self.landmarks

    def sums(self, part: int, data: PreparedRows) -> Iterator[tuple[Any, Sum]]:
        own = self.kernel.parts_[part]
        by_kernel = [dict(zip(*function, strict=True)) for function in self.functions]
        for position in own.positions:
            vectors = [each[position] for each in by_kernel if position in each]
            if not vectors:
                continue
            coef = np.array([each.get(position, 0 * vectors[0]) for each in by_kernel])
            weights = np.tile(1.0 * (own.positions == position), (len(coef), 1))
            support = self.landmarks.part(part)
            if self.is_exact[position]:  # the coefficients are slopes
                support = sparse.csr_array(sparse.identity(coef.shape[1]))
            yield slice(None), Sum(own.kernel, support, weights, coef)

    def on_prepared(self, data: PreparedRows) -> Array:
        parts = [
            evaluate_expansions(
                self.kernel, self.landmarks, data, used, self.is_exact[used], vectors
            )
            for used, vectors in self.functions
        ]
        return np.column_stack([part.sum(axis=0) for part in parts])

    def only(self, kernels: Array) -> "LandmarkExpansions":
        functions = [
            (used[kernels[used]], list(compress(vectors, kernels[used])))
            for used, vectors in self.functions
        ]
        return replace(self, functions=functions)

    def scores(self, data: PreparedRows, resources: Resources) -> Array:
        blocks = [data[part] for part in chunks(len(data), 8192)]
        return np.vstack(
            resources.in_threads(self.on_prepared, blocks, len(data) * len(self.landmarks))
        )


Predictor = SupportVectors | StackColumns | LandmarkExpansions | CellExpansions


class Expansion(NamedTuple):
    """A predictor, its support's positions among the rows as given, and their coefficients."""

    predictor: Predictor
    support: Array
    coef: Array
