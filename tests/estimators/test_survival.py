"""Cox's model on a learned kernel, against the textbook's formulas written out."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import logsumexp
from sklearn.inspection import partial_dependence
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skmkl
from skmkl import AutoKernelSurvival
from skmkl._data.targets import Outcomes
from skmkl._solvers.cox import Cox
from skmkl._validation.concordance import Pairs
from skmkl.inspection import association_test, view_significance

VIEWS = {"signal": [0, 1], "noise": [2, 3]}


def outcomes(times, events):
    return np.rec.fromarrays([events, times], names=["event", "time"])


def cohort(n, seed=0, strength=1.0, width=4):
    """Rows, outcomes with ties and times of 0, and the true risks."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, width))
    risks = strength * (X[:, 0] + np.cos(2 * X[:, 1]))
    times, ends = rng.exponential(np.exp(-risks)), rng.exponential(2, n)
    return X, outcomes(np.round(np.minimum(times, ends), 1), times < ends), risks


X, Y, _ = cohort(200)
NEW, NEW_Y, NEW_RISKS = cohort(1000, seed=1)


@pytest.fixture(scope="module")
def model():
    return AutoKernelSurvival(VIEWS).fit(X, Y)


def cox_loss(scores, y):
    """Minus Breslow's log partial likelihood, less its least value; and its gradient."""
    at_risk = y.time[y.event, None] <= y.time
    totals = logsumexp(scores + np.where(at_risk, 0, -np.inf), axis=1)
    ties = np.unique(y.time[y.event], return_counts=True)[1]
    loss = (totals - scores[y.event]).sum() - ties @ np.log(ties)
    return loss, (at_risk * np.exp(scores - totals[:, None])).sum(axis=0) - y.event


def harrell(scores, y, weights):
    is_later = (y.time[:, None] < y.time) | ((y.time[:, None] == y.time) & ~y.event)
    pairs = y.event[:, None] * is_later * np.outer(weights, weights)
    return np.sum(pairs * (1 + np.sign(scores[:, None] - scores)) / 2) / pairs.sum()


def test_a_linear_kernel_is_ridge_cox():
    model = AutoKernelSurvival([("all", "linear", [0, 1, 2, 3])]).fit(X, Y)
    ridge = model.kernel_scales_[0] / model.C_

    def objective(effects):
        loss, slopes = cox_loss(X @ effects, Y)
        return loss + ridge * effects @ effects / 2, slopes @ X + ridge * effects

    best = minimize(objective, np.zeros(4), jac=True, tol=1e-10)
    assert model.objective_ / model.C_ == pytest.approx(best.fun, rel=model.dual_gap_ + 1e-9)
    assert_allclose(model.predict(NEW), (NEW - X.mean(axis=0)) @ best.x, atol=2e-3)


def test_without_ties_the_curves_are_close_to_breslows():
    y = outcomes(Y.time + np.random.default_rng(0).uniform(0, 0.1, 200), Y.event)
    model = AutoKernelSurvival([("all", "linear", [0, 1, 2, 3])]).fit(X, y)
    times = np.array([0, 0.05, 0.3, 1])
    steps = 1 / ((y.time[y.event, None] <= y.time) @ np.exp(model.predict(X)))
    hazards = np.outer(np.exp(model.predict(NEW)), (y.time[y.event] <= times[:, None]) @ steps)
    assert_allclose(model.predict_survival(NEW, times), np.exp(-hazards), atol=0.01)


@pytest.mark.parametrize("visits", [np.arange(1, 9), np.array([0.1, 0.2, 1, 5, 8])])
@pytest.mark.parametrize("rate", [0.35, 1.2])
def test_rounded_times_keep_the_observed_survival(visits, rate):
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    times = rng.exponential(1 / (rate * np.exp(x)))
    y = outcomes(visits[visits.searchsorted(np.minimum(times, 8))], times < 8)
    curves = AutoKernelSurvival().fit(x[:, None], y).predict_survival(x[:, None], visits)
    observed = times[:, None] > visits
    assert_allclose(curves.mean(axis=0), observed.mean(axis=0), atol=0.015)
    for part in x > 1, x < -1:
        assert_allclose(curves[part].mean(axis=0), observed[part].mean(axis=0), atol=0.07)


