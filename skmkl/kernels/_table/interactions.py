"""A kernel for the few columns of a large table that act together.

The table bank's distances mix all the columns, so a rule on two or three of twenty is blurred by
the others. Here each such set has its own term: the product of a kernel on each one's bins.

Which few features act together: a greedy search by marginal likelihood, on histograms.

A term is a set of features, with the product of their bins' kernels. In that product's eigenbasis
the residuals' coefficients are nearly independent, so a term's likelihood has a closed form.

Sums over the rows in each bin, and features cut into a few bins with a kernel on those.
"""

import heapq
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import combinations
from math import prod
from typing import Any

import numpy as np

from ..._data.table import OpenTable
from ..._persistence import WithoutCaches, stored
from ..._utils.arrays import Array, chunks, distribution, offsets, quantiles
from ..._utils.compiled import compiled
from ..._utils.limits import LIMITS
from .._kernel import Companion, ExactSums, LabelUse, Sum
from .coding import TableCoding
from .relevances import Examples, examples

_NUMBER_BINS, _LEVEL_BINS = 24, 63
# The kernel between the lowest bin of a number and its highest is about exp(-_RATE).
_RATE = 2.0


@compiled
def add_to_bins(codes: Array, coef: Array, out: Array) -> None:
    if coef.shape[1] == 1:
        for i in range(len(codes)):
            out[codes[i], 0] += coef[i, 0]
        return
    for i in range(len(codes)):
        for k in range(coef.shape[1]):
            out[codes[i], k] += coef[i, k]


@compiled
def add_from_bins(codes: Array, table: Array, out: Array) -> None:
    if table.shape[1] == 1:
        for i in range(len(codes)):
            out[i, 0] += table[codes[i], 0]
        return
    for i in range(len(codes)):
        for k in range(table.shape[1]):
            out[i, k] += table[codes[i], k]


def bin_sums(codes: Array, values: Array, n_bins: int) -> Array:
    """For each bin, the sum of its rows of `values`."""
    out = np.zeros((n_bins, values.shape[1]))
    add_to_bins(codes, values, out)
    return out


def along_axes(matrices: list[Array], table: Array) -> Array:
    """The matrices' Kronecker product, times `table`."""
    width = table.shape[1]
    for matrix in matrices:  # each step moves the leading axis to the end
        table = table.reshape(matrix.shape[1], -1).T @ matrix.T
    return np.ascontiguousarray(table.reshape(width, -1).T)


@stored("table_bins")
@dataclass(frozen=True, eq=False)
class Bins:
    """One feature's bins. `knots` are the commonest levels, or the upper ends of numbers' bins.

    One more bin, the last, holds all other levels. `kernel` is 0 there. Elsewhere it is centred,
    and has unit variance, when the bins have their `masses`.
    """

    feature: int
    is_level: bool
    knots: Array
    masses: Array
    kernel: Array

    @classmethod
    def of(cls, feature: int, is_level: bool, values: Array, weights: Array) -> "Bins | None":
        """None if there would be only one."""
        knots, masses = distribution(values, weights)
        if is_level:
            common = np.sort(np.argsort(-masses, kind="stable")[:_LEVEL_BINS])
            knots, masses = knots[common], masses[common]
        elif len(knots) > _NUMBER_BINS:
            ends = np.unique(quantiles(knots, masses, np.arange(1, _NUMBER_BINS) / _NUMBER_BINS))
            ends = np.union1d(ends, knots[-1:])
            knots, masses = ends, np.bincount(ends.searchsorted(knots), masses)
        if len(knots) < 2:
            return None
        masses = masses / masses.sum()
        ranks = masses.cumsum() - masses / 2
        kernel = np.eye(len(knots)) if is_level else np.exp(-_RATE * np.abs(ranks - ranks[:, None]))
        kernel -= masses @ kernel
        kernel -= (kernel @ masses)[:, None]
        kernel /= masses @ kernel.diagonal()
        return cls(feature, is_level, knots, masses, np.pad(kernel, (0, 1)))

    def __len__(self) -> int:
        return len(self.kernel)

    def __call__(self, values: Array) -> Array:
        found = self.knots[:-1].searchsorted(values)
        if self.is_level:
            return np.where(self.knots[found] == values, found, len(self.knots))
        return found

    def spectrum(self) -> tuple[Array, Array]:
        """The kernel's positive eigenvalues, and a row of unit mean square for each."""
        roots = np.sqrt(self.masses)
        values, vectors = np.linalg.eigh(self.kernel[:-1, :-1] * roots * roots[:, None])
        return np.maximum(values[1:], 1e-12), np.pad(vectors.T[1:] / roots, ((0, 0), (0, 1)))


