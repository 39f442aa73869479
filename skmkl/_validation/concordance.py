"""Tests of how well held-out scores rank their targets, and the folds that keep them valid.

`forward_folds` makes folds whose evidence adds up. `Concordance` compares a model's scores on them
with chance, or with another model's. Each pair of rows within a fold counts for the scores if they
order it rightly, and against them if not. The concordance is the sum, as a share of what a perfect
ranking would get. How much a pair counts depends on the targets: see `_RankPairs` for classes and
numbers, and `Pairs` for survival outcomes.

A *unit* is one independent piece of evidence: a group if there are groups, and otherwise a row.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from .._data.targets import Outcomes
from .._utils.arrays import Array
from .._utils.parameters import check_number

# The first fold's model needs rows to learn from. With the default of 5 folds it gets 2 / 7.
_PARTS_THAT_ONLY_TRAIN = 2


class Fold(NamedTuple):
    """The positions of the training rows, and of the held-out rows."""

    train: Array
    test: Array


def forward_folds(cv: Any, y: Array, strata: Array, groups: Array | None, seed: int) -> list[Fold]:
    """Return folds that are held out in turn, and join the training rows only after their turn.

    In ordinary cross-validation each of two folds trains the model that scores the other, so their
    errors are dependent, and a test that adds them up finds effects that are not there.

    `cv` is a number of folds, a splitter or its splits. `strata` and `groups` are codes from 0.
    A fold with one held-out row, or with one value of y to train on, is left out.
    """
    units = np.arange(len(y)) if groups is None else groups
    if isinstance(cv, str) or not (hasattr(cv, "split") or np.iterable(cv)):
        n_folds = check_number("cv", 5 if cv is None else cv, "[1, inf)", integer=True)
        folds = _deal_folds(n_folds + _PARTS_THAT_ONLY_TRAIN, strata, units, seed)
    else:
        labels = strata if y.dtype.names else y  # a splitter cannot read survival outcomes
        splits = cv.split(np.empty((len(y), 0)), labels, groups) if hasattr(cv, "split") else cv
        folds = _without_later_rows(list(splits), units)
    return [fold for fold in folds if len(fold.test) > 1 and len(np.unique(y[fold.train])) > 1]


def _deal_folds(n_parts: int, strata: Array, units: Array, seed: int) -> list[Fold]:
    """Deal each stratum's units at random into parts, each of which trains the later ones.

    The first part gets a unit of every stratum, however rare, which scikit-learn's splitters do
    not promise. A group belongs to the rarest stratum among its rows.
    """
    commonness = np.bincount(strata).argsort(kind="stable").argsort()[strata]
    unit_strata = np.full(units.max() + 1, commonness.max())
    np.minimum.at(unit_strata, units, commonness)
    rng = np.random.default_rng(seed)
    parts = np.empty(len(unit_strata), dtype=int)
    for stratum in np.unique(unit_strata):
        members = rng.permutation(np.flatnonzero(unit_strata == stratum))
        parts[members] = np.arange(len(members)) * n_parts // len(members)
    parts = parts[units]
    held_out = np.unique(parts[parts >= _PARTS_THAT_ONLY_TRAIN])
    return [Fold(np.flatnonzero(parts < part), np.flatnonzero(parts == part)) for part in held_out]


def _without_later_rows(splits: list[tuple[Array, Array]], units: Array) -> list[Fold]:
    """Return a splitter's folds, without the training rows that a later fold holds out."""
    rows = np.arange(len(units))
    is_later = np.zeros(len(units), dtype=bool)
    folds = []
    for train, test in reversed(splits):
        train, test = rows[train], rows[test]  # they may be masks or lists
        if np.isin(units[test], units[np.union1d(train, rows[is_later])]).any():
            raise ValueError(
                "cv holds out a row or a group more than once, or trains on it in the same fold, "
                "and the p-values would count it as new evidence. Pass a number of folds, or a "
                "splitter such as KFold or TimeSeriesSplit; with groups, GroupKFold."
            )
        is_later[test] = True
        folds.append(Fold(train[~is_later[train]], test))
    return folds[::-1]


class Gain(NamedTuple):
    """A gain in score, the ends of its interval, and its one-sided p-value."""

    value: float
    low: float
    high: float
    p: float

    def interval(self, origin: float = 0.0) -> tuple[float, float]:
        """Return the interval of the gain, added to the score that it was measured from."""
        return origin + self.low, origin + self.high


