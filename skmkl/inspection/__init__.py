"""Tests of a model's views, and plots of fitted models. matplotlib is imported only to draw."""

from ._bound import BoundDisplay
from ._kernel_weights import KernelWeightsDisplay
from ._significance import view_significance
from ._significance_report import ViewSignificance
from ._width_path import WidthPathDisplay

__all__ = [
    "BoundDisplay",
    "KernelWeightsDisplay",
    "ViewSignificance",
    "WidthPathDisplay",
    "view_significance",
]
