"""What the wrappers need to know about the estimator inside."""

from collections.abc import Iterator, Mapping
from typing import Any

from sklearn.feature_selection import RFECV
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter


def group_arguments(estimator: Any) -> list[str]:
    """The arguments of `fit` that take the groups, when metadata routing is off."""
    if isinstance(estimator, Pipeline):
        return [
            f"{name}__{argument}"
            for name, step in estimator.steps
            for argument in group_arguments(step)
        ]
    # Searches read the groups from **params, and have no public base class.
    is_search = hasattr(estimator, "param_grid") or hasattr(estimator, "param_distributions")
    if is_search or isinstance(estimator, RFECV):
        # The folds that a number stands for ignore groups, and warn if they are given any.
        return ["groups"] if hasattr(getattr(estimator, "cv", None), "get_n_splits") else []
    return ["groups"] if has_fit_parameter(estimator, "groups") else []


def _parts(value: Any) -> Iterator[Any]:
    """An estimator and all those within it, a search's candidates included."""
    if hasattr(value, "get_params") and not isinstance(value, type):
        yield value
        value = value.get_params(deep=False)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item)


def frozen_parts(estimator: Any) -> tuple[str, ...]:
    """The class names of the parts that `clone` leaves fitted."""
    frozen = [part.estimator for part in _parts(estimator) if isinstance(part, FrozenEstimator)]
    return tuple(sorted({type(part).__name__ for part in frozen}))


def has_fixed_splits(estimator: Any) -> bool:
    """Whether some part's folds are given as row positions."""
    return any(
        isinstance(getattr(part, "cv", None), list | tuple | PredefinedSplit)
        for part in _parts(estimator)
    )
