"""The fitted function: what a model keeps in order to score new rows.

A `Predictor` is a list of terms that add up to each problem's f, without its intercept. It reads
rows that the bank of kernels has prepared.

- `SupportTerm` is a sum over the support vectors, and is the whole of an exact fit. `StackTerm` is
  the same for precomputed kernels. Both share kernel values between problems, with `SharedSums`.
- `LandmarkTerm` has the approximated members of one part of the bank.
- `ExactSumTerm` has those members of one part that need no approximation, such as a linear kernel.
- `CellTerm`, in `cells.py`, has members that are approximated by landmarks and cells.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Literal

import numpy as np
from scipy import sparse

from .._data.containers import Matrix
from .._persistence import WithoutCaches, stored
from .._utils.arrays import Array, chunks
from .._utils.threads import in_threads
from ..kernels._bank import Joined, Part, PreparedRows, StackBank, naming_errors
from ..kernels._kernel import ExactSums
from .by_column import Expansion, Splitter, exact_sums
from .sources import KernelRows, kernel_products


@stored("predictor")
@dataclass(frozen=True, eq=False)
class Predictor:
    """The functions of `n_problems` problems, as a sum of terms.

    `rows` are the training rows that the terms keep, and `basis` says what they are: the support
    vectors, the landmarks, or the distinct points that have cells. Precomputed kernels keep none.
    """

    terms: list["Term"]
    n_problems: int
    rows: PreparedRows
    basis: Literal["support", "landmarks", "cells"]

    def scores(self, rows: KernelRows) -> Array:
        """Return the values on rows that the bank has prepared, with shape (n_rows, n_problems)."""
        if not self.terms:
            return np.zeros((len(rows), self.n_problems))
        return reduce(np.add, (term.scores(rows) for term in self.terms))

    def of_problems(self, problems: Array) -> "Predictor":
        """Return the predictor of only the problems at these positions."""
        terms = [term.of_problems(problems) for term in self.terms]
        return replace(self, terms=terms, n_problems=len(problems))

    def only(self, kernels: Array) -> "Predictor":
        """Return the predictor in which kernels outside the boolean mask `kernels` have weight 0.

        With the mask of a view's kernels, its scores give that view's contributions.
        """
        terms = []
        for term in self.terms:
            weights = term.weights * kernels[term.positions]
            if weights.any():  # A term that is kept whole also keeps what it has cached.
                is_whole = np.array_equal(weights, term.weights)
                terms.append(term if is_whole else replace(term, weights=weights))
        return replace(self, terms=terms)


@dataclass(frozen=True, eq=False)
class Term(WithoutCaches, ABC):
    """One summand of each problem's function. It is linear in the kernel `weights`.

    `weights` has a row for each problem, and a column for each kernel at `positions` in the bank. A
    zero there removes that kernel from the function.
    """

    weights: Array

    @property
    def positions(self) -> Array | slice:
        """The positions in the bank of the kernels that `weights` has columns for."""
        return slice(None)

    @abstractmethod
    def scores(self, rows: KernelRows) -> Array:
        """Return the values on rows that the bank has prepared, with shape (n_rows, n_problems)."""

    def of_problems(self, problems: Array) -> "Term":
        """Return the term of only the problems at these positions. Every kind has a `coef`."""
        return replace(self, **{name: vars(self)[name][problems] for name in ("weights", "coef")})

    def by_column(self, index: int, splitter: Splitter) -> Array:
        """Return each column's contribution to the term, as (n_rows, n_columns, n_problems).

        Only the kernels of the bank's part at `index` count, and at least one of them must have
        weight in this term. The `splitter` has the rows to explain and the background rows, as that
        part prepares them. Contributions are measured from the mean over the background.
        """
        raise NotImplementedError


@stored("support_term")
@dataclass(frozen=True, eq=False)
class SupportTerm(Term):
    """For each problem p, the function sum_i coef[p, i] sum_m weights[p, m] K_m(support[i], .)."""

    bank: Joined
    support: PreparedRows
    coef: Array

    @cached_property
    def _shortcuts(self) -> dict[int, Callable[[KernelRows], Array]]:
        """Quick scoring functions, for the bank's parts that need no blocks of kernel values.

        A linear kernel, for example, needs only its slopes. The dict maps a part's index to a
        function from its prepared rows to its summand of the scores, of shape (n_problems, n_rows).
        It is empty unless all the problems have the same kernel weights.
        """
        shortcuts = {}
        if (self.weights == self.weights[0]).all():
            for index, part in enumerate(self.bank.parts_):
                weights = self.weights[0, part.positions]
                if weights.any():
                    support = self.support.part(index)
                    shortcuts[index] = part.kernel._functions(support, weights, self.coef)
        return {index: function for index, function in shortcuts.items() if function is not None}

    @cached_property
    def _sums(self) -> "SharedSums":
        """The sums over the support vectors, for the parts that `_shortcuts` does not score."""
        has_shortcut = np.isin(self.bank.owner_, list(self._shortcuts))
        return SharedSums(self.weights * ~has_shortcut, self.coef)

    def scores(self, rows: PreparedRows) -> Array:
        """Return the values on prepared rows, with shape (n_rows, n_problems).

        Parts of the bank that have a quick scoring function, in `_shortcuts`, use it. The others
        are summed from blocks of kernel values between the support vectors and the rows.
        """

        def block(weights: Array, support: Array, columns: slice) -> Array:
            return combined(self.bank, self.support[support], rows[columns], weights)

        def add_shortcuts(chunk: slice) -> None:
            for index, function in self._shortcuts.items():
                out[:, chunk] += function(rows[chunk].part(index))

        out = self._sums.evaluate(block, len(rows))
        work = 2 * len(rows) * len(self.support) * len(self._shortcuts)
        in_threads(add_shortcuts, chunks(len(rows), 1024), work)
        return out.T

    def by_column(self, index: int, splitter: Splitter) -> Array:
        """Split the summand of the bank's part at `index` among the columns that it reads."""
        whole = Expansion(self.bank, self.support, self.weights, self.coef)
        return splitter.expansion(whole.of_part(index, self.bank.parts_[index]))


