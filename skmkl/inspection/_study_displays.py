"""The displays for a study's paper: its stable columns, and a map of its samples."""

from dataclasses import KW_ONLY, dataclass, replace
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import issymmetric
from sklearn.base import is_classifier
from sklearn.decomposition import KernelPCA

from .._certified.split import as_rows
from .._data.containers import abridged, n_rows, take_rows
from .._data.schema import as_selection
from .._data.targets import is_survival, read_outcomes, require_same_order
from .._persistence import stored
from .._unwrap import Found
from .._utils.arrays import Array, chunks, evenly_spaced
from .._utils.parameters import check_option
from ..kernels._bank import StackBank
from ._display import (
    AS_TYPED,
    Display,
    label_rows,
    not_shown,
    options_of,
    position_of_id,
    shortened,
)
from ._stability import Stability, stability
from ._wrapped import lacks_views, require_models

_MAP_ROWS = 1000  # A map's components come from this many rows, and the others are projected.
_MAX_CLASSES = 20  # With more distinct numbers than this, y is drawn on a scale of colours.


@stored("stability_display")
@dataclass(eq=False, repr=False)
class StabilityDisplay(Display):
    """How often refits name each column, and how far its importance varies between them.

    The selected columns are coloured, and the others are grey.

    Parameters
    ----------
    result : Stability
        What :func:`stability` returned.

    Attributes
    ----------
    bars_ : matplotlib BarContainer or None
        The bars of the frequencies, from the top down. The views have none.
    points_ : matplotlib PathCollection
        The dots of the mean importances.
    ax_ : ndarray of matplotlib Axes
        The panels of the frequencies and the importances. The views have only the second.
    figure_ : matplotlib Figure
        The figure.
    """

    result: Stability

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any, y: Any, *, ax: Any = None, **kwargs: Any
    ) -> "StabilityDisplay":
        """Run :func:`stability`, and plot its result.

        Parameters
        ----------
        estimator, X, y
            As in :func:`stability`.
        ax, **kwargs
            The options of :func:`stability`, and those of :meth:`plot`.
        """
        result = stability(estimator, X, y, **options_of(stability, kwargs))
        return cls(result).plot(ax, **kwargs)

    def plot(
        self,
        ax: Any = None,
        *,
        by: str = "feature",
        max_rows: int | None = 20,
        caption: bool = True,
        **style: Any,
    ) -> "StabilityDisplay":
        """Draw the frequencies and the ranges, and return this display.

        Parameters
        ----------
        ax : matplotlib Axes or a pair of them, default=None
            Where to draw; by default, a new figure. For the columns, one is split in two.
        by : {"feature", "view"}, default="feature"
            Whether to draw the columns, or the ranges of the views' importances.
        max_rows : int or None, default=20
            Only this many are drawn. None draws them all.
        caption : bool, default=True
            Whether to write the explanation below the plot.
        **style
            Properties of the bars and the dots, such as `color` and `alpha`.
        """
        result, table = self.result, self.result.to_dict(by)
        self._check_panels(ax, max_rows)
        if not (names := list(table["importance"])[:max_rows]):
            raise ValueError(f"The model has no importances by {by}. Pass the other value of by.")
        shown = {key: [values[name] for name in names] for key, values in table.items()}
        colour, rows = style.pop("color", "C0"), range(len(names))
        colours = [colour if is_on else "0.6" for is_on in shown.get("selected", [1] * len(names))]
        first, *_ = panels = self._use_panels(ax, 2 if by == "feature" else 1, names)
        panels[-1].hlines(rows, shown["low"], shown["high"], colors=colours)
        self.points_ = panels[-1].scatter(shown["importance"], rows, color=colours, **style)
        label_rows(panels[-1], names, "Importance, with the range of 90% of the fits")
        panels[-1].set_xlim(left=0)
        self.bars_, text = None, f"The {result.n_resamples} fits were on halves of the rows."
        if by == "feature":
            self.bars_ = first.barh(rows, shown["frequency"], 0.7, color=colours, **style)
            first.axvline(result.threshold, color="0.2", linestyle=":", linewidth=1)
            first.set_xlim(0, 1)
            label_rows(first, names, "Share of the fits that name it")
            text += f" Columns that reach the dotted line are selected. {result.assumption}"
        if caption:
            self._write_caption(text + not_shown(len(table["importance"]) - len(names), by))
        return self


