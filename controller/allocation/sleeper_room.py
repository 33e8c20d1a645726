"""Keeps each node's sleepers within its limits, and the preloading indexes up to date with them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import structs

from controller.allocation import capacity
from controller.allocation.preloading.pool import Pools, selected_until
from controller.allocation.preloading.queue import LoadQueue
from controller.allocation.preloading.spares import SpareIndex
from controller.allocation.preloading.staging import Stagings
from controller.allocation.reasons import DeleteReason
from controller.allocation.room_totals import RoomTotals
from controller.model.names import Key, Ref
from controller.model.pods import Launcher
from controller.model.quantity import GIB
from controller.state.cluster import Cluster
from controller.state.counting import put
from controller.state.node_state import LauncherState, NodeState, node_state
from controller.state.roles import Role

_DELETED_MODEL_SECONDS = 600.0
# Puts a launcher's tier before any value that its sleepers can have.
_TIER_WEIGHT = 1e12


class NodeRoom(NamedTuple):
    """What one node's sleepers mean for the rest of the allocation: trims, values and demands."""

    trims: Mapping[Launcher, DeleteReason] = {}
    values: Mapping[str, float] | None = None
    """By UID, the values by which the idle memory budget ranks launchers.

    None unless it preloads.
    """
    instance_memory: Mapping[str, int] = {}
    """The memory of each launcher's instances, by UID."""
    demands: Mapping[Key, int] = {}
    """How many launchers each key needs for preloading."""
    moved: frozenset[Key] = frozenset()
    """The keys whose demand, canary or sleepers' sizes have changed."""
    wake_at: tuple[float, ...] = ()


NO_ROOM = NodeRoom()