class Concordance:
    """The targets of some held-out rows, against which their scores are tested.

    `targets` are survival outcomes, or have a column for each class (booleans) or for each numeric
    target. The scores that the methods take have the same columns. `units` and `folds` number each
    row's unit and fold, and a row whose fold is -1 is not ranked. `confidence` is the intervals'.

    The folds count by their rows. The columns count equally, if `is_scored` says that they vary
    within some fold. `metric` names the score, and `chance` is that of a random ranking.
    """

    def __init__(
        self, targets: Array | Outcomes, units: Array, folds: Array, confidence: float
    ) -> None:
        self.units = units
        self.confidence = confidence
        self.rows = [np.flatnonzero(folds == fold) for fold in np.unique(folds[folds >= 0])]
        self.pairs: Sequence[Pairs | _RankPairs]
        if isinstance(targets, Outcomes):
            self.metric, self.chance = "concordance", 0.5
            self.pairs = [Pairs(targets[rows]) for rows in self.rows]
        else:
            is_class = targets.dtype == bool
            self.metric, self.chance = ("AUC", 0.5) if is_class else ("rank correlation", 0.0)
            self.pairs = [_RankPairs(targets[rows]) for rows in self.rows]
        best = np.sum([pairs.best_wins.mean(axis=0) for pairs in self.pairs], axis=0)
        self.is_scored = best > 0
        # Each column's weight, under which a perfect ranking has a concordance of 1.
        self.weights = self.is_scored / np.where(self.is_scored, best * self.is_scored.sum(), 1)
        self.shares = self._by_unit(pairs.best_wins for pairs in self.pairs)
        self.freedom = max(np.count_nonzero(self.shares) - 1, 1)

    def gain(self, scores: Array, baseline: Array | None = None) -> Gain:
        """Compare a model's scores with another's, or with chance, in the units of `metric`."""
        scale = 1 - self.chance  # for example, a concordance c is an AUC of (1 + c) / 2
        if not self.is_scored.any():
            return Gain(0.0, -scale, scale, 1.0)
        influences = self._influences(scores)
        if baseline is not None:
            influences -= self._influences(baseline)
        value = influences.sum() / 2
        observed = np.sum((influences - value * self.shares) ** 2)
        # The observed variance can vanish by luck, as for a perfect score. So one more unit is
        # added, as if it were ranked by chance.
        variance = observed + self.shares.max() ** 2
        margin = np.sqrt(variance) * stdtrit(self.freedom, (1 + self.confidence) / 2)
        if baseline is None:  # shuffling gives the variance of chance even where few rows differ
            variance = max(observed, 4 * self._rank_statistic(scores)[1])
        limit = 1 if baseline is None else 2
        figures = scale * np.clip([value, value - margin, value + margin], -limit, limit)
        return Gain._make([*figures.tolist(), self._p_value(value, variance)])

    def partial_p(self, scores: Array, given: Array) -> float:
        """Return the p-value of the scores' rank correlation with the targets, given others."""
        return self._p_value(*self._rank_statistic(scores, given))

    def _rank_statistic(self, scores: Array, given: Array | None = None) -> tuple[float, float]:
        """Return the sum of the targets' ranks times the scores', and its variance under shuffling.

        The ranks of any `given` scores are first regressed out of both.
        """
        value = variance = 0.0
        for rows, pairs in zip(self.rows, self.pairs, strict=True):
            targets = pairs.ranks * self.weights / len(rows) ** 2
            ranks = _ranks(scores[rows])
            lost_freedom = 1.0
            if given is not None:
                known = _ranks(given[rows])
                targets, ranks = _residuals(targets, known), _residuals(ranks, known)
                lost_freedom = (len(rows) - 1) / max(len(rows) - 2, 1)
            value += np.sum(targets * ranks)
            variance += _shuffled_variance(targets, ranks, self.units[rows]) * lost_freedom
        return value, variance

    def _influences(self, scores: Array) -> Array:
        """Return the part of the concordance that each unit has a hand in."""
        folds = zip(self.rows, self.pairs, strict=True)
        return self._by_unit(pairs.wins(scores[rows]) for rows, pairs in folds)

    def _by_unit(self, wins: Iterable[Array]) -> Array:
        """Add up each fold's wins by unit. A pair has two rows, so each pair counts twice."""
        by_row = np.zeros(len(self.units))
        for rows, of_fold in zip(self.rows, wins, strict=True):
            by_row[rows] = of_fold @ self.weights / len(rows)
        return 2 * np.bincount(self.units, by_row)

    def _p_value(self, value: float, variance: float) -> float:
        return float(stdtr(self.freedom, -value / np.sqrt(variance))) if variance > 1e-24 else 1.0


def _residuals(values: Array, known: Array) -> Array:
    """Return what a regression on its column of `known` leaves of each column. Both are centred."""
    return values - known * (values * known).sum(axis=0) / np.maximum((known**2).sum(axis=0), 1)


