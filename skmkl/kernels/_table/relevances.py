"""Relevances that maximise a Gaussian process's marginal likelihood, under a heavy-tailed prior.

The gradient of a Gaussian process's marginal likelihood, whose kernel is a sum of the bank's.

With K the covariance of the rows, P = K^-1 less its part along the constants, and a = P y, minus
the log likelihood under a flat prior on the mean has the slope W = (P - a a') / 2 in K. As the rows
of W sum to 0, only the distances matter, and not the origin of the additive and linear kernels.

How much of the targets each feature explains, alone or in a product with one other.

The rows that relevances are learned on: distinct, in a canonical order, with numeric targets.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import LinAlgError, blas, lapack

from ..._data.containers import unmasked
from ..._data.hashing import float_bits, row_keys, scramble
from ..._data.targets import checked_targets, label_codes, without_wild_values
from ..._utils.arrays import Array, chunks, inverse_factor, largest, offsets
from ..._utils.limits import LIMITS
from .coding import CodedRows
from .distances import DistancesTo, Metric, add_gradient

# Neighbours are sought among more rows, so that they are about as close as a new row's will be.
MAX_ROWS, MAX_ROWS_FOR_NEIGHBOURS = 16_000, 64_000
_MAX_CLASSES = 128
# Heavy rows are not treated as free of noise, nor light ones as nothing but noise.
_PRECISIONS = (1e-4, 4.0)


@dataclass(frozen=True, eq=False)
class Examples:
    """`targets` are centred, with a mean variance of 1, and `n_free` of them are independent.

    A row's noise is inversely proportional to its entry in `precisions`.
    """

    rows: CodedRows
    targets: Array
    precisions: Array
    n_free: int
    are_classes: bool

    def take(self, rows: Array) -> "Examples":
        return Examples(
            self.rows[rows],
            self.targets[rows],
            self.precisions[rows],
            self.n_free,
            self.are_classes,
        )


def check_targets(y: Any, n_rows: int) -> Array:
    """A matrix of float targets, or a vector of labels."""
    y = np.asarray(unmasked(y))
    if y.ndim not in (1, 2) or len(y) != n_rows or y.size == 0:
        raise ValueError(f"y has shape {y.shape}, and X has {n_rows} rows. Give a target for each.")
    if y.dtype.kind == "f":
        return checked_targets(y.reshape(n_rows, -1), np.float64)
    if y.size != n_rows:
        raise ValueError(
            f"y has shape {y.shape} and dtype {y.dtype}, but class labels must be one column. "
            "For several targets, pass floats."
        )
    return label_codes(y.ravel())[1]


def _keys(rows: CodedRows) -> Array:
    keys = np.zeros(len(rows), dtype=np.uint64)
    if rows.dense.size:
        for part in chunks(len(rows), 2**20 / rows.dense.shape[1]):
            keys[part] = row_keys(rows.dense[part])
    if rows.sparse is not None:
        for part in chunks(len(rows), 2**14):
            keys[part] += scramble(row_keys(rows.sparse[part]))
    return keys


def _symmetric_order(rows: CodedRows) -> Array:
    """A random order of the rows that does not depend on the order of the dense columns."""
    keys = np.zeros(len(rows), dtype=np.uint64)
    for part in chunks(rows.dense.shape[1], 2**20 / len(rows)):
        cells = scramble(float_bits(rows.dense[:, part].astype(np.float64)))
        # A column's sum tells it from the others by its values, and not by its position.
        keys += scramble(cells ^ cells.sum(axis=0)).sum(axis=1)
    return np.argsort(keys, kind="stable")


def some_distinct_rows(rows: CodedRows, count: int) -> tuple[Array, Array]:
    """Draw at most `count` distinct rows, by their values alone.

    Return their positions and, for every row, which of them it equals, or -1 for none.
    """
    _, firsts, inverse = np.unique(_keys(rows), return_index=True, return_inverse=True)
    chosen = _symmetric_order(rows[firsts])[:count]
    places = np.full(len(firsts), -1)
    places[chosen] = np.arange(len(chosen))
    return firsts[chosen], places[inverse]


def _starts(*columns: Array) -> Array:
    """Where each run of equal rows begins."""
    changes = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return np.flatnonzero(np.r_[True, changes])


def _class_targets(labels: Array, weights: Array) -> Array:
    """Indicators of the commonest classes. A rare class counts for more than its share."""
    shares = np.bincount(labels, weights) / weights.sum()
    classes = np.argsort(-shares, kind="stable")[: min(np.count_nonzero(shares), _MAX_CLASSES)]
    classes = classes[:1] if len(classes) == 2 else classes
    return (labels[:, None] == classes) / shares[classes] ** 0.25


def _number_targets(y: Array, weights: Array) -> Array:
    """Each target that varies, in units of its own standard deviation."""
    y = y[:, y.max(axis=0) > y.min(axis=0)]
    y = y / np.abs(y).max(axis=0)  # so that squares neither overflow nor vanish
    shares = weights / weights.sum()
    y = y - shares @ y
    return y / np.sqrt(shares @ y**2)


def numeric_targets(y: Array, weights: Array) -> Array:
    """A matrix of comparable targets, from `check_targets`' labels or numbers."""
    return _class_targets(y, weights) if y.ndim == 1 else _number_targets(y, weights)


