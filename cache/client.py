"""Bounded, checked requests over kubernetes-asyncio's transport. Bodies stay as bytes."""

import io
import ssl
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, Self

import aiohttp
import anyio
import msgspec
from aiohttp.abc import AbstractStreamWriter
from kubernetes_asyncio.client.rest import RESTClientObject

from cache.credentials import Credentials, CredentialsError
from cache.errors import TOO_LARGE, ApiError
from cache.lines import read_lines
from cache.skew import updated_skew

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"

Query = Mapping[str, str]
Observer = Callable[[str, int, float], None]
"""Told each request's method, HTTP status (0 for none) and seconds."""

_CONNECT_SECONDS = 5.0
_TRANSPORT_ERRORS = (aiohttp.ClientError, OSError, TimeoutError)


class _GuardedBody(aiohttp.BytesPayload):
    """Calls the guard as the bytes go to the socket, after every wait for a connection."""

    def __init__(self, body: bytes, guard: Callable[[], None]) -> None:
        super().__init__(body)
        self._guard = guard

    async def write_with_length(
        self, writer: AbstractStreamWriter, content_length: int | None
    ) -> None:
        self._guard()
        await super().write_with_length(writer, content_length)


class _Request(NamedTuple):
    method: str
    path: str
    data: bytes | _GuardedBody | None
    query: Query | None
    headers: Query | None
    timeout: float


class Client:
    def __init__(
        self,
        credentials: Credentials,
        user_agent: str,
        *,
        timeout: float = 30.0,
        observer: Observer | None = None,
    ) -> None:
        self.host = str(credentials.configuration.host)
        self.timeout = timeout
        self.clock_skew = 0.0
        """Seconds to add to `time.time()` to get the API server's time. 0.0 below about 2 s."""
        self._credentials = credentials
        self._user_agent = user_agent
        self._observer = observer
        self._certificates: tuple[bytes, ...] | None = None
        self._transports: list[RESTClientObject] = []
        self._under_way: Counter[RESTClientObject] = Counter()
        """Open requests, by the transport that was the newest when they began."""

    async def __aenter__(self) -> Self:
        self._transport()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._credentials.stop_refreshing()
        with anyio.move_on_after(2, shield=True):
            for transport in self._transports:
                await transport.close()

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Query | None = None,
        headers: Query | None = None,
        guard: Callable[[], None] | None = None,
        timeout: float | None = None,
        max_bytes: int | None = None,
    ) -> bytes:
        """Sends one request, and returns the body of a successful reply.

        If `guard` raises ConnectionError, the body is not sent. `timeout` replaces the client's.
        A reply longer than `max_bytes` is abandoned, with the reason TOO_LARGE.
        """
        data: bytes | _GuardedBody | None = None
        if body is not None:
            encoded = msgspec.json.encode(body)
            data = _GuardedBody(encoded, guard) if guard else encoded
        seconds = self.timeout if timeout is None else timeout
        request = _Request(method, path, data, query, headers, seconds)
        async with self._reply_to(request) as response:
            if max_bytes is None:
                return await response.read()
            return await _read_at_most(response, max_bytes)

    @asynccontextmanager
    async def stream(
        self, path: str, query: Query, timeout: float, gather: float = 0.0
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """The lines of a long reply. One that ends mid-line is an error."""
        async with self._reply_to(_Request("GET", path, None, query, None, timeout)) as reply:
            yield read_lines(reply, gather)

    @asynccontextmanager
    async def _reply_to(self, request: _Request) -> AsyncIterator[aiohttp.ClientResponse]:
        self._under_way[transport := self._transport()] += 1
        try:
            await self._close_unused_transports()
            async with await self._open(request) as response:
                yield response
        except _TRANSPORT_ERRORS as error:
            raise self._no_reply(error) from None
        finally:
            self._under_way[transport] -= 1

    async def _close_unused_transports(self) -> None:
        """Closes the oldest first, as a request that began on one may be retried on a later one."""
        while len(self._transports) > 1 and not self._under_way[self._transports[0]]:
            del self._under_way[oldest := self._transports.pop(0)]
            await oldest.close()

    async def _open(self, request: _Request) -> aiohttp.ClientResponse:
        credentials = self._credentials
        if credentials.due:
            credentials.refresh_in_background()
        refreshed = False
        while True:
            generation = credentials.generation
            response = await self._send(request)
            if 200 <= response.status < 300:
                return response
            async with response:
                error = ApiError.from_reply(
                    await response.read(), response.status, response.headers.get("Retry-After", "")
                )
            if error.status != 401 or refreshed:
                raise error
            await credentials.refresh(generation)
            refreshed = True

    async def _send(self, request: _Request) -> aiohttp.ClientResponse:
        headers = {
            "Accept": JSON,
            # Compressing a large list costs the server more time than sending it.
            "Accept-Encoding": "identity",
            "Content-Type": MERGE_PATCH if request.method == "PATCH" else JSON,
            "User-Agent": self._user_agent,
            **(request.headers or {}),
        }
        if self._credentials.authorization:
            headers["Authorization"] = self._credentials.authorization
        transport = self._transport()
        started, status = time.monotonic(), 0
        try:
            # The transport's own `request` encodes the body itself, leaving no place for a guard.
            response = await transport.pool_manager.request(
                request.method,
                self.host + request.path,
                params=request.query,
                headers=(*headers.items(), *self._credentials.impersonation),
                data=request.data,
                timeout=aiohttp.ClientTimeout(request.timeout, sock_connect=_CONNECT_SECONDS),
                proxy=transport.proxy,
                server_hostname=transport.server_hostname,
                allow_redirects=False,
            )
            status = response.status
            # An error may come from a load balancer, which has a clock of its own.
            if response.ok:
                date, now = response.headers.get("Date", ""), time.time()
                sent = now - (time.monotonic() - started)
                self.clock_skew = updated_skew(self.clock_skew, date, sent, now)
            return response
        finally:
            if self._observer:
                self._observer(request.method, status, time.monotonic() - started)

    def _transport(self) -> RESTClientObject:
        """Returns the transport for today's certificates. Watches may still use earlier ones."""
        if self._certificates != self._credentials.certificates:
            try:
                # Callers bound their own concurrency. A pool limit would queue them behind watches.
                transport = RESTClientObject(self._credentials.configuration, maxsize=0)
                _trust_intermediates(transport)
                self._transports.append(transport)
            except (ssl.SSLError, OSError) as error:
                if not self._transports:
                    raise CredentialsError(f"cannot use the certificates: {error}") from None
            self._certificates = self._credentials.certificates
        return self._transports[-1]

    def _no_reply(self, error: Exception) -> ApiError:
        if isinstance(error, TimeoutError):
            return ApiError(0, f"no reply from {self.host} in time", "Timeout")
        # Other errors can quote request headers, or a proxy's URL with its password.
        detail = str(error) if isinstance(error, OSError | aiohttp.ClientPayloadError) else ""
        return ApiError(0, f"no reply from {self.host}: {detail or type(error).__name__}")


def _trust_intermediates(transport: RESTClientObject) -> None:
    """Lets any certificate of the CA bundle end a chain, as Go does, and not only a root."""
    # The transport makes its own TLS context, and has no setting for this.
    connector: Any = transport.pool_manager.connector
    connector._ssl.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN


async def _read_at_most(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    # Unlike a list of chunks and their join, this holds the reply only once.
    body = io.BytesIO()
    async for chunk in response.content.iter_any():
        if body.tell() + len(chunk) > max_bytes:
            raise ApiError(0, f"the reply is longer than {max_bytes} bytes", TOO_LARGE)
        body.write(chunk)
    return body.getvalue()
