"""The bounds that a fit gets from its own training rows.

`bound_attributes` is the entry point. It decides which rows count as independent, and whether
the fit meets the conditions of the proofs. It then gathers the bounds in a `BoundReport`:
`margin.py` has those on each binary problem, and `support.py` the one on the whole classifier.

A *penalty* is a number of nats that is added to ln(1 / delta), so that a bound still holds after
something was chosen on the same rows. doc/proofs.rst derives the bounds and their penalties.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .._data.hashing import mixed_seed, row_keys
from .._data.targets import shared_groups
from .._fit.fit import Fit, SearchResult, indefinite_message
from .._fit.tasks import Classification, Params
from .._gram import max_pairwise_rows
from .._utils.arrays import Array
from .._utils.limits import LIMITS
from .._utils.parameters import check_number, check_option, check_probability
from .._utils.progress import show_stage
from .._utils.threads import side_by_side
from .._validation.draws import count_draws, has_near_copies
from .._validation.error import estimate_error
from ..bounds._complexity import Estimate, SimulatedChaos, check_n_draws, draw_chaos
from ..bounds._fit_report import (
    GROUPED,
    GUARANTEES,
    HOLD_OUT,
    NEAR_COPIES,
    BinaryBounds,
    BoundReport,
)
from ..kernels._bank import StackBank
from .margin import BinaryFit, chaos_bound, corollary_4_bounds, pac_bayes_bounds
from .support import support_bound

CLASSIFIER_BOUNDS = ("tightest", *GUARANTEES, None)
# With many classes, the remaining problems are skipped once the sum of the bounds reaches 1, or
# once `_ENOUGH_TO_JUDGE` problems show that it is heading for `_HOPELESS_SUM`. With 20 classes the
# first rule bounds 16 of the 190 problems, in a tenth of the time, and the second rule 8.
_ENOUGH_TO_JUDGE, _HOPELESS_SUM = 8, 3.0


@dataclass(frozen=True)
class BoundParams:
    """An estimator's parameters for its bounds. By default none is computed.

    `bound` names the guarantee, `delta` is the probability that it fails, and `n_draws` is the
    number of random sign vectors with which the chaos complexity is simulated.
    """

    bound: str | None = None
    delta: float = 0.05
    n_draws: int | str = "auto"

    def check(self, options: tuple[str | None, ...], params: Params, n_rows: int) -> None:
        """Refuse bad values before the fit starts, such as an `n_draws` too large for the memory.

        `options` are the values allowed for `bound`. `params` are the estimator's other parameters,
        whose approximation may limit how many of the `n_rows` rows the random signs are drawn for.
        """
        check_option("bound", self.bound, options)
        check_probability("delta", self.delta)
        n_draws = check_number("n_draws", self.n_draws, "[2, inf)", integer=True, also=["auto"])
        if self.bound is not None and n_draws != "auto":
            # The kernels are not yet known, so this checks the memory for one.
            check_n_draws(n_draws, min(n_rows, max_pairwise_rows(params.approximation_rank)), 1)


def bound_attributes(result: SearchResult, options: BoundParams) -> dict[str, BoundReport | float]:
    """Return a dict of the fitted attributes on bounds, which is empty if `bound` is None.

    A classifier gets `bounds_`, `generalization_bound_` and `chaos_complexity_`. Its bound is 1 if
    the fit breaks a condition of the proofs. Any other model has no error rate to bound, and gets
    only `chaos_complexity_`.
    """
    if options.bound is None:
        return {}
    show_stage("computing the bounds")
    if not isinstance(result.fit.task, Classification):
        return {"chaos_complexity_": float(Evidence(result.fit, options).chaos_complexity())}
    report = report_bounds(result, options)
    if report.obstacle is None and (cause := _unmet_condition(report, result)):
        report = replace(report, obstacle=cause)
    return {
        "bounds_": report,
        "chaos_complexity_": report.chaos_complexity,
        "generalization_bound_": report.generalization_bound,
    }


def report_bounds(result: SearchResult, options: BoundParams) -> BoundReport:
    """Compute a classifier's bounds, and the estimates of its error and its chaos complexity.

    If the bounds cannot be computed, as with an indefinite kernel or grouped rows, the report has
    only the estimates, and the reason in its `obstacle`.
    """
    fit, sample, multiclass = result.fit, result.fit.sample, result.fit.multiclass
    n_independent = count_draws(fit.task, sample)  # One count for each distinct row.
    evidence = Evidence(fit, options, n_independent)
    scores = fit.scores()
    obstacle = _obstacle(result)
    penalty = sample.views.kernel.description_length + result.description_length

    def from_chaos() -> tuple[Estimate, list[BinaryBounds]]:
        chaos = evidence.chaos_complexity() if result.chaos is None else result.chaos
        return chaos, [] if obstacle else evidence.binary_bounds(scores, penalty)

    (chaos, problems), (support, cause), estimate = side_by_side(
        from_chaos,
        lambda: (None, None) if obstacle else support_bound(fit, evidence.rows, penalty),
        lambda: estimate_error(result, scores, n_independent),
        work=len(sample.y) ** 2,
    )
    notes = (*_notes(evidence), *estimate.notes, *result.notes)
    if cause:
        notes = (f"The support bound is 1, because {cause}.", *notes)

    n_rows = len(sample.inverse)
    # A class that has no weight is in no problem, and is never predicted. Its rows are all errors.
    n_unpredicted = int(np.sum(~np.isin(sample.y[evidence.rows], multiclass.live)))
    return BoundReport(
        method=options.bound or "tightest",
        delta=options.delta,
        n_samples=n_rows,
        n_copies=n_rows - len(evidence.rows),
        errors_on_copies=_errors_on_copies(fit, evidence.rows, scores),
        span=estimate.rate,
        balanced_span=estimate.balanced,
        span_method=estimate.method,
        span_is_approximate=not estimate.is_exact,
        baseline=float(1 - np.bincount(sample.rows.y).max() / n_rows),
        chaos_complexity=float(chaos),
        chaos_stderr=chaos.stderr,
        assumptions=tuple(_assumptions(fit, len(evidence.rows))),
        notes=notes,
        shares=dict(GUARANTEES),
        problems=problems,
        pairwise=multiclass.n_classes > 2 and not multiclass.against_rest,
        support_bound=support,
        n_unpredicted=n_unpredicted if len(multiclass.live) < multiclass.n_classes else None,
        obstacle=obstacle,
    )


class Evidence:
    """What a fit's bounds are computed from: its independent rows, and its kernels' chaos on them.

    The proofs need independent rows, so the copies that resampling made are left out. `rows` lists
    the remaining rows, as positions among the sample's distinct rows. A distinct row that recurs by
    chance is listed once for each independent occurrence. The caller may pass those numbers of
    occurrences as `n_independent`, if it already has them from `count_draws`.
    """

    def __init__(self, fit: Fit, options: BoundParams, n_independent: Array | None = None) -> None:
        self.fit = fit
        self.options = options
        sample = fit.sample
        # The bounds ignore the rows' weights, so a weighted sample is counted again without them.
        if n_independent is None or (sample.rows.weights != 1).any() or not sample.weights.all():
            ones = np.ones(len(sample.inverse))
            unweighted = replace(sample, rows=replace(sample.rows, weights=ones), row_weights=ones)
            n_independent = count_draws(fit.task, unweighted)
        self.rows = np.repeat(np.arange(len(n_independent)), n_independent.astype(np.intp))

        # A fixed seed would give the same random signs and the same random split to every sorted
        # sample. So the seed is mixed with a hash of the rows.
        positions = sample.training.first[self.rows]
        keys = sample.training.keys[positions]
        if isinstance(sample.views.kernel, StackBank):
            # The keys of precomputed kernels are only positions, so hash one entry of each row. It
            # comes from the anti-diagonal, since the diagonal is often constant.
            keys = row_keys(np.asarray(sample.rows.X)[positions, positions[::-1]])
        self.seed = mixed_seed(fit.params.seed, keys)

    @cached_property
    def chaos(self) -> SimulatedChaos:
        """Each kernel's sum_{i<j} e_i e_j K_ij / n, for random sign vectors e."""
        fit = self.fit
        gram = fit.sample.gram.take(self.rows).for_estimates().gram
        is_classifier = isinstance(fit.task, Classification)
        if not is_classifier or (len(fit.problems) > 1 and not fit.multiclass.against_rest):
            # Only a classifier has bounds, and one-vs-one simulates the chaos again for each pair
            # of classes. So this simulation is only for the reported estimate, and a subsample will
            # do.
            gram = gram.take(rows_to_estimate_on(gram.n_rows, self.seed))
        return draw_chaos(gram, self.options.n_draws, np.random.default_rng(self.seed))

    def chaos_complexity(self) -> Estimate:
        """Estimate the chaos complexity of all weighted sums of the unscaled kernels."""
        return self.chaos.complexity(self.fit.params.weighting.enclosing_p)

    def binary_bounds(self, scores: Array, penalty: float) -> list[BinaryBounds]:
        """Compute the bounds on each of the classifier's binary problems.

        `scores` are the fit's, without intercepts, and have shape (n_problems, n_distinct_rows).
        `penalty` is added to ln(1 / delta) for whatever about the kernels was chosen on the rows.

        The report adds the problems' bounds up. With many classes, the remaining problems are
        skipped to save time once that sum reaches 1, or is projected to end far above 1. A skipped
        problem gets the trivial bound 1, so the sum stays valid.
        """
        multiclass, labels = self.fit.multiclass, self.fit.sample.y[self.rows]
        sizes = [len(labels)] * len(multiclass.pairs)
        if not multiclass.against_rest:  # Each problem has only the rows of its two classes.
            sizes = np.bincount(labels)[multiclass.sides].sum(axis=0).tolist()
        problems, total = [BinaryBounds(size, {}) for size in sizes], 0.0
        nats = np.log(len(sizes) / self.options.delta)
        # In a random order, the first problems are a fair sample of them all.
        order = np.random.default_rng(self.seed).permutation(len(sizes)).tolist()
        for n_done, k in enumerate(order, start=1):
            problems[k] = self._bound_problem(k, scores[k], penalty)
            if len(multiclass.live) > LIMITS.few_classes:
                bounds = [sum(problems[k].terms(f, nats).values()) for f in ("chaos", "pac_bayes")]
                # The report's sum is larger, as it weights by upper limits on these frequencies.
                total += min(1.0, *bounds) * sizes[k] / len(labels)
                projected = total * len(sizes) / n_done if n_done >= _ENOUGH_TO_JUDGE else 0
                if total >= 1 or projected >= _HOPELESS_SUM:
                    break
        return problems

    def _bound_problem(self, k: int, scores: Array, penalty: float) -> BinaryBounds:
        """Compute the chaos, PAC-Bayes and Corollary 4 bounds on the binary problem number k.

        They use the independent rows that take part in that problem. `scores` are its scores on all
        the distinct rows, without the intercept. `penalty` is added to ln(1 / delta) for whatever
        about the kernels was chosen on the rows.
        """
        fit = self.fit
        labels = fit.multiclass.labels(k, fit.sample.y)
        rows = self.rows[labels[self.rows] != 0]
        gram = fit.sample.gram.take(rows)
        rng = np.random.default_rng([self.seed, 1 + k])  # A 0 would repeat `self.chaos`'s signs.
        # The proofs need a simulation on the exact kernels, and on exactly these rows.
        if fit.params.approximation_rank is not None:
            chaos = None
        elif len(rows) == self.chaos.n_rows == len(self.rows):
            chaos = self.chaos
        else:
            chaos = draw_chaos(gram, self.options.n_draws, rng, len(fit.problems))
        binary = BinaryFit(fit, k, gram, labels[rows], scores[rows], chaos, penalty)
        variants = {
            "chaos": [chaos_bound(binary, *rescaling) for rescaling in binary.rescalings],
            "pac_bayes": pac_bayes_bounds(binary, rng),
            "corollary_4": corollary_4_bounds(binary, chaos or self.chaos),
        }
        return BinaryBounds(len(rows), variants)


