"""Kernels built on another kernel, and what may stand for a kernel.

Several kernels, each on its own columns, as one bank.

Kernels that come from elsewhere: callables, Gaussian process kernels and matrices.

The kernels of a precomputed stack.
"""

import reprlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_dataframe
from scipy import sparse
from sklearn.base import clone

from .._data.containers import (
    ColumnError,
    Columns,
    as_2d,
    as_frame,
    column_labels,
    is_frame,
    is_list_like,
    n_rows,
    select_each,
    take_columns,
)
from .._data.hashing import row_keys
from .._data.levels import expecting_gaps
from .._data.table import Selections, as_numeric, as_objects, column_kinds, is_missing
from .._persistence import stored
from .._utils.arrays import Array
from ._distances import dense
from ._kernel import Kernel, LabelUse, require_fitted


@stored("stack_bank")
class StackBank(Kernel):
    """Some positions on a stack's last axis. Nothing is known of them but their names."""

    def __init__(self, positions: Array, names: list[str]) -> None:
        self.positions = positions
        self.names = names
        self.n_kernels = len(positions)

    def prepare(self, X: Any) -> Any:
        return X

    def contract(self, stack: Array, weights: Array) -> Array:
        """sum_m weights[m] * stack[:, :, positions[m]], refusing NaN in any of the kernels."""
        everything = np.array_equal(self.positions, np.arange(stack.shape[2]))
        used = stack if everything else stack[:, :, self.positions]
        with np.errstate(invalid="ignore", over="ignore"):
            if not np.isfinite(used.sum()):
                name = self.names[np.isfinite(used).all(axis=(0, 1)).argmin()]
                raise ValueError(
                    f"Kernel {name!r} contains NaN or infinity. Compute it on complete rows."
                )
        return used @ weights


@stored("callable_kernel")
class Function(Kernel):
    """A callable k(A, B). It gets lists if X is one, float matrices if X is numeric."""

    takes_objects = True

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self.function = function

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        self.on_lists_ = isinstance(X, list)
        return self

    def prepare(self, X: Any) -> Any:
        if self.on_lists_:
            return as_objects(X)
        table = as_2d(X)
        if (column_kinds(table) == "number").all():
            values = as_numeric(table)
        else:
            values = as_frame(table).to_numpy() if is_frame(table) else table
        return values[:, 0] if is_list_like(X) else values

    def evaluate(self, A: Any, B: Any) -> Array:
        values = self.function(*((list(A), list(B)) if self.on_lists_ else (A, B)))
        return np.array(dense(values))  # ours to write to: the callable may keep its result


def is_process_kernel(kernel: Any) -> bool:
    """Whoever has such a kernel has imported its module, which is slow to load."""
    module = sys.modules.get("sklearn.gaussian_process.kernels")
    return module is not None and isinstance(kernel, module.Kernel)


@stored("gaussian_process_kernel")
class GaussianProcessKernel(Function):
    """A kernel from `sklearn.gaussian_process.kernels`."""

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        from sklearn.gaussian_process.kernels import WhiteKernel

        kernel: Any = self.function
        if any(isinstance(part, WhiteKernel) for part in [kernel, *kernel.get_params().values()]):
            raise ValueError(
                "WhiteKernel is noise on the training rows, not a function of two rows. "
                'Remove it; loss="squared_hinge" adds such a ridge.'
            )
        return super().fit(X)

    def evaluate(self, A: Any, B: Any) -> Array:
        kernel: Any = self.function
        if kernel.requires_vector_input:
            return kernel(dense(as_2d(A)), dense(as_2d(B)))
        return super().evaluate(A, B)


