"""The earlier bounds that Ying and Campbell's can be compared with.

First come those for a learned kernel that the paper quotes in its Section 3, by Srebro and
Ben-David and by Ying and Zhou. Then come the classical bounds for a ball in the space of one fixed
kernel, from the lecture notes "Kernel Machines".
"""

import math

from numpy.typing import ArrayLike

from .._utils.parameters import (
    check_count,
    check_non_negative,
    check_number,
    check_positive,
    check_probability,
)
from ._ying_campbell import (
    ball_radius,
    check_diagonal,
    check_margins,
    confidence_term,
    loss_constants,
    separable_order,
)


def srebro_ben_david_bound(
    margins: ArrayLike,
    pseudo_dimension: int,
    kappa: float,
    regularization: float,
    *,
    delta: float = 0.05,
    margin: float = 1.0,
) -> float:
    r"""Evaluate the margin bound of Srebro and Ben-David, as Ying and Campbell quote it.

    It bounds the error rate when the kernel is learned. With :math:`n` rows and
    :math:`a = \kappa^2 / (\gamma^2 \lambda)`, it is the share of margins below :math:`\gamma` plus

    .. math::

        \sqrt{\frac{8 (2 + d) \ln(128 e n^3 a / d) + 256 a \ln(128 n a) + \ln(1 / \delta)}{n}}

    A negative logarithm counts as 0. The assumptions are those of :func:`margin_bound`. The
    formula follows Section 3 of Ying and Campbell, and is not checked against its source.

    Parameters
    ----------
    margins : array-like of shape (n_samples,)
        ``y * f(x)`` on the training rows, with ``y`` in {-1, +1}.
    pseudo_dimension : int
        :math:`d`, the pseudo-dimension of the candidate kernels.
    kappa : float
        The supremum of :math:`\sqrt{K(x, x)}` over all inputs and candidate kernels.
    regularization : float
        :math:`\lambda`, the weight of :math:`\|f\|^2` against the mean loss. See
        :func:`regularization_from_C`.
    delta : float, default=0.05
        The probability that the bound fails, in (0, 1).
    margin : float, default=1.0
        :math:`\gamma`, the margin below which a row has a loss. Fix it before seeing the rows.

    Returns
    -------
    float
        The bound on the error rate, not clipped at 1.

    Examples
    --------
    >>> import numpy as np
    >>> round(srebro_ben_david_bound(np.ones(10_000), 1, kappa=1.0, regularization=1.0), 3)
    0.664
    """
    values, margin = check_margins(margins), check_positive("margin", margin)
    n, d = len(values), check_count("pseudo_dimension", pseudo_dimension)
    ratio = (check_non_negative("kappa", kappa) * ball_radius(regularization) / margin) ** 2
    # The first term is for the choice of the kernel, and the second for that of the function.
    kernels = 8 * (2 + d) * math.log(max(128 * math.e * n**3 * ratio / d, 1))
    functions = 256 * ratio * math.log(max(128 * n * ratio, 1))
    gap = math.sqrt((kernels + functions - math.log(check_probability("delta", delta))) / n)
    return float((values < margin).mean()) + gap


def ying_zhou_bound(
    n_samples: int,
    rademacher: float,
    kappa: float,
    regularization: float,
    *,
    loss: str = "hinge",
    loss_power: float = 1.5,
    delta: float = 0.05,
) -> float:
    r"""Evaluate Ying and Zhou's bound on the expected loss minus the training loss.

    .. math::

        4 L \frac{\sqrt{2 R_n} + \kappa}{\sqrt{\lambda \sqrt n}}
        + M \sqrt{\frac{\ln(2 / \delta)}{n}} + \frac{2}{\sqrt n}

    The loss's maximum :math:`M` and Lipschitz constant :math:`L` come from :func:`loss_constants`.
    The formula follows Section 3 of Ying and Campbell, with :math:`\lambda \sqrt n` for the printed
    :math:`\sqrt{n \lambda}`. The assumptions are those of :func:`generalization_gap_bound`, for
    :math:`n` rows.

    Parameters
    ----------
    n_samples : int
        The number of training rows.
    rademacher : float
        :math:`R_n = E \sup_{K, x} |\sum_i \varepsilon_i K(x_i, x)| / \sqrt n`, for random signs
        :math:`\varepsilon_i`, the candidate kernels :math:`K` and all inputs :math:`x`.
    kappa : float
        The supremum of :math:`\sqrt{K(x, x)}` over all inputs and candidate kernels.
    regularization : float
        :math:`\lambda`, the weight of :math:`\|f\|^2` against the mean loss. See
        :func:`regularization_from_C`.
    loss : str, default="hinge"
        The loss, as in :func:`loss_constants`.
    loss_power : float, default=1.5
        The exponent of ``"power_hinge"``. Unused by the other losses.
    delta : float, default=0.05
        The probability that the bound fails, in (0, 1).

    Returns
    -------
    float
        The bound on the gap.

    Examples
    --------
    >>> round(ying_zhou_bound(10_000, rademacher=0.5, kappa=1.0, regularization=0.25), 3)
    1.678
    """
    maximum, lipschitz = loss_constants(kappa, regularization, loss=loss, loss_power=loss_power)
    confidence = maximum * confidence_term(n_samples, delta) + 2 / math.sqrt(n_samples)
    complexity = math.sqrt(2 * check_non_negative("rademacher", rademacher)) + float(kappa)
    return 4 * lipschitz * ball_radius(regularization) * complexity / n_samples**0.25 + confidence


