"""The containers that may hold X, and how to take rows and columns from them.

X stays in its own library's type on its way through the package, because users' transformers and
kernels receive it. `Data` names those types. Nothing here looks at the values: `Table` does that.

The file has five parts: what a container is, the errors that name columns, the conversion of users'
input, the taking of rows and columns, and Dask. `n_rows`, `column_labels`, `take_rows` and
`map_chunks` work on local and Dask data alike, so other layers seldom need to ask which they have.

A *gap* is a missing value. A *stack* holds precomputed Grams, with the kernels on its last axis.
"""

import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import length_hint
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, Union

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.exceptions import DuplicateError
from narwhals.stable.v2.dependencies import (
    is_dask_dataframe,
    is_into_dataframe,
    is_into_series,
    is_pandas_dataframe,
    is_pandas_series,
)
from scipy import sparse
from sklearn.utils import check_array

from .._utils.arrays import Array, offsets
from .._utils.resources import require_memory

if TYPE_CHECKING:
    import dask.array


class Frame(Protocol):
    """A pandas, polars or pyarrow table in memory."""

    shape: tuple[int, int]
    columns: Any


# A matrix is a 2-D array, dense or sparse.
Matrix: TypeAlias = Array | sparse.csr_array
# Tabular data has rows and columns, and is in memory.
Tabular: TypeAlias = Frame | Matrix
# Local data is in this process. A list has one object for each row, such as a string. An array may
# also be a stack of precomputed Grams.
LocalData: TypeAlias = Tabular | list
DaskData: TypeAlias = Union["DaskTable", "dask.array.Array"]
# This is any X that `schema.py` has checked.
Data: TypeAlias = LocalData | DaskData
# This selects columns by position. An integer takes one as a vector, a tuple takes a table, and
# None takes all of X.
Columns: TypeAlias = int | tuple[int, ...] | None
# narwhals takes about 30 microseconds to find that these are neither its tables nor its series.
_PLAIN = (np.ndarray, list, sparse.sparray, sparse.spmatrix)


def is_frame(X: object) -> bool:
    """Tell whether X is a pandas, polars or pyarrow table in memory."""
    return is_pandas_dataframe(X) or (not isinstance(X, _PLAIN) and is_into_dataframe(X))


def is_series(X: object) -> bool:
    """Tell whether X is a pandas or polars Series, or a column of a pyarrow table."""
    return not isinstance(X, _PLAIN) and is_into_series(X)


def is_distributed(X: object) -> bool:
    """Tell whether X is a Dask array or table, without importing Dask."""
    if isinstance(X, DaskTable) or is_dask_dataframe(X):
        return True
    return "dask.array" in sys.modules and isinstance(X, sys.modules["dask.array"].Array)


def is_list_like(X: object) -> bool:
    """Tell whether X is a list, a tuple, a series or a 1-D array, and so has no columns."""
    return isinstance(X, list | tuple) or is_series(X) or len(getattr(X, "shape", ())) == 1


def n_rows(X: Any) -> int:
    """Return the number of rows of anything that has a shape or a length."""
    return X.shape[0] if getattr(X, "shape", ()) else len(X)


def column_labels(X: Any) -> list:
    """Return the labels of a table's columns, or the positions of a matrix's."""
    if isinstance(X, DaskTable):
        return X.columns
    if is_pandas_dataframe(X) and X.columns.is_unique:  # narwhals takes twenty times as long
        return X.columns.tolist()
    return as_frame(X).columns if is_frame(X) else list(range(X.shape[1]))


def abridged(labels: Sequence) -> str:
    """Return the first eight labels as text for a message, with the number that are left out."""
    return f"{list(labels[:8])}" + (f" and {len(labels) - 8} more" if len(labels) > 8 else "")


class ColumnError(ValueError):
    """Some columns cannot be read.

    The message is the `context`, which says who was reading, then the columns' `labels`, and then
    the `problem` with its remedy. They stay apart so that callers can add to each.
    """

    def __init__(self, labels: Sequence, problem: str, context: str = "") -> None:
        super().__init__(labels, problem, context)
        self.labels = list(labels)
        self.problem = problem
        self.context = context

    def __str__(self) -> str:
        return f"{self.context}Columns {abridged(self.labels)} {self.problem}"


