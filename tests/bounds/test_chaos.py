"""The chaos complexity, against its definition."""

import itertools

import numpy as np
import pytest
from helpers import blobs, gaussians, mixed_stack
from pytest import approx

from skmkl import GaussianWidthSVC, MultiKernelOneClassSVM, MultiKernelSVC, MultiKernelSVR
from skmkl.bounds import chaos_complexity, gaussian_range_chaos_bound

pytestmark = pytest.mark.no_cover


def by_definition(stack, p, signs):
    upper = stack * np.triu(np.ones(stack.shape[:2]), 1)[:, :, None]
    chaos = np.einsum("ti,ijm,tj->tm", signs, upper, signs, optimize=True) / len(stack)
    q = np.inf if p == 1 else 1 if p == np.inf else p / (p - 1)
    return np.maximum(
        *(np.linalg.norm(np.maximum(s * chaos, 0), q, axis=1) for s in (1, -1))
    ).mean()


def random_signs(n, count=20_000):
    return np.random.default_rng(1).choice([-1.0, 1.0], (count, n))


@pytest.mark.parametrize("p", [1, 1.5, 2, np.inf])
def test_few_rows_are_enumerated(p):
    X, y = blobs(11)
    stack = mixed_stack(X)
    exact = by_definition(stack, p, np.array(list(itertools.product([-1.0, 1.0], repeat=11))))
    model = MultiKernelSVC("precomputed", p=p).fit(stack, y, np.arange(11))
    assert (model.chaos_complexity_, model.bounds_.chaos_stderr) == (approx(exact), 0)
    assert chaos_complexity(stack, p=p) == approx(exact)
    assert chaos_complexity(list(np.moveaxis(stack, -1, 0)), p=p) == approx(exact)
    for cls in (MultiKernelSVR, MultiKernelOneClassSVM):
        assert cls("precomputed", p=p).fit(stack, y).chaos_complexity_ == approx(exact)


@pytest.mark.parametrize("cls", [MultiKernelSVC, MultiKernelSVR])
def test_copies_of_a_row_are_one_draw_with_one_sign(cls):
    X, y = blobs(11)
    rows = np.r_[np.arange(11), 0, 0, 3]
    model = cls("precomputed").fit(mixed_stack(X)[rows][:, rows], y[rows])
    assert model.chaos_complexity_ == approx(chaos_complexity(mixed_stack(X)))


@pytest.mark.parametrize("p", [1, 2])
def test_the_standard_error_is_honest(p):
    X, _ = blobs(50)
    stack = gaussians(X, X, [0.01, 0.1, 1])
    estimates = [
        chaos_complexity(stack, p=p, n_draws=200, random_state=seed) for seed in range(100)
    ]
    assert np.std(estimates) == approx(np.mean([e.stderr for e in estimates]), rel=0.3)
    assert np.mean(estimates) == approx(by_definition(stack, p, random_signs(50)), rel=0.03)


def test_tiles_and_tasks_add_up():
    X, _ = blobs(1100)
    signs = 1.0 - 2 * np.random.default_rng(0).integers(2, size=(4, 1100), dtype=np.int8)
    stack = gaussians(X, X, [0.1, 1])
    assert chaos_complexity(stack, n_draws=4) == approx(by_definition(stack, 1, signs))


def test_a_continuous_range_of_widths():
    X, y = blobs(40)
    model = GaussianWidthSVC(C=1.0, gamma_range=(1e-3, 1e2), n_draws=4000).fit(X, y)
    fine = by_definition(gaussians(X, X, np.geomspace(1e-3, 1e2, 100)), 1, random_signs(40, 8000))
    assert model.chaos_complexity_ == approx(fine, abs=0.03)
    assert model.chaos_complexity_ < gaussian_range_chaos_bound(1e-3, 1e2)
