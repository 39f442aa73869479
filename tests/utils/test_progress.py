"""The progress bar."""

import re

import numpy as np
import pytest
from every_estimator import with_bounds as make
from helpers import ESTIMATORS, blobs
from sklearn.exceptions import ConvergenceWarning

from skmkl import MultiKernelSVC
from skmkl._utils.progress import progress_bar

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
    with progress_bar(1, 1e-3) as show:
        show(1, np.nan)
    assert re.match(r"\[\.+\].*nan", capsys.readouterr().err.split("\r")[-1])
