"""A kernel for the few columns of a table that act together.

The main kernels' distances mix all the columns, so a rule on two or three of twenty is blurred by
the others. `Interactions` gives each such set of features its own *term*. Each feature is cut into
`Bins` with a kernel on them, and a term is the product of its features' kernels.

A function of one term is therefore a *grid*, with a value for each combination of bins. That makes
the kernel's sums exact in linear time, and lets a greedy search for the terms work on histograms.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations
from math import prod
from typing import Any

import numpy as np

from ..._data.table import Table
from ..._persistence import WithoutCaches, stored
from ..._utils.arrays import Array, chunks, distribution, inner, largest, offsets, quantiles
from ..._utils.compiled import compiled
from ..._utils.limits import LIMITS
from ..._utils.threads import in_threads
from .._kernel import ExactFunction, FeatureSums, FitContext
from .coding import TableCoding, TableKernel
from .distances import Metric
from .examples import Examples
from .process import Covariance, Process, left_out_errors

FeatureSet = tuple[int, ...]
"""The features of one term, as positions in a list of `Bins`."""

# The search reads at most so many features, and rows times targets. It costs the square of the
# features, times the rows, times the targets.
_MAX_FEATURES, _MAX_TARGET_VALUES = 32, 1_000_000
# It also has this many rows for each pair of features, so that it takes little of a small fit.
_ROWS_PER_PAIR = 10
# Held-out rows confirm the kernel if their error falls by this many standard errors. Kernels that
# passed with fewer raised the loss by up to 11%.
_LEAST_CONFIRMATION = 2.0
# The process explains part of the terms already, so the test adds this share of their variance.
_TESTED_SHARE = 0.25
# Kernel values are computed for this many columns at a time, whose factors stay in the cache.
_STRIP_COLUMNS = 256


@stored("table_interactions")
class Interactions(WithoutCaches, TableKernel):
    """The kernel ``sum_t variances[t] * prod_{j in terms[t]} k_j``, with k_j the kernel of bins[j].

    A prepared row has the number of its bin in each of `bins`. With `may_be_absent`, a row of
    nothing but gaps lacks the view, and its kernel values are 0.
    """

    may_be_absent: bool = False

    def __init__(
        self, coding: TableCoding, bins: list["Bins"], terms: list[FeatureSet], variances: Array
    ) -> None:
        self.coding = coding
        self.bins = bins
        self.terms = terms
        self.variances = variances

    @classmethod
    def of(cls, data: Examples, process: Process, context: FitContext) -> "Interactions | None":
        """Search a table for sets of features that interact, and return their kernel, or None.

        The `process` has the learned distances, whose kernels hold interactions too. So some rows
        are held out of the search, and the kernel is returned only if adding it to the process
        clearly lowers their leave-one-out error. A large table's search finds terms that are too
        weak for a few hundred rows to confirm, so there the estimator's pilot fits decide.
        """
        n_held = 0 if context.is_large else min(len(data) // 4, LIMITS.relevance_batch_rows // 2)
        n_searched = _MAX_TARGET_VALUES // data.targets.shape[1]
        searched = data.take(slice(n_held, n_held + n_searched))
        if (kernel := cls._search(searched, process.metrics(data.coding)[0])) is None:
            return None
        if not (context.is_large or kernel._is_confirmed(data, process, n_held)):
            return None
        # Faint terms get a small kernel. At full size they raised a noisy table's error by 3%.
        kernel.emphasis = min(np.sqrt(kernel.variances.sum()), 1.0)
        kernel.variances /= kernel.variances.sum()
        kernel.may_be_absent = context.may_be_absent
        return kernel

    @classmethod
    def _search(cls, data: Examples, metric: Metric) -> "Interactions | None":
        """Return the kernel of the sets of features that interact, with their variances, or None.

        The search reads the features that add most to the mean squared distance under `metric`.
        Each is cut into bins. Each set that is found becomes a *term*, the product of its features'
        kernels on those bins. Features in no term are dropped.
        """
        coding = data.coding
        sizes = metric.steps[:-1] ** 2 * coding.differences
        n_features = min(int(np.sqrt(len(data) / _ROWS_PER_PAIR * 2)), _MAX_FEATURES)
        features = np.sort(largest(sizes, n_features)).tolist()
        dense, is_level = data.rows.dense, coding.is_level.tolist()
        cuts = (Bins.of(j, is_level[j], dense[:, j], data.precisions) for j in features)
        bins = [cut for cut in cuts if cut is not None]
        if len(bins) < 2 or not (variance_of := _find_terms(data, bins)):
            return None
        used = sorted(set().union(*variance_of))
        terms = [tuple(map(used.index, term)) for term in variance_of]
        return cls(coding, [bins[j] for j in used], terms, np.array(list(variance_of.values())))

    def _is_confirmed(self, data: Examples, process: Process, n_held: int) -> bool:
        """Tell whether adding this kernel to the process clearly helps on the first `n_held` rows.

        The test compares their squared leave-one-out residuals, in a batch with some other rows.
        """
        batch = data.take(slice(LIMITS.relevance_batch_rows))
        binned = self._binned(batch.rows.dense)
        without = Covariance(process, batch).lower
        added = without + (_TESTED_SHARE * self.evaluate(binned, binned)).astype(np.float32)
        errors = np.array([left_out_errors(K, batch)[:n_held] for K in (without, added)])
        if n_held < 2 or not np.isfinite(errors).all():
            return False
        gains = errors[0] - errors[1]
        return bool(gains.sum() > _LEAST_CONFIRMATION * gains.std() * np.sqrt(n_held))

    @cached_property
    def _owners(self) -> Array:
        """For each binned feature, the position in the table of the column that it comes from."""
        return self.coding.owners[[bins.feature for bins in self.bins]]

    @cached_property
    def columns(self) -> Array:  # type: ignore[override]
        """The ascending positions of the table's columns that take part in some interaction."""
        return np.unique(self._owners)

    def member_labels(self) -> list[str]:
        return ["interactions"]

    def prepare(self, X: Any) -> Array:
        """Return each row's bin in each feature, shape (n_rows, len(bins))."""
        table = Table.checked(X)
        out = self._binned(self.coding(table).dense)
        if self.may_be_absent:
            # The last bin is reserved for rows that lack the view, and the kernel is 0 there.
            out[table.missing_rows()] = [len(bins) - 1 for bins in self.bins]
        return out

    def _binned(self, dense: Array) -> Array:
        """Return the bins of some rows' dense features."""
        out = np.empty((len(dense), len(self.bins)), np.uint8)
        for j, bins in enumerate(self.bins):
            out[:, j] = bins(dense[:, bins.feature])
        return out

    def evaluate(self, A: Array, B: Array) -> Array:
        """Return the Gram between rows of bin numbers, shape (len(A), len(B)).

        Each feature's kernel is looked up by the two rows' bins, a strip of B at a time.
        """
        out = np.empty((len(A), len(B)))
        # A last feature with one bin, whose kernel is 1, pads the terms that have few features.
        codes = np.column_stack([A, np.zeros(len(A), A.dtype)]) + self._bin_starts
        for columns in chunks(len(B), _STRIP_COLUMNS):
            to_B = [bins.kernel.take(B[columns, j], axis=1) for j, bins in enumerate(self.bins)]
            to_B.append(np.ones((1, len(to_B[0].T))))
            _write_terms(codes, np.vstack(to_B), self._factors, self.variances, columns.start, out)
        return out

    @cached_property
    def _bin_starts(self) -> Array:
        """The position of each feature's first bin among all the bins, and then their number."""
        return offsets(np.array(list(map(len, self.bins))))

    @cached_property
    def _factors(self) -> Array:
        """Each term's features, padded with -1 to the shape (n_terms, _MAX_ORDER)."""
        return np.array([[*term] + [-1] * (_MAX_ORDER - len(term)) for term in self.terms])

    def diagonal(self, A: Array, members: Array) -> Array:
        """Return k(a, a), shape (1, len(A)), from the diagonals of the features' kernels."""
        factors = [bins.kernel.diagonal()[A[:, j]] for j, bins in enumerate(self.bins)]
        terms = [reduce(np.multiply, [factors[j] for j in term]) for term in self.terms]
        return (self.variances @ np.array(terms))[None]

    @cached_property
    def grid_starts(self) -> Array:
        """The offset of each term's grid in one flat array of all the grids, and then its length.

        A *term* is a set of interacting features. Its *grid* has a place for each combination of
        those features' bins, in C order.
        """
        return offsets(np.array([prod(len(self.bins[j]) for j in term) for term in self.terms]))

    @cached_property
    def _strides(self) -> Array:
        """The stride of each feature in each term's flattened grid, shape (n_terms, len(bins)).

        A term is a set of interacting features, and its grid has a place for each combination of
        their bins. A feature outside the term has the stride 0. The strides are float32 so that
        `grid_places` is one quick matrix product, which is exact for integers this small.
        """
        strides = np.zeros((len(self.terms), len(self.bins)), np.float32)
        for t, term in enumerate(self.terms):
            for place, j in enumerate(term):
                strides[t, j] = prod(len(self.bins[k]) for k in term[place + 1 :])
        return strides

    def grid_places(self, A: Array) -> Array:
        """Return each row's index in each term's grid, shape (n_terms, n_rows).

        A has the rows' bin numbers. A term is a set of interacting features, and its grid has a
        place for each combination of their bins. The indices are into all the grids, flattened and
        laid end to end.
        """
        within = (self._strides @ A.T.astype(np.float32)).astype(np.int32)
        return within + self.grid_starts[:-1, None].astype(np.int32)

    def grids(self, statistics: Array) -> Array:
        """Tabulate functions ``coef @ K(training rows, .)``, so that predicting is by look-up.

        K is a sum of terms, each on a few binned features. A *place* is one combination of one
        term's bins. `statistics` has the total of coef over the training rows at each place, shape
        (n_functions, n_places). Each term's totals are multiplied by the term's weight, in
        `variances`, and by its kernel between places, which is the Kronecker product of its
        features' kernels between bins. The result has shape (n_places, n_functions), and a row's
        score is the sum of the entries at its `grid_places`.
        """
        sums, sizes = np.array(statistics.T, order="C"), np.array(list(map(len, self.bins)))
        kernels = np.concatenate([bins.kernel.ravel() for bins in self.bins])
        layout = self.grid_starts, self._factors, sizes, offsets(sizes**2)
        _multiply_grids(sums, *layout, kernels, self.variances)
        return sums

    def _exact_sums(self, A: Array) -> "TermSums":
        return TermSums(self, self.grid_places(A))

    def by_column(self, A: Array, statistics: Array) -> Array:
        """Split some functions' values at A by column, shape (n_columns, n_functions, len(A)).

        The functions are given by their `TermSums.statistics`, and are sums of terms that each read
        a few features. Each term's value is shared equally among its features, and credited to
        their columns. If the features are independent, the shares are their Shapley values.
        """
        grids = self.grids(statistics)
        out = np.zeros((len(self.columns), len(statistics), len(A)))
        for term, places in zip(self.terms, self.grid_places(A), strict=True):
            share = grids[places].T / len(term)
            for column in self.columns.searchsorted(self._owners[list(term)]):
                out[column] += share
        return out


