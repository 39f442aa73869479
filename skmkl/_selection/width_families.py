"""The whole search of `GaussianWidthSVC`, for each family of Gaussian kernels.

`search_widths` finds the best single width first, with `width.py`. The other families then learn:

- "mixture": a convex mixture of widths, by column generation over the range;
- "per_feature" and "covariance": the kernel ``exp(-|(x - z) R|^2)``, by gradients from the single
  width. The *root* R is a vector of factors, or a matrix.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import Bounds, minimize
from sklearn.exceptions import ConvergenceWarning

from .._data.table import column_moments
from .._fit.fit import Fit, SearchResult, data_warnings
from .._fit.sample import Rows, build_sample
from .._fit.tasks import Classification, Params
from .._guarantees import BoundParams
from .._solvers.problem import Solution, over_more_kernels
from .._utils.arrays import Array, chunks, evenly_spaced
from .._utils.parameters import check_number, check_numbers, check_option
from .._utils.resources import require_memory
from .._validation.error import optimism_of_choice
from ..bounds._fit_report import HOLD_OUT
from ..kernels._distances import dense
from ..kernels._numeric import MetricGaussian
from ..kernels._widths import STEPS_PER_OCTAVE, index_length, lattice_index, lattice_width
from .choose_c import MIXTURE_GRID, choose_C
from .width import (
    Candidate,
    WidthPath,
    WidthSpace,
    best_single_width,
    local_minima,
    lowest,
    scan_by_span,
)

# The criteria of each family. The first is what "auto" means.
_CRITERIA = {
    "single": ("span", "objective", "bound"),
    "mixture": ("objective",),
    "per_feature": ("fixed_spread", "objective"),
    "covariance": ("fixed_spread", "objective"),
}


@dataclass(frozen=True)
class WidthParams:
    """The parameters of `GaussianWidthSVC` that say which widths it learns, and how."""

    family: str = "single"
    criterion: str = "auto"
    gamma_range: Any = "auto"
    rank: int | None = None
    shrinkage: float | str = "auto"

    def check(self) -> None:
        """Refuse bad values."""
        check_option("family", self.family, tuple(_CRITERIA))
        criteria = ("auto", *_CRITERIA[self.family])
        check_option(f"criterion, with family={self.family!r},", self.criterion, criteria)
        check_number("rank", self.rank, "[1, inf)", integer=True, also=[None])
        check_number("shrinkage", self.shrinkage, "[0, inf)", also=["auto"])
        ends = self.gamma_range
        if not (isinstance(ends, str) and ends == "auto"):
            check_numbers("gamma_range", ends, "(0, inf)")
            if len(ends) != 2 or not ends[0] < ends[1] / (1 + 1e-9):
                raise ValueError(
                    'gamma_range must be "auto" or (low, high) with 0 < low < high; got '
                    f"{ends!r}. For one fixed width, use MultiKernelSVC([RBF(gamma)])."
                )


def search_widths(
    params: Params, task: Classification, rows: Rows, widths: WidthParams, bounds: BoundParams
) -> SearchResult:
    """Learn the family's widths, and C if the task has none, and fit all the rows with them."""
    space = WidthSpace(params, task, rows, widths.gamma_range)
    C = task.C if task.max_norm is None else 1.0  # With `max_norm` there is no C to choose.
    learns_metric = widths.family in ("per_feature", "covariance")
    if learns_metric:
        _require_memory_for_metric(space, widths)

    # The objective and the bound are those of all the rows, so only the span can use a sample.
    criterion = "span" if widths.criterion in ("auto", "fixed_spread") else widths.criterion
    searched = space.for_search() if criterion == "span" else space
    best, tried = best_single_width(searched, criterion, C, bounds)
    space.ends = searched.ends

    if learns_metric:
        result = _fit_metric(searched, widths, best, C)
        # No figure describes so large a choice, so the error is estimated by repeating the search.
        search = partial(search_widths, params, task, widths=widths, bounds=BoundParams())
        result = replace(result, repeat=lambda rows: search(rows).fit)
    elif widths.family == "mixture":
        result = _fit_mixture(space, C)
    else:
        margins = [margins for candidate in tried for margins in candidate.margins]
        result = SearchResult(
            space.final_fit(MetricGaussian([best.gamma]), best.C),
            description_length=space.description_length(best.gamma),
            optimism=optimism_of_choice(margins, searched.sample, searched.draws),
        )
    warnings = data_warnings(space.sample.views.kernel.cautions)
    is_on_edge = widths.family == "single" and best.gamma in (tried[0].gamma, tried[-1].gamma)
    if is_on_edge and not (space.is_automatic and criterion == "span"):
        message = (
            f"The best width, gamma={best.gamma:.3g}, is on the edge of gamma_range="
            f"({space.ends[0]:.3g}, {space.ends[1]:.3g}). Widen the range: a better one may "
            "lie beyond it."
        )
        warnings.append(ConvergenceWarning(message))
    attributes = result.attributes | {
        "gamma_": best.gamma,
        "gamma_range_": space.ends,
        "criterion_": criterion,
        "width_path_": WidthPath(*np.array([(c.gamma, c.value) for c in tried]).T),
    }
    chaos = None
    if bounds.bound is not None:
        chaos = space.chaos(bounds.n_draws, result.fit if learns_metric else None)
    return replace(result, attributes=attributes, chaos=chaos, warnings=tuple(warnings))