def rows_to_estimate_on(n_rows: int, seed: int) -> Array:
    """Return the sorted positions of a random subsample on which to estimate a chaos complexity.

    The estimate's cost is quadratic in the number of rows, while its value soon levels off, so
    `LIMITS.estimate_rows` rows will do. If there are at most 1.5 times that many, all are kept.
    """
    if n_rows <= 1.5 * LIMITS.estimate_rows:
        return np.arange(n_rows)
    return np.sort(np.random.default_rng(seed).choice(n_rows, LIMITS.estimate_rows, replace=False))


def _errors_on_copies(fit: Fit, rows: Array, scores: Array) -> float:
    """Return max(0, training error on all the rows - training error on the independent `rows`).

    `rows` are positions among the distinct rows, and leave out the rows that seem to be resampled
    copies. The guarantees add the result as a precaution: if the copies were independent after all,
    a misclassified row that recurs often is still accounted for.
    """
    if len(rows) == len(fit.sample.inverse):
        return 0.0
    is_wrong = fit.multiclass.predict(scores.T + fit.intercepts) != fit.sample.y
    return max(float(is_wrong[fit.sample.inverse].mean() - is_wrong[rows].mean()), 0.0)


def _obstacle(result: SearchResult) -> str | None:
    """Return a message on why no bound can be computed for this fit, or None if one can.

    The causes are an indefinite kernel, a kernel that learned from the labels in a way that no
    penalty accounts for, grouped rows, and an approximation or a search that no proof covers.
    """
    fit = result.fit
    if fit.indefinite.any():
        return indefinite_message(fit.sample.views, fit.indefinite)
    if names := " and ".join(fit.sample.views.kernel._label_use().unpenalised):
        return f"No bound from these rows applies, as {names} learned from their labels. {HOLD_OUT}"
    if fit.gram.uncovered:
        return f"No bound from the training rows covers {fit.gram.uncovered}. {HOLD_OUT}"
    if shared_groups(result.groups, len(fit.sample.inverse)) is not None:
        return GROUPED
    return result.obstacle


