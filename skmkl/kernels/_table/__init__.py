"""The bank of kernels for raw tables: `TableBank`, and how its kernels are fitted in turn.

1. `coding.py` turns each column into *features*: numbers on a common scale, and codes of levels.
2. `relevances.py` learns the distances of `distances.py`: how much each feature counts, and how
   each number is warped. It lowers the losses of `process.py`, on the rows of `examples.py`.
3. `metric_kernels.py` has the kernels on those distances. `sums.py` sums the main four quickly.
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
from ..._utils.ridge import Ridge
from ..._utils.threads import in_threads, use_cores
from .._bank import Joined, PreparedRows
from .._kernel import FeatureKernel, FitContext, Kernel
from .._strings import Text
from .coding import TableCoding, TableKernel
from .examples import check_targets, group_means, some_distinct_rows, tamed_targets
from .interactions import Interactions
from .metric_kernels import LearnedDistances, fit_metric_kernels
from .trend import Trend, TrendTargets


@stored("table_bank")
class TableBank(Joined):
    """Kernels on the columns of a raw table, with a learned relevance for each column.

    This is what ``"table"`` means. Columns may hold numbers in any units, booleans, levels,
    ordered categories, dates, times or durations, with gaps anywhere. The first four members are a
    Laplacian, a Matérn 3/2, an additive and a linear kernel. Given targets, the bank adds the
    kernels that help: for the trend in its numbers and times, for columns that act together, and
    for each column of text. With about 25 rows for each column it also learns a warp for each
    number, and up to two further Laplacians with relevances of their own. :meth:`member_labels`
    lists the members of a fitted bank. See :ref:`tables`.

    Parameters
    ----------
    neighbours : bool, default=True
        Whether the distances are also learned on batches of rows that lie close together. Among
        thousands of rows, random batches never see the short distances that predictions use.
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

    def __init__(self, *, neighbours: bool = True, tempered: bool = False) -> None:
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

    @use_cores(None)
    def _fit_kernels(self, X: Any, context: FitContext) -> list[Kernel]:
        """Fit the bank's kernels, and return them in a list.

        The first is the `MetricKernels`, the four kernels on the main distances. If there are
        targets that vary, these may follow: a linear `Trend`, the further Laplacians, the
        `Interactions`, and a `ColumnText` for each column of useful text. The trend and the texts
        are tested against a *rough fit*, a quick ridge regression on the first four kernels, so
        that strong effects do not hide weak ones.
        """
        table, context = _checked_rows(X, context)
        learned = fit_metric_kernels(table, context, self.neighbours, self.tempered)
        main, coding = learned.main, learned.main.coding_
        if context.y is None or not (targets := tamed_targets(context.y, context.weights)).size:
            return [main]
        # Few tables need the rough fit, so it is put off until a kernel asks for it.
        predictions = cache(partial(_rough_predictions, learned, table, targets, context.weights))

        def residuals() -> Array:
            """Return the held-out residuals of a rough fit on the columns of all the views."""
            if context.all_views is None:
                return targets - predictions()
            whole = Table.checked(context.all_views())
            on_whole = fit_metric_kernels(whole, FitContext(context.y, context.weights))
            return targets - _rough_predictions(on_whole, whole, targets, context.weights)

        for_trend = TrendTargets(targets, context.weights, context.y.ndim == 1, predictions)
        others: list[Kernel | None] = [Trend.of(coding, table, main.relevances_, for_trend)]
        others += learned.further
        if learned.examples is not None and learned.process is not None:
            others.append(Interactions.of(learned.examples, learned.process, context))
        others += _text_kernels(coding, table, residuals, context.weights)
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


def _rough_predictions(
    learned: LearnedDistances, table: Table, targets: Array, weights: Array
) -> Array:
    """Return a quick held-out prediction of the training rows' targets, (n_rows, n_targets).

    It is a kernel ridge regression on the sum of the four kernels, fitted on at most
    `_ROUGH_ROWS` distinct rows, with the ridge chosen by leave-one-out. Columns of text are
    ignored. The trend and the text kernels are tested on its residuals, since in the raw
    targets the effect of one strong column would hide theirs.
    """
    main = learned.main
    rows = main.coding_(table)
    is_visible = ~np.isin(main.coding_.owners, _string_columns(main.coding_))
    points = main.metric_.points(replace(rows, dense=rows.dense * is_visible))
    # The warps' rounding depends on the order of the columns, and must not decide the sample.
    chosen, places = some_distinct_rows(learned.plain_coding(table), _ROUGH_ROWS)
    is_chosen = places >= 0
    totals = np.bincount(places[is_chosen], weights[is_chosen])
    means = group_means(targets[is_chosen], places[is_chosen], weights[is_chosen])

    centres = points[chosen]
    regression = Ridge(
        main.combine(centres, centres, np.arange(4), np.ones(4)), totals / totals.mean()
    )
    fit = regression.fit(means, regression.best_ridge(means))
    # The chosen rows get their leave-one-out predictions, and the loop fills in the others.
    predictions = (means - fit.residuals)[places]
    others = np.flatnonzero(~is_chosen)
    function = main._functions(centres, np.ones(4), fit.coef.T)

    def fill(chunk: slice) -> None:
        predictions[others[chunk]] = function(points[others[chunk]]).T + fit.offset

    in_threads(fill, chunks(len(others), 4096), len(others) * len(centres))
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
