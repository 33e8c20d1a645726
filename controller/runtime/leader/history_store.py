"""Keeps the history in a ConfigMap beside the Lease, so that it outlives every replica."""

import base64
import binascii

import structlog

from cache.clock import Clock
from cache.errors import ApiError
from cache.protocol import read_object
from controller.model import names
from controller.model.fields import InvalidError, Json
from controller.runtime.broadcast import Broadcast
from controller.runtime.kinds import CONFIG_MAPS
from controller.runtime.leader.client import LeaderClient
from controller.runtime.settings import Settings
from controller.runtime.watches import Caches
from controller.state import saved

LABELS = {names.MANAGED_BY: names.PROGRAM, names.COMPONENT: "history"}
SUFFIX = "-history"

_ENTRY = "v1.json.gz"
_LOAD_ATTEMPTS = 5
_LONGEST_INTERVAL = 1.0
_DENIED_RETRY_SECONDS = 60.0

log = structlog.get_logger()


def history_name(lease_name: str) -> str:
    return lease_name[: 253 - len(SUFFIX)].rstrip("-.") + SUFFIX


def packed_in(config_map: Json) -> bytes:
    """Returns the stored history, for `saved.decode`."""
    try:
        return base64.b64decode(config_map["binaryData"][_ENTRY])
    except (KeyError, TypeError, binascii.Error):
        raise InvalidError(f"it has no {_ENTRY}") from None


class HistoryStore:
    def __init__(
        self, caches: Caches, client: LeaderClient, settings: Settings, clock: Clock
    ) -> None:
        self._caches, self._engine = caches, caches.engine
        self._client, self._settings, self._clock = client, settings, clock
        self._name = history_name(settings.lease_name)
        self._path = CONFIG_MAPS.path(settings.lease_namespace, self._name)
        self._stored = b""
        self._saved_changes = (caches.rewinds, -1)
        self._warned: set[str] = set()

    async def load(self) -> dict[str, saved.Saved]:
        """Returns the history for each served namespace.

        A failure costs the graces and backoffs, and so is retried for a few seconds.
        """
        for attempt in range(1, _LOAD_ATTEMPTS + 1):
            try:
                self._stored = packed_in(read_object(await self._client.send("GET", self._path)))
                return dict.fromkeys(self._settings.namespaces, saved.decode(self._stored))
            except InvalidError as error:
                self._warn("unreadable", f"the ConfigMap {self._name} is not used, as {error}")
            except ApiError as error:
                if error.status not in (403, 404) and attempt < _LOAD_ATTEMPTS:
                    await self._clock.sleep(0.2 * attempt)
                    continue
                if error.status != 404:
                    self._warn_of(error)
            break
        return {}

    async def run(self, progressed: Broadcast) -> None:
        interval = min(self._settings.status_interval, _LONGEST_INTERVAL)
        while True:
            await progressed.until(self._has_changes)
            # One edit starts many graces, and they share a write.
            await self._clock.sleep(interval / 10)
            denied = await self.save()
            await self._clock.sleep(_DENIED_RETRY_SECONDS if denied else interval)

    async def save(self) -> bool:
        """Returns whether the API server denies us the write."""
        if not self._has_changes():
            return False
        changes = self._changes()
        # After a restore of etcd, the ConfigMap may no longer hold what we last wrote.
        rewound = changes[0] != self._saved_changes[0]
        try:
            if (packed := self._pack()) != self._stored or rewound:
                await self._write(packed)
        except ApiError as error:
            denied = not error.uncertain and error.status not in (401, 409, 429)
            if denied:
                self._warn_of(error)
            return denied
        except Exception:  # Launchers matter more than their history.
            log.exception("cannot save the history")
            return True
        self._stored, self._saved_changes = packed, changes
        return False

    def _has_changes(self) -> bool:
        leader_loop = self._engine.leader_loop
        return bool(leader_loop and leader_loop.serving) and self._changes() != self._saved_changes

    def _changes(self) -> tuple[int, int]:
        return self._caches.rewinds, self._engine.cluster.history.changes

    def _pack(self) -> bytes:
        assert self._engine.leader_loop
        packed, dropped = saved.encode(self._engine.leader_loop.history(self._clock.now()))
        if dropped:
            self._warn("size", "the history exceeds 1 MiB, so part of it is kept only in memory")
        return packed

    async def _write(self, packed: bytes) -> None:
        body = {
            "metadata": {"name": self._name, "labels": LABELS},
            "binaryData": {_ENTRY: base64.b64encode(packed).decode()},
        }
        try:
            await self._client.send("PUT", self._path, body, outlasts_stop=True)
        except ApiError as error:
            if error.status != 404:
                raise
            path = CONFIG_MAPS.path(self._settings.lease_namespace)
            await self._client.send("POST", path, body, outlasts_stop=True)

    def _warn_of(self, error: ApiError) -> None:
        cause = error.message if error.status == 404 else error.advice(CONFIG_MAPS)
        self._warn("access", f"graces and backoffs are kept only in memory: {cause}")

    def _warn(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning(text)
