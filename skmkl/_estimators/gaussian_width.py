"""The classifier that learns a Gaussian kernel over a continuous range of widths."""

from typing import Any

from .._fit.fit import SearchResult
from .._fit.sample import Rows
from .._fit.tasks import Classification, Params
from .._guarantees.report import BoundParams
from .._persistence import stored
from .._selection.width_families import WidthParams, search_widths
from .._utils.parameters import pick
from .base import KernelClassifier, given_C
from .docs import documented


@stored("gaussian_width_svc")
@documented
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
        narrow widths, which often predict worse. "single" also has "span" (auto), the estimated
        leave-one-out error, and "bound", the guarantee. "per_feature" and "covariance" also have
        "fixed_spread" (auto): the objective at a fixed mean squared distance, after which the
        span sets the overall width. "mixture" has only "objective", tempered by `scaling`.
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
    supremum is a non-convex search, so it is a lower estimate. The guarantee does not use it: it
    pays for each learned width. It cannot pay for a full metric, and is then 1.

    Of more than 3,072 rows, 2,048 choose C and the widths. A mixture's widths and the criteria
    "objective" and "bound" use all the rows, unless `approximation_rank` is set.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from skmkl import GaussianWidthSVC
    >>> X, y = make_moons(300, noise=0.2, random_state=0)
    >>> GaussianWidthSVC().fit(X[:200], y[:200]).score(X[200:], y[200:]) > 0.9
    True
    """

    def __init__(
        self,
        *,
        C: float | str = "auto",
        family: str = "single",
        criterion: str = "auto",
        gamma_range: tuple[float, float] | str = "auto",
        rank: int | None = None,
        shrinkage: float | str = "auto",
        scaling: str | None = "auto",
        loss: str = "hinge",
        loss_power: float = 1.5,
        max_norm: float | None = None,
        fit_intercept: bool = True,
        multi_class: str = "ovo",
        share_weights: bool = True,
        class_weight: dict | str | None = None,
        bound: str | None = "tightest",
        delta: float = 0.05,
        n_draws: int | str = "auto",
        cache_size: float = 1000,
        approximation_rank: int | None = None,
        tol: float = 1e-3,
        max_iter: int = 200,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: Any = 0,
    ) -> None:
        self.C = C
        self.family = family
        self.criterion = criterion
        self.gamma_range = gamma_range
        self.rank = rank
        self.shrinkage = shrinkage
        self.scaling = scaling
        self.loss = loss
        self.loss_power = loss_power
        self.max_norm = max_norm
        self.fit_intercept = fit_intercept
        self.multi_class = multi_class
        self.share_weights = share_weights
        self.class_weight = class_weight
        self.bound = bound
        self.delta = delta
        self.n_draws = n_draws
        self.cache_size = cache_size
        self.approximation_rank = approximation_rank
        self.tol = tol
        self.max_iter = max_iter
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def _given_C(self) -> float | None:
        return given_C(self.C)

    def _search(self, params: Params, task: Classification, rows: Rows) -> SearchResult:
        widths = pick(WidthParams, vars(self))
        widths.check()
        return search_widths(params, task, rows, widths, pick(BoundParams, vars(self)))
