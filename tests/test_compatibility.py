"""The two promises: released programs keep working, and released pickles keep their answers."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import ESTIMATORS, scores_of
from pickles.make import cases, fitted_attributes, public_api

from skmkl._persistence import FORMAT_VERSION

HERE = Path(__file__).parent
PICKLES = sorted(HERE.glob("pickles/v*/*.pkl"))

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_pickle_loads_whole_and_decides_the_same(path):
    model, expected = (
        pickle.loads(path.read_bytes()),
        json.loads(path.with_suffix(".json").read_text()),
    )
    np.testing.assert_allclose(scores_of(model)(expected["rows"]), expected["decisions"], atol=1e-9)
    assert set(expected["attributes"]) <= set(fitted_attributes(model))
    if expected["bound"] is not None:
        assert model.bounds_.at(0.01).pac_bayes == pytest.approx(expected["bound"])
    y, models = cases()
    fresh, X = models[path.stem]
    assert set(expected["attributes"]) <= set(fitted_attributes(fresh.fit(X, y)))


def test_every_estimator_has_a_pickle_of_the_current_format():
    current = [path for path in PICKLES if path.parent.name == f"v{FORMAT_VERSION}"]
    assert {type(pickle.loads(path.read_bytes())) for path in current} == set(ESTIMATORS)


def test_public_names_and_signatures_are_those_listed():
    assert public_api() == json.loads((HERE / "public_api.json").read_text())
