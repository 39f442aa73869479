"""Where C is chosen, in every estimator that chooses it for itself.

`choose_C` fits along a geometric `CGrid` until the held-out loss stops falling. The grids of all
the estimators are listed here. `auto_C` is what ``C="auto"`` means in `MultiKernelSVC` and
`MultiKernelSVR`; the rest of the file serves it when a regression has several targets.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .._data.targets import bulk_of
from .._fit.fit import Fit, SearchResult, fit
from .._fit.sample import Rows, Sample, build_sample
from .._fit.tasks import Classification, Params, Regression
from .._solvers.weight_sets import weight_set
from .._utils.arrays import Array, evenly_spaced
from .._utils.ridge import Ridge
from .._validation.error import optimism_of_choice, plain_weights
from .._validation.held_out import HeldOut, Validation

# What a search minimises: one number for some held-out scores, or one for each target.
Criterion = Callable[[HeldOut], float | Array]


@dataclass(frozen=True)
class CGrid:
    """The values ``C = first * ratio**step``, and when a search along them stops.

    The values are for kernels of unit variance and draws of unit weight. A search goes up from step
    0 until `patience` steps in a row have not lowered the loss by the share `least_gain`. It then
    goes down, if there are negative steps, for as long as the lowest step is the best.
    """

    first: float
    steps: range
    ratio: float = 3.0
    # The first fits may all be nearly constant and differ only by chance, so this many are tried.
    least_tried: int = 4
    patience: int = 2
    least_gain: float = 0.0

    def values(self, steps: Array | float) -> Array:
        """Return C at these steps, which need not be whole."""
        return self.first * self.ratio ** np.asarray(steps, dtype=np.float64)

    def best(self, steps: Array, losses: list) -> Array:
        """Return each target's best step. A step above 0 counts only if it gains `least_gain`."""
        discounts = (1 - self.least_gain) ** np.maximum(steps, 0)
        return steps[(np.transpose(losses) / discounts).argmin(axis=-1)]


SVC_GRID = CGrid(1 / 27, range(10))
# This is C sqrt(n), for targets of unit standard deviation. Coefficients of size C and random sign
# give f about that norm, so the first C can hardly fit noise.
SVR_GRID = CGrid(1 / 3, range(10))
# These are common multiples of many targets' values of C.
MULTIPLES_GRID = CGrid(1 / 9, range(4))
# GaussianWidthSVC searches the first grid at each single width, and the second for a mixture.
ONE_WIDTH_GRID = CGrid(1 / 3, range(7), least_tried=1)
MIXTURE_GRID = CGrid(1 / 9, range(6), least_tried=1)
# The AutoKernel estimators' losses are smooth in C: after a step that gains under 0.5%, the next
# would gain nothing. Times to an event are noisier than classes or numbers, so they start lower.
CLASSES_GRID = CGrid(2.0, range(-4, 5), ratio=4.0, least_tried=2, patience=1, least_gain=0.005)
NUMBERS_GRID = replace(CLASSES_GRID, steps=range(-8, 6))
TIMES_GRID = replace(CLASSES_GRID, first=0.125, steps=range(-4, 7))


class CChoice(NamedTuple):
    """What `choose_C` found. Each field is one number, or one for each target, as the loss is."""

    C: Array  # the best value on the grid
    interpolated_C: Array  # the lowest point of a parabola through the best three losses
    loss: Array  # the least held-out loss


