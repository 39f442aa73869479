"""C by a proper loss on held-out scores, and the final fit at it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ..._data.tables import take_rows
from ..._fit.fit import fit
from ..._fit.params import Params
from ..._fit.result import Fit, SearchResult
from ..._fit.rows import Rows
from ..._fit.sample import Sample, build_sample, on_fitted_kernels
from ..._fit.tasks import Classification, Regression, Supervised
from ..._utils.arrays import Array
from ..held_out import HeldOut, OnFolds, WarmFits, stratified_folds
from ..many_targets import squared_errors
from ..paths import C_of, rough
from ..sampling import search_rows, search_sample
from .calibration import calibrate
from .leave_one_out import leaving_one_out, shares_of_one_draw
from .targets import standardised

# C is _FIRST_C * _STEP**k, for rows of unit weight and kernels of unit variance.
_FIRST_C, _STEP = 2.0, 4.0
_LOGISTIC_STEPS, _SQUARED_STEPS = range(-4, 5), range(-5, 6)
# After a step that gains less than this share of the loss, the next would gain nothing.
_LEAST_GAIN = 0.005
# Held-out log losses flatter a large C, by about this share for each step.
_CAUTION = 0.01
# The best C grows as this power of the number of rows.
_GROWTH = 0.4
# Relevances flatter the leave-one-out scores when each column has fewer rows than this to itself.
_ROWS_PER_COLUMN, _FEW_COLUMNS = 20, 10
# With more rows, they flatter the total log loss by about this many nats for each column.
_OPTIMISM = 0.25


def _n_learned_columns(sample: Sample) -> int:
    """How many columns are read by kernels that learned from the labels."""
    width = sample.rows.schema.attributes().get("n_features_in_", 1)
    parts = getattr(sample.views.kernel, "parts_", ())
    selections = [part.columns for part in parts if part.kernel._label_use().is_possible]
    return sum(width if columns is None else np.size(columns) for columns in selections)


def _on_some_rows(params: Params, task: Supervised, sample: Sample, kept: Array) -> Sample:
    """Some distinct rows under the sample's own kernels, which are exact on them."""
    given = sample.training.first[kept]
    weights = np.bincount(sample.inverse, sample.rows.weights)[kept]
    rows = Rows(take_rows(sample.rows.X, given), sample.y[kept], weights, sample.rows.schema)
    return on_fitted_kernels(params, task, rows, sample.views)


class _Search:
    """The rows that C is chosen on, and the way in which they are held out."""

    def __init__(self, params: Params, task: Supervised, rows: Rows) -> None:
        self.params, self.task = params, task
        self.sample = sample = build_sample(params, task, rows)
        n_rows, self.n_columns = np.count_nonzero(sample.weights), _n_learned_columns(sample)
        params = rough(params)
        kept = search_rows(task, sample.y, sample.weights)
        self.sees_all = kept is None
        if kept is None:
            part = search_sample(params, task, sample)
        else:
            params = replace(params, approximation_rank=None)
            part = _on_some_rows(params, task, sample, kept)
        self.growth = (n_rows / np.count_nonzero(part.weights)) ** _GROWTH
        is_wide = self.n_columns > max(n_rows / _ROWS_PER_COLUMN, _FEW_COLUMNS)
        self.folds = stratified_folds(task, part) if is_wide or params.weighting.p < 2 else []
        self.fits = WarmFits(params, task, part)
        self._held_out: Callable[[float], HeldOut]
        if self.folds:
            self._held_out = OnFolds(params, task, part, self.folds)
        else:
            shares = shares_of_one_draw(task, part)
            self._held_out = lambda C: leaving_one_out(self.fits.at(C), shares)
        self.held_out = cache(lambda step: self._held_out(self._C(step)))

    def _C(self, step: Any) -> Any:
        return _FIRST_C * _STEP**step / self.sample.unit_weight

    def walk(self, steps: range, loss: Callable[[HeldOut], Any]) -> tuple[Array, Array]:
        """Consecutive steps, and the loss or losses at each. Each way is tried while one falls."""
        losses = {step: loss(self.held_out(step)) for step in (0, 1)}
        low, high = 0, 1
        while high + 1 in steps and np.any(losses[high] < losses[high - 1] * (1 - _LEAST_GAIN)):
            high += 1
            losses[high] = loss(self.held_out(high))
        while low - 1 in steps and np.any(losses[low] < losses[low + 1]):
            low -= 1
            losses[low] = loss(self.held_out(low))
        return np.arange(low, high + 1), np.array([losses[step] for step in sorted(losses)])

    def final_fit(self, step: Any) -> Fit:
        """At one step, or at one for each of several targets."""
        C, task = self._C(step) * self.growth, self.task
        start = self.fits.nearest(float(np.median(C))) if self.sees_all else None
        task = task.at_each(C) if isinstance(task, Regression) and np.ndim(C) else task.at(C)
        return fit(self.params, task, self.sample, start)


def fit_classifier(params: Params, task: Classification, rows: Rows) -> SearchResult:
    """The fit at the C of least log loss, with calibrated scores."""
    search = _Search(params, task, rows)
    sample = search.sample
    multiclass = task.multiclass(sample.y, sample.weights)
    optimism = 0.0 if search.folds else _OPTIMISM * search.n_columns
    steps, losses = search.walk(
        _LOGISTIC_STEPS, lambda held_out: calibrate(held_out, multiclass, optimism)[0]
    )
    best = int(steps[np.argmin(losses * (1 + _CAUTION * np.maximum(steps, 0)))])
    fitted, held_out = search.final_fit(best), search.held_out(best)
    if not (search.sees_all or search.folds):
        is_exact = params.approximation_rank is None
        held_out = leaving_one_out(fitted, shares_of_one_draw(task, sample) if is_exact else None)
    calibration = calibrate(held_out, multiclass, optimism)[1]
    return SearchResult(calibration.apply(fitted), {"C_": C_of(fitted)})


def _vertex(losses: Array) -> float:
    """The position of the least point on the parabola through the best loss and its neighbours."""
    best = int(losses.argmin())
    if best in (0, len(losses) - 1):
        return best
    below, above = losses[[best - 1, best + 1]] - losses[best]
    return float(best + (below - above) / (2 * (below + above)))


def fit_regressor(params: Params, task: Regression, rows: Rows) -> SearchResult:
    """The fit at each target's C of least squared error."""
    task, rows, to_units, warnings = standardised(task, rows)
    search = _Search(params, task, rows)
    steps, losses = search.walk(_SQUARED_STEPS, partial(squared_errors, task))
    best = steps[0] + np.array([_vertex(column) for column in losses.T])
    fitted = search.final_fit(best[0] if task.targets is None else best)
    assert isinstance(fitted.task, Regression)
    C = C_of(fitted) if task.targets is None else fitted.task.Cs
    return SearchResult(to_units.apply(fitted), {"C_": C}, warnings=warnings)
