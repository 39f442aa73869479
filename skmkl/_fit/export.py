"""From a fit, which holds the training rows and their Grams, to a model that needs neither.

Which views matter: the variance of each one's part of f, less what it has memorised.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from .._data.containers import take_rows
from .._data.hashing import RowSketch
from .._data.levels import expecting_gaps
from .._data.schema import Schema, TableSchema
from .._gram.predictors import Expansion, SupportVectors
from .._model import LearnedKernel, Model
from .._model.absent import ViewImputer, max_anchors
from .._model.hazard import BaselineHazard, fit_baseline
from .._model.quantiles import RANK_BLUR, Spread, coded_columns, find_atoms, natural_limits
from .._utils.arrays import Array, evenly_spaced
from ..kernels._bank import Joined
from .fit import Fit, Residuals, SearchResult
from .tasks import Classification, Regression, Survival


def _row_means(fit: Fit) -> Array | None:
    """The scaled kernels' means over the rows that have weight, if they are known or shared."""
    weights, known = fit.sample.weights, fit.sample.scaled.moments.row_means
    live = np.flatnonzero(weights)
    if known is not None:
        return known[np.ix_(fit.usable, live)] * fit.gram.factors[:, None]
    if sum(len(problem.rows) == len(live) for problem in fit.problems) < 2:
        return None
    return fit.gram.take(live).products(weights[live] / weights.sum())


def view_variances(fit: Fit) -> Array:
    """The variance of each view's part over the largest, shape (n_problems, n_views)."""
    views = fit.sample.views
    spreads = np.zeros((len(fit.problems), len(views.view_names)))
    if len(views.view_names) == 1:
        return spreads + fit.weights.any()
    means, n_live = _row_means(fit), np.count_nonzero(fit.sample.weights)
    for row, problem, function in zip(spreads, fit.problems, fit.functions, strict=True):
        if not function.weights.any():
            continue
        parts, rows = function.parts_without_own_terms(
            problem.cost / problem.cost.sum(), means if len(problem.rows) == n_live else None
        )
        view_of = views.view_of[fit.usable[function.weights != 0]]
        owners, starts = np.unique(view_of, return_index=True)
        sums = np.add.reduceat(parts, starts)
        shares = problem.cost[rows] / problem.cost[rows].sum()
        deviations = sums - (sums @ shares)[:, None]
        unit = np.abs(deviations).max() or 1.0  # so that squares neither overflow nor vanish
        row[owners] = unit * np.sqrt((deviations / unit) ** 2 @ shares)
    return (spreads / (spreads.max() or 1.0)) ** 2


def class_importances(fit: Fit, variances: Array) -> dict[Any, dict[str, float]]:
    """For each class, the views' shares in the problems that set it against another or the rest."""
    assert isinstance(fit.task, Classification)
    pairs = np.array(fit.multiclass.pairs)
    return {
        label: fit.sample.views.shares(variances[(pairs == k).any(axis=1)].sum(axis=0))
        for k, label in enumerate(fit.task.classes.tolist())
    }


def _schema(fit: Fit) -> Schema:
    schema, kernel = fit.sample.rows.schema, fit.sample.views.kernel
    if not (isinstance(schema, TableSchema) and isinstance(kernel, Joined)):
        return schema
    may_be_absent = fit.params.missing != "error"
    return replace(schema, views=kernel.column_groups(), views_may_be_absent=may_be_absent)


def _sketch(fit: Fit) -> RowSketch | None:
    """Sketch the training rows. A search changes a regression's targets, so those are left out."""
    rows = fit.sample.rows
    if isinstance(fit.task, Regression):
        return RowSketch.of(rows.X, np.zeros(len(rows.y), dtype=np.intp))
    return None if fit.multiclass is None else rows.sketch


def _imputer(fit: Fit) -> ViewImputer | None:
    if fit.params.missing != "predict_view":
        return None
    sample, views = fit.sample, fit.sample.views
    live = np.flatnonzero(sample.weights)
    chosen = live[evenly_spaced(len(live), max_anchors(len(views.view_names)))]
    anchors = views.kernel.prepare(take_rows(sample.rows.X, sample.training.first[chosen]))
    factors, view_of = np.zeros(len(views.view_of)), views.view_of[fit.usable]
    factors[fit.usable] = (
        1 / sample.scaled.moments.variances[fit.usable] / np.bincount(view_of)[view_of]
    )
    weights = sample.weights[chosen] / sample.weights[chosen].mean()
    return ViewImputer(anchors, weights, factors, fit.task.gives_log_odds)


