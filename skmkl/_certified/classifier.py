"""A guarantee on any classifier's error rate, recall and precision, and on sets of labels.

Sets of labels: every class whose probability reaches a cutoff from the held-out rows.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from .._data.targets import label_codes, plain_labels
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.parameters import check_number
from ..bounds._holdout_report import SET_COVERAGE, HoldoutReport
from .inner import inner_has
from .split import Split, allowed_misses, as_floats, cutoff, shortage
from .wrapper import HoldoutMixin

# A row's probabilities may round differently in another batch. Without this margin, all the rows
# that tie with the cutoff could drop below it.
_ROUNDING = 1e-9


@stored("label_sets")
@dataclass(frozen=True, eq=False)
class LabelSets:
    """What gives the cutoff for any coverage, without a refit."""

    probabilities: Array  # of each held-out row's own label; -inf if the model gives it none
    units: Array
    grouped: bool
    delta: float

    @classmethod
    def of(
        cls, probabilities: Array, truth: Array, classes: Any, split: Split, delta: float
    ) -> "LabelSets":
        own = np.full(len(truth), -np.inf)
        for column, label in zip(probabilities.T, classes, strict=True):
            own = np.where((truth == label) & np.isfinite(column), column, own)
        return cls(own, split.units, split.n_groups is not None, delta)

    @property
    def _n_units(self) -> int:
        return int(self.units.max()) + 1

    def allowed(self, coverage: float) -> float | None:
        return allowed_misses(self._n_units, coverage, self.delta, self.grouped)

    def least_probability(self, coverage: float) -> float:
        """The cutoff, or -inf if the held-out rows cannot prove this coverage."""
        least = -cutoff(-self.probabilities, self.units, self.allowed(coverage))
        return least - _ROUNDING * abs(least)

    def why_full(self, coverage: float) -> str:
        if self.allowed(coverage) is None:
            return shortage(self._n_units, self.grouped, coverage, self.delta)
        return (
            "Too many held-out rows have a label that the model does not know, or gives no "
            "probability. Fit it on more rows of those classes, or lower coverage."
        )


@stored("certified_classifier")
class CertifiedClassifier(HoldoutMixin, ClassifierMixin, BaseEstimator):
    """Any classifier, with a tight guarantee on its error rate from held-out rows.

    It sets rows aside at random, fits the estimator on the rest, and counts that model's errors
    on them. The same model makes all later predictions: there is no refit. Everything inside
    the wrapper is covered, so put the preprocessing and any search there. See :ref:`certified`.

    Parameters
    ----------
    estimator : classifier
        Any classifier, Pipeline or search. It is cloned.
    holdout : "auto", "all", float or int, default="auto"
        The share or the number of rows to set aside; of groups, if `fit` is given groups.
        "auto" is a quarter, and at most 2,000. "all" is for a ``FrozenEstimator`` that has seen
        none of the rows: nothing is fitted, and every row counts.
    delta : float, default=0.05
        The probability that the guarantee fails.
    random_state : int, RandomState or None, default=0
        Seeds the draw of the held-out rows, together with a hash of the rows, so their order
        does no harm. Do not pick it for the figure that it gives.

    Attributes
    ----------
    estimator_ : classifier
        The model fitted without the held-out rows.
    holdout_ : ndarray
        The positions of the held-out rows, in increasing order.
    generalization_bound_ : float
        With probability ``1 - delta``, the error rate of `estimator_` is at most this.
    bounds_ : skmkl.bounds.HoldoutReport
        The report, with lower limits on each class's `recall` and `precision`, and upper limits
        on the error rate in any `subgroups`.
    classes_ : ndarray
        The labels that `estimator_` knows. A label whose rows were all held out is not one.
    n_features_in_ : int
        The number of columns in `fit`, if the estimator counts them.
    feature_names_in_ : ndarray
        Their names, if the estimator keeps them.

    See Also
    --------
    CertifiedRegressor : The same for regression, with intervals.
    skmkl.bounds.holdout_bound : The bound for a model that is already fitted.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn.preprocessing import StandardScaler
    >>> from skmkl import CertifiedClassifier, MultiKernelSVC
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> pipeline = make_pipeline(StandardScaler(), MultiKernelSVC(bound=None))
    >>> model = CertifiedClassifier(pipeline).fit(X, y)
    >>> model.generalization_bound_ < 0.1
    True
    >>> model.bounds_.recall[1] > 0.85
    True
    """

    _sets: LabelSets | None

    def __init__(
        self,
        estimator: Any,
        *,
        holdout: float | str = "auto",
        delta: float = 0.05,
        random_state: Any = 0,
    ) -> None:
        self.estimator = estimator
        self.holdout = holdout
        self.delta = delta
        self.random_state = random_state

    def _check_targets(self, y: Array) -> Array:
        y = plain_labels(y)
        label_codes(y)
        check_classification_targets(y)
        return y

    def _fit_inner(self, X_train: Any, y: Array, split: Split, params: dict[str, Any]) -> None:
        try:
            super()._fit_inner(X_train, y, split, params)
        except ValueError as error:
            learned, cause = y[split.train], "was held out"
            if np.ndim(params.get("sample_weight", 1)) == 1:
                learned = learned[np.asarray(params["sample_weight"]) != 0]
                cause += " or has a sample_weight of zero"
            unseen = np.setdiff1d(y, learned).tolist()
            if not unseen:
                raise
            raise ValueError(
                f"The estimator could not be fitted: {error}\nEvery row of the classes {unseen} "
                f"{cause}. If that is why, pass more rows of those classes, or lower holdout. The "
                "draw cannot be stratified, because that would break the guarantee."
            ) from error

    def _certify(self, X_held: Any, y: Array, split: Split, **common: Any) -> list[str]:
        truth = y[split.holdout]
        calls = np.asarray(self.estimator_.predict(X_held)).reshape(len(truth))
        wrong = truth != calls
        self.classes_ = getattr(self.estimator_, "classes_", np.unique(y[split.train]))
        if len(self.classes_) == 0:
            raise ValueError(
                "The frozen model has no classes_, and the proofs need its labels to be known "
                "beforehand. Give it that attribute: an array of the labels that it can predict."
            )
        known = np.unique(y[split.train]).tolist() + np.asarray(self.classes_).tolist()
        unseen = tuple(label for label in np.unique(truth).tolist() if label not in known)
        labels = dict.fromkeys(np.unique(y).tolist() + known + np.unique(calls).tolist())
        self.bounds_ = HoldoutReport(
            errors=split.tally(wrong),
            misses={label: split.tally(wrong, truth == label) for label in labels},
            wrong_calls={label: split.tally(wrong, calls == label) for label in labels},
            unseen=unseen,
            by_subgroup=split.by_subgroup(wrong),
            **self._fit_sets(X_held, truth, split, common["unmet"]),
            **common,
        )
        self.generalization_bound_ = self.bounds_.generalization_bound
        if self.bounds_.unmet:
            return [f"There is no guarantee, so the bound is 1. {self.bounds_.reason}"]
        if unseen and len(split.train) == 0:
            return [
                f"The frozen model does not know the classes {list(unseen)}. The bound counts "
                "their rows as errors, and stays valid. Check that y is coded as in its fit."
            ]
        return []

    def _fit_sets(self, X_held: Any, truth: Array, split: Split, unmet: tuple) -> dict[str, Any]:
        """Keep what `predict_set` needs, and return what the report says of it."""
        self._sets = None
        if not hasattr(self.estimator_, "predict_proba"):
            return {}
        probabilities = np.asarray(self.estimator_.predict_proba(X_held), dtype=float)
        if probabilities.shape != (len(truth), len(self.classes_)):
            return {}
        self._sets = LabelSets.of(probabilities, truth, self.classes_, split, float(self.delta))
        least = self._sets.least_probability(SET_COVERAGE)
        if least == -np.inf or unmet:
            return {}
        size = float(np.mean(np.sum(probabilities >= least, axis=1)))
        return {"set_misses": self._sets.allowed(SET_COVERAGE), "set_size": size}

    @available_if(inner_has("predict_proba"))
    def predict_set(self, X: Any, coverage: float = SET_COVERAGE, **params: Any) -> Any:
        """Predict a set of labels for each row, which holds the true one often enough.

        With probability ``1 - delta``, a share `coverage` or more of new rows have their label in
        their set. The set has every class whose probability reaches a cutoff, which comes from
        the held-out rows. It is empty if no class does. See :ref:`certified_sets`.

        Parameters
        ----------
        X : array-like, sparse matrix, table or list
            The rows, as for `predict`.
        coverage : float, default=0.9
            The share of new rows whose set must hold their label. If the held-out rows cannot
            prove so high a share, every set has all the classes, and a warning says why.
        **params : dict
            Passed to the estimator's `predict_proba`.

        Returns
        -------
        ndarray of bool, of shape (n_samples, n_classes)
            Whether each class is in each row's set. The columns follow `classes_`.
        """
        check_number("coverage", coverage, "(0, 1)")
        probabilities = as_floats(self.predict_proba(X, **params))
        if self._sets is None:
            raise ValueError(
                "This model kept no held-out probabilities. Either an earlier release fitted it, "
                "or its predict_proba lacks a column for each class. Fit it again, with a model "
                "that has those columns."
            )
        unmet = " ".join(self.bounds_.unmet)
        least = -np.inf if unmet else self._sets.least_probability(coverage)
        if least == -np.inf:
            reason = unmet or self._sets.why_full(coverage)
            message = f"Every set has all the classes, and no coverage is guaranteed. {reason}"
            warnings.warn(message, UserWarning, stacklevel=2)
        return ~(probabilities < least)  # a class whose probability is NaN stays in

    @available_if(inner_has("predict_proba"))
    def predict_proba(self, X: Any, **params: Any) -> Any:
        """Call the estimator's `predict_proba`. The columns follow `classes_`."""
        return self._call("predict_proba", X, **params)

    @available_if(inner_has("predict_log_proba"))
    def predict_log_proba(self, X: Any, **params: Any) -> Any:
        """Call the estimator's `predict_log_proba`. The columns follow `classes_`."""
        return self._call("predict_log_proba", X, **params)

    @available_if(inner_has("decision_function"))
    def decision_function(self, X: Any, **params: Any) -> Any:
        """Call the estimator's `decision_function`."""
        return self._call("decision_function", X, **params)