@stored("lookup")
class Lookup(Kernel):
    """A precomputed Gram, indexed by a column of sample IDs.

    It lets a precomputed kernel stand beside kernels on features, and follows the rows through
    any cross-validation.

    Parameters
    ----------
    matrix : array-like of shape (n_ids, n_ids)
        The kernel between all the samples that will be fitted or predicted. The IDs are its
        row numbers or, for a pandas DataFrame, its index. It is shared, not copied.

    Examples
    --------
    >>> from skmkl.kernels import Lookup
    >>> Lookup([[2.0, 1.0], [1.0, 3.0]]).fit([[0], [1]])([[1]], [[0], [1]])
    array([[1., 3.]])
    """

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix

    def __sklearn_clone__(self) -> "Lookup":
        return type(self)(self.matrix)

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        shape = np.shape(self.matrix)
        if len(shape) != 2 or shape[0] != shape[1] or sparse.issparse(self.matrix):
            raise ValueError(f"Lookup needs a dense square matrix; got shape {shape}.")
        if is_pandas_dataframe(self.matrix):
            index, columns = self.matrix.index, self.matrix.columns
            if not index.is_unique or list(map(str, index)) != list(map(str, columns)):
                raise ValueError(
                    "Lookup needs a DataFrame whose index and columns are the same distinct IDs, "
                    "in the same order."
                )
        self.__dict__.pop("_values", None)
        return self

    @cached_property
    def _values(self) -> Array:
        """Converted once, since a list or a table may need a copy; and left out of pickles."""
        return np.asarray(self.matrix)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_values"}

    def prepare(self, X: Any) -> Array:
        X = as_2d(X)
        if X.shape[1] != 1:
            raise ValueError(
                f"Lookup reads one column of IDs; got {X.shape[1]}. Name the column in its "
                'entry: (name, Lookup(matrix), "id").'
            )
        ids = as_objects(X)
        if is_pandas_dataframe(self.matrix):
            rows = self.matrix.index.get_indexer(ids)
        else:
            numbers = as_numeric(X)[:, 0]
            valid = (numbers == np.round(numbers)) & (numbers >= 0) & (numbers < len(self.matrix))
            rows = np.where(valid, numbers, -1).astype(np.intp)
        if (unknown := (rows < 0) | is_missing(X)[:, 0]).any():
            raise ValueError(
                f"The IDs {ids[unknown][:5].tolist()} are not among the {len(self.matrix)} rows "
                "of the Lookup's matrix. Extend the matrix, and keep scalers off the ID column."
            )
        return rows

    def evaluate(self, A: Array, B: Array) -> Array:
        return self._values[np.ix_(A, B)]


@stored("part")
@dataclass
class Part:
    """A fitted kernel, the columns that it reads, and its members' positions in the bank."""

    name: str
    kernel: Kernel
    columns: Columns
    positions: Array


@contextmanager
def naming_errors(name: str, columns: Columns = None, X: Any = None) -> Iterator[None]:
    """Put a kernel's name on any error that it raises."""
    try:
        yield
    except (MemoryError, Warning):
        raise
    except Exception as error:
        if isinstance(error, ColumnError):
            labels = error.labels
            if columns is not None and not is_frame(X):  # from the selection's positions to X's
                labels = np.atleast_1d(columns)[labels].tolist()
            raise type(error)(labels, error.problem, f"Kernel {name!r}: {error.context}") from error
        message = f"Kernel {name!r}: {error}"
        if isinstance(error, TypeError):
            raise TypeError(message) from error
        detail = "" if isinstance(error, ValueError) else f" ({type(error).__name__})"
        raise ValueError(message + detail) from error


@stored("prepared_rows")
class PreparedRows:
    """The same rows, prepared for several kernels. Rows are only copied when they are read."""

    def __init__(self, parts: list, rows: Array) -> None:
        self.parts, self.rows = parts, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> "PreparedRows":
        return PreparedRows(self.parts, self.rows[rows])

    def part(self, index: int) -> Any:
        data = self.parts[index]
        return data.take(self.rows, axis=0) if type(data) is np.ndarray else data[self.rows]

    def detached(self, keep: Sequence[int] | None = None) -> "PreparedRows":
        """A copy of these rows alone, for some parts. Parts that shared an array still do."""
        copies: dict[int, Any] = {}
        parts: list = [None] * len(self.parts)
        for index in range(len(parts)) if keep is None else keep:
            key = id(self.parts[index])
            if key not in copies:
                data = self.part(index)
                copies[key] = data.detached() if isinstance(data, PreparedRows) else data
            parts[index] = copies[key]
        return PreparedRows(parts, np.arange(len(self)))


