"""Model selection from what a fit knows of itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import zero_one_loss
from sklearn.model_selection import BaseCrossValidator, PredefinedSplit, cross_val_predict
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from ._certified import CertifiedClassifier
from ._data.containers import is_distributed, n_rows
from ._data.distributed import in_one_order
from ._estimators.base import KernelClassifier
from ._persistence import stored
from ._unwrap import Found, find_models
from ._utils.arrays import Array
from ._utils.parameters import check_number, check_option
from ._validation.draws import draw_labels, raw_keys
from ._validation.error import N_FOLDS
from ._validation.held_out import shuffled
from .bounds import binomial_upper_limit
from .bounds._fit_report import GROUPED, GUARANTEES, NEAR_COPIES

_CRITERIA = ("span", "generalization", *GUARANTEES, "holdout")
# A search takes its first candidate when scores are not finite, so "no bound" must be a number.
_WORST = 1e30
# Rows count as training rows if more than this share of them are copies of those. One of five folds
# of a bootstrap sample has 55%. Real tables with repeats and no conflicting labels have up to 35%.
_MAX_COPIED = 0.4


def _is_classifier(estimator: Any) -> bool:
    return isinstance(estimator, KernelClassifier | CertifiedClassifier)


def _error_by_refits(estimator: Any, X: Any, y: Any, sample_weight: Any) -> float:
    """The error of the whole estimator, on folds of these rows that keep copies together."""
    while isinstance(estimator, FrozenEstimator):  # which clone would leave fitted
        estimator = estimator.estimator
    codes = np.unique(np.ravel(y), return_inverse=True)[1]
    firsts, draw_of = np.unique(draw_labels(X, codes), return_inverse=True)
    folds = np.argsort(shuffled(codes[firsts], seed=0)) % N_FOLDS
    predictions = cross_val_predict(estimator, X, y, cv=PredefinedSplit(folds[draw_of]))
    return float(zero_one_loss(y, predictions, sample_weight=sample_weight))


@dataclass(frozen=True, eq=False)
class _UnseenRows:
    """Rows that a model was not fitted on, with its predictions."""

    rows: Any  # as they reach the model
    y: Array
    predictions: Array
    copied: float  # the share of them that are copies of training rows all the same

    @classmethod
    def of(cls, found: Found, X: Any, y: Any) -> "_UnseenRows | None":
        """Return None if no rows are given, or if the fit has seen them."""
        if X is None or y is None:
            return None
        rows = found.transform(X)
        if found.recognises(rows, y):
            return None
        sketch, read, codes = found.model._sketched(rows, y)
        copied = 0.0 if is_distributed(read) else sketch.share_seen(read, codes)
        if copied:
            # In a table of a few levels, a new row may repeat a training row by chance. These rows
            # show how often, by their own repeats. Resampling also makes no conflicting labels.
            keys = raw_keys(read)
            n_distinct = len(np.unique(keys + codes.astype(np.uint64)))
            n_draws = len(np.unique(draw_labels(read, codes, keys=keys)))
            copied *= (len(keys) - n_draws) / max(len(keys) - n_distinct, 1)
            if copied > _MAX_COPIED and len(np.unique(keys)) == n_distinct:
                return None
        return cls(read, np.ravel(y), np.asarray(found.model.predict(rows)), copied)

    def error(self, sample_weight: Any) -> float:
        return float(zero_one_loss(self.y, self.predictions, sample_weight=sample_weight))

    def bound(self, delta: float) -> float:
        """The hold-out bound. Copies count once, and those of training rows are no successes."""
        draws = np.arange(len(self.y))
        if not is_distributed(self.rows):
            draws = np.unique(draw_labels(self.rows, self.y))
        errors = int(zero_one_loss(self.y[draws], self.predictions[draws], normalize=False))
        trials = max(round(len(draws) * (1 - self.copied)), errors, 1)
        return binomial_upper_limit(errors, trials, delta)


@stored("bound_scorer")
class BoundScorer:
    """A scorer that gives a classifier's error rate, or a bound on it, even on its training rows.

    The score is minus that figure, unclipped, so greater is better. Given the training rows, the
    scorer reads what the fit knows of itself, so a search with :class:`FullSampleSplit` needs one
    fit for each candidate. See :ref:`bounds_choosing`.

    Parameters
    ----------
    criterion : str, default="span"
        "span" is an estimate of the error on new rows, and selects about as well as
        cross-validation. Given rows that the fit has not seen, it is the error on them. Given the
        training rows, it is ``bounds_.span``; or, after a Pipeline step that may have read the
        labels, the error of refits on folds.

        "generalization" is a guarantee: the estimator's own `bound`. That does not cover a step or
        a kernel that was fitted on the same rows. It is then the hold-out bound of the rows given,
        and training rows are refused.

        "holdout" is always the guarantee from the rows given, which must not be training rows. It
        ignores sample weights.

        "chaos", "pac_bayes" and "support" are those formulas, whatever rows are given. They are
        guarantees only where "generalization" covers the training rows. The first two favour too
        small a C, and "support" favours few support vectors.
    delta : float, default=None
        The probability that a guarantee fails; by default, the estimator's. Unused by "span".
    n_candidates : int, default=1
        The number of candidates in the search. It divides `delta`, so that the winner's bound is
        still true. Candidates that differ only in C, and share an integer `random_state`, count
        as one, except in a hold-out bound and for wrapped models. Unused by "span".

    Notes
    -----
    Of a :class:`CertifiedClassifier`, "span" reads the held-out error in place of
    ``bounds_.span``, and "generalization" and "holdout" read its guarantee.

    A search scores with its own scorer, so ``search.score(X_test, y_test)`` is minus the error on
    those rows. Add 1 for the accuracy.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from sklearn.model_selection import GridSearchCV
    >>> from skmkl import BoundScorer, FullSampleSplit, MultiKernelSVC
    >>> X, y = make_moons(200, noise=0.2, random_state=0)
    >>> search = GridSearchCV(
    ...     MultiKernelSVC(), {"C": [1e-4, 1.0]}, scoring=BoundScorer(), cv=FullSampleSplit()
    ... )
    >>> search.fit(X, y).best_params_
    {'C': 1.0}
    """

    def __init__(
        self, criterion: str = "span", *, delta: float | None = None, n_candidates: int = 1
    ) -> None:
        check_option("criterion", criterion, _CRITERIA)
        check_number("delta", delta, "(0, 1)", also=[None])
        check_number("n_candidates", n_candidates, "[1, inf)", integer=True)
        self.criterion, self.delta, self.n_candidates = criterion, delta, n_candidates

    def __repr__(self) -> str:
        delta = "" if self.delta is None else f", delta={self.delta!r}"
        count = "" if self.n_candidates == 1 else f", n_candidates={self.n_candidates!r}"
        return f"BoundScorer(criterion={self.criterion!r}{delta}{count})"

    @property
    def reads_bounds(self) -> bool:
        """Whether the estimator must have been fitted with a `bound`."""
        return self.criterion != "holdout"

    def _accept_sample_weight(self) -> bool:
        return True  # scikit-learn asks before it passes the weights

    def __call__(
        self, estimator: Any, X: Any = None, y: Any = None, sample_weight: Any = None
    ) -> float:
        """Score a fitted classifier, or a Pipeline, search or wrapper that holds one."""
        found = self._find(estimator)
        X, y, sample_weight = in_one_order(X, y, sample_weight)
        if self.criterion == "span":
            return -self._estimate(estimator, found, X, y, sample_weight)
        return -float(np.fmin(self._bound(found, X, y), _WORST))

    def _find(self, estimator: Any) -> Found:
        """The classifier to read. A wrapper has none of the bounds from the training rows."""
        if self.criterion in GUARANTEES:
            models = find_models(estimator, lambda model: isinstance(model, KernelClassifier))
        else:
            models = find_models(estimator, _is_classifier)
        name = type(estimator[-1] if isinstance(estimator, Pipeline) else estimator).__name__
        if models and not models[0].is_recalibrated:
            model = models[0].model
            name = type(model).__name__
            has_report = isinstance(model, CertifiedClassifier) or getattr(model, "bound", None)
            if has_report or not self.reads_bounds:
                check_is_fitted(model, msg=f"{self!r} needs a fitted {name}. Call fit first.")
                return models[0]
        raise ValueError(
            f"{name} has no bound for {self!r} to read. Use a skmkl classifier whose `bound` is "
            "not None, or a Pipeline that ends in one. For any other model, use "
            "CertifiedClassifier, or skmkl.bounds.holdout_bound on its predictions."
        )

    def _estimate(self, estimator: Any, found: Found, X: Any, y: Any, sample_weight: Any) -> float:
        if unseen := _UnseenRows.of(found, X, y):
            return unseen.error(sample_weight)
        report, use = found.model.bounds_, found.label_use
        if not use.is_possible:
            is_certified = isinstance(found.model, CertifiedClassifier)
            return report.holdout_error if is_certified else report.span
        if X is None or y is None:
            raise ValueError(
                f"{' and '.join(use.unpaid + use.undeclared)} saw the labels before the classifier "
                f"did, so {self!r} must refit the Pipeline. Give it the rows: scorer(model, X, y)."
            )
        return _error_by_refits(estimator, X, y, sample_weight)

    def _bound(self, found: Found, X: Any, y: Any) -> float:
        is_certified = isinstance(found.model, CertifiedClassifier)
        obstacle = getattr(getattr(found.model, "bounds_", None), "obstacle", None)
        # A hold-out bound needs independent rows too. A resampler's own rows say nothing of that.
        is_dependent = obstacle in (GROUPED, NEAR_COPIES) and not found.resamplers
        if is_dependent and self.criterion not in GUARANTEES:
            raise ValueError(f"{self!r} has no guarantee to give. {obstacle}")
        if self.criterion == "holdout" and not is_certified:
            return self._holdout(found, X, y, "The hold-out bound would be false without them.")
        report = found.model.bounds_.at(self.delta, self.n_candidates * found.n_candidates)
        if self.criterion in GUARANTEES:
            return np.inf if found.label_use.unpaid else report.value(self.criterion)
        if steps := " and ".join(dict.fromkeys(found.fitted_steps)):
            cause = f"The model's own bound does not cover {steps}, which saw the training rows."
            return self._holdout(found, X, y, cause)
        if not is_certified and report.unmet:
            return self._holdout(found, X, y, " ".join(report.unmet))
        if not is_certified and obstacle and (unseen := _UnseenRows.of(found, X, y)):
            return unseen.bound(self._delta(found))
        return report.unclipped

    def _delta(self, found: Found) -> float:
        """The probability that one candidate's hold-out bound fails."""
        delta = getattr(found.model, "delta", 0.05) if self.delta is None else self.delta
        return delta / self.n_candidates

    def _holdout(self, found: Found, X: Any, y: Any, cause: str) -> float:
        if unseen := _UnseenRows.of(found, X, y):
            return unseen.bound(self._delta(found))
        given = "none" if X is None or y is None else "training rows, or copies of them"
        raise ValueError(
            f"{self!r} needs held-out rows and their labels, and was given {given}. {cause} Use a "
            "cv that holds rows out, or put the whole model inside CertifiedClassifier. To choose "
            "a model by an estimate, use BoundScorer()."
        )


@stored("full_sample_split")
class FullSampleSplit(BaseCrossValidator):
    """One split, whose training and test parts are both all the rows.

    It is for :class:`BoundScorer`. An ordinary scorer would measure the *training* error on it,
    and choose the candidate that overfits most.

    Examples
    --------
    >>> from skmkl import FullSampleSplit
    >>> list(FullSampleSplit().split([[0], [1]]))
    [(array([0, 1]), array([0, 1]))]
    """

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Array, Array]]:
        """Yield the one pair of training and test positions."""
        yield np.arange(n_rows(X)), np.arange(n_rows(X))

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return 1."""
        return 1
