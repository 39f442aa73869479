"""The one reader of survival outcomes: a time for each row, and whether its event was seen."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils.arrays import Array
from .columns import Column, read_column
from .errors import abridged
from .tables import as_frame, column_labels, is_distributed, is_frame, n_rows, unmasked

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
