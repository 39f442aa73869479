"""A table's kernels of learned distances: the four main ones, and the further Laplacians.

`fit_metric_kernels` learns the distances, by `relevances.py`, and makes the kernels from them.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._data.table import Table
from ..._persistence import stored
from ..._utils.arrays import Array, chunks
from ..._utils.limits import LIMITS
from .._distances import to_laplacian, to_laplacian_and_matern
from .._kernel import FitContext, Kernel, LabelUse
from .coding import FOR_CLASSES, FOR_NUMBERS, CodedRows, ExtraKernel, TableCoding
from .distances import DistancesTo, Metric, Points, add_manhattan, distances_within, from_distances
from .examples import Examples
from .process import Process
from .relevances import MAX_FURTHER, RATES, flexibility_of, learn
from .sums import ColumnSums, TableFunctions


class LearnedDistances(NamedTuple):
    """A table's kernels of distances, and what they were learned from, if the targets vary."""

    main: "MetricKernels"
    further: list["FurtherLaplacian"]
    plain_coding: TableCoding  # This is the coding before any warps.
    examples: Examples | None = None  # These and the process have the kernels' own coding.
    process: Process | None = None


def fit_metric_kernels(
    table: Table, context: FitContext, neighbours: bool = True, tempered: bool = False
) -> LearnedDistances:
    """Turn the table's columns into features, learn their distances, and return the kernels.

    Every weight in `context` must be positive, and its y a vector of classes, a matrix of numbers
    or None. `neighbours` and `tempered` are the parameters of `TableBank`.
    """
    has_labels = context.y is not None
    blend = FOR_CLASSES if has_labels and context.y.ndim == 1 else FOR_NUMBERS
    plain = TableCoding(table, context.weights, blend)
    if not has_labels or (data := Examples.of(plain, table, context)) is None:
        equal = np.ones(len(plain.owners) + 1)
        main = MetricKernels.of(plain, equal, np.array(RATES), has_labels)
        return LearnedDistances(main, [], plain)
    if flexibility := flexibility_of(data):
        data = data.without_skew()
    # The cache has room for the cells of two kernels on `max_rows_in_cells` rows. The main
    # Laplacian and the Matérn come first, and further Laplacians get what room they leave.
    room = 2 * LIMITS.max_rows_in_cells // max(context.n_rows, 1) - 2
    process = learn(data, int(np.clip(room, 0, MAX_FURTHER)), neighbours, tempered)
    coding, process = process.folded_into(data)
    logs, data = process.logs, data.recoded(coding, table)
    main = MetricKernels.of(coding, np.exp(logs.relevances), np.exp(logs.rates[:2]), has_labels)
    further = [
        FurtherLaplacian.of(coding, np.exp(logs.relevances[:-1] + offsets + rate))
        for offsets, rate in zip(logs.offsets, logs.rates[2:], strict=True)
    ]
    if len(further) == 2 and further[0].label_ == further[1].label_:
        further[1].label_ += " 2"
    if flexibility:
        main.optimism_ = flexibility * _OPTIMISM
        _set_emphases([main, *further], np.exp(logs.amplitudes), data, flexibility)
    return LearnedDistances(main, further, plain, data, process)


# At full flexibility, the distances lower the training rows' leave-one-out loss by about so many
# nats through fitting noise. Allowing for that lowers the log loss by up to 8%.
_OPTIMISM = 20.0
# A member's emphasis is (its share of the process's variance + floor)^(power * flexibility). For
# numbers that lowers the error by up to 10%. A stronger one can shrink a useful member so far that
# the search for C never sees it. Classes get a milder one still, since the solver's logistic loss
# suits other members than the process's Gaussian noise does.
_EMPHASIS_FOR_NUMBERS, _EMPHASIS_FOR_CLASSES = (0.02, 0.6), (0.05, 0.25)
_EMPHASIS_ROWS = 256  # The variances are measured on so many rows.


