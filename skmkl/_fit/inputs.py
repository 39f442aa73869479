"""Checks of what `fit` and `predict` are given."""

from typing import Any

import numpy as np
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.validation import validate_data

from .._data.columns import is_missing
from .._data.distributed import row_chunks
from .._data.tables import (
    add_empty_columns,
    as_list,
    as_table,
    is_distributed,
    is_frame,
    n_rows,
    unmasked,
)
from .._utils.arrays import Array
from . import entries
from .precomputed import as_stack, check_shape
from .recipe import Recipe
from .views import FeatureViews, Views


def training_rows(estimator: Any, recipe: Recipe, X: Any, y: Any) -> Any:
    """X in the form that the kernels read. The estimator gets `n_features_in_` and its kin."""
    if is_distributed(X):
        if recipe.approximation_rank is None or entries.is_precomputed(recipe.kernels):
            raise ValueError(
                "A Dask array is only fitted on features, with approximation_rank set. For an "
                "exact fit, pass X.compute()."
            )
        X = row_chunks(X)
    elif entries.is_precomputed(recipe.kernels):
        stack = as_stack(unmasked(X))
        count = len(stack) if y is None else len(np.atleast_1d(np.asarray(y)))
        check_shape(stack, count, count)
        validate_data(estimator, X if is_frame(X) else stack, skip_check_array=True)
        return stack
    elif entries.takes_objects(recipe.kernels) and (
        isinstance(X, list | tuple) or len(getattr(X, "shape", "")) == 1
    ):
        return as_list(X)
    else:
        X = as_table(X)
    return validate_data(estimator, X, skip_check_array=True)


def restore_absent_views(X: Any, names: list, views: FeatureViews, impute: bool) -> Any:
    """A table that lacks whole views gets them back, as NaN, or is told how to allow that."""
    given = list(X.columns)
    if not views.lacks_whole_views(given, names):
        return X
    if impute:
        return add_empty_columns(X, names)
    absent = sorted(set(names) - set(given))
    listed = "".join(f"- {name}\n" for name in absent[:5]) + "- ...\n" * (len(absent) > 5)
    raise ValueError(  # scikit-learn's wording, then ours
        "The feature names should match those that were passed during fit.\n"
        f"Feature names seen at fit time, yet now missing:\n{listed}"
        'They make up whole views. To do without them, fit with missing="ignore_view".'
    )


def _check_labels(given: list, known: list) -> None:
    """Refuse a table of the right width whose columns were moved or renamed."""
    if given != known and len(given) == len(known):
        changed = [label for label, old in zip(given, known, strict=True) if label != old]
        raise ValueError(
            "The feature names should match those that were passed during fit.\n"
            "Feature names must be in the same order as they were in fit.\n"
            f"Columns {changed[:8]} are out of place; select the columns {known[:8]}."
        )


def new_rows(estimator: Any, X: Any, views: Views, layout: Any, impute: bool) -> Any:
    """X for prediction. `layout` is "list", the training table's column labels, or its width."""
    if not isinstance(views, FeatureViews):
        if is_frame(X) and hasattr(estimator, "feature_names_in_"):
            _check_labels(list(X.columns), estimator.feature_names_in_.tolist())
        X = as_stack(unmasked(X))
        name, wanted = type(estimator).__name__, estimator.n_features_in_
        try:
            check_shape(X, len(X), wanted)
        except ValueError as error:  # scikit-learn's wording, then ours
            raise ValueError(
                f"X has {X.shape[1]} features, but {name} is expecting {wanted} features as input. "
                f"{error}"
            ) from None
        return X
    if layout == "list":
        return as_list(X)
    X = row_chunks(X) if is_distributed(X) else as_table(X)
    named = is_frame(X) and isinstance(layout, list)
    if named:
        X = restore_absent_views(X, layout, views, impute)
    # scikit-learn lists the string names that are unseen or lacking; it ignores other labels.
    if named and (
        set(X.columns) == set(layout)
        or not any(isinstance(label, str) for label in (*X.columns, *layout))
    ):
        _check_labels(list(X.columns), layout)
    return validate_data(estimator, X, reset=False, skip_check_array=True)


def layout_of(X: Any) -> Any:
    return "list" if isinstance(X, list) else list(X.columns) if is_frame(X) else X.shape[1]


def target_vector(estimator: Any, y: Any, X: Any, dtype: Any) -> Array:
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None."
        )
    plain = type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuU" and dtype is None
    if plain and len(y) == n_rows(X):
        return y  # scikit-learn's checks would take a tenth of a small fit
    y = column_or_1d(y.compute() if is_distributed(y) else unmasked(y), warn=True)
    if len(y) != n_rows(X):
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {n_rows(X)} rows, "
            f"so y must have shape ({n_rows(X)},); got {y.shape}."
        )
    if y.dtype == object and is_missing(y).any():
        raise ValueError("Input y contains NaN or None. Drop the rows that have no target.")
    return check_array(y, ensure_2d=False, dtype=dtype, input_name="y")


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