def choose_C(
    validation: Validation, grid: CGrid, criterion: Criterion = HeldOut.loss, variance: float = 1.0
) -> CChoice:
    """Find the C of least held-out loss, for kernels of this `variance`.

    With several targets, the search goes on while any of them gains. The `validation` keeps the
    fits, for the caller to start from.
    """
    grid = replace(grid, first=grid.first / (variance * validation.unit_weight))
    losses = []
    for step in range(grid.steps.stop):
        held_out = validation.at(float(grid.values(step)))
        losses.append(criterion(held_out))
        has_stalled = step - grid.best(np.arange(step + 1), losses).max() >= grid.patience
        if (has_stalled and len(losses) >= grid.least_tried) or not _depends_on_C(held_out):
            break
    lowest = 0
    while lowest - 1 in grid.steps and len(losses) > 1 and np.any(losses[0] < losses[1]):
        lowest -= 1
        losses.insert(0, criterion(validation.at(float(grid.values(lowest)))))
    best = grid.best(lowest + np.arange(len(losses)), losses)
    vertex = lowest + np.apply_along_axis(_vertex, 0, losses)
    return CChoice(grid.values(best), grid.values(vertex), np.min(losses, axis=0))


def _depends_on_C(held_out: HeldOut) -> bool:
    """Tell whether a larger C would change a fit. With no coefficient at its bound, none would."""
    return any(
        problem.smooth or (np.abs(iterate.coef) >= problem.cost).any()
        for fitted in held_out.fits
        for problem, iterate in zip(fitted.problems, fitted.iterates, strict=True)
    )


def _vertex(losses: Array) -> float:
    """Return where a parabola through the least loss and its two neighbours is lowest."""
    best = int(losses.argmin())
    if best in (0, len(losses) - 1):
        return float(best)
    below, above = losses[[best - 1, best + 1]] - losses[best]
    return best + (below - above) / (2 * (below + above))


class AutoC(NamedTuple):
    """What ``C="auto"`` chose, ready for the final fit."""

    task: Classification | Regression  # with its C, or with one for each target
    start: Fit | Array | None = None  # a warm start
    optimism: float = 0.0  # about how far the choice has lowered a classifier's held-out error


def auto_C(params: Params, task: Classification | Regression, sample: Sample) -> AutoC:
    """Choose the C of `MultiKernelSVC` or `MultiKernelSVR`, by the held-out loss."""
    validation = Validation.for_search(params, task, sample)
    searched = validation.sample
    if isinstance(task, Classification):
        variances = searched.scaled.moments.variances[searched.scaled.usable]
        variance = variances.max(initial=0) if sample.scaling is None else 1.0
        C = float(choose_C(validation, SVC_GRID, variance=variance or 1.0).C)
        margins, plain = validation.tried_margins, plain_weights(searched)
        optimism = optimism_of_choice(
            margins, searched.weights, validation.draws, params.seed, plain
        )
        return AutoC(task.at(C), validation.start_for(sample, C), optimism)
    # The grid must reach from the least unit that C may have to the greatest.
    least, greatest = task.loss_type.C_units(task.columns(searched.y[searched.weights > 0]))
    n_more = math.ceil(math.log(greatest, SVR_GRID.ratio) - math.log(least, SVR_GRID.ratio))
    first = SVR_GRID.first * least / validation.n_draws**0.5
    grid = replace(SVR_GRID, first=first, steps=range(SVR_GRID.steps.stop + n_more))
    if task.targets is not None:
        return _C_of_each_target(task, sample, validation, grid)
    (C,) = choose_C(validation, grid).C
    return AutoC(task.at(C), validation.start_for(sample, C))


# Up to this many targets are searched by `choose_C`. Of more, this many stand for the others.
_FEW_TARGETS = 12
# Up to this many kernels are each tried alone, as a start for a target's own weights.
_FEW_KERNELS = 12


def _C_of_each_target(
    task: Regression, sample: Sample, validation: Validation, grid: CGrid
) -> AutoC:
    """Choose a C for each of several targets, under the squared error.

    Fitting many targets at every C would be slow. But at fixed kernel weights the fit is a ridge
    regression, and one factorisation then gives every target's error at every C.
    """
    usable = validation.sample.scaled.usable
    Cs = grid.values(np.array(grid.steps)) / validation.unit_weight
    if not len(usable):  # f is its intercept at any C
        return AutoC(task.at(Cs[0]))
    if task.n_targets <= _FEW_TARGETS:
        targets = np.arange(task.n_targets)
        sharing = [targets] if task.share_weights else targets[:, None]
        searches = [replace(validation, task=task.of_targets(together)) for together in sharing]
        return AutoC(task.at_each(np.concatenate([choose_C(one, grid).C for one in searches])))
    search = _under_shared_weights if task.share_weights else _under_separate_weights
    chosen, weights = search(task, validation, Cs)
    has_same_kernels = np.array_equal(usable, sample.scaled.usable)
    return AutoC(task.at_each(chosen), weights if has_same_kernels else None)