def test_equal_rows_get_the_weighted_kaplan_meier_curve():
    y = outcomes(np.array([1.0, 1, 2, 3, 4]), np.array([True, False, True, True, True]))
    model = AutoKernelSurvival().fit(np.zeros((5, 1)), y, sample_weight=[5, 1, 2, 0.5, 1.5])
    found = model.predict_survival([[0]], [0.9, 1, 2, 3, 4])
    assert_allclose(found, [[1, 0.5, 0.25, 0.1875, 0]], atol=1e-9)


@pytest.mark.parametrize("fitted, asked", [("f4", "f8"), ("f8", "f4"), ("f8", "f8")])
def test_times_mean_the_same_in_any_precision(fitted, asked):
    tenths = np.arange(1, 21)
    y = outcomes((0.1 * tenths).astype(fitted), np.ones(20, dtype=bool))
    model = AutoKernelSurvival().fit(np.zeros((20, 1)), y)
    found = model.predict_survival([[0]], (tenths / 10).astype(asked))
    assert_allclose(found[0], 1 - tenths / 20, atol=1e-9)


def test_large_times_that_are_close_together_stay_apart():
    y = outcomes(2e9 + np.arange(10), np.ones(10, dtype=bool))
    model = AutoKernelSurvival().fit(np.zeros((10, 1)), y)
    assert_allclose(model.predict_survival([[0]], [2e9 - 1, 2e9 + 4]), [[1, 0.5]])


@pytest.mark.parametrize("strength", [0, 1, 4])
def test_the_gap_against_a_dual_found_by_search(strength):
    X, y, _ = cohort(50, 2, strength)
    model = AutoKernelSurvival([("a", "linear", [0, 2]), ("b", "linear", [1, 3])]).fit(X, y)
    coef, C = np.bincount(model.support_, model.dual_coef_[0], 50), model.C_
    norms = ((coef @ X) ** 2).reshape(2, 2).sum(axis=0) / model.kernel_scales_
    primal = model.kernel_weights_ @ norms / 2 + C * cox_loss(model.predict(X), y)[0]

    def conjugate(scores):
        loss, slopes = cox_loss(scores, y)
        return C * loss + coef @ scores, C * slopes + coef

    least = minimize(conjugate, np.zeros(50), jac=True, tol=1e-12).fun
    assert model.objective_ == pytest.approx(primal, rel=1e-9)
    assert model.dual_gap_ <= 1e-3
    assert 1 - (least - np.linalg.norm(norms) / 2) / primal == pytest.approx(
        model.dual_gap_, abs=1e-6
    )


def test_the_curvature_along_a_shift_against_differences():
    problem = Cox(np.arange(200), 1.0 * Y.event, np.ones(200), exits=Y.time)
    scores, shift = X[:, 0], X[:, 1]
    above, below = (cox_loss(scores + step * shift, Y)[1] for step in (1e-5, -1e-5))
    found = problem.curvature_along(shift, scores, problem.prox(scores, 0, 0)[1])
    assert found == pytest.approx((above - below) @ shift / 2e-5, rel=1e-6)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10_000), st.integers(2, 40))
def test_concordance_by_enumeration(seed, n):
    rng = np.random.default_rng(seed)
    y = outcomes(np.r_[-1, rng.integers(0, 6, n)], np.r_[True, rng.random(n) < 0.6])
    scores, weights = rng.integers(0, 5, n + 1) / 2, rng.uniform(0.1, 3, n + 1)
    found = Pairs(Outcomes(y.time, y.event), weights).concordance(scores)
    assert found == pytest.approx(harrell(scores, y, weights))


def test_it_learns_a_curved_risk_and_names_its_source(model):
    ones = np.ones(len(NEW))
    assert model.score(NEW, NEW_Y) == pytest.approx(harrell(model.predict(NEW), NEW_Y, ones))
    assert model.score(NEW, NEW_Y) > harrell(NEW_RISKS, NEW_Y, ones) - 0.04
    assert model.view_importances_["signal"] > 0.8
    assert np.isfinite(model.predict(np.where([1, 1, 0, 0], NEW[:5], np.nan))).all()


def test_curves_never_rise_and_are_right_on_average(model):
    times = np.linspace(0, 20, 50)
    curves = model.predict_survival(np.vstack([NEW, 1e9 * NEW[:9]]), times)
    assert curves.min() >= 0 and curves.max() <= 1 and (np.diff(curves) <= 0).all()
    truth = np.exp(-np.exp(NEW_RISKS) * 0.55)  # times are rounded to a tenth
    assert model.predict_survival(NEW, 0.5).mean() == pytest.approx(truth.mean(), abs=0.06)
    function = model.predict_survival_function(NEW[:3])[2]
    assert_allclose(function(times), curves[2])
    assert function(times[1]) == pytest.approx(curves[2, 1])


