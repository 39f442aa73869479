"""The columns that a test of association reads, coded once for all the views."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._data.tables import take_columns
from .._utils.arrays import Array
from ..kernels._distances import dense
from ..kernels._table.coding import CodedRows, TableCoding
from ..kernels._table.metric import DistancesTo, Metric
from ..kernels._table.scales import FOR_CLASSES


class CodedTable:
    """The features that the "table" kernel makes of some columns, without the labels."""

    def __init__(self, X: Any, columns: Sequence[int]) -> None:
        self.columns = np.unique(columns)
        self.table = dense(take_columns(X, tuple(self.columns.tolist())))
        self.coding = TableCoding(self.table, np.ones(X.shape[0]), FOR_CLASSES)
        self.features = self.coding(self.table).dense

    def kernels(self, columns: Sequence[int], rows: Array) -> list[Array]:
        """A linear and a Laplacian kernel on some columns. There are none if those are constant.

        The linear one is right once it is centred.
        """
        own = np.flatnonzero(np.isin(self.columns[self.coding.owners], columns))
        values = self.features[np.ix_(rows, own)]
        if (values == values[0]).all():
            return []
        metric = Metric(self.coding.is_level[own], np.ones(len(own) + 1), len(own))
        points = metric.points(CodedRows(values))
        distances = np.empty((2, len(rows), len(rows)))
        DistancesTo(points, metric, np.float64).write(points, distances)
        manhattan, squared = distances
        squared *= -0.5
        manhattan *= -1 / manhattan.mean()
        return [squared, np.exp(manhattan, out=manhattan)]

    def design(self) -> tuple[Array, Array]:
        """The numbers, in their own units where they have any; and an indicator for each level.

        A gap in a number is the median, and has an indicator.
        """
        features = [feature for each in self.coding.columns.values() for feature in each.features]
        numbers, indicators = [], []
        for feature, owner, coded in zip(
            features, self.coding.owners, self.features.T, strict=True
        ):
            if feature.scale is None:
                indicators += [coded == level for level in np.unique(coded)]
            elif feature.aspect == "value" and self.coding.columns[owner].kind != "level":
                values = self.coding.raw_values(self.table, np.array([owner]))[:, 0]
                numbers.append(np.where(np.isfinite(values), values, feature.scale.median))
            else:
                numbers.append(coded)
        shape = -1, len(self.features)
        return np.array(numbers, float).reshape(shape).T, np.array(indicators, float).reshape(
            shape
        ).T
