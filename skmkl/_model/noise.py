"""How large a regression's noise is at each row, learned from its held-out residuals.

A ridge regression on the model's own kernel follows smooth changes of the noise. That kernel was
learned for the mean, and blurs a jump, so a small tree on the table's columns may come first.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._utils.arrays import Array
from .._utils.ridge import Ridge, RidgeFit

# The root of a scale is at least this share of its mean, so that no interval collapses.
_LEAST_ROOT = 0.3
# The ridge is this many times the one of least leave-one-out error, because the square of a noisy
# root is noisier still. It lowers the pinball loss by 0.6%.
_RIDGE_FACTOR = 3.0
_N_FOLDS, _MAX_LEAVES, _LEAST_LEAF_ROWS = 5, 8, 20
_TINY = 1e-150


class GroupRidge(Ridge):
    """A ridge regression whose held-out residuals leave out each row's whole group."""

    def __init__(self, gram: Array, weights: Array, groups: Array) -> None:
        super().__init__(gram, weights)
        members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
        self.shared = [rows for rows in members if 1 < len(rows) < len(groups)]

    def fit(self, y: Array, ridge: float) -> RidgeFit:
        fitted = super().fit(y, ridge)
        factors = 1 / (np.maximum(self.values, 0) + ridge)
        pull = self.vectors @ (factors * self.of_ones)
        for rows in self.shared:
            block = self.vectors[rows] * factors @ self.vectors[rows].T
            block -= np.outer(pull[rows], pull[rows]) / pull.sum()
            fitted.residuals[rows] = np.linalg.solve(block, fitted.coef[rows])
        return fitted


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
    regression = GroupRidge(sites.gram, weights / weights.mean(), sites.groups)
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
