"""A kernel on the output of a transformer, and what can be known of a fitted transformer.

The bounds and the held-out scores are honest only if the package knows what a transformer took from
the training rows and their labels. The functions after `Transformed` judge that from outside, by
the transformer's tags, parameters and attributes. They also serve the steps of a user's Pipeline.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Number
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import OneToOneFeatureMixin, TransformerMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from .._data.containers import (
    ColumnError,
    Matrix,
    MissingValueError,
    as_2d,
    column_labels,
    missing_numbers,
    n_rows,
    replace_rows,
)
from .._data.hashing import rounding_step, row_keys
from .._data.table import Table
from .._persistence import stored
from .._utils.arrays import Array
from ._bank import Wrapper
from ._kernel import Kernel, LabelUse, MetaKernel, Prepared, as_kernel, require_fitted


@stored("transformed")
class Transformed(MetaKernel, Wrapper):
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

    Attributes
    ----------
    transformer_ : scikit-learn transformer
        The fitted copy of `transformer`.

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
    _saw_labels: bool  # whether the transformer was given y
    # Whether `fit_transform` gave the training rows other values than `transform` does. A target
    # encoder does so, to keep each row's own label out of its features.
    _cross_fitted: bool
    _training_output: Any  # if it is cross-fitted, the output that `_prepare_training` will take

    def __init__(self, transformer: Any, kernel: Any = "auto") -> None:
        self.transformer = transformer
        self.kernel = kernel

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        """Fit the transformer, and then the kernel on its output.

        What the transformer took from the rows and their labels is recorded for the bounds.
        """
        if not (hasattr(self.transformer, "fit") and hasattr(self.transformer, "transform")):
            raise ValueError(
                f"Transformed needs a transformer, with fit and transform, before the kernel; "
                f"got {self.transformer!r}."
            )
        self._saw_labels = y is not None
        output = self._fit_on_labels(X, y, sample_weight)
        may_differ = self._saw_labels and may_cross_fit(self.transformer_)
        self._cross_fitted = may_differ and _differ(output, self._transform(X))
        if self._cross_fitted:
            self._training_output = output
        inner = as_kernel(self.kernel, self._classes)
        with self._tracing_columns(X):
            inner.fit(output, y, sample_weight)
        self._wrap(inner)
        self.uses_labels |= bool(self._label_use().unpenalised)
        if list(learning_steps(self.transformer_)):
            self.uncovered = (f"the fitted {type(self.transformer).__name__}", *self.uncovered)
        return self

    def _fit_on_labels(self, X: Any, y: Any, weights: Array | None) -> Any:
        """Fit the transformer and return its output for X.

        A classifier passes y as positions in `_classes`. The transformer gets the user's own labels
        back, since its parameters may name them.
        """
        if y is None or self._classes is None:
            return self._fit_transform(X, y, weights)
        try:
            return self._fit_transform(X, self._classes[y], weights)
        except (TypeError, ValueError):
            # One that needs numbers, such as PLSRegression, gets the classes' positions.
            if not np.array_equal(self._classes, np.arange(len(self._classes))):
                with suppress(TypeError, ValueError):
                    return self._fit_transform(X, np.asarray(y), weights)
            raise

    def _fit_transform(self, X: Any, y: Any, weights: Array | None) -> Any:
        """Fit a clone of the transformer as a Pipeline would, and return its output for X."""
        is_weighted = weights is not None and _takes_weights(self.transformer)
        options = {"sample_weight": weights} if is_weighted else {}
        self.transformer_ = clone(self.transformer)
        if not hasattr(self.transformer_, "fit_transform"):
            self.transformer_.fit(_copied(X), y, **options)
            return self._transform(X)
        output = self.transformer_.fit_transform(_copied(X), y, **options)
        # PLSRegression and its relatives also return the scores of y.
        return _with_all_rows(output[0] if isinstance(output, tuple) else output, X)

    def _transform(self, X: Any) -> Any:
        """Apply the fitted transformer to a copy of X, and check that it kept all the rows."""
        return _with_all_rows(self.transformer_.transform(_copied(X)), X)

    @contextmanager
    def _tracing_columns(self, X: Any) -> Iterator[None]:
        """Reword the inner kernel's errors, which name columns of the output and not of X.

        Gaps in the output are blamed on the columns of X that have gaps, if any do.
        """
        try:
            yield
        except ColumnError as error:
            if isinstance(error, MissingValueError) and not isinstance(X, list):
                gappy = np.flatnonzero(Table.of(X).missing().any(axis=0))
                if len(gappy):
                    raise missing_numbers([column_labels(as_2d(X))[j] for j in gappy]) from error
            name = type(self.transformer).__name__
            raise ValueError(f"In the output of {name}: {error}") from error

    @property
    def keeps_columns(self) -> bool:
        """Whether the output's columns match X's one for one, so that X's can be credited."""
        fitted = self.transformer_
        steps = list(fitted) if isinstance(fitted, Pipeline) else [fitted]
        steps = [step.estimator if isinstance(step, FrozenEstimator) else step for step in steps]
        # With several classes, a target encoder makes one output of a column for each class.
        has_encoder = any(isinstance(step, TargetEncoder) for step in steps)
        return not has_encoder and all(isinstance(step, OneToOneFeatureMixin) for step in steps)

    def _is_cross_fitted(self) -> bool:
        return self._cross_fitted or super()._is_cross_fitted()

    def _label_use(self) -> LabelUse:
        use = transformer_label_use(self.transformer_) if self._saw_labels else LabelUse()
        return LabelUse.union([use, super()._label_use()])

    def prepare(self, X: Any) -> Prepared:
        require_fitted(self, "kernel_")
        X = Table.of(X).native
        with self._tracing_columns(X):
            return self.kernel_.prepare(self._transform(X))

    def _prepare_training(self, X: Any, fitted: Array) -> Prepared:
        """Prepare the training rows, of which the mask `fitted` marks those that `fit` was given.

        If the transformer is cross-fitted, those rows get the output of its `fit_transform`, which
        `fit` has kept. All other rows go through `transform`.
        """
        output = self.__dict__.pop("_training_output", None)  # a saved model must not keep it
        if output is None:
            output = self._transform(X)
        elif not fitted.all():
            output = replace_rows(self._transform(X), np.flatnonzero(fitted), output)
        with self._tracing_columns(X):
            return self.kernel_._prepare_training(output, fitted)

    def stack(self, A: Prepared, B: Prepared, members: Array) -> Array:
        return self.kernel_.stack(A, B, members)

    def diagonal(self, A: Prepared, members: Array) -> Array:
        return self.kernel_.diagonal(A, members)

    def combine(self, A: Prepared, B: Prepared, members: Array, weights: Array) -> Array:
        return self.kernel_.combine(A, B, members, weights)

    def products(self, A: Prepared, B: Prepared, members: Array, coef: Array) -> Array:
        return self.kernel_.products(A, B, members, coef)

    def features(self, A: Prepared) -> Matrix | None:
        return self.kernel_.features(A)