class MissingValueError(ColumnError):
    """Some columns have missing values, which the kernel that reads them does not accept."""


def missing_numbers(labels: Sequence) -> MissingValueError:
    """Return the error for the numeric columns with these labels, which have missing values."""
    problem = 'contain NaN, or a gap such as "?". Impute them, for example with SimpleImputer.'
    return MissingValueError(labels, problem)


@contextmanager
def advice_on_gaps(missing: str | None) -> Iterator[None]:
    """Append the estimator's remedies to any `MissingValueError` that is raised in the block.

    The kernel that meets a missing value does not know which estimator it serves, so the estimator
    adds this advice. `missing` is the estimator's parameter of that name, which says what to do
    with a row that lacks a whole view. Pass None if the estimator has no such parameter.
    """
    try:
        yield
    except MissingValueError as error:
        advice = 'Or use the kernel "table", which takes gaps as they come.'
        if missing is None:
            advice = 'The AutoKernel estimators take gaps as they come, by their "table" kernel.'
        elif missing == "error":
            advice += ' Where rows lack a whole view, pass missing="predict_view" or "ignore_view".'
        else:  # Absent views are allowed, so the gaps can only be in part of a view.
            advice += " These rows have the rest of the view, so it does not count as absent."
        raise MissingValueError(error.labels, f"{error.problem} {advice}", error.context) from None


def as_frame(X: Any) -> nw.DataFrame:
    """Wrap a pandas, polars or pyarrow table in narwhals, which gives them one interface."""
    try:
        return X if isinstance(X, nw.DataFrame) else nw.from_native(X, eager_only=True)
    except DuplicateError as error:
        raise ValueError(f"X has several columns of one name. Rename them. {error}") from error


def as_2d(X: Any) -> Any:
    """Return X as a data frame, a sparse matrix or an array, with a vector as one column.

    Nothing is checked. The masked entries of a masked array become NaN.
    """
    if is_frame(X) or sparse.issparse(X):
        return X
    if is_series(X):
        return nw.from_native(X, series_only=True).to_frame().to_native()
    X = np.asarray(unmasked(X))
    return X[:, None] if X.ndim == 1 else X


def as_table(X: Any) -> Tabular:
    """Check the shape of a user's X, and return it as a table, a CSR matrix or a 2-D array.

    Its values are neither checked nor converted, since a column that no kernel reads may hold
    anything.
    """
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf":
        return X  # check_array would take longer than some models take to predict a row
    if is_frame(X):
        return _not_empty(X)
    refuse_other_containers(X)
    X = _from_lists(X) if isinstance(X, list | tuple) else unmasked(X)
    if len(getattr(X, "shape", ())) > 2:
        raise ValueError(
            f"X has shape {X.shape}; wanted (n_samples, n_features). For a stack of Grams, pass "
            'kernels="precomputed".'
        )
    return check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False)


def as_list(X: Any) -> list:
    """Return a user's X as a list with one object for each row, for kernels such as those on text.

    An empty X is refused, and so is any that `list(X)` would silently misread: a string (as its
    letters), a dict (as its keys), a table (as its labels), a set, a sparse matrix, and an array of
    text of shape (n_rows, 1), whose strings would each stay wrapped in an array.
    """
    is_text_column = isinstance(X, np.ndarray) and X.shape[1:] == (1,) and X.dtype.kind in "OUS"
    is_misread = isinstance(X, str | bytes | Mapping | Set) or is_frame(X) or sparse.issparse(X)
    items = []
    if is_series(X):
        items = nw.from_native(X, series_only=True).to_list()
    elif np.iterable(X) and not (is_misread or is_text_column):
        items = list(unmasked(X))
    if not items:
        given = type(X).__name__ + (f" of shape {X.shape}" if hasattr(X, "shape") else "")
        raise ValueError(
            f"The model reads a list with one item for each row, and at least one; got {given}. "
            "Wrap a single item in a list, or select the table's column."
        )
    return items


_STACK_THEM = "Put the kernels on the last axis: np.stack(grams, axis=-1)."


