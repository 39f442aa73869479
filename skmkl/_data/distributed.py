"""Rows that live in the chunks of Dask data. Only vectors, sums and samples come back.

Rows are paired with their targets by position, so pandas' indexes must not say otherwise.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2.dependencies import is_pandas_dataframe, is_pandas_series
from scipy import sparse

from .._utils.arrays import Array


def require_same_order(X: Any, **others: Any) -> None:
    """Refuse pandas objects, such as X, y and the weights, that list their rows in two orders.

    The keywords name the objects in the message. Anything that has no index passes.
    """
    indexes = {
        name: values.index
        for name, values in {"X": X, **others}.items()
        if is_pandas_dataframe(values) or is_pandas_series(values)
    }
    for first, second in combinations(indexes, 2):
        if _is_reordered(indexes[first], indexes[second]):
            raise ValueError(
                f"{second} has the index of {first} in another order, so it is unclear which rows "
                f"belong together. To pair them by index, pass {second}.loc[{first}.index]. To "
                f"pair them by position, pass {second}.to_numpy()."
            )


def _is_reordered(one: Any, other: Any) -> bool:
    """Whether the labels that two indexes share come in different orders."""
    if len(one) != len(other) or one.equals(other):
        return False
    if (one.nlevels, one.dtype.kind == "M") != (other.nlevels, other.dtype.kind == "M"):
        return False
    shared = one[one.isin(other)]
    others_shared = other[other.isin(one)]
    if len(shared) == len(others_shared) == len(one):
        return shared.tolist() != others_shared.tolist()
    # After reset_index, row numbers meet another table's by chance. Names and dates do not, and
    # so they show a wrong order even in the rows that a splitter has taken by position.
    are_row_numbers = one.dtype.kind in "iu"
    return not are_row_numbers and shared.unique().tolist() != others_shared.unique().tolist()


# The names of the tasks that match rows by key, or move them between partitions.
_REORDERS = re.compile("shuffle$|shuffle-barrier|p2p|join|merge", re.IGNORECASE)
# A merge with a table that fits in one partition gives the same order in every computation.
_IN_FIXED_ORDER = "blockwisemerge"


def _run(function: Callable, prepare: Callable, chunk: Any, rows: Array, *vectors: Array) -> Any:
    return function(prepare(chunk)[rows], *vectors)


def _unchanged(values: Any) -> Any:
    return values


@dataclass(frozen=True, eq=False)
class DaskTable:
    """The partitions of a Dask DataFrame, fixed and counted, so that it reads like a Dask array.

    The frame itself would plan them anew for each computation, and not always alike.
    """

    partitions: list
    columns: list
    lengths: tuple[int, ...]
    ndim = 2

    @classmethod
    def of(cls, partitions: Any, columns: Any) -> "DaskTable":
        import dask

        return cls(
            list(partitions), list(columns), dask.compute(*map(dask.delayed(len), partitions))
        )

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.lengths), len(self.columns)

    @property
    def chunks(self) -> tuple[tuple[int, ...], ...]:
        return self.lengths, self.shape[1:]

    def to_delayed(self) -> Array:
        return np.fromiter(self.partitions, object)

    def with_columns(self, names: list) -> "DaskTable":
        """Those that it lacks hold NaN."""
        return DaskTable(
            [one.reindex(columns=names) for one in self.partitions], names, self.lengths
        )


def _is_lazy_column(values: Any) -> bool:
    return hasattr(values, "npartitions") and hasattr(values, "divisions")


def _reorderings(values: Any) -> set[str]:
    """Name the merges and shuffles that a lazy table or column has yet to compute."""
    if not _is_lazy_column(values):
        return set()
    from dask.core import get_dependencies
    from dask.utils import key_split

    graph = dict(values.__dask_graph__())  # not optimised, so columns of one frame share its tasks
    keys = [key for key in graph if _REORDERS.search(key_split(key))]
    # A persisted partition keeps its task's name, but no longer joins several inputs.
    pending = (key for key in keys if len(get_dependencies(graph, key)) > 1)
    return {key[0] if isinstance(key, tuple) else key for key in pending}


def _unpaired(name: str, cause: str) -> ValueError:
    return ValueError(
        f"The rows of X cannot be paired with those of {name}, since {cause}. Keep {name} as a "
        "column through every merge and shuffle, and then take both from that one frame."
    )


def _require_same_index(X: Any, others: dict[str, Any]) -> None:
    """Rows in a fixed order are paired by position, if no index says otherwise."""
    import dask

    indexed = {
        name: one
        for name, one in others.items()
        if _is_lazy_column(one) or is_pandas_series(one) or is_pandas_dataframe(one)
    }
    if not indexed:
        return
    index, *indexes = dask.compute(X.index, *(one.index for one in indexed.values()))
    for (name, one), own in zip(indexed.items(), indexes, strict=True):
        if _is_lazy_column(one) and len(own) == len(index) and not own.equals(index):
            raise _unpaired(name, "their indexes differ")
        require_same_order(index.to_series(), **{name: own.to_series()})


def in_one_order(X: Any, *others: Any) -> tuple:
    """Return X with its targets, weights and groups, such that their rows match; or refuse them.

    After a merge or a shuffle, each computation of a lazy frame may order its rows differently. So
    such a frame is persisted, with the lazy columns that come with it joined on.
    """
    pairs = zip(("y", "sample_weight", "groups"), others, strict=False)
    named = {name: one for name, one in pairs if one is not None and not np.isscalar(one)}
    require_same_order(X, **named)
    reorderings = _reorderings(X)
    for name, one in named.items():
        if _reorderings(one) != reorderings:
            raise _unpaired(name, "they do not come from the same lazy merge or shuffle")
    if not nw.dependencies.is_dask_dataframe(X):
        return X, *others
    if not reorderings:
        _require_same_index(X, named)
        return X, *others
    import dask

    frames = {
        k: one.to_frame() if one.ndim == 1 else one
        for k, one in enumerate(others)
        if _is_lazy_column(one)
    }
    names = {k: [f"__skmkl_{k}_{j}" for j in range(len(frames[k].columns))] for k in frames}
    added = {
        name: frame[label]
        for k, frame in frames.items()
        for name, label in zip(names[k], frame.columns, strict=True)
    }
    joined = X.assign(**added) if added else X
    if added and type(joined.expr).__name__ != "Assign":  # Dask would match them by their index
        raise _unpaired(" and ".join(named), "they are not partitioned alike")
    partitions = dask.persist(*joined.to_delayed())
    columns = list(others)
    for k, frame in frames.items():
        pieces = dask.compute(*(part[names[k]] for part in partitions))
        values = nw.concat(map(nw.from_native, pieces)).to_native().set_axis(frame.columns, axis=1)
        columns[k] = values.iloc[:, 0].to_numpy() if others[k].ndim == 1 else values
    return DaskTable.of([part[list(X.columns)] for part in partitions], X.columns), *columns


def row_chunks(X: Any) -> Any:
    """X with each chunk holding whole rows, of a known number."""
    if nw.dependencies.is_dask_dataframe(X):
        if not all(name.startswith(_IN_FIXED_ORDER) for name in _reorderings(X)):
            raise ValueError(
                "X comes from a lazy merge or shuffle, which may order its rows differently each "
                "time, so the results could not be matched with them. Call frame = frame.persist() "
                "on the whole frame, and then select X from it."
            )
        X = DaskTable.of(X.to_delayed(), X.columns)
    if X.ndim != 2 or np.isnan(X.shape[0]):
        raise ValueError(
            f"A Dask array must be 2-D, with known chunk sizes; got shape {X.shape}. "
            "If they are unknown, call X.compute_chunk_sizes()."
        )
    if 0 in X.shape:
        raise ValueError(f"X has shape {X.shape}; at least 1 row and 1 column are required.")
    return X if isinstance(X, DaskTable) else X.rechunk({1: -1})


def _on_chunks(function: Callable, X: Any) -> list[tuple[Any, int]]:
    """For each chunk that has rows: a delayed call of `function` on it, and their number."""
    import dask

    shared = dask.delayed(function, pure=False, traverse=False)
    call = dask.delayed(_call, pure=False)
    pairs = zip(X.to_delayed().ravel(), X.chunks[0], strict=True)
    return [(call(shared, chunk), size) for chunk, size in pairs if size]


def map_rows(function: Callable, X: Any, example: Array) -> Any:
    """A lazy array of `function` on each chunk. `example` is its result for one row."""
    import dask.array as da

    pieces = [
        da.from_delayed(result, (size, *example.shape[1:]), meta=example[:0])
        for result, size in _on_chunks(function, X)
    ]
    return da.concatenate(pieces)


class DaskBlocks:
    """Runs functions on the chunks that hold the rows asked for, with Dask's active scheduler."""

    def __init__(self, X: Any, prepare: Callable = _unchanged) -> None:
        self.X, self.prepare, self.n_rows = X, prepare, X.shape[0]

    def persisted(self) -> "DaskBlocks":
        """For many passes: each chunk is prepared once, and stays in its worker's memory."""
        import dask

        prepared, lengths = zip(*_on_chunks(self.prepare, self.X), strict=True)
        return DaskBlocks(DaskTable(list(dask.persist(*prepared)), [], lengths))

    def _tasks(self, function: Callable, rows: Array, vectors: tuple) -> tuple[list, Array]:
        import dask

        order = np.argsort(rows, kind="stable")
        starts = np.cumsum([0, *self.X.chunks[0]])
        groups = np.split(order, np.searchsorted(rows[order], starts[1:-1]))
        shared = dask.delayed(partial(_run, function, self.prepare), pure=False, traverse=False)
        call = dask.delayed(_call, pure=False)
        return [
            call(shared, chunk, rows[group] - start, *(vector[group] for vector in vectors))
            for chunk, start, group in zip(
                self.X.to_delayed().ravel(), starts, groups, strict=False
            )
            if len(group)
        ], order

    def collect(self, function: Callable, rows: Array, *vectors: Array) -> tuple[tuple, Array]:
        """Each chunk's result, and where each of the rows stands in them when laid end to end."""
        import dask

        tasks, order = self._tasks(function, rows, vectors)
        return dask.compute(*tasks), np.argsort(order)

    def map(self, function: Callable, rows: Array, *vectors: Array) -> Array:
        pieces, order = self.collect(function, rows, *vectors)
        return np.concatenate(pieces, axis=-1)[..., order]

    def sum(self, function: Callable, rows: Array, *vectors: Array) -> Array:
        import dask

        tasks, _ = self._tasks(function, rows, vectors)
        while len(tasks) > 1:
            tasks = [dask.delayed(sum)(tasks[k : k + 4]) for k in range(0, len(tasks), 4)]
        return tasks[0].compute()

    def take(self, rows: Array) -> Any:
        """A few rows, in this process."""
        if isinstance(self.X, DaskTable):
            pieces, order = DaskBlocks(self.X, nw.from_native).collect(_unchanged, rows)
            table = nw.concat(pieces)[order].to_native().reset_index(drop=True)
            # Categories that differ between the partitions lose their type when they are joined.
            levels = pieces[0].to_native().select_dtypes("category").columns
            return table.astype(dict.fromkeys(levels, "category"))
        pieces, order = self.collect(_unchanged, rows)
        if sparse.issparse(pieces[0]):
            return sparse.vstack(pieces, format="csr")[order]
        return np.concatenate(pieces)[order]


def _call(function: Callable, *arguments: Any) -> Any:
    return function(*arguments)
