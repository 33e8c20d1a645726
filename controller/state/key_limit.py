"""Limits the number of keys that policies create, and so bounds our memory."""

from collections import Counter
from collections.abc import Mapping

from controller.model.names import Ref
from controller.model.population_policies import Policy
from controller.state.node_types import NodeType, NodeTypes


class KeyLimit:
    def __init__(self, types: NodeTypes, policies: Mapping[Ref, Policy], limit: int) -> None:
        self._types, self._policies, self._limit = types, policies, limit
        self._headroom = limit

    def error(self, policy: Ref) -> str:
        if policy not in self._types.refused:
            return ""
        return (
            f"it is refused, as the policies would make more than {self._limit} pairs of node and "
            "config (--max-keys), and it is the newest in the namespace that has the most"
        )

    def enforce(self, most_new_keys: int) -> set[Ref]:
        """Refuses policies over the limit after a change.

        Returns those refused or admitted anew.
        """
        types = self._types
        # Counting exactly reads every node type, so it waits until the limit may be near.
        self._headroom -= most_new_keys
        if self._headroom >= 0 and not types.refused:
            return set()

        added: dict[str, list[tuple[Ref, int]]] = {}
        keys: Counter[str] = Counter()
        seen: dict[tuple[NodeType, str], set[str]] = {}
        for policy in sorted(types.rules, key=self._age):
            namespace, new_keys = policy[0], 0
            configs = types.existing_among(namespace, types.rules[policy].counts)
            for node_type in types.types_of(policy):
                # Past the limit the exact number no longer matters, and would cost memory.
                if keys[namespace] + new_keys <= self._limit:
                    earlier = seen.setdefault((node_type, namespace), set())
                    new_keys += len(node_type.nodes) * len(set(configs) - earlier)
                    earlier.update(configs)
            added.setdefault(namespace, []).append((policy, new_keys))
            keys[namespace] += new_keys

        refused = set()
        while keys.total() > self._limit:
            namespace = max(keys, key=lambda each: (keys[each], each))
            policy, new_keys = added[namespace].pop()
            keys[namespace] -= new_keys
            refused.add(policy)
        self._headroom = self._limit - keys.total()
        toggled = refused ^ types.refused
        for policy in toggled:
            types.set_refused(policy, policy in refused)
        return toggled

    def _age(self, policy: Ref) -> tuple[str, Ref]:
        return self._policies[policy].meta.creation_timestamp or "~", policy
