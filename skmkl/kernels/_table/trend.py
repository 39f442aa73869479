"""A linear kernel on a table's raw numbers and times, for sums, differences and trends.

The table bank warps each column on its own, which hides the small difference of two large numbers,
and flattens a trend beyond the training rows. Here the columns are whitened together instead.

Which directions among a table's standardised columns the trend kernel reads, and at what size.

Two nearly equal columns have a direction of tiny variance: their difference. It may be the days
between two dates, or nothing but rounding. Whitened rounding would get huge, opposite slopes on the
two columns, so such a direction is read only if the targets follow it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import eigh

from ..._data.targets import without_wild_values
from ..._persistence import stored
from ..._utils.arrays import Array, distinct_rows, distribution, largest, quantiles
from ..._utils.limits import LIMITS
from .._kernel import Companion, LabelUse
from .coding import TableCoding

# Directions of less variance than this are lost in the rounding of the covariances themselves.
_NO_VARIANCE = 1e-12
# A direction is left out if it has less than this share of the least variance that chance gives to
# independent columns. For two columns and many rows, that is a correlation above 0.99. But any
# direction that would have less than this size in the kernel is whitened if the targets follow it.
_SMALL = 0.01
# The targets follow one of k such directions if its squared z-score exceeds this plus 2 log k.
# Under Gaussian noise, chance gives that to less than one table in a thousand.
_LEAST_SQUARED_Z = 11.0
# Below so many columns for each row, the ridge that softens the whitening fades quickly. Real
# columns are correlated, and their narrow directions would otherwise be lost.
_CROWDED = 0.5
# The ridges that a linear fit chooses from, for features whose variances are at most 1.
_RIDGES = np.logspace(-6, 2, 33)


class Axes(NamedTuple):
    """The principal axes of some centred rows. `crowding` is the number of columns for each row."""

    variances: Array
    vectors: Array
    crowding: float

    @property
    def least_by_chance(self) -> float:
        """The least variance that independent columns would have, by the Marchenko-Pastur law."""
        return float((1 - np.sqrt(self.crowding)) ** 2)

    def precision(self) -> Array:
        """Invert the covariance. With many columns for each row, its least variances are raised."""
        n_columns, ridge = len(self.vectors), _NO_VARIANCE
        if self.crowding > 1 / 2:
            ridge = max(ridge, self.variances[-round(n_columns / self.crowding / 2)])
        precision = self.vectors / (self.variances + ridge) @ self.vectors.T
        if self.crowding > 1:  # the rows do not span all directions
            precision += (np.eye(n_columns) - self.vectors @ self.vectors.T) / ridge
        return precision


class LinearFit(NamedTuple):
    """A ridge regression on the features ``scaled @ whitening``, whose columns are orthogonal.

    `unexplained` estimates the share of the targets' variance that it leaves on new rows, and
    `n_slopes` is its effective number of parameters.
    """

    axes: Axes
    whitening: Array
    slopes: Array
    unexplained: float
    n_slopes: float


def _principal_axes(scaled: Array, shares: Array) -> Axes:
    """Return the axes in ascending order of variance."""
    n_rows, n_columns = scaled.shape
    if n_columns <= n_rows:
        variances, vectors = eigh(scaled.T * shares @ scaled)
    else:
        _, sizes, transposed = np.linalg.svd(np.sqrt(shares)[:, None] * scaled, full_matrices=False)
        variances, vectors = sizes[::-1] ** 2, transposed[::-1].T
    return Axes(np.maximum(variances, 0), vectors, n_columns / n_rows)


def linear_fit(
    scaled: Array, targets: Array, shares: Array, predictions: Callable[[], Array]
) -> LinearFit:
    """Whiten the columns, and fit the centred targets. `predictions` gives the table bank's."""
    axes = _principal_axes(scaled, shares)
    is_real = axes.variances > _NO_VARIANCE
    variances, vectors = axes.variances[is_real], axes.vectors[:, is_real]
    scores = scaled @ (vectors / np.sqrt(variances))
    # With many rows for each column the whitening is complete. With few it tends to the plain dot
    # product of ridge regression, since the narrow directions are then narrow by chance.
    ridge = axes.crowding * min(axes.crowding / _CROWDED, 1) ** 2 * axes.variances[-1]
    sizes = variances / (variances + ridge)
    sizes[variances < _SMALL * axes.least_by_chance] = 0
    if (is_faint := sizes < _SMALL).any():
        sizes[_followed(scores, is_faint, targets, predictions(), shares)] = 1
    is_kept = sizes > 0
    sizes = sizes[is_kept]
    variances, vectors, scores = variances[is_kept], vectors[:, is_kept], scores[:, is_kept]

    # Generalised cross-validation chooses the ridge, and estimates the error.
    covariances = scores.T * shares @ targets
    explained, total = (covariances**2).sum(axis=1), (shares @ targets**2).sum()
    shrinkages = sizes / (sizes + _RIDGES[:, None])
    errors = max(total - explained.sum(), 0) + (1 - shrinkages) ** 2 @ explained
    errors /= np.maximum(1 - (1 + shrinkages.sum(axis=1)) / len(scaled), 1e-12) ** 2
    best = shrinkages[errors.argmin()]
    slopes = vectors * (best / np.sqrt(variances)) @ covariances
    unexplained = float(errors.min() / total) if total > 0 else 1.0
    return LinearFit(axes, vectors * np.sqrt(sizes / variances), slopes, unexplained, best.sum())


