"""Plots of fitted estimators. They need matplotlib, which is imported only to draw."""

from ._bound import BoundDisplay
from ._kernel_weights import KernelWeightsDisplay
from ._width_path import WidthPathDisplay

__all__ = ["BoundDisplay", "KernelWeightsDisplay", "WidthPathDisplay"]
