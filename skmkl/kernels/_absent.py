"""Kernels for rows that lack a whole view, which have nothing but gaps in its columns.

`MeanImputed` wraps the view's kernel, so that it has a value for such rows. `Absence` is one more
kernel in the view, with which a model learns what the lack itself says of the target.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from .._data.containers import n_rows, take_rows
from .._data.hashing import row_keys, scramble
from .._data.table import Table
from .._persistence import WithoutCaches, stored
from .._utils.arrays import Array, chunks
from ._bank import PreparedRows, Wrapper
from ._kernel import (
    ColumnwiseKernel,
    ExactFunction,
    ExactSums,
    FeatureKernel,
    FitContext,
    Kernel,
    Prepared,
)

# The parts of the rows that `MeanImputed` prepares.
INNER = 0  # the inner kernel's rows. An absent row repeats another, whose values are never used
IS_ABSENT = 1
WITH_MEAN = 2  # each member's value between the row and the mean, shape (n_rows, n_kernels)


@stored("mean_imputed")
class MeanImputed(Wrapper):
    """A kernel that puts each absent row at the mean of the training rows, in feature space.

    A row is *absent* if it lacks the view. Its value with a row z is the weighted mean of k(x, z)
    over the training rows x that have the view, which keeps every Gram positive semi-definite. The
    mean is over at most `max_rows` rows, since each prepared row is compared with them all. Only
    estimators make this kernel, and they fit it by `_fit_parts`.
    """

    training_: Prepared  # the rows of the mean, as the inner kernel reads them
    shares_: Array  # their weights, which sum to 1
    mean_norms_: Array  # each member's value between the mean and itself

    def __init__(self, kernel: Kernel, max_rows: int | None = None) -> None:
        self.kernel = kernel
        self.max_rows = max_rows

    def _fit_parts(self, X: Any, context: FitContext) -> list[Kernel]:
        """Fit the inner kernel on the rows that have the view, and return the model's kernels.

        A row that lacks the view will be imputed by their mean in feature space, so up to
        `max_rows` of them are kept to define that mean. A table bank's fit returns several kernels.
        Those for the trend, interactions and text put such a row at the origin by themselves, and
        each of the others is wrapped.
        """
        present = np.flatnonzero(~Table.of(X).missing_rows())
        if len(present) == 0:
            raise ValueError("Its view is missing in every training row. Drop the entry.")
        X = take_rows(X, present)
        weights = np.ones(len(present)) if context.weights is None else context.weights[present]
        context = replace(context.take(present), weights=weights, may_be_absent=True)
        first, *others = self.kernel._fit_parts(X, context)
        if self.max_rows is not None and len(present) > self.max_rows:
            # Sorting by hashes gives a random sample that does not depend on the rows' order.
            sample = np.argsort(scramble(row_keys(X)), kind="stable")[: self.max_rows]
            X, weights = take_rows(X, sample), weights[sample]
        parts: list[Kernel] = [self._around(first, X, weights)]
        for other in others:
            if not isinstance(other, ColumnwiseKernel):
                other = MeanImputed(self.kernel, self.max_rows)._around(other, X, weights)
            parts.append(other)
        return parts

    def _around(self, inner: Kernel, X: Any, weights: Array) -> "MeanImputed":
        """Wrap the fitted kernel `inner`, with the weighted rows X as those of the mean."""
        self._wrap(inner)
        self.emphasis = inner.emphasis
        self.training_ = inner.prepare(X)[np.arange(len(weights))]
        self.shares_ = weights / weights.sum()
        self.mean_norms_ = self.shares_ @ self._values_with_mean(self.training_)
        return self

    def _values_with_mean(self, rows: Prepared) -> Array:
        """Return ``sum_i shares_[i] * k(training_[i], z)`` for each row z and each member k.

        That is z's kernel value with the training rows' mean in feature space, which stands in for
        a row that lacks the view. The shape is (n_rows, n_kernels).
        """
        members = np.arange(self.n_kernels)
        out = np.zeros((n_rows(rows), self.n_kernels))
        for chunk in chunks(len(self.shares_), 256):
            training = self.training_[np.arange(chunk.start, chunk.stop)]
            coef = np.tile(self.shares_[chunk], (self.n_kernels, 1))
            for block in chunks(len(out), 1024):
                others = rows[np.arange(block.start, block.stop)]
                out[block] += self.kernel_.products(training, others, members, coef).T
        return out

    def prepare(self, X: Any) -> PreparedRows:
        """Prepare the rows that have the view, and mark those that lack it, to be imputed."""
        table = Table.of(X)
        return self._prepare_with(self.kernel_.prepare, table.native, table.missing_rows())

    def _prepare_training(self, X: Any, fitted: Array) -> PreparedRows:
        """Prepare the training rows, of which the mask `fitted` marks those that `fit` saw."""
        absent = Table.of(X).missing_rows()
        prepare = partial(self.kernel_._prepare_training, fitted=fitted[~absent])
        return self._prepare_with(prepare, X, absent)

    def _prepare_with(self, prepare: Callable, X: Any, absent: Array) -> PreparedRows:
        """Return the rows X in three parts, from which the kernel with imputed rows is computed.

        The parts are the inner kernel's prepared rows; the mask `absent` of the rows that lack the
        view; and each row's kernel values with the training mean in feature space, which stands in
        for an absent row. `prepare` is the inner kernel's method. It gets no absent rows, since it
        might refuse gaps.
        """
        with_mean = np.tile(self.mean_norms_, (len(absent), 1))
        rows = self.training_
        if not absent.all():
            rows = prepare(take_rows(X, np.flatnonzero(~absent)))
            with_mean[~absent] = self._values_with_mean(rows)
        # An absent row needs a placeholder among the inner rows, so it repeats a present one.
        last_present = np.maximum(np.cumsum(~absent) - 1, 0)
        return PreparedRows([rows[last_present], absent, with_mean], np.arange(len(absent)))

    def stack(self, A: PreparedRows, B: PreparedRows, members: Array) -> Array:
        """Return the inner kernel's Grams, with each row that lacks the view imputed.

        Such a row is replaced by the training mean in feature space. The part `WITH_MEAN` has every
        row's kernel values with that mean.
        """
        values = np.array(self.kernel_.stack(A.part(INNER), B.part(INNER), members))
        values[:, A.part(IS_ABSENT)] = B.part(WITH_MEAN).T[members, None, :]
        values[:, :, B.part(IS_ABSENT)] = A.part(WITH_MEAN).T[members, :, None]
        return values

    def diagonal(self, A: PreparedRows, members: Array) -> Array:
        """Return k(a, a). A row that lacks the view gets that of the mean in feature space."""
        values = self.kernel_.diagonal(A.part(INNER), members)
        return np.where(A.part(IS_ABSENT), self.mean_norms_[members, None], values)

    def _functions(self, A: PreparedRows, weights: Array, coef: Array) -> Callable | None:
        """Return a quick function from B to ``coef @ K(A, B)``, if the inner kernel has one.

        K is the members' sum under `weights`. A row that lacks the view is *absent*, and is imputed
        by the training mean in feature space. The inner kernel's function sums over the other rows
        of A. The absent rows of A act as one row at the mean, with their total coefficient. An
        absent row of B gets the functions' values at the mean.
        """
        of_present = self.kernel_._functions(A.part(INNER), weights, coef * ~A.part(IS_ABSENT))
        if of_present is None:
            return None
        coef_of_mean = coef @ A.part(IS_ABSENT)
        at_mean = coef @ A.part(WITH_MEAN) @ weights

        def evaluate(B: PreparedRows) -> Array:
            of_absent = np.outer(coef_of_mean, B.part(WITH_MEAN) @ weights)
            values = of_present(B.part(INNER)) + of_absent
            return np.where(B.part(IS_ABSENT), at_mean[:, None], values)

        return evaluate

    def _exact_sums(self, A: PreparedRows) -> ExactSums | None:
        """Return the inner kernel's linear-time sums over A, extended to rows that lack the view.

        The result is None if the inner kernel has no such sums.
        """
        inner = self.kernel_._exact_sums(A.part(INNER))
        return inner and ImputedSums(inner, A.part(IS_ABSENT), self.training_, self.shares_)


@stored("imputed_sums")
@dataclass(frozen=True, eq=False)
class ImputedSums(WithoutCaches, ExactSums):
    """The exact sums of a `MeanImputed`. An absent row stands for `mean_rows`, with their `shares`.

    Values at the mean come from the `inner` sums too, and not from the prepared rows. Those sums
    may interpolate, and mixing them with exact values would not be positive semi-definite.
    """

    inner: ExactSums
    absent: Any  # the mask of the absent training rows, or None in a compact copy
    mean_rows: Prepared
    shares: Array

    @property
    def members(self) -> Array:
        return self.inner.members

    @cached_property
    def _statistics_of_mean(self) -> Array:
        """The inner sums' statistics for the mean in feature space, shape (1, n_statistics).

        A row that lacks the view is imputed by that mean, and adds this times its coefficient.
        """
        return self.inner.statistics(self.shares[None], self.mean_rows)

    def _unpack(self, rows: PreparedRows | None) -> tuple[Prepared | None, Array]:
        """Return the inner kernel's prepared rows, and the mask of the rows that lack the view.

        None stands for the training rows, both in the argument and in the result.
        """
        return (None, self.absent) if rows is None else (rows.part(INNER), rows.part(IS_ABSENT))

    def statistics(self, coef: Array, rows: Any = None) -> Array:
        """Return the sums that determine ``coef @ K(rows, .)``, by default for the training rows.

        The inner kernel sums the rows that have the view. Each row that lacks it is imputed by the
        mean in feature space, and adds its coefficient times that mean's statistics.
        """
        inner_rows, absent = self._unpack(rows)
        of_present = self.inner.statistics(coef * ~absent, inner_rows)
        return of_present + np.outer(coef @ absent, self._statistics_of_mean)

    def function(self, statistics: Array) -> ExactFunction:
        """Return a callable that evaluates the functions with these `statistics` on prepared rows.

        A row that lacks the view is imputed by the mean of `mean_rows` in feature space, so it gets
        the functions' weighted average over those rows.
        """
        of_present = self.inner.function(statistics)
        at_mean = of_present(self.mean_rows) @ self.shares

        def evaluate(rows: PreparedRows | None) -> Array:
            inner_rows, absent = self._unpack(rows)
            return np.where(absent, at_mean[:, :, None], of_present(inner_rows))

        return evaluate

    def compact(self) -> "ImputedSums":
        return replace(self, inner=self.inner.compact(), absent=None)


@stored("absence")
class Absence(ColumnwiseKernel, FeatureKernel):
    """A linear kernel on one feature: 1 for a row that lacks the view, and 0 for one with it."""

    supremum = 1.0
    non_negative = True
    uncovered = ("which rows lack a view",)
    share_: float  # the weighted share of the training rows that lack the view

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> "Absence":
        """Find the share p of the weight that lacks the view, and scale the kernel by p (1 - p)."""
        # Absence is a fact about all the view's columns. A list or a vector is one column.
        self.columns = np.arange(X.shape[1] if len(getattr(X, "shape", ())) == 2 else 1)
        self.share_ = float(np.average(Table.of(X).missing_rows(), weights=sample_weight))
        # This is the feature's variance, so it undoes the model's scaling to unit variance. Under
        # that, a few rows that lack the view by chance would set a large effect for all later ones.
        self.emphasis = self.share_ * (1 - self.share_)
        return self

    def member_labels(self) -> list[str]:
        return ["absent"]

    def prepare(self, X: Any) -> Array:
        return Table.of(X).missing_rows()[:, None].astype(np.float64)
