"""The checked input of `view_significance`, and the fit of some views on one fold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import is_classifier, is_regressor
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import get_routing_for_object

from .._certified.inner import any_part_has, group_arguments
from .._certified.rows import as_rows, cut_params, cut_rows, take_block
from .._data.errors import abridged
from .._data.order import require_same_order
from .._data.outcomes import Outcomes, read_outcomes
from .._data.stacks import as_stack, check_shape
from .._data.tables import n_rows
from .._data.targets import read_labels, read_targets
from .._data.weights import group_codes
from .._utils.arrays import Array
from .._validation.harrell import Pairs
from ._concordance import Concordance, HarrellConcordance
from ._folds import Fold
from ._mixing import refuse_mixed_views
from ._models import class_contributions, find_machines, lacking_views
from ._view_subsets import ViewSubsets

Subset = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Scores:
    """A model's held-out scores; and each view's part of the machine's, with their sum."""

    whole: Array
    parts: dict[int, Array]
    total: Array
    absent: Array  # which rows lack which of the model's views

    def take(self, rows: Array) -> "Scores":
        parts = {view: values[rows] for view, values in self.parts.items()}
        return Scores(self.whole[rows], parts, self.total[rows], self.absent[rows])


@dataclass(frozen=True, eq=False)
class Study:
    """`codes` are the positions of a classifier's labels, or the events of survival `outcomes`.

    `units` number the groups, or the rows.
    """

    views: ViewSubsets
    X: Any
    y: Array
    classes: Array | None
    codes: Array | None
    units: Array
    params: dict[str, Any]
    pairwise: bool
    outcomes: Outcomes | None

    @classmethod
    def read(
        cls, estimator: Any, X: Any, y: Any, groups: Any, params: Mapping[str, Any]
    ) -> "Study":
        is_estimator = hasattr(estimator, "__sklearn_tags__") and not isinstance(estimator, type)
        has_times = is_estimator and any_part_has(estimator, "predict_survival")
        if not (
            has_times or (is_estimator and (is_classifier(estimator) or is_regressor(estimator)))
        ):
            raise ValueError(
                "view_significance needs a classifier or a regressor, or AutoKernelSurvival. Pass "
                "one with views, such as "
                f"MultiKernelSVC(views); got {estimator!r}."
            )
        require_same_order(X, **{**params, "y": y, "groups": groups})
        pairwise = get_tags(estimator).input_tags.pairwise
        X = as_stack(X) if pairwise else as_rows(X)
        if pairwise:
            check_shape(X, len(X), len(X))
        views = ViewSubsets(estimator, X.shape[2] if pairwise else 1)
        classes = codes = outcomes = None
        if has_times:
            outcomes = read_outcomes("view_significance", y, X)
            y, codes = outcomes.records(), outcomes.events.astype(np.intp)
        elif is_classifier(estimator):
            classes, codes = read_labels("view_significance", y, X)
            y = classes[codes]
        else:
            distinct, y = read_targets("view_significance", y, X)
            y = y if distinct is None else distinct[y]
        units, params = np.arange(len(y)), dict(params)
        if groups is not None:
            units = group_codes(groups, len(y))
            params = dict.fromkeys(_group_arguments(views.estimator), units) | params
        return cls(views, X, y, classes, codes, units, params, pairwise, outcomes)

    @property
    def everything(self) -> Subset:
        return tuple(range(len(self.views.names)))

    @property
    def metric(self) -> tuple[str, float]:
        """The score's name, and its value at chance."""
        if self.outcomes is not None:
            return "concordance", 0.5
        return ("rank correlation", 0.0) if self.classes is None else ("AUC", 0.5)

    @property
    def _columns(self) -> slice:
        """The targets or classes that are scored. Of two classes, the second is enough."""
        return slice(int(self.classes is not None and len(self.classes) == 2), None)

    def targets(self, rows: Array) -> Array:
        if self.classes is None:
            return self.y[rows].reshape(len(rows), -1)
        return self.y[rows, None] == self.classes[self._columns]

    def can_rank(self, folds: list[Fold]) -> bool:
        if self.outcomes is not None:
            return any(Pairs(self.outcomes[test]).as_earlier.any() for _, test in folds)
        targets = [self.targets(test) for _, test in folds]
        return any((target != target[0]).any() for target in targets)

    def concordance(self, folds: list[Fold]) -> Concordance:
        if not self.can_rank(folds):
            raise ValueError(
                "No fold has two different values of y both in its held-out rows and in the rows "
                "that come before it, so there is nothing to rank. Pass more rows or groups, or "
                "fewer folds as cv; give a splitter shuffle=True if the rows are sorted."
            )
        units = [self.units[test] for _, test in folds]
        if self.outcomes is not None:
            return HarrellConcordance([self.outcomes[test] for _, test in folds], units)
        return Concordance([self.targets(test) for _, test in folds], units)

    def _part(self, rows: Array, train: Array) -> Any:
        return take_block(self.X, rows, train) if self.pairwise else cut_rows(self.X, rows)

    def fit(self, subset: Subset, train: Array) -> Any:
        params = cut_params(self.params, len(self.y), train)
        try:
            return self.views.keeping(subset).fit(self._part(train, train), self.y[train], **params)
        except ValueError as error:
            names = abridged([self.views.names[k] for k in subset])
            raise ValueError(
                f"{error}\nThis was the fit of the views {names} on {len(train):,} of the "
                f"{len(self.y):,} rows. If those are too few, pass fewer folds as cv."
            ) from error

    def check_steps(self, model: Any, train: Array) -> None:
        if not self.pairwise:
            refuse_mixed_views(model, cut_rows(self.X, train))

    def scores(self, model: Any, fold: Fold, subset: Subset) -> Scores:
        train, test = fold
        X = self._part(test, train)
        whole = self._whole_scores(model, X)[:, self._columns]
        absent = lacking_views(model, X) | np.zeros((len(test), len(subset)), dtype=bool)
        if len(subset) == 1 or not find_machines(model):
            return Scores(whole, dict.fromkeys(subset, whole), whole, absent)
        parts = class_contributions(model, X, self.classes)[0][:, :, self._columns]
        by_view = dict(zip(subset, parts.swapaxes(0, 1), strict=True))
        return Scores(whole, by_view, parts.sum(axis=1), absent)

    def _whole_scores(self, model: Any, X: Any) -> Array:
        """A column for each target or class. An unseen class's is 0."""
        if self.classes is None:
            return np.asarray(model.predict(X)).reshape(n_rows(X), -1)
        method = "decision_function" if hasattr(model, "decision_function") else "predict_proba"
        values = np.asarray(getattr(model, method)(X))
        scores = np.zeros((len(values), len(self.classes)))
        known = self.classes.searchsorted(model.classes_)
        scores[:, known] = np.column_stack([-values, values]) if values.ndim == 1 else values
        return scores


def _group_arguments(estimator: Any) -> list[str]:
    if get_config()["enable_metadata_routing"]:
        return list(get_routing_for_object(estimator).consumes("fit", ["groups"]))
    return group_arguments(estimator)
