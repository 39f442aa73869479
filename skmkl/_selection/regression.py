"""A regression's epsilon, and its C by the error of held-out scores."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import huber

from .._fit.fit import fit
from .._fit.params import Params
from .._fit.result import SearchResult
from .._fit.rows import Rows
from .._fit.sample import Sample, build_sample
from .._fit.tasks import Regression
from .._utils.arrays import Array
from .best_c import best_C, final_fit
from .held_out import HeldOut
from .many_targets import fit_at_best_Cs, total_squared_error
from .paths import C_of
from .sampling import search_sample
from .targets import Bulk, bulk_of

# C sqrt(n), for targets of unit spread. Coefficients of size C and random sign give f about that
# norm, so the first value can hardly fit noise.
_FIRST_STRENGTH, _STEP, _N_STRENGTHS = 1 / 3, 3.0, 10
_EPSILON_SHARE = 0.1  # of the targets' spread
_DOMINANT = 30.0  # in reaches of the bulk
_FARTHEST = 1e4  # in reaches of the bulk: no fit on the path comes near, and rounding is harmless


def fit_regressor(params: Params, task: Regression, rows: Rows) -> SearchResult:
    """The fit, with whichever of C and epsilon is "auto" chosen."""
    sample = build_sample(params, task, rows)
    if task.targets is not None:
        return _fit_several(params, task, sample)
    live = sample.weights > 0
    bulk = bulk_of(sample.y[live], sample.weights[live])
    warnings = _warnings(task, bulk)
    if task.epsilon == "auto":
        task = replace(task, epsilon=_EPSILON_SHARE * bulk.spread)
    if task.C is None:
        best = _best_for_one_target(params, task, search_sample(params, task, sample))
        fitted = final_fit(params, task, sample, best)
    else:
        fitted = fit(params, task, sample)
    attributes = {"C_": C_of(fitted), "epsilon_": float(task.epsilon)}
    return SearchResult(fitted, attributes, warnings=warnings)


def _fit_several(params: Params, task: Regression, sample: Sample) -> SearchResult:
    if task.epsilon == "auto":  # the squared error has none
        task = replace(task, epsilon=0.0)
    if task.C is None:
        part = search_sample(params, task, sample)
        fitted = fit_at_best_Cs(params, task, sample, part, _Cs(part))
    else:
        fitted = fit(params, task, sample)
    assert isinstance(fitted.task, Regression)
    return SearchResult(fitted, {"C_": fitted.task.Cs, "epsilon_": task.epsilon})


def _warnings(task: Regression, bulk: Bulk) -> tuple[Warning, ...]:
    if task.loss == "squared_error":
        message = (
            f"{bulk.n_wild} of the targets lie far beyond the others, up to {bulk.farthest:.3g} "
            f"from their mean where the spread is {bulk.spread:.3g}, and will dominate the squared "
            'error. Check them, or use loss="epsilon_insensitive".'
        )
        return (UserWarning(message),) if bulk.farthest > _DOMINANT * bulk.reach else ()
    tuned = task.C is not None and task.epsilon != Regression.epsilon
    if tuned or task.epsilon == "auto" or not 0 < bulk.spread < float(task.epsilon):
        return ()
    message = (
        f"epsilon={task.epsilon:g} is above the targets' standard deviation, {bulk.spread:.3g}, so "
        'the fit ignores most of their variation. Use epsilon="auto", which follows their units.'
    )
    return (UserWarning(message),)


def _Cs(sample: Sample, unit: float = 1.0, count: int = _N_STRENGTHS) -> Array:
    """Rising values of C that follow the units of the loss and of the weights."""
    n_rows = np.count_nonzero(sample.weights)
    return _FIRST_STRENGTH * _STEP ** np.arange(count) * unit / (sample.unit_weight * n_rows**0.5)


def _best_for_one_target(params: Params, task: Regression, part: Sample) -> HeldOut:
    loss = partial(total_squared_error, task)
    if task.loss == "squared_error":
        return best_C(params, task, part, _Cs(part), loss)
    targets = part.y[part.weights > 0]
    bulk, count = bulk_of(targets, np.ones(len(targets))), _N_STRENGTHS
    if bulk.n_wild:  # the path is longer, and goes on if it finds that they can be predicted
        count, loss = 2 * count, partial(_huber_loss, bulk)
    return best_C(params, task, part, _Cs(part, bulk.spread or 1.0, count), loss)


def _huber_loss(bulk: Bulk, held_out: HeldOut) -> float:
    """The squared error within the bulk's reach. A wild target adds little more than a constant."""
    limit = _FARTHEST * bulk.reach
    targets = np.clip(held_out.y, bulk.centre - limit, bulk.centre + limit)
    return float(held_out.weights @ huber(bulk.reach, targets - held_out.scores[:, 0]))
