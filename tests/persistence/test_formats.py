"""What a pickle holds, and which formats are read."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
from every_estimator import with_bounds as make
from helpers import ESTIMATORS, blobs, mixed_stack
from numpy.testing import assert_array_equal

from skmkl import BoundScorer, CertifiedClassifier, MultiKernelSVC, _persistence
from skmkl.inspection import KernelWeightsDisplay
from skmkl.kernels import Lookup

pytestmark = pytest.mark.filterwarnings("ignore:The best width")
X, y = blobs(40)
PICKLES = sorted(Path(__file__).parents[1].glob("pickles/*/*.pkl"))


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_a_pickle_from_a_newer_format_is_refused(cls, monkeypatch):
    model, newer = make(cls, bound=None).fit(X, y), _persistence.FORMAT_VERSION + 1
    assert vars(pickle.loads(pickle.dumps(model))).keys() == vars(model).keys()
    with monkeypatch.context() as patch:
        patch.setattr(_persistence, "FORMAT_VERSION", newer)
        saved = [pickle.dumps(item) for item in (model, model.kernel_, cls())]
    saved.append(saved[0].replace(b"support_term", b"unknown_term"))
    assert saved[-1] != saved[0]
    for data in saved:
        with pytest.raises(ValueError, match=f"format version {newer}.*Upgrade skmkl"):
            pickle.loads(data)


def test_a_memory_mapped_model_predicts(tmp_path):
    model = MultiKernelSVC(["auto", "linear"], p=2).fit(X, y)
    joblib.dump(model, tmp_path / "model")
    loaded = joblib.load(tmp_path / "model", mmap_mode="r")
    assert_array_equal(loaded.decision_function(X), model.decision_function(X))
    assert repr(loaded.bounds_) == repr(model.bounds_)


def test_the_only_gram_in_a_pickle_is_a_lookups():
    rows, labels = blobs(200)
    gram = rows @ rows.T
    for model, data, n_grams in [
        (MultiKernelSVC("precomputed"), mixed_stack(rows), 0),
        (MultiKernelSVC(missing="ignore_view"), rows, 0),
        (MultiKernelSVC([Lookup(gram)]), np.arange(200)[:, None], 1),
    ]:
        assert len(pickle.dumps(model.fit(data, labels))) < (n_grams + 0.15) * gram.nbytes


def modules_named(data):
    found = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(module)
            return super().find_class(module, name)

    Recorder(io.BytesIO(data)).load()
    return {module for module in found if module.startswith("skmkl")}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_whatever_is_saved_now_names_one_module(path):
    assert modules_named(pickle.dumps(pickle.loads(path.read_bytes()))) == {"skmkl._persistence"}


def test_a_new_process_finds_the_classes_that_are_imported_on_first_use():
    model = CertifiedClassifier(MultiKernelSVC(bound=None)).fit(X, y)
    data = pickle.dumps([model, BoundScorer(), KernelWeightsDisplay.__new__(KernelWeightsDisplay)])
    code = "import pickle, sys; print(*(type(x).__name__ for x in pickle.load(sys.stdin.buffer)))"
    names = subprocess.check_output([sys.executable, "-c", code], input=data).decode().split()
    assert names == ["CertifiedClassifier", "BoundScorer", "KernelWeightsDisplay"]


@pytest.mark.parametrize(
    ("module", "name", "tag"),
    [
        ("_scoring", "BoundScorer", "bound_scorer"),
        ("_scoring", "FullSampleSplit", "full_sample_split"),
        ("inspection._bound", "BoundDisplay", "bound_display"),
        ("inspection._kernel_weights", "KernelWeightsDisplay", "kernel_weights_display"),
        ("inspection._width_path", "WidthPathDisplay", "width_path_display"),
    ],
)
def test_format_1_finds_the_classes_that_are_imported_on_first_use(module, name, tag):
    found = pickle.loads(f"cskmkl.{module}\n{name}\n.".encode())
    assert found is _persistence.class_to_load(1, tag)


class Subclass(MultiKernelSVC):
    pass


def test_a_users_subclass_keeps_its_type():
    model = Subclass().fit(X, y)
    loaded = pickle.loads(pickle.dumps(model))
    assert type(loaded) is Subclass
    assert_array_equal(loaded.decision_function(X), model.decision_function(X))


def test_a_subclass_from_an_earlier_format_is_converted_like_its_parent(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_persistence, "FORMAT_VERSION", 3)
        data = pickle.dumps([Subclass(), MultiKernelSVC()])

    def count(state):
        return state | {"n_conversions": state.get("n_conversions", 0) + 1}

    monkeypatch.setitem(_persistence._CONVERSIONS, "svc", [(3, count), (4, count)])
    monkeypatch.setattr(_persistence, "class_to_load", _persistence.class_to_load.__wrapped__)
    assert [model.n_conversions for model in pickle.loads(data)] == [1, 1]


def test_a_class_from_a_newer_release_is_refused():
    data = pickle.dumps(MultiKernelSVC().fit(X, y)).replace(b"gaussian_bank", b"future_kernel")
    with pytest.raises(ValueError, match="'future_kernel'.*Upgrade skmkl"):
        pickle.loads(data)
