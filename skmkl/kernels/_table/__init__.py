"""The bank of kernels for raw tables: `TableBank`, and how its kernels are fitted in turn.

1. `coding.py` turns each column into *features*: numbers on a common scale, and codes of levels.
2. `relevances.py` learns how much each feature counts in the distances of `distances.py`.
3. `MetricKernels`, here, are the four kernels on those distances. `sums.py` sums them quickly.
4. Given targets, the bank adds the kernels that find something: the `Trend` of `trend.py`, the
   `Interactions` of `interactions.py`, and a `ColumnText` for each column of useful text.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ..._data.containers import Matrix, take_rows
from ..._data.hashing import row_keys, scramble
from ..._data.table import Table
from ..._data.targets import require_same_order, row_weights
from ..._persistence import stored
from ..._utils.arrays import Array, chunks
from ..._utils.limits import LIMITS
from ..._utils.resources import single_threaded_blas
from ..._utils.ridge import Ridge
from .._bank import Joined, PreparedRows
from .._distances import to_laplacian_and_matern
from .._kernel import FeatureKernel, FitContext, Kernel, LabelUse
from .._strings import Text
from .coding import FOR_CLASSES, FOR_NUMBERS, TableCoding, TableKernel
from .distances import DistancesTo, Metric, Points, from_distances
from .interactions import Interactions
from .relevances import (
    RATES,
    RELEVANCES,
    check_targets,
    group_means,
    learn_logs,
    some_distinct_rows,
    tamed_targets,
)
from .sums import ColumnSums, TableFunctions
from .trend import Trend, TrendTargets


@stored("table_bank")
class TableBank(Joined):
    """Kernels on the columns of a raw table, with a learned relevance for each column.

    This is what ``"table"`` means. Columns may hold numbers in any units, booleans, levels,
    ordered categories, dates, times or durations, with gaps anywhere. The first four members are a
    Laplacian, a Matérn 3/2, an additive and a linear kernel. Given targets, the bank adds a kernel
    for the trend in its numbers and times, one for each column of text that predicts the targets
    and, on a large table, one for columns that act together. :meth:`member_labels` lists the
    members of a fitted bank. See :ref:`tables`.

    Parameters
    ----------
    neighbours : bool, default=False
        Whether the relevances are also learned on batches of rows that lie close together. Among
        many thousands of rows, random batches never see the short distances that predictions use.
    tempered : bool, default=False
        Whether numeric targets are trusted no more than class labels are, when the relevances are
        learned. It suits targets that are far from Gaussian, such as martingale residuals.

    Attributes
    ----------
    relevances_ : ndarray of shape (n_features,)
        The factor by which each column's differences are multiplied. Without targets it is 1.
        A constant or empty column has 0.
    uses_labels : bool
        Whether :meth:`fit` was given targets.

    Examples
    --------
    >>> import numpy as np
    >>> from skmkl.kernels import TableBank
    >>> X = np.random.default_rng(0).normal(size=(200, 3)) * [1, 1000, 0.001]
    >>> y = np.abs(X[:, 2]) > 0.001
    >>> X[::10, 0] = np.nan
    >>> bank = TableBank().fit(X, y)
    >>> int(bank.relevances_.argmax())
    2
    >>> bank.member_labels()
    ['Laplacian', 'Matern 3/2', 'additive', 'linear', 'trend']
    >>> bank(X[:3], X).shape
    (3, 200, 5)
    """

    def __init__(self, *, neighbours: bool = False, tempered: bool = False) -> None:
        self.neighbours = neighbours
        self.tempered = tempered

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> "TableBank":
        """Learn the coding of the columns and, given targets, the relevances and further members.

        Parameters
        ----------
        X : table, array-like or sparse matrix of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
            Floats are the targets of a regression. Anything else is class labels.
        sample_weight : array-like of shape (n_samples,), default=None
            A row of weight 2 counts as two rows.

        Returns
        -------
        self
            The fitted bank.
        """
        is_large = Table.checked(X).shape[0] > LIMITS.max_exact_rows
        kernels = self._fit_kernels(X, FitContext(y, sample_weight, is_large=is_large))
        self._join_in_order([("table", kernel, None) for kernel in kernels])
        return self

    def _fit_parts(self, X: Any, context: FitContext) -> list[Kernel]:
        """Fit the bank for an estimator, and return the list of kernels that the model keeps.

        A plain `TableBank` returns its kernels separately, so that the model can scale, approximate
        and sum each in its own way. A user's subclass may override methods, so it returns itself
        alone.
        """
        # A subclass's own `fit` runs, unless there are groups, which it could not be given.
        if type(self).fit is not TableBank.fit and context.groups is None:
            return super()._fit_parts(X, context)
        kernels = self._fit_kernels(X, context)
        if type(self) is TableBank:
            return kernels
        # A subclass stays one kernel, so that its methods compute the values.
        return [self._join_in_order([("table", kernel, None) for kernel in kernels])]

    def _fit_kernels(self, X: Any, context: FitContext) -> list[Kernel]:
        """Fit the bank's kernels, and return them in a list.

        The first is the `MetricKernels`, the four kernels on distances. If there are targets that
        vary, these may follow: a linear `Trend`, the `Interactions` of a large table, and a
        `ColumnText` for each column of useful text. The trend and the texts are tested against a
        *rough fit*, a quick ridge regression on the first four kernels, so that strong effects do
        not hide weak ones.
        """
        table, context = _checked_rows(X, context)
        main = MetricKernels.of(table, context, self.neighbours, self.tempered)
        if context.y is None or not (targets := tamed_targets(context.y, context.weights)).size:
            return [main]
        # Few tables need the rough fit, so it is put off until a kernel asks for it.
        predictions = cache(partial(main.rough_predictions, table, targets, context.weights))

        def residuals() -> Array:
            """Return the held-out residuals of a rough fit on the columns of all the views."""
            if context.all_views is None:
                return targets - predictions()
            whole = Table.checked(context.all_views())
            on_whole = MetricKernels.of(whole, FitContext(context.y, context.weights))
            return targets - on_whole.rough_predictions(whole, targets, context.weights)

        for_trend = TrendTargets(targets, context.weights, context.y.ndim == 1, predictions)
        others: list[Kernel | None] = [Trend.of(main.coding_, table, main.relevances_, for_trend)]
        if context.is_large:
            others.append(Interactions.of(main.coding_, table, main.metric_, context))
        others += _text_kernels(main.coding_, table, residuals, context.weights)
        return [main, *(kernel for kernel in others if kernel is not None)]

    def prepare(self, X: Any) -> PreparedRows:
        """Check the rows, and convert them to the form that each of the bank's kernels reads."""
        return super().prepare(Table.checked(X))

    @property
    def relevances_(self) -> Array:
        return self.parts_[0].kernel.relevances_

    def member_labels(self) -> list[str]:
        """Return a readable label for each member of the fitted bank."""
        return [label for part in self.parts_ for label in part.kernel.member_labels()]


