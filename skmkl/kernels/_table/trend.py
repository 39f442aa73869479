"""A linear kernel on a table's raw numbers and times, for sums, differences and trends.

The main kernels warp each column on its own, which hides the small difference of two large numbers,
and they flatten beyond the training rows. `Trend` whitens the raw columns together instead.

Its fit makes three choices, each from a linear regression of the targets, `_LinearFit`: which
directions among the columns to read, where a column's effect levels off and so must not be carried
on, and how large the kernel is beside the others.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import eigh

from ..._data.table import Table
from ..._data.targets import without_wild_values
from ..._persistence import stored
from ..._utils.arrays import Array, distinct_rows, distribution, largest, quantiles
from ..._utils.limits import LIMITS
from .._kernel import FeatureKernel
from .coding import TableCoding, TableKernel


class TrendTargets(NamedTuple):
    """What the trend is fitted to."""

    values: Array  # the targets as comparable numbers, shape (n_rows, n_targets)
    weights: Array
    are_classes: bool
    predictions: Callable[[], Array]  # gives the main kernels' held-out predictions, which are slow

    def take(self, rows: Array, weights: Array) -> "TrendTargets":
        """Return the rows at these positions with new weights, and with their targets centred.

        The new weights must sum to 1.
        """
        values = self.values[rows] - weights @ self.values[rows]
        return TrendTargets(values, weights, self.are_classes, lambda: self.predictions()[rows])


# A whitened value may be this many times the largest in training. That limits a wild cell's effect.
_MAX_STRETCH = 3.0
# A clear trend gets a larger kernel than the others, so that it is not shared out among kernels
# that flatten. The factor is this power of a linear fit's odds, R^2 / (1 - R^2), up to a limit.
_EMPHASIS_POWER, _MAX_EMPHASIS = 1.5, 1000.0
# The odds understate a trend of many slopes, as they include the slopes' own errors. The factor
# grows by this times the slopes for each row, which gains 3% on 200 noisy rows of 100 columns.
_EMPHASIS_FOR_SLOPES = 20.0
# The relevances were fitted to the same targets, so a fit that uses them looks too good, and more
# so with more columns for each row. Its log error is raised by this, plus the square of that ratio.
# With 5 slopes among 150 columns of 200 rows, that fit lowers the error from 0.57 to 0.32.
_LEAST_OPTIMISM = 0.05


@stored("table_trend")
class Trend(TableKernel, FeatureKernel):
    """The dot product of some columns of numbers or times, after they are whitened together."""

    plausible_: Array  # shape (2, n_columns). A cell outside this range may be a mistake
    limits_: Array  # cells are clipped to this: the plausible range, or where the effect levels off
    centres_: Array  # the means of the clipped columns
    stds_: Array  # their standard deviations
    precision_: Array | None  # of the standardised columns. It predicts a gap from the other cells
    whitening_: Array  # from the standardised columns to the features
    colouring_: Array  # from the features back to those
    reach_: Array  # the largest size that each feature may have

    def __init__(self, coding: TableCoding, columns: Array) -> None:
        self.coding = coding
        self.columns = columns

    @classmethod
    def of(
        cls, coding: TableCoding, table: Table, relevances: Array, targets: TrendTargets
    ) -> "Trend | None":
        """Fit a linear kernel on the whitened continuous columns, or return None if none suit.

        If there are too many such columns, those with the largest `relevances` are taken. A cell
        far outside its column's central 98% counts as a gap, and only rows without gaps are fitted.
        So the columns with the most gaps are dropped, until the complete rows hold half of the
        weight.
        """
        columns = np.array([j for j, column in coding.columns.items() if column.is_continuous])
        if not len(columns):
            return None
        columns = np.sort(columns[largest(relevances[columns], LIMITS.max_trend_columns)])
        values, weights = coding.raw_values(table, columns), targets.weights
        with np.errstate(over="ignore", invalid="ignore"):
            ranges = np.array([_plausible_range(column, weights) for column in values.T]).T
            is_plausible = (ranges[0] <= values) & (values <= ranges[1])
            has_range = (ranges[0] < ranges[1]) & (ranges[1] - ranges[0] < np.inf)
        # The columns with the most gaps are left out, until half of the weight has no gap.
        shares = np.round(weights @ is_plausible / weights.sum(), 9)
        for least in np.unique(shares):
            kept = has_range & (shares >= least)
            is_complete = is_plausible[:, kept].all(axis=1)
            if kept.any() and weights @ is_complete >= weights.sum() / 2:
                break
        else:
            return None
        # Equal rows with equal targets are merged, so that they count as one piece of evidence.
        rows = np.flatnonzero(is_complete)
        values = values[np.ix_(rows, kept)]
        firsts, inverse = distinct_rows(np.column_stack([values, targets.values[rows]]))
        merged = np.bincount(inverse, weights[rows]) / weights[rows].sum()
        trend = cls(coding, columns[kept])
        trend.plausible_ = trend.limits_ = ranges[:, kept]
        trend._fit(values[firsts], relevances[trend.columns], targets.take(rows[firsts], merged))
        return trend if trend.whitening_.size else None

    def _fit(self, values: Array, relevances: Array, targets: TrendTargets) -> None:
        """Learn where to clip the columns, how to whiten them, and the kernel's factor `emphasis`.

        `values` has the raw columns of distinct rows without gaps, and `relevances` an entry for
        each column. A first ridge regression shows where each column's effect levels off, and the
        columns are clipped there. A second one, on the columns times their relevances, replaces it
        if its estimated error is clearly lower. The winner gives the whitening. For numeric
        targets, the emphasis grows with the winner's ``R^2 / (1 - R^2)``, so that this kernel,
        which extrapolates, takes a clear trend.
        """
        scaled = self._standardise(values, targets.weights)
        fit = _LinearFit(scaled, targets)
        self.limits_ = _sloping_limits(values, scaled, targets, fit.slopes).clip(*self.plausible_)
        if (self.limits_ != self.plausible_).any():
            scaled = self._standardise(np.clip(values, *self.limits_), targets.weights)
            fit = _LinearFit(scaled, targets)
        self.precision_ = fit.precision() if len(relevances) <= LIMITS.max_imputed_columns else None

        # Where a few of many columns matter, the relevances shrink the others' slopes towards 0.
        factors = relevances / np.sqrt(np.mean(relevances**2))
        weighted = _LinearFit(scaled * factors, targets)
        weighted.unexplained *= np.exp(_LEAST_OPTIMISM + min(fit.crowding, 1) ** 2)
        if weighted.unexplained < fit.unexplained:
            fit = weighted
        else:
            factors = np.ones(len(factors))
        self.whitening_ = factors[:, None] * fit.whitening
        # The whitening's columns are orthogonal, so this is its pseudo-inverse.
        self.colouring_ = (fit.whitening / (fit.whitening**2).sum(axis=0)).T / factors
        # Along a direction that is narrow by chance, new rows vary more than the training rows.
        stretch = _MAX_STRETCH / np.sqrt(np.clip(fit.least_by_chance, 1e-6, 1))
        self.reach_ = stretch * np.abs(scaled @ self.whitening_).max(axis=0)
        if not targets.are_classes:
            odds = max(1 / max(fit.unexplained, 1e-9) - 1, 0)
            for_slopes = 1 + _EMPHASIS_FOR_SLOPES * (fit.n_slopes / len(values))
            self.emphasis = float(np.clip(odds**_EMPHASIS_POWER * for_slopes, 1, _MAX_EMPHASIS))

    def _standardise(self, values: Array, shares: Array) -> Array:
        """Learn the columns' means and standard deviations, and return the standardised values.

        `shares` are the rows' weights, which sum to 1. The deviations are divided by the width of
        each column's clipping range, `limits_`, before they are squared, so that they cannot
        overflow.
        """
        low, high = self.limits_
        self.centres_ = low + shares @ (values - low)
        deviations = (values - self.centres_) / (high - low)
        self.stds_ = (high - low) * np.sqrt(shares @ deviations**2 + 1e-12)
        return (values - self.centres_) / self.stds_

    def member_labels(self) -> list[str]:
        return ["trend"]

    def prepare(self, X: Any) -> Array:
        """Return the rows' whitened features, each clipped to lie within ``±reach_``.

        That limit is a few times the feature's largest absolute value in training. It keeps one
        erroneous cell from having an unlimited effect on a prediction.
        """
        values = self.coding.raw_values(X, self.columns)
        features = self._whitened(values)
        if not (np.abs(features) > self.reach_).any():
            return features
        # A feature far beyond its limit shows a cell that contradicts the row's other columns. In
        # such a row, the cells outside their plausible range are read as gaps.
        rows = np.flatnonzero((np.abs(features) > _MAX_STRETCH * self.reach_).any(axis=1))
        is_far = (values[rows] < self.plausible_[0]) | (values[rows] > self.plausible_[1])
        features[rows] = self._whitened(np.where(is_far, np.nan, values[rows]))
        return np.clip(features, -self.reach_, self.reach_)

    def _whitened(self, values: Array) -> Array:
        """Clip, standardise and whiten raw values, shape (n_rows, n_columns), after filling gaps.

        A gap gets its Gaussian conditional mean given the row's other cells x, ``-P_gg^-1 P_g x``,
        where P is `precision_` and g lists the gaps. Rows with the same gaps are solved together.
        Without a `precision_`, a gap gets its column's mean.
        """
        scaled = (values.clip(self.limits_[0], self.limits_[1]) - self.centres_) / self.stds_
        is_gap = np.isnan(scaled)
        scaled[is_gap] = 0
        if self.precision_ is not None and is_gap.any():
            gappy = np.flatnonzero(is_gap.any(axis=1))
            patterns = distinct_rows(is_gap[gappy])[1]
            order = np.argsort(patterns, kind="stable")
            for rows in np.split(gappy[order], np.bincount(patterns).cumsum()[:-1]):
                gaps = np.flatnonzero(is_gap[rows[0]])
                precision = self.precision_[gaps]
                means = np.linalg.solve(precision[:, gaps], -precision @ scaled[rows].T)
                scaled[rows[:, None], gaps] = means.T
        return scaled @ self.whitening_

    def by_column(self, A: Array, statistics: Array) -> Array:
        """Split linear functions of whitened rows by column, (n_columns, n_functions, len(A)).

        `statistics` has the functions' slopes on the whitened features. They are converted to
        slopes on the standardised columns, and `colouring_` converts A back to those columns. A
        column's contribution is its slope times its standardised value.
        """
        slopes = statistics @ self.whitening_.T
        return slopes.T[:, :, None] * (A @ self.colouring_).T[:, None]


def _plausible_range(values: Array, weights: Array) -> tuple[float, float]:
    """Return the central 98% of a column, widened by its own length at each end.

    Gross outliers are clipped before the quantiles are taken. A linear trend is extrapolated only
    within this range, since a value outside it may be an error in the data.
    """
    is_known = np.isfinite(values)
    distinct, totals = distribution(values[is_known], weights[is_known])
    low, high = quantiles(without_wild_values(distinct, totals), totals, [0.01, 0.99])
    return 2 * low - high, 2 * high - low


# Directions of less variance than this are lost in the rounding of the covariances themselves.
_NO_VARIANCE = 1e-12
# A direction is left out if it has less than this share of the least variance that chance gives to
# independent columns. For two columns and many rows, that is a correlation above 0.99. Otherwise a
# rounded copy of a noise column contributes 17 times as much as the real column. But any direction
# that would have less than this size in the kernel is whitened if the targets follow it.
_SMALL = 0.01
# The targets follow one of k such directions if its squared z-score exceeds this plus 2 log k.
# Under Gaussian noise, chance gives that to less than one table in a thousand.
_LEAST_SQUARED_Z = 11.0
# Below so many columns for each row, the ridge that softens the whitening fades quickly. Real
# columns are correlated, and their narrow directions would otherwise be lost.
_CROWDED = 0.5
# The ridges that a linear fit chooses from, for features whose variances are at most 1.
_RIDGES = np.logspace(-6, 2, 33)


class _LinearFit:
    """A whitening of standardised columns, and a ridge regression of the targets on the result.

    Attributes
    ----------
    crowding : float
        The number of columns for each row.
    least_by_chance : float
        The least variance that independent columns would have, by the Marchenko-Pastur law.
    whitening : ndarray of shape (n_columns, n_directions)
        ``scaled @ whitening`` has orthogonal columns, of variance at most 1.
    slopes : ndarray of shape (n_columns, n_targets)
        The regression's slopes on the standardised columns.
    unexplained : float
        An estimate of the share of the targets' variance that it leaves on new rows.
    n_slopes : float
        Its effective number of parameters.
    """

    def __init__(self, scaled: Array, targets: TrendTargets) -> None:
        """Whiten the standardised columns `scaled`, and fit a ridge regression to the result.

        A principal direction of variance v is scaled to the variance ``size = v / (v + ridge)``,
        where this first ridge grows with n_columns / n_rows. The size is 0 if v is far below what
        chance gives. Any direction whose size is below `_SMALL` is tested, and gets a size of 1 if
        the targets depend on it.

        The directions are orthogonal, so the regression just shrinks each least-squares slope by
        ``size / (size + ridge)``. Generalised cross-validation chooses this second ridge.
        """
        self.crowding = scaled.shape[1] / len(scaled)
        self.least_by_chance = (1 - np.sqrt(self.crowding)) ** 2
        self._variances, self._vectors = _principal_axes(scaled, targets.weights)
        is_real = self._variances > _NO_VARIANCE
        variances, vectors = self._variances[is_real], self._vectors[:, is_real]
        scores = scaled @ (vectors / np.sqrt(variances))
        # With many rows for each column the whitening is complete. With few it tends to the plain
        # dot product of ridge regression, since the narrow directions are then narrow by chance.
        ridge = self.crowding * min(self.crowding / _CROWDED, 1) ** 2 * self._variances[-1]
        sizes = variances / (variances + ridge)
        sizes[variances < _SMALL * self.least_by_chance] = 0
        if (is_faint := sizes < _SMALL).any():
            sizes[_followed(scores, is_faint, targets)] = 1
        kept = sizes > 0
        sizes, variances, vectors = sizes[kept], variances[kept], vectors[:, kept]
        self.whitening = vectors * np.sqrt(sizes / variances)

        # Generalised cross-validation chooses the regression's ridge, and estimates its error.
        covariances = scores[:, kept].T * targets.weights @ targets.values
        explained = (covariances**2).sum(axis=1)
        total = (targets.weights @ targets.values**2).sum()
        shrinkages = sizes / (sizes + _RIDGES[:, None])
        errors = max(total - explained.sum(), 0) + (1 - shrinkages) ** 2 @ explained
        errors /= np.maximum(1 - (1 + shrinkages.sum(axis=1)) / len(scaled), 1e-12) ** 2
        best = shrinkages[errors.argmin()]
        self.slopes = vectors * (best / np.sqrt(variances)) @ covariances
        self.unexplained = errors.min() / total if total > 0 else 1.0
        self.n_slopes = best.sum()

    def precision(self) -> Array:
        """Return the regularised inverse of the columns' covariance, with which gaps are imputed.

        `crowding` is n_columns / n_rows. Above 1/2, the least eigenvalues are small by chance, so
        the (n_rows / 2)-th largest is added to all of them as a ridge. Otherwise the ridge is
        negligible.
        """
        vectors, ridge = self._vectors, _NO_VARIANCE
        if self.crowding > 1 / 2:
            ridge = max(ridge, self._variances[-round(len(vectors) / self.crowding / 2)])
        precision = vectors / (self._variances + ridge) @ vectors.T
        if self.crowding > 1:  # the rows do not span all directions
            precision += (np.eye(len(vectors)) - vectors @ vectors.T) / ridge
        return precision


def _principal_axes(scaled: Array, shares: Array) -> tuple[Array, Array]:
    """Return the variances of centred rows along their principal axes, ascending, and the axes.

    `shares` are the rows' weights, which sum to 1. The axes are columns. With fewer rows than
    columns there is one for each row, and an SVD is the quicker way.
    """
    if scaled.shape[1] <= len(scaled):
        variances, vectors = eigh(scaled.T * shares @ scaled)
        return np.maximum(variances, 0), vectors
    _, sizes, transposed = np.linalg.svd(np.sqrt(shares)[:, None] * scaled, full_matrices=False)
    return sizes[::-1] ** 2, transposed[::-1].T


def _followed(scores: Array, is_faint: Array, targets: TrendTargets) -> Array:
    """Return a mask of the low-variance principal directions that the targets depend on.

    `is_faint` marks the candidates. One may be the difference of two nearly equal columns: the days
    between two dates, or nothing but rounding. Whitened rounding would get huge, opposite slopes on
    the two columns, so such a direction is used only if it passes this test.

    `scores` has the rows' coordinates along all the principal directions, each of unit variance.
    The directions kept so far, and held-out predictions by the table's nonlinear kernels, are
    regressed out of the targets. A candidate is kept if the residuals' slope on it has a large
    z-score, for any target. Keeping it lowers the noise, so the test is repeated until it keeps no
    more. With a strong and a weak difference, repeating lowers the error from 0.09 to 0.01.
    """
    shares = targets.weights
    signals = targets.values, targets.predictions()
    is_kept = ~is_faint
    threshold = _LEAST_SQUARED_Z + 2 * np.log(np.count_nonzero(is_faint))
    while not is_kept.all():
        basis = np.column_stack([np.ones(len(scores)), scores[:, is_kept]])
        left, guesses = (signal - basis @ (basis.T * shares @ signal) for signal in signals)
        # Without the main kernels' predictions, a strong curve in another column hides a small
        # difference, and the error is 0.34 for 0.05.
        left = left - guesses * (shares @ (left * guesses)) / (shares @ guesses**2 + 1e-300)
        # Each variance is a sandwich estimate from leave-one-out residuals. Rounding errors are
        # far from Gaussian, and a plain z-score would be fooled by a few rows.
        candidates = np.flatnonzero(~is_kept)
        weighted = shares[:, None] * scores[:, candidates]
        leverages = (shares * (basis**2).sum(axis=1))[:, None] + weighted * scores[:, candidates]
        factors = weighted / np.maximum(1 - leverages, 1e-6)
        squared_z = np.zeros(len(candidates))
        for target in left.T:
            slopes = target @ weighted
            residuals = target[:, None] - slopes * scores[:, candidates]
            variances = ((factors * residuals) ** 2).sum(axis=0)
            squared_z = np.maximum(squared_z, slopes**2 / (variances + 1e-30))
        # The best of several targets is luckier than one, so it must pass a higher threshold.
        is_followed = squared_z > threshold + 2 * np.log(left.shape[1])
        if not is_followed.any():
            break
        is_kept[candidates[is_followed]] = True
    return is_kept & is_faint


# A column's effect is averaged in so many bins. A flat end must gain so many nats over a slope.
# Beyond a trend that is flat in its last 30%, that lowers the error from 1.3 to 0.01.
_N_BINS, _LEVELLING_NATS = 32, 6.0
# Only so many of the steepest columns are examined. Thousands would double the time of a fit.
_MAX_LEVELLED = 32
# A slope on less than this share of the rows is taken for a step, and is not carried on. Beyond a
# step of 5 in the last 2% of the rows, that lowers the error from 7.6 to 0.4.
_LEAST_SLOPING = 0.25
_EVERYWHERE = np.array([-np.inf, np.inf])


def _sloping_limits(values: Array, scaled: Array, targets: TrendTargets, slopes: Array) -> Array:
    """Return limits at which to clip each column, where its effect levels off: (2, n_columns).

    `values` are the raw columns, `scaled` the standardised ones, and `slopes` a linear fit on
    those. A column's effect is read from its partial residuals, which are the targets less the
    other columns' linear terms. Only the `_MAX_LEVELLED` steepest columns are examined. A limit is
    infinite where the effect does not level off, so the trend is extrapolated there.
    """
    residuals = targets.values - scaled @ slopes
    steepest = largest((slopes**2).sum(axis=1), _MAX_LEVELLED)
    least_gain = _LEVELLING_NATS + np.log(len(steepest))
    limits = np.tile(_EVERYWHERE[:, None], len(slopes))
    for j in steepest:
        effects = residuals + np.outer(scaled[:, j], slopes[j])
        limits[:, j] = _sloping_range(values[:, j], effects, targets.weights, least_gain)
    return limits


def _sloping_range(column: Array, effects: Array, shares: Array, least_gain: float) -> Array:
    """Return the values of a column below and above which its effect is flat, or else infinities.

    `effects` are the column's partial residuals, shape (n_rows, n_targets), and `shares` the rows'
    weights. The residuals are averaged in quantile bins of the column. Every ramp (flat, then
    linear from one bin to another, then flat) is fitted to those means, and the likeliest is taken,
    with a penalty of `least_gain` nats for each flat end. The bins count as the observations, and
    not the rows, so that the last wave of a seasonal effect is not mistaken for the end of a trend.
    """
    edges = quantiles(*distribution(column, shares), np.arange(1, _N_BINS) / _N_BINS)
    bins = edges.searchsorted(column)
    weights = np.bincount(bins, shares)  # of the bins
    is_filled = weights > 0.1 / _N_BINS  # a bin of a few very light rows is no observation
    if np.count_nonzero(is_filled) < 4:
        return _EVERYWHERE
    low, length = column.min(), np.ptp(column)
    sums = [np.bincount(bins, shares * values) for values in ((column - low) / length, *effects.T)]
    averages = np.column_stack(sums)[is_filled] / weights[is_filled, None]
    positions, means = averages[:, 0], averages[:, 1:]
    weights = weights[is_filled] / weights[is_filled].sum()
    means -= weights @ means

    total = (weights @ means**2).sum()
    starts, stops = np.triu_indices(len(weights), 1)  # each line slopes from one bin to another
    is_flat = np.column_stack([starts > 0, stops < len(weights) - 1])

    def costs(lines: Array) -> Array:
        """Return minus the log likelihood of a regression of the bins' means on each of `lines`.

        Each flat end of the corresponding ramp adds a penalty of `least_gain`.
        """
        lines = lines - (lines @ weights)[:, None]
        explained = ((lines * weights @ means) ** 2).sum(axis=1) / (lines**2 @ weights + 1e-300)
        errors = np.maximum(total - explained, 1e-12 * total + 1e-300)
        # The noise's variance is unknown, so the likelihood is a power of the squared error.
        return (len(weights) - 3) / 2 * np.log(errors) + least_gain * is_flat.sum(axis=1)

    lines = np.clip(positions, positions[starts, None], positions[stops, None])
    flat_costs = costs(lines)
    best = flat_costs.argmin()
    # An effect that only slows down is carried on. `lines + positions` have half their slope at the
    # ends, where `lines` have none. Carrying on has a third less error if the slope has halved, and
    # 60% more if it has fallen to 0.3 of what it was.
    if not is_flat[best].any() or costs(lines + positions).min() < flat_costs[best]:
        return _EVERYWHERE
    # A brief slope is a step, which is not carried on at either end.
    is_brief = weights[starts[best] : stops[best]].sum() < _LEAST_SLOPING
    ends = low + length * positions[[starts[best], stops[best]]]
    return np.where(is_flat[best] | is_brief, ends, _EVERYWHERE)
