"""Passing calls, metadata and tags between a wrapper and the model inside it."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import MetaEstimatorMixin, is_classifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from .._data.distributed import in_one_order
from .._utils.arrays import Array
from .inner import inner_tags
from .rows import as_pairwise, take_block
from .split import holds_out_all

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
