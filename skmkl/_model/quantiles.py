"""Quantiles of a regression's targets, from its held-out residuals.

Each row's noise has a scale. The residuals over their scales give the quantiles, with more weight
on rows whose prediction is near the row's own. Values that many targets share are then met exactly.

How large a regression's noise is at each row, learned from its held-out residuals.

A ridge regression on the model's own kernel follows smooth changes of the noise. That kernel was
learned for the mean, and blurs a jump, so a small tree on the table's columns may come first.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr
from scipy.stats import rankdata

from .._gram.predictors import combined
from .._persistence import WithoutCaches, stored
from .._utils.arrays import Array, chunks, distribution
from .._utils.ridge import Ridge, RidgeFit
from ..kernels._bank import Joined, PreparedRows
from ..kernels._table.distances import Points

# The root of a scale is at least this share of its mean, so that no interval collapses.
_LEAST_ROOT = 0.3
# The ridge is this many times the one of least leave-one-out error, because the square of a noisy
# root is noisier still. It lowers the pinball loss by 0.6%.
_RIDGE_FACTOR = 3.0
_N_FOLDS, _MAX_LEAVES, _LEAST_LEAF_ROWS = 5, 8, 20
_TINY = 1e-150


class Sites(NamedTuple):
    """The held-out rows: their kernel, a ridge regression on it, their columns and their groups."""

    gram: Array
    regression: Ridge
    columns: Array
    groups: Array


@dataclass(frozen=True, eq=False)
class Noise:
    """One target's noise. `residuals` and `scales` are those of the held-out rows.

    `tree` predicts the logarithm of a factor of the scale. A row's centre is `trust` times the
    model's prediction, plus `shift`.
    """

    roots: RidgeFit
    floor: float
    tree: Any
    residuals: Array
    scales: Array
    shift: RidgeFit | None = None
    trust: float = 1.0

    def predict(
        self, predictions: Array, kernel_values: Array, columns: Array
    ) -> tuple[Array, Array]:
        """Return each new row's centre, and the scale of its noise."""
        scales = np.maximum(_predict(self.roots, kernel_values), self.floor) ** 2
        if self.tree is not None:
            scales *= np.exp(self.tree.predict(columns))
        if self.shift is None:
            return predictions, scales
        return self.trust * predictions + _predict(self.shift, kernel_values), scales


def _predict(fitted: RidgeFit, kernel_values: Array) -> Array:
    return (kernel_values @ fitted.coef + fitted.offset)[:, 0]


def fit_noise(sites: Sites, predictions: Array, residuals: Array) -> Noise:
    """Fit one target's noise, and correct the predictions where the noise is low, if that helps.

    The model weighs all rows alike, so its error on quiet rows comes mostly from the noisy ones. A
    regression that weighs each row by its precision removes much of that error. It fits either the
    residuals or the targets afresh, whichever has the lower held-out error.
    """
    noise, has_jumps = _fit_scale(sites, residuals)
    if not has_jumps:
        return noise
    weights = sites.regression.weights * (noise.scales.min() / noise.scales) ** 2
    regression = Ridge(sites.gram, weights / weights.mean(), sites.groups)
    least, best = weights @ residuals**2, None
    for trust in 1.0, 0.0:
        left = (residuals + (1 - trust) * predictions)[:, None]
        shift = regression.fit(left, regression.best_ridge(left))
        if (error := weights @ shift.residuals[:, 0] ** 2) < least:
            least, best = error, (shift, trust)
    if best is None:
        return noise
    shift, trust = best
    return replace(_fit_scale(sites, shift.residuals[:, 0])[0], shift=shift, trust=trust)


