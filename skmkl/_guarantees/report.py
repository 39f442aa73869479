"""From a fitted classifier to the report of its bounds.

The bounds of a classifier's binary problems. Of very many, only enough to see their sum.

The families of bounds. The report, the `bound` parameter, the scorer and the plot read this.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._data.targets import shared_groups
from .._fit.fit import Fit, SearchResult, indefinite_message
from .._fit.tasks import Params
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.limits import LIMITS
from .._utils.parameters import check_number, check_option
from .._utils.progress import show_stage
from .._validation.draws import count_draws, has_near_copies
from .._validation.error import estimate_error
from ..bounds._complexity import Draws, check_draws
from ..bounds._fit_report import (
    GROUPED,
    HOLD_OUT,
    NEAR_COPIES,
    BinaryBounds,
    BoundReport,
    FamilyLabel,
    Terms,
)
from . import margin, support
from .evidence import BinaryFit, CountedRows, bank_draws


@dataclass(frozen=True)
class BinaryFamily:
    """Bounds on each binary problem, which the report adds up.

    `variants` gives objects whose `terms(ln(1 / delta))` add up to a bound; the least is used.
    They must have paid for that choice among themselves. The report shares delta between the
    families, the binary problems and the candidates of a search.
    """

    label: FamilyLabel
    variants: Callable[[BinaryFit], list]
    note: str | None = None


@dataclass(frozen=True)
class JointFamily:
    """One bound on the whole classifier, however many classes it has.

    `bound` is given the fit, its counted rows and the nats that pay for its kernels. Its result has
    `terms`, and an `obstacle` that says why it is 1, if it does not apply.
    """

    label: FamilyLabel
    bound: Callable[[Fit, CountedRows, float], Any]
    note: str | None = None


# PAC-Bayes has the largest share of delta, because it pays fewest nats for other things.
FAMILIES: dict[str, BinaryFamily | JointFamily] = {
    "chaos": BinaryFamily(
        FamilyLabel("chaos", is_guarantee=True, share=0.25), margin.chaos_variants
    ),
    "pac_bayes": BinaryFamily(
        FamilyLabel("PAC-Bayes", is_guarantee=True, share=0.5), margin.learned_prior_variants
    ),
    "support": JointFamily(
        FamilyLabel("support", is_guarantee=True, share=0.25, is_joint=True), support.support_bound
    ),
    "corollary_4": BinaryFamily(
        FamilyLabel("Corollary 4", is_guarantee=False),
        margin.corollary_4_variants,
        note="Corollary 4 is the paper's bound as printed: it assumes no intercept, and a margin "
        "and kernel scales fixed beforehand.",
    ),
}
GUARANTEES = tuple(name for name, family in FAMILIES.items() if family.label.is_guarantee)
BINARY = {name: each for name, each in FAMILIES.items() if isinstance(each, BinaryFamily)}
JOINT = {name: each for name, each in FAMILIES.items() if isinstance(each, JointFamily)}


_GUARANTEES = [name for name in BINARY if name in GUARANTEES]
# After so many problems, a sum that is heading for so much is taken to be lost.
_ENOUGH_TO_JUDGE, _HOPELESS = 8, 3.0


@stored("trivial_bound")
@dataclass(frozen=True)
class TrivialBound:
    """No error rate is above 1."""

    def terms(self, nats: float) -> Terms:
        return {"problems counted as 1": 1.0}


def binary_bounds(
    fit: Fit,
    counted: CountedRows,
    nats: float,
    scores: Array,
    draws: Draws,
    n_draws: int | str,
    delta: float,
) -> list[BinaryBounds]:
    """`nats` pay for the kernels, and `scores` are the `training_scores`.

    To stop early can only raise the total, so it is safe.
    """
    sizes, found, total = _sizes(fit, counted), {}, 0.0
    for index in np.random.default_rng(counted.seed).permutation(len(sizes)).tolist():
        binary = BinaryFit(fit, counted, index, scores[index], draws, n_draws, nats)
        variants = {name: family.variants(binary) for name, family in BINARY.items()}
        found[index] = bounds = BinaryBounds(sizes[index], variants)
        if len(fit.multiclass.live) > LIMITS.few_classes:
            terms = (bounds.terms(name, np.log(len(sizes) / delta)) for name in _GUARANTEES)
            least = min(1.0, *(sum(each.values()) for each in terms))
            total += least * sizes[index] / len(counted)  # less than the report adds
            heading = total * len(sizes) / len(found) if len(found) >= _ENOUGH_TO_JUDGE else 0
            if total >= 1 or heading >= _HOPELESS:
                break
    if len(found) == len(sizes):
        return [found[index] for index in range(len(sizes))]
    # A family that is no guarantee has no trivial value, and so no sum.
    nothing: dict[str, list] = {name: [] for name in BINARY if name not in GUARANTEES}
    trivial = nothing | {name: [TrivialBound()] for name in _GUARANTEES}
    return [
        BinaryBounds(size, found[index].variants | nothing if index in found else trivial)
        for index, size in enumerate(sizes)
    ]


def _sizes(fit: Fit, counted: CountedRows) -> list[int]:
    """The number of counted rows that have one of each problem's labels."""
    multiclass, y = fit.multiclass, fit.sample.y[counted.rows]
    if multiclass.against_rest:
        return [len(y)] * len(multiclass.pairs)
    return np.bincount(y, minlength=multiclass.n_classes)[multiclass.sides].sum(axis=0).tolist()


