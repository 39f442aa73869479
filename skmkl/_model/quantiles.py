"""Quantiles of a regression's targets, estimated from its held-out residuals.

A quantile is a centre, plus the scale of the row's noise times a quantile of the standardised
residuals. `QuantileModel` stores the held-out rows, and at its first use fits, for each target:

- `_Scale`, the size of the noise at any row;
- `_Noise`, which adds the centre, the distribution of the standardised residuals, and the *atoms*:
  values that many targets share, such as 0, and that quantiles are to meet exactly.

The gains in the comments are in the pinball loss, on 30 generated and 14 real samples of up to 600
rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr
from scipy.stats import rankdata

from .._gram import combined, table_features
from .._persistence import WithoutCaches, stored
from .._utils.arrays import Array, chunks, distribution
from .._utils.ridge import Ridge, RidgeFit
from ..kernels._bank import Joined, PreparedRows

# The root of a scale is at least this share of its mean, so that no interval collapses.
_LEAST_ROOT = 0.3
# The scale's ridge is this many times the one of least leave-one-out error, because the square of a
# noisy root is noisier still. This gains 0.3% to 0.6%.
_RIDGE_FACTOR = 3.0
# The tree that finds jumps in the noise is small. Each split must lower the variance by this many
# times ln(candidate splits) / n, of which about 2 comes by chance. Where half of the rows are
# quiet, the tree narrows their range from twice its true width to 1.1 times, and gains 10%.
_MAX_LEAVES, _LEAST_LEAF_ROWS, _LEAST_SPLIT_GAIN = 8, 20, 6.0
# The residuals' distribution may differ between low and high predictions. So it is measured at each
# of `_RANKS`, from the lowest prediction (0) to the highest (1), with Gaussian weights on the rows'
# ranks. Their standard deviation is `_RANK_WIDTH`, or more if fewer than `_LEAST_NEIGHBOURS` rows
# would lie within it. This gains 0.7% on real tables over one distribution for all rows.
_RANKS, _RANK_WIDTH, _LEAST_NEIGHBOURS = np.linspace(0, 1, 21), 0.06, 100
# An atom is a value that this many independent targets share, and that has a least share of the
# weight: the first at an end of the range, and the second within it. On whole numbers, atoms gain
# up to 7%. Rarer ones would add little to that, and raise the coverage above its level.
_LEAST_SHARING, _LEAST_AT_END, _LEAST_WITHIN = 3, 0.002, 0.05
# The quantiles at these evenly spaced levels stand for a whole distribution.
_ALL_LEVELS = (np.arange(200) + 0.5) / 200
_TINY = 1e-150  # It keeps a scale positive where the residuals are all 0.


class Residuals(NamedTuple):
    """Some training rows' targets, and their predictions by models that had not seen those rows.

    The search for C provides them. `predictions` and `targets` have shape (n_rows, n_targets), and
    are in the targets' units.
    """

    rows: Array  # These are the rows' positions among the training rows.
    weights: Array  # These are their sample weights.
    groups: Array  # These are codes from 0. Without groups, each row has its own.
    predictions: Array
    targets: Array
    ends: Array  # Its two rows have the least and the greatest of all the training targets.


@stored("spread")
@dataclass(frozen=True, eq=False)
class QuantileModel(WithoutCaches):
    """Gives the quantiles of new rows' targets, from the residuals of some held-out rows.

    It stores only those rows, and fits a `_Noise` for each target at its first use. `predictions`,
    `residuals` and `atoms` have shape (n_rows, n_targets). An atom is a value that many targets
    share.
    """

    kernel: Joined
    kernel_weights: Array  # With these, the bank `kernel` says which rows have similar noise.
    rows: PreparedRows
    weights: Array  # These are the rows' sample weights, with mean 1.
    groups: Array
    predictions: Array
    residuals: Array
    atoms: Array  # It has a row's target if that is an atom, and otherwise NaN.
    limits: Array  # Its two rows have the least and the greatest value that each target can take.
    # A row's held-out prediction is lower when its own target is higher. So among rows with nearly
    # equal predictions, ranking by prediction would also rank the residuals. To prevent that, the
    # ranks are smoothed with a bandwidth of this fraction of the mean absolute residual, which
    # gains 7% on a target that is mostly 0.
    rank_blur: float = 0.2
    finds_jumps: bool = True  # It is False in old models, whose `_Scale` has no tree.

    @classmethod
    def of(
        cls, kernel: Joined, kernel_weights: Array, rows: PreparedRows, held_out: Residuals
    ) -> "QuantileModel":
        """Build the quantile model from the `held_out` rows' predictions and targets.

        `rows` are the same rows, as `kernel` has prepared them. This finds each target's atoms
        (values that many rows share, such as 0), and the limits to which its quantiles are clipped.
        The noise itself is fitted later, at first use.
        """
        _, weights, groups, predictions, targets, ends = held_out
        atoms = np.column_stack([_find_atoms(column, weights, groups) for column in targets.T])
        # The quantiles of a target that was never negative stay at or above 0. They also stay
        # within an end of its range that many rows share, such as a top score.
        limits = np.array([np.where(ends[0] >= 0, 0, -np.inf), np.full(ends.shape[1], np.inf)])
        limits = np.where((atoms == ends[:, None]).any(axis=1), ends, limits)
        measured = weights / weights.mean(), groups, predictions, targets - predictions
        return cls(kernel, kernel_weights, rows, *measured, atoms, limits)

    def quantiles(
        self, rows: PreparedRows, predictions: Array, variances: Array, levels: Array
    ) -> Array:
        """Return the quantiles of new rows at some `levels`, as (n_rows, n_levels, n_targets).

        `predictions` are the regression's point predictions. `variances` are the extra error
        variances that come from predicting absent views, and are 0 if none is absent. Both have
        shape (n_rows, n_targets). The quantiles are clipped to each target's range, `self.limits`.
        """
        out = np.empty((len(rows), len(levels), predictions.shape[1]))
        for chunk in chunks(len(rows), 1024):
            values = combined(self.kernel, rows[chunk], self.rows, self.kernel_weights)
            columns = self._columns(rows[chunk])
            for target, noise in enumerate(self._noises):
                centres, extra = predictions[chunk, target], variances[chunk, target]
                out[chunk, :, target] = noise.quantiles(values, columns, centres, extra, levels)
        return np.clip(out, *self.limits)

    @cached_property
    def _noises(self) -> list["_Noise"]:
        """Each target's fitted noise distribution. All share one eigendecomposition of the Gram."""
        gram = combined(self.kernel, self.rows, self.rows, self.kernel_weights)
        shared = gram, Ridge(gram, self.weights, self.groups), self._columns(self.rows)
        return [_Noise(self, target, *shared) for target in range(self.residuals.shape[1])]

    def _columns(self, rows: PreparedRows) -> Array:
        """Return the features for the tree that finds jumps in the noise, as (n_rows, n_features).

        They are the numerically coded columns of the "table" kernels that have weight. Other
        kernels give none, nor do old saved models (`finds_jumps` is False). With no features, no
        tree is fitted.
        """
        used = np.unique(self.kernel.owner_[self.finds_jumps & (self.kernel_weights != 0)])
        tables = [table_features(self.kernel.parts_[k].kernel, rows.part(k)) for k in used]
        return np.hstack([np.empty((len(rows), 0)), *tables])