def _followed(
    scores: Array, is_faint: Array, targets: Array, predictions: Array, shares: Array
) -> Array:
    """Mark the faint directions that explain what the others and the predictions leave.

    `scores` has the rows' coordinates along all directions, each of unit variance.
    """
    is_kept = ~is_faint
    threshold = _LEAST_SQUARED_Z + 2 * np.log(np.count_nonzero(is_faint))
    while not is_kept.all():
        basis = np.column_stack([np.ones(len(scores)), scores[:, is_kept]])
        left, guesses = (own - basis @ (basis.T * shares @ own) for own in (targets, predictions))
        left = left - guesses * (shares @ (left * guesses)) / (shares @ guesses**2 + 1e-300)
        # Each variance is a sandwich estimate from leave-one-out residuals. Rounding errors are
        # far from Gaussian, and a plain z-score would be fooled by a few rows.
        candidates = np.flatnonzero(~is_kept)
        pulls = shares[:, None] * scores[:, candidates]
        leverages = (shares * (basis**2).sum(axis=1))[:, None] + pulls * scores[:, candidates]
        factors = pulls / np.maximum(1 - leverages, 1e-6)
        squared_z = np.zeros(len(candidates))
        for target in left.T:
            slopes = target @ pulls
            residuals = target[:, None] - slopes * scores[:, candidates]
            variances = ((factors * residuals) ** 2).sum(axis=0)
            squared_z = np.maximum(squared_z, slopes**2 / (variances + 1e-30))
        is_followed = squared_z > threshold + 2 * np.log(left.shape[1])
        if not is_followed.any():
            break
        is_kept[candidates[is_followed]] = True
    return is_kept & is_faint


# A whitened value may be this many times the largest in training. That limits a wild cell's pull.
_MAX_STRETCH = 3.0
# A clear trend gets a larger kernel than the others, so that it is not shared out among kernels
# that flatten. The factor is this power of the odds that a linear fit explains, up to a limit.
_EMPHASIS_POWER, _MAX_EMPHASIS = 1.5, 1000.0
# The odds understate a trend of many slopes, as they include the slopes' own errors. The factor
# grows by this times the slopes for each row, which gains 3% on 200 noisy rows of 100 columns.
_EMPHASIS_FOR_SLOPES = 20.0
# A column's effect is averaged in so many bins, and must gain so many nats to level off at one.
# Only the steepest columns are examined: among thousands, that would double the time of a fit.
_N_BINS, _LEVELLING_NATS, _MAX_LEVELLED = 32, 6.0, 32
# A slope on less than this share of the rows is taken for a step, and is not carried on.
_LEAST_SLOPING = 0.25
# The relevances were fitted to the same targets, so a fit that uses them looks too good, and more
# so with more columns for each row. Its log error is raised by this, plus the square of that ratio.
# With 5 slopes among 150 columns of 200 rows, that fit lowers the error from 0.57 to 0.32.
_LEAST_OPTIMISM = 0.05


class Outcome(NamedTuple):
    """The targets as comparable numbers, and a way to get the bank's held-out predictions."""

    targets: Array
    are_classes: bool
    predictions: Callable[[], Array]


def _limits(values: Array, weights: Array) -> tuple[float, float]:
    """One range beyond the central 98% of a column."""
    is_known = np.isfinite(values)
    distinct, masses = distribution(values[is_known], weights[is_known])
    tamed = without_wild_values(distinct, masses)
    low, high = quantiles(tamed, masses, [0.01, 0.99])
    return 2 * low - high, 2 * high - low