def _fit_scale(sites: Sites, residuals: Array) -> tuple[Noise, bool]:
    """Keep the tree if it lowers the held-out error. Also tell whether it found any split."""
    smooth = _smooth_scale(sites, residuals, None, np.ones(len(residuals)))
    sizes = np.abs(residuals)
    # The addition keeps a residual that is near 0 by chance from deciding a split.
    logs = np.log(sizes + np.quantile(sizes, 0.25) / 10 + _TINY)
    tree, held_out_logs = _fit_tree(sites, logs)
    if tree is None:
        return smooth, False
    stepped = _smooth_scale(sites, residuals, tree, np.exp(held_out_logs))

    def error(noise: Noise) -> float:
        return float(np.cov(logs - np.log(noise.scales), aweights=sites.regression.weights))

    return min(smooth, stepped, key=error), True


def _smooth_scale(sites: Sites, residuals: Array, tree: Any, factors: Array) -> Noise:
    """The root of a residual's size has a light tail, so least squares suits it."""
    regression, roots = sites.regression, np.sqrt(np.abs(residuals) / factors)[:, None]
    fitted = regression.fit(roots, _RIDGE_FACTOR * regression.best_ridge(roots))
    floor = _LEAST_ROOT * np.average(roots[:, 0], weights=regression.weights) + _TINY
    scales = factors * np.maximum(roots - fitted.residuals, floor)[:, 0] ** 2
    return Noise(fitted, floor, tree, residuals, scales)


def _fit_tree(sites: Sites, logs: Array) -> tuple[Any, Array]:
    """Return a tree and its held-out predictions, or None if no split is better than chance."""
    from sklearn.model_selection import PredefinedSplit, cross_val_predict
    from sklearn.tree import DecisionTreeRegressor

    columns, weights = sites.columns, sites.regression.weights
    folds = np.unique(sites.groups, return_inverse=True)[1] % _N_FOLDS
    if not columns.size or not folds.any() or np.ptp(logs) == 0:
        return None, logs
    # On noise, the best of so many splits lowers the variance by about this share.
    by_chance = 2 * np.log(columns.size) / len(logs)
    tree = DecisionTreeRegressor(
        min_samples_leaf=_LEAST_LEAF_ROWS,
        max_leaf_nodes=_MAX_LEAVES,
        min_impurity_decrease=by_chance * float(np.cov(logs, aweights=weights)),
        random_state=0,
    )
    if tree.fit(columns, logs, weights).get_n_leaves() == 1:
        return None, logs
    options = {"cv": PredefinedSplit(folds), "params": {"sample_weight": weights}}
    return tree, cross_val_predict(tree, columns, logs, **options)


# The shape of the residuals is measured at these ranks of the prediction, with Gaussian weights.
# They are wider where this few rows would fall within one standard deviation of a rank.
_RANKS, _RANK_SPREAD, _LEAST_NEIGHBOURS = np.linspace(0, 1, 21), 0.06, 100
# A held-out prediction is lower where the row's own target is higher. Among rows that the model
# treats alike, ranks would sort the residuals. So they are blurred, over this share of a residual.
RANK_BLUR = 0.2
# An atom is a value that so many independent targets share, with a least share of the weight: one
# at an end of the range, and one within it. On whole numbers, atoms lower the pinball loss by up to
# 4%. Rarer ones would add little to that, and raise the coverage above its level.
_LEAST_SHARING, _LEAST_AT_END, _LEAST_WITHIN = 3, 0.002, 0.05
_ALL_LEVELS = (np.arange(200) + 0.5) / 200


@dataclass(frozen=True, eq=False)
class _Shape:
    """The distribution of one target's residuals over their scales, at each of `_RANKS`."""

    predictions: Array  # in increasing order
    ranks: Array  # of these predictions
    ratios: Array  # in increasing order
    places: Array  # each ratio's level, at each rank

    def quantiles(self, centres: Array, levels: Array) -> Array:
        """Return shape (rows, levels). It rises with the level, as each of its terms does."""
        table = np.array([np.interp(levels, places, self.ratios) for places in self.places])
        own = np.interp(centres, self.predictions, self.ranks)
        return np.column_stack([np.interp(own, _RANKS, column) for column in table.T])


