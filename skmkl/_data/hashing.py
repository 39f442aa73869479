"""A 64-bit key for each row, and a sketch of the training rows that is made of those keys.

A *key* is a hash of a row. A *cell* here is one entry of a table.

Equal rows have equal keys, whichever library holds them. A fit merges the rows that share a key and
orders them by it, so that the model depends neither on the rows' order nor on their container.
Saved models hold keys in their `RowSketch`, so the keys' values must never change.
"""

import hashlib
import pickle
import struct
import zlib
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import bdtrc, gammaln

from .._persistence import stored
from .._utils.arrays import Array, chunks, evenly_spaced
from .._utils.threads import in_threads
from .containers import (
    Data,
    Matrix,
    Tabular,
    is_distributed,
    map_chunks,
    marked_columns,
    n_rows,
    take_rows,
)
from .table import Column, Table

# From this size up, floats do not tell integer IDs apart.
_EXACT_INTEGERS = 2**53
# A container may hold itself, so those that are nested more deeply than this are left to pickle.
_MAX_NESTING = 3
# This many cells are hashed at a time, so that the temporary arrays stay in the processor's cache.
_CELLS_AT_ONCE = 2**15

# A sketch keeps the smallest this many of the training rows' keys.
_SKETCH_SIZE = 512
# At most this share of random splits into training and test rows is mistaken for a leak. None is,
# if no row repeats.
_FALSE_ALARMS = 1e-3
# This many of the first rows are kept as one number each, to recognise them after a transformer
# that does not repeat its output exactly.
_N_LEADING = 128
# Given rows pass for those first rows if their mean squared distance from them is below this share
# of that between two different rows. The share is 0.4 to 1 for other rows, and about 0.002 for the
# same rows after a randomized PCA of noise.
_NEAR = 0.05


def row_keys(X: Data | Table, step: float = 0.0) -> Array:
    """Return a uint64 hash of each row, which equal rows share whichever library holds them.

    This *key* lets a fit merge, order and recognise rows. It is the sum over the row's entries,
    modulo 2**64, of hash(value, position of the column). If `step` is not 0, numbers are first
    rounded to its multiples, so that rounding errors rarely change a key.
    """
    if is_distributed(X):
        return map_chunks(partial(row_keys, step=step), X)
    if isinstance(X, list):
        return _salted(_hash_objects(X), 0)
    table = Table.of(X)
    keys = np.zeros(table.shape[0], dtype=np.uint64)
    is_number = table.is_number.copy()
    for position in np.flatnonzero(~is_number).tolist():
        column = table.column(position)
        if column.kind == "number":
            is_number[position] = True  # The dtype did not say so, but the cells are numbers.
        elif column.kind == "other" or column.zones:
            # Hash the cells as given: `column.values` has times without their zones.
            keys += _salted(_hash_objects(table.select(position).objects()), position)
        else:
            keys += _salted(_hash_column(column), position)
    return keys + _number_keys(table, is_number, step) if is_number.any() else keys


def _number_keys(table: Table, is_number: Array, step: float) -> Array:
    """Return, for each row, the sum of the hashes of its numeric entries, modulo 2**64.

    `row_keys` adds this to the hashes of the other entries. `is_number` marks the numeric columns.
    The numbers are first rounded to multiples of `step`, unless that is 0.
    """

    def bits(values: Array) -> Array:
        with np.errstate(over="ignore"):
            return float_bits(np.round(values / step) if step else values)

    keys = np.zeros(table.shape[0], dtype=np.uint64)
    positions = np.flatnonzero(is_number)
    values = table.select(marked_columns(is_number)).floats()
    if isinstance(values, sparse.csr_array):
        cells = values.tocoo()
        np.add.at(keys, cells.row, _salted(bits(cells.data), positions[cells.col]))
        return keys

    def fill(rows: slice) -> None:
        keys[rows] = _salted(bits(values[rows]), positions).sum(axis=1)

    in_threads(fill, chunks(len(keys), _CELLS_AT_ONCE / len(positions)), values.size)
    # Large integers, such as IDs, may be equal as floats. So they are also hashed as objects, which
    # keeps all their digits. `fmax` and `fmin` skip NaN.
    sizes = np.fmax(np.fmax.reduce(values), -np.fmin.reduce(values))
    for large in np.flatnonzero(sizes >= _EXACT_INTEGERS):
        is_large = abs(values[:, large]) >= _EXACT_INTEGERS
        exact = table.select(int(positions[large])).objects()[is_large]
        keys[is_large] += _salted(_hash_objects(exact), positions[large])
    return keys


