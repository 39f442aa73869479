"""A kernel for the few columns of a large table that act together.

The table bank's distances mix all the columns, so a rule on two or three of twenty is blurred by
the others. Here each such set has its own term: the product of a kernel on each one's bins.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from ..._data.opened import OpenTable
from ..._persistence import WithoutCaches, stored
from ..._utils.arrays import Array, chunks, offsets
from ..._utils.compiled import compiled
from .._exact_sums import ExactSums, Sum
from .._labels import LabelUse
from .bins import Bins, add_from_bins, add_to_bins, along_axes
from .coding import TableCoding
from .companion import Companion
from .examples import examples
from .interaction_search import Term, find_terms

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
