"""Which views matter: the variance of each one's part of f, less what it has memorised."""

import numpy as np

from .._gram import FeatureSource
from .._utils.arrays import Array, spread
from .solve import Fit

_LOW_RANK_ROWS = 2048


def _parts(fit: Fit, k: int, used: Array) -> tuple[Array, Array]:
    """Each weighted kernel's part of problem k's scores without each row's own term; the rows.

    A row's own term is a_i times its squared distance from the mean feature. Uncentred, it would
    charge a wide kernel for a constant that the coefficients' sum cancels.
    """
    scaled, problem, point = fit.scaled, fit.problems[k], fit.points[k]
    weights, gram = fit.owners[k].weights[used], scaled.gram.select(used).take(problem.rows)
    if isinstance(gram.source, FeatureSource):
        rows, parts = spread(gram.n_rows, _LOW_RANK_ROWS), []
        shares = problem.cost[rows] / problem.cost[rows].sum()
        vectors = gram.source.split(scaled.gram.kernels, point.state.w)
        for j, m in enumerate(used):
            features = gram.source.features(gram.kernels[[j]], gram.rows[rows])
            own = ((features - shares @ features) ** 2).sum(axis=1) * weights[j] * gram.factors[j]
            parts.append(features @ vectors[m] - own * point.coef[rows])
        return np.array(parts), rows
    shares, known = problem.cost / problem.cost.sum(), scaled.moments.row_means
    if known is not None and len(problem.rows) == np.count_nonzero(scaled.sample.weights):
        row_means = known[scaled.usable[used]][:, problem.rows] * gram.factors[:, None]
    else:
        row_means = gram.products(shares)
    own = gram.diagonals - 2 * row_means + (row_means @ shares)[:, None]
    assert point.parts is not None
    return point.parts - weights[:, None] * own * point.coef, np.arange(gram.n_rows)


def view_variances(fit: Fit) -> Array:
    """The variance of each view's part, summed over the problems."""
    views = fit.scaled.sample.views
    variances = np.zeros(len(views.view_names))
    if len(variances) == 1:
        return variances + fit.weights.any()
    for k, problem in enumerate(fit.problems):
        if not len(used := np.flatnonzero(fit.owners[k].weights)):
            continue
        parts, rows = _parts(fit, k, used)
        owners, positions = np.unique(views.view_of[fit.scaled.usable[used]], return_inverse=True)
        sums = np.add.reduceat(parts, np.searchsorted(positions, np.arange(len(owners))))
        shares = problem.cost[rows] / problem.cost[rows].sum()
        variances[owners] += (sums - (sums @ shares)[:, None]) ** 2 @ shares
    return variances
