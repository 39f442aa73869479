"""Data and independent oracles that the tests share. Nothing here uses the package's solvers."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import comb, entr
from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.datasets import load_breast_cancer, make_classification
from sklearn.preprocessing import scale
from sklearn.utils import assert_all_finite, column_or_1d

import skmkl


def as_outcomes(y):
    """Survival outcomes in which a higher y is an earlier time. The latest times are censored."""
    values = column_or_1d(y, warn=True).astype(float)
    assert_all_finite(values, input_name="y")
    times = np.exp(-np.arcsinh(values))
    return np.rec.fromarrays([values != 0, times], names=["event", "time"])


class SurvivalOnNumbers(skmkl.AutoKernelSurvival):
    """It takes a plain y, so that it can join the tests that all the estimators share."""

    def fit(self, X, y, sample_weight=None, groups=None):
        return super().fit(X, None if y is None else as_outcomes(y), sample_weight, groups)

    def score(self, X, y, sample_weight=None):
        return super().score(X, as_outcomes(y), sample_weight)


EXPORTED = [
    SurvivalOnNumbers if cls is skmkl.AutoKernelSurvival else cls
    for cls in (getattr(skmkl, name) for name in skmkl.__all__)
    if isinstance(cls, type) and issubclass(cls, BaseEstimator)
]
AUTO = [skmkl.AutoKernelClassifier, skmkl.AutoKernelRegressor, SurvivalOnNumbers]
ESTIMATORS = [cls for cls in EXPORTED if not issubclass(cls, MetaEstimatorMixin)]


def blobs(n=60, n_classes=2, seed=0, n_features=5):
    X, y = make_classification(
        n,
        n_features,
        n_informative=3,
        n_redundant=0,
        n_classes=n_classes,
        n_clusters_per_class=1,
        flip_y=0.08,
        random_state=seed,
    )
    return scale(X), y


def cancer(n=569):
    X, y = load_breast_cancer(return_X_y=True)
    return scale(X)[:n], y[:n]


def gaussians(A, B, gammas):
    return np.exp(-cdist(A, B, "sqeuclidean")[:, :, None] * np.asarray(gammas))


def mixed_stack(A, B=None):
    """Two Gaussians, a linear kernel, and one of rank 1."""
    B = A if B is None else B
    others = np.stack([A @ B.T, np.outer(A[:, 0], B[:, 0])], axis=-1)
    return np.concatenate([gaussians(A, B, [0.05, 0.5]), others], axis=-1)


def scores_of(model):
    """Whichever method gives a model's real-valued output."""
    return getattr(model, "decision_function", model.predict)


LOSSES = {
    "hinge": (lambda z: np.maximum(1 - z, 0), lambda u: u),
    "squared_hinge": (lambda z: np.maximum(1 - z, 0) ** 2, lambda u: u - u**2 / 4),
    "squared_error": (lambda z: (1 - z) ** 2, lambda u: u - u**2 / 4),
    "power_hinge": (lambda z: np.maximum(1 - z, 0) ** 1.5, lambda u: u - 0.5 * (u / 1.5) ** 3),
    "logistic": (lambda z: np.logaddexp(0, -z), lambda u: entr(u) + entr(1 - u)),
}


def recomputed_gap(model, stack, y, weights=None):
    """The worst relative duality gap of a classifier, from its public attributes alone."""
    cost = getattr(model, "C_", None) or model.C
    cost = cost * (np.ones(len(y)) if weights is None else weights)
    p = getattr(model, "p", 1)
    q = np.inf if p == 1 else 1 if p == np.inf else p / (p - 1)
    loss, gain = LOSSES[model.loss]
    stack, parts = stack / model.kernel_scales_, []
    for k, (negative, positive) in enumerate(model.problems_):
        signs = 1.0 * (y == positive) - np.isin(y, negative)
        coef, rows = np.zeros(len(y)), (signs != 0) & (cost > 0)
        coef[model.support_] = model.dual_coef_[k]
        shares = (signs * coef)[rows] / cost[rows]
        assert not coef[~rows].any()
        assert model.loss == "squared_error" or shares.min() >= 0
        assert model.loss not in ("hinge", "logistic") or shares.max() <= 1 + 1e-12
        assert not model.fit_intercept or abs(coef.sum()) <= 1e-9 * np.abs(coef).sum()
        theta, products = model.problem_kernel_weights_[k], np.einsum("ijm,j->im", stack, coef)
        assert theta.min() >= 0 and np.linalg.norm(theta, p) <= 1 + 1e-9
        margins = (signs * (products @ theta + model.intercept_[k]))[rows]
        norms = coef @ products
        primal = theta @ norms / 2 + cost[rows] @ loss(margins)
        parts.append((primal, cost[rows] @ gain(shares), np.maximum(norms, 0)))
    np.testing.assert_allclose(sum(part[0] for part in parts), model.objective_, rtol=1e-7)
    if model.share_weights:
        parts = [[sum(values) for values in zip(*parts, strict=True)]]
    return max(
        (primal - gain + s.max() * np.linalg.norm(s / s.max(), q) / 2) / primal
        for primal, gain, s in parts
    )


def shapley_values(predict, rows, background):
    """By enumeration of the sets of columns. The others take the background rows' values."""
    n_columns = rows.shape[1]
    masks = (np.arange(2**n_columns)[:, None] >> np.arange(n_columns) & 1).astype(bool)
    values = np.zeros(rows.shape)
    for mask in masks:
        mixed = np.where(mask, rows[:, None], background).reshape(-1, n_columns)
        worth, size = predict(mixed).reshape(len(rows), -1).mean(axis=1), mask.sum()
        joining = 1 / (max(size, 1) * comb(n_columns, size))
        staying_out = 1 / (max(n_columns - size, 1) * comb(n_columns, size))
        values += worth[:, None] * np.where(mask, joining, -staying_out)
    return values
