"""Every stored class declares its fields, and loaded objects of every format have just those."""

import dataclasses
import inspect
import io
import json
import pickle
import warnings
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from pickles.make import cases, declared_fields, fit, stored_fields
from pickles.parts import all_parts

from skmkl import _persistence

for module in _persistence.DEFERRED_MODULES:
    import_module(module)
TAGS = {cls: tag for tag, cls in _persistence.CLASSES.items()}
PICKLES = sorted(Path(__file__).parents[1].glob("pickles/*/*.pkl"))
# scikit-learn and the format's stamp add these to any estimator.
NOT_OURS = {"_skmkl_format_version", "_sklearn_version", "_metadata_request"}

pytestmark = pytest.mark.no_cover


def required_fields(cls):
    """Return a dataclass's fields, or the parameters of an estimator or a kernel."""
    if dataclasses.is_dataclass(cls):
        return {field.name for field in dataclasses.fields(cls)}
    return set(inspect.signature(cls).parameters) if hasattr(cls, "get_params") else set()


@pytest.fixture(scope="module")
def saved_fields():
    """For each class, the sets of attributes that its objects save, each with one such model."""
    found = defaultdict(dict)

    class Recorder(pickle.Pickler):
        def reducer_override(self, item):
            is_ours = type(item).__module__.startswith("skmkl")
            if is_ours and type(item) is not _persistence._Version:
                state = item.__reduce_ex__(2)[2] or {}
                found[type(item)][frozenset(state) - NOT_OURS] = source
            return NotImplemented

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        objects = {f"{p.parent.name}/{p.stem}": pickle.loads(p.read_bytes()) for p in PICKLES}
        y, models = cases()
        objects |= {name: fit(name, model, X, y) for name, (model, X) in models.items()}
        objects |= {name: part for name, part, _ in all_parts(np.random.default_rng(0))}
    for source, item in objects.items():  # noqa: B007 (the recorder reads it)
        Recorder(io.BytesIO()).dump(item)
    return found


@pytest.mark.parametrize("cls", TAGS, ids=TAGS.get)
def test_objects_have_the_fields_that_their_class_declares(cls, saved_fields):
    assert saved_fields[cls], "Add a model that holds this class to tests/pickles."
    for names, source in saved_fields[cls].items():
        assert not names - declared_fields(cls), f"{source} has undeclared fields."
        assert not required_fields(cls) - names, f"{source} lacks fields, and needs a conversion."


def test_no_loaded_model_keeps_an_object_whose_class_is_gone(saved_fields):
    assert not saved_fields.keys() - TAGS.keys()


def test_the_declared_fields_are_those_of_the_current_format():
    """If the format is released, a change needs a new version and a conversion."""
    listed = json.loads((Path(__file__).parents[1] / "pickles" / "fields.json").read_text())
    assert stored_fields() == listed, "The format has changed. See doc/contributing.rst."
