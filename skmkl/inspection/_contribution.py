"""The plot of what each view adds to one row's score."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import is_outlier_detector

from .._persistence import stored
from .._utils.parameters import check_number
from ._drawing import AS_TYPED, count_of, get_axes, label_rows, leading, shortened
from ._models import class_contributions, find_machines, require


@stored("contribution_display")
class ContributionDisplay:
    """What each view adds to one row's score, largest first.

    The bars and `baseline` add up to the score. Use :meth:`from_estimator` to make a display from
    a fitted model.

    Parameters
    ----------
    contributions : dict
        Each view's part of the score, of either sign.
    baseline : float, default=0.0
        The score before any of them is added.
    score_name : str, default="Score"
        What the score is, for the axis.
    baseline_name : str, default="baseline"
        What the baseline is.

    Attributes
    ----------
    bars_ : matplotlib BarContainer
        The bars, from the top down. The last is the sum of the views that are not shown, if any.
    ax_ : matplotlib Axes
        The axes.
    figure_ : matplotlib Figure
        The figure.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skmkl import MultiKernelSVC
    >>> from skmkl.inspection import ContributionDisplay
    >>> X, y = load_iris(return_X_y=True)
    >>> model = MultiKernelSVC({"sepal": [0, 1], "petal": [2, 3]}).fit(X, y)
    >>> ContributionDisplay.from_estimator(model, X, row=0).contributions["petal"] > 0
    True
    """

    def __init__(
        self,
        contributions: Mapping[Any, float],
        *,
        baseline: float = 0.0,
        score_name: str = "Score",
        baseline_name: str = "baseline",
    ) -> None:
        self.contributions = contributions
        self.baseline = baseline
        self.score_name = score_name
        self.baseline_name = baseline_name

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        *,
        row: int = 0,
        label: Any = None,
        ax: Any = None,
        max_rows: int | None = 12,
    ) -> "ContributionDisplay":
        """Plot how one row's score differs from the average row's.

        The score is the kernel machine's, before any calibration. With one problem for each pair
        of classes, a class's score is the mean over its pairs.

        Parameters
        ----------
        estimator : estimator
            Any fitted skmkl estimator, alone or in a Pipeline, search or wrapper.
        X : array-like, sparse matrix, table or list
            The rows, as for `predict`. Each view's part is measured from its mean over them. If
            there is only one, the parts are those of `view_contributions`, from the intercept.
        row : int, default=0
            The position in X of the row to explain.
        label : object, default=None
            The class whose score is explained; by default, the predicted one. For a regressor of
            several targets, the target's position; by default, 0.
        ax, max_rows
            As in :meth:`plot`.

        Returns
        -------
        ContributionDisplay
            The display, drawn.
        """
        needs = "ContributionDisplay needs a skmkl estimator"
        model = require(estimator, find_machines(estimator), "view_importances_", needs)[0].model
        classes = getattr(estimator, "classes_", None)
        parts, intercepts = class_contributions(estimator, X, classes)
        check_number("row", row, f"[{-len(parts)}, {len(parts)})", integer=True)
        options = list(range(len(intercepts))) if classes is None else classes.tolist()
        if label is None:
            label = 0 if classes is None else np.asarray(estimator.predict(X)).tolist()[row]
        if label not in options:
            raise ValueError(f"label must be one of {options}; got {label!r}.")
        column = options.index(label)
        means = parts[:, :, column].mean(axis=0) * (len(parts) > 1)
        score_name = f"Score for the class {shortened(label)}"
        if classes is None:
            score_name = "Score of normality" if is_outlier_detector(model) else "Prediction"
            score_name += f" of target {label}" * (len(options) > 1)
        display = cls(
            dict(
                zip(model.view_importances_, (parts[row, :, column] - means).tolist(), strict=True)
            ),
            baseline=float(intercepts[column] + means.sum()),
            score_name=score_name,
            baseline_name="average row" if len(parts) > 1 else "intercept",
        )
        return display.plot(ax, max_rows=max_rows)

    def plot(self, ax: Any = None, *, max_rows: int | None = 12) -> "ContributionDisplay":
        """Draw the contributions.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, a new figure.
        max_rows : int or None, default=12
            Only this many views are drawn, and the others as one bar. None draws them all.

        Returns
        -------
        ContributionDisplay
            This display.
        """
        names = list(self.contributions)
        values, shown = leading([*self.contributions.values()], names, max_rows)
        labels, sizes = [names[k] for k in shown], values[shown].tolist()
        colours = ["C0" if size >= 0 else "C1" for size in sizes]
        if hidden := len(names) - len(shown):
            labels.append(count_of(hidden, "other view"))
            sizes.append(np.delete(values, shown).sum())
            colours.append("0.6")
        self.ax_ = ax = get_axes(ax, (6.4, 1.4 + 0.27 * len(labels)), labels)
        self.figure_ = ax.figure
        self.bars_ = ax.barh(range(len(sizes)), sizes, height=0.7, color=colours)
        digits = max(2 - int(np.floor(np.log10(np.abs(sizes).max() or 1))), 0)
        style = f".{digits}f" if digits < 7 else ".3g"
        ax.bar_label(self.bars_, [f"{size:+{style}}" for size in sizes], padding=3)
        ax.axvline(0, color="0.2", linewidth=0.8)
        label_rows(ax, labels)
        low, high = min(*sizes, 0), max(*sizes, 0)
        room = 0.25 * (high - low or 1)
        ax.set_xlim(low - room * (low < 0), high + room)
        ax.set_xlabel(
            f"What each view adds\n{self.score_name}: {self.baseline + values.sum():{style}} "
            f"({self.baseline_name}: {self.baseline:{style}})",
            **AS_TYPED,
        )
        return self
