"""A bank of kernels for raw tables.

The columns of a table that hold text which says something of the targets.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ..._data.containers import take_rows
from ..._data.distributed import require_same_order
from ..._data.hashing import row_keys, scramble
from ..._data.table import OpenTable, open_table
from ..._data.targets import row_weights
from ..._persistence import stored
from ..._utils.arrays import Array, chunks
from ..._utils.limits import LIMITS
from ..._utils.resources import single_threaded_blas
from ..._utils.ridge import Ridge
from .._distances import to_laplacian_and_matern
from .._kernel import Companion, FitContext, Kernel, LabelUse, require_fitted
from .._text import Text
from .coding import FOR_CLASSES, FOR_NUMBERS, TableCoding
from .distances import DistancesTo, Metric, Points, from_distances
from .interactions import Interactions
from .relevances import (
    MAX_ROWS,
    MAX_ROWS_FOR_NEIGHBOURS,
    RATES,
    RELEVANCES,
    check_targets,
    default_logs,
    examples,
    learn_logs,
    some_distinct_rows,
    tamed_targets,
)
from .sums import ColumnSums, TableFunctions
from .trend import Outcome, Trend

# With fewer distinct strings, each level has rows enough to be learned on its own.
_LEAST_STRINGS = 40
# Similar strings must have similar targets, by so many standard errors, on at most so many strings.
_LEAST_EVIDENCE, _MAX_STRINGS = 2.0, 1500
# One kernel stands beside the bank's four. Twice their size lowers the loss by 1%, and text that
# leaves little noise gains up to 0.07 of AUC from more. The noise is judged on so many strings.
_LEAST_EMPHASIS, _MAX_EMPHASIS, _RIDGE_STRINGS = 2.0, 8.0, 600


@stored("table_text")
class ColumnText(Companion):
    """`Text` on one column of a table."""

    def __init__(self, text: Text, position: int, label: Any, emphasis: float) -> None:
        self.text, self.position, self.label = text, position, label
        self.emphasis = emphasis

    @property
    def columns(self) -> Array:  # type: ignore[override]
        return np.array([self.position])

    def _label_use(self) -> LabelUse:
        return LabelUse(unpaid=("TableBank",), n_parameters=0)

    def member_labels(self) -> list[str]:
        return [f"text of {self.label}"]

    def prepare(self, X: Any) -> Any:
        return self.text.prepare(_strings(X, self.position))

    def evaluate(self, A: Any, B: Any) -> Array:
        return self.text.evaluate(A, B)

    def by_column(self, A: Any, statistics: Array) -> Array:
        return (A @ statistics.T).T[None]


def _strings(X: Any, position: int) -> list[str]:
    (column,) = OpenTable.of(X).columns(np.array([position]))
    return [
        "" if is_gap else str(cell)
        for cell, is_gap in zip(column.values, column.missing, strict=True)
    ]


def _by_string(strings: list[str], targets: Array, weights: Array) -> tuple[list[str], Array]:
    """Return some of the distinct strings, in a random order, and their centred mean targets."""
    keys, firsts, inverse = np.unique(scramble(row_keys(strings)), True, True)
    sums = np.zeros((len(keys), targets.shape[1]))
    np.add.at(sums, inverse, weights[:, None] * targets)
    means = (sums / np.bincount(inverse, weights)[:, None])[:_MAX_STRINGS]
    return [strings[row] for row in firsts[:_MAX_STRINGS]], means - means.mean(axis=0)


def _evidence(gram: Array, targets: Array) -> float:
    """The z-score of sum_{i != j} K_ij y_i'y_j, against random signs of y."""
    gram = gram - np.diag(gram.diagonal())
    gram -= gram.mean(axis=0)
    gram -= gram.mean(axis=1, keepdims=True)
    terms = gram * (targets @ targets.T)
    np.fill_diagonal(terms, 0)
    return float(terms.sum() / np.sqrt(2 * np.vdot(terms, terms) + 1e-300))


def _emphasis(gram: Array, targets: Array) -> float:
    """Size the kernel by the ridge that predicts best from the text alone.

    To the bank, each string is a level unlike all others, which acts as a ridge that no C removes.
    """
    gram, targets = gram[:_RIDGE_STRINGS, :_RIDGE_STRINGS], targets[:_RIDGE_STRINGS]
    ridge = Ridge(gram, np.ones(len(gram))).best_ridge(targets)
    return float(np.clip(_LEAST_EMPHASIS / ridge, _LEAST_EMPHASIS, _MAX_EMPHASIS))


def string_columns(coding: TableCoding) -> Array:
    """Return the positions of the columns that have enough distinct strings to be read as text."""
    positions = [
        position
        for position, own in coding.columns.items()
        if not own.is_ordered and own.n_strings >= _LEAST_STRINGS
    ]
    return np.array(positions, dtype=np.intp)


