"""What each column does in a fitted model: its contribution to each score, and its importance.

The model's bank is made of `Part`s, each of which is a fitted kernel on some columns. The *kept*
rows are the training rows that the model stores: its support vectors, its landmarks, or the rows of
its cells.

`feature_contributions` asks the predictor's terms to split their scores by column. Contributions
are measured from the mean over some kept rows, the *reference* rows. A split costs time for each
row that it is measured from, so it uses only a few of them, the *background*. Each column's mean
over all the reference rows is then subtracted, so that its contribution has mean 0 there.

`feature_importances` is the mean size of those contributions, on the reference rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy.linalg import norm

from .._data.levels import expecting_gaps
from .._data.schema import TableSchema
from .._gram import Predictor
from .._gram.by_column import (
    Expansion,
    Splitter,
    can_be_split,
    columns_of,
)
from .._utils.arrays import Array, chunks, evenly_spaced, largest
from .._utils.resources import require_memory
from .._utils.threads import in_threads
from ..kernels._absent import IS_ABSENT, Absence, MeanImputed
from ..kernels._bank import Joined, PreparedRows
from .absent import ViewImputer, absent_views, prepare_present
from .model import Model, RegressionLink, on_rows

# The reference rows are chosen from this many of the kept rows, and the background from them.
_N_CANDIDATES, _N_REFERENCE, _N_BACKGROUND = 2048, 256, 32
# Rows are explained in pieces, each of which has at most this many contributions.
_VALUES_AT_ONCE = 2**22
# The importances are averaged over at most this many of the problems, since each takes its time.
_MAX_PROBLEMS = 32


class _CannotSplitError(ValueError):
    """The model's scores cannot be split by column."""


class _Reference(NamedTuple):
    """What the contributions of one `Part` of the bank are measured from."""

    background: PreparedRows  # Scores are split as differences from these few rows.
    centres: Array  # These are the mean splits of the reference rows, as (n_columns, n_problems).
    baseline: Array  # This is the part's mean score on the reference rows, for each problem.


# These are cached outside the model, so that they are never pickled.
_IMPORTANCES: WeakKeyDictionary[Model, Array] = WeakKeyDictionary()
_REFERENCES: WeakKeyDictionary[Model, dict[int, _Reference]] = WeakKeyDictionary()


def feature_contributions(model: Model, X: Any, n_jobs: int | None) -> Any:
    """Split each row's scores into one contribution for each column of X, plus a baseline.

    The result has shape (n_rows, n_columns + 1, n_problems). Its second axis ends with the
    baseline, and sums to the scores. X must already have been checked by `model.schema`.
    """
    explainer = _Explainer.of(model)
    shape = 1, explainer.n_columns + 1, len(model.intercepts)
    return on_rows(explainer, X, lambda: np.zeros(shape), n_jobs)


