"""The kernel interface."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from .._data.columns import as_objects
from .._data.numeric import as_numeric
from .._data.tables import n_rows
from .._persistence import stored
from .._utils.arrays import Array, chunks
from ._exact_sums import ExactSums, FeatureSums
from ._labels import LabelUse


@stored("kernel")
class Kernel(BaseEstimator):
    """Base class of kernels, and of banks of kernels that share their input.

    A new kernel implements :meth:`evaluate`, and declares what is known of it by overriding
    the attributes below. The defaults claim nothing, so they are always safe for a kernel that
    takes nothing from the data.

    Attributes
    ----------
    supremum : float
        An upper limit of ``k(x, x)`` over the whole input space, from the kernel's form.
    non_negative : bool
        Whether ``k(x, z) >= 0`` everywhere.
    positive_definite : bool
        Whether the form guarantees positive semi-definite Grams. If not, they are probed.
    description_length : float
        The nats that the bounds must pay for what :meth:`fit` chose from a countable set.
    uncovered : tuple of str
        What :meth:`fit` took from the rows and the bounds cannot pay for. If there is any, the
        bound is 1.
    uses_labels : bool
        Whether :meth:`fit` learned from y. If so, the kernel is fitted anew in each fold, and the
        bound is 1 unless `description_length` pays for all that it learned. A subclass that has
        its own :meth:`fit` and does not set this is fitted anew in each fold too, and its bound
        is 1.
    cautions : tuple of str
        Warnings about the data that :meth:`fit` saw.
    takes_objects : bool
        Whether the rows may be arbitrary objects, such as strings, in a plain list.
    n_kernels : int
        The number of kernels. A bank also overrides :meth:`stack`.

    Examples
    --------
    >>> import numpy as np
    >>> from scipy.spatial.distance import cdist
    >>> from skmkl.kernels import Kernel
    >>> class Cauchy(Kernel):
    ...     supremum, non_negative, positive_definite = 1.0, True, True
    ...     def evaluate(self, A, B):
    ...         return 1 / (1 + cdist(A, B, "sqeuclidean"))
    >>> Cauchy()([[0.0]], [[0.0], [1.0]])
    array([[1. , 0.5]])
    """

    supremum: float = np.inf
    non_negative: bool = False
    positive_definite: bool = False
    description_length: float = 0.0
    uncovered: tuple[str, ...] = ()
    uses_labels: bool = False
    cautions: tuple[str, ...] = ()
    takes_objects: bool = False
    n_kernels: int = 1
    emphasis = 1.0  # its size beside the other kernels, once each has unit variance

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> "Kernel":
        """Take what the kernel needs from the training rows, and return it."""
        return self

    def _fit_with_groups(self, X: Any, y: Any, weights: Array | None, groups: Array | None) -> Any:
        """`fit`, for rows whose groups may be known. Most kernels have no use for them."""
        return self.fit(X, y, weights)

    def prepare(self, X: Any) -> Any:
        """Check rows and convert them to the form that :meth:`evaluate` reads.

        The result must support ``result[array_of_positions]``. By default it is a float
        matrix or, with `takes_objects`, a 1-D array of objects.
        """
        return as_objects(X) if self.takes_objects else as_numeric(X)

    _takes_open_table = False  # whether `prepare` also takes an OpenTable

    def _prepare_training(self, X: Any, fitted: Array) -> Any:
        """`prepare`, for rows among which those of the mask `fitted` were given to `fit`."""
        return self.prepare(X)

    def _is_cross_fitted(self) -> bool:
        """Whether `_prepare_training` differs from `prepare`."""
        return False

    def _label_use(self) -> LabelUse:
        """What is known of the fitted kernel's use of the labels."""
        name = (type(self).__name__,)
        if self.uses_labels:
            is_paid = self.description_length > 0 and not self.uncovered
            return LabelUse(paid=name) if is_paid else LabelUse(unpaid=name)
        owners = [self, *(cls for cls in type(self).__mro__ if cls is not Kernel)]
        declares = any("uses_labels" in vars(owner) for owner in owners)
        has_own_fit = not type(self).fit.__module__.startswith("skmkl.")
        return LabelUse(undeclared=name) if has_own_fit and not declares else LabelUse()

    def evaluate(self, A: Any, B: Any) -> Array:
        """The matrix of the kernel's values between two sets of prepared rows."""
        raise NotImplementedError(f"{type(self).__name__} must implement evaluate(A, B).")

    def __call__(self, A: Any, B: Any = None) -> Array:
        """The values between two sets of rows. A bank adds a last axis for its members."""
        A = self.prepare(A)
        values = self.stack(A, A if B is None else self.prepare(B), np.arange(self.n_kernels))
        return values[0] if self.n_kernels == 1 else np.moveaxis(values, 0, -1)

    def stack(self, A: Any, B: Any, members: Array) -> Array:
        """The Grams of some members, shape (n_members, len(A), len(B))."""
        return checked(self.evaluate(A, B), A, B)[None]

    def diagonal(self, A: Any, members: Array) -> Array:
        """``k(a, a)`` for some members, shape (n_members, len(A))."""
        rows = np.arange(n_rows(A))
        blocks = (A[rows[part]] for part in chunks(len(rows), 64))
        return np.hstack([np.einsum("kii->ki", self.stack(a, a, members)) for a in blocks])

    def combine(self, A: Any, B: Any, members: Array, weights: Array) -> Array:
        """The weighted sum of some members' Grams."""
        return np.tensordot(weights, self.stack(A, B, members), 1)

    def products(self, A: Any, B: Any, members: Array, coef: Array) -> Array:
        """``coef[k] @ K_k(A, B)`` for each of some members, shape (n_members, len(B))."""
        return (coef[:, None] @ self.stack(A, B, members))[:, 0]

    def families(self) -> list[Array]:
        """Groups of members that are one kernel at several widths."""
        return []

    def member_labels(self) -> list[str]:
        """What sets each member apart, for `kernel_labels_`. A single kernel may say nothing."""
        return [f"member {k}" for k in range(self.n_kernels)] if self.n_kernels > 1 else [""]

    def features(self, A: Any) -> Any:
        """Rows whose dot products are the kernel's values, or None if there are none."""
        return None

    def _companions(
        self,
        X: Any,
        y: Any,
        weights: Array,
        groups: Array | None,
        is_large: bool,
        all_views: Callable[[], Any] | None = None,
    ) -> list[Any]:
        """More kernels for the same view, fitted, which the AutoKernel estimators add.

        `is_large` says whether the fit has cells. With several views of a table, `all_views` gives
        the columns of them all, for the same rows.
        """
        return []

    def _functions(self, A: Any, weights: Array, coef: Array) -> Callable[[Any], Array] | None:
        """A quicker way to ``coef @ K(A, B)`` for many B, where K has these members' weights."""
        return None

    def _exact_sums(self, A: Any) -> ExactSums | None:
        """The members that need no approximation, however many the rows A are."""
        features = self.features(A) if self.n_kernels == 1 else None
        return None if features is None else FeatureSums(self, features)


def require_fitted(kernel: Kernel, attribute: str) -> None:
    if not hasattr(kernel, attribute):
        raise NotFittedError(f"Call fit before using a {type(kernel).__name__}.")


def checked(values: Any, A: Any, B: Any) -> Array:
    """What a kernel returned, as a finite, writable float matrix of the right shape."""
    values = values.toarray() if sparse.issparse(values) else values
    if np.iscomplexobj(values):
        raise ValueError("It returned complex values. A kernel's values must be real.")
    values = np.require(np.asarray(values), np.float64, "W")
    shape = (n_rows(A), n_rows(B))
    if values.shape != shape:
        raise ValueError(
            f"It returned shape {values.shape}; k(A, B) must have one row for each row of A "
            f"and one column for each row of B: {shape}."
        )
    if not np.isfinite(values).all():
        raise ValueError("It returned NaN or infinity. Check its parameters, or scale the data.")
    return values
