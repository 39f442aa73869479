"""Generalization bounds as functions of arrays and numbers, and the reports of fitted models."""

from ._binomial import binomial_upper_limit, holdout_bound
from ._complexity import (
    chaos_complexity,
    entropy_chaos_bound,
    entropy_integral,
    gaussian_chaos_bound,
    gaussian_range_chaos_bound,
    grid_allowance,
    log_covering_number_bound,
    pseudo_dimension_chaos_bound,
)
from ._earlier_bounds import (
    expected_rademacher_bound,
    rademacher_bound,
    srebro_ben_david_bound,
    surrogate_loss_bound,
    ying_zhou_bound,
    ying_zhou_rate,
)
from ._fit_report import BoundReport
from ._holdout_report import HoldoutReport, IntervalReport
from ._ying_campbell import (
    excess_risk_bound,
    gaussian_excess_risk_bound,
    generalization_gap_bound,
    loss_constants,
    margin_bound,
    regularization_from_C,
    separable_rate,
    separable_regularization,
    single_kernel_margin_bound,
    sobolev_rate,
    sobolev_regularization,
    trace_chaos_bound,
)

__all__ = [
    "BoundReport",
    "HoldoutReport",
    "IntervalReport",
    "binomial_upper_limit",
    "chaos_complexity",
    "entropy_chaos_bound",
    "entropy_integral",
    "excess_risk_bound",
    "expected_rademacher_bound",
    "gaussian_chaos_bound",
    "gaussian_excess_risk_bound",
    "gaussian_range_chaos_bound",
    "generalization_gap_bound",
    "grid_allowance",
    "holdout_bound",
    "log_covering_number_bound",
    "loss_constants",
    "margin_bound",
    "pseudo_dimension_chaos_bound",
    "rademacher_bound",
    "regularization_from_C",
    "separable_rate",
    "separable_regularization",
    "single_kernel_margin_bound",
    "sobolev_rate",
    "sobolev_regularization",
    "srebro_ben_david_bound",
    "surrogate_loss_bound",
    "trace_chaos_bound",
    "ying_zhou_bound",
    "ying_zhou_rate",
]
