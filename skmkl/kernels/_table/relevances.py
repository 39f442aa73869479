"""Learn each feature's relevance, by the marginal likelihood of a Gaussian process.

The process's kernel is a weighted sum of the table bank's four main kernels, plus noise. All its
parameters are logarithms in one vector, `logs`. `learn_logs` takes a fixed number of gradient steps
on them, under a heavy-tailed prior that keeps most relevances together and lets a few stand out.

The file then has, in order: the gradient of the likelihood; the screening of single features and
pairs, on which the prior is centred; and `Examples`, the distinct rows that both of those read.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import LinAlgError, blas, lapack

from ..._data.containers import unmasked
from ..._data.hashing import float_bits, row_keys, scramble
from ..._data.table import Table
from ..._data.targets import checked_targets, label_codes, without_wild_values
from ..._utils.arrays import Array, chunks, inverse_factor, largest, offsets
from ..._utils.limits import LIMITS
from .._kernel import FitContext
from .coding import CodedRows, TableCoding
from .distances import DistancesTo, Metric, add_gradient

# The places in `logs`. The *sparse block* is the seldom filled columns of a wide sparse table.
RELEVANCES = slice(0, -7)  # one for each dense feature, and one for the sparse block
AMPLITUDES = slice(-7, -3)  # the variances of the four kernels
RATES = slice(-3, -1)  # the factors of the distances in the Laplacian and in the Matérn
NOISE = -1  # the variance of the noise

# The amplitudes, the rates and the noise: where they start, and their normal priors' precisions.
_START = np.log([0.3, 0.5, 0.2, 0.2, 0.7, 0.2, 0.3])
_PRIOR_PRECISIONS = np.array([1 / 9] * 4 + [1 / 4] * 2 + [0])
# The scale and the degrees of freedom of Student's t, the prior on each log relevance.
_PRIOR_SCALE, _PRIOR_FREEDOM = 0.5, 4
# A table's *crowding* is this many times its features over its rows, up to 1.
_ROWS_PER_FEATURE = 5

# The most rows that are read. Neighbours are sought among more, so that they are about as close as
# a new row's will be.
_MAX_ROWS, _MAX_ROWS_FOR_NEIGHBOURS = 16_000, 64_000
# The steps see only about this share of those rows, so the likelihood counts for no more than that.
_SEEN_SHARE = 1 / 4

# Adam's step size, and the decay rates of its two averages.
_STEP_SIZE, _MOMENTUM, _MEMORY = 0.35, 0.6, 0.95
# Adam's epsilon, in nats. It is large, so that faint evidence moves little.
_DAMPING = 0.3


def learn_logs(
    coding: TableCoding, table: Table, context: FitContext, neighbours: bool, tempered: bool
) -> Array:
    """Learn the features' relevances, as the MAP hyperparameters of a Gaussian process.

    Return the logs of all its hyperparameters in one vector, which `RELEVANCES`, `AMPLITUDES`,
    `RATES` and `NOISE` index. They start at the prior's centre, which comes from a quick screening
    of the features. They then take a fixed number of Adam steps on minus the log posterior, each on
    a random batch of rows. Without targets that vary, the relevances are all 1.

    With `neighbours`, later batches also have rows that lie close together. With `tempered`, the
    log likelihood of numeric targets is weighted down, as that of class labels is.
    """
    centre = np.r_[np.zeros(len(coding.owners) + 1), _START]
    max_rows = _MAX_ROWS_FOR_NEIGHBOURS if neighbours else _MAX_ROWS
    if context.y is None or (data := Examples.of(coding, table, context, max_rows)) is None:
        return centre
    n_rows = len(data.rows)
    crowding = min(_ROWS_PER_FEATURE * len(coding.owners) / n_rows, 1)
    if len(coding.owners):
        centre[: len(coding.owners)] = _screened_relevances(data, crowding)
    floor, trust = _floor_and_trust(data, crowding, tempered)
    logs, last_regular = centre.copy(), centre.copy()
    mean, square = np.zeros((2, len(logs)))
    rng = np.random.RandomState(0)  # its stream is the same in every version of numpy
    batches = LIMITS.neighbour_batches if neighbours else LIMITS.relevance_batches
    for step, batch_size in enumerate(batches, 1):
        if batch_size is None:
            rows = _batch_with_neighbours(data, logs, rng)
        else:
            rows = np.sort(rng.permutation(n_rows)[:batch_size])
        try:
            gradient = likelihood_gradient(logs, data.take(rows), floor)
        except LinAlgError:  # the covariance is singular in float32, so go back and add noise
            last_regular[NOISE] += 1
            logs = last_regular.copy()
            continue
        last_regular = logs.copy()
        # A batch stands for all the rows, so that the prior weighs the same in every step.
        gradient *= trust * min(n_rows, _SEEN_SHARE * max_rows) / len(rows)
        gradient += _prior_gradient(logs - centre)
        mean += (1 - _MOMENTUM) * (gradient - mean)
        square += (1 - _MEMORY) * (gradient**2 - square)
        direction = mean / (1 - _MOMENTUM**step)
        typical = np.sqrt(square / (1 - _MEMORY**step))
        # The step size is constant for half of the steps, and then falls linearly towards 0.
        step_size = _STEP_SIZE * min(1, 2 * (1 - (step - 1) / len(batches)))
        logs -= step_size * direction / (typical + _DAMPING)
    return logs


# The least variance of the noise, which keeps the covariance within float32's reach.
NOISE_FLOOR = 1e-3
# For n class labels the floor is (_FEW_LABELS / n)^2, up to a limit. Without it, small separable
# tables have 3.5% more log loss, and up to 40%.
_FEW_LABELS, _HIGHEST_FLOOR = 120, 0.3
# Labels are not Gaussian, so their log likelihood loses this share. That lowers the log loss of
# real tables by 0.3%, and by up to 10%.
_TEMPERING = 0.65


def _floor_and_trust(data: "Examples", crowding: float, tempered: bool) -> tuple[float, float]:
    """Return a floor on a Gaussian process's noise variance, and a weight for its log likelihood.

    Both keep the relevances from overfitting class labels. Their indicators are constant within a
    class, so a Gaussian likelihood gains without limit from extreme relevances that fit a few easy
    rows exactly. So classes get a weight below 1, and a higher floor if the labels are few. Numeric
    targets get `NOISE_FLOOR`, and a weight of 1 unless they are `tempered`.

    `crowding` is ``min(5 * n_features / n_rows, 1)``, and both guards fade as ``1 - crowding^2``.
    With many features the prior stops extreme relevances, and the whole likelihood is needed to
    lift the few useful features above the rest.
    """
    need = 1 - crowding**2
    if not data.are_classes:
        return NOISE_FLOOR, 1 - tempered * need * _TEMPERING
    floor = min((_FEW_LABELS / (data.n_free * len(data.rows))) ** 2, _HIGHEST_FLOOR)
    return max(need * floor, NOISE_FLOOR), 1 - need * _TEMPERING


def _prior_gradient(departures: Array) -> Array:
    """Return the gradient of minus the log prior of a Gaussian process's log hyperparameters.

    `departures` is their vector less the prior's centre. The prior is Student's t for each log
    relevance, which lets a few stand out. It is normal for the kernels' amplitudes and rates, and
    flat for the noise.
    """
    t = departures[RELEVANCES]
    heavy_tailed = (_PRIOR_FREEDOM + 1) * t / (_PRIOR_FREEDOM * _PRIOR_SCALE**2 + t**2)
    return np.r_[heavy_tailed, _PRIOR_PRECISIONS * departures[RELEVANCES.stop :]]


# A batch with neighbours has so many random rows, and a few anchors with so many neighbours each.
_N_RANDOM, _N_ANCHORS, _N_NEIGHBOURS = 320, 4, 120


def _batch_with_neighbours(data: "Examples", logs: Array, rng: np.random.RandomState) -> Array:
    """Return the positions of a batch: random rows, and the nearest rows to a few random anchors.

    Nearness is the Manhattan distance under the relevances so far, which are in `logs`. In a large
    table, random rows alone would never show the short distances that predictions use.
    """
    metric = data.metric(logs)
    points = metric.points(data.rows)
    order = rng.permutation(len(points))
    distances = np.empty((2, _N_ANCHORS, len(points)), np.float32)
    DistancesTo(points, metric, np.float32).write(points[order[-_N_ANCHORS:]], distances)
    nearest = [largest(-from_anchor, _N_NEIGHBOURS) for from_anchor in distances[0]]
    return np.unique(np.concatenate([order[:_N_RANDOM], *nearest]))


# The covariance is computed in strips of its lower triangle, of so many pairs, for the cache.
_STRIP_PAIRS = 2**16
# exp(-40) is nothing beside 1, and its products are not denormal numbers, which are very slow.
_MAX_EXPONENT = 40


def likelihood_gradient(logs: Array, batch: "Examples", floor: float = NOISE_FLOOR) -> Array:
    """Return the gradient in `logs` of minus the log marginal likelihood of a batch's targets.

    `logs` has the log relevances, amplitudes a, rates c and noise. With d1 and d2 the Manhattan and
    squared Euclidean distances under those relevances, and ``r = sqrt(3 c[1] d2)``, the covariance
    is

        K = a[0] exp(-c[0] d1) + a[1] (1 + r) exp(-r) + a[2] additive + a[3] linear,

    plus ``(noise + floor) / precision`` on its diagonal. The last two kernels are
    ``(d(x, 0) + d(z, 0) - d(x, z)) / 2`` for d1 and d2. The first loop builds K's lower triangle,
    in float32. The second applies the chain rule, from the derivatives in K to those in `logs`.
    """
    metric = batch.metric(logs)
    points = metric.points(batch.rows)
    to_points = DistancesTo(points, metric, np.float32)
    # The units of the distances go into the rates, and into the amplitudes of their kernels.
    amplitudes = (np.exp(logs[AMPLITUDES]) * np.r_[1, 1, metric.units / 2]).astype(np.float32)
    rates = (np.exp(logs[RATES]) * metric.units).astype(np.float32)
    noise = np.exp(logs[NOISE])
    n_rows, n_dense = batch.rows.dense.shape

    # The constant is arbitrary. It keeps K regular when every row is near the origin.
    from_origin = (points.norms @ amplitudes[2:] + 0.5).astype(np.float32)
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
        block += from_origin[rows, None]
        np.add(block, from_origin[: rows.stop], out=covariance[rows, : rows.stop])
        strips.append((rows, distances, laplacian, matern, decay))
    covariance[np.diag_indices(n_rows)] += (noise + floor) / batch.precisions

    slopes = _covariance_slopes(covariance, batch)
    gradient = np.zeros(len(logs))
    gradient[NOISE] = noise * np.sum(slopes.diagonal() / batch.precisions)
    # The loop doubles every entry for its mirror image, which the diagonal does not have.
    slopes[np.diag_indices(n_rows)] /= 2
    by_feature = np.zeros(len(metric.limits))
    for rows, distances, laplacian, matern, decay in strips:
        weights = 2 * slopes[rows, : rows.stop]
        # These are the derivatives in each pair's two distances: first through the Laplacian and
        # the Matérn alone, which the rates need, and then through the other two kernels as well.
        by_distance = np.empty_like(distances)
        np.multiply(weights, -amplitudes[0] * rates[0] * laplacian, out=by_distance[0])
        np.multiply(weights, -1.5 * amplitudes[1] * rates[1] * decay, out=by_distance[1])
        gradient[RATES] += [np.vdot(by_distance[k], distances[k]) for k in range(2)]
        by_kernel = [np.vdot(weights, values) for values in (laplacian, matern, *distances)]
        gradient[AMPLITUDES] += amplitudes * by_kernel * [1, 1, -1, -1]
        by_distance -= amplitudes[2:, None, None] * weights
        by_distance[1] *= 2  # a squared difference grows twice as fast with the log relevance
        add_gradient(points.dense[rows], to_points.columns, metric.limits, by_distance, by_feature)
        if points.sparse is not None:
            in_block = to_points.sparse_part(points[rows], rows.stop)
            gradient[n_dense] += np.sum(by_distance * in_block)
    gradient[:n_dense] = by_feature[:n_dense]
    return gradient


def _covariance_slopes(covariance: Array, batch: "Examples") -> Array:
    """Return the lower triangle of dL/dK, where L is minus a batch's log marginal likelihood.

    `covariance` is the lower triangle of the Gaussian process's covariance K, which all the targets
    share. Their constant mean has a flat prior, and integrating it out replaces K^-1 by
    ``P = K^-1 - u u' / sum(u)``, where ``u = K^-1 1``. With ``a = P y``, a target y gives
    ``(P - a a') / 2``. The result is the mean of those, times the number of independent targets.

    The rows of dL/dK sum to 0. So the origin of the additive and the linear kernel does not matter,
    and the caller need differentiate only the distances.
    """
    root = inverse_factor(covariance.T)  # K^-1 = root @ root.T
    ones_and_targets = np.column_stack([np.ones(len(root)), batch.targets]).astype(np.float32)
    solved = root @ (root.T @ ones_and_targets)
    constant = solved[:, :1]  # u
    coef = solved[:, 1:] - constant * (solved[:, 1:].sum(axis=0) / constant.sum())  # each a
    vectors = np.hstack([constant / np.sqrt(constant.sum()), coef / coef.shape[1] ** 0.5])
    inverse = lapack.slauum(root, overwrite_c=True)[0]
    half = batch.n_free / 2
    # This is half * (inverse - vectors @ vectors.T), computed on one triangle.
    return blas.ssyrk(-half, vectors, half, inverse, overwrite_c=True).T


# The prior's centre is this power of a feature's evidence. In a table that is not crowded the
# likelihood can tell for itself, and the power fades with this power of the crowding. The screening
# lowers the loss of real tables by 1.1%, and by up to 21%.
_EVIDENCE_POWER, _FADING = 0.35, 0.7
# This is a little above the mean evidence of a feature that is noise. Only tables that look like
# noise are corrected for their luckiest feature: correcting all would raise the loss by 1%.
_NOISE_MEAN = 1.6
# A number is cut into bins at these quantiles.
_BIN_EDGES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
# Pairs are screened among so many features, which lowers the loss of real tables by 0.7%. Among
# fewer, the likelihood's gradient finds the pairs by itself.
_MIN_PAIRED, _MAX_PAIRED = 20, 1000
# They are screened on at most so many rows and targets.
_PAIR_ROWS, _PAIR_TARGETS = 4000, 4


def _screened_relevances(data: "Examples", crowding: float) -> Array:
    """Guess the dense features' log relevances, from how much each explains of the targets.

    The prior is centred on this guess, which matters when most features are noise. A feature's
    *evidence* is a chi-squared statistic less its value by chance: for the feature alone or, among
    many features, for its best product with another if that is larger. Its relevance is
    ``(evidence + floor)^power``, scaled to a mean of 1.

    The power is at most `_EVIDENCE_POWER`. It falls to 0 with `crowding`, which is
    ``min(5 * n_features / n_rows, 1)``, since with many rows the likelihood needs no such help.
    """
    dense = data.rows.dense
    features = zip(dense.T, data.coding.is_level, strict=True)
    evidence = np.array([_evidence_alone(*feature, data.targets) for feature in features])
    # The luckiest of m noise features has an evidence of about 2 log m. The more the features look
    # like noise, the more of that is taken off.
    like_noise = _NOISE_MEAN / max(evidence.mean(), _NOISE_MEAN)
    evidence = np.maximum(evidence - like_noise**2 * 2 * np.log(len(evidence)), 0)
    if len(evidence) >= _MIN_PAIRED:
        paired = largest(evidence, _MAX_PAIRED)
        targets = data.targets[:_PAIR_ROWS, :_PAIR_TARGETS]
        in_pairs = _evidence_in_pairs(dense[:_PAIR_ROWS, paired], targets)
        # The evidence grows with the rows, so that of a sample is scaled up to all of them.
        evidence[paired] = np.maximum(evidence[paired], in_pairs * max(len(dense) / _PAIR_ROWS, 1))
    floor = 2 + evidence.mean() / 10  # this leaves room for features that the screening cannot see
    relevances = (evidence + floor) ** (_EVIDENCE_POWER * crowding**_FADING)
    return np.log(relevances / relevances.mean())


def _evidence_alone(values: Array, is_level: bool, targets: Array) -> float:
    """Score how much one feature explains of the standardised targets, by a one-way ANOVA.

    The rows are binned by level if the feature is categorical, and otherwise at a few quantiles.
    With B the sum of squares between the bins, averaged over the targets, and df its degrees of
    freedom, the score is ``max(B - df, 0) / sqrt(max(df / 10, 1))``. Noise scores about 0.
    """
    order = np.argsort(values, kind="stable")
    bins = values[order]
    if not is_level:
        edges = bins[(_BIN_EDGES * len(bins)).astype(np.intp)]
        # A value that many rows share is an edge, and gets a bin to itself.
        bins = np.searchsorted(edges, bins, "left") + np.searchsorted(edges, bins, "right")
    bounds = np.concatenate([[0], np.flatnonzero(bins[1:] != bins[:-1]) + 1, [len(bins)]])
    sums = np.add.reduceat(targets[order], bounds[:-1])
    between = np.sum(sums**2 / np.diff(bounds)[:, None]) / targets.shape[1]
    freedom = len(sums) - 1
    # By chance it has a mean of `freedom`, and a standard deviation that grows as the root of that.
    return max(between - freedom, 0.0) / np.sqrt(max(freedom / 10, 1.0))


def _evidence_in_pairs(features: Array, targets: Array) -> Array:
    """Score each feature by how much its best product with another explains of the targets.

    For centred features a and b and a target y, the score test's statistic is
    ``sum(a b y)^2 / sum((a b y)^2)``, which is chi-squared if y is noise. It is summed over the T
    targets, and each of the m features takes its best partner. Then ``2 log(m^2) + 2 T`` is
    subtracted, for the best of all pairs by chance. The result is floored at 0, and divided by T.
    """
    features = features - features.mean(axis=0)
    squares = features**2
    statistics = np.zeros((features.shape[1],) * 2, np.float32)
    for target in targets.T.astype(np.float32):
        sums = (features.T * target) @ features
        statistics += sums**2 / ((squares.T * target**2) @ squares + np.float32(1e-10))
    np.fill_diagonal(statistics, 0)
    by_chance = 2 * np.log(statistics.size) + 2 * targets.shape[1]
    return np.maximum(statistics.max(axis=1) - by_chance, 0) / targets.shape[1]


# The range of the rows' precisions: heavy rows are not free of noise, nor light ones mere noise.
_PRECISIONS = (1e-4, 4.0)
# Only so many of the commonest classes become targets.
_MAX_CLASSES = 128


@dataclass(frozen=True, eq=False)
class Examples:
    """Distinct coded rows with their mean targets, in a random order that depends on values alone.

    So neither the order of the rows and columns matters, nor whether a row is weighted or repeated.
    """

    coding: TableCoding
    rows: CodedRows
    targets: Array  # shape (n_rows, n_targets), centred, with a mean variance of 1
    precisions: Array  # a row's noise is inversely proportional to this
    are_classes: bool

    @classmethod
    def of(
        cls, coding: TableCoding, table: Table, context: FitContext, max_rows: int
    ) -> "Examples | None":
        """Sample at most `max_rows` distinct coded rows, or return None if their targets are equal.

        The rows with the lowest hashes are taken, so their order does not matter. Equal rows are
        merged, with their mean target, and the targets are standardised. A row's precision (its
        inverse noise variance) is its total weight over the median one, clipped to `_PRECISIONS`.
        If there are groups, each is subsampled to its effective sample size, since its rows are
        correlated.
        """
        rows, y = coding(table), context.y
        keys = _keys(rows)
        chosen = np.flatnonzero(keys <= np.unique(keys)[:max_rows][-1])
        columns = y[chosen].reshape(len(chosen), -1).T
        order = np.lexsort((context.weights[chosen], *columns, keys[chosen]))
        chosen = chosen[order]
        # After this first merge, a row of weight 2 and a repeated row are the same numbers, so that
        # everything below rounds alike for both.
        starts = _run_starts(keys[chosen], *columns[:, order])
        weights = np.add.reduceat(context.weights[chosen], starts)
        chosen = chosen[starts]

        targets = numeric_targets(y[chosen], weights)
        starts = _run_starts(keys[chosen])
        totals = np.add.reduceat(weights, starts)
        means = np.add.reduceat(targets * weights[:, None], starts) / totals[:, None]
        means -= means.mean(axis=0)
        if not means.size or (variance := np.mean(means**2)) < 1e-20:
            return None
        chosen = chosen[starts]
        precisions = np.clip(totals / np.median(totals), *_PRECISIONS)
        data = cls(coding, rows[chosen], means / np.sqrt(variance), precisions, y.ndim == 1)
        order = _symmetric_order(data.rows)
        data = data.take(order)
        return data if context.groups is None else _thinned(data, context.groups[chosen][order])

    @property
    def n_free(self) -> int:
        """The number of independent targets: one less for class indicators, but at least 1."""
        return max(self.targets.shape[1] - self.are_classes, 1)

    def take(self, rows: Array) -> "Examples":
        """Return the examples at some positions."""
        targets, precisions = self.targets[rows], self.precisions[rows]
        return replace(self, rows=self.rows[rows], targets=targets, precisions=precisions)

    def metric(self, logs: Array) -> Metric:
        """Return the features' metric under the relevances in `logs`, the log hyperparameters."""
        return Metric(self.coding.is_level, np.exp(logs[RELEVANCES]), self.coding.size)


