"""Kernel ridge regression, for the modules that still import it from here."""

from .._utils.ridge import RIDGES, Ridge

__all__ = ["RIDGES", "Ridge"]
