"""Reading X in fit, and checking that later rows have the same columns.

`read_training_rows` gives X in the form that the kernels read, and its *schema*: whether it was a
table, a list or a precomputed stack, and which columns it had. A model stores the schema, and reads
the rows for `predict` and for `kernel_` with it.

The second half finds the columns that a user names for a view, as `ColumnTransformer` does.
"""

import reprlib
import warnings
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Set
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeGuard

import numpy as np
from narwhals.stable.v2.dependencies import is_pandas_like_dataframe

from .._persistence import stored
from .._utils.arrays import Array
from .containers import (
    DaskTable,
    Data,
    abridged,
    add_empty_columns,
    as_dask_data,
    as_list,
    as_stack,
    as_table,
    check_shape,
    column_labels,
    is_distributed,
    is_frame,
    is_list_like,
)

_KEEP_NAMES = 'Names need a DataFrame. Call set_output(transform="pandas") on the earlier steps.'
# A message lists at most this many of the column names that a table lacks.
_MAX_LISTED = 200


def read_training_rows(
    X: Any, y: Any, *, precomputed: bool, takes_objects: bool
) -> tuple[Data, "Schema"]:
    """Return a user's X in the form that the kernels read, and a schema to check later rows by.

    The schema records whether X was a table, a list or a stack of Grams, and which columns it had.
    `precomputed` says whether X is a stack of Grams, and `takes_objects` whether every kernel can
    read a list of objects, such as strings. y may be None, and is used only to check a stack's
    size.
    """
    if precomputed:
        stack = as_stack(X)
        n_train = len(stack) if y is None else len(np.atleast_1d(np.asarray(y)))
        check_shape(stack, n_train, n_train)
        return stack, StackSchema(n_train, stack.shape[2], _labels(X))
    if takes_objects and is_list_like(X) and not is_distributed(X):
        return as_list(X), ListSchema()
    X = as_dask_data(X) if is_distributed(X) else as_table(X)
    return X, TableSchema(X.shape[1], _labels(X))


@stored("list_schema")
@dataclass(frozen=True)
class ListSchema:
    """The schema of a list with one object for each row. `TableSchema` explains the methods."""

    def attributes(self) -> dict[str, Any]:
        """Return no fitted attributes, since a list has no columns."""
        return {}

    def read(self, X: Any, reader: str | None) -> list:
        """Return new rows as a list with one object for each. `reader` is unused by this schema."""
        return as_list(X)


@stored("stack_schema")
@dataclass(frozen=True)
class StackSchema:
    """The schema of precomputed Grams, which come with the shape (n_rows, n_train, depth)."""

    n_train: int  # This is the number of training rows.
    depth: int  # This is the number of kernels.
    labels: list | None = None  # If X was one Gram in a table, these were its columns' labels.

    def attributes(self) -> dict[str, Any]:
        """Return scikit-learn's fitted attributes. Each training row counts as a feature."""
        return _feature_attributes(self.n_train, self.labels)

    def read(self, X: Any, reader: str | None) -> Array:
        """Check precomputed kernel values of new rows, and return them as (n_rows, n_train, depth).

        `depth` is the number of kernels. `reader` is the estimator's name, for messages. It is None
        if the caller is the estimator's fitted `kernel_`, which only combines the Grams, and so
        accepts any number of columns in place of n_train.
        """
        stack = as_stack(X)
        n_rows, given, _ = stack.shape
        if reader is None:
            check_shape(stack, n_rows, given, self.depth)
            return stack
        context = "" if given == self.n_train else _wrong_width(given, self.n_train, reader) + " "
        check_shape(stack, n_rows, self.n_train, self.depth, context)
        # A Gram that is a table names the training rows, and must list them in the same order.
        if _are_names(self.labels) and _labels(X) not in (None, self.labels):
            raise ValueError(_wrong_labels(column_labels(X), self.labels))
        return stack


