"""The two wrappers that give any model a guarantee from held-out rows.

`wrapper.py` has the fit that they share, which sets rows aside and fits the model on the rest. Each
class here then tests that model on the rows set aside, in `_certify`, and makes the report. The
sets of labels and the intervals are both split conformal predictions: see `ConformalScores` in
`split.py`. doc/proofs_holdout.rst proves the guarantees.
"""

import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from .._data.containers import is_distributed
from .._persistence import stored
from .._unwrap import Found, any_part_has, find_models, tags_of
from .._utils.arrays import Array
from .._utils.parameters import check_flag, check_probability
from ..bounds._holdout_report import SET_COVERAGE, HoldoutReport, IntervalReport
from .split import ConformalScores, Split
from .wrapper import HoldoutMixin, inner_has

# A row's probabilities may round differently in another batch, so the held-out ones are lowered by
# this factor. Otherwise all the rows that tie with the cutoff could drop below it.
_ROUNDED_DOWN = 1 - 1e-9
# No factor can widen a range of zero. So where the two quantiles coincide, the half-width is taken
# to be this share of the training targets' standard deviation.
_POINT_WIDTH = 0.01

_UNKNOWN_LABELS = (
    "Too many held-out rows have a label that the model does not know, or gives no probability. "
    "Fit it on more rows of those classes, or lower coverage."
)
_NO_QUANTILES = (
    "adaptive=True needs a model with predict_quantiles(X, quantiles), and {} has none. Use "
    "AutoKernelRegressor, alone or as the last step of a Pipeline; or pass adaptive=False."
)
_BAD_PREDICTIONS = (
    "Too many held-out rows have a prediction that is NaN or infinite, or a negative target, which "
    "this model can never predict. Use an estimator that can predict every row's target."
)
_BAD_QUANTILES = (
    "For too many of the held-out rows the two quantiles coincide and miss the target, or are NaN "
    "or infinite. Use other quantiles, or pass adaptive=False."
)


@stored("certified_classifier")
@dataclass(eq=False, repr=False)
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

    estimator: Any
    _: KW_ONLY
    holdout: float | str = "auto"
    delta: float = 0.05
    random_state: Any = 0
    # For `predict_set`: minus the probability of each held-out row's label, if the model gives one.
    _sets: ConformalScores | None = field(init=False)

    def _certify(self, X_held: Any, y: Array, split: Split, fields: dict[str, Any]) -> list[str]:
        """Count the fitted model's errors on the held-out rows `X_held`, and set `bounds_`.

        It also sets `classes_` and `generalization_bound_`, and calibrates `predict_set`. `y` has
        the labels of all the rows, and `fields` are further arguments of the report. Return the
        messages of the warnings that `fit` should give.
        """
        truth = y[split.holdout]
        learned = np.unique(y[split.train])
        self.classes_ = getattr(self.estimator_, "classes_", learned)
        if len(self.classes_) == 0:
            raise ValueError(
                "The frozen model has no classes_, and the proofs need its labels to be known "
                "beforehand. Give it that attribute: an array of the labels that it can predict."
            )
        predicted = np.asarray(self.estimator_.predict(X_held)).reshape(len(truth))
        is_wrong = truth != predicted
        # The report lists every label. Those that the model could not know are `unseen`.
        known = learned.tolist() + np.asarray(self.classes_).tolist()
        unseen = [label for label in np.unique(truth).tolist() if label not in known]
        labels = dict.fromkeys(np.unique(y).tolist() + known + np.unique(predicted).tolist())
        set_fields = self._fit_sets(X_held, truth, split)
        self.bounds_ = HoldoutReport(
            errors=split.tally(is_wrong),
            misses={label: split.tally(is_wrong, truth == label) for label in labels},
            wrong_calls={label: split.tally(is_wrong, predicted == label) for label in labels},
            unseen=tuple(unseen),
            by_subgroup=split.tally_subgroups(is_wrong),
            # With a broken condition, no coverage is claimed for `predict_set`.
            **(fields if fields["unmet"] else fields | set_fields),
        )
        self.generalization_bound_ = self.bounds_.generalization_bound
        if self.bounds_.unmet:
            return [f"There is no guarantee, so the bound is 1. {self.bounds_.reason}"]
        message = (
            f"The frozen model does not know the classes {unseen}. The bound counts their rows as "
            "errors, and stays valid. Check that y is coded as in its fit."
        )
        return [message] if unseen and not self.bounds_.is_drawn else []

    def _fit_sets(self, X_held: Any, truth: Array, split: Split) -> dict[str, Any]:
        """Calibrate `predict_set` by split conformal prediction, and store the scores in `_sets`.

        A held-out row's score is minus the predicted probability of its true label, `truth`, and is
        infinite if the model gives that label no probability. Return the report's `set_misses` and
        `set_size` at the default coverage. The dict is empty if the model has no probabilities, or
        if that coverage cannot be proved.
        """
        self._sets = None
        if not hasattr(self.estimator_, "predict_proba"):
            return {}
        probabilities = np.asarray(self.estimator_.predict_proba(X_held), dtype=float)
        if probabilities.shape != (len(truth), len(self.classes_)):
            return {}
        is_true = (truth[:, None] == np.asarray(self.classes_)) & np.isfinite(probabilities)
        scores = -_ROUNDED_DOWN * np.where(is_true, probabilities, -np.inf).max(axis=1)
        self._sets = ConformalScores(scores, split.units, bool(split.n_groups), float(self.delta))
        cutoff, n_misses = self._sets.cutoff(SET_COVERAGE)
        size = float(np.mean(np.sum(probabilities >= -cutoff, axis=1)))
        return {"set_misses": n_misses, "set_size": size} if cutoff < np.inf else {}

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
        check_probability("coverage", coverage)
        probabilities = _as_floats(self.predict_proba(X, **params))
        if self._sets is None:
            raise ValueError(
                "This model kept no held-out probabilities: an earlier release fitted it, or its "
                "predict_proba lacks a column for each class. Fit it again, with such columns."
            )
        cutoff = np.inf if self.bounds_.unmet else self._sets.cutoff(coverage)[0]
        if cutoff == np.inf:
            cause = " ".join(self.bounds_.unmet) or self._sets.shortage(coverage) or _UNKNOWN_LABELS
            message = f"Every set has all the classes, and no coverage is guaranteed. {cause}"
            warnings.warn(message, UserWarning, stacklevel=2)
        # The scores are minus the probabilities. Unlike >=, "not <" keeps a class that has a NaN.
        return ~(probabilities < -cutoff)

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


