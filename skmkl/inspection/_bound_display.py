"""The plot of the bounds' terms.

What `BoundDisplay` draws of a fitted estimator, and the caveats that go with it.
"""

from collections.abc import Mapping, Sequence
from typing import Any
from zlib import crc32

import numpy as np
from sklearn.metrics import zero_one_loss
from sklearn.utils import get_tags

from .._certified import CertifiedClassifier
from .._data.distributed import require_same_order
from .._estimators.base import KernelEstimator
from .._guarantees.report import FAMILIES
from .._persistence import stored
from .._unwrap import Found, find_models
from .._utils.parameters import check_number
from ..bounds import HoldoutReport, holdout_bound
from ..bounds._fit_report import HOLD_OUT, NOT_APPLICABLE
from ._drawing import (
    AS_TYPED,
    find_machines,
    get_axes,
    label_rows,
    require,
    write_below,
    write_beside,
)

_NEEDS = "BoundDisplay needs a CertifiedClassifier, or a skmkl classifier whose `bound` is not None"
_MAX_CLASSES = 6


def bound_figures(estimator: Any, X: Any, y: Any, n_candidates: int | None) -> dict[str, Any]:
    """The arguments of the display."""
    models = find_models(
        estimator, lambda model: isinstance(model, CertifiedClassifier | KernelEstimator)
    )
    found = require(estimator, models, "bounds_", _NEEDS)[0]
    report = found.model.bounds_
    report = report.at(n_candidates=report.n_candidates * (n_candidates or found.n_candidates))
    is_certified = isinstance(report, HoldoutReport)
    obstacle = getattr(report, "obstacle", None)
    unmet = report.unmet if obstacle is None else (report.reason,)
    figures = {
        "terms": dict(report.terms),
        "estimates": {},
        "delta": report.delta,
        "assumptions": report.assumptions,
        "reason": report.reason,
        "caveats": [*unmet, *_caveats(found, len(models), is_certified)],
    }
    if is_certified:
        figures["class_terms"] = _missed_shares(report)
    elif not found.label_use.is_possible:  # else the estimate has seen the labels it is tested on
        name = "span" if report.span_method == "span" else "error on folds"
        figures["estimates"][name] = report.span
    if found.label_use.unpaid:
        void = dict.fromkeys(report.terms, {"not applicable": np.inf})
        figures |= {"terms": void, "class_terms": None, "assumptions": (), "reason": None}
    if X is not None:
        _add_rows(figures, estimator, X, y, n_candidates or 1)
    return figures


def _caveats(found: Found, n_models: int, is_certified: bool) -> list[str]:
    caveats = []
    if unpaid := found.label_use.unpaid:
        caveats.append(
            f"{' and '.join(unpaid)} learned from the labels first, so the bounds from the same "
            "rows do not apply. Put the whole Pipeline inside CertifiedClassifier."
        )
    elif found.fitted_steps:
        remedy = "Put the whole Pipeline inside the wrapper." if is_certified else HOLD_OUT
        steps = " and ".join(dict.fromkeys(found.fitted_steps))
        caveats.append(f"Not met here: {steps} was fitted on the same rows. {remedy}")
    if found.is_recalibrated:
        which = "the model" if n_models == 1 else f"the first of the {n_models} models"
        caveats.append(
            f"The bounds from the fit are those of {which} inside, before calibration or a new "
            "threshold changes its predictions."
        )
    return caveats


def _missed_shares(report: HoldoutReport) -> dict[Any, dict[str, float]]:
    """Upper limits on 1 - recall, for the classes where they are highest."""
    terms = {}
    for label, recall in sorted(report.recall.items(), key=lambda item: item[1])[:_MAX_CLASSES]:
        failures, trials = report.misses[label]
        error = min(failures / max(trials, 1), 1 - recall)
        terms[label] = {"held-out error": error, "confidence": 1 - recall - error}
    return terms


