"""The whole search of a family of Gaussians: one width first, and then the family's own.

One width for each feature, or a full metric, by gradients from the best single width.

The kernel is exp(-|(x - z) R|^2), where the root R is a vector of factors or a matrix.

A convex mixture of Gaussians, by column generation over the range of widths.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import minimize

from .._data.table import column_moments
from .._fit.fit import Fit, SearchResult, data_warnings
from .._fit.sample import Rows, build_sample
from .._fit.tasks import Classification, Params
from .._guarantees.report import BoundParams
from .._solvers.problem import Solution
from .._utils.arrays import Array, chunks, evenly_spaced
from .._utils.parameters import check_number, check_option
from .._utils.resources import require_memory
from .._validation.error import optimism_of_choice, plain_weights
from ..bounds._fit_report import HOLD_OUT
from ..kernels._distances import dense
from ..kernels._gaussian_bank import MetricGaussian
from ..kernels._stationary import STEPS_PER_OCTAVE, index_length, lattice_index, lattice_width
from . import width as single
from .choose_c import MIXTURE_GRID, choose_C
from .width import Candidate, WidthSpace, by_span, smoothed_error

# |d^2/dt^2 exp(-e^t)| <= 0.31, so between grid points h apart in t = ln(gamma), a'Ka exceeds the
# larger end by at most this times h^2 |a|_1^2.
_CURVATURE = 0.039
_MAX_PROBES = 20_000
_MAX_REFINEMENTS = 10
_FIRST_C, _N_STEPS = 1 / 9, 6


def certified_supremum(space: WidthSpace, solution: Solution, slack: float) -> tuple[float, Array]:
    """An upper limit of a' K_gamma a over the whole range, and the widths where it peaks.

    Intervals are halved only while their limit is more than `slack` above the best value found.
    """
    pairs = list(zip(solution.problems, solution.iterates, strict=True))
    mass = sum(problem.importance * np.abs(iterate.coef).sum() ** 2 for problem, iterate in pairs)

    def norms(logs: Array) -> Array:
        bank = space.bank(np.exp(logs))
        return np.sum([p.importance * bank.take(p.rows).norms(x.coef) for p, x in pairs], axis=0)

    logs = np.log(np.geomspace(*space.ends, 129))
    values = norms(logs)
    while True:
        limits = np.maximum(values[:-1], values[1:]) + _CURVATURE * np.diff(logs) ** 2 * mass
        loose = np.flatnonzero(limits > values.max() + slack)
        if not len(loose) or len(logs) > _MAX_PROBES:
            break
        middles = (logs[loose] + logs[loose + 1]) / 2
        logs, values = (
            np.insert(logs, loose + 1, middles),
            np.insert(values, loose + 1, norms(middles)),
        )
    padded = np.r_[-np.inf, values, -np.inf]
    peaks = np.flatnonzero((values >= padded[:-2]) & (values >= padded[2:]))
    return float(limits.max()), np.exp(logs[peaks[np.argsort(-values[peaks])[:10]]])


def _over_the_range(space: WidthSpace, fit: Fit) -> tuple[Fit, Array]:
    """The fit with its gaps recomputed for every width in the range; the widths that want in."""
    wanted = []

    def supremum(solution: Solution) -> float:
        slack = space.params.tol * abs(solution.objective) / 2
        limit, peaks = certified_supremum(space, solution, slack)
        wanted.append(peaks)
        return limit

    return fit.certified_against(supremum), np.concatenate(wanted)


def _choose_C(space: WidthSpace, gammas: Array) -> tuple[float, float]:
    """C, and the optimism of its choice."""
    sample = space.sample_for(gammas[evenly_spaced(len(gammas), 8)], space.params.scaling)
    validation = space.validation(sample)
    C = float(choose_C(validation, MIXTURE_GRID, smoothed_error).C)
    margins, seed = validation.tried_margins, space.params.seed
    return C, optimism_of_choice(margins, sample.weights, space.draws, seed, plain_weights(sample))


def _refined(space: WidthSpace, promising: Array, steps: int) -> Array:
    """The widths around some promising ones on a finer lattice, and a coarse grid of the rest."""
    inside = space.indices(steps)
    coarse = np.array(space.indices(space.steps))[:: space.steps // 2] * (steps // space.steps)
    near = lattice_index(promising, steps)[:, None] + np.array([-4, -1, 0, 1, 4])
    indices = np.r_[np.clip(near.ravel(), inside[0], inside[-1]), coarse]
    return lattice_width(np.unique(indices), steps)


def search(space: WidthSpace, C: float | None) -> SearchResult:
    """The widths lie on a lattice that is refined only if the gap needs it."""
    params, steps = space.params, space.steps
    gammas = lattice_width(np.array(space.indices(steps)), steps)
    C, optimism = _choose_C(space.for_looking(), gammas) if C is None else (C, 0.0)
    on_all_rows = params.gram_kind.is_exact
    certifiable = on_all_rows and params.scaling in (None, "trace") and space.task.max_norm is None
    for attempt in range(_MAX_REFINEMENTS):
        fit = space.fit(space.sample_for(gammas, params.scaling), C, params.tol / 4)
        kept = np.flatnonzero(fit.weights.any(axis=0))
        if not (certifiable and len(kept)):
            break
        stalled = fit.gap > params.tol
        fit, wanted = _over_the_range(space, fit)
        if fit.gap <= params.tol or stalled or attempt == _MAX_REFINEMENTS - 1:
            break
        steps *= 4
        gammas = _refined(space, np.r_[wanted, gammas[kept]], steps)
    if on_all_rows and len(kept):
        final = space.params_for(MetricGaussian(gammas[kept]), fit.sample.scaling)
        fit = fit.on_kernels(kept, final, build_sample(final, space.task, space.given))
    else:  # no weight at all means that the rows are identical
        kept = kept if len(kept) else np.array([len(gammas) // 2])
        fit = space.final(MetricGaussian(gammas[kept]), C, fit.sample.scaling)
    fineness = np.log2(steps / STEPS_PER_OCTAVE)
    nats = index_length(lattice_index(gammas[kept], steps))
    nats += np.log(len(kept) * (len(kept) + 1) * (fineness + 1) * (fineness + 2))
    notes = () if certifiable else ("The duality gap is certified on the grid of widths.",)
    return SearchResult(fit, {"gammas_": gammas[kept]}, nats, optimism=optimism, notes=notes)


# The penalty is shrinkage / n times a squared distance from the single width, beside ln(objective).
AUTO_SHRINKAGE = 2.0
_MAX_STEPS, _TOL = 25, 1e-3
_NEGLIGIBLE = 1e-4
_MIXING = 4


def _project(X: Array, root: Array) -> Array:
    return X * root if root.ndim == 1 else X @ root


def _laplacian_product(fit: Fit, X: Array) -> Array:
    """(diag(W 1) - W) X for W = sum over the problems of a a' * K, a block of rows at a time."""
    gram, out = fit.gram, np.zeros_like(X)
    for problem, iterate in zip(fit.problems, fit.iterates, strict=True):
        support = np.flatnonzero(iterate.coef)
        rows, coef = problem.rows[support], iterate.coef[support]
        sides = coef[:, None] * np.c_[X[rows], np.ones(len(rows))]
        for part in chunks(len(rows), 512):
            sums = gram.combine(np.ones(gram.n_kernels), rows[part], rows) @ sides
            sums *= problem.importance * coef[part, None]
            out[rows[part]] += sums[:, -1:] * X[rows[part]] - sums[:, :-1]
    return out


