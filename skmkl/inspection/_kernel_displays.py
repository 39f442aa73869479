"""The displays of the kernel that a model has learned.

`KernelWeightsDisplay` shows the weights of any model's kernels. The other two are for
`GaussianWidthSVC`: `WidthPathDisplay` shows its search for one width, and `MetricDisplay` the
width that it gave to each column.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._persistence import stored
from .._unwrap import Found
from .._utils.arrays import Array
from .._utils.parameters import check_option
from ._display import AS_TYPED, Display, not_shown, shortened, split_largest
from ._wrapped import feature_names, kernel_models, mean_by_name, require_models

# These title the vertical axis of `WidthPathDisplay`, by the model's `criterion_`.
_CRITERION_TITLES = {
    "span": "Smoothed span estimate of the error",
    "objective": "Objective",
    "bound": "Bound on the error, unclipped\n(independent rows, fixed preprocessing)",
}


@stored("kernel_weights_display")
@dataclass(eq=False, repr=False)
class KernelWeightsDisplay(Display):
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

    weights: ArrayLike
    names: Any
    _: KW_ONLY
    views: Any = None
    importances: Mapping[str, float] | None = None
    labels: Any = None

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        *,
        ax: Any = None,
        by: str = "kernel",
        max_rows: int | None = 24,
        **kwargs: Any,
    ) -> "KernelWeightsDisplay":
        """Plot a fitted model's weights.

        Parameters
        ----------
        estimator : estimator
            Any fitted skmkl estimator, alone or in a Pipeline, search or wrapper. Of a calibrated
            ensemble, the first model is drawn.
        ax, by, max_rows, **kwargs
            As in :meth:`plot`.
        """
        model = require_models(estimator, "kernel_weights_", cls.__name__)[0].model
        return cls(
            model.kernel_weights_,
            model.kernel_names_,
            views=model.kernel_views_,
            importances=model.view_importances_,
            labels=model.kernel_labels_,
        ).plot(ax, by=by, max_rows=max_rows, **kwargs)

    def plot(
        self,
        ax: Any = None,
        *,
        by: str = "kernel",
        max_rows: int | None = 24,
        caption: bool = True,
        **style: Any,
    ) -> "KernelWeightsDisplay":
        """Draw the weights, and return this display.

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
        caption : bool, default=True
            Whether to write the notes below the plot.
        **style
            Properties of the bars, as for matplotlib's ``barh``.
        """
        check_option("by", by, ("kernel", "view"))
        weights = np.asarray(self.weights, dtype=float)
        names = list(self.names)
        views = names if self.views is None else list(self.views)
        if not names or weights.shape != (len(names),) or len(views) != len(names):
            raise ValueError(
                "weights, names and views need one item for each kernel, and at least one; got "
                f"shape {weights.shape}, {len(names)} names and {len(views)} views."
            )
        self.importance_bars_ = None
        if by == "kernel":
            self._plot_kernels(ax, weights, views, max_rows, style)
        else:
            self._plot_views(ax, weights, views, max_rows, style)
        if not caption:  # The title's second line tells of the bars that are not drawn.
            self.ax_.set_xlabel(self.ax_.get_xlabel().partition("\n")[0])
        self.ax_.axvline(0, color="0.2", linewidth=0.8)
        return self

    def _plot_kernels(
        self, ax: Any, weights: Array, views: list[str], max_rows: int | None, style: dict
    ) -> None:
        """Draw bars for the `max_rows` kernels of largest absolute weight, grouped by view.

        `weights` and `views` give each kernel's weight and view. Each view's bars form a band of
        one colour. With several views, each band is labelled with the view's name and importance.
        """
        names = list(self.names)
        largest, _ = split_largest(dict(enumerate(weights)), max_rows)
        shown = sorted(largest, key=lambda k: (views.index(views[k]), k))
        xlabel = "Kernel weight" + _hidden_weight(np.abs(weights), shown, "kernel")
        band_of = list(dict.fromkeys(views[k] for k in shown)).index
        style = {"color": [f"C{band_of(views[k])}" for k in shown]} | style
        ax = self._draw_bars(ax, [names[k] for k in shown], weights[shown], xlabel, **style)
        if self.labels is not None:
            # A label starts with its view's name, which the band already shows.
            details = [str(self.labels[k]).removeprefix(str(views[k])) for k in shown]
            self._write_on_bars([shortened(detail.removeprefix(": ")) for detail in details], 0.4)
        bands = groupby(range(len(shown)), key=lambda row: views[shown[row]])
        for band, (view, members) in enumerate(bands):
            rows = list(members)
            if band % 2:
                ax.axhspan(rows[0] - 0.5, rows[-1] + 0.5, color="0.5", alpha=0.1, lw=0, zorder=0)
            # The view's name is not repeated if its only bar already has that name.
            words = [] if [names[shown[row]] for row in rows] == [view] else [shortened(view)]
            if self.importances is not None:
                words.append(f"importance {self.importances[view]:.1%}")
            if len(set(views)) > 1:
                separator = "\n" if len(rows) > 2 else ": "
                self._write_beside(sum(rows) / len(rows), separator.join(words), fontsize="small")

    def _plot_views(
        self, ax: Any, weights: Array, views: list[str], max_rows: int | None, style: dict
    ) -> None:
        """Draw each view's share of the total kernel weight, and above it any known importance.

        `weights` and `views` give each kernel's weight and view. Only the `max_rows` views with the
        longest bars are drawn, in their original order.
        """
        names = list(dict.fromkeys(views))
        view_of = [names.index(view) for view in views]
        shares = np.bincount(view_of, weights) / (weights.sum() or 1)
        importances = np.array([self.importances[v] if self.importances else 0 for v in names])
        sizes = np.maximum(np.abs(shares), importances)
        shown = sorted(split_largest(dict(enumerate(sizes)), max_rows)[0])
        labels = [names[k] for k in shown]
        hidden = _hidden_weight(np.bincount(view_of, np.abs(weights)), shown, "view")
        if self.importances is None:
            self._draw_bars(ax, labels, shares[shown], "Share of the weight" + hidden, **style)
            return
        grey = style | {"height": 0.38, "align": "edge", "color": "0.72"}
        ax = self._draw_bars(ax, labels, shares[shown], "Share of the total" + hidden, **grey)
        # A negative height puts these bars on the other side of the rows' centre lines.
        above = {"height": -0.38, "align": "edge"}
        bars = ax.barh(range(len(shown)), importances[shown], **{"color": "C0"} | style | above)
        self.importance_bars_ = bars
        self._draw_legend({"importance": bars, "weight": self.bars_})


def _hidden_weight(sizes: Array, shown: list[int], noun: str) -> str:
    """Return a line for the axis title, giving the share of the weight in the bars not drawn.

    `sizes` has the absolute weight of each item, and `shown` the indices of the items that are
    drawn. `noun` is the word for an item: "kernel" or "view".
    """
    rest = np.delete(sizes, shown)
    share = f"{rest.sum() / sizes.sum():.1%} of the absolute weight" if rest.any() else "no weight"
    return not_shown(len(rest), noun, f", with {share}")


@stored("width_path_display")
@dataclass(eq=False, repr=False)
class WidthPathDisplay(Display):
    """The criterion at each Gaussian width that was tried, and the width that was chosen.

    Use :meth:`from_estimator` to make one from a fitted :class:`~skmkl.GaussianWidthSVC`. In
    every family the path is that of the best single width.

    Parameters
    ----------
    gammas : array-like of shape (n_widths,)
        The widths tried.
    values : array-like of shape (n_widths,)
        The criterion at each. Values that are not finite leave a gap in the line.
    criterion : str, default="criterion"
        The criterion's name.
    gamma : float, default=None
        The chosen width.
    gamma_range : (float, float), default=None
        The range that was searched. What lies outside is shaded.

    Attributes
    ----------
    line_ : matplotlib Line2D
        The path.
    chosen_line_ : matplotlib Line2D or None
        The vertical line at `gamma`.
    ax_ : matplotlib Axes
        The axes.
    figure_ : matplotlib Figure
        The figure.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from skmkl import GaussianWidthSVC
    >>> from skmkl.inspection import WidthPathDisplay
    >>> model = GaussianWidthSVC().fit(*make_moons(100, noise=0.2, random_state=0))
    >>> WidthPathDisplay.from_estimator(model).ax_.get_ylabel()
    'Smoothed span estimate of the error'
    """

    gammas: ArrayLike
    values: ArrayLike
    _: KW_ONLY
    criterion: str = "criterion"
    gamma: float | None = None
    gamma_range: tuple[float, float] | None = None

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None, **kwargs: Any) -> "WidthPathDisplay":
        """Plot a fitted model's search.

        Parameters
        ----------
        estimator : estimator
            A fitted :class:`~skmkl.GaussianWidthSVC`, alone or in a Pipeline, search or wrapper.
            Of a calibrated ensemble, the first model is drawn.
        ax, **kwargs
            As in :meth:`plot`.
        """
        needs = "a GaussianWidthSVC"
        model = require_models(estimator, "width_path_", cls.__name__, needs)[0].model
        return cls(
            *model.width_path_,
            criterion=model.criterion_,
            gamma=model.gamma_,
            gamma_range=model.gamma_range_,
        ).plot(ax, **kwargs)

    def plot(self, ax: Any = None, *, caption: bool = True, **kwargs: Any) -> "WidthPathDisplay":
        """Draw the path, and return this display.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, a new figure.
        caption : bool, default=True
            Whether the axis says which way the kernels get narrower.
        **kwargs
            Properties of the line, as for matplotlib's ``plot``.
        """
        gammas, values = np.asarray(self.gammas, float), np.asarray(self.values, float)
        if gammas.ndim != 1 or gammas.shape != values.shape or not (gammas > 0).all():
            raise ValueError(
                "gammas must be positive, with one of values for each; got shapes "
                f"{gammas.shape} and {values.shape}."
            )
        ax = self._use_axes(ax, 6.4, 4)
        order = np.argsort(gammas)
        (self.line_,) = ax.semilogx(gammas[order], values[order], ".-", **kwargs)
        if self.gamma_range is not None:
            low, high = self.gamma_range
            # A strip of 4% of the range, on the logarithmic axis, is shaded beyond each end.
            margin = (high / low) ** 0.04
            for strip in (low / margin, low), (high, high * margin):
                ax.axvspan(*strip, color="0.5", alpha=0.15, lw=0)
            ax.margins(x=0)
        self.chosen_line_ = None
        if self.gamma is not None:
            self.chosen_line_ = ax.axvline(self.gamma, color=self.line_.get_color(), ls="--", lw=1)
            self._draw_legend({f"chosen: gamma = {self.gamma:.3g}": self.chosen_line_})
        ax.set_xlabel("gamma" + " (larger is narrower)" * caption)
        ax.set_ylabel(_CRITERION_TITLES.get(self.criterion, self.criterion), **AS_TYPED)
        return self


@stored("metric_display")
@dataclass(eq=False, repr=False)
class MetricDisplay(Display):
    """Each column's own `gamma` in a learned Gaussian, largest first, beside the best single one.

    A column counts for more in the distance as its `gamma` grows. The values can be compared only
    if the columns have one scale; :class:`ImportanceDisplay` allows for their scales. Use
    :meth:`from_estimator` to make a display from a fitted :class:`~skmkl.GaussianWidthSVC`.

    Parameters
    ----------
    gammas : dict
        Each column's `gamma`, by name.
    gamma : float, default=None
        The best single width.

    Attributes
    ----------
    bars_ : matplotlib BarContainer
        The bars, from the top down.
    line_ : matplotlib Line2D or None
        The vertical line at `gamma`.
    ax_ : matplotlib Axes
        The axes.
    figure_ : matplotlib Figure
        The figure.

    Examples
    --------
    >>> import numpy as np
    >>> from skmkl import GaussianWidthSVC
    >>> from skmkl.inspection import MetricDisplay
    >>> X = np.random.default_rng(0).normal(size=(80, 3))
    >>> model = GaussianWidthSVC(C=1.0, family="per_feature").fit(X, abs(X[:, 2]) > 0.7)
    >>> MetricDisplay.from_estimator(model).ax_.get_yticklabels()[0].get_text()
    'x2'
    """

    gammas: Mapping[Any, float]
    _: KW_ONLY
    gamma: float | None = None

    @classmethod
    def from_estimator(
        cls, estimator: Any, *, ax: Any = None, max_rows: int | None = 15, **kwargs: Any
    ) -> "MetricDisplay":
        """Plot a fitted model's widths: `feature_gammas_`, or the diagonal of `metric_`.

        Parameters
        ----------
        estimator : estimator
            A fitted :class:`~skmkl.GaussianWidthSVC` whose `family` is "per_feature" or
            "covariance", alone or in a Pipeline, search or wrapper.
        ax, max_rows, **kwargs
            As in :meth:`plot`.
        """
        models = kernel_models(estimator)
        # A model with a full metric needs no `feature_gammas_`, since its diagonal is drawn.
        if not (models and hasattr(models[0].model, "metric_")):
            needs = 'a GaussianWidthSVC of family="per_feature" or "covariance"'
            require_models(estimator, "feature_gammas_", cls.__name__, needs)
        gammas = mean_by_name([_column_gammas(found) for found in models])
        gamma = float(np.mean([found.model.gamma_ for found in models]))
        return cls(gammas, gamma=gamma).plot(ax, max_rows=max_rows, **kwargs)

    def plot(
        self, ax: Any = None, *, max_rows: int | None = 15, caption: bool = True, **style: Any
    ) -> "MetricDisplay":
        """Draw the widths, and return this display.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, a new figure.
        max_rows : int or None, default=15
            Only this many are drawn. None draws them all.
        caption : bool, default=True
            Whether to write the notes below the plot.
        **style
            Properties of the bars, as for matplotlib's ``barh``.
        """
        shown, hidden = split_largest(self.gammas, max_rows)
        xlabel = "gamma (larger counts for more in the distance)"
        xlabel += not_shown(len(hidden), "column", f", at most {max(hidden, default=0):.3g}")
        ax = self._draw_bars(ax, shown, shown.values(), xlabel if caption else "gamma", **style)
        self.line_ = None
        if self.gamma is not None:
            self.line_ = ax.axvline(self.gamma, color="C1", linestyle="--")
            self._draw_legend({f"best single gamma, {self.gamma:.3g}": self.line_})
        return self


def _column_gammas(found: Found) -> dict[str, float]:
    """Return a fitted `GaussianWidthSVC`'s gamma for each column, by the column's name.

    For a full metric, the gammas are its diagonal. They are ordered as the kernel's features are:
    the numeric columns, and then a one-hot indicator for each level of each categorical column. An
    indicator is named as in "colour = red".
    """
    model = found.model
    gammas = model.metric_.diagonal() if hasattr(model, "metric_") else model.feature_gammas_
    encoder = model._model.views.kernel.parts_[0].kernel.encoder_
    columns = feature_names(found)
    names = [columns[k] for k in encoder.numeric]
    for k, levels in zip(encoder.categorical, encoder.levels, strict=True):
        names += [f"{columns[k]} = {level}" for level in levels]
    return dict(zip(names, gammas.tolist(), strict=True))
