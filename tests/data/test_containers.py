"""Every container of rows, and changes to its columns."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from every_estimator import NAMES, WITH_KERNELS, X, make, scores, y
from helpers import AUTO, ESTIMATORS
from numpy.testing import assert_allclose
from scipy import sparse

from skmkl import MultiKernelSVC
from skmkl.kernels import RBF, TableBank

pytestmark = [pytest.mark.filterwarnings("ignore:The best width"), pytest.mark.no_cover]


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


CONTAINERS = {
    "csr": sparse.csr_matrix,
    "coo": sparse.coo_array,
    "float32": np.float32,
    "integer": np.int8,
    "object": lambda values: values.astype(object),
    "list": np.ndarray.tolist,
    "read-only": read_only,
    "fortran": np.asfortranarray,
    "pandas": lambda values: pd.DataFrame(values, index=np.arange(len(values))[::-1]),
    "nullable": lambda values: pd.DataFrame(values).astype({0: "Int64", 1: "Float32"}),
    "polars": lambda values: pl.DataFrame(values, NAMES).with_columns(pl.col("a").cast(pl.Int16)),
}


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_every_container_gives_the_result_of_float64(cls):
    whole, bits = np.round(2 * X), X > 0
    of_whole = {name: convert(whole) for name, convert in CONTAINERS.items()}
    of_bits = {"bool": bits, "boolean": pd.DataFrame(bits, dtype="boolean")}
    for plain, containers in (whole, of_whole), (1.0 * bits, of_bits):
        expected = scores(make(cls).fit(plain, y), plain)
        for name, given in containers.items():
            found = scores(make(cls).fit(given, y), given)
            assert_allclose(found, expected, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_wide_sparse_rows_give_the_dense_result(cls):
    width = 256 if cls in AUTO else 300  # in a wider table, rare columns share a relevance
    wide = sparse.random(40, width, density=0.1, format="csr", random_state=0)
    dense = wide.toarray()
    expected, model = scores(make(cls).fit(dense, y), dense), make(cls).fit(wide, y)
    assert_allclose(scores(model, wide), expected, atol=1e-6)
    assert_allclose(scores(model, dense), expected, atol=1e-6)


@pytest.mark.parametrize("cls", ESTIMATORS)
@pytest.mark.parametrize("library", [pd, pl])
def test_changed_columns_are_named(cls, library):
    def table(values, names=NAMES):
        return library.DataFrame(dict(zip(names, values.T, strict=True)))

    model, holed = make(cls).fit(table(X), y), X.copy()
    holed[7, 3] = np.nan
    with pytest.raises(ValueError, match=r"(?s)unseen.*- z.*missing.*- e"):
        model.predict(table(X, "abcdz"))
    with pytest.raises(ValueError, match=r"Columns \['b', 'a'\]"):
        model.predict(table(X, "bacde"))
    if cls in AUTO:  # they take gaps
        return
    for call in (model.predict, lambda rows: make(cls).fit(rows, y)):
        with pytest.raises(ValueError, match=r"Columns \['d'\] contain NaN"):
            call(table(holed))


def test_other_labels_are_checked_too():
    model = make(MultiKernelSVC).fit(pd.DataFrame(X), y)
    with pytest.raises(ValueError, match=r"Columns \[9\]"):
        model.predict(pd.DataFrame(X, columns=[0, 1, 2, 3, 9]))
    gram = pd.DataFrame(X @ X.T, columns=[f"s{i}" for i in range(40)])
    with pytest.raises(ValueError, match=r"Columns \['s39', 's38'"):
        make(MultiKernelSVC, "precomputed").fit(gram, y).predict(gram.iloc[:, ::-1])


@pytest.mark.parametrize("cls", WITH_KERNELS)
def test_an_unused_column_may_hold_anything(cls):
    table = pd.DataFrame(X, columns=NAMES).assign(e=np.nan, day=pd.Timestamp(0), note=None)
    model = make(cls, [("view", "auto", NAMES[:4])]).fit(table, y)
    assert_allclose(scores(model, table), scores(make(cls).fit(X[:, :4], y), X[:, :4]), atol=1e-9)


@pytest.mark.parametrize(
    ("rows", "lengths"),
    [([np.ones((2, 3)), np.ones((2, 4))], "3 to 4"), ([[1, 2], "ab"], "0 to 2")],
)
def test_ragged_rows_are_refused_at_any_depth(rows, lengths):
    with pytest.raises(ValueError, match=f"unequal lengths, from {lengths}"):
        MultiKernelSVC().fit(rows, [0, 1])


def test_a_kernel_that_is_called_directly_reads_masked_cells_as_gaps():
    values = np.random.default_rng(0).normal(size=(30, 3))
    masked = np.ma.masked_greater(values, 1.5)
    bank = TableBank().fit(values)
    assert_allclose(bank(masked), bank(masked.filled(np.nan)))
    with pytest.raises(ValueError, match="contain NaN"):
        RBF().fit(values)(masked)