@stored("sample_map_display")
@dataclass(eq=False, repr=False)
class SampleMapDisplay(Display):
    """The rows on the two leading principal components of the learned kernel, coloured by y.

    The kernel was learned from the training rows' targets, so those rows can separate by chance.
    Only held-out rows show what the model has found. Use :meth:`from_estimator` to make a display.

    Parameters
    ----------
    coordinates : array-like of shape (n_samples, 2)
        The rows' places. Those that are NaN are not drawn.
    y : array-like of shape (n_samples,), default=None
        The rows' classes or numbers.
    are_classes : bool, default=True
        Whether y gets a legend, and not a scale of colours.
    is_censored : array-like of shape (n_samples,), default=None
        The rows whose y is a censored time. They are drawn as crosses.
    shares : (float, float), default=None
        Each component's share of the kernel's variance.
    names : dict, default=None
        The texts to write beside some rows, by the rows' positions.
    view : str, default=None
        The view whose kernels give the components, if just one does.

    Attributes
    ----------
    points_ : list of matplotlib PathCollection
        The dots of each class, or of all the rows.
    ax_ : matplotlib Axes
        The axes.
    figure_ : matplotlib Figure
        The figure.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skmkl import MultiKernelSVC
    >>> from skmkl.inspection import SampleMapDisplay
    >>> X, y = load_iris(return_X_y=True)
    >>> model = MultiKernelSVC().fit(X[::2], y[::2])
    >>> SampleMapDisplay.from_estimator(model, X[1::2], y[1::2]).coordinates.shape
    (75, 2)
    """

    coordinates: ArrayLike
    _: KW_ONLY
    y: Any = None
    are_classes: bool = True
    is_censored: Any = None
    shares: tuple[float, ...] | None = None
    names: dict[int, str] | None = None
    view: str | None = None

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        view: str | None = None,
        highlight: Any = (),
        ax: Any = None,
        **kwargs: Any,
    ) -> "SampleMapDisplay":
        """Plot rows as a fitted model's kernel sees them.

        Parameters
        ----------
        estimator : estimator
            Any fitted skmkl estimator, alone or in a Pipeline, search or wrapper.
        X : array-like, sparse matrix, table or list
            The rows. Precomputed kernels must be those between the training rows.
        y : array-like of shape (n_samples,), default=None
            What colours the rows: labels, numbers or survival outcomes. It need not be the
            model's target; try the batch or the site.
        view : str, default=None
            The name of one view, to use only its kernels. Rows that lack it are not drawn.
        highlight : list, default=()
            The IDs of rows to name in the plot: labels in X's index, or positions if it has none.
        ax, **kwargs
            As in :meth:`plot`.
        """
        found = require_models(estimator, "kernel_", cls.__name__)[0]
        require_same_order(X, y=y)
        X, is_censored = as_rows(X), None
        names = {position_of_id(X, one): str(one) for one in as_selection(highlight)}
        if is_survival(y):
            outcomes = read_outcomes(cls.__name__, y, X)
            y, is_censored = outcomes.times, ~outcomes.events
        elif y is not None and (y := _as_colours(y)).shape != (n_rows(X),):
            raise ValueError(f"y must have one value for each of the {n_rows(X):,} rows of X.")
        are_classes = y is None or y.dtype.kind not in "fiu"
        if not are_classes and is_censored is None:
            is_discrete = y.dtype.kind != "f" or is_classifier(found.model)
            are_classes = is_discrete and len(np.unique(y)) <= _MAX_CLASSES
        views, present = list(found.model.view_importances_), np.arange(n_rows(X))
        if view is not None:
            check_option("view", view, views)
            present = present[~lacks_views(estimator, X, len(views))[:, views.index(view)]]
        coordinates = np.full((n_rows(X), 2), np.nan)
        rows = found.transform(X if len(present) == n_rows(X) else take_rows(X, present))
        coordinates[present], shares = _components(found, rows, view)
        fields: dict = {"are_classes": are_classes, "is_censored": is_censored, "names": names}
        return cls(coordinates, y=y, shares=shares, view=view, **fields).plot(ax, **kwargs)

    def plot(self, ax: Any = None, *, caption: bool = True, **style: Any) -> "SampleMapDisplay":
        """Draw the rows, and return this display.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, a new figure.
        caption : bool, default=True
            Whether to write the explanation below the plot.
        **style
            Properties of the dots, as for matplotlib's ``scatter``. `color` may be a list with
            one for each class. If y has numbers, pass `cmap`.
        """
        ax, places = self._use_axes(ax, 6, 5), np.asarray(self.coordinates)
        y = np.zeros(len(places)) if self.y is None else np.asarray(self.y)
        style = {"s": 18, "alpha": 0.8} | style
        if self.are_classes:
            self._draw_classes(places, y, style)
        else:
            self._draw_numbers(places, y, style)
        for row, name in (self.names or {}).items():
            line = {"arrowstyle": "-", "linewidth": 0.6}
            beside = {"textcoords": "offset points", "arrowprops": line, "fontsize": "small"}
            box = {"facecolor": "white", "edgecolor": "0.6", "pad": 1.5}
            ax.annotate(shortened(name), places[row], (14, 14), bbox=box, **beside, **AS_TYPED)
        for k, axis in enumerate([ax.xaxis, ax.yaxis]):
            share = f" ({self.shares[k]:.0%} of the variance)" if self.shares else ""
            of_view = "" if self.view is None else f" of {shortened(self.view)}"
            axis.set_label_text(f"Component {k + 1}{of_view}{share}", **AS_TYPED)
        if caption:
            self._write_caption(
                "The kernel has learned from the training rows' targets, so those rows can "
                "separate by chance. Only held-out rows show what the model has found."
                + not_shown(int(np.isnan(places[:, 0]).sum()), "row", " without this view.")
            )
        return self

    def _draw_classes(self, places: Array, y: Array, style: dict[str, Any]) -> None:
        """Draw each class with its own colour and marker, which tell them apart in print too."""
        labels = y.astype(str)
        classes = np.unique(y).astype(str) if y.dtype.kind in "fiu" else np.unique(labels)
        colours = style.pop("color", [f"C{k}" for k in range(10)])
        looks = zip(cycle(colours if isinstance(colours, list) else [colours]), cycle("o^sDvP*"))
        self.points_ = [
            self.ax_.scatter(*places[labels == one].T, color=colour, **{"marker": marker} | style)
            for one, (colour, marker) in zip(classes, looks, strict=False)
        ]
        if self.y is not None:
            self._draw_legend(dict(zip(map(shortened, classes), self.points_, strict=True)))

    def _draw_numbers(self, places: Array, y: Array, style: dict[str, Any]) -> None:
        """Draw the rows on a scale of colours, with crosses for censored times."""
        if "color" in style:
            raise ValueError("The colours show the numbers in y. Pass cmap in place of color.")
        is_cross = np.zeros(len(y), bool) | (self.is_censored is not None and self.is_censored)
        style = {"vmin": np.nanmin(y), "vmax": np.nanmax(y)} | style
        self.points_ = [
            self.ax_.scatter(*places[rows].T, c=y[rows], **style | marker)
            for rows, marker in [(~is_cross, {}), (is_cross, {"marker": "x"})]
        ]
        label = "y" if self.is_censored is None else "Time (a cross is censored)"
        self.figure_.colorbar(self.points_[0], ax=self.ax_, label=label)


