"""What each column does in a fitted model: its contribution to each score, and its importance.

The model's bank is made of `Part`s, each of which is a fitted kernel on some columns. The *kept*
rows are the training rows that the model stores: its support vectors, its landmarks, or the rows of
its cells.

`feature_contributions` asks the predictor's terms to split their scores by column. Contributions
are measured from the mean over some kept rows, the *reference* rows. A split costs time for each
row that it is measured from, so it uses only a few of them, the *background*. Each column's mean
over all the reference rows is then subtracted, so that its contribution has mean 0 there.

`feature_importances` shares each view's importance among the view's columns, by how much the view's
function depends on each of them. It looks at a few of the kept rows, the *probes*.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy.linalg import solve

from .._data.levels import expecting_gaps
from .._data.schema import TableSchema
from .._data.table import column_moments
from .._gram import KernelRows, Predictor
from .._gram.by_column import (
    READ_BY_COLUMN,
    Expansion,
    Splitter,
    can_be_split,
    columns_of,
    full_metric,
    innermost,
)
from .._utils.arrays import Array, chunks, distinct_rows, evenly_spaced
from .._utils.resources import require_memory
from .._utils.threads import in_threads
from ..kernels import GaussianBank, Linear, PerFeature
from ..kernels._absent import INNER, IS_ABSENT, Absence, MeanImputed
from ..kernels._bank import Joined, PreparedRows
from ..kernels._distances import dense
from ..kernels._kernel import ColumnwiseKernel
from ..kernels._numeric import NoveltyBank, RadialKernel
from ..kernels._table.distances import Points
from ..kernels._table.metric_kernels import KernelOfMetric, MetricKernels
from .absent import ViewImputer, absent_views, prepare_present
from .model import Model, on_rows

# The reference rows are chosen from this many of the kept rows, and the background from them.
_N_CANDIDATES, _N_REFERENCE, _N_BACKGROUND = 2048, 256, 32
# Rows are explained in pieces, each of which has at most this many contributions.
_VALUES_AT_ONCE = 2**22


class _Reference(NamedTuple):
    """What the contributions of one `Part` of the bank are measured from."""

    background: PreparedRows  # Scores are split as differences from these few rows.
    centres: Array  # These are the mean splits of the reference rows, as (n_columns, n_problems).
    baseline: Array  # This is the part's mean score on the reference rows, for each problem.


# Each model's references are cached here, outside the model, so that they are never pickled.
_REFERENCES: WeakKeyDictionary[Model, dict[int, _Reference]] = WeakKeyDictionary()


def feature_contributions(model: Model, X: Any, n_jobs: int | None) -> Any:
    """Split each row's scores into one contribution for each column of X, plus a baseline.

    The result has shape (n_rows, n_columns + 1, n_problems). Its second axis ends with the
    baseline, and sums to the scores. X must already have been checked by `model.schema`.
    """
    bank = model.views.kernel
    if not (isinstance(model.schema, TableSchema) and isinstance(bank, Joined)):
        raise ValueError(
            "feature_contributions needs a model of columns, not of precomputed kernels or of a "
            "list of objects. Use view_contributions."
        )
    for part in bank.parts_:
        if len(columns_of(part, model.schema.width)) > 1 and not can_be_split(part.kernel):
            raise ValueError(
                f"The kernel of {part.name!r} cannot be split by column. Use view_contributions, "
                'or a kernel that can: "table", "auto", "rbf", "laplacian", "linear" or PerFeature.'
            )
    shape = 1, model.schema.width + 1, len(model.intercepts)
    return on_rows(_Explainer(model, bank, model.schema.width), X, lambda: np.zeros(shape), n_jobs)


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
        predictor, references = self.model.predictor, {}
        kept = predictor.rows[evenly_spaced(len(predictor.rows), _N_CANDIDATES)]
        used = [k for k in range(len(self.bank.parts_)) if len(kept) and self._of_part(k).terms]
        if used:
            # Sort by score, so that an evenly spaced subset covers the range of scores and does not
            # depend on the order of the training rows. With the hinge loss some dependence remains:
            # free support vectors have tied scores, so rounding in the solver decides their order.
            # Two such fits differ as much as two random backgrounds would: in the worst entry, by
            # about a fifth of the largest contribution. Breaking the ties by a fixed rule would
            # change the contributions of saved models by as much.
            kept = kept[np.argsort(predictor.scores(kept)[:, 0], kind="stable")]
        for index in used:
            rows = self._with_view(index, kept, _N_REFERENCE)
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
        if isinstance(self.bank.parts_[index].kernel, MeanImputed):
            is_absent = rows.part(index).part(IS_ABSENT)
            rows = rows if is_absent.all() else rows[~is_absent]
        return rows[evenly_spaced(len(rows), n_rows)]

    def _add_absent_views(
        self,
        out: Array,
        imputer: ViewImputer,
        data: PreparedRows,
        absent: Array,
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


# The importances are measured on at most this many kept rows, and this many of the problems.
_MAX_PROBES, _MAX_PROBLEMS = 200, 64
# To measure its importances, a model with cells is approximated by a ridge regression of its scores
# on this many of its rows. The penalty smooths away the model's overfit to those rows. Ten times as
# much also shrank the effects of a column of many levels, by a fifth.
_STAND_IN_ROWS, _STAND_IN_RIDGE = 1500, 0.001
# Permuting a column costs one prediction, so at most this many columns are permuted singly.
_MAX_ALONE = 48

Change = Callable[[Array, Array], Array | float]
"""A function of (columns, donors), which gives the change in the probes' scores.

