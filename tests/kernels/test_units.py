"""Columns in unequal units, which "auto" rescales and other kernels warn of."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.datasets import load_digits, load_wine
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from skmkl import GaussianWidthSVC, MultiKernelSVC, MultiKernelSVR
from skmkl.kernels import GaussianBank
from skmkl.kernels._widths import _DIVISION_NATS, index_length, lattice_index

pytestmark = pytest.mark.filterwarnings("error")

PLAIN = np.random.default_rng(0).normal(size=(700, 4))
TARGET = PLAIN[:, 0] ** 2 + PLAIN[:, 1]
Y = TARGET > 0.5
X = PLAIN * [1, 0.01, 1, 30]  # the widest column is noise
TRAIN, TEST = slice(300), slice(300, None)


def with_levels(rows):
    return pd.DataFrame(rows, columns=list("abcd")).assign(site=np.resize(["x", "y"], len(rows)))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, with_levels])
@pytest.mark.parametrize("rank", [None, 100])
def test_auto_takes_any_units(form, rank):
    reference = make_pipeline(StandardScaler(), SVC()).fit(X[TRAIN], Y[TRAIN])
    model = MultiKernelSVC(approximation_rank=rank).fit(form(X[TRAIN]), Y[TRAIN])
    assert model.score(form(X[TEST]), Y[TEST]) > reference.score(X[TEST], Y[TEST]) - 0.02
    assert model.feature_importances_[:2].min() > 3 * model.feature_importances_[2:].max()
    assert not model.bounds_.unmet


def test_a_regression_takes_any_units():
    assert MultiKernelSVR().fit(X[TRAIN], TARGET[TRAIN]).score(X[TEST], TARGET[TEST]) > 0.95


def test_wine_is_rescaled_and_pixels_are_not():
    rows, labels = load_wine(return_X_y=True)
    assert MultiKernelSVC().fit(rows[::2], labels[::2]).score(rows[1::2], labels[1::2]) > 0.93
    assert GaussianBank().fit(*load_digits(return_X_y=True)).factors_ is None


@pytest.mark.parametrize(("ratio", "is_rescaled"), [(2.9, False), (3.1, True)])
def test_like_spreads_are_left_alone(ratio, is_rescaled):
    rows = PLAIN / PLAIN.std(axis=0) * [1, 1, ratio, ratio]
    assert (GaussianBank().fit(rows, Y).factors_ is not None) == is_rescaled


def test_the_factors_are_powers_of_two_that_the_bound_pays_for():
    bank = GaussianBank(exponents=[0]).fit(X, Y)
    assert bank.factors_.tolist() == [1, 2**7, 1, 2**-5]
    width = index_length(lattice_index(bank.gammas_[0]))
    assert_allclose(bank.description_length, width + _DIVISION_NATS + index_length([0, 7, 0, 5]))
    # The widths that a float can hold leave enough of their prior for the rescaled banks.
    largest = int(lattice_index(np.finfo(float).max))
    used = sum(np.exp(-index_length(index)) for index in range(-largest, largest + 1))
    assert used + np.exp(-_DIVISION_NATS) < 1


def test_weights_order_and_copies_do_not_change_the_choice():
    counts = np.random.default_rng(1).integers(0, 3, len(Y))
    repeated = np.repeat(np.arange(len(Y)), counts)[::-1]
    weighted, copied = (
        GaussianBank().fit(X, Y, counts),
        GaussianBank().fit(X[repeated], Y[repeated]),
    )
    assert_allclose(weighted(X[:5]), copied(X[:5]))


@pytest.mark.parametrize(
    "model",
    [MultiKernelSVC("rbf"), MultiKernelSVC(GaussianBank(rescale=False)), GaussianWidthSVC()],
)
@pytest.mark.filterwarnings("ignore:The best width")
def test_kernels_that_keep_the_units_warn_only_when_it_matters(model):
    with pytest.warns(UserWarning, match="unequal scales.*StandardScaler"):
        model.fit(X[TRAIN], Y[TRAIN])
    rows = PLAIN * [1e4, 1e4, 1, 1]  # here the wide columns hold the signal
    assert model.fit(rows[TRAIN], Y[TRAIN]).score(rows[TEST], Y[TEST]) > 0.9


def test_the_choice_finds_nothing_in_noise():
    spans = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        rows = rng.normal(size=(60, 100)) * np.exp(2 * rng.normal(size=100))
        spans.append(MultiKernelSVC().fit(rows, np.arange(60) % 2).bounds_.span)
    assert np.mean(spans) > 0.47