@stored("certified_regressor")
@dataclass(eq=False, repr=False)
class CertifiedRegressor(HoldoutMixin, RegressorMixin, BaseEstimator):
    """Any regressor, with intervals whose coverage is guaranteed by held-out rows.

    It sets rows aside at random, fits the estimator on the rest, and takes a radius from that
    model's residuals on them. With probability ``1 - delta``, a share `coverage` or more of new
    targets lie within the radius of their predictions. There is no refit. See :ref:`certified`.

    Parameters
    ----------
    estimator : regressor
        Any regressor, Pipeline or search, for one target. It is cloned.
    coverage : float, default=0.9
        The share of new targets that the intervals must contain. At the default `delta`, 0.9
        needs 29 held-out rows.
    holdout : "auto", "all", float or int, default="auto"
        The share or the number of rows to set aside; of groups, if `fit` is given groups.
        "auto" is a quarter, and at most 2,000. "all" is for a ``FrozenEstimator`` that has seen
        none of the rows: nothing is fitted, and every row counts.
    delta : float, default=0.05
        The probability that the guarantee fails.
    random_state : int, RandomState or None, default=0
        Seeds the draw of the held-out rows, together with a hash of the rows, so their order
        does no harm. Do not pick it for the figure that it gives.
    adaptive : bool, default=False
        Whether each interval follows its row. It is then the range between the two quantiles
        that hold a share `coverage`, stretched or shrunk about its middle by the factor that the
        held-out rows call for. The model needs ``predict_quantiles(X, quantiles)``, as
        :class:`AutoKernelRegressor` has; it may end a Pipeline, or be inside a search.

    Attributes
    ----------
    estimator_ : regressor
        The model fitted without the held-out rows.
    holdout_ : ndarray
        The positions of the held-out rows, in increasing order.
    radius_ : float
        Half the width of every interval; with `adaptive`, the factor on the quantiles' range. If
        too few rows were held out it is infinite, and `fit` warns and says how many are needed.
    bounds_ : skmkl.bounds.IntervalReport
        The report, with lower limits on the coverage in any `subgroups`.
    n_features_in_ : int
        The number of columns in `fit`, if the estimator counts them.
    feature_names_in_ : ndarray
        Their names, if the estimator keeps them.

    See Also
    --------
    CertifiedClassifier : The same for classification.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import RidgeCV
    >>> from skmkl import CertifiedRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = CertifiedRegressor(RidgeCV(), coverage=0.8).fit(X, y)
    >>> model.predict_interval(X[:3]).shape
    (3, 2)
    >>> model.bounds_.coverage >= 0.8
    True
    """

    estimator: Any
    _: KW_ONLY
    coverage: float = 0.9
    holdout: float | str = "auto"
    delta: float = 0.05
    random_state: Any = 0
    adaptive: bool = False
    _least_target: float = field(init=False)  # The intervals stop here: at 0, or minus infinity.
    _point_width: float = field(init=False)  # The half-width where the two quantiles coincide.

    def _has_quantiles(self) -> bool:
        """Tell whether the estimator, or one inside it, has `predict_quantiles`."""
        return any_part_has(self.estimator, "predict_quantiles")

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_probability("coverage", self.coverage)
        check_flag("adaptive", self.adaptive)
        if self.adaptive and not self._has_quantiles():
            raise ValueError(_NO_QUANTILES.format(type(self.estimator).__name__))

    def _certify(self, X_held: Any, y: Array, split: Split, fields: dict[str, Any]) -> list[str]:
        """Calibrate the intervals on the held-out rows, and set `radius_` and `bounds_`.

        This is split conformal prediction. A row's interval is centre ± radius * half-width, and
        the radius is the smallest that holds enough held-out targets to prove `coverage`. Without
        `adaptive`, the centre is the prediction and the half-width is 1; with it, both come from
        two predicted quantiles. `y` has the targets of all the rows, and `fields` are further
        arguments of the report. Return the messages of the warnings that `fit` should give.
        """
        # The proof lets the form of the intervals depend on the training targets, and no others.
        truth, y_train = y[split.holdout], y[split.train]
        self._point_width = _POINT_WIDTH * y_train.std() if len(y_train) else 0.0
        none_is_negative = self.adaptive and len(y_train) > 0 and y_train.min() >= 0
        self._least_target = 0.0 if none_is_negative or self._find(_is_never_negative) else -np.inf

        tail = round((1 - float(self.coverage)) / 2, 15)  # This gives 0.05, and not 0.04999...
        levels = (tail, 1 - tail) if self.adaptive else None
        if levels:
            centres, half_widths = map(np.asarray, self._quantile_ranges(X_held, levels))
        else:
            centres, half_widths = np.asarray(self.estimator_.predict(X_held), float), np.ones(1)
        scores = _radii_to_reach(truth, centres.reshape(len(truth)), half_widths)
        scores[truth < self._least_target] = np.inf  # No interval reaches down to them.

        conformal = ConformalScores(scores, split.units, bool(split.n_groups), float(self.delta))
        reason = " ".join(fields["unmet"]) or conformal.shortage(self.coverage)
        self.radius_, n_misses = (np.inf, 0.0) if reason else conformal.cutoff(self.coverage)
        is_missed = scores > self.radius_
        if self.radius_ == np.inf:
            reason = reason or (_BAD_QUANTILES if self.adaptive else _BAD_PREDICTIONS)
        elif not conformal.grouped:
            # The subgroups' proof needs exactly `n_misses` misses, so ties are broken at random.
            is_missed[np.lexsort((split.tie_breaks, -scores))[: round(n_misses)]] = True
        fields["by_subgroup"] = split.tally_subgroups(is_missed)
        self.bounds_ = IntervalReport(
            radius=self.radius_, allowed=n_misses, reason=reason, levels=levels, **fields
        )
        return [f"The intervals are infinite. {reason}"] if reason else []

    def _find(self, is_wanted: Callable[[Any], bool]) -> Found | None:
        """Find a model that `is_wanted` accepts in `estimator_`, which may be a Pipeline or search.

        Return None if there is none, or if a calibration or a threshold changes its predictions.
        """
        models = find_models(self.estimator_, is_wanted)
        return models[0] if models and not models[0].is_recalibrated else None

    def _inner_quantiles(self, X: Any, *args: Any, **params: Any) -> Any:
        """Call `predict_quantiles` on the model inside `estimator_`, after the steps before it.

        A Pipeline or a search does not forward that method, so the model is looked up here.
        """
        found = self._find(lambda model: hasattr(model, "predict_quantiles"))
        if found is None:
            raise ValueError(_NO_QUANTILES.format(type(self.estimator).__name__))
        return found.model.predict_quantiles(found.transform(X), *args, **params)

    def _quantile_ranges(self, X: Any, levels: tuple[float, float], **params: Any) -> tuple:
        """Return the centres and half-widths of the adaptive intervals, before `radius_` applies.

        Each row's interval runs between the model's quantiles at the two `levels`. Both results
        have shape (n_rows,). The half-widths are later multiplied by `radius_`, which could not
        widen a half-width of 0. So where the quantiles coincide, it is the small `_point_width`.
        """
        ends = _as_floats(self._inner_quantiles(X, list(levels), **params))
        if ends.shape[1:] not in ((2,), (2, 1)):
            raise ValueError(f"predict_quantiles gave shape {ends.shape}; wanted (n_samples, 2).")
        low, high = ends.reshape(-1, 2).T
        # A model's quantiles may cross, or be infinite. A centre that is not finite is a miss.
        with np.errstate(invalid="ignore"):
            return (low + high) / 2, np.where(low == high, self._point_width, abs(high - low) / 2)

    @available_if(_has_quantiles)
    def predict_quantiles(self, X: Any, *args: Any, **params: Any) -> Any:
        """Call the estimator's `predict_quantiles`. These are estimates, with no guarantee."""
        return self._inner_quantiles(self._inner_rows(X), *args, **params)

    def predict_interval(self, X: Any, **params: Any) -> Any:
        """Predict an interval for each row.

        The coverage is over new rows as a whole. It is not promised for each row. For parts of
        the population, pass `subgroups` to `fit`.

        Parameters
        ----------
        X : array-like, sparse matrix, table or list
            The rows, as for `predict`.
        **params : dict
            Passed to the estimator's `predict`; with `adaptive`, to its `predict_quantiles`.

        Returns
        -------
        ndarray of shape (n_samples, 2)
            The lower and the upper ends: the predictions, less and plus `radius_`; or with
            `adaptive` the stretched quantiles. They stop at 0 for a model of amounts, such as one
            with the Poisson loss, and with `adaptive` wherever no training target is negative.
            If `radius_` is infinite, every interval is the whole line.
        """
        check_is_fitted(self)
        if levels := self.bounds_.levels:
            centres, half_widths = self._quantile_ranges(self._inner_rows(X), levels, **params)
        else:
            centres, half_widths = _as_floats(self.predict(X, **params)).reshape(-1), np.ones(1)
        offsets = np.array([-self.radius_, self.radius_])
        if self.radius_ == np.inf:
            # Every interval is the whole line, even where a centre is NaN or a half-width is 0.
            return np.zeros_like(centres)[:, None] + offsets
        return np.maximum(centres[:, None] + half_widths[:, None] * offsets, self._least_target)


