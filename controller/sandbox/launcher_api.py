"""The HTTP API of FMA's launcher, and the sleep API of the vLLM instances in it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from aiohttp import web

from controller.sandbox.admin import Json
from controller.sandbox.instances import Instance
from controller.sandbox.listeners import Address, Listeners
from controller.sandbox.objects import annotation, name_of

if TYPE_CHECKING:
    from controller.sandbox.launchers import Launchers

_PORT = 8001
_INSTANCES = "/v2/vllm/instances"
_CRASH = "torch.OutOfMemoryError: CUDA out of memory"


class LauncherApi(Listeners):
    def __init__(self, launchers: "Launchers") -> None:
        super().__init__(self._ports, self._route)
        self.harmed: list[str] = []
        """The calls that put to sleep or deleted an instance that its launcher was bound for."""
        self.created: list[Instance] = []
        self._launchers = launchers

    def _ports(self, uid: str) -> Iterator[Address]:
        """A model's port is shut until it has loaded."""
        if (held := self._launchers.instances.get(uid)) is not None:
            host = self._launchers.pods[uid]["status"]["podIP"]
            yield host, _PORT
            yield from ((host, x.port) for x in held if x.state in ("awake", "asleep"))

    async def _route(self, uid: str, port: int, request: web.BaseRequest) -> web.StreamResponse:
        body = await request.json() if request.method == "PUT" else {}
        held = self._launchers.instances.get(uid, [])
        if port != _PORT:
            return self._vllm(uid, next((x for x in held if x.port == port), None), request)
        if request.path == "/health":
            return web.json_response({"status": "OK"})
        if request.path == _INSTANCES and request.method == "GET":
            return web.json_response(
                _listing(held, detailed=request.query.get("detail") != "false")
            )
        wanted, _, part = request.path.removeprefix(f"{_INSTANCES}/").partition("/")
        instance = self._launchers.instance(uid, wanted)
        if request.method == "PUT":
            return _error(409) if instance else self._create(uid, wanted, body)
        if instance is None:
            return _error(404)
        if part == "log":
            return web.Response(text=_CRASH if instance.state == "stopped" else "INFO loading")
        if request.method == "DELETE":
            self._note_harm(uid, instance, "deleted")
            self._launchers.drop(uid, {wanted})
        return web.json_response(_state(instance))

    def _create(self, uid: str, wanted: str, body: Json) -> web.Response:
        notes, gpus = body.get("annotations") or {}, tuple(body.get("gpu_uuids") or ())
        port = int(body["options"].rpartition("--port ")[2])
        instance = Instance(wanted, port, model=notes.get("isc-name", ""), gpus=gpus, config=body)
        self.created.append(instance)
        self._launchers.load(uid, instance)
        return web.json_response(_state(instance), status=201)

    def _vllm(self, uid: str, instance: Instance | None, request: web.BaseRequest) -> web.Response:
        launchers, call = self._launchers, (request.method, request.path)
        if instance is None or instance.state not in ("awake", "asleep"):
            return _error(503)
        if call == ("GET", "/is_sleeping"):
            return web.json_response({"is_sleeping": instance.state == "asleep"})
        if call == ("POST", "/sleep"):
            self._note_harm(uid, instance, "put to sleep")
            launchers.set_state(uid, instance.id, "asleep")
        elif call != ("POST", "/wake_up"):
            return _error(404)
        elif name_of(launchers.pods[uid]) in launchers.unwakeable:
            return _error(500)
        else:
            launchers.set_state(uid, instance.id, "awake")
        return web.Response()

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


def _error(status: int) -> web.Response:
    return web.json_response({"detail": "refused"}, status=status)