@dataclass(frozen=True, eq=False)
class _Explainer:
    """Computes `feature_contributions` for rows in memory.

    `bank` is the model's bank of kernels, and `n_columns` counts the columns of X. In the methods,
    `index` is the position of a `Part` in the bank: one fitted kernel, with the columns that it
    reads.
    """

    model: Model
    bank: Joined
    n_columns: int

    @classmethod
    def of(cls, model: Model) -> "_Explainer":
        """Return a model's explainer, or raise if its scores cannot be split by column."""
        bank = model.views.kernel
        if not (isinstance(model.schema, TableSchema) and isinstance(bank, Joined)):
            raise _CannotSplitError(
                "feature_contributions needs a model of columns, not of precomputed kernels or of "
                "a list of objects. Use view_contributions."
            )
        for part in bank.parts_:
            if len(columns_of(part, model.schema.width)) > 1 and not can_be_split(part.kernel):
                raise _CannotSplitError(
                    f"The kernel of {part.name!r} cannot be split by column. Use "
                    'view_contributions, or a kernel that can: "table", "auto", "rbf", '
                    '"laplacian", "linear" or PerFeature.'
                )
        return cls(model, bank, model.schema.width)

    @property
    def _rows_at_once(self) -> float:
        """The number of rows to explain at a time, so that the temporary arrays stay small."""
        return _VALUES_AT_ONCE / (self.n_columns * len(self.model.intercepts))

    def __call__(self, X: Any) -> Array:
        """Return each column's contribution to the scores of X, followed by the baseline.

        The shape is (n_rows, n_columns + 1, n_problems), and the second axis sums to the scores.
        Each part of the bank (one kernel, with its columns) splits its own score among its columns.
        The contributions are centred on some stored training rows, whose mean score is the
        baseline.
        """
        model, views, n_rows = self.model, self.model.views, X.shape[0]
        # The result takes 8 bytes for each contribution, and `_share_remainder` as many again.
        require_memory(
            16 * n_rows * self.n_columns * len(model.intercepts),
            f"The contributions of {n_rows:,} rows and {self.n_columns:,} columns",
            "Explain fewer rows at a time.",
        )
        references, scores = self._references(), model.raw_scores(X)
        absent = np.zeros((n_rows, len(views.view_names)), dtype=bool)
        if model.imputer or views.are_mean_imputed:
            absent = absent_views(views, X)
        with expecting_gaps():
            data = prepare_present(views, X, absent)
        out = np.zeros((n_rows, self.n_columns + 1, len(model.intercepts)))
        out[:, -1] = model.intercepts + sum(one.baseline for one in references.values())

        def fill(piece: slice) -> None:
            """Add the centred contributions of each part of the bank to the rows `out[piece]`."""
            for index, (background, centres, _) in references.items():
                part, rows = self.bank.parts_[index], np.arange(piece.start, piece.stop)
                # Skip the rows that lack this part's view, unless its kernel is the one that reads
                # whether the view is absent.
                if not isinstance(part.kernel, Absence):
                    rows = rows[~absent[rows, views.view_of[part.positions[0]]]]
                if len(rows):
                    parts = self._split(index, data[rows], background) - centres
                    np.add.at(out, (rows[:, None], columns_of(part, self.n_columns)), parts)

        # A large X is cut into at least 8 pieces, so that threads can share it. The last argument
        # of `in_threads` is a rough count of the kernel values to compute.
        pieces = chunks(n_rows, min(self._rows_at_once, max(n_rows / 8, 1024)))
        in_threads(fill, pieces, 40 * n_rows * len(model.predictor.rows))
        if model.imputer and absent.any():
            self._add_absent_views(out, model.imputer, data, absent)
        _share_remainder(out, scores)
        if model.cube is not None:
            out[:, :-1] = model.cube.stretched(out[:, :-1], out[:, -1:])
            out[:, -1] = model.cube(out[:, -1])
        return out

    def importances(self) -> Array:
        """Return the columns' shares of the `_sizes`, levelled as far as luck explains the scores.

        The best of d columns of noise can explain scores whose standard deviation is about
        sqrt(2 ln d) standard errors. Scores that vary by less get nearly equal shares, and those
        that vary by three times as much keep 99% of their own. The order of the columns stays.
        """
        if not (sizes := self._sizes()).any():
            return np.full(self.n_columns, 1 / self.n_columns)
        scores = self.model.predictor.scores(self._kept)
        by_luck = np.sqrt(2 * np.log(self.n_columns)) * self.model.resolution
        deviation = _norm_of_deviations(scores) / np.sqrt(scores.size)
        trust = 1 / (1 + min(by_luck / deviation, 1e3) ** 4) if deviation else 0.0
        return trust * sizes / sizes.sum() + (1 - trust) * (sizes > 0) / np.count_nonzero(sizes)

    def _sizes(self) -> Array:
        """Return each column's mean absolute contribution on the reference rows, up to a factor.

        A narrow kernel can memorise those rows, and would then seem to matter. The views'
        importances allow for that, so each view's contributions are rescaled to agree with them.
        """
        model, out = self.model, np.zeros(self.n_columns)
        problems = evenly_spaced(len(model.intercepts), _MAX_PROBLEMS)
        if isinstance(model.link, RegressionLink) and self._used_parts():
            # Targets may have any units, and those that vary most decide the mean.
            problems = largest(np.ptp(model.predictor.scores(self._kept), axis=0), _MAX_PROBLEMS)
        predictor = model.predictor.of_problems(problems)
        model = replace(model, predictor=predictor, intercepts=model.intercepts[problems])
        explainer = replace(self, model=model)
        of_views = np.array(list(model.view_importances.values()))
        used = explainer._used_parts()
        # A view's parts follow each other under its name. Plain Gaussians on the same columns are
        # one part, which then serves several views.
        for _, group in groupby(used, lambda index: self.bank.parts_[index].name):
            indices = list(group)
            views = np.unique(model.views.view_of[np.isin(self.bank.owner_, indices)])
            columns = columns_of(self.bank.parts_[indices[0]], self.n_columns)
            sizes = explainer._sizes_in_view(indices, len(columns))
            np.add.at(out, columns, np.sqrt(of_views[views].sum()) * sizes)
        return out

    def _sizes_in_view(self, indices: list[int], n_columns: int) -> Array:
        """Return the mean absolute contributions of a view's columns, in its score's deviations.

        `indices` are the view's parts of the bank. A row that lacks the view gets a contribution
        only from the kernel that reads that absence.
        """
        rows = self._kept[evenly_spaced(len(self._kept), _N_REFERENCE)]
        backgrounds = [self._with_view(index, rows, _N_BACKGROUND) for index in indices]
        sizes, scores = np.zeros(n_columns), np.zeros((len(rows), len(self.model.intercepts)))
        for piece in chunks(len(rows), self._rows_at_once):
            parts = np.zeros((len(rows[piece]), n_columns, scores.shape[1]))
            for index, background in zip(indices, backgrounds, strict=True):
                if len(present := np.flatnonzero(self._has_view(index, rows[piece]))):
                    parts[present] += self._split(index, rows[piece][present], background)
            sizes += np.abs(parts).sum(axis=(0, 2))
            scores[piece] = parts.sum(axis=1)
        return sizes / (_norm_of_deviations(scores) or np.inf)

    def _used_parts(self) -> list[int]:
        """List the indices of the bank's parts that have weight."""
        n_parts = len(self.bank.parts_) if len(self.model.predictor.rows) else 0
        return [index for index in range(n_parts) if self._of_part(index).terms]

    @cached_property
    def _kept(self) -> PreparedRows:
        """Up to `_N_CANDIDATES` of the kept rows, in the order of their scores.

        An evenly spaced subset of these covers the range of scores, and does not depend on the
        order of the training rows. With the hinge loss some dependence remains: free support
        vectors have tied scores, so rounding in the solver decides their order. Breaking the ties
        by a fixed rule would change the contributions of saved models.
        """
        predictor = self.model.predictor
        kept = predictor.rows[evenly_spaced(len(predictor.rows), _N_CANDIDATES)]
        return kept[np.argsort(predictor.scores(kept)[:, 0], kind="stable")]

    def _of_part(self, index: int) -> Predictor:
        """Return the fitted function, restricted to the kernels of ``self.bank.parts_[index]``."""
        return self.model.predictor.only(self.bank.owner_ == index)

    def _split(self, index: int, rows: PreparedRows, background: PreparedRows) -> Array:
        """Split the score from ``self.bank.parts_[index]`` among the columns that its kernel reads.

        The result has shape (n_rows, the part's n_columns, n_problems). Its sum over the columns is
        the part's score on `rows`, minus the part's mean score on the `background` rows.
        """
        predictor = self._of_part(index)
        n_columns = len(columns_of(self.bank.parts_[index], self.n_columns))
        if n_columns == 1:
            base = predictor.scores(background).mean(axis=0)
            return (predictor.scores(rows) - base)[:, None]
        splitter = Splitter(rows.part(index), background.part(index), n_columns)
        return reduce(np.add, (term.by_column(index, splitter) for term in predictor.terms))

    def _references(self) -> dict[int, _Reference]:
        """Return the rows and means on which contributions are centred, for each part of the bank.

        A part is one kernel with its columns. The dict's keys are the indices of the parts that
        have weight. Each value holds a few background rows to split scores against, and the part's
        mean contributions and mean score on a larger sample of rows.

        All these rows are training rows that the model stores, so a row's contributions do not
        depend on which other rows are explained with it. The result is cached for each model.
        """
        if self.model in _REFERENCES:
            return _REFERENCES[self.model]
        references = {}
        for index in self._used_parts():
            rows = self._with_view(index, self._kept, _N_REFERENCE)
            background = rows[evenly_spaced(len(rows), _N_BACKGROUND)]
            pieces = chunks(len(rows), self._rows_at_once)
            total = sum(self._split(index, rows[piece], background).sum(axis=0) for piece in pieces)
            baseline = self._of_part(index).scores(rows).mean(axis=0)
            references[index] = _Reference(background, np.divide(total, len(rows)), baseline)
        _REFERENCES[self.model] = references
        return references

    def _with_view(self, index: int, rows: PreparedRows, n_rows: int) -> PreparedRows:
        """Return up to `n_rows` evenly spaced training `rows` that have a given view.

        The view is the one that ``self.bank.parts_[index]`` reads. Contributions are measured
        against the result, so rows with no values in that view are skipped, unless all lack it.
        """
        has_view = self._has_view(index, rows)
        rows = rows[has_view] if has_view.any() else rows
        return rows[evenly_spaced(len(rows), n_rows)]

    def _has_view(self, index: int, rows: PreparedRows) -> Array:
        """Return a mask of the training `rows` that have values for ``self.bank.parts_[index]``."""
        if isinstance(self.bank.parts_[index].kernel, MeanImputed):
            return ~rows.part(index).part(IS_ABSENT)
        return np.ones(len(rows), dtype=bool)

    def _add_absent_views(
        self, out: Array, imputer: ViewImputer, data: PreparedRows, absent: Array
    ) -> None:
        """Credit the absent views' predicted contributions to the columns that predicted them.

        `out` holds the contributions of the rows `data`, as (n_rows, n_columns + 1, n_problems),
        and is changed in place. `absent` is the (n_rows, n_views) mask of the views that each row
        lacks. `imputer` predicts an absent view's contribution by kernel ridge regression on the
        present views, fitted to some training rows, its anchors. That prediction is a kernel
        expansion, so it can be split among the present views' columns like the model's own score.
        """
        views, anchors = self.model.views, imputer.anchors
        for regression in imputer.regressions(views, self.model.predictor, absent):
            # Only the sum over the absent views is needed. Its shape is (n_problems, n_anchors).
            coef = regression.coef.reshape(len(anchors), len(regression.lost), -1).sum(axis=1).T
            # These rows have every view that the regression reads. So the kernels that only
            # indicate an absent view add nothing, and get a weight of 0.
            weights = np.tile(regression.weights * ~views.tells_absence, (len(coef), 1))
            for index in np.unique(self.bank.owner_[weights[0] != 0]):
                part = self.bank.parts_[index]
                f = Expansion(self.bank, anchors, weights, coef).of_part(index, part)
                columns = columns_of(part, self.n_columns)
                background = self._with_view(index, anchors, _N_BACKGROUND).part(index)
                for piece in chunks(len(regression.rows), self._rows_at_once):
                    rows = regression.rows[piece]
                    parts = Splitter(data[rows].part(index), background, len(columns)).expansion(f)
                    np.add.at(out, (rows[:, None], columns), parts)
            # Where views are predicted, the model shrinks log odds to allow for the prediction
            # error. Shrink the contributions by the same factor.
            out[regression.rows, :-1] *= imputer.shrinkage(regression.variances)