CLASSIFIER_BOUNDS = ("tightest", *GUARANTEES, None)


@dataclass(frozen=True)
class BoundParams:
    bound: str | None = None
    delta: float = 0.05
    n_draws: int | str = "auto"

    def check(self, options: tuple[str | None, ...], params: Params, n_rows: int) -> None:
        check_option("bound", self.bound, options)
        check_number("delta", self.delta, "(0, 1)")
        check_number("n_draws", self.n_draws, "[2, inf)", integer=True, also=["auto"])
        if self.bound is not None and self.n_draws != "auto":
            seen = min(n_rows, params.gram_kind.max_pairwise_rows)
            check_draws(int(self.n_draws), seen, 1)


def bound_attributes(result: SearchResult, options: BoundParams) -> dict[str, Any]:
    """The fitted attributes that `bound` asks for. Only classifiers have an error rate."""
    fit = result.fit
    if options.bound is None:
        return {}
    show_stage("computing the bounds")
    if fit.multiclass is None:
        draws = bank_draws(fit, CountedRows.of(fit), options.n_draws)
        return {"chaos_complexity_": float(draws.complexity(fit.params.weighting.enclosing_p))}
    report = _withheld_if_unmet(report_bounds(result, options), result)
    return {
        "bounds_": report,
        "chaos_complexity_": report.chaos_complexity,
        "generalization_bound_": report.generalization_bound,
    }


def report_bounds(result: SearchResult, options: BoundParams) -> BoundReport:
    assert options.bound is not None
    fit, sample, multiclass = result.fit, result.fit.sample, result.fit.multiclass
    row_draws = count_draws(fit.task, sample)
    counted = CountedRows.of(fit, row_draws)
    scores, draws = fit.scores(), bank_draws(fit, counted, options.n_draws)
    chaos = result.chaos
    if chaos is None:
        chaos = draws.complexity(fit.params.weighting.enclosing_p)
    obstacle = _obstacle(result)
    estimate = estimate_error(result, scores, row_draws)
    unpredicted = int(counted.counts[~np.isin(sample.y, multiclass.live)].sum())
    problems, joint = [], {}
    if not obstacle:
        nats = sample.views.kernel.description_length + result.description_length
        problems = binary_bounds(fit, counted, nats, scores, draws, options.n_draws, options.delta)
        joint = {name: family.bound(fit, counted, nats) for name, family in JOINT.items()}
    obstacles = tuple(bound.obstacle for bound in joint.values() if bound.obstacle)
    return BoundReport(
        method=options.bound,
        delta=options.delta,
        n_samples=len(sample.inverse),
        n_copies=len(sample.inverse) - len(counted),
        errors_on_copies=_errors_on_copies(fit, counted, scores),
        span=estimate.rate,
        span_method=estimate.method,
        baseline=float(1 - np.bincount(sample.rows.y).max() / len(sample.inverse)),
        span_is_approximate=not estimate.is_exact,
        chaos_complexity=float(chaos),
        chaos_stderr=chaos.stderr,
        assumptions=_assumptions(fit, counted),
        notes=obstacles + _notes(fit, counted, draws) + estimate.notes + result.notes,
        problems=problems,
        joint=joint,
        pairwise=multiclass.n_classes > 2 and not multiclass.against_rest,
        n_unpredicted=unpredicted if len(multiclass.live) < multiclass.n_classes else None,
        obstacle=obstacle,
        families={name: family.label for name, family in FAMILIES.items()},
    )