def _add_rows(figures: dict[str, Any], estimator: Any, X: Any, y: Any, n_candidates: int) -> None:
    """Add the error on the given rows; and their bound, if the model has not seen them."""
    predictions = estimator.predict(X)
    error = float(zero_one_loss(y, predictions))
    machines = [found for found in find_machines(estimator) if hasattr(found.model, "classes_")]
    is_certified = "holdout" in figures["terms"]
    if not machines or (is_certified and get_tags(estimator).input_tags.pairwise):
        figures["estimates"]["error on the given rows"] = error
    elif any(found.was_trained_on(X, y) for found in machines):
        figures["estimates"]["training error"] = error
    else:
        figures["estimates"]["test error"] = error
        if not is_certified:
            limit = holdout_bound(y, predictions, delta=figures["delta"], n_candidates=n_candidates)
            figures["terms"]["holdout"] = {"held-out error": error, "confidence": limit - error}
            figures["assumptions"] += (
                "The held-out bound needs only that its rows are independent, and played no part "
                "in fitting, calibrating or choosing the model.",
            )


Terms = Mapping[str, float]
_TITLES = {"holdout": "held-out"} | {name: family.label.title for name, family in FAMILIES.items()}
_UNPROVED = [name for name, family in FAMILIES.items() if not family.label.is_guarantee]
_COLOURS = {
    "training loss": "C0",
    "complexity": "C1",
    "confidence": "C2",
    "derandomisation": "C4",
    "support vectors": "C8",
    "held-out error": "C9",
    "pairs with no useful bound": "C3",
    "unpredicted classes": "C5",
}