def _find_atoms(targets: Array, weights: Array, groups: Array) -> Array:
    """Return a copy of the vector `targets` in which every value but the atoms is NaN.

    An atom is a point mass: a value that many rows share, such as a cost of 0. It must hold more
    than a minimum fraction of the sample `weights`, which is lower for the smallest and the largest
    value. It must also occur in several `groups`, since the rows of one group may be repeats.
    """
    codes = np.unique(targets, return_inverse=True)[1]
    # This counts the groups in which each distinct value occurs.
    n_groups = np.bincount(np.unique(np.c_[codes, groups], axis=0)[:, 0])
    least_shares = np.full(len(n_groups), _LEAST_WITHIN)
    least_shares[[0, -1]] = _LEAST_AT_END
    is_heavy = np.bincount(codes, weights) > least_shares * weights.sum()
    return np.where(((n_groups >= _LEAST_SHARING) & is_heavy)[codes], targets, np.nan)


class _Scale:
    """The size of a regression's noise, as a function of the row, fitted to held-out residuals.

    It is ``(step * smooth) ** 2``, where the product is fitted to the square roots of the absolute
    residuals. `smooth` is a ridge regression on the model's kernel. That kernel was learned for the
    mean, and would blur a jump in the noise, so `step` is fitted first, by a small tree on the
    table's columns. `held_out` has the scale of each fitted row, with that row left out of the
    ridge regression.
    """

    def __init__(self, regression: Ridge, columns: Array, groups: Array, residuals: Array) -> None:
        """Fit the noise scale as ``sqrt(abs(residuals)) ~ step * smooth``, for one target.

        `step` is a small regression tree on the features `columns`, which captures jumps in the
        noise. It is 1 if no split is significant, where each of the `groups` counts as one
        independent observation. `smooth` is then fitted to the roots divided by `step`, using
        `regression`, a kernel ridge regression on the same rows. It has a floor, so that no
        interval collapses. `self.held_out` gets each row's scale, ``(step * smooth)**2``, with the
        leave-one-out value of `smooth`.
        """
        from sklearn.tree import DecisionTreeRegressor  # It is slow to import.

        # The square root of an absolute residual has a light tail, so least squares suits it.
        roots, weights = np.sqrt(np.abs(residuals) + _TINY), regression.weights
        self.tree = None
        if columns.size and len(roots) >= 2 * _LEAST_LEAF_ROWS:
            relative = roots / roots.mean()  # The tree's own tolerances are absolute.
            # There is about one candidate split for each value in `columns`.
            least_gain = _LEAST_SPLIT_GAIN * np.log(columns.size) / len(np.unique(groups))
            tree = DecisionTreeRegressor(
                min_samples_leaf=_LEAST_LEAF_ROWS,
                max_leaf_nodes=_MAX_LEAVES,
                min_impurity_decrease=least_gain * float(np.cov(relative, aweights=weights)),
                random_state=0,
            )
            self.tree = tree if tree.fit(columns, relative, weights).get_n_leaves() > 1 else None
        steps = self._steps(columns)
        rest = (roots / steps)[:, None]
        self.smooth = regression.fit(rest, _RIDGE_FACTOR * regression.best_ridge(rest))
        self.floor = _LEAST_ROOT * np.average(rest[:, 0], weights=weights)
        self.held_out = (steps * np.maximum(rest - self.smooth.residuals, self.floor)[:, 0]) ** 2

    def predict(self, kernel_values: Array, columns: Array) -> Array:
        """Return the noise scale of new rows, ``(step * smooth)**2``.

        `step` is a tree's prediction from the features `columns`. `smooth` is a ridge regression's
        prediction, raised to at least `self.floor`. `kernel_values` is the kernel between the new
        rows and the rows on which that regression was fitted.
        """
        smooth = np.maximum(_predict(self.smooth, kernel_values), self.floor)
        return (self._steps(columns) * smooth) ** 2

    def _steps(self, columns: Array) -> Array | float:
        """Return the piecewise-constant factor in sqrt(noise scale), or 1 if there is no tree."""
        return 1.0 if self.tree is None else self.tree.predict(columns)


