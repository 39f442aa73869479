"""The `kernels` parameter: its entries, their names, and their nested parameters."""

import reprlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from inspect import isfunction, signature
from typing import Any, NamedTuple

from sklearn.base import clone

from .._data.containers import column_labels
from .._data.schema import as_selection
from ..kernels import Kernel, TableBank
from ..kernels._bank import NAMED, as_kernel, is_process_kernel

USE_LOOKUP = (
    "Give X a column with each row's position in the matrix, and give the view as an entry of a "
    "list: (name, skmkl.kernels.Lookup(matrix), that_column). The matrix must cover the rows that "
    "will be predicted too."
)
_USE_ENTRIES = "To choose kernels, give a list of entries: [(name, kernel, columns), ...]."


class Entry(NamedTuple):
    name: str
    kernel: Any
    columns: Any

    def is_marked(self, word: str) -> bool:
        return isinstance(self.kernel, str) and self.kernel == word

    @property
    def is_table(self) -> bool:
        return self.is_marked("table") or isinstance(self.kernel, TableBank)


def _is_named(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) in (2, 3) and isinstance(item[0], str)


def _is_kernel_object(value: Any) -> bool:
    """Tell a kernel from a selection of columns, which may be a function of X alone."""
    if isinstance(value, Kernel) or is_process_kernel(value):
        return True
    if not isfunction(value.func if isinstance(value, partial) else value):
        return False
    second = list(signature(value).parameters.values())[1:2]
    # In scikit-learn's kernels, such as rbf_kernel(X, Y=None), the second argument is optional.
    return any(
        each.kind <= each.POSITIONAL_OR_KEYWORD and (each.default is each.empty or each.name == "Y")
        for each in second
    )


class DictViews(list):
    """Entries that were given as a dict. Their names are no parameters, so any name will do."""

    def __init__(self, views: Mapping, kernel: str) -> None:
        """A value is the columns for `kernel`, or a kernel object for all the columns."""
        for name, value in views.items():
            if _is_kernel_object(value):
                self.append((str(name), value, None))
            else:
                self.append((str(name), kernel, as_selection(value)))


class SomeViews(DictViews):
    """Some or all of a model's entries, for a fit that tests the views' values.

    A row may lack one of them, even if it is the only one here, and the fit does not use that fact.
    """

    def __init__(self, entries: Iterable[tuple]) -> None:
        list.__init__(self, entries)


def _items(kernels: Any) -> list:
    if isinstance(kernels, Mapping):
        return DictViews(kernels, "auto")
    return list(kernels) if isinstance(kernels, list | tuple) else [kernels]


def parse(kernels: Any) -> list[Entry]:
    """One entry for each item, unnamed ones named as `make_pipeline` would. It never raises."""
    items = _items(kernels)
    stems = [
        None if _is_named(item) else item if isinstance(item, str) else type(item).__name__.lower()
        for item in items
    ]
    totals, seen, entries = Counter(stems), Counter[str](), []
    for item, stem in zip(items, stems, strict=True):
        if stem is None:
            entries.append(Entry(item[0], item[1], item[2] if len(item) == 3 else None))
        else:
            seen[stem] += 1
            entries.append(Entry(f"{stem}-{seen[stem]}" if totals[stem] > 1 else stem, item, None))
    return entries


def live_entries(kernels: Any) -> list[Entry]:
    return [entry for entry in parse(kernels) if not entry.is_marked("drop")]


def is_precomputed(kernels: Any) -> bool:
    items = kernels if isinstance(kernels, list | tuple) else [kernels]
    chosen = (item[1] if _is_named(item) else item for item in items)
    return any(isinstance(kernel, str) and kernel == "precomputed" for kernel in chosen)


def are_tables(kernels: Any) -> list[bool]:
    """For each view, whether its kernel reads raw tables."""
    return [entry.is_table for entry in live_entries(kernels)]


def with_table_params(kernels: Any, **params: Any) -> list[Entry]:
    """The entries, with these parameters set in every table bank."""
    changed = [
        entry._replace(kernel=as_kernel(entry.kernel).set_params(**params))
        if entry.is_table
        else entry
        for entry in parse(kernels)
    ]
    return SomeViews(changed) if isinstance(kernels, SomeViews) else changed


def takes_objects(kernels: Any) -> bool:
    """Whether X may be a plain list: every kernel reads whole rows of any kind."""

    def able(kernel: Any) -> bool:
        if isinstance(kernel, str):
            return kernel in NAMED and NAMED[kernel].takes_objects
        if isinstance(kernel, Kernel):
            return kernel.takes_objects
        return callable(kernel) and not getattr(kernel, "requires_vector_input", False)

    items = _items(kernels)
    return all(
        able(item[1]) and (len(item) == 2 or item[2] is None) if _is_named(item) else able(item)
        for item in items
        if not (_is_named(item) and Entry(item[0], item[1], None).is_marked("drop"))
    )


def check(kernels: Any, reserved: Collection[str]) -> None:
    """Refuse names that could not be addressed, and lists with nothing to fit."""
    _refuse_misread_names(kernels)
    if isinstance(kernels, Mapping | DictViews):
        _refuse_misread_columns(_items(kernels))
    entries = parse(kernels)
    for name, count in Counter(entry.name for entry in entries).items():
        if count > 1:
            raise ValueError(f"{count} kernels are named {name!r}. Give each its own name.")
        if not isinstance(kernels, Mapping | DictViews) and (name in reserved or "__" in name):
            raise ValueError(
                f"The kernel name {name!r} clashes with a parameter of the estimator, or "
                "contains '__'. Choose another name."
            )
    live = [entry for entry in entries if not entry.is_marked("drop")]
    if not live:
        parameter = "views" if "views" in reserved else "kernels"
        raise ValueError(
            f'{parameter} has no entry that is not "drop". Give one, or keep the default.'
        )
    if len({entry.is_marked("precomputed") for entry in live}) > 1:
        raise ValueError(f'"precomputed" entries cannot stand beside other kernels. {USE_LOOKUP}')


