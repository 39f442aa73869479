"""The one reader of y: class labels, or one or several numeric targets.

What comes with the rows beside X and y: their weights, and their groups.

Numeric targets that lie far beyond all the others, such as 999999 for a gap.

The one reader of survival outcomes: a time for each row, and whether its event was seen.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from .._utils.arrays import Array, distribution, quantiles
from .containers import (
    abridged,
    as_frame,
    column_labels,
    is_distributed,
    is_frame,
    n_rows,
    unmasked,
    without_string_views,
)
from .hashing import row_keys
from .table import Column, is_missing, read_column

_NAMES = ("time", "event")
_FORMS = (
    'Pass a table with the columns "time" and "event", or a structured array of the event and the '
    "time, as scikit-survival makes."
)


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Where an event was not seen, the time is that of censoring. Durations are in seconds."""

    times: Array
    events: Array
    are_durations: bool = False

    def __getitem__(self, rows: Any) -> "Outcomes":
        return Outcomes(self.times[rows], self.events[rows], self.are_durations)

    def distinct(self) -> tuple["Outcomes", Array]:
        """The distinct outcomes, by event and then by time; and each row's position among them."""
        ranks = np.unique(self.times, return_inverse=True)[1]
        keys = self.events * len(ranks) + ranks
        _, first, codes = np.unique(keys, return_index=True, return_inverse=True)
        return self[first], codes

    def records(self) -> Array:
        """As scikit-survival's structured array."""
        records = np.empty(len(self.times), [("event", bool), ("time", float)])
        records["event"] = self.events
        records["time"] = self.times
        return records


def _fields(y: Any) -> tuple[str, ...]:
    return (y.dtype.names or ()) if isinstance(y, np.ndarray) else ()


def _labels(y: Any) -> list[str]:
    labels = column_labels(y) if is_frame(y) else _fields(y)
    return [str(label).strip().lower() for label in labels]


def is_survival(y: Any) -> bool:
    """Whether y has a form that only survival outcomes have."""
    return len(_fields(y)) == 2 or sorted(_labels(y)) == sorted(_NAMES)


def survival_advice(reader: str) -> str:
    return (
        f"y looks like survival outcomes, a time and an event for each row, and {reader} knows "
        "nothing of censoring. Use AutoKernelSurvival."
    )


def refuse_survival(reader: str, y: Any) -> None:
    if is_survival(y):
        raise ValueError(survival_advice(reader))


def _column(values: Any) -> Column:
    return read_column(unmasked(values), 0)


def _time_and_event(y: Any) -> tuple[Column, Column]:
    labels = _labels(y)
    if is_frame(y):
        frame = as_frame(y)
        values = [frame.get_column(name).to_native() for name in frame.columns]
    else:
        values = [y[name].ravel() for name in _fields(y)]
    if sorted(labels) == sorted(_NAMES):
        return _column(values[labels.index("time")]), _column(values[labels.index("event")])
    if set(labels) > set(_NAMES):
        raise ValueError(
            f"y has the columns {abridged(labels)}, and only time and event can be used. If the "
            'others do not matter, pass y[["time", "event"]].'
        )
    if len(_fields(y)) != 2:
        seen = f"the columns {abridged(labels)}" if labels else f"type {type(y).__name__}"
        advice = " Wrap the dict in pandas.DataFrame." * isinstance(y, Mapping)
        raise ValueError(f"y, with {seen}, holds no survival outcomes. {_FORMS}{advice}")
    first, second = map(_column, values)
    # The event comes first, unless the values show otherwise.
    is_reversed = values[1].dtype == bool or (_is_binary(second) and not _is_binary(first))
    return (first, second) if is_reversed else (second, first)


def _is_binary(column: Column) -> bool:
    return column.kind == "number" and bool(np.isin(column.values, (0, 1)).all())


def _checked_times(column: Column, name: str) -> Array:
    if column.kind == "time":
        raise ValueError(f"{name} are dates. Subtract each row's start, to get durations.")
    if column.kind not in ("number", "duration"):
        raise ValueError(
            f"{name} must be numbers or durations; got {abridged(column.values.tolist())}. "
            "Convert them, as with pandas.to_numeric or pandas.to_timedelta."
        )
    if not np.isfinite(times := column.values).all():
        raise ValueError(
            f"{name} are missing or infinite in {np.sum(~np.isfinite(times)):,} places. Drop "
            "those. A row with no event has the last time at which it was seen."
        )
    if times.min() < 0:
        raise ValueError(
            f"{name} are negative in {np.sum(times < 0):,} places. Count them from the start of "
            "follow-up, or drop those."
        )
    return times


