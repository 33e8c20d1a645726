"""Reconciles each key's launchers: one action per turn, each taken from a current plan.

Turns are short so that an urgent key never waits behind another key's many creates.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice

from controller.engine.changes import Record
from controller.engine.context import Context, Retry
from controller.engine.reconcilers.dry_runs import DryRuns
from controller.engine.reconcilers.snapshotting import build_snapshot
from controller.engine.reconcilers.tracker import WriteTracker, key_under
from controller.engine.scheduling.scheduler import Work
from controller.engine.writes import Outcome, Priority, QueueName, Write
from controller.model.configs import Config
from controller.model.devices import ResourceSlice
from controller.model.names import Key, Ref
from controller.model.nodes import Node
from controller.model.pod_groups import PodGroup
from controller.model.pods import Launcher
from controller.model.population_policies import Policy
from controller.model.preloaders import Preloader
from controller.model.quotas import Quota
from controller.model.requesters import Requester
from controller.model.server_configs import ServerConfig
from controller.planning.actions import (
    Action,
    Create,
    Delete,
    MarkStuck,
    Patch,
    is_housekeeping,
    is_staging,
)
from controller.planning.builder import PlanBuilder
from controller.planning.events import events_for, switch_event
from controller.planning.halts import restrained
from controller.planning.pacer import RolloutPacer
from controller.planning.plan import plan
from controller.planning.plans import Decision, Progress
from controller.planning.snapshots import Snapshot
from controller.planning.staging import progress_of
from controller.state.counting import either, put
from controller.state.fma_versions import SWITCH_SECONDS
from controller.state.halts import Halt, Stage

_KEYS_SWEPT_PER_STEP = 1000
_LONG_LINE = 100
_WATCH_EVENT_SECONDS = 0.5


class Launchers:
    def __init__(self, context: Context, dry_runs: DryRuns) -> None:
        self._context, self._dry_runs = context, dry_runs
        self._cluster, self._scheduler = context.cluster, context.scheduler
        self._allocator = context.allocator
        self._pacer = RolloutPacer(context.cluster)
        self._tracker = WriteTracker(context, dry_runs)
        self._sweeps: deque[Iterator[Key]] = deque()
        self._templates_changed = True
        self._refused_policies = 0
        self._fresh: dict[Key, tuple[Action, ...]] = {}
        """The actions of this step's plans. A write reuses them if nothing has changed since."""
        self._refills: dict[Key, tuple[Action, ...]] = {}
        """The plans that only create current launchers, until their turn.

        Unlike other plans they outlast the step, as any change for them marks or halts their key.
        """
        self._minor: set[Key] = set()
        """The keys whose write is under way, and whose plan called for nothing but patches."""

    @property
    def has_work(self) -> bool:
        """Whether `prepare` has more to do."""
        waiting = self._sweeps or self._dry_runs.affected_keys or self._cluster.fma.switched
        return bool(waiting or self._templates_changed or self._allocator.has_work)

    def start_serving(self, served: str, *, gives_grace: bool) -> None:
        """Starts to plan every key of a namespace, or with "" of all namespaces."""
        self._cluster.fma.infer(served, self._scheduler.now)
        self._allocator.start_serving(served, gives_grace=gives_grace)
        self._sweeps.append(self._cluster.keys_in(served))

    def changed(self, old: Record | None, new: Record | None, keys: set[Key], now: float) -> None:
        record = either(old, new)
        if isinstance(record, Launcher) and not keys:
            return
        if isinstance(record, Launcher | Requester | ResourceSlice):
            self._allocator.touch_nodes((record.node,))
        elif isinstance(record, Preloader):
            self._allocator.touch_nodes((record.job.node,))
        elif isinstance(record, Node):
            self._allocator.touch_nodes((record.name,))
            refused = len(self._cluster.types.refused)
            self._templates_changed |= refused != self._refused_policies
            self._refused_policies = refused
        elif isinstance(record, Policy | Config):
            self._templates_changed = True
        elif isinstance(record, Quota):
            self._allocator.touch_nodes(self._allocator.sleepers.pools.nodes_with_new_quota())
        spares = self._allocator.sleepers.index
        if isinstance(record, ServerConfig):
            # Models with one modelServerConfig share their size.
            twins = self._cluster.inventory.models_with(record.config_ref, record.digest)
            spares.touch((record.ref, *(each.ref for each in twins)))
        elif isinstance(record, Requester):
            spares.touch((record.model,))
        elif isinstance(new, Launcher) and new.binding:
            spares.touch((Ref(new.namespace, new.binding.model),))
        if isinstance(old, Launcher):
            self._tracker.note_removal(old, new if isinstance(new, Launcher) else None, now)
        elif isinstance(old, PodGroup) and new is None:
            self._tracker.note_group_removal(old, now)
        if old is None and isinstance(new, Launcher):
            # Forgetting the write now saves a second refresh of its node.
            self._cluster.drop_observed(new.key)
            if self._is_our_create(new):
                # The create's reply is about to arrive, and the key is planned then.
                self._scheduler.timers.set(new.key, now + _WATCH_EVENT_SECONDS, Priority.BULK)
                keys = keys - {new.key}
        self._mark(keys, _priority_of(old, new))

    def templates_changed(self, keys: set[Key]) -> None:
        self._templates_changed = True
        self._sweep(keys)

    def lists_changed(self, keys: set[Key]) -> None:
        """Plans keys again after a relist, which can confirm a write without any watch event."""
        self.templates_changed(keys | self._cluster.drop_observed_writes())

    def prepare(self, now: float) -> None:
        """Does a slice of the work that must precede planning: rollouts, sweeps and allocation."""
        self._fresh.clear()
        self._follow_switches(now)
        if keys := self._dry_runs.affected_keys:
            self._dry_runs.affected_keys = []
            self.templates_changed(set().union(*keys))
        if self._templates_changed:
            self._templates_changed = False
            self._allocator.touch_policies()
            self._pacer.refresh(partial(self._judge, now), self._context.synced)
        if self._sweeps:
            swept = list(islice(self._sweeps[0], _KEYS_SWEPT_PER_STEP))
            if len(swept) < _KEYS_SWEPT_PER_STEP:
                self._sweeps.popleft()
            for key in swept:
                short = self._cluster.looks_short(key)
                self._scheduler.mark(key, Priority.BULK if short else Priority.SWEEP)
        self._touch_revalued()
        moved = self._allocator.step(now, self._context.synced)
        self._scheduler.mark_all(sorted(moved), Priority.BULK)

    def decision(self, key: Key, now: float) -> Decision:
        """Returns the key's plan as things stand. It changes nothing."""
        snapshot = build_snapshot(key, self._cluster, self._allocator, self._pacer)
        outcome, halts = plan(snapshot, now, self._cluster.options), self._cluster.halts.of(key)
        return Decision(snapshot, restrained(outcome, halts) if halts else outcome)

    def plan(self, scope: Key, cause: Priority, now: float) -> Work:
        decision = self._decide(scope, now)
        actions, wake_at = decision.plan.actions, decision.plan.wake_at
        put(self._refills, scope, actions if _is_refill(actions) else None)
        if not actions:
            return Work(None, wake_at)
        self._fresh[scope] = actions
        return Work(_urgency(decision, cause), wake_at, _is_minor(actions[0]))

    def begin(self, scope: Key, priority: Priority, now: float) -> Write | None:
        actions = self._reusable(scope) or self._decide(scope, now).plan.actions
        if not actions:
            return None
        action = _next_to_try(actions, self._scheduler.failures(scope))
        write = self._tracker.begin(scope, action, priority, now)
        if isinstance(action, Delete):
            # Other launchers' values depend on which copies of a model are left.
            self._fresh.clear()
            self._touch_revalued()
        if write and _is_minor(actions[0]):
            self._minor.add(scope)
        return write

    def record(self, outcome: Outcome, now: float) -> Retry | None:
        key, problem = outcome.write.key, self._tracker.record(outcome, now)
        self._cluster.drop_observed(key)
        self._allocator.touch_nodes((key.node,))
        if not problem:
            self._minor.discard(key)
        return Retry(problem) if problem else None

    def has_only_minor_work(self, key: Key) -> bool:
        """Whether the key, whose write has just failed, needed nothing but patches."""
        was_minor = key in self._minor
        self._minor.discard(key)
        return was_minor

    def written(self, key: Key, priority: Priority, now: float) -> None:
        """Schedules a key's next plan after a write that needs no retry."""
        line = self._scheduler.stats[QueueName.LAUNCHERS].depth
        if priority is Priority.BULK and line > _LONG_LINE and self._cluster.pod_writes.of(key):
            # With a long queue, plan the key only once, when its watch event arrives.
            self._scheduler.timers.set(key, now + _WATCH_EVENT_SECONDS, priority)
        else:
            self._scheduler.mark(key, priority)

    def _reusable(self, key: Key) -> tuple[Action, ...] | None:
        """Takes the actions of the key's last plan, unless a change since may affect them."""
        fresh, refill = self._fresh.pop(key, None), self._refills.pop(key, None)
        if key in self._scheduler.dirty or self._allocator.has_work or self._cluster.halts.of(key):
            return None
        return fresh or (None if self.has_work else refill)

    def _follow_switches(self, now: float) -> None:
        """Plans a namespace again when its FMA version changes, to patch its launchers' hashes."""
        cluster = self._cluster
        while cluster.fma.switched:
            namespace, (launcher, at) = cluster.fma.switched.popitem()
            configs = (each for each in cluster.configs if each.namespace == namespace)
            self.templates_changed(cluster.keys_of(configs))
            config = cluster.configs.get(launcher.config_ref)
            # A standby may have seen the switch long before it led.
            if config and now < at + SWITCH_SECONDS:
                self._context.events.append(switch_event(config, launcher))

    def _touch_revalued(self) -> None:
        self._allocator.touch_nodes(key.node for key in self._cluster.inventory.take_revalued())

    def _is_our_create(self, launcher: Launcher) -> bool:
        """Whether the launcher is the Pod of one of our creates that is still in flight."""
        return self._tracker.creating.get(launcher.key) == launcher.name

    def _mark(self, keys: set[Key], priority: Priority) -> None:
        if len(keys) > _KEYS_SWEPT_PER_STEP:
            self._sweep(keys)
        elif keys:
            self._allocator.touch_nodes(key.node for key in keys)
            self._scheduler.mark_all(sorted(keys), priority)

    def _sweep(self, keys: set[Key]) -> None:
        """Marks many keys over several steps, so that a large fleet causes no stall."""
        if keys:
            self._allocator.touch_nodes(key.node for key in keys)
            self._sweeps.append(_in_order(list(keys)))

    def _decide(self, key: Key, now: float) -> Decision:
        """Plans a key, updates its place in a rollout, and drops its expired history."""
        cluster = self._cluster
        if cluster.history.graces.expire(key, now):
            self._mark(set(cluster.occupancy.keys_on(key.node)), Priority.BULK)
        if cluster.drop_observed(key):
            self._allocator.touch_nodes((key.node,))
        moved = self._allocator.refresh(key.node, now)
        self._scheduler.mark_all(sorted(moved - {key}), Priority.BULK)
        decision = self.decision(key, now)
        if self._allocator.quota.note(key, decision.plan.expendable):
            decision = self.decision(key, now)
        self._settle(decision, now)
        return decision

    def _judge(self, now: float, key: Key, template_hash: str, staged: bool) -> Progress:
        cluster = self._cluster
        launchers = cluster.launchers(key)
        own = [x for x in launchers if x.template_hash == template_hash and not x.terminating]
        snapshot = Snapshot(key, None, None, were_ready=cluster.history.were_ready)
        with cluster.halts.containing(Halt(Stage.RECONCILE, f"the rollout of {key}", key), now):
            return progress_of(own, PlanBuilder(snapshot, now, cluster.options), proven=not staged)
        return Progress.HALTED

    def _settle(self, decision: Decision, now: float) -> None:
        snapshot, outcome = decision
        key, history, counts = snapshot.key, self._cluster.history, outcome.counts
        if outcome.backoff_over:
            history.end_backoff(key)
        if snapshot.refusal and not counts.refusal:
            history.end_refusal(key)
        tainted = bool(counts.blocked) and not counts.cordoned
        self._dry_runs.note_needs(
            key.config_ref, key.node, missing=counts.missing > 0, tainted=tainted
        )
        if snapshot.staged_hashes:
            self._settle_staging(decision, now)
        if next_in_line := self._pacer.settle(key, outcome):
            self._scheduler.mark_all(sorted(next_in_line - {key}), Priority.BULK)
        if self._context.counts.set(key, counts):
            self._context.changed_namespaces.add(key.namespace)
        if snapshot.revision:
            config = self._cluster.configs[key.config_ref]
            self._context.events += events_for(config, snapshot, outcome)

    def _settle_staging(self, decision: Decision, now: float) -> None:
        snapshot, staged = decision.snapshot, decision.plan.counts.staged
        key, history = snapshot.key, self._cluster.history
        if snapshot.staging:
            config, missing = Ref(key.namespace, snapshot.staging.config), staged.missing > 0
            tainted = missing and bool(snapshot.node and snapshot.node.taints and staged.problem)
            self._dry_runs.note_needs(config, key.node, missing=missing, tainted=tainted)
            if not missing:
                history.end_refusal(key_under(key, config))
            if staged.progress in (Progress.READY, Progress.NONE):
                history.end_backoff(key_under(key, config))
        before = history.staged.get(key.config_ref, {})
        in_use = {
            digest: each
            for digest, each in before.items()
            if now < (each.until or math.inf)
            or self._cluster.occupancy.nodes_with(key.config_ref, digest)
        }
        if in_use != before:
            put(history.staged, key.config_ref, in_use or None)
            history.touch()


