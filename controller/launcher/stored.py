"""What the API server does to a template when it stores one under FMA's CRD, or ours.

FMA hashes the stored template. So these defaults are part of the hash, our CRD must have exactly
the same ones, and a template read from a file needs them before it is compared with a live one.
"""

from collections.abc import Iterator
from typing import Any

from controller.launcher.layout import LIST, MAP, POINTER, structs
from controller.model.fields import Json

DEFAULTS: dict[str, dict[str, object]] = {
    "AzureDiskVolumeSource": {"fsType": "ext4", "readOnly": False},
    "ContainerPort": {"protocol": "TCP"},
    "FileKeySelector": {"optional": False},
    "GRPCAction": {"service": ""},
    "ISCSIVolumeSource": {"iscsiInterface": "default"},
    "RBDVolumeSource": {"keyring": "/etc/ceph/keyring", "pool": "rbd", "user": "admin"},
    "ScaleIOVolumeSource": {"fsType": "xfs", "storageMode": "ThinProvisioned"},
}

PRUNED = "ObjectMeta"
"""The schema gives the metadata of a volume claim template no fields, so all are dropped."""


def stored_template(template: Json) -> Json:
    metadata = template.get("metadata")
    if isinstance(metadata, dict):
        metadata = {part: as_stored(value, MAP + "string") for part, value in metadata.items()}
    return {"metadata": metadata, "spec": as_stored(template.get("spec"), "PodSpec")}


def as_stored(value: Any, go_type: str) -> Any:
    """Unknown fields and values of the wrong type pass through, to be reported later."""
    go_type = go_type.removeprefix(POINTER)
    if go_type.startswith(LIST) and isinstance(value, list):
        return [as_stored(item, go_type.removeprefix(LIST)) for item in value]
    if go_type.startswith(MAP) and isinstance(value, dict):
        return {key: item for key, item in value.items() if item is not None}
    if go_type not in structs() or not isinstance(value, dict):
        return value
    if go_type == PRUNED:
        return {}
    types = {field.name: field.type for field in structs()[go_type]}
    given = {k: as_stored(item, types.get(k, "")) for k, item in value.items() if item is not None}
    return DEFAULTS.get(go_type, {}) | given


def unknown_fields(value: Any, path: str, go_type: str = "PodSpec") -> Iterator[str]:
    """Typos in a file, or fields that a CRD newer than our table has stored."""
    go_type = go_type.removeprefix(POINTER)
    if go_type.startswith(LIST) and isinstance(value, list):
        for index, item in enumerate(value):
            yield from unknown_fields(item, f"{path}[{index}]", go_type.removeprefix(LIST))
    elif go_type in structs() and isinstance(value, dict):
        types = {field.name: field.type for field in structs()[go_type]}
        for name, item in value.items():
            if name in types:
                yield from unknown_fields(item, f"{path}.{name}", types[name])
            else:
                yield f"{path}.{name[:80]}"
