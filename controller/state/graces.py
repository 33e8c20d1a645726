"""Keeps graces: what a key wanted a moment ago, in case the drop is brief or a mistake."""

from collections.abc import Callable
from enum import Enum

from msgspec import Struct, structs

from controller.model.names import Key, Ref
from controller.model.nodes import Node
from controller.model.population_policies import wanted_by
from controller.state.counting import index, put
from controller.state.desired import DesiredCounts


class GraceKind(Enum):
    NODE = "NodeGrace"
    DEMAND = "DemandGrace"
    POLICY = "PolicyGrace"
    SUSPECT = "SuspectGrace"


class Grace(Struct, frozen=True):
    """Up to `count` launchers of a key stay until a given time."""

    cause: GraceKind
    count: int
    until: float
    policy: str = ""
    takeover: bool = False
    """A new leader gave this grace to a surplus that it could not explain."""


class FormerNode(Struct, frozen=True):
    """A node as it was before a change. Policies are evaluated on it until its grace ends."""

    node: Node
    desired: DesiredCounts
    until: float


class Graces:
    def __init__(self) -> None:
        self.changes = 0
        """Counts the changes that must be saved."""
        self.former_nodes: dict[str, tuple[FormerNode, ...]] = {}
        self.by_key: dict[Key, tuple[Grace, ...]] = {}
        self.keys_by_policy: dict[Ref, set[Key]] = {}
        self.keys_by_suspect: dict[Ref, set[Key]] = {}
        """The part of `keys_by_policy` that is in the long grace of a suspect policy."""

    def of(self, key: Key, demand: int) -> tuple[Grace, ...]:
        """Returns the key's graces, including its node's. Some may have expired."""
        graces = self.by_key.get(key, ())
        for former in self.former_nodes.get(key.node, ()):
            if desired := former.desired.get(key.config_ref):
                graces += (Grace(GraceKind.NODE, wanted_by(desired, demand), former.until),)
        return graces

    def held_by(self, policy: Ref) -> list[tuple[Key, Grace]]:
        keys = self.keys_by_policy.get(policy, ())
        return [
            (key, each) for key in keys for each in self.by_key[key] if each.policy == policy[1]
        ]

    def node_changed(self, old: Node, desired: DesiredCounts, now: float, seconds: float) -> None:
        formers = self.former_nodes.get(old.name, ())
        kept = (each for each in formers if each.until > now and each.node != old)
        self.former_nodes[old.name] = (*kept, FormerNode(old, desired, now + seconds))
        self.changes += 1

    def node_removed(self, name: str) -> None:
        if self.former_nodes.pop(name, None) is not None:
            self.changes += 1

    def demand_fell(self, key: Key, wanted: int, now: float, seconds: float) -> None:
        self.add(key, Grace(GraceKind.DEMAND, wanted, now + seconds), now)

    def add(self, key: Key, grace: Grace, now: float) -> None:
        """Adds a grace, and drops the key's older graces that it makes redundant."""

        def covered(old: Grace) -> bool:
            same_kind = structs.replace(old, count=grace.count, until=grace.until) == grace
            return same_kind and old.count <= grace.count and old.until <= grace.until

        kept = (each for each in self.by_key.get(key, ()) if each.until > now and not covered(each))
        self._set(key, (*kept, grace))
        self.changes += 1

    def remove(self, key: Key, grace: Grace | None = None) -> None:
        """Removes one grace of the key, or with None all of them. Its node's graces stay."""
        if graces := self.by_key.get(key):
            self._set(key, tuple(each for each in graces if grace not in (None, each)))
            self.changes += 1

    def end_takeover(self, key: Key) -> None:
        for grace in self.by_key.get(key, ()):
            if grace.takeover:
                self.remove(key, grace)

    def expire(self, key: Key, now: float) -> bool:
        """Drops the expired graces of a key and its node. Returns whether there were any."""
        graces, formers = self.by_key.get(key, ()), self.former_nodes.get(key.node, ())
        if not (graces or formers):
            return False
        if all(each.until > now for each in graces) and all(each.until > now for each in formers):
            return False
        self._set(key, tuple(each for each in graces if each.until > now))
        put(self.former_nodes, key.node, tuple(f for f in formers if f.until > now) or None)
        return True

    def policies_changed(
        self, desired_if: Callable[[Node], DesiredCounts], now: float
    ) -> list[str]:
        """Evaluates the policies again on each former node. Returns the nodes that changed."""
        changed = []
        for name, formers in list(self.former_nodes.items()):
            running = tuple(each for each in formers if each.until > now)
            updated = tuple(
                structs.replace(each, desired=desired_if(each.node)) for each in running
            )
            put(self.former_nodes, name, updated or None)
            if updated != running:
                changed.append(name)
        return changed

    def _set(self, key: Key, graces: tuple[Grace, ...]) -> None:
        for listed, present in ((self.by_key.get(key, ()), False), (graces, True)):
            for grace in listed:
                policy = Ref(key.namespace, grace.policy)
                if grace.policy:
                    index(self.keys_by_policy, policy, key, present)
                if grace.cause is GraceKind.SUSPECT:
                    index(self.keys_by_suspect, policy, key, present)
        put(self.by_key, key, graces or None)
