"""The scores of rows that a fit has not seen: by leave-one-out where that is sound, or by folds."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._fit.fit import fit
from .._fit.params import Params
from .._fit.result import Fit
from .._fit.sample import Sample, reweighted, subsample
from .._fit.tasks import Classification, Regression, Supervised
from .._utils.arrays import Array
from .._utils.limits import LIMITS
from .draws import count_draws
from .folds import make_folds
from .leave_one_out import leave_one_out_scores
from .sampling import search_sample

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
