"""What the training rows looked like. The same schema reads rows for `predict` and `kernel_`.

Columns chosen as in `ColumnTransformer`.
"""

import reprlib
import warnings
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Set
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from .._persistence import stored
from .._utils.arrays import Array
from .containers import (
    abridged,
    add_empty_columns,
    as_list,
    as_stack,
    as_table,
    check_shape,
    column_labels,
    has_labels,
    is_distributed,
    is_frame,
)
from .distributed import row_chunks

_KEEP_NAMES = (
    'Names need a DataFrame. In a Pipeline, call set_output(transform="pandas") on the earlier '
    "steps."
)


_MAX_LISTED = 200


def as_selection(columns: Any) -> Any:
    """A dict's value as a selection of a table's columns, the same in every process."""
    if isinstance(columns, Set):
        return sorted(columns, key=str)
    return [columns] if isinstance(columns, str | Integral) else columns


def _names(columns: Any) -> list[str]:
    if isinstance(columns, str):
        return [columns]
    is_listed = isinstance(columns, Collection) and not callable(columns)
    return [str(name) for name in columns if isinstance(name, str)] if is_listed else []


def _known_names(X: Any) -> set:
    """The columns' labels and, for pandas' MultiIndex, the names of its first level."""
    labels = column_labels(X)
    return {*labels, *(label[0] for label in labels if isinstance(label, tuple))}


def require_columns(views: Mapping[str, Any], X: Any) -> None:
    """Refuse, all at once, the names that a table lacks."""
    if not is_frame(X):
        return
    known = _known_names(X)
    lacking = {view: [c for c in _names(views[view]) if c not in known] for view in views}
    names = list(dict.fromkeys(name for some in lacking.values() for name in some))
    if not names:
        return
    owners = abridged([view for view, some in lacking.items() if some])
    more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    listed = ", ".join(map(repr, names[:_MAX_LISTED]))
    raise ValueError(
        f"In the views {owners}, X has no column {listed}{more}. "
        "Check the spelling, or skip the absent columns with "
        "views = skmkl.restrict_views(views, X)."
    )


def restrict_views(views: Any, X: Any) -> Any:
    """Keep only the columns that a table has, and the views that still have any.

    Published gene sets, for example, name many genes that a given assay did not measure.

    Parameters
    ----------
    views : dict or list
        A dict from each view's name to its columns' names, or entries as in `kernels`.
    X : table
        A pandas, polars or pyarrow table.

    Returns
    -------
    dict or list
        A copy of the same kind. Selections that are not by name stay as they are.

    Examples
    --------
    >>> import pandas as pd
    >>> from skmkl import restrict_views
    >>> table = pd.DataFrame({"TP53": [0.1], "MYC": [0.7]})
    >>> restrict_views({"growth": ["MYC", "EGFR"], "repair": ["BRCA1"]}, table)
    {'growth': ['MYC']}
    """
    if not is_frame(X):
        raise ValueError(f"X is a {type(X).__name__}, whose columns have no names. Pass a table.")
    known = _known_names(X)

    def is_lost(columns: Any) -> bool:
        return bool(_names(columns)) and known.isdisjoint(_names(columns))

    def kept(columns: Any) -> Any:
        if known.issuperset(_names(columns)):
            return columns
        return [
            name for name in as_selection(columns) if name in known or not isinstance(name, str)
        ]

    if isinstance(views, Mapping):
        return {name: kept(columns) for name, columns in views.items() if not is_lost(columns)}
    return [
        (*entry[:2], kept(entry[2])) if _has_columns(entry) else entry
        for entry in views
        if not (_has_columns(entry) and is_lost(entry[2]))
    ]


def _has_columns(entry: Any) -> bool:
    return isinstance(entry, tuple | list) and len(entry) == 3


