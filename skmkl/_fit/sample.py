"""The training rows as the solver sees them: distinct, weighted, and with their scaled Grams."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .._data.tables import is_distributed
from .._gram import Gram
from .._gram.factory import TrainingGram, make_gram
from .._gram.scaling import Scaled, scale_kernels
from .._model.views import Views
from .._utils.arrays import Array
from .._utils.progress import show_stage
from ..kernels import Kernel
from ..kernels._joined import Joined, Part
from . import entries
from .kernel_rows import kernel_rows, live_rows
from .params import Params
from .rows import Rows
from .tasks import Classification, Task
from .views import fit_views, stack_views


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows with their fitted kernels. Fits that are given one sample share its Grams and scales.

    `gram`, `y` and `weights` are for the distinct rows; `row_weights` for the rows as given.
    """

    rows: Rows
    views: Views
    training: TrainingGram
    row_weights: Array
    scaling: str | None
    scale_factor: float = 1.0  # multiplies every kernel's scale

    @property
    def gram(self) -> Gram:
        return self.training.gram

    @property
    def inverse(self) -> Array:
        return self.training.inverse

    @cached_property
    def y(self) -> Array:
        return self.rows.y[self.training.first]

    @cached_property
    def weights(self) -> Array:
        return np.bincount(self.inverse, self.row_weights, len(self.y))

    @cached_property
    def scaled(self) -> Scaled:
        views = self.views
        return scale_kernels(
            self.gram, views.kernel, self.weights, self.scaling, lambda: views.kernel_names
        ).times(self.scale_factor)

    def exact_part(self) -> "Sample":
        """The exact kernels on as many of the rows as they are known for."""
        if self.gram.is_exact:
            return self
        exact = self.gram.exact_sample()
        given, everyone = self.training.first[exact.rows], np.arange(len(exact.rows))
        weights = self.weights[exact.rows]
        rows = self.rows.take(given, weights)
        keys = self.training.keys[given]
        training = TrainingGram(self.views.kernel, exact.gram, everyone, everyone, keys)
        return Sample(rows, self.views, training, weights, self.scaling)

    def with_bank(self, name: str, bank: Kernel, gram: Gram, scaling: str | None) -> "Sample":
        """The same distinct rows under other kernels, whose Gram the caller has. For searches."""
        joined = Joined().join([Part(name, bank, None, np.arange(bank.n_kernels))])
        views = Views.of(joined, [name], [bank.n_kernels])
        training = replace(self.training, kernel=joined, gram=gram, prepared=None)
        return replace(self, views=views, training=training, scaling=_resolve(scaling, views, True))


def build_sample(params: Params, task: Task, rows: Rows, store: bool = True) -> Sample:
    """Fit the kernels, merge the rows and make the Gram, which `store` lets into the cache."""
    return on_fitted_kernels(params, task, rows, fit_kernels(params, task, rows), store)


def on_fitted_kernels(
    params: Params, task: Task, rows: Rows, views: Views, store: bool = True
) -> Sample:
    """The sample of some rows under kernels that are fitted already."""
    weights = task.weigh(rows.y, rows.weights)
    show_stage("computing kernel values")
    training = make_gram(
        views.kernel,
        rows.X,
        rows.y,
        weights,
        rank=params.approximation_rank,
        seed=params.seed,
        resources=params.resources,
        # cvxopt reads each Gram once, and its size limits are to be met before any is computed.
        store=store and params.weighting.chosen_solver == "newton",
        max_cell_size=params.max_cell_size,
    )
    scaling = _resolve(params.scaling, views, params.weighting.positive)
    return _softened(params, task, Sample(rows, views, training, weights, scaling))


def subsample(
    params: Params, task: Task, sample: Sample, rows: Rows, strict: bool = True
) -> Sample:
    """The same rows with less weight. The Grams are kept unless the other rows have shaped them.

    Without `strict` only their labels count, which is enough for choosing a parameter.
    """
    kernel = sample.views.kernel
    if not sample.gram.is_exact or (strict and kernel.uncovered) or kernel._label_use().is_possible:
        return build_sample(params, task, rows)
    return reweighted(params, task, sample, rows)


def reweighted(params: Params, task: Task, sample: Sample, rows: Rows) -> Sample:
    """The sample's kernels and Grams, under other weights of its rows."""
    weights = task.weigh(rows.y, rows.weights)
    return _softened(params, task, replace(sample, rows=rows, row_weights=weights))


def _softened(params: Params, task: Task, sample: Sample) -> Sample:
    """Under "auto" scaling, the heaviest class's rows get as soft a margin as unweighted rows.

    A weight acts only on a row whose coefficient is at its bound. Heavy rows would be memorised
    before they reach it, and their class would then be predicted no more often than without.
    """
    if params.scaling != "auto":
        return sample
    return replace(sample, scale_factor=task.emphasis(sample.y, sample.weights))


def fit_kernels(params: Params, task: Task, rows: Rows) -> Views:
    weights = task.weigh(rows.y, rows.weights)
    if not weights.any():
        raise ValueError("class_weight gives every row a weight of zero. Keep 2 classes or more.")
    show_stage("fitting the kernels")
    chosen = entries.live_entries(params.kernels)
    if entries.is_precomputed(params.kernels):
        if not params.gram_kind.is_exact or params.missing != "error":
            raise ValueError(
                "approximation_rank and missing do not apply to precomputed kernels. "
                f"Leave them at their defaults, or use Lookup. {entries.USE_LOOKUP}"
            )
        return stack_views(chosen, rows.X)
    classes = task.classes if isinstance(task, Classification) else None

    def fitted_on(some: Rows) -> Views:
        y = task.kernel_targets(some.y, some.weights)
        return fit_views(params, chosen, some, y, classes, rows.X)

    some = kernel_rows(params, rows, weights, task.strata(rows.y))
    views = fitted_on(some)
    is_sample = len(some.y) < np.count_nonzero(weights) and not is_distributed(rows.X)
    if is_sample and views.kernel._is_cross_fitted():  # each row's features come from the fit
        return fitted_on(live_rows(rows, weights))
    return views


def _resolve(scaling: str | None, views: Views, positive: bool) -> str | None:
    """What "auto" means. Between sources the tail would favour whichever has few dimensions."""
    if scaling != "auto":
        return scaling
    kernel = views.kernel
    one_bank = isinstance(kernel, Joined) and len(kernel.families()) == len(kernel.selections) == 1
    return "tail" if one_bank and positive else "variance"
