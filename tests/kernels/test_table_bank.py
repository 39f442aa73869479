"""The table bank: how it reads columns, its kernels' values, and what it learns from the labels."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.linalg import LinAlgError
from scipy.spatial.distance import cdist

from skmkl import MultiKernelOneClassSVM, MultiKernelSVC, MultiKernelSVR
from skmkl._data.targets import without_wild_values
from skmkl._persistence import build
from skmkl._utils.symmetric import inverse_factor
from skmkl.kernels import TableBank
from skmkl.kernels._kernel import FitContext
from skmkl.kernels._table.process import Process

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def mixed_table(n=80, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "pay": np.exp(3 * rng.normal(size=n)),
            "age": rng.normal(50, 10, n),
            "flag": rng.random(n) < 0.3,
            "site": rng.choice(["north", "south", "east"], n),
            "when": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(20_000, size=n), "h"),
            "wait": pd.to_timedelta(rng.integers(1000, size=n), "s"),
            "empty": np.nan,
            "same": "yes",
        }
    )
    y = (table["age"] > 50).to_numpy() ^ (table["site"] == "east").to_numpy()
    for k, name in enumerate(["pay", "site", "when", "wait"]):
        table.loc[k::9, name] = None
    return table, y.astype(int)


def sparse_table(n=60, seed=0):
    """Two well-filled columns, beside 300 that are seldom filled."""
    rng = np.random.default_rng(seed)
    X = np.c_[rng.normal(size=(n, 2)), rng.normal(size=(n, 300)) * (rng.random((n, 300)) < 0.02)]
    return sparse.csr_array(X), X[:, 0] + X[:, 2:].sum(axis=1)


TABLE, Y = mixed_table()


def mean_distances(kernel):
    """Each column's term in the mean squared distance between two random rows."""
    coding, steps = kernel.coding_, kernel.metric_.steps[:-1]
    return np.bincount(coding.owners, steps**2 * coding.differences, coding.n_columns)


def main_kernels(X, y=None):
    """The first four members of a fitted bank."""
    return TableBank().fit(X, y).parts_[0].kernel


def explicit_kernels(points, metric, rates):
    """The four kernels from one-hot features and scipy's distances."""
    manhattan, euclidean = [], []
    for column, limit in zip(points.dense.T.astype(float), metric.limits, strict=True):
        if limit == np.inf:
            manhattan.append(np.r_[column, 0][:, None])
            euclidean.append(manhattan[-1])
        else:  # the last row is the origin, which has a level of its own
            levels = np.r_[column, -1]
            one_hot = float(limit) * (levels[:, None] == np.unique(levels))
            manhattan.append(one_hot / 2)
            euclidean.append(one_hot / np.sqrt(2))
    extra = [] if points.sparse is None else [np.pad(points.sparse.toarray(), [(0, 1), (0, 0)])]
    U, Z = np.hstack(manhattan + extra), np.hstack(euclidean + extra)
    first = cdist(U, U, "cityblock") * metric.units[0]
    radius = np.sqrt(3 * rates[1] * metric.units[1]) * cdist(Z, Z)
    additive = (first[-1] + first[:, -1:] - first) / 2
    linear = metric.units[1] * (Z - Z[-1]) @ (Z - Z[-1]).T
    kernels = [np.exp(-rates[0] * first), (1 + radius) * np.exp(-radius), additive, linear]
    return np.stack(kernels, axis=-1)[:-1, :-1]


@pytest.mark.parametrize(("X", "y"), [(TABLE, Y), sparse_table()], ids=["table", "sparse"])
def test_values_are_those_of_the_formulas(X, y, set_limits):
    bank = main_kernels(X, y)
    expected = explicit_kernels(bank.prepare(X), bank.metric_, bank.rates_)
    assert_allclose(bank(X), expected, atol=1e-10)
    set_limits(table_tile_pairs=200, table_tile_width=25)
    assert_allclose(pickle.loads(pickle.dumps(bank))(X), expected, atol=1e-10)


