"""Leader election on one Lease.

kubernetes-asyncio's own elector stops renewing after one connection error while the work goes on,
trusts the wall clock, and never releases. This one compares only its own monotonic readings.
"""

import asyncio
import math
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
import msgspec
import structlog

from cache.client import Client
from cache.clock import Clock
from cache.errors import ApiError
from cache.informer import Informer, Scope
from cache.protocol import read_object
from cache.resources import LEASES
from cache.store import Store
from controller.model import names
from controller.model.duration import format_time
from controller.model.fields import Json
from controller.runtime.settings import Settings
from controller.runtime.telemetry.health import Health
from controller.runtime.watches import ResourceVersions

HANDOVER = names.OURS + "handover"
"""Left by a leader that stopped cleanly: how far its caches had come, its own writes included."""

_RENEWALS_PER_DEADLINE = 5

log = structlog.get_logger()


class Elector:
    def __init__(
        self,
        client: Client,
        settings: Settings,
        clock: Clock,
        health: Health,
        on_silence: Callable[[], ResourceVersions],
    ) -> None:
        """`on_silence` is called once a silent leader has passed its renew deadline.

        It returns the versions that the caches it refreshes must reach.
        """
        # The suffix tells a restarted container from its former self.
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._client, self._settings, self._clock, self._health = client, settings, clock, health
        self._period = settings.renew_deadline / _RENEWALS_PER_DEADLINE
        self._path = LEASES.path(settings.lease_namespace, settings.lease_name)
        self._last_seen: Json | None = None
        """Kept when the Lease is deleted, as its holder may not know that yet."""
        self._exists = False
        self._seen_at = -math.inf
        self._renewed_at = -math.inf
        self._may_hold = False
        self._rewound = False
        self._changed = asyncio.Event()
        self._on_silence = on_silence
        self._refreshed: ResourceVersions | None = None
        selector = {"fieldSelector": f"metadata.name={settings.lease_name}"}
        self.informer: Informer[Json] = Informer(
            client,
            Scope(LEASES, settings.lease_namespace, selector),
            Store(msgspec.json.decode, lambda _, new: self._observe(new) if new else None),
            on_state=lambda: self._report("lease watch", self.informer.problem),
            on_rewind=self._rewind,
            tuning=settings.tuning,
            clock=clock,
        )

    def authority(self) -> float:
        """Seconds before another replica may take over, or 0 once we must not write."""
        age = self._clock.monotonic() - self._renewed_at
        return self._settings.lease_duration - age if age < self._settings.renew_deadline else 0.0

    async def acquire(self) -> ResourceVersions | None:
        """Returns what our caches must reach first. None: nobody has led before us."""
        while True:
            self._changed = asyncio.Event()
            delay = self._taken_for()
            if delay <= 0:
                try:
                    await self._read()
                    if (delay := self._taken_for()) <= 0:
                        resource_versions = self._handover()
                        await self._claim(new_term=True)
                        self._rewound = False
                        return resource_versions
                except ApiError as error:
                    self._report("lease", error)
                    delay = max(self._period, error.retry_after)
            elif self._refreshed is None:
                deadline = self._seen_at + self._settings.renew_deadline - self._clock.monotonic()
                if deadline <= 0:
                    self._refreshed = self._on_silence()
                else:
                    delay = min(delay, deadline)
            await self._clock.wait(self._changed, delay)

    async def hold(self) -> None:
        """Renews until the Lease is lost."""
        delay = self._period
        while True:
            await self._clock.sleep(min(delay, self._valid_for()))
            if self._valid_for() <= 0:
                break
            delay = self._period
            with anyio.move_on_after(min(self._valid_for(), 2 * self._period)):
                try:
                    if not await self._renew():
                        break
                except ApiError as error:
                    self._report("lease", error)
                    delay = max(self._period / 4, error.retry_after)
        self._renewed_at = -math.inf

    async def release(self, resource_versions: ResourceVersions) -> None:
        self._renewed_at = -math.inf
        if not self._may_hold:
            return
        with anyio.move_on_after(2 * self._period):
            while True:
                try:
                    await self._read()
                    if self._exists and self._holder == self.identity:
                        await self._write(
                            {"holderIdentity": "", "leaseDurationSeconds": 1}, resource_versions
                        )
                        log.info("released the Lease")
                    return
                except ApiError as error:
                    if error.status != 409:
                        break
        log.warning("could not release the Lease; a standby takes over when it runs out")

    async def _renew(self) -> bool:
        if self._holder != self.identity:
            return False
        try:
            await self._claim()
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            # Someone else wrote it, or an earlier renewal was stored and its reply lost.
            await self._read()
            if self._holder != self.identity or self._valid_for() <= 0:
                return False
            await self._claim()
        return self.authority() > 0

    async def _claim(self, *, new_term: bool = False) -> None:
        sent_at = self._clock.monotonic()
        stamp = format_time(self._clock.now(), microseconds=True)
        spec: Json = {
            "holderIdentity": self.identity,
            "leaseDurationSeconds": math.ceil(self._settings.lease_duration),
            "renewTime": stamp,
        }
        if self._holder != self.identity:
            transitions = self._spec.get("leaseTransitions", -1) + 1
            spec |= {"acquireTime": stamp, "leaseTransitions": transitions}
        self._may_hold = True
        await self._write(spec, {})
        # A term never resumes after a gap: a write may have been turned away during it.
        if new_term or self.authority() > 0:
            self._renewed_at = sent_at
        self._health.clear("lease")

    async def _write(self, spec: Json, resource_versions: ResourceVersions) -> None:
        current = self._last_seen if self._exists else None
        metadata: Json = current["metadata"] if current else {"name": self._settings.lease_name}
        notes = {k: v for k, v in metadata.get("annotations", {}).items() if k != HANDOVER}
        if resource_versions:
            notes[HANDOVER] = msgspec.json.encode(resource_versions).decode()
        body = {"metadata": metadata | {"annotations": notes}, "spec": self._spec | spec}
        path = self._path if current else LEASES.path(self._settings.lease_namespace)
        reply = await self._client.request("PUT" if current else "POST", path, body)
        self._observe(read_object(reply))
        self._exists = True

    async def _read(self) -> None:
        try:
            known = self._last_seen
            lease = read_object(await self._client.request("GET", self._path))
            if known and _version(lease) < _version(known):
                self._rewind()
            self._observe(lease)
            self._exists = True
        except ApiError as error:
            if error.status != 404:
                raise
            self._exists = False

    def _rewind(self) -> None:
        """etcd was restored from a backup, so no version that we hold means anything."""
        self._last_seen, self._renewed_at, self._rewound = None, -math.inf, True
        self._changed.set()

    def _observe(self, lease: Json) -> None:
        if self._last_seen is None or _version(lease) > _version(self._last_seen):
            self._last_seen, self._seen_at = lease, self._clock.monotonic()
            self._refreshed = None
            self._changed.set()
            if self._holder not in ("", self.identity):
                self._renewed_at = -math.inf
                self._health.clear("lease")

    @property
    def _spec(self) -> dict[str, Any]:
        return self._last_seen.get("spec", {}) if self._last_seen else {}

    @property
    def _holder(self) -> str:
        return str(self._spec.get("holderIdentity") or "")

    def _taken_for(self) -> float:
        if self._holder in ("", self.identity):
            return 0.0
        duration = float(self._spec.get("leaseDurationSeconds") or self._settings.lease_duration)
        return self._seen_at + duration - self._clock.monotonic()

    def _valid_for(self) -> float:
        return self._renewed_at + self._settings.renew_deadline - self._clock.monotonic()

    def _handover(self) -> ResourceVersions | None:
        if self._last_seen is None:
            return {} if self._rewound else None
        if self._rewound:
            return {}
        released = self._exists and not self._holder
        return (released and handover_in(self._last_seen)) or self._refreshed or {}

    def _report(self, source: str, error: ApiError | None) -> None:
        if error is None or error.status == 409:
            self._health.clear(source)
        elif error.status == 404:
            self._health.report(source, f"{error.message}; create it, or set --lease-namespace")
        else:
            self._health.report(source, error.advice(LEASES))


def handover_in(lease: Json) -> ResourceVersions:
    """Returns the versions that the last leader left on the Lease, if any."""
    with suppress(KeyError, msgspec.DecodeError):
        return msgspec.json.decode(lease["metadata"]["annotations"][HANDOVER], type=dict[str, int])
    return {}


def _version(lease: Json) -> int:
    return int(lease["metadata"].get("resourceVersion", 0))
