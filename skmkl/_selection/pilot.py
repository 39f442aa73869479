"""The search of a large table. Quick pilot fits choose the relevances and C for the full Gram."""

from dataclasses import dataclass, replace

import numpy as np

from .._fit import entries
from .._fit.kernel_rows import some_rows
from .._fit.params import Params
from .._fit.rows import Rows
from .._fit.sample import Sample, build_sample, fit_kernels, on_fitted_kernels
from .._fit.tasks import Supervised
from .._model.views import Views
from .._utils.arrays import Array
from .._utils.limits import LIMITS
from .._validation.draws import count_draws
from .._validation.held_out import Validation, rough
from .ladder import Ladder, Loss, Walk

# Fine structure shows only among many rows, so a pilot saves on the cells' size before the rows.
_PILOT_SIZE = 64


@dataclass(frozen=True, eq=False)
class _Finding:
    """What a pilot found: kernels fitted to the whole table, their weights, and C."""

    views: Views
    weights: Array
    walk: Walk

    @classmethod
    def of(cls, views: Views, pilot: Validation, walk: Walk) -> "_Finding":
        fitted = pilot.nearest(float(np.median(walk.best_C))).fits[0]
        return cls(views, fitted.weights[:1, fitted.usable], walk)


def search_with_cells(
    params: Params, task: Supervised, rows: Rows, first: Ladder, loss: Loss
) -> tuple[Validation, Walk]:
    """One fold of all the rows, fitted at the best C, and the walk that found that C.

    Relevances from neighbours find fine structure, and overfit where there is none. So they are
    kept only if they lower the held-out loss.
    """
    weights = task.weigh(rows.y, rows.weights)
    views = fit_kernels(params, task, rows)
    some = some_rows(rows, weights, task.strata(rows.y), params.seed, LIMITS.pilot_rows)
    pilot = _pilot(params, task, some, views, None)
    walk = replace(first, unit=first.unit / pilot.unit_weight).walk(pilot, loss)
    found, C = _Finding.of(views, pilot, walk), float(np.median(walk.best_C))
    to_beat = (1 - first.least_gain) * np.sum(loss(pilot.nearest(C)))
    if any(entry.is_table for entry in entries.parse(params.kernels)):
        del pilot  # one Gram at a time fills the cache
        near = replace(params, kernels=entries.with_table_params(params.kernels, neighbours=True))
        views = fit_kernels(near, task, rows)
        pilot = _pilot(near, task, some, views, found)
        if np.sum(loss(pilot.at(C))) < to_beat:
            found = _Finding.of(views, pilot, replace(walk.ladder, unit=C).walk(pilot, loss))
    del pilot
    sample = on_fitted_kernels(params, task, rows, found.views)
    validation = _on_one_fold(params, task, sample, found)
    # A second walk on all the rows would double the time, and finds no better C.
    validation.at(float(np.median(found.walk.interpolated_C)))
    return validation, found.walk


def _pilot(
    params: Params, task: Supervised, some: Rows, views: Views, known: _Finding | None
) -> Validation:
    params = replace(params, max_cell_size=_PILOT_SIZE)
    if views.kernel._is_cross_fitted():  # such kernels serve only the rows that they were fitted on
        return _on_one_fold(params, task, build_sample(params, task, some), known)
    return _on_one_fold(params, task, on_fitted_kernels(params, task, some, views), known)


def _on_one_fold(
    params: Params, task: Supervised, sample: Sample, known: _Finding | None
) -> Validation:
    draws = count_draws(task, sample, trusts_few_copies=True)
    start = None if known is None else known.weights
    return Validation(rough(params), task, sample, draws, start=start, is_one_fold=True)
