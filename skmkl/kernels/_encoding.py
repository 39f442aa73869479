"""Tables with categorical columns as numeric matrices."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.preprocessing import OneHotEncoder

from .._utils.arrays import Array
from .._utils.tables import (
    ColumnError,
    as_2d,
    as_floats,
    as_numeric,
    as_objects,
    column_kinds,
    column_labels,
    is_missing,
    missing_values,
    take_columns,
)


class TableEncoder:
    """Keeps the numeric columns, and appends one column for each level of the others."""

    def __init__(self, X: Any) -> None:
        X = as_2d(X)
        is_level = column_kinds(X) == "c"
        self.numeric = tuple(np.flatnonzero(~is_level).tolist())
        self.categorical = tuple(np.flatnonzero(is_level).tolist())
        self.uncovered: tuple[str, ...] = ()
        if self.categorical:
            self.one_hot = OneHotEncoder(handle_unknown="ignore").set_output(transform="default")
            self.one_hot.fit(self._levels(X))
            self.uncovered = ("the levels of categorical columns",)

    def _levels(self, X: Any) -> Array:
        table = take_columns(X, self.categorical)
        if (absent := is_missing(table).any(axis=0)).any():
            labels = column_labels(X)
            raise missing_values([labels[self.categorical[j]] for j in np.flatnonzero(absent)])
        return np.column_stack([as_objects(take_columns(X, j)) for j in self.categorical])

    def transform(self, X: Any) -> Any:
        if not self.categorical:
            return as_numeric(X)
        X = as_2d(X)
        levels = self._levels(X)
        for column, seen, values in zip(
            self.categorical, self.one_hot.categories_, levels.T, strict=True
        ):
            if isinstance(seen[0], str) != isinstance(values[0], str):
                raise ColumnError(
                    [column_labels(X)[column]],
                    f"held levels such as {seen[0]!r} in fit, and now hold {values[0]!r}. "
                    "Give them the dtype that they had in fit.",
                )
        parts = [as_numeric(take_columns(X, self.numeric))] if self.numeric else []
        return as_floats(sparse.hstack([*parts, self.one_hot.transform(levels)], format="csr"))

    def column_variances(self, variances: Array) -> Array:
        """The variances of the encoded columns, summed within each original column."""
        if not self.categorical:
            return variances
        sizes = [1] * len(self.numeric) + [len(seen) for seen in self.one_hot.categories_]
        return np.add.reduceat(variances, np.cumsum(sizes) - sizes)
