"""Tests of each view on held-out folds: alone, and beside the others."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils.parallel import Parallel, delayed

from .._certified.inner import frozen_parts
from .._data.containers import abridged
from .._fit.tasks import draw_seed
from .._utils.parameters import check_number, check_option
from .._validation.concordance import Concordance, Gain
from ._drawing import find_machines, mean_shares, require
from ._reports import CORRECTIONS, ViewSignificance
from ._study import Fold, Scores, Study, Subset, forward_folds

# With more views than this, "auto" compares each with a few leading ones.
_MANY_VIEWS, _FEW_OTHERS = 20, 5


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
) -> ViewSignificance:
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
    check_number("alpha", alpha, "(0, 1)")
    check_option("correction", correction, CORRECTIONS)
    check_number("max_others", max_others, "[1, inf)", integer=True, also=["auto", None])
    check_number("n_jobs", n_jobs, "(-inf, inf)", integer=True, also=[None])
    study = Study.read(estimator, X, y, groups, params or {})
    grouped, seed = groups is not None, draw_seed(random_state)
    folds = forward_folds(cv, study.y, study.codes, study.units, grouped, seed)
    concordance = study.concordance(folds)
    fixed = study.views.positions(covariates)
    tested = [view for view in range(len(study.views.names)) if view not in fixed]
    n_others = len(tested) - 1 if max_others is None else max_others
    if isinstance(n_others, str):
        n_others = len(tested) - 1 if len(tested) <= _MANY_VIEWS else _FEW_OTHERS
    others, scores = _score_subsets(study, folds, fixed, n_others, n_jobs)

    def whole_gain(subset: Subset) -> Gain:
        wholes = [scores[k, subset].whole for k in range(len(folds))]
        return concordance.gain(wholes, None, 1 - alpha)

    alone, added = {}, {}
    for view in tested:
        name = study.views.names[view]
        alone[name] = _alone(study, folds, scores, view, fixed, 1 - alpha)
        beside = [each[view] for each in others]
        added[name] = _added(concordance, scores, view, beside, 1 - alpha)
    # A concordance c is an AUC of (1 + c) / 2.
    metric, chance = study.metric
    held_out = np.concatenate([test for _, test in folds])
    score_all, interval_all = _in_units(whole_gain(study.everything), chance, 1 - chance, 1)
    return ViewSignificance(
        **_fields("alone", alone, chance, 1 - chance, limit=1),
        **_fields("added", added, 0, 1 - chance, limit=2),
        score_all=score_all,
        interval_all=interval_all,
        covariates=tuple(study.views.names[view] for view in fixed),
        metric=metric,
        chance=_in_units(whole_gain(fixed), chance, 1 - chance, 1)[0] if fixed else chance,
        alpha=float(alpha),
        correction=correction,
        n_samples=len(held_out),
        n_folds=len(folds),
        n_groups=len(np.unique(study.units[held_out])) if grouped else None,
        notes=_notes(study, concordance, n_others if n_others < len(tested) - 1 else None)
        + _absence_notes(study, [scores[k, study.everything] for k in range(len(folds))]),
    )


def _joined(subset: Subset, view: int) -> Subset:
    return tuple(sorted((*subset, view)))


def _fit_all(
    study: Study, fold: Fold, fixed: Subset, n_others: int
) -> tuple[Scores, dict[int, Subset]]:
    """The scores with every view, and the others that each view is to be compared with."""
    names, order = study.views.names, [view for view in study.everything if view not in fixed]
    model = study.fit(study.everything, fold[0])
    scores = study.scores(model, fold, study.everything)
    study.check_steps(model, fold[0])
    if n_others < len(order) - 1:
        needs = "Unless max_others is None, view_significance needs a skmkl estimator"
        models = require(model, find_machines(model), "view_importances_", needs)
        importances = mean_shares([found.model.view_importances_ for found in models])
        order.sort(key=lambda view: -importances[names[view]])
    leaders = order[: n_others + 1]
    others = {view: [other for other in leaders if other != view][:n_others] for view in order}
    return scores, {view: tuple(sorted([*fixed, *each])) for view, each in others.items()}


def _fit_some(study: Study, fold: Fold, subset: Subset) -> Scores:
    return study.scores(study.fit(subset, fold[0]), fold, subset)


def _score_subsets(
    study: Study, folds: list[Fold], fixed: Subset, n_others: int, n_jobs: int | None
) -> tuple[list[dict[int, Subset]], dict[tuple[int, Subset], Scores]]:
    """Each view's others on each fold, and the held-out scores by fold and subset of the views."""
    parallel, everything = Parallel(n_jobs), study.everything
    first = parallel(delayed(_fit_all)(study, fold, fixed, n_others) for fold in folds)
    scores, wanted = {}, set()
    for k, (full, others) in enumerate(first):
        scores[k, everything] = full
        for view, subset in others.items():
            wanted |= {(k, own) for rest in (fixed, subset) for own in (rest, _joined(rest, view))}
    jobs = sorted((k, subset) for k, subset in wanted - scores.keys() if subset)
    with warnings.catch_warnings():
        # The fits with every view have given the warnings about the data. These would repeat them,
        # or tell of rows that lack the few views that are kept.
        warnings.simplefilter("ignore", UserWarning)
        results = parallel(delayed(_fit_some)(study, folds[k], subset) for k, subset in jobs)
    return [others for _, others in first], scores | dict(zip(jobs, results, strict=True))


