"""The Nystrom approximation, K_m = F_m F_m', whose cost is linear in the rows.

`Landmarks` has the features F of some members of one kernel. A `FeatureMap` puts those of a bank's
parts side by side. Unless the features are few, none is stored: each product with F or F' is a pass
over the rows, block by block. `LocalRows` and `RemoteRows` make such passes, in this process and on
Dask's workers.

`FeatureGram` and its `FeatureSource` are the Gram for a numeric `approximation_rank`. The Gram with
cells is built from the same classes, in `cells.py`.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

import numpy as np
from scipy import sparse

from .._data.containers import DaskBlocks, DaskData, HeldBlocks, n_rows, take_rows
from .._data.levels import expecting_gaps
from .._utils.arrays import Array, chunks, evenly_spaced
from .._utils.limits import LIMITS
from .._utils.resources import Resources
from .._utils.threads import in_threads, sum_in_threads
from ..kernels import Kernel
from ..kernels._bank import Joined, Part, PreparedRows, naming_errors
from ..kernels._distances import dense
from ..kernels._kernel import ExactSums, FeatureSums
from .gram import ExactSample, Gram, SolvedFunction
from .held import StoredFeatures
from .sources import KernelRows, KernelSource, Source, kernel_products
from .terms import ExactSumTerm, LandmarkTerm, Predictor, Term

# Newton's method factors a matrix with a row for each feature. So a linear kernel with more
# features than this gets Nystrom features, like any other kernel.
_MAX_LINEAR_FEATURES = 4096
# A pass over local rows takes this many at a time.
_BLOCK_ROWS = 4096
# Directions with less than this share of the largest eigenvalue are mostly rounding.
_LEAST_EIGENVALUE = 1e-11

RowFunction = Callable[[KernelRows], Array]
WeightedRowFunction = Callable[[KernelRows, Array], Array]


def whitening(square: Array) -> Array:
    """Return W = U / sqrt(eigenvalues) for the kernel matrix `square` on some landmarks.

    U has the eigenvectors, so W W' is the pseudo-inverse, and K(., landmarks) @ W are the Nystrom
    features. The columns go from the largest eigenvalue down. Eigenvalues so small that they are
    mostly rounding error are left out.
    """
    values, vectors = np.linalg.eigh(square)
    kept = np.flatnonzero(values > _LEAST_EIGENVALUE * max(values[-1], 1e-300))[::-1]
    return vectors[:, kept] / np.sqrt(values[kept])


class _Held(list[StoredFeatures]):
    """Each member's Nystrom features on some rows."""


