"""The guarantees of a fit, against their formulas written out plainly, and reference values."""

import re

import numpy as np
import pytest
from helpers import blobs, cancer, gaussians
from pytest import approx
from scipy.optimize import brentq
from scipy.special import ndtr, rel_entr
from scipy.stats import beta
from sklearn.datasets import make_moons
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from skmkl import MultiKernelSVC, MultiKernelSVCCV
from skmkl._guarantees import margin
from skmkl.bounds import _binomial, margin_bound
from skmkl.kernels import RBF, GaussianBank, Transformed

GAMMAS = [0.25, 1.0, 4.0]


def moons(n, seed=0):
    return make_moons(n, noise=0.2, random_state=seed)


def bank(gammas=GAMMAS, **options):
    return MultiKernelSVC([RBF(gamma) for gamma in gammas], **{"scaling": None, **options})


def kl_inverse(rate, budget):
    def excess(p):
        return rel_entr(rate, p) + rel_entr(1 - rate, 1 - p) - budget

    return brentq(excess, rate, 1 - 1e-15, xtol=1e-13) if excess(1 - 1e-15) > 0 else 1.0


@pytest.mark.parametrize(
    ("data", "gammas", "C", "expected"),
    [
        (cancer(), 2.0 ** np.arange(-5, 5) / 30, 0.1, (0.48, 4.0, 0.71, 0.408, 0.055)),
        (cancer(), 2.0 ** np.arange(-5, 5) / 30, 1, (0.48, 11.6, 0.98, 0.533, 0.030)),
        (moons(2000), 4.0 ** np.arange(-2, 3), 0.1, (0.45, 3.7, 0.43, 0.206, 0.029)),
    ],
)
def test_reference_values(data, gammas, C, expected):
    report = bank(gammas, C=C, n_draws=2000, tol=1e-6).fit(*data).bounds_
    chaos, corollary, chaos_bound, pac_bayes, span = expected
    assert report.chaos_complexity == approx(chaos, abs=0.025)
    assert report.corollary_4 == approx(corollary, rel=0.025)
    assert report.chaos == approx(chaos_bound, abs=0.01)
    assert sum(report.problems[0].variants["pac_bayes"][0].terms(np.log(10)).values()) == approx(
        pac_bayes, abs=1e-3
    )
    assert report.pac_bayes <= pac_bayes + 0.005
    assert report.span == approx(span, abs=0.002)


def test_chaos_bound_by_its_formula():
    X, y = moons(12)
    model = bank(p=2, C=3).fit(X, y)
    n, stack, q = 12, gaussians(X, X, GAMMAS), 2
    coef = np.zeros(n)
    coef[model.support_] = model.dual_coef_[0]
    size = np.linalg.norm(
        model.kernel_weights_ * np.sqrt(np.einsum("i,ijm,j->m", coef, stack, coef)), 4 / 3
    )
    signs = 1 - 2 * ((np.arange(2**n)[:, None] >> np.arange(n)) & 1)
    chaos = (np.einsum("ti,ijm,tj->tm", signs, stack, signs) - n) / (2 * n)
    average = np.sqrt(
        (3 ** (1 / q) + 2 * np.linalg.norm(np.maximum(chaos, 0), q, axis=1).mean()) / n
    )
    margins, values = (2 * y - 1) * model.decision_function(X), []
    for r in 2 ** (np.arange(40) / 4):
        j = abs(round(2 * r * model.intercept_[0] / size))
        confidence = np.sqrt(2 * np.log(60 * (j + 1) * (j + 2) / (0.9 * 0.05)) / n)
        values.append(
            np.clip(1 - r * margins / size, 0, 1).mean()
            + 2 * r * average
            + 0.5 / n**0.5
            + confidence
        )
    assert model.bounds_.chaos == approx(min(values))
    paper = margin_bound(margins, model.chaos_complexity_, 3**0.25, 1 / (2 * n * 3))
    assert model.bounds_.corollary_4 == approx(paper)
    assert model.generalization_bound_ == 1 and "complexity" in model.bounds_.reason


def test_kl_inverse_and_the_normal_table_err_upwards():
    rng = np.random.default_rng(0)
    rates, budgets = np.r_[0, rng.uniform(size=50) ** 3], 10 ** rng.uniform(-5, 1, 51)
    error = _binomial.kl_inverse(rates, budgets) - list(map(kl_inverse, rates, budgets))
    assert error.min() > -1e-11 and error.max() < 1e-7
    for z in rng.normal(scale=4, size=50):
        ours = margin._gibbs_losses(np.array([z]), np.ones(1), np.ones(1), np.zeros(1))
        assert 0 <= ours[0, 0] - ndtr(-z) < 1e-6


