"""Lists a node's Pods when the allocation must know whether a launcher would fit there."""

from controller.allocation.giving_way import NodePods
from controller.engine.context import Context, Retry
from controller.engine.scheduling.scheduler import Work
from controller.engine.writes import Lane, ListPods, Outcome, Priority, Subject, Write


class NodePodLists:
    def __init__(self, context: Context) -> None:
        self._context, self._allocator = context, context.allocator
        self._marked: set[str] = set()
        self._launchers: dict[str, set[str]] = {}  # by node, as they were when its list began

    def refresh(self) -> None:
        wanted = self._allocator.lists_wanted.keys()
        for node in sorted(wanted - self._marked):
            self._context.scheduler.mark(Subject(Lane.NODE_PODS, "", node), Priority.CONTROL)
        self._marked = set(wanted)

    def plan(self, scope: Subject, cause: Priority, now: float) -> Work:
        if (for_requester := self._allocator.lists_wanted.get(scope.name)) is None:
            return Work()
        return Work(Priority.WAITING_REQUESTER if for_requester else Priority.BULK)

    def begin(self, scope: Subject, priority: Priority, now: float) -> Write | None:
        if scope.name not in self._allocator.lists_wanted:
            return None
        self._launchers[scope.name] = self._launchers_on(scope.name)
        return Write(scope, ListPods(), priority, scope.name)

    def record(self, outcome: Outcome, now: float) -> Retry | None:
        node, failure = outcome.write.name, outcome.failure
        launchers = self._launchers.pop(node) | self._launchers_on(node)
        if failure and not failure.lacks_permission:
            return Retry(failure.message)
        occupants = None if failure else {each.uid: each for each in outcome.occupants}
        self._allocator.note_pods(node, NodePods(now, occupants, launchers))
        self._marked.discard(node)
        return None

    def _launchers_on(self, node: str) -> set[str]:
        return {each.uid for each in self._context.cluster.occupancy.launchers_on(node)}
