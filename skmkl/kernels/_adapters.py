"""Rows that lack a whole view.

A kernel on the output of a transformer.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import OneToOneFeatureMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from .._data.containers import (
    ColumnError,
    MissingValueError,
    as_2d,
    column_labels,
    missing_numbers,
    n_rows,
    replace_rows,
    take_rows,
)
from .._data.hashing import resolution, row_keys, scramble
from .._data.table import is_missing, missing_rows
from .._persistence import WithoutCaches, stored
from .._utils.arrays import Array, chunks
from ._bank import AroundKernel, PreparedRows, Wrapper, as_kernel
from ._kernel import (
    Companion,
    ExactSums,
    FitContext,
    Kernel,
    LabelUse,
    Sum,
    learning_steps,
    may_cross_fit,
    require_fitted,
    transformer_label_use,
)


def _takes_weights(transformer: Any) -> bool:
    if get_config()["enable_metadata_routing"]:
        routing = get_routing_for_object(transformer)
        if routing.consumes("fit", ["sample_weight"]):
            return True
        requests = routing.fit.requests if isinstance(routing, MetadataRequest) else {}
        if requests.get("sample_weight") is not None:  # declined, or wanted under another name
            return False
    return has_fit_parameter(transformer, "sample_weight")


def _differ(first: Any, second: Any) -> bool:
    """Whether two outputs for the same rows differ by more than rounding, in most rows."""
    step = resolution(first)
    return bool(np.mean(row_keys(first, step) != row_keys(second, step)) > 0.5)


def _own_copy(X: Any) -> Any:
    """A transformer may work in place."""
    return list(X) if isinstance(X, list) else copy.deepcopy(X)


@stored("transformed")
class Transformed(AroundKernel, Wrapper):
    """A kernel on the output of a transformer, which is fitted inside the estimator's fit.

    The proofs of the bounds cover a transformer that is stateless, or frozen after a fit on other
    rows. With one that is fitted here, the bound is 1, and ``bounds_.reason`` says why.

    Parameters
    ----------
    transformer : scikit-learn transformer
        It gets the view's columns as they are, the labels, and the weights if it takes them.
        As in a Pipeline, the training rows go through `fit_transform`.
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
    _saw_labels = _cross_fitted = False

    def __init__(self, transformer: Any, kernel: Any = "auto") -> None:
        self.transformer = transformer
        self.kernel = kernel

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        if not (hasattr(self.transformer, "fit") and hasattr(self.transformer, "transform")):
            raise ValueError(
                f"Transformed needs a transformer, with fit and transform, before the kernel; "
                f"got {self.transformer!r}."
            )
        self._saw_labels = y is not None
        output = self._fit_transformer(X, y, sample_weight)
        may_differ = self._saw_labels and may_cross_fit(self.transformer_)
        self._cross_fitted = may_differ and _differ(output, self._transform(X))
        if self._cross_fitted:
            self._training_output = output
        inner = as_kernel(self.kernel, self._classes)
        with self._tracing_columns(X):
            inner.fit(output, y, sample_weight)
        if any(True for _ in learning_steps(self.transformer_)):
            self._adopt(inner, f"the fitted {type(self.transformer).__name__}")
        else:
            self._adopt(inner)
        return self

    def _fit_transformer(self, X: Any, y: Any, sample_weight: Array | None) -> Any:
        weighted = sample_weight is not None and _takes_weights(self.transformer)
        options = {"sample_weight": sample_weight} if weighted else {}
        if y is None or self._classes is None:
            return self._fit_transform(X, y, options)
        try:
            return self._fit_transform(X, self._classes[y], options)
        except (TypeError, ValueError):
            # One that needs numbers, such as PLSRegression, gets the classes' positions.
            if not np.array_equal(self._classes, np.arange(len(self._classes))):
                with suppress(TypeError, ValueError):
                    return self._fit_transform(X, np.asarray(y), options)
            raise

    def _fit_transform(self, X: Any, y: Any, options: dict[str, Any]) -> Any:
        self.transformer_ = clone(self.transformer)
        if not hasattr(self.transformer_, "fit_transform"):
            self.transformer_.fit(_own_copy(X), y, **options)
            return self._transform(X)
        output = self.transformer_.fit_transform(_own_copy(X), y, **options)
        # PLSRegression and its relatives add the scores of y.
        return self._with_all_rows(output[0] if isinstance(output, tuple) else output, X)

    def _transform(self, X: Any) -> Any:
        return self._with_all_rows(self.transformer_.transform(_own_copy(X)), X)

    @staticmethod
    def _with_all_rows(output: Any, X: Any) -> Any:
        if n_rows(output) != n_rows(X):
            raise ValueError(
                f"Its transformer turned {n_rows(X)} rows into {n_rows(output)}. It must keep all. "
                "One for text needs its column as a single name, not in a list."
            )
        return output

    @property
    def keeps_columns(self) -> bool:
        steps = (
            self.transformer_ if isinstance(self.transformer_, Pipeline) else [self.transformer_]
        )
        steps = [step.estimator if isinstance(step, FrozenEstimator) else step for step in steps]
        # A target encoder gives each column one output for each of several classes.
        return all(
            isinstance(step, OneToOneFeatureMixin) and not isinstance(step, TargetEncoder)
            for step in steps
        )

    def _is_cross_fitted(self) -> bool:
        return self._cross_fitted or super()._is_cross_fitted()

    def _label_use(self) -> LabelUse:
        own = transformer_label_use(self.transformer_) if self._saw_labels else LabelUse()
        return LabelUse.union([own, super()._label_use()])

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

    def _prepare_training(self, X: Any, fitted: Array) -> Any:
        output = self.__dict__.pop("_training_output", None)
        if output is None:
            output = self._transform(X)
        elif not fitted.all():
            output = replace_rows(self._transform(X), np.flatnonzero(fitted), output)
        with self._tracing_columns(X):
            return self.kernel_._prepare_training(output, fitted)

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


