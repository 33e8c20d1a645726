"""A LauncherConfig's Pod, built once per revision and then specialised to each node."""

import copy
import math
from typing import TypeGuard

import msgspec
from msgspec import Struct

from controller.launcher import hashing, kai
from controller.launcher.claims import release_claims
from controller.launcher.fixed_parts import add_fixed_parts
from controller.launcher.stored import unknown_fields
from controller.launcher.versions import V0_6, FmaVersion
from controller.model import names
from controller.model.accelerators import Accelerators
from controller.model.configs import Config
from controller.model.fields import InvalidError, Json
from controller.model.names import NVIDIA_GPU, Key
from controller.model.nodes import Toleration
from controller.model.pod_groups import group_name
from controller.model.pods import Launcher
from controller.model.quantity import parse_quantity

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class Template(Struct, frozen=True):
    hash: str
    """As FMA v0.6 computes it. It identifies the template, whichever version runs."""
    pod: Json
    """Shared by every Pod built from it, so it is never changed."""
    gang: kai.Gang | None = None
    warnings: tuple[str, ...] = ()
    hashes: hashing.Hashes = {}

    @property
    def config(self) -> str:
        """The config whose name its launchers carry."""
        return str(self.pod["metadata"]["labels"][names.CONFIG_NAME])


def build_template(
    config: Config, accelerators: Accelerators, kai_scheduler: str = kai.DEFAULT_SCHEDULER
) -> Template:
    if config.error:
        raise InvalidError(config.error)
    pod = hashing.canonical_pod(config)
    hashes = hashing.template_hashes(pod)
    digest = hashes[V0_6.name]

    # The hash is taken. Nothing below can alter it.
    spec = pod["spec"]
    index = hashing.index_of(spec.get("containers", []), names.INFERENCE_CONTAINER)
    if index is None:
        raise InvalidError(
            f'spec.podTemplate.spec.containers: none is named "{names.INFERENCE_CONTAINER}"'
        )
    server = spec["containers"][index]
    pod["metadata"].setdefault("annotations", {})[names.TEMPLATE_HASH] = digest
    add_fixed_parts(spec, server)
    # The share goes second: it removes a key that the first step adds.
    warnings = (*release_claims(spec, server, accelerators), *kai.prepare_share(pod))
    warnings += tuple(
        f"{path} is not a Pod field that we know, so it is left out of launchers and their hash"
        for path in unknown_fields(config.pod_template["spec"], "spec.podTemplate.spec")
    )
    gang = kai.gang_of(config, pod, kai_scheduler)
    return Template(digest, hashing.encode_pod(pod), gang, warnings, hashes)


def with_gpu_limit(template: Template) -> Template:
    """Mends FMA's Pod for a server that has requests and no limits.

    FMA gives that one a GPU request with no limit, which the API server rejects even at zero.
    """
    containers = template.pod["spec"]["containers"]
    index = hashing.index_of(containers, names.INFERENCE_CONTAINER)
    resources = containers[index]["resources"]
    if "limits" in resources or NVIDIA_GPU not in resources.get("requests", ()):
        return template
    pod = copy.deepcopy(template.pod)
    pod["spec"]["containers"][index]["resources"]["limits"] = {NVIDIA_GPU: "0"}
    warning = (
        f"container {names.INFERENCE_CONTAINER} has requests but no limits, so the API server "
        f"rejects the launchers that FMA's binder creates; ours get a {NVIDIA_GPU} limit of 0"
    )
    return msgspec.structs.replace(template, pod=pod, warnings=(*template.warnings, warning))


def launcher_pod(
    template: Template, node: str, hostname: str | None, name: str = "", version: FmaVersion = V0_6
) -> Json:
    """`hostname` is the node's hostname label, if it has one."""
    metadata = hashing.as_owned_in(version, template.pod)["metadata"]
    spec = dict(template.pod["spec"])
    label = names.node_label(node)
    metadata["labels"] = metadata["labels"] | {names.NODE_NAME: label}
    notes = metadata["annotations"] = dict(metadata["annotations"])
    digest = notes[names.TEMPLATE_HASH] = template.hashes[version.name]
    notes[names.CONFIG_HASH] = hashing.config_hash(digest, node)
    if label != node:
        notes[names.FULL_NODE_NAME] = node
    if template.gang:
        key = Key(metadata.get("namespace", ""), node, template.config)
        notes[names.POD_GROUP] = group_name(key, template.gang.fingerprint)
        notes[kai.SKIP_GROUPER] = "true"
    if name:
        metadata["name"] = name

    selector = dict(spec.pop("nodeSelector", {}))
    selector.pop(names.HOSTNAME, None)
    if hostname is not None:
        selector[names.HOSTNAME] = hostname
    if selector:
        spec["nodeSelector"] = selector
    if hostname != node:
        spec["affinity"] = pinned(spec.get("affinity", {}), node)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": {}}


def is_built_from(pod: object, template: Template, key: Key) -> TypeGuard[Launcher]:
    """Whether a Pod that has been through admission still counts for its key."""
    return (
        isinstance(pod, Launcher)
        and pod.key == key
        and pod.config_hash == hashing.config_hash(template.hash, key.node)
    )


def hostname_warning(node: str, hostname: str | None) -> str:
    if hostname == node:
        return ""
    has = "no hostname label" if hostname is None else f"the hostname label {hostname}"
    return (
        f"node {node} has {has}: our launchers are pinned to it by name, but those that "
        "FMA's binder creates will not schedule there"
    )


def memory_limit(template: Template) -> float:
    """Returns that of the container in which models sleep, in billionths."""
    containers = template.pod["spec"]["containers"]
    server = containers[hashing.index_of(containers, names.INFERENCE_CONTAINER)]
    limit = server.get("resources", {}).get("limits", {}).get("memory")
    return parse_quantity(limit).nanos if limit else math.inf


def tolerations_of(pod: Json) -> tuple[Toleration, ...]:
    return msgspec.convert(pod["spec"].get("tolerations", ()), tuple[Toleration, ...])


def pinned(affinity: Json, node: str) -> Json:
    """Terms are ORed, so the node's name goes into each of them."""
    pin = {"key": "metadata.name", "operator": "In", "values": [node]}
    node_affinity = affinity.get("nodeAffinity", {})
    terms = node_affinity.get(_REQUIRED, {}).get("nodeSelectorTerms") or [{}]
    pinned = [term | {"matchFields": [*term.get("matchFields", ()), pin]} for term in terms]
    return affinity | {"nodeAffinity": node_affinity | {_REQUIRED: {"nodeSelectorTerms": pinned}}}
