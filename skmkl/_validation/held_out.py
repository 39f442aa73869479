"""The scores of training rows under a fit that has not seen them.

A search asks a `Validation` for the `HeldOutScores` at each value of C. Where that is sound, these
are leave-one-out estimates from the spans of a single fit. Otherwise they come from refits without
each of some folds, which `make_folds` draws.

A *draw* is one independent observation; see `draws.py`. A distinct row may hold several, so a
*fold* is an array with the share of each given row's weight that it holds out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from .._fit.fit import Fit, solve_sample
from .._fit.sample import Sample
from .._fit.tasks import Classification, Params, Regression, Task
from .._solvers.problem import Problem
from .._solvers.solve import Weighting, leave_one_out_spans
from .._utils.arrays import Array
from .._utils.limits import LIMITS
from ..kernels._bank import Joined
from ..kernels._table.coding import TableKernel
from .draws import count_draws

# This duality gap is enough for fits that are only to be ranked, or whose errors are counted.
_ROUGH_TOL = 1e-2
_SEARCH_FOLDS = 3  # A search uses this many folds where leave-one-out is unsound.
# A search tolerates kernels that learned one parameter from the labels for this many rows, or a
# few in all. More overfit, so that leave-one-out is too optimistic even for ranking.
_ROWS_PER_PARAMETER, _FEW_PARAMETERS = 20, 10
# With this many megabytes a solver holds all the rows of a search. With fewer it would take other
# steps, stop elsewhere within its tolerance, and break a near tie between candidates the other way.
SEARCH_CACHE = 64


@dataclass(frozen=True, eq=False)
class Validation:
    """The held-out scores of a sample at any C, which a search asks for by calling `at`.

    The fits are kept in `tried`, by their C, and each new one starts from the one that is nearest.
    """

    task: Task
    sample: Sample
    draws: Array  # The number of independent observations in each distinct row.
    folds: Sequence[Array] = ()  # Without any, the scores are leave-one-out estimates.
    start: Fit | Array | None = None  # A warm start for the first fit.
    refits_kernels: bool = True  # Whether kernels that read labels are fitted without each fold.
    tried: dict[float, "HeldOutScores"] = field(init=False, default_factory=dict)

    @classmethod
    def for_search(
        cls, task: Task, sample: Sample, exact: bool = False, lenient: bool = False
    ) -> "Validation":
        """Set up the validation of a search: by leave-one-out if that is sound, and else by folds.

        Of many rows, only a subsample is used. With `exact` its kernels are not approximated. With
        `lenient`, repeated rows count as independent wherever they may well be; see `count_draws`.
        """
        searched, kept = search_sample(sample, exact)
        draws = count_draws(sample.task, sample, lenient)[kept]
        tolerated = max(np.count_nonzero(sample.weights) / _ROWS_PER_PARAMETER, _FEW_PARAMETERS)
        if span_is_sound(searched, sample.params.weighting, tolerated):
            return cls(task, searched, draws)
        folds = make_folds(searched, draws, searched.rows.groups, _SEARCH_FOLDS)
        # Folds of a row or two would say less than even an unsound leave-one-out.
        n_held = sum(len(np.unique(searched.inverse[fold > 0])) for fold in folds)
        return cls(task, searched, draws, folds if n_held >= 2 * _SEARCH_FOLDS else ())

    def at(self, C: float) -> "HeldOutScores":
        """Return the held-out scores at this C, fitting it if it has not been tried."""
        if C in self.tried:
            return self.tried[C]
        params, samples = rough(self.sample.params), self._training_samples
        starts: list = self.nearest(C).fits if self.tried else [self.start] * len(samples)
        fits = [
            solve_sample(params, self.task.at(C), sample, start)
            for sample, start in zip(samples, starts, strict=True)
        ]
        if self.folds:
            self.tried[C] = HeldOutScores.by_folds(self.sample, self.draws, self.folds, fits)
        else:
            self.tried[C] = HeldOutScores.by_span(fits[0], self.draws)
        return self.tried[C]

    def nearest(self, C: float | Array) -> "HeldOutScores":
        """Return the held-out scores at the tried C that is nearest to this one, on a log scale.

        If there is a C for each of several targets, their median is used.
        """
        middle = C if isinstance(C, float) else np.median(C)
        return self.tried[min(self.tried, key=lambda tried: abs(math.log(tried / middle)))]

    def start_for(self, sample: Sample, C: float | Array) -> Fit | None:
        """Return a warm start for the final fit of `sample` at C, or None if the search has none.

        A search's fit can serve only if it was made on the same Gram.
        """
        fit = self.nearest(C).fits[0]
        if not self.refits_kernels:
            # The fit has the final Gram, and lacks only the rows of its fold.
            return fit.padded_to(np.flatnonzero(sample.weights))
        return fit if fit.sample.rows is sample.rows else None

    @property
    def n_independent(self) -> float:
        """The number of independent observations in the sample."""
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
        """The samples to fit at each C: one without each fold or, for leave-one-out, the whole."""
        samples = [self.sample.reweighted(1 - fold) for fold in self.folds]
        if self.refits_kernels:
            samples = [sample.refitted(strict=False) for sample in samples]
        return samples or [self.sample]


def rough(params: Params) -> Params:
    """Return the parameters with the loose tolerance of a search's candidates."""
    return replace(params, tol=max(params.tol, _ROUGH_TOL))


