"""The fit that the certified classifier and regressor share.

Signs that the rows break a condition of the proofs.

They can only refuse the rows, withhold a figure or warn, so they may read the held-out rows.
"""

import copy
import re
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import column_or_1d, get_tags
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.validation import validate_data

from .. import _persistence
from .._data.containers import (
    as_frame,
    is_distributed,
    is_frame,
    n_rows,
    take_rows,
    without_string_views,
)
from .._data.distributed import require_same_order
from .._data.hashing import RowSketch, mixed_seed, row_keys
from .._data.levels import expecting_gaps
from .._data.table import has_numeric_dtype, read_column, read_columns
from .._data.targets import group_codes, refuse_survival
from .._fit.tasks import draw_seed
from .._gram.factory import merge
from .._unwrap import find_models
from .._utils.arrays import Array
from .._utils.parameters import check_number
from .._validation.draws import as_columns, clustered, draw_labels, raw_keys
from .inner import (
    ForwardingMixin,
    any_part_has,
    frozen_parts,
    group_arguments,
    has_fixed_splits,
    inner_tags,
    weight_argument,
)
from .split import (
    Split,
    as_pairwise,
    as_rows,
    check_square,
    cut_params,
    cut_rows,
    draw,
    holds_out_all,
    take_block,
)

# Times count as ordered if this share of their steps go one way. In a random order half do.
_ONE_WAY, _MIN_TIMES = 0.9, 20
_ROWS_TO_JUDGE = 100  # what a column holds is judged on its first rows
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")  # as text, these sort as the dates do


def refuse_fractional_groups(groups: Any) -> None:
    labels = np.asarray(without_string_views(groups))
    if labels.dtype.kind == "f" and (labels % 1 > 0).any():
        raise ValueError(
            "groups holds fractions, which look like weights. The third argument of fit is groups: "
            "pass weights as sample_weight=. If these are labels of groups, convert them to "
            "strings."
        )


def refuse_training_rows(frozen: Any, X: Any, y: Array) -> None:
    """Only skmkl's models can tell the rows that they were fitted on."""

    def can_tell(model: Any) -> bool:
        return hasattr(model, "was_trained_on") or hasattr(model, "_has_seen")

    for found in find_models(frozen, can_tell):
        if hasattr(found.model, "was_trained_on"):
            has_seen = found.was_trained_on(X, y)
        else:
            has_seen = found.model._has_seen(found.transform(X), y)
        if has_seen:
            raise ValueError(
                "The frozen model was fitted on these rows, or on many of them, so they can prove "
                "nothing about it. Pass only rows that it has never seen; or remove "
                'FrozenEstimator and holdout="all", so that it is fitted here without some rows.'
            )


def near_copies(estimator: Any, X: Any, y: Array, keys: Array, are_classes: bool) -> str | None:
    """Why there is no guarantee, if the rows come in clusters."""
    if is_distributed(X):
        return None
    targets, codes = np.unique(y, return_inverse=True)
    distinct = merge(keys, codes, np.ones(len(y)), by_label=False)[0]
    n_classes = len(targets) if are_classes else 1
    # A model inside may read fewer columns, or transformed ones, and see what these rows hide.
    warned = find_models(estimator, lambda model: getattr(model, "_saw_near_copies", False))
    if not (warned or clustered(as_columns(X), distinct, n_classes)):
        return None
    return (
        "Most rows have near copies, as repeated measurements of one subject do, so the held-out "
        "rows say nothing about a new subject. Pass groups to fit, with each row's subject. If the "
        "rows are independent, give each its own: groups=numpy.arange(len(y))."
    )


def time_order(X: Any) -> str | None:
    for name, times in _times(X):
        rises = np.count_nonzero(times[1:] > times[:-1])
        falls = np.count_nonzero(times[1:] < times[:-1])
        if len(times) >= _MIN_TIMES and max(rises, falls) >= max(2, _ONE_WAY * (rises + falls)):
            return (
                f"The rows are in the order of the dates in {name}. Rows are held out at random, "
                "so the guarantee is about the same period, and may be false for later rows. To "
                "test on those, fit the model on the earlier rows, wrap it in FrozenEstimator, and "
                'pass the later rows with holdout="all". That covers independent rows like those '
                "later ones, and no change after them."
            )
    return None


def _times(X: Any) -> Iterator[tuple[str, Array]]:
    """The index and the columns that hold dates, each without its gaps."""
    if is_frame(X):
        index = nw.maybe_get_index(as_frame(X))
        if index is not None and index.dtype.kind == "M":
            yield "the index", index.dropna().to_numpy()
    elif not (isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "OM"):
        return
    positions = np.flatnonzero(~has_numeric_dtype(X))
    first_rows = take_rows(X, np.arange(min(X.shape[0], _ROWS_TO_JUDGE)))
    for position, start in zip(positions, read_columns(first_rows, positions), strict=True):
        cells = start.values[~start.missing]
        is_text = len(cells) > 0 and all(_ISO_DATE.match(str(cell)) for cell in cells)
        if start.kind == "time" or is_text:
            column = read_column(X, int(position))
            times = column.values[~column.missing]
            yield f"column {column.label!r}", times if column.kind == "time" else times.astype(str)


