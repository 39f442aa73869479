"""Leave-one-out scores of rows that may have copies."""

import numpy as np

from ..._data.tables import take_rows
from ..._fit.leave_one_out import leave_one_out_scores, training_scores
from ..._fit.result import Fit
from ..._fit.sample import Sample
from ..._fit.tasks import Classification, Supervised
from ..._utils.arrays import Array
from ..held_out import HeldOut
from ..paths import C_of

# The mean number of copies of a row, below and above which they are taken for separate draws.
_FEW_COPIES, _MANY_COPIES = 1.25, 8


def shares_of_one_draw(task: Supervised, sample: Sample) -> Array:
    """The share of each distinct row's weight that leaves with one row.

    Copies made by resampling must leave together. Copies are taken for separate draws if their
    features also come with another target, if they are rare in their class, or if the table has
    so few distinct rows that a new one will be a copy too.
    """
    given, live = sample.rows.weights, np.flatnonzero(sample.weights)
    are_counts = (given == given.round()).all() and given[given > 0].min() == 1
    copies = np.bincount(sample.inverse, given if are_counts else given > 0)[live]
    shares = np.ones(len(sample.weights))
    if (copies == 1).all():
        return shares
    keys = sample.views.kernel.row_keys(take_rows(sample.rows.X, sample.training.first[live]))
    _, points, n_targets = np.unique(keys, return_inverse=True, return_counts=True)
    labels = sample.y[live] if isinstance(task, Classification) else np.zeros(len(live), int)
    are_rare = np.bincount(labels, copies) <= _FEW_COPIES * np.bincount(labels)
    is_saturated = copies.sum() >= _MANY_COPIES * len(n_targets)
    is_drawn = (n_targets[points] > 1) | are_rare[labels] | is_saturated
    shares[live[is_drawn]] = 1 / copies[is_drawn]
    return shares


def leaving_one_out(fitted: Fit, shares: Array | None) -> HeldOut:
    """By the spans. `shares` are the `shares_of_one_draw`; None leaves every copy out."""
    sample, seen = fitted.sample, training_scores(fitted)
    scores, _ = leave_one_out_scores(fitted, seen)
    if shares is not None and shares.min() < 1:
        seen = seen + fitted.intercepts[:, None]
        for k, (problem, iterate) in enumerate(zip(fitted.problems, fitted.iterates, strict=True)):
            # Without a row of span S and curvature h, its score moves by a S. Without a share s of
            # it, by s a S / (1 + (1 - s) h S): that is Sherman and Morrison's formula.
            rows, share = problem.rows, shares[problem.rows]
            shift = seen[k, rows] - scores[k, rows]
            spans = np.divide(shift, iterate.coef, np.zeros(len(rows)), where=iterate.coef != 0)
            with np.errstate(divide="ignore"):  # a coefficient on its limit has no leverage
                leverage = spans / problem.curvature(iterate.coef)
            scores[k, rows] = seen[k, rows] - share * shift / (1 + (1 - share) * leverage)
    live = np.flatnonzero(sample.weights)
    return HeldOut(C_of(fitted), scores.T[live], sample.y[live], sample.weights[live], fitted)
