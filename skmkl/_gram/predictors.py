"""What a fitted model keeps in order to score new rows, once its kernels have prepared them.

What a model with cells keeps in order to score new rows.

Many functions sum_i coef_i K_theta(x_i, .), evaluated so that they share kernel values.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import solve

from .._persistence import WithoutCaches, stored
from .._utils.arrays import Array, chunks, distinct_rows, evenly_spaced
from .._utils.resources import Resources
from ..kernels._bank import Joined, PreparedRows, StackBank, naming_errors
from ..kernels._by_column import Sum
from ..kernels._distances import dense
from ..kernels._kernel import Summary
from .cells import Layout, Multiplier
from .landmarks import evaluate_expansions

_MAX_SPARSE_DENSITY = 0.1
_TILE_VALUES, _SPARSE_TILE_VALUES = 2**15, 2**20

Block = Callable[[Array, Array, slice], Array]
"""Given kernel weights, positions in the support and some columns: those values of the kernel."""


def stacked_coef(functions: list) -> Any:
    """A sparse matrix of the functions' coefficients, with a column for each row of their Gram."""
    ends = np.cumsum([0, *(len(function.rows) for function in functions)])
    parts = np.concatenate([f.coef for f in functions]), np.concatenate([f.rows for f in functions])
    coef = sparse.csr_array((*parts, ends), shape=(len(functions), functions[0].gram.n_rows))
    coef.eliminate_zeros()
    return coef


class _Term(NamedTuple):
    """One combined kernel's share of some functions."""

    functions: Array | slice
    weights: Array
    support: Array
    coef: Any


def is_dense(coef: Any) -> bool:
    return not sparse.issparse(coef) or coef.nnz > _MAX_SPARSE_DENSITY * np.prod(coef.shape)


def _term(functions: Array | slice, weights: Array, coef: Any) -> _Term:
    support = np.unique(coef.indices)
    coef = coef[:, support]
    return _Term(functions, weights, support, coef.toarray() if is_dense(coef) else coef)


class KernelSums:
    """`weights` and `coef` have a row for each function. One-vs-one makes `coef` sparse."""

    def __init__(self, weights: Array, coef: Any) -> None:
        coef, used = sparse.csr_array(coef), np.flatnonzero(weights.any(axis=0))
        self.n_functions = len(weights)
        if (weights == weights[0]).all():
            terms = [_term(slice(None), weights[0], coef)]
        elif len(weights) <= len(used):
            terms = [_term(np.array([k]), row, coef[[k]]) for k, row in enumerate(weights)]
        else:
            terms = []
            for m in used:
                some, alone = np.flatnonzero(weights[:, m]), np.arange(weights.shape[1]) == m
                scaled = sparse.csr_array(coef[some] * weights[some, m, None])
                terms.append(_term(some, alone.astype(float), scaled))
        self.terms = [term for term in terms if len(term.support) and term.weights.any()]

    def evaluate(self, block: Block, n_columns: int, resources: Resources) -> Array:
        """Shape (n_functions, n_columns)."""
        out = np.zeros((self.n_functions, n_columns))

        def fill(part: slice) -> None:
            for term in self.terms:
                self._add(term, block, part, out)

        work = 2 * n_columns * sum(len(term.support) for term in self.terms)
        resources.in_threads(fill, chunks(n_columns, 512), work)
        return out

    @staticmethod
    def _add(term: _Term, block: Block, part: slice, out: Array) -> None:
        functions, weights, support, coef = term
        width = part.stop - part.start
        if sparse.issparse(coef):  # it cannot be cut cheaply, so the tiles are tall and narrow
            for piece in chunks(width, max(_SPARSE_TILE_VALUES / len(support), 32)):
                columns = slice(part.start + piece.start, part.start + piece.stop)
                out[functions, columns] += coef @ block(weights, support, columns)
            return
        for piece in chunks(len(support), max(96, _TILE_VALUES / width, len(coef))):
            out[functions, part] += coef[:, piece] @ block(weights, support[piece], part)


_CHUNK_ROWS = 4096
# The ridge keeps what f has memorised of these rows out of their regression.
_STAND_IN_ROWS, _STAND_IN_RIDGE = 1500, 0.01


