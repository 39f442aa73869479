"""The kernel score test, against permutations and simulated studies."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from scipy.special import expit

from skmkl.inspection import association_test

VIEWS = {"assay": ["a", "b"], "clinic": ["age", "site"]}


def study(seed, effect=0.0, n=150):
    rng = np.random.default_rng(seed)
    age, signal, site = *rng.normal(size=(2, n)), rng.choice(["north", "south"], n)
    shared = age**2 - 1 + (site == "north")
    a, b = shared + signal + 0.5 * rng.normal(size=(2, n))
    table = pd.DataFrame({"a": a, "b": b, "age": age, "site": site})
    return table, rng.random(n) < expit(shared + effect * signal)


def p_value(table, y, **options):
    return association_test(table, y, VIEWS, **{"covariates": ["clinic"]} | options).p_values[
        "assay"
    ]


def test_confounding_is_not_found_and_an_effect_is():
    assert np.mean([p_value(*study(seed)) <= 0.05 for seed in range(150)]) < 0.09
    assert np.mean([p_value(*study(seed, 1.0)) <= 0.05 for seed in range(20)]) >= 0.9
    # The confounding is real: without the covariates, every study finds it.
    assert all(p_value(*study(seed), covariates=None) <= 0.05 for seed in range(5))


@pytest.mark.parametrize("seed", range(6))
def test_a_linear_kernel_agrees_with_permuted_residuals(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200, 5))
    y = X[:, 0] + 0.1 * X[:, 2] + rng.normal(size=200)
    design = np.column_stack([np.ones(200), X[:, :2]])
    maker = np.eye(200) - design @ np.linalg.pinv(design)
    residuals = np.vstack([y, rng.permuted(np.tile(maker @ y, (20_000, 1)), axis=1)]) @ maker
    statistics = ((residuals @ X[:, 2:]) ** 2).sum(axis=1) / (residuals**2).sum(axis=1)
    result = association_test(X, y, [("view", "linear", [2, 3, 4])], covariates=[0, 1])
    expected = np.mean(statistics >= statistics[0])
    assert result.p_values["view"] == pytest.approx(expected, rel=0.2, abs=0.003)


@pytest.mark.parametrize("kind", ["classes", "numbers", "targets", "skewed"])
def test_shuffled_targets_in_more_columns_than_rows_find_nothing(kind):
    rng = np.random.default_rng(0)
    y = {
        "classes": rng.choice(list("abc"), 60),
        "numbers": rng.normal(size=60),
        "targets": rng.normal(size=(60, 2)),
        "skewed": rng.lognormal(size=60),
    }[kind]
    views = {k: range(2 * k, 2 * k + 2) for k in range(200)} | {"wide": range(400)}
    result = association_test(rng.normal(size=(60, 401)), y, views, covariates=[400])
    assert not result.significant
    assert 0.01 <= np.mean(np.array([*result.p_values.values()]) <= 0.05) <= 0.08


def test_a_curve_is_found_and_a_strong_effect_has_a_tiny_p_value(set_limits):
    X = np.random.default_rng(0).normal(size=(400, 3))
    views, y = {"curve": [0], "line": [1]}, np.cos(2 * X[:, 0]) + X[:, 1] + X[:, 2]
    result = association_test(X, y, views)
    assert result.significant == ["line", "curve"] and 0 < result.p_values["line"] < 1e-15
    assert result.p_adjusted["line"] == 2 * result.p_values["line"]
    assert association_test(sparse.csr_array(X), y, views).p_values == result.p_values
    set_limits(association_rows=200)
    assert association_test(X, y, views).significant == ["line", "curve"]


def test_rows_that_lack_a_view_are_left_out_of_its_test():
    table, y = study(0, n=300)
    is_absent = np.random.default_rng(1).random(300) < np.where(y, 0.1, 0.7)
    table.loc[is_absent, ["a", "b"]] = np.nan
    result = association_test(table, y, VIEWS, covariates=["age"])
    assert result.n_samples == {"assay": (~is_absent).sum(), "clinic": 300}
    assert p_value(table, y) == pytest.approx(p_value(table[~is_absent], y[~is_absent]), rel=0.05)
    table.loc[5:, ["a", "b"]] = np.nan
    assert p_value(table, y) == 1


def test_covariates_of_any_type_and_any_table_or_order():
    table, y = study(1, 0.5)
    table["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(150), "D")
    table["smokes"], table["constant"] = table.age > 1, 1
    table.loc[::9, ["age", "site"]] = None
    options, before = {"covariates": list(table.columns[2:])}, table.copy()
    expected = p_value(table, y, **options)
    assert table.equals(before) and 0 < expected < 1
    assert p_value(pl.from_pandas(table), y, **options) == pytest.approx(expected)
    assert p_value(table[::-1], np.where(y, "ill", "well")[::-1], **options) == pytest.approx(
        expected
    )


def test_the_report():
    table, y = study(0, 2.0)
    result = association_test(table, y, {"<b>": ["a"], "clinic": ["age"]}, covariates="age")
    assert "Assumptions" in repr(result) and "['clinic'] hold only covariates" in repr(result)
    assert "&lt;b&gt;" in result._repr_html_()
    assert pd.DataFrame(result.to_dict()).shape == (1, 3)
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": ["agee"]}, "In covariates: X has no column 'agee'"),
        ({"covariates": np.ones((150, 2))}, "holds no values"),
        ({"covariates": ["assay", "clinic"]}, "Every column"),
        ({"views": None}, "views must be a dict"),
        ({"views": {"v": ["c"]}}, "no column 'c'"),
        ({"views": {"v": []}}, "selects no columns"),
        ({"y": np.ones(150)}, "constant"),
        ({"y": np.r_[np.nan, np.ones(149)]}, "NaN"),
        ({"y": np.arange(7.0)}, "inconsistent"),
        ({"correction": "none"}, "correction"),
    ],
)
def test_bad_input(options, message):
    table, y = study(0)
    with pytest.raises(ValueError, match=message):
        association_test(**{"X": table, "y": y, "views": VIEWS} | options)


def censored_by_a_column():
    """A column that drives the censoring and has no effect on the event; times; and events."""
    rng = np.random.default_rng(0)
    column, lifetimes = rng.normal(size=(300, 1)), rng.exponential(size=300)
    ends = rng.exponential(np.exp(1.5 * column[:, 0]))
    return column, np.minimum(lifetimes, ends), lifetimes < ends


@pytest.mark.parametrize(
    "form",
    [
        lambda time, event: pd.DataFrame({"time": time, "status": event + 1}),
        lambda time, event: pl.DataFrame({"E": event, "T": time}),
        lambda time, event: pd.DataFrame({"os": time, "vital": np.where(event, "dead", "alive")}),
        lambda time, event: pd.DataFrame({"t": pd.to_timedelta(time, "D"), "d": event}),
        lambda time, event: pd.DataFrame({"start": 0, "stop": time, "event": event}),
        lambda time, event: np.column_stack([event, time]),
        lambda time, event: list(zip(time, event, strict=True)),
    ],
)
def test_a_time_and_an_event_under_other_names_are_refused(form):
    column, time, event = censored_by_a_column()
    with pytest.raises(ValueError, match='named "time" and "event"'):
        association_test(column, form(time, event), {"column": [0]})


def test_both_remedies_for_a_time_and_an_event_work():
    column, time, event = censored_by_a_column()
    outcomes, views = pd.DataFrame({"time": time, "event": event}), {"column": [0]}
    assert association_test(column, outcomes, views).p_values["column"] > 0.05
    assert association_test(column, np.c_[time - time.mean(), event], views).significant
    traits = pd.DataFrame({"bmi": time, "smokes": event, "pulse": np.exp(column[:, 0])})
    assert association_test(column, traits, views).significant


def test_covariates_that_leave_nothing_to_test_are_refused():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 101))).add_prefix("x")
    table["id"], labels, views = [f"p{k}" for k in range(60)], table["x0"], {"first": ["x0"]}
    assert association_test(table, labels, views, covariates=range(1, 40)).significant
    for covariates in range(1, 41), range(1, 101), ["id"]:
        with pytest.raises(ValueError, match="Nothing is left to test.*principal components"):
            association_test(table, labels, views, covariates=covariates)


def test_targets_in_another_order_are_refused():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["a", "b"])
    with pytest.raises(ValueError, match="another order"):
        association_test(table, table["a"][::-1], {"a": ["a"]})
