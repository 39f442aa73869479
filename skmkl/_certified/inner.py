"""What the wrappers need to know about the estimator inside."""

from collections.abc import Callable, Iterator, Mapping
from inspect import signature
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import has_fit_parameter

from .._unwrap import Found, find_models


def inner_tags(estimator: Any) -> Tags | None:
    """None for a plain class, which does not descend from BaseEstimator."""
    while isinstance(estimator, FrozenEstimator):
        estimator = estimator.estimator
    if isinstance(estimator, type) or not hasattr(estimator, "__sklearn_tags__"):
        return None
    return get_tags(estimator)


def _is_search(estimator: Any) -> bool:
    """Searches have no public base class."""
    return hasattr(estimator, "param_grid") or hasattr(estimator, "param_distributions")


def group_arguments(estimator: Any) -> list[str]:
    """The arguments of `fit` that take the groups, when metadata routing is off."""
    from sklearn.feature_selection import RFECV  # slow to import

    if isinstance(estimator, Pipeline):
        return [
            f"{name}__{argument}"
            for name, step in estimator.steps
            for argument in group_arguments(step)
        ]
    if _is_search(estimator) or isinstance(estimator, RFECV):  # they read them from **params
        # The folds that a number stands for ignore groups, and warn if they are given any.
        return ["groups"] if hasattr(getattr(estimator, "cv", None), "get_n_splits") else []
    return ["groups"] if has_fit_parameter(estimator, "groups") else []


def weight_argument(estimator: Any) -> str:
    """The argument of `fit` that takes the final model's weights, when metadata routing is off."""
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        return f"{name}__{weight_argument(last)}"
    if _is_search(estimator) and isinstance(estimator.estimator, Pipeline):
        return weight_argument(estimator.estimator)
    arguments = signature(estimator.fit).parameters.values()
    if not any(one.name == "sample_weight" or one.kind == one.VAR_KEYWORD for one in arguments):
        raise ValueError(
            f"The fit of {type(estimator).__name__} takes no sample_weight. Leave the weights "
            "out, or use a model that takes them."
        )
    return "sample_weight"


def find_model(estimator: Any, is_wanted: Callable[[Any], bool]) -> Found | None:
    """The part that is wanted, if its predictions are those of the whole."""
    models = find_models(estimator, is_wanted)
    return models[0] if models and not models[0].is_recalibrated else None


def any_part_has(estimator: Any, method: str) -> bool:
    return hasattr(estimator, method) or any(hasattr(part, method) for part in _parts(estimator))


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