@dataclass(frozen=True, eq=False)
class Landmarks:
    """The Nystrom features F_m = K_m(., rows) @ whitenings[m] of some members of one kernel.

    `rows` are the prepared landmarks. F has the features of all the `members` side by side, and a
    function F w is given by a vector w with an entry for each. Its norm in the space of the exact
    kernels is |w|. The approximate kernel is Q = F F', so the function sum_i coef[i] Q(x_i, .) has
    w = coef @ F. As in `ExactSums`, that vector is called the function's statistics.
    """

    kernel: Kernel
    members: Array
    rows: KernelRows
    whitenings: list[Array]

    @classmethod
    def of(cls, kernel: Kernel, members: Array, rows: KernelRows) -> "Landmarks":
        """Build the Nystrom features of these members, with the prepared `rows` as landmarks."""
        # One member's square matrix is in memory at a time.
        squares = (kernel.stack(rows, rows, member)[0] for member in members[:, None])
        return cls(kernel, members, rows, list(map(whitening, squares)))

    @property
    def sizes(self) -> list[int]:
        """Each member's number of features."""
        return [matrix.shape[1] for matrix in self.whitenings]

    def select(self, which: Array) -> "Landmarks":
        """Return the features of the members at these positions in `members`."""
        whitenings = [self.whitenings[k] for k in which]
        return replace(self, members=self.members[which], whitenings=whitenings)

    def split(self, w: Array) -> list[Array]:
        """Cut the last axis of `w`, which runs over all the features, into each member's piece."""
        return np.split(w, np.cumsum(self.sizes)[:-1], axis=-1)

    def features(self, rows: KernelRows) -> list[Array]:
        """Return each member's F_m on some prepared rows, with shape (n_rows, its size)."""
        values = self.kernel.stack(rows, self.rows, self.members)
        return list(map(np.matmul, values, self.whitenings))

    def located(self, rows: KernelRows) -> "_Held":
        """Return the features of prepared rows, which can stand for those rows in many products."""
        held = _Held(StoredFeatures(n_rows(rows), size, np.float32) for size in self.sizes)
        for features, matrix in zip(held, self.whitenings, strict=True):
            features.units[:] = 1 / np.abs(matrix).max(axis=0)  # This is about a feature's size.
        for chunk in chunks(n_rows(rows), _BLOCK_ROWS):
            values = self.features(rows[np.arange(chunk.start, chunk.stop)])
            for features, of_member in zip(held, values, strict=True):
                features.store(chunk.start, of_member)
        return held

    def statistics(self, coef: Array, rows: KernelRows) -> Array:
        """Return w = coef @ F, of shape (n_functions, n_features), for the features F of `rows`.

        Then F(.) w is the Nystrom approximation of sum_i coef[i] K(rows[i], .). `coef` has shape
        (n_functions, n_rows). As F_m = K_m(rows, landmarks) @ whitenings[m], `coef` multiplies the
        kernel values first, and F is never formed.
        """
        if isinstance(rows, _Held):
            return np.hstack([features.rmatvec(coef) for features in rows])
        sums = kernel_products(self.kernel, self.members, rows, coef[:, None], self.rows)
        return np.hstack(list(map(np.matmul, sums.swapaxes(0, 1), self.whitenings)))

    def coef(self, w: Array) -> Array:
        """Turn coefficients `w` on the Nystrom features into coefficients on the landmarks.

        For member m, F_m w_m = K_m(., landmarks) @ coef_m with coef_m = whitenings[m] @ w_m, so a
        prediction needs only kernel values. `w` has shape (functions, features), and the result
        (functions, members, landmarks).
        """
        pairs = zip(self.split(w), self.whitenings, strict=True)
        return np.stack([vectors @ matrix.T for vectors, matrix in pairs], axis=-2)

    def function(self, w: Array) -> RowFunction:
        """Return a callable that gives F_m w_m on prepared rows, as (functions, members, rows).

        F_m are member m's Nystrom features. `w` has shape (functions, features), and w_m is its
        slice for those features.
        """
        coef = self.coef(w)

        def evaluate(rows: KernelRows) -> Array:
            if isinstance(rows, _Held):
                return np.stack(list(map(StoredFeatures.matvec, rows, self.split(w))), axis=1)
            return kernel_products(self.kernel, self.members, self.rows, coef, rows)

        return evaluate

    def term(self, part: Part, index: int, w: Array) -> Term:
        """Return a `Term` that scores new rows by F w, for the Nystrom features F and each row w.

        `part` is this kernel's entry in the bank, at `index`. Members whose slice of `w` is all 0
        are dropped, and at least one must remain. `w` already includes the kernel weights, so the
        term's own weights are 1 for the remaining members and 0 for the others.
        """
        pieces, weights = self.split(w), np.zeros((len(w), self.kernel.n_kernels))
        used = [k for k, piece in enumerate(pieces) if piece.any()]
        weights[:, self.members[used]] = 1
        coef = np.stack([pieces[k] @ self.whitenings[k].T for k in used], axis=1)
        return LandmarkTerm(weights, part, index, self.members[used], self.rows, coef)


@dataclass(frozen=True, eq=False)
class _LinearFeatures(FeatureSums):
    """The exact features of a linear kernel, with the methods of `Landmarks`.

    Such a kernel has a single member, so `sizes` has one entry and `select` has nothing to choose.
    """

    sizes: list[int]

    def select(self, which: Array) -> "_LinearFeatures":
        return self

    def features(self, rows: KernelRows) -> list[Array]:
        return [dense(self.kernel.features(rows))]

    def term(self, part: Part, index: int, w: Array) -> Term:
        """Return a `Term` that scores new rows by the linear functions with the slopes `w`."""
        return ExactSumTerm(np.ones((len(w), 1)), part, index, FeatureSums(self.kernel, None), w)


