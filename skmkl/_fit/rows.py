"""The training rows, read and checked."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from .._data.distributed import row_chunks
from .._data.fingerprints import RowSketch
from .._data.hashing import row_keys
from .._data.schema import ListSchema, Schema, StackSchema, TableSchema
from .._data.stacks import as_stack, check_shape
from .._data.tables import (
    as_frame,
    as_list,
    as_table,
    column_labels,
    has_labels,
    is_distributed,
    is_frame,
    is_list_like,
    n_rows,
    take_rows,
    unmasked,
)
from .._data.targets import checked_targets
from .._utils.arrays import Array
from . import entries
from .params import Params

_MANY_CLASSES = 500


@dataclass(frozen=True, eq=False)
class Rows:
    """X as the kernels read it, with targets (positions, for classes) and weights."""

    X: Any
    y: Array
    weights: Array
    schema: Schema
    used: Array | None = None  # the rows of a subset. The others stay, with no weight

    def subset(self, positions: Array) -> "Rows":
        """Some of the rows. One that is listed twice counts twice."""
        counts = np.bincount(positions, minlength=len(self.y))
        return replace(self, weights=self.weights * counts, used=positions)

    @cached_property
    def sketch(self) -> RowSketch:
        if self.used is None:
            return RowSketch.of(self.X, self.y)
        return RowSketch.of(take_rows(self.X, self.used), self.y[self.used])


def read_features(params: Params, X: Any, y: Any) -> tuple[Any, Schema]:
    """X in the form that the kernels read, and the schema that later rows must follow."""
    precomputed = entries.is_precomputed(params.kernels)
    labels = column_labels(X) if is_frame(X) else None
    if is_distributed(X):
        if params.approximation_rank is None or precomputed:
            raise ValueError(
                "Dask data is only fitted on features, with approximation_rank set. For an "
                "exact fit, pass X.compute()."
            )
        X = row_chunks(X)
        labels = column_labels(X) if has_labels(X) else None
    elif precomputed:
        stack = as_stack(X)
        count = len(stack) if y is None else len(np.atleast_1d(np.asarray(y)))
        check_shape(stack, count, count)
        return stack, StackSchema(count, stack.shape[2], labels)
    elif entries.takes_objects(params.kernels) and is_list_like(X):
        return as_list(X), ListSchema()
    else:
        X = as_table(X)
    return X, TableSchema(X.shape[1], labels)


def read_labels(reader: str, y: Any, X: Any) -> tuple[Array, Array]:
    """The classes, and each row's position among them."""
    y = target_vector(reader, y, X, dtype=None)
    if y.dtype.kind not in "biuU" or len(np.unique(y)) > len(y) / 2:
        check_classification_targets(y)
    classes, codes = np.unique(y, return_inverse=True)
    if len(classes) > max(_MANY_CLASSES, len(y) / 2):
        raise ValueError(
            f"y has {len(classes):,} classes in {len(y):,} rows, so it looks like an ID or a "
            "quantity. Pass the column of class labels, or use a regressor."
        )
    if len(classes) < 2:
        raise ValueError(
            "The number of classes has to be greater than one; got 1 class. For rows of one "
            "class, use MultiKernelOneClassSVM."
        )
    return classes, codes


def target_vector(reader: str, y: Any, X: Any, dtype: Any) -> Array:
    if y is None:
        raise ValueError(f"{reader} requires y to be passed, but the target y is None.")
    plain = type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuU" and dtype is None
    if plain and len(y) == n_rows(X):
        return y  # scikit-learn's checks would take a tenth of a small fit
    y = y.compute() if is_distributed(y) else y
    y = as_frame(y).to_numpy() if is_frame(y) else y
    y = column_or_1d(unmasked(y), warn=True)
    if len(y) != n_rows(X):
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {n_rows(X)} rows, "
            f"so y must have shape ({n_rows(X)},); got {y.shape}."
        )
    return checked_targets(y, dtype)


def read_targets(reader: str, y: Any, X: Any) -> tuple[Array | None, Array]:
    """None and the one target; or the distinct rows of several, and each row's position in them."""
    values = as_frame(y).to_numpy() if is_frame(y) else y.compute() if is_distributed(y) else y
    values = np.asarray(unmasked(values))
    if values.ndim != 2 or values.shape[1] == 1:
        return None, target_vector(reader, y, X, np.float64)
    if len(values) != n_rows(X):
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {n_rows(X)} rows, "
            f"and y has {len(values)}. Pass a row of y for each."
        )
    values = checked_targets(values, np.float64)
    _, first, codes = np.unique(row_keys(values), return_index=True, return_inverse=True)
    return values[first], codes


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
