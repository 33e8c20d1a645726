"""The one way to the API server for a leader: bounded, paced, and only under a valid Lease."""

import asyncio
from collections.abc import Callable
from functools import partial

import anyio

from cache.client import Client, Query
from cache.errors import ApiError
from controller.runtime.health import Health
from controller.runtime.throttle import Throttle

_PERMISSION_PROBLEM_SECONDS = 60.0
# The rest is for connecting and sending.
_SHARE_OF_LEASE = 0.8


class Gate:
    def __init__(
        self,
        client: Client,
        throttle: Throttle,
        max_in_flight: int,
        authority: Callable[[], float],
        health: Health,
    ) -> None:
        """`authority` gives the seconds for which no other replica can lead, or 0 to stop us."""
        self.throttle = throttle
        self.in_flight = 0
        self.closed = False
        self._client = client
        self._slots = asyncio.Semaphore(max_in_flight)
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
    ) -> bytes:
        """Once we may not write this never returns: the end of the term cancels its caller.

        If `needed_for` is given, a missing permission fails readiness under that name.
        With `outlasts_stop`, a leader that stops waits for the reply before it releases the Lease.
        """
        async with self._slots:
            await self.throttle.take()
            seconds = min(self._authority() * _SHARE_OF_LEASE, self._client.timeout)
            if self.closed or seconds <= 0:
                await anyio.sleep_forever()
            # The server then gives up on a slow write before a successor could miss it.
            query = {**(query or {}), "timeout": f"{max(int(seconds * 1000), 1)}ms"}
            self.in_flight += outlasts_stop
            try:
                reply = await self._client.request(
                    method,
                    path,
                    body,
                    query=query,
                    headers=headers,
                    guard=partial(self._guard, seconds),
                )
            except ApiError as error:
                if error.status == 429:
                    self.throttle.pause(error.retry_after)
                if needed_for and error.lacks_permission:
                    self._health.report(needed_for, error.advice(path), _PERMISSION_PROBLEM_SECONDS)
                raise
            finally:
                self.in_flight -= outlasts_stop
        self._health.clear(needed_for)
        return reply

    def _guard(self, server_timeout: float) -> None:
        if self._authority() < server_timeout:
            raise ConnectionAbortedError("the Lease could run out before the request is handled")
