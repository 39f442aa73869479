"""A classifier's C, by an estimate of its leave-one-out error."""

import numpy as np

from .._fit.fit import fit
from .._fit.leave_one_out import leave_one_out_error, leave_one_out_scores
from .._fit.params import Params
from .._fit.result import Fit
from .._fit.rows import Rows
from .._fit.sample import Sample, build_sample
from .._fit.tasks import Classification
from .paths import C_of, climb, fit_at_best_C, path

# For kernels of unit variance and rows of unit weight. The first few may all be near the constant.
_CS = 3.0 ** np.arange(-4, 7)
_N_ALWAYS_TRIED = 5


def fit_classifier(params: Params, task: Classification, rows: Rows) -> Fit:
    """The fit at the task's C or, if it has none, at the best."""
    if task.C is None and task.max_norm is None:
        return fit_at_best_C(params, task, build_sample(params, task, rows), _best_on_path)
    return fit(params, task, rows)


def _best_on_path(params: Params, task: Classification, sample: Sample) -> Fit:
    unit = sample.unit_weight
    if sample.scaling is None:
        unit *= sample.scaled.moments.variances[sample.scaled.usable].max(initial=0) or 1.0
    error = _log_loss if task.loss == "logistic" else _smoothed_error
    return climb(path(params, task, sample, _CS / unit), error, _N_ALWAYS_TRIED)[0]


def _smoothed_error(fitted: Fit) -> float:
    return leave_one_out_error(fitted).smoothed


def _log_loss(fitted: Fit) -> float:
    pairs = zip(fitted.problems, leave_one_out_scores(fitted)[0], strict=True)
    return sum(problem.loss(scores[problem.rows]) for problem, scores in pairs) / C_of(fitted)
