"""A deduplicating work queue with priorities, delays and per-item backoff."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable
from enum import IntEnum
from itertools import islice
from typing import Generic, Protocol, TypeVar

from cache.clock import Clock, doubling, jittered
from controller.runtime.timetable import Timetable

T = TypeVar("T", bound=Hashable)

_FIRST_BACKOFF = 0.05
_LONGEST_BACKOFF = 10.0


class Priority(IntEnum):
    WAITING_REQUESTER = 0
    REPAIR = 1
    BULK = 2
    SWEEP = 3
    """A key that is planned with all the others, and probably needs nothing."""
    RETRY = 4
    """Last, so that neither a failing key nor housekeeping delays a launcher."""


class QueueObserver(Protocol):
    added: Callable[[], None]
    retried: Callable[[], None]
    waited: Callable[[float], None]
    worked: Callable[[float], None]


class WorkQueue(Generic[T]):
    def __init__(self, clock: Clock, observer: QueueObserver) -> None:
        self._clock = clock
        self._observer = observer
        # An item is in at most one of `_ready` and `_running`. One that is added while it runs or
        # backs off waits in `_deferred`. So no item runs twice at once, and no add is lost.
        self._ready: dict[T, tuple[Priority, float]] = {}
        self._running: dict[T, float] = {}
        self._deferred: dict[T, Priority] = {}
        self._backing_off: set[T] = set()
        self._failures: dict[T, int] = {}
        # Lanes may hold outdated entries. `_ready` says which ones count.
        self._lanes: list[deque[T]] = [deque() for _ in Priority]
        self._lane_sizes = [0] * len(Priority)
        self._delayed: Timetable[T, Priority] = Timetable(clock, self._on_due)
        self._has_ready = asyncio.Event()

    def __len__(self) -> int:
        return len(self._ready)

    def add(self, item: T, priority: Priority) -> None:
        if item in self._running or item in self._backing_off:
            self._deferred[item] = min(priority, self._deferred.get(item, priority))
            return
        queued = self._ready.get(item)
        if queued is None:
            self._observer.added()
        elif queued[0] <= priority:
            return
        else:
            self._lane_sizes[queued[0]] -= 1
        self._lane_sizes[priority] += 1
        self._ready[item] = (priority, queued[1] if queued else self._clock.monotonic())
        self._lanes[priority].append(item)
        self._has_ready.set()

    def add_after(self, item: T, delay: float, priority: Priority) -> None:
        """For the item's owner. If the item runs sooner, that run must ask again."""
        assert item in self._running
        self._delayed.set(item, self._clock.monotonic() + delay, priority)

    def has(self, lowest: Priority) -> bool:
        """Whether `pop` would give an item of this priority or a higher one."""
        return any(self._lane_sizes[: lowest + 1])

    async def wait(self, lowest: Priority = Priority.RETRY) -> None:
        while not self.has(lowest):
            self._has_ready.clear()
            await self._has_ready.wait()

    def pop(self) -> tuple[T, Priority]:
        """The caller owns the item until it calls `done` or `failed`."""
        for priority, lane in enumerate(self._lanes):
            while lane:
                item = lane.popleft()
                queued = self._ready.get(item)
                if queued and queued[0] == priority:
                    del self._ready[item]
                    self._delayed.cancel(item)
                    self._lane_sizes[priority] -= 1
                    now = self._running[item] = self._clock.monotonic()
                    self._observer.waited(now - queued[1])
                    return item, queued[0]
        raise LookupError("the queue is empty")

    def done(self, item: T) -> None:
        self._failures.pop(item, None)
        self._observer.worked(self._clock.monotonic() - self._running.pop(item))
        if item in self._deferred:
            self.add(item, self._deferred.pop(item))

    def failed(self, item: T, priority: Priority, at_least: float = 0.0) -> None:
        """The item comes back after a growing delay, and no `add` brings it back sooner."""
        now = self._clock.monotonic()
        self._observer.worked(now - self._running.pop(item))
        self._observer.retried()
        failures = self._failures[item] = self.failures(item) + 1
        delay = jittered(doubling(failures, _FIRST_BACKOFF, _LONGEST_BACKOFF))
        self._backing_off.add(item)
        self._delayed.set(item, now + max(delay, at_least), priority)

    def failures(self, item: T) -> int:
        return self._failures.get(item, 0)

    def running_seconds(self) -> list[float]:
        now = self._clock.monotonic()
        return [now - started for started in self._running.values()]

    def close(self) -> None:
        self._delayed.close()

    def dump(self, most: int = 100) -> dict[str, object]:
        parts = {
            "ready": self._ready.keys(),
            "running": self._running.keys(),
            "backing_off": self._backing_off,
            "delayed": self._delayed.items(),
        }
        return {
            name: {"count": len(items), "first": [str(item) for item in islice(items, most)]}
            for name, items in parts.items()
        }

    def _on_due(self, item: T, priority: Priority) -> None:
        self._backing_off.discard(item)
        self.add(item, min(priority, self._deferred.pop(item, priority)))
