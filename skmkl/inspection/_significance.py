"""`view_significance`, which tests each view on held-out folds, and the report that it returns.

A `_Study` holds the checked input, and refits the estimator with any subset of its views. On each
fold, `_fit_subsets` collects the held-out scores of the subsets that the tests need. Each test then
compares two subsets' scores. The folds and the statistic are in `_validation.concordance`.
"""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.parallel import Parallel, delayed

from .._certified.split import as_rows, cut_params, take_block
from .._data.containers import abridged, as_stack, check_shape, n_rows, take_rows
from .._data.schema import as_selection
from .._data.targets import (
    Outcomes,
    group_codes,
    read_labels,
    read_outcomes,
    read_targets,
    require_same_order,
)
from .._fit.tasks import draw_seed
from .._persistence import stored
from .._unwrap import any_part_has, frozen_parts, group_arguments, tags_of
from .._utils.arrays import Array
from .._utils.parameters import check_number, check_option, check_probability
from .._utils.report import CORRECTIONS, MAX_VIEWS_SHOWN, Page, ViewTests
from .._validation.concordance import Concordance, Fold, Gain, forward_folds
from ..bounds._fit_report import rounded_up
from ._wrapped import (
    ViewSubsets,
    class_contributions,
    kernel_models,
    lacks_views,
    mean_by_name,
    refuse_mixed_views,
    require_models,
)

# A subset of the views is given by their names.
Subset = frozenset[str]

# With more than _MANY_VIEWS, max_others="auto" compares each view with only _FEW_OTHERS, so that
# the cost of the fits does not grow with the square of the number of views.
_MANY_VIEWS = 20
_FEW_OTHERS = 5


