"""Stand-ins for objects whose decoder has failed.

Such an object still exists. To leave it out would read as its deletion, and cost its launchers. Its
stand-in is a record that halts it and carries the error, as that of an invalid object does.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct, structs

from controller.model import names
from controller.model.configs import Config, ConfigOptions
from controller.model.fields import Json
from controller.model.nodes import Node, Taint
from controller.model.pods import Launcher
from controller.model.population_policies import Policy
from controller.model.server_configs import PreloadOptions, ServerConfig
from controller.model.wire import Metadata, split_custom

UNREADABLE = Taint(names.OURS + "unreadable", effect="NoSchedule")
"""Marks the stand-in of a node. It is never written."""

_SAY_WHAT_A_POD_IS = (
    *(names.REQUESTER, names.SERVER_CONFIG, names.SIGNATURE, names.POD_GROUP),
    *(names.TEMPLATE_HASH, names.CONFIG_HASH, names.FULL_NODE_NAME),
)
_NULL = Raw(b"null")

Decode = Callable[[Raw], Any]


class _Object(Struct, omit_defaults=True):
    metadata: Json
    spec: Raw = _NULL
    status: Raw = _NULL


def stand_in(plural: str, decode: Decode, encoded: Raw, old: Any, error: str) -> Any:
    """Returns the record to use for an object of that resource. `old` is its last, if any."""
    problem = f"it cannot be read, so it is left as it is: {error}"
    match plural:
        case "launcherpopulationpolicies":
            meta, _, status = split_custom(encoded)
            return Policy(meta, status, None, (problem,), None)
        case "launcherconfigs":
            meta, _, status = split_custom(encoded)
            return Config(meta, status, error=problem, options=_config_options(meta, old))
        case "inferenceserverconfigs":
            model: ServerConfig | None = _decode_part(decode, encoded) or old
            return model and structs.replace(model, preload=PreloadOptions(errors=(problem,)))
        case "nodes":
            return _node(decode, encoded, old, problem)
        case "pods":
            return _decode_part(decode, encoded, _SAY_WHAT_A_POD_IS) or _pod(decode, encoded, old)
    return old


def _config_options(meta: Metadata, old: Config | None) -> ConfigOptions:
    """A next config must stay one, or its staged launchers would count as abandoned."""
    known = old.options if old else ConfigOptions()
    return structs.replace(known, next_for=meta.annotations.get(names.NEXT_FOR))


def _node(decode: Decode, encoded: Raw, old: Node | None, problem: str) -> Node:
    node: Node | None = old or _decode_part(decode, encoded)
    if node is None:
        meta = msgspec.json.decode(encoded, type=_Object).metadata
        node = Node(meta["name"], meta.get("labels", {}), {})
    taints = tuple(dict.fromkeys((*node.taints, UNREADABLE)))
    return structs.replace(
        node, taints=taints, draining=False, bad_memory_budget=True, warnings=(problem,)
    )


def _pod(decode: Decode, encoded: Raw, old: Any) -> Any:
    """A launcher whose state is unknown counts as bound, as a bound one is never deleted."""
    pod = _decode_part(decode, encoded, _SAY_WHAT_A_POD_IS, metadata_only=True)
    if isinstance(pod, Launcher):
        return structs.replace(pod, requester=pod.requester or "unknown")
    return old


def _decode_part(
    decode: Decode, encoded: Raw, annotations: tuple[str, ...] = (), *, metadata_only: bool = False
) -> Any:
    """Decodes the object with only these annotations. Returns None if that fails too."""
    with suppress(Exception):
        item = msgspec.json.decode(encoded, type=_Object)
        given = item.metadata.get("annotations", {})
        item.metadata["annotations"] = {name: given[name] for name in annotations if name in given}
        return decode(Raw(msgspec.json.encode(_Object(item.metadata) if metadata_only else item)))
    return None
