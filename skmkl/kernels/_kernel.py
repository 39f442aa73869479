"""What a kernel is, and what else may stand for one.

`Kernel` is the base class. An estimator fits a kernel, converts its rows once with `prepare`, and
then asks for blocks of values between prepared rows. The classes after `Kernel` are the types of
its private hooks, and bases that several kernels share. The file ends with `as_kernel`, which makes
a `Kernel` of a name, a callable or a Gaussian process kernel.
"""

from __future__ import annotations

import math
import reprlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar, cast

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError

from .._data.containers import Matrix, as_2d, as_frame, is_frame, is_list_like, n_rows, take_rows
from .._data.table import Table
from .._persistence import Subclassable, stored
from .._utils.arrays import Array, chunks
from ._distances import dense, squared_norms


class Prepared(Protocol):
    """Rows in the form that one kernel reads. Other code only selects among them."""

    def __getitem__(self, positions: Any, /) -> Any: ...


P = TypeVar("P", bound=Prepared)


@stored("kernel")
class Kernel(Subclassable, BaseEstimator, Generic[P]):
    """Base class of kernels, and of banks of kernels that share their input.

    A new kernel implements :meth:`evaluate`, and declares what is known of it by overriding
    the attributes below. The defaults claim nothing, so they are always safe for a kernel that
    takes nothing from the data. The kernels of a bank are called its *members*.

    Attributes
    ----------
    supremum : float
        An upper limit of ``k(x, x)`` over the whole input space, from the kernel's form.
    non_negative : bool
        Whether ``k(x, z) >= 0`` everywhere.
    positive_definite : bool
        Whether the form guarantees positive semi-definite Grams. If not, they are probed.
    description_length : float
        The penalty, in nats, that the bounds add for what :meth:`fit` chose from a countable set.
    uncovered : tuple of str
        What :meth:`fit` took from the rows that no penalty covers. If there is any, the bound is 1.
    uses_labels : bool
        Whether :meth:`fit` learned from y. If so, the kernel is fitted anew in each fold, and the
        bound is 1 unless `description_length` covers all that it learned. A subclass that has
        its own :meth:`fit` and does not set this is fitted anew in each fold too, and its bound
        is 1.
    cautions : tuple of str
        Warnings about the data that :meth:`fit` saw.
    takes_objects : bool
        Whether the rows may be arbitrary objects, such as strings, in a plain list.
    n_kernels : int
        The number of members. A bank also overrides :meth:`stack`.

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
    # After a model has scaled its kernels to be comparable, it multiplies this one by this factor.
    # A bank may have a factor for each member.
    emphasis: float | Array = 1.0

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        """Take what the kernel needs from the training rows, and return the kernel."""
        return self

    def prepare(self, X: Any) -> P:
        """Check rows and convert them to the form that :meth:`evaluate` reads.

        The result must support ``result[array_of_positions]``. By default it is a float matrix,
        which is sparse if X is sparse and wide. With `takes_objects` it is a 1-D array of objects.
        """
        table = Table.of(X)
        return cast(P, table.objects() if self.takes_objects else table.finite_floats())

    def evaluate(self, A: P, B: P) -> Array:
        """Return the kernel's values between two sets of prepared rows, shape (len(A), len(B))."""
        raise NotImplementedError(f"{type(self).__name__} must implement evaluate(A, B).")

    def __call__(self, A: Any, B: Any = None) -> Array:
        """Return the values between two sets of rows. A bank adds a last axis for its members."""
        A = self.prepare(A)
        values = self.stack(A, A if B is None else self.prepare(B), np.arange(self.n_kernels))
        return values[0] if self.n_kernels == 1 else np.moveaxis(values, 0, -1)

    def stack(self, A: P, B: P, members: Array) -> Array:
        """Return the Grams of the members at these positions, shape (n_members, len(A), len(B))."""
        return _checked(self.evaluate(A, B), (n_rows(A), n_rows(B)))[None]

    # The next three methods follow from `stack`. A kernel overrides them only for speed.

    def diagonal(self, A: P, members: Array) -> Array:
        """Return ``k(a, a)`` for some members, shape (n_members, len(A))."""
        positions = np.arange(n_rows(A))
        blocks = (A[positions[chunk]] for chunk in chunks(len(positions), 64))
        return np.hstack([np.einsum("kii->ki", self.stack(a, a, members)) for a in blocks])

    def combine(self, A: P, B: P, members: Array, weights: Array) -> Array:
        """Return the weighted sum of some members' Grams, shape (len(A), len(B))."""
        return np.tensordot(weights, self.stack(A, B, members), 1)

    def products(self, A: P, B: P, members: Array, coef: Array) -> Array:
        """Return ``coef[k] @ K_k(A, B)`` for each of some members, shape (n_members, len(B))."""
        return (coef[:, None] @ self.stack(A, B, members))[:, 0]

    def families(self) -> list[Array]:
        """List the groups of members that are one kernel at several widths."""
        return []

    def member_labels(self) -> list[str]:
        """Say what sets each member apart, for `kernel_labels_`. A single kernel may give ""."""
        return [f"member {k}" for k in range(self.n_kernels)] if self.n_kernels > 1 else [""]

    def features(self, A: P) -> Matrix | None:
        """Return rows whose dot products are the kernel's values, or None if there are none."""
        return None

    # The estimators also call the hooks below. Their defaults suit any new kernel.

    def _fit_parts(self, X: Any, context: FitContext) -> list[Kernel]:
        """Fit the kernel for an estimator, and return the fitted kernels that the model keeps.

        Most kernels return just themselves. A `TableBank` returns several, so that each can be
        approximated and summed in its own way. `context` has the targets, weights and groups.
        """
        self.fit(X, context.y, context.weights)
        return [self]

    def _label_use(self) -> LabelUse:
        """Classify how the fitted kernel used the labels, for the bounds and held-out scores.

        If it sets `uses_labels`, the use is *penalised* when `description_length` covers all that
        it learned, and otherwise *unpenalised*. A user's own `fit` may have read y, so its use is
        *undeclared* unless the class or the instance sets `uses_labels`. Any other kernel reports
        no use.
        """
        name = (type(self).__name__,)
        if self.uses_labels:
            is_covered = self.description_length > 0 and not self.uncovered
            return LabelUse(penalised=name) if is_covered else LabelUse(unpenalised=name)
        owners = [self, *(cls for cls in type(self).__mro__ if cls is not Kernel)]
        declares = any("uses_labels" in vars(owner) for owner in owners)
        has_users_fit = not type(self).fit.__module__.startswith("skmkl.")
        return LabelUse(undeclared=name) if has_users_fit and not declares else LabelUse()

    def _is_cross_fitted(self) -> bool:
        """Tell whether training rows get other features than new rows of the same values do.

        That is so after a target encoder, which encodes each training row without its own label.
        """
        return False

    def _prepare_training(self, X: Any, fitted: Array) -> P:
        """Prepare the training rows, of which the mask `fitted` marks those that `fit` was given.

        This differs from `prepare` only if the kernel is cross-fitted.
        """
        return self.prepare(X)

    def _within(self, A: P, sets: Array, members: Array, units: Array) -> Array:
        """Return some members' Grams within many sets of rows, as (members, sets, size, size).

        Each row of `sets` has positions in A. The values are in float32, and are divided by each
        member's entry in `units`.
        """
        grams = np.stack([self.stack(A[rows], A[rows], members) for rows in sets], axis=1)
        return (grams / units[:, None, None, None]).astype(np.float32)

    def _exact_sums(self, A: P) -> ExactSums | None:
        """Return an `ExactSums` over the prepared rows A, or None if no member has one.

        It sums a member over all the rows in linear time, so that a large fit need not approximate
        that member. By default, a single kernel has one if it has `features`.
        """
        features = self.features(A) if self.n_kernels == 1 else None
        return None if features is None else FeatureSums(self, features)

    def _functions(self, A: P, weights: Array, coef: Array) -> Callable[[P], Array] | None:
        """Return a function from prepared rows B to ``coef @ K(A, B)``, for quick predictions.

        K is the sum of all the members, with these weights. `coef` has shape (n_functions, len(A)).
        None means that the kernel has no quicker way than `combine`.
        """
        return None