def _is_never_negative(model: Any) -> bool:
    """Tell whether a model takes only targets that are not negative, as with the Poisson loss."""
    return (tags := tags_of(model)) is not None and tags.target_tags.positive_only


def _as_floats(values: Any) -> Any:
    """Return a model's output as an array of floats. A Dask array stays lazy."""
    return (values if is_distributed(values) else np.asarray(values)).astype(float)


def _radii_to_reach(y: Array, centres: Array, half_widths: Array) -> Array:
    """Return for each row the least radius t at which ``centre ± t * half_width`` holds its y.

    This is the row's conformal score, |y - centre| / half_width, and is infinite if the centre is
    not finite. It is rounded up, so that the interval holds y in floating point too. Otherwise, if
    many targets are tied, an end that was rounded inwards could miss all of them.
    """
    with np.errstate(all="ignore"):
        residuals = np.abs(y - centres)
        # Where the subtraction or the division rounded down, take the next float above.
        is_short = (centres - residuals > y) | (centres + residuals < y)
        residuals = np.where(is_short, np.nextafter(residuals, np.inf), residuals)
        radii = np.where(residuals == 0, 0, residuals / half_widths)  # This avoids 0 / 0.
        radii = np.where(radii * half_widths < residuals, np.nextafter(radii, np.inf), radii)
    return np.where(np.isfinite(centres), radii, np.inf)
