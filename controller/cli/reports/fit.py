"""Warns of nodes that are too small for the launchers that they should have."""

from collections import Counter, defaultdict

from controller.cli.output import some
from controller.model.names import Key, Ref
from controller.model.quantity import format_memory, format_nanos
from controller.model.requests import requested
from controller.state.cluster import Cluster


def fit_warnings(cluster: Cluster, counts: dict[Key, int]) -> list[str]:
    """Counts launchers alone. Other Pods can only make it worse."""
    crowded = defaultdict(list)
    for resource in ("memory", "cpu"):
        each = {
            ref: requested(revision.template.pod["spec"], resource)
            for ref, revision in cluster.revisions.items()
            if revision.template
        }
        needs: Counter[str] = Counter()
        for key, count in counts.items():
            needs[key.node] += count * each.get(Ref(key.namespace, key.config), 0)
        for name, need in needs.items():
            node = cluster.types.nodes.get(name)
            if node and need > node.allocatable.get(resource, need):
                crowded[resource, need, node.allocatable[resource]].append(name)
    return [
        f"launchers cannot fit on {some(nodes)}: they request {_amount(need, resource)} of "
        f"{resource}, and {_amount(allocatable, resource)} is allocatable"
        for (resource, need, allocatable), nodes in crowded.items()
    ]


def _amount(nanos: int, resource: str) -> str:
    return format_memory(nanos) if resource == "memory" else format_nanos(nanos)
