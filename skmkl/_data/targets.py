"""The values of y, checked."""

import warnings
from typing import Any

from sklearn.utils import check_array

from .._utils.arrays import Array
from .columns import is_missing


def checked_targets(y: Array, dtype: Any) -> Array:
    """Finite floats or, if `dtype` is None, labels. There are no gaps in either."""
    if y.dtype.kind in "OmM" and is_missing(y.ravel()).any():
        raise ValueError("Input y contains NaN or None. Drop the rows that have no target.")
    if dtype is not None and y.dtype.kind in "mM":
        warnings.warn(
            f"y has dtype {y.dtype}, so it is read and predicted as a count of that unit. Convert "
            'it to numbers in the unit that you want, as in y / np.timedelta64(1, "h").',
            UserWarning,
            stacklevel=2,
        )
    if dtype is not None and y.dtype.kind in "OUS":
        try:
            y = y.astype(dtype)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"A regressor's y must hold numbers: {error}. Convert it, or use a classifier."
            ) from error
    return check_array(y, ensure_2d=False, dtype=dtype, input_name="y")
