"""Kernels built on another kernel, and what may stand for a kernel."""

import copy
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.gaussian_process.kernels import Kernel as ProcessKernel
from sklearn.utils.validation import has_fit_parameter

from .._data.columns import is_missing
from .._data.errors import ColumnError, MissingValueError, missing_numbers
from .._data.tables import as_2d, column_labels, is_frame, n_rows, select_each
from .._persistence import stored
from .._utils.arrays import Array
from ._base import Kernel, require_fitted
from ._foreign import Function, GaussianProcessKernel
from ._joined import Joined, Part, naming_errors

NAMED: dict[str, type[Kernel]] = {}


def register(*classes: type[Kernel], **aliases: type[Kernel]) -> None:
    """Let each class's lower-case name, and each alias, stand for it with its defaults."""
    NAMED.update(aliases | {cls.__name__.lower(): cls for cls in classes})


def as_kernel(kernel: Any) -> Kernel:
    """A new, unfitted `Kernel` for anything that may stand for one."""
    if isinstance(kernel, Kernel):
        return clone(kernel)
    if isinstance(kernel, str) and kernel in NAMED:
        return NAMED[kernel]()
    if isinstance(kernel, ProcessKernel):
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
            "(name, kernel, columns), where the name is a string."
        )
    raise ValueError(
        f"{kernel!r} is not a kernel. Give a Kernel instance, a callable k(A, B), a Gaussian "
        f"process kernel or one of {', '.join(map(repr, NAMED))}."
    )


class _NamedInner(Kernel):
    """Lets `kernel__gamma` reach an inner kernel that was given by name."""

    kernel: Any

    def set_params(self, **params: Any) -> Kernel:
        inner = params.get("kernel", self.kernel)
        if isinstance(inner, str) and any(key.startswith("kernel__") for key in params):
            params["kernel"] = as_kernel(inner)
        return super().set_params(**params)


class Wrapper(Kernel):
    """A kernel that hands its work to a fitted inner one, `kernel_`."""

    def _adopt(self, kernel: Kernel, uncovered: str) -> None:
        self.kernel_ = kernel
        self.n_kernels, self.cautions = kernel.n_kernels, kernel.cautions
        self.supremum, self.non_negative = kernel.supremum, kernel.non_negative
        self.positive_definite = kernel.positive_definite
        self.description_length = kernel.description_length
        self.uncovered = (uncovered, *kernel.uncovered)

    def families(self) -> list[Array]:
        return self.kernel_.families()


@stored("transformed")
class Transformed(_NamedInner, Wrapper):
    """A kernel on the output of a transformer, which is fitted inside the estimator's fit.

    A transformer fitted on the training rows is not covered by the proofs of the bounds.

    Parameters
    ----------
    transformer : scikit-learn transformer
        It gets the view's columns as they are, the labels, and the weights if it takes them.
    kernel : kernel, default="auto"
        Anything that may stand for a kernel.

    Examples
    --------
    >>> from sklearn.preprocessing import StandardScaler
    >>> from skmkl.kernels import Linear, Transformed
    >>> X = [[10.0], [30.0]]
    >>> Transformed(StandardScaler(), Linear()).fit(X)(X)
    array([[ 1., -1.],
           [-1.,  1.]])
    """

    takes_objects = True

    def __init__(self, transformer: Any, kernel: Any = "auto") -> None:
        self.transformer = transformer
        self.kernel = kernel

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        if not (hasattr(self.transformer, "fit") and hasattr(self.transformer, "transform")):
            raise ValueError(
                f"Transformed needs a transformer, with fit and transform, before the kernel; "
                f"got {self.transformer!r}."
            )
        self.transformer_ = clone(self.transformer)
        weighted = sample_weight is not None and has_fit_parameter(
            self.transformer_, "sample_weight"
        )
        options = {"sample_weight": sample_weight} if weighted else {}
        self.transformer_.fit(self._own_copy(X), y, **options)
        inner = as_kernel(self.kernel)
        with self._tracing_columns(X):
            inner.fit(self._transform(X), y, sample_weight)
        self._adopt(inner, f"the fitted {type(self.transformer).__name__}")
        return self

    @staticmethod
    def _own_copy(X: Any) -> Any:
        return (
            list(X) if isinstance(X, list) else copy.deepcopy(X)
        )  # a transformer may work in place

    def _transform(self, X: Any) -> Any:
        output = self.transformer_.transform(self._own_copy(X))
        if n_rows(output) != n_rows(X):
            raise ValueError(
                f"Its transformer turned {n_rows(X)} rows into {n_rows(output)}. It must keep all. "
                "One for text needs its column as a single name, not in a list."
            )
        return output

    @contextmanager
    def _tracing_columns(self, X: Any) -> Iterator[None]:
        """The inner kernel's errors name the transformer's columns, which are not X's."""
        try:
            yield
        except ColumnError as error:
            if isinstance(error, MissingValueError) and not isinstance(X, list):
                absent = np.flatnonzero(is_missing(X).any(axis=0))
                if len(absent):
                    raise missing_numbers([column_labels(as_2d(X))[j] for j in absent]) from error
            name = type(self.transformer).__name__
            raise ValueError(f"In the output of {name}: {error}") from error

    def prepare(self, X: Any) -> Any:
        require_fitted(self, "kernel_")
        with self._tracing_columns(X):
            return self.kernel_.prepare(self._transform(X))

    def stack(self, A: Any, B: Any, members: Array) -> Array:
        return self.kernel_.stack(A, B, members)

    def diagonal(self, A: Any, members: Array) -> Array:
        return self.kernel_.diagonal(A, members)

    def combine(self, A: Any, B: Any, members: Array, weights: Array) -> Array:
        return self.kernel_.combine(A, B, members, weights)

    def products(self, A: Any, B: Any, members: Array, coef: Array) -> Array:
        return self.kernel_.products(A, B, members, coef)

    def features(self, A: Any) -> Any:
        return self.kernel_.features(A)


@stored("per_feature")
class PerFeature(_NamedInner, Joined):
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
            kernel, name = as_kernel(self.kernel), f"column {labels[column]}"
            with naming_errors(name, (column,), X):
                kernel.fit(values, y, sample_weight)
            parts.append(Part(name, kernel, (column,), start + np.arange(kernel.n_kernels)))
            start += kernel.n_kernels
        return self.join(parts)

    def prepare(self, X: Any) -> Any:
        require_fitted(self, "parts_")
        X = as_2d(X)
        if X.shape[1] != len(self.parts_):
            raise ValueError(f"It was fitted on {len(self.parts_)} columns; got {X.shape[1]}.")
        return super().prepare(X)