def require_fitted(kernel: Kernel, attribute: str) -> None:
    """Raise NotFittedError if the kernel lacks an attribute that its `fit` sets."""
    if not hasattr(kernel, attribute):
        raise NotFittedError(f"Call fit before using a {type(kernel).__name__}.")


def _checked(values: Any, shape: tuple[int, int]) -> Array:
    """Return what `evaluate` gave as a finite, writable float matrix of this shape, or raise."""
    values = dense(values)
    if np.iscomplexobj(values):
        raise ValueError("It returned complex values. A kernel's values must be real.")
    values = np.require(np.asarray(values), np.float64, "W")
    if values.shape != shape:
        raise ValueError(
            f"It returned shape {values.shape}; k(A, B) must have one row for each row of A "
            f"and one column for each row of B: {shape}."
        )
    if not np.isfinite(values).all():
        raise ValueError("It returned NaN or infinity. Check its parameters, or scale the data.")
    return values


@dataclass(frozen=True)
class FitContext:
    """All that an estimator can tell a kernel about its training rows, besides their values.

    It is the argument of `Kernel._fit_parts`, since the public `fit` takes only y and the weights.
    """

    y: Any = None
    weights: Any = None  # None may stand for a weight of 1 on every row
    groups: Array | None = None
    is_large: bool = False  # whether the rows are too many for exact kernels
    # With several views of a table, this returns the columns of them all, for the same rows.
    all_views: Callable[[], Any] | None = None
    may_be_absent: bool = False  # whether a row of nothing but gaps lacks the view
    n_rows: int = 0  # of a large table, of which these rows may be a sample; and otherwise 0

    def take(self, rows: Array) -> FitContext:
        """Return the context of the rows at these positions."""
        by_row = {"y": self.y, "weights": self.weights, "groups": self.groups}
        taken = {name: values[rows] for name, values in by_row.items() if values is not None}
        if (all_views := self.all_views) is not None:
            taken["all_views"] = lambda: take_rows(all_views(), rows)
        return replace(self, **taken)


