"""The search of the AutoKernel estimators: C, and the scale of the scores."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._fit import entries
from .._fit.fit import fit
from .._fit.params import Params
from .._fit.result import Fit, Rescaling, Residuals, SearchResult
from .._fit.rows import Rows
from .._fit.sample import Sample, build_sample, reweighted
from .._fit.tasks import Classification, Regression, Supervised, Survival
from .._utils.arrays import Array, spread
from .._utils.limits import LIMITS
from .._validation.draws import count_draws
from .._validation.folds import make_folds
from .._validation.held_out import HeldOut, Validation, rough
from .._validation.near_copies import near_copy_warnings
from .calibration import calibrate, calibrated_loss, trusted_share
from .ladder import Ladder, Loss, Walk
from .luck import is_trusted
from .pilot import search_with_cells

# The values of C to try, for draws of unit weight and kernels of unit variance. After a step that
# gains less than `_LEAST_GAIN` of the loss, the next would gain nothing.
_LEAST_GAIN = 0.005
_FOR_CLASSES = Ladder(2.0, range(-4, 5), 4.0, n_first=2, patience=1, least_gain=_LEAST_GAIN)
_FOR_NUMBERS = replace(_FOR_CLASSES, steps=range(-8, 6))
_FOR_TIMES = replace(_FOR_CLASSES, unit=0.125, steps=range(-4, 7))  # times are noisier
# The best C grows as this power of the number of rows.
_GROWTH = 0.4
# A fit is all but constant when C times the rows' total weight is this small, even on a
# trend's kernel, which may be a thousand times as large as the others.
_CONSTANT_COST = 1e-6
# Quantiles from the residuals of so many groups miss their coverage by about 0.02 at most.
_ENOUGH_GROUPS, _GROUP_FOLDS = 200, 5


class _Search(NamedTuple):
    """The sample of all the rows, and the walk along C that is to decide its fit."""

    sample: Sample
    validation: Validation
    walk: Walk


def search_classifier(params: Params, task: Classification, rows: Rows) -> SearchResult:
    """The fit at the C of least log loss, and the calibration of its scores."""
    sample, validation, walk = _search(params, task, rows, _FOR_CLASSES, calibrated_loss)
    C = walk.interpolated_C[0] if validation.is_one_fold else walk.best_C
    fitted = _final_fit(params, sample, validation, C)
    held_out = _held_out_for(fitted, validation, C)
    return SearchResult(
        fitted,
        {"C_": fitted.C},
        rescaling=calibrate(held_out),
        warnings=_group_warnings(sample, validation),
    )


def search_regressor(params: Params, task: Regression, rows: Rows) -> SearchResult:
    """The fit of the standardised targets, each at its best C, and the way back to their units."""
    live = rows.weights > 0
    targets, loss = task.columns(rows.y), task.loss_type
    loss.refuse_targets(targets[live])
    standard = loss.standardised(targets[live], rows.weights[live])
    task, y = replace(task, units=standard.factors), np.zeros_like(rows.y)
    if task.targets is None:
        y[live] = standard.targets[:, 0]
    else:
        distinct, codes = np.unique(standard.targets, axis=0, return_inverse=True)
        task, y[live] = replace(task, targets=distinct), codes.ravel()
    rows = replace(rows, y=y)
    ladder = _for_groups(_FOR_NUMBERS, rows)
    sample, validation, walk = _search(params, task, rows, ladder, HeldOut.loss)
    Cs, is_unexplained = _regression_Cs(validation, walk)
    fitted = _final_fit(params, sample, validation, Cs[0] if task.targets is None else Cs)
    held_out = _held_out_for(fitted, validation, float(np.median(Cs)))
    held_out = _with_enough_groups(held_out, fitted)
    predictions = loss.inverse_link(standard.factors * held_out.scores + standard.shifts)
    # Wild targets that the columns predict are no errors, so only the others are reported.
    warnings = loss.check_targets(targets[live][:, is_unexplained], rows.weights[live], 0.0)
    assert isinstance(fitted.task, Regression)
    return SearchResult(
        fitted,
        {"C_": fitted.task.reported_C},
        residuals=_residuals(held_out, targets, predictions, live),
        rescaling=Rescaling(standard.factors, standard.shifts),
        warnings=warnings + _group_warnings(sample, validation),
    )


def _regression_Cs(validation: Validation, walk: Walk) -> tuple[Array, Array]:
    """Return each target's C, and whether that leaves most of a constant's loss unexplained.

    If the walk's best C may owe its gain to luck, the target gets the best of those that are
    trusted. Among them is a C so small that the fit is a constant.
    """
    Cs = np.array([_CONSTANT_COST / validation.sample.weights.sum(), *validation.known])
    tried = [validation.at(C) for C in Cs]
    losses = np.array([own.loss() for own in tried])
    trusted = np.array([is_trusted(own, tried[0]) for own in tried])
    trusted[0] = True
    losses_if_trusted = np.where(trusted, losses, np.inf)
    best = losses_if_trusted.argmin(axis=0)
    follows_walk = best == 1 + losses[1:].argmin(axis=0)
    is_unexplained = losses_if_trusted.min(axis=0) >= losses[0] / 2
    return np.where(follows_walk, walk.interpolated_C, Cs[best]), is_unexplained


def _for_groups(ladder: Ladder, rows: Rows) -> Ladder:
    """Start lower by the size of a group, whose rows may act as one row of that weight.

    Where C is so large that the fit memorises each group, the loss is flat, and a walk stops.
    """
    if rows.groups is None:
        return ladder
    groups = rows.groups[rows.weights > 0]
    n_steps = round(math.log(len(groups) / len(np.unique(groups)), ladder.ratio))
    steps = range(ladder.steps.start, ladder.steps.stop + n_steps)
    return replace(ladder, unit=ladder.C(-n_steps), steps=steps)


def search_survival(params: Params, task: Survival, rows: Rows) -> SearchResult:
    """The fit at the C of the best held-out partial likelihood."""
    params = replace(params, kernels=entries.with_table_params(params.kernels, tempered=True))
    sample, validation, walk = _search(params, task, rows, _FOR_TIMES, _perplexity)
    C = walk.interpolated_C[0]
    # Where the gain is small so is the C, and the scores are then in proportion to it.
    C *= trusted_share(_survival_gain(validation.nearest(C)))
    fitted = _final_fit(params, sample, validation, C)
    return SearchResult(fitted, {"C_": fitted.C}, warnings=_group_warnings(sample, validation))


def _survival_gain(held_out: HeldOut) -> float:
    """Return the nats of partial likelihood that the held-out scores gain on equal risks."""
    task = held_out.fits[0].task
    assert isinstance(task, Survival)
    sets, scores = task.risk_sets(held_out.y, held_out.weights), held_out.scores[:, 0]
    if not sets.events.any():
        return 0.0
    gain = sets.losses(np.zeros(len(scores))).sum() - sets.losses(scores).sum()
    return gain * held_out.n_units / held_out.weights.sum()


def _perplexity(held_out: HeldOut) -> Array:
    """Among how many equally likely rows each event seems to fall, by the partial likelihood.

    The logarithm has an arbitrary constant, so a share of it would mean nothing to the walk.
    """
    task = held_out.fits[0].task
    assert isinstance(task, Survival)
    sets = task.risk_sets(held_out.y, held_out.weights)
    if not sets.events.any():
        return np.ones(1)
    return np.exp([min(sets.losses(held_out.scores[:, 0]).sum() / sets.deaths.sum(), 700)])


def _held_out_for(fitted: Fit, validation: Validation, C: float) -> HeldOut:
    """The search's scores at the nearest C, unless it left out single rows of a mere sample."""
    if validation.folds or validation.sample.rows is fitted.sample.rows:
        return validation.nearest(C)
    return HeldOut.by_span(fitted, count_draws(fitted.task, fitted.sample, trusts_few_copies=True))


