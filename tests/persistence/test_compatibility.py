"""The two promises: released programs keep working, and released pickles keep their answers."""

import json
import pickle
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import scores_of
from pickles.make import cases, fit, fitted_attributes, public_api
from pickles.parts import observe

import skmkl
from skmkl import _persistence
from skmkl._persistence import FORMAT_VERSION, format_1

HERE = Path(__file__).parents[1]
PICKLES = sorted(HERE.glob("pickles/v*/*.pkl"))
PARTS = sorted(path for path in HERE.glob("pickles/parts_of_v[3-9]/*.pkl"))

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_pickle_loads_whole_and_decides_the_same(path):
    model, expected = (
        pickle.loads(path.read_bytes()),
        json.loads(path.with_suffix(".json").read_text()),
    )
    np.testing.assert_allclose(scores_of(model)(expected["rows"]), expected["decisions"], atol=1e-9)
    again = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(*(scores_of(m)(expected["rows"]) for m in (model, again)))
    assert set(expected["attributes"]) <= set(fitted_attributes(again))
    if expected["bound"] is not None:
        assert model.bounds_.at(0.01).pac_bayes == pytest.approx(expected["bound"])
    y, models = cases()
    fresh, X = models[path.stem]
    assert set(expected["attributes"]) <= set(fitted_attributes(fit(path.stem, fresh, X, y)))


@pytest.mark.parametrize("saved_again", [False, True])
def test_parts_that_were_pickled_alone(saved_again):
    def load(name):
        part = pickle.loads((HERE / "pickles" / "parts_of_v1" / f"{name}.pkl").read_bytes())
        return pickle.loads(pickle.dumps(part)) if saved_again else part

    expected = json.loads((HERE / "pickles" / "parts_of_v1" / "expected.json").read_text())
    rows = np.array(expected["rows"])
    for name, given in [
        ("kernel", rows),
        ("stack_kernel", rows[:, None] * rows),
        ("table_kernel", pd.DataFrame(expected["table"])),
    ]:
        np.testing.assert_allclose(load(name)(given), expected[name])
    report = load("bounds")
    assert type(report) is skmkl.bounds.BoundReport and "PAC-Bayes" in repr(report)
    assert [report.span, report.at(0.01).unclipped] == pytest.approx(expected["bounds"])
    assert report.support == 1 and "support" not in report.terms
    assert report.at().terms == {k: pytest.approx(v) for k, v in expected["terms"].items()}
    regressor, scorer, splitter = load("unfitted")
    assert regressor.get_params() == skmkl.MultiKernelSVR(C=2.0, epsilon=0.1).get_params()
    assert type(scorer) is skmkl.BoundScorer and type(splitter) is skmkl.FullSampleSplit


def breaks_ties_as_the_writer():
    return np.argpartition(np.arange(700.0) * 37 % 11, 200)[:200].sum() == 69805


@pytest.mark.parametrize("path", PARTS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_kernel_table_or_report_shows_the_same(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    part = pickle.loads(path.read_bytes())
    if path.parts[-2:] == ("parts_of_v3", "text_table.pkl") and not breaks_ties_as_the_writer():
        pytest.skip("Format 3 cut long texts by argpartition, whose ties depend on the processor.")
    for loaded in pickle.loads(pickle.dumps(part)), part:
        seen = observe(loaded, expected["rows"])
        for name, values in expected["seen"].items():
            np.testing.assert_allclose(seen[name], values, atol=1e-9, err_msg=name)
    plt.close("all")


def test_no_module_has_a_name_that_format_1_uses():
    """The stand-in that reads old pickles would hide such a module."""
    for name in format_1._OLD_NAMES:
        path = Path(skmkl.__file__).parent.joinpath(*name.split("."))
        assert not path.with_suffix(".py").exists() and not (path / "__init__.py").exists()


def test_every_stored_tag_has_a_pickle_of_the_current_format(monkeypatch):
    load, tags = _persistence.load, set()

    def recording_load(version, tag, *arguments):
        tags.add(tag)
        return load(version, tag, *arguments)

    monkeypatch.setattr(_persistence, "load", recording_load)
    for path in HERE.glob(f"pickles/*v{FORMAT_VERSION}/*.pkl"):
        pickle.loads(path.read_bytes())
    # Only a converted model holds this class, so an older pickle stands for it.
    assert _persistence.CLASSES.keys() - tags == {"text_vectoriser_of_format_3"}


def test_every_estimator_has_a_pickle_of_the_current_format():
    current = [path for path in PICKLES if path.parent.name == f"v{FORMAT_VERSION}"]
    public = [getattr(skmkl, name) for name in skmkl.__all__]
    estimators = {item for item in public if hasattr(item, "fit")}
    assert {type(pickle.loads(path.read_bytes())) for path in current} == estimators


def test_public_names_and_signatures_are_those_listed():
    assert public_api() == json.loads((HERE / "public_api.json").read_text())