def cell_keys(X: Tabular) -> Array:
    """Return a uint64 hash of each entry of X, in an array of the same shape.

    Equal entries of a column have equal hashes, so its repeats can be counted whatever its dtype.
    """
    table = Table(X)
    if table.is_number.all():
        return float_bits(table.numbers(np.arange(table.shape[1])))
    return np.column_stack(list(map(_hash_column, table.columns())))


def mixed_seed(seed: int, keys: Array, *vectors: Array) -> int:
    """Return a 32-bit seed that depends on `seed` and on the data, but not on the rows' order.

    A fixed seed picks the same positions from every data set, and if the rows are sorted, those are
    not a random sample. The result differs between data sets, yet is reproducible for the same
    rows. `keys` has a hash of each row, from `row_keys`. Each of the `vectors`, such as the labels,
    has one more value for each row, which is hashed with it.
    """
    for vector in vectors:
        keys = scramble(keys) + row_keys(vector)
    return _digest(b"%d %d" % (seed, int(scramble(keys).sum()))) % 2**32


def scramble(keys: Array) -> Array:
    """Mix the bits of each uint64, so that similar keys give unrelated ones.

    This is a bijection, so distinct keys stay distinct, and it takes 0 to 0.
    """
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(multiplier)
    return keys ^ (keys >> np.uint64(31))


def float_bits(values: Array) -> Array:
    """Return the bits of float64 values as uint64, so that equal values hash alike.

    Every NaN gets the same bits. Adding 0.0 turns -0.0 into 0.0.
    """
    return np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)


def _salted(bits: Array, positions: Array | int) -> Array:
    """Return a hash of each entry's value, given as uint64 `bits`, and its column's position.

    A row's hash is the sum of these, so without the positions the rows (1, 2) and (2, 1) would
    collide. A zero gives 0, so a sparse row, which omits its zeros, hashes like the dense one.
    """
    # The factors are made odd, since multiplying by an odd number loses no bits.
    salts = scramble(np.array(positions, np.uint64, ndmin=1) + np.uint64(1)) | np.uint64(1)
    return scramble(scramble(bits) * salts)


def _hash_column(column: Column) -> Array:
    """Return a uint64 hash of each entry of a column. A repeated category is hashed only once."""
    if column.kind != "level":
        return _hash_objects(column.values)
    cells, positions = column.distinct
    return _hash_objects(cells)[positions]


def _hash_objects(items: Any, nesting: int = 0) -> Array:
    """Return a uint64 hash of each item of a collection.

    `nesting` counts the containers that enclose the items, so that the recursion can be limited.
    """
    if isinstance(items, np.ndarray) and items.dtype.kind == "f":
        return float_bits(items.astype(np.float64))
    hash_text = lru_cache(2**16)(partial(_hash_object, nesting=nesting))  # Words repeat.
    bits = (hash_text(x) if type(x) is str else _hash_object(x, nesting) for x in items)
    return np.fromiter(bits, dtype=np.uint64, count=len(items))


def _hash_object(value: Any, nesting: int) -> int:
    """Return a 64-bit hash of any object, by its value wherever that is possible.

    A float or an integer below 2**53 hashes to its float64 bits, and None to those of NaN. So an
    entry has the same hash in a column of objects as in a column of floats. `nesting` counts the
    containers that enclose the object, and limits the recursion into them.
    """
    if isinstance(value, str):
        return _digest(value.encode(errors="surrogatepass"))
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if value is None or (isinstance(value, float) and value != value):
        value = np.nan
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < _EXACT_INTEGERS):
        return int.from_bytes(struct.pack("<d", value + 0.0), "little")
    # A container is hashed by its items' values. Its pickle would also record which items are the
    # same object, and so could differ between equal containers.
    if nesting < _MAX_NESTING:
        if type(value) in (list, tuple) or (type(value) is np.ndarray and value.ndim == 1):
            return _digest(b"[" + _hash_objects(value, nesting + 1).tobytes())
        if type(value) is dict:
            return _digest(b":" + _hash_objects(value.items(), nesting + 1).tobytes())
        if type(value) in (set, frozenset):
            return _digest(b"{" + np.sort(_hash_objects(value, nesting + 1)).tobytes())
    try:
        return _digest(pickle.dumps(value, protocol=4))
    except Exception:  # An object that cannot be pickled equals only itself.
        return _digest(b"@%d" % id(value))


