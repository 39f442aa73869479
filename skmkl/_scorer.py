"""A scorer and a splitter for choosing a classifier by its estimated error or by its bound.

What `BoundScorer` returns depends on the rows that it is given. For the training rows it reads the
fit's own report. For rows that the fit has not seen it counts the errors, as `_UnseenRows` does.
"""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from sklearn.metrics import zero_one_loss
from sklearn.model_selection import BaseCrossValidator, PredefinedSplit, cross_val_predict
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from ._certified import CertifiedClassifier
from ._data.containers import is_distributed, n_rows
from ._data.targets import in_one_order, row_weights
from ._estimators.base import KernelClassifier
from ._persistence import stored
from ._unwrap import Found, find_models, unfrozen
from ._utils.arrays import Array
from ._utils.parameters import check_count, check_option, check_probability
from ._validation.draws import draw_labels, raw_keys
from ._validation.error import N_FOLDS
from ._validation.held_out import shuffled
from .bounds import BoundReport, HoldoutReport, binomial_upper_limit
from .bounds._fit_report import GROUPED, GUARANTEES, NEAR_COPIES

_ESTIMATES = "span", "balanced"
_CRITERIA = *_ESTIMATES, "generalization", *GUARANTEES, "holdout"
# A search takes its first candidate when scores are not finite, so "no bound" must be a number.
_WORST = 1e30
# The rows given to a scorer count as training rows if more than this share of them are copies of
# training rows. The share is 55% in one of five folds of a bootstrap sample, and up to 35% in real
# tables that have repeated rows and no conflicting labels.
_MAX_COPIED = 0.4


