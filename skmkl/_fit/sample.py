"""The training rows as the solver sees them: distinct, weighted, and with their scaled Grams.

The entries of `kernels`, fitted to the training rows.

The rows that the kernels are fitted on: all that have weight, or a few if they are many.

The training rows, read and checked.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from .._data.containers import (
    Columns,
    as_list,
    as_stack,
    as_table,
    check_shape,
    column_labels,
    has_labels,
    is_distributed,
    is_frame,
    is_list_like,
    select_each,
    take_columns,
    take_rows,
)
from .._data.distributed import DaskBlocks, DaskTable, row_chunks
from .._data.hashing import RowSketch, row_keys
from .._data.schema import (
    ColumnFinder,
    ListSchema,
    Schema,
    StackSchema,
    TableSchema,
    require_columns,
)
from .._data.table import as_floats, column_moments, missing_rows
from .._gram import Gram
from .._gram.factory import TrainingGram, make_gram
from .._gram.points import row_lottery
from .._gram.scaling import Scaled, scale_kernels
from .._model.views import Views, member_names
from .._utils.arrays import Array, evenly_spaced
from .._utils.limits import LIMITS
from .._utils.progress import show_stage
from ..kernels import RBF, Kernel
from ..kernels._adapters import Absence, MeanImputed
from ..kernels._bank import Joined, Part, StackBank, as_kernel, naming_errors
from ..kernels._distances import dense
from ..kernels._stationary import Gaussians
from . import entries
from .entries import Entry, SomeViews, refuse_kernels_as_columns
from .tasks import Classification, Params, Task


@dataclass(frozen=True, eq=False)
class Rows:
    """X as the kernels read it, with targets (positions, for classes) and weights."""

    X: Any
    y: Array
    weights: Array
    schema: Schema
    groups: Array | None = None  # each row's group, if some rows share one
    taken: Array | None = None  # their positions among the rows as given, if these are only some
    used: Array | None = None  # the rows of a subset. The others stay, with no weight
    has_groups: bool = False  # whether fit was given groups, even one for each row

    def subset(self, positions: Array) -> "Rows":
        """Some of the rows. One that is listed twice counts twice."""
        counts = np.bincount(positions, minlength=len(self.y))
        return replace(self, weights=self.weights * counts, used=positions)

    def take(self, positions: Array, weights: Array) -> "Rows":
        """Some of the rows and no others, with new weights."""
        groups = None if self.groups is None else self.groups[positions]
        X, taken = take_rows(self.X, positions), self.origins(positions)
        return replace(
            self, X=X, y=self.y[positions], weights=weights, groups=groups, taken=taken, used=None
        )

    def origins(self, positions: Array) -> Array:
        """Where some of these rows stand among the rows as given."""
        return positions if self.taken is None else self.taken[positions]

    def without(self, shares: Array) -> "Rows":
        """The rows, each less a share of its weight."""
        return replace(self, weights=self.weights * (1 - shares))

    @cached_property
    def sketch(self) -> RowSketch:
        if self.used is None:
            return RowSketch.of(self.X, self.y)
        return RowSketch.of(take_rows(self.X, self.used), self.y[self.used])


def read_features(params: Params, X: Any, y: Any) -> tuple[Any, Schema]:
    """X in the form that the kernels read, and the schema that later rows must follow."""
    precomputed = entries.is_precomputed(params.kernels)
    labels = column_labels(X) if is_frame(X) else None
    if is_distributed(X):
        if params.gram_kind.is_exact or precomputed:
            raise ValueError(
                "Dask data is only fitted on features, with approximation_rank set. For an "
                "exact fit, pass X.compute()."
            )
        X = row_chunks(X)
        labels = column_labels(X) if has_labels(X) else None
    elif precomputed:
        stack = as_stack(X)
        count = len(stack) if y is None else len(np.atleast_1d(np.asarray(y)))
        check_shape(stack, count, count)
        return stack, StackSchema(count, stack.shape[2], labels)
    elif entries.takes_objects(params.kernels) and is_list_like(X):
        return as_list(X), ListSchema()
    else:
        X = as_table(X)
    return X, TableSchema(X.shape[1], labels)


_LEAST_OF_A_CLASS = 500


def kernel_rows(params: Params, rows: Rows, weights: Array, strata: Array) -> Rows:
    """Rows in this process. `weights` are those in the loss."""
    X = rows.X
    reads_tables = isinstance(X, DaskTable) or any(entries.are_tables(params.kernels))
    if reads_tables and (is_distributed(X) or not params.gram_kind.is_exact):
        count = (
            LIMITS.kernel_rows_for_cells if params.gram_kind.only_multiplies else LIMITS.kernel_rows
        )
        return rows.take(*_sample(rows, weights, strata, params.seed, count))
    if is_distributed(X):
        return Rows(*_stand_in(X, rows.y, weights), rows.schema)
    return live_rows(rows, weights)


def live_rows(rows: Rows, weights: Array) -> Rows:
    """Those that have weight, with these weights."""
    live = np.flatnonzero(weights)
    if len(live) == len(weights):
        return replace(rows, weights=weights)
    return rows.take(live, weights[live])


def some_rows(rows: Rows, weights: Array, strata: Array, seed: int, count: int) -> Rows:
    """About `count` rows in this process, with their own weights and not the loss's."""
    chosen, drawn = _sample(rows, weights, strata, seed, count)
    return rows.take(chosen, drawn / weights[chosen] * rows.weights[chosen])


