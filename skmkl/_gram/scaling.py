"""The checks of the kernels, and the number that each is divided by before it competes for weight.

`scale_kernels` does it all: one pass over the Grams measures each kernel's `Moments`, what is
plainly no kernel is refused by name, and the scales follow from the moments. Only `scaling="tail"`
needs more, namely an estimate of each kernel's largest eigenvalues.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from .._utils.arrays import Array, evenly_spaced
from .._utils.limits import LIMITS
from .._utils.threads import in_threads
from ..kernels import Kernel
from .gram import Gram, pivoted_whitening

SCALINGS = ("auto", "variance", "trace", "tail", None)
# Departures from symmetry and definiteness up to this share of the diagonal pass as the rounding of
# float32.
ROUNDING = 2e-6
# The tail is a kernel's variance beyond its largest eigenvalues, and counts as at least this share
# of the whole variance. A kernel of low rank has no tail, and would be divided by 0. With no floor,
# the error on two noisy moons rose from 7.4% to 8.6%.
TAIL_FLOOR = 0.05
# The head is a kernel's largest eigenvalues, and the tail is the others. The head has at most this
# many, and four landmarks estimate each of them.
_MAX_HEAD, _LANDMARKS_PER_EIGENVALUE = 80, 4
# Directions with less than this share of the variance are left out of the head.
_LEAST_PIVOT = 1e-5
# Up to this many rows are all landmarks, so their eigenvalues are exact.
_EXACT_ROWS = 128
# A longer family of widths is measured at this many, and interpolated between them. That saves
# a fifth of a fit of 300 widths.
_MEASURED_WIDTHS = 48


@dataclass(frozen=True)
class Moments:
    """The weighted means over the rows that measure each kernel's size, and its asymmetry."""

    traces: Array  # the mean of K[i, i]
    variances: Array  # the mean squared distance from the rows' mean, in feature space
    asymmetry: Array  # |v'Kw - w'Kv| for two unit vectors, or 0 if symmetry was not probed
    row_means: Array | None  # each row's mean of K, as (n_kernels, n_rows), if symmetry was probed

    @property
    def constant(self) -> Array:
        """Which kernels are the same for all the rows, up to rounding."""
        return self.variances <= 1e-13 * self.traces


@dataclass(frozen=True, eq=False)
class Scaled:
    """A bank's kernels after `scale_kernels`. Constant kernels are left out of the Gram.

    A constant kernel can fit nothing that the intercept cannot, and has no variance to divide by.
    """

    scales: Array  # what each of the bank's kernels is divided by
    moments: Moments  # of the kernels before that division
    usable: Array  # the positions of the kernels that are not constant
    gram: Gram  # those kernels alone, divided by their scales
    indefinite: Array  # a mask of the kernels in which the probe found a negative eigenvalue

    def times(self, factor: float) -> "Scaled":
        """Return the kernels divided by a further `factor`, which multiplies their `scales`."""
        return replace(self, scales=self.scales * factor, gram=self.gram.divided(np.array(factor)))

    def without(self, kernels: tuple[int, ...]) -> "Scaled":
        """Return the same, with the bank's `kernels` left out as the constant ones are."""
        kept = np.flatnonzero(~np.isin(self.usable, kernels)) if kernels else slice(None)
        return replace(self, usable=self.usable[kept], gram=self.gram.select(kept))


