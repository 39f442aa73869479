"""Reading what comes with the rows of X: their targets, their weights and their groups.

`in_one_order` first makes sure that these are paired with the right rows. Then `read_labels` reads
classes, `read_targets` numbers, and `read_outcomes` survival times. Each takes `reader`, the
name of the estimator, for its messages.

The end of the file finds numeric targets that lie far beyond all others, such as 999999 for a gap.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from narwhals.stable.v2.dependencies import is_dask_dataframe, is_pandas_dataframe, is_pandas_series
from numpy.typing import DTypeLike
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from .._utils.arrays import Array, distribution, quantiles
from .containers import (
    DaskTable,
    Data,
    abridged,
    as_frame,
    column_labels,
    concatenate_rows,
    is_distributed,
    is_frame,
    is_lazy_table,
    n_rows,
    pending_reorderings,
    unmasked,
    without_string_views,
)
from .hashing import row_keys
from .table import Column, Table, null_cells

# More classes than this are refused as IDs, if they have fewer than two rows each on average.
_MANY_CLASSES = 500
# A target is wild if it lies beyond the central 98% of the targets by this many times their range.
_WILD = 3.0
# The least or the greatest value is never wild if its rows have this share of the total weight.
_COMMON = 0.15


def in_one_order(X: Any, *others: Any) -> tuple:
    """Check that the rows of X pair by position with those of the `others`, and return them all.

    The `others` are y, the weights and the groups, in that order, and any may be None. They are
    refused if a pandas index, or a merge or shuffle that Dask has yet to compute, shows that their
    order is not that of X. If they come from the same pending merge or shuffle as a Dask DataFrame
    X, they are computed together with X, which fixes one order. Local data is returned as it is.
    """
    given = dict(zip(("y", "sample_weight", "groups"), others, strict=False))
    vectors = {name: v for name, v in given.items() if v is not None and not np.isscalar(v)}
    require_same_order(X, **vectors)
    # The rest concerns Dask, whose merges and shuffles may order the rows anew each time they run.
    reorderings = pending_reorderings(X)
    for name, values in vectors.items():
        if pending_reorderings(values) != reorderings:
            raise _unpaired(name, "they do not come from the same lazy merge or shuffle")
    if is_dask_dataframe(X) and reorderings:
        X, computed = _computed_together(X, {n: v for n, v in given.items() if is_lazy_table(v)})
        given |= computed
    elif is_dask_dataframe(X):
        _require_same_lazy_index(X, vectors)
    return X, *given.values()


def require_same_order(X: Any, **others: Any) -> None:
    """Refuse pandas objects, such as X, y and the weights, whose indexes are in different orders.

    Rows are paired by position, so they would be mismatched. The keywords name the objects in the
    message. Anything that has no index passes.
    """
    indexes = {name: v.index for name, v in {"X": X, **others}.items() if _is_pandas(v)}
    for first, second in combinations(indexes, 2):
        if _is_reordered(indexes[first], indexes[second]):
            raise ValueError(
                f"{second} has the index of {first} in another order, so it is unclear which rows "
                f"belong together. To pair them by index, pass {second}.loc[{first}.index]. To "
                f"pair them by position, pass {second}.to_numpy()."
            )


def _is_pandas(values: object) -> bool:
    """Tell whether the values are a pandas table or series, and so have an index."""
    return is_pandas_dataframe(values) or is_pandas_series(values)


def _is_reordered(first: Any, second: Any) -> bool:
    """Tell whether two pandas indexes of equal length list their shared labels in different orders.

    Integer indexes that share only some of their labels give False.
    """
    if len(first) != len(second) or first.equals(second):
        return False
    # Indexes of unlike kinds, such as dates and row numbers, have no labels to compare.
    if (first.nlevels, first.dtype.kind == "M") != (second.nlevels, second.dtype.kind == "M"):
        return False
    in_first = first[first.isin(second)]
    in_second = second[second.isin(first)]
    if len(in_first) == len(in_second) == len(first):
        return in_first.tolist() != in_second.tolist()
    # Only some labels are shared. Integers may be row numbers from reset_index, which match another
    # table's by chance. Names and dates do not match by chance, so they reveal a wrong order even
    # in the subset of rows that a splitter has taken by position.
    are_row_numbers = first.dtype.kind in "iu"
    return not are_row_numbers and in_first.unique().tolist() != in_second.unique().tolist()


def _require_same_lazy_index(X: Any, vectors: dict[str, Any]) -> None:
    """Refuse y, weights or groups whose index shows that they are not in the order of X.

    X is a Dask DataFrame, and `vectors` holds the others by name. One that is in Dask must have
    exactly the index of X. One that is in pandas must not list the labels of X in another order.
    Unequal lengths are reported later.
    """
    import dask

    indexes = {name: v.index for name, v in vectors.items() if is_lazy_table(v) or _is_pandas(v)}
    of_rows, indexes = dask.compute(X.index if indexes else None, indexes)
    for name, index in indexes.items():
        is_different = len(index) == len(of_rows) and not index.equals(of_rows)
        if is_different and is_lazy_table(vectors[name]):
            raise _unpaired(name, "their indexes differ")
        require_same_order(of_rows.to_series(), **{name: index.to_series()})


def _computed_together(X: Any, vectors: dict[str, Any]) -> tuple[DaskTable, dict[str, Any]]:
    """Persist a Dask DataFrame X, and fetch its lazy y, weights and groups from the same run.

    After a merge or a shuffle, each computation of a lazy frame may order its rows differently. So
    the `vectors`, which are given by name, are attached to X as columns, computed with it once, and
    split off again. Return X, and a dict of the vectors in pandas.
    """
    import dask

    frames = {f"_skmkl_{name}_": v.to_frame() if v.ndim == 1 else v for name, v in vectors.items()}
    added = {f"{key}{label}": frame[label] for key, frame in frames.items() for label in frame}
    joined = X.assign(**added) if added else X
    if added and type(joined.expr).__name__ != "Assign":  # Dask would match them by their index
        raise _unpaired(" and ".join(vectors), "they are not partitioned alike")
    partitions = dask.persist(*joined.to_delayed())
    table = DaskTable.of([partition[list(X.columns)] for partition in partitions], X.columns)
    fetched = concatenate_rows(dask.compute(*(partition[list(added)] for partition in partitions)))
    computed = {
        name: fetched.filter(like=key).set_axis(frame.columns, axis=1).squeeze(axis=1)
        for name, (key, frame) in zip(vectors, frames.items(), strict=True)
    }
    return table, computed


def _unpaired(name: str, cause: str) -> ValueError:
    """Return the error that the rows of a Dask X cannot be paired with those of `name`, e.g. y."""
    return ValueError(
        f"The rows of X cannot be paired with those of {name}, since {cause}. Keep {name} as a "
        "column through every merge and shuffle, and then take both from that one frame."
    )


def read_labels(reader: str, y: Any, X: Data) -> tuple[Array, Array]:
    """Check a classifier's y, and return the sorted classes and each row's position among them.

    `reader` is the estimator's name, for messages.
    """
    y = plain_labels(target_vector(reader, y, X, dtype=None))
    # scikit-learn's check is slow, and has nothing to say of integers or strings that repeat.
    if y.dtype.kind not in "biuU" or len(np.unique(y)) > len(y) / 2:
        check_classification_targets(y)
    classes, codes = np.unique(y, return_inverse=True)
    if len(classes) > max(_MANY_CLASSES, len(y) / 2):
        raise ValueError(
            f"y has {len(classes):,} classes in {len(y):,} rows, so it looks like an ID or a "
            "quantity. Pass the column of class labels, or use a regressor."
        )
    if len(classes) < 2:
        raise ValueError(
            "The number of classes has to be greater than one; got 1 class. For rows of one "
            "class, use MultiKernelOneClassSVM."
        )
    return classes, codes


def read_targets(reader: str, y: Any, X: Data) -> tuple[Array | None, Array]:
    """Check a regressor's y, and return it in a form that has one number for each row.

    For one target, return `(None, y)`. For several, return the distinct rows of y, of shape
    (n_distinct, n_targets), and each row's index among those. A fit can then merge and order its
    rows by that index, as it does by a class. `reader` is the estimator's name, for messages.
    """
    values = np.asarray(_unwrapped(_fetched(reader, y)))
    if values.ndim != 2 or values.shape[1] == 1:
        return None, target_vector(reader, y, X, np.float64)
    _require_one_for_each_row(values, X)
    refuse_survival(reader, y, " If they are two ordinary targets, pass y.to_numpy().")
    values = checked_targets(values, np.float64)
    _, first, codes = np.unique(row_keys(values), return_index=True, return_inverse=True)
    return values[first], codes


def target_vector(reader: str, y: Any, X: Data, dtype: DTypeLike | None) -> Array:
    """Check y, and return a target for each row: finite floats, or labels if `dtype` is None.

    `reader` is the estimator's name, for messages.
    """
    are_labels = type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuU" and dtype is None
    if are_labels and len(y) == n_rows(X):
        return y  # scikit-learn's checks would take a tenth of a small fit.
    refuse_survival(reader, y)
    y = column_or_1d(_unwrapped(_fetched(reader, y)), warn=True)
    _require_one_for_each_row(y, X)
    return checked_targets(y, dtype)


def checked_targets(y: Array, dtype: DTypeLike | None) -> Array:
    """Return targets as finite floats, or as labels if `dtype` is None. Refuse missing values."""
    if y.dtype.kind in "OmM" and null_cells(y).any():
        raise ValueError("Input y contains NaN or None. Drop the rows that have no target.")
    if dtype is not None and y.dtype.kind in "mM":
        raise ValueError(
            f"y has dtype {y.dtype}, and a regressor predicts plain numbers. Convert it to a unit, "
            'as in y / np.timedelta64(1, "h"); from dates, subtract a start first.'
        )
    try:
        y = y.astype(dtype) if dtype is not None and y.dtype.kind in "OUS" else y
    except (TypeError, ValueError) as error:
        message = f"A regressor's y must hold numbers: {error}. Convert it, or use a classifier."
        raise ValueError(message) from error
    return check_array(y, ensure_2d=False, dtype=dtype, input_name="y")


def plain_labels(y: Array) -> Array:
    """Convert an object array of booleans or numbers to their own dtype. Other labels stay.

    pandas leaves such labels as objects after their missing values are dropped, and scikit-learn
    would refuse them.
    """
    are_numbers = y.dtype == object and all(isinstance(label, Real | np.bool_) for label in y)
    return np.array(y.tolist()) if are_numbers else y


def label_codes(y: Array) -> tuple[Array, Array]:
    """Return the distinct labels in increasing order, and each row's position among them."""
    try:
        return np.unique(checked_targets(y, None), return_inverse=True)
    except TypeError as error:
        raise ValueError("y mixes labels of several types. Convert it with astype(str).") from error


