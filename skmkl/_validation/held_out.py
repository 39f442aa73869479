"""The scores of training rows under a fit that has not seen them.

A search asks a `Validation` for the `HeldOutScores` at each value of C. Where that is sound, these
are leave-one-out estimates from the spans of a single fit. Otherwise they come from refits without
each of some folds, which `make_folds` draws.

A *draw* is one independent observation; see `draws.py`. A distinct row may hold several, so a
*fold* is an array with the share of each given row's weight that it holds out.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Generic

import numpy as np

from .._fit.fit import Fit, solve_sample
from .._fit.sample import Sample
from .._fit.tasks import Classification, Params, Regression, Survival, T
from .._gram.by_column import innermost
from .._solvers.problem import Problem
from .._solvers.solve import Weighting, leave_one_out_spans
from .._utils.arrays import Array
from .._utils.limits import LIMITS
from .._utils.resources import Resources
from .._utils.threads import in_threads
from ..kernels._bank import Joined
from ..kernels._table.coding import ExtraKernel
from .draws import count_draws

# This duality gap is enough for fits that are only to be ranked, or whose errors are counted.
_ROUGH_TOL = 1e-2
_SEARCH_FOLDS = 3  # A search uses this many folds where leave-one-out is unsound.
# A search may use leave-one-out if the kernels learned at most one parameter from the labels for
# each `_ROWS_PER_PARAMETER` rows, or at most `_FEW_PARAMETERS`. With more parameters, leave-one-out
# is too optimistic even to rank the candidates.
_ROWS_PER_PARAMETER, _FEW_PARAMETERS = 20, 10
# A search's cache has at least this many megabytes, so that the solver can hold all its rows. With
# less, the solver would take different steps and stop elsewhere within its tolerance, so
# `cache_size` could decide a near tie between candidates.
SEARCH_CACHE = 64


@dataclass(frozen=True, eq=False)
class Validation(Generic[T]):
    """The held-out scores of a sample at any C, which a search asks for by calling `at`.

    The scores and their fits are cached in `tried`, by C. Each new fit is warm-started from the one
    at the nearest C.
    """

    task: T
    sample: Sample
    draws: Array  # The number of independent observations in each distinct row.
    folds: Sequence[Array] = ()  # Without any, the scores are leave-one-out estimates.
    start: Fit | Array | None = None  # A warm start for the first fit.
    refits_kernels: bool = True  # Whether kernels that read labels are fitted without each fold.
    tried: dict[float, "HeldOutScores"] = field(init=False, default_factory=dict)

    @classmethod
    def for_search(cls, task: T, sample: Sample, of_table: bool = False) -> "Validation[T]":
        """Set up the validation of a search: by leave-one-out if that is sound, and else by folds.

        A large sample is replaced by a subsample. `of_table` is for the AutoKernel estimators. The
        subsample's kernels are then not approximated, and repeated rows count as independent
        observations wherever that is plausible; see `count_draws`.
        """
        searched, kept = search_sample(sample, exact=of_table)
        draws = count_draws(sample.task, sample, lenient=of_table)[kept]
        tolerated = max(np.count_nonzero(sample.weights) / _ROWS_PER_PARAMETER, _FEW_PARAMETERS)
        if span_is_sound(searched, sample.params.weighting, tolerated):
            return cls(task, searched, draws)
        folds = list(make_folds(searched, draws, searched.rows.groups, _SEARCH_FOLDS))
        # Folds of only a row or two would be less reliable than even an unsound leave-one-out.
        n_held = sum(len(np.unique(searched.inverse[fold > 0])) for fold in folds)
        return cls(task, searched, draws, folds if n_held >= 2 * _SEARCH_FOLDS else ())

    def at(self, C: float) -> "HeldOutScores":
        """Return the held-out scores at this C, fitting it if it has not been tried."""
        if C in self.tried:
            return self.tried[C]
        params, samples = rough(self.sample.params), self._training_samples
        starts: list = self.nearest(C).fits if self.tried else [self.start] * len(samples)
        solve = partial(solve_sample, params, self.task.at(C))
        # The folds' solvers share the cache, so they run at once only if each needs little of it.
        sizes = [len(sample.y) for sample in samples]
        work = self.sample.gram.work_of_solves(sizes) * (max(sizes) <= LIMITS.max_factored_rows)
        fits = in_threads(lambda k: solve(samples[k], starts[k]), range(len(samples)), work)
        if self.folds:
            if not self.refits_kernels:  # The table is large, and its products would fill memory.
                fits = [fit.without_products() for fit in fits]
            self.tried[C] = HeldOutScores.by_folds(self.sample, self.draws, self.folds, fits)
        else:
            self.tried[C] = HeldOutScores.by_span(fits[0], self.draws)
        return self.tried[C]

    def for_task(self, task: T, start: Array) -> "Validation":
        """Return the validation of another task on the same rows, folds and fitted kernels."""
        other = replace(self, task=task, start=start)
        vars(other)["_training_samples"] = self._training_samples
        return other

    def on_kernels(self, kept: Array, start: Fit) -> "Validation":
        """Return the validation of only some of the bank's kernels, from a fit of all of them."""
        left_out = tuple(np.setdiff1d(np.arange(self.sample.gram.n_kernels), kept).tolist())
        sample = replace(self.sample, left_out=left_out)
        positions = np.flatnonzero(np.isin(start.usable, kept))
        solutions = [solution.on_kernels(positions) for solution in start.solutions]
        return replace(self, sample=sample, start=replace(start, solutions=solutions))

    def nearest(self, C: float | Array) -> "HeldOutScores":
        """Return the held-out scores at the tried C that is nearest to this one, on a log scale.

        If there is a C for each of several targets, their median is used.
        """
        middle = C if isinstance(C, float) else np.median(C)
        return self.tried[min(self.tried, key=lambda tried: abs(math.log(tried / middle)))]

    def start_for(self, sample: Sample, C: float | Array) -> Fit | Array:
        """Return a warm start for the final fit of `sample` at C.

        It is the search's fit at the nearest C if that has the same Gram, and else its weights.
        """
        fit = self.nearest(C).fits[0]
        if not self.refits_kernels:
            # The fit has the final Gram, and lacks only the rows of its fold.
            return fit.padded_to(np.flatnonzero(sample.weights))
        return fit if fit.sample.rows is sample.rows else self.nearest(C).kernel_weights

    @property
    def n_independent(self) -> float:
        """The number of independent observations in the sample: resampled copies count once."""
        return float(self.draws[self.sample.weights > 0].sum())

    @property
    def unit_weight(self) -> float:
        """The mean weight of an independent observation.

        Only C times the weights matters to a fit, so a grid of C is divided by this.
        """
        return float(self.sample.weights.sum() / self.n_independent)

    @property
    def tried_margins(self) -> list[Array]:
        """Each distinct row's held-out margin, at each C that a classifier's search has tried."""
        return [held_out.row_margins for held_out in self.tried.values()]

    @cached_property
    def _training_samples(self) -> list[Sample]:
        """The samples to fit at each C: each fold's complement, or all rows for leave-one-out."""
        samples = [self.sample.reweighted(1 - fold) for fold in self.folds]
        if self.refits_kernels:
            samples = [sample.refitted(strict=False) for sample in samples]
        return samples or [self.sample]