def _keys(rows: CodedRows) -> Array:
    """Hash each coded row. That takes a float64 copy, so it is done a few rows at a time."""
    keys = np.zeros(len(rows), dtype=np.uint64)
    for chunk in chunks(len(rows), 2**20 / max(rows.dense.shape[1], 64)):
        if rows.dense.size:
            keys[chunk] = row_keys(rows.dense[chunk])
        if rows.sparse is not None:
            keys[chunk] += scramble(row_keys(rows.sparse[chunk]))
    return keys


def _symmetric_order(rows: CodedRows) -> Array:
    """Return a pseudo-random permutation of distinct rows, whatever the dense columns' order.

    The rows are ordered by the sums of their cells' hashes. So the batches that are drawn from
    them, and the relevances learned on those, are the same however the user arranged the columns.
    """
    keys = np.zeros(len(rows), dtype=np.uint64)
    for chunk in chunks(rows.dense.shape[1], 2**20 / len(rows)):
        cells = scramble(float_bits(rows.dense[:, chunk].astype(np.float64)))
        # A column's sum tells it from the others by its values, and not by its position.
        keys += scramble(cells ^ cells.sum(axis=0)).sum(axis=1)
    return np.argsort(keys, kind="stable")


def _run_starts(*columns: Array) -> Array:
    """Return where each run of equal rows starts, given the columns of rows that are sorted."""
    changes = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return np.flatnonzero(np.r_[True, changes])