def search_sample(sample: Sample, exact: bool = False) -> tuple[Sample, Array]:
    """Return a subsample that is quick to fit many times, and its positions in `sample`.

    A small sample is kept whole. The kernel values are stored, if there is room. With `exact`, a
    subsample's kernels are not approximated, even if those of the whole sample are.
    """
    drawn, kept = sample.draw(LIMITS.search_rows, exact=exact)
    gram = drawn.gram.with_cache_of_at_least(SEARCH_CACHE).for_repeated_use()
    if gram is not drawn.gram:
        drawn = replace(drawn, training=replace(drawn.training, gram=gram))
    return drawn, kept


def span_is_sound(sample: Sample, weighting: Weighting, tolerated: float = -1) -> bool:
    """Tell whether the span can be trusted: whether leaving a row out hardly changes the kernel.

    The span follows the kernel weights only to first order. It cannot see that a kernel learned
    from the row's label or from its group, or that the label helped to pick a few kernels out of
    many unlike ones, which are called sources here. A search only ranks its candidates, so it may
    accept kernels that learned up to `tolerated` parameters from the labels. By default no use of
    the labels is accepted.
    """
    kernel = sample.views.kernel
    use = kernel._label_use()
    if sample.rows.groups is not None or (use.is_possible and use.n_parameters > tolerated):
        return False
    # The members of one bank are so alike that they count as one source.
    sources = np.arange(kernel.n_kernels)
    for family in kernel.families():
        sources[family] = family[0]
    # A table's trend, text and interactions only add to its four kernels, and are no new sources.
    for part in kernel.parts_ if isinstance(kernel, Joined) else ():
        if isinstance(part.kernel, TableKernel):
            sources[part.positions] = sources[part.positions[0] - 1]
    n_sources = len(np.unique(sources[sample.scaled.usable]))
    # Weights that are fixed before the fit have read the labels, and the span cannot follow them at
    # all.
    if weighting.kernel_weighting != "margin":
        return weighting.kernel_weighting == "uniform" or n_sources <= 2
    # Dense weights pick nothing. Sparse ones may pick among four sources, or one for each 100 rows.
    return weighting.effective_p >= 2 or n_sources <= max(4, np.count_nonzero(sample.weights) / 100)


