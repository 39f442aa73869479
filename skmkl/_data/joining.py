"""Joining several tables about the same samples into one table and its views.

A wrong join gives no error later, only a poor model. So most of this file refuses tables whose IDs
would be matched wrongly, or not at all. The helpers take `frames`, a dict from each view's name to
its pandas table, which is indexed by sample ID.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import date
from itertools import combinations, permutations
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw

from .containers import abridged, as_frame, is_frame, is_series, without_string_views
from .levels import folded


def join_views(tables: Mapping[Any, Any], *, on: str | None = None) -> tuple[Any, dict]:
    """Join several tables by sample ID, and name each one's columns as a view.

    A sample that a table lacks has that view :ref:`absent <sources_absent>`. This needs pandas.

    Parameters
    ----------
    tables : dict
        Each view's name, and its table or series, with one row for each sample. A table with no
        rows gives a view that every sample lacks.
    on : str, default=None
        The column that holds the IDs. By default they are each table's index, which only pandas
        tables have. Row numbers are refused as IDs if a column looks like the real ones.

    Returns
    -------
    table : pandas.DataFrame
        One row for each ID, in order of first appearance, and indexed by it. Put the targets in
        that order with ``y.loc[table.index]``. A column keeps its name, unless that is no string
        or several tables have it: it is then called ``view__name``.
    views : dict
        Each view's name, and the names of its columns in `table`.

    Examples
    --------
    >>> import pandas as pd
    >>> from skmkl import join_views
    >>> clinic = pd.DataFrame({"age": [61, 47], "batch": [1, 2]}, index=["ann", "bo"])
    >>> assay = pd.DataFrame({"TP53": [0.3, 0.9], "batch": [7, 7]}, index=["bo", "cy"])
    >>> table, views = join_views({"clinic": clinic, "mrna": assay})
    >>> views
    {'clinic': ['age', 'clinic__batch'], 'mrna': ['TP53', 'mrna__batch']}
    >>> table
          age  clinic__batch  TP53  mrna__batch
    ann  61.0            1.0   NaN          NaN
    bo   47.0            2.0   0.3          7.0
    cy    NaN            NaN   0.9          7.0
    """
    import pandas as pd

    if not isinstance(tables, Mapping) or not tables:
        raise ValueError(
            'join_views takes a dict with a table for each view, such as {"clinic": table}; got '
            f"{'an empty one' if isinstance(tables, Mapping) else type(tables).__name__}."
        )
    frames = {view: _indexed(view, table, on) for view, table in tables.items()}
    filled = {view: frame for view, frame in frames.items() if len(frame)}
    if not filled:
        raise ValueError("None of the tables has any rows. Give at least one sample.")
    _refuse_row_numbers(filled)
    _require_one_type_of_id(filled)
    _require_common_ids(filled)
    _require_one_spelling(filled)
    views = _column_names(frames)

    # pandas compares int64 with uint64 as floats, which merges large IDs. Python's are exact.
    samples = list(dict.fromkeys(sample for frame in filled.values() for sample in frame.index))
    aligned = []
    for view, frame in frames.items():
        # No row has the number -1, so a sample that this table lacks gets NaN.
        rows = {sample: row for row, sample in enumerate(frame.index)}
        frame = frame.reset_index(drop=True).reindex([rows.get(sample, -1) for sample in samples])
        aligned.append(frame.reset_index(drop=True).set_axis(views[view], axis=1))
    # pandas' own union keeps the index's dtype and names, so it is used wherever it is right.
    first, *others = (frame.index for frame in filled.values())
    ids = first.append(others).unique()
    if ids.tolist() != samples:
        ids = pd.Index(samples).set_names(ids.names)
    return pd.concat(aligned, axis=1).set_axis(ids), views


def _indexed(view: Any, table: Any, on: str | None) -> Any:
    """Return a view's table in pandas, indexed by its IDs, or refuse it if it cannot be joined.

    `view` is its name, for messages. `on` names the column of IDs, or is None to use the index.
    """
    if is_series(table):
        table = table.to_frame()
    if not is_frame(table):
        raise ValueError(
            f"The view {view!r} is a {type(table).__name__}, which is no table in memory. Pass a "
            "DataFrame indexed by sample ID, such as AnnData's to_df() or Dask's compute()."
        )
    if not nw.dependencies.is_pandas_dataframe(table):
        if on is None:
            raise ValueError(
                f"The table {view!r} has no index. Name the column that holds the sample IDs, as "
                'in join_views(tables, on="id").'
            )
        table = as_frame(table).to_pandas()
    if table.columns.has_duplicates:
        repeated = abridged(table.columns[table.columns.duplicated()].unique().tolist())
        raise ValueError(f"The table {view!r} has several columns named {repeated}. Rename them.")
    table = without_string_views(table)
    if on is not None and on in table.columns:
        table = table.set_index(on)
    elif on is not None and table.index.name != on:
        raise ValueError(
            f"The table {view!r} has no column {on!r}, only {abridged(table.columns.tolist())}. "
            "Give the IDs that name in every table."
        )
    if table.shape[1] == 0:
        raise ValueError(f"The table {view!r} has no columns besides its IDs. Leave it out.")
    if n_gaps := table.index.to_frame().isna().any(axis=1).sum():
        raise ValueError(f"{n_gaps:,} rows of the table {view!r} have no ID. Drop or name them.")
    if table.index.dtype.kind == "f" and (abs(table.index) >= 2**53).any():
        raise ValueError(
            f"The IDs of the table {view!r} are floats, and so large that they have lost their "
            "last digits. Read them as integers or as text, with read_csv's dtype."
        )
    if table.index.has_duplicates:
        repeated = abridged(table.index[table.index.duplicated()].unique().tolist())
        raise ValueError(
            f"The table {view!r} has the repeated IDs {repeated}. Keep one row for each sample, "
            "for example with table.groupby(level=0).first()."
        )
    return table


def _as_tuple(label: Any) -> tuple:
    """Return an ID or a column's label as a tuple, which that of a MultiIndex already is."""
    return label if isinstance(label, tuple) else (label,)


