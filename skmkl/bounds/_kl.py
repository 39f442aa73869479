"""The inverse of the relative entropy between two coins."""

import math

import numpy as np

from .._utils.arrays import Array
from .._utils.compiled import compiled


@compiled
def kl_inverse(rates: Array, budgets: Array) -> Array:
    """The largest p with kl(rate || p) <= budget, from above: Newton's method on a convex curve."""
    out = np.ones(len(rates))
    for k in range(len(rates)):
        q, budget = min(max(rates[k], 1e-300), 1.0), budgets[k]
        if q >= 1 - 1e-12 or not budget < 25:
            continue
        entropy = -q * math.log(q) - (1 - q) * math.log1p(-q)
        p = min(q + math.sqrt(budget / 2), -math.expm1(-(budget + entropy) / (1 - q)))
        for _ in range(30):
            if p >= 1 - 1e-12 or p <= q:
                break
            excess = -entropy - q * math.log(p) - (1 - q) * math.log1p(-p) - budget
            step = excess * p * (1 - p) / (p - q)
            if step < 1e-9:
                break
            p -= step
        out[k] = min(p, 1.0)
    return out