@compiled
def _write_terms(
    codes: Array, to_B: Array, factors: Array, variances: Array, start: int, out: Array
) -> None:
    """Write the sum of the terms to a strip of `out`, whose first column is `start`.

    to_B[codes[i, j]] has feature j's kernel between row i and the strip's columns. Each row of
    `factors` lists a term's features, and is padded with -1, the last feature, whose kernel is 1.
    """
    for i in range(len(codes)):
        code, row = codes[i], out[i, start : start + to_B.shape[1]]
        for k in range(len(row)):
            row[k] = 0.0
        for t in range(len(factors)):
            term, variance = factors[t], variances[t]
            a, b, c = to_B[code[term[0]]], to_B[code[term[1]]], to_B[code[term[2]]]
            if term[3] < 0:
                for k in range(len(row)):
                    row[k] += variance * a[k] * b[k] * c[k]
                continue
            d, e, f = to_B[code[term[3]]], to_B[code[term[4]]], to_B[code[term[5]]]
            for k in range(len(row)):
                row[k] += variance * a[k] * b[k] * c[k] * d[k] * e[k] * f[k]


@stored("table_term_sums")
class TermSums(FeatureSums):
    """The exact sums of `Interactions`. The statistics are the coefficients' sums on the grids.

    A row's features are the indicators of its `grid_places`, so only those places are kept.
    """

    def _features(self, rows: Any) -> Array:
        """Return each row's index in each interaction's grid of bins, shape (n_terms, n_rows).

        `rows` are prepared rows, or None for the training rows, whose indices are stored.
        """
        return self.training if rows is None else self.kernel.grid_places(rows)

    def statistics(self, coef: Array, rows: Any = None) -> Array:
        """Return histograms of the rows over each interaction's grid of bins, weighted by `coef`.

        They determine the functions ``coef @ K(rows, .)``. `coef` has shape (n_functions, n_rows),
        for the training rows unless `rows` is given. The histograms lie end to end, (n_functions,
        n_places).
        """
        by_row = np.ascontiguousarray(coef.T)
        out = np.zeros((self.kernel.grid_starts[-1], len(coef)))
        places = self._features(rows)
        # Each term has its own part of `out`, so the threads never write to the same place.
        terms = chunks(len(places), LIMITS.values_per_product / max(coef.size, 1))
        in_threads(lambda k: _add_to_grid(places[k], by_row, out), terms, len(places) * coef.size)
        return out.T

    def function(self, statistics: Array) -> ExactFunction:
        """Return a callable that evaluates the functions with these `statistics` on prepared rows.

        The functions are tabulated once on each interaction's grid of bins, so a row costs one
        look-up for each grid. The callable gives shape (n_functions, 1, n_rows). None means the
        training rows.
        """
        grids = self.kernel.grids(statistics)

        def evaluate(rows: Array | None) -> Array:
            by_term = self._features(rows)
            out = np.zeros((by_term.shape[1], len(statistics)))
            pieces = chunks(len(out), LIMITS.pass_chunk_rows * 4)
            work = by_term.size * len(statistics)
            in_threads(lambda k: _add_from_grid(by_term, k.start, grids, out[k]), pieces, work)
            return out.T[:, None]

        return evaluate


