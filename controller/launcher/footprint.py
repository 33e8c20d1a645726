"""What a launcher takes of its node, by the scheduler's arithmetic."""

from controller.model.fields import Json
from controller.model.quantity import parse_quantity


def requested(spec: Json, resource: str) -> int:
    """In billionths."""
    running = sum(_asked_by(container, resource) for container in spec.get("containers") or ())
    sidecars = peak = 0
    for container in spec.get("initContainers", ()):
        asked = _asked_by(container, resource)
        peak = max(peak, sidecars + asked)
        if container.get("restartPolicy") == "Always":
            sidecars += asked
    containers = max(running + sidecars, peak)
    whole_pod = spec.get("resources", {}).get("requests", {}).get(resource)
    overhead = parse_quantity(spec.get("overhead", {}).get(resource, 0)).nanos
    return (containers if whole_pod is None else parse_quantity(whole_pod).nanos) + overhead


def _asked_by(container: Json, resource: str) -> int:
    """A limit with no request is a request too."""
    resources = container.get("resources", {})
    amounts = resources.get("limits", {}) | resources.get("requests", {})
    return parse_quantity(amounts.get(resource, 0)).nanos
