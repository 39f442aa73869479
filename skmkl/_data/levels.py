"""The levels of categorical columns.

A *level* is one of a column's categories, and its *code* is its number. A *cell* is one entry.

`Levels` remembers a training column's levels, and finds them again in new rows however those spell
them. `OneHotEncoding` uses it to turn a table into a matrix for the kernels that need numbers.

A batch of new rows may have far more gaps or unknown levels than the training rows had. No code can
know whether the world has changed or the table was joined wrongly, so that only gives a warning.
"""

import hashlib
import reprlib
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import bdtrc

from .._persistence import PlainState, stored
from .._utils.arrays import Array, offsets
from .._utils.threads import setting
from .containers import ColumnError, LocalData, Matrix, MissingValueError, abridged
from .table import Column, Table, require_numbers
from .written import GAP_MARKS, NUMBER, interpret_text, parse_text

# A batch of new rows gets a warning of its gaps or new levels if it meets three conditions.
# First, it has this many times the share of them that the training rows lead one to expect.
_TIMES_MORE = 3
# Second, at least this share of its rows has them.
_LEAST_SHARE = 0.2
# Third, chance would give so many less often than this.
_FALSE_ALARMS = 1e-4
# This share is expected even where fit saw none, so that a few rows raise no alarm.
_LEAST_EXPECTED = 0.02

# This is True inside `expecting_gaps`, and silences those warnings.
_EXPECTS_GAPS = ContextVar("expects_gaps", default=False)
# A file may write a boolean as a word or as a digit.
_TRUTH_VALUES = {"false": "0", "true": "1"}


@stored("levels")
class Levels(PlainState):
    """Numbers the levels (categories) of one column, and finds them again in new rows.

    `levels` lists them, and a level's code is its position there. `cells` are the training column's
    values. A new value that is spelt like no level is matched by its *loose form*, which ignores
    case and the formatting of numbers, provided that only one level has that form. So "Male" finds
    "male", while the genotypes "AA" and "Aa" stay apart.

    Call the object on a `Column` to get its codes. Iterate over it to get the levels' names.
    """

    count: int  # This is the number of levels.
    n_strings: int  # This many of the levels are strings.
    # This is True if no level could stand for a number, so that a number in a new row is a mistake.
    are_words: bool
    # This maps each spelling to its code. A string that only one row has is left out, since it may
    # identify a person. It is still matched, through `digests`.
    codes: dict[Any, int]
    # This maps a hash of each level's loose form to its code. Where several levels share a loose
    # form, the levels themselves are hashed.
    digests: dict[int, int]
    # This estimates how often a new row has a new level. It is the share of the training rows whose
    # level no other row has (Good and Turing's estimate).
    new_share: float

    def __init__(self, levels: Sequence, cells: Array) -> None:
        self.count = len(levels)
        self.n_strings = sum(isinstance(level, str) for level in levels)
        self.are_words = all(map(_is_word, levels))
        positions = {_tidied(level): code for code, level in enumerate(levels)}
        self.codes = {}
        sizes = np.zeros(len(levels), dtype=np.intp)
        for spelling, size in Counter(cells.tolist()).items():
            code = positions[_tidied(spelling)]
            sizes[code] += size
            if size > 1 or not isinstance(spelling, str | bytes):
                self.codes[spelling] = code
        self.new_share = float(np.count_nonzero(sizes == 1) / max(len(cells), 1))
        loose = [_digest(_loose_form(level), b"loose") for level in levels]
        n_sharing = Counter(loose)
        self.digests = {
            digest if n_sharing[digest] == 1 else _digest(_tidied(levels[code]), b"exact"): code
            for code, digest in enumerate(loose)
        }

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        """Yield the levels' names in the order of their codes.

        A string that only one training row had may identify a person, and is not stored. It is
        called "rare level <code>".
        """
        names = {code: _tidied(spelling) for spelling, code in self.codes.items()}
        return (names.get(code, f"rare level {code}") for code in range(self.count))

    def __call__(self, column: Column) -> Array:
        """Return the integer code of each row's level, or -1 for a level that fit did not see.

        Warn if far more rows have unknown levels than the training rows suggest. Raise an error if
        the levels were words in fit and the first unknown value is not text, as after a change of
        dtype.
        """
        cells, positions = column.distinct
        matches = [self.codes[c] if c in self.codes else self._search(c) for c in cells]
        codes = np.array(matches, dtype=np.intp)[positions]
        if -1 not in matches:
            return codes
        unknown = column.values[(codes < 0) & ~column.missing]
        if self.are_words and len(unknown) and not isinstance(unknown[0], str):
            raise ColumnError(
                [column.label],
                f"held levels such as {next(filter(None, self), '')!r} in fit, and now hold "
                f"{unknown[0]!r}. Give them the dtype that they had in fit.",
            )
        if is_far_more(len(unknown), len(codes), self.new_share):
            _warn(
                f"Column {column.label!r} has, in {len(unknown) / len(codes):.0%} of these rows, "
                f"levels that fit did not see, such as {reprlib.repr(unknown[0])}. An unknown "
                "level tells the model nothing. Check that the levels are named as in fit."
            )
        return codes

    def _search(self, cell: Any) -> int:
        """Return the code of the level that a value matches inexactly, or -1 if it matches none.

        The value is first looked up among the stored spellings, after Unicode normalisation (NFC).
        Next it is looked up by the hash of its loose form, which ignores case and the formatting of
        numbers. Levels that share a loose form are found last, by a hash that ignores only stray
        spaces and Unicode form.
        """
        code = self.codes.get(_composed(cell))
        if code is None:
            code = self.digests.get(_digest(_loose_form(cell), b"loose"))
        return self.digests.get(_digest(_tidied(cell), b"exact"), -1) if code is None else code


