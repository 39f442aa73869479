"""Tests of views and columns, and plots of fitted models. matplotlib is imported only to draw."""

from ._association import Association, association_test
from ._bound_display import BoundDisplay
from ._kernel_displays import KernelWeightsDisplay, MetricDisplay, WidthPathDisplay
from ._significance import ViewSignificance, view_significance
from ._stability import Stability, stability
from ._study_displays import SampleMapDisplay, StabilityDisplay
from ._view_displays import ContributionDisplay, ImportanceDisplay, ViewSignificanceDisplay

__all__ = [
    "Association",
    "BoundDisplay",
    "ContributionDisplay",
    "ImportanceDisplay",
    "KernelWeightsDisplay",
    "MetricDisplay",
    "SampleMapDisplay",
    "Stability",
    "StabilityDisplay",
    "ViewSignificance",
    "ViewSignificanceDisplay",
    "WidthPathDisplay",
    "association_test",
    "stability",
    "view_significance",
]