@pytest.mark.parametrize("noise, rank", [(0, "auto"), (0.05, "auto"), (0, 30)])
def test_times_that_the_rows_all_but_decide(noise, rank):
    y = outcomes(np.exp(-X[:, 0] + noise * NEW[:200, 0]), np.ones(200, dtype=bool))
    model = AutoKernelSurvival(approximation_rank=rank).fit(X, y)
    assert model.dual_gap_ <= 1e-3
    assert model.score(NEW, outcomes(np.exp(-NEW[:, 0]), np.ones(1000, dtype=bool))) > 0.95


@pytest.mark.parametrize("rank", [100, "auto"])
def test_large_tables(rank, set_limits):
    set_limits(max_exact_rows=100)
    X, y, _ = cohort(1500, 3)
    model = AutoKernelSurvival(approximation_rank=rank).fit(X, y)
    assert model.dual_gap_ <= 1e-3 and model.approximation_rank_
    assert model.score(NEW, NEW_Y) > harrell(NEW_RISKS, NEW_Y, np.ones(1000)) - 0.02


def test_with_groups_repeated_visits_are_not_overfitted():
    X, y, _ = cohort(60, 4, strength=0)
    groups = np.repeat(np.arange(60), 5)
    visits = X[groups] + 0.01 * NEW[:300]
    with pytest.warns(UserWarning, match="Pass groups"):
        naive = AutoKernelSurvival().fit(visits, y[groups])
    grouped = AutoKernelSurvival().fit(visits, y[groups], groups=groups)
    assert grouped.predict(NEW).std() < naive.predict(NEW).std() / 3


FORMS = {
    "other names": np.rec.fromarrays([Y.event, Y.time], names=["died", "days"]),
    "time first": np.rec.fromarrays([Y.time, Y.event], names=["days", "died"]),
    "0 and 1": pd.DataFrame({"event": Y.event.astype(int), "time": Y.time}),
    "capitals": pd.DataFrame({"Time": Y.time, "Event": 1.0 * Y.event}),
    "nullable": pd.DataFrame({"time": Y.time, "event": Y.event}).convert_dtypes(),
    "polars": pl.DataFrame({"time": Y.time.copy(), "event": Y.event.copy()}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_outcomes_gives_one_model(form, model):
    assert_array_equal(AutoKernelSurvival(VIEWS).fit(X, FORMS[form]).predict(X), model.predict(X))


def test_durations_are_asked_in_durations(model):
    days = pd.DataFrame({"time": pd.to_timedelta(Y.time, unit="D"), "event": Y.event})
    timed, hours = AutoKernelSurvival(VIEWS).fit(X, days), pd.to_timedelta([6, 30], unit="h")
    assert_allclose(timed.predict_survival(X, hours), model.predict_survival(X, [0.25, 1.25]))
    with pytest.raises(ValueError, match="fitted on durations"):
        timed.predict_survival(X, [1])
    with pytest.raises(ValueError, match="plain numbers"):
        model.predict_survival(X, hours)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"time": Y.time - 0.05}, "negative"),
        ({"time": np.r_[np.nan, Y.time[1:]]}, "missing or infinite in 1 "),
        ({"time": pd.Timestamp("2020-01-01")}, "dates. Subtract"),
        ({"time": "soon"}, "numbers or durations"),
        ({"event": Y.event + 1}, "event == 2"),
        ({"event": np.where(Y.event, "dead", "alive")}, "Compare it"),
        ({"event": np.r_[np.nan, Y.event[1:]]}, "missing in 1 "),
        ({"event": False}, "no event"),
        ({"start": 0}, "only time and event"),
    ],
)
def test_bad_outcomes(change, message):
    with pytest.raises(ValueError, match=message):
        AutoKernelSurvival().fit(X, FORMS["0 and 1"].assign(**change))


