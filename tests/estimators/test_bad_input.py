"""Bad parameters and bad input get errors that name their cause."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from every_estimator import SUPERVISED, WITH_KERNELS, WITH_TOL, X, make, y
from helpers import AUTO, ESTIMATORS, SurvivalOnNumbers, blobs, mixed_stack
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from skmkl import AutoKernelRegressor, MultiKernelSVC, MultiKernelSVR

pytestmark = pytest.mark.filterwarnings("ignore:The best width")


@pytest.mark.parametrize("cls", WITH_TOL)
def test_one_step_warns_with_the_gap(cls):
    options = {"family": "mixture"} if cls not in WITH_KERNELS else {}
    with pytest.warns(ConvergenceWarning) as caught:
        model = make(cls, max_iter=1, tol=1e-9, **options).fit(X, y)
    assert any(f"gap of {model.dual_gap_:.3g}" in str(item.message) for item in caught)
    assert model.dual_gap_ > model.tol


@pytest.mark.parametrize(("solver", "n"), [("qcqp", 5000), ("sdp", 1000)])
def test_too_many_rows_for_cvxopt(solver, n):
    with pytest.raises(ValueError, match=rf"(?s){solver}.*\d\d\d.*newton"):
        MultiKernelSVC("linear", solver=solver).fit(*blobs(n))


BAD_PARAMETERS = {
    "C": [0, -1.0, np.nan, np.inf, "1", True, None],
    "Cs": [[], [-1], 0, "many"],
    "p": [0.5, np.nan],
    "ps": [[], [0.5], 2],
    "cv": [1],
    "nu": [0, 1.5],
    "epsilon": [-1],
    "l1_ratio": [2],
    "kernel_weighting": ["best", None],
    "easymkl_lambda": [2],
    "scaling": ["unit", ["trace"]],
    "missing": ["drop"],
    "loss": ["huber"],
    "loss_power": [0.5],
    "max_norm": [0],
    "fit_intercept": ["no"],
    "solver": ["smo"],
    "positive": [None],
    "multi_class": ["all"],
    "share_weights": ["yes"],
    "class_weight": ["even", {0: -1}, {"zero": 2}, {0: 0, 1: 0}],
    "bound": ["best", True],
    "delta": [0, 1],
    "n_draws": [0, 2.5],
    "cache_size": [0],
    "approximation_rank": [0, 1.5],
    "tol": [0],
    "max_iter": [0, -1, 1.5],
    "n_jobs": [0, 1.5],
    "verbose": [-1],
    "random_state": [-1, "seed"],
    "family": ["all"],
    "criterion": ["best"],
    "gamma_range": [(), (2, 1), (0, 1), "wide"],
    "rank": [0],
    "shrinkage": [-1],
    "kernels": [[], ["drop"]],
    "views": [[], ["drop"], {}],
    "scoring": ["best"],
}


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_every_parameter_is_checked_by_name(cls):
    for name in cls().get_params():
        for value in BAD_PARAMETERS[name]:
            with pytest.raises(ValueError, match=rf"\b{name}\b"):
                make(cls, **{name: value}).fit(X, y)


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "qcqp", "p": 2},
        {"solver": "qcqp", "loss": "logistic"},
        {"solver": "sdp", "approximation_rank": 5},
        {"solver": "newton", "positive": False},
        {"scaling": None, "positive": False},
    ],
)
def test_conflicts_name_both_parameters(options):
    with pytest.raises(ValueError) as caught:
        MultiKernelSVC(**options).fit(X, y)
    assert all(f"{name}=" in str(caught.value) for name in options)


def spoilt(values, value):
    values = values.astype(object if value is None or value is pd.NA else float)
    values.flat[2] = value
    return values


BAD_INPUT = {
    "NaN": (spoilt(X, np.nan), None, r"Columns \[2\] contain NaN"),
    "None": (spoilt(X, None), None, r"Columns \[2\] contain NaN"),
    "NA": (spoilt(X, pd.NA), None, r"Columns \[2\] contain NaN"),
    "masked": (np.ma.masked_invalid(spoilt(X, np.inf)), None, r"Columns \[2\] contain NaN"),
    "infinity": (spoilt(X, -np.inf), None, r"Columns \[2\] contain NaN, infinity"),
    "huge": (spoilt(X, 1e200), None, "too large to square"),
    "complex": (X + 1j, None, "Complex data"),
    "text": (np.full((40, 5), "a"), None, "Pass text as a DataFrame"),
    "dates": (pd.DataFrame(X).assign(day=pd.Timestamp(0)).rename(columns=str), None, "'day'"),
    "lazy": (pl.DataFrame(X).lazy(), None, r"X\.collect\(\)"),
    "stack": (mixed_stack(X), None, 'kernels="precomputed"'),
    "masked weight": (X, np.ma.masked_equal(y, 0), "sample_weight contains NaN"),
    "vector": (X[:, 0], None, "Reshape your data"),
    "no rows": (X[:0], None, "0 sample"),
    "no columns": (pd.DataFrame(X[:, :0]), None, "1 column"),
    "negative weight": (X, spoilt(y, -1), "negative values"),
    "NaN weight": (X, spoilt(y, np.nan), "sample_weight contains NaN"),
    "short weights": (X, np.ones(3), r"\(3,\); wanted \(40,\)"),
    "zero weights": (X, np.zeros(40), "non-zero"),
}
FINE_IN_A_RAW_TABLE = ("NaN", "None", "NA", "masked", "infinity", "huge", "text", "dates")


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_bad_input_gets_the_same_errors(cls):
    model = make(cls)
    for name, (rows, weights, message) in BAD_INPUT.items():
        if cls in AUTO and name in FINE_IN_A_RAW_TABLE:
            assert np.isfinite(make(cls).fit(rows, y).predict(rows)).all()
            continue
        with pytest.raises(ValueError, match=message):
            model.fit(rows, y, sample_weight=weights)
    with pytest.raises(NotFittedError):
        model.predict(X)
    with pytest.raises(ValueError, match="X has 4 features.*expecting 5"):
        model.fit(X, y).predict(X[:, :4])


SEVERAL = {
    MultiKernelSVR: (np.c_[y, y], "Several targets need"),
    AutoKernelRegressor: (np.c_[y, y][:30], r"shape \(40, 2\); got \(30, 2\)"),
}


@pytest.mark.parametrize("cls", [cls for cls in SUPERVISED if cls is not SurvivalOnNumbers])
def test_bad_targets_get_the_same_errors(cls):
    for target, message in [
        (y[:30], r"shape \(40,\); got \(30,\)"),
        SEVERAL.get(cls, (np.c_[y, y], "1d array")),
        (None, "requires y"),
        (np.ma.masked_array(y, np.arange(40) < 3), "y contains NaN"),
        (spoilt(y, np.nan), "y contains NaN"),
        (["a", "b"] * 19 + ["a", None], "y contains NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            make(cls).fit(X, target)