def _unmet_condition(report: BoundReport, result: SearchResult) -> str | None:
    """Return a message on why the computed bounds are not guaranteed, or None if they are.

    Either the report lists a broken condition of the proofs, or the rows come in tight clusters
    (near copies), and so are not independent. The report still shows each family's value, marked as
    no guarantee.
    """
    if report.unmet:
        return f"No proof covers this fit. {' '.join(report.unmet)} {HOLD_OUT}"
    # Near copies are not looked for where the bound is no better than a random guess, or where the
    # caller's groups have declared each row independent.
    n_classes = result.fit.multiclass.n_classes
    matters = report.generalization_bound < 1 - 1 / n_classes and result.groups is None
    return NEAR_COPIES if matters and has_near_copies(result.fit.sample, n_classes) else None


def _assumptions(fit: Fit, n_independent: int) -> Iterator[str]:
    """Yield the conditions of the proofs, as sentences for the report.

    `n_independent` is the number of training rows that are not resampled copies. A sentence that
    starts with "Not met" or "Not known" also becomes one of the report's `unmet` conditions, which
    set the bound to 1.
    """
    sample, kernel = fit.sample, fit.sample.views.kernel
    yield "The rows are independent draws from the distribution of new rows."
    yield "Every possible label is in classes_."
    yield "The kernels are positive semi-definite."
    yield "The kernels and any preprocessing, even a scaler, were fixed before the rows were seen."
    yield "Widths that were estimated from the rows are allowed: the bounds include their penalty."
    if n_copies := len(sample.inverse) - n_independent:
        yield f"{n_copies:,} rows are taken for copies, since they recur more than chance explains."
    if names := " and ".join(kernel.uncovered):
        yield f"Not met here: {names} came from these rows, which the proofs do not cover."
    if names := " and ".join(kernel._label_use().undeclared):
        yield f"Not known here: whether {names} learned from the labels. Set its uses_labels."
    if fit.params.missing != "error":
        yield "The rows have every view. The bounds do not cover rows in which one is absent."
    if (sample.row_weights != 1).any():
        yield "No weight stands for repeated rows: the bounds are on the unweighted error rate."
    if len(fit.multiclass.live) < fit.multiclass.n_classes:
        yield "The classes that have no weight were chosen beforehand."


def _notes(evidence: Evidence) -> Iterator[str]:
    """Yield the report's caveats on Corollary 4 and on the estimate of the chaos complexity."""
    yield (
        "Corollary 4 is the paper's bound as printed: it assumes no intercept, and a margin and "
        "kernel scales fixed beforehand."
    )
    if not evidence.fit.params.weighting.positive:
        yield "The chaos complexity is that of the non-negative hull, a smaller class."
    if (n_rows := evidence.chaos.n_rows) < len(evidence.rows):
        yield f"The chaos complexity is estimated on {n_rows:,} rows. No guarantee rests on it."
