"""The plot of what each view or column adds to one row's score.

The plot of the views' or the columns' importances.

The plot of the kernels' weights and the views' importances.
"""

from collections.abc import Collection, Mapping
from itertools import compress
from typing import Any

import numpy as np

from .._certified.split import as_rows, cut_rows
from .._data.containers import n_rows
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.parameters import check_number, check_option
from ._drawing import (
    AS_TYPED,
    class_contributions,
    count_of,
    feature_names,
    find_machines,
    get_axes,
    label_rows,
    lacking_views,
    leading,
    mean_shares,
    require,
    shortened,
    write_beside,
)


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


@stored("contribution_display")
class ContributionDisplay:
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

    by = "view"  # these two are for displays that were pickled without them
    absent: Collection[Any] = ()

    def __init__(
        self,
        contributions: Mapping[Any, float],
        *,
        baseline: float = 0.0,
        score_name: str = "Score",
        baseline_name: str = "baseline",
        by: str = "view",
        absent: Collection[Any] = (),
    ) -> None:
        self.contributions = contributions
        self.baseline = baseline
        self.score_name = score_name
        self.baseline_name = baseline_name
        self.by = by
        self.absent = absent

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
        by: str = "view",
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
        by : {"view", "feature"}, default="view"
            "feature" draws the row's `feature_contributions`, whatever the other rows are.

        Returns
        -------
        ContributionDisplay
            The display, drawn.
        """
        needs = "ContributionDisplay needs a skmkl estimator"
        check_option("by", by, ("view", "feature"))
        found = require(estimator, find_machines(estimator), "view_importances_", needs)[0]
        classes, X = getattr(estimator, "classes_", None), as_rows(X)
        check_number("row", row, f"[{-n_rows(X)}, {n_rows(X)})", integer=True)
        own = cut_rows(X, np.array([row % n_rows(X)]))
        parts, intercepts = class_contributions(estimator, X if by == "view" else own, classes, by)
        options = list(range(len(intercepts))) if classes is None else classes.tolist()
        if label is None:
            label = 0 if classes is None else np.asarray(estimator.predict(own)).tolist()[0]
        if label not in options:
            raise ValueError(f"label must be one of {options}; got {label!r}.")
        column = options.index(label)
        means = parts[:, :, column].mean(axis=0) * (len(parts) > 1)
        values = parts[row if by == "view" else 0, :, column] - means
        names = list(found.model.view_importances_) if by == "view" else feature_names(found)
        lacking: Any = np.ravel(lacking_views(estimator, own)) if by == "view" else []
        score_name = f"Score for the class {shortened(label)}"
        if classes is None:
            score_name = found.model._score_name + f" of target {label}" * (len(options) > 1)
        display = cls(
            dict(zip(names, values.tolist(), strict=True)),
            baseline=float(intercepts[column] + means.sum()),
            score_name=score_name,
            baseline_name="average row" if len(parts) > 1 or by == "feature" else "intercept",
            by=by,
            absent=list(compress(names, lacking)),
        )
        return display.plot(ax, max_rows=max_rows)

    def plot(self, ax: Any = None, *, max_rows: int | None = 12) -> "ContributionDisplay":
        """Draw the contributions.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, a new figure.
        max_rows : int or None, default=12
            Only this many bars are drawn, and one for all the others. None draws them all.

        Returns
        -------
        ContributionDisplay
            This display.
        """
        names = list(self.contributions)
        values, shown = leading([*self.contributions.values()], names, max_rows)
        noun, sizes = "view" if self.by == "view" else "column", values[shown].tolist()
        labels = [f"{names[k]}\n(absent)" if names[k] in self.absent else names[k] for k in shown]
        colours = ["C0" if size >= 0 else "C1" for size in sizes]
        if hidden := len(names) - len(shown):
            labels.append(count_of(hidden, f"other {noun}"))
            sizes.append(np.delete(values, shown).sum())
            colours.append("0.6")
        self.ax_ = ax = get_axes(ax, (6.4, 1.4 + 0.27 * len(labels)), labels)
        self.figure_ = ax.figure
        self.bars_ = ax.barh(range(len(sizes)), sizes, height=0.7, color=colours)
        for bar, k in zip(self.bars_, shown, strict=False):
            if names[k] in self.absent:
                bar.set(facecolor="white", edgecolor=bar.get_facecolor(), hatch="///")
        digits = max(2 - int(np.floor(np.log10(np.abs(sizes).max() or 1))), 0)
        style = f".{digits}f" if digits < 7 else ".3g"
        ax.bar_label(self.bars_, [f"{size:+{style}}" for size in sizes], padding=3)
        ax.axvline(0, color="0.2", linewidth=0.8)
        label_rows(ax, labels)
        low, high = min(*sizes, 0), max(*sizes, 0)
        room = 0.25 * (high - low or 1)
        ax.set_xlim(low - room * (low < 0), high + room)
        ax.set_xlabel(
            f"What each {noun} adds\n{self.score_name}: {self.baseline + values.sum():{style}} "
            f"({self.baseline_name}: {self.baseline:{style}})",
            **AS_TYPED,
        )
        return self