def _fetched(reader: str, y: Any) -> Any:
    """Return y, computed if it is in Dask. Refuse None, naming the estimator `reader`."""
    if y is None:
        raise ValueError(f"{reader} requires y to be passed, but the target y is None.")
    return y.compute() if is_distributed(y) else y


def _unwrapped(values: Any) -> Any:
    """Return y or the groups in a form that numpy and scikit-learn convert rightly.

    A table becomes an array, Arrow's string views become strings, and masked cells become NaN.
    """
    values = without_string_views(values)
    return as_frame(values).to_numpy() if is_frame(values) else unmasked(values)


def _require_one_for_each_row(y: Array, X: Data) -> None:
    """Refuse a y whose length is not the number of rows of X."""
    if len(y) != n_rows(X):
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {n_rows(X)} rows, "
            f"so y must have shape {(n_rows(X), *y.shape[1:])}; got {y.shape}."
        )


def row_weights(sample_weight: Any, n_rows: int) -> Array:
    """Check a user's `sample_weight`, and return a new array with a weight for each row."""
    if sample_weight is None:
        return np.ones(n_rows)
    given = np.full(n_rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    given = np.asarray(unmasked(given))
    if given.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {given.shape}; wanted ({n_rows},), one per row.")
    weights = check_array(given, ensure_2d=False, dtype=float, input_name="sample_weight").copy()
    if weights.min() < 0:
        raise ValueError("sample_weight has negative values. Use 0 to leave a row out.")
    if not weights.any():
        raise ValueError("Sample weights must contain a non-zero number; all weights are zero.")
    return weights


def read_groups(groups: Any, n_rows: int, name: str = "groups") -> tuple[Array, Array]:
    """Check a group label for each row. Return the sorted labels, and each row's position in them.

    `name` is the name of the user's argument, for messages.
    """
    labels = np.asarray(_unwrapped(groups))
    if labels.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} has shape {labels.shape}, and X has {n_rows} rows. Pass one group label for "
            "each row."
        )
    with suppress(TypeError):  # Labels of several types cannot be sorted.
        distinct, codes = np.unique(labels.ravel(), return_inverse=True)
        if not null_cells(distinct).any():
            return distinct, codes
    raise ValueError(
        f"{name} has missing labels or mixes their types. Give every row a label of one type; a "
        "row that belongs with no other gets a label of its own."
    )