def test_a_bank_that_was_saved_alone_in_format_3_keeps_its_four_kernels():
    main = main_kernels(TABLE, Y)
    loaded = build(3, "table_bank", **vars(main))
    assert type(loaded) is TableBank
    assert_array_equal(loaded(TABLE), main(TABLE))
    assert repr(build(3, "table_bank", tempered=True)) == "TableBank(tempered=True)"


def test_an_old_model_on_a_subclass_loads_unless_it_has_other_values():
    class Plain(TableBank):
        pass

    class Other(TableBank):
        def stack(self, A, B, members):
            raise NotImplementedError

    def loaded(cls):
        bank = cls.__new__(cls)
        bank.__setstate__(vars(main_kernels(TABLE)))
        return build(3, "part", name="table", kernel=bank, columns=None, positions=np.arange(4))

    assert_array_equal(loaded(Plain).kernel(TABLE), main_kernels(TABLE)(TABLE))
    with pytest.raises(ValueError, match="Other overrides.*Fit it again"):
        loaded(Other)


def test_a_subclass_is_told_the_groups():
    class Plain(TableBank):
        pass

    X, groups = np.random.default_rng(0).normal(size=(120, 3)), np.arange(120) // 6
    X = X[groups] + 0.01 * X
    context = FitContext(X[groups, 0] > 0, groups=groups)
    found, expected = (cls()._fit_parts(X, context)[0].relevances_ for cls in (Plain, TableBank))
    assert_array_equal(found, expected)
    assert (found != Plain().fit(X, context.y).relevances_).all()


def test_a_singular_covariance_gets_more_noise(monkeypatch):
    with pytest.raises(LinAlgError):
        inverse_factor(np.ones((3, 3), np.float32))
    gradient, noises = Process.gradient, []

    def failing_once(process, batch):
        noises.append(process.logs.noise[0])
        if len(noises) == 1:
            raise LinAlgError
        return gradient(process, batch)

    monkeypatch.setattr(Process, "gradient", failing_once)
    assert np.isfinite(TableBank().fit(TABLE, Y)(TABLE)).all()
    assert noises[1] == noises[0] + 1


@pytest.mark.parametrize("unit", [1e-300, 1e-3, 1e300])
def test_units_do_not_matter(unit):
    moved = TABLE.assign(age=(TABLE["age"] - 20) * unit, wait=TABLE["wait"] * 60)
    assert_allclose(TableBank().fit(moved, Y)(moved), TableBank().fit(TABLE, Y)(TABLE), atol=1e-4)


@pytest.mark.parametrize("make", [mixed_table, sparse_table])
@pytest.mark.parametrize("seed", range(2))
def test_weights_are_repeats_in_any_order(make, seed):
    (X, y), rng = make(seed=seed), np.random.default_rng(seed)
    counts = rng.integers(4, size=len(y))
    rows = rng.permutation(np.repeat(np.arange(len(y)), counts))
    repeated = TableBank().fit(X.iloc[rows] if make is mixed_table else X[rows], y[rows])
    weighted = TableBank().fit(X, y, counts)
    assert_array_equal(weighted(X)[:, :, :4], repeated(X)[:, :, :4])
    assert_allclose(weighted(X)[:, :, 4:], repeated(X)[:, :, 4:], atol=1e-9)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table, lambda table: table.astype(object)])
def test_every_library_gives_the_same_kernels(convert):
    other = convert(TABLE)
    assert_array_equal(TableBank().fit(other, Y)(other), TableBank().fit(TABLE, Y)(TABLE))


def test_a_narrow_sparse_matrix_is_its_dense_one():
    X, y = sparse_table()
    narrow, dense = X[:, :40], X.toarray()
    assert_array_equal(
        TableBank().fit(narrow, y)(narrow), TableBank().fit(dense[:, :40], y)(narrow)
    )
    bank = TableBank().fit(X, y)
    assert_array_equal(bank(dense), bank(X))


def test_relevances_and_distances_follow_the_columns():
    table, y = mixed_table(300)
    bank = TableBank().fit(table, y)
    assert bank.uses_labels and len(bank.member_labels()) == bank.n_kernels
    for values in bank.relevances_, mean_distances(bank.parts_[0].kernel):
        assert set(table.columns[np.argsort(-values)[:2]]) == {"age", "site"}
        assert not values[-2:].any()
    blind = TableBank().fit(table)
    assert not blind.uses_labels
    assert_array_equal(blind.relevances_, [1] * 6 + [0] * 2)


