"""The results of Ying and Campbell, "Generalization Bounds for Learning the Kernel" (2009).

They concern the paper's scheme (1), which minimises ``mean(loss(y * f(x))) + lambda * |f|_K^2``
over f and over a set of kernels fixed beforehand, with no intercept and independent rows. The main
bounds come first, then the rates for learning a Gaussian, and last the terms that they share. The
chaos complexity, which most of them take as an argument, is in `_complexity.py`.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from .._solvers.losses import CLASSIFICATION_LOSSES
from .._utils.arrays import Array
from .._utils.parameters import (
    check_count,
    check_finite_array,
    check_non_negative,
    check_number,
    check_option,
    check_positive,
    check_probability,
)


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
    return 1 / (2 * check_count("n_samples", n_samples) * check_positive("C", C) * loss_at_zero)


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
    largest_margin = check_non_negative("kappa", kappa) * ball_radius(regularization)
    loss_class = CLASSIFICATION_LOSSES[loss]
    power = check_number("loss_power", loss_power, "[1, inf)") if loss_class.has_power else 1.0
    return loss_class.constants(largest_margin, power)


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
    complexity = complexity_term(n_samples, chaos, kappa, lipschitz * ball_radius(regularization))
    return complexity + 3 * maximum * confidence_term(n_samples, delta)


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
    return 2 * gap + check_non_negative("regularization_error", regularization_error)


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
    values, margin = check_margins(margins), check_positive("margin", margin)
    ramp = 1 - float(np.clip(values, 0, margin).mean()) / margin
    complexity = complexity_term(len(values), chaos, kappa, ball_radius(regularization) / margin)
    return ramp + complexity + 3 * confidence_term(len(values), delta)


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
    n = check_number("n_samples", n_samples, "[2, inf)", integer=True)
    maximum, lipschitz = loss_constants(1.0, regularization, loss=loss, loss_power=loss_power)
    complexity = lipschitz * ball_radius(regularization) * math.sqrt(math.log(n) / n)
    gap = check_positive("constant", constant) * (complexity + maximum * confidence_term(n, delta))
    return gap + check_non_negative("regularization_error", regularization_error)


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
    return check_count("n_samples", n_samples) ** (2 * separable_order(exponent) - 1)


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
    factor = check_positive("constant", constant) * math.sqrt(_log_factor(n_samples, delta))
    return factor * n_samples ** -separable_order(exponent)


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
    return check_count("n_samples", n_samples) ** (2 * order - 0.5)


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
    factor = check_positive("constant", constant) * _log_factor(n_samples, delta) ** 0.25
    return factor * n_samples ** -_sobolev_order(smoothness, n_features)


def complexity_term(n_samples: int, chaos: float, kappa: float, radius: float) -> float:
    """Return the terms of Lemma 9 that do not depend on delta.

    `radius` is that of the ball of functions, times the Lipschitz constant of the loss.
    """
    size = math.sqrt(2 * check_non_negative("chaos", chaos)) + check_non_negative("kappa", kappa)
    return (4 * radius * size + 2) / math.sqrt(check_count("n_samples", n_samples))


def ball_radius(regularization: float) -> float:
    """Return the radius of the ball (7), which holds every solution of scheme (1)."""
    return 1 / math.sqrt(check_positive("regularization", regularization))


def confidence_term(n_samples: int, delta: float) -> float:
    """Return sqrt(ln(2 / delta) / n)."""
    log_term = math.log(2) - math.log(check_probability("delta", delta))
    return math.sqrt(log_term / check_count("n_samples", n_samples))


def separable_order(exponent: float) -> float:
    """Return theta / (2 + 3 theta) for the separation exponent theta, which may be infinite."""
    return 1 / (3 + 2 / check_number("exponent", exponent, "(0, inf]"))


def _sobolev_order(smoothness: float, n_features: int) -> float:
    """Return s / (2 (4 s + d))."""
    smoothness = check_positive("smoothness", smoothness)
    if smoothness > 2:
        raise ValueError(
            f"smoothness is {smoothness}, but Example 2 covers orders up to 2. Pass 2, which a "
            "smoother function also has."
        )
    return smoothness / (2 * (4 * smoothness + check_count("n_features", n_features)))


def _log_factor(n_samples: int, delta: float) -> float:
    """Return ln n + ln(2 / delta)."""
    return math.log(2 * check_count("n_samples", n_samples) / check_probability("delta", delta))


def check_margins(margins: ArrayLike) -> Array:
    """Return the training margins as a vector of floats, or refuse them."""
    remedy = "Pass a 1-D array with y * f(x) for each training row, where y is -1 or +1."
    return check_finite_array("margins", margins, 1, remedy)


def check_diagonal(diagonal: ArrayLike) -> Array:
    """Return the diagonal of a Gram matrix as a vector of floats, or refuse it."""
    remedy = "Pass a 1-D array with K(x, x) for each training row, such as np.diag(gram)."
    array = check_finite_array("diagonal", diagonal, 1, remedy)
    if array.min() < 0:
        raise ValueError(
            "diagonal has a negative entry, so the kernel is not positive semi-definite and the "
            "bound does not apply. Use a positive semi-definite kernel."
        )
    return array
