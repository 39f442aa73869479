"""Cox's model of a time to an event, on a learned kernel."""

from functools import partial
from typing import Any

import numpy as np

from .._data.columns import object_array
from .._data.distributed import in_one_order
from .._data.outcomes import read_outcomes, read_times
from .._data.tables import is_distributed
from .._data.weights import row_weights
from .._fit.params import Params
from .._fit.result import SearchResult
from .._fit.rows import Rows
from .._fit.tasks import Survival
from .._model.hazard import BaselineHazard
from .._persistence import stored
from .._selection.auto import search_survival
from .._utils.arrays import Array
from .._validation.harrell import Pairs
from .auto import AutoKernelEstimator
from .base import first_column
from .docs import documented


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
