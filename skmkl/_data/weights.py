"""What comes with the rows beside X and y: their weights, and their groups."""

from typing import Any

import numpy as np
from sklearn.utils import check_array

from .._utils.arrays import Array
from .tables import unmasked, without_string_views


def row_weights(sample_weight: Any, count: int) -> Array:
    """A new array of non-negative weights, not all zero."""
    if sample_weight is None:
        return np.ones(count)
    weights = (
        np.full(count, sample_weight)
        if np.isscalar(sample_weight)
        else np.asarray(unmasked(sample_weight))
    )
    if weights.shape != (count,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}; wanted ({count},), one for each row."
        )
    weights = check_array(
        weights, ensure_2d=False, dtype=np.float64, copy=True, input_name="sample_weight"
    )
    if weights.min() < 0:
        raise ValueError("sample_weight has negative values. Use 0 to leave a row out.")
    if not weights.any():
        raise ValueError(
            "Sample weights must contain at least one non-zero number; all weights are zero."
        )
    return weights


def read_groups(groups: Any, n_rows: int, name: str = "groups") -> tuple[Array, Array]:
    """The distinct labels in increasing order, and each row's position among them."""
    labels = np.asarray(without_string_views(groups))
    if labels.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} has shape {labels.shape}, and X has {n_rows} rows. Pass one group label for "
            "each row."
        )
    unreadable = (
        f"{name} has missing labels or mixes their types. Give every row a label of one type; a "
        "row that belongs with no other gets a label of its own."
    )
    try:
        names, codes = np.unique(labels.ravel(), return_inverse=True)
        missing = (names != names).any() or None in names.tolist()  # only NaN differs from itself
    except TypeError as error:
        raise ValueError(unreadable) from error
    if missing or np.ma.is_masked(groups):
        raise ValueError(unreadable)
    return names, codes


def group_codes(groups: Any, n_rows: int) -> Array:
    """Each row's group, numbered from 0."""
    return read_groups(groups, n_rows)[1]


def shared_groups(groups: Any, n_rows: int) -> Array | None:
    """The `group_codes`, or None if no two rows share a group."""
    if groups is None:
        return None
    codes = group_codes(groups, n_rows)
    return codes if codes.max() + 1 < n_rows else None
