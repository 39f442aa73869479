"""The classifier that learns a Gaussian kernel over a continuous range of widths."""

from dataclasses import replace
from typing import Any

import numpy as np

from ._classifier import KernelClassifier
from ._docs import documented
from ._fit.recipe import Recipe
from ._fit.solve import Fit, Report, Search
from ._utils.arrays import Array
from ._utils.parameters import check_number, check_option
from ._widths import metric, mixture, single
from ._widths.space import WidthSpace
from .kernels._radial import MetricGaussian

# The first of each family is its "auto".
_CRITERIA = {
    "single": ("span", "objective", "bound"),
    "mixture": ("objective",),
    "per_feature": ("fixed_spread", "objective"),
    "covariance": ("fixed_spread", "objective"),
}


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
        mean squared distance. A single width that ends on an edge warns.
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

    With `approximation_rank`, the widths and C are chosen on at most 2,048 of the rows.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from skmkl import GaussianWidthSVC
    >>> X, y = make_moons(300, noise=0.2, random_state=0)
    >>> GaussianWidthSVC().fit(X[:200], y[:200]).score(X[200:], y[200:]) > 0.9
    True
    """

    _chooses_C = True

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

    def _parameters(self) -> dict[str, Any]:
        parameters = super()._parameters()
        check_option("family", self.family, tuple(_CRITERIA))
        check_option(
            f"criterion, with family={self.family!r},",
            self.criterion,
            ("auto", *_CRITERIA[self.family]),
        )
        check_number("rank", self.rank, "[1, inf)", integer=True, also=[None])
        check_number("shrinkage", self.shrinkage, "[0, inf)", also=["auto"])
        return parameters

    def _learn(self, recipe: Recipe, X: Any, y: Any, weights: Array, report: Report | None) -> Fit:
        codes = self._encode(X, y)
        space = WidthSpace(
            recipe, X, codes, self._class_weighted(codes, weights), self.gamma_range, report
        )
        space.contests = self._plan(recipe, space.sample)
        criterion = _CRITERIA[self.family][0] if self.criterion == "auto" else self.criterion
        C = None if self.C == "auto" and self.max_norm is None else recipe.C
        with_metric = self.family in ("per_feature", "covariance")
        if with_metric:
            metric.check_size(space, self.family == "per_feature", self.rank)
        asked = self.family == "single" or self.criterion == "objective"
        self.criterion_ = criterion if asked else "span"
        best, self.width_path_ = single.search(space, self.criterion_, C)
        self.gamma_, self.gamma_range_ = best.gamma, space.ends
        if self.family == "single":
            fit = space.final(MetricGaussian([best.gamma]), best.C)
            search = Search(price=space.price(best.gamma), cautions=space.edge_cautions(best.gamma))
        elif self.family == "mixture":
            fit, self.gammas_ = mixture.fit(space, C)
            search = fit.search
        else:
            fit, search = self._learn_metric(space, best, criterion, C)
        self.C_ = float(
            fit.problems[0].cost.sum() / fit.scaled.sample.weights[fit.problems[0].rows].sum()
        )
        self.C_ = fit.recipe.C if self.max_norm is None else self.C_
        if recipe.bound is not None:
            search = replace(search, chaos=space.range_chaos(fit, with_metric))
        return replace(fit, search=search)

    def _learn_metric(
        self, space: WidthSpace, start: single.Candidate, criterion: str, C: float | None
    ) -> tuple[Fit, Search]:
        diagonal = self.family == "per_feature"
        root, C = metric.learn(space, start, criterion, C, diagonal, self.rank, self.shrinkage)
        notes = (
            "The chaos complexity is a lower estimate, from single widths and the learned metric.",
        )
        if diagonal:
            self.feature_gammas_, price = metric.rounded(space, root**2)
            root, search = np.sqrt(self.feature_gammas_), Search(price=price, notes=notes)
        else:
            self.metric_ = root @ root.T
            obstacle = (
                'family="covariance" takes a whole matrix from the rows, which no bound can '
                "pay for. Use skmkl.bounds.holdout_bound on rows that the fit has not seen."
            )
            search = Search(obstacle=obstacle, notes=notes)
        return space.final(MetricGaussian([1.0], root=root), C), search
