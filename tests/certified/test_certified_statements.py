"""The wrappers' figures, against scipy's distributions and direct counts."""

import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq
from scipy.special import rel_entr
from scipy.stats import beta, binom
from sklearn.datasets import make_classification, make_regression
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skmkl import CertifiedClassifier, CertifiedRegressor, MultiKernelSVC
from skmkl._certified.split import ConformalScores
from skmkl.bounds import HoldoutReport

X, y = make_classification(400, 6, n_informative=4, n_classes=3, random_state=0)
Z, target = make_regression(600, 4, noise=10, random_state=0)


def binomial_limit(wrong, delta):
    return beta.ppf(1 - delta, wrong.sum() + 1, (~wrong).sum())


def group_limit(wrong, groups, delta):
    shares = [wrong[groups == group].mean() for group in set(groups)]
    r, budget = np.mean(shares), np.log(1 / delta) / len(shares)
    return brentq(lambda p: rel_entr(r, p) + rel_entr(1 - r, 1 - p) - budget, r, 1 - 1e-12)


def uneven_groups(n_rows):
    return (np.random.default_rng(0).random(n_rows) ** 2 * n_rows / 2).astype(int)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(("delta", "n_candidates"), [(None, 1), (0.01, 7)])
def test_error_recall_and_precision(grouped, delta, n_candidates):
    groups, labels = uneven_groups(len(y)), np.array(["a", "b", "c"])[y]
    model = CertifiedClassifier(GaussianNB(), delta=0.1)
    model.fit(X, labels, groups=groups if grouped else None)
    held = model.holdout_
    truth, calls = labels[held], model.predict(X[held])
    wrong = truth != calls

    def limit(rows, share):
        if grouped:
            return group_limit(wrong[rows], groups[held][rows], share)
        return binomial_limit(wrong[rows], share)

    report, share = model.bounds_.at(delta, n_candidates), (delta or 0.1) / n_candidates
    assert model.generalization_bound_ == pytest.approx(limit(slice(None), 0.1))
    assert float(report) == report.unclipped == pytest.approx(limit(slice(None), share))
    assert report.recall == pytest.approx({c: 1 - limit(truth == c, share / 6) for c in "abc"})
    assert report.precision == pytest.approx({c: 1 - limit(calls == c, share / 6) for c in "abc"})
    assert sum(report.terms["holdout"].values()) == pytest.approx(float(report))
    assert report.n_samples == len(held) and report.reason is None
    assert grouped or report.holdout_error == pytest.approx(wrong.mean())


@pytest.mark.parametrize("n_groups", [None, 30])
def test_exact_chance_of_failure(n_groups):
    """Groups that are all right or all wrong are the worst case, and their count is binomial."""
    shared = {"delta": 0.05, "n_samples": 30, "n_groups": n_groups, "misses": {}, "wrong_calls": {}}
    bounds = np.array([float(HoldoutReport(errors=(k, 30), **shared)) for k in range(31)])
    for error in np.minimum(bounds + 1e-9, 1):
        assert binom.pmf(np.arange(31), 30, error)[bounds < error].sum() <= 0.05


@pytest.mark.parametrize(("coverage", "delta"), [(0.9, 0.05), (0.5, 0.2), (0.97, 0.02)])
def test_radius_is_an_order_statistic(coverage, delta):
    model = CertifiedRegressor(Ridge(), coverage=coverage, delta=delta).fit(Z, target)
    held = model.holdout_
    residuals = np.sort(np.abs(target[held] - model.predict(Z[held])))[::-1]
    j = max(k for k in range(150) if binom.cdf(k, 150, 1 - coverage) <= delta)
    assert model.radius_ == model.bounds_.radius == pytest.approx(residuals[j], rel=1e-14)
    assert model.bounds_.coverage >= coverage
    assert_allclose(
        model.predict_interval(Z), model.predict(Z)[:, None] + residuals[j] * np.r_[-1, 1]
    )
    stricter = model.bounds_.at(0.01, n_candidates=4)
    assert stricter.radius == model.radius_
    assert stricter.coverage == pytest.approx(beta.ppf(0.0025, 150 - j, j + 1))


def test_radius_with_groups_is_the_smallest_that_is_proved():
    groups = uneven_groups(len(target))
    model = CertifiedRegressor(Ridge(), coverage=0.8).fit(Z, target, groups=groups)
    held = model.holdout_
    residuals = np.abs(target[held] - model.predict(Z[held]))
    proved = [t for t in residuals if group_limit(residuals > t, groups[held], 0.05) <= 0.2]
    assert model.radius_ == pytest.approx(min(proved))
    assert model.bounds_.coverage >= 0.8


