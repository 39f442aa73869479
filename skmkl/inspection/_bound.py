"""The plot of the bounds' terms."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.metrics import zero_one_loss

from .._guarantees.families import FAMILIES
from .._persistence import stored
from .._utils.parameters import check_number
from ._shared import AS_TYPED, find_model, get_axes, label_rows, write_beside

_LABELS = {
    name: f"{family.label.title}\n({'' if family.label.is_guarantee else 'no '}guarantee)"
    for name, family in FAMILIES.items()
}
# A longer bar says nothing of an error rate, and would flatten the others: it is cut.
_LONGEST = 2.0


@stored("bound_display")
class BoundDisplay:
    """Each bound on the error rate as a stack of its terms, beside the estimated error.

    The guarantees hold for independent rows, and for kernels and preprocessing fixed before the
    rows were seen. Each is drawn at `delta` alone, so the least may be a little below
    ``generalization_bound_``, which pays for choosing between them. A bar beyond 2 is cut, and
    ends in an arrow. Use :meth:`from_estimator` to make a display from a fitted model.

    Parameters
    ----------
    terms : dict
        For each bound, a dict of the terms that add up to it, as in ``bounds_.terms``. A bound
        that is infinite or NaN is marked as not applicable.
    estimates : dict, default=None
        Estimates of the error rate, by name.
    delta : float, default=None
        The probability that a guarantee fails, for the caption.
    assumptions : sequence of str, default=()
        The conditions of the guarantees, for the caption.
    reason : str, default=None
        Why the guarantees say nothing, if so, for the caption.

    Attributes
    ----------
    bars_ : dict
        For each term's name, its matplotlib BarContainer.
    estimate_bars_ : matplotlib BarContainer
        The bars of the estimates.
    ax_ : matplotlib Axes
        The axes.
    figure_ : matplotlib Figure
        The figure.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from skmkl import MultiKernelSVC
    >>> from skmkl.inspection import BoundDisplay
    >>> X, y = make_moons(300, noise=0.2, random_state=0)
    >>> model = MultiKernelSVC().fit(X[:200], y[:200])
    >>> list(BoundDisplay.from_estimator(model, X[200:], y[200:]).estimates)
    ['span', 'test error']
    """

    def __init__(
        self,
        terms: Mapping[str, Mapping[str, float]],
        *,
        estimates: Mapping[str, float] | None = None,
        delta: float | None = None,
        assumptions: Sequence[str] = (),
        reason: str | None = None,
    ) -> None:
        self.terms = terms
        self.estimates = estimates
        self.delta = delta
        self.assumptions = assumptions
        self.reason = reason

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any = None,
        y: Any = None,
        *,
        n_candidates: int | None = None,
        ax: Any = None,
    ) -> "BoundDisplay":
        """Plot a fitted classifier's bounds, beside its span estimate of the error.

        Parameters
        ----------
        estimator : estimator
            A fitted skmkl classifier whose `bound` is not None, or a Pipeline or search that
            ends in one.
        X, y : array-like, default=None
            Held-out rows and their labels. If given, the error on them is drawn too.
        n_candidates : int, default=None
            How many models were compared to choose this one; the guarantees pay for it. By
            default, all the candidates of a search, and otherwise 1.
        ax : matplotlib Axes, default=None
            Where to draw; by default, a new figure.

        Returns
        -------
        BoundDisplay
            The display, drawn.
        """
        check_number("n_candidates", n_candidates, "[1, inf)", integer=True, also=[None])
        if (X is None) != (y is None):
            raise ValueError("The test error needs both X and y. Give both, or neither.")
        model, n_searched = find_model(
            estimator, "bounds_", "BoundDisplay needs a skmkl classifier whose `bound` is not None"
        )
        report = model.bounds_
        report = report.at(n_candidates=report.n_candidates * (n_candidates or n_searched))
        estimates = {"span": report.span}
        if X is not None:
            estimates["test error"] = float(zero_one_loss(y, estimator.predict(X)))
        display = cls(
            report.terms,
            estimates=estimates,
            delta=report.delta,
            assumptions=report.assumptions,
            reason=report.reason,
        )
        return display.plot(ax)

    def plot(self, ax: Any = None) -> "BoundDisplay":
        """Draw the bounds.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, a new figure.

        Returns
        -------
        BoundDisplay
            This display.
        """
        estimates = self.estimates or {}
        totals = [sum(terms.values()) for terms in self.terms.values()] + [*estimates.values()]
        if not totals:
            raise ValueError("There is nothing to plot: terms and estimates are both empty.")
        self.ax_ = ax = get_axes(ax, (7.5, 2.2 + 0.48 * len(totals)))
        self.figure_ = ax.figure
        self._stack_terms(totals)
        self.estimate_bars_ = ax.barh(
            range(len(self.terms), len(totals)), [*estimates.values()], height=0.6, color="0.6"
        )
        bounds = [total for total in totals[: len(self.terms)] if 0 < total <= _LONGEST]
        limit = 1.08 * max([*(bounds or [1.0]), *filter(np.isfinite, estimates.values())])
        for row, total in enumerate(totals):
            if not np.isfinite(total):
                ax.text(0.01 * limit, row, "not applicable", va="center", color="0.4")
                continue
            write_beside(ax, row, f"{total:.3f}" if total < 10 else f"{total:.3g}")
            if total > limit:
                ax.plot(0.98 * limit, row, marker=">", markersize=9, color="white")
        if limit > 1:
            ax.axvline(1, color="0.2", linestyle=":", linewidth=1)
        names = [_LABELS.get(kind, kind) for kind in self.terms]
        label_rows(ax, names + [f"{name}\n(estimate)" for name in estimates])
        ax.set(xlim=(0, limit), xlabel="Error rate")
        self._write_caption()
        return self

    def _stack_terms(self, totals: list[float]) -> None:
        pieces: dict[str, list[tuple[int, float, float]]] = {}
        for row, terms in enumerate(self.terms.values()):
            start = 0.0
            for name, value in terms.items() if np.isfinite(totals[row]) else ():
                pieces.setdefault(name, []).append((row, value, start))
                start += value
        self.bars_ = {}
        for k, (name, piece) in enumerate(pieces.items()):
            rows, widths, starts = zip(*piece, strict=True)
            self.bars_[name] = self.ax_.barh(rows, widths, left=starts, height=0.6, color=f"C{k}")
        if self.bars_:
            self.ax_.legend(
                self.bars_.values(),
                self.bars_.keys(),
                loc="lower left",
                bbox_to_anchor=(0, 1),
                ncols=4 if len(self.bars_) == 4 else 3,
                frameon=False,
                fontsize="small",
            )

    def _write_caption(self) -> None:
        sentences = list(self.assumptions)
        if self.delta is not None:
            ending = ", on these assumptions." if sentences else "."
            sentences.insert(
                0, f"Each guarantee holds with probability {1 - self.delta:.6g}{ending}"
            )
        if self.reason is not None:
            sentences = [*(sentences if self.bars_ else []), self.reason]
        inches = self.ax_.get_position().width * self.figure_.bbox.width / self.figure_.dpi
        self.ax_.annotate(
            textwrap.fill(" ".join(sentences), max(int(16 * inches), 30)),
            (0, 0),
            (0, -6),
            xycoords=(self.ax_.transAxes, self.ax_.xaxis.label),
            textcoords="offset points",
            va="top",
            fontsize=8,
            color="0.35",
            **AS_TYPED,
        )