Term = tuple[int, ...]

_MAX_TERMS, _MAX_ORDER, _MAX_CELLS = 24, 6, 16_384
# A term is taken if its gain, measured afresh, is this share of the best gain known of another.
_GOOD_ENOUGH = 0.7
_VARIANCES = np.geomspace(1e-4, 3, 14)  # of a term, over that of the residuals
# A cell whose few residuals are all small is not free of noise. It gets this share of the mean.
_NOISE_FLOOR = 1 / 6
_ADDITIVE_SWEEPS = 3


@dataclass(frozen=True)
class _Estimate:
    """A term's gain in nats, its likeliest variance, and its coefficients' posterior means."""

    gain: float
    variance: float
    coef: Array


class _Residuals:
    """What the terms so far leave of the targets."""

    def __init__(self, data: Examples, bins: list[Bins]) -> None:
        self.bins = bins
        self.codes = [one(data.rows.dense[:, one.feature]).astype(np.int32) for one in bins]
        self.spectra = [one.spectrum() for one in bins]
        self.precisions = data.precisions[:, None]
        self._become(np.array(data.targets, order="C"))

    def _become(self, values: Array) -> None:
        self.values, self.weighted = values, values * self.precisions
        self.noise = float(np.vdot(self.weighted, values)) / values.size + 1e-12
        own = (self.weighted**2).mean(axis=1, keepdims=True)
        self.squares = (1 - _NOISE_FLOOR) * own + _NOISE_FLOOR * self.noise * self.precisions

    def _cells(self, term: Term) -> Array:
        cells = self.codes[term[0]]
        for j in term[1:]:
            cells = cells * len(self.bins[j]) + self.codes[j]
        return cells

    def estimate(self, term: Term) -> _Estimate:
        cells, n_cells = self._cells(term), prod(len(self.bins[j]) for j in term)
        values, bases = zip(*(self.spectra[j] for j in term), strict=True)
        sums = along_axes(list(bases), bin_sums(cells, self.weighted, n_cells))
        squares = bin_sums(cells, self.squares, n_cells)
        noises = along_axes([basis**2 for basis in bases], squares)[:, 0] + 1e-30
        # A coefficient's ratio of signal to noise is its strength times the term's variance.
        strengths = reduce(np.multiply.outer, values).ravel() * noises / self.noise
        # Coefficients of about equal strength are counted together.
        grades = np.maximum(np.round(4 * np.log(strengths)) + 40, 0).astype(np.intp)
        counts = np.bincount(grades) * sums.shape[1]
        energies = np.bincount(grades, np.einsum("ck,ck->c", sums, sums) / noises)
        ratios = np.outer(_VARIANCES, np.exp((np.arange(len(counts)) - 40) / 4))
        gains = (ratios / (1 + ratios) @ energies - np.log1p(ratios) @ counts) / 2
        variance = _VARIANCES[gains.argmax()]
        shrinkage = variance * strengths / (1 + variance * strengths) * self.noise / noises
        return _Estimate(gains.max(), variance * self.noise, sums * shrinkage[:, None])

    def subtract(self, term: Term, coef: Array) -> None:
        """The step is searched for, because dependent features make the coefficients overlap."""
        table = along_axes([self.spectra[j][1].T for j in term], coef)
        fitted = np.zeros_like(self.values)
        add_from_bins(self._cells(term), table, fitted)
        step = np.vdot(fitted, self.weighted) / (np.vdot(fitted, fitted * self.precisions) + 1e-300)
        self._become(self.values - min(step, 1) * fitted)


