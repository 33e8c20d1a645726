"""A virtual clock, and the engine that runs on it."""

import heapq
import math
from collections.abc import Callable
from itertools import count

from controller.engine.changes import Changed, Record
from controller.engine.driver import run_until_idle
from controller.engine.engine import Engine
from controller.engine.writes import Write
from controller.planning.events import EventRecord

Action = Callable[[], object]


class VirtualClock:
    def __init__(self, engine: Engine, now: float) -> None:
        self.engine, self.now = engine, now
        self._due: list[tuple[float, int, Action]] = []
        self._numbers = count()

    def after(self, seconds: float, action: Action) -> None:
        heapq.heappush(self._due, (self.now + seconds, next(self._numbers), action))

    def number(self) -> int:
        """Returns the next of a rising series of numbers, for names and resource versions."""
        return next(self._numbers) + 1

    def change(self, old: Record | None, new: Record | None) -> None:
        self.engine.apply(Changed(old, new), self.now)

    def advance(self, send: Callable[[Write], None], until: float) -> list[EventRecord]:
        """Goes to the next moment at which anything happens, or else to `until`."""
        wake_at = self.engine.next_wake()
        first = self._due[0][0] if self._due else math.inf
        self.now = max(self.now, min(first, math.inf if wake_at is None else wake_at, until))
        while self._due and self._due[0][0] <= self.now:
            heapq.heappop(self._due)[2]()
        return run_until_idle(self.engine, self.now, send)


class Gauge:
    """An amount that changes in steps, with its peak and its mean over time."""

    def __init__(self, clock: VirtualClock) -> None:
        self.value = 0
        self._clock = clock
        self.restart()

    def restart(self) -> None:
        self.peak, self._area = self.value, 0.0
        self._began = self._changed = self._clock.now

    def add(self, amount: int) -> None:
        self._area += self.value * (self._clock.now - self._changed)
        self.value, self._changed = self.value + amount, self._clock.now
        self.peak = max(self.peak, self.value)

    def mean(self) -> float:
        self.add(0)
        seconds = self._changed - self._began
        return self._area / seconds if seconds else self.value