def view_significance(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    cv: Any = 5,
    groups: Any = None,
    alpha: float = 0.05,
    correction: str = "holm",
    max_others: int | str | None = "auto",
    params: Mapping[str, Any] | None = None,
    n_jobs: int | None = None,
    random_state: Any = 0,
    covariates: Any = None,
) -> "ViewSignificance":
    """Test whether each view predicts alone, and whether it adds to the others.

    The estimator is refitted on every fold with each view alone, with all the views, and with
    each left out. A fold joins the training rows only after it has been scored, which keeps the
    p-values valid. The score is the AUC for a classifier, averaged over the classes;
    Spearman's rank correlation for a regressor; and Harrell's concordance for survival times.
    See :ref:`inspection`.

    Parameters
    ----------
    estimator : classifier, regressor or AutoKernelSurvival
        A skmkl estimator with views, alone or in a Pipeline, search or wrapper. It is cloned, so
        it need not be fitted. Put any step that learns from y inside it.
    X : array-like, sparse matrix, table or list
        The rows. Precomputed kernels have shape (n_samples, n_samples, n_kernels).
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        The labels, targets or survival outcomes.
    cv : int, splitter or iterable, default=5
        The number of held-out folds. The rows are dealt at random into ``cv + 2`` parts, by
        class and by group, and the first two parts only train. A splitter's folds are taken in
        its order, and none trains on a later one; they must not overlap.
    groups : array-like of shape (n_samples,), default=None
        Labels for rows that belong together, such as one patient's. A group stays in one fold,
        and counts as one piece of evidence.
    alpha : float, default=0.05
        The level of the tests. The intervals are at ``1 - alpha``.
    correction : {"holm", "fdr"}, default="holm"
        For the number of views. "holm" limits the chance of any false finding, and "fdr" the
        expected share of false ones among the findings.
    max_others : int, "auto" or None, default="auto"
        How many others a view must add to: those of most importance on each fold's training
        rows. None is all of them. "auto" is all of them up to 20 views, and otherwise 5.
    params : dict, default=None
        Passed to the estimator's `fit`. Those with an item for each row are cut to the fold.
        Sample weights do not enter the scores.
    n_jobs : int, default=None
        How many fits run at once. -1 is all the cores.
    random_state : int, RandomState or None, default=0
        Seeds the folds. Do not pick it for the p-values that it gives.
    covariates : list of str, default=None
        The names of views that every fit has, such as the clinical record. They are not tested,
        and "alone" then asks whether a view adds to them.

    Returns
    -------
    ViewSignificance
        The scores, intervals and p-values, as dicts by view. It prints as a table.

    Examples
    --------
    >>> import numpy as np
    >>> from skmkl import MultiKernelSVC
    >>> from skmkl.inspection import view_significance
    >>> X = np.random.default_rng(0).normal(size=(150, 4))
    >>> y = X[:, 0] + X[:, 1] > 0
    >>> model = MultiKernelSVC([("signal", "auto", [0, 1]), ("noise", "auto", [2, 3])])
    >>> result = view_significance(model, X, y)
    >>> result.significant_alone, result.significant_added
    (['signal'], ['signal'])
    """
    alpha = check_probability("alpha", alpha)
    check_option("correction", correction, CORRECTIONS)
    limit = check_number("max_others", max_others, "[1, inf)", integer=True, also=["auto", None])
    check_number("n_jobs", n_jobs, "(-inf, inf)", integer=True, also=[None])
    study = _Study(estimator, X, y, groups, params or {}, covariates)
    folds = forward_folds(cv, study.y, study.strata, study.groups, draw_seed(random_state))
    # The empty list lets this pass if there are no folds, to reach the error below.
    held_out = np.hstack([[], *(fold.test for fold in folds)]).astype(np.intp)
    fold_of = np.repeat(np.arange(len(folds)), [len(fold.test) for fold in folds])
    targets = study.targets[held_out]
    # A unit is one independent piece of evidence: a group, or else a row.
    units = held_out if study.groups is None else study.groups[held_out]
    concordance = Concordance(targets, units, fold_of, 1 - alpha)
    if not concordance.is_scored.any():
        raise ValueError(
            "No fold has two different values of y both in its held-out rows and in the rows "
            "that come before it, so there is nothing to rank. Pass more rows or groups, or "
            "fewer folds as cv; give a splitter shuffle=True if the rows are sorted."
        )
    if limit == "auto":
        limit = _FEW_OTHERS if len(study.tested) > _MANY_VIEWS else None
    # A limit that leaves no view out is the same as none.
    n_others = limit if limit and limit < len(study.tested) - 1 else None
    results = _fit_subsets(study, folds, n_others, n_jobs)

    is_absent = dict(zip(study.names, np.vstack([r.is_absent for r in results]).T, strict=True))
    alone, added = {}, {}
    for view in study.tested:
        # Only rows that have the view are ranked, so its absence is never taken for its content.
        present = Concordance(targets, units, np.where(is_absent[view], -1, fold_of), 1 - alpha)
        # "Alone" reports the score of the view with the covariates, and tests what it adds to them.
        p = _gain(present, results, view, [study.fixed] * len(folds)).p
        alone[view] = _score(present, results, study.fixed | {view})._replace(p=p)
        added[view] = _gain(concordance, results, view, [result.others[view] for result in results])
    chance = concordance.chance
    overall = _score(concordance, results, study.all_views)
    return ViewSignificance(
        score_alone={name: chance + gain.value for name, gain in alone.items()},
        interval_alone={name: gain.interval(chance) for name, gain in alone.items()},
        p_alone={name: gain.p for name, gain in alone.items()},
        score_added={name: gain.value for name, gain in added.items()},
        interval_added={name: gain.interval() for name, gain in added.items()},
        p_added={name: gain.p for name, gain in added.items()},
        score_all=chance + overall.value,
        interval_all=overall.interval(chance),
        covariates=tuple(study.in_order(study.fixed)),
        metric=concordance.metric,
        chance=chance + _score(concordance, results, study.fixed).value if study.fixed else chance,
        alpha=alpha,
        correction=correction,
        n_samples=len(held_out),
        n_folds=len(folds),
        n_groups=None if study.groups is None else len(np.unique(units)),
        notes=_notes(study, is_absent, concordance, n_others),
    )


class _Scores(NamedTuple):
    """One fit's scores of one fold's held-out rows, each as (n_rows, n_classes or n_targets)."""

    final: Array  # These are the whole estimator's scores, after any calibration.
    by_view: dict[str, Array]  # This is each view's contribution to the skmkl estimator's score.
    total: Array  # This is the sum of the contributions, before any calibration.


class _FoldResult(NamedTuple):
    """All that the tests need from the fits on one fold."""

    scores: dict[Subset, _Scores]  # It has the held-out scores of each subset that was fitted.
    others: dict[str, Subset]  # For each tested view, these are the views that it must add to.
    is_absent: Array  # It tells which held-out rows lack which views, as (n_rows, n_views).


