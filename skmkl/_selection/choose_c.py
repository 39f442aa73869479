"""Where C is chosen, in every estimator that chooses it for itself.

`choose_C` fits along a geometric `CGrid` until the held-out loss stops falling. The grids of all
the estimators are listed here. `choose_auto_C` is what ``C="auto"`` means in `MultiKernelSVC`
and `MultiKernelSVR`; the rest of the file serves it when a regression has several targets.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from .._fit.fit import Fit, solve_sample
from .._fit.sample import Sample
from .._fit.tasks import Classification, Regression
from .._solvers.losses import smoothed_errors
from .._solvers.newton import weight_set
from .._utils.arrays import Array, evenly_spaced
from .._utils.ridge import Ridge
from .._validation.error import optimism_of_choice
from .._validation.held_out import HeldOutScores, Validation, rough
from .calibration import calibrated_loss

T = TypeVar("T", Classification, Regression)


@dataclass(frozen=True)
class CGrid:
    """The values ``C = first * ratio**step``, what a search along them minimises, and its end.

    The values are for kernels of unit variance and rows of unit weight. A search goes up from step
    0 until `patience` steps in a row have not lowered the loss by the fraction `least_gain` each.
    It then goes down through any negative steps, while the lowest step has less loss than the next.
    """

    first: float
    steps: range
    ratio: float = 3.0
    # The first fits may all be nearly constant and differ only by chance, so this many are tried.
    least_tried: int = 4
    patience: int = 2
    least_gain: float = 0.0
    top: float = math.inf  # A step above this is cut short to it.
    # This gives one number for some held-out scores, or one for each target.
    loss: Callable[[HeldOutScores], float | Array] = HeldOutScores.loss

    def values(self, steps: Array | float) -> Array:
        """Return C at these steps."""
        return self.first * self.ratio ** np.minimum(steps, self.top, dtype=np.float64)

    def from_value(self, C: float, unit: float) -> "CGrid":
        """Return the same values divided by `unit`, with the search starting at the value C."""
        step = round(math.log(C * unit / self.first, self.ratio))
        return replace(self, first=C, steps=range(self.steps.start - step, self.steps.stop - step))

    def best(self, steps: Array, losses: list) -> Array:
        """Return the step of least loss, or one for each target. `losses` has an item per step.

        The loss at a step k > 0 is first divided by (1 - least_gain)^k, so a larger C wins only if
        it lowers the loss by the fraction `least_gain` for every step.
        """
        discounts = (1 - self.least_gain) ** np.maximum(steps, 0)
        return steps[(np.transpose(losses) / discounts).argmin(axis=-1)]


def smoothed_error(held_out: HeldOutScores) -> float:
    """Return the held-out error rate, with a sigmoid in place of the step.

    It ranks close candidates with less noise than a count of errors would. It is the criterion
    "span" of `GaussianWidthSVC`.
    """
    return float(held_out.weights @ smoothed_errors(held_out.margins) / held_out.weights.sum())


SVC_GRID = CGrid(1 / 27, range(10))
# This grid is of C * sqrt(n), for targets of unit standard deviation. With n coefficients of size C
# and random sign, the norm of f is about C * sqrt(n), so the first C can hardly fit noise.
SVR_GRID = CGrid(1 / 3, range(10))
# With many targets, this grid is of one factor that multiplies every target's C.
MULTIPLES_GRID = CGrid(1 / 9, range(4), loss=lambda held_out: np.sum(held_out.loss()))
# GaussianWidthSVC searches the first grid at each single width, and the second for a mixture.
ONE_WIDTH_GRID = CGrid(1 / 3, range(7), least_tried=1, loss=smoothed_error)
MIXTURE_GRID = CGrid(1 / 9, range(6), least_tried=1, loss=smoothed_error)
# The AutoKernel estimators' losses are smooth in C. After a step that gains under 0.5% the next
# would gain nothing, and a C between two steps gains about 0.1%.
NUMBERS_GRID = CGrid(2.0, range(-8, 6), ratio=4.0, least_tried=2, patience=1, least_gain=0.005)
CLASSES_GRID = replace(NUMBERS_GRID, steps=range(-4, 5), loss=calibrated_loss)
# Times to an event are noisier, so they start lower. Only times that have almost no noise reach the
# top, C = 16. At 32 the hazards' ratios can be so extreme that the solver stalls, and a top of 8
# can raise their Brier score by a quarter.
TIMES_GRID = replace(NUMBERS_GRID, first=0.125, steps=range(-4, 5), top=3.5)


def choose_C(validation: Validation, grid: CGrid, unit: float | None = None) -> Array:
    """Return the C of least held-out loss, among the grid's values divided by `unit`.

    `unit` defaults to the mean weight of an independent observation, since a fit depends only on C
    times the weights. The loss is the grid's own, with a slight preference for a smaller C (see
    `CGrid.best`). If it has a value for each target, so has the result, and the search goes on
    while any target improves. `validation` caches the fits, for the caller to reuse.
    """
    grid = replace(grid, first=grid.first / (unit or validation.unit_weight))
    losses = []
    for step in range(grid.steps.stop):
        held_out = validation.at(float(grid.values(step)))
        losses.append(grid.loss(held_out))
        has_stalled = step - grid.best(np.arange(step + 1), losses).max() >= grid.patience
        if (has_stalled and len(losses) >= grid.least_tried) or not _depends_on_C(held_out):
            break
    # If the lowest C so far is better than the next, go down while that stays so.
    lowest = 0
    while lowest - 1 in grid.steps and len(losses) > 1 and np.any(losses[0] < losses[1]):
        lowest -= 1
        losses.insert(0, grid.loss(validation.at(float(grid.values(lowest)))))
    return grid.values(grid.best(lowest + np.arange(len(losses)), losses))


def _depends_on_C(held_out: HeldOutScores) -> bool:
    """Tell whether a larger C would change any of these fits, so that a search should go on.

    Under a smooth loss it always would. Under a piecewise linear loss such as the hinge, C only
    scales the box constraints of the dual coefficients, so it has no effect once none is active.
    """
    # An end of the box that is 0 does not move with C.
    return any(
        problem.smooth or ((iterate.coef != 0) & ~problem.free(iterate.coef)).any()
        for fitted in held_out.fits
        for problem, iterate in zip(fitted.problems, fitted.iterates, strict=True)
    )


@dataclass(frozen=True)
class AutoC(Generic[T]):
    """What ``C="auto"`` chose, ready for the final fit."""

    task: T  # It has its C, or one for each target.
    start: Fit | Array | None = None  # A warm start.
    optimism: float = 0.0  # About how far the choice has lowered a classifier's held-out error.


def choose_auto_C(task: T, sample: Sample) -> AutoC[T]:
    """Choose the C of `MultiKernelSVC` or `MultiKernelSVR`, by the held-out loss."""
    validation = Validation.for_search(task, sample)
    searched = validation.sample
    if isinstance(task, Classification):
        # The grid is for kernels of unit variance, which unscaled ones need not have.
        variances = searched.scaled.moments.variances[searched.scaled.usable]
        variance = variances.max(initial=0) if sample.scaling is None else 1.0
        C = float(choose_C(validation, SVC_GRID, unit=validation.unit_weight * variance))
        optimism = optimism_of_choice(validation.tried_margins, searched, validation.draws)
        return AutoC(task.at(C), validation.start_for(sample, C), optimism)
    # A regression's best C depends on the targets' scale, so the grid is multiplied by a factor.
    # The loss gives a range for that factor, which is wide if the targets have outliers, for
    # example, and the grid is extended to cover the range.
    least, greatest = task.loss_type.C_units(task.columns(searched.y[searched.weights > 0]))
    n_more = math.ceil(math.log(greatest, SVR_GRID.ratio) - math.log(least, SVR_GRID.ratio))
    first = SVR_GRID.first * least / validation.n_independent**0.5
    grid = replace(SVR_GRID, first=first, steps=range(SVR_GRID.steps.stop + n_more))
    if task.targets is not None:
        return _C_of_each_target(sample, validation, grid)
    (C,) = choose_C(validation, grid)
    return AutoC(task.at(C), validation.start_for(sample, C))


# Up to this many targets are searched by `choose_C`. With more, a subset of this size represents
# them.
_FEW_TARGETS = 12
# Up to this many kernels are each tried alone, as a start for a target's own weights.
_FEW_KERNELS = 12


def _C_of_each_target(sample: Sample, validation: Validation[Regression], grid: CGrid) -> AutoC:
    """Choose a C for each of several targets, under the squared error.

    Up to `_FEW_TARGETS` targets are searched by `choose_C`, which would be slow for more. At fixed
    kernel weights the fit is a ridge regression, so for many targets one factorisation gives every
    target's leave-one-out error at every C.
    """
    task, usable = validation.task, validation.sample.scaled.usable
    Cs = grid.values(np.array(grid.steps)) / validation.unit_weight
    if not len(usable):  # Every kernel is constant, so the score is its intercept at any C.
        return AutoC(task.at(Cs[0]))
    if task.n_targets <= _FEW_TARGETS:
        targets = np.arange(task.n_targets)
        sharing = [targets] if task.share_weights else targets[:, None]
        searches = [replace(validation, task=task.of_targets(together)) for together in sharing]
        return AutoC(task.at_each(np.concatenate([choose_C(one, grid) for one in searches])))
    search = _under_shared_weights if task.share_weights else _under_separate_weights
    chosen, weights = search(validation, Cs)
    has_same_kernels = np.array_equal(usable, sample.scaled.usable)
    return AutoC(task.at_each(chosen), weights if has_same_kernels else None)


def _under_shared_weights(validation: Validation[Regression], Cs: Array) -> tuple[Array, Array]:
    """Return a C for each of many targets that share one kernel, and kernel weights to start from.

    First, the kernel weights are learned on a few targets at a small C, where narrow kernels do not
    yet serve as a ridge. With those weights fixed, ridge regression chooses each target's value
    among the `Cs`. Last, one common factor of all these values is chosen by full fits on a few
    targets, in which the kernel weights are learned again at each C.
    """
    task, sample = validation.task, validation.sample
    few = evenly_spaced(task.n_targets, _FEW_TARGETS)
    smooth = solve_sample(rough(sample.params), task.of_targets(few).at(Cs[1]), sample)
    chosen = _by_ridge(validation, Cs, smooth.starting_weights)[0]
    # These few targets range from the least chosen C to the greatest.
    typical = task.at_each(chosen).of_targets(np.argsort(chosen, kind="stable")[few])
    validation = replace(validation, task=typical)
    multiple = choose_C(validation, MULTIPLES_GRID, unit=1)
    return multiple * chosen, validation.nearest(multiple).kernel_weights


def _under_separate_weights(validation: Validation[Regression], Cs: Array) -> tuple[Array, Array]:
    """Return a C for each of many targets that each learn a kernel, and weights to start from.

    Learning every target's kernel weights at each of the `Cs` would be slow. So each target chooses
    among fixed candidates by ridge regression: equal weights and, if the weights will be sparse and
    the kernels are few, each kernel alone.
    """
    n_kernels = len(validation.sample.scaled.usable)
    weighting = validation.sample.params.weighting
    allowed = weight_set(weighting.p, weighting.l1_ratio, n_kernels)
    candidates = allowed.normalise(np.ones(n_kernels))[None]
    if weighting.by_margin(n_kernels) and weighting.effective_p < 2 and n_kernels <= _FEW_KERNELS:
        candidates = np.vstack([candidates, np.eye(n_kernels)])
    return _by_ridge(validation, Cs, candidates)


def _by_ridge(
    validation: Validation[Regression], Cs: Array, candidates: Array
) -> tuple[Array, Array]:
    """Return each target's best value among the `Cs`, and its kernel weights at that value.

    Each row of `candidates` is one set of kernel weights, under which the fit is a ridge
    regression. At each C, a target takes the candidate of least training objective, as learning the
    weights would. The target's C is then the one of least leave-one-out error.
    """
    task, sample = validation.task, validation.sample
    live = np.flatnonzero(sample.weights)
    targets = task.columns(sample.y[live])
    draws = validation.draws[live]
    # To minimise |f|^2 / 2 + C * (squared errors) is ridge regression with this penalty.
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
