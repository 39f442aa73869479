"""Precomputed stacks of shape (n_samples, n_train, n_kernels).

Containers of rows: what they are, and how to take rows and columns from them.

Tables stay in their own library's type, because users' transformers and kernels receive them.
narwhals reads them all.

Errors that name columns.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.exceptions import DuplicateError
from narwhals.stable.v2.dependencies import is_pandas_dataframe, is_pandas_series
from scipy import sparse
from sklearn.utils import check_array

from .._utils.arrays import Array
from .._utils.resources import require_memory
from .distributed import DaskBlocks, DaskTable


def abridged(labels: Sequence) -> str:
    """The first few labels, and how many follow."""
    return f"{list(labels[:8])}" + (f" and {len(labels) - 8} more" if len(labels) > 8 else "")


class ColumnError(ValueError):
    """Some columns cannot be read. `context` says who was reading them."""

    def __init__(self, labels: Sequence, problem: str, context: str = "") -> None:
        super().__init__(labels, problem, context)
        self.labels, self.problem, self.context = list(labels), problem, context

    def __str__(self) -> str:
        return f"{self.context}Columns {abridged(self.labels)} {self.problem}"


class MissingValueError(ColumnError):
    """Some columns have gaps."""


def not_numeric(labels: Sequence) -> ColumnError:
    return ColumnError(
        labels,
        'are not numeric. The "auto" kernel encodes categorical and string columns, and "table" '
        "also dates and durations, even as text. Convert any others to numbers, or leave them out.",
    )


def missing_numbers(labels: Sequence) -> MissingValueError:
    return MissingValueError(
        labels, 'contain NaN, or a gap such as "?". Impute them, for example with SimpleImputer.'
    )


def missing_levels(labels: Sequence) -> MissingValueError:
    return MissingValueError(
        labels,
        'contain NaN or None among their levels. Fill the gaps with a level, such as "unknown".',
    )


@contextmanager
def advice_on_gaps(missing: str | None) -> Iterator[None]:
    """Add the remedies that the estimator has. None stands for one with no such parameter."""
    try:
        yield
    except MissingValueError as error:
        advice = ' Or use the kernel "table", which takes gaps as they come.'
        if missing is None:
            advice = ' The AutoKernel estimators take gaps as they come, by their "table" kernel.'
        elif missing == "error":
            advice += (
                ' Where rows lack a whole view, pass missing="predict_view" or '
                'missing="ignore_view".'
            )
        else:
            advice += " These rows have the rest of the view, so it does not count as absent."
        raise MissingValueError(error.labels, error.problem + advice, error.context) from None


Columns = int | tuple[int, ...] | None
"""Positions: one column as a vector, several as a table, or None for all."""


def is_frame(X: Any) -> bool:
    """Whether X is a table in memory: pandas, polars or pyarrow."""
    return is_pandas_dataframe(X) or nw.dependencies.is_into_dataframe(X)  # the first is quick


def is_series(X: Any) -> bool:
    return nw.dependencies.is_into_series(X)


def is_distributed(X: Any) -> bool:
    """Whether X is a Dask array or table. One can exist only after its module was imported."""
    if isinstance(X, DaskTable) or nw.dependencies.is_dask_dataframe(X):
        return True
    return "dask.array" in sys.modules and isinstance(X, sys.modules["dask.array"].Array)


def as_frame(X: Any) -> Any:
    """A table's narwhals view."""
    try:
        return nw.from_native(X, eager_only=True)
    except DuplicateError as error:
        raise ValueError(f"X has several columns of one name. Rename them. {error}") from error


def unmasked(values: Any) -> Any:
    """Masked cells as NaN. Converting a masked array would uncover what lies beneath them."""
    if not isinstance(values, np.ma.MaskedArray) or not np.ma.is_masked(values):
        return values
    return np.ma.filled(values.astype(float if values.dtype.kind in "biuf" else object), np.nan)


def require_equal_lengths(nested: Sequence) -> None:
    """Refuse nested lists that make no array."""
    level = list(nested)
    while level and all(isinstance(item, list | tuple | np.ndarray) for item in level):
        lengths = sorted({len(item) if getattr(item, "ndim", 1) else 0 for item in level})
        if len(lengths) > 1:
            raise ValueError(
                f"X holds lists of unequal lengths, from {lengths[0]} to {lengths[-1]}. Give every "
                "row the same columns, and every Gram the same shape."
            )
        if lengths == [0] or np.isscalar(level[0][0]):
            return
        level = [inner for item in level for inner in item]


def refuse_other_containers(X: Any) -> None:
    """Name the remedy for what holds a table, or several, but is none."""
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


