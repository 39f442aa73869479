"""The kernels: properties that all share, and values against independent formulas."""

import pickle
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import blobs, gaussians
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist, pdist
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.gaussian_process import kernels as gp
from sklearn.metrics import pairwise
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

import skmkl.kernels
from skmkl import MultiKernelSVC
from skmkl.kernels import (
    RBF,
    Chi2,
    GaussianBank,
    Kernel,
    Laplacian,
    Linear,
    Lookup,
    PerFeature,
    Polynomial,
    Spectrum,
    TableBank,
    Text,
    Transformed,
    WeightedDegree,
)
from skmkl.kernels._distances import dense, squared_euclidean
from skmkl.kernels._numeric import _GammaKernel

X, y = blobs(30)
COUNTS = np.maximum(np.round(2 * X), 0)
COUNTS[0] = 0
IDS = np.arange(30)[:, None]


def sequences(alphabet, n=30):
    rng = np.random.default_rng(0)
    return [[alphabet[k] for k in rng.integers(len(alphabet), size=i % 12)] for i in range(n)]


WORDS = ["".join(letters) for letters in sequences("ACG")]


class Cauchy(Kernel):
    supremum, non_negative, positive_definite = 1.0, True, True

    def __init__(self, width=1.0):
        self.width = width

    def evaluate(self, A, B):
        return 1 / (1 + cdist(A, B, "sqeuclidean") / self.width)


class RationalQuadratic(_GammaKernel):
    supremum, non_negative, positive_definite = 1.0, True, True

    def __init__(self, gamma="scale"):
        self.gamma = gamma

    def evaluate(self, A, B):
        (gamma,) = self._gammas(A)
        return (1 + gamma * squared_euclidean(A, B) / 2) ** -2


class SharedLetters(Kernel):
    takes_objects = True

    def evaluate(self, A, B):
        return [[len(set(a) & set(b)) for b in B] for a in A]


KERNELS = [
    (Linear(), X),
    (Linear(normalize=True), COUNTS),
    (Polynomial(), X),
    (Polynomial(2, gamma=0.5, coef0=0, normalize=True), COUNTS),
    (RBF(), X),
    (Laplacian(), X),
    (Chi2(), COUNTS),
    (GaussianBank(), X),
    (TableBank(), X),
    (PerFeature(GaussianBank([0.1, 2.0])), X),
    (PerFeature("linear"), X),
    (Transformed(PCA(2), "auto"), X),
    (Transformed(CountVectorizer(analyzer="char"), "linear"), WORDS),
    (Lookup(X @ X.T), IDS),
    (Text(), WORDS),
    (Spectrum(2), WORDS),
    (Spectrum(normalize=True), WORDS),
    (WeightedDegree(), WORDS),
    (WeightedDegree(5, normalize=True), WORDS),
    (Cauchy(2.0), X),
    (RationalQuadratic(), X),
    (SharedLetters(), WORDS),
]
every_kernel = pytest.mark.parametrize(
    ("kernel", "rows"), KERNELS, ids=[type(kernel).__name__ for kernel, _ in KERNELS]
)


def assert_acts_as(kernel, rows, stack):
    """A model on the kernel is the model on its Grams."""
    options = {"scaling": "variance", "p": 2, "tol": 1e-8, "bound": None}
    model = MultiKernelSVC([kernel], **options).fit(rows[:24], y[:24])
    expected = MultiKernelSVC("precomputed", **options).fit(stack[:24, :24], y[:24])
    assert_allclose(model.objective_, expected.objective_, rtol=1e-6)
    assert_allclose(model.kernel_(rows, rows[:24]), expected.kernel_(stack[:, :24]), atol=1e-2)
    assert_allclose(
        model.decision_function(rows), expected.decision_function(stack[:, :24]), atol=1e-2
    )


def test_no_public_kernel_escapes():
    assert set(skmkl.kernels.__all__) - {type(k).__name__ for k, _ in KERNELS} == {"Kernel"}