def _alone(
    study: Study,
    folds: list[Fold],
    scores: dict[tuple[int, Subset], Scores],
    view: int,
    fixed: Subset,
    confidence: float,
) -> Gain:
    """A view's score beside the covariates, and the test of what it adds to them.

    Only rows that have the view are ranked, so that its absence is never taken for its content.
    """
    kept: list[Fold] = []
    cut = {}
    for k, (train, test) in enumerate(folds):
        is_present = ~scores[k, study.everything].absent[:, view]
        if is_present.sum() > 1:
            for subset in filter(None, (fixed, _joined(fixed, view))):
                cut[len(kept), subset] = scores[k, subset].take(is_present)
            kept.append((train, test[is_present]))
    if not study.can_rank(kept):
        return Gain(0.0, 1.0, 1.0)
    concordance = study.concordance(kept)
    wholes = [cut[k, _joined(fixed, view)].whole for k in range(len(kept))]
    p = _added(concordance, cut, view, [fixed] * len(kept), confidence).p
    return replace(concordance.gain(wholes, None, confidence), p=p)


def _added(
    concordance: Concordance,
    scores: dict[tuple[int, Subset], Scores],
    view: int,
    others: list[Subset],
    confidence: float,
) -> Gain:
    """What a view adds to each fold's others.

    A view of noise can raise the score, by acting as a ridge on a model that overfits. So its own
    part of the score must also go with the target, and the p-value is the larger of the two.
    """
    joint = [scores[k, _joined(subset, view)] for k, subset in enumerate(others)]
    wholes = [each.whole for each in joint]
    if not all(others):
        return concordance.gain(wholes, None, confidence)
    without = [scores[k, subset].whole for k, subset in enumerate(others)]
    gain = concordance.gain(wholes, without, confidence)
    own = [each.parts[view] for each in joint]
    rest = [each.total - each.parts[view] for each in joint]
    return replace(gain, p=max(gain.p, concordance.partial_p(own, rest)))


def _in_units(
    gain: Gain, origin: float, scale: float, limit: float
) -> tuple[float, tuple[float, float]]:
    """A gain and its interval, in the metric's units."""
    concordances = np.clip(gain.value + gain.margin * np.array([0, -1, 1]), -limit, limit)
    value, low, high = (origin + scale * concordances).tolist()
    return value, (low, high)


def _fields(
    test: str, gains: dict[str, Gain], origin: float, scale: float, limit: float
) -> dict[str, Any]:
    """The report's fields for one test."""
    shown = {name: _in_units(gain, origin, scale, limit) for name, gain in gains.items()}
    return {
        f"score_{test}": {name: value for name, (value, _) in shown.items()},
        f"interval_{test}": {name: interval for name, (_, interval) in shown.items()},
        f"p_{test}": {name: gain.p for name, gain in gains.items()},
    }


def _absence_notes(study: Study, scores: list[Scores]) -> tuple[str, ...]:
    is_lacked = np.vstack([each.absent for each in scores]).any(axis=0)
    if not is_lacked.any():
        return ()
    names = abridged([study.views.names[view] for view in np.flatnonzero(is_lacked)])
    return (
        f"Some rows lack the views {names}. These figures are about the views' values alone. The "
        "estimator itself also uses which rows lack them, and may score higher.",
    )


def _notes(study: Study, concordance: Concordance, n_others: int | None) -> tuple[str, ...]:
    """`n_others` is None if each view is compared with all the others."""
    notes = []
    if frozen := frozen_parts(study.views.estimator):
        notes.append(
            f"The frozen {', '.join(frozen)} is not refitted on the folds. The p-values are false "
            "if it has seen these rows' targets."
        )
        warnings.warn(notes[0], UserWarning, stacklevel=3)
    if n_others is not None:
        notes.append(f'"The others" are the {n_others} of most importance on each fold.')
    if study.classes is not None and not concordance.compared.all():
        rare = abridged(study.classes[~concordance.compared].tolist())
        notes.append(f"The classes {rare} have too few rows to be held out, and are not scored.")
    return tuple(notes)