def rough(params: Params) -> Params:
    """Return the parameters with `tol` raised to `_ROUGH_TOL`, for fits that are only compared."""
    return replace(params, tol=max(params.tol, _ROUGH_TOL))


def with_search_cache(params: Params) -> Params:
    """Return the parameters with `cache_size` raised to `SEARCH_CACHE`."""
    return replace(params, resources=Resources(max(params.resources.cache_size, SEARCH_CACHE)))


def search_sample(sample: Sample, exact: bool = False) -> tuple[Sample, Array]:
    """Return a subsample that is quick to fit many times, and its positions in `sample`.

    A small sample is kept whole. The kernel values are stored, if there is room. With `exact`, a
    subsample's kernels are not approximated, even if those of the whole sample are.
    """
    drawn, kept = sample.draw(LIMITS.search_rows, exact=exact)
    return drawn.stored(SEARCH_CACHE), kept


def span_is_sound(sample: Sample, weighting: Weighting, tolerated: float = -1) -> bool:
    """Tell whether the span estimate of leave-one-out is reliable for these kernels and rows.

    It is reliable if leaving out one row hardly changes the learned kernel, since the span tracks
    the kernel weights only to first order. So it is unreliable if the rows have groups, if a kernel
    was fitted to the labels, or if the labels select a few out of many *sources*. A source is a
    kernel, or a set of similar kernels such as a bank of widths.

    `tolerated` is the number of parameters that the kernels may have learned from the labels. A
    search allows some, since it only ranks candidates. The default of -1 allows no use of the
    labels at all, even by a kernel that counts 0 parameters.
    """
    kernel = sample.views.kernel
    use = kernel._label_use()
    if sample.rows.groups is not None or (use.is_possible and use.n_parameters > tolerated):
        return False
    # The members of one bank are so alike that they count as one source.
    sources = np.arange(kernel.n_kernels)
    for family in kernel.families():
        sources[family] = family[0]
    # A `TableBank` has four main kernels, followed by extra ones that only some tables get. Each
    # extra kernel takes the source of the kernel before it, so that it adds none.
    for part in kernel.parts_ if isinstance(kernel, Joined) else ():
        if isinstance(innermost(part.kernel), ExtraKernel):
            sources[part.positions] = sources[part.positions[0] - 1]
    n_sources = len(np.unique(sources[sample.scaled.usable]))
    # Alignment and EasyMKL compute the kernel weights from the labels before the fit, and the span
    # does not account for that at all.
    if weighting.kernel_weighting != "margin":
        return weighting.kernel_weighting == "uniform" or n_sources <= 2
    # With p >= 2 the weights are dense, and select nothing. Sparse weights may select among four
    # sources, or one for each 100 rows if that is more.
    return weighting.effective_p >= 2 or n_sources <= max(4, np.count_nonzero(sample.weights) / 100)


