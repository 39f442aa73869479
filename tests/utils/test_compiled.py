"""A loop gives the same result whether it was just compiled or came from numba's cache."""

import os
import subprocess
import sys

GRADIENT = """
import numpy as np
from skmkl.kernels._table.distances import add_strip_gradient
rng = np.random.default_rng(0)
columns = rng.integers(5, size=(1, 4, 300)).astype(np.float32)
limits = np.array([[np.inf, 1, np.inf, 2]], np.float32)
out = np.zeros_like(columns)
add_strip_gradient(columns, limits, rng.normal(size=(2, 40, 300)).astype(np.float32), out)
print(out.tolist())
"""


def test_the_first_process_sums_in_the_same_order_as_later_ones(tmp_path):
    command, env = [sys.executable, "-c", GRADIENT], os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first = subprocess.check_output(command, env=env)
    assert any(tmp_path.rglob("*.nbc"))
    assert subprocess.check_output(command, env=env) == first