@stored("joined")
class Joined(Kernel):
    """A bank whose members belong to several fitted kernels."""

    def join(self, parts: list[Part]) -> "Joined":
        kernels = [part.kernel for part in parts]
        self.parts_ = parts
        self.n_kernels = sum(kernel.n_kernels for kernel in kernels)
        self.owner_ = np.empty(self.n_kernels, dtype=np.intp)
        self.member_ = np.empty(self.n_kernels, dtype=np.intp)
        for index, part in enumerate(parts):
            self.owner_[part.positions] = index
            self.member_[part.positions] = np.arange(len(part.positions))
        self.supremum = max(kernel.supremum for kernel in kernels)
        self.non_negative = all(kernel.non_negative for kernel in kernels)
        self.positive_definite = all(kernel.positive_definite for kernel in kernels)
        self.description_length = sum(kernel.description_length for kernel in kernels)
        self.uncovered = tuple(dict.fromkeys(x for kernel in kernels for x in kernel.uncovered))
        self.uses_labels = any(kernel.uses_labels for kernel in kernels)
        self.cautions = tuple(
            f"Kernel {part.name!r}: {text}" for part in parts for text in part.kernel.cautions
        )
        return self

    def _is_cross_fitted(self) -> bool:
        return any(part.kernel._is_cross_fitted() for part in self.parts_)

    def _label_use(self) -> LabelUse:
        return LabelUse.union(part.kernel._label_use() for part in self.parts_)

    def prepare(self, X: Any) -> PreparedRows:
        return self._prepare_parts(X, lambda kernel, table: kernel.prepare(table))

    def _prepare_training(self, X: Any, fitted: Array) -> PreparedRows:
        def prepare(kernel: Kernel, table: Any) -> Any:
            if kernel._is_cross_fitted():
                return kernel._prepare_training(table, fitted)
            return kernel.prepare(table)

        with expecting_gaps():
            return self._prepare_parts(X, prepare)

    def _prepare_parts(self, X: Any, prepare: Callable[[Kernel, Any], Any]) -> PreparedRows:
        selections = Selections.of(X, self.selections)
        X, prepared = selections.X, []
        for part in self.parts_:
            with naming_errors(part.name, part.columns, X):
                if part.kernel._takes_open_table:
                    table = selections.opened(part.columns)
                else:
                    table = selections.as_given[part.columns]
                prepared.append(prepare(part.kernel, table))
        return PreparedRows(prepared, np.arange(n_rows(X)))

    @property
    def selections(self) -> list[Columns]:
        """The distinct sets of columns that the parts read."""
        return list(dict.fromkeys(part.columns for part in self.parts_))

    def column_groups(self) -> tuple[tuple[int, ...], ...]:
        """The positions that each selection reads, unless it reads them all."""
        chosen = [columns for columns in self.selections if columns is not None]
        return tuple((columns,) if isinstance(columns, int) else columns for columns in chosen)

    def named(self, name: str) -> Kernel:
        """The fitted kernel of the part with this name."""
        return next(part.kernel for part in self.parts_ if part.name == name)

    def used_columns(self, X: Any) -> Any:
        """The columns that some kernel reads."""
        selections: list = self.selections
        if None in selections:
            return X
        used = np.unique(np.concatenate([np.atleast_1d(columns) for columns in selections]))
        return take_columns(X, tuple(used.tolist()))

    def row_keys(self, X: Any) -> Array:
        return row_keys(self.used_columns(X))

    def split(self, members: Array) -> list[tuple[int, Array]]:
        """For each part that owns some of the members: its index, and where they stand."""
        if len(self.parts_) == 1:
            return [(0, np.arange(len(members)))] if len(members) else []
        owners = self.owner_[members]
        order = np.argsort(owners, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
        return [(int(owners[group[0]]), group) for group in groups if len(group)]

    def _delegate(
        self, method: str, rows: tuple[PreparedRows, ...], members: Array, *per_member: Array
    ) -> Iterator[tuple[Array, Array]]:
        for index, where in self.split(members):
            part = self.parts_[index]
            data = [bundle.part(index) for bundle in rows]
            extras = [values[where] for values in per_member]
            with naming_errors(part.name):
                result = getattr(part.kernel, method)(*data, self.member_[members[where]], *extras)
            yield where, result

    @staticmethod
    def _assemble(shape: tuple[int, ...], pieces: Iterator[tuple[Array, Array]]) -> Array:
        out = np.empty(shape)
        for where, values in pieces:
            if len(where) == len(out):
                return values
            out[where] = values
        return out

    def stack(self, A: PreparedRows, B: PreparedRows, members: Array) -> Array:
        pieces = self._delegate("stack", (A, B), members)
        return self._assemble((len(members), len(A), len(B)), pieces)

    def diagonal(self, A: PreparedRows, members: Array) -> Array:
        return self._assemble((len(members), len(A)), self._delegate("diagonal", (A,), members))

    def combine(self, A: PreparedRows, B: PreparedRows, members: Array, weights: Array) -> Array:
        total = None
        for _, values in self._delegate("combine", (A, B), members, weights):
            total = values if total is None else np.add(total, values, out=total)
        return np.zeros((len(A), len(B))) if total is None else total

    def products(self, A: PreparedRows, B: PreparedRows, members: Array, coef: Array) -> Array:
        pieces = self._delegate("products", (A, B), members, coef)
        return self._assemble((len(members), len(B)), pieces)

    def families(self) -> list[Array]:
        return [part.positions[group] for part in self.parts_ for group in part.kernel.families()]


NAMED: dict[str, type[Kernel]] = {}


def register(*classes: type[Kernel], **aliases: type[Kernel]) -> None:
    """Let each class's lower-case name, and each alias, stand for it with its defaults."""
    NAMED.update(aliases | {cls.__name__.lower(): cls for cls in classes})


_FOR_COLUMNS = 'To give views by their columns alone, use a dict: {"name": columns}.'


def as_kernel(kernel: Any, classes: Array | None = None) -> Kernel:
    """A new, unfitted `Kernel` for anything that may stand for one.

    `classes` are the labels that the positions in its y will stand for.
    """
    if isinstance(kernel, Kernel):
        new = clone(kernel)
        if isinstance(new, AroundKernel):
            new._classes = classes
        return new
    if isinstance(kernel, str) and kernel in NAMED:
        return NAMED[kernel]()
    if is_process_kernel(kernel):
        return GaussianProcessKernel(clone(kernel))
    if callable(kernel) and not isinstance(kernel, type):
        return Function(kernel)
    if isinstance(kernel, np.ndarray) or sparse.issparse(kernel) or is_frame(kernel):
        raise ValueError(
            'A matrix is not a kernel. Pass kernels="precomputed" and give fit '
            "np.stack(grams, axis=-1), or wrap the matrix in Lookup."
        )
    if isinstance(kernel, tuple | list):
        raise ValueError(
            f"{reprlib.repr(kernel)} is not a kernel. An entry is kernel, (name, kernel) or "
            f"(name, kernel, columns), where the name is a string. {_FOR_COLUMNS}"
        )
    raise ValueError(
        f"{kernel!r} is not a kernel. Give a Kernel instance, a callable k(A, B), a Gaussian "
        f"process kernel or one of {', '.join(map(repr, NAMED))}. {_FOR_COLUMNS}"
    )


class AroundKernel(Kernel):
    """A kernel with a parameter `kernel`, which is anything that may stand for one."""

    kernel: Any
    _classes: Array | None = None

    def set_params(self, **params: Any) -> Kernel:
        """Set parameters. `kernel__gamma` also reaches a kernel that was given by name."""
        inner = params.get("kernel", self.kernel)
        if isinstance(inner, str) and any(key.startswith("kernel__") for key in params):
            params["kernel"] = as_kernel(inner)
        return super().set_params(**params)


class Wrapper(Kernel):
    """A kernel that hands its work to a fitted inner one, `kernel_`."""

    @property
    def keeps_columns(self) -> bool:
        """Whether the inner kernel's columns are the wrapper's, one for one."""
        return True

    def _adopt(self, kernel: Kernel, *uncovered: str) -> None:
        self.kernel_ = kernel
        self.n_kernels, self.cautions = kernel.n_kernels, kernel.cautions
        self.supremum, self.non_negative = kernel.supremum, kernel.non_negative
        self.positive_definite = kernel.positive_definite
        self.description_length = kernel.description_length
        self.uncovered = (*uncovered, *kernel.uncovered)
        self.uses_labels = self._label_use().is_certain

    def _is_cross_fitted(self) -> bool:
        return self.kernel_._is_cross_fitted()

    def _label_use(self) -> LabelUse:
        return self.kernel_._label_use()

    def families(self) -> list[Array]:
        return self.kernel_.families()


@stored("per_feature")
class PerFeature(AroundKernel, Joined):
    """One copy of a kernel, or of a bank, for each column.

    Member k is the copy for column k. A bank's copies follow each other, column by column.

    Parameters
    ----------
    kernel : kernel, default="rbf"
        Anything that may stand for a kernel.

    Examples
    --------
    >>> from skmkl.kernels import Linear, PerFeature
    >>> X = [[1.0, 2.0]]
    >>> PerFeature(Linear()).fit(X)(X)
    array([[[1., 4.]]])
    """

    def __init__(self, kernel: Any = "rbf") -> None:
        self.kernel = kernel

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        X, parts, start = as_2d(X), [], 0
        labels = column_labels(X)
        for column, values in enumerate(select_each(X, [(j,) for j in range(len(labels))])):
            kernel, name = as_kernel(self.kernel, self._classes), f"column {labels[column]}"
            with naming_errors(name, (column,), X):
                kernel.fit(values, y, sample_weight)
            parts.append(Part(name, kernel, (column,), start + np.arange(kernel.n_kernels)))
            start += kernel.n_kernels
        return self.join(parts)

    def _prepare_parts(self, X: Any, prepare: Callable[[Kernel, Any], Any]) -> Any:
        require_fitted(self, "parts_")
        X = as_2d(X)
        if X.shape[1] != len(self.parts_):
            raise ValueError(f"It was fitted on {len(self.parts_)} columns; got {X.shape[1]}.")
        return super()._prepare_parts(X, prepare)
