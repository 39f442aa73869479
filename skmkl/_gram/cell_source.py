"""The Gram of a whole bank under landmarks and cells, which `cells.py` describes.

`CellSource` multiplies with the bank, and sketches it for a preconditioner. Members that have
`ExactSums`, such as a table's additive and linear kernels, need no approximation. If the rows are
too many, only a sample of them gets cells. The others stay where they are, in this process or on
Dask's workers, and each product makes two passes over them.
"""

from functools import cached_property, partial
from itertools import chain

import numpy as np

from .._data.table import object_array
from .._utils.arrays import Array, chunks, evenly_spaced
from .._utils.limits import LIMITS
from .._utils.threads import in_threads
from ..kernels._bank import Joined, Part, PreparedRows
from ..kernels._kernel import ExactSums
from .cells import MAX_LANDMARKS, Cells, CellTerm, scaled_features
from .gram import ExactSample, Gram, pivoted_whitening
from .held import BLOCK_STEP, Sketch
from .landmarks import AllRows, FeatureMap, LocalRows, RemoteRows
from .points import point_totals
from .sources import KernelRows, Source
from .terms import ExactSumTerm, Predictor, Term, combined

# The default cache holds this many float32 values of features and blocks. Cells are as large as
# that allows, but the size that results is at least `_MIN_SIZE`.
_STORED_VALUES = 2.09e8
_MIN_SIZE = 48
# The cells take this share of the cache, and leave the rest to the solver's preconditioner.
_CACHE_SHARE = 0.8
# A sketch is used again while neither the rank that is wanted nor any kernel's share of the sum has
# changed by more than this factor. Shares far below the second number count as equal, which halves
# the number of sketches, and saves an eighth of the solver's time on 30,000 rows.
_MAX_DRIFT, _SMALL_SHARE = 3.0, 0.03
# A sketch leaves out directions below this share of the largest, which float32 would not resolve.
_LEAST_PIVOT = 1e-8
# Its exact kernels are computed for this many rows at a time, which stay in the processor's cache.
_EXACT_ROWS_AT_ONCE = 512


