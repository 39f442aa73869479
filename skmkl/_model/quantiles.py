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
# The residuals' distribution is measured at these ranks of the prediction, with Gaussian weights of
# this width. It is wider if fewer rows than this would lie within one width of a rank. This gains
# 0.7% on real tables over one distribution for all rows.
_RANKS, _RANK_WIDTH, _LEAST_NEIGHBOURS = np.linspace(0, 1, 21), 0.06, 100
# An atom is a value that this many independent targets share, and that has a least share of the
# weight: the first at an end of the range, and the second within it. On whole numbers, atoms gain
# up to 7%. Rarer ones would add little to that, and raise the coverage above its level.
_LEAST_SHARING, _LEAST_AT_END, _LEAST_WITHIN = 3, 0.002, 0.05
_ALL_LEVELS = (np.arange(200) + 0.5) / 200
_TINY = 1e-150


class Residuals(NamedTuple):
    """What a search reports of some held-out rows. Targets have a column each, in their units."""

    rows: Array  # The rows' positions among the training rows.
    weights: Array
    groups: Array  # Without groups, each row has its own.
    predictions: Array
    targets: Array
    ends: Array  # The least and the greatest of all the training targets.


@stored("spread")
@dataclass(frozen=True, eq=False)
class QuantileModel(WithoutCaches):
    """Held-out rows under the model's kernel, with a column of residuals for each target."""

    kernel: Joined
    kernel_weights: Array
    rows: PreparedRows
    weights: Array  # They have mean 1.
    groups: Array
    predictions: Array
    residuals: Array
    atoms: Array  # A row's target if that is an atom, and otherwise NaN.
    limits: Array  # The least and the greatest value that each target can take.
    # A held-out prediction is lower where the row's own target is higher. So among rows that the
    # model treats alike, the predictions' ranks would sort the residuals. The ranks are blurred
    # over this share of the mean residual, which gains 7% on a target that is mostly 0.
    rank_blur: float = 0.2
    finds_jumps: bool = True

    @classmethod
    def of(
        cls, kernel: Joined, kernel_weights: Array, rows: PreparedRows, held_out: Residuals
    ) -> "QuantileModel":
        """Return the model of the `held_out` rows, which `kernel` has prepared as `rows`."""
        _, weights, groups, predictions, targets, ends = held_out
        atoms = np.column_stack([_find_atoms(column, weights, groups) for column in targets.T])
        # An end of the range is a limit if it is an atom, such as a top score. 0 is one as well.
        limits = np.array([np.where(ends[0] >= 0, 0, -np.inf), np.full(ends.shape[1], np.inf)])
        limits = np.where((atoms == ends[:, None]).any(axis=1), ends, limits)
        measured = weights / weights.mean(), groups, predictions, targets - predictions
        return cls(kernel, kernel_weights, rows, *measured, atoms, limits)

    def quantiles(
        self, rows: PreparedRows, predictions: Array, variances: Array, levels: Array
    ) -> Array:
        """Return the quantiles of new rows, with shape (n_rows, n_levels, n_targets).

        `predictions` are the model's, and `variances` are what absent views add to their errors.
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
        gram = combined(self.kernel, self.rows, self.rows, self.kernel_weights)
        shared = gram, Ridge(gram, self.weights, self.groups), self._columns(self.rows)
        return [_Noise(self, target, *shared) for target in range(self.residuals.shape[1])]

    def _columns(self, rows: PreparedRows) -> Array:
        """Return the coded columns of the tables that have weight, for the tree to split on."""
        used = np.unique(self.kernel.owner_[self.finds_jumps & (self.kernel_weights != 0)])
        tables = [table_features(self.kernel.parts_[k].kernel, rows.part(k)) for k in used]
        return np.hstack([np.empty((len(rows), 0)), *tables])


def _find_atoms(targets: Array, weights: Array, groups: Array) -> Array:
    """Return one column of targets, with NaN in place of those that are not atoms."""
    codes = np.unique(targets, return_inverse=True)[1]
    n_groups = np.bincount(np.unique(np.c_[codes, groups], axis=0)[:, 0])
    least_shares = np.full(len(n_groups), _LEAST_WITHIN)
    least_shares[[0, -1]] = _LEAST_AT_END
    is_heavy = np.bincount(codes, weights) > least_shares * weights.sum()
    return np.where(((n_groups >= _LEAST_SHARING) & is_heavy)[codes], targets, np.nan)


class _Scale:
    """The size of the noise at each row. `held_out` has that of the rows that it was fitted to.

    A ridge regression on the model's kernel follows smooth changes. That kernel was learned for the
    mean, and would blur a jump, so a small tree on the table's columns comes first.
    """

    def __init__(self, regression: Ridge, columns: Array, groups: Array, residuals: Array) -> None:
        from sklearn.tree import DecisionTreeRegressor  # It is slow to import.

        # The root of a residual's size has a light tail, so least squares suits it.
        roots, weights = np.sqrt(np.abs(residuals) + _TINY), regression.weights
        self.tree = None
        if columns.size and len(roots) >= 2 * _LEAST_LEAF_ROWS:
            relative = roots / roots.mean()  # The tree's own tolerances are absolute.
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
        """Return the scale of new rows."""
        smooth = np.maximum(_predict(self.smooth, kernel_values), self.floor)
        return (self._steps(columns) * smooth) ** 2

    def _steps(self, columns: Array) -> Array | float:
        return 1.0 if self.tree is None else self.tree.predict(columns)


class _Noise:
    """The distribution of one target about its prediction, at any row."""

    def __init__(
        self, model: QuantileModel, target: int, gram: Array, regression: Ridge, columns: Array
    ) -> None:
        """Fit it to the held-out rows, whose Gram, ridge regression and columns are given."""
        weights, groups = model.weights, model.groups
        predictions, residuals = model.predictions[:, target], model.residuals[:, target]
        atoms = model.atoms[:, target]
        targets = np.where(np.isnan(atoms), predictions + residuals, atoms)

        # The model weighs all rows alike, so its error on quiet rows comes mostly from the noisy
        # ones. Where the noise jumps, a regression that weighs each row by its precision moves the
        # centres, which gains 3% to 6%. It fits the targets afresh, with no trust in the model, or
        # only the residuals, as it must if the model has seen many more rows.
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

        # The standardised residuals, in increasing order, and the level of each at every rank.
        ratios = residuals / self.scale.held_out
        self.mean_square = np.average(ratios**2, weights=weights) + 1e-300
        blur = model.rank_blur * np.average(np.abs(residuals), weights=weights) + _TINY
        ranks = ndtr((predictions[:, None] - predictions) / blur).mean(axis=1)
        self.rank_curve = np.sort(predictions), np.sort(ranks)
        order = np.argsort(ratios)
        self.ratios = ratios[order]
        self.levels = _levels_by_rank(self.ratios, ranks[order], weights[order], groups[order])

        # Each atom takes an interval of the quantiles. It holds the same share of the held-out
        # rows' pooled quantiles that the atom has of their targets.
        shares, is_atom = weights / weights.sum(), ~np.isnan(atoms)
        self.atoms, masses = distribution(atoms[is_atom], shares[is_atom])
        below = shares @ (targets[:, None] < self.atoms)
        offsets = self.scale.held_out[:, None] * self._standardised(predictions, _ALL_LEVELS)
        pooled, pooled_masses = distribution(
            ((targets - residuals)[:, None] + offsets).ravel(), np.repeat(shares, len(_ALL_LEVELS))
        )
        pooled_levels = (pooled_masses.cumsum() - pooled_masses / 2) / len(_ALL_LEVELS)
        self.starts, self.ends = np.interp([below, below + masses], pooled_levels, pooled)

    def quantiles(
        self, values: Array, columns: Array, predictions: Array, variances: Array, levels: Array
    ) -> Array:
        """Return shape (n_rows, n_levels). `values` are the kernel's, against the held-out rows."""
        centres = self.trust * predictions + (_predict(self.shift, values) if self.shift else 0)
        scales = np.hypot(
            self.scale.predict(values, columns), np.sqrt(variances / self.mean_square)
        )
        quantiles = centres[:, None] + scales[:, None] * self._standardised(predictions, levels)
        # A quantile within an atom's interval becomes that atom. Any other stays between atoms.
        lowest = np.r_[-np.inf, self.atoms][self.starts.searchsorted(quantiles, "right")]
        highest = np.r_[self.atoms, np.inf][self.ends.searchsorted(quantiles)]
        return np.minimum(np.maximum(quantiles, lowest), highest)

    def _standardised(self, predictions: Array, levels: Array) -> Array:
        """Return the standardised residuals' quantiles near each prediction. They never cross."""
        by_rank = np.array([np.interp(levels, known, self.ratios) for known in self.levels])
        ranks = np.interp(predictions, *self.rank_curve)
        return np.column_stack([np.interp(ranks, _RANKS, column) for column in by_rank.T])


