"""What the estimators share: the first and last stages of `fit`, and all the predictions.

`KernelEstimator` reads the parameters and the rows, opens the context in which a fit runs, and
takes on the result. The stages between are in `_fit`, and each estimator's own `fit` calls them in
order. `KernelClassifier` and `KernelRegressor` add the methods that turn scores into predictions.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from .._data.containers import advice_on_gaps, is_distributed, n_rows
from .._data.hashing import RowSketch, row_keys
from .._data.schema import read_training_rows
from .._data.targets import (
    in_one_order,
    read_labels,
    require_same_order,
    row_weights,
    shared_groups,
    target_vector,
)
from .._fit import entries
from .._fit.fit import Fit, SearchResult, data_warnings, indefinite_message
from .._fit.sample import Rows
from .._fit.tasks import Classification, Params, Task
from .._guarantees import CLASSIFIER_BOUNDS, BoundParams
from .._model.columns import feature_contributions, feature_importances
from .._model.model import Model, Multiclass, RegressionLink
from .._model.views import kernel_labels
from .._persistence import Subclassable
from .._solvers.losses import CLASSIFICATION_LOSSES, REGRESSION_LOSSES
from .._utils.arrays import Array
from .._utils.parameters import check_number, pick
from .._utils.progress import progress_bar, show_stage
from .._utils.resources import require_memory
from .._utils.threads import use_cores

E = TypeVar("E", bound="KernelEstimator")
T = TypeVar("T")

# The rough cost of an exact fit, for each pair of rows: one unit for each view, and one for so many
# columns. It is that of the hinge loss on two cores, and other losses take longer.
_SECONDS_PER_UNIT, _COLUMNS_PER_UNIT = 2e-8, 300
_LONG_SECONDS = 120  # A fit that is expected to take longer than this warns before it starts.


class KernelEstimator(Subclassable, BaseEstimator):
    """The base of all the estimators. A fitted one holds its `_model` and its fitted attributes."""

    _bound_options: ClassVar[tuple[str | None, ...]] = ("chaos", None)
    _model: Model
    dual_coef_: Array
    problem_kernel_weights_: Array
    kernel_scales_: Array
    kernels: Any
    n_jobs: int | None
    verbose: int

    # The stages of `fit`, in the order in which it calls them.

    def _read_params(self, **fixed: Any) -> Params:
        """Check the parameters that every fit has, and return them.

        `fixed` has values for those that this estimator does not offer, or that it overrides.
        """
        params = Params.read(vars(self) | fixed)
        entries.check(params.kernels, reserved=vars(self))
        return params

    def _read_rows(
        self,
        params: Params,
        read_y: Callable[[str, Any, Any], tuple[T, Array]],
        X: Any,
        y: Any,
        sample_weight: Any,
        groups: Any = None,
    ) -> tuple[Rows, T]:
        """Check the arguments of `fit`, and return the `Rows` and the distinct values of y.

        `read_y(estimator_name, y, X)` returns those distinct values, such as the classes, and each
        row's position among them, which becomes `Rows.y`. For a single numeric target it returns
        None and the targets themselves.
        """
        X, y, sample_weight, groups = in_one_order(X, y, sample_weight, groups)
        if is_distributed(X) and (params.approximation_rank is None or params.is_precomputed):
            raise ValueError(
                "Dask data can be fitted only with approximation_rank set, and without precomputed "
                "kernels. For an exact fit, pass X.compute()."
            )
        takes_objects = all(entry.takes_objects for entry in params.entries)
        X, schema = read_training_rows(
            X, y, precomputed=params.is_precomputed, takes_objects=takes_objects
        )
        weights = row_weights(sample_weight, n_rows(X))
        values, y = read_y(type(self).__name__, y, X)
        rows = Rows(X, y, weights, schema, shared_groups(groups, len(y)), groups is not None)
        return rows, values

    @property
    def _bound_params(self) -> BoundParams:
        return pick(BoundParams, vars(self))

    @contextmanager
    def _fitting(self, params: Params, task: Task, rows: Rows) -> Iterator[Params]:
        """Make the last checks, and run the block with a progress bar and one BLAS thread.

        This yields the parameters for these rows, in which ``approximation_rank="auto"`` has
        become None if they are few enough for an exact fit.
        """
        task.check()
        if "bound" in vars(self):
            self._bound_params.check(self._bound_options, params, len(rows.y))
        if params.approximation_rank == "auto" and not task.loss_type.dense:
            raise ValueError(
                'approximation_rank="auto" needs the logistic loss or the squared error. With this '
                "loss, give it a number of landmarks, such as 500."
            )
        params = params.for_rows(int(np.count_nonzero(rows.weights)))
        if params.approximation_rank is None and not params.is_precomputed:
            _warn_of_long_fit(params, rows)
        bar = progress_bar(self.verbose, params.tol)
        with use_cores(self.n_jobs), bar, advice_on_gaps(self._missing):
            yield params
            show_stage("done")

    def _become_fitted(self: E, fitted: dict[str, Any], result: SearchResult) -> E:
        """Issue the fit's warnings, replace any old fitted attributes by `fitted`, and return self.

        The warnings come first, so that one that is raised as an error leaves the estimator
        unchanged.
        """
        fit = result.fit
        issued = [*data_warnings(fit.sample.views.kernel.cautions), *result.warnings]
        if fit.indefinite.any():
            issued.append(UserWarning(indefinite_message(fit.sample.views, fit.indefinite)))
        elif not fit.gap <= fit.params.tol:
            issued.append(ConvergenceWarning(self._unfinished_message(fit)))
        # Each message is given only once.
        for warning in {str(warning): warning for warning in issued}.values():
            warnings.warn(warning, stacklevel=3)
        # The old fitted attributes end in an underscore. One assignment then changes everything.
        kept = {k: v for k, v in vars(self).items() if k.startswith("__") or not k.endswith("_")}
        self.__dict__ = kept | fitted
        return self

    def _unfinished_message(self, fit: Fit) -> str:
        """Return the text of the warning that the duality gap is above `tol`.

        Its advice mentions only the parameters that this estimator has.
        """
        tol = fit.params.tol
        start = f"The solver stopped after {fit.n_iter} steps at a duality gap of {fit.gap:.3g}"
        if "tol" not in vars(self):
            return (
                f"{start}, above its aim of {tol:g}. The model works, but is certified only to "
                "that gap. Look for extreme sample weights or targets."
            )
        lower_C = "".join(f", lower {name}" for name in ("C", "Cs") if name in vars(self))
        is_cut_short = fit.n_iter >= fit.params.max_iter
        remedy = "Raise max_iter" if is_cut_short else f"Scale the features{lower_C}"
        return f"{start}, above tol={tol:g}. {remedy}, or raise tol."

    # What a fitted estimator does.

    @property
    def _missing(self) -> str | None:
        """The `missing` parameter, for views that a row lacks, or None if it is not offered."""
        return vars(self).get("missing")

    @property
    def _fitted_model(self) -> Model:
        """The model. If there is none yet, this raises `NotFittedError`."""
        if not self.__sklearn_is_fitted__():  # scikit-learn's check would first build the tags.
            check_is_fitted(self)
        return self._model

    def _read(self, X: Any) -> Any:
        """Check new rows against those of the fit, and return them as the kernels read them."""
        return self._fitted_model.schema.read(X, type(self).__name__)

    def _apply(self, method: Callable[..., Any], X: Any, *arguments: Any) -> Any:
        """Check new rows, and call one of the model's methods on them.

        The call is ``method(model, rows, *arguments, n_jobs)``. An error about missing values gets
        advice that suits this estimator's parameters.
        """
        X = self._read(X)
        with advice_on_gaps(self._missing):
            return method(self._model, X, *arguments, self.n_jobs)

    def _scores(self, X: Any, finish: Callable[[Array], Array]) -> Any:
        """Score new rows, and return `finish(scores)`, such as their labels or probabilities.

        The scores have shape (n_samples, n_problems). For Dask data, `finish` runs on each chunk.
        """
        return self._apply(Model.scores, X, finish)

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
            value with its mean over the training rows, which need not be 0. For a
            :ref:`skewed target <skewed_targets>`, a row's parts share a factor that grows with
            its prediction.
        """
        return self._apply(Model.contributions, X, True)

    def _separate_contributions(self, X: Any) -> Array:
        """Return the views' parts on the scale that was fitted, where none depends on another."""
        return self._apply(Model.contributions, X, False)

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
        return self._apply(feature_contributions, X)

    @property
    def intercept_(self) -> Array:
        return self._fitted_model.intercepts

    @intercept_.setter
    def intercept_(self, values: Array) -> None:
        self._model = self._fitted_model.with_intercepts(np.atleast_1d(values))

    @property
    def view_importances_(self) -> dict[str, float]:
        return self._fitted_model.view_importances

    @property
    def kernel_labels_(self) -> Array:
        return np.array(kernel_labels(self._fitted_model.views, self._model.schema), dtype=object)

    @property
    def feature_importances_(self) -> Array:
        with use_cores(self.n_jobs):
            return feature_importances(self._fitted_model)

    # scikit-learn's protocols.

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the parameters; with `deep`, also each entry of `kernels` and its own parameters."""
        parameters = super().get_params(deep)
        nested = entries.nested_parameters(parameters.get("kernels")) if deep else {}
        return nested | parameters

    def set_params(self, **params: Any) -> Any:
        """Set parameters, among them ``name`` and ``name__parameter`` for entries of `kernels`."""
        if "kernels" in vars(self):
            kernels = params.pop("kernels", self.kernels)
            self.kernels = entries.with_parameters(kernels, params, reserved=vars(self))
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Any:
        """Tell scikit-learn which kinds of X are accepted, which depends on the kernels."""
        tags = super().__sklearn_tags__()
        inputs, views = tags.input_tags, entries.live_entries(getattr(self, "kernels", "auto"))
        inputs.pairwise = inputs.three_d_array = any(v.is_marked("precomputed") for v in views)
        inputs.sparse = not inputs.pairwise
        inputs.string = inputs.one_d_array = all(view.takes_objects for view in views)
        inputs.allow_nan = self._missing not in ("error", None) or all(v.is_table for v in views)
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")


def read_C(C: Any) -> float | None:
    """Check the parameter C, and return None for "auto"."""
    C = check_number("C", C, "(0, inf)", also=["auto"])
    return None if C == "auto" else C


def first_column(scores: Array) -> Array:
    """Return the scores of a model that has one problem, as a vector."""
    return scores[:, 0]


def _warn_of_long_fit(params: Params, rows: Rows) -> None:
    """Warn before an exact fit that may take over `_LONG_SECONDS`, and say how to speed it up.

    The estimated time is quadratic in the number of distinct rows. Counting those takes a pass over
    X, so it is done only if the estimate from all the rows is already too long.
    """
    width = 0 if sparse.issparse(rows.X) else rows.schema.attributes().get("n_features_in_", 0)
    seconds_per_pair = _SECONDS_PER_UNIT * (len(params.entries) + width / _COLUMNS_PER_UNIT)
    if seconds_per_pair * np.count_nonzero(rows.weights) ** 2 < _LONG_SECONDS:
        return
    n_distinct = len(np.unique(row_keys(rows.X)[rows.weights > 0]))  # A fit merges identical rows.
    if (seconds := seconds_per_pair * n_distinct**2) >= _LONG_SECONDS:
        warnings.warn(
            f"An exact fit of {n_distinct:,} distinct rows may take {seconds / 60:,.0f} minutes or "
            "more, since its time grows with their square. Pass approximation_rank=500 for a fit "
            "that is linear in the rows, or verbose=1 to follow this one.",
            stacklevel=5,
        )


def _labels(multiclass: Multiclass, classes: Array, scores: Array) -> Array:
    """Return the predicted labels, for scores of shape (n_rows, n_problems)."""
    return classes[multiclass.predict(scores)]


def _has_probabilities(estimator: Any) -> bool:
    """Tell `available_if` that `predict_proba` exists, or raise the reason why it does not."""
    loss = CLASSIFICATION_LOSSES.get(str(estimator.loss))
    if loss is None or not loss.gives_log_odds:
        raise AttributeError(
            'predict_proba needs loss="logistic". For other losses, use '
            "CalibratedClassifierCV(estimator, ensemble=False)."
        )
    return True


class KernelClassifier(ClassifierMixin, KernelEstimator):
    """The base of the classifiers, which split the classes into binary problems."""

    _bound_options = CLASSIFIER_BOUNDS
    _model: Model[Multiclass]
    classes_: Array

    def _read_labelled_rows(
        self, params: Params, X: Any, y: Any, sample_weight: Any, groups: Any = None, **fixed: Any
    ) -> tuple[Rows, Classification]:
        """Check the arguments of `fit`, and return the rows and the classification task.

        The task takes its parameters from the estimator, except for those that are given in
        `fixed`.
        """
        rows, classes = self._read_rows(params, read_labels, X, y, sample_weight, groups)
        task = pick(Classification, vars(self), classes=classes, **fixed)
        if task.multi_class == "ovo" and params.approximation_rank is None:
            require_memory(
                8 * len(rows.y) * math.comb(len(classes), 2),  # This is the size of dual_coef_.
                f"One-vs-one on {len(classes):,} classes",
                'Use multi_class="ovr", or fewer classes.',
            )
        return rows, task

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
        return self._scores(X, self._fitted_model.link.decision_function)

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
        return self._scores(X, partial(_labels, self._fitted_model.link, self.classes_))

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Array:
        """Estimate each class's probability. This needs the logistic loss.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_train, n_kernels).

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Probabilities in the order of `classes_`. Their argmax is the prediction.
        """
        return self._scores(X, self._fitted_model.link.probabilities)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on some rows. Lazy rows and labels are computed together."""
        return super().score(*in_one_order(X, y, sample_weight))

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
        """Return the model's hash of its training rows, and X and y in the form that it hashed.

        Callers compare the two, to detect test rows that the model was trained on. The labels
        become positions in `classes_`, or -1 if the fit did not see them.
        """
        require_same_order(X, y=y)
        X = self._read(X)
        codes = {label: code for code, label in enumerate(self.classes_.tolist())}
        labels = target_vector(type(self).__name__, y, X, dtype=None).tolist()
        return self._model.row_sketch, X, np.array([codes.get(label, -1) for label in labels])


