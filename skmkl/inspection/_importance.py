"""The plot of the views' or the columns' importances."""

from collections.abc import Mapping
from typing import Any

from .._persistence import stored
from .._utils.parameters import check_option
from ._drawing import AS_TYPED, count_of, get_axes, label_rows, leading
from ._models import feature_names, find_machines, mean_shares, require


@stored("importance_display")
class ImportanceDisplay:
    """The importances of a model's views or columns, largest first.

    They are shares of what the fit uses, so they add up to 1 even if it has learned nothing.
    :func:`view_significance` tests whether a view predicts. Use :meth:`from_estimator` to make a
    display from a fitted model.

    Parameters
    ----------
    importances : dict
        Each name's importance, from 0 to 1.
    by : {"view", "feature"}, default="view"
        What the names stand for.
    label : object, default=None
        The class that the importances are for, if they are for one.

    Attributes
    ----------
    bars_ : matplotlib BarContainer
        The bars, from the top down.
    ax_ : matplotlib Axes
        The axes.
    figure_ : matplotlib Figure
        The figure.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skmkl import MultiKernelSVC
    >>> from skmkl.inspection import ImportanceDisplay
    >>> model = MultiKernelSVC({"sepal": [0, 1], "petal": [2, 3]}).fit(*load_iris(return_X_y=True))
    >>> ImportanceDisplay.from_estimator(model).ax_.get_yticklabels()[0].get_text()
    'petal'
    """

    def __init__(
        self, importances: Mapping[Any, float], *, by: str = "view", label: Any = None
    ) -> None:
        self.importances = importances
        self.by = by
        self.label = label

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        *,
        by: str = "auto",
        label: Any = None,
        ax: Any = None,
        max_rows: int | None = 15,
    ) -> "ImportanceDisplay":
        """Plot a fitted model's importances.

        Parameters
        ----------
        estimator : estimator
            Any fitted skmkl estimator, alone or in a Pipeline, search or wrapper.
        by : {"auto", "view", "feature"}, default="auto"
            Whether to draw `view_importances_` or `feature_importances_`. "auto" takes the
            features if the model has a single view, and its kernel tells its columns apart.
        label : object, default=None
            One of a classifier's classes, for the views' importances in telling it from the rest.
        ax, max_rows
            As in :meth:`plot`.

        Returns
        -------
        ImportanceDisplay
            The display, drawn.
        """
        check_option("by", by, ("auto", "view", "feature"))
        needs = "ImportanceDisplay needs a skmkl estimator"
        models = require(estimator, find_machines(estimator), "view_importances_", needs)
        first = models[0].model
        if by == "auto":
            one_view = label is None and len(first.view_importances_) == 1
            by = "feature" if one_view and hasattr(first, "feature_importances_") else "view"
        if by == "view":
            shares = [_of_views(found.model, label) for found in models]
        elif label is None:
            shares = [_of_features(found) for found in models]
        else:
            raise ValueError('Only the views have importances for each class. Pass by="view".')
        return cls(mean_shares(shares), by=by, label=label).plot(ax, max_rows=max_rows)

    def plot(self, ax: Any = None, *, max_rows: int | None = 15) -> "ImportanceDisplay":
        """Draw the importances.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, a new figure.
        max_rows : int or None, default=15
            Only this many are drawn, and the axis says what the others hold. None draws them all.

        Returns
        -------
        ImportanceDisplay
            This display.
        """
        names = list(self.importances)
        values, shown = leading([*self.importances.values()], names, max_rows)
        self.ax_ = ax = get_axes(ax, (6.4, 1.2 + 0.27 * len(shown)), [names[k] for k in shown])
        self.figure_ = ax.figure
        self.bars_ = ax.barh(range(len(shown)), values[shown], height=0.7)
        ax.bar_label(self.bars_, [f"{value:.1%}" for value in values[shown]], padding=3)
        label_rows(ax, [names[k] for k in shown])
        ax.set_xlim(0, 1.18 * (values.max() or 1))
        ax.set_xticks([])  # each bar has its figure
        ax.spines["bottom"].set_visible(False)
        title = f"Importance of each {self.by}"
        if self.label is not None:
            title += f", for the class {self.label}"
        if hidden := len(names) - len(shown):
            rest = max(values.sum() - values[shown].sum(), 0)
            title += f"\nNot shown: {count_of(hidden, self.by)}, with {rest:.1%} in all"
        ax.set_xlabel(title, **AS_TYPED)
        return self


def _of_views(model: Any, label: Any) -> dict[str, float]:
    if label is None:
        return model.view_importances_
    by_class = getattr(model, "class_view_importances_", {})
    if label not in list(by_class):
        raise ValueError(f"label={label!r} is not among the model's classes, {list(by_class)}.")
    return by_class[label]


def _of_features(found: Any) -> dict[str, float]:
    try:
        importances = found.model.feature_importances_
    except AttributeError as error:
        raise ValueError(f'{error} Or pass by="view".') from error
    return dict(zip(feature_names(found), importances.tolist(), strict=True))
