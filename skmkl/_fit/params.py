"""The parameters that a fit has whatever its task."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from .._gram.factory import Source, kind_of
from .._gram.scaling import SCALINGS
from .._solvers.solve import Weighting
from .._utils.limits import LIMITS
from .._utils.parameters import check_number, check_option, pick
from .._utils.progress import Report
from .._utils.resources import Resources
from .entries import live_entries

# Each view needs its own cells. If their rows sum to more than the first number, the cells would be
# small, so a fit stays exact up to the second.
_CROWDED_CELL_ROWS, _MAX_ROWS_WITHOUT_CELLS = 270_000, 16_000
_FEW_TABLES = 16


@dataclass(frozen=True)
class Params:
    """The kernels, how they are weighed, and when to stop."""

    kernels: Any = "auto"
    scaling: str | None = "auto"
    missing: str = "error"
    approximation_rank: int | str | None = None
    weighting: Weighting = Weighting()
    tol: float = 1e-3
    max_iter: int = 200
    resources: Resources = Resources()
    seed: int = 0
    with_companions: bool = False  # whether a table bank brings its `_companions`
    # Whether table banks keep equal relevances. None leaves that to the numbers of views and rows.
    equal_relevances: bool | None = None
    max_cell_size: int | None = None  # for a search, whose cells may be smaller
    report: Report | None = None

    @classmethod
    def read(cls, parameters: Mapping[str, Any]) -> "Params":
        """The checked record of an estimator's parameters."""
        params = pick(
            cls,
            parameters,
            weighting=pick(Weighting, parameters),
            resources=pick(Resources, parameters),
            seed=draw_seed(parameters["random_state"]),
            report=None,
        )
        params._check()
        return params

    @property
    def gram_kind(self) -> type[Source]:
        """For what must be known before there is a Gram: `is_exact` and `max_pairwise_rows`."""
        return kind_of(self.approximation_rank)

    @property
    def has_many_tables(self) -> bool:
        """Whether the "table" views are so many that perhaps only a few of them hold a signal."""
        return sum(entry.is_table for entry in live_entries(self.kernels)) > _FEW_TABLES

    def for_rows(self, n_rows: int) -> "Params":
        """The rank stays "auto" only if these rows are to get cells."""
        if self.approximation_rank != "auto":
            return self
        are_crowded = n_rows * len(live_entries(self.kernels)) > _CROWDED_CELL_ROWS
        limit = _MAX_ROWS_WITHOUT_CELLS if are_crowded else LIMITS.max_exact_rows
        return self if n_rows > limit else replace(self, approximation_rank=None)

    def with_p(self, p: float) -> "Params":
        return replace(self, weighting=replace(self.weighting, p=p))

    def _check(self) -> None:
        rank = self.approximation_rank
        check_option("scaling", self.scaling, SCALINGS)
        check_option("missing", self.missing, ("error", "predict_view", "ignore_view"))
        check_number("approximation_rank", rank, "[1, inf)", integer=True, also=["auto", None])
        check_number("tol", self.tol, "(0, inf)")
        check_number("max_iter", self.max_iter, "[1, inf)", integer=True)
        self.resources.check()
        self.weighting.check()
        self.weighting.require("approximation_rank", rank, (None,))
        if not self.weighting.positive and self.scaling not in ("auto", "variance", "trace"):
            raise ValueError(
                'positive=False needs scaling="variance" or "trace", without which signed '
                f"weights can grow without limit; got scaling={self.scaling!r}."
            )


def draw_seed(random_state: Any) -> int:
    if not isinstance(random_state, np.random.RandomState):
        check_number("random_state", random_state, "[0, 4294967295]", integer=True, also=[None])
    return int(check_random_state(random_state).randint(2**31 - 1))
