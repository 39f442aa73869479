"""The bounds of the lecture notes "Kernel Machines", for a ball in one kernel's space.

The earlier bounds that Ying and Campbell compare theirs with, in their Section 3.

Ying and Campbell's rates for learning a Gaussian, and the schedules of lambda behind them.

The main bounds of Ying and Campbell, "Generalization Bounds for Learning the Kernel" (2009).

They concern the paper's scheme (1), which minimises ``mean(loss(y * f(x))) + lambda * |f|_K^2``
over f and over a set of kernels fixed beforehand, with no intercept and independent rows.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from .._solvers.losses import CLASSIFICATION_LOSSES
from .._utils.parameters import check_option
from ._complexity import (
    check_at_least,
    check_count,
    check_delta,
    check_diagonal,
    check_margins,
    check_positive,
)


def ball_radius(regularization: float) -> float:
    """The radius of the ball (7), which holds every solution of scheme (1)."""
    return 1 / math.sqrt(check_positive(regularization, "regularization"))


def confidence_term(n_samples: int, delta: float) -> float:
    """sqrt(ln(2 / delta) / n)."""
    log_term = math.log(2) - math.log(check_delta(delta))
    return math.sqrt(log_term / check_count(n_samples, "n_samples"))


def _uniform_deviation(
    n_samples: int,
    chaos: float,
    kappa: float,
    regularization: float,
    maximum: float,
    lipschitz: float,
    delta: float,
) -> float:
    """Lemma 9, for a cost with the given maximum and Lipschitz constant on the ball."""
    confidence = 3 * maximum * confidence_term(n_samples, delta)
    complexity = math.sqrt(2 * check_at_least(chaos, "chaos")) + check_at_least(kappa, "kappa")
    reach = lipschitz * ball_radius(regularization)
    return (4 * reach * complexity + 2) / math.sqrt(n_samples) + confidence


def margin_bound_terms(
    n_samples: int, chaos: float, kappa: float, regularization: float, delta: float
) -> tuple[float, float]:
    """The complexity and confidence terms of Corollary 4, at a margin of 1."""
    total = _uniform_deviation(n_samples, chaos, kappa, regularization, 1.0, 1.0, delta)
    confidence = 3 * confidence_term(n_samples, delta)
    return total - confidence, confidence


def regularization_from_C(C: float, n_samples: int, *, loss: str = "hinge") -> float:
    r"""Convert an SVM's ``C`` to the paper's :math:`\lambda = 1 / (2 n C)`.

    The paper needs a loss of 1 at margin 0. That puts the logistic loss in base 2, and makes its
    :math:`\lambda = 1 / (2 n C \ln 2)`.

    Parameters
    ----------
    C : float
        The weight of the summed loss against :math:`\|f\|^2 / 2`.
    n_samples : int
        The number of training rows.
    loss : str, default="hinge"
        The loss, as in :func:`loss_constants`.

    Returns
    -------
    float
        :math:`\lambda`.

    Examples
    --------
    >>> regularization_from_C(1.0, 50)
    0.01
    """
    check_option("loss", loss, CLASSIFICATION_LOSSES)
    loss_at_zero = CLASSIFICATION_LOSSES[loss].at_zero
    return 1 / (2 * check_count(n_samples, "n_samples") * check_positive(C, "C") * loss_at_zero)


def loss_constants(
    kappa: float, regularization: float, *, loss: str = "hinge", loss_power: float = 1.5
) -> tuple[float, float]:
    r"""Compute a loss's maximum (8) and Lipschitz constant (9) over the margins that can occur.

    Margins lie within :math:`t = \kappa / \sqrt\lambda` of 0. A loss of power :math:`k` has
    :math:`M = (1 + t)^k` and :math:`L = k (1 + t)^{k - 1}`. The logistic loss, in base 2, has
    :math:`M = \log_2(1 + e^t)` and :math:`L = 1 / ((1 + e^{-t}) \ln 2)`.

    Parameters
    ----------
    kappa : float
        The supremum of :math:`\sqrt{K(x, x)}` over all inputs and candidate kernels.
    regularization : float
        :math:`\lambda`. See :func:`regularization_from_C`.
    loss : str, default="hinge"
        ``"hinge"``, ``"squared_hinge"``, ``"power_hinge"``, ``"squared_error"`` or ``"logistic"``.
    loss_power : float, default=1.5
        The exponent of ``"power_hinge"``, at least 1. Unused by the other losses.

    Returns
    -------
    maximum : float
        :math:`M`.
    lipschitz : float
        :math:`L`, the paper's :math:`C_\lambda`.

    Examples
    --------
    >>> loss_constants(1.0, 0.25, loss="squared_hinge")
    (9.0, 6.0)
    """
    check_option("loss", loss, CLASSIFICATION_LOSSES)
    reach = check_at_least(kappa, "kappa") * ball_radius(regularization)
    own = CLASSIFICATION_LOSSES[loss]
    power = check_at_least(loss_power, "loss_power", 1) if own.has_power else 1.0
    return own.constants(reach, power)


def generalization_gap_bound(
    n_samples: int,
    chaos: float,
    kappa: float,
    regularization: float,
    *,
    loss: str = "hinge",
    loss_power: float = 1.5,
    delta: float = 0.05,
) -> float:
    r"""Bound the expected loss minus the training loss (Theorem 3, first form).

    .. math::

        4 L \frac{\sqrt{2 \hat U_n} + \kappa}{\sqrt{n \lambda}}
        + 3 M \sqrt{\frac{\ln(2 / \delta)}{n}} + \frac{2}{\sqrt n}

    :math:`M` and :math:`L` come from :func:`loss_constants`. The rows are independent, the kernels
    and :math:`\lambda` are fixed beforehand, and there is no intercept.

    Parameters
    ----------
    n_samples : int
        The number of training rows.
    chaos : float
        :math:`\hat U_n`, the chaos complexity of the candidate kernels on the training rows.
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
    >>> round(generalization_gap_bound(10_000, chaos=0.5, kappa=1.0, regularization=0.25), 3)
    0.353
    """
    maximum, lipschitz = loss_constants(kappa, regularization, loss=loss, loss_power=loss_power)
    return _uniform_deviation(n_samples, chaos, kappa, regularization, maximum, lipschitz, delta)


def excess_risk_bound(
    n_samples: int,
    chaos: float,
    kappa: float,
    regularization: float,
    regularization_error: float,
    *,
    loss: str = "hinge",
    loss_power: float = 1.5,
    delta: float = 0.05,
) -> float:
    r"""Bound the expected loss minus the least possible one (Theorem 3, second form).

    This is twice :func:`generalization_gap_bound` plus :math:`D(\lambda)`, under the same
    assumptions. Its confidence term therefore has the factor 6, where the paper prints 3.

    Parameters
    ----------
    n_samples : int
        The number of training rows.
    chaos : float
        :math:`\hat U_n`, the chaos complexity of the candidate kernels on the training rows.
    kappa : float
        The supremum of :math:`\sqrt{K(x, x)}` over all inputs and candidate kernels.
    regularization : float
        :math:`\lambda`. See :func:`regularization_from_C`.
    regularization_error : float
        :math:`D(\lambda)`, or an upper bound on it. It depends on the true distribution.
    loss : str, default="hinge"
        The loss, as in :func:`loss_constants`.
    loss_power : float, default=1.5
        The exponent of ``"power_hinge"``. Unused by the other losses.
    delta : float, default=0.05
        The probability that the bound fails, in (0, 1).

    Returns
    -------
    float
        The bound on the excess risk.

    Examples
    --------
    >>> round(excess_risk_bound(10_000, 0.5, 1.0, 0.25, regularization_error=0.1), 3)
    0.806
    """
    gap = generalization_gap_bound(
        n_samples, chaos, kappa, regularization, loss=loss, loss_power=loss_power, delta=delta
    )
    return 2 * gap + check_at_least(regularization_error, "regularization_error")


def margin_bound(
    margins: ArrayLike,
    chaos: float,
    kappa: float,
    regularization: float,
    *,
    delta: float = 0.05,
    margin: float = 1.0,
) -> float:
    r"""Bound the error rate by the training margins and the chaos complexity (Corollary 4).

    .. math::

        \frac1n \sum_i \min(1, (1 - z_i / \gamma)_+)
        + 4 \frac{\sqrt{2 \hat U_n} + \kappa}{\gamma \sqrt{n \lambda}}
        + 3 \sqrt{\frac{\ln(2 / \delta)}{n}} + \frac{2}{\sqrt n}

    The rows are independent, the kernels, :math:`\lambda` and :math:`\gamma` are fixed beforehand,
    and there is no intercept. At a fixed ``C`` the second term does not fall with :math:`n`, and
    at ``C >= 1 / 32`` with :math:`\kappa = \gamma = 1` it is at least 1.

    Parameters
    ----------
    margins : array-like of shape (n_samples,)
        ``y * f(x)`` on the training rows, with ``y`` in {-1, +1}.
    chaos : float
        :math:`\hat U_n`, the chaos complexity of the candidate kernels on the training rows.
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
    >>> round(margin_bound(np.ones(10_000), chaos=0.5, kappa=1.0, regularization=0.25), 3)
    0.238
    """
    values, margin = check_margins(margins), check_positive(margin, "margin")
    ramp = 1 - float(np.clip(values, 0, margin).mean()) / margin
    gap = _uniform_deviation(len(values), chaos, kappa, regularization, 1.0, 1 / margin, delta)
    return ramp + gap


def trace_chaos_bound(diagonal: ArrayLike) -> float:
    r"""Bound the chaos complexity of one positive semi-definite kernel by its trace.

    .. math:: \hat U_n \le 2 \operatorname{tr} K / n

    Parameters
    ----------
    diagonal : array-like of shape (n_samples,)
        The diagonal of the Gram matrix.

    Returns
    -------
    float
        An upper bound on the chaos complexity.

    Examples
    --------
    >>> trace_chaos_bound([1.0, 2.0, 3.0])
    4.0
    """
    return 2 * float(check_diagonal(diagonal).mean())


def single_kernel_margin_bound(
    margins: ArrayLike,
    diagonal: ArrayLike,
    kappa: float,
    regularization: float,
    *,
    delta: float = 0.05,
    margin: float = 1.0,
) -> float:
    r"""Bound the error rate with one kernel, by the trace of its Gram matrix.

    This is :func:`margin_bound`, under the same assumptions, with :func:`trace_chaos_bound` for
    the chaos. That term becomes :math:`8 \sqrt{\operatorname{tr} K} / (\gamma n \sqrt\lambda)`.

    Parameters
    ----------
    margins : array-like of shape (n_samples,)
        ``y * f(x)`` on the training rows, with ``y`` in {-1, +1}.
    diagonal : array-like of shape (n_samples,)
        The diagonal of the Gram matrix.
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
    >>> round(single_kernel_margin_bound(np.ones(10_000), np.ones(10_000), 1.0, 0.25), 3)
    0.318
    """
    margins, diagonal = check_margins(margins), check_diagonal(diagonal)
    if len(margins) != len(diagonal):
        raise ValueError(
            f"margins has {len(margins)} entries and diagonal has {len(diagonal)}. Compute both "
            "on the same training rows."
        )
    chaos = trace_chaos_bound(diagonal)
    return margin_bound(margins, chaos, kappa, regularization, delta=delta, margin=margin)


def _separable_order(exponent: float) -> float:
    """theta / (2 + 3 theta), with its limit at infinity."""
    if exponent == math.inf:
        return 1 / 3
    return 1 / (3 + 2 / check_positive(exponent, "exponent"))


def _sobolev_order(smoothness: float, n_features: int) -> float:
    """s / (2 (4 s + d))."""
    smoothness = check_positive(smoothness, "smoothness")
    if smoothness > 2:
        raise ValueError(
            f"smoothness is {smoothness}, but Example 2 covers orders up to 2. Pass 2, which a "
            "smoother function also has."
        )
    return smoothness / (2 * (4 * smoothness + check_count(n_features, "n_features")))


def _log_factor(n_samples: int, delta: float) -> float:
    """ln n + ln(2 / delta)."""
    return math.log(2 * check_count(n_samples, "n_samples")) - math.log(check_delta(delta))


def gaussian_excess_risk_bound(
    n_samples: int,
    regularization: float,
    regularization_error: float,
    *,
    constant: float,
    loss: str = "hinge",
    loss_power: float = 1.5,
    delta: float = 0.05,
) -> float:
    r"""Bound the excess risk of learning a Gaussian or a mixture of Gaussians (bound (14)).

    .. math::

        c \Big( L \sqrt{\frac{\ln n}{n \lambda}} + M \sqrt{\frac{\ln(2 / \delta)}{n}} \Big)
        + D(\lambda)

    :math:`M` and :math:`L` come from :func:`loss_constants` at :math:`\kappa = 1`. The assumptions
    are those of :func:`generalization_gap_bound`.

    Parameters
    ----------
    n_samples : int
        The number of training rows, at least 2.
    regularization : float
        :math:`\lambda`. See :func:`regularization_from_C`.
    regularization_error : float
        :math:`D(\lambda)`, or an upper bound on it. It depends on the true distribution.
    constant : float
        :math:`c`, which the paper leaves unnamed. The result is a bound only if it is large enough.
    loss : str, default="hinge"
        The loss, as in :func:`loss_constants`.
    loss_power : float, default=1.5
        The exponent of ``"power_hinge"``. Unused by the other losses.
    delta : float, default=0.05
        The probability that the bound fails, in (0, 1).

    Returns
    -------
    float
        The bound on the excess risk.

    Examples
    --------
    >>> round(gaussian_excess_risk_bound(10_000, 0.25, 0.1, constant=1.0), 3)
    0.218
    """
    n = check_count(n_samples, "n_samples", 2)
    maximum, lipschitz = loss_constants(1.0, regularization, loss=loss, loss_power=loss_power)
    complexity = lipschitz * ball_radius(regularization) * math.sqrt(math.log(n) / n)
    gap = check_positive(constant, "constant") * (complexity + maximum * confidence_term(n, delta))
    return gap + check_at_least(regularization_error, "regularization_error")


def separable_regularization(n_samples: int, exponent: float) -> float:
    r"""Compute Example 1's schedule, :math:`\lambda = n^{-(2 + \theta) / (2 + 3 \theta)}`.

    It is for the hinge loss, Gaussian kernels or their mixtures, and separable classes.

    Parameters
    ----------
    n_samples : int
        The number of training rows.
    exponent : float
        :math:`\theta`, the separation exponent of Definition 8; ``inf`` for strict separation.

    Returns
    -------
    float
        :math:`\lambda`.

    Examples
    --------
    >>> round(separable_regularization(10_000, exponent=2.0), 6)
    0.01
    """
    return check_count(n_samples, "n_samples") ** (2 * _separable_order(exponent) - 1)


def separable_rate(
    n_samples: int, exponent: float, *, constant: float, delta: float = 0.05
) -> float:
    r"""Compute Example 1's rate for the error in excess of the Bayes rule's.

    .. math:: c \sqrt{\ln n + \ln(2 / \delta)} \; n^{-\theta / (2 + 3 \theta)}

    It assumes the setting and the schedule of :func:`separable_regularization`.

    Parameters
    ----------
    n_samples : int
        The number of training rows.
    exponent : float
        :math:`\theta`, the separation exponent of Definition 8; ``inf`` for strict separation.
    constant : float
        :math:`c`, hidden in the paper's :math:`O(\cdot)`. It depends on the distribution.
    delta : float, default=0.05
        The probability that the bound fails, in (0, 1).

    Returns
    -------
    float
        The rate at ``n_samples``.

    Examples
    --------
    >>> round(separable_rate(10_000, exponent=2.0, constant=1.0), 3)
    0.359
    """
    factor = check_positive(constant, "constant") * math.sqrt(_log_factor(n_samples, delta))
    return factor * n_samples ** -_separable_order(exponent)


def ying_zhou_rate(n_samples: int, exponent: float, *, constant: float) -> float:
    r"""Compute the slower rate that :func:`ying_zhou_bound` gives in the setting of Example 1.

    .. math:: c \sqrt{\ln n} \; n^{-\theta / (2 (2 + 3 \theta))}

    Ying and Campbell print it without the first 2 in the exponent.

    Parameters
    ----------
    n_samples : int
        The number of training rows, at least 2.
    exponent : float
        :math:`\theta`, the separation exponent of Definition 8; ``inf`` for strict separation.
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
    n = check_count(n_samples, "n_samples", 2)
    factor = check_positive(constant, "constant") * math.sqrt(math.log(n))
    return factor * n ** (-_separable_order(exponent) / 2)


