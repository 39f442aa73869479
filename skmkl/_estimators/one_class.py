"""Multiple kernel novelty detection."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from sklearn.base import OutlierMixin

from .._data.containers import n_rows
from .._fit.fit import export_model
from .._fit.tasks import NoveltyDetection
from .._guarantees import bound_attributes
from .._persistence import stored
from .._selection.novelty import fit_novelty
from .._utils.arrays import Array
from .._utils.parameters import check_option
from .base import KernelEstimator, first_column
from .docs import documented


def _no_targets(reader: str, y: None, X: Any) -> tuple[None, Array]:
    return None, np.zeros(n_rows(X))


def _inlier_signs(scores: Array) -> Array:
    return np.where(scores[:, 0] >= 0, 1, -1)


@stored("one_class_svm")
@documented
@dataclass(eq=False, repr=False)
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

    _score_name = "Score of normality"

    kernels: Any = "auto"
    _: KW_ONLY
    nu: float = 0.5
    p: float = 2.0
    l1_ratio: float | None = None
    kernel_weighting: str = "margin"
    scaling: str | None = "auto"
    missing: str = "error"
    bound: str | None = "chaos"
    n_draws: int | str = "auto"
    cache_size: float = 1000
    approximation_rank: int | None = None
    tol: float = 1e-3
    max_iter: int = 200
    n_jobs: int | None = None
    verbose: int = 0
    random_state: Any = 0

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
        check_option("kernel_weighting", self.kernel_weighting, ("margin", "uniform"))
        params = self._read_params(scaling="trace" if self.scaling == "auto" else self.scaling)
        rows, _ = self._read_rows(params, _no_targets, X, None, sample_weight)
        task = NoveltyDetection(nu=self.nu)
        bound_params = self._read_bound_params(params, rows)
        with self._fitting(params, task, rows) as params:
            result = fit_novelty(params, task, rows)
            fitted = bound_attributes(result, bound_params) | export_model(result)
        return self._become_fitted(fitted, result)

    @property
    def offset_(self) -> float:
        return -float(self.intercept_[0])

    def decision_function(self, X: Any) -> Array:
        """Score the rows: negative outside the learned region. The shape is (n_samples,)."""
        return self._scores(X, first_column)

    def score_samples(self, X: Any) -> Array:
        """Score the rows without the offset: the lower, the more novel."""
        return self.decision_function(X) + self.offset_

    def predict(self, X: Any) -> Array:
        """Give +1 to the rows inside the learned region, and -1 to the others."""
        return self._scores(X, _inlier_signs)
