"""Tables as people really save them give the clean table's result, or name the cause."""

import datetime as dt
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from skmkl import AutoKernelClassifier, AutoKernelRegressor, CertifiedClassifier, MultiKernelSVC

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RNG = np.random.default_rng(0)
CODES = RNG.integers(3, size=90)
TABLE = pd.DataFrame(
    {"town": np.array(["Orléans", "Nice", "Besançon"])[CODES], "x": RNG.random(90)}
)
TIMES = pd.date_range("2021-01-01", periods=90, freq="97h", tz="Europe/Paris")


def assert_alike(clean, other, y=CODES, fit_other=True):
    expected = AutoKernelRegressor().fit(clean, y).predict(clean)
    found = AutoKernelRegressor().fit(other if fit_other else clean, y).predict(other)
    assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("zone", ["Europe/Paris", "dateutil/Europe/Paris", "+01:00"])
def test_times_are_converted_to_the_training_zone(zone):
    clean = pd.DataFrame({"when": TIMES.tz_convert(zone)})
    in_utc = pd.DataFrame({"when": TIMES.tz_convert("UTC")})
    for other in in_utc, pa.table(in_utc):
        assert_alike(clean, other, TIMES.hour.to_numpy(), fit_other=False)


def test_mixed_offsets_and_then_utc_name_the_zones():
    written = [dt.datetime.fromisoformat(time.isoformat()) for time in TIMES]
    model = AutoKernelRegressor().fit(
        pd.DataFrame({"when": pd.Series(written, dtype=object)}), CODES
    )
    with pytest.raises(ValueError, match=r"UTC\+01:00.*UTC\+02:00.*now in"):
        model.predict(pd.DataFrame({"when": TIMES.tz_convert("UTC")}))


def test_weights_do_not_part_the_times_from_their_offsets():
    """UTC is London's time only in winter, so a summer's day in UTC is not on its clock."""
    times = TIMES.tz_convert("Europe/London")
    written = pd.Series([dt.datetime.fromisoformat(t.isoformat()) for t in times], dtype=object)
    model = AutoKernelRegressor().fit(written.to_frame("when"), CODES, 1 + TABLE["x"].to_numpy())
    in_utc = pd.DataFrame({"when": times.tz_convert("UTC")})
    model.predict(in_utc[times.month == 1])
    with pytest.raises(ValueError, match="cannot be converted"):
        model.predict(in_utc[times.month == 7])


@pytest.mark.parametrize(
    ("offsets", "new"),
    [
        ({"01-15": "+01:00", "09-15": "+02:00", "10-15": "+02:00"}, "2021-10-31T12:00+01:00"),
        ({"01-15": "+01:00", "02-15": "-05:00", "03-15": "+09:00"}, "2021-02-20T12:00+05:45"),
    ],
    ids=["after the clocks change", "from one more place"],
)
def test_a_local_offset_that_is_new_is_taken_as_written(offsets, new):
    written = np.array([f"2021-{day}T12:00{offset}" for day, offset in offsets.items()])
    model = AutoKernelRegressor().fit(pd.DataFrame({"when": written[CODES]}), CODES)
    with_zone, without = (model.predict(pd.DataFrame({"when": [one]})) for one in (new, new[:-6]))
    assert with_zone == without


def test_types_of_the_table_libraries(tmp_path):
    TABLE.astype({"town": "category"}).to_parquet(tmp_path / "table")
    assert_alike(TABLE, pd.read_parquet(tmp_path / "table", dtype_backend="pyarrow"))
    months = pd.period_range("2015-01", periods=90, freq="M")
    assert_alike(pd.DataFrame({"m": months.to_timestamp()}), pd.DataFrame({"m": months}))


