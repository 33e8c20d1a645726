"""The one way to the API server for a leader: paced, and only under a valid Lease."""

from collections.abc import Callable
from functools import partial

import anyio

from cache.client import Client, Query
from cache.errors import ApiError
from controller.runtime.broadcast import Broadcast
from controller.runtime.failures import by_admission
from controller.runtime.leader.rate_limiter import RateLimiter
from controller.runtime.telemetry.health import Health

_PERMISSION_PROBLEM_SECONDS = 60.0
# The rest is for connecting and sending.
_SHARE_OF_LEASE = 0.8
_WEBHOOK_LIMIT_SECONDS = 30.0
_SERVER_LIMIT_SECONDS = 34.0


class LeaderClient:
    def __init__(
        self, client: Client, throttle: RateLimiter, authority: Callable[[], float], health: Health
    ) -> None:
        """`authority` gives the seconds for which no other replica can lead, or 0 to stop us."""
        self.throttle = throttle
        self.in_flight = 0
        self.closed = False
        self.answered = Broadcast()
        self._client = client
        self._authority = authority
        self._health = health

    async def send(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Query | None = None,
        headers: Query | None = None,
        needed_for: str = "",
        outlasts_stop: bool = False,
        may_be_slow: bool = False,
    ) -> bytes:
        """Once we may not write this never returns: the end of our leadership cancels its caller.

        If `needed_for` is given, a missing permission fails readiness under that name.
        With `outlasts_stop`, a leader that stops waits for the reply before it releases the Lease.
        One that `may_be_slow` is sent under the Lease too, but may be handled after it has run out.
        """
        await self.throttle.take()
        within_lease = min(self._authority() * _SHARE_OF_LEASE, self._client.timeout)
        if self.closed or within_lease <= 0:
            await anyio.sleep_forever()
        # The server then gives up on a slow write before a successor could miss it.
        seconds, timeout = within_lease, self._client.timeout
        if may_be_slow:
            # Someone who has set a request timeout below a webhook's longest has asked for that.
            seconds = _SERVER_LIMIT_SECONDS if timeout >= _WEBHOOK_LIMIT_SECONDS else timeout
            timeout = max(timeout, seconds + 1)
        self.in_flight += outlasts_stop
        try:
            reply = await self._client.request(
                method,
                path,
                body,
                query={**(query or {}), "timeout": f"{max(int(seconds * 1000), 1)}ms"},
                headers=headers,
                guard=partial(self._guard, within_lease),
                timeout=timeout,
            )
        except ApiError as error:
            # A webhook speaks only for its own namespace.
            if error.status == 429 and not by_admission(error):
                self.throttle.pause(error.retry_after)
            if needed_for and error.lacks_permission:
                self._health.report(needed_for, error.advice(path), _PERMISSION_PROBLEM_SECONDS)
            raise
        finally:
            self.in_flight -= outlasts_stop
            self.answered.notify()
        self._health.clear(needed_for)
        return reply

    def _guard(self, server_timeout: float) -> None:
        if self._authority() < server_timeout:
            raise ConnectionAbortedError("the Lease could run out before the request is handled")