@dataclass(frozen=True)
class LabelUse:
    """The names of the kernels and transformers that were given the labels, by what each did."""

    penalised: tuple[str, ...] = ()  # these learned from them, and `description_length` covers that
    unpenalised: tuple[str, ...] = ()  # these learned from them, and no penalty covers that
    undeclared: tuple[str, ...] = ()  # these do not say whether they learned from them
    n_parameters: float = math.inf  # how many numbers they learned, if all of them say
    # By about how many nats they have lowered the total leave-one-out loss of the training rows
    # through fitting noise, where that is known.
    optimism: float = 0.0

    @property
    def is_possible(self) -> bool:
        """Whether anything may have learned from the labels."""
        return bool(self.penalised or self.unpenalised or self.undeclared)

    @classmethod
    def union(cls, uses: Iterable[LabelUse]) -> LabelUse:
        """Combine the uses of several kernels or transformers. Each name is listed once."""
        uses = [use for use in uses if use.is_possible]
        return cls(
            tuple(dict.fromkeys(name for use in uses for name in use.penalised)),
            tuple(dict.fromkeys(name for use in uses for name in use.unpenalised)),
            tuple(dict.fromkeys(name for use in uses for name in use.undeclared)),
            sum(use.n_parameters for use in uses),
            sum(use.optimism for use in uses),
        )


ExactFunction = Callable[[Any], Array]
"""Evaluates some functions on prepared rows, with shape (n_functions, n_members, n_rows).

Given None, it evaluates them on the training rows.
"""


