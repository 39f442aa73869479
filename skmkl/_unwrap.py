"""Finding the fitted model inside Pipelines, searches and other wrappers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline

from ._data.containers import take_rows
from .kernels._kernel import (
    LabelUse,
    learning_steps,
    may_be_inexact,
    may_cross_fit,
    transformer_label_use,
)

_THRESHOLDS = FixedThresholdClassifier, TunedThresholdClassifierCV


@dataclass(frozen=True)
class Found:
    """A model, and what stands between it and the estimator that was given."""

    model: Any
    steps: tuple[Any, ...] = ()  # the transformers that rows pass on their way to it
    resamplers: tuple[Any, ...] = ()  # the steps that changed its training rows, such as SMOTE
    n_candidates: int = 1  # in the searches that it won
    is_recalibrated: bool = False  # if so, its own predictions are not those of the whole

    def transform(self, X: Any) -> Any:
        """X as it reaches the model."""
        for step in self.steps:
            X = step.transform(X)
        return X

    def was_trained_on(self, X: Any, y: Any) -> bool:
        """Whether these are a classifier's training rows, as they were before the steps."""
        return self.recognises(self.transform(X), y)

    def recognises(self, rows: Any, y: Any) -> bool:
        """The same for rows that have passed the steps. Without a sketch, they may well be."""
        sketch, rows, codes = self.model._sketched(rows, y)
        if sketch is None or sketch.overlaps(rows, codes):
            return True
        cross_fits, is_inexact = (any(map(f, self.steps)) for f in (may_cross_fit, may_be_inexact))
        if not (cross_fits or is_inexact):
            return False
        for resampler in self.resamplers:
            kept = getattr(resampler, "sample_indices_", None)
            if kept is not None and kept.max() < len(codes):
                rows, codes = take_rows(rows, kept), codes[kept]
        return (cross_fits and sketch.has_labels(codes)) or sketch.resembles(rows, codes)

    @property
    def fitted_steps(self) -> list[str]:
        """The names of the steps that have learned from the training rows, or resampled them."""
        learned = [part for step in self.steps for part in learning_steps(step)]
        return [type(step).__name__ for step in (*learned, *self.resamplers)]

    @property
    def label_use(self) -> LabelUse:
        """Which of the steps have learned from the labels. Every resampler reads them."""
        resampled = [LabelUse(unpaid=(type(step).__name__,)) for step in self.resamplers]
        return LabelUse.union([*map(transformer_label_use, self.steps), *resampled])


def find_models(estimator: Any, is_wanted: Callable[[Any], bool]) -> list[Found]:
    """The outermost models that are wanted. Only a calibrated ensemble holds more than one."""
    return list(_walk(Found(estimator), is_wanted))


def _walk(found: Found, is_wanted: Callable[[Any], bool]) -> Iterator[Found]:
    if not isinstance(found.model, FrozenEstimator) and is_wanted(found.model):
        yield found
    else:
        for inner in _inside(found):
            yield from _walk(inner, is_wanted)


def _inside(found: Found) -> list[Found]:
    from sklearn.calibration import CalibratedClassifierCV  # slow to import

    outer = found.model
    if isinstance(outer, FrozenEstimator):
        return [replace(found, model=outer.estimator)]
    if isinstance(outer, Pipeline):
        earlier = [step for _, step in outer.steps[:-1]]
        steps = (*found.steps, *(step for step in earlier if hasattr(step, "transform")))
        resamplers = (*found.resamplers, *(s for s in earlier if hasattr(s, "fit_resample")))
        return [replace(found, model=outer[-1], steps=steps, resamplers=resamplers)]
    if hasattr(outer, "best_estimator_"):
        count = found.n_candidates * len(outer.cv_results_["params"])
        return [replace(found, model=outer.best_estimator_, n_candidates=count)]
    if isinstance(outer, CalibratedClassifierCV):
        members = getattr(outer, "calibrated_classifiers_", [])
        return [replace(found, model=one.estimator, is_recalibrated=True) for one in members]
    if isinstance(outer, _THRESHOLDS) and hasattr(outer, "estimator_"):
        return [replace(found, model=outer.estimator_, is_recalibrated=True)]
    if hasattr(outer, "holdout_") and hasattr(outer, "estimator_"):  # a certified wrapper
        return [replace(found, model=outer.estimator_)]
    return []
