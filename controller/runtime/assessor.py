"""Plans every dirty key at once, and queues only those that need a write.

Planning is far quicker than writing. Doing it first keeps status and metrics true during a long
fill, and finds the keys with waiting requesters while the bulk is still queued.
"""

import asyncio
from collections.abc import Callable, Iterable

import structlog

from cache.clock import Clock
from controller.model.names import Key
from controller.planning.memory import Memory
from controller.planning.outcome import DeleteGroup, MarkStuck, Plan, Verify
from controller.planning.plan import plan
from controller.planning.snapshot import Snapshot
from controller.planning.totals import Totals
from controller.runtime.caches import Caches
from controller.runtime.events import Recorder
from controller.runtime.holds import hold_note
from controller.runtime.queue import Priority, WorkQueue

# A few milliseconds of work, after which replies and watch events get their turn.
_KEYS_PER_TURN = 100
_KEYS_SWEPT_PER_TURN = 1000
# When a whole fleet is stuck at once, labelling it must not come before any launcher.
_HOUSEKEEPING = (MarkStuck, Verify, DeleteGroup)

log = structlog.get_logger()


class Assessor:
    def __init__(
        self,
        caches: Caches,
        memory: Memory,
        totals: Totals,
        dirty: WorkQueue[Key],
        writes: WorkQueue[Key],
        recorder: Recorder,
        clock: Clock,
        on_totals: Callable[[str], None],
    ) -> None:
        self._caches, self._memory, self._totals = caches, memory, totals
        self._dirty, self._writes = dirty, writes
        self._recorder, self._clock, self._on_totals = recorder, clock, on_totals
        self._parked: dict[str, dict[Key, Priority]] = {}

    def mark(self, keys: Iterable[Key], priority: Priority) -> None:
        for key in keys:
            self._dirty.add(key, priority)

    def sweep(self, keys: Iterable[Key]) -> None:
        """Planning a large fleet takes a second, and a new leader's gaps must not wait for that."""
        looks_short = self._caches.fleet.looks_short
        for key in keys:
            self._dirty.add(key, Priority.BULK if looks_short(key) else Priority.SWEEP)

    async def sweep_everything(self) -> None:
        keys = list(self._caches.fleet.keys())
        for start in range(0, len(keys), _KEYS_SWEPT_PER_TURN):
            self.sweep(keys[start : start + _KEYS_SWEPT_PER_TURN])
            await asyncio.sleep(0)

    def unpark(self) -> None:
        for namespace in list(filter(self._caches.usable, self._parked)):
            for key, priority in self._parked.pop(namespace).items():
                self._dirty.add(key, priority)

    def view(self, key: Key, priority: Priority) -> tuple[Snapshot, Plan] | None:
        """None while the key's caches are being listed. It is assessed again afterwards."""
        if not self._caches.usable(key.namespace):
            parked = self._parked.setdefault(key.namespace, {})
            parked[key] = min(priority, parked.get(key, priority))
            return None
        snapshot = self.snapshot(key)
        return snapshot, plan(snapshot, self._clock.now(), self._caches.fleet.options)

    def snapshot(self, key: Key) -> Snapshot:
        cached = self._caches.fleet.snapshot(key)
        return self._memory.complete(cached, *self._caches.versions(key.namespace))

    async def run(self) -> None:
        while True:
            await self._dirty.wait()
            for _ in range(min(len(self._dirty), _KEYS_PER_TURN)):
                key, priority = self._dirty.pop()
                try:
                    self._assess(key, priority)
                except Exception:  # A fault in one key's plan must not stop the others.
                    log.exception("cannot plan a key", key=str(key))
                    self._dirty.failed(key, Priority.RETRY)
                else:
                    self._dirty.done(key)
            await asyncio.sleep(0)

    def _assess(self, key: Key, priority: Priority) -> None:
        view = self.view(key, priority)
        if view is None:
            return
        snapshot, outcome = view
        self._memory.planned(key, outcome)
        if self._totals.set(key, outcome.tally):
            self._on_totals(key.namespace)
        if outcome.wake_at is not None:
            self._dirty.add_after(key, outcome.wake_at - self._clock.now(), Priority.REPAIR)
        if outcome.actions:
            self._writes.add(key, _urgency(outcome, priority))
        for reason in outcome.reasons:
            if reason.until is not None and snapshot.revision and snapshot.revision.template:
                config = self._caches.fleet.configs[key.namespace, key.config]
                note = hold_note(config, key, reason, snapshot.revision.template.hash)
                self._recorder.record(note, once_per=(key, reason))


def _urgency(outcome: Plan, cause: Priority) -> Priority:
    tally = outcome.tally
    if tally.waiting and tally.missing:
        return Priority.WAITING_REQUESTER
    if tally.refusal or isinstance(outcome.actions[0], _HOUSEKEEPING):
        return Priority.RETRY
    return Priority.BULK if cause is Priority.SWEEP else max(cause, Priority.REPAIR)
