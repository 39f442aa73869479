"""A column of text holds numbers, dates or levels, and is read as what it holds."""

import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skmkl import (
    AutoKernelClassifier,
    AutoKernelRegressor,
    AutoKernelSurvival,
    CertifiedRegressor,
    MultiKernelOneClassSVM,
    MultiKernelSVC,
)
from skmkl._data.table import Table
from skmkl._data.written import interpret_text
from skmkl._persistence import build
from skmkl.kernels import TableBank

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RNG = np.random.default_rng(0)
X = RNG.normal(size=60).round(3)
TIMES = pd.date_range("2021-01-01", periods=60, freq="197h")
NUMBERS = list(map(str, X))


def read(cells):
    return interpret_text(Table(pd.DataFrame({"a": cells})).column(0))


def gram(train, new=None):
    train = pd.DataFrame({"a": train})
    return TableBank().fit(train)(train if new is None else pd.DataFrame({"a": new}), train)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_table_of_text_gives_the_model_of_the_typed_table(library):
    typed = pd.DataFrame({"x": [np.nan, *X[1:]], "day": TIMES})
    text = library({"x": ["?", *NUMBERS[1:]], "day": TIMES.astype(str).tolist()})
    y = X + np.arange(60) / 20
    clean = AutoKernelRegressor().fit(typed, y)
    model = AutoKernelRegressor().fit(text, y)
    for found in (model.predict(text), model.predict(typed), clean.predict(text)):
        assert_allclose(found, clean.predict(typed), atol=1e-4)
    assert_allclose(model.predict(text[:1]), clean.predict(typed[:1]), atol=1e-4)


@pytest.mark.parametrize(
    "times",
    [
        TIMES.normalize(),
        TIMES + pd.Timedelta("250ms"),
        TIMES.tz_localize("UTC"),
        TIMES.tz_localize("UTC").tz_convert("America/St_Johns"),
        TIMES.to_period("M"),
        TIMES.time,
    ],
)
def test_times_come_back_from_a_csv_file(times):
    times = pd.Series(times).mask(np.arange(60) == 3)
    file = pd.DataFrame({"a": times, "row": range(60)}).to_csv()
    assert_allclose(gram(pd.read_csv(io.StringIO(file))["a"]), gram(times), atol=1e-6)


def test_each_way_to_write_an_iso_time_gives_the_same_instant():
    written = ["2021-03-01T11:00Z", "2021-03-01 12:00:00+01:00", "2021-03-01T05:30:00.0-0530"]
    column = read([*written, "2021-03-01 11:00:00 UTC", "2021-03-01 13:00+02"])
    assert_array_equal(column.values - column.offsets, pd.Timestamp("2021-03-01 11:00").timestamp())


@pytest.mark.parametrize("gap", ["?", " - ", "N/A", "#DIV/0!", "", "not measured"])
def test_a_mark_among_numbers_is_a_gap(gap):
    assert_array_equal(read([gap, *NUMBERS[1:]]).values, [np.nan, *X[1:]])
    assert_array_equal(read([gap, *X[1:].tolist()]).values, [np.nan, *X[1:]])
    # A fold may lack the one row that has the mark.
    assert_array_equal(gram(NUMBERS, [gap]), gram(X, [np.nan]))


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (pd.Categorical(["?", *NUMBERS]), "level"),
        ([f"{k:05}" for k in range(990, 1050)], "level"),
        ([str(10**17 + k) for k in range(60)], "level"),
        (list(map(str, range(10))), "level"),
        (list(map(str, range(11))), "number"),
        (["0", "1", "?"], "number"),
        (["1", "2", "unknown", "N/A"], "level"),
        (["2.1", "2.2", "2.10"], "level"),
        ([f"2.{k}" for k in range(30)], "level"),
        ([str(10_001 + 997 * k) for k in range(40)] * 2, "level"),
        ([str(10_001 + 997 * k) for k in range(40)], "number"),
        ([str(10_000 + 1000 * k) for k in range(40)] * 2, "number"),
        ([str(year) for year in range(1980, 2020)] * 2, "number"),
        ([*map(str, range(1, 23)), "X", "Y"] * 10, "level"),
        ([f"{floor}{door}" for floor in range(1, 8) for door in "AB"] * 10, "level"),
        ([f"{year}-{year - 1999:02}" for year in range(2000, 2020)] * 10, "level"),
        (["0", "1", "2", "3+"], "level"),
        (["0.2 mg estrogen", "1.0 mg estrogen", "5.0 mg estrogen", "placebo"], "level"),
        ([f"{k} GB" for k in range(10)], "level"),
        ([f"{row}{seat}" for row in range(1, 20) for seat in "ABCD"], "level"),
        ([f"{k}-{k + 9}" for k in range(0, 200, 10)], "level"),
        ([f"10.0.{k}.1" for k in range(30)], "level"),
        ([f"{k}@example.org" for k in range(30)], "level"),
        ([*map(str, range(100, 300)), *(f"V{k}" for k in range(11))], "level"),
    ],
)
def test_what_a_column_of_text_holds(cells, kind):
    assert read(cells).kind == kind


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{k} GB" for k in range(11)], "numbers as text.*'0 GB'"),
        ([f"${1000 * k:,}" for k in range(40)], "numbers as text.*thousands"),
        ([cell.replace(".", ",") for cell in NUMBERS], "numbers as text.*decimal"),
        ([*map(str, range(1, 23)), "X", "Y"] * 9, "numbers as text.*'X', 'Y'"),
        ([*map(str, range(1, 50)), "X", "Y"] * 10, "numbers as text.*'X', 'Y'"),
        ([f"{k} GB" for k in range(11)] * 10, "numbers as text.*'0 GB'"),
        (["<0.1", *NUMBERS], "numbers as text.*'<0.1'"),
        (["low", "high", *NUMBERS], "numbers as text.*'low', 'high'"),
        ([*map(str, range(100, 300)), *(f"V{k}" for k in range(10))], "numbers as text.*'V0'"),
        *(
            (TIMES.strftime(form), "dates or times as text.*to_datetime")
            for form in ["%d/%m/%Y", "%m/%d/%y %H:%M", "%d.%m.%Y", "%d-%b-%y", "%A, %B %d, %Y"]
        ),
    ],
)
def test_ambiguous_text_is_refused_and_the_remedy_works(cells, message):
    with pytest.raises(ValueError, match=rf"\['a'\].*{message}.*category"):
        read(cells)
    assert read(pd.Categorical(cells)).kind == "level"