def some_distinct_rows(rows: CodedRows, max_rows: int) -> tuple[Array, Array]:
    """Sample at most `max_rows` distinct rows, by their values alone and not by their order.

    Return the positions of the sampled rows, and an array with an entry for every row: the index
    within the sample of the row that equals it, or -1 if none does.
    """
    _, firsts, inverse = np.unique(_keys(rows), return_index=True, return_inverse=True)
    order = _symmetric_order(rows[firsts])
    places = np.argsort(order)[inverse]
    return firsts[order[:max_rows]], np.where(places < max_rows, places, -1)


def _thinned(data: Examples, groups: Array) -> Examples:
    """Subsample each group of rows to its effective sample size, by Moulton's design effect.

    The likelihood that learns the relevances assumes independent rows. Given near copies of one
    subject, it would choose relevances that recognise the subject. So a group of m rows keeps
    ``m / (1 + (m - 1) rho)`` of them, rounded, where rho is the features' intraclass correlation
    times the targets'. `groups` has a label for each row of `data`.
    """
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if not 1 < len(sizes) < len(groups):
        return data
    features = data.rows.dense / np.maximum(data.rows.dense.std(axis=0), 1e-12)
    likeness = _share_between(features, groups) * _share_between(data.targets, groups)
    quotas = np.maximum(np.round(sizes / (1 + (sizes - 1) * likeness)), 1)
    # This numbers the rows within each group. They are in random order, so the first few are kept.
    ranks = np.argsort(np.argsort(groups, kind="stable")) - offsets(sizes)[groups]
    return data.take(np.flatnonzero(ranks < quotas[groups]))


