"""The trend and text kernels of format 3. Text was read as runs of characters, without words."""

import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import normalize
from sklearn.utils import gen_batches

from . import State, converts, stored

_MAX_RUNS = 512
_STRINGS_AT_ONCE = 256
_COUNTER = HashingVectorizer(
    analyzer="char_wb", ngram_range=(2, 4), n_features=2**24, alternate_sign=False, norm=None
)


@stored("text_vectoriser_of_format_3")
@dataclass(frozen=True, eq=False)
class RunVectoriser:
    """Turns strings into the TF-IDF vectors of their 512 heaviest runs of 2 to 4 characters."""

    hashes: np.ndarray
    rarities: np.ndarray

    def __call__(self, strings: list[str]) -> Any:
        parts = (strings[part] for part in gen_batches(len(strings), _STRINGS_AT_ONCE))
        return sparse.vstack([self._vectors(part) for part in parts], "csr")

    def _vectors(self, strings: list[str]) -> Any:
        encodable = (string.encode(errors="replace").decode() for string in strings)
        counts = _COUNTER.transform(unicodedata.normalize("NFKC", one) for one in encodable)
        columns = self.hashes.searchsorted(counts.indices)
        values = (1 + np.log(counts.data)) * self.rarities[columns]
        values[self.hashes[columns] != counts.indices] = 0
        for row in np.flatnonzero(np.diff(counts.indptr) > _MAX_RUNS):
            own = values[counts.indptr[row] : counts.indptr[row + 1]]
            # Any other way to break ties would change the model's predictions.
            n_dropped = len(own) - _MAX_RUNS
            own[np.argpartition(own, n_dropped)[:n_dropped]] = 0
        shape = counts.shape[0], len(self.hashes)
        vectors = sparse.csr_array((values, columns.astype(np.int32), counts.indptr), shape=shape)
        vectors.eliminate_zeros()
        return normalize(vectors, copy=False)


@converts("text", before=4)
def _text(state: State) -> State:
    state = dict(state)
    if "grams_" in state:
        state["vectoriser_"] = RunVectoriser(state.pop("grams_"), state.pop("rarities_"))
    return state


@converts("table_text", before=4)
def _column_text(state: State) -> State:
    return state | {"emphasis": 2.0}


@converts("table_trend", before=4)
def _trend(state: State) -> State:
    """No cell was read as a gap for being implausible."""
    return state | {"plausible_": np.array([-np.inf, np.inf])}
