"""Tables as people save them give the clean table's result, or a message that names the cause."""

from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from every_estimator import make, scores
from helpers import ESTIMATORS
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.impute import SimpleImputer
from small_tables import COLOURS, TABLE, decisions, svc, y

from skmkl._data.table import Table
from skmkl.kernels import Transformed

pytestmark = pytest.mark.filterwarnings("error", "ignore:The best width")

CLEAN = TABLE.round(3).assign(colour=COLOURS)
COLUMNS = {name: CLEAN[name].tolist() for name in CLEAN}
DECIMALS = [Decimal(f"{value:.3f}") for value in CLEAN["a"]]
SAVED = {
    "objects": CLEAN.astype(object),
    "decimals": CLEAN.assign(a=DECIMALS),
    "arrow decimals": CLEAN.assign(a=pd.array(DECIMALS, pd.ArrowDtype(pa.decimal128(7, 3)))),
    "sparse column": CLEAN.assign(a=pd.arrays.SparseArray(CLEAN["a"])),
    "object array": CLEAN.to_numpy(),
    "polars": pl.DataFrame(COLUMNS),
    "pyarrow": pa.table(COLUMNS),
    "pyarrow decimals": pa.table(COLUMNS | {"a": DECIMALS}),
    "dictionary": pa.table(COLUMNS | {"colour": pa.array(COLOURS).dictionary_encode()}),
}


@pytest.mark.no_cover
@pytest.mark.parametrize("cls", ESTIMATORS)
def test_every_way_to_hold_the_table_gives_its_result(cls):
    model = make(cls).fit(CLEAN, y)
    expected = scores(model, CLEAN)
    for name, table in SAVED.items():
        assert_allclose(scores(make(cls).fit(table, y), table), expected, atol=1e-9, err_msg=name)
        if name != "object array":
            assert_allclose(scores(model, table), expected, atol=1e-9, err_msg=name)
    assert_allclose(scores(model, CLEAN.iloc[3].to_frame().T), expected[3], atol=1e-9)


@pytest.mark.parametrize("output", ["default", "pandas"])
def test_an_imputer_may_return_objects(output):
    imputer = SimpleImputer(strategy="most_frequent").set_output(transform=output)
    assert_allclose(decisions(svc([Transformed(imputer)]), CLEAN), decisions(svc(), CLEAN))


def test_a_pyarrow_table_keeps_its_names():
    table = SAVED["pyarrow"]
    model = svc([("v", "auto", ["a", "colour"]), ("w", "rbf", "b")], missing="ignore_view")
    assert model.fit(table, y).feature_names_in_.tolist() == list(CLEAN)
    for call in (model.predict, model.kernel_):
        with pytest.raises(ValueError, match="order"):
            call(table.select([1, 0, 2, 3, 4, 5]))
    assert_array_equal(model.predict(table.drop(["b"])), model.predict(CLEAN.assign(b=np.nan)))


def test_errors_name_the_column_and_the_real_cause():
    gap = CLEAN.assign(colour=[None, *COLOURS[1:]])
    with pytest.raises(ValueError, match=r"\['colour'\].*None.*Fill") as caught:
        svc().fit(gap, y)
    assert "infinity" not in str(caught.value)
    with pytest.raises(ValueError, match=r"\['colour'\] mix text.*astype\(str\)"):
        svc().fit(CLEAN.assign(colour=[7, *COLOURS[1:].tolist()]), y)
    scattered = TABLE.assign(b=[np.nan, *TABLE["b"][1:]])
    with pytest.raises(ValueError, match=r"\['b'\].*SimpleImputer") as caught:
        svc(missing="ignore_view").fit(scattered, y)
    assert "ignore_view" not in str(caught.value)
    svc([Transformed(SimpleImputer())], missing="ignore_view").fit(scattered, y)


@pytest.mark.parametrize("table", [TABLE, pl.DataFrame(TABLE.to_dict("list"))])
def test_a_view_may_list_a_column_twice(table):
    expected = decisions(svc("rbf"), TABLE.to_numpy()[:, [0, 1, 0]])
    assert_allclose(decisions(svc([("v", "rbf", ["a", "b", "a"])]), table), expected, atol=1e-2)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_each_kind_of_column(library):
    cells = {
        "flag": [True, None],
        "day": [date(1970, 1, 2), None],
        "wait": [timedelta(minutes=1), None],
        "word": ["a", None],
    }
    columns = list(Table(library(cells)).columns())
    assert [column.kind for column in columns] == ["number", "time", "duration", "level"]
    assert [column.values[0] for column in columns] == [1, 86400, 60, "a"]
    assert all(column.missing.tolist() == [False, True] for column in columns)