def _share_between(values: Array, groups: Array) -> float:
    """Return the intraclass correlation: the share of the variance that lies between the groups."""
    means = group_means(values, groups, np.ones(len(groups)))
    within = ((values - means[groups]) ** 2).sum() / (len(values) - len(means))
    return max(1 - within / max(values.var(axis=0).sum(), 1e-300), 0.0)


def group_means(values: Array, groups: Array, weights: Array) -> Array:
    """Return the weighted mean row of each group. The groups are numbered from 0, without gaps."""
    sums = np.zeros((groups.max() + 1, values.shape[1]))
    np.add.at(sums, groups, weights[:, None] * values)
    return sums / np.bincount(groups, weights)[:, None]


def check_targets(y: Any, n_rows: int) -> Array:
    """Check y, and return floats as a matrix of targets, and anything else as a vector of classes.

    The classes are numbered from 0. Later code tells the two cases apart by `y.ndim`.
    """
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


def numeric_targets(y: Array, weights: Array) -> Array:
    """Turn a vector of class codes, or a matrix of numbers, into targets of comparable size.

    The result has a column for each target. Numbers are standardised, and a constant column is
    dropped. The `_MAX_CLASSES` commonest classes get an indicator each, but two classes need only
    one. An indicator is divided by p^(1/4), where p is its class's share of the weight. Its mean
    square is then sqrt(p), a compromise between weighting the classes by their shares and equally.
    """
    if y.ndim == 1:
        shares = np.bincount(y, weights) / weights.sum()
        classes = np.argsort(-shares, kind="stable")[: min(np.count_nonzero(shares), _MAX_CLASSES)]
        classes = classes[:1] if len(classes) == 2 else classes
        return (y[:, None] == classes) / shares[classes] ** 0.25
    y = y[:, y.max(axis=0) > y.min(axis=0)]
    y = y / np.abs(y).max(axis=0)  # so that squares neither overflow nor vanish
    shares = weights / weights.sum()
    y = y - shares @ y
    return y / np.sqrt(shares @ y**2)


def tamed_targets(y: Array, weights: Array) -> Array:
    """Return `numeric_targets` after clipping gross outliers, so that no one row decides a test.

    Those are the tests by which a table bank chooses its kernels. A matrix y has numeric targets. A
    vector has class codes, which need no clipping.
    """
    if y.ndim == 2:
        y = np.column_stack([without_wild_values(column, weights) for column in y.T])
    return numeric_targets(y, weights)