class _Study:
    """The checked input of `view_significance`, on which it fits and scores subsets of the views.

    `y` is what the fits get. `targets` is what their scores are ranked against: survival outcomes,
    or a column for each class or target. `strata` has a code for each row, by which the folds are
    balanced. `fixed` names the views that are covariates, and so are in every fit, and `tested`
    names the others.
    """

    def __init__(
        self, estimator: Any, X: Any, y: Any, groups: Any, params: Mapping, covariates: Any
    ) -> None:
        """Check and read the arguments of `view_significance` that have these names.

        `self.y` is what the fits receive. `self.targets` is what held-out scores are compared with:
        survival outcomes, or a column for each class or target. `self.strata` has the codes by
        which the folds are stratified. `self.fixed` names the covariate views, which every fit
        includes, and `self.tested` names the other views.
        """
        tags = tags_of(estimator)
        has_times = any_part_has(estimator, "predict_survival")
        if tags is None or not (has_times or tags.estimator_type in ("classifier", "regressor")):
            raise ValueError(
                "view_significance needs a classifier or a regressor, or AutoKernelSurvival. Pass "
                f"one with views, such as MultiKernelSVC(views); got {estimator!r}."
            )
        require_same_order(X, **{**params, "y": y, "groups": groups})
        # This is True if X holds precomputed kernels, whose second axis also runs over the rows.
        self.is_pairwise = tags.input_tags.pairwise
        self.X = X = as_stack(X) if self.is_pairwise else as_rows(X)
        if self.is_pairwise:
            check_shape(X, len(X), len(X))
        self.subsets = ViewSubsets(estimator, X if self.is_pairwise else None)

        self.classes = None
        self.targets: Array | Outcomes
        if has_times:
            self.targets = read_outcomes("view_significance", y, X)
            self.y = self.targets.records()
            self.strata = self.targets.events.astype(np.intp)
        elif tags.estimator_type == "classifier":
            self.classes, self.strata = read_labels("view_significance", y, X)
            self.y = self.classes[self.strata]
            self.targets = self.y[:, None] == self.classes
        else:
            # Several targets come as their distinct rows, and each row's position among those.
            distinct, y = read_targets("view_significance", y, X)
            self.y = y if distinct is None else distinct[y]
            self.targets = self.y.reshape(len(y), -1)
            self.strata = np.zeros(len(y), dtype=np.intp)
        self.groups = None if groups is None else group_codes(groups, len(self.y))
        # An estimator that takes groups gets them too, so that its own folds keep them whole.
        arguments = [] if groups is None else group_arguments(self.subsets.estimator)
        self.params = dict.fromkeys(arguments, self.groups) | dict(params)

        self.names = names = self.subsets.names
        given = [] if covariates is None else list(as_selection(covariates))
        if unknown := [name for name in given if name not in names]:
            raise ValueError(
                f"covariates must be names of views, and {abridged(unknown)} are not among "
                f"{abridged(names)}. Make a view of those columns, and pass its name."
            )
        self.all_views = frozenset(names)
        self.fixed = frozenset(given)
        self.tested = self.in_order(self.all_views - self.fixed)
        if not self.tested:
            raise ValueError("Every view is a covariate. Leave at least one to be tested.")

    def in_order(self, subset: Subset) -> list[str]:
        """List the names in a set of views, in the order in which the estimator has them."""
        return [name for name in self.names if name in subset]

    def fit_all_views(self, fold: Fold, n_others: int | None) -> _FoldResult:
        """Fit the estimator with all its views on one fold, and choose each view's comparison set.

        A view is later tested for what it adds to its comparison set. That set holds the covariate
        views (`self.fixed`), and the `n_others` most important other views in this fit, or all of
        them for None. The choice uses only the training rows, so the test on the held-out rows
        stays valid. The result also has this fit's held-out scores, and which held-out rows lack
        which views.
        """
        model = self._fit(self.all_views, fold.train)
        if not self.is_pairwise and (models := kernel_models(model)):
            refuse_mixed_views(models[0], self._rows(fold.train, fold.train))
        ranking = list(self.tested)
        if n_others is not None:
            reader = "Unless max_others is None, view_significance"
            models = require_models(model, "view_importances_", reader)
            importances = mean_by_name([found.model.view_importances_ for found in models])
            ranking.sort(key=lambda view: -importances[view])
        others = {
            view: self.fixed.union([other for other in ranking if other != view][:n_others])
            for view in ranking
        }
        X = self._rows(fold.test, fold.train)
        scores = {self.all_views: self._scores(model, X, self.all_views)}
        return _FoldResult(scores, others, lacks_views(model, X, len(self.all_views)))

    def fit_subset(self, fold: Fold, subset: Subset) -> _Scores:
        """Fit some of the views on one fold, and score its held-out rows."""
        X = self._rows(fold.test, fold.train)
        return self._scores(self._fit(subset, fold.train), X, subset)

    def _rows(self, rows: Array, train: Array) -> Any:
        """Return some `rows` of X. For precomputed kernels, keep only the Gram columns `train`."""
        if self.is_pairwise:
            return take_block(self.X, rows, train)
        return take_rows(self.X, rows, lazy=True)

    def _fit(self, subset: Subset, train: Array) -> Any:
        """Fit a copy of the estimator with a `subset` of its views, on the rows `train`."""
        model = self.subsets.keeping(subset)
        params = cut_params(self.params, len(self.y), train)
        try:
            return model.fit(self._rows(train, train), self.y[train], **params)
        except ValueError as error:
            raise ValueError(
                f"{error}\nThis was the fit of the views {abridged(self.in_order(subset))} on "
                f"{len(train):,} of the {len(self.y):,} rows. If those are too few, pass fewer "
                "folds as cv."
            ) from error

    def _scores(self, model: Any, X: Any, subset: Subset) -> _Scores:
        """Score the held-out rows X with a model that was fitted on the views in `subset`.

        Return the model's scores, each view's contribution, and the sum of the contributions, all
        with a column for each class or target. The sum differs from the scores by the intercept and
        by any calibration. `_gain` uses the contributions to test a view given the other views.
        """
        if self.classes is None:
            final = np.asarray(model.predict(X)).reshape(n_rows(X), -1)
        else:
            method = "decision_function" if hasattr(model, "decision_function") else "predict_proba"
            values = np.asarray(getattr(model, method)(X))
            # A class that the fold's training rows lacked scores 0. With two classes there may be
            # only one score, which counts for the second class and against the first.
            final = np.zeros((len(values), len(self.classes)))
            known = self.classes.searchsorted(model.classes_)
            final[:, known] = np.column_stack([-values, values]) if values.ndim == 1 else values
        # A single view contributes the whole score. Some wrappers hide their fitted model, and then
        # the whole score has to stand for each view's contribution too.
        if len(subset) == 1 or not kernel_models(model):
            return _Scores(final, dict.fromkeys(subset, final), final)
        parts, _ = class_contributions(model, X, self.classes, separate=True)
        by_view = dict(zip(self.in_order(subset), parts.swapaxes(0, 1), strict=True))
        return _Scores(final, by_view, parts.sum(axis=1))


