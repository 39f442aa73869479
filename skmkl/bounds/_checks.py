"""Argument checks shared by the bounds. Each returns the value that it accepted."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._utils.parameters import check_number


def check_positive(value: float, name: str) -> float:
    check_number(name, value, "(0, inf)")
    return float(value)


def check_at_least(value: float, name: str, minimum: float = 0) -> float:
    check_number(name, value, f"[{minimum}, inf)")
    return float(value)


def check_count(value: int, name: str, minimum: int = 1) -> int:
    check_number(name, value, f"[{minimum}, inf)", integer=True)
    return int(value)


def check_delta(delta: float) -> float:
    check_number("delta", delta, "(0, 1)")
    return float(delta)


def check_array(values: ArrayLike, name: str, ndim: int, remedy: str) -> NDArray[np.float64]:
    """A finite, non-empty float array with ``ndim`` axes."""
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a rectangular array of numbers. {remedy}") from error
    if array.ndim != ndim or array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}. {remedy}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity. Pass finite values only.")
    return array


def check_margins(margins: ArrayLike) -> NDArray[np.float64]:
    remedy = "Pass a 1-D array with y * f(x) for each training row, where y is -1 or +1."
    return check_array(margins, "margins", 1, remedy)


def check_diagonal(diagonal: ArrayLike) -> NDArray[np.float64]:
    remedy = "Pass a 1-D array with K(x, x) for each training row, such as np.diag(gram)."
    array = check_array(diagonal, "diagonal", 1, remedy)
    if array.min() < 0:
        raise ValueError(
            "diagonal has a negative entry, so the kernel is not positive semi-definite and the "
            "bound does not apply. Use a positive semi-definite kernel."
        )
    return array


def check_grams(grams: ArrayLike) -> NDArray[np.float64]:
    """One Gram, a list of them or a stack, with the kernels first. Symmetry tells the layout."""
    remedy = "Pass symmetric Gram matrices: a list of them, or np.stack(grams, axis=-1)."
    stack = check_array(grams, "grams", 2 if np.ndim(grams) == 2 else 3, remedy)
    layouts = [stack[None]] if stack.ndim == 2 else [np.moveaxis(stack, -1, 0), stack]
    for layout in layouts[::-1] if isinstance(grams, list | tuple) else layouts:
        if layout.shape[1] == layout.shape[2]:
            errors = np.abs(layout - layout.transpose(0, 2, 1)).max(axis=(1, 2))
            if (errors <= 1e-5 * np.abs(layout).max(axis=(1, 2))).all():
                return layout
    raise ValueError(f"grams has shape {stack.shape}, or is not symmetric. {remedy}")
