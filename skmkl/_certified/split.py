"""Setting rows aside, and counting a model's failures on them.

`draw_split` chooses the held-out rows, and its `Split` counts failures among them.
`ConformalScores` turns their scores into the cutoff of an interval or a set. The functions at the
end cut a user's X, and the other arguments of `fit`, to some of the rows.

A *unit* is one independent observation: a group if there are groups, and otherwise a row together
with the copies that resampling made of it.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from .._data.containers import (
    is_distributed,
    is_frame,
    is_series,
    n_rows,
    refuse_other_containers,
    take_rows,
)
from .._data.targets import read_groups
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.parameters import check_count, check_probability
from ..bounds._holdout_report import Tally, upper_limit

# holdout="auto" sets this share of the units aside, but no more than so many.
_AUTO_SHARE, _AUTO_LIMIT = 0.25, 2000
# A group can be missed in part, so its misses are counted in thousandths.
_STEPS_PER_GROUP = 1000


@dataclass(frozen=True)
class Split:
    """The training rows and the held-out ones, as positions in increasing order.

    Rows are held out in independent *units*. A unit is a group if there are groups, and otherwise a
    row with any copies that resampling made of it.
    """

    train: Array
    set_aside: Array  # All the other rows.
    holdout: Array  # Those of them on which the model is tested, which leaves out copies.
    units: Array  # For each row in `holdout`, its unit, numbered from 0.
    n_groups: int | None  # How many groups are held out, if there are groups.
    tie_breaks: Array  # For each row in `holdout`, a random number to rank it among equal scores.
    subgroups: dict[Any, Array]  # Each subgroup's rows, as positions in `holdout`.

    def tally(self, is_wrong: Array, rows: Array | slice = slice(None)) -> Tally:
        """Return (failures, independent trials) among the held-out rows, for a confidence limit.

        `is_wrong` has an item for each held-out row, and `rows` selects those to count. Each group,
        or without groups each row, is one trial. A trial adds to the failures the fraction of its
        selected rows that are wrong, so a large group counts no more than a small one.
        """
        _, units, sizes = np.unique(self.units[rows], return_inverse=True, return_counts=True)
        return float(np.sum(np.bincount(units, is_wrong[rows]) / sizes)), len(sizes)

    def tally_subgroups(self, is_wrong: Array) -> tuple[tuple[Any, Tally], ...]:
        """Return each subgroup's name, with the failures and the trials among its held-out rows."""
        return tuple((name, self.tally(is_wrong, rows)) for name, rows in self.subgroups.items())


def draw_split(
    labels: Array, are_groups: bool, holdout: float | str, seed: int, subgroups: Any = None
) -> Split:
    """Choose at random which rows to hold out, and keep together those that depend on each other.

    `labels` has an item for each row, and is not the target. Rows with equal labels are one *unit*:
    a group if `are_groups`, and otherwise a row and its resampled copies. `holdout` is the share or
    number of units to hold out, "auto" or "all". `subgroups` names each row's subgroup, and does
    not affect the draw. The units are drawn uniformly. Stratifying, or drawing again, would break
    the proof.
    """
    _, first_rows, units = np.unique(labels, return_index=True, return_inverse=True)
    size = _holdout_size(holdout, len(units), len(first_rows), are_groups)
    rng = np.random.default_rng(seed)
    is_set_aside = np.isin(units, rng.permutation(len(first_rows))[:size])
    # All the rows of a group are tested, but only the first of a row's copies.
    is_counted = is_set_aside & (are_groups | (first_rows[units] == np.arange(len(units))))
    return Split(
        train=np.flatnonzero(~is_set_aside),
        set_aside=np.flatnonzero(is_set_aside),
        holdout=np.flatnonzero(is_counted),
        units=np.unique(units[is_counted], return_inverse=True)[1],
        n_groups=size if are_groups else None,
        tie_breaks=rng.random(np.count_nonzero(is_counted)),
        subgroups={} if subgroups is None else _subgroup_rows(subgroups, is_counted),
    )


