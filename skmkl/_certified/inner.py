"""Passing calls, metadata and tags between a wrapper and the model inside it.

What the wrappers need to know about the estimator inside.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from inspect import signature
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import MetaEstimatorMixin, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, has_fit_parameter, validate_data

from .._data.distributed import in_one_order
from .._unwrap import Found, find_models
from .._utils.arrays import Array
from .split import as_pairwise, holds_out_all, take_block


def inner_tags(estimator: Any) -> Tags | None:
    """None for a plain class, which does not descend from BaseEstimator."""
    while isinstance(estimator, FrozenEstimator):
        estimator = estimator.estimator
    if isinstance(estimator, type) or not hasattr(estimator, "__sklearn_tags__"):
        return None
    return get_tags(estimator)


def _is_search(estimator: Any) -> bool:
    """Searches have no public base class."""
    return hasattr(estimator, "param_grid") or hasattr(estimator, "param_distributions")


def group_arguments(estimator: Any) -> list[str]:
    """The arguments of `fit` that take the groups, when metadata routing is off."""
    from sklearn.feature_selection import RFECV  # slow to import

    if isinstance(estimator, Pipeline):
        return [
            f"{name}__{argument}"
            for name, step in estimator.steps
            for argument in group_arguments(step)
        ]
    if _is_search(estimator) or isinstance(estimator, RFECV):  # they read them from **params
        # The folds that a number stands for ignore groups, and warn if they are given any.
        return ["groups"] if hasattr(getattr(estimator, "cv", None), "get_n_splits") else []
    return ["groups"] if has_fit_parameter(estimator, "groups") else []


def weight_argument(estimator: Any) -> str:
    """The argument of `fit` that takes the final model's weights, when metadata routing is off."""
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        return f"{name}__{weight_argument(last)}"
    if _is_search(estimator) and isinstance(estimator.estimator, Pipeline):
        return weight_argument(estimator.estimator)
    arguments = signature(estimator.fit).parameters.values()
    if not any(one.name == "sample_weight" or one.kind == one.VAR_KEYWORD for one in arguments):
        raise ValueError(
            f"The fit of {type(estimator).__name__} takes no sample_weight. Leave the weights "
            "out, or use a model that takes them."
        )
    return "sample_weight"


def find_model(estimator: Any, is_wanted: Callable[[Any], bool]) -> Found | None:
    """The part that is wanted, if its predictions are those of the whole."""
    models = find_models(estimator, is_wanted)
    return models[0] if models and not models[0].is_recalibrated else None


def any_part_has(estimator: Any, method: str) -> bool:
    return hasattr(estimator, method) or any(hasattr(part, method) for part in _parts(estimator))


def _parts(value: Any) -> Iterator[Any]:
    """An estimator and all those within it, a search's candidates included."""
    if hasattr(value, "get_params") and not isinstance(value, type):
        yield value
        value = value.get_params(deep=False)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item)


def frozen_parts(estimator: Any) -> tuple[str, ...]:
    """The class names of the parts that `clone` leaves fitted."""
    frozen = [part.estimator for part in _parts(estimator) if isinstance(part, FrozenEstimator)]
    return tuple(sorted({type(part).__name__ for part in frozen}))


def has_fixed_splits(estimator: Any) -> bool:
    """Whether some part's folds are given as row positions."""
    return any(
        isinstance(getattr(part, "cv", None), list | tuple | PredefinedSplit)
        for part in _parts(estimator)
    )


_ROUTED = ("fit", "predict", "predict_proba", "predict_log_proba", "decision_function", "score")


def inner_has(method: str) -> Callable[[Any], bool]:
    """For `available_if`: ask the fitted model, or before the fit the one that was given."""
    return lambda self: hasattr(getattr(self, "estimator_", self.estimator), method)