def tamed_targets(y: Array, weights: Array) -> Array:
    """Return `numeric_targets` with wild values moved in, so that no single row decides a test."""
    if y.ndim == 2:
        y = np.column_stack([without_wild_values(column, weights) for column in y.T])
    return numeric_targets(y, weights)


def examples(
    rows: CodedRows, y: Array, weights: Array, groups: Array | None = None, max_rows: int = MAX_ROWS
) -> Examples | None:
    """At most `max_rows` distinct rows, each with its mean target. None if those are all equal.

    The rows are sorted by a hash of their features, so the first ones are a random sample.
    """
    keys = _keys(rows)
    distinct = np.unique(keys)
    chosen = np.flatnonzero(keys <= distinct[:max_rows][-1])
    columns = y[chosen].reshape(len(chosen), -1).T
    order = np.lexsort((weights[chosen], *columns, keys[chosen]))
    chosen = chosen[order]
    # Weights and repeats become the same numbers here, before anything is rounded.
    starts = _starts(keys[chosen], *columns[:, order])
    weights = np.add.reduceat(weights[chosen], starts)
    chosen = chosen[starts]

    is_class = y.ndim == 1
    targets = numeric_targets(y[chosen], weights)
    starts = _starts(keys[chosen])
    totals = np.add.reduceat(weights, starts)
    means = np.add.reduceat(targets * weights[:, None], starts) / totals[:, None]
    means -= means.mean(axis=0)
    if not means.size or (variance := np.mean(means**2)) < 1e-20:
        return None
    n_free = max(means.shape[1] - is_class, 1)
    precisions = np.clip(totals / np.median(totals), *_PRECISIONS)
    data = Examples(rows[chosen[starts]], means / np.sqrt(variance), precisions, n_free, is_class)
    order = _symmetric_order(data.rows)
    data = data.take(order)
    return data if groups is None else _thinned(data, groups[chosen[starts]][order])


def _share_between(values: Array, groups: Array, sizes: Array) -> float:
    """The intraclass correlation: how much of the columns' variance lies between the groups."""
    sums = np.zeros((len(sizes), values.shape[1]))
    np.add.at(sums, groups, values)
    within = ((values - (sums / sizes[:, None])[groups]) ** 2).sum() / (len(values) - len(sizes))
    return max(1 - within / max(values.var(axis=0).sum(), 1e-300), 0.0)


def _thinned(data: Examples, groups: Array) -> Examples:
    """Of each group, as many rows as it is worth in independent ones, by Moulton's design effect.

    The likelihood takes rows for independent. Given the near copies of one subject, it would choose
    relevances that recognise the subject.
    """
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if not 1 < len(sizes) < len(groups):
        return data
    features = data.rows.dense / np.maximum(data.rows.dense.std(axis=0), 1e-12)
    likeness = _share_between(features, groups, sizes) * _share_between(data.targets, groups, sizes)
    quotas = np.maximum(np.round(sizes / (1 + (sizes - 1) * likeness)), 1)
    ranks = np.argsort(np.argsort(groups, kind="stable")) - offsets(sizes)[groups]
    return data.take(np.flatnonzero(ranks < quotas[groups]))


