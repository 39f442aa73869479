"""Targets, weights and groups whose pandas index is that of X in another order are refused."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score

from skmkl import AutoKernelRegressor, AutoKernelSurvival, MultiKernelSVC
from skmkl._data.targets import require_same_order

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = pd.DataFrame({"x": np.random.default_rng(0).normal(size=40)})
ONES = pd.Series(np.ones(40))
CASES = [
    (MultiKernelSVC(bound=None), X["x"] > 0),
    (AutoKernelRegressor(), pd.DataFrame({"a": X["x"], "b": -X["x"]})),
    (AutoKernelSurvival(), pd.DataFrame({"time": np.exp(X["x"]), "event": True})),
]


@pytest.mark.parametrize(("model", "y"), CASES)
def test_fit_and_score_refuse_another_order_and_both_remedies_work(model, y):
    model.fit(X, y)
    for method in (model.fit, model.score):
        with pytest.raises(ValueError, match=r"y.loc\[X.index\].*y.to_numpy\(\)"):
            method(X, y[::-1])
        with pytest.raises(ValueError, match=r"sample_weight.loc\[X.index\]"):
            method(X, y, sample_weight=ONES[::-1])
    assert model.score(X, y[::-1].loc[X.index], ONES[::-1].to_numpy()) > 0.9


def test_groups_and_series_are_checked_too():
    with pytest.raises(ValueError, match=r"groups.loc\[X.index\]"):
        AutoKernelRegressor().fit(X, X["x"], groups=pd.Series(np.arange(40) // 2)[::-1])
    with pytest.raises(ValueError, match=r"sample_weight.loc\[y.index\]"):
        AutoKernelRegressor().fit(X.to_numpy(), X["x"], ONES[::-1])
    with pytest.raises(ValueError, match="another order"):
        MultiKernelSVC("text").fit(X["x"].astype(str), (X["x"] > 0)[::-1])


def test_named_rows_in_another_order_are_refused_inside_cross_validation():
    named = X.rename(index="row {}".format)
    y = (named["x"] > 0).sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="another order"):
        cross_val_score(MultiKernelSVC(), named, y, error_score="raise")


DAYS = pd.date_range("2020-01-01", periods=5)


@pytest.mark.parametrize(
    ("one", "other", "is_refused"),
    [
        ([1, 1, 2], [1, 2, 1], True),
        (DAYS, DAYS[::-1], True),
        (pd.CategoricalIndex(list("abc")), list("cba"), True),
        (pd.CategoricalIndex(list("abc")), list("abc"), False),
        ([7, 2, 0], [0, 1, 2], False),  # the index of y was reset after a split
        (DAYS[:-1], DAYS[1:], False),  # each day predicts the next
        (DAYS, range(5), False),
        (pd.MultiIndex.from_arrays([[0, 1], [1, 0]]), [1, 0], False),
    ],
)
def test_only_a_conflict_of_orders_is_refused(one, other, is_refused):
    rows, y = pd.Series(0, index=one), pd.Series(0, index=other)
    if is_refused:
        with pytest.raises(ValueError, match="another order"):
            require_same_order(rows, y=y)
    else:
        assert require_same_order(rows, y=y) is None
