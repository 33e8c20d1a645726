"""FMA's launcher API, and the sleep API of the vLLM instances in a launcher."""

from http.client import HTTPConnection, HTTPException

import msgspec
from msgspec import Struct

from controller.model.preloads import LAUNCHER_PORT, ModelSpec

_INSTANCES = "/v2/vllm/instances"
_OWNER = "preloader"
_PORT = "inference-port"
# A delete can take 10 s, and the launcher answers nothing else meanwhile.
_TIMEOUT = 20.0
# A sleep copies the weights to host memory.
_SLEEP_TIMEOUT = 300.0


class LauncherError(Exception):
    """A call had no answer, or one that we cannot use."""


class Instance(Struct):
    instance_id: str
    status: str = ""
    gpu_uuids: list[str] | None = None
    annotations: dict[str, str] | None = None

    @property
    def owner(self) -> str:
        """The name of the preloader that created it, if one did."""
        return (self.annotations or {}).get(_OWNER, "")

    @property
    def port(self) -> str:
        return (self.annotations or {}).get(_PORT, "")


class _Listing(Struct):
    instances: list[Instance]


class _Sleeping(Struct):
    is_sleeping: bool


class Launcher:
    def __init__(self, address: str) -> None:
        self._address = address

    def instances(self) -> dict[str, Instance]:
        try:
            listing = msgspec.json.decode(self._call("GET", _INSTANCES), type=_Listing)
        except msgspec.DecodeError as error:
            raise LauncherError(
                f"the launcher's list of instances is unreadable: {error}"
            ) from None
        return {each.instance_id: each for each in listing.instances}

    def create(self, instance_id: str, model: ModelSpec, gpus: list[str], owner: str) -> None:
        notes = {"isc-name": model.name, _PORT: str(model.port), _OWNER: owner}
        body = {"options": model.options, "gpu_uuids": gpus, "annotations": notes}
        encoded = msgspec.json.encode(
            body | ({"env_vars": model.env_vars} if model.env_vars else {})
        )
        self._call("PUT", f"{_INSTANCES}/{instance_id}", encoded, allowed=409)

    def delete(self, instance_id: str) -> None:
        self._call("DELETE", f"{_INSTANCES}/{instance_id}", allowed=404)

    def last_log_line(self, instance_id: str) -> str:
        try:
            log = self._call("GET", f"{_INSTANCES}/{instance_id}/log").decode(errors="replace")
        except LauncherError:
            return ""
        lines = [line.strip() for line in log.splitlines() if line.strip()]
        errors = (x for x in reversed(lines) if "Error" in x and "root cause" not in x)
        return next(errors, lines[-1] if lines else "")

    def is_sleeping(self, instance: Instance) -> bool | None:
        """Returns None while its port is shut, as it is until the model has loaded."""
        try:
            reply = self._call("GET", "/is_sleeping", port=int(instance.port), timeout=3)
            return msgspec.json.decode(reply, type=_Sleeping).is_sleeping
        except (LauncherError, msgspec.DecodeError, ValueError):
            return None

    def sleep(self, instance: Instance) -> None:
        self._call("POST", "/sleep", port=int(instance.port), timeout=_SLEEP_TIMEOUT)

    def _call(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        port: int = LAUNCHER_PORT,
        allowed: int = 200,
        timeout: float = _TIMEOUT,
    ) -> bytes:
        connection = HTTPConnection(self._address, port, timeout=timeout)
        try:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            reply = response.read(2**21)
        except (OSError, HTTPException) as error:
            raise LauncherError(f"{method} to port {port} of the launcher: {error}") from None
        finally:
            connection.close()
        if response.status >= 300 and response.status != allowed:
            text = reply[:200].decode(errors="replace")
            raise LauncherError(
                f"{method} to port {port} of the launcher: {response.status} {text}"
            )
        return reply
