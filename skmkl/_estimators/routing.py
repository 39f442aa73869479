"""The metadata that a splitter or a scorer requests, when scikit-learn routes it."""

from typing import Any

from sklearn import get_config
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object


def _requests(consumer: Any, method: str) -> dict[str, Any]:
    routing = get_routing_for_object(consumer)
    return getattr(routing, method).requests if isinstance(routing, MetadataRequest) else {}


def requested_names(consumer: Any, method: str) -> dict[str, str]:
    """For each argument that the method requests, the name under which it is passed to `fit`."""
    return {
        argument: argument if alias is True else alias
        for argument, alias in _requests(consumer, method).items()
        if alias is True or (isinstance(alias, str) and alias.isidentifier())
    }


def routed(consumer: Any, method: str, metadata: dict[str, Any], usual: str) -> dict[str, Any]:
    """The method's arguments. It gets the `usual` one unless it declines or renames it."""
    names = {usual: usual}
    if get_config()["enable_metadata_routing"]:
        names = names if _requests(consumer, method).get(usual) is None else {}
        names |= requested_names(consumer, method)
    found = {argument: metadata.get(name) for argument, name in names.items()}
    return {argument: value for argument, value in found.items() if value is not None}
