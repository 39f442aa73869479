"""Multiple kernel regression."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from ._base import KernelMachine, first_column
from ._docs import documented
from ._fit import inputs
from ._fit.leave_one_out import leave_one_out_rmse
from ._fit.paths import SEARCH_TOL, climb, warm_path
from ._fit.recipe import Recipe
from ._fit.sample import Sample, build_sample
from ._fit.solve import Fit, Report, Scaled, scale_kernels, solve
from ._solvers.problem import Problem, Squared
from ._utils.arrays import Array, spread
from ._utils.parameters import check_number, check_option

# C sqrt(n), for targets of unit spread. Coefficients of size C and random sign give f about that
# norm, so the first value can hardly fit noise. The first few fits may all be near the constant.
_STRENGTHS = 3.0 ** np.arange(-1, 9)
_N_ALWAYS_TRIED = 4
# An approximated fit gains little from a warm start, so its C is chosen on this many rows.
_SEARCH_ROWS = 2048


@documented
class MultiKernelSVR(RegressorMixin, KernelMachine):
    """Support vector regression, or kernel ridge regression, that learns its kernel.

    Parameters
    ----------
    $kernels
    C : float or "auto", default="auto"
        The weight of the loss against the squared norm, as in ``SVR``. "auto" chooses it, from
        about five warm-started fits, by the span estimate of the leave-one-out squared error.
        With `approximation_rank` they are on at most 2,048 of the rows. With ``scaling=None``
        "auto" is 1, so that one kernel reproduces ``SVR``.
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
    C_ : float
        The C of the fit.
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
    _chooses_C = True

    def __init__(
        self,
        kernels: Any = "auto",
        *,
        C: float | str = "auto",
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

    def _problem(self, sample: Sample, rows: Array, C: float) -> Problem:
        parts = rows, sample.y[rows], np.zeros(len(rows)), C * sample.weights[rows]
        if self.loss == "squared_error":
            return Squared(*parts, self.fit_intercept)
        return Problem(*parts, self.fit_intercept, epsilon=float(self.epsilon))

    def _search(self, recipe: Recipe, scaled: Scaled, rows: Array, report: Report | None) -> Fit:
        """A rough fit at the best of some C that follow the units of the targets and weights."""
        sample, rough = scaled.sample, replace(recipe, tol=max(recipe.tol, SEARCH_TOL))

        def fit_from(C: float, start: Fit | None) -> Fit:
            problems = [self._problem(sample, rows, C)]
            return solve(replace(rough, C=C), scaled, problems, report, start)

        problem = self._problem(sample, rows, 1.0)
        unit = (1.0 if problem.smooth else problem.unit) / sample.unit_weight
        fits = warm_path(fit_from, _STRENGTHS * unit / np.sqrt(len(rows)))
        return climb(fits, leave_one_out_rmse, at_least=_N_ALWAYS_TRIED)[0]

    def _learn(self, recipe: Recipe, X: Any, y: Any, weights: Array, report: Report | None) -> Fit:
        check_number("epsilon", self.epsilon, "[0, inf)")
        check_option("kernel_weighting", self.kernel_weighting, ("margin", "uniform", "alignment"))
        sample = build_sample(recipe, X, inputs.target_vector(self, y, X, np.float64), weights)
        scaled, rows, start = scale_kernels(recipe, sample), np.flatnonzero(sample.weights), None
        if self.C == "auto" and recipe.scaling is not None:
            some = rows[spread(len(rows), _SEARCH_ROWS)] if sample.gram.is_low_rank else rows
            best = self._search(recipe, scaled, some, report)
            recipe = replace(recipe, C=best.recipe.C)
            start = best if len(some) == len(rows) else None
        self.C_ = float(recipe.C)
        return solve(recipe, scaled, [self._problem(sample, rows, self.C_)], report, start)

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
