"""The format of pickled models. This is the only module of the package that a pickle names.

An object is saved as a call of `load` with a format version and a tag, followed by its attributes.
Tags never change, so classes and files may be renamed freely. The attributes of an earlier format
are converted as each object is loaded, so no live class needs to know of them.
"""

import copyreg
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property
from importlib import import_module
from typing import Any, ClassVar, TypeVar

T = TypeVar("T", bound=type)
State = dict[str, Any]
Conversion = Callable[[State], State]

FORMAT_VERSION = 4
CLASSES: dict[str, type] = {}
DEFERRED_MODULES: list[str] = []  # those whose tags are unknown until they are imported
# For each tag, the conversions of its state, each with the first format that does not need it.
_CONVERSIONS: dict[str, list[tuple[int, Conversion]]] = defaultdict(list)
_KEY = "_skmkl_format_version"


def check_format(version: int) -> int:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format version {version} by a newer release of skmkl, and "
            f"this release reads formats up to {FORMAT_VERSION}. Upgrade skmkl, or fit it again."
        )
    return version


def load(version: int, tag: str, *arguments: Any) -> Any:
    """Return an empty object for the tag, which pickle then fills with the saved attributes."""
    check_format(version)
    for module in DEFERRED_MODULES:
        if tag not in CLASSES:
            import_module(module)
    if tag not in CLASSES:
        raise ValueError(f"This model holds a {tag!r} from a newer release. Upgrade skmkl.")
    cls: Any = class_to_load(version, tag)
    return cls.__new__(cls, *arguments)


def converts(*tags: str, before: int) -> Callable[[Conversion], Conversion]:
    """Register a function that brings the state of these tags from earlier formats to `before`."""

    def register(conversion: Conversion) -> Conversion:
        for tag in tags:
            _CONVERSIONS[tag].append((before, conversion))
        return conversion

    return register


def _conversions(version: int, tag: str) -> list[Conversion]:
    """List the conversions that a state of this format needs, the oldest first."""
    steps = sorted(_CONVERSIONS.get(tag, []), key=lambda step: step[0])
    return [conversion for before, conversion in steps if version < before]


def converted(version: int, tag: str, state: State) -> State:
    for conversion in _conversions(version, tag):
        state = conversion(state)
    return state


class _OldObject:
    """Receives the state of an earlier format, converts it, and becomes the tagged class."""

    version: ClassVar[int]
    tag: ClassVar[str]

    def __setstate__(self, state: State) -> None:
        from .plain import unpacked

        state = unpacked(state)
        state.pop(_KEY, None)
        state = converted(self.version, self.tag, state)
        self.__class__ = CLASSES[self.tag]
        restore = getattr(self, "__setstate__", vars(self).update)
        restore(state)


@cache
def class_to_load(version: int, tag: str) -> type:
    """Return the tagged class, or a stand-in for it if this format's state must be converted."""
    if not _conversions(version, tag):
        return CLASSES[tag]
    return type(f"{tag}_of_format_{version}", (_OldObject,), {"version": version, "tag": tag})


def stored(tag: str) -> Callable[[T], T]:
    """Pickle a class's instances under a tag. Its subclasses need their own."""

    def reduce(instance: Any) -> tuple:
        _, (_, *arguments), *state = instance.__reduce_ex__(2)
        return load, (FORMAT_VERSION, tag, *arguments), *state

    def register(cls: T) -> T:
        CLASSES[tag] = cls
        copyreg.pickle(cls, reduce)
        return cls

    return register


class _Version(int):
    """Unpickled first, so that a newer model is refused before its unknown classes are sought."""

    def __reduce__(self) -> tuple:
        return check_format, (int(self),)


def stamp(state: State) -> State:
    """The state with its format. A user's subclass is pickled by name, and has no other mark."""
    return {_KEY: _Version(FORMAT_VERSION), **state}


def migrate(state: State, cls: type) -> State:
    """Convert the state of a user's subclass, as that of the estimator which it extends."""
    state = dict(state)
    version = check_format(state.pop(_KEY, FORMAT_VERSION))
    for tag, tagged in CLASSES.items():
        if issubclass(cls, tagged):
            state = converted(version, tag, state)
    return state


class WithoutCaches:
    """A base for classes whose cached properties are not saved, but computed again."""

    def __getstate__(self) -> State:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }
