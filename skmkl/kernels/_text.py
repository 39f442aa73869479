"""A kernel on free text."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from math import log
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher
from sklearn.preprocessing import normalize

from .._data.containers import is_frame
from .._data.table import as_objects, null_cells
from .._data.targets import row_weights
from .._persistence import stored
from .._utils.arrays import Array, offsets
from ._kernel import Kernel, require_fitted

_N_HASHES = 2**24
_HASHER = FeatureHasher(_N_HASHES, input_type="pair", alternate_sign=False)
_CHARACTERS_AT_ONCE = 2**20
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


def _distinct_strings(X: Any) -> tuple[list[str], Array]:
    """The distinct strings, and each row's position among them. A gap is the empty string."""
    if is_frame(X) and X.shape[1] > 1:
        raise ValueError(
            f"A text kernel reads one column; got {X.shape[1]}. Name the column in its entry: "
            '(name, "text", column).'
        )
    cells = as_objects(X)
    cells = np.where(null_cells(cells), "", cells)
    for cell in cells:
        if not isinstance(cell, str):
            raise ValueError(f"{cell!r} is not a string. Convert the column, as with astype(str).")
    positions: dict[str, int] = {}
    inverse = np.array([positions.setdefault(cell, len(positions)) for cell in cells], np.intp)
    return list(positions), inverse


def _runs(pieces: list[str], lengths: tuple[int, ...]) -> list[str]:
    return [one[k : k + n] for one in pieces for n in lengths for k in range(len(one) - n + 1)]


def _weighted(terms: list[str], weight: float) -> list[tuple[str, float]]:
    return [(term, weight * (1 + log(count))) for term, count in Counter(terms).items()]


def _terms(string: str) -> list[tuple[str, float]]:
    """List a string's words and runs of characters, each with its weight there."""
    # Half of a surrogate pair cannot be hashed.
    string = unicodedata.normalize("NFKC", string.encode(errors="replace").decode())
    string = unicodedata.normalize("NFKC", string.casefold())
    found = _WORD.findall(string)
    words = [word for word in found if len(word) <= _LONGEST_WORD]
    words += _runs([word for word in found if len(word) > _LONGEST_WORD], (4,))
    # A line break tells a word from a run of the same characters.
    terms = _weighted([f"\n{word}" for word in words], _WORD_WEIGHT)
    terms += _weighted(_IDEOGRAPH_PAIR.findall(string), 1 / 2)  # each character is in two pairs
    if len(string) < _DOCUMENT_LENGTH:
        pieces = [f" {piece} " for piece in _IDEOGRAPH.sub(" ", string).split()]
        terms += _weighted(_runs(pieces, (2, 3, 4)), 1 - len(string) / _DOCUMENT_LENGTH)
    return terms


def _hashed_terms(strings: list[str]) -> Iterator[tuple[slice, Any]]:
    """Yield a slice of a few strings at a time, and the sparse matrix of their terms' weights."""
    starts = offsets(np.array([len(string) + 1 for string in strings]))
    cuts = np.unique(starts[:-1] // _CHARACTERS_AT_ONCE, return_index=True)[1]
    for start, stop in pairwise([*cuts, len(strings)]):
        yield slice(start, stop), _HASHER.transform(map(_terms, strings[start:stop]))


@stored("text_vectoriser")
class Vectoriser:
    """Turns strings into TF-IDF vectors. It keeps the hashes of terms, and no text."""

    def __init__(self, strings: list[str], weights: Array) -> None:
        hashes: Array = np.zeros(0, np.int32)
        frequencies: Array = np.zeros(0)
        for part, terms in _hashed_terms(strings):
            hashes, places = np.unique(np.r_[hashes, terms.indices], return_inverse=True)
            masses = np.repeat(weights[part], np.diff(terms.indptr))
            frequencies = np.bincount(places, np.r_[frequencies, masses], len(hashes))
        # The last entry is for the terms that fit has not seen. They are as rare as any it has.
        self.hashes = np.r_[hashes[frequencies > 0], _N_HASHES]
        rarities = np.log((1 + weights.sum()) / (1 + frequencies[frequencies > 0])) + 1
        self.rarities = np.r_[rarities, np.log((1 + weights.sum()) / 2) + 1].astype(np.float32)

    def __call__(self, strings: list[str]) -> Any:
        return sparse.vstack([self._vectors(terms) for _, terms in _hashed_terms(strings)], "csr")

    def _vectors(self, terms: Any) -> Any:
        """Unseen terms count in a vector's length, as a training string's own rare terms do.

        Without them a new string would be closer to the training strings than those are to each
        other. They have no column, so its vector is shorter than 1.
        """
        columns = self.hashes.searchsorted(terms.indices).astype(np.int32)
        unseen = len(self.hashes) - 1
        columns[self.hashes[columns] != terms.indices] = unseen
        terms.data *= self.rarities[columns]
        values = normalize(terms).data * (columns != unseen)
        shape = terms.shape[0], len(self.hashes)
        vectors = sparse.csr_array((values, columns, terms.indptr), shape=shape)
        vectors.eliminate_zeros()
        return vectors


@stored("text")
class Text(Kernel):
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
    non_negative = positive_definite = takes_objects = True
    uncovered = ("the weights of a text's n-grams",)

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> "Text":
        """Learn which words and runs occur, and how rare each one is."""
        strings, inverse = _distinct_strings(X)
        weights = np.bincount(inverse, row_weights(sample_weight, len(inverse)))
        self.vectoriser_ = Vectoriser(strings, weights / weights[weights > 0].min())
        return self

    def prepare(self, X: Any) -> Any:
        require_fitted(self, "vectoriser_")
        strings, inverse = _distinct_strings(X)
        return sparse.csr_array(self.vectoriser_(strings))[inverse]

    def evaluate(self, A: Any, B: Any) -> Array:
        return (A @ B.T).toarray()

    def diagonal(self, A: Any, members: Array) -> Array:
        return np.minimum((A * A).sum(axis=1), 1.0)[None]

    def features(self, A: Any) -> Any:
        return A