def distinct_levels(cells: Array) -> list:
    """Return the levels of a training column's cells, in order of first appearance.

    Spellings that differ only in stray spaces or in Unicode form are one level.
    """
    return list(dict.fromkeys(map(_tidied, dict.fromkeys(cells.tolist()))))


def folded(level: Any) -> Any:
    """Normalise the case, spacing and Unicode form of a string. Return other values unchanged."""
    if not isinstance(level, str):
        return level
    return " ".join(unicodedata.normalize("NFKC", level).casefold().split())


def _composed(level: Any) -> Any:
    """Put text in Unicode's composed form, so that "é" is the same however it was typed."""
    return unicodedata.normalize("NFC", level) if isinstance(level, str) else level


def _tidied(level: Any) -> Any:
    """Normalise a string's whitespace and Unicode form, but not its case. Other values stay.

    Values that are equal after this count as the same category.
    """
    return " ".join(_composed(level).split()) if isinstance(level, str) else level


def _loose_form(level: Any) -> Any:
    """Return a canonical form of a category, which survives being saved to a file and read again.

    New values are matched with the training categories by this form. Text loses its case and stray
    spaces, 7.0 and "07" become "7", and "True" becomes "1". A mark for a missing value, such as
    "?", becomes None. A number that is not an integer is rounded to single precision.
    """
    if isinstance(level, str):
        level = folded(level)
        if level in GAP_MARKS and level != "-":  # Among levels, a minus may mean "negative".
            return None
        if not NUMBER.fullmatch(level):
            return _TRUTH_VALUES.get(level, level)
        if level.isdigit():
            return level.lstrip("0") or "0"  # As a float, a long ID would lose digits.
        level = float(level)
    elif not issubclass(type(level), Real | np.bool_):
        return level
    return str(int(level)) if float(level).is_integer() else float(np.float32(level))


def _digest(form: Any, purpose: bytes) -> int:
    """Return a 64-bit hash of a category's `form`, by which it can be matched without being stored.

    `purpose` is a salt, b"loose" or b"exact", which keeps the hashes of canonical forms apart from
    those of exact spellings. Saved models hold these hashes, so the function must never change.
    """
    digest = hashlib.blake2b(ascii(form).encode(), digest_size=8, person=purpose).digest()
    return int.from_bytes(digest, "little", signed=True)


def _is_word(level: Any) -> bool:
    """Tell whether a category is None, or text that spells neither a number nor true or false.

    Such a category could not come back from a file as a number.
    """
    if not isinstance(level, str):
        return level is None
    return not (NUMBER.fullmatch(level) or level.casefold() in _TRUTH_VALUES)


