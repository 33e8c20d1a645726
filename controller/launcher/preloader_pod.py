"""A preloader's Pod, and under DRA its ResourceClaim."""

import json
import re
from collections.abc import Collection, Iterable

import msgspec

from controller.launcher.hashing import index_of
from controller.launcher.inheritance import (
    inherited_annotations,
    inherited_labels,
    inherited_security,
)
from controller.launcher.template import Template, pinned, tolerations_of
from controller.model import names
from controller.model.devices import NVIDIA_DRIVER
from controller.model.fields import Json
from controller.model.limit_ranges import LimitRange, fit
from controller.model.nodes import Node, Toleration
from controller.model.placements import KUEUE_QUEUE, QUEUE_LABELS, Placement
from controller.model.preload_jobs import Job
from controller.model.preloads import JOB_VARIABLE
from controller.model.quantity import UNIT, format_nanos

REPORT_PATH = "/dev/termination-log"
# A selector that raises an error stops the allocation, so each lookup is guarded.
_ATTRIBUTES = f'device.attributes["{NVIDIA_DRIVER}"]'
_BY_UUID = (
    f'device.driver == "{NVIDIA_DRIVER}" && "uuid" in {_ATTRIBUTES} && {_ATTRIBUTES}.uuid in '
)
# Long enough for a launcher to delete an instance, which can take 10 s.
_GRACE_SECONDS = 30
_MILLI, _MEBI = UNIT // 1000, 2**20 * UNIT
_STORAGE = "ephemeral-storage"
# No flavor is told by these: they change on a running node, or come by the hundred.
_MINOR_LABEL = re.compile(
    r"feature\.node\.kubernetes\.io/cpu-|nvidia\.com/.*(deploy|state|timestamp)"
)


def selecting_uuids(uuids: Iterable[str]) -> str:
    """Returns a CEL expression for these NVIDIA devices."""
    return f"{_BY_UUID}[{','.join(sorted(map(json.dumps, uuids)))}]"


def placement_like(template: Template, admitted: tuple[Toleration, ...]) -> Placement:
    """For a model that has had no requester. Its launchers show what the nodes need.

    `admitted` are their tolerations after admission, if a dry run has shown them.
    """
    spec, labels = template.pod["spec"], template.pod["metadata"]["labels"]
    return Placement(
        scheduler=spec.get("schedulerName", ""),
        runtime_class=spec.get("runtimeClassName", ""),
        queue=tuple((name, labels[name]) for name in QUEUE_LABELS if name in labels),
        tolerations=admitted or tolerations_of(template.pod),
    )


def preloader_pod(
    job: Job,
    placement: Placement,
    owner: Json,
    runs: Json,
    *,
    claims: bool,
    template: Template | None = None,
    node: Node | None = None,
    limit_ranges: Collection[LimitRange] = (),
) -> Json:
    """Builds a Pod that is scheduled like the model's requesters, and admitted like its launchers.

    `runs` has the image, and the Pod's priority class and pull secrets.
    """
    launcher = template.pod["spec"] if template else {}
    containers = launcher.get("containers", [])
    index = index_of(containers, names.INFERENCE_CONTAINER)
    server = {} if index is None else containers[index]
    resources = _resources(0 if claims else job.gpus, server, limit_ranges)
    claim = {"name": "gpu", "resourceClaimName": job.name}
    if job.gpus and claims:
        resources["claims"] = [{"name": claim["name"]}]
    spec = {
        "containers": [_container(runs["image"], resources, server)],
        # After a crash it keeps its GPUs, and so can finish or remove its instance.
        "restartPolicy": "OnFailure",
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
        # As PID 1 it would lose a SIGTERM that came before its handler, and be killed in mid-load.
        "shareProcessNamespace": True,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
        | inherited_security(launcher.get("securityContext", {})),
        # Nothing opens this gate, so no Service routes to the Pod, whichever labels it selects by.
        "readinessGates": [{"conditionType": names.OURS + "never-ready"}],
        # No new node can have this name, so no autoscaler adds one for the Pod.
        "affinity": pinned({}, job.node),
    }
    secrets = [each.get("name") for each in launcher.get("imagePullSecrets", ())]
    secrets = list(dict.fromkeys(filter(None, (*runs["imagePullSecrets"], *secrets))))
    optional = {
        "priorityClassName": runs["priorityClassName"],
        "imagePullSecrets": [{"name": name} for name in secrets],
        "serviceAccountName": launcher.get("serviceAccountName"),
        "schedulerName": placement.scheduler,
        "runtimeClassName": placement.runtime_class,
        "tolerations": msgspec.to_builtins(placement.tolerations),
        "nodeSelector": node and _node_selector(node, placement, launcher),
        "resourceClaims": [claim] if "claims" in resources else None,
    }
    spec |= {field: value for field, value in optional.items() if value}
    metadata = _metadata(job, placement, owner, template.pod["metadata"] if template else {})
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _metadata(job: Job, placement: Placement, owner: Json, launcher: Json) -> Json:
    labels = {**dict(placement.queue), names.PRELOADER: "true", names.MANAGED_BY: names.PROGRAM}
    annotations = {
        names.PRELOAD_JOB: msgspec.json.encode(job).decode(),
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "true",
    }
    return {
        "name": job.name,
        "labels": inherited_labels(launcher.get("labels", {})) | labels,
        "annotations": inherited_annotations(launcher.get("annotations", {})) | annotations,
        # A plain drain refuses a Pod that has no controller.
        "ownerReferences": [{"apiVersion": names.API_VERSION, **owner, "controller": True}],
    }