def test_learned_prior_in_explicit_coordinates(monkeypatch):
    """With a linear kernel the prior and the posterior are Gaussians in three dimensions."""
    X, y = moons(600)
    calls, tables = [], []
    learn, screen = margin._learned_prior_bound, margin.PacBayesBound.of
    monkeypatch.setattr(margin, "_PRIOR_TOL", 1e-9)
    monkeypatch.setattr(margin, "_learned_prior_bound", lambda *a: calls.append(a) or learn(*a))
    monkeypatch.setattr(margin.PacBayesBound, "of", lambda *a: tables.append(a) or screen(*a))
    model = MultiKernelSVC(["linear"], scaling=None, C=1).fit(X, y)
    (binary, first, second, _), (n_second, losses, costs, _) = calls[0], tables[-1]
    assert n_second == len(second) == 390 and sorted([*first, *second]) == list(range(600))
    w = np.r_[model.dual_coef_[0] @ X[model.support_], model.intercept_]
    order = binary.fit.sample.training.first  # the fit has its own order of the rows
    X, y = X[order], y[order]
    signs, variance = 2.0 * y - 1, X[first].var(axis=0).sum()
    exponent = round(np.log2(variance * np.sqrt(600 / 210)))
    t = 2.0**exponent / variance
    prior = SVC(kernel="linear", C=t, tol=1e-9).fit(X[first], y[first])
    units = np.sqrt([t, t, t * (X[first] ** 2).sum(axis=1).mean()])
    features = np.c_[X, np.ones(600)] * units
    difference = (w - np.r_[prior.coef_[0], prior.intercept_]) / units
    penalty = np.log(2 * 1.5 * (exponent + 1) * (exponent + 2) * losses.size)
    for k, precision in enumerate(margin._PRIOR_PRECISIONS):
        precision = np.eye(3) + precision * features[first].T @ features[first]
        spreads = np.sqrt(
            (features[second] @ np.linalg.inv(precision) * features[second]).sum(axis=1)
        )
        margins = (signs * model.decision_function(X))[second]
        for r, stretch in enumerate(margin._PRIOR_STRETCHES):
            divergence = stretch**2 / 2 * difference @ precision @ difference
            assert costs[k, 0, r] - penalty == approx(divergence, rel=2e-3)
            expected = ndtr(margin._PRIOR_SHIFTS[:, None] - stretch * margins / spreads).mean(
                axis=1
            )
            np.testing.assert_allclose(losses[k, :, r], expected, atol=1e-3)


def test_the_learned_prior_sees_the_second_rows_only_through_its_index(monkeypatch):
    """Times the variances of the first rows, its weights are on the list that has a penalty."""
    X, y = moons(300)
    calls, weigh = [], margin._prior_kernel_weights
    monkeypatch.setattr(margin, "_prior_kernel_weights", lambda *a: calls.append(a) or weigh(*a))
    bank(scaling="tail").fit(X, y, np.linspace(0.5, 2, 300))
    binary, first = calls[0]
    t, penalty = weigh(binary, first)
    rows = X[binary.fit.sample.training.first][first]
    scaled = t * (1 - gaussians(rows, rows, GAMMAS).mean(axis=(0, 1)))
    exponent, units = np.log2(scaled.sum()), 12.25 * scaled / scaled.sum() - 0.25 / 3
    np.testing.assert_allclose([exponent, *units], np.round([exponent, *units]), atol=1e-9)
    assert penalty == approx(np.log(91 * 1.5 * (abs(exponent) + 1) * (abs(exponent) + 2)))


def test_printed_bounds_are_rounded_up():
    report = bank(C=0.1).fit(*moons(300)).bounds_
    for delta in 0.1, 0.05, 0.02, 0.01:
        restated = report.at(delta)
        printed = re.findall(r"(?:at most|chaos|PAC-Bayes|support) +(\d\.\d{3})", str(restated))
        exact = [float(restated), restated.chaos, restated.pac_bayes, restated.support]
        excess = np.array(printed, dtype=float) - exact
        assert (excess >= 0).all() and (excess < 0.001).all()


def test_moons_are_certified_within_a_few_times_their_error():
    model = MultiKernelSVC(C=0.1, scaling="variance").fit(*moons(2000))
    assert 1 - model.score(*moons(20_000, 1)) < model.generalization_bound_ < 0.15


@pytest.mark.parametrize("C", [0.01, 1, 100])
def test_random_labels_are_not_certified(C):
    X, _ = moons(600)
    y = np.random.default_rng(0).integers(2, size=600)
    assert MultiKernelSVC(C=C).fit(X, y).generalization_bound_ > 0.5


@pytest.mark.parametrize("kernels", ["auto", ["linear"]])
def test_random_labels_on_more_columns_than_rows_are_not_certified(kernels):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 400)), rng.integers(2, size=200)
    model = MultiKernelSVC(kernels, C=100).fit(X, y)
    assert model.score(X, y) == 1
    assert min(model.bounds_.chaos, model.bounds_.pac_bayes, model.bounds_.support) > 0.5


