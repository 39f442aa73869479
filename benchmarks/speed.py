"""The time of a whole fit, beside the floor of one SVC and beside other solvers."""

from functools import partial

import numpy as np
import peers
from common import best_time, binary, geometric_mean, run, show, timed
from published import SIMPLEMKL_KERNELS
from sklearn.datasets import load_breast_cancer, load_digits, make_moons
from sklearn.preprocessing import scale

from skmkl import MultiKernelSVC
from skmkl.kernels import GaussianBank


def some_rows(name, count, options):
    X, y = binary(name, options)
    rows = np.random.default_rng(0).permutation(len(y))[:count]
    return scale(X[rows]), y[rows]


def simplemkl_stack(X):
    kernels = [kernel.__sklearn_clone__().fit(X) for kernel in SIMPLEMKL_KERNELS]
    stack = np.concatenate([np.atleast_3d(kernel(X)) for kernel in kernels], axis=-1)
    return stack / np.einsum("iim->m", stack)


def problems(options):
    X, y = load_breast_cancer(return_X_y=True)
    yield "breast cancer", GaussianBank(2.0 ** np.arange(-5, 5) / 30).fit(X)(scale(X)), y, 1
    for name, count in ("liver", 241), ("sonar", 145):
        X, y = some_rows(name, count, options)
        yield name, simplemkl_stack(X), y, 100
    if not options.quick:
        X, y = some_rows("spambase", 2000, options)
        yield "spambase", GaussianBank(np.geomspace(2**-5, 2**4, 20) / 57).fit(X)(X), y, 1


def precomputed(options):
    """milliseconds on the same Grams, to a relative gap of 1e-3, with bound=None"""
    rows, with_mklpy = {}, peers.installed("MKLpy")
    for name, stack, y, C in problems(options):
        stack, grams = np.ascontiguousarray(stack), np.ascontiguousarray(np.moveaxis(stack, -1, 0))
        model = MultiKernelSVC("precomputed", C=C, scaling=None, bound=None)
        row = {
            "skmkl": best_time(partial(model.fit, stack, y), 7),
            "floor": best_time(partial(peers.floor, grams, y, C), 7),
            "alternating": timed(peers.alternating_libsvm, grams, y, C)[1],
        }
        if with_mklpy:
            row["EasyMKL"] = best_time(partial(peers.easymkl, grams, y, C), 3)
        rows[f"{name}, {len(grams)} x {len(y)}"] = {key: 1000 * value for key, value in row.items()}
    show(rows, 1)
    above = geometric_mean([row["skmkl"] / row["floor"] for row in rows.values()])
    below = geometric_mean([row["alternating"] / row["skmkl"] for row in rows.values()])
    print(
        f"Geometric means: {above:.1f} times the floor, {below:.0f} times faster than alternating"
    )


def bounds(options):
    """seconds of a default fit without and with the bounds, the chaos and the span"""
    rows = {}
    for count in (1000,) if options.quick else (1000, 3000):
        sets = {name: some_rows(name, count, options) for name in ("phoneme", "spambase", "magic")}
        sets["moons"] = make_moons(count, noise=0.2, random_state=0)
        if count == 1000:
            sets["digits, 10 classes"] = [part[:count] for part in load_digits(return_X_y=True)]
        for name, (X, y) in sets.items():
            plain, full = (
                best_time(partial(MultiKernelSVC(bound=b).fit, X, y), 2) for b in (None, "tightest")
            )
            rows[f"{name}, {count}"] = {"without": plain, "with": full, "ratio": full / plain}
    show(rows, 3)


if __name__ == "__main__":
    run(__doc__, {"precomputed": precomputed, "bounds": bounds})
