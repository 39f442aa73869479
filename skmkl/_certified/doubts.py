"""Signs that the rows break a condition of the proofs.

They can only refuse the rows, withhold a figure or warn, so they may read the held-out rows.
"""

import re
from collections.abc import Iterator
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from .._data.columns import has_numeric_dtype, read_column, read_columns
from .._data.tables import as_frame, is_distributed, is_frame, take_rows, without_string_views
from .._gram.twins import merge
from .._unwrap import find_models
from .._utils.arrays import Array
from .._validation.near_copies import clustered
from .._validation.raw_rows import as_columns

# Times count as ordered if this share of their steps go one way. In a random order half do.
_ONE_WAY, _MIN_TIMES = 0.9, 20
_ROWS_TO_JUDGE = 100  # what a column holds is judged on its first rows
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")  # as text, these sort as the dates do


def refuse_fractional_groups(groups: Any) -> None:
    labels = np.asarray(without_string_views(groups))
    if labels.dtype.kind == "f" and (labels % 1 > 0).any():
        raise ValueError(
            "groups holds fractions, which look like weights. The third argument of fit is groups: "
            "pass weights as sample_weight=. If these are labels of groups, convert them to "
            "strings."
        )


def refuse_training_rows(frozen: Any, X: Any, y: Array) -> None:
    """Only skmkl's models can tell the rows that they were fitted on."""

    def can_tell(model: Any) -> bool:
        return hasattr(model, "was_trained_on") or hasattr(model, "_has_seen")

    for found in find_models(frozen, can_tell):
        if hasattr(found.model, "was_trained_on"):
            has_seen = found.was_trained_on(X, y)
        else:
            has_seen = found.model._has_seen(found.transform(X), y)
        if has_seen:
            raise ValueError(
                "The frozen model was fitted on these rows, or on many of them, so they can prove "
                "nothing about it. Pass only rows that it has never seen; or remove "
                'FrozenEstimator and holdout="all", so that it is fitted here without some rows.'
            )


def near_copies(estimator: Any, X: Any, y: Array, keys: Array, are_classes: bool) -> str | None:
    """Why there is no guarantee, if the rows come in clusters."""
    if is_distributed(X):
        return None
    targets, codes = np.unique(y, return_inverse=True)
    distinct = merge(keys, codes, np.ones(len(y)), by_label=False)[0]
    n_classes = len(targets) if are_classes else 1
    # A model inside may read fewer columns, or transformed ones, and see what these rows hide.
    warned = find_models(estimator, lambda model: getattr(model, "_saw_near_copies", False))
    if not (warned or clustered(as_columns(X), distinct, n_classes)):
        return None
    return (
        "Most rows have near copies, as repeated measurements of one subject do, so the held-out "
        "rows say nothing about a new subject. Pass groups to fit, with each row's subject. If the "
        "rows are independent, give each its own: groups=numpy.arange(len(y))."
    )


def time_order(X: Any) -> str | None:
    for name, times in _times(X):
        rises = np.count_nonzero(times[1:] > times[:-1])
        falls = np.count_nonzero(times[1:] < times[:-1])
        if len(times) >= _MIN_TIMES and max(rises, falls) >= max(2, _ONE_WAY * (rises + falls)):
            return (
                f"The rows are in the order of the dates in {name}. Rows are held out at random, "
                "so the guarantee is about the same period, and may be false for later rows. To "
                "test on those, fit the model on the earlier rows, wrap it in FrozenEstimator, and "
                'pass the later rows with holdout="all". That covers independent rows like those '
                "later ones, and no change after them."
            )
    return None


def _times(X: Any) -> Iterator[tuple[str, Array]]:
    """The index and the columns that hold dates, each without its gaps."""
    if is_frame(X):
        index = nw.maybe_get_index(as_frame(X))
        if index is not None and index.dtype.kind == "M":
            yield "the index", index.dropna().to_numpy()
    elif not (isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "OM"):
        return
    positions = np.flatnonzero(~has_numeric_dtype(X))
    first_rows = take_rows(X, np.arange(min(X.shape[0], _ROWS_TO_JUDGE)))
    for position, start in zip(positions, read_columns(first_rows, positions), strict=True):
        cells = start.values[~start.missing]
        is_text = len(cells) > 0 and all(_ISO_DATE.match(str(cell)) for cell in cells)
        if start.kind == "time" or is_text:
            column = read_column(X, int(position))
            times = column.values[~column.missing]
            yield f"column {column.label!r}", times if column.kind == "time" else times.astype(str)
