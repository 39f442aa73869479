"""How well held-out scores rank their targets, and the test of one ranking against another.

With `a` a class's indicator or a target's rank, a pair of rows of one fold counts
``(a_i - a_j) * sign(f_i - f_j)``. The concordance is the sum over the pairs, as a share of what a
perfect ranking would get: ``2 * AUC - 1`` for a class, and Spearman's correlation for a target.

The pairs of rows whose order of events is known, and how a risk score ranks them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

from .._data.targets import Outcomes
from .._utils.arrays import Array


def _sums_over_later(keys: Array, scores: Array, weights: Array) -> Array:
    """For each i, the sum of weights[j] * sign(scores[i] - scores[j]) where keys[j] > keys[i].

    Two keys first differ in one bit, so each bit settles its own pairs, with one sort.
    """
    ranks, sums = np.unique(scores, return_inverse=True)[1], np.zeros(len(keys))
    for bit in range(int(keys.max()).bit_length()):
        is_later, starts = (keys >> bit) & 1 == 1, (keys >> (bit + 1)) * len(keys)
        places = (starts + ranks)[is_later]
        order = np.argsort(places)
        totals = np.r_[0, weights[is_later][order].cumsum()]
        start, own = starts[~is_later], (starts + ranks)[~is_later]
        edges = np.array([start, own, own + 1, start + len(keys)])
        first, below, not_above, last = totals[places[order].searchsorted(edges)]
        sums[~is_later] += (below - first) - (last - not_above)
    return sums


class Pairs:
    """Harrell's pairs: an event, and a row that outlived it or was censored at the same time."""

    def __init__(self, outcomes: Outcomes, weights: Array | None = None) -> None:
        self.events = outcomes.events
        self.weights = np.ones(len(self.events)) if weights is None else weights
        self.keys = 2 * np.unique(outcomes.times, return_inverse=True)[1] + ~self.events
        # Each row's pairs, by their weight: those in which it is the earlier, and the later.
        masses = np.bincount(self.keys, self.weights)
        deaths = np.bincount(self.keys, self.weights * self.events)
        later = np.r_[masses[:0:-1].cumsum()[::-1], 0]
        self.as_earlier = self.weights * self.events * later[self.keys]
        self.as_later = self.weights * (deaths.cumsum() - deaths)[self.keys]

    def _wins_as_earlier(self, scores: Array) -> Array:
        return self.weights * self.events * _sums_over_later(self.keys, scores, self.weights)

    def wins(self, scores: Array) -> Array:
        """For each row, its pairs that the scores rank rightly, less those they rank wrongly."""
        reversed_keys, deaths = self.keys.max() - self.keys, self.weights * self.events
        as_later = self.weights * _sums_over_later(reversed_keys, -scores, deaths)
        return self._wins_as_earlier(scores) + as_later

    def concordance(self, scores: Array) -> float:
        """The share of the pairs whose earlier event has the higher score. A tie counts half."""
        if not self.as_earlier.any():
            raise ValueError(
                "No row of y is known to outlive another's event, so there is nothing to rank. "
                "Score more rows."
            )
        return float(0.5 + self._wins_as_earlier(scores).sum() / self.as_earlier.sum() / 2)


@dataclass(frozen=True)
class Gain:
    """A difference in concordance, the half width of its interval, and its one-sided p-value."""

    value: float
    margin: float
    p: float


def _signed_sums(values: Array, scores: Array) -> Array:
    """sum_j values[j] * sign(scores[i] - scores[j]), for each i, in each column."""
    sums = np.empty(values.shape)
    for column, (value, score) in enumerate(zip(values.T, scores.T, strict=True)):
        level = np.unique(score, return_inverse=True)[1]
        tied = np.bincount(level, value)
        sums[:, column] = (2 * tied.cumsum() - tied - tied.sum())[level]
    return sums


def _ranks(scores: Array) -> Array:
    return _signed_sums(np.ones(scores.shape), scores)


def _pair_sums(codes: Array, scores: Array) -> Array:
    """What each row's pairs count."""
    return codes * _ranks(scores) - _signed_sums(codes, scores)


def _residuals(values: Array, known: Array) -> Array:
    """What a regression on `known` leaves of each column. Both are centred."""
    return values - known * (values * known).sum(axis=0) / np.maximum((known**2).sum(axis=0), 1)


def _by_unit(values: Array, units: Array) -> Array:
    sums = np.zeros((units.max() + 1, *values.shape[1:]))
    np.add.at(sums, units, values)
    return sums