def _checked_rows(X: Any, context: FitContext) -> tuple[Table, FitContext]:
    """Check X and the context's targets and weights, and return both without rows of weight 0."""
    require_same_order(X, y=context.y, sample_weight=context.weights)
    table = Table.checked(X)
    weights = row_weights(context.weights, table.shape[0])
    y = None if context.y is None else check_targets(context.y, len(weights))
    context = replace(context, y=y, weights=weights)
    if weights.all():
        return table, context
    kept = np.flatnonzero(weights)
    return Table(take_rows(table.data, kept)), context.take(kept)


# The rows of the rough fit. It costs their cube, and has only to remove the strong effects.
_ROUGH_ROWS = 500


@stored("table_metric_kernels")
class MetricKernels(Kernel[Points]):
    """A table bank's four main kernels, which share one coding and one set of relevances.

    The Laplacian and the additive kernel are functions of the Manhattan distance, and the Matérn
    and the linear kernel of the squared Euclidean distance.
    """

    positive_definite = True
    n_kernels = 4
    coding_: TableCoding
    metric_: Metric
    rates_: Array  # how quickly the Laplacian and the Matérn fall with their distances
    relevances_: Array  # for each column, the largest relevance of its features

    @classmethod
    def of(
        cls, table: Table, context: FitContext, neighbours: bool = False, tempered: bool = False
    ) -> "MetricKernels":
        """Turn the table's columns into features, learn their relevances, and return the kernels.

        Every weight in `context` must be positive, and its y a vector of classes, a matrix of
        numbers or None. The relevances are learned by a Gaussian process's marginal likelihood.
        With `neighbours`, its batches also have rows that lie close together. With `tempered`, the
        likelihood of numeric targets is weighted down, as that of classes is.
        """
        self = cls()
        has_classes = context.y is not None and context.y.ndim == 1
        blend = FOR_CLASSES if has_classes else FOR_NUMBERS
        self.coding_ = coding = TableCoding(table, context.weights, blend)
        with single_threaded_blas():
            logs = learn_logs(coding, table, context, neighbours, tempered)
        relevances = np.exp(logs[RELEVANCES])
        self.metric_ = Metric(coding.is_level, relevances, coding.size)
        self.rates_ = np.exp(logs[RATES])
        # A column may have several features. The last relevance is shared by the sparse columns.
        self.relevances_ = np.zeros(coding.n_columns)
        np.maximum.at(self.relevances_, coding.owners, relevances[:-1])
        if coding.sparse is not None:
            self.relevances_[coding.sparse.positions] = relevances[-1]
        self.uses_labels = context.y is not None
        self.uncovered = TableKernel.uncovered
        if self.uses_labels:
            self.uncovered += ("the relevances of a table's columns",)
        return self

    def _label_use(self) -> LabelUse:
        """Report whether the labels were used, with no penalty in the bounds for that.

        The number of learned parameters is one relevance for each column that varies.
        """
        n_parameters = int(np.count_nonzero(self.relevances_))
        return LabelUse(unpenalised=("TableBank",) * self.uses_labels, n_parameters=n_parameters)

    def member_labels(self) -> list[str]:
        return ["Laplacian", "Matern 3/2", "additive", "linear"]

    def prepare(self, X: Any) -> Points:
        """Code the rows' columns as features, and multiply those by their relevances."""
        return self.metric_.points(self.coding_(X))

    def _tiles(self, A: Points, B: Points) -> Iterator[tuple[slice, slice, Array]]:
        """Compute the four Grams between A and B, in tiles that fit in the processor's cache.

        Yield each tile's slice of A, its slice of B, and its values, shape (4, n_rows, n_columns).
        """
        width = max(LIMITS.table_tile_width, LIMITS.table_tile_pairs / max(len(A), 1))
        for columns in chunks(len(B), width):
            right = B[columns]
            to_right = DistancesTo(right, self.metric_, np.float64)
            for rows in chunks(len(A), LIMITS.table_tile_pairs / len(right)):
                left = A[rows]
                values = np.empty((self.n_kernels, len(left), len(right)))
                # The two distances are written first, and are then turned into kernels in place.
                to_right.write(left, values[:2])
                norms = left.norms.T.copy(), right.norms.T.copy()
                from_distances(values, *norms, self.metric_.units, self.rates_)
                to_laplacian_and_matern(values[0].ravel(), values[1].ravel())
                yield rows, columns, values

    def stack(self, A: Points, B: Points, members: Array) -> Array:
        """Return the Grams of some members, shape (n_members, len(A), len(B))."""
        out = np.empty((len(members), len(A), len(B)))
        for rows, columns, values in self._tiles(A, B):
            if values.shape == out.shape and np.array_equal(members, np.arange(len(out))):
                return values  # one tile is the whole answer, and needs no copy
            for place, member in enumerate(members):
                out[place, rows, columns] = values[member]
        return out

    def combine(self, A: Points, B: Points, members: Array, weights: Array) -> Array:
        """Return the weighted sum of some members' Grams. The other members get a weight of 0."""
        out = np.empty((len(A), len(B)))
        factors = np.bincount(members, weights, self.n_kernels)
        for rows, columns, values in self._tiles(A, B):
            out[rows, columns] = np.tensordot(factors, values, 1)
        return out

    def products(self, A: Points, B: Points, members: Array, coef: Array) -> Array:
        """Return ``coef[k] @ K_k(A, B)`` for some members, without storing any whole Gram."""
        out = np.zeros((len(members), len(B)))
        for rows, columns, values in self._tiles(A, B):
            for place, member in enumerate(members):
                out[place, columns] += coef[place, rows] @ values[member]
        return out

    def diagonal(self, A: Points, members: Array) -> Array:
        """Return k(a, a) for some members, shape (n_members, len(A)).

        It is 1 for the Laplacian and the Matérn. It is a's L1 norm for the additive kernel and its
        squared L2 norm for the linear one, each times the metric's constant factor in `units`.
        """
        return np.vstack([np.ones((2, len(A))), (A.norms * self.metric_.units).T])[members]

    def _exact_sums(self, A: Points) -> ColumnSums | None:
        """Return an object that sums the additive and the linear kernel over A in linear time.

        A large fit then need not approximate those two. The result is None if A has sparse columns.
        """
        return ColumnSums(self.metric_, self.coding_.n_codes, A) if A.sparse is None else None

    def _functions(self, A: Points, weights: Array, coef: Array) -> TableFunctions:
        """Return a quick function from rows B to ``coef @ K(A, B)``, for predictions.

        K is the sum of the four kernels, with these `weights`.
        """
        return TableFunctions(self.metric_, self.rates_, A, weights, coef)

    @property
    def columns(self) -> Array:
        """The positions of the columns that the kernels read, which are all of the view's."""
        return np.arange(self.coding_.n_columns)

    def mixed(self, A: Points, donors: Points, is_moved: Array) -> Points:
        """Return the rows A, with the columns that `is_moved` marks copied from the rows `donors`.

        Permutation importances use this. `donors` has a row for each row of A. The sparse columns
        are one block, which is copied whole if any of them is marked.
        """
        features = np.flatnonzero(is_moved[self.coding_.owners])
        dense = A.dense.copy()
        dense[:, features] = donors.dense[:, features]
        block = self.coding_.sparse
        moves_block = block is not None and is_moved[block.positions].any()
        return self.metric_.with_norms(dense, donors.sparse if moves_block else A.sparse)

    def rough_predictions(self, table: Table, targets: Array, weights: Array) -> Array:
        """Return a quick held-out prediction of the training rows' targets, (n_rows, n_targets).

        It is a kernel ridge regression on the sum of the four kernels, fitted on at most
        `_ROUGH_ROWS` distinct rows, with the ridge chosen by leave-one-out. Columns of text are
        ignored. The trend and the text kernels are tested on its residuals, since in the raw
        targets the effect of one strong column would hide theirs.
        """
        rows = self.coding_(table)
        is_visible = ~np.isin(self.coding_.owners, _string_columns(self.coding_))
        points = self.metric_.points(replace(rows, dense=rows.dense * is_visible))
        chosen, places = some_distinct_rows(rows, _ROUGH_ROWS)
        is_chosen = places >= 0
        totals = np.bincount(places[is_chosen], weights[is_chosen])
        means = group_means(targets[is_chosen], places[is_chosen], weights[is_chosen])

        centres = points[chosen]
        to_chosen = partial(self.combine, B=centres, members=np.arange(4), weights=np.ones(4))
        regression = Ridge(to_chosen(centres), totals / totals.mean())
        fit = regression.fit(means, regression.best_ridge(means))
        # The chosen rows get their leave-one-out predictions, and the loop fills in the others.
        predictions = (means - fit.residuals)[places]
        others = np.flatnonzero(~is_chosen)
        for chunk in chunks(len(others), 4096):
            predictions[others[chunk]] = to_chosen(points[others[chunk]]) @ fit.coef + fit.offset
        return predictions