@every_kernel
def test_grams_are_what_the_kernel_declares(kernel, rows):
    kernel = clone(kernel).fit(rows)
    stack = np.atleast_3d(kernel(rows))
    assert stack.shape == (30, 30, kernel.n_kernels)
    for gram in stack.T:
        assert_allclose(gram, gram.T, atol=1e-12)
        assert np.linalg.eigvalsh(gram)[0] >= -1e-10 * np.trace(gram)
        assert gram.diagonal().max() <= kernel.supremum + 1e-12
        assert gram.min() >= 0 or not kernel.non_negative
    assert_allclose(np.atleast_3d(kernel(rows[:1], rows[3:9])), stack[:1, 3:9], atol=1e-12)
    assert_array_equal(pickle.loads(pickle.dumps(kernel))(rows), kernel(rows))


@every_kernel
def test_shortcuts_agree_with_the_grams(kernel, rows):
    kernel, rng = clone(kernel).fit(rows), np.random.default_rng(0)
    members = rng.permutation(kernel.n_kernels)[:4]
    stack = np.atleast_3d(kernel(rows)).T[members]
    A, B = (kernel.prepare(rows)[np.arange(n)] for n in (30, 7))
    weights, coef = rng.random(len(members)), rng.normal(size=(len(members), 30))
    for found, expected in [
        (kernel.diagonal(A, members), np.einsum("kii->ki", stack)),
        (kernel.combine(A, B, members, weights), np.tensordot(weights, stack[:, :, :7], 1)),
        (kernel.products(A, B, members, coef), np.einsum("ki,kij->kj", coef, stack[:, :, :7])),
    ]:
        assert_allclose(found, expected, atol=1e-10)
    if (features := kernel.features(A)) is not None:
        assert_allclose(dense(features @ features.T), stack[0], atol=1e-12)


@every_kernel
def test_a_model_on_a_kernel_is_the_model_on_its_grams(kernel, rows):
    assert_acts_as(kernel, rows, np.atleast_3d(clone(kernel).fit(rows[:24], y[:24])(rows)))


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix, pd.DataFrame])
@pytest.mark.parametrize("padding", [0, 300])
def test_values_equal_scikit_learns(container, padding):
    rows = np.c_[COUNTS, np.zeros((30, padding))]
    for kernel, function, options in [
        (Linear(), pairwise.linear_kernel, {}),
        (Linear(normalize=True), pairwise.cosine_similarity, {}),
        (Polynomial(gamma=None), pairwise.polynomial_kernel, {}),
        (Polynomial(2, gamma=2, coef0=-1), pairwise.polynomial_kernel, None),
        (RBF("auto"), pairwise.rbf_kernel, {}),
        (RBF(0.3), pairwise.rbf_kernel, {"gamma": 0.3}),
        (Laplacian(0.3), pairwise.laplacian_kernel, {"gamma": 0.3}),
        (Chi2(0.3), pairwise.chi2_kernel, {"gamma": 0.3}),
    ]:
        options = {"degree": 2, "gamma": 2, "coef0": -1} if options is None else options
        found = kernel(container(rows[:9]), container(rows))
        assert_allclose(found, function(rows[:9], rows, **options), atol=1e-12, err_msg=str(kernel))


@pytest.mark.parametrize(
    ("kernel", "rows"),
    [(Polynomial, X), (Spectrum, WORDS), (WeightedDegree, WORDS)],
)
def test_normalize_divides_by_the_lengths(kernel, rows):
    gram = kernel().fit(rows)(rows)
    lengths = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    assert_allclose(kernel(normalize=True).fit(rows)(rows), gram / np.outer(lengths, lengths))


@pytest.mark.parametrize("factor", [1e-6, 0.7, 1, 30, 1e6])
def test_widths_from_the_data_are_rounded(factor):
    def rounded(gamma):
        return 2 ** (np.round(8 * np.log2(gamma)) / 8)

    rows = factor * (X + np.arange(5))
    kernel = RBF().fit(rows)
    assert_allclose(kernel.gamma_, rounded(1 / (5 * rows.var())))
    assert kernel.description_length > 0 == RBF(1.0).fit(rows).description_length
    assert_allclose(Laplacian().fit(rows).gamma_, rounded(1 / rows.std(axis=0).sum()))
    base = rounded(2 / (2 * pdist(rows, "sqeuclidean").sum() / 30**2))
    assert_allclose(GaussianBank().fit(rows).gammas_, base * 4.0 ** np.arange(-3, 3))


def test_widths_follow_the_weights():
    rows, repeats = X * np.arange(1, 31)[:, None], np.r_[np.full(5, 40), np.ones(25, int)]
    weighted = RBF().fit(rows, sample_weight=repeats).gamma_
    assert weighted == RBF().fit(np.repeat(rows, repeats, axis=0)).gamma_ != RBF().fit(rows).gamma_