# The relevances, C and any calibration are chosen on the same rows that evaluate them, so a few
# nats of their gain over a constant are due to chance. A model that gains this many nats has its
# scores shrunk halfway to the constant. Of 450 small generated classification tables, 28 are 5%
# worse than a constant without the shrinkage and 8 with it; of 441 regressions, 41 and 3. On 300
# real rows it costs 0.1% of the log loss.
_GAIN_BY_LUCK = 3.0
_LEAST_GAIN = 0.1  # With this, even a model that gains nothing keeps its order of the rows.


@dataclass(frozen=True, eq=False)
class HeldOutScores:
    """Some rows' held-out scores, and the fits that gave them.

    An *entry* is one row of `scores`. There is one for each distinct row of `sample` that was held
    out. If a row's copies are independent observations, several folds may each hold a part of it,
    and each part is then an entry.
    """

    sample: Sample
    draws: Array  # The number of independent observations in each distinct row.
    fits: list[Fit]  # There is one for each fold, or a single one for leave-one-out.
    rows: Array  # Each entry's distinct row.
    scores: Array  # They include the intercepts, and have shape (n_entries, n_problems).
    weights: Array  # Each entry's weight in the loss.
    is_exact: bool = True  # Whether no span was approximated.

    @classmethod
    def by_span(cls, fit: Fit, draws: Array, scores: Array | None = None) -> "HeldOutScores":
        """Estimate each row's leave-one-out scores from a single fit.

        Without row i, its score f_i would fall by a_i S_i, where a_i is its dual coefficient and
        S_i its span. `draws` has the number of independent observations in each distinct row. Only
        one of them is left out, so a row that holds several moves less. `scores` is the result of
        ``fit.scores()``, if known.
        """
        sample = fit.sample
        scores = (fit.scores() if scores is None else scores) + fit.intercepts[:, None]
        # Rows that differ only in their targets are at the same point, and get the same code.
        points = np.unique(sample.training.keys[sample.training.first], return_inverse=True)[1]
        has_repeats = draws.max() > 1 or points.max() + 1 < len(points)
        all_spans, is_exact = [], True
        for solution in fit.solutions:
            more_spans, are_exact = leave_one_out_spans(fit.gram, solution, fit.params.weighting)
            all_spans += more_spans
            is_exact &= are_exact
        for k, (problem, at) in enumerate(zip(fit.problems, fit.iterates, strict=True)):
            f, spans, rows = scores[k], all_spans[k], problem.rows
            if not has_repeats:
                f[rows] -= at.coef * spans
            elif problem.has_curved_link:  # This is the logistic or the Poisson loss.
                f[rows] += _shifts(problem, at.coef, spans, f[rows], 1 / draws[rows], points[rows])
            else:
                f[rows] -= at.coef * spans * problem.share_of_shift(at.coef, spans, 1 / draws[rows])
        live = np.flatnonzero(sample.weights)
        scores = scores.T if len(live) == len(sample.y) else scores.T[live]
        return cls(sample, draws, [fit], live, scores, sample.weights[live], is_exact)

    @classmethod
    def by_folds(
        cls, sample: Sample, draws: Array, folds: Sequence[Array], fits: list[Fit]
    ) -> "HeldOutScores":
        """Score each fold's rows by the fit that was made without that fold.

        Each fold is an array with the fraction of every original row's weight that it holds out.
        `draws`, the number of independent observations in each distinct row, is only stored.
        """
        rows, scores, weights = [], [], []
        for fold, fit in zip(folds, fits, strict=True):
            held_weights = np.bincount(sample.inverse, sample.row_weights * fold)
            held = np.flatnonzero(held_weights)
            # A kernel that was fitted again may have merged the rows in another way.
            positions = fit.sample.inverse[sample.training.first[held]]
            rows.append(held)
            scores.append(fit.scores().T[positions] + fit.intercepts)
            weights.append(held_weights[held])
        return cls(sample, draws, fits, np.hstack(rows), np.vstack(scores), np.hstack(weights))

    @property
    def y(self) -> Array:
        """The target of each held-out row, in the order of `scores`."""
        return self.sample.y[self.rows]

    @property
    def kernel_weights(self) -> Array:
        """The first fit's weights of the non-constant kernels, to start another fit from."""
        return self.fits[0].starting_weights

    @property
    def shares(self) -> Array:
        """The held-out rows' weights, scaled to sum to 1."""
        return self.weights / self.weights.sum()

    @property
    def effective_weights(self) -> Array:
        """The held-out rows' weights, in units of independent observations.

        A likelihood with these weights can be combined with a prior, whatever the scale of the
        user's weights. Over the whole sample they would sum to Kish's effective sample size,
        (sum of w)^2 / (sum of w^2), where w is the weight of an independent observation or of a
        group.
        """
        sample, total = self.sample, self.sample.weights.sum()
        if sample.rows.groups is None:
            squares = (sample.weights / total) ** 2 / self.draws
        else:
            squares = np.bincount(sample.rows.groups, sample.row_weights / total) ** 2
        return self.weights / total / squares.sum()

    @property
    def entry_draws(self) -> Array:
        """The number of independent observations that each row of `scores` stands for."""
        return self.draws[self.rows] * self.weights / self.sample.weights[self.rows]

    @property
    def groups(self) -> Array | None:
        """The group of each held-out row, or None if no rows share a group."""
        groups = self.sample.rows.groups
        return None if groups is None else groups[self.sample.training.first[self.rows]]

    @property
    def n_units(self) -> float:
        """The unweighted count of held-out groups, or else of independent observations."""
        if self.groups is None:
            return float(self.draws[np.unique(self.rows)].sum())
        return len(np.unique(self.groups))

    @property
    def optimism(self) -> float:
        """The nats by which the total loss is too low, because the kernels have seen these rows."""
        views = self.sample.views
        were_refitted = self.fits[0].sample.views is not views
        return 0.0 if were_refitted else views.kernel._label_use().optimism

    @cached_property
    def margins(self) -> Array:
        """Each held-out row's least margin, among the binary problems that its class is in."""
        return self.fits[0].multiclass.margins(self.scores, self.y)

    @property
    def row_margins(self) -> Array:
        """Each distinct row's held-out margin, or -1 (an error) if the row was never held out."""
        margins = np.full(len(self.sample.y), -1.0)
        margins[self.rows] = self.margins
        return margins

    def loss(self) -> float | Array:
        """Return the mean held-out loss by which C is chosen. A regression has one for each target.

        Each training loss defines its own criterion. For example, the hinge loss uses a smoothed
        error rate, and Cox's loss a ratio of perplexities.
        """
        fit, task = self.fits[0], self.fits[0].task
        if isinstance(task, Survival):
            return _relative_perplexity(task, self)
        if isinstance(task, Regression):
            return self.shares @ task.loss_type.criterion(task.columns(self.y), self.scores)
        assert isinstance(task, Classification)
        return self.shares @ task.loss_type.class_criterion(fit.multiclass, self.scores, self.y)

    def trusted_share(self, mean_gain: float | Array) -> Array:
        """Return a factor t in (0, 1) that shrinks a model's scores towards the best constant.

        A small held-out gain over the constant may be due to chance, so the caller uses
        constant + t * (score - constant), where

            t = G / (G + _GAIN_BY_LUCK),  G = max(mean_gain * n_units, _LEAST_GAIN).

        `mean_gain` is the weighted mean over the held-out rows of the model's log likelihood minus
        the constant's, in nats; an array gives a factor for each target. `n_units` is the
        unweighted number of independent observations or groups. The effective sample size is not
        used, since one very heavy row would make it tiny.
        """
        gain = np.maximum(mean_gain * self.n_units, _LEAST_GAIN)
        return gain / (gain + _GAIN_BY_LUCK)