def _as_colours(y: Any) -> Array:
    """Return y as a vector, in which dates are years, and numbers have a numeric dtype."""
    y = np.ravel(y)
    if y.dtype.kind == "M":
        return 1970 + (y - np.datetime64("1970")) / np.timedelta64(1, "D") / 365.2425
    return y.astype(float) if all(isinstance(cell, float) for cell in y) else y


def _components(found: Found, X: Any, view: str | None) -> tuple[Array, tuple[float, ...]]:
    """Return the rows' two leading kernel principal components, and their shares of the variance.

    X has the rows as `found.model` reads them. The kernel is the learned one, or one view's part.
    """
    kernel = found.model.kernel_
    if view is not None:
        kernel = replace(kernel, _weights=kernel._weights * (found.model.kernel_views_ == view))
    chosen = evenly_spaced(n_rows(X), _MAP_ROWS)
    is_stack = isinstance(kernel._bank, StackBank)
    if is_stack and not (np.shape(X)[0] == np.shape(X)[1] and issymmetric(kernel(X), rtol=1e-4)):
        raise ValueError("A map of precomputed kernels needs those between the training rows.")

    def block(rows: Array) -> Array:
        if is_stack:
            return kernel(np.asarray(X)[rows])[:, chosen]
        return kernel(take_rows(X, rows), take_rows(X, chosen))

    square = block(chosen)
    variance = square.trace() - square.sum() / len(square)
    if len(chosen) < 3 or not variance > 1e-12 * square.trace():
        used = [name for name, share in found.model.view_importances_.items() if share]
        raise ValueError(
            "The kernel does not tell these rows apart, so there is nothing to draw. Pass 3 or "
            f"more different rows, and no view but one that the model uses: {abridged(used)}."
        )
    analysis = KernelPCA(2, kernel="precomputed", random_state=0).fit(square)
    pieces = [np.arange(piece.start, piece.stop) for piece in chunks(n_rows(X), _MAP_ROWS)]
    coordinates = np.vstack([analysis.transform(block(rows)) for rows in pieces])
    return coordinates, tuple((analysis.eigenvalues_ / variance).tolist())
