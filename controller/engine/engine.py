"""The engine that the controller, the commands, the benchmarks and the tests all drive.

It is synchronous and has no clock, so no other task can see it half way through a change.
"""

import sys
from typing import Any, NamedTuple

from msgspec import structs

from controller.engine.changes import (
    AssumedDryRun,
    Availability,
    Change,
    Changed,
    Lead,
    Listed,
    Record,
    Resign,
    Rewound,
    halts_for,
)
from controller.engine.context import LogLine, Setup
from controller.engine.leader_loop import LeaderLoop
from controller.engine.writes import Outcome, Write
from controller.model.configs import Config
from controller.model.devices import DeviceClaim, DeviceClass, ResourceSlice
from controller.model.disruption_budgets import DisruptionBudget
from controller.model.limit_ranges import LimitRange
from controller.model.names import Key
from controller.model.nodes import Node
from controller.model.pod_groups import PodGroup
from controller.model.pods import GoPopulator, Launcher, Orphan
from controller.model.population_policies import Policy
from controller.model.preloaders import Preloader
from controller.model.quotas import Quota
from controller.model.requesters import InactiveRequester, Requester
from controller.model.server_configs import ServerConfig
from controller.planning.events import EventRecord
from controller.state.cluster import Cluster
from controller.state.counting import either
from controller.state.options import Options
from controller.state.timers import earliest


class Step(NamedTuple):
    writes: list[Write]
    """To be sent now. Each must come back through `Engine.record`."""
    events: list[EventRecord]
    log: list[LogLine]


class Engine:
    def __init__(self, options: Options, setup: Setup | None = None) -> None:
        self.setup = setup or Setup()
        self.cluster = Cluster(options, self.setup.served)
        self.leader_loop: LeaderLoop | None = None
        """The state that exists only while we lead.

        Without it the engine only keeps its indexes.
        """

    def apply(self, change: Change, now: float) -> None:
        """Indexes a change, and marks what it may affect for planning."""
        cluster, leader_loop = self.cluster, self.leader_loop
        if leader_loop:
            leader_loop.scheduler.advance(now)
        match change:
            case Changed(old, new):
                try:
                    self._apply_change(old, new, now)
                except Exception as error:
                    self._halt((old, new), error, now)
            case Listed(namespaces):
                cluster.set_listed(namespaces)
                if leader_loop:
                    leader_loop.lists_changed(set(), now)
            case Availability(api, namespace, problem):
                affected = cluster.apply_availability(api, namespace, problem)
                if leader_loop and affected is not None:
                    leader_loop.lists_changed(affected, now)
            case Rewound():
                keys = cluster.rewind()
                if leader_loop:
                    leader_loop.statuses.forget_writes()
                    leader_loop.lists_changed(keys, now)
            case Lead() | Resign():
                self.leader_loop = None
                self._follow_schedules(now)
                cluster.forget_leaders_state()
                self.leader_loop = (
                    LeaderLoop(self.setup, cluster, change, now) if type(change) is Lead else None
                )
            case AssumedDryRun(config, dry_run):
                keys = cluster.apply_dry_run(config, dry_run)
                if leader_loop:
                    leader_loop.launchers.templates_changed(keys)

    def step(self, now: float, most_writes: int = sys.maxsize) -> Step:
        """Does a bounded slice of work: fires timers, allocates, plans, and hands out writes."""
        if self.leader_loop is None:
            return Step([], [], [])
        self._follow_schedules(now)
        writes, context = self.leader_loop.step(now, most_writes), self.leader_loop.context
        self.leader_loop.log_halts()
        step = Step(writes, context.events, context.log)
        context.events, context.log = [], []
        return step

    def record(self, outcome: Outcome, now: float) -> None:
        """Records the outcome of a write that the current leader loop handed out."""
        assert self.leader_loop
        if isinstance(outcome.pod, Launcher):
            outcome = structs.replace(outcome, pod=self.cluster.fma.identified(outcome.pod))
        self.leader_loop.record(outcome, now)

    def next_wake(self) -> float | None:
        """Returns when `step` is due, if nothing is applied or recorded before."""
        moments = (
            (self.leader_loop.next_wake(), self.cluster.windows.first()) if self.leader_loop else ()
        )
        return earliest(moments)

    def _apply_change(self, old: Record | None, new: Record | None, now: float) -> None:
        cluster, leader_loop = self.cluster, self.leader_loop
        if isinstance(old, Launcher):
            old = cluster.occupancy.launcher(old.key, old.uid) or old
        if isinstance(new, Launcher):
            new = cluster.fma.identified(new)
        judged = cluster.pods.judge_node(old, new, now)
        both = old and new and type(old) is not type(new)
        for before, after in ((old, None), (None, new)) if both else ((old, new),):
            if leader_loop:
                leader_loop.observe(before, after, now)
            keys = self._index(before, after, now) | judged
            if leader_loop:
                leader_loop.changed(before, after, keys, now)
            else:
                cluster.inventory.take_revalued()
                cluster.history.relearnt.clear()

    def _halt(self, records: tuple[Record | None, ...], error: Exception, now: float) -> None:
        for halt in {halt for each in records if each for halt in halts_for(each)}:
            self.cluster.halts.note(halt, error, now)

    def _follow_schedules(self, now: float) -> None:
        """Applies each policy again whose schedule window has opened or closed."""
        for _, policy in list(self.cluster.windows.due(now)):
            self.apply(Changed(policy, policy), now)

    def _index(self, old: Any, new: Any, now: float) -> set[Key]:
        """Indexes a change, and returns the keys that it affects. Both records are of one type."""
        cluster = self.cluster
        record: Record = either(old, new)
        match record:
            case Launcher() | Requester():
                return cluster.apply_pod(old, new, now)
            case Node():
                return cluster.apply_node(old, new, now)
            case ResourceSlice():
                return cluster.apply_slice(old, new, now)
            case Policy():
                return cluster.apply_policy(old, new, now)
            case Config():
                return cluster.apply_config(old, new, now)
            case ServerConfig():
                return cluster.apply_server_config(old, new, now)
            case PodGroup():
                return cluster.apply_group(old, new)
            case Orphan():
                return cluster.apply_orphan(old, new)
            case Preloader():
                return cluster.pods.preloader_changed(old, new, now)
            case DeviceClaim():
                return cluster.apply_claim(old, new)
            case InactiveRequester():
                cluster.pods.inactive_changed(old, new)
            case Quota():
                cluster.apply_quota(old, new)
            case LimitRange():
                cluster.apply_limit_range(old, new)
            case DeviceClass():
                cluster.apply_device_class(old, new)
            case DisruptionBudget():
                cluster.apply_budget(old, new)
            case GoPopulator():
                cluster.apply_go_populator(record, present=new is not None)
        return set()
