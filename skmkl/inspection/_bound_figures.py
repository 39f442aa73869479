"""What `BoundDisplay` draws of a fitted estimator, and the caveats that go with it."""

from typing import Any

import numpy as np
from sklearn.metrics import zero_one_loss
from sklearn.utils import get_tags

from .._certified import CertifiedClassifier
from .._estimators.base import KernelEstimator
from .._unwrap import Found, find_models
from ..bounds import HoldoutReport, holdout_bound
from ..bounds._fit_report import HOLD_OUT
from ._models import find_machines, require

_NEEDS = "BoundDisplay needs a CertifiedClassifier, or a skmkl classifier whose `bound` is not None"
_MAX_CLASSES = 6


def bound_figures(estimator: Any, X: Any, y: Any, n_candidates: int | None) -> dict[str, Any]:
    """The arguments of the display."""
    models = find_models(
        estimator, lambda model: isinstance(model, CertifiedClassifier | KernelEstimator)
    )
    found = require(estimator, models, "bounds_", _NEEDS)[0]
    report = found.model.bounds_
    report = report.at(n_candidates=report.n_candidates * (n_candidates or found.n_candidates))
    is_certified = isinstance(report, HoldoutReport)
    obstacle = getattr(report, "obstacle", None)
    unmet = report.unmet if obstacle is None else (report.reason,)
    figures = {
        "terms": dict(report.terms),
        "estimates": {},
        "delta": report.delta,
        "assumptions": report.assumptions,
        "reason": report.reason,
        "caveats": [*unmet, *_caveats(found, len(models), is_certified)],
    }
    if is_certified:
        figures["class_terms"] = _missed_shares(report)
    elif not found.label_use.is_possible:  # else the estimate has seen the labels it is tested on
        name = "span" if report.span_method == "span" else "error on folds"
        figures["estimates"][name] = report.span
    if found.label_use.unpaid:
        void = dict.fromkeys(report.terms, {"not applicable": np.inf})
        figures |= {"terms": void, "class_terms": None, "assumptions": (), "reason": None}
    if X is not None:
        _add_rows(figures, estimator, X, y, n_candidates or 1)
    return figures


def _caveats(found: Found, n_models: int, is_certified: bool) -> list[str]:
    caveats = []
    if unpaid := found.label_use.unpaid:
        caveats.append(
            f"{' and '.join(unpaid)} learned from the labels first, so the bounds from the same "
            "rows do not apply. Put the whole Pipeline inside CertifiedClassifier."
        )
    elif found.fitted_steps:
        remedy = "Put the whole Pipeline inside the wrapper." if is_certified else HOLD_OUT
        steps = " and ".join(dict.fromkeys(found.fitted_steps))
        caveats.append(f"Not met here: {steps} was fitted on the same rows. {remedy}")
    if found.is_recalibrated:
        which = "the model" if n_models == 1 else f"the first of the {n_models} models"
        caveats.append(
            f"The bounds from the fit are those of {which} inside, before calibration or a new "
            "threshold changes its predictions."
        )
    return caveats


def _missed_shares(report: HoldoutReport) -> dict[Any, dict[str, float]]:
    """Upper limits on 1 - recall, for the classes where they are highest."""
    terms = {}
    for label, recall in sorted(report.recall.items(), key=lambda item: item[1])[:_MAX_CLASSES]:
        failures, trials = report.misses[label]
        error = min(failures / max(trials, 1), 1 - recall)
        terms[label] = {"held-out error": error, "confidence": 1 - recall - error}
    return terms


def _add_rows(figures: dict[str, Any], estimator: Any, X: Any, y: Any, n_candidates: int) -> None:
    """Add the error on the given rows; and their bound, if the model has not seen them."""
    predictions = estimator.predict(X)
    error = float(zero_one_loss(y, predictions))
    machines = [found for found in find_machines(estimator) if hasattr(found.model, "classes_")]
    is_certified = "holdout" in figures["terms"]
    if not machines or (is_certified and get_tags(estimator).input_tags.pairwise):
        figures["estimates"]["error on the given rows"] = error
    elif any(found.was_trained_on(X, y) for found in machines):
        figures["estimates"]["training error"] = error
    else:
        figures["estimates"]["test error"] = error
        if not is_certified:
            limit = holdout_bound(y, predictions, delta=figures["delta"], n_candidates=n_candidates)
            figures["terms"]["holdout"] = {"held-out error": error, "confidence": limit - error}
            figures["assumptions"] += (
                "The held-out bound needs only that its rows are independent, and played no part "
                "in fitting, calibrating or choosing the model.",
            )
