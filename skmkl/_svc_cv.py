"""The multiple kernel classifier, with C and p chosen along a warm-started path."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv

from ._classifier import KernelClassifier
from ._data.tables import is_distributed, take_rows
from ._docs import documented
from ._fit import inputs
from ._fit.classes import Contests
from ._fit.fingerprints import RowSketch
from ._fit.leave_one_out import leave_one_out
from ._fit.paths import warm_path
from ._fit.recipe import Recipe
from ._fit.sample import Sample, build_sample
from ._fit.solve import Fit, Report, Search, scale_kernels, solve
from ._svc import MultiKernelSVC
from ._utils.arrays import Array
from ._utils.parameters import check_number, check_numbers


def _path(
    recipe: Recipe, sample: Sample, contests: Contests, grid: list[dict]
) -> Iterator[tuple[int, Fit]]:
    """Each candidate's fit, started from its neighbour's. Each p sweeps C in turn up and down."""
    scaled, order = scale_kernels(recipe, sample), []
    for turn, p in enumerate(sorted({point["p"] for point in grid}, reverse=True)):
        row = [k for k, point in enumerate(grid) if point["p"] == p]
        order += sorted(row, key=lambda k: grid[k]["C"], reverse=turn % 2 == 1)

    def fit_from(k: int, start: Fit | None) -> Fit:
        candidate = replace(recipe, **grid[k])
        return solve(candidate, scaled, contests.problems(candidate, sample), start=start)

    return zip(order, warm_path(fit_from, order), strict=True)


def _score(scorer: Callable, model: Any, X: Any, y: Array, weights: Array | None) -> float:
    if weights is None:
        return scorer(model, X, y)
    try:
        return scorer(model, X, y, sample_weight=weights)
    except TypeError as error:
        if "sample_weight" not in str(error):
            raise
        raise TypeError(
            "fit was given sample_weight, but scoring does not take it. Give the scorer or its "
            "metric a sample_weight argument, which it may ignore."
        ) from error


@documented
class MultiKernelSVCCV(KernelClassifier):
    """:class:`MultiKernelSVC` with `C` and `p` chosen by folds, or by the span estimate.

    The Grams are computed once for all the folds, so data-dependent widths, which use no labels,
    come from all the rows. Kernels that fit a transformer or impute a view are fitted anew in
    each fold.

    Parameters
    ----------
    $kernels
    Cs : sequence of float or int, default=(0.1, 0.3, 1.0, 3.0, 10.0)
        The values of C. An integer asks for that many, from 0.01 to 100 on a log scale.
    ps : sequence of float, default=(1.0, 2.0)
        The values of p. The guarantee divides `delta` by their number.
    cv : int, splitter, iterable of splits or "span", default=5
        An integer is that many stratified folds, or fewer if no class has so many rows. "span"
        uses no folds: each candidate is fitted once, and scores 1 minus its span estimate.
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
            Passed to the splitter.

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

    def _splits(self, X: Any, codes: Array, groups: Any) -> list | None:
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
        return list(
            check_cv(cv, self.classes_[codes], classifier=True).split(
                X, self.classes_[codes], groups
            )
        )

    def _score_fold(
        self,
        recipe: Recipe,
        grid: list[dict],
        whole: Sample,
        X: Any,
        codes: Array,
        weights: Array,
        split: tuple,
    ) -> Array:
        """Each candidate's score and time. Rows outside the training part get weight zero."""
        train, test = (np.arange(len(codes))[part] for part in split)
        fold_weights = weights * np.bincount(train, minlength=len(codes))
        fold_weights = self._class_weighted(codes, fold_weights)
        if len(np.unique(codes[fold_weights > 0])) < 2 or not weights[test].any():
            return np.array([np.full(len(grid), np.nan), np.zeros(len(grid))])
        if whole.views.kernel.uncovered or whole.gram.is_low_rank:
            sample = build_sample(recipe, X, codes, fold_weights)
        else:
            sample = whole.reweighted(fold_weights)
        shared = MultiKernelSVC().get_params().keys() & self.get_params(deep=False).keys()
        model = MultiKernelSVC(**{name: getattr(self, name) for name in shared})
        for name in ("classes_", "n_features_in_", "feature_names_in_"):
            if hasattr(self, name):
                setattr(model, name, getattr(self, name))
        model._row_sketch = RowSketch.of(take_rows(X, train), codes[train])
        scorer = check_scoring(model, self.scoring)
        if not getattr(scorer, "reads_bounds", False):
            recipe = replace(recipe, bound=None)
        test_weights = None if (weights == 1).all() else weights[test]
        X_test, results, started = take_rows(X, test), np.empty((2, len(grid))), time.perf_counter()
        for k, fit in _path(recipe, sample, model._plan(recipe, sample), grid):
            model.set_params(**grid[k])._adopt(fit, inputs.layout_of(X))
            results[1, k] = time.perf_counter() - started
            results[0, k] = _score(scorer, model, X_test, self.classes_[codes[test]], test_weights)
            started = time.perf_counter()
        return results

    def _choose(self, grid: list[dict], results: Array) -> dict:
        scores, times = results[:, 0], results[:, 1]
        usable = np.isfinite(scores).all(axis=1)
        if not usable.any():
            raise ValueError("No fold gave finite scores. Check scoring, and use larger folds.")
        means = scores[usable].mean(axis=0)
        ranks = rankdata(-means.round(12), method="min").astype(np.int32)
        self.cv_results_ = {
            "params": grid,
            **{f"param_{name}": np.array([point[name] for point in grid]) for name in ("C", "p")},
            **{f"split{k}_test_score": row for k, row in enumerate(scores)},
            "mean_test_score": means,
            "std_test_score": scores[usable].std(axis=0),
            "rank_test_score": ranks,
            "mean_fit_time": times.mean(axis=0),
        }
        self.best_index_ = min(
            range(len(grid)), key=lambda k: (ranks[k], abs(np.log(grid[k]["C"])), grid[k]["p"])
        )
        self.best_params_, self.best_score_ = grid[self.best_index_], float(means[self.best_index_])
        self.C_, self.p_ = self.best_params_["C"], self.best_params_["p"]
        return self.best_params_

    def _learn(
        self,
        recipe: Recipe,
        X: Any,
        y: Any,
        weights: Array,
        report: Report | None,
        groups: Any = None,
    ) -> Fit:
        grid, codes = self._grid(), self._encode(X, y)
        splits = self._splits(X, codes, groups)
        sample = build_sample(recipe, X, codes, self._class_weighted(codes, weights))
        contests = self._plan(recipe, sample)
        if splits is None:
            results, started = np.empty((1, 2, len(grid))), time.perf_counter()
            for k, fit in _path(recipe, sample, contests, grid):
                results[0, :, k] = (
                    1 - leave_one_out(fit, contests).estimate,
                    time.perf_counter() - started,
                )
                started = time.perf_counter()
        else:
            calls = [(recipe, grid, sample, X, codes, weights, split) for split in splits]
            results = np.array(recipe.resources.on_backend(self._score_fold, calls))
        recipe = replace(recipe, **self._choose(grid, results))
        fit = solve(
            recipe, scale_kernels(recipe, sample), contests.problems(recipe, sample), report
        )
        return replace(fit, search=Search(price=np.log(len(set(self.ps)))))
