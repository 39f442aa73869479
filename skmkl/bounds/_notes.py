"""The bounds of the lecture notes "Kernel Machines", for a ball in one kernel's space."""

import math

from numpy.typing import ArrayLike

from ._checks import check_at_least, check_count, check_delta, check_diagonal, check_positive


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