def _digest(data: bytes) -> int:
    """Return a 64-bit hash of some bytes. Unlike Python's `hash`, it is the same in any process."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


@stored("row_sketch")
@dataclass(frozen=True, eq=False)
class RowSketch:
    """A small summary of the training rows, by which a model recognises them if they come again.

    A bound from held-out rows is false if they were trained on, and a model does not keep all its
    rows to check that. It keeps a bottom-k (MinHash) sample of their *keys*, where a key is a hash
    of a row's values and its label. The methods take rows X, and their labels as integer `codes`.
    """

    smallest: Array  # The smallest distinct keys, in order, are a random sample of the rows.
    counts: Array  # This many training rows have each of those keys.
    checksum: int  # This is the sum of all the rows' keys, modulo 2**64.
    step: float  # Numbers are rounded to multiples of this before they are hashed.
    label_checksum: int | None  # This is a checksum of all the labels, in their order.
    leading: Array | None  # Each of the first rows is projected to one number, if it can be.
    leading_checksum: int | None  # This is a checksum of the labels of those first rows.

    @classmethod
    def of(cls, X: Data, codes: Array) -> "RowSketch":
        """Summarise the training rows, so that the model can recognise them without storing them.

        That lets it detect a "held-out" set that was in fact trained on. `codes` has an integer
        label for each row of X. Each row is hashed with its label, and the smallest `_SKETCH_SIZE`
        distinct hashes are kept, as a random sample. A transformer may later give slightly
        different values, and so different hashes. For that case the sketch also keeps checksums of
        the labels, and a one-dimensional projection of the first `_N_LEADING` rows.
        """
        X = _thinned(X)
        step = rounding_step(X)
        keys = _labelled_keys(X, codes, step)
        distinct, counts = np.unique(keys, return_counts=True)
        return cls(
            smallest=distinct[:_SKETCH_SIZE].copy(),
            counts=counts[:_SKETCH_SIZE].astype(np.min_scalar_type(counts.max())),
            checksum=int(keys.sum()),
            step=step,
            label_checksum=_checksum(codes),
            leading=_projected(X, min(len(codes), _N_LEADING)),
            leading_checksum=_checksum(codes[:_N_LEADING]),
        )

    def has_labels(self, codes: Array) -> bool:
        """Tell, by a checksum, whether `codes` are the training rows' labels in the same order."""
        return _checksum(codes) == self.label_checksum

    def resembles(self, X: Data, codes: Array) -> bool:
        """Tell whether X begins with approximately the first training rows, with the same labels.

        This recognises training rows whose hashes have changed, as when the `transform` of a
        randomized PCA or of NMF only approximates its `fit_transform`. Rows are compared by a
        one-dimensional projection, which `leading` holds for the first training rows. `codes` are
        the integer labels of X.
        """
        if self.leading is None or _checksum(codes[: len(self.leading)]) != self.leading_checksum:
            return False
        given = _projected(_thinned(X), len(self.leading))
        # The error is compared with the differences between successive training rows of one class.
        # Differences between random pairs of rows would be too lenient a scale: if another table
        # is sorted in the same way, its rows are closer than that to the training rows.
        order = np.argsort(codes[: len(self.leading)], kind="stable")
        differences = np.diff(self.leading[order])[np.diff(codes[order]) == 0]
        if given is None or not len(differences):
            return False
        return bool(np.mean((given - self.leading) ** 2) < _NEAR * np.mean(differences**2))

    def share_seen(self, X: Data, codes: Array) -> float:
        """Return the fraction of the rows of X that equal a training row, label (`codes`) included.

        If the sketch keeps only a sample of the training rows' hashes, this is an estimate, from
        the rows whose hashes lie in the sampled range. It is 0 if there are none.
        """
        keys = self._comparable(_labelled_keys(X, codes, self.step))
        return float(np.isin(keys, self.smallest).mean()) if len(keys) else 0.0

    def overlaps(self, X: Data, codes: Array) -> bool:
        """Tell whether X is the training set, or shares far more rows with it than by chance.

        Rows are compared by a hash of their values and their labels, `codes`. If the data has
        duplicates, even an honest test set shares some rows with the training set. So this is a
        permutation test, with a binomial approximation. The null hypothesis is that the two sets
        are a random split of their pooled rows, and the statistic is the number of distinct rows in
        both sets. A random split often puts all the duplicates of a row in one set, while a leak
        puts them in both every time.
        """
        keys = _labelled_keys(X, codes, self.step)
        if int(keys.sum()) == self.checksum:
            return True
        keys = self._comparable(keys)
        n_shared = int(np.isin(self.smallest, keys).sum())
        if n_shared == 0:
            return False
        pooled = np.concatenate([keys, np.repeat(self.smallest, self.counts)])
        repeats = np.unique(pooled, return_counts=True)[1]
        repeats = repeats[repeats > 1]  # A row that occurs once cannot be in both sets.
        sizes = len(keys), len(pooled) - len(keys)
        in_both = 1 - sum(_chance_of_all_in_set(size, len(pooled), repeats) for size in sizes)
        chance = np.clip(np.mean(in_both), 0, 1)
        # The p-value is the binomial probability that at least `n_shared` rows are in both sets.
        return bool(bdtrc(n_shared - 1, len(repeats), chance) < _FALSE_ALARMS)

    def _comparable(self, keys: Array) -> Array:
        """Return those of the row hashes `keys` that lie in the range that the sketch covers.

        The sketch keeps only the smallest `_SKETCH_SIZE` hashes of the training rows. If it is
        full, it cannot tell whether a row with a larger hash was trained on.
        """
        return keys[keys <= self.smallest[-1]] if len(self.smallest) == _SKETCH_SIZE else keys


