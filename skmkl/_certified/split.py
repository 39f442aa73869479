"""The order statistic behind both intervals and sets.

A held-out row's *score* says how large its interval or set must be to hold its target.

Drawing the held-out rows. Every set of units of the same size is equally likely.

Cutting X and the fit's other arguments to some of the rows.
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
from sklearn.utils import check_array

from .._data.containers import (
    is_distributed,
    is_frame,
    is_series,
    n_rows,
    refuse_other_containers,
    take_rows,
)
from .._data.targets import read_groups
from .._utils.arrays import Array
from .._utils.parameters import check_number
from ..bounds._holdout_report import Tally, upper_limit


def as_rows(X: Any) -> Any:
    """X in a form whose rows can be taken. Its values are left for the inner model to read."""
    if nw.dependencies.is_dask_dataframe(X):
        raise ValueError(
            "Rows cannot be held out of a Dask DataFrame by position. Split it with random_split, "
            "fit on one part, and give the predictions for the other to skmkl.bounds.holdout_bound."
        )
    if is_distributed(X):
        # A filtered Dask array does not know its length, and finds it out in place.
        return X.copy().compute_chunk_sizes() if np.isnan(X.shape[0]) else X
    if is_frame(X) or is_series(X):
        return X
    if isinstance(nw.from_native(X, pass_through=True), nw.LazyFrame):
        raise ValueError(
            f"Rows cannot be drawn by position from a lazy {type(X).__name__}. Call its collect() "
            "first."
        )
    refuse_other_containers(X)
    if not _has_rows(X):
        raise ValueError(
            f"X must hold one item for each row, as an array, a table or a list; got "
            f"{type(X).__name__}."
        )
    if sparse.issparse(X):
        return X.tocsr()
    if isinstance(X, list | tuple | range):
        return list(X)
    return np.asanyarray(X)


def _has_rows(value: Any) -> bool:
    if hasattr(value, "shape"):
        return len(value.shape) > 0
    return isinstance(value, list | tuple | range) or hasattr(value, "__array__")


def cut_rows(X: Any, rows: Array) -> Any:
    """Some rows, in the container that they came in. A Dask array stays lazy."""
    return X[rows] if is_distributed(X) else take_rows(X, rows)


def cut_params(params: Mapping[str, Any], n_samples: int, rows: Array) -> dict[str, Any]:
    """As in cross-validation, an argument is cut if it has one item for each row of X."""
    cut = dict(params)
    for name, value in params.items():
        if not _has_rows(value):
            continue
        items = as_rows(value)
        if n_rows(items) == n_samples:
            cut[name] = cut_rows(items, rows)
        elif name.endswith("sample_weight"):
            raise ValueError(
                f"{name} has {n_rows(items)} values, and X has {n_samples} rows. Pass a weight "
                "for every row, including those that will be held out."
            )
    return cut


def as_floats(values: Any) -> Any:
    """A model's output as an array. A Dask array stays lazy."""
    return (values if is_distributed(values) else np.asarray(values)).astype(float)


def as_pairwise(X: Any, allow_nan: bool) -> Any:
    """Precomputed kernels or distances, as an array or a CSR matrix."""
    finite = "allow-nan" if allow_nan else True
    return check_array(X, accept_sparse="csr", allow_nd=True, dtype=None, ensure_all_finite=finite)


def check_square(X: Any) -> None:
    if X.shape[0] != X.shape[1]:
        raise ValueError(
            f"The precomputed X has shape {X.shape}. In fit it must be square, with a row and a "
            "column for each sample. Put several kernels on the last axis: "
            "np.stack(grams, axis=-1)."
        )


def take_block(X: Any, rows: Array, columns: Array) -> Any:
    """Cut the first two axes of precomputed kernels."""
    return X[rows][:, columns] if sparse.issparse(X) else X[np.ix_(rows, columns)]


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


_STEPS_PER_GROUP = 1000


def allowed_misses(trials: int, coverage: float, delta: float, grouped: bool) -> float | None:
    """The most failures whose limit is at most 1 - coverage; None if even 0 is too many."""
    steps = _STEPS_PER_GROUP if grouped else 1
    n_allowed = bisect_right(
        range(steps * trials),
        1 - coverage,
        key=lambda step: upper_limit((step / steps, trials), delta, grouped),
    )
    return (n_allowed - 1) / steps if n_allowed else None


def trials_needed(coverage: float, delta: float) -> int:
    """With no failure, both limits are 1 - delta ** (1 / trials)."""
    return math.ceil(math.log(delta) / math.log(coverage))


def cutoff(scores: Array, units: Array, allowed: float | None) -> float:
    """The least score such that the larger ones weigh at most `allowed`. Each unit weighs 1."""
    if allowed is None:
        return np.inf
    order = np.argsort(-scores)
    weights = 1 / np.bincount(units)[units[order]]
    n_outside = np.searchsorted(np.cumsum(weights), allowed, side="right")
    return float(scores[order[n_outside]])


def shortage(n_units: int, grouped: bool, coverage: float, delta: float) -> str:
    """Why so few held-out units prove no such coverage, and the remedy."""
    noun = "groups" if grouped else "rows"
    needed = trials_needed(coverage, delta)
    remedy = f"Pass holdout={needed} with more {noun} than that"
    if needed <= AUTO_LIMIT:
        remedy += f', or {round(needed / AUTO_SHARE):,} {noun} with holdout="auto"'
    return (
        f"A coverage of {coverage:g} at delta={delta:g} needs at least {needed:,} held-out "
        f"{noun}, and this fit had {n_units:,}. {remedy}; or lower coverage."
    )
