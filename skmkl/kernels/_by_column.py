"""A kernel expansion, split among the columns that its kernel reads.

How much a function of a table bank's kernels depends on each column.

A column's effect is the mean squared change of the function when a row takes that column's value
from another row. That is twice Sobol's total effect, so a pair's product counts for both.

A sum of kernels of a distance, split among the coordinates that add up to that distance.

From a background row b to a row x, the distance D to a support row moves by the sum of the
coordinates' changes. Each gets its own change times the secant (k(D_x) - k(D_b)) / (D_x - D_b), so
the parts add up to k(D_x) - k(D_b). This is the integrated gradient along a line of distances.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from .._data.containers import n_rows
from .._utils.arrays import Array, chunks, distinct_rows
from .._utils.compiled import compiled
from ._adapters import ImputedSums, MeanImputed
from ._bank import PerFeature, Wrapper
from ._distances import dense
from ._dot_products import Linear
from ._gaussian_bank import GaussianBank, MetricGaussian, NoveltyBank
from ._kernel import Companion, Kernel, Summary
from ._stationary import RBF, Gaussians, Laplacian, RadialKernel
from ._table import MetricKernels
from ._table.distances import Points
from ._table.sums import ColumnSums

_ROWS_AT_ONCE, _SPARSE_ROWS_AT_ONCE, _TILE_VALUES = 256, 16, 2**17
# Distances that differ by less than this share are equal, and the secant is the tangent.
_STEP = 1e-7


@compiled
def _secants(of_rows: Array, of_background: Array, out: Array, sums: Array) -> None:
    """`of_rows` has distances and values; `of_background` also steps and tangents."""
    for i in range(out.shape[0]):
        distances, values, total = of_rows[0, i], of_rows[1, i], sums[i]
        for b in range(out.shape[1]):
            starts, heights = of_background[0, b], of_background[1, b]
            steps, tangents, line = of_background[2, b], of_background[3, b], out[i, b]
            for k in range(len(line)):
                run = distances[k] - starts[k]
                rise, tangent = values[k] - heights[k], tangents[k]
                line[k] = rise / run if abs(run) > steps[k] else tangent
                total[k] += line[k]


@dataclass(frozen=True, eq=False)
class DistanceKernel:
    """`profile` of the sum over the coordinates of min(|a - b|, limit) ** power.

    With `mixing`, each row has two sets of coordinates, and the terms are products of their
    differences.
    """

    profile: Callable[[Array], Array]
    power: int
    limits: Array | None = None
    mixing: tuple[Array, Array] | None = None

    def _terms(self, A: Array, B: Array) -> Array:
        """Shape (len(A), coordinates, len(B))."""
        if self.mixing is not None:
            left, right = ((A @ side)[:, :, None] - (B @ side).T for side in self.mixing)
            return left * right
        terms = A[:, :, None] - np.ascontiguousarray(B.T)
        np.abs(terms, out=terms)
        if self.limits is not None:
            np.minimum(terms, self.limits[:, None], out=terms)
        return terms if self.power == 1 else np.square(terms, out=terms)

    def split(self, support: Any, coef: Array, rows: Any, background: Any) -> Array:
        """The parts of `coef @ K(support, .)`, less its mean over the background.

        The shape is (rows, coordinates, functions).
        """
        if any(map(sparse.issparse, (support, rows, background))):
            return self._split_sparse(
                sparse.csr_array(support), coef, sparse.csr_array(rows), dense(background)
            )
        no_rest = np.zeros(len(support))
        pieces = chunks(len(rows), _ROWS_AT_ONCE)
        return np.vstack([self._split(support, no_rest, coef, rows[p], background) for p in pieces])

    def _split_sparse(self, support: Any, coef: Array, rows: Any, background: Array) -> Array:
        """Where a row and the background are all 0, the terms are equal, and only add to D."""
        out = np.zeros((*rows.shape, len(coef)))
        terms = abs(support.astype(float)).power(self.power)
        for piece in chunks(len(out), _SPARSE_ROWS_AT_ONCE):
            is_used = np.count_nonzero(background, axis=0) > 0
            is_used[rows[piece].indices] = True
            used = np.flatnonzero(is_used)
            own, rest = dense(rows[piece][:, used]), terms @ ~is_used
            kernel = self if self.limits is None else replace(self, limits=self.limits[used])
            out[piece, used] = kernel._split(support[:, used], rest, coef, own, background[:, used])
        return out

    def _split(
        self, support: Any, rest: Array, coef: Array, rows: Array, background: Array
    ) -> Array:
        rows, background = rows.astype(float), background.astype(float)
        width = rows.shape[1] if self.mixing is None else self.mixing[0].shape[1]
        out = np.zeros((len(rows), width, len(coef)))
        per_row = max(len(rows), len(background) * len(coef)) * max(width, len(background))
        for tile in chunks(len(rest), max(_TILE_VALUES / per_row, 8)):
            points, own = dense(support[tile]).astype(float), coef[:, tile].T
            terms, base_terms = self._terms(rows, points), self._terms(background, points)
            distances = np.maximum(terms.sum(axis=1), 0) + rest[tile]
            starts = np.maximum(base_terms.sum(axis=1), 0) + rest[tile]
            steps = _STEP * (starts + starts.mean()) + 1e-150
            heights = self.profile(starts)
            tangents = (self.profile(starts + steps) - heights) / steps
            secants, sums = np.empty((len(rows), *starts.shape)), np.zeros(distances.shape)
            of_rows = np.array([distances, self.profile(distances)])
            _secants(of_rows, np.array([starts, heights, steps, tangents]), secants, sums)
            out += terms @ (sums[:, :, None] * own)
            weighted = base_terms.transpose(0, 2, 1)[..., None] * own[:, None]
            weighted = weighted.reshape(starts.size, out[0].size)
            out -= (secants.reshape(len(rows), -1) @ weighted).reshape(out.shape)
        return out / len(background)


# Each column that is measured alone costs a prediction. The others are measured together.
_MAX_ALONE = 48


def mean_distances(bank: MetricKernels) -> Array:
    """Each column's part of the mean squared distance between two rows."""
    coding, steps = bank.coding_, bank.metric_.steps
    parts = np.zeros(coding.n_columns)
    np.add.at(parts, coding.owners, steps[:-1] ** 2 * coding.differences)
    if coding.sparse is not None:
        parts[coding.sparse.positions] = 2 * coding.sparse.masses * steps[-1] ** 2
    return parts


