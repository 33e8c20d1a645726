"""A preloader's Pod, and under DRA its ResourceClaim."""

import json
from collections.abc import Iterable

import msgspec

from controller.launcher.template import Template, pinned, tolerations_of
from controller.model import names
from controller.model.devices import NVIDIA_DRIVER
from controller.model.fields import Json
from controller.model.nodes import Toleration
from controller.model.placements import QUEUE_LABELS, Placement
from controller.model.preloads import JOB_VARIABLE, Job

REPORT_PATH = "/dev/termination-log"
# A selector that raises an error stops the allocation, so each lookup is guarded.
_ATTRIBUTES = f'device.attributes["{NVIDIA_DRIVER}"]'
_BY_UUID = (
    f'device.driver == "{NVIDIA_DRIVER}" && "uuid" in {_ATTRIBUTES} && {_ATTRIBUTES}.uuid in '
)
# Long enough for a launcher to delete an instance, which can take 10 s.
_GRACE_SECONDS = 30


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


def preloader_pod(job: Job, placement: Placement, owner: Json, runs: Json, *, claims: bool) -> Json:
    """`runs` has the image, and the Pod's priority class and pull secrets."""
    resources: Json = {"requests": {"cpu": "10m", "memory": "64Mi"}}
    resources["limits"] = {"cpu": "1", "memory": "128Mi"}
    claim = {"name": "gpu", "resourceClaimName": job.name}
    if job.gpus and claims:
        resources["claims"] = [{"name": claim["name"]}]
    elif job.gpus:
        resources["limits"][names.NVIDIA_GPU] = str(job.gpus)
    job_field = {"fieldRef": {"fieldPath": f"metadata.annotations['{names.PRELOAD_JOB}']"}}
    container = {
        "name": "preloader",
        "image": runs["image"],
        "command": [names.PROGRAM, "preload", f"--report={REPORT_PATH}"],
        "env": [
            {"name": JOB_VARIABLE, "valueFrom": job_field},
            # The container runtime then mounts nvidia-smi.
            {"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "utility"},
        ],
        "terminationMessagePath": REPORT_PATH,
        "resources": resources,
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    spec = {
        "containers": [container],
        # After a crash it keeps its GPUs, and so can finish or remove its instance.
        "restartPolicy": "OnFailure",
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
        # As PID 1 it would lose a SIGTERM that came before its handler, and be killed in mid-load.
        "shareProcessNamespace": True,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        # No new node can have this name, so no autoscaler adds one for the Pod.
        "affinity": pinned({}, job.node),
    }
    optional = {
        "priorityClassName": runs["priorityClassName"],
        "imagePullSecrets": [{"name": name} for name in runs["imagePullSecrets"]],
        "schedulerName": placement.scheduler,
        "runtimeClassName": placement.runtime_class,
        "tolerations": msgspec.to_builtins(placement.tolerations),
        "resourceClaims": [claim] if "claims" in resources else None,
    }
    labels = {names.PRELOADER: "true", names.MANAGED_BY: names.PROGRAM}
    metadata = {
        "name": job.name,
        "labels": dict(placement.queue) | labels,
        "annotations": {
            names.PRELOAD_JOB: msgspec.json.encode(job).decode(),
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "true",
        },
        # A plain drain refuses a Pod that has no controller.
        "ownerReferences": [{"apiVersion": names.API_VERSION, **owner, "controller": True}],
    }
    spec |= {field: value for field, value in optional.items() if value}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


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
