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

    `cv` is a number of folds, a splitter or its splits. `strata` has a code from 0 for each row,
    such as its class, and the folds are balanced by it. `groups` are such codes too, and a group
    stays in one fold. A fold with one held-out row, or with one value of y to train on, is left
    out.
    """
    units = np.arange(len(y)) if groups is None else groups
    if isinstance(cv, str) or not (hasattr(cv, "split") or np.iterable(cv)):
        n_folds = check_number("cv", 5 if cv is None else cv, "[1, inf)", integer=True)
        folds = _deal_folds(n_folds + _PARTS_THAT_ONLY_TRAIN, strata, units, seed)
    else:
        # A splitter cannot read survival outcomes, which are records, so it gets their strata.
        labels = strata if y.dtype.names else y
        splits = cv.split(np.empty((len(y), 0)), labels, groups) if hasattr(cv, "split") else cv
        folds = _without_later_rows(list(splits), units)
    return [fold for fold in folds if len(fold.test) > 1 and len(np.unique(y[fold.train])) > 1]


def _deal_folds(n_parts: int, strata: Array, units: Array, seed: int) -> list[Fold]:
    """Deal the rows at random into `n_parts` parts, and return a fold for each but the first two.

    A fold holds its part out, and trains on all the earlier parts. `units` and `strata` have a code
    for each row. A unit, which is a group or else one row, stays whole, and belongs to the rarest
    stratum among its rows. Each stratum is dealt evenly. The first part gets a unit of every
    stratum, however rare, which scikit-learn's splitters do not promise.
    """
    # This numbers each row's stratum by its size, from 0 for the rarest.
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
    """Return a splitter's folds, without the training rows that a later fold holds out.

    No two folds then train each other's models, which would make their errors dependent. `splits`
    has the (train, test) pairs in order, and `units` each row's group, or its position if there are
    none.
    """
    rows = np.arange(len(units))
    is_later = np.zeros(len(units), dtype=bool)
    folds = []
    for train, test in reversed(splits):
        # The splitter may give masks or lists, and these become positions.
        train, test = rows[train], rows[test]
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
    """How far a model's score is above chance or another model's, with an interval and a test."""

    value: float
    low: float  # This and `high` are the ends of the value's confidence interval.
    high: float
    p: float  # This is the one-sided p-value of a gain above 0.

    def interval(self, origin: float = 0.0) -> tuple[float, float]:
        """Return the gain's interval. With the score of chance as `origin`, it is the score's."""
        return origin + self.low, origin + self.high


class Concordance:
    """Tests how well models' scores rank the targets of some held-out rows.

    Only rows of the same fold are compared, since other folds were scored by other fits. The
    concordance is the pairs that the scores order rightly less those that they order wrongly, as a
    share of that figure for a perfect ranking. So it is 0 by chance, and at most 1. Each fold
    counts by its number of rows, and each column of the targets counts equally, unless `is_scored`
    says that it varies in no fold.

    `metric` names the familiar score in which results are reported, and `chance` is that score for
    a random ranking.
    """

    def __init__(
        self, targets: Array | Outcomes, units: Array, folds: Array, confidence: float
    ) -> None:
        """Count the pairs that the targets order, once for all the models that are to be tested.

        `targets` are survival outcomes, or have a column for each class (booleans) or numeric
        target. The scores that the methods take have the same columns. `units` numbers each row's
        group, or the row itself if there are no groups. `folds` numbers its fold, and a row whose
        fold is -1 is not ranked. `confidence` is the level of the intervals, such as 0.95.
        """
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
        # With these weights of the columns, a perfect ranking has a concordance of 1.
        self.weights = self.is_scored / np.where(self.is_scored, best * self.is_scored.sum(), 1)
        # This is each unit's share of all the pairs. A pair has two rows, so the shares add up to
        # 2.
        self.shares = self._by_unit(pairs.best_wins for pairs in self.pairs)
        # These are the degrees of freedom of Student's t: one less than the units that are in any
        # pair.
        self.freedom = max(np.count_nonzero(self.shares) - 1, 1)

    def gain(self, scores: Array, baseline: Array | None = None) -> Gain:
        """Return how much better `scores` rank the targets than a `baseline` does, or than chance.

        Both have shape (n_rows, n_columns), and the result is in the units of `metric`. The
        concordance is a sum over pairs, so its variance is estimated from how much of it each
        independent unit has a hand in, as in DeLong's test for the AUC.
        """
        # This converts to the metric. For example, a concordance c is an AUC of (1 + c) / 2.
        scale = 1 - self.chance
        if not self.is_scored.any():
            return Gain(0.0, -scale, scale, 1.0)
        influences = self._influences(scores)
        if baseline is not None:
            influences -= self._influences(baseline)
        # Each pair has been counted for both of its rows.
        value = influences.sum() / 2
        # If all the units were ranked equally well, each would have ``value * shares``.
        observed = np.sum((influences - value * self.shares) ** 2)
        # The observed variance can vanish by luck, as for a perfect score. So one more unit is
        # added, as if it were ranked by chance.
        variance = observed + self.shares.max() ** 2
        margin = np.sqrt(variance) * stdtrit(self.freedom, (1 + self.confidence) / 2)
        if baseline is None:
            # For the p-value, shuffling gives the variance of chance even where few rows differ.
            # The concordance is about twice the rank statistic, so it has 4 times the variance.
            variance = max(observed, 4 * self._rank_statistic(scores)[1])
        # A concordance lies between -1 and 1, and so a difference of two lies between -2 and 2.
        limit = 1 if baseline is None else 2
        figures = scale * np.clip([value, value - margin, value + margin], -limit, limit)
        return Gain._make([*figures.tolist(), self._p_value(value, variance)])

    def partial_p(self, scores: Array, given: Array) -> float:
        """Return the one-sided p-value of the scores' partial rank correlation with the targets.

        It asks whether `scores` go with the targets beyond what the `given` scores explain. Both
        have shape (n_rows, n_columns).
        """
        return self._p_value(*self._rank_statistic(scores, given))

    def _rank_statistic(self, scores: Array, given: Array | None = None) -> tuple[float, float]:
        """Return a statistic of how the scores go with the targets, and its variance by chance.

        It is the weighted sum of the targets' centred ranks times the scores', within each fold.
        The variance is that under a random shuffle of the scores. If other scores are `given`,
        their ranks are first regressed out of both.
        """
        value = variance = 0.0
        for rows, pairs in zip(self.rows, self.pairs, strict=True):
            targets = pairs.ranks * self.weights / len(rows) ** 2
            ranks = _ranks(scores[rows])
            lost_freedom = 1.0
            if given is not None:
                known = _ranks(given[rows])
                targets, ranks = _residuals(targets, known), _residuals(ranks, known)
                # The regression takes one of the n - 1 degrees of freedom of the centred ranks.
                lost_freedom = (len(rows) - 1) / max(len(rows) - 2, 1)
            value += np.sum(targets * ranks)
            variance += _shuffled_variance(targets, ranks, self.units[rows]) * lost_freedom
        return value, variance

    def _influences(self, scores: Array) -> Array:
        """Return for each unit the part of the scores' concordance that comes from its rows' pairs.

        A unit is a group, or else one row. A pair counts for both of its rows, so these add up to
        twice the concordance.
        """
        folds = zip(self.rows, self.pairs, strict=True)
        return self._by_unit(pairs.wins(scores[rows]) for rows, pairs in folds)

    def _by_unit(self, wins: Iterable[Array]) -> Array:
        """Return the part of the concordance that each unit (a group, or a row) has a hand in.

        `wins` has an array of shape (the fold's rows, n_columns) for each fold. A row's wins are
        its pairs that are ordered rightly, less those that are ordered wrongly.
        """
        by_row = np.zeros(len(self.units))
        for rows, of_fold in zip(self.rows, wins, strict=True):
            by_row[rows] = of_fold @ self.weights / len(rows)
        # `by_row` adds up to the concordance, so it gives a row half of each of its pairs. A unit
        # has a hand in the whole pair.
        return 2 * np.bincount(self.units, by_row)

    def _p_value(self, value: float, variance: float) -> float:
        """Return the one-sided p-value of a statistic whose mean is 0 by chance, from Student's t.

        A variance that is only rounding, as for constant scores, is no evidence and gives 1.
        """
        return float(stdtr(self.freedom, -value / np.sqrt(variance))) if variance > 1e-24 else 1.0


def _residuals(values: Array, known: Array) -> Array:
    """Return each column of `values`, less its regression on the same column of `known`.

    Both must be centred. `known` has ranks, so its sum of squares is below 1 only if it is all 0.
    """
    return values - known * (values * known).sum(axis=0) / np.maximum((known**2).sum(axis=0), 1)


def _shuffled_variance(targets: Array, ranks: Array, units: Array) -> float:
    """Return the variance of ``sum(targets * ranks)`` if the two were unrelated.

    Both are centred, of shape (n_rows, n_columns), and `units` has each row's group. The rows of a
    group may be alike, so they cannot be shuffled one by one. The sum has two parts. Between the
    groups it pairs their total targets with their mean ranks, and its variance is that of shuffling
    those means. The rest is a sum of independent terms, one within each group, and each adds its
    square.
    """
    _, units, sizes = np.unique(units, return_inverse=True, return_counts=True)
    totals = np.column_stack([np.bincount(units, column) for column in targets.T])
    means = np.column_stack([np.bincount(units, column) for column in ranks.T]) / sizes[:, None]
    within = np.bincount(units, (targets * (ranks - means[units])).sum(axis=1))
    means -= means.mean(axis=0)
    between = np.sum((totals.T @ totals) * (means.T @ means)) / max(len(sizes) - 1, 1)
    return float(between + within @ within)


class _RankPairs:
    """The pairs among one fold's rows, for classes or numbers as targets.

    A pair counts by the difference of its targets' ranks. The concordance is then ``2 * AUC - 1``
    for a class, and Spearman's correlation for a number. `ranks` has the targets' centred ranks,
    and `best_wins` the `wins` of a perfect ranking. Both have shape (n_rows, n_columns).
    """

    def __init__(self, targets: Array) -> None:
        self.ranks = _ranks(targets)
        self.best_wins = self.wins(self.ranks)

    def wins(self, scores: Array) -> Array:
        """Return how well the scores order each row against the others: positive if mostly rightly.

        For the row i, that is the mean over j of ``(r[i] - r[j]) * sign(f[i] - f[j])``. Here r are
        the targets' ranks and f the scores, both of shape (n_rows, n_columns).
        """
        return (self.ranks * _ranks(scores) - _signed_sums(self.ranks, scores)) / len(scores)


def _signed_sums(values: Array, scores: Array) -> Array:
    """Return for each i the sum of ``values[j] * sign(scores[i] - scores[j])``, in each column.

    That is the total value of the rows that score lower, less that of the rows that score higher.
    It takes one sort, and no pass over the pairs.
    """
    sums = np.empty(values.shape)
    for column in range(values.shape[1]):
        levels = np.unique(scores[:, column], return_inverse=True)[1]
        totals = np.bincount(levels, values[:, column])
        # Below a distinct score lies cumsum - totals, and above it lies sum - cumsum.
        sums[:, column] = (2 * totals.cumsum() - totals - totals.sum())[levels]
    return sums


def _ranks(scores: Array) -> Array:
    """Return centred ranks: in each column, the number of rows below less the number above."""
    return _signed_sums(np.ones(scores.shape), scores)


class Pairs:
    """The pairs of survival outcomes whose order is known, as in Harrell's concordance.

    Such a pair is an event, and a row that outlived it or was censored at the same time. It counts
    by the product of its rows' weights. `ranks` has each row's Gehan score: the rows that it is
    known to precede, less those that it follows. `best_wins` has the `wins` of a perfect ranking.
    Both have shape (n_rows, 1).
    """

    def __init__(self, outcomes: Outcomes, weights: Array | None = None) -> None:
        self.weights = np.ones(len(outcomes.events)) if weights is None else weights
        self.event_weights = self.weights * outcomes.events
        # These order the rows by time, with the censored ones after the events of the same time.
        self.keys = 2 * np.unique(outcomes.times, return_inverse=True)[1] + ~outcomes.events
        rows = np.bincount(self.keys, self.weights)
        events = np.bincount(self.keys, self.event_weights)
        # These weigh each row's pairs: those in which it is the earlier row, and the later one.
        self.as_earlier = self.event_weights * np.r_[rows[:0:-1].cumsum()[::-1], 0][self.keys]
        as_later = self.weights * (events.cumsum() - events)[self.keys]
        self.ranks = (self.as_earlier - as_later)[:, None]
        self.best_wins = (self.as_earlier + as_later)[:, None]

    def concordance(self, scores: Array) -> float:
        """Return Harrell's C: the share of the pairs whose earlier row has the higher risk score.

        `scores` is a vector. A pair of equal scores counts as half.
        """
        if not self.as_earlier.any():
            raise ValueError(
                "No row of y is known to outlive another's event, so there is nothing to rank. "
                "Score more rows."
            )
        wins = self.event_weights @ _sums_over_later(self.keys, scores, self.weights)
        return float(0.5 + wins / self.as_earlier.sum() / 2)

    def wins(self, scores: Array) -> Array:
        """Return the weight of each row's rightly ordered pairs, less that of its wrong ones.

        A pair is ordered rightly if its earlier row has the higher risk score. `scores` and the
        result have shape (n_rows, 1).
        """
        risks = scores[:, 0]
        as_earlier = _sums_over_later(self.keys, risks, self.weights)
        # With both orders reversed, the same sum runs over the events that came before each row.
        as_later = _sums_over_later(self.keys.max() - self.keys, -risks, self.event_weights)
        return (self.event_weights * as_earlier + self.weights * as_later)[:, None]


def _sums_over_later(keys: Array, scores: Array, weights: Array) -> Array:
    """Return for each i the sum of ``weights[j] * sign(scores[i] - scores[j])`` over later rows j.

    A row is later if its key, a non-negative integer, is larger. Two different keys agree in some
    leading bits, and then the later one has a 1 where the other has a 0. So each bit settles its
    own pairs with one sort, by the leading bits and then by score, and the time is O(n log^2 n).
    """
    ranks = np.unique(scores, return_inverse=True)[1]
    sums = np.zeros(len(keys))
    for bit in range(int(keys.max()).bit_length()):
        is_later = (keys >> bit) & 1 == 1
        # Rows with the same leading bits form a block. `places` orders by block, and then by score.
        starts = (keys >> (bit + 1)) * len(keys)
        places = starts + ranks
        order = np.argsort(places[is_later])
        totals = np.r_[0, weights[is_later][order].cumsum()]
        # For each earlier row, read the later rows' running weight at four places: the start of its
        # block, just below and just above its own score, and the end of its block.
        edges = np.array([starts, places, places + 1, starts + len(keys)])[:, ~is_later]
        first, below, not_above, last = totals[places[is_later][order].searchsorted(edges)]
        sums[~is_later] += (below - first) - (last - not_above)
    return sums