def _features_of_part(part: Part, landmarks: KernelRows) -> Landmarks | _LinearFeatures:
    """Return a part's exact features if it has few enough, and otherwise its Nystrom features."""
    kernel = part.kernel
    with naming_errors(part.name):
        exact = kernel.features(landmarks) if kernel.n_kernels == 1 else None
        if exact is not None and exact.shape[1] <= max(_MAX_LINEAR_FEATURES, n_rows(landmarks)):
            return _LinearFeatures(kernel, None, [exact.shape[1]])
        return Landmarks.of(kernel, np.arange(kernel.n_kernels), landmarks)


S = TypeVar("S", bound=ExactSums | Landmarks)


@dataclass(frozen=True, eq=False)
class FeatureMap(Generic[S]):
    """Products with the kernels of a bank, in two passes over the rows that store no features.

    The first pass, `statistics`, reduces sum_i coef[i] K_m(x_i, .) to vectors whose length does not
    grow with the rows. For a kernel with features F, that vector is coef @ F. The second pass,
    `function`, evaluates the sums from those vectors on any rows. The map holds no training rows
    but the landmarks, so it is small enough to send to Dask's workers.

    A component is a group of kernels that one `Landmarks` or `ExactSums` serves. It is a tuple of
    the index of their part in the `bank`, their positions among the map's kernels, and that object.
    """

    bank: Joined
    components: list[tuple[int, Array, S]]

    def statistics(self, rows: PreparedRows, coef: Array) -> Array:
        """Reduce the functions sum_i coef[i, p] K_m(rows[i], .) to vectors of fixed length.

        There is one function for each column p of `coef`. The vectors, called statistics, are
        enough to evaluate the functions later without the rows. For a kernel with features F they
        are coef' F. The map's kernels come in groups, its `components`, and the result has an item
        of shape (n_functions, n_statistics) for each group. It is an array of objects, so that `+`
        adds up the results of several blocks of rows item by item.
        """
        out = np.zeros(len(self.components), dtype=object)
        for chunk in chunks(len(rows), LIMITS.pass_chunk_rows):
            for k, (index, _, sums) in enumerate(self.components):
                with naming_errors(self.bank.parts_[index].name):
                    out[k] = out[k] + sums.statistics(coef[chunk].T, rows[chunk].part(index))
        return out

    def function(self, statistics: Sequence[Array]) -> RowFunction:
        """Return a callable that evaluates functions on prepared rows.

        The functions are given by their `statistics`, one array for each group of kernels in
        `components`. For kernels with features F, that array has the coefficients w of F w. The
        callable gives each kernel's values apart, with shape (functions, kernels, rows).
        """
        pairs = zip(self.components, statistics, strict=True)
        functions = [(index, positions, sums.function(w)) for (index, positions, sums), w in pairs]
        shape = len(statistics[0]), sum(len(positions) for _, positions, _ in self.components)

        def evaluate(rows: PreparedRows) -> Array:
            out = np.empty((*shape, len(rows)))
            for chunk in chunks(len(rows), LIMITS.pass_chunk_rows):
                for index, positions, function in functions:
                    with naming_errors(self.bank.parts_[index].name):
                        out[:, positions, chunk] = function(rows[chunk].part(index))
            return out

        return evaluate

    def located(self, rows: PreparedRows) -> list[tuple[Array, S, KernelRows]]:
        """Return each component's positions and object, and the rows as that reads them fastest."""
        return [(at, sums, sums.located(rows.part(index))) for index, at, sums in self.components]


_ExplicitMap = FeatureMap[Landmarks | _LinearFeatures]


