"""The one interface through which solvers and bounds read kernel values.

A `Gram` is a view on a `Source`, which holds or computes the values. The class here serves exact
kernels. Its subclasses in `landmarks.py` and `cell_source.py` override what differs for an
approximation, so that no caller has to ask which kind it has.

A `SolvedFunction` is a solution in the Gram's coordinates. `CombinedKernel` is the operator for
conjugate gradients.
"""

import copy
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse
from scipy.linalg import lapack

from .._utils.arrays import Array, chunks, evenly_spaced
from .._utils.resources import Resources
from .._utils.threads import in_threads, matrix_product, sum_in_threads
from .held import Sketch, in_precision
from .sources import Source, StoredSource, upper_tiles
from .terms import SharedSums

G = TypeVar("G", bound="Gram")
SolverFamily = Literal["blocks", "products", "features"]

# A batch of kernels has about this many values in one block.
_BATCH_VALUES = 2**20
# An approximated fit must take time linear in the rows, so any computation on all pairs of rows
# uses a sample of at most this many.
_PAIRWISE_ROWS = 2048


def max_pairwise_rows(rank: int | str | None) -> int:
    """Return the most rows that a computation on all pairs may use, at this `approximation_rank`.

    Exact kernels (None) have no limit. An approximated fit has one, to stay linear in the rows.
    """
    return sys.maxsize if rank is None else _PAIRWISE_ROWS