def test_a_level_that_one_row_has_does_not_fail_the_fold_that_lacks_it():
    table = pd.DataFrame({"x": X, "dose": [">5", *np.resize(["0.5", "1.0", "2.0"], 59)]})
    model = AutoKernelRegressor().fit(table, X, groups=np.arange(60) // 2)
    assert model.score(table, X) > 0.99


def test_cells_that_cannot_be_read_are_named():
    with pytest.raises(ValueError, match="does not exist.*2021-02-30"):
        read(["2021-02-30", *TIMES.astype(str)])
    with pytest.raises(ValueError, match="held times in fit.*'01/02/2021'"):
        gram(TIMES, ["01/02/2021"])
    with pytest.raises(ValueError, match="held numbers in fit.*'1,5'"):
        gram(NUMBERS, ["1,5"])


def test_the_default_kernel_reads_text_as_it_reads_the_typed_column():
    typed = pd.DataFrame({"x": X, "sex": np.resize(["male", "female"], 60)})
    text = typed.assign(x=NUMBERS)
    expected = MultiKernelSVC().fit(typed, X > 0).decision_function(typed)
    model = MultiKernelSVC().fit(text, X > 0)
    for table in (text, typed, typed.assign(sex=typed["sex"].str.title())):
        assert_allclose(model.decision_function(table), expected, atol=1e-2)
    with pytest.raises(ValueError, match=r"\['x'\] contain NaN.*\"\?\".*\"table\""):
        MultiKernelSVC().fit(text.assign(x=["?", *NUMBERS[1:]]), X > 0)
    with pytest.raises(ValueError, match=r"\['x'\] are not numeric.*\"table\" also dates"):
        MultiKernelSVC().fit(text.assign(x=TIMES.astype(str)), X > 0)


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize(
    ("levels", "respelt"),
    [
        (["male", "New York", "Straße"], [" Male", "new  york ", "STRASSE"]),
        (["AA", "Aa", "aa"], ["AA ", " Aa", "aa"]),
        (["007", "010", "3+"], [7, 10.0, "3+"]),
        (["True", "False", "?"], [True, False, None]),
    ],
)
def test_a_respelt_level_is_the_known_one(levels, respelt, repeats):
    expected = gram(levels * repeats, levels)
    assert_array_equal(gram(levels * repeats, pd.Series(respelt, dtype=object)), expected)
    assert len(np.unique(expected, axis=0)) == 3
    ordered = pd.Categorical(levels * repeats, levels, ordered=True)
    assert_array_equal(gram(ordered, pd.Series(respelt, dtype=object)), gram(ordered, levels))


def test_stray_spaces_make_no_level_and_a_spelling_that_fits_two_is_unknown():
    assert_array_equal(gram(["a", " a", "b ", "b"]), gram(["a", "a", "b", "b"]))
    assert_array_equal(gram(["AA", "aa"] * 2, ["Aa"]), gram(["AA", "aa"] * 2, ["zz"]))


@pytest.mark.parametrize("model", [AutoKernelClassifier(), MultiKernelSVC()])
def test_only_a_batch_of_new_levels_warns(model):
    table = pd.DataFrame({"x": X, "site": np.resize(["north", "south"], 60)})
    table["maker"] = [f"maker {k}" for k in range(60)]
    model.fit(table, X > 0)
    assert model.score(table[:1].assign(site="west"), X[:1] > 0) == 1
    assert model.score(table.assign(maker="another"), X > 0) > 0.9
    with pytest.warns(UserWarning, match="'site' has, in 100% of these rows, levels"):
        model.predict(table.assign(site="west"))


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (AutoKernelClassifier({"a": ["x", "mail"], "b": ["rank"]}), X > 0),
        (AutoKernelRegressor(approximation_rank=20), X),
        (AutoKernelSurvival(), pd.DataFrame({"time": np.exp(X), "event": True})),
        (CertifiedRegressor(AutoKernelRegressor(), coverage=0.5), X),
        (MultiKernelSVC(), X > 0),
        (MultiKernelOneClassSVM(), None),
    ],
)
def test_a_string_of_one_row_is_not_in_the_pickle_and_is_still_matched(model, y):
    mails = [f"person{k}@example.org" for k in range(60)]
    table = pd.DataFrame({"x": X, "mail": mails, "rank": pd.Categorical(mails, mails, True)})
    model.fit(table, y).predict(table)
    saved = pickle.dumps(model)
    assert b"example.org" not in saved
    assert_array_equal(pickle.loads(saved).predict(table), model.predict(table))


def test_levels_of_an_earlier_format_match_as_they_did():
    old = {"kind": "level", "codes": {0.1: 0, "male": 1, "\u00e9": 2}}
    levels = build(3, "table_column", **old).levels
    cells = np.array([float(np.float32(0.1)), "male", "e\u0301", "Male", " male"], dtype=object)
    assert levels(Table(pd.DataFrame({"a": cells})).column(0)).tolist() == [0, 1, 2, -1, -1]
