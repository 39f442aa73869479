"""Rows and columns of arrays, sparse matrices, pandas and polars tables, and plain lists."""

import reprlib
import sys
from collections.abc import Mapping, Sequence, Set
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from .arrays import Array

# Up to this many columns, dense arithmetic is faster, and the copy is small beside a Gram.
_MAX_DENSIFIED = 256
_POLARS_LEVELS = ("String", "Categorical", "Enum")
_KEEP_NAMES = (
    'Names need a DataFrame. In a Pipeline, call set_output(transform="pandas") on the earlier '
    "steps."
)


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


def is_frame(X: Any) -> bool:
    """Whether X is a pandas or polars table."""
    return hasattr(X, "columns") and hasattr(X, "dtypes")


def is_distributed(X: Any) -> bool:
    """Whether X is a Dask array."""
    return hasattr(X, "__dask_graph__") and hasattr(X, "chunks")


def unmasked(values: Any) -> Any:
    """Masked cells as NaN. Converting a masked array would uncover what lies beneath them."""
    if not isinstance(values, np.ma.MaskedArray) or not np.ma.is_masked(values):
        return values
    return np.ma.filled(values.astype(float if values.dtype.kind in "biuf" else object), np.nan)


def as_table(X: Any) -> Any:
    """X as a table, a CSR matrix or a 2-D array, its values unread."""
    if not hasattr(X, "shape") and hasattr(X, "collect"):
        raise ValueError(f"X is a {type(X).__name__}, whose rows are unknown. Pass X.collect().")
    if is_frame(X):
        if 0 in X.shape:
            raise ValueError(f"X has shape {X.shape}; at least 1 row and 1 column are required.")
        return X
    if isinstance(X, list | tuple):
        values = np.asarray(X)  # numbers beside strings must stay numbers
        X = np.array(X, dtype=object) if values.dtype.kind in "US" else values
    if getattr(X, "ndim", 2) > 2:
        raise ValueError(
            f"X has shape {X.shape}; wanted (n_samples, n_features). For a stack of Grams, pass "
            'kernels="precomputed".'
        )
    return check_array(unmasked(X), accept_sparse="csr", dtype=None, ensure_all_finite=False)


def as_list(X: Any) -> list:
    """One item for each row, unconverted. What `list` would silently misread is refused."""
    shape = getattr(X, "shape", None)
    is_text_column = isinstance(X, np.ndarray) and X.shape[1:] == (1,) and X.dtype.kind in "OUS"
    if (
        isinstance(X, str | bytes | Mapping | Set)
        or is_frame(X)
        or is_text_column
        or sparse.issparse(X)
        or not np.iterable(X)
        or not (items := list(unmasked(X)))
    ):
        seen = type(X).__name__ + ("" if shape is None else f" of shape {shape}")
        raise ValueError(
            f"The model reads a list with one item for each row, and at least one; got {seen}. "
            "Wrap a single item in a list, or select the table's column."
        )
    return items


def n_rows(X: Any) -> int:
    return X.shape[0] if hasattr(X, "shape") else len(X)


def column_labels(X: Any) -> list:
    """The names of a table's columns; the positions of an array's."""
    return list(X.columns) if is_frame(X) else list(range(X.shape[1] if X.ndim > 1 else 1))


def take_rows(X: Any, rows: Array) -> Any:
    if isinstance(X, list):
        return [X[row] for row in rows]
    return X.iloc[rows] if hasattr(X, "iloc") else X[rows]


def take_columns(X: Any, columns: int | tuple[int, ...] | None) -> Any:
    """All the columns, some of them, or one as a vector."""
    if columns is None:
        return X
    if sparse.issparse(X) and isinstance(columns, int):
        return X[:, [columns]].toarray().ravel()
    key = columns if isinstance(columns, int) else list(columns)
    return X.iloc[:, key] if hasattr(X, "iloc") else X[:, key]


def resolve_columns(X: Any, columns: Any) -> int | tuple[int, ...]:
    """The positions that a `ColumnTransformer` column specification selects."""
    labels = column_labels(X)
    if callable(columns):
        try:
            columns = columns(X)
        except ValueError as error:
            if is_frame(X) or "dataframe" not in str(error).lower():  # make_column_selector's
                raise
            raise ValueError(f"{error}. {_KEEP_NAMES}") from error

    def position(column: Any) -> int:
        if isinstance(column, str):
            if column not in labels:
                hint = "Check its spelling." if is_frame(X) else _KEEP_NAMES
                raise ValueError(f"X has no column {column!r}. {hint}")
            if hasattr(X, "iloc") and not X.columns.is_unique and labels.count(column) > 1:
                raise ValueError(f"X has several columns named {column!r}. Rename them.")
            return labels.index(column)
        is_integer = isinstance(column, Integral) and not isinstance(column, bool)
        if not is_integer or not -len(labels) <= int(column) < len(labels):
            raise ValueError(
                f"{reprlib.repr(column)} is not a column of X. Give names, or positions below "
                f"{len(labels)}."
            )
        return int(column) % len(labels)

    if isinstance(columns, slice):
        start, stop = columns.start, columns.stop
        start = position(start) if isinstance(start, str) else start
        stop = position(stop) + 1 if isinstance(stop, str) else stop  # names include their end
        return tuple(range(len(labels))[start : stop : columns.step])
    if not np.iterable(columns) or isinstance(columns, str):
        return position(columns)
    columns = list(columns)
    if columns and all(isinstance(column, bool | np.bool_) for column in columns):
        if len(columns) != len(labels):
            raise ValueError(f"A mask needs {len(labels)} values; got {len(columns)}.")
        return tuple(np.flatnonzero(columns).tolist())
    return tuple(map(position, columns))