class ExactSums(ABC):
    """The functions ``f_km = sum_i coef[k, i] K_m(x_i, .)`` over training rows x_i, in linear time.

    K_m is a member of a bank, and k numbers the functions, one for each problem. For some kernels
    these functions depend on the rows only through a short vector of sums, called the *statistics*.
    For a linear kernel that is the slopes, ``sum_i coef[k, i] x_i``. Such members need no
    approximation, however many the rows are. The statistics of several sets of rows add up.
    """

    @property
    def members(self) -> Array:
        """The positions of those members in their bank."""
        return np.arange(1)

    @abstractmethod
    def statistics(self, coef: Array, rows: Any = None) -> Array:
        """Sum the rows under `coef` into the vectors that determine the functions.

        `coef` has a row for each function, and a column for each training row or, if they are
        given, for each of these other prepared `rows`. The result has shape (n_functions,
        n_statistics).
        """

    @abstractmethod
    def function(self, statistics: Array) -> ExactFunction:
        """Return a callable that evaluates the functions with these `statistics` on any rows."""

    @abstractmethod
    def compact(self) -> ExactSums:
        """Return a copy that has forgotten the training rows, and works on given rows only."""

    def located(self, rows: Any) -> Any:
        """Return prepared rows in a form on which the methods above are quicker, for many calls."""
        return rows


@stored("feature_sums")
@dataclass(frozen=True, eq=False)
class FeatureSums(ExactSums):
    """The exact sums of a kernel that has `features`. The statistics are the slopes on those."""

    kernel: Any
    training: Any  # the training rows' features, or None in a compact copy

    def _features(self, rows: Any) -> Any:
        """Return the features of some prepared rows, or of the training rows if given None."""
        return self.training if rows is None else self.kernel.features(rows)

    def statistics(self, coef: Array, rows: Any = None) -> Array:
        """Return each function's slopes, ``coef @ features``, shape (n_functions, n_features)."""
        return (self._features(rows).T @ coef.T).T

    def function(self, statistics: Array) -> ExactFunction:
        """Return a callable that gives ``features(rows) @ slopes``, shape (n_functions, 1, n_rows).

        `statistics` has the slopes, a row for each function. None as the rows means the training
        rows.
        """
        slopes = np.ascontiguousarray(statistics.T)
        return lambda rows: (self._features(rows) @ slopes).T[:, None]

    def compact(self) -> FeatureSums:
        return replace(self, training=None)


class FeatureKernel(Kernel[Matrix]):
    """Base class of kernels that are the dot product of the rows that `prepare` returns."""

    positive_definite = True

    def evaluate(self, A: Matrix, B: Matrix) -> Array:
        return dense(A @ B.T)

    def diagonal(self, A: Matrix, members: Array) -> Array:
        return squared_norms(A)[None]

    def products(self, A: Matrix, B: Matrix, members: Array, coef: Array) -> Array:
        """Return ``coef @ A @ B.T`` from the left, so that the Gram is never formed."""
        return (B @ (coef[0] @ A))[None]

    def features(self, A: Matrix) -> Matrix:
        return A


class ColumnwiseKernel(Kernel):
    """Base class of single kernels whose exact sums can be split among the columns of their view.

    The default `by_column` suits a `FeatureKernel` that reads its columns as a whole.
    """

    columns: Array  # the positions, within the view, of the columns that it reads

    def by_column(self, A: Any, statistics: Array) -> Array:
        """Split some functions' values on the prepared rows A into a contribution from each column.

        The functions are given by their `ExactSums.statistics`, which for a `FeatureKernel` are
        their slopes. The result has shape (n_columns, n_functions, len(A)). By default, each column
        gets an equal share.
        """
        share = (A @ statistics.T).T / len(self.columns)
        return np.broadcast_to(share, (len(self.columns), *share.shape))

    def _functions(self, A: Any, weights: Array, coef: Array) -> Callable[[Any], Array]:
        """Return a quick function from rows B to ``weights[0] * coef @ K(A, B)``, for predictions.

        A is first reduced to a few sums, such as a linear kernel's slopes. So the function does not
        keep the rows of A, and its cost does not depend on their number.
        """
        sums = cast(ExactSums, self._exact_sums(A))
        function = sums.compact().function(sums.statistics(weights[0] * coef))
        return lambda B: function(B)[:, 0]