@dataclass(frozen=True, eq=False)
class Gram:
    """The matrices K_m of some kernels on some rows, which are read from a `Source` when needed.

    K_m[i, j] is `factors[m]` times the source's kernel `kernels[m]` between its rows `rows[i]` and
    `rows[j]`. So `take`, `select` and `divided` are views in numpy's sense, and copy no kernel
    values. The arguments of all methods are positions in this view, and not in the source.
    """

    source: Source
    rows: Array
    kernels: Array
    factors: Array

    # What is cheap to read, and so which inner solvers suit: dense blocks on any rows, products on
    # all the rows, or explicit features.
    solver_family: ClassVar[SolverFamily] = "blocks"
    # If no bound from the training rows holds for this kind of Gram, this names it in the message.
    uncovered: ClassVar[str | None] = None

    @classmethod
    def of(cls: type[G], source: Source) -> G:
        """Return the view on all the rows and kernels of a source."""
        n_kernels = source.n_kernels
        return cls(source, np.arange(source.n_rows), np.arange(n_kernels), np.ones(n_kernels))

    @property
    def n_rows(self) -> int:
        return len(self.rows)

    @property
    def n_kernels(self) -> int:
        return len(self.kernels)

    @property
    def resources(self) -> Resources:
        return self.source.resources

    @property
    def room(self) -> float:
        """The number of float64 values that the cache can still take."""
        return self.resources.capacity - self.source.n_cached

    @property
    def n_landmarks(self) -> int | None:
        """The number of landmarks, or None for exact kernels."""
        return self.source.n_landmarks

    @property
    def max_pairwise_rows(self) -> int:
        """The most rows that a computation on all pairs may use. Exact kernels have no limit."""
        return max_pairwise_rows(self.n_landmarks)

    def work_of_solves(self, sizes: list[int]) -> float:
        """Return the `work` for `in_threads` of solving problems of these sizes side by side."""
        return sum(size**2 for size in sizes) * self.n_kernels / 4

    def take(self: G, rows: Array) -> G:
        """Return the view on some rows, which may repeat."""
        return replace(self, rows=self.rows[rows])

    def select(self: G, kernels: Array | slice) -> G:
        """Return the view on some kernels."""
        return replace(self, kernels=self.kernels[kernels], factors=self.factors[kernels])

    def divided(self: G, scales: Array) -> G:
        """Return the view in which each kernel is divided by its scale."""
        return replace(self, factors=self.factors / scales)

    def batches(self, values_per_kernel: float) -> Iterator[tuple[slice, "Gram"]]:
        """Yield the kernels a few at a time, as their slice and their view, to bound the memory.

        `values_per_kernel` is the size of the block that the caller will read from each kernel.
        """
        for kernels in chunks(self.n_kernels, _BATCH_VALUES / max(values_per_kernel, 1)):
            yield kernels, self.select(kernels)

    def tiles(self, side: int) -> list[tuple[slice, slice]]:
        """List the (rows, columns) of tiles of up to `side` rows that cover the upper triangle."""
        return list(upper_tiles(self.n_rows, side, side))

    def with_cache_of_at_least(self, megabytes: float) -> "Gram":
        """Return the same Gram, with a `cache_size` of at least this many megabytes.

        A search uses it to store the kernels of its sample, however small the user's cache is.
        """
        if self.resources.cache_size >= megabytes:
            return self  # The search then keeps the sample, and the scales that it has cached.
        source = copy.copy(self.source)
        source.resources = replace(self.resources, cache_size=megabytes)
        return replace(self, source=source)

    def for_repeated_use(self) -> "Gram":
        """Return a Gram of the same values, stored in memory if that makes them quicker to read.

        The stored copy has each distinct row once. It is made only if the cache has room for it and
        for two more matrices of rows x rows, which the solver needs. Otherwise this returns `self`.
        """
        rows, positions = np.unique(self.rows, return_inverse=True)
        has_room = len(rows) ** 2 * (self.n_kernels + 2) <= self.room
        stack = self.source.to_stack(self.kernels, rows) if has_room else None
        if stack is None:
            return self
        n_cached = self.source.n_cached + stack.size
        source = StoredSource(stack, self.resources, n_cached, self.source.table_features(rows))
        return Gram(source, positions, np.arange(self.n_kernels), self.factors)

    def for_estimates(self) -> "ExactSample":
        """Return the exact kernels, for estimates that read all pairs of rows.

        The chaos complexity is such an estimate. An exact Gram returns itself, with all its rows.
        An approximated one returns a sample of its rows, so that its fit stays linear in the rows.
        """
        return ExactSample(self, np.arange(self.n_rows))

    def exact_kernels(self) -> "Gram":
        """Return the kernels without their approximation, on all the rows, for the span estimate.

        An exact Gram returns itself, and `CellGram` overrides this. `FeatureGram` does not, since
        only the dual solvers call this, and it is solved in the primal.
        """
        return self

    @cached_property
    def diagonals(self) -> Array:
        """The exact K_m(i, i), with shape (n_kernels, n_rows)."""
        values = self.source.diagonals(self.kernels, self.rows)
        return values if (self.factors == 1).all() else values * self.factors[:, None]

    def block(self, rows: Array | slice, columns: Array | slice) -> Array:
        """Return a new array of shape (n_kernels, rows, columns). The caller keeps it small."""
        values = self.source.block(self.kernels, self.rows[rows], self.rows[columns])
        if (self.factors != 1).any():
            values *= self.factors[:, None, None]
        return values

    def products(self, coef: Array) -> Array:
        """Return K_m @ coef for each kernel, with shape (n_kernels, n_rows).

        If `coef` has shape (vectors, n_rows), the result has shape (vectors, n_kernels, n_rows).
        Rows whose coefficients are all 0 are not read.
        """
        vectors = np.atleast_2d(coef)
        support = np.flatnonzero(vectors.any(axis=0))
        vectors = np.ascontiguousarray(vectors[:, support])
        values = self.source.products(self.kernels, self.rows[support], vectors, self.rows)
        values *= self.factors[:, None]
        return values if coef.ndim == 2 else values[0]

    def norms(self, coef: Array) -> Array:
        """Return coef' K_m coef for each kernel."""
        support = np.flatnonzero(coef)
        return self.source.norms(self.kernels, self.rows[support], coef[support]) * self.factors

    def combine(self, weights: Array, rows: Array, columns: Array | None = None) -> Array:
        """Return sum_m weights[m] K_m[rows, columns]. If `columns` is None, they are the `rows`."""
        used = np.flatnonzero(weights)
        factors = weights[used] * self.factors[used]
        columns = None if columns is None else self.rows[columns]
        return self.source.combine(self.kernels[used], factors, self.rows[rows], columns)

    def products_of_each(self, rows: Array, starts: Array, coef: Array) -> Array:
        """Return K_m[S, S] @ coef[S] for many sets S of rows, with shape (n_kernels, len(rows)).

        This serves many small problems, such as the pairs of many classes, in one call. The sets
        are concatenated in `rows`, in `coef` and in the result, with set k at
        `starts[k]:starts[k + 1]`.
        """
        values = self.source.products_of_each(self.kernels, self.rows[rows], starts, coef)
        values *= self.factors[:, None]
        return values

    def combine_each(self, weights: Array, rows: Array, starts: Array) -> Array:
        """Return sum_m weights[m] K_m[S, S] for many sets S of rows, flattened and end to end.

        Set k is `rows[starts[k]:starts[k + 1]]`.
        """
        used = np.flatnonzero(weights)
        factors = weights[used] * self.factors[used]
        return self.source.combine_each(self.kernels[used], factors, self.rows[rows], starts)

    def table_features(self, rows: Array) -> Array:
        """Return the numeric features that table kernels made of some rows, as (rows, features).

        The span estimate searches them for a categorical column of many levels. Other kernels give
        no features.
        """
        return self.source.table_features(self.rows[rows])

    def centres(self) -> tuple[Array, Array]:
        """Return <phi_m(x_i), c_m>, of shape (n_kernels, n_rows), and |c_m|^2 for each kernel.

        phi_m is the feature map of K_m, and the centre c_m is the mean of phi_m over all the rows.
        Row i's squared distance from it is K_m[i, i] - 2 <phi_m(x_i), c_m> + |c_m|^2.
        """
        products = self.products(np.full(self.n_rows, 1 / self.n_rows))
        return products, products.mean(axis=1)

    def nystrom_features(self, weights: Array, rank: int) -> Array:
        """Return Nystrom features F of K = sum_m weights[m] K_m, as (at most `rank`, n_rows).

        The landmarks are evenly spaced rows. F'F equals K on them, and K - F'F is positive
        semi-definite.
        """
        landmarks = evenly_spaced(self.n_rows, rank)
        block = self.combine(weights, landmarks, np.arange(self.n_rows))
        whitening, chosen = pivoted_whitening(block[:, landmarks])
        return matrix_product(whitening, block[chosen])

    def low_rank(self, weights: Array, rank: float) -> Sketch:
        """Return a Nystrom approximation of sum_m weights[m] K_m, from which to precondition."""
        features = self.nystrom_features(weights, int(rank))
        sketch = Sketch(weights @ self.diagonals, len(features), np.float64)
        sketch.store(0, features.T)
        return sketch

    def scores(self, functions: Sequence["SolvedFunction"], rows: Array) -> Array:
        """Return solved functions' values on some rows, with shape (n_functions, len(rows))."""
        if len(functions) == 1 or self.solver_family != "blocks":
            return np.array([self._scores_of_one(function, rows) for function in functions])

        # Several functions can share the blocks of kernel values.
        def block(weights: Array, support: Array, columns: slice) -> Array:
            return self.combine(weights, support, rows[columns])

        weights = np.array([function.weights for function in functions])
        sums = SharedSums(weights, stacked_coef(functions, self.n_rows))
        return sums.evaluate(block, len(rows))

    def _scores_of_one(self, f: "SolvedFunction", rows: Array) -> Array:
        """Return one function's values on `rows`, reading only its nonzero weights and `coef`."""
        used, support = np.flatnonzero(f.weights), np.flatnonzero(f.coef)
        kernels, left = self.kernels[used], self.rows[f.rows[support]]
        products = self.source.products(kernels, left, f.coef[None, support], self.rows[rows])
        return (f.weights * self.factors)[used] @ products[0]

    def function_norms(self, f: "SolvedFunction") -> Array:
        """Return the RKHS norm of each kernel's component f_m of `f`, for the margin bounds.

        The norm is that of the unscaled kernel k_m, where K_m = factors[m] * k_m. On k_m, f_m has
        the coefficients weights[m] * factors[m] * coef. Since `f.squares` is coef' K_m coef,
        |f_m|^2 = weights[m]^2 * factors[m] * squares[m].
        """
        return np.abs(f.weights) * np.sqrt(np.maximum(f.squares, 0) * self.factors)

    def parts_without_own_terms(
        self, f: "SolvedFunction", shares: Array, row_means: Array | None
    ) -> tuple[Array, Array]:
        """Return each kernel's component f_m on f's training rows, less each row's own term.

        The views' importances are measured on these values, so that a view gets no credit for
        memorising rows. Row i's own term is weights[m] * coef[i] * |phi_m(x_i) - c_m|^2, where
        phi_m is the feature map, and c_m is its mean over f's rows, weighted by `shares`. Without
        that centring, a wide kernel's own terms would include a constant that cancels in f, since
        the coefficients sum to 0. `row_means` are K_m @ shares, if the caller has them.

        The first result has shape (kernels of nonzero weight, rows). The second has those rows'
        positions in `f.rows`: all of them here, but a sample in `FeatureGram`.
        """
        used = np.flatnonzero(f.weights)
        gram = self.select(used).take(f.rows)
        means = gram.products(shares) if row_means is None else row_means[used]
        distances = gram.diagonals - 2 * means + (means @ shares)[:, None]
        return f.parts - f.weights[used, None] * distances * f.coef, np.arange(gram.n_rows)