def _set_emphases(
    kernels: list["KernelOfMetric"], amplitudes: Array, data: Examples, flexibility: float
) -> None:
    """Enlarge the members to which the process gave large `amplitudes`, and shrink the others.

    The solver's weights follow the norms of the members' functions. Those say little of which
    member predicts, since a short range can fit any noise. The emphases have the Euclidean norm
    2, as four emphases of 1 do, so that one grid of C still serves.
    """
    variances = []
    for kernel in kernels:
        points = kernel.points(data.rows[:_EMPHASIS_ROWS])
        grams = kernel.stack(points, points, np.arange(kernel.n_kernels))
        variances += [gram.diagonal().mean() - gram.mean() for gram in grams]
    shares = amplitudes * variances / (amplitudes @ variances)
    floor, power = _EMPHASIS_FOR_CLASSES if data.are_classes else _EMPHASIS_FOR_NUMBERS
    emphases = (shares + floor) ** (power * flexibility)
    emphases *= 2 / np.linalg.norm(emphases)
    kernels[0].emphasis = emphases[:4]
    for kernel, emphasis in zip(kernels[1:], emphases[4:], strict=True):
        kernel.emphasis = emphasis


class KernelOfMetric(Kernel[Points]):
    """Base class of a table's kernels that are functions of the distances under one `Metric`."""

    positive_definite = True
    coding_: TableCoding
    metric_: Metric
    rates_: Array  # how quickly the Laplacian, and any Matérn, fall with their distances

    def points(self, rows: CodedRows) -> Points:
        """Multiply the features of coded rows by their relevances."""
        return self.metric_.points(rows)

    def prepare(self, X: Any) -> Points:
        """Code the rows' columns as features, and multiply those by their relevances."""
        return self.points(self.coding_(X))


