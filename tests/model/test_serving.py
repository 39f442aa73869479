"""The quick ways to read a row and to sum a table's kernels give what the plain ways give."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from skmkl import AutoKernelClassifier, AutoKernelRegressor, MultiKernelSVC
from skmkl._data.table import Table
from skmkl.kernels import TableBank

rng = np.random.default_rng(0)
N = 150
LEVELS = rng.choice(["a", "b", "é", None], N)
TABLE = pd.DataFrame(
    {
        "float": np.where(rng.random(N) < 0.2, np.nan, rng.normal(size=N)),
        "single": rng.normal(size=N).astype(np.float32),
        "large": 2**60 + 2**12 * rng.integers(100, size=N),
        "flag": rng.random(N) < 0.5,
        "nullable": pd.array(rng.choice([1, 2, 5, None], N), dtype="Int64"),
        "object": pd.Series(LEVELS, dtype=object),
        "string": pd.array(LEVELS[::-1], dtype="string"),
        "category": pd.Categorical(rng.choice([10, 20, 30], N)),
        "date": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=N), "D"),
        "note": [f"{'cold' if k % 3 else 'warm'} day {k}" for k in range(N)],
    }
)
Y = np.arange(N) % 3
VIEWS = {"gappy": ["float"], "rest": list(TABLE.columns[1:])}


@pytest.mark.parametrize("views", [None, VIEWS])
def test_one_row_a_few_and_a_batch_agree_with_polars(views):
    model = AutoKernelClassifier(views).fit(TABLE, Y)
    expected = model.decision_function(TABLE)
    other = pl.from_pandas(TABLE.astype({"category": int}))
    assert_allclose(model.decision_function(other), expected, atol=1e-10)
    assert_allclose(model.decision_function(TABLE[:20]), expected[:20], atol=1e-10)
    for row in range(12):
        assert_allclose(model.decision_function(TABLE.iloc[[row]]), expected[[row]], atol=1e-10)


@pytest.mark.parametrize("count", [30, N])
def test_a_view_is_absent_where_pandas_finds_only_gaps(count):
    rng = np.random.default_rng(1)
    table = TABLE.drop(columns=["flag", "large"]).assign(lag=TABLE["date"].diff())[:count]
    table = table.mask(rng.random(table.shape) < 0.6)
    positions = range(table.shape[1])
    triples = [tuple(rng.permutation(positions)[:3].tolist()) for _ in range(6)]
    chosen = [None, (1, 1, 4), *positions, *triples]
    opened = Table(table)
    for columns in chosen:
        some = table if columns is None else table.iloc[:, np.atleast_1d(columns)]
        assert_array_equal(opened.select(columns).missing_rows(), some.isna().all(axis=1))


def test_views_that_share_or_repeat_columns_read_one_row_as_a_batch():
    views = [("a", "table", "object"), ("b", "table", [8, 1, 7]), ("c", "table", [1, 1, 5])]
    model = MultiKernelSVC([*views, ("d", "rbf", [1])], p=2, bound=None).fit(TABLE, Y > 0)
    found = [model.decision_function(TABLE.iloc[[row]])[0] for row in range(8)]
    assert_allclose(found, model.decision_function(TABLE)[:8], atol=1e-10)


@pytest.mark.parametrize("kind", ["table", "absent", "sparse"])
def test_the_scores_are_the_sum_over_the_kernels_values(kind, set_limits):
    set_limits(predict_tile_support=43, predict_tile_pairs=2000)
    X, kernels, options = TABLE.drop(columns="note"), "table", {}
    if kind == "absent":
        kernels = [("gappy", "table", ["float"]), ("rest", "table", ["single", "object"])]
        options = {"missing": "ignore_view"}
    if kind == "sparse":
        X = sparse.csr_array(np.c_[TABLE["single"], np.eye(N, 300)])
    model = MultiKernelSVC(kernels, p=2, loss="logistic", bound=None, **options).fit(X, Y > 0)
    expected = model.dual_coef_[0] @ model.kernel_(X)[model.support_] + model.intercept_
    assert_allclose(model.decision_function(X), expected, atol=1e-10)
    assert_allclose(model.decision_function(X[3:4]), expected[3:4], atol=1e-10)


def test_a_subclass_of_the_bank_keeps_its_own_methods():
    class Doubled(TableBank):
        def prepare(self, X):
            assert isinstance(X, pd.DataFrame)
            return super().prepare(X)

        def combine(self, A, B, members, weights):
            return 2 * super().combine(A, B, members, weights)

    X = TABLE[["single", "flag"]]
    model = MultiKernelSVC([Doubled()], bound=None).fit(X, Y > 0)
    expected = model.dual_coef_[0] @ model.kernel_(X)[model.support_] + model.intercept_
    assert_allclose(model.decision_function(X), expected, atol=1e-10)


def test_one_row_in_a_new_process_needs_no_compiler():
    data = pickle.dumps((AutoKernelRegressor().fit(TABLE, Y), TABLE[:1]))
    code = (
        "import pickle, sys\n"
        "model, row = pickle.load(sys.stdin.buffer)\n"
        "print(model.predict(row).shape, 'numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], input=data).split() == [
        b"(1,)",
        b"False",
    ]
