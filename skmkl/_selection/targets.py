"""The size of a regression's targets, told apart from a few wild values."""

from typing import NamedTuple

import numpy as np

from .._utils.arrays import Array

_WILD_SHARE, _WILD_GAP = 0.05, 10.0


class Bulk(NamedTuple):
    """The targets within `reach` of `centre`. `spread` is their standard deviation."""

    centre: float
    reach: float
    spread: float
    n_wild: int


def bulk_of(targets: Array, weights: Array | None = None) -> Bulk:
    """All the targets but the wild: the few that are ten times as far out as any of the others.

    A heavy tail has no such gap, and stays.
    """
    centre = float(np.median(targets))
    distances = np.abs(targets - centre)
    outer = np.sort(distances)[-1 - int(np.ceil(_WILD_SHARE * len(targets))) :]
    gaps = np.flatnonzero((outer[:-1] > 0) & (outer[1:] > _WILD_GAP * outer[:-1]))
    reach = float(outer[gaps[0] if len(gaps) else -1])
    tame = distances <= reach
    variance = np.cov(targets[tame], aweights=None if weights is None else weights[tame], ddof=0)
    return Bulk(centre, reach, float(np.sqrt(variance)), int(np.count_nonzero(~tame)))
