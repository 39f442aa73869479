"""The Gaussian process on which a table's distances are learned, and the gradient of its losses.

Let d1 and d2 be the Manhattan and the squared Euclidean distance between two rows, whose numbers
have been warped, and whose features have been multiplied by their relevances. With amplitudes a,
rates c and ``r = sqrt(3 c[1] d2)``, the covariance is

    K = a[0] exp(-c[0] d1) + a[1] (1 + r) exp(-r) + a[2] additive + a[3] linear
        + sum_m a[4 + m] exp(-c[2 + m] e_m)

plus noise on its diagonal. The additive and the linear kernel are ``(d(x, 0) + d(z, 0) - d(x, z))
/ 2`` for d1 and d2. Each e_m is the Manhattan distance of a *further metric*, whose log relevances
are the main ones plus its own offsets.

The gradient takes two stages, both in float32. `_loss_slopes` gives the losses' derivatives in K,
and `Covariance.gradient` carries those back to the hyperparameters.

Class labels are fitted as numbers, so one matrix inverse serves all the classes. Expectation
propagation needs an inverse for each class, and its smoother distances predicted about 2% worse.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.linalg import LinAlgError
from scipy.special import expit, softmax

from ..._utils.arrays import Array, chunks, offsets
from ..._utils.compiled import compiled, helper
from ..._utils.symmetric import add_cross_products, add_square, inverse
from ..._utils.threads import in_threads, taking_turns
from .coding import TableCoding
from .distances import DistancesTo, Metric, add_strip_gradient, write_strip
from .examples import Examples

# The least variance of the noise, which keeps the covariance within float32's reach.
NOISE_FLOOR = 1e-3


class Logs(NamedTuple):
    """The logarithms of a process's hyperparameters, or a gradient in them."""

    relevances: Array  # one for each dense feature, and a last one for all the sparse columns
    offsets: Array  # shape (n_further, n_dense), which the further metrics add to the relevances
    warps: Array  # the slope on each of the `Segments`
    amplitudes: Array  # the variances of the four main kernels, and of the further Laplacians
    rates: Array  # the factors of the distances in the Laplacian, the Matérn and the further ones
    noise: Array  # its variance, as one entry
    link: Array  # for classes: the slope from shares to log odds, and then each target's shift

    def flat(self) -> Array:
        """Return all the values as one vector."""
        return np.concatenate([field.ravel() for field in self])

    def with_values(self, vector: Array) -> "Logs":
        """Return fields of the same shapes with the values in a vector: the inverse of `flat`."""
        pieces = np.split(vector, offsets(np.array([field.size for field in self]))[1:-1])
        return Logs(*(new.reshape(old.shape) for new, old in zip(pieces, self, strict=True)))

    def without_metric(self, index: int) -> "Logs":
        """Return the hyperparameters without one of the further Laplacians."""
        return self._replace(
            offsets=np.delete(self.offsets, index, axis=0),
            amplitudes=np.delete(self.amplitudes, 4 + index),
            rates=np.delete(self.rates, 2 + index),
        )


# A number is cut into at most so many segments, at the quantiles of at most so many rows.
_N_SEGMENTS, _SEGMENT_ROWS = 12, 4000
_FAR = 1e3  # No coded number is this far from 0.