def test_other_bad_input(model):
    for call, message in [
        (lambda: AutoKernelSurvival().fit(X, Y.time), "holds no survival outcomes"),
        (lambda: AutoKernelSurvival().fit(X, Y[1:]), "inconsistent numbers"),
        (lambda: AutoKernelSurvival().fit(X, Y, sample_weight=~Y.event), "no event"),
        (lambda: model.predict_survival(X, [[1, 2]]), "one time or a list"),
        (lambda: model.predict_survival(X, [-1]), "negative"),
        (lambda: model.score(X[:2], outcomes([1, 1], [True, True])), "nothing to rank"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    "other",
    [
        skmkl.MultiKernelSVC(),
        skmkl.GaussianWidthSVC(),
        skmkl.MultiKernelSVR(),
        skmkl.AutoKernelClassifier(),
        skmkl.AutoKernelRegressor(),
        skmkl.CertifiedClassifier(skmkl.AutoKernelClassifier()),
        skmkl.CertifiedRegressor(skmkl.AutoKernelRegressor()),
    ],
)
def test_the_other_estimators_name_it(other):
    with pytest.raises(ValueError, match="AutoKernelSurvival"):
        other.fit(X, Y)


@pytest.mark.parametrize("wrapper", [skmkl.CertifiedClassifier, skmkl.CertifiedRegressor])
def test_the_wrappers_refuse_it(wrapper):
    with pytest.raises(ValueError, match="censor"):
        wrapper(make_pipeline(StandardScaler(), AutoKernelSurvival())).fit(X, Y)


@pytest.mark.parametrize("y", [Y, FORMS["0 and 1"]])
def test_pipelines_and_searches(y):
    pipeline = make_pipeline(StandardScaler(), AutoKernelSurvival())
    grid = {"autokernelsurvival__views": [{"noise": [2, 3]}, VIEWS]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(X, y)
    assert search.best_index_ == 1
    scores = cross_val_score(search.best_estimator_, X, y, cv=2)
    assert scores.mean() == pytest.approx(search.best_score_)


@pytest.mark.parametrize("cv", [3, KFold(3)])
def test_view_significance_by_concordance(cv):
    result = view_significance(AutoKernelSurvival(VIEWS), X, FORMS["0 and 1"], cv=cv)
    assert result.metric == "concordance" and result.significant_alone == ["signal"]
    assert result.interval_all[0] < harrell(NEW_RISKS, NEW_Y, np.ones(1000))
    assert result.score_all > 0.68


def test_association_given_covariates():
    def p_values(seed):
        X, y, _ = cohort(150, seed)
        X[:, 2:] += X[:, :1]  # the noise follows the covariate
        views = {"curved": [1], "noise": [2, 3]}
        return list(association_test(X, y, views, covariates=[0]).p_values.values())

    curved, noise = (np.array([p_values(seed) for seed in range(60)]) <= 0.05).mean(axis=0)
    assert curved > 0.8 and noise <= 0.1
    assert "censoring" in repr(association_test(X, Y, VIEWS))


def test_shuffled_outcomes_in_more_columns_than_rows_find_nothing():
    X, y, _ = cohort(1060, 5, width=100)
    y = np.random.default_rng(0).permutation(y)
    model = AutoKernelSurvival().fit(X[:60], y[:60])
    assert model.score(X[60:], y[60:]) == pytest.approx(0.5, abs=0.04)
    views = {str(k): [k] for k in range(100)}
    p_values = association_test(X[:60], y[:60], views).p_values
    assert np.mean(np.less(list(p_values.values()), 0.05)) <= 0.1


def test_curves_are_step_functions_and_partial_dependence_follows_the_hazard():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, 2))
    times = rng.exponential(np.exp(-rows[:, 0]))
    outcomes = np.rec.fromarrays([times < 2, np.minimum(times, 2)], names="event,time")
    model = AutoKernelSurvival().fit(rows, outcomes)
    np.testing.assert_array_equal(model.unique_times_, np.sort(times[times < 2]))
    expected = model.predict_survival(rows[:3], model.unique_times_)
    for method, values in [
        (model.predict_survival_function, expected),
        (model.predict_cumulative_hazard_function, -np.log(expected)),
    ]:
        np.testing.assert_allclose(method(rows[:3], return_array=True), values)
        curve = pickle.loads(pickle.dumps(method(rows[:3])))[2]
        np.testing.assert_allclose([curve.y, curve(curve.x)], [values[2]] * 2)
        assert curve(curve.x[:2].mean()) == curve.y[0] and "StepFunction(x=" in repr(curve)
    dependence = partial_dependence(model, rows, [0], grid_resolution=5)
    slope = np.polyfit(dependence["grid_values"][0], dependence["average"][0], 1)[0]
    assert slope == pytest.approx(1, abs=0.25)