_BIN_EDGES = (0.1, 0.3, 0.5, 0.7, 0.9)
_NOISE_MEAN = 1.6  # a little above the mean evidence of a feature that is noise
# Among fewer features, the likelihood's gradient finds the pairs by itself.
_MIN_PAIRED, _MAX_PAIRED = 20, 1000
_PAIR_ROWS, _PAIR_TARGETS = 4000, 4


def _alone(values: Array, is_level: bool, targets: Array) -> float:
    """The targets' sum of squares between the bins of a feature, beyond what chance gives."""
    order = np.argsort(values, kind="stable")
    bins = values[order]
    if not is_level:
        edges = bins[(np.array(_BIN_EDGES) * len(bins)).astype(np.intp)]
        # A value that many rows share is an edge, and gets a bin to itself.
        bins = np.searchsorted(edges, bins, "left") + np.searchsorted(edges, bins, "right")
    bounds = np.concatenate([[0], np.flatnonzero(bins[1:] != bins[:-1]) + 1, [len(bins)]])
    sums = np.add.reduceat(targets[order], bounds[:-1])
    between = np.sum(sums**2 / np.diff(bounds)[:, None]) / targets.shape[1]
    freedom = len(sums) - 1
    # By chance it has a mean of `freedom`, and a spread that grows as the root of that.
    return max(between - freedom, 0.0) / np.sqrt(max(freedom / 10, 1.0))


def _in_pairs(features: Array, targets: Array) -> Array:
    """Each feature's largest score statistic for a product, beyond what chance gives any pair."""
    features = features - features.mean(axis=0)
    squares = features**2
    statistics = np.zeros((features.shape[1],) * 2, np.float32)
    for target in targets.T.astype(np.float32):
        sums = (features.T * target) @ features
        statistics += sums**2 / ((squares.T * target**2) @ squares + np.float32(1e-10))
    np.fill_diagonal(statistics, 0)
    by_chance = 2 * np.log(statistics.size) + 2 * targets.shape[1]
    return np.maximum(statistics.max(axis=1) - by_chance, 0) / targets.shape[1]


def associations(data: Examples, is_level: Array) -> Array:
    """A sum of squares for each dense feature. It is near 0 for noise."""
    dense = data.rows.dense
    evidence = np.array(
        [_alone(*each, data.targets) for each in zip(dense.T, is_level, strict=True)]
    )
    # The more the features look like noise, the more of the best one's luck is taken off.
    like_noise = _NOISE_MEAN / max(evidence.mean(), _NOISE_MEAN)
    evidence = np.maximum(evidence - like_noise**2 * 2 * np.log(len(evidence)), 0)
    if len(evidence) >= _MIN_PAIRED:
        paired = largest(evidence, _MAX_PAIRED)
        in_pairs = _in_pairs(dense[:_PAIR_ROWS, paired], data.targets[:_PAIR_ROWS, :_PAIR_TARGETS])
        evidence[paired] = np.maximum(evidence[paired], in_pairs * max(len(dense) / _PAIR_ROWS, 1))
    return evidence


# Logarithms, in one vector: a relevance for each dense feature and for the sparse block; the
# amplitudes of the four kernels; the rates of the Laplacian and the Matern; the noise.
RELEVANCES = slice(0, -7)
AMPLITUDES = slice(-7, -3)
RATES = slice(-3, -1)
NOISE = -1

# It keeps the covariance within float32's reach.
NOISE_FLOOR = 1e-3
_STRIP_PAIRS = 2**16
# exp(-40) is nothing beside 1, and its products are not denormal numbers, which are very slow.
_MAX_EXPONENT = 40


@dataclass(frozen=True, eq=False)
class _Strip:
    """Some rows of the lower triangle, few enough to stay in the cache."""

    rows: slice
    distances: Array
    laplacian: Array
    matern: Array
    decay: Array  # the Matern's exponential factor


def _covariance_slopes(covariance: Array, batch: Examples) -> Array:
    """The lower triangle of W, from that of K. The targets are independent, and share K."""
    root = inverse_factor(covariance.T)
    sides = np.column_stack([np.ones(len(root)), batch.targets]).astype(np.float32)
    solved = root @ (root.T @ sides)
    constant = solved[:, :1]
    coef = solved[:, 1:] - constant * (solved[:, 1:].sum(axis=0) / constant.sum())
    vectors = np.hstack([constant / np.sqrt(constant.sum()), coef / coef.shape[1] ** 0.5])
    inverse = lapack.slauum(root, overwrite_c=True)[0]
    half = batch.n_free / 2
    return blas.ssyrk(-half, vectors, half, inverse, overwrite_c=True).T


