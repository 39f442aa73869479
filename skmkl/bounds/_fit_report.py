"""The report of a fit's bounds. It holds no Gram, and is pickled with the model."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._persistence import stored
from .._utils.parameters import check_number
from .._utils.summary import Summary
from ._binomial import binomial_upper_limit

Terms = dict[str, float]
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


@stored("bound_family")
@dataclass(frozen=True)
class FamilyLabel:
    """How a family of bounds is shown, and whether a proof covers the fit that it is applied to."""

    title: str
    is_guarantee: bool
    share: float = 0.5  # of delta, under "tightest". Older reports have two guarantees, and halves
    is_joint: bool = False  # whether it is one bound for all the binary problems


@stored("binary_bounds")
@dataclass(frozen=True)
class BinaryBounds:
    """For each kind of bound, the variants that one binary problem tried."""

    n_rows: int
    variants: dict[str, list[Any]]

    def terms(self, kind: str, nats: float) -> Terms:
        return min((variant.terms(nats) for variant in self.variants[kind]), key=_total)


def _total(terms: Terms) -> float:
    return float(sum(terms.values()))


@stored("bound_report")
@dataclass(frozen=True, repr=False)
class BoundReport:
    """Every bound on a classifier's error rate, with its terms and its assumptions.

    The guarantees hold for independent rows, and for kernels and preprocessing fixed before the
    rows were seen. Print the report, or show it in a notebook.

    Attributes
    ----------
    generalization_bound : float
        The guarantee of the estimator's `bound`, at most 1. ``float(report)`` gives it too. It is 1
        if the fit is seen to break a condition. The next three are then only formulas.
    chaos, pac_bayes : float
        Each guarantee at `delta` alone, unclipped; infinite if it does not apply.
    support : float
        The guarantee from the count of support vectors, at `delta` alone. It is 1 if it does not
        apply, and `notes` then says why.
    corollary_4 : float
        The paper's margin bound as printed. It is no guarantee; NaN for signed weights, and if
        some of many binary problems were counted as 1.
    span : float
        An estimate of the error rate on new rows. Sample weights count in it, and class weights
        do not.
    span_method : {"span", "folds"}
        How `span` was found: from the one fit, or by five refits where that would be unsound.
    baseline : float
        The error rate, on these rows, of always guessing the commonest class.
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
        How many of them are taken for copies of another row, and are not counted as draws.
    errors_on_copies : float
        How far the training error falls when the copies are not counted. The guarantees add it.
    """

    method: str
    delta: float
    n_samples: int
    n_copies: int
    errors_on_copies: float
    span: float
    span_is_approximate: bool
    chaos_complexity: float
    chaos_stderr: float
    assumptions: tuple[str, ...]
    notes: tuple[str, ...]
    problems: list[BinaryBounds] = field(default_factory=list)
    pairwise: bool = False  # whether each problem covers only its own classes' rows
    n_unpredicted: int | None = None  # the rows of classes that have no weight, if there are any
    obstacle: str | None = None  # why no guarantee applies
    n_candidates: int = 1
    families: dict[str, FamilyLabel] = field(default_factory=dict)
    span_method: str = "span"
    baseline: float = np.nan
    joint: dict[str, Any] | None = None  # the bounds that need no sum over the problems

    def at(self, delta: float | None = None, n_candidates: int | None = None) -> "BoundReport":
        """Restate the report at another confidence, or for the winner of a search.

        Parameters
        ----------
        delta : float, default=None
            The probability that a guarantee fails; by default, this report's. Choose it before
            looking at the results.
        n_candidates : int, default=None
            How many banks, values of p or multiclass strategies were compared on these rows;
            by default, this report's count.

        Returns
        -------
        BoundReport
            A new report.
        """
        check_number("delta", delta, "(0, 1)", also=[None])
        check_number("n_candidates", n_candidates, "[1, inf)", integer=True, also=[None])
        return replace(
            self, delta=delta or self.delta, n_candidates=n_candidates or self.n_candidates
        )

    def _terms(self, kind: str, share: float = 1.0) -> Terms:
        """A bound's terms at a share of delta."""
        delta = self.delta * share / self.n_candidates
        if self.families[kind].is_joint:
            terms = self.joint[kind].terms(-np.log(delta)) if self.joint else {NOT_APPLICABLE: 1.0}
        else:
            terms = self._summed_terms(kind, delta)
        if self.errors_on_copies and NOT_APPLICABLE not in terms:
            return terms | {"errors on copies": self.errors_on_copies}
        return terms

    def _summed_terms(self, kind: str, delta: float) -> Terms:
        """A bound's terms, summed over the binary problems."""
        is_guarantee = self.families[kind].is_guarantee
        if not self.problems or not self.problems[0].variants[kind]:
            return {NOT_APPLICABLE: np.inf if is_guarantee else np.nan}
        total: Terms = {}
        n_events = len(self.problems) * (1 + self.pairwise) + (self.n_unpredicted is not None)
        delta /= n_events
        n_draws = self.n_samples - self.n_copies
        sizes = {problem.n_rows for problem in self.problems} if self.pairwise else ()
        shares = {size: binomial_upper_limit(size, n_draws, delta) for size in sizes}
        for problem in self.problems:
            terms, weight = problem.terms(kind, -np.log(delta)), 1.0
            if self.pairwise:
                weight = shares[problem.n_rows]
                if is_guarantee and not _total(terms) <= 1:
                    terms = {"pairs with no useful bound": 1.0}
            for name, value in terms.items():
                total[name] = total.get(name, 0.0) + weight * value
        if self.n_unpredicted is not None:
            total["unpredicted classes"] = binomial_upper_limit(self.n_unpredicted, n_draws, delta)
        return total

    @cached_property
    def terms(self) -> dict[str, Terms]:
        return {kind: self._terms(kind) for kind in self.families}

    def value(self, family: str) -> float:
        """Give the bound of one key of `terms`, at `delta` alone and unclipped."""
        if family == "support" and family not in self.families:  # saved by an earlier release
            return 1.0
        return _total(self.terms[family])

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

    @property
    def unclipped(self) -> float:
        """The guarantee before it is clipped at 1, which still ranks models beyond that."""
        return _total(self._chosen_terms)

    @cached_property
    def _chosen_terms(self) -> Terms:
        """The terms of the guarantee. To take the least of several, they share delta."""
        if self.obstacle is not None:
            return {NOT_APPLICABLE: np.inf}
        if self.method != "tightest":
            return self._terms(self.method)
        candidates = []
        for kind, label in self.families.items():
            if label.is_guarantee:
                terms = self._terms(kind, label.share)
                # A joint bound stops at 1. That would hide how far beyond 1 the others are.
                if not label.is_joint or _total(terms) < 1:
                    candidates.append(terms)
        return min(candidates, key=_total, default={NOT_APPLICABLE: np.inf})

    @property
    def generalization_bound(self) -> float:
        return min(self.unclipped, 1.0)

    def __float__(self) -> float:
        return self.generalization_bound

    @property
    def reason(self) -> str | None:
        if self.obstacle is not None or self.unclipped < 1:
            return self.obstacle
        if self.joint and self.method in self.joint:
            obstacle = self.joint[self.method].obstacle
            return f"{obstacle or 'Every row is a support vector.'} {HOLD_OUT}"
        if len(self.problems) > 1:
            return (
                f"The bounds of the {len(self.problems)} binary problems add up to more than 1. "
                + HOLD_OUT
            )
        name = max(self._chosen_terms, key=self._chosen_terms.__getitem__)
        return (
            f"The terms add up to {self.unclipped:.2f}, and the largest is the {name}. More rows "
            f"or a smaller C lower it. {HOLD_OUT}"
        )

    @property
    def unmet(self) -> tuple[str, ...]:
        return tuple(x for x in self.assumptions if x.startswith(("Not met", "Not known")))

    def _headline(self) -> str:
        search = f", as the best of {self.n_candidates} candidates" if self.n_candidates > 1 else ""
        rows = f"{self.n_samples:,} rows"
        if self.n_copies:
            rows += f", {self.n_copies:,} of them copies"
        claim = (
            f"With probability {1 - self.delta:.6g} the error rate is at most "
            f"{self.generalization_bound:.3f} ({self.method}; {rows}{search})."
        )
        if self.generalization_bound == 1:
            return " ".join([claim, *self.unmet])
        condition = "That needs independent rows, and no scaler or other step fitted on them."
        if self._loses_to_guessing:
            claim += f" Guessing does better: it is wrong on {self.baseline:.3f} of these rows."
        return " ".join([claim, condition, *self.unmet])

    @property
    def _loses_to_guessing(self) -> bool:
        return self.baseline <= self.generalization_bound < 1

    def _advice(self) -> tuple[str, ...]:
        if not self._loses_to_guessing:
            return ()
        return (
            f"Guessing the commonest class is wrong on {self.baseline:.3f}, so this bound does not "
            f"show that the model has learned anything. The model's own error is about "
            f"{self.span:.3f}, by an estimate. More rows lower the bound. {HOLD_OUT}",
        )

    def _rows(self) -> list[tuple[str, str, str, str]]:
        rows = []
        for kind, label in self.families.items():
            terms = self.terms[kind]
            parts = [
                f"{name} {value:.3f}" if np.isfinite(value) and name != NOT_APPLICABLE else name
                for name, value in terms.items()
            ]
            status = "guarantee" if label.is_guarantee and self.obstacle is None else "no guarantee"
            rows.append((label.title, f"{_total(terms):.3f}", status, " + ".join(parts)))
        span = "leave-one-out error" + ", approximated" * self.span_is_approximate
        if self.span_method == "folds":
            span = "error of refits on folds"
        error = f"standard error {self.chaos_stderr:.3f}"
        rows.append(("span", f"{self.span:.3f}", "estimate", span))
        return [*rows, ("chaos complexity", f"{self.chaos_complexity:.3f}", "estimate", error)]

    def _summary(self) -> Summary:
        remarks = [
            ("Why it is 1", (self.reason,) if self.reason else ()),
            ("No better than guessing", self._advice()),
            ("Assumptions", self.assumptions),
            ("Notes", self.notes),
        ]
        header = "Figure", "Value", "Status", "Terms"
        return Summary(self._headline(), header, self._rows(), remarks)

    def __repr__(self) -> str:
        return self._summary().text(with_header=False)

    def _repr_html_(self) -> str:
        return self._summary().html()
