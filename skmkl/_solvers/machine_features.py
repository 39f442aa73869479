"""The features that primal machines read: held in memory if they are few."""

import numpy as np

from .._gram import FeatureSource, Gram
from .._gram.low_rank import LocalBlocks
from .._utils.arrays import Array
from .._utils.limits import LIMITS


class HeldFeatures:
    """The passes of a `FeatureSource`, over a stored Phi. Kernels come in the Gram's order."""

    def __init__(self, source: FeatureSource, kernels: Array, rows: Array) -> None:
        self.rows, self.sizes = np.unique(rows), source.map.sizes
        self.owner = np.repeat(kernels, self.sizes[kernels])
        self.values = source.features(kernels, self.rows)

    def features(self, kernels: Array, rows: Array) -> Array:
        values = self.values[self.rows.searchsorted(rows)]
        is_read = np.isin(self.owner, kernels)
        return values if is_read.all() else values[:, is_read]

    def scores(self, kernels: Array, rows: Array, w: Array) -> Array:
        return w @ self.features(kernels, rows).T

    def pulls(self, kernels: Array, rows: Array, coef: Array) -> Array:
        return coef @ self.features(kernels, rows)

    def forward(self, kernels: Array, rows: Array, w: Array) -> Array:
        terms = self.features(kernels, rows) * w
        parts = np.split(terms, np.cumsum(self.sizes[kernels])[:-1], axis=1)
        return np.array([part.sum(axis=1) for part in parts])


Passes = FeatureSource | HeldFeatures


def passes_over(gram: Gram) -> Passes:
    source = gram.source
    assert isinstance(source, FeatureSource)
    size = gram.n_rows * source.map.sizes[gram.kernels].sum()
    if isinstance(source.blocks, LocalBlocks) and 0 < size <= min(
        LIMITS.max_held_features, gram.room / 4
    ):
        return HeldFeatures(source, gram.kernels, gram.rows)
    return source