def brute_spectrum(a, b, k):
    left, right = (Counter(tuple(s[i : i + k]) for i in range(len(s) - k + 1)) for s in (a, b))
    return sum(count * right[word] for word, count in left.items())


def brute_weighted_degree(a, b, d):
    return sum(
        2 * (d - k + 1) / (d * (d + 1)) * (a[i : i + k] == b[i : i + k])
        for k in range(1, d + 1)
        for i in range(min(len(a), len(b)) - k + 1)
    )


@pytest.mark.parametrize(
    "rows",
    [
        WORDS,
        ["".join(letters) for letters in sequences("é語🙂\0\ud800")],
        sequences(["the", "cat", "a", ""]),
        sequences([0, 1, -1, 10**400]),
        sequences([np.int64(2**60), np.int64(2**60 + 1), 2**60]),
        sequences([("ab", "ab"), ("ab", "".join("ab")), ("ab", 1), frozenset("xy")]),
    ],
    ids=["letters", "unicode", "words", "integers", "large integers", "tuples"],
)
def test_sequence_kernels_equal_brute_force(rows):
    for cls, brute in [(Spectrum, brute_spectrum), (WeightedDegree, brute_weighted_degree)]:
        for size in (1, 3, 20):
            expected = [[brute(a, b, size) for b in rows[5:]] for a in rows[:12]]
            assert_allclose(cls(size)(rows[:12], rows[5:]), expected, atol=1e-12)


def test_sequences_in_any_container():
    tokens, expected = [list(word) for word in WORDS], Spectrum()(WORDS)
    for rows in (tokens, np.array(WORDS), pd.Series(WORDS), pl.Series(WORDS), pl.Series(tokens)):
        assert_array_equal(Spectrum()(rows, WORDS), expected)
    with pytest.raises(ValueError, match="reads one column; got 2"):
        Spectrum()(pd.DataFrame({"a": WORDS, "b": WORDS}))
    for item in (None, 3.5, {"A", "C"}):
        with pytest.raises(ValueError, match="is not a sequence"):
            Spectrum()(["ACG", item])


@pytest.mark.parametrize(
    "function",
    [
        pairwise.laplacian_kernel,
        lambda A, B: sparse.csr_matrix(A @ B.T),
        lambda A, B: np.broadcast_to(A @ B.T, (len(A), len(B))),
        gp.Matern(2.0) * gp.ConstantKernel(3.0) + gp.DotProduct(),
        gp.RBF([1.0, 2.0, 3.0, 4.0, 5.0]),
    ],
    ids=["function", "sparse", "read-only", "process", "anisotropic"],
)
def test_callables(function):
    assert_acts_as(function, X, sparse.csr_matrix(function(X, X)).toarray()[:, :, None])


def test_a_callable_keeps_what_it_returned_and_cannot_spoil_the_rows():
    returned, rows = [], X.copy()

    def careless(A, B):
        gram = A @ B.T
        returned.append((gram, gram.copy()))
        A[:] = 0
        return gram

    assert_acts_as(careless, rows, (X @ X.T)[:, :, None])
    assert all((gram == original).all() for gram, original in returned)
    assert_array_equal(rows, X)


@pytest.mark.parametrize("kernel", [gp.WhiteKernel(), (gp.RBF() + gp.WhiteKernel()) ** 2])
def test_white_noise_is_refused(kernel):
    with pytest.raises(ValueError, match="'noisy'.*WhiteKernel"):
        MultiKernelSVC([("noisy", kernel)]).fit(X, y)


def test_a_users_kernel_reproduces_svc():
    model = MultiKernelSVC([("mine", Cauchy())], scaling=None, tol=1e-8).set_params(mine__width=3.0)
    gram = 1 / (1 + cdist(X, X, "sqeuclidean") / 3)
    expected = SVC(kernel="precomputed", tol=1e-8).fit(gram, y).decision_function(gram)
    assert_allclose(model.fit(X, y).decision_function(X), expected, atol=1e-3)
    with pytest.raises(ValueError, match="must implement evaluate"):
        MultiKernelSVC([Kernel()]).fit(X, y)