class CellSource(Source):
    """A whole bank, approximated by landmarks and cells. Each part has its own of both.

    The rows are distinct points, so a Gram repeats a point for each of its targets. They are put in
    a new order, in which point i is at `row_of_point[i]`. The rows that have cells come first, and
    `kept` holds them in prepared form. `others` are the positions of the rest, and `exact` has the
    exact kernels on all the rows. A product costs the same on any subset of the rows.

    `components` divides the kernels into groups that one object multiplies with: a `Cells` for the
    approximated members of a part, and an `ExactSums` for its other members. Each is a tuple of the
    part's index, the members' positions in the bank, and that object.
    """

    def __init__(
        self, bank: Joined, exact: AllRows, lottery: Array, seed: int, max_size: int | None
    ) -> None:
        """Choose landmarks, and group the distinct rows in `exact` into cells of similar rows.

        A cell has at most `max_size` rows, if that is given. `lottery` has the positions of the
        rows that have weight, in a random order. If there are more rows than
        `LIMITS.max_rows_in_cells`, only the first in that order get cells. That limit is for two
        approximated kernels, as a table has, and more kernels lower it in proportion.
        """
        self.n_rows, self.n_kernels, self.resources = exact.n_rows, bank.n_kernels, exact.resources
        one_row = exact.fetch(np.arange(1))
        approximated = [_approximated(part, one_row.part(k)) for k, part in enumerate(bank.parts_)]
        n_approximated = max(sum(map(len, approximated)), 1)
        limit = 2 * LIMITS.max_rows_in_cells // max(n_approximated, 2)
        has_cells = np.full(self.n_rows, self.n_rows <= limit)
        has_cells[lottery[:limit]] = True
        order = np.argsort(~has_cells, kind="stable")
        self.bank, self.row_of_point = bank, np.argsort(order)
        self.kept = kept = exact.gather(np.flatnonzero(has_cells))
        self.others = np.arange(len(kept), self.n_rows)  # the rows that have no cells
        local = LocalRows(bank, kept, self.resources)
        self.exact = exact.take(order) if len(self.others) else local
        self.exact.persist()

        # For each kernel, a row stores a feature for each landmark, and half a row of a block in
        # each of two partitions. That is about 2 * size values, and the blocks' padding.
        size = int(_STORED_VALUES / (len(kept) * n_approximated) - BLOCK_STEP) // 2
        size = max(size - size % BLOCK_STEP, _MIN_SIZE)
        size = min(size, LIMITS.max_cell_size, max_size or size)
        lottery = self.row_of_point[lottery[:limit]]
        self.n_landmarks = min(size, MAX_LANDMARKS, len(lottery))

        def build(index: int) -> list[tuple[int, Array, ExactSums | Cells]]:
            part, members = bank.parts_[index], approximated[index]
            found: list[tuple[Array, ExactSums | Cells]] = []
            if len(members):
                rows = LocalRows(part.kernel, kept.parts[index], self.resources)
                room = _CACHE_SHARE * self.resources.capacity * len(members) / n_approximated
                cells = Cells(rows, members, lottery, size, room, seed)
                found.append((part.positions[members], cells))
            if (sums := part.kernel._exact_sums(kept.parts[index])) is not None:
                found.append((part.positions[sums.members], sums))
            return [(index, *component) for component in found]

        self.work = 200 * len(kept) * self.n_kernels
        self.components = [*chain(*in_threads(build, range(len(bank.parts_)), self.work))]
        self.cells = [(k, p, one) for k, p, one in self.components if isinstance(one, Cells)]
        self.n_cached = sum(cells.n_cached for _, _, cells in self.cells)
        # Products on the rows without cells need only the landmarks, and the exact sums without
        # their training rows. Both are small enough to send to Dask's workers.
        compact = [(index, positions, sums.compact()) for index, positions, sums in self.components]
        self.map = FeatureMap(bank, compact)
        # Dask's workers have the memory to keep those rows' features, so no pass computes them.
        self.held = None
        if isinstance(self.exact, RemoteRows):
            self.held = self.exact.hold(self.map.located, self.others)
        # The last result of `sketch`, after the logs of the figures that it was made for.
        self._sketch: tuple[Array, Sketch] | None = None

    def _statistics_of_others(self, coef: Array) -> Array:
        """Return coef @ F, summed over only the rows that are in no cell.

        For such a row the Gram is just F F', where F are the Nystrom features or those of a kernel
        with exact sums. So a product needs nothing of these rows but coef @ F, their statistics.
        `coef` has shape (vectors, all rows). The result has one array for each group of kernels in
        `components`, or a 0 for each if all the rows are in cells.
        """
        if not len(self.others):
            return np.zeros(len(self.components))
        if self.held is not None:
            return self.held.sum(_held_statistics, coef.T[len(self.kept) :])
        return self.exact.sum(self.map.statistics, self.others, coef.T[self.others])

    def multiply(self, coef: Array, weights: Array | None = None) -> Array:
        """Return coef @ K_m for every kernel and on all the rows, as (vectors, kernels, rows).

        `coef` has shape (vectors, rows). Given the kernels' `weights`, only their weighted sum is
        returned, as (vectors, rows).

        Each K_m is a low-rank F F', plus blocks within cells if it is approximated. First each
        group of kernels computes its statistics, coef @ F, over all the rows. Those give
        coef @ F F' on any row, and rows in cells add the products with their blocks.
        """
        kept, statistics = slice(len(self.kept)), list(self._statistics_of_others(coef))
        out: Array = np.empty((len(coef), self.n_kernels if weights is None else 0, self.n_rows))

        def of_component(k: int) -> Array | None:
            _, positions, sums = self.components[k]
            if weights is not None and not (weights[positions].any() or len(self.others)):
                return None
            if isinstance(sums, Cells):
                statistics[k], values = sums.products(coef[:, kept], statistics[k])
            else:
                statistics[k] = statistics[k] + sums.statistics(coef[:, kept])
                # None stands for the rows that the sums were made from, which are the kept ones.
                values = sums.function(statistics[k])(None)
            if weights is not None:
                return np.einsum("m,vmi->vi", weights[positions], values)
            out[:, positions, kept] = values
            return None

        # The interactions come last in a bank, and are slow to divide, so they start early.
        results = in_threads(of_component, range(0, -len(self.components), -1), self.work)
        if weights is not None:
            out = np.empty(coef.shape)
            out[:, kept] = sum(values for values in results if values is not None)
        if self.held is not None:
            out[..., kept.stop :] = self.held.map(partial(_held_values, statistics, weights))
        elif len(self.others):
            function = self.map.function(statistics)
            summed = function if weights is None else lambda rows: weights @ function(rows)
            out[..., kept.stop :] = self.exact.map(summed, self.others)
        return out

    def products(self, kernels: Array, rows: Array, coef: Array, columns: Array) -> Array:
        """Return coef @ K_m[rows, columns], taken from a product on all the rows and kernels."""
        if len(rows) == 0:
            return np.zeros((len(coef), len(kernels), len(columns)))
        out = self.multiply(point_totals(rows, coef, self.n_rows))
        if not np.array_equal(kernels, np.arange(self.n_kernels)):
            out = out.take(kernels, axis=1)
        return out.take(columns, axis=2)

    def block(self, kernels: Array, rows: Array, columns: Array) -> Array:
        """Return a block of the approximated kernels, with shape (kernels, rows, columns)."""
        if len(self.others):
            # `Cells.approximate` knows only rows that have cells, so multiply with unit vectors.
            return self.products(kernels, rows, np.eye(len(rows)), columns).transpose(1, 0, 2)
        out = self.exact.block(np.arange(self.n_kernels), rows, columns)
        for _, positions, cells in self.cells:
            out[positions] = cells.approximate(out[positions], rows, columns)
        return out[kernels]

    def diagonals(self, kernels: Array, rows: Array) -> Array:
        return self._diagonals[np.ix_(kernels, rows)]

    @cached_property
    def _diagonals(self) -> Array:
        """The exact K_m(i, i), as (kernels, rows). It is cached, since it reads all the rows."""
        return self.exact.diagonals(np.arange(self.n_kernels), np.arange(self.n_rows))

    @cached_property
    def mean_diagonals(self) -> Array:
        """Each kernel's mean of K_m(i, i)."""
        return self._diagonals.mean(axis=1)

    def sketch(self, weights: Array, rank: int) -> Sketch:
        """Return a low-rank approximation of sum_m weights[m] K_m, from which to precondition.

        It is a Nystrom approximation, on `rank` evenly spaced rows, of the Gram without its cells'
        blocks. Making it takes a pass over all the rows, so the last one is returned again if
        little has changed.
        """
        if self._sketch and self.has_sketch(weights, rank):
            return self._sketch[1]
        self._sketch = None  # The cache has room for only one.
        # Where room is short, a feature takes two bytes. With one byte, systems as ill-conditioned
        # as those of five million rows took nearly three times the steps of conjugate gradients.
        room = 8 * (self.resources.capacity - self.n_cached) / self.n_rows  # in bytes for each row
        dtype = np.float32 if 4 * rank <= room else np.int16
        diagonal, anchors = weights @ self._diagonals, evenly_spaced(len(self.kept), rank)
        features = _SketchFeatures(self, weights, anchors, diagonal.mean())
        sketch = Sketch(diagonal, features.rank, dtype)
        height = LIMITS.feature_chunk_rows

        def store(chunk: slice) -> None:
            rows = np.arange(chunk.start, chunk.stop)
            sketch.store(chunk.start, features(self.kept[rows], self.cached_features(rows)))

        # A chunk is stored whole, so one that has any rows without cells is computed as those are.
        n_first = len(self.kept) - len(self.kept) % height * bool(len(self.others))
        in_threads(store, chunks(n_first, height), self.work)
        for chunk in chunks(self.n_rows - n_first, 256 * height):
            rows = n_first + np.arange(chunk.start, chunk.stop)
            sketch.store(rows[0], self.exact.map(features.transposed, rows).T)
        self._sketch = self._profile(weights, rank), sketch
        return sketch

    def has_sketch(self, weights: Array, rank: int) -> bool:
        """Tell whether the last sketch will do for these kernel weights and this rank."""
        if self._sketch is None:
            return False
        return np.abs(self._profile(weights, rank) - self._sketch[0]).max() < np.log(_MAX_DRIFT)

    def _profile(self, weights: Array, rank: int) -> Array:
        """Return the logs of each kernel's share of the weighted sum, of its size and of `rank`."""
        sizes = weights * self.mean_diagonals
        return np.log(np.r_[sizes / sizes.sum() + _SMALL_SHARE, sizes.sum(), rank])

    def cached_features(self, rows: Array) -> list[Array]:
        """Return `scaled_features` of every approximated kernel, on some rows that have cells."""
        return [F for *_, one in self.cells for F in one.features_of(one.copies.inverse[rows])]

    def predictor(self, weights: Array, coef: Array) -> Predictor:
        """Return a `Predictor` that scores new rows by sum_m weights[p, m] coef[p] @ K_m.

        `coef` has shape (problems, n_rows). The predictor keeps the rows that are in cells. The
        other rows enter only through their features F, so it keeps just coef @ F for them, and its
        size does not grow with their number.
        """
        terms: list[Term] = []
        kept = coef[:, : len(self.kept)].copy()
        others = self._statistics_of_others(coef)
        for (index, positions, sums), statistics in zip(self.components, others, strict=True):
            part, rows = self.bank.parts_[index], self.kept.parts[index]
            # A part has one term for its cells, and one for its exact sums.
            of_term = weights[:, part.positions] * np.isin(part.positions, positions)
            if isinstance(sums, Cells):
                fields = sums.layout, rows, sums.on_first_rows(kept), sums.outside(kept, statistics)
                terms.append(CellTerm(of_term, part, index, *fields))
            elif len(self.others):
                statistics = statistics + sums.statistics(kept)
                terms.append(ExactSumTerm(of_term, part, index, sums.compact(), statistics))
            else:
                terms.append(ExactSumTerm(of_term, part, index, rows, kept))
        used = [term for term in terms if term.weights.any()]
        return Predictor(used, len(coef), self.kept, "cells")