def _copied(X: Any) -> Any:
    """Copy the rows, since a transformer may work in place."""
    return list(X) if isinstance(X, list) else copy.deepcopy(X)


def _with_all_rows(output: Any, X: Any) -> Any:
    """Return a transformer's output, if it has a row for each row of X."""
    if n_rows(output) != n_rows(X):
        raise ValueError(
            f"Its transformer turned {n_rows(X)} rows into {n_rows(output)}, and must keep them "
            "all. A transformer of text needs its column as a single name, not in a list."
        )
    return output


def _takes_weights(transformer: Any) -> bool:
    """Tell whether a transformer is to get `sample_weight`, with or without metadata routing."""
    if get_config()["enable_metadata_routing"]:
        routing = get_routing_for_object(transformer)
        if routing.consumes("fit", ["sample_weight"]):
            return True
        if not isinstance(routing, MetadataRequest):  # A router may have requests of its own too.
            routing = {name: route.router for name, route in routing}.get("$self_request")
        requests = {} if routing is None else routing.fit.requests
        if requests.get("sample_weight") is not None:  # declined, or wanted under another name
            return False
    return has_fit_parameter(transformer, "sample_weight")


def _differ(first: Any, second: Any) -> bool:
    """Tell whether two outputs for the same rows differ by more than rounding, in most rows.

    This detects cross-fitting, in which `fit_transform` and `transform` disagree on the training
    rows.
    """
    step = rounding_step(first)
    return bool(np.mean(row_keys(first, step) != row_keys(second, step)) > 0.5)


