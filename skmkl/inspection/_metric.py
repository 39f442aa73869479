"""The plot of a width for each column."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._persistence import stored
from .._unwrap import Found
from ._drawing import count_of, get_axes, label_rows, leading
from ._models import feature_names, find_machines, mean_shares, require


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
