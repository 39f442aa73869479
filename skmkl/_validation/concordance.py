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
from .._utils.parameters import check_count

# The first fold's model needs rows to learn from. With the default of 5 folds it gets 2 / 7.
_PARTS_THAT_ONLY_TRAIN = 2


class Fold(NamedTuple):
    """The positions of the training rows, and of the held-out rows."""

    train: Array
    test: Array


def forward_folds(cv: Any, y: Array, strata: Array, groups: Array | None, seed: int) -> list[Fold]:
    """Return forward-chaining folds: a fold's rows are used for training only after it is tested.

    In ordinary cross-validation, any two folds each help to train the model that scores the other.
    Their errors are then dependent, and a test that pools them gives too many false positives.

    `cv` is a number of folds, a splitter, or an iterable of splits. `strata` and `groups` have an
    integer code from 0 for each row. If `cv` is a number, the folds are stratified by `strata`,
    such as the class, and each group stays in one fold. A fold is dropped if it has fewer than two
    held-out rows, or if y is constant on its training rows.
    """
    units = np.arange(len(y)) if groups is None else groups
    if isinstance(cv, str) or not (hasattr(cv, "split") or np.iterable(cv)):
        n_folds = check_count("cv", 5 if cv is None else cv)
        folds = _deal_folds(n_folds + _PARTS_THAT_ONLY_TRAIN, strata, units, seed)
    else:
        # A splitter cannot read survival outcomes, which are records, so it gets their strata.
        labels = strata if y.dtype.names else y
        splits = cv.split(np.empty((len(y), 0)), labels, groups) if hasattr(cv, "split") else cv
        folds = _without_later_rows(list(splits), units)
    return [fold for fold in folds if len(fold.test) > 1 and len(np.unique(y[fold.train])) > 1]


def _deal_folds(n_parts: int, strata: Array, units: Array, seed: int) -> list[Fold]:
    """Split the rows at random into `n_parts` parts, and return a fold for each but the first two.

    A fold holds its part out, and trains on all the earlier parts. `units` has each row's group
    code, or its index if there are no groups, and a unit is never split. `strata` has each row's
    stratum, such as its class. A unit is assigned to the rarest stratum among its rows, and each
    stratum's units are spread evenly over the parts. The first part gets a unit of every stratum,
    however rare, which scikit-learn's splitters do not guarantee.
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

    Otherwise two folds could each train the model that scores the other, and their errors would be
    dependent. `splits` has the (train, test) pairs in order. `units` has each row's group code, or
    its index if there are no groups.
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
        """Return the gain's confidence interval, shifted by `origin`.

        Passing the chance level, such as 0.5 for the AUC, gives an interval for the score itself.
        """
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
        """Precompute what depends only on the targets, for use with any model's scores.

        `targets` are survival outcomes, or have a column for each class (booleans) or numeric
        target. `units` has each row's group code, or its index if there are no groups: a unit is
        one independent observation. `folds` has each row's fold, or -1 to ignore the row. Only
        pairs of rows in the same fold are compared. `confidence` is the intervals' level, such as
        0.95.

        A row's *wins* are its concordant pairs minus its discordant pairs, and `best_wins` are
        those of a perfect ranking. The concordance is the total of the wins, scaled to be 1 at
        best.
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
        # This is each unit's share of all the pairs. A pair counts for both rows, so the sum is 2.
        self.shares = self._by_unit(pairs.best_wins for pairs in self.pairs)
        # These are the degrees of freedom of Student's t: one less than the units that are in any
        # pair.
        self.freedom = max(np.count_nonzero(self.shares) - 1, 1)

    def gain(self, scores: Array, baseline: Array | None = None) -> Gain:
        """Return how much better `scores` rank the targets than `baseline` does, or than chance.

        Both have shape (n_rows, n_columns). The result has the difference in `self.metric` (such as
        the AUC), its confidence interval, and a one-sided p-value from Student's t.

        The statistic is a sum over pairs of rows. As in DeLong's test, its variance is estimated
        from the influence of each independent unit (a group, or else a row), which is the sum over
        the pairs that involve the unit.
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
        # `shares` is each unit's share of the pairs, so its expected influence is
        # ``value * shares``.
        observed = np.sum((influences - value * self.shares) ** 2)
        # The observed variance can be 0 by luck, as for a perfect ranking. So add the term of one
        # more unit, of the largest share, as if it were ranked at random.
        variance = observed + self.shares.max() ** 2
        margin = np.sqrt(variance) * stdtrit(self.freedom, (1 + self.confidence) / 2)
        if baseline is None:
            # Against chance, the p-value uses the larger of the observed variance and the
            # permutation variance, which is reliable even if few rows differ. The concordance is
            # about twice the rank statistic, so it has 4 times that statistic's variance.
            variance = max(observed, 4 * self._rank_statistic(scores)[1])
        # A concordance lies between -1 and 1, and so a difference of two lies between -2 and 2.
        limit = 1 if baseline is None else 2
        figures = scale * np.clip([value, value - margin, value + margin], -limit, limit)
        return Gain._make([*figures.tolist(), self._p_value(value, variance)])

    def partial_p(self, scores: Array, given: Array) -> float:
        """Return the one-sided p-value of the scores' partial rank correlation with the targets.

        The test asks whether `scores` are positively associated with the targets, after adjusting
        both for the `given` scores. Both arguments have shape (n_rows, n_columns).
        """
        return self._p_value(*self._rank_statistic(scores, given))

    def _rank_statistic(self, scores: Array, given: Array | None = None) -> tuple[float, float]:
        """Return a rank covariance between the scores and the targets, and its null variance.

        The statistic is the sum over folds of ``sum(w * rank(targets) * rank(scores)) / n**2``. The
        ranks are centred within the fold, n is its number of rows, and w is the weight of each
        target column. The variance is that under a random permutation of the scores, allowing for
        groups. If other scores are `given`, their ranks are first regressed out of both sets of
        ranks, which gives a partial covariance.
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
        """Return each unit's influence: the part of the concordance from its rows' pairs.

        The concordance is the scaled count of pairs that `scores` order correctly minus those
        ordered wrongly. A unit is a group, or else one row. Each pair counts for both of its rows,
        so the influences sum to twice the concordance.
        """
        folds = zip(self.rows, self.pairs, strict=True)
        return self._by_unit(pairs.wins(scores[rows]) for rows, pairs in folds)

    def _by_unit(self, wins: Iterable[Array]) -> Array:
        """Sum the rows' `wins` by unit (a group, or else a row), on the scale of the concordance.

        `wins` has an array of shape (the fold's n_rows, n_columns) for each fold. A row's wins are
        its concordant pairs minus its discordant pairs. The columns are combined with
        `self.weights`, and divided by the fold's size. The result sums to twice the concordance.
        """
        by_row = np.zeros(len(self.units))
        for rows, of_fold in zip(self.rows, wins, strict=True):
            by_row[rows] = of_fold @ self.weights / len(rows)
        # `by_row` sums to the concordance, so it credits a row with half of each of its pairs.
        # Doubling it credits each pair in full to both rows.
        return 2 * np.bincount(self.units, by_row)

    def _p_value(self, value: float, variance: float) -> float:
        """Return the one-sided p-value of ``value / sqrt(variance)`` under Student's t.

        If the variance is 0 up to rounding, as for constant scores, the p-value is 1.
        """
        return float(stdtr(self.freedom, -value / np.sqrt(variance))) if variance > 1e-24 else 1.0


