"""From a fitted classifier to the report of its bounds."""

import numpy as np

from .._gram import FeatureSource, Gram
from .._utils.arrays import Array, conjugate, p_norm
from ..bounds._chaos import Draws, draw_chaos
from ..bounds._chaos_bound import chaos_bound
from ..bounds._evidence import Evidence
from ..bounds._learned_prior import learned_prior_bound
from ..bounds._pac_bayes import fixed_prior_bound
from ..bounds._report import BinaryBounds, BoundReport, Corollary4
from ..bounds._ying_campbell import regularization_from_C
from ..kernels._widths import index_cost
from .classes import Contests
from .leave_one_out import leave_one_out, training_scores
from .solve import Fit, indefinite_message

_ROWS_PER_PROBLEM = 25


def _given_rows(fit: Fit) -> Array:
    """The distinct row of each row as given. Those of no weight return; copies count each time."""
    return np.sort(fit.scaled.sample.inverse)


def class_draws(fit: Fit) -> Draws:
    """The chaos draws of the unscaled bank. An approximated fit draws on a sample of its rows."""
    sample = fit.scaled.sample
    gram = sample.gram.take(_given_rows(fit)) if sample.exact is None else sample.exact
    return draw_chaos(gram, fit.recipe.n_draws, np.random.default_rng(fit.recipe.seed()))


def _function_norms(fit: Fit, k: int) -> Array:
    """|f_m| in the unscaled kernels' spaces."""
    scaled, point = fit.scaled, fit.points[k]
    norms = np.zeros(len(scaled.scales))
    if isinstance(source := scaled.gram.source, FeatureSource) and len(scaled.usable):
        norms[scaled.usable] = [
            np.linalg.norm(w) for w in source.split(scaled.gram.kernels, point.state.w)
        ]
    else:
        squares = np.maximum(point.norms, 0) / scaled.scales[scaled.usable]
        norms[scaled.usable] = np.abs(fit.owners[k].weights) * np.sqrt(squares)
    return norms


def _evidence(fit: Fit, k: int, gram: Gram, margins: Array, draws: Draws | None) -> Evidence:
    kernel = fit.scaled.sample.views.kernel
    if draws is None:
        assert isinstance(gram.source, FeatureSource)
        products, centre_norms = gram.source.landmark_means(gram.kernels, gram.rows)
    else:
        products, centre_norms = draws.row_means, draws.row_means.mean(axis=1)
    return Evidence(
        margins=margins,
        intercept=fit.intercepts[k],
        norms=_function_norms(fit, k),
        diagonals=gram.diagonals,
        centre_products=products,
        centre_norms=centre_norms,
        suprema=np.full(gram.n_kernels, kernel.supremum),
        non_negative=kernel.non_negative,
        draws=draws,
    )


def _corollary_4(fit: Fit, evidence: Evidence, draws: Draws) -> list[Corollary4]:
    """As printed, on the scaled kernels that the fit searched."""
    recipe, n, scales = fit.recipe, len(evidence.margins), fit.scaled.scales
    if not recipe.positive:
        return []
    largest = evidence.diagonals.max(axis=1) / scales
    regularization = regularization_from_C(recipe.C, n, loss=recipe.loss)
    return [
        Corollary4(
            n_rows=n,
            ramp=float(np.clip(1 - evidence.margins, 0, 1).mean()),
            chaos=float(draws.complexity(recipe.class_p, scales)),
            kappa=float(np.sqrt(p_norm(largest, conjugate(recipe.class_p)))),
            regularization=regularization if recipe.max_norm is None else recipe.max_norm**-2,
        )
    ]