def _sample(
    rows: Rows, weights: Array, strata: Array, seed: int, count: int
) -> tuple[Array, Array]:
    """Positions, and weights that make up for the share drawn from each stratum.

    The draw depends on the rows' values alone, so a Dask table and a local one give one model.
    """
    live = np.flatnonzero(weights)
    if len(live) <= count:
        return live, weights[live]
    if is_distributed(rows.X):
        keys = DaskBlocks(rows.X, row_keys).map(np.asarray, live)
    else:
        keys = row_keys(rows.X)[live]
    lottery = live[row_lottery(keys, rows.y[live], seed)]
    strata = strata[lottery]
    sizes = np.bincount(strata)
    least = min(_LEAST_OF_A_CLASS, count // len(sizes) + 1)
    quotas = np.minimum(np.maximum(sizes * count // len(live), least), sizes)
    chosen = np.concatenate([lottery[strata == k][:quota] for k, quota in enumerate(quotas)])
    factors = np.repeat(sizes / np.maximum(quotas, 1), quotas)
    return chosen, weights[chosen] * factors / factors.mean()


def _stand_in(X: Any, y: Array, weights: Array) -> tuple[Array, Array, Array]:
    """A few rows of a Dask array, moved so that each column has the whole array's moments."""
    blocks, rows = DaskBlocks(X, _dense_floats), np.flatnonzero(weights)
    shares = weights[rows] / weights.sum()
    chosen = rows[evenly_spaced(len(rows), int(np.clip(len(rows) // 10, 2, 1024)))]
    some = blocks.take(chosen)
    origin = some[0]

    def sums(chunk: Array, shares: Array) -> Array:
        return np.array([shares @ (chunk - origin), shares @ (chunk - origin) ** 2])

    offset, squares = blocks.sum(sums, rows, shares)
    some = np.where(np.ptp(some, axis=0) == 0, np.arange(len(some))[:, None] % 2, some)
    means, variances = column_moments(some, None)
    ratio = np.sqrt(np.maximum(squares - offset**2, 0) / np.maximum(variances, 1e-300))
    return origin + offset + (some - means) * ratio, y[chosen], np.ones(len(chosen))


def _dense_floats(chunk: Any) -> Array:
    return dense(as_floats(chunk))


_MEAN_ROWS = 512
_ROWS_PER_TABLE = 10


def _is_plain_gaussian(kernel: Any) -> bool:
    """Whether it is an RBF of a valid, fixed width. Others meet their own checks in `fit`."""
    return (
        type(kernel) is RBF
        and isinstance(kernel.gamma, float | int | np.floating | np.integer)
        and not isinstance(kernel.gamma, bool)
        and isinstance(kernel.normalize, bool)
        and bool(0 <= kernel.gamma < np.inf)
    )


def _selection(entry: Entry, finder: ColumnFinder) -> Columns:
    if entry.columns is None:
        return None
    with naming_errors(entry.name):
        columns = finder.find(entry.columns)
        if columns == ():
            raise ValueError('Its entry selects no columns. Check the selection, or use "drop".')
    return columns


def _groups(entries: list[Entry], X: Any) -> list[tuple[Columns, list[int]]]:
    """Columns, and the entries that one kernel serves on them: Gaussians share their distances."""
    finder: Any = ColumnFinder(X) if any(entry.columns is not None for entry in entries) else None
    groups: dict[tuple, list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        owner = None if _is_plain_gaussian(entry.kernel) else index
        groups[_selection(entry, finder), owner].append(index)
    return [(columns, members) for (columns, _), members in groups.items()]


def _may_be_lacked(whole: Any, columns: Columns) -> bool:
    """Tell whether a training row may lack these columns. Dask data is not read to find out."""
    return is_distributed(whole) or bool(missing_rows(take_columns(whole, columns)).any())


def _absence(params: Params, table: Any, y: Any, weights: Array) -> list[Kernel]:
    """Return the kernel that tells which rows lack a view, if some do and the fit may use that."""
    is_wanted = params.missing == "predict_view" and not isinstance(params.kernels, SomeViews)
    if y is None or not is_wanted:
        return []
    absence = Absence().fit(table, None, weights)
    return [absence] if 0 < absence.share_ < 1 else []


def _keeps_equal_relevances(params: Params, entries: list[Entry], n_rows: int) -> bool:
    """Each bank learns on its own, so among many, those that fit by chance would hide the few."""
    if params.equal_relevances is not None:
        return params.equal_relevances
    n_tables = sum(entry.is_table for entry in entries)
    return params.has_many_tables and n_rows < _ROWS_PER_TABLE * n_tables


def _all_views(X: Any, selections: list[Columns]) -> Callable[[], Any] | None:
    """Return a way to take the columns that any of several views reads, or None for one view."""
    if len(selections) < 2:
        return None
    positions = [range(X.shape[1]) if own is None else own for own in selections]
    return partial(take_columns, X, tuple(np.unique(np.hstack(positions)).tolist()))


def fit_views(
    params: Params, entries: list[Entry], rows: Rows, y: Any, classes: Array | None, whole: Any
) -> Views:
    """Kernels on columns of the `rows`, which are some of those in the `whole` training table.

    For a classifier, y holds positions in `classes`.
    """
    X, weights = rows.X, rows.weights
    weights_if_any = None if (weights == 1).all() else weights
    refuse_kernels_as_columns(entries, X)
    require_columns({entry.name: entry.columns for entry in entries}, X)
    groups, crowded = _groups(entries, X), _keeps_equal_relevances(params, entries, len(weights))
    tables = select_each(X, [columns for columns, _ in groups])
    kernels, companions, sizes = [], [], np.ones(len(entries), dtype=np.intp)
    all_views = _all_views(X, [own for own, members in groups if entries[members[0]].is_table])
    seen: set[Columns] = set()
    for (columns, members), table in zip(groups, tables, strict=True):
        with naming_errors(entries[members[0]].name, columns, X):
            if len(members) > 1:
                kernel: Kernel = Gaussians([entries[k].kernel.gamma for k in members])
            else:
                kernel = as_kernel(entries[members[0]].kernel, classes)
            is_lacked = params.missing != "error" and _may_be_lacked(whole, columns)
            if params.missing == "ignore_view":
                kernel = MeanImputed(kernel)
            elif is_lacked:
                kernel = MeanImputed(kernel, _MEAN_ROWS)
            targets = None if crowded and entries[members[0]].is_table else y
            kernel._fit_with_groups(table, targets, weights_if_any, rows.groups)
            if is_lacked:
                kernel.uncovered = ("the mean that stands for a missing view", *kernel.uncovered)
            others = []
            if params.with_companions and targets is not None:
                is_large = params.gram_kind.only_multiplies
                others = kernel._companions(table, y, weights, rows.groups, is_large, all_views)
            if is_lacked and columns not in seen:  # entries of the same columns share one
                others += _absence(params, table, y, weights)
        seen.add(columns)
        companions.append(others)
        kernels.append(kernel)
        sizes[members] = kernel.n_kernels // len(members)
        sizes[members[0]] += len(others)
    starts, parts = np.cumsum(sizes) - sizes, []
    for (columns, members), kernel, others in zip(groups, kernels, companions, strict=True):
        name, count = entries[members[0]].name, kernel.n_kernels // len(members)
        own = (starts[members, None] + np.arange(count)).ravel()
        parts.append(Part(name, kernel, columns, own))
        for position, other in enumerate(others, starts[members[0]] + count):
            parts.append(Part(name, other, columns, np.array([position])))
    return Views.of(Joined().join(parts), [entry.name for entry in entries], sizes.tolist())


def stack_views(entries: list[Entry], stack: Array) -> Views:
    """Named groups of positions on a stack's last axis. Without any, each kernel is a view."""
    depth = stack.shape[2]
    if len(entries) == 1 and entries[0].columns is None and entries[0].name == "precomputed":
        names = member_names(["precomputed"], [depth])
        return Views.of(StackBank(np.arange(depth), names), names, [1] * depth)
    groups, finder = [], ColumnFinder(stack[0])
    for name, _, positions in entries:
        with naming_errors(name):
            if positions is None and len(entries) > 1:
                raise ValueError('Give its positions on the last axis: (name, "precomputed", [0]).')
            chosen = finder.find(slice(None) if positions is None else positions)
            if chosen == ():
                raise ValueError('Its entry selects no kernels. Check it, or use "drop".')
        groups.append(np.atleast_1d(chosen))
    names, sizes = [entry.name for entry in entries], [len(group) for group in groups]
    return Views.of(StackBank(np.concatenate(groups), member_names(names, sizes)), names, sizes)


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
