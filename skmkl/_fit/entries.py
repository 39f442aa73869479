"""The `kernels` parameter, read as a list of entries: (name, kernel, columns).

Each entry is one view. A user gives a single kernel, a list of entries in which the name and the
columns are optional, or a dict of views. `parse` reads all these forms, `check` refuses the
mistakes, and `view_columns` finds the views in a table. The last part of the file lets `get_params`
and `set_params` reach into an entry.
"""

import reprlib
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from inspect import isfunction, signature
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from .._data.containers import Columns, column_labels
from .._data.schema import ColumnFinder, as_selection, require_columns
from .._model.views import member_names
from .._utils.arrays import Array
from ..kernels import Kernel, TableBank
from ..kernels._bank import naming_errors
from ..kernels._kernel import NAMED, as_kernel, is_process_kernel

USE_LOOKUP = (
    "Give X a column with each row's position in the matrix, and give the view as an entry of a "
    "list: (name, skmkl.kernels.Lookup(matrix), that_column). The matrix must cover the rows that "
    "will be predicted too."
)
_USE_ENTRIES = "To choose kernels, give a list of entries: [(name, kernel, columns), ...]."


class Entry(NamedTuple):
    """One view as the user gave it: a name, a kernel, and its columns (None for all of them)."""

    name: str
    kernel: Any
    columns: Any = None

    def is_marked(self, word: str) -> bool:
        """Tell whether the kernel is given as this word, such as "drop" or "precomputed"."""
        return isinstance(self.kernel, str) and self.kernel == word

    @property
    def is_table(self) -> bool:
        """Whether the kernel is a `TableBank`, which reads raw columns of any type, or "table"."""
        return self.is_marked("table") or isinstance(self.kernel, TableBank)

    @property
    def takes_objects(self) -> bool:
        """Whether the view accepts an X that is a plain list of objects, such as strings or graphs.

        A list has no columns, so the view must select none. A kernel of this package has an
        attribute `takes_objects`. Any other callable is assumed to accept objects, unless it is a
        Gaussian process kernel that requires vectors.
        """
        kernel = NAMED.get(self.kernel) if isinstance(self.kernel, str) else self.kernel
        is_function = callable(kernel) and not getattr(kernel, "requires_vector_input", False)
        return self.columns is None and getattr(kernel, "takes_objects", is_function)


class DictViews(list):
    """A list of entries that was converted from a dict of views.

    The type tells `check` to allow any names, since `set_params` does not address a dict's views.
    """

    def __init__(self, views: Mapping, kernel: str) -> None:
        """Convert each item of `views` to an entry (name, kernel, columns).

        A value that is a kernel reads all the columns. Any other value selects columns, which get
        the default `kernel`, such as "auto" or "table".
        """
        for name, value in views.items():
            if _is_kernel_object(value):
                self.append((str(name), value, None))
            else:
                self.append((str(name), kernel, as_selection(value)))


class SomeViews(list):
    """Some or all of a model's entries, for a refit that tests whether those views are predictive.

    The type is a marker that changes how a view is treated in a row where it is wholly missing. A
    row may lack any of these views, even the only one. The refit does not use missingness as a
    feature, since its predictive power would be credited to the view's values. As in `DictViews`,
    any names are allowed.
    """


def parse(kernels: Any) -> list[Entry]:
    """Read any form of the `kernels` parameter as a list of entries.

    Unnamed ones are named as `make_pipeline` would name them: "rbf", or "rbf-1" and "rbf-2". This
    never raises, because `get_params` and the estimator's tags must work on any value.
    """
    if isinstance(kernels, Mapping):
        kernels = DictViews(kernels, "auto")
    items = kernels if isinstance(kernels, list | tuple) else [kernels]
    totals = Counter(_default_name(item) for item in items if not _is_named(item))
    seen = Counter[str]()
    entries = []
    for item in items:
        if _is_named(item):
            entries.append(Entry(*item))
        else:
            name = _default_name(item)
            seen[name] += 1
            entries.append(Entry(f"{name}-{seen[name]}" if totals[name] > 1 else name, item))
    return entries


def live_entries(kernels: Any) -> list[Entry]:
    """Return the entries that are not marked "drop"."""
    return [entry for entry in parse(kernels) if not entry.is_marked("drop")]


def is_precomputed(kernels: Any) -> bool:
    """Tell whether X is to be a stack of precomputed Grams."""
    return any(entry.is_marked("precomputed") for entry in parse(kernels))


def with_table_params(kernels: Any, **params: Any) -> list[Entry]:
    """Return the entries, with these parameters set in a copy of every "table" kernel.

    If `kernels` is a `SomeViews`, the result is too, since that type affects the fit.
    """
    entries = parse(kernels)
    for index, entry in enumerate(entries):
        if entry.is_table:
            entries[index] = entry._replace(kernel=as_kernel(entry.kernel).set_params(**params))
    return SomeViews(entries) if isinstance(kernels, SomeViews) else entries


