"""The report of the bounds that a classifier gets from its own training rows.

A fit stores, for each family of bounds, a few numbers from which the bound follows at any
confidence. `BoundReport` shares delta out, adds up the binary problems, and takes the least. It
holds no Gram matrix, and is pickled with the model. doc/proofs.rst derives what it does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from .._persistence import WithoutCaches, stored
from .._utils.parameters import check_number
from .._utils.report import Page, Report
from ._binomial import binomial_upper_limit

Terms = dict[str, float]  # These named numbers add up to a bound.
_Self = TypeVar("_Self", bound="GuaranteeReport")

# The families of bounds, each with its title in a report or a plot.
TITLES = {
    "chaos": "chaos",
    "pac_bayes": "PAC-Bayes",
    "support": "support",
    "corollary_4": "Corollary 4",
}
# The families that a proof covers, each with its share of delta under bound="tightest". PAC-Bayes
# has the largest share: its other penalties are the smallest, so it is the most sensitive to delta.
GUARANTEES = {"chaos": 0.25, "pac_bayes": 0.5, "support": 0.25}

NOT_APPLICABLE = "not applicable"
HOLD_OUT = (
    "For a guarantee from held-out rows, wrap the model in CertifiedClassifier, or use "
    "skmkl.bounds.holdout_bound."
)
GROUPED = f"Rows of one group are not independent, and these bounds need that. {HOLD_OUT}"
NEAR_COPIES = (
    "Most rows have a few near copies, as repeated measurements of one subject do, and these "
    "bounds need independent rows. Wrap the model in CertifiedClassifier, and give fit the groups."
)


class Bound(Protocol):
    """The numbers from which one bound can be stated at any confidence."""

    def terms(self, nats: float) -> Terms:
        """Return named terms that add up to a bound on the error rate. `nats` is ln(1 / delta)."""


def _total(terms: Terms) -> float:
    return float(sum(terms.values()))


def _flattened(name: str, figure: Any) -> Iterator[tuple[str, Any]]:
    """Yield a figure with its name or, if it is a dict, each of the figures within it."""
    if not isinstance(figure, dict):
        yield name, figure
        return
    for key, item in figure.items():
        yield from _flattened(f"{name}[{key}]", item)


def rounded_up(limit: float) -> str:
    """Format an upper limit to three decimals, rounded up so that the printed limit holds too."""
    return f"{np.ceil(1000 * limit) / 1000:.3f}"


@stored("binary_bounds")
@dataclass(frozen=True)
class BinaryBounds:
    """The bounds on the error rate of one of a classifier's binary problems.

    `variants` maps each family, such as "chaos", to a list of bounds. Those already share delta, so
    the smallest of them is valid. `variants` is empty for a problem that was skipped, because the
    bounds of the other problems showed that their sum would be too large to be useful.
    """

    n_rows: int
    variants: dict[str, list[Bound]]

    def terms(self, family: str, nats: float) -> Terms:
        """Return the terms of the smallest bound in one family, where `nats` is ln(1 / delta).

        If the family has no bound for this problem, return the trivial bound 1.
        """
        candidates = (variant.terms(nats) for variant in self.variants.get(family, []))
        return min(candidates, key=_total, default={"problems counted as 1": 1.0})


class GuaranteeReport(Report):
    """The base of the reports of guarantees.

    Each is a dataclass that computes its limits on demand from `delta` and `n_candidates`, so `at`
    restates it by changing just those two fields.
    """

    delta: float
    n_candidates: int
    _figures: ClassVar[str]  # The names of the attributes that `to_dict` lists.

    def to_dict(self) -> dict[str, Any]:
        """Return every figure of the report under its name, as one row for a table.

        A figure that has a value for each class, subgroup or term gets an item for each, with a
        name such as "recall[cat]" or "terms[chaos][complexity]".
        """
        names = [*self._figures.split(), "delta", "n_candidates", "n_samples", "n_copies"]
        return dict(item for name in names for item in _flattened(name, getattr(self, name)))

    def at(self: _Self, delta: float | None = None, n_candidates: int | None = None) -> _Self:
        """Restate the report at another confidence, or for the winner of a search.

        The model stays as it is, and so does the radius of its intervals.

        Parameters
        ----------
        delta : float, default=None
            The probability that a statement fails; by default, this report's. Choose it before
            looking at the results.
        n_candidates : int, default=None
            How many models were compared on these rows; by default, this report's count. For the
            bounds from the training rows, count the banks, the values of p and the multiclass
            strategies. For held-out rows, count every value of C too, but not the candidates of a
            search inside the wrapper.

        Returns
        -------
        report
            A new report of the same class.
        """
        delta = check_number("delta", delta, "(0, 1)", also=[None]) or self.delta
        count = check_number("n_candidates", n_candidates, "[1, inf)", integer=True, also=[None])
        return replace(self, delta=delta, n_candidates=count or self.n_candidates)  # type: ignore[type-var]

    def _statement(self, claim: str, basis: str) -> str:
        """Return "With probability <1 - delta> <claim> (<basis>)", which opens a printed report.

        `basis` says which rows the claim rests on. After a search, the number of candidates is
        added to it.
        """
        search = f"; best of {self.n_candidates} candidates" if self.n_candidates > 1 else ""
        return f"With probability {1 - self.delta:.12g} {claim} ({basis}{search})"


@stored("bound_report")
@dataclass(frozen=True, repr=False)
class BoundReport(WithoutCaches, GuaranteeReport):
    """Every bound on a classifier's error rate, with its terms and its assumptions.

    The guarantees hold for independent rows, and for kernels and preprocessing fixed before the
    rows were seen. Print the report, or show it in a notebook. The bounds are then rounded up.

    Attributes
    ----------
    generalization_bound : float
        The guarantee of the estimator's `bound`, at most 1. ``float(report)`` gives it too. It is 1
        if the fit is seen to break a condition. `chaos`, `pac_bayes` and `support` are then still
        computed, but are no guarantees.
    chaos, pac_bayes : float
        Each guarantee at the whole of `delta`, not clipped at 1; infinite if it does not apply.
    support : float
        The guarantee from the count of support vectors, at the whole of `delta`. It is 1 if it does
        not apply, and `notes` then says why.
    corollary_4 : float
        Ying and Campbell's margin bound as printed. It is no guarantee; NaN for signed weights, and
        if some of many binary problems were counted as 1.
    span : float
        An estimate of the error rate on new rows. Sample weights count in it, and class weights
        do not.
    balanced_span : float
        The same estimate of the mean of the classes' error rates: 1 minus the balanced accuracy.
    span_method : {"span", "folds"}
        How `span` was found: from the one fit, or by five refits where that would be unsound.
    baseline : float
        The error rate, on these rows, of always predicting the commonest class.
    span_is_approximate : bool
        Whether the span was computed on parts of the support vectors, to limit its cost.
    chaos_complexity, chaos_stderr : float
        The estimate of the chaos complexity, and its standard error.
    terms : dict
        For "chaos", "pac_bayes", "support" and "corollary_4", a dict of terms that add up to it.
    assumptions, notes : tuple of str
        The conditions of the guarantees; and remarks on this fit's figures.
    unmet : tuple of str
        Those of `assumptions` that this fit is seen to break, or may break. If there are any,
        `generalization_bound` is 1.
    reason : str or None
        Why `generalization_bound` is 1, if it is.
    method : str
        The estimator's `bound`.
    delta : float
        The probability that a guarantee fails.
    n_candidates : int
        The number of models in the search that this one won.
    n_samples : int
        The number of training rows.
    n_copies : int
        How many of them are taken for copies of another row, and are not counted as independent.
    errors_on_copies : float
        How far the training error falls when the copies are not counted. The guarantees add it.
    """

    method: str
    delta: float
    n_samples: int
    n_copies: int
    errors_on_copies: float
    span: float
    balanced_span: float
    span_method: str
    span_is_approximate: bool
    baseline: float
    chaos_complexity: float
    chaos_stderr: float
    assumptions: tuple[str, ...]
    notes: tuple[str, ...]
    shares: dict[str, float]  # Each guarantee's share of delta, as it was at the time of the fit.
    problems: list[BinaryBounds]  # It is empty if no bound was computed.
    pairwise: bool  # Whether each problem covers only the rows of its own two classes.
    support_bound: Bound | None  # One bound for all the problems, or None if it does not apply.
    n_unpredicted: int | None  # How many rows are of classes with no weight, if there are such.
    obstacle: str | None  # The reason why no guarantee applies, if none does.
    n_candidates: int = 1
    _figures = (
        "generalization_bound method unclipped reason chaos pac_bayes support corollary_4 span "
        "balanced_span span_method baseline chaos_complexity chaos_stderr errors_on_copies terms"
    )

    @property
    def generalization_bound(self) -> float:
        return min(self.unclipped, 1.0)

    def __float__(self) -> float:
        return self.generalization_bound

    @property
    def unclipped(self) -> float:
        """The guarantee before it is clipped at 1. It can rank models whose bounds exceed 1."""
        return _total(self._chosen_terms)

    @cached_property
    def terms(self) -> dict[str, Terms]:
        """The terms of each family's bound, at the whole of `delta`."""
        return {family: self._terms(family) for family in [*self.shares, "corollary_4"]}

    def value(self, family: str) -> float:
        """Give one family's bound, at the whole of `delta` and not clipped at 1.

        `family` is a key of `terms`: "chaos", "pac_bayes", "support" or "corollary_4".
        """
        return _total(self._terms(family))

    @property
    def chaos(self) -> float:
        return self.value("chaos")

    @property
    def pac_bayes(self) -> float:
        return self.value("pac_bayes")

    @property
    def support(self) -> float:
        return self.value("support")

    @property
    def corollary_4(self) -> float:
        return self.value("corollary_4")

    @cached_property
    def _chosen_terms(self) -> Terms:
        """The terms that add up to the guarantee that the estimator's `bound` asks for.

        For "tightest" they come from the family whose bound is smallest. Each family is then
        evaluated at only its share of delta (a union bound), since the minimum of several bounds
        fails whenever any one of them does. If no guarantee applies, there is one infinite term.
        """
        if self.obstacle is not None:
            return {NOT_APPLICABLE: np.inf}
        if self.method != "tightest":
            return self._terms(self.method)
        candidates = {family: self._terms(family, share) for family, share in self.shares.items()}
        # The support bound never exceeds 1, so at 1 it would hide how far above 1 the others are.
        if _total(candidates.get("support", {})) >= 1:
            del candidates["support"]
        return min(candidates.values(), key=_total)

    def _terms(self, family: str, share: float = 1.0) -> Terms:
        """Return the terms of one family's bound on the whole classifier's error rate.

        The bound fails with probability `share * delta / n_candidates`. The support-vector bound
        covers all the classes at once, and the other families are sums over the binary problems. A
        family that does not apply gets a single term: 1 for "support", NaN for "corollary_4", and
        otherwise infinity. If leaving out resampled copies of rows lowered the training error, that
        difference is added as one more term.
        """
        delta = self.delta * share / self.n_candidates
        # Corollary 4 is no guarantee, so 1 cannot stand in for a problem that lacks it.
        if family == "corollary_4" and not all(p.variants.get(family) for p in self.problems):
            return {NOT_APPLICABLE: np.nan}
        if family == "support" and self.support_bound:
            terms = self.support_bound.terms(-np.log(delta))
        elif family != "support" and self.problems:
            terms = self._summed_terms(family, delta)
        else:
            return {NOT_APPLICABLE: {"support": 1.0, "corollary_4": np.nan}.get(family, np.inf)}
        if self.errors_on_copies:
            terms["errors on copies"] = self.errors_on_copies
        return terms

    def _summed_terms(self, family: str, delta: float) -> Terms:
        """Bound the whole classifier by adding up one family's bounds on its binary problems.

        This is a union bound: the classifier errs only if one of its problems does. In one-vs-one,
        each pair's bound is multiplied by an upper confidence limit on the probability that a row
        is of one of its two classes. Classes of zero weight are never predicted, so an upper limit
        on their probability is added too.
        """
        # Every problem's bound, and every limit on a frequency, takes an equal share of delta.
        delta /= len(self.problems) * (1 + self.pairwise) + (self.n_unpredicted is not None)
        n = self.n_samples - self.n_copies
        sizes = {problem.n_rows for problem in self.problems} if self.pairwise else ()
        frequencies = {size: binomial_upper_limit(size, n, delta) for size in sizes}
        total: Terms = {}
        for problem in self.problems:
            terms = problem.terms(family, -np.log(delta))
            # A pair's error rate is at most 1, so a larger bound, or NaN, is replaced by that.
            if self.pairwise and family in GUARANTEES and not _total(terms) <= 1:
                terms = {"pairs with no useful bound": 1.0}
            for name, value in terms.items():
                total[name] = total.get(name, 0.0) + frequencies.get(problem.n_rows, 1.0) * value
        if self.n_unpredicted is not None:
            total["unpredicted classes"] = binomial_upper_limit(self.n_unpredicted, n, delta)
        return total

    @property
    def unmet(self) -> tuple[str, ...]:
        """The `assumptions` that this fit is seen to break, or may break."""
        return tuple(line for line in self.assumptions if line.startswith(("Not met", "Not known")))

    @property
    def reason(self) -> str | None:
        """Why the bound is 1, and what to do about it; None if it is below 1."""
        if self.obstacle is not None or self.unclipped < 1:
            return self.obstacle
        if self.method == "support":
            # If that bound does not apply, the first of the notes says why.
            cause = "Every row is a support vector." if self.support_bound else self.notes[0]
        elif len(self.problems) > 1:
            cause = f"The bounds of the {len(self.problems)} binary problems add up to more than 1."
        else:
            largest = max(self._chosen_terms, key=self._chosen_terms.__getitem__)
            cause = (
                f"The terms add up to {self.unclipped:.2f}, and the largest is the {largest}. More "
                "rows or a smaller C would lower it."
            )
        return f"{cause} {HOLD_OUT}"

    def _page(self) -> Page:
        """Return what is printed: the guarantee, a table of the figures, and the remarks."""
        bound = self.generalization_bound
        copies = f", {self.n_copies:,} of them copies" if self.n_copies else ""
        basis = f"{self.method}; {self.n_samples:,} rows{copies}"
        headline = self._statement(f"the error rate is at most {rounded_up(bound)}", basis) + "."
        if bound < 1:
            headline += " It assumes independent rows, and no scaler or other step fitted on them."
        remarks: dict[str, Sequence[str | None]] = {"Why it is 1": [self.reason]}
        if self.baseline <= bound < 1:
            guess = f"always predicting the commonest class has an error of {self.baseline:.3f}"
            headline += f" This bound is too loose to be useful: {guess}."
            advice = f"The error itself is estimated at {self.span:.3f}. More rows lower the bound."
            remarks["For a tighter bound"] = [advice, HOLD_OUT]
        remarks |= {"Assumptions": self.assumptions, "Notes": self.notes}
        headline = " ".join([headline, *self.unmet])
        header = "Figure", "Value", "Status", "Terms"
        return Page(headline, header, self._rows(), remarks, header_in_text=False)

    def _rows(self) -> list[tuple[str, str, str, str]]:
        """Return the table's rows: one for each family of bounds, and one for each estimate."""
        rows = []
        for family, terms in self.terms.items():
            # A term that is not finite, or does not apply, is listed by its name alone.
            addends = [
                f"{name} {value:.3f}" if np.isfinite(value) and name != NOT_APPLICABLE else name
                for name, value in terms.items()
            ]
            status = "guarantee" if family in GUARANTEES and not self.obstacle else "no guarantee"
            rows.append((TITLES[family], rounded_up(_total(terms)), status, " + ".join(addends)))
        method = "leave-one-out error" + ", approximated" * self.span_is_approximate
        if self.span_method == "folds":
            method = "error of refits on folds"
        rows.append(("span", f"{self.span:.3f}", "estimate", method))
        rows.append(("balanced span", f"{self.balanced_span:.3f}", "estimate", "mean over classes"))
        stderr = f"standard error {self.chaos_stderr:.3f}"
        return [*rows, ("chaos complexity", f"{self.chaos_complexity:.3f}", "estimate", stderr)]