@stored("one_hot_encoding")
class OneHotEncoding:
    """Keeps a table's numeric columns, and appends a one-hot encoding of its categorical ones."""

    numeric: tuple[int, ...]  # These are the positions of the columns of numbers.
    categorical: tuple[int, ...]  # These are the positions of the columns of levels.
    levels: list[Levels]  # There is one for each categorical column.
    has_written_numbers: bool  # This is True if some numeric column was text, such as "1.5".

    def __init__(self, X: Table | LocalData) -> None:
        """Decide which columns of the training rows are categorical, and learn their levels."""
        table = Table.of(X)
        is_level = np.zeros(table.shape[1], dtype=bool)
        self.has_written_numbers = False
        # In an array of a string dtype the numbers have become text too, so levels cannot be told
        # from them. Such an array is read as numbers, or refused.
        if table.has_labels or table.data.dtype == object:
            for position in np.flatnonzero(~table.is_number).tolist():
                given = table.column(position)
                column = interpret_text(given)
                is_level[position] = column.kind == "level"
                if column.kind != given.kind:
                    require_numbers([column])  # Text that stands for dates is refused.
                    self.has_written_numbers = True
        self.numeric = tuple(np.flatnonzero(~is_level).tolist())
        self.categorical = tuple(np.flatnonzero(is_level).tolist())
        self.levels = list(map(_sorted_levels, self._level_columns(table)))

    def transform(self, X: Table | LocalData, marks_new_levels: bool = False) -> Matrix:
        """Return the rows as floats: the numeric columns, and then an indicator for each category.

        A category that was not seen in training gets all zeros. With `marks_new_levels`, one more
        indicator for each categorical column is appended at the very end, and is 1 for an unseen
        category. Such a category is then as far from each known one as those are from each other.
        """
        table = Table.of(X)
        if not self.categorical:
            return self._numbers(table) if self.has_written_numbers else table.finite_floats()
        blocks = [sparse.csr_array(self._numbers(table))] if self.numeric else []
        pairs = zip(self.levels, self._level_columns(table), strict=True)
        codes = np.column_stack([levels(column) for levels, column in pairs])
        blocks += map(_indicators, codes.T, map(len, self.levels))
        if marks_new_levels:
            blocks.append(sparse.csr_array(codes < 0))
        return Table(sparse.hstack(blocks, format="csr")).floats()

    def by_column(self, values: Array) -> Array:
        """Sum values for the encoded columns, such as importances, into one for each input column.

        The first axis of `values` follows the columns of `transform`, and that of the result
        follows the input table. A categorical column gets the sum over its indicators.
        """
        if not self.categorical:
            return values
        starts = offsets(np.array([1] * len(self.numeric) + list(map(len, self.levels))))
        of_known_levels, of_new_levels = np.split(values, starts[-1:])
        sums = np.add.reduceat(of_known_levels, starts[:-1])
        # The indicators of new levels, if there are any, belong to the categorical columns, which
        # come last.
        sums[len(sums) - len(of_new_levels) :] += of_new_levels
        return sums[np.argsort(self.numeric + self.categorical)]

    def _numbers(self, table: Table) -> Matrix:
        """Return the numeric columns as floats, and refuse any that are missing or infinite.

        Numbers that are written as text, such as "1.5", are parsed only if the training table had
        some too.
        """
        if self.has_written_numbers:
            columns = [
                parse_text(column, "number", "words") if column.kind == "level" else column
                for column in table.columns(self.numeric)
            ]
            require_numbers(columns)
            values = np.column_stack([column.values for column in columns])
        else:
            values = table.select(self.numeric).floats()
        table.require_finite(values, self.numeric)
        return values

    def _level_columns(self, table: Table) -> list[Column]:
        """Read the categorical columns. Refuse missing values, for which there is no indicator."""
        columns = list(map(table.levels, self.categorical))
        if labels := [column.label for column in columns if column.missing.any()]:
            remedy = 'Fill the gaps with a level, such as "unknown".'
            raise MissingValueError(labels, f"contain NaN or None among their levels. {remedy}")
        return columns


def _sorted_levels(column: Column) -> Levels:
    """Number a training column's categories in sorted order. Refuse a mix of text and numbers."""
    levels = distinct_levels(column.values)
    examples = {isinstance(level, str): level for level in reversed(levels)}
    if len(examples) > 1:
        raise ColumnError(
            [column.label],
            f"mix text with other values, such as {examples[True]!r} and {examples[False]!r}. If "
            "they are levels, convert the column with astype(str); if numbers, replace the text.",
        )
    return Levels(sorted(levels), column.values)


def _indicators(codes: Array, n_levels: int) -> sparse.csr_array:
    """Return a one-hot matrix of shape (len(codes), n_levels). A code of -1 gives zeros."""
    rows = np.flatnonzero(codes >= 0)
    places = rows.astype(np.int32), codes[rows].astype(np.int32)
    return sparse.csr_array((np.ones(len(rows)), places), shape=(len(codes), n_levels))


def is_far_more(count: int, n_rows: int, expected: float) -> bool:
    """Tell whether enough new rows have missing values, or unseen categories, to deserve a warning.

    `count` of the `n_rows` rows have them, and the training rows suggest the fraction `expected`,
    which is raised to at least `_LEAST_EXPECTED`. The observed fraction must reach both
    `_TIMES_MORE * expected` and `_LEAST_SHARE`, and pass a one-sided binomial test.
    """
    expected = max(expected, _LEAST_EXPECTED)
    if count < n_rows * max(_TIMES_MORE * expected, _LEAST_SHARE):
        return False
    # This is the binomial probability of at least `count` such rows.
    return bool(bdtrc(count - 1, n_rows, expected) < _FALSE_ALARMS)


def warn_of_gaps(labels: list) -> None:
    """Warn that the columns `labels`, if any, have far more missing values than they had in fit."""
    if labels:
        _warn(
            f"Columns {abridged(labels)} are empty in far more of these rows than in fit, so the "
            "model takes their values to be unknown. Check how the table was read or joined."
        )


def expecting_gaps() -> AbstractContextManager:
    """Within the block, silence the warnings that new rows have missing values or new categories.

    The package uses it for rows that have them by design, such as held-out groups and rows that
    lack a whole view.
    """
    return setting(_EXPECTS_GAPS, True)


def _warn(message: str) -> None:
    """Warn that new rows look unlike the training rows, unless inside `expecting_gaps`."""
    if not _EXPECTS_GAPS.get():
        warnings.warn(message, UserWarning, stacklevel=3)
