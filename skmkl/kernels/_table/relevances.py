"""Relevances that maximise a Gaussian process's marginal likelihood, under a heavy-tailed prior."""

import numpy as np
from scipy.linalg import LinAlgError

from ..._utils.arrays import Array, largest
from ..._utils.limits import LIMITS
from .examples import Examples
from .likelihood import NOISE, NOISE_FLOOR, RELEVANCES, likelihood_gradient
from .metric import DistancesTo, Metric
from .screening import associations

# The four amplitudes, the two rates and the noise: where they start, and their priors' precisions.
_START = np.log([0.3, 0.5, 0.2, 0.2, 0.7, 0.2, 0.3])
_PRECISIONS = np.array([1 / 9] * 4 + [1 / 4] * 2 + [0])
# Student's t, on the logarithm of each relevance.
_PRIOR_SPREAD = 0.5
_PRIOR_FREEDOM = 4
# The prior's centre is this power of a feature's association with the targets. With more rows per
# feature than these the likelihood can tell for itself, and the power fades.
_ASSOCIATION_POWER, _ROWS_PER_FEATURE, _FADING = 0.35, 5, 0.7
# The noise floor, for class labels: the noise has at least the variance (_FEW_LABELS / n)^2, up to
# a limit. Without it, a few separable rows drive the relevances to extremes.
_FEW_LABELS, _HIGHEST_FLOOR = 120, 0.3
# The tempered likelihood: labels are not Gaussian, so their log likelihood loses this share.
_TEMPERING = 0.65

_N_RANDOM, _N_ANCHORS, _N_NEIGHBOURS = 320, 4, 120
# The prior never weighs less than it does against so many rows: the steps see few more.
_MAX_EVIDENCE, _MAX_EVIDENCE_OF_NEIGHBOURS = 4000, 16_000
_RATE = 0.35
_MOMENTUM = 0.6
_MEMORY = 0.95
# Adam's epsilon, in nats. It is large, so that faint evidence moves little.
_DAMPING = 0.3


def default_logs(n_dense: int) -> Array:
    """Equal relevances."""
    return np.r_[np.zeros(n_dense + 1), _START]


def _prior_centre(data: Examples, is_level: Array, crowding: float) -> Array:
    """The screening says where to look first, which matters when most features are noise."""
    logs = default_logs(len(is_level))
    if len(is_level):
        evidence = associations(data, is_level)
        # The floor leaves room for features that the screening cannot see.
        floor = 2 + evidence.mean() / 10
        relevances = (evidence + floor) ** (_ASSOCIATION_POWER * crowding**_FADING)
        logs[: len(is_level)] = np.log(relevances / relevances.mean())
    return logs


def _guards(data: Examples, crowding: float, tempered: bool) -> tuple[float, float]:
    """The least variance of the noise, and a factor of the log likelihood.

    Indicators are constant within a class, so a Gaussian likelihood gains without limit from
    extreme relevances that fit a few easy rows exactly. Among many features the prior stops that,
    and it takes all the evidence to lift a few above the rest.
    """
    need = 1 - crowding**2
    if not data.are_classes:
        return NOISE_FLOOR, 1 - tempered * need * _TEMPERING
    floor = min((_FEW_LABELS / (data.n_free * len(data.rows))) ** 2, _HIGHEST_FLOOR)
    return max(need * floor, NOISE_FLOOR), 1 - need * _TEMPERING


def _prior_gradient(offsets: Array) -> Array:
    t = offsets[RELEVANCES]
    heavy_tailed = (_PRIOR_FREEDOM + 1) * t / (_PRIOR_FREEDOM * _PRIOR_SPREAD**2 + t**2)
    return np.r_[heavy_tailed, _PRECISIONS * offsets[RELEVANCES.stop :]]


def _batch_with_neighbours(
    data: Examples, is_level: Array, logs: Array, rng: np.random.RandomState
) -> Array:
    """Some random rows, and the nearest rows to a few others under the relevances so far."""
    metric = Metric(is_level, np.exp(logs[RELEVANCES]), 1.0)
    points, order = metric.points(data.rows), rng.permutation(len(data.rows))
    distances = np.empty((2, _N_ANCHORS, len(points)), np.float32)
    DistancesTo(points, metric, np.float32).write(points[order[-_N_ANCHORS:]], distances)
    nearest = [largest(-own, _N_NEIGHBOURS) for own in distances[0]]
    return np.unique(np.concatenate([order[:_N_RANDOM], *nearest]))


def learn_logs(
    data: Examples, is_level: Array, size: float, neighbours: bool, tempered: bool
) -> Array:
    """A fixed number of Adam's steps, on random batches of rows."""
    crowding = min(_ROWS_PER_FEATURE * len(is_level) / len(data.rows), 1)
    floor, trust = _guards(data, crowding, tempered)
    centre = _prior_centre(data, is_level, crowding)
    logs = centre.copy()
    last_regular = centre.copy()
    mean = np.zeros(len(logs))
    square = np.zeros(len(logs))
    n_rows = len(data.rows)
    rng = np.random.RandomState(0)  # its stream is the same in every version of numpy
    batches = LIMITS.neighbour_batches if neighbours else LIMITS.relevance_batches
    evidence = min(n_rows, _MAX_EVIDENCE_OF_NEIGHBOURS if neighbours else _MAX_EVIDENCE)
    for step, batch_size in enumerate(batches, 1):
        if batch_size is None:
            rows = _batch_with_neighbours(data, is_level, logs, rng)
        else:
            rows = np.sort(rng.permutation(n_rows)[:batch_size])
        try:
            gradient = likelihood_gradient(logs, data.take(rows), is_level, size, floor)
        except LinAlgError:
            last_regular[NOISE] += 1
            logs = last_regular.copy()
            continue
        last_regular = logs.copy()
        # A batch stands for all the rows, so that the prior weighs the same in every step.
        gradient *= trust * evidence / len(rows)
        gradient += _prior_gradient(logs - centre)
        mean += (1 - _MOMENTUM) * (gradient - mean)
        square += (1 - _MEMORY) * (gradient**2 - square)
        direction = mean / (1 - _MOMENTUM**step)
        typical = np.sqrt(square / (1 - _MEMORY**step))
        rate = _RATE * min(1, 2 * (1 - (step - 1) / len(batches)))
        logs -= rate * direction / (typical + _DAMPING)
    return logs
