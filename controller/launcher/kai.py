"""What the KAI Scheduler needs of a launcher: GPU shares that it accepts, and gang settings."""

import hashlib
import re
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from controller.launcher.claims import resource_maps
from controller.launcher.hashing import all_containers, owner_reference
from controller.model import names
from controller.model.annotations import SWITCH, read_option
from controller.model.configs import Config
from controller.model.fields import InvalidError, Json, invalid
from controller.model.names import NVIDIA_GPU, Key
from controller.model.placements import KAI_QUEUE
from controller.model.pod_groups import group_name

DEFAULT_SCHEDULER = "kai-scheduler"
SKIP_GROUPER = "kai.scheduler/skip-podgrouper"

_NODE_POOL = "kai.scheduler/node-pool"
_PREEMPTIBILITY = "kai.scheduler/preemptibility"
_PREEMPTIBILITIES = ("preemptible", "non-preemptible")
_ANNOTATIONS = "spec.podTemplate.metadata.annotations"
_POSITIVE_INTEGER = re.compile(r"0*[1-9][0-9]{0,17}")
_SHARES = {
    "gpu-fraction": (re.compile(r"0*\.0*[1-9][0-9]*"), 'a decimal between 0 and 1, such as "0.5"'),
    "gpu-memory": (_POSITIVE_INTEGER, 'a positive number of MiB, such as "4096"'),
    "gpu-fraction-num-devices": (_POSITIVE_INTEGER, "a positive whole number"),
}


class Gang(Struct, frozen=True):
    """What all PodGroups of a config have in common."""

    spec: Mapping[str, str | None]
    node_pool: str | None
    owner: Json
    fingerprint: str


def prepare_share(pod: Json) -> list[str]:
    """Checks a GPU share on the template and makes the Pod admissible. Returns warnings."""
    annotations = pod["metadata"]["annotations"]
    present = [name for name in _SHARES if name in annotations]
    if not present:
        return []
    for name in present:
        pattern, expected = _SHARES[name]
        if not pattern.fullmatch(annotations[name]):
            raise invalid(f"{_ANNOTATIONS}[{name}]", annotations[name], f"is not {expected}")
    if ("gpu-fraction" in present) == ("gpu-memory" in present):
        raise InvalidError(f"{_ANNOTATIONS}: KAI takes exactly one of gpu-fraction and gpu-memory")
    for container in all_containers(pod["spec"]):
        for amounts in resource_maps(container):
            # KAI refuses a share beside this key, even at zero.
            amounts.pop(NVIDIA_GPU, None)
    annotations["gpu-fraction-container-name"] = names.INFERENCE_CONTAINER
    return [
        f"the template has {present[0]}, so the GPU is charged twice, to the launcher and to its "
        "requester, and KAI may refuse the binder's own launchers; shares belong on requesters"
    ]


def gang_of(config: Config, pod: Json, scheduler: str) -> Gang | None:
    if not read_option(config.meta.annotations, names.GANG, SWITCH):
        return None
    if (given := pod["spec"].get("schedulerName", "")) != scheduler:
        problem = f'cannot run a gang; {names.GANG} needs "{scheduler}"'
        raise invalid("spec.podTemplate.spec.schedulerName", given, problem)

    labels = pod["metadata"]["labels"]
    preemptibility = labels.get(_PREEMPTIBILITY)
    if preemptibility not in (None, *_PREEMPTIBILITIES):
        path = f"spec.podTemplate.metadata.labels[{_PREEMPTIBILITY}]"
        raise invalid(path, preemptibility, f"is not {' or '.join(_PREEMPTIBILITIES)}")
    priority = labels.get("priorityClassName") or pod["spec"].get("priorityClassName")
    spec = {
        "queue": labels.get(KAI_QUEUE) or "default-queue",
        "priorityClassName": priority or "train",
        "preemptibility": preemptibility,
        # KAI would otherwise delete every member of a short gang, bound launchers included.
        "stalenessGracePeriod": "-1s",
    }
    shared = (spec, labels.get(_NODE_POOL), owner_reference(config))
    return Gang(*shared, hashlib.sha256(msgspec.json.encode(shared)).hexdigest()[:16])


def staged_gang(gang: Gang, template_hash: str) -> Gang:
    """Returns the settings for staged launchers, which must not join the live ones' groups."""
    digest = hashlib.sha256(f"{gang.fingerprint}/{template_hash}".encode()).hexdigest()[:16]
    return msgspec.structs.replace(gang, fingerprint=digest)


def pod_group(gang: Gang, key: Key, min_member: int) -> Json:
    labels = {
        names.MANAGED_BY: names.PROGRAM,
        names.CONFIG_NAME: key.config,
        names.NODE_NAME: names.node_label(key.node),
        _NODE_POOL: gang.node_pool,
    }
    return {
        "apiVersion": "scheduling.run.ai/v2alpha2",
        "kind": "PodGroup",
        "metadata": {
            "name": group_name(key, gang.fingerprint),
            "labels": _present(labels),
            "annotations": {names.FULL_NODE_NAME: key.node, names.GANG_SETTINGS: gang.fingerprint},
            "ownerReferences": [gang.owner],
        },
        "spec": _present({**gang.spec, "minMember": min_member}),
    }


def _present(fields: Mapping[str, object]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