def column_effects(
    bank: MetricKernels,
    probes: Points,
    function: Callable[[Points], Array],
    resolution: float,
    companions: Sequence[Callable[[Array, Array], Array]] = (),
) -> Array:
    """One effect for each column. `function` maps the probes, or altered copies, to their scores.

    Each of the `companions` gives its change of the scores, when each probe takes some columns from
    the probe at another position.

    A fit to noise still leans on its luckiest column. So the effect that luck would give that one,
    at this `resolution` of the scores, is taken off each, and shared by the mean distances.
    """
    owners, distances = bank.coding_.owners, mean_distances(bank)
    scores = function(probes)
    order = np.random.RandomState(0).permutation(len(probes))
    sources = np.roll(order, 1)[np.argsort(order)]  # no row is its own donor
    donors = probes[sources]

    def effect(columns: Array, sparse_too: bool) -> float:
        dense, features = probes.dense.copy(), np.flatnonzero(np.isin(owners, columns))
        dense[:, features] = donors.dense[:, features]
        altered = bank.metric_.with_norms(dense, (donors if sparse_too else probes).sparse)
        changes = function(altered) - scores
        for change in companions:
            changes += change(columns, sources)
        return float(np.mean(changes**2))

    candidates = np.unique(owners)
    alone = candidates[np.argsort(-distances[candidates], kind="stable")[:_MAX_ALONE]]
    effects = np.zeros(len(distances))
    effects[alone] = [effect(column, sparse_too=False) for column in alone]
    others = np.setdiff1d(np.flatnonzero(distances), alone)
    if len(others):
        shares = distances[others] / distances[others].sum()
        effects[others] = shares * effect(others, sparse_too=True)
    by_luck = 4 * np.log(len(distances)) * resolution**2
    return np.maximum(effects - by_luck, 0) + by_luck * distances / (distances.sum() or 1.0)


SPLITTABLE = RBF | Gaussians | GaussianBank | NoveltyBank | Linear | PerFeature | MetricKernels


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
    elif isinstance(kernel, MetricKernels | RadialKernel):
        split = _of_table if isinstance(kernel, MetricKernels) else _of_radial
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
