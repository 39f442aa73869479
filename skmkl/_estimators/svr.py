"""`MultiKernelSVR`, and what "auto" means for its epsilon."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from .._data.targets import bulk_of, read_targets
from .._fit.fit import SearchResult, export_model, solve_sample
from .._fit.sample import build_sample
from .._fit.tasks import Regression
from .._guarantees import bound_attributes
from .._persistence import stored
from .._selection.choose_c import AutoC, choose_auto_C
from .._utils.arrays import Array
from .._utils.parameters import check_numbers, check_option, pick
from .base import KernelRegressor, read_C
from .docs import documented

_EPSILON_SHARE = 0.1  # epsilon="auto" is this share of the targets' standard deviation.
# With scaling=None, "auto" means the defaults of scikit-learn's SVR, which one kernel reproduces.
_SVR_C, _SVR_EPSILON = 1.0, 0.1


@stored("svr")
@documented
@dataclass(eq=False, repr=False)
class MultiKernelSVR(KernelRegressor):
    """Support vector regression, or kernel ridge regression, that learns its kernel.

    Parameters
    ----------
    $kernels
    C : float, "auto" or array-like of shape (n_targets,), default="auto"
        The weight of the loss against the squared norm, as in ``SVR``. "auto" chooses it, from
        about five warm-started fits, by the span estimate of the leave-one-out squared error.
        With more than 3,072 rows, those fits use 2,048 of them. With ``scaling=None`` "auto" is 1,
        so that one kernel reproduces ``SVR``. Each of several targets gets its own C.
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

    kernels: Any = "auto"
    _: KW_ONLY
    C: Any = "auto"
    epsilon: float | str = "auto"
    loss: str = "epsilon_insensitive"
    p: float = 1.0
    l1_ratio: float | None = None
    kernel_weighting: str = "margin"
    scaling: str | None = "auto"
    missing: str = "error"
    fit_intercept: bool = True
    share_weights: bool = True
    bound: str | None = "chaos"
    n_draws: int | str = "auto"
    cache_size: float = 1000
    approximation_rank: int | None = None
    tol: float = 1e-3
    max_iter: int = 200
    n_jobs: int | None = None
    verbose: int = 0
    random_state: Any = 0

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
        check_option("kernel_weighting", self.kernel_weighting, ("margin", "uniform", "alignment"))
        params = self._read_params()
        rows, distinct_targets = self._read_rows(params, read_targets, X, y, sample_weight)
        task = self._read_task(distinct_targets)
        with self._fitting(params, task, rows) as params:
            live = rows.weights > 0
            task, warnings = self._for_targets(task, task.columns(rows.y[live]), rows.weights[live])
            sample = build_sample(params, task, rows)
            chosen = choose_auto_C(task, sample) if task.C is None else AutoC(task)
            fit = solve_sample(params, chosen.task, sample, chosen.start)
            result = SearchResult(fit, {"epsilon_": float(task.epsilon)}, warnings=warnings)
            fitted = bound_attributes(result, self._bound_params) | export_model(result)
        return self._become_fitted(fitted, result)

    def _read_task(self, distinct_targets: Array | None) -> Regression:
        """Check the parameter C, and build the `Regression` task from the estimator's parameters.

        C may be a number, or an array with a value for each of several targets. "auto" leaves the
        task's C as None, for a search to choose; but with ``scaling=None`` it means 1, as in
        scikit-learn's SVR. `distinct_targets` is None if y has one column, and otherwise holds the
        distinct rows of y.
        """
        task = pick(Regression, vars(self), C=None, targets=distinct_targets)
        if distinct_targets is None or np.ndim(self.C) == 0:
            C = read_C(self.C)
            return replace(task, C=_SVR_C if C is None and self.scaling is None else C)
        check_numbers("C", self.C, "(0, inf)")
        if len(self.C) != task.n_targets:
            raise ValueError(
                f"C has {len(self.C)} values, and y has {task.n_targets} targets. Give one "
                'for each, one number for all, or "auto".'
            )
        return task.at_each(np.array(self.C, dtype=np.float64))

    def _for_targets(
        self, task: Regression, targets: Array, weights: Array
    ) -> tuple[Regression, tuple[Warning, ...]]:
        """Check the targets, and return the task with epsilon="auto" resolved, and any warnings.

        "auto" is a tenth of the targets' standard deviation without outliers, or 0.1 with
        ``scaling=None``. `targets` has shape (n_rows, n_targets), for the rows that have weight.
        Values that the loss cannot take, such as negative counts, raise an error.
        """
        task.loss_type.refuse_targets(targets)
        if self.epsilon == "auto" and self.scaling is None:
            task = replace(task, epsilon=_SVR_EPSILON)
        elif self.epsilon == "auto":
            # `bulk_of` leaves out outliers. Several targets need the squared error, which has no
            # epsilon.
            deviation = bulk_of(targets[:, 0], weights).std if task.targets is None else 0.0
            task = replace(task, epsilon=_EPSILON_SHARE * deviation)
        # A user who has set both C and epsilon is not warned that epsilon is too large.
        is_deliberate = not isinstance(self.C, str) and self.epsilon != "auto"
        epsilon = 0.0 if is_deliberate else float(task.epsilon)
        return task, task.loss_type.check_targets(targets, weights, epsilon)