def _residuals(values: Array, known: Array) -> Array:
    """Return the residuals of each column of `values`, regressed on the same column of `known`.

    Both must be centred. `known` holds integer ranks, so a column's sum of squares is 0 or at least
    1. The floor of 1 therefore only prevents a division by 0.
    """
    return values - known * (values * known).sum(axis=0) / np.maximum((known**2).sum(axis=0), 1)


def _shuffled_variance(targets: Array, ranks: Array, units: Array) -> float:
    """Return the variance of ``sum(targets * ranks)`` under the null hypothesis of independence.

    Both arrays are centred, with shape (n_rows, n_columns), and `units` has each row's group. Rows
    in a group may be correlated, so only whole groups can be permuted. The statistic is split into
    two parts. The between-group part is the sum over groups of (total target) * (mean rank), and
    its variance is that under a permutation of the mean ranks. The within-group part is a sum of
    independent terms, one for each group, and its variance is estimated by their sum of squares.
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
        """Return each row's weighted balance of concordant pairs minus discordant pairs.

        For row i, it is the mean over j of ``(r[i] - r[j]) * sign(f[i] - f[j])``, where r are the
        targets' centred ranks and f the `scores`. Both, and the result, have shape (n_rows,
        n_columns).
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
        # For each distinct score, the total below it is cumsum - totals, and the total above it is
        # sum - cumsum.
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
        # These are the total weights of each row's comparable pairs: those in which it has the
        # earlier event, and those in which it outlives the other row.
        self.as_earlier = self.event_weights * np.r_[rows[:0:-1].cumsum()[::-1], 0][self.keys]
        as_later = self.weights * (events.cumsum() - events)[self.keys]
        self.ranks = (self.as_earlier - as_later)[:, None]
        self.best_wins = (self.as_earlier + as_later)[:, None]

    def concordance(self, scores: Array) -> float:
        """Return Harrell's C: the weighted share of comparable pairs that `scores` order correctly.

        A pair is comparable if one row is known to have had its event first. It is ordered
        correctly if that row has the higher risk score, and equal scores count as half. `scores` is
        a vector.
        """
        if not self.as_earlier.any():
            raise ValueError(
                "No row of y is known to outlive another's event, so there is nothing to rank. "
                "Score more rows."
            )
        wins = self.event_weights @ _sums_over_later(self.keys, scores, self.weights)
        return float(0.5 + wins / self.as_earlier.sum() / 2)

    def wins(self, scores: Array) -> Array:
        """Return the weight of each row's concordant pairs, minus that of its discordant pairs.

        A pair counts only if one row is known to have had its event first, and is concordant if
        that row has the higher risk score. `scores` and the result have shape (n_rows, 1).
        """
        risks = scores[:, 0]
        as_earlier = _sums_over_later(self.keys, risks, self.weights)
        # With both orders reversed, the same sum runs over the events that came before each row.
        as_later = _sums_over_later(self.keys.max() - self.keys, -risks, self.event_weights)
        return (self.event_weights * as_earlier + self.weights * as_later)[:, None]


def _sums_over_later(keys: Array, scores: Array, weights: Array) -> Array:
    """Return for each i the sum of ``weights[j] * sign(scores[i] - scores[j])`` over later rows j.

    Row j is later than row i if ``keys[j] > keys[i]``. The keys are non-negative integers. To avoid
    a loop over all pairs, the pairs are grouped by the highest bit in which their keys differ:
    there the later key has a 1, and the earlier key a 0. For each bit, one sort by (higher bits,
    score) and a cumulative sum handle all of that bit's pairs. The total time is O(n log^2 n).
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
