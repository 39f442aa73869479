"""Setting rows aside, and counting a model's failures on them.

`draw_split` chooses the held-out rows, and its `Split` counts failures among them.
`ConformalScores` turns their scores into the cutoff of an interval or a set. The functions at the
end cut a user's X, and the other arguments of `fit`, to some of the rows.

A *unit* is one independent draw: a group if there are groups, and otherwise a row together with the
copies that resampling made of it.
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
    """The training rows and the held-out ones, as positions in increasing order."""

    train: Array
    set_aside: Array  # all the other rows
    holdout: Array  # those of them that are counted, which leaves out copies
    units: Array  # for each held-out row, its unit, numbered from 0
    n_groups: int | None  # how many groups are held out, if there are groups
    tie_breaks: Array  # for each held-out row, a random number that ranks it among equal scores
    subgroups: dict[Any, Array]  # each subgroup's positions among the held-out rows

    def tally(self, is_wrong: Array, rows: Array | slice = slice(None)) -> Tally:
        """Sum each unit's share of wrong rows, among some held-out `rows`, and count the units."""
        _, units, sizes = np.unique(self.units[rows], return_inverse=True, return_counts=True)
        return float(np.sum(np.bincount(units, is_wrong[rows]) / sizes)), len(sizes)

    def tally_subgroups(self, is_wrong: Array) -> tuple[tuple[Any, Tally], ...]:
        """Return each subgroup's name with its `tally`."""
        return tuple((name, self.tally(is_wrong, rows)) for name, rows in self.subgroups.items())


def draw_split(
    labels: Array, are_groups: bool, holdout: float | str, seed: int, subgroups: Any = None
) -> Split:
    """Hold out units uniformly. Stratifying, or drawing again, would break the proof.

    `labels` has an item for each row, and is equal for the rows of one unit.
    """
    _, first_rows, units = np.unique(labels, return_index=True, return_inverse=True)
    size = _holdout_size(holdout, len(units), len(first_rows), are_groups)
    rng = np.random.default_rng(seed)
    is_set_aside = np.isin(units, rng.permutation(len(first_rows))[:size])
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
    """Tell whether the parameter is "all". It may not have been checked yet."""
    return isinstance(holdout, str) and holdout == "all"


def _holdout_size(holdout: Any, n_samples: int, n_units: int, are_groups: bool) -> int:
    """Return how many units to hold out. Refuse a size that leaves none to fit on."""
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
    """Return, for each subgroup, the positions of its rows among those that are counted."""
    names, codes = read_groups(subgroups, len(is_counted), "subgroups")
    if names.dtype.kind in "mM":  # tolist would turn nanoseconds into integers
        names = names.astype(f"{names.dtype.kind}8[us]")
    ends = np.cumsum(np.bincount(codes[is_counted], minlength=len(names)))
    members = np.split(np.argsort(codes[is_counted], kind="stable"), ends[:-1])
    return dict(zip(names.tolist(), members, strict=True))


@stored("label_sets")
@dataclass(frozen=True, eq=False)
class ConformalScores:
    """For each held-out row, how large its interval or set must be to hold its target."""

    scores: Array
    units: Array
    grouped: bool
    delta: float

    def cutoff(self, coverage: float) -> tuple[float, float]:
        """Return the least score that guarantees the coverage, and how many misses it may leave.

        Each unit weighs 1 in the misses. The score is infinite if there are too few units.
        """
        sizes = np.bincount(self.units)
        steps = _STEPS_PER_GROUP if self.grouped else 1

        def miss_rate(step: int) -> float:
            return upper_limit((step / steps, len(sizes)), self.delta, self.grouped)

        n_steps = bisect_right(range(steps * len(sizes)), 1 - coverage, key=miss_rate)
        if n_steps == 0:
            return np.inf, 0.0
        n_misses = (n_steps - 1) / steps
        order = np.argsort(-self.scores)
        n_above = np.cumsum(1 / sizes[self.units[order]]).searchsorted(n_misses, side="right")
        return float(self.scores[order[n_above]]), n_misses

    def shortage(self, coverage: float) -> str | None:
        """Say how many units the coverage needs, if even a model that misses none has too few."""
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
    """Return a user's X in a form whose rows can be taken. Its values are left unread."""
    if nw.dependencies.is_dask_dataframe(X):
        raise ValueError(
            "Rows cannot be held out of a Dask DataFrame by position. Split it with random_split, "
            "fit on one part, and give the predictions for the other to skmkl.bounds.holdout_bound."
        )
    if is_distributed(X):
        # A filtered Dask array does not know its length, and finds it out in place.
        return X.copy().compute_chunk_sizes() if np.isnan(X.shape[0]) else X
    if is_frame(X) or is_series(X) or isinstance(X, list | tuple | range):
        return X
    refuse_other_containers(X)
    if not _has_rows(X):
        raise ValueError(f"X must hold one item for each row, as a list does; got {type(X)}.")
    return X.tocsr() if sparse.issparse(X) else np.asanyarray(X)


def _has_rows(value: Any) -> bool:
    if hasattr(value, "shape"):
        return len(value.shape) > 0
    return isinstance(value, list | tuple | range) or hasattr(value, "__array__")


def cut_params(params: Mapping[str, Any], n_samples: int, rows: Array) -> dict[str, Any]:
    """Cut to some rows each argument that has an item for every row, as cross-validation does."""
    cut = dict(params)
    sequences = {name: as_rows(value) for name, value in params.items() if _has_rows(value)}
    for name, values in sequences.items():
        if (length := n_rows(values)) == n_samples:
            cut[name] = take_rows(values, rows, lazy=True)
        elif name.endswith("sample_weight"):
            raise ValueError(f"{name} has {length} values. Pass a weight for every row of X.")
    return cut


def take_block(X: Any, rows: Array, columns: Array) -> Any:
    """Cut the first two axes of precomputed kernels, which are an array or a CSR matrix."""
    return X[rows][:, columns] if sparse.issparse(X) else X[np.ix_(rows, columns)]
