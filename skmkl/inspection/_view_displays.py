"""The displays that compare a model's views or columns.

`ImportanceDisplay` shows how much the whole model uses each, `ContributionDisplay` what each adds
to one row's score, and `ViewSignificanceDisplay` how well each view predicts held-out rows.
"""

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import compress
from typing import Any

import numpy as np

from .._certified.split import as_rows
from .._data.containers import n_rows, take_rows
from .._persistence import stored
from .._unwrap import Found
from .._utils.parameters import check_number, check_option
from .._utils.report import count_of
from ._display import (
    Display,
    label_rows,
    not_shown,
    options_of,
    position_of_id,
    shortened,
    split_largest,
)
from ._significance import ViewSignificance, view_significance
from ._wrapped import class_contributions, feature_names, lacks_views, mean_by_name, require_models

_ONE_FIT = (
    "This describes one fit, and other rows may give another order. skmkl.inspection.stability "
    "finds what would come out again."
)


@stored("importance_display")
@dataclass(eq=False, repr=False)
class ImportanceDisplay(Display):
    """The importances of a model's views or columns, largest first.

    They are shares of what the fit uses, so they add up to 1 even if it has learned nothing.
    :func:`stability` finds the columns that would come out again, and :func:`view_significance`
    tests whether a view predicts. Use :meth:`from_estimator` to make a display from a fitted model.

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

    importances: Mapping[Any, float]
    _: KW_ONLY
    by: str = "view"
    label: Any = None

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        *,
        by: str = "auto",
        label: Any = None,
        ax: Any = None,
        max_rows: int | None = 15,
        **kwargs: Any,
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
        ax, max_rows, **kwargs
            As in :meth:`plot`.
        """
        check_option("by", by, ("auto", "view", "feature"))
        models = require_models(estimator, "view_importances_", cls.__name__)
        first = models[0].model
        if by == "auto":
            has_one_view = label is None and len(first.view_importances_) == 1
            by = "feature" if has_one_view and hasattr(first, "feature_importances_") else "view"
        if by == "feature" and label is not None:
            raise ValueError('Only the views have importances for each class. Pass by="view".')
        importances = mean_by_name([_importances(found, by, label) for found in models])
        return cls(importances, by=by, label=label).plot(ax, max_rows=max_rows, **kwargs)

    def plot(
        self, ax: Any = None, *, max_rows: int | None = 15, caption: bool = True, **style: Any
    ) -> "ImportanceDisplay":
        """Draw the importances, and return this display.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, a new figure.
        max_rows : int or None, default=15
            Only this many are drawn, and the axis says what the others hold. None draws them all.
        caption : bool, default=True
            Whether to write the notes below the plot.
        **style
            Properties of the bars, as for matplotlib's ``barh``.
        """
        shown, hidden = split_largest(self.importances, max_rows)
        xlabel = f"Importance of each {self.by}"
        if self.label is not None:
            xlabel += f", for the class {self.label}"
        xlabel += not_shown(len(hidden), self.by, f", with {sum(hidden):.1%} in all")
        ax = self._draw_bars(ax, shown, shown.values(), xlabel, **style)
        self._write_on_bars([f"{value:.1%}" for value in shown.values()])
        ax.set(xlim=(0, None), xticks=[])  # Each bar has its figure, so the axis needs no ticks.
        ax.spines["bottom"].set_visible(False)
        if caption:
            self._write_caption(_ONE_FIT)
        return self


def _importances(found: Found, by: str, label: Any) -> dict[str, float]:
    """Return one fitted model's importances, by the name of each view or column.

    `by` is "view" or "feature". If `label` is a class, return the views' importances for that
    class.
    """
    model = found.model
    if by == "feature":
        try:
            return dict(zip(feature_names(found), model.feature_importances_.tolist(), strict=True))
        except AttributeError as error:
            raise ValueError(f'{error} Or pass by="view".') from error
    if label is None:
        return model.view_importances_
    by_class = getattr(model, "class_view_importances_", {})
    if label not in list(by_class):
        raise ValueError(f"label={label!r} is not among the model's classes, {list(by_class)}.")
    return by_class[label]