class ExactSample(NamedTuple):
    """The exact kernels on some rows of a larger Gram, and those rows' positions in that Gram."""

    gram: Gram
    rows: Array


class SolvedFunction(NamedTuple):
    """One problem's fitted function f = sum_m f_m, without its intercept.

    On a `FeatureGram`, whose features are F, f = F @ feature_coef. On the other Grams, f_m =
    weights[m] * K_m[:, rows] @ coef.
    """

    weights: Array  # the weight of each kernel
    rows: Array  # the problem's rows in the Gram
    coef: Array  # their dual coefficients
    squares: Array  # coef' K_m coef, for each kernel
    parts: Array | None  # f_m on `rows`, for the kernels that have weight
    feature_coef: Array | None  # None unless the Gram has explicit features


def stacked_coef(functions: Sequence[SolvedFunction], n_rows: int) -> sparse.csr_array:
    """Return the functions' dual coefficients as one matrix, of shape (n_functions, n_rows).

    `n_rows` counts the Gram's rows. A function has zeros in the rows that its problem leaves out.
    """
    ends = np.cumsum([0, *(len(function.rows) for function in functions)])
    values = np.concatenate([function.coef for function in functions])
    columns = np.concatenate([function.rows for function in functions])
    coef = sparse.csr_array((values, columns, ends), (len(functions), n_rows))
    coef.eliminate_zeros()
    return coef


