"""What a model with cells keeps in order to score new rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.linalg import solve

from .._persistence import stored
from .._utils.arrays import Array, chunks, distinct_rows, spread
from .._utils.resources import Resources
from ..kernels._by_column import Sum
from ..kernels._exact_sums import Summary
from ..kernels._joined import Joined, PreparedRows, naming_errors
from .cell_source import Multiplier
from .cells import Layout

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
        own, some = self.kernel.parts_[part], spread(len(self.support), _STAND_IN_ROWS)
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
