"""Formats 1 to 3 kept a column's levels as a plain list or dict, and read no text as numbers."""

import hashlib
import unicodedata
from collections import Counter
from typing import Any

import numpy as np

from . import CLASSES, State, converts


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
