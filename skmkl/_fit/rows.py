"""The training rows, read and checked."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._data.distributed import row_chunks
from .._data.fingerprints import RowSketch
from .._data.schema import ListSchema, Schema, StackSchema, TableSchema
from .._data.stacks import as_stack, check_shape
from .._data.tables import (
    as_list,
    as_table,
    column_labels,
    has_labels,
    is_distributed,
    is_frame,
    is_list_like,
    take_rows,
)
from .._utils.arrays import Array
from . import entries
from .params import Params


@dataclass(frozen=True, eq=False)
class Rows:
    """X as the kernels read it, with targets (positions, for classes) and weights."""

    X: Any
    y: Array
    weights: Array
    schema: Schema
    groups: Array | None = None  # each row's group, if some rows share one
    taken: Array | None = None  # their positions among the rows as given, if these are only some
    used: Array | None = None  # the rows of a subset. The others stay, with no weight
    has_groups: bool = False  # whether fit was given groups, even one for each row

    def subset(self, positions: Array) -> "Rows":
        """Some of the rows. One that is listed twice counts twice."""
        counts = np.bincount(positions, minlength=len(self.y))
        return replace(self, weights=self.weights * counts, used=positions)

    def take(self, positions: Array, weights: Array) -> "Rows":
        """Some of the rows and no others, with new weights."""
        groups = None if self.groups is None else self.groups[positions]
        X, taken = take_rows(self.X, positions), self.origins(positions)
        return replace(
            self, X=X, y=self.y[positions], weights=weights, groups=groups, taken=taken, used=None
        )

    def origins(self, positions: Array) -> Array:
        """Where some of these rows stand among the rows as given."""
        return positions if self.taken is None else self.taken[positions]

    def without(self, shares: Array) -> "Rows":
        """The rows, each less a share of its weight."""
        return replace(self, weights=self.weights * (1 - shares))

    @cached_property
    def sketch(self) -> RowSketch:
        if self.used is None:
            return RowSketch.of(self.X, self.y)
        return RowSketch.of(take_rows(self.X, self.used), self.y[self.used])


def read_features(params: Params, X: Any, y: Any) -> tuple[Any, Schema]:
    """X in the form that the kernels read, and the schema that later rows must follow."""
    precomputed = entries.is_precomputed(params.kernels)
    labels = column_labels(X) if is_frame(X) else None
    if is_distributed(X):
        if params.gram_kind.is_exact or precomputed:
            raise ValueError(
                "Dask data is only fitted on features, with approximation_rank set. For an "
                "exact fit, pass X.compute()."
            )
        X = row_chunks(X)
        labels = column_labels(X) if has_labels(X) else None
    elif precomputed:
        stack = as_stack(X)
        count = len(stack) if y is None else len(np.atleast_1d(np.asarray(y)))
        check_shape(stack, count, count)
        return stack, StackSchema(count, stack.shape[2], labels)
    elif entries.takes_objects(params.kernels) and is_list_like(X):
        return as_list(X), ListSchema()
    else:
        X = as_table(X)
    return X, TableSchema(X.shape[1], labels)
