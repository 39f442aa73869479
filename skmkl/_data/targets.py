"""The one reader of y: class labels, or one or several numeric targets."""

from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from .._utils.arrays import Array
from .columns import is_missing
from .hashing import row_keys
from .outcomes import is_survival, refuse_survival, survival_advice
from .tables import as_frame, is_distributed, is_frame, n_rows, unmasked, without_string_views

_MANY_CLASSES = 500


def read_labels(reader: str, y: Any, X: Any) -> tuple[Array, Array]:
    """The classes, and each row's position among them."""
    y = plain_labels(target_vector(reader, y, X, dtype=None))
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
    refuse_survival(reader, y)
    y = y.compute() if is_distributed(y) else without_string_views(y)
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
    if is_survival(y):
        raise ValueError(
            f"{survival_advice(reader)} If they are two ordinary targets, pass y.to_numpy()."
        )
    values = checked_targets(values, np.float64)
    _, first, codes = np.unique(row_keys(values), return_index=True, return_inverse=True)
    return values[first], codes


def plain_labels(y: Array) -> Array:
    """Booleans or numbers that are held as objects, as after a gap was dropped, get their dtype."""
    are_numbers = y.dtype == object and all(isinstance(label, Real | np.bool_) for label in y)
    return np.array(y.tolist()) if are_numbers else y


def label_codes(y: Array) -> tuple[Array, Array]:
    """The distinct labels in increasing order, and each row's position among them."""
    try:
        return np.unique(checked_targets(y, None), return_inverse=True)
    except TypeError as error:
        raise ValueError("y mixes labels of several types. Convert it with astype(str).") from error


def checked_targets(y: Array, dtype: Any) -> Array:
    """Finite floats or, if `dtype` is None, labels. There are no gaps in either."""
    if y.dtype.kind in "OmM" and is_missing(y.ravel()).any():
        raise ValueError("Input y contains NaN or None. Drop the rows that have no target.")
    if dtype is not None and y.dtype.kind in "mM":
        raise ValueError(
            f"y has dtype {y.dtype}, and a regressor predicts plain numbers. Convert it to the "
            'unit that you want, as in y / np.timedelta64(1, "h"); from dates, subtract a start '
            "first."
        )
    if dtype is not None and y.dtype.kind in "OUS":
        try:
            y = y.astype(dtype)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"A regressor's y must hold numbers: {error}. Convert it, or use a classifier."
            ) from error
    return check_array(y, ensure_2d=False, dtype=dtype, input_name="y")
