"""From the training rows to the sample that a solver sees.

`Rows` are the checked input of a fit. `build_sample` fits the kernels to them, merges identical
rows, and builds the kernels' Gram. The result is a `Sample`, which many fits can share.

There are two ways to work on only some of the rows, and both classes have them. `reweighted` keeps
every row in its place and changes the weights, as a fold needs. `draw` takes a subsample of many
rows, to save time. Throughout, the rows that have weight are called *live*.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from .._data.containers import (
    Columns,
    DaskBlocks,
    DaskTable,
    Data,
    column_labels,
    is_distributed,
    take_columns,
    take_rows,
)
from .._data.hashing import RowSketch, row_keys, scramble
from .._data.schema import Schema
from .._data.table import Table, column_moments
from .._data.targets import shared_groups
from .._gram import Gram, TrainingGram, make_gram, max_kernel_rows, row_lottery
from .._gram.scaling import Scaled, scale_kernels
from .._model.views import Views, member_names
from .._utils.arrays import Array, evenly_spaced
from .._utils.progress import show_stage
from ..kernels import RBF, Kernel
from ..kernels._absent import Absence, MeanImputed
from ..kernels._bank import Joined, Part, StackBank, naming_errors
from ..kernels._distances import dense
from ..kernels._kernel import FitContext, as_kernel
from ..kernels._numeric import Gaussians
from .entries import USE_LOOKUP, SomeViews, stack_positions, view_columns
from .tasks import Classification, Params, Task

# A subsample keeps at least this many rows of a rare class: to fit the kernels, and for a search.
_LEAST_FOR_KERNELS, _LEAST_FOR_SEARCH = 500, 10
# A search takes a subsample only if the rows are this many times as many. On slightly fewer rows it
# would save less time than the final fit loses in its warm start.
_LEAST_SAVING = 1.5
# Large groups are sampled in pieces of about this many rows, so that a subsample has enough groups.
_PIECE_ROWS = 32
# Under missing="predict_view", a view's mean in feature space is taken over this many rows.
_MEAN_ROWS = 512
# Each table bank learns its relevances alone. With fewer rows than this for each of many banks,
# those that fit by chance would hide the few that hold a signal, so the relevances stay equal. On
# 80 rows of 150 views this gains 4 points of accuracy, and takes a sixth of the time.
_ROWS_PER_TABLE = 10


@dataclass(frozen=True, eq=False)
class Rows:
    """The training rows: X as the kernels read it, y as the task reads it, and sample weights."""

    X: Data
    y: Array
    weights: Array
    schema: Schema
    groups: Array | None = None  # Each row's group, if some rows share one.
    has_groups: bool = False  # Whether the user gave groups, even a separate one for each row.
    is_reweighted: bool = False  # If so, the rows that have no weight count as left out.
    taken: Array | None = None  # If these rows are a copy of only some, their `origins`.

    def reweighted(self, factors: Array) -> "Rows":
        """Return the same rows with their weights multiplied. A factor of 0 leaves a row out."""
        return replace(self, weights=self.weights * factors, is_reweighted=True)

    def draw(self, n_rows: int, seed: int, strata: Array) -> "Rows":
        """Return a random subsample of about `n_rows` rows that have weight, in local memory.

        `strata` has a code for each row, such as its class. Rare strata are oversampled, and the
        weights are multiplied by the inverse sampling rates, normalised to mean 1. The choice
        depends only on the seed and the rows' values, so Dask data and local data give the same
        model.
        """
        live = np.flatnonzero(self.weights)
        if len(live) <= n_rows:
            is_whole = len(live) == len(self.y) and not is_distributed(self.X)
            return self if is_whole else self.take(live, self.weights[live])
        order = live[row_lottery(row_keys(self.X)[live], self.y[live], seed)]
        sizes = np.bincount(strata[order])
        # Quotas are proportional to the strata's sizes, but at least `least` where possible.
        least = min(_LEAST_FOR_KERNELS, n_rows // len(sizes) + 1)
        quotas = np.minimum(np.maximum(sizes * n_rows // len(live), least), sizes)
        chosen = np.concatenate([order[strata[order] == k][:n] for k, n in enumerate(quotas)])
        factors = np.repeat(sizes / np.maximum(quotas, 1), quotas)
        return self.take(chosen, self.weights[chosen] * factors / factors.mean())

    def take(self, positions: Array, weights: Array) -> "Rows":
        """Return a copy of the rows at these positions, with new weights."""
        X, y = take_rows(self.X, positions), self.y[positions]
        groups = None if self.groups is None else self.groups[positions]
        taken = self.origins(positions)
        return replace(self, X=X, y=y, weights=weights, groups=groups, taken=taken)

    @cached_property
    def sketch(self) -> RowSketch:
        """A small hash of the rows and labels, by which a model recognises its training rows.

        The rows that `reweighted` has left out are not in it.
        """
        if not self.is_reweighted:
            return RowSketch.of(self.X, self.y)
        live = np.flatnonzero(self.weights)
        return RowSketch.of(take_rows(self.X, live), self.y[live])

    def origins(self, positions: Array) -> Array:
        """Convert positions in these rows, which may be a subsample, to those in the user's X."""
        return positions if self.taken is None else self.taken[positions]


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows with their fitted kernels and Gram, and the parameters and task that these are for.

    Identical rows are merged. `gram`, `y` and `weights` are indexed by the distinct rows, and
    `rows`, `row_weights` and `inverse` by the rows as they were given.
    """

    params: Params
    task: Task
    rows: Rows
    row_weights: Array  # The weights in the loss, which include the class weights.
    views: Views
    training: TrainingGram
    left_out: tuple[int, ...] = ()  # The positions of any kernels that are to get no weight.

    @property
    def gram(self) -> Gram:
        """The kernels' values on the distinct rows, before any scaling."""
        return self.training.gram

    @property
    def inverse(self) -> Array:
        """For each of the original `rows`, its position among the distinct (merged) rows."""
        return self.training.inverse

    @cached_property
    def y(self) -> Array:
        """The distinct rows' targets."""
        return self.rows.y[self.training.first]

    @cached_property
    def weights(self) -> Array:
        """The distinct rows' weights in the loss."""
        return np.bincount(self.inverse, self.row_weights, len(self.y))

    @property
    def scaling(self) -> str | None:
        """The `scaling` parameter, with "auto" replaced by its meaning for these kernels.

        It is "tail" if the kernels all read the same columns, include exactly one bank of widths,
        and have non-negative weights. Otherwise it is "variance". The tail is the part of a
        kernel's variance that lies beyond its largest sqrt(n) eigenvalues.
        """
        if self.params.scaling != "auto":
            return self.params.scaling
        # Among views of different columns, tail scaling would favour the low-dimensional ones.
        bank = self.views.kernel
        is_one_bank = isinstance(bank, Joined) and len(bank.families()) == len(bank.selections) == 1
        return "tail" if is_one_bank and self.params.weighting.positive else "variance"

    @cached_property
    def scale_factor(self) -> float:
        """An extra divisor of every kernel under ``scaling="auto"``, so that class weights work.

        It is (mean weight in the heaviest class) / (mean weight of all rows), or 1 if that is near
        1; see `Classification.emphasis`. A row's weight only raises the upper limit of its dual
        coefficient, and has no effect while the coefficient is below that limit. Heavy rows would
        just be memorised, and their class predicted no more often than without weights. Smaller
        kernels need larger coefficients, which do reach their limits.
        """
        return self.task.emphasis(self.y, self.weights) if self.params.scaling == "auto" else 1.0

    @cached_property
    def scaled(self) -> Scaled:
        """The kernels divided by their scales, with their variances and which are constant."""
        views = self.views
        scaled = scale_kernels(
            self.gram,
            views.kernel,
            self.weights,
            self.scaling,
            lambda: views.kernel_names,
            self.params.may_sample_scales,
        )
        return scaled.times(self.scale_factor).without(self.left_out)

    def reweighted(self, factors: Array) -> "Sample":
        """Return the same kernels and Gram, with each given row's weight multiplied by a factor."""
        rows = self.rows.reweighted(factors)
        return replace(self, rows=rows, row_weights=self.task.weigh(rows.y, rows.weights))

    def refitted(self, strict: bool = True) -> "Sample":
        """Return a fold's training sample, with the kernels fitted again if they could leak.

        This sample comes from `reweighted`, so its kernels were fitted on all the rows, including
        the held-out ones. They are fitted again if they may have read the labels, or if they have
        landmarks. With `strict`, they are also fitted again if they learned anything from X that
        the bounds do not cover, such as a fitted transformer. That leak is too small to affect the
        choice of a parameter, so searches pass False.
        """
        bank = self.views.kernel
        saw_left_out_rows = bank._label_use().is_possible or (strict and bank.uncovered)
        if saw_left_out_rows or self.params.approximation_rank is not None:
            return build_sample(self.params, self.task, self.rows)
        return self

    def stored(self, least_cache: float = 0) -> "Sample":
        """Return the sample with its exact kernels' values in memory, if the cache has room.

        The cache is first raised to `least_cache` megabytes. If the Gram stays the same, so does
        the sample, which then keeps the scales that it has measured.
        """
        gram = self.gram.with_cache_of_at_least(least_cache).for_repeated_use()
        if gram is self.gram:
            return self
        return replace(self, training=replace(self.training, gram=gram))

    def is_drawn_whole(self, n_rows: int) -> bool:
        """Tell whether `draw` would return this sample itself, as it has hardly more rows."""
        return bool(np.count_nonzero(self.weights) <= _LEAST_SAVING * n_rows)

    def draw(
        self, n_rows: int, by_point: bool = True, exact: bool = False
    ) -> tuple["Sample", Array]:
        """Return a subsample of about `n_rows` distinct rows, and their positions in this sample.

        The subsample is stratified, and keeps the fitted kernels. If there are at most
        `_LEAST_SAVING` times `n_rows` rows with weight, this sample itself is returned.

        Parameters
        ----------
        by_point
            Whether rows with the same X and different targets are kept or dropped together.
            Keeping only one of them would hide the noise in the targets.
        exact
            If True, the drawn rows are copied, and their exact Gram is built. If False, the Gram is
            a view of this one, and the rows that were not drawn stay in `rows` with zero weight.
            `inverse` maps them to row 0, so no bound may be computed from the new sample.
        """
        training, live = self.training, np.flatnonzero(self.weights)
        if self.is_drawn_whole(n_rows):
            return self, np.arange(len(self.y))
        kept = self._stratified(live, n_rows, by_point)
        if exact:
            weights = np.bincount(self.inverse, self.rows.weights)[kept]
            rows = self.rows.take(training.first[kept], weights)
            params = replace(self.params, approximation_rank=None)
            drawn = build_sample(params, self.task, rows, self.views)
            return drawn, kept[drawn.training.first]
        is_kept = np.isin(self.inverse, kept)
        inverse = kept.searchsorted(self.inverse) * is_kept
        gram, first = self.gram.take(kept), training.first[kept]
        training = replace(training, gram=gram, first=first, inverse=inverse)
        rows, row_weights = self.rows.reweighted(is_kept), self.row_weights * is_kept
        return replace(self, rows=rows, row_weights=row_weights, training=training), kept

    def _stratified(self, live: Array, n_rows: int, by_point: bool) -> Array:
        """Return a sorted, stratified sample of about `n_rows` of the distinct rows `live`.

        Each stratum keeps at least `_LEAST_FOR_SEARCH` rows, if it has them. Distinct rows are
        sorted by target and then by hash, so evenly spaced ones are a random sample. If there are
        groups, they are shuffled, and the first ones are taken; large groups are split into pieces
        beforehand. With `by_point` and no groups, the rows that have the same X count as a group.
        """
        first = self.training.first
        groups = None if self.rows.groups is None else self.rows.groups[first]
        if groups is None and by_point:
            groups = shared_groups(self.training.keys[first], len(first))
        if groups is not None:
            # Split each group into pieces of about `_PIECE_ROWS` rows, and shuffle the pieces by
            # sorting the hashes of their codes.
            n_pieces = np.bincount(groups[live])[groups[live]] // _PIECE_ROWS + 1
            pieces = groups[live] + len(first) * (live % n_pieces)
            live = live[np.argsort(scramble(pieces.astype(np.uint64)), kind="stable")]
        strata, kept = self.task.strata(self.y[live]), []
        for stratum in np.unique(strata):
            rows = live[strata == stratum]
            quota = max(round(n_rows / len(live) * len(rows)), _LEAST_FOR_SEARCH)
            kept.append(rows[evenly_spaced(len(rows), quota)] if groups is None else rows[:quota])
        return np.sort(np.concatenate(kept))

    def with_bank(self, name: str, bank: Kernel, gram: Gram, scaling: str | None) -> "Sample":
        """Return the same distinct rows under one bank of Gaussian widths, as a view called `name`.

        `gram` holds the bank's values on those rows. The search for a width uses this to change the
        kernels without merging the rows again.
        """
        joined = Joined().join([Part(name, bank, None, np.arange(bank.n_kernels))])
        views = Views.of(joined, [name], [bank.n_kernels])
        training = replace(self.training, kernel=joined, gram=gram)
        # For one bank of widths, "auto" means "tail". Passing "tail" explicitly turns off
        # `scale_factor`, so that class weights do not change the scales.
        params = replace(self.params, scaling="tail" if scaling == "auto" else scaling)
        return replace(self, params=params, views=views, training=training)


