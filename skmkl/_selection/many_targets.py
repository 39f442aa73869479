"""Several targets under the squared error: a C for each, and a start for their fit."""

from functools import partial
from typing import Any

import numpy as np

from .._fit.fit import fit
from .._fit.params import Params
from .._fit.result import Fit
from .._fit.sample import Sample
from .._fit.tasks import Regression
from .._solvers.weight_sets import weight_set
from .._utils.arrays import Array, spread
from .best_c import N_ALWAYS_TRIED, best_C
from .held_out import HeldOut, held_out_scores
from .paths import rough
from .spectrum import RidgeSpectrum

# Up to so many targets walk the path of C themselves. Of more, so many stand for the others.
FEW_TARGETS = 12
_MAX_CORNERS = 12
_MULTIPLES = 3.0 ** np.arange(-2, 2)


def squared_errors(task: Regression, held_out: HeldOut) -> Array:
    """Each target's weighted sum."""
    return held_out.weights @ (held_out.scores - task.columns(held_out.y)) ** 2


def total_squared_error(task: Regression, held_out: HeldOut) -> float:
    return float(squared_errors(task, held_out).sum())


def fit_at_best_Cs(
    params: Params, task: Regression, sample: Sample, part: Sample, Cs: Array
) -> Fit:
    """The fit of the sample, with each target at a C that is chosen on `part`, near one of `Cs`."""
    if not len(part.scaled.usable):  # f is its intercept at any C
        return fit(params, task.at(Cs[0]), sample)
    if task.n_targets <= FEW_TARGETS:
        return fit(params, task.at_each(_along_the_path(params, task, part, Cs)), sample)
    search = _jointly if task.share_weights else _separately
    chosen, weights = search(params, task, part, Cs)
    if not np.array_equal(part.scaled.usable, sample.scaled.usable):
        weights = None
    return fit(params, task.at_each(chosen), sample, weights)


def _along_the_path(params: Params, task: Regression, part: Sample, Cs: Array) -> Array:
    if not task.share_weights:
        alone = (task.of_targets(np.array([k])) for k in range(task.n_targets))
        return np.array([_best_common(params, one, part, Cs).C for one in alone])
    errors = []
    for held_out in held_out_scores(rough(params), task, part, Cs.tolist()):
        errors.append(squared_errors(task, held_out))
        if len(errors) >= max(N_ALWAYS_TRIED, np.argmin(errors, axis=0).max() + 3):
            break
    return Cs[np.argmin(errors, axis=0)]


def _best_common(params: Params, task: Regression, part: Sample, Cs: Array) -> HeldOut:
    return best_C(params, task, part, Cs, partial(total_squared_error, task))


def _jointly(params: Params, task: Regression, part: Sample, Cs: Array) -> tuple[Array, Any]:
    """Each target's C, and weights to start from.

    The ratios between the C come from the kernel of a small C, where no narrow kernel yet acts as
    a ridge in its place. A few targets then choose a common multiple, as their weights follow it.
    """
    some = task.of_targets(spread(task.n_targets, FEW_TARGETS))
    smooth = fit(rough(params), some.at(Cs[1]), part).solutions[0].weights
    chosen = _from_spectra(task, part, Cs, smooth[None])[0]
    order = np.argsort(chosen, kind="stable")
    some = task.at_each(chosen).of_targets(order[spread(task.n_targets, FEW_TARGETS)])
    best = _best_common(params, some, part, _MULTIPLES)
    return best.C * chosen, best.start and best.start.solutions[0].weights[None]


def _separately(params: Params, task: Regression, part: Sample, Cs: Array) -> tuple[Array, Any]:
    """Each target's C and starting weights, among equal weights and each kernel alone."""
    count, weighting = len(part.scaled.usable), params.weighting
    candidates = weight_set(weighting.p, weighting.l1_ratio, count).start(count)[None]
    if weighting.by_margin(count) and weighting.effective_p < 2 and count <= _MAX_CORNERS:
        candidates = np.vstack([candidates, np.eye(count)])
    return _from_spectra(task, part, Cs, candidates)


def _from_spectra(
    task: Regression, part: Sample, Cs: Array, candidates: Array
) -> tuple[Array, Array]:
    """Each target's best C, and the candidate weights that its objective prefers there."""
    live, everyone = np.flatnonzero(part.weights), np.arange(task.n_targets)
    targets, shape = task.columns(part.y[live]), (len(Cs), task.n_targets)
    least, errors, preferred = np.full(shape, np.inf), np.zeros(shape), np.zeros(shape, np.intp)
    for index, weights in enumerate(candidates):
        kernel = part.scaled.gram.combine(weights, live)
        spectrum = RidgeSpectrum(kernel, part.weights[live], targets, task.fit_intercept)
        for k, objectives in enumerate(spectrum.objectives(Cs)):
            better = np.flatnonzero(objectives < least[k])
            least[k, better], preferred[k, better] = objectives[better], index
            errors[k, better] = spectrum.errors(Cs[k], better)
    best = errors.argmin(axis=0)
    return Cs[best], candidates[preferred[best, everyone]]
