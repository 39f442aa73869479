"""A regression's C, by the span estimate of its leave-one-out error."""

import numpy as np

from .._fit.fit import fit
from .._fit.leave_one_out import leave_one_out_rmse
from .._fit.params import Params
from .._fit.result import Fit
from .._fit.rows import Rows
from .._fit.sample import Sample, build_sample, subsample
from .._fit.tasks import Regression
from .._utils.arrays import spread
from .paths import climb, path, rough

# C sqrt(n), for targets of unit spread. Coefficients of size C and random sign give f about that
# norm, so the first value can hardly fit noise. The first few fits may all be near the constant.
_STRENGTHS = 3.0 ** np.arange(-1, 9)
_N_ALWAYS_TRIED = 4
# An approximated fit gains little from a warm start, so its C is chosen on this many rows.
_SEARCH_ROWS = 2048


def choose_C(params: Params, task: Regression, rows: Rows) -> Fit:
    """The fit at the best C."""
    sample = build_sample(params, task, rows)
    live = np.flatnonzero(sample.weights)
    if params.approximation_rank is None or len(live) <= _SEARCH_ROWS:
        best = _best_on_path(params, task, sample)
        return fit(params, best.task, sample, start=best)
    some = np.flatnonzero(np.isin(sample.inverse, live[spread(len(live), _SEARCH_ROWS)]))
    best = _best_on_path(params, task, subsample(params, task, sample, some))
    return fit(params, best.task, sample)


def _best_on_path(params: Params, task: Regression, sample: Sample) -> Fit:
    """A rough fit at the best of some C that follow the units of the targets and weights."""
    (problem,) = task.at(1.0).problems(sample.y, sample.weights)
    unit = (1.0 if problem.smooth else problem.unit) / sample.unit_weight
    fits = path(rough(params), task, sample, _STRENGTHS * unit / np.sqrt(len(problem.rows)))
    return climb(fits, leave_one_out_rmse, at_least=_N_ALWAYS_TRIED)[0]
