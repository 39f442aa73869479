"""The certified regressor's report."""

import math
from dataclasses import dataclass
from typing import Any

from .._persistence import stored
from .._utils.summary import Summary
from ._holdout_report import HeldOut, Tally, rounded_down


@stored("interval_report")
@dataclass(frozen=True, repr=False, kw_only=True)
class IntervalReport(HeldOut):
    """A regressor's guarantee from held-out rows: how many new targets its intervals contain.

    With probability ``1 - delta``, a share `coverage` or more of new targets lie within `radius`
    of their predictions, or in their adaptive intervals. With groups, that is the expected share
    within a new group. All the limits in `subgroups` together are a second statement, which also
    fails with probability at most `delta`. Print the report, or show it in a notebook.

    Attributes
    ----------
    radius : float
        Half the width of every interval. With `levels`, the factor by which the range between
        the two quantiles is stretched about its middle.
    levels : tuple of two floats, or None
        The levels of the quantiles that adaptive intervals are made from.
    coverage : float
        The lower limit on the share. After a fit it is at least the `coverage` that was asked
        for. `at` restates it for the same radius, and may take it below that. It is 1 if the
        radius is infinite, since every interval is then the whole line.
    subgroups : dict
        Lower limits on the coverage of the same intervals, by subgroup. A limit is 0 if none of
        the subgroup's rows was held out. Empty if `fit` was given no subgroups.
    assumptions, notes : tuple of str
        The conditions of the guarantee; and remarks on this fit's figures.
    doubts : tuple of str
        The signs, seen in `fit`, that a condition is not met.
    unmet : tuple of str
        The conditions that `fit` saw fail. If there is one, the radius is infinite.
    reason : str or None
        Why `radius` is infinite, if it is.
    delta : float
        The probability that the guarantee fails.
    n_candidates : int
        The number of models in the search that this one won. It divides `delta`.
    n_samples : int
        The number of held-out rows, without the copies that resampling made.
    n_groups : int or None
        The number of held-out groups, if there are groups.
    """

    radius: float
    allowed: float  # the held-out failures that the radius may leave; fixed before they are seen
    reason: str | None = None
    levels: tuple[float, float] | None = None

    @property
    def coverage(self) -> float:
        return 1.0 if self.radius == math.inf else self._coverage(self.allowed)

    @property
    def subgroups(self) -> dict[Any, float]:
        return {label: self._subgroup_coverage(tally) for label, tally in self.by_subgroup}

    def _subgroup_coverage(self, tally: Tally) -> float:
        if self.radius == math.inf:
            return 1.0
        misses, trials = tally
        n_limits = len(self.by_subgroup)
        if self.n_groups is None:
            return 1 - self._limit(tally, n_limits)
        # A group may have rows in several subgroups, so the proof pays for every whole count.
        return 1 - self._limit((math.ceil(misses), trials), n_limits * trials or 1)

    @property
    def assumptions(self) -> tuple[str, ...]:
        if self.is_drawn or not self.by_subgroup or self.n_groups is not None:
            return super().assumptions
        of_ties = (
            "The subgroups' limits break ties at random, so the seed, which mixes random_state "
            "with a hash of the rows, is as good as random."
        )
        return (*super().assumptions, of_ties)

    @property
    def notes(self) -> tuple[str, ...]:
        unevenness = "Where the model is least accurate, it is lower."
        if self.levels is not None:
            unevenness = "How even it is depends on the quantiles, which are estimates."
        return (f"The coverage is over new rows as a whole. {unevenness}", *self._shared_notes())

    def _summary(self) -> Summary:
        place = f"within {self.radius:.6g} of their predictions"
        if self.levels is not None:
            place = (
                "in their intervals: the range from the model's {:.6g} to its {:.6g} quantile, "
                "stretched by {:.6g}"
            ).format(*self.levels, self.radius)
        targets = "new targets" if self.n_groups is None else "a new group's targets, on average,"
        share = rounded_down(self.coverage)
        headline = self._headline(f"at least {share} of {targets} lie {place}")
        if self.radius == math.inf:
            headline = "The intervals are infinite, so they say nothing about new targets."
        misses = 0 if self.radius == math.inf else self.allowed
        overall = (misses, self.n_groups or self.n_samples)
        rows = [self._success_row("coverage", overall, self.coverage)]
        for label, tally in self.by_subgroup:
            limit = self._subgroup_coverage(tally)
            rows.append(self._success_row(f"coverage in {label}", tally, limit))
        return self._table(headline, rows, "Why the radius is infinite", self.reason)
