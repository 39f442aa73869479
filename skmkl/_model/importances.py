"""Which columns matter: each view's importance, shared among the columns that it reads."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .._data.schema import TableSchema
from .._data.table import column_moments
from .._utils.arrays import Array, chunks, evenly_spaced
from .._utils.resources import Resources
from ..kernels import GaussianBank, Kernel, Linear, PerFeature
from ..kernels._adapters import MeanImputed
from ..kernels._bank import Joined, Wrapper
from ..kernels._by_column import column_effects, tells_columns_apart
from ..kernels._distances import dense
from ..kernels._gaussian_bank import MetricGaussian, NoveltyBank
from ..kernels._kernel import Companion
from ..kernels._stationary import RadialKernel
from ..kernels._table import MetricKernels
from .model import Model

_MAX_PROBES = 200
_MAX_PROBLEMS = 64


@dataclass(frozen=True)
class _Part:
    """f_p = sum_m weights[p, m] K_m coef[p], over prepared rows."""

    kernel: Kernel
    rows: Any
    weights: Array
    coef: Array
    is_dual: bool  # whether each coefficient is its own row's doing, and not a landmark's
    resolution: float
    companions: tuple["_Part", ...] = ()  # the other kernels of a table's view
    present: Array | None = None  # for those, the rows that have the view, if some lack it

    @property
    def probes(self) -> Array:
        return evenly_spaced(self.coef.shape[1], _MAX_PROBES)


def feature_importances(model: Model) -> Array:
    """One share for each column. AttributeError if some kernel cannot tell its columns apart."""
    bank, fitted = model.views.kernel, model.attributes
    predictor: Any = model.predictor  # any but that of precomputed kernels, which have no columns
    if not (isinstance(model.schema, TableSchema) and isinstance(bank, Joined)):
        raise AttributeError("feature_importances_ needs columns. Read view_importances_.")
    problems = evenly_spaced(len(fitted["intercept_"]), _MAX_PROBLEMS)
    weights = (fitted["problem_kernel_weights_"] / fitted["kernel_scales_"])[problems]
    coef = fitted["dual_coef_"][problems]
    size = max(np.abs(coef).max(initial=0), 1e-100 * model.resolution, np.finfo(float).tiny)
    coef, resolution = coef / size, model.resolution / size
    of_views = np.array(list(fitted["view_importances_"].values()))
    total = np.zeros(model.schema.width)

    def part_at(index: int) -> _Part:
        part = bank.parts_[index]
        rows, own_coef = predictor.stand_in(index, fitted["dual_coef_"])
        own_weights, own_coef = weights[:, part.positions], own_coef[problems] / size
        return _Part(part.kernel, rows, own_weights, own_coef, predictor.is_dual, resolution)

    companions = defaultdict(list)
    for index, part in enumerate(bank.parts_):
        if isinstance(part.kernel, Companion) and weights[:, part.positions].any():
            companions[part.name].append(index)
    for index, part in enumerate(bank.parts_):
        if isinstance(part.kernel, Companion):
            continue
        columns = np.arange(len(total)) if part.columns is None else np.atleast_1d(part.columns)
        importance = of_views[np.unique(model.views.view_of[part.positions])].sum()
        if len(columns) > 1 and not tells_columns_apart(part.kernel):
            raise AttributeError(
                f"The kernel of {part.name!r} does not tell its columns apart, so there are no "
                'feature_importances_. Use "table", "auto", "rbf", "linear" or PerFeature, or '
                "sklearn.inspection.permutation_importance."
            )
        if (share := _share_of_absence(model, part.positions)) > 0:
            np.add.at(total, columns, importance * share / len(columns))
            importance *= 1 - share
        if importance == 0 or len(columns) == 1:
            total[columns[0]] += importance
        elif coef.any():
            own = replace(part_at(index), companions=tuple(map(part_at, companions[part.name])))
            np.add.at(total, columns, importance * _normalised(_of_columns(own)))
    return _normalised(total) if total.any() else np.full(len(total), 1 / len(total))


def _share_of_absence(model: Model, positions: Array) -> float:
    """Return the share of some kernels' views in the score that is due to rows that lack them."""
    views = model.views
    own = np.isin(views.view_of, views.view_of[positions])
    predictor: Any = model.predictor
    if not (own & views.tells_absence).any() or not len(predictor.kept_rows):
        return 0.0
    rows = predictor.kept_rows[evenly_spaced(len(predictor.kept_rows), _MAX_PROBES)]
    masks = own & views.tells_absence, own & ~views.tells_absence
    scores = np.array([predictor.only(mask).scores(rows, Resources(n_jobs=1)) for mask in masks])
    variances = (scores / (np.abs(scores).max() or 1)).var(axis=1).sum(axis=1)
    return float(_normalised(variances)[0])


def _normalised(values: Array) -> Array:
    return values / values.sum() if values.any() else values