def holds_out_all(holdout: Any) -> bool:
    """Tell whether `holdout` is "all". It may be anything, even an array, if not yet checked."""
    return isinstance(holdout, str) and holdout == "all"


def _holdout_size(holdout: Any, n_samples: int, n_units: int, are_groups: bool) -> int:
    """Return how many units to hold out, from `holdout`: a count, a share, "auto" or "all".

    The `n_samples` rows form `n_units` independent units, which are groups if `are_groups`, and
    otherwise rows with their resampled copies. Except with "all", raise an error if no unit would
    be left to fit on.
    """
    if holds_out_all(holdout) and n_samples > 0:
        return n_units
    if n_samples < 2:
        raise ValueError(f"X has {n_samples} sample(s). Pass at least 2, so one can be held out.")
    if n_units < 2 and not are_groups:
        raise ValueError("All the rows are copies of one, so none can be held out. Pass more rows.")
    if n_units < 2:
        raise ValueError(
            "All the rows are in a single group, so no group can be held out. Pass more groups; or "
            "leave groups out, if the rows are independent and new ones will come from this group."
        )
    if isinstance(holdout, Integral):
        size = check_count("holdout, as a count,", holdout)
    else:
        check_probability("holdout, unless it is a count,", holdout, also=["auto", "all"])
        share, limit = (_AUTO_SHARE, _AUTO_LIMIT) if holdout == "auto" else (holdout, n_units)
        size = min(max(round(share * n_units), 1), limit)
    if size >= n_units:
        noun = "groups" if are_groups else "rows" + " that are not copies" * (n_units < n_samples)
        raise ValueError(
            f"holdout={holdout!r} sets aside {size} {noun}, and there are {n_units}, so none is "
            f"left to fit on. Lower holdout, or pass more {noun}."
        )
    return size


def _subgroup_rows(subgroups: Any, is_counted: Array) -> dict[Any, Array]:
    """Return a dict from each subgroup's name to its positions among the held-out rows.

    `subgroups` names each row's subgroup, and `is_counted` marks the held-out rows. A subgroup that
    has none of them gets an empty array.
    """
    names, codes = read_groups(subgroups, len(is_counted), "subgroups")
    if names.dtype.kind in "mM":  # `tolist` would turn dates in nanoseconds into integers.
        names = names.astype(f"{names.dtype.kind}8[us]")
    ends = np.cumsum(np.bincount(codes[is_counted], minlength=len(names)))
    members = np.split(np.argsort(codes[is_counted], kind="stable"), ends[:-1])
    return dict(zip(names.tolist(), members, strict=True))


