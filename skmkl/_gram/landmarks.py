"""The exact kernels on prepared rows that stay on Dask's workers.

Grams given by features, K_m = Phi_m Phi_m', at a cost linear in the rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from .._data.distributed import DaskBlocks
from .._utils.arrays import Array, chunks
from .._utils.resources import Resources
from ..kernels._bank import Joined, PreparedRows
from .sources import KernelSource, Source, kernel_products

# Newton's method factors a matrix with a row for each feature, so wider linear kernels get
# Nystrom features like any other.
MAX_EXACT_FEATURES = 4096
_BLOCK_ROWS = 4096
_SERIAL = Resources(n_jobs=1)


class FeatureMap:
    """Exact features for linear kernels, and Nystrom features for the others.

    A function of kernel m is a vector w, or its `expansion`: coefficients on the kernel's values
    at the landmarks, or on the exact features. Either way its norm is |w|, in the exact space.
    """

    def __init__(self, kernel: Joined, landmarks: PreparedRows) -> None:
        self.kernel, self.landmarks = kernel, landmarks
        self.whitening: list[Array | None] = []
        self.sizes = np.zeros(kernel.n_kernels, dtype=np.intp)
        for m in range(kernel.n_kernels):
            exact = self._exact(landmarks, m)
            if exact is not None and exact.shape[1] <= max(MAX_EXACT_FEATURES, len(landmarks)):
                self.whitening.append(None)
                self.sizes[m] = exact.shape[1]
                continue
            values, vectors = np.linalg.eigh(kernel.stack(landmarks, landmarks, np.array([m]))[0])
            kept = values > 1e-11 * max(values[-1], 1e-300)
            self.whitening.append(vectors[:, kept] / np.sqrt(values[kept]))
            self.sizes[m] = kept.sum()
        self.is_exact = np.array([matrix is None for matrix in self.whitening])

    def _exact(self, data: PreparedRows, m: int) -> Any:
        owner = self.kernel.owner_[m]
        return self.kernel.parts_[owner].kernel.features(data.part(owner))

    def expansion(self, m: int, w: Array) -> Array:
        matrix = self.whitening[m]
        return w if matrix is None else matrix @ w

    def features(self, data: PreparedRows, kernels: Array) -> Array:
        """The kernels' features side by side."""
        ends = np.cumsum(self.sizes[kernels])
        out = np.empty((len(data), ends[-1] if len(ends) else 0))
        sampled = kernels[~self.is_exact[kernels]]
        for rows in chunks(len(data), 256):
            values = iter(self.kernel.stack(data[rows], self.landmarks, sampled))
            for m, end in zip(kernels, ends, strict=True):
                matrix = self.whitening[m]
                part = self._exact(data[rows], m) if matrix is None else next(values) @ matrix
                out[rows, end - self.sizes[m] : end] = (
                    part.toarray() if sparse.issparse(part) else part
                )
        return out

    def forward(self, data: PreparedRows, kernels: Array, expansions: list[Array]) -> Array:
        return evaluate_expansions(
            self.kernel, self.landmarks, data, kernels, self.is_exact[kernels], expansions
        )

    def backward(self, data: PreparedRows, coef: Array, kernels: Array) -> Array:
        """Phi_m' coef for each kernel, end to end."""
        sampled = kernels[~self.is_exact[kernels]]
        vectors = np.broadcast_to(coef, (len(sampled), len(coef)))
        count = len(self.landmarks)
        sums = iter(
            kernel_products(self.kernel, sampled, data, vectors, self.landmarks, count, _SERIAL)
        )
        parts = [np.zeros(0)]  # there may be no kernels, if all are constant
        for m in kernels:
            matrix = self.whitening[m]
            parts.append(coef @ self._exact(data, m) if matrix is None else next(sums) @ matrix)
        return np.concatenate(parts)

    def values(self, data: PreparedRows, kernels: Array) -> Iterator[tuple[slice, int, Any]]:
        """For a few rows and one of the kernels at a time: what its expansions multiply."""
        sampled = np.flatnonzero(~self.is_exact[kernels])
        for k in np.flatnonzero(self.is_exact[kernels]):
            yield slice(None), int(k), self._exact(data, kernels[k])
        for rows in chunks(len(data), 256):
            for some in chunks(len(sampled), 16):
                stack = self.kernel.stack(data[rows], self.landmarks, kernels[sampled[some]])
                for k, values in zip(sampled[some], stack, strict=True):
                    yield rows, int(k), values


