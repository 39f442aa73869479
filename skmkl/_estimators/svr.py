"""Multiple kernel regression."""

from dataclasses import replace
from typing import Any

import numpy as np

from .._data.targets import read_targets
from .._fit.fit import SearchResult
from .._fit.sample import Rows
from .._fit.tasks import Params, Regression
from .._persistence import stored
from .._selection.choose_c import search_svr
from .._utils.arrays import Array
from .._utils.parameters import check_numbers, check_option, pick
from .base import KernelRegressor, given_C
from .docs import documented


@stored("svr")
@documented
class MultiKernelSVR(KernelRegressor):
    """Support vector regression, or kernel ridge regression, that learns its kernel.

    Parameters
    ----------
    $kernels
    C : float, "auto" or array-like of shape (n_targets,), default="auto"
        The weight of the loss against the squared norm, as in ``SVR``. "auto" chooses it, from
        about five warm-started fits, by the span estimate of the leave-one-out squared error.
        Of more than 3,072 rows they see 2,048. With ``scaling=None`` "auto" is 1, so that one
        kernel reproduces ``SVR``. Each of several targets gets its own.
    epsilon : float or "auto", default="auto"
        Residuals up to this size cost nothing. "auto" is a tenth of the targets' standard
        deviation, so that the fit does not depend on their units. With ``scaling=None`` it is
        0.1, as in ``SVR``. Unused with the other losses.
    loss : {"epsilon_insensitive", "squared_error", "poisson"}, default="epsilon_insensitive"
        Without an intercept, the squared error is ``KernelRidge(alpha=1 / (2 * C))``.
        Only the squared error takes several targets. "poisson" is for counts and amounts of zero
        or more. It predicts ``exp(f)``, and on a linear kernel it is
        ``PoissonRegressor(alpha=1 / (n * C))``.
    $p
    $l1_ratio
    kernel_weighting : {"margin", "uniform", "alignment"}, default="margin"
        "margin" learns the weights with the function. The others fix them first.
    $scaling
    $missing
    $fit_intercept
    share_weights : bool, default=True
        Whether several targets learn one kernel jointly, or one each. Jointly, their objectives
        are summed, so a target in larger units has more say.
    $chaos_only
    $resources

    Attributes
    ----------
    C_ : float or ndarray of shape (n_targets,)
        The C of the fit. Each target is one problem.
    epsilon_ : float
        The epsilon of the fit.
    $attributes

    Examples
    --------
    >>> import numpy as np
    >>> from skmkl import MultiKernelSVR
    >>> X = np.linspace(0, 6, 100)[:, None]
    >>> MultiKernelSVR().fit(X, np.sin(X[:, 0])).score(X, np.sin(X[:, 0])) > 0.95
    True
    """

    share_weights = True  # for models that were pickled without it

    def __init__(
        self,
        kernels: Any = "auto",
        *,
        C: Any = "auto",
        epsilon: float | str = "auto",
        loss: str = "epsilon_insensitive",
        p: float = 1.0,
        l1_ratio: float | None = None,
        kernel_weighting: str = "margin",
        scaling: str | None = "auto",
        missing: str = "error",
        fit_intercept: bool = True,
        share_weights: bool = True,
        bound: str | None = "chaos",
        n_draws: int | str = "auto",
        cache_size: float = 1000,
        approximation_rank: int | None = None,
        tol: float = 1e-3,
        max_iter: int = 200,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: Any = 0,
    ) -> None:
        self.kernels = kernels
        self.C = C
        self.epsilon = epsilon
        self.loss = loss
        self.p = p
        self.l1_ratio = l1_ratio
        self.kernel_weighting = kernel_weighting
        self.scaling = scaling
        self.missing = missing
        self.fit_intercept = fit_intercept
        self.share_weights = share_weights
        self.bound = bound
        self.n_draws = n_draws
        self.cache_size = cache_size
        self.approximation_rank = approximation_rank
        self.tol = tol
        self.max_iter = max_iter
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def _params(self) -> Params:
        check_option("kernel_weighting", self.kernel_weighting, ("margin", "uniform", "alignment"))
        return super()._params()

    def _task(self, X: Any, y: Any) -> tuple[Regression, Array]:
        targets, y = read_targets(type(self).__name__, y, X)
        task = pick(Regression, vars(self), C=None, targets=targets)
        if targets is not None and np.ndim(self.C) > 0:
            check_numbers("C", self.C, "(0, inf)")
            if len(self.C) != task.n_targets:
                raise ValueError(
                    f"C has {len(self.C)} values, and y has {task.n_targets} targets. Give one "
                    'for each, one number for all, or "auto".'
                )
            return task.at_each(np.array(self.C, dtype=np.float64)), y
        return replace(task, C=given_C(self.C)), y

    def _search(self, params: Params, task: Regression, rows: Rows) -> SearchResult:
        return search_svr(params, task, rows)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "MultiKernelSVR":
        """Learn the kernel and the function.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_samples, n_kernels).
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative factors of C.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X, y, sample_weight)
