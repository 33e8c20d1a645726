"""Small objects for the demo and the tests."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID

from controller.sandbox.admin import Json

FMA = "dual-pods.llm-d.ai/"
OURS = "populator.fma.llm-d.ai/"
HOSTNAME = "kubernetes.io/hostname"
LAUNCHERS = "app.kubernetes.io/component=launcher"
SERVER = "inference-server"
IMAGE = "example.test/launcher:1"
ASLEEP = "asleep.populator.fma.llm-d.ai/"
GPU = "nvidia.com/gpu"
GPU_MEMORY = "nvidia.com/gpu.memory"
"""A node's label, in MiB."""
GPU_DRIVER = "gpu.nvidia.com"


def node(
    name: str,
    resources: Mapping[str, object] | None = None,
    labels: Mapping[str, str | None] | None = None,
) -> Json:
    """A label given as None is left off."""
    given = {"cpu": 64, "memory": "512Gi", "pods": 250, **(resources or {})}
    amounts = {resource: str(amount) for resource, amount in given.items()}
    all_labels = {HOSTNAME: name, **(labels or {})}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": {k: v for k, v in all_labels.items() if v is not None},
        },
        "spec": {},
        "status": {
            "capacity": amounts,
            "allocatable": amounts,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


def config(
    name: str,
    image: str = IMAGE,
    container: Json | None = None,
    *,
    annotations: Mapping[str, str] | None = None,
    max_instances: int = 2,
    **spec: Any,
) -> Json:
    """As for a policy, `annotations` are ours, named without their prefix."""
    server = {"name": "inference-server", "image": image, **(container or {})}
    template = {"spec": {"containers": [server], **spec}}
    item = _custom("LauncherConfig", name, {"maxInstances": max_instances, "podTemplate": template})
    return _annotated(item, annotations) if annotations else item


def policy(
    name: str,
    counts: Mapping[str, object],
    labels: Mapping[str, str] | None = None,
    *,
    expressions: list[Json] | None = None,
    ranges: Json | None = None,
    annotations: Mapping[str, str] | None = None,
) -> Json:
    by_label = {"matchLabels": labels or {}, "matchExpressions": expressions or []}
    selector = {"labelSelector": by_label} | ({"allocatableResources": ranges} if ranges else {})
    entries = [{"launcherConfigName": c, "launcherCount": count} for c, count in counts.items()]
    spec = {"enhancedNodeSelector": selector, "countForLauncher": entries}
    return _annotated(_custom("LauncherPopulationPolicy", name, spec), annotations or {})


def server_config(
    name: str,
    launcher_config: str,
    port: int = 8005,
    options: str = "",
    annotations: Mapping[str, str] | None = None,
) -> Json:
    """Two with the same port and options are one model to FMA, whatever their names."""
    server = {"port": port, **({"options": options} if options else {})}
    spec = {"launcherConfigName": launcher_config, "modelServerConfig": server}
    item = _custom("InferenceServerConfig", name, spec)
    return _annotated(item, annotations) if annotations else item


def requester(name: str, node_name: str, model: str) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": {FMA + "inference-server-config": model}},
        "spec": {
            "nodeName": node_name,
            "containers": [{"name": "inference-server", "image": "example.test/requester:1"}],
        },
    }


def gpu_requester(
    name: str,
    model: str,
    *,
    gpus: int = 1,
    claim_template: str = "",
    steered: bool = False,
    node_labels: Mapping[str, str] | None = None,
) -> Json:
    """The scheduler places it, and it is Ready only once a binder has served it.

    With a `claim_template`, it gets its GPUs through DRA instead of the device plugin.
    """
    pod = requester(name, "", model)
    spec, (server,) = pod["spec"], pod["spec"]["containers"]
    del spec["nodeName"]
    spec["nodeSelector"] = dict(node_labels or {})
    server["readinessProbe"] = {"httpGet": {"path": "/ready", "port": 8080}}
    if claim_template:
        spec["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": claim_template}]
        server["resources"] = {"claims": [{"name": "gpu"}]}
    else:
        server["resources"] = {"limits": {GPU: str(gpus)}}
    if steered:
        spec["affinity"] = steering_affinity(model)
    return pod