class KernelRegressor(RegressorMixin, KernelEstimator):
    """The base of the regressors, which solve one problem for each target."""

    _model: Model[RegressionLink]
    loss: str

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
        return self._scores(X, self._fitted_model.link.predict)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R² on some rows. Lazy rows and targets are computed together."""
        return super().score(*in_one_order(X, y, sample_weight))

    @property
    def _score_name(self) -> str:
        """What a plot calls the score, which is the prediction or its logarithm."""
        return REGRESSION_LOSSES[self._model.link.loss].score_name

    def _sketched(self, X: Any, y: Any = None) -> tuple[RowSketch | None, Any, Array]:
        """Return the model's hash of its training rows, if any, and X and y in the form it hashed.

        Callers compare the two, to detect test rows that the model was trained on. A regressor's
        hash leaves out the targets, so each row gets the label 0.
        """
        X = self._read(X)
        return self._model.row_sketch, X, np.zeros(n_rows(X), dtype=np.intp)

    def __sklearn_tags__(self) -> Any:
        tags, loss = super().__sklearn_tags__(), REGRESSION_LOSSES.get(str(self.loss))
        tags.target_tags.multi_output = loss is not None and loss.takes_several_targets
        tags.target_tags.positive_only = loss is not None and loss.needs_non_negative_targets
        return tags
