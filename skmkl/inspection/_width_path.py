"""The plot of the search for a Gaussian's width."""

from typing import Any

import numpy as np

from .._persistence import stored
from ._drawing import get_axes
from ._models import find_machines, require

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
