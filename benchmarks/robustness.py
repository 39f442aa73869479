"""Many seeded combinations of parameters and hard data: no hang, no NaN, no stray message."""

import multiprocessing
import sys
import time
from pathlib import Path

from common import arguments

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from sweep import combination, faults, faults_with_cells  # noqa: E402


def _timed_faults(seed, with_cells):
    started = time.process_time()
    found = faults_with_cells(seed) if with_cells else faults(*combination(seed))
    return *found, time.process_time() - started


def main(options):
    seeds = range(options.first, options.first + (10 if options.quick else options.count))
    n_faulty, n_refused, slowest = 0, 0, (0, None)
    pool = multiprocessing.Pool(1)
    for seed in seeds:
        try:
            result = pool.apply_async(_timed_faults, [seed, options.cells])
            found, refused, seconds = result.get(options.limit)
        except multiprocessing.TimeoutError:
            found, refused, seconds = ["timed out"], False, 0
            pool.terminate()
            pool = multiprocessing.Pool(1)
        for fault in found:
            print(f"seed {seed}: {fault}", flush=True)
        n_faulty, n_refused = n_faulty + bool(found), n_refused + refused
        slowest = max(slowest, (seconds, seed), key=lambda pair: pair[0])
    pool.terminate()
    print(f"{len(seeds):,} combinations: {n_faulty} faulty, {n_refused} refused with a message.")
    print(f"The slowest, seed {slowest[1]}, took {slowest[0]:.1f} s.")


if __name__ == "__main__":
    main(
        arguments(
            __doc__,
            count={"type": int, "default": 2000},
            first={"type": int, "default": 0, "help": "the first seed"},
            cells={"action": "store_true", "help": "AutoKernel fits only, as if on large tables"},
            limit={"type": float, "default": 60, "help": "seconds for each combination"},
        )
    )
