"""Generated tables with a known truth: the loss against a constant, ridge and boosting.

    python benchmarks/known_truth.py --first 5000

tests/truth.py generates the tables, and its quick part runs with the tests.
"""

import sys
import warnings
from pathlib import Path

import pandas as pd
from common import geometric_mean, run, show
from joblib import Parallel, delayed

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import truth  # noqa: E402

# The numbers of rows above which a fit changes its method, and so might change its loss.
THRESHOLDS = 128, 160, 1500, 2048, 3072, 4000, 8000, 16_000, 32_000


def seeds(options, share=1):
    count = 2 if options.quick else options.count
    return range(options.first, options.first + max(int(count * share), 2))


def in_parallel(function, cases, options):
    calls = (delayed(function)(*case) for case in cases)
    return pd.DataFrame(Parallel(options.jobs)(calls)).set_index("table")


def measure_table(seed):
    table = truth.make_table(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figures = truth.measure(table, truth.fit_auto(table))
    names = {"table": table.description, "target": table.target, "warnings": len(caught)}
    return names | figures | truth.peer_losses(table)


def show_worst(found, others):
    ratios = found[others].rdiv(found["loss"], axis=0)
    print(f"{len(found):,} tables; above 1.05 of the constant: {(ratios['constant'] > 1.05).sum()}")
    show(ratios.agg([geometric_mean, "max"]), 3)
    for other in others:
        if other != "truth":
            print(f"\nThe worst against {other}")
            show(ratios.nlargest(10, other), 3)


def tables(options):
    """The AutoKernel estimators' loss over that of each of the others."""
    found = in_parallel(measure_table, zip(seeds(options)), options)
    if options.results is not None:
        found.to_csv(options.results)
    show_worst(found, ["truth", "constant", "ridge", "boosting"])
    print(f"\nFits that warned: {(found['warnings'] > 0).sum()}")
    checks = {"shift": ["mean", "max"], "coverage": ["mean", "min"]}
    show(found.groupby("target").agg(checks), 3)


def measure_svm(seed, name, targets):
    table = truth.make_table(seed, target=targets[seed % len(targets)])
    return {"table": table.description} | truth.measure_svm(table, name)


def svms(options):
    """The other estimators at their defaults, on the same kinds of table as numbers."""
    for name in "MultiKernelSVC", "MultiKernelSVCCV", "GaussianWidthSVC", "MultiKernelSVR":
        targets = truth.NUMBERS if name.endswith("SVR") else truth.CLASSES
        cases = [(seed, name, targets) for seed in seeds(options, 1 / 5)]
        print(f"\n{name}")
        show_worst(in_parallel(measure_svm, cases, options), ["constant"])


def measure_step(seed, n_rows):
    table = truth.make_table(seed, n_rows + 1)
    below, above = (
        truth.loss(table, truth.predict(truth.fit_auto(own), table, table.new_X))
        for own in (table.first(n_rows), table)
    )
    return {"table": table.description, "rows": n_rows, "ratio": above / below}


def thresholds(options):
    """The loss with one row more than a threshold, over the loss at the threshold."""
    sizes = THRESHOLDS[:1] if options.quick else options.thresholds
    cases = [(seed, n_rows) for n_rows in sizes for seed in seeds(options, 1 / 50)]
    found = in_parallel(measure_step, cases, options)
    show(found.groupby("rows")["ratio"].agg([geometric_mean, "min", "max"]), 3)
    show(found.nlargest(10, "ratio"), 3)


if __name__ == "__main__":
    run(
        __doc__,
        {part.__name__: part for part in (tables, svms, thresholds)},
        count={"type": int, "default": 1000},
        first={"type": int, "default": 0, "help": "the first seed"},
        jobs={"type": int, "default": 1, "help": "processes"},
        thresholds={"nargs": "+", "type": int, "default": THRESHOLDS},
        results={"type": Path, "help": "a CSV file for each table's figures"},
    )