@stored("bound_display")
class BoundDisplay:
    """Each bound on the error rate as a stack of its terms, beside the estimated error.

    The guarantees come first, from the tightest, and then the estimates. Each is drawn at `delta`
    alone, so the least may be a little below ``generalization_bound_``, which pays for choosing
    between them. Corollary 4 is no guarantee: it comes last, and has a bar only if it is below 1.
    Use :meth:`from_estimator` to make a display from a fitted model.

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
    caveats : sequence of str, default=()
        The conditions that are not met. They lead the caption, in red, and the bounds that rest
        on them are marked as no guarantee.
    class_terms : dict, default=None
        For some classes, the terms of a bound on the share of their rows that are missed.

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

    # For displays that were pickled without them.
    caveats: Sequence[str] = ()
    class_terms: Mapping[Any, Terms] | None = None

    def __init__(
        self,
        terms: Mapping[str, Terms],
        *,
        estimates: Mapping[str, float] | None = None,
        delta: float | None = None,
        assumptions: Sequence[str] = (),
        reason: str | None = None,
        caveats: Sequence[str] = (),
        class_terms: Mapping[Any, Terms] | None = None,
    ) -> None:
        self.terms = terms
        self.estimates = estimates
        self.delta = delta
        self.assumptions = assumptions
        self.reason = reason
        self.caveats = caveats
        self.class_terms = class_terms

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
        """Plot a fitted classifier's bounds, beside the estimates of its error.

        Parameters
        ----------
        estimator : estimator
            A fitted :class:`~skmkl.CertifiedClassifier`, or a skmkl classifier whose `bound` is not
            None; alone or in a Pipeline, search or wrapper.
        X, y : array-like, default=None
            Rows and their labels. The error on them is drawn too: as the training error if the
            model has seen them, and otherwise as the test error, with the bound that it gives.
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
        require_same_order(X, y=y)
        return cls(**bound_figures(estimator, X, y, n_candidates)).plot(ax)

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
        proved, unproved = self._bounds()
        if not proved + unproved and not estimates:
            raise ValueError("There is nothing to plot: terms and estimates are both empty.")
        guesses = [
            (name if "training" in name else f"{name}\n(estimate)", {"": value})
            for name, value in estimates.items()
        ]
        rows = proved + guesses + unproved
        totals = [sum(terms.values()) for _, terms in rows]
        sentences = self._caption()
        n_lines = len(" ".join([*self.caveats, *sentences])) / 90
        self.ax_ = ax = get_axes(ax, (7.5, 1.5 + 0.44 * len(rows) + 0.14 * n_lines))
        self.figure_ = ax.figure
        guessed = range(len(proved), len(proved) + len(guesses))
        drawn = [
            row
            for row, total in enumerate(totals)
            if np.isfinite(total) and (row < guessed.stop or total < 1)
        ]
        self._stack_terms({row: rows[row][1] for row in drawn if row not in guessed})
        self.estimate_bars_ = ax.barh(guessed, [*estimates.values()], height=0.6, color="0.6")
        limit = 1.08 * (min(max((totals[row] for row in drawn), default=0), 1) or 1)
        for row, total in enumerate(totals):
            if np.isfinite(total):
                # A bound is rounded up, so that the figure shown is true as well.
                shown = total if row in guessed else np.ceil(1000 * total - 1e-9) / 1000
                write_beside(ax, row, f"{shown:.3f}" if total < 10 else f"{total:.3g}")
            if row not in drawn:
                words = "above 1, so it says nothing" if np.isfinite(total) else "not applicable"
                ax.text(0.01 * limit, row, words, va="center", color="0.4")
            elif total > limit:
                ax.plot(0.98 * limit, row, marker=">", markersize=9, color="white")
        if limit > 1:
            ax.axvline(1, color="0.2", linestyle=":", linewidth=1)
        label_rows(ax, [name for name, _ in rows])
        ax.set(xlim=(0, limit), xlabel="Error rate")
        self._write_caption(sentences)
        return self

    def _bounds(self) -> tuple[list[tuple[str, Terms]], list[tuple[str, Terms]]]:
        """The labelled guarantees, from the tightest; and the bounds that guarantee nothing."""
        proved, unproved = [], []
        shown = {
            kind: {NOT_APPLICABLE: np.inf} if NOT_APPLICABLE in terms else terms
            for kind, terms in self.terms.items()
        }
        totals = {kind: np.fmin(sum(terms.values()), np.inf) for kind, terms in shown.items()}
        for kind in sorted(totals, key=totals.__getitem__):
            title, terms = _TITLES.get(kind, kind), shown[kind]
            if kind in _UNPROVED or totals[kind] == np.inf:
                unproved.append((f"{title}\n(no guarantee)", terms))
            else:
                has_caveat = self.caveats and (kind != "holdout" or len(self.terms) == 1)
                status = "no guarantee" if has_caveat else "guarantee"
                proved.append((f"{title}\n({status})" if kind in _TITLES else title, terms))
        for label, terms in (self.class_terms or {}).items():
            proved.append((f"class {label}\n(1 - recall)", terms))
        return proved, unproved

    def _stack_terms(self, rows: Mapping[int, Terms]) -> None:
        pieces: dict[str, list[tuple[int, float, float]]] = {}
        for row, terms in rows.items():
            start = 0.0
            for name, value in terms.items():
                pieces.setdefault(name, []).append((row, value, start))
                start += value
        self.bars_ = {}
        for name, piece in pieces.items():
            places, widths, starts = zip(*piece, strict=True)
            colour = _COLOURS.get(name, f"C{crc32(str(name).encode()) % 10}")
            self.bars_[name] = self.ax_.barh(places, widths, left=starts, height=0.6, color=colour)
        if self.bars_:
            legend = self.ax_.legend(
                self.bars_.values(),
                self.bars_.keys(),
                loc="lower left",
                bbox_to_anchor=(0, 1),
                ncols=4 if len(self.bars_) == 4 else 3,
                frameon=False,
                fontsize="small",
            )
            for text in legend.get_texts():
                text.set(**AS_TYPED)

    def _caption(self) -> list[str]:
        reasons = [] if self.reason is None or self.reason in self.caveats else [self.reason]
        if not self._bounds()[0]:
            return reasons
        sentences = [line for line in self.assumptions if line not in self.caveats]
        if self.class_terms:
            sentences.append("The classes' limits hold together, as a second statement.")
        if self.delta is not None:
            ending = ", on these assumptions." if sentences else "."
            sentences.insert(
                0, f"Each guarantee holds with probability {1 - self.delta:.6g}{ending}"
            )
        return sentences + reasons

    def _write_caption(self, sentences: list[str]) -> None:
        inches = self.ax_.get_position().width * self.figure_.bbox.width / self.figure_.dpi
        above, width = self.ax_.xaxis.label, max(int(16 * inches), 30)
        if self.caveats:
            above = write_below(self.ax_, " ".join(self.caveats), above, width, color="C3")
        write_below(self.ax_, " ".join(sentences), above, width)