def _checked_events(column: Column) -> Array:
    if column.missing.any():
        raise ValueError(f"The event is missing in {column.missing.sum():,} rows. Drop them.")
    if _is_binary(column):
        return column.values == 1
    values = list(dict.fromkeys(column.values.tolist()))
    remedy = "Compare it with the code of the event that you study."
    if set(values) <= {1, 2}:
        remedy = "If 1 and 2 mean censored and dead, as in R, pass event == 2."
    raise ValueError(
        "The event must be True or 1 where it was seen, and False or 0 where the row is censored; "
        f"got {abridged(values)}. {remedy}"
    )


def read_outcomes(reader: str, y: Any, X: Any) -> Outcomes:
    if y is None:
        raise ValueError(f"{reader} requires y to be passed, but the target y is None.")
    time, event = _time_and_event(y.compute() if is_distributed(y) else y)
    if len(time.values) != n_rows(X):
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {n_rows(X)} rows, "
            f"and y has {len(time.values)}. Pass an outcome for each."
        )
    events = _checked_events(event)
    outcomes = Outcomes(_checked_times(time, "The times"), events, time.kind == "duration")
    require_events(events)
    return outcomes


def require_events(events: Array) -> None:
    if not events.any():
        raise ValueError(
            "y has no event: every row that has weight is censored, so no row is known to be at "
            "higher risk than another. Check that True or 1 marks an event, or pass more rows."
        )


def read_times(times: Any, are_durations: bool) -> Array:
    """The times at which a model is asked. They must be of the kind that it was fitted on."""
    values = np.atleast_1d(unmasked(times))
    if values.ndim != 1 or not len(values):
        raise ValueError(f"times must be one time or a list of them; got shape {values.shape}.")
    column = _column(values)
    checked = _checked_times(column, "times")
    if are_durations and column.kind != "duration":
        raise ValueError(
            "The model was fitted on durations, and these times have no unit. Pass durations, "
            'such as pandas.to_timedelta(times, unit="D").'
        )
    if column.kind == "duration" and not are_durations:
        raise ValueError(
            "The model was fitted on times that are plain numbers, whose unit it does not know. "
            "Pass numbers in that unit."
        )
    return checked


# A target is wild if it lies this many times the range of the central 98% beyond that range.
_WILD = 3.0
# The least or greatest value is never wild if it has this share of the weight.
_COMMON = 0.15


def without_wild_values(y: Array, weights: Array) -> Array:
    """One column of targets, with each wild value moved to the nearer end of the bulk."""
    order = np.argsort(weights, kind="stable")
    values, masses = distribution(y[order], weights[order])
    if len(values) < 3:
        return y
    # With few rows the 1% and 99% points are the extremes, so rare extremes are left out first.
    is_common = masses[[0, -1]] >= _COMMON * masses.sum()
    least, greatest = np.where(is_common, values[[0, -1]], values[[1, -2]])
    low, high = np.clip(quantiles(values, masses, [0.01, 0.99]), least, greatest)
    if low == high:
        low, high = least, greatest
    if low == high:
        return y
    with np.errstate(over="ignore"):
        margin = _WILD * (high - low)
        is_wild = (y < low - margin) | (y > high + margin)
    return np.where(is_wild, np.clip(y, low, high), y)


class Bulk(NamedTuple):
    """The targets that are not wild lie within `reach` of their mean, `centre`."""

    centre: float
    reach: float
    spread: float  # their standard deviation
    n_wild: int
    farthest: float  # the distance of any target from the centre


def bulk_of(targets: Array, weights: Array) -> Bulk:
    """If all the other targets are equal, the rare ones are what is to be learned, and not wild."""
    tame = without_wild_values(targets, weights) == targets
    tame |= np.ptp(targets[tame]) == 0
    centre = float(np.average(targets[tame], weights=weights[tame]))
    distances = np.abs(targets - centre)
    spread = float(np.sqrt(np.average(distances[tame] ** 2, weights=weights[tame])))
    return Bulk(centre, distances[tame].max(), spread, int((~tame).sum()), distances.max())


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
