"""Learn a table's distances: the features' relevances and warps, and some further metrics.

They are hyperparameters of the Gaussian process in `process.py`. `learn` takes a fixed number of
gradient steps on them, each on a batch of rows or two, under heavy-tailed priors that keep most of
them together and let a few stand out.

How much is learned depends on the table's *flexibility*, from 0 to 1, which grows with its rows for
each feature. At 0 there are only relevances, which maximise the marginal likelihood. Above 0 there
are also warps and further metrics. The likelihood then gets less weight, and the loss of
leave-one-out predictions gets more as the flexibility grows.

The file has, in order: the steps; their prior and objective; their batches; and the screening of
single features and pairs, on which the prior is centred.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import LinAlgError

from ..._utils.arrays import Array, largest
from ..._utils.limits import LIMITS
from ..._utils.threads import in_threads, sum_in_threads
from .distances import DistancesTo
from .examples import Examples
from .process import NOISE_FLOOR, Logs, Objective, Process, Segments

# A table has some flexibility once it has more rows than this many, plus so many for each feature.
# With fewer, flexible distances had up to 10% more log loss, and took twice the time.
_FLEXIBLE_ROWS, _FLEXIBLE_ROWS_PER_FEATURE = 100, 25
# A table's *crowding* is this many times its features over its rows, up to 1.
_ROWS_PER_FEATURE = 5
# A batch stands for all the rows, or for this many, since the steps do not see many more.
_MAX_COUNTED_ROWS = 8000

# Adam's step size, and the decay rates of its two averages.
_STEP_SIZE, _MOMENTUM, _MEMORY = 0.35, 0.6, 0.95
# Adam's epsilon, in nats. It is large, so that faint evidence moves little.
_DAMPING = 0.3


def flexibility_of(data: Examples) -> float:
    """Return how freely a table's distances may be learned: 0 with few rows, and up to 1."""
    needed = _FLEXIBLE_ROWS + _FLEXIBLE_ROWS_PER_FEATURE * len(data.coding.owners)
    return max(1 - needed / len(data), 0.0) if len(data.coding.owners) else 0.0


def learn(data: Examples, max_further: int, neighbours: bool, tempered: bool) -> Process:
    """Return the Gaussian process whose hyperparameters best predict the examples' targets.

    They take a fixed number of Adam steps on the `Objective` plus minus the log prior, each on
    random batches of rows. The process has at most `max_further` further Laplacians, and keeps only
    those that clearly lower its leave-one-out error on a few batches.

    With `neighbours`, the batches of a large table also have rows that lie close together. With
    `tempered`, numeric targets are trusted no more than class labels are.
    """
    flexibility = flexibility_of(data)
    crowding = min(_ROWS_PER_FEATURE * len(data.coding.owners) / len(data), 1)
    objective = _objective(data, crowding, flexibility, tempered)
    segments = Segments.of(data) if flexibility else Segments.none()
    n_further = max_further if flexibility and data.rows.sparse is None else 0
    centre = _prior_centre(data, crowding, segments, n_further)
    process = Process(centre._replace(offsets=_first_offsets(data, centre)), segments, objective)
    last_regular = process.logs
    mean, square = np.zeros((2, len(centre.flat())))
    batches = _Batches(data, flexibility, neighbours)
    for step in range(1, batches.n_steps + 1):
        drawn = batches.draw(step, process)
        try:
            gradient = batches.gradient(drawn, process)
        except LinAlgError:  # The covariance is singular in float32, so go back and add noise.
            last_regular = last_regular._replace(noise=last_regular.noise + 1)
            process = replace(process, logs=last_regular)
            continue
        last_regular = logs = process.logs
        departures = logs.with_values(logs.flat() - centre.flat())
        total = gradient + _prior_gradient(departures, flexibility).flat()
        mean += (1 - _MOMENTUM) * (total - mean)
        square += (1 - _MEMORY) * (total**2 - square)
        direction = mean / (1 - _MOMENTUM**step)
        typical = np.sqrt(square / (1 - _MEMORY**step))
        # The step size is constant for half of the steps, and then falls linearly towards 0.
        step_size = _STEP_SIZE * min(1, 2 * (1 - (step - 1) / batches.n_steps))
        values = logs.flat() - step_size * direction / (typical + _DAMPING)
        process = replace(process, logs=logs.with_values(values))
    for _ in range(_MORE_TEST_DRAWS if batches.n_batches > 1 and n_further else 0):
        drawn += batches.draw(batches.n_steps, process)
    return _without_idle_metrics(process, drawn)


