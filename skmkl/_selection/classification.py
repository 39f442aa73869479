"""A classifier's C, by its error or its log loss on held-out scores."""

from functools import partial

import numpy as np

from .._fit.fit import fit
from .._fit.leave_one_out import ErrorEstimate
from .._fit.params import Params
from .._fit.result import Fit
from .._fit.rows import Rows
from .._fit.sample import build_sample
from .._fit.tasks import Classification
from .._model import Multiclass
from .best_c import best_C, final_fit
from .held_out import HeldOut
from .sampling import search_sample

# For kernels of unit variance and rows of unit weight.
_CS = 3.0 ** np.arange(-3, 7)


def fit_classifier(params: Params, task: Classification, rows: Rows) -> Fit:
    """The fit at the task's C or, if it has none, at the best."""
    if task.C is not None or task.max_norm is not None:
        return fit(params, task, rows)
    sample = build_sample(params, task, rows)
    part = search_sample(params, task, sample)
    multiclass, unit = task.multiclass(part.y, part.weights), part.unit_weight
    if part.scaling is None:
        unit *= part.scaled.moments.variances[part.scaled.usable].max(initial=0) or 1.0
    loss = partial(_log_loss if task.loss == "logistic" else _smoothed_error, multiclass)
    return final_fit(params, task, sample, best_C(params, task, part, _CS / unit, loss))


def _smoothed_error(multiclass: Multiclass, held_out: HeldOut) -> float:
    margins, weights = multiclass.margins(held_out.scores, held_out.y), held_out.weights
    return ErrorEstimate(margins <= 0, margins, weights / weights.sum(), exact=True).smoothed


def _log_loss(multiclass: Multiclass, held_out: HeldOut) -> float:
    own = multiclass.probabilities(held_out.scores)[np.arange(len(held_out.y)), held_out.y]
    return float(-held_out.weights @ np.log(np.maximum(own, 1e-300)))
