"""HTTP servers that come and go, each on a Pod's loopback address."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

import anyio
from aiohttp import web

from controller.sandbox.binaries import SandboxError

Address = tuple[str, int]
Handler = Callable[[str, int, web.BaseRequest], Awaitable[web.StreamResponse]]
"""Takes the Pod's UID, the port and the request."""


class Listeners:
    def __init__(self, wanted: Callable[[str], Iterable[Address]], handle: Handler) -> None:
        """`wanted` says where the Pod with a given UID listens now."""
        self._wanted, self._handle = wanted, handle
        self._open: dict[str, dict[Address, asyncio.Server]] = {}
        self._changed: set[str] = set()
        self._event = asyncio.Event()

    def changed(self, uid: str) -> None:
        self._changed.add(uid)
        self._event.set()

    async def run(self) -> None:
        try:
            while await self._event.wait():
                self._event.clear()
                while self._changed:
                    await self._follow(self._changed.pop())
        finally:
            for server in (each for servers in self._open.values() for each in servers.values()):
                server.close()

    async def _follow(self, uid: str) -> None:
        wanted, servers = set(self._wanted(uid)), self._open.setdefault(uid, {})
        for address in servers.keys() - wanted:
            servers.pop(address).close()
        for host, port in wanted - servers.keys():
            answer = partial(self._answer, uid, port)
            protocol = web.Server(answer, access_log=None, handler_cancellation=True)
            try:
                # A cancellation in this call would leave the port open, with nobody to close it.
                with anyio.CancelScope(shield=True):
                    server = await asyncio.get_running_loop().create_server(protocol, host, port)
            except OSError as error:
                raise SandboxError(
                    f"a simulated Pod cannot listen on {host}:{port}: {error.strerror}. That port "
                    "must be free, and all of 127.0.0.0/8 must be loopback, as it is on Linux"
                ) from None
            servers[host, port] = server
        if not servers:
            del self._open[uid]

    async def _answer(self, uid: str, port: int, request: web.BaseRequest) -> web.StreamResponse:
        response = await self._handle(uid, port, request)
        # A connection that stayed open would outlive its port.
        response.force_close()
        return response
