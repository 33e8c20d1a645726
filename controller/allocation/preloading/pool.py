"""Works out how many launchers a key needs for preloading: one for each sleeper, and some empty.

While an empty launcher is available, FMA's binder does not evict a sleeper to start a new model.
"""

import heapq
import sys
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from controller.allocation.fit import capacity, closed_because
from controller.model.charges import Charge, charge_of
from controller.model.names import Key, Ref
from controller.model.quotas import launchers_within
from controller.model.requests import HOST_PORT, MEMORY, PODS, Requests
from controller.state.cluster import Cluster
from controller.state.counting import index, put
from controller.state.graces import GraceKind
from controller.state.node_state import Generation, LauncherState, NodeState
from controller.state.revisions import Revision, keep_alive
from controller.state.roles import Role

EMPTY_LAUNCHERS = 2
_PERCENT_FOR_LAUNCHERS = {"cpu": 75, PODS: 75, MEMORY: 90}
_NO_GROWTH = "the pool grows only on a node that a policy without a total selects"


class PoolId(NamedTuple):
    """A key's launchers of the live template, or of the staged one."""

    key: Key
    staged: bool = False


class PoolDemand(NamedTuple):
    launchers: int = 0
    """How many launchers the key should have in all, including the bound ones."""
    most_empty: int = 0
    """How many empty launchers it may have."""
    limit: str = _NO_GROWTH
    """Why it may have no more."""


NO_DEMAND = PoolDemand()


class Pools:
    def __init__(self, cluster: Cluster) -> None:
        self.reserved: dict[PoolId, int] = {}
        """How many empty launchers a waiting load needs in each pool."""
        self._cluster = cluster
        self._demands: dict[str, dict[PoolId, PoolDemand]] = {}  # by node
        self._promised: Counter[str] = Counter()
        """By namespace: the empty launchers that are not Ready, which a quota may not show yet."""
        self._promised_on: dict[str, Counter[str]] = {}  # the same, by node
        self._lacking_quota: dict[str, set[str]] = {}  # nodes, by namespace
        self._charges: dict[Ref, tuple[Revision, Charge]] = {}

    def demand(self, key: Key, *, staged: bool = False) -> PoolDemand:
        on_node = self._demands.get(key.node)
        return on_node.get(PoolId(key, staged), NO_DEMAND) if on_node else NO_DEMAND

    def promised_on(self, node: str) -> int:
        """Returns how many of the empty launchers that the node should have are not Ready."""
        return self._promised_on[node].total() if node in self._promised_on else 0

    def update(
        self, node: str, state: NodeState | None, growing: list[Key], now: float
    ) -> set[Key]:
        """Recomputes the demands of a node's pools, and returns the keys whose demand changed.

        `growing` are the keys that may add launchers.
        """
        before, promised = self._demands.get(node, {}), Counter[str]()
        after: dict[PoolId, PoolDemand] = {}
        self._promised -= self._promised_on.pop(node, Counter())
        for pool in before:
            index(self._lacking_quota, pool.key.namespace, node, False)
        for pool, revision in self._pools(growing) if state else ():
            assert state
            after[pool] = self._demand(state, pool, revision, after, promised)
        self._promised += promised
        put(self._promised_on, node, +promised or None)
        put(self._demands, node, after or None)
        for pool in before.keys() - after.keys():
            if not (pool.staged or pool.key.config_ref in self._cluster.preloading):
                self._keep_sleepers_for_a_while(pool.key, before[pool].launchers, now)
        return {
            pool.key
            for pool in before.keys() | after.keys()
            if before.get(pool, NO_DEMAND).launchers != after.get(pool, NO_DEMAND).launchers
        }

    def nodes_with_new_quota(self) -> Iterator[str]:
        """Yields nodes that lacked quota, as many as the quota now has room for."""
        for namespace, nodes in self._lacking_quota.items():
            configs = (each for each in self._cluster.preloading if each.namespace == namespace)
            rooms = (self._quota_room(x, self._cluster.revisions[x])[0] for x in configs)
            yield from heapq.nsmallest(min(max(rooms, default=0), len(nodes)), nodes)

    def _pools(self, keys: list[Key]) -> Iterator[tuple[PoolId, Revision]]:
        for key in keys:
            yield PoolId(key), self._cluster.revisions[key.config_ref]
        for key in keys:
            if staging := self._cluster.templates.staging_of(key.config_ref):
                yield PoolId(key, staged=True), staging

    def _demand(
        self,
        state: NodeState,
        pool: PoolId,
        revision: Revision,
        earlier: dict[PoolId, PoolDemand],
        promised: Counter[str],
    ) -> PoolDemand:
        """Works out one pool's demand, and adds its launchers that are not Ready to `promised`.

        `earlier` are the node's pools whose demand is already known.
        """
        key, own = pool.key, launchers_of(state, pool)
        empties = [each for each in own if each.is_unused]
        # A pending requester takes a GPU the moment it is released, before a launcher could boot.
        gpus = state.gpus.free + (0 if pool.staged else self._requesters(state, key))
        wanted = max(min(EMPTY_LAUNCHERS, gpus), self.reserved.get(pool, 0))
        more, limit = room_for_launchers(state, key.namespace, revision.dry_run.requests)
        more -= promised.total() if earlier else 0
        config = self._cluster.templates.next_of(key.config_ref) if pool.staged else key.config_ref
        in_quota, quota = self._quota_room(config or key.config_ref, revision)
        if (in_quota := max(in_quota - promised[key.namespace], 0)) < more:
            more, limit = in_quota, quota
            if len(empties) + more < wanted:
                index(self._lacking_quota, key.namespace, key.node, True)
        most = self._cluster.options.max_launchers_per_node
        occupied = self._in_use(state, key) + _holders(state, own)
        if most - occupied - len(empties) < more:
            more, limit = most - occupied - len(empties), f"--max-launchers-per-node is {most}"
        if closed := closed_because(state.node, revision.dry_run.tolerations):
            more, limit = 0, closed
        most_empty = max(len(empties) + more, 0)
        wanted = min(wanted, most_empty)
        promised[key.namespace] += max(wanted - sum(each.pod.ready for each in empties), 0)
        return PoolDemand(min(occupied + wanted, most), most_empty, limit)

    def _requesters(self, state: NodeState, key: Key) -> int:
        """Counts the key's requesters, from their scheduling until their launchers are unbound."""
        bound = sum(each.role is Role.BOUND for each in state.of_key(key))
        return max(bound, self._cluster.occupancy.demand(key).requesters)

    def _in_use(self, state: NodeState, key: Key) -> int:
        """Counts the bound launchers, and the waiting requesters that will take an empty one."""
        launchers, occupancy = state.of_key(key), self._cluster.occupancy
        bound = {each.pod.requester_uid for each in launchers if each.role is Role.BOUND}
        if not (waiting := occupancy.demand(key).waiting):
            return len(bound)
        idle = (each for each in launchers if each.role is Role.CURRENT)
        asleep = Counter(model for each in idle for x in each.instances for model in x.models)
        asking = Counter(x.model for x in occupancy.requesters_on(key.node) if x.uid not in bound)
        return len(bound) + max(waiting - (asking & asleep).total(), 0)

    def _quota_room(self, config: Ref, revision: Revision) -> tuple[int, str]:
        cluster = self._cluster
        if why := cluster.why_quotas_are_unknown(config.namespace):
            return 0, why
        if not (revision.template and (quotas := cluster.quotas.get(config.namespace))):
            return sys.maxsize, ""
        if self._charges.get(config, (None,))[0] is not revision:
            self._charges = {x: y for x, y in self._charges.items() if x in cluster.revisions}
            self._charges[config] = revision, charge_of(revision.template.pod)
        if (found := launchers_within(quotas.values(), self._charges[config][1])) is None:
            return sys.maxsize, ""
        text = f"a quarter of ResourceQuota {found[1]} is kept for requesters"
        return found[0] - self._promised[config.namespace], text

    def _keep_sleepers_for_a_while(self, key: Key, launchers: int, now: float) -> None:
        """Starts a grace for the key's sleepers, as a deleted model may soon be created again."""
        cluster = self._cluster
        revision = cluster.revisions.get(key.config_ref)
        seconds = keep_alive(revision, cluster.options)
        if revision and seconds and cluster.launchers(key):
            cluster.history.graces.demand_fell(key, launchers, now, seconds)


