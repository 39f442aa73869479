"""Several kernels, each on its own columns, as one bank."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._data.cautions import expecting_gaps
from .._data.errors import ColumnError
from .._data.hashing import row_keys
from .._data.opened import Selections
from .._data.tables import Columns, is_frame, n_rows, take_columns
from .._persistence import stored
from .._utils.arrays import Array
from ._base import Kernel
from ._labels import LabelUse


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