@dataclass(frozen=True, eq=False)
class Segments:
    """The pieces of each number's range, on each of which its *warp* has a slope of its own.

    A warp is an increasing function that maps 0 to 0. Where it is steep, a small change of the
    number makes a large distance. So a kernel can see a threshold, as a tree does.
    """

    features: Array  # the positions of the warped ones among the dense features
    edges: Array  # shape (len(features), _N_SEGMENTS + 1). Spare segments at the end are empty

    @classmethod
    def none(cls) -> "Segments":
        """Return the segments of a table that gets no warps."""
        return cls(np.zeros(0, np.intp), np.zeros((0, _N_SEGMENTS + 1), np.float32))

    @classmethod
    def of(cls, data: Examples) -> "Segments":
        """Cut each number of three values or more at its values, or at quantiles if it has many."""
        shares = np.arange(1, _N_SEGMENTS) / _N_SEGMENTS
        edges = np.full((len(data.coding.owners), _N_SEGMENTS + 1), _FAR, np.float32)
        edges[:, 0] = -_FAR
        for j in np.flatnonzero(~data.coding.is_level):
            values = data.rows.dense[:_SEGMENT_ROWS, j]
            cuts = distinct = np.unique(values)
            if len(distinct) > _N_SEGMENTS + 1:
                cuts = np.unique(np.quantile(values, shares, method="inverted_cdf"))
            cuts = cuts[(distinct[0] < cuts) & (cuts < distinct[-1])]
            edges[j, 1 : len(cuts) + 1] = cuts
        features = np.flatnonzero(edges[:, 1] < _FAR)
        return cls(features, edges[features])

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the warps' slopes."""
        return len(self.features), _N_SEGMENTS

    def ramps(self, values: Array, log_slopes: Array) -> Array:
        """Return each segment's term of the warped values, shape (n_warped, n_segments, n_rows).

        `values` has a row for each warped feature. A term is the segment's slope, times the signed
        length of its overlap with the way from 0 to the value.
        """
        low, high = self.edges[:, :-1, None], self.edges[:, 1:, None]
        overlaps = np.minimum(np.maximum(values[:, None], low), high) - np.clip(0, low, high)
        return overlaps * np.exp(log_slopes).astype(values.dtype)[:, :, None]


class Objective(NamedTuple):
    """The weights of the two losses that a process's hyperparameters minimise."""

    likelihood: float  # of minus the log marginal likelihood, as a mean over the targets
    for_noise: float  # The likelihood gets this much more, times the variance's unexplained share.
    left_out: float  # of minus the log probability of the targets, given leave-one-out predictions
    floor: float = NOISE_FLOOR  # This is added to the noise's variance.


@dataclass(frozen=True, eq=False)
class Process:
    """A Gaussian process on the coded rows of a table. Its constant mean has a flat prior."""

    logs: Logs
    segments: Segments
    objective: Objective

    def metrics(self, coding: TableCoding) -> list[Metric]:
        """Return the main metric and the further ones, which all apply to warped features."""
        further = np.tile(self.logs.relevances, (1 + len(self.logs.offsets), 1))
        further[1:, :-1] += self.logs.offsets
        return [Metric(coding.is_level, np.exp(logs), coding.size) for logs in further]

    def gradient(self, batch: Examples) -> Logs:
        """Return the gradient of the objective on a batch, or raise a LinAlgError."""
        covariance = Covariance(self, batch)
        slopes, by_link = _loss_slopes(covariance.lower, batch, self.objective, self.logs.link)
        return covariance.gradient(slopes)._replace(link=by_link)

    def left_out_error(self, batch: Examples) -> float:
        """Return the sum of the squared leave-one-out residuals on a batch."""
        return float(left_out_errors(Covariance(self, batch).lower, batch).sum())

    def folded_into(self, data: Examples) -> tuple[TableCoding, "Process"]:
        """Return a coding that applies the warps itself, and the same process on that coding.

        Each warp is divided by the factor by which it stretches its feature, and the relevance is
        multiplied by it. So a relevance still says how much its feature counts.
        """
        segments, logs = self.segments, self.logs
        if not len(segments.features):
            return data.coding, self
        values = data.rows.dense[:_SEGMENT_ROWS, segments.features].T.astype(float)
        stretches = segments.ramps(values, logs.warps).sum(axis=1).std(axis=1) / values.std(axis=1)
        corners = segments.edges.astype(float)
        heights = segments.ramps(corners, logs.warps).sum(axis=1) / stretches[:, None]
        warps = zip(corners, heights, strict=True)
        coding = data.coding.warped(dict(zip(segments.features.tolist(), warps, strict=True)))
        relevances = logs.relevances.copy()
        relevances[segments.features] += np.log(stretches)
        logs = logs._replace(relevances=relevances, warps=logs.warps[:0])
        return coding, Process(logs, Segments.none(), self.objective)


