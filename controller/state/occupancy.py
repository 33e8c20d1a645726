"""Indexes the launchers and requesters on each node, and the demand that follows from them."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from controller.model.names import Key, Ref
from controller.model.pods import Launcher
from controller.model.requesters import Requester
from controller.state.counting import count, index

K = TypeVar("K")


class Demand(NamedTuple):
    requesters: int = 0
    waiting: int = 0
    """How many of the requesters have no launcher bound to them."""


NO_DEMAND = Demand()
Shift = tuple[Key, Demand]
"""A key whose demand changed, and what it was before."""


@dataclass(slots=True)
class _NamespacePods:
    """One namespace's Pods on one node. It uses tuples to save memory, as there are many."""

    launchers: dict[str, tuple[Launcher, ...]] = field(default_factory=dict)
    requesters: tuple[Requester, ...] = ()
    demand: Mapping[str, Demand] = field(default_factory=dict)

    @property
    def configs(self) -> Collection[str]:
        return {**self.launchers, **self.demand}


class Occupancy:
    def __init__(self) -> None:
        self._by_node: dict[str, dict[str, _NamespacePods]] = {}  # by node, then by namespace
        self._nodes_by_config: dict[Ref, set[str]] = {}
        self._config_of: dict[Ref, str] = {}  # by InferenceServerConfig
        self._requesting_nodes: dict[Ref, Counter[str]] = {}  # by InferenceServerConfig
        self._live_by_template: dict[tuple[Ref, str], Counter[str]] = {}  # counts by node
        self._unschedulable: Counter[str] = Counter()  # by node

    def launchers(self, key: Key) -> tuple[Launcher, ...]:
        pods = self._pods_on(key.namespace, key.node)
        return pods.launchers.get(key.config, ()) if pods else ()

    def launcher(self, key: Key, uid: str) -> Launcher | None:
        return next((each for each in self.launchers(key) if each.uid == uid), None)

    def demand(self, key: Key) -> Demand:
        pods = self._pods_on(key.namespace, key.node)
        return pods.demand.get(key.config, NO_DEMAND) if pods else NO_DEMAND

    def nodes_with(self, config: Ref, template_hash: str) -> Mapping[str, int]:
        """Returns the number of live launchers of this template on each node."""
        return self._live_by_template.get((config, template_hash), {})

    def has_unschedulable(self, node: str) -> bool:
        return node in self._unschedulable

    def has_waiting(self, node: str, namespace: str) -> bool:
        """Whether a requester of the namespace waits for a launcher on the node."""
        pods = self._pods_on(namespace, node)
        return pods is not None and any(each.waiting for each in pods.demand.values())

    def nodes(self) -> Collection[str]:
        return self._by_node.keys()

    def launchers_on(self, node: str) -> Iterator[Launcher]:
        for pods in self._by_node.get(node, {}).values():
            for launchers in pods.launchers.values():
                yield from launchers

    def all_launchers(self) -> Iterator[Launcher]:
        return (launcher for node in self._by_node for launcher in self.launchers_on(node))

    def requesters_on(self, node: str) -> Iterator[Requester]:
        for pods in self._by_node.get(node, {}).values():
            yield from pods.requesters

    def requesting_nodes(self) -> Mapping[Ref, Collection[str]]:
        """Returns the nodes that have a requester of each InferenceServerConfig."""
        return self._requesting_nodes

    def bound_for(self, server_config: Ref) -> Iterator[Launcher]:
        for node in self._requesting_nodes.get(server_config, ()):
            for launcher in self.launchers_on(node):
                model = launcher.binding.model if launcher.binding else ""
                if (launcher.namespace, model) == server_config:
                    yield launcher

    def keys_on(self, node: str) -> Iterator[Key]:
        for namespace, pods in self._by_node.get(node, {}).items():
            for config in pods.configs:
                yield Key(namespace, node, config)

    def nodes_of(self, config: Ref) -> set[str]:
        return self._nodes_by_config.get(config, set())

    def configs(self) -> list[Ref]:
        return list(self._nodes_by_config)

    def unresolved_on(self, node: str) -> Iterator[Requester]:
        """Returns the requesters whose InferenceServerConfig does not exist."""
        for namespace, pods in self._by_node.get(node, {}).items():
            for requester in pods.requesters:
                if Ref(namespace, requester.server_config) not in self._config_of:
                    yield requester

    def update_version(self, launcher: Launcher) -> None:
        """Stores a launcher of which only the resource version has changed."""
        launchers = self._by_node[launcher.node][launcher.namespace].launchers
        launchers[launcher.config] = tuple(
            launcher if each.name == launcher.name else each for each in launchers[launcher.config]
        )

    def set_pod(
        self, old: Launcher | Requester | None, new: Launcher | Requester | None
    ) -> list[Shift]:
        touched = {Ref(pod.namespace, pod.node): None for pod in (old, new) if pod}
        if old:
            self._enter_or_leave(old, -1)
        if new:
            self._enter_or_leave(new, +1)
        return [shift for namespace, node in touched for shift in self._settle(namespace, node)]

    def set_server_config(self, server_config: Ref, config: str | None) -> list[Shift]:
        if config is None:
            self._config_of.pop(server_config, None)
        else:
            self._config_of[server_config] = config
        nodes = self._requesting_nodes.get(server_config, ())
        return [shift for node in nodes for shift in self._settle(server_config[0], node)]

    def _pods_on(self, namespace: str, node: str) -> _NamespacePods | None:
        by_namespace = self._by_node.get(node)
        return by_namespace.get(namespace) if by_namespace else None

    def _enter_or_leave(self, pod: Launcher | Requester, step: int) -> None:
        pods = self._pods_on(pod.namespace, pod.node)
        if pods is None:
            pods = self._by_node.setdefault(pod.node, {})[pod.namespace] = _NamespacePods()
        if isinstance(pod, Requester):
            others = tuple(each for each in pods.requesters if each.name != pod.name)
            pods.requesters = (*others, pod) if step > 0 else others
            _count_node(self._requesting_nodes, Ref(pod.namespace, pod.server_config), pod, step)
            return
        peers = tuple(each for each in pods.launchers.get(pod.config, ()) if each.name != pod.name)
        if step > 0 or peers:
            pods.launchers[pod.config] = (*peers, pod) if step > 0 else peers
        else:
            del pods.launchers[pod.config]
        self._index(pod.key, pods)
        if pod.live:
            _count_node(self._live_by_template, (pod.config_ref, pod.template_hash), pod, step)
            if pod.unschedulable:
                count(self._unschedulable, pod.node, step)

    def _settle(self, namespace: str, node: str) -> list[Shift]:
        pods = self._by_node[node][namespace]
        shifts = []
        if pods.requesters or pods.demand:
            before, pods.demand = pods.demand, self._demand_at(namespace, pods)
            for config in {**before, **pods.demand}:
                if before.get(config) != pods.demand.get(config):
                    key = Key(namespace, node, config)
                    shifts.append((key, before.get(config, NO_DEMAND)))
                    self._index(key, pods)
        if not pods.launchers and not pods.requesters:
            del self._by_node[node][namespace]
            if not self._by_node[node]:
                del self._by_node[node]
        return shifts

    def _demand_at(self, namespace: str, pods: _NamespacePods) -> dict[str, Demand]:
        bound_config = {
            launcher.requester_uid: config
            for config in sorted(pods.launchers)
            for launcher in pods.launchers[config]
            if launcher.requester
        }
        demand: dict[str, Demand] = {}
        for requester in pods.requesters:
            bound = bound_config.get(requester.uid)
            if config := bound or self._config_of.get(Ref(namespace, requester.server_config)):
                requesters, waiting = demand.get(config, NO_DEMAND)
                demand[config] = Demand(requesters + 1, waiting + (bound is None))
        return demand

    def _index(self, key: Key, pods: _NamespacePods) -> None:
        present = key.config in pods.launchers or key.config in pods.demand
        index(self._nodes_by_config, key.config_ref, key.node, present)


def _count_node(by: dict[K, Counter[str]], key: K, pod: Launcher | Requester, step: int) -> None:
    nodes = by.get(key) or by.setdefault(key, Counter())
    count(nodes, pod.node, step)
    if not nodes:
        del by[key]
