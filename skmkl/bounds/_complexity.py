"""The Rademacher chaos complexity of a set of kernels (Definition 2 of Ying and Campbell, 2009).

For a vector e of random signs, the chaos of a kernel K is U = sum_{i<j} e_i e_j K_ij / n.
`draw_chaos` computes every kernel's chaos for many sign vectors, in one pass over the Gram
matrices, and `SimulatedChaos.complexity` turns those into an estimate. The second half of the file
has the upper limits on the complexity: for a range of Gaussian widths, and from covers of the
kernels. The numbers of lemmas and theorems are that paper's.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln

from .._gram import Gram, StoredSource
from .._persistence import stored
from .._utils.arrays import Array, chunks, conjugate, p_norm
from .._utils.parameters import (
    check_count,
    check_finite_array,
    check_non_negative,
    check_number,
    check_positive,
)
from .._utils.resources import Resources, require_memory
from .._utils.threads import N_SHARES, on_backend

# n_draws="auto" takes as many sign vectors as this budget of operations allows, within the limits.
_OPERATIONS = 4e8
_MIN_DRAWS, _MAX_DRAWS = 24, 2000
# It enumerates all sign vectors instead, if the budget allows and there are at most this many.
_MAX_ENUMERATED = 2**15
# The side of the square tiles in which a Gram's upper triangle is read. Small tiles skip more of
# the lower triangle. Large ones need fewer calls, and are used from `_MANY_ROWS` rows on.
_SMALL_TILE, _LARGE_TILE, _MANY_ROWS = 100, 170, 500


@stored("estimate")
class Estimate(float):
    """A float with a standard error, `stderr`, which is 0 if the value is exact."""

    stderr: float = 0.0


def chaos_complexity(
    grams: ArrayLike, *, p: float = 1.0, n_draws: int | str = "auto", random_state: Any = 0
) -> Estimate:
    r"""Estimate the Rademacher chaos complexity: how well some kernels can fit random labels.

    It is :math:`E \sup_K |\sum_{i<j} \varepsilon_i \varepsilon_j K(x_i, x_j)| / n`, for :math:`n`
    independent random signs :math:`\varepsilon_i` (Ying and Campbell, Definition 2). :math:`K`
    ranges over the non-negative combinations of the kernels whose weights have p-norm 1. Where the
    possible sign vectors are few, they are all enumerated and the value is exact.

    Parameters
    ----------
    grams : array-like of shape (n, n, n_kernels), or a list of Grams, or one Gram
        The candidate kernels on the rows.
    p : float, default=1.0
        The norm of the weights. 1 is the convex hull.
    n_draws : int or "auto", default="auto"
        The number of random sign vectors. "auto" takes from 24 to 2,000, by their cost.
    random_state : int, Generator or None, default=0
        The seed of the signs.

    Returns
    -------
    float
        The estimate. Its attribute ``stderr`` is the standard error.

    Examples
    --------
    >>> import numpy as np
    >>> chaos = chaos_complexity(np.ones((3, 3)))
    >>> round(chaos, 4), chaos.stderr
    (0.5, 0.0)
    """
    check_number("p", p, "[1, inf]")
    check_number("n_draws", n_draws, "[2, inf)", integer=True, also=["auto"])
    stack = np.ascontiguousarray(np.moveaxis(_check_grams(grams), 0, -1))
    gram = Gram.of(StoredSource(stack, Resources()))
    return draw_chaos(gram, n_draws, np.random.default_rng(random_state)).complexity(p)


@dataclass(frozen=True, eq=False)
class SimulatedChaos:
    """Each kernel's chaos under the same random sign vectors, with by-products of computing it.

    For a vector e of n signs, the chaos of the kernel K_m is U_m = sum_{i<j} e_i e_j K_m(i, j) / n.
    """

    values: Array  # The U_m, with shape (n_vectors, n_kernels).
    sign_sums: Array  # The sum of each vector's signs.
    n_rows: int
    is_exhaustive: bool  # Whether the vectors are all the possible ones, so that means are exact.
    second_moments: Array  # The exact E U_m^2, which is sum_{i<j} K_m(i, j)^2 / n^2.
    row_means: Array  # The means of each Gram's rows, with shape (n_kernels, n_rows).

    def complexity(self, p: float, scales: Array | float = 1.0) -> Estimate:
        """Estimate the chaos complexity of the kernels, after each is divided by its scale.

        The complexity is the mean, over the sign vectors, of the largest |sum_m w_m U_m| over
        weights w >= 0 of p-norm 1, where U_m is kernel m's chaos. By Hölder's inequality, that
        largest value is max(|max(U, 0)|_q, |max(-U, 0)|_q), where 1/p + 1/q = 1. Given enough
        random sign vectors, a control variate reduces the variance of the mean.
        """
        values, q = self.values / scales, conjugate(p)
        suprema = np.maximum(p_norm(np.maximum(values, 0), q), p_norm(np.maximum(-values, 0), q))
        if self.is_exhaustive:
            return Estimate(suprema.mean())
        # The control variate is |U| for the constant kernel K = 1. Its mean is known exactly, and
        # it explains most of the variance of a wide kernel's |U|.
        n = self.n_rows
        control = np.abs(self.sign_sums**2 - n) / (2 * n)
        uses_control = len(suprema) >= _MIN_DRAWS and np.ptp(control) > 0
        if uses_control:
            # The control depends only on the number of positive signs, which is binomial.
            n_positive = np.arange(n + 1)
            chances = np.exp(log_binomial(n, n_positive) - n * np.log(2))
            control_mean = chances @ np.abs((2 * n_positive - n) ** 2 - n) / (2 * n)
            slope = np.cov(suprema, control)[0, 1] / control.var(ddof=1)
            suprema = suprema - slope * (control - control_mean)
        estimate = Estimate(max(suprema.mean(), 0.0))
        # Fitting the slope uses up one more degree of freedom.
        estimate.stderr = float(suprema.std(ddof=1 + uses_control) / np.sqrt(len(suprema)))
        return estimate


def draw_chaos(
    gram: Gram, n_draws: int | str, rng: np.random.Generator, n_passes: float = 1
) -> SimulatedChaos:
    """Draw `n_draws` vectors e of random signs, and compute each kernel's chaos under each vector.

    A kernel's chaos, sum_{i<j} e_i e_j K_ij / n, measures how well it aligns with the signs. The
    sums take one pass over the Grams' upper triangles, tile by tile, which needs bounded memory and
    runs on joblib's active backend. With "auto", the number of vectors is set by a budget of
    operations divided by `n_passes`. So a caller that makes several such passes can share the
    budget among them, and `n_passes < 1` enlarges it.
    """
    n = gram.n_rows
    signs, is_exhaustive = _draw_signs(n, gram.n_kernels * n_passes, n_draws, rng)
    tiles = gram.tiles(_SMALL_TILE if n < _MANY_ROWS else _LARGE_TILE)
    # Each task returns sums for every kernel and row, which must not take too much memory.
    n_tasks = N_SHARES if gram.n_kernels * n < 1e6 else 1
    # The mean over random signs errs by about 1%, so the rounding of float32 is nothing beside it.
    by_row = np.ascontiguousarray(signs.T, np.float64 if is_exhaustive else np.float32)
    calls = [(gram, by_row, tiles[task]) for task in chunks(len(tiles), -(-len(tiles) // n_tasks))]
    work = n**2 * gram.n_kernels * (1 + len(signs) / 100)
    results = zip(*on_backend(_tile_sums, calls, work), strict=True)
    forms, squares, sums = (np.asarray(sum(shares)) for shares in results)
    totals = signs.sum(axis=1, dtype=float)
    return SimulatedChaos(forms.T / n, totals, n, is_exhaustive, squares / n**2, sums / n)


def _draw_signs(
    n_rows: int, n_kernels: float, n_draws: int | str, rng: np.random.Generator
) -> tuple[Array, bool]:
    """Return signs of shape (n_vectors, n_rows), and whether they are all the possible vectors.

    There are `n_draws` random vectors, or with "auto" as many as a budget of operations allows for
    `n_kernels` kernels. If that many would cover all the possible vectors, those are enumerated
    instead, which makes the chaos complexity exact. The number of vectors is fixed before any is
    drawn, as the proof of the chaos bound requires.
    """
    # One vector costs about n_rows^2 operations for each kernel. The 200 keeps tiny samples from
    # seeming free, and above 500 rows the budget shrinks.
    affordable = _OPERATIONS / (n_kernels * (n_rows**2 + 200)) / max(1, n_rows / 500)
    # Opposite vectors give the same chaos, so one sign is fixed. The cap keeps this within int64.
    n_patterns = 2 ** min(n_rows - 1, 62)
    count = int(np.clip(affordable, _MIN_DRAWS, _MAX_DRAWS) if n_draws == "auto" else n_draws)
    if n_patterns <= max(count, min(affordable, _MAX_ENUMERATED) if n_draws == "auto" else 0):
        # The bits of the number k are the signs of vector k.
        return 1.0 - 2 * ((np.arange(n_patterns)[:, None] >> np.arange(n_rows)) & 1), True
    check_n_draws(count, n_rows, n_kernels)
    signs = 1 - 2 * rng.integers(2, size=(count, n_rows), dtype=np.int8)
    return signs, False


def check_n_draws(n_draws: int, n_rows: int, n_kernels: float) -> None:
    """Raise an error if `n_draws` vectors of random signs would not fit in memory.

    Each vector needs a few floats for each row and each kernel. The count is capped at 2^(n_rows -
    1), since no more are ever made: that is all the vectors, counting e and -e as one.
    """
    count = min(n_draws, 2 ** min(n_rows - 1, 62))
    require_memory(16 * count * (n_rows + 4 * n_kernels), f"n_draws={count:,}", "Lower n_draws.")


def _tile_sums(
    gram: Gram, signs: Array, tiles: list[tuple[slice, slice]]
) -> tuple[Array, Array, Array]:
    """Sum over some tiles of the Grams' upper triangles, as one task of `draw_chaos`.

    A tile is a pair of slices, for its rows and its columns. The signs e have shape
    (n_rows, n_vectors). The results are these tiles' shares of

    - sum_{i<j} e_i e_j K_ij, with shape (n_kernels, n_vectors);
    - sum_{i<j} K_ij^2, with shape (n_kernels,);
    - the sums of the Grams' whole rows, with shape (n_kernels, n_rows).
    """
    n_draws = signs.shape[1]
    forms, squares = np.zeros((gram.n_kernels, n_draws)), np.zeros(gram.n_kernels)
    sums = np.zeros((gram.n_kernels, gram.n_rows))
    for top, side in tiles:
        left, right = signs[top], signs[side]
        # A tile on the diagonal holds each pair twice, as (i, j) and (j, i).
        share = 0.5 if top == side else 1.0
        for kernels, batch in gram.batches(len(left) * max(len(right), n_draws)):
            block = batch.block(top, side)
            sums[kernels, top] += block @ np.ones(len(right))
            if top == side:
                np.einsum("kii->ki", block)[:] = 0  # The other two sums leave out i = j.
            else:  # The tile's mirror image, below the diagonal, is in no task.
                sums[kernels, side] += np.ones(len(left)) @ block
            flat = block.reshape(len(block), 1, -1)
            norms = (flat @ flat.transpose(0, 2, 1)).ravel()
            squares[kernels] += share * norms
            # In units of its norm, a tile of any kernel is within the range of float32.
            units = np.sqrt(norms) + 1e-150
            block = np.divide(block, units[:, None, None], out=np.empty(block.shape, signs.dtype))
            images = (block.reshape(-1, len(right)) @ right).reshape(len(block), *left.shape)
            forms[kernels] += share * units[:, None] * np.einsum("kit,it->kt", images, left)
    return forms, squares, sums


def log_binomial(n: Array | int, k: Array | int) -> Array:
    """Return the logarithm of the binomial coefficient C(n, k)."""
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)


def gaussian_range_chaos_bound(gamma_min: float, gamma_max: float) -> float:
    r"""Bound the chaos complexity of all Gaussians with a width in a range.

    .. math:: \hat U_n \le \sqrt{1/2 + \sqrt{W} / 4}, \qquad W = \ln(\gamma_{max} / \gamma_{min})

    :math:`\hat U_n` is the complexity. The bound holds on every sample, for the unscaled kernels
    :math:`\exp(-\gamma \|x - x'\|^2)` and for their mixtures. See :ref:`proofs`.

    Parameters
    ----------
    gamma_min, gamma_max : float
        The ends of the range, with ``0 < gamma_min <= gamma_max``.

    Returns
    -------
    float
        An upper bound on the empirical Rademacher chaos complexity.

    Examples
    --------
    >>> round(gaussian_range_chaos_bound(1e-3, 1e3), 3)
    1.196
    """
    low, high = check_positive("gamma_min", gamma_min), check_positive("gamma_max", gamma_max)
    if low > high:
        raise ValueError(f"gamma_min={low} exceeds gamma_max={high}. Pass the smaller end first.")
    return math.sqrt(0.5 + math.sqrt(math.log(high) - math.log(low)) / 4)


def grid_allowance(step: float) -> float:
    r"""Bound the chaos complexity that a grid of Gaussian widths misses.

    The complexity of a whole range of widths exceeds that of a grid on it by at most
    :math:`\sqrt{h^3 / 768}`, if the grid holds both ends of the range. See :ref:`proofs`.

    Parameters
    ----------
    step : float
        :math:`h`, the widest gap between neighbouring values of ``ln(gamma)``.

    Returns
    -------
    float
        What to add to the complexity of the grid.

    Examples
    --------
    >>> import math
    >>> round(grid_allowance(math.log(2)), 4)
    0.0208
    """
    step = check_non_negative("step", step)
    return step * math.sqrt(step / 768)


def entropy_integral(grams: ArrayLike) -> float:
    r"""Bound the entropy integral of a set of kernels, a measure of how much they differ.

    .. math::

        \int_0^\infty \ln N(\mathcal K \cup \{0\}, \varepsilon) \, d\varepsilon, \qquad
        d(K, K')^2 = \frac{1}{n^2} \sum_{i < j} (K_{ij} - K'_{ij})^2

    :math:`N` is the least number of balls of radius :math:`\varepsilon`, in the distance :math:`d`,
    that cover the kernels :math:`\mathcal K` and the zero kernel. Centres are added farthest first,
    starting from 0. Each stage is a cover, so the result is an upper bound. Lemma 10 of Ying and
    Campbell bounds the chaos complexity by this integral: see :func:`entropy_chaos_bound`.

    Parameters
    ----------
    grams : array-like of shape (n, n, n_kernels), or a list of Grams
        The Gram matrices of the candidate kernels.

    Returns
    -------
    float
        An upper bound on the integral.

    Examples
    --------
    One kernel at distance 1/2 from 0 gives ``ln(2) / 2``:

    >>> round(entropy_integral([[[1.0, 1.0], [1.0, 1.0]]]), 4)
    0.3466
    """
    stack = _check_grams(grams)
    n_kernels, n, _ = stack.shape
    # Each kernel becomes a point, and d becomes the Euclidean distance. `distances` has each
    # point's distance from the nearest centre so far.
    points = stack[:, np.triu(np.ones((n, n), dtype=bool), 1)] / n
    distances = np.linalg.norm(points, axis=1)
    integral = 0.0
    for n_centres in range(1, n_kernels + 1):
        farthest = distances.argmax()
        # Below this radius the cover needs another ball: ln N rises by ln(1 + 1 / n_centres).
        integral += float(distances[farthest]) * math.log1p(1 / n_centres)
        distances = np.minimum(distances, np.linalg.norm(points - points[farthest], axis=1))
    return integral


def entropy_chaos_bound(grams: ArrayLike, *, constant: float) -> float:
    r"""Bound the chaos complexity by :math:`c` times the :func:`entropy_integral`.

    This is Lemma 10 of Ying and Campbell. It holds for the given kernels and for their convex hull,
    which has the same complexity.

    Parameters
    ----------
    grams : array-like of shape (n, n, n_kernels), or a list of Grams
        The Gram matrices of the candidate kernels.
    constant : float
        :math:`c`, which the paper leaves unnamed. The result is a bound only if it is large enough.

    Returns
    -------
    float
        The bound on the chaos complexity.

    Examples
    --------
    >>> round(entropy_chaos_bound([[[1.0, 1.0], [1.0, 1.0]]], constant=2.0), 4)
    0.6931
    """
    return check_positive("constant", constant) * entropy_integral(grams)


def log_covering_number_bound(
    radius: float, n_samples: int, kappa: float, pseudo_dimension: int
) -> float:
    r"""Bound the logarithm of the kernels' covering number by their pseudo-dimension.

    .. math::

        N(\mathcal K \cup \{0\}, \varepsilon)
        \le 1 + \Big( \frac{e n^2 \kappa^2}{\varepsilon d} \Big)^d

    :math:`N` is the least number of balls of radius :math:`\varepsilon` that cover the candidate
    kernels :math:`\mathcal K` and the zero kernel, on :math:`n` rows. This is Lemma 11 of Ying and
    Campbell. It needs :math:`d \le n^2` and :math:`\varepsilon \le \kappa^2`. The logarithm is
    returned because the number itself soon overflows.

    Parameters
    ----------
    radius : float
        :math:`\varepsilon`, in the metric of :func:`entropy_integral`.
    n_samples : int
        The number of training rows.
    kappa : float
        The supremum of :math:`\sqrt{K(x, x)}` over all inputs and candidate kernels.
    pseudo_dimension : int
        :math:`d`, the pseudo-dimension of the candidate kernels.

    Returns
    -------
    float
        An upper bound on :math:`\ln N`.

    Examples
    --------
    >>> round(log_covering_number_bound(0.1, n_samples=100, kappa=1.0, pseudo_dimension=1), 2)
    12.51
    """
    radius, kappa = check_positive("radius", radius), check_positive("kappa", kappa)
    n, d = check_count("n_samples", n_samples), check_count("pseudo_dimension", pseudo_dimension)
    if d > n**2:
        raise ValueError(
            f"pseudo_dimension={d} exceeds n_samples**2={n**2}, where Lemma 11 does not apply. "
            f"Pass {n**2}: the sample has no more pairs than that to shatter."
        )
    if radius > kappa**2:
        raise ValueError(
            f"radius={radius} exceeds kappa**2={kappa**2}, where one ball covers every kernel and "
            "Lemma 11 does not apply. Pass a radius of at most kappa**2."
        )
    log_base = 1 + 2 * math.log(n * kappa) - math.log(radius * d)
    return float(np.logaddexp(0, d * log_base))


def pseudo_dimension_chaos_bound(
    n_samples: int, kappa: float, pseudo_dimension: int, *, constant: float
) -> float:
    r"""Bound the chaos complexity on any sample by the kernels' pseudo-dimension.

    .. math:: \hat U_n \le c (1 + \kappa)^2 d \ln(2 e n^2)

    :math:`\hat U_n` is the complexity on :math:`n` rows. This is Theorem 6 of Ying and Campbell.

    Parameters
    ----------
    n_samples : int
        The number of training rows.
    kappa : float
        The supremum of :math:`\sqrt{K(x, x)}` over all inputs and candidate kernels.
    pseudo_dimension : int
        :math:`d`, the pseudo-dimension of the candidate kernels.
    constant : float
        :math:`c`, which the paper leaves unnamed. The result is a bound only if it is large enough.

    Returns
    -------
    float
        The bound on the chaos complexity.

    Examples
    --------
    >>> round(pseudo_dimension_chaos_bound(100, kappa=1.0, pseudo_dimension=3, constant=1.0), 1)
    130.8
    """
    size = (1 + check_non_negative("kappa", kappa)) ** 2
    size *= check_count("pseudo_dimension", pseudo_dimension)
    log_term = 1 + math.log(2 * check_count("n_samples", n_samples) ** 2)
    return check_positive("constant", constant) * size * log_term


def gaussian_chaos_bound(n_samples: int, *, constant: float) -> float:
    r"""Bound the chaos complexity of all Gaussians and their mixtures, on any :math:`n` rows.

    The bound is :math:`4 c \ln(2 e n^2)`, which is Corollary 7 of Ying and Campbell. It is
    :func:`pseudo_dimension_chaos_bound` for kernels whose diagonal and pseudo-dimension are both 1,
    as the Gaussians' are (Lemma 12). For a bounded range of widths,
    :func:`gaussian_range_chaos_bound` needs no constant.

    Parameters
    ----------
    n_samples : int
        The number of training rows.
    constant : float
        :math:`c`, which the paper leaves unnamed. The result is a bound only if it is large enough.

    Returns
    -------
    float
        The bound on the chaos complexity.

    Examples
    --------
    >>> round(gaussian_chaos_bound(100, constant=1.0), 1)
    43.6
    """
    return pseudo_dimension_chaos_bound(n_samples, 1.0, 1, constant=constant)


def _check_grams(grams: ArrayLike) -> Array:
    """Validate one Gram, a list of Grams or a 3-D array, and return shape (n_kernels, n, n).

    The kernels may be on the first axis or on the last: the layout in which the matrices are
    symmetric is taken. If they are symmetric in both layouts, the kernels are taken to be on the
    first axis of a list, and on the last axis of an array.
    """
    remedy = "Pass symmetric Gram matrices: a list of them, or np.stack(grams, axis=-1)."
    stack = check_finite_array("grams", grams, 2 if np.ndim(grams) == 2 else 3, remedy)
    layouts = [stack[None]] if stack.ndim == 2 else [np.moveaxis(stack, -1, 0), stack]
    for layout in layouts[::-1] if isinstance(grams, list | tuple) else layouts:
        if layout.shape[1] == layout.shape[2]:
            errors = np.abs(layout - layout.transpose(0, 2, 1)).max(axis=(1, 2))
            if (errors <= 1e-5 * np.abs(layout).max(axis=(1, 2))).all():
                return layout
    raise ValueError(f"grams has shape {stack.shape}, or is not symmetric. {remedy}")
