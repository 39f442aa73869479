"""What the certified classifier and regressor share: the fit, and the calls that they pass on.

`HoldoutMixin._fit` shows the fit from start to end. The functions at the end of the file look
for signs that the rows break a condition of the proofs. They can only refuse the rows, withhold a
guarantee or warn, so they may read the held-out rows.
"""

import copy
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn import get_config
from sklearn.base import MetaEstimatorMixin, clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import PredefinedSplit
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from .._data.containers import as_frame, is_distributed, is_frame, take_rows
from .._data.hashing import RowSketch, mixed_seed, row_keys
from .._data.levels import expecting_gaps
from .._data.table import Table
from .._data.targets import (
    in_one_order,
    is_survival,
    label_codes,
    plain_labels,
    read_groups,
    require_same_order,
    target_vector,
)
from .._fit.tasks import draw_seed
from .._gram import merge
from .._persistence import Subclassable
from .._unwrap import (
    all_parts,
    any_part_has,
    find_models,
    frozen_parts,
    group_arguments,
    tags_of,
    weight_argument,
)
from .._utils.arrays import Array
from .._utils.parameters import check_probability
from .._validation.draws import as_columns, clustered, draw_labels, raw_keys
from .split import Split, as_rows, cut_params, draw_split, holds_out_all, take_block

# These methods pass metadata on to the inner estimator's method of the same name.
_ROUTED = "fit", "predict", "predict_proba", "predict_log_proba", "decision_function", "score"
# Dates count as ordered if there are at least `_MIN_DATES`, and the share `_ONE_WAY` of the changes
# between successive dates go the same way. In a random order, half do.
_MIN_DATES, _ONE_WAY = 20, 0.9
_ROWS_TO_JUDGE = 100  # Whether a column of text holds dates is judged on its first rows.
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")  # As text, these sort as the dates do.

_NEAR_COPIES = (
    "Most rows have near copies, as repeated measurements of one subject do, so the held-out rows "
    "say nothing about a new subject. Pass groups to fit, with each row's subject. If the rows are "
    "independent, give each its own group: groups=numpy.arange(len(y))."
)
_IN_TIME_ORDER = (
    "The rows are in the order of the dates in {}. Rows are held out at random, so the guarantee "
    "is about the same period, and may be false for later rows. To test on those, fit the model "
    'on the earlier rows, wrap it in FrozenEstimator, and pass the later rows with holdout="all". '
    "That covers independent rows like those later ones, and no change after them."
)
_FROZEN = (
    "{} is frozen, so it was fitted before any rows were held out. The guarantee is false if it "
    "has seen any of the rows given to fit: remove FrozenEstimator, so that it is fitted here. If "
    'the whole model was fitted on other rows, pass holdout="all", so that every row counts.'
)


def inner_has(method: str) -> Callable[[Any], bool]:
    """Return a test of whether the wrapped model has this method, for `available_if`.

    The wrapper then has the method only if that model does. The test looks at `estimator_`, or
    before a fit at `estimator`.
    """
    return lambda self: hasattr(getattr(self, "estimator_", self.estimator), method)


