"""Categorical columns."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from small_tables import COLOURS, X, decisions, svc, y

from skmkl import GaussianWidthSVC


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