def build_sample(
    params: Params, task: Task, rows: Rows, views: Views | None = None, store: bool = True
) -> Sample:
    """Fit the kernels unless they are given as `views`, merge identical rows, and build the Gram.

    With `store`, the kernel values are computed now and kept, if the cache can hold them.
    """
    views = views or fit_kernels(params, task, rows)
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
    return Sample(params, task, rows, weights, views, training)


def fit_kernels(params: Params, task: Task, rows: Rows) -> Views:
    """Fit each view's kernel to the rows that have weight, or to a subsample if they are many.

    A subsample is taken only for Dask data, or when an approximated fit has a "table" kernel.
    Precomputed kernels have nothing to fit, and are only grouped into views.
    """
    rows = replace(rows, weights=task.weigh(rows.y, rows.weights))
    if not rows.weights.any():
        raise ValueError("class_weight gives every row a weight of zero. Keep 2 classes or more.")
    show_stage("fitting the kernels")
    rank, strata = params.approximation_rank, task.strata(rows.y)
    if params.is_precomputed:
        if rank is not None or params.missing != "error":
            raise ValueError(
                "approximation_rank and missing do not apply to precomputed kernels. "
                f"Leave them at their defaults, or use Lookup. {USE_LOOKUP}"
            )
        positions = stack_positions(params.entries, np.asarray(rows.X))
        names, sizes = list(positions), [len(of_view) for of_view in positions.values()]
        bank = StackBank(np.concatenate(list(positions.values())), member_names(names, sizes))
        return Views.of(bank, names, sizes)
    reads_tables = params.n_tables or isinstance(rows.X, DaskTable)
    if is_distributed(rows.X) and not reads_tables:
        return _fit_views(params, task, _with_same_moments(rows), rows)
    n_live = int(np.count_nonzero(rows.weights))
    n_drawn = max_kernel_rows(rank) if reads_tables else n_live
    views = _fit_views(params, task, rows.draw(n_drawn, params.seed, strata), rows)
    # A cross-fitted kernel, such as one after a target encoder, computes the training rows'
    # features during its fit, so it must be fitted on all of them.
    if n_drawn < n_live and not is_distributed(rows.X) and views.kernel._is_cross_fitted():
        return _fit_views(params, task, rows.draw(n_live, params.seed, strata), rows)
    return views