def ying_zhou_rate(n_samples: int, exponent: float, *, constant: float) -> float:
    r"""Compute how fast :func:`ying_zhou_bound` makes the excess error fall, for separable classes.

    .. math:: c \sqrt{\ln n} \; n^{-\theta / (2 (2 + 3 \theta))}

    Compare it with the quicker :func:`separable_rate`, for the same setting and the same
    number :math:`n` of rows. Ying and Campbell print it without the first 2 in the exponent.

    Parameters
    ----------
    n_samples : int
        The number of training rows, at least 2.
    exponent : float
        :math:`\theta`, the separation exponent of the paper's Definition 8. The larger it is, the
        fewer rows lie near the boundary between the classes; ``inf`` is strict separation.
    constant : float
        :math:`c`, hidden in the paper's :math:`O(\cdot)`. It depends on the distribution.

    Returns
    -------
    float
        The rate at ``n_samples``.

    Examples
    --------
    >>> round(ying_zhou_rate(10_000, exponent=2.0, constant=1.0), 3)
    0.96
    """
    n = check_number("n_samples", n_samples, "[2, inf)", integer=True)
    factor = check_positive("constant", constant) * math.sqrt(math.log(n))
    return factor * n ** (-separable_order(exponent) / 2)


def rademacher_bound(diagonal: ArrayLike, max_norm: float) -> float:
    r"""Bound how well one kernel's functions of limited norm can fit random signs on given rows.

    .. math::

        \frac1n E \sup_{\|f\| \le r} \Big| \sum_i \varepsilon_i f(x_i) \Big|
        \le \frac{r}{n} \sqrt{\operatorname{tr} K}

    The left side is the Rademacher average of the ball of radius :math:`r` in the kernel's space,
    for random signs :math:`\varepsilon_i` on :math:`n` rows. The Gram matrix :math:`K` must be
    positive semi-definite.

    Parameters
    ----------
    diagonal : array-like of shape (n_samples,)
        The diagonal of the Gram matrix.
    max_norm : float
        :math:`r`, the largest norm that a function may have in the kernel's space.

    Returns
    -------
    float
        An upper bound on the empirical Rademacher average.

    Examples
    --------
    >>> rademacher_bound([1.0, 1.0, 1.0, 1.0], max_norm=3.0)
    1.5
    """
    values = check_diagonal(diagonal)
    return check_non_negative("max_norm", max_norm) * math.sqrt(values.sum()) / len(values)


def expected_rademacher_bound(n_samples: int, kappa: float, max_norm: float) -> float:
    r"""Bound the Rademacher average of :func:`rademacher_bound`, in expectation over the sample.

    For :math:`n` independent rows, and one kernel's functions of norm at most :math:`r`, the bound
    is :math:`r \kappa / \sqrt n`. It does not depend on the dimension of the kernel's space.

    Parameters
    ----------
    n_samples : int
        The number of rows.
    kappa : float
        Any number with :math:`E K(X, X) \le \kappa^2`, such as :math:`\sup_x \sqrt{K(x, x)}`.
    max_norm : float
        :math:`r`, the largest norm that a function may have in the kernel's space.

    Returns
    -------
    float
        An upper bound on the expected Rademacher average.

    Examples
    --------
    >>> expected_rademacher_bound(100, kappa=2.0, max_norm=3.0)
    0.6
    """
    largest_score = check_non_negative("max_norm", max_norm) * check_non_negative("kappa", kappa)
    return largest_score / math.sqrt(check_count("n_samples", n_samples))


def surrogate_loss_bound(
    mean_loss: float,
    n_samples: int,
    kappa: float,
    max_norm: float,
    *,
    constant: float,
    lipschitz: float = 1.0,
    delta: float = 0.05,
) -> float:
    r"""Bound the error rate of any function of limited norm by its mean loss, such as the hinge.

    .. math:: A_n + c L r \kappa / \sqrt n + c \sqrt{\ln(1 / \delta) / n}

    The :math:`n` rows are independent, the kernel and :math:`r` are fixed beforehand, and the loss
    at margin :math:`z` is :math:`L`-Lipschitz and at least :math:`\min(1, (1 - z)_+)`.

    Parameters
    ----------
    mean_loss : float
        :math:`A_n`, the mean loss on the training rows.
    n_samples : int
        The number of training rows.
    kappa : float
        :math:`\sup_x \sqrt{K(x, x)}`.
    max_norm : float
        :math:`r`, the largest norm that a function may have in the kernel's space.
    constant : float
        :math:`c`, which the source leaves unnamed. The result is a bound only if it is large
        enough.
    lipschitz : float, default=1.0
        :math:`L`. It is 1 for the hinge and the ramp.
    delta : float, default=0.05
        The probability that the bound fails, in (0, 1).

    Returns
    -------
    float
        The bound on the error rate, not clipped at 1.

    Examples
    --------
    >>> round(surrogate_loss_bound(0.1, 10_000, kappa=1.0, max_norm=5.0, constant=2.0), 3)
    0.235
    """
    complexity = expected_rademacher_bound(n_samples, kappa, max_norm)
    confidence = math.sqrt(-math.log(check_probability("delta", delta)) / n_samples)
    gap = check_positive("lipschitz", lipschitz) * complexity + confidence
    return check_non_negative("mean_loss", mean_loss) + check_positive("constant", constant) * gap
