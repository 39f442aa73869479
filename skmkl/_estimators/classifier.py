"""What the classifiers share: labels, class weights, decisions and bounds."""

import math
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if

from .._data.distributed import in_one_order
from .._data.order import require_same_order
from .._data.targets import read_labels, target_vector
from .._fit.tasks import Classification
from .._gram.factory import kind_of
from .._guarantees.report import CLASSIFIER_BOUNDS
from .._model import Multiclass
from .._solvers.losses import CLASSIFICATION_LOSSES
from .._utils.arrays import Array
from .._utils.parameters import pick
from .._utils.resources import require_memory
from .base import KernelEstimator, given_C


def _labels(multiclass: Multiclass, classes: Array, scores: Array) -> Array:
    return classes[multiclass.predict(scores)]


def _has_probabilities(estimator: Any) -> bool:
    loss = CLASSIFICATION_LOSSES.get(str(estimator.loss))
    if loss is None or not loss.gives_log_odds:
        raise AttributeError(
            'predict_proba needs loss="logistic". For other losses, use '
            "CalibratedClassifierCV(estimator, ensemble=False)."
        )
    return True


class KernelClassifier(ClassifierMixin, KernelEstimator):
    """A kernel machine on binary problems made from class labels."""

    _bound_options = CLASSIFIER_BOUNDS
    approximation_rank: Any
    classes_: Array
    multi_class: str

    def _given_C(self) -> float | None:
        """The checked C, or None if the search is to choose it."""
        return given_C(getattr(self, "C", "auto"))

    @property
    def _first_multi_class(self) -> str:
        """The task's way to split the classes, which a search may still change."""
        return self.multi_class

    def _task(self, X: Any, y: Any) -> tuple[Classification, Array]:
        classes, codes = read_labels(type(self).__name__, y, X)
        multi_class = self._first_multi_class
        if multi_class == "ovo" and kind_of(self.approximation_rank).is_exact:
            require_memory(
                8 * len(codes) * math.comb(len(classes), 2),  # dual_coef_
                f"One-vs-one on {len(classes):,} classes",
                'Use multi_class="ovr", or fewer classes.',
            )
        given = {"classes": classes, "C": self._given_C(), "multi_class": multi_class}
        return pick(Classification, vars(self), **given), codes

    @property
    def _multiclass(self) -> Multiclass:
        self._require_fit()
        assert self._model.multiclass is not None
        return self._model.multiclass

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
        return self._scores(X, self._multiclass.decision_function)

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
        return self._scores(X, partial(_labels, self._multiclass, self.classes_))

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
        sketch, X, codes = self._sketched(X, y)
        return sketch.overlaps(X, codes)

    def _sketched(self, X: Any, y: Any) -> tuple[Any, Any, Array]:
        """Return the sketch of the training rows, and these rows in the form that it reads."""
        require_same_order(X, y=y)
        X = self._read(X)
        return self._model.row_sketch, X, self._codes(X, y)

    def _codes(self, X: Any, y: Any) -> Array:
        positions = {label: k for k, label in enumerate(self.classes_.tolist())}
        labels = target_vector(type(self).__name__, y, X, dtype=None).tolist()
        return np.array([positions.get(label, -1) for label in labels])

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Array:
        """Estimate each class's probability. Needs the logistic loss.

        Parameters
        ----------
        X : array-like, sparse matrix, table, list or Dask array
            The rows. Precomputed kernels have shape (n_samples, n_train, n_kernels).

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Probabilities in the order of `classes_`. Their argmax is the prediction.
        """
        return self._scores(X, self._multiclass.probabilities)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Give the accuracy on some rows. Lazy rows and targets are computed together."""
        return super().score(*in_one_order(X, y, sample_weight))
