"""The combined kernel at fixed weights, held for many products with dense vectors."""

from typing import Any

import numpy as np

from .._utils.arrays import Array, chunks, spread
from .gram import Gram

# Up to this many rows the whole matrix stays in the processor's cache, and is one strip.
_ONE_STRIP = 1400
_HEIGHT, _N_SHARES = 128, 4


class CombinedKernel:
    """Strips of the upper triangle of sum_m weights[m] K_m, in the precision `dtype`.

    At most `capacity` float64 values' worth are kept; the other strips are computed for each
    product. The kernel's mean is kept apart, so that a large constant costs no precision.
    """

    def __init__(self, gram: Gram, weights: Array, dtype: Any, capacity: float) -> None:
        self.gram, self.weights, self.dtype, size = gram, weights, dtype, gram.n_rows
        self.mean = gram.combine(weights, spread(size, 16)).mean()
        room = capacity * 8 / np.dtype(dtype).itemsize
        self.parts = chunks(size, size if size <= _ONE_STRIP and 3 * size**2 <= room else _HEIGHT)
        sizes = np.cumsum([(part.stop - part.start) * (size - part.start) for part in self.parts])
        kept = self.parts[: sizes.searchsorted(room, side="right")]
        self.strips = gram.resources.in_threads(self._strip, kept, size**2)

    def _strip(self, part: slice) -> Array:
        rows = np.arange(part.start, self.gram.n_rows)
        top = rows[: part.stop - part.start]
        values = self.gram.combine(self.weights, top, None if len(top) == len(rows) else rows)
        return np.subtract(values, self.mean, out=np.empty(values.shape, self.dtype))

    def multiply(self, vectors: Array) -> Array:
        """vectors @ K, in float64."""
        sizes = np.abs(vectors).max(axis=1, keepdims=True) + 1e-300  # float32's range is narrow
        rounded = (vectors / sizes).astype(self.dtype)

        def share(first: int) -> Array:
            out = np.zeros(rounded.shape, self.dtype)
            for k in range(first, len(self.parts), _N_SHARES):
                part = self.parts[k]
                strip = self.strips[k] if k < len(self.strips) else self._strip(part)
                out[:, part.start :] += rounded[:, part] @ strip
                out[:, part] += rounded[:, part.stop :] @ strip[:, len(strip) :].T
            return out

        work = self.gram.n_rows**2 * (4 + len(vectors)) / 40
        firsts = range(min(_N_SHARES, len(self.parts)))
        first, *rest = self.gram.resources.in_threads(share, firsts, work)
        return sizes * sum(rest, first) + self.mean * vectors.sum(axis=1, keepdims=True)