def rounding_step(X: Data) -> float:
    """Return the step to which the numbers of X are to be rounded before its rows are hashed.

    A transformer's `transform` and `fit_transform` may differ by rounding errors, which would
    change a row's hash. The step is far above such errors, and far below the differences between
    rows: it is 2**-26 times a typical difference among 16 of them. It is 0, for no rounding, if no
    such difference is found.
    """
    values = _numbers(X, evenly_spaced(n_rows(X), 16))
    if values is None:
        return 0.0
    with np.errstate(invalid="ignore", over="ignore"):
        sizes = np.abs(values.data if sparse.issparse(values) else np.diff(values, axis=0))
    sizes = np.sort(sizes[(sizes > 0) & (sizes < np.inf)])
    # Take the upper quartile of the differences (or of the entries, if X is sparse). The factor
    # keeps half of the 52 bits of a float.
    return float(sizes[3 * len(sizes) // 4]) * 2.0**-26 if len(sizes) else 0.0


def _thinned(X: Any) -> Data:
    """Subsample a stack of precomputed Grams to at most 32 entries a row, to hash it quickly.

    The stack has shape (n_rows, n_train, n_kernels). The result is a matrix of each row's values at
    up to 8 training rows and 4 kernels, which suffice to tell the rows apart. Any other X is
    returned as it is.
    """
    if getattr(X, "ndim", 2) != 3:
        return X
    entries = X[:, evenly_spaced(X.shape[1], 8)[:, None], evenly_spaced(X.shape[2], 4)]
    return entries.reshape(len(X), -1)


def _labelled_keys(X: Data, codes: Array, step: float) -> Array:
    """Return a uint64 hash of each row together with its integer label, for a `RowSketch`.

    Numbers are first rounded to multiples of `step`. Of a stack of precomputed Grams, only a few
    entries of each row are hashed.
    """
    return scramble(row_keys(_thinned(X), step) + codes.astype(np.uint64))


def _numbers(X: Data, rows: Array) -> Matrix | None:
    """Return the numeric columns of X, at the positions `rows`, as floats.

    Return None if X has no numeric column, is a list, or is in Dask.
    """
    if isinstance(X, list) or is_distributed(X):
        return None
    table = Table(take_rows(X, rows))
    is_number = table.holds_numbers()
    return table.select(marked_columns(is_number)).floats() if is_number.any() else None


def _projected(X: Data, n_first: int) -> Array | None:
    """Project each of the first `n_first` rows to one number, to compare rows approximately.

    The number is sum_j cos(j) x_j over the numeric columns, or 0 if that is not finite. This is a
    fixed stand-in for a random projection. Unlike a hash, it changes little when the row does.
    Return None if X has no numeric column, is a list, or is in Dask.
    """
    values = _numbers(X, np.arange(n_first))
    if values is None:
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        return np.nan_to_num(values @ np.cos(np.arange(values.shape[1])), posinf=0, neginf=0)


def _checksum(codes: Array) -> int:
    """Return a checksum of some labels in their order, which is the same on every platform."""
    return zlib.crc32(codes.astype("<i8").tobytes())


def _chance_of_all_in_set(size: int, total: int, repeats: Array) -> Array:
    """Return the probability that a random subset of `size` of `total` rows has k given rows.

    There is a result for each k in `repeats`, the numbers of duplicates of some rows. It is size!
    (total - k)! / ((size - k)! total!), or 0 if k > size.
    """
    rest = np.maximum(size - repeats, 0)
    logs = gammaln(size + 1) - gammaln(rest + 1) - gammaln(total + 1) + gammaln(total - repeats + 1)
    return np.where(repeats <= size, np.exp(logs), 0.0)
