"""What "auto" chooses in `MultiKernelSVC` and `MultiKernelSVR`: C, epsilon and multi_class.

Several targets under the squared error: a C for each, and a start for their fit.

The one search over C: a walk along a geometric ladder of values, by a held-out loss.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._data.targets import bulk_of
from .._fit.fit import Fit, SearchResult, fit
from .._fit.sample import Rows, Sample, build_sample
from .._fit.tasks import Classification, Params, Regression
from .._solvers.weight_sets import weight_set
from .._utils.arrays import Array, evenly_spaced
from .._utils.ridge import RidgeSpectrum
from .._validation.error import optimism_of_choice, plain_weights
from .._validation.held_out import HeldOut, Validation

Loss = Callable[[HeldOut], Any]


class Walk(NamedTuple):
    """The consecutive steps that were tried, and the loss at each: one, or one for each target."""

    ladder: "Ladder"
    steps: Array
    losses: Array

    @property
    def best_C(self) -> Any:
        return self.ladder.C(self.steps[self.ladder.best(self.steps, self.losses)])

    @property
    def interpolated_C(self) -> Array:
        """For each target, the lowest point of a parabola through its best three losses."""
        columns = self.losses.reshape(len(self.steps), -1).T
        return self.ladder.C(self.steps[0] + np.array([_vertex(own) for own in columns]))


@dataclass(frozen=True)
class Ladder:
    """The values C = unit * ratio**step, and when a walk along them ends.

    The walk first tries `n_first` steps from step 0. It goes up until `patience` steps in a row
    have not lowered the loss by the share `least_gain`, and down while the lowest step is the best.
    """

    unit: float
    steps: range
    ratio: float = 3.0
    # The first fits may all be nearly constant, and differ only by chance.
    n_first: int = 4
    patience: int = 2
    least_gain: float = 0.0

    def C(self, step: Any) -> Any:
        return self.unit * self.ratio**step

    def best(self, steps: Array, losses: Array) -> Any:
        """The position of the least loss. A step above 0 counts only if it gains `least_gain`."""
        return (losses.T / (1 - self.least_gain) ** np.maximum(steps, 0)).argmin(axis=-1)

    def walk(self, validation: Validation, loss: Loss = HeldOut.loss) -> Walk:
        """With several targets, it goes on while any of them gains."""
        losses = []
        for step in range(self.steps.stop):
            held_out = validation.at(self.C(step))
            losses.append(loss(held_out))
            n_idle = step - self.best(np.arange(step + 1), np.array(losses)).max()
            if (step + 1 >= self.n_first and n_idle >= self.patience) or not _C_matters(held_out):
                break
        low = 0
        while low - 1 in self.steps and len(losses) > 1 and np.any(losses[0] < losses[1]):
            low -= 1
            losses.insert(0, loss(validation.at(self.C(low))))
        return Walk(self, low + np.arange(len(losses)), np.array(losses))


def _C_matters(held_out: HeldOut) -> bool:
    """Whether a larger C would change a fit. It would not if no coefficient is at its bound."""
    return any(
        problem.smooth or (np.abs(iterate.coef) >= problem.cost).any()
        for fitted in held_out.fits
        for problem, iterate in zip(fitted.problems, fitted.iterates, strict=True)
    )


def _vertex(losses: Array) -> float:
    best = int(losses.argmin())
    if best in (0, len(losses) - 1):
        return best
    below, above = losses[[best - 1, best + 1]] - losses[best]
    return float(best + (below - above) / (2 * (below + above)))


# Up to so many targets are searched one by one. Of more, so many stand for the others.
FEW_TARGETS = 12
# Up to so many kernels are each tried alone, as a start for a target's weights.
_MAX_CORNERS = 12
_MULTIPLES = Ladder(1 / 9, range(4))


def fit_at_best_Cs(params: Params, sample: Sample, validation: Validation, ladder: Ladder) -> Fit:
    """The fit of the sample, with each target at a C on or near the ladder."""
    task, usable = validation.task, validation.sample.scaled.usable
    assert isinstance(task, Regression)
    if not len(usable):  # f is its intercept at any C
        return fit(params, task.at(ladder.unit), sample)
    if task.n_targets <= FEW_TARGETS:
        targets = np.arange(task.n_targets)
        sets = [targets] if task.share_weights else targets[:, None]
        walks = [ladder.walk(replace(validation, task=task.of_targets(own))) for own in sets]
        return fit(params, task.at_each(np.concatenate([walk.best_C for walk in walks])), sample)
    search = _jointly if task.share_weights else _separately
    chosen, weights = search(task, validation, ladder.C(np.array(ladder.steps)))
    if not np.array_equal(usable, sample.scaled.usable):
        weights = None
    return fit(params, task.at_each(chosen), sample, weights)


def _jointly(task: Regression, validation: Validation, Cs: Array) -> tuple[Array, Any]:
    """Each target's C, and weights to start from.

    The ratios between the C come from the kernel of a small C, where no narrow kernel yet acts as
    a ridge in its place. A few targets then choose a common multiple, as their weights follow it.
    """
    some = task.of_targets(evenly_spaced(task.n_targets, FEW_TARGETS))
    smooth = fit(validation.params, some.at(Cs[1]), validation.sample).solutions[0].weights
    chosen = _from_spectra(task, validation, Cs, smooth[None])[0]
    order = np.argsort(chosen, kind="stable")
    some = task.at_each(chosen).of_targets(order[evenly_spaced(task.n_targets, FEW_TARGETS)])
    validation = replace(validation, task=some)
    multiple = _MULTIPLES.walk(validation, lambda held_out: held_out.loss().sum()).best_C
    start = validation.start_for(validation.sample, multiple)
    return multiple * chosen, start and start.solutions[0].weights[None]


def _separately(task: Regression, validation: Validation, Cs: Array) -> tuple[Array, Any]:
    """Each target's C and starting weights, among equal weights and each kernel alone."""
    count, weighting = len(validation.sample.scaled.usable), validation.params.weighting
    candidates = weight_set(weighting.p, weighting.l1_ratio, count).start(count)[None]
    if weighting.by_margin(count) and weighting.effective_p < 2 and count <= _MAX_CORNERS:
        candidates = np.vstack([candidates, np.eye(count)])
    return _from_spectra(task, validation, Cs, candidates)