def _in_order(keys: list[Key]) -> Iterator[Key]:
    """Yields the keys in order. It sorts lazily, so that a large fleet causes no stall."""
    heapq.heapify(keys)
    while keys:
        yield heapq.heappop(keys)


def _priority_of(old: Record | None, new: Record | None) -> Priority:
    if isinstance(new, Requester | ServerConfig):
        return Priority.WAITING_REQUESTER
    if isinstance(old, Launcher):
        is_repair = not isinstance(new, Launcher) or not new.live or new.requester != old.requester
        return Priority.REPAIR if is_repair else Priority.BULK
    return Priority.BULK


def _urgency(decision: Decision, cause: Priority) -> Priority:
    """Returns the priority of the plan's first action, by who waits for it."""
    snapshot, counts, first = decision.snapshot, decision.plan.counts, decision.plan.actions[0]
    # Labelling a whole fleet of stuck launchers must not delay any create or delete.
    if is_housekeeping(first):
        return Priority.RETRY
    if isinstance(first, Delete) and first.is_urgent:
        return Priority.WAITING_REQUESTER
    if (
        isinstance(first, Delete)
        and snapshot.target.for_requester
        and first.launcher.uid in snapshot.target.victims
    ):
        return Priority.WAITING_REQUESTER
    keeps_being_refused = counts.refusal and snapshot.refusal and snapshot.refusal.attempts > 2
    if counts.waiting and counts.missing and not keeps_being_refused:
        return Priority.WAITING_REQUESTER
    if counts.refusal:
        return Priority.RETRY
    if is_staging(first):
        return Priority.SWEEP
    return Priority.BULK if cause >= Priority.SWEEP else max(cause, Priority.REPAIR)


def _is_refill(actions: tuple[Action, ...]) -> bool:
    return len(actions) == 1 and isinstance(actions[0], Create) and not actions[0].staged


def _is_minor(action: Action) -> bool:
    return isinstance(action, Patch | MarkStuck)


def _next_to_try(actions: tuple[Action, ...], failures: int) -> Action:
    """Picks the action to try. After failures it rotates, so that none blocks the others."""
    if not failures:
        return actions[0]
    leaders = {type(action): action for action in reversed(actions)}.values()
    in_turn = sorted(actions, key=lambda action: action not in leaders)
    return in_turn[failures % len(in_turn)]