def _is_named(item: Any) -> bool:
    """Tell whether an item of `kernels` is (name, kernel) or (name, kernel, columns)."""
    return isinstance(item, tuple | list) and len(item) in (2, 3) and isinstance(item[0], str)


def _default_name(kernel: Any) -> str:
    """Return the name of an unnamed entry: the word that was given, or the kernel's class."""
    return kernel if isinstance(kernel, str) else type(kernel).__name__.lower()


def _is_kernel_object(value: Any) -> bool:
    """Tell whether a value in a dict of views is a kernel, and not a selection of columns.

    Both may be plain functions. A kernel k(A, B) takes a second positional argument, while a
    selector of columns takes X alone.
    """
    if not isfunction(value.func if isinstance(value, partial) else value):
        return isinstance(value, Kernel) or is_process_kernel(value)
    # In scikit-learn's kernels, such as rbf_kernel(X, Y=None), the second argument is optional.
    return any(
        arg.kind <= arg.POSITIONAL_OR_KEYWORD and (arg.default is arg.empty or arg.name == "Y")
        for arg in list(signature(value).parameters.values())[1:2]
    )


def check(kernels: Any, reserved: Collection[str]) -> None:
    """Validate the `kernels` parameter, and raise a ValueError at the first mistake.

    The mistakes are: an ambiguous entry, a name that is repeated or that `set_params` could not
    address, no entry other than "drop", and "precomputed" beside other kernels. `reserved` are the
    names of the estimator's own parameters, which an entry of a list may not have.
    """
    entries = parse(kernels)
    if isinstance(kernels, Mapping | DictViews | SomeViews):
        for entry in entries:
            _check_dict_value(entry.name, entry.columns)
    elif isinstance(kernels, list | tuple):
        for entry, item in zip(entries, kernels, strict=True):
            _check_list_item(entry.name, item, reserved)
    for name, count in Counter(entry.name for entry in entries).items():
        if count > 1:
            raise ValueError(f"{count} kernels are named {name!r}. Give each its own name.")
    live = [entry for entry in entries if not entry.is_marked("drop")]
    if not live:
        parameter = "views" if "views" in reserved else "kernels"
        raise ValueError(
            f'{parameter} has no entry that is not "drop". Give one, or keep the default.'
        )
    if len({entry.is_marked("precomputed") for entry in live}) > 1:
        raise ValueError(f'"precomputed" entries cannot stand beside other kernels. {USE_LOOKUP}')


def _check_list_item(name: str, item: Any, reserved: Collection[str]) -> None:
    """Refuse an item of a list of kernels that is ambiguous, or that `set_params` could not name.

    `reserved` are the names of the estimator's own parameters.
    """
    if _is_named(item) and _looks_like_two_kernels(item):
        raise ValueError(
            f"The entry {item!r} would be one {item[1]!r} kernel that is named {name!r}. "
            "For two kernels, list them side by side. To try lists of kernels in turn, give "
            "them to a search. For one kernel, choose a name that is not a kernel's."
        )
    if name in reserved or "__" in name:
        raise ValueError(
            f"The kernel name {name!r} clashes with a parameter of the estimator, or "
            "contains '__'. Choose another name."
        )


def _looks_like_two_kernels(item: tuple | list) -> bool:
    """Tell whether an item such as ["rbf", "linear"] is ambiguous.

    It could be two kernels, or the entry (name, kernel) of a linear kernel that is named "rbf". An
    item such as ("rbf", "rbf"), whose words both mean the same kernel, is taken for an entry.
    """
    are_names = len(item) == 2 and all(isinstance(word, str) and word in NAMED for word in item)
    return are_names and NAMED[item[0]] is not NAMED[item[1]]


def _check_dict_value(name: str, columns: Any) -> None:
    """Refuse a value in a dict of views that was read as `columns`, but was meant as a kernel.

    The cases are "precomputed", a Gram matrix, and a list or tuple that holds a kernel object.
    """
    if _single_word(columns) == "precomputed":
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


def _single_word(columns: Any) -> str | None:
    """Return the item of a one-item list of columns as a string, and otherwise None.

    Callers use it to detect a kernel's name that was given where columns were expected.
    """
    return str(columns[0]) if isinstance(columns, list) and len(columns) == 1 else None


def view_columns(entries: list[Entry], X: Any) -> list[Columns]:
    """Return the positions in X of each view's columns, or None for a view of them all."""
    if all(entry.columns is None for entry in entries):  # X may then be a list, with no columns.
        return [None] * len(entries)
    # A view such as {"genes": "rbf"} is a mistake, unless X has a column of that name.
    for name, _, columns in entries:
        word = _single_word(columns)
        if (word in NAMED or word == "drop") and word not in column_labels(X):
            raise ValueError(
                f"In the view {name!r}, {word!r} stands for a column, and X has none of that name. "
                f"{_USE_ENTRIES}"
            )
    require_columns({entry.name: entry.columns for entry in entries}, X)
    finder = ColumnFinder(X)
    return [None if e.columns is None else _find(finder, e.name, e.columns) for e in entries]


