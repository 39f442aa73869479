"""What the searches over C, p and widths cost on many rows, and the bounds on many classes."""

from common import best_time, binary, run, show, timed
from sklearn.base import clone
from sklearn.datasets import make_classification, make_friedman1
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler, scale
from sklearn.svm import SVC, SVR

from skmkl import GaussianWidthSVC, MultiKernelSVC, MultiKernelSVCCV, MultiKernelSVR
from skmkl._utils.limits import Limits


def split(X, y, options):
    A, B, a, b = train_test_split(
        X, y, train_size=1000 if options.quick else options.rows, random_state=0
    )
    scaler = StandardScaler().fit(A)
    return scaler.transform(A), a, scaler.transform(B), b


def friedman(options):
    X, y = make_friedman1(options.rows + 9000, noise=1, random_state=0)
    return split(X, scale(y), options)


def measure(model, A, a, B, b):
    clone(model).fit(A[:300], a[:300])
    seconds = timed(model.fit, A, a)[1]
    return {"seconds": seconds, "score": 100 * model.score(B, b)}


def beside(baseline, model, parts):
    theirs, ours = measure(baseline, *parts), measure(model, *parts)
    ratio = {"ratio": ours["seconds"] / theirs["seconds"]}
    return ours | {f"baseline {name}": value for name, value in theirs.items()} | ratio


def regression(options):
    """MultiKernelSVR() beside SVR(), on Friedman 1"""
    show({"SVR": beside(SVR(), MultiKernelSVR(n_jobs=options.threads), friedman(options))})


def classification(options):
    """the searches of the classifiers, on magic"""
    parts, jobs = split(*binary("magic", options), options), {"n_jobs": options.threads}
    pairs = {
        "GaussianWidthSVC / SVC": (SVC(), GaussianWidthSVC(**jobs)),
        "MultiKernelSVCCV / MultiKernelSVC": (MultiKernelSVC(**jobs), MultiKernelSVCCV(**jobs)),
        'C="auto" / C=1': (MultiKernelSVC(**jobs), MultiKernelSVC(C="auto", **jobs)),
    }
    show({name: beside(*pair, parts) for name, pair in pairs.items()})


def sampling(options):
    """the test score of a search on a sample, and of the same search on all the rows"""
    rows, jobs = {}, {"n_jobs": options.threads, "bound": None}
    magic = split(*binary("magic", options), options)
    for model, parts in [
        (MultiKernelSVR(**jobs), friedman(options)),
        (GaussianWidthSVC(**jobs), magic),
        (MultiKernelSVCCV(**jobs), magic),
    ]:
        sampled = measure(model, *parts)
        with Limits(search_rows=options.rows).in_force():
            whole = measure(model, *parts)
        rows[type(model).__name__] = sampled | {f"all, {name}": x for name, x in whole.items()}
    show(rows)


def classes(options):
    """a fit with and without its bounds, and one row's prediction beside SVC's"""
    rows = {}
    for n_classes, n_rows in [(12, 600)] if options.quick else [(26, 10_000), (100, 3000)]:
        shape = {"n_informative": 12, "n_classes": n_classes, "n_clusters_per_class": 1}
        X, y = make_classification(n_rows, 16, class_sep=2, random_state=0, **shape)
        X, model = scale(X), MultiKernelSVC(n_jobs=options.threads)
        model.fit(X[:300], y[:300] % 12)
        plain, bounded = (timed(model.set_params(bound=b).fit, X, y)[1] for b in (None, "tightest"))
        ours, theirs = (
            1000 * best_time(lambda fitted=fitted, row=X[:1]: fitted.predict(row), 50)
            for fitted in (model, SVC().fit(X, y))
        )
        rows[f"{n_classes} classes, {n_rows} rows"] = {
            "bound=None, s": plain,
            "default, s": bounded,
            "fit ratio": bounded / plain,
            "one row, ms": ours,
            "SVC, ms": theirs,
            "predict ratio": ours / theirs,
        }
    show(rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (regression, classification, sampling, classes)}
    run(__doc__, parts, rows={"type": int, "default": 10_000}, threads={"type": int, "default": 2})
