"""The certified regressor's report.

The certified classifier's report, and what it shares with the regressor's.

Reports hold counts and no rows, and are pickled.
"""

import math
import reprlib
from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from .._persistence import PlainState, stored
from .._utils.parameters import check_number
from .._utils.summary import Summary
from ._binomial import binomial_upper_limit, kl_inverse

# Failures, and independent trials. A row fails or not; a group fails by its share of wrong rows.
Tally = tuple[float, int]
_Report = TypeVar("_Report", bound="HeldOut")
_STEPS_PER_GROUP = 1000
SET_COVERAGE = 0.9  # the default of predict_set, which the report describes


def upper_limit(tally: Tally, delta: float, grouped: bool) -> float:
    """A limit that the mean failure of a new trial exceeds with probability at most delta."""
    failures, trials = tally
    if trials == 0:
        return 1.0
    if not grouped:
        return binomial_upper_limit(round(failures), trials, delta)
    # Hoeffding's inequality for shares in [0, 1]: kl(mean || limit) = ln(1 / delta) / trials.
    return float(kl_inverse(np.array([failures / trials]), np.array([-np.log(delta) / trials]))[0])


def allowed_misses(trials: int, coverage: float, delta: float, grouped: bool) -> float | None:
    """The most failures whose limit is at most 1 - coverage; None if even 0 is too many."""
    steps = _STEPS_PER_GROUP if grouped else 1
    n_allowed = bisect_right(
        range(steps * trials),
        1 - coverage,
        key=lambda step: upper_limit((step / steps, trials), delta, grouped),
    )
    return (n_allowed - 1) / steps if n_allowed else None


def trials_needed(coverage: float, delta: float) -> int:
    """With no failure, both limits are 1 - delta ** (1 / trials)."""
    return math.ceil(math.log(delta) / math.log(coverage))


def _rounded_up(value: float) -> str:
    """Three decimals, such that the printed statement is true as well."""
    return f"{math.ceil(1000 * value) / 1000:.3f}"


def rounded_down(value: float) -> str:
    return f"{math.floor(1000 * value) / 1000:.3f}"