def test_tied_targets_are_not_lost_to_rounding():
    for centre, value in np.random.default_rng(0).normal(size=(40, 2)):
        model = CertifiedRegressor(DummyRegressor(strategy="constant", constant=centre))
        low, high = model.fit(Z, np.full(len(Z), value)).predict_interval(Z[:1])[0]
        assert low <= value <= high


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(("coverage", "delta"), [(0.9, 0.05), (0.99, 0.01), (0.6, 0.3)])
def test_the_rows_said_to_be_needed_are_needed(coverage, delta, grouped):
    def held_out(n_units):
        return ConformalScores(np.zeros(n_units), np.arange(n_units), grouped, delta)

    needed = int(re.search(r"holdout=(\d+)", held_out(1).shortage(coverage))[1])
    enough, too_few = held_out(needed), held_out(needed - 1)
    assert enough.shortage(coverage) is None and enough.cutoff(coverage)[0] == 0
    assert too_few.shortage(coverage) and too_few.cutoff(coverage)[0] == np.inf


def test_too_few_rows_give_infinite_intervals_and_the_remedy():
    with pytest.warns(UserWarning, match="at least 29 held-out rows.*had 10.*116 rows"):
        model = CertifiedRegressor(Ridge()).fit(Z[:40], target[:40])
    assert_array_equal(model.predict_interval(Z[:1]), [[-np.inf, np.inf]])
    assert "holdout=29" in model.bounds_.reason and model.bounds_.coverage == 1
    assert repr(model.bounds_).startswith("The intervals are infinite")
    assert np.isfinite(model.fit(Z[:116], target[:116]).radius_)
    assert np.isfinite(model.set_params(holdout=29).fit(Z[:40], target[:40]).radius_)


def test_predictions_that_are_not_numbers_count_as_misses():
    class Gaps(Ridge):
        def predict(self, X):
            return np.where(X[:, 0] > 0, np.nan, super().predict(X))

    with pytest.warns(UserWarning, match="NaN or infinite"):
        model = CertifiedRegressor(Gaps()).fit(Z, target)
    low, high = model.predict_interval(Z).T
    assert model.radius_ == np.inf
    assert np.mean((low <= target) & (target <= high)) == model.bounds_.coverage == 1


def test_shuffled_labels_and_many_columns_find_nothing():
    pipeline = make_pipeline(SelectKBest(k=10), GaussianNB())
    bounds = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        model = CertifiedClassifier(pipeline, random_state=seed)
        model.fit(rng.normal(size=(80, 1600)), rng.permutation(80) % 2)
        bounds.append(model.generalization_bound_)
    assert np.mean(np.array(bounds) < 0.5) <= 0.1 and np.mean(bounds) > 0.6


@pytest.fixture
def fixed_draw(monkeypatch):
    """The same positions are held out whatever the rows hold."""
    monkeypatch.setattr("skmkl._certified.wrapper.mixed_seed", lambda seed, *rows: seed)


def test_groups_of_near_copies_find_nothing():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(40), 10)
    rows = rng.normal(size=(40, 5))[groups] + 0.01 * rng.normal(size=(400, 5))
    model = CertifiedClassifier(KNeighborsClassifier(1))
    assert model.fit(rows, groups % 2, groups=groups).generalization_bound_ > 0.5
    assert model.bounds_.n_groups == 10
    assert not set(groups[model.holdout_]) & set(np.delete(groups, model.holdout_))


@pytest.mark.parametrize(
    ("wrapper", "last", "grid"),
    [
        (CertifiedClassifier, LogisticRegression(), {"logisticregression__C": [0.1, 1]}),
        (CertifiedRegressor, Ridge(), {"ridge__alpha": [0.1, 1]}),
    ],
)
def test_the_model_takes_nothing_from_held_out_rows(wrapper, last, grid, fixed_draw):
    search = GridSearchCV(make_pipeline(StandardScaler(), last), grid, cv=2)
    name = f"{type(last).__name__.lower()}__sample_weight"
    rows, labels, weights = X.copy(), y.copy(), np.linspace(1, 2, len(y))
    first = wrapper(search).fit(rows, labels, **{name: weights})
    held = first.holdout_
    rows[held], labels[held], weights[held] = 1e3 * rows[held], 0, 50
    second = wrapper(search).fit(rows, labels, **{name: weights})
    assert_array_equal(second.holdout_, held)
    assert_array_equal(
        first.estimator_.best_estimator_[-1].coef_, second.estimator_.best_estimator_[-1].coef_
    )
    assert_array_equal(first.predict(X), second.predict(X))


