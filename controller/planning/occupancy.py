"""The launchers and requesters on each node, and the demand that follows from them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.model.names import Key
from controller.model.pods import Launcher, Requester
from controller.planning.counting import count
from controller.planning.node_types import Ref


class Demand(NamedTuple):
    requesters: int = 0
    waiting: int = 0
    """Those of the requesters that no launcher is bound to."""


NO_DEMAND = Demand()
Shift = tuple[Key, Demand]
"""A key whose demand changed, and what it was before."""


@dataclass(slots=True)
class _Site:
    """One namespace on one node. Tuples, as there are many sites and each is small."""

    launchers: dict[str, tuple[Launcher, ...]] = field(default_factory=dict)
    requesters: tuple[Requester, ...] = ()
    demand: Mapping[str, Demand] = field(default_factory=dict)

    @property
    def configs(self) -> set[str]:
        return {*self.launchers, *self.demand}


class Occupancy:
    def __init__(self) -> None:
        self._sites: dict[str, dict[str, _Site]] = {}  # by node, then by namespace
        self._nodes_by_config: dict[Ref, set[str]] = {}
        self._config_of: dict[Ref, str] = {}  # by InferenceServerConfig
        self._requesting_nodes: dict[Ref, Counter[str]] = {}  # by InferenceServerConfig
        self._ready_by_template: Counter[tuple[str, str, str]] = Counter()

    def launchers(self, key: Key) -> tuple[Launcher, ...]:
        site = self._site(key.namespace, key.node)
        return site.launchers.get(key.config, ()) if site else ()

    def demand(self, key: Key) -> Demand:
        site = self._site(key.namespace, key.node)
        return site.demand.get(key.config, NO_DEMAND) if site else NO_DEMAND

    def has_ready(self, config: Ref, template_hash: str) -> bool:
        return (*config, template_hash) in self._ready_by_template

    def keys_on(self, node: str) -> Iterator[Key]:
        for namespace, site in self._sites.get(node, {}).items():
            for config in site.configs:
                yield Key(namespace, node, config)

    def nodes_of(self, config: Ref) -> set[str]:
        return self._nodes_by_config.get(config, set())

    def configs(self) -> list[Ref]:
        return list(self._nodes_by_config)

    def unresolved_on(self, node: str) -> Iterator[Requester]:
        """Requesters whose InferenceServerConfig does not exist."""
        for namespace, site in self._sites.get(node, {}).items():
            for requester in site.requesters:
                if (namespace, requester.server_config) not in self._config_of:
                    yield requester

    def update_version(self, launcher: Launcher) -> None:
        """For a launcher that is otherwise unchanged."""
        launchers = self._sites[launcher.node][launcher.namespace].launchers
        launchers[launcher.config] = tuple(
            launcher if each.name == launcher.name else each for each in launchers[launcher.config]
        )

    def set_pod(
        self, old: Launcher | Requester | None, new: Launcher | Requester | None
    ) -> list[Shift]:
        touched = {(pod.namespace, pod.node): None for pod in (old, new) if pod}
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

    def _site(self, namespace: str, node: str) -> _Site | None:
        sites = self._sites.get(node)
        return sites.get(namespace) if sites else None

    def _enter_or_leave(self, pod: Launcher | Requester, step: int) -> None:
        site = self._site(pod.namespace, pod.node)
        if site is None:
            site = self._sites.setdefault(pod.node, {})[pod.namespace] = _Site()
        if isinstance(pod, Requester):
            others = tuple(each for each in site.requesters if each.name != pod.name)
            site.requesters = (*others, pod) if step > 0 else others
            server_config = (pod.namespace, pod.server_config)
            nodes = self._requesting_nodes.setdefault(server_config, Counter())
            count(nodes, pod.node, step)
            if not nodes:
                del self._requesting_nodes[server_config]
            return
        peers = tuple(each for each in site.launchers.get(pod.config, ()) if each.name != pod.name)
        if step > 0 or peers:
            site.launchers[pod.config] = (*peers, pod) if step > 0 else peers
        else:
            del site.launchers[pod.config]
        self._index(pod.key, site)
        if pod.live and pod.ready:
            template = (pod.namespace, pod.config, pod.template_hash)
            count(self._ready_by_template, template, step)

    def _settle(self, namespace: str, node: str) -> list[Shift]:
        site = self._sites[node][namespace]
        shifts = []
        if site.requesters or site.demand:
            before, site.demand = site.demand, self._demand_at(namespace, site)
            for config in {*before, *site.demand}:
                if before.get(config) != site.demand.get(config):
                    key = Key(namespace, node, config)
                    shifts.append((key, before.get(config, NO_DEMAND)))
                    self._index(key, site)
        if not site.launchers and not site.requesters:
            del self._sites[node][namespace]
            if not self._sites[node]:
                del self._sites[node]
        return shifts

    def _demand_at(self, namespace: str, site: _Site) -> dict[str, Demand]:
        bound_config = {
            launcher.requester.partition(" ")[0]: config
            for config in sorted(site.launchers)
            for launcher in site.launchers[config]
            if launcher.requester
        }
        demand: dict[str, Demand] = {}
        for requester in site.requesters:
            bound = bound_config.get(requester.uid)
            if config := bound or self._config_of.get((namespace, requester.server_config)):
                requesters, waiting = demand.get(config, NO_DEMAND)
                demand[config] = Demand(requesters + 1, waiting + (bound is None))
        return demand

    def _index(self, key: Key, site: _Site) -> None:
        config = (key.namespace, key.config)
        nodes = self._nodes_by_config.setdefault(config, set())
        if key.config in site.launchers or key.config in site.demand:
            nodes.add(key.node)
        else:
            nodes.discard(key.node)
            if not nodes:
                del self._nodes_by_config[config]