@compiled
def _add_to_grid(places: Array, values: Array, grid: Array) -> Array:
    """Add values[i] to grid[places[t, i]] for each term t and row i, and return the histogram.

    One column and two have their own loops, since so short an inner loop would double the time.
    """
    for t in range(len(places)):
        own = places[t]
        if values.shape[1] == 1:
            for i in range(len(own)):
                grid[np.uint32(own[i]), 0] += values[i, 0]
        elif values.shape[1] == 2:
            for i in range(len(own)):
                grid[np.uint32(own[i]), 0] += values[i, 0]
                grid[np.uint32(own[i]), 1] += values[i, 1]
        else:
            for i in range(len(own)):
                totals, row = grid[own[i]], values[i]
                for k in range(len(row)):
                    totals[k] += row[k]
    return grid


@compiled
def _add_from_grid(places: Array, start: int, grid: Array, out: Array) -> None:
    """Add grid[places[t, start + i]] to out[i], for each term t and each row i of `out`."""
    for t in range(len(places)):
        own = places[t, start:]
        if grid.shape[1] == 1:
            for i in range(len(out)):
                out[i, 0] += grid[np.uint32(own[i]), 0]
            continue
        for i in range(len(out)):
            totals, row = out[i], grid[own[i]]
            for k in range(len(row)):
                totals[k] += row[k]