def _shuffled_variance(codes: Array, ranks: Array, units: Array) -> float:
    """The variance of sum(codes * ranks) if the units' mean ranks were dealt at random.

    The units are independent, so what varies within each adds its own square.
    """
    sizes = np.bincount(units)[:, None]
    totals, means = _by_unit(codes, units), _by_unit(ranks, units) / sizes
    within = _by_unit((codes * (ranks - means[units])).sum(axis=1), units)
    means -= means.mean(axis=0)
    between = np.sum((totals.T @ totals) * (means.T @ means)) / max(len(sizes) - 1, 1)
    return float(between + within @ within)


class Concordance:
    """The held-out targets of some folds, against which scores are compared.

    `targets` has a column for each class or target. `units` labels the rows that belong together.
    The columns count equally, and the folds by their rows.
    """

    def __init__(self, targets: Sequence[Array], units: Sequence[Array]) -> None:
        self.units = [np.unique(each, return_inverse=True)[1] for each in units]
        codes = [_ranks(target) / len(target) ** 2 for target in targets]
        best = np.vstack([_pair_sums(code, code) for code in codes]).sum(axis=0)
        self.compared = best > 0  # the columns that vary within some fold
        factors = self.compared / np.where(self.compared, best * self.compared.sum(), 1)
        self.codes = [code * factors for code in codes]
        self.shares = self._influences(self.codes)

    @property
    def freedom(self) -> int:
        return max(int(np.count_nonzero(self.shares)) - 1, 1)

    def _influences(self, scores: Sequence[Array]) -> Array:
        """The part of the concordance that each unit has a hand in. Every pair has two rows."""
        sums = map(_pair_sums, self.codes, scores)
        pieces = zip(sums, self.units, strict=True)
        return 2 * np.concatenate([_by_unit(each.sum(axis=1), units) for each, units in pieces])

    def gain(
        self, scores: Sequence[Array], baseline: Sequence[Array] | None, confidence: float
    ) -> Gain:
        """Compare the folds' scores with those of another model, or with chance."""
        influences = self._influences(scores)
        if baseline is not None:
            influences = influences - self._influences(baseline)
        value = float(influences.sum() / 2)
        spread = float(np.sum((influences - value * self.shares) ** 2))
        # The spread can vanish by luck, as for a perfect score. So add one unit, ranked by chance.
        variance = spread + self.shares.max() ** 2
        margin = float(np.sqrt(variance) * stdtrit(self.freedom, (1 + confidence) / 2))
        if baseline is None:  # shuffling gives the variance of chance even where few rows differ
            folds = zip(self.codes, map(_ranks, scores), self.units, strict=True)
            variance = max(spread, 4 * sum(_shuffled_variance(*fold) for fold in folds))
        return Gain(value, margin, self._p(value, variance))

    def partial_p(self, scores: Sequence[Array], rest: Sequence[Array]) -> float:
        """The p-value of the scores' rank correlation with the targets, given other scores."""
        value = variance = 0.0
        for codes, units, own, other in zip(self.codes, self.units, scores, rest, strict=True):
            known = _ranks(other)
            codes, ranks = _residuals(codes, known), _residuals(_ranks(own), known)
            value += float(np.sum(codes * ranks))
            lost_freedom = (len(codes) - 1) / max(len(codes) - 2, 1)
            variance += _shuffled_variance(codes, ranks, units) * lost_freedom
        return self._p(value, variance)

    def _p(self, value: float, variance: float) -> float:
        return float(stdtr(self.freedom, -value / np.sqrt(variance))) if variance > 1e-24 else 1.0


class HarrellConcordance(Concordance):
    """The same for survival outcomes. Only pairs whose order of events is known count.

    A row's code is its Gehan score: the rows that it is known to precede, less those it follows.
    """

    def __init__(self, outcomes: Sequence[Outcomes], units: Sequence[Array]) -> None:
        self.units = [np.unique(each, return_inverse=True)[1] for each in units]
        self.pairs = [Pairs(each) for each in outcomes]
        counts = [pairs.as_earlier + pairs.as_later for pairs in self.pairs]
        self.best = sum(own.mean() for own in counts)
        self.compared = np.ones(1, dtype=bool)
        self.codes = [
            (pairs.as_earlier - pairs.as_later)[:, None] / (len(own) ** 2 * self.best)
            for pairs, own in zip(self.pairs, counts, strict=True)
        ]
        self.shares = self._by_units(counts)

    def _by_units(self, sums: Sequence[Array]) -> Array:
        pieces = zip(sums, self.units, strict=True)
        return 2 * np.concatenate([_by_unit(s / len(s), units) for s, units in pieces]) / self.best

    def _influences(self, scores: Sequence[Array]) -> Array:
        pieces = zip(self.pairs, scores, strict=True)
        return self._by_units([pairs.wins(own[:, 0]) for pairs, own in pieces])
