"""What the displays share: finding the fitted model, and getting axes."""

from typing import Any

from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

# Without these, matplotlib reads a name between two dollar signs as a formula.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}


def find_model(estimator: Any, attribute: str, needs: str) -> tuple[Any, int]:
    """The model inside any pipelines and searches, and the number of candidates that it beat."""
    n_candidates = 1
    while True:
        if isinstance(estimator, Pipeline):
            estimator = estimator[-1]
        elif hasattr(estimator, "best_estimator_"):
            n_candidates *= len(estimator.cv_results_["params"])
            estimator = estimator.best_estimator_
        else:
            break
    if hasattr(estimator, attribute):
        return estimator, n_candidates
    check_is_fitted(estimator)
    name = type(estimator).__name__
    if not getattr(estimator, "refit", True):
        raise ValueError(f"This {name} kept no model to plot. Fit it with refit=True.")
    raise ValueError(
        f"This {name} has no {attribute}. {needs}, or a Pipeline or search that ends in one."
    )


def get_axes(ax: Any, size: tuple[float, float]) -> Any:
    """The axes given, or those of a new figure of this size in inches."""
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(
            "Plotting needs matplotlib. Install it, or skmkl's `plot` extra: "
            'pip install ".[plot]" in a clone.'
        ) from error
    return plt.subplots(figsize=size, layout="constrained")[1]


def label_rows(ax: Any, labels: list[str]) -> None:
    """Name the rows of a horizontal bar chart, from the top down."""
    ax.set_yticks(range(len(labels)), labels, **AS_TYPED)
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
