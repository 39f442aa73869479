"""Widths taken from the data: the lattice that they are rounded to, and its description length."""

from typing import Any

import numpy as np
from scipy import sparse

from .._data.columns import column_kinds
from .._data.tables import is_frame
from .._utils.arrays import Array

STEPS_PER_OCTAVE = 8
# Beyond this ratio of spreads, the narrower columns have no say in a distance.
_UNEQUAL_SCALES = 100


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


def scale_cautions(X: Any, variances: Array) -> tuple[str, ...]:
    """A warning if a few columns would decide every distance."""
    spreads = np.sqrt(variances[variances > 0])
    if sparse.issparse(X) or len(spreads) < 2:
        return ()
    ratio = spreads.max() / np.quantile(spreads, 0.25, method="lower")
    if ratio <= _UNEQUAL_SCALES:
        return ()
    remedy = "Put a StandardScaler on the numeric columns, in a Pipeline or with Transformed."
    if is_frame(X) and (column_kinds(X) == "level").any():
        remedy = (
            "A StandardScaler refuses strings, so scale the numeric columns alone: start a "
            "Pipeline with make_column_transformer((StandardScaler(), numeric_columns), "
            'remainder="passthrough").set_output(transform="pandas"), or give the numeric and '
            "the categorical columns separate views, the first with Transformed(StandardScaler())."
        )
    return (
        f"The features have very unequal scales: one spreads {ratio:,.0f} times as far as "
        f"others, and will decide every distance. {remedy} "
        'Or use the "table" kernel, which takes columns in any units.',
    )