def _levels_by_rank(ratios: Array, ranks: Array, weights: Array, groups: Array) -> Array:
    """Return the level of each of the sorted `ratios`, among the rows near each of `_RANKS`."""
    # The rows of a group are alike, so it takes this many rows to be worth one independent row.
    # Without this, the central 90% covers 80% of new rows after a fit on 20 groups.
    ratio_ranks = rankdata(ratios)
    deviations = weights * (ratio_ranks - np.average(ratio_ranks, weights=weights))
    sums = np.bincount(groups, deviations)
    design_effect = max(sums @ sums / (deviations @ deviations + 1e-300), 1.0)
    width = max(_RANK_WIDTH, design_effect * _LEAST_NEIGHBOURS / (2 * len(ranks)))
    masses = weights * np.exp(-(((ranks - _RANKS[:, None]) / width) ** 2) / 2)
    totals = masses.sum(axis=1, keepdims=True)
    # A new residual falls below the k-th of n independent ones with chance k / (n + 1).
    one_draw = design_effect * np.sum(masses**2, axis=1, keepdims=True) / totals
    return (masses.cumsum(axis=1) + (one_draw - masses) / 2) / (totals + one_draw)


def _predict(fitted: RidgeFit, kernel_values: Array) -> Array:
    return (kernel_values @ fitted.coef + fitted.offset)[:, 0]
