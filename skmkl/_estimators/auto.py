"""The AutoKernel estimators: a "table" bank for each view, and nothing to tune.

Each estimator's `fit` has the same stages. It reads the rows. `_search` fits the kernels and
chooses C, by pilots if the table is large. `_Search.solve` fits all the rows at that C. The scores
are then calibrated on the search's held-out scores, and the model is stored.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import RegressorTags

from .._data.containers import is_distributed
from .._data.table import object_array
from .._data.targets import (
    Outcomes,
    in_one_order,
    read_outcomes,
    read_targets,
    read_times,
    row_weights,
)
from .._fit import entries
from .._fit.fit import Fit, Rescaling, SearchResult, export_model, solve_sample
from .._fit.sample import Rows, Sample, build_sample, fit_kernels
from .._fit.tasks import Params, Regression, Survival, Task
from .._model.hazard import BaselineHazard, StepFunction
from .._model.model import Model
from .._model.quantiles import Residuals
from .._model.views import Views
from .._persistence import stored
from .._selection.calibration import calibrate
from .._selection.choose_c import CLASSES_GRID, NUMBERS_GRID, TIMES_GRID, CGrid, choose_C
from .._selection.scale import choose_C_and_scale, to_predictions
from .._solvers.losses import REGRESSION_LOSSES
from .._utils.arrays import Array, evenly_spaced
from .._utils.limits import LIMITS
from .._utils.parameters import check_numbers, check_option
from .._utils.threads import side_by_side
from .._validation.concordance import Pairs
from .._validation.draws import NearCopiesWarning, count_draws, near_copy_warnings
from .._validation.held_out import (
    SEARCH_CACHE,
    HeldOutScores,
    Validation,
    make_folds,
    with_search_cache,
)
from ..kernels._table.interactions import Interactions
from .base import KernelClassifier, KernelEstimator, KernelRegressor, first_column
from .docs import documented

# A pilot, one of the quick fits of a large table's search, has cells of at most this many rows. It
# saves time by smaller cells and not only by fewer rows, since fine structure shows only among many
# rows.
_PILOT_CELL_SIZE = 64
# A pilot's duality gap. At 0.05 a search favours the C that it tries first, and at 0.01 it takes a
# third more products. The chosen pilot is solved on to the second gap, for its kernel weights.
_PILOT_TOL, _REFINED_TOL = 0.02, 0.005
# A large table holds out one fold of about this many rows, within `LIMITS.one_fold_among`.
_HELD_ROWS = 8000
# The C that a subsample chose is raised for all the rows, by this power of the ratio of their
# numbers. That gains 0.6% on three generated tables of 20,000 rows, and at most 0.2% on average on
# eight real ones of about 2,000.
_GROWTH = 0.4
# Quantiles from the residuals of this many groups miss their coverage by about 0.02 at most.
_ENOUGH_GROUPS = 200
_GROUP_FOLDS = 5  # If the search held out fewer, all the groups are held out in this many folds.


class AutoKernelEstimator(KernelEstimator):
    """What the three estimators share: their views, and the first and last steps of a fit."""

    views: Any
    # Whether the fit warned of near copies. A certified wrapper around it then gives no guarantee.
    _saw_near_copies: bool
    # With metadata routing, groups arrive without a request, as they do at a group splitter.
    __metadata_request__fit = {"groups": True}

    @property
    def kernels(self) -> Any:  # type: ignore[override]
        """The views, in the form of the other estimators' parameter `kernels`."""
        if isinstance(self.views, Mapping):
            return entries.DictViews(self.views, "table")
        return "table" if self.views is None else self.views

    @property
    def _missing(self) -> str | None:
        """The `missing` option: "predict_view" if there are several views, and otherwise None.

        "predict_view" predicts an absent view's contribution from the other views. It also applies
        to a refit that tests some views (`SomeViews`), where a row may lack even the only view.
        """
        has_several = len(entries.live_entries(self.kernels)) > 1
        return "predict_view" if has_several or isinstance(self.views, entries.SomeViews) else None

    def _read_table_params(self) -> Params:
        """Check the parameters, and return them with the settings that these estimators fix.

        Each kernel is scaled by its variance, the kernel weights have p = 2, and "table" kernels
        learn their columns' relevances, however many views there are.
        """
        entries.refuse_precomputed(self.kernels, type(self).__name__)
        fixed = {"scaling": "variance", "p": 2.0, "equal_relevances": False}
        fixed["may_sample_scales"] = True  # That saves a pass over all the pairs of rows.
        return self._read_params(kernels=self.kernels, missing=self._missing or "error", **fixed)

    def _export(self, result: SearchResult) -> dict[str, Any]:
        """Return the model and the fitted attributes, with two that only these estimators have."""
        return export_model(result) | {
            "approximation_rank_": result.fit.gram.n_landmarks,
            "_saw_near_copies": any(isinstance(w, NearCopiesWarning) for w in result.warnings),
        }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


