"""The leader's loop: marks what each change affects, and runs the cycle of one step."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from controller.allocation.allocator import Allocator
from controller.engine.changes import Lead, Record, namespace_of
from controller.engine.context import Context, LogLine, Reconciler, Retry, Setup
from controller.engine.reconcilers.device_classes import DeviceClasses
from controller.engine.reconcilers.disruption_budgets import DisruptionBudgets
from controller.engine.reconcilers.dry_runs import DryRuns
from controller.engine.reconcilers.launchers import Launchers
from controller.engine.reconcilers.measurements import Measurements
from controller.engine.reconcilers.node_pods import NodePodLists
from controller.engine.reconcilers.preloaders import Preloaders
from controller.engine.reconcilers.statuses import Statuses
from controller.engine.scheduling.scheduler import Scheduler
from controller.engine.writes import Outcome, Priority, QueueName, Scope, Write, queue_of
from controller.model.configs import Config
from controller.model.devices import DeviceClass
from controller.model.disruption_budgets import DisruptionBudget
from controller.model.names import Key
from controller.model.nodes import Node
from controller.model.pods import GoPopulator, Launcher
from controller.model.population_policies import Policy
from controller.model.requesters import InactiveRequester, Requester
from controller.model.server_configs import ServerConfig
from controller.reporting.starts import Starts
from controller.state import saved
from controller.state.cluster import Cluster
from controller.state.counting import either
from controller.state.halts import Halt, Stage
from controller.state.timers import earliest

# A few milliseconds of work, after which replies and watch events get their turn.
_PLANS_PER_STEP, _LAUNCHERS_PER_STEP = 100, 200
_SEARCHES_PER_STEP = 4
_FAILURES_BEFORE_A_WARNING = 3

# The halts for an error in a whole part of a step. Errors in single objects are caught earlier.
_ALLOCATION = Halt(Stage.ALLOCATE, "the decisions across nodes")
_STAGINGS = Halt(Stage.PRELOAD, "the spares of stagings")
_NODE_PODS = Halt(Stage.RECONCILE, "the lists of nodes' Pods")
_MEASUREMENTS = Halt(Stage.RECONCILE, "the measurements of sleepers")
_DEVICE_CLASSES = Halt(Stage.RECONCILE, "the DeviceClasses")
_PREEMPTION = Halt(Stage.PRELOAD, "the preloaders that requesters wait for")
_LOADS = Halt(Stage.PRELOAD, "the queue of loads")
_STATUSES = Halt(Stage.REPORT, "the statuses")
_STARTS = Halt(Stage.REPORT, "the counts of starts")


class LeaderLoop:
    def __init__(self, setup: Setup, cluster: Cluster, lead: Lead, now: float) -> None:
        several = len(setup.served) > 1 or setup.served == ("",)
        self.scheduler = Scheduler(setup.max_in_flight, several_namespaces=several)
        self.scheduler.advance(now)
        allocator = Allocator(cluster)
        seed = f"{setup.seed}/{now}"
        self.context = context = Context(
            setup, cluster, self.scheduler, allocator, self.synced, seed
        )
        self.dry_runs = DryRuns(context)
        self.launchers = Launchers(context, self.dry_runs)
        self.statuses = Statuses(context)
        self.device_classes = DeviceClasses(context)
        self._node_pods = NodePodLists(context)
        self._measurements = Measurements(context)
        self._budgets = DisruptionBudgets(context)
        self.preloaders = Preloaders(context)
        self.starts = Starts(cluster, context.counts)
        self.serving: set[str] = set()
        """The served namespaces whose history has been restored."""
        self.assessed = False
        """Whether every key has been planned once, so that the counts are complete."""
        self.keys_dirtied = 0
        self.results: Counter[bool] = Counter()
        """The writes for keys, by whether they succeeded."""
        self._cluster, self._preview = cluster, lead.preview
        self._stagings_seen = (-1, -1)
        self._histories = dict(lead.histories)
        self._parked: dict[str, dict[Scope, Priority]] = {}  # by namespace
        self._reconcilers: dict[QueueName, Reconciler[Any]] = {
            QueueName.LAUNCHERS: self.launchers,
            QueueName.DRY_RUNS: self.dry_runs,
            QueueName.CONFIG_STATUSES: self.statuses,
            QueueName.POLICY_STATUSES: self.statuses,
            QueueName.DEVICE_CLASSES: self.device_classes,
            QueueName.BUDGETS: self._budgets,
            QueueName.NODE_PODS: self._node_pods,
            QueueName.PRELOADERS: self.preloaders,
            QueueName.MEASUREMENTS: self._measurements,
        }
        self.lists_changed(set(), now)

    @property
    def planned(self) -> bool:
        """Whether the plans reflect every change that has been applied."""
        has_work = self.launchers.has_work and not self._cluster.halts.is_paused(_ALLOCATION)
        return not (self.scheduler.dirty or has_work)

    def synced(self, namespace: str) -> bool:
        """Whether the namespace's lists are complete and its history restored."""
        served = self._cluster.served_as(namespace)
        return served in self._cluster.listed and served in self.serving

    def history(self, now: float) -> saved.Saved:
        """Returns the history to save. A namespace that is not served yet keeps what was loaded."""
        history = saved.capture(self._cluster, now)
        for namespace, loaded in self._histories.items():
            if namespace in loaded.configs:
                history.configs[namespace] = loaded.configs[namespace]
        return history

    def observe(self, old: Record | None, new: Record | None, now: float) -> None:
        """Counts starts. Call it before the change is indexed."""
        try:
            self.starts.observe(old, new, now)
        except Exception as error:
            self._cluster.halts.note(_STARTS, error, now)

    def changed(self, old: Record | None, new: Record | None, keys: set[Key], now: float) -> None:
        record, namespaces = either(old, new), self.context.changed_namespaces
        self.keys_dirtied += len(keys)
        self.launchers.changed(old, new, keys, now)
        if not self._preview:
            self.preloaders.changed(record, now)
            self._announce_starts()
        is_bound = any(isinstance(x, Launcher) and x.requester for x in (old, new))
        is_ending = isinstance(record, InactiveRequester) and record.ending
        if not self._preview and (is_bound or is_ending or isinstance(record, DisruptionBudget)):
            self._budgets.changed(namespace_of(record))
        if isinstance(record, Policy | Config):
            namespaces.add(record.meta.namespace)
            if isinstance(record, Config):
                self.dry_runs.configs_changed(record.meta.namespace)
        elif isinstance(record, Requester | InactiveRequester | ServerConfig | GoPopulator):
            namespaces.add(record.namespace)
        elif isinstance(record, Node):
            namespaces.add("")
        elif isinstance(record, DeviceClass):
            self.device_classes.changed(record.name)

    def lists_changed(self, keys: set[Key], now: float) -> None:
        """Starts to serve the namespaces whose lists are now complete, and resumes paused ones."""
        cluster = self._cluster
        for served in sorted(cluster.listed - self.serving):
            for namespace in [each for each in self._histories if served in ("", each)]:
                halt = Halt(Stage.INDEX, "the saved history", Key(namespace, "", ""))
                with cluster.halts.containing(halt, now):
                    saved.restore(cluster, self._histories.pop(namespace), namespace, now)
            self.serving.add(served)
            self.launchers.start_serving(served, gives_grace=not self._preview)
        for namespace in list(filter(self.synced, self._parked)):
            for scope, priority in self._parked.pop(namespace).items():
                self.scheduler.mark(scope, priority)
        self.launchers.lists_changed(keys)
        self.dry_runs.configs_changed("")
        self.device_classes.lists_changed()
        if not self._preview:
            self._budgets.lists_changed()
            self.preloaders.lists_changed(now)
        self.context.changed_namespaces.add("")

    def step(self, now: float, most_writes: int) -> list[Write]:
        scheduler = self.scheduler
        # 1. Timers that are due make their scopes dirty.
        scheduler.advance(now)
        scheduler.release_due()
        # 2. The decisions across keys come first, as each key's plan reads them.
        self._follow_halts(now)
        self._attempt(_ALLOCATION, self.launchers.prepare, now)
        if self._is_placing:
            return []
        # 3. Dirty scopes are planned, and those that need a write are queued.
        self._plan_some(now)
        # 4. The summaries of many keys are brought up to date.
        self.assessed |= self.planned and bool(self.serving)
        if self.planned:
            self._attempt(_STAGINGS, self._sum_up_stagings, now)
        if not self._preview:
            self._attempt(_NODE_PODS, self._node_pods.refresh, now)
            self._attempt(_MEASUREMENTS, lambda _: self._measurements.refresh(), now)
            self._attempt(_DEVICE_CLASSES, self.device_classes.refresh, now)
            self._attempt(_PREEMPTION, self.preloaders.stop_unwanted, now)
            if self.planned and not self._node_pods.is_surveying:
                self._attempt(_LOADS, self.preloaders.start_next, now)
            if self.planned:
                self._attempt(_STATUSES, self.statuses.refresh, now)
        # 5. Writes go out by priority, as slots allow.
        writes: list[Write] = []
        for _ in range(_PLANS_PER_STEP):
            if len(writes) >= most_writes or self._is_placing:
                break
            if (ready := scheduler.next_write()) is None:
                break
            writes += filter(None, [self._begin(*ready, now)])
        return writes

    def record(self, outcome: Outcome, now: float) -> None:
        scheduler, scope, failure = self.scheduler, outcome.write.scope, outcome.failure
        scheduler.advance(now)
        queue = queue_of(scope)
        try:
            retry = self._reconcilers[queue].record(outcome, now)
        except Exception as fault:
            self._note_fault(scope, fault)
            return
        if failure and failure.by_admission and failure.retry_after:
            scheduler.slots[queue].pause(scope.namespace, now, failure.retry_after)
        if queue is QueueName.LAUNCHERS:
            self.results[retry is None] += 1
        if retry:
            self._retry(outcome, retry)
            scheduler.mark(scope, outcome.write.priority)
        elif isinstance(scope, Key):
            self.launchers.written(scope, scheduler.done(scope), now)
            self.preloaders.launchers_changed(scope)
        else:
            scheduler.mark(scope, scheduler.done(scope))

    def next_wake(self) -> float | None:
        if not self.planned:
            return self.scheduler.now
        halts, wakes = self._cluster.halts, {_ALLOCATION: self.context.allocator.wake_at}
        if not self._preview:
            wakes[_STATUSES] = self.statuses.wake_at
            wakes[_DEVICE_CLASSES] = self.device_classes.wake_at
            wakes[_NODE_PODS] = self._node_pods.wake_at
            wakes[_LOADS] = None if self._node_pods.is_surveying else self.preloaders.wake_at()
        moments = [self.scheduler.next_wake(), halts.wake_at]
        moments += (at for work, at in wakes.items() if not halts.is_paused(work))
        return earliest(moments)

    def log_halts(self) -> None:
        """Logs each new error that halted some work, and marks the statuses that must show it."""
        halts = self._cluster.halts
        for halt, error in halts.unlogged.items():
            self.context.log.append(LogLine(f"cannot handle {halt.what}", fault=error))
            self.context.changed_namespaces.add(halt.place.namespace)
        halts.unlogged.clear()

    @property
    def _is_placing(self) -> bool:
        return self.context.allocator.is_placing and not self._cluster.halts.is_paused(_ALLOCATION)

    def _attempt(self, halt: Halt, work: Callable[[float], object], now: float) -> None:
        """Runs one part of the step. After an error that part pauses, or the loop would spin."""
        try:
            if not self._cluster.halts.is_paused(halt):
                work(now)
        except Exception as error:
            self._cluster.halts.note(halt, error, now)

    def _follow_halts(self, now: float) -> None:
        """Retries the halted work that is due. Waits until all is planned, so none is skipped."""
        cluster, allocator = self._cluster, self.context.allocator
        if not (cluster.halts.by_place and self.planned and (due := cluster.halts.due(now))):
            return
        allocator.sleepers.index.changes += 1
        allocator.touch_nodes(each.place.node for each in due if each.place.node)
        self.context.changed_namespaces.update(each.place.namespace for each in due)
        keys: set[Key] = set()
        for namespace, node, config in {each.place for each in due if each.bars_deletes}:
            among = cluster.keys_on(node) if node else cluster.keys()
            keys.update(
                x for x in among if namespace in ("", x.namespace) and config in ("", x.config)
            )
        self.launchers.templates_changed(keys)

    def _sum_up_stagings(self, now: float) -> None:
        """Updates which stagings still lack spares, if anything that they depend on has changed."""
        context, sleepers = self.context, self.context.allocator.sleepers
        configs = self._cluster.history.staged.keys() & sleepers.index.by_config.keys()
        seen = sleepers.index.changes, sleepers.queue.verdicts
        if seen == self._stagings_seen or not (configs or context.counts.staged_loads):
            return
        most = math.inf if self._preview else _SEARCHES_PER_STEP
        found = {config: sleepers.stagings.spares(config, now, most) for config in configs}
        for config, _ in found.items() ^ context.counts.staged_loads.items():
            context.changed_namespaces.add(config.namespace)
        self._stagings_seen, context.counts.staged_loads = seen, found

    def _announce_starts(self) -> None:
        if self.starts.trace or self.starts.events:
            self.context.log += (
                LogLine(text, fields, "info") for text, fields in self.starts.trace
            )
            self.context.events += self.starts.events
            self.starts.trace, self.starts.events = [], []

    def _plan_some(self, now: float) -> None:
        """Plans a slice of the dirty scopes. A key's plan may first refresh its whole node."""
        launchers = 0
        for _ in range(_PLANS_PER_STEP):
            if launchers >= _LAUNCHERS_PER_STEP or not (dirty := self.scheduler.next_dirty()):
                break
            self._plan(*dirty, now)
            if isinstance(scope := dirty[0], Key):
                launchers += self.context.allocator.sleepers.launchers_on(scope.node)

    def _plan(self, scope: Scope, cause: Priority, now: float) -> None:
        if scope.namespace and not self.synced(scope.namespace):
            parked = self._parked.setdefault(scope.namespace, {})
            parked[scope] = min(cause, parked.get(scope, cause))
            return
        try:
            work = self._reconcilers[queue_of(scope)].plan(scope, cause, now)
        except Exception as fault:  # A fault in one scope must not stop the others.
            self._cluster.halts.note(_halt_of(scope), fault, now)
            self.scheduler.timers.set(scope, now + 1, Priority.RETRY)
        else:
            self.scheduler.planned(scope, work)

    def _begin(self, scope: Scope, priority: Priority, now: float) -> Write | None:
        write = None
        try:
            if not scope.namespace or self.synced(scope.namespace):
                write = self._reconcilers[queue_of(scope)].begin(scope, priority, now)
        except Exception as fault:
            self._note_fault(scope, fault)
            return None
        if write is None:
            self.scheduler.mark(scope, self.scheduler.done(scope))
        return write

    def _retry(self, outcome: Outcome, retry: Retry) -> None:
        scope, failure = outcome.write.scope, outcome.failure
        lasts = self.scheduler.failures(scope) == _FAILURES_BEFORE_A_WARNING
        warning = lasts and isinstance(scope, Key) and not (failure and failure.uncertain)
        fields = {"key": str(scope), "error": retry.problem}
        text = "a request failed and will be retried"
        self.context.log.append(LogLine(text, fields, "warning" if warning else "debug"))
        at_least = max(retry.at_least, failure.retry_after if failure else 0.0)
        # A webhook may refuse every patch, and that must not slow the key's repairs.
        minor = isinstance(scope, Key) and self.launchers.has_only_minor_work(scope)
        self.scheduler.failed(scope, at_least, minor=minor)

    def _note_fault(self, scope: Scope, fault: Exception) -> None:
        self._cluster.halts.note(_halt_of(scope), fault, self.scheduler.now)
        self.scheduler.failed(scope)


def _halt_of(scope: Scope) -> Halt:
    if isinstance(scope, Key):
        return Halt(Stage.RECONCILE, f"the launchers of {scope}", scope)
    return Halt(Stage.RECONCILE, str(scope), Key(scope.namespace, "", ""))