@stored("stack_term")
@dataclass(frozen=True, eq=False)
class StackTerm(Term):
    """The functions sum_i coef[p, i] sum_m weights[p, m] K_m(support[i], .), with K precomputed.

    New rows come as a stack of shape (new rows, training rows, kernels), and `support` has
    positions on its second axis.
    """

    bank: StackBank
    support: Array
    coef: Array

    @cached_property
    def _sums(self) -> "SharedSums":
        """The sums over the support vectors, arranged at the first prediction."""
        return SharedSums(self.weights, self.coef)

    def scores(self, rows: Array) -> Array:
        """Score a precomputed stack (new rows, training rows, kernels), a few rows at a time."""
        pieces = chunks(len(rows), 2**21 / rows[0].size)
        return np.vstack([self._on_stack(rows[piece]) for piece in pieces])

    def _on_stack(self, stack: Array) -> Array:
        """Return the scores of a few new rows, with shape (n_rows, n_problems).

        `stack` has their precomputed kernel values, with shape (new rows, training rows, kernels).
        """
        # This is the first problem's combined kernel, which the others usually share. Computing it
        # on all the training rows also refuses any value that is not finite.
        first = self.bank.contract(stack, self.weights[0])

        def block(weights: Array, support: Array, columns: slice) -> Array:
            if np.array_equal(weights, self.weights[0]):
                return first[columns, self.support[support]].T
            return self.bank.contract(stack[columns, self.support[support]], weights).T

        return self._sums.evaluate(block, len(stack)).T