@stored("auto_classifier")
@documented
@dataclass(eq=False, repr=False)
class AutoKernelClassifier(AutoKernelEstimator, KernelClassifier):
    """A classifier for raw tables, with calibrated probabilities and nothing to tune.

    It learns a :class:`~skmkl.kernels.TableBank` for each view, and weighs their kernels under the
    logistic loss, one class against the rest. C is chosen by the log loss. The kernels have seen
    the labels, so for a guarantee wrap it in :class:`CertifiedClassifier`. See :ref:`tables`.

    Parameters
    ----------
    $views
    class_weight : dict or "balanced", default=None
        Factors of each class's sample weights. The probabilities are then those of a population
        in which the classes have these weights.
    $auto_resources

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    problems_ : list of tuple
        Each binary problem's (negative, positive) classes.
    class_view_importances_ : dict
        For each label, `view_importances_` in telling that class from the rest.
    $auto_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from skmkl import AutoKernelClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> X[::7, 0] = float("nan")
    >>> model = AutoKernelClassifier().fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.9
    True
    """

    views: Any = None
    _: KW_ONLY
    class_weight: dict | str | None = None
    approximation_rank: int | str | None = "auto"
    cache_size: float = 1000
    n_jobs: int | None = None
    verbose: int = 0
    random_state: Any = 0

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> "AutoKernelClassifier":
        """Learn the kernel and the classifier.

        Parameters
        ----------
        X : table, array-like, sparse matrix or Dask array
            The rows.
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : array-like of shape (n_samples,), default=None
            A row of weight 2 counts as two rows.
        groups : array-like of shape (n_samples,), default=None
            Each row's patient, customer or site, if new rows will come from new ones. The rows of
            a group are held out together when C is chosen and the scores are calibrated.

        Returns
        -------
        self
            The fitted estimator. If the fit fails, the estimator is left as it was.
        """
        # 1. Check the parameters, and read the rows.
        params = self._read_table_params()
        fixed = {"loss": "logistic", "multi_class": "ovr"}
        rows, task = self._read_labelled_rows(params, X, y, sample_weight, groups, **fixed)
        with self._fitting(params, task, rows) as params:
            # 2. Fit the kernels, and choose C by the log loss of calibrated held-out scores.
            search = _search(params, task, rows, CLASSES_GRID)

            # 3. Solve on all the rows, for the kernel weights and the classifier.
            fit = search.solve()

            # 4. Calibrate the scores.
            rescaling = calibrate(search.held_out(fit))

            # 5. Keep the support vectors and the fitted attributes, and let go of the Gram.
            result = SearchResult(fit, rescaling=rescaling, warnings=search.warnings())
            fitted = self._export(result)
        return self._become_fitted(fitted, result)

    def predict_proba(self, X: Any) -> Array:
        """Estimate each class's probability.

        Parameters
        ----------
        X : table, array-like, sparse matrix or Dask array
            The rows.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Probabilities in the order of `classes_`. Their argmax is the prediction.
        """
        return self._scores(X, self._fitted_model.link.probabilities)


