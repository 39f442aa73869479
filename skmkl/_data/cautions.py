"""Warnings that a batch of new rows is unlike the training rows.

No code can know whether the world has changed or the table was joined wrongly, so these only warn.
"""

import reprlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from scipy.special import bdtrc

from .._utils.arrays import Array
from .columns import Column
from .errors import abridged

# A batch is unlike the training rows if it has this many times their share of gaps or new levels,
# in at least this share of its rows, and chance would do that less often than this.
_TIMES_MORE, _LEAST_SHARE, _FALSE_ALARMS = 3, 0.2, 1e-4
# The share that is expected even where fit saw none, so that a few rows raise no alarm.
_LEAST_EXPECTED = 0.02
_EXPECTS_GAPS = ContextVar("expects_gaps", default=False)


@contextmanager
def expecting_gaps() -> Iterator[None]:
    """No warnings of gaps or new levels: held-out groups and absent views always have them."""
    token = _EXPECTS_GAPS.set(True)
    try:
        yield
    finally:
        _EXPECTS_GAPS.reset(token)


def is_far_more(count: int, n_rows: int, expected: float) -> bool:
    """Whether `count` of a batch's rows is far beyond the share that training would predict."""
    expected = max(expected, _LEAST_EXPECTED)
    if count < n_rows * max(_TIMES_MORE * expected, _LEAST_SHARE):
        return False
    return bool(bdtrc(count - 1, n_rows, expected) < _FALSE_ALARMS)


def _warn(text: str) -> None:
    if not _EXPECTS_GAPS.get():
        warnings.warn(text, UserWarning, stacklevel=3)


def warn_of_gaps(labels: list) -> None:
    """`labels` are the columns that have far more gaps than they had in fit."""
    if labels:
        _warn(
            f"Columns {abridged(labels)} are empty in far more of these rows than in fit, so the "
            "model takes their values to be unknown. Check how the table was read or joined."
        )


def warn_of_unknown_levels(column: Column, unknown: Array, expected: float) -> None:
    """Warn if the `unknown` cells are far more of the column than the share `expected`."""
    if is_far_more(len(unknown), len(column.values), expected):
        _warn(
            f"Column {column.label!r} has, in {len(unknown) / len(column.values):.0%} of these "
            f"rows, levels that fit did not see, such as {reprlib.repr(unknown[0])}. An unknown "
            "level tells the model nothing. Check that the levels are named as in fit."
        )