def find_terms(data: Examples, bins: list[Bins]) -> dict[Term, float]:
    """Sets of positions in `bins`, each with its share of the targets' variance.

    The candidates are all the pairs, and each term that was taken with one feature more.
    """
    residuals, features = _Residuals(data, bins), range(len(bins))
    for j in [*features] * _ADDITIVE_SWEEPS:
        residuals.subtract((j,), residuals.estimate((j,)).coef)
    queue: list[tuple[float, Term]] = []
    seen: set[Term] = set()

    def offer(term: Term) -> None:
        n_cells = prod(len(bins[j].knots) for j in term)
        if term not in seen and len(term) <= _MAX_ORDER and n_cells <= _MAX_CELLS:
            seen.add(term)
            heapq.heappush(queue, (-residuals.estimate(term).gain, term))

    for pair in combinations(features, 2):
        offer(pair)
    found: dict[Term, float] = {}
    while queue and -queue[0][0] > LIMITS.least_interaction_gain and len(found) < _MAX_TERMS:
        term = heapq.heappop(queue)[1]
        estimate = residuals.estimate(term)
        if estimate.gain <= LIMITS.least_interaction_gain:
            continue
        if queue and estimate.gain < -_GOOD_ENOUGH * queue[0][0]:
            heapq.heappush(queue, (-estimate.gain, term))
            continue
        found[term] = estimate.variance
        residuals.subtract(term, estimate.coef)
        residuals.subtract(term, residuals.estimate(term).coef)
        for j in set(features).difference(term):
            offer(tuple(sorted((*term, j))))
    return found


# The search costs the square of the features, times the rows, times the targets.
_MAX_FEATURES, _MAX_ROWS, _MAX_TARGET_VALUES = 32, 100_000, 1_000_000
_TILE_WIDTH = 256


@compiled
def _add_terms(
    rows: Array, values: Array, members: Array, starts: Array, variances: Array, out: Array
) -> None:
    """`values[rows[i, j]]` is feature j's kernel on row i. The last row of `values` is scratch."""
    term = values[-1]
    for i in range(len(rows)):
        total = out[i]
        for t in range(len(variances)):
            first = values[rows[i, members[starts[t]]]]
            for k in range(len(term)):
                term[k] = variances[t] * first[k]
            for position in range(starts[t] + 1, starts[t + 1] - 1):
                factor = values[rows[i, members[position]]]
                for k in range(len(term)):
                    term[k] *= factor[k]
            last = values[rows[i, members[starts[t + 1] - 1]]]
            for k in range(len(term)):
                total[k] += term[k] * last[k]


