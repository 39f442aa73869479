"""What `association_test` returns.

What `view_significance` returns.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.stats import false_discovery_control

from .._data.containers import abridged
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.summary import Summary

MAX_ROWS = 20


def _holm(p: Array) -> Array:
    order, adjusted = np.argsort(p), np.empty(len(p))
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(adjusted, 1)


CORRECTIONS = {
    "holm": (_holm, "Holm's method"),
    "fdr": (false_discovery_control, "Benjamini and Hochberg's false discovery rate"),
}


def adjusted(p: dict[str, float], correction: str) -> dict[str, float]:
    values = CORRECTIONS[correction][0](np.array([*p.values()]))
    return dict(zip(p, np.atleast_1d(values).tolist(), strict=True))


def format_p(p: float) -> str:
    """Rounded up. The t approximation says little of smaller values than are shown."""
    return "<0.001" if p < 0.001 else f"{math.ceil(1000 * p) / 1000:.3f}"


@stored("view_significance")
@dataclass(frozen=True, repr=False, kw_only=True)
class ViewSignificance:
    """Whether each view predicts alone, and whether it adds to the others.

    :func:`view_significance` returns it. Print it, show it in a notebook, or draw it with
    :class:`ViewSignificanceDisplay`. Every dict is by the views' names, in the estimator's order.

    Attributes
    ----------
    score_alone : dict
        The held-out score of a model with that view only, beside any covariates. Only rows that
        have the view are scored.
    score_added : dict
        The held-out score of a model with the view and the others, less that of the others alone.
    interval_alone, interval_added : dict
        Approximate ``(low, high)`` intervals of those, each at the level ``1 - alpha``.
    p_alone, p_added : dict
        One-sided p-values, for a score above `chance` and for a gain above 0. Not corrected.
    p_alone_adjusted, p_added_adjusted : dict
        The same, each corrected for the number of views.
    significant_alone, significant_added : list of str
        The views whose adjusted p-value is at most `alpha`, best first.
    score_all : float
        The held-out score of the model with every view.
    interval_all : tuple of float
        Its approximate interval.
    covariates : tuple of str
        The views that every fit had. They are not tested, and are in none of the dicts.
    metric : str
        "AUC" for a classifier, "rank correlation" for a regressor, and "concordance" for survival.
    chance : float
        The score of a model that knows nothing: 0.5, or 0. With covariates, the score of a model
        that knows only them.
    alpha : float
        The level of the tests.
    correction : str
        "holm" or "fdr".
    n_samples, n_folds : int
        The number of held-out rows, and of their folds.
    n_groups : int or None
        The number of held-out groups, if there are groups.
    notes : tuple of str
        Remarks on these figures.
    """

    score_alone: dict[str, float]
    score_added: dict[str, float]
    interval_alone: dict[str, tuple[float, float]]
    interval_added: dict[str, tuple[float, float]]
    p_alone: dict[str, float]
    p_added: dict[str, float]
    metric: str
    chance: float
    alpha: float
    correction: str
    n_samples: int
    n_folds: int
    n_groups: int | None = None
    notes: tuple[str, ...] = ()
    score_all: float = math.nan
    interval_all: tuple[float, float] = (math.nan, math.nan)
    covariates: tuple[str, ...] = ()

    @property
    def p_alone_adjusted(self) -> dict[str, float]:
        return adjusted(self.p_alone, self.correction)

    @property
    def p_added_adjusted(self) -> dict[str, float]:
        return adjusted(self.p_added, self.correction)

    def _significant(self, p_values: dict[str, float], scores: dict[str, float]) -> list[str]:
        found = [name for name, p in p_values.items() if p <= self.alpha]
        return sorted(found, key=lambda name: -scores[name])

    @property
    def significant_alone(self) -> list[str]:
        return self._significant(self.p_alone_adjusted, self.score_alone)

    @property
    def significant_added(self) -> list[str]:
        return self._significant(self.p_added_adjusted, self.score_added)

    def leading(self, count: int | None = None) -> list[str]:
        """Name the first `count` views: those that add to the others, and then the best alone."""
        adding = self.significant_added
        others = sorted(self.score_alone, key=lambda name: -self.score_alone[name])
        return [*dict.fromkeys(adding + others)][:count]

    def to_dict(self) -> dict[str, dict[str, float]]:
        """Give every figure, by column and then by view, as ``pandas.DataFrame`` takes them."""
        columns = {}
        for test in ("alone", "added"):
            intervals = getattr(self, f"interval_{test}")
            columns[f"score_{test}"] = dict(getattr(self, f"score_{test}"))
            columns[f"low_{test}"] = {name: low for name, (low, _) in intervals.items()}
            columns[f"high_{test}"] = {name: high for name, (_, high) in intervals.items()}
            columns[f"p_{test}"] = dict(getattr(self, f"p_{test}"))
            columns[f"p_{test}_adjusted"] = getattr(self, f"p_{test}_adjusted")
        return columns

    def _rows(self) -> list[tuple[str, ...]]:
        p_alone, p_added = self.p_alone_adjusted, self.p_added_adjusted

        def cells(score: float, interval: tuple, p: float, sign: str) -> tuple[str, str]:
            low, high = interval
            figure = f"{score:{sign}.3f} [{low:{sign}.3f}, {high:{sign}.3f}]"
            return figure, format_p(p) + " *" * (p <= self.alpha)

        return [
            (
                str(name),
                *cells(self.score_alone[name], self.interval_alone[name], p_alone[name], ""),
                *cells(self.score_added[name], self.interval_added[name], p_added[name], "+"),
            )
            for name in self.leading(MAX_ROWS)
        ]

    def _summary(self) -> Summary:
        n_views = len(self.score_alone)
        source = f"{self.n_samples:,} held-out rows"
        if self.n_groups is not None:
            source += f" in {self.n_groups:,} groups"
        headline = (
            f"Views that predict alone: {len(self.significant_alone)} of {n_views:,}. That add to "
            f"the others: {len(self.significant_added)} ({source})."
        )
        chance = f"Chance is {self.chance:g}."
        if self.covariates:
            names = abridged(list(self.covariates))
            chance = f"Every fit has the covariates {names}, which alone score {self.chance:.3f}."
        notes = [
            f"{chance} The intervals are at {100 * (1 - self.alpha):.6g}%. The "
            f"p-values are one-sided, and adjusted by {CORRECTIONS[self.correction][1]}; * marks "
            f"those at most {self.alpha:g}.",
            *self.notes,
        ]
        if not math.isnan(self.score_all):
            low, high = self.interval_all
            notes.insert(0, f"All the views score {self.score_all:.3f} [{low:.3f}, {high:.3f}].")
        if n_views > MAX_ROWS:
            notes.append(f"Only the {MAX_ROWS} leading views are shown. to_dict() has them all.")
        header = "View", f"{self.metric} alone", "adjusted p", f"{self.metric} added", "adjusted p"
        return Summary(headline, header, self._rows(), [("Notes", notes)])

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()


_ASSUMPTIONS = (
    "The rows are independent, and the views were chosen without looking at the target.",
    "The covariates act through sums, curves, steps and products of two. Whatever is not among "
    "them may be the cause of an association.",
    "The p-values are approximate, and most of all with fewer than 10 rows of a class.",
)
_OF_SURVIVAL = "Given the covariates, censoring has nothing to do with the event or with the view."


@stored("association")
@dataclass(frozen=True, repr=False, kw_only=True)
class Association:
    """Whether each view is associated with the target, given the covariates.

    :func:`association_test` returns it. Print it, or show it in a notebook. Every dict is by the
    views' names, in the order in which they were given.

    Attributes
    ----------
    p_values : dict
        Each view's p-value, not corrected.
    p_adjusted : dict
        The same, corrected for the number of views.
    significant : list of str
        The views whose adjusted p-value is at most `alpha`, smallest first.
    n_samples : dict
        The number of rows that have each view.
    covariates : tuple
        The columns that were adjusted for.
    outcome : str
        What y was read as: "classes", "numbers" or "survival times".
    alpha : float
        The level of the tests.
    correction : str
        "holm" or "fdr".
    notes : tuple of str
        Remarks on these figures.
    """

    p_values: dict[str, float]
    n_samples: dict[str, int]
    covariates: tuple
    outcome: str
    alpha: float
    correction: str
    notes: tuple[str, ...] = ()

    @property
    def p_adjusted(self) -> dict[str, float]:
        return adjusted(self.p_values, self.correction)

    @property
    def significant(self) -> list[str]:
        p_adjusted = self.p_adjusted
        return [name for name in self._ranked() if p_adjusted[name] <= self.alpha]

    def _ranked(self) -> list[str]:
        return sorted(self.p_values, key=lambda name: self.p_values[name])

    def to_dict(self) -> dict[str, dict]:
        """Give every figure, by column and then by view, as ``pandas.DataFrame`` takes them."""
        return {
            "n_samples": dict(self.n_samples),
            "p_value": dict(self.p_values),
            "p_adjusted": self.p_adjusted,
        }

    def _summary(self) -> Summary:
        p_adjusted, n_views = self.p_adjusted, len(self.p_values)
        given = f", given {abridged(list(self.covariates))}" if self.covariates else ""
        headline = (
            f"Views associated with the {self.outcome}{given}: {len(self.significant):,} of "
            f"{n_views:,}."
        )
        rows = [
            (
                str(name),
                f"{self.n_samples[name]:,}",
                f"{self.p_values[name]:.2g}",
                f"{p_adjusted[name]:.2g}" + " *" * (p_adjusted[name] <= self.alpha),
            )
            for name in self._ranked()[:MAX_ROWS]
        ]
        notes = [
            f"Adjusted by {CORRECTIONS[self.correction][1]}; * marks those at most {self.alpha:g}.",
            *self.notes,
        ]
        if n_views > MAX_ROWS:
            notes.append(f"Only the {MAX_ROWS} leading views are shown. to_dict() has them all.")
        assumptions = _ASSUMPTIONS + (_OF_SURVIVAL,) * (self.outcome == "survival times")
        remarks = [("Assumptions", assumptions), ("Notes", notes)]
        return Summary(headline, ("View", "Rows", "p", "adjusted p"), rows, remarks)

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()