class SleeperRoom:
    def __init__(self, cluster: Cluster) -> None:
        self.index, self.pools = SpareIndex(cluster), Pools(cluster)
        self.queue = LoadQueue(cluster, self.index, self.pools)
        self.stagings = Stagings(cluster, self.index, self.queue)
        self.totals = RoomTotals()
        self.to_measure: set[tuple[Ref, str]] = set()
        """The configs and digests that could be measured, until their reconciler takes them."""
        self.new_nodes: set[str] = set()
        """The nodes that have just got their first instance, until their Pods are listed."""
        self._cluster = cluster
        self._rooms: dict[str, NodeRoom] = {}
        self._unused_since: dict[str, dict[str, float]] = {}  # by node, then by launcher

    @property
    def has_work(self) -> bool:
        return bool(self.index.has_work or self.queue.touched or self._cluster.history.relearnt)

    def nodes_to_refresh(self, now: float) -> set[str]:
        """Brings the desired spares up to date. Returns the nodes that they, or loads, affect."""
        inventory, relearnt = self._cluster.inventory, self._cluster.history.relearnt
        nodes, self.queue.touched = self.queue.touched, set()
        while relearnt:
            config, digest = relearnt.pop()
            self.index.touch(each.ref for each in inventory.models_with(config, digest))
            holders = inventory.holders(config.namespace, digest)
            nodes.update(inventory.contents[uid].key.node for uid in holders)
        before = self.index.changes
        nodes |= self.index.refresh_desired(now)
        if self.index.changes != before:
            nodes.update(self._staging_nodes())
        return nodes

    def launchers_on(self, node: str) -> int:
        """Counts the launchers that a refresh of the node reads: none unless it has a snapshot."""
        state = self.index.states.get(node)
        return len(state.launchers) if state else 0

    def room(self, node: str) -> NodeRoom:
        return self._rooms.get(node, NO_ROOM)

    def refresh(self, name: str, now: float) -> NodeRoom:
        room = self._refresh(name, now)
        # Only `Shares` reads the result again, and only for a node with a memory budget.
        state = self.index.states.get(name)
        put(self._rooms, name, room if state and state.idle_memory_budget is not None else None)
        return room

    def _refresh(self, name: str, now: float) -> NodeRoom:
        """Decides the node's trims, and then counts its spares and demand without the victims."""
        cluster, node = self._cluster, self._cluster.types.nodes.get(name)
        keys = sorted(cluster.keys_on(name)) if node and cluster.preloading else []
        preloading = [key for key in keys if key.config_ref in cluster.preloading]
        if node is None or not (preloading or cluster.pods.with_models_on(name)):
            return self._forget(name, now) if name in self.index.states else NO_ROOM
        if name not in self.index.states:
            self.new_nodes.add(name)
        state = node_state(cluster, node)
        if self.stagings.note_proofs(state):
            self.queue.touched.update(self.stagings.unproven_nodes)
        measurable = capacity.measurable(state)
        self.to_measure.update((x.pod.config_ref, x.instances[0].digest) for x in measurable)
        trims, wake_at = self._useless(state, preloading, now)
        trims |= {each.pod: DeleteReason.GPU_FULL for each in capacity.may_crowd_a_gpu(state)}
        counted = capacity.without_early_guesses(_without(state, trims))
        if capacity.is_over_a_limit(counted):
            scores = self.index.rank(counted, now).scores
            victims = capacity.trim(counted, _needing_room(counted), scores)
            trims |= {launcher.pod: why for launcher, why in victims.items()}
        state = _without(state, trims)
        before = self.index.states.get(name)
        self.totals.update(name, before, state)
        self.index.update(name, state, (key.config_ref for key in preloading))
        selected = {key: selected_until(cluster, key, now) for key in preloading}
        promised = self.pools.promised_on(name)
        moved = self.pools.update(name, state, [x for x in preloading if selected[x] > now], now)
        if self.pools.promised_on(name) < promised:
            self.queue.touched.update(self.pools.nodes_with_new_quota())
        unproven, look_at = self.stagings.update(name, preloading, now)
        wake_at += (at for at in (*selected.values(), look_at) if at and at < math.inf)
        has_budget = preloading and state.idle_memory_budget is not None
        return NodeRoom(
            trims,
            self._values(state, now) if has_budget else None,
            {x.pod.uid: x.memory for x in counted.launchers if x.memory},
            {key: self.pools.demand(key).launchers for key in preloading},
            frozenset(moved | unproven | _resized(before, state)),
            tuple(wake_at),
        )

    def _forget(self, node: str, now: float) -> NodeRoom:
        self.totals.update(node, self.index.states.get(node), None)
        self.index.update(node, None, ())
        self._unused_since.pop(node, None)
        moved = self.pools.update(node, None, [], now) | self.stagings.update(node, [], now)[0]
        return NodeRoom(moved=frozenset(moved))

    def _useless(
        self, state: NodeState, preloading: list[Key], now: float
    ) -> tuple[dict[Launcher, DeleteReason], list[float]]:
        """Returns the launchers whose sleeper died or whose model is deleted, and when more will
        go.
        """
        found, wake_at = {}, []
        before, unused_since = self._unused_since.get(state.node.name, {}), {}
        for launcher in (each for each in state.launchers if each.may_go):
            pod = launcher.pod
            if launcher.is_broken and pod.key in preloading:
                found[pod] = DeleteReason.SLEEPER_DIED
            elif launcher.has_only_deleted_models:
                unused_since[pod.uid] = before.get(pod.uid, now)
                if now >= (goes_at := unused_since[pod.uid] + _DELETED_MODEL_SECONDS):
                    found[pod] = DeleteReason.MODEL_DELETED
                else:
                    wake_at.append(goes_at)
        put(self._unused_since, state.node.name, unused_since or None)
        return found, wake_at

    def _values(self, state: NodeState, now: float) -> dict[str, float]:
        scores = self.index.rank(state, now).scores
        return {
            each.pod.uid: score.tier * _TIER_WEIGHT + score.value * GIB / max(size, 1)
            for each in state.launchers
            for score, size in [(scores.get(each.pod.uid), capacity.idle_memory(each))]
            if score
        }

    def _staging_nodes(self) -> set[str]:
        """Returns the nodes that may need a canary, or no longer do, when desired spares change."""
        cluster, nodes = self._cluster, set(self.stagings.unproven_nodes)
        for config, staged in cluster.history.staged.items():
            proven, _ = cluster.history.canaries.get(config, ("", ()))
            if config in self.index.by_config and proven not in staged:
                nodes.update(*(cluster.occupancy.nodes_with(config, digest) for digest in staged))
        return nodes


def _resized(old: NodeState | None, new: NodeState) -> set[Key]:
    """Returns the keys with a launcher whose memory has changed, as after a measurement."""
    before = {each.pod.uid: each.memory for each in old.launchers} if old else {}
    return {x.pod.key for x in new.launchers if before.get(x.pod.uid, x.memory) != x.memory}


def _needing_room(state: NodeState) -> list[LauncherState]:
    """Returns the staying launchers, without loads that have no preloader and may never run."""
    running = [each for each in state.preloaders if each.uid and not each.terminating]
    return [
        each
        for each in capacity.staying(state)
        if each.role is not Role.LOADING or any(x.loads_into(each.pod.uid) for x in running)
    ]


def _without(state: NodeState, victims: Mapping[Launcher, DeleteReason]) -> NodeState:
    """Returns the node as it will be once the victims are being deleted."""
    if not victims:
        return state
    uids = {each.uid for each in victims}
    launchers = (
        structs.replace(each, role=Role.ENDING, may_go=False) if each.pod.uid in uids else each
        for each in state.launchers
    )
    return structs.replace(state, launchers=tuple(launchers))
