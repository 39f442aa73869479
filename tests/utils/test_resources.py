"""Memory limits, and the cache of compiled code."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import psutil
import pytest
from helpers import blobs
from scipy import sparse

from skmkl import MultiKernelSVC
from skmkl._utils import resources
from skmkl._utils.compiled import compiled
from skmkl.kernels import GaussianBank, Laplacian

measure_memory = resources.total_memory.__wrapped__


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job_1/step_0", "slurm/job_1/memory.max"),
        ("0::/", "memory.max"),
        ("4:memory:/docker/abc", "memory/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_a_control_group_or_its_parent(tmp_path, monkeypatch, line, file):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / file).write_text("12345678\n")
    (tmp_path / "own").write_text(f"1:cpu:/other\n{line}\n")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    assert measure_memory() == 12345678


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux enforces it.")
def test_the_limit_on_addresses(monkeypatch):
    limit = psutil.Process().memory_info().vms + 2**29
    monkeypatch.setattr(psutil.Process, "rlimit", lambda self, which: (limit, limit))
    assert measure_memory() == pytest.approx(2**29, rel=0.2)


def peak_megabytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def test_alignment_is_refused_before_it_allocates(monkeypatch):
    monkeypatch.setattr(resources, "total_memory", lambda: 1e9)
    bank = GaussianBank(np.geomspace(0.01, 1, 30_000))
    model = MultiKernelSVC([bank], kernel_weighting="alignment")

    def refused():
        with pytest.raises(MemoryError, match="Aligning 30,000 kernels"):
            model.fit(*blobs(10))

    assert peak_megabytes(refused) < 100


def test_screened_kernels_stay_within_the_cache():
    X, y = blobs(300, n_features=22)
    views = [(f"view{k}", "auto", [k]) for k in range(22)]
    model = MultiKernelSVC(views, cache_size=60, bound=None, tol=0.02)
    model.fit(X[:30], y[:30])  # compiles
    assert 40 < peak_megabytes(lambda: model.fit(X, y)) < 60 + 15


def test_laplacian_on_sparse_rows_with_long_indices():
    X = sparse.csr_array(sparse.random(20, 300, 0.05, random_state=0))
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    np.testing.assert_allclose(Laplacian(0.1)(X), Laplacian(0.1)(X.toarray()))


PROGRAM = """
import importlib.util, numpy, pathlib, sys
spec = importlib.util.spec_from_file_location("compiled", sys.argv[1])
spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
cache = pathlib.Path(__file__).parent / "cache"

@module.compiled
def add(x, y):
    return x + y

def double(x):
    return add(x, x)

def check():
    function = module.compiled(double)
    assert function(4) == function(2) * 2 == 8
    return function._dispatcher.stats.cache_hits

check()
for suffix in "nbi", "nbc":
    (file,) = cache.rglob("*." + suffix)
    file.write_bytes(b"")
    check(), check()
    assert check(), "The cache was not mended."

# Two processes that compile at once can leave each signature with the other's code.
def last(values):
    return values[-1]

def check_both():
    function = module.compiled(last)
    assert function(numpy.arange(3)) == function(numpy.arange(3.0)) == 2
    return len(function._dispatcher.stats.cache_hits)

check_both()
first, second = cache.rglob("*last*.nbc")
codes = first.read_bytes(), second.read_bytes()
second.write_bytes(codes[0]), first.write_bytes(codes[1])
check_both(), check_both()
assert check_both() == 2, "The cache was not mended."

file.unlink()
file.mkdir()  # it cannot be written, even by root
check()
"""


@pytest.mark.skipif(os.environ.get("NUMBA_DISABLE_JIT") == "1", reason="Nothing is compiled.")
def test_a_damaged_or_unwritable_cache_is_compiled_afresh(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    source = resources.__file__.replace("resources.py", "compiled.py")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, tmp_path / "program.py", source], env=environment, check=True)


def test_a_loop_that_fails_is_not_run_again():
    @compiled
    def count_and_fail(calls):
        calls[0] += 1
        raise ValueError("Failed.")

    calls = np.zeros(1)
    with pytest.raises(ValueError, match="Failed"):
        count_and_fail(calls)
    assert calls[0] == 1