class HoldoutMixin(Subclassable, MetaEstimatorMixin):
    """Fits `estimator` on some rows, and predicts with it. A subclass tests it on the others."""

    # With metadata routing, the inner model's own request decides whether weights are passed.
    __metadata_request__fit = {"groups": True, "subgroups": True, "sample_weight": UNUSED}
    __metadata_request__score = {"sample_weight": UNUSED}

    estimator: Any
    holdout: float | str
    delta: float
    random_state: Any
    _row_sketch: RowSketch | None  # It recognises the rows given to `fit` when they come again.
    _columns: Array | None  # For precomputed kernels, the columns that belong to training rows.

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        groups: Any = None,
        sample_weight: Any = None,
        subgroups: Any = None,
        **params: Any,
    ) -> Any:
        """Set rows aside, fit the estimator on the rest, and bound that model.

        Parameters
        ----------
        X : array-like, sparse matrix, table or list
            The rows, in any form that the estimator takes. Precomputed kernels have a row and a
            column for each sample.
        y : array-like of shape (n_samples,)
            The targets.
        groups : array-like of shape (n_samples,), default=None
            Labels for rows that belong together, such as one patient's. Whole groups are then
            held out, and the guarantee is about a new group. An inner search or step that takes
            groups gets those of its rows. Without groups, the copies that resampling made are
            held out together and count once, and near copies leave no guarantee.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights for the estimator's `fit`; in a Pipeline, for its last step. They do not enter
            the guarantee.
        subgroups : array-like of shape (n_samples,), default=None
            Each row's part of the population, such as its region. ``bounds_.subgroups`` then has
            a limit for each part. They change neither the draw nor the model.
        **params : dict
            Passed to the estimator's `fit`; with metadata routing, as it requests. Those with
            an item for each row are cut to its rows.

        Returns
        -------
        self
            The fitted estimator.
        """
        if sample_weight is not None:
            params["sample_weight"] = sample_weight
        require_same_order(X, y=y, groups=groups, subgroups=subgroups, **params)
        self._check_parameters()
        # The work is done on a draft, so that a fit that fails leaves the wrapper as it was.
        draft = copy.copy(self)
        draft.__dict__ = {key: value for key, value in vars(self).items() if not key.endswith("_")}
        for message in draft._fit(X, y, groups, subgroups, params):
            warnings.warn(message, UserWarning, stacklevel=2)
        self.__dict__ = draft.__dict__
        return self

    def _fit(self, X: Any, y: Any, groups: Any, subgroups: Any, params: dict) -> list[str]:
        """Hold rows out, fit a clone of the estimator on the rest, and test that model.

        The fitted attributes are set on `self`. The arguments are those of `fit`, with any sample
        weights among the `params`. Return the messages of the warnings that `fit` should give.
        """
        is_drawn = not holds_out_all(self.holdout)  # Otherwise the model is already fitted.
        precomputed = (tags := tags_of(self.estimator)) is not None and tags.input_tags.pairwise
        # X is `pairwise` if its columns stand for its own rows, and so must be cut with them. With
        # holdout="all", the columns of precomputed kernels stand for the rows of an earlier fit.
        pairwise = precomputed and is_drawn
        X = self._read_kernels(X, reset=True) if pairwise else as_rows(X)
        y = self._read_targets(X, y)
        if pairwise and X.shape[0] != X.shape[1]:
            raise ValueError(
                f"The precomputed X has shape {X.shape}. In fit it must be square, with a row and "
                "a column for each sample. Stack several kernels with np.stack(grams, axis=-1)."
            )
        weighted = any(key.endswith("sample_weight") and params[key] is not None for key in params)
        if weighted and not is_drawn:
            raise ValueError(
                'sample_weight would have no effect with holdout="all": nothing is fitted, and the '
                "guarantee counts every row equally. Leave the weights out."
            )
        if isinstance(self.estimator, FrozenEstimator) and not pairwise:
            _refuse_training_rows(self.estimator, X, y)

        # Rows with the same value in `units` are held out together. They are a group, or a row and
        # its resampled copies.
        keys = raw_keys(X, pairwise)  # Each row gets a hash.
        are_classes = is_classifier(self)
        targets = np.unique(y, return_inverse=True)[1] if are_classes else y
        if groups is None:
            units = draw_labels(X, y, are_classes=are_classes, pairwise=precomputed, keys=keys)
        else:
            names, units = read_groups(groups, len(y))
            groups = names[units]  # The inner fit gets them as a plain vector.
        # A fixed seed would hold out the same positions of every sorted sample, so it is mixed with
        # a hash of the rows and the targets.
        seed = mixed_seed(draw_seed(self.random_state), keys, targets)
        split = draw_split(units, groups is not None, self.holdout, seed, subgroups)

        def take(rows: Array) -> Any:
            """Return some rows of X. Precomputed kernels keep only the training rows' columns."""
            return take_block(X, rows, split.train) if pairwise else take_rows(X, rows, lazy=True)

        params = cut_params(self._fit_params(groups, params), len(y), split.train)
        self.estimator_ = clone(self.estimator, safe=False)  # A plain object is copied.
        if is_drawn:
            self._fit_inner(take(split.train), y, split.train, params)
        if not hasattr(self.estimator_, "predict"):  # A search may gain it only from its winner.
            raise ValueError(
                f"The fitted {type(self.estimator).__name__} has no predict, so there is nothing "
                "to bound. End a Pipeline with a model, and give a search refit=True."
            )
        self.holdout_ = split.set_aside
        self._row_sketch = RowSketch.of(X if pairwise else as_columns(X), row_keys(y))
        self._columns = split.train if pairwise else None
        for name in "n_features_in_", "feature_names_in_":
            if not pairwise and hasattr(self.estimator_, name):
                setattr(self, name, getattr(self.estimator_, name))

        dates = next(_ordered_dates(X), None) if is_drawn else None
        # A doubt is a warning that the report repeats. An unmet condition withholds the guarantee.
        doubts = [_IN_TIME_ORDER.format(dates)] if dates else []
        is_dependent = groups is None and not precomputed and self._sees_near_copies(X, y, keys)
        frozen = frozen_parts(self.estimator)
        fields = {
            "delta": float(self.delta),
            "n_samples": len(split.holdout),
            "n_copies": len(split.set_aside) - len(split.holdout),
            "n_groups": split.n_groups,
            "frozen": frozen,
            "precomputed": precomputed,
            "weighted": weighted,
            "is_drawn": is_drawn,
            "doubts": tuple(doubts),
            "unmet": (_NEAR_COPIES,) if is_dependent else (),
        }
        # Held-out rows may have categories or missing values that the training rows lack. That is
        # not the user's mistake, so the warnings about them are silenced.
        with expecting_gaps() if is_drawn else nullcontext():
            X_held = X if len(split.holdout) == len(y) else take(split.holdout)
            messages = doubts + self._certify(X_held, y, split, fields)
        return [*messages, _FROZEN.format(", ".join(frozen))] if frozen and is_drawn else messages

    def _certify(self, X_held: Any, y: Array, split: Split, fields: dict[str, Any]) -> list[str]:
        """Test `estimator_` on the held-out rows, set `bounds_`, and return warning messages.

        `y` has the targets of all the rows. `fields` are the arguments of the report that the
        classifier and the regressor have in common.
        """
        raise NotImplementedError

    def _check_parameters(self) -> None:
        """Refuse a bad delta, and an estimator that this wrapper cannot certify."""
        check_probability("delta", self.delta)
        name, inner = type(self).__name__, self.estimator
        if isinstance(inner, type) or not hasattr(inner, "fit"):
            raise ValueError(f"{name} needs an estimator; got {inner!r}. Pass an instance of one.")
        if any_part_has(inner, "predict_survival"):
            raise ValueError(
                f"{name} cannot certify AutoKernelSurvival: a censored row's error is unknown, so "
                "there is nothing to count. Estimate its concordance with cross_val_score."
            )
        tags, wanted = tags_of(inner), get_tags(self).estimator_type
        if tags and tags.estimator_type not in (wanted, None):
            raise ValueError(
                f"{name} needs a {wanted}, and {type(inner).__name__} is a {tags.estimator_type}. "
                "Wrap a classifier in CertifiedClassifier, and a regressor in CertifiedRegressor."
            )
        if holds_out_all(self.holdout) and not isinstance(inner, FrozenEstimator):
            raise ValueError(
                'holdout="all" leaves no row to fit on. Fit the whole model on other rows, and '
                "pass FrozenEstimator(model); or give holdout a share or a count."
            )

    def _read_targets(self, X: Any, y: Any) -> Array:
        """Return y as a vector of labels, or for a regressor of floats."""
        name = type(self).__name__
        if np.ma.is_masked(y):
            raise ValueError("y has masked values. Drop those rows, or give them targets.")
        if not is_survival(y) and np.prod(getattr(y, "shape", ())[1:]) > 1:
            raise ValueError(f"{name} bounds one target: y should be a 1d array. Fit one for each.")
        if not is_classifier(self):
            return target_vector(name, y, X, np.float64)
        labels = plain_labels(target_vector(name, y, X, dtype=None))
        label_codes(labels)  # This refuses labels of mixed types.
        check_classification_targets(labels)
        return labels

    def _read_kernels(self, X: Any, reset: bool = False) -> Any:
        """Check precomputed kernels or distances, and return them as an array or a CSR matrix.

        With `reset`, as in a fit, their number of columns is recorded. Otherwise it must match.
        """
        finite = "allow-nan" if get_tags(self).input_tags.allow_nan else True
        options = {"accept_sparse": "csr", "allow_nd": True, "dtype": None}
        return validate_data(self, X, reset=reset, ensure_all_finite=finite, **options)

    def _fit_params(self, groups: Any, params: dict[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments for the inner `fit`, still with an item for every row.

        With metadata routing, the inner estimator gets what it requests. Without it, the groups and
        the weights get the names under which they reach the right step, such as
        "svc__sample_weight".
        """
        if get_config()["enable_metadata_routing"]:
            return self._route("fit", params if groups is None else params | {"groups": groups})
        named = {} if groups is None else dict.fromkeys(group_arguments(self.estimator), groups)
        if "sample_weight" in params:
            named[weight_argument(self.estimator)] = params.pop("sample_weight")
        return named | params

    def _fit_inner(self, X_train: Any, y: Array, train: Array, params: dict[str, Any]) -> None:
        """Fit `estimator_`, and explain a failure that the holding out of rows may have caused."""
        try:
            self.estimator_.fit(X_train, y[train], **params)
        except IndexError as error:  # Folds that list positions may refer to rows that are gone.
            splitters = [getattr(part, "cv", None) for part in all_parts(self.estimator)]
            if not any(isinstance(cv, list | tuple | PredefinedSplit) for cv in splitters):
                raise
            raise ValueError(
                f"The estimator's cv lists row positions, but it gets only {len(train)} of the "
                f"{len(y)} rows. Give it a number of folds, or a splitter such as GroupKFold."
            ) from error
        except ValueError as error:  # A class may have lost all its rows, or all that have weight.
            weights = np.asarray(params.get("sample_weight", 1))
            learned = y[train][weights != 0] if weights.ndim == 1 else y[train]
            cause = "was held out" + " or has a sample_weight of zero" * (weights.ndim == 1)
            if not is_classifier(self) or not (unseen := np.setdiff1d(y, learned).tolist()):
                raise
            raise ValueError(
                f"The estimator could not be fitted: {error}\nEvery row of the classes {unseen} "
                f"{cause}. If that is why, pass more rows of those classes, or lower holdout. The "
                "draw cannot be stratified, because that would break the guarantee."
            ) from error

    def _sees_near_copies(self, X: Any, y: Array, keys: Array) -> bool:
        """Tell whether the rows come in tight clusters, as repeated measurements of a subject do.

        The held-out rows would then be too similar to the training rows to prove anything. `keys`
        are the rows' hashes, which serve to leave exact copies out of the test. Dask arrays are not
        tested.
        """
        if is_distributed(X):
            return False
        # An AutoKernel model inside has looked for near copies in the columns that it reads. Those
        # may be a subset or transformed, and so may show clusters that the raw rows hide.
        if find_models(self.estimator_, lambda model: getattr(model, "_saw_near_copies", False)):
            return True
        targets, codes = np.unique(y, return_inverse=True)
        distinct = merge(keys, codes, np.ones(len(y)), by_label=False)[0]
        return clustered(as_columns(X), distinct, len(targets) if is_classifier(self) else 1)

    def _sketched(self, X: Any, y: Any) -> tuple[RowSketch | None, Any, Array]:
        """Return (sketch, rows, codes), to test whether X and y are the rows that `fit` was given.

        The sketch is the stored summary of the rows given to `fit`. `rows` is X, and `codes` is a
        hash of each target, in the form that the sketch's methods take. `Found.recognises` makes
        the comparison.
        """
        rows = as_columns(as_rows(X)) if self._columns is None else self._read_kernels(X)
        return self._row_sketch, rows, row_keys(self._read_targets(rows, y))

    def _route(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments for the inner method: with routing, only those that it requests."""
        if params and get_config()["enable_metadata_routing"]:
            return dict(process_routing(self, method, **params)["estimator"][method])
        return params

    def _inner_rows(self, X: Any) -> Any:
        """Check that the wrapper is fitted, and return new rows X as `estimator_` takes them.

        Only precomputed kernels change. They come with a column for every row that `fit` was given,
        and the columns of the held-out rows are dropped, since `estimator_` never saw those.
        """
        check_is_fitted(self)
        if self._columns is None:
            return X
        kernels = self._read_kernels(X)
        return take_block(kernels, np.arange(kernels.shape[0]), self._columns)

    def _call(self, method: str, X: Any, **params: Any) -> Any:
        """Call a method of the fitted `estimator_` on new rows, and pass the arguments on."""
        rows = self._inner_rows(X)
        return getattr(self.estimator_, method)(rows, **self._route(method, params))

    def predict(self, X: Any, **params: Any) -> Any:
        """Predict with the model that the guarantee is about.

        Parameters
        ----------
        X : array-like, sparse matrix, table or list
            The rows. Precomputed kernels have a column for every row that `fit` was given,
            held out or not.
        **params : dict
            Passed to the estimator.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predictions of `estimator_`.
        """
        return self._call("predict", X, **params)

    def score(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> float:
        """Give a classifier's accuracy, or a regressor's R², whatever scorer a search inside has.

        Parameters
        ----------
        X : array-like, sparse matrix, table or list
            The rows, as for `predict`.
        y : array-like of shape (n_samples,)
            The true targets.
        sample_weight : array-like of shape (n_samples,), default=None
            The rows' weights in the score.
        **params : dict
            Passed to the estimator's `predict`.

        Returns
        -------
        float
            The score of the predictions.
        """
        X, y, sample_weight = in_one_order(X, y, sample_weight)
        if sample_weight is not None:
            params["sample_weight"] = sample_weight
        params = self._route("score", params)
        weights = params.pop("sample_weight", None)
        rows = self._inner_rows(X)
        metric = accuracy_score if is_classifier(self) else r2_score
        return float(metric(y, self.estimator_.predict(rows, **params), sample_weight=weights))

    @available_if(inner_has("score_samples"))
    def score_samples(self, X: Any) -> Any:
        """Call the estimator's `score_samples`, on rows as for `predict`."""
        return self._call("score_samples", X)

    @available_if(inner_has("view_contributions"))
    def view_contributions(self, X: Any) -> Any:
        """Call the estimator's `view_contributions`, on rows as for `predict`."""
        return self._call("view_contributions", X)

    @available_if(inner_has("feature_contributions"))
    def feature_contributions(self, X: Any) -> Any:
        """Call the estimator's `feature_contributions`, on rows as for `predict`."""
        return self._call("feature_contributions", X)

    @property
    def feature_importances_(self) -> Any:
        """The fitted estimator's `feature_importances_`, if it has them."""
        return self.estimator_.feature_importances_

    @property
    def view_importances_(self) -> Any:
        """The fitted estimator's `view_importances_`, if it has them."""
        return self.estimator_.view_importances_

    @property
    def _repr_html_(self) -> Callable[[], str]:
        """A function that gives scikit-learn's diagram of the wrapper, below its guarantee."""
        diagram = super()._repr_html_  # type: ignore[misc]
        guarantee = self.bounds_._repr_html_() if hasattr(self, "bounds_") else ""
        return lambda: guarantee + diagram()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        """Return the forms in which a notebook may show the wrapper."""
        html = {"text/html": self._repr_html_()} if hasattr(self, "_repr_html_") else {}
        return {"text/plain": repr(self)} | html

    def get_metadata_routing(self) -> MetadataRouter:
        """Get the routing: `fit` takes groups and subgroups, and the rest is passed on."""
        mapping = MethodMapping()
        for method in _ROUTED:
            mapping.add(caller=method, callee=method)
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        return router.add(estimator=self.estimator, method_mapping=mapping)

    def __sklearn_tags__(self) -> Tags:
        """Take over the inner estimator's tags, since it decides which inputs are accepted."""
        tags = super().__sklearn_tags__()
        if inner := tags_of(self.estimator):
            # With holdout="all", precomputed columns belong to an earlier fit, and must not be cut.
            pairwise = inner.input_tags.pairwise and not holds_out_all(self.holdout)
            tags.input_tags = replace(inner.input_tags, pairwise=pairwise)
            tags.non_deterministic = inner.non_deterministic
            tags.no_validation = inner.no_validation
            tags.target_tags.positive_only = inner.target_tags.positive_only
            if tags.classifier_tags and inner.classifier_tags:
                tags.classifier_tags = replace(inner.classifier_tags, multi_label=False)
            if tags.regressor_tags and inner.regressor_tags:
                tags.regressor_tags = replace(inner.regressor_tags)
        return tags


def _refuse_training_rows(frozen: FrozenEstimator, X: Any, y: Array) -> None:
    """Refuse rows that a frozen model was fitted on, since they would give a false guarantee.

    Only skmkl's models can recognise their training rows, by their method `_sketched`.
    """
    models = find_models(frozen, lambda model: hasattr(model, "_sketched"))
    if any(found.was_trained_on(X, y) for found in models):
        raise ValueError(
            "The frozen model was fitted on these rows, or on many of them, so they can prove "
            "nothing about it. Pass only rows that it has never seen; or remove FrozenEstimator "
            'and holdout="all", so that it is fitted here without some rows.'
        )


def _ordered_dates(X: Any) -> Iterator[str]:
    """Yield the name of the index, and of each column of X, whose dates mostly rise or fall.

    Such rows are probably a time series, and a random split proves nothing about its future. Text
    counts as dates if it starts with YYYY-MM-DD.
    """
    if is_frame(X):
        index = nw.maybe_get_index(as_frame(X))
        if index is not None and index.dtype.kind == "M" and _are_ordered(index.dropna()):
            yield "the index"
    elif not (isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "OM"):
        return  # Only a data frame, or an array of objects or of dates, can hold dates.
    table = Table.of(X)
    for column in table.columns(np.flatnonzero(~table.is_number)):
        dates = column.values[~column.missing]
        is_iso = all(_ISO_DATE.match(str(cell)) for cell in dates[:_ROWS_TO_JUDGE])
        dates = dates.astype(str) if is_iso else dates
        if (is_iso or column.kind == "time") and _are_ordered(dates):
            yield f"column {column.label!r}"


def _are_ordered(dates: Any) -> bool:
    """Tell whether these dates, none of them missing, mostly increase or mostly decrease.

    Fewer than `_MIN_DATES` dates never count as ordered.
    """
    n_rises, n_falls = int(np.sum(dates[1:] > dates[:-1])), int(np.sum(dates[1:] < dates[:-1]))
    needed = max(2, _ONE_WAY * (n_rises + n_falls))
    return len(dates) >= _MIN_DATES and max(n_rises, n_falls) >= needed