class LocalRows(KernelSource):
    """The exact kernels on prepared rows in this process, and passes over those rows.

    `RemoteRows` has the same methods for Dask data, so the approximations need not know where rows
    are.
    """

    def __init__(self, kernel: Kernel, data: KernelRows, resources: Resources) -> None:
        super().__init__(kernel, data, n_rows(data), resources)

    def take(self, rows: Array) -> "LocalRows":
        """Return the `LocalRows` of the rows at these positions."""
        return LocalRows(self.kernel, self.data[rows], self.resources)

    def persist(self) -> None:
        """Do nothing. Only `RemoteRows` has to cache its prepared rows before many passes."""

    def fetch(self, rows: Array) -> PreparedRows:
        """Return the prepared rows at a few positions, perhaps as a view that keeps all alive."""
        return self.data[rows]

    def gather(self, rows: Array) -> PreparedRows:
        """Return the prepared rows at many positions, as a copy that keeps no other rows alive."""
        return self.data[rows].detached()

    def map(self, function: RowFunction, rows: Array) -> Array:
        """Apply a function to the prepared `rows` block by block, and join the results.

        The function's result must have the block's rows on its last axis.
        """
        blocks = [rows[block] for block in chunks(len(rows), _BLOCK_ROWS)]
        work = 2000 * len(rows)
        results = in_threads(lambda block: function(self.data[block]), blocks, work)
        return results[0] if len(results) == 1 else np.concatenate(results, axis=-1)

    def sum(self, function: WeightedRowFunction, rows: Array, coef: Array) -> Array:
        """Add up `function(prepared rows, their coef)` over blocks of the `rows`.

        `coef` has an entry or a row for each of the `rows`, on its first axis.
        """

        def of_block(block: slice) -> Array:
            return function(self.data[rows[block]], coef[block])

        blocks = chunks(len(rows), _BLOCK_ROWS)
        return sum_in_threads(of_block, blocks, 2000 * len(rows))

    def diagonals(self, kernels: Array, rows: Array) -> Array:
        return self.map(partial(self.kernel.diagonal, members=kernels), rows)


class RemoteRows(Source):
    """The exact kernels on rows of Dask data, which stay on the workers, and passes over them.

    The methods are those of `LocalRows`. `blocks` has the chunks of X as the bank prepares them,
    and `places` has the position in X of each of this source's rows.
    """

    def __init__(self, bank: Joined, X: DaskData, resources: Resources) -> None:
        self.kernel, self.X, self.resources = bank, X, resources
        self.blocks, self.places = DaskBlocks(X, bank.prepare), np.arange(n_rows(X))
        self.n_rows, self.n_kernels = len(self.places), bank.n_kernels

    def take(self, rows: Array) -> "RemoteRows":
        taken = copy.copy(self)
        taken.places, taken.n_rows = self.places[rows], len(rows)
        return taken

    def persist(self) -> None:
        """Have the workers keep the prepared rows in memory, for the many passes to come."""
        self.blocks = self.blocks.persisted()

    def fetch(self, rows: Array) -> PreparedRows:
        """Bring a few raw rows from the workers, and prepare them in this process."""
        with expecting_gaps():
            return self.kernel.prepare(take_rows(self.X, self.places[rows]))

    def gather(self, rows: Array) -> PreparedRows:
        """Bring many rows from the workers, in prepared form and in the order of `rows`."""
        # The workers prepare the rows, so only what the kernels read is sent.
        pieces, order = self.blocks.collect(PreparedRows.detached, self.places[rows])
        return _concatenate(pieces)[order].detached()

    def map(self, function: RowFunction, rows: Array) -> Array:
        return self.blocks.map(function, self.places[rows])

    def sum(self, function: WeightedRowFunction, rows: Array, coef: Array) -> Array:
        return self.blocks.sum(function, self.places[rows], coef)

    def hold(self, function: Callable[[KernelRows], Any], rows: Array) -> HeldBlocks:
        """Have the workers keep the function's result on each chunk's share of the `rows`."""
        return self.blocks.hold(function, self.places[rows])

    def _between(self, function: Callable[..., Array], rows: Array, columns: Array) -> Array:
        """Return the kernel block function(A, B), for the prepared `rows` A and `columns` B.

        The smaller of the two sets is fetched and sent to the workers, and the larger one stays
        there. Kernels are symmetric, so the sets can be swapped if the result is transposed.
        """
        if len(rows) > len(columns):
            return self._between(function, columns, rows).swapaxes(-1, -2)
        return self.map(partial(function, self.fetch(rows)), columns)

    def block(self, kernels: Array, rows: Array, columns: Array) -> Array:
        return self._between(partial(self.kernel.stack, members=kernels), rows, columns)

    def diagonals(self, kernels: Array, rows: Array) -> Array:
        return self.map(partial(self.kernel.diagonal, members=kernels), rows)

    def combine(self, kernels: Array, weights: Array, rows: Array, columns: Array | None) -> Array:
        function = partial(self.kernel.combine, members=kernels, weights=weights)
        return self._between(function, rows, rows if columns is None else columns)