def _container(image: str, resources: Json, server: Json) -> Json:
    job_field = {"fieldRef": {"fieldPath": f"metadata.annotations['{names.PRELOAD_JOB}']"}}
    container = {
        "name": "preloader",
        "image": image,
        "command": [names.PROGRAM, "preload", f"--report={REPORT_PATH}"],
        "env": [
            {"name": JOB_VARIABLE, "valueFrom": job_field},
            # The container runtime then mounts nvidia-smi.
            {"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "utility"},
        ],
        "terminationMessagePath": REPORT_PATH,
        "resources": resources,
        "securityContext": {
            **inherited_security(server.get("securityContext", {})),
            "privileged": False,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    # No policy requires another, and `Never` would be true only of the launchers' image.
    if server.get("imagePullPolicy") == "Always":
        container["imagePullPolicy"] = "Always"
    return container


def _resources(gpus: int, server: Json, ranges: Collection[LimitRange]) -> Json:
    wanted = {"cpu": (10 * _MILLI, 250 * _MILLI), "memory": (64 * _MEBI, 128 * _MEBI)}
    # Only where admission may require it, as Kueue admits no resource that its queue lacks.
    bounded = (bound.resource for each in ranges for bound in each.bounds)
    if _STORAGE in (*bounded, *server.get("resources", {}).get("limits", ())):
        wanted[_STORAGE] = _MEBI, 64 * _MEBI
    fitted = fit(wanted, ranges)
    if gpus:
        # A range that rules this number out must refuse the Pod, which has no use for another.
        fitted[names.NVIDIA_GPU] = gpus * UNIT, gpus * UNIT
    return {
        "requests": {name: format_nanos(request) for name, (request, _) in fitted.items()},
        "limits": {name: format_nanos(limit) for name, (_, limit) in fitted.items()},
    }


def _node_selector(node: Node, placement: Placement, launcher: Json) -> dict[str, str]:
    """Returns the node's labels that admission may look for.

    Kueue picks a flavor by the selector and ignores a pin by name. We cannot tell which labels its
    flavors use, so a Pod in one of its queues names nearly all.
    """
    keys = {*launcher.get("nodeSelector", ()), *dict(placement.node_selector)}
    if KUEUE_QUEUE in dict(placement.queue):
        keys |= {key for key in node.labels if not _MINOR_LABEL.match(key)}
    return {key: value for key, value in node.labels.items() if key in keys}


def preloader_claim(job: Job, *, aimed: bool) -> Json:
    """Whoever sends it makes the Pod its owner."""
    request: Json = {"deviceClassName": NVIDIA_DRIVER, "count": job.gpus}
    if aimed and job.expected:
        request["selectors"] = [{"cel": {"expression": selecting_uuids(job.expected)}}]
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": job.name, "labels": {names.MANAGED_BY: names.PROGRAM}},
        "spec": {"devices": {"requests": [{"name": "gpu", "exactly": request}]}},
    }