def likelihood_gradient(
    logs: Array, batch: Examples, is_level: Array, size: float, floor: float = NOISE_FLOOR
) -> Array:
    """The gradient in `logs` of minus the log likelihood, to float32's precision."""
    metric = Metric(is_level, np.exp(logs[RELEVANCES]), size)
    points = metric.points(batch.rows)
    to_points = DistancesTo(points, metric, np.float32)
    # The units of the distances go into the rates, and into the amplitudes of their kernels.
    amplitudes = (np.exp(logs[AMPLITUDES]) * np.r_[1, 1, metric.units / 2]).astype(np.float32)
    rates = (np.exp(logs[RATES]) * metric.units).astype(np.float32)
    noise = np.exp(logs[NOISE])
    n_rows = len(points)

    # The constant is arbitrary. It keeps K regular when every row is near the origin.
    offsets = (points.norms @ amplitudes[2:] + 0.5).astype(np.float32)
    covariance = np.zeros((n_rows, n_rows), dtype=np.float32)
    strips = []
    for rows in chunks(n_rows, _STRIP_PAIRS / n_rows):
        distances = np.empty((2, rows.stop - rows.start, rows.stop), np.float32)
        to_points.write(points[rows], distances)
        laplacian = np.exp(np.maximum(-rates[0] * distances[0], -_MAX_EXPONENT))
        radius = np.minimum(np.sqrt(3 * rates[1] * distances[1]), _MAX_EXPONENT)
        decay = np.exp(-radius)
        matern = (1 + radius) * decay
        block = amplitudes[0] * laplacian
        block += amplitudes[1] * matern
        block -= amplitudes[2] * distances[0]
        block -= amplitudes[3] * distances[1]
        block += offsets[rows, None]
        np.add(block, offsets[: rows.stop], out=covariance[rows, : rows.stop])
        strips.append(_Strip(rows, distances, laplacian, matern, decay))
    covariance[np.diag_indices(n_rows)] += (noise + floor) / batch.precisions

    slopes = _covariance_slopes(covariance, batch)
    gradient = np.zeros(len(logs))
    gradient[NOISE] = noise * np.sum(slopes.diagonal() / batch.precisions)
    slopes[np.diag_indices(n_rows)] /= 2
    by_feature = np.zeros(len(metric.limits))
    for strip in strips:
        rows = strip.rows
        # An entry below the diagonal stands for its mirror image too.
        weights = 2 * slopes[rows, : rows.stop]
        by_distance = np.empty_like(strip.distances)
        np.multiply(weights, -amplitudes[0] * rates[0] * strip.laplacian, out=by_distance[0])
        np.multiply(weights, -1.5 * amplitudes[1] * rates[1] * strip.decay, out=by_distance[1])
        gradient[RATES] += [np.vdot(by_distance[k], strip.distances[k]) for k in range(2)]
        gradient[AMPLITUDES] += amplitudes * [
            np.vdot(weights, strip.laplacian),
            np.vdot(weights, strip.matern),
            -np.vdot(weights, strip.distances[0]),
            -np.vdot(weights, strip.distances[1]),
        ]
        by_distance -= amplitudes[2:, None, None] * weights
        by_distance[1] *= 2  # a squared difference grows twice as fast with the log relevance
        add_gradient(points.dense[rows], to_points.columns, metric.limits, by_distance, by_feature)
        if points.sparse is not None:
            part = to_points.sparse_part(points[rows], rows.stop)
            gradient[len(is_level)] += np.sum(by_distance * part)
    gradient[: len(is_level)] = by_feature[: len(is_level)]
    return gradient


# The four amplitudes, the two rates and the noise: where they start, and their priors' precisions.
_START = np.log([0.3, 0.5, 0.2, 0.2, 0.7, 0.2, 0.3])
_PRIOR_PRECISIONS = np.array([1 / 9] * 4 + [1 / 4] * 2 + [0])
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
    return np.r_[heavy_tailed, _PRIOR_PRECISIONS * offsets[RELEVANCES.stop :]]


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