NAMED: dict[str, type[Kernel]] = {}
"""The strings that stand for a kernel with its default parameters. `__init__.py` lists them."""

_FOR_COLUMNS = 'To give views by their columns alone, use a dict: {"name": columns}.'


def as_kernel(kernel: Any, classes: Array | None = None) -> Kernel:
    """Return a new, unfitted `Kernel` for anything that may stand for one.

    In a classifier, the kernel will be fitted on positions in `classes`, not on the labels.
    """
    if isinstance(kernel, Kernel):
        new = clone(kernel)
        if isinstance(new, MetaKernel):
            new._classes = classes
        return new
    if isinstance(kernel, str) and kernel in NAMED:
        return NAMED[kernel]()
    if is_process_kernel(kernel):
        return GaussianProcessKernel(clone(kernel))
    if callable(kernel) and not isinstance(kernel, type):
        return CallableKernel(kernel)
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


class MetaKernel(Kernel):
    """Base class of kernels with a parameter `kernel`, which is anything that may stand for one."""

    kernel: Any
    _classes: Array | None = None  # `as_kernel` sets them, so that a transformer can get labels

    def set_params(self, **params: Any) -> Kernel:
        """Set parameters. `kernel__gamma` also reaches a kernel that was given by name."""
        inner = params.get("kernel", self.kernel)
        if isinstance(inner, str) and any(key.startswith("kernel__") for key in params):
            params["kernel"] = as_kernel(inner)
        return super().set_params(**params)


@stored("callable_kernel")
class CallableKernel(Kernel[Array]):
    """A user's function k(A, B). It gets lists if X is a list, and floats if X is numeric."""

    takes_objects = True
    on_lists_: bool

    def __init__(self, function: Any) -> None:
        self.function = function

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        """Note whether X is a list, so that the function gets new rows in the same form."""
        self.on_lists_ = isinstance(X, list)
        return self

    def prepare(self, X: Any) -> Array:
        """Return the rows in the form that the user's function is to get them.

        They are objects if `fit` was given a list, floats if all the columns are numeric, and
        otherwise the cells as they are.
        """
        table = Table.of(X)
        if self.on_lists_:
            return table.objects()
        if table.holds_numbers().all():
            values = table.finite_floats()
        else:
            values = as_frame(table.data).to_numpy() if table.has_labels else table.data
        # A vector was read as a table of one column, and the function gets it as a vector again.
        return values[:, 0] if is_list_like(table.native) else values

    def evaluate(self, A: Array, B: Array) -> Array:
        values = self.function(list(A), list(B)) if self.on_lists_ else self.function(A, B)
        return np.array(dense(values))  # callers write to it, and the function may keep its result


def is_process_kernel(kernel: Any) -> bool:
    """Tell whether this is a Gaussian process kernel, without the slow import of their module."""
    module = sys.modules.get("sklearn.gaussian_process.kernels")
    return module is not None and isinstance(kernel, module.Kernel)


@stored("gaussian_process_kernel")
class GaussianProcessKernel(CallableKernel):
    """A kernel from `sklearn.gaussian_process.kernels`, which is used as it is given."""

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        """Refuse a kernel that holds a WhiteKernel. Its hyperparameters are not fitted."""
        from sklearn.gaussian_process.kernels import WhiteKernel

        terms = [self.function, *self.function.get_params().values()]
        if any(isinstance(term, WhiteKernel) for term in terms):
            raise ValueError(
                "WhiteKernel is noise on the training rows, not a function of two rows. "
                'Remove it; loss="squared_hinge" adds such a ridge.'
            )
        return super().fit(X)

    def evaluate(self, A: Array, B: Array) -> Array:
        """Call the kernel, on dense matrices unless it says that it takes other objects."""
        if self.function.requires_vector_input:
            return self.function(dense(as_2d(A)), dense(as_2d(B)))
        return super().evaluate(A, B)
