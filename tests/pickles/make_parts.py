"""Write `parts_of_v1`: objects other than estimators, as format 1 saved them.

It was run on the release of that format, and its output is never rewritten.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.gaussian_process.kernels import Matern
from sklearn.preprocessing import StandardScaler

import skmkl
from skmkl.kernels import RBF, Transformed


def main():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 3)), np.arange(60) % 2
    X[:, 0] += 3 * y
    kernels = [RBF(0.1), RBF(1.0), Transformed(StandardScaler()), Matern()]
    model = skmkl.MultiKernelSVC(kernels, p=2).fit(X, y)
    stack = X[:, None] * X
    stacked = skmkl.MultiKernelSVC([("a", "precomputed", [2, 0])], p=2).fit(stack, y)
    table = {"size": X[:, 0].tolist(), "colour": ["red", "blue", "green"] * 20}
    levels = skmkl.MultiKernelSVC().fit(pl.DataFrame(table), y)
    parts = {
        "kernel": model.kernel_,
        "stack_kernel": stacked.kernel_,
        "table_kernel": levels.kernel_,
        "bounds": model.bounds_,
        "unfitted": [skmkl.MultiKernelSVR(C=2.0), skmkl.BoundScorer(), skmkl.FullSampleSplit()],
    }
    expected = {
        "rows": X[:4].tolist(),
        "table": {name: cells[:4] for name, cells in table.items()},
        "kernel": model.kernel_(X[:4]).tolist(),
        "stack_kernel": stacked.kernel_(stack[:4, :4]).tolist(),
        "table_kernel": levels.kernel_(pl.DataFrame(table)[:4]).tolist(),
        "bounds": [model.bounds_.span, model.bounds_.at(0.01).unclipped],
        "terms": model.bounds_.terms,
    }
    folder = Path(__file__).parent / "parts_of_v1"
    folder.mkdir()
    for name, part in parts.items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(part, protocol=4))
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
