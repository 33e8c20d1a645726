"""The KAI PodGroups that we own, one for each key of a gang config."""

import msgspec
from msgspec import Struct, field

from controller.model import names
from controller.model.names import Key
from controller.model.wire import Encoded, decode_as, version_number


class Group(Struct, frozen=True):
    key: Key
    name: str
    uid: str
    version: int
    min_member: int
    settings: str = ""
    """A fingerprint of what we last wrote. Comparing fields would loop where KAI prunes one."""
    terminating: bool = False


def group_name(key: Key) -> str:
    return names.shortened(f"launcher-{key.config}-{key.node}", f"{key.config}/{key.node}")


class _Metadata(Struct, rename="camel"):
    name: str
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    deletion_timestamp: str | None = None


class _Spec(Struct, rename="camel"):
    min_member: int = 0


class _Group(Struct):
    metadata: _Metadata
    spec: _Spec = field(default_factory=_Spec)


_DECODER = msgspec.json.Decoder(_Group)


def decode_group(encoded: Encoded) -> Group | None:
    """None for a PodGroup that is not ours."""
    group = decode_as(_DECODER, encoded)
    meta = group.metadata
    node = meta.annotations.get(names.FULL_NODE_NAME, "")
    key = Key(meta.namespace, node, meta.labels.get(names.CONFIG_NAME, ""))
    if meta.name != group_name(key) or meta.labels.get(names.MANAGED_BY) != names.PROGRAM:
        return None
    return Group(
        key,
        meta.name,
        meta.uid,
        version_number(meta.resource_version),
        group.spec.min_member,
        meta.annotations.get(names.GANG_SETTINGS, ""),
        meta.deletion_timestamp is not None,
    )
