"""Banks that are made of other kernels, or of precomputed Grams.

The kernels of a bank are its *members*. A model sees all its kernels as one bank. That is a
`Joined`, which hands each request to the `Part` that owns the member, or a `StackBank` if the Grams
are precomputed. `PerFeature` joins the clones of one kernel, and `Wrapper` is the base of kernels
around a single other one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import iadd
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_dataframe
from scipy import sparse

from .._data.containers import (
    ColumnError,
    Columns,
    n_rows,
    take_columns,
)
from .._data.hashing import row_keys
from .._data.levels import expecting_gaps
from .._data.table import Table
from .._persistence import WithoutCaches, stored
from .._utils.arrays import Array, offsets
from ._kernel import Kernel, LabelUse, MetaKernel, P, as_kernel, require_fitted


@stored("part")
@dataclass
class Part:
    """A fitted kernel, the columns that it reads, and its members' positions in a `Joined`."""

    name: str
    kernel: Kernel
    columns: Columns
    positions: Array


@stored("prepared_rows")
@dataclass(eq=False)
class PreparedRows:
    """The same rows, prepared for several kernels. Selecting rows copies nothing but positions."""

    parts: list  # what each kernel's `prepare` returned
    rows: Array  # the positions in those of the rows that are selected

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> "PreparedRows":
        return PreparedRows(self.parts, self.rows[rows])

    def part(self, index: int) -> Any:
        """Return the selected rows, in the form that the kernel at this index has prepared them."""
        data = self.parts[index]
        # `take` is quicker than indexing, but only an array is sure to have it.
        return data.take(self.rows, axis=0) if type(data) is np.ndarray else data[self.rows]

    def detached(self, keep: Sequence[int] | None = None) -> "PreparedRows":
        """Copy the selected rows, so that a model or a worker need not hold all the others too.

        `keep` lists the parts that are needed, and the rest become None. Parts that shared an array
        share its copy.
        """
        copies: dict[int, Any] = {}
        parts: list = [None] * len(self.parts)
        for index in range(len(parts)) if keep is None else keep:
            key = id(self.parts[index])
            if key not in copies:
                data = self.part(index)
                copies[key] = data.detached() if isinstance(data, PreparedRows) else data
            parts[index] = copies[key]
        return PreparedRows(parts, np.arange(len(self)))


@contextmanager
def naming_errors(name: str, columns: Columns = None, X: Any = None) -> Iterator[None]:
    """Put a kernel's name on any error that it raises, so that the user knows which entry failed.

    If the kernel reads only some `columns` of X, an error that names columns by position is
    reworded to give their positions in X. A TypeError stays one, and other errors become
    ValueErrors.
    """
    try:
        yield
    except (MemoryError, Warning):
        raise
    except ColumnError as error:
        labels = error.labels
        if columns is not None and not Table.of(X).has_labels:  # translate the positions to X's
            labels = np.atleast_1d(columns)[labels].tolist()
        raise type(error)(labels, error.problem, f"Kernel {name!r}: {error.context}") from error
    except TypeError as error:
        raise TypeError(f"Kernel {name!r}: {error}") from error
    except Exception as error:
        detail = "" if isinstance(error, ValueError) else f" ({type(error).__name__})"
        raise ValueError(f"Kernel {name!r}: {error}{detail}") from error


class _Composite(Kernel[P]):
    """Base class of kernels whose members are those of other, fitted kernels."""

    def _inherit(self, kernels: list[Kernel]) -> None:
        """Take the number of members, and the facts that the bounds read, from the inner kernels.

        A property holds only if it holds for all of them, and their penalties add up.
        """
        self.n_kernels = sum(kernel.n_kernels for kernel in kernels)
        self.supremum = max(kernel.supremum for kernel in kernels)
        self.non_negative = all(kernel.non_negative for kernel in kernels)
        self.positive_definite = all(kernel.positive_definite for kernel in kernels)
        self.description_length = sum(kernel.description_length for kernel in kernels)
        self.uncovered = tuple(dict.fromkeys(x for kernel in kernels for x in kernel.uncovered))
        self.uses_labels = any(kernel.uses_labels for kernel in kernels)