@pytest.mark.parametrize("method", ["tightest", "chaos", "pac_bayes", "support"])
def test_restating_equals_refitting(method):
    X, y = moons(500)
    model = bank(C=0.1, bound=method).fit(X, y)
    half, quarter = model.bounds_.at(0.025), model.bounds_.at(0.0125)
    tightest = min(quarter.chaos, half.pac_bayes, quarter.support)
    expected = tightest if method == "tightest" else getattr(model.bounds_, method)
    assert model.generalization_bound_ == approx(min(expected, 1))
    refit = bank(C=0.1, bound=method, delta=0.001).fit(X, y)
    assert float(model.bounds_.at(0.01, n_candidates=10)) == approx(refit.generalization_bound_)
    assert refit.generalization_bound_ > model.generalization_bound_


def test_choices_made_on_the_rows_have_a_penalty():
    X, y = moons(500)
    gammas = GaussianBank().fit(X).gammas_
    index = abs(8 * np.log2(gammas[3]))
    fixed = MultiKernelSVC([GaussianBank(gammas)], C=0.1).fit(X, y).bounds_
    learned = MultiKernelSVC(C=0.1).fit(X, y).bounds_
    paid = fixed.at(0.05 / (1.5 * (index + 1) * (index + 2)))
    assert (learned.chaos, learned.pac_bayes) == approx((paid.chaos, paid.pac_bayes))
    searched = MultiKernelSVCCV(Cs=[0.1], ps=[1, 2], cv="span").fit(X, y)
    alone = MultiKernelSVC(C=0.1, p=searched.p_).fit(X, y).bounds_
    assert searched.bounds_.chaos == approx(alone.at(n_candidates=2).chaos)


def test_kernels_of_unequal_size_are_tried_at_like_sizes():
    X, y = moons(180)
    stack = gaussians(X, X, GAMMAS)
    like, unlike = (
        MultiKernelSVC("precomputed", C=0.1).fit(stack * s, y) for s in (1, [1, 1, 2.0**-12])
    )
    assert like.bounds_.pac_bayes < unlike.bounds_.pac_bayes < like.bounds_.pac_bayes + 0.1


def test_rows_of_weight_zero_count_against_the_bound():
    X, y = moons(800)
    flipped = np.where(np.arange(800) < 400, y, 1 - y)
    model = bank(C=0.1).fit(X, flipped, np.arange(800) < 400)
    assert model.bounds_.n_samples == 800 and model.generalization_bound_ > 0.5
    assert model.bounds_.span < 0.1


def three_clusters(n=180):
    y = np.arange(n) % 3
    return np.random.default_rng(0).normal(size=(n, 2)) * 0.2 + np.eye(3, 2)[y] * 2, y


def test_one_vs_one_adds_each_pair_times_its_frequency():
    X, y = three_clusters()
    options = {"C": 0.1, "share_weights": False, "tol": 1e-8}
    pairs = [bank(delta=0.05 / 6, **options).fit(X[y != k], y[y != k]) for k in range(3)]
    expected = sum(pair.bounds_.pac_bayes for pair in pairs) * beta.ppf(1 - 0.05 / 6, 121, 60)
    assert bank(**options).fit(X, y).bounds_.pac_bayes == approx(expected, rel=1e-3)


def test_one_vs_rest_adds_the_binary_bounds():
    X, y = three_clusters()
    options = {"C": 0.1, "share_weights": False, "tol": 1e-8}
    expected = sum(
        bank(delta=0.05 / 3, **options).fit(X, y == k).bounds_.pac_bayes for k in range(3)
    )
    assert bank(multi_class="ovr", **options).fit(X, y).bounds_.pac_bayes == approx(
        expected, rel=1e-3
    )


def test_a_class_that_is_never_predicted_adds_its_frequency():
    report = bank(class_weight={2: 0}).fit(*three_clusters()).bounds_
    assert report.terms["pac_bayes"]["unpredicted classes"] == approx(
        beta.ppf(1 - 0.05 / 3, 61, 120)
    )


def test_the_report_says_what_it_cannot_cover():
    X, y = blobs(40, 4)
    text = str(MultiKernelSVC([Transformed(StandardScaler())]).fit(X, y).bounds_)
    for phrase in (
        "Not met here: the fitted StandardScaler",
        "Why it is 1",
        "holdout_bound",
        "no guarantee",
    ):
        assert phrase in text
    signed = MultiKernelSVC(positive=False).fit(*blobs(30)).bounds_
    assert np.isnan(signed.corollary_4) and "non-negative hull" in str(signed)
    assert not hasattr(MultiKernelSVC(bound=None).fit(X, y), "generalization_bound_")