def as_stack(X: Any) -> Array:
    """Return precomputed Grams as C-contiguous floats, of shape (n_rows, n_train, n_kernels).

    A single Gram gets a last axis of length 1. The values are copied at most once, and not at all
    if they already have that form.
    """
    if isinstance(X, list | tuple):
        if len(X) and getattr(X[0], "ndim", 0) == 2:
            raise ValueError(
                f"X is a list of Grams, of shapes {[np.shape(gram) for gram in X[:5]]}, which "
                "cross-validation cannot cut. It must be one array of shape (n_samples, n_train, "
                f"n_kernels), from Grams of equal shape. {_STACK_THEM}"
            )
        X = _from_lists(X)
    X = as_frame(X).to_numpy() if is_frame(X) else unmasked(X)
    # A plain array of numbers passes. scikit-learn converts or refuses anything else.
    if not (isinstance(X, np.ndarray) and X.dtype.kind in "biuf" and X.ndim in (2, 3) and X.size):
        X = check_array(X, allow_nd=True, ensure_all_finite=False)
    if X.ndim > 3:
        raise ValueError(f"X has shape {X.shape}; wanted (n_samples, n_train, n_kernels).")
    if X.dtype != np.float64 or not X.flags.c_contiguous:
        require_memory(8 * X.size, "A float64 copy of the Grams", "Pass features and kernels.")
    return np.ascontiguousarray(X, dtype=np.float64).reshape(*X.shape[:2], -1)


def check_shape(
    stack: Array, n_rows: int, n_train: int, depth: int | None = None, context: str = ""
) -> None:
    """Refuse a stack of precomputed Grams whose shape is not (n_rows, n_train, depth).

    `depth` is the number of kernels, or None to allow any number. `context` is text to put before
    the message.
    """
    if stack.shape == (n_rows, n_train, depth or stack.shape[2]):
        return
    # scikit-learn's checks pass NaN in a matrix that is not square, and want the NaN named.
    if not np.isfinite(stack[:64, :64]).all():
        raise ValueError("The precomputed X contains NaN or infinity. Compute it on complete rows.")
    given = stack.shape[:2] if stack.shape[2] == 1 else stack.shape
    raise ValueError(
        f"{context}The precomputed X has shape {given}; wanted ({n_rows}, {n_train}, "
        f"{depth or 'n_kernels'}): a row for each sample, and a column for each training sample, "
        f"so square in fit. {_STACK_THEM}"
    )


def refuse_other_containers(X: Any) -> None:
    """Refuse a dict, an AnnData or a lazy table as X, and say how to make a table of it."""
    if isinstance(X, Mapping) and not sparse.issparse(X):
        raise ValueError(
            "X is a dict. For a table from each source, indexed by sample ID, use table, views = "
            "skmkl.join_views(X). For a dict of columns, pass pandas.DataFrame(X)."
        )
    if "anndata" in sys.modules and isinstance(X, sys.modules["anndata"].AnnData):
        raise ValueError(
            "X is an AnnData. Pass X.to_df(), or its matrix X.X. To add columns of X.obs as a "
            'view, use skmkl.join_views({"assay": X.to_df(), "samples": X.obs[columns]}).'
        )
    if isinstance(nw.from_native(X, pass_through=True), nw.LazyFrame):
        method = "compute" if is_distributed(X) else "collect"
        raise ValueError(f"X is a lazy {type(X).__name__}, of unknown rows. Pass X.{method}().")


def _not_empty(X: Any) -> Any:
    """Return X, after refusing it if it has no rows or no columns."""
    if 0 in X.shape:
        raise ValueError(f"X has shape {X.shape}; at least 1 row and 1 column are required.")
    return X


def _from_lists(X: Sequence) -> Array:
    """Return nested lists as an array, or refuse them if their lengths differ.

    If they hold any string, the array has the dtype object.
    """
    try:
        values = np.asarray(X)
    except ValueError:
        # Go down to the first depth at which the lists differ in length, to name those lengths.
        while len(lengths := set(map(_length, X))) == 1 and 0 not in lengths:
            X = [inner for item in X for inner in item]
        raise ValueError(
            f"X holds lists of unequal lengths, from {min(lengths)} to {max(lengths)}. Give every "
            "row the same columns, and every Gram the same shape."
        ) from None
    # If any cell is a string, numpy makes strings of the numbers too. As objects they stay numbers.
    return np.array(X, dtype=object) if values.dtype.kind in "US" else values