def selected_until(cluster: Cluster, key: Key, now: float) -> float:
    """Returns until when a per-node policy (not a total) selects the key's node, with its grace."""
    if desired := cluster.desired(key):
        rules = (cluster.types.rules[Ref(key.namespace, each.policy)] for each in desired)
        return float("inf") if all(rule.total is None for rule in rules) else now
    graces = cluster.history.graces.of(key, 0)
    ends = (x.until for x in graces if x.cause is not GraceKind.DEMAND and not x.takeover)
    return max(ends, default=now)


def launchers_of(state: NodeState, pool: PoolId) -> list[LauncherState]:
    """Returns the pool's idle launchers, including those that are hidden for a load."""
    generation = Generation.STAGED if pool.staged else Generation.LIVE
    return [
        x
        for x in state.of_key(pool.key)
        if x.generation is generation and x.pod.idle and x.role is not Role.ENDING
    ]


def room_for_launchers(state: NodeState, namespace: str, requests: Requests) -> tuple[int, str]:
    """Returns how many more such launchers would leave room for requesters, and what limits them.

    The number is below 0 if that room is already taken. Another namespace's launcher counts only
    once it is scheduled, as it could request anything.
    """
    used = Counter(state.requested)
    for each in (x for x in state.launchers if x.pod.live and x.role is not Role.ENDING):
        if each.pod.is_on_node or each.pod.namespace == namespace:
            used.update(dict(each.pod.requests))
    rooms = [(sys.maxsize, "")]
    for resource, amount in requests:
        if resource in state.node.allocatable or resource.startswith(HOST_PORT):
            percent = _PERCENT_FOR_LAUNCHERS.get(resource, 100)
            left = capacity(state.node, resource) * percent // 100 - used[resource]
            text = f"one more would leave less than {100 - percent}% of the node's {resource} free"
            rooms.append((left // amount, text if percent < 100 else f"the node lacks {resource}"))
    return min(rooms)


def _holders(state: NodeState, launchers: list[LauncherState]) -> int:
    """Counts the launchers that have a sleeper or a load.

    No limit can trim a launcher whose instances are unknown, so at most one of those counts for
    each GPU.
    """
    known = sum(bool(each.instances) or each.role is Role.LOADING for each in launchers)
    unknown = sum(not each.is_empty and not each.is_broken for each in launchers) - known
    return known + min(max(unknown, 0), state.gpus.count)