class _Noise:
    """The distribution of one target about its prediction, at any row.

    A quantile is ``centre + scale * q``. The centre is the model's prediction, unless the noise has
    jumps. The scale comes from `_Scale`. q is a quantile of the held-out residuals divided by their
    scales, among the rows of similar prediction. Last, a quantile near an atom, which is a value
    that many targets share, is moved onto it.
    """

    def __init__(
        self, model: QuantileModel, target: int, gram: Array, regression: Ridge, columns: Array
    ) -> None:
        """Fit the predictive distribution of one `target` to the held-out rows that `model` stores.

        A quantile is ``centre + scale * q``. This fits the noise scale, a correction to the centres
        if that scale has jumps, and the distribution of the standardised residuals, from which q
        comes. Last, it finds the interval of quantiles to snap to each atom, which is a value that
        many targets share, such as 0.

        `gram` is the held-out rows' Gram, and `regression` is a kernel ridge regression on it.
        `columns` has their features for the tree that finds jumps in the scale.
        """
        weights, groups = model.weights, model.groups
        predictions, residuals = model.predictions[:, target], model.residuals[:, target]
        atoms = model.atoms[:, target]
        # The sum of a prediction and its residual may miss an atom by a rounding error.
        targets = np.where(np.isnan(atoms), predictions + residuals, atoms)

        # The main fit ignores the noise level, so its error on low-noise rows comes mostly from the
        # noisy rows. If the tree finds a jump in the noise, a ridge regression with
        # inverse-variance weights corrects the centres, which gains 3% to 6%. A centre is
        # ``trust * prediction + shift``, where `shift` is that regression. With trust = 0 it fits
        # the targets themselves. With trust = 1 it fits only the residuals, which is better if the
        # main fit saw many more rows. The option with the lower leave-one-out error is used.
        self.scale = _Scale(regression, columns, groups, residuals)
        self.trust, self.shift = 1.0, None
        if self.scale.tree is not None:
            precisions = weights * (self.scale.held_out.min() / self.scale.held_out) ** 2
            weighted = Ridge(gram, precisions / precisions.mean(), groups)
            options = {1.0: residuals[:, None], 0.0: targets[:, None]}
            fits = {trust: weighted.fit(y, weighted.best_ridge(y)) for trust, y in options.items()}
            self.trust = min(fits, key=lambda trust: precisions @ fits[trust].residuals[:, 0] ** 2)
            self.shift = fits[self.trust]
            residuals = self.shift.residuals[:, 0]
            self.scale = _Scale(regression, columns, groups, residuals)

        # `ratios` are the standardised residuals, and `ranks` place each row's prediction among
        # all of them, from 0 to 1. `rank_curve` gives the rank of a new prediction.
        ratios = residuals / self.scale.held_out
        self.mean_square = np.average(ratios**2, weights=weights) + 1e-300
        blur = model.rank_blur * np.average(np.abs(residuals), weights=weights) + _TINY
        ranks = ndtr((predictions[:, None] - predictions) / blur).mean(axis=1)
        self.rank_curve = np.sort(predictions), np.sort(ranks)
        order = np.argsort(ratios)
        self.ratios = ratios[order]
        self.levels = _levels_by_rank(self.ratios, ranks[order], weights[order], groups[order])

        # Quantiles between ``starts[a]`` and ``ends[a]`` will be snapped to atom a. To find these,
        # pool the predictive distributions of all the held-out rows. If the atom spans the levels u
        # to v of the observed targets' distribution function, its interval runs from the pool's
        # u-quantile to its v-quantile. So each atom is predicted as often as it occurs.
        shares, is_atom = weights / weights.sum(), ~np.isnan(atoms)
        self.atoms, atom_shares = distribution(atoms[is_atom], shares[is_atom])
        below = shares @ (targets[:, None] < self.atoms)
        offsets = self.scale.held_out[:, None] * self._standardised(predictions, _ALL_LEVELS)
        predicted = ((targets - residuals)[:, None] + offsets).ravel()
        pooled, pooled_shares = distribution(predicted, np.repeat(shares, len(_ALL_LEVELS)))
        pooled_levels = (pooled_shares.cumsum() - pooled_shares / 2) / len(_ALL_LEVELS)
        self.starts, self.ends = np.interp([below, below + atom_shares], pooled_levels, pooled)

    def quantiles(
        self, values: Array, columns: Array, predictions: Array, variances: Array, levels: Array
    ) -> Array:
        """Return the quantiles of new rows at some `levels`, with shape (n_rows, n_levels).

        A quantile is ``centre + scale * q``, where q is a quantile of the standardised residuals.
        It is then snapped to any nearby atom, which is a value that many targets share, such as 0.
        The centre is the point prediction in `predictions`, corrected by the regression
        `self.shift` if there is one. The scale is widened by `variances`, the error variances from
        absent views.

        `values` is the kernel between the new rows and the held-out rows. `columns` has the new
        rows' features for the tree that finds jumps in the scale.
        """
        centres = self.trust * predictions + (_predict(self.shift, values) if self.shift else 0)
        # The noise has the variance ``scale**2 * mean_square``, to which `variances` are added.
        of_absent_views = np.sqrt(variances / self.mean_square)
        scales = np.hypot(self.scale.predict(values, columns), of_absent_views)
        quantiles = centres[:, None] + scales[:, None] * self._standardised(predictions, levels)
        # A quantile within an atom's interval becomes that atom. Any other stays between atoms.
        lowest = np.r_[-np.inf, self.atoms][self.starts.searchsorted(quantiles, "right")]
        highest = np.r_[self.atoms, np.inf][self.ends.searchsorted(quantiles)]
        return np.minimum(np.maximum(quantiles, lowest), highest)

    def _standardised(self, predictions: Array, levels: Array) -> Array:
        """Return quantiles of residual / scale given the prediction, as (n_predictions, n_levels).

        The residuals' distribution may differ between low and high predictions. So `self.levels`
        holds a distribution function, evaluated at the sorted standardised residuals `self.ratios`,
        for each rank of the prediction in the grid `_RANKS`. Each function is inverted at `levels`,
        and the results are interpolated at each new prediction's rank among the held-out
        predictions. In this order of steps, the quantiles cannot cross.
        """
        by_rank = np.array([np.interp(levels, known, self.ratios) for known in self.levels])
        ranks = np.interp(predictions, *self.rank_curve)
        return np.column_stack([np.interp(ranks, _RANKS, column) for column in by_rank.T])