@stored("table_text")
class ColumnText(TableKernel, FeatureKernel):
    """A fitted `Text` kernel on the column of a table that has this position and label."""

    def __init__(self, text: Text, position: int, label: Any, emphasis: float) -> None:
        self.text = text
        self.position = position
        self.label = label
        self.emphasis = emphasis

    @property
    def columns(self) -> Array:  # type: ignore[override]
        return np.array([self.position])

    def member_labels(self) -> list[str]:
        return [f"text of {self.label}"]

    def prepare(self, X: Any) -> Matrix:
        return self.text.prepare(_strings(Table.checked(X), self.position))


# With fewer distinct strings, each level has rows enough to be learned on its own.
_LEAST_STRINGS = 40
# A column gets a text kernel if similar strings have similar residuals, by so many standard errors.
# The test reads at most so many distinct strings.
_LEAST_EVIDENCE, _MAX_STRINGS = 2.0, 1500
# The range of the factor by which a text's kernel is enlarged, since it stands alone beside the
# bank's four. The least lowers the loss by 1%. Text that leaves little noise gains 0.03 of AUC more
# from the most, but giving that to noisy text raises its loss by up to 11%.
_LEAST_EMPHASIS, _MAX_EMPHASIS = 2.0, 8.0
# The noise that the text leaves is judged on so many strings.
_RIDGE_STRINGS = 600


