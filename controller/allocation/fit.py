"""Checks whether a launcher may go on a node, whether it fits, and what it lacks if not."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from controller.model.nodes import CORDON, Node, Taint, Toleration
from controller.model.occupants import Occupant
from controller.model.pods import Launcher
from controller.model.quantity import UNIT
from controller.model.requests import HOST_PORT, MEMORY, PODS, Requests

# Someone is emptying the node, so a toleration of everything does not open it.
_REMOVAL_TAINTS = (CORDON.key, "ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")

ANTI_AFFINITY = "anti-affinity"

_INSUFFICIENT = re.compile(r"Insufficient ([-\w./]*\w)")
_KAI_INSUFFICIENT = re.compile(
    r"didn't have enough resources: (memory|CPU cores|[-\w.]+/[-\w.]*\w)"
)
_OTHER_LACKS = {
    "Too many pods": PODS,
    "didn't have free ports": HOST_PORT,
    "anti-affinity": ANTI_AFFINITY,
}


def closed_because(node: Node, tolerations: tuple[Toleration, ...]) -> str:
    """Returns why no launcher may be created on the node, or nothing if it is open."""
    if node.deleting:
        return "the node is being deleted"
    for taint in node.taints:
        if problem := _keeps_off(taint, tolerations):
            return problem
    return ""


def is_being_emptied(node: Node) -> bool:
    """Whether the node is cordoned or being removed. Launchers missing there are no shortfall."""
    return node.deleting or any(taint.key in _REMOVAL_TAINTS for taint in node.taints)


def _keeps_off(taint: Taint, tolerations: tuple[Toleration, ...]) -> str:
    matching = [each for each in tolerations if each.tolerates(taint)]
    if taint.key in _REMOVAL_TAINTS:
        matching = [each for each in matching if each.key]
    if not matching:
        if taint == CORDON:
            return "the node is cordoned"
        if taint.key in _REMOVAL_TAINTS:
            return f"an autoscaler is removing the node, which has the taint {taint}"
        return f"the node has the taint {taint}, which the launcher does not tolerate"
    # As in the taint eviction controller, the first toleration that matches decides.
    if taint.effect == "NoExecute" and (seconds := matching[0].seconds) is not None:
        return f"the node has the taint {taint}, which the launcher tolerates for only {seconds}s"
    return ""


def capacity(node: Node, resource: str) -> int:
    return UNIT if resource.startswith(HOST_PORT) else node.allocatable.get(resource, 0)


def used_by(requests: Iterable[Requests]) -> Counter[str]:
    used: Counter[str] = Counter()
    for each in requests:
        for resource, amount in each:
            used[resource] += amount
    return used


def how_many_fit(requests: Requests, node: Node, used: Mapping[str, int]) -> int:
    return min(
        max(capacity(node, resource) - used.get(resource, 0), 0) // amount
        for resource, amount in requests or ((PODS, 1),)
    )


def fits(newcomer: Occupant, node: Node, staying: Collection[Occupant]) -> bool:
    """Whether the node has room for the Pod, by its resources, host ports and anti-affinity."""
    if any(newcomer.repels(each) or each.repels(newcomer) for each in staying):
        return False
    return how_many_fit(newcomer.requests, node, used_by(x.requests for x in staying)) > 0


def lacked_on_node(scheduler_says: str) -> set[str]:
    """Parses the lacking resources out of a message of kube-scheduler or KAI."""
    reasons = scheduler_says.partition("preemption:")[0]
    lacking = {*_INSUFFICIENT.findall(reasons), *_KAI_INSUFFICIENT.findall(reasons)}
    lacking.update(resource for words, resource in _OTHER_LACKS.items() if words in reasons)
    return {"cpu" if resource == "CPU cores" else resource for resource in lacking}


def requests_any(launcher: Launcher, resources: Collection[str]) -> bool:
    """Whether the launcher requests any of the resources. Unknown requests count as a yes."""
    if not launcher.requests:
        return bool(resources)
    held = (HOST_PORT if x.startswith(HOST_PORT) else x for x, _ in launcher.requests)
    return any(resource in resources for resource in held)


def frees_each(launchers: Collection[Launcher], resources: Collection[str]) -> bool:
    """Whether removing these launchers frees some of each resource."""
    return bool(resources) and all(
        any(requests_any(each, (resource,)) for each in launchers) for resource in resources
    )


def memory_of(requests: Requests) -> int:
    return next((amount for resource, amount in requests if resource == MEMORY), 0)