# The relevances, C and any calibration are chosen on the rows that then judge them, so a few nats
# of their gain over a constant are luck. A model that gains this many keeps half of its scores'
# range. Of 450 small generated tables of classes, 28 lose 5% to a constant without this guard and 8
# with it, and on 300 real rows it costs 0.1% of the log loss. Of 441 regressions, 41 and 3 do.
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

        Without row i, its score f_i would fall by a_i S_i, where a_i is its coefficient and S_i its
        span. A distinct row that holds several independent observations (its `draws`) loses only
        one of them, and so moves less. `scores` is the result of ``fit.scores()``, if known.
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

        A fold has the share of each given row's weight that it holds out. `draws` is only stored.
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
        return self.fits[0].weights[:1, self.fits[0].usable]

    @property
    def shares(self) -> Array:
        """The held-out rows' weights, scaled to sum to 1."""
        return self.weights / self.weights.sum()

    @property
    def effective_weights(self) -> Array:
        """The held-out rows' weights, in units of independent observations.

        A likelihood with these weights can be set against a prior, whatever the scale of the user's
        weights. Over the whole sample they would sum to Kish's effective sample size, (sum of w)^2
        / (sum of w^2), where w is the weight of an independent observation or of a group.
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
        """The number of independent observations or groups that were held out, at any weight."""
        if self.groups is None:
            return float(self.draws[np.unique(self.rows)].sum())
        return len(np.unique(self.groups))

    @cached_property
    def margins(self) -> Array:
        """Each held-out row's least margin, among the binary problems that its class is in."""
        return self.fits[0].multiclass.margins(self.scores, self.y)

    @property
    def row_margins(self) -> Array:
        """The `margins` by distinct row. A row that was not held out gets -1, and so is wrong."""
        margins = np.full(len(self.sample.y), -1.0)
        margins[self.rows] = self.margins
        return margins

    def loss(self) -> Array:
        """Return the mean held-out loss by which C is chosen. A regression has one for each target.

        Each training loss names its own criterion: the hinge's, for one, is a smoothed error rate.
        """
        fit, task = self.fits[0], self.fits[0].task
        if isinstance(task, Regression):
            return self.shares @ task.loss_type.criterion(task.columns(self.y), self.scores)
        assert isinstance(task, Classification)
        return self.shares @ task.loss_type.class_criterion(fit.multiclass, self.scores, self.y)

    def trusted_share(self, mean_gain: float | Array) -> Array:
        """Return the share of the scores' departure from a constant that a model should keep.

        This is the one guard against a gain that came by luck. If the scores gain G nats on a
        constant, the share is G / (G + `_GAIN_BY_LUCK`). `mean_gain` is that gain in log likelihood
        for the average held-out row, by weight. It is multiplied by the plain count of independent
        observations, since one very common row would make their effective number tiny.
        """
        gain = np.maximum(mean_gain * self.n_units, _LEAST_GAIN)
        return gain / (gain + _GAIN_BY_LUCK)


_SPAN_ACCURACY = 1e-3  # A difference of two precisions is lost in their errors below this share.
_MAX_SHIFT = 30.0  # A larger shift of the log odds, or of a log mean, changes no choice.
_N_BISECTIONS = 20


def _shifts(
    problem: Problem, coef: Array, spans: Array, scores: Array, shares: Array, points: Array
) -> Array:
    """Return how far each row's score f moves when the row loses its entry in `shares` of weight.

    A span takes the loss of all other rows for quadratic. That is far off for rows with the same X,
    which have the same code in `points`: without a point's only positive row, its log odds fall
    without limit, and one Newton step lowers them by about 1. A search would then reward a C that
    memorises every point. So the loss at the row's own point stays exact here. The shift d solves

        P d + s a - (c - s) (a(f + d) - a(f)) = 0

    where a is the row's coefficient, a(f) is minus the slope of its loss at f, s is its share, and
    c is the weight of its whole point over its own. P is the curvature with which the other points
    and the penalty hold f in place: 1 / span, less that of the point's other rows.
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
) -> list[Array]:
    """Return stratified folds, each as the share of every given row's weight that it holds out.

    Each of the `groups` stays in one fold. Without groups, so do the copies of a distinct row,
    unless `draws` says that they are several independent observations. A class that a fold would
    take whole is not held out, so that no problem is lost.

    Without a `seed`, rows of equal target are dealt in the order of their kernel density. The folds
    then cover the same regions, and do not depend on the order of the rows or columns.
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

    # The units' first draws go to the folds in turn, and their further draws at random. If those
    # went in turn too, they would always be there to predict the first.
    dealt = np.zeros((n_folds, len(counts)))
    dealt[np.arange(len(order)) % n_folds, order] = 1
    further = counts[order].astype(np.int64) - 1
    dealt[:, order] += np.random.default_rng(0).multinomial(further, [1 / n_folds] * n_folds).T
    folds = np.zeros((n_folds, len(y)))
    folds[:, live] = (dealt / counts)[:, unit_of]
    strata = sample.task.strata(y)
    for fold in folds:
        is_lost = np.bincount(strata, sample.row_weights * (1 - fold)) == 0
        fold[is_lost[strata]] = 0
    return [fold for fold in folds if fold.any()]


def shuffled(y: Array, seed: int) -> Array:
    """Return the positions in the order of their targets, and at random among equal ones."""
    return np.lexsort((np.random.default_rng(seed).random(len(y)), y))
