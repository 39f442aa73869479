"""The entries of `kernels`, fitted to the training rows."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._data.columns import missing_rows
from .._data.selection import ColumnFinder, require_columns
from .._data.tables import Columns, is_distributed, select_each, take_columns
from .._model.views import Views, member_names
from .._utils.arrays import Array
from ..kernels import RBF, Kernel
from ..kernels._joined import Joined, Part, naming_errors
from ..kernels._missing import Absence, MeanImputed
from ..kernels._radial import Gaussians
from ..kernels._stack import StackBank
from ..kernels._wrappers import as_kernel
from .entries import Entry, SomeViews, refuse_kernels_as_columns
from .params import Params
from .rows import Rows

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