def _withheld_if_unmet(report: BoundReport, result: SearchResult) -> BoundReport:
    """Make the guarantee 1 if the fit breaks a condition. The formulas stay, for inspection."""
    if report.obstacle is not None:
        return report
    if report.unmet:
        causes = " ".join(line.replace(" here:", ":", 1) for line in report.unmet)
        return replace(report, obstacle=f"No proof covers this fit. {causes} {HOLD_OUT}")
    # The look for near copies is spared where the bound is no better than a random guess, and where
    # the caller's groups have declared each row a draw of its own.
    sample, n_classes = result.fit.sample, result.fit.multiclass.n_classes
    is_at_stake = report.generalization_bound < 1 - 1 / n_classes and result.groups is None
    if is_at_stake and has_near_copies(sample, n_classes):
        return replace(report, obstacle=NEAR_COPIES)
    return report


def _errors_on_copies(fit: Fit, counted: CountedRows, scores: Array) -> float:
    """How far the training error falls when the copies are not counted.

    The guarantees add it. If the copies were separate draws after all, then a row that recurs
    often and is misclassified is not overlooked.
    """
    sample = fit.sample
    if len(counted) == len(sample.inverse):
        return 0.0
    is_wrong = fit.multiclass.predict(scores.T + fit.intercepts) != sample.y
    return max(float(is_wrong[sample.inverse].mean() - is_wrong[counted.rows].mean()), 0.0)


def _obstacle(result: SearchResult) -> str | None:
    fit = result.fit
    if fit.indefinite.any():
        return indefinite_message(fit.sample.views, fit.indefinite)
    if unpaid := fit.sample.views.kernel._label_use().unpaid:
        return (
            f"{' and '.join(unpaid)} learned from these rows' labels, which no bound from the same "
            f"rows can pay for. {HOLD_OUT}"
        )
    if fit.gram.only_multiplies:
        return f"No bound from the training rows covers a model with cells. {HOLD_OUT}"
    if shared_groups(result.groups, len(fit.sample.inverse)) is not None:
        return GROUPED
    return result.obstacle


def _assumptions(fit: Fit, counted: CountedRows) -> tuple[str, ...]:
    sample, multiclass = fit.sample, fit.multiclass
    lines = [
        "The rows are independent draws from the distribution that the model will meet, and "
        "every possible label is in classes_.",
        "The kernels are positive semi-definite. They and any preprocessing, a scaler included, "
        "were fixed before these rows were seen; rounded widths are paid for.",
    ]
    if n_copies := len(sample.inverse) - len(counted):
        lines.append(
            f"{n_copies:,} of the rows repeat another more often than chance explains. They are "
            f"taken for copies, and the other {len(counted):,} for the independent draws."
        )
    if sample.views.kernel.uncovered:
        taken = " and ".join(sample.views.kernel.uncovered)
        lines.append(f"Not met here: {taken} came from these rows, which the proofs do not cover.")
    if undeclared := sample.views.kernel._label_use().undeclared:
        lines.append(
            f"Not known here: whether {' and '.join(undeclared)} took anything from the labels "
            "that is not paid for. A kernel says so in uses_labels."
        )
    if fit.params.missing != "error":
        lines.append("The rows have every view. What stands in for an absent one is not covered.")
    if (sample.row_weights != 1).any():
        lines.append(
            "The bound is on the plain error rate over all the rows, whatever their weights. "
            "Weights that stand for repeated rows are not covered."
        )
    if len(multiclass.live) < multiclass.n_classes:
        lines.append("The classes that have no weight were chosen beforehand.")
    return tuple(lines)


def _notes(fit: Fit, counted: CountedRows, draws: Draws) -> tuple[str, ...]:
    notes = [family.note for family in FAMILIES.values() if family.note]
    if not fit.params.weighting.positive:
        notes.append("The chaos complexity is that of the non-negative hull, a smaller class.")
    if draws.n_rows < len(counted):
        notes.append(
            f"The chaos complexity is estimated on {draws.n_rows:,} of the rows. The guarantees do "
            "not use that estimate."
        )
    return tuple(notes)
