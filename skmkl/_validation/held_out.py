"""The scores of rows that a fit has not seen: by leave-one-out where that is sound, or by folds.

The scores that a fit's training rows would get if each were left out, from their spans.

The rows that a search looks at, so that only its last fit pays for all of them.

Folds that keep together the rows of a group, and the copies that are one draw.

A fold is an array: the share of each given row's weight that it holds out.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._data.hashing import scramble
from .._fit.fit import Fit, fit
from .._fit.sample import Sample, on_fitted_kernels, reweighted, subsample
from .._fit.tasks import Classification, Params, Regression, Supervised, Task
from .._solvers.newton import Machines
from .._solvers.problem import Problem, Solution
from .._solvers.solve import Weighting
from .._solvers.span import weight_response
from .._solvers.weight_sets import total_norms
from .._utils.arrays import Array, evenly_spaced
from .._utils.limits import LIMITS
from .draws import count_draws


def deal(counts: Array, order: Array, n_folds: int) -> Array:
    """Deal the items to the folds in turn. How many of its draws each gets: (n_folds, n_items).

    An item's further draws go at random. In turn, they would always be there to predict the first.
    """
    dealt = np.zeros((n_folds, len(counts)))
    dealt[np.arange(len(order)) % n_folds, order] = 1
    further = counts[order].astype(np.int64) - 1
    dealt[:, order] += np.random.default_rng(0).multinomial(further, [1 / n_folds] * n_folds).T
    return dealt


def shuffled(y: Array, seed: int) -> Array:
    """An order by target, and at random within equal ones."""
    return np.lexsort((np.random.default_rng(seed).random(len(y)), y))


def make_folds(
    task: Task,
    sample: Sample,
    draws: Array,
    groups: Array | None,
    n_folds: int,
    seed: int | None = None,
) -> list[Array]:
    """Stratified folds. A class that a fold would take whole stays in, so no problem is lost.

    Without a `seed`, rows of equal target are dealt in the order of their kernel density. The
    folds then cover the same regions, and do not depend on the order of the rows or columns.
    """
    given, y = np.flatnonzero(sample.row_weights), sample.rows.y
    labels = sample.inverse if groups is None else groups
    labels, units, sizes = np.unique(labels[given], return_inverse=True, return_counts=True)
    counts = draws[labels] if groups is None else np.ones(len(labels))
    targets = sample.y[labels] if groups is None else np.bincount(units, y[given]) / sizes
    if seed is None:
        density = sample.scaled.gram.products(sample.weights).sum(axis=0)
        weights = sample.row_weights[given]
        density = np.bincount(units, weights * density[sample.inverse[given]])
        order = np.lexsort((density / np.bincount(units, weights), targets))
    else:
        order = shuffled(targets, seed)
    folds = np.zeros((n_folds, len(y)))
    folds[:, given] = (deal(counts, order, n_folds) / counts)[:, units]
    strata = task.strata(y)
    for fold in folds:
        is_lost = np.bincount(strata, sample.row_weights * (1 - fold)) == 0
        fold[is_lost[strata]] = 0
    return [fold for fold in folds if fold.any()]


# A search on slightly fewer rows would save less than the last fit loses in its warm start.
_LEAST_SAVING = 1.5
_LEAST_OF_A_CLASS = 10
# Groups are drawn whole, or in pieces of about this many rows, so that a sample has enough of them.
_PIECE_ROWS = 32
# Megabytes for a solver to hold all the rows of a search. With fewer it would take other steps,
# stop elsewhere within its tolerance, and break a near tie between candidates the other way.
LEAST_CACHE = 64


def search_rows(task: Task, y: Array, weights: Array, groups: Array | None = None) -> Array | None:
    """Return a sample of the distinct rows with every class in it, or None if they are few.

    Rows of features are in the order of their hashes, so an even spread is a random one.
    """
    live = np.flatnonzero(weights)
    if len(live) <= _LEAST_SAVING * LIMITS.search_rows:
        return None
    if groups is not None:
        n_pieces = np.bincount(groups[live])[groups[live]] // _PIECE_ROWS + 1
        pieces = groups[live] + len(y) * (live % n_pieces)
        live = live[np.argsort(scramble(pieces.astype(np.uint64)), kind="stable")]
    strata = task.strata(y[live])
    kept = []
    for stratum in np.unique(strata):
        own = live[strata == stratum]
        count = max(round(LIMITS.search_rows / len(live) * len(own)), _LEAST_OF_A_CLASS)
        kept.append(own[evenly_spaced(len(own), count)] if groups is None else own[:count])
    return np.sort(np.concatenate(kept))


def search_sample(
    params: Params, task: Task, sample: Sample, on_exact_kernels: bool
) -> tuple[Params, Sample, Array]:
    """The sample of the `search_rows`, its parameters, and where its merged rows are in `sample`.

    With `on_exact_kernels`, a part keeps the whole sample's kernels and does not approximate them.
    """
    rows, first = sample.rows, sample.training.first
    groups = None if rows.groups is None else rows.groups[first]
    _, points = np.unique(sample.training.keys[first], return_inverse=True)
    if groups is None and points.max() + 1 < len(points):
        groups = points  # without its other targets, a point would seem to be free of noise
    kept = search_rows(task, sample.y, sample.weights, groups)
    if kept is None:
        return params, _with_room(sample), np.arange(len(first))
    if not on_exact_kernels:
        given = np.flatnonzero(np.isin(sample.inverse, kept))
        part = compact_subsample(params, task, sample, given)
        return params, part, sample.inverse[part.training.first]
    weights = np.bincount(sample.inverse, rows.weights)[kept]
    params = replace(params, approximation_rank=None)
    part = on_fitted_kernels(params, task, rows.take(first[kept], weights), sample.views)
    return params, part, kept[part.training.first]


def compact_subsample(params: Params, task: Task, sample: Sample, positions: Array) -> Sample:
    """A `subsample` whose Gram has no other rows."""
    part = subsample(params, task, sample, sample.rows.subset(positions))
    return _with_room(_without_idle_rows(part))


def restricted(sample: Sample, kept: Array) -> Sample:
    """Some of the distinct rows, under the kernels and class weights of all of them."""
    weights = sample.row_weights * np.isin(sample.inverse, kept)
    return _without_idle_rows(replace(sample, row_weights=weights))


def _with_room(sample: Sample) -> Sample:
    gram = sample.gram.with_cache_of_at_least(LEAST_CACHE).for_repeated_use()
    if gram is sample.gram:
        return sample
    return replace(sample, training=replace(sample.training, gram=gram))


def _without_idle_rows(sample: Sample) -> Sample:
    """Drop the rows of no weight from the Gram. They then map to row 0, so use it for no bound."""
    training, live = sample.training, np.flatnonzero(sample.weights)
    positions = np.zeros(len(sample.weights), dtype=np.intp)
    positions[live] = np.arange(len(live))
    training = replace(
        training,
        gram=training.gram.take(live),
        first=training.first[live],
        inverse=positions[training.inverse],
    )
    return replace(sample, training=training)


_SPAN_ACCURACY = 1e-3  # a difference of two precisions is lost in their errors below this share
_MAX_SHIFT = 30.0  # of log odds or a log mean; a larger one changes no choice
_N_BISECTIONS = 20


def _weight_responses(solution: Solution, weighting: Weighting) -> list[Array]:
    """For each problem, how the kernel weights would follow its coefficients."""
    used, responses = solution.weights != 0, []
    norms = total_norms(solution.problems, solution.iterates)[used]
    learned = weighting.by_margin(len(used))
    for problem, iterate in zip(solution.problems, solution.iterates, strict=True):
        response = np.zeros((0, len(problem.rows)))
        if learned and iterate.parts is not None:
            shares = norms / problem.importance
            weights = solution.weights[used]
            response = weight_response(iterate.parts, weights, shares, weighting.effective_p)
        responses.append(response)
    return responses


def _shifts(
    problem: Problem, coef: Array, spans: Array, scores: Array, shares: Array, points: Array
) -> Array:
    """Return how far each row's score moves when the row loses a share of its weight.

    A span takes the loss of all other rows for quadratic. That is far off for rows at the same
    point: without a point's only positive row, its log odds fall without limit, and one Newton
    step lowers them by about 1. A search would then reward a C that memorises every point. So the
    loss at the row's own point stays exact here, and only that of the other points is quadratic.
    """
    start, rates = problem.prox(scores, 0.0, 0.0)
    point_costs = np.bincount(points, problem.cost)[points] / problem.cost  # in the row's own costs
    precisions = 1 / np.maximum(spans, 1e-300)
    of_other_points = precisions - (point_costs - 1) * rates
    of_other_points = np.maximum(of_other_points, _SPAN_ACCURACY * precisions)
    # The new score balances three pulls, whose sum rises with the shift. Bisection finds its zero.
    step = np.minimum(shares * np.abs(coef) / of_other_points, _MAX_SHIFT) / 2
    shifts = -np.sign(coef) * step
    for _ in range(_N_BISECTIONS):
        change = problem.prox(scores + shifts, 0.0, 0.0)[0] - start
        pull = of_other_points * shifts + shares * coef - (point_costs - shares) * change
        step /= 2
        shifts -= np.sign(pull) * step
    return shifts


def leave_one_out_scores(fit: Fit, draws: Array, scores: Array) -> tuple[Array, bool]:
    """Each problem's score on each merged row, had one of the row's `draws` been left out.

    `scores` are the fit's own. The flag says whether every span was computed on the whole system.
    """
    scores = scores + fit.intercepts[:, None]
    exact, lines = True, iter(scores)
    points = np.unique(fit.sample.training.keys[fit.sample.training.first], return_inverse=True)[1]
    has_repeats = draws.max() > 1 or points.max() + 1 < len(points)
    for solution in fit.solutions:
        problems, iterates, weights = solution.problems, solution.iterates, solution.weights
        spans = [np.zeros(len(problem.rows)) for problem in problems]
        if weights.any():
            responses = _weight_responses(solution, fit.params.weighting)
            spans, whole = Machines(fit.gram, problems).spans(iterates, weights, responses)
            exact = exact and whole
        for problem, iterate, span, line in zip(problems, iterates, spans, lines, strict=False):
            rows, span = problem.rows, np.maximum(span, 0)
            if has_repeats and problem.has_curved_link:
                shares = 1 / draws[rows]
                line[rows] += _shifts(problem, iterate.coef, span, line[rows], shares, points[rows])
                continue
            if has_repeats:
                span *= problem.share_of_shift(iterate.coef, span, 1 / draws[rows])
            line[rows] -= iterate.coef * span
    return scores, exact


# The duality gap of fits that are only to be ranked, or whose error is counted.
SEARCH_TOL = 1e-2
_SEARCH_FOLDS = 3
# A large table holds out one fold of about so many rows: from a fifth of them to a twentieth.
_HELD_ROWS = 8000
# Kernels that learn more parameters from the labels than this allows overfit, so leave-one-out is
# too optimistic even for ranking, and a search uses folds.
_ROWS_PER_PARAMETER, _FEW_PARAMETERS = 20, 10


def rough(params: Params) -> Params:
    """The parameters of a search's candidates."""
    return replace(params, tol=max(params.tol, SEARCH_TOL))