@pytest.mark.skipif(not hasattr(pl, "Int128"), reason="this polars has neither type")
def test_string_views_and_wide_integers():
    assert_alike(TABLE, pa.table(pl.DataFrame(TABLE.to_dict("list"))))
    gappy = TABLE.assign(site=pd.Series([None, "a", "b"] * 30, dtype=object))
    for size in (30, 90):  # a few rows are read in another way
        arrow = pa.table(pl.DataFrame(gappy[:size].to_dict("list")))
        views = arrow.to_pandas(types_mapper=pd.ArrowDtype)
        assert_alike(gappy[:size], views, CODES[:size])
    assert CertifiedClassifier(AutoKernelClassifier()).fit(views, CODES).score(views, CODES) == 1
    assert_alike(pl.DataFrame({"n": CODES}), pl.DataFrame({"n": CODES}).cast(pl.Int128))


def test_a_few_rows_beside_unused_arrow_columns_of_any_type():
    unused = {"empty": [None] * 90, "day": list(TIMES.date), "wait": [dt.timedelta(1)] * 90}
    table = pa.table(TABLE.to_dict("list") | unused).to_pandas(types_mapper=pd.ArrowDtype)
    model = AutoKernelRegressor({"used": ["town", "x"]}).fit(table, CODES)
    assert_allclose(model.predict(table[:3]), model.predict(table)[:3], atol=1e-5)


def test_small_units_of_time_keep_rows_apart():
    durations = pl.DataFrame({"t": CODES}).cast(pl.Duration("ns"))
    times = pd.DataFrame({"t": [dt.time(9, 0, 0, int(code)) for code in CODES]})
    for table in durations, times:
        assert AutoKernelClassifier().fit(table, CODES).score(table, CODES) == 1


def test_levels_in_another_form_or_precision():
    towns = [unicodedata.normalize("NFD", t) if k % 3 else t for k, t in enumerate(TABLE["town"])]
    assert_alike(TABLE, TABLE.assign(town=towns), fit_other=False)
    doses = pd.DataFrame({"dose": np.array([0.1, 0.2, 0.7])[CODES]})
    assert_alike(doses.astype("category"), doses.astype("f4").astype("category"), fit_other=False)


def test_warnings_of_emptied_columns_and_new_levels():
    model = AutoKernelClassifier().fit(TABLE, CODES)
    with pytest.warns(UserWarning, match=r"\['x'\] are empty in far more"):
        model.predict(TABLE.assign(x=np.nan))
    with pytest.warns(UserWarning, match="levels that fit did not see"):
        model.predict(TABLE.replace("Nice", "Lyon"))


@pytest.mark.parametrize("labels", [CODES, CODES > 0])
@pytest.mark.parametrize("model", [AutoKernelClassifier(), CertifiedClassifier(MultiKernelSVC())])
def test_object_labels(model, labels):
    assert model.fit(TABLE, labels.astype(object)).score(TABLE, labels) == 1


def test_the_advice_on_reordered_columns_works():
    table = pd.DataFrame(RNG.normal(size=(90, 14))).add_prefix("c")
    model = AutoKernelClassifier({"a": list(table)[:10], "b": list(table)[10:]}).fit(table, CODES)
    for X in table.iloc[:, ::-1], table.iloc[:, 9::-1]:
        with pytest.raises(ValueError, match="same order.*\n.*feature_names_in_"):
            model.predict(X)
        assert len(model.predict(X[[name for name in model.feature_names_in_ if name in X]])) == 90


def test_columns_of_two_levels_and_other_containers():
    nested = pd.concat({"place": TABLE[["town"]], "other": TABLE[["x"]]}, axis=1)
    model = AutoKernelClassifier({"a": "place", "b": [("other", "x")]}).fit(nested, CODES)
    assert model.view_importances_["a"] > 0.9
    with pytest.raises(ValueError, match="join_views"):
        AutoKernelClassifier().fit({"first": TABLE, "second": TABLE}, CODES)


def test_survival_outcomes_are_refused_as_two_targets():
    y = pd.DataFrame({"time": TABLE["x"], "event": CODES > 0})
    with pytest.raises(ValueError, match=r"AutoKernelSurvival.*y.to_numpy\(\)"):
        AutoKernelRegressor().fit(TABLE, y)
    assert AutoKernelRegressor().fit(TABLE, y.to_numpy()).predict(TABLE).shape == (90, 2)
