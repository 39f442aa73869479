"""Kernels on one column of strings: `Text` for free text, and two kernels for sequences.

`Spectrum` and `WeightedDegree` take any alphabet, in strings or in lists of tokens. All three
identify words and symbols by their hashes, so no alphabet or text is kept from the training rows.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Set
from itertools import pairwise
from math import log
from typing import Any

import numpy as np
from scipy.sparse import csr_array, vstack
from sklearn.feature_extraction import FeatureHasher
from sklearn.preprocessing import normalize

from .._data.hashing import row_keys, scramble
from .._data.table import Column, Table, null_cells, object_array
from .._data.targets import row_weights
from .._persistence import stored
from .._utils.arrays import Array, offsets
from .._utils.compiled import compiled
from .._utils.parameters import check_count, check_flag
from ._distances import inverse_lengths
from ._kernel import FeatureKernel, Kernel, require_fitted


def _cells(X: Any) -> Array:
    """Return the cells of a list, or of a table's only column."""
    table = Table.of(X)
    if table.has_labels and table.shape[1] > 1:
        raise ValueError(
            f"A kernel on strings reads one column; got {table.shape[1]}. Name the column in its "
            "entry: (name, kernel, column)."
        )
    return table.objects()


@stored("text")
class Text(FeatureKernel):
    """The cosine between two strings' TF-IDF vectors, over words and runs of characters.

    This is what ``"text"`` means. It reads a list of strings, or one column of them, in any script.
    Runs of 2 to 4 characters forgive misspellings in a short string. They count for less in a
    longer one, and from 400 characters on only the words count. Each Chinese, Japanese or Korean
    character is a word, and their pairs count too.

    Case does not matter, and a gap or an empty string is like no other row. Words and runs are
    hashed, so a fitted kernel holds no text.

    Examples
    --------
    >>> from skmkl.kernels import Text
    >>> titles = ["Senior engineer", "Junior Engineer", "nurse", "Head nurse", None]
    >>> Text().fit(titles)(["engineering lead"], titles) > 0.2
    array([[ True,  True, False, False, False]])
    """

    supremum = 1.0
    non_negative = takes_objects = True
    uncovered = ("the weights of a text's n-grams",)
    vectoriser_: Callable[[list[str]], csr_array]

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> "Text":
        """Learn which words and runs occur, and how rare each one is."""
        strings, inverse = _distinct_strings(X)
        weights = np.bincount(inverse, row_weights(sample_weight, len(inverse)))
        # The lightest string counts as one document, so the weights' unit does not matter.
        self.vectoriser_ = Vectoriser(strings, weights / weights[weights > 0].min())
        return self

    def prepare(self, X: Any) -> csr_array:
        """Return each string's TF-IDF vector."""
        require_fitted(self, "vectoriser_")
        strings, inverse = _distinct_strings(X)
        return csr_array(self.vectoriser_(strings))[inverse]


def _distinct_strings(X: Any) -> tuple[list[str], Array]:
    """Return the distinct strings, and each row's position among them. A gap is the string ""."""
    cells = _cells(X)
    cells = np.where(null_cells(cells), "", cells)
    for cell in cells:
        if not isinstance(cell, str):
            raise ValueError(f"{cell!r} is not a string. Convert the column, as with astype(str).")
    return Column(None, "level", cells).distinct


# Terms are hashed into so many columns, of which a `Vectoriser` keeps only those that occur.
_N_HASHES = 2**24
_HASHER = FeatureHasher(_N_HASHES, input_type="pair", alternate_sign=False)
# Strings are hashed in batches of about this many characters, which limits the memory.
_CHARACTERS_AT_ONCE = 2**20


