"""What the displays share: axes, and text that is drawn as it was typed.

Reading the fitted models within an estimator. A calibrated ensemble's are averaged.
"""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._estimators.base import KernelEstimator
from .._model.absent import absent_views
from .._unwrap import Found, find_models
from .._utils.arrays import Array
from .._utils.parameters import check_number


def find_machines(estimator: Any) -> list[Found]:
    return find_models(estimator, lambda model: isinstance(model, KernelEstimator))


def require(estimator: Any, models: list[Found], attribute: str, needs: str) -> list[Found]:
    """The models that were found in the estimator, if there are any and they have the attribute."""
    if models and all(hasattr(found.model, attribute) for found in models):
        return models
    culprit = models[0].model if models else estimator
    check_is_fitted(culprit)
    name = type(culprit).__name__
    if not getattr(culprit, "refit", True):
        raise ValueError(f"This {name} kept no model to plot. Fit it with refit=True.")
    raise ValueError(
        f"This {name} has no {attribute}. {needs}, alone or in a Pipeline, search or wrapper."
    )


def feature_names(found: Found) -> list[str]:
    """The names of the model's columns, followed through a Pipeline's steps where they allow it."""
    names = getattr(found.model, "feature_names_in_", None)
    for step in found.steps if names is None else ():
        try:
            names = step.get_feature_names_out(names)
        except AttributeError:  # it, or a transformer within it, has no such method
            names = None
    return [f"x{k}" for k in range(found.model.n_features_in_)] if names is None else list(names)


def mean_shares(shares: list[dict[Any, float]]) -> dict[Any, float]:
    names = dict.fromkeys(name for each in shares for name in each)
    return {name: sum(each.get(name, 0.0) for each in shares) / len(shares) for name in names}


def lacking_views(estimator: Any, X: Any) -> Any:
    """Which rows lack which views; or False, if the model knows nothing of absent views."""
    for found in find_machines(estimator)[:1]:
        model = found.model._model
        if model.imputer or model.views.are_mean_imputed:
            return absent_views(model.views, found.model._read(found.transform(X)))
    return False


def class_contributions(
    estimator: Any, X: Any, classes: Array | None, by: str = "view"
) -> tuple[Array, Array]:
    """Each view's part of the scores, shape (n_samples, n_views, n_columns), and the intercepts.

    With by="feature" they are the features' parts, and their baselines. The columns are the
    targets or the classes. A class's score is the mean of its problems'.
    """
    parts, intercepts = [], []
    # A certified wrapper must be asked itself: it knows which precomputed columns its model has.
    for found in find_models(estimator, lambda model: hasattr(model, f"{by}_contributions")):
        machine = find_machines(found.model)[0].model
        values = np.asarray(getattr(found.model, f"{by}_contributions")(found.transform(X)))
        baseline = machine.intercept_
        if by == "feature":
            values, baseline = values[:, :-1], values[:, -1].mean(axis=0)
        signs = None if classes is None else _signs(machine.problems_, classes)
        parts.append(values if signs is None else values @ signs)
        intercepts.append(baseline if signs is None else baseline @ signs)
    return np.mean(parts, axis=0), np.mean(intercepts, axis=0)


def _signs(problems: list[tuple], classes: Array) -> Array:
    """How much each problem's score speaks for each class."""
    column = {label: k for k, label in enumerate(classes.tolist())}
    signs = np.zeros((len(problems), len(classes)))
    for row, (negative, positive) in zip(signs, problems, strict=True):
        row[column[positive]] = 1
        if not isinstance(negative, tuple):  # a tuple is the rest
            row[column[negative]] = -1
    return signs / np.maximum(np.abs(signs).sum(axis=0), 1)


# Without these, matplotlib reads a name between two dollar signs as a formula.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}
_LONGEST_NAME = 48


def get_axes(ax: Any, size: tuple[float, float], names: Iterable[Any] = ()) -> Any:
    """The axes given, or those of a new figure of this size in inches, widened for long names."""
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(
            "Plotting needs matplotlib. Install it, or skmkl's `plot` extra: "
            'pip install ".[plot]" in a clone.'
        ) from error
    extra = 0.09 * max([0, *(len(shortened(name)) - 12 for name in names)])
    return plt.subplots(figsize=(size[0] + extra, size[1]), layout="constrained")[1]


def shortened(name: Any) -> str:
    """A long name loses its middle: gene sets and column names tend to differ at their ends."""
    name, half = str(name), _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"


def label_rows(ax: Any, labels: Sequence[Any]) -> None:
    """Name the rows of a horizontal bar chart, from the top down."""
    texts = ["\n".join(map(shortened, str(label).split("\n"))) for label in labels]
    ax.set_yticks(range(len(labels)), texts, **AS_TYPED)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right"]].set_visible(False)


def write_beside(ax: Any, row: float, text: str, **style: Any) -> None:
    """Write in the right margin, level with a row."""
    ax.annotate(
        text,
        (1, row),
        (8, 0),
        xycoords=ax.get_yaxis_transform(),
        textcoords="offset points",
        va="center",
        **AS_TYPED,
        **style,
    )


def write_below(ax: Any, text: str, above: Any, width: int, color: str = "0.35") -> Any:
    """Write a caption of `width` characters a line, below another text."""
    return ax.annotate(
        textwrap.fill(text, width),
        (0, 0),
        (0, -6),
        xycoords=(ax.transAxes, above),
        textcoords="offset points",
        va="top",
        fontsize=8,
        color=color,
        **AS_TYPED,
    )


def leading(values: Any, names: Sequence[Any], max_rows: int | None) -> tuple[Array, Array]:
    """The values as floats, and the positions of the largest in size, largest first."""
    check_number("max_rows", max_rows, "[1, inf)", integer=True, also=[None])
    values = np.asarray(values, dtype=float)
    if not len(names) or values.shape != (len(names),) or not np.isfinite(values).all():
        raise ValueError(
            "There must be one finite value for each name, and at least one; got shape "
            f"{values.shape} and {len(names)} names."
        )
    return values, np.argsort(-np.abs(values), kind="stable")[:max_rows]


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