@dataclass(frozen=True, eq=False)
class PartTerm(Term):
    """A term of some members of one `part`, which is at `index` in the bank.

    `weights` has a column for each of the part's members, with zeros for those in other terms.
    """

    part: Part
    index: int

    @property
    def positions(self) -> Array:
        return self.part.positions

    @abstractmethod
    def evaluate(self, rows: KernelRows) -> Array:
        """Return the values, as (n_rows, n_problems), on a few rows that the part has prepared."""

    def scores(self, rows: PreparedRows) -> Array:
        """Return the values on rows that the bank has prepared, by `evaluate` on chunks of them."""

        def of_chunk(chunk: slice) -> Array:
            return self.evaluate(rows[chunk].part(self.index))

        with naming_errors(self.part.name):
            # A chunk holds a value for each problem, member and row, which limits its rows.
            pieces = chunks(len(rows), min(max(2**22 / self.weights.size, 256), 4096))
            return np.vstack(in_threads(of_chunk, pieces, 1000 * len(rows)))


@stored("landmark_term")
@dataclass(frozen=True, eq=False)
class LandmarkTerm(PartTerm):
    """The functions sum_m weights[p, m] coef[p, m] @ K_m(landmarks, .), one for each problem p.

    The sum is over some `members` of one part. Unlike in an exact fit, each member has its own
    coefficients, so `coef` has shape (n_problems, len(members), n_landmarks).
    """

    members: Array
    landmarks: KernelRows
    coef: Array

    def evaluate(self, rows: KernelRows) -> Array:
        """Return sum_m weights[p, m] coef[p, m] @ K_m(landmarks, rows), as (rows, problems)."""
        is_used = self.weights[:, self.members].any(axis=0)
        members, coef = self.members[is_used], self.coef[:, is_used]
        values = kernel_products(self.part.kernel, members, self.landmarks, coef, rows)
        return np.einsum("pm,pmi->ip", self.weights[:, members], values)

    def by_column(self, index: int, splitter: Splitter) -> Array:
        """Split the term among its part's columns, one member at a time, and add the splits up."""
        kernel, out = self.part.kernel, splitter.zeros(len(self.coef))
        for k, member in enumerate(self.members):
            # An `Expansion` has one `coef` for all its members, so each member needs its own.
            weights = self.weights * (np.arange(kernel.n_kernels) == member)
            out += splitter.expansion(Expansion(kernel, self.landmarks, weights, self.coef[:, k]))
        return out


@stored("exact_sum_term")
@dataclass(frozen=True, eq=False)
class ExactSumTerm(PartTerm):
    """The members of a part that need no approximation, such as a linear kernel.

    Their sums over the training rows reduce to a vector of fixed length, such as a linear
    function's slopes. `ExactSums` computes that vector, which it calls the statistics, and predicts
    from it.

    The term is stored in one of two forms. If the model keeps all the training rows anyway,
    `rows_or_sums` has those rows, and `coef` their dual coefficients. The statistics could take
    three times as much memory, so they are computed only at the first prediction. Otherwise
    `rows_or_sums` is the `ExactSums`, and `coef` has the statistics.
    """

    rows_or_sums: ExactSums | KernelRows
    coef: Array

    @cached_property
    def _summary(self) -> tuple[ExactSums, Array]:
        """The `ExactSums` that scores new rows, and its coefficients, such as a linear model's.

        Those coefficients, the statistics, have a row for each problem. If the term stores training
        rows and dual coefficients in their place, they are computed here, once.
        """
        if isinstance(self.rows_or_sums, ExactSums):
            return self.rows_or_sums, self.coef
        sums = exact_sums(self.part.kernel, self.rows_or_sums)
        return sums.compact(), sums.statistics(self.coef)

    @cached_property
    def _function(self) -> Callable[[KernelRows], Array]:
        """The map from prepared rows to the members' values, as (n_problems, members, n_rows)."""
        sums, statistics = self._summary
        return sums.function(statistics)

    def evaluate(self, rows: KernelRows) -> Array:
        weights = self.weights[:, self._summary[0].members]
        return np.einsum("pm,pmi->ip", weights, self._function(rows))

    def by_column(self, index: int, splitter: Splitter) -> Array:
        return splitter.exact_sums(self.part.kernel, *self._summary, self.weights)


