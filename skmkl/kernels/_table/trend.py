"""A linear kernel on a table's raw numbers and times, for sums, differences and trends.

The table bank warps each column on its own, which hides the small difference of two large numbers,
and flattens a trend beyond the training rows. Here the columns are whitened together instead.
"""

from typing import Any

import numpy as np
from scipy.linalg import eigh

from ..._data.wild import without_wild_values
from ..._persistence import stored
from ..._utils.arrays import Array, distinct_rows, distribution, quantiles
from .._labels import LabelUse
from .coding import TableCoding
from .companion import Companion

_MAX_COLUMNS = 1000
# Directions of less variance than this, among the standardised columns, are taken for rounding.
_RIDGE = 1e-12
# A whitened value may be this many times the largest in training. That limits a wild cell's pull.
_MAX_STRETCH = 3.0
# A clear trend gets a larger kernel than the others, so that it is not shared out among kernels
# that flatten. The factor is this power of the odds that a linear fit explains, up to a limit.
_EMPHASIS_POWER, _MAX_EMPHASIS = 1.5, 1000.0


def _limits(values: Array, weights: Array) -> tuple[float, float]:
    """One range beyond the central 98% of a column."""
    is_known = np.isfinite(values)
    distinct, masses = distribution(values[is_known], weights[is_known])
    tamed = without_wild_values(distinct, masses)
    low, high = quantiles(tamed, masses, [0.01, 0.99])
    return 2 * low - high, 2 * high - low


@stored("table_trend")
class Trend(Companion):
    """A gap is predicted from the row's other columns. A far value is moved to its `limits_`."""

    limits_: Array

    def __init__(self, coding: TableCoding) -> None:
        self.coding = coding

    @classmethod
    def of(cls, coding: TableCoding, X: Any, y: Any, weights: Array) -> "Trend | None":
        """None unless some columns have three values or more, and enough rows have them all."""
        trend = cls(coding)
        trend.columns = np.array([j for j, own in coding.columns.items() if own.is_continuous], int)
        if not 0 < len(trend.columns) <= _MAX_COLUMNS:
            return None
        values = coding.raw_values(X, trend.columns)
        with np.errstate(over="ignore", invalid="ignore"):
            limits = np.array([_limits(column, weights) for column in values.T]).T
            is_plain = (limits[0] <= values) & (values <= limits[1])
            is_usable = (limits[0] < limits[1]) & (limits[1] - limits[0] < np.inf)
        # The columns with the most gaps are left out, until half of the weight has no gap.
        shares = np.round(weights @ is_plain / weights.sum(), 9)
        for least in np.unique(shares):
            kept = is_usable & (shares >= least)
            complete = is_plain[:, kept].all(axis=1)
            if kept.any() and weights @ complete >= weights.sum() / 2:
                trend.columns, trend.limits_ = trend.columns[kept], limits[:, kept]
                y = None if y is None else y[complete]
                return trend._fit(values[np.ix_(complete, kept)], y, weights[complete])
        return None

    def _fit(self, values: Array, y: Any, weights: Array) -> "Trend":
        shares = weights / weights.sum()
        low, high = self.limits_
        self.centres_ = low + shares @ (values - low)
        deviations = (values - self.centres_) / (high - low)
        self.spreads_ = (high - low) * np.sqrt(shares @ deviations**2 + 1e-12)
        scaled = (values - self.centres_) / self.spreads_
        variances, vectors = eigh(scaled.T * shares @ scaled)
        variances, n_points = np.maximum(variances, 0), len(distinct_rows(values)[0])
        # With more columns than half of the rows, full whitening would make all rows equally alike.
        ridge = max(_RIDGE, variances[-n_points // 2] if len(variances) > n_points / 2 else 0)
        self.precision_ = vectors / (variances + ridge) @ vectors.T
        is_kept = variances > _RIDGE
        self.whitening_ = vectors[:, is_kept] / np.sqrt(variances[is_kept] + ridge)
        self.colouring_ = (vectors[:, is_kept] * np.sqrt(variances[is_kept] + ridge)).T
        features = scaled @ self.whitening_
        self.reach_ = _MAX_STRETCH * np.abs(features).max(axis=0)
        self.uses_labels = y is not None and y.dtype.kind == "f"
        if self.uses_labels and n_points > 2 * len(variances) + 2:
            self.emphasis = _emphasis(features, y.reshape(len(y), -1), shares, n_points)
        return self

    def _label_use(self) -> LabelUse:
        return LabelUse(unpaid=("TableBank",), n_parameters=0) if self.uses_labels else LabelUse()

    def member_labels(self) -> list[str]:
        return ["trend"]

    def prepare(self, X: Any) -> Array:
        values = np.clip(self.coding.raw_values(X, self.columns), *self.limits_)
        scaled = (values - self.centres_) / self.spreads_
        is_gap = np.isnan(scaled)
        rows = np.flatnonzero(is_gap.any(axis=1))
        if len(rows):
            scaled[is_gap] = 0
            patterns = distinct_rows(is_gap[rows])[1]
            order = np.argsort(patterns, kind="stable")
            for own in np.split(rows[order], np.bincount(patterns).cumsum()[:-1]):
                gaps = np.flatnonzero(is_gap[own[0]])
                precision = self.precision_[gaps]
                pulls = precision @ scaled[own].T
                scaled[own[:, None], gaps] = -np.linalg.solve(precision[:, gaps], pulls).T
        return np.clip(scaled @ self.whitening_, -self.reach_, self.reach_)

    def evaluate(self, A: Array, B: Array) -> Array:
        return A @ B.T

    def mixed(self, A: Array, donors: Array, is_moved: Array) -> Array:
        """The rows with some of the donors' columns. The reach limits them, as in `prepare`."""
        scaled = np.where(is_moved, donors @ self.colouring_, A @ self.colouring_)
        return np.clip(scaled @ self.whitening_, -self.reach_, self.reach_)

    def by_column(self, A: Array, statistics: Array) -> Array:
        slopes = statistics @ self.whitening_.T
        return slopes.T[:, :, None] * (A @ self.colouring_).T[:, None]


def _emphasis(features: Array, y: Array, shares: Array, n_points: int) -> float:
    """From the adjusted share of the targets' variance that the whitened columns explain."""
    y = y - shares @ y
    variance = (shares @ y**2).sum()
    if not variance > 0:
        return 1.0
    left = 1 - ((features.T * shares @ y) ** 2).sum() / variance
    left = max(left * (n_points - 1) / (n_points - 1 - features.shape[1]), 1e-9)
    return float(np.clip(max(1 / left - 1, 0) ** _EMPHASIS_POWER, 1, _MAX_EMPHASIS))