@dataclass(frozen=True, repr=False, kw_only=True)
class HeldOut(PlainState):
    """What the two reports share: the confidence, the conditions, and printing."""

    delta: float
    n_samples: int
    n_copies: int = 0  # the rows that were set aside as copies of held-out ones
    n_groups: int | None = None
    n_candidates: int = 1
    frozen: tuple[str, ...] = ()  # the parts that were fitted before the rows were drawn
    precomputed: bool = False
    weighted: bool = False
    by_subgroup: tuple[tuple[Any, Tally], ...] = ()
    is_drawn: bool = True  # False if every row that was given is held out
    doubts: tuple[str, ...] = ()
    unmet: tuple[str, ...] = ()  # the conditions that are seen to fail, which leave no guarantee

    def at(self: _Report, delta: float | None = None, n_candidates: int | None = None) -> _Report:
        """Restate the report at another confidence, or for the winner of a search.

        The model stays as it is, and so does the radius of its intervals.

        Parameters
        ----------
        delta : float, default=None
            The probability that a statement fails; by default, this report's. Choose it before
            looking at the results.
        n_candidates : int, default=None
            How many models were compared on these rows, counting every value of C; by default,
            this report's count. A search inside the wrapper does not count.

        Returns
        -------
        report
            A new report of the same class.
        """
        check_number("delta", delta, "(0, 1)", also=[None])
        check_number("n_candidates", n_candidates, "[1, inf)", integer=True, also=[None])
        return replace(
            self, delta=delta or self.delta, n_candidates=n_candidates or self.n_candidates
        )

    @property
    def _unit(self) -> str:
        return "rows" if self.n_groups is None else "groups"

    def _limit(self, tally: Tally, n_statements: int = 1) -> float:
        if self.unmet:
            return 1.0
        delta = self.delta / (self.n_candidates * n_statements)
        return upper_limit(tally, delta, grouped=self.n_groups is not None)

    def _coverage(self, allowed: float) -> float:
        """The lower limit for intervals or sets that may miss this many held-out targets."""
        return 1 - self._limit((allowed, self.n_groups or self.n_samples))

    @property
    def assumptions(self) -> tuple[str, ...]:
        lines = [
            f"The {self._unit} are independent draws from the distribution that the model will "
            "meet, and the model predicts each row on its own.",
            "Nothing outside the wrapper learned from these rows: no preprocessing, resampling "
            "or choice of model, beyond the candidates that are counted.",
            "delta, holdout and random_state were not picked for the figure that they give.",
        ]
        if self.is_drawn:
            lines.append(
                "The seed, which mixes random_state with a hash of the rows, is as good as random."
            )
        if self.by_subgroup:
            named = "The subgroups were defined before the results were seen"
            complete = ", and each of them occurs in these rows." if self.n_groups else "."
            lines.append(named + complete)
        if self.precomputed:
            lines.append("Each precomputed value depends on its own two rows and on no others.")
        if self.frozen:
            lines.insert(0, f"The frozen {', '.join(self.frozen)} has seen none of these rows.")
        return tuple(lines)

    def _shared_notes(self) -> list[str]:
        notes = []
        if not self.is_drawn:
            notes.append(
                "The figures are for rows like those that were given. If those are from one "
                "period, nothing is promised about the next."
            )
        if self.by_subgroup:
            notes.append(
                "The limits of all the subgroups together are a statement of their own, in which "
                "they share delta equally."
            )
        if absent := [label for label, (_, trials) in self.by_subgroup if trials == 0]:
            notes.append(
                f"No held-out row is in the subgroups {reprlib.repr(absent)}, so their limits say "
                "nothing."
            )
        if self.n_copies:
            notes.append(
                f"{self.n_copies:,} more rows were set aside as copies of held-out ones, and are "
                "not counted. If copies are separate draws, give each row its own group."
            )
        if self.n_groups is not None:
            notes.append("Every group counts once, whatever its number of rows.")
        if self.weighted:
            notes.append("The sample weights shaped the fit. These figures are unweighted.")
        return notes

    def _headline(self, claim: str) -> str:
        source = f"{self.n_samples:,} held-out rows"
        if self.n_groups is not None:
            source += f" in {self.n_groups:,} group" + "s" * (self.n_groups > 1)
        if self.n_candidates > 1:
            source += f"; best of {self.n_candidates} candidates"
        condition = ""
        if self.frozen:
            condition = f", only if the frozen {', '.join(self.frozen)} has seen none of these rows"
        return f"With probability {1 - self.delta:.12g} {claim} ({source}){condition}."

    @staticmethod
    def _row(name: str, tally: Tally, guarantee: str) -> tuple[str, ...]:
        count, trials = tally
        return name, guarantee, f"{count / trials:.3f}" if trials else "-", f"{trials:,}"

    def _success_row(self, name: str, tally: Tally, limit: float) -> tuple[str, ...]:
        """The row of a figure that is one minus the share of failures."""
        failures, trials = tally
        return self._row(name, (trials - failures, trials), f"at least {rounded_down(limit)}")

    def _table(
        self, headline: str, rows: list[tuple[str, ...]], why: str, reason: str | None
    ) -> Summary:
        remarks = [
            (why, (reason,) if reason else ()),
            ("Conditions in doubt", self.doubts),
            ("Assumptions", self.assumptions),
            ("Notes", self.notes),
        ]
        header = ("Figure", "Guarantee", "Held out", self._unit.capitalize())
        return Summary(headline, header, rows, remarks)

    @property
    def notes(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()


@stored("holdout_report")
@dataclass(frozen=True, repr=False, kw_only=True)
class HoldoutReport(HeldOut):
    """A classifier's guarantees from held-out rows: its error rate, recall and precision.

    It makes two statements, each of which fails with probability at most `delta`. One is
    `generalization_bound`. The other is all the limits in `recall` and `precision` together:
    with K labels, each limit takes ``delta / (2 K)``. For both statements at once, read
    ``report.at(report.delta / 2)``. All the limits in `subgroups` together are a further
    statement, and so is `set_coverage`. Print the report, or show it in a notebook.

    With groups, each figure is the expected share within a new group. A class's recall is then
    over the groups that contain it, and its precision over those in which it is predicted.

    Attributes
    ----------
    generalization_bound : float
        The upper limit on the error rate. ``float(report)`` gives it too.
    unclipped : float
        The same, since this bound is never above 1.
    holdout_error : float
        The share of the held-out rows that are wrong; with groups, the mean of their shares.
    recall, precision : dict
        Lower limits, by label. A limit is 0 if no held-out row bears on it.
    subgroups : dict
        Upper limits on the error rate, by subgroup. A limit is 1 if none of the subgroup's rows
        was held out. Empty if `fit` was given no subgroups.
    set_coverage : float or None
        The lower limit on the share of new labels that are in the sets of ``predict_set(X)``.
        None if there are no sets, or too few held-out rows to prove a coverage of 0.9.
    set_size : float or None
        The mean number of labels in those sets, on the held-out rows. It is an estimate.
    terms : dict
        For "holdout", a dict of terms that add up to the bound.
    assumptions, notes : tuple of str
        The conditions of the guarantees; and remarks on this fit's figures.
    doubts : tuple of str
        The signs, seen in `fit`, that a condition is not met.
    unmet : tuple of str
        The conditions that `fit` saw fail. If there is one, nothing is guaranteed.
    reason : str or None
        Why `generalization_bound` is 1, if it is.
    delta : float
        The probability that a statement fails.
    n_candidates : int
        The number of models in the search that this one won. It divides `delta`.
    n_samples : int
        The number of held-out rows, without the copies that resampling made.
    n_groups : int or None
        The number of held-out groups, if there are groups.
    """

    errors: Tally
    misses: dict[Any, Tally]  # among the rows that have each label
    wrong_calls: dict[Any, Tally]  # among the rows that are predicted to have it
    unseen: tuple[Any, ...] = ()  # the labels that only held-out rows have
    set_misses: float | None = None  # the held-out failures that the sets may leave
    set_size: float | None = None

    @property
    def generalization_bound(self) -> float:
        return self._limit(self.errors)

    @property
    def unclipped(self) -> float:
        return self.generalization_bound

    def __float__(self) -> float:
        return self.generalization_bound

    @property
    def holdout_error(self) -> float:
        failures, trials = self.errors
        return failures / trials

    @property
    def terms(self) -> dict[str, dict[str, float]]:
        error = self.holdout_error
        return {
            "holdout": {"held-out error": error, "confidence": self.generalization_bound - error}
        }

    def _lower_limits(self, tallies: dict[Any, Tally]) -> dict[Any, float]:
        n_limits = len(self.misses) + len(self.wrong_calls)
        limits = {label: 1 - self._limit(tally, n_limits) for label, tally in tallies.items()}
        # The proof shares delta among labels that are fixed before the held-out rows are seen.
        return limits | dict.fromkeys(self.unseen, 0.0)

    @property
    def recall(self) -> dict[Any, float]:
        return self._lower_limits(self.misses)

    @property
    def precision(self) -> dict[Any, float]:
        return self._lower_limits(self.wrong_calls)

    @property
    def subgroups(self) -> dict[Any, float]:
        n_limits = len(self.by_subgroup)
        return {label: self._limit(tally, n_limits) for label, tally in self.by_subgroup}

    @property
    def set_coverage(self) -> float | None:
        return None if self.set_misses is None else self._coverage(self.set_misses)

    @property
    def reason(self) -> str | None:
        if self.unmet:
            return " ".join(self.unmet)
        if self.generalization_bound < 1:
            return None
        if self.holdout_error == 1:
            return (
                f"The model was wrong on all {self.n_samples:,} held-out rows. Pass more "
                f"{self._unit}, or use another model."
            )
        return f"Too few {self._unit} were held out for so small a delta. Hold out more."

    @property
    def notes(self) -> tuple[str, ...]:
        notes = [
            "The first line is one statement. All the limits on recall and precision together are "
            "a second, in which they share delta equally. Each statement fails with probability "
            f"at most {self.delta:g}; for both at once, use at(delta / 2).",
        ]
        if self.set_coverage is not None:
            notes.append(
                "The coverage of the sets is a statement of its own, about predict_set with "
                f"coverage={SET_COVERAGE}. A held-out row's set has {self.set_size:.2f} labels on "
                "average."
            )
        notes += self._shared_notes()
        if self.unseen:
            notes.append(
                f"Only held-out rows are of the classes {list(self.unseen)}, so the model has not "
                "learned them."
            )
        if absent := [label for label, (_, trials) in self.misses.items() if trials == 0]:
            notes.append(f"No held-out row is of the classes {absent}, so their limits are 0.")
        return tuple(notes)

    def _summary(self) -> Summary:
        subject = "the error rate" if self.n_groups is None else "a new group's expected error rate"
        headline = self._headline(f"{subject} is at most {_rounded_up(self.generalization_bound)}")
        rows = [self._row("error rate", self.errors, f"at most {_rounded_up(float(self))}")]
        recall, precision = self.recall, self.precision
        for label, tally in self.misses.items():
            calls = self.wrong_calls[label]
            rows.append(self._success_row(f"recall of {label}", tally, recall[label]))
            rows.append(self._success_row(f"precision of {label}", calls, precision[label]))
        subgroups = self.subgroups
        for label, tally in self.by_subgroup:
            guarantee = f"at most {_rounded_up(subgroups[label])}"
            rows.append(self._row(f"error rate in {label}", tally, guarantee))
        if self.set_misses is not None:
            tally = (self.set_misses, self.errors[1])
            limit = self._coverage(self.set_misses)
            rows.append(self._success_row("coverage of sets", tally, limit))
        return self._table(headline, rows, "Why it is 1", self.reason)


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