def group_codes(groups: Any, n_rows: int) -> Array:
    """Return each row's group, numbered from 0."""
    return read_groups(groups, n_rows)[1]


def shared_groups(groups: Any, n_rows: int) -> Array | None:
    """Return each row's group, numbered from 0, or None if no two rows share a group.

    Groups of one row each are the same as no groups, so `groups=None` gives None too.
    """
    if groups is None:
        return None
    codes = group_codes(groups, n_rows)
    return codes if codes.max() + 1 < n_rows else None


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Survival outcomes: a time for each row, and whether its event was seen then."""

    times: Array  # Where the event was not seen, this is the time of censoring.
    events: Array  # This is True where the event was seen.
    are_durations: bool = False  # If True, the times came as timedeltas, and are now seconds.

    def __getitem__(self, rows: Any) -> "Outcomes":
        return Outcomes(self.times[rows], self.events[rows], self.are_durations)

    def distinct(self) -> tuple["Outcomes", Array]:
        """Return the distinct outcomes, and each row's position among them.

        The censored ones come first and then the events, each in order of time.
        """
        ranks = np.unique(self.times, return_inverse=True)[1]
        keys = self.events * len(ranks) + ranks
        _, first, codes = np.unique(keys, return_index=True, return_inverse=True)
        return self[first], codes

    def records(self) -> Array:
        """Return the outcomes as scikit-survival's structured array."""
        fields = [("event", bool), ("time", float)]
        return np.asarray(np.rec.fromarrays([self.events, self.times], dtype=fields))


