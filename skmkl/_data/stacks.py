"""Precomputed stacks of shape (n_samples, n_train, n_kernels)."""

from typing import Any

import numpy as np
from sklearn.utils import check_array

from .._utils.arrays import Array
from .._utils.resources import require_memory
from .tables import as_frame, is_frame, require_equal_lengths, unmasked

_REMEDY = "Put the kernels on the last axis: np.stack(grams, axis=-1)."


def as_stack(X: Any) -> Array:
    """X as a C-contiguous float64 stack: itself if it is one already, or else one copy."""
    X = as_frame(X).to_numpy() if is_frame(X) else unmasked(X)
    if isinstance(X, list | tuple) and len(X) and getattr(X[0], "ndim", 0) == 2:
        shapes = [np.shape(gram) for gram in X[:5]]
        raise ValueError(
            f"X is a list of Grams, of shapes {shapes}, which cross-validation cannot cut. It must "
            f"be one array of shape (n_samples, n_train, n_kernels), from Grams of equal shape. "
            f"{_REMEDY}"
        )
    if isinstance(X, list | tuple):
        require_equal_lengths(X)
    if not (isinstance(X, np.ndarray) and X.dtype.kind in "biuf" and X.ndim in (2, 3) and X.size):
        X = check_array(X, allow_nd=True, ensure_all_finite=False)
    if X.ndim > 3:
        raise ValueError(f"X has shape {X.shape}; wanted (n_samples, n_train, n_kernels).")
    if X.dtype != np.float64 or not X.flags.c_contiguous:
        require_memory(
            8 * X.size,
            "A float64 copy of the precomputed kernels",
            "Pass features and kernels instead.",
        )
    return np.ascontiguousarray(X, dtype=np.float64).reshape(*X.shape[:2], -1)


def check_shape(stack: Array, n_rows: int, n_train: int, depth: int | None = None) -> None:
    """Refuse a stack that is not (n_rows, n_train, depth)."""
    if stack.shape[:2] != (n_rows, n_train) or depth not in (None, stack.shape[2]):
        if not np.isfinite(stack[:64, :64]).all():
            raise ValueError(
                "The precomputed X contains NaN or infinity. Compute it on complete rows."
            )
        seen = stack.shape[:2] if stack.shape[2] == 1 else stack.shape
        raise ValueError(
            f"The precomputed X has shape {seen}; wanted ({n_rows}, {n_train}, "
            f"{depth or 'n_kernels'}): a row for each sample, and a column for each training "
            f"sample, so square in fit. {_REMEDY}"
        )
