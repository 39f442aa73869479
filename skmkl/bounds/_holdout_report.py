"""The reports of the guarantees from held-out rows, for a classifier and for a regressor.

A report stores counts of failures and no rows, and computes each limit when it is asked for, so it
can be restated at any confidence. doc/proofs_holdout.rst proves the limits.
"""

import math
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._persistence import PlainState, stored
from .._utils.report import Page, count_of
from ._binomial import binomial_upper_limit, kl_inverse
from ._fit_report import GuaranteeReport, Terms, rounded_up

# The number of failures, and of independent trials. Without groups, each row is a trial and counts
# as 0 or 1 failure. A group is one trial, whose failure is the fraction of its rows that are wrong.
Tally = tuple[float, int]
# The default coverage of `predict_set`, which is the one that the report describes.
SET_COVERAGE = 0.9


def upper_limit(tally: Tally, delta: float, grouped: bool) -> float:
    """Return an upper confidence limit on a failure rate, at the level 1 - delta.

    `tally` is (failures, independent trials). If the trials are rows, this is the exact binomial
    (Clopper-Pearson) limit. If they are groups, each adds the fraction of its rows that are wrong
    to the failures. That count is not binomial, so Hoeffding's inequality is used.
    """
    failures, trials = tally
    if trials == 0:
        return 1.0
    if not grouped:
        return binomial_upper_limit(round(failures), trials, delta)
    # Hoeffding's inequality for shares in [0, 1]: kl(mean || limit) = ln(1 / delta) / trials.
    return float(kl_inverse(np.array([failures / trials]), np.array([-np.log(delta) / trials]))[0])


def held_out_terms(error: float, limit: float) -> Terms:
    """Split a held-out bound `limit` into two terms: the observed `error`, and the remainder."""
    return {"held-out error": error, "confidence": limit - error}


def _at_least(limit: float) -> str:
    """Format a lower limit as "at least 0.123", rounded down so that the text holds too."""
    return f"at least {math.floor(1000 * limit) / 1000:.3f}"


def _row(name: str, tally: Tally, limit: float, of_failures: bool = False) -> tuple[str, ...]:
    """Return one row of the printed table: name, guarantee, held-out rate and number of trials.

    `tally` is (failures, trials). By default the row shows the success rate, and `limit` is a lower
    limit on it. With `of_failures` it shows the failure rate, and `limit` is an upper limit.
    """
    failures, trials = tally
    count = failures if of_failures else trials - failures
    guarantee = f"at most {rounded_up(limit)}" if of_failures else _at_least(limit)
    return name, guarantee, f"{count / trials:.3f}" if trials else "-", f"{trials:,}"


@dataclass(frozen=True, repr=False, kw_only=True)
class WrapperReport(PlainState, GuaranteeReport):
    """What the reports of the two certified wrappers share: the limits, conditions and layout."""

    delta: float
    n_samples: int
    n_copies: int = 0  # How many more rows were set aside, as copies of held-out ones.
    n_groups: int | None = None
    n_candidates: int = 1
    frozen: tuple[str, ...] = ()  # The class names of the parts that were fitted beforehand.
    precomputed: bool = False  # Whether X held precomputed kernels.
    weighted: bool = False  # Whether the fit had sample weights.
    by_subgroup: tuple[tuple[Any, Tally], ...] = ()  # Each subgroup's name, failures and trials.
    is_drawn: bool = True  # Whether rows were held out at random, and not by holdout="all".
    doubts: tuple[str, ...] = ()  # The signs that a condition of the proofs may be broken.
    unmet: tuple[str, ...] = ()  # The conditions that are broken, so that nothing is guaranteed.

    @property
    def _units(self) -> str:
        """The word for the independent trials, in messages."""
        return "rows" if self.n_groups is None else "groups"

    def _limit(self, tally: Tally, n_limits: int = 1) -> float:
        """Return an upper confidence limit on a failure rate, from `tally` = (failures, trials).

        delta is divided by `n_limits`, the number of limits that must hold simultaneously, and by
        the number of models that were compared (a Bonferroni correction). The limit is 1 if a
        condition of the proofs is broken.
        """
        delta = self.delta / (self.n_candidates * n_limits)
        return 1.0 if self.unmet else upper_limit(tally, delta, grouped=self.n_groups is not None)

    @property
    def assumptions(self) -> tuple[str, ...]:
        return tuple(self._assumptions())

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self._notes())

    def _assumptions(self) -> Iterator[str]:
        """List the conditions under which the guarantees hold, as sentences for the report."""
        if self.frozen:
            yield f"The frozen {', '.join(self.frozen)} has seen none of these rows."
        yield f"The {self._units} are independent draws from the distribution of new {self._units}."
        yield "The model predicts each row on its own."
        yield "No preprocessing or resampling outside the wrapper has learned from these rows."
        yield "Every model that was compared on these rows is counted in n_candidates."
        yield "delta, holdout and random_state were not picked for the figure that they give."
        if self.is_drawn:
            yield "The seed, a mix of random_state and a hash of the rows, is as good as random."
        if self.by_subgroup:
            yield "The subgroups were defined before the results were seen."
        if self.by_subgroup and self.n_groups:
            yield "Every possible subgroup occurs in these rows."
        if self.precomputed:
            yield "Each precomputed value depends on its own two rows and on no others."

    def _notes(self) -> Iterator[str]:
        """List the remarks that help a reader to interpret this fit's figures."""
        if not self.is_drawn:
            yield "If the rows are from one period, nothing is guaranteed about a later one."
        if self.by_subgroup:
            yield "The subgroups' limits hold together as a separate statement, and share delta."
        if absent := [label for label, (_, trials) in self.by_subgroup if trials == 0]:
            yield f"The limits of {reprlib.repr(absent)} say nothing: they have no held-out row."
        if self.n_copies:
            yield (
                f"{self.n_copies:,} more rows were set aside as copies of held-out ones, and are "
                "not counted. If the copies are independent rows, give each row its own group."
            )
        if self.n_groups is not None:
            yield "Every group counts once, whatever its number of rows."
        if self.weighted:
            yield "The sample weights were used in the fit, but these figures are unweighted."

    def _headline(self, claim: str) -> str:
        """Return the report's first sentence: the `claim`, with its probability and its basis."""
        basis = f"{self.n_samples:,} held-out rows"
        if self.n_groups is not None:
            basis += f" in {count_of(self.n_groups, 'group')}"
        condition = f", only if the frozen {', '.join(self.frozen)} has seen none of these rows"
        return f"{self._statement(claim, basis)}{condition if self.frozen else ''}."

    def _lay_out(self, headline: str, rows: list[tuple[str, ...]], why: dict[str, Any]) -> Page:
        """Return the page that is printed: the headline, the table's `rows`, and the remarks.

        `why` maps a heading, such as "Why it is 1", to a list with the reason why the guarantee is
        vacuous, or with None if it is not. It comes first among the remarks.
        """
        remarks = {"Doubts": self.doubts, "Assumptions": self.assumptions, "Notes": self.notes}
        header = "Figure", "Guarantee", "Held out", self._units.capitalize()
        return Page(headline, header, rows, why | remarks)


