"""Every fitted model survives pickle, joblib and skops, and serves several threads at once."""

import io
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import cache

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from helpers import scores_of
from numpy.testing import assert_array_equal
from pickles.make import cases, fit

from skmkl import AutoKernelClassifier, CertifiedClassifier, MultiKernelSVC

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
LABELS, CASES = cases()


@cache
def saved(name):
    model, X = CASES[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return pickle.dumps(fit(name, model, X, LABELS))


def by_pickle(model):
    return pickle.loads(pickle.dumps(model))


def by_joblib(model):
    joblib.dump(model, file := io.BytesIO())
    return joblib.load(io.BytesIO(file.getvalue()))


def by_skops(model):
    data = skops.io.dumps(model)
    return skops.io.loads(data, trusted=skops.io.get_untrusted_types(data=data))


def outputs(model, X):
    methods = "predict", "predict_proba", "predict_quantiles", "predict_interval", "predict_set"
    found = [getattr(model, name)(X) for name in methods if hasattr(model, name)]
    return [scores_of(model)(X), *found, repr(getattr(model, "bounds_", None))]


@pytest.mark.parametrize("name", CASES)
def test_a_model_that_has_served_survives(name):
    model, X = pickle.loads(saved(name)), CASES[name][1]
    expected = outputs(model, X)
    for save_and_load in by_pickle, by_joblib, by_skops:
        np.testing.assert_equal(outputs(save_and_load(model), X), expected)


@pytest.mark.parametrize("name", [name for name in CASES if "auto" in name or "cert" in name])
def test_a_fresh_model_serves_many_threads_at_once(name):
    data, X = saved(name), CASES[name][1]
    batches = [X[start : start + 1 + start % 5] for start in range(20)] * 3
    expected = list(map(scores_of(pickle.loads(data)), batches))
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_equal(list(pool.map(scores_of(pickle.loads(data)), batches)), expected)


K = np.arange(60) % 3
TABLE = pd.DataFrame({"x": np.random.default_rng(0).normal(size=60) + K})
LEVELS = {
    "a gap": np.array(["a", None, "b"], object)[K],
    "a number and its text": np.array(["1", 1, 2.5], object)[K],
    "booleans": pd.Categorical(K > 0),
    "bytes": np.array([b"a", b"b", b"c"], object)[K],
    "decimals": np.array([Decimal(1), "a", "b"], object)[K],
    "intervals": pd.cut(K, 3),
    "dates": pd.Categorical(pd.to_datetime(K, unit="D")),
    "durations": pd.Categorical(pd.to_timedelta(K, unit="D")),
}


@pytest.mark.filterwarnings("ignore:Kernel 'table'")
@pytest.mark.parametrize(
    "cls, kind", [*((AutoKernelClassifier, kind) for kind in LEVELS), (MultiKernelSVC, "dates")]
)
def test_skops_keeps_levels_of_any_type(cls, kind):
    X = TABLE.assign(level=LEVELS[kind])
    model = cls().fit(X, K)
    assert_array_equal(by_skops(model).decision_function(X), model.decision_function(X))


def test_skops_keeps_boolean_labels_apart():
    inner = AutoKernelClassifier(class_weight={False: 2, True: 1})
    model = CertifiedClassifier(inner).fit(TABLE, K > 0)
    loaded = by_skops(model)
    assert loaded.bounds_.recall == model.bounds_.recall and len(model.bounds_.recall) == 2
    assert loaded.estimator.class_weight == inner.class_weight
    assert loaded.estimator_.class_view_importances_.keys() == {False, True}
