"""What the regressors share: predictions through the loss's link.

What the classifiers share: labels, class weights, decisions and bounds.

What every estimator does: read its input, search, warn, and take on the model's attributes.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from .. import _persistence
from .._data.containers import advice_on_gaps, n_rows
from .._data.distributed import in_one_order, require_same_order
from .._data.targets import read_labels, row_weights, shared_groups, target_vector
from .._fit import entries
from .._fit.export import make_model
from .._fit.fit import SearchResult, fit, fit_warnings, long_fit_notice
from .._fit.sample import Rows, read_features
from .._fit.tasks import Classification, Params, Task
from .._gram.factory import kind_of
from .._guarantees.report import CLASSIFIER_BOUNDS, BoundParams, bound_attributes
from .._model import Model, Multiclass
from .._model.contributions import feature_contributions
from .._model.importances import feature_importances
from .._model.views import kernel_labels
from .._solvers.losses import CLASSIFICATION_LOSSES, REGRESSION_LOSSES
from .._utils.arrays import Array
from .._utils.parameters import check_number, pick
from .._utils.progress import progress_bar, show_stage
from .._utils.resources import require_memory, single_threaded_blas


def first_column(scores: Array) -> Array:
    return scores[:, 0]


def given_C(C: Any) -> float | None:
    """A checked C, or None for "auto"."""
    check_number("C", C, "(0, inf)", also=["auto"])
    return None if C == "auto" else float(C)


class KernelEstimator(BaseEstimator):
    """A subclass says what its task is and, if it chooses any parameter, how it searches."""

    _bound_options: ClassVar[tuple[str | None, ...]] = ("chaos", None)
    _model: Model
    intercept_: Array
    kernels: Any
    n_jobs: int | None
    verbose: int

    @property
    def _missing(self) -> str | None:
        """What is done about absent views, or None if there is no such choice."""
        return vars(self).get("missing")

    def _params(self) -> Params:
        params = Params.read(vars(self))
        entries.check(params.kernels, reserved=vars(self))
        return params

    def _task(self, X: Any, y: Any) -> tuple[Task, Array]:
        """The task, and the checked y in the form that it reads."""
        raise NotImplementedError

    def _search(self, params: Params, task: Any, rows: Rows) -> SearchResult:
        return SearchResult(fit(params, task, rows))

    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Any = None, **options: Any) -> Any:
        """The estimator changes only in the last line, so a fit that fails leaves it as it was."""
        params = self._params()
        X, y, sample_weight, groups = in_one_order(X, y, sample_weight, groups)
        X, schema = read_features(params, X, y)
        weights = row_weights(sample_weight, n_rows(X))
        task, y = self._task(X, y)
        task.check()
        bounds = pick(BoundParams, vars(self))
        bounds.check(self._bound_options, params, len(y))
        rows = Rows(
            X, y, weights, schema, shared_groups(groups, len(y)), has_groups=groups is not None
        )
        if params.gram_kind.only_multiplies and not task.is_dense:
            raise ValueError(
                'approximation_rank="auto" needs the logistic loss or the squared error. With this '
                "loss, give it a number of landmarks, such as 500."
            )
        params = params.for_rows(int(np.count_nonzero(weights)))
        if (notice := long_fit_notice(params, rows)) is not None:
            warnings.warn(notice, stacklevel=3)
        with (
            single_threaded_blas(),
            progress_bar(self.verbose, params.tol) as report,
            advice_on_gaps(self._missing),
        ):
            result = self._search(replace(params, report=report), task, rows, **options)
            attributes = result.attributes | bound_attributes(result, bounds)
            show_stage("storing the model")
            model = make_model(result, attributes)
            show_stage("done")
        for warning in fit_warnings(result, vars(self)):
            warnings.warn(warning, stacklevel=3)
        return self._adopt(model)

    def _adopt(self, model: Model) -> Any:
        """Become fitted, with the model's attributes in place of any earlier ones."""
        kept = {
            name: value
            for name, value in vars(self).items()
            if name.startswith("__") or not name.endswith("_")
        }
        self.__dict__ = kept | model.attributes | {"_model": model}
        return self

    def _require_fit(self) -> None:
        if not self.__sklearn_is_fitted__():  # scikit-learn's check would first build the tags
            check_is_fitted(self)

    def _read(self, X: Any) -> Any:
        self._require_fit()
        return self._model.schema.read(X, type(self).__name__)

    def _scores(self, X: Any, finish: Callable[[Array], Array]) -> Any:
        """`finish` of each problem's f, of shape (n_samples, n_problems)."""
        X = self._read(X)
        with advice_on_gaps(self._missing):
            return self._model.scores(X, self.intercept_, finish, self.n_jobs)

    def view_contributions(self, X: Any) -> Array:
        """Split each row's score among the views.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows, as for `predict`.

        Returns
        -------
        ndarray of shape (n_samples, n_views, n_problems)
            The views are in the order of `view_importances_`. Their sum, plus `intercept_`, is
            the score of each binary problem, or the prediction of each target. Compare a view's
            value with its mean over the training rows, which need not be 0.
        """
        X = self._read(X)
        with advice_on_gaps(self._missing):
            return self._model.contributions(X, self.intercept_, self.n_jobs)

    def feature_contributions(self, X: Any) -> Array:
        """Split each row's score among the columns. See :ref:`contributions`.

        Parameters
        ----------
        X : array-like, sparse matrix, table or Dask array
            The rows, as for `predict`.

        Returns
        -------
        ndarray of shape (n_samples, n_features + 1, n_problems)
            Each column's part, and last the baseline. They add up to the score of each binary
            problem or target: the log odds under the logistic loss, and the logarithm of the
            prediction under the Poisson loss.
        """
        X = self._read(X)
        with advice_on_gaps(self._missing):
            return feature_contributions(self._model, X, self.intercept_, self.n_jobs)

    @property
    def kernel_labels_(self) -> Array:
        check_is_fitted(self)
        return np.array(kernel_labels(self._model.views, self._model.schema), dtype=object)

    @property
    def feature_importances_(self) -> Array:
        check_is_fitted(self)
        with single_threaded_blas():
            return feature_importances(self._model)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the parameters; with `deep`, also each entry of `kernels` and its own parameters."""
        parameters = super().get_params(deep)
        nested = entries.nested_parameters(parameters.get("kernels")) if deep else {}
        return nested | parameters

    def set_params(self, **params: Any) -> Any:
        """Set parameters, among them ``name`` and ``name__parameter`` for entries of `kernels`."""
        if "kernels" in vars(self):
            own = super().get_params(deep=False)
            self.kernels = params.pop("kernels", self.kernels)
            nested = {
                key: params.pop(key) for key in list(params) if key.partition("__")[0] not in own
            }
            self.kernels = entries.updated(self.kernels, nested)
            self.kernels = entries.configurable(self.kernels, params)
            params |= nested
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Any:
        tags, kernels = super().__sklearn_tags__(), getattr(self, "kernels", "auto")
        tags.input_tags.pairwise = tags.input_tags.three_d_array = entries.is_precomputed(kernels)
        tags.input_tags.sparse = not tags.input_tags.pairwise
        tags.input_tags.string = tags.input_tags.one_d_array = entries.takes_objects(kernels)
        tags.input_tags.allow_nan = self._missing not in ("error", None) or all(
            entries.are_tables(kernels)
        )
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "intercept_")

    def __getstate__(self) -> dict[str, Any]:
        return _persistence.stamp(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_persistence.migrate(state, type(self)))


def _labels(multiclass: Multiclass, classes: Array, scores: Array) -> Array:
    return classes[multiclass.predict(scores)]


def _has_probabilities(estimator: Any) -> bool:
    loss = CLASSIFICATION_LOSSES.get(str(estimator.loss))
    if loss is None or not loss.gives_log_odds:
        raise AttributeError(
            'predict_proba needs loss="logistic". For other losses, use '
            "CalibratedClassifierCV(estimator, ensemble=False)."
        )
    return True


class KernelClassifier(ClassifierMixin, KernelEstimator):
    """A kernel machine on binary problems made from class labels."""

    _bound_options = CLASSIFIER_BOUNDS
    approximation_rank: Any
    classes_: Array
    multi_class: str

    def _given_C(self) -> float | None:
        """The checked C, or None if the search is to choose it."""
        return given_C(getattr(self, "C", "auto"))

    @property
    def _first_multi_class(self) -> str:
        """The task's way to split the classes, which a search may still change."""
        return self.multi_class

    def _task(self, X: Any, y: Any) -> tuple[Classification, Array]:
        classes, codes = read_labels(type(self).__name__, y, X)
        multi_class = self._first_multi_class
        if multi_class == "ovo" and kind_of(self.approximation_rank).is_exact:
            require_memory(
                8 * len(codes) * math.comb(len(classes), 2),  # dual_coef_
                f"One-vs-one on {len(classes):,} classes",
                'Use multi_class="ovr", or fewer classes.',
            )
        given = {"classes": classes, "C": self._given_C(), "multi_class": multi_class}
        return pick(Classification, vars(self), **given), codes

    @property
    def _multiclass(self) -> Multiclass:
        self._require_fit()
        assert self._model.multiclass is not None
        return self._model.multiclass

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Learn the kernel and the classifier.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_samples, n_kernels).
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative factors of C.

        Returns
        -------
        self
            The fitted estimator. If the fit fails, the estimator is left as it was.
        """
        return self._fit(X, y, sample_weight)

    def decision_function(self, X: Any) -> Array:
        """Score the rows.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_train, n_kernels).

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            For two classes, positive values mean ``classes_[1]``. For more, the largest is the
            prediction: the raw scores for one-vs-rest, and the votes plus a small tie-break for
            one-vs-one.
        """
        return self._scores(X, self._multiclass.decision_function)

    def predict(self, X: Any) -> Array:
        """Predict the rows' labels.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_train, n_kernels).

        Returns
        -------
        ndarray of shape (n_samples,)
            The labels.
        """
        return self._scores(X, partial(_labels, self._multiclass, self.classes_))

    def was_trained_on(self, X: Any, y: Any) -> bool:
        """Tell, from a small hash of the training set, whether these rows overlap it.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows.
        y : array-like of shape (n_samples,)
            Their labels.

        Returns
        -------
        bool
            Whether these are the training rows, or hold far more of them than chance would give.
            A few shared rows may go unnoticed.
        """
        sketch, X, codes = self._sketched(X, y)
        return sketch.overlaps(X, codes)

    def _sketched(self, X: Any, y: Any) -> tuple[Any, Any, Array]:
        """Return the sketch of the training rows, and these rows in the form that it reads."""
        require_same_order(X, y=y)
        X = self._read(X)
        return self._model.row_sketch, X, self._codes(X, y)

    def _codes(self, X: Any, y: Any) -> Array:
        positions = {label: k for k, label in enumerate(self.classes_.tolist())}
        labels = target_vector(type(self).__name__, y, X, dtype=None).tolist()
        return np.array([positions.get(label, -1) for label in labels])

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Array:
        """Estimate each class's probability. Needs the logistic loss.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_train, n_kernels).

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Probabilities in the order of `classes_`. Their argmax is the prediction.
        """
        return self._scores(X, self._multiclass.probabilities)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Give the accuracy on some rows. Lazy rows and targets are computed together."""
        return super().score(*in_one_order(X, y, sample_weight))