class ColumnFinder:
    """Turns names, positions, slices, masks and callables into positions among X's columns."""

    def __init__(self, X: Any) -> None:
        self.X = X
        self.positions = {label: k for k, label in enumerate(column_labels(X))}
        self.count = len(self.positions)
        self.groups = defaultdict(list)  # the positions under each first name of a MultiIndex
        for label, position in self.positions.items():
            if isinstance(label, tuple):
                self.groups[label[0]].append(position)

    def find(self, columns: Any) -> int | tuple[int, ...]:
        from sklearn.compose import make_column_selector  # slow to import

        if isinstance(columns, make_column_selector):
            self._require_pandas()
        if callable(columns):
            columns = columns(self.X)
        if isinstance(columns, slice):
            start, stop = columns.start, columns.stop
            start = self._position(start) if isinstance(start, str) else start
            stop = self._position(stop) + 1 if isinstance(stop, str) else stop  # names include it
            return tuple(range(self.count)[start : stop : columns.step])
        if self._is_group(columns) or self._is_label(columns):
            columns = [columns]
        if isinstance(columns, str) or not np.iterable(columns):
            return self._position(columns)
        columns = list(columns)
        if columns and all(isinstance(column, bool | np.bool_) for column in columns):
            if len(columns) != self.count:
                raise ValueError(f"A mask needs {self.count} values; got {len(columns)}.")
            return tuple(np.flatnonzero(columns).tolist())
        positions = []
        for column in columns:
            positions += self.groups[column] if self._is_group(column) else [self._position(column)]
        return tuple(positions)

    def _is_group(self, column: Any) -> bool:
        return isinstance(column, str) and column in self.groups

    def _is_label(self, column: Any) -> bool:
        """Whether a tuple is one column of a MultiIndex, and not a list of columns."""
        is_flat = isinstance(column, tuple) and all(isinstance(part, Hashable) for part in column)
        return is_flat and column in self.positions

    def _require_pandas(self) -> None:
        if not nw.dependencies.is_pandas_like_dataframe(self.X):
            remedy = "Give the columns' names." if is_frame(self.X) else _KEEP_NAMES
            raise ValueError(f"make_column_selector reads only pandas tables. {remedy}")

    def _position(self, column: Any) -> int:
        if self._is_label(column):
            return self.positions[column]
        if isinstance(column, str):
            if column not in self.positions:
                hint = "Check its spelling." if is_frame(self.X) else _KEEP_NAMES
                raise ValueError(f"X has no column {column!r}. {hint}")
            return self.positions[column]
        is_integer = isinstance(column, Integral) and not isinstance(column, bool)
        if not is_integer or not -self.count <= int(column) < self.count:
            raise ValueError(
                f"{reprlib.repr(column)} is not a column of X. Give names, or positions below "
                f"{self.count}."
            )
        return int(column) % self.count


# scikit-learn's wording, which its checks and users' code look for.
_NAMES_DIFFER = "The feature names should match those that were passed during fit.\n"


def _are_names(labels: list | None) -> bool:
    return labels is not None and all(isinstance(label, str) for label in labels)


def _feature_attributes(width: int, labels: list | None) -> dict[str, Any]:
    names = {"feature_names_in_": np.array(labels, dtype=object)} if _are_names(labels) else {}
    return {"n_features_in_": width, **names}


def _listed(title: str, labels: list) -> str:
    lines = [f"- {label}\n" for label in sorted(labels, key=str)[:5]]
    return f"{title}:\n" + "".join(lines) + "- ...\n" * (len(labels) > 5) if labels else ""


def _lacking(labels: list, others: list) -> list:
    present = set(others)
    return [label for label in labels if label not in present]


def _labels_message(given: list, known: list) -> str:
    unseen, absent = _lacking(given, known), _lacking(known, given)
    if len(given) != len(known) or (_are_names(known) and absent):
        return (
            _NAMES_DIFFER
            + _listed("Feature names unseen at fit time", unseen)
            + _listed("Feature names seen at fit time, yet now missing", absent)
        )
    moved = [label for label, old in zip(given, known, strict=True) if label != old]
    remedy = f"Put them in the order of the training table, which has {abridged(known)}."
    if _are_names(known):
        remedy = (
            "Reorder them with X[[name for name in model.feature_names_in_ if name in X.columns]], "
            "or in pyarrow with X.select."
        )
    return (
        f"{_NAMES_DIFFER}Feature names must be in the same order as they were in fit.\n"
        f"Columns {abridged(moved)} are out of place. {remedy}"
    )


