"""Decides which scope is planned next, which write is sent next, and when to retry.

Planning is far quicker than writing, so every dirty scope is planned first. That keeps status true
during a long fill, and finds the keys with waiting requesters while the bulk is still queued.
"""

import math
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from cache.backoff import doubling
from controller.engine.scheduling.queue import PriorityQueue
from controller.engine.scheduling.slots import Slot, Slots
from controller.engine.scheduling.stats import QueueStats
from controller.engine.writes import Priority, QueueName, Scope, queue_of
from controller.state.timers import Timers, earliest

PLAN_QUEUE = "plan"

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 10.0
_AT_ONCE_IN_OTHER_QUEUES = 4
_TIMERS_PER_STEP = 1000
_CLOCK_JUMP_SECONDS = 1.0


class Work(NamedTuple):
    """What a scope's plan calls for."""

    priority: Priority | None = None
    """The priority of its next write. None if it needs no write."""
    wake_at: float | None = None
    minor: bool = False
    """If that write fails, more urgent work of the scope need not wait out the backoff."""


class _Failures(NamedTuple):
    number: int
    minor: bool


class Scheduler:
    def __init__(self, max_in_flight: int, *, several_namespaces: bool) -> None:
        self.now = -math.inf
        self.stats = {name: QueueStats() for name in (PLAN_QUEUE, *QueueName)}
        self.slots = {queue: Slots(_AT_ONCE_IN_OTHER_QUEUES, 1) for queue in QueueName}
        for queue, limit in (
            (QueueName.LAUNCHERS, max_in_flight),
            (QueueName.DRY_RUNS, _AT_ONCE_IN_OTHER_QUEUES),
        ):
            self.slots[queue] = Slots.shared_by(limit, several_namespaces=several_namespaces)
        for queue in (QueueName.NODE_PODS, QueueName.PRELOADERS):
            self.slots[queue] = Slots(_AT_ONCE_IN_OTHER_QUEUES, _AT_ONCE_IN_OTHER_QUEUES)
        self.dirty: PriorityQueue[Scope, str] = PriorityQueue(attrgetter("namespace"))
        self.timers: Timers[Scope, Priority] = Timers()
        # A scope with a write to send is in at most one of `ready`, `retries` and a queue's slots.
        # If it is offered while in one of the last two, `_deferred` keeps the priority.
        self.ready: PriorityQueue[Scope, tuple[QueueName, str]] = PriorityQueue(_line_of)
        self.retries: Timers[Scope, Priority] = Timers()
        self._deferred: dict[Scope, Priority] = {}
        self._failures: dict[Scope, _Failures] = {}
        self._plans = self.stats[PLAN_QUEUE]

    def advance(self, now: float) -> None:
        """Sets the time. If the clock was set back, all timers fire, as they used the old time."""
        jumped, self.now = now < self.now - _CLOCK_JUMP_SECONDS, now
        if jumped:
            self._release(math.inf, None)

    def release_due(self) -> None:
        self._release(self.now, _TIMERS_PER_STEP)

    def mark(self, scope: Scope, priority: Priority) -> None:
        """Queues the scope for planning."""
        if self.dirty.add(scope, priority, self.now):
            self._plans.added()

    def mark_all(self, scopes: Iterable[Scope], priority: Priority) -> None:
        for scope in scopes:
            self.mark(scope, priority)

    def next_dirty(self) -> tuple[Scope, Priority] | None:
        if (found := self.dirty.pop()) is None:
            return None
        self._plans.taken(self.now - found[2])
        return found[:2]

    def planned(self, scope: Scope, work: Work) -> None:
        """Sets the scope's timer, and queues its write."""
        if work.wake_at is None:
            self.timers.cancel(scope)
        else:
            self.timers.set(scope, work.wake_at, Priority.REPAIR)
        queue, priority, failures = queue_of(scope), work.priority, self._failures.get(scope)
        running = scope in self.slots[queue].taken
        if failures and not running and (priority is None or failures.minor > work.minor):
            self.retries.cancel(scope)
            self._deferred.pop(scope, None)
            del self._failures[scope]
        if priority is None:
            self.stats[queue].depth -= self.ready.discard(scope)
        elif running or scope in self.retries:
            self._deferred[scope] = min(priority, self._deferred.get(scope, priority))
        elif self.ready.add(
            scope, Priority.RETRY if self.failures(scope) > 1 else priority, self.now
        ):
            self.stats[queue].added()

    def next_write(self) -> tuple[Scope, Priority] | None:
        """Gives a slot to the first scope that may write. `done` or `failed` frees it."""
        if (found := self.ready.pop(self._allows)) is None:
            return None
        scope, priority, added = found
        self.stats[queue_of(scope)].taken(self.now - added)
        self.slots[queue_of(scope)].taken[scope] = Slot(priority, self.now)
        return scope, priority

    def is_running(self, scope: Scope) -> bool:
        return scope in self.slots[queue_of(scope)].taken

    def done(self, scope: Scope) -> Priority:
        """Frees the scope's slot after a success. Returns the priority for its next plan."""
        self._failures.pop(scope, None)
        priority = self._free(scope)
        return min(priority, self._deferred.pop(scope, priority))

    def failed(self, scope: Scope, at_least: float = 0.0, *, minor: bool = False) -> None:
        """Frees the scope's slot after a failure, and sets its retry with exponential backoff."""
        priority = self._free(scope) if self.is_running(scope) else Priority.RETRY
        self.stats[queue_of(scope)].depth -= self.ready.discard(scope)
        self.stats[queue_of(scope)].retries += 1
        number = self.failures(scope) + 1
        self._failures[scope] = _Failures(number, minor)
        # Jitter keeps scopes that failed together from retrying together.
        jitter = 1 - zlib.crc32(f"{scope}{number}".encode()) / 2**34
        delay = max(doubling(number, _FIRST_BACKOFF, _LONGEST_BACKOFF) * jitter, at_least)
        self.retries.set(scope, self.now + delay, priority)

    def failures(self, scope: Scope) -> int:
        """Returns how many of the scope's writes have failed in a row."""
        return self._failures[scope].number if scope in self._failures else 0

    def next_wake(self) -> float | None:
        moments = [self.timers.first(), self.retries.first()]
        if self.ready:
            moments += (at for each in self.slots.values() for at in each.changes_after(self.now))
        return earliest(moments)

    def running_seconds(self, queue: QueueName, now: float) -> list[float]:
        return [max(now - slot.since, 0.0) for slot in self.slots[queue].taken.values()]

    def scopes_in(self, queue: QueueName) -> dict[str, Iterator[Scope]]:
        """Returns a queue's scopes by their state, for the debug endpoint."""
        parts: dict[str, Iterable[Scope]] = {
            "ready": self.ready,
            "running": self.slots[queue].taken,
            "backing_off": self.retries,
            "delayed": self.timers,
        }
        return {name: (x for x in each if queue_of(x) is queue) for name, each in parts.items()}

    def _release(self, moment: float, most: int | None) -> None:
        for timers in (self.retries, self.timers):
            for scope, priority in islice(timers.due(moment), most):
                waiting = (
                    self._deferred.pop(scope, priority) if timers is self.retries else priority
                )
                self.mark(scope, min(priority, waiting))

    def _allows(self, line: tuple[QueueName, str], priority: Priority) -> bool:
        return self.slots[line[0]].allows(line[1], priority, self.now)

    def _free(self, scope: Scope) -> Priority:
        slot = self.slots[queue_of(scope)].taken.pop(scope)
        self.stats[queue_of(scope)].work.observe(self.now - slot.since)
        return slot.priority


def _line_of(scope: Scope) -> tuple[QueueName, str]:
    return queue_of(scope), scope.namespace
