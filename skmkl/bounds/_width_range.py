"""Limits on the chaos complexity of a continuous range of Gaussian widths."""

import math

from ._checks import check_at_least, check_positive


def gaussian_range_chaos_bound(gamma_min: float, gamma_max: float) -> float:
    r"""Bound the chaos complexity of all Gaussians with a width in a range.

    .. math:: \hat U_n \le \sqrt{1/2 + \sqrt{W} / 4}, \qquad W = \ln(\gamma_{max} / \gamma_{min})

    It holds on every sample, for the unscaled kernels :math:`\exp(-\gamma \|x - x'\|^2)` and for
    their mixtures. See :ref:`proofs`.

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
    low, high = check_positive(gamma_min, "gamma_min"), check_positive(gamma_max, "gamma_max")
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
    step = check_at_least(step, "step")
    return step * math.sqrt(step / 768)