def span_is_sound(params: Params, sample: Sample, max_parameters: float = -1) -> bool:
    """Whether leaving a row out would hardly change the kernel that the fit arrived at.

    The span follows the weights only to first order. It cannot see that a kernel learned from the
    row's label or from its group, or that the label helped to pick a few kernels out of many. A
    search, which only ranks, tolerates kernels that learned up to `max_parameters` numbers.
    """
    kernel, weighting = sample.views.kernel, params.weighting
    use = kernel._label_use()
    if sample.rows.groups is not None or (use.is_possible and use.n_parameters > max_parameters):
        return False
    sources = np.arange(kernel.n_kernels)
    for family in kernel.families():
        sources[family] = family[0]
    n_sources = len(np.unique(sources[sample.scaled.usable]))
    if weighting.kernel_weighting == "uniform":
        return True
    if weighting.kernel_weighting != "margin":
        return n_sources <= 2
    n_rows = np.count_nonzero(sample.weights)
    return weighting.effective_p >= 2 or n_sources <= max(4, n_rows / 100)


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Scores of shape (n_entries, n_problems), and the fits that gave them.

    An entry is a merged row of `sample`, or the part of one that a fold held out.
    """

    sample: Sample
    fits: list[Fit]
    rows: Array
    scores: Array
    weights: Array
    draws: Array  # of each merged row of the sample
    is_exact: bool = True  # whether no span was approximated

    @property
    def y(self) -> Array:
        return self.sample.y[self.rows]

    @cached_property
    def margins(self) -> Array:
        """A classifier's margin on each entry, in the closest of its class's problems."""
        return self.fits[0].multiclass.margins(self.scores, self.y)

    @property
    def row_margins(self) -> Array:
        """One margin for each merged row. A row that was not held out counts as wrong."""
        margins = np.full(len(self.sample.y), -1.0)
        margins[self.rows] = self.margins
        return margins

    @property
    def counts(self) -> Array:
        """The weights, scaled to sum to the effective number of independent draws or groups."""
        sample, total = self.sample, self.sample.weights.sum()
        if sample.rows.groups is None:
            squares = (sample.weights / total) ** 2 / self.draws
        else:
            squares = np.bincount(sample.rows.groups, sample.row_weights / total) ** 2
        return self.weights / total / squares.sum()

    @property
    def groups(self) -> Array | None:
        """Each entry's group, if some rows share one."""
        groups = self.sample.rows.groups
        return None if groups is None else groups[self.sample.training.first[self.rows]]

    @property
    def n_units(self) -> float:
        """The number of independent draws or groups that were held out, whatever their weights."""
        if self.groups is None:
            return float(self.draws[np.unique(self.rows)].sum())
        return len(np.unique(self.groups))

    def loss(self) -> Any:
        """The mean of the loss's own criterion: one number, or one for each target."""
        task, shares = self.fits[0].task, self.weights / self.weights.sum()
        if isinstance(task, Regression):
            return shares @ task.loss_type.criterion(task.columns(self.y), self.scores)
        assert isinstance(task, Classification)
        multiclass = self.fits[0].multiclass
        return shares @ task.loss_type.class_criterion(multiclass, self.scores, self.y)

    @classmethod
    def by_span(cls, fitted: Fit, draws: Array, scores: Array | None = None) -> "HeldOut":
        """`scores` are the fit's own, if the caller has them."""
        scores = fitted.scores() if scores is None else scores
        scores, is_exact = leave_one_out_scores(fitted, draws, scores)
        sample = fitted.sample
        rows = np.flatnonzero(sample.weights)
        scores = scores.T if len(rows) == len(sample.y) else scores.T[rows]
        return cls(sample, [fitted], rows, scores, sample.weights[rows], draws, is_exact)

    @classmethod
    def by_folds(
        cls, sample: Sample, draws: Array, folds: list[Array], fits: list[Fit]
    ) -> "HeldOut":
        """Each of the `fits` was made without its fold."""
        rows, scores, weights = [], [], []
        for fold, fitted in zip(folds, fits, strict=True):
            held = np.bincount(sample.inverse, sample.row_weights * fold)
            own = np.flatnonzero(held)
            positions = fitted.sample.inverse[sample.training.first[own]]
            rows.append(own)
            scores.append(fitted.scores().T[positions] + fitted.intercepts)
            weights.append(held[own])
        return cls(sample, fits, np.hstack(rows), np.vstack(scores), np.hstack(weights), draws)


