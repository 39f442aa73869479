"""The bounds of a classifier's binary problems. Of very many, only enough to see their sum."""

from dataclasses import dataclass

import numpy as np

from .._fit.result import Fit
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.limits import LIMITS
from ..bounds._chaos import Draws
from ..bounds._fit_report import BinaryBounds, Terms
from .evidence import BinaryFit, CountedRows
from .families import BINARY, GUARANTEES

_GUARANTEES = [name for name in BINARY if name in GUARANTEES]
# After so many problems, a sum that is heading for so much is taken to be lost.
_ENOUGH_TO_JUDGE, _HOPELESS = 8, 3.0


@stored("trivial_bound")
@dataclass(frozen=True)
class TrivialBound:
    """No error rate is above 1."""

    def terms(self, nats: float) -> Terms:
        return {"problems counted as 1": 1.0}


def binary_bounds(
    fit: Fit,
    counted: CountedRows,
    nats: float,
    scores: Array,
    draws: Draws,
    n_draws: int | str,
    delta: float,
) -> list[BinaryBounds]:
    """`nats` pay for the kernels, and `scores` are the `training_scores`.

    To stop early can only raise the total, so it is safe.
    """
    sizes, found, total = _sizes(fit, counted), {}, 0.0
    for index in np.random.default_rng(counted.seed).permutation(len(sizes)).tolist():
        binary = BinaryFit(fit, counted, index, scores[index], draws, n_draws, nats)
        variants = {name: family.variants(binary) for name, family in BINARY.items()}
        found[index] = bounds = BinaryBounds(sizes[index], variants)
        if len(fit.multiclass.live) > LIMITS.few_classes:
            terms = (bounds.terms(name, np.log(len(sizes) / delta)) for name in _GUARANTEES)
            least = min(1.0, *(sum(each.values()) for each in terms))
            total += least * sizes[index] / len(counted)  # less than the report adds
            heading = total * len(sizes) / len(found) if len(found) >= _ENOUGH_TO_JUDGE else 0
            if total >= 1 or heading >= _HOPELESS:
                break
    if len(found) == len(sizes):
        return [found[index] for index in range(len(sizes))]
    # A family that is no guarantee has no trivial value, and so no sum.
    nothing: dict[str, list] = {name: [] for name in BINARY if name not in GUARANTEES}
    trivial = nothing | {name: [TrivialBound()] for name in _GUARANTEES}
    return [
        BinaryBounds(size, found[index].variants | nothing if index in found else trivial)
        for index, size in enumerate(sizes)
    ]


def _sizes(fit: Fit, counted: CountedRows) -> list[int]:
    """The number of counted rows that have one of each problem's labels."""
    multiclass, y = fit.multiclass, fit.sample.y[counted.rows]
    if multiclass.against_rest:
        return [len(y)] * len(multiclass.pairs)
    return np.bincount(y, minlength=multiclass.n_classes)[multiclass.sides].sum(axis=0).tolist()