def _text_kernels(
    coding: TableCoding, table: Table, residuals: Callable[[], Array], weights: Array
) -> Iterator[ColumnText]:
    """Yield a TF-IDF kernel for each column of strings whose text helps to predict the targets.

    The test is whether similar strings have similar residuals, by a z-score above
    `_LEAST_EVIDENCE`, so a column of random IDs gets no kernel. `residuals` returns those of a fit
    on the other columns, shape (n_rows, n_targets). It is slow, and is called only if a column
    needs it.
    """
    residuals = cache(residuals)
    for position in _string_columns(coding):
        strings = _strings(table, position)
        text = Text().fit(strings, sample_weight=weights)
        # Each distinct string counts once. Their hashes put them in a random order.
        keys = scramble(row_keys(strings))
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        means = group_means(residuals(), inverse, weights)[:_MAX_STRINGS]
        means -= means.mean(axis=0)
        gram = text([strings[row] for row in firsts[:_MAX_STRINGS]])
        if _evidence(gram, means) > _LEAST_EVIDENCE:
            label = f"column {position}" if coding.names is None else coding.names[position]
            yield ColumnText(text, position, label, _text_emphasis(gram, means))


def _string_columns(coding: TableCoding) -> list[int]:
    """List the positions of the columns that have enough distinct strings to be read as text."""
    return [j for j, column in coding.columns.items() if column.n_strings >= _LEAST_STRINGS]


