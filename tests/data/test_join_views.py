"""Tables that are indexed by sample ID become one table and its views."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from skmkl import AutoKernelClassifier, join_views

pytestmark = pytest.mark.filterwarnings("error")

CLINIC = pd.DataFrame({"age": [61, 47, 55], "site": list("xyx")}, index=["a", "b", "c"])
ASSAY = pd.DataFrame({"TP53": [0.3, 0.9, 0.5]}, index=["d", "c", "a"])


@pytest.mark.parametrize("seed", range(5))
def test_each_cell_stays_with_its_sample(seed):
    rng = np.random.default_rng(seed)
    tables = {
        view: pd.DataFrame(rng.normal(size=(8, 2)), rng.permutation(12)[:8], ["x", view])
        for view in "uvw"
    }
    before = {view: table.copy() for view, table in tables.items()}
    joined, views = join_views(tables)
    assert views == {view: [f"{view}__x", view] for view in "uvw"}
    assert list(joined.index) == list(dict.fromkeys(i for t in tables.values() for i in t.index))
    for view, table in tables.items():
        assert_frame_equal(table, before[view])
        assert_allclose(joined.loc[table.index, views[view]], table)
        assert joined.drop(table.index)[views[view]].isna().all(axis=None)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_the_ids_may_be_a_column(library):
    clinic = library(CLINIC.reset_index(names="id").to_dict("list"))
    joined, views = join_views({"clinic": clinic, "assay": ASSAY.rename_axis("id")}, on="id")
    expected, names = join_views({"clinic": CLINIC, "assay": ASSAY["TP53"]})
    assert views == names == {"clinic": ["age", "site"], "assay": ["TP53"]}
    assert_frame_equal(joined, expected.rename_axis("id"), check_dtype=False)


def test_labels_become_names_and_categories_stay():
    genes = ASSAY.set_axis(pd.MultiIndex.from_tuples([("chr17", "TP53")]), axis=1)
    tables = {"clinic": CLINIC.astype({"site": "category"}), "a": genes, "b": ASSAY["TP53"]}
    joined, views = join_views(tables | {"c": ASSAY.set_axis([0], axis=1)})
    assert list(joined) == ["age", "site", "a__chr17__TP53", "TP53", "c__0"]
    assert joined["site"].dtype == "category" and views["c"] == ["c__0"]


def test_a_model_predicts_samples_that_lack_a_table():
    rng = np.random.default_rng(0)
    state = pd.Series(rng.normal(size=120), [f"s{k}" for k in range(120)])
    one, other = ((state + 0.2 * rng.normal(size=120)).to_frame("level") for _ in range(2))
    table, views = join_views({"one": one[20:100], "other": other[:80][::-1]})
    model = AutoKernelClassifier(views).fit(table, state.loc[table.index] > 0)
    new, _ = join_views({"one": one[:0], "other": other[100:]})
    assert model.score(new, state[100:] > 0) >= 0.85


@pytest.mark.parametrize(
    ("assay", "message"),
    [
        (ASSAY.set_axis(["a", "c", "a"]), r"'assay' has the repeated IDs \['a'\]"),
        (ASSAY.set_axis([1, 2, 3]), "different types.*'c' in 'clinic' and 3 in 'assay'"),
        (ASSAY.set_axis(["a", 2, "c"]), "different types"),
        (ASSAY.set_axis(["a", None, "c"]), "1 rows of the table 'assay' have no ID"),
        (ASSAY.set_axis(["D", "C", "A"]), r"no ID in common.*\['D', 'C', 'A'\]"),
        (ASSAY.T, "no ID in common.*transpose"),
        (ASSAY[["TP53", "TP53"]], r"several columns named \['TP53'\]"),
        (ASSAY[[]], "no columns"),
        (ASSAY.assign(age=1, clinic__age=2), r"would be called \['clinic__age'\]"),
        (ASSAY.to_numpy(), "ndarray.*indexed by sample ID"),
        (pl.DataFrame({"id": ["a"], "x": [1]}), 'no index.*on="id"'),
    ],
)
def test_tables_that_cannot_be_joined_are_refused(assay, message):
    with pytest.raises(ValueError, match=message):
        join_views({"clinic": CLINIC, "assay": assay})


def test_other_mistakes_are_named():
    for tables in ([CLINIC, ASSAY], {}):
        with pytest.raises(ValueError, match="takes a dict"):
            join_views(tables)
    with pytest.raises(ValueError, match="any rows"):
        join_views({"clinic": CLINIC[:0]})
    with pytest.raises(ValueError, match="'clinic' has no column 'id'"):
        join_views({"clinic": CLINIC}, on="id")


@pytest.mark.parametrize("index", [pd.Index, lambda ids: pd.MultiIndex.from_product([ids, [1]])])
def test_ids_in_two_spellings_are_refused_unless_a_table_has_both(index):
    clinic = CLINIC.set_axis(index(["a", "b", "c"]))
    with pytest.raises(ValueError, match="'c'.* and .*'C '.* differ only in case"):
        join_views({"clinic": clinic, "assay": ASSAY.set_axis(index(["d", "C ", "a"]))})
    joined, _ = join_views({"clinic": clinic, "assay": ASSAY.set_axis(index(["C", "c", "a"]))})
    assert len(joined) == 4


@pytest.mark.parametrize("ids", [list("pqrstu"), np.arange(100, 106), np.arange(1.0, 7)])
def test_row_numbers_are_refused_beside_a_column_of_ids(ids):
    one = pd.DataFrame({"id": ids, "x": np.arange(6) / 7})
    shuffled = one.sample(frac=1, random_state=0).reset_index(drop=True)
    for other in (shuffled, shuffled[shuffled["x"] > 0], shuffled.set_index("id")):
        with pytest.raises(ValueError, match="row numbers.*on='id'"):
            join_views({"one": one, "other": other.rename(columns={"x": "z"})})
    joined, _ = join_views({"one": one, "other": shuffled}, on="id")
    assert joined["one__x"].equals(joined["other__x"])
    named = {"one": one.rename_axis("row"), "other": shuffled.rename_axis("row")}
    assert len(join_views(named)[0]) == 6


def test_parts_of_one_table_are_joined_by_its_row_numbers():
    table = pd.DataFrame({"note": list("pqrs"), "age": [61, 47, 55, 30], "x": [1, 2, 3, 4]})
    joined, _ = join_views({"one": table[["note", "age"]], "other": table[["x"]][::-1]})
    assert_frame_equal(joined, table)


@pytest.mark.parametrize("ids", [pd.date_range("2024", periods=3), [1, 2, pd.Timestamp("2024")]])
def test_numbers_and_dates_are_different_types_of_id(ids):
    numbered = CLINIC.set_axis([1, 2, 3])
    with pytest.raises(ValueError, match="different types.*3 in 'one' and Timestamp.* in 'other'"):
        join_views({"one": numbered, "other": ASSAY.set_axis(ids)})
    assert len(join_views({"one": numbered, "other": ASSAY.set_axis([1.0, 2.0, 4.0])})[0]) == 4


@pytest.mark.parametrize("dtype", ["uint64", "UInt64", object])
def test_large_ids_of_two_integer_types_stay_apart(dtype):
    ids = 10**18 + np.arange(4)
    one = pd.DataFrame({"x": range(3)}, ids[:3])
    other = pd.DataFrame({"z": [3, 2, 1]}, pd.Index(ids[:0:-1].tolist(), dtype=dtype))
    joined, _ = join_views({"one": one, "other": other})
    assert joined.index.tolist() == ids.tolist()
    assert_allclose(joined, [[0, np.nan], [1, 1], [2, 2], [np.nan, 3]])
    with pytest.raises(ValueError, match="lost their last digits"):
        join_views({"one": one, "other": other.set_axis(other.index.astype(float))})
