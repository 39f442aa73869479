"""The rows that a search looks at, so that only its last fit pays for all of them."""

from dataclasses import replace

import numpy as np

from .._data.hashing import scramble
from .._fit.params import Params
from .._fit.sample import Sample, on_fitted_kernels, subsample
from .._fit.tasks import Task
from .._utils.arrays import Array, spread
from .._utils.limits import LIMITS

# A search on slightly fewer rows would save less than the last fit loses in its warm start.
_LEAST_SAVING = 1.5
_LEAST_OF_A_CLASS = 10
# Groups are drawn whole, or in pieces of about this many rows, so that a sample has enough of them.
_PIECE_ROWS = 32
# Megabytes for a solver to hold all the rows of a search. With fewer it would take other steps,
# stop elsewhere within its tolerance, and break a near tie between candidates the other way.
LEAST_CACHE = 64


def search_rows(task: Task, y: Array, weights: Array, groups: Array | None = None) -> Array | None:
    """Return a sample of the distinct rows with every class in it, or None if they are few.

    Rows of features are in the order of their hashes, so an even spread is a random one.
    """
    live = np.flatnonzero(weights)
    if len(live) <= _LEAST_SAVING * LIMITS.search_rows:
        return None
    if groups is not None:
        n_pieces = np.bincount(groups[live])[groups[live]] // _PIECE_ROWS + 1
        pieces = groups[live] + len(y) * (live % n_pieces)
        live = live[np.argsort(scramble(pieces.astype(np.uint64)), kind="stable")]
    strata = task.strata(y[live])
    kept = []
    for stratum in np.unique(strata):
        own = live[strata == stratum]
        count = max(round(LIMITS.search_rows / len(live) * len(own)), _LEAST_OF_A_CLASS)
        kept.append(own[spread(len(own), count)] if groups is None else own[:count])
    return np.sort(np.concatenate(kept))


def search_sample(
    params: Params, task: Task, sample: Sample, on_exact_kernels: bool
) -> tuple[Params, Sample, Array]:
    """The sample of the `search_rows`, its parameters, and where its merged rows are in `sample`.

    With `on_exact_kernels`, a part keeps the whole sample's kernels and does not approximate them.
    """
    rows, first = sample.rows, sample.training.first
    groups = None if rows.groups is None else rows.groups[first]
    _, points = np.unique(sample.training.keys[first], return_inverse=True)
    if groups is None and points.max() + 1 < len(points):
        groups = points  # without its other targets, a point would seem to be free of noise
    kept = search_rows(task, sample.y, sample.weights, groups)
    if kept is None:
        return params, _with_room(sample), np.arange(len(first))
    if not on_exact_kernels:
        given = np.flatnonzero(np.isin(sample.inverse, kept))
        part = compact_subsample(params, task, sample, given)
        return params, part, sample.inverse[part.training.first]
    weights = np.bincount(sample.inverse, rows.weights)[kept]
    params = replace(params, approximation_rank=None)
    part = on_fitted_kernels(params, task, rows.take(first[kept], weights), sample.views)
    return params, part, kept[part.training.first]


def compact_subsample(params: Params, task: Task, sample: Sample, positions: Array) -> Sample:
    """A `subsample` whose Gram has no other rows."""
    part = subsample(params, task, sample, sample.rows.subset(positions))
    return _with_room(_without_idle_rows(part))


def restricted(sample: Sample, kept: Array) -> Sample:
    """Some of the distinct rows, under the kernels and class weights of all of them."""
    weights = sample.row_weights * np.isin(sample.inverse, kept)
    return _without_idle_rows(replace(sample, row_weights=weights))


def _with_room(sample: Sample) -> Sample:
    gram = sample.gram.with_cache_of_at_least(LEAST_CACHE).for_repeated_use()
    if gram is sample.gram:
        return sample
    return replace(sample, training=replace(sample.training, gram=gram))


def _without_idle_rows(sample: Sample) -> Sample:
    """Drop the rows of no weight from the Gram. They then map to row 0, so use it for no bound."""
    training, live = sample.training, np.flatnonzero(sample.weights)
    positions = np.zeros(len(sample.weights), dtype=np.intp)
    positions[live] = np.arange(len(live))
    training = replace(
        training,
        gram=training.gram.take(live),
        first=training.first[live],
        inverse=positions[training.inverse],
    )
    return replace(sample, training=training)
