"""Looking inside Pipelines, searches and other wrappers.

`find_models` follows a fitted estimator down to the model that makes its predictions, and notes
what the rows pass on their way there. The other functions read an estimator's parameters, so they
also work before a fit.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any

from sklearn import get_config
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from ._data.containers import take_rows
from .kernels._kernel import LabelUse
from .kernels._transformed import (
    learning_steps,
    may_be_inexact,
    may_cross_fit,
    transformer_label_use,
)

_THRESHOLDS = FixedThresholdClassifier, TunedThresholdClassifierCV


@dataclass(frozen=True)
class Found:
    """A fitted model found inside a Pipeline, search or wrapper, and the steps around it."""

    model: Any
    steps: tuple[Any, ...] = ()  # The transformers that rows pass on their way to it.
    resamplers: tuple[Any, ...] = ()  # The steps that changed its training rows, such as SMOTE.
    n_candidates: int = 1  # The number of candidates in the searches that it won.
    is_recalibrated: bool = False  # Whether a calibration or a threshold changes its predictions.

    def transform(self, X: Any) -> Any:
        """Pass X through the Pipeline's earlier steps, and return it as it reaches the model."""
        for step in self.steps:
            X = step.transform(X)
        return X

    def was_trained_on(self, X: Any, y: Any) -> bool | None:
        """Tell whether the model was fitted on these raw rows; None if it has no record of that."""
        return self.recognises(self.transform(X), y)

    def recognises(self, rows: Any, y: Any) -> bool | None:
        """Tell whether the model was fitted on these rows, which have already been transformed.

        Errors on training rows prove nothing, so callers ask this before they treat rows as held
        out. The rows are compared with the model's *sketch* of its training rows, which is a few
        hashes and numbers. A large overlap counts as True. Return None if the model has no sketch.
        """
        sketch, rows, codes = self.model._sketched(rows, y)
        if sketch is None:
            return None
        if sketch.overlaps(rows, codes):
            return True
        # The hashes differ. But for some steps `transform` does not reproduce `fit_transform` on
        # the training rows: a target encoder cross-fits, and a randomized PCA is only approximate.
        cross_fits = any(map(may_cross_fit, self.steps))
        if not (cross_fits or any(map(may_be_inexact, self.steps))):
            return False
        for resampler in self.resamplers:  # Select the rows that it kept, if it records them.
            kept = getattr(resampler, "sample_indices_", None)
            if kept is not None and kept.max() < len(codes):
                rows, codes = take_rows(rows, kept), codes[kept]
        # Cross-fitting changes the values, so the same labels in the same order must suffice as
        # evidence. A regressor's label `codes` are all 0, and so are no evidence.
        has_same_labels = cross_fits and codes.any() and sketch.has_labels(codes)
        return has_same_labels or sketch.resembles(rows, codes)

    @property
    def fitted_steps(self) -> list[str]:
        """The names of the steps that have learned from the training rows, or resampled them."""
        learned = [part for step in self.steps for part in learning_steps(step)]
        return [type(step).__name__ for step in (*learned, *self.resamplers)]

    @property
    def label_use(self) -> LabelUse:
        """The names of the steps that were given the labels, grouped by how they used them.

        Every resampler counts as having learned from the labels, with no penalty to cover that.
        """
        resampled = [LabelUse(unpenalised=(type(step).__name__,)) for step in self.resamplers]
        return LabelUse.union([*map(transformer_label_use, self.steps), *resampled])


def find_models(estimator: Any, is_wanted: Callable[[Any], bool]) -> list[Found]:
    """Look inside a fitted Pipeline, search or wrapper for the models that `is_wanted` accepts.

    An accepted model is not searched further. The list has more than one item only for a calibrated
    classifier, which may hold a model for each fold.
    """
    return list(_walk(Found(estimator), is_wanted))


