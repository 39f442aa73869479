"""The plot of each view's held-out scores."""

from typing import Any

import numpy as np

from .._persistence import stored
from .._utils.parameters import check_number
from ._drawing import count_of, get_axes, label_rows
from ._reports import ViewSignificance
from ._significance import view_significance


@stored("view_significance_display")
class ViewSignificanceDisplay:
    """Each view's score alone, and what it adds to the others, with intervals.

    A filled dot is significant after the correction for the number of views. The views that add
    to the others come first, and then the best alone.

    Parameters
    ----------
    result : ViewSignificance
        What :func:`view_significance` returned.

    Attributes
    ----------
    points_ : list of matplotlib PathCollection
        The dots of the two panels, from the top down.
    ax_ : ndarray of matplotlib Axes, of shape (2,)
        The panels: alone, and added.
    figure_ : matplotlib Figure
        The figure.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skmkl import MultiKernelSVC
    >>> from skmkl.inspection import ViewSignificanceDisplay
    >>> model = MultiKernelSVC({"sepal": [0, 1], "petal": [2, 3]})
    >>> display = ViewSignificanceDisplay.from_estimator(model, *load_iris(return_X_y=True))
    >>> display.result.significant_alone
    ['petal', 'sepal']
    """

    def __init__(self, result: ViewSignificance) -> None:
        self.result = result

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any,
        *,
        ax: Any = None,
        max_rows: int | None = 15,
        **kwargs: Any,
    ) -> "ViewSignificanceDisplay":
        """Run :func:`view_significance`, and plot its result.

        Parameters
        ----------
        estimator, X, y, **kwargs
            As in :func:`view_significance`.
        ax, max_rows
            As in :meth:`plot`.

        Returns
        -------
        ViewSignificanceDisplay
            The display, drawn.
        """
        _check_options(ax, max_rows)  # before the fits, which take time
        return cls(view_significance(estimator, X, y, **kwargs)).plot(ax, max_rows=max_rows)

    def plot(self, ax: Any = None, *, max_rows: int | None = 15) -> "ViewSignificanceDisplay":
        """Draw the scores.

        Parameters
        ----------
        ax : matplotlib Axes or a pair of them, default=None
            Where to draw; by default, a new figure. One is split in two.
        max_rows : int or None, default=15
            Only this many views are drawn. None draws them all.

        Returns
        -------
        ViewSignificanceDisplay
            This display.
        """
        _check_options(ax, max_rows)
        result = self.result
        names = result.leading(max_rows)
        self.ax_ = _two_panels(get_axes(ax, (7.5, 1.7 + 0.3 * len(names)), names))
        self.figure_ = self.ax_[0].figure
        self.points_ = [
            self._plot_panel(self.ax_[0], "alone", names, result.chance),
            self._plot_panel(self.ax_[1], "added", names, 0.0),
        ]
        self.ax_[1].tick_params(labelleft=False)
        hidden = len(result.score_alone) - len(names)
        alone = "Does it add to the covariates?" if result.covariates else "Does it predict alone?"
        self.ax_[0].set_title(alone, fontsize="medium")
        self.ax_[1].set_title("Does it add to the others?", fontsize="medium")
        self.ax_[0].set_xlabel(
            f"Held-out {result.metric}, with {100 * (1 - result.alpha):g}% interval"
            + f"\nNot shown: {count_of(hidden, 'view')}" * (hidden > 0)
        )
        self.ax_[1].set_xlabel(f"Gain in {result.metric}\nFilled: adjusted p ≤ {result.alpha:g}")
        return self

    def _plot_panel(self, ax: Any, test: str, names: list[str], null: float) -> Any:
        scores, intervals, significant = (
            getattr(self.result, f"{field}_{test}")
            for field in ("score", "interval", "significant")
        )
        rows, (lows, highs) = range(len(names)), np.transpose([intervals[name] for name in names])
        colours = ["C0" if name in significant else "0.5" for name in names]
        faces = ["C0" if name in significant else "white" for name in names]
        ax.axvline(null, color="0.2", linestyle=":", linewidth=1)
        ax.hlines(rows, lows, highs, colors=colours)
        ax.grid(axis="y", color="0.92")
        ax.set_axisbelow(True)
        ax.locator_params(axis="x", nbins=5)
        label_rows(ax, names)
        values = [scores[name] for name in names]
        return ax.scatter(values, rows, facecolors=faces, edgecolors=colours, zorder=3)


def _check_options(ax: Any, max_rows: int | None) -> None:
    check_number("max_rows", max_rows, "[1, inf)", integer=True, also=[None])
    if np.size(ax) > 2:
        raise ValueError(f"ax must be one Axes or a pair of them; got {np.size(ax)}.")


def _two_panels(ax: Any) -> Any:
    axes = np.ravel(ax)
    if len(axes) == 2:
        return axes
    figure, place = axes[0].figure, axes[0].get_subplotspec()
    axes[0].remove()
    return np.array([figure.add_subplot(half) for half in place.subgridspec(1, 2)])
