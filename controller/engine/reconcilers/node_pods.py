"""Lists a node's Pods, to see what other workloads use and whether a launcher would fit there.

A watch of all Pods would cost in proportion to the cluster. Lists cost in proportion to the nodes
that have sleepers, up to a fixed rate.
"""

import math

from msgspec import structs

from controller.allocation.preemption import NodePods
from controller.engine.context import Context, LogLine, Retry
from controller.engine.scheduling.scheduler import Work
from controller.engine.writes import ListPods, Outcome, Priority, QueueName, Subject, Write
from controller.model.occupants import NO_OTHER_PODS, Occupant, OtherPods
from controller.model.quantity import GIB
from controller.state.timers import Timers

_MOST_LISTS_A_SECOND = 5
_SECONDS_AFTER_A_DENIAL = 600.0
# The history is saved again only when other workloads' memory crosses a multiple of this.
_MEMORY_STEP = 16 * GIB
_DENIED = (
    "we may not list the nodes' Pods, so the GPUs and memory that other workloads use are counted "
    "as free; grant `list` on Pods with a ClusterRole, as the chart's rbac.nodePods does"
)


class NodePodLists:
    def __init__(self, context: Context) -> None:
        self._context, self._cluster = context, context.cluster
        self._allocator, self._sleepers = context.allocator, context.allocator.sleepers
        self._marked: set[str] = set()
        self._unseen: set[str] = set()  # the nodes with sleepers that have never been listed
        self._due: set[str] = set()
        self._next: Timers[str, None] = Timers()
        self._last_slot, self._denied_until = -math.inf, -math.inf
        self._ours: dict[str, set[str]] = {}  # by node, our Pods as they were when its list began

    @property
    def is_surveying(self) -> bool:
        """Whether some node's GPUs may look free only because its Pods were never listed."""
        return bool(self._unseen)

    @property
    def wake_at(self) -> float | None:
        return self._next.first()

    def refresh(self, now: float) -> None:
        new, self._sleepers.new_nodes = self._sleepers.new_nodes, set()
        due = [*sorted(new), *(node for node, _ in self._next.due(now))]
        for node in (each for each in due if each in self._sleepers.index.states):
            if now < self._denied_until:
                self._look_again(node, self._denied_until)
            else:
                self._due.add(node)
                self._mark(node)
        if now >= self._denied_until:
            self._unseen |= new & self._due
        wanted = self._allocator.lists_wanted.keys()
        for node in sorted(wanted - self._marked):
            self._mark(node)
        self._marked = set(wanted)

    def plan(self, scope: Subject, cause: Priority, now: float) -> Work:
        if (for_requester := self._allocator.lists_wanted.get(scope.name)) is not None:
            return Work(Priority.WAITING_REQUESTER if for_requester else Priority.BULK)
        return Work(Priority.SWEEP if scope.name in self._due else None)

    def begin(self, scope: Subject, priority: Priority, now: float) -> Write | None:
        node = scope.name
        if node not in self._allocator.lists_wanted and now < self._denied_until:
            self._note_listed(node, now)
        if node not in self._allocator.lists_wanted and node not in self._due:
            return None
        self._ours[node] = self._our_pods(node)
        return Write(scope, ListPods(), priority, node)

    def record(self, outcome: Outcome, now: float) -> Retry | None:
        node, failure = outcome.write.name, outcome.failure
        ours = self._ours.pop(node) | self._our_pods(node)
        self._unseen.discard(node)
        if failure and not failure.lacks_permission:
            return Retry(failure.message)
        if failure and node in self._due:
            if self._denied_until == -math.inf:
                self._context.log.append(LogLine(_DENIED))
            self._denied_until = now + _SECONDS_AFTER_A_DENIAL
        if node in self._sleepers.index.states:
            others = (each for each in outcome.occupants if each.uid not in ours)
            self._note_others(node, OtherPods.of([x for x in others if not self._is_watched(x)]))
        self._note_listed(node, now)
        if node in self._allocator.lists_wanted:
            occupants = None if failure else {each.uid: each for each in outcome.occupants}
            launchers = ours - self._other_than_launchers(node)
            self._allocator.note_pods(node, NodePods(now, occupants, launchers))
        self._marked.discard(node)
        return None

    def _note_others(self, node: str, others: OtherPods) -> None:
        history = self._cluster.history
        before = history.other_pods.get(node, NO_OTHER_PODS)
        if others.gpus and others.gpus_since <= before.gpus_since:
            others = structs.replace(others, not_theirs=before.not_theirs)
        # An empty sum is kept too, so that no history that is restored later replaces it.
        history.other_pods[node] = NO_OTHER_PODS if others == NO_OTHER_PODS else others
        if before == others:
            return
        if (before.gpus, before.memory // _MEMORY_STEP) != (
            others.gpus,
            others.memory // _MEMORY_STEP,
        ):
            history.touch()
        self._allocator.touch_nodes((node,))
        if (before.gpus, before.gpus_since) != (others.gpus, others.gpus_since):
            keys = sorted(self._cluster.pods.with_models_on(node))
            self._context.scheduler.mark_all(keys, Priority.BULK)

    def _note_listed(self, node: str, now: float) -> None:
        self._unseen.discard(node)
        self._due.discard(node)
        if node in self._sleepers.index.states and node not in self._next:
            self._look_again(
                node, max(now + self._context.setup.node_pods_interval, self._denied_until)
            )

    def _look_again(self, node: str, earliest: float) -> None:
        if earliest < math.inf:
            self._last_slot = max(earliest, self._last_slot + 1 / _MOST_LISTS_A_SECOND)
            self._next.set(node, self._last_slot, None)

    def _mark(self, node: str) -> None:
        self._context.scheduler.mark(Subject(QueueName.NODE_PODS, "", node), Priority.CONTROL)

    def _is_watched(self, pod: Occupant) -> bool:
        """Whether our watch will report this Pod. A list may be ahead of the watch."""
        return pod.is_watched and self._cluster.served_as(pod.namespace) in self._cluster.served

    def _our_pods(self, node: str) -> set[str]:
        """Returns the UIDs of the node's Pods that our caches watch."""
        keys = self._cluster.keys_on(node)
        launchers = {each.uid for key in keys for each in self._cluster.launchers(key)}
        return launchers | self._other_than_launchers(node)

    def _other_than_launchers(self, node: str) -> set[str]:
        cluster = self._cluster
        bound = (
            each.requester_uid for each in cluster.occupancy.launchers_on(node) if each.binding
        )
        requesters = (each.uid for each in cluster.occupancy.requesters_on(node))
        return {*bound, *requesters, *(each.uid for each in cluster.preloads.on(node))}
