"""Reaching the skmkl estimator inside a Pipeline, a search or another wrapper.

The first part reads fitted models, for the displays and for `view_significance`. A calibrated
ensemble holds several models, whose figures are averaged. The second part makes unfitted copies
that keep only some of the views, and refuses Pipelines in which the views cannot be told apart.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from .._data.containers import (
    as_2d,
    as_frame,
    column_labels,
    is_frame,
    n_rows,
    take_columns,
    take_rows,
)
from .._data.hashing import row_keys
from .._estimators.base import KernelEstimator
from .._fit import entries
from .._model.absent import absent_views
from .._unwrap import Found, all_parts, find_models, unfrozen
from .._utils.arrays import Array, evenly_spaced
from ..kernels._bank import Joined

# `refuse_mixed_views` transforms at most this many rows, once for each of at most this many views.
_PROBED_ROWS = 500
_PROBED_VIEWS = 10


def kernel_models(estimator: Any) -> list[Found]:
    """Return the skmkl estimators inside a fitted one, or the estimator itself if it is one.

    Each comes as a `Found`, which also has the Pipeline's steps before it. Only a calibrated
    ensemble holds several.
    """
    return find_models(estimator, lambda model: isinstance(model, KernelEstimator))


def require_models(
    estimator: Any, attribute: str, reader: str, needs: str = "a skmkl estimator"
) -> list[Found]:
    """Return the skmkl estimators inside a fitted one, and raise unless all have the `attribute`.

    `reader` and `needs` are for the error message, "<reader> needs <needs>". `reader` is the name
    of the calling display or function, and `needs` describes the estimator that it requires.
    """
    models = kernel_models(estimator)
    if models and all(hasattr(found.model, attribute) for found in models):
        return models
    # The likelier causes get their own errors: no fit yet, or a search that kept no model.
    culprit = models[0].model if models else estimator
    check_is_fitted(culprit)
    name = type(culprit).__name__
    if not getattr(culprit, "refit", True):
        raise ValueError(f"This {name} kept no model to plot. Fit it with refit=True.")
    raise ValueError(
        f"This {name} has no {attribute}. {reader} needs {needs}, alone or in a Pipeline, search "
        "or wrapper."
    )


def feature_names(found: Found) -> list[str]:
    """Return the names of the input columns of `found.model`, after any earlier Pipeline steps.

    They are the model's `feature_names_in_`, or else come from the steps' `get_feature_names_out`.
    If neither is available, they are "x0", "x1" and so on.
    """
    names = getattr(found.model, "feature_names_in_", None)
    for step in found.steps if names is None else ():
        try:
            names = step.get_feature_names_out(names)
        except AttributeError:  # The step, or a transformer within it, has no such method.
            names = None
    return [f"x{k}" for k in range(found.model.n_features_in_)] if names is None else list(names)


def mean_by_name(figures: Sequence[Mapping[Any, float]]) -> dict[Any, float]:
    """Average the dicts of an ensemble's models, key by key. A missing key counts as 0."""
    names = dict.fromkeys(name for of_model in figures for name in of_model)
    return {name: sum(f.get(name, 0.0) for f in figures) / len(figures) for name in names}


def lacks_views(estimator: Any, X: Any, n_views: int) -> Array:
    """Tell which rows of X lack which of a fitted estimator's views, as (n_rows, n_views).

    The mask is all False if the estimator does not accept absent views, or if it is a wrapper in
    which no fitted skmkl estimator can be found.
    """
    # An ensemble's models have the same views, so the first one answers, if there is any.
    for found in kernel_models(estimator)[:1]:
        model = found.model._model
        if model.imputer or model.views.are_mean_imputed:
            return absent_views(model.views, found.model._read(found.transform(X)))
    return np.zeros((n_rows(X), n_views), dtype=bool)