def _width_message(width: int, wanted: int, reader: str) -> str:
    return f"X has {width} features, but {reader} is expecting {wanted} features as input."


@stored("list_schema")
@dataclass(frozen=True)
class ListSchema:
    """A list with one object for each row."""

    def attributes(self) -> dict[str, Any]:
        return {}

    def read(self, X: Any, reader: str | None) -> list:
        return as_list(X)


@stored("stack_schema")
@dataclass(frozen=True)
class StackSchema:
    """Precomputed kernels, of shape (n_samples, n_train, depth)."""

    n_train: int
    depth: int
    labels: list | None = None

    def attributes(self) -> dict[str, Any]:
        return _feature_attributes(self.n_train, self.labels)

    def read(self, X: Any, reader: str | None) -> Array:
        """The learned kernel, whose `reader` is None, takes any columns."""
        if reader is not None and is_frame(X) and _are_names(self.labels):
            assert self.labels is not None
            if (given := column_labels(X)) != self.labels and len(given) == self.n_train:
                raise ValueError(_labels_message(given, self.labels))
        stack = as_stack(X)
        if reader is not None and stack.shape[1] != self.n_train:
            try:
                check_shape(stack, len(stack), self.n_train)
            except ValueError as error:
                lead = _width_message(stack.shape[1], self.n_train, reader)
                raise ValueError(f"{lead} {error}") from None
        check_shape(stack, len(stack), stack.shape[1], self.depth)
        return stack


@stored("table_schema")
@dataclass(frozen=True)
class TableSchema:
    """A table or a matrix. `views` are the positions that each view reads."""

    width: int
    labels: list | None = None
    views: tuple[tuple[int, ...], ...] = ()
    views_may_be_absent: bool = False

    def attributes(self) -> dict[str, Any]:
        return _feature_attributes(self.width, self.labels)

    def read(self, X: Any, reader: str | None) -> Any:
        """X with the training columns. `reader` is the estimator's name, or None for its kernel."""
        X = row_chunks(X) if is_distributed(X) else as_table(X)
        given = column_labels(X) if has_labels(X) else None
        if _are_names(given) != _are_names(self.labels):
            self._warn_of_names(reader)
        elif given is not None and self.labels is not None and given != self.labels:
            return self._with_absent_views(X, given, self.labels, reader)
        if X.shape[1] == self.width:
            return X
        if reader is None:
            raise ValueError(f"The kernel was learned on columns {self.width}; got {X.shape[1]}.")
        raise ValueError(_width_message(X.shape[1], self.width, reader))

    def _warn_of_names(self, reader: str | None) -> None:
        if reader is None:  # other estimators hand a kernel plain arrays
            return
        if _are_names(self.labels):
            text = (
                f"X does not have valid feature names, but {reader} was fitted with feature names"
            )
        else:
            text = f"X has feature names, but {reader} was fitted without feature names"
        warnings.warn(text, UserWarning, stacklevel=2)

    def _with_absent_views(self, X: Any, given: list, known: list, reader: str | None) -> Any:
        """A table that lacks whole views gets them back, as NaN. Any other change is refused."""
        present = _lacking(known, self._in_absent_views(given, known))
        if given == present:
            if self.views_may_be_absent:
                return add_empty_columns(X, known)
            raise ValueError(
                _labels_message(given, known)
                + 'They make up whole views. To do without them, fit with missing="predict_view" '
                'or missing="ignore_view".'
            )
        wanted = present if self.views_may_be_absent else known
        if reader is not None:
            raise ValueError(_labels_message(given, wanted))
        absent = _lacking(wanted, given)
        remedy = f"It also needs {abridged(absent)}." if absent else "Select those, in order."
        raise ValueError(
            f"The kernel was learned on columns {abridged(known)}; got {abridged(given)}. {remedy}"
        )

    def _in_absent_views(self, given: list, known: list) -> list:
        """The labels of the views that have none of their columns among those given."""
        if not _are_names(known):
            return []
        groups = ([known[position] for position in view] for view in self.views)
        at_hand = set(given)
        return [label for group in groups if at_hand.isdisjoint(group) for label in group]


Schema = ListSchema | StackSchema | TableSchema
