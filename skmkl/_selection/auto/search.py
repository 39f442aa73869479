"""C by a proper loss on held-out scores, and the final fit at it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..._fit.fit import fit
from ..._fit.params import Params
from ..._fit.result import Fit
from ..._fit.rows import Rows
from ..._fit.sample import Sample, build_sample
from ..._fit.tasks import Classification, Regression, Supervised
from ...kernels._table.targets import without_wild_values
from ..held_out import HeldOut
from ..paths import rough
from .calibration import Rescaling, calibrate
from .held_out import held_out_path

# C, for rows of unit weight and kernels of unit variance.
_LOGISTIC_CS = 4.0 ** np.arange(-3, 5) / 2
_SQUARED_CS = 4.0 ** np.arange(-4, 6) / 2


def _best(
    params: Params, task: Supervised, sample: Sample, Cs: list[float], loss: Callable
) -> HeldOut:
    best, least = None, np.inf
    for held_out in held_out_path(rough(params), task, sample, Cs):
        value = loss(held_out)
        if best is not None and value >= least:
            break
        best, least = held_out, value
    assert best is not None
    return best


def fit_classifier(params: Params, task: Classification, rows: Rows) -> Fit:
    """The fit at the C of least log loss, with calibrated scores."""
    sample = build_sample(params, task, rows)
    some = sample.exact_part()
    multiclass = task.multiclass(some.y, some.weights)
    Cs = (_LOGISTIC_CS / sample.unit_weight).tolist()
    best = _best(params, task, some, Cs, lambda held_out: calibrate(held_out, multiclass)[0])
    fitted = fit(params, task.at(best.C), sample, best.start if some is sample else None)
    return calibrate(best, multiclass)[1].apply(fitted)


def _squared_error(held_out: HeldOut) -> float:
    return float(held_out.weights @ (held_out.scores[:, 0] - held_out.y) ** 2)


def fit_regressor(params: Params, task: Regression, rows: Rows) -> Fit:
    """The fit at the C of least squared error. It is solved for targets from -1 to 1."""
    live = rows.weights > 0
    y = np.zeros(len(rows.y))
    y[live] = without_wild_values(rows.y[live], rows.weights[live])
    low, high = y[live].min(), y[live].max()
    centre, unit = low / 2 + high / 2, (high / 2 - low / 2) or 1.0
    y[live] = (y[live] - centre) / unit
    sample = build_sample(params, task, replace(rows, y=y))
    some = sample.exact_part()
    best = _best(params, task, some, (_SQUARED_CS / sample.unit_weight).tolist(), _squared_error)
    fitted = fit(params, task.at(best.C), sample, best.start if some is sample else None)
    return Rescaling(np.array([unit]), np.array([centre])).apply(fitted)
