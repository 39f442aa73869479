"""Widths taken from the data: the lattice that they are rounded to, and its description length."""

from typing import Any

import numpy as np

STEPS_PER_OCTAVE = 8


def lattice_index(gamma: Any, steps: int = STEPS_PER_OCTAVE) -> Any:
    """The i for which 2**(i / steps) is nearest to gamma."""
    return np.round(steps * np.log2(gamma))


def lattice_width(index: Any, steps: int = STEPS_PER_OCTAVE) -> Any:
    """2**(index / steps), with widths an octave apart in a ratio of exactly 2."""
    octaves, rest = np.divmod(index, steps)
    return np.ldexp(2.0 ** (rest / steps), np.asarray(octaves, dtype=int))


def index_length(index: Any) -> float:
    """The nats that name some integers: exp(-cost) sums to 1 over all of them."""
    size = np.abs(index)
    return float(np.log(1.5 * (size + 1) * (size + 2)).sum())


def rounded_width(typical_distance: float) -> tuple[float, float]:
    """The lattice width nearest to 1 / typical_distance, and its description length in nats."""
    index = lattice_index(1 / typical_distance) if typical_distance > 1e-300 else 0.0
    return float(lattice_width(index)), index_length(index)
