"""What FMA puts into every launcher, whatever the template says."""

from controller.launcher.hashing import index_of
from controller.model.fields import Json

SIDECAR_MEMORY = "64Mi"
VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"

_PORT = 8001
_VARIABLES = {
    "PYTHONPATH": "/app",
    VISIBLE_DEVICES: "all",
    "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
    "VLLM_SERVER_DEV_MODE": "1",
}


def add_fixed_parts(spec: Json, server: Json) -> None:
    for name, value in _VARIABLES.items():
        _replace_or_append(server.setdefault("env", []), {"name": name, "value": value})
    server["livenessProbe"] = _probe("/health", delay=10, timeout=1, period=20)
    server["readinessProbe"] = _probe("/v2/vllm/instances", delay=2, timeout=2, period=5)
    _replace_or_append(spec["containers"], _reflector(server))


def _replace_or_append(items: list[Json], item: Json) -> None:
    index = index_of(items, item["name"])
    if index is None:
        items.append(item)
    else:
        items[index] = item


def _probe(path: str, *, delay: int, timeout: int, period: int) -> Json:
    return {
        "httpGet": {"path": path, "port": _PORT, "scheme": "HTTP"},
        "initialDelaySeconds": delay,
        "timeoutSeconds": timeout,
        "periodSeconds": period,
        "successThreshold": 1,
        "failureThreshold": 3,
    }


def _reflector(server: Json) -> Json:
    return {
        "name": "state-change-reflector",
        "image": server.get("image"),
        "imagePullPolicy": server.get("imagePullPolicy"),
        "command": ["python3", "/app/launcher_pod_notifier.py"],
        "env": [
            {"name": "LAUNCHER_BASE_URL", "value": f"http://127.0.0.1:{_PORT}"},
            {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            {"name": "NAMESPACE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
        ],
        "resources": {
            "limits": {"cpu": "100m", "memory": "128Mi"},
            "requests": {"cpu": "10m", "memory": SIDECAR_MEMORY},
        },
    }
