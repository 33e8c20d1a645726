"""Remembers the nodes that failed a requester, until there is evidence that they work again.

Each namespace has its own evidence, as a tenant can make its own Pods fail on any node.
"""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct, structs

from cache.backoff import doubling
from controller.state.counting import put_in

FIRST_AVOID_SECONDS, _LONGEST_AVOID_SECONDS = 600.0, 3600.0
# Trials end, or a repaired node that gets no requester and no load would stay distrusted.
TRIAL_SECONDS = 6 * 3600.0


class Standing(StrEnum):
    AVOIDED = "avoided"
    """Requesters are steered away from the node, and nothing is preloaded there."""
    ON_TRIAL = "on trial"
    """The node counts as warm with no sleeper, so a requester or a load may try it."""
    MENDED = "mended"
    """The entry stays for a while, as the Pod that failed may be listed again."""


class NodeFault(Struct, frozen=True):
    at: float
    """When the Pod that gave the latest evidence was scheduled."""
    standing: Standing
    cause: str = ""
    failures: int = 0
    """How many failures in a row. Those while the node is avoided do not count."""

    @property
    def avoided_until(self) -> float:
        return self.at + doubling(self.failures, FIRST_AVOID_SECONDS, _LONGEST_AVOID_SECONDS)

    @property
    def is_avoided(self) -> bool:
        return self.standing is Standing.AVOIDED

    @property
    def text(self) -> str:
        effect = "no requester is steered to its sleepers, and they do not count as spares"
        if self.is_avoided:
            effect = "requesters are steered away from it for now"
        return f"the node failed a requester ({self.cause}), so {effect}"


class NodeFaults:
    def __init__(self) -> None:
        self.by_node: dict[str, dict[str, NodeFault]] = {}  # then by namespace
        self.changes = 0

    def of(self, node: str, namespace: str) -> NodeFault | None:
        fault = self.by_node[node].get(namespace) if node in self.by_node else None
        return fault if fault and fault.standing is not Standing.MENDED else None

    def on(self, node: str) -> Mapping[str, NodeFault]:
        """Returns the node's faults by namespace."""
        return {x: fault for x in self.by_node.get(node, ()) if (fault := self.of(node, x))}

    def failed(self, node: str, namespace: str, cause: str, at: float) -> bool:
        """Records that the node failed a requester. Returns whether that was not known before."""
        failures = 1
        if earlier := self.of(node, namespace):
            failures = earlier.failures + (at >= earlier.avoided_until)
        return self.merge(node, namespace, NodeFault(at, Standing.AVOIDED, cause, failures))

    def worked(self, node: str, namespace: str, at: float) -> bool:
        """Notes a Pod that ran a model on the node's GPUs. Returns whether that ends a fault."""
        fault = self.of(node, namespace)
        if fault is None or at <= fault.at:
            return False
        return self.merge(node, namespace, NodeFault(at, Standing.MENDED))

    def merge(self, node: str, namespace: str, fault: NodeFault) -> bool:
        """Stores a fault if it is later than the known one, so that order does not matter."""
        known = self.by_node.get(node, {}).get(namespace)
        if known and (known.at, known.failures) >= (fault.at, fault.failures):
            return False
        put_in(self.by_node, node, namespace, fault)
        self.changes += 1
        return True

    def advance(self, node: str, now: float) -> list[float]:
        """Starts and ends the node's trials that are due. Returns when to call it again."""
        moments: list[float] = []
        for namespace, fault in list(self.by_node.get(node, {}).items()):
            moments += fault.avoided_until, fault.avoided_until + TRIAL_SECONDS
            if now >= fault.avoided_until + TRIAL_SECONDS:
                put_in(self.by_node, node, namespace, None)
            elif fault.is_avoided and now >= fault.avoided_until:
                self.by_node[node][namespace] = structs.replace(fault, standing=Standing.ON_TRIAL)
        return moments
