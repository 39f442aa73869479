"""The earlier bounds that Ying and Campbell compare theirs with, in their Section 3."""

import math

from numpy.typing import ArrayLike

from ._checks import check_at_least, check_count, check_delta, check_margins, check_positive
from ._ying_campbell import ball_radius, confidence_term, loss_constants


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

    With :math:`a = \kappa^2 / (\gamma^2 \lambda)`, it is the share of margins below :math:`\gamma`
    plus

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
        :math:`\lambda`. See :func:`regularization_from_C`.
    delta : float, default=0.05
        The probability that the bound fails, in (0, 1).
    margin : float, default=1.0
        :math:`\gamma`, fixed before seeing the rows.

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
    values, margin = check_margins(margins), check_positive(margin, "margin")
    n, d = len(values), check_count(pseudo_dimension, "pseudo_dimension")
    ratio = (check_at_least(kappa, "kappa") * ball_radius(regularization) / margin) ** 2
    kernels = 8 * (2 + d) * math.log(max(128 * math.e * n**3 * ratio / d, 1))
    functions = 256 * ratio * math.log(max(128 * n * ratio, 1))
    gap = math.sqrt((kernels + functions - math.log(check_delta(delta))) / n)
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

    It follows Section 3 of Ying and Campbell, with :math:`\lambda \sqrt n` for the printed
    :math:`\sqrt{n \lambda}`. The assumptions are those of :func:`generalization_gap_bound`.

    Parameters
    ----------
    n_samples : int
        The number of training rows.
    rademacher : float
        :math:`R_n = E \sup_{K, x} |\sum_i \varepsilon_i K(x_i, x)| / \sqrt n`.
    kappa : float
        The supremum of :math:`\sqrt{K(x, x)}` over all inputs and candidate kernels.
    regularization : float
        :math:`\lambda`. See :func:`regularization_from_C`.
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
    complexity = math.sqrt(2 * check_at_least(rademacher, "rademacher")) + float(kappa)
    return 4 * lipschitz * ball_radius(regularization) * complexity / n_samples**0.25 + confidence