@stored("holdout_report")
@dataclass(frozen=True, repr=False, kw_only=True)
class HoldoutReport(WrapperReport):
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
    balanced_error : float
        The mean of those shares over the classes that have held-out rows.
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
    misses: dict[Any, Tally]  # The errors among the rows that have each label, for its recall.
    wrong_calls: dict[Any, Tally]  # Those among the rows predicted to have it, for its precision.
    unseen: tuple[Any, ...] = ()  # The labels that only held-out rows have.
    set_misses: float | None = None  # How many held-out labels `predict_set` was allowed to miss.
    set_size: float | None = None
    _figures = (
        "generalization_bound reason holdout_error balanced_error recall precision subgroups "
        "set_coverage set_size terms n_groups"
    )

    @property
    def generalization_bound(self) -> float:
        return self._limit(self.errors)

    unclipped = generalization_bound

    def __float__(self) -> float:
        return self.generalization_bound

    @property
    def holdout_error(self) -> float:
        failures, trials = self.errors
        return failures / trials

    @property
    def balanced_error(self) -> float:
        return float(np.mean([wrong / trials for wrong, trials in self.misses.values() if trials]))

    @property
    def terms(self) -> dict[str, Terms]:
        """The bound, split into the held-out error and the allowance for sampling error."""
        return {"holdout": held_out_terms(self.holdout_error, self.generalization_bound)}

    @property
    def recall(self) -> dict[Any, float]:
        return self._lower_limits(self.misses)

    @property
    def precision(self) -> dict[Any, float]:
        return self._lower_limits(self.wrong_calls)

    def _lower_limits(self, tallies: dict[Any, Tally]) -> dict[Any, float]:
        """Return a lower confidence limit on each label's recall, or on each label's precision.

        `tallies` maps each label to (errors, trials), among the rows that have the label for
        recall, or that are predicted to have it for precision. delta is divided among all the
        recalls and precisions, so that their limits hold simultaneously.
        """
        n_limits = len(self.misses) + len(self.wrong_calls)
        limits = {label: 1 - self._limit(tally, n_limits) for label, tally in tallies.items()}
        # The proof covers only the labels that were known before the held-out rows were seen. The
        # others get the limit 0, which cannot fail.
        return limits | dict.fromkeys(self.unseen, 0.0)

    @property
    def subgroups(self) -> dict[Any, float]:
        return {name: self._limit(tally, len(self.by_subgroup)) for name, tally in self.by_subgroup}

    @property
    def set_coverage(self) -> float | None:
        """A lower limit on the share of new rows whose label is in `predict_set(X)`, or None."""
        if self.set_misses is None:
            return None
        return 1 - self._limit((self.set_misses, self.errors[1]))

    @property
    def reason(self) -> str | None:
        """Why the bound is 1, and what to do about it; None if it is below 1."""
        if self.unmet or self.generalization_bound < 1:
            return " ".join(self.unmet) or None
        if self.holdout_error == 1:
            cause = f"The model was wrong on all {self.n_samples:,} held-out rows."
            return f"{cause} Pass more {self._units}, or use another model."
        return f"Too few {self._units} were held out for so small a delta. Hold out more."

    def _notes(self) -> Iterator[str]:
        """List the remarks on which limits hold together, and on classes that have too few rows."""
        yield (
            "The bound on the error rate is one statement. All the limits on recall and precision "
            "together are a second, and share delta equally. Each statement fails with probability "
            f"at most {self.delta:g}; for both at once, use at(delta / 2)."
        )
        if self.set_misses is not None:
            yield f"The coverage of predict_set(X, {SET_COVERAGE}) is a separate statement."
            yield f"A held-out row's set has {self.set_size:.2f} labels on average."
        yield from super()._notes()
        if unseen := list(self.unseen):
            yield f"Only held-out rows are of the classes {unseen}, so the model cannot know them."
        if absent := [label for label, (_, trials) in self.misses.items() if trials == 0]:
            yield f"No held-out row is of the classes {absent}, so their limits are 0."

    def _page(self) -> Page:
        """Return what is printed, with a row of the table for each guaranteed figure."""
        rows = [_row("error rate", self.errors, float(self), of_failures=True)]
        recall, precision, subgroups = self.recall, self.precision, self.subgroups
        for label in self.misses:
            rows.append(_row(f"recall of {label}", self.misses[label], recall[label]))
            rows.append(_row(f"precision of {label}", self.wrong_calls[label], precision[label]))
        for name, tally in self.by_subgroup:
            rows.append(_row(f"error rate in {name}", tally, subgroups[name], of_failures=True))
        if self.set_misses is not None:
            tally = self.set_misses, self.errors[1]
            rows.append(_row("coverage of sets", tally, 1 - self._limit(tally)))
        subject = "the error rate" if self.n_groups is None else "a new group's expected error rate"
        headline = self._headline(f"{subject} is at most {rounded_up(self.generalization_bound)}")
        return self._lay_out(headline, rows, {"Why it is 1": [self.reason]})


