"""Votes and probabilities from the scores of pairs of classes."""

import pickle
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import softmax

from skmkl._model.model import Multiclass, _with_winners_first


def one_vs_one(n_classes, live):
    return Multiclass(n_classes, tuple(combinations(live, 2)))


@pytest.mark.parametrize("live", [[0, 3], [0, 1, 2, 3, 4], [1, 2, 4]])
def test_consistent_pairs_give_back_their_probabilities(live):
    logits = np.full((50, 5), -np.inf)
    logits[:, live] = 3 * np.random.default_rng(0).normal(size=(50, len(live)))
    plan = one_vs_one(5, live)
    scores = np.column_stack([logits[:, high] - logits[:, low] for low, high in plan.pairs])
    assert_allclose(plan.probabilities(scores), softmax(logits, axis=1), atol=1e-12)


@pytest.mark.parametrize("size", [0, 1e-18, 1, 1e4])
@pytest.mark.parametrize("n_classes", [2, 3, 7])
def test_the_most_probable_class_is_the_one_with_most_votes(size, n_classes):
    plan = one_vs_one(n_classes, range(n_classes))
    scores = size * np.random.default_rng(0).normal(size=(4000, len(plan.pairs)))
    votes = np.zeros((4000, n_classes))
    for (low, high), column in zip(plan.pairs, scores.T, strict=True):
        votes[np.arange(4000), np.where(column > 0, high, low)] += 1
    probabilities = plan.probabilities(scores)
    counted = np.eye(2)[plan.predict(scores)] if n_classes == 2 else plan.decision_function(scores)
    assert_array_equal(counted.round(), votes)
    assert_array_equal(probabilities.argmax(axis=1), plan.predict(scores))
    assert_allclose(probabilities.sum(axis=1), 1)
    assert probabilities.min() >= 0


def test_probabilities_yield_to_the_vote_by_the_least_change():
    for given in np.random.default_rng(0).dirichlet(np.ones(5), size=10):
        nearest = minimize(
            lambda p, given=given: np.sum((p - given) ** 2),
            given,
            constraints={"type": "ineq", "fun": lambda p: p[2] - p},
            tol=1e-12,
        )
        found = _with_winners_first(given[None].copy(), np.array([2]))
        assert_allclose(found[0], nearest.x, atol=1e-6)


def test_predicting_leaves_the_pickle_as_it_was():
    plan = one_vs_one(3, range(3))
    before = pickle.dumps(plan)
    plan.predict(np.ones((1, 3)))
    assert pickle.dumps(plan) == before