def evaluate_expansions(
    kernel: Joined,
    landmarks: PreparedRows,
    data: PreparedRows,
    kernels: Array,
    is_exact: Array,
    expansions: list[Array],
) -> Array:
    """Each kernel's function on the rows, shape (kernels, rows)."""
    out = np.empty((len(kernels), len(data)))
    for k in np.flatnonzero(is_exact):
        owner = kernel.owner_[kernels[k]]
        out[k] = kernel.parts_[owner].kernel.features(data.part(owner)) @ expansions[k]
    if len(sampled := np.flatnonzero(~is_exact)):
        coef = np.array([expansions[k] for k in sampled])
        out[sampled] = kernel_products(
            kernel, kernels[sampled], landmarks, coef, data, len(data), _SERIAL
        )
    return out


class Blocks(Protocol):
    """Prepared rows, wherever they live."""

    n_rows: int

    def map(self, function: Callable, rows: Array, *vectors: Array) -> Array:
        """`function(data, *vectors)` on blocks of the rows, joined along the last axis."""

    def sum(self, function: Callable, rows: Array, *vectors: Array) -> Array:
        """The same, added up."""


class LocalBlocks:
    """Prepared rows in this process."""

    def __init__(self, data: PreparedRows, resources: Resources, size: int = _BLOCK_ROWS) -> None:
        self.data, self.resources, self.n_rows, self.size = data, resources, len(data), size

    def _results(self, function: Callable, rows: Array, vectors: tuple) -> Iterator[Array]:
        def run(part: slice) -> Array:
            return function(self.data[rows[part]], *(vector[part] for vector in vectors))

        parts = chunks(len(rows), self.size)
        for batch in chunks(len(parts), 8):  # few results are alive at once
            yield from self.resources.in_threads(run, parts[batch], 2000 * len(rows))

    def map(self, function: Callable, rows: Array, *vectors: Array) -> Array:
        return np.concatenate(list(self._results(function, rows, vectors)), axis=-1)

    def sum(self, function: Callable, rows: Array, *vectors: Array) -> Array:
        results = self._results(function, rows, vectors)
        total = next(results)
        for result in results:
            total += result
        return total


def _transposed(features: FeatureMap, kernels: Array, data: PreparedRows) -> Array:
    return features.features(data, kernels).T


def _scores(
    features: FeatureMap, kernels: Array, expansions: list[Array], data: PreparedRows
) -> Array:
    out = np.zeros((len(data), expansions[0].shape[1]))
    for rows, k, values in features.values(data, kernels):
        out[rows] += values @ expansions[k]
    return out.T


def _pulls(features: FeatureMap, kernels: Array, data: PreparedRows, coef: Array) -> Array:
    sums: list[Any] = [0.0] * len(kernels)
    for rows, k, values in features.values(data, kernels):
        sums[k] += coef[rows].T @ values
    pairs = zip(sums, (features.whitening[m] for m in kernels), strict=True)
    return np.hstack([total if matrix is None else total @ matrix for total, matrix in pairs])


def _landmark_means(features: FeatureMap, kernels: Array, data: PreparedRows) -> Array:
    count = len(features.landmarks)
    coef = np.full((len(kernels), count), 1 / count)
    return kernel_products(
        features.kernel, kernels, features.landmarks, coef, data, len(data), _SERIAL
    )


def _second_moments(
    features: FeatureMap, kernels: Array, data: PreparedRows, weights: Array
) -> Array:
    size = features.sizes[kernels].sum() + 1
    out = np.zeros((size, size))
    for rows in chunks(len(data), 2048):
        root = np.sqrt(weights[rows])[:, None]
        values = np.hstack([features.features(data[rows], kernels) * root, root])
        out += values.T @ values
    return out


