"""What "auto" chooses in `MultiKernelSVC` and `MultiKernelSVR`: C, epsilon and multi_class."""

import math
from dataclasses import replace

import numpy as np

from .._data.wild import bulk_of
from .._fit.fit import fit
from .._fit.params import Params
from .._fit.result import Fit, SearchResult
from .._fit.rows import Rows
from .._fit.sample import Sample, build_sample
from .._fit.tasks import Classification, Regression
from .._utils.arrays import spread as evenly_spaced
from .._validation.error import optimism_of_choice, plain_weights
from .._validation.held_out import Validation
from .ladder import Ladder
from .many_targets import fit_at_best_Cs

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