@stored("text_vectoriser")
class Vectoriser:
    """Turns strings into TF-IDF vectors, with a column for each term that the training rows had.

    A *term* is a word or a run of characters. One last column stands for all the unseen terms.
    """

    hashes: Array  # the hash of each column's term, in ascending order
    rarities: Array  # each column's inverse document frequency

    def __init__(self, strings: list[str], weights: Array) -> None:
        """Find the words and character n-grams of these distinct strings, and the IDF of each.

        String i counts as weights[i] documents. A term's document frequency df is the total weight
        of the strings that have it, and is gathered one batch at a time. With n the total weight,
        the term's entry in `rarities` is ``log((1 + n) / (1 + df)) + 1``.
        """
        hashes: Array = np.zeros(0, np.int32)
        frequencies: Array = np.zeros(0)
        for chunk, terms in _hashed_terms(strings):
            hashes, places = np.unique(np.r_[hashes, terms.indices], return_inverse=True)
            entry_weights = np.repeat(weights[chunk], np.diff(terms.indptr))
            frequencies = np.bincount(places, np.r_[frequencies, entry_weights], len(hashes))
        # `_N_HASHES` is above every hash, so it marks the last column, that of the unseen terms.
        self.hashes = np.r_[hashes[frequencies > 0], _N_HASHES]
        frequencies = np.r_[frequencies[frequencies > 0], 1]  # an unseen term is as rare as any
        self.rarities = (np.log((1 + weights.sum()) / (1 + frequencies)) + 1).astype(np.float32)

    def __call__(self, strings: list[str]) -> csr_array:
        """Return the strings' TF-IDF vectors, shape (n_strings, len(hashes))."""
        return vstack([self._vectors(terms) for _, terms in _hashed_terms(strings)], "csr")

    def _vectors(self, terms: csr_array) -> csr_array:
        """Turn a batch of hashed term frequencies into TF-IDF vectors, with the fitted columns.

        The terms that fit did not see are dropped only after each row is normalised. They count in
        its length, as a training string's own rare terms do. Otherwise a new string would be closer
        to the training strings than those are to each other.
        """
        columns = self.hashes.searchsorted(terms.indices).astype(np.int32)
        unseen = len(self.hashes) - 1
        columns[self.hashes[columns] != terms.indices] = unseen
        terms.data *= self.rarities[columns]
        values = normalize(terms).data * (columns != unseen)
        vectors = csr_array((values, columns, terms.indptr), (terms.shape[0], len(self.hashes)))
        vectors.eliminate_zeros()
        return vectors


