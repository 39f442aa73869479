"""What one pass over the Grams tells of each kernel: its size, and whether it is a kernel."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._utils.arrays import Array, spread
from .gram import Gram

# Departures from symmetry and definiteness up to this share of the diagonal pass as float32
# rounding.
ROUNDING = 2e-6


@dataclass(frozen=True)
class Moments:
    """Weighted means of each kernel."""

    traces: Array  # of the diagonal
    variances: Array  # of the squared distance to the mean feature
    asymmetry: Array
    row_means: Array | None  # of each row, where the pass gave them

    @property
    def constant(self) -> Array:
        return self.variances <= 1e-13 * self.traces


def _refuse(names: Callable[[], list[str]], faulty: Array, problem: str) -> None:
    if faulty.any():
        raise ValueError(f"Kernel {names()[faulty.argmax()]!r} {problem}")


def measure(gram: Gram, weights: Array, probe_symmetry: bool = False) -> Moments:
    """The moments, from one pass."""
    shares, row_means, asymmetry = weights / weights.sum(), None, np.zeros(gram.n_kernels)
    with np.errstate(invalid="ignore", over="ignore"):
        traces = gram.diagonals @ shares
        if probe_symmetry:  # v'Kw against w'Kv, for a fixed v in general position
            probe = np.sin(np.arange(1, len(shares) + 1) ** 2.0)
            row_means, probed = gram.products(np.array([shares, probe]))
            means = row_means @ shares
            asymmetry = np.abs(row_means @ probe - probed @ shares)
            asymmetry /= np.linalg.norm(probe) * np.linalg.norm(shares)
        else:
            means = gram.norms(shares)
        return Moments(traces, traces - means, asymmetry, row_means)


def check_kernels(gram: Gram, moments: Moments, names: Callable[[], list[str]]) -> None:
    """Refuse, by name, values that are not finite or are plainly no kernel's."""
    finite = np.isfinite(moments.variances) & np.isfinite(moments.asymmetry)
    _refuse(names, ~finite, "contains NaN or infinity. Check its parameters, or scale the data.")
    size = np.maximum(np.abs(gram.diagonals).max(axis=1), np.abs(moments.variances))
    _refuse(
        names,
        moments.asymmetry > ROUNDING * size,
        "is not symmetric. Use (K + K.T) / 2, and check that rows and columns are the same "
        "samples in the same order, with kernels on the last axis: np.stack(grams, axis=-1).",
    )
    _refuse(
        names,
        (moments.variances < -ROUNDING * size) | (moments.traces < 0),
        "is not positive semi-definite: rows are less similar to themselves than to others. "
        "If it holds distances D, use np.exp(-gamma * D**2).",
    )


def find_indefinite(gram: Gram) -> Array:
    """Which kernels have a negative eigenvalue on a small block of the rows."""
    rows = spread(gram.n_rows, int(np.clip((1e6 / gram.n_kernels) ** (1 / 3), 10, 100)))
    found = np.zeros(gram.n_kernels, dtype=bool)
    for kernels, part in gram.batches(len(rows) ** 2):
        block = part.block(rows, rows)
        diagonals = np.einsum("kii->ki", block)
        diagonals += ROUNDING * np.sqrt(len(rows)) * np.abs(diagonals).max(axis=1)[:, None] + 1e-300
        try:
            np.linalg.cholesky(block)
        except np.linalg.LinAlgError:
            found[kernels] = np.linalg.eigvalsh(block)[:, 0] < 0
    return found
