"""Stored, on-demand and low-rank Grams behind one interface."""

from .gram import Gram
from .landmarks import FeatureSource
from .sources import KernelSource, StoredSource

__all__ = ["FeatureSource", "Gram", "KernelSource", "StoredSource"]