@stored("table_interactions")
class Interactions(WithoutCaches, Companion):
    """Prepared rows hold a bin for each of `bins`. `terms` are sets of positions among those."""

    uses_labels = True
    # The terms were picked for fitting these labels. Half the others' size lowers the loss by 0.2%.
    emphasis = 0.5

    def __init__(
        self, coding: TableCoding, bins: list[Bins], terms: list[Term], variances: Array
    ) -> None:
        self.coding, self.bins, self.terms, self.variances = coding, bins, terms, variances

    @classmethod
    def of(
        cls, coding: TableCoding, sizes: Array, X: Any, y: Array, weights: Array, groups: Any
    ) -> "Interactions | None":
        """None if no term is found. Of many features, those of the largest `sizes` are searched."""
        data = examples(coding(X), y, weights, groups, _MAX_ROWS)
        if data is None:
            return None
        data = data.take(np.arange(len(data.rows))[: _MAX_TARGET_VALUES // data.targets.shape[1]])
        features = np.sort(np.argsort(-sizes, kind="stable")[:_MAX_FEATURES]).tolist()
        cuts = (
            Bins.of(j, bool(coding.is_level[j]), data.rows.dense[:, j], data.precisions)
            for j in features
        )
        bins = [one for one in cuts if one is not None]
        found = find_terms(data, bins)
        if not found:
            return None
        used = sorted({j for term in found for j in term})
        terms = [tuple(map(used.index, term)) for term in found]
        variances = np.array(list(found.values()))
        return cls(coding, [bins[j] for j in used], terms, variances / variances.sum())

    @cached_property
    def columns(self) -> Array:  # type: ignore[override]
        return np.unique(self._owners)

    @cached_property
    def _owners(self) -> Array:
        return self.coding.owners[[one.feature for one in self.bins]]

    @cached_property
    def starts(self) -> Array:
        """Where each term's cells start, when the terms' tables lie end to end."""
        return offsets(np.array([prod(len(self.bins[j]) for j in term) for term in self.terms]))

    @cached_property
    def _strides(self) -> Array:
        strides = np.zeros((len(self.terms), len(self.bins)), np.float32)
        for t, term in enumerate(self.terms):
            for place, j in enumerate(term):
                strides[t, j] = prod(len(self.bins[k]) for k in term[place + 1 :])
        return strides

    def cells(self, A: Array) -> Array:
        """Each row's cell in each term's table: (terms, rows). float32 holds these exactly."""
        within = (self._strides @ A.T.astype(np.float32)).astype(np.int32)
        return within + self.starts[:-1, None].astype(np.int32)

    def tables(self, sums: Array) -> Array:
        """From the coefficients' sums in the cells to the functions' values there."""
        parts = np.split(sums.T, self.starts[1:-1])
        return np.vstack(
            [
                variance * along_axes([self.bins[j].kernel for j in term], part)
                for term, variance, part in zip(self.terms, self.variances, parts, strict=True)
            ]
        )

    def _label_use(self) -> LabelUse:
        return LabelUse(unpaid=("TableBank",), n_parameters=0)

    def member_labels(self) -> list[str]:
        return ["interactions"]

    def prepare(self, X: Any) -> Array:
        table = OpenTable.of(X)
        dense = self.coding(table).dense
        out = np.empty((len(dense), len(self.bins)), np.uint8)
        for j, one in enumerate(self.bins):
            out[:, j] = one(dense[:, one.feature])
        if self.may_be_absent:
            out[table.missing_rows()] = [len(one) - 1 for one in self.bins]
        return out

    def evaluate(self, A: Array, B: Array) -> Array:
        rows = A + offsets(np.array([len(one) for one in self.bins]))[:-1]
        members, starts = np.concatenate(self.terms), offsets(np.array([*map(len, self.terms)]))
        out = np.empty((len(A), len(B)))
        for part in chunks(len(B), _TILE_WIDTH):
            values = [one.kernel.take(B[part, j], axis=1) for j, one in enumerate(self.bins)]
            tile = np.zeros((len(A), part.stop - part.start))
            _add_terms(rows, np.vstack([*values, tile[:1]]), members, starts, self.variances, tile)
            out[:, part] = tile
        return out

    def diagonal(self, A: Array, members: Array) -> Array:
        own = [one.kernel.diagonal()[A[:, j]] for j, one in enumerate(self.bins)]
        out = np.zeros((1, len(A)))
        for term, variance in zip(self.terms, self.variances, strict=True):
            out += variance * prod(own[j] for j in term)
        return out

    def features(self, A: Array) -> None:
        return None

    def _exact_sums(self, A: Array) -> "TermSums":
        return TermSums(self, self.cells(A))

    def mixed(self, A: Array, donors: Array, is_moved: Array) -> Array:
        return np.where(is_moved[self.columns.searchsorted(self._owners)], donors, A)

    def by_column(self, A: Array, statistics: Array) -> Array:
        """A term's features share it equally. If they are independent, that is Shapley's split."""
        tables, places = self.tables(statistics), self.columns.searchsorted(self._owners)
        out = np.zeros((len(self.columns), len(statistics), len(A)))
        for term, cells in zip(self.terms, self.cells(A), strict=True):
            share = tables[cells].T / len(term)
            for j in term:
                out[places[j]] += share
        return out


@stored("table_term_sums")
@dataclass(frozen=True, eq=False)
class TermSums(ExactSums):
    """The statistics are the coefficients' sums in each cell. `training` has the rows' cells."""

    kernel: Interactions
    training: Any

    def _cells(self, rows: Array | None) -> Array:
        return self.training if rows is None else self.kernel.cells(rows)

    def statistics(self, coef: Array, rows: Any = None) -> Array:
        by_row, out = np.ascontiguousarray(coef.T), np.zeros((self.kernel.starts[-1], len(coef)))
        for cells in self._cells(rows):
            add_to_bins(cells, by_row, out)
        return out.T

    def function(self, statistics: Array) -> Sum:
        tables = self.kernel.tables(statistics)

        def evaluate(rows: Array | None) -> Array:
            cells = self._cells(rows)
            out = np.zeros((cells.shape[1], len(statistics)))
            for own in cells:
                add_from_bins(own, tables, out)
            return out.T[:, None]

        return evaluate

    def compact(self) -> "TermSums":
        return replace(self, training=None)
