"""A kernel expansion, split among the columns that its kernel reads."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from .._data.tables import n_rows
from .._utils.arrays import Array, chunks, distinct_rows
from ._base import Kernel
from ._distances import dense
from ._dot import Linear
from ._exact_sums import Summary
from ._gaussian_bank import GaussianBank, MetricGaussian
from ._missing import ImputedSums, MeanImputed
from ._novelty import NoveltyBank
from ._radial import RBF, Gaussians, Laplacian, RadialKernel
from ._secants import DistanceKernel
from ._table.bank import TableBank
from ._table.column_sums import ColumnSums
from ._table.companion import Companion
from ._table.metric import Points
from ._wrappers import PerFeature, Wrapper

SPLITTABLE = RBF | Gaussians | GaussianBank | NoveltyBank | Linear | PerFeature | TableBank


@dataclass(frozen=True, eq=False)
class Sum:
    """f_p = sum_m weights[p, m] K_m(support, .)' coef[p], over prepared rows.

    If only members with exact sums have weight, a `summary` may stand in for the support and the
    coefficients.
    """

    kernel: Kernel
    support: Any
    weights: Array
    coef: Array
    summary: Summary | None = None

    def summarised(self) -> Summary:
        """The members that have exact sums."""
        if self.summary is not None:
            return self.summary
        sums = self.kernel._exact_sums(self.support)
        assert sums is not None
        return sums.summary(self.coef)

    def __call__(self, rows: Any) -> Array:
        """Shape (rows, functions)."""
        if self.summary is not None:
            return self.summary.weighted(self.weights, rows)
        out, members = np.zeros((n_rows(rows), len(self.coef))), np.arange(self.kernel.n_kernels)
        positions = np.arange(self.coef.shape[1])
        for piece in chunks(len(positions), 2**21 / (len(members) * len(out))):
            values = self.kernel.stack(self.support[positions[piece]], rows, members)
            out += np.einsum("pm,mpi->ip", self.weights, self.coef[:, piece] @ values)
        return out


def tells_columns_apart(kernel: Kernel, known: Any = SPLITTABLE) -> bool:
    if isinstance(kernel, Wrapper):
        return kernel.keeps_columns and tells_columns_apart(kernel.kernel_, known)
    return isinstance(kernel, known)


def can_be_split(kernel: Kernel) -> bool:
    return tells_columns_apart(kernel, SPLITTABLE | Laplacian | Companion)


def by_column(f: Sum, rows: Any, background: Any, n_columns: int) -> Array:
    """The parts of f(rows) less f's mean over the background: (rows, columns, functions)."""
    kernel = f.kernel
    if isinstance(kernel, MeanImputed):
        return _of_present_rows(f, kernel, rows, background, n_columns)
    if isinstance(kernel, Wrapper):
        return by_column(replace(f, kernel=kernel.kernel_), rows, background, n_columns)
    out = np.zeros((n_rows(rows), n_columns, len(f.coef)))
    if isinstance(kernel, PerFeature):
        for j, part in enumerate(kernel.parts_):
            own = Sum(part.kernel, f.support.part(j), f.weights[:, part.positions], f.coef)
            if own.weights.any():
                out[:, j] = own(rows.part(j)) - own(background.part(j)).mean(axis=0)
    elif isinstance(kernel, Companion):
        statistics = f.weights * f.summarised().statistics
        centres = kernel.by_column(background, statistics).mean(axis=2, keepdims=True)
        out[:, kernel.columns] = (kernel.by_column(rows, statistics) - centres).transpose(2, 0, 1)
    elif isinstance(kernel, Linear):
        slopes = (f.weights * f.summarised().statistics).T
        out[:] = (dense(rows) - dense(background).mean(axis=0))[:, :, None] * slopes
    elif isinstance(kernel, TableBank | RadialKernel):
        split = _of_table if isinstance(kernel, TableBank) else _of_radial
        firsts, which = distinct_rows(f.weights)
        for k, first in enumerate(firsts):
            if f.weights[first].any():
                summary = f.summary and f.summary.take(which == k)
                own = Sum(kernel, f.support, f.weights[first], f.coef[which == k], summary)
                out[:, :, which == k] = split(own, rows, background)
    else:
        assert n_columns == 1
        out[:, 0] = f(rows) - f(background).mean(axis=0)
    return out


