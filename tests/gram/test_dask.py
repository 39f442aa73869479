"""Fits on a cluster of two worker processes on loopback, against local ones."""

import subprocess
import sys
import time

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, get_task_stream
from helpers import blobs, scores_of
from joblib import parallel_config
from pytest import approx
from sklearn.base import clone

from skmkl import GaussianWidthSVC, MultiKernelSVC, MultiKernelSVCCV, MultiKernelSVR
from skmkl._data.containers import DaskBlocks

pytestmark = pytest.mark.xdist_group("dask")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, processes=True, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (MultiKernelSVC(share_weights=False, bound=None), "_quietly"),
        (MultiKernelSVCCV(Cs=[1], ps=[1], cv=3, bound=None), "_score_fold"),
        (MultiKernelSVC(["rbf"], n_draws=4), "_tile_sums"),
    ],
)
def test_independent_work_goes_to_the_active_backend(client, model, task):
    X, y = blobs(1100 if task == "_tile_sums" else 60, 3)
    local = clone(model).fit(X, y)
    with get_task_stream(client) as stream, parallel_config(backend="dask"):
        model.fit(X, y)
    assert any(task in str(record["key"]) for record in stream.data)
    np.testing.assert_allclose(model.decision_function(X), local.decision_function(X), atol=1e-9)
    assert getattr(model, "chaos_complexity_", 0) == approx(getattr(local, "chaos_complexity_", 0))


@pytest.mark.parametrize(
    "model",
    [
        MultiKernelSVC(loss="logistic", multi_class="ovr"),
        MultiKernelSVR([("a", "auto", [0, 1]), ("b", "linear", [2, 3, 4])], loss="squared_error"),
        GaussianWidthSVC(C=1.0, loss="squared_hinge"),
    ],
)
def test_a_dask_array_gives_the_local_model_and_is_not_gathered(model, monkeypatch):
    X, y = blobs(1200, 3)
    weights, taken, take = np.arange(1200) % 3, [], DaskBlocks.take
    monkeypatch.setattr(
        DaskBlocks, "take", lambda self, rows: taken.append(len(rows)) or take(self, rows)
    )
    local = clone(model.set_params(approximation_rank=12, tol=1e-6)).fit(X, y, weights)
    chunked = da.from_array(X, chunks=(500, 3))
    with monkeypatch.context() as patch, da.core.config.set(scheduler="synchronous"):
        patch.setattr(da.Array, "__array__", lambda *_, **__: pytest.fail("X was gathered"))
        model.fit(chunked, da.from_array(y, 500), weights)
        scores, labels = scores_of(model)(chunked), model.predict(chunked)
    assert isinstance(scores, da.Array) and max(taken) <= 300
    assert model.objective_ == approx(local.objective_, rel=1e-6)
    np.testing.assert_allclose(
        scores.compute(scheduler="synchronous"), scores_of(local)(X), atol=2e-3
    )
    np.testing.assert_allclose(labels.compute(scheduler="synchronous"), model.predict(X))


def test_a_worker_may_stop_during_the_fit(client, monkeypatch):
    X, y = blobs(600)
    model = MultiKernelSVC(loss="squared_hinge", approximation_rank=12, tol=1e-5)
    local, calls, add = clone(model).fit(X, y), [], DaskBlocks.sum
    victim = next(iter(client.cluster.workers.values()))

    def sum_and_stop(self, *arguments):
        calls.append(None)
        if len(calls) == 6:
            client.sync(victim.close)
            while len(client.nthreads()) > 1:  # until the scheduler knows
                time.sleep(0.05)
        return add(self, *arguments)

    monkeypatch.setattr(DaskBlocks, "sum", sum_and_stop)
    model.fit(da.from_array(X, chunks=(150, 5)).map_blocks(np.copy).persist(), y)
    assert len(calls) > 6 and len(client.nthreads()) == 1
    assert model.objective_ == approx(local.objective_, rel=1e-5)
    assert model.generalization_bound_ == approx(local.generalization_bound_, abs=1e-3)


def test_an_exact_fit_refuses_a_dask_array():
    X, y = blobs()
    with pytest.raises(ValueError, match="approximation_rank"):
        MultiKernelSVC().fit(da.from_array(X), y)


def test_a_dask_array_is_fitted_before_any_cluster_is_imported():
    code = """
import dask, dask.array as da, numpy as np, skmkl
X = np.random.default_rng(0).normal(size=(200, 3))
model = skmkl.MultiKernelSVC(loss="logistic", approximation_rank=20, bound=None)
model.fit(da.from_array(X, chunks=(50, 3)), X[:, 0] > 0)
import distributed
assert dask.config.get("distributed.comm.timeouts.connect")
print(model.score(X, X[:, 0] > 0))
"""
    assert float(subprocess.check_output([sys.executable, "-c", code])) > 0.9


@pytest.mark.filterwarnings("error:Sending large graph")
def test_sending_a_long_vector_does_not_warn(client):
    n = 1_000_000
    blocks = DaskBlocks(da.ones((n, 1), chunks=(n // 2, 1)))
    total = blocks.sum(lambda X, vector: vector @ X, np.arange(n), np.arange(float(n)))
    assert total == approx([n * (n - 1) / 2])