# The covariance is computed in strips of its lower triangle, of so many pairs, for the cache.
_STRIP_PAIRS = 2**16


class Covariance:
    """A process's covariance on a batch of rows. `lower` is its lower triangle, with the noise."""

    def __init__(self, process: Process, batch: Examples) -> None:
        self.process, self.batch = process, batch
        with taking_turns():
            self._place_points()
        self.lower = np.zeros((len(batch), len(batch)), np.float32)
        # Each feature of a pair of rows costs about a twentieth of a kernel value, in each metric.
        self.work = len(batch) ** 2 * len(self.rows) * (1 + self.rows.shape[2] / 20) / 2
        strips = chunks(len(batch), _STRIP_PAIRS / len(batch))
        self.strips = in_threads(self._write_strip, strips[::-1], self.work)
        noise = np.exp(process.logs.noise) + process.objective.floor
        self.lower.ravel()[:: len(batch) + 1] += noise / batch.precisions

    def _place_points(self) -> None:
        """Warp the batch's rows, and scale them for each metric.

        `rows` has the dense features, as (n_metrics, n_rows, n_features). `columns` has each
        metric's transpose of them, and `limits` its caps on their differences.
        """
        process, batch = self.process, self.batch
        logs, segments = process.logs, process.segments
        dense = batch.rows.dense.copy()
        self.ramps = segments.ramps(dense[:, segments.features].T, logs.warps)
        dense[:, segments.features] = self.ramps.sum(axis=1).T
        metrics = process.metrics(batch.coding)
        self.points = metrics[0].points(replace(batch.rows, dense=dense))
        self.to_points = DistancesTo(self.points, metrics[0], np.float32)
        self.limits = np.array([metric.limits for metric in metrics])
        self.rows = np.zeros((len(metrics), *self.points.dense.shape), np.float32)
        factors = np.array([metric.factors for metric in metrics])
        np.multiply(dense, factors[:, None], out=self.rows[:, :, : dense.shape[1]])
        self.columns = self.rows.transpose(0, 2, 1).copy()

        # The units of the distances go into the rates, and into the amplitudes of their kernels.
        units = metrics[0].units
        amplitudes, rates = np.exp(logs.amplitudes), np.exp(logs.rates) * units[0]
        rates[1] *= 3 * units[1] / units[0]
        amplitudes[2:4] *= units / 2
        self.rates, self.amplitudes = rates.astype(np.float32), amplitudes.astype(np.float32)

        # The constant is arbitrary. It keeps K regular when every row is near the origin.
        self.from_origin = (self.points.norms @ amplitudes[2:4] + 0.5).astype(np.float32)

    def _write_strip(self, rows: slice) -> tuple[slice, Array]:
        """Write some rows of `lower`. Return them with their d1, d2 and e_m to earlier rows."""
        distances = np.empty((len(self.rates), rows.stop - rows.start, rows.stop), np.float32)
        write_strip(self.rows, self.columns, self.limits, distances)
        if self.points.sparse is not None:
            distances[:2] += self.to_points.sparse_part(self.points[rows], rows.stop)
        _write_kernel(distances, self.amplitudes, self.rates, self.from_origin, self.lower[rows])
        return rows, distances

    def gradient(self, slopes: Array) -> Logs:
        """Return a loss's gradient in the hyperparameters, by the chain rule. Its `link` is 0.

        `slopes` has the lower triangle of twice the loss's derivatives in K, and is changed. Its
        rows must sum to 0, so that the origin of the additive and the linear kernel has no effect.
        """
        # An entry below the diagonal also stands for its mirror image, which the others lack.
        slopes.ravel()[:: len(slopes) + 1] /= 2
        shares = in_threads(partial(self._through, slopes), self.strips, self.work)
        with taking_turns():
            return self._in_logs(shares, slopes)

    def _in_logs(self, shares: list[tuple[Any, ...]], slopes: Array) -> Logs:
        """Add up the strips' results of `_through`, and carry them back to the hyperparameters."""
        logs, segments = self.process.logs, self.process.segments
        totals = [reduce(np.add, terms) for terms in zip(*shares, strict=True)]
        by_point, by_amplitude, by_rate, by_sparse = totals
        by_noise = np.exp(logs.noise) * np.sum(slopes.diagonal() / self.batch.precisions)
        out = Logs(*map(np.zeros_like, logs))
        out = out._replace(amplitudes=by_amplitude, rates=by_rate, noise=by_noise)
        out.relevances[-1] = by_sparse

        # A relevance multiplies a number's values, and the step between a category's levels.
        n_dense, limits = logs.offsets.shape[1], self.limits[:, :, None]
        sizes = np.where(limits < np.inf, limits, self.columns)
        by_relevance = (sizes * by_point).sum(axis=2, dtype=float)[:, :n_dense]
        out.relevances[:n_dense], out.offsets[:] = by_relevance.sum(axis=0), by_relevance[1:]
        relevances = logs.relevances[:n_dense] + np.vstack([np.zeros(n_dense), logs.offsets])
        factors = np.exp(relevances[:, segments.features]).astype(np.float32)
        by_warped = np.einsum("mj,mji->ji", factors, by_point[:, segments.features])
        out.warps[:] = (self.ramps @ by_warped[:, :, None])[:, :, 0]
        return out

    def _through(self, slopes: Array, strip: tuple[slice, Array]) -> tuple[Any, ...]:
        """Return one strip's share of a loss's derivatives, given the `slopes` of `gradient`.

        They are in each metric's points, and in the logs of the amplitudes, of the rates and of the
        sparse block's relevance.
        """
        rows, distances = strip
        by_point = np.zeros(self.columns.shape, np.float32)
        by_distance, by_sparse = np.empty_like(distances), 0.0
        sums = np.zeros(len(self.amplitudes)), np.zeros(len(self.rates))
        _chain_rule(distances, self.amplitudes, self.rates, slopes[rows], by_distance, *sums)
        add_strip_gradient(self.columns, self.limits, by_distance, by_point)
        if self.points.sparse is not None:
            in_block = self.to_points.sparse_part(self.points[rows], rows.stop)
            by_sparse = np.sum(by_distance[:2] * in_block)
        return by_point, *sums, by_sparse