@compiled
def _multiply_grids(
    grids: Array,
    starts: Array,
    factors: Array,
    sizes: Array,
    corners: Array,
    kernels: Array,
    variances: Array,
) -> None:
    """Multiply each term's grid by its variance and its kernel, as `_kronecker_product` would.

    Term t has the rows starts[t]:starts[t + 1] of `grids`, and the features in factors[t]. Feature
    j has sizes[j] bins, and its kernel is flattened at corners[j] in `kernels`. This is one call,
    because threads would wait for each other between many short ones.
    """
    for t in range(len(factors)):
        own = grids[starts[t] : starts[t + 1]]
        grid = own.reshape(own.size)
        for j in factors[t]:
            if j >= 0:
                kernel = kernels[corners[j] : corners[j + 1]].reshape(sizes[j], sizes[j])
                grid = np.dot(grid.reshape(sizes[j], -1).T, kernel.T).reshape(own.size)
        for i in range(len(own)):
            for k in range(own.shape[1]):
                own[i, k] = variances[t] * grid[k * len(own) + i]


def _kronecker_product(matrices: list[Array], grid: Array) -> Array:
    """Return ``kron(*matrices) @ grid``, without forming the Kronecker product.

    Each column of `grid` is a flattened array with an axis for each matrix, in C order. Each matrix
    is applied along its own axis.
    """
    n_columns = grid.shape[1]
    for matrix in matrices:  # each step moves the leading axis to the end
        grid = grid.reshape(matrix.shape[1], -1).T @ matrix.T
    return np.ascontiguousarray(grid.reshape(n_columns, -1).T)