class ForwardingMixin(MetaEstimatorMixin):
    """Predicts and scores with the fitted `estimator_`."""

    __metadata_request__score = {"sample_weight": UNUSED}  # the inner model's request decides

    estimator: Any
    estimator_: Any
    holdout: Any
    _columns: Array | None  # of precomputed kernels, those that belong to the training rows

    def _route(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        if params and get_config()["enable_metadata_routing"]:
            return dict(process_routing(self, method, **params)["estimator"][method])
        return params

    def _inner_rows(self, X: Any) -> Any:
        """X for the fitted model. Of precomputed kernels, it gets its own rows' columns."""
        check_is_fitted(self)
        if self._columns is None:
            return X
        matrix = as_pairwise(X, get_tags(self).input_tags.allow_nan)
        validate_data(self, X, skip_check_array=True, reset=False)
        return take_block(matrix, np.arange(matrix.shape[0]), self._columns)

    def _call(self, method: str, X: Any, *args: Any, **params: Any) -> Any:
        rows = self._inner_rows(X)
        return getattr(self.estimator_, method)(rows, *args, **self._route(method, params))

    def predict(self, X: Any, **params: Any) -> Any:
        """Predict with the model that the guarantee is about.

        Parameters
        ----------
        X : array-like, sparse matrix, table or list
            The rows. Precomputed kernels have a column for every row that `fit` was given,
            held out or not.
        **params : dict
            Passed to the estimator.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predictions of `estimator_`.
        """
        return self._call("predict", X, **params)

    def score(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> float:
        """Give a classifier's accuracy, or a regressor's R², whatever scorer a search inside has.

        Parameters
        ----------
        X : array-like, sparse matrix, table or list
            The rows, as for `predict`.
        y : array-like of shape (n_samples,)
            The true targets.
        sample_weight : array-like of shape (n_samples,), default=None
            The rows' weights in the score.
        **params : dict
            Passed to the estimator's `predict`.

        Returns
        -------
        float
            The score of the predictions.
        """
        X, y, sample_weight = in_one_order(X, y, sample_weight)
        if sample_weight is not None:
            params["sample_weight"] = sample_weight
        params = self._route("score", params)
        weights = params.pop("sample_weight", None)
        rows = self._inner_rows(X)
        metric = accuracy_score if is_classifier(self) else r2_score
        return float(metric(y, self.estimator_.predict(rows, **params), sample_weight=weights))

    @available_if(inner_has("score_samples"))
    def score_samples(self, X: Any) -> Any:
        """Call the estimator's `score_samples`, on rows as for `predict`."""
        return self._call("score_samples", X)

    @available_if(inner_has("view_contributions"))
    def view_contributions(self, X: Any) -> Any:
        """Call the estimator's `view_contributions`, on rows as for `predict`."""
        return self._call("view_contributions", X)

    @available_if(inner_has("feature_contributions"))
    def feature_contributions(self, X: Any) -> Any:
        """Call the estimator's `feature_contributions`, on rows as for `predict`."""
        return self._call("feature_contributions", X)

    @property
    def feature_importances_(self) -> Any:
        """The fitted estimator's `feature_importances_`, if it has them."""
        return self.estimator_.feature_importances_

    @property
    def view_importances_(self) -> Any:
        """The fitted estimator's `view_importances_`, if it has them."""
        return self.estimator_.view_importances_

    def get_metadata_routing(self) -> MetadataRouter:
        """Get the routing: `fit` takes groups and subgroups, and the rest is passed on."""
        mapping = MethodMapping()
        for method in _ROUTED:
            mapping.add(caller=method, callee=method)
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        return router.add(estimator=self.estimator, method_mapping=mapping)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inner = copy.deepcopy(inner_tags(self.estimator))
        if inner is None:
            return tags
        tags.input_tags = inner.input_tags
        if holds_out_all(self.holdout):  # the columns then belong to other rows than these
            tags.input_tags.pairwise = False
        tags.non_deterministic = inner.non_deterministic
        tags.no_validation = inner.no_validation
        tags.target_tags.positive_only = inner.target_tags.positive_only
        if tags.classifier_tags and inner.classifier_tags:
            tags.classifier_tags.multi_class = inner.classifier_tags.multi_class
            tags.classifier_tags.poor_score = inner.classifier_tags.poor_score
        if tags.regressor_tags and inner.regressor_tags:
            tags.regressor_tags.poor_score = inner.regressor_tags.poor_score
        return tags