def as_table(X: Any) -> Any:
    """X as a table, a CSR matrix or a 2-D array, its values unread."""
    if is_frame(X):
        if 0 in X.shape:
            raise ValueError(f"X has shape {X.shape}; at least 1 row and 1 column are required.")
        return X
    refuse_other_containers(X)
    if isinstance(nw.from_native(X, pass_through=True), nw.LazyFrame):
        method = "compute" if is_distributed(X) else "collect"
        raise ValueError(f"X is a lazy {type(X).__name__}, of unknown rows. Pass X.{method}().")
    if isinstance(X, list | tuple):
        require_equal_lengths(X)
        values = np.asarray(X)  # numbers beside strings must stay numbers
        X = np.array(X, dtype=object) if values.dtype.kind in "US" else values
    if len(getattr(X, "shape", ())) > 2:
        raise ValueError(
            f"X has shape {X.shape}; wanted (n_samples, n_features). For a stack of Grams, pass "
            'kernels="precomputed".'
        )
    return check_array(unmasked(X), accept_sparse="csr", dtype=None, ensure_all_finite=False)


def is_list_like(X: Any) -> bool:
    """Whether X has one item for each row, and no columns."""
    return isinstance(X, list | tuple) or is_series(X) or len(getattr(X, "shape", ())) == 1


def as_list(X: Any) -> list:
    """One item for each row, unconverted. What `list` would silently misread is refused."""
    is_text_column = isinstance(X, np.ndarray) and X.shape[1:] == (1,) and X.dtype.kind in "OUS"
    misread = isinstance(X, str | bytes | Mapping | Set) or is_frame(X) or sparse.issparse(X)
    items = []
    if is_series(X):
        items = plain_series(nw.from_native(X, series_only=True)).to_list()
    elif np.iterable(X) and not (misread or is_text_column):
        items = list(unmasked(X))
    if not items:
        shape = getattr(X, "shape", None)
        seen = type(X).__name__ + ("" if shape is None else f" of shape {shape}")
        raise ValueError(
            f"The model reads a list with one item for each row, and at least one; got {seen}. "
            "Wrap a single item in a list, or select the table's column."
        )
    return items


def as_2d(X: Any) -> Any:
    """A vector as a table of one column."""
    if type(X) is not np.ndarray:
        if is_frame(X) or sparse.issparse(X):
            return X
        if is_series(X):
            return nw.from_native(X, series_only=True).to_frame().to_native()
    X = np.asarray(X)
    return X[:, None] if X.ndim == 1 else X


def n_rows(X: Any) -> int:
    return X.shape[0] if getattr(X, "shape", ()) else len(X)


def has_labels(X: Any) -> bool:
    return is_frame(X) or isinstance(X, DaskTable)


def column_labels(X: Any) -> list:
    """The names of a table's columns; the positions of an array's."""
    if isinstance(X, DaskTable):
        return X.columns
    if is_pandas_dataframe(X) and X.columns.is_unique:  # narwhals takes twenty times as long
        return X.columns.tolist()
    if is_frame(X):
        return as_frame(X).columns
    return list(range(X.shape[1] if X.ndim > 1 else 1))


def arrow_type(series: Any) -> Any:
    """The pyarrow type behind a narwhals series, or None."""
    native = series.to_native()
    if series.implementation.is_pyarrow():
        return native.type
    return getattr(native.dtype, "pyarrow_dtype", None)


def without_string_views(X: Any) -> Any:
    """Cast Arrow's views, as which polars exports text. pandas and pyarrow can do little with them.

    X is a table or a series. Anything else comes back as it is.
    """
    if is_series(X):
        return plain_series(nw.from_native(X, series_only=True)).to_native()
    if not is_frame(X):
        return X
    frame = as_frame(X)
    types = X.schema.types if frame.implementation.is_pyarrow() else X.dtypes
    if not any("_view" in str(dtype) for dtype in set(types)):
        return X
    return frame.with_columns(map(plain_series, frame.iter_columns())).to_native()


def plain_series(series: Any) -> Any:
    """Return a narwhals series whose text, if it is in Arrow's views, is in ordinary strings."""
    plain = {"string_view": "large_string", "binary_view": "large_binary"}
    name = plain.get(str(arrow_type(series)))
    if name is None:
        return series
    native = series.to_native()
    if is_pandas_series(native):
        cells = type(native.array)(native.array.__arrow_array__().cast(name))
        native = type(native)(cells, native.index)
    else:
        native = native.cast(name)
    return nw.from_native(native, series_only=True).alias(series.name)


def take_rows(X: Any, rows: Array) -> Any:
    """The rows at some positions. Those of a Dask array are brought into this process."""
    if isinstance(X, list | tuple):
        return [X[row] for row in rows]
    if is_frame(X) or is_series(X):
        data = nw.from_native(without_string_views(X), eager_only=True, allow_series=True)
        return data[rows].to_native()
    return DaskBlocks(X).take(rows) if is_distributed(X) else X[rows]


