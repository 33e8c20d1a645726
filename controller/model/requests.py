"""What a Pod takes of its node, by the scheduler's arithmetic."""

from controller.model.fields import Json
from controller.model.quantity import UNIT, parse_quantity

Requests = tuple[tuple[str, int], ...]
"""Resources and their amounts in billionths, sorted, with no zeros."""

PODS = "pods"
MEMORY = "memory"
HOST_PORT = "host port"
"""Each port is a resource whose name starts like this, and of which a node has one unit."""


def requested(spec: Json, resource: str) -> int:
    """Returns the amount in billionths."""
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


def requests_of(spec: Json) -> Requests:
    containers = [*(spec.get("containers") or ()), *spec.get("initContainers", ())]
    named = {name for owner in (spec, *containers) for name in _amounts(owner)}
    amounts = {name: requested(spec, name) for name in {*named, *spec.get("overhead", ())}}
    amounts[PODS] = UNIT
    for port in (x for each in containers for x in each.get("ports", ()) if x.get("hostPort")):
        amounts[f"{HOST_PORT} {port['hostPort']}/{port.get('protocol', 'TCP')}"] = UNIT
    return tuple(sorted((name, amount) for name, amount in amounts.items() if amount > 0))


def _amounts(owner: Json) -> Json:
    """A limit with no request is a request too."""
    resources = owner.get("resources", {})
    return {**resources.get("limits", {}), **resources.get("requests", {})}


def _asked_by(container: Json, resource: str) -> int:
    return parse_quantity(_amounts(container).get(resource, 0)).nanos