Each probe i takes its values in those columns from the probe ``donors[i]``. The result has shape
(n_problems, n_probes), or is 0 if the scores do not read the columns.
"""


def feature_importances(model: Model, dual_coef: Array, kernel_weights: Array) -> Array:
    """Return `feature_importances_`: each column's share of the model's score. They add up to 1.

    Each view's importance is divided among its columns, in proportion to how much the view's score
    depends on each column. `dual_coef` has shape (n_problems, n_rows), over the training rows that
    the model stores. `kernel_weights` has shape (n_problems, n_kernels), and is already divided by
    the kernels' scales. If no column matters, all get equal shares.

    If a kernel cannot be analysed by column, this raises AttributeError, so that
    ``hasattr(estimator, "feature_importances_")`` is False.
    """
    bank, predictor = model.views.kernel, model.predictor
    if not (isinstance(model.schema, TableSchema) and isinstance(bank, Joined)):
        raise AttributeError("feature_importances_ needs columns. Read view_importances_.")
    problems = evenly_spaced(len(dual_coef), _MAX_PROBLEMS)
    # Scores are measured in this unit, so that their squares neither overflow nor vanish.
    unit = max(np.abs(dual_coef[problems]).max(initial=1e-300), 1e-100 * model.resolution)
    sensitivity = _Sensitivity(predictor.basis == "support", model.resolution / unit)

    def expansion(index: int) -> Expansion:
        """Return the kernel expansion of ``bank.parts_[index]``, divided by `unit`."""
        f = Expansion(bank, predictor.rows, kernel_weights[problems], dual_coef[problems])
        if predictor.basis == "cells":
            f = _stand_in(f, predictor.only(bank.owner_ == index), bank.owner_ == index, problems)
        return replace(f, coef=f.coef / unit).of_part(index, bank.parts_[index])

    of_views, total = np.array(list(model.view_importances.values())), np.zeros(model.schema.width)
    reads_values = kernel_weights[problems].any(axis=0) & ~model.views.tells_absence
    # A view's parts follow each other under its name, and the first has its main kernel. The rest
    # are a table's other kernels, or the one that reads the view's absence.
    for _, ((index, part), *rest) in groupby(enumerate(bank.parts_), lambda pair: pair[1].name):
        columns = columns_of(part, len(total))
        if len(columns) > 1 and not isinstance(innermost(part.kernel), READ_BY_COLUMN):
            raise AttributeError(
                f"The kernel of {part.name!r} does not tell its columns apart, so there are no "
                'feature_importances_. Use "table", "auto", "rbf", "linear" or PerFeature, or '
                "sklearn.inspection.permutation_importance."
            )
        views = np.unique(model.views.view_of[part.positions])
        importance, of_absence = of_views[views].sum(), _share_of_absence(model, views)
        # A view's only column gets all of its importance, with no measurement.
        shares = np.full(len(columns), 1.0 * (len(columns) == 1))
        if importance and of_absence < 1 and len(columns) > 1 and dual_coef.any():
            others = [expansion(k) for k, other in rest if reads_values[other.positions].any()]
            shares = _normalised(sensitivity.of_columns(expansion(index), others))
        # The share of the importance that comes from whether rows lack the view, `of_absence`, is
        # divided equally among the view's columns.
        shares = of_absence / len(columns) + (1 - of_absence) * shares
        np.add.at(total, columns, importance * shares)
    return _normalised(total) if total.any() else np.full(len(total), 1 / len(total))


def _normalised(values: Array) -> Array:
    """Divide non-negative values by their sum, unless they are all 0."""
    return values / values.sum() if values.any() else values


def _stand_in(f: Expansion, predictor: Predictor, kernels: Array, problems: Array) -> Expansion:
    """Approximate a model with cells by one kernel expansion, for measuring column importances.

    `predictor` is the model's function, restricted to the kernels in the boolean mask `kernels`.
    Its centred scores for the given `problems` are fitted by kernel ridge regression, on an evenly
    spaced subset of the rows `f.support`. The result is `f` with that subset as its support, and
    with the regression's coefficients.
    """
    rows = f.support[evenly_spaced(len(f.support), _STAND_IN_ROWS)]
    scores = predictor.scores(rows)[:, problems]
    scores, coef = scores - scores.mean(axis=0), np.empty(scores.T.shape)
    # Problems that have the same kernel weights share one Gram.
    firsts, which = distinct_rows(f.weights[:, kernels])
    for k, weights in enumerate(f.weights[firsts]):
        gram = f.kernel.combine(rows, rows, np.flatnonzero(kernels), weights[kernels])
        gram.flat[:: len(gram) + 1] += _STAND_IN_RIDGE * gram.diagonal().mean() + 1e-300
        coef[which == k] = solve(gram, scores[:, which == k], assume_a="pos").T
    return replace(f, support=rows, coef=coef)


def _share_of_absence(model: Model, views: Array) -> float:
    """Return the fraction of some views' importance that comes from whether rows lack them.

    `views` holds the views' indices. The fraction is a / (a + b), on a sample of the stored
    training rows. Here a is the variance of the score from the views' `Absence` kernels, which read
    only whether a view is absent, and b is the variance of the score from their other kernels.
    """
    predictor, tells_absence = model.predictor, model.views.tells_absence
    kernels = np.isin(model.views.view_of, views)
    if not (kernels & tells_absence).any() or not len(predictor.rows):
        return 0.0
    rows = predictor.rows[evenly_spaced(len(predictor.rows), _MAX_PROBES)]
    masks = kernels & tells_absence, kernels & ~tells_absence
    scores = np.array([predictor.only(mask).scores(rows) for mask in masks])
    # The scores are first scaled to at most 1, so that their squares neither overflow nor vanish.
    variances = (scores / (np.abs(scores).max() or 1)).var(axis=1).sum(axis=1)
    return float(_normalised(variances)[0])


@dataclass(frozen=True)
class _Sensitivity:
    """Measures how much one view's function depends on each of the view's columns.

    In the methods, `f` holds one function for each problem, as a sum of kernels over some training
    rows, `f.support`. `probes` are the positions of a few of those rows, at which it is measured.
    """

    # This is True if `f.support` holds support vectors, and not landmarks or a regression's rows.
    # Each coefficient then comes from its own row's loss. So when f is evaluated at a support
    # vector, that row's own term reflects only overfitting, and is left out.
    is_dual: bool
    resolution: float  # This is the standard error of a constant score: see `column_effects`.

    def of_columns(
        self, f: Expansion, others: Sequence[Expansion], present: Array | None = None
    ) -> Array:
        """Return how much the kernel expansion f depends on each column, up to a common factor.

        The measure depends on f's kernel, and is taken at a sample of f's own rows, the probes. For
        `PerFeature`, it is the variance of each column's additive term. For the "table" kernel, it
        is the mean squared change in f when the column is permuted. For a linear, Gaussian or
        Laplacian kernel, it is f's mean squared partial derivative times the column's variance.

        If f is a table's main kernel, `others` are the expansions of the same table's other
        kernels, which the permutation also changes. `present` is set by the
        recursive call that drops from f the rows that lack the view. It gives the indices of f's
        remaining rows among the rows of `others`.
        """
        if isinstance(f.kernel, MeanImputed):
            if not len(present := np.flatnonzero(~f.support.part(IS_ABSENT))):
                return np.zeros(1)
            return self.of_columns(_without_absent_rows(f, f.kernel), others, present)
        kernel, probes = innermost(f.kernel), evenly_spaced(f.coef.shape[1], _MAX_PROBES)
        if isinstance(kernel, Joined):
            parts = [f.of_part(index, part) for index, part in enumerate(kernel.parts_)]
            if isinstance(kernel, PerFeature):
                return np.array([self._variance(one, probes) for one in parts])
            # This is a table within a wrapper. Its main kernel comes first.
            return self.of_columns(parts[0], parts[1:])
        if isinstance(kernel, MetricKernels):
            places = probes if present is None else present[probes]
            changes = [self._change(one, places, probes) for one in others]
            function = partial(self._scores_near_probes, f, probes)
            return column_effects(kernel, f.support[probes], function, self.resolution, changes)
        if isinstance(kernel, Linear):
            slopes = f.weights * dense(f.coef @ f.support)
            return (slopes**2).sum(axis=0) * column_moments(f.support, None)[1]
        assert isinstance(kernel, RadialKernel)
        values = _squared_slopes(f, kernel, f.support[probes])
        # These kernels expand a column of levels into indicators, whose figures are added up.
        is_encoded = isinstance(kernel, GaussianBank | NoveltyBank)
        return kernel.encoder_.by_column(values) if is_encoded else values

    def _variance(self, f: Expansion, probes: Array) -> float:
        """Return the variance of f over the rows ``f.support[probes]``, summed over the problems.

        f is the kernel expansion of a single column, so this measures that column's importance. If
        the rows are support vectors (`is_dual`), each row's own term is removed from its score
        first, so that overfitting does not count as importance.
        """
        if not f.weights.any():
            return 0.0
        rows, members = f.support[probes], np.arange(f.kernel.n_kernels)
        scores = f.member_scores(rows).sum(axis=1)
        if self.is_dual:
            # Leave out each probe's own term, which is its coefficient times the centred kernel's
            # diagonal: its squared distance from the probes' mean, in feature space.
            means = f.kernel.stack(rows, rows, members).mean(axis=1)
            distances = f.kernel.diagonal(rows, members) - 2 * means + means.mean(axis=1)[:, None]
            scores -= f.coef[:, probes] * (f.weights @ distances)
        return scores.var(axis=1).sum()

    def _scores_near_probes(self, f: Expansion, probes: Array, points: Points) -> Array:
        """Evaluate the kernel expansion f at perturbed copies of its own rows.

        ``points[i]`` is the row ``f.support[probes[i]]``, perhaps with some columns replaced. The
        result has shape (n_problems, n_probes). If the rows are support vectors (`is_dual`), the
        original row's term is omitted from the score of its copy. Otherwise every column would seem
        important, since any change moves the copy away from a row that the model has overfitted.
        """
        members, out = np.arange(f.kernel.n_kernels), np.zeros((len(f.coef), len(probes)))
        for piece in chunks(f.coef.shape[1], 1024):
            values = f.kernel.stack(f.support[piece], points, members)
            # These are the probes whose own terms lie in this piece of the sum, and are to be left
            # out.
            inside = np.flatnonzero(self.is_dual & (piece.start <= probes) & (probes < piece.stop))
            values[:, probes[inside] - piece.start, inside] = 0
            out += np.einsum("pm,mpi->pi", f.weights, f.coef[:, piece] @ values)
        return out

    def _change_of_distance(self, f: Expansion, probes: Array) -> Change:
        """Return `_change` for a table's further Laplacian, at the rows ``f.support[probes]``."""
        kernel, rows = f.kernel, f.support[probes]
        assert isinstance(kernel, KernelOfMetric)
        scores = self._scores_near_probes(f, probes, rows)

        def change(columns: Array, donors: Array) -> Array:
            altered = kernel.mixed(rows, rows[donors], np.isin(kernel.columns, columns))
            return self._scores_near_probes(f, probes, altered) - scores

        return change

    def _change(self, f: Expansion, probes: Array, among_present: Array) -> Change:
        """Return a function that gives the change in f when some columns are permuted among rows.

        f is the kernel expansion of one of a table's kernels, other than the main four. The rows
        are ``f.support[probes]``, and have the positions `among_present` among the rows that have
        the view. `column_effects` adds this change to that in the score of the main kernels.
        """
        kernel = f.kernel
        if isinstance(kernel, MeanImputed):
            return self._change_of_distance(_without_absent_rows(f, kernel), among_present)
        if isinstance(kernel, KernelOfMetric):
            return self._change_of_distance(f, probes)
        assert isinstance(kernel, ColumnwiseKernel)
        coef, rows = f.weights * f.coef, f.support[probes]
        # These kernels have one member, whose weight is already in `coef`.
        function = kernel._functions(f.support, np.ones(1), coef)
        scores = function(rows)
        # A text kernel, which reads one column, can overfit single rows, so each row's own term is
        # removed from its score. A trend kernel has too few features to overfit in that way.
        if self.is_dual and len(kernel.columns) == 1:
            scores -= coef[:, probes] * kernel.diagonal(rows, np.arange(1))

        def change(columns: Array, donors: Array) -> Array | float:
            """Return the change in scores if each row i takes `columns` from the row donors[i]."""
            is_moved = np.isin(kernel.columns, columns)
            if not is_moved.any():
                return 0.0
            if is_moved.all():
                return scores[:, donors] - scores
            return function(kernel.mixed(rows, rows[donors], is_moved)) - scores

        return change


