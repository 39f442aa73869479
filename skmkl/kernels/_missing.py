"""Rows that lack a whole view."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._data.columns import missing_rows
from .._data.hashing import row_keys, scramble
from .._data.tables import n_rows, take_rows
from .._persistence import WithoutCaches, stored
from .._utils.arrays import Array, chunks
from ._base import Kernel
from ._exact_sums import ExactSums, Sum
from ._joined import PreparedRows
from ._table.companion import Companion
from ._wrappers import Wrapper


@stored("absence")
class Absence(Companion):
    """A linear kernel on one feature: 1 for a row that lacks the view, and 0 for one that has it.

    It lets a model learn what the lack of a view says of the target.
    """

    supremum, non_negative = 1.0, True
    uncovered = ("which rows lack a view",)
    _takes_open_table = False

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> "Absence":
        self.columns = np.arange(X.shape[1] if len(getattr(X, "shape", ())) == 2 else 1)
        self.share_ = float(np.average(missing_rows(X), weights=sample_weight))
        # This undoes the scaling to unit variance, under which a few rows that lack the view by
        # chance would set a large effect for all that lack it later.
        self.emphasis = self.share_ * (1 - self.share_)
        return self

    def member_labels(self) -> list[str]:
        return ["absent"]

    def prepare(self, X: Any) -> Array:
        return missing_rows(X)[:, None].astype(np.float64)

    def evaluate(self, A: Array, B: Array) -> Array:
        return A @ B.T

    def mixed(self, A: Array, donors: Array, is_moved: Array) -> Array:
        return A

    def by_column(self, A: Array, statistics: Array) -> Array:
        """Give each of the view's columns an equal part."""
        part = statistics @ A.T / len(self.columns)
        return np.broadcast_to(part, (len(self.columns), *part.shape))