def _strings(table: Table, position: int) -> list[str]:
    """Return a column's cells as strings, with "" for a gap."""
    column = table.column(position)
    return list(map(str, np.where(column.missing, "", column.values.astype(object))))


def _evidence(gram: Array, targets: Array) -> float:
    """Return a z-score for whether rows that are similar in the Gram K have similar targets y.

    The statistic is ``sum_{i != j} t_ij``, with ``t_ij = K_ij y_i'y_j`` after K's diagonal is
    zeroed and K is centred. The targets must be centred. If they were noise with random signs, the
    statistic would have a mean of 0 and a variance of ``2 sum_{i != j} t_ij^2``.
    """
    gram = gram - np.diag(gram.diagonal())
    gram -= gram.mean(axis=0)
    gram -= gram.mean(axis=1, keepdims=True)
    terms = gram * (targets @ targets.T)
    np.fill_diagonal(terms, 0)
    return float(terms.sum() / np.sqrt(2 * np.vdot(terms, terms) + 1e-300))


def _text_emphasis(gram: Array, targets: Array) -> float:
    """Return the factor by which a text kernel is multiplied, from its Gram and the residuals.

    The factor is ``_LEAST_EMPHASIS / ridge``, kept between `_LEAST_EMPHASIS` and `_MAX_EMPHASIS`.
    The ridge is the best, by leave-one-out, for a regression of the residuals `targets` on the text
    alone.

    The table's other kernels read each distinct string as a level of its own. That adds to the
    Gram's diagonal, like a ridge that no C removes. Text that is best with a small ridge therefore
    needs a large kernel, to outweigh that diagonal.
    """
    gram = gram[:_RIDGE_STRINGS, :_RIDGE_STRINGS]
    ridge = Ridge(gram, np.ones(len(gram))).best_ridge(targets[:_RIDGE_STRINGS])
    return float(np.clip(_LEAST_EMPHASIS / ridge, _LEAST_EMPHASIS, _MAX_EMPHASIS))