def _shuffled_variance(targets: Array, ranks: Array, units: Array) -> float:
    """Return the variance of ``sum(targets * ranks)`` if the units' mean ranks were shuffled.

    The units are independent, so what varies within each adds its own square.
    """
    _, units, sizes = np.unique(units, return_inverse=True, return_counts=True)
    totals = np.column_stack([np.bincount(units, column) for column in targets.T])
    means = np.column_stack([np.bincount(units, column) for column in ranks.T]) / sizes[:, None]
    within = np.bincount(units, (targets * (ranks - means[units])).sum(axis=1))
    means -= means.mean(axis=0)
    between = np.sum((totals.T @ totals) * (means.T @ means)) / max(len(sizes) - 1, 1)
    return float(between + within @ within)


class _RankPairs:
    """The pairs of rows, for classes or numbers. A pair counts by the difference of its ranks.

    The concordance is then ``2 * AUC - 1`` for a class, and Spearman's correlation for a number.
    `best_wins` are the wins of a perfect ranking.
    """

    def __init__(self, targets: Array) -> None:
        self.ranks = _ranks(targets)
        self.best_wins = self.wins(self.ranks)

    def wins(self, scores: Array) -> Array:
        """Return for each row i the mean over j of ``(r[i] - r[j]) * sign(f[i] - f[j])``.

        Here r are the targets' ranks and f the scores, both of shape (n_rows, n_columns).
        """
        return (self.ranks * _ranks(scores) - _signed_sums(self.ranks, scores)) / len(scores)


def _signed_sums(values: Array, scores: Array) -> Array:
    """Return for each i the sum of ``values[j] * sign(scores[i] - scores[j])``, in each column."""
    sums = np.empty(values.shape)
    for column in range(values.shape[1]):
        levels = np.unique(scores[:, column], return_inverse=True)[1]
        totals = np.bincount(levels, values[:, column])
        sums[:, column] = (2 * totals.cumsum() - totals - totals.sum())[levels]
    return sums


def _ranks(scores: Array) -> Array:
    """Return centred ranks: in each column, the number of rows below less the number above."""
    return _signed_sums(np.ones(scores.shape), scores)


class Pairs:
    """Harrell's pairs: an event, and a row that outlived it or was censored at the same time.

    `ranks` has each row's Gehan score: the rows that it is known to precede, less those that it
    follows. `best_wins` has the wins of a perfect ranking. Both are columns, and count by weight.
    """

    def __init__(self, outcomes: Outcomes, weights: Array | None = None) -> None:
        self.weights = np.ones(len(outcomes.events)) if weights is None else weights
        self.event_weights = self.weights * outcomes.events
        # These order the rows by time, with the censored ones after the events of the same time.
        self.keys = 2 * np.unique(outcomes.times, return_inverse=True)[1] + ~outcomes.events
        rows = np.bincount(self.keys, self.weights)
        events = np.bincount(self.keys, self.event_weights)
        # The weight of each row's pairs: those in which it is the earlier row, and the later.
        self.as_earlier = self.event_weights * np.r_[rows[:0:-1].cumsum()[::-1], 0][self.keys]
        as_later = self.weights * (events.cumsum() - events)[self.keys]
        self.ranks = (self.as_earlier - as_later)[:, None]
        self.best_wins = (self.as_earlier + as_later)[:, None]

    def concordance(self, scores: Array) -> float:
        """Return the share of the pairs whose earlier row has the higher score. A tie is half."""
        if not self.as_earlier.any():
            raise ValueError(
                "No row of y is known to outlive another's event, so there is nothing to rank. "
                "Score more rows."
            )
        wins = self.event_weights @ _sums_over_later(self.keys, scores, self.weights)
        return float(0.5 + wins / self.as_earlier.sum() / 2)

    def wins(self, scores: Array) -> Array:
        """Return each row's pairs that a column of scores ranks rightly, less the others."""
        risks = scores[:, 0]
        as_earlier = _sums_over_later(self.keys, risks, self.weights)
        as_later = _sums_over_later(self.keys.max() - self.keys, -risks, self.event_weights)
        return (self.event_weights * as_earlier + self.weights * as_later)[:, None]


def _sums_over_later(keys: Array, scores: Array, weights: Array) -> Array:
    """Return for each i the sum of ``weights[j] * sign(scores[i] - scores[j])`` over larger keys.

    Two keys agree in their leading bits, and then differ in one. So each bit settles its own pairs
    with one sort, by the leading bits and then by score, and the time is O(n log^2 n).
    """
    ranks = np.unique(scores, return_inverse=True)[1]
    sums = np.zeros(len(keys))
    for bit in range(int(keys.max()).bit_length()):
        is_later = (keys >> bit) & 1 == 1
        starts = (keys >> (bit + 1)) * len(keys)  # of the block of equal leading bits
        places = starts + ranks
        order = np.argsort(places[is_later])
        totals = np.r_[0, weights[is_later][order].cumsum()]
        edges = np.array([starts, places, places + 1, starts + len(keys)])[:, ~is_later]
        first, below, not_above, last = totals[places[is_later][order].searchsorted(edges)]
        sums[~is_later] += (below - first) - (last - not_above)
    return sums
