"""Numbers, dates and times, as tables write them.

`read_csv` leaves dates as text, and a column of numbers too if one cell says "?". In fit,
`interpret_text` decides whether such a column holds numbers, times or levels, and refuses one that
it might misread. `parse_text` then reads new rows as that kind.

A time is read on its own clock, since the hour of the day matters where the row was recorded. So
`on_training_clock` converts new times that come in another zone.

A *cell* is one entry of a column, and a *gap* is a missing one. A *level* is a category. A *code*
is a level that looks like a number, such as a postcode. An *offset* is a time's seconds ahead of
UTC.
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
from .table import Column, Kind, read_array

# This says which cells count as gaps if they cannot be read as numbers or times. Any others are
# refused. "marks" is only the `GAP_MARKS`, "words" is also any cell with no digit, and "all" is
# every one.
Gaps = Literal["marks", "words", "all"]

# These are the usual ways to write a missing value, in lower case.
GAP_MARKS = frozenset(
    ["", "?", ".", "-", "--", "–", "—", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "\\n"]
    + ["missing", "unknown", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#null!"]
)
# With this few distinct values, each has enough rows to be learned as a level. A column that is not
# plainly numbers or dates then need not be refused.
_FEW_VALUES = 10
# Numbers beside words, such as chromosomes 1 to 22, X and Y, are levels up to this many values.
_MAX_MIXED_LEVELS = 50
# Those values must also have this many rows on average.
_ROWS_PER_LEVEL = 10
# Postcodes repeat, though they use less than this share of the numbers in their range.
_CODE_DENSITY = 0.1
# If more than this share of the distinct values are words, the numbers among them are codes too.
_MAX_WORD_SHARE = 0.05
# Amounts come in at most this many units, such as "k" and "M". Numbers with more endings than that,
# such as seats and addresses, are levels.
_MAX_UNITS = 3

NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf)", re.IGNORECASE)
# These are the forms that `parse_text` reads. A time of day is a duration since midnight.
_READABLE = {
    "number": NUMBER,
    "time": re.compile(
        r"(?P<clock>(19|20)\d\d-(0[1-9]|1[0-2])|\d{4}-\d\d-\d\d"
        r"(?P<time>[ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?)"
        r"(?(time) ?(?P<zone>Z|UTC|(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)"
    ),
    "duration": re.compile(r"([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?"),
}
# As a number, a code would lose its leading zeros, or its digits beyond the fifteenth.
_CODE = re.compile(r"0\d+|\d{16,}")
# `_OTHER_TIME` matches dates and times that are not ISO 8601. They are never parsed, since the
# order of day and month may be unclear, and are recognised only to give the right advice.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_OTHER_TIME = re.compile(
    r"(\d\d?[/.-] ?\d\d?[/.-] ?\d{4}|\d{4}[/.-]\d\d?[/.-]\d\d?"
    r"|\d\d?/\d\d?/\d\d|\d\d[.-]\d\d[.-]\d\d|\d\d?/(19|20)\d\d"
    r"|\d\d?\.? [^\W\d]{3,}\.? (19|20)\d\d|\d{4}年\d\d?月(\d\d?日)?"
    rf"|([a-z]{{3,9}},? )?(\d\d?(st|nd|rd|th)?[ /-]?)?{_MONTH},?[ /-]?(\d\d?[a-z]*,? )?\d\d(\d\d)?"
    r"|-?\d+ days?(?=,? \+?\d+:)|\d+:\d\d(:\d\d)?( ?[ap]m)?)([ ,T].*)?",
    re.IGNORECASE,
)
# This matches a number as spreadsheets format it: with a currency, separators, brackets or a unit.
# It too is only recognised, since "1.234" or "1,234" may be read in two ways.
_AMOUNT = re.compile(
    r"[-+−(<>≤≥~']?=?\s*([$€£¥₹]|USD|EUR|GBP|CHF)?\s*[-−]?"
    r"(\d{1,3}(,\d\d)*([,'’\s]\d{3})+(\.\d+)?|\d{1,3}([.\s]\d{3})+(,\d+)?|\d*[.,]?\d+(E[-+]\d+)?)"
    r"\)?\s*(?P<unit>[^\d@]{0,12})"
)
# A cell has the first of these forms that it matches. If it has none, it is a "gap" or a "word".
_FORMS = {"code": _CODE, **_READABLE, "other time": _OTHER_TIME, "amount": _AMOUNT}
# An error ends with the remedy for the kind of value that could not be read.
_ADVICE = {
    "number": "Convert them to numbers: strip any units, and give read_csv the file's na_values, "
    "thousands or decimal.",
    "time": "Only ISO 8601 dates, such as 2024-01-31, are read from text. Convert others with "
    "pandas.to_datetime and their format.",
    "duration": "Convert them with pandas.to_timedelta.",
}


def interpret_text(column: Column) -> Column:
    """Decide whether a training column of text holds numbers, times or categories, and parse it.

    Each distinct string is classed by the pattern that it matches: a number, an ISO date, a
    formatted amount, a word, and so on. The column is parsed if, apart from marks for missing
    values, they all match the same parsable pattern. It is returned unchanged, as categories, if it
    looks like words or like identifiers such as postcodes. It is refused if it has many numbers or
    dates but cannot be parsed, since as categories they would lose their order. A column that is
    not text, or has a categorical dtype, is returned unchanged too.
    """
    if column.kind != "level" or column.is_category:
        return column
    forms = _by_form(column)
    gaps = forms.pop("gap", [])
    words = forms.pop("word", [])
    # What is left are the distinct strings that look like numbers or times.
    values = [text for texts in forms.values() for text in texts]
    amounts = filter(None, map(_AMOUNT.fullmatch, forms.get("amount", [])))
    n_units = len({amount["unit"] for amount in amounts})
    kind: Any = next(iter(forms)) if len(forms) == 1 else None
    n_rows = len(column.values)
    # read_csv makes numbers of a column that has nothing else. If it is text even so, the user has
    # probably made it text on purpose.
    is_deliberate = kind == "number" and not gaps and not words
    if n_units > _MAX_UNITS or (is_deliberate and _are_codes(values, n_rows)):
        return column
    if len(values) <= _FEW_VALUES:
        # Two marks, such as "unknown" and "N/A", may be two different answers.
        is_plain = kind in ("number", "time") and not words and len(set(gaps) - {""}) <= 1
        return parse_text(column, kind) if is_plain else column
    # A single word among many values is taken to mean "missing". Several words are not, since they
    # may mean different things.
    if kind in _READABLE and len(words) <= 1 and all(map(_has_no_digit, words)):
        return parse_text(column, kind, "words")
    # A few common values of mixed forms, such as "1", "2" and "X", are levels.
    is_mixed = "other time" not in forms and (words or n_units > 1)
    if is_mixed and len(values) + len(words) <= min(_MAX_MIXED_LEVELS, n_rows / _ROWS_PER_LEVEL):
        return column
    # Anything else is refused, with advice for the commonest form.
    are_numbers = max(forms, key=lambda form: len(forms[form])) in ("number", "amount")
    advice = _ADVICE["number" if are_numbers else "time"]
    one_of_each = [texts[0] for texts in forms.values()]
    unread = forms.get("amount") or forms.get("other time") or words or one_of_each
    raise ColumnError(
        [column.label],
        f"seem to hold {'numbers' if are_numbers else 'dates or times'} as text, but some cannot "
        f"be read, such as {', '.join(map(reprlib.repr, unread[:3]))}. "
        f'{advice} If they are levels, use astype("category").',
    )


def _by_form(column: Column) -> dict[str, list[str]]:
    """Group a text column's distinct strings by the first pattern in `_FORMS` that each matches.

    A mark for a missing value goes under "gap", and a string that matches no pattern under "word".
    The result is empty if the column is plainly categorical, because it has many words or an
    identifier such as "007".
    """
    texts = dict.fromkeys(str(cell).strip() for cell in column.distinct[0] if cell is not None)
    max_words = max(_FEW_VALUES, _MAX_WORD_SHARE * len(texts))
    forms = defaultdict(list)
    for text in texts:
        matches = (form for form, pattern in _FORMS.items() if pattern.fullmatch(text))
        forms["gap" if text.casefold() in GAP_MARKS else next(matches, "word")].append(text)
        if "code" in forms or len(forms.get("word", ())) > max_words:
            return {}
    return forms


def _has_no_digit(text: str) -> bool:
    """Tell whether text is a plain word, and so cannot be a misspelt number or date."""
    return not any(map(str.isdigit, text))


def _are_codes(texts: list[str], n_rows: int) -> bool:
    """Tell whether strings that all parse as numbers are identifiers, like versions or postcodes.

    Those are to be read as categories. `texts` are the distinct strings of a column of `n_rows`.
    """
    if len(set(map(float, texts))) < len(texts):  # As numbers, "2.1" and "2.10" would merge.
        return True
    if not all(map(str.isdigit, texts)):
        return False
    if len(texts) <= _FEW_VALUES:
        return True
    numbers = np.array(list(map(int, texts)))
    # Codes have one length, repeat, and use few of the numbers in their range. Round amounts use
    # few too, so the range is counted in steps of the common divisor.
    n_possible = np.ptp(numbers) / np.gcd.reduce(numbers)
    have_one_length = len(set(map(len, texts))) == 1
    return have_one_length and len(texts) <= min(n_rows / 2, _CODE_DENSITY * n_possible)


def later_gaps(given: Column, interpretation: Column) -> Gaps:
    """Decide which unparsable strings in new rows are to be read as missing, and not refused.

    `given` is a training column, and `interpretation` is that column after `interpret_text` has
    parsed it. A training fold may lack the one row that has an unparsable string, so new rows may
    hold whatever fit would have accepted. The result is "all" (any string) if the parsed column has
    few distinct values, and "words" (any string without a digit) if it has many. If fit parsed
    nothing, it is "marks" (only the usual marks for a missing value, such as "?").
    """
    if given.kind == interpretation.kind:  # No text was parsed in fit.
        return "marks"
    n_values = len(np.unique(interpretation.values[~interpretation.missing]))
    return "all" if n_values <= _FEW_VALUES else "words"


def parse_text(column: Column, kind: Kind, gaps: Gaps = "marks") -> Column:
    """Parse a column of text as the `kind` "number", "time" or "duration" (a time of day).

    The usual marks for a missing value, such as "?", become NaN. With `gaps="words"`, so does any
    unparsable string without a digit, and with "all", any unparsable string. The rest are refused.
    """
    cells, positions = column.distinct
    texts = ["" if cell is None else str(cell).strip() for cell in cells]
    matches = list(map(_READABLE[kind].fullmatch, texts))
    for text, match in zip(texts, matches, strict=True):
        is_read = match or text.casefold() in GAP_MARKS
        if not (is_read or gaps == "all" or (gaps == "words" and _has_no_digit(text))):
            raise ColumnError(
                [column.label],
                f"held {kind}s in fit, and now hold text such as {reprlib.repr(text)}. "
                f"{_ADVICE[kind]} If they are levels, fit with a category dtype.",
            )
    if kind == "time":
        return _iso_times(column.label, matches).take(positions)
    read = _seconds_since_midnight if kind == "duration" else lambda match: float(match[0])
    values = np.array([read(match) if match else np.nan for match in matches])
    return Column(column.label, kind, values[positions])


def _seconds_since_midnight(match: re.Match) -> float:
    """Return the seconds of a time of day that was matched as "hh:mm" or "hh:mm:ss"."""
    hours, minutes, seconds = map(float, match.groups("0"))
    return 3600 * hours + 60 * minutes + seconds


def _iso_times(label: Any, matches: list[re.Match | None]) -> Column:
    """Return a `Column` of times from regex matches of ISO 8601 strings. None gives NaN.

    The times stay in wall-clock time, and their UTC offsets are recorded beside them.
    """
    offsets = np.array([_offset(match) if match and match["zone"] else np.nan for match in matches])
    try:
        clocks = np.array([match["clock"] if match else "NaT" for match in matches], "M8[us]")
        zones = frozenset(map(str, _fixed_zones(offsets[~np.isnan(offsets)])))
    except ValueError as error:
        problem = f"hold a date that does not exist: {error}. Correct it, or leave it empty."
        raise ColumnError([label], problem) from None
    return replace(read_array(label, clocks), zones=zones, offsets=offsets if zones else None)


def _offset(match: re.Match) -> float:
    """Return the UTC offset, in seconds, of a regex match of an ISO 8601 time that has a zone."""
    seconds = 3600.0 * int(match["hours"] or 0) + 60 * int(match["minutes"] or 0)
    return -seconds if match["sign"] == "-" else seconds


def _fixed_zones(offsets: Array) -> list[timezone]:
    """Return a fixed-offset time zone for each distinct UTC offset, given in seconds."""
    return [timezone(timedelta(seconds=seconds)) for seconds in np.unique(offsets)]


def offsets_by_month(column: Column) -> Array | None:
    """Return the distinct pairs (month from 0 to 11, UTC offset in seconds) in a column of times.

    The result has shape (n_pairs, 2), or is None if no time has a zone. A model stores it for its
    training rows, to tell later whether new times are in the same local time, summer time included.
    """
    if column.offsets is None or not (has_zone := ~np.isnan(column.offsets)).any():
        return None
    months = column.values[has_zone].astype("datetime64[s]").astype("datetime64[M]").astype(int)
    return np.unique(np.column_stack([months % 12, column.offsets[has_zone]]), axis=0)


def on_training_clock(column: Column, zone: str | None, offsets: Array | None) -> Column:
    """Convert a column of new times to the time zone of the training rows.

    A model reads wall-clock time, so the same instant in another zone would be predicted
    differently. `zone` names the training rows' zone, or is None unless they had exactly one.
    `offsets` has their distinct pairs (month, UTC offset), from `offsets_by_month`. If the new
    times or the training times have no zone, nothing is converted.

    If the training rows had several offsets and no named zone, there is no zone to convert to. New
    times are then kept if their offsets fit those of training, and are otherwise refused.
    """
    if column.offsets is None or column.zones <= {zone} or (zone is None and offsets is None):
        return column
    fixed_zones = [] if offsets is None else _fixed_zones(offsets[:, 1])
    clock: tzinfo | None = fixed_zones[0] if len(fixed_zones) == 1 else None
    if zone is not None:
        with suppress(ZoneInfoNotFoundError, ValueError):
            # dateutil names a zone by its file, as in "tzfile('/usr/share/zoneinfo/Europe/Paris')".
            clock = ZoneInfo(re.sub(r"tzfile\('(?:.*zoneinfo/)?(.*)'\)", r"\1", zone))
    if clock is not None:
        return replace(column, values=_converted(column.values, column.offsets, clock))
    if offsets is not None and _are_local(column, offsets):
        return column
    names = list(map(str, fixed_zones)) or [str(zone)]
    raise ColumnError(
        [column.label],
        f"had the time zones {abridged(names)} in fit, so their times are taken as written. They "
        f"are now in {abridged(sorted(column.zones))}, and cannot be converted. Write them with "
        "their local offsets, or fit on one named zone, as in pandas.to_datetime(times, "
        "utc=True).dt.tz_convert(zone).",
    )


def _converted(seconds: Array, offsets: Array, clock: tzinfo) -> Array:
    """Convert wall-clock times, in seconds since 1970, to wall-clock times in the zone `clock`.

    `offsets` are their present UTC offsets, in seconds. A time whose offset is NaN has no zone, and
    stays as it is.
    """
    seconds = seconds.copy()
    epoch = datetime(1970, 1, 1, tzinfo=timezone.utc)
    for row in np.flatnonzero(~np.isnan(offsets)):
        instant = epoch + timedelta(seconds=seconds[row] - offsets[row])
        new_offset = instant.astimezone(clock).utcoffset() or timedelta(0)
        seconds[row] += new_offset.total_seconds() - offsets[row]
    return seconds


def _are_local(column: Column, known: Array) -> bool:
    """Tell whether new times seem to be in local time, judging by their UTC offsets.

    This is for a model whose training times had several offsets and no named zone. It reads
    wall-clock time, so times that were converted, usually to UTC, would have the wrong hours.
    `known` has the training rows' distinct pairs (month from 0 to 11, UTC offset in seconds).
    """
    all_offsets = np.unique(known[:, 1])

    def is_local(month: int, offset: float) -> bool:
        # One place has at most two offsets. The training rows came from several places, and new
        # ones may come from another, so only an unexpected UTC is suspect.
        if len(all_offsets) > 2:
            return offset != 0 or offset in all_offsets
        # Months count too: UTC is London's time in winter, but not in summer. The clocks may change
        # on a day that training did not reach, so the months on either side count as well. In a
        # month that training lacks, any of its offsets will do.
        nearby = (known[known[:, 0] == (month + step) % 12, 1] for step in (-1, 0, 1))
        return any(offset in (seen if len(seen) else all_offsets) for seen in nearby)

    pairs = offsets_by_month(column)
    return pairs is None or all(is_local(month, offset) for month, offset in pairs)
