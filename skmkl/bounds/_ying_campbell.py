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
    r"""Convert an SVM's ``C`` to the :math:`\lambda = 1 / (2 n C)` that the bounds take.

    Ying and Campbell minimise the mean loss of :math:`n` rows plus :math:`\lambda \|f\|^2`. Their
    loss must be 1 at margin 0. So the logistic loss is taken in base 2, and for that loss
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
    r"""Compute a loss's maximum and Lipschitz constant over the margins that a fit can have.

    These are equations (8) and (9) of Ying and Campbell, and their bounds depend on the loss only
    through them. Margins lie within :math:`t = \kappa / \sqrt\lambda` of 0. A loss of power
    :math:`k` has the maximum :math:`M = (1 + t)^k` and the Lipschitz constant
    :math:`L = k (1 + t)^{k - 1}`. The logistic loss, in base 2, has :math:`M = \log_2(1 + e^t)` and
    :math:`L = 1 / ((1 + e^{-t}) \ln 2)`.

    Parameters
    ----------
    kappa : float
        The supremum of :math:`\sqrt{K(x, x)}` over all inputs and candidate kernels.
    regularization : float
        :math:`\lambda`, the weight of :math:`\|f\|^2` against the mean loss. See
        :func:`regularization_from_C`.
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
    r"""Bound the expected loss minus the training loss, for a kernel that is learned.

    .. math::

        4 L \frac{\sqrt{2 \hat U_n} + \kappa}{\sqrt{n \lambda}}
        + 3 M \sqrt{\frac{\ln(2 / \delta)}{n}} + \frac{2}{\sqrt n}

    This is the first form of Ying and Campbell's Theorem 3. The loss's maximum :math:`M` and
    Lipschitz constant :math:`L` come from :func:`loss_constants`. The :math:`n` rows are
    independent, the candidate kernels and :math:`\lambda` are fixed beforehand, and there is no
    intercept.

    Parameters
    ----------
    n_samples : int
        The number of training rows.
    chaos : float
        :math:`\hat U_n`, the chaos complexity of the candidate kernels on the training rows.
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
    r"""Bound the excess risk: the expected loss minus the least that any function could have.

    This is the second form of Ying and Campbell's Theorem 3: twice :func:`generalization_gap_bound`
    plus the regularization error :math:`D(\lambda)`, under the same assumptions. Its confidence
    term therefore has the factor 6, where the paper prints 3.

    Parameters
    ----------
    n_samples : int
        The number of training rows.
    chaos : float
        :math:`\hat U_n`, the chaos complexity of the candidate kernels on the training rows.
    kappa : float
        The supremum of :math:`\sqrt{K(x, x)}` over all inputs and candidate kernels.
    regularization : float
        :math:`\lambda`, the weight of :math:`\|f\|^2` against the mean loss. See
        :func:`regularization_from_C`.
    regularization_error : float
        :math:`D(\lambda)`, or an upper bound on it: the infimum, over the candidate functions, of
        the excess risk plus :math:`\lambda \|f\|^2`. It depends on the true distribution.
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
    r"""Bound the error rate by the training margins and the chaos complexity.

    .. math::

        \frac1n \sum_i \min(1, (1 - z_i / \gamma)_+)
        + 4 \frac{\sqrt{2 \hat U_n} + \kappa}{\gamma \sqrt{n \lambda}}
        + 3 \sqrt{\frac{\ln(2 / \delta)}{n}} + \frac{2}{\sqrt n}

    This is Corollary 4 of Ying and Campbell, for the margins :math:`z_i` of :math:`n` independent
    rows. The kernels, :math:`\lambda` and :math:`\gamma` are fixed beforehand, and there is no
    intercept. At a fixed ``C`` the second term does not fall with :math:`n`, and at ``C >= 1 / 32``
    with :math:`\kappa = \gamma = 1` it is at least 1.

    Parameters
    ----------
    margins : array-like of shape (n_samples,)
        ``y * f(x)`` on the training rows, with ``y`` in {-1, +1}.
    chaos : float
        :math:`\hat U_n`, the chaos complexity of the candidate kernels on the training rows.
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

    :math:`\hat U_n` is the complexity, and :math:`K` is the Gram matrix of the :math:`n` rows.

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
    r"""Bound the excess risk of learning a Gaussian or a mixture of Gaussians.

    .. math::

        c \Big( L \sqrt{\frac{\ln n}{n \lambda}} + M \sqrt{\frac{\ln(2 / \delta)}{n}} \Big)
        + D(\lambda)

    This is bound (14) of Ying and Campbell. The excess risk is the expected loss minus the least
    possible one. The loss's maximum :math:`M` and Lipschitz constant :math:`L` come from
    :func:`loss_constants` at ``kappa=1``. The assumptions are those of
    :func:`generalization_gap_bound`, for :math:`n` rows.

    Parameters
    ----------
    n_samples : int
        The number of training rows, at least 2.
    regularization : float
        :math:`\lambda`, the weight of :math:`\|f\|^2` against the mean loss. See
        :func:`regularization_from_C`.
    regularization_error : float
        :math:`D(\lambda)`, or an upper bound on it: the infimum, over the candidate functions, of
        the excess risk plus :math:`\lambda \|f\|^2`. It depends on the true distribution.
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
    r"""Compute the regularization under which :func:`separable_rate` holds.

    For :math:`n` rows, the weight of :math:`\|f\|^2` against the mean loss is
    :math:`\lambda = n^{-(2 + \theta) / (2 + 3 \theta)}`. This is Example 1 of Ying and Campbell. It
    is for the hinge loss, Gaussian kernels or their mixtures, and separable classes.

    Parameters
    ----------
    n_samples : int
        The number of training rows.
    exponent : float
        :math:`\theta`, the separation exponent of the paper's Definition 8. The larger it is, the
        fewer rows lie near the boundary between the classes; ``inf`` is strict separation.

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
    r"""Compute the rate at which the error converges to the Bayes error, for separable classes.

    .. math:: c \sqrt{\ln n + \ln(2 / \delta)} \; n^{-\theta / (2 + 3 \theta)}

    This is Example 1 of Ying and Campbell, for :math:`n` rows. It assumes the setting and the
    regularization of :func:`separable_regularization`.

    Parameters
    ----------
    n_samples : int
        The number of training rows.
    exponent : float
        :math:`\theta`, the separation exponent of the paper's Definition 8. The larger it is, the
        fewer rows lie near the boundary between the classes; ``inf`` is strict separation.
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
    r"""Compute the regularization under which :func:`sobolev_rate` holds.

    For :math:`n` rows, the weight of :math:`\|f\|^2` against the mean loss is
    :math:`\lambda = n^{-(2 s + d) / (2 (4 s + d))}`. This is Example 2 of Ying and Campbell. It is
    for the squared error, Gaussian kernels or their mixtures, inputs uniform on a domain with a
    Lipschitz boundary, and a regression function in the Sobolev space :math:`H^s`.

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
    r"""Compute the rate at which the error converges to the Bayes error, for a smooth problem.

    .. math:: c \, (\ln n + \ln(2 / \delta))^{1/4} \; n^{-s / (2 (4 s + d))}

    This is Example 2 of Ying and Campbell, for :math:`n` rows. It assumes the setting and the
    regularization of :func:`sobolev_regularization`.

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
    """Return the term of Ying and Campbell's bounds that measures the size of the function class.

    It is (4 radius (sqrt(2 chaos) + kappa) + 2) / sqrt(n_samples), from their Lemma 9. `chaos` is
    the kernels' chaos complexity, and K(x, x) <= kappa^2. `radius` is the largest norm that a
    function can have, times the Lipschitz constant of the loss.
    """
    size = math.sqrt(2 * check_non_negative("chaos", chaos)) + check_non_negative("kappa", kappa)
    return (4 * radius * size + 2) / math.sqrt(check_count("n_samples", n_samples))


