"""The base class of the displays, and the drawing that they share.

A display holds plain figures, which its `from_estimator` reads from a fitted model, and its `plot`
draws them. Most draw one labelled row for each view, column or kernel: they choose the rows with
`split_largest`, and draw them with `Display._draw_bars`. Users' text is always drawn as typed.
"""

import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from inspect import signature
from typing import Any, TypeVar

import narwhals.stable.v2 as nw
import numpy as np

from .._data.containers import abridged, as_frame, is_frame, n_rows
from .._utils.parameters import check_number
from .._utils.report import count_of

Name = TypeVar("Name")

# Without these text properties, matplotlib reads a name between two dollar signs as a formula.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}
_LONGEST_NAME = 48  # A name of more characters is shortened.


class Display:
    """The base of the displays. After `plot`, `ax_` and `figure_` are matplotlib's objects."""

    ax_: Any
    figure_: Any

    def _use_axes(self, ax: Any, width: float, height: float, labels: Iterable = ()) -> Any:
        """Set `ax_` and `figure_` from `ax`, and return the axes.

        If `ax` is None, create a figure of `width` by `height` inches, widened to fit long
        `labels`.
        """
        if ax is None:
            try:
                import matplotlib.pyplot as plt
            except ImportError as error:
                raise ImportError(
                    "Plotting needs matplotlib. Install it, or skmkl's `plot` extra: "
                    'pip install ".[plot]" in a clone.'
                ) from error
            # The width allows for labels of 12 characters, and each further one takes 0.09 inches.
            width += 0.09 * max([0, *(len(shortened(label)) - 12 for label in labels)])
            ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
        self.ax_ = ax
        self.figure_ = ax.figure
        return ax

    @staticmethod
    def _check_panels(ax: Any, max_rows: int | None) -> None:
        """Refuse a bad `max_rows`, or more axes than two panels need."""
        check_max_rows(max_rows)
        if np.size(ax) > 2:
            raise ValueError(f"ax must be one Axes or a pair of them; got {np.size(ax)}.")

    def _use_panels(self, ax: Any, n_panels: int, labels: Collection) -> Any:
        """Set `ax_` to an array of axes side by side, which share rows of labels, and return it.

        `ax` has the panels, or is one axes to split, or is None for a new figure.
        """
        panels = np.ravel(ax)[:n_panels]  # None becomes an array of one item, as one axes does.
        panels[0] = self._use_axes(panels[0], 7.5, 1.7 + 0.3 * len(labels), labels)
        if len(panels) < n_panels:
            if panels[0].get_subplotspec() is None:
                raise ValueError("This Axes is in no grid, so it cannot be split. Pass a pair.")
            places = panels[0].get_subplotspec().subgridspec(1, n_panels)
            panels[0].remove()
            panels = np.array([self.figure_.add_subplot(place) for place in places])
        for panel in panels[1:]:
            panel.tick_params(labelleft=False)
        self.ax_ = panels
        return panels

    def _write_caption(self, text: str, below: Any = None, color: str = "0.35") -> Any:
        """Write a paragraph under the first axes' title, or under the text `below`; return it."""
        ax = np.ravel(self.ax_)[0]
        self.figure_.figure.draw_without_rendering()  # The layout decides the width of the axes.
        inches = ax.bbox.width / self.figure_.dpi
        # An inch holds about 16 characters of this size.
        lines = textwrap.fill(text, max(int(16 * inches), 30))
        place = {"xycoords": (ax.transAxes, below or ax.xaxis.label), "textcoords": "offset points"}
        style = {"va": "top", "fontsize": 8, "color": color, **AS_TYPED}
        return ax.annotate(lines, (0, 0), (0, -6), **place, **style)

    def _draw_bars(
        self, ax: Any, labels: Collection, values: Iterable[float], xlabel: str, /, **style: Any
    ) -> Any:
        """Draw a horizontal bar for each label, from the top down, and return the axes.

        The bars are kept in `bars_`. `style` is passed to matplotlib's ``barh``.
        """
        ax = self._use_axes(ax, 7, 1.4 + 0.27 * len(labels), labels)
        self.bars_ = ax.barh(range(len(labels)), list(values), **{"height": 0.7} | style)
        label_rows(ax, labels, xlabel)
        return ax

    def _write_on_bars(self, texts: Sequence[str], margin: float = 0.25) -> None:
        """Write a text at the end of each bar, and widen the axis by `margin` to hold them."""
        self.ax_.bar_label(self.bars_, texts, padding=3, fontsize="small", **AS_TYPED)
        self.ax_.margins(x=margin)

    def _write_beside(self, row: float, text: str, **style: Any) -> None:
        """Write a text to the right of the axes, level with a row of the chart, counted from 0."""
        transform = self.ax_.get_yaxis_transform()
        self.ax_.text(1.02, row, text, transform=transform, va="center", **AS_TYPED, **style)

    def _draw_legend(self, artists: Mapping[str, Any]) -> None:
        """Draw a legend above the axes. `artists` maps each label to its bars or line."""
        style = {"loc": (0, 1.01), "ncols": 3, "frameon": False, "fontsize": "small"}
        for text in self.ax_.legend(artists.values(), artists.keys(), **style).get_texts():
            text.set(**AS_TYPED)