# The coefficients of 2^r for |r| <= 1/2, to float32's precision.
_CHEBYSHEV = Chebyshev.interpolate(np.exp2, 6, [-0.5, 0.5]).convert(kind=Polynomial).coef
_C0, _C1, _C2, _C3, _C4, _C5, _C6 = _CHEBYSHEV.astype(np.float32)


@helper
def _decay(x: float) -> float:
    """Return exp(-x) in float32, as 2^k 2^r with k whole. Unlike the C library's, it vectorises.

    The result is at least 2^-58, which is nothing beside 1, and whose products are not denormal
    numbers, which are very slow. Adding 2^23 leaves k + 127, the biased exponent, in the low bits.
    """
    power = np.float32(-1.442695041) * x
    power = power if power > np.float32(-58) else np.float32(-58)
    k = np.rint(power)
    r = power - k
    bits = np.float32(k + np.float32(127 + 2**23)).view(np.int32) << np.int32(23)
    series = _C0 + r * (_C1 + r * (_C2 + r * (_C3 + r * (_C4 + r * (_C5 + r * _C6)))))
    return series * np.int32(bits).view(np.float32)  # type: ignore


@compiled
def _write_kernel(distances: Array, a: Array, c: Array, from_origin: Array, out: Array) -> None:
    """Write a strip of the covariance K to the first columns of `out`, from the strip's distances.

    `a` and `c` are the amplitudes and the rates, with every constant factor in them. `from_origin`
    has each row's term of the additive and the linear kernel.
    """
    height, n = distances.shape[1:]
    for i in range(height):
        d1, d2, row, own = distances[0, i], distances[1, i], out[i], from_origin[n - height + i]
        a0, a1, a2, a3, c0, c1 = a[0], a[1], a[2], a[3], c[0], c[1]
        for k in range(n):
            row[k] = a0 * _decay(c0 * d1[k]) + own + from_origin[k] - a2 * d1[k] - a3 * d2[k]
        for k in range(n):
            r = np.sqrt(c1 * d2[k])
            row[k] += a1 * (np.float32(1) + r) * _decay(r)
        for m in range(2, len(c)):
            further, amplitude, rate = distances[m, i], a[m + 2], c[m]
            for k in range(n):
                row[k] += amplitude * _decay(rate * further[k])


