"""What the bounds need to know of one binary classifier and its bank."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .._data.hashing import mixed_seed, row_keys
from .._fit.fit import Fit
from .._utils.arrays import Array
from .._utils.limits import LIMITS
from .._validation.draws import count_draws
from ..bounds._complexity import Draws, draw_chaos
from ..kernels._bank import StackBank
from ..kernels._stationary import index_length


@dataclass(frozen=True, eq=False)
class Evidence:
    """Everything is on the unscaled kernels, all of them, and on the counted rows, unweighted."""

    margins: Array
    intercept: float
    norms: Array  # |f_m|
    diagonals: Array  # K_m(x_i, x_i)
    centre_products: Array  # <phi_m(x_i), c_m>, c_m being a mean of training features
    centre_norms: Array  # |c_m|^2
    suprema: Array  # of K_m(x, x) over the input space
    non_negative: bool
    draws: Draws | None

    def divided(self, scales: Array) -> "Evidence":
        """The same classifier, written on the kernels K_m / scales[m]."""
        draws = self.draws and replace(
            self.draws,
            values=self.draws.values / scales,
            second_moments=self.draws.second_moments / scales**2,
        )
        return replace(
            self,
            norms=self.norms * scales**0.5,
            diagonals=self.diagonals / scales[:, None],
            centre_products=self.centre_products / scales[:, None],
            centre_norms=self.centre_norms / scales,
            suprema=self.suprema / scales,
            draws=draws,
        )


@dataclass(frozen=True, eq=False)
class CountedRows:
    """The rows that the bounds take for independent draws, and the seed of their random choices."""

    counts: Array  # the number of draws behind each distinct row
    seed: int

    @classmethod
    def of(cls, fit: Fit, draws: Array | None = None) -> "CountedRows":
        """Count the rows whatever their weights. `draws` is the fit's `count_draws`, if known."""
        sample, ones = fit.sample, np.ones(len(fit.sample.inverse))
        if draws is None or (sample.rows.weights != 1).any() or not sample.weights.all():
            unweighted = replace(sample, rows=replace(sample.rows, weights=ones), row_weights=ones)
            draws = count_draws(fit.task, unweighted)
        counts = draws.astype(np.intp)
        # A fixed seed would give the same signs and the same split to every sorted sample.
        given = np.repeat(sample.training.first, counts)
        keys = sample.training.keys[given]
        if isinstance(sample.views.kernel, StackBank):  # its keys are only positions
            keys = row_keys(sample.rows.X[given, given[::-1]])
        return cls(counts, mixed_seed(fit.params.seed, keys))

    @cached_property
    def rows(self) -> Array:
        """The distinct row of each draw."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def __len__(self) -> int:
        return len(self.rows)


def rows_to_estimate_on(count: int, seed: int) -> Array:
    """The positions of enough rows to estimate a chaos complexity, which levels off with more."""
    if count <= 1.5 * LIMITS.estimate_rows:
        return np.arange(count)
    return np.sort(np.random.default_rng(seed).choice(count, LIMITS.estimate_rows, replace=False))


def bank_draws(fit: Fit, counted: CountedRows, n_draws: int | str) -> Draws:
    """The chaos draws of the unscaled bank, on as many rows as it is known exactly for.

    If no bound is on all the rows, they only serve an estimate, and a sample will do.
    """
    gram, multiclass = fit.sample.gram.take(counted.rows).exact_sample().gram, fit.multiclass
    if multiclass is None or (len(multiclass.pairs) > 1 and not multiclass.against_rest):
        gram = gram.take(rows_to_estimate_on(gram.n_rows, counted.seed))
    return draw_chaos(gram, n_draws, np.random.default_rng(counted.seed))


class BinaryFit:
    """One binary problem of a fit, on the counted rows that have one of its labels.

    This is what each family of bounds is given. `scores` are f without its intercept, and `gram`
    is unscaled. `description_length` pays for whatever was chosen on the rows.
    """

    def __init__(
        self,
        fit: Fit,
        counted: CountedRows,
        index: int,
        scores: Array,
        bank_draws: Draws,
        n_draws: int | str,
        description_length: float,
    ) -> None:
        labels, rows = fit.multiclass.labels(index, fit.sample.y), counted.rows
        rows = rows[labels[rows] != 0]
        self.fit, self.index, self.description_length = fit, index, description_length
        self.gram, self.labels, self.scores = fit.sample.gram.take(rows), labels[rows], scores[rows]
        # A last entry of 0 would give the stream that `bank_draws` came from.
        self.rng = np.random.default_rng([counted.seed, 1 + index])
        self.bank_draws = bank_draws
        self.evidence = self._gather(self._own_draws(n_draws, len(counted)))

    def _own_draws(self, n_draws: int | str, n_counted: int) -> Draws | None:
        """Draws on exactly these rows. A sample of them would prove nothing."""
        if not self.gram.is_exact:
            return None
        if self.gram.n_rows == self.bank_draws.n_rows == n_counted:
            return self.bank_draws
        return draw_chaos(self.gram, n_draws, self.rng, len(self.fit.problems))

    def _gather(self, draws: Draws | None) -> Evidence:
        fit, kernel = self.fit, self.fit.sample.views.kernel
        if draws is None:
            centre_products, centre_norms = self.gram.centres()
        else:
            centre_products, centre_norms = draws.row_means, draws.row_means.mean(axis=1)
        norms, intercept = np.zeros(self.gram.n_kernels), fit.intercepts[self.index]
        norms[fit.usable] = fit.functions[self.index].norms()
        return Evidence(
            margins=self.labels * (self.scores + intercept),
            intercept=intercept,
            norms=norms,
            diagonals=self.gram.diagonals,
            centre_products=centre_products,
            centre_norms=centre_norms,
            suprema=np.full(self.gram.n_kernels, kernel.supremum),
            non_negative=kernel.non_negative,
            draws=draws,
        )

    @cached_property
    def versions(self) -> list[tuple[Evidence, float]]:
        """The classifier on the kernels as given, and at like sizes; each with its nats."""
        evidence, nats = self.evidence, self.description_length
        if self.fit.sample.views.kernel.supremum == 1:
            return [(evidence, nats)]
        sizes = evidence.diagonals.mean(axis=1)
        octaves = np.round(np.log2(np.where(sizes > 0, sizes, 1)))
        versions = [(evidence, nats + np.log(2))]
        if octaves.any():
            versions.append(
                (evidence.divided(2**octaves), nats + np.log(2) + index_length(octaves))
            )
        return versions