class HoldoutMixin(ForwardingMixin):
    """Fits `estimator` on some of the rows. A subclass turns the others into a report."""

    __metadata_request__fit = {"groups": True, "subgroups": True, "sample_weight": UNUSED}

    delta: float
    random_state: Any
    _row_sketch: RowSketch | None

    def _check_parameters(self) -> None:
        check_number("delta", self.delta, "(0, 1)")
        name = type(self).__name__
        if isinstance(self.estimator, type) or not hasattr(self.estimator, "fit"):
            raise ValueError(
                f"{name} needs an estimator, such as a Pipeline; got {self.estimator!r}. Pass an "
                "instance that has fit and predict."
            )
        if any_part_has(self.estimator, "predict_survival"):
            raise ValueError(
                f"{name} cannot certify AutoKernelSurvival: a censored row's error is unknown, so "
                "there is nothing to count. Estimate its concordance with cross_val_score."
            )
        tags, wanted = inner_tags(self.estimator), get_tags(self).estimator_type
        if tags and tags.estimator_type not in (wanted, None):
            raise ValueError(
                f"{name} needs a {wanted}, and {type(self.estimator).__name__} is of type "
                f"{tags.estimator_type!r}. Wrap a classifier in CertifiedClassifier, and a "
                "regressor in CertifiedRegressor."
            )
        if holds_out_all(self.holdout) and not isinstance(self.estimator, FrozenEstimator):
            raise ValueError(
                'holdout="all" leaves no row to fit on. Fit the whole model on other rows, and '
                "pass FrozenEstimator(model); or give holdout a share or a count."
            )

    def _check_targets(self, y: Array) -> Array:
        """Refuse targets that the report cannot count."""
        raise NotImplementedError

    def _certify(self, X_held: Any, y: Array, split: Split, **common: Any) -> list[str]:
        """Set `bounds_` and what follows from it, and return the warnings to give."""
        raise NotImplementedError

    def fit(
        self,
        X: Any,
        y: Any,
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
        require_same_order(
            X, y=y, groups=groups, sample_weight=sample_weight, subgroups=subgroups, **params
        )
        # The work is done on a draft, so that a fit that fails changes nothing.
        draft = copy.copy(self)
        for name in vars(self):
            if name.endswith("_") and not name.startswith("_"):
                delattr(draft, name)
        if sample_weight is not None:
            params["sample_weight"] = sample_weight
        for message in draft._fit(X, y, groups, subgroups, params):
            warnings.warn(message, UserWarning, stacklevel=2)
        self.__dict__ = draft.__dict__
        return self

    def _fit(
        self, X: Any, y: Any, groups: Any, subgroups: Any, params: dict[str, Any]
    ) -> list[str]:
        self._check_parameters()
        y = self._check_targets(self._one_column(y))
        pairwise = get_tags(self).input_tags.pairwise
        if pairwise:
            validate_data(self, X, skip_check_array=True)
            X = as_pairwise(X, get_tags(self).input_tags.allow_nan)
            check_square(X)
        else:
            X = as_rows(X)
        if n_rows(X) != len(y):
            raise ValueError(
                f"X has {n_rows(X)} rows, and y has {len(y)}: their numbers of samples are "
                "inconsistent. Pass one target for each row."
            )
        is_drawn = not holds_out_all(self.holdout)
        has_weights = any(k.endswith("sample_weight") and v is not None for k, v in params.items())
        if has_weights and not is_drawn:
            raise ValueError(
                'sample_weight would have no effect with holdout="all": nothing is fitted, and the '
                "guarantee counts every row equally. Leave the weights out."
            )
        if isinstance(self.estimator, FrozenEstimator) and not pairwise:
            refuse_training_rows(self.estimator, X, y)
        tags = inner_tags(self.estimator)
        precomputed = tags is not None and tags.input_tags.pairwise
        keys = raw_keys(X, pairwise)
        split = self._split(X, y, keys, groups, subgroups, precomputed)

        def part(rows: Array) -> Any:
            return take_block(X, rows, split.train) if pairwise else cut_rows(X, rows)

        params = cut_params(self._fit_params(groups, params), len(y), split.train)
        self.estimator_ = clone(self.estimator, safe=False)  # a plain class is copied
        if is_drawn:
            self._fit_inner(part(split.train), y, split, params)
        # Only now: a search may gain the method from the candidate that wins.
        if not hasattr(self.estimator_, "predict"):
            raise ValueError(
                f"The fitted {type(self.estimator).__name__} has no predict, so there is nothing "
                "to bound. End a Pipeline with a model, and give a search refit=True."
            )
        self.holdout_ = split.set_aside
        self._row_sketch = RowSketch.of(self._to_sketch(X), row_keys(y))
        self._columns = split.train if pairwise else None
        for name in () if pairwise else ("n_features_in_", "feature_names_in_"):
            if hasattr(self.estimator_, name):
                setattr(self, name, getattr(self.estimator_, name))

        frozen = frozen_parts(self.estimator)
        signs = tuple(filter(None, [time_order(X)] if is_drawn else []))
        unmet = None
        if groups is None and not precomputed:
            unmet = near_copies(self.estimator_, X, y, keys, is_classifier(self))
        # Held-out groups and copies bring levels of their own, which is no mistake of the user's.
        with expecting_gaps() if is_drawn else nullcontext():
            messages = self._certify(
                X if len(split.holdout) == len(y) else part(split.holdout),
                y,
                split,
                delta=float(self.delta),
                n_samples=len(split.holdout),
                n_copies=len(split.set_aside) - len(split.holdout),
                n_groups=split.n_groups,
                frozen=frozen,
                precomputed=precomputed,
                weighted=has_weights,
                is_drawn=is_drawn,
                doubts=signs,
                unmet=(unmet,) if unmet else (),
            )
        if frozen and is_drawn:
            messages.append(
                f"{', '.join(frozen)} is frozen, so it was fitted before any rows were held out. "
                "The guarantee is false if it has seen any of the rows given to fit. Unless it "
                "was fitted on other rows, remove FrozenEstimator so that it is fitted here. If "
                'the whole model was, pass holdout="all", so that every row counts.'
            )
        return [*signs, *messages]

    def _split(
        self, X: Any, y: Array, keys: Array, groups: Any, subgroups: Any, precomputed: bool
    ) -> Split:
        """Draw the held-out units: the groups if there are any, or else the independent draws."""
        are_classes = is_classifier(self)
        if groups is None:
            units = draw_labels(X, y, are_classes=are_classes, pairwise=precomputed, keys=keys)
        else:
            refuse_fractional_groups(groups)
            units = group_codes(groups, len(y))
        targets = np.unique(y, return_inverse=True)[1] if are_classes else y
        seed = mixed_seed(draw_seed(self.random_state), keys, targets)
        return draw(units, groups is not None, self.holdout, seed, subgroups)

    def _sketched(self, X: Any, y: Any) -> tuple[RowSketch | None, Any, Array]:
        """Return the sketch of the rows that `fit` was given, and these rows as it reads them."""
        targets = self._check_targets(self._one_column(y))
        return self._row_sketch, self._to_sketch(X), row_keys(targets)

    def _to_sketch(self, X: Any) -> Any:
        """A stack of Grams stays as it is, since a sketch reads only a few of its entries."""
        pairwise = get_tags(self).input_tags.pairwise
        return as_pairwise(X, allow_nan=True) if pairwise else as_columns(as_rows(X))

    def _has_seen(self, X: Any, y: Any) -> bool | None:
        """Tell whether these rows overlap those that `fit` was given. None if that is unknown."""
        sketch, rows, targets = self._sketched(X, y)
        return None if sketch is None else sketch.overlaps(rows, targets)

    def _fit_inner(self, X_train: Any, y: Array, split: Split, params: dict[str, Any]) -> None:
        try:
            self.estimator_.fit(X_train, y[split.train], **params)
        except IndexError as error:
            if not has_fixed_splits(self.estimator):
                raise
            raise ValueError(
                f"The estimator's cv lists row positions, but it gets only {len(split.train)} of "
                f"the {len(y)} rows. Give it a number of folds, or a splitter such as GroupKFold."
            ) from error

    def _one_column(self, y: Any) -> Array:
        name = type(self).__name__
        if y is None:
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        refuse_survival(name, y)
        if np.ma.is_masked(y):
            raise ValueError("y has masked values. Drop those rows, or give them targets.")
        y = y.toarray() if sparse.issparse(y) else np.asarray(without_string_views(y))
        if y.ndim == 2 and y.shape[1] > 1:
            raise ValueError(
                f"y has shape {y.shape}, and {name} bounds one target: y should be a 1d array. Fit "
                f"one {name} for each column."
            )
        return column_or_1d(y, warn=True)

    def _fit_params(self, groups: Any, params: dict[str, Any]) -> dict[str, Any]:
        """The arguments for the inner `fit`, still with all the rows."""
        given = (
            {} if groups is None else {"groups": np.asarray(without_string_views(groups)).ravel()}
        )
        if get_config()["enable_metadata_routing"]:
            return self._route("fit", given | params)
        named = dict.fromkeys(group_arguments(self.estimator), given["groups"]) if given else {}
        if "sample_weight" in params:
            params = dict(params)
            named[weight_argument(self.estimator)] = params.pop("sample_weight")
        return named | params

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "bounds_")

    def __getstate__(self) -> dict[str, Any]:
        return _persistence.stamp(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_persistence.migrate(state, type(self)))