def test_each_columns_part_of_the_mean_distance():
    X = TABLE[["age", "site"]]
    bank = main_kernels(X, Y)
    age = bank.prepare(X).dense[:, 0].astype(float)
    step, sites = bank.metric_.limits[1], X["site"].fillna("gap").to_numpy(str)
    differences = np.array([np.abs(age - age[:, None]), step * (sites != sites[:, None])])
    assert_allclose(mean_distances(bank), (differences**2).mean(axis=(1, 2)), rtol=1e-5)


def test_a_pair_that_acts_only_together_is_found_among_many():
    X = np.random.default_rng(0).normal(size=(300, 80))
    found = TableBank().fit(X, X[:, 7] * X[:, 30] > 0).relevances_
    assert set(np.argsort(-found)[:2]) == {7, 30}


def test_no_column_of_noise_stands_out():
    """The median allows for a draw in which chance makes one column significant."""
    draws = np.random.default_rng(0).normal(size=(5, 100, 300))
    parts = [mean_distances(main_kernels(X, np.arange(100) % 2)) for X in draws]
    assert np.median([part.max() / part.sum() for part in parts]) < 3 / 300


@pytest.mark.parametrize(
    "pattern",
    [
        lambda when: when.dt.year >= 2022,
        lambda when: when.dt.day_of_week >= 5,
        lambda when: when.dt.month.isin([12, 1, 2]),
        lambda when: when.dt.hour.isin([22, 23, 0, 1, 2, 3]),
    ],
    ids=["trend", "weekday", "season", "night"],
)
def test_dates_give_their_cycles(pattern):
    hours = np.random.default_rng(0).integers(4 * 365 * 24, size=400)
    X = pd.DataFrame({"when": pd.Timestamp("2020-01-01") + pd.to_timedelta(hours, "h")})
    y = pattern(X["when"])
    assert MultiKernelSVC("table", bound=None).fit(X[:200], y[:200]).score(X[200:], y[200:]) > 0.95


def test_ordered_levels_and_times_of_day_are_numbers():
    sizes, codes = ["S", "M", "L", "XL"], np.arange(20) % 4
    expected = TableBank().fit(codes)(codes)
    ordered = pd.Series(pd.Categorical.from_codes(codes, sizes, ordered=True))
    times = pd.Series([datetime.time(code, 30) for code in codes])
    for column in ordered, times:
        assert_allclose(TableBank().fit(column)(column), expected, atol=1e-6)


def test_thousands_of_levels_are_all_kept_apart():
    X = pd.DataFrame({"code": pd.Categorical(np.arange(5000))})
    laplacian = TableBank().fit(X)(X[-3:], X)[:, :, 0]
    assert len(np.unique(laplacian)) == 2
    assert_array_equal(np.nonzero(laplacian == 1)[1], [4997, 4998, 4999])


def test_new_gaps_outliers_and_levels_are_taken():
    table = TABLE[["age", "site"]].dropna()
    bank = TableBank().fit(table, Y[table.index])
    median = np.quantile(table["age"], 0.5, method="inverted_cdf")
    gap = pd.DataFrame({"age": [None], "site": [np.nan]})
    unknown = bank(pd.DataFrame({"age": [median], "site": ["west"]}), table)
    assert_array_equal(bank(gap, table)[:, :, :4], unknown[:, :, :4])  # the trend takes the mean
    wild = pd.DataFrame({"age": [1e308, -np.inf], "site": "east"})
    assert np.abs(bank(wild, table)).max() < 1e3


def test_numbers_among_levels_may_come_alone():
    bank = TableBank().fit(pd.DataFrame({"grade": pd.Categorical([3, 1, 2, 3])}))
    laplacian = bank(pd.DataFrame({"grade": [3, None]}), pd.DataFrame({"grade": [1, 3]}))[:, :, 0]
    assert_array_equal(laplacian == 1, [[False, True], [False, False]])


