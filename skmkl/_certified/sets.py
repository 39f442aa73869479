"""Sets of labels: every class whose probability reaches a cutoff from the held-out rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._persistence import stored
from .._utils.arrays import Array
from ..bounds._holdout_report import allowed_misses
from .cutoff import cutoff, shortage
from .split import Split

# A row's probabilities may round differently in another batch. Without this margin, all the rows
# that tie with the cutoff could drop below it.
_ROUNDING = 1e-9


@stored("label_sets")
@dataclass(frozen=True, eq=False)
class LabelSets:
    """What gives the cutoff for any coverage, without a refit."""

    probabilities: Array  # of each held-out row's own label; -inf if the model gives it none
    units: Array
    grouped: bool
    delta: float

    @classmethod
    def of(
        cls, probabilities: Array, truth: Array, classes: Any, split: Split, delta: float
    ) -> "LabelSets":
        own = np.full(len(truth), -np.inf)
        for column, label in zip(probabilities.T, classes, strict=True):
            own = np.where((truth == label) & np.isfinite(column), column, own)
        return cls(own, split.units, split.n_groups is not None, delta)

    @property
    def _n_units(self) -> int:
        return int(self.units.max()) + 1

    def allowed(self, coverage: float) -> float | None:
        return allowed_misses(self._n_units, coverage, self.delta, self.grouped)

    def least_probability(self, coverage: float) -> float:
        """The cutoff, or -inf if the held-out rows cannot prove this coverage."""
        least = -cutoff(-self.probabilities, self.units, self.allowed(coverage))
        return least - _ROUNDING * abs(least)

    def why_full(self, coverage: float) -> str:
        if self.allowed(coverage) is None:
            return shortage(self._n_units, self.grouped, coverage, self.delta)
        return (
            "Too many held-out rows have a label that the model does not know, or gives no "
            "probability. Fit it on more rows of those classes, or lower coverage."
        )