# The most bins of a number, and the most levels that get a bin of their own.
_NUMBER_BINS, _LEVEL_BINS = 24, 63
# The kernel between the lowest bin of a number and its highest is about exp(-_RATE).
_RATE = 2.0


@stored("table_bins")
@dataclass(frozen=True, eq=False)
class Bins:
    """One feature's bins, and a kernel on them. One more bin, the last, holds all other levels."""

    feature: int  # its position among the coding's dense features
    is_level: bool
    knots: Array  # the codes of the commonest levels, or the upper ends of a number's bins
    masses: Array  # the share of the training rows in each of those bins
    kernel: Array  # centred and of unit variance under those shares, and 0 for the last bin

    @classmethod
    def of(cls, feature: int, is_level: bool, values: Array, weights: Array) -> "Bins | None":
        """Bin a feature's training values and build a Gram on the bins, or return None for one bin.

        A numeric feature is cut at up to `_NUMBER_BINS` quantiles, and gets the kernel
        ``exp(-_RATE * |r - r'|)`` on the bins' mid-ranks. A categorical one gets a bin for each of
        its commonest levels, and the identity. The Gram is centred and scaled to unit variance
        under the bins' shares of the weight. A last row and column of 0 serve all other levels.
        """
        knots, shares = distribution(values, weights)
        if is_level:
            common = np.sort(largest(shares, _LEVEL_BINS))
            knots, shares = knots[common], shares[common]
        elif len(knots) > _NUMBER_BINS:
            ends = quantiles(knots, shares, np.arange(1, _NUMBER_BINS) / _NUMBER_BINS)
            ends = np.union1d(ends, knots[-1:])
            knots, shares = ends, np.bincount(ends.searchsorted(knots), shares)
        if len(knots) < 2:
            return None
        shares = shares / shares.sum()
        ranks = shares.cumsum() - shares / 2
        kernel = np.eye(len(knots)) if is_level else np.exp(-_RATE * np.abs(ranks - ranks[:, None]))
        # Centring removes the constants, so that a product of kernels holds no effect of fewer
        # features. The division then gives the kernel a variance of 1.
        kernel -= shares @ kernel
        kernel -= (kernel @ shares)[:, None]
        kernel /= shares @ kernel.diagonal()
        return cls(feature, is_level, knots, shares, np.pad(kernel, (0, 1)))

    def __len__(self) -> int:
        return len(self.kernel)

    def __call__(self, values: Array) -> Array:
        """Return the bin of each value. A level without a bin of its own gets the last one."""
        bins = self.knots[:-1].searchsorted(values)
        if self.is_level:
            return np.where(self.knots[bins] == values, bins, len(self.knots))
        return bins

    def spectrum(self) -> tuple[Array, Array]:
        """Return the kernel's eigenvalues, and its eigenfunctions as rows of one value per bin.

        The eigenfunctions are orthonormal under the bins' shares of the rows, and 0 in the last
        bin. The constant one is left out, since centring gave it the eigenvalue 0.
        """
        roots = np.sqrt(self.masses)
        values, vectors = np.linalg.eigh(self.kernel[:-1, :-1] * roots * roots[:, None])
        return np.maximum(values[1:], 1e-12), np.pad(vectors.T[1:] / roots, ((0, 0), (0, 1)))