# A mixture's C is chosen on this many of the lattice's widths.
_WIDTHS_FOR_C = 8
_MAX_REFINEMENTS = 10  # A mixture is fitted on at most this many ever finer lattices.
# |d^2/dt^2 exp(-e^t)| <= 0.31, so between grid points h apart in t = ln(gamma), a'Ka exceeds the
# larger end by at most this times h^2 |a|_1^2.
_CURVATURE = 0.039
# The search for the greatest a'Ka starts from the first number of widths, and stops at the second.
_FIRST_PROBES, _MAX_PROBES = 129, 20_000
_N_PEAKS = 10  # The widths at this many of its highest local maxima join the next lattice.


def _fit_mixture(space: WidthSpace, C: float | None) -> SearchResult:
    """Learn a convex mixture of Gaussian widths from the whole range, and C if that is None.

    This is column generation. The mixture is first fitted on the lattice gamma = 2**(i / steps).
    Where possible, its duality gap is then computed over the continuous range. While that gap is
    above `tol`, the fit is repeated on a finer lattice, around the widths that have weight or that
    would lower the objective. The model keeps only the widths that have weight.
    """
    params, steps = space.params, space.steps
    gammas = lattice_width(np.array(space.indices()), steps)
    optimism = 0.0
    if C is None:
        searched = space.for_search()
        sample = searched.sample_for(
            gammas[evenly_spaced(len(gammas), _WIDTHS_FOR_C)], params.scaling
        )
        validation = searched.validation(sample)
        C = float(choose_C(validation, MIXTURE_GRID))
        optimism = optimism_of_choice(validation.tried_margins, sample, searched.draws)

    on_all_rows = params.approximation_rank is None
    # The gap over the range needs exact Gaussians that are not divided by a scale that varies with
    # the width.
    certifiable = on_all_rows and params.scaling in (None, "trace") and space.task.max_norm is None
    for attempt in range(_MAX_REFINEMENTS):
        # The solver gets a quarter of the tolerance. The rest is for the widths that are not on the
        # lattice.
        fit = space.solve(space.sample_for(gammas, params.scaling), C, params.tol / 4)
        kept = np.flatnonzero(fit.weights.any(axis=0))
        if not (certifiable and len(kept)):
            break
        # If the solver itself fell short, a finer lattice would not help.
        has_stalled = fit.gap > params.tol
        fit, peaks = _certified_over_range(space, fit)
        if fit.gap <= params.tol or has_stalled or attempt == _MAX_REFINEMENTS - 1:
            break
        steps *= 4
        gammas = _refined(space, np.r_[peaks, gammas[kept]], steps)

    # Only identical rows leave every width without weight, and then any width will do.
    gammas = gammas[kept if len(kept) else [len(gammas) // 2]]
    if on_all_rows and len(kept):
        # The solution is already that of all the rows, so it only moves to a bank of the kept
        # widths.
        final = space.params_for(MetricGaussian(gammas), fit.sample.scaling)
        fit = fit.on_kernels(kept, final, build_sample(final, space.task, space.rows))
    else:
        fit = space.final_fit(MetricGaussian(gammas), C, fit.sample.scaling)
    # The bounds' penalty is the description length of the widths, of their number, and of the
    # lattice's fineness.
    fineness = np.log2(steps / STEPS_PER_OCTAVE)
    nats = index_length(lattice_index(gammas, steps))
    nats += np.log(len(gammas) * (len(gammas) + 1) * (fineness + 1) * (fineness + 2))
    notes = () if certifiable else ("The duality gap is certified on the grid of widths.",)
    return SearchResult(fit, {"gammas_": gammas}, nats, optimism=optimism, notes=notes)


def _certified_over_range(space: WidthSpace, fit: Fit) -> tuple[Fit, Array]:
    """Extend a mixture's duality gap from its own widths to every width in the range.

    The dual value depends on the kernels only through the maximum of a' K a over the widths, where
    a holds the dual coefficients. Return the fit with the new gap, and the widths at the local
    maxima of a' K a, which are the best ones to add to the mixture.
    """
    limits, peaks = zip(*(_greatest_norm(space, one) for one in fit.solutions), strict=True)
    solutions = list(map(over_more_kernels, fit.solutions, limits))
    return replace(fit, solutions=solutions), np.concatenate(peaks)


def _greatest_norm(space: WidthSpace, solution: Solution) -> tuple[float, Array]:
    """Return an upper bound on a' K a over the range of widths, and the widths at its peaks.

    Here a holds the solution's dual coefficients and K is the Gaussian Gram of one width, and the
    value is summed over the solution's problems. It is computed on a grid in ln(gamma). Between
    grid points it is bounded through its second derivative; see `_CURVATURE`. An interval is
    bisected while its bound exceeds the greatest value found by more than tol * objective / 2.
    """
    slack = space.params.tol * abs(solution.objective) / 2
    solved = list(zip(solution.problems, solution.iterates, strict=True))
    mass = sum(problem.emphasis * np.abs(at.coef).sum() ** 2 for problem, at in solved)

    def norms(log_widths: Array) -> Array:
        gram = space.gram(np.exp(log_widths))
        return np.sum([p.emphasis * gram.take(p.rows).norms(at.coef) for p, at in solved], axis=0)

    logs = np.log(np.geomspace(*space.ends, _FIRST_PROBES))
    values = norms(logs)
    while True:
        limits = np.maximum(values[:-1], values[1:]) + _CURVATURE * np.diff(logs) ** 2 * mass
        loose = np.flatnonzero(limits > values.max() + slack)
        if not len(loose) or len(logs) > _MAX_PROBES:
            return float(limits.max()), np.exp(logs[local_minima(-values)[:_N_PEAKS]])
        middles = (logs[loose] + logs[loose + 1]) / 2
        logs = np.insert(logs, loose + 1, middles)
        values = np.insert(values, loose + 1, norms(middles))


def _refined(space: WidthSpace, promising: Array, steps: int) -> Array:
    """Return the widths for a mixture's next fit, on the finer lattice 2**(index / steps).

    They are the `promising` widths, their neighbours 1 and 4 steps away, and a coarse grid of two
    widths per doubling of gamma, so that the whole range stays covered.
    """
    inside = space.indices(steps)
    coarse = np.array(space.indices())[:: space.steps // 2] * (steps // space.steps)
    near = lattice_index(promising, steps)[:, None] + np.array([-4, -1, 0, 1, 4])
    indices = np.r_[np.clip(near.ravel(), inside[0], inside[-1]), coarse]
    return lattice_width(np.unique(indices), steps)


# A metric minimises ln(objective), plus shrinkage / n times its squared distance from the start.
_AUTO_SHRINKAGE = 2.0
# A matrix has many more off-diagonal entries than diagonal ones, so the penalty on each
# off-diagonal entry is multiplied by this times the number of features.
_MIXING_SHRINKAGE = 4
_MAX_LOG_RATIO = 12.0  # This limits the ratio between a feature's width and the single width.
_DESCENT = {"maxiter": 25, "maxfun": 50, "ftol": 1e-4, "maxls": 6}  # These are for L-BFGS-B.
_DESCENT_TOL = 1e-3  # The fits along the way are solved to this duality gap.
# A feature is dropped if it adds less than this share of an average one to the squared distances.
_NEGLIGIBLE = 1e-4


def _require_memory_for_metric(space: WidthSpace, widths: WidthParams) -> None:
    """Raise an error before the search if learning the metric would not fit in memory.

    The estimate is six dense copies of the rows and, for a full metric, four d x d matrices and the
    optimiser's history of 30 copies of the learned matrix. Each value takes 8 bytes.
    """
    n, d = space.points.shape
    of_matrix = 4 * d * d + 30 * d * min(widths.rank or d, d)
    require_memory(
        8 * (6 * n * d + of_matrix * (widths.family == "covariance")),
        f"A metric on {d:,} features",
        'Use family="single", a rank, or fewer features.',
    )


def _fit_metric(
    space: WidthSpace, widths: WidthParams, single: Candidate, C: float | None
) -> SearchResult:
    """Learn a width for each feature or a full metric on the space's rows, and fit all the rows.

    The kernel is exp(-|(x - z) R|^2), where the *root* R is a diagonal, stored as a vector, or a
    matrix. R minimises the log of the SVM's objective, with a penalty that shrinks it towards the
    best `single` width. That objective always prefers a narrower kernel. So unless the criterion is
    "objective", the mean squared distance between rows is held fixed, and the span estimate then
    chooses the overall width, and C if that is None.

    Per-feature widths are rounded to the lattice, and negligible ones become 0.
    """
    X = dense(space.points)
    X = X - column_moments(X, space.sample.weights)[0]
    keeps_spread = widths.criterion != "objective"
    if keeps_spread:
        # With many noisy features the best single width is nearly linear, and its C overfits. The
        # gradient there cannot detect non-linear effects. So start no wider than the base width
        # and, unless C was given, at C = 1 for rows of unit weight.
        gamma = min(max(single.gamma, space.base_width), space.ends[1])
        single = single._replace(gamma=gamma, C=C or 1 / space.validation(space.sample).unit_weight)
    objective = _MetricObjective(space, X, single, keeps_spread)
    shrinkage = _AUTO_SHRINKAGE if widths.shrinkage == "auto" else float(widths.shrinkage)
    penalty = shrinkage / np.count_nonzero(space.sample.weights)
    if widths.family == "per_feature":
        root = _learn_factors(objective, penalty)
    else:
        root = _learn_matrix(objective, penalty, widths.rank)
    root = objective.stretch(root) * root
    if keeps_spread:  # The metric has its shape, and the span now chooses its overall width.
        root /= np.sqrt(single.gamma)
        single = lowest(scan_by_span(space.on_points(_project(X, root)), C, space.indices()))
        root *= np.sqrt(single.gamma)

    notes = (
        "The chaos complexity is a lower estimate, from single widths and the learned metric.",
    )
    if widths.family == "covariance":
        obstacle = 'family="covariance" takes a whole matrix from the rows, which no bound covers. '
        fit = space.final_fit(MetricGaussian([1.0], root=root), single.C)
        return SearchResult(fit, {"metric_": root @ root.T}, 0, obstacle + HOLD_OUT, notes=notes)
    # The widths are rounded to the lattice, so that they have a finite description length for the
    # bounds' penalty.
    influences = root**2 * column_moments(space.points, space.sample.weights)[1]
    is_kept = influences > _NEGLIGIBLE * influences.mean()
    indices = lattice_index(np.where(is_kept, root**2, 1.0))
    gammas = is_kept * lattice_width(indices)
    # The penalty is one bit for whether each feature is kept, plus the kept widths' indices.
    nats = len(gammas) * np.log(2) + index_length(indices[is_kept])
    fit = space.final_fit(MetricGaussian([1.0], root=np.sqrt(gammas)), single.C)
    return SearchResult(fit, {"feature_gammas_": gammas}, nats, notes=notes)


class _MetricObjective:
    """The logarithm of the SVM's optimal value under the kernel exp(-|(x - z) R|^2), given R.

    The *root* R is a vector of factors or a matrix, and `X` has the centred rows. R is measured in
    units of the `single` width, so the identity gives that width's kernel. With `keeps_spread` it
    is also rescaled, so that the mean squared distance between rows stays that of the single width.
    """

    def __init__(self, space: WidthSpace, X: Array, single: Candidate, keeps_spread: bool) -> None:
        self.space = space
        self.X = X
        self.single = single
        self.shares = space.sample.weights / space.sample.weights.sum()
        # This is the rows' total variance, or 0 if it need not be kept.
        self.kept_variance = keeps_spread * (self.shares @ (X**2).sum(axis=1))
        self.fit: Fit | None = None  # Each fit starts from the one before.

    def stretch(self, root: Array) -> float:
        """Return the factor s for which the kernel of this root is exp(-|(x - z) s root|^2).

        With `keeps_spread`, s^2 = gamma * var(X) / var(X root), where gamma is the single width's
        and var is the total variance. Otherwise s^2 = gamma.
        """
        variance = self.shares @ (_project(self.X, root) ** 2).sum(axis=1)
        is_rescaled = self.kept_variance and variance
        return np.sqrt(self.single.gamma * (self.kept_variance / variance if is_rescaled else 1))

    def __call__(self, root: Array) -> tuple[float, Array]:
        """Solve the SVM under this root, and return its log objective and the gradient in the root.

        At the optimal dual coefficients a, the objective depends on the root R only through
        -a' K a / 2. The gradient of that is 2 X' L X R, where L is the graph Laplacian of the
        weights a_i a_j K[i, j]. This form needs no array of n x n x d values.
        """
        X, stretch = self.X, self.stretch(root)
        sample = self.space.on_points(_project(X, stretch * root)).sample_for(1.0)
        self.fit = self.space.solve(sample, self.single.C, _DESCENT_TOL, self.fit)
        value = max(self.fit.objective, 1e-12)
        gradient = 2 * _root_gradient(X, _laplacian_product(self.fit, X), stretch * root)
        gradient *= stretch / value
        if self.kept_variance:  # The stretch depends on the root too, and undoes any scaling of it.
            outward = _root_gradient(X, self.shares[:, None] * X, root)
            gradient -= outward * np.vdot(gradient, root) / max(np.vdot(outward, root), 1e-300)
        return np.log(value), gradient


def _project(X: Array, root: Array) -> Array:
    """Return the rows times a root, which is a matrix or the diagonal of one."""
    return X * root if root.ndim == 1 else X @ root


def _root_gradient(X: Array, product: Array, root: Array) -> Array:
    """Return X' A X R, which is half the gradient of trace(R' X' A X R) in R, for a symmetric A.

    `product` is A X. If the `root` R is a vector, it stands for a diagonal, and so does the result.
    """
    return root * np.einsum("ij,ij->j", X, product) if root.ndim == 1 else X.T @ (product @ root)


def _laplacian_product(fit: Fit, X: Array) -> Array:
    """Return L X, from which the gradient of an SVM's objective in a Gaussian's metric follows.

    L = diag(W 1) - W is the graph Laplacian of W[i, j] = a_i a_j K[i, j], where a holds a problem's
    dual coefficients and K is the fit's Gram. W is summed over the problems, each times its factor
    in the joint objective (`emphasis`). `X` has the fit's rows, and the result has its shape.
    """
    gram, product = fit.gram, np.zeros_like(X)
    for problem, iterate in zip(fit.problems, fit.iterates, strict=True):
        support = np.flatnonzero(iterate.coef)
        rows, coef = problem.rows[support], iterate.coef[support]
        # With a column of ones, one product gives both W X and W 1.
        right = coef[:, None] * np.c_[X[rows], np.ones(len(rows))]
        for block in chunks(len(rows), 512):
            sums = gram.combine(np.ones(gram.n_kernels), rows[block], rows) @ right
            sums *= problem.emphasis * coef[block, None]
            product[rows[block]] += sums[:, -1:] * X[rows[block]] - sums[:, :-1]
    return product


def _learn_factors(objective: _MetricObjective, penalty: float) -> Array:
    """Return the diagonal of the R that minimises `objective`, in units of the single width.

    The variables are t = ln(the feature's gamma / the single gamma), so the diagonal is exp(t / 2).
    The term `penalty` * |t|^2 / 2 is added, to shrink each width towards the single one.
    """

    def penalised(logs: Array) -> tuple[float, Array]:
        root = np.exp(logs / 2)
        value, gradient = objective(root)
        return value + penalty * (logs @ logs) / 2, gradient * root / 2 + penalty * logs

    return np.exp(_descend(penalised, objective.X.shape[1], _MAX_LOG_RATIO) / 2)


def _learn_matrix(objective: _MetricObjective, penalty: float, rank: int | None) -> Array:
    """Return the best matrix R, of shape (n_features, rank), for the kernel exp(-|(x - z) R|^2).

    R minimises `objective`, and is in units of the single width. It starts from the identity or, at
    a lower `rank`, from the directions whose stretching lowers the objective fastest. A quadratic
    `penalty` shrinks it towards that start, most strongly in the entries that mix features.
    """
    n_features = objective.X.shape[1]
    start = np.eye(n_features)
    stiffness = np.where(start, 1.0, _MIXING_SHRINKAGE * n_features)
    if rank is not None and rank < n_features:
        # Start from the directions that the objective would stretch most.
        slopes = objective(start)[1]
        start = np.linalg.eigh(slopes + slopes.T)[1][:, :rank] * np.sqrt(n_features / rank)
        stiffness = np.full(start.shape, _MIXING_SHRINKAGE * n_features)
    # A factor of 1 + e changes ln(gamma) by about 2 e, so the 4 matches `_learn_factors`.
    precisions = 4 * penalty * stiffness
    # In these units the penalty has the same curvature in every entry, which speeds the descent.
    units = np.sqrt(precisions.min() / precisions) if penalty else np.ones(start.shape)

    def penalised(variables: Array) -> tuple[float, Array]:
        move = units * variables.reshape(start.shape)
        value, gradient = objective(start + move)
        value += np.vdot(move, precisions * move) / 2
        return value, (units * (gradient + precisions * move)).ravel()

    return start + units * _descend(penalised, start.size, np.inf).reshape(start.shape)


def _descend(function: Callable[[Array], tuple[float, Array]], size: int, limit: float) -> Array:
    """Minimise a function of `size` variables in [-limit, limit] by L-BFGS-B, starting from 0.

    The function returns its value and its gradient. Each call solves an SVM, so `_DESCENT` allows
    only a few iterations.
    """
    bounds = Bounds(-limit, limit)
    return minimize(function, np.zeros(size), jac=True, bounds=bounds, options=_DESCENT).x