@stored("table_trend")
class Trend(Companion):
    """The dot product of the whitened columns.

    A gap is predicted from the row's other columns. A value beyond its column's `limits_` is moved
    to them. They are the ends of its `plausible_` range, or where its effect levels off.
    """

    uses_labels = True
    limits_: Array

    def __init__(self, coding: TableCoding) -> None:
        self.coding = coding

    @classmethod
    def of(
        cls, coding: TableCoding, relevances: Array, X: Any, outcome: Outcome, weights: Array
    ) -> "Trend | None":
        """None unless some columns have three values or more, and enough rows have them all."""
        trend = cls(coding)
        trend.columns = np.array([j for j, own in coding.columns.items() if own.is_continuous], int)
        if not (len(trend.columns) and outcome.targets.size):
            return None
        trend.columns = np.sort(
            trend.columns[largest(relevances[trend.columns], LIMITS.max_trend_columns)]
        )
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
                rows = np.flatnonzero(complete)
                values = values[np.ix_(rows, kept)]
                return trend._fit(values, relevances[trend.columns], outcome, rows, weights[rows])
        return None

    def _fit(
        self, values: Array, relevances: Array, outcome: Outcome, rows: Array, weights: Array
    ) -> "Trend | None":
        """Fit the `values` and `weights` of some `rows` of the outcome."""
        # Copies are merged, so that they count as one piece of evidence.
        firsts, inverse = distinct_rows(np.column_stack([values, outcome.targets[rows]]))
        values, rows = values[firsts], rows[firsts]
        shares = np.bincount(inverse, weights) / weights.sum()
        targets = outcome.targets[rows] - shares @ outcome.targets[rows]

        def fit_on(scaled: Array) -> LinearFit:
            return linear_fit(scaled, targets, shares, lambda: outcome.predictions()[rows])

        self.plausible_ = self.limits_
        scaled = self._standardise(values, shares)
        fit = fit_on(scaled)
        limits = self._sloping_limits(values, scaled, targets, fit.slopes, shares)
        if (limits != self.limits_).any():
            self.limits_ = limits
            scaled = self._standardise(np.clip(values, *limits), shares)
            fit = fit_on(scaled)
        self.precision_ = (
            fit.axes.precision() if len(relevances) <= LIMITS.max_imputed_columns else None
        )

        # Where a few of many columns matter, the relevances spare the slopes of the others.
        factors = relevances / np.sqrt(np.mean(relevances**2))
        weighted = fit_on(scaled * factors)
        optimism = np.exp(_LEAST_OPTIMISM + min(fit.axes.crowding, 1) ** 2)
        if optimism * weighted.unexplained < fit.unexplained:
            fit = weighted._replace(unexplained=optimism * weighted.unexplained)
        else:
            factors = np.ones(len(factors))
        if not fit.whitening.size:
            return None
        self.whitening_ = factors[:, None] * fit.whitening
        self.colouring_ = (fit.whitening / (fit.whitening**2).sum(axis=0)).T / factors
        # Along a direction that is narrow by chance, new rows spread wider than the training rows.
        stretch = _MAX_STRETCH / np.sqrt(np.clip(fit.axes.least_by_chance, 1e-6, 1))
        self.reach_ = stretch * np.abs(scaled @ self.whitening_).max(axis=0)
        if not outcome.are_classes:
            self.emphasis = _emphasis(fit.unexplained, fit.n_slopes / len(rows))
        return self

    def _sloping_limits(
        self, values: Array, scaled: Array, targets: Array, slopes: Array, shares: Array
    ) -> Array:
        """Narrow each column's limits to the values at which its effect levels off."""
        residuals = targets - scaled @ slopes
        steepest = largest((slopes**2).sum(axis=1), _MAX_LEVELLED)
        least_gain = _LEVELLING_NATS + np.log(len(steepest))
        limits = self.limits_.copy()
        for j in steepest:
            effects = residuals + np.outer(scaled[:, j], slopes[j])
            sloping = _sloping_range(values[:, j], effects, shares, least_gain)
            limits[:, j] = np.clip(sloping, *limits[:, j])
        return limits

    def _standardise(self, values: Array, shares: Array) -> Array:
        """Learn the columns' means and spreads, without overflow, and apply them."""
        low, high = self.limits_
        self.centres_ = low + shares @ (values - low)
        deviations = (values - self.centres_) / (high - low)
        self.spreads_ = (high - low) * np.sqrt(shares @ deviations**2 + 1e-12)
        return (values - self.centres_) / self.spreads_

    def _label_use(self) -> LabelUse:
        return LabelUse(unpaid=("TableBank",), n_parameters=0)

    def member_labels(self) -> list[str]:
        return ["trend"]

    def prepare(self, X: Any) -> Array:
        values = self.coding.raw_values(X, self.columns)
        features = self._whitened(values)
        # A far cell that also contradicts the row's other columns is read as a gap.
        rows = np.flatnonzero((np.abs(features) > _MAX_STRETCH * self.reach_).any(axis=1))
        if len(rows):
            low, high = self.plausible_
            is_far = (values[rows] < low) | (values[rows] > high)
            features[rows] = self._whitened(np.where(is_far, np.nan, values[rows]))
        return np.clip(features, -self.reach_, self.reach_)

    def _whitened(self, values: Array) -> Array:
        scaled = (np.clip(values, *self.limits_) - self.centres_) / self.spreads_
        is_gap = np.isnan(scaled)
        rows = np.flatnonzero(is_gap.any(axis=1))
        scaled[is_gap] = 0
        if len(rows) and self.precision_ is not None:
            patterns = distinct_rows(is_gap[rows])[1]
            order = np.argsort(patterns, kind="stable")
            for own in np.split(rows[order], np.bincount(patterns).cumsum()[:-1]):
                gaps = np.flatnonzero(is_gap[own[0]])
                precision = self.precision_[gaps]
                pulls = precision @ scaled[own].T
                scaled[own[:, None], gaps] = -np.linalg.solve(precision[:, gaps], pulls).T
        return scaled @ self.whitening_

    def evaluate(self, A: Array, B: Array) -> Array:
        return A @ B.T

    def mixed(self, A: Array, donors: Array, is_moved: Array) -> Array:
        """The rows with some of the donors' columns. The reach limits them, as in `prepare`."""
        scaled = np.where(is_moved, donors @ self.colouring_, A @ self.colouring_)
        return np.clip(scaled @ self.whitening_, -self.reach_, self.reach_)

    def by_column(self, A: Array, statistics: Array) -> Array:
        slopes = statistics @ self.whitening_.T
        return slopes.T[:, :, None] * (A @ self.colouring_).T[:, None]