def _length(item: object) -> int:
    """Return the length of a list, or 0 for a scalar entry such as a number or a string."""
    return 0 if isinstance(item, str | bytes) else length_hint(item)


def unmasked(values: Any) -> Any:
    """Return a numpy masked array with NaN in its masked cells, and anything else as it is.

    `np.asarray` would drop the mask, and the values beneath it would be read as data.
    """
    if not isinstance(values, np.ma.MaskedArray) or not np.ma.is_masked(values):
        return values
    return np.ma.filled(values.astype(float if values.dtype.kind in "biuf" else object), np.nan)


def dtype_name(series: nw.Series) -> str:
    """Return the name that a series' own library gives its dtype."""
    native = series.to_native()
    return str(native.type if series.implementation.is_pyarrow() else native.dtype)


def without_string_views(X: Any) -> Any:
    """Return a table or a series with its columns of Arrow's "view" types cast to plain strings.

    polars exports text as `string_view`, and pandas and pyarrow cannot even take rows from such a
    column. Anything that has no such column is returned as it is.
    """
    if is_series(X):
        return _plain_series(nw.from_native(X, series_only=True)).to_native()
    if not is_frame(X):
        return X
    frame = as_frame(X)
    dtypes = X.schema.types if frame.implementation.is_pyarrow() else X.dtypes
    if not any("_view" in str(dtype) for dtype in set(dtypes)):
        return X
    return frame.with_columns(map(_plain_series, frame.iter_columns())).to_native()


def _plain_series(series: Any) -> Any:
    """Cast a narwhals series of Arrow's `string_view` or `binary_view` to the ordinary type."""
    if not (view := re.match("(string|binary)_view", dtype_name(series))):
        return series
    native = series.to_native()
    if is_pandas_series(native):
        # Cast the Arrow array inside the series, and wrap it again without importing pandas.
        cells = native.array.__arrow_array__().cast(f"large_{view[1]}")
        native = type(native)(type(native.array)(cells), native.index)
    else:
        native = native.cast(f"large_{view[1]}")
    return nw.from_native(native, series_only=True).alias(series.name)


def take_rows(X: Any, rows: Array, *, lazy: bool = False) -> Any:
    """Return the rows of X at the positions `rows`, in the same kind of container.

    X is a table, an array, a sparse matrix, a series or a sequence, which gives a list. Rows of
    Dask data are fetched into this process, except that with `lazy` a Dask array stays lazy.
    """
    if isinstance(X, list | tuple | range):
        return [X[row] for row in rows]
    if is_frame(X) or is_series(X):
        data = nw.from_native(without_string_views(X), eager_only=True, allow_series=True)
        return data[rows].to_native()
    return DaskBlocks(X).take(rows) if is_distributed(X) and not lazy else X[rows]


def concatenate_rows(pieces: Sequence) -> Any:
    """Return the rows of several containers of one kind, end to end."""
    if is_frame(pieces[0]):
        return nw.concat(map(as_frame, pieces)).to_native()
    if sparse.issparse(pieces[0]):
        return sparse.vstack(pieces, format="csr")
    return sum(pieces, []) if isinstance(pieces[0], list) else np.concatenate(pieces)


def replace_rows(X: LocalData, rows: Array, replacements: LocalData) -> LocalData:
    """Return a copy of X that has the `replacements` at the positions `rows`.

    Not every container can be assigned to, so the replacements are appended and then picked out.
    """
    order = np.arange(n_rows(X))
    order[rows] = n_rows(X) + np.arange(len(rows))
    return take_rows(concatenate_rows([X, replacements]), order)