@stored("label_sets")
@dataclass(frozen=True, eq=False)
class ConformalScores:
    """The held-out scores from which split conformal prediction sizes an interval or a set.

    A row's score says how large its interval or its set of labels must be to hold its target. So a
    cutoff misses the rows whose scores are above it.
    """

    scores: Array
    units: Array  # Each row's group, or without groups its own number, counted from 0.
    grouped: bool
    delta: float  # The probability that a guarantee of coverage fails.

    def cutoff(self, coverage: float) -> tuple[float, float]:
        """Return the least cutoff on the scores that proves this coverage, and the misses allowed.

        A row is missed if its score is above the cutoff. The misses allowed are the largest number
        for which the upper confidence limit on the miss rate is at most 1 - coverage. The cutoff is
        the least held-out score that gives no more misses than that. In a group of k rows, each row
        counts as 1 / k of a miss. If even zero misses would not prove the coverage, the cutoff is
        infinite.
        """
        sizes = np.bincount(self.units)
        steps = _STEPS_PER_GROUP if self.grouped else 1

        def miss_rate(step: int) -> float:
            return upper_limit((step / steps, len(sizes)), self.delta, self.grouped)

        # Try 0, 1 / steps, 2 / steps, ... misses. The limit rises, so the first `n_steps` pass.
        n_steps = bisect_right(range(steps * len(sizes)), 1 - coverage, key=miss_rate)
        if n_steps == 0:
            return np.inf, 0.0
        n_misses = (n_steps - 1) / steps
        order = np.argsort(-self.scores)
        n_above = np.cumsum(1 / sizes[self.units[order]]).searchsorted(n_misses, side="right")
        return float(self.scores[order[n_above]]), n_misses

    def shortage(self, coverage: float) -> str | None:
        """Return a message if too few rows or groups were held out for this coverage, else None.

        They are too few if even zero misses among them would not prove the coverage.
        """
        n_units, noun = int(self.units.max()) + 1, "groups" if self.grouped else "rows"
        if upper_limit((0, n_units), self.delta, self.grouped) <= 1 - coverage:
            return None
        # With no miss, the limit is 1 - delta ** (1 / n_units), for groups as for rows.
        needed = math.ceil(math.log(self.delta) / math.log(coverage))
        remedy = f"Pass holdout={needed} with more {noun} than that"
        if needed <= _AUTO_LIMIT:
            remedy += f', or {round(needed / _AUTO_SHARE):,} {noun} with holdout="auto"'
        return (
            f"A coverage of {coverage:g} at delta={self.delta:g} needs at least {needed:,} "
            f"held-out {noun}, and this fit had {n_units:,}. {remedy}; or lower coverage."
        )


def as_rows(X: Any) -> Any:
    """Return a user's X in a form whose rows can be taken by position, or refuse it.

    The values in X are not checked or converted, since only the wrapped estimator knows which
    values it accepts.
    """
    if nw.dependencies.is_dask_dataframe(X):
        raise ValueError(
            "Rows cannot be held out of a Dask DataFrame by position. Split it with random_split, "
            "fit on one part, and give the predictions for the other to skmkl.bounds.holdout_bound."
        )
    if is_distributed(X):
        # A filtered Dask array does not know its length, and finds it out in place. The copy
        # keeps the caller's array as it was.
        return X.copy().compute_chunk_sizes() if np.isnan(X.shape[0]) else X
    if is_frame(X) or is_series(X) or isinstance(X, list | tuple | range):
        return X
    refuse_other_containers(X)
    if not _has_rows(X):
        raise ValueError(f"X must hold one item for each row, as a list does; got {type(X)}.")
    return X.tocsr() if sparse.issparse(X) else np.asanyarray(X)


def _has_rows(value: Any) -> bool:
    """Tell whether this is an array, a table or a list, and not a scalar, a text or a dict."""
    if hasattr(value, "shape"):
        return len(value.shape) > 0
    return isinstance(value, list | tuple | range) or hasattr(value, "__array__")


def cut_params(params: Mapping[str, Any], n_samples: int, rows: Array) -> dict[str, Any]:
    """Restrict the keyword arguments of a `fit` to some `rows`, as cross-validation does.

    An argument is indexed only if it has an item for each of the `n_samples` rows. The others are
    passed on unchanged, except that sample weights of the wrong length raise an error.
    """
    cut = dict(params)
    sequences = {name: as_rows(value) for name, value in params.items() if _has_rows(value)}
    for name, values in sequences.items():
        if (length := n_rows(values)) == n_samples:
            cut[name] = take_rows(values, rows, lazy=True)
        elif name.endswith("sample_weight"):
            raise ValueError(f"{name} has {length} values. Pass a weight for every row of X.")
    return cut


def take_block(X: Any, rows: Array, columns: Array) -> Any:
    """Return some rows and columns of precomputed kernels, which are an array or a CSR matrix.

    A third axis, for several kernels, is kept whole.
    """
    return X[rows][:, columns] if sparse.issparse(X) else X[np.ix_(rows, columns)]