def refuse_precomputed(views: Any, reader: str) -> None:
    if is_precomputed(views):
        raise ValueError(f'{reader} takes a table, and no "precomputed" stack. {USE_LOOKUP}')


def _refuse_misread_names(kernels: Any) -> None:
    """Refuse an entry like ["rbf", "linear"], which may mean one kernel or two."""
    for item in kernels if isinstance(kernels, list | tuple) else ():
        if _is_named(item) and _is_another_kernel(item):
            raise ValueError(
                f"The entry {item!r} would be one {item[1]!r} kernel that is named {item[0]!r}. "
                "For two kernels, list them side by side. To try lists of kernels in turn, give "
                "them to a search. For one kernel, choose a name that is not a kernel's."
            )


def _refuse_misread_columns(views: list) -> None:
    """Refuse a dict's values that are neither columns nor a kernel, but were meant as kernels."""
    for name, _, columns in views:
        if isinstance(columns, list) and len(columns) == 1 and str(columns[0]) == "precomputed":
            raise ValueError(
                f'The view {name!r} of a dict cannot be "precomputed". Give a list of entries with '
                'positions in the stack: [(name, "precomputed", [0]), ...].'
            )
        if getattr(columns, "ndim", 1) == 2:
            raise ValueError(f"The view {name!r} is a matrix, not a list of columns. {USE_LOOKUP}")
        if isinstance(columns, list | tuple) and any(map(_is_kernel_object, columns[:2])):
            raise ValueError(
                f"The view {name!r} holds a kernel inside a {type(columns).__name__}. A dict gives "
                f"each view either columns or one kernel. {_USE_ENTRIES}"
            )


def refuse_kernels_as_columns(chosen: list[Entry], X: Any) -> None:
    """Refuse a view such as {"genes": "rbf"}, unless X has a column of that name."""
    for name, _, columns in chosen:
        word = columns[0] if isinstance(columns, list) and len(columns) == 1 else None
        if not isinstance(word, str) or word not in {*NAMED, "drop"}:
            continue
        if word not in column_labels(X):
            raise ValueError(
                f"In the view {name!r}, {word!r} stands for a column, and X has none of that name. "
                f"{_USE_ENTRIES}"
            )


def _is_another_kernel(item: Any) -> bool:
    are_names = len(item) == 2 and all(isinstance(part, str) and part in NAMED for part in item)
    return are_names and NAMED[item[0]] is not NAMED[item[1]]


def _with_parameters(kernel: Any) -> Any:
    """The kernel as an object with nested parameters, or None if it has none."""
    if isinstance(kernel, str):
        return as_kernel(kernel) if kernel in NAMED else None
    return (
        kernel
        if callable(getattr(kernel, "get_params", None)) and not isinstance(kernel, type)
        else None
    )


def nested_parameters(kernels: Any) -> dict[str, Any]:
    parameters = {}
    for name, kernel, _ in parse(kernels) if isinstance(kernels, list | tuple) else ():
        parameters[name] = kernel
        if (owner := _with_parameters(kernel)) is not None:
            parameters |= {f"{name}__{key}": value for key, value in owner.get_params().items()}
    return parameters


def updated(kernels: Any, parameters: dict[str, Any]) -> Any:
    """A copy of the list with entries replaced or reconfigured; the caller's objects are kept.

    The parameters that were used are removed from the dictionary.
    """
    if not parameters or not isinstance(kernels, list | tuple):
        return kernels
    items, entries, changed = list(kernels), parse(kernels), False
    for position, (name, old, _) in enumerate(entries):
        kernel = parameters.pop(name, old)
        keys = [key for key in parameters if key.startswith(f"{name}__")]
        nested = {key[len(name) + 2 :]: parameters.pop(key) for key in keys}
        if nested:
            if (owner := _with_parameters(kernel)) is None:
                raise ValueError(f"Kernel {name!r} has no parameters, so {keys} cannot be set.")
            known = owner.get_params()
            if any(key not in known or known[key] is not value for key, value in nested.items()):
                kernel = clone(owner).set_params(**nested)
        if kernel is not old:
            columns = items[position][2:] if _is_named(items[position]) else ()
            if _is_another_kernel((name, kernel, *columns)):
                columns = (None,)  # with its columns, the entry cannot be taken for two kernels
            items[position], changed = (name, kernel, *columns), True
    if not changed:
        return kernels
    # Generated names are written out: they would shift with the kernels' types.
    return [i if _is_named(i) else (e.name, i) for i, e in zip(items, entries, strict=True)]


def configurable(kernels: Any, parameters: Mapping[str, Any]) -> Any:
    """The kernel itself in place of its name, if `parameters` reach into it."""
    is_reached = any(key.startswith("kernels__") for key in parameters)
    if not is_reached:
        return kernels
    if (owner := _with_parameters(kernels)) is None:
        raise ValueError(
            f"kernels={reprlib.repr(kernels)} has no parameters of its own. Those of an entry in a "
            "list are set by its name, as in name__gamma."
        )
    return owner