@stored("table_metric_kernels")
class MetricKernels(KernelOfMetric):
    """A table bank's four main kernels, which share one coding and one set of relevances.

    The Laplacian and the additive kernel are functions of the Manhattan distance, and the Matérn
    and the linear kernel of the squared Euclidean distance.
    """

    n_kernels = 4
    relevances_: Array  # for each column, the largest relevance of its features
    optimism_: float = 0.0  # See `LabelUse.optimism`.

    @classmethod
    def of(
        cls, coding: TableCoding, relevances: Array, rates: Array, uses_labels: bool
    ) -> "MetricKernels":
        """Return the kernels with these `relevances`, which are as a `Metric` takes them."""
        self = cls()
        self.coding_ = coding
        self.metric_ = Metric(coding.is_level, relevances, coding.size)
        self.rates_ = rates
        # A column may have several features. The last relevance is shared by the sparse columns.
        self.relevances_ = np.zeros(coding.n_columns)
        np.maximum.at(self.relevances_, coding.owners, relevances[:-1])
        if coding.sparse is not None:
            self.relevances_[coding.sparse.positions] = relevances[-1]
        self.uses_labels = uses_labels
        self.uncovered = ExtraKernel.uncovered
        if self.uses_labels:
            self.uncovered += ("the relevances of a table's columns",)
        return self

    def _label_use(self) -> LabelUse:
        """Report whether the labels were used, with no penalty in the bounds for that.

        The number of learned parameters is one relevance for each column that varies. Warps and
        further metrics are learned only from many rows, and `optimism_` allows for them.
        """
        n_parameters = int(np.count_nonzero(self.relevances_))
        names = ("TableBank",) * self.uses_labels
        return LabelUse(unpenalised=names, n_parameters=n_parameters, optimism=self.optimism_)

    def member_labels(self) -> list[str]:
        return ["Laplacian", "Matern 3/2", "additive", "linear"]

    def _tiles(self, A: Points, B: Points, members: Array) -> Iterator[tuple[slice, slice, Array]]:
        """Compute the four Grams between A and B, in tiles that fit in the processor's cache.

        Yield each tile's slice of A, its slice of B, and its values, shape (4, n_rows, n_columns).
        Those of kernels that are not among the `members` may be left unfinished.
        """
        width = max(LIMITS.table_tile_width, LIMITS.table_tile_pairs / max(len(A), 1))
        for columns in chunks(len(B), width):
            right = B[columns]
            to_right = DistancesTo(right, self.metric_, np.float64)
            for rows in chunks(len(A), LIMITS.table_tile_pairs / len(right)):
                left = A[rows]
                values = np.empty((self.n_kernels, len(left), len(right)))
                # The two distances are written first, and are then turned into kernels in place.
                to_right.write(left, values[:2])
                norms = left.norms.T.copy(), right.norms.T.copy()
                from_distances(values, *norms, self.metric_.units, self.rates_)
                if members.min() < 2:
                    to_laplacian_and_matern(values[0].ravel(), values[1].ravel())
                yield rows, columns, values

    def stack(self, A: Points, B: Points, members: Array) -> Array:
        """Return the Grams of some members, shape (n_members, len(A), len(B))."""
        out = np.empty((len(members), len(A), len(B)))
        for rows, columns, values in self._tiles(A, B, members):
            if values.shape == out.shape and np.array_equal(members, np.arange(len(out))):
                return values  # one tile is the whole answer, and needs no copy
            for place, member in enumerate(members):
                out[place, rows, columns] = values[member]
        return out

    def combine(self, A: Points, B: Points, members: Array, weights: Array) -> Array:
        """Return the weighted sum of some members' Grams. The other members get a weight of 0."""
        out = np.empty((len(A), len(B)))
        factors = np.bincount(members, weights, self.n_kernels)
        for rows, columns, values in self._tiles(A, B, members):
            out[rows, columns] = np.tensordot(factors, values, 1)
        return out

    def products(self, A: Points, B: Points, members: Array, coef: Array) -> Array:
        """Return ``coef[k] @ K_k(A, B)`` for some members, without storing any whole Gram."""
        out = np.zeros((len(members), len(B)))
        for rows, columns, values in self._tiles(A, B, members):
            for place, member in enumerate(members):
                out[place, columns] += coef[place, rows] @ values[member]
        return out

    def diagonal(self, A: Points, members: Array) -> Array:
        """Return k(a, a) for some members, shape (n_members, len(A)).

        It is 1 for the Laplacian and the Matérn. It is a's L1 norm for the additive kernel and its
        squared L2 norm for the linear one, each times the metric's constant factor in `units`.
        """
        return np.vstack([np.ones((2, len(A))), (A.norms * self.metric_.units).T])[members]

    def _within(self, A: Points, sets: Array, members: Array, units: Array) -> Array:
        """Compute the Laplacian and the Matérn wholly in float32, for all the sets at once."""
        if A.sparse is not None or members.tolist() != [0, 1]:
            return super()._within(A, sets, members, units)
        out = distances_within(A, sets, self.metric_, 2)
        out *= (self.rates_ * self.metric_.units * [1, 3]).astype(np.float32)[:, None, None, None]
        np.sqrt(out[1], out=out[1])
        factors = 1 + out[1]
        _exp_of_minus(out)
        out[1] *= factors
        return out  # Both have a diagonal of 1, and so that is their unit.

    def _exact_sums(self, A: Points) -> ColumnSums | None:
        """Return an object that sums the additive and the linear kernel over A in linear time.

        A large fit then need not approximate those two. The result is None if A has sparse columns.
        """
        return ColumnSums(self.metric_, self.coding_.n_codes, A) if A.sparse is None else None

    def _functions(self, A: Points, weights: Array, coef: Array) -> TableFunctions:
        """Return a quick function from rows B to ``coef @ K(A, B)``, for predictions.

        K is the sum of the four kernels, with these `weights`.
        """
        return TableFunctions(self.metric_, self.rates_, A, weights, coef)


def _exp_of_minus(distances: Array) -> Array:
    """Replace float32 distances d by exp(-d). Values below 1e-17 would be slow, and are raised."""
    np.negative(distances, out=distances)
    return np.exp(np.maximum(distances, -40, out=distances), out=distances)