class FeatureSource(Source):
    """A feature map on blocks of rows. No feature outlives the block that it belongs to.

    `exact` holds the exact kernels on the rows `drawn`. `landmarks` are positions too.
    """

    is_exact = False
    max_pairwise_rows = 2048

    def __init__(
        self, features: FeatureMap, blocks: Blocks, exact: Source, drawn: Array, landmarks: Array
    ) -> None:
        self.map, self.blocks, self.resources = features, blocks, exact.resources
        self.exact, self.drawn, self.landmarks = exact, drawn, landmarks
        self.n_landmarks = len(landmarks)
        self.n_rows, self.n_kernels = blocks.n_rows, features.kernel.n_kernels

    def split(self, kernels: Array, vector: Array) -> list[Array]:
        """A vector over the features of some kernels, cut into one for each."""
        return np.split(vector, np.cumsum(self.map.sizes[kernels])[:-1])

    def forward(self, kernels: Array, rows: Array, w: Array) -> Array:
        """Phi_m w_m, shape (kernels, rows)."""
        expansions = list(map(self.map.expansion, kernels, self.split(kernels, w)))
        return self.blocks.map(
            partial(self.map.forward, kernels=kernels, expansions=expansions), rows
        )

    def backward(self, kernels: Array, rows: Array, coef: Array) -> Array:
        """Phi' coef."""
        support = np.flatnonzero(coef)
        if len(support) == 0:
            return np.zeros(self.map.sizes[kernels].sum())
        function = partial(self.map.backward, kernels=kernels)
        return self.blocks.sum(function, rows[support], coef[support])

    def scores(self, kernels: Array, rows: Array, w: Array) -> Array:
        """Phi w for each row of `w`, from one pass over the kernels that any of them uses."""
        parts = self.split(kernels, w.T)
        used = [k for k, part in enumerate(parts) if part.any()]
        if not used:
            return np.zeros((len(w), len(rows)))
        if len(w) == 1:
            vector = np.concatenate([parts[k][:, 0] for k in used])
            return self.forward(kernels[used], rows, vector).sum(axis=0, keepdims=True)
        expansions = [self.map.expansion(kernels[k], parts[k]) for k in used]
        return self.blocks.map(partial(_scores, self.map, kernels[used], expansions), rows)

    def pulls(self, kernels: Array, rows: Array, coef: Array) -> Array:
        """Phi' a for each row of `coef`, from one pass."""
        support = np.flatnonzero(coef.any(axis=0))
        if len(coef) == 1 or len(support) == 0:
            return np.array([self.backward(kernels, rows, vector) for vector in coef])
        return self.blocks.sum(partial(_pulls, self.map, kernels), rows[support], coef.T[support])

    def features(self, kernels: Array, rows: Array) -> Array:
        """Phi on a few rows."""
        return self.blocks.map(partial(_transposed, self.map, kernels), rows).T

    def second_moments(self, kernels: Array, rows: Array, weights: Array) -> Array:
        """[Phi, 1]' diag(weights) [Phi, 1]."""
        return self.blocks.sum(partial(_second_moments, self.map, kernels), rows, weights)

    def centres(self, kernels: Array, rows: Array) -> tuple[Array, Array]:
        """The centre is the landmarks' mean."""
        function = partial(_landmark_means, self.map, kernels)
        return self.blocks.map(function, rows), function(self.map.landmarks).mean(axis=1)

    def diagonals(self, kernels: Array, rows: Array) -> Array:
        return self.blocks.map(partial(self.map.kernel.diagonal, members=kernels), rows)

    def block(self, kernels: Array, rows: Array, columns: Array) -> Array:
        left, right = (self.split(kernels, self.features(kernels, r).T) for r in (rows, columns))
        return np.array([a.T @ b for a, b in zip(left, right, strict=True)])

    def products(self, kernels: Array, rows: Array, coef: Array, columns: Array) -> Array:
        return np.array(
            [self.forward(kernels, columns, self.backward(kernels, rows, c)) for c in coef]
        )

    def norms(self, kernels: Array, rows: Array, coef: Array) -> Array:
        return np.array([v @ v for v in self.split(kernels, self.backward(kernels, rows, coef))])

    def combine(self, kernels: Array, weights: Array, rows: Array, columns: Array | None) -> Array:
        left = self.features(kernels, rows)
        right = left if columns is None else self.features(kernels, columns)
        return (left * np.repeat(weights, self.map.sizes[kernels])) @ right.T

    def exact_sample(self, rows: Array) -> tuple[Source, Array, Array]:
        positions = np.full(self.n_rows, -1)
        positions[rows] = np.arange(len(rows))
        found = np.flatnonzero(positions[self.drawn] >= 0)
        return self.exact, found, positions[self.drawn[found]]