def take_columns(X: Any, columns: Columns) -> Any:
    """Return the columns at some positions of a table or a matrix, in its own library's type.

    An integer gives a vector, a tuple gives a table or a matrix, and None gives X itself. X may
    already be wrapped in narwhals. For repeated selections use `Table.select`, which caches them.
    """
    if columns is None:
        return X
    index: Any = columns if isinstance(columns, int) else list(columns)
    if isinstance(index, int) and sparse.issparse(X):
        return X[:, [index]].toarray().ravel()
    if not (isinstance(X, nw.DataFrame) or is_frame(X)):
        return X[:, index]
    if isinstance(index, int) or len(set(index)) == len(index):
        if isinstance(X, nw.DataFrame) or not is_pandas_dataframe(X):
            return as_frame(X)[:, index].to_native()
        # pandas' own methods take a third of narwhals' time.
        return X.iloc[:, index] if isinstance(index, int) else X.take(index, axis=1)
    # A table cannot hold one label twice, so each further copy of a column gets another "+".
    frame = as_frame(X)
    n_copies = Counter[int]()
    copies = []
    for position in index:
        series = frame[:, position]
        copies.append(series.alias(f"{series.name}{'+' * n_copies[position]}").to_frame())
        n_copies[position] += 1
    return nw.concat(copies, how="horizontal").to_native()


def marked_columns(mask: Array) -> Columns:
    """Convert a boolean mask of columns to the tuple of positions that `take_columns` accepts.

    If the mask is all True, return None, which selects all of X without a copy.
    """
    return None if mask.all() else tuple(np.flatnonzero(mask).tolist())


def add_empty_columns(X: "Frame | DaskTable", names: list[str]) -> "Frame | DaskTable":
    """Return a table with the columns `names`, in that order. Those that X lacks hold NaN.

    A model can then predict from a table that leaves out the columns of its absent views.
    """
    if isinstance(X, DaskTable):
        partitions = [partition.reindex(columns=names) for partition in X.partitions]
        return replace(X, partitions=partitions, columns=names)
    # pandas joins tables by their index, so it must be the same as the new columns'.
    frame = nw.maybe_reset_index(as_frame(X))
    gaps = dict.fromkeys(set(names) - set(frame.columns), np.full(len(frame), np.nan))
    empty = nw.from_dict(gaps, backend=frame.implementation)
    return nw.concat([frame, empty], how="horizontal").select(names).to_native()


@dataclass(frozen=True, eq=False)
class DaskTable:
    """A Dask DataFrame as a fixed list of delayed partitions, each of known length.

    The DataFrame itself may be partitioned differently in each computation, so a row's position
    would not reliably identify its partition.
    """

    partitions: Sequence  # Each is a `dask.delayed` pandas table.
    columns: list  # These are the columns' labels.
    lengths: Sequence[int]  # Each partition has this many rows.

    @classmethod
    def of(cls, partitions: Sequence, columns: Iterable) -> "DaskTable":
        """Wrap some delayed pandas tables. Counting their rows computes each of them once."""
        import dask

        return cls(partitions, list(columns), dask.compute(*map(dask.delayed(len), partitions)))

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.lengths), len(self.columns)


def is_lazy_table(values: object) -> bool:
    """Tell whether the values are a Dask DataFrame or Series."""
    return hasattr(values, "npartitions") and hasattr(values, "divisions")


def pending_reorderings(values: Any) -> set[str]:
    """Return the names of the merges and shuffles that a Dask table or series has yet to compute.

    Such a step may give its rows in another order each time that it runs, so X and y cannot safely
    be computed apart. The set is empty for anything that is not a lazy table.
    """
    if not is_lazy_table(values):
        return set()
    from dask.core import get_dependencies
    from dask.utils import key_split

    # The graph is not optimised, so that X and y from one frame have tasks of the same names.
    graph = dict(values.__dask_graph__())
    reorders = re.compile("shuffle$|shuffle-barrier|p2p|join|merge", re.IGNORECASE)
    keys = [key for key in graph if reorders.search(key_split(key))]
    # A persisted partition keeps its task's name, but no longer joins several inputs.
    pending = (key for key in keys if len(get_dependencies(graph, key)) > 1)
    # A task's key is the name of its step, often followed by the number of a partition.
    return {key[0] if isinstance(key, tuple) else key for key in pending}


def as_dask_data(X: Any) -> DaskData:
    """Check a user's Dask array or DataFrame, and return it with rows of known number and order.

    A DataFrame becomes a `DaskTable`, which computes each partition once to count its rows.
    """
    if is_dask_dataframe(X):
        # A merge with a table that fits in one partition gives the same order every time.
        if not all(name.startswith("blockwisemerge") for name in pending_reorderings(X)):
            raise ValueError(
                "X comes from a lazy merge or shuffle, which may order its rows differently each "
                "time, so the results could not be matched with them. Call frame = frame.persist() "
                "on the whole frame, and then select X from it."
            )
        X = DaskTable.of(X.to_delayed(), X.columns)
    if len(X.shape) != 2 or np.isnan(X.shape[0]):
        raise ValueError(
            f"A Dask array must be 2-D, with known chunk sizes; got shape {X.shape}. "
            "If they are unknown, call X.compute_chunk_sizes()."
        )
    return _not_empty(X)