def _under_shared_weights(
    task: Regression, validation: Validation, Cs: Array
) -> tuple[Array, Array]:
    """Return each target's C among the `Cs`, times a common multiple, and weights to start from.

    The ratios between the targets come from the weights at a small C, where no narrow kernel yet
    acts as a ridge. A few targets then choose the multiple, while the weights follow it.
    """
    few = evenly_spaced(task.n_targets, _FEW_TARGETS)
    smooth = fit(validation.params, task.of_targets(few).at(Cs[1]), validation.sample)
    chosen = _by_ridge(task, validation, Cs, smooth.weights[:1, smooth.usable])[0]
    typical = task.at_each(chosen).of_targets(np.argsort(chosen, kind="stable")[few])
    validation = replace(validation, task=typical)
    # The targets' own values of C already allow for the weight of a draw.
    grid = replace(MULTIPLES_GRID, first=MULTIPLES_GRID.first * validation.unit_weight)
    multiple = choose_C(validation, grid, lambda held_out: held_out.loss().sum()).C
    best = validation.nearest(float(multiple)).fits[0]
    return multiple * chosen, best.weights[:1, best.usable]


def _under_separate_weights(
    task: Regression, validation: Validation, Cs: Array
) -> tuple[Array, Array]:
    """Return each target's C, and its weights to start from: equal ones, or one kernel alone."""
    n_kernels = len(validation.sample.scaled.usable)
    weighting = validation.params.weighting
    candidates = weight_set(weighting.p, weighting.l1_ratio, n_kernels).start(n_kernels)[None]
    if weighting.by_margin(n_kernels) and weighting.effective_p < 2 and n_kernels <= _FEW_KERNELS:
        candidates = np.vstack([candidates, np.eye(n_kernels)])
    return _by_ridge(task, validation, Cs, candidates)


def _by_ridge(
    task: Regression, validation: Validation, Cs: Array, candidates: Array
) -> tuple[Array, Array]:
    """Return each target's best C, and the row of `candidates` that its objective prefers there.

    At each C a target takes the candidate weights of least objective, as a fit would. The
    leave-one-out errors at those weights then choose its C.
    """
    sample = validation.sample
    live = np.flatnonzero(sample.weights)
    targets = task.columns(sample.y[live])
    draws = validation.draws[live]
    ridges = 1 / (2 * Cs)
    least = np.full((len(Cs), task.n_targets), np.inf)
    errors = np.zeros(least.shape)
    preferred = np.zeros(least.shape, np.intp)
    for index, weights in enumerate(candidates):
        gram = sample.scaled.gram.combine(weights, live)
        regression = Ridge(gram, sample.weights[live], fit_intercept=task.fit_intercept)
        coordinates = regression.coordinates(targets)
        for k, objectives in enumerate(regression.objectives(coordinates, ridges)):
            better = np.flatnonzero(objectives < least[k])
            least[k, better] = objectives[better]
            preferred[k, better] = index
            errors[k, better] = regression.errors(coordinates[:, better], ridges[k], draws)
    best = errors.argmin(axis=0)
    return Cs[best], candidates[preferred[best, np.arange(task.n_targets)]]


