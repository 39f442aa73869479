"""How the states of formats 1 to 3 become those of format 4.

Each conversion gives a new attribute the value under which the old model predicts as it did, and
its docstring says what the old formats did. This module imports no live class: it finds them by
their tags.
"""

import hashlib
import math
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize
from sklearn.utils import gen_batches

from . import CLASSES, State, converts, stored

_MAX_RUNS = 512
_STRINGS_AT_ONCE = 256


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
        from sklearn.feature_extraction.text import HashingVectorizer  # slow to import

        counter = HashingVectorizer(
            analyzer="char_wb",
            ngram_range=(2, 4),
            n_features=2**24,
            alternate_sign=False,
            norm=None,
        )
        encodable = (string.encode(errors="replace").decode() for string in strings)
        counts = counter.transform(unicodedata.normalize("NFKC", one) for one in encodable)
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
    """Text was read as runs of characters, without words."""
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


def _digest_of_fraction(level: Any) -> int:
    """Hash a fraction in single precision, as format 4 does."""
    form = ascii(float(np.float32(level))).encode()
    digest = hashlib.blake2b(form, digest_size=8, person=b"loose").digest()
    return int.from_bytes(digest, "little", signed=True)


def _levels(codes: dict[Any, int], new_share: float) -> Any:
    """Build `Levels` that match as they did: exactly, but for Unicode forms and precision."""
    strings = [level for level in codes if isinstance(level, str)]
    composed = {level: unicodedata.normalize("NFC", level) for level in strings}
    fractions = {
        level: _digest_of_fraction(level)
        for level in codes
        if isinstance(level, float | np.floating) and not float(level).is_integer()
    }

    def unshared(forms: dict) -> dict:
        counts = Counter(forms.values())
        return {form: codes[level] for level, form in forms.items() if counts[form] == 1}

    levels: Any = object.__new__(CLASSES["levels"])
    levels.count = len(codes)
    levels.n_strings = len(strings)
    levels.are_words = len(strings) == len(codes.keys() - {None})
    levels.codes = unshared(composed) | codes
    levels.new_share = new_share
    levels.digests = unshared(fractions)
    return levels


@converts("table_column", before=4)
def _table_column(state: State) -> State:
    """The levels were a plain dict, and no text was read as numbers or dates."""
    levels = _levels(state.pop("codes"), state.pop("new_share", 0.0))
    defaults = {"zone": None, "offsets": None, "gap_share": 1.0, "gaps": "marks"}
    return defaults | state | {"levels": levels if state["kind"] == "level" else None}


@converts("table_coding", before=4)
def _table_coding(state: State) -> State:
    state.pop("cautions", None)
    return state


@converts("one_hot_encoding", before=4)
def _one_hot_encoding(state: State) -> State:
    state.pop("cautions", None)
    shares = state.pop("new_shares", None) or [0.0] * len(state["levels"])
    levels = [
        _levels({level: code for code, level in enumerate(own)}, share)
        for own, share in zip(state["levels"], shares, strict=True)
    ]
    return state | {"levels": levels, "has_written_numbers": False}


@converts("gaussian_bank", "metric_gaussian", before=4)
def _gaussian_encoding(state: State) -> State:
    """No column was rescaled, and a level that was not seen in training was encoded as zeros."""
    fitted = {"factors_": None} if "encoder_" in state else {}
    return state | fitted | {"_marks_new_levels": False}


@converts("gaussian_bank", before=4)
def _gaussian_bank(state: State) -> State:
    return state | {"rescale": False}


@converts("cell_layout", before=4)
def _cell_layout(state: State) -> State:
    """Their cells were cut by the coordinates alone."""
    return state | {"level_features": np.zeros(0, np.intp), "tie_break": 0.0}


@converts("cell_expansions", before=4)
def _cell_expansions(state: State) -> State:
    """Their cells list every row, and not only the first row of each point."""
    return state | {"cell_coef": dict.fromkeys(state["layouts"], state["coef"])}


@converts("baseline_hazard", before=4)
def _baseline_hazard(state: State) -> State:
    """Scores were not corrected for ties, and times were compared exactly."""
    margins = np.zeros(len(state["event_times"]))
    return state | {"margins": margins, "knots": np.zeros(1), "corrections": np.zeros(1)}


@converts("spread", before=4)
def _spread(state: State) -> State:
    """Rows counted as independent, and there were no atoms, no blurred ranks and no tree."""
    return state | {
        "groups": np.arange(len(state["weights"])),
        "atoms": np.full(state["residuals"].shape, np.nan),
        "rank_blur": 0.0,
        "table_parts": np.zeros(0, dtype=np.intp),
    }


@converts("bound_report", before=4)
def _bound_report(state: State) -> State:
    """Every row was counted as a draw."""
    return state | {"n_copies": 0, "errors_on_copies": 0.0}


@converts("row_sketch", before=4)
def _row_sketch(state: State) -> State:
    """The first rows were not kept, and in format 1 neither was a checksum of the labels."""
    return {"label_checksum": None} | state | {"leading": None, "leading_checksum": None}


@converts("certified_classifier", before=4)
def _certified_classifier(state: State) -> State:
    return {"_sets": None, "_row_sketch": None} | state


@converts("certified_regressor", before=4)
def _certified_regressor(state: State) -> State:
    return {"adaptive": False, "_least_target": -math.inf, "_row_sketch": None} | state


@converts("holdout_report", "interval_report", before=4)
def _holdout_report(state: State) -> State:
    return {"n_copies": 0, "unmet": ()} | state