def learning_steps(transformer: Any) -> Iterator[Any]:
    """Yield the steps of a fitted transformer that may have taken something from its rows.

    Pipelines, ColumnTransformers and FeatureUnions are opened, to any depth.
    """
    from sklearn.compose import ColumnTransformer  # slow to import

    steps = []
    if isinstance(transformer, Pipeline):
        steps = transformer.steps
    elif isinstance(transformer, ColumnTransformer):
        steps = transformer.transformers_
    elif isinstance(transformer, FeatureUnion):
        steps = transformer.transformer_list
    elif not _learns_nothing(transformer):
        yield transformer
    for _, step, *_ in steps:
        yield from learning_steps(step)


def transformer_label_use(transformer: Any) -> LabelUse:
    """Return what is known of the use of the labels, by a transformer that was given them."""
    return LabelUse.union(map(_step_label_use, learning_steps(transformer)))


def may_cross_fit(transformer: Any) -> bool:
    """Tell whether `fit_transform` may have encoded each training row by other rows' labels."""
    steps = filter(_has_own_fit_transform, learning_steps(transformer))
    return any(_step_label_use(step).is_possible for step in steps)


def may_be_inexact(transformer: Any) -> bool:
    """Tell whether `transform` may only come near to what `fit_transform` gave the same rows.

    That is so of a step with a `fit_transform` of its own, such as NMF or Isomap, unless it maps
    each column by itself.
    """
    steps = filter(_has_own_fit_transform, learning_steps(transformer))
    return any(not isinstance(step, OneToOneFeatureMixin) for step in steps)


def _has_own_fit_transform(step: Any) -> bool:
    """Tell whether a step's `fit_transform` is anything other than `fit` and then `transform`."""
    default = TransformerMixin.fit_transform
    return getattr(type(step), "fit_transform", default) is not default


# scikit-learn stores these on any transformer. They hold none of the rows' values.
_METADATA = {"n_features_in_", "feature_names_in_", "_sklearn_output_config", "_metadata_request"}


def _learns_nothing(step: Any) -> bool:
    """Tell whether a fitted step surely took nothing from its rows, so that the bounds still hold.

    That is so of None, of a string such as "passthrough", and of a frozen or stateless step. It is
    also so if all the step's attributes, scikit-learn's metadata aside, are parameters with plain
    values.
    """
    if step is None or isinstance(step, str | FrozenEstimator):
        return True
    if hasattr(step, "__sklearn_tags__") and not get_tags(step).requires_fit:
        return True
    parameters = step.get_params(deep=False) if hasattr(step, "get_params") else {}
    names = vars(step).keys() - _METADATA
    return all(name in parameters and _is_setting(vars(step)[name]) for name in names)


def _is_setting(value: Any) -> bool:
    """Tell whether a parameter's value is of a plain type, in which `fit` would store nothing.

    Those are None, strings, numbers, slices and callables, and lists or tuples of them.
    """
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    return value is None or isinstance(value, str | Number | slice) or callable(value)


def _needs_labels(estimator: Any) -> bool:
    """Tell whether something is an estimator that cannot be fitted without y."""
    from sklearn.cross_decomposition import PLSSVD  # slow to import

    if not hasattr(estimator, "__sklearn_tags__") or isinstance(estimator, type):
        return False
    tags = get_tags(estimator)
    is_supervised = tags.estimator_type in ("classifier", "regressor")
    return tags.target_tags.required or is_supervised or isinstance(estimator, PLSSVD)


def _step_label_use(step: Any) -> LabelUse:
    """Judge from its tags and parameters whether a fitted step learned from the y that it got.

    Only scikit-learn's own steps are trusted to ignore an optional y. Any other is "undeclared".
    """
    from sklearn.feature_selection import SelectorMixin  # slow to import

    name = (type(step).__name__,)
    parameters = step.get_params() if hasattr(step, "get_params") else {}
    holds_supervised = any(map(_needs_labels, parameters.values()))
    # The tags of SelectKBest and SelectFromModel say that y is optional. Given y, they use it.
    can_score = "score_func" in parameters or holds_supervised
    if _needs_labels(step) or (isinstance(step, SelectorMixin) and can_score):
        return LabelUse(unpenalised=name)
    if holds_supervised or not type(step).__module__.startswith("sklearn."):
        return LabelUse(undeclared=name)
    return LabelUse()