# The kernels' rank is measured on so many rows. It cannot exceed their number, so classes of half
# as many rows keep one-vs-one, which is the quicker for large classes.
_RANK_ROWS = 128
# Beyond so many rows one-vs-rest can take 8 times as long. It is then kept for unequal classes,
# where it gains up to 12 points: those where the average row's class is this much above the mean.
_MANY_ROWS, _UNEQUAL = 1000, 1.1
_EPSILON_SHARE = 0.1  # of the targets' spread
# With scaling=None, "auto" means the defaults of scikit-learn's SVR, which one kernel reproduces.
_SVR_C, _SVR_EPSILON = 1.0, 0.1


def pairs_are_too_small(sample: Sample) -> bool:
    """Tell whether two classes have fewer rows than the kernels have directions.

    A pair's rows then show little of how the rows vary, and a new row is so unlike them all that
    the pair's intercept decides, in favour of the larger class. One-vs-rest shows every problem
    all the rows. It gains 10 to 34 points of accuracy on 27 protein folds, and near this limit the
    two are about equal. Larger classes lose up to 6 points by it.
    """
    live = np.flatnonzero(sample.weights)
    sizes = np.bincount(sample.y[live])
    pair_size = 2 * (sizes @ sizes) / sizes.sum()  # twice the size of the average row's class
    if np.count_nonzero(sizes) < 3 or pair_size >= min(_RANK_ROWS, len(live)):
        return False
    if len(live) > _MANY_ROWS and pair_size < 2 * _UNEQUAL * sizes[sizes > 0].mean():
        return False
    # Narrow Gaussians have full rank on any rows, so the widest stands for each bank of widths.
    variances = sample.scaled.moments.variances
    weights = np.zeros(len(variances))
    weights[sample.scaled.usable] = 1 / variances[sample.scaled.usable]
    for family in sample.views.kernel.families():
        weights[family[weights[family] < weights[family].max()]] = 0
    if not weights.any():
        return False
    gram = sample.gram.take(live).exact_sample().gram
    block = gram.combine(weights, evenly_spaced(gram.n_rows, _RANK_ROWS))
    block = block - block.mean(axis=0)
    block -= block.mean(axis=1, keepdims=True)
    # The effective rank is the squared sum of the eigenvalues over the sum of their squares.
    return bool(block.trace() ** 2 > pair_size * np.vdot(block, block))


def search_svc(params: Params, task: Classification, sample: Sample) -> SearchResult:
    """The fit at the task's C or, if it has none, at the best."""
    if task.C is not None or task.max_norm is not None:
        fitted = fit(params, task, sample)
        return SearchResult(fitted, {"C_": fitted.C})
    chosen = auto_C(params, task, sample)
    fitted = fit(params, chosen.task, sample, chosen.start)
    return SearchResult(fitted, {"C_": fitted.C}, optimism=chosen.optimism)


def search_svr(params: Params, task: Regression, rows: Rows) -> SearchResult:
    """The fit, with whichever of C and epsilon is "auto" chosen."""
    live = rows.weights > 0
    targets, weights = task.columns(rows.y[live]), rows.weights[live]
    task.loss_type.refuse_targets(targets)
    # Someone who has set both C and epsilon is taken to mean it.
    is_deliberate = task.C is not None and task.epsilon != "auto"
    if params.scaling is None and task.C is None:
        task = task.at(_SVR_C)
    if task.epsilon == "auto" and params.scaling is None:
        task = replace(task, epsilon=_SVR_EPSILON)
    elif task.epsilon == "auto":
        spread = bulk_of(targets[:, 0], weights).spread if task.targets is None else 0.0
        task = replace(task, epsilon=_EPSILON_SHARE * spread)
    warnings = task.loss_type.check_targets(
        targets, weights, 0.0 if is_deliberate else float(task.epsilon)
    )
    sample = build_sample(params, task, rows)
    chosen = auto_C(params, task, sample) if task.C is None else AutoC(task)
    fitted = fit(params, chosen.task, sample, chosen.start)
    assert isinstance(fitted.task, Regression)
    attributes = {"C_": fitted.task.reported_C, "epsilon_": float(task.epsilon)}
    return SearchResult(fitted, attributes, warnings=warnings)