def binary_bounds(
    fit: Fit, k: int, labels: Array, scores: Array, whole: Draws, price: float
) -> BinaryBounds:
    """Problem k's bounds, from every distinct row's label (0 if it has none there) and score."""
    recipe, sample, rows = fit.recipe, fit.scaled.sample, _given_rows(fit)
    rows = rows[labels[rows] != 0]
    gram, labels, scores = sample.gram.take(rows), labels[rows], scores[rows]
    rng, draws = np.random.default_rng([recipe.seed(), k]), None
    if not gram.is_low_rank:
        everyone = len(rows) == len(sample.inverse)
        draws = whole if everyone else draw_chaos(gram, recipe.n_draws, rng, len(fit.problems))
    evidence = _evidence(fit, k, gram, labels * (scores + fit.intercepts[k]), draws)
    versions = [(evidence, price)]
    if sample.views.kernel.supremum != 1:  # also try the kernels at like sizes
        sizes = evidence.diagonals.mean(axis=1)
        octaves = np.round(np.log2(np.where(sizes > 0, sizes, 1)))
        versions = [(evidence, price + np.log(2))]
        if octaves.any():
            versions.append((evidence.divided(2**octaves), price + np.log(2) + index_cost(octaves)))
    pac_bayes = [fixed_prior_bound(version, cost + np.log(2)) for version, cost in versions]
    # The bounds of many small problems add up to more than 1 with any prior.
    if not gram.is_low_rank and len(rows) >= _ROWS_PER_PROBLEM * len(fit.problems):
        learned = learned_prior_bound(
            gram,
            labels,
            scores,
            evidence.intercept,
            evidence.norms,
            weights=fit.weights[k],
            C=fit.problems[k].cost.sum() / len(rows),
            scaling=fit.scaled.scaling,
            price=price + np.log(2),
            rng=rng,
        )
        pac_bayes += [learned] if learned else []
    variants: dict[str, list] = {
        "chaos": [chaos_bound(version, recipe.class_p, cost) for version, cost in versions],
        "pac_bayes": pac_bayes,
        "corollary_4": _corollary_4(fit, evidence, draws or whole),
    }
    return BinaryBounds(len(rows), variants)


def _assumptions(fit: Fit, contests: Contests) -> tuple[str, ...]:
    sample = fit.scaled.sample
    lines = [
        "The rows are independent draws from the distribution that the model will meet, and "
        "every possible label is in classes_.",
        "The kernels are positive semi-definite. They and any preprocessing, a scaler included, "
        "were fixed before these rows were seen; rounded widths are paid for.",
    ]
    if sample.views.kernel.uncovered:
        taken = " and ".join(sample.views.kernel.uncovered)
        lines.append(f"Not met here: {taken} came from these rows, which the proofs do not cover.")
    if (sample.row_weights != 1).any():
        lines.append(
            "The bound is on the plain error rate over all the rows, whatever their weights. "
            "Weights that stand for repeated rows are not covered."
        )
    if len(contests.live) < contests.n_classes:
        lines.append("The classes that have no weight were chosen beforehand.")
    return tuple(lines)


def _notes(fit: Fit) -> tuple[str, ...]:
    notes = [
        "Corollary 4 is the paper's bound as printed: it assumes no intercept, and a margin and "
        "kernel scales fixed beforehand."
    ]
    if not fit.recipe.positive:
        notes.append("The chaos complexity is that of the non-negative hull, a smaller class.")
    if (exact := fit.scaled.sample.exact) is not None:
        notes.append(
            f"The chaos complexity is estimated on {exact.n_rows:,} of the rows. The guarantees "
            "do not use it: they rest on the exact kernels' traces."
        )
    return tuple(notes)


def report_bounds(fit: Fit, contests: Contests) -> BoundReport:
    recipe, sample, search = fit.recipe, fit.scaled.sample, fit.search
    assert recipe.bound is not None
    scores, whole = training_scores(fit), class_draws(fit)
    chaos = whole.complexity(recipe.class_p) if search.chaos is None else search.chaos
    obstacle, problems = search.obstacle, []
    if fit.indefinite.any():
        obstacle = indefinite_message(sample, fit.indefinite)
    if obstacle is None:
        price = sample.views.kernel.description_length + search.price
        for k, row in enumerate(scores):
            labels = contests.labels(k, sample.y)
            problems.append(binary_bounds(fit, k, labels, row, whole, price))
    span = leave_one_out(fit, contests, scores)
    unpredicted = int(np.count_nonzero(~np.isin(sample.y[sample.inverse], contests.live)))
    return BoundReport(
        method=recipe.bound,
        delta=recipe.delta,
        n_samples=len(sample.inverse),
        span=span.estimate,
        span_is_approximate=not span.exact,
        chaos_complexity=float(chaos),
        chaos_stderr=chaos.stderr,
        assumptions=_assumptions(fit, contests),
        notes=_notes(fit) + search.notes,
        problems=problems,
        pairwise=contests.n_classes > 2 and not contests.against_rest,
        n_unpredicted=unpredicted if len(contests.live) < contests.n_classes else None,
        obstacle=obstacle,
    )
