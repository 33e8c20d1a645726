"""FMA's launcher API, and the sleep API of the vLLM instances in a launcher."""

from contextlib import suppress
from typing import NamedTuple, TypeVar

import aiohttp
import msgspec
from msgspec import Struct

from controller.model.preloads import LAUNCHER_PORT, ModelSpec
from controller.preloader.errors import Dropped, LauncherError, LoadFailed, NoAnswer, NodeFault

T = TypeVar("T")

_INSTANCES = "/v2/vllm/instances"
_OWNER = "preloader"
_CONNECT_TIMEOUT = 3.0
# A delete can take 10 s, and the launcher answers nothing else meanwhile.
_TIMEOUT = 20.0
# A sleep copies the weights to host memory.
_SLEEP_TIMEOUT = 300.0
_MOST_LOG_BYTES = 2**20
# A mesh's proxy answers with these for a port that is shut.
_PROXY_ERRORS = (502, 503, 504)


class Instance(Struct):
    instance_id: str
    status: str = ""
    annotations: dict[str, str] | None = None

    @property
    def owner(self) -> str:
        """The name of the preloader that created it, if one did."""
        return (self.annotations or {}).get(_OWNER, "")


class _Listing(Struct):
    instances: list[Instance]


class _Sleeping(Struct):
    is_sleeping: bool


class _Reply(NamedTuple):
    status: int
    text: str
    content_range: str


class Launcher:
    def __init__(self, session: aiohttp.ClientSession, address: str, model_port: int) -> None:
        self._session, self._model_port = session, model_port
        self._host = f"[{address}]" if ":" in address else address

    async def instances(self) -> list[Instance]:
        return _decode(await self._call("GET", _INSTANCES), _Listing).instances

    async def create(
        self, instance_id: str, model: ModelSpec, gpus: tuple[str, ...], owner: str
    ) -> None:
        notes = {"isc-name": model.name, "inference-port": str(model.port), _OWNER: owner}
        body: dict[str, object] = {
            "options": model.options,
            "gpu_uuids": gpus,
            "annotations": notes,
        }
        if model.env_vars:
            body["env_vars"] = model.env_vars
        reply = await self._call("PUT", f"{_INSTANCES}/{instance_id}", body, allowed=409)
        if reply.status == 409 and "already exists" not in reply.text:
            raise NodeFault(
                "the launcher does not see the GPU: check that its template has the runtime class "
                f"(runtimeClassName) of NVIDIA's runtime. It answered {reply.text}"
            )

    async def delete(self, instance_id: str) -> None:
        await self._call("DELETE", f"{_INSTANCES}/{instance_id}", allowed=404)

    async def log(self, instance_id: str) -> str:
        """Returns the last MiB of an instance's log, or nothing if it cannot be read."""
        path = f"{_INSTANCES}/{instance_id}/log"
        with suppress(LauncherError):
            reply = await self._call("GET", path)
            size = reply.content_range.rpartition("/")[2]
            if size.isdecimal() and (start := int(size) - _MOST_LOG_BYTES) > 0:
                # The launcher refuses a range that is counted from the end.
                reply = await self._call("GET", path, headers={"Range": f"bytes={start}-"})
            return reply.text
        return ""

    async def is_sleeping(self) -> bool | None:
        """Returns None while the model's port is shut, as it is until the model has loaded."""
        try:
            reply = await self._call("GET", "/is_sleeping", port=self._model_port, allowed=404)
        except Dropped:
            raise
        except NoAnswer:
            return None
        if reply.status == 404:
            raise LoadFailed("vLLM has no /is_sleeping: VLLM_SERVER_DEV_MODE must be 1 or unset")
        return _decode(reply, _Sleeping).is_sleeping

    async def sleep(self) -> None:
        await self._call("POST", "/sleep", port=self._model_port, seconds=_SLEEP_TIMEOUT)

    async def wake(self) -> None:
        await self._call("POST", "/wake_up", port=self._model_port, seconds=_SLEEP_TIMEOUT)

    async def _call(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        headers: dict[str, str] | None = None,
        port: int = LAUNCHER_PORT,
        allowed: int = 200,
        seconds: float = _TIMEOUT,
    ) -> _Reply:
        url, call = f"http://{self._host}:{port}{path}", f"{method} to port {port}"
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_TIMEOUT)
        try:
            async with self._session.request(
                method, url, json=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                text = await response.text("utf-8", errors="replace")
        except aiohttp.ConnectionTimeoutError:
            raise Dropped(f"{call} could not connect: check the network policies") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise NoAnswer(f"{call}: {str(error) or 'timed out'}") from None
        if response.status >= 300 and response.status != allowed:
            kind = NoAnswer if response.status in _PROXY_ERRORS else LauncherError
            raise kind(f"{call}: {response.status} {text[:200]}")
        return _Reply(response.status, text, response.headers.get("Content-Range", ""))


def _decode(reply: _Reply, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(reply.text, type=kind)
    except msgspec.DecodeError as error:
        raise LauncherError(f"the launcher's answer is unreadable: {error}") from None