def _held_statistics(located: list[tuple], coef: Array) -> Array:
    """Return what `FeatureMap.statistics` would, for rows that the map has `located`."""
    return object_array([sums.statistics(coef.T, rows) for _, sums, rows in located])


def _held_values(statistics: list[Array], weights: Array | None, located: list[tuple]) -> Array:
    """Return the values of `CellSource.multiply` on rows that its map has `located`."""
    pairs = zip(located, statistics, strict=True)
    values = np.hstack([sums.function(w)(rows) for (_, sums, rows), w in pairs])
    positions = np.concatenate([positions for positions, _, _ in located])
    return values[:, np.argsort(positions)] if weights is None else weights[positions] @ values


class _SketchFeatures:
    """The map from rows to the features of a sketch, which is small enough for Dask's workers.

    They are Nystrom features, on some anchor rows, of sum_m weights[m] Q_m. Q_m is the Gram without
    its cells' blocks: the Nystrom approximation of K_m, or K_m itself if it needs none. A sketch of
    the exact kernels would be far worse, since their fine structure acts as noise when there are
    few landmarks. The products are in float32, for which the sum is divided by its typical `size`.
    """

    def __init__(self, source: CellSource, weights: Array, anchors: Array, size: float) -> None:
        self.bank, self.weights, self.size = source.bank, weights / size, size
        self.landmarks = [(index, one.landmarks, one.units) for index, _, one in source.cells]
        factors: list[float] = []
        for _, positions, cells in source.cells:
            factors += list(self.weights[positions] * cells.units)
            self.weights[positions] = 0
        rows, own = source.kept[anchors], source.cached_features(anchors)
        weighted = [factor * F.astype(float) for factor, F in zip(factors, own, strict=True)]
        square = combined(self.bank, rows, rows, self.weights)
        square += sum(map(np.inner, weighted, own))
        inverse, chosen = pivoted_whitening(square, _LEAST_PIVOT * square.max())
        self.rank, self.anchors = len(chosen), rows[chosen].detached()
        self.inverse = inverse.T.astype(np.float32)
        self.mixers = [(inverse @ F[chosen]).T.astype(np.float32) for F in weighted]

    def __call__(self, rows: PreparedRows, known: list[Array]) -> Array:
        """Return the features of some rows, whose `scaled_features` are `known`."""
        pieces = chunks(len(rows), _EXACT_ROWS_AT_ONCE)
        exact = [combined(self.bank, rows[k], self.anchors, self.weights) for k in pieces]
        out = np.vstack(exact, dtype=np.float32) @ self.inverse
        for features, mixer in zip(known, self.mixers, strict=True):
            out += features @ mixer
        return out * np.float32(np.sqrt(self.size))

    def transposed(self, rows: PreparedRows) -> Array:
        """Return the features as (rank, n_rows). The rows are taken in pieces, for the cache."""
        out = np.empty((self.rank, len(rows)), np.float32)
        for piece in chunks(len(rows), LIMITS.feature_chunk_rows):
            known = []
            for index, landmarks, units in self.landmarks:
                known += scaled_features(landmarks, units, rows[piece].part(index))
            out[:, piece] = self(rows[piece], known).T
        return out