def objective_and_gradient(
    space: WidthSpace, X: Array, root: Array, C: float, tol: float, start: Fit | None = None
) -> tuple[float, Array, Fit]:
    """The SVM's optimal value, and its gradient in the root. No n x n x d array is formed."""
    fit = space.fit(space.on_rows(_project(X, root)).sample_for(np.ones(1)), C, tol, start)
    pulled = _laplacian_product(fit, X)
    gradient = (
        2 * root * np.einsum("ij,ij->j", X, pulled) if root.ndim == 1 else 2 * X.T @ (pulled @ root)
    )
    return fit.objective, gradient, fit


def _descend(
    evaluate: Callable[[Array], tuple[float, Array]], start: Array, limit: float | None
) -> Array:
    def flat(values: Array) -> tuple[float, Array]:
        value, gradient = evaluate(values.reshape(start.shape))
        return value, gradient.ravel()

    bounds = None if limit is None else [(-limit, limit)] * start.size
    options = {"maxiter": _MAX_STEPS, "maxfun": 2 * _MAX_STEPS, "ftol": 1e-4, "maxls": 6}
    result = minimize(
        flat, start.ravel(), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return result.x.reshape(start.shape)


class _Criterion:
    """ln(objective) of a root that is measured in units of the single width's."""

    def __init__(self, space: WidthSpace, X: Array, start: Candidate, fixed_spread: bool) -> None:
        self.space, self.X, self.start, self.fixed_spread = space, X, start, fixed_spread
        self.shares = space.sample.weights / space.sample.weights.sum()
        self.spread = self.shares @ (X**2).sum(axis=1)
        self.fit: Fit | None = None

    def _stretch(self, root: Array) -> float:
        spread = self.shares @ (_project(self.X, root) ** 2).sum(axis=1)
        return np.sqrt(
            self.start.gamma * (self.spread / spread if self.fixed_spread and spread else 1)
        )

    def absolute(self, root: Array) -> Array:
        return self._stretch(root) * root

    def __call__(self, root: Array) -> tuple[float, Array]:
        stretch, X = self._stretch(root), self.X
        value, gradient, self.fit = objective_and_gradient(
            self.space, X, stretch * root, self.start.C, _TOL, self.fit
        )
        value = max(value, 1e-12)
        gradient *= stretch / value
        if self.fixed_spread and self.spread:
            weighted = self.shares[:, None] * _project(X, root)
            outward = np.einsum("ij,ij->j", X, weighted) if root.ndim == 1 else X.T @ weighted
            gradient -= outward * np.vdot(gradient, root) / max(np.vdot(outward, root), 1e-300)
        return np.log(value), gradient


def _per_feature(criterion: _Criterion, penalty: float) -> Array:
    def evaluate(logs: Array) -> tuple[float, Array]:
        root = np.exp(logs / 2)
        value, gradient = criterion(root)
        return value + penalty * (logs @ logs) / 2, gradient * root / 2 + penalty * logs

    return np.exp(_descend(evaluate, np.zeros(criterion.X.shape[1]), 12.0) / 2)


def _covariance(criterion: _Criterion, penalty: float, rank: int | None) -> Array:
    size = criterion.X.shape[1]
    centre = np.eye(size)
    if rank is not None and rank < size:  # the directions that the objective would stretch most
        _, slopes = criterion(centre)
        centre = np.linalg.eigh(slopes + slopes.T)[1][:, :rank] * np.sqrt(size / rank)
    # Each feature's own scale is as free as in the diagonal family. The entries that mix features
    # are many more, and are held the harder for it.
    own = np.eye(size, dtype=bool) if centre.shape[1] == size else np.zeros(centre.shape, bool)
    precision = 4 * penalty * np.where(own, 1.0, _MIXING * size)
    unit = np.sqrt(precision.min() / precision) if penalty else np.ones(centre.shape)

    def evaluate(steps: Array) -> tuple[float, Array]:
        move = unit * steps
        value, gradient = criterion(centre + move)
        return value + np.vdot(move, precision * move) / 2, unit * (gradient + precision * move)

    return centre + unit * _descend(evaluate, np.zeros(centre.shape), None)


def check_size(space: WidthSpace, diagonal: bool, rank: int | None) -> None:
    """Refuse a metric that the memory cannot hold."""
    n, d = space.rows.shape
    needed = 8 * (6 * n * d + (0 if diagonal else 4 * d * d + 30 * d * min(rank or d, d)))
    require_memory(
        needed, f"A metric on {d:,} features", 'Use family="single", a rank, or fewer features.'
    )


def learn(
    space: WidthSpace,
    start: Candidate,
    criterion: str,
    C: float | None,
    diagonal: bool,
    rank: int | None,
    shrinkage: float | str,
) -> tuple[Array, float]:
    """The root, and C."""
    X = dense(space.rows)
    X = X - column_moments(X, space.sample.weights)[0]
    strength = AUTO_SHRINKAGE if shrinkage == "auto" else float(shrinkage)
    penalty = strength / np.count_nonzero(space.sample.weights)

    def descend(start: Candidate) -> tuple[_Criterion, Array]:
        value = _Criterion(space, X, start, criterion == "fixed_spread")
        root = _per_feature(value, penalty) if diagonal else _covariance(value, penalty, rank)
        return value, root

    if criterion == "objective":
        value, root = descend(start)
        return value.absolute(root), start.C
    value, root = descend(_away_from_linear(space, start, C))
    root = value.absolute(root) / np.sqrt(value.start.gamma)  # of the same spread as the rows
    seen = by_span(space.on_rows(_project(X, root)), C, space.indices(space.steps), 2 * space.steps)
    best = min(seen.values(), key=lambda candidate: candidate.value)
    return root * np.sqrt(best.gamma), best.C


def _away_from_linear(space: WidthSpace, start: Candidate, C: float | None) -> Candidate:
    """Among noisy features the best single width is nearly linear, and its C fits the noise.

    The gradient there sees no curved structure, so the descent starts no wider than the base
    width, at a soft margin.
    """
    gamma = min(max(start.gamma, space.base_width), space.ends[1])
    soft = 1 / space.validation(space.sample).unit_weight
    return Candidate(gamma, soft if C is None else C, start.value)


def rounded(space: WidthSpace, gammas: Array) -> tuple[Array, float]:
    """The widths on the lattice, or 0 where they have no say; and the nats that name them."""
    says = gammas * column_moments(space.rows, space.sample.weights)[1]
    kept = says > _NEGLIGIBLE * says.mean()
    indices = lattice_index(np.where(kept, gammas, 1.0))
    nats = len(gammas) * np.log(2) + index_length(indices[kept])
    return np.where(kept, lattice_width(indices), 0.0), nats


# The first of each family is its "auto".
_CRITERIA = {
    "single": ("span", "objective", "bound"),
    "mixture": ("objective",),
    "per_feature": ("fixed_spread", "objective"),
    "covariance": ("fixed_spread", "objective"),
}


@dataclass(frozen=True)
class WidthParams:
    family: str = "single"
    criterion: str = "auto"
    gamma_range: Any = "auto"
    rank: int | None = None
    shrinkage: float | str = "auto"

    def check(self) -> None:
        check_option("family", self.family, tuple(_CRITERIA))
        criteria = ("auto", *_CRITERIA[self.family])
        check_option(f"criterion, with family={self.family!r},", self.criterion, criteria)
        check_number("rank", self.rank, "[1, inf)", integer=True, also=[None])
        check_number("shrinkage", self.shrinkage, "[0, inf)", also=["auto"])

    @property
    def chosen_criterion(self) -> str:
        return _CRITERIA[self.family][0] if self.criterion == "auto" else self.criterion

    @property
    def single_criterion(self) -> str:
        """The criterion of the single width, from which the other families start."""
        asked = self.family == "single" or self.criterion == "objective"
        return self.chosen_criterion if asked else "span"

    @property
    def learns_metric(self) -> bool:
        return self.family in ("per_feature", "covariance")


def search_widths(
    params: Params, task: Classification, rows: Rows, widths: WidthParams, bounds: BoundParams
) -> SearchResult:
    space = WidthSpace(params, task, rows, widths.gamma_range)
    C = task.C if task.max_norm is None else 1.0  # a ball needs no C
    if widths.learns_metric:
        check_size(space, widths.family == "per_feature", widths.rank)
    # The objective and the guarantee are those of all the rows, and no sample stands for them.
    looking = space.for_looking() if widths.single_criterion == "span" else space
    best, width_path, optimism = single.search(looking, widths.single_criterion, C, bounds)
    space.ends = looking.ends  # the search may have extended them
    if widths.learns_metric:
        result = _learn_metric(space, looking, widths, best, C)
    elif widths.family == "mixture":
        result = search(space, C)
    else:
        is_complete = space.automatic and widths.single_criterion == "span"
        result = SearchResult(
            space.final(MetricGaussian([best.gamma]), best.C),
            description_length=space.description_length(best.gamma),
            optimism=optimism,
            warnings=() if is_complete else space.edge_warnings(best.gamma),
        )
    attributes = result.attributes | {
        "C_": result.fit.C,
        "gamma_": best.gamma,
        "gamma_range_": space.ends,
        "criterion_": widths.single_criterion,
        "width_path_": width_path,
    }
    chaos = None
    if bounds.bound is not None:
        chaos = space.range_chaos(bounds.n_draws, result.fit if widths.learns_metric else None)
    warnings = (*data_warnings(space.cautions), *result.warnings)
    repeat = partial(_repeat, params, task, widths) if widths.learns_metric else None
    return replace(result, attributes=attributes, chaos=chaos, warnings=warnings, repeat=repeat)


def _repeat(params: Params, task: Classification, widths: WidthParams, rows: Rows) -> Fit:
    quiet = replace(params, report=None)
    return search_widths(quiet, task, rows, widths, BoundParams()).fit


def _learn_metric(
    space: WidthSpace,
    looking: WidthSpace,
    widths: WidthParams,
    start: single.Candidate,
    C: float | None,
) -> SearchResult:
    diagonal = widths.family == "per_feature"
    root, C = learn(
        looking, start, widths.chosen_criterion, C, diagonal, widths.rank, widths.shrinkage
    )
    notes = (
        "The chaos complexity is a lower estimate, from single widths and the learned metric.",
    )
    if diagonal:
        gammas, nats = rounded(space, root**2)
        fitted = space.final(MetricGaussian([1.0], root=np.sqrt(gammas)), C)
        return SearchResult(fitted, {"feature_gammas_": gammas}, nats, notes=notes)
    obstacle = (
        'family="covariance" takes a whole matrix from the rows, which no bound can pay for. '
        + HOLD_OUT
    )
    fitted = space.final(MetricGaussian([1.0], root=root), C)
    return SearchResult(fitted, {"metric_": root @ root.T}, obstacle=obstacle, notes=notes)