def stack_positions(entries: list[Entry], stack: Array) -> dict[str, Any]:
    """Return each view's positions on the last axis of a precomputed stack.

    The stack has shape (n_rows, n_rows, n_kernels). A single entry without positions takes all the
    kernels: as one view if it has a name, and as a view each if it is a bare "precomputed".
    """
    depth = stack.shape[2]
    if len(entries) == 1 and entries[0].columns is None:
        if entries[0].name != "precomputed":
            return {entries[0].name: range(depth)}
        return {name: [k] for k, name in enumerate(member_names(["precomputed"], [depth]))}
    # One row of the stack is a table with a column for each kernel, so they are selected as
    # columns.
    finder = ColumnFinder(stack[0])
    for entry in entries:
        with naming_errors(entry.name):
            if entry.columns is None:
                raise ValueError('Give its positions on the last axis: (name, "precomputed", [0]).')
    return {e.name: np.atleast_1d(_find(finder, e.name, e.columns, "kernels")) for e in entries}


def _find(finder: ColumnFinder, name: str, selection: Any, kind: str = "columns") -> Any:
    """Return the positions that the view `name` selects, and refuse an empty selection.

    `kind` is what the message calls the things that are selected.
    """
    with naming_errors(name):
        if (positions := finder.find(selection)) == ():
            raise ValueError(f'Its entry selects no {kind}. Check the selection, or use "drop".')
    return positions


def refuse_precomputed(views: Any, reader: str) -> None:
    """Raise a ValueError if any of the `views` is "precomputed", for a caller that needs a table.

    `reader` is the name of that estimator or function, for the message.
    """
    if is_precomputed(views):
        raise ValueError(f'{reader} takes a table, and no "precomputed" stack. {USE_LOOKUP}')


def nested_parameters(kernels: Any) -> dict[str, Any]:
    """Return what `get_params` adds for a list of kernels, as a ``Pipeline`` does for its steps.

    Each entry's kernel is under its name, and that kernel's parameters under ``name__parameter``.
    """
    parameters = {}
    for name, kernel, _ in parse(kernels) if isinstance(kernels, list | tuple) else ():
        parameters[name] = kernel
        if (owner := _configurable(kernel)) is not None:
            parameters |= {f"{name}__{key}": value for key, value in owner.get_params().items()}
    return parameters


def with_parameters(kernels: Any, parameters: dict[str, Any], reserved: Collection[str]) -> Any:
    """Do the part of `set_params` that addresses entries, and return the new value of `kernels`.

    The keys ``name`` and ``name__parameter`` are applied, and removed from `parameters`. The
    caller's list and kernels are not modified. `reserved` are the names of the estimator's own
    parameters, which are never read as entries' names.

    Keys such as ``kernels__gamma`` address a single kernel, and are left for scikit-learn to set.
    For them, a string such as "rbf" is converted to the kernel object, which has parameters.
    """
    if any(key.startswith("kernels__") for key in parameters):
        if (owner := _configurable(kernels)) is None:
            raise ValueError(
                f"kernels={reprlib.repr(kernels)} has no parameters of its own. Those of an entry "
                "in a list are set by its name, as in name__gamma."
            )
        return owner
    if not parameters or not isinstance(kernels, list | tuple):
        return kernels
    items, is_changed = [], False
    for item, (name, old, _) in zip(kernels, parse(kernels), strict=True):
        kernel = old if name in reserved else _changed_kernel(name, old, parameters)
        is_changed |= kernel is not old
        # Every entry gets an explicit name, since a default name would change with the kernel's
        # class.
        item = (name, kernel, *(item[2:] if _is_named(item) else ()))
        # Explicit columns of None keep ("rbf", "linear") from being refused as ambiguous.
        items.append((*item, None) if kernel is not old and _looks_like_two_kernels(item) else item)
    return items if is_changed else kernels


def _changed_kernel(name: str, kernel: Any, parameters: dict[str, Any]) -> Any:
    """Return one entry's kernel after `set_params`, and remove the keys for it from `parameters`.

    The key ``name`` replaces the kernel, and ``name__parameter`` sets a parameter in a copy of it.
    If nothing changes the same object is returned, so ``set_params(**get_params())`` has no effect.
    """
    kernel = parameters.pop(name, kernel)
    keys = [key for key in parameters if key.startswith(f"{name}__")]
    if not keys:
        return kernel
    if (owner := _configurable(kernel)) is None:
        raise ValueError(f"Kernel {name!r} has no parameters, so {keys} cannot be set.")
    nested = {key.removeprefix(f"{name}__"): parameters.pop(key) for key in keys}
    current = owner.get_params()
    is_same = all(key in current and current[key] is value for key, value in nested.items())
    return kernel if is_same else clone(owner).set_params(**nested)


def _configurable(kernel: Any) -> Any:
    """Return the kernel as an object that has `get_params`, or None if it has no parameters."""
    if isinstance(kernel, str) and kernel in NAMED:
        return as_kernel(kernel)
    return kernel if hasattr(kernel, "get_params") and not isinstance(kernel, type) else None
