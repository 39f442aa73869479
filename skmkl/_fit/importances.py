"""Which views matter: the variance of each one's part of f, less what it has memorised."""

from typing import Any

import numpy as np

from .._utils.arrays import Array
from .result import Fit
from .tasks import Classification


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