def sobolev_regularization(n_samples: int, smoothness: float, n_features: int) -> float:
    r"""Compute Example 2's schedule, :math:`\lambda = n^{-(2 s + d) / (2 (4 s + d))}`.

    It is for the squared error, Gaussian kernels or their mixtures, inputs uniform on a domain
    with a Lipschitz boundary, and a regression function in the Sobolev space :math:`H^s`.

    Parameters
    ----------
    n_samples : int
        The number of training rows.
    smoothness : float
        :math:`s`, the Sobolev order of the regression function, in (0, 2].
    n_features : int
        :math:`d`, the dimension of the inputs.

    Returns
    -------
    float
        :math:`\lambda`.

    Examples
    --------
    >>> round(sobolev_regularization(256, smoothness=1.0, n_features=4), 6)
    0.125
    """
    order = _sobolev_order(smoothness, n_features)
    return check_count(n_samples, "n_samples") ** (2 * order - 0.5)


def sobolev_rate(
    n_samples: int, smoothness: float, n_features: int, *, constant: float, delta: float = 0.05
) -> float:
    r"""Compute Example 2's rate for the fitted classifier's error in excess of the Bayes rule's.

    .. math:: c \, (\ln n + \ln(2 / \delta))^{1/4} \; n^{-s / (2 (4 s + d))}

    It assumes the setting and the schedule of :func:`sobolev_regularization`.

    Parameters
    ----------
    n_samples : int
        The number of training rows.
    smoothness : float
        :math:`s`, the Sobolev order of the regression function, in (0, 2].
    n_features : int
        :math:`d`, the dimension of the inputs.
    constant : float
        :math:`c`, hidden in the paper's :math:`O(\cdot)`. It depends on the distribution.
    delta : float, default=0.05
        The probability that the bound fails, in (0, 1).

    Returns
    -------
    float
        The rate at ``n_samples``.

    Examples
    --------
    >>> round(sobolev_rate(65_536, smoothness=1.0, n_features=4, constant=1.0), 3)
    0.98
    """
    factor = check_positive(constant, "constant") * _log_factor(n_samples, delta) ** 0.25
    return factor * n_samples ** -_sobolev_order(smoothness, n_features)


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


