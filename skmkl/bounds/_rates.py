"""Ying and Campbell's rates for learning a Gaussian, and the schedules of lambda behind them."""

import math

from ._checks import check_at_least, check_count, check_delta, check_positive
from ._ying_campbell import ball_radius, confidence_term, loss_constants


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