def steering_affinity(model: str) -> Json:
    """For a model whose name fits in a label's."""
    idle = {"key": FMA + "dual", "operator": "DoesNotExist"}

    def preferring(*labels: tuple[str, int]) -> Json:
        terms = [
            {
                "weight": weight,
                "podAffinityTerm": {
                    "topologyKey": HOSTNAME,
                    "labelSelector": {"matchLabels": {key: "true"}, "matchExpressions": [idle]},
                },
            }
            for key, weight in labels
        ]
        return {"preferredDuringSchedulingIgnoredDuringExecution": terms}

    near = (f"next.{OURS}{model}", 100), (ASLEEP + model, 10), (OURS + "warm", 1)
    far = (f"failed.{OURS}{model}", 100)
    return {"podAffinity": preferring(*near), "podAntiAffinity": preferring(far)}


def gpu_uuid(node_name: str, index: int) -> str:
    return f"GPU-{UUID(bytes=hashlib.sha256(f'{node_name}/{index}'.encode()).digest()[:16])}"


def resource_slice(
    node_name: str, gpus: int, product: str = "NVIDIA H100 80GB HBM3", memory: str = "80Gi"
) -> Json:
    """A node's GPUs, as NVIDIA's DRA driver lists them."""
    devices = [
        {
            "name": f"gpu-{index}",
            "attributes": {
                "type": {"string": "gpu"},
                "uuid": {"string": gpu_uuid(node_name, index)},
                "productName": {"string": product},
            },
            "capacity": {"memory": {"value": memory}},
        }
        for index in range(gpus)
    ]
    pool = {"name": node_name, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": GPU_DRIVER, "nodeName": node_name, "pool": pool, "devices": devices}
    return _dra("ResourceSlice", f"{node_name}-{GPU_DRIVER}", spec)


def device_class(name: str = GPU_DRIVER, annotations: Mapping[str, str] | None = None) -> Json:
    """Of any GPU. With `annotations` of ours it is steered, and selects nothing until we write."""
    any_gpu = f"device.driver == '{GPU_DRIVER}' && device.attributes['{GPU_DRIVER}'].type == 'gpu'"
    selectors = [{"cel": {"expression": "false" if annotations else any_gpu}}]
    return _annotated(_dra("DeviceClass", name, {"selectors": selectors}), annotations or {})


def claim_template(name: str, classes: Sequence[str] = (GPU_DRIVER,), gpus: int = 1) -> Json:
    """Asks for GPUs of the first of these DeviceClasses that has them."""
    choices = [
        {"name": f"choice-{number}", "deviceClassName": each, "count": gpus}
        for number, each in enumerate(classes, start=1)
    ]
    devices = {"requests": [{"name": "gpu", "firstAvailable": choices}]}
    return _dra("ResourceClaimTemplate", name, {"spec": {"devices": devices}})


def name_of(item: Json) -> str:
    return str(item["metadata"]["name"])


def uid_of(item: Json) -> str:
    return str(item["metadata"]["uid"])


def is_ready(pod: Json) -> bool:
    conditions = pod.get("status", {}).get("conditions", ())
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)


def is_live(pod: Json) -> bool:
    finished = pod.get("status", {}).get("phase") in ("Failed", "Succeeded")
    return not finished and "deletionTimestamp" not in pod["metadata"]


def annotation(pod: Json, name: str) -> str:
    """One of FMA's."""
    return str(pod["metadata"].get("annotations", {}).get(FMA + name, ""))


def label(pod: Json, name: str) -> str:
    """One of FMA's."""
    return str(pod["metadata"].get("labels", {}).get(FMA + name, ""))


def _annotated(item: Json, annotations: Mapping[str, str]) -> Json:
    item["metadata"]["annotations"] = {OURS + name: value for name, value in annotations.items()}
    return item


def _dra(kind: str, name: str, spec: Json) -> Json:
    return _custom(kind, name, spec) | {"apiVersion": "resource.k8s.io/v1"}


def _custom(kind: str, name: str, spec: Json) -> Json:
    metadata = {"name": name}
    return {"apiVersion": "fma.llm-d.ai/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec}