class _Atoms(NamedTuple):
    """Shared values in increasing order. Each takes the quantiles between its start and its end."""

    values: Array
    starts: Array
    ends: Array

    def snap(self, quantiles: Array) -> Array:
        """Move quantiles to their atom, and keep the others between the atoms on either side."""
        lowest = np.r_[-np.inf, self.values][self.starts.searchsorted(quantiles, "right")]
        highest = np.r_[self.values, np.inf][self.ends.searchsorted(quantiles)]
        return np.minimum(np.maximum(quantiles, lowest), highest)


class Residuals(NamedTuple):
    """Some held-out rows, as positions among those given, in the targets' own units."""

    rows: Array
    weights: Array
    groups: Array
    predictions: Array
    targets: Array
    ends: Array  # the least and the greatest of all the training targets


@stored("spread")
@dataclass(frozen=True, eq=False)
class QuantileModel(WithoutCaches):
    """Some held-out rows. `predictions`, `residuals` and `atoms` have a column for each target."""

    kernel: Joined
    kernel_weights: Array
    rows: PreparedRows
    weights: Array
    groups: Array  # without groups, each row has its own
    predictions: Array
    residuals: Array
    atoms: Array  # the row's target if that is an atom, and otherwise NaN
    limits: Array  # the least and the greatest value that each target can take, if it has them
    rank_blur: float
    table_parts: Array  # the parts of the kernel on whose columns the noise may jump

    @classmethod
    def of(
        cls, kernel: Joined, kernel_weights: Array, rows: PreparedRows, residuals: Residuals
    ) -> "QuantileModel":
        atoms = find_atoms(residuals.targets, residuals.weights, residuals.groups)
        table_parts = [k for k, part in enumerate(rows.parts) if coded_columns(part) is not None]
        return cls(
            kernel=kernel,
            kernel_weights=kernel_weights,
            rows=rows,
            weights=residuals.weights / residuals.weights.mean(),
            groups=residuals.groups,
            predictions=residuals.predictions,
            residuals=residuals.targets - residuals.predictions,
            atoms=atoms,
            limits=natural_limits(residuals.ends, atoms),
            rank_blur=RANK_BLUR,
            table_parts=np.array(table_parts, dtype=np.intp),
        )

    @cached_property
    def _fits(self) -> list[tuple[Noise, _Shape, _Atoms]]:
        gram = combined(self.kernel, self.rows, self.rows, self.kernel_weights)
        regression = Ridge(gram, self.weights, self.groups)
        sites = Sites(gram, regression, self._columns(self.rows), self.groups)
        fits = []
        for target, predictions in enumerate(self.predictions.T):
            noise = fit_noise(sites, predictions, self.residuals[:, target])
            shape = self._shape(predictions, noise)
            fits.append((noise, shape, self._atoms(target, noise, shape)))
        return fits

    def quantiles(
        self, data: PreparedRows, centres: Array, variances: Array, levels: Array
    ) -> Array:
        """Return shape (rows, levels, targets). `variances` are those that absent views add."""
        found = np.empty((len(data), len(levels), centres.shape[1]))
        for part in chunks(len(data), 1024):
            values = combined(self.kernel, data[part], self.rows, self.kernel_weights)
            columns = self._columns(data[part])
            for target, (noise, shape, atoms) in enumerate(self._fits):
                predictions = centres[part, target]
                middles, scales = noise.predict(predictions, values, columns)
                square = np.average((noise.residuals / noise.scales) ** 2, weights=self.weights)
                scales = np.hypot(scales, np.sqrt(variances[part, target] / (square + 1e-300)))
                offsets = scales[:, None] * shape.quantiles(predictions, levels)
                found[part, :, target] = atoms.snap(middles[:, None] + offsets)
        return np.clip(found, *self.limits)

    def _columns(self, rows: PreparedRows) -> Array:
        blocks = [coded_columns(rows.part(index)) for index in self.table_parts]
        return np.hstack([np.empty((len(rows), 0)), *(own for own in blocks if own is not None)])

    def _shape(self, predictions: Array, noise: Noise) -> _Shape:
        ratios = noise.residuals / noise.scales
        order = np.argsort(ratios)
        blur = self.rank_blur * np.average(np.abs(noise.residuals), weights=self.weights)
        if blur > 0:
            ranks = ndtr((predictions[:, None] - predictions) / blur).mean(axis=1)
        else:
            ranks = (rankdata(predictions) - 0.5) / len(predictions)
        design_effect = self._design_effect(ratios)
        width = max(_RANK_SPREAD, design_effect * _LEAST_NEIGHBOURS / (2 * len(ranks)))
        masses = (self.weights * np.exp(-(((ranks - _RANKS[:, None]) / width) ** 2) / 2))[:, order]
        totals = masses.sum(axis=1, keepdims=True)
        # A new residual falls below the k-th of n independent ones with chance k / (n + 1).
        one_draw = design_effect * np.sum(masses**2, axis=1, keepdims=True) / totals
        places = (masses.cumsum(axis=1) + (one_draw - masses) / 2) / (totals + one_draw)
        return _Shape(np.sort(predictions), np.sort(ranks), ratios[order], places)

    def _design_effect(self, ratios: Array) -> float:
        """Return how many rows are worth one independent row, as those of a group are alike."""
        ranks = rankdata(ratios)
        deviations = self.weights * (ranks - np.average(ranks, weights=self.weights))
        sums = np.bincount(self.groups, deviations)
        return max(sums @ sums / (deviations @ deviations + 1e-300), 1.0)

    def _atoms(self, target: int, noise: Noise, shape: _Shape) -> _Atoms:
        """Give each atom the share of the held-out rows' quantiles that it has of their targets."""
        shares, shared = self.weights / self.weights.sum(), self.atoms[:, target]
        is_atom = ~np.isnan(shared)
        values, masses = distribution(shared[is_atom], shares[is_atom])
        if not len(values):
            return _Atoms(values, values, values)
        predictions = self.predictions[:, target]
        targets = np.where(is_atom, shared, predictions + self.residuals[:, target])
        below = shares @ (targets[:, None] < values)
        offsets = noise.scales[:, None] * shape.quantiles(predictions, _ALL_LEVELS)
        pooled = ((targets - noise.residuals)[:, None] + offsets).ravel()
        order = np.argsort(pooled)
        pooled_shares = np.repeat(shares / len(_ALL_LEVELS), len(_ALL_LEVELS))[order]
        places = pooled_shares.cumsum() - pooled_shares / 2
        starts, ends = np.interp([below, below + masses], places, pooled[order])
        return _Atoms(values, starts, ends)