def _fit_subsets(
    study: _Study, folds: list[Fold], n_others: int | None, n_jobs: int | None
) -> list[_FoldResult]:
    """Run all the fits that the tests need, and return their held-out scores for each fold.

    Each fold is first fitted with all the views. That fit ranks the views by importance, and so
    chooses the `n_others` views (all, for None) against which each view is tested. Then, for each
    tested view, two sets of views are fitted both with and without it: the covariate views alone
    (`study.fixed`), and the covariate views plus those others. A subset that several tests need is
    fitted only once.
    """
    parallel = Parallel(n_jobs)
    results = parallel(delayed(study.fit_all_views)(fold, n_others) for fold in folds)
    jobs = []
    for k, result in enumerate(results):
        subsets = {study.fixed}
        for view, others in result.others.items():
            subsets |= {study.fixed | {view}, others, others | {view}}
        subsets -= {frozenset(), study.all_views}
        jobs += [(k, subset) for subset in sorted(subsets, key=sorted)]
    with warnings.catch_warnings():
        # The fits with every view have given the warnings about the data. These would repeat them,
        # or tell of rows that lack the few views that are kept.
        warnings.simplefilter("ignore", UserWarning)
        all_scores = parallel(delayed(study.fit_subset)(folds[k], subset) for k, subset in jobs)
    for (k, subset), scores in zip(jobs, all_scores, strict=True):
        results[k].scores[subset] = scores
    return results


def _score(concordance: Concordance, results: list[_FoldResult], subset: Subset) -> Gain:
    """Return the held-out score (such as the AUC) minus chance, for a `subset` of the views.

    `results` has each fold's predictions. The result also has a confidence interval and a p-value.
    """
    return concordance.gain(np.vstack([result.scores[subset].final for result in results]))


