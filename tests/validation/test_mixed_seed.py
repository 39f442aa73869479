"""The seed into which a hash of the rows is mixed."""

import numpy as np
from scipy.stats import kstest

from skmkl._data.hashing import mixed_seed, row_keys


def test_it_follows_the_seed_the_rows_and_their_targets_but_not_their_order():
    rng = np.random.default_rng(0)
    keys, y = row_keys(rng.normal(size=(30, 2))), np.arange(30) % 2
    order = rng.permutation(30)
    seed = mixed_seed(0, keys, y)
    assert mixed_seed(0, keys[order], y[order]) == seed
    others = mixed_seed(1, keys, y), mixed_seed(0, keys[1:], y[1:]), mixed_seed(0, keys, y[order])
    assert len({seed, *others}) == 4


def test_it_is_uniform_over_samples_that_differ_in_one_cell():
    seeds = [mixed_seed(0, row_keys(np.array([1.0, 2.0, k]))) for k in range(500)]
    assert kstest(np.array(seeds) / 2**32, "uniform").pvalue > 0.001