def _without_absent_rows(f: Expansion, kernel: MeanImputed) -> Expansion:
    """Rewrite an expansion in the kernel that `kernel` wraps, over the rows that have the view.

    A row that lacks the view is placed at the mean of the other rows in feature space. So it can be
    dropped, once its coefficient is spread evenly over those rows.
    """
    is_absent = f.support.part(IS_ABSENT)
    present = np.flatnonzero(~is_absent)
    coef = f.coef[:, present] + (f.coef @ is_absent)[:, None] / len(present)
    return Expansion(kernel.kernel_, f.support.part(INNER)[present], f.weights, coef)


def column_effects(
    kernel: MetricKernels,
    probes: Points,
    function: Callable[[Points], Array],
    resolution: float,
    changes: Sequence[Change] = (),
) -> Array:
    """Return the permutation importance of each column of a table, for a given score function.

    `probes` are rows that the table's `kernel` has prepared, and `function` maps such rows to
    scores of shape (n_problems, n_probes). A column's effect is the mean squared change in the
    scores when that column is permuted among the probes. That is twice Sobol's total effect, so an
    interaction counts for both of its columns. Each of `changes` returns the change that the same
    permutation causes in another of the view's kernels, which is added before squaring.

    Even a fit to pure noise depends on some column by chance. So the effects are soft-thresholded
    at the largest effect expected by chance among d columns, ``t = 4 * ln(d) * resolution**2``,
    where `resolution` is the standard error of a fitted constant score. A total of t is then added
    back, divided among the columns by their shares of the kernel's mean squared distance.
    """
    distances, scores = mean_distances(kernel), function(probes)
    order = np.random.RandomState(0).permutation(len(probes))
    # The probes pass their values round one random cycle, so none is its own donor.
    donors = np.roll(order, 1)[np.argsort(order)]

    def effect(columns: Array) -> float:
        """Return the mean squared change when these columns are exchanged together."""
        altered = kernel.mixed(probes, probes[donors], np.isin(kernel.columns, columns))
        differences = function(altered) - scores + sum(one(columns, donors) for one in changes)
        return float(np.mean(differences**2))

    # The dense columns with the largest shares of the distance are permuted one at a time. The rest
    # are permuted together, and their joint effect is divided by their shares of the distance.
    candidates, effects = np.unique(kernel.coding_.owners), np.zeros(len(distances))
    alone = candidates[np.argsort(-distances[candidates], kind="stable")[:_MAX_ALONE]]
    effects[alone] = list(map(effect, alone))
    if len(others := np.setdiff1d(np.flatnonzero(distances), alone)):
        effects[others] = _normalised(distances[others]) * effect(others)
    # The largest of d squared normal errors is about 2 ln(d) times their variance. A permutation
    # takes the difference of two errors, which doubles the variance.
    by_luck = 4 * np.log(len(distances)) * resolution**2
    return np.maximum(effects - by_luck, 0) + by_luck * _normalised(distances)


