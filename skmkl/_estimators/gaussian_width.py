"""`GaussianWidthSVC`, which learns a Gaussian kernel over a continuous range of widths."""

from dataclasses import dataclass
from typing import Any

from .._fit.fit import export_model
from .._guarantees import bound_attributes
from .._persistence import stored
from .._selection.width_families import WidthParams, search_widths
from .._utils.parameters import pick
from .base import KernelClassifier, read_C
from .docs import documented


@stored("gaussian_width_svc")
@documented
@dataclass(eq=False, repr=False, kw_only=True)
class GaussianWidthSVC(KernelClassifier):
    """A support vector classifier that learns its Gaussian kernel's width, and C.

    Parameters
    ----------
    C : float or "auto", default="auto"
        As in ``SVC``. "auto" is always chosen by the span estimate, weighted as the fit is.
    family : {"single", "mixture", "per_feature", "covariance"}, default="single"
        What to learn: one width, a convex mixture of widths, one width for each feature, or a
        full metric.
    criterion : str, default="auto"
        What the widths minimise. "objective" is the scheme of Ying and Campbell; it prefers
        narrow widths, which often predict worse. The family "single" also has "span", which is
        its default and estimates the leave-one-out error, and "bound", which is the guarantee.
        "per_feature" and "covariance" default to "fixed_spread": the objective at a fixed mean
        squared distance, after which the span sets the overall width. "mixture" has only
        "objective", which `scaling` keeps from narrow widths.
    gamma_range : (float, float) or "auto", default="auto"
        The range of widths. "auto" spans ``4**-4`` to ``4**3`` times the base width, 2 over the
        mean squared distance, and "span" goes on to narrower widths while they do better. A single
        width that ends on the edge of any other range warns.
    rank : int, default=None
        The rank of the metric of "covariance"; full by default. Unused in other families.
    shrinkage : float or "auto", default="auto"
        How hard "per_feature" and "covariance" are pulled towards the single width; 0 is not at
        all. Unused in other families.
    scaling : {"auto", "variance", "trace", "tail"} or None, default="auto"
        What the members of a "mixture" are divided by; "auto" is "tail". With None or "trace",
        `dual_gap_` is certified over the whole range (except with `max_norm` or
        `approximation_rank`); otherwise on the grid of widths ``2**(i/8)``. Unused in other
        families, whose gap is the final SVM's.
    $loss
    $max_norm
    $fit_intercept
    $multi_class
    $bound
    $resources

    Attributes
    ----------
    C_ : float
        The C of the final fit.
    gamma_ : float
        The best single width, a power of ``2**(1/8)``.
    gamma_range_ : (float, float)
        The range that was searched.
    criterion_ : str
        The criterion behind `gamma_` and `width_path_`.
    width_path_ : (ndarray, ndarray)
        The single widths tried, `gammas`, in rising order, and the criterion's `values`.
    gammas_ : ndarray of shape (n_kernels,)
        The widths of a "mixture".
    feature_gammas_ : ndarray of shape (n_features,)
        The widths of "per_feature", with one for each level of a categorical column at the end.
    metric_ : ndarray of shape (n_features, n_features)
        The M of "covariance", whose kernel is ``exp(-(x - z) @ M @ (x - z))``.
    $classifier_attributes
    $attributes

    Notes
    -----
    `chaos_complexity_` is over the whole range of widths. For "per_feature" and "covariance" the
    supremum is a non-convex search, so it is a lower estimate. The guarantee does not use it, and
    instead includes a penalty for each learned width. No such penalty covers a full metric, so the
    guarantee is then 1.

    With more than 3,072 rows, C and the widths are chosen on 2,048 of them. A mixture's widths and
    the criteria "objective" and "bound" use all the rows, unless `approximation_rank` is set.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from skmkl import GaussianWidthSVC
    >>> X, y = make_moons(300, noise=0.2, random_state=0)
    >>> GaussianWidthSVC().fit(X[:200], y[:200]).score(X[200:], y[200:]) > 0.9
    True
    """

    C: float | str = "auto"
    family: str = "single"
    criterion: str = "auto"
    gamma_range: tuple[float, float] | str = "auto"
    rank: int | None = None
    shrinkage: float | str = "auto"
    scaling: str | None = "auto"
    loss: str = "hinge"
    loss_power: float = 1.5
    max_norm: float | None = None
    fit_intercept: bool = True
    multi_class: str = "ovo"
    share_weights: bool = True
    class_weight: dict | str | None = None
    bound: str | None = "tightest"
    delta: float = 0.05
    n_draws: int | str = "auto"
    cache_size: float = 1000
    approximation_rank: int | None = None
    tol: float = 1e-3
    max_iter: int = 200
    n_jobs: int | None = None
    verbose: int = 0
    random_state: Any = 0

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "GaussianWidthSVC":
        """Learn the widths, C and the classifier.

        Parameters
        ----------
        X : array-like, sparse matrix, table or Dask array
            The rows.
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative factors of C.

        Returns
        -------
        self
            The fitted estimator. If the fit fails, the estimator is left as it was.
        """
        params = self._read_params()
        width_params = pick(WidthParams, vars(self))
        width_params.check()
        rows, task = self._read_labelled_rows(params, X, y, sample_weight, C=read_C(self.C))
        with self._fitting(params, task, rows) as params:
            result = search_widths(params, task, rows, width_params, self._bound_params)
            fitted = bound_attributes(result, self._bound_params) | export_model(result)
        return self._become_fitted(fitted, result)
