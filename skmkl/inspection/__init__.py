"""Tests of a model's views, and plots of fitted models. matplotlib is imported only to draw."""

from ._association import association_test
from ._bound_display import BoundDisplay
from ._reports import Association, ViewSignificance
from ._significance import view_significance
from ._significance_display import ViewSignificanceDisplay
from ._view_displays import ContributionDisplay, ImportanceDisplay, KernelWeightsDisplay
from ._width_displays import MetricDisplay, WidthPathDisplay

__all__ = [
    "Association",
    "BoundDisplay",
    "ContributionDisplay",
    "ImportanceDisplay",
    "KernelWeightsDisplay",
    "MetricDisplay",
    "ViewSignificance",
    "ViewSignificanceDisplay",
    "WidthPathDisplay",
    "association_test",
    "view_significance",
]
