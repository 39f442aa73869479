"""Frobenius inner products between centred kernels."""

import numpy as np

from .._utils.arrays import Array
from .gram import Gram


def centred_inner_products(gram: Gram, shares: Array, target: Array) -> tuple[Array, Array]:
    """<K_m, K_l> and <K_m, target target'> after centring, with rows weighted by `shares`."""
    count = gram.n_kernels
    row_means, roots = gram.products(shares), np.sqrt(shares)
    row_means -= (row_means @ shares)[:, None] / 2
    inner = np.zeros((count, count))
    for top, side in gram.tiles(int(np.clip(np.sqrt(2**21 / count), 16, 256))):
        block = gram.block(top, side) - row_means[:, top, None] - row_means[:, None, side]
        flat = (block * np.outer(roots[top], roots[side])).reshape(count, -1)
        inner += (1 if top == side else 2) * (flat @ flat.T)
    return inner, gram.norms(shares * (target - shares @ target))
