"""The multiple kernel classifier, with C and p chosen along a warm-started path."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv

from .._data.tables import is_distributed, take_rows
from .._fit.export import make_model
from .._fit.params import Params
from .._fit.result import Fit, SearchResult
from .._fit.rows import Rows
from .._fit.tasks import Classification
from .._guarantees.report import BoundParams, bound_attributes
from .._persistence import stored
from .._selection.grid import search_grid
from .._selection.paths import C_of
from .._utils.arrays import Array
from .._utils.parameters import check_number, check_numbers, pick
from .classifier import KernelClassifier
from .docs import documented
from .svc import MultiKernelSVC


def _score(scorer: Callable, model: Any, X: Any, y: Array, weights: Array | None) -> float:
    if weights is None:
        return scorer(model, X, y)
    try:
        return scorer(model, X, y, sample_weight=weights)
    except TypeError as error:
        scorer(model, X, y)  # if this fails too, the weights were not the cause
        raise TypeError(
            "fit was given sample_weight, but scoring does not take it. Give the scorer or its "
            "metric a sample_weight argument, which it may ignore."
        ) from error


def _shared_groups(groups: Any, count: int) -> Array | None:
    """Each row's group as a number, unless every row is alone."""
    if groups is None:
        return None
    if np.size(groups) != count:
        raise ValueError(f"groups has {np.size(groups)} items; wanted {count}, one for each row.")
    distinct, codes = np.unique(np.ravel(groups), return_inverse=True)
    return codes if len(distinct) < count else None


@stored("svc_cv")
@documented
class MultiKernelSVCCV(KernelClassifier):
    """:class:`MultiKernelSVC` with `C` and `p` chosen by folds, or by the span estimate.

    The Grams are computed once for all the folds, so data-dependent widths, which use no labels,
    come from all the rows. Kernels that fit a transformer, impute a view or may learn from the
    labels are fitted anew in each fold.

    Parameters
    ----------
    $kernels
    Cs : sequence of float or int, default=(0.1, 0.3, 1.0, 3.0, 10.0)
        The values of C. An integer asks for that many, from 0.01 to 100 on a log scale.
    ps : sequence of float, default=(1.0, 2.0)
        The values of p. The guarantee divides `delta` by their number.
    cv : int, splitter, iterable of splits or "span", default=5
        An integer is that many stratified folds, or fewer if no class has so many rows. "span"
        scores each candidate by 1 minus its `bounds_.span`, which for most kernels needs no folds.
    scoring : str or callable, default=None
        Any scikit-learn scorer; accuracy by default. It gets the sample weights, if there are
        any. "span" is the same as ``cv="span"``.
    $scaling
    $missing
    $loss
    $fit_intercept
    $multi_class
    $bound
    $resources

    Attributes
    ----------
    C_, p_ : float
        The chosen values. Among equal scores, those nearest to C = 1 and p = 1.
    best_params_, best_score_, best_index_ : dict, float, int
        The same choice, its mean score and its place in `cv_results_`.
    cv_results_ : dict of arrays
        As in ``GridSearchCV``: "params", "param_C", "param_p", "split0_test_score" and so on,
        "mean_test_score", "std_test_score", "rank_test_score" and "mean_fit_time". A fold that
        has one class to train on, or a score that is not finite, is left out of the means.
    $classifier_attributes
    $attributes

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from skmkl import MultiKernelSVCCV
    >>> X, y = make_moons(200, noise=0.2, random_state=0)
    >>> model = MultiKernelSVCCV(Cs=[1e-4, 1.0], ps=[1.0], cv="span").fit(X, y)
    >>> model.C_, model.p_
    (1.0, 1.0)
    """

    def __init__(
        self,
        kernels: Any = "auto",
        *,
        Cs: Sequence[float] | int = (0.1, 0.3, 1.0, 3.0, 10.0),
        ps: Sequence[float] = (1.0, 2.0),
        cv: Any = 5,
        scoring: Any = None,
        scaling: str | None = "auto",
        missing: str = "error",
        loss: str = "hinge",
        loss_power: float = 1.5,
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
        self.kernels = kernels
        self.Cs = Cs
        self.ps = ps
        self.cv = cv
        self.scoring = scoring
        self.scaling = scaling
        self.missing = missing
        self.loss = loss
        self.loss_power = loss_power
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Any:
        """Choose C and p, then learn the kernel and the classifier on all the rows.

        Parameters
        ----------
        X : array-like, sparse matrix, table or list
            The rows. Precomputed kernels have shape (n_samples, n_samples, n_kernels).
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative factors of C, and weights in the score.
        groups : array-like of shape (n_samples,), default=None
            Passed to the splitter. If rows share a group the bound is 1, and `bounds_.span` comes
            from folds of whole groups.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X, y, sample_weight, groups=groups)

    def _grid(self) -> list[dict]:
        Cs: Any = self.Cs
        if isinstance(Cs, Integral):
            check_number("Cs", Cs, "[1, inf)", integer=True)
            Cs = np.logspace(-2, 2, int(Cs)) if int(Cs) > 1 else [1.0]
        check_numbers("Cs", Cs, "(0, inf)")
        check_numbers("ps", self.ps, "[1, inf]")
        return [{"C": float(C), "p": float(p)} for C in Cs for p in self.ps]

    def _splits(self, X: Any, codes: Array, classes: Array, groups: Any) -> list | None:
        """The folds, or None for the span estimate."""
        cv, named = self.cv, [value for value in (self.cv, self.scoring) if isinstance(value, str)]
        if "span" in named:
            if groups is not None or not (self.scoring is None or self.scoring == "span"):
                raise ValueError(
                    "The span estimate is of the error rate, and leaves out single rows: it takes "
                    "no other scoring and no groups. Choose by folds, for example with cv=5."
                )
            return None
        if is_distributed(X):
            raise ValueError('Folds would gather a Dask array. Use cv="span".')
        if isinstance(cv, Integral):
            check_number("cv", cv, "[2, inf)", integer=True)
            cv = min(int(cv), max(np.bincount(codes).max(), 2))
        return list(check_cv(cv, classes[codes], classifier=True).split(X, classes[codes], groups))

    def _candidate(self, fitted: Fit, with_bounds: bool) -> MultiKernelSVC:
        """The fitted classifier that a scorer is shown."""
        own = self.get_params(deep=False)
        shared = {name: own[name] for name in MultiKernelSVC().get_params().keys() & own.keys()}
        candidate = MultiKernelSVC(C=C_of(fitted), p=fitted.params.weighting.p, **shared)
        bounds = pick(BoundParams, own) if with_bounds else BoundParams(bound=None)
        model = make_model(fitted, bound_attributes(SearchResult(fitted), bounds))
        return candidate._adopt(model)

    def _fold_scorer(self, classes: Array, rows: Rows, test: Array) -> Callable[[Fit], float]:
        scorer = check_scoring(self, "accuracy" if self.scoring is None else self.scoring)
        with_bounds = getattr(scorer, "reads_bounds", False)
        X, y = take_rows(rows.X, test), classes[rows.y[test]]
        weights = None if (rows.weights == 1).all() else rows.weights[test]
        return lambda fitted: _score(scorer, self._candidate(fitted, with_bounds), X, y, weights)

    def _search(
        self, params: Params, task: Classification, rows: Rows, groups: Any = None
    ) -> SearchResult:
        grid, splits = self._grid(), self._splits(rows.X, rows.y, task.classes, groups)
        scorer = partial(self._fold_scorer, task.classes)
        result = search_grid(params, task, rows, grid, splits, scorer)
        return replace(result, groups=_shared_groups(groups, len(rows.y)))