@stored("absence")
class Absence(Companion):
    """A linear kernel on one feature: 1 for a row that lacks the view, and 0 for one that has it.

    It lets a model learn what the lack of a view says of the target.
    """

    supremum, non_negative = 1.0, True
    uncovered = ("which rows lack a view",)
    _takes_open_table = False

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> "Absence":
        self.columns = np.arange(X.shape[1] if len(getattr(X, "shape", ())) == 2 else 1)
        self.share_ = float(np.average(missing_rows(X), weights=sample_weight))
        # This undoes the scaling to unit variance, under which a few rows that lack the view by
        # chance would set a large effect for all that lack it later.
        self.emphasis = self.share_ * (1 - self.share_)
        return self

    def member_labels(self) -> list[str]:
        return ["absent"]

    def prepare(self, X: Any) -> Array:
        return missing_rows(X)[:, None].astype(np.float64)

    def evaluate(self, A: Array, B: Array) -> Array:
        return A @ B.T

    def mixed(self, A: Array, donors: Array, is_moved: Array) -> Array:
        return A

    def by_column(self, A: Array, statistics: Array) -> Array:
        """Give each of the view's columns an equal part."""
        part = statistics @ A.T / len(self.columns)
        return np.broadcast_to(part, (len(self.columns), *part.shape))


