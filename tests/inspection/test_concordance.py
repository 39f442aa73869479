"""The statistic behind view_significance, and its folds."""

from itertools import permutations

import numpy as np
import pytest
from pytest import approx
from scipy.stats import mannwhitneyu, pearsonr, rankdata, spearmanr
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit

from skmkl._validation.concordance import Concordance, _ranks, _shuffled_variance, forward_folds


def gain(targets, scores, baseline=None, units=None):
    """On one fold."""
    targets, scores = (np.reshape(a, (len(a), -1)) for a in (targets, scores))
    baseline = None if baseline is None else baseline[:, None]
    units = np.arange(len(scores)) if units is None else units
    return Concordance(targets, units, 0 * units, 0.95).gain(scores, baseline)


@pytest.mark.parametrize("seed", range(5))
def test_concordance_is_the_auc_or_spearmans_correlation(seed):
    rng = np.random.default_rng(seed)
    y, target = rng.permutation(60) % 3, rng.normal(size=60)
    classes = y[:, None] == np.arange(3)
    scores = (classes + rng.normal(size=(60, 3))).round(1)
    assert 0.5 + gain(classes, scores).value == approx(roc_auc_score(classes, scores))
    noisy = target + rng.normal(size=60)
    assert gain(target, noisy).value == approx(spearmanr(target, noisy).statistic)
    better = roc_auc_score(y == 0, scores[:, 0]) - roc_auc_score(y == 0, noisy)
    assert gain(y == 0, scores[:, 0], noisy).value == approx(better)


def test_the_p_value_is_close_to_mann_and_whitneys():
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2 == 0
    scores = 0.35 * y + rng.normal(size=200)
    theirs = mannwhitneyu(scores[y], scores[~y], alternative="greater", use_continuity=False)
    assert theirs.pvalue < gain(y, scores).p < 1.2 * theirs.pvalue


def test_the_variance_under_shuffling_by_enumeration():
    rng = np.random.default_rng(0)
    codes, ranks = _ranks(rng.integers(3, size=(6, 2))), _ranks(rng.normal(size=(6, 2)))
    sums = [np.sum(codes * ranks[list(order)]) for order in permutations(range(6))]
    assert _shuffled_variance(codes, ranks, np.arange(6)) == approx(np.var(sums))


def test_copies_within_a_group_are_no_evidence():
    rng = np.random.default_rng(0)
    y, units = np.arange(30) % 2, np.arange(30).repeat(5)
    scores = y + rng.normal(size=30)
    once, copied = gain(y, scores), gain(y[units], scores[units], units=units)
    assert copied == approx(once)


def test_rare_flags_and_a_rare_class_keep_the_level():
    rng, y = np.random.default_rng(0), np.arange(70) < 10
    p = [gain(y, -1.0 * (rng.random(70) < 0.1)).p for _ in range(300)]
    assert np.mean(np.array(p) < 0.05) <= 0.05


def test_the_partial_test_is_close_to_a_regression_on_ranks():
    rng = np.random.default_rng(0)
    rest, own, noise = rng.normal(size=(3, 300, 1))
    own = own + rest
    target = rest + 0.1 * own + noise
    design = np.c_[np.ones(300), rankdata(rest)]
    left = [
        rankdata(a) - design @ np.linalg.lstsq(design, rankdata(a), None)[0] for a in (own, target)
    ]
    test = Concordance(target, np.arange(300), np.zeros(300), 0.95)
    expected = pearsonr(*left, alternative="greater").pvalue
    assert test.partial_p(own, rest) == approx(expected, rel=0.1)
    assert test.partial_p(rest, rest) == 1


@pytest.mark.parametrize("n_positive", [4, 25])
def test_intervals_cover_the_true_auc(n_positive):
    rng = np.random.default_rng(0)
    y, truth = np.arange(50) < n_positive, 0.8556 - 0.5  # Phi(1.5 / sqrt(2))
    gains = [gain(y, 1.5 * y + rng.normal(size=50)) for _ in range(300)]
    assert np.mean([each.low <= truth <= each.high for each in gains]) > 0.93
    assert gain(y, 1.0 * y).low < 0.499


@pytest.mark.parametrize(
    "cv", [1, 5, KFold(4, shuffle=True, random_state=0), GroupKFold(4), TimeSeriesSplit(3)], ids=str
)
def test_no_fold_trains_on_its_own_rows_or_a_later_folds(cv):
    y = np.random.default_rng(0).permutation(80) % 3
    grouped = isinstance(cv, int | GroupKFold)
    units = np.arange(80) // (2 if grouped else 1)
    folds = forward_folds(cv, y, y, units if grouped else None, 0)
    assert len(folds) == (cv if isinstance(cv, int) else 3)
    for k, (train, _) in enumerate(folds):
        later = np.concatenate([test for _, test in folds[k:]])
        assert len(set(later)) == len(later) and not set(units[train]) & set(units[later])
        assert set(y[train]) == {0, 1, 2}


@pytest.mark.parametrize(
    "cv, message",
    [
        (ShuffleSplit(5, test_size=0.5, random_state=0), "more than once"),
        (KFold(4, shuffle=True, random_state=0), "GroupKFold"),
        (0, "cv must be an integer"),
        (2.5, "cv must be an integer"),
    ],
)
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored by KFold")
def test_folds_that_would_break_the_test_are_refused(cv, message):
    y = np.arange(40) % 2
    with pytest.raises(ValueError, match=message):
        forward_folds(cv, y, y, np.arange(40) // 2 if "Group" in message else None, 0)
