"""The checked input of `view_significance`, and the fit of some views on one fold.

Copies of an estimator that keep only some of its views, however deeply it is wrapped.

Pipeline steps that carry one view's values into another's columns.

Folds that are held out in turn, and join the training rows only after their turn.

In ordinary cross-validation each of two folds trains the model that scores the other, so their
errors are dependent, and a test that adds them up finds effects that are not there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import check_cv
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import get_routing_for_object

from .._certified.inner import any_part_has, group_arguments
from .._certified.split import as_rows, cut_params, cut_rows, take_block
from .._data.containers import (
    abridged,
    as_2d,
    as_frame,
    as_stack,
    check_shape,
    column_labels,
    is_frame,
    n_rows,
    take_columns,
    take_rows,
)
from .._data.distributed import require_same_order
from .._data.hashing import row_keys
from .._data.schema import as_selection
from .._data.targets import Outcomes, group_codes, read_labels, read_outcomes, read_targets
from .._estimators.base import KernelEstimator
from .._fit import entries
from .._model.views import member_names
from .._utils.arrays import Array, evenly_spaced
from .._utils.parameters import check_number
from .._validation.concordance import Concordance, HarrellConcordance, Pairs
from ..kernels._bank import Joined
from ._drawing import class_contributions, feature_names, find_machines, lacking_views

Fold = tuple[Array, Array]
_PARTS_THAT_ONLY_TRAIN = 2


def forward_folds(
    cv: Any, y: Array, classes: Array | None, units: Array, grouped: bool, seed: int
) -> list[Fold]:
    """The training and the held-out rows of each fold. The folds are stratified by `classes`."""
    cv = 5 if cv is None else cv  # as everywhere in scikit-learn
    if isinstance(cv, str) or not (hasattr(cv, "split") or np.iterable(cv)):
        check_number("cv", cv, "[1, inf)", integer=True)
        folds = _dealt(int(cv), np.zeros(len(y), int) if classes is None else classes, units, seed)
    else:
        labels = classes if y.dtype.names else y  # a splitter cannot read survival outcomes
        splits = check_cv(cv).split(np.empty((len(y), 0)), labels, units if grouped else None)
        folds = _put_in_order(list(splits), units)
    return [
        (train, test) for train, test in folds if len(test) > 1 and len(np.unique(y[train])) > 1
    ]


def _dealt(n_folds: int, classes: Array, units: Array, seed: int) -> list[Fold]:
    """Each class's units are spread over the parts, from the first. A group has its rarest's."""
    rarity = np.bincount(classes).argsort(kind="stable").argsort()[classes]
    strata = np.full(units.max() + 1, rarity.max())
    np.minimum.at(strata, units, rarity)
    n_parts, rng = n_folds + _PARTS_THAT_ONLY_TRAIN, np.random.default_rng(seed)
    parts = np.empty(len(strata), dtype=int)
    for stratum in np.unique(strata):
        members = rng.permutation(np.flatnonzero(strata == stratum))
        parts[members] = np.arange(len(members)) * n_parts // len(members)
    parts = parts[units]
    return [
        (np.flatnonzero(parts < part), np.flatnonzero(parts == part))
        for part in np.unique(parts[parts >= _PARTS_THAT_ONLY_TRAIN])
    ]


def _put_in_order(splits: list, units: Array) -> list[Fold]:
    """A splitter's folds, without the training rows whose own turn is still to come."""
    everyone, waiting, folds = np.arange(len(units)), np.zeros(len(units), dtype=bool), []
    for train, test in reversed(splits):
        train, test = everyone[train], everyone[test]
        if waiting[test].any():
            raise ValueError(
                "cv holds some rows out more than once, and the p-values would count them as new "
                "evidence. Pass a number of folds, or a splitter such as KFold or TimeSeriesSplit."
            )
        if np.isin(units[test], units[np.union1d(train, np.flatnonzero(waiting))]).any():
            raise ValueError(
                "cv puts a held-out row, or another of its group, in the training rows or in a "
                "second fold. Pass a number of folds, or a splitter such as GroupKFold."
            )
        waiting[test] = True
        folds.append((train[~waiting[train]], test))
    return folds[::-1]


_MAX_ROWS, _MAX_VIEWS = 500, 10


def _with_columns_of(X: Any, other: Any, is_taken: Array) -> Any:
    if is_frame(X):
        first, second = (nw.maybe_reset_index(as_frame(A)) for A in (X, other))
        return first.with_columns(compress(second.iter_columns(), is_taken)).to_native()
    if sparse.issparse(X):
        return sparse.csr_matrix(X.multiply(~is_taken) + other.multiply(is_taken))
    return np.where(is_taken, other, X)


