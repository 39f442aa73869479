"""The size of a regression's targets, told apart from a few wild values."""

from typing import NamedTuple

import numpy as np

from .._utils.arrays import Array
from ..kernels._table.targets import without_wild_values


class Bulk(NamedTuple):
    """The targets that are not wild lie within `reach` of their mean, `centre`."""

    centre: float
    reach: float
    spread: float  # their standard deviation
    n_wild: int
    farthest: float  # the distance of any target from the centre


def bulk_of(targets: Array, weights: Array) -> Bulk:
    """If all the other targets are equal, the rare ones are what is to be learned, and not wild."""
    tame = without_wild_values(targets, weights) == targets
    tame |= np.ptp(targets[tame]) == 0
    centre = float(np.average(targets[tame], weights=weights[tame]))
    distances = np.abs(targets - centre)
    spread = float(np.sqrt(np.average(distances[tame] ** 2, weights=weights[tame])))
    return Bulk(centre, distances[tame].max(), spread, int((~tame).sum()), distances.max())
