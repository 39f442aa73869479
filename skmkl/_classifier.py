"""What the classifiers share: labels, class weights, decisions and bounds."""

from functools import partial
from typing import Any

import numpy as np
from scipy.special import log_expit, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from ._base import KernelMachine
from ._fit import inputs
from ._fit.classes import Contests
from ._fit.fingerprints import RowSketch
from ._fit.guarantees import report_bounds
from ._fit.recipe import Recipe
from ._fit.sample import Sample
from ._fit.solve import Fit
from ._solvers.problem import CLASSIFICATION_LOSSES
from ._utils.arrays import Array
from ._utils.parameters import check_number


def _decisions(contests: Contests, scores: Array) -> Array:
    return scores[:, 0] if contests.n_classes == 2 else contests.decide(scores)


def _labels(contests: Contests, classes: Array, scores: Array) -> Array:
    decisions = _decisions(contests, scores)
    return classes[(decisions > 0).astype(int) if decisions.ndim == 1 else decisions.argmax(axis=1)]


def _probabilities(contests: Contests, scores: Array) -> Array:
    """Each class's sigmoid, normalised: increasing in its score, so the argmax is the same."""
    out = np.zeros((len(scores), contests.n_classes))
    scores = scores if contests.against_rest else np.hstack([-scores, scores])
    out[:, contests.live] = softmax(log_expit(scores), axis=1)
    winners = np.arange(len(out)), contests.live[scores.argmax(axis=1)]
    tied = out.argmax(axis=1) != winners[1]  # sigmoids round to 1 before scores tie
    out[winners] = np.where(tied, np.nextafter(out[winners], 1), out[winners])
    return out


def _has_probabilities(estimator: Any) -> bool:
    if estimator.loss != "logistic":
        raise AttributeError(
            'predict_proba needs loss="logistic". For other losses, use '
            "CalibratedClassifierCV(estimator, ensemble=False)."
        )
    if estimator.multi_class == "ovo" and len(getattr(estimator, "classes_", ())) > 2:
        raise AttributeError('With more than two classes, predict_proba needs multi_class="ovr".')
    return True


class KernelClassifier(ClassifierMixin, KernelMachine):
    """A kernel machine on binary problems made from class labels."""

    _losses = tuple(CLASSIFICATION_LOSSES)
    _bounds = ("tightest", "chaos", "pac_bayes", None)
    class_weight: Any

    def _encode(self, X: Any, y: Any) -> Array:
        """Set `classes_`, and return each row's position in it."""
        y = inputs.target_vector(self, y, X, dtype=None)
        if y.dtype.kind not in "biuU" or len(np.unique(y)) > len(y) / 2:
            check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(
                "The number of classes has to be greater than one; got 1 class. For rows of one "
                "class, use MultiKernelOneClassSVM."
            )
        self._row_sketch = RowSketch.of(X, codes)
        return codes

    def _class_weighted(self, codes: Array, weights: Array) -> Array:
        totals = np.bincount(codes, weights, len(self.classes_))
        if self.class_weight is None:
            return weights
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            return (
                weights
                * (totals.sum() / np.count_nonzero(totals) / np.where(totals, totals, 1))[codes]
            )
        if not isinstance(self.class_weight, dict):
            raise ValueError(
                f'class_weight must be a dict, "balanced" or None; got {self.class_weight!r}.'
            )
        labels = self.classes_.tolist()
        unknown = [label for label in self.class_weight if label not in labels]
        if unknown and any(label not in self.class_weight for label in labels):
            raise ValueError(
                f"class_weight names {unknown}, which are not among the classes {labels}."
            )
        for label, value in self.class_weight.items():
            check_number(f"class_weight[{label!r}]", value, "[0, inf)")
        weights = weights * np.array([self.class_weight.get(label, 1.0) for label in labels])[codes]
        if not weights.any():
            raise ValueError(
                "class_weight gives every row a weight of zero. Keep 2 classes or more."
            )
        return weights

    def _plan(self, recipe: Recipe, sample: Sample) -> Contests:
        self._contests = Contests.plan(sample, len(self.classes_), recipe.multi_class)
        return self._contests

    def _adopt(self, fit: Fit, layout: Any) -> None:
        super()._adopt(fit, layout)
        labels, live = self.classes_.tolist(), self._contests.live
        self.problems_ = [
            (
                tuple(labels[k] for k in live if k != positive)
                if negative < 0
                else labels[negative],
                labels[positive],
            )
            for negative, positive in self._contests.pairs
        ]

    def _describe(self, fit: Fit) -> None:
        self.bounds_ = report_bounds(fit, self._contests)
        self.chaos_complexity_ = self.bounds_.chaos_complexity
        self.generalization_bound_ = self.bounds_.generalization_bound

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Learn the kernel and the classifier.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_samples, n_kernels).
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative factors of C.

        Returns
        -------
        self
            The fitted estimator. If the fit fails, the estimator is left as it was.
        """
        return self._fit(X, y, sample_weight)

    def decision_function(self, X: Any) -> Array:
        """Score the rows.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_train, n_kernels).

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            For two classes, positive values mean ``classes_[1]``. For more, the largest is the
            prediction: the raw scores for one-vs-rest, and the votes plus a small tie-break for
            one-vs-one.
        """
        check_is_fitted(self)
        return self._scores(X, partial(_decisions, self._contests))

    def predict(self, X: Any) -> Array:
        """Predict the rows' labels.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_train, n_kernels).

        Returns
        -------
        ndarray of shape (n_samples,)
            The labels.
        """
        check_is_fitted(self)
        return self._scores(X, partial(_labels, self._contests, self.classes_))

    def was_trained_on(self, X: Any, y: Any) -> bool:
        """Tell, from a small hash of the training set, whether these rows overlap it.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows.
        y : array-like of shape (n_samples,)
            Their labels.

        Returns
        -------
        bool
            Whether these are the training rows, or hold far more of them than chance would give.
            A few shared rows may go unnoticed.
        """
        check_is_fitted(self)
        X = inputs.new_rows(self, X, self._views, self._layout, self._impute)
        positions = {label: k for k, label in enumerate(self.classes_.tolist())}
        labels = inputs.target_vector(self, y, X, dtype=None).tolist()
        return self._row_sketch.overlaps(
            X, np.array([positions.get(label, -1) for label in labels])
        )

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Array:
        """Estimate each class's probability. Needs the logistic loss, and two classes or "ovr".

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_train, n_kernels).

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Probabilities in the order of `classes_`. Their argmax is the prediction.
        """
        check_is_fitted(self)
        return self._scores(X, partial(_probabilities, self._contests))
