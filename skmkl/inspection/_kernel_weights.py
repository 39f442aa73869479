"""The plot of the kernels' weights and the views' importances."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._persistence import stored
from .._utils.arrays import Array
from .._utils.parameters import check_number, check_option
from ._drawing import AS_TYPED, count_of, get_axes, label_rows, shortened, write_beside
from ._models import find_machines, require


@stored("kernel_weights_display")
class KernelWeightsDisplay:
    """The learned kernel's weights, grouped by view, beside each view's importance.

    Use :meth:`from_estimator` to make one from a fitted model.

    Parameters
    ----------
    weights : array-like of shape (n_kernels,)
        The kernels' weights, of either sign.
    names : array-like of shape (n_kernels,)
        The kernels' names.
    views : array-like of shape (n_kernels,), default=None
        The name of each kernel's view. By default each kernel is its own view.
    importances : dict, default=None
        Each view's importance, from 0 to 1.
    labels : array-like of shape (n_kernels,), default=None
        What each kernel is, as in `kernel_labels_`. It is written beside the kernel's bar.

    Attributes
    ----------
    bars_ : matplotlib BarContainer
        The bars of the weights, from the top down.
    importance_bars_ : matplotlib BarContainer or None
        The bars of the importances, with ``by="view"``.
    ax_ : matplotlib Axes
        The axes.
    figure_ : matplotlib Figure
        The figure.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skmkl import MultiKernelSVC
    >>> from skmkl.inspection import KernelWeightsDisplay
    >>> model = MultiKernelSVC([("sepal", "auto", [0, 1]), ("petal", "auto", [2, 3])])
    >>> display = KernelWeightsDisplay.from_estimator(model.fit(*load_iris(return_X_y=True)))
    >>> len(display.bars_)
    12
    """

    labels: Any = None  # for displays that were pickled without it

    def __init__(
        self,
        weights: Any,
        names: Any,
        *,
        views: Any = None,
        importances: Mapping[str, float] | None = None,
        labels: Any = None,
    ) -> None:
        self.weights = weights
        self.names = names
        self.views = views
        self.importances = importances
        self.labels = labels

    @classmethod
    def from_estimator(
        cls, estimator: Any, *, ax: Any = None, by: str = "kernel", max_rows: int | None = 24
    ) -> "KernelWeightsDisplay":
        """Plot a fitted model's weights.

        Parameters
        ----------
        estimator : estimator
            Any fitted skmkl estimator, alone or in a Pipeline, search or wrapper. Of a calibrated
            ensemble, the first model is drawn.
        ax, by, max_rows
            As in :meth:`plot`.

        Returns
        -------
        KernelWeightsDisplay
            The display, drawn.
        """
        needs = "KernelWeightsDisplay needs a skmkl estimator"
        model = require(estimator, find_machines(estimator), "kernel_weights_", needs)[0].model
        display = cls(
            model.kernel_weights_,
            model.kernel_names_,
            views=model.kernel_views_,
            importances=model.view_importances_,
            labels=model.kernel_labels_,
        )
        return display.plot(ax, by=by, max_rows=max_rows)

    def plot(
        self, ax: Any = None, *, by: str = "kernel", max_rows: int | None = 24
    ) -> "KernelWeightsDisplay":
        """Draw the weights.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, a new figure.
        by : {"kernel", "view"}, default="kernel"
            A row for each kernel; or one for each view, with its share of the weight and its
            importance.
        max_rows : int or None, default=24
            Beyond this many rows only the largest are drawn, and the axis says what the others
            hold. None draws them all.

        Returns
        -------
        KernelWeightsDisplay
            This display.
        """
        check_option("by", by, ("kernel", "view"))
        check_number("max_rows", max_rows, "[1, inf)", integer=True, also=[None])
        weights, names = np.asarray(self.weights, dtype=float), [str(n) for n in self.names]
        views = names if self.views is None else list(self.views)
        if not names or weights.shape != (len(names),) or len(views) != len(names):
            raise ValueError(
                "weights, names and views need one item for each kernel, and at least one; got "
                f"shape {weights.shape}, {len(names)} names and {len(views)} views."
            )
        position = {view: k for k, view in enumerate(dict.fromkeys(views))}
        view_of = np.array([position[view] for view in views])
        n_rows = len(names) if by == "kernel" else len(position)
        n_rows = min(n_rows, max_rows or n_rows)
        self.ax_ = get_axes(ax, (7, 1.3 + n_rows * (0.22 if by == "kernel" else 0.34)), names)
        self.figure_, self.importance_bars_ = self.ax_.figure, None
        if by == "kernel":
            self._plot_kernels(weights, names, list(position), view_of, n_rows)
        else:
            self._plot_views(weights, list(position), view_of, n_rows)
        self.ax_.axvline(0, color="0.2", linewidth=0.8)
        self.ax_.locator_params(axis="x", nbins=6)
        return self

    def _plot_kernels(
        self, weights: Array, names: list[str], views: list[str], view_of: Array, n_rows: int
    ) -> None:
        ax, shown = self.ax_, _largest(np.abs(weights), n_rows)
        shown = shown[np.argsort(view_of[shown], kind="stable")]
        groups, starts, group_of, sizes = np.unique(
            view_of[shown], return_index=True, return_inverse=True, return_counts=True
        )
        colours = [f"C{group}" for group in group_of]
        self.bars_ = ax.barh(range(n_rows), weights[shown], height=0.7, color=colours)
        if self.labels is not None:
            self._write_details(shown, [views[view] for view in view_of[shown]])
        for k, (group, start, size) in enumerate(zip(groups, starts, sizes, strict=True)):
            if k % 2:
                ax.axhspan(start - 0.5, start + size - 0.5, color="0.5", alpha=0.1, lw=0, zorder=0)
            view = views[group]
            words = [] if size == 1 and names[shown[start]] == view else [shortened(view)]
            if self.importances is not None:
                words.append(f"importance {self.importances[view]:.1%}")
            if len(views) > 1:
                text = ("\n" if size > 2 else ": ").join(words)
                write_beside(ax, start + (size - 1) / 2, text, fontsize="small")
        label_rows(ax, [names[m] for m in shown])
        ax.set_xlabel("Kernel weight" + _left_out(np.abs(weights), shown, "kernel"))

    def _write_details(self, shown: Array, views: list[str]) -> None:
        details = [
            shortened(str(self.labels[m]).removeprefix(str(view)).removeprefix(": "))
            for m, view in zip(shown, views, strict=True)
        ]
        if any(details):
            self.ax_.bar_label(self.bars_, details, padding=4, fontsize="small", **AS_TYPED)
            self.ax_.margins(x=0.4)

    def _plot_views(self, weights: Array, views: list[str], view_of: Array, n_rows: int) -> None:
        ax, rows = self.ax_, np.arange(n_rows)
        shares = np.bincount(view_of, weights) / (weights.sum() or 1)
        if self.importances is None:
            shown = _largest(np.abs(shares), n_rows)
            self.bars_ = ax.barh(rows, shares[shown], height=0.7)
            title = "Share of the weight"
        else:
            importances = np.array([self.importances[view] for view in views])
            shown = _largest(np.maximum(np.abs(shares), importances), n_rows)
            self.importance_bars_ = ax.barh(
                rows - 0.19, importances[shown], height=0.38, color="C0", label="importance"
            )
            self.bars_ = ax.barh(
                rows + 0.19, shares[shown], height=0.38, color="0.72", label="weight"
            )
            ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
            title = "Share of the total"
        label_rows(ax, [str(views[k]) for k in shown])
        ax.set_xlabel(title + _left_out(np.bincount(view_of, np.abs(weights)), shown, "view"))


def _largest(sizes: Array, count: int) -> Array:
    """The positions of the largest sizes, in their given order."""
    return np.sort(np.argsort(-sizes, kind="stable")[:count])


def _left_out(sizes: Array, shown: Array, noun: str) -> str:
    rest = np.delete(sizes, shown)
    if not len(rest):
        return ""
    share = f"{rest.sum() / sizes.sum():.1%} of the absolute weight" if rest.any() else "no weight"
    return f"\nNot shown: {count_of(len(rest), noun)}, with {share}"