def _hashed_terms(strings: list[str]) -> Iterator[tuple[slice, csr_array]]:
    """Hash the strings' terms in batches, so that not all the terms are in memory at once.

    A term is a word or a character n-gram. Yield each batch's slice of `strings`, and a matrix of
    shape (n_batch, _N_HASHES) with each string's term frequencies in the columns of the terms'
    hashes.
    """
    starts = offsets(np.array([len(string) + 1 for string in strings]))
    cuts = np.unique(starts[:-1] // _CHARACTERS_AT_ONCE, return_index=True)[1]
    for start, stop in pairwise([*cuts, len(strings)]):
        yield slice(start, stop), _HASHER.transform(map(_terms, strings[start:stop]))


# Chinese, Japanese and Korean characters, and emoji. Each of them counts as a word.
_IDEOGRAPHS = "\u2600-\u27bf\u3040-\ud7ff\uf900-\ufaff\U0001f000-\U0003ffff"
# Words end at spaces and punctuation. Python's \w would also end them at an Indic vowel sign.
_PUNCTUATION = r"\s!-/:-@\[-`{-~" "\u00a1-\u00bf\u060c\u061b\u061f\u0964\u2000-\u206f\u3000-\u303f"
_WORD = re.compile(f"[{_IDEOGRAPHS}]|[^{_PUNCTUATION}{_IDEOGRAPHS}]+")
_IDEOGRAPH = re.compile(f"[{_IDEOGRAPHS}]")
_IDEOGRAPH_PAIR = re.compile(f"(?=([{_IDEOGRAPHS}]{{2}}))")
# A longer word is taken for text without spaces, as Thai is written, and is cut into runs of 4.
_LONGEST_WORD = 24
# A word's weight, where each of the runs of characters in a short string has 1.
_WORD_WEIGHT = 2.0
# The runs' weight falls to 0 at this length. In a document they would drown the words.
_DOCUMENT_LENGTH = 400


def _terms(string: str) -> list[tuple[str, float]]:
    """List a string's words and character n-grams, each with its term frequency for TF-IDF.

    The string is first case-folded and NFKC-normalised. A frequency is ``1 + log(count)`` times a
    weight: `_WORD_WEIGHT` for a word, and 1/2 for a pair of ideographs. For the n-grams of 2 to 4
    characters it falls linearly with the string's length, from 1 to 0 at `_DOCUMENT_LENGTH`.
    """
    # Half of a surrogate pair cannot be hashed, so it is replaced.
    string = unicodedata.normalize("NFKC", string.encode(errors="replace").decode())
    string = unicodedata.normalize("NFKC", string.casefold())
    tokens = _WORD.findall(string)
    words = [token for token in tokens if len(token) <= _LONGEST_WORD]
    words += _runs([token for token in tokens if len(token) > _LONGEST_WORD], (4,))
    # A line break tells a word from a run of the same characters.
    terms = _counted([f"\n{word}" for word in words], _WORD_WEIGHT)
    terms += _counted(_IDEOGRAPH_PAIR.findall(string), 1 / 2)  # each character is in two pairs
    if len(string) < _DOCUMENT_LENGTH:
        padded = [f" {word} " for word in _IDEOGRAPH.sub(" ", string).split()]
        terms += _counted(_runs(padded, (2, 3, 4)), 1 - len(string) / _DOCUMENT_LENGTH)
    return terms


def _runs(words: list[str], lengths: tuple[int, ...]) -> list[str]:
    """List the words' substrings of these lengths."""
    return [word[k : k + n] for word in words for n in lengths for k in range(len(word) - n + 1)]


def _counted(terms: list[str], weight: float) -> list[tuple[str, float]]:
    """List the distinct terms, each with the weight times 1 + log(its count)."""
    return [(term, weight * (1 + log(count))) for term, count in Counter(terms).items()]


class _SequenceKernel(Kernel[Array]):
    """Base class of kernels whose prepared rows are arrays of hashes, of any length."""

    non_negative = positive_definite = takes_objects = True
    normalize: bool

    def _unnormalized(self, A: Array, B: Array) -> Array:
        """Return the kernel's values between two sets of rows, before any normalisation."""
        raise NotImplementedError

    def _squared_length(self, row: Array) -> float:
        """Return k(row, row) before any normalisation."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        check_flag("normalize", self.normalize)
        self.supremum = 1.0 if self.normalize else np.inf
        return self

    def evaluate(self, A: Array, B: Array) -> Array:
        values = self._unnormalized(A, B)
        if self.normalize:
            left, right = (np.array(list(map(self._squared_length, rows))) for rows in (A, B))
            values *= np.outer(inverse_lengths(left), inverse_lengths(right))
        return values


def _symbols(sequence: Any) -> Array:
    """Return a uint64 code for each symbol of a string, or of a list of tokens.

    A character's code is its code point, and any other token's is its hash. So "ab" equals ["a",
    "b"].
    """
    if isinstance(sequence, str):
        return np.frombuffer(sequence.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.uint64)
    if not np.iterable(sequence) or isinstance(sequence, Set):
        raise ValueError(
            f"{sequence!r} is not a sequence. Give strings or lists of tokens, in a list or in "
            'one column; for rows that have none, pass missing="ignore_view".'
        )
    tokens = list(sequence)
    codes = row_keys(tokens)
    for position, token in enumerate(tokens):
        if isinstance(token, str) and len(token) == 1:
            codes[position] = ord(token)
    return codes


def _flatten(rows: Array) -> tuple[Array, Array]:
    """Concatenate arrays of unequal length, for a compiled loop, and return the offsets too.

    Row i is ``flat[offsets[i]:offsets[i + 1]]``.
    """
    return np.concatenate(list(rows)), np.cumsum([0, *map(len, rows)])


@stored("spectrum")
class Spectrum(_SequenceKernel):
    """The spectrum kernel: the dot product of two sequences' counts of words of length k.

    Parameters
    ----------
    k : int, default=3
        The length of the words. A shorter sequence has none, and is similar to nothing.
    normalize : bool, default=False
        Whether to divide by ``sqrt(k(x, x) * k(z, z))``, which gives a unit diagonal.

    Examples
    --------
    >>> from skmkl.kernels import Spectrum
    >>> Spectrum(2)(["ABAB"], ["BAB", "CC"])
    array([[3., 0.]])
    """

    def __init__(self, k: int = 3, *, normalize: bool = False) -> None:
        self.k = k
        self.normalize = normalize

    def prepare(self, X: Any) -> Array:
        """Turn each sequence into the sorted hashes of its words, the runs of k symbols."""
        check_count("k", self.k)
        rows = []
        for symbols in map(_symbols, _cells(X)):
            words = np.ones(max(len(symbols) - self.k + 1, 0), dtype=np.uint64)
            for offset in range(self.k if len(words) else 0):
                words = scramble(scramble(words) + symbols[offset : offset + len(words)])
            rows.append(np.sort(words))
        return object_array(rows)

    def _unnormalized(self, A: Array, B: Array) -> Array:
        """Count the pairs of equal words between each row of A and each row of B.

        All of B's words are sorted together, so that each word of A needs one binary search.
        """
        others, starts = _flatten(B)
        order = np.argsort(others, kind="stable")
        owners = np.repeat(np.arange(len(B)), np.diff(starts))[order]
        out = np.zeros((len(A), len(B)))
        _count_matches(*_flatten(A), others[order], owners, out)
        return out

    def _squared_length(self, row: Array) -> float:
        """Return the unnormalised k(row, row): the sum of the squared counts of the row's words.

        `row` has their sorted hashes. Two binary searches give each occurrence its word's count.
        """
        return float((row.searchsorted(row, "right") - row.searchsorted(row, "left")).sum())


@compiled
def _count_matches(words: Array, starts: Array, others: Array, owners: Array, out: Array) -> None:
    """Add 1 to out[i, j] for each pair of equal words in row i of one set and row j of another.

    Row i of the first set is ``words[starts[i]:starts[i + 1]]``, which is sorted. `others` has all
    the second set's words, sorted together, and `owners` has the row of each.
    """
    for i in range(len(starts) - 1):
        first = starts[i]
        while first < starts[i + 1]:
            # words[first:last] will be the repeats of one word, which are looked up together.
            last = first + 1
            while last < starts[i + 1] and words[last] == words[first]:
                last += 1
            position = np.searchsorted(others, words[first])
            while position < len(others) and others[position] == words[first]:
                out[i, owners[position]] += last - first
                position += 1
            first = last


@stored("weighted_degree")
class WeightedDegree(_SequenceKernel):
    """The weighted degree kernel: words that two sequences share at the same position.

    Each shared word of length k, up to ``d = degree``, counts ``2 (d - k + 1) / (d (d + 1))``.
    Sequences are aligned at their start, and may differ in length.

    Parameters
    ----------
    degree : int, default=3
        The length of the longest words.
    normalize : bool, default=False
        Whether to divide by ``sqrt(k(x, x) * k(z, z))``, which gives a unit diagonal.

    Examples
    --------
    >>> from skmkl.kernels import WeightedDegree
    >>> WeightedDegree(1)(["ACGT"], ["ACCT"])
    array([[3.]])
    """

    def __init__(self, degree: int = 3, *, normalize: bool = False) -> None:
        self.degree = degree
        self.normalize = normalize

    def prepare(self, X: Any) -> Array:
        """Turn each row into the hashes of its symbols."""
        check_count("degree", self.degree)
        return object_array(list(map(_symbols, _cells(X))))

    def _word_weights(self) -> Array:
        """Return what a shared word counts, for each length from 1 to `degree`."""
        return 2 * np.arange(self.degree, 0, -1) / (self.degree * (self.degree + 1))

    def _unnormalized(self, A: Array, B: Array) -> Array:
        """Sum the weights of the words that each row of A and of B have at one position."""
        out = np.empty((len(A), len(B)))
        _score_runs(*_flatten(A), *_flatten(B), np.cumsum([0, *self._word_weights()]), out)
        return out

    def _squared_length(self, row: Array) -> float:
        """Return k(row, row): a row of n symbols shares n - k + 1 words of length k with itself."""
        return float(self._word_weights() @ np.maximum(len(row) - np.arange(self.degree), 0))


@compiled
def _score_runs(
    left: Array, left_starts: Array, right: Array, right_starts: Array, gains: Array, out: Array
) -> None:
    """Write the weighted degree kernel between two sets of sequences to `out`.

    Sequence i of the left set is ``left[left_starts[i]:left_starts[i + 1]]``, and likewise on the
    right. `run` counts the consecutive positions, up to the current one, at which two sequences
    agree, capped at the degree. One shared word of each length from 1 to `run` ends at this
    position, and gains[run] is their total weight.
    """
    longest = len(gains) - 1
    for i in range(out.shape[0]):
        a = left[left_starts[i] : left_starts[i + 1]]
        for j in range(out.shape[1]):
            b = right[right_starts[j] : right_starts[j + 1]]
            run, total = 0, 0.0
            for position in range(min(len(a), len(b))):
                run = min(run + 1, longest) * (a[position] == b[position])
                total += gains[run]
            out[i, j] = total