def replace_rows(X: Any, rows: Array, others: Any) -> Any:
    """A copy of X, with the rows of `others` at some positions."""
    if is_frame(X):
        both = nw.concat([as_frame(X), as_frame(others)]).to_native()
    elif sparse.issparse(X):
        both = sparse.vstack([X, others], format="csr")
    else:
        both = [*X, *others] if isinstance(X, list) else np.concatenate([X, others])
    order = np.arange(n_rows(X))
    order[rows] = n_rows(X) + np.arange(len(rows))
    return take_rows(both, order)


def take_columns(X: Any, columns: Columns) -> Any:
    return select_each(X, [columns])[0]


def select_each(X: Any, selections: Sequence[Columns]) -> list:
    """The columns of each selection. A wide table is costly to open, and is opened once."""
    if not is_frame(X) or all(columns is None for columns in selections):
        return [_matrix_columns(X, columns) for columns in selections]
    frame = as_frame(X)
    labels = frame.columns
    return [
        X if columns is None else _frame_columns(frame, labels, columns).to_native()
        for columns in selections
    ]


def _matrix_columns(X: Any, columns: Columns) -> Any:
    if columns is None:
        return X
    if not isinstance(columns, int):
        return X[:, list(columns)]
    return X[:, [columns]].toarray().ravel() if sparse.issparse(X) else X[:, columns]


def _frame_columns(frame: Any, labels: list, columns: int | tuple[int, ...]) -> Any:
    if isinstance(columns, int):
        return frame.get_column(labels[columns])
    if len(columns) == 1:
        return frame.get_column(labels[columns[0]]).to_frame()
    if len(set(columns)) == len(columns):
        return frame[:, list(columns)]
    copies, parts = Counter[int](), []  # a table cannot hold one name twice
    for column in columns:
        name = f"{labels[column]}{'+' * copies[column]}"
        parts.append(frame.get_column(labels[column]).alias(name).to_frame())
        copies[column] += 1
    return nw.concat(parts, how="horizontal")


def add_empty_columns(X: Any, names: Sequence[str]) -> Any:
    """The table with its columns in the order of `names`; the absent ones hold NaN."""
    if isinstance(X, DaskTable):
        return X.with_columns(list(names))
    frame = as_frame(X)
    present = set(frame.columns)
    gaps = np.full(len(frame), np.nan)
    absent = nw.from_dict(
        {name: gaps for name in names if name not in present}, backend=frame.implementation
    )
    whole = nw.concat([nw.maybe_reset_index(frame), absent], how="horizontal")
    return whole.select(list(names)).to_native()


_REMEDY = "Put the kernels on the last axis: np.stack(grams, axis=-1)."


def as_stack(X: Any) -> Array:
    """X as a C-contiguous float64 stack: itself if it is one already, or else one copy."""
    X = as_frame(X).to_numpy() if is_frame(X) else unmasked(X)
    if isinstance(X, list | tuple) and len(X) and getattr(X[0], "ndim", 0) == 2:
        shapes = [np.shape(gram) for gram in X[:5]]
        raise ValueError(
            f"X is a list of Grams, of shapes {shapes}, which cross-validation cannot cut. It must "
            f"be one array of shape (n_samples, n_train, n_kernels), from Grams of equal shape. "
            f"{_REMEDY}"
        )
    if isinstance(X, list | tuple):
        require_equal_lengths(X)
    if not (isinstance(X, np.ndarray) and X.dtype.kind in "biuf" and X.ndim in (2, 3) and X.size):
        X = check_array(X, allow_nd=True, ensure_all_finite=False)
    if X.ndim > 3:
        raise ValueError(f"X has shape {X.shape}; wanted (n_samples, n_train, n_kernels).")
    if X.dtype != np.float64 or not X.flags.c_contiguous:
        require_memory(
            8 * X.size,
            "A float64 copy of the precomputed kernels",
            "Pass features and kernels instead.",
        )
    return np.ascontiguousarray(X, dtype=np.float64).reshape(*X.shape[:2], -1)


def check_shape(stack: Array, n_rows: int, n_train: int, depth: int | None = None) -> None:
    """Refuse a stack that is not (n_rows, n_train, depth)."""
    if stack.shape[:2] != (n_rows, n_train) or depth not in (None, stack.shape[2]):
        if not np.isfinite(stack[:64, :64]).all():
            raise ValueError(
                "The precomputed X contains NaN or infinity. Compute it on complete rows."
            )
        seen = stack.shape[:2] if stack.shape[2] == 1 else stack.shape
        raise ValueError(
            f"The precomputed X has shape {seen}; wanted ({n_rows}, {n_train}, "
            f"{depth or 'n_kernels'}): a row for each sample, and a column for each training "
            f"sample, so square in fit. {_REMEDY}"
        )
