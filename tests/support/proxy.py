"""A fault proxy on loopback, between a controller and the real API server.

It stores and invents no objects. It only delays, breaks or refuses what passes through it.
"""

import asyncio
import json
import secrets
import ssl
import time
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from controller.sandbox.control_plane import write_kubeconfig
from controller.sandbox.processes import free_port


@dataclass
class Request:
    verb: str
    resource: str
    query: dict
    body: bytes
    at: float = field(default_factory=time.monotonic)

    @property
    def dry_run(self):
        return "dryRun" in self.query


def status_body(code, reason, message):
    return {
        "kind": "Status",
        "status": "Failure",
        "code": code,
        "reason": reason,
        "message": message,
    }


def refuse(code, reason="Injected", retry_after=None):
    """The request never reaches the server."""

    async def fault(request, forward):
        headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
        body = status_body(code, reason, f"injected {code}")
        return web.json_response(body, status=code, headers=headers)

    return fault


def lose_reply(code=None):
    """The server handles the request. The client gets this code, or a dead connection."""

    async def fault(request, forward):
        await forward()
        return await refuse(code, "Timeout")(request, forward) if code else None

    return fault


def first_do(action):
    """Lets a test win a race against the request."""

    async def fault(request, forward):
        await action(request)
        return await forward()

    return fault


def reply_with(body):
    async def fault(request, forward):
        return web.Response(body=body, content_type="application/json")

    return fault


async def strip_preconditions(request, forward):
    options = json.loads(request.body)
    options.pop("preconditions", None)
    request.body = json.dumps(options).encode()
    return await forward()


@dataclass
class Rule:
    fault: object
    verb: str | None
    resource: str | None
    times: float
    when: object

    def matches(self, request):
        return (
            self.times > 0
            and self.verb in (None, request.verb)
            and self.resource in (None, request.resource)
            and self.when(request)
        )


class Watch:
    """An open watch, whose fate is one of: cut, silent, truncated, expired."""

    def __init__(self, resource):
        self.resource = resource
        self.fate = asyncio.get_running_loop().create_future()


class FaultProxy:
    def __init__(self, plane, api, user):
        self.requests, self.rules, self.watches = [], [], set()
        self.port = free_port()
        self.kubeconfig = plane.folder / f"proxy-{self.port}.kubeconfig"
        self._token_file = plane.folder / f"proxy-{self.port}.token"
        self._upstream, self._upstream_token = api.url, plane.tokens[user]
        self._tls = ssl.create_default_context(cafile=plane.certificate)
        self._held = {}
        self.rotate_token()
        self._own_tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._own_tls.load_cert_chain(plane.certificate, plane.certificate.with_suffix(".key"))
        cluster = {"server": f"https://127.0.0.1:{self.port}"}
        cluster["certificate-authority"] = str(plane.certificate)
        write_kubeconfig(self.kubeconfig, cluster, {"tokenFile": str(self._token_file)})

    def inject(self, fault, verb=None, resource=None, *, times=1, when=None):
        self.rules = [rule for rule in self.rules if rule.times > 0]
        self.rules.append(Rule(fault, verb, resource, times, when or (lambda r: not r.dry_run)))
        return self.rules[-1]

    def hold(self, resource):
        """Delays the events of its watches, present and future, until `release`."""
        self._held.setdefault(resource, asyncio.Event())

    def release(self, resource):
        if held := self._held.pop(resource, None):
            held.set()

    def break_watches(self, fate, resource=None):
        victims = [w for w in self.watches if resource in (None, w.resource) and not w.fate.done()]
        for watch in victims:
            watch.fate.set_result(fate)
        return len(victims)

    def rotate_token(self):
        """The old token gets a 401 from now on."""
        self._token = secrets.token_hex(8)
        draft = self._token_file.with_suffix(".next")
        draft.write_text(self._token + "\n")
        draft.replace(self._token_file)

    def heal(self):
        self.rules = []
        for resource in list(self._held):
            self.release(resource)

    def seen(self, verb, resource):
        return [
            r for r in self.requests if (r.verb, r.resource) == (verb, resource) and not r.dry_run
        ]

    @asynccontextmanager
    async def serving(self):
        application = web.Application()
        application.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(
            application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        connector = aiohttp.TCPConnector(ssl=self._tls, limit=0)
        timeout = aiohttp.ClientTimeout(total=600)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as self._session:
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", self.port, ssl_context=self._own_tls).start()
            try:
                yield self
            finally:
                await runner.cleanup()

    async def _handle(self, incoming):
        # Whatever goes wrong on either side, the client sees a dead connection.
        response = None
        with suppress(aiohttp.ClientError, ConnectionError, TimeoutError):
            response = await self._respond(incoming)
        if response is None and incoming.transport:
            incoming.transport.abort()
        return web.Response() if response is None else response

    async def _respond(self, incoming):
        request = _describe(incoming, await incoming.read())
        if incoming.headers.get("Authorization") != f"Bearer {self._token}":
            return await refuse(401, "Unauthorized")(request, None)
        self.requests.append(request)

        async def forward():
            passed_on = ("Accept", "Content-Type", "User-Agent")
            headers = {k: incoming.headers[k] for k in passed_on if k in incoming.headers}
            headers["Authorization"] = f"Bearer {self._upstream_token}"
            url = self._upstream + incoming.path
            async with self._session.request(
                incoming.method,
                url,
                params=request.query,
                data=request.body or None,
                headers=headers,
            ) as upstream:
                if request.verb == "watch" and upstream.status == 200:
                    return await self._relay(incoming, upstream, Watch(request.resource))
                kept = {
                    k: v
                    for k, v in upstream.headers.items()
                    if k in ("Retry-After", "Content-Type")
                }
                return web.Response(
                    status=upstream.status, body=await upstream.read(), headers=kept
                )

        for rule in self.rules:
            if rule.matches(request):
                rule.times -= 1
                return await rule.fault(request, forward)
        return await forward()

    async def _relay(self, incoming, upstream, watch):
        response = web.StreamResponse()
        await response.prepare(incoming)

        async def pump():
            async for line in upstream.content:
                await self._unheld(watch.resource)
                await response.write(line)
            await self._unheld(watch.resource)

        pumping = asyncio.create_task(pump())
        self.watches.add(watch)
        try:
            await asyncio.wait([pumping, watch.fate], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.watches.discard(watch)
            broke = pumping.done() and pumping.exception()
            pumping.cancel()
        fate = watch.fate.result() if watch.fate.done() else "cut" if broke else None
        if fate == "silent":
            await asyncio.sleep(600)
        elif fate == "truncated":
            await response.write(b'{"type":"DELETED","object":{"metadata":{"na')
        elif fate == "expired":
            error = {"type": "ERROR", "object": status_body(410, "Expired", "too old")}
            await response.write(json.dumps(error).encode() + b"\n")
        return None if fate == "cut" else response

    async def _unheld(self, resource):
        while held := self._held.get(resource):
            await held.wait()


def _describe(incoming, body):
    parts = incoming.path.strip("/").split("/")
    parts = parts[2 if parts[0] == "api" else 3 :]
    if len(parts) > 2 and parts[0] == "namespaces":
        parts = parts[2:]
    verb = {"POST": "create", "PUT": "update"}.get(incoming.method, incoming.method.lower())
    if verb == "get" and len(parts) == 1:
        verb = "watch" if "watch" in incoming.query else "list"
        metadata_only = "PartialObjectMetadataList" in incoming.headers.get("Accept", "")
        if metadata_only and incoming.query.get("limit") == "1":
            verb = "probe"
    return Request(verb, parts[0] if parts else "", dict(incoming.query), body)