def _with_enough_groups(held_out: HeldOut, fitted: Fit) -> HeldOut:
    """Hold out every group in turn, if the search of a large table held out only a few of them."""
    sample, task = fitted.sample, fitted.task
    if sample.rows.groups is None or len(held_out.rows) >= np.count_nonzero(sample.weights):
        return held_out
    if held_out.n_units >= _ENOUGH_GROUPS:
        return held_out
    params, draws = rough(fitted.params), count_draws(task, sample, trusts_few_copies=True)
    folds = make_folds(task, sample, draws, sample.rows.groups, _GROUP_FOLDS, params.seed)
    samples = (reweighted(params, task, sample, sample.rows.without(fold)) for fold in folds)
    fits = [fit(params, task, own, fitted.weights[:1, fitted.usable]) for own in samples]
    return HeldOut.by_folds(sample, draws, folds, fits) if folds else held_out


def _residuals(held_out: HeldOut, targets: Array, predictions: Array, live: Array) -> Residuals:
    """Return a sample of the held-out draws. A merged row comes once for each of its draws."""
    sample, rows = held_out.sample, held_out.rows
    draws = held_out.draws[rows] * held_out.weights / sample.weights[rows]
    draws = np.maximum(draws.round(), 1)
    # The merged rows are in the order of their targets, so an even spread is a stratified sample.
    order = np.argsort(rows, kind="stable")
    chosen = order[
        draws[order].cumsum().searchsorted(spread(int(draws.sum()), LIMITS.residual_rows), "right")
    ]
    groups = np.arange(len(chosen))
    if held_out.groups is not None:
        groups = np.unique(held_out.groups[chosen], return_inverse=True)[1]
    given = sample.rows.origins(sample.training.first[rows[chosen]])
    weights = (held_out.weights / draws)[chosen]
    ends = np.array([targets[live].min(axis=0), targets[live].max(axis=0)])
    return Residuals(given, weights, groups, predictions[chosen], targets[given], ends)


