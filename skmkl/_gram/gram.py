"""Frobenius inner products between centred kernels.

The combined kernel at fixed weights, held for many products with dense vectors.

The one interface through which solvers and bounds read kernel values.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._utils.arrays import Array, chunks, evenly_spaced
from .._utils.resources import Resources
from .preconditioner import Sketch, pivoted_whitening
from .sources import Source, StoredSource, upper_tiles

_TILE_VALUES = 2**20
G = TypeVar("G", bound="Gram")


@dataclass(frozen=True, eq=False)
class Gram:
    """Some kernels of a source on some of its rows, each multiplied by a factor.

    `take`, `select` and `divided` return views: they copy no kernel values.
    """

    source: Source
    rows: Array
    kernels: Array
    factors: Array

    @classmethod
    def of(cls, source: Source) -> "Gram":
        count = source.n_kernels
        return cls(source, np.arange(source.n_rows), np.arange(count), np.ones(count))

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
        """How many more values the cache holds."""
        return self.resources.capacity - self.source.n_cached

    @property
    def is_exact(self) -> bool:
        return self.source.is_exact

    @property
    def only_multiplies(self) -> bool:
        """Whether products with all its rows are cheap, and blocks or fewer rows are not."""
        return self.source.only_multiplies

    @property
    def n_landmarks(self) -> int | None:
        return self.source.n_landmarks

    @property
    def solver_family(self) -> str:
        return "blocks" if self.is_exact else "products" if self.only_multiplies else "features"

    @property
    def uncovered(self) -> str | None:
        return "a model with cells" if self.only_multiplies else None

    def exact_kernels(self) -> "Gram":
        return self.unapproximated()

    def for_estimates(self) -> "ExactSample":
        return self.exact_sample()

    def function(
        self,
        weights: Array,
        rows: Array,
        coef: Array,
        squares: Array,
        parts: Array | None,
        feature_coef: Array | None,
    ) -> Any:
        from .functions import FeatureExpansion, KernelExpansion

        if self.solver_family == "features":
            w: Any = feature_coef if len(weights) else np.zeros(0)
            return FeatureExpansion(self, weights, rows, coef, self.source, w)  # type: ignore
        return KernelExpansion(self, weights, rows, coef, squares, parts)

    def scores(self, functions: list) -> Array:
        from .predictors import KernelSums, stacked_coef

        everyone = np.arange(self.n_rows)
        if not self.is_exact:
            return np.array([function.scores(everyone) for function in functions])
        sums = KernelSums(np.array([f.weights for f in functions]), stacked_coef(functions))
        return sums.evaluate(
            lambda weights, rows, columns: self.combine(weights, rows, everyone[columns]),
            len(everyone),
            self.resources,
        )

    def nystrom_features(self, weights: Array, rank: int) -> Array:
        landmarks = evenly_spaced(self.n_rows, rank)
        block = self.combine(weights, landmarks, np.arange(self.n_rows))
        whitening, chosen = pivoted_whitening(block[:, landmarks])
        return self.resources.product(whitening, block[chosen])

    def low_rank(self, weights: Array, n_systems: int, capacity: float) -> Sketch:
        if self.only_multiplies:
            return replace(self.sketch(weights, int(256 / n_systems**0.5)), points=self.rows)
        rank = int(min(3 * np.sqrt(self.n_rows), max(capacity / (8 * self.n_rows), 32)))
        features, diagonal = self.nystrom_features(weights, rank), weights @ self.diagonals
        return Sketch.of(
            lambda rows: features[:, rows], weights, diagonal, rank, np.float64, self.resources
        )

    def unapproximated(self) -> "Gram":
        """The exact kernels, if this Gram `only_multiplies`. Estimates read blocks of those."""
        return replace(self, source=self.source.unapproximated())

    def sketch(self, weights: Array, max_rank: int) -> Sketch:
        """Of sum_m weights[m] K_m on all the source's rows, if this Gram `only_multiplies`."""
        weights = np.bincount(self.kernels, weights * self.factors, self.source.n_kernels)
        return self.source.sketch(weights, max_rank)

    @property
    def max_pairwise_rows(self) -> int:
        return self.source.max_pairwise_rows

    def take(self: G, rows: Array) -> G:
        """The view on some rows, which may repeat."""
        return replace(self, rows=self.rows[rows])

    def select(self: G, kernels: Array | slice) -> G:
        """The view on some kernels."""
        return replace(self, kernels=self.kernels[kernels], factors=self.factors[kernels])

    def divided(self, scales: Array) -> "Gram":
        """The view with each kernel divided by its scale."""
        return replace(self, factors=self.factors / scales)

    def with_cache_of_at_least(self, megabytes: float) -> "Gram":
        """The same values, for readers that may hold so many."""
        if self.resources.cache_size >= megabytes:
            return self
        source = copy.copy(self.source)
        source.resources = replace(self.resources, cache_size=megabytes)
        return replace(self, source=source)

    def for_repeated_use(self) -> "Gram":
        """The same values, stored if that is quicker and they leave the solver its share."""
        rows, positions = np.unique(self.rows, return_inverse=True)
        size = len(rows) ** 2 * (self.n_kernels + 2)
        if size > self.room or not self.source.worth_storing(self.kernels, rows):
            return self
        stack = self.source.fill(self.kernels, rows)
        source = StoredSource(stack, self.resources, self.source.n_cached + stack.size)
        source.features = self.source.table_features(rows)
        return Gram(source, positions, np.arange(self.n_kernels), self.factors)

    @cached_property
    def diagonals(self) -> Array:
        """K_m(i, i), shape (n_kernels, n_rows)."""
        values = self.source.diagonals(self.kernels, self.rows)
        return values if (self.factors == 1).all() else values * self.factors[:, None]

    def products(self, coef: Array) -> Array:
        """K_m @ coef, shape (n_kernels, n_rows). A matrix of coefficients adds a first axis."""
        vectors = np.atleast_2d(coef)
        support = np.flatnonzero(vectors.any(axis=0))
        vectors = np.ascontiguousarray(vectors[:, support])
        values = self.source.products(self.kernels, self.rows[support], vectors, self.rows)
        values *= self.factors[:, None]
        return values if coef.ndim == 2 else values[0]

    def norms(self, coef: Array) -> Array:
        """coef' K_m coef for each kernel."""
        support = np.flatnonzero(coef)
        return self.source.norms(self.kernels, self.rows[support], coef[support]) * self.factors

    def combine(self, weights: Array, rows: Array, columns: Array | None = None) -> Array:
        """A block of sum_m weights[m] K_m; without columns, the symmetric one on the rows."""
        used = np.flatnonzero(weights)
        return self.source.combine(
            self.kernels[used],
            weights[used] * self.factors[used],
            self.rows[rows],
            None if columns is None else self.rows[columns],
        )

    def products_of_each(self, rows: Array, starts: Array, coef: Array) -> Array:
        """`products` within each of many sets of rows, which lie end to end, cut by `starts`."""
        values = self.source.products_of_each(self.kernels, self.rows[rows], starts, coef)
        values *= self.factors[:, None]
        return values

    def combine_each(self, weights: Array, rows: Array, starts: Array) -> Array:
        """`combine` on each such set. The square blocks are flattened, and lie end to end."""
        used = np.flatnonzero(weights)
        factors = weights[used] * self.factors[used]
        return self.source.combine_each(self.kernels[used], factors, self.rows[rows], starts)

    def apply(self, weights: Array, rows: Array, coef: Array, columns: Array) -> Array:
        """coef @ K_theta[rows, columns]."""
        used, support = np.flatnonzero(weights), np.flatnonzero(coef)
        places = self.rows[rows[support]], coef[None, support], self.rows[columns]
        return (weights * self.factors)[used] @ self.source.products(self.kernels[used], *places)[0]

    def block(self, rows: Array | slice, columns: Array | slice) -> Array:
        """Shape (n_kernels, len(rows), len(columns)). The caller keeps it small."""
        values = self.source.block(self.kernels, self.rows[rows], self.rows[columns])
        if (self.factors != 1).any():
            values *= self.factors[:, None, None]
        return values

    def table_features(self, rows: Array) -> Array:
        """Return some rows' coded columns, of the tables that the kernels read."""
        return self.source.table_features(self.rows[rows])

    def centres(self) -> tuple[Array, Array]:
        """For a mean c_m of the exact kernels' training features: <phi_m(x_i), c_m>, |c_m|^2."""
        products, norms = self.source.centres(self.kernels, self.rows)
        return products * self.factors[:, None], norms * self.factors

    def exact_sample(self) -> "ExactSample":
        """The exact kernels, on as many of these rows as a pass over all pairs can afford."""
        source, rows, positions = self.source.exact_sample(self.rows)
        gram = self if self.is_exact else Gram(source, rows, self.kernels, self.factors)
        return ExactSample(gram, positions)

    def batches(self, values_per_kernel: float) -> Iterator[tuple[slice, "Gram"]]:
        """Views on so few kernels that blocks of the given size stay small."""
        for kernels in chunks(self.n_kernels, _TILE_VALUES / max(values_per_kernel, 1)):
            yield kernels, self.select(kernels)

    def tiles(self, side: int) -> list[tuple[slice, slice]]:
        """Square tiles of the upper triangle."""
        return list(upper_tiles(self.n_rows, side, side))


