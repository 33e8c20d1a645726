"""A token bucket that also obeys Retry-After."""

import math
import sys

from cache.clock import Clock


class RateLimiter:
    def __init__(self, clock: Clock, qps: float, burst: int) -> None:
        """A `qps` of 0 means no limit."""
        self._clock = clock
        self._interval = 1 / qps if qps else 0.0
        self._headroom = self._interval * (burst - 1)
        self._full_at = -math.inf
        """When the bucket is full again, if no more is taken."""
        self._paused_until = -math.inf

    @property
    def delay(self) -> float:
        """The seconds until there is a token."""
        next_at = max(self._full_at - self._headroom, self._paused_until)
        return seconds if (seconds := next_at - self._clock.monotonic()) > 1e-9 else 0.0

    @property
    def tokens(self) -> int:
        if self.delay or not self._interval:
            return 0 if self.delay else sys.maxsize
        used = max(self._full_at - self._clock.monotonic(), 0.0)
        return 1 + int(max(self._headroom - used, 0.0) / self._interval)

    async def take(self) -> None:
        while delay := self.delay:
            await self._clock.sleep(delay)
        self._full_at = max(self._full_at, self._clock.monotonic()) + self._interval

    def pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, self._clock.monotonic() + seconds)
