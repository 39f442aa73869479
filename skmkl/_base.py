"""The one fit: validate, build the kernels, solve, warn, and describe."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from . import _persistence
from ._data.tables import is_distributed, n_rows
from ._fit import entries, inputs
from ._fit.guarantees import class_draws
from ._fit.importances import view_variances
from ._fit.predictors import LearnedKernel, Predictor, make_predictor
from ._fit.progress import progress_bar
from ._fit.recipe import Recipe
from ._fit.solve import Fit, Report, indefinite_message
from ._utils.arrays import Array
from ._utils.blas import single_threaded_blas
from ._utils.parameters import check_number, check_option
from ._utils.resources import Resources


def first_column(scores: Array) -> Array:
    return scores[:, 0]


def _finish_chunk(predictor: Predictor, intercepts: Array, finish: Callable, chunk: Any) -> Array:
    return finish(predictor.scores(chunk, Resources(n_jobs=1)) + intercepts)


class KernelMachine(BaseEstimator):
    """What all the estimators share. A subclass says which problems to solve, in `_learn`."""

    _losses: ClassVar[tuple[str, ...]] = ("hinge",)
    _bounds: ClassVar[tuple[str | None, ...]] = ("chaos", None)
    _chooses_C: ClassVar[bool] = False  # whether C may be "auto"
    n_jobs: int | None
    kernels: Any

    def _learn(self, recipe: Recipe, X: Any, y: Any, weights: Array, report: Report | None) -> Fit:
        """Check y, and solve."""
        raise NotImplementedError

    def _describe(self, fit: Fit) -> None:
        """Set the attributes that a `bound` other than None asks for."""
        self.chaos_complexity_ = float(class_draws(fit).complexity(fit.recipe.class_p))

    def _parameters(self) -> dict[str, Any]:
        parameters = super().get_params(deep=False)
        if self._chooses_C:
            check_number("C", parameters["C"], "(0, inf)", also=["auto"])
            if parameters["C"] == "auto":
                parameters["C"] = 1.0  # until `_learn` chooses one
        return parameters

    def _recipe(self) -> Recipe:
        parameters = self._parameters()
        recipe = Recipe.of(parameters)
        check_option("loss", recipe.loss, self._losses)
        check_option("bound", recipe.bound, self._bounds)
        entries.check(recipe.kernels, reserved=parameters)
        return recipe

    def _fit(self, X: Any, y: Any, sample_weight: Any, **options: Any) -> Any:
        """The work is done on a draft, so a fit that fails or is interrupted changes nothing."""
        draft = copy.copy(self)
        for name in [
            name for name in vars(draft) if name.endswith("_") and not name.startswith("__")
        ]:
            delattr(draft, name)
        recipe = draft._recipe()
        X = inputs.training_rows(draft, recipe, X, y)
        weights = inputs.row_weights(sample_weight, n_rows(X))
        with single_threaded_blas(), progress_bar(recipe.verbose, recipe.tol) as report:
            fit = draft._learn(recipe, X, y, weights, report, **options)
            draft._adopt(fit, inputs.layout_of(X))
        for message, category in draft._complaints(fit):
            warnings.warn(message, category, stacklevel=3)
        self.__dict__ = draft.__dict__
        return self

    def _adopt(self, fit: Fit, layout: Any) -> None:
        views, scales = fit.scaled.sample.views, fit.scaled.scales
        self._views, self._layout, self._impute = views, layout, fit.recipe.missing != "error"
        self._predictor, self.support_, self.dual_coef_ = make_predictor(fit)
        self.intercept_ = fit.intercepts
        self.kernel_names_ = np.array(views.kernel_names, dtype=object)
        self.problem_kernel_weights_ = fit.weights
        self.kernel_weights_ = (
            fit.weights.mean(axis=0) if len(fit.solutions) > 1 else fit.weights[0].copy()
        )
        self.kernel_scales_ = scales
        self.kernel_views_ = np.array(views.view_names, dtype=object)[views.view_of]
        self.view_weights_ = views.shares(np.bincount(views.view_of, self.kernel_weights_))
        self.view_importances_ = views.shares(view_variances(fit))
        self.kernel_ = LearnedKernel(views, self.kernel_weights_ / scales, layout)
        self.objective_ = sum(solution.objective for solution in fit.solutions)
        self.dual_gap_ = fit.gap
        self.n_iter_ = max(solution.n_iter for solution in fit.solutions)
        self.solver_, self.scaling_ = fit.recipe.chosen_solver, fit.scaled.scaling
        if fit.recipe.bound is not None:
            self._describe(fit)

    def _complaints(self, fit: Fit) -> list[tuple[str, type[Warning]]]:
        """Every warning of a fit."""
        sample, recipe = fit.scaled.sample, fit.recipe
        complaints: list[tuple[str, type[Warning]]] = [
            (text, UserWarning) for text in sample.views.kernel.cautions[:3]
        ]
        complaints += [(text, ConvergenceWarning) for text in fit.search.cautions]
        if fit.indefinite.any():
            complaints.append((indefinite_message(sample, fit.indefinite), UserWarning))
        elif not self.dual_gap_ <= recipe.tol:
            remedy = (
                "Raise max_iter"
                if self.n_iter_ >= recipe.max_iter
                else "Scale the features, lower C"
            )
            message = (
                f"The solver stopped after {self.n_iter_} steps at a duality gap of "
                f"{self.dual_gap_:.3g}, above tol={recipe.tol:g}. {remedy}, or raise tol."
            )
            complaints.append((message, ConvergenceWarning))
        return complaints

    def _scores(self, X: Any, finish: Callable[[Array], Array]) -> Any:
        """`finish` of each problem's f, (n_samples, n_problems). A Dask array gives a lazy one."""
        check_is_fitted(self)
        X = inputs.new_rows(self, X, self._views, self._layout, self._impute)
        if is_distributed(X):
            example = finish(self.intercept_[None])
            return X.map_blocks(
                partial(_finish_chunk, self._predictor, self.intercept_, finish),
                drop_axis=[1] if example.ndim == 1 else [],
                chunks=(X.chunks[0], *example.shape[1:]),
                meta=example[:0],
            )
        with single_threaded_blas():
            return finish(
                self._predictor.scores(X, Resources(n_jobs=self.n_jobs)) + self.intercept_
            )

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the parameters; with `deep`, also each entry of `kernels` and its own parameters."""
        parameters = super().get_params(deep)
        nested = entries.nested_parameters(parameters.get("kernels")) if deep else {}
        return nested | parameters

    def set_params(self, **params: Any) -> Any:
        """Set parameters, among them ``name`` and ``name__parameter`` for entries of `kernels`."""
        if hasattr(self, "kernels"):
            own = super().get_params(deep=False)
            self.kernels = params.pop("kernels", self.kernels)
            nested = {
                key: params.pop(key) for key in list(params) if key.partition("__")[0] not in own
            }
            self.kernels = entries.updated(self.kernels, nested)
            params |= nested
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Any:
        tags, kernels = super().__sklearn_tags__(), getattr(self, "kernels", "auto")
        tags.input_tags.pairwise = tags.input_tags.three_d_array = entries.is_precomputed(kernels)
        tags.input_tags.sparse = not tags.input_tags.pairwise
        tags.input_tags.string = tags.input_tags.one_d_array = entries.takes_objects(kernels)
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "intercept_")

    def __getstate__(self) -> dict[str, Any]:
        return _persistence.stamp(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_persistence.migrate(state))