def _of_present_rows(
    f: Sum, kernel: MeanImputed, rows: Any, background: Any, n_columns: int
) -> Array:
    """A support row that lacks the view stands for the training rows, each with its share."""
    is_absent, split = f.support.part(1), partial(by_column, n_columns=n_columns)
    rows, background = rows.part(0), background.part(0)
    present = Sum(kernel.kernel_, f.support.part(0), f.weights, f.coef * ~is_absent)
    if f.summary is not None:
        assert isinstance(f.summary.sums, ImputedSums)
        summary = Summary(f.summary.sums.inner, f.summary.statistics)
        return split(replace(present, summary=summary), rows, background)
    out = split(present, rows, background)
    if is_absent.any():
        coef = np.outer(f.coef @ is_absent, kernel.shares_)
        out += split(replace(present, support=kernel.training_, coef=coef), rows, background)
    return out


def _of_radial(f: Sum, rows: Any, background: Any) -> Array:
    """Here `f.weights` is one row, for all the functions."""
    kernel: Any = f.kernel
    used = np.flatnonzero(f.weights)
    gammas = kernel._gammas(rows)

    def profile(distances: Array) -> Any:
        return sum(f.weights[m] * np.exp(-gammas[m] * distances) for m in used)

    mixing = None
    if isinstance(kernel, MetricGaussian) and kernel.root is not None and kernel.root.ndim == 2:
        # The rows were multiplied by the root. Of a root of low rank, this undoes what it can.
        spreads = np.sqrt(kernel.variances_) * np.ones(len(kernel.root))
        mixing = np.linalg.pinv(spreads[:, None] * kernel.root) * spreads, kernel.root.T
    power = 1 if isinstance(kernel, NoveltyBank | Laplacian) else 2
    parts = DistanceKernel(profile, power, mixing=mixing).split(f.support, f.coef, rows, background)
    if isinstance(kernel, GaussianBank | NoveltyBank):
        return kernel.encoder_.by_column(parts.swapaxes(0, 1)).swapaxes(0, 1)
    return parts


def _of_table(f: Sum, rows: Points, background: Points) -> Array:
    """Here `f.weights` is one row, for all the functions."""
    bank: Any = f.kernel
    coding, metric, n_dense = bank.coding_, bank.metric_, len(bank.coding_.owners)
    owners = coding.owners if rows.sparse is None else np.r_[coding.owners, coding.sparse.positions]
    rates = bank.rates_ * metric.units

    def laplacian(distances: Array) -> Array:
        return f.weights[0] * np.exp(-rates[0] * distances)

    def matern(distances: Array) -> Array:
        radii = np.sqrt(3 * rates[1] * distances)
        return f.weights[1] * (1 + radii) * np.exp(-radii)

    parts = np.zeros((len(rows), len(owners), len(f.coef)))
    limits = np.r_[metric.limits[:n_dense], np.full(len(owners) - n_dense, np.inf)]
    for member, profile in enumerate([laplacian, matern]):
        if f.weights[member]:
            support, own, base = (_coordinates(A, n_dense) for A in (f.support, rows, background))
            kernel = DistanceKernel(profile, member + 1, limits)
            parts += kernel.split(support, f.coef, own, base)
    if f.weights[2:].any():
        # Beside a sparse block the bank has no exact sums, but its dense features still do.
        summary = f.summary or ColumnSums(metric, coding.n_codes, f.support).summary(f.coef)
        assert isinstance(summary.sums, ColumnSums)
        parts[:, :n_dense] += summary.sums.by_feature(
            summary.statistics, f.weights[2:], rows, background
        )
        if rows.sparse is not None:
            parts[:, n_dense:] += _of_sparse_sums(f, metric.units, rows, background)
    out = np.zeros((len(rows), coding.n_columns, len(f.coef)))
    np.add.at(out.swapaxes(0, 1), owners, parts.swapaxes(0, 1))
    return out


def _coordinates(points: Points, n_dense: int) -> Any:
    if points.sparse is None:
        return points.dense[:, :n_dense]
    return sparse.csr_array(
        sparse.hstack([sparse.csr_array(points.dense[:, :n_dense]), points.sparse])
    )


def _of_sparse_sums(f: Sum, units: Array, rows: Points, background: Points) -> Any:
    """The additive and the linear kernel are (D(x, 0) + D(z, 0) - D(x, z)) / 2."""
    origin = sparse.csr_array((1, f.support.sparse.shape[1]))
    support = sparse.csr_array(sparse.vstack([f.support.sparse, origin]))
    coef = np.column_stack([-f.coef, f.coef.sum(axis=1)])
    kernels = [
        DistanceKernel(partial(np.multiply, factor / 2), power)
        for power, factor in enumerate(f.weights[2:] * units, 1)
    ]
    return sum(kernel.split(support, coef, rows.sparse, background.sparse) for kernel in kernels)
