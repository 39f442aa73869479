"""Tables and matrices as matrices of floats."""

from typing import Any

import numpy as np
from scipy import sparse

from .._utils.arrays import Array
from .columns import has_numeric_dtype, null_cells, read_columns
from .errors import ColumnError, missing_numbers, not_numeric
from .tables import as_2d, as_frame, column_labels, is_frame

# Up to this many columns, dense arithmetic is faster, and the copy is small beside a Gram.
_MAX_DENSIFIED = 256
# Beyond this, a square overflows.
_LARGEST = 1e150


def _sparse_floats(X: Any) -> Any:
    X = sparse.csr_array(X, dtype=np.float64)
    if X.shape[1] <= _MAX_DENSIFIED:
        return X.toarray()
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _frame_values(X: Any) -> Array:
    if has_numeric_dtype(X).all():
        return as_frame(X).to_numpy()
    columns = read_columns(X)
    if others := [column.label for column in columns if column.kind != "number"]:
        raise not_numeric(others)
    return np.column_stack([column.values for column in columns])


def as_floats(X: Any) -> Any:
    """A 2-D float64 array, or a CSR matrix if X is sparse and wide. NaN passes."""
    X = as_2d(X)
    if sparse.issparse(X):
        return _sparse_floats(X)
    if is_frame(X):
        X = _frame_values(X)
    if X.dtype == object:
        X = np.where(null_cells(X), np.nan, X)
    if X.dtype.kind in "cmM":
        raise ValueError(f"Data of dtype {X.dtype} is not supported. Convert it to real numbers.")
    try:
        return np.ascontiguousarray(X, dtype=np.float64)
    except ValueError as error:
        raise ValueError(
            f"{error}. Pass text as a DataFrame, whose string columns the 'auto' kernel "
            "encodes, or give it a sequence kernel."
        ) from error


def as_numeric(X: Any) -> Any:
    """As `as_floats`, with every value and its square finite."""
    values = as_floats(X)
    data = values.data if sparse.issparse(values) else values
    if not data.size or max(data.max(), -data.min()) < _LARGEST:  # NaN fails the comparison
        return values
    labels = column_labels(as_2d(X))

    def holding(cells: Array) -> list:
        columns = values.indices[cells] if sparse.issparse(values) else np.nonzero(cells)[1]
        return [labels[column] for column in np.unique(columns)]

    if np.isnan(data).any():
        raise missing_numbers(holding(np.isnan(data)))
    raise ColumnError(
        holding(np.abs(data) >= _LARGEST),
        "contain NaN, infinity or a value too large to square. Replace those values.",
    )


def column_moments(X: Any, weights: Array | None) -> tuple[Array, Array]:
    """The weighted mean and variance of each column of a numeric matrix."""
    share = np.full(X.shape[0], 1 / X.shape[0]) if weights is None else weights / weights.sum()
    if sparse.issparse(X):
        mean = share @ X
        squares = X.copy()
        squares.data = (X.data - mean[X.indices]) ** 2
        stored = X.copy()
        stored.data = np.ones_like(X.data)
        absent = 1 - share @ stored
        return mean, share @ squares + np.where(absent > 1e-12, absent, 0) * mean**2
    shifted = X - X[0]  # a constant column then has a variance of exactly 0
    offset = share @ shifted
    shifted -= offset
    return X[0] + offset, np.einsum("i,ij,ij->j", share, shifted, shifted)