def _id_type(value: Any) -> type:
    """Return `str`, `Real` or `date` if a sample ID is an instance of one, and else its own type.

    Types within such a family, such as int and float, can match in a join, and so count as one.
    """
    return next((cls for cls in (str, Real, date) if isinstance(value, cls)), type(value))


def _require_one_type_of_id(frames: dict) -> None:
    """Refuse sample IDs of several types, such as "7" and 7, which a join would never match.

    `frames` maps each view's name to its pandas table, indexed by ID.
    """
    examples: dict[tuple, str] = {}
    for view, frame in frames.items():
        # One ID of each Python type is enough to look at.
        for sample in {type(sample): sample for sample in frame.index}.values():
            examples.setdefault(tuple(map(_id_type, _as_tuple(sample))), f"{sample!r} in {view!r}")
    if len(examples) > 1:
        raise ValueError(
            f"The sample IDs are of different types, which never match: "
            f"{' and '.join(examples.values())}. Give them one type, as in table.index = "
            "table.index.astype(str), and mind any leading zeros."
        )


def _require_common_ids(frames: dict) -> None:
    """Refuse a table that shares no ID with the first, even through a chain of other tables.

    Its IDs are probably spelt in another way, and no sample would have both views. `frames` maps
    each view's name to its pandas table, indexed by ID.
    """
    first, *apart = frames
    known = set(frames[first].index)
    while linked := [view for view in apart if not known.isdisjoint(frames[view].index)]:
        known.update(*(frames[view].index for view in linked))
        apart = [view for view in apart if view not in linked]
    if not apart:
        return
    one, other = frames[first], frames[apart[0]]
    remedy = "Index each table by the sample ID, spelt in the same way."
    if one.index.isin(other.columns).any() or other.index.isin(one.columns).any():
        remedy = "One has its samples as columns: transpose it."
    raise ValueError(
        f"The tables {first!r} and {apart[0]!r} have no ID in common: theirs start with "
        f"{one.index[:3].tolist()} and {other.index[:3].tolist()}. {remedy}"
    )


