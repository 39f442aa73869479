"""Kernels whose sums over all the training rows take time linear in the rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._persistence import WithoutCaches, stored
from .._utils.arrays import Array

Sum = Callable[[Any], Array]
"""Functions of prepared rows, with shape (n_functions, n_members, n_rows).

Given None, they are evaluated on the training rows.
"""


class ExactSums(ABC):
    """Some `members` of a kernel, on its training rows.

    The functions sum_i coef[k, i] K_m(x_i, .) depend on the rows only through some statistics.
    Those of several sets of rows add up.
    """

    @property
    def members(self) -> Array:
        return np.arange(1)

    @abstractmethod
    def statistics(self, coef: Array, rows: Any = None) -> Array:
        """Shape (n_functions, n_statistics), of the training rows or of other prepared ones."""

    @abstractmethod
    def function(self, statistics: Array) -> Sum:
        """The functions that have these statistics."""

    @abstractmethod
    def compact(self) -> "ExactSums":
        """The same sums for given rows only, in a size that the training rows do not affect."""

    def summary(self, coef: Array) -> "Summary":
        """The functions that have these coefficients on the training rows."""
        return Summary(self, self.statistics(coef))


@stored("sums_summary")
@dataclass(frozen=True, eq=False)
class Summary(WithoutCaches):
    """Some functions, given by their statistics."""

    sums: ExactSums
    statistics: Array

    @cached_property
    def function(self) -> Sum:
        return self.sums.function(self.statistics)

    def take(self, functions: Array) -> "Summary":
        return Summary(self.sums, self.statistics[functions])

    def weighted(self, weights: Array, rows: Any) -> Array:
        """Shape (rows, functions). Each function has a weight for each member of the kernel."""
        return np.einsum("pm,pmi->ip", weights[:, self.sums.members], self.function(rows))


@stored("feature_sums")
@dataclass(frozen=True, eq=False)
class FeatureSums(ExactSums):
    """A kernel that is the dot product of its features. The statistics are slopes."""

    kernel: Any
    training: Any

    def _features(self, rows: Any) -> Any:
        return self.training if rows is None else self.kernel.features(rows)

    def statistics(self, coef: Array, rows: Any = None) -> Array:
        return (self._features(rows).T @ coef.T).T

    def function(self, statistics: Array) -> Sum:
        slopes = np.ascontiguousarray(statistics.T)
        return lambda rows: (self._features(rows) @ slopes).T[:, None]

    def compact(self) -> "FeatureSums":
        return replace(self, training=None)