def map_chunks(function: Callable[[Any], Array], X: Data) -> Array:
    """Return `function(X)`, which has one number for each row, whether X is local or in Dask.

    With Dask the function runs on each chunk in the workers, and the results are concatenated in
    this process.
    """
    if not is_distributed(X):
        return function(X)
    return DaskBlocks(X, function).map(np.asarray, np.arange(n_rows(X)))


def map_rows(function: Callable[[Any], Array], X: DaskData, example: Array) -> "dask.array.Array":
    """Return a lazy Dask array of a function's results on each chunk, such as its predictions.

    The function gives an entry for each row, along the first axis. `example` is its result on one
    row, from which Dask learns the dtype and the other axes without computing anything.
    """
    import dask.array as da

    blocks = DaskBlocks(X)
    pieces = [
        da.from_delayed(task, (length, *example.shape[1:]), meta=example[:0])
        for task, length in zip(_delayed(function, zip(blocks.chunks)), blocks.lengths, strict=True)
    ]
    return da.concatenate(pieces)


def _unchanged(values: Any) -> Any:
    """Return the argument. `DaskBlocks` uses this where it has no function to apply to a chunk."""
    return values


def _on_rows(
    function: Callable, prepare: Callable, chunk: Any, rows: Array, *vectors: Array
) -> Any:
    """Run one Dask task: apply `prepare` to a chunk, and `function` to some of the result's rows.

    `rows` are positions within the chunk, and each of the `vectors` has a value for each of them.
    """
    return function(take_rows(prepare(chunk), rows), *vectors)


def _delayed(function: Callable, calls: Iterable[Iterable]) -> list:
    """Return a Dask task `function(*arguments)` for each sequence of arguments in `calls`.

    The tasks share one delayed copy of the function, so that it is sent to a worker only once.
    """
    import dask

    shared = dask.delayed(function, pure=False, traverse=False)
    return [dask.delayed(_call, pure=False)(shared, *arguments) for arguments in calls]


def _call(function: Callable, *arguments: Any) -> Any:
    """Call the function. Dask 2024.8 fails if its own `apply` is given a delayed function."""
    return function(*arguments)