def ball_radius(regularization: float) -> float:
    """Return 1 / sqrt(lambda), the largest norm that a function fitted with this lambda can have.

    The fit minimises the mean loss plus lambda |f|^2. That sum is 1 for f = 0, so a solution has
    lambda |f|^2 <= 1.
    """
    return 1 / math.sqrt(check_positive("regularization", regularization))


def confidence_term(n_samples: int, delta: float) -> float:
    """Return sqrt(ln(2 / delta) / n), the factor through which a bound depends on delta."""
    log_term = math.log(2) - math.log(check_probability("delta", delta))
    return math.sqrt(log_term / check_count("n_samples", n_samples))


def separable_order(exponent: float) -> float:
    """Return the r for which the excess error falls as n^-r, if the classes are separable.

    It is theta / (2 + 3 theta) for the `exponent` theta of `separable_rate`, in a form that allows
    theta to be infinite.
    """
    return 1 / (3 + 2 / check_number("exponent", exponent, "(0, inf]"))


def _sobolev_order(smoothness: float, n_features: int) -> float:
    """Return the r for which the excess error falls as n^-r in `sobolev_rate`.

    It is s / (2 (4 s + d)), where s is the true function's `smoothness` and d is `n_features`.
    """
    smoothness = check_positive("smoothness", smoothness)
    if smoothness > 2:
        raise ValueError(
            f"smoothness is {smoothness}, but Example 2 covers orders up to 2. Pass 2, which a "
            "smoother function also has."
        )
    return smoothness / (2 * (4 * smoothness + check_count("n_features", n_features)))


def _log_factor(n_samples: int, delta: float) -> float:
    """Return ln(n_samples) + ln(2 / delta), for `separable_rate` and `sobolev_rate`."""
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
