"""`MultiKernelSVCCV`, which chooses C and p from a grid.

The search itself is `search_grid`. This file turns the user's splitter and scorer into what that
needs, and passes them the metadata that they request.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object

from .._data.containers import is_distributed, take_rows
from .._data.targets import group_codes, require_same_order, shared_groups
from .._fit.fit import Fit, SearchResult, export_model
from .._fit.sample import Rows
from .._fit.tasks import Classification, Params
from .._guarantees import BoundParams, bound_attributes
from .._persistence import stored
from .._selection.grid import search_grid
from .._utils.arrays import Array
from .._utils.parameters import check_count, check_number, check_numbers, pick
from .base import KernelClassifier
from .docs import documented
from .svc import MultiKernelSVC

_ONE_SCORE = "C and p are chosen by one score. Name it, or use GridSearchCV to see several."


@stored("svc_cv")
@documented
@dataclass(eq=False, repr=False)
class MultiKernelSVCCV(KernelClassifier):
    """:class:`MultiKernelSVC` with `C` and `p` chosen by folds, or by the span estimate.

    The Grams are computed once for all the folds, so widths that are taken from the data come from
    all the rows; they use no labels. Kernels that fit a transformer, impute a view or may learn
    from the labels are fitted anew in each fold.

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
        With either, a candidate that has over 3,072 rows to train on is given 2,048 of them. A
        splitter's folds are used whole. Without groups, the copies that resampling made of a row
        are moved to the same side of every split.
    scoring : str or callable, default=None
        Any scikit-learn scorer; accuracy by default. It gets the sample weights, unless it
        declines them by metadata routing. "span" is the same as ``cv="span"``.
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

    kernels: Any = "auto"
    _: KW_ONLY
    Cs: Sequence[float] | int = (0.1, 0.3, 1.0, 3.0, 10.0)
    ps: Sequence[float] = (1.0, 2.0)
    cv: Any = 5
    scoring: Any = None
    scaling: str | None = "auto"
    missing: str = "error"
    loss: str = "hinge"
    loss_power: float = 1.5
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

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, **params: Any
    ) -> "MultiKernelSVCCV":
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
            Labels for rows that belong together. With an integer `cv` each fold has whole groups,
            and a splitter is passed them. If rows share a group the bound is 1, and
            `bounds_.span` comes from folds of whole groups.
        **params : dict
            With metadata routing, whatever else the splitter or the scorer requests.

        Returns
        -------
        self
            The fitted estimator.
        """
        if isinstance(self.scoring, list | tuple | set | Mapping):
            raise ValueError(f"scoring has several metrics, {list(self.scoring)}. {_ONE_SCORE}")
        routes = get_config()["enable_metadata_routing"]
        if unknown := sorted(params.keys() - (self._requested() if routes else set())):
            raise TypeError(
                f"fit got {unknown}, which neither cv nor scoring requests. Enable metadata "
                "routing, and call set_split_request or set_score_request on them."
            )
        require_same_order(X, groups=groups, **params)
        fit_params = self._read_params()
        rows, task = self._read_labelled_rows(fit_params, X, y, sample_weight)
        weights = None if (rows.weights == 1).all() else rows.weights
        metadata = params | {"groups": groups, "sample_weight": weights}
        with self._fitting(fit_params, task, rows) as fit_params:
            result = self._search(fit_params, task, rows, metadata)
            fitted = bound_attributes(result, self._bound_params) | export_model(result)
        return self._become_fitted(fitted, result)

    def get_metadata_routing(self) -> Any:
        """Get the metadata routing: `fit` also requests what the splitter and the scorer do.

        Returns
        -------
        MetadataRequest
            The requests.
        """
        routing = get_routing_for_object(super().get_metadata_routing())  # This is a copy.
        requested = self._requested() - {"sample_weight"}
        if isinstance(self.cv, Integral) and self.scoring != "span":
            requested.add("groups")
        # Requests that the user has set are kept. If nothing requests groups, they are explicitly
        # declined, so that passing them raises no error.
        for name in requested | {"groups"}:
            if routing.fit.requests.get(name) is None:
                routing.fit.add_request(param=name, alias=name in requested)
        return routing

    def _requested(self) -> set[str]:
        """Return the names of the arguments of `fit` that the splitter or the scorer requests."""
        requests = _requests(self.cv, "split"), _requests(self.scoring, "score")
        return {name for names in requests for name in names.values() if name}

    def _search(
        self, params: Params, task: Classification, rows: Rows, metadata: dict[str, Any]
    ) -> SearchResult:
        """Score every point of the grid, and return the fit of all the rows at the best.

        `metadata` has the arguments of `fit` that the splitter or the scorer may get, such as
        groups.
        """
        for_splitter = _arguments(self.cv, "split", metadata, usual="groups")
        for_scorer = _arguments(self.scoring, "score", metadata, usual="sample_weight")
        grid = self._grid()
        splits = self._splits(rows, task.classes, for_splitter)
        scorer = partial(self._fold_scorer, task.classes, for_scorer)
        # A user's own splits are used whole, and a bound on a subsample would be too loose.
        may_sample = isinstance(self.cv, Integral) and not self._scorer_reads_bounds
        groups = for_splitter.get("groups", metadata["groups"])
        codes = None if groups is None else group_codes(groups, len(rows.y))
        return search_grid(params, task, rows, grid, splits, scorer, may_sample, codes)

    def _grid(self) -> list[dict]:
        """Check `Cs` and `ps`, and return every pair of their values."""
        Cs: Any = self.Cs
        if isinstance(Cs, Integral):
            n_values = check_count("Cs", Cs)
            Cs = np.logspace(-2, 2, n_values) if n_values > 1 else [1.0]
        check_numbers("Cs", Cs, "(0, inf)")
        check_numbers("ps", self.ps, "[1, inf]")
        return [{"C": float(C), "p": float(p)} for C in Cs for p in self.ps]

    def _splits(self, rows: Rows, classes: Array, arguments: dict[str, Any]) -> list | None:
        """Return the positions of each fold's training and test rows, or None for the span.

        `arguments` are for the splitter's `split`. An integer `cv` gives stratified folds, of whole
        groups if there are any, and fewer folds if the rows or the groups are too few.
        """
        from sklearn.model_selection import StratifiedGroupKFold, check_cv

        if "span" in [value for value in (self.cv, self.scoring) if isinstance(value, str)]:
            if arguments or self.scoring not in (None, "span"):
                raise ValueError(
                    "The span estimate is of the error rate, and leaves out single rows: it takes "
                    "no other scoring and no groups. Choose by folds, for example with cv=5."
                )
            return None
        if is_distributed(rows.X):
            raise ValueError('Folds would gather a Dask array. Use cv="span".')
        cv, others = self.cv, dict(arguments)
        groups = others.pop("groups", None)
        if isinstance(cv, Integral):
            cv = check_number("cv", cv, "[2, inf)", integer=True)
            cv = min(cv, max(np.bincount(rows.y).max(), 2))
            if (groups := shared_groups(groups, len(rows.y))) is not None:
                if not groups.any():
                    raise ValueError(
                        "All the rows are in a single group, so no group can be held out. Pass "
                        "rows from more groups, or leave groups out."
                    )
                cv = StratifiedGroupKFold(min(cv, groups.max() + 1))
        labels = classes[rows.y]
        return list(check_cv(cv, labels, classifier=True).split(rows.X, labels, groups, **others))

    def _fold_scorer(
        self, classes: Array, metadata: dict[str, Any], rows: Rows, test: Array
    ) -> Callable[[Fit], float]:
        """Return a function that scores a fit on the rows at the positions `test`, by `scoring`.

        `metadata` has the scorer's further arguments, such as the sample weights of all the rows.
        """
        from sklearn.metrics import check_scoring

        scorer = check_scoring(self, "accuracy" if self.scoring is None else self.scoring)
        X, y = take_rows(rows.X, test), classes[rows.y[test]]
        # An argument that has an item for each row is restricted to the test rows.
        arguments = {
            name: take_rows(value, test) if np.shape(value)[:1] == rows.y.shape else value
            for name, value in metadata.items()
        }
        return lambda fit: _score(scorer, self._candidate(fit), X, y, arguments)

    def _candidate(self, fit: Fit) -> MultiKernelSVC:
        """Wrap a fit of the search in a `MultiKernelSVC`, since a scorer needs an estimator.

        The bounds take time, so they are computed only if the scorer reads them.
        """
        candidate = pick(MultiKernelSVC, vars(self), C=fit.C, p=fit.params.weighting.p)
        bounds = self._bound_params if self._scorer_reads_bounds else BoundParams(bound=None)
        result = SearchResult(fit)
        candidate.__dict__.update(bound_attributes(result, bounds) | export_model(result))
        return candidate

    @property
    def _scorer_reads_bounds(self) -> bool:
        """Whether the scorer needs each candidate's bounds, as a `BoundScorer` may."""
        return getattr(self.scoring, "reads_bounds", False)