@stored("bound_scorer")
@dataclass(eq=False, repr=False)
class BoundScorer:
    """A scorer that gives a classifier's error rate, or a bound on it, even on its training rows.

    The score is minus that figure, unclipped, so greater is better. Given the training rows, the
    scorer reads the figure from the fit's `bounds_`, so a search with :class:`FullSampleSplit`
    needs one fit for each candidate. See :ref:`bounds_choosing`.

    Parameters
    ----------
    criterion : str, default="span"
        "span" is an estimate of the error on new rows, and selects about as well as
        cross-validation. Given rows that the fit has not seen, it is the error on them. Given the
        training rows, it is ``bounds_.span``; or, after a Pipeline step that may have read the
        labels, the error of refits on folds.

        "balanced" is the same estimate of the mean of the classes' error rates, which is 1 minus
        the balanced accuracy. Use it if a class is rare, and to search over `class_weight`.

        "generalization" is a guarantee: the estimator's own `bound`. That bound does not cover a
        step or a kernel that was fitted on the same rows. For such a model the figure is the
        hold-out bound on the rows given, and training rows are refused.

        "holdout" is always the guarantee from the rows given, which must not be training rows. It
        ignores sample weights.

        "chaos", "pac_bayes" and "support" are those formulas, whatever rows are given. They are
        guarantees only where "generalization" covers the training rows. The first two favour too
        small a C, and "support" favours few support vectors.
    delta : float, default=None
        The probability that a guarantee fails; by default, the estimator's. Estimates ignore it.
    n_candidates : int, default=1
        The number of candidates in the search. It divides `delta`, so that the winner's bound is
        still true. Candidates that differ only in C, and share an integer `random_state`, count
        as one, except in a hold-out bound and for wrapped models. Estimates ignore it.

    Notes
    -----
    For a :class:`CertifiedClassifier`, "span" and "balanced" read its errors on the held-out rows,
    and "generalization" and "holdout" read its guarantee.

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

    criterion: str = "span"
    _: KW_ONLY
    delta: float | None = None
    n_candidates: int = 1

    def __post_init__(self) -> None:
        check_option("criterion", self.criterion, _CRITERIA)
        check_probability("delta", self.delta, also=[None])
        check_count("n_candidates", self.n_candidates)

    def __repr__(self) -> str:
        delta = "" if self.delta is None else f", delta={self.delta!r}"
        count = "" if self.n_candidates == 1 else f", n_candidates={self.n_candidates!r}"
        return f"BoundScorer(criterion={self.criterion!r}{delta}{count})"

    @property
    def reads_bounds(self) -> bool:
        """Whether the estimator must have been fitted with a `bound`."""
        return self.criterion != "holdout"

    def _accept_sample_weight(self) -> bool:
        return True  # scikit-learn asks before it passes the weights.

    def __call__(
        self, estimator: Any, X: Any = None, y: Any = None, sample_weight: Any = None
    ) -> float:
        """Score a fitted classifier, or a Pipeline, search or wrapper that holds one."""
        found = self._find(estimator)
        X, y, sample_weight = in_one_order(X, y, sample_weight)
        if self.criterion in _ESTIMATES:
            return -self._estimate(estimator, found, X, y, sample_weight)
        # Greater is better. `fmin` turns a bound that is infinite or NaN into the worst score.
        return -float(np.fmin(self._bound(found, X, y), _WORST))

    def _find(self, estimator: Any) -> Found:
        """Find the fitted skmkl classifier in a Pipeline, search or wrapper, to read its bounds.

        Raise an error if there is none, if it was fitted without the bounds that the criterion
        needs, or if a calibration or a threshold around it changes its predictions.
        """
        # A certified wrapper has no "chaos", "pac_bayes" or "support" bound, so for those criteria
        # look past it, to the model inside.
        wrappers = () if self.criterion in GUARANTEES else (CertifiedClassifier,)
        models = find_models(estimator, lambda one: isinstance(one, (KernelClassifier, *wrappers)))
        # If nothing is found, this is the model that the message names.
        model = estimator[-1] if isinstance(estimator, Pipeline) else estimator
        if models and not models[0].is_recalibrated:
            model = models[0].model
            has_report = isinstance(model, wrappers) or getattr(model, "bound", None)
            if has_report or not self.reads_bounds:
                check_is_fitted(model, msg=f"{self!r} needs a fitted %(name)s. Call fit first.")
                return models[0]
        raise ValueError(
            f"{type(model).__name__} has no bound for {self!r} to read. Use a skmkl classifier "
            "whose `bound` is not None, or a Pipeline that ends in one. For any other model, use "
            "CertifiedClassifier, or skmkl.bounds.holdout_bound on its predictions."
        )

    def _estimate(self, estimator: Any, found: Found, X: Any, y: Any, sample_weight: Any) -> float:
        """Estimate the error rate on new rows of `estimator`, whose classifier is `found.model`.

        If the fit has not seen X and y, return the error on them. Otherwise return the estimate
        that the fit stored. That estimate would be too low if an earlier Pipeline step has learned
        from the labels, so where one may have, the whole estimator is cross-validated on X and y
        instead.
        """
        if unseen := _UnseenRows.of(found, X, y):
            return self._error(unseen.y, unseen.predictions, sample_weight)
        if not (use := found.label_use).is_possible:
            return self._stored_error(found.model.bounds_)
        if X is None or y is None:
            raise ValueError(
                f"{' and '.join(use.unpenalised + use.undeclared)} saw the labels before the "
                f"classifier did, so {self!r} must refit the Pipeline. Give it the rows: "
                "scorer(model, X, y)."
            )
        # The folds are stratified, and keep a row's resampled copies together. The first
        # occurrences are shuffled within each class and dealt to the folds in turn, and each copy
        # joins its original.
        codes = np.unique(np.ravel(y), return_inverse=True)[1]
        first_rows, ranks = np.unique(draw_labels(X, codes), return_inverse=True)
        folds = np.argsort(shuffled(codes[first_rows], seed=0)) % N_FOLDS
        predictions = cross_val_predict(unfrozen(estimator), X, y, cv=PredefinedSplit(folds[ranks]))
        return self._error(y, predictions, sample_weight)

    def _error(self, y: Any, predictions: Array, sample_weight: Any) -> float:
        """Return the share of wrong predictions or, for "balanced", its mean over the classes."""
        weights = row_weights(sample_weight, len(predictions))
        if self.criterion == "balanced":
            codes = np.unique(np.ravel(y), return_inverse=True)[1]
            weights = weights / np.maximum(np.bincount(codes, weights), 1e-300)[codes]
        return float(zero_one_loss(y, predictions, sample_weight=weights))

    def _stored_error(self, report: BoundReport | HoldoutReport) -> float:
        """Return the estimate of the error that a fit has made from its own rows."""
        is_balanced = self.criterion == "balanced"
        if isinstance(report, HoldoutReport):
            return report.balanced_error if is_balanced else report.holdout_error
        if is_balanced and np.isnan(report.balanced_span):
            raise ValueError("An earlier release fitted this model without that figure. Refit it.")
        return report.balanced_span if is_balanced else report.span

    def _bound(self, found: Found, X: Any, y: Any) -> float:
        """Return a bound on the error rate of `found.model`, for a criterion that is no estimate.

        It is usually the bound that the fit stored, with delta divided by the number of candidates
        in the searches. If the stored bound does not cover the model, or the criterion is
        "holdout", the bound comes from the errors on X and y instead, which must then be rows that
        the fit has not seen. "chaos", "pac_bayes" and "support" always use the stored bound, and
        are infinite if an earlier Pipeline step has learned from the labels with no penalty.
        """
        model, n_candidates = found.model, self.n_candidates * found.n_candidates
        if self.criterion in GUARANTEES:
            report = model.bounds_.at(self.delta, n_candidates)
            return np.inf if found.label_use.unpenalised else report.value(self.criterion)
        obstacle = getattr(getattr(model, "bounds_", None), "obstacle", None)
        # A hold-out bound needs independent rows too. But after a resampler the model saw other
        # rows than the user's, so its finding that they are dependent is ignored.
        if obstacle in (GROUPED, NEAR_COPIES) and not found.resamplers:
            raise ValueError(f"{self!r} has no guarantee to give. {obstacle}")

        # `cause` says why held-out rows are needed, and is empty if they are not.
        is_certified = isinstance(model, CertifiedClassifier)
        if self.criterion == "holdout" and not is_certified:
            cause = "The hold-out bound would be false without them."
        elif steps := " and ".join(dict.fromkeys(found.fitted_steps)):
            cause = f"The model's own bound does not cover {steps}, which saw the training rows."
        else:
            cause = "" if is_certified else " ".join(model.bounds_.unmet)
        if (cause or obstacle) and (unseen := _UnseenRows.of(found, X, y)):
            # A search inside the estimator never saw these rows, so its candidates do not count.
            return unseen.bound((self.delta or getattr(model, "delta", 0.05)) / self.n_candidates)
        if cause:
            given = "none" if X is None or y is None else "training rows, or copies of them"
            raise ValueError(
                f"{self!r} needs held-out rows and their labels, and was given {given}. {cause} "
                "Use a cv that holds rows out, or put the whole model inside CertifiedClassifier. "
                "To choose a model by an estimate, use BoundScorer()."
            )
        return model.bounds_.at(self.delta, n_candidates).unclipped


@dataclass(frozen=True, eq=False)
class _UnseenRows:
    """Rows that a model was not fitted on, with its predictions for them."""

    rows: Any  # They are in the form in which the model reads them.
    y: Array
    predictions: Array
    copied_share: float  # The estimated share of them that are resampled copies of training rows.

    @classmethod
    def of(cls, found: Found, X: Any, y: Any) -> "_UnseenRows | None":
        """Predict X with `found.model`, and return the result if the rows are new to the fit.

        Return None if X or y is missing, if the model recognises them as its training rows, if it
        kept no record by which to tell, or if many of them are resampled copies of training rows.
        """
        if X is None or y is None:
            return None
        transformed = found.transform(X)
        if found.recognises(transformed, y) in (True, None):
            return None
        sketch, rows, codes = found.model._sketched(transformed, y)
        share = 0.0 if is_distributed(rows) else sketch.share_seen(rows, codes)
        if share:
            # `share` of the rows equal a training row. If the columns have few values, that can
            # happen by chance. So multiply it by the fraction of the repeats within these rows that
            # are due to resampling and not to chance.
            keys = raw_keys(rows)
            n_distinct = len(np.unique(keys + codes.astype(np.uint64)))
            n_independent = len(np.unique(draw_labels(rows, codes, keys=keys)))
            share *= (len(keys) - n_independent) / max(len(keys) - n_distinct, 1)
            # Resampling never gives equal rows different labels, so such rows point to chance.
            if share > _MAX_COPIED and len(np.unique(keys)) == n_distinct:
                return None
        return cls(rows, np.ravel(y), np.asarray(found.model.predict(transformed)), share)

    def bound(self, delta: float) -> float:
        """Return the Clopper-Pearson upper limit on the error rate, at the level 1 - delta.

        A row and its resampled copies count once. Copies of training rows are no test of the model,
        so their share is subtracted from the number of trials. To be conservative, every error
        still counts.
        """
        kept = np.arange(len(self.y))
        if not is_distributed(self.rows):
            kept = np.unique(draw_labels(self.rows, self.y))
        n_errors = int(zero_one_loss(self.y[kept], self.predictions[kept], normalize=False))
        n_trials = max(round(len(kept) * (1 - self.copied_share)), n_errors, 1)
        return binomial_upper_limit(n_errors, n_trials, delta)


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
