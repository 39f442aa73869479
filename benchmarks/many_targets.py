"""Many targets at once under the squared error, beside one target and beside himalaya."""

import numpy as np
import peers
from common import run, show, timed
from sklearn.metrics import r2_score

from skmkl import MultiKernelSVR
from skmkl.kernels import RBF

N_VIEWS, WIDTH, N_TEST = 4, 5, 1000


def problem(options, kind, shared):
    """Each target mixes a function of each view, under noise of 0.1 to 3 times its size."""
    n_rows, n_targets = (200, 40) if options.quick else (1000, options.targets)
    rng = np.random.default_rng(0)
    width = 100 if kind == "linear" else WIDTH
    X = rng.normal(size=(n_rows + N_TEST, N_VIEWS * width))
    columns = [list(range(width * view, width * (view + 1))) for view in range(N_VIEWS)]
    shares = rng.dirichlet(np.full(N_VIEWS, 0.3), 1 if shared else n_targets).T
    Y = rng.normal(size=(len(X), n_targets)) * np.geomspace(0.1, 3, n_targets)
    for some, share in zip(columns, shares, strict=True):
        features = X[:, some]
        if kind != "linear":
            features = np.cos(features @ rng.normal(0, 0.5, (width, 60)) + rng.uniform(0, 7, 60))
        part = features @ rng.normal(size=(features.shape[1], n_targets))
        Y += np.sqrt(share) * part / part.std(axis=0)
    Y = (Y - Y[:n_rows].mean(axis=0)) / Y[:n_rows].std(axis=0)
    kernel = "linear" if kind == "linear" else RBF(1 / width)
    views = [(f"view{k}", kernel, some) for k, some in enumerate(columns)]
    return views, X[:n_rows], Y[:n_rows], X[n_rows:], Y[n_rows:]


def ridge(views, options, **settings):
    return MultiKernelSVR(views, loss="squared_error", n_jobs=options.threads, **settings)


def shared(options):
    """shared weights: all the targets beside the mean of eight of them, each alone"""
    rows = {}
    for kind in ("linear", "gaussian", "auto"):
        views, A, a, B, b = problem(options, kind, shared=True)
        model = ridge("auto" if kind == "auto" else views, options)
        model.fit(A[:300], a[:300, :20])
        some = np.linspace(0, a.shape[1] - 1, 8).astype(int)
        alone = [(timed(model.fit, A, a[:, k])[1], model.score(B, b[:, k])) for k in some]
        one, score = np.mean(alone, axis=0)
        seconds = timed(model.fit, A, a)[1]
        rows[kind] = {
            "one, s": one,
            "all, s": seconds,
            "ratio": seconds / one,
            "R2 alone": score,
            "R2 jointly": r2_score(b[:, some], model.predict(B)[:, some]),
        }
    show(rows, 3)


def separate(options):
    """separate weights: mean R2 and seconds, beside himalaya's random search"""
    rows = {}
    for kind in options.kernels:
        views, A, a, B, b = problem(options, kind, shared=False)
        model = ridge(views, options, share_weights=False)
        model.fit(A[:300], a[:300, :20])
        seconds = timed(model.fit, A, a)[1]
        rows[kind] = {"R2": model.score(B, b), "seconds": seconds}
        if peers.installed("himalaya"):
            peer, seconds = timed(peers.himalaya_ridge, grams(views, A, A), a)
            rows[kind]["himalaya R2"] = r2_score(b, peer.predict(grams(views, B, A)))
            rows[kind]["himalaya seconds"] = seconds
    show(rows, 3)


def grams(views, A, B):
    return np.array(
        [
            A[:, some] @ B[:, some].T / len(some)
            if kernel == "linear"
            else kernel(A[:, some], B[:, some])
            for _, kernel, some in views
        ]
    )


if __name__ == "__main__":
    run(
        __doc__,
        {"shared": shared, "separate": separate},
        targets={"type": int, "default": 1000},
        threads={"type": int, "default": 1},
        kernels={
            "nargs": "+",
            "choices": ["linear", "gaussian"],
            "default": ["linear", "gaussian"],
        },
    )