def _spread(fit: Fit, expansion: Expansion, residuals: Residuals) -> Spread:
    kernel, predictor = fit.sample.views.kernel, expansion.predictor
    assert isinstance(kernel, Joined)
    if isinstance(predictor, SupportVectors) and np.isin(residuals.rows, expansion.support).all():
        rows = predictor.support[expansion.support.searchsorted(residuals.rows)]  # no second copy
    else:
        with expecting_gaps():
            rows = kernel.prepare(take_rows(fit.sample.rows.X, residuals.rows))
    # A clear trend's kernel is made large, which the scale has no need of.
    sizes = np.where(fit.weights[0] > 0, fit.sample.scaled.moments.variances, 1)
    kernel_weights = fit.weights[0] / (fit.weights[0].sum() or 1) / sizes
    atoms = find_atoms(residuals.targets, residuals.weights, residuals.groups)
    table_parts = [k for k, part in enumerate(rows.parts) if coded_columns(part) is not None]
    return Spread(
        kernel=kernel,
        kernel_weights=kernel_weights,
        rows=rows,
        weights=residuals.weights / residuals.weights.mean(),
        groups=residuals.groups,
        predictions=residuals.predictions,
        residuals=residuals.targets - residuals.predictions,
        atoms=atoms,
        limits=natural_limits(residuals.ends, atoms),
        rank_blur=RANK_BLUR,
        table_parts=np.array(table_parts, dtype=np.intp),
    )


def _baseline(fit: Fit, task: Survival) -> BaselineHazard:
    rows = fit.problems[0].rows
    sets = task.risk_sets(fit.sample.y[rows], fit.sample.weights[rows])
    scores = fit.iterates[0].scores + fit.intercepts[0]
    return fit_baseline(sets, scores, task.outcomes.are_durations)


def make_model(result: SearchResult, more_attributes: dict[str, Any]) -> Model:
    """A rescaling changes the scores. The objective and the gap stay those of the solve."""
    fit, rescaling = result.fit, result.rescaling
    sample, views, schema = fit.sample, fit.sample.views, _schema(fit)
    functions, intercepts, variances = fit.functions, fit.intercepts, view_variances(fit)
    if rescaling is not None:
        factors = rescaling.factors
        functions = [f.times(factor) for f, factor in zip(functions, factors, strict=True)]
        intercepts = factors * intercepts + rescaling.shifts
        variances *= (factors[:, None] / factors.max()) ** 2
    expansion = functions[0].expand(
        sample.training, functions, fit.weights / fit.scales, sample.row_weights
    )
    weights = fit.weights.mean(axis=0) if len(fit.solutions) > 1 else fit.weights[0].copy()
    attributes = {
        **schema.attributes(),
        **fit.task.attributes(fit.multiclass, intercepts),
        "support_": expansion.support,
        "dual_coef_": expansion.coef,
        "intercept_": intercepts,
        "kernel_names_": np.array(views.kernel_names, dtype=object),
        "kernel_views_": np.array(views.view_names, dtype=object)[views.view_of],
        "problem_kernel_weights_": fit.weights,
        "kernel_weights_": weights,
        "kernel_scales_": fit.scales,
        "kernel_": LearnedKernel(views.kernel, weights / fit.scales, schema),
        "view_weights_": views.shares(np.bincount(views.view_of, weights)),
        "view_importances_": views.shares(variances.sum(axis=0)),
        "objective_": fit.objective,
        "dual_gap_": fit.gap,
        "n_iter_": fit.n_iter,
        "solver_": fit.params.weighting.chosen_solver,
        "scaling_": sample.scaling,
        **more_attributes,
    }
    if fit.multiclass is not None:
        attributes["class_view_importances_"] = class_importances(fit, variances)
    noise = fit.task.score_noise(sample.y, sample.weights)
    resolution = noise / np.sqrt(np.count_nonzero(sample.weights))
    predictor, sketch, imputer = expansion.predictor, _sketch(fit), _imputer(fit)
    model = Model(schema, views, predictor, attributes, fit.multiclass, sketch, imputer, resolution)
    if result.residuals is not None:
        model = replace(model, spread=_spread(fit, expansion, result.residuals))
    if isinstance(fit.task, Survival):
        model = replace(model, baseline=_baseline(fit, fit.task))
    return replace(model, loss=fit.task.loss) if isinstance(fit.task, Regression) else model
