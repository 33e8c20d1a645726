"""A deduplicating work queue with priorities, delays, per-item backoff, and turns for groups."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from enum import IntEnum
from itertools import islice
from typing import Generic, Protocol, TypeVar

from cache.backoff import doubling
from cache.clock import Clock, jittered
from controller.runtime.broadcast import Broadcast
from controller.runtime.workqueue.delay_queue import DelayQueue

T = TypeVar("T", bound=Hashable)

_FIRST_BACKOFF = 0.05
_LONGEST_BACKOFF = 10.0


class Priority(IntEnum):
    WAITING_REQUESTER = 0
    REPAIR = 1
    BULK = 2
    SWEEP = 3
    """A key that is planned with all the others, and probably needs nothing. Staging too."""
    RETRY = 4
    """Last, so that neither a failing key nor housekeeping delays a launcher."""


_PRIORITIES = tuple(Priority)


class QueueObserver(Protocol):
    added: Callable[[], None]
    retried: Callable[[], None]
    waited: Callable[[float], None]
    worked: Callable[[float], None]


class WorkQueue(Generic[T]):
    def __init__(
        self, clock: Clock, observer: QueueObserver, group_of: Callable[[T], str] = lambda _: ""
    ) -> None:
        """Within one priority, the groups take turns. Ours are namespaces."""
        self.group_of = group_of
        self.changed = Broadcast()
        self._clock = clock
        self._observer = observer
        # An item is in at most one of `_ready` and `_running`. One that is added while it runs or
        # backs off waits in `_deferred`. So no item runs twice at once, and no add is lost.
        self._ready: dict[T, tuple[Priority, float]] = {}
        self._running: dict[T, float] = {}
        self._deferred: dict[T, Priority] = {}
        self._backing_off: set[T] = set()
        self._failures: dict[T, int] = {}
        self._minor: set[T] = set()
        # `_ready` again, by priority and group, each in the order of its turns.
        self._lanes: list[OrderedDict[str, OrderedDict[T, None]]] = [
            OrderedDict() for _ in Priority
        ]
        self._delayed: DelayQueue[T, Priority] = DelayQueue(clock, self._on_due)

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
            self._leave_lane(item, queued[0])
        self._ready[item] = (priority, queued[1] if queued else self._clock.monotonic())
        lane, group = self._lanes[priority], self.group_of(item)
        if group not in lane:
            lane[group] = OrderedDict()
        lane[group][item] = None
        self.changed.notify()

    def add_after(self, item: T, delay: float, priority: Priority) -> None:
        """For the item's owner. If the item runs sooner, that run must ask again."""
        assert item in self._running
        self._delayed.set(item, self._clock.monotonic() + delay, priority)

    def add_within(self, item: T, delay: float, priority: Priority) -> None:
        """Replaces the item's delay, if it has one. It is dropped if the item runs sooner."""
        if item not in self._backing_off:
            self._delayed.set(item, self._clock.monotonic() + delay, priority)

    def has(self, lowest: Priority) -> bool:
        """Whether `pop` would give an item of this priority or a higher one."""
        return any(self._lanes[: lowest + 1])

    async def wait(self, lowest: Priority = Priority.RETRY) -> None:
        await self.changed.until(lambda: self.has(lowest))

    def pop(self) -> tuple[T, Priority]:
        """The caller owns the item until it calls `done` or `failed`."""
        if found := self.pop_allowed(lambda *_: True):
            return found
        raise LookupError("the queue is empty")

    def pop_allowed(self, allows: Callable[[str, Priority], bool]) -> tuple[T, Priority] | None:
        """As `pop`, passing over the groups that may not start an item of that priority."""
        for priority, lane in zip(_PRIORITIES, self._lanes, strict=True):
            for group, items in lane.items():
                if allows(group, priority):
                    item = next(iter(items))
                    lane.move_to_end(group)
                    self._leave_lane(item, priority)
                    self._delayed.cancel(item)
                    now = self._running[item] = self._clock.monotonic()
                    self._observer.waited(now - self._ready.pop(item)[1])
                    return item, priority
        return None

    def done(self, item: T) -> None:
        self._failures.pop(item, None)
        self._minor.discard(item)
        self._observer.worked(self._clock.monotonic() - self._running.pop(item))
        if item in self._deferred:
            self.add(item, self._deferred.pop(item))

    def failed(
        self, item: T, priority: Priority, at_least: float = 0.0, *, minor: bool = False
    ) -> None:
        """The item comes back after a growing delay, and no `add` brings it back sooner.

        The delay after a `minor` failure can be ended with `forgive`.
        """
        (self._minor.add if minor else self._minor.discard)(item)
        now = self._clock.monotonic()
        self._observer.worked(now - self._running.pop(item))
        self._observer.retried()
        failures = self._failures[item] = self.failures(item) + 1
        delay = jittered(doubling(failures, _FIRST_BACKOFF, _LONGEST_BACKOFF))
        self._backing_off.add(item)
        self._delayed.set(item, now + max(delay, at_least), priority)

    def forgive(self, item: T) -> None:
        """For an item that has more urgent work than that which failed."""
        if item in self._minor and item not in self._running:
            self._minor.discard(item)
            self._failures.pop(item, None)
            self._backing_off.discard(item)
            self._deferred.pop(item, None)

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

    def _leave_lane(self, item: T, priority: Priority) -> None:
        lane, group = self._lanes[priority], self.group_of(item)
        del lane[group][item]
        if not lane[group]:
            del lane[group]

    def _on_due(self, item: T, priority: Priority) -> None:
        self._backing_off.discard(item)
        self.add(item, min(priority, self._deferred.pop(item, priority)))
