"""Stored, on-demand and low-rank Grams behind one interface."""

from .gram import Gram
from .low_rank import FeatureSource
from .on_demand import KernelSource
from .stored import StoredSource

__all__ = ["FeatureSource", "Gram", "KernelSource", "StoredSource"]