def refuse_mixed_views(model: Any, X: Any) -> None:
    """Shuffle the other views' columns of X, and see whether a view's own change on the way.

    Only columns that keep their names are followed. Views of new columns, such as principal
    components, are what the user chose to test.
    """
    for found in find_machines(model)[:1]:
        bank = found.model._model.views.kernel
        if not (found.steps and isinstance(bank, Joined) and len(getattr(X, "shape", ())) == 2):
            return
        X = take_rows(X, evenly_spaced(X.shape[0], _MAX_ROWS))
        labels = column_labels(as_2d(X))
        names = {label if isinstance(label, str) else f"x{j}": j for j, label in enumerate(labels)}
        # A ColumnTransformer puts its part's name before a column's.
        origins = np.array(
            [names.get(str(name).split("__")[-1], -1) for name in feature_names(found)]
        )
        views = [part for part in bank.parts_ if part.columns is not None]
        read = {j for part in views for j in np.atleast_1d(origins[np.array(part.columns)])}
        shuffled = take_rows(X, np.random.default_rng(0).permutation(X.shape[0]))
        before = found.transform(X)
        for part in (views[k] for k in evenly_spaced(len(views), _MAX_VIEWS)):
            own = np.atleast_1d(origins[np.array(part.columns)])
            is_other = np.isin(np.arange(len(labels)), list(read - set(own)))
            if own.min() < 0 or not is_other.any():
                continue
            after = found.transform(_with_columns_of(X, shuffled, is_other))
            first, second = (
                row_keys(as_2d(take_columns(A, part.columns))) for A in (before, after)
            )
            if (first != second).any():
                steps = ", ".join(type(step).__name__ for step in found.steps)
                raise ValueError(
                    f"The Pipeline's steps ({steps}) carry other views' values into the columns of "
                    f"{part.name!r}, so it would seem to predict what they do. Give each view its "
                    "own step, with Transformed(step, kernel) in its entry or with a "
                    'ColumnTransformer. The "table" kernel needs no imputer.'
                )


def _parts(estimator: Any) -> dict[str, Any]:
    """The estimator and those within it, by the prefix of their parameters."""
    inner = {f"{name}__": value for name, value in estimator.get_params().items()}
    return {"": estimator} | {
        prefix: value
        for prefix, value in inner.items()
        if hasattr(value, "get_params") and not isinstance(value, type)
    }


def _thawed(estimator: Any) -> Any:
    """A clone in which the kernel machine is not frozen: it must be fitted on every fold."""
    if isinstance(estimator, FrozenEstimator):
        return _thawed(estimator.estimator)
    estimator = clone(estimator)
    for prefix, part in _parts(estimator).items():
        if isinstance(part, FrozenEstimator):
            inner = _thawed(part)
            if any(isinstance(each, KernelEstimator) for each in _parts(inner).values()):
                estimator.set_params(**{prefix.removesuffix("__"): inner})
    return estimator


def _searched_parameters(parts: dict[str, Any]) -> list[str]:
    names = []
    for prefix, part in parts.items():
        grids = getattr(part, "param_grid", None) or getattr(part, "param_distributions", [])
        for grid in [grids] if isinstance(grids, Mapping) else grids:
            names += [f"{prefix}estimator__{name}" for name in grid]
    return names


def _view_entries(kernels: Any, depth: int) -> list[entries.Entry]:
    """An entry for each view. Each kernel of an undivided stack is one."""
    live = entries.live_entries(kernels)
    if len(live) == 1 and live[0].name == "precomputed" and live[0].columns is None:
        names = member_names([live[0].name], [depth])
        return [entries.Entry(name, "precomputed", [k]) for k, name in enumerate(names)]
    return live


class ViewSubsets:
    """The views of the one kernel machine in an estimator. `depth` counts precomputed kernels."""

    def __init__(self, estimator: Any, depth: int) -> None:
        self.estimator = _thawed(estimator)
        parts = _parts(self.estimator)
        machines = {key: part for key, part in parts.items() if isinstance(part, KernelEstimator)}
        if len(machines) != 1:
            raise ValueError(
                "view_significance needs one skmkl estimator, alone or in a Pipeline or wrapper; "
                f"this {type(estimator).__name__} holds {len(machines)}."
            )
        ((prefix, machine),) = machines.items()
        own = machine.get_params(deep=False)
        parameter = next((name for name in ("views", "kernels") if name in own), None)
        if parameter is None:
            raise ValueError(
                f"{type(machine).__name__} has no views. Use an estimator that takes them, such as "
                "MultiKernelSVC({'name': columns, ...})."
            )
        self._key = prefix + parameter
        entries.check(machine.kernels, reserved=own)
        self._entries = _view_entries(machine.kernels, depth)
        self.names = [entry.name for entry in self._entries]
        searched = _searched_parameters(parts)
        self._refuse_search_over_views(searched, prefix)
        if "bound" in own and "cv" not in own and not searched:  # a search may score by the bound
            machine.set_params(bound=None)

    def _refuse_search_over_views(self, searched: list[str], prefix: str) -> None:
        views = tuple(f"{key}__" for key in (self._key, *(prefix + name for name in self.names)))
        for name in searched:
            if f"{name}__".startswith(views) or prefix.startswith(f"{name}__"):
                raise ValueError(
                    f"The search sets {name.removeprefix('estimator__')!r}, but view_significance "
                    "chooses each fit's views. Take that out of the grid, and fix its value."
                )

    def positions(self, covariates: Any) -> tuple[int, ...]:
        """Those of the views that are named as covariates."""
        names = [] if covariates is None else list(as_selection(covariates))
        if unknown := [name for name in names if name not in self.names]:
            raise ValueError(
                f"covariates must be names of views, and {abridged(unknown)} are not among "
                f"{abridged(self.names)}. Make a view of those columns, and pass its name."
            )
        if set(names) == set(self.names):
            raise ValueError("Every view is a covariate. Leave at least one to be tested.")
        return tuple(k for k, name in enumerate(self.names) if name in names)

    def keeping(self, views: Sequence[int]) -> Any:
        """An unfitted copy with the views at these positions."""
        kept = entries.SomeViews(tuple(self._entries[k]) for k in views)
        return clone(self.estimator).set_params(**{self._key: kept})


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
