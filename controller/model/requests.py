"""What a Pod takes of its node, by the scheduler's arithmetic."""

from collections import ChainMap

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
    return _total(spec, resource, "requests") + _overhead(spec, resource)


def limit_of(spec: Json, resource: str) -> int:
    """Returns the sum of the limits that are set, in billionths."""
    total = _total(spec, resource, "limits")
    return total + _overhead(spec, resource) if total else 0


def requests_of(spec: Json) -> Requests:
    containers = [*(spec.get("containers") or ()), *spec.get("initContainers", ())]
    named = {name for owner in (spec, *containers) for name in _amounts(owner)}
    amounts = {name: requested(spec, name) for name in {*named, *spec.get("overhead", ())}}
    amounts[PODS] = UNIT
    for port in (x for each in containers for x in each.get("ports", ()) if x.get("hostPort")):
        amounts[f"{HOST_PORT} {port['hostPort']}/{port.get('protocol', 'TCP')}"] = UNIT
    return tuple(sorted((name, amount) for name, amount in amounts.items() if amount > 0))


def _total(spec: Json, resource: str, side: str) -> int:
    if (whole_pod := spec.get("resources", {}).get(side, {}).get(resource)) is not None:
        return parse_quantity(whole_pod).nanos

    def amount_of(container: Json) -> int:
        return parse_quantity(_amounts(container, side).get(resource, 0)).nanos

    sidecars = peak = 0
    for container in spec.get("initContainers", ()):
        peak = max(peak, sidecars + amount_of(container))
        if container.get("restartPolicy") == "Always":
            sidecars += amount_of(container)
    return max(sum(map(amount_of, spec.get("containers") or ())) + sidecars, peak)


def _overhead(spec: Json, resource: str) -> int:
    return parse_quantity(spec.get("overhead", {}).get(resource, 0)).nanos


def _amounts(owner: Json, side: str = "requests") -> ChainMap[str, object]:
    """A limit with no request is a request too."""
    resources = owner.get("resources", {})
    return ChainMap(resources.get(side, {}), resources.get("limits", {}))