# The most terms, the most features in a term, and the most combinations of bins in its grid.
_MAX_TERMS, _MAX_ORDER, _MAX_GRID = 24, 6, 16_384
# Candidates are estimated in threads if there are more rows times targets than this.
_LEAST_FOR_THREADS = 50_000
# The variances that a term may have, over that of the residuals.
_VARIANCES = np.geomspace(1e-4, 3, 14)
# For speed, coefficients of about equal strength are counted together. These are the logs of the
# grades of strength, and each term's gain has these two factors at each variance and grade.
_LEAST_GRADE, _GRADE_STEP = -10.0, 0.25
_GRADES = np.arange(_LEAST_GRADE, 30, _GRADE_STEP)
_RATIOS = np.outer(_VARIANCES, np.exp(_GRADES))
_SIGNAL_SHARES, _PENALTIES = _RATIOS / (1 + _RATIOS), np.log1p(_RATIOS)
# The single features are fitted first, in so many sweeps, so that no term is found for their sum.
# An additive target on ten correlated columns gets 4 false terms, but 12 after one sweep, and 24
# after none.
_ADDITIVE_SWEEPS = 3


def _find_terms(data: Examples, bins: list[Bins]) -> dict[FeatureSet, float]:
    """Find sets of interacting features, and return each with its estimated variance.

    Each set, or *term*, is a tuple of positions in `bins`. The single features' effects are first
    subtracted from the targets, and the search on the residuals is greedy. A term's *gain* is the
    rise in log marginal likelihood from adding it. The candidates are all the pairs, and each
    accepted term extended by one feature. The best candidate's gain is recomputed, since the
    residuals may have changed. If it is still the best, it is accepted and its fit is subtracted.
    The search stops when no gain exceeds `least_interaction_gain`, or at `_MAX_TERMS` terms.
    """
    residuals = _Residuals(data, bins)
    features = range(len(bins))
    for j in [*features] * _ADDITIVE_SWEEPS:
        residuals.subtract((j,))
    gains: dict[FeatureSet, float] = {}
    taken: dict[FeatureSet, float] = {}

    def offer(terms: Iterable[FeatureSet]) -> None:
        """Record the gains of the new candidates that do not have too many features or bins."""
        new = [term for term in terms if term not in gains and len(term) <= _MAX_ORDER]
        new = [term for term in new if prod(len(bins[j].knots) for j in term) <= _MAX_GRID]
        # On few rows an estimate is mostly short calls to numpy, which threads would slow down.
        work = len(new) * data.targets.size * (data.targets.size > _LEAST_FOR_THREADS)
        estimates = in_threads(residuals.estimate, new, work)
        gains.update((term, one[0]) for term, one in zip(new, estimates, strict=True))

    offer(combinations(features, 2))
    least = LIMITS.least_interaction_gain
    while max(gains.values(), default=0) > least and len(taken) < _MAX_TERMS:
        term = max(gains, key=gains.__getitem__)
        gains[term], variance, _ = residuals.estimate(term)
        if gains[term] <= least or gains[term] < max(gains.values()):
            continue
        taken[term] = variance
        gains[term] = 0
        # With dependent features one step leaves some of the term, and false terms are found for
        # that. One product among correlated columns gets 12 terms after one step, and 7 after two.
        for _ in range(2):
            residuals.subtract(term)
        offer(tuple(sorted((*term, j))) for j in features if j not in term)
    return taken


@compiled
def _by_grade(log_strengths: Array, sums: Array, noises: Array, out: Array) -> Array:
    """Count the `sums` at each grade of strength in out[0], and total sums^2 / noise in out[1]."""
    for i in range(len(sums)):
        grade = (log_strengths[i] - _LEAST_GRADE) / _GRADE_STEP + 0.5
        place = int(min(grade, out.shape[1] - 1)) if grade > 0 else 0
        for k in range(sums.shape[1]):
            out[0, place] += 1
            out[1, place] += sums[i, k] * sums[i, k] / noises[i]
    return out