def _relative_perplexity(task: Survival, held_out: HeldOutScores) -> float:
    """Return the criterion by which a survival model's C is chosen: below 1 if it beats chance.

    It is exp(L - L0), where L is the held-out negative log partial likelihood per event, and L0 is
    the same under equal hazards. So it is the ratio of the two models' perplexities in predicting
    which row of a risk set has the event. The exponential is needed because `choose_C` tests for a
    relative decrease of the criterion, which is meaningless for L - L0.
    """
    risk_sets, scores = task.risk_sets(held_out.y, held_out.weights), held_out.scores[:, 0]
    if not risk_sets.events.any():
        return 1.0
    excess = risk_sets.losses(scores).sum() - risk_sets.losses(np.zeros(len(scores))).sum()
    # The limit keeps the exponential finite.
    return np.exp(min(excess / risk_sets.deaths.sum(), 700))


_SPAN_ACCURACY = 1e-3  # A difference of two precisions is lost in their errors below this share.
_MAX_SHIFT = 30.0  # A larger shift of the log odds, or of a log mean, changes no choice.
_N_BISECTIONS = 20


def _shifts(
    problem: Problem, coef: Array, spans: Array, scores: Array, shares: Array, points: Array
) -> Array:
    """Return the leave-one-out change of each row's score f, for a table with repeated X.

    Row i loses the fraction `shares[i]` of its weight. Rows with the same X (a *point*) have the
    same code in `points`. The usual span estimate is one Newton step, which treats the other rows'
    loss as quadratic. That fails within a point: without its only positive row, its log odds fall
    without limit, while one Newton step lowers them by about 1. A search would then favour a C that
    memorises every point. So the loss at the row's own point is kept exact. The change d solves

        P d + s a - (c - s) (a(f + d) - a(f)) = 0

    where a is the row's dual coefficient, a(f) is minus the slope of its loss at f, s is its share,
    and c = (weight of its point) / (its own weight). P is the curvature in f that is due to the
    other points and the regulariser: 1 / span, minus the curvature of the point's other rows.
    """
    start, curvatures = problem.prox(scores)
    point_costs = np.bincount(points, problem.cost)[points] / problem.cost  # This is c.
    precisions = 1 / np.maximum(spans, 1e-300)
    of_other_points = precisions - (point_costs - 1) * curvatures
    of_other_points = np.maximum(of_other_points, _SPAN_ACCURACY * precisions)
    # The left side rises with d, and is 0 somewhere between d = 0 and d = -s a / P. Bisection
    # starts from the middle of that interval.
    step = np.minimum(shares * np.abs(coef) / of_other_points, _MAX_SHIFT) / 2
    shifts = -np.sign(coef) * step
    for _ in range(_N_BISECTIONS):
        change = problem.prox(scores + shifts)[0] - start
        slope = of_other_points * shifts + shares * coef - (point_costs - shares) * change
        step /= 2
        shifts -= np.sign(slope) * step
    return shifts