def read_outcomes(reader: str, y: Any, X: Data) -> Outcomes:
    """Check the y of a survival model, and return its times and events.

    y is a table with the columns "time" and "event", or a structured array of two fields. `reader`
    is the estimator's name, for messages.
    """
    time, event = _time_and_event(_fetched(reader, y))
    _require_one_for_each_row(time.values, X)
    events = _checked_events(event)
    times = _checked_times(time, "The times")
    require_events(events)
    return Outcomes(times, events, time.kind == "duration")


def require_events(events: Array) -> None:
    """Refuse outcomes that are all censored."""
    if not events.any():
        raise ValueError(
            "y has no event: every row that has weight is censored, so no row is known to be at "
            "higher risk than another. Check that True or 1 marks an event, or pass more rows."
        )


def read_times(times: Any, are_durations: bool) -> Array:
    """Check the times at which a survival model is to predict, and return them as floats.

    They must be timedeltas if the training times were, as `are_durations` says, and otherwise plain
    numbers. The units would not agree if the two were mixed.
    """
    values = np.atleast_1d(unmasked(times))
    if values.ndim != 1 or not len(values):
        raise ValueError(f"times must be one time or a list of them; got shape {values.shape}.")
    column = Table(values).column(0)
    checked = _checked_times(column, "times")
    if are_durations != (column.kind == "duration"):
        wanted = "plain numbers, whose unit it does not know. Pass numbers in that unit."
        if are_durations:
            wanted = 'durations. Pass those, such as pandas.to_timedelta(times, unit="D").'
        raise ValueError(f"The model was fitted on {wanted}")
    return checked


def is_survival(y: Any) -> bool:
    """Tell whether y has exactly the columns "time" and "event", or is a two-field record array."""
    names = _field_names(y)
    return sorted(names) == ["event", "time"] or (isinstance(y, np.ndarray) and len(names) == 2)


