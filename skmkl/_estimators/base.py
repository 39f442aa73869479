"""What every estimator does: read its input, search, warn, and take on the model's attributes."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from .. import _persistence
from .._data.distributed import in_one_order
from .._data.errors import advice_on_gaps
from .._data.tables import n_rows
from .._data.weights import row_weights, shared_groups
from .._fit import entries
from .._fit.diagnostics import fit_warnings, long_fit_notice
from .._fit.export import make_model
from .._fit.fit import fit
from .._fit.params import Params
from .._fit.result import SearchResult
from .._fit.rows import Rows, read_features
from .._fit.tasks import Task
from .._guarantees.report import BoundParams, bound_attributes
from .._model import Model
from .._model.contributions import feature_contributions
from .._model.features import feature_importances
from .._model.labels import kernel_labels
from .._persistence.plain import packed, unpacked
from .._utils.arrays import Array
from .._utils.blas import single_threaded_blas
from .._utils.parameters import check_number, pick
from .._utils.progress import progress_bar, show_stage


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
        return _persistence.stamp(packed(super().__getstate__()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_persistence.migrate(unpacked(state), type(self)))