@stored("auto_regressor")
@documented
@dataclass(eq=False, repr=False)
class AutoKernelRegressor(AutoKernelEstimator, KernelRegressor):
    """A regressor for raw tables, with nothing to tune.

    It learns a :class:`~skmkl.kernels.TableBank` for each view, and weighs their kernels under the
    squared error or the Poisson deviance, by which it also chooses C. The targets may be in any
    units. It estimates quantiles too; for guaranteed intervals, wrap it in
    :class:`CertifiedRegressor`. See :ref:`tables`.

    Parameters
    ----------
    $views
    $auto_resources
    loss : {"squared_error", "poisson"}, default="squared_error"
        "poisson" is for counts and amounts of zero or more. Its predictions are positive. Under
        both losses they add up to the real total on the training rows. For rates, pass the exposure
        as `sample_weight`.

    Attributes
    ----------
    target_scale_ : {"linear", "cube root", "log"}
        The scale on which the kernels add up. A skewed target gets its cube root if that predicts
        held-out rows better, and the Poisson loss has the logarithm. Predictions estimate the
        target's mean on every scale.
    $auto_attributes

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from skmkl import AutoKernelRegressor
    >>> X, y = make_friedman1(400, random_state=0)
    >>> AutoKernelRegressor().fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.95
    True
    """

    views: Any = None
    _: KW_ONLY
    approximation_rank: int | str | None = "auto"
    cache_size: float = 1000
    n_jobs: int | None = None
    verbose: int = 0
    random_state: Any = 0
    loss: str = "squared_error"

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> "AutoKernelRegressor":
        """Learn the kernel and the function.

        Parameters
        ----------
        X : table, array-like, sparse matrix or Dask array
            The rows.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The targets. Several targets share one kernel, and each has its own C.
        sample_weight : array-like of shape (n_samples,), default=None
            A row of weight 2 counts as two rows.
        groups : array-like of shape (n_samples,), default=None
            Each row's patient, customer or site, if new rows will come from new ones. The rows of
            a group are held out together when C is chosen and the residuals are measured.

        Returns
        -------
        self
            The fitted estimator. If the fit fails, the estimator is left as it was.
        """
        check_option("loss", self.loss, [k for k, loss in REGRESSION_LOSSES.items() if loss.dense])
        params = self._read_table_params()
        rows, distinct_targets = self._read_rows(params, read_targets, X, y, sample_weight, groups)
        task = Regression(loss=self.loss, targets=distinct_targets)
        with self._fitting(params, task, rows) as params:
            # The search and the solver see standardised targets, so one grid suits any units.
            loss, live, targets = task.loss_type, rows.weights > 0, task.columns(rows.y)
            task, rows, units = _standardised(task, rows)
            search = _search(params, task, rows, _grid_for_numbers(rows))
            fit = search.solve()

            # Shrink the scores if they gain little on a constant, and restore the targets' units.
            held_out = _with_enough_groups(search.held_out(fit), fit)
            rescaling, cube, predictions, is_unexplained = to_predictions(fit, held_out, units)
            residuals = _residuals(held_out, predictions, targets, live)

            # Outliers that the model predicts are not data errors, so only the targets that it
            # explains poorly are checked for outliers.
            warnings = loss.check_targets(targets[live][:, is_unexplained], rows.weights[live], 0.0)
            warnings += search.warnings()
            result = SearchResult(
                fit, rescaling=rescaling, cube=cube, residuals=residuals, warnings=warnings
            )
            fitted = self._export(result)
        return self._become_fitted(fitted, result)

    @property
    def target_scale_(self) -> str:
        if self._fitted_model.cube is not None:
            return "cube root"
        return "log" if self._model.link.loss == "poisson" else "linear"

    def predict_quantiles(self, X: Any, quantiles: Any = (0.05, 0.5, 0.95)) -> Array:
        """Estimate quantiles of each row's target. They never cross, and carry no guarantee.

        They come from the fit's held-out residuals, scaled to each row. See :ref:`quantiles`.

        Parameters
        ----------
        X : table, array-like, sparse matrix or Dask array
            The rows.
        quantiles : array-like of shape (n_quantiles,), default=(0.05, 0.5, 0.95)
            The levels, each between 0 and 1.

        Returns
        -------
        ndarray of shape (n_samples, n_quantiles) or (n_samples, n_quantiles, n_targets)
            The quantiles, in the order of the levels.
        """
        levels = [quantiles] if isinstance(quantiles, Real) else quantiles
        check_numbers("quantiles", levels, "(0, 1)")
        values = self._apply(Model.quantiles, X, np.array(levels, dtype=float))
        return values[:, :, 0] if len(self.intercept_) == 1 else values


