"""Categorical columns, and columns of unequal scale."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from small_tables import COLOURS, TABLE, X, decisions, svc, y

from skmkl import GaussianWidthSVC
from skmkl.kernels import PerFeature, Transformed


def colour_tables(colours):
    columns = {"size": X[:, 0], "colour": list(colours), "big": X[:, 1] > 0}
    yield from (pd.DataFrame(columns).astype({"colour": t}) for t in (object, "string", "category"))
    for dtype in (pl.String, pl.Categorical, pl.Enum(sorted(set(colours)))):
        yield pl.DataFrame(columns).with_columns(pl.col("colour").cast(dtype))


@pytest.mark.filterwarnings("ignore:The best width")
@pytest.mark.parametrize("model", [svc(), GaussianWidthSVC(C=1.0, bound=None)])
def test_categorical_columns_are_one_hot_encoded(model):
    def encoded(colours):
        return np.c_[X[:, 0], X[:, 1] > 0, colours[:, None] == np.unique(COLOURS)]

    later = COLOURS[::-1]
    expected = clone(model).fit(encoded(COLOURS), y).decision_function(encoded(later))
    for table, new in zip(colour_tables(COLOURS), colour_tables(later), strict=True):
        assert_allclose(clone(model).fit(table, y).decision_function(new), expected, atol=5e-3)


def test_levels_ignore_the_global_output_setting():
    table = next(colour_tables(COLOURS))
    expected = decisions(svc(), table)
    with config_context(transform_output="pandas"):
        assert_array_equal(decisions(svc(), table), expected)


def test_categorical_columns_that_cannot_be_read():
    table = pd.DataFrame({"size": X[:, 0], "code": (np.arange(40) % 3).astype(str)})
    with pytest.raises(ValueError, match=r"\['code'\] are not numeric.*\"auto\""):
        svc("rbf").fit(table, y)
    with pytest.raises(ValueError, match=r"\['code'\] contain NaN"):
        svc().fit(table.assign(code=[None, *table.code[1:]]), y)
    model = svc().fit(table, y)
    assert_array_equal(model.predict(table.astype({"code": int})), model.predict(table))
    with pytest.raises(ValueError, match=r"\['code'\] held levels"):
        svc().fit(table.assign(code=COLOURS), y).predict(table.astype({"code": int}))
    with pytest.raises(ValueError, match=r"\['size'\] are not numeric"):
        model.predict(table.astype({"size": str}))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kernel", ["auto", "rbf"])
def test_unequal_scales_warn(kernel):
    rows = X * [1, 1, 1, 1, 1e4]
    with pytest.warns(UserWarning, match="'v'.*unequal scales.*StandardScaler"):
        svc([("v", kernel)]).fit(rows, y)
    for quiet in (Transformed(StandardScaler(), kernel), PerFeature(kernel)):
        assert svc([quiet]).fit(rows, y).score(rows, y) > 0.7


def test_unequal_scales_warn_beside_many_levels():
    table = pd.DataFrame({f"id{k}": np.arange(40).astype(str) for k in range(7)})
    with pytest.warns(UserWarning, match="StandardScaler"):
        svc().fit(table.assign(pay=1e4 * X[:, 0]), y)


@pytest.mark.filterwarnings("error")
def test_the_remedies_for_unequal_scales_work_beside_strings():
    table, numbers = TABLE.assign(e=1e4 * X[:, 4], colour=COLOURS), list("abcde")
    with pytest.warns(UserWarning, match=r"make_column_transformer\(\(StandardScaler.*separate"):
        svc().fit(table, y)
    scaler = make_column_transformer((StandardScaler(), numbers), remainder="passthrough")
    views = [("numbers", Transformed(StandardScaler()), numbers), ("levels", "auto", ["colour"])]
    for model in (make_pipeline(scaler.set_output(transform="pandas"), svc()), svc(views)):
        assert model.fit(table, y).score(table, y) > 0.7