class FeatureGram(Gram):
    """A Gram of explicit features. Every method is of the view's rows and kernels."""

    source: Any

    @property
    def owners(self) -> Array:
        return np.repeat(np.arange(self.n_kernels), self.source.map.sizes[self.kernels])

    def has_features_of(self, other: "FeatureGram") -> bool:
        return self.source.map is other.source.map and np.array_equal(self.kernels, other.kernels)

    def features(self) -> Array:
        return self.source.features(self.kernels, self.rows)

    def matvec(self, w: Array) -> Array:
        return self.source.scores(self.kernels, self.rows, w)

    def rmatvec(self, coef: Array) -> Array:
        return self.source.pulls(self.kernels, self.rows, coef)

    def kernel_scores(self, w: Array) -> Array:
        return self.source.forward(self.kernels, self.rows, w)

    def second_moments(self, masses: Array) -> Array:
        return self.source.second_moments(self.kernels, self.rows, masses)


class ExactSample(NamedTuple):
    gram: Gram
    rows: Array  # their positions in the Gram that was asked


# Up to this many rows the whole matrix stays in the processor's cache, and is one strip.
_ONE_STRIP = 1400
_HEIGHT, _N_SHARES = 128, 4


class CombinedKernel:
    """Strips of the upper triangle of sum_m weights[m] K_m, in the precision `dtype`.

    At most `capacity` float64 values' worth are kept; the other strips are computed for each
    product. The kernel's mean is kept apart, so that a large constant costs no precision.
    """

    def __init__(self, gram: Gram, weights: Array, dtype: Any, capacity: float) -> None:
        self.gram, self.weights, self.dtype, size = gram, weights, dtype, gram.n_rows
        self.mean = gram.combine(weights, evenly_spaced(size, 16)).mean()
        room = capacity * 8 / np.dtype(dtype).itemsize
        self.parts = chunks(size, size if size <= _ONE_STRIP and 3 * size**2 <= room else _HEIGHT)
        sizes = np.cumsum([(part.stop - part.start) * (size - part.start) for part in self.parts])
        kept = self.parts[: sizes.searchsorted(room, side="right")]
        self.strips = gram.resources.in_threads(self._strip, kept, size**2)

    def _strip(self, part: slice) -> Array:
        rows = np.arange(part.start, self.gram.n_rows)
        top = rows[: part.stop - part.start]
        values = self.gram.combine(self.weights, top, None if len(top) == len(rows) else rows)
        return np.subtract(values, self.mean, out=np.empty(values.shape, self.dtype))

    def multiply(self, vectors: Array) -> Array:
        """vectors @ K, in float64."""
        sizes = np.abs(vectors).max(axis=1, keepdims=True) + 1e-300  # float32's range is narrow
        rounded = (vectors / sizes).astype(self.dtype)

        def share(first: int) -> Array:
            out = np.zeros(rounded.shape, self.dtype)
            for k in range(first, len(self.parts), _N_SHARES):
                part = self.parts[k]
                strip = self.strips[k] if k < len(self.strips) else self._strip(part)
                out[:, part.start :] += rounded[:, part] @ strip
                out[:, part] += rounded[:, part.stop :] @ strip[:, len(strip) :].T
            return out

        work = self.gram.n_rows**2 * (4 + len(vectors)) / 40
        firsts = range(min(_N_SHARES, len(self.parts)))
        first, *rest = self.gram.resources.in_threads(share, firsts, work)
        return sizes * sum(rest, first) + self.mean * vectors.sum(axis=1, keepdims=True)


def centred_inner_products(gram: Gram, shares: Array, target: Array) -> tuple[Array, Array]:
    """<K_m, K_l> and <K_m, target target'> after centring, with rows weighted by `shares`."""
    count = gram.n_kernels
    row_means, roots = gram.products(shares), np.sqrt(shares)
    row_means -= (row_means @ shares)[:, None] / 2
    inner = np.zeros((count, count))
    for top, side in gram.tiles(int(np.clip(np.sqrt(2**21 / count), 16, 256))):
        block = gram.block(top, side) - row_means[:, top, None] - row_means[:, None, side]
        flat = (block * np.outer(roots[top], roots[side])).reshape(count, -1)
        inner += (1 if top == side else 2) * (flat @ flat.T)
    return inner, gram.norms(shares * (target - shares @ target))
