"""The levels of a categorical column, and the matching of new cells with them.

Warnings that a batch of new rows is unlike the training rows.

No code can know whether the world has changed or the table was joined wrongly, so these only warn.
"""

import hashlib
import reprlib
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import repeat
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import bdtrc

from .._persistence import PlainState, stored
from .._utils.arrays import Array
from .containers import ColumnError, abridged
from .table import Column
from .written import GAP_MARKS, NUMBER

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


_TRUTH_VALUES = {"false": "0", "true": "1"}


def _composed(level: Any) -> Any:
    """Put text in Unicode's composed form, so that "é" is the same however it was typed."""
    return unicodedata.normalize("NFC", level) if isinstance(level, str) else level


def _tidied(level: Any) -> Any:
    """Return the level that a cell stands for. Stray spaces and Unicode forms do not count."""
    return " ".join(_composed(level).split()) if isinstance(level, str) else level


def folded(level: Any) -> Any:
    """What spellings have in common that differ only in case, spaces or Unicode form."""
    if not isinstance(level, str):
        return level
    return " ".join(unicodedata.normalize("NFKC", level).casefold().split())


def _loose_form(level: Any) -> Any:
    """Return what is left of a level however a file has kept it.

    Text loses its case, 7.0 and "07" become "7", "?" becomes a gap, and a fraction has single
    precision.
    """
    if isinstance(level, str):
        level = folded(level)
        if level in GAP_MARKS and level != "-":  # among levels, a minus may mean "negative"
            return None
        if not NUMBER.fullmatch(level):
            return _TRUTH_VALUES.get(level, level)
        if level.isdigit():
            return level.lstrip("0") or "0"
        level = float(level)
    if not isinstance(level, Real | np.bool_):
        return level
    number: Any = level
    return str(int(number)) if float(number).is_integer() else float(np.float32(number))


def _digest(form: Any, purpose: bytes) -> int:
    digest = hashlib.blake2b(ascii(form).encode(), digest_size=8, person=purpose).digest()
    return int.from_bytes(digest, "little", signed=True)


def _loose_digest(level: Any) -> int:
    return _digest(_loose_form(level), b"loose")


def _exact_digest(level: Any) -> int:
    return _digest(_tidied(level), b"exact")


def distinct_levels(cells: Array) -> list:
    return list(dict.fromkeys(map(_tidied, dict.fromkeys(cells.tolist()))))


@stored("levels")
class Levels(PlainState):
    """Gives each cell the position of its level among `levels`, which are those of `cells`.

    A cell that is spelt like no level has the one with its loose form, if only one has that form.
    So "Male" finds "male", and the genotypes "AA" and "Aa" stay apart.

    Attributes
    ----------
    codes : dict
        The code of each spelling. It leaves out any string that fewer than two rows have, since
        that may identify a person.
    digests : dict
        The code of each level, by a hash of its loose form or, if others share that, of itself.
    new_share : float
        Good and Turing's estimate of how often a new row has a new level.
    are_words : bool
        Whether no level could stand for a number, so that a number in a new row is a mistake.
    """

    def __init__(self, levels: Sequence, cells: Array) -> None:
        self.count = len(levels)
        self.n_strings = sum(isinstance(level, str) for level in levels)
        self.are_words = all(map(_is_word, levels))
        positions = {_tidied(level): code for code, level in enumerate(levels)}
        self.codes: dict[Any, int] = {}
        sizes = np.zeros(len(levels), dtype=np.intp)
        for spelling, size in Counter(cells.tolist()).items():
            code = positions[_tidied(spelling)]
            sizes[code] += size
            if size > 1 or not isinstance(spelling, str | bytes):
                self.codes[spelling] = code
        self.new_share = float(np.count_nonzero(sizes == 1) / max(len(cells), 1))
        loose = list(map(_loose_digest, levels))
        sharing = Counter(loose)
        self.digests = {
            digest if sharing[digest] == 1 else _exact_digest(level): code
            for code, (level, digest) in enumerate(zip(levels, loose, strict=True))
        }

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        """Name the levels, in the order of their codes."""
        names = {code: _tidied(spelling) for spelling, code in self.codes.items()}
        return (names.get(code, f"rare level {code}") for code in range(self.count))

    def __call__(self, column: Column) -> Array:
        """Return each row's code, or -1 for a level that fit did not see."""
        codes = column.apply(self._codes)
        if codes.min() < 0:
            unknown = column.values[(codes < 0) & ~column.missing]
            if self.are_words and len(unknown) and not isinstance(unknown[0], str):
                raise ColumnError(
                    [column.label],
                    f"held levels such as {next(filter(None, self), '')!r} in fit, and now hold "
                    f"{unknown[0]!r}. Give them the dtype that they had in fit.",
                )
            warn_of_unknown_levels(column, unknown, self.new_share)
        return codes

    def _codes(self, cells: Array) -> Array:
        codes = np.fromiter(map(self.codes.get, cells.tolist(), repeat(-1)), np.intp, len(cells))
        rows = (codes < 0).nonzero()[0]
        if len(rows):
            others = cells[rows].tolist()
            found = {cell: self._search(cell) for cell in set(others)}
            codes[rows] = [found[cell] for cell in others]
        return codes

    def _search(self, cell: Any) -> int:
        code = self.codes.get(_composed(cell))
        if code is None:
            code = self.digests.get(_loose_digest(cell))
        return self.digests.get(_exact_digest(cell), -1) if code is None else code


def _is_word(level: Any) -> bool:
    if not isinstance(level, str):
        return level is None
    return not (NUMBER.fullmatch(level) or level.casefold() in _TRUTH_VALUES)
