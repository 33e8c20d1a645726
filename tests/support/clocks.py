"""A clock that tests move by hand."""

import asyncio
import time

from cache.clock import Clock


class _Timer:
    def __init__(self, clock, due, callback):
        self.due, self.callback, self.handle, self._clock = due, callback, None, clock

    def cancel(self):
        self._clock.timers.pop(self, None)
        if self.handle:
            self.handle.cancel()

    def fire(self):
        self.cancel()
        self.callback()


class ManualClock(Clock):
    """Stands still, or with `running` also keeps up with real time, as a live API server needs."""

    def __init__(self, *, running=False):
        self.timers = {}
        self._running, self._offset = running, 0.0

    def now(self):
        return self._offset + (time.time() if self._running else 1e9)

    def monotonic(self):
        return self._offset + (time.monotonic() if self._running else 0.0)

    def call_later(self, delay, callback):
        timer = _Timer(self, self.monotonic() + delay, callback)
        self.timers[timer] = None
        self._arm(timer)
        return timer

    async def advance(self, seconds):
        await self._let_tasks_run()
        self._offset += seconds
        for timer in sorted(self.timers, key=lambda timer: timer.due):
            if timer in self.timers and timer.due <= self.monotonic():
                timer.fire()
            elif timer in self.timers:
                self._arm(timer)
        await self._let_tasks_run()

    def _arm(self, timer):
        if self._running:
            if timer.handle:
                timer.handle.cancel()
            timer.handle = super().call_later(timer.due - self.monotonic(), timer.fire)

    async def _let_tasks_run(self):
        for _ in range(5):
            await asyncio.sleep(0)
