"""What the API server does to a template when it stores one under FMA's CRD, or ours.

FMA hashes the stored template. So these defaults are part of the hash, our CRD must have exactly
the same ones, and a template read from a file needs them before it is compared with a live one.
"""

from typing import Any

from controller.launcher.layout import LIST, POINTER, structs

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


def as_stored(value: Any, go_type: str = "PodSpec") -> Any:
    """A value of the wrong type passes through, for the decoder to report."""
    go_type = go_type.removeprefix(POINTER)
    if go_type.startswith(LIST) and isinstance(value, list):
        return [as_stored(item, go_type.removeprefix(LIST)) for item in value]
    if go_type not in structs() or not isinstance(value, dict):
        return value
    if go_type == PRUNED:
        return {}
    return DEFAULTS.get(go_type, {}) | {
        field.name: as_stored(value[field.name], field.type)
        for field in structs()[go_type]
        if value.get(field.name) is not None
    }