# A combined kernel is held in strips of this many rows.
_STRIP_HEIGHT = 128
# The strips are divided among this many partial sums, so that no result depends on `n_jobs`.
_N_STRIP_SHARES = 4


class CombinedKernel:
    """The matrix K = sum_m weights[m] K_m, held in the precision `dtype` for many products.

    It stores horizontal strips of the upper triangle, up to the memory of `capacity` float64
    values. The other strips are computed again for each product. The mean of K is subtracted from
    the strips and added back in float64, so that a large constant in K costs no precision.
    """

    def __init__(self, gram: Gram, weights: Array, dtype: DTypeLike, capacity: float) -> None:
        self.gram, self.weights, self.dtype = gram, weights, dtype
        size = gram.n_rows
        # Any constant near the mean will do, so a few rows estimate it.
        self.mean = gram.combine(weights, evenly_spaced(size, 16)).mean()
        room = capacity * 8 / np.dtype(dtype).itemsize
        self.bands = chunks(size, _STRIP_HEIGHT)
        sizes = np.cumsum([(band.stop - band.start) * (size - band.start) for band in self.bands])
        kept = self.bands[: sizes.searchsorted(room, side="right")]
        self.strips = in_threads(self._strip, kept, size**2)

    def _strip(self, band: slice) -> Array:
        """Return K[band, band.start:] - mean in `dtype`, where K is the combined kernel."""
        columns = np.arange(band.start, self.gram.n_rows)
        values = self.gram.combine(self.weights, columns[: band.stop - band.start], columns)
        return np.subtract(values, self.mean, out=np.empty(values.shape, self.dtype))

    def multiply(self, vectors: Array) -> Array:
        """Return vectors @ K in float64, where K is the combined kernel."""
        centred = in_precision(self.dtype, self._multiply_centred, vectors)
        return centred + self.mean * vectors.sum(axis=1, keepdims=True)

    def _multiply_centred(self, vectors: Array) -> Array:
        """Return vectors @ (K - mean) in `dtype`, where K is the combined kernel.

        Each strip of the upper triangle is used twice: as it is, and transposed for the lower one.
        """

        def share(first: int) -> Array:
            out = np.zeros(vectors.shape, self.dtype)
            for k in range(first, len(self.bands), _N_STRIP_SHARES):
                band = self.bands[k]
                strip = self.strips[k] if k < len(self.strips) else self._strip(band)
                out[:, band.start :] += vectors[:, band] @ strip
                out[:, band] += vectors[:, band.stop :] @ strip[:, len(strip) :].T
            return out

        work = self.gram.n_rows**2 * (4 + len(vectors)) / 40
        firsts = range(min(_N_STRIP_SHARES, len(self.bands)))
        return sum_in_threads(share, firsts, work)


