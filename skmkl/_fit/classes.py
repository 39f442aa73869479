"""Several classes as binary problems, and the problems' scores as one score for each class."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from .._solvers.problem import Problem, classification
from .._utils.arrays import Array
from .recipe import Recipe
from .sample import Sample


@dataclass(frozen=True)
class Contests:
    """Each binary problem's (negative, positive) class. A negative of -1 is all the rest.

    Classes are positions in `classes_`. Those with no weight take part in no problem.
    """

    n_classes: int
    pairs: tuple[tuple[int, int], ...]

    @classmethod
    def plan(cls, sample: Sample, n_classes: int, multi_class: str) -> "Contests":
        live = np.unique(sample.y[sample.weights > 0]).tolist()
        if len(live) < 2:
            raise ValueError(
                "A classifier needs at least 2 classes with positive weight, but the data has "
                "1 class. Check y, sample_weight and class_weight."
            )
        if multi_class == "ovo" or len(live) == 2:
            return cls(n_classes, tuple(combinations(live, 2)))
        return cls(n_classes, tuple((-1, k) for k in live))

    @property
    def against_rest(self) -> bool:
        return self.pairs[0][0] < 0

    @property
    def live(self) -> Array:
        return np.setdiff1d(self.pairs, [-1])

    def labels(self, k: int, y: Array) -> Array:
        """+1 or -1 for the rows of problem k, and 0 for the others."""
        negative, positive = self.pairs[k]
        return np.where(y == positive, 1.0, np.where((y == negative) | (negative < 0), -1.0, 0.0))

    def problems(self, recipe: Recipe, sample: Sample) -> list[Problem]:
        cost, problems = sample.weights * (recipe.C if recipe.max_norm is None else 1.0), []
        for k in range(len(self.pairs)):
            labels = self.labels(k, sample.y)
            rows = np.flatnonzero(labels * cost)
            options = recipe.loss, recipe.loss_power, recipe.fit_intercept
            problems.append(classification(rows, labels[rows], cost[rows], *options))
        return problems

    def decide(self, scores: Array) -> Array:
        """One column for each class, whose argmax is the prediction."""
        out = np.zeros((len(scores), self.n_classes))
        if self.against_rest:
            out[:, self.live] = scores
        else:
            leads = np.zeros_like(out)
            for (negative, positive), score in zip(self.pairs, scores.T, strict=True):
                out[:, positive] += score > 0
                out[:, negative] += score <= 0
                leads[:, positive] += score
                leads[:, negative] -= score
            out += leads / (3 * (np.abs(leads) + 1))  # within a third of a vote
        absent = np.setdiff1d(np.arange(self.n_classes), self.live)
        out[:, absent] = out[:, self.live].min(axis=1, keepdims=True) - 1
        return out