def _search(params: Params, task: Supervised, rows: Rows, first: Ladder, loss: Loss) -> _Search:
    """Walk along C. Among many views, held-out loss also says whether only a few of them count.

    Relevances that are learned in every view can let the views that fit by chance hide those few.
    """
    params = replace(params, equal_relevances=False)
    if params.gram_kind.only_multiplies:
        validation, walk = search_with_cells(params, task, rows, first, loss)
        return _Search(validation.sample, validation, walk)
    candidates = [params]
    if params.has_many_tables:
        candidates.append(replace(params, equal_relevances=True).with_p(1.0))
    searches: list[_Search] = []
    for candidate in candidates:
        sample = build_sample(candidate, task, rows)
        validation = Validation.for_search(
            candidate, task, sample, on_exact_kernels=True, trusts_few_copies=True
        )
        if searches:  # Losses compare only if the rows were held out in the same way.
            validation = replace(validation, needs_folds=searches[0].validation.needs_folds)
        ladder = replace(first, unit=first.unit / validation.unit_weight)
        searches.append(_Search(sample, validation, ladder.walk(validation, loss)))
    return min(searches, key=lambda search: search.walk.losses.min(axis=0).sum())


def _final_fit(params: Params, sample: Sample, validation: Validation, C: Any) -> Fit:
    """The fit of all the rows, at one C or at one for each of several targets."""
    n_rows, n_searched = (np.count_nonzero(own.weights) for own in (sample, validation.sample))
    C, task = C * (n_rows / n_searched) ** _GROWTH, validation.task
    task = task.at_each(C) if isinstance(task, Regression) and np.ndim(C) else task.at(C)
    chosen = validation.params
    params = replace(params, weighting=chosen.weighting, equal_relevances=chosen.equal_relevances)
    return fit(params, task, sample, validation.start_for(sample, float(np.median(C))))


def _group_warnings(sample: Sample, validation: Validation) -> tuple[Warning, ...]:
    n_classes = len(validation.task.classes) if isinstance(validation.task, Classification) else 1
    if sample.rows.groups is not None and not validation.folds:
        message = (
            "There are too few groups to hold any out, so single rows were held out, and the model "
            "may be too confident on new groups. Each class needs two groups or more."
        )
        return (UserWarning(message),)
    return () if sample.rows.has_groups else near_copy_warnings(sample, n_classes)
