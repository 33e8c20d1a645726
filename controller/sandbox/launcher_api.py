"""The HTTP API of FMA's launcher, and the sleep API of the vLLM instances in it."""

import asyncio
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from aiohttp import web

from controller.sandbox.admin import Json
from controller.sandbox.hardware import node_of
from controller.sandbox.instances import Instance
from controller.sandbox.listeners import Address, Listeners
from controller.sandbox.objects import annotation

if TYPE_CHECKING:
    from controller.sandbox.launchers import Launchers

_PORT = 8001
_INSTANCES = "/v2/vllm/instances"
_MOST_LOG_BYTES = 2**20


class LauncherApi(Listeners):
    def __init__(self, launchers: "Launchers") -> None:
        super().__init__(self._ports, self._route)
        self.harmed: list[str] = []
        """The calls that put to sleep or deleted an instance that its launcher was bound for."""
        self.created: list[Instance] = []
        self._launchers, self._reachable = launchers, True

    def set_reachable(self, reachable: bool) -> None:
        """Shuts or opens every port, as a network policy would."""
        self._reachable = reachable
        for uid in self._launchers.instances:
            self.changed(uid)

    def _ports(self, uid: str) -> Iterator[Address]:
        """A model's port is shut until it has loaded."""
        if self._reachable and (held := self._launchers.instances.get(uid)) is not None:
            host = self._launchers.pods[uid]["status"]["podIP"]
            yield host, _PORT
            yield from ((host, x.port) for x in held if x.state in ("awake", "asleep"))

    async def _route(self, uid: str, port: int, request: web.BaseRequest) -> web.StreamResponse:
        body = await request.json() if request.method == "PUT" else {}
        if (held := self._launchers.instances.get(uid)) is None:
            return _hang_up(request)
        if port != _PORT:
            return await self._vllm(uid, next((x for x in held if x.port == port), None), request)
        if request.path == "/health":
            return web.json_response({"status": "OK"})
        if request.path == _INSTANCES and request.method == "GET":
            return web.json_response(
                _listing(held, detailed=request.query.get("detail") != "false")
            )
        wanted, _, part = request.path.removeprefix(f"{_INSTANCES}/").partition("/")
        instance = self._launchers.instance(uid, wanted)
        if request.method == "PUT":
            if instance:
                return _error(409, f"Instance with ID {wanted} already exists")
            return self._create(uid, wanted, body)
        if instance is None:
            return _error(404)
        if part == "log":
            return _log(instance.log.encode(), request.headers.get("Range"))
        if request.method == "DELETE":
            self._note_harm(uid, instance, "deleted")
            self._launchers.drop(uid, {wanted})
        return web.json_response(_state(instance))

    def _create(self, uid: str, wanted: str, body: Json) -> web.Response:
        notes, gpus = body.get("annotations") or {}, tuple(body.get("gpu_uuids") or ())
        if gpus and node_of(self._launchers.pods[uid]) in self._launchers.hardware.hidden_gpus:
            return _error(409, f"GPU UUID '{gpus[0]}' not found. Available UUIDs: []")
        options, model = body["options"], notes.get("isc-name", "")
        port = int(options.rpartition("--port ")[2])
        instance = Instance(wanted, port, model=model, gpus=gpus, config=body, options=options)
        self.created.append(instance)
        self._launchers.load(uid, instance)
        return web.json_response(_state(instance), status=201)

    async def _vllm(
        self, uid: str, instance: Instance | None, request: web.BaseRequest
    ) -> web.Response:
        call = request.method, request.path
        if instance is None or instance.state not in ("awake", "asleep"):
            return _hang_up(request)
        if ((instance.config or {}).get("env_vars") or {}).get("VLLM_SERVER_DEV_MODE") == "0":
            return _error(404)
        if call == ("GET", "/is_sleeping"):
            return web.json_response({"is_sleeping": instance.state == "asleep"})
        if call == ("POST", "/sleep"):
            self._note_harm(uid, instance, "put to sleep")
            return web.Response() if await self._sleep(uid, instance) else _hang_up(request)
        if call == ("POST", "/wake_up"):
            return web.Response() if self._launchers.wake(uid, instance) else _error(500)
        return _error(404)

    async def _sleep(self, uid: str, instance: Instance) -> bool:
        """Returns whether it lived to fall asleep. It goes on if the caller hangs up."""
        launchers = self._launchers
        if launchers.sleep_seconds and not instance.has_slept:
            loop = asyncio.get_running_loop()
            loop.call_later(launchers.sleep_seconds, launchers.sleep, uid, instance.id)
            while launchers.instance(uid, instance.id) == instance:
                await asyncio.sleep(0.02)
        else:
            launchers.sleep(uid, instance.id)
        return launchers.instance(uid, instance.id) is not None

    def _note_harm(self, uid: str, instance: Instance, what: str) -> None:
        if annotation(self._launchers.pods[uid], "instance-id") == instance.id:
            self.harmed.append(f"{instance.model} was {what} while its launcher was bound for it")


def _listing(held: list[Instance], *, detailed: bool) -> Json:
    if not detailed:
        return {"instance_ids": [each.id for each in held], "count": len(held)}
    running = sum(each.state != "stopped" for each in held)
    states = list(map(_state, held))
    return {"total_instances": len(held), "running_instances": running, "instances": states}


def _state(instance: Instance) -> Json:
    notes = {"isc-name": instance.model, "inference-port": str(instance.port)}
    config = instance.config or {"gpu_uuids": instance.gpus, "annotations": notes}
    status = "stopped" if instance.state == "stopped" else "running"
    return {"instance_id": instance.id, "status": status, **config}


def _log(log: bytes, wanted: str | None) -> web.Response:
    """Serves at most 1 MiB. As FMA's launcher does, it refuses a range counted from the end."""
    if not (bounds := re.fullmatch(r"bytes=(\d+)-(\d*)", wanted or "bytes=0-")):
        return _error(400)
    start = int(bounds[1])
    if not (part := log[start : int(bounds[2]) + 1 if bounds[2] else start + _MOST_LOG_BYTES]):
        return web.Response(status=416, headers={"Content-Range": f"bytes */{len(log)}"})
    headers = {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(log)}"}
    return web.Response(body=part, status=206 if wanted else 200, headers=headers)


def _hang_up(request: web.BaseRequest) -> web.Response:
    """Closes the connection, as the process behind it has ended."""
    if request.transport:
        request.transport.close()
    return _error(503)


def _error(status: int, detail: str = "refused") -> web.Response:
    return web.json_response({"detail": detail}, status=status)