@stored("table_schema")
@dataclass(frozen=True)
class TableSchema:
    """The columns that a table or a matrix had in fit, against which new rows are checked."""

    width: int  # This is the number of columns.
    labels: list | None = None  # These are their labels. A matrix has none.
    views: tuple[tuple[int, ...], ...] = ()  # Each view reads the columns at these positions.
    views_may_be_absent: bool = False  # If True, a new table may leave out a whole view's columns.

    def attributes(self) -> dict[str, Any]:
        """Return scikit-learn's fitted attributes that describe the columns."""
        return _feature_attributes(self.width, self.labels)

    def read(self, X: Any, reader: str | None) -> Data:
        """Check that new rows have the columns of the training table, and return them.

        If views may be absent, the columns of a view that X leaves out are added as NaN. If only
        one of X and the training table has column names, the columns are matched by position, with
        scikit-learn's warning. `reader` is the estimator's name, for messages. It is None if the
        caller is the estimator's fitted `kernel_`, which gives no such warning.
        """
        X = as_dask_data(X) if is_distributed(X) else as_table(X)
        given = _labels(X)
        if _are_names(given) == _are_names(self.labels):
            if given and self.labels and given != self.labels:
                return self._with_absent_views(X, given, self.labels)
        elif reader is not None:  # Other estimators, such as SVC, hand `kernel_` plain arrays.
            message = f"X does not have valid feature names, but {reader} was fitted with"
            if _are_names(given):
                message = f"X has feature names, but {reader} was fitted without"
            warnings.warn(f"{message} feature names", UserWarning, stacklevel=2)
        if X.shape[1] != self.width:
            raise ValueError(_wrong_width(X.shape[1], self.width, reader or "kernel_"))
        return X

    def _with_absent_views(self, X: Any, given: list, known: list) -> Data:
        """Return X with the columns of the views that it wholly lacks added, as NaN.

        `given` are the column labels of X, and `known` those of the training table. Any other
        difference between them is refused. So are absent views, unless the model allows them.
        """
        views = ([known[position] for position in view] for view in self.views)
        at_hand = set(given)
        absent = [label for view in views if at_hand.isdisjoint(view) for label in view]
        # Labels that are not names, such as 0, 1 and 2, do not show which columns were left out.
        rest = _without(known, absent) if _are_names(known) else known
        if given != rest:
            raise ValueError(_wrong_labels(given, rest if self.views_may_be_absent else known))
        if not self.views_may_be_absent:
            raise ValueError(
                f"{_wrong_labels(given, known)}They make up whole views. To do without them, fit "
                'with missing="predict_view" or missing="ignore_view".'
            )
        return add_empty_columns(X, known)


Schema = ListSchema | StackSchema | TableSchema


def _labels(X: Any) -> list | None:
    """Return the labels of a local or a Dask table, or None for anything else."""
    return column_labels(X) if is_frame(X) or isinstance(X, DaskTable) else None


def _are_names(labels: list | None) -> TypeGuard[list[str]]:
    """Tell whether column labels are all strings, which scikit-learn requires of feature names."""
    return labels is not None and all(isinstance(label, str) for label in labels)


def _feature_attributes(n_columns: int, labels: list | None) -> dict[str, Any]:
    """Return `n_features_in_` and, if the columns' labels are strings, `feature_names_in_`."""
    names = {"feature_names_in_": np.array(labels, dtype=object)} if _are_names(labels) else {}
    return {"n_features_in_": n_columns, **names}


def _without(labels: list, others: list) -> list:
    """Return the labels that are not among the `others`, in their order."""
    excluded = set(others)
    return [label for label in labels if label not in excluded]


# The next two messages begin in scikit-learn's words, which its checks and users' code look for.


def _wrong_width(given: int, wanted: int, reader: str) -> str:
    """Return the message for an X that has the wrong number of columns."""
    return f"X has {given} features, but {reader} is expecting {wanted} features as input."


def _wrong_labels(given: list, known: list) -> str:
    """Return the message for a table whose labels, `given`, are not those `known` from fit.

    It says which columns are new or absent or, if the same ones are there, which have moved.
    """
    lead = "The feature names should match those that were passed during fit.\n"
    absent = _without(known, given)
    if len(given) != len(known) or (_are_names(known) and absent):
        unseen = _listed("Feature names unseen at fit time", _without(given, known))
        return lead + unseen + _listed("Feature names seen at fit time, yet now missing", absent)
    moved = [label for label, old in zip(given, known, strict=True) if label != old]
    remedy = f"Put them in the order of the training table, which has {abridged(known)}."
    if _are_names(known):
        order = "[name for name in model.feature_names_in_ if name in X.columns]"
        remedy = f"Reorder them with X[{order}], or in pyarrow with X.select."
    return (
        f"{lead}Feature names must be in the same order as they were in fit.\n"
        f"Columns {abridged(moved)} are out of place. {remedy}"
    )


def _listed(title: str, labels: list) -> str:
    """Return up to five labels under a title, one to a line, or "" if there are none."""
    lines = [f"- {label}\n" for label in sorted(labels, key=str)[:5]]
    return f"{title}:\n" + "".join(lines) + "- ...\n" * (len(labels) > 5) if labels else ""