def test_per_feature_values():
    expected = np.dstack([gaussians(X[:4, [j]], X[:, [j]], [0.1, 2.0]) for j in range(5)])
    kernel = PerFeature(GaussianBank([0.1, 2.0])).fit(X)
    assert_allclose(kernel(X[:4], X), expected, atol=1e-12)
    with pytest.raises(ValueError, match="fitted on 5 columns; got 6"):
        kernel(np.c_[X, y])


def test_transformed_fits_a_copy_on_the_training_rows():
    rows, scaler, weights = 3 * X + 1, StandardScaler(copy=False), np.arange(1.0, 21)
    kernel = Transformed(scaler, "linear").fit(rows[:20], sample_weight=weights)
    scaled = StandardScaler().fit(rows[:20], sample_weight=weights).transform(rows)
    assert_allclose(kernel(rows), scaled @ scaled.T, atol=1e-12)
    assert_array_equal(rows, 3 * X + 1)
    assert not hasattr(scaler, "mean_")
    assert kernel.uncovered == ("the fitted StandardScaler",)


@pytest.mark.parametrize(
    "kernel",
    [
        PerFeature(),
        Transformed(StandardScaler()),
        Transformed(FunctionTransformer(lambda rows: np.c_[rows**2, rows][:, ::-1])),
    ],
)
def test_wrapped_kernels_name_the_callers_column(kernel):
    holed = X.copy()
    holed[5, 4] = np.nan
    with pytest.raises(ValueError, match=r"'view'.*Columns \[4\] contain NaN"):
        MultiKernelSVC([("view", kernel, [2, 4, 0])]).fit(holed, y)


def test_an_error_in_a_transformers_output_says_so():
    kernel = Transformed(FunctionTransformer(lambda rows: np.c_[rows, rows - 1]), "chi2")
    with pytest.raises(ValueError, match=r"'view'.*output of FunctionTransformer.*\[1\] have neg"):
        MultiKernelSVC([("view", kernel, [3])]).fit(COUNTS, y)


def test_lookup():
    gram, names = X @ X.T, [f"s{i}" for i in range(30)]
    kernel = Lookup(pd.DataFrame(gram, names, names)).fit(None)
    assert_array_equal(kernel(pl.Series(["s7", "s2"]), pd.Series(names)), gram[[7, 2]])
    assert len(pickle.dumps(kernel)) < 1.5 * gram.nbytes
    assert clone(kernel).matrix is kernel.matrix
    with pytest.raises(ValueError, match=r"IDs \['s30'\]"):
        kernel(pd.Series(["s1", "s30"]))
    nested = gram.tolist()
    assert Lookup(nested).fit(IDS).matrix is nested
    for wrong in (-1, 30, 0.5):
        with pytest.raises(ValueError, match=rf"IDs \[{wrong}\]"):
            Lookup(gram)([[wrong]])


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (RBF(-1), "gamma must"),
        (RBF(True), "gamma must"),
        (RBF(1.0, normalize="yes"), "normalize must"),
        (Laplacian("wide"), "gamma must"),
        (Polynomial(2.5), "degree must"),
        (Polynomial(900, gamma=1), "NaN or infinity"),
        (Linear(normalize=1), "normalize must"),
        (GaussianBank([]), "gammas must"),
        (GaussianBank(exponents=[np.nan]), "exponents must"),
        (Spectrum(0), "k must"),
        (WeightedDegree(0), "degree must"),
        (Transformed("rbf", StandardScaler()), "needs a transformer"),
        (Transformed(FunctionTransformer(np.transpose)), "30 rows into 5"),
        (PerFeature("sigmoid"), "not a kernel"),
        (Lookup(X), "square"),
        (Lookup(X @ X.T), "one column of IDs"),
        (Lookup(pd.DataFrame(np.eye(2), ["a", "b"], ["b", "a"])), "same order"),
        (RBF, "not a kernel"),
        (X @ X.T, "Lookup"),
    ],
)
def test_bad_kernels_are_named(kernel, message):
    with pytest.raises(ValueError, match=f"'bad'.*{message}"):
        MultiKernelSVC([RBF(1.0), ("bad", kernel)]).fit(X, y)


@pytest.mark.parametrize("kernel", [RBF(), GaussianBank(), PerFeature(), Transformed(PCA())])
def test_kernels_that_need_data_ask_for_fit(kernel):
    with pytest.raises(NotFittedError, match="Call fit"):
        kernel(X)