# A further Laplacian is kept if the leave-one-out error would rise by this share without it.
_LEAST_GAIN = 0.003
# A table of many rows is tested on so many further steps' batches. With none, chance dropped a
# useful kernel from two fits in fourteen, which then had 4% and 7% more loss.
_MORE_TEST_DRAWS = 4


def _without_idle_metrics(process: Process, batches: list[Examples]) -> Process:
    """Drop each further Laplacian that hardly lowers the leave-one-out error on some batches.

    Most tables need one at most, and each would add about a third to the time of a prediction.
    """

    def error_of(process: Process) -> float:
        return sum(in_threads(process.left_out_error, batches, np.inf))

    error = error_of(process) if len(process.logs.offsets) else 0.0
    for index in reversed(range(len(process.logs.offsets))):
        smaller = replace(process, logs=process.logs.without_metric(index))
        if (without := error_of(smaller)) < (1 + _LEAST_GAIN) * error:
            process, error = smaller, without
    return process


# The centres of the priors. These are for the amplitudes of the four main kernels, and the rates of
# the first two. A table without targets keeps these rates.
_AMPLITUDES, RATES = (0.3, 0.5, 0.2, 0.2), (0.7, 0.2)
# These are for the further Laplacians. One has a short range, and the other the main one's range.
_FURTHER_AMPLITUDES, _FURTHER_RATES = (0.05, 0.1), (6.0, 0.7)
MAX_FURTHER = len(_FURTHER_RATES)
# These are for the noise, and for the slope of the link from predicted shares to log odds.
_NOISE, _LINK_SLOPE = 0.3, 4.5
# The scales of Student's t, the prior on each log relevance, offset and slope of a warp. Twice
# these raise the loss by 0.5%. A warp's scale is multiplied by the flexibility.
_RELEVANCE_SCALE, _OFFSET_SCALE, _WARP_SCALE = 0.5, 1.0, 0.6
_PRIOR_FREEDOM = 4
# Adam's steps would overshoot a narrower prior, and stay in its tails.
_LEAST_SCALE = 0.042
# The standard deviations of the normal priors on the log amplitudes and rates, and on the link.
# A leave-one-out loss does not fix the covariance's size, so a flexible table has tighter ones.
_STDS, _FLEXIBLE_STDS, _LINK_STD = (3.0, 2.0), (1.0, 1.5), 2.0
# The standard deviation of a further metric's first offsets.
_FIRST_OFFSETS = 0.7


def _prior_centre(data: Examples, crowding: float, segments: Segments, n_further: int) -> Logs:
    """Return the hyperparameters at the prior's centre. Its relevances come from a screening."""
    n_features = len(data.coding.owners)
    screened = _screened_relevances(data, crowding) if n_features else np.zeros(0)
    return Logs(
        relevances=np.r_[screened, 0],
        offsets=np.zeros((n_further, n_features)),
        warps=np.zeros(segments.shape),
        amplitudes=np.log(_AMPLITUDES + _FURTHER_AMPLITUDES[:n_further]),
        rates=np.log(RATES + _FURTHER_RATES[:n_further]),
        noise=np.log([_NOISE]),
        link=np.r_[np.log(_LINK_SLOPE), np.zeros(data.targets.shape[1])],
    )


def _first_offsets(data: Examples, centre: Logs) -> Array:
    """Return the further metrics' first offsets: 0 for the short range, and random for the others.

    A metric that started as the main one would stay so. The random numbers are dealt to the
    features in the order of their covariance with the targets, and not by their positions.
    """
    if len(centre.offsets) < 2:
        return centre.offsets
    offsets = _FIRST_OFFSETS * np.random.RandomState(0).normal(size=centre.offsets.shape)
    offsets[:1] = 0
    strengths = ((data.rows.dense.T @ data.targets) ** 2).sum(axis=1)
    return offsets[:, np.argsort(np.argsort(strengths, kind="stable"))]


def _prior_gradient(departures: Logs, flexibility: float) -> Logs:
    """Return the gradient of minus the log prior, given the `departures` from its centre."""
    amplitude_std, rate_std = _FLEXIBLE_STDS if flexibility else _STDS

    def heavy_tailed(t: Array, scale: float) -> Array:
        return (_PRIOR_FREEDOM + 1) * t / (_PRIOR_FREEDOM * scale**2 + t**2)

    return Logs(
        relevances=heavy_tailed(departures.relevances, _RELEVANCE_SCALE),
        offsets=heavy_tailed(departures.offsets, _OFFSET_SCALE),
        warps=heavy_tailed(departures.warps, max(_WARP_SCALE * flexibility, _LEAST_SCALE)),
        amplitudes=departures.amplitudes / amplitude_std**2,
        rates=departures.rates / rate_std**2,
        noise=np.zeros(1),
        link=departures.link / _LINK_STD**2,
    )