def refuse_survival(reader: str, y: Any, advice: str = "") -> None:
    """Refuse survival outcomes as the y of the estimator named `reader`, which ignores censoring.

    `advice` is appended to the message.
    """
    if is_survival(y):
        raise ValueError(
            f"y looks like survival outcomes, a time and an event for each row, and {reader} knows "
            f"nothing of censoring. Use AutoKernelSurvival.{advice}"
        )


def _field_names(y: Any) -> list[str]:
    """Return the names of a table's columns or of a structured array's fields, in lower case."""
    fields = y.dtype.names if isinstance(y, np.ndarray) else None
    names = column_labels(y) if is_frame(y) else fields
    return [str(name).strip().lower() for name in names or ()]


def _time_and_event(y: Any) -> tuple[Column, Column]:
    """Split a survival y into its column of times and its column of event indicators, or refuse it.

    They are found by the names "time" and "event". In a structured array with other names, the
    event is the first field, unless the dtypes or the values show it to be the second.
    """
    names = _field_names(y)
    if set(names) > {"event", "time"}:
        raise ValueError(
            f"y has the columns {abridged(names)}, and only time and event can be used. If the "
            'others do not matter, pass y[["time", "event"]].'
        )
    if not is_survival(y):
        given = f"the columns {abridged(names)}" if names else f"type {type(y).__name__}"
        raise ValueError(
            f'y, with {given}, holds no survival outcomes. Pass a table with the columns "time" '
            'and "event", or a structured array of the event and the time, as scikit-survival '
            f"makes.{' Wrap the dict in pandas.DataFrame.' if isinstance(y, Mapping) else ''}"
        )
    if is_frame(y):
        first, second = Table(y).columns()
    else:
        first, second = (Table(unmasked(y[name].ravel())).column(0) for name in y.dtype.names)
    if sorted(names) == ["event", "time"]:
        is_time_first = names[0] == "time"
    else:  # As in scikit-survival the event comes first, unless the values show otherwise.
        is_time_first = y.dtype[1].kind == "b" or (_is_binary(second) and not _is_binary(first))
    return (first, second) if is_time_first else (second, first)


def _is_binary(column: Column) -> bool:
    """Tell whether a column holds only 0 and 1, or booleans, and so could be the event."""
    return column.kind == "number" and bool(np.isin(column.values, (0, 1)).all())


def _checked_times(column: Column, name: str) -> Array:
    """Return a column of survival times as floats, which must be finite and not negative.

    Dates are refused, since they are not durations. `name` opens the messages, as "The times" does.
    """
    times = column.values
    if column.kind == "time":
        raise ValueError(f"{name} are dates. Subtract each row's start, to get durations.")
    if column.kind not in ("number", "duration"):
        raise ValueError(
            f"{name} must be numbers or durations; got {abridged(times.tolist())}. "
            "Convert them, as with pandas.to_numeric or pandas.to_timedelta."
        )
    if n_unknown := np.sum(~np.isfinite(times)):
        raise ValueError(
            f"{name} are missing or infinite in {n_unknown:,} places. Drop those. A row with no "
            "event has the last time at which it was seen."
        )
    if n_negative := np.sum(times < 0):
        raise ValueError(
            f"{name} are negative in {n_negative:,} places. Count them from the start of "
            "follow-up, or drop those."
        )
    return times


def _checked_events(column: Column) -> Array:
    """Return the events as booleans. Codes other than 0 and 1 are ambiguous, and are refused."""
    if column.missing.any():
        raise ValueError(f"The event is missing in {column.missing.sum():,} rows. Drop them.")
    if _is_binary(column):
        return column.values == 1
    values = list(dict.fromkeys(column.values.tolist()))
    remedy = "Compare it with the code of the event that you study."
    if set(values) <= {1, 2}:
        remedy = "If 1 and 2 mean censored and dead, as in R, pass event == 2."
    raise ValueError(
        "The event must be True or 1 where it was seen, and False or 0 where the row is censored; "
        f"got {abridged(values)}. {remedy}"
    )


