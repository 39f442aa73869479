"""The plot of a width for each column.

The plot of the search for a Gaussian's width.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._persistence import stored
from .._unwrap import Found
from ._drawing import (
    count_of,
    feature_names,
    find_machines,
    get_axes,
    label_rows,
    leading,
    mean_shares,
    require,
)

_LABELS = {
    "span": "Smoothed span estimate of the error",
    "objective": "Objective",
    "bound": "Bound on the error, unclipped\n(independent rows, fixed preprocessing)",
}


@stored("width_path_display")
class WidthPathDisplay:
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

    def __init__(
        self,
        gammas: Any,
        values: Any,
        *,
        criterion: str = "criterion",
        gamma: float | None = None,
        gamma_range: tuple[float, float] | None = None,
    ) -> None:
        self.gammas = gammas
        self.values = values
        self.criterion = criterion
        self.gamma = gamma
        self.gamma_range = gamma_range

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

        Returns
        -------
        WidthPathDisplay
            The display, drawn.
        """
        needs = "WidthPathDisplay needs a GaussianWidthSVC"
        model = require(estimator, find_machines(estimator), "width_path_", needs)[0].model
        gammas, values = model.width_path_
        display = cls(
            gammas,
            values,
            criterion=model.criterion_,
            gamma=model.gamma_,
            gamma_range=model.gamma_range_,
        )
        return display.plot(ax, **kwargs)

    def plot(self, ax: Any = None, **kwargs: Any) -> "WidthPathDisplay":
        """Draw the path.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, a new figure.
        **kwargs
            Properties of the line, as for matplotlib's ``plot``.

        Returns
        -------
        WidthPathDisplay
            This display.
        """
        gammas, values = np.asarray(self.gammas, float), np.asarray(self.values, float)
        if gammas.ndim != 1 or gammas.shape != values.shape or not (gammas > 0).all():
            raise ValueError(
                "gammas must be positive, with one of values for each; got shapes "
                f"{gammas.shape} and {values.shape}."
            )
        self.ax_ = ax = get_axes(ax, (6.4, 4))
        self.figure_, self.chosen_line_ = ax.figure, None
        order = np.argsort(gammas)
        (self.line_,) = ax.semilogx(gammas[order], values[order], ".-", **kwargs)
        if self.gamma_range is not None:
            (low, high), shade = self.gamma_range, {"color": "0.5", "alpha": 0.15, "lw": 0}
            margin = (high / low) ** 0.04
            ax.axvspan(low / margin, low, **shade)
            ax.axvspan(high, high * margin, **shade)
            ax.margins(x=0)
        if self.gamma is not None:
            self.chosen_line_ = ax.axvline(
                self.gamma,
                color=self.line_.get_color(),
                linestyle="--",
                linewidth=1,
                label=f"chosen: gamma = {self.gamma:.3g}",
            )
            ax.legend(framealpha=1)
        ax.set_xlabel("gamma (larger is narrower)")
        ax.set_ylabel(_LABELS.get(self.criterion, self.criterion))
        return self


@stored("metric_display")
class MetricDisplay:
    """Each column's own `gamma` in a learned Gaussian, largest first, beside the best single one.

    A column counts for more in the distance as its `gamma` grows. The values can be compared only
    if the columns have one scale; :class:`ImportanceDisplay` allows for their spreads. Use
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

    def __init__(self, gammas: Mapping[Any, float], *, gamma: float | None = None) -> None:
        self.gammas = gammas
        self.gamma = gamma

    @classmethod
    def from_estimator(
        cls, estimator: Any, *, ax: Any = None, max_rows: int | None = 15
    ) -> "MetricDisplay":
        """Plot a fitted model's widths: `feature_gammas_`, or the diagonal of `metric_`.

        Parameters
        ----------
        estimator : estimator
            A fitted :class:`~skmkl.GaussianWidthSVC` whose `family` is "per_feature" or
            "covariance", alone or in a Pipeline, search or wrapper.
        ax, max_rows
            As in :meth:`plot`.

        Returns
        -------
        MetricDisplay
            The display, drawn.
        """
        models = find_machines(estimator)
        if not (models and hasattr(models[0].model, "metric_")):
            needs = 'MetricDisplay needs a GaussianWidthSVC of family="per_feature" or "covariance"'
            require(estimator, models, "feature_gammas_", needs)
        gamma = float(np.mean([found.model.gamma_ for found in models]))
        return cls(mean_shares([*map(_gammas, models)]), gamma=gamma).plot(ax, max_rows=max_rows)

    def plot(self, ax: Any = None, *, max_rows: int | None = 15) -> "MetricDisplay":
        """Draw the widths.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, a new figure.
        max_rows : int or None, default=15
            Only this many are drawn. None draws them all.

        Returns
        -------
        MetricDisplay
            This display.
        """
        names = list(self.gammas)
        values, shown = leading([*self.gammas.values()], names, max_rows)
        self.ax_ = ax = get_axes(ax, (6.4, 1.4 + 0.27 * len(shown)), [names[k] for k in shown])
        self.figure_, self.line_ = ax.figure, None
        self.bars_ = ax.barh(range(len(shown)), values[shown], height=0.7)
        label_rows(ax, [names[k] for k in shown])
        if self.gamma is not None:
            self.line_ = ax.axvline(
                self.gamma, color="C1", linestyle="--", label=f"best single gamma, {self.gamma:.3g}"
            )
            ax.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0)
        title = "gamma (larger counts for more in the distance)"
        if hidden := len(names) - len(shown):
            largest = np.delete(values, shown).max()
            title += f"\nNot shown: {count_of(hidden, 'column')}, at most {largest:.3g}"
        ax.set_xlabel(title)
        return self


def _gammas(found: Found) -> dict[str, float]:
    """The numeric columns come first, and then each level of the others."""
    model, columns = found.model, feature_names(found)
    values = model.metric_.diagonal() if hasattr(model, "metric_") else model.feature_gammas_
    encoder = model._model.views.kernel.parts_[0].kernel.encoder_
    names = [columns[k] for k in encoder.numeric]
    for k, levels in zip(encoder.categorical, encoder.levels, strict=True):
        names += [f"{columns[k]} = {level}" for level in levels]
    return dict(zip(names, values.tolist(), strict=True))
