"""Recomputes each changed node or policy once for a batch, and finds the keys that it moves."""

from collections.abc import Callable, Iterable

from msgspec import Struct

from controller.allocation.device_offers import DeviceOffers
from controller.allocation.fit import hold_all
from controller.allocation.memory_budget import IdleLimit, idle_limits
from controller.allocation.reclaim import Reclaim, reclaim
from controller.allocation.shares import Shares
from controller.model.names import Key, title
from controller.model.pods import Launcher
from controller.state.cluster import Cluster
from controller.state.counting import put
from controller.state.refusals import QuotaLack


class Target(Struct, frozen=True):
    """What the decisions across keys mean for one key, besides its share of a total."""

    limit: IdleLimit | None = None
    victim: str = ""
    """The UID of a launcher that must give way."""
    yields_to: str = ""
    """The launcher that room is being made for. If a requester waits, nothing is refilled."""
    holds_refill: bool = False


NO_TARGET = Target()


class Allocator:
    def __init__(self, cluster: Cluster) -> None:
        self.shares = Shares(cluster, self._most_by_budget)
        self.devices = DeviceOffers(cluster)
        self._cluster = cluster
        self._changed_nodes: set[str] = set()
        self._policies_changed = True
        self._limits: dict[str, dict[Key, IdleLimit]] = {}  # by node
        self._reclaims: dict[str, Reclaim] = {}  # by node
        self._quota_victims: dict[Key, str] = {}

    @property
    def wake_at(self) -> float | None:
        """When `step` has something to do even if nothing changes."""
        if not self._reclaims:
            return None
        waiting = (each.next_at for each in self._reclaims.values() if not each.victim)
        return min(filter(None, waiting), default=None)

    is_placing = False

    @property
    def has_work(self) -> bool:
        return bool(self._changed_nodes or self._policies_changed)

    @property
    def has_seen_all(self) -> bool:
        return not self.has_work

    def refresh(self, node: str, now: float) -> set[Key]:
        return self._allocate_node(node, now) if node in self._changed_nodes else set()

    def touch_nodes(self, nodes: Iterable[str]) -> None:
        self._changed_nodes.update(nodes)

    def touch_policies(self) -> None:
        """For a change of any policy, config or dry run."""
        self._policies_changed = True

    def target(self, key: Key) -> Target:
        limits, claim = self._limits.get(key.node), self._reclaims.get(key.node)
        victim = self._quota_victims.get(key, "")
        if victim and not any(each.uid == victim for each in self._staged_at(key)):
            victim = ""
        if not (limits or claim or victim):
            return NO_TARGET
        limit = limits.get(key) if limits else None
        across = self._cluster.options.reclaim_across_namespaces
        if claim is None or not (across or claim.claimant.namespace == key.namespace):
            return Target(limit, victim, "a current launcher that lacks quota" if victim else "")
        if claim.victim and claim.victim.key == key:
            victim = claim.victim.uid
        claimant = title((claim.claimant.namespace, claim.claimant.name), (key.namespace,))
        waited_for = ", which a requester waits for" if claim.for_requester else ""
        return Target(limit, victim, f"launcher {claimant}{waited_for}", claim.for_requester)

    def step(self, now: float, synced: Callable[[str], bool]) -> set[Key]:
        """Node budgets come first, and totals are spread over what they leave."""
        if (wake_at := self.wake_at) and wake_at <= now:
            self._changed_nodes.update(self._reclaims)
        if not (self._changed_nodes or self._policies_changed):
            return set()
        nodes, self._changed_nodes = self._changed_nodes, set()
        dirty: set[Key] = set()
        if self._policies_changed:
            self._policies_changed = False
            dirty |= self.shares.refresh(synced)
        dirty |= self.shares.update(nodes, synced)
        for node in nodes | {key.node for key in dirty}:
            dirty |= self._allocate_node(node, now)
        return dirty

    def make_room_in_quota(self, key: Key, quota: QuotaLack) -> set[Key]:
        """Picks one staged launcher to give way to a current one that a quota refused."""
        lacking, holds = quota
        staged = self._staged_in(key.namespace) if holds else []
        victims = [each for each in staged if hold_all([each], lacking)]
        if not victims or any(each.key in self._quota_victims for each in staged):
            return set()
        victim = min(victims, key=lambda each: (each.key != key, each.ready, -each.created))
        self._quota_victims[victim.key] = victim.uid
        return {victim.key}

    def planned(self, key: Key) -> None:
        """Forgets a victim that has gone, or is no longer staged."""
        if key in self._quota_victims and self.target(key).victim != self._quota_victims[key]:
            del self._quota_victims[key]

    def _staged_in(self, namespace: str) -> list[Launcher]:
        keys = {
            Key(namespace, node, config[1])
            for config, hashes in self._cluster.history.staged.items()
            for digest in (hashes if config[0] == namespace else ())
            for node in self._cluster.occupancy.nodes_with(config, digest)
        }
        return [launcher for key in sorted(keys) for launcher in self._staged_at(key)]

    def _staged_at(self, key: Key) -> list[Launcher]:
        """Returns the key's staged launchers, if any may be deleted."""
        cluster = self._cluster
        revision, hashes = (
            cluster.revisions.get(key.config_ref),
            cluster.history.staged.get(key.config_ref, ()),
        )
        launchers = cluster.occupancy.launchers(key) if revision and revision.usable else ()
        return [each for each in launchers if each.idle and each.template_hash in hashes]

    def _allocate_node(self, name: str, now: float) -> set[Key]:
        cluster, node = self._cluster, self._cluster.types.nodes.get(name)
        if cluster.options.steer_devices:
            self.devices.update(name)
        limits = idle_limits(cluster, node, self.shares.desired) if node else {}
        dirty = {key for key, _ in limits.items() ^ self._limits.get(name, {}).items()}
        put(self._limits, name, limits or None)

        before = self._reclaims.get(name)
        contested = node and cluster.occupancy.has_unschedulable(name)
        after = reclaim(cluster, node, before, now) if node and contested else None
        put(self._reclaims, name, after)
        return dirty if before == after else dirty | cluster.keys_on(name)

    def _most_by_budget(self, key: Key) -> int | None:
        """Returns what the node's budget leaves a key if every total took all that it may."""
        cluster = self._cluster
        limit = idle_limits(cluster, cluster.types.nodes[key.node], cluster.desired).get(key)
        if limit is None:
            return None
        return max(limit.current, limit.old) + cluster.occupancy.demand(key).requesters
