"""Small objects for the demo and the tests."""

from collections.abc import Mapping
from typing import Any

from controller.sandbox.admin import Json

FMA = "dual-pods.llm-d.ai/"
OURS = "populator.fma.llm-d.ai/"
HOSTNAME = "kubernetes.io/hostname"
LAUNCHERS = "app.kubernetes.io/component=launcher"
IMAGE = "example.test/launcher:1"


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


def config(name: str, image: str = IMAGE, container: Json | None = None, **spec: Any) -> Json:
    server = {"name": "inference-server", "image": image, **(container or {})}
    template = {"spec": {"containers": [server], **spec}}
    return _custom("LauncherConfig", name, {"maxInstances": 2, "podTemplate": template})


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
    item = _custom("LauncherPopulationPolicy", name, spec)
    item["metadata"]["annotations"] = {OURS + k: v for k, v in (annotations or {}).items()}
    return item


def server_config(name: str, launcher_config: str) -> Json:
    spec = {"launcherConfigName": launcher_config, "modelServerConfig": {"port": 8005}}
    return _custom("InferenceServerConfig", name, spec)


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


def _custom(kind: str, name: str, spec: Json) -> Json:
    metadata = {"name": name}
    return {"apiVersion": "fma.llm-d.ai/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec}