class ColumnFinder:
    """Turns a user's selection of columns into their positions in a table or a matrix.

    A selection is a name or a position, a list or a slice of those, a mask, or a callable that
    takes X and returns one of these. `name in finder` tells whether X has such a column.
    """

    def __init__(self, X: Data) -> None:
        self.X = X
        self.positions = {label: position for position, label in enumerate(column_labels(X))}
        self.n_columns = len(self.positions)
        # In pandas' MultiIndex a label is a tuple, and its first name stands for several columns.
        self.nested = defaultdict(list)
        for label, position in self.positions.items():
            if isinstance(label, tuple):
                self.nested[label[0]].append(position)
                self.nested[label].append(position)

    def __contains__(self, name: str) -> bool:
        return name in self.positions or name in self.nested

    def find(self, columns: Any) -> int | tuple[int, ...]:
        """Return the positions of the columns that a selection names.

        A lone name or position gives an integer, so that the column is read as a vector, as in
        `ColumnTransformer`. Any other selection gives a tuple.
        """
        if callable(columns):
            columns = self._call(columns)
        if isinstance(columns, slice):
            start, stop = columns.start, columns.stop
            start = self._position(start) if isinstance(start, str) else start
            # As in pandas, a slice of names includes its end.
            stop = self._position(stop) + 1 if isinstance(stop, str) else stop
            return tuple(range(self.n_columns)[start : stop : columns.step])
        if positions := self._under(columns):
            return tuple(positions)
        if isinstance(columns, str) or not np.iterable(columns):
            return self._position(columns)
        columns = list(columns)
        if columns and all(isinstance(column, bool | np.bool_) for column in columns):
            if len(columns) != self.n_columns:
                raise ValueError(f"A mask needs {self.n_columns} values; got {len(columns)}.")
            return tuple(np.flatnonzero(columns).tolist())
        groups = (self._under(column) or [self._position(column)] for column in columns)
        return tuple(position for group in groups for position in group)

    def _call(self, selector: Any) -> Any:
        """Return the selection that a callable, such as `make_column_selector`, makes from X."""
        from sklearn.compose import make_column_selector  # It is slow to import.

        if isinstance(selector, make_column_selector) and not is_pandas_like_dataframe(self.X):
            remedy = "Give the columns' names." if is_frame(self.X) else _KEEP_NAMES
            raise ValueError(f"make_column_selector reads only pandas tables. {remedy}")
        return selector(self.X)

    def _under(self, name: Any) -> list[int]:
        """Return the positions of the columns that `name` selects in a pandas MultiIndex, or [].

        The name may be a whole label, which is a tuple, or a string from the index's first level.
        """
        is_label = isinstance(name, tuple) and all(isinstance(part, Hashable) for part in name)
        return self.nested.get(name, []) if is_label or isinstance(name, str) else []

    def _position(self, column: Any) -> int:
        """Return the position of one column, given its name or a position that may be negative."""
        if isinstance(column, str):
            if column not in self.positions:
                remedy = "Check its spelling." if is_frame(self.X) else _KEEP_NAMES
                raise ValueError(f"X has no column {column!r}. {remedy}")
            return self.positions[column]
        is_integer = isinstance(column, Integral) and not isinstance(column, bool)
        if not is_integer or not -self.n_columns <= int(column) < self.n_columns:
            remedy = f"Give names, or positions below {self.n_columns}."
            raise ValueError(f"{reprlib.repr(column)} is not a column of X. {remedy}")
        return int(column) % self.n_columns


def as_selection(columns: Any) -> Any:
    """Normalise the columns that a user's dict of views lists for one view, for `ColumnFinder`.

    A lone name or position becomes a list, so that it selects a table and not a vector. A set is
    sorted, so that the model does not depend on its iteration order.
    """
    if isinstance(columns, Set):
        return sorted(columns, key=str)
    return [columns] if isinstance(columns, str | Integral) else columns


def require_columns(views: Mapping[str, Any], X: Data) -> None:
    """Refuse views that name columns which the table X lacks, and list those names in one error.

    `views` maps each view's name to its selection of columns. Only a data frame is checked.
    """
    if not is_frame(X):
        return
    known = ColumnFinder(X)
    lacking = [(view, name) for view in views for name in _names(views[view]) if name not in known]
    if lacking:
        owners, names = (list(dict.fromkeys(items)) for items in zip(*lacking, strict=True))
        more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
        raise ValueError(
            f"In the views {abridged(owners)}, X has no column "
            f"{', '.join(map(repr, names[:_MAX_LISTED]))}{more}. Check the spelling, or skip the "
            "absent columns with views = skmkl.restrict_views(views, X)."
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
    known = ColumnFinder(X)

    def is_lost(columns: Any) -> bool:
        """Tell whether a selection lists column names, and the table has none of them."""
        return {name in known for name in _names(columns)} == {False}

    def kept(columns: Any) -> Any:
        """Return a selection without the names that the table lacks."""
        lacking = {name for name in _names(columns) if name not in known}
        return [c for c in as_selection(columns) if c not in lacking] if lacking else columns

    if isinstance(views, Mapping):
        return {name: kept(columns) for name, columns in views.items() if not is_lost(columns)}
    entries = []
    for entry in views:
        # Only an entry of the form (name, kernel, columns) selects columns.
        if not isinstance(entry, tuple | list) or len(entry) != 3:
            entries.append(entry)
        elif not is_lost(entry[2]):
            entries.append((*entry[:2], kept(entry[2])))
    return entries


def _names(columns: Any) -> list[str]:
    """Return the column names that a selection lists. A slice or a callable lists none."""
    is_listed = isinstance(columns, Collection) and not isinstance(columns, str)
    return [str(name) for name in (columns if is_listed else [columns]) if isinstance(name, str)]
