"""Rows that live in the chunks of Dask data. Only vectors, sums and samples come back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from .._utils.arrays import Array


def _run(function: Callable, prepare: Callable, chunk: Any, rows: Array, *vectors: Array) -> Any:
    return function(prepare(chunk)[rows], *vectors)


def _unchanged(values: Any) -> Any:
    return values


@dataclass(frozen=True, eq=False)
class DaskTable:
    """A Dask DataFrame whose partitions have been counted, so that it reads like a Dask array."""

    frame: Any
    lengths: tuple[int, ...]
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.lengths), len(self.frame.columns)

    @property
    def chunks(self) -> tuple[tuple[int, ...], ...]:
        return self.lengths, self.shape[1:]

    def to_delayed(self) -> Array:
        partitions = np.empty(len(self.lengths), dtype=object)
        for index, partition in enumerate(self.frame.to_delayed()):
            partitions[index] = partition
        return partitions


def row_chunks(X: Any) -> Any:
    """X with each chunk holding whole rows, of a known number."""
    if nw.dependencies.is_dask_dataframe(X):
        X = DaskTable(X, tuple(X.map_partitions(len).compute().tolist()))
    if X.ndim != 2 or np.isnan(X.shape[0]):
        raise ValueError(
            f"A Dask array must be 2-D, with known chunk sizes; got shape {X.shape}. "
            "If they are unknown, call X.compute_chunk_sizes()."
        )
    if 0 in X.shape:
        raise ValueError(f"X has shape {X.shape}; at least 1 row and 1 column are required.")
    return X if isinstance(X, DaskTable) else X.rechunk({1: -1})


def map_rows(function: Callable, X: Any, example: Array) -> Any:
    """A lazy array of `function` on each chunk. `example` is its result for one row."""
    import dask
    import dask.array as da

    shared = dask.delayed(function, pure=False, traverse=False)
    call = dask.delayed(_call, pure=False)
    pieces = [
        da.from_delayed(call(shared, chunk), (size, *example.shape[1:]), meta=example[:0])
        for chunk, size in zip(X.to_delayed().ravel(), X.chunks[0], strict=True)
        if size
    ]
    return da.concatenate(pieces)


class DaskBlocks:
    """Runs functions on the chunks that hold the rows asked for, with Dask's active scheduler."""

    def __init__(self, X: Any, prepare: Callable = _unchanged) -> None:
        self.X, self.prepare, self.n_rows = X, prepare, X.shape[0]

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

    def map(self, function: Callable, rows: Array, *vectors: Array) -> Array:
        import dask

        tasks, order = self._tasks(function, rows, vectors)
        return np.concatenate(dask.compute(*tasks), axis=-1)[..., np.argsort(order)]

    def sum(self, function: Callable, rows: Array, *vectors: Array) -> Array:
        import dask

        tasks, _ = self._tasks(function, rows, vectors)
        while len(tasks) > 1:
            tasks = [dask.delayed(sum)(tasks[k : k + 4]) for k in range(0, len(tasks), 4)]
        return tasks[0].compute()

    def take(self, rows: Array) -> Any:
        """A few rows, in this process."""
        import dask

        if isinstance(self.X, DaskTable):
            tasks, order = DaskBlocks(self.X, nw.from_native)._tasks(_unchanged, rows, ())
            pieces = dask.compute(*tasks)
            return nw.concat(pieces)[np.argsort(order)].to_native().reset_index(drop=True)
        tasks, order = self._tasks(_unchanged, rows, ())
        pieces = dask.compute(*tasks)
        if sparse.issparse(pieces[0]):
            return sparse.vstack(pieces, format="csr")[np.argsort(order)]
        return np.concatenate(pieces)[np.argsort(order)]


def _call(function: Callable, *arguments: Any) -> Any:
    return function(*arguments)
