"""The base of the kernels that stand beside a table bank, in the same view."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._utils.arrays import Array
from .._base import Kernel
from .._exact_sums import ExactSums, FeatureSums


class Companion(Kernel):
    """It is given the view's table, and reads its `columns` of that. Its sums are exact.

    Unless a subclass says otherwise, its prepared rows are its features.
    """

    positive_definite = True
    uncovered: tuple[str, ...] = ("the coding of a table's columns",)
    _takes_open_table = True
    columns: Array
    may_be_absent = False  # whether a wholly missing row lacks the view, and sits at the origin

    def features(self, A: Any) -> Any:
        return A

    def diagonal(self, A: Any, members: Array) -> Array:
        return np.asarray((A * A).sum(axis=1))[None]

    def _exact_sums(self, A: Any) -> ExactSums:
        return FeatureSums(self, A)

    def _functions(self, A: Any, weights: Array, coef: Array) -> Callable[[Any], Array]:
        sums = self._exact_sums(A)
        function = sums.compact().function(sums.statistics(weights[0] * coef))
        return lambda B: function(B)[:, 0]

    def mixed(self, A: Any, donors: Any, is_moved: Array) -> Any:
        """The rows, with the donors' values in the `columns` of this mask."""
        raise NotImplementedError

    def by_column(self, A: Any, statistics: Array) -> Array:
        """Each column's part of the functions of these statistics: (columns, functions, rows)."""
        raise NotImplementedError
