"""Clusters of near copies are found, and independent rows are not taken for them."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_diabetes, load_iris, load_wine, make_blobs

from skmkl._validation.draws import clustered


@pytest.mark.parametrize(
    ("n_subjects", "n_visits", "n_columns", "jitter"),
    [(100, 2, 10, 0.05), (30, 10, 5, 0.1), (30, 20, 30, 0.3), (20, 50, 3, 0.01), (50, 4, 5, 0)],
)
def test_repeated_measurements_are_found(n_subjects, n_visits, n_columns, jitter):
    rng = np.random.default_rng(0)
    X = np.repeat(rng.normal(size=(n_subjects, n_columns)), n_visits, axis=0)
    assert clustered(X + jitter * rng.normal(size=X.shape), np.arange(len(X)), n_classes=2)


@pytest.mark.parametrize("n_rows", [35, 100, 1500])
@pytest.mark.parametrize("n_factors", [1, 2, 20])
def test_independent_rows_are_not_clustered(n_rows, n_factors):
    rng = np.random.default_rng(0)
    for _ in range(10):
        X = rng.normal(size=(n_rows, n_factors)) @ rng.normal(size=(n_factors, 6))
        assert not clustered(X + 0.001 * rng.normal(size=X.shape), np.arange(n_rows))


@pytest.mark.parametrize("load", [load_breast_cancer, load_diabetes, load_iris, load_wine])
def test_real_tables_are_not_clustered(load):
    X = np.unique(load().data, axis=0)
    assert not clustered(X, np.arange(len(X)))


def test_classes_are_not_taken_for_subjects():
    X, rows = make_blobs(1000, 20, centers=25, random_state=0)[0], np.arange(1000)
    assert clustered(X, rows, n_classes=2) and not clustered(X, rows, n_classes=25)
