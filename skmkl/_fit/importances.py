"""Which views matter: the variance of each one's part of f, less what it has memorised."""

from typing import Any

import numpy as np

from .._utils.arrays import Array
from .result import Fit
from .tasks import Classification


def _known_row_means(fit: Fit, rows: Array) -> Array | None:
    """The scaled kernels' means over these rows, if the scaling has computed them already."""
    known = fit.sample.scaled.moments.row_means
    if known is None or len(rows) < np.count_nonzero(fit.sample.weights):
        return None
    return known[np.ix_(fit.usable, rows)] * fit.gram.factors[:, None]


def view_variances(fit: Fit) -> Array:
    """The variance of each view's part, shape (n_problems, n_views)."""
    views = fit.sample.views
    variances = np.zeros((len(fit.problems), len(views.view_names)))
    if len(views.view_names) == 1:
        return variances + fit.weights.any()
    for row, problem, function in zip(variances, fit.problems, fit.functions, strict=True):
        if not function.weights.any():
            continue
        parts, rows = function.parts_without_own_terms(
            problem.cost / problem.cost.sum(), _known_row_means(fit, problem.rows)
        )
        view_of = views.view_of[fit.usable[function.weights != 0]]
        owners, starts = np.unique(view_of, return_index=True)
        sums = np.add.reduceat(parts, starts)
        shares = problem.cost[rows] / problem.cost[rows].sum()
        row[owners] = (sums - (sums @ shares)[:, None]) ** 2 @ shares
    return variances


def class_importances(fit: Fit, variances: Array) -> dict[Any, dict[str, float]]:
    """For each class, the views' shares in the problems that set it against another or the rest."""
    assert isinstance(fit.task, Classification)
    pairs = np.array(fit.multiclass.pairs)
    return {
        label: fit.sample.views.shares(variances[(pairs == k).any(axis=1)].sum(axis=0))
        for k, label in enumerate(fit.task.classes.tolist())
    }
