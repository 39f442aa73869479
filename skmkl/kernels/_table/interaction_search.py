"""Which few features act together: a greedy search by marginal likelihood, on histograms.

A term is a set of features, with the product of their bins' kernels. In that product's eigenbasis
the residuals' coefficients are nearly independent, so a term's likelihood has a closed form.
"""

import heapq
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from math import prod

import numpy as np

from ..._utils.arrays import Array
from ..._utils.limits import LIMITS
from .bins import Bins, add_from_bins, along_axes, bin_sums
from .examples import Examples

Term = tuple[int, ...]

_MAX_TERMS, _MAX_ORDER, _MAX_CELLS = 24, 6, 16_384
# A term is taken if its gain, measured afresh, is this share of the best gain known of another.
_GOOD_ENOUGH = 0.7
_VARIANCES = np.geomspace(1e-4, 3, 14)  # of a term, over that of the residuals
# A cell whose few residuals are all small is not free of noise. It gets this share of the mean.
_NOISE_FLOOR = 1 / 6
_ADDITIVE_SWEEPS = 3


@dataclass(frozen=True)
class _Estimate:
    """A term's gain in nats, its likeliest variance, and its coefficients' posterior means."""

    gain: float
    variance: float
    coef: Array


class _Residuals:
    """What the terms so far leave of the targets."""

    def __init__(self, data: Examples, bins: list[Bins]) -> None:
        self.bins = bins
        self.codes = [one(data.rows.dense[:, one.feature]).astype(np.int32) for one in bins]
        self.spectra = [one.spectrum() for one in bins]
        self.precisions = data.precisions[:, None]
        self._become(np.array(data.targets, order="C"))

    def _become(self, values: Array) -> None:
        self.values, self.weighted = values, values * self.precisions
        self.noise = float(np.vdot(self.weighted, values)) / values.size + 1e-12
        own = (self.weighted**2).mean(axis=1, keepdims=True)
        self.squares = (1 - _NOISE_FLOOR) * own + _NOISE_FLOOR * self.noise * self.precisions

    def _cells(self, term: Term) -> Array:
        cells = self.codes[term[0]]
        for j in term[1:]:
            cells = cells * len(self.bins[j]) + self.codes[j]
        return cells

    def estimate(self, term: Term) -> _Estimate:
        cells, n_cells = self._cells(term), prod(len(self.bins[j]) for j in term)
        values, bases = zip(*(self.spectra[j] for j in term), strict=True)
        sums = along_axes(list(bases), bin_sums(cells, self.weighted, n_cells))
        squares = bin_sums(cells, self.squares, n_cells)
        noises = along_axes([basis**2 for basis in bases], squares)[:, 0] + 1e-30
        # A coefficient's ratio of signal to noise is its strength times the term's variance.
        strengths = reduce(np.multiply.outer, values).ravel() * noises / self.noise
        # Coefficients of about equal strength are counted together.
        grades = np.maximum(np.round(4 * np.log(strengths)) + 40, 0).astype(np.intp)
        counts = np.bincount(grades) * sums.shape[1]
        energies = np.bincount(grades, np.einsum("ck,ck->c", sums, sums) / noises)
        ratios = np.outer(_VARIANCES, np.exp((np.arange(len(counts)) - 40) / 4))
        gains = (ratios / (1 + ratios) @ energies - np.log1p(ratios) @ counts) / 2
        variance = _VARIANCES[gains.argmax()]
        shrinkage = variance * strengths / (1 + variance * strengths) * self.noise / noises
        return _Estimate(gains.max(), variance * self.noise, sums * shrinkage[:, None])

    def subtract(self, term: Term, coef: Array) -> None:
        """The step is searched for, because dependent features make the coefficients overlap."""
        table = along_axes([self.spectra[j][1].T for j in term], coef)
        fitted = np.zeros_like(self.values)
        add_from_bins(self._cells(term), table, fitted)
        step = np.vdot(fitted, self.weighted) / (np.vdot(fitted, fitted * self.precisions) + 1e-300)
        self._become(self.values - min(step, 1) * fitted)


def find_terms(data: Examples, bins: list[Bins]) -> dict[Term, float]:
    """Sets of positions in `bins`, each with its share of the targets' variance.

    The candidates are all the pairs, and each term that was taken with one feature more.
    """
    residuals, features = _Residuals(data, bins), range(len(bins))
    for j in [*features] * _ADDITIVE_SWEEPS:
        residuals.subtract((j,), residuals.estimate((j,)).coef)
    queue: list[tuple[float, Term]] = []
    seen: set[Term] = set()

    def offer(term: Term) -> None:
        n_cells = prod(len(bins[j].knots) for j in term)
        if term not in seen and len(term) <= _MAX_ORDER and n_cells <= _MAX_CELLS:
            seen.add(term)
            heapq.heappush(queue, (-residuals.estimate(term).gain, term))

    for pair in combinations(features, 2):
        offer(pair)
    found: dict[Term, float] = {}
    while queue and -queue[0][0] > LIMITS.least_interaction_gain and len(found) < _MAX_TERMS:
        term = heapq.heappop(queue)[1]
        estimate = residuals.estimate(term)
        if estimate.gain <= LIMITS.least_interaction_gain:
            continue
        if queue and estimate.gain < -_GOOD_ENOUGH * queue[0][0]:
            heapq.heappush(queue, (-estimate.gain, term))
            continue
        found[term] = estimate.variance
        residuals.subtract(term, estimate.coef)
        residuals.subtract(term, residuals.estimate(term).coef)
        for j in set(features).difference(term):
            offer(tuple(sorted((*term, j))))
    return found