def _predictions(loss: str, scores: Array) -> Array:
    values = REGRESSION_LOSSES[loss].inverse_link(scores)
    return values[:, 0] if values.shape[1] == 1 else values


class KernelRegressor(RegressorMixin, KernelEstimator):
    """A kernel estimator with one problem for each target."""

    loss = "squared_error"

    @property
    def _score_name(self) -> str:
        return REGRESSION_LOSSES[self._model.loss].score_name

    def __sklearn_tags__(self) -> Any:
        tags, loss = super().__sklearn_tags__(), REGRESSION_LOSSES.get(str(self.loss))
        tags.target_tags.multi_output = loss is not None and loss.takes_several_targets
        tags.target_tags.positive_only = loss is not None and loss.needs_non_negative_targets
        return tags

    def _has_seen(self, X: Any, y: Any = None) -> bool | None:
        """Tell whether these rows overlap the training rows. An older model cannot tell."""
        X, sketch = self._read(X), self._model.row_sketch
        return None if sketch is None else sketch.overlaps(X, np.zeros(n_rows(X), dtype=np.intp))

    def predict(self, X: Any) -> Array:
        """Predict the rows' targets.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_train, n_kernels).

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions.
        """
        check_is_fitted(self)
        return self._scores(X, partial(_predictions, self._model.loss))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Give the R² on some rows. Lazy rows and targets are computed together."""
        return super().score(*in_one_order(X, y, sample_weight))
