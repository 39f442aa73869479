"""Kernels on sequences over any alphabet: strings, or lists of tokens.

Symbols are identified by 64-bit hashes, so no alphabet is taken from the training rows.

Kernels that are functions of a dot product.
"""

from collections.abc import Set
from typing import Any

import numpy as np
from scipy import sparse

from .._data.containers import is_frame
from .._data.hashing import row_keys, scramble
from .._data.table import as_objects, column_moments
from .._persistence import stored
from .._utils.arrays import Array
from .._utils.compiled import compiled
from .._utils.parameters import check_flag, check_number
from ._distances import dense, squared_norms
from ._kernel import Kernel
from ._stationary import ScaledKernel


def inverse_lengths(squared_lengths: Array) -> Array:
    """What normalises a kernel. A row of length 0 stays at the origin."""
    return 1 / np.sqrt(np.where(squared_lengths > 0, squared_lengths, np.inf))


def _offset_cautions(X: Any, sample_weight: Array | None) -> tuple[str, ...]:
    means, variances = column_moments(X, sample_weight)
    if not 0 < variances.sum() < 1e-10 * (means @ means):
        return ()
    return (
        "The features are so far from 0, beside their spread, that dot products lose their "
        "differences to rounding. Centre them, for example with StandardScaler.",
    )


@stored("linear")
class Linear(Kernel):
    """The dot product, ``x @ z``.

    Parameters
    ----------
    normalize : bool, default=False
        Whether to divide by the rows' lengths, which gives a unit diagonal.

    Examples
    --------
    >>> from skmkl.kernels import Linear
    >>> Linear(normalize=True)([[3.0, 4.0]], [[1.0, 0.0]]).round(2)
    array([[0.6]])
    """

    positive_definite = True

    def __init__(self, *, normalize: bool = False) -> None:
        self.normalize = normalize

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        check_flag("normalize", self.normalize)
        self.supremum = 1.0 if self.normalize else np.inf
        self.cautions = _offset_cautions(self.prepare(X), sample_weight)
        return self

    def prepare(self, X: Any) -> Any:
        X = super().prepare(X)
        if not self.normalize:
            return X
        factors = inverse_lengths(squared_norms(X))[:, None]
        return sparse.csr_array(X.multiply(factors)) if sparse.issparse(X) else X * factors

    def evaluate(self, A: Any, B: Any) -> Array:
        return dense(A @ B.T)

    def diagonal(self, A: Any, members: Array) -> Array:
        return squared_norms(A)[None]

    def products(self, A: Any, B: Any, members: Array, coef: Array) -> Array:
        return (B @ (coef[0] @ A))[None]

    def features(self, A: Any) -> Any:
        return A


@stored("polynomial")
class Polynomial(ScaledKernel):
    """The polynomial kernel, ``(gamma * x @ z + coef0)**degree``.

    Parameters
    ----------
    degree : int, default=3
        The degree.
    gamma : float, "scale" or "auto", default="scale"
        As in :class:`RBF`.
    coef0 : float, default=1.0
        The constant term. A negative one can make the kernel indefinite.
    normalize : bool, default=False
        Whether to divide by ``sqrt(k(x, x) * k(z, z))``, which gives a unit diagonal.
    """

    def __init__(
        self,
        degree: int = 3,
        *,
        gamma: float | str | None = "scale",
        coef0: float = 1.0,
        normalize: bool = False,
    ) -> None:
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.normalize = normalize

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        check_number("degree", self.degree, "[0, inf)", integer=True)
        check_number("coef0", self.coef0, "(-inf, inf)")
        super().fit(X, y, sample_weight)
        self.cautions += _offset_cautions(self.prepare(X), sample_weight)
        self.positive_definite = self.coef0 >= 0
        self.non_negative = self.degree % 2 == 0
        self.supremum = 1.0 if self.normalize else np.inf
        return self

    def evaluate(self, A: Any, B: Any) -> Array:
        gamma = self._gamma_for(A)
        base = gamma * dense(A @ B.T) + self.coef0
        if self.normalize:
            base *= inverse_lengths(gamma * squared_norms(A) + self.coef0)[:, None]
            base *= inverse_lengths(gamma * squared_norms(B) + self.coef0)
        values = np.ones_like(base)
        with np.errstate(over="ignore"):  # reported with the kernel's name
            for _ in range(self.degree):  # far faster than pow
                values *= base
        return values


def _symbols(sequence: Any) -> Array:
    """One uint64 for each symbol. A token of one letter is that letter."""
    if isinstance(sequence, str):
        return np.frombuffer(sequence.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.uint64)
    if not np.iterable(sequence) or isinstance(sequence, Set):
        raise ValueError(
            f"{sequence!r} is not a sequence. Give strings or lists of tokens, in a list or in "
            'one column; for rows that have none, pass missing="ignore_view".'
        )
    tokens = list(sequence)
    codes = row_keys(tokens)
    for position, token in enumerate(tokens):
        if isinstance(token, str) and len(token) == 1:
            codes[position] = ord(token)
    return codes


def _sequences(X: Any) -> list[Array]:
    if is_frame(X) and X.shape[1] > 1:
        raise ValueError(
            f"A sequence kernel reads one column; got {X.shape[1]}. Name the column in its "
            "entry: (name, kernel, column)."
        )
    return [_symbols(sequence) for sequence in as_objects(X)]


