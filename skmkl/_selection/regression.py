"""A regression's epsilon, and its C by the span estimate of its leave-one-out error."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import huber

from .._fit.fit import fit
from .._fit.leave_one_out import leave_one_out_rmse, leave_one_out_scores
from .._fit.params import Params
from .._fit.result import Fit, SearchResult
from .._fit.rows import Rows
from .._fit.sample import Sample, build_sample
from .._fit.tasks import Regression
from .paths import C_of, climb, fit_at_best_C, path
from .targets import Bulk, bulk_of

# C sqrt(n), for targets of unit spread. Coefficients of size C and random sign give f about that
# norm, so the first value can hardly fit noise. The first few fits may all be near the constant.
_FIRST_STRENGTH, _STEP, _N_STRENGTHS = 1 / 3, 3.0, 10
_N_ALWAYS_TRIED = 4
_EPSILON_SHARE = 0.1  # of the targets' spread
_DOMINANT = 30.0  # in reaches of the bulk
_FARTHEST = 1e4  # in reaches of the bulk: no fit on the path comes near, and rounding is harmless


def fit_regressor(params: Params, task: Regression, rows: Rows) -> SearchResult:
    """The fit, with whichever of C and epsilon is "auto" chosen."""
    sample = build_sample(params, task, rows)
    live = sample.weights > 0
    bulk = bulk_of(sample.y[live], sample.weights[live])
    warnings = _warnings(task, bulk)
    if task.epsilon == "auto":
        task = replace(task, epsilon=_EPSILON_SHARE * bulk.spread)
    if task.C is None:
        fitted = fit_at_best_C(params, task, sample, _best_on_path)
    else:
        fitted = fit(params, task, sample)
    attributes = {"C_": C_of(fitted), "epsilon_": float(task.epsilon)}
    return SearchResult(fitted, attributes, warnings=warnings)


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


def _best_on_path(params: Params, task: Regression, sample: Sample) -> Fit:
    """A rough fit at the best of some C that follow the units of the targets and weights."""
    (problem,) = task.at(1.0).problems(sample.y, sample.weights)
    bulk = bulk_of(problem.target, np.ones(len(problem.rows)))
    count, error = _N_STRENGTHS, leave_one_out_rmse
    unit = 1.0 if problem.smooth else bulk.spread or 1.0
    if bulk.n_wild and not problem.smooth:
        # The path is longer, and goes on if it finds that those targets can be predicted.
        count, error = 2 * count, partial(_huber_loss, bulk)
    first = _FIRST_STRENGTH * unit / (sample.unit_weight * np.sqrt(len(problem.rows)))
    fits = path(params, task, sample, first * _STEP ** np.arange(count))
    return climb(fits, error, at_least=_N_ALWAYS_TRIED)[0]


def _huber_loss(bulk: Bulk, fitted: Fit) -> float:
    """The squared error within the bulk's reach. A wild target adds little more than a constant."""
    (problem,), (scores, _) = fitted.problems, leave_one_out_scores(fitted)
    limit = _FARTHEST * bulk.reach
    targets = np.clip(problem.target, bulk.centre - limit, bulk.centre + limit)
    losses = huber(bulk.reach, targets - scores[0, problem.rows])
    return float(np.average(losses, weights=problem.cost))