def label_rows(ax: Any, labels: Collection, xlabel: str) -> None:
    """Label the rows of a horizontal bar chart, with row 0 at the top, and title its x axis."""
    texts = ["\n".join(map(shortened, str(label).split("\n"))) for label in labels]
    ax.set_yticks(range(len(labels)), texts, **AS_TYPED)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right"]].set_visible(False)
    ax.locator_params(axis="x", nbins=6)
    ax.set_xlabel(xlabel, **AS_TYPED)


def shortened(name: object) -> str:
    """Cut the middle out of a long name: gene sets and columns tend to differ at their ends."""
    text = str(name)
    half = _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[:half]}…{text[1 - half :]}"


def options_of(function: Callable, given: dict[str, Any]) -> dict[str, Any]:
    """Remove a function's keyword arguments from those `given`, and return them."""
    return {name: given.pop(name) for name in signature(function).parameters if name in given}


def position_of_id(X: Any, row_id: Any) -> int:
    """Return the position of the row that has this label in X's index, or this position."""
    index = nw.maybe_get_index(as_frame(X)) if is_frame(X) else None
    ids = range(n_rows(X)) if index is None else index.tolist()
    if (count := ids.count(row_id)) != 1:
        raise ValueError(
            f"{count} rows have the ID {row_id!r}, and one must. The IDs are the labels in a "
            f"pandas table's index, and otherwise the positions: {abridged(ids)}."
        )
    return ids.index(row_id)


def check_max_rows(max_rows: int | None) -> None:
    """Raise unless `max_rows`, the most bars to draw, is a positive integer or None."""
    check_number("max_rows", max_rows, "[1, inf)", integer=True, also=[None])


def split_largest(
    values: Mapping[Name, float], max_rows: int | None
) -> tuple[dict[Name, float], list[float]]:
    """Choose the rows of a chart: the `max_rows` items of largest absolute value, or all for None.

    Return a dict of those items, largest first, and a list of the remaining values, which the chart
    only summarises.
    """
    check_max_rows(max_rows)
    numbers = np.array([*values.values()], dtype=float)
    if numbers.ndim != 1 or not numbers.size or not np.isfinite(numbers).all():
        raise ValueError(
            f"There must be one finite value for each name, and at least one; got {numbers}."
        )
    items = sorted(zip(values, numbers.tolist(), strict=True), key=lambda item: -abs(item[1]))
    shown = dict(items[:max_rows])
    return shown, [value for _, value in items[len(shown) :]]


def not_shown(count: int, noun: str, detail: str = "") -> str:
    """Return a line for an axis title, such as "Not shown: 3 views", or nothing if `count` is 0.

    `noun` is in the singular, and `detail` is appended.
    """
    return f"\nNot shown: {count_of(count, noun)}{detail}" if count else ""
