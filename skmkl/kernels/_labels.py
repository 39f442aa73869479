"""What kernels and transformers have taken from the training rows, and from their labels."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Number
from typing import Any

from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils import get_tags

_BOOKKEEPING = {
    "n_features_in_",
    "feature_names_in_",
    "_sklearn_output_config",
    "_metadata_request",
}


@dataclass(frozen=True)
class LabelUse:
    """The names of the parts that were given the labels, by what is known of each."""

    paid: tuple[str, ...] = ()  # learned from them, at a stated `description_length`
    unpaid: tuple[str, ...] = ()  # learned from them, and no bound can pay for it
    undeclared: tuple[str, ...] = ()  # may have learned from them
    n_parameters: float = math.inf  # how many numbers they learned, if all of them say

    @property
    def is_certain(self) -> bool:
        return bool(self.paid or self.unpaid)

    @property
    def is_possible(self) -> bool:
        return bool(self.paid or self.unpaid or self.undeclared)

    @classmethod
    def union(cls, uses: Iterable["LabelUse"]) -> "LabelUse":
        uses = list(uses)
        return cls(
            tuple(dict.fromkeys(name for use in uses for name in use.paid)),
            tuple(dict.fromkeys(name for use in uses for name in use.unpaid)),
            tuple(dict.fromkeys(name for use in uses for name in use.undeclared)),
            sum(use.n_parameters for use in uses if use.is_possible),
        )


def learning_steps(transformer: Any) -> Iterator[Any]:
    """The steps of a fitted transformer that may have taken something from its rows."""
    from sklearn.compose import ColumnTransformer  # slow to import

    if isinstance(transformer, Pipeline):
        parts = transformer.steps
    elif isinstance(transformer, ColumnTransformer):
        parts = transformer.transformers_
    elif isinstance(transformer, FeatureUnion):
        parts = transformer.transformer_list
    else:
        if not _learns_nothing(transformer):
            yield transformer
        return
    for _, part, *_ in parts:
        yield from learning_steps(part)


def transformer_label_use(transformer: Any) -> LabelUse:
    """For a transformer that was fitted with labels."""
    return LabelUse.union(map(_step_label_use, learning_steps(transformer)))


def may_cross_fit(transformer: Any) -> bool:
    """Whether `fit_transform` may have given each training row values from other rows' labels."""
    return any(
        _step_label_use(step).is_possible and _has_own_fit_transform(step)
        for step in learning_steps(transformer)
    )


def may_be_inexact(transformer: Any) -> bool:
    """Whether `transform` may only come near to what `fit_transform` gave the training rows."""
    return any(
        _has_own_fit_transform(step) and not isinstance(step, OneToOneFeatureMixin)
        for step in learning_steps(transformer)
    )


def _has_own_fit_transform(step: Any) -> bool:
    plain = TransformerMixin.fit_transform
    return getattr(type(step), "fit_transform", plain) is not plain


def _learns_nothing(step: Any) -> bool:
    if step is None or isinstance(step, str | FrozenEstimator):
        return True
    if hasattr(step, "__sklearn_tags__") and not get_tags(step).requires_fit:
        return True
    parameters = step.get_params(deep=False) if hasattr(step, "get_params") else {}
    kept = {name: value for name, value in vars(step).items() if name not in _BOOKKEEPING}
    return kept.keys() <= parameters.keys() and all(map(_is_setting, kept.values()))


def _is_setting(value: Any) -> bool:
    """Whether a parameter's value is too plain for `fit` to have stored anything in it."""
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    return value is None or isinstance(value, str | Number | slice) or callable(value)


def _needs_labels(estimator: Any) -> bool:
    from sklearn.cross_decomposition import PLSSVD  # slow to import

    has_tags = hasattr(estimator, "__sklearn_tags__") and not isinstance(estimator, type)
    if not has_tags:
        return False
    tags = get_tags(estimator)
    is_supervised = tags.estimator_type in ("classifier", "regressor")
    return tags.target_tags.required or is_supervised or isinstance(estimator, PLSSVD)


def _step_label_use(step: Any) -> LabelUse:
    from sklearn.feature_selection import SelectorMixin  # slow to import

    name = (type(step).__name__,)
    inner = step.get_params() if hasattr(step, "get_params") else {}
    has_supervised_part = any(map(_needs_labels, inner.values()))
    # The tags of SelectKBest and SelectFromModel say that y is optional. Given y, they use it.
    selects_by_labels = isinstance(step, SelectorMixin) and (
        "score_func" in inner or has_supervised_part
    )
    if _needs_labels(step) or selects_by_labels:
        return LabelUse(unpaid=name)
    if has_supervised_part or not type(step).__module__.startswith("sklearn."):
        return LabelUse(undeclared=name)
    return LabelUse()