def _walk(found: Found, is_wanted: Callable[[Any], bool]) -> Iterator[Found]:
    """Yield `found` if `is_wanted` accepts its model, and otherwise recurse into that model.

    On the way down, `found` records what each wrapper adds: a Pipeline's earlier steps, a search's
    number of candidates, and whether a calibration or a threshold changes the predictions.
    """
    outer, inside = found.model, []
    if isinstance(outer, FrozenEstimator):  # Tested first, since it mimics the model inside.
        inside = [replace(found, model=outer.estimator)]
    elif is_wanted(outer):
        yield found
    elif isinstance(outer, Pipeline):
        earlier = [step for _, step in outer.steps[:-1]]
        steps = (*found.steps, *(step for step in earlier if hasattr(step, "transform")))
        resamplers = (*found.resamplers, *(s for s in earlier if hasattr(s, "fit_resample")))
        inside = [replace(found, model=outer[-1], steps=steps, resamplers=resamplers)]
    elif hasattr(outer, "best_estimator_"):
        n_candidates = found.n_candidates * len(outer.cv_results_["params"])
        inside = [replace(found, model=outer.best_estimator_, n_candidates=n_candidates)]
    elif members := getattr(outer, "calibrated_classifiers_", None):
        inside = [replace(found, model=one.estimator, is_recalibrated=True) for one in members]
    elif isinstance(outer, _THRESHOLDS) and hasattr(outer, "estimator_"):
        inside = [replace(found, model=outer.estimator_, is_recalibrated=True)]
    elif hasattr(outer, "holdout_") and hasattr(outer, "estimator_"):  # It is a certified wrapper.
        inside = [replace(found, model=outer.estimator_)]
    for inner in inside:
        yield from _walk(inner, is_wanted)


def unfrozen(estimator: Any) -> Any:
    """Return the estimator without any `FrozenEstimator` around it."""
    return unfrozen(estimator.estimator) if isinstance(estimator, FrozenEstimator) else estimator


def tags_of(estimator: Any) -> Tags | None:
    """Return the estimator's tags, or None if it does not descend from `BaseEstimator`."""
    estimator = unfrozen(estimator)
    has_tags = hasattr(estimator, "__sklearn_tags__") and not isinstance(estimator, type)
    return get_tags(estimator) if has_tags else None


def all_parts(value: Any) -> Iterator[Any]:
    """Yield an estimator and, recursively, every estimator among its parameters.

    Lists, tuples and dicts are searched too, so the candidates in a search's grid are included.
    """
    if hasattr(value, "get_params") and not isinstance(value, type):
        yield value
        value = value.get_params(deep=False)
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from all_parts(item)


def any_part_has(estimator: Any, method: str) -> bool:
    """Tell whether the estimator, or any estimator within it, has the method."""
    return any(hasattr(part, method) for part in (estimator, *all_parts(estimator)))


def frozen_parts(estimator: Any) -> tuple[str, ...]:
    """Return the class names of the parts that a `FrozenEstimator` keeps from being refitted.

    They were fitted beforehand, and so may have seen rows that are held out now.
    """
    frozen = [part.estimator for part in all_parts(estimator) if isinstance(part, FrozenEstimator)]
    return tuple(sorted({type(part).__name__ for part in frozen}))


def group_arguments(estimator: Any) -> list[str]:
    """Return the names under which the estimator's `fit` takes the rows' groups, if it does.

    In a Pipeline, several steps may take them, each under a name such as "search__groups".
    """
    from sklearn.feature_selection import RFECV  # It is slow to import.

    if get_config()["enable_metadata_routing"]:
        return list(get_routing_for_object(estimator).consumes("fit", ["groups"]))
    if isinstance(estimator, Pipeline):
        return [f"{name}__{key}" for name, step in estimator.steps for key in group_arguments(step)]
    if _is_search(estimator) or isinstance(estimator, RFECV):
        # These take groups through **params, for their splitter. If `cv` is only a number, its
        # folds ignore groups, and warn if they are given any.
        return ["groups"] if hasattr(getattr(estimator, "cv", None), "get_n_splits") else []
    return ["groups"] if has_fit_parameter(estimator, "groups") else []


def weight_argument(estimator: Any) -> str:
    """Return the name under which `fit` passes sample weights on to the final model.

    It is for use without metadata routing. In a Pipeline it is a name such as "svc__sample_weight".
    """
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        return f"{name}__{weight_argument(last)}"
    if _is_search(estimator) and isinstance(estimator.estimator, Pipeline):
        return weight_argument(estimator.estimator)
    arguments = signature(estimator.fit).parameters.values()
    if any(one.name == "sample_weight" or one.kind == one.VAR_KEYWORD for one in arguments):
        return "sample_weight"
    name = type(estimator).__name__
    raise ValueError(f"{name} takes no sample_weight. Leave the weights out, or use another model.")


def _is_search(estimator: Any) -> bool:
    """Tell whether this is a search over parameters. Searches have no public base class."""
    return hasattr(estimator, "param_grid") or hasattr(estimator, "param_distributions")