def _norm_of_deviations(scores: Array) -> float:
    """Return the norm of the centred scores, by a method that does not overflow in any units."""
    return float(norm((scores - scores.mean(axis=0)).ravel()))


def _share_remainder(out: Array, scores: Array) -> None:
    """Make the contributions add up to the scores exactly, by changing them in place.

    `out` has shape (n_rows, n_columns + 1, n_problems), with the baseline last, and `scores` has
    shape (n_rows, n_problems). The remainder, ``scores - out.sum(axis=1)``, is divided among a
    row's contributions in proportion to their absolute values. If all are 0, it goes to the
    baseline.

    For an exact model the remainder is only rounding error. It is larger in a model with cells, and
    in rows with a predicted view. There the function that scores a row has a mean that differs a
    little from the baseline, which is the whole model's mean.
    """
    remainders, sizes = scores - out.sum(axis=1), np.abs(out[:, :-1])
    totals = sizes.sum(axis=1)
    sizes *= np.divide(remainders, totals, out=np.zeros(totals.shape), where=totals > 0)[:, None]
    out[:, :-1] += sizes
    out[:, -1] += remainders * (totals == 0)


def feature_importances(model: Model) -> Array:
    """Return `feature_importances_`: each column's share of the mean absolute contributions.

    A model that has learned no more than luck would give has about equal shares. If the scores
    cannot be split by column, this raises AttributeError, so that `hasattr` is False.
    """
    if model not in _IMPORTANCES:
        try:
            explainer = _Explainer.of(model)
        except _CannotSplitError as error:
            advice = "read view_importances_, or use sklearn.inspection.permutation_importance"
            raise AttributeError(f"{error} There are no feature_importances_: {advice}.") from None
        _IMPORTANCES[model] = explainer.importances()
    return _IMPORTANCES[model].copy()