@stored("auto_survival")
@documented
@dataclass(eq=False, repr=False)
class AutoKernelSurvival(AutoKernelEstimator):
    """A model of censored times to an event, for raw tables, with nothing to tune.

    It learns a :class:`~skmkl.kernels.TableBank` for each view, and weighs their kernels under
    Cox's partial likelihood, by which it also chooses C. It assumes proportional hazards: the
    ratio of two rows' hazards is the same at all times. See :ref:`survival`.

    Parameters
    ----------
    $views
    $auto_resources

    Attributes
    ----------
    unique_times_ : ndarray of shape (n_unique_times,)
        The distinct times of the training events, at which the curves step. Durations are in
        seconds.
    $auto_attributes

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> from skmkl import AutoKernelSurvival
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(300, 3))
    >>> times = rng.exponential(np.exp(-2 * np.abs(X[:, 0])))
    >>> y = pd.DataFrame({"time": np.minimum(times, 0.5), "event": times < 0.5})
    >>> model = AutoKernelSurvival().fit(X[:200], y[:200])
    >>> model.score(X[200:], y[200:]) > 0.7
    True
    >>> model.predict_survival(X[200:], times=[0.1, 0.4]).shape
    (100, 2)
    """

    _score_name = "Log relative hazard"

    views: Any = None
    _: KW_ONLY
    approximation_rank: int | str | None = "auto"
    cache_size: float = 1000
    n_jobs: int | None = None
    verbose: int = 0
    random_state: Any = 0

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> "AutoKernelSurvival":
        """Learn the kernel, the risk score and the baseline hazard.

        Parameters
        ----------
        X : table, array-like, sparse matrix or Dask array
            The rows.
        y : table or structured array of length n_samples
            The columns ``time`` and ``event``; or scikit-survival's array, with any field names.
            A time is a number or a duration. An event is True or 1 if it was seen, and False or 0
            if the row was censored at that time.
        sample_weight : array-like of shape (n_samples,), default=None
            A row of weight 2 counts as two rows.
        groups : array-like of shape (n_samples,), default=None
            Each row's patient or site, if new rows will come from new ones. The rows of a group
            are held out together when C is chosen.

        Returns
        -------
        self
            The fitted estimator. If the fit fails, the estimator is left as it was.
        """
        params = self._read_table_params()
        params = replace(params, kernels=entries.with_table_params(params.kernels, tempered=True))
        rows, outcomes = self._read_rows(params, _distinct_outcomes, X, y, sample_weight, groups)
        task = Survival(outcomes=outcomes)
        with self._fitting(params, task, rows) as params:
            search = _search(params, task, rows, TIMES_GRID)
            # A small held-out gain over equal hazards may be due to chance, so the scores are
            # shrunk. Such a fit has a small C, where the scores are proportional to C, so C itself
            # is multiplied by the shrinkage factor. The loss is a ratio of perplexities, so minus
            # its logarithm is the gain in nats per event, and `gain` is the gain per row.
            held_out = search.validation.nearest(search.C)
            event_share = held_out.shares @ outcomes.events[held_out.y]
            gain = -np.log(held_out.loss()) * event_share
            fit = search.solve(float(held_out.trusted_share(gain)))
            result = SearchResult(fit, warnings=search.warnings())
            fitted = self._export(result)
        return self._become_fitted(fitted, result)

    def predict(self, X: Any) -> Array:
        """Return each row's risk score. A higher one means an earlier event.

        Parameters
        ----------
        X : table, array-like, sparse matrix or Dask array
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            The logarithm of the hazard, relative to a training row of the mean score. Where times
            are tied, the hazard is the chance of the event at one of them.
        """
        return self._scores(X, first_column)

    def predict_survival(self, X: Any, times: Any) -> Array:
        """Estimate each row's probability of no event up to and including each time.

        Parameters
        ----------
        X : table, array-like, sparse matrix or Dask array
            The rows.
        times : array-like of shape (n_times,)
            Numbers in the unit of the training times, or durations if those were durations. After
            the last training event the curves stay level, since the data say no more.

        Returns
        -------
        ndarray of shape (n_samples, n_times)
            Probabilities, in the order of the times.
        """
        baseline = self._fitted_model.link
        times = read_times(times, baseline.are_durations)
        return self._scores(X, partial(baseline.survival, times))

    def predict_survival_function(self, X: Any, return_array: bool = False) -> Array:
        """Estimate each row's survival curve, in the form that scikit-survival gives.

        Parameters
        ----------
        X : table, array-like or sparse matrix
            The rows.
        return_array : bool, default=False
            Whether to return the curves' values at `unique_times_`, in place of functions.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_unique_times)
            For each row, a step function that can be called on times. It has the times of its steps
            in ``x``, and its values there in ``y``.
        """
        return self._curves(BaselineHazard.survival, X, return_array)

    def predict_cumulative_hazard_function(self, X: Any, return_array: bool = False) -> Array:
        """Estimate each row's cumulative hazard, which is minus the logarithm of its survival.

        The arguments and the result are as for :meth:`predict_survival_function`.
        """
        return self._curves(BaselineHazard.cumulative, X, return_array)

    def _curves(self, curves: Callable[..., Array], X: Any, return_array: bool) -> Array:
        """Return the rows' `curves`, which is a method of the baseline hazard."""
        scores, baseline = np.asarray(self.predict(X)), self._model.link
        if return_array:
            return curves(baseline, baseline.event_times, scores[:, None])
        return object_array([StepFunction(baseline, curves, score) for score in scores])

    @property
    def unique_times_(self) -> Array:
        return self._fitted_model.link.event_times.copy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return Harrell's concordance: 0.5 by chance, and 1 for a perfect ranking.

        Parameters
        ----------
        X : table, array-like, sparse matrix or Dask array
            The rows.
        y : table or structured array of length n_samples
            Their outcomes, as for `fit`.
        sample_weight : array-like of shape (n_samples,), default=None
            A row of weight 2 counts as two rows.

        Returns
        -------
        float
            Of the pairs whose order of events is known, the share that the scores rank rightly.
        """
        X, y, sample_weight = in_one_order(X, y, sample_weight)
        scores = np.asarray(self.predict(X))
        outcomes = read_outcomes(type(self).__name__, y, scores if is_distributed(X) else X)
        return Pairs(outcomes, row_weights(sample_weight, len(scores))).concordance(scores)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        # The prediction is a number, and `partial_dependence` takes it only from a regressor.
        tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags


class _Search(NamedTuple):
    """All the rows under their fitted kernels, and the search that chose C for them."""

    sample: Sample
    validation: Validation  # It is of these rows, or of a subsample of them.
    C: Array  # There is one number, or one for each target of a regression.

    def solve(self, factor: float = 1.0) -> Fit:
        """Fit all the rows at C = factor * (the chosen C) * (n_rows / n_searched)^_GROWTH.

        The last term raises a C that was chosen on a subsample, since more rows need less
        regularisation. A `factor` below 1 shrinks the scores.
        """
        sample, task = self.sample, self.validation.task
        n_searched = np.count_nonzero(self.validation.sample.weights)
        C = factor * self.C * (np.count_nonzero(sample.weights) / n_searched) ** _GROWTH
        task = task.at_each(C) if isinstance(task, Regression) else task.at(float(C))
        return solve_sample(sample.params, task, sample, self.validation.start_for(sample, C))

    def held_out(self, fit: Fit) -> HeldOutScores:
        """Return held-out scores that describe the final fit, for its calibration or its residuals.

        If the search used leave-one-out on a subsample, they are computed for all the rows, by the
        span estimate of the final fit. Otherwise they are the search's own scores, taken for each
        problem at that problem's chosen C.
        """
        validation, sample = self.validation, self.sample
        if validation.sample.rows is not sample.rows and not validation.folds:
            return HeldOutScores.by_span(fit, count_draws(sample.task, sample, lenient=True))
        Cs = np.broadcast_to(self.C, len(fit.problems))
        columns = [validation.nearest(C).scores[:, k] for k, C in enumerate(Cs)]
        return replace(validation.nearest(self.C), scores=np.column_stack(columns))

    def warnings(self) -> tuple[Warning, ...]:
        """Return a warning if the held-out scores may be too optimistic for new subjects.

        That is so if there were too few groups to hold any out, or if no groups were given and the
        rows look like repeated measurements.
        """
        if self.sample.rows.groups is not None and not self.validation.folds:
            message = (
                "There are too few groups to hold any out, so single rows were held out, and the "
                "model may be too confident on new groups. Each class needs two groups or more."
            )
            return (UserWarning(message),)
        return () if self.sample.rows.has_groups else near_copy_warnings(self.sample)


def _search(params: Params, task: Task, rows: Rows, grid: CGrid) -> _Search:
    """Fit the kernels, and choose the C on the grid whose held-out scores minimise its loss.

    A large table is searched by quick pilot fits on a subsample. Otherwise, if there are many
    "table" views, a second model is searched too, with sparse kernel weights (p = 1) and no learned
    relevances. The one with the lower loss is returned.
    """
    if params.approximation_rank == "auto":
        return _search_by_pilots(params, task, rows, grid)
    dense = _search_exactly(params, task, rows, grid)
    if not params.has_many_tables:
        return dense
    # Perhaps only a few of the views are informative. If every view learns relevances, the others
    # overfit and hide those few. So also try equal relevances, with sparse weights to select views.
    sample = build_sample(replace(params, equal_relevances=True).with_p(1.0), task, rows)
    sparse = Validation.for_search(task, sample, of_table=True)
    # With other folds or another scale, their losses would not compare.
    sparse = replace(sparse, folds=dense.validation.folds, task=dense.validation.task)
    searches = dense, _Search(sample, sparse, choose_C(sparse, grid))
    return min(searches, key=lambda search: np.sum(grid.loss(search.validation.nearest(search.C))))


def _search_exactly(params: Params, task: Task, rows: Rows, grid: CGrid) -> _Search:
    """Fit the kernels, and choose C and a skewed target's scale with exact kernel values.

    If the search takes a subsample, the values on all the rows are stored meanwhile.
    """
    sample = build_sample(params, task, rows, store=False)

    def search(sample: Sample) -> tuple[Validation, Array]:
        return choose_C_and_scale(Validation.for_search(task, sample, of_table=True), grid)

    if sample.is_drawn_whole(LIMITS.search_rows):
        sample = sample.stored()
        return _Search(sample, *search(sample))
    sample, searched = side_by_side(sample.stored, partial(search, sample), work=np.inf)
    return _Search(sample, *searched)


def _search_by_pilots(params: Params, task: Task, rows: Rows, grid: CGrid) -> _Search:
    """Search a large table by quick *pilot* fits, which have fewer rows and smaller cells.

    The pilots choose C, a skewed target's scale, and whether to keep any kernels of interactions.
    Meanwhile the whole table is cut into cells. It is then fitted once at that C, without one fold,
    which gives the held-out scores and a warm start for the final fit.
    """
    views = fit_kernels(params, task, rows)
    pilot = _pilot_sample(params, task, rows, views)
    build = partial(build_sample, params, task, rows)
    search = partial(_run_pilots, pilot, views, grid)
    # Two Grams are held at once only if the pilots' is small, since either may fill the cache.
    if 8 * (pilot.gram.resources.capacity - pilot.gram.room) <= SEARCH_CACHE * 2**20:
        sample, (task, C, kept, weights) = side_by_side(partial(build, views), search, work=np.inf)
    else:
        sample, (task, C, kept, weights) = None, search()
    del pilot, search
    if sample is None or kept is not views:
        del sample
        sample = build(kept)
    if isinstance(task, Regression):  # With these factors, the median C gives each target its own.
        task = task.at_each(C / np.median(C))
    # A second search on all the rows would double the time, and finds no better C.
    validation = replace(_on_one_fold(sample, weights), task=task)
    validation.at(float(np.median(C)))  # The validation keeps this fit.
    return _Search(validation.sample, validation, C)


def _pilot_sample(params: Params, task: Task, rows: Rows, views: Views) -> Sample:
    """Return a subsample of the rows with small cells, and a loose tolerance, for the pilots."""
    # The rows of a class that has no weight must not take places in the subsample.
    live_rows = rows.reweighted(task.weigh(rows.y, rows.weights) > 0)
    drawn = live_rows.draw(LIMITS.pilot_rows, params.seed, task.strata(rows.y))
    # A cross-fitted kernel, such as one after a target encoder, is valid only for the training rows
    # that it was fitted on, so it is fitted again on the subsample.
    fitted = None if views.kernel._is_cross_fitted() else views
    small = replace(with_search_cache(params), max_cell_size=_PILOT_CELL_SIZE, tol=_PILOT_TOL)
    return build_sample(small, task, drawn, fitted)


def _run_pilots(sample: Sample, views: Views, grid: CGrid) -> tuple[Task, Array, Views, Array]:
    """Return what pilots choose: the task with its scale, C, the views, and the kernel weights."""
    pilot, C = choose_C_and_scale(_on_one_fold(sample, None), grid)
    best, kept = pilot.nearest(C), views.kernels_other_than(Interactions)
    if sample.views is views and len(kept) < views.kernel.n_kernels:
        # Where the distances predict the same rules more exactly, the interactions' coarse bins can
        # raise the error by 30%. They go if that gains more than about one standard error.
        without = pilot.on_kernels(kept, best.fits[0]).at(float(np.median(C)))
        if np.sum(grid.loss(without)) < np.sum(grid.loss(best)) * (1 - without.n_units**-0.5):
            views, best = views.select(kept), without
    # Steps on the kernel weights cost far less here than on all the rows.
    fit = best.fits[0]
    fit = solve_sample(replace(sample.params, tol=_REFINED_TOL), fit.task, fit.sample, fit)
    return pilot.task, C, views, fit.starting_weights


def _on_one_fold(sample: Sample, start: Array | None) -> Validation:
    """Return a validation that holds out just one fold, which is enough for a large sample.

    The kernels are not fitted again without that fold. `start` has kernel weights to start from.
    """
    draws = count_draws(sample.task, sample, lenient=True)
    n_folds = int(np.clip(draws[sample.weights > 0].sum() / _HELD_ROWS, *LIMITS.one_fold_among))
    folds = make_folds(sample, draws, sample.rows.groups, n_folds, sample.params.seed)
    first_fold = list(islice(folds, 1))
    return Validation(sample.task, sample, draws, first_fold, start, refits_kernels=False)


def _standardised(task: Regression, rows: Rows) -> tuple[Regression, Rows, Rescaling]:
    """Return the task and the rows with standardised targets, and the map back to the user's units.

    Under the squared error the targets are centred, and scaled to a standard deviation of about 1.
    Under the Poisson loss they are scaled to a mean of about 1. The returned map applies to scores.
    With several targets, `task.targets` lists the distinct rows of y and `rows.y` has positions in
    that list, so both are rebuilt. Rows without weight get a y of 0.
    """
    live = rows.weights > 0
    targets = task.columns(rows.y[live])
    task.loss_type.refuse_targets(targets)
    targets, factors, shifts = task.loss_type.standardised(targets, rows.weights[live])
    y, distinct = np.zeros_like(rows.y), None
    if task.targets is None:
        y[live] = targets[:, 0]
    else:
        distinct, codes = np.unique(targets, axis=0, return_inverse=True)
        y[live] = codes.ravel()
    task = replace(task, targets=distinct, units=factors)
    return task, replace(rows, y=y), Rescaling(factors, shifts)


def _grid_for_numbers(rows: Rows) -> CGrid:
    """Return a regression's grid of C. With groups, its start is divided by their mean size.

    A group's rows may act as one row of their total weight. At a C so large that the fit memorises
    each group, the held-out loss is flat, and a search that starts there stops there. With 25 rows
    per group that costs up to 8%. Classification and survival lose 0.4% by a lower start, so their
    grids are left alone. The divisor is rounded to a whole number of steps.
    """
    if rows.groups is None:
        return NUMBERS_GRID
    groups, grid = rows.groups[rows.weights > 0], NUMBERS_GRID
    n_lower = round(math.log(len(groups) / len(np.unique(groups)), grid.ratio))
    steps = range(grid.steps.start, grid.steps.stop + n_lower)
    return replace(grid, first=float(grid.values(-n_lower)), steps=steps)


def _with_enough_groups(held_out: HeldOutScores, fit: Fit) -> HeldOutScores:
    """Return held-out scores of enough groups to estimate a regression's quantiles from.

    The search of a large table holds out only some of its rows. If those are of just a few groups,
    every group is held out in turn, at the final fit's C. Otherwise `held_out` is returned.
    """
    sample = fit.sample
    has_all_rows = len(held_out.rows) >= np.count_nonzero(sample.weights)
    if sample.rows.groups is None or has_all_rows or held_out.n_units >= _ENOUGH_GROUPS:
        return held_out
    draws = count_draws(fit.task, sample, lenient=True)
    folds = list(make_folds(sample, draws, sample.rows.groups, _GROUP_FOLDS, fit.params.seed))
    start = fit.starting_weights
    return Validation(fit.task, sample, draws, folds, start, False).at(fit.task.cost_factor)


def _residuals(
    held_out: HeldOutScores, predictions: Array, targets: Array, live: Array
) -> Residuals:
    """Return a sample of the held-out rows with their predictions and targets, for the quantiles.

    `predictions` has a row for each held-out score. `targets` has one for each row that the user
    gave, and `live` is a mask of those that have weight. A distinct row that holds several
    independent observations may be chosen several times, each with the weight of one.
    """
    draws = np.maximum(held_out.entry_draws.round(), 1)
    # The distinct rows are in the order of their targets, so even spacing gives a stratified
    # sample.
    order = np.argsort(held_out.rows, kind="stable")
    spaced = evenly_spaced(int(draws.sum()), LIMITS.residual_rows)
    chosen = order[draws[order].cumsum().searchsorted(spaced, "right")]
    groups = np.arange(len(chosen))
    if held_out.groups is not None:
        groups = np.unique(held_out.groups[chosen], return_inverse=True)[1]
    given = held_out.sample.rows.origins(held_out.sample.training.first[held_out.rows[chosen]])
    weights = (held_out.weights / draws)[chosen]
    ends = np.array([targets[live].min(axis=0), targets[live].max(axis=0)])
    return Residuals(given, weights, groups, predictions[chosen], targets[given], ends)


def _distinct_outcomes(reader: str, y: Any, X: Any) -> tuple[Outcomes, Array]:
    """Read y as its distinct (time, event) pairs, and each row's position among them.

    `reader` is the estimator's name, for messages.
    """
    return read_outcomes(reader, y, X).distinct()