def pivoted_whitening(square: Array, tolerance: float | None = None) -> tuple[Array, Array]:
    """Choose landmarks by a pivoted Cholesky factorisation of the kernel matrix `square`.

    Return (W, chosen), where `chosen` are the landmarks' positions, and W is the inverse of the
    Cholesky factor of square[chosen][:, chosen]. So W @ K(chosen, .) are the Nystrom features. The
    factorisation stops when no remaining pivot exceeds the `tolerance`, which by default is 1e-10
    of the largest entry.
    """
    tolerance = 1e-10 * square.max() if tolerance is None else tolerance
    lower, pivots, rank, _ = lapack.dpstrf(square, lower=True, tol=tolerance)
    inverse = lapack.dtrtri(lower[:rank, :rank], lower=True)[0] if rank else np.zeros((0, 0))
    # LAPACK leaves the input in the other triangle, and counts its pivots from 1.
    return np.tril(inverse), pivots[:rank] - 1


def centred_inner_products(gram: Gram, shares: Array, target: Array) -> tuple[Array, Array]:
    """Return the Frobenius inner products from which kernel weights are chosen by alignment.

    They are <K_m, K_l>, of shape (n_kernels, n_kernels), and <K_m, target target'>. Each kernel is
    centred in its feature space first. Row i has the weight shares[i], and the `shares` sum to 1.
    """
    n_kernels = gram.n_kernels
    row_means, roots = gram.products(shares), np.sqrt(shares)
    # The centred kernel is K[i, j] - mean_i - mean_j + the overall mean. Half of that last term
    # goes into each of the two row means.
    row_means -= (row_means @ shares)[:, None] / 2
    inner = np.zeros((n_kernels, n_kernels))
    for top, side in gram.tiles(int(np.clip(np.sqrt(2**21 / n_kernels), 16, 256))):
        block = gram.block(top, side) - row_means[:, top, None] - row_means[:, None, side]
        flat = (block * np.outer(roots[top], roots[side])).reshape(n_kernels, -1)
        # A tile off the diagonal also stands for its mirror image.
        inner += (1 if top == side else 2) * (flat @ flat.T)
    return inner, gram.norms(shares * (target - shares @ target))
