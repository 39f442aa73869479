"""The format of pickled models."""

from typing import Any

FORMAT_VERSION = 1
_KEY = "_skmkl_format_version"


def check_format(version: int) -> int:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format version {version} by a newer release of skmkl, and "
            f"this release reads formats up to {FORMAT_VERSION}. Upgrade skmkl, or fit it again."
        )
    return version


class _Version(int):
    """Unpickled first, so that a newer model is refused before its unknown classes are sought."""

    def __reduce__(self) -> tuple:
        return check_format, (int(self),)


def stamp(state: dict[str, Any]) -> dict[str, Any]:
    return {_KEY: _Version(FORMAT_VERSION), **state}


def migrate(state: dict[str, Any]) -> dict[str, Any]:
    """The state in the current format. A change of format adds its step here."""
    state = dict(state)
    check_format(state.pop(_KEY, FORMAT_VERSION))
    return state
