"""Time, behind one object that tests replace."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    def now(self) -> float:
        """Seconds since the epoch, to compare with the cluster's timestamps."""
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        # uvloop rounds to whole milliseconds, and a timer that fires early only sets another.
        return asyncio.get_running_loop().call_later(max(delay, 0.001), callback)

    async def sleep(self, delay: float) -> None:
        await self.wait(asyncio.Event(), delay)

    async def wait(self, event: asyncio.Event, at_most: float) -> None:
        """Returns when the event is set, and sets it itself when the time is up."""
        timer = self.call_later(at_most, event.set)
        try:
            await event.wait()
        finally:
            timer.cancel()


def jittered(delay: float) -> float:
    """Never longer than `delay`, so that a promised maximum holds."""
    return delay * random.uniform(0.75, 1.0)
