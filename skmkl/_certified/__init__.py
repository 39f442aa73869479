"""Wrappers that set rows aside, fit any model on the rest, and bound that model."""

from .classifier import CertifiedClassifier
from .regressor import CertifiedRegressor

__all__ = ["CertifiedClassifier", "CertifiedRegressor"]
