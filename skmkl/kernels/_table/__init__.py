"""The bank of kernels for raw tables.

`features` and `coding` turn cells into numbers, `metric` and `loops` measure distances between the
coded rows, and the other modules learn how much each column counts.
"""

from .bank import MetricKernels, TableBank

__all__ = ["MetricKernels", "TableBank"]