def combined(bank: Joined, A: PreparedRows, B: PreparedRows, weights: Array) -> Array:
    """Return sum_m weights[m] K_m(A, B). Only the kernels that have weight are computed."""
    used, out = np.flatnonzero(weights), np.zeros((len(A), len(B)))
    for batch in chunks(len(used), 32):
        out += bank.combine(A, B, used[batch], weights[used[batch]])
    return out


# Coefficients stay in a sparse matrix if at most this share of them is not 0.
_MAX_SPARSE_DENSITY = 0.1
# A block of kernel values has about this many, with dense and with sparse coefficients.
_TILE_VALUES, _SPARSE_TILE_VALUES = 2**15, 2**20

Block = Callable[[Array, Array, slice], Array]
"""A function of kernel weights, positions in the support and new rows, which gives K's block."""


class SharedSums:
    """Many functions sum_i coef[p, i] sum_m weights[p, m] K_m(x_i, .), which share kernel values.

    With equal weights, one pass over the combined kernel serves them all. Otherwise there is a pass
    for each function or for each kernel, whichever are fewer. One-vs-one makes `coef` sparse.
    """

    def __init__(self, weights: Array, coef: Matrix) -> None:
        matrix, used = sparse.csr_array(coef), np.flatnonzero(weights.any(axis=0))
        self.n_functions = len(weights)
        # A pass has some functions, their kernel weights, their support, and their coefficients.
        self.passes: list[tuple[Array | slice, Array, Array, Matrix]] = []
        if (weights == weights[0]).all():
            self._add_pass(slice(None), weights[0], matrix)
        elif len(weights) <= len(used):
            for k, row in enumerate(weights):
                self._add_pass(np.array([k]), row, matrix[[k]])
        else:
            for m in used:
                functions = np.flatnonzero(weights[:, m])
                scaled = sparse.csr_array(matrix[functions] * weights[functions, m, None])
                self._add_pass(functions, 1.0 * (np.arange(weights.shape[1]) == m), scaled)

    def _add_pass(self, functions: Array | slice, weights: Array, coef: sparse.csr_array) -> None:
        """Record that `evaluate` must add coef @ sum_m weights[m] K_m to some of the `functions`.

        `coef` has a row for each of those functions, and a column for each training row. Only its
        nonzero columns are kept, and they are made dense unless few entries are nonzero.
        """
        support = np.unique(coef.indices)
        if len(support) and weights.any():
            coef = coef[:, support]
            if coef.nnz > _MAX_SPARSE_DENSITY * np.prod(coef.shape):
                coef = coef.toarray()
            self.passes.append((functions, weights, support, coef))

    def evaluate(self, block: Block, n_rows: int) -> Array:
        """Return the functions' values on `n_rows` new rows, with shape (n_functions, n_rows).

        `block(weights, support, columns)` must give sum_m weights[m] K_m between the x_i at the
        positions `support` and a slice of the new rows.
        """
        out = np.zeros((self.n_functions, n_rows))

        def fill(rows: slice) -> None:
            width = rows.stop - rows.start
            for functions, weights, support, coef in self.passes:
                # A sparse matrix cannot be cut cheaply, so its tiles span the whole support.
                if sparse.issparse(coef):
                    for piece in chunks(width, max(_SPARSE_TILE_VALUES / len(support), 32)):
                        columns = slice(rows.start + piece.start, rows.start + piece.stop)
                        out[functions, columns] += coef @ block(weights, support, columns)
                    continue
                for piece in chunks(len(support), max(96, _TILE_VALUES / width, len(coef))):
                    out[functions, rows] += coef[:, piece] @ block(weights, support[piece], rows)

        work = 2 * n_rows * sum(len(support) for _, _, support, _ in self.passes)
        in_threads(fill, chunks(n_rows, 512), work)
        return out