def _require_one_spelling(frames: dict) -> None:
    """Refuse IDs such as "Ann" and "ann ", which would split one sample into two rows.

    Such a pair is allowed if some table has both, since that shows them to be two samples. `frames`
    maps each view's name to its pandas table, indexed by ID.
    """
    spellings = defaultdict(list)
    for sample in dict.fromkeys(sample for frame in frames.values() for sample in frame.index):
        spellings[tuple(map(folded, _as_tuple(sample)))].append(sample)
    for samples in spellings.values():
        for one, other in combinations(samples, 2):
            if not any(one in frame.index and other in frame.index for frame in frames.values()):
                raise ValueError(
                    f"The IDs {one!r} and {other!r} differ only in case, spaces or Unicode form. "
                    "If they are one sample, spell them alike, as with "
                    "table.index.str.strip().str.lower(). If they are two, rename one."
                )


def _refuse_row_numbers(frames: dict) -> None:
    """Refuse a table whose index only numbers its rows, while a column holds the real IDs.

    `read_csv` gives such a table without `index_col`, and a join by row number would pair different
    samples. `frames` maps each view's name to its pandas table. An unnamed integer index is refused
    if one of its table's columns seems to name the same samples as a column or the index of another
    table.
    """
    for view, other in permutations(frames, 2):
        frame = frames[view]
        if frame.index.name is not None or frame.index.dtype.kind not in "iu":
            continue
        for label, dtype in frame.dtypes.items():
            rivals = _possible_ids(frames[other], label, is_text=dtype.kind in "OU")
            if any(_would_join_otherwise(frame[label], rival) for rival in rivals):
                raise ValueError(
                    f"The table {view!r} would be joined by its row numbers, but its column "
                    f"{label!r} looks like the sample IDs. If it is, pass on={label!r} or use "
                    'set_index. If the row numbers are the IDs, say so with rename_axis("id").'
                )


def _possible_ids(frame: Any, label: Any, is_text: bool) -> Iterator[Any]:
    """Yield the series of `frame` that could hold the same IDs as another table's column `label`.

    The candidates are the index or the column of `frame` that is named `label`. If the other
    table's column is text (`is_text`), an index or column of text is a candidate under any name.
    """
    if frame.index.name == label or (is_text and frame.index.dtype.kind in "OU"):
        yield frame.index.to_series()
    if label in frame.columns:
        yield frame[label]
    if is_text:
        yield from (frame[name] for name, dtype in frame.dtypes.items() if dtype.kind in "OU")


def _would_join_otherwise(one: Any, other: Any) -> bool:
    """Tell whether two series look like sample IDs, on which a join would differ from one by index.

    To look like IDs, each must be free of repeats. Unless both are text, at least half of the
    shorter one's values must also be in the other. Series that have the same value at every index
    label give the same join either way, and so give False.
    """
    if len(one) < 2 or not (one.is_unique and other.is_unique) or one.to_dict() == other.to_dict():
        return False
    are_text = one.dtype.kind in "OU" and other.dtype.kind in "OU"
    return are_text or 2 * len(set(one) & set(other)) >= min(len(one), len(other))


def _column_names(frames: dict) -> dict[Any, list[str]]:
    """Return, for each view, the names that its columns get in the joined table.

    `frames` maps each view's name to its pandas table. A column keeps its label if that is a string
    that no other table has, and is otherwise called "view__label". Names that still clash are
    refused.
    """
    counts = Counter(label for frame in frames.values() for label in frame.columns)

    def name(view: Any, label: Any) -> str:
        if isinstance(label, str) and counts[label] == 1:
            return label
        return "__".join(map(str, (view, *_as_tuple(label))))

    views = {view: [name(view, label) for label in frames[view].columns] for view in frames}
    totals = Counter(label for labels in views.values() for label in labels)
    if repeated := [label for label, count in totals.items() if count > 1]:
        raise ValueError(f"Several columns would be called {abridged(repeated)}. Rename them.")
    return views
