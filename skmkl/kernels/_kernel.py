"""The base of the kernels that stand beside a table bank, in the same view.

The kernel interface.

Kernels whose sums over all the training rows take time linear in the rows.

What kernels and transformers have taken from the training rows, and from their labels.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils import get_tags

from .._data.containers import n_rows
from .._data.table import as_numeric, as_objects
from .._persistence import WithoutCaches, stored
from .._utils.arrays import Array, chunks

_BOOKKEEPING = {
    "n_features_in_",
    "feature_names_in_",
    "_sklearn_output_config",
    "_metadata_request",
}


@dataclass(frozen=True)
class LabelUse:
    """The names of the parts that were given the labels, by what is known of each."""

    paid: tuple[str, ...] = ()  # learned from them, at a stated `description_length`
    unpaid: tuple[str, ...] = ()  # learned from them, and no bound can pay for it
    undeclared: tuple[str, ...] = ()  # may have learned from them
    n_parameters: float = math.inf  # how many numbers they learned, if all of them say

    @property
    def is_certain(self) -> bool:
        return bool(self.paid or self.unpaid)

    @property
    def is_possible(self) -> bool:
        return bool(self.paid or self.unpaid or self.undeclared)

    @classmethod
    def union(cls, uses: Iterable["LabelUse"]) -> "LabelUse":
        uses = list(uses)
        return cls(
            tuple(dict.fromkeys(name for use in uses for name in use.paid)),
            tuple(dict.fromkeys(name for use in uses for name in use.unpaid)),
            tuple(dict.fromkeys(name for use in uses for name in use.undeclared)),
            sum(use.n_parameters for use in uses if use.is_possible),
        )


def learning_steps(transformer: Any) -> Iterator[Any]:
    """The steps of a fitted transformer that may have taken something from its rows."""
    from sklearn.compose import ColumnTransformer  # slow to import

    if isinstance(transformer, Pipeline):
        parts = transformer.steps
    elif isinstance(transformer, ColumnTransformer):
        parts = transformer.transformers_
    elif isinstance(transformer, FeatureUnion):
        parts = transformer.transformer_list
    else:
        if not _learns_nothing(transformer):
            yield transformer
        return
    for _, part, *_ in parts:
        yield from learning_steps(part)


def transformer_label_use(transformer: Any) -> LabelUse:
    """For a transformer that was fitted with labels."""
    return LabelUse.union(map(_step_label_use, learning_steps(transformer)))


def may_cross_fit(transformer: Any) -> bool:
    """Whether `fit_transform` may have given each training row values from other rows' labels."""
    return any(
        _step_label_use(step).is_possible and _has_own_fit_transform(step)
        for step in learning_steps(transformer)
    )


def may_be_inexact(transformer: Any) -> bool:
    """Whether `transform` may only come near to what `fit_transform` gave the training rows."""
    return any(
        _has_own_fit_transform(step) and not isinstance(step, OneToOneFeatureMixin)
        for step in learning_steps(transformer)
    )


def _has_own_fit_transform(step: Any) -> bool:
    plain = TransformerMixin.fit_transform
    return getattr(type(step), "fit_transform", plain) is not plain


def _learns_nothing(step: Any) -> bool:
    if step is None or isinstance(step, str | FrozenEstimator):
        return True
    if hasattr(step, "__sklearn_tags__") and not get_tags(step).requires_fit:
        return True
    parameters = step.get_params(deep=False) if hasattr(step, "get_params") else {}
    kept = {name: value for name, value in vars(step).items() if name not in _BOOKKEEPING}
    return kept.keys() <= parameters.keys() and all(map(_is_setting, kept.values()))


def _is_setting(value: Any) -> bool:
    """Whether a parameter's value is too plain for `fit` to have stored anything in it."""
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    return value is None or isinstance(value, str | Number | slice) or callable(value)


def _needs_labels(estimator: Any) -> bool:
    from sklearn.cross_decomposition import PLSSVD  # slow to import

    has_tags = hasattr(estimator, "__sklearn_tags__") and not isinstance(estimator, type)
    if not has_tags:
        return False
    tags = get_tags(estimator)
    is_supervised = tags.estimator_type in ("classifier", "regressor")
    return tags.target_tags.required or is_supervised or isinstance(estimator, PLSSVD)


def _step_label_use(step: Any) -> LabelUse:
    from sklearn.feature_selection import SelectorMixin  # slow to import

    name = (type(step).__name__,)
    inner = step.get_params() if hasattr(step, "get_params") else {}
    has_supervised_part = any(map(_needs_labels, inner.values()))
    # The tags of SelectKBest and SelectFromModel say that y is optional. Given y, they use it.
    selects_by_labels = isinstance(step, SelectorMixin) and (
        "score_func" in inner or has_supervised_part
    )
    if _needs_labels(step) or selects_by_labels:
        return LabelUse(unpaid=name)
    if has_supervised_part or not type(step).__module__.startswith("sklearn."):
        return LabelUse(undeclared=name)
    return LabelUse()