def _concatenate(pieces: Sequence[KernelRows]) -> KernelRows:
    """Join several sets of rows that one kernel has prepared, whatever their container.

    A dataclass, such as a table's `Points`, is joined field by field, and a field may be None.
    """
    first = pieces[0]
    if isinstance(first, PreparedRows):
        parts = [_concatenate([one.part(k) for one in pieces]) for k in range(len(first.parts))]
        return PreparedRows(parts, np.arange(sum(map(len, pieces))))
    if is_dataclass(first):
        fields = zip(*(vars(one).values() for one in pieces), strict=True)
        return type(first)(*map(_concatenate, fields))  # type: ignore[misc]
    if sparse.issparse(first):
        return type(first)(sparse.vstack(pieces, format="csr"))  # Older scipy gives a matrix.
    return None if first is None else np.concatenate(pieces)


AllRows = LocalRows | RemoteRows


class FeatureSource(Source):
    """The kernels K_m = F_m F_m', with exact features for linear kernels and Nystrom's for others.

    `exact` has the exact kernels on the training rows, and `landmarks` and `sampled` are positions
    among those rows. `sample` has the exact kernels on the `sampled` rows, for estimates that read
    all pairs of rows. `features` has the feature map of each part of the bank. `held` is the whole
    matrix F if that is small, and otherwise None. `owners` has the kernel of each column of F.
    """

    def __init__(self, bank: Joined, exact: AllRows, landmarks: Array, sampled: Array) -> None:
        self.bank, self.exact, self.landmarks, self.sampled = bank, exact, landmarks, sampled
        self.n_rows, self.n_kernels, self.resources = exact.n_rows, bank.n_kernels, exact.resources
        self.n_landmarks = len(landmarks)
        self.landmark_rows = exact.fetch(landmarks).detached()
        self.sample = LocalRows(bank, exact.fetch(sampled).detached(), self.resources)
        self.features = list(map(_features_of_part, bank.parts_, self.landmark_rows.parts))
        # Holding few features saves the many small calls that would compute them. Fits of a few
        # hundred rows are then 1.3 to 1.5 times as quick.
        self.held: Array | None = None
        whole = FeatureGram.of(self)
        self.owners = whole.owners
        if 0 < self.n_rows * len(self.owners) <= min(LIMITS.max_held_features, whole.room / 4):
            self.held = np.ascontiguousarray(whole.features())

    def _view(self, kernels: Array, rows: Array) -> "FeatureGram":
        """Return an unscaled `FeatureGram` on these kernels and rows, to multiply with their F."""
        return FeatureGram(self, rows, kernels, np.ones(len(kernels)))

    def diagonals(self, kernels: Array, rows: Array) -> Array:
        return self.exact.diagonals(kernels, rows)

    def block(self, kernels: Array, rows: Array, columns: Array) -> Array:
        """Return F_m[rows] @ F_m[columns]' for each kernel, where F_m are its features."""
        view, out = self._view(kernels, rows), np.empty((len(kernels), len(rows), len(columns)))
        left, right = view.features(), self._view(kernels, columns).features()
        for k in range(len(kernels)):
            out[k] = left[:, view.owners == k] @ right[:, view.owners == k].T
        return out

    def products(self, kernels: Array, rows: Array, coef: Array, columns: Array) -> Array:
        """Return coef @ K_m[rows, columns] as (coef @ F_m[rows]) @ F_m[columns]', for each m."""
        vectors = self._view(kernels, rows).rmatvec(coef)
        return np.array(list(map(self._view(kernels, columns).kernel_scores, vectors)))

    def norms(self, kernels: Array, rows: Array, coef: Array) -> Array:
        """Return coef' K_m coef as |coef @ F_m[rows]|^2, where F_m are kernel m's features."""
        view = self._view(kernels, rows)
        return np.bincount(view.owners, view.rmatvec(coef[None])[0] ** 2, len(kernels))


