"""The display of a classifier's bounds, with the caveats that its Pipeline or wrapper adds.

The rows of the plot are, from the top: the bounds that a proof covers, the estimates of the error,
and the bounds that guarantee nothing. A caption below gives the conditions.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate
from typing import Any
from zlib import crc32

import numpy as np
from sklearn.metrics import zero_one_loss
from sklearn.utils import get_tags

from .._certified import CertifiedClassifier
from .._data.targets import require_same_order
from .._persistence import stored
from .._unwrap import Found, find_models
from .._utils.parameters import check_number
from ..bounds import HoldoutReport, holdout_bound
from ..bounds._fit_report import GUARANTEES, HOLD_OUT, NOT_APPLICABLE, TITLES, Terms
from ..bounds._holdout_report import held_out_terms
from ._display import Display, label_rows
from ._wrapped import kernel_models, require_models

# These are the rows' titles, by the kind of bound.
_TITLES = {"holdout": "held-out", **TITLES}
# Only this many classes get a row for their own bound.
_MAX_CLASSES = 6
# These are matplotlib's colours for the bounds' usual terms.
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
@dataclass(eq=False, repr=False)
class BoundDisplay(Display):
    """Each bound on the error rate as a stack of its terms, beside the estimated error.

    The guarantees come first, from the tightest, and then the estimates. Each is drawn at `delta`
    alone, so the least may be a little below ``generalization_bound_``, which includes a penalty
    for choosing between them. Corollary 4 is no guarantee: it comes last, and has a bar only if it
    is below 1. Use :meth:`from_estimator` to make a display from a fitted model.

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

    terms: Mapping[str, Terms]
    _: KW_ONLY
    estimates: Mapping[str, float] | None = None
    delta: float | None = None
    assumptions: Sequence[str] = ()
    reason: str | None = None
    caveats: Sequence[str] = ()
    class_terms: Mapping[Any, Terms] | None = None

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any = None,
        y: Any = None,
        *,
        n_candidates: int | None = None,
        ax: Any = None,
        **kwargs: Any,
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
            How many models were compared to choose this one, which loosens the guarantees. By
            default, all the candidates of a search, and otherwise 1.
        ax, **kwargs
            As in :meth:`plot`.
        """
        check_number("n_candidates", n_candidates, "[1, inf)", integer=True, also=[None])
        if (X is None) != (y is None):
            raise ValueError("The test error needs both X and y. Give both, or neither.")
        require_same_order(X, y=y)
        needs = "a CertifiedClassifier, or a skmkl classifier whose `bound` is not None"
        # A certified wrapper's held-out bound is preferred to the bounds of the model inside it.
        models = find_models(estimator, lambda model: isinstance(model, CertifiedClassifier))
        if not (models and hasattr(models[0].model, "bounds_")):
            models = require_models(estimator, "bounds_", cls.__name__, needs)
        found = models[0]
        report = found.model.bounds_
        # A search around the model compared several candidates, on top of any that the model did.
        report = report.at(n_candidates=report.n_candidates * (n_candidates or found.n_candidates))

        # An obstacle is a reason why no guarantee applies at all. A held-out report has none.
        unmet = report.unmet if getattr(report, "obstacle", None) is None else [report.reason]
        # Every bound starts as not applicable, and stays so if an earlier step of the Pipeline has
        # learned from the labels.
        void = dict.fromkeys(report.terms, {NOT_APPLICABLE: np.inf})
        caveats = [*unmet, *_caveats(found, len(models))]
        display = cls(void, estimates={}, delta=report.delta, caveats=caveats)
        if not found.label_use.unpenalised:
            display.terms = dict(report.terms)
            display.assumptions = report.assumptions
            display.reason = report.reason
            if isinstance(report, HoldoutReport):
                display.class_terms = _missed_shares(report)
            elif not found.label_use.is_possible:
                # The estimate would be too low if a step had seen the held-out rows' labels.
                name = "span" if report.span_method == "span" else "error on folds"
                display.estimates = {name: report.span}
        if X is not None:
            display._add_error(estimator, X, y, report.delta, n_candidates or 1)
        return display.plot(ax, **kwargs)

    def _add_error(self, estimator: Any, X: Any, y: Any, delta: float, n_candidates: int) -> None:
        """Add the estimator's error rate on X and y to the display.

        It is labelled as a test error only if the model is known not to have been trained on these
        rows. A held-out bound is then computed from it and added too, unless the display already
        has one from a `CertifiedClassifier`. That bound fails with probability at most `delta`, and
        allows for a choice among `n_candidates` models.
        """
        predictions = estimator.predict(X)
        error = float(zero_one_loss(y, predictions))
        models = [found for found in kernel_models(estimator) if hasattr(found.model, "classes_")]
        is_certified = "holdout" in self.terms
        # With precomputed kernels, a certified wrapper's X has different columns from its inner
        # model's, so that model cannot recognise its training rows.
        can_tell = not (is_certified and get_tags(estimator).input_tags.pairwise)
        # Each model answers True, False, or None if it cannot tell. A test error needs all False.
        answers = {found.was_trained_on(X, y) for found in models if can_tell}
        name = "training error" if any(answers) else "error on the given rows"
        if answers == {False}:
            name = "test error"
        self.estimates = {**(self.estimates or {}), name: error}
        if name == "test error" and not is_certified:
            limit = holdout_bound(y, predictions, delta=delta, n_candidates=n_candidates)
            self.terms = {**self.terms, "holdout": held_out_terms(error, limit)}
            self.assumptions = (
                *self.assumptions,
                "The held-out bound needs only that its rows are independent, and played no part "
                "in fitting, calibrating or choosing the model.",
            )

    def plot(self, ax: Any = None, *, caption: bool = True, **style: Any) -> "BoundDisplay":
        """Draw the bounds, and return this display.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, a new figure.
        caption : bool, default=True
            Whether to write the conditions below the plot.
        **style
            Properties of the bars, as for matplotlib's ``barh``.
        """
        estimates = self.estimates or {}
        proved, unproved = self._labelled_bounds()
        names = [name if "training" in name else f"{name}\n(estimate)" for name in estimates]
        labels = [*proved, *names, *unproved]
        if not labels:
            raise ValueError("There is nothing to plot: terms and estimates are both empty.")
        text = self._caption(has_guarantees=bool(proved))
        # The figure gets room for the caption, at about 90 characters to a line.
        n_lines = len(" ".join([*self.caveats, text])) / 90 * caption
        ax = self._use_axes(ax, 7.5, 1.5 + 0.44 * len(labels) + 0.14 * n_lines)
        label_rows(ax, labels, "Error rate")

        rows = range(len(proved), len(proved) + len(estimates))
        self.estimate_bars_ = ax.barh(
            rows, list(estimates.values()), **{"height": 0.6, "color": "0.6"} | style
        )
        for row, value in zip(rows, estimates.values(), strict=True):
            self._write_beside(row, f"{value:.3f}")
        bounds = dict(enumerate(proved.values())) | dict(enumerate(unproved.values(), rows.stop))
        totals = {row: _total(terms) for row, terms in bounds.items()}
        # A bound with no guarantee gets a bar only if it is below 1.
        stacks = {row: bounds[row] for row in bounds if row < len(proved) or totals[row] < 1}
        self._draw_stacks(stacks, style)

        longest = max([0, *estimates.values(), *(totals[row] for row in stacks)])
        limit = 1.08 * (min(longest, 1) or 1)
        ax.set_xlim(0, limit)
        if limit > 1:
            ax.axvline(1, color="0.2", linestyle=":", linewidth=1)
        for row, total in totals.items():
            if total < np.inf:  # It is rounded up, so that the figure shown is a bound as well.
                rounded = np.ceil(1000 * total - 1e-9) / 1000
                self._write_beside(row, f"{rounded:.3f}" if total < 10 else f"{total:.3g}")
            if row not in stacks:
                words = "above 1, so it says nothing" if total < np.inf else NOT_APPLICABLE
                ax.text(0.01 * limit, row, words, va="center", color="0.4")
            elif total > limit:  # An arrowhead shows that the bar runs on beyond the axis.
                ax.plot(0.98 * limit, row, marker=">", markersize=9, color="white")

        if caption:
            caveats = " ".join(self.caveats)
            above = self._write_caption(caveats, color="C3") if self.caveats else None
            self._write_caption(text, above)
        return self

    def _labelled_bounds(self) -> tuple[dict[str, Terms], dict[str, Terms]]:
        """Return the bounds in two groups: those drawn above the estimates, and those drawn below.

        Each group maps a bar's label to the terms that sum to its bound. The first has the proven
        bounds, tightest first, and then the bounds for single classes. If a condition of a proof is
        not met (`self.caveats`), the bound stays in this group, labelled "no guarantee". The second
        group has the bounds that do not apply, or whose kind is never a guarantee.
        """
        proved, unproved = {}, {}
        for kind, terms in sorted(self.terms.items(), key=lambda item: _total(item[1])):
            title = _TITLES.get(kind, kind)
            if _total(terms) == np.inf or (kind in TITLES and kind not in GUARANTEES):
                unproved[f"{title}\n(no guarantee)"] = terms
            else:
                # The caveats concern the fit, so they do not affect a held-out bound that was
                # computed on new test rows. If the held-out bound is the only one, it is a
                # certified wrapper's, and they do apply.
                has_caveat = self.caveats and (kind != "holdout" or len(self.terms) == 1)
                status = "no guarantee" if has_caveat else "guarantee"
                proved[f"{title}\n({status})" if kind in _TITLES else title] = terms
        for label, terms in (self.class_terms or {}).items():
            proved[f"class {label}\n(1 - recall)"] = terms
        return proved, unproved

    def _draw_stacks(self, stacks: Mapping[int, Terms], style: dict[str, Any]) -> None:
        """Draw each bound as a stacked bar. `stacks` maps a chart row to the bound's terms."""
        pieces = defaultdict(list)
        for row, terms in stacks.items():
            for name, end in zip(terms, accumulate(terms.values()), strict=True):
                pieces[name].append((row, terms[name], end - terms[name]))
        self.bars_ = {}
        for name in pieces:
            rows, widths, starts = np.transpose(pieces[name])
            # A term has the same colour in every plot. An unknown one takes it from a hash of its
            # name.
            colour = _COLOURS.get(name, f"C{crc32(str(name).encode()) % 10}")
            self.bars_[name] = self.ax_.barh(
                rows, widths, left=starts, **{"height": 0.6, "color": colour} | style
            )
        if self.bars_:
            self._draw_legend(self.bars_)

    def _caption(self, has_guarantees: bool) -> str:
        """Return the text below the plot: the confidence level, the assumptions, and `self.reason`.

        `self.reason` explains why the bounds are uninformative, if they are. Without
        `has_guarantees`, the caption has only that reason. Sentences in `self.caveats` are omitted,
        since they are drawn separately.
        """
        sentences = [line for line in self.assumptions if line not in self.caveats]
        if self.class_terms:
            sentences.append("The classes' limits hold together, as a second statement.")
        if self.delta is not None:
            claim = f"Each guarantee holds with probability {1 - self.delta:.6g}"
            sentences.insert(0, claim + (", on these assumptions." if sentences else "."))
        reasons = [] if self.reason is None or self.reason in self.caveats else [self.reason]
        return " ".join(sentences + reasons if has_guarantees else reasons)


