"""Threads, failed and interrupted fits, the progress bar, and pickles."""

import pickle
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
from helpers import ESTIMATORS, blobs, mixed_stack, scores_of
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from threadpoolctl import threadpool_info

from skmkl import MultiKernelSVC, _base, _persistence
from skmkl._fit.progress import progress_bar
from skmkl.kernels import RBF, Lookup

pytestmark = pytest.mark.filterwarnings("ignore:The best width")

CHEAP = {"MultiKernelSVCCV": {"Cs": [1.0], "ps": [1.0], "cv": 2}, "GaussianWidthSVC": {"C": 1.0}}
X, y = blobs(40)
OTHER = blobs(45, n_classes=3, seed=1, n_features=4)


def make(cls, **parameters):
    return cls(**CHEAP.get(cls.__name__, {}), **parameters)


def test_fits_from_several_threads():
    kernels = ["auto", RBF(), ("pair", "linear", [0, 1])]

    def fit(task):
        cls, (rows, labels) = task
        model = make(cls, **({"kernels": kernels} if hasattr(cls(), "kernels") else {}))
        return np.append(scores_of(model.fit(rows, labels))(rows), model.chaos_complexity_)

    tasks = [(cls, data) for cls in ESTIMATORS for data in ((X, y), OTHER)]
    expected = [fit(task) for task in tasks]
    limits = [pool["num_threads"] for pool in threadpool_info()]
    with ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(fit, tasks), expected, strict=True):
            assert_allclose(found, wanted, atol=1e-9)
    assert [pool["num_threads"] for pool in threadpool_info()] == limits


def test_one_model_predicts_from_several_threads():
    model = MultiKernelSVC(bound=None).fit(X, y)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(model.decision_function, np.split(X, 20)))
    assert_allclose(np.concatenate(found), model.decision_function(X), atol=1e-12)


@pytest.mark.parametrize("cls", ESTIMATORS)
@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt, UserWarning])
def test_a_failed_fit_changes_nothing(cls, failure, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    table, (rows, labels) = pd.DataFrame(X, columns=list("abcde")), OTHER
    fitted, fresh = make(cls, bound=None).fit(table, y), make(cls, bound=None)
    before, state = scores_of(fitted)(table), dict(vars(fitted))
    if failure is KeyboardInterrupt:  # after the solver, when half of the attributes are set
        monkeypatch.setattr(_base, "view_variances", interrupt)
    else:  # an error before the solver, or a warning at the very end that is made an error
        rows = rows * [1, 1, 1, np.nan if failure is ValueError else 1e4]
    for model in (fitted, fresh):
        with warnings.catch_warnings(), pytest.raises(failure):
            warnings.simplefilter("error")
            model.fit(rows, labels)
    assert vars(fitted).keys() == state.keys()
    assert all(getattr(fitted, name) is value for name, value in state.items())
    assert_array_equal(scores_of(fitted)(table), before)
    assert vars(fresh).keys() == fresh.get_params(deep=False).keys()
    with pytest.raises(NotFittedError):
        fresh.predict(X)


def test_an_interrupt_in_a_kernel_is_not_disguised():
    def kernel(A, B):
        raise KeyboardInterrupt

    limits = [pool["num_threads"] for pool in threadpool_info()]
    with pytest.raises(KeyboardInterrupt):
        MultiKernelSVC([kernel]).fit(X, y)
    assert [pool["num_threads"] for pool in threadpool_info()] == limits


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_a_refit_keeps_nothing_of_the_last(cls):
    model = make(cls).fit(pd.DataFrame(X, columns=list("abcde")), y)
    fresh = make(cls, bound=None).fit(*OTHER)
    assert vars(model.set_params(bound=None).fit(*OTHER)).keys() == vars(fresh).keys()
    assert_array_equal(scores_of(model)(OTHER[0]), scores_of(fresh)(OTHER[0]))


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_the_progress_bar(cls, capsys):
    quiet = make(cls, bound=None).fit(X, y)
    assert tuple(capsys.readouterr()) == ("", "")
    model = make(cls, bound=None, verbose=True).fit(X, y)
    out, err = capsys.readouterr()
    frames = err.split("\r")[1:]
    assert out == "" and err.count("\n") == 1 and err.endswith("\n") and len(frames) >= 2
    assert re.match(r"\[\.+\]", frames[0]) and re.match(r"\[#+\]", frames[-1])
    assert f"gap {model.dual_gap_:7.1e}" in frames[-1]
    assert model.objective_ == quiet.objective_


def test_the_bar_of_an_unfinished_fit_is_not_full(capsys):
    with pytest.warns(ConvergenceWarning):
        MultiKernelSVC(max_iter=1, tol=1e-9, verbose=1, bound=None).fit(X, y)
    assert re.match(r"\[#*\.+\]", capsys.readouterr().err.split("\r")[-1])
    with progress_bar(1, 1e-3) as show:
        show(1, np.nan)
    assert re.match(r"\[\.+\].*nan", capsys.readouterr().err.split("\r")[-1])


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_a_pickle_from_a_newer_format_is_refused(cls, monkeypatch):
    model, newer = make(cls, bound=None).fit(X, y), _persistence.FORMAT_VERSION + 1
    assert vars(pickle.loads(pickle.dumps(model))).keys() == vars(model).keys()
    with monkeypatch.context() as patch:
        patch.setattr(_persistence, "FORMAT_VERSION", newer)
        saved = [pickle.dumps(item) for item in (model, model.kernel_, cls())]
    saved.append(saved[0].replace(b"SupportVectors", b"UnknownToToday"))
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
