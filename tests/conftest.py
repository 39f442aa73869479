import gc
import os
from contextlib import ExitStack
from dataclasses import replace

import pytest

# pytest's workers share the cores, so a fit takes one thread there unless its test asks for more.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    """The libraries and the collected tests stay alive, so the collector need not keep visiting."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def set_limits():
    """A function that changes some of the size limits until the test ends."""
    from skmkl._utils.limits import LIMITS  # not at the top, which may run before coverage starts

    with ExitStack() as stack:
        yield lambda **changes: stack.enter_context(replace(LIMITS, **changes).in_force())


@pytest.fixture
def fits(monkeypatch):
    """The `Fit` behind each model that the test makes, in order."""
    from skmkl._estimators.base import KernelEstimator

    seen, become_fitted = [], KernelEstimator._become_fitted

    def record(estimator, fitted, result):
        seen.append(result.fit)
        return become_fitted(estimator, fitted, result)

    monkeypatch.setattr(KernelEstimator, "_become_fitted", record)
    return seen
