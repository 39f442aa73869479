"""Numbers, dates and times that a table holds as text.

`read_csv` leaves dates as text, and a column of numbers too if one cell says "?". A fit decides
what such a column holds, with `interpreted`. New rows are then `parsed` as that kind.

New timestamps, read on the clock of the training rows.
"""

import re
import reprlib
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Any, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from .._utils.arrays import Array
from .containers import ColumnError, abridged
from .table import Column, Kind, from_array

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


Gaps = Literal["marks", "words", "all"]
"""Which unreadable cells are gaps: the `GAP_MARKS`, also any cell with no digit, or all."""

# The usual ways to write a missing value, in lower case.
GAP_MARKS = frozenset(
    ["", "?", ".", "-", "--", "–", "—", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "\\n"]
    + ["missing", "unknown", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#null!"]
)
# With so few distinct values each has rows enough to be learned as a level, so a column that is
# not plainly numbers or dates need not be refused.
_FEW = 10
# Numbers beside words, such as chromosomes 1 to 22, X and Y, are levels up to this many values, if
# the values have so many rows on average.
_MAX_MIXED_LEVELS, _ROWS_PER_LEVEL = 50, 10
# Postcodes repeat, though they use less than this share of the numbers in their range.
_CODE_DENSITY = 0.1
# Where more of the distinct values than this are words, the numbers among them are codes too.
_MAX_WORD_SHARE = 0.05
# Amounts come in a few units, such as "k" and "M". Seats and addresses have many endings.
_MAX_UNITS = 3

NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf)", re.IGNORECASE)
_TIME_OF_DAY = re.compile(r"([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
_ISO_TIME = re.compile(
    r"(?P<clock>(19|20)\d\d-(0[1-9]|1[0-2])|\d{4}-\d\d-\d\d"
    r"(?P<time>[ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?)"
    r"(?(time) ?(?P<zone>Z|UTC|(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)"
)
_PATTERNS = {"number": NUMBER, "time": _ISO_TIME, "duration": _TIME_OF_DAY}

# A number would lose a code's leading zeros, and its digits beyond the fifteenth.
_CODE = re.compile(r"0\d+|\d{16,}")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_OTHER_TIME = re.compile(
    r"(\d\d?[/.-] ?\d\d?[/.-] ?\d{4}|\d{4}[/.-]\d\d?[/.-]\d\d?"
    r"|\d\d?/\d\d?/\d\d|\d\d[.-]\d\d[.-]\d\d|\d\d?/(19|20)\d\d"
    r"|\d\d?\.? [^\W\d]{3,}\.? (19|20)\d\d|\d{4}年\d\d?月(\d\d?日)?"
    rf"|([a-z]{{3,9}},? )?(\d\d?(st|nd|rd|th)?[ /-]?)?{_MONTH},?[ /-]?(\d\d?[a-z]*,? )?\d\d(\d\d)?"
    r"|-?\d+ days?(?=,? \+?\d+:)|\d+:\d\d(:\d\d)?( ?[ap]m)?)([ ,T].*)?",
    re.IGNORECASE,
)
# A number as spreadsheets format it: with a currency, separators, brackets or a unit.
_AMOUNT = re.compile(
    r"[-+−(<>≤≥~']?=?\s*([$€£¥₹]|USD|EUR|GBP|CHF)?\s*[-−]?"
    r"(\d{1,3}(,\d\d)*([,'’\s]\d{3})+(\.\d+)?|\d{1,3}([.\s]\d{3})+(,\d+)?|\d*[.,]?\d+(E[-+]\d+)?)"
    r"\)?\s*(?P<unit>[^\d@]{0,12})"
)
_OR_LEVELS = 'If they are levels, use astype("category").'
_ADVICE = {
    "number": "Convert them to numbers: strip any units, and give read_csv the file's na_values, "
    "thousands or decimal.",
    "time": "Only ISO 8601 dates, such as 2024-01-31, are read from text. Convert others with "
    "pandas.to_datetime and their format.",
    "duration": "Convert them with pandas.to_timedelta.",
}


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def _has_no_digit(text: str) -> bool:
    return not any(map(str.isdigit, text))


def _form(text: str) -> str:
    """Say how a cell is written."""
    if text.casefold() in GAP_MARKS:
        return "gap"
    patterns = {"code": _CODE, **_PATTERNS, "other time": _OTHER_TIME, "amount": _AMOUNT}
    return next((form for form, pattern in patterns.items() if pattern.fullmatch(text)), "word")


def _by_form(column: Column) -> dict[str, list[str]]:
    """Group the distinct cells by how they are written. Words and codes give no groups."""
    cells = column.values if column.distinct is None else column.distinct[0]
    texts = dict.fromkeys(_text(cell) for cell in dict.fromkeys(cells.tolist()) if cell is not None)
    max_words = max(_FEW, _MAX_WORD_SHARE * len(texts))
    forms = defaultdict(list)
    for text in texts:
        forms[_form(text)].append(text)
        if "code" in forms or len(forms.get("word", ())) > max_words:
            return {}
    return forms if _count_units(forms) <= _MAX_UNITS else {}


def _count_units(forms: dict[str, list[str]]) -> int:
    amounts = filter(None, map(_AMOUNT.fullmatch, forms.get("amount", ())))
    return len({amount["unit"] for amount in amounts})


def _are_codes(texts: list[str], n_rows: int) -> bool:
    """Tell whether strings that all read as numbers are names, such as versions or postcodes."""
    if len(set(map(float, texts))) < len(texts):  # as with "2.1" and "2.10"
        return True
    if not all(map(str.isdigit, texts)):
        return False
    if len(texts) <= _FEW:
        return True
    numbers = np.array(list(map(int, texts)))
    n_possible = np.ptp(numbers) / np.gcd.reduce(numbers)
    have_one_length = len(set(map(len, texts))) == 1
    return have_one_length and len(texts) <= min(n_rows / 2, _CODE_DENSITY * n_possible)


def interpreted(column: Column) -> Column:
    """Read a training column of text as numbers, times or levels, or refuse it as ambiguous."""
    if column.kind != "level" or column.is_category:
        return column
    forms = _by_form(column)
    gaps = forms.pop("gap", [])
    words = forms.pop("word", [])
    values = [text for texts in forms.values() for text in texts]
    kind: Any = next(iter(forms)) if len(forms) == 1 else None
    n_rows = len(column.values)
    # Without a mark for a gap, read_csv would have made numbers of these. Someone made them text.
    if kind == "number" and not gaps and not words and _are_codes(values, n_rows):
        return column
    if len(values) <= _FEW:
        # Two marks, such as "unknown" and "N/A", may be two different answers.
        is_plain = kind in ("number", "time") and not words and len(set(gaps) - {""}) <= 1
        return parsed(column, kind) if is_plain else column
    # One word among many values marks their gaps. Several words would lose their differences.
    if kind in _PATTERNS and len(words) <= 1 and all(map(_has_no_digit, words)):
        return parsed(column, kind, "words")
    is_mixed = "other time" not in forms and (words or _count_units(forms) > 1)
    if is_mixed and len(values) + len(words) <= min(_MAX_MIXED_LEVELS, n_rows / _ROWS_PER_LEVEL):
        return column
    commonest = max(forms, key=lambda form: len(forms[form]))
    kind = "number" if commonest in ("number", "amount") else "time"
    unread = forms.get("amount") or forms.get("other time") or words
    unread = unread or [texts[0] for texts in forms.values()]
    raise ColumnError(
        [column.label],
        f"seem to hold {'numbers' if kind == 'number' else 'dates or times'} as text, but some "
        f"cannot be read, such as {', '.join(map(reprlib.repr, unread[:3]))}. {_ADVICE[kind]} "
        f"{_OR_LEVELS}",
    )


def later_gaps(given: Column, read: Column) -> Gaps:
    """Say what new rows may write for a gap, from a training column and its interpretation.

    Had fit seen one more odd cell, it might still have taken the column. A held-out row with such a
    cell must therefore not be refused.
    """
    if given.kind == read.kind:
        return "marks"
    return "all" if len(np.unique(read.values[~read.missing])) <= _FEW else "words"


def parsed(column: Column, kind: Kind, gaps: Gaps = "marks") -> Column:
    """Read a column of text as numbers, times or times of day."""
    positions: dict[Any, int] = {}
    rows = [positions.setdefault(cell, len(positions)) for cell in column.values.tolist()]
    matches = []
    for text in map(_text, positions):
        matches.append(_PATTERNS[kind].fullmatch(text))
        is_read = matches[-1] or text.casefold() in GAP_MARKS
        if not (is_read or gaps == "all" or (gaps == "words" and _has_no_digit(text))):
            raise ColumnError(
                [column.label],
                f"held {kind}s in fit, and now hold text such as {reprlib.repr(text)}. "
                f"{_ADVICE[kind]} If they are levels, fit with a category dtype.",
            )
    if kind == "time":
        return _times(column.label, matches).take(np.array(rows))
    read = _seconds_since_midnight if kind == "duration" else lambda match: float(match[0])
    values = np.array([read(match) if match else np.nan for match in matches])
    return Column(column.label, kind, values[rows])


def _seconds_since_midnight(match: re.Match) -> float:
    hours, minutes, seconds = map(float, match.groups("0"))
    return 3600 * hours + 60 * minutes + seconds


def _offset(match: re.Match | None) -> float:
    """Return a time's seconds ahead of UTC, or NaN if it names no zone."""
    if match is None or match["zone"] is None:
        return np.nan
    seconds = 3600 * int(match["hours"] or 0) + 60 * int(match["minutes"] or 0)
    return -seconds if match["sign"] == "-" else seconds


def _times(label: Any, matches: list[re.Match | None]) -> Column:
    offsets: Array = np.array(list(map(_offset, matches)), dtype=np.float64)
    known = set(offsets[~np.isnan(offsets)].tolist())
    try:
        clocks = np.array([match["clock"] if match else "NaT" for match in matches], "M8[us]")
        zones = frozenset(str(timezone(timedelta(seconds=offset))) for offset in known)
    except ValueError as error:
        raise ColumnError(
            [label], f"hold a date that does not exist: {error}. Correct it, or leave it empty."
        ) from None
    seconds = from_array(label, clocks).values
    return Column(label, "time", seconds, zones=zones, offsets=offsets if zones else None)
