"""What a loss says beyond the solve: its link, its held-out criterion, and its targets' checks.

The defaults here suit a loss of margins, and a loss of residuals.
"""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.special import expit

from .._utils.arrays import Array
from .problem import Problem

# The slope of the step from right to wrong, in the smoothed error.
_SHARPNESS = 8.0
_LARGEST_TARGET = 1e120


def smoothed_errors(margins: Array) -> Array:
    """Each row's error with a soft threshold. It ranks close candidates with less noise."""
    return expit(-_SHARPNESS * margins)


class ClassificationLoss(Problem):
    """A loss whose targets are +1 and -1."""

    gives_log_odds: ClassVar[bool] = False
    has_power: ClassVar[bool] = False  # whether it reads `loss_power`
    at_zero: ClassVar[float] = 1.0  # the loss at a margin of 0

    @staticmethod
    def constants(reach: float, parameter: float) -> tuple[float, float]:
        """The loss's maximum and Lipschitz constant on margins within `reach`."""
        raise NotImplementedError

    @staticmethod
    def class_criterion(multiclass: Any, scores: Array, y: Array) -> Array:
        """What C is chosen by, for each held-out row."""
        return smoothed_errors(multiclass.margins(scores, y))


class Standardised(NamedTuple):
    """Targets without units. A score s of theirs is factor * s + shift for the given ones."""

    targets: Array
    factors: Array
    shifts: Array


class RegressionLoss(Problem):
    """A loss whose targets are numbers. They come with shape (n_rows, n_targets)."""

    score_name: ClassVar[str] = "Prediction"
    takes_several_targets: ClassVar[bool] = False
    needs_non_negative_targets: ClassVar[bool] = False

    @staticmethod
    def inverse_link(scores: Array) -> Array:
        """The predictions."""
        return scores

    @staticmethod
    def criterion(targets: Array, scores: Array) -> Array:
        """What C is chosen by, for each held-out row and target."""
        return (scores - targets) ** 2

    @staticmethod
    def refuse_targets(targets: Array) -> None:
        """Raise an error for targets that the loss cannot take."""

    @staticmethod
    def check_targets(targets: Array, weights: Array, epsilon: float) -> tuple[Warning, ...]:
        """Return warnings of targets that suit the loss badly."""
        return ()

    @staticmethod
    def for_kernels(targets: Array, weights: Array) -> Array:
        """What the kernels that learn from the targets are given."""
        return targets

    @staticmethod
    def score_unit(targets: Array, shares: Array) -> Any:
        """How far the score moves for a unit of each target."""
        return 1.0

    @staticmethod
    def C_units(targets: Array) -> tuple[float, float]:
        """The least and the greatest unit that the best C may have for these targets."""
        return 1.0, 1.0

    @staticmethod
    def standardised(targets: Array, weights: Array) -> Standardised:
        """Targets of about unit spread."""
        low, high = targets.min(axis=0), targets.max(axis=0)
        if max(high.max(), -low.min()) > _LARGEST_TARGET:
            raise ValueError(
                f"y has values beyond {_LARGEST_TARGET:g}, whose squared errors would overflow. "
                "Divide it by a constant."
            )
        centres = low / 2 + high / 2
        units = np.where(low < high, high / 2 - low / 2, 1.0)
        scaled = (targets - centres) / units
        variances = np.average((scaled - weights @ scaled / weights.sum()) ** 2, 0, weights)
        # The spreads are rounded, so that the order of the sums above changes nothing.
        spreads = 2 ** (np.round(4 * np.log2(np.where(variances > 1e-30, variances, 1))) / 8)
        return Standardised(scaled / spreads, units * spreads, centres)
