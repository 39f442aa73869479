"""Multiple kernel novelty detection."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import OutlierMixin

from .._data.containers import n_rows
from .._fit.fit import SearchResult
from .._fit.sample import Rows
from .._fit.tasks import NoveltyDetection, Params
from .._persistence import stored
from .._selection.novelty import fit_novelty
from .._utils.arrays import Array
from .._utils.parameters import check_option
from .base import KernelEstimator, first_column
from .docs import documented


def _inlier_signs(scores: Array) -> Array:
    return np.where(scores[:, 0] >= 0, 1, -1)


@stored("one_class_svm")
@documented
class MultiKernelOneClassSVM(OutlierMixin, KernelEstimator):
    """A one-class SVM that learns its kernel.

    Here "auto" stands for three Laplacian kernels on standardised columns, whose width is chosen
    in the fit, and the threshold is then set for new rows. With other kernels, it is the plain
    one-class SVM's. See :ref:`novelty`.

    Parameters
    ----------
    $kernels
    nu : float, default=0.5
        At most this share of the training rows, by weight, falls outside the learned region,
        and at least this share are support vectors. If some kernel is "auto", then `nu` is also
        about the share of *new* normal rows that fall outside, or somewhat more than it.
    p : float, default=2.0
        The kernel weights are non-negative with p-norm 1. At 1 the widest kernel always wins.
    $l1_ratio
    kernel_weighting : {"margin", "uniform"}, default="margin"
        Whether to learn the weights, or keep them equal.
    scaling : {"auto", "variance", "trace", "tail"} or None, default="auto"
        As in :class:`MultiKernelSVC`, but "auto" is "trace": the others favour wide kernels,
        which this objective favours already.
    $missing
    $chaos_only
    $resources

    Attributes
    ----------
    offset_ : float
        ``decision_function = score_samples - offset_``. If some kernel is "auto", it is at most
        the offset of the solved problem, to which `objective_` and `dual_gap_` refer.
    $attributes

    Examples
    --------
    >>> import numpy as np
    >>> from skmkl import MultiKernelOneClassSVM
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> MultiKernelOneClassSVM(nu=0.1).fit(X).predict([[0, 0], [6, 6]])
    array([ 1, -1])
    """

    offset_: float

    _score_name = "Score of normality"

    def __init__(
        self,
        kernels: Any = "auto",
        *,
        nu: float = 0.5,
        p: float = 2.0,
        l1_ratio: float | None = None,
        kernel_weighting: str = "margin",
        scaling: str | None = "auto",
        missing: str = "error",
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
        self.nu = nu
        self.p = p
        self.l1_ratio = l1_ratio
        self.kernel_weighting = kernel_weighting
        self.scaling = scaling
        self.missing = missing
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
        check_option("kernel_weighting", self.kernel_weighting, ("margin", "uniform"))
        params = super()._params()
        return replace(params, scaling="trace") if params.scaling == "auto" else params

    def _task(self, X: Any, y: None) -> tuple[NoveltyDetection, Array]:
        return NoveltyDetection(self.nu), np.zeros(n_rows(X))

    def _search(self, params: Params, task: NoveltyDetection, rows: Rows) -> SearchResult:
        return fit_novelty(params, task, rows)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "MultiKernelOneClassSVM":
        """Learn the kernel and the region.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_samples, n_kernels).
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X, None, sample_weight)

    def decision_function(self, X: Any) -> Array:
        """Score the rows: negative outside the learned region. The shape is (n_samples,)."""
        return self._scores(X, first_column)

    def score_samples(self, X: Any) -> Array:
        """Score the rows without the offset: the lower, the more novel."""
        return self.decision_function(X) + self.offset_

    def predict(self, X: Any) -> Array:
        """Give +1 to the rows inside the learned region, and -1 to the others."""
        return self._scores(X, _inlier_signs)