def _levels_by_rank(ratios: Array, ranks: Array, weights: Array, groups: Array) -> Array:
    """Estimate the standardised residuals' distribution function, given the prediction's rank.

    `ratios` are the standardised residuals, in increasing order. `ranks` has the rank of each row's
    prediction, scaled from 0 to 1. `weights` and `groups` are the same rows' sample weights and
    group codes. Entry (r, i) of the result estimates the probability that a new standardised
    residual is below ``ratios[i]``, if its prediction has the rank ``_RANKS[r]``. It is an
    empirical distribution function, with Gaussian weights on the distance from that rank.
    """
    # The rows of a group are alike, so `design_effect` rows are worth one independent row. It is
    # the variance of a sum over whole groups, relative to what independent rows would give.
    # Without this, the central 90% covers 80% of new rows after a fit on 20 groups.
    ratio_ranks = rankdata(ratios)
    deviations = weights * (ratio_ranks - np.average(ratio_ranks, weights=weights))
    sums = np.bincount(groups, deviations)
    design_effect = max(sums @ sums / (deviations @ deviations + 1e-300), 1.0)
    bandwidth = max(_RANK_WIDTH, design_effect * _LEAST_NEIGHBOURS / (2 * len(ranks)))
    nearness = weights * np.exp(-(((ranks - _RANKS[:, None]) / bandwidth) ** 2) / 2)
    totals = nearness.sum(axis=1, keepdims=True)
    # A new residual falls below the k-th of n independent ones with chance k / (n + 1). This is
    # the weighted form of that, in which `one_row` is the weight of one independent row.
    one_row = design_effect * np.sum(nearness**2, axis=1, keepdims=True) / totals
    return (nearness.cumsum(axis=1) + (one_row - nearness) / 2) / (totals + one_row)


def _predict(fitted: RidgeFit, kernel_values: Array) -> Array:
    """Return a one-target ridge regression's predictions, from K(new rows, its training rows)."""
    return (kernel_values @ fitted.coef + fitted.offset)[:, 0]