def _score(scorer: Callable, model: Any, X: Any, y: Array, arguments: dict[str, Any]) -> float:
    """Call the scorer, and give a clear error if it takes no weights or returns several scores."""
    try:
        score = scorer(model, X, y, **arguments)
    except TypeError as error:
        if "sample_weight" not in arguments:
            raise
        others = {name: value for name, value in arguments.items() if name != "sample_weight"}
        scorer(model, X, y, **others)  # If this fails too, the weights were not the cause.
        raise TypeError(
            "fit was given sample_weight, but scoring does not take it. Give the scorer or its "
            "metric a sample_weight argument, which it may ignore."
        ) from error
    if isinstance(score, Mapping):
        raise ValueError(f"scoring gave the scores {list(score)}. {_ONE_SCORE}")
    return score


def _requests(consumer: Any, method: str) -> dict[str, str | None]:
    """Return the metadata that a splitter or a scorer requests for its `method`, by routing.

    The keys are the method's arguments. Each value is the name under which `fit` receives that
    argument, or None if it was declined. An argument whose request was never set is omitted.
    """
    routing = get_routing_for_object(consumer)
    requests = getattr(routing, method).requests if isinstance(routing, MetadataRequest) else {}
    return {
        # scikit-learn's markers, such as "$WARN$", are strings too, but no identifiers.
        argument: argument if alias is True else alias if alias and alias.isidentifier() else None
        for argument, alias in requests.items()
        if alias is not None
    }


def _arguments(consumer: Any, method: str, metadata: dict[str, Any], usual: str) -> dict[str, Any]:
    """Return the keyword arguments for a splitter's or a scorer's `method`, out of `metadata`.

    The method gets the argument that `usual` names, "groups" or "sample_weight", unless it declines
    or renames that by metadata routing. It also gets whatever else it requests. Values of None are
    omitted.
    """
    names: dict[str, Any] = {usual: usual}
    if get_config()["enable_metadata_routing"]:
        names |= _requests(consumer, method)
    return {arg: metadata[name] for arg, name in names.items() if metadata.get(name) is not None}