def rademacher_bound(diagonal: ArrayLike, max_norm: float) -> float:
    r"""Bound the Rademacher average of a ball on a given sample.

    .. math::

        \frac1n E \sup_{\|f\| \le r} \Big| \sum_i \varepsilon_i f(x_i) \Big|
        \le \frac{r}{n} \sqrt{\operatorname{tr} K}

    The kernel must be positive semi-definite.

    Parameters
    ----------
    diagonal : array-like of shape (n_samples,)
        The diagonal of the Gram matrix.
    max_norm : float
        :math:`r`, the radius of the ball.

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
    return check_at_least(max_norm, "max_norm") * math.sqrt(values.sum()) / len(values)


def expected_rademacher_bound(n_samples: int, kappa: float, max_norm: float) -> float:
    r"""Bound the Rademacher average of a ball, in expectation over the sample.

    The bound is :math:`r \kappa / \sqrt n`, for independent rows. It does not depend on the
    dimension of the kernel's space.

    Parameters
    ----------
    n_samples : int
        The number of rows.
    kappa : float
        Any number with :math:`E K(X, X) \le \kappa^2`, such as :math:`\sup_x \sqrt{K(x, x)}`.
    max_norm : float
        :math:`r`, the radius of the ball.

    Returns
    -------
    float
        An upper bound on the expected Rademacher average.

    Examples
    --------
    >>> expected_rademacher_bound(100, kappa=2.0, max_norm=3.0)
    0.6
    """
    reach = check_at_least(max_norm, "max_norm") * check_at_least(kappa, "kappa")
    return reach / math.sqrt(check_count(n_samples, "n_samples"))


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
    r"""Bound the error rate of any function in a ball by its mean surrogate loss.

    .. math:: A_n + c L r \kappa / \sqrt n + c \sqrt{\ln(1 / \delta) / n}

    The rows are independent, the kernel and the radius are fixed beforehand, and the loss at
    margin :math:`z` is :math:`L`-Lipschitz and at least :math:`\min(1, (1 - z)_+)`.

    Parameters
    ----------
    mean_loss : float
        :math:`A_n`, the mean loss on the training rows.
    n_samples : int
        The number of training rows.
    kappa : float
        :math:`\sup_x \sqrt{K(x, x)}`.
    max_norm : float
        :math:`r`, the radius of the ball.
    constant : float
        :math:`c`, which the notes leave unnamed. The result is a bound only if it is large enough.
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
    confidence = math.sqrt(-math.log(check_delta(delta)) / n_samples)
    gap = check_positive(lipschitz, "lipschitz") * complexity + confidence
    return check_at_least(mean_loss, "mean_loss") + check_positive(constant, "constant") * gap