def _flatten(rows: Array) -> tuple[Array, Array]:
    """Arrays of unequal length, end to end, and where each starts."""
    return np.concatenate(list(rows)), np.cumsum([0, *map(len, rows)])


@compiled
def _count_matches(words: Array, starts: Array, others: Array, owners: Array, out: Array) -> None:
    """Add 1 to out[i, j] for each pair of equal words in rows i and j; `others` is sorted."""
    for i in range(len(starts) - 1):
        first = starts[i]
        while first < starts[i + 1]:
            last = first + 1
            while last < starts[i + 1] and words[last] == words[first]:
                last += 1
            position = np.searchsorted(others, words[first])
            while position < len(others) and others[position] == words[first]:
                out[i, owners[position]] += last - first
                position += 1
            first = last


@compiled
def _score_runs(
    left: Array, left_starts: Array, right: Array, right_starts: Array, gains: Array, out: Array
) -> None:
    """A position where a run of r equal symbols ends adds gains[r]."""
    longest = len(gains) - 1
    for i in range(out.shape[0]):
        a = left[left_starts[i] : left_starts[i + 1]]
        for j in range(out.shape[1]):
            b = right[right_starts[j] : right_starts[j + 1]]
            run, total = 0, 0.0
            for position in range(min(len(a), len(b))):
                run = min(run + 1, longest) * (a[position] == b[position])
                total += gains[run]
            out[i, j] = total


class _SequenceKernel(Kernel):
    non_negative, positive_definite, takes_objects = True, True, True
    normalize: bool

    def _unnormalized(self, A: Array, B: Array) -> Array:
        raise NotImplementedError

    def _own_value(self, row: Array) -> float:
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None, sample_weight: Array | None = None) -> Kernel:
        check_flag("normalize", self.normalize)
        self.supremum = 1.0 if self.normalize else np.inf
        return self

    def evaluate(self, A: Array, B: Array) -> Array:
        values = self._unnormalized(A, B)
        if self.normalize:
            left, right = (np.array([self._own_value(row) for row in rows]) for rows in (A, B))
            values *= np.outer(inverse_lengths(left), inverse_lengths(right))
        return values


@stored("spectrum")
class Spectrum(_SequenceKernel):
    """The spectrum kernel: the dot product of two sequences' counts of words of length k.

    Parameters
    ----------
    k : int, default=3
        The length of the words. A shorter sequence has none, and is similar to nothing.
    normalize : bool, default=False
        Whether to divide by ``sqrt(k(x, x) * k(z, z))``, which gives a unit diagonal.

    Examples
    --------
    >>> from skmkl.kernels import Spectrum
    >>> Spectrum(2)(["ABAB"], ["BAB", "CC"])
    array([[3., 0.]])
    """

    def __init__(self, k: int = 3, *, normalize: bool = False) -> None:
        self.k = k
        self.normalize = normalize

    def prepare(self, X: Any) -> Array:
        """Each row becomes the sorted hashes of its words."""
        check_number("k", self.k, "[1, inf)", integer=True)
        rows = []
        for symbols in _sequences(X):
            words = np.ones(max(len(symbols) - self.k + 1, 0), dtype=np.uint64)
            for offset in range(self.k if len(words) else 0):
                words = scramble(scramble(words) + symbols[offset : offset + len(words)])
            rows.append(np.sort(words))
        return as_objects(rows)

    def _unnormalized(self, A: Array, B: Array) -> Array:
        others, starts = _flatten(B)
        order = np.argsort(others, kind="stable")
        owners = np.repeat(np.arange(len(B)), np.diff(starts))[order]
        out = np.zeros((len(A), len(B)))
        _count_matches(*_flatten(A), others[order], owners, out)
        return out

    def _own_value(self, row: Array) -> float:
        return float((row.searchsorted(row, "right") - row.searchsorted(row, "left")).sum())


@stored("weighted_degree")
class WeightedDegree(_SequenceKernel):
    """The weighted degree kernel: words that two sequences share at the same position.

    Each shared word of length k, up to ``d = degree``, counts ``2 (d - k + 1) / (d (d + 1))``.
    Sequences are aligned at their start, and may differ in length.

    Parameters
    ----------
    degree : int, default=3
        The length of the longest words.
    normalize : bool, default=False
        Whether to divide by ``sqrt(k(x, x) * k(z, z))``, which gives a unit diagonal.

    Examples
    --------
    >>> from skmkl.kernels import WeightedDegree
    >>> WeightedDegree(1)(["ACGT"], ["ACCT"])
    array([[3.]])
    """

    def __init__(self, degree: int = 3, *, normalize: bool = False) -> None:
        self.degree = degree
        self.normalize = normalize

    def prepare(self, X: Any) -> Array:
        check_number("degree", self.degree, "[1, inf)", integer=True)
        return as_objects(_sequences(X))

    def _word_weights(self) -> Array:
        return 2 * np.arange(self.degree, 0, -1) / (self.degree * (self.degree + 1))

    def _unnormalized(self, A: Array, B: Array) -> Array:
        out = np.empty((len(A), len(B)))
        _score_runs(*_flatten(A), *_flatten(B), np.cumsum([0, *self._word_weights()]), out)
        return out

    def _own_value(self, row: Array) -> float:
        return float(self._word_weights() @ np.maximum(len(row) - np.arange(self.degree), 0))
