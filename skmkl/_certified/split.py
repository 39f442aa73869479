"""Drawing the held-out rows. Every set of units of the same size is equally likely."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from .._data.weights import read_groups
from .._utils.arrays import Array
from .._utils.parameters import check_number
from ..bounds._holdout_report import Tally

AUTO_SHARE = 0.25
AUTO_LIMIT = 2000


@dataclass(frozen=True)
class Split:
    """Row positions, in increasing order.

    A *unit* is one independent draw: a group if there are groups, and otherwise a row with those
    of its copies that resampling made. The copies are set aside with it, and are not counted.
    """

    train: Array
    set_aside: Array  # all the other rows
    holdout: Array  # those of them that are counted
    units: Array  # for each held-out row, its unit, numbered from 0
    n_groups: int | None  # how many groups are held out, if there are groups
    tie_breaks: Array  # for each held-out row, a random number that ranks it among equal scores
    subgroups: dict[Any, Array]  # each subgroup's positions among the held-out rows

    def tally(self, wrong: Array, rows: Any = slice(None)) -> Tally:
        """Over some held-out rows: the sum of each unit's share of wrong ones, and the units."""
        _, units, sizes = np.unique(self.units[rows], return_inverse=True, return_counts=True)
        shares = np.bincount(units, weights=wrong[rows]) / sizes
        return float(shares.sum()), len(shares)

    def by_subgroup(self, wrong: Array) -> tuple[tuple[Any, Tally], ...]:
        return tuple((label, self.tally(wrong, rows)) for label, rows in self.subgroups.items())


def holds_out_all(holdout: Any) -> bool:
    return isinstance(holdout, str) and holdout == "all"


def draw(labels: Array, are_groups: bool, holdout: Any, seed: int, subgroups: Any = None) -> Split:
    """Hold out units uniformly. Stratifying, or drawing again, would break the proof.

    `labels` are equal for the rows of one unit.
    """
    _, firsts, units = np.unique(labels, return_index=True, return_inverse=True)
    n_rows, n_units = len(units), len(firsts)
    if holds_out_all(holdout) and n_rows > 0:
        size = n_units
    else:
        _require_two(n_rows, n_units, are_groups)
        noun = "rows" if n_units == n_rows else "rows that are not copies"
        size = _size(holdout, n_units, "groups" if are_groups else noun)
    rng = np.random.default_rng(seed)
    chosen = np.zeros(n_units, dtype=bool)
    chosen[rng.permutation(n_units)[:size]] = True
    set_aside = chosen[units]
    held = set_aside & (are_groups | (firsts[units] == np.arange(n_rows)))
    return Split(
        train=np.flatnonzero(~set_aside),
        set_aside=np.flatnonzero(set_aside),
        holdout=np.flatnonzero(held),
        units=np.unique(units[held], return_inverse=True)[1],
        n_groups=size if are_groups else None,
        tie_breaks=rng.random(np.count_nonzero(held)),
        subgroups={} if subgroups is None else _members(subgroups, held),
    )


def _members(subgroups: Any, held: Array) -> dict[Any, Array]:
    names, codes = read_groups(subgroups, len(held), "subgroups")
    if names.dtype.kind in "mM":  # tolist would turn nanoseconds into integers
        names = names.astype(f"{names.dtype.kind}8[us]")
    ends = np.cumsum(np.bincount(codes[held], minlength=len(names)))
    members = np.split(np.argsort(codes[held], kind="stable"), ends[:-1])
    return dict(zip(names.tolist(), members, strict=True))


def _require_two(n_rows: int, n_units: int, are_groups: bool) -> None:
    if n_rows < 2:
        raise ValueError(
            f"X has {n_rows} sample(s), and at least 2 are needed: one to fit on and one to hold "
            "out. Pass more rows."
        )
    if n_units < 2 and not are_groups:
        raise ValueError("All the rows are copies of one, so none can be held out. Pass more rows.")
    if n_units < 2:
        raise ValueError(
            "All the rows are in a single group, so no group can be held out. Pass rows from more "
            "groups; or leave `groups` out, if the rows are independent and new rows will come "
            "from this same group. If these were weights, pass them as sample_weight=."
        )


def _size(holdout: Any, n_units: int, noun: str) -> int:
    """How many units to hold out."""
    if isinstance(holdout, Integral):
        check_number("holdout, as a count,", holdout, "[1, inf)", integer=True)
        size = int(holdout)
    else:
        check_number("holdout, unless it is a count,", holdout, "(0, 1)", also=["auto", "all"])
        share, limit = (AUTO_SHARE, AUTO_LIMIT) if holdout == "auto" else (holdout, n_units)
        size = min(max(round(share * n_units), 1), limit)
    if size >= n_units:
        raise ValueError(
            f"holdout={holdout!r} sets aside {size} {noun}, and there are {n_units}, so none is "
            f"left to fit on. Lower holdout, or pass more {noun}."
        )
    return size
