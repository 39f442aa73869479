"""Several classes as binary problems, and the problems' scores as one score for each class."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import log_expit, softmax

from .._persistence import stored
from .._utils.arrays import Array


@stored("multiclass")
@dataclass(frozen=True)
class Multiclass:
    """Each binary problem's (negative, positive) class. A negative of -1 is all the rest.

    Classes are positions in `classes_`. Those with no weight take part in no problem.
    """

    n_classes: int
    pairs: tuple[tuple[int, int], ...]

    @classmethod
    def plan(cls, y: Array, weights: Array, n_classes: int, multi_class: str) -> "Multiclass":
        live = np.unique(y[weights > 0]).tolist()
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

    def decision_function(self, scores: Array) -> Array:
        return scores[:, 0] if self.n_classes == 2 else self.decide(scores)

    def predict(self, scores: Array) -> Array:
        """Each row's class, as a position."""
        if self.n_classes == 2:
            return (scores[:, 0] > 0).astype(int)
        return self.decide(scores).argmax(axis=1)

    def probabilities(self, scores: Array) -> Array:
        """Each class's sigmoid, normalised: increasing in its score, so the argmax is the same."""
        out = np.zeros((len(scores), self.n_classes))
        scores = scores if self.against_rest else np.hstack([-scores, scores])
        out[:, self.live] = softmax(log_expit(scores), axis=1)
        winners = np.arange(len(out)), self.live[scores.argmax(axis=1)]
        tied = out.argmax(axis=1) != winners[1]  # sigmoids round to 1 before scores tie
        out[winners] = np.where(tied, np.nextafter(out[winners], 1), out[winners])
        return out

    def named_pairs(self, classes: Array) -> list[tuple]:
        """Each problem's (negative, positive) labels. The rest are a tuple."""
        labels = classes.tolist()
        if not self.against_rest:
            return [(labels[negative], labels[positive]) for negative, positive in self.pairs]
        live = self.live
        return [(tuple(labels[k] for k in live if k != own), labels[own]) for own in live]