def _gain(
    concordance: Concordance, results: list[_FoldResult], view: str, others: list[Subset]
) -> Gain:
    """Test whether adding `view` to some other views improves the held-out score, such as the AUC.

    For each fold, `results` has the fits' held-out scores, and `others` has the views to add to. If
    there are no other views, the view alone is compared with chance.

    A view of pure noise can also improve the score, by regularising a model that overfits. So a
    second test asks whether the view's own contribution has a positive partial rank correlation
    with the target, given the other views' contributions. The p-value is the larger of the two.
    """
    if not all(others):
        return _score(concordance, results, frozenset([view]))
    folds = list(zip(results, others, strict=True))
    joint = [result.scores[subset | {view}] for result, subset in folds]
    without = np.vstack([result.scores[subset].final for result, subset in folds])
    gain = concordance.gain(np.vstack([scores.final for scores in joint]), without)
    of_view = np.vstack([scores.by_view[view] for scores in joint])
    of_others = np.vstack([scores.total for scores in joint]) - of_view
    return gain._replace(p=max(gain.p, concordance.partial_p(of_view, of_others)))


def _notes(
    study: _Study, is_absent: dict[str, Array], concordance: Concordance, n_others: int | None
) -> tuple[str, ...]:
    """Return the remarks to print below the report of `view_significance`.

    A frozen step may have seen the held-out targets, so the remark on it is also a warning.
    `is_absent` maps each view to a mask of the held-out rows that lack it. `n_others` is the number
    of other views that each view was compared with, or None for all of them.
    """
    notes = []
    if frozen := frozen_parts(study.subsets.estimator):
        notes.append(
            f"The frozen {', '.join(frozen)} is not refitted on the folds. The p-values are false "
            "if it has seen these rows' targets."
        )
        warnings.warn(notes[0], UserWarning, stacklevel=3)
    if n_others is not None:
        notes.append(f'"The others" are the {n_others} of most importance on each fold.')
    if study.classes is not None and not concordance.is_scored.all():
        rare = abridged(study.classes[~concordance.is_scored].tolist())
        notes.append(f"The classes {rare} have too few rows to be held out, and are not scored.")
    if lacked := [view for view in is_absent if is_absent[view].any()]:
        notes.append(
            f"Some rows lack the views {abridged(lacked)}. These figures are about the views' "
            "values alone. The estimator itself also uses which rows lack them, and may score "
            "higher."
        )
    return tuple(notes)