def mean_distances(kernel: MetricKernels) -> Array:
    """Return each column's term in the mean squared distance between two random rows of a table.

    The distance is that of the "table" kernel, which codes each column as one or more numeric
    features, and multiplies them by the column's relevance.
    """
    coding, steps = kernel.coding_, kernel.metric_.steps
    parts = np.zeros(coding.n_columns)
    # Each feature adds E[(x - x')^2] * step^2 to its column, where x and x' are its values in two
    # random rows, and the step is its multiplier in the distance. All the sparse columns share the
    # last step.
    np.add.at(parts, coding.owners, steps[:-1] ** 2 * coding.differences)
    if coding.sparse is not None:
        # A sparse column's mean is taken as 0, so E[(x - x')^2] = 2 E[x^2]. `masses` is E[x^2].
        parts[coding.sparse.positions] = 2 * coding.sparse.masses * steps[-1] ** 2
    return parts


def _squared_slopes(f: Expansion, kernel: RadialKernel, probes: KernelRows) -> Array:
    """Return each column's importance in f, an expansion of Gaussian or Laplacian kernels.

    For column j it is ``var(x_j) * sum((df / dx_j)**2)``, summed over the problems and over the
    prepared rows `probes`. A constant factor is omitted, since only ratios are needed. A
    categorical column gets one value for each of its one-hot indicators.
    """
    # A Gaussian with a full metric has multiplied its rows by the metric's root. By the chain rule,
    # ``slopes @ root.T`` then gives the slopes along the original columns.
    root, variances = full_metric(kernel) or (None, column_moments(f.support, None)[1])
    points, gammas, members = dense(probes), kernel._gammas(probes), np.arange(kernel.n_kernels)
    squares = np.zeros(len(variances))
    for weights, coef in zip(f.weights, f.coef, strict=True):
        support, slopes = np.flatnonzero(coef), np.zeros_like(points)
        for piece in chunks(len(support), 2048):
            rows = f.support[support[piece]]
            # grad f(x) = 2 sum_i coef_i sum_m weights_m gamma_m K_m(x, x_i) (x_i - x)
            terms = kernel.combine(probes, rows, members, weights * gammas) * coef[support[piece]]
            if isinstance(kernel, NoveltyBank):  # The slope of a Manhattan distance is a sign.
                rows = dense(rows)
                slopes += [term @ np.sign(rows - x) for term, x in zip(terms, points, strict=True)]
            else:
                slopes += dense(terms @ rows) - terms.sum(axis=1)[:, None] * points
        squares += ((slopes if root is None else slopes @ root.T) ** 2).sum(axis=0)
    return squares * variances