class FeatureGram(Gram):
    """A Gram of explicit features F, for the primal solver.

    F has a row for each of the view's rows, and a column for each feature of each of its kernels.
    The methods that read F do not apply the Gram's `factors`.
    """

    source: FeatureSource
    solver_family = "features"

    @cached_property
    def _map(self) -> _ExplicitMap:
        """The `FeatureMap` of this view's kernels alone.

        The features are in the order of the bank, whatever the order of `kernels`. For each part of
        the bank, a component gives the positions of its selected members in this view.
        """
        bank, order, components = self.source.bank, np.argsort(self.kernels), []
        for index, of_part in bank.split(self.kernels[order]):
            members = bank.member_[self.kernels[order[of_part]]]
            components.append((index, order[of_part], self.source.features[index].select(members)))
        return FeatureMap(bank, components)

    @cached_property
    def owners(self) -> Array:
        """For each column of the feature matrix F, the position of its kernel in this view."""
        owners = [np.repeat(positions, group.sizes) for _, positions, group in self._map.components]
        return np.concatenate([np.zeros(0, np.intp), *owners])

    def _split(self, w: Array) -> list[Array]:
        """Cut the last axis of `w`, which runs over the columns of F, into each part's piece."""
        # The last piece is empty, and is dropped. This also suits a view that has no kernels.
        ends = np.cumsum([sum(group.sizes) for _, _, group in self._map.components], dtype=int)
        return np.split(w, ends, axis=-1)[:-1]

    def has_features_of(self, other: "FeatureGram") -> bool:
        """Tell whether two views have the same columns of F, so that a solver can reuse work."""
        is_shared = self.source.features is other.source.features
        return is_shared and np.array_equal(self.kernels, other.kernels)

    def features(self) -> Array:
        """Return the feature matrix F, of shape (n_rows, n_features). Use it on few rows only."""
        if self.source.held is None:
            return self.source.exact.map(partial(_transposed_features, self._map), self.rows).T
        values = self.source.held[self.rows]
        is_whole = self.n_kernels == self.source.n_kernels
        return values if is_whole else values[:, np.isin(self.source.owners, self.kernels)]

    def second_moments(self, row_weights: Array) -> Array:
        """Return [F, 1]' diag(row_weights) [F, 1], from which Newton's method makes its Hessian.

        The column of ones is the intercept's feature.
        """
        return self.source.exact.sum(partial(_second_moments, self._map), self.rows, row_weights)

    def rmatvec(self, coef: Array) -> Array:
        """Return coef @ F, for the feature matrix F and `coef` of shape (vectors, n_rows).

        Rows whose coefficients are all 0 are not read.
        """
        support = np.flatnonzero(coef.any(axis=0))
        if not (len(support) and self.n_kernels):
            return np.zeros((len(coef), len(self.owners)))
        if self.source.held is not None:
            return coef[:, support] @ self.take(support).features()
        total = self.source.exact.sum(self._map.statistics, self.rows[support], coef.T[support])
        return np.hstack(list(total))

    def matvec(self, w: Array) -> Array:
        """Return w @ F', for the feature matrix F and `w` of shape (vectors, n_features).

        Unless F is stored, this is a pass over the rows that skips kernels whose `w` is all 0.
        """
        if self.source.held is not None:
            return w @ self.features().T
        if not w.any():
            return np.zeros((len(w), self.n_rows))
        scores = self.predictor(w).scores
        return self.source.exact.map(lambda rows: scores(rows).T, self.rows)

    def kernel_scores(self, w: Array) -> Array:
        """Return each kernel's share F_m w_m of the scores F w, with shape (n_kernels, n_rows)."""
        if self.source.held is not None or not self.n_kernels:
            # Row m of this sparse matrix is w, with zeros for the other kernels' features.
            entries = w, (self.owners, np.arange(len(w)))
            return sparse.csr_array(entries, (self.n_kernels, len(w))) @ self.features().T
        return self.source.exact.map(self._map.function(self._split(w[None])), self.rows)[0]

    def predictor(self, w: Array) -> Predictor:
        """Return a `Predictor` that scores new rows by F w, for the features F and each row w.

        It leaves out the kernels whose entries of `w` are all 0.
        """
        parts = self.source.bank.parts_
        pairs = zip(self._map.components, self._split(w), strict=True)
        terms = [group.term(parts[k], k, piece) for (k, _, group), piece in pairs if piece.any()]
        return Predictor(terms, len(w), self.source.landmark_rows, "landmarks")

    def for_estimates(self) -> ExactSample:
        """Return the exact kernels on a sample of rows, for estimates that read all pairs.

        The source drew its sample once. The result has those of its rows that are in this view.
        """
        positions = np.full(self.source.n_rows, -1)
        positions[self.rows] = np.arange(self.n_rows)
        in_view = np.flatnonzero(positions[self.source.sampled] >= 0)
        gram = Gram(self.source.sample, in_view, self.kernels, self.factors)
        return ExactSample(gram, positions[self.source.sampled[in_view]])

    def centres(self) -> tuple[Array, Array]:
        """Return <phi_m(x_i), c_m>, of shape (n_kernels, n_rows), and |c_m|^2 for each kernel.

        They give each row's distance from a centre c_m. phi_m is the exact kernel's feature map,
        and c_m is its mean over the landmarks, since a mean over all rows would need every pair of
        rows.
        """
        landmarks = self.source.landmark_rows
        coef = self.factors[None, :, None] * np.full(len(landmarks), 1 / len(landmarks))
        function = partial(kernel_products, self.source.bank, self.kernels, landmarks, coef)
        return self.source.exact.map(function, self.rows)[0], function(landmarks)[0].mean(axis=1)

    def scores(self, functions: Sequence[SolvedFunction], rows: Array) -> Array:
        return self.take(rows).matvec(np.array([f.feature_coef for f in functions]))

    def function_norms(self, f: SolvedFunction) -> Array:
        """Return the RKHS norm of each kernel's component f_m = F_m w_m of `f`, which is |w_m|."""
        return np.sqrt(np.bincount(self.owners, np.asarray(f.feature_coef) ** 2, self.n_kernels))

    def parts_without_own_terms(
        self, f: SolvedFunction, shares: Array, row_means: Array | None
    ) -> tuple[Array, Array]:
        """Return each kernel's component f_m on a sample of f's rows, less each row's own term.

        Importances use these values, so that memorising rows earns no credit. Row i's own term is
        weights[m] * factors[m] * coef[i] * |F_m[i] - c_m|^2, where c_m is the sample's mean of the
        features F_m, weighted by `shares`. The results are the values, for the kernels of nonzero
        weight, and the sample's positions in `f.rows`.
        """
        sample, parts = evenly_spaced(len(f.rows), self.max_pairwise_rows), []
        gram, shares = self.take(f.rows[sample]), shares[sample] / shares[sample].sum()
        for m in np.flatnonzero(f.weights):
            features = gram.select(np.array([m])).features()
            distances = ((features - shares @ features) ** 2).sum(axis=1)
            own_terms = f.weights[m] * self.factors[m] * distances * f.coef[sample]
            parts.append(features @ np.asarray(f.feature_coef)[self.owners == m] - own_terms)
        return np.array(parts), sample


def _transposed_features(features: _ExplicitMap, rows: PreparedRows) -> Array:
    """Return the rows' features as (n_features, n_rows), since `map` joins blocks on the last axis.

    A few rows are taken at a time, which bounds the memory of the kernel values.
    """
    out = np.empty((len(rows), sum(sum(group.sizes) for _, _, group in features.components)))
    for chunk in chunks(len(rows), 256) if features.components else ():
        blocks = [F for k, _, one in features.components for F in one.features(rows[chunk].part(k))]
        np.concatenate(blocks, axis=1, out=out[chunk])
    return out.T


def _second_moments(features: _ExplicitMap, rows: PreparedRows, row_weights: Array) -> Array:
    """Return [F, 1]' diag(row_weights) [F, 1] for the features F of one block of rows."""

    def of_chunk(chunk: slice) -> Array:
        roots = np.sqrt(row_weights[chunk])[:, None]
        values = np.hstack([_transposed_features(features, rows[chunk]).T * roots, roots])
        return values.T @ values

    results = map(of_chunk, chunks(len(rows), 2048))
    return sum(results, next(results))