def class_contributions(
    estimator: Any, X: Any, classes: Array | None, by: str = "view", separate: bool = False
) -> tuple[Array, Array]:
    """Return the views' contributions to each class's score, and those scores' intercepts.

    The shapes are (n_rows, n_views, n_scores) and (n_scores,). There is one score for each of the
    `classes`: the mean score of the binary problems that involve the class, signed so that positive
    favours it. If `classes` is None, there is one score for each target. With by="feature", columns
    replace the views, and the baseline of `feature_contributions` replaces the intercept. The
    models of an ensemble are averaged. With `separate`, a regressor that fitted a cube root gives
    the views' parts of that root, since its parts of a prediction depend on each other.
    """
    parts, intercepts = [], []
    # Call a certified wrapper's own method, and not its inner model's. Only the wrapper knows which
    # columns of a precomputed X belong to the inner model's training rows.
    for found in find_models(estimator, lambda model: hasattr(model, f"{by}_contributions")):
        inner, rows = kernel_models(found.model)[0], found.transform(X)
        model = inner.model
        if separate and model._fitted_model.cube is not None:
            values = np.asarray(model._separate_contributions(inner.transform(rows)))
        else:
            values = np.asarray(getattr(found.model, f"{by}_contributions")(rows))
        baseline = model.intercept_
        if by == "feature":
            # The last entry is the baseline, and no column's.
            values, baseline = values[:, :-1], values[:, -1].mean(axis=0)
        signs = None if classes is None else _signs(model.problems_, classes)
        parts.append(values if signs is None else values @ signs)
        intercepts.append(baseline if signs is None else baseline @ signs)
    return np.mean(parts, axis=0), np.mean(intercepts, axis=0)


def _signs(problems: list[tuple], classes: Array) -> Array:
    """Return the matrix that averages the binary problems' scores into a score for each class.

    `problems` has each one's (negative, positive) labels, and the result has shape (n_problems,
    n_classes). A score counts for its positive class and, in one-vs-one, against its negative
    class.
    """
    column = {label: k for k, label in enumerate(classes.tolist())}
    signs = np.zeros((len(problems), len(classes)))
    for row, (negative, positive) in zip(signs, problems, strict=True):
        row[column[positive]] = 1
        if not isinstance(negative, tuple):  # A tuple stands for all the other classes.
            row[column[negative]] = -1
    return signs / np.maximum(np.abs(signs).sum(axis=0), 1)


class ViewSubsets:
    """Makes unfitted copies of an estimator that keep only some of its views.

    The estimator may be a Pipeline, a search or a wrapper, and must hold exactly one skmkl
    estimator. `names` lists that one's views.
    """

    def __init__(self, estimator: Any, stack: Array | None) -> None:
        """Find the skmkl estimator inside `estimator`, and the parameter that holds its views.

        Raise ValueError unless there is exactly one such estimator, it takes views, and no search
        around it varies them. `stack` is X if X holds precomputed kernels, and otherwise None.
        """
        self.estimator = refittable(estimator)
        # These are the estimator and those within it, by the prefix of their parameters.
        parts = {f"{name}__": part for name, part in self.estimator.get_params().items()}
        parts[""] = self.estimator
        prefixes = [prefix for prefix in parts if isinstance(parts[prefix], KernelEstimator)]
        if len(prefixes) != 1:
            raise ValueError(
                "view_significance needs one skmkl estimator, alone or in a Pipeline or wrapper; "
                f"this {type(estimator).__name__} holds {len(prefixes)}."
            )
        prefix = prefixes[0]
        model = parts[prefix]
        parameters = model.get_params(deep=False)
        if "views" not in parameters and "kernels" not in parameters:
            raise ValueError(
                f"{type(model).__name__} has no views. Use an estimator that takes them, such as "
                "MultiKernelSVC({'name': columns, ...})."
            )
        self._key = prefix + ("views" if "views" in parameters else "kernels")
        entries.check(model.kernels, reserved=parameters)
        self._entries = entries.live_entries(model.kernels)
        # Each view gets its positions in the stack, so that it keeps them when others are dropped.
        if stack is not None and entries.is_precomputed(model.kernels):
            positions = entries.stack_positions(self._entries, stack)
            self._entries = [entries.Entry(n, "precomputed", positions[n]) for n in positions]
        self.names = [entry.name for entry in self._entries]

        # A search would overwrite the chosen subset of views if its grid set the views, a parameter
        # of one view, or the whole skmkl estimator.
        searched = _searched_parameters(parts)
        of_views = (f"{self._key}__", *(f"{prefix}{name}__" for name in self.names))
        for name in searched:
            if f"{name}__".startswith(of_views) or prefix.startswith(f"{name}__"):
                raise ValueError(
                    f"The search sets {name.removeprefix('estimator__')!r}, but view_significance "
                    "chooses each fit's views. Take that out of the grid, and fix its value."
                )
        # The bounds take time, so they are turned off unless a search may use them as its score.
        if "bound" in parameters and "cv" not in parameters and not searched:
            model.set_params(bound=None)

    def keeping(self, names: Collection[str]) -> Any:
        """Return an unfitted copy of the estimator with only the named views."""
        kept = entries.SomeViews(tuple(entry) for entry in self._entries if entry.name in names)
        return clone(self.estimator).set_params(**{self._key: kept})