def _from_spectra(
    task: Regression, validation: Validation, Cs: Array, candidates: Array
) -> tuple[Array, Array]:
    """Each target's best C, and the candidate weights that its objective prefers there."""
    part = validation.sample
    live, everyone = np.flatnonzero(part.weights), np.arange(task.n_targets)
    targets, shape = task.columns(part.y[live]), (len(Cs), task.n_targets)
    least, errors, preferred = np.full(shape, np.inf), np.zeros(shape), np.zeros(shape, np.intp)
    for index, weights in enumerate(candidates):
        kernel = part.scaled.gram.combine(weights, live)
        spectrum = RidgeSpectrum(kernel, part.weights[live], targets, task.fit_intercept)
        for k, objectives in enumerate(spectrum.objectives(Cs)):
            better = np.flatnonzero(objectives < least[k])
            least[k, better], preferred[k, better] = objectives[better], index
            errors[k, better] = spectrum.errors(Cs[k], better, validation.draws[live])
    best = errors.argmin(axis=0)
    return Cs[best], candidates[preferred[best, everyone]]


# The first C of a classifier, for kernels of unit variance and draws of unit weight.
_FIRST_C = 1 / 27
# The first C sqrt(n) of a regression, for targets of unit spread. Coefficients of size C and
# random sign give f about that norm, so this one can hardly fit noise.
_FIRST_STRENGTH = 1 / 3
_N_STEPS = 10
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
    validation = Validation.for_search(params, task, sample)
    unit, scaled = validation.unit_weight, validation.sample.scaled
    if sample.scaling is None:
        unit *= scaled.moments.variances[scaled.usable].max(initial=0) or 1.0
    C = Ladder(_FIRST_C / unit, range(_N_STEPS)).walk(validation).best_C
    fitted = fit(params, task.at(C), sample, validation.start_for(sample, C))
    weights = validation.sample.weights
    margins, plain = validation.tried_margins, plain_weights(validation.sample)
    optimism = optimism_of_choice(margins, weights, validation.draws, params.seed, plain)
    return SearchResult(fitted, {"C_": fitted.C}, optimism=optimism)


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
    fitted = _at_best_C(params, task, sample) if task.C is None else fit(params, task, sample)
    assert isinstance(fitted.task, Regression)
    attributes = {"C_": fitted.task.reported_C, "epsilon_": float(task.epsilon)}
    return SearchResult(fitted, attributes, warnings=warnings)


def _at_best_C(params: Params, task: Regression, sample: Sample) -> Fit:
    validation = Validation.for_search(params, task, sample)
    part = validation.sample
    least, greatest = task.loss_type.C_units(task.columns(part.y[part.weights > 0]))
    unit = _FIRST_STRENGTH * least / (validation.unit_weight * validation.n_draws**0.5)
    n_more = math.ceil(math.log(greatest, Ladder.ratio) - math.log(least, Ladder.ratio))
    ladder = Ladder(unit, range(_N_STEPS + n_more))
    if task.targets is not None:
        return fit_at_best_Cs(params, sample, validation, ladder)
    C = ladder.walk(validation).best_C[0]
    return fit(params, task.at(C), sample, validation.start_for(sample, C))