def scale_kernels(
    gram: Gram,
    kernel: Kernel,
    weights: Array,
    scaling: str | None,
    names: Callable[[], list[str]],
    may_sample: bool = False,
) -> Scaled:
    """Check a bank's kernels, and divide each by a scale that makes their weights comparable.

    `gram` has the kernels of the bank `kernel`, and `weights` are those of its rows. The scale is
    the mean diagonal for `scaling="trace"`, the variance in feature space for "variance", the
    variance beyond the largest eigenvalues for "tail", and 1 for None or for a constant kernel.
    Each scale is then divided by its kernel's `emphasis`, which is 1 by default. `names` returns
    the kernels' names, and is called only for an error's message. With `may_sample`, the
    variances of many rows are estimated on a sample.
    """
    is_psd, weighted = kernel.positive_definite, np.flatnonzero(weights)
    exact = gram.take(weighted).for_estimates()
    moments, n_sampled = None, 0
    if scaling == "tail":  # The tail is an estimate anyway, so a sample will do for the variance.
        n_sampled = 2 * LIMITS.tail_rows
    elif may_sample and not gram.n_landmarks:
        n_sampled = LIMITS.tail_rows
    if is_psd and 0 < n_sampled < len(weighted) * 2 / 3:  # A larger sample would save little.
        sample = weighted[evenly_spaced(len(weighted), n_sampled)]
        moments = measure(gram.take(sample), weights[sample])
    if moments is None or moments.constant.any():
        # A kernel that is constant on a sample may vary on the other rows. An approximation is
        # symmetric by its form, so it needs no probe.
        moments = measure(gram, weights, probe_symmetry=not (is_psd or gram.n_landmarks))
    check_kernels(gram, moments, names)
    indefinite = np.zeros(gram.n_kernels, dtype=bool) if is_psd else find_indefinite(exact.gram)
    scales = np.array(moments.traces if scaling == "trace" else moments.variances)
    if scaling == "tail":
        of_sample = weights[weighted[exact.rows]]
        scales *= _tail_shares(exact.gram, of_sample, len(weighted), scales, kernel.families())
    scales[moments.constant | (scaling is None)] = 1.0
    # A part may ask to count for more or less than the others. Precomputed kernels have no parts.
    for part in getattr(kernel, "parts_", ()):
        scales[part.positions] /= part.kernel.emphasis
    usable = np.flatnonzero(~moments.constant)
    return Scaled(scales, moments, usable, gram.divided(scales).select(usable), indefinite)


def measure(gram: Gram, weights: Array, probe_symmetry: bool = False) -> Moments:
    """Return each kernel's mean diagonal and variance in feature space, from one pass over it.

    With s the rows' `weights` scaled to sum to 1, they are diag(K) @ s and diag(K) @ s - s'Ks. With
    `probe_symmetry`, the pass also measures the asymmetry |v'Ks - s'Kv| / (|v| |s|) for a fixed
    vector v, and keeps the row means K s.
    """
    shares = weights / weights.sum()
    with np.errstate(invalid="ignore", over="ignore"):
        traces = gram.diagonals @ shares
        if not probe_symmetry:
            return Moments(traces, traces - gram.norms(shares), np.zeros(gram.n_kernels), None)
        # A symmetric K has v'Kw = w'Kv. The fixed vector v is in general position.
        probe = np.sin(np.arange(1, len(shares) + 1) ** 2.0)
        row_means, probed = gram.products(np.array([shares, probe]))
        asymmetry = np.abs(row_means @ probe - probed @ shares)
        asymmetry /= np.linalg.norm(probe) * np.linalg.norm(shares)
        return Moments(traces, traces - row_means @ shares, asymmetry, row_means)


def check_kernels(gram: Gram, moments: Moments, names: Callable[[], list[str]]) -> None:
    """Raise a ValueError that names a kernel that is not finite, not symmetric or plainly not PSD.

    The tests read only the `moments` and the diagonals, so the last one catches only a negative
    variance or trace. `names` returns the kernels' names.
    """

    def refuse(is_faulty: Array, problem: str) -> None:
        if is_faulty.any():
            raise ValueError(f"Kernel {names()[is_faulty.argmax()]!r} {problem}")

    is_finite = np.isfinite(moments.variances) & np.isfinite(moments.asymmetry)
    refuse(~is_finite, "contains NaN or infinity. Check its parameters, or scale the data.")
    size = np.maximum(np.abs(gram.diagonals).max(axis=1), np.abs(moments.variances))
    refuse(
        moments.asymmetry > ROUNDING * size,
        "is not symmetric. Use (K + K.T) / 2, and check that rows and columns are the same "
        "samples in the same order, with kernels on the last axis: np.stack(grams, axis=-1).",
    )
    refuse(
        (moments.variances < -ROUNDING * size) | (moments.traces < 0),
        "is not positive semi-definite: rows are less similar to themselves than to others. "
        "If it holds distances D, use np.exp(-gamma * D**2).",
    )


