"""A function of one kernel, split among the columns that the kernel reads.

A `Splitter` holds some rows, and splits a function's values there, less the function's mean over
some background rows. The function is an `Expansion` over support rows, or is given by the
statistics of an `ExactSums`, such as a linear function's slopes.

A linear or an additive kernel is a sum over the columns already. A kernel of a distance is split by
`DistanceKernel`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
from scipy import sparse

from .._data.containers import Matrix, n_rows
from .._utils.arrays import Array, chunks, distinct_rows
from .._utils.compiled import compiled
from ..kernels._absent import INNER, IS_ABSENT, ImputedSums, MeanImputed
from ..kernels._bank import Joined, Part, PerFeature, Wrapper
from ..kernels._distances import dense
from ..kernels._kernel import ColumnwiseKernel, ExactSums, Kernel
from ..kernels._numeric import (
    RBF,
    GaussianBank,
    Gaussians,
    Laplacian,
    Linear,
    MetricGaussian,
    NoveltyBank,
    RadialKernel,
)
from ..kernels._table import TableBank
from ..kernels._table.distances import Points
from ..kernels._table.metric_kernels import KernelOfMetric
from ..kernels._table.sums import ColumnSums
from .sources import KernelRows, kernel_products

# These kernels can give each of their columns a contribution.
_RADIAL = RBF, Gaussians, GaussianBank, NoveltyBank, Laplacian
_READ_BY_COLUMN = *_RADIAL, Linear, PerFeature, TableBank, KernelOfMetric, ColumnwiseKernel


@dataclass(frozen=True, eq=False)
class Expansion:
    """The functions f_p = sum_m weights[p, m] coef[p] @ K_m(support, .) of one kernel.

    K_m are the kernel's members, and `support` are rows that it has prepared.
    """

    kernel: Kernel
    support: KernelRows
    weights: Array
    coef: Array

    def member_scores(self, rows: KernelRows) -> Array:
        """Return weights[p, m] * coef[p] @ K_m(support, rows), as (functions, members, rows)."""
        members = np.arange(self.kernel.n_kernels)
        values = kernel_products(self.kernel, members, self.support, self.coef[:, None], rows)
        return self.weights[:, :, None] * values

    def of_part(self, index: int, part: Part) -> "Expansion":
        """Return the summand of one `part`, which is at `index` in this `Joined` kernel."""
        weights = self.weights[:, part.positions]
        return Expansion(part.kernel, self.support.part(index), weights, self.coef)


def innermost(kernel: Kernel) -> Kernel:
    """Unwrap a kernel, for as long as each wrapper passes its columns on one for one."""
    while isinstance(kernel, Wrapper) and kernel.keeps_columns:
        kernel = kernel.kernel_
    return kernel


def can_be_split(kernel: Kernel) -> bool:
    """Tell whether `Splitter` can give each column of this kernel a contribution of its own."""
    return isinstance(innermost(kernel), _READ_BY_COLUMN)


def columns_of(part: Part, n_columns: int) -> Array:
    """Return the positions of the columns that a part reads, in a table of `n_columns`."""
    return np.arange(n_columns) if part.columns is None else np.atleast_1d(part.columns)


def exact_sums(kernel: Kernel, rows: KernelRows) -> ExactSums:
    """Return the `ExactSums` of a kernel that is known to have one, such as a linear kernel.

    That object sums the kernel over these training `rows` exactly, in time linear in their number.
    """
    sums = kernel._exact_sums(rows)
    assert sums is not None
    return sums


@dataclass(frozen=True, eq=False)
class Splitter:
    """Splits functions' values on some `rows` into a contribution from each column.

    A kernel that reads `n_columns` columns has prepared the `rows`, and the `background` rows that
    they are compared with. Each split has shape (n_rows, n_columns, n_functions). Over the columns,
    it adds up to the functions' values less their means over the background.
    """

    rows: KernelRows
    background: KernelRows
    n_columns: int

    def zeros(self, n_functions: int) -> Array:
        """Return contributions of 0, with shape (n_rows, n_columns, n_functions)."""
        return np.zeros((n_rows(self.rows), self.n_columns, n_functions))

    def of_part(self, index: int, n_columns: int) -> "Splitter":
        """Return the splitter for part `index` of a `Joined` kernel. The part reads `n_columns`."""
        return Splitter(self.rows.part(index), self.background.part(index), n_columns)

    def expansion(self, f: Expansion) -> Array:
        """Return each column's contribution to the functions `f`, as (rows, columns, functions).

        A row's contributions add up to f(row) less the mean of f over the background rows. The
        method depends on the kernel. A `Joined` one is split part by part, a linear or additive one
        is a sum over the columns already, and a kernel of a distance goes to `DistanceKernel`.
        """
        out, kernel = self.zeros(len(f.coef)), innermost(f.kernel)
        if not f.weights.any():
            return out
        if self.n_columns == 1:
            # A single column gets the whole function, whatever the kernel.
            scores, base = (f.member_scores(A).sum(axis=1).T for A in (self.rows, self.background))
            return (scores - base.mean(axis=0))[:, None]
        if isinstance(f.kernel, MeanImputed):
            return self.of_part(INNER, self.n_columns)._imputed(f, f.kernel)
        if isinstance(kernel, Joined):
            for index, part in enumerate(kernel.parts_):
                columns = columns_of(part, self.n_columns)
                splitter = self.of_part(index, len(columns))
                out[:, columns] += splitter.expansion(f.of_part(index, part))
            return out
        if isinstance(kernel, ColumnwiseKernel | Linear):
            sums = exact_sums(kernel, f.support)
            return self.exact_sums(kernel, sums, sums.statistics(f.coef), f.weights)
        split: Callable = self._table if isinstance(kernel, KernelOfMetric) else self._radial
        # Functions that have the same kernel weights are split together.
        firsts, which = distinct_rows(f.weights)
        for k, weights in enumerate(f.weights[firsts]):
            if weights.any():
                out[:, :, which == k] = split(kernel, f.support, weights, f.coef[which == k])
        return out

    def exact_sums(
        self, kernel: Kernel, sums: ExactSums, statistics: Array, weights: Array
    ) -> Array:
        """Return each column's contribution to linear or additive functions f = sum_j f_j(x_j).

        Column j contributes f_j(x_j) less its mean over the background, and the result has shape
        (rows, columns, functions). `statistics` has a row for each function, with the vector from
        which `sums` evaluates it, such as a linear function's slopes. `weights` has the kernel
        weights, as (functions, members).
        """
        if isinstance(sums, ImputedSums):
            inner = self.of_part(INNER, self.n_columns)
            return inner.exact_sums(kernel, sums.inner, statistics, weights)
        kernel, out = innermost(kernel), self.zeros(len(statistics))
        rows, background = self.rows, self.background
        if isinstance(kernel, KernelOfMetric) and isinstance(sums, ColumnSums):
            by_feature = sums.by_feature(statistics, weights[:, sums.members], rows, background)
            np.add.at(out.swapaxes(0, 1), kernel.coding_.owners, by_feature.swapaxes(0, 1))
        elif isinstance(kernel, ColumnwiseKernel):
            parts, base = (kernel.by_column(A, weights * statistics) for A in (rows, background))
            out[:, kernel.columns] = (parts - base.mean(axis=2, keepdims=True)).transpose(2, 0, 1)
        else:  # The kernel is linear, and the statistics are its slopes.
            deviations = dense(rows) - dense(background).mean(axis=0)
            out[:] = deviations[:, :, None] * (weights * statistics).T
        return out

    def _imputed(self, f: Expansion, kernel: MeanImputed) -> Array:
        """Split a function of a `MeanImputed` kernel, by rewriting it in the kernel that it wraps.

        This splitter's rows must be those of the wrapped kernel. A support row that lacks the view
        is imputed as the mean of the `kernel.training_` rows in feature space, weighted by
        `kernel.shares_`. So its coefficient is spread over those rows, in those proportions.
        """
        is_absent = f.support.part(IS_ABSENT)
        present = Expansion(kernel.kernel_, f.support.part(INNER), f.weights, f.coef * ~is_absent)
        out = self.expansion(present)
        if is_absent.any():
            coef = np.outer(f.coef @ is_absent, kernel.shares_)
            out += self.expansion(replace(present, support=kernel.training_, coef=coef))
        return out

    def _radial(self, kernel: RadialKernel, support: Matrix, weights: Array, coef: Array) -> Array:
        """Split the functions coef @ sum_m weights[m] K_m(support, .), for Gaussians or Laplacians.

        K_m is exp(-gammas[m] * D) for one distance D, so their weighted sum is a `DistanceKernel`.
        """
        gammas, used = kernel._gammas(self.rows), np.flatnonzero(weights)

        def profile(distances: Array) -> Array:
            return reduce(np.add, (weights[m] * np.exp(-gammas[m] * distances) for m in used))

        mixing = None
        # A diagonal metric, whose root is a vector, mixes no columns.
        if isinstance(kernel, MetricGaussian) and kernel.root is not None and kernel.root.ndim == 2:
            # The prepared rows are x @ root. The first matrix maps a difference of prepared rows
            # back to the difference d of the x, as far as the root's rank allows. The second maps
            # it to d @ M, where M = root @ root' is the metric. Column j's term of the squared
            # distance is then d[j] * (d @ M)[j].
            root, scales = kernel.root, np.sqrt(kernel.variances_) * np.ones(len(kernel.root))
            mixing = np.linalg.pinv(scales[:, None] * root) * scales, root.T
        power = 1 if isinstance(kernel, NoveltyBank | Laplacian) else 2
        of_distance = DistanceKernel(profile, power, mixing=mixing)
        parts = of_distance.split(support, coef, self.rows, self.background)
        # These kernels encode their columns, and a column of levels becomes several coordinates.
        if isinstance(kernel, GaussianBank | NoveltyBank):
            return kernel.encoder_.by_column(parts.swapaxes(0, 1)).swapaxes(0, 1)
        return parts

    def _table(self, kernel: KernelOfMetric, support: Points, weights: Array, coef: Array) -> Array:
        """Split the functions coef @ sum_m weights[m] K_m(support, .) of a table's metric kernels.

        The members are a Laplacian, a Matérn, an additive and a linear kernel, in that order, or
        just the first. The first two are split as functions of a distance, and the last two are
        sums over the features. A column may be coded as several features, whose contributions are
        added up at the end.
        """
        coding, metric, out = kernel.coding_, kernel.metric_, self.zeros(len(coef))
        # `owners` has the column of each feature. `limits` caps each feature's difference between
        # two rows, so that any two levels of a category are equally far apart. Numeric and sparse
        # features have no cap.
        owners, n_dense = coding.owners, len(coding.owners)
        if coding.sparse is not None:
            owners = np.r_[owners, coding.sparse.positions]
        limits = np.r_[metric.limits[:n_dense], np.full(len(owners) - n_dense, np.inf)]
        gammas = kernel.rates_ * metric.units

        def laplacian(distances: Array) -> Array:
            return weights[0] * np.exp(-gammas[0] * distances)

        def matern(distances: Array) -> Array:
            radii = np.sqrt(3 * gammas[1] * distances)
            return weights[1] * (1 + radii) * np.exp(-radii)

        parts = np.zeros((len(out), len(owners), len(coef)))
        for member in np.flatnonzero(weights[:2]):
            points = _coordinates(support, n_dense)
            new, base = _coordinates(self.rows, n_dense), _coordinates(self.background, n_dense)
            # The Laplacian's distance has the power 1, and the Matérn's the power 2.
            of_distance = DistanceKernel([laplacian, matern][member], int(member) + 1, limits)
            parts += of_distance.split(points, coef, new, base)
        if weights[2:].any():
            # With sparse features `kernel._exact_sums` gives None, so the sums over the dense
            # features are built here directly.
            sums = ColumnSums(metric, coding.n_codes, support)
            out += self.exact_sums(kernel, sums, sums.statistics(coef), weights[None])
        if weights[2:].any() and coding.sparse is not None:
            # On the sparse features, the additive and the linear kernel are
            # (D(x, 0) + D(z, 0) - D(x, z)) / 2, where D(x, z) = sum_j |x_j - z_j|^power, with the
            # powers 1 and 2. D(z, 0) does not depend on the row x, so what is left is a function of
            # x's distances to the support rows z and to a row of zeros.
            new, base = self.rows.sparse, self.background.sparse
            points = sparse.vstack([support.sparse, sparse.csr_array((1, new.shape[1]))])
            signed = np.column_stack([-coef, coef.sum(axis=1)])
            for power, factor in enumerate(weights[2:] * metric.units / 2, 1):
                of_distance = DistanceKernel(partial(np.multiply, factor), power)
                parts[:, n_dense:] += of_distance.split(points, signed, new, base)
        np.add.at(out.swapaxes(0, 1), owners, parts.swapaxes(0, 1))
        return out


def _coordinates(points: Points, n_dense: int) -> Matrix:
    """Return a table kernel's prepared rows as one matrix: dense features, then any sparse ones.

    `points.dense` has `n_dense` features followed by columns of padding, which are dropped.
    """
    features = points.dense[:, :n_dense]
    if points.sparse is None:
        return features
    return sparse.hstack([sparse.csr_array(features), points.sparse])


# A split takes this many dense or sparse rows at a time, in arrays of about this many values.
_ROWS_AT_ONCE, _SPARSE_ROWS_AT_ONCE, _TILE_VALUES = 256, 16, 2**17
# If two distances differ by less than this share, the derivative replaces the slope between them,
# which would be mostly rounding error.
_LEAST_STEP = 1e-7


@dataclass(frozen=True, eq=False)
class DistanceKernel:
    """The kernel k(D) = `profile`(D), where D sums min(|a - b|, limit) ** power over coordinates.

    From a background row b to a row x, the distance to a support row moves by the sum of the
    coordinates' changes. Each coordinate gets its own change times the secant (k(D_x) - k(D_b)) /
    (D_x - D_b), so the parts add up to k(D_x) - k(D_b). This is the integrated gradient along a
    straight line in the coordinates' terms of D.

    `limits` has each coordinate's limit, or is None for no limits. `mixing` is a pair of matrices
    (L, R) for rows that a full metric has mapped. The term of original coordinate j is then ((a -
    b) @ L)[j] * ((a - b) @ R)[j], and these terms still add up to the squared distance.
    """

    profile: Callable[[Array], Array]
    power: int
    limits: Array | None = None
    mixing: tuple[Array, Array] | None = None

    def split(self, support: Matrix, coef: Array, rows: Matrix, background: Matrix) -> Array:
        """Return each coordinate's contribution to the functions f = coef @ k(support, .).

        For each of the `rows`, the contributions add up to f(row) less the mean of f over the
        `background` rows. `coef` has shape (functions, support), and the result
        (rows, coordinates, functions).
        """
        if any(map(sparse.issparse, (support, rows, background))):
            support, rows = sparse.csr_array(support), sparse.csr_array(rows)
            return self._split_sparse(support, coef, rows, dense(background))
        no_rest = np.zeros(len(support))
        pieces = chunks(len(rows), _ROWS_AT_ONCE)
        return np.vstack([self._split(support, no_rest, coef, rows[p], background) for p in pieces])

    def _split_sparse(
        self, support: sparse.csr_array, coef: Array, rows: sparse.csr_array, background: Array
    ) -> Array:
        """Return each coordinate's contribution to coef @ k(support, .), for sparse `rows`.

        The rows are taken a few at a time, and the support is never made dense as a whole. A
        coordinate that is 0 in those rows and in all the `background` contributes nothing. It only
        adds a constant to the distance from each support row, and `rest` sums those constants.
        """
        out = np.zeros((*rows.shape, len(coef)))
        terms = abs(support.astype(float)).power(self.power)
        for piece in chunks(len(out), _SPARSE_ROWS_AT_ONCE):
            is_used = np.count_nonzero(background, axis=0) > 0
            is_used[rows[piece].indices] = True
            used = np.flatnonzero(is_used)
            new, rest = dense(rows[piece][:, used]), terms @ ~is_used
            kernel = self if self.limits is None else replace(self, limits=self.limits[used])
            out[piece, used] = kernel._split(support[:, used], rest, coef, new, background[:, used])
        return out

    def _split(
        self, support: Matrix, rest: Array, coef: Array, rows: Array, background: Array
    ) -> Array:
        """Return each coordinate's contribution to coef @ k(support, .), for a few dense `rows`.

        Let t_j(x) be coordinate j's term of the distance D_x from a row x to a support row. Against
        a background row b, j gets (t_j(x) - t_j(b)) * (k(D_x) - k(D_b)) / (D_x - D_b). That is
        summed over the support with `coef`, and averaged over the `background`. The result has
        shape (rows, coordinates, functions). `rest` has, for each support row, the part of D that
        comes from coordinates that the caller left out.
        """
        rows, background = rows.astype(float), background.astype(float)
        width = rows.shape[1] if self.mixing is None else self.mixing[0].shape[1]
        out = np.zeros((len(rows), width, len(coef)))
        per_row = max(len(rows), len(background) * len(coef)) * max(width, len(background))
        for tile in chunks(len(rest), max(_TILE_VALUES / per_row, 8)):
            points, factors = dense(support[tile]).astype(float), coef[:, tile].T
            terms, base_terms = self._terms(rows, points), self._terms(background, points)
            distances = np.maximum(terms.sum(axis=1), 0) + rest[tile]
            starts = np.maximum(base_terms.sum(axis=1), 0) + rest[tile]
            steps = _LEAST_STEP * (starts + starts.mean()) + 1e-150
            heights = self.profile(starts)
            tangents = (self.profile(starts + steps) - heights) / steps
            secants, sums = np.empty((len(rows), *starts.shape)), np.zeros(distances.shape)
            of_rows = np.array([distances, self.profile(distances)])
            _secants(of_rows, np.array([starts, heights, steps, tangents]), secants, sums)
            # A coordinate's change is its term for the row less its term for the background row.
            # Each of the two is multiplied by the secants and summed on its own.
            out += terms @ (sums[:, :, None] * factors)
            weighted = base_terms.transpose(0, 2, 1)[..., None] * factors[:, None]
            weighted = weighted.reshape(starts.size, out[0].size)
            out -= (secants.reshape(len(rows), -1) @ weighted).reshape(out.shape)
        return out / len(background)

    def _terms(self, A: Array, B: Array) -> Array:
        """Return each coordinate's term of the distance, with shape (len(A), coordinates, len(B)).

        The term is min(|a_j - b_j|, limits[j]) ** power. For a full metric, `mixing` is a pair of
        matrices (L, R), and the term is ((a - b) @ L)[j] * ((a - b) @ R)[j].
        """
        if self.mixing is not None:
            left, right = ((A @ side)[:, :, None] - (B @ side).T for side in self.mixing)
            return left * right
        terms = A[:, :, None] - np.ascontiguousarray(B.T)
        np.abs(terms, out=terms)
        if self.limits is not None:
            np.minimum(terms, self.limits[:, None], out=terms)
        return terms if self.power == 1 else np.square(terms, out=terms)


@compiled
def _secants(of_rows: Array, of_background: Array, out: Array, sums: Array) -> None:
    """Write the slopes (k(D_x) - k(D_b)) / (D_x - D_b) to `out`, as (rows, background, support).

    k is a kernel as a function of distance. D_x and D_b are the distances from a row and from a
    background row to a support row. `of_rows`, of shape (2, rows, support), has D_x and k(D_x).
    `of_background`, of shape (4, background, support), has D_b, k(D_b), the least |D_x - D_b| that
    is safe to divide by, and the derivative k'(D_b), which is the slope below that. The slopes' sum
    over the background is added to `sums`, of shape (rows, support).
    """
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
