"""Rows are paired with their targets by position, so pandas' indexes must not say otherwise."""

from itertools import combinations
from typing import Any

from narwhals.stable.v2.dependencies import is_pandas_dataframe, is_pandas_series


def require_same_order(X: Any, **others: Any) -> None:
    """Refuse pandas objects, such as X, y and the weights, that list their rows in two orders.

    The keywords name the objects in the message. Anything that has no index passes.
    """
    indexes = {
        name: values.index
        for name, values in {"X": X, **others}.items()
        if is_pandas_dataframe(values) or is_pandas_series(values)
    }
    for first, second in combinations(indexes, 2):
        if _is_reordered(indexes[first], indexes[second]):
            raise ValueError(
                f"{second} has the index of {first} in another order, so it is unclear which rows "
                f"belong together. To pair them by index, pass {second}.loc[{first}.index]. To "
                f"pair them by position, pass {second}.to_numpy()."
            )


def _is_reordered(one: Any, other: Any) -> bool:
    """Whether the labels that two indexes share come in different orders."""
    if len(one) != len(other) or one.equals(other):
        return False
    if (one.nlevels, one.dtype.kind == "M") != (other.nlevels, other.dtype.kind == "M"):
        return False
    shared = one[one.isin(other)]
    others_shared = other[other.isin(one)]
    if len(shared) == len(others_shared) == len(one):
        return shared.tolist() != others_shared.tolist()
    # After reset_index, row numbers meet another table's by chance. Names and dates do not, and
    # so they show a wrong order even in the rows that a splitter has taken by position.
    are_row_numbers = one.dtype.kind in "iu"
    return not are_row_numbers and shared.unique().tolist() != others_shared.unique().tolist()