@stored("mean_imputed")
class MeanImputed(Wrapper):
    """A kernel that puts each wholly missing row at the training mean in feature space.

    Prepared rows are a bundle of the inner kernel's rows, a mask of the missing ones, and each
    row's inner product with the mean. A missing row borrows a present one's place in the first.
    The mean is over at most `max_rows` rows, since each prepared row is compared with them all.
    """

    max_rows: int | None = None

    def __init__(self, kernel: Kernel, max_rows: int | None = None) -> None:
        self.kernel = kernel
        self.max_rows = max_rows

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        return self._fit_with_groups(X, y, sample_weight, None)

    def _fit_with_groups(self, X: Any, y: Any, weights: Array | None, groups: Array | None) -> Any:
        present = np.flatnonzero(~missing_rows(X))
        if len(present) == 0:
            raise ValueError("Its view is missing in every training row. Drop the entry.")
        X = take_rows(X, present)
        weights = np.ones(len(present)) if weights is None else weights[present]
        y, groups = (None if values is None else values[present] for values in (y, groups))
        self.kernel._fit_with_groups(X, y, weights, groups)
        if self.max_rows is not None and len(present) > self.max_rows:
            some = np.argsort(scramble(row_keys(X)), kind="stable")[: self.max_rows]
            X, weights = take_rows(X, some), weights[some]
        self.training_ = self.kernel.prepare(X)[np.arange(len(weights))]
        self._adopt(self.kernel)
        self.shares_ = weights / weights.sum()
        self.mean_norms_ = self.shares_ @ self._against_mean(self.training_)
        return self

    def _fit_parts(self, X: Any, context: FitContext) -> list[Kernel]:
        self._fit_with_groups(X, context.y, context.weights, context.groups)
        if context.y is None:
            return [self]
        weights = np.ones(len(context.y)) if context.weights is None else context.weights
        others = context.groups, context.is_large, context.all_views
        return [self, *self._companions(X, context.y, weights, *others)]

    def _companions(
        self,
        X: Any,
        y: Any,
        weights: Array,
        groups: Array | None,
        is_large: bool,
        all_views: Callable[[], Any] | None = None,
    ) -> list[Any]:
        """They put an absent row at the origin by themselves."""
        present = np.flatnonzero(~missing_rows(X))
        X, groups = take_rows(X, present), None if groups is None else groups[present]
        some_views = None if all_views is None else lambda: take_rows(all_views(), present)
        found = self.kernel_._companions(
            X, y[present], weights[present], groups, is_large, some_views
        )
        for companion in found:
            companion.may_be_absent = True
        self.cautions = self.kernel_.cautions
        return found

    def _against_mean(self, rows: Any) -> Array:
        """Shape (n_rows, n_kernels)."""
        members = np.arange(self.n_kernels)
        out = np.zeros((n_rows(rows), self.n_kernels))
        for part in chunks(len(self.shares_), 256):
            training = self.training_[np.arange(part.start, part.stop)]
            coef = np.tile(self.shares_[part], (self.n_kernels, 1))
            for block in chunks(len(out), 1024):
                others = rows[np.arange(block.start, block.stop)]
                out[block] += self.kernel_.products(training, others, members, coef).T
        return out

    def prepare(self, X: Any) -> PreparedRows:
        return self._bundle(X, missing_rows(X), self.kernel_.prepare)

    def _prepare_training(self, X: Any, fitted: Array) -> PreparedRows:
        absent = missing_rows(X)
        return self._bundle(
            X, absent, lambda present: self.kernel_._prepare_training(present, fitted[~absent])
        )

    def _bundle(self, X: Any, absent: Array, prepare: Callable[[Any], Any]) -> PreparedRows:
        means = np.tile(self.mean_norms_, (len(absent), 1))
        if absent.all():
            rows = self.training_
        else:
            rows = prepare(take_rows(X, np.flatnonzero(~absent)))
            means[~absent] = self._against_mean(rows)
        stand_ins = np.maximum(np.cumsum(~absent) - 1, 0)
        return PreparedRows([rows[stand_ins], absent, means], np.arange(len(absent)))

    def stack(self, A: PreparedRows, B: PreparedRows, members: Array) -> Array:
        values = np.array(self.kernel_.stack(A.part(0), B.part(0), members))
        values[:, A.part(1)] = B.part(2).T[members, None, :]
        values[:, :, B.part(1)] = A.part(2).T[members, :, None]
        return values

    def diagonal(self, A: PreparedRows, members: Array) -> Array:
        values = self.kernel_.diagonal(A.part(0), members)
        return np.where(A.part(1), self.mean_norms_[members, None], values)

    def _functions(self, A: PreparedRows, weights: Array, coef: Array) -> Any:
        inner = self.kernel_._functions(A.part(0), weights, coef * ~A.part(1))
        of_absent, at_mean = coef @ A.part(1), coef @ A.part(2) @ weights

        def evaluate(B: PreparedRows) -> Array:
            assert inner is not None
            values = inner(B.part(0)) + np.outer(of_absent, B.part(2) @ weights)
            return np.where(B.part(1), at_mean[:, None], values)

        return None if inner is None else evaluate

    def _exact_sums(self, A: PreparedRows) -> ExactSums | None:
        inner = self.kernel_._exact_sums(A.part(0))
        if inner is None:
            return None
        return ImputedSums(inner, A.part(1), self.training_, self.shares_)


@stored("imputed_sums")
@dataclass(frozen=True, eq=False)
class ImputedSums(WithoutCaches, ExactSums):
    """The `inner` sums, in which an `absent` row stands for the `mean_rows`, each with its share.

    The inner sums may interpolate. Beside the exact products with the mean, which the prepared rows
    hold, they would then not be positive semi-definite.
    """

    inner: ExactSums
    absent: Any
    mean_rows: Any
    shares: Array

    @property
    def members(self) -> Array:
        return self.inner.members

    @cached_property
    def _of_mean(self) -> Array:
        return self.inner.statistics(self.shares[None], self.mean_rows)

    def _parts(self, rows: PreparedRows | None) -> tuple[Any, Array]:
        return (None, self.absent) if rows is None else (rows.part(0), rows.part(1))

    def statistics(self, coef: Array, rows: Any = None) -> Array:
        inner, absent = self._parts(rows)
        of_present = self.inner.statistics(coef * ~absent, inner)
        return of_present + np.outer(coef @ absent, self._of_mean)

    def function(self, statistics: Array) -> Sum:
        of_present = self.inner.function(statistics)
        at_mean = of_present(self.mean_rows) @ self.shares

        def evaluate(rows: PreparedRows | None) -> Array:
            inner, absent = self._parts(rows)
            return np.where(absent, at_mean[:, :, None], of_present(inner))

        return evaluate

    def compact(self) -> "ImputedSums":
        return replace(self, inner=self.inner.compact(), absent=None)