# For n class labels the floor on the noise is (_FEW_LABELS / n)^2, up to a limit. Without it, small
# separable tables have 3.5% more log loss, and up to 40%.
_FEW_LABELS, _HIGHEST_FLOOR = 120, 0.3
# At full flexibility the floor is at least this, which lowers the log loss by up to 4%.
_FLEXIBLE_FLOOR = 0.1
# Labels are not Gaussian, so their log likelihood loses this share. That lowers the log loss of
# small real tables by 0.3%, and by up to 10%.
_TEMPERING = 0.65
# At full flexibility, the leave-one-out loss has this weight. On tables of 8,000 rows or more it
# gives up to 15% less error than the likelihood alone.
_LEFT_OUT_WEIGHT = 0.8
# In a flexible table, the likelihood of numbers keeps at least this weight.
_NUMBERS_WEIGHT = 0.25
# That of classes has the first, plus the second times the unexplained share of their variance.
# Noisy labels need it, to steady the steps. For labels that are nearly certain, a weight of 0.25
# gave up to 30% more log loss.
_CLASSES_WEIGHTS = 0.04, 0.3


def _objective(data: Examples, crowding: float, flexibility: float, tempered: bool) -> Objective:
    """Return the weights of the two losses that the steps lower, and a floor on the noise.

    The marginal likelihood varies less from sample to sample, but believes that the targets are
    Gaussian. The leave-one-out loss believes nothing, and so wins where the rows are many.

    Class indicators are constant within a class, so a Gaussian likelihood gains without limit from
    extreme relevances that fit a few easy rows exactly. So classes get a lower weight, and a higher
    floor. Both guards fade as ``1 - crowding^2``. With many features the prior stops extreme
    relevances, and the whole likelihood is needed to lift the few useful ones above the rest.
    """
    need, floor = 1 - crowding**2, NOISE_FLOOR
    trust = 1 - need * _TEMPERING * (data.are_classes or tempered)
    if data.are_classes:
        for_few_labels = min((_FEW_LABELS / (data.n_free * len(data))) ** 2, _HIGHEST_FLOOR)
        floor = max(floor, need * for_few_labels, flexibility * _FLEXIBLE_FLOOR)
    if not flexibility:
        return Objective(trust * data.n_free, 0.0, 0.0, floor)
    left_out = flexibility * _LEFT_OUT_WEIGHT
    if data.are_classes:
        return Objective(*_CLASSES_WEIGHTS, left_out, floor)
    likelihood = trust * max((1 - flexibility) ** 2, _NUMBERS_WEIGHT)
    return Objective(likelihood, 0.0, left_out, floor)


# This share of the steps comes first, on batches of half the size.
_EARLY_SHARE = 0.42
# A step with a leave-one-out loss costs twice as much, so its batch has this share of the rows.
_FLEXIBLE_BATCH = 0.75
# A table with rows for more than two batches gets two in each step, of this share of the size. They
# take 0.7 of the operations of one whole batch, on a thread each, and predict as well.
_PAIRED_BATCH = 0.7
# Such steps are less noisy, so this share of them is enough.
_PAIRED_STEPS = 0.8
# The rows are shuffled, and the distances that find neighbours updated, at least this often.
_MAX_ROUND_STEPS = 8
# The steps grow with this power of the rows, up to this many rows. That keeps their share of the
# fit's time about level.
_GROWTH, _ROWS_FOR_MOST_STEPS = 0.6, 4000
# Neighbours are this share of a batch. In each step, they surround so many random rows.
_NEIGHBOUR_SHARE, _N_ANCHORS = 0.6, 4
# A row's chance to be in a batch is its class's share, to minus this power. That lowers the log
# loss of imbalanced tables by up to 3%.
_BALANCING = 0.5


