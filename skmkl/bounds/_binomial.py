"""Upper limits on a probability, from a count of events in independent trials.

`holdout_bound` and `binomial_upper_limit` count errors on held-out rows. `kl_inverse` gives the
limit for losses between 0 and 1, which groups and the PAC-Bayes bounds need. `compression_limit`
gives the limit from a count of support vectors.
"""

import math
from numbers import Number
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, gammaln

from .._utils.arrays import Array
from .._utils.compiled import compiled
from .._utils.parameters import check_count, check_number, check_probability


@overload
def holdout_bound(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    delta: float = ...,
    n_candidates: int = ...,
    per_class: Literal[False] = ...,
) -> float: ...


@overload
def holdout_bound(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    delta: float = ...,
    n_candidates: int = ...,
    per_class: Literal[True],
) -> dict[Any, float]: ...


@overload
def holdout_bound(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    delta: float = ...,
    n_candidates: int = ...,
    per_class: bool,
) -> float | dict[Any, float]: ...


def holdout_bound(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    delta: float = 0.05,
    n_candidates: int = 1,
    per_class: bool = False,
) -> float | dict[Any, float]:
    """Bound the error rate of any classifier from its errors on held-out rows.

    With ``k`` errors on ``n`` rows it is ``binomial_upper_limit(k, n, delta / n_candidates)``. The
    rows must be independent, and have played no part in the fit or its preprocessing. The bound
    is for the model fitted without them: not for a refit on all rows, nor for a mean over folds.

    Parameters
    ----------
    y_true, y_pred : array-like of shape (n_samples,)
        The true and the predicted labels of the held-out rows.
    delta : float, default=0.05
        The probability that the bound fails, in (0, 1).
    n_candidates : int, default=1
        How many models, fixed beforehand, are compared on these rows. The bound then holds for
        all of them at once, and so for the winner.
    per_class : bool, default=False
        Whether to bound the error rate within each class of ``y_true``. The classes share
        ``delta`` equally, so that their bounds hold simultaneously.

    Returns
    -------
    float or dict
        The bound, or with ``per_class`` a dict from label to bound.

    Examples
    --------
    >>> y_true = ["a"] * 50 + ["b"] * 50
    >>> y_pred = ["a"] * 53 + ["b"] * 47
    >>> round(holdout_bound(y_true, y_pred), 3)
    0.076
    >>> holdout_bound(y_true, y_pred, per_class=True)
    {'a': 0.071..., 'b': 0.165...}
    """
    delta = check_probability("delta", delta) / check_count("n_candidates", n_candidates)
    truth, labels = _check_labels(y_true, "y_true")
    predicted, predicted_labels = _check_labels(y_pred, "y_pred")
    if len(truth) != len(predicted):
        raise ValueError(
            f"y_true has {len(truth)} labels and y_pred has {len(predicted)}. Pass the labels "
            "and the predictions of the same rows."
        )
    if isinstance(labels[0], Number) != isinstance(predicted_labels[0], Number):
        raise ValueError(
            "Only one of y_true and y_pred holds numbers, so every row would count as an error. "
            "Encode the labels of both in the same way."
        )
    wrong = truth != predicted
    if not per_class:
        return binomial_upper_limit(int(wrong.sum()), len(wrong), delta)
    bounds = {}
    for label in labels:
        within = wrong[truth == label]
        bounds[label] = binomial_upper_limit(int(within.sum()), len(within), delta / len(labels))
    return bounds


def _check_labels(labels: ArrayLike, name: str) -> tuple[Array, list[Any]]:
    """Validate class labels, and return them as a vector together with a list of the distinct ones.

    Missing labels, mixed types and non-integer floats raise an error that calls the argument
    `name`. Non-integer floats usually mean that scores were passed in place of predictions.
    """
    array = np.asarray(labels)
    if array.ndim != 1 or array.size == 0:
        raise ValueError(
            f"{name} has shape {array.shape}. Pass a 1-D array with a label for each held-out row."
        )
    try:
        classes = np.unique(array).tolist()
    except TypeError as error:
        raise ValueError(
            f"{name} has missing labels or mixes their types. Give every row a label of one type."
        ) from error
    for label in classes:
        if label is None or (isinstance(label, float) and not label.is_integer()):
            raise ValueError(
                f"{name} contains {label!r}, which is not a class label. Give every row a label, "
                "and pass the output of predict rather than scores or probabilities."
            )
    return array, classes


