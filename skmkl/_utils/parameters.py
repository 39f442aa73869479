"""Checks of parameter values, with one wording for all of them."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from functools import partial
from numbers import Integral, Real
from typing import Any, TypeVar, cast

import numpy as np

from .arrays import Array

T = TypeVar("T")


def check_option(name: str, value: Any, options: Collection) -> None:
    """Refuse a value of the parameter `name` that is not one of the `options` (strings or None)."""
    if not (value is None or isinstance(value, str)) or value not in options:
        listed = ", ".join(map(repr, options))
        raise ValueError(f"{name} must be one of {listed}; got {value!r}.")


def check_flag(name: str, value: Any) -> None:
    """Refuse a value of the parameter `name` that is not a boolean."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False; got {value!r}.")


def check_number(
    name: str, value: Any, interval: str, *, integer: bool = False, also: Collection = ()
) -> Any:
    """Check that the parameter `name` is a number in an `interval` such as "(0, 1]", and return it.

    The result is a float. With `integer`, the value must be an integer, and the result is an int.
    The special values listed in `also`, such as "auto" or None, are returned unchanged.
    """
    if (value is None or isinstance(value, str)) and value in also:
        return value
    low, high = map(float, interval[1:-1].split(","))
    if isinstance(value, Integral if integer else Real) and not isinstance(value, bool):
        number = float(value)
        above = number >= low if interval[0] == "[" else number > low
        below = number <= high if interval[-1] == "]" else number < high
        if above and below:
            return int(cast(int, value)) if integer else number
    others = "".join(f" or {other!r}" for other in also)
    kind = "an integer" if integer else "a number"
    raise ValueError(f"{name} must be {kind} in {interval}{others}; got {value!r}.")


check_positive = partial(check_number, interval="(0, inf)")
check_non_negative = partial(check_number, interval="[0, inf)")
check_count = partial(check_number, interval="[1, inf)", integer=True)
check_probability = partial(check_number, interval="(0, 1)")


def check_finite_array(name: str, values: Any, ndim: int, remedy: str) -> Array:
    """Return the values as a non-empty array of finite floats with `ndim` axes, or refuse them.

    `name` opens the message, and `remedy` is a sentence that says what shape is wanted.
    """
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a rectangular array of numbers. {remedy}") from error
    if array.ndim != ndim or array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}. {remedy}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity. Pass finite values only.")
    return array


def check_numbers(name: str, values: Any, interval: str) -> None:
    """Refuse anything but a non-empty sequence of numbers in an interval."""
    if isinstance(values, str) or np.ndim(values) != 1 or len(values) == 0:
        raise ValueError(f"{name} must be a non-empty list of numbers; got {values!r}.")
    for value in values:
        check_number(f"Each value of {name}", value, interval)


def pick(record: type[T], parameters: Mapping[str, Any], **others: Any) -> T:
    """Build the dataclass `record` from those of an estimator's `parameters` that are its fields.

    `others` gives further fields, and overrides any parameter of the same name.
    """
    names = {field.name for field in fields(cast(Any, record))}
    return record(**{name: parameters[name] for name in names & parameters.keys()} | others)