def coded_columns(prepared: object) -> Array | None:
    """Return the coded columns of rows that a table bank prepared, or None for other kernels."""
    if isinstance(prepared, Points):
        return prepared.dense
    if not isinstance(prepared, PreparedRows):
        return None
    # A view that may be absent bundles its rows with a mask of those that lack it.
    columns = coded_columns(prepared.part(0))
    return None if columns is None else np.where(prepared.part(1)[:, None], 0, columns)


def find_atoms(targets: Array, weights: Array, groups: Array) -> Array:
    """Return the targets, with NaN in place of those whose value few groups share."""
    atoms = np.full(targets.shape, np.nan)
    for column, found in zip(targets.T, atoms.T, strict=True):
        codes = np.unique(column, return_inverse=True)[1]
        n_groups = np.bincount(np.unique(np.c_[codes, groups], axis=0)[:, 0])
        least_shares = np.full(len(n_groups), _LEAST_WITHIN)
        least_shares[[0, -1]] = _LEAST_AT_END
        is_heavy = np.bincount(codes, weights) > least_shares * weights.sum()
        is_atom = ((n_groups >= _LEAST_SHARING) & is_heavy)[codes]
        found[is_atom] = column[is_atom]
    return atoms


def natural_limits(ends: Array, atoms: Array) -> Array:
    """Return an end of each target's range if it is an atom, such as a top score; or 0, or none."""
    others = np.array([np.where(ends[0] >= 0, 0, -np.inf), np.full(ends.shape[1], np.inf)])
    return np.where((atoms == ends[:, None]).any(axis=1), ends, others)
