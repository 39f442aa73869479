"""Rows that are the same point, merged into one."""

import numpy as np

from .._utils.arrays import Array, spread
from .gram import Gram


def twin_keys(gram: Gram) -> Array:
    """For each row, the first row that is the same point in every kernel's feature space."""
    everyone, probes = np.arange(gram.n_rows), spread(gram.n_rows, 3)
    diagonals = gram.diagonals
    with np.errstate(all="ignore"):  # values that are not finite are reported later, by name
        sizes = np.abs(diagonals).max(axis=1) + 1e-300
        signature = (1 / sizes) @ (
            np.sqrt([2.0, 3.0, 5.0])[: len(probes)] @ gram.block(probes, everyone)
        )
        order = np.argsort(signature, kind="stable")
        close = np.flatnonzero(np.diff(signature[order]) <= 1e-12 * gram.n_kernels)
        keys = everyone.copy()
        for i, j in zip(order[close], order[close + 1], strict=True):
            between = gram.block(np.array([i]), np.array([j]))[:, 0, 0]
            apart = np.abs(between - diagonals[:, i]) + np.abs(between - diagonals[:, j])
            if (apart <= 1e-14 * np.abs(diagonals[:, [i, j]]).min(axis=1)).all():
                keys[j] = keys[i]
    firsts = np.full(gram.n_rows, gram.n_rows)
    np.minimum.at(firsts, keys, everyone)
    return firsts[keys]


def merge(keys: Array, y: Array, weights: Array, by_label: bool) -> tuple[Array, Array]:
    """One given row, of the greatest weight, for each distinct one; and the inverse map."""
    order = np.lexsort((-weights, keys, y) if by_label else (-weights, y, keys))
    new = np.r_[True, (np.diff(keys[order]) != 0) | (np.diff(y[order]) != 0)]
    inverse = np.empty(len(y), dtype=np.intp)
    inverse[order] = np.cumsum(new) - 1
    return order[new], inverse