class DaskBlocks:
    """Runs functions on some rows of Dask data, in the workers that hold their chunks.

    Each chunk of X first goes through `prepare`. The methods take `rows`, which are positions in
    all of X, and for each chunk they call a `function` on those of the rows that it holds. `sum`
    also takes a `vector` with a value for each of the `rows`, and passes those values with them.

    Only the results come back to this process. The active scheduler does the work.
    """

    def __init__(self, X: Any, prepare: Callable = _unchanged) -> None:
        if not isinstance(X, DaskTable):
            # An array is cut by rows only, and its chunks are then treated as partitions.
            whole_rows = X.rechunk(dict.fromkeys(range(1, X.ndim), -1))
            X = DaskTable(whole_rows.to_delayed().ravel(), [], X.chunks[0])
        # A filter may have left some chunks empty, and those are skipped.
        self.chunks = [X.partitions[k] for k in np.flatnonzero(X.lengths)]
        self.lengths = [length for length in X.lengths if length]
        self.prepare = prepare

    def persisted(self) -> "DaskBlocks":
        """Apply `prepare` to every chunk now, and return `DaskBlocks` of the results.

        The results stay in the workers' memory, so that repeated passes do not prepare them again.
        """
        import dask

        chunks = dask.persist(*_delayed(self.prepare, zip(self.chunks)))
        return DaskBlocks(DaskTable(chunks, [], self.lengths))

    def _tasks(self, function: Callable, rows: Array, *vectors: Array) -> tuple[list, Array]:
        """Return a Dask task for each chunk that holds any of the `rows`, and `argsort(rows)`.

        `rows` are positions in all of X, and each of the `vectors` has a value for each of them. A
        task calls `function` on its chunk's share of the prepared rows and of the vectors. Taken
        together, the tasks get the rows in sorted order.
        """
        order = np.argsort(rows)
        starts = offsets(np.array(self.lengths))[:-1]
        # For each chunk, find the entries of `rows` that lie in it.
        by_chunk = np.split(order, np.searchsorted(rows[order], starts[1:]))
        calls = [
            (chunk, rows[inside] - start, *(vector[inside] for vector in vectors))
            for chunk, start, inside in zip(self.chunks, starts, by_chunk, strict=True)
            if len(inside)
        ]
        return _delayed(partial(_on_rows, function, self.prepare), calls), order

    def collect(self, function: Callable, rows: Array) -> tuple[tuple, Array]:
        """Call `function` on each chunk's share of the `rows`, in the workers.

        Return a tuple of the chunks' results, which follow the order of X, and a permutation.
        Indexing the concatenated results by that permutation puts them in the order of `rows`.
        """
        tasks, order = self._tasks(function, rows)
        return _compute(tasks), _inverse(order)

    def map(self, function: Callable, rows: Array) -> Array:
        """Call `function` on each chunk's share of the `rows`, and join the results.

        Each result has an entry for each of its rows along the last axis. They are concatenated
        along that axis, in the order of `rows`.
        """
        pieces, order = self.collect(function, rows)
        return np.concatenate(pieces, axis=-1).take(order, axis=-1)

    def sum(self, function: Callable, rows: Array, vector: Array) -> Array:
        """Add up the results of `function` on each chunk's share of the `rows` and the `vector`."""
        return _add_up(self._tasks(function, rows, vector)[0])

    def hold(self, function: Callable, rows: Array) -> "HeldBlocks":
        """Have the workers keep the result of `function` on each chunk's share of the `rows`."""
        import dask

        tasks, order = self._tasks(function, rows)
        ends = np.unique(np.searchsorted(rows[order], np.cumsum(self.lengths)))
        with _sending_vectors():
            objects = dask.persist(*tasks)
        return HeldBlocks(objects, np.split(order, ends[ends > 0][:-1]), _inverse(order))

    def take(self, rows: Array) -> Any:
        """Fetch the rows at some positions into this process, as one pandas table or array."""
        pieces, order = self.collect(_unchanged, rows)
        X = take_rows(concatenate_rows(pieces), order)
        if not is_frame(X):
            return X
        # Categories that differ between the partitions lose their dtype when they are joined.
        categorical = pieces[0].select_dtypes("category").columns
        return X.reset_index(drop=True).astype(dict.fromkeys(categorical, "category"))


class HeldBlocks(NamedTuple):
    """Objects in the workers, each made from some of a list of rows, for many passes over those."""

    objects: Sequence
    shares: list[Array]  # each object's rows, as positions in the list
    inverse: Array  # each row's position among those of all the objects, end to end

    def sum(self, function: Callable, vector: Array) -> Array:
        """Add up function(object, its rows' values in the `vector`) over the objects."""
        pieces = [vector[rows] for rows in self.shares]
        return _add_up(_delayed(function, zip(self.objects, pieces, strict=True)))

    def map(self, function: Callable) -> Array:
        """Join the results of function(object), whose last axis has the object's rows."""
        pieces = _compute(_delayed(function, zip(self.objects)))
        return np.concatenate(pieces, axis=-1).take(self.inverse, axis=-1)


@contextmanager
def _sending_vectors() -> Iterator[None]:
    """Within the block, silence Dask's warning of a large graph.

    Our tasks carry a number or two for each row. Scattering those would avoid the warning, but Dask
    could not then repeat the tasks of a worker that has stopped.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield


def _compute(tasks: list) -> tuple:
    """Return the results of some Dask tasks."""
    import dask

    with _sending_vectors():
        return dask.compute(*tasks)


def _add_up(tasks: list) -> Any:
    """Return the sum of some tasks' results, four at a time so that no worker holds them all."""
    import dask

    while len(tasks) > 1:
        tasks = [dask.delayed(sum)(tasks[k : k + 4]) for k in range(0, len(tasks), 4)]
    return _compute(tasks)[0]


def _inverse(order: Array) -> Array:
    """Return the permutation that undoes this one."""
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return inverse