Sum = Callable[[Any], Array]
"""Functions of prepared rows, with shape (n_functions, n_members, n_rows).

Given None, they are evaluated on the training rows.
"""


class ExactSums(ABC):
    """Some `members` of a kernel, on its training rows.

    The functions sum_i coef[k, i] K_m(x_i, .) depend on the rows only through some statistics.
    Those of several sets of rows add up.
    """

    @property
    def members(self) -> Array:
        return np.arange(1)

    @abstractmethod
    def statistics(self, coef: Array, rows: Any = None) -> Array:
        """Shape (n_functions, n_statistics), of the training rows or of other prepared ones."""

    @abstractmethod
    def function(self, statistics: Array) -> Sum:
        """The functions that have these statistics."""

    @abstractmethod
    def compact(self) -> "ExactSums":
        """The same sums for given rows only, in a size that the training rows do not affect."""

    def summary(self, coef: Array) -> "Summary":
        """The functions that have these coefficients on the training rows."""
        return Summary(self, self.statistics(coef))


@stored("sums_summary")
@dataclass(frozen=True, eq=False)
class Summary(WithoutCaches):
    """Some functions, given by their statistics."""

    sums: ExactSums
    statistics: Array

    @cached_property
    def function(self) -> Sum:
        return self.sums.function(self.statistics)

    def take(self, functions: Array) -> "Summary":
        return Summary(self.sums, self.statistics[functions])

    def weighted(self, weights: Array, rows: Any) -> Array:
        """Shape (rows, functions). Each function has a weight for each member of the kernel."""
        return np.einsum("pm,pmi->ip", weights[:, self.sums.members], self.function(rows))


@stored("feature_sums")
@dataclass(frozen=True, eq=False)
class FeatureSums(ExactSums):
    """A kernel that is the dot product of its features. The statistics are slopes."""

    kernel: Any
    training: Any

    def _features(self, rows: Any) -> Any:
        return self.training if rows is None else self.kernel.features(rows)

    def statistics(self, coef: Array, rows: Any = None) -> Array:
        return (self._features(rows).T @ coef.T).T

    def function(self, statistics: Array) -> Sum:
        slopes = np.ascontiguousarray(statistics.T)
        return lambda rows: (self._features(rows) @ slopes).T[:, None]

    def compact(self) -> "FeatureSums":
        return replace(self, training=None)


@dataclass(frozen=True)
class FitContext:
    """All that an estimator can tell a kernel about its training rows, besides their values."""

    y: Array | None = None
    weights: Array | None = None  # None if every row has weight 1
    groups: Array | None = None
    is_large: bool = False  # whether the rows are too many for exact kernels
    # With several views of a table, this returns the columns of them all, for the same rows.
    all_views: Callable[[], Any] | None = None
    may_be_absent: bool = False  # whether a row of nothing but gaps lacks the view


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

    def _fit_parts(self, X: Any, context: FitContext) -> list["Kernel"]:
        """Fit the kernel, and return the fitted kernels that stand for it in a model."""
        self.fit(X, context.y, context.weights)
        return [self]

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


class Companion(Kernel):
    """It is given the view's table, and reads its `columns` of that. Its sums are exact.

    Unless a subclass says otherwise, its prepared rows are its features.
    """

    positive_definite = True
    uncovered: tuple[str, ...] = ("the coding of a table's columns",)
    _takes_open_table = True
    columns: Array
    may_be_absent = False  # whether a wholly missing row lacks the view, and sits at the origin

    def features(self, A: Any) -> Any:
        return A

    def diagonal(self, A: Any, members: Array) -> Array:
        return np.asarray((A * A).sum(axis=1))[None]

    def _exact_sums(self, A: Any) -> ExactSums:
        return FeatureSums(self, A)

    def _functions(self, A: Any, weights: Array, coef: Array) -> Callable[[Any], Array]:
        sums = self._exact_sums(A)
        function = sums.compact().function(sums.statistics(weights[0] * coef))
        return lambda B: function(B)[:, 0]

    def mixed(self, A: Any, donors: Any, is_moved: Array) -> Any:
        """The rows, with the donors' values in the `columns` of this mask."""
        raise NotImplementedError

    def by_column(self, A: Any, statistics: Array) -> Array:
        """Each column's part of the functions of these statistics: (columns, functions, rows)."""
        raise NotImplementedError