@stored("cell_expansions")
@dataclass
class CellExpansions:
    """A new row is compared with the landmarks, and with the training rows of its own cells."""

    kernel: Joined
    support: PreparedRows  # the distinct training points that have cells
    weights: Array  # (n_problems, n_kernels), divided by the scales
    coef: Array
    layouts: dict[int, Layout]  # for each part of the bank that is approximated
    expansions: dict[int, Array]  # and its `Cells.expansions`
    cell_coef: dict[int, Array]  # and the coefficients of the rows that its cells list
    summaries: dict[int, Summary]  # for each part's exact members, if `support` lacks some rows
    # Otherwise they are made at the first prediction, and not pickled. Copies share them.
    _made: dict[int, Summary | None] = field(default_factory=dict)
    is_dual = False

    @classmethod
    def of(cls, source: Multiplier, weights: Array, coef: Array) -> "CellExpansions":
        summaries, pulls = source.summaries(coef)
        coef = coef[:, source.kept]
        layouts = {k: cells.layout for k, cells in source.cells.items()}
        expansions = {k: cells.expansions(coef, pulls.get(k)) for k, cells in source.cells.items()}
        cell_coef = {k: cells.on_first_rows(coef) for k, cells in source.cells.items()}
        return cls(
            source.kernel, source.data, weights, coef, layouts, expansions, cell_coef, summaries
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_made": {}}

    def _summary(self, index: int) -> Summary | None:
        if index in self.summaries:
            return self.summaries[index]
        if index not in self._made:
            sums = self.kernel.parts_[index].kernel._exact_sums(self.support.parts[index])
            self._made[index] = None if sums is None else sums.summary(self.coef)
        return self._made[index]

    def stand_in(self, part: int, dual_coef: Array) -> tuple[Any, Array]:
        """A ridge regression of one part of f on some of the rows."""
        own, some = self.kernel.parts_[part], evenly_spaced(len(self.support), _STAND_IN_ROWS)
        rows, members = self.support[some], np.arange(own.kernel.n_kernels)
        scores = self.only(self.kernel.owner_ == part).scores(rows, Resources())
        weights, coef = self.weights[:, own.positions], np.empty(scores.T.shape)
        firsts, which = distinct_rows(weights)
        for k, row in enumerate(weights[firsts]):
            gram = own.kernel.combine(rows.part(part), rows.part(part), members, row)
            targets = scores[:, which == k] - scores[:, which == k].mean(axis=0)
            gram.flat[:: len(gram) + 1] += _STAND_IN_RIDGE * gram.diagonal().mean() + 1e-300
            coef[which == k] = solve(gram, targets, assume_a="pos").T
        return rows.part(part), coef

    @property
    def kept_rows(self) -> PreparedRows:
        return self.support

    def sums(self, part: int, data: PreparedRows) -> Iterator[tuple[Any, Sum]]:
        own, training = self.kernel.parts_[part], self.support.parts[part]
        weights, layout = self.weights[:, own.positions], self.layouts.get(part)
        members = np.arange(own.kernel.n_kernels)
        is_approximated = np.isin(members, [] if layout is None else layout.members)
        if not is_approximated.all():
            exact = weights * ~is_approximated
            yield slice(None), Sum(own.kernel, training, exact, self.coef, self._summary(part))
        if layout is None:
            return
        weights = weights * is_approximated / len(layout.partitions)
        pieces = (data[piece].part(part) for piece in chunks(len(data), _CHUNK_ROWS))
        points = np.vstack([layout.coordinates(layout.at_landmarks(rows)) for rows in pieces])
        for rows, k, cell in layout.visits(data.part(part), points):
            yield rows, Sum(own.kernel, training[cell], weights, self.cell_coef[part][:, cell])
            for member, coef in zip(layout.members, self.expansions[part][k], strict=True):
                yield rows, Sum(own.kernel, layout.landmarks, weights * (members == member), coef.T)

    def only(self, kernels: Array) -> "CellExpansions":
        return replace(self, weights=self.weights * kernels)

    def scores(self, data: PreparedRows, resources: Resources) -> Array:
        out = np.zeros((len(data), len(self.coef)))
        for index, part in enumerate(self.kernel.parts_):
            if self.weights[:, part.positions].any():
                with naming_errors(part.name):
                    if (summary := self._summary(index)) is not None:
                        out += summary.weighted(self.weights[:, part.positions], data.part(index))
                    if index in self.layouts:
                        out += self._approximated_part(index, data, resources)
        return out

    def _approximated_part(self, index: int, data: PreparedRows, resources: Resources) -> Array:
        layout, training = self.layouts[index], self.support.parts[index]
        weights = self.weights[:, self.kernel.parts_[index].positions[layout.members]].T[:, None]

        def of_chunk(part: slice) -> Array:
            rows = data[part].part(index)
            at_landmarks = layout.at_landmarks(rows)
            points = layout.coordinates(at_landmarks)
            out = np.zeros((len(points), len(self.coef)))
            for own, k, cell in layout.visits(rows, points):
                values = layout.kernel.stack(rows[own], training[cell], layout.members)
                parts = values @ self.cell_coef[index][:, cell].T
                parts += at_landmarks[:, own] @ self.expansions[index][k]
                out[own] += (weights * parts).sum(axis=0)
            return out / len(layout.partitions)

        parts = chunks(len(data), _CHUNK_ROWS)
        return np.vstack(resources.in_threads(of_chunk, parts, 4000 * len(data)))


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

    @property
    def support_rows(self) -> PreparedRows | None:
        return self.predictor.support if isinstance(self.predictor, SupportVectors) else None
