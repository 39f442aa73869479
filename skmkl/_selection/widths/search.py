"""The whole search of a family of Gaussians: one width first, and then the family's own."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..._fit.diagnostics import data_warnings
from ..._fit.params import Params
from ..._fit.result import Fit, SearchResult
from ..._fit.rows import Rows
from ..._fit.tasks import Classification
from ..._guarantees.report import BoundParams
from ..._utils.parameters import check_number, check_option
from ...bounds._fit_report import HOLD_OUT
from ...kernels._gaussian_bank import MetricGaussian
from . import metric, mixture, single
from .space import WidthSpace

# The first of each family is its "auto".
_CRITERIA = {
    "single": ("span", "objective", "bound"),
    "mixture": ("objective",),
    "per_feature": ("fixed_spread", "objective"),
    "covariance": ("fixed_spread", "objective"),
}


@dataclass(frozen=True)
class WidthParams:
    family: str = "single"
    criterion: str = "auto"
    gamma_range: Any = "auto"
    rank: int | None = None
    shrinkage: float | str = "auto"

    def check(self) -> None:
        check_option("family", self.family, tuple(_CRITERIA))
        criteria = ("auto", *_CRITERIA[self.family])
        check_option(f"criterion, with family={self.family!r},", self.criterion, criteria)
        check_number("rank", self.rank, "[1, inf)", integer=True, also=[None])
        check_number("shrinkage", self.shrinkage, "[0, inf)", also=["auto"])

    @property
    def chosen_criterion(self) -> str:
        return _CRITERIA[self.family][0] if self.criterion == "auto" else self.criterion

    @property
    def single_criterion(self) -> str:
        """The criterion of the single width, from which the other families start."""
        asked = self.family == "single" or self.criterion == "objective"
        return self.chosen_criterion if asked else "span"

    @property
    def learns_metric(self) -> bool:
        return self.family in ("per_feature", "covariance")


def search_widths(
    params: Params, task: Classification, rows: Rows, widths: WidthParams, bounds: BoundParams
) -> SearchResult:
    space = WidthSpace(params, task, rows, widths.gamma_range)
    C = task.C if task.max_norm is None else 1.0  # a ball needs no C
    if widths.learns_metric:
        metric.check_size(space, widths.family == "per_feature", widths.rank)
    # The objective and the guarantee are those of all the rows, and no sample stands for them.
    looking = space.for_looking() if widths.single_criterion == "span" else space
    best, width_path, optimism = single.search(looking, widths.single_criterion, C, bounds)
    space.ends = looking.ends  # the search may have extended them
    if widths.learns_metric:
        result = _learn_metric(space, looking, widths, best, C)
    elif widths.family == "mixture":
        result = mixture.search(space, C)
    else:
        is_complete = space.automatic and widths.single_criterion == "span"
        result = SearchResult(
            space.final(MetricGaussian([best.gamma]), best.C),
            description_length=space.description_length(best.gamma),
            optimism=optimism,
            warnings=() if is_complete else space.edge_warnings(best.gamma),
        )
    attributes = result.attributes | {
        "C_": result.fit.C,
        "gamma_": best.gamma,
        "gamma_range_": space.ends,
        "criterion_": widths.single_criterion,
        "width_path_": width_path,
    }
    chaos = None
    if bounds.bound is not None:
        chaos = space.range_chaos(bounds.n_draws, result.fit if widths.learns_metric else None)
    warnings = (*data_warnings(space.cautions), *result.warnings)
    repeat = partial(_repeat, params, task, widths) if widths.learns_metric else None
    return replace(result, attributes=attributes, chaos=chaos, warnings=warnings, repeat=repeat)


def _repeat(params: Params, task: Classification, widths: WidthParams, rows: Rows) -> Fit:
    quiet = replace(params, report=None)
    return search_widths(quiet, task, rows, widths, BoundParams()).fit


def _learn_metric(
    space: WidthSpace,
    looking: WidthSpace,
    widths: WidthParams,
    start: single.Candidate,
    C: float | None,
) -> SearchResult:
    diagonal = widths.family == "per_feature"
    root, C = metric.learn(
        looking, start, widths.chosen_criterion, C, diagonal, widths.rank, widths.shrinkage
    )
    notes = (
        "The chaos complexity is a lower estimate, from single widths and the learned metric.",
    )
    if diagonal:
        gammas, nats = metric.rounded(space, root**2)
        fitted = space.final(MetricGaussian([1.0], root=np.sqrt(gammas)), C)
        return SearchResult(fitted, {"feature_gammas_": gammas}, nats, notes=notes)
    obstacle = (
        'family="covariance" takes a whole matrix from the rows, which no bound can pay for. '
        + HOLD_OUT
    )
    fitted = space.final(MetricGaussian([1.0], root=root), C)
    return SearchResult(fitted, {"metric_": root @ root.T}, obstacle=obstacle, notes=notes)