def as_2d(X: Any) -> Any:
    """A vector as a table of one column."""
    if is_frame(X) or sparse.issparse(X):
        return X
    if hasattr(X, "to_frame"):
        return X.to_frame()
    X = np.asarray(X)
    return X[:, None] if X.ndim == 1 else X


def column_kinds(X: Any) -> Array:
    """For each column, by its dtype alone: "n" for numbers, "c" for levels, "?" otherwise."""
    if not is_frame(X):
        return np.full(X.shape[1], "n" if X.dtype.kind in "biuf" else "?")

    def kind(dtype: Any) -> str:
        if hasattr(dtype, "kind"):
            return "n" if dtype.kind in "biuf" else "c" if dtype.kind in "OUS" else "?"
        if dtype.is_numeric() or str(dtype) in ("Boolean", "Null"):
            return "n"
        return "c" if str(dtype).startswith(_POLARS_LEVELS) else "?"

    return np.array([kind(dtype) for dtype in X.dtypes])


def as_floats(X: Any) -> Any:
    """A 2-D float64 array, or a CSR matrix if X is sparse and wide. NaN passes."""
    X = as_2d(X)
    if sparse.issparse(X):
        X = sparse.csr_array(X, dtype=np.float64)
        if X.shape[1] <= _MAX_DENSIFIED:
            return X.toarray()
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
        return X
    if is_frame(X):
        kinds = column_kinds(X)
        if (kinds != "n").any():
            raise ColumnError(
                [label for label, kind in zip(X.columns, kinds, strict=True) if kind != "n"],
                'are not numeric. The "auto" kernel encodes categorical and string columns; '
                "convert any others to numbers, or leave them out.",
            )
        X = X.to_numpy(np.float64, na_value=np.nan) if hasattr(X, "iloc") else X.to_numpy()
    if X.dtype == object:
        X = np.where(is_missing(X), np.nan, X)
    if X.dtype.kind in "cmM":
        raise ValueError(f"Data of dtype {X.dtype} is not supported. Convert it to real numbers.")
    try:
        return np.ascontiguousarray(X, dtype=np.float64)
    except ValueError as error:
        raise ValueError(
            f"{error}. Pass text as a DataFrame, whose string columns the 'auto' kernel "
            "encodes, or give it a sequence kernel."
        ) from error


def as_numeric(X: Any) -> Any:
    """As `as_floats`, with every value finite."""
    values = as_floats(X)
    data = values.data if sparse.issparse(values) else values
    # Squares must be finite too. A NaN fails the comparison.
    if data.size and not max(data.max(), -data.min()) < 1e150:
        bad = ~(np.abs(data) < 1e150)
        columns = values.indices[bad] if sparse.issparse(values) else np.nonzero(bad)[1]
        labels = column_labels(as_2d(X))
        raise missing_values([labels[column] for column in np.unique(columns)])
    return values


def missing_values(labels: Sequence) -> ColumnError:
    return ColumnError(
        labels,
        "contain NaN, infinity or a value too large to square. Impute them or, where rows "
        'lack a whole view, pass missing="ignore_view".',
    )


def as_objects(X: Any) -> Array:
    """The rows as a 1-D array of Python objects; the cells, if X has one column."""
    if not isinstance(X, list | tuple):
        X = as_2d(X)
        X = X.toarray() if sparse.issparse(X) else X
        X = X.to_numpy() if is_frame(X) else X
        X = X[:, 0].tolist() if X.shape[1] == 1 else X
    return np.fromiter(X, dtype=object, count=len(X))


def is_missing(X: Any) -> Array:
    """Which cells hold NaN or a null, shape (n_rows, n_columns)."""
    if isinstance(X, list):
        X = as_objects(X)
    X = as_2d(X)
    if hasattr(X, "isna"):
        return X.isna().to_numpy()
    X = X.toarray() if sparse.issparse(X) else X.to_numpy() if is_frame(X) else X
    if X.dtype != object:
        return X != X
    null = getattr(sys.modules.get("pandas"), "NA", None)

    def test(value: Any) -> bool:
        is_float = isinstance(value, float | np.floating)
        return value != value if is_float else value is None or value is null

    with np.errstate(invalid="ignore"):
        return np.frompyfunc(test, 1, 1)(X).astype(bool)


def missing_rows(X: Any) -> Array:
    """Which rows hold nothing but NaN and nulls."""
    if not sparse.issparse(X):
        return np.asarray(is_missing(X).all(axis=1))
    cells = sparse.coo_array(X)
    return np.bincount(cells.row[np.isnan(cells.data)], minlength=X.shape[0]) >= X.shape[1]


def add_empty_columns(X: Any, names: Sequence[str]) -> Any:
    """The table with its columns in the order of `names`; the absent ones hold NaN."""
    if hasattr(X, "reindex"):
        return X.reindex(columns=list(names))
    return X.with_columns(**{name: np.nan for name in names if name not in X.columns})[list(names)]


def column_moments(X: Any, weights: Array | None) -> tuple[Array, Array]:
    """The weighted mean and variance of each column of a numeric matrix."""
    share = np.full(X.shape[0], 1 / X.shape[0]) if weights is None else weights / weights.sum()
    if sparse.issparse(X):
        mean = share @ X
        squares = X.copy()
        squares.data = (X.data - mean[X.indices]) ** 2
        stored = X.copy()
        stored.data = np.ones_like(X.data)
        absent = 1 - share @ stored
        return mean, share @ squares + np.where(absent > 1e-12, absent, 0) * mean**2
    shifted = X - X[0]  # a constant column then has a variance of exactly 0
    offset = share @ shifted
    shifted -= offset
    return X[0] + offset, np.einsum("i,ij,ij->j", share, shifted, shifted)
