"""What the displays share: axes, and text that is drawn as it was typed."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._utils.arrays import Array
from .._utils.parameters import check_number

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