# Targets count as skewed beyond this skewness. An exponential distribution has 2. If their root
# is still beyond the second figure, the skew comes from a few far values, which a root would hide.
_LEAST_SKEWNESS, _MOST_SKEWNESS = 0.75, 2.0
# A cube root's origin lies beyond the targets' short tail, by one of these multiples of the way
# from their mean to that tail's end. The nearer it is, the more it compresses the long tail.
_ORIGIN_MARGINS = 0.1, 0.3, 1.0


def root_origin(values: Array, weights: Array) -> float | None:
    """Return an origin for which ``cbrt(values - origin)`` is least skewed, or None if none helps.

    The values should be of moderate size, and the weights positive. The origin moves with the
    values' units and sign, so the root's shape does not depend on those.
    """
    shares = weights / weights.sum()

    def skewness(x: Array) -> float:
        deviations = x - shares @ x
        return shares @ deviations**3 / ((shares @ deviations**2) ** 1.5 + 1e-300)

    # No increasing function changes the shape of two values.
    is_inner = (values.min() < values) & (values < values.max())
    if not is_inner.any() or abs(skewness(values)) <= _LEAST_SKEWNESS:
        return None
    end = values.min() if skewness(values) > 0 else values.max()
    origins = [float(end - margin * (shares @ values - end)) for margin in _ORIGIN_MARGINS]
    remaining, best = min((abs(skewness(np.cbrt(values - origin))), origin) for origin in origins)
    return best if remaining < _MOST_SKEWNESS else None


def without_wild_values(y: Array, weights: Array) -> Array:
    """Return a vector of targets with its extreme outliers, such as a code 999999, clipped.

    Let `low` and `high` be the 1% and 99% quantiles of y under the rows' `weights`, moved inwards
    where necessary so that a rare minimum or maximum lies outside them. A value is *wild* if it
    lies outside [low, high] by more than `_WILD * (high - low)`. It is then replaced by the nearer
    of the two, and all other values stay.
    """
    # The weights are sorted so that their sums round alike in any order of the rows.
    order = np.argsort(weights, kind="stable")
    values, totals = distribution(y[order], weights[order])
    if len(values) < 3:
        return y
    # With few rows the quantiles are the extremes, which could then never be wild. So they are kept
    # within the second least and second greatest values, unless an extreme is common.
    is_common = totals[[0, -1]] >= _COMMON * totals.sum()
    least, greatest = np.where(is_common, values[[0, -1]], values[[1, -2]])
    low, high = np.clip(quantiles(values, totals, [0.01, 0.99]), least, greatest)
    if low == high:  # Nearly all the targets are equal, so the rare ones set the scale.
        low, high = least, greatest
    if low == high:
        return y
    with np.errstate(over="ignore"):
        margin = _WILD * (high - low)
        is_wild = (y < low - margin) | (y > high + margin)
    return np.where(is_wild, np.clip(y, low, high), y)


class Bulk(NamedTuple):
    """The location and spread of the targets without their outliers, which set a loss's scale.

    The outliers, called *wild*, are the values that `without_wild_values` would clip.
    """

    centre: float  # This is their weighted mean.
    reach: float  # This is their largest distance from that mean.
    std: float  # This is their weighted standard deviation.
    n_wild: int  # This many targets are wild.
    farthest: float  # No target, even a wild one, is further than this from the centre.


def bulk_of(targets: Array, weights: Array) -> Bulk:
    """Return the weighted mean and the spread of the targets, leaving out extreme outliers.

    A loss takes its scale from these, which one value such as 999999 would otherwise set. The
    outliers are the values that `without_wild_values` clips. `weights` are those of the rows.
    """
    is_tame = without_wild_values(targets, weights) == targets
    # If the remaining targets are all equal, the outliers are the signal, so they are kept.
    is_tame |= np.ptp(targets[is_tame]) == 0
    centre = float(np.average(targets[is_tame], weights=weights[is_tame]))
    distances = np.abs(targets - centre)
    deviation = float(np.sqrt(np.average(distances[is_tame] ** 2, weights=weights[is_tame])))
    return Bulk(centre, distances[is_tame].max(), deviation, int(np.sum(~is_tame)), distances.max())