@dataclass(frozen=True, eq=False)
class Validation:
    """Held-out scores at any C, from rough fits. Each starts from the one whose C is nearest."""

    params: Params
    task: Supervised
    sample: Sample
    draws: Array
    needs_folds: bool = False
    start: Fit | Array | None = None  # for the first fit
    is_one_fold: bool = False  # whether one small fold is enough, under the sample's own kernels
    known: dict[float, HeldOut] = field(init=False, default_factory=dict)

    @classmethod
    def for_search(
        cls,
        params: Params,
        task: Supervised,
        sample: Sample,
        on_exact_kernels: bool = False,
        trusts_few_copies: bool = False,
    ) -> "Validation":
        """On the rows that `search_sample` picks."""
        params, part, merged = search_sample(rough(params), task, sample, on_exact_kernels)
        n_kernel_rows = np.count_nonzero((sample if on_exact_kernels else part).weights)
        max_parameters = max(n_kernel_rows / _ROWS_PER_PARAMETER, _FEW_PARAMETERS)
        is_sound = span_is_sound(params, part, max_parameters)
        draws = count_draws(task, sample, trusts_few_copies)
        return cls(params, task, part, draws[merged], not is_sound)

    @property
    def n_draws(self) -> float:
        return float(self.draws[self.sample.weights > 0].sum())

    @property
    def unit_weight(self) -> float:
        """The mean weight of a draw. The values of C that are tried are divided by it."""
        return float(self.sample.weights.sum() / self.n_draws)

    @cached_property
    def folds(self) -> list[Array]:
        """Empty if leave-one-out serves, or if too few rows could be held out in folds."""
        sample = self.sample
        if self.is_one_fold:
            n_folds = int(np.clip(self.n_draws / _HELD_ROWS, *LIMITS.one_fold_among))
            groups, seed = sample.rows.groups, self.params.seed
            return make_folds(self.task, sample, self.draws, groups, n_folds, seed)[:1]
        if not self.needs_folds:
            return []
        folds = make_folds(self.task, sample, self.draws, sample.rows.groups, _SEARCH_FOLDS)
        n_held = sum(len(np.unique(sample.inverse[fold > 0])) for fold in folds)
        return folds if n_held >= 2 * _SEARCH_FOLDS else []

    @cached_property
    def _training_samples(self) -> list[Sample]:
        """Kernels that learn from the labels are fitted again without each fold."""
        sample = self.sample
        others = [sample.rows.without(fold) for fold in self.folds]
        if self.is_one_fold:
            return [reweighted(self.params, self.task, sample, rows) for rows in others] or [sample]
        samples = [subsample(self.params, self.task, sample, rows, strict=False) for rows in others]
        return samples or [sample]

    def nearest(self, C: float) -> HeldOut:
        return self.known[min(self.known, key=lambda known: abs(np.log(known / C)))]

    def at(self, C: float) -> HeldOut:
        if C in self.known:
            return self.known[C]
        samples = self._training_samples
        starts: list = self.nearest(C).fits if self.known else [self.start] * len(samples)
        fits = [
            fit(self.params, self.task.at(C), sample, start)
            for sample, start in zip(samples, starts, strict=True)
        ]
        if self.folds:
            self.known[C] = HeldOut.by_folds(self.sample, self.draws, self.folds, fits)
        else:
            self.known[C] = HeldOut.by_span(fits[0], self.draws)
        return self.known[C]

    @property
    def tried_margins(self) -> list[Array]:
        """The `row_margins` at each C that was tried."""
        return [held_out.row_margins for held_out in self.known.values()]

    def start_for(self, sample: Sample, C: float) -> Fit | None:
        """A warm start for the final fit, if the search has fitted the same Gram."""
        fitted = self.nearest(C).fits[0]
        if self.is_one_fold and self.sample is sample:
            return fitted.padded_to(np.flatnonzero(sample.weights))
        return fitted if fitted.sample.rows is sample.rows else None
