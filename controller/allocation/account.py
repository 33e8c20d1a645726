"""Sums up what each key uses of one node, for totals, the idle memory budget and preemption."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec import structs

from controller.allocation.fit import closed_because, memory_of, used_by
from controller.allocation.holds import retention
from controller.allocation.key_view import KeyState, KeyView, state_fields
from controller.allocation.reasons import ReasonCode
from controller.allocation.sleeper_room import NodeRoom
from controller.model.names import Key
from controller.model.nodes import Node
from controller.model.pods import Launcher
from controller.model.population_policies import DesiredCount
from controller.model.requests import Requests
from controller.state.cluster import Cluster
from controller.state.node_state import budget_of
from controller.state.revisions import DryRunResult, Revision

DesiredOf = Callable[[Key], tuple[DesiredCount, ...]]

_UNTOUCHABLE = (ReasonCode.POLICY_INVALID, ReasonCode.OPTION_INVALID)


class KeyUsage:
    """What one key has and wants on its node. Each list has the most valuable launcher first."""

    def __init__(
        self,
        view: KeyView,
        staging: Revision | None,
        instance_memory: Mapping[str, int],
        now: float,
    ) -> None:
        """`instance_memory` is the memory of each launcher's instances, by UID."""
        state, revision = view.state, view.state.revision
        assert state.node
        self.view, self.key, self._instance_memory = view, state.key, instance_memory
        self.requests: Requests = revision.dry_run.requests if revision else ()
        """The memory request of a new launcher."""
        self.size = memory_of(self.requests)
        kept = retention(view, now)
        has_template = bool(revision and not revision.malformed)
        holds = [hold for _, hold in (*kept.surplus, *kept.old) if hold]
        self.hold_ends = [hold.until for hold in holds if hold.until]
        self.untouchable = not has_template or any(x.reason in _UNTOUCHABLE for x in holds)
        """An invalid config, policy or option keeps all its launchers from being deleted."""
        is_open = (
            revision
            and revision.dry_run.verdict is not DryRunResult.DENIED
            and (revision.untried or not closed_because(state.node, revision.dry_run.tolerations))
        )
        self.can_grow = has_template and bool(is_open)

        current = [*kept.wanted, *(each for each, hold in kept.surplus if hold or not has_template)]
        waiting = view.in_demand - len(view.bound)
        self.needed, self.current = current[:waiting], current[waiting:]
        """The idle launchers that requesters wait for, and the other current ones that stay."""
        self.wanted = max(view.asked - view.in_demand, len(self.current))
        """How many launchers it would have beyond its demand."""
        self.old: list[Launcher] = []
        """Old launchers that stay until a replacement is Ready. Each pair counts as one."""
        self.replaced: list[Launcher] = []
        """Old launchers in their rollback window."""
        for launcher, hold in kept.old:
            if hold:
                in_window = hold.reason is ReasonCode.ROLLBACK_WINDOW
                (self.replaced if in_window else self.old).append(launcher)
        self.staged = view.ranked(each for each in view.staged if each.live)
        self.staging = staging if staging and staging.template and has_template else None

    def memory(self, launchers: Iterable[Launcher]) -> int:
        """Sums idle launchers' memory: for each its request, or its instances' size if larger."""
        return sum(
            max(memory_of(x.requests), self._instance_memory.get(x.uid, 0)) for x in launchers
        )

    def reserved(self, most_idle: int | None) -> Counter[str]:
        """Returns the resources that the key's launchers will request once they all exist."""
        view, idle = self.view, self.wanted if self.can_grow else len(self.current)
        idle = idle if most_idle is None else min(idle, most_idle)
        new = idle + view.in_demand - len(view.bound)
        wanted = Counter({resource: amount * new for resource, amount in self.requests})
        return (wanted | used_by(x.requests for x in self.old)) + used_by(
            x.requests for x in (*view.bound, *self.staged)
        )


class NodeAccount:
    """The usage of every key on a node, across all configs, namespaces and templates."""

    def __init__(
        self, cluster: Cluster, node: Node, desired_of: DesiredOf, room: NodeRoom, now: float
    ) -> None:
        """The launchers that `room` trims are left out."""
        self.node, self.budget = node, budget_of(cluster, node)
        self.usages: dict[Key, KeyUsage] = {}
        for key in sorted(cluster.keys_on(node.name)):
            desired, for_preloading = desired_of(key), room.demands.get(key, 0)
            is_occupied = cluster.launchers(key) or cluster.occupancy.demand(key).requesters
            if is_occupied or for_preloading or any(each.count or each.spare for each in desired):
                state = KeyState(*state_fields(cluster, key, desired, for_preloading))
                staying = tuple(each for each in state.launchers if each not in room.trims)
                values = state.values if room.values is None else room.values
                view = KeyView(structs.replace(state, launchers=staying, values=values))
                staging = cluster.templates.staging_of(key.config_ref)
                self.usages[key] = KeyUsage(view, staging, room.instance_memory, now)

    def launchers(self) -> Iterator[Launcher]:
        return (each for usage in self.usages.values() for each in usage.view.state.launchers)