def make_folds(
    sample: Sample, draws: Array, groups: Array | None, n_folds: int, seed: int | None = None
) -> Iterator[Array]:
    """Yield stratified folds, each as the fraction of every original row's weight that it holds.

    Each of the `groups` stays in one fold. Without groups, so do the copies of a distinct row,
    unless `draws` counts several independent observations in it. If a fold would take all the rows
    of a class, it takes none of them, so that every class can still be trained on.

    Rows are sorted by target, and dealt to the folds in turn. Rows of equal target are shuffled by
    `seed` or, without one, sorted by their kernel density. The folds then cover the same regions,
    and do not depend on the order of the rows or columns.
    """
    # What is dealt to the folds is a unit: a group, or a distinct row.
    live, y = np.flatnonzero(sample.row_weights), sample.rows.y
    labels = sample.inverse if groups is None else groups
    labels, unit_of, sizes = np.unique(labels[live], return_inverse=True, return_counts=True)
    counts = draws[labels] if groups is None else np.ones(len(labels))
    targets = sample.y[labels] if groups is None else np.bincount(unit_of, y[live]) / sizes
    if seed is None:
        weights = sample.row_weights[live]
        density = sample.scaled.gram.products(sample.weights).sum(axis=0)[sample.inverse[live]]
        density = np.bincount(unit_of, weights * density) / np.bincount(unit_of, weights)
        order = np.lexsort((density, targets))
    else:
        order = shuffled(targets, seed)

    # Each unit's first observation is dealt to the folds in turn, and any further ones at random.
    # If those were dealt in turn too, a held-out observation would always have a copy in training.
    first_fold = np.empty(len(counts), np.intp)
    first_fold[order] = np.arange(len(order)) % n_folds
    repeated = order[counts[order] > 1]
    further = counts[repeated].astype(np.int64) - 1
    further = np.random.default_rng(0).multinomial(further, [1 / n_folds] * n_folds)
    strata = sample.task.strata(y)
    for k in range(n_folds):
        dealt, fold = 1.0 * (first_fold == k), np.zeros(len(y))
        dealt[repeated] += further[:, k]
        fold[live] = (dealt / counts)[unit_of]
        is_lost = np.bincount(strata, sample.row_weights * (1 - fold)) == 0
        fold[is_lost[strata]] = 0
        if fold.any():
            yield fold


def shuffled(y: Array, seed: int) -> Array:
    """Return the indices that sort y, with ties in a random order."""
    return np.lexsort((np.random.default_rng(seed).random(len(y)), y))