@compiled
def _chain_rule(
    distances: Array, a: Array, c: Array, slopes: Array, out: Array, by_a: Array, by_c: Array
) -> None:
    """Carry a loss's derivatives in a strip of K back through `_write_kernel`.

    The derivatives in K are the first columns of `slopes`, and those above K's diagonal are set to
    0. Those in the distances are written to `out`, and doubled for the squared distance. Those in
    log a and log c are added to `by_a` and `by_c`.
    """
    zero, one, n = np.float32(0), np.float32(1), distances.shape[2]
    for i in range(distances.shape[1]):
        slope = slopes[i]
        for k in range(n - distances.shape[1] + i + 1, n):
            slope[k] = zero
        for m in range(len(c)):
            d, by_d, rate, place = distances[m, i], out[m, i], c[m], m if m < 2 else m + 2
            # The first two distances also make the additive and the linear kernel.
            amplitude, of_distance = a[place], a[m + 2] if m < 2 else zero
            by_amplitude = by_rate = by_distance = zero
            if m == 1:
                for k in range(n):
                    r = np.sqrt(rate * d[k])
                    term = slope[k] * amplitude * _decay(r)
                    by_amplitude += term * (one + r)
                    by_rate -= term * r * r * np.float32(0.5)
                    by_distance -= slope[k] * d[k]
                    by_d[k] = -rate * term - np.float32(2) * of_distance * slope[k]
            else:
                for k in range(n):
                    term = slope[k] * amplitude * _decay(rate * d[k])
                    by_amplitude += term
                    by_rate -= term * rate * d[k]
                    by_distance -= slope[k] * d[k]
                    by_d[k] = -rate * term - of_distance * slope[k]
            by_a[place] += by_amplitude
            by_a[m + 2] += of_distance * by_distance
            by_c[m] += by_rate


def _precision(lower: Array) -> Array:
    """Return the matrix P that takes the place of K^-1 if the mean is unknown.

    `lower` is K's lower triangle. Integrating the mean out gives ``P = K^-1 - u u' / sum(u)``,
    where ``u = K^-1 1``. With ``a = P y``, row i's leave-one-out residual is ``a_i / P_ii``.
    """
    precision = inverse(lower.T).T
    u = precision @ np.ones(len(lower), np.float32)
    _subtract_outer(precision, u, 1 / u.sum())
    if not (precision.diagonal() > 0).all():
        raise LinAlgError("The covariance is singular to float32's precision.")
    return precision


@compiled
def _subtract_outer(matrix: Array, vector: Array, factor: float) -> None:
    """Subtract ``factor * outer(vector, vector)`` from a matrix, in one pass."""
    for i in range(len(vector)):
        row, scaled = matrix[i], factor * vector[i]
        for j in range(len(vector)):
            row[j] -= scaled * vector[j]