def _of_columns(part: _Part) -> Array:
    kernel = part.kernel
    if isinstance(kernel, MeanImputed):
        # A row that lacks the view sits at the mean, as if the others shared its coefficient.
        absent = part.rows.part(1)
        if absent.all():
            return np.zeros(1)
        coef = part.coef[:, ~absent] + part.coef[:, absent].sum(axis=1)[:, None] / (~absent).sum()
        rows = part.rows.part(0)[np.flatnonzero(~absent)]
        others = tuple(replace(one, present=np.flatnonzero(~absent)) for one in part.companions)
        part = replace(part, kernel=kernel.kernel_, rows=rows, coef=coef, companions=others)
        return _of_columns(part)
    if isinstance(kernel, Wrapper):
        return _of_columns(replace(part, kernel=kernel.kernel_))
    if isinstance(kernel, MetricKernels):
        function = partial(_scores_near_probes, part)
        changes = [_companion_change(one, part.probes) for one in part.companions]
        return column_effects(kernel, part.rows[part.probes], function, part.resolution, changes)
    if isinstance(kernel, PerFeature):
        singles = (
            replace(
                part,
                kernel=one.kernel,
                rows=part.rows.part(k),
                weights=part.weights[:, one.positions],
            )
            for k, one in enumerate(kernel.parts_)
        )
        return np.array([_member_functions(one).sum(axis=1).var(axis=1).sum() for one in singles])
    if isinstance(kernel, Linear):
        slopes = part.weights * dense(part.coef @ part.rows)
        return (slopes**2).sum(axis=0) * column_moments(part.rows, None)[1]
    assert isinstance(kernel, RadialKernel)
    values = _gaussian_sensitivities(part, kernel)
    if isinstance(kernel, GaussianBank | NoveltyBank):
        return kernel.encoder_.by_column(values)
    return values


def _companion_change(part: _Part, probes: Array) -> Callable[[Array, Array], Any]:
    """How a companion's part of f changes, when the probes take some columns from each other."""
    kernel = part.kernel
    assert isinstance(kernel, Companion)
    probes = probes if part.present is None else part.present[probes]
    coef, rows = part.weights * part.coef, part.rows[probes]
    function = kernel._functions(part.rows, np.ones(1), coef)
    scores = function(rows)
    if part.is_dual and len(kernel.columns) == 1:  # a text memorises; a trend has too few features
        scores -= coef[:, probes] * kernel.diagonal(rows, np.arange(1))

    def change(columns: Array, sources: Array) -> Any:
        is_moved = np.isin(kernel.columns, columns)
        if not is_moved.any():
            return 0.0
        if is_moved.all():
            return scores[:, sources] - scores
        return function(kernel.mixed(rows, rows[sources], is_moved)) - scores

    return change


def _scores_near_probes(part: _Part, points: Any) -> Array:
    """Each problem's f on altered copies of the probes, without the probes' own terms."""
    members, probes = np.arange(part.kernel.n_kernels), part.probes
    out = np.zeros((len(part.coef), len(probes)))
    for piece in chunks(part.coef.shape[1], 1024):
        values = part.kernel.stack(part.rows[piece], points, members)
        if part.is_dual:
            own = np.flatnonzero((piece.start <= probes) & (probes < piece.stop))
            values[:, probes[own] - piece.start, own] = 0
        out += np.einsum("pm,mpi->pi", part.weights, part.coef[:, piece] @ values)
    return out


def _member_functions(part: _Part) -> Array:
    """Each member's f on the probes, less their own terms: shape (problems, members, probes)."""
    members, probes = np.arange(part.kernel.n_kernels), part.probes
    out = np.zeros((len(part.coef), len(members), len(probes)))
    if not part.weights.any():
        return out
    some, everyone = part.rows[probes], np.arange(part.coef.shape[1])
    for piece in chunks(len(everyone), 1024):
        values = part.kernel.stack(part.rows[everyone[piece]], some, members)
        out += np.moveaxis(part.coef[:, piece] @ values, 0, 1)
    if part.is_dual:
        means = part.kernel.stack(some, some, members).mean(axis=1)
        own = part.kernel.diagonal(some, members) - 2 * means + means.mean(axis=1)[:, None]
        out -= part.coef[:, None, probes] * own
    return out * part.weights[:, :, None]


def _gaussian_sensitivities(part: _Part, kernel: RadialKernel) -> Array:
    """For each encoded column, the mean squared slope of f along it, times its variance."""
    root = kernel.root if isinstance(kernel, MetricGaussian) else None
    is_mixed = root is not None and root.ndim == 2
    probes, members = part.rows[part.probes], np.arange(kernel.n_kernels)
    points, gammas = dense(probes), kernel._gammas(probes)
    squares = np.zeros(len(root) if root is not None and is_mixed else points.shape[1])
    for weights, coef in zip(part.weights, part.coef, strict=True):
        support, slopes = np.flatnonzero(coef), np.zeros_like(points)
        for piece in chunks(len(support), 2048):
            rows = part.rows[support[piece]]
            # grad f(x) = 2 sum_i coef_i sum_m weights_m gamma_m K_m(x, x_i) (x_i - x)
            pulls = kernel.combine(probes, rows, members, weights * gammas) * coef[support[piece]]
            if isinstance(kernel, NoveltyBank):  # a Manhattan distance's slope is a sign
                rows = dense(rows)
                slopes += [pull @ np.sign(rows - x) for pull, x in zip(pulls, points, strict=True)]
            else:
                slopes += dense(pulls @ rows) - pulls.sum(axis=1)[:, None] * points
        squares += ((slopes @ root.T if root is not None and is_mixed else slopes) ** 2).sum(axis=0)
    if is_mixed:
        assert isinstance(kernel, MetricGaussian)
        return squares * kernel.variances_
    return squares * column_moments(part.rows, None)[1]