@pytest.mark.parametrize("y", [np.zeros(80), np.zeros(80, int)])
def test_targets_that_say_nothing_leave_the_relevances_equal(y):
    assert set(TableBank().fit(TABLE, y).relevances_) == {0, 1}


def test_a_table_of_constants_has_constant_kernels():
    bank = TableBank().fit(TABLE[["empty", "same"]], Y)
    assert not np.ptp(bank(TABLE[["empty", "same"]]), axis=(0, 1)).any()
    assert not mean_distances(bank.parts_[0].kernel).any()


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        ([*range(20), 1e9], [*range(20), 19]),
        ([0, 1] * 10 + [-1e9], [0, 1] * 10 + [0]),
        ([0] * 300 + [5, 1e9], [0] * 300 + [5, 5]),
        ([0] * 300 + [5], [0] * 300 + [5]),
        ([0] * 10 + [1] * 10 + [1e9] * 10, [0] * 10 + [1] * 10 + [1e9] * 10),
    ],
)
def test_only_rare_and_far_targets_are_wild(y, expected):
    assert_array_equal(without_wild_values(np.array(y, float), np.ones(len(y))), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((TABLE, Y[:5]), "Give a target for each"),
        ((TABLE, np.where(Y, np.nan, 1)), "y contains NaN"),
        ((TABLE, np.c_[Y, Y]), "For several targets, pass floats"),
        ((TABLE, np.array([1, "a"] * 40, object)), "astype"),
        ((TABLE, Y, Y[:5]), r"wanted \(80,\)"),
        ((TABLE, Y, -Y), "negative values"),
        ((TABLE.assign(age=[[1]] * 80),), "Column 'age' holds cells of type list"),
    ],
)
def test_bad_input_in_fit(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TableBank().fit(*arguments)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (TABLE.iloc[:, :3], "expecting 8 features"),
        (TABLE.iloc[:, ::-1], "in that order"),
        ({"age": [1]}, "X is a dict"),
        (TABLE.assign(age="old"), r"\['age'\] held numbers in fit.*'old'"),
        (TABLE.assign(when=1.0), r"\['when'\] held times in fit"),
        (TABLE.assign(site=2), r"\['site'\] held levels such as 'east'"),
    ],
)
def test_bad_input_later(other, message):
    with pytest.raises(ValueError, match=message):
        TableBank().fit(TABLE)(other)


@pytest.mark.parametrize("cls", [MultiKernelSVC, MultiKernelSVR, MultiKernelOneClassSVM])
def test_stored_on_demand_and_approximated_fits_agree(cls):
    options = {"kernels": "table", "scaling": "variance", "p": 2, "bound": None, "tol": 1e-5}
    options |= {"C": 1.0} if cls is MultiKernelSVR else {}
    objectives = [
        cls(**options, **extra).fit(TABLE, Y).objective_
        for extra in ({}, {"cache_size": 0.05}, {"approximation_rank": 80})
    ]
    assert_allclose(objectives, objectives[0], rtol=1e-4)


def test_auto_names_the_table_bank():
    X = TABLE[["age", "pay"]]
    for gappy in X, TABLE[["age", "site"]]:
        with pytest.raises(ValueError, match='"table"'):
            MultiKernelSVC().fit(gappy, Y)


def instants(zone):
    times = pd.date_range("2021-01-01", periods=60, freq="173h", tz="UTC").tz_convert(zone)
    return pd.DataFrame({"when": pd.Series(times).mask(np.arange(60) == 7)})


@pytest.mark.parametrize(
    "container", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas, lambda X: X.astype(object)]
)
@pytest.mark.parametrize("zones", [("Europe/Paris", "UTC"), ("UTC", "Asia/Kolkata")])
def test_the_same_instants_in_another_time_zone_are_the_same_rows(container, zones):
    trained, later = map(instants, zones)
    bank = pickle.loads(pickle.dumps(TableBank().fit(container(trained))))
    assert_array_equal(bank(container(later), trained), bank(trained, trained))
    as_written = trained.assign(when=trained["when"].dt.tz_localize(None))
    assert_array_equal(bank(as_written, trained), bank(trained, trained))