def _approximated(part: Part, one_row: KernelRows) -> Array:
    """Return the positions of a part's members that must be approximated by landmarks and cells.

    The other members, such as a linear kernel, have exact sums over the rows in linear time.
    `_exact_sums` needs prepared rows to tell which those are, and `one_row` is enough.
    """
    sums = part.kernel._exact_sums(one_row)
    return np.setdiff1d(np.arange(part.kernel.n_kernels), [] if sums is None else sums.members)


class CellGram(Gram):
    """A Gram of landmarks plus cells. Products are cheap, but cost as much on a subset of rows.

    Blocks are not cheap, so the solvers use products.
    """

    source: CellSource
    solver_family = "products"
    uncovered = "a model with cells"

    @property
    def diagonals(self) -> Array:  # type: ignore[override]
        """The exact K_m(i, i). The source keeps them, so a view need not keep a copy."""
        return self.source.diagonals(self.kernels, self.rows) * self.factors[:, None]

    def work_of_solves(self, sizes: list[int]) -> float:
        """Return 0, so that solvers take turns: they share one sketch. Products use the threads."""
        return 0.0

    def exact_kernels(self) -> Gram:
        return Gram(self.source.exact, self.rows, self.kernels, self.factors)

    def for_estimates(self) -> ExactSample:
        """Return the exact kernels on evenly spaced rows, for estimates that read all pairs."""
        positions = evenly_spaced(self.n_rows, self.max_pairwise_rows)
        rows = self.source.exact.fetch(self.rows[positions])
        source = LocalRows(self.source.bank, rows, self.resources)
        gram = Gram(source, np.arange(len(positions)), self.kernels, self.factors)
        return ExactSample(gram, positions)

    def _of_source(self, weights: Array) -> Array:
        """Convert weights to ones for all of the source's kernels, which are not scaled."""
        return np.bincount(self.kernels, weights * self.factors, self.source.n_kernels)

    def multiply(self, weights: Array, vectors: Array) -> Array:
        """Return vectors @ sum_m weights[m] K_m, with shape (n_vectors, n_rows)."""
        totals = point_totals(self.rows, vectors, self.source.n_rows)
        return self.source.multiply(totals, self._of_source(weights)).take(self.rows, axis=1)

    def mean_diagonal(self, weights: Array) -> float:
        """Return the mean of the diagonal of sum_m weights[m] K_m, over all the source's rows."""
        return float(self._of_source(weights) @ self.source.mean_diagonals)

    def has_low_rank(self, weights: Array, rank: float) -> bool:
        """Tell whether `low_rank` would return the sketch that it returned last."""
        return self.source.has_sketch(self._of_source(weights), int(rank))

    def low_rank(self, weights: Array, rank: float) -> Sketch:
        """Return a low-rank approximation of sum_m weights[m] K_m, from which to precondition.

        Its features have a row for each distinct point, and `self.rows` gives the point of each of
        this Gram's rows. It may be an earlier one, of about this `rank`.
        """
        return self.source.sketch(self._of_source(weights), int(rank))