@stored("view_significance")
@dataclass(frozen=True, repr=False, kw_only=True)
class ViewSignificance(ViewTests):
    """Whether each view predicts alone, and whether it adds to the others.

    :func:`view_significance` returns it. Print it, show it in a notebook, or draw it with
    :class:`ViewSignificanceDisplay`. Every dict is by the views' names, in the estimator's order.

    Attributes
    ----------
    score_alone : dict
        The held-out score of a model with that view only, beside any covariates. Only rows that
        have the view are scored.
    score_added : dict
        The held-out score of a model with the view and the others, less that of the others alone.
    interval_alone, interval_added : dict
        Approximate ``(low, high)`` intervals of those, each at the level ``1 - alpha``.
    p_alone, p_added : dict
        One-sided p-values, for a score above `chance` and for a gain above 0. Not corrected.
    p_alone_adjusted, p_added_adjusted : dict
        The same, each corrected for the number of views.
    significant_alone, significant_added : list of str
        The views whose adjusted p-value is at most `alpha`, best first.
    score_all : float
        The held-out score of the model with every view.
    interval_all : tuple of float
        Its approximate interval.
    covariates : tuple of str
        The views that every fit had. They are not tested, and are in none of the dicts.
    metric : str
        "AUC" for a classifier, "rank correlation" for a regressor, and "concordance" for survival.
    chance : float
        The score of a model that knows nothing: 0.5, or 0. With covariates, the score of a model
        that knows only them.
    alpha : float
        The level of the tests.
    correction : str
        "holm" or "fdr".
    n_samples, n_folds : int
        The number of held-out rows, and of their folds.
    n_groups : int or None
        The number of held-out groups, if there are groups.
    notes : tuple of str
        Remarks on these figures.
    """

    score_alone: dict[str, float]
    score_added: dict[str, float]
    interval_alone: dict[str, tuple[float, float]]
    interval_added: dict[str, tuple[float, float]]
    p_alone: dict[str, float]
    p_added: dict[str, float]
    metric: str
    chance: float
    alpha: float
    correction: str
    n_samples: int
    n_folds: int
    n_groups: int | None = None
    notes: tuple[str, ...] = ()
    score_all: float = math.nan
    interval_all: tuple[float, float] = (math.nan, math.nan)
    covariates: tuple[str, ...] = ()

    @property
    def p_alone_adjusted(self) -> dict[str, float]:
        """`p_alone`, corrected for the number of views."""
        return self._adjusted(self.p_alone)

    @property
    def p_added_adjusted(self) -> dict[str, float]:
        """`p_added`, corrected for the number of views."""
        return self._adjusted(self.p_added)

    @property
    def significant_alone(self) -> list[str]:
        """The views that predict alone, by their adjusted p-values, best first."""
        return sorted(self._significant(self.p_alone), key=lambda name: -self.score_alone[name])

    @property
    def significant_added(self) -> list[str]:
        """The views that add to the others, by their adjusted p-values, best first."""
        return sorted(self._significant(self.p_added), key=lambda name: -self.score_added[name])

    def leading(self, count: int | None = None) -> list[str]:
        """Return the names of the top `count` views, or of all the views for None.

        Those that add significantly to the others come first. The rest follow by `score_alone`.
        """
        by_score = sorted(self.score_alone, key=lambda name: -self.score_alone[name])
        return [*dict.fromkeys(self.significant_added + by_score)][:count]

    def to_dict(self) -> dict[str, dict[str, float]]:
        """Return the results as ``{column: {view: value}}``, which ``pandas.DataFrame`` accepts."""
        columns = {}
        for test in ("alone", "added"):
            intervals = getattr(self, f"interval_{test}")
            columns[f"score_{test}"] = dict(getattr(self, f"score_{test}"))
            columns[f"low_{test}"] = {name: low for name, (low, _) in intervals.items()}
            columns[f"high_{test}"] = {name: high for name, (_, high) in intervals.items()}
            columns[f"p_{test}"] = dict(getattr(self, f"p_{test}"))
            columns[f"p_{test}_adjusted"] = getattr(self, f"p_{test}_adjusted")
        return columns

    def _page(self) -> Page:
        """Return the headline, table and remarks that are printed, or shown in a notebook."""
        groups = "" if self.n_groups is None else f" in {self.n_groups:,} groups"
        headline = (
            f"Views that predict alone: {len(self.significant_alone)} of {len(self.p_alone):,}. "
            f"That add to the others: {len(self.significant_added)} ({self.n_samples:,} held-out "
            f"rows{groups})."
        )
        header = "View", f"{self.metric} alone", "adjusted p", f"{self.metric} added", "adjusted p"
        p_alone, p_added = self.p_alone_adjusted, self.p_added_adjusted
        rows = [
            (
                str(name),
                with_interval(self.score_alone[name], self.interval_alone[name]),
                self._starred(p_alone[name], _p_as_text(p_alone[name])),
                with_interval(self.score_added[name], self.interval_added[name], sign="+"),
                self._starred(p_added[name], _p_as_text(p_added[name])),
            )
            for name in self.leading(MAX_VIEWS_SHOWN)
        ]
        overall = f"All the views score {with_interval(self.score_all, self.interval_all)}."
        chance = f"Chance is {self.chance:g}."
        if self.covariates:
            names = abridged(self.covariates)
            chance = f"Every fit has the covariates {names}, which alone score {self.chance:.3f}."
        level = f"The intervals are at {100 * (1 - self.alpha):.6g}%, and the tests are one-sided."
        notes = [overall, f"{chance} {level}", *self._table_notes(len(p_alone))]
        return Page(headline, header, rows, {"Notes": notes})


def with_interval(value: float, interval: Iterable[float], sign: str = "") -> str:
    """Format a score as "0.812 [0.750, 0.874]". With sign="+", positive numbers show a plus."""
    low, high = interval
    return f"{value:{sign}.3f} [{low:{sign}.3f}, {high:{sign}.3f}]"


def _p_as_text(p: float) -> str:
    """Format a p-value with three decimals, rounded up so that it never overstates the evidence.

    Smaller values are shown as "<0.001", since Student's t approximation is unreliable there.
    """
    return "<0.001" if p < 0.001 else rounded_up(p)