class _Residuals:
    """What the terms so far leave of the targets, and what one more term would gain on that."""

    def __init__(self, data: Examples, bins: list[Bins]) -> None:
        """Start with the targets as the residuals, and bin the rows in each feature.

        Each feature's kernel is diagonalised once, since `estimate` works in its eigenfunctions.
        """
        self.bins = bins
        self.codes = [cut(data.rows.dense[:, cut.feature]).astype(np.int32) for cut in bins]
        self.spectra = [cut.spectrum() for cut in bins]
        self.precisions = data.precisions[:, None]
        self._set_values(np.array(data.targets, order="C"))

    def _set_values(self, values: Array) -> None:
        """Store new residuals, shape (n_rows, n_targets), and what `estimate` needs of them.

        `weighted` is the residuals times the rows' precisions (their inverse relative noise
        variances). `noise` is the residuals' variance at a precision of 1. `summands` has
        `weighted`, and a last column of its mean squares. Those are for a sandwich estimate of
        variance, since the noise may differ between rows.
        """
        self.values = values
        self.weighted = values * self.precisions
        self.noise = float(np.vdot(self.weighted, values)) / values.size + 1e-12
        squares = inner(self.weighted, self.weighted) / values.shape[1]
        self.summands = np.column_stack([self.weighted, squares])

    def _grid_places(self, term: FeatureSet) -> Array:
        """Return each row's flat, C-order index in the grid of bins of the features in `term`."""
        places = self.codes[term[0]]
        for j in term[1:]:
            places = places * len(self.bins[j])
            places += self.codes[j]
        return places

    def estimate(self, term: FeatureSet) -> tuple[float, float, Array]:
        """Fit a Gaussian process to the residuals, with the product of some features' kernels.

        `term` lists those features. Return the gain in log marginal likelihood over pure noise, the
        process's likeliest variance, and the posterior means of its coefficients on the kernel's
        eigenfunctions, with a column for each target.

        For one eigenfunction, let s be its sum over the rows times the weighted residuals, and n
        the variance of s under pure noise. These `sums` and `noises` come from histograms over the
        bins. The sums are nearly independent, so with q each one's ratio of signal to noise, the
        gain is the total of ``(q / (1 + q) * s^2 / n - log(1 + q)) / 2``. It is maximised over
        `_VARIANCES`.
        """
        places = self._grid_places(term)
        size = prod(len(self.bins[j]) for j in term)
        eigenvalues, bases = zip(*(self.spectra[j] for j in term), strict=True)
        grid = _add_to_grid(places[None], self.summands, np.zeros((size, len(self.summands.T))))
        sums = _kronecker_product(list(bases), grid[:, :-1].copy())
        squared_bases = [basis**2 for basis in bases]
        noises = _kronecker_product(squared_bases, grid[:, -1:].copy())[:, 0] + 1e-30
        # A coefficient's ratio of signal to noise is its strength times the term's variance.
        strengths = reduce(np.multiply.outer, eigenvalues).ravel() * noises / self.noise
        counts, energies = _by_grade(np.log(strengths), sums, noises, np.zeros((2, len(_GRADES))))
        gains = (_SIGNAL_SHARES @ energies - _PENALTIES @ counts) / 2
        variance = _VARIANCES[gains.argmax()]
        shrinkage = variance * strengths / (1 + variance * strengths) * self.noise / noises
        return gains.max(), variance * self.noise, sums * shrinkage[:, None]

    def subtract(self, term: FeatureSet) -> None:
        """Fit the interaction of the features in `term` to the residuals, and subtract that fit.

        `estimate` assumes independent features, and overshoots if they are correlated. So the fit
        is multiplied by its least-squares coefficient, if that is below 1. Otherwise the search
        would find false interactions among correlated columns, up to its limit of `_MAX_TERMS`.
        """
        grid = _kronecker_product([self.spectra[j][1].T for j in term], self.estimate(term)[2])
        fitted = grid[self._grid_places(term)]
        step = np.vdot(fitted, self.weighted) / (np.vdot(fitted, fitted * self.precisions) + 1e-300)
        self._set_values(self.values - min(step, 1) * fitted)
