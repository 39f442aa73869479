"""The search of the AutoKernel estimators: C, and the scale of the scores.

The search of a large table. Quick pilot fits choose the relevances and C for the full Gram.

Tell a regression's real gain over a constant from a gain that came by luck.

Under heavy-tailed noise, two extreme targets that happen to be neighbours predict each other, and
that one coincidence can decide the held-out loss. On a small table any noise can do the same.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._fit import entries
from .._fit.fit import Fit, Rescaling, Residuals, SearchResult, fit
from .._fit.sample import (
    Rows,
    Sample,
    build_sample,
    fit_kernels,
    on_fitted_kernels,
    reweighted,
    some_rows,
)
from .._fit.tasks import Classification, Params, Regression, Supervised, Survival
from .._model.views import Views
from .._utils.arrays import Array, evenly_spaced
from .._utils.limits import LIMITS
from .._validation.draws import count_draws, near_copy_warnings
from .._validation.held_out import HeldOut, Validation, make_folds, rough
from .calibration import calibrate, calibrated_loss, trusted_share
from .choose_c import (
    CLASSES_GRID,
    NUMBERS_GRID,
    TIMES_GRID,
    choose_C,
)
from .choose_c import CChoice as Walk
from .choose_c import CGrid as Ladder
from .choose_c import Criterion as Loss

# Of 360 generated tables of 30 to 250 rows, with normal and heavy-tailed noise, the C of least
# held-out loss left 23 more than 5% above a constant's squared error. With this test none is.
# It costs 4% of the squared error where a signal is faint for the number of rows.
_N_LUCKY = 2
_LEAST_ROWS_GAINED = 8
# A fit this near a constant, as a share of the constant's loss, can lose no more than about that.
# Allowing such fits keeps faint signals in heavy-tailed targets, such as medical costs.
_HARMLESS_SHARE = 0.05


def is_trusted(held_out: HeldOut, constant: HeldOut) -> Array:
    """Tell for each target whether the fit is clearly better than a constant, or close to one.

    To be clearly better, the rows that gain most do not count, and the others must gain the loss
    of several rows. Both arguments hold out the same rows.
    """
    task = held_out.fits[0].task
    assert isinstance(task, Regression)
    loss, targets = task.loss_type, task.columns(held_out.y)
    shares = held_out.weights / held_out.weights.sum()
    # A merged row may stand for many draws, of which only one is taken for lucky.
    one_draw = (held_out.sample.weights / held_out.draws)[held_out.rows] / held_out.weights.sum()
    one_draw = np.minimum(one_draw, shares)

    def mean_without_largest(values: Array) -> Array:
        largest = np.sort(np.maximum(values, 0) * one_draw[:, None], axis=0)[-_N_LUCKY:]
        return shares @ values - largest.sum(axis=0)

    constant_losses = loss.criterion(targets, constant.scores)
    gain = mean_without_largest(constant_losses - loss.criterion(targets, held_out.scores))
    is_better = gain > _LEAST_ROWS_GAINED * (shares @ one_draw) * held_out.loss()
    departure = shares @ loss.criterion(loss.inverse_link(constant.scores), held_out.scores)
    return is_better | (departure <= _HARMLESS_SHARE * mean_without_largest(constant_losses))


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
        fitted = pilot.nearest(float(np.median(walk.C))).fits[0]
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
    walk = choose_C(pilot, first, loss)
    found, C = _Finding.of(views, pilot, walk), float(np.median(walk.C))
    to_beat = (1 - first.least_gain) * np.sum(loss(pilot.nearest(C)))
    if any(entry.is_table for entry in entries.parse(params.kernels)):
        del pilot  # one Gram at a time fills the cache
        near = replace(params, kernels=entries.with_table_params(params.kernels, neighbours=True))
        views = fit_kernels(near, task, rows)
        pilot = _pilot(near, task, some, views, found)
        if np.sum(loss(pilot.at(C))) < to_beat:
            found = _Finding.of(
                views, pilot, choose_C(pilot, replace(first, first=C * pilot.unit_weight), loss)
            )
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
    sample, validation, walk = _search(params, task, rows, CLASSES_GRID, calibrated_loss)
    C = float(walk.interpolated_C) if validation.is_one_fold else float(walk.C)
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
    ladder = _for_groups(NUMBERS_GRID, rows)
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
    return replace(ladder, first=float(ladder.values(-n_steps)), steps=steps)


def search_survival(params: Params, task: Survival, rows: Rows) -> SearchResult:
    """The fit at the C of the best held-out partial likelihood."""
    params = replace(params, kernels=entries.with_table_params(params.kernels, tempered=True))
    sample, validation, walk = _search(params, task, rows, TIMES_GRID, _perplexity)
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
        draws[order]
        .cumsum()
        .searchsorted(evenly_spaced(int(draws.sum()), LIMITS.residual_rows), "right")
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
        searches.append(_Search(sample, validation, choose_C(validation, first, loss)))
    return min(searches, key=lambda search: search.walk.loss.sum())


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