def find_indefinite(gram: Gram) -> Array:
    """Return a mask of the kernels that have a negative eigenvalue on a small block of the rows.

    This is a cheap probe of kernels that do not declare themselves positive definite. It can prove
    that one is indefinite, but not that it is definite.
    """
    # A factorisation costs the cube of the rows, so more kernels get fewer rows.
    rows = evenly_spaced(gram.n_rows, int(np.clip((1e6 / gram.n_kernels) ** (1 / 3), 10, 100)))
    is_indefinite = np.zeros(gram.n_kernels, dtype=bool)
    for kernels, batch in gram.batches(len(rows) ** 2):
        block = batch.block(rows, rows)
        diagonals = np.einsum("kii->ki", block)
        # `diagonals` is a view of `block`, so this raises the eigenvalues by as much as rounding
        # could have lowered them. Cholesky is the quick test, and only a failure needs eigenvalues.
        diagonals += ROUNDING * np.sqrt(len(rows)) * np.abs(diagonals).max(axis=1)[:, None] + 1e-300
        try:
            np.linalg.cholesky(block)
        except np.linalg.LinAlgError:
            is_indefinite[kernels] = np.linalg.eigvalsh(block)[:, 0] < 0
    return is_indefinite


def _tail_shares(
    gram: Gram, weights: Array, n_rows: int, variances: Array, families: list[Array]
) -> Array:
    """Estimate the share of each kernel's variance that lies beyond its largest eigenvalues.

    The largest are the first min(sqrt(n_rows), `_MAX_HEAD`), and the share is at least
    `TAIL_FLOOR`. It is small for a smooth kernel, and near 1 for a narrow one, which can memorise
    any labels. `gram` and its rows' `weights` may be a sample of the `n_rows` distinct rows.

    Each of the `families` lists kernels that differ only in their width. Within a family the share
    is a smooth function of the variance, so a long family is measured at a few widths, and
    interpolated in `variances`.
    """
    rows = evenly_spaced(gram.n_rows, LIMITS.tail_rows)
    long_families = [f[np.argsort(variances[f])] for f in families if len(f) > _MEASURED_WIDTHS]
    is_measured = np.ones(gram.n_kernels, dtype=bool)
    for family in long_families:
        is_measured[family] = False
        is_measured[family[np.linspace(0, len(family) - 1, _MEASURED_WIDTHS).astype(int)]] = True
    tails, n_head = np.zeros(gram.n_kernels), min(int(np.sqrt(n_rows)), _MAX_HEAD)
    measured = gram.take(rows).select(np.flatnonzero(is_measured))
    tails[is_measured] = 1 - _head_shares(measured, weights[rows] / weights[rows].sum(), n_head)
    for family in long_families:
        knots = family[is_measured[family]]
        tails[family] = np.interp(variances[family], variances[knots], tails[knots])
    return np.clip(tails, TAIL_FLOOR, 1)


def _head_shares(gram: Gram, shares: Array, n_head: int) -> Array:
    """Return (sum of the `n_head` largest eigenvalues) / (sum of all), for each centred kernel.

    `shares` are the rows' weights, and sum to 1. The largest eigenvalues come from Nystrom's
    method, on landmarks that range evenly from the central rows to the outlying ones. So the
    landmarks depend on the kernels' values alone, and not on the rows' order.
    """
    row_means = gram.products(shares)
    means = row_means @ shares
    variances = np.maximum(gram.diagonals @ shares - means, 1e-300)
    landmarks = rows = np.arange(gram.n_rows)
    if gram.n_rows > _EXACT_ROWS:
        # A central row has a high mean kernel value. The landmarks are at quantiles of that.
        order = np.argsort((1 / variances) @ row_means, kind="stable")
        n_landmarks = _LANDMARKS_PER_EIGENVALUE * n_head
        quantiles = (rows[:n_landmarks] + 0.5) / n_landmarks
        landmarks = np.unique(order[shares[order].cumsum().searchsorted(quantiles)])

    def head(numbered: tuple[int, Array]) -> float:
        # Centre kernel m's block (landmarks, rows), and sum its `n_head` largest eigenvalues.
        m, block = numbered
        block -= row_means[m] + (row_means[m, landmarks] - means[m])[:, None]
        inverse, chosen = pivoted_whitening(block[:, landmarks], _LEAST_PIVOT * variances[m])
        weighted = block[chosen]
        size = np.abs(weighted).max(initial=1e-300)  # It keeps the squares finite.
        weighted *= np.sqrt(shares / size)
        moments = inverse @ (weighted @ weighted.T) @ inverse.T
        return size * np.linalg.eigvalsh(moments)[-n_head:].sum()

    heads = np.zeros(gram.n_kernels)
    for kernels, batch in gram.batches(len(rows) * len(landmarks) / 4):
        blocks = list(enumerate(batch.block(landmarks, rows), kernels.start))
        work = len(blocks) * len(rows) * len(landmarks)
        heads[kernels] = in_threads(head, blocks, work)
    return np.minimum(heads, variances) / variances
