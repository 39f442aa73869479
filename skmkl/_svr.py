"""Multiple kernel regression."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from ._base import KernelMachine, first_column
from ._docs import documented
from ._fit import inputs
from ._fit.recipe import Recipe
from ._fit.sample import build_sample
from ._fit.solve import Fit, Report, scale_kernels, solve
from ._solvers.problem import Problem, Squared
from ._utils.arrays import Array
from ._utils.parameters import check_number, check_option


@documented
class MultiKernelSVR(RegressorMixin, KernelMachine):
    """Support vector regression, or kernel ridge regression, that learns its kernel.

    Parameters
    ----------
    $kernels
    $C
    epsilon : float, default=0.1
        Residuals up to this size cost nothing. Unused with the squared error.
    loss : {"epsilon_insensitive", "squared_error"}, default="epsilon_insensitive"
        Without an intercept, the squared error is ``KernelRidge(alpha=1 / (2 * C))``.
    $p
    $l1_ratio
    kernel_weighting : {"margin", "uniform", "alignment"}, default="margin"
        "margin" learns the weights with the function. The others fix them first.
    $scaling
    $missing
    $fit_intercept
    $chaos_only
    $resources

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> import numpy as np
    >>> from skmkl import MultiKernelSVR
    >>> X = np.linspace(0, 6, 100)[:, None]
    >>> MultiKernelSVR().fit(X, np.sin(X[:, 0])).score(X, np.sin(X[:, 0])) > 0.95
    True
    """

    _losses = ("epsilon_insensitive", "squared_error")

    def __init__(
        self,
        kernels: Any = "auto",
        *,
        C: float = 1.0,
        epsilon: float = 0.1,
        loss: str = "epsilon_insensitive",
        p: float = 1.0,
        l1_ratio: float | None = None,
        kernel_weighting: str = "margin",
        scaling: str | None = "auto",
        missing: str = "error",
        fit_intercept: bool = True,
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
        self.bound = bound
        self.n_draws = n_draws
        self.cache_size = cache_size
        self.approximation_rank = approximation_rank
        self.tol = tol
        self.max_iter = max_iter
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def _learn(self, recipe: Recipe, X: Any, y: Any, weights: Array, report: Report | None) -> Fit:
        check_number("epsilon", self.epsilon, "[0, inf)")
        check_option("kernel_weighting", self.kernel_weighting, ("margin", "uniform", "alignment"))
        sample = build_sample(recipe, X, inputs.target_vector(self, y, X, np.float64), weights)
        rows = np.flatnonzero(sample.weights)
        parts = rows, sample.y[rows], np.zeros(len(rows)), recipe.C * sample.weights[rows]
        if self.loss == "squared_error":
            problem: Problem = Squared(*parts, recipe.fit_intercept)
        else:
            problem = Problem(*parts, recipe.fit_intercept, epsilon=float(self.epsilon))
        return solve(recipe, scale_kernels(recipe, sample), [problem], report)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "MultiKernelSVR":
        """Learn the kernel and the function.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_samples, n_kernels).
        y : array-like of shape (n_samples,)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative factors of C.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X, y, sample_weight)

    def predict(self, X: Any) -> Array:
        """Predict the rows' targets.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_train, n_kernels).

        Returns
        -------
        ndarray of shape (n_samples,)
            The predictions.
        """
        return self._scores(X, first_column)