def _total(terms: Terms) -> float:
    """Return the bound that the terms add up to, or infinity if it does not apply."""
    # `fmin` turns a sum of NaN into infinity.
    return np.inf if NOT_APPLICABLE in terms else np.fmin(sum(terms.values()), np.inf)


def _missed_shares(report: HoldoutReport) -> dict[Any, Terms]:
    """Return upper bounds on 1 - recall, for the `_MAX_CLASSES` classes with the worst bounds.

    `report.recall` has a lower confidence limit on each class's recall. The result maps a class's
    label to two terms that sum to its bound: the observed miss rate, and a confidence term.
    """
    terms = {}
    for label, recall in sorted(report.recall.items(), key=lambda item: item[1])[:_MAX_CLASSES]:
        failures, trials = report.misses[label]
        terms[label] = held_out_terms(min(failures / max(trials, 1), 1 - recall), 1 - recall)
    return terms


def _caveats(found: Found, n_models: int) -> list[str]:
    """Return warnings for the caption, where a Pipeline or wrapper breaks a bound's assumptions.

    That happens if an earlier step was fitted on the same rows, or if calibration or a new
    threshold changes the predictions. `found` has the model, with the steps and wrappers around it.
    `n_models` is the size of the calibrated ensemble whose first model this is, or else 1.
    """
    caveats = []
    if supervised := found.label_use.unpenalised:
        caveats.append(
            f"{' and '.join(supervised)} learned from the labels first, so the bounds from the "
            "same rows do not apply. Put the whole Pipeline inside CertifiedClassifier."
        )
    elif steps := " and ".join(dict.fromkeys(found.fitted_steps)):
        is_certified = isinstance(found.model, CertifiedClassifier)
        remedy = "Put the whole Pipeline inside the wrapper." if is_certified else HOLD_OUT
        caveats.append(f"Not met here: {steps} was fitted on the same rows. {remedy}")
    if found.is_recalibrated:
        which = "the model" if n_models == 1 else f"the first of the {n_models} models"
        caveats.append(
            f"The bounds from the fit are those of {which} inside, before calibration or a new "
            "threshold changes its predictions."
        )
    return caveats
