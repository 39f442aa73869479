"""Ying and Campbell's upper bounds on the chaos complexity, from covers of the kernels."""

import math

import numpy as np
from numpy.typing import ArrayLike

from ._checks import check_at_least, check_count, check_grams, check_positive


def entropy_integral(grams: ArrayLike) -> float:
    r"""Bound the entropy integral of Lemma 10 by covering the kernels greedily.

    .. math::

        \int_0^\infty \ln N(\mathcal K \cup \{0\}, \varepsilon) \, d\varepsilon, \qquad
        d(K, K')^2 = \frac{1}{n^2} \sum_{i < j} (K_{ij} - K'_{ij})^2

    :math:`N` counts the balls of radius :math:`\varepsilon` in a smallest cover. Centres are added
    farthest first, starting from 0. Each stage is a cover, so the result is an upper bound.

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
    stack = check_grams(grams)
    n_kernels, n, _ = stack.shape
    points = stack[:, np.triu(np.ones((n, n), dtype=bool), 1)] / n
    distances = np.linalg.norm(points, axis=1)
    integral = 0.0
    for n_centres in range(1, n_kernels + 1):
        farthest = distances.argmax()
        # Below this radius the cover needs one more ball, and ln N rises by ln(1 + 1/k).
        integral += float(distances[farthest]) * math.log1p(1 / n_centres)
        distances = np.minimum(distances, np.linalg.norm(points - points[farthest], axis=1))
    return integral


def entropy_chaos_bound(grams: ArrayLike, *, constant: float) -> float:
    r"""Bound the chaos complexity by :math:`c` times the :func:`entropy_integral` (Lemma 10).

    It holds for the given kernels and for their convex hull, which has the same complexity.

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
    return check_positive(constant, "constant") * entropy_integral(grams)


def log_covering_number_bound(
    radius: float, n_samples: int, kappa: float, pseudo_dimension: int
) -> float:
    r"""Bound the logarithm of the kernels' covering number by their pseudo-dimension (Lemma 11).

    .. math::

        N(\mathcal K \cup \{0\}, \varepsilon)
        \le 1 + \Big( \frac{e n^2 \kappa^2}{\varepsilon d} \Big)^d

    It needs :math:`d \le n^2` and :math:`\varepsilon \le \kappa^2`. The logarithm is returned
    because the number itself soon overflows.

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
    radius, kappa = check_positive(radius, "radius"), check_positive(kappa, "kappa")
    n, d = check_count(n_samples, "n_samples"), check_count(pseudo_dimension, "pseudo_dimension")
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
    r"""Bound the chaos complexity on any sample by the kernels' pseudo-dimension (Theorem 6).

    .. math:: \hat U_n \le c (1 + \kappa)^2 d \ln(2 e n^2)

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
    size = (1 + check_at_least(kappa, "kappa")) ** 2
    size *= check_count(pseudo_dimension, "pseudo_dimension")
    log_term = 1 + math.log(2 * check_count(n_samples, "n_samples") ** 2)
    return check_positive(constant, "constant") * size * log_term


def gaussian_chaos_bound(n_samples: int, *, constant: float) -> float:
    r"""Bound the chaos complexity of all Gaussians and their mixtures (Corollary 7).

    The Gaussians have :math:`\kappa = 1` and pseudo-dimension 1 (Lemma 12), so Theorem 6 gives
    :math:`4 c \ln(2 e n^2)`. For a bounded range of widths, :func:`gaussian_range_chaos_bound`
    needs no constant.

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
