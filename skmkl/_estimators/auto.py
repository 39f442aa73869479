"""Cox's model of a time to an event, on a learned kernel.

The AutoKernel estimators: a "table" bank for each view, and nothing to tune.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from .._data.containers import advice_on_gaps, is_distributed
from .._data.distributed import in_one_order
from .._data.table import object_array
from .._data.targets import read_labels, read_outcomes, read_targets, read_times, row_weights
from .._fit import entries
from .._fit.fit import SearchResult
from .._fit.sample import Rows
from .._fit.tasks import Classification, Params, Regression, Survival
from .._model.hazard import BaselineHazard
from .._persistence import stored
from .._selection.auto import search_classifier, search_regressor, search_survival
from .._solvers.losses import REGRESSION_LOSSES
from .._utils.arrays import Array
from .._utils.parameters import check_numbers, check_option
from .._validation.concordance import Pairs
from .._validation.draws import NearCopiesWarning
from .base import KernelClassifier, KernelEstimator, KernelRegressor, first_column
from .docs import documented


class AutoKernelEstimator(KernelEstimator):
    """What they share. A subclass gives its task, and its search."""

    views: Any
    approximation_rank: int | str | None
    # With metadata routing, groups arrive without a request, as they do at a group splitter.
    __metadata_request__fit = {"groups": True}

    @property
    def kernels(self) -> Any:  # type: ignore[override]
        if isinstance(self.views, Mapping):
            return entries.DictViews(self.views, "table")
        return "table" if self.views is None else self.views

    @property
    def _missing(self) -> str | None:
        """With one view there is nothing to predict an absent one from."""
        has_several = len(entries.live_entries(self.kernels)) > 1
        return "predict_view" if has_several or isinstance(self.views, entries.SomeViews) else None

    def _params(self) -> Params:
        fixed = {
            "kernels": self.kernels,
            "scaling": "variance",
            "missing": self._missing or "error",
            "p": 2.0,
            "with_companions": True,
        }
        params = Params.read(vars(self) | fixed)
        entries.refuse_precomputed(params.kernels, type(self).__name__)
        entries.check(params.kernels, reserved=vars(self))
        return params

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Any:
        """Learn the kernel and the function.

        Parameters
        ----------
        X : table, array-like, sparse matrix or Dask array
            The rows.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The labels or targets. Several targets share one kernel, and each has its own C.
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
        return self._fit(X, y, sample_weight, groups)

    def _tuned(self, params: Params, task: Any, rows: Rows) -> SearchResult:
        raise NotImplementedError

    def _search(self, params: Params, task: Any, rows: Rows) -> SearchResult:
        result = self._tuned(params, task, rows)
        chosen = {
            "approximation_rank_": result.fit.gram.n_landmarks,
            # A certified wrapper around this model then gives no guarantee.
            "_saw_near_copies": any(isinstance(own, NearCopiesWarning) for own in result.warnings),
        }
        return replace(result, attributes=result.attributes | chosen)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


@stored("auto_classifier")
@documented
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

    def __init__(
        self,
        views: Any = None,
        *,
        class_weight: dict | str | None = None,
        approximation_rank: int | str | None = "auto",
        cache_size: float = 1000,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: Any = 0,
    ) -> None:
        self.views = views
        self.class_weight = class_weight
        self.approximation_rank = approximation_rank
        self.cache_size = cache_size
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def _task(self, X: Any, y: Any) -> tuple[Classification, Array]:
        classes, codes = read_labels(type(self).__name__, y, X)
        task = Classification(
            classes=classes, loss="logistic", multi_class="ovr", class_weight=self.class_weight
        )
        return task, codes

    def _tuned(self, params: Params, task: Classification, rows: Rows) -> SearchResult:
        return search_classifier(params, task, rows)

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
        return self._scores(X, self._multiclass.probabilities)


@stored("auto_regressor")
@documented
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
    $auto_attributes

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from skmkl import AutoKernelRegressor
    >>> X, y = make_friedman1(400, random_state=0)
    >>> AutoKernelRegressor().fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.95
    True
    """

    def __init__(
        self,
        views: Any = None,
        *,
        approximation_rank: int | str | None = "auto",
        cache_size: float = 1000,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: Any = 0,
        loss: str = "squared_error",
    ) -> None:
        self.views = views
        self.loss = loss
        self.approximation_rank = approximation_rank
        self.cache_size = cache_size
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def _task(self, X: Any, y: Any) -> tuple[Regression, Array]:
        check_option(
            "loss", self.loss, [name for name, own in REGRESSION_LOSSES.items() if own.dense]
        )
        targets, y = read_targets(type(self).__name__, y, X)
        return Regression(loss=self.loss, targets=targets), y

    def _tuned(self, params: Params, task: Regression, rows: Rows) -> SearchResult:
        return search_regressor(params, task, rows)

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
        X, model = self._read(X), self._model
        if model.spread is None:
            raise ValueError(
                "An earlier release fitted this model, and kept no residuals. Refit it."
            )
        link, levels = REGRESSION_LOSSES[model.loss].inverse_link, np.array(levels, dtype=float)
        with advice_on_gaps(self._missing):
            found = model.quantiles(X, self.intercept_, link, levels, self.n_jobs)
        return found[:, :, 0] if len(self.intercept_) == 1 else found


def _curve(baseline: BaselineHazard, score: float, times: Any) -> Array:
    values = baseline.survival(read_times(times, baseline.are_durations), np.array([[score]]))
    return values[0] if np.ndim(times) else values[0, 0]


@stored("auto_survival")
@documented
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

    def __init__(
        self,
        views: Any = None,
        *,
        approximation_rank: int | str | None = "auto",
        cache_size: float = 1000,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: Any = 0,
    ) -> None:
        self.views = views
        self.approximation_rank = approximation_rank
        self.cache_size = cache_size
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Any:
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
        return self._fit(X, y, sample_weight, groups)

    def _task(self, X: Any, y: Any) -> tuple[Survival, Array]:
        outcomes, codes = read_outcomes(type(self).__name__, y, X).distinct()
        return Survival(outcomes=outcomes), codes

    def _tuned(self, params: Params, task: Survival, rows: Rows) -> SearchResult:
        return search_survival(params, task, rows)

    @property
    def _baseline(self) -> BaselineHazard:
        self._require_fit()
        assert self._model.baseline is not None
        return self._model.baseline

    def predict(self, X: Any) -> Array:
        """Give each row's risk score. A higher one means an earlier event.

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
        baseline = self._baseline
        times = read_times(times, baseline.are_durations)
        return self._scores(X, partial(baseline.survival, times))

    def predict_survival_function(self, X: Any) -> Array:
        """Give :meth:`predict_survival` in the form that scikit-survival's scorers call.

        Parameters
        ----------
        X : table, array-like or sparse matrix
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            For each row, a function from one time or several to its probabilities.
        """
        scores = np.asarray(self.predict(X))
        return object_array([partial(_curve, self._baseline, score) for score in scores])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Give Harrell's concordance: 0.5 by chance, and 1 for a perfect ranking.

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
        return tags
