"""Quantiles of a regression's targets, from its held-out residuals.

Each row's noise has a scale. The residuals over their scales give the quantiles, with more weight
on rows whose prediction is near the row's own. Values that many targets share are then met exactly.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr
from scipy.stats import rankdata

from .._gram.predictors import combined
from .._persistence import WithoutCaches, stored
from .._utils.arrays import Array, chunks, distribution
from ..kernels._joined import Joined, PreparedRows
from ..kernels._table.metric import Points
from .noise import GroupRidge, Noise, Sites, fit_noise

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


@stored("spread")
@dataclass(frozen=True, eq=False)
class Spread(WithoutCaches):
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

    @cached_property
    def _fits(self) -> list[tuple[Noise, _Shape, _Atoms]]:
        gram = combined(self.kernel, self.rows, self.rows, self.kernel_weights)
        regression = GroupRidge(gram, self.weights, self.groups)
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