def left_out_errors(lower: Array, batch: Examples) -> Array:
    """Return each row's squared leave-one-out residual under a covariance, times its precision.

    `lower` is the covariance's lower triangle. If it is singular, the errors are infinite.
    """
    try:
        precision = _precision(lower)
    except LinAlgError:
        return np.full(len(batch), np.inf)
    residuals = precision @ batch.targets.astype(np.float32) / precision.diagonal()[:, None]
    return batch.precisions * (residuals**2).sum(axis=1)


def _loss_slopes(
    lower: Array, batch: Examples, objective: Objective, link: Array
) -> tuple[Array, Array]:
    """Return the lower triangle of twice the objective's derivatives in K, and those in the link.

    With P as in `_precision` and ``a = P y``, minus the log marginal likelihood of a target y has
    the derivatives ``(P - a a') / 2``.

    The leave-one-out predictions are ``y_i - a_i / P_ii``. Let g be their loss's derivatives in
    them. Since ``dP = -P dK P``, that loss has the derivatives

        (b a' + a b') / 2 - P diag(c) P,    b = P (g / diag(P)),    c = g a / diag(P)^2.
    """
    precision = _precision(lower)
    with taking_turns():
        coef = precision @ batch.targets.astype(np.float32)
        pivots = precision.diagonal()[:, None].copy()
        variance = batch.targets.var(axis=0).mean() + 1e-9
        unexplained = min(np.mean((coef / pivots) ** 2) / variance, 1)
        weight = objective.likelihood + objective.for_noise * unexplained
        b, by_link = -weight / (2 * coef.shape[1]) * coef, np.zeros(len(link))
        c = np.zeros(len(coef), np.float32)
        if objective.left_out:
            by_prediction, by_link = _prediction_slopes(batch, coef / pivots, link)
            by_prediction *= objective.left_out / pivots
            b += precision @ by_prediction.astype(np.float32)
            c[:] = (by_prediction * coef / pivots).sum(axis=1)
        # P diag(c) P is a difference of two symmetric products, which cost half as much as it.
        order = np.flatnonzero(c)[np.argsort(c[c != 0] > 0, kind="stable")]
        n_negative, roots = np.count_nonzero(c < 0), np.sqrt(np.abs(c[order, None]))
    rows = precision.take(order, axis=0)
    rows *= roots
    precision *= np.float32(weight)
    add_square(precision.T, 2, rows[:n_negative])
    add_square(precision.T, -2, rows[n_negative:])
    add_cross_products(precision.T, b.T, coef.T)
    return precision, objective.left_out * by_link


def _prediction_slopes(batch: Examples, residuals: Array, link: Array) -> tuple[Array, Array]:
    """Return the derivatives of the leave-one-out loss in the predictions, and in the link.

    Numbers have a Gaussian loss, whose variance is their mean squared residual. Classes have the
    log loss: a predicted share times the link's slope, plus its shift, is a log odds. Unlike a
    Gaussian's, that loss gains nothing from fitting the easy rows ever more exactly.
    """
    precisions = batch.precisions[:, None]
    if batch.shares is None:
        variances = np.mean(precisions * residuals**2, axis=0) + NOISE_FLOOR**2
        return -precisions * residuals / variances / len(variances), np.zeros(len(link))
    stretched = np.exp(link[0]) * (batch.shares - residuals / batch.spacings - 0.5)
    if stretched.shape[1] == 1:
        expected = expit(stretched + link[1:])
    else:  # The rows of very rare classes have no share in any column, and count for nothing.
        expected = softmax(stretched + link[1:], axis=1) * batch.shares.sum(axis=1, keepdims=True)
    by_odds = precisions * (expected - batch.shares)
    by_link = np.r_[np.vdot(by_odds, stretched), by_odds.sum(axis=0)]
    return by_odds * np.exp(link[0]) / batch.spacings, by_link
