"""Each column's part of each row's score.

The parts are measured from *reference* rows, which are some of those that the model keeps. The
kernels' paths start from a few of them, the *background*. What is left over on average is then
measured on them all, so that each column's part has mean 0 there.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from .._data.levels import expecting_gaps
from .._data.schema import TableSchema
from .._utils.arrays import Array, chunks, evenly_spaced
from .._utils.resources import Resources, require_memory
from ..kernels._adapters import Absence, MeanImputed
from ..kernels._bank import Joined, PreparedRows
from ..kernels._by_column import Sum, by_column, can_be_split
from .absent import absent_views, prepare_present
from .model import Model, on_rows

_N_CANDIDATES, _N_REFERENCE, _N_BACKGROUND = 2048, 256, 32
_VALUES_AT_ONCE, _N_PIECES = 2**22, 8


@dataclass(frozen=True, eq=False)
class _Reference:
    """For one kernel: its background rows, and the means of its parts and of its score."""

    background: PreparedRows
    centres: Array
    baseline: Array


_REFERENCES: WeakKeyDictionary[Model, dict[int, _Reference]] = WeakKeyDictionary()


def feature_contributions(model: Model, X: Any, intercepts: Array, n_jobs: int | None) -> Any:
    """Shape (n_rows, n_columns + 1, n_problems), for rows that the schema has read."""
    explainer = _Explainer(model, intercepts)
    return on_rows(
        explainer, X, lambda: np.zeros((1, explainer.width + 1, len(intercepts))), n_jobs
    )


class _Explainer:
    def __init__(self, model: Model, intercepts: Array) -> None:
        bank = model.views.kernel
        if not (isinstance(model.schema, TableSchema) and isinstance(bank, Joined)):
            raise ValueError(
                "feature_contributions needs a model of columns, not of precomputed kernels or of "
                "a list of objects. Use view_contributions."
            )
        self.model, self.bank, self.width, self.intercepts = (
            model,
            bank,
            model.schema.width,
            intercepts,
        )
        self.predictor: Any = model.predictor
        self.columns = [
            np.arange(self.width) if part.columns is None else np.atleast_1d(part.columns)
            for part in bank.parts_
        ]
        for part, columns in zip(bank.parts_, self.columns, strict=True):
            if len(columns) > 1 and not can_be_split(part.kernel):
                raise ValueError(
                    f"The kernel of {part.name!r} cannot be split by column. Use "
                    'view_contributions, or a kernel that can: "table", "auto", "rbf", '
                    '"laplacian", "linear" or PerFeature.'
                )

    def _references(self, resources: Resources) -> dict[int, _Reference]:
        """One for each kernel that has weight. They are computed once for a model."""
        if self.model not in _REFERENCES:
            kept = self.predictor.kept_rows
            kept = kept[evenly_spaced(len(kept), _N_CANDIDATES)]
            weights = self.model.attributes["problem_kernel_weights_"]
            used = np.unique(self.bank.owner_[weights.any(axis=0)]).tolist() if len(kept) else []
            if used:  # an even spread is then stratified by score
                kept = kept[np.argsort(self.predictor.scores(kept, resources)[:, 0], kind="stable")]
            _REFERENCES[self.model] = {k: self._reference(k, kept, resources) for k in used}
        return _REFERENCES[self.model]

    def _reference(self, index: int, kept: PreparedRows, resources: Resources) -> _Reference:
        rows = self._having(index, kept)
        rows = rows[evenly_spaced(len(rows), _N_REFERENCE)]
        background = rows[evenly_spaced(len(rows), _N_BACKGROUND)]
        pieces = chunks(len(rows), self._rows_at_once)
        total: Any = sum(
            self._parts(index, rows[p], background, resources).sum(axis=0) for p in pieces
        )
        scores = self.predictor.only(self.bank.owner_ == index).scores(rows, resources)
        return _Reference(background, total / len(rows), scores.mean(axis=0))

    def _having(self, index: int, rows: PreparedRows) -> PreparedRows:
        """Those of the training rows that have a kernel's view, if any do."""
        if not isinstance(self.bank.parts_[index].kernel, MeanImputed):
            return rows
        is_absent = rows.part(index).part(1)
        return rows if is_absent.all() else rows[~is_absent]

    @property
    def _rows_at_once(self) -> float:
        return _VALUES_AT_ONCE / (self.width * len(self.intercepts))

    def _parts(
        self, index: int, rows: PreparedRows, background: PreparedRows, resources: Resources
    ) -> Array:
        """One kernel's, by its own columns."""
        n_columns = len(self.columns[index])
        if n_columns == 1:
            own = self.predictor.only(self.bank.owner_ == index)
            return (own.scores(rows, resources) - own.scores(background, resources).mean(0))[
                :, None
            ]
        out, base = np.zeros((len(rows), n_columns, len(self.intercepts))), background.part(index)
        for some, f in self.predictor.sums(index, rows):
            out[some] += by_column(f, rows[some].part(index), base, n_columns)
        return out

    def __call__(self, resources: Resources, X: Any) -> Array:
        model, n_problems = self.model, len(self.intercepts)
        require_memory(
            16 * X.shape[0] * self.width * n_problems,
            f"The contributions of {X.shape[0]:,} rows and {self.width:,} columns",
            "Explain fewer rows at a time.",
        )
        references = self._references(resources)
        scores = model.raw_scores(self.intercepts, resources, X)
        absent = np.zeros((len(scores), len(model.views.view_names)), dtype=bool)
        if model.imputer or model.views.are_mean_imputed:
            absent = absent_views(model.views, X)
        with expecting_gaps():
            data = prepare_present(model.views, X, absent)
        out = np.zeros((len(scores), self.width + 1, n_problems))
        out[:, -1] = self.intercepts + sum(own.baseline for own in references.values())

        def fill(piece: Array) -> None:
            for index, own in references.items():
                part, rows = self.bank.parts_[index], piece
                if not isinstance(part.kernel, Absence):
                    rows = piece[~absent[piece, model.views.view_of[part.positions[0]]]]
                if len(rows):
                    parts = self._parts(index, data[rows], own.background, Resources(n_jobs=1))
                    np.add.at(out, (rows[:, None], self.columns[index]), parts - own.centres)

        size = min(self._rows_at_once, max(len(out) / _N_PIECES, 1024))
        pieces = [np.arange(len(out))[piece] for piece in chunks(len(out), size)]
        resources.in_threads(fill, pieces, 40 * len(out) * len(self.predictor.kept_rows))
        if model.imputer and absent.any():
            self._add_absent_views(out, data, absent, resources)
        _share_remainder(out, scores)
        return out

    def _add_absent_views(
        self, out: Array, data: PreparedRows, absent: Array, resources: Resources
    ) -> None:
        """An absent view's part is predicted from the row's other views, and credited to them."""
        views, imputer = self.model.views, self.model.imputer
        assert imputer is not None
        anchors = imputer.anchors
        for found in imputer.regressions(views, self.predictor, absent, resources):
            factors = imputer.factors * np.isin(views.view_of, found.kept) / max(len(found.kept), 1)
            factors[views.tells_absence] = 0  # these rows have the views that are kept
            coef = found.coef.reshape(len(anchors), len(found.lost), -1).sum(axis=1).T
            for index in np.unique(self.bank.owner_[factors != 0]):
                part, columns = self.bank.parts_[index], self.columns[index]
                weights = np.tile(factors[part.positions], (len(coef), 1))
                f = Sum(part.kernel, anchors.part(index), weights, coef)
                having = self._having(index, anchors)
                base = having[evenly_spaced(len(having), _N_BACKGROUND)].part(index)
                for rows in (found.rows[p] for p in chunks(len(found.rows), self._rows_at_once)):
                    parts = by_column(f, data[rows].part(index), base, len(columns))
                    np.add.at(out, (rows[:, None], columns), parts)
            out[found.rows, :-1] *= imputer.shrinkage(found.variances)


def _share_remainder(out: Array, scores: Array) -> None:
    """In place, make the parts add up to the scores, each taking a share by its size.

    For an exact model the remainder is rounding. A row's own cells, or the regression for an absent
    view, have a slightly different mean over the reference rows than the whole model has.
    """
    remainders, sizes = scores - out.sum(axis=1), np.abs(out[:, :-1])
    totals = sizes.sum(axis=1)
    sizes *= np.divide(remainders, totals, out=np.zeros(totals.shape), where=totals > 0)[:, None]
    out[:, :-1] += sizes
    out[:, -1] += remainders * (totals == 0)
