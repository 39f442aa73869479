"""New timestamps, read on the clock of the training rows."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from .._utils.arrays import Array
from .columns import Column
from .errors import ColumnError, abridged

# dateutil names a zone by its file, as in "tzfile('/usr/share/zoneinfo/Europe/Paris')".
_ZONE_FILE = re.compile(r"tzfile\('(?:.*zoneinfo/)?(.*)'\)")
_UTC_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


def _months_and_offsets(column: Column) -> Array:
    """For each time that has a zone, its month from 0 to 11 and its offset from UTC in seconds."""
    assert column.offsets is not None
    has_zone = ~np.isnan(column.offsets)
    months = column.values[has_zone].astype("datetime64[s]").astype("datetime64[M]").astype(int)
    return np.column_stack([months % 12, column.offsets[has_zone]])


def offsets_by_month(column: Column) -> Array | None:
    """The distinct pairs of a month and an offset from UTC, or None if no time has a zone."""
    if column.offsets is None or np.isnan(column.offsets).all():
        return None
    return np.unique(_months_and_offsets(column), axis=0)


def _clock(zone: str | None, offsets: Array | None) -> tzinfo | None:
    """The named zone, or else the one offset that all the times had."""
    if zone is not None:
        with suppress(ZoneInfoNotFoundError, ValueError):
            return ZoneInfo(_ZONE_FILE.sub(r"\1", zone))
    if offsets is not None and np.ptp(offsets[:, 1]) == 0:
        return timezone(timedelta(seconds=offsets[0, 1]))
    return None


def _converted(column: Column, clock: tzinfo) -> Column:
    assert column.offsets is not None
    values = column.values.copy()
    for row in np.flatnonzero(~np.isnan(column.offsets)):
        instant = _UTC_EPOCH + timedelta(seconds=values[row] - column.offsets[row])
        offset = instant.astimezone(clock).utcoffset() or timedelta(0)
        values[row] += offset.total_seconds() - column.offsets[row]
    return replace(column, values=values)


def _is_local(month: int, offset: float, known: Array) -> bool:
    """Whether a time could be on the clock of training rows that had several offsets."""
    offsets = np.unique(known[:, 1])
    if len(offsets) > 2:  # the rows came from many places, and a new one may come from another
        return offset != 0 or offset in offsets
    # Months count too: UTC is London's time in winter, but not in summer. The clocks may change on
    # a day that training did not reach, so the months on either side have a say.
    near = (known[known[:, 0] == (month + step) % 12, 1] for step in (-1, 0, 1))
    return any(offset in (seen if len(seen) else offsets) for seen in near)


def on_training_clock(column: Column, zone: str | None, offsets: Array | None) -> Column:
    """The same instants, as the training rows would write them. Times without a zone stay.

    `zone` is the training rows' only one, if they had one, and `offsets` their `offsets_by_month`.
    """
    if not column.zones - {zone}:
        return column
    if (clock := _clock(zone, offsets)) is not None:
        return _converted(column, clock)
    if offsets is not None:
        new = np.unique(_months_and_offsets(column), axis=0)
        if not all(_is_local(month, offset, offsets) for month, offset in new):
            names = [str(timezone(timedelta(seconds=s))) for s in np.unique(offsets[:, 1])]
            raise ColumnError(
                [column.label],
                f"had the time zones {abridged(names)} in fit, so their times are taken as "
                f"written. They are now in {abridged(sorted(column.zones))}, and cannot be "
                "converted. Write them with their local offsets, or fit on one named zone, as in "
                "pandas.to_datetime(times, utc=True).dt.tz_convert(zone).",
            )
    elif zone is not None:  # a model that was saved without its offsets
        raise ColumnError(
            [column.label],
            f"were in the time zone {zone!r} in fit, and are now in {sorted(column.zones)}. "
            "Convert them to the first, or fit the model again.",
        )
    return column