def refittable(estimator: Any) -> Any:
    """Return a clone in which the skmkl estimator is not frozen, so that each fold refits it."""
    estimator = clone(unfrozen(estimator))
    for name, part in estimator.get_params().items():
        if isinstance(part, FrozenEstimator):
            inner = refittable(part)
            if any(isinstance(nested, KernelEstimator) for nested in all_parts(inner)):
                estimator.set_params(**{name: inner})
    return estimator


def _searched_parameters(parts: dict[str, Any]) -> list[str]:
    """List the full names of the parameters that any search, such as GridSearchCV, varies.

    `parts` maps a parameter prefix, such as "pipeline__svc__", to the nested estimator that has it.
    The outermost estimator has the prefix "".
    """
    names = []
    for prefix, part in parts.items():
        grids = getattr(part, "param_grid", None) or getattr(part, "param_distributions", [])
        for grid in [grids] if isinstance(grids, Mapping) else grids:
            names += [f"{prefix}estimator__{name}" for name in grid]
    return names


def refuse_mixed_views(found: Found, X: Any) -> None:
    """Raise if a fitted Pipeline's preprocessing leaks one view's values into another's columns.

    An imputer fitted across all the columns does that, and a view of noise would then seem to
    predict. `found` has the skmkl estimator and the Pipeline steps before it. X has the raw rows,
    before those steps.

    For each of up to `_PROBED_VIEWS` views, this shuffles the other views' columns of X, applies
    the steps, and checks that the view's own columns are unchanged. Columns are traced through the
    steps by name. A view with derived columns, such as principal components, is skipped, since the
    user chose to test those columns as they are.
    """
    bank = found.model._model.views.kernel
    if not (found.steps and isinstance(bank, Joined) and len(getattr(X, "shape", ())) == 2):
        return
    X = take_rows(X, evenly_spaced(X.shape[0], _PROBED_ROWS))
    labels = column_labels(as_2d(X))
    positions = {label if isinstance(label, str) else f"x{j}": j for j, label in enumerate(labels)}
    # `origins` has the column of X that each of the model's columns comes from, or -1 for a new
    # one. A ColumnTransformer puts its transformer's name and "__" before a column's name.
    origins = np.array([positions.get(str(n).split("__")[-1], -1) for n in feature_names(found)])
    views = [part for part in bank.parts_ if part.columns is not None]
    sources = [set(origins[np.array(view.columns, ndmin=1)]) for view in views]
    before = found.transform(X)
    for k in evenly_spaced(len(views), _PROBED_VIEWS):
        is_other = np.isin(np.arange(len(labels)), list(set().union(*sources) - sources[k]))
        if -1 in sources[k] or not is_other.any():
            continue
        after = found.transform(_with_shuffled_columns(X, is_other))
        # Hashes of the rows can be compared whatever their types, and gaps are equal in them.
        keys = [row_keys(as_2d(take_columns(rows, views[k].columns))) for rows in (before, after)]
        if (keys[0] != keys[1]).any():
            steps = ", ".join(type(step).__name__ for step in found.steps)
            raise ValueError(
                f"The Pipeline's steps ({steps}) carry other views' values into the columns of "
                f"{views[k].name!r}, so it would seem to predict what they do. Give each view its "
                "own step, with Transformed(step, kernel) in its entry or with a "
                'ColumnTransformer. The "table" kernel needs no imputer.'
            )


def _with_shuffled_columns(X: Any, is_shuffled: Array) -> Any:
    """Return a copy of X in which the masked columns are shuffled together across the rows."""
    shuffled = take_rows(X, np.random.default_rng(0).permutation(X.shape[0]))
    if is_frame(X):
        first, second = (nw.maybe_reset_index(as_frame(table)) for table in (X, shuffled))
        return first.with_columns(compress(second.iter_columns(), is_shuffled)).to_native()
    if sparse.issparse(X):
        return sparse.csr_matrix(X.multiply(~is_shuffled) + shuffled.multiply(is_shuffled))
    return np.where(is_shuffled, shuffled, X)