def text_columns(
    coding: TableCoding, X: Any, residuals: Callable[[], Array], weights: Array
) -> list[ColumnText]:
    """Give a kernel to each column of strings whose text explains what the other columns leave.

    A column of random IDs gets none. The `residuals` are computed only if a column needs them.
    """
    positions, found = string_columns(coding), []
    if not len(positions):
        return []
    targets = residuals()
    for position in positions.tolist():
        strings = _strings(X, position)
        text = Text().fit(strings, sample_weight=weights)
        distinct, means = _by_string(strings, targets, weights)
        gram = text(distinct)
        if _evidence(gram, means) > _LEAST_EVIDENCE:
            label = f"column {position}" if coding.names is None else coding.names[position]
            found.append(ColumnText(text, position, label, _emphasis(gram, means)))
    return found


# The rows of the rough fit. It costs their cube, and has only to remove the strong effects.
_ROUGH_ROWS = 500


@stored("table_bank")
class TableBank(Kernel):
    """Four kernels on the columns of a raw table, with a learned relevance for each column.

    This is what ``"table"`` means. Columns may hold numbers in any units, booleans, levels,
    ordered categories, dates, times or durations, with gaps anywhere. The members are a Laplacian,
    a Matérn 3/2, an additive and a linear kernel. See :ref:`tables`.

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
    >>> bank(X[:5], X).shape
    (5, 200, 4)
    """

    positive_definite = True
    n_kernels = 4
    uses_labels = False
    neighbours = tempered = False  # for banks that were pickled without them

    def __init__(self, *, neighbours: bool = False, tempered: bool = False) -> None:
        self.neighbours = neighbours
        self.tempered = tempered

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> "TableBank":
        """Learn the coding of the columns and, given targets, their relevances.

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
        return self._fit(X, y, sample_weight, None)

    def _fit_with_groups(self, X: Any, y: Any, weights: Array | None, groups: Array | None) -> Any:
        # Without groups, a subclass's own `fit` is what runs.
        return self.fit(X, y, weights) if groups is None else self._fit(X, y, weights, groups)

    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Array | None) -> "TableBank":
        require_same_order(X, y=y, sample_weight=sample_weight)
        X = open_table(X)
        weights = row_weights(sample_weight, X.shape[0])
        targets = None if y is None else check_targets(y, X.shape[0])
        live = np.flatnonzero(weights)
        if len(live) < len(weights):
            X = take_rows(X, live)
            weights = weights[live]
        has_classes = targets is not None and targets.ndim == 1
        coding = TableCoding(X, weights, FOR_CLASSES if has_classes else FOR_NUMBERS)
        # The sparse block counts for as many features as it has variance.
        sparse_size = 0.0 if coding.sparse is None else coding.sparse.masses.sum()
        size = (len(coding.owners) + sparse_size) or 1.0
        logs = default_logs(len(coding.owners))
        if targets is not None:
            with single_threaded_blas():
                groups = None if groups is None else groups[live]
                max_rows = MAX_ROWS_FOR_NEIGHBOURS if self.neighbours else MAX_ROWS
                data = examples(coding(X), targets[live], weights, groups, max_rows)
                if data is not None:
                    logs = learn_logs(data, coding.is_level, size, self.neighbours, self.tempered)

        relevances = np.exp(logs[RELEVANCES])
        self.coding_ = coding
        self.metric_ = Metric(coding.is_level, relevances, size)
        self.rates_ = np.exp(logs[RATES])
        self.relevances_ = np.zeros(coding.n_columns)
        np.maximum.at(self.relevances_, coding.owners, relevances[:-1])
        if coding.sparse is not None:
            self.relevances_[coding.sparse.positions] = relevances[-1]
        self.uses_labels = y is not None
        self.uncovered = ("the coding of a table's columns",)
        if self.uses_labels:
            self.uncovered += ("the relevances of a table's columns",)
        return self

    def _fit_parts(self, X: Any, context: FitContext) -> list[Kernel]:
        self._fit_with_groups(X, context.y, context.weights, context.groups)
        if context.y is None:
            return [self]
        weights = np.ones(len(context.y)) if context.weights is None else context.weights
        others = context.groups, context.is_large, context.all_views
        return [self, *self._companions(X, context.y, weights, *others)]

    def _label_use(self) -> LabelUse:
        return replace(super()._label_use(), n_parameters=int((self.relevances_ > 0).sum()))

    def _companions(
        self,
        X: Any,
        y: Any,
        weights: Array,
        groups: Array | None,
        is_large: bool,
        all_views: Callable[[], Any] | None = None,
    ) -> list[Any]:
        X, targets = open_table(X), check_targets(y, len(weights))
        numbers = tamed_targets(targets, weights)
        predictions = cache(partial(self._rough_predictions, X, numbers, weights))

        def residuals() -> Array:
            if all_views is None:
                return numbers - predictions()
            table = open_table(all_views())
            bank = TableBank().fit(table, y, weights)
            return numbers - bank._rough_predictions(table, numbers, weights)

        texts = text_columns(self.coding_, X, residuals, weights) if numbers.size else []
        outcome = Outcome(numbers, targets.ndim == 1, predictions)
        trend = Trend.of(self.coding_, self.relevances_, X, outcome, weights)
        interactions = None
        if is_large:
            sizes = self.metric_.steps[:-1] ** 2 * self.coding_.differences
            interactions = Interactions.of(self.coding_, sizes, X, targets, weights, groups)
        return [one for one in (trend, interactions, *texts) if one is not None]

    def _rough_predictions(self, X: Any, targets: Array, weights: Array) -> Array:
        """Predict each training row from a few others, without reading the columns of text.

        The trend and the texts are tested on what these predictions leave. In the raw targets, one
        strong column would drown them.
        """
        rows = self.coding_(X)
        chosen, places = some_distinct_rows(rows, _ROUGH_ROWS)
        is_chosen = places >= 0
        totals = np.bincount(places[is_chosen], weights[is_chosen])
        means = np.zeros((len(chosen), targets.shape[1]))
        np.add.at(means, places[is_chosen], (weights[:, None] * targets)[is_chosen])
        means /= totals[:, None]

        visible = rows.dense * ~np.isin(self.coding_.owners, string_columns(self.coding_))
        points = self.metric_.points(replace(rows, dense=visible))
        centres, members, ones = points[chosen], np.arange(self.n_kernels), np.ones(self.n_kernels)
        regression = Ridge(self.combine(centres, centres, members, ones), totals / totals.mean())
        fit = regression.fit(means, regression.best_ridge(means))
        predictions = (means - fit.residuals)[places]
        others = np.flatnonzero(~is_chosen)
        for part in chunks(len(others), 4096):
            values = self.combine(points[others[part]], centres, members, ones)
            predictions[others[part]] = values @ fit.coef + fit.offset
        return predictions

    def member_labels(self) -> list[str]:
        """A readable label for each kernel."""
        return ["Laplacian", "Matern 3/2", "additive", "linear"]

    @property
    def _takes_open_table(self) -> bool:  # type: ignore[override]
        return type(self).prepare is TableBank.prepare

    def prepare(self, X: Any) -> Points:
        require_fitted(self, "coding_")
        return self.metric_.points(self.coding_(X))

    def _tiles(self, A: Points, B: Points) -> Iterator[tuple[slice, slice, Array]]:
        """Slices of A and of B, and the four kernels' values between them."""
        metric = self.metric_
        for columns in chunks(
            len(B), max(LIMITS.table_tile_width, LIMITS.table_tile_pairs / max(len(A), 1))
        ):
            right = B[columns]
            to_right = DistancesTo(right, metric, np.float64)
            for rows in chunks(len(A), LIMITS.table_tile_pairs / len(right)):
                left = A[rows]
                values = np.empty((self.n_kernels, len(left), len(right)))
                to_right.write(left, values[:2])
                norms = left.norms.T.copy(), right.norms.T.copy()
                from_distances(values, *norms, metric.units, self.rates_)
                to_laplacian_and_matern(values[0].ravel(), values[1].ravel())
                yield rows, columns, values

    def stack(self, A: Points, B: Points, members: Array) -> Array:
        out = np.empty((len(members), len(A), len(B)))
        for rows, columns, values in self._tiles(A, B):
            if values.shape == out.shape and np.array_equal(members, np.arange(len(out))):
                return values
            for place, member in enumerate(members):
                out[place, rows, columns] = values[member]
        return out

    def combine(self, A: Points, B: Points, members: Array, weights: Array) -> Array:
        out = np.empty((len(A), len(B)))
        factors = np.bincount(members, weights, self.n_kernels)
        for rows, columns, values in self._tiles(A, B):
            out[rows, columns] = (factors @ values.reshape(len(values), -1)).reshape(
                values[0].shape
            )
        return out

    def products(self, A: Points, B: Points, members: Array, coef: Array) -> Array:
        out = np.zeros((len(members), len(B)))
        for rows, columns, values in self._tiles(A, B):
            for place, member in enumerate(members):
                out[place, columns] += coef[place, rows] @ values[member]
        return out

    def diagonal(self, A: Points, members: Array) -> Array:
        return np.vstack([np.ones((2, len(A))), (A.norms * self.metric_.units).T])[members]

    def _exact_sums(self, A: Points) -> ColumnSums | None:
        return ColumnSums(self.metric_, self.coding_.n_codes, A) if A.sparse is None else None

    def _functions(self, A: Points, weights: Array, coef: Array) -> TableFunctions | None:
        if type(self).combine is not TableBank.combine:  # a subclass has other kernels
            return None
        return TableFunctions(self.metric_, self.rates_, A, weights, coef)

    @property
    def columns(self) -> Array:
        """The positions of the columns that the kernels read."""
        return np.arange(self.coding_.n_columns)


MetricKernels = TableBank