@stored("interval_report")
@dataclass(frozen=True, repr=False, kw_only=True)
class IntervalReport(WrapperReport):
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
    allowed: float  # How many held-out targets the intervals may miss. It is fixed beforehand.
    reason: str | None = None
    levels: tuple[float, float] | None = None
    _figures = "coverage radius levels reason subgroups n_groups"

    @property
    def coverage(self) -> float:
        return self._coverage((self.allowed, self.n_groups or self.n_samples))

    @property
    def subgroups(self) -> dict[Any, float]:
        """A lower limit on the intervals' coverage in each subgroup. The limits hold together."""
        limits = {}
        for name, (misses, trials) in self.by_subgroup:
            # A group may have rows in several subgroups. So with groups the proof rounds the misses
            # up, and also divides delta among the `trials` whole numbers that could have resulted.
            n_limits = len(self.by_subgroup) * (max(trials, 1) if self.n_groups else 1)
            limits[name] = self._coverage((math.ceil(misses), trials), n_limits)
        return limits

    def _coverage(self, tally: Tally, n_limits: int = 1) -> float:
        """Return a lower confidence limit on the coverage, from `tally` = (misses, trials).

        delta is divided among `n_limits` such limits, so that they hold simultaneously. Infinite
        intervals miss no target, so their coverage is 1.
        """
        return 1.0 if self.radius == math.inf else 1 - self._limit(tally, n_limits)

    def _assumptions(self) -> Iterator[str]:
        yield from super()._assumptions()
        if self.by_subgroup and not self.is_drawn and self.n_groups is None:
            yield "The seed with which the subgroups' limits break ties is as good as random."

    def _notes(self) -> Iterator[str]:
        unevenness = "It is lower where the model is least accurate."
        if self.levels is not None:
            unevenness = "How even it is depends on the quantiles, which are estimates."
        yield f"The coverage is an average over all new rows. {unevenness}"
        yield from super()._notes()

    def _page(self) -> Page:
        """Return what is printed, with rows for the coverage overall and in each subgroup."""
        place = f"within {self.radius:.6g} of their predictions"
        if self.levels is not None:
            ends = "from the model's {:.6g} to its {:.6g} quantile".format(*self.levels)
            place = f"in their intervals: the range {ends}, stretched by {self.radius:.6g}"
        targets = "new targets" if self.n_groups is None else "a new group's targets, on average,"
        headline = self._headline(f"{_at_least(self.coverage)} of {targets} lie {place}")
        misses = self.allowed
        if self.radius == math.inf:
            headline = "The intervals are infinite, so they say nothing about new targets."
            misses = 0
        rows = [_row("coverage", (misses, self.n_groups or self.n_samples), self.coverage)]
        for (name, tally), limit in zip(self.by_subgroup, self.subgroups.values(), strict=True):
            rows.append(_row(f"coverage in {name}", tally, limit))
        return self._lay_out(headline, rows, {"Why the radius is infinite": [self.reason]})