@stored("mean_imputed")
class MeanImputed(Wrapper):
    """A kernel that puts each wholly missing row at the training mean in feature space.

    Prepared rows are a bundle of the inner kernel's rows, a mask of the missing ones, and each
    row's inner product with the mean. A missing row borrows a present one's place in the first.
    The mean is over at most `max_rows` rows, since each prepared row is compared with them all.
    """

    max_rows: int | None = None

    def __init__(self, kernel: Kernel, max_rows: int | None = None) -> None:
        self.kernel = kernel
        self.max_rows = max_rows

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        return self._fit_with_groups(X, y, sample_weight, None)

    def _fit_with_groups(self, X: Any, y: Any, weights: Array | None, groups: Array | None) -> Any:
        present = np.flatnonzero(~missing_rows(X))
        if len(present) == 0:
            raise ValueError("Its view is missing in every training row. Drop the entry.")
        X = take_rows(X, present)
        weights = np.ones(len(present)) if weights is None else weights[present]
        y, groups = (None if values is None else values[present] for values in (y, groups))
        self.kernel._fit_with_groups(X, y, weights, groups)
        if self.max_rows is not None and len(present) > self.max_rows:
            some = np.argsort(scramble(row_keys(X)), kind="stable")[: self.max_rows]
            X, weights = take_rows(X, some), weights[some]
        self.training_ = self.kernel.prepare(X)[np.arange(len(weights))]
        self._adopt(self.kernel)
        self.shares_ = weights / weights.sum()
        self.mean_norms_ = self.shares_ @ self._against_mean(self.training_)
        return self

    def _companions(
        self,
        X: Any,
        y: Any,
        weights: Array,
        groups: Array | None,
        is_large: bool,
        all_views: Callable[[], Any] | None = None,
    ) -> list[Any]:
        """They put an absent row at the origin by themselves."""
        present = np.flatnonzero(~missing_rows(X))
        X, groups = take_rows(X, present), None if groups is None else groups[present]
        some_views = None if all_views is None else lambda: take_rows(all_views(), present)
        found = self.kernel_._companions(
            X, y[present], weights[present], groups, is_large, some_views
        )
        for companion in found:
            companion.may_be_absent = True
        self.cautions = self.kernel_.cautions
        return found

    def _against_mean(self, rows: Any) -> Array:
        """Shape (n_rows, n_kernels)."""
        members = np.arange(self.n_kernels)
        out = np.zeros((n_rows(rows), self.n_kernels))
        for part in chunks(len(self.shares_), 256):
            training = self.training_[np.arange(part.start, part.stop)]
            coef = np.tile(self.shares_[part], (self.n_kernels, 1))
            for block in chunks(len(out), 1024):
                others = rows[np.arange(block.start, block.stop)]
                out[block] += self.kernel_.products(training, others, members, coef).T
        return out

    def prepare(self, X: Any) -> PreparedRows:
        return self._bundle(X, missing_rows(X), self.kernel_.prepare)

    def _prepare_training(self, X: Any, fitted: Array) -> PreparedRows:
        absent = missing_rows(X)
        return self._bundle(
            X, absent, lambda present: self.kernel_._prepare_training(present, fitted[~absent])
        )

    def _bundle(self, X: Any, absent: Array, prepare: Callable[[Any], Any]) -> PreparedRows:
        means = np.tile(self.mean_norms_, (len(absent), 1))
        if absent.all():
            rows = self.training_
        else:
            rows = prepare(take_rows(X, np.flatnonzero(~absent)))
            means[~absent] = self._against_mean(rows)
        stand_ins = np.maximum(np.cumsum(~absent) - 1, 0)
        return PreparedRows([rows[stand_ins], absent, means], np.arange(len(absent)))

    def stack(self, A: PreparedRows, B: PreparedRows, members: Array) -> Array:
        values = np.array(self.kernel_.stack(A.part(0), B.part(0), members))
        values[:, A.part(1)] = B.part(2).T[members, None, :]
        values[:, :, B.part(1)] = A.part(2).T[members, :, None]
        return values

    def diagonal(self, A: PreparedRows, members: Array) -> Array:
        values = self.kernel_.diagonal(A.part(0), members)
        return np.where(A.part(1), self.mean_norms_[members, None], values)

    def _functions(self, A: PreparedRows, weights: Array, coef: Array) -> Any:
        inner = self.kernel_._functions(A.part(0), weights, coef * ~A.part(1))
        of_absent, at_mean = coef @ A.part(1), coef @ A.part(2) @ weights

        def evaluate(B: PreparedRows) -> Array:
            assert inner is not None
            values = inner(B.part(0)) + np.outer(of_absent, B.part(2) @ weights)
            return np.where(B.part(1), at_mean[:, None], values)

        return None if inner is None else evaluate

    def _exact_sums(self, A: PreparedRows) -> ExactSums | None:
        inner = self.kernel_._exact_sums(A.part(0))
        if inner is None:
            return None
        return ImputedSums(inner, A.part(1), self.training_, self.shares_)


@stored("imputed_sums")
@dataclass(frozen=True, eq=False)
class ImputedSums(WithoutCaches, ExactSums):
    """The `inner` sums, in which an `absent` row stands for the `mean_rows`, each with its share.

    The inner sums may interpolate. Beside the exact products with the mean, which the prepared rows
    hold, they would then not be positive semi-definite.
    """

    inner: ExactSums
    absent: Any
    mean_rows: Any
    shares: Array

    @property
    def members(self) -> Array:
        return self.inner.members

    @cached_property
    def _of_mean(self) -> Array:
        return self.inner.statistics(self.shares[None], self.mean_rows)

    def _parts(self, rows: PreparedRows | None) -> tuple[Any, Array]:
        return (None, self.absent) if rows is None else (rows.part(0), rows.part(1))

    def statistics(self, coef: Array, rows: Any = None) -> Array:
        inner, absent = self._parts(rows)
        of_present = self.inner.statistics(coef * ~absent, inner)
        return of_present + np.outer(coef @ absent, self._of_mean)

    def function(self, statistics: Array) -> Sum:
        of_present = self.inner.function(statistics)
        at_mean = of_present(self.mean_rows) @ self.shares

        def evaluate(rows: PreparedRows | None) -> Array:
            inner, absent = self._parts(rows)
            return np.where(absent, at_mean[:, :, None], of_present(inner))

        return evaluate

    def compact(self) -> "ImputedSums":
        return replace(self, inner=self.inner.compact(), absent=None)
