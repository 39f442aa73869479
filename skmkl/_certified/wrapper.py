"""What the certified classifier and regressor share: the fit, and passing calls on."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import MetaEstimatorMixin, clone
from sklearn.utils import column_or_1d, get_tags
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from .. import _persistence
from .._data.tables import n_rows
from .._utils.arrays import Array
from .._utils.parameters import check_number
from .inner import frozen_parts, group_arguments, has_fixed_splits
from .rows import as_pairwise, as_rows, check_square, cut_params, cut_rows, take_block
from .split import Split, draw

_ROUTED = ("fit", "predict", "predict_proba", "predict_log_proba", "decision_function", "score")


def inner_has(method: str) -> Callable[[Any], bool]:
    """For `available_if`: ask the fitted model, or before the fit the one that was given."""
    return lambda self: hasattr(getattr(self, "estimator_", self.estimator), method)


class HoldoutMixin(MetaEstimatorMixin):
    """Fits `estimator` on some of the rows. A subclass turns the others into a report."""

    __metadata_request__fit = {"groups": True}
    __metadata_request__score = {"sample_weight": UNUSED}  # only the inner model reads them

    estimator: Any
    holdout: Any
    delta: float
    random_state: Any

    def _check_parameters(self) -> None:
        check_number("delta", self.delta, "(0, 1)")
        name = type(self).__name__
        if isinstance(self.estimator, type) or not hasattr(self.estimator, "fit"):
            raise ValueError(
                f"{name} needs an estimator, such as a Pipeline; got {self.estimator!r}. Pass an "
                "instance that has fit and predict."
            )
        kind, wanted = get_tags(self.estimator).estimator_type, get_tags(self).estimator_type
        if kind not in (wanted, None):
            raise ValueError(
                f"{name} needs a {wanted}, and {type(self.estimator).__name__} is of type "
                f"{kind!r}. Wrap a classifier in CertifiedClassifier, and a regressor in "
                "CertifiedRegressor."
            )

    def _check_targets(self, y: Array) -> Array:
        """Refuse targets that the report cannot count."""
        raise NotImplementedError

    def _certify(self, y: Array, predicted: Any, split: Split, **common: Any) -> list[str]:
        """Set `bounds_` and what follows from it, and return the warnings to give."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any, groups: Any = None, **params: Any) -> Any:
        """Set rows aside, fit the estimator on the rest, and bound that model.

        Parameters
        ----------
        X : array-like, sparse matrix, table or list
            The rows, in any form that the estimator takes. Precomputed kernels have a row and a
            column for each sample.
        y : array-like of shape (n_samples,)
            The targets.
        groups : array-like of shape (n_samples,), default=None
            Labels for rows that belong together, such as one patient's. Whole groups are then
            held out, and the guarantee is about a new group. An inner search or step that takes
            groups gets those of its rows.
        **params : dict
            Passed to the estimator's `fit`; with metadata routing, as it requests. Those with
            an item for each row, such as `sample_weight`, are cut to its rows. Weights do not
            enter the guarantee.

        Returns
        -------
        self
            The fitted estimator.
        """
        # The work is done on a draft, so that a fit that fails changes nothing.
        draft = copy.copy(self)
        for name in vars(self):
            if name.endswith("_") and not name.startswith("_"):
                delattr(draft, name)
        for message in draft._fit(X, y, groups, params):
            warnings.warn(message, UserWarning, stacklevel=2)
        self.__dict__ = draft.__dict__
        return self

    def _fit(self, X: Any, y: Any, groups: Any, params: dict[str, Any]) -> list[str]:
        self._check_parameters()
        y = self._check_targets(self._one_column(y))
        pairwise = get_tags(self.estimator).input_tags.pairwise
        if pairwise:
            validate_data(self, X, skip_check_array=True)
            X = as_pairwise(X, get_tags(self).input_tags.allow_nan)
            check_square(X)
        else:
            X = as_rows(X)
        if n_rows(X) != len(y):
            raise ValueError(
                f"X has {n_rows(X)} rows, and y has {len(y)}: their numbers of samples are "
                "inconsistent. Pass one target for each row."
            )
        split = draw(len(y), groups, self.holdout, self.random_state)

        def part(rows: Array) -> Any:
            return take_block(X, rows, split.train) if pairwise else cut_rows(X, rows)

        params = cut_params(self._fit_params(groups, params), len(y), split.train)
        self.estimator_ = clone(self.estimator)
        self._fit_inner(part(split.train), y, split, params)
        self.holdout_ = split.holdout
        self._columns = split.train if pairwise else None
        for name in () if pairwise else ("n_features_in_", "feature_names_in_"):
            if hasattr(self.estimator_, name):
                setattr(self, name, getattr(self.estimator_, name))

        frozen = frozen_parts(self.estimator)
        messages = self._certify(
            y,
            self.estimator_.predict(part(split.holdout)),
            split,
            delta=float(self.delta),
            n_samples=len(split.holdout),
            n_groups=split.n_groups,
            frozen=frozen,
            precomputed=pairwise,
            weighted=any(k.endswith("sample_weight") and v is not None for k, v in params.items()),
        )
        if frozen:
            messages.append(
                f"{', '.join(frozen)} is frozen, so it was fitted before any rows were held out. "
                "The guarantee is false if it has seen any of the rows given to fit. Unless it "
                "was fitted on other rows, remove FrozenEstimator so that it is fitted here."
            )
        return messages

    def _fit_inner(self, X_train: Any, y: Array, split: Split, params: dict[str, Any]) -> None:
        try:
            self.estimator_.fit(X_train, y[split.train], **params)
        except IndexError as error:
            if not has_fixed_splits(self.estimator):
                raise
            raise ValueError(
                f"The estimator's cv lists row positions, but it gets only {len(split.train)} of "
                f"the {len(y)} rows. Give it a number of folds, or a splitter such as GroupKFold."
            ) from error
        # Only now: a search may gain the method from the candidate that wins.
        if not hasattr(self.estimator_, "predict"):
            raise ValueError(
                f"The fitted {type(self.estimator).__name__} has no predict, so there is nothing "
                "to bound. End a Pipeline with a model, and give a search refit=True."
            )

    def _one_column(self, y: Any) -> Array:
        name = type(self).__name__
        if y is None:
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        if np.ma.is_masked(y):
            raise ValueError("y has masked values. Drop those rows, or give them targets.")
        y = y.toarray() if sparse.issparse(y) else np.asarray(y)
        if y.ndim == 2 and y.shape[1] > 1:
            raise ValueError(
                f"y has shape {y.shape}, and {name} bounds one target: y should be a 1d array. Fit "
                f"one {name} for each column."
            )
        return column_or_1d(y, warn=True)

    def _fit_params(self, groups: Any, params: dict[str, Any]) -> dict[str, Any]:
        """The arguments for the inner `fit`, still with all the rows."""
        if groups is None:
            return self._route("fit", params)
        groups = np.asarray(groups).ravel()
        if get_config()["enable_metadata_routing"]:
            return self._route("fit", {"groups": groups, **params})
        return dict.fromkeys(group_arguments(self.estimator), groups) | params

    def _route(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        if params and get_config()["enable_metadata_routing"]:
            return dict(process_routing(self, method, **params)["estimator"][method])
        return params

    def _call(self, method: str, X: Any, *args: Any, **params: Any) -> Any:
        """Call the fitted model. Of precomputed kernels, it gets its own rows' columns."""
        check_is_fitted(self)
        if self._columns is not None:
            matrix = as_pairwise(X, get_tags(self).input_tags.allow_nan)
            validate_data(self, X, skip_check_array=True, reset=False)
            X = take_block(matrix, np.arange(matrix.shape[0]), self._columns)
        return getattr(self.estimator_, method)(X, *args, **self._route(method, params))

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

    @available_if(inner_has("score"))
    def score(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> float:
        """Score with the estimator's own `score`.

        Parameters
        ----------
        X : array-like, sparse matrix, table or list
            The rows, as for `predict`.
        y : array-like of shape (n_samples,)
            The true targets.
        sample_weight : array-like of shape (n_samples,), default=None
            The rows' weights in the score.
        **params : dict
            Passed to the estimator.

        Returns
        -------
        float
            The score of `estimator_`.
        """
        if sample_weight is not None:
            params["sample_weight"] = sample_weight
        return self._call("score", X, y, **params)

    @available_if(inner_has("score_samples"))
    def score_samples(self, X: Any) -> Any:
        """Call the estimator's `score_samples`, on rows as for `predict`."""
        return self._call("score_samples", X)

    @available_if(inner_has("view_contributions"))
    def view_contributions(self, X: Any) -> Any:
        """Call the estimator's `view_contributions`, on rows as for `predict`."""
        return self._call("view_contributions", X)

    @property
    def feature_importances_(self) -> Any:
        """The fitted estimator's `feature_importances_`, if it has them."""
        return self.estimator_.feature_importances_

    @property
    def view_importances_(self) -> Any:
        """The fitted estimator's `view_importances_`, if it has them."""
        return self.estimator_.view_importances_

    def get_metadata_routing(self) -> MetadataRouter:
        """Get the routing: `fit` takes the groups, and each method passes its metadata on."""
        mapping = MethodMapping()
        for method in _ROUTED:
            mapping.add(caller=method, callee=method)
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        return router.add(estimator=self.estimator, method_mapping=mapping)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if isinstance(self.estimator, type) or not hasattr(self.estimator, "__sklearn_tags__"):
            return tags  # fit says what is wrong with it
        inner = copy.deepcopy(get_tags(self.estimator))
        tags.input_tags = inner.input_tags
        tags.non_deterministic = inner.non_deterministic
        tags.no_validation = inner.no_validation
        tags.target_tags.positive_only = inner.target_tags.positive_only
        if tags.classifier_tags and inner.classifier_tags:
            tags.classifier_tags.multi_class = inner.classifier_tags.multi_class
            tags.classifier_tags.poor_score = inner.classifier_tags.poor_score
        if tags.regressor_tags and inner.regressor_tags:
            tags.regressor_tags.poor_score = inner.regressor_tags.poor_score
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "bounds_")

    def __getstate__(self) -> dict[str, Any]:
        return _persistence.stamp(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_persistence.migrate(state))
