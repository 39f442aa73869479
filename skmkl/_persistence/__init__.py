"""The format of pickled models. This is the only module of the package that a pickle names.

An object is saved as a call of `load` with a format version and a tag, followed by its attributes.
Tags never change, so classes and files may be renamed freely. An object of an earlier format is
converted as it is loaded, by the functions in `conversions.py`, so no live class knows of it.
"""

import copyreg
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache, cached_property
from importlib import import_module
from typing import Any, ClassVar, TypeVar

T = TypeVar("T", bound=type)
State = dict[str, Any]
Conversion = Callable[[State], Any]

FORMAT_VERSION = 4
CLASSES: dict[str, type] = {}
_TAGS: dict[type, str] = {}
# These modules are imported on first use, and their tags are unknown until then.
DEFERRED_MODULES: list[str] = []
# For each tag, the conversions of its state, each with the first format that does not need it.
_CONVERSIONS: dict[str, list[tuple[int, Conversion]]] = defaultdict(list)
_VERSION_KEY = "_skmkl_format_version"


def stored(tag: str) -> Callable[[T], T]:
    """Return a class decorator that pickles instances under the tag. A subclass needs its own."""

    def reduce(instance: Any) -> tuple:
        _, (_, *arguments), *state = instance.__reduce_ex__(2)
        return load, (FORMAT_VERSION, tag, *arguments), *state

    def register(cls: T) -> T:
        CLASSES[tag] = cls
        _TAGS[cls] = tag
        copyreg.pickle(cls, reduce)
        return cls

    return register


def check_format(version: int) -> int:
    """Refuse a format that is newer than this release."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format version {version} by a newer release of skmkl, and "
            f"this release reads formats up to {FORMAT_VERSION}. Upgrade skmkl, or fit it again."
        )
    return version


def load(version: int, tag: str, *arguments: Any) -> Any:
    """Return an empty object for the tag, which pickle then fills with the saved attributes."""
    cls: Any = class_to_load(check_format(version), tag)
    return cls.__new__(cls, *arguments)


@cache
def class_to_load(version: int, tag: str) -> type:
    """Return the tagged class, or a stand-in for it if this format's state must be converted."""
    if _conversions(version, tag):
        return type(f"{tag}_of_format_{version}", (_OldObject,), {"version": version, "tag": tag})
    for module in DEFERRED_MODULES:
        if tag not in CLASSES:
            import_module(module)
    if tag not in CLASSES:
        raise ValueError(f"This model holds a {tag!r} from a newer release. Upgrade skmkl.")
    return CLASSES[tag]


def converts(*tags: str, before: int) -> Callable[[Conversion], Conversion]:
    """Register a function that converts the states of these tags from formats before `before`.

    The function returns the new state. If the tag's class is gone, it returns the object that
    takes the old one's place: one from `build`, or a `Retired` for its owner's conversion to read.

    The result takes the stand-in's place by a change of class, which Python refuses if its first
    base is `abc.ABC`. Pickle never calls a conversion for an object that saved no attributes.
    """

    def register(conversion: Conversion) -> Conversion:
        for tag in tags:
            _CONVERSIONS[tag].append((before, conversion))
        return conversion

    return register


def _conversions(version: int, tag: str) -> list[Conversion]:
    """List the conversions that a state of this format needs, the oldest first."""
    steps = sorted(_CONVERSIONS.get(tag, []), key=lambda step: step[0])
    return [conversion for before, conversion in steps if version < before]


def build(version: int, tag: str, /, **state: Any) -> Any:
    """Return the object that loading these attributes in this format would give."""
    built = load(version, tag)
    getattr(built, "__setstate__", vars(built).update)(state)
    return built


class Retired:
    """The attributes of an object whose class is gone. No loaded model keeps one."""

    def __init__(self, state: State) -> None:
        vars(self).update(state)


class _OldObject:
    """A stand-in that receives the state of an earlier format, and turns into today's object."""

    version: ClassVar[int]
    tag: ClassVar[str]

    def __setstate__(self, state: State) -> None:
        result = unpacked(state)
        result.pop(_VERSION_KEY, None)
        for conversion in _conversions(self.version, self.tag):
            result = conversion(result)
        if isinstance(result, dict):
            result = build(FORMAT_VERSION, self.tag, **result)
        self.__class__ = type(result)
        vars(self).update(vars(result))


class _Version(int):
    """A format version that is checked as it is unpickled, before any unknown class is sought."""

    def __reduce__(self) -> tuple:
        return check_format, (int(self),)


class Subclassable:
    """A base for the estimators and kernels, which users may extend.

    A user's subclass has no tag, and is pickled by its name. So the state itself carries the
    format, and is converted as that of the nearest tagged parent would be.
    """

    def __getstate__(self) -> State:
        state = packed(super().__getstate__())  # type: ignore[misc]
        return state if type(self) in _TAGS else {_VERSION_KEY: _Version(FORMAT_VERSION), **state}

    def __setstate__(self, state: State) -> None:
        state = unpacked(state)
        # Up to format 3, a kernel's state did not carry its format.
        version = state.pop(_VERSION_KEY, 3)
        parent = next((cls for cls in type(self).__mro__ if cls in _TAGS), type(self))
        if parent is not type(self) and _conversions(version, _TAGS[parent]):
            state = vars(build(version, _TAGS[parent], **state))
        super().__setstate__(state)  # type: ignore[misc]


class WithoutCaches:
    """A base for classes whose cached properties are not saved, but computed again."""

    def __getstate__(self) -> State:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }


class PlainState:
    """A base for classes that hold users' labels or levels in a dict or a list."""

    def __getstate__(self) -> State:
        return packed(vars(self))

    def __setstate__(self, state: State) -> None:
        vars(self).update(unpacked(state))


@stored("items")
@dataclass
class Items:
    """A dict that is saved as a list of its items."""

    pairs: list[tuple[Any, Any]]


def packed(value: Any) -> Any:
    """Return the value in a form that skops can save, as well as pickle.

    skops writes a dict's keys as JSON strings. It fails on None, silently reads False as True, and
    merges 1 with "1". It cannot load pandas' times either. A label or a level may be any of these.
    """
    if type(value) is list:
        return list(map(packed, value))
    if type(value) is dict:
        pairs = [(packed(key), packed(item)) for key, item in value.items()]
        types = set(map(type, value))
        return dict(pairs) if types <= {str} or types == {int} else Items(pairs)
    if isinstance(value, datetime) and getattr(value, "nanosecond", None) == 0:
        return value.to_pydatetime()  # type: ignore[attr-defined]
    if isinstance(value, timedelta) and getattr(value, "nanoseconds", None) == 0:
        return value.to_pytimedelta()  # type: ignore[attr-defined]
    return value


def unpacked(value: Any) -> Any:
    """Undo `packed`."""
    if type(value) is list:
        return list(map(unpacked, value))
    if type(value) in (dict, Items):
        pairs = value.pairs if isinstance(value, Items) else value.items()
        return {key: unpacked(item) for key, item in pairs}
    return value