def _emphasis(unexplained: float, slopes_per_row: float) -> float:
    """Return the kernel's size, from the share of the variance that a linear fit leaves."""
    odds = max(1 / max(unexplained, 1e-9) - 1, 0)
    emphasis = odds**_EMPHASIS_POWER * (1 + _EMPHASIS_FOR_SLOPES * slopes_per_row)
    return float(np.clip(emphasis, 1, _MAX_EMPHASIS))


def _sloping_range(column: Array, effects: Array, shares: Array, least_gain: float) -> Array:
    """Return the values below and above which a column's effect is level, or infinities.

    Lines that level off at one end or both are fitted to the effect's means in bins. Each level end
    must gain `least_gain` nats. The bins count as the observations, and not the rows, so that the
    last wave of a season does not pass for the end of a trend.
    """
    edges = quantiles(*distribution(column, shares), np.arange(1, _N_BINS) / _N_BINS)
    bins = edges.searchsorted(column)
    masses = np.bincount(bins, shares)
    # A bin of a few very light rows is no observation.
    is_filled = masses > 0.1 / _N_BINS
    if np.count_nonzero(is_filled) < 4:
        return np.array([-np.inf, np.inf])
    low, width = column.min(), np.ptp(column)
    sums = [np.bincount(bins, shares * own) for own in ((column - low) / width, *effects.T)]
    averages = np.column_stack(sums)[is_filled] / masses[is_filled, None]
    positions, means = averages[:, 0], averages[:, 1:]
    masses = masses[is_filled] / masses[is_filled].sum()
    means -= masses @ means

    total = (masses @ means**2).sum()
    starts, stops = np.triu_indices(len(masses), 1)
    is_level = np.column_stack([starts > 0, stops < len(masses) - 1])

    def costs(lines: Array) -> Array:
        lines = lines - (lines @ masses)[:, None]
        explained = ((lines * masses @ means) ** 2).sum(axis=1) / (lines**2 @ masses + 1e-300)
        errors = np.maximum(total - explained, 1e-12 * total + 1e-300)
        return (len(masses) - 3) / 2 * np.log(errors) + least_gain * is_level.sum(axis=1)

    lines = np.clip(positions, positions[starts, None], positions[stops, None])
    level_costs = costs(lines)
    best = level_costs.argmin()
    # An effect that only slows down is carried on: half of the slope then fits better than none.
    if not is_level[best].any() or costs(lines + positions).min() < level_costs[best]:
        return np.array([-np.inf, np.inf])
    is_brief = masses[starts[best] : stops[best]].sum() < _LEAST_SLOPING
    ends = low + width * positions[[starts[best], stops[best]]]
    return np.where(is_level[best] | is_brief, ends, [-np.inf, np.inf])