def concatenate(pieces: Any) -> Any:
    """Prepared rows of one kernel, end to end."""
    first = pieces[0]
    if isinstance(first, PreparedRows):
        parts = [concatenate([one.part(k) for one in pieces]) for k in range(len(first.parts))]
        return PreparedRows(parts, np.arange(sum(map(len, pieces))))
    if is_dataclass(first):
        columns = zip(*(vars(one).values() for one in pieces), strict=True)
        return type(first)(*map(concatenate, columns))  # type: ignore[misc]
    if sparse.issparse(first):
        return type(first)(sparse.vstack(pieces, format="csr"))  # older scipy gives a matrix
    return None if first is None else np.concatenate(pieces)


def gathered(blocks: DaskBlocks, rows: Array) -> PreparedRows:
    """Some rows of Dask data. The workers prepare them, so only what the kernels read arrives."""
    pieces, order = blocks.collect(PreparedRows.detached, rows)
    return concatenate(pieces)[order].detached()


def _products(
    kernel: Joined, kernels: Array, left: PreparedRows, coef: Array, data: PreparedRows
) -> Array:
    vectors = (np.broadcast_to(vector, (len(kernels), len(left))) for vector in coef)
    serial = Resources(n_jobs=1)
    return np.array(
        [kernel_products(kernel, kernels, left, own, data, len(data), serial) for own in vectors]
    )


class RemoteSource(Source):
    """Row i stands at `places[i]` in the `blocks`. Only a block's shorter side is fetched."""

    def __init__(
        self, kernel: Joined, blocks: DaskBlocks, places: Array, resources: Resources
    ) -> None:
        self.kernel, self.blocks, self.places = kernel, blocks, places
        self.n_rows, self.n_kernels, self.resources = len(places), kernel.n_kernels, resources

    def fetch(self, rows: Array) -> PreparedRows:
        return gathered(self.blocks, self.places[rows])

    def block(self, kernels: Array, rows: Array, columns: Array) -> Array:
        if len(rows) > len(columns):
            return self.block(kernels, columns, rows).transpose(0, 2, 1)
        function = partial(self.kernel.stack, self.fetch(rows), members=kernels)
        return self.blocks.map(function, self.places[columns])

    def diagonals(self, kernels: Array, rows: Array) -> Array:
        return self.blocks.map(partial(self.kernel.diagonal, members=kernels), self.places[rows])

    def products(self, kernels: Array, rows: Array, coef: Array, columns: Array) -> Array:
        function = partial(_products, self.kernel, kernels, self.fetch(rows), coef)
        return self.blocks.map(function, self.places[columns])

    def combine(self, kernels: Array, weights: Array, rows: Array, columns: Array | None) -> Array:
        if columns is not None and len(rows) > len(columns):
            return self.combine(kernels, weights, columns, rows).T
        function = partial(self.kernel.combine, self.fetch(rows), members=kernels, weights=weights)
        return self.blocks.map(function, self.places[rows if columns is None else columns])

    def exact_sample(self, rows: Array) -> tuple[Source, Array, Array]:
        everyone = np.arange(len(rows))
        source = KernelSource(self.kernel, self.fetch(rows), len(rows), self.resources)
        return source, everyone, everyone
