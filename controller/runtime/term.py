"""One spell as leader: every task that writes, and all that is forgotten when the Lease is lost."""

from collections.abc import Callable
from typing import Any

import anyio

from cache.client import Client
from cache.clock import Clock
from controller.model.names import Key
from controller.planning.memory import Memory
from controller.planning.node_types import Ref
from controller.planning.revisions import Trial
from controller.planning.totals import Totals
from controller.runtime.assessor import Assessor
from controller.runtime.caches import Caches, Marks
from controller.runtime.events import Recorder
from controller.runtime.gate import Gate
from controller.runtime.group_writer import GroupWriter
from controller.runtime.health import Health
from controller.runtime.metrics import Metrics, QueueMetrics
from controller.runtime.pod_writer import PodWriter
from controller.runtime.queue import Priority, WorkQueue
from controller.runtime.reconciler import Reconciler, worker_limits
from controller.runtime.settings import Settings
from controller.runtime.status_writer import StatusWriter
from controller.runtime.throttle import Throttle
from controller.runtime.trials import Trials

QUEUES = ("plan", "write", "dry_run")

_TRIAL_WORKERS = 4
# Releasing with a create still under way could let the successor repeat it.
_IN_FLIGHT_SECONDS = 5.0
_OBSERVATION_SECONDS = 0.25


class Term:
    def __init__(
        self,
        client: Client,
        caches: Caches,
        settings: Settings,
        authority: Callable[[], float],
        metrics: Metrics,
        health: Health,
        clock: Clock,
    ) -> None:
        self.totals = Totals()
        self.memory = Memory(settings.options)
        self.assessed = False
        """Whether every key has been planned once, so that the totals are whole."""
        self._caches, self._settings, self._metrics = caches, settings, metrics
        self._begun = False

        plan_observer, write_observer, trial_observer = (QueueMetrics(metrics, q) for q in QUEUES)
        dirty: WorkQueue[Key] = WorkQueue(clock, plan_observer)
        writes: WorkQueue[Key] = WorkQueue(clock, write_observer)
        throttle = Throttle(clock, settings.qps, settings.burst)
        gate = self._gate = Gate(client, throttle, settings.max_in_flight, authority, health)
        recorder = self._recorder = Recorder(gate, clock)
        self._status = StatusWriter(
            caches,
            self.totals,
            gate,
            recorder,
            clock,
            settings.status_interval,
            planning=lambda: len(dirty) > 0,
            writing=lambda: len(writes) > 0,
        )
        self._assessor = Assessor(
            caches, self.memory, self.totals, dirty, writes, recorder, clock, self._status.mark
        )
        fleet, on_verdict = caches.fleet, self._on_verdict
        self._trials = Trials(fleet, self.totals, gate, clock, trial_observer, on_verdict)
        pods = PodWriter(fleet, self.memory, gate, recorder, metrics, clock, on_verdict)
        groups = GroupWriter(self.memory, gate, clock)
        self._reconciler = Reconciler(writes, self._assessor, gate, pods, groups, metrics)
        queues: tuple[WorkQueue[Any], ...] = (dirty, writes, self._trials.queue)
        self.queues = dict(zip(QUEUES, queues, strict=True))

    async def run(self, predecessor: Marks | None) -> None:
        if predecessor is not None:
            await self._caches.catch_up(predecessor)
        self._caches.listener, self._begun = self, True
        try:
            async with anyio.create_task_group() as tasks:
                for config in self._caches.fleet.revisions:
                    self._trials.consider(config)
                tasks.start_soon(self._assessor.run, name="plan")
                tasks.start_soon(self._recorder.run, name="events")
                for _ in range(_TRIAL_WORKERS):
                    tasks.start_soon(self._trials.work, name="dry run")
                for lowest in worker_limits(self._settings.max_in_flight):
                    tasks.start_soon(self._reconciler.work, lowest, name="write")
                await self._assessor.sweep_everything()
                # Only now, as it takes an empty plan queue to mean that the totals are whole.
                tasks.start_soon(self._status.run, name="status")
                await self._caches.wait_until_any_usable()
                await _until(lambda: len(self.queues["plan"]) == 0)
                self.assessed = True
        finally:
            self._caches.listener = None
            for queue in self.queues.values():
                queue.close()

    async def wind_down(self) -> Marks:
        """Stops writing. Returns marks if the caches show all that we wrote, and else none."""
        self._gate.closed = True
        with anyio.move_on_after(_IN_FLIGHT_SECONDS):
            await _until(lambda: self._gate.in_flight == 0)
            with anyio.move_on_after(_OBSERVATION_SECONDS):
                await _until(self._all_observed)
                return self._caches.marks()
        return {}

    def keys_changed(self, keys: set[Key], priority: Priority) -> None:
        self._metrics.dirtied.inc(len(keys))
        self._assessor.mark(keys, priority)

    def config_changed(self, config: Ref) -> None:
        self._trials.consider(config)
        self._status.mark(config[0])

    def statuses_changed(self, namespace: str | None) -> None:
        self._status.mark(namespace)

    def caches_changed(self) -> None:
        self._assessor.unpark()
        # A relist can settle a write without any event for it.
        self._assessor.mark(self.memory.unobserved_keys(), Priority.BULK)
        self._status.mark(None)

    def _on_verdict(self, config: Ref, trial: Trial) -> None:
        self._assessor.sweep(self._caches.fleet.apply_trial(config, trial))
        self._status.mark(config[0])

    def _all_observed(self) -> bool:
        if not self._begun or not all(informer.complete for informer in self._caches.required):
            return False
        for key in self.memory.unobserved_keys():
            self._assessor.snapshot(key)
        return not self.memory.unobserved_keys()


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await anyio.sleep(0.005)
