"""The two hashes by which FMA's binder recognises a launcher. Nothing of ours may enter them."""

import base64
import hashlib
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from controller.launcher import go_json
from controller.launcher.versions import VERSIONS, FmaVersion
from controller.model import names
from controller.model.configs import Config
from controller.model.fields import Json, as_map

_API_ACCESS_VOLUME = re.compile(r"kube-api-access-[a-z0-9]+")
_TEMPLATE = "spec.podTemplate"

Hashes = Mapping[str, str]
"""A template's hash for each FMA version, by the version's name."""


def template_hash(pod: Json) -> str:
    return _digest(hashed_bytes(pod))


def template_hashes(pod: Json) -> Hashes:
    return {name: template_hash(as_owned_in(each, pod)) for name, each in VERSIONS.items()}


def as_owned_in(version: FmaVersion, pod: Json) -> Json:
    """Returns the Pod with the owner reference that this version's binder gives it."""
    flag = {"controller": version.controlling_owner}
    owners = [owner | flag for owner in pod["metadata"]["ownerReferences"]]
    return pod | {"metadata": pod["metadata"] | {"ownerReferences": owners}}


@lru_cache(maxsize=1024)
def config_hash(template: str, node: str) -> str:
    return _digest(f"{template};node={node}".encode())


def hashed_bytes(pod: Json) -> bytes:
    return go_json.to_bytes(encode_pod(pod))


def encode_pod(pod: Json) -> Json:
    return {
        "metadata": go_json.encode(pod["metadata"], "ObjectMeta"),
        "spec": go_json.encode(pod["spec"], "PodSpec"),
        "status": {},
    }


def canonical_pod(config: Config) -> Json:
    """The Pod that is hashed, as `go_json.decode` gives it."""
    template = as_map(config.pod_template, _TEMPLATE)
    given = as_map(template.get("metadata"), f"{_TEMPLATE}.metadata")
    kept = {field: given.get(field) for field in ("labels", "annotations")}
    metadata = go_json.decode(kept, "ObjectMeta", f"{_TEMPLATE}.metadata")
    metadata["generateName"] = f"launcher-{config.meta.name}-"
    metadata["namespace"] = config.meta.namespace
    metadata["ownerReferences"] = [owner_reference(config)]
    metadata["labels"] = metadata.get("labels", {}) | {
        names.COMPONENT: names.LAUNCHER,
        names.CONFIG_NAME: config.meta.name,
        names.SLEEPING: "true",
    }
    spec = go_json.decode(template.get("spec"), "PodSpec", f"{_TEMPLATE}.spec")
    _drop_individual_parts(spec)
    _sort_unordered_lists(spec)
    return {"metadata": metadata, "spec": spec}


def owner_reference(config: Config) -> Json:
    return {
        "apiVersion": names.API_VERSION,
        "kind": "LauncherConfig",
        "name": config.meta.name,
        "uid": config.meta.uid,
        "controller": False,
        "blockOwnerDeletion": False,
    }


def all_containers(spec: Json) -> list[Json]:
    return [*(spec.get("containers") or ()), *spec.get("initContainers", ())]


def index_of(items: list[Json], name: str) -> int | None:
    return next((index for index, item in enumerate(items) if item.get("name") == name), None)


def _digest(data: bytes) -> str:
    return base64.b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def _drop_individual_parts(spec: Json) -> None:
    spec.pop("ephemeralContainers", None)
    volumes = spec.get("volumes", [])
    volume_names = (volume.get("name", "") for volume in volumes)
    token = next(filter(_API_ACCESS_VOLUME.fullmatch, volume_names), None)
    if token is None:
        return
    for items in (volumes, *(each.get("volumeMounts", []) for each in all_containers(spec))):
        if (index := index_of(items, token)) is not None:
            del items[index]


def _sort_unordered_lists(spec: Json) -> None:
    _sort(spec, "volumes", name="")
    _sort(spec, "imagePullSecrets", name="")
    _sort(spec, "tolerations", key="", operator="", value="", effect="")
    for container in all_containers(spec):
        _sort(container, "volumeMounts", name="", mountPath="")
        _sort(container, "ports", name="", containerPort=0, protocol="")
        _sort(container, "envFrom", prefix="")


def _sort(owner: Json, field: str, /, **zeros: Any) -> None:
    owner.get(field, []).sort(key=lambda item: [item.get(by, zero) for by, zero in zeros.items()])
