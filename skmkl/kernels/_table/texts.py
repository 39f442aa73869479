"""The columns of a table that hold text which says something of the targets."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._data.hashing import row_keys, scramble
from ..._data.opened import OpenTable
from ..._persistence import stored
from ..._utils.arrays import Array
from ..._utils.ridge import Ridge
from .._labels import LabelUse
from .._text import Text
from .coding import TableCoding
from .companion import Companion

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
