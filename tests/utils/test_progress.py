"""The progress bar."""

import re
import time

import numpy as np
import pytest
from every_estimator import with_bounds as make
from helpers import ESTIMATORS, blobs
from sklearn.exceptions import ConvergenceWarning

from skmkl import MultiKernelSVC
from skmkl._utils.progress import progress_bar, show_gap

pytestmark = pytest.mark.filterwarnings("ignore:The best width")
X, y = blobs(40)


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_the_progress_bar(cls, capsys):
    quiet = make(cls, bound=None).fit(X, y)
    assert tuple(capsys.readouterr()) == ("", "")
    model = make(cls, bound=None, verbose=True).fit(X, y)
    out, err = capsys.readouterr()
    frames = err.split("\r")[1:]
    assert out == "" and err.count("\n") == 1 and err.endswith("\n") and len(frames) >= 2
    assert re.match(r"\[\.+\]", frames[0]) and re.match(r"\[#+\]", frames[-1])
    assert f"gap {model.dual_gap_:7.1e}" in frames[-1]
    assert model.objective_ == quiet.objective_


def test_the_bar_of_an_unfinished_fit_is_not_full(capsys):
    with pytest.warns(ConvergenceWarning):
        MultiKernelSVC(max_iter=1, tol=1e-9, verbose=1, bound=None).fit(X, y)
    assert re.match(r"\[#*\.+\]", capsys.readouterr().err.split("\r")[-1])
    with progress_bar(1, 1e-3):
        show_gap(1, np.nan)
    assert re.match(r"\[\.+\].*nan", capsys.readouterr().err.split("\r")[-1])


def test_every_stage_shows_and_the_clock_runs_within_one(capsys):
    def slow(A, B):
        time.sleep(0.7 if not slept else 0)
        slept.append(True)
        return A @ B.T

    slept = []
    MultiKernelSVC(slow, verbose=1).fit(X, y)
    frames = capsys.readouterr().err.split("\r")[1:]
    stages = [frame.split(" s, ")[1].strip() for frame in frames]
    assert list(dict.fromkeys(stages)) == [
        "reading the rows",
        "fitting the kernels",
        "computing kernel values",
        "solving (fit 1)",
        "computing the bounds",
        "storing the model",
        "done",
    ]
    assert len(stages[: stages.index("solving (fit 1)")]) > 3


@pytest.mark.filterwarnings("error")
def test_a_long_exact_fit_says_so_before_it_starts():
    many = np.random.default_rng(0).normal(size=(100_000, 2))
    with pytest.raises(UserWarning, match="100,000 distinct rows.*approximation_rank"):
        MultiKernelSVC().fit(many, many[:, 0] > 0)
    repeated = MultiKernelSVC(bound=None).fit(np.tile(X, (2500, 1)), np.tile(y, 2500))
    assert repeated.dual_gap_ <= 1e-3