def test_a_label_that_was_only_held_out(fixed_draw):
    model = CertifiedClassifier(GaussianNB()).fit(X, y)
    labels = y.copy()
    labels[model.holdout_[:5]] = 9
    assert "Only held-out rows are of the classes [9]" in model.fit(X, labels).bounds_.notes[-1]
    assert model.classes_.tolist() == [0, 1, 2]
    assert model.bounds_.recall[9] == model.bounds_.precision[9] == 0
    wrong = model.predict(X[model.holdout_]) != labels[model.holdout_]
    assert model.generalization_bound_ == pytest.approx(binomial_limit(wrong, 0.05))


def test_a_label_that_was_never_held_out(fixed_draw):
    model = CertifiedClassifier(DummyClassifier()).fit(X, y)
    labels = y.copy()
    labels[np.delete(np.arange(len(y)), model.holdout_)[:3]] = 9
    report = model.fit(X, labels).bounds_
    assert report.recall[9] == report.precision[9] == 0
    assert "No held-out row is of the classes [9]" in report.notes[-1]


def test_one_class_left_to_fit_on(fixed_draw):
    labels = np.zeros(len(y), dtype=int)
    labels[CertifiedClassifier(DummyClassifier()).fit(X, y).holdout_] = 1
    with pytest.raises(ValueError, match=r"classes \[1\] was held out.*lower holdout"):
        CertifiedClassifier(LogisticRegression()).fit(X, labels)
    report = CertifiedClassifier(DummyClassifier()).fit(X, labels).bounds_
    assert float(report) == 1 and "wrong on all 100" in report.reason
    assert "Why it is 1" in repr(report)


def test_frozen_parts_are_named_on_the_first_line():
    scaler, final = FrozenEstimator(StandardScaler().fit(X)), GaussianNB()
    search = GridSearchCV(make_pipeline(StandardScaler(), final), {"standardscaler": [scaler]})
    for inner, name in [
        (FrozenEstimator(GaussianNB().fit(X, y)), "GaussianNB"),
        (make_pipeline(scaler, final), "StandardScaler"),
        (search, "StandardScaler"),
    ]:
        with pytest.warns(UserWarning, match=f"{name} is frozen"):
            report = CertifiedClassifier(inner).fit(X, y).bounds_
        assert f"only if the frozen {name}" in repr(report).splitlines()[0]


def test_reports_print_true_figures_and_escape_labels():
    labels = np.array(["<b>", "x & y", "z"])[y]
    report = CertifiedClassifier(GaussianNB()).fit(X, labels).bounds_
    printed = float(repr(report).split("at most ")[1].split()[0])
    assert 0 <= printed - float(report) < 1e-3
    assert "recall of &lt;b&gt;" in report._repr_html_()
    assert "best of 3 candidates" in repr(report.at(n_candidates=3))
    with pytest.raises(ValueError, match="delta"):
        report.at(2)
    intervals = CertifiedRegressor(Ridge()).fit(Z, target, groups=uneven_groups(len(Z))).bounds_
    assert "a new group's targets" in repr(intervals) and "<table>" in intervals._repr_html_()


def test_pickles_name_no_private_class_and_reports_hold_no_rows():
    for model in CertifiedClassifier(GaussianNB()).fit(X, y), CertifiedRegressor(Ridge()).fit(X, y):
        saved = pickle.dumps(model)
        assert b"_certified" not in saved and b"skmkl.bounds" not in saved
        assert pickle.loads(saved).bounds_ == model.bounds_
        assert b"numpy" not in pickle.dumps(model.bounds_)


def test_restating_a_report_keeps_what_is_not_given():
    for report in (
        CertifiedClassifier(GaussianNB()).fit(X, y).bounds_,
        CertifiedRegressor(Ridge()).fit(Z, target).bounds_,
        MultiKernelSVC("linear", C=0.1).fit(X[:80], y[:80] == 0).bounds_,
    ):
        expected = repr(report.at(0.025, n_candidates=100))
        assert repr(report.at(n_candidates=100).at(0.025)) == expected
        assert repr(report.at(0.025).at(n_candidates=100).at()) == expected
        assert repr(report.at(n_candidates=100).at(n_candidates=1)) == repr(report) != expected
