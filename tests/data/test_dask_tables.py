"""Dask DataFrames, and Dask arrays with sparse chunks."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from skmkl import AutoKernelClassifier, AutoKernelRegressor, AutoKernelSurvival, MultiKernelSVC
from skmkl._data.containers import DaskBlocks, as_dask_data, take_rows
from skmkl._data.hashing import row_keys
from skmkl._data.targets import in_one_order

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "x": RNG.normal(size=1500),
        "gappy": np.where(RNG.random(1500) < 0.2, np.nan, RNG.normal(size=1500)),
        "word": RNG.choice(["a", "b", "c", None], 1500),
        "level": pd.Categorical(RNG.choice(["u", "v"], 1500)),
        "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.integers(900, size=1500), "D"),
    }
)
TARGET = TABLE["x"] + (TABLE["word"] == "a") + 0.2 * RNG.normal(size=1500)


@pytest.mark.parametrize(
    "cls, y", [(AutoKernelClassifier, TARGET > 0), (AutoKernelRegressor, TARGET)]
)
def test_a_dask_table_gives_the_local_model_and_its_bank_sees_a_sample(
    cls, y, monkeypatch, set_limits
):
    taken, take = [], DaskBlocks.take
    set_limits(kernel_rows=300)
    monkeypatch.setattr(
        DaskBlocks, "take", lambda self, rows: taken.append(len(rows)) or take(self, rows)
    )
    kept = TABLE.index >= 300  # which leaves the first partition empty
    lazy = dd.from_pandas(TABLE.assign(y=y, kept=kept), npartitions=5).query("kept")
    local = cls(approximation_rank=20).fit(TABLE[kept], y[kept])
    model = cls(approximation_rank=20).fit(lazy[list(TABLE)], lazy["y"])
    assert model.feature_names_in_.tolist() == list(TABLE) and pytest.approx(local.C_) == model.C_
    method = "predict_proba" if cls is AutoKernelClassifier else "predict"
    result = getattr(model, method)(lazy[list(TABLE)])
    assert isinstance(result, da.Array)
    np.testing.assert_allclose(result.compute(), getattr(local, method)(TABLE[kept]), atol=1e-3)
    assert model.score(TABLE, y) > 0.85 and 300 <= taken[0] < 350


def test_a_dask_table_is_checked_by_name_and_may_lack_a_view():
    model = AutoKernelClassifier({"a": ["x"], "b": ["word"]}).fit(
        TABLE[["x", "word"]][:200], TARGET[:200] > 0
    )
    lazy = dd.from_pandas(TABLE[:50], npartitions=2)
    np.testing.assert_array_equal(
        model.predict(lazy[["x"]]).compute(), model.predict(TABLE[["x"]][:50])
    )
    with pytest.raises(ValueError, match="same order"):
        model.predict(lazy[["word", "x"]])
    with pytest.raises(ValueError, match="at least 1 row"):
        model.predict(lazy.query("x > 99"))


def test_sparse_chunks_give_the_dense_result():
    X, y = TABLE[["x", "gappy"]].fillna(0).to_numpy()[:300], TARGET[:300] > 0
    lazy = da.from_array(X, (100, 2))
    expected = MultiKernelSVC(approximation_rank=10).fit(lazy, y).decision_function(X)
    model = MultiKernelSVC(approximation_rank=10).fit(lazy.map_blocks(sparse.csr_matrix), y)
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-2)


@pytest.mark.parametrize(
    "reorder",
    [
        lambda frame: frame.shuffle("key"),
        lambda frame: frame.set_index("key").reset_index(),
        lambda frame: frame.merge(
            dd.from_pandas(pd.DataFrame({"key": range(7), "more": range(7)}), npartitions=3)
        ),
    ],
    ids=["shuffle", "set_index", "merge"],
)
def test_a_reordered_lazy_frame_meets_its_own_targets(reorder):
    table = pd.DataFrame({"x": TABLE["x"], "key": np.arange(1500) % 7, "y": TABLE["x"]})[:400]
    lazy = reorder(dd.from_pandas(table, npartitions=6))
    model = AutoKernelRegressor().fit(lazy[["x"]], lazy["y"], sample_weight=lazy["key"])
    assert (
        model.score(table[["x"]], table["y"]) > 0.99 and model.score(lazy[["x"]], lazy["y"]) > 0.99
    )
    with pytest.raises(ValueError, match="cannot be paired.*one frame"):
        model.score(lazy[["x"]], table["y"])
    with pytest.raises(ValueError, match=r"could not be matched.*persist\(\)"):
        model.predict(lazy[["x"]])
    fixed = lazy.persist()
    assert np.corrcoef(model.predict(fixed[["x"]]).compute(), fixed["y"].compute())[0, 1] > 0.99


def test_rows_and_targets_from_different_frames_are_never_paired_by_a_guess():
    table = pd.DataFrame({"x": TABLE["x"], "key": np.arange(1500) % 7, "y": TABLE["x"]})[:80]
    lazy = dd.from_pandas(table, npartitions=4)
    merged = lazy.merge(pd.DataFrame({"key": range(7), "more": range(7)}), how="left")
    shuffled = table.sample(frac=1, random_state=0)
    pairs = [
        (merged[["x"]], lazy["y"]),
        (merged.persist()[["x"]], lazy["y"]),
        (lazy[["x"]], lazy.shuffle("key")["y"]),
        (table[["x"]], lazy.shuffle("key")["y"]),
        (lazy[["x"]], lazy.sample(frac=1, random_state=0)["y"]),
        (dd.from_pandas(shuffled[["x"]], npartitions=2), shuffled["y"]),  # Dask sorts the index
    ]
    for X, y in pairs:
        with pytest.raises(ValueError, match="cannot be paired|another order"):
            AutoKernelRegressor().fit(X, y)
    model = AutoKernelRegressor().fit(merged[["x"]], merged["y"])
    assert model.score(lazy[["x"]], dd.from_pandas(table["y"], npartitions=3)) > 0.99
    np.testing.assert_allclose(model.predict(merged[["x"]]), model.predict(table[["x"]]), atol=1e-6)


@pytest.mark.parametrize("method", ["tasks", "disk", "p2p"])
def test_each_method_of_shuffling_is_noticed(method):
    lazy = dd.from_pandas(TABLE[["x"]][:40], npartitions=3).shuffle("x", shuffle_method=method)
    with pytest.raises(ValueError, match="lazy merge or shuffle"):
        as_dask_data(lazy)


def test_a_reordered_lazy_frame_meets_its_own_outcomes():
    table = pd.DataFrame({"x": TABLE["x"], "key": np.arange(1500) % 7})[:200]
    table = table.assign(time=np.exp(-table["x"]), event=table["key"] > 0)
    lazy = dd.from_pandas(table, npartitions=4).shuffle("key")
    model = AutoKernelSurvival().fit(lazy[["x"]], lazy[["time", "event"]])
    assert model.score(table[["x"]], table[["time", "event"]]) > 0.99


def test_some_columns_of_several_parquet_files(tmp_path):
    table = TABLE[:400].assign(y=TARGET[:400])
    dd.from_pandas(table, npartitions=8).to_parquet(tmp_path)
    lazy = dd.read_parquet(tmp_path)
    model = AutoKernelRegressor().fit(lazy[["x"]], lazy["y"])
    expected = AutoKernelRegressor().fit(table[["x"]], table["y"]).predict(table[["x"]])
    np.testing.assert_allclose(model.predict(lazy[["x"]]).compute(), expected, atol=1e-6)


def test_integer_categories_that_differ_between_partitions():
    table, y = pd.DataFrame({"code": np.arange(200) // 20}), np.cos(np.arange(200) // 20)
    lazy = dd.from_pandas(table, npartitions=4).astype("category")
    expected = (
        AutoKernelRegressor().fit(table.astype("category"), y).predict(table.astype("category"))
    )
    found = AutoKernelRegressor().fit(lazy, y).predict(lazy).compute()
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_rows_are_taken_and_hashed_alike_in_memory_and_in_dask():
    values, rows = TABLE[["x", "gappy"]].to_numpy()[:50], np.array([41, 3, 3, 20])
    for local in values, values[:, 0]:
        lazy = da.from_array(local, (20, 1)[: local.ndim])
        np.testing.assert_array_equal(take_rows(lazy, rows), local[rows])
        np.testing.assert_array_equal(row_keys(lazy), row_keys(local))
        assert isinstance(take_rows(lazy, rows, lazy=True), da.Array)


def test_a_reordered_lazy_frame_needs_no_targets():
    (X,) = in_one_order(dd.from_pandas(TABLE[["x"]][:40], npartitions=3).shuffle("x"))
    assert sorted(take_rows(X, np.arange(40))["x"]) == sorted(TABLE["x"][:40])