# A further Laplacian's points are rounded to multiples of this. Single precision then adds up their
# distances exactly, in any order, up to 128, where the kernel is nothing.
_GRID = np.float32(2.0**-17)
# A further Laplacian is labelled short-range if two typical rows are about this far apart.
_SHORT_RANGE = 3.0


@stored("table_further_laplacian")
class FurtherLaplacian(ExtraKernel, KernelOfMetric):
    """The kernel exp(-d), where d is a Manhattan distance with relevances of its own.

    With large relevances it has a short range, and compares a row with its near copies alone. With
    a few large ones among small ones, it lets those few columns act together.
    """

    label_: str
    non_negative = True
    supremum = 1.0

    @classmethod
    def of(cls, coding: TableCoding, relevances: Array) -> "FurtherLaplacian":
        """Return the kernel of the mean distance under the dense features' `relevances`."""
        self = cls()
        self.coding_ = coding
        self.metric_ = Metric(coding.is_level, np.r_[relevances / coding.size, 1], 1)
        self.metric_.limits = np.rint(self.metric_.limits / _GRID) * _GRID
        self.rates_ = np.ones(1)
        is_short = self.metric_.steps[:-1] @ np.sqrt(coding.differences) > _SHORT_RANGE
        self.label_ = "short-range Laplacian" if is_short else "further Laplacian"
        return self

    def member_labels(self) -> list[str]:
        return [self.label_]

    def points(self, rows: CodedRows) -> Points:
        points = self.metric_.points(rows)
        return replace(points, dense=np.rint(points.dense / _GRID) * _GRID)

    def _write(self, rows: Array, columns: Array, out: Array) -> Array:
        """Write the kernel's values between some points and the transposed `columns` to `out`."""
        distances = np.zeros(out.shape, np.float32)
        add_manhattan(rows, columns, self.metric_.limits, distances)
        to_laplacian(distances.ravel(), out.ravel())
        return out

    def stack(self, A: Points, B: Points, members: Array) -> Array:
        out, columns = np.empty((1, len(A), len(B))), np.ascontiguousarray(B.dense.T)
        for rows in chunks(len(A), LIMITS.table_tile_pairs / max(len(B), 1)):
            self._write(np.ascontiguousarray(A.dense[rows]), columns, out[0, rows])
        return out

    def combine(self, A: Points, B: Points, members: Array, weights: Array) -> Array:
        values = self.stack(A, B, members)[0]
        return np.multiply(values, weights[0], out=values)

    def _within(self, A: Points, sets: Array, members: Array, units: Array) -> Array:
        return _exp_of_minus(distances_within(A, sets, self.metric_, 1))

    def diagonal(self, A: Points, members: Array) -> Array:
        return np.ones((1, len(A)))

    def _functions(self, A: Points, weights: Array, coef: Array) -> Callable[[Points], Array]:
        """Return a quick function from rows B to ``weights[0] * coef @ K(A, B)``."""
        pieces = chunks(len(A), LIMITS.predict_tile_support)
        tiles = [(A.dense[k].T.copy(), weights[0] * coef[:, k].T) for k in pieces]
        return partial(self._scores, tiles, len(coef))

    def _scores(self, tiles: list[tuple[Array, Array]], n_functions: int, B: Points) -> Array:
        """Sum the functions over `tiles`: transposed support vectors, with their coefficients."""
        out = np.zeros((len(B), n_functions))
        for columns, coef in tiles:
            if len(B) == 1:  # A new process would take a second to load the compiled loops.
                differences = np.minimum(abs(columns - B.dense.T), self.metric_.limits[:, None])
                out += np.exp(-differences.sum(axis=0), dtype=float) @ coef
                continue
            values = np.empty((max(LIMITS.predict_tile_pairs // len(coef), 1), len(coef)))
            for rows in chunks(len(B), len(values)):
                out[rows] += self._write(B.dense[rows], columns, values[: len(out[rows])]) @ coef
        return out.T
