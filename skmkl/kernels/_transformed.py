"""A kernel on the output of a transformer."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import OneToOneFeatureMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from .._data.columns import is_missing
from .._data.errors import ColumnError, MissingValueError, missing_numbers
from .._data.fingerprints import resolution
from .._data.hashing import row_keys
from .._data.tables import as_2d, column_labels, n_rows, replace_rows
from .._persistence import stored
from .._utils.arrays import Array
from ._base import Kernel, require_fitted
from ._labels import LabelUse, learning_steps, may_cross_fit, transformer_label_use
from ._wrappers import AroundKernel, Wrapper, as_kernel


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