def _with_same_moments(rows: Rows) -> Rows:
    """Return a few rows of a Dask array, rescaled to the whole array's column means and variances.

    Kernels take their widths and scales from those moments, so they can be fitted on these rows in
    place of an array that may not fit in memory. The moments are weighted by the sample weights,
    and the returned rows have weight 1.
    """
    blocks, live = DaskBlocks(rows.X, _dense_floats), np.flatnonzero(rows.weights)
    chosen = live[evenly_spaced(len(live), int(np.clip(len(live) // 10, 2, 1024)))]
    X = blocks.take(chosen)
    origin = X[0]

    def sums(chunk: Array, shares: Array) -> Array:
        """Return weighted sums of x - origin and of its square. The shift avoids cancellation."""
        return np.array([shares @ (chunk - origin), shares @ (chunk - origin) ** 2])

    offset, squares = blocks.sum(sums, live, rows.weights[live] / rows.weights.sum())
    # A column that is constant in these rows needs some variation, to be scaled to its variance.
    X = np.where(np.ptp(X, axis=0) == 0, np.arange(len(X))[:, None] % 2, X)
    means, variances = column_moments(X, None)
    ratio = np.sqrt(np.maximum(squares - offset**2, 0) / np.maximum(variances, 1e-300))
    return Rows(origin + offset + (X - means) * ratio, rows.y[chosen], np.ones(len(X)), rows.schema)


def _dense_floats(chunk: Any) -> Array:
    return dense(Table.of(chunk).floats())


def _fit_views(params: Params, task: Task, rows: Rows, whole: Rows) -> Views:
    """Fit each view's kernel to `rows`, and join them all into one bank.

    `rows` may be a subsample of the training rows `whole`, which are read only for their number,
    and to see whether a view is wholly missing in any. Such a view is imputed by its mean in
    feature space. Under ``missing="predict_view"`` it also gets an `Absence` kernel, which lets the
    model learn from whether the view is missing.
    """
    entries = params.entries
    selections = view_columns(entries, rows.X)
    context = _fit_context(params, task, rows, selections, int(np.count_nonzero(whole.weights)))
    classes = task.classes if isinstance(task, Classification) else None
    # A table kernel that is given no labels keeps equal relevances.
    is_crowded = params.has_many_tables and len(rows.y) < _ROWS_PER_TABLE * params.n_tables
    equal_relevances = is_crowded if params.equal_relevances is None else params.equal_relevances
    may_learn = context.y is not None and not isinstance(params.kernels, SomeViews)
    learns_from_absence = may_learn and params.missing == "predict_view"

    # One kernel serves each batch of views. Only plain Gaussians on the same columns are batched,
    # so that they share their distances.
    batches: dict[tuple[Columns, int | None], list[int]] = defaultdict(list)
    for view, (entry, columns) in enumerate(zip(entries, selections, strict=True)):
        batches[columns, None if _is_plain_gaussian(entry.kernel) else view].append(view)

    table, parts, view_of = Table.of(rows.X), [], []
    for (columns, _), views in batches.items():
        entry = entries[views[0]]
        with naming_errors(entry.name, columns, rows.X):
            if len(views) > 1:
                kernel: Kernel = Gaussians([entries[view].kernel.gamma for view in views])
            else:
                kernel = as_kernel(entry.kernel, classes)
            X = table.select(columns).native
            is_ever_absent = params.missing != "error" and _is_ever_absent(whole.X, columns)
            y = None if equal_relevances and entry.is_table else context.y
            kernels = _fit_kernel(kernel, X, replace(context, y=y), params.missing, is_ever_absent)
            # Views of the same columns are absent together, so only the first learns from that.
            if is_ever_absent and learns_from_absence and selections.index(columns) == views[0]:
                absence = Absence().fit(X, None, rows.weights)
                kernels += [absence] if 0 < absence.share_ < 1 else []
        parts += [(entry.name, kernel, columns) for kernel in kernels]
        # Gaussians that were batched have a view each, and otherwise the kernels share one view.
        view_of += [np.resize(views, kernel.n_kernels) for kernel in kernels]

    # The bank orders its kernels by view, so those of one batch need not be consecutive.
    positions = np.concatenate(view_of).argsort(kind="stable").argsort()
    positions_of = np.split(positions, np.cumsum([len(views) for views in view_of[:-1]]))
    bank = Joined().join([Part(*part, k) for part, k in zip(parts, positions_of, strict=True)])
    return Views(bank, [entry.name for entry in entries], np.sort(np.concatenate(view_of)))


def _fit_context(
    params: Params, task: Task, rows: Rows, selections: list[Columns], n_rows: int
) -> FitContext:
    """Return what each kernel's `fit` may know of the training rows, besides its own columns.

    That is the targets, weights and groups, and whether the Gram will be approximated by cells.
    With several "table" views, there is also a function that returns X restricted to the union of
    their columns. `selections` has each view's columns, and `n_rows` counts the whole table's rows.
    """
    views = zip(params.entries, selections, strict=True)
    of_tables = [columns for entry, columns in views if entry.is_table]
    all_views = None
    if len(of_tables) > 1:
        every = np.arange(len(column_labels(rows.X)))
        read = [every if columns is None else np.ravel(columns) for columns in of_tables]
        all_views = partial(take_columns, rows.X, tuple(np.unique(np.hstack(read)).tolist()))
    y = task.kernel_targets(rows.y, rows.weights)
    weights = None if (rows.weights == 1).all() else rows.weights
    is_large = params.approximation_rank == "auto"
    return FitContext(y, weights, rows.groups, is_large, all_views, n_rows=n_rows * is_large)


def _fit_kernel(
    kernel: Kernel, X: Any, context: FitContext, missing: str, is_ever_absent: bool
) -> list[Kernel]:
    """Fit one view's kernel, and return it in a list with any kernels that its fit adds.

    For example, a "table" kernel adds kernels for a linear trend and for text columns. If a
    training row may lack the view (`is_ever_absent`), or `missing` is "ignore_view", the kernel is
    first wrapped in `MeanImputed`, which maps such a row to the view's mean in feature space.
    """
    if is_ever_absent or missing == "ignore_view":
        kernel = MeanImputed(kernel, None if missing == "ignore_view" else _MEAN_ROWS)
    parts = kernel._fit_parts(X, context)
    if is_ever_absent:
        # That mean comes from the rows, and the bounds have no penalty for it.
        parts[0].uncovered = ("the mean that stands for a missing view", *parts[0].uncovered)
    return parts


def _is_plain_gaussian(kernel: Any) -> bool:
    """Tell whether this is an RBF of a valid, fixed width, which can share distances with others.

    Such kernels are merged into one `Gaussians` bank, and their own `fit` is never called. An RBF
    with invalid parameters therefore gives False, so that its `fit` runs and raises the error.
    """
    return (
        type(kernel) is RBF
        and isinstance(kernel.gamma, float | int | np.floating | np.integer)
        and not isinstance(kernel.gamma, bool)
        and isinstance(kernel.normalize, bool)
        and bool(0 <= kernel.gamma < np.inf)
    )


def _is_ever_absent(X: Any, columns: Columns) -> bool:
    """Tell whether a training row may lack these columns. Dask data is not read to find out."""
    return is_distributed(X) or bool(Table.of(take_columns(X, columns)).missing_rows().any())
