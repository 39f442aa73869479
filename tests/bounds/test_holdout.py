"""The Clopper-Pearson limit and the held-out bound."""

import math

import numpy as np
import pytest

from skmkl.bounds import binomial_upper_limit, holdout_bound


def binomial_mass(k, n, p):
    return math.comb(n, k) * p**k * (1 - p) ** (n - k)


@pytest.mark.parametrize(
    "k, n, delta, expected",
    [
        (0, 2, 0.25, 0.5),  # (1 - p)^2 = 1/4
        (1, 2, 0.19, 0.9),  # 1 - p^2 = 0.19
        (1, 3, 0.5, 0.5),  # by symmetry
        (0, 100, 1e-100, 0.9),  # 1 - delta rounds to 1
        (4, 4, 0.05, 1.0),
        (0, 0, 0.05, 1.0),
    ],
)
def test_limit_by_hand(k, n, delta, expected):
    assert binomial_upper_limit(k, n, delta) == pytest.approx(expected)


def test_limit_leaves_delta_in_the_tail():
    rng = np.random.default_rng(0)
    for n in rng.integers(1, 60, size=20):
        k, delta = rng.integers(n), rng.uniform(0.001, 0.5)
        limit = binomial_upper_limit(k, n, delta)
        assert sum(binomial_mass(i, n, limit) for i in range(k + 1)) == pytest.approx(delta)


@pytest.mark.parametrize("n", [1, 7, 40])
def test_coverage_by_enumeration(n):
    limits = [binomial_upper_limit(k, n, 0.1) for k in range(n + 1)]
    assert np.all(np.diff(limits) > 0)
    for p in np.linspace(0, 1, 101):
        assert sum(binomial_mass(k, n, p) for k in range(n + 1) if limits[k] < p) <= 0.1 + 1e-12


@pytest.mark.parametrize(
    "labels",
    [[0, 1], [0.0, 1.0], [False, True], ["a", "b"], np.array(["a", "b"], dtype=object)],
)
def test_holdout_bound_by_hand(labels):
    assert holdout_bound(labels, labels, delta=0.25) == pytest.approx(0.5)
    assert holdout_bound(labels, [labels[0]] * 2, delta=0.19) == pytest.approx(0.9)
    assert holdout_bound(labels, labels[::-1]) == 1.0


def test_candidates_share_delta():
    assert holdout_bound([0, 1], [0, 1], delta=0.75, n_candidates=3) == pytest.approx(0.5)


def test_classes_share_delta():
    bounds = holdout_bound(list("aabbc"), list("aabzb"), delta=0.57, per_class=True)
    assert bounds == pytest.approx({"a": 1 - math.sqrt(0.19), "b": 0.9, "c": 1.0})
    assert all(type(label) is str for label in bounds)
    both = holdout_bound([0, 1], [0, 1], delta=0.4, n_candidates=2, per_class=True)
    assert both == pytest.approx({0: 0.9, 1: 0.9})


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((3, 2, 0.05), "cannot occur"),
        ((-1, 2, 0.05), "k must be .*got -1"),
        ((0.5, 2, 0.05), "k must be .*got 0.5"),
        ((0, 2.5, 0.05), "n must be .*got 2.5"),
        ((0, 2, 0.0), "delta must be .*got 0.0"),
        ((0, 2, 95), "delta must be .*got 95"),
    ],
)
def test_limit_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        binomial_upper_limit(*arguments)


@pytest.mark.parametrize(
    "y_true, y_pred, options, message",
    [
        ([], [], {}, "y_true has shape"),
        ([0, 1], [[0], [1]], {}, "y_pred has shape"),
        ([0, 1], [0], {}, "same rows"),
        ([0, 1], [0.2, 0.9], {}, "rather than scores"),
        ([0, np.nan], [0, 1], {}, "contains nan"),
        ([None], [0], {}, "contains None"),
        (["a", None], ["a", "b"], {}, "missing labels"),
        (["0", "1"], [0, 1], {}, "Encode the labels"),
        ([0, 1], [0, 1], {"n_candidates": 0}, "n_candidates must be .*got 0"),
        ([0, 1], [0, 1], {"delta": 1.5, "n_candidates": 2}, "delta must be .*got 1.5"),
    ],
)
def test_holdout_bound_refuses(y_true, y_pred, options, message):
    with pytest.raises(ValueError, match=message):
        holdout_bound(y_true, y_pred, **options)