class _Batches:
    """The number of steps that learn the distances, and the rows that each of them sees."""

    def __init__(self, data: Examples, flexibility: float, neighbours: bool) -> None:
        self.data = data
        least, most = LIMITS.relevance_steps
        growth = flexibility * min(len(data) / _ROWS_FOR_MOST_STEPS, 1) ** _GROWTH
        n_steps = least + (most - least) * growth
        size = LIMITS.relevance_batch_rows * (_FLEXIBLE_BATCH if flexibility else 1)
        self.n_batches, self.least_for_neighbours = 1, 2 * size if neighbours else np.inf
        if len(data) > 2 * size:
            self.n_batches, size = 2, _PAIRED_BATCH * size
            n_steps = max(_PAIRED_STEPS * n_steps, least)
        self.n_steps, self.size = round(n_steps), round(size)
        self.chances = self._chances()
        # These streams are the same in every version of numpy.
        self.rng, self.thinning = np.random.RandomState(0), np.random.RandomState(1)
        self.n_steps_left = 0  # in this round

    def _chances(self) -> Array:
        """Return each row's chance to be eligible for a batch, which is 1 for the rarest class.

        A batch of random rows would hold few of a rare class. Leaving out some rows of the others
        only shifts the log odds, and the process's mean is free. Enough rows stay to fill a step.
        """
        if (shares := self.data.shares) is None:
            return np.ones(len(self.data))
        others = np.maximum(1 - shares.sum(axis=1), 0)  # Of two classes, only one has a column.
        totals = np.column_stack([shares, others]).sum(axis=0) + 1
        by_class = (totals[: max(shares.shape[1], 2)].min() / totals) ** _BALANCING
        chances = np.column_stack([shares, others]) @ np.minimum(by_class, 1)
        missing = max(min(self.n_batches * self.size, len(chances)) - chances.sum(), 0)
        return chances + (1 - chances) * missing / max((1 - chances).sum(), 1e-9)

    def _start_round(self, process: Process) -> None:
        """Shuffle the eligible rows, of which the next few steps each take a run."""
        data = self.data
        order = self.rng.permutation(len(data))
        self.eligible = order[self.thinning.random_sample(len(data)) < self.chances[order]]
        n_runs = len(self.eligible) // (self.n_batches * self.size)
        self.n_steps_left = min(max(n_runs, 1), _MAX_ROUND_STEPS)
        if len(self.eligible) > self.least_for_neighbours:
            metric = process.metrics(data.coding)[0]
            self.points = metric.points(data.rows[self.eligible])
            self.to_points = DistancesTo(self.points, metric, np.float32)

    def draw(self, step: int, process: Process) -> list[Examples]:
        """Return the batches of a step.

        In a large table, random rows alone would never show the short distances that predictions
        use. So once the relevances have settled a little, part of each batch is neighbours.
        """
        if not self.n_steps_left:
            self._start_round(process)
        self.n_steps_left -= 1
        n_eligible, progress = len(self.eligible), step / self.n_steps
        size = min(self.size // 2 if progress <= _EARLY_SHARE else self.size, n_eligible)
        has_neighbours = n_eligible > self.least_for_neighbours and progress > _EARLY_SHARE / 2

        def batch(k: int) -> Examples:
            start = (self.n_steps_left * self.n_batches + k) * self.size
            rows = np.arange(start, start + size) % n_eligible
            if has_neighbours:
                n_anchors = _N_ANCHORS // self.n_batches
                n_nearest = round(_NEIGHBOUR_SHARE * size / n_anchors)
                distances = np.empty((2, n_anchors, n_eligible), np.float32)
                self.to_points.write(self.points[rows[-n_anchors:]], distances)
                nearest = [largest(-one, n_nearest) for one in distances[0]]
                rows = np.concatenate([rows[: size - n_anchors * n_nearest], *nearest])
            return self.data.take(np.unique(self.eligible[rows]))

        return in_threads(batch, range(self.n_batches), has_neighbours * 50 * n_eligible)

    def gradient(self, batches: list[Examples], process: Process) -> Array:
        """Return the objective's flat gradient from a step's batches, or raise a LinAlgError.

        They stand for all the rows, so that the prior weighs the same in every step.
        """
        total = sum_in_threads(lambda batch: process.gradient(batch).flat(), batches, np.inf)
        return total * min(len(self.eligible), _MAX_COUNTED_ROWS) / sum(map(len, batches))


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
# Single features are screened on at most so many rows.
_SCREENED_ROWS = 16_000


def _screened_relevances(data: Examples, crowding: float) -> Array:
    """Guess the dense features' log relevances, from how much each explains of the targets.

    The prior is centred on this guess, which matters when most features are noise. A feature's
    *evidence* is a chi-squared statistic less its value by chance: for the feature alone or, among
    many features, for its best product with another if that is larger. Its relevance is
    ``(evidence + floor)^power``, scaled to a mean of 1.

    The power is at most `_EVIDENCE_POWER`. It falls to 0 with `crowding`, which is
    ``min(5 * n_features / n_rows, 1)``, since with many rows the likelihood needs no such help.
    """
    data = data.take(slice(_SCREENED_ROWS))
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