@stored("joined")
class Joined(_Composite[PreparedRows]):
    """A bank whose members belong to several fitted kernels, each on its own columns."""

    parts_: list[Part]
    owner_: Array  # for each member, the index of its part
    member_: Array  # for each member, its position within that part's kernel

    def join(self, parts: list[Part]) -> "Joined":
        """Set this bank up from fitted parts, each a kernel on some columns, and return the bank.

        A part's `positions` are the indices of its members in the bank. Together they must be a
        permutation of ``range(n_kernels)``.
        """
        self.parts_ = parts
        self._inherit([part.kernel for part in parts])
        self.owner_ = np.empty(self.n_kernels, dtype=np.intp)
        self.member_ = np.empty(self.n_kernels, dtype=np.intp)
        for index, part in enumerate(parts):
            self.owner_[part.positions] = index
            self.member_[part.positions] = np.arange(len(part.positions))
        self.cautions = tuple(
            f"Kernel {part.name!r}: {text}" for part in parts for text in part.kernel.cautions
        )
        return self

    def _join_in_order(self, entries: list[tuple[str, Kernel, Columns]]) -> "Joined":
        """Join entries of (name, fitted kernel, columns), numbering their members in that order."""
        starts = offsets(np.array([kernel.n_kernels for _, kernel, _ in entries]))
        positions = map(np.arange, starts[:-1], starts[1:])
        return self.join([Part(*entry, next(positions)) for entry in entries])

    @property
    def selections(self) -> list[Columns]:
        """The distinct sets of columns that the parts read."""
        return list(dict.fromkeys(part.columns for part in self.parts_))

    def column_groups(self) -> tuple[tuple[int, ...], ...]:
        """Return each set of columns that a part reads, as a tuple. Parts on all of X give none."""
        chosen = [columns for columns in self.selections if columns is not None]
        return tuple((columns,) if isinstance(columns, int) else columns for columns in chosen)

    def used_columns(self, X: Any) -> Any:
        """Return the columns of X that some kernel reads."""
        if None in self.selections:
            return X
        return take_columns(X, tuple(sorted(set().union(*self.column_groups()))))

    def row_keys(self, X: Any) -> Array:
        """Hash each row of X, so that rows which the kernels cannot tell apart get one key."""
        return row_keys(self.used_columns(X))

    def prepare(self, X: Any) -> PreparedRows:
        return self._prepare_parts(X, None)

    def _prepare_training(self, X: Any, fitted: Array) -> PreparedRows:
        """Prepare the training rows, of which the mask `fitted` marks those that `fit` was given.

        The others are held out. Their gaps and new levels are no mistake, and get no warning.
        """
        with expecting_gaps():
            return self._prepare_parts(X, fitted)

    def _prepare_parts(self, X: Any, fitted: Array | None) -> PreparedRows:
        """Have each part's kernel prepare its own columns of X.

        `fitted` is None for new rows. For training rows it marks those that `fit` was given. A
        cross-fitted kernel, such as one after a target encoder, needs that mask to encode those
        rows without their own labels.
        """
        require_fitted(self, "parts_")
        whole = Table.of(X)
        prepared = []
        for part in self.parts_:
            kernel, table = part.kernel, whole.select(part.columns)
            with naming_errors(part.name, part.columns, whole):
                if fitted is not None and kernel._is_cross_fitted():
                    prepared.append(kernel._prepare_training(table.native, fitted))
                else:  # a user's `prepare` gets the columns in the container that the user gave
                    is_built_in = type(kernel).prepare.__module__.startswith("skmkl.")
                    prepared.append(kernel.prepare(table if is_built_in else table.native))
        return PreparedRows(prepared, np.arange(n_rows(whole.native)))

    def split(self, members: Array) -> list[tuple[int, Array]]:
        """Group some of the bank's members by the inner kernel, or *part*, that computes them.

        Each part can then be called once. An item is the part's index in `parts_`, and the indices
        into `members` of the members that it computes.
        """
        if len(self.parts_) == 1:
            return [(0, np.arange(len(members)))] if len(members) else []
        owners = self.owner_[members]
        order = np.argsort(owners, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
        return [(int(owners[group[0]]), group) for group in groups if len(group)]

    def _delegate(
        self, method: str, rows: tuple[PreparedRows, ...], members: Array, *per_member: Array
    ) -> Iterator[tuple[Array, Array]]:
        """Call the named method of each inner kernel, for those of the `members` that it computes.

        The call is ``method(*rows, members, *per_member)``, with that kernel's own prepared rows
        and its own numbering of the members. The arrays in `per_member`, such as weights, have an
        entry for each of `members`, and are subset to match. Yield the indices into `members`, and
        the call's result.
        """
        for index, places in self.split(members):
            part = self.parts_[index]
            arguments = [prepared.part(index) for prepared in rows]
            arguments += [self.member_[members[places]], *(x[places] for x in per_member)]
            with naming_errors(part.name):
                result = getattr(part.kernel, method)(*arguments)
            yield places, result

    def stack(self, A: PreparedRows, B: PreparedRows, members: Array) -> Array:
        return _assemble((len(members), len(A), len(B)), self._delegate("stack", (A, B), members))

    def diagonal(self, A: PreparedRows, members: Array) -> Array:
        return _assemble((len(members), len(A)), self._delegate("diagonal", (A,), members))

    def combine(self, A: PreparedRows, B: PreparedRows, members: Array, weights: Array) -> Array:
        grams = (gram for _, gram in self._delegate("combine", (A, B), members, weights))
        return reduce(iadd, grams) if len(members) else np.zeros((len(A), len(B)))

    def products(self, A: PreparedRows, B: PreparedRows, members: Array, coef: Array) -> Array:
        return _assemble((len(members), len(B)), self._delegate("products", (A, B), members, coef))

    def families(self) -> list[Array]:
        return [part.positions[group] for part in self.parts_ for group in part.kernel.families()]

    def _is_cross_fitted(self) -> bool:
        return any(part.kernel._is_cross_fitted() for part in self.parts_)

    def _label_use(self) -> LabelUse:
        return LabelUse.union(part.kernel._label_use() for part in self.parts_)


def _assemble(shape: tuple[int, ...], results: Iterator[tuple[Array, Array]]) -> Array:
    """Gather several kernels' results into one array of this shape, by ``out[places] = values``.

    The first axis is a bank's members. If one result covers them all, it is returned without a
    copy.
    """
    out = np.empty(shape)
    for places, values in results:
        if len(places) == len(out):
            return values
        out[places] = values
    return out


@stored("per_feature")
class PerFeature(MetaKernel, Joined):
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
        """Fit a clone of the kernel on each column of X."""
        table = Table.of(X)
        entries: list[tuple[str, Kernel, Columns]] = []
        for j, label in enumerate(table.labels or range(table.shape[1])):
            kernel = as_kernel(self.kernel, self._classes)
            with naming_errors(f"column {label}", (j,), table):
                kernel.fit(table.select((j,)).native, y, sample_weight)
            entries.append((f"column {label}", kernel, (j,)))
        return self._join_in_order(entries)

    def _prepare_parts(self, X: Any, fitted: Array | None) -> PreparedRows:
        """Check that X has one column for each fitted clone, and prepare it as `Joined` does."""
        require_fitted(self, "parts_")
        X = Table.of(X)
        if X.shape[1] != len(self.parts_):
            raise ValueError(f"It was fitted on {len(self.parts_)} columns; got {X.shape[1]}.")
        return super()._prepare_parts(X, fitted)


class Wrapper(_Composite):
    """Base class of kernels that change the rows, and then hand them to one fitted kernel."""

    kernel_: Kernel

    @property
    def keeps_columns(self) -> bool:
        """Whether the inner kernel's columns are the wrapper's, one for one."""
        return True

    def _wrap(self, kernel: Kernel) -> None:
        """Store the fitted inner kernel, and copy its warnings and the facts that bounds read."""
        self.kernel_ = kernel
        self.cautions = kernel.cautions
        self._inherit([kernel])

    def families(self) -> list[Array]:
        return self.kernel_.families()

    def _is_cross_fitted(self) -> bool:
        return self.kernel_._is_cross_fitted()

    def _label_use(self) -> LabelUse:
        return self.kernel_._label_use()


@stored("stack_bank")
class StackBank(Kernel):
    """The precomputed kernels at some positions on the last axis of a stack of Grams."""

    def __init__(self, positions: Array, names: list[str]) -> None:
        self.positions = positions
        self.names = names
        self.n_kernels = len(positions)

    def prepare(self, X: Any) -> Any:
        return X

    def contract(self, stack: Array, weights: Array) -> Array:
        """Return the weighted sum of this bank's Grams, and refuse NaN or infinity in any of them.

        `stack` is the user's X, shape (n_rows, n_training_rows, n_grams). `weights` has a row for
        each of this bank's kernels.
        """
        is_whole = np.array_equal(self.positions, np.arange(stack.shape[2]))
        used = stack if is_whole else stack[:, :, self.positions]
        with np.errstate(invalid="ignore", over="ignore"):
            if not np.isfinite(used.sum()):
                name = self.names[np.isfinite(used).all(axis=(0, 1)).argmin()]
                raise ValueError(
                    f"Kernel {name!r} contains NaN or infinity. Compute it on complete rows."
                )
        return used @ weights


@stored("lookup")
class Lookup(WithoutCaches, Kernel[Array]):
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
        """Share the matrix with the clone. scikit-learn would copy it for every fold."""
        return type(self)(self.matrix)

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        """Check that the matrix is square, and that a DataFrame has the same IDs on both axes."""
        shape = np.shape(self.matrix)
        if len(shape) != 2 or shape[0] != shape[1] or sparse.issparse(self.matrix):
            raise ValueError(f"Lookup needs a dense square matrix; got shape {shape}.")
        if is_pandas_dataframe(self.matrix):
            index, columns = self.matrix.axes
            if not index.is_unique or list(map(str, index)) != list(map(str, columns)):
                raise ValueError(
                    "Lookup needs a DataFrame whose index and columns are the same distinct IDs, "
                    "in the same order."
                )
        self.__dict__.pop("_values", None)  # `matrix` may have been replaced
        return self

    @cached_property
    def _values(self) -> Array:
        """The matrix as an array. It is converted once, since a list or a table needs a copy."""
        return np.asarray(self.matrix)

    def prepare(self, X: Any) -> Array:
        """Return the matrix's row number for each ID."""
        table = Table(Table.of(X).data)  # in a nested list, each row holds one ID
        if table.shape[1] != 1:
            raise ValueError(
                f"Lookup reads one column of IDs; got {table.shape[1]}. Name the column in its "
                'entry: (name, Lookup(matrix), "id").'
            )
        ids = table.objects()
        if is_pandas_dataframe(self.matrix):
            rows = self.matrix.index.get_indexer(ids)
        else:
            numbers = table.finite_floats()[:, 0]
            valid = (numbers == np.round(numbers)) & (numbers >= 0) & (numbers < len(self.matrix))
            rows = np.where(valid, numbers, -1).astype(np.intp)
        if (unknown := (rows < 0) | table.missing()[:, 0]).any():
            raise ValueError(
                f"The IDs {ids[unknown][:5].tolist()} are not among the {len(self.matrix)} rows "
                "of the Lookup's matrix. Extend the matrix, and keep scalers off the ID column."
            )
        return rows

    def evaluate(self, A: Array, B: Array) -> Array:
        return self._values[np.ix_(A, B)]
