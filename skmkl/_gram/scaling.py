"""The number that each kernel is divided by before it competes for weight.

What one pass over the Grams tells of each kernel: its size, and whether it is a kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack

from .._utils.arrays import Array, evenly_spaced
from .._utils.limits import LIMITS
from ..kernels import Kernel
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
    rows = evenly_spaced(gram.n_rows, int(np.clip((1e6 / gram.n_kernels) ** (1 / 3), 10, 100)))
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


SCALINGS = ("auto", "variance", "trace", "tail", None)
TAIL_FLOOR = 0.05
_MAX_HEAD, _LANDMARKS_PER_EIGENVALUE, _EXACT_ROWS, _MAX_KNOTS = 80, 4, 128, 48


def _head_shares(gram: Gram, shares: Array, n_head: int) -> Array:
    """The share of each kernel's variance in its largest centred eigenvalues.

    They come from Nystrom's method, on landmarks spread evenly from the central rows to the
    outlying ones. That order depends on the kernels' values alone, not on the rows' order.
    """
    row_means = gram.products(shares)
    means = row_means @ shares
    variances = np.maximum(gram.diagonals @ shares - means, 1e-300)
    landmarks = rows = np.arange(gram.n_rows)
    if gram.n_rows > _EXACT_ROWS:
        order = np.argsort((1 / variances) @ row_means, kind="stable")
        count = _LANDMARKS_PER_EIGENVALUE * n_head
        landmarks = np.unique(
            order[shares[order].cumsum().searchsorted((rows[:count] + 0.5) / count)]
        )

    def head(numbered: tuple[int, Array]) -> float:
        m, block = numbered
        block -= row_means[m] + (row_means[m, landmarks] - means[m])[:, None]
        inner = block[:, landmarks]
        lower, pivots, rank, _ = lapack.dpstrf(inner, lower=True, tol=1e-9 * variances[m])
        if not rank:
            return 0.0
        sides = block[pivots[:rank] - 1] * np.sqrt(shares)
        # scipy's routines hold the interpreter's lock, so the long products are numpy's.
        features = np.tril(lapack.dtrtri(lower[:rank, :rank], lower=True)[0]) @ sides
        return np.linalg.eigvalsh(features @ features.T)[-n_head:].sum()

    heads = np.zeros(gram.n_kernels)
    for kernels, part in gram.batches(len(rows) * len(landmarks) / 4):
        blocks = list(enumerate(part.block(landmarks, rows), kernels.start))
        work = len(blocks) * len(rows) * len(landmarks)
        heads[kernels] = gram.resources.in_threads(head, blocks, work)
    return np.minimum(heads, variances) / variances


def tail_shares(
    gram: Gram, weights: Array, n_rows: int, variances: Array, families: list[Array]
) -> Array:
    """An estimate of the share of each variance beyond the largest sqrt(n_rows) eigenvalues.

    Along a family of widths it is a smooth function of the variance, so a long family is measured
    at a few knots.
    """
    rows = evenly_spaced(gram.n_rows, LIMITS.tail_rows)
    measured = np.ones(gram.n_kernels, dtype=bool)
    ordered = [
        family[np.argsort(variances[family])] for family in families if len(family) > _MAX_KNOTS
    ]
    for family in ordered:
        measured[family] = False
        measured[family[np.linspace(0, len(family) - 1, _MAX_KNOTS).astype(int)]] = True
    tails = np.zeros(gram.n_kernels)
    n_head = min(int(np.sqrt(n_rows)), _MAX_HEAD)
    part = gram.take(rows).select(np.flatnonzero(measured))
    tails[measured] = 1 - _head_shares(part, weights[rows] / weights[rows].sum(), n_head)
    for family in ordered:
        knots = family[measured[family]]
        tails[family] = np.interp(variances[family], variances[knots], tails[knots])
    return np.clip(tails, TAIL_FLOOR, 1)


def kernel_scales(
    scaling: str | None,
    moments: Moments,
    families: list[Array],
    gram: Gram,
    weights: Array,
    n_rows: int,
) -> Array:
    """The scales. `gram` and `weights` may be a sample of the `n_rows` distinct rows."""
    scales = np.array(moments.traces if scaling == "trace" else moments.variances)
    if scaling == "tail":
        scales *= tail_shares(gram, weights, n_rows, moments.variances, families)
    return np.where(moments.constant | (scaling is None), 1.0, scales)


@dataclass(frozen=True, eq=False)
class Scaled:
    """Kernels divided by their scales. `gram` holds those that are not constant, at `usable`."""

    scales: Array
    moments: Moments
    usable: Array
    gram: Gram
    indefinite: Array

    def times(self, factor: float) -> "Scaled":
        """The same kernels at a multiple of their scales."""
        return replace(self, scales=self.scales * factor, gram=self.gram.divided(np.array(factor)))


def scale_kernels(
    gram: Gram, kernel: Kernel, weights: Array, scaling: str | None, names: Callable[[], list[str]]
) -> Scaled:
    """Measure the kernels, refuse by name what is plainly no kernel, and scale them."""
    trusted, live = kernel.positive_definite, np.flatnonzero(weights)
    exact = gram.take(live).exact_sample()
    moments = None
    if trusted and scaling == "tail" and len(live) > 4 * LIMITS.tail_rows:  # an estimate anyway
        some = live[evenly_spaced(len(live), 2 * LIMITS.tail_rows)]
        moments = measure(gram.take(some), weights[some])
    if moments is None or moments.constant.any():
        moments = measure(gram, weights, probe_symmetry=gram.is_exact and not trusted)
    check_kernels(gram, moments, names)
    indefinite = np.zeros(gram.n_kernels, dtype=bool) if trusted else find_indefinite(exact.gram)
    scales = kernel_scales(
        scaling, moments, kernel.families(), exact.gram, weights[live[exact.rows]], len(live)
    )
    for part in getattr(kernel, "parts_", ()):
        scales[part.positions] /= part.kernel.emphasis
    usable = np.flatnonzero(~moments.constant)
    return Scaled(scales, moments, usable, gram.divided(scales).select(usable), indefinite)