def binomial_upper_limit(k: int, n: int, delta: float) -> float:
    r"""Compute the one-sided Clopper-Pearson limit on a probability.

    This is the largest :math:`p` with :math:`P(\mathrm{Binomial}(n, p) \le k) \ge \delta`. For
    independent trials, the true probability exceeds it with probability at most ``delta``.

    Parameters
    ----------
    k : int
        The number of events seen.
    n : int
        The number of trials.
    delta : float
        The probability that the limit fails, in (0, 1).

    Returns
    -------
    float
        The upper limit. It is 1 if ``k == n``.

    Examples
    --------
    >>> round(binomial_upper_limit(0, 100, 0.05), 4)
    0.0295
    """
    k = check_number("k", k, "[0, inf)", integer=True)
    n = check_number("n", n, "[0, inf)", integer=True)
    delta = check_probability("delta", delta)
    if k > n:
        raise ValueError(f"k={k} events cannot occur in n={n} trials. Pass the events first.")
    if k == n:
        return 1.0
    # This is the 1 - delta quantile of Beta(k + 1, n - k). The mirrored form avoids computing
    # 1 - delta, which rounds to 1 for a tiny delta.
    return float(1 - betaincinv(n - k, k + 1, delta))


@compiled
def kl_inverse(means: Array, budgets: Array) -> Array:
    """Invert the Bernoulli KL divergence: return the largest p with kl(q || p) <= budget.

    It is solved for each pair of an observed mean q and a budget, in two vectors of equal length.
    Here kl(q || p) = q ln(q / p) + (1 - q) ln((1 - q) / (1 - p)). If q is the mean of n independent
    losses in [0, 1], and the budget is ln(1 / delta) / n, then p is an upper confidence limit on
    the expected loss. kl is convex in p, so Newton's method, started above the root, stays above
    it, and the limit is valid wherever the iteration stops.
    """
    out = np.ones(len(means))
    for k in range(len(means)):
        q, budget = min(max(means[k], 1e-300), 1.0), budgets[k]
        if q >= 1 - 1e-12 or not budget < 25:
            continue  # The limit stays 1, which is always true. A budget of NaN ends here too.
        entropy = -q * math.log(q) - (1 - q) * math.log1p(-q)
        # Start from the smaller of two values above the root. Pinsker's inequality gives the first,
        # and dropping the term -q ln(p) from kl gives the second.
        p = min(q + math.sqrt(budget / 2), -math.expm1(-(budget + entropy) / (1 - q)))
        for _ in range(30):
            if p >= 1 - 1e-12 or p <= q:
                break
            excess = -entropy - q * math.log(p) - (1 - q) * math.log1p(-p) - budget
            step = excess * p * (1 - p) / (p - q)
            if step < 1e-9:
                break
            p -= step
        out[k] = min(p, 1.0)
    return out


def compression_limit(n_picked: int, n_rows: int, nats: float) -> float:
    """Bound the error rate of a model that depends on only `n_picked` of its `n_rows` rows.

    This is Campi and Garatti's sample compression bound, on the probability that a new row would
    change which rows are picked. An SVM is such a model, since it depends only on its support
    vectors. The bound fails with probability delta, and `nats` is ln(1 / delta). For k picked rows
    out of n, it is the e that solves

        delta / n * sum_{m = k}^{n - 1} C(m, k) / C(n, k) / (1 - e)^(n - m) = 1,

    where C is the binomial coefficient. The logarithm of the left side is convex and increasing in
    u = -ln(1 - e). So Newton's method, started above the root, stays above it, and the bound is
    valid wherever the iteration stops.
    """
    if n_picked >= n_rows or not np.isfinite(nats):
        return 1.0
    m = np.arange(n_picked, n_rows + 1)
    log_choices = gammaln(m + 1) - gammaln(m - n_picked + 1)  # The k! of C(m, k) cancels.
    # The terms of the sum are exp(logs + powers * u).
    logs = log_choices[:-1] - log_choices[-1] - np.log(n_rows) - nats
    powers = n_rows - m[:-1]
    u = (-logs / powers).min()  # Here one term alone reaches 1, so this is above the root.
    for _ in range(50):
        terms = np.exp(logs + powers * u)
        total = terms.sum()
        step = np.log(total) * total / (terms @ powers)
        if step < 1e-12:
            break
        u -= step
    return float(-np.expm1(-u))
