"""Updates the decisions that span keys, a slice at a time, and finds the keys they affect."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from msgspec import structs

from controller.allocation.account import NodeAccount
from controller.allocation.device_offers import DeviceOffers
from controller.allocation.fit import memory_of
from controller.allocation.memory_budget import Division, divide
from controller.allocation.preemption import Guess, NodePods, Preemption, preempt
from controller.allocation.quota import QuotaVictims
from controller.allocation.reasons import DeleteReason, ReasonCode
from controller.allocation.shares import Shares
from controller.allocation.sleeper_room import SleeperRoom
from controller.allocation.takeover import grace_surplus
from controller.allocation.targets import NO_TARGET, Target, targets_of, with_trims
from controller.model.names import Key
from controller.state.cluster import Cluster
from controller.state.counting import put
from controller.state.halts import Halt, Stage
from controller.state.node_state import budget_of
from controller.state.timers import Timers, earliest

# Each is some milliseconds of work.
_NODES_PER_STEP, _LAUNCHERS_PER_STEP = 50, 200
_UNITS_PER_STEP = 100


class Allocator:
    def __init__(self, cluster: Cluster) -> None:
        self.sleepers = SleeperRoom(cluster)
        self.shares = Shares(cluster, self.sleepers)
        self.devices = DeviceOffers(cluster)
        self.quota = QuotaVictims(cluster)
        self.lists_wanted: dict[str, bool] = {}
        """The nodes whose Pods must be listed, each with whether a requester waits for that."""
        self._cluster = cluster
        self._dirty: dict[str, bool] = {}  # by node: whether it changed, and not only its shares
        self._policies_changed = True
        self._balancing: Iterator[object] | None = None
        self._is_balanced = True
        self._new_to: dict[str, set[str]] = {}  # by served namespace, the nodes not looked at yet
        self._targets: dict[str, dict[Key, Target]] = {}  # by node
        self._pods: dict[str, NodePods] = {}
        self._guesses: dict[str, Guess] = {}
        self._timers: Timers[str, None] = Timers()

    @property
    def wake_at(self) -> float | None:
        moments = self._timers.first(), self.sleepers.index.windows.first()
        return earliest(moments)

    @property
    def has_work(self) -> bool:
        for_spares = self.sleepers.has_work
        return bool(self._dirty or self._policies_changed or not self._is_balanced or for_spares)

    @property
    def is_placing(self) -> bool:
        """Whether the shares of a total may still move. No key may be planned until they settle."""
        return bool(self.shares.totals) and self.has_work

    def touch_nodes(self, nodes: Iterable[str]) -> None:
        # A set's order differs between processes, and `simulate` must give the same answer in each.
        self._dirty.update(dict.fromkeys(sorted(nodes), True))

    def touch_policies(self) -> None:
        """Notes that a policy, a config or a dry run has changed."""
        self._policies_changed = True
        self.sleepers.index.touch(self._cluster.inventory.server_configs)

    def start_serving(self, served: str, *, gives_grace: bool) -> None:
        self.touch_nodes(self._cluster.types.nodes)
        if gives_grace and self._cluster.types.nodes:
            self._new_to[served] = set(self._cluster.types.nodes)

    def note_pods(self, node: str, pods: NodePods) -> None:
        self._pods[node] = pods
        self.lists_wanted.pop(node, None)
        self.touch_nodes((node,))

    def target(self, key: Key) -> Target:
        on_node = self._targets.get(key.node)
        target = on_node.get(key, NO_TARGET) if on_node else NO_TARGET
        if victims := self.quota.victims_at(key):
            gave_way = {**target.victims, **dict.fromkeys(victims, DeleteReason.GAVE_WAY)}
            return structs.replace(
                target,
                victims=gave_way,
                yields_to=target.yields_to or "a current launcher that lacks quota",
                for_requester=target.for_requester or any(victims.values()),
            )
        return target

    def step(self, now: float, synced: Callable[[str], bool]) -> set[Key]:
        """Does a slice of the work that is due. Returns the keys to plan again."""
        self.touch_nodes(node for node, _ in self._timers.due(now))
        self.touch_nodes(self.sleepers.nodes_to_refresh(now))
        if self._policies_changed:
            self._policies_changed, self._balancing, self._is_balanced = False, None, False
            with self._containing_totals(now):
                self.touch_nodes(self.shares.refresh(synced))
        moved: set[Key] = set()
        if self._balancing is None:
            moved = self._refresh_some(now)
        if self._balancing or not (self._dirty or self._is_balanced):
            with self._containing_totals(now):
                self._balance(now)
        if self._balancing is None and self.shares.moved:
            moved |= self.shares.moved
            self._dirty = (
                dict.fromkeys(sorted(key.node for key in self.shares.moved), False) | self._dirty
            )
            self.shares.moved = set()
        return moved

    def refresh(self, name: str, now: float) -> set[Key]:
        """Brings one node up to date, if it has changed. Returns the keys to plan again."""
        if self.sleepers.has_work:
            self.touch_nodes(self.sleepers.nodes_to_refresh(now))
        if self._balancing or (has_changed := self._dirty.pop(name, None)) is None:
            return set()
        try:
            return self._refresh(name, now, has_changed=has_changed)
        except Exception as error:  # Its targets and demands are stale, so nothing there may go.
            halt = Halt(Stage.ALLOCATE, f"node {name}", Key("", name, ""))
            self._cluster.halts.note(halt, error, now)
            return set()

    def _refresh_some(self, now: float) -> set[Key]:
        """Refreshes a slice of the dirty nodes. Where models sleep, each launcher adds work."""
        moved, launchers = set[Key](), 0
        for node in list(islice(reversed(self._dirty), _NODES_PER_STEP)):
            moved |= self.refresh(node, now)
            launchers += self.sleepers.launchers_on(node)
            if launchers >= _LAUNCHERS_PER_STEP:
                break
        return moved

    def _balance(self, now: float) -> None:
        """Does one slice of the work of spreading the totals over the nodes."""
        if self._balancing is None:
            self._is_balanced = self.shares.is_balanced()
            self._balancing = None if self._is_balanced else self.shares.balance(now)
        if self._balancing and len([*islice(self._balancing, _UNITS_PER_STEP)]) < _UNITS_PER_STEP:
            self._balancing = None

    @contextmanager
    def _containing_totals(self, now: float) -> Iterator[None]:
        """Catches an error and halts each config that has a total, as its shares may be wrong."""
        try:
            yield
        except Exception as error:
            self._balancing, self._is_balanced, self.shares.moved = None, True, set()
            for (namespace, _), rule in self._cluster.types.rules.items():
                for config in rule.counts if rule.total is not None else ():
                    halt = Halt(Stage.ALLOCATE, "the totals", Key(namespace, "", config))
                    self._cluster.halts.note(halt, error, now)

    def _refresh(self, name: str, now: float, *, has_changed: bool) -> set[Key]:
        cluster, shares, node = self._cluster, self.shares, self._cluster.types.nodes.get(name)
        moments = shares.observe(name, now, has_changed=has_changed) if shares.totals else []
        self._is_balanced &= not shares.totals
        moments += cluster.history.node_faults.advance(name, now)
        room = self.sleepers.refresh(name, now)
        moments += room.wake_at
        if self._new_to:
            self._grace_surplus(name, now)
        if cluster.options.steer_devices:
            self.devices.update(name)
        account, division, suspect_until, targets = None, None, None, {}
        contested = cluster.occupancy.has_unschedulable(name)
        if node and (contested or shares.totals or budget_of(cluster, node) is not None):
            # A share that the budget cuts changes the account.
            while account is None or shares.note_room(name, account, division):
                account = NodeAccount(cluster, node, shares.desired, room, now)
                division, suspect_until = self._divide(account, now)
            preemption = self._preempt(account, division, now) if contested else Preemption()
            across = cluster.options.reclaim_across_namespaces
            targets = targets_of(
                account, division, preemption, suspect_until, across_namespaces=across
            )
            moments += (*preemption.wake_at, suspect_until or 0.0)
            moments += (at for usage in account.usages.values() for at in usage.hold_ends)
        else:
            preemption = Preemption()
            shares.note_room(name, None, None)
        with_trims(targets, room.trims)
        self._warn_of_faults(name, targets)
        if division is None:
            cluster.history.set_suspect_budget(name, None)
        put(self.lists_wanted, name, preemption.for_requester if preemption.needs_list else None)
        put(self._pods, name, self._pods.get(name) if preemption.asks else None)
        put(self._guesses, name, preemption.guess)
        if ahead := [at for at in moments if at > now]:
            self._timers.set(name, min(ahead), None)
        else:
            self._timers.cancel(name)
        before = self._targets.get(name, {})
        put(self._targets, name, targets or None)
        return {x for x in (*before, *targets) if before.get(x) != targets.get(x)} | room.moved

    def _warn_of_faults(self, node: str, targets: dict[Key, Target]) -> None:
        """Adds the node's faults to its keys' targets, which also has their labels planned anew."""
        faults = self._cluster.history.node_faults.on(node)
        for key in self._cluster.keys_on(node) if faults else ():
            if (fault := faults.get(key.namespace)) and self._cluster.is_steered(key):
                target = targets.get(key, NO_TARGET)
                warnings = (*target.warnings, (ReasonCode.NODE_FAULT, fault.text))
                targets[key] = structs.replace(target, warnings=warnings)

    def _divide(self, account: NodeAccount, now: float) -> tuple[Division | None, float | None]:
        """Divides the node's idle memory budget. Also returns until when the budget is suspect."""
        if account.budget is None:
            return None, None
        history, node = self._cluster.history, account.node
        idle = (x for usage in account.usages.values() for x in (*usage.current, *usage.old))
        is_too_small = any(
            memory_of(x.requests) > account.budget for x in idle if x.scheduled_at is not None
        )
        since = history.suspect_budgets.get(node.name, now) if is_too_small else None
        history.set_suspect_budget(node.name, since)
        until = None if since is None else since + self._cluster.options.suspect_grace
        until = until if until and now < until else None
        # An annotation that is invalid may have been meant to raise the budget.
        return divide(account, frozen=node.bad_memory_budget or until is not None), until

    def _preempt(self, account: NodeAccount, division: Division | None, now: float) -> Preemption:
        name = account.node.name
        return preempt(
            account,
            division.displaced if division else [],
            self._pods.get(name),
            self._guesses.get(name),
            now,
            across_namespaces=self._cluster.options.reclaim_across_namespaces,
        )

    def _grace_surplus(self, node: str, now: float) -> None:
        for served, nodes in list(self._new_to.items()):
            if node in nodes:
                for key in self._cluster.occupancy.keys_on(node):
                    if served in ("", key.namespace):
                        for_preloading = self.sleepers.pools.demand(key).launchers
                        grace_surplus(self._cluster, key, self.shares.desired, for_preloading, now)
                nodes.remove(node)
                put(self._new_to, served, nodes or None)
