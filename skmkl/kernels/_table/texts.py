"""The columns of a table that hold text which says something of the targets."""

from typing import Any

import numpy as np

from ..._data.hashing import row_keys, scramble
from ..._data.opened import OpenTable
from ..._persistence import stored
from ..._utils.arrays import Array
from .._labels import LabelUse
from .._text import Text
from .coding import TableCoding
from .companion import Companion
from .examples import numeric_targets

# With fewer distinct strings, each level has rows enough to be learned on its own.
_LEAST_STRINGS = 40
# Similar strings must have similar targets, by so many standard errors, on at most so many strings.
_LEAST_EVIDENCE, _MAX_STRINGS = 2.0, 1500


@stored("table_text")
class ColumnText(Companion):
    """`Text` on one column of a table."""

    # One kernel stands beside the bank's four. Twice their size lowers the loss by 1%.
    emphasis = 2.0

    def __init__(self, text: Text, position: int, label: Any) -> None:
        self.text, self.position, self.label = text, position, label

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


def _evidence(text: Text, strings: list[str], targets: Array, weights: Array) -> float:
    """The z-score of sum_{i != j} K_ij y_i'y_j over distinct strings, against random signs of y."""
    keys, firsts, inverse = np.unique(scramble(row_keys(strings)), True, True)
    sums = np.zeros((len(keys), targets.shape[1]))
    np.add.at(sums, inverse, weights[:, None] * targets)
    means = (sums / np.bincount(inverse, weights)[:, None])[:_MAX_STRINGS]
    means -= means.mean(axis=0)
    gram = text([strings[row] for row in firsts[:_MAX_STRINGS]])
    np.fill_diagonal(gram, 0)
    gram -= gram.mean(axis=0)
    gram -= gram.mean(axis=1, keepdims=True)
    terms = gram * (means @ means.T)
    np.fill_diagonal(terms, 0)
    return float(terms.sum() / np.sqrt(2 * np.vdot(terms, terms) + 1e-300))


def text_columns(coding: TableCoding, X: Any, y: Any, weights: Array) -> list[ColumnText]:
    """A kernel for each such column. A column of random IDs gets none."""
    found = []
    for position, own in coding.columns.items():
        if own.is_ordered or own.n_strings < _LEAST_STRINGS:
            continue
        strings = _strings(X, position)
        text = Text().fit(strings, sample_weight=weights)
        if _evidence(text, strings, numeric_targets(y, weights), weights) > _LEAST_EVIDENCE:
            label = f"column {position}" if coding.names is None else coding.names[position]
            found.append(ColumnText(text, position, label))
    return found