@stored("contribution_display")
@dataclass(eq=False, repr=False)
class ContributionDisplay(Display):
    """What each view, or each column, adds to one row's score, largest first.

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
    by : {"view", "feature"}, default="view"
        What the contributions belong to.
    absent : collection, default=()
        The views that the row lacks. Their parts are predicted, and are drawn hatched.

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

    contributions: Mapping[Any, float]
    _: KW_ONLY
    baseline: float = 0.0
    score_name: str = "Score"
    baseline_name: str = "baseline"
    by: str = "view"
    absent: Collection[Any] = ()

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        *,
        row: Any = 0,
        label: Any = None,
        ax: Any = None,
        max_rows: int | None = 12,
        by: str = "view",
        row_id: Any = None,
        **kwargs: Any,
    ) -> "ContributionDisplay":
        """Plot how one row's score differs from the average row's.

        The score is the skmkl estimator's, before any calibration. With one problem for each pair
        of classes, a class's score is the mean over its pairs.

        Parameters
        ----------
        estimator : estimator
            Any fitted skmkl estimator, alone or in a Pipeline, search or wrapper.
        X : array-like, sparse matrix, table or list
            The rows, as for `predict`. Each view's part is measured from its mean over them. If
            there is only one, the parts are those of `view_contributions`, from the intercept.
        row : int or str, default=0
            The row to explain. An integer is its position in X, and a string is its ID.
        label : object, default=None
            The class whose score is explained; by default, the predicted one. For a regressor of
            several targets, the target's position; by default, 0.
        ax, max_rows, **kwargs
            As in :meth:`plot`.
        by : {"view", "feature"}, default="view"
            "feature" draws the row's `feature_contributions`, whatever the other rows are.
        row_id : object, default=None
            The row's label in X's index, in place of `row`. Use it if the IDs are numbers.
        """
        check_option("by", by, ("view", "feature"))
        found = require_models(estimator, "view_importances_", cls.__name__)[0]
        X = as_rows(X)
        if row_id is not None or isinstance(row, str):
            row = position_of_id(X, row if row_id is None else row_id)
        check_number("row", row, f"[{-n_rows(X)}, {n_rows(X)})", integer=True)
        one_row = take_rows(X, np.array([row % n_rows(X)]), lazy=True)
        if by == "view":
            names = list(found.model.view_importances_)
            absent = list(compress(names, lacks_views(estimator, one_row, len(names))[0]))
        else:
            names, absent = feature_names(found), []
            X, row = one_row, 0  # The columns' contributions come with their own baseline.

        classes = getattr(estimator, "classes_", None)
        parts, intercepts = class_contributions(estimator, X, classes, by)
        labels = list(range(len(intercepts))) if classes is None else classes.tolist()
        if label is None:
            label = 0 if classes is None else np.asarray(estimator.predict(one_row)).tolist()[0]
        if label not in labels:
            raise ValueError(f"label must be one of {labels}; got {label!r}.")
        score_name = f"Score for the class {shortened(label)}"
        if classes is None:
            score_name = found.model._score_name + f" of target {label}" * (len(labels) > 1)

        column = labels.index(label)
        # Centre the contributions on their mean over the rows, unless there is only one row, whose
        # centred contributions would all be 0.
        means = parts[:, :, column].mean(axis=0) * (len(parts) > 1)
        baseline_name = "average row" if len(parts) > 1 else "intercept"
        return cls(
            dict(zip(names, (parts[row, :, column] - means).tolist(), strict=True)),
            baseline=float(intercepts[column] + means.sum()),
            score_name=score_name,
            baseline_name="average training row" if by == "feature" else baseline_name,
            by=by,
            absent=absent,
        ).plot(ax, max_rows=max_rows, **kwargs)

    def plot(
        self, ax: Any = None, *, max_rows: int | None = 12, caption: bool = True, **style: Any
    ) -> "ContributionDisplay":
        """Draw the contributions, and return this display.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, a new figure.
        max_rows : int or None, default=12
            Only this many bars are drawn, and one for all the others. None draws them all.
        caption : bool, default=True
            Whether to write the notes below the plot.
        **style
            Properties of the bars, as for matplotlib's ``barh``.
        """
        shown, hidden = split_largest(self.contributions, max_rows)
        noun = "view" if self.by == "view" else "column"
        labels = [f"{name}\n(absent)" if name in self.absent else name for name in shown]
        values = list(shown.values())
        colours = ["C0" if value >= 0 else "C1" for value in values]
        if hidden:
            labels.append(count_of(len(hidden), f"other {noun}"))
            values.append(sum(hidden))
            colours.append("0.6")
        # Every figure has the decimals that give the longest bar three significant digits.
        decimals = max(2 - int(np.floor(np.log10(np.abs(values).max() or 1))), 0)
        form = f".{decimals}f" if decimals < 7 else ".3g"
        xlabel = (
            f"What each {noun} adds\n{self.score_name}: {self.baseline + sum(values):{form}}\n"
            f"({self.baseline_name}: {self.baseline:{form}})"
        )
        ax = self._draw_bars(ax, labels, values, xlabel, **{"color": colours} | style)
        ax.axvline(0, color="0.2", linewidth=0.8)
        self._write_on_bars([f"{value:+{form}}" for value in values])
        if caption:
            self._write_caption(_ONE_FIT)
        for bar in compress(self.bars_, [name in self.absent for name in shown]):
            bar.set(facecolor="white", edgecolor=bar.get_facecolor(), hatch="///")
        return self


@stored("view_significance_display")
@dataclass(eq=False, repr=False)
class ViewSignificanceDisplay(Display):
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

    result: ViewSignificance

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
        estimator, X, y
            As in :func:`view_significance`.
        ax, max_rows, **kwargs
            The options of :func:`view_significance`, and those of :meth:`plot`.
        """
        cls._check_panels(ax, max_rows)  # This comes before the fits, which take time.
        result = view_significance(estimator, X, y, **options_of(view_significance, kwargs))
        return cls(result).plot(ax, max_rows=max_rows, **kwargs)

    def plot(
        self, ax: Any = None, *, max_rows: int | None = 15, caption: bool = True, **style: Any
    ) -> "ViewSignificanceDisplay":
        """Draw the scores, and return this display.

        Parameters
        ----------
        ax : matplotlib Axes or a pair of them, default=None
            Where to draw; by default, a new figure. One is split in two.
        max_rows : int or None, default=15
            Only this many views are drawn. None draws them all.
        caption : bool, default=True
            Whether to write the notes below the plot.
        **style
            Properties of the dots, as for matplotlib's ``scatter``.
        """
        self._check_panels(ax, max_rows)
        result = self.result
        names = result.leading(max_rows)
        left, right = self._use_panels(ax, 2, names)
        self.points_ = [
            self._draw_panel(left, "alone", names, result.chance, **style),
            self._draw_panel(right, "added", names, 0.0, **style),
        ]
        xlabel = f"Held-out {result.metric}, with {100 * (1 - result.alpha):g}% interval"
        hidden = not_shown(len(result.score_alone) - len(names), "view")
        label_rows(left, names, xlabel + hidden * caption)
        filled = f"\nFilled: adjusted p ≤ {result.alpha:g}"
        label_rows(right, names, f"Gain in {result.metric}" + filled * caption)
        title = "Does it add to the covariates?" if result.covariates else "Does it predict alone?"
        left.set_title(title, fontsize="medium")
        right.set_title("Does it add to the others?", fontsize="medium")
        return self

    def _draw_panel(
        self, ax: Any, test: str, names: list[str], chance: float, color: Any = "C0", **style: Any
    ) -> Any:
        """Draw one panel of scores with confidence intervals, and return the dots' artist.

        `test` is "alone" for each view's score by itself, or "added" for its gain over the other
        views. Each view in `names` gets a row, whose dot is filled if the test is significant. A
        dotted line marks `chance`, the value expected of a useless view.
        """
        scores = [getattr(self.result, f"score_{test}")[name] for name in names]
        intervals = [getattr(self.result, f"interval_{test}")[name] for name in names]
        is_significant = np.isin(names, getattr(self.result, f"significant_{test}"))
        colours = [color if is_filled else "0.5" for is_filled in is_significant]
        faces = [color if is_filled else "white" for is_filled in is_significant]
        ax.axvline(chance, color="0.2", linestyle=":", linewidth=1)
        ax.hlines(range(len(names)), *np.transpose(intervals), colors=colours)
        ax.grid(axis="y", color="0.92")
        ax.set_axisbelow(True)
        style = {"facecolors": faces, "edgecolors": colours, "zorder": 3} | style
        return ax.scatter(scores, range(len(names)), **style)
